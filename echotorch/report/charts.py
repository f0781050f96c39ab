"""A line chart as lines and labels, which a template renders as SVG or Pillow draws on an image.

Matplotlib would add 0.4 s to each command, and is too slow for the frames of a stream.
"""

import math
from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray
from PIL import Image, ImageDraw

from echotorch.report.video.text import MUTED_COLOUR, TEXT_COLOUR, WARNING_COLOUR, draw_text

LineStyles = Mapping[str, tuple[str, int]]  # (colour, width) by style name

_AXIS_LINE_STYLES: LineStyles = {"grid": ("#333333", 1), "phase": ("#555555", 1)}
_LABEL_COLOURS = {"tick": MUTED_COLOUR, "end": MUTED_COLOUR, "mark": TEXT_COLOUR, "warning": WARNING_COLOUR}
_SVG_BOX = (40, 16, 330, 150)  # (left, top, right, bottom) in the viewBox of the templates' chart macro
_LABEL_WIDTH = 18


class Line(NamedTuple):
    """A polyline: its points (V, 2), its style name, which is a CSS class in SVG, and its tooltip."""

    points: NDArray[np.float64]
    style: str
    title: str = ""


class Label(NamedTuple):
    """Text centred on (x, y), or right-aligned there if ``style`` is ``end``."""

    x: float
    y: float
    text: str
    style: str


def format_svg_path(points: ArrayLike) -> str:
    """Return the SVG path data of the polyline ``points`` (V, 2)."""
    values = np.ravel(points).tolist()
    return "M" + ("%.1f %.1f " * (len(values) // 2) % tuple(values)).rstrip()


def _compute_ticks(low: float, high: float, step_count: float = 5) -> list[float]:
    """Return round tick values that cover ``low`` to ``high`` in about ``step_count`` steps."""
    min_step = max(high - low, 1e-3) / step_count
    magnitude = 10.0 ** math.floor(math.log10(min_step))
    step = next(factor * magnitude for factor in (1, 2, 5, 10) if factor * magnitude >= min_step)
    first = math.floor(low / step)
    last = max(math.ceil(high / step), first + 1)
    return [step * index for index in range(first, last + 1)]


class Chart:
    """Axes with a horizontal grid.

    Args:
        x_range: the minimum and maximum of the x axis.
        values: the y axis covers those that are not NaN.
        box: left, top, right and bottom of the axes, in SVG units or pixels.
        unit: suffix of the y axis's tick labels.
    """

    def __init__(
        self, x_range: Sequence[float], values: ArrayLike, box: Sequence[float] = _SVG_BOX, unit: str = ""
    ) -> None:
        self.left, self.top, self.right, self.bottom = box
        y_ticks = _compute_ticks(np.nanmin(values), np.nanmax(values), (self.bottom - self.top) // 24)
        self._x_range, self._y_range = x_range, (y_ticks[0], y_ticks[-1])
        self.lines = [Line(self.map_points(x_range, tick), "grid") for tick in y_ticks]
        self.labels = [
            Label(self.left - 5, line.points[0, 1], f"{tick:,.9g}{unit}", "end")
            for tick, line in zip(y_ticks, self.lines, strict=True)
        ]

    def map_x(self, x: ArrayLike) -> NDArray[np.float64]:
        """Return the horizontal output coordinates of the data values ``x``."""
        return np.asarray(np.interp(np.asarray(x), self._x_range, (self.left, self.right)))

    def map_points(self, x: ArrayLike, y: ArrayLike) -> NDArray[np.float64]:
        """Return the output coordinates (..., 2) of the data values ``x`` and ``y``, which broadcast."""
        pixel_y = np.interp(np.asarray(y), self._y_range, (self.bottom, self.top))
        return np.stack(np.broadcast_arrays(self.map_x(x), pixel_y), axis=-1)

    def add_curve(self, x: ArrayLike, y: ArrayLike, style: str) -> NDArray[np.float64]:
        """Add the curve (``x``, ``y``), with gaps where ``y`` is NaN, and return its coordinates (N, 2)."""
        points = self.map_points(x, y)
        run_bounds = np.flatnonzero(np.diff(np.isfinite(points[:, 1]), prepend=False, append=False))
        self.lines += [Line(points[start:stop], style) for start, stop in run_bounds.reshape(-1, 2)]
        return points

    def add_marker(self, x: float, text: str, style: str = "mark", lowered: bool = False) -> None:
        """Add a vertical line at ``x``, with ``text`` above the axes or, if ``lowered``, inside them."""
        self.lines.append(Line(self.map_points(x, self._y_range), "phase"))
        self.labels.append(Label(float(self.map_x(x)), self.top + (8 if lowered else -9), text, style))

    def add_beat_markers(self, ed: float, es: float) -> None:
        """Add markers at the x values ``ed`` and ``es``. The ES label is lowered if the two would overlap."""
        self.add_marker(ed, "ED")
        self.add_marker(es, "ES", lowered=bool(np.ptp(self.map_x([ed, es])) < _LABEL_WIDTH))

    def add_x_axis(self, name: str) -> None:
        """Add the tick labels of the x axis, and its title ``name``."""
        ticks = [tick for tick in _compute_ticks(*self._x_range) if tick <= self._x_range[1]]
        self.labels += [Label(float(self.map_x(x)), self.bottom + 11, f"{x:g}", "tick") for x in ticks]
        self.labels.append(Label((self.left + self.right) / 2, self.bottom + 25, name, "tick"))

    def draw_on(self, image: Image.Image, line_styles: LineStyles) -> None:
        """Draw the chart on ``image``. ``line_styles`` must have an entry for each curve's style."""
        draw, line_styles = ImageDraw.Draw(image), {**_AXIS_LINE_STYLES, **line_styles}
        for points, style, _ in self.lines:
            draw.line(points.ravel().tolist(), *line_styles[style])
        for x, y, text, style in self.labels:
            draw_text(image, x, y, text, _LABEL_COLOURS[style], "rm" if style == "end" else "mm")


def build_loop_chart(
    times: Sequence[float] | None, curves: Mapping[str, Sequence[float]], ed: int, es: int
) -> tuple[Chart, list[float]]:
    """Build the SVG chart of a loop's curves, with a y axis that includes zero.

    Args:
        times: of the frames in seconds, (T,), or None to plot against the frame index.
        curves: values (T,) by CSS class.
        ed: frame index of the ED marker.
        es: frame index of the ES marker.

    Returns:
        The chart, and the x coordinate of each frame.
    """
    x_values = times or range(len(next(iter(curves.values()))))
    chart = Chart((0, x_values[-1]), np.append(list(curves.values()), 0))
    chart.add_x_axis("Time (s)" if times else "Frame")
    chart.add_beat_markers(x_values[ed], x_values[es])
    for style, curve in curves.items():
        chart.add_curve(x_values, curve, f"curve {style}")
    return chart, chart.map_x(x_values).round(1).tolist()


def build_histogram(counts: Sequence[int], step: float, name: str) -> Chart:
    """Build an SVG histogram of ``counts`` in bins of width ``step`` from 0. ``name`` titles the x axis."""
    max_count = max(*counts, 5)  # a smaller maximum would give fractional ticks
    chart = Chart((0, step * len(counts)), (0, max_count))
    chart.add_x_axis(name)
    for index, count in enumerate(counts):
        if count:
            corners = chart.map_points(
                step * (index + np.array([0.05, 0.05, 0.95, 0.95])), (0, count, count, 0)
            )
            chart.lines.append(Line(corners, "bar", f"{count:,} from {step * index:g}"))
    return chart
