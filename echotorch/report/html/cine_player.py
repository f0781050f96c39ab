"""Frames and contours for the report's cine player. Burnt-in text is redacted."""

from typing import NamedTuple

import numpy as np
import torch
from PIL import Image

from echotorch.clinical.loop import Loop
from echotorch.clinical.regional import extract_segment_arcs
from echotorch.preprocessing.redaction import compute_redaction_mask
from echotorch.report.charts import format_svg_path
from echotorch.report.video.panels import encode_data_url

IMAGE_SIDE = 480
_MAX_FRAME_COUNT = 240  # around the typical beat
# Playback of a loop without frame times.
_UNTIMED_LOOP_SECONDS, _MAX_UNTIMED_FRAME_RATE = 1.0, 30


class CinePlayer(NamedTuple):
    """Square images of `IMAGE_SIDE` pixels, with their contours.

    Attributes:
        frames: by frame index, a JPEG data URL and the SVG paths of the visible endocardium, the inferred
            endocardium and the epicardium.
        delay: between frames, in ms.
        labels: by frame index, the positions (6, 2) of the segment labels.
    """

    frames: dict[int, tuple[str, str, str, str]]
    delay: float
    labels: dict[int, list[list[float]]]


def build_cine_player(loop: Loop) -> CinePlayer:
    """Return the frames of a measured ``loop``, cropped around the ventricle and with square pixels."""
    result, times, frame_count = loop.aligned, loop.cine.times, len(loop.cine.frames)
    beat = result.typical_beat
    assert beat is not None
    first_frame = max(0, min(beat.ed, beat.es, frame_count - _MAX_FRAME_COUNT))
    window = range(frame_count)[first_frame : first_frame + _MAX_FRAME_COUNT]
    frame_indices = sorted({*window, beat.ed, beat.es})

    pixel_size = np.array([1, result.aspect])
    low, high = result.epicardium.min((0, 1)), result.epicardium.max((0, 1))
    extent = np.ceil(1.4 * ((high - low) * pixel_size).max() / pixel_size)
    corner = np.round((low + high - extent) / 2)
    crop_box = (*corner.tolist(), *(corner + extent).tolist())
    redaction_mask = compute_redaction_mask(loop.cine.frames, result.sector)

    def compute_arcs(contours: np.ndarray) -> np.ndarray:
        points = (contours[frame_indices] + 0.5 - corner) * IMAGE_SIDE / extent
        return extract_segment_arcs(torch.from_numpy(points), loop.closed).numpy()[:, :, ::4]

    def encode_frame(frame: int) -> str:
        image = Image.fromarray(loop.cine.frames[frame] * redaction_mask).crop(crop_box)
        return encode_data_url(image.resize((IMAGE_SIDE, IMAGE_SIDE), Image.Resampling.BILINEAR))

    def format_arcs(arcs: np.ndarray) -> str:
        return "".join(map(format_svg_path, arcs))

    inner_arcs, outer_arcs = compute_arcs(result.endocardium), compute_arcs(result.epicardium)
    is_visible = np.array([region.is_visible for region in loop.regions])
    frames = {
        frame: (
            encode_frame(frame),
            format_arcs(inner_arcs[index, is_visible]),
            format_arcs(inner_arcs[index, ~is_visible]),
            format_arcs(outer_arcs[index]),
        )
        for index, frame in enumerate(frame_indices)
    }
    if times is None:
        frame_seconds = max(_UNTIMED_LOOP_SECONDS / frame_count, 1 / _MAX_UNTIMED_FRAME_RATE)
    else:
        frame_seconds = float(times[-1]) / (frame_count - 1)
    label_positions = ((inner_arcs + outer_arcs)[:, :, 4] / 2).round(1).tolist()
    return CinePlayer(frames, 1000 * frame_seconds, dict(zip(frame_indices, label_positions, strict=True)))
