"""Geometry and colours of the bull's-eye plot, which the report template renders as SVG."""

import math
from typing import NamedTuple

import numpy as np

from echotorch.report.charts import format_svg_path

# For each measure, the values that map to `_COLOURS`: blue (poor), white, orange and red (vigorous).
_COLOUR_STOPS = {
    "relative_motion": (0, 50, 100, 150),
    "longitudinal_strain": (0, -10, -18, -28),
    "score": (4, 2.2, 1, 0),
}
_COLOURS = np.array([(74, 128, 200), (244, 240, 238), (240, 150, 125), (214, 72, 66)])
_RADII = (100, 72, 45, 17)  # outer radii of the basal, mid and apical rings and of the apical cap


class Wedge(NamedTuple):
    """The SVG path data of one bull's-eye segment, and the position of its label."""

    path: str
    x: float
    y: float


def compute_wedge(number: int) -> Wedge:
    """Return the wedge of segment ``number``, from 1 to 16.

    Segments run anticlockwise from the anterior wall at the top, so the septum is on the left.
    """
    ring, index = divmod(number - 1, 6)
    segment_count = 4 if ring == 2 else 6
    angles = (index + np.linspace(-0.5, 0.5, 17)) * 2 * math.pi / segment_count
    directions = -np.stack([np.sin(angles), np.cos(angles)], axis=1)
    outer_radius, inner_radius = _RADII[ring : ring + 2]
    polygon = np.concatenate([outer_radius * directions, inner_radius * directions[::-1]])
    x, y = (directions[8] * (outer_radius + inner_radius) / 2).round(1)
    return Wedge(format_svg_path(polygon) + "Z", x, y)


def interpolate_colour(measure: str, value: float) -> str:
    """Return the hexadecimal fill colour for ``value`` of ``measure``, a key of `_COLOUR_STOPS`."""
    stops = np.array(_COLOUR_STOPS[measure])
    order = stops.argsort()
    rgb = [round(np.interp(value, stops[order], channel[order])) for channel in _COLOURS.T]
    return "#" + bytes(rgb).hex()
