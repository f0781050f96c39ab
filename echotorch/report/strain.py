"""The summary line, JSON, image and video that ``echotorch track`` writes."""

import json
import textwrap
from collections.abc import Iterator, Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from echotorch.core.cine import Cine
from echotorch.core.progress import Progress, iter_without_progress
from echotorch.io.atomic import write_all_atomically
from echotorch.io.reader_utils import PathArgument
from echotorch.io.video import write_video
from echotorch.motion.strain import Tracking
from echotorch.preprocessing.redaction import compute_redaction_mask
from echotorch.report.charts import Chart
from echotorch.report.export import compute_playback_rate
from echotorch.report.summary import to_rounded_list
from echotorch.report.video.panels import Panel
from echotorch.report.video.text import TEXT_COLOUR, WARNING_COLOUR, draw_text

TRACKING_FILE_NAMES = ("strain.json", "strain.png", "tracking.mp4")
STRAIN_METHOD_LABELS = {"speckle": "speckle tracking", "contour": "the fitted contours"}
_SEGMENT_COLOURS = ("#e69f00", "#56b4e9", "#2bc48a", "#f0e442", "#ff6a4d", "#cc79a7")
_PANEL_SIDE, _CANVAS_SIZE = 480, (1000, 560)
_CHART_BOX = 545, 70, 980, 410


def format_strain_summary(result: Tracking) -> str:
    """Return one line with the global strain of ``result`` and its method, or why it is withheld."""
    if result.global_strain is None:
        return f"Strain not measured: {'; '.join(result.reasons)}"
    beats = f", median of {len(result.contractions)} beats" if len(result.contractions) > 1 else ""
    measure = f"Global {result.kind} strain {result.global_strain:.1f}% in this view"
    return f"{measure}, by {STRAIN_METHOD_LABELS[result.method]}{beats}"


def serialize_tracking(result: Tracking) -> dict[str, Any]:
    """Return the content of strain.json for ``result``. It identifies neither the patient nor the file."""
    return {
        "format_version": 1,
        "echotorch": version("echotorch"),
        "method": result.method,
        "kind": result.kind,
        "reliable": result.reliable,
        "reasons": result.reasons,
        "notes": result.notes,
        "global_strain": result.global_strain,
        "frame": result.frame,
        "contractions": result.contractions,
        "units": {"strain": "%", "points": "pixels"},
        "strain": to_rounded_list(result.strain, 2),
        "segments": [
            {
                "name": segment.name,
                "points": segment.points,
                "quality": segment.quality,
                "strain": to_rounded_list(segment.strain, 2),
                "end_systolic": segment.end_systolic,
            }
            for segment in result.segments
        ],
        "quality": to_rounded_list(result.quality, 2),
        "points": to_rounded_list(result.points, 2),
    }


def _render_background(result: Tracking, x_values: NDArray[Any]) -> tuple[Image.Image, Chart | None]:
    """Return the canvas with the captions and strain curves, and the chart, which is None without strain."""
    canvas = Image.new("RGB", _CANVAS_SIZE)
    for index, line in enumerate(textwrap.wrap(format_strain_summary(result), 125, max_lines=2)):
        draw_text(
            canvas, 16, 10 + 20 * index, line, TEXT_COLOUR if result.reliable else WARNING_COLOUR, size=16
        )
    draw_text(canvas, 16, _CANVAS_SIZE[1] - 22, "Research use only. Hollow points: poorly seen.")
    if result.strain is None:
        return canvas, None
    segments = dict(zip(_SEGMENT_COLOURS, result.segments, strict=False))
    curves = {colour: segment.strain for colour, segment in segments.items() if segment.strain is not None}
    chart = Chart((0, x_values[-1]), [*curves.values(), result.strain], _CHART_BOX, "%")
    for ed, es in result.contractions[:8]:
        chart.add_beat_markers(x_values[ed], x_values[es])
    for style, curve in (curves | {"global": result.strain}).items():
        chart.add_curve(x_values, curve, style)
    chart.draw_on(canvas, {colour: (colour, 1) for colour in curves} | {"global": ("white", 3)})
    for index, (colour, segment) in enumerate(segments.items()):
        value = "not measured" if segment.end_systolic is None else f"{segment.end_systolic:.0f}%"
        x, y = chart.left + 225 * (index // 3), chart.bottom + 24 + 22 * (index % 3)
        draw_text(canvas, x, y, f"{segment.name}: {value}", colour, size=13)
    return canvas, chart


def render_tracking_frames(cine: Cine, result: Tracking, frames: Sequence[int]) -> Iterator[Image.Image]:
    """Yield the ``frames`` of ``cine`` with the tracked points of ``result``, beside the strain curves."""
    panel = Panel.from_mask(compute_redaction_mask(cine.frames, result.sector), cine.aspect, _PANEL_SIDE)
    x_values = np.arange(len(cine.frames)) if cine.times is None else cine.times
    background, chart = _render_background(result, x_values)
    colours = ["white"] * len(result.quality)
    for segment, colour in zip(result.segments, _SEGMENT_COLOURS, strict=False):
        for point in segment.points:
            colours[point] = colour
    for frame in frames:
        canvas, image = background.copy(), panel.render_image(cine.frames[frame])
        draw = ImageDraw.Draw(image)
        for position, colour, quality in zip(
            panel.map_points(result.points[frame]), colours, result.quality, strict=True
        ):
            draw.circle(position.tolist(), 3, colour if quality >= 0.5 else None, colour)
        canvas.paste(image, (8 + (_PANEL_SIDE - image.width) // 2, 54))
        if chart:
            x = float(chart.map_x(x_values[frame]))
            ImageDraw.Draw(canvas).line([x, chart.top, x, chart.bottom], TEXT_COLOUR)
        yield canvas


def write_tracking(
    output_directory: PathArgument,
    cine: Cine,
    result: Tracking,
    inputs: Sequence[PathArgument] = (),
    progress: Progress = iter_without_progress,
) -> None:
    """Write `TRACKING_FILE_NAMES` atomically. The still image shows the first ES frame.

    Args:
        output_directory: created if it does not exist.
        cine: the tracked loop.
        result: its tracking.
        inputs: files that must not be overwritten.
        progress: wraps the iteration over frames.
    """
    with write_all_atomically(output_directory, TRACKING_FILE_NAMES, inputs) as paths:
        json_path, image_path, video_path = paths
        json_path.write_text(json.dumps(serialize_tracking(result), allow_nan=False) + "\n", encoding="utf-8")
        es_frame = result.contractions[0][1] if result.contractions else 0
        next(render_tracking_frames(cine, result, [es_frame])).save(image_path)
        frames = range(len(cine.frames))
        images = zip(progress(frames, "Drawing"), render_tracking_frames(cine, result, frames), strict=True)
        write_video(video_path, (np.asarray(canvas) for _, canvas in images), compute_playback_rate(cine))
