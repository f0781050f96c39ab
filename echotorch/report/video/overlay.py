"""Video frames with contours, measures and the volume curve. Burnt-in text is redacted."""

import textwrap
from collections.abc import Iterator
from typing import Any, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from echotorch.core.cine import Cine
from echotorch.core.views import View, is_closed
from echotorch.preprocessing.redaction import compute_redaction_mask
from echotorch.report.charts import Chart
from echotorch.report.summary import format_result_summary
from echotorch.report.video.panels import Panel
from echotorch.report.video.text import TEXT_COLOUR, WARNING_COLOUR, draw_text
from echotorch.segmentation.result import Array, Segmentation
from echotorch.shape.outline import VERTICES_PER_INTERVAL, outline

CANVAS_WIDTH, CHART_HEIGHT, MARGIN, LINE_HEIGHT = 640, 96, 16, 20
LINE_STYLES = {"volume": ("#ff6048", 2)}
_PANEL_SIDE = 560
_ATRIUM_COLOUR = 240, 210, 90
_ENDOCARDIUM_COLOUR, _EPICARDIUM_COLOUR, _INFERRED_COLOUR = (255, 96, 72), (64, 200, 255), (120, 120, 140)

ContourLine = tuple[NDArray[Any], NDArray[Any]]


class Contours(Protocol):
    """The contours of a loop, (T, P, 2), or of one frame, (P, 2), with each landmark's confidence."""

    @property
    def view(self) -> View: ...
    @property
    def endocardium(self) -> Array: ...
    @property
    def epicardium(self) -> Array: ...
    @property
    def confidence(self) -> Array: ...
    @property
    def epicardial_confidence(self) -> Array: ...


def wrap_caption(text: str) -> list[str]:
    """Split ``text`` into lines that fit the canvas width."""
    return textwrap.wrap(text, 78)


def create_canvas(lines: list[str], reliable: bool, top: int, bottom: int) -> Image.Image:
    """Return a black canvas with a caption and a footnote.

    Args:
        lines: of the caption.
        reliable: if false, the caption has the warning colour.
        top: the caption's first pixel row.
        bottom: the pixel row above the footnote.
    """
    canvas = Image.new("RGB", (CANVAS_WIDTH, bottom + LINE_HEIGHT + MARGIN))
    colour = TEXT_COLOUR if reliable else WARNING_COLOUR
    for index, line in enumerate(lines):
        draw_text(canvas, MARGIN, top + LINE_HEIGHT * index, line, colour, size=15)
    draw_text(canvas, MARGIN, bottom + 10, "Research use only. Grey contour: inferred, not seen.")
    return canvas


def build_volume_chart(
    bottom: int, x_range: tuple[float, float], times: NDArray[Any], sizes: NDArray[Any], millilitres: bool
) -> tuple[Chart, NDArray[np.float64]]:
    """Build the chart of cavity size against time.

    Args:
        bottom: the chart's last pixel row.
        x_range: the minimum and maximum of the time axis.
        times: of the samples, (N,).
        sizes: (N,), NaN in gaps.
        millilitres: whether ``sizes`` are in mL. Otherwise they are plotted in percent of their maximum.

    Returns:
        The chart, and the samples' canvas coordinates (N, 2).
    """
    values, unit = (sizes, " mL") if millilitres else (sizes / np.nanmax(sizes) * 100, "%")
    chart = Chart(
        x_range, values, (4.5 * MARGIN, bottom - CHART_HEIGHT, CANVAS_WIDTH - 1.5 * MARGIN, bottom), unit
    )
    return chart, chart.add_curve(times, values, "volume")


def _compute_panel_offset(panel: Panel) -> NDArray[np.int_]:
    return np.array([(CANVAS_WIDTH - panel.size[0]) // 2, 2 * MARGIN])


def build_contour_lines(contours: Contours, panel: Panel, atrium: Array | None = None) -> list[ContourLine]:
    """Return each contour's canvas polyline (..., V, 2), and its colour after each landmark (..., P, 3).

    Args:
        contours: the ventricle's landmarks (..., P, 2). Low confidence fades a colour to grey.
        panel: maps frame coordinates to the canvas.
        atrium: the atrium's landmarks (..., P, 2), if it is to be drawn.
    """
    closed, lines = is_closed(contours.view), []
    for landmarks, confidence, colour in (
        *([] if atrium is None else [(atrium, np.ones_like(contours.confidence), _ATRIUM_COLOUR)]),
        (contours.epicardium, contours.epicardial_confidence, _EPICARDIUM_COLOUR),
        (contours.endocardium, contours.confidence, _ENDOCARDIUM_COLOUR),
    ):
        vertices = outline(torch.from_numpy(landmarks), closed).numpy()
        line = panel.map_points(vertices) + _compute_panel_offset(panel)
        weights = np.minimum(2 * confidence, 1)[..., None]
        colours = _INFERRED_COLOUR + np.subtract(colour, _INFERRED_COLOUR) * weights
        line = np.concatenate([line, line[..., :closed, :]], axis=-2)  # a closed line repeats its first point
        lines.append((line, colours.astype(int)))
    return lines


def draw_frame(canvas: Image.Image, panel: Panel, grey: NDArray[np.uint8], lines: list[ContourLine]) -> None:
    """Draw the frame ``grey`` (H, W) through ``panel`` on ``canvas``, with that frame's contour ``lines``."""
    canvas.paste(panel.render_image(grey), _compute_panel_offset(panel).tolist())
    draw = ImageDraw.Draw(canvas)
    for line, colours in lines:
        points = line.tolist()
        for start, colour in zip(
            range(0, len(points) - 1, VERTICES_PER_INTERVAL), colours.tolist(), strict=False
        ):
            draw.line(points[start : start + VERTICES_PER_INTERVAL + 1], tuple(colour), 2)


def _render_background(result: Segmentation, top: int) -> tuple[Image.Image, NDArray[np.float64] | None]:
    """Return the caption and chart common to all frames, and each frame's point on the curve, (T, 2)."""
    sizes, volumes, lines = result.relative_sizes, result.volumes, wrap_caption(format_result_summary(result))
    bottom = top + LINE_HEIGHT * len(lines) + (0 if sizes is None else CHART_HEIGHT + LINE_HEIGHT)
    canvas = create_canvas(lines, result.reliable, top, bottom)
    if sizes is None:
        return canvas, None
    x_values = np.linspace(0, 1, len(sizes))
    chart, curve = build_volume_chart(
        bottom, (0, 1), x_values, sizes if volumes is None else volumes, volumes is not None
    )
    for beat in result.beats[:16]:
        chart.add_beat_markers(x_values[beat.ed], x_values[beat.es])
    chart.draw_on(canvas, LINE_STYLES)
    return canvas, curve


def render_overlay_frames(cine: Cine, result: Segmentation) -> Iterator[NDArray[np.uint8]]:
    """Yield each frame of ``cine`` with ``result`` as RGB (H, W, 3): cropped to the sector, square pixels."""
    panel = Panel.from_mask(compute_redaction_mask(cine.frames, result.sector), result.aspect, _PANEL_SIDE)
    background, curve = _render_background(result, panel.size[1] + 3 * MARGIN)
    atrium = None if result.atrium_cut else result.atrium
    contours = build_contour_lines(result, panel, atrium) if panel.visible_mask.any() else []
    for frame, grey in enumerate(cine.frames):
        canvas = background.copy()
        draw_frame(canvas, panel, grey, [(lines[frame], colours[frame]) for lines, colours in contours])
        if curve is not None:
            ImageDraw.Draw(canvas).circle(curve[frame].tolist(), 4, TEXT_COLOUR)
        yield np.asarray(canvas)
