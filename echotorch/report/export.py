"""The files that ``echotorch segment`` writes."""

import json
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from echotorch.core.cine import Cine
from echotorch.core.progress import Progress, iter_without_progress
from echotorch.io.atomic import write_all_atomically
from echotorch.io.contours import write_contours
from echotorch.io.masks import write_masks
from echotorch.io.reader_utils import PathArgument
from echotorch.io.video import write_video
from echotorch.report.summary import serialize_segmentation
from echotorch.report.video.overlay import render_overlay_frames
from echotorch.segmentation.result import Segmentation
from echotorch.segmentation.reviewed import extract_tracings

RESULT_FILE_NAMES = ("result.json", "masks.nii.gz", "contours.json", "overlay.mp4")


def compute_playback_rate(cine: Cine) -> float:
    """Return the playback frame rate of ``cine``: its own, or about one loop per second without times."""
    if cine.times is None or len(cine.times) < 2:
        return float(np.clip(len(cine.frames), 2, 30))
    return float(np.clip((len(cine.times) - 1) / cine.times[-1], 1, 240))


def write_results(
    folder: PathArgument,
    cine: Cine,
    result: Segmentation,
    source: PathArgument | None = None,
    *,
    first_frame: int = 0,
    inputs: Sequence[PathArgument] = (),
    progress: Progress = iter_without_progress,
) -> None:
    """Write a loop's measures, contours, masks and overlay. No file is replaced until all four are complete.

    Args:
        folder: the output directory, which is created if it does not exist.
        cine: the loop.
        result: its segmentation.
        source: the loop's file, which gives the masks' geometry.
        first_frame: index in ``source`` of the cine's first frame.
        inputs: other files that must not be overwritten.
        progress: wraps each long iteration, to show progress.

    Examples:
        >>> import os
        >>> cine = et.read_cine("loop.dcm", frames=slice(0, 8))
        >>> et.write_results("out", cine, et.load_model().segment(cine))
        >>> sorted(os.listdir("out"))
        ['contours.json', 'masks.nii.gz', 'overlay.mp4', 'result.json']
    """
    input_paths = [*inputs, *([] if source is None else [source])]
    with write_all_atomically(folder, RESULT_FILE_NAMES, input_paths) as (
        result_path,
        masks_path,
        contours_path,
        overlay_path,
    ):
        entries = serialize_segmentation(result) | {"first_frame": first_frame}
        lines = ",\n".join(
            f"{json.dumps(key)}: {json.dumps(value, allow_nan=False)}" for key, value in entries.items()
        )
        result_path.write_text(f"{{\n{lines}\n}}\n", encoding="utf-8")
        write_masks(masks_path, result.masks(), replace(cine, spacing=result.spacing), source, first_frame)
        write_contours(contours_path, extract_tracings(result))
        images = zip(
            progress(range(len(cine.frames)), "Drawing"), render_overlay_frames(cine, result), strict=True
        )
        write_video(overlay_path, (image for _, image in images), compute_playback_rate(cine))
