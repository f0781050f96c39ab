"""The ventricle in one plane: its shape at ED and an exactly invertible motion, in mm.

Each motion is a composition of piecewise-linear maps of one coordinate whose knots depend only on the other,
so exchanging the knots inverts it. ``shortening`` is the fractional decrease of a healthy wall's radius.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise
from math import pi

import numpy as np
import torch
from torch import Tensor

from echotorch.core.views import WALLS, View, get_landmark_count, is_closed
from echotorch.shape.arc_length import compute_arc_lengths
from echotorch.simulation.patient import LEVELS, WALL_NAMES, Patient
from echotorch_kernels.contours import signed_area

POINTS_PER_LANDMARK = 8  # of a dense contour
LEVEL_EDGES = (0.0, 0.28, 0.64, 1.0)  # fractions of the long axis that cut a wall into three equal arcs
MOTION_RANGE_MM = 60.0  # the distance beyond the wall at which tissue is static
INSERTION_ANGLE = 2 * pi / 3  # the inferoseptal insertion, at seven o'clock

Knots = Sequence[Tensor | float]


def _map_piecewise_linear(values: Tensor, rest: Knots, moved: Knots, inverse: bool) -> Tensor:
    """Map ``values`` from the ``rest`` to the ``moved`` knots, with unit slope beyond their ends."""
    source, target = (moved, rest) if inverse else (rest, moved)
    result = values + (target[0] - source[0])
    for (start, end), (first, last) in zip(pairwise(source), pairwise(target), strict=True):
        width = end - start
        result = result + ((values - start) / width).clamp(0, 1) * (last - first - width)
    return result


def _apply_smoothstep(values: Tensor, start: float, end: float) -> Tensor:
    """Return a smooth step from 0 at ``start`` to 1 at ``end``."""
    fraction = ((values - start) / (end - start)).clamp(0, 1)
    return fraction * fraction * (3 - 2 * fraction)


def _map_radius(
    radius: Tensor, cavity: Tensor, shortening: Tensor, patient: Patient, inverse: bool
) -> Tensor:
    """Map distances from the long axis as the cavity narrows and the shortening wall keeps its volume."""
    outer, narrowed = cavity + patient.thickness, cavity * (1 - shortening)
    wall = (outer**2 - cavity**2) / (1 - patient.longitudinal_ratio * shortening)
    far = outer + MOTION_RANGE_MM
    return _map_piecewise_linear(
        radius, (0, cavity, outer, far), (0, narrowed, (narrowed**2 + wall).sqrt(), far), inverse
    )


def _get_contraction_loss(patient: Patient, wall: str, level: str) -> float:
    return patient.lesion.get_contraction_loss(wall, level) if patient.lesion else 0.0


def _resample_equidistant(curve: Tensor, intervals: int) -> Tensor:
    arc_lengths_mm = compute_arc_lengths(curve).numpy()
    positions = np.linspace(0, arc_lengths_mm[-1], intervals + 1)
    return torch.tensor(
        np.stack([np.interp(positions, arc_lengths_mm, axis) for axis in curve.T.numpy()], -1)
    ).float()


@dataclass(frozen=True)
class LongAxis:
    """An apical section. The origin is the endocardial apex, and y runs to the base."""

    patient: Patient
    view: View
    bluntness: float  # of the apex; 0.5 is an ellipse
    max_width_depth: float  # as a fraction of the long axis
    taper: float  # towards the annulus
    skew: float  # of the width, to the right
    slant: float  # mm by which the right hinge is deeper than the hinges' midpoint

    def _compute_half_width(self, depth: Tensor, side: Tensor | float) -> Tensor:
        dome = 1 - (1 - depth / self.max_width_depth).clamp(0, 1) ** 2
        neck = ((depth - self.max_width_depth) / (1 - self.max_width_depth)).clamp(0, 1.2)
        bow = 1 + side * self.skew * 4 * (depth * (1 - depth)).clamp(min=-0.1)
        return self.patient.radius * dome**self.bluntness * (1 - self.taper * neck**2) * bow

    @cached_property
    def contours(self) -> Tensor:
        """Dense endocardium and epicardium at ED, (2, P, 2)."""
        length, intervals = self.patient.length, get_landmark_count(self.view) // 2 * POINTS_PER_LANDMARK
        sides = []
        for side in (-1, 1):
            depth = torch.linspace(0, 1, 200) ** 2 * (1 + side * self.slant / length)
            inner = torch.stack([side * self._compute_half_width(depth, side), depth * length], -1)
            tangent = torch.nn.functional.normalize(torch.gradient(inner, dim=0)[0], dim=-1)
            tangent[0] = torch.tensor([side, 0])
            normal = side * tangent.flip(-1) * torch.tensor([1, -1])
            outer = (
                inner
                + normal * self.patient.thickness * (0.75 + 0.25 * _apply_smoothstep(depth, 0, 0.4))[:, None]
            )
            sides.append(torch.stack([_resample_equidistant(curve, intervals) for curve in (inner, outer)]))
        return torch.cat([sides[0].flip(1), sides[1][:, 1:]], 1)

    @property
    def segments(self) -> tuple[str, ...]:
        """The names of the six equal segments of a contour, in its order."""
        left, right = WALLS[self.view]
        return (*(f"{level} {left}" for level in LEVELS[::-1]), *(f"{level} {right}" for level in LEVELS))

    def _compute_contractility(self, right: Tensor, level: str) -> Tensor | float:
        """Return the contraction at ``level`` over normal; ``right`` is 0 on one wall and 1 on the other."""
        left_loss, right_loss = (
            _get_contraction_loss(self.patient, wall, level) for wall in WALLS[self.view]
        )
        return 1 - left_loss - (right_loss - left_loss) * right if left_loss or right_loss else 1.0

    def _map_across_axis(self, x: Tensor, y: Tensor, shortening: Tensor, inverse: bool) -> Tensor:
        depth, side = y / self.patient.length, x.sign()
        # The chest wall is static, the annulus narrows less than the body, and the atrium widens.
        local_shortening = shortening * (
            _apply_smoothstep(depth, -0.25, 0)
            - 0.4 * _apply_smoothstep(depth, 0.6, 1)
            - 0.8 * _apply_smoothstep(depth, 1, 1.4)
        )
        if self.patient.lesion:
            level = LEVELS.index(self.patient.lesion.level)
            start, end = LEVEL_EDGES[level : level + 2]
            inside = _apply_smoothstep(depth, start - 0.2, start + 0.1) - _apply_smoothstep(
                depth, end - 0.1, end + 0.2
            )
            local_shortening = local_shortening * (
                1 + inside * (self._compute_contractility((side + 1) / 2, LEVELS[level]) - 1)
            )
        cavity = self._compute_half_width(depth.clamp(min=0.08), side)
        return side * _map_radius(x.abs(), cavity, local_shortening, self.patient, inverse)

    def _map_along_axis(self, x: Tensor, y: Tensor, shortening: Tensor, inverse: bool) -> Tensor:
        right, edges = _apply_smoothstep(x, -10, 10), [edge * self.patient.length for edge in LEVEL_EDGES]
        rate = shortening * self.patient.longitudinal_ratio / (1 + (x / 75).square().square())
        cap, far = -0.75 * self.patient.thickness, edges[-1] + MOTION_RANGE_MM
        moved = [
            -cap * rate * self._compute_contractility(right, "apical")
        ]  # the cap thickens into the cavity
        for level, (start, end) in zip(LEVELS, pairwise(edges), strict=True):
            moved.append(moved[-1] + (end - start) * (1 - rate * self._compute_contractility(right, level)))
        return _map_piecewise_linear(y, (cap, *edges, far), (cap, *moved, far), inverse)

    def transform_points(self, points: Tensor, shortening: Tensor, inverse: bool = False) -> Tensor:
        """Map ``points`` (..., 2) from ED to the state at ``shortening``, or back if ``inverse``."""
        x, y = points.movedim(-1, 0).contiguous()
        if inverse:
            y = self._map_along_axis(x, y, shortening, inverse)
        x = self._map_across_axis(x, y, shortening, inverse)
        return torch.stack([x, y if inverse else self._map_along_axis(x, y, shortening, inverse)], -1)

    def compute_volume(self, shortening: Tensor) -> Tensor:
        """Return the single-plane volume (T,) in mL at ``shortening`` (T, 1), in the limit of thin disks."""
        contours = self.transform_points(self.contours[0], shortening).double().numpy() @ np.array([1, 1j])
        apex, volumes = contours.shape[1] // 2, []
        for contour in contours - contours[:, apex, None]:
            base = (contour[0] + contour[-1]) / 2
            upright = contour * abs(base) / base  # real: along the axis; imaginary: across it
            depths = (np.arange(200) + 0.5) / 200 * abs(base)
            sides = (np.append(side, abs(base)) for side in (upright[apex::-1], upright[apex:]))
            # A side whose hinge lies short of the midpoint goes on along the valve plane.
            kept = (side if side[-2].real < side[-1].real else side[:-1] for side in sides)
            left, right = (np.interp(depths, side.real, side.imag) for side in kept)
            volumes.append(pi / 4 * np.mean((right - left) ** 2) * abs(base) / 1000)
        return torch.tensor(volumes)


@dataclass(frozen=True)
class ShortAxis:
    """A section through the mid level, seen from the apex. The origin is the cavity's centre."""

    patient: Patient
    ovality: float
    major_axis: float  # radians
    twist: float  # radians per unit of shortening
    segments = tuple(f"mid {wall}" for wall in WALL_NAMES)

    def _compute_radius(self, angle: Tensor) -> Tensor:
        # The mid level lies nearer the apex than the widest one.
        return 0.94 * self.patient.radius * (1 + self.ovality * (2 * (angle - self.major_axis)).cos())

    @cached_property
    def contours(self) -> Tensor:
        """Dense endocardium and epicardium at ED, (2, P, 2); the last point repeats the first."""
        angle = INSERTION_ANGLE + torch.linspace(0, 2 * pi, 721)
        rings = (
            torch.polar(self._compute_radius(angle) + offset, angle) for offset in (0, self.patient.thickness)
        )
        intervals = get_landmark_count("sax") * POINTS_PER_LANDMARK
        return torch.stack([_resample_equidistant(torch.view_as_real(ring), intervals) for ring in rings])

    def transform_points(self, points: Tensor, shortening: Tensor, inverse: bool = False) -> Tensor:
        """Map ``points`` (..., 2) from ED to the state at ``shortening``, or back if ``inverse``."""
        x, y = points.movedim(-1, 0).contiguous()
        radius, angle = x.hypot(y), y.atan2(x)
        if inverse:
            angle = angle - self._compute_twist(radius, shortening)
        local_shortening = shortening
        if lesion := self.patient.lesion:
            centre = INSERTION_ANGLE + (WALL_NAMES.index(lesion.wall) + 0.5) * pi / 3
            inside = _apply_smoothstep((angle - centre).cos(), 0.45, 0.95)
            local_shortening = shortening * (1 - inside * lesion.get_contraction_loss(lesion.wall, "mid"))
        radius = _map_radius(radius, self._compute_radius(angle), local_shortening, self.patient, inverse)
        if not inverse:
            angle = angle + self._compute_twist(radius, shortening)
        return torch.stack([radius * angle.cos(), radius * angle.sin()], -1)

    def _compute_twist(self, radius: Tensor, shortening: Tensor) -> Tensor:
        return self.twist * shortening * (1 - _apply_smoothstep(radius, 30, 30 + MOTION_RANGE_MM))

    def compute_volume(self, shortening: Tensor) -> Tensor:
        """Return the area-length volume (T,) in mL at ``shortening`` (T, 1): 5/6 of area times long axis."""
        inner = self.contours[0].double()
        # A lesion in this section spares the other two levels.
        healthy = signed_area(inner) * (1 - shortening[:, 0]) ** 2
        area = (signed_area(self.transform_points(inner, shortening)) + 2 * healthy) / 3
        length = self.patient.length * (1 - self.patient.longitudinal_ratio * shortening[:, 0])
        return 5 / 6 * area * length / 1000


Ventricle = LongAxis | ShortAxis


def sample_ventricle(patient: Patient, view: View, random: np.random.Generator) -> Ventricle:
    """Return a random section of ``patient``'s ventricle in ``view``."""
    if is_closed(view):
        return ShortAxis(patient, *random.uniform((0, 0, -0.25), (0.07, pi, 0.25)).tolist())
    low, high = (0.48, 0.5, 0.1, -0.12, -3), (0.62, 0.7, 0.28, 0.12, 3)
    return LongAxis(patient, view, *random.uniform(low, high).tolist())


def find_peak_shortening(ventricle: Ventricle) -> float:
    """Return the shortening at ES that gives ``ventricle`` its patient's ejection fraction."""
    shortenings = torch.linspace(0, 0.75, 76)
    volumes = ventricle.compute_volume(shortenings[:, None]).numpy()
    return float(
        np.interp(ventricle.patient.ejection_fraction, 100 * (1 - volumes / volumes[0]), shortenings)
    )
