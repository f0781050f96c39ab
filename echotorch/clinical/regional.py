"""Regional measures of contours (Casero 3.3.4 and 3.3.5).

Contours are evenly spaced landmarks (..., P, 2) in square units, such as mm, in either direction. Each
measure is (..., 6): one value for each sixth of the contour, in its order.
"""

from typing import Literal, get_args

import torch
from torch import Tensor

from echotorch.core.validation import check_choice
from echotorch.shape.outline import outline
from echotorch.shape.strain import SEGMENT_COUNT, percent_change
from echotorch_kernels.contours import distance, length, signed_area

Correspondence = Literal["symmetric", "nearest"]

_STEPS_PER_SEGMENT = 32
_MIN_PEAK_SHORTENING = 2.0  # percent; a curve with less shortening has no peak


def _interpolate_polyline(curve: Tensor, positions: Tensor) -> Tensor:
    """Return the points (..., N, 2) of polylines (..., V, 2) at fractional vertex indices (..., N)."""
    first = positions.long().clamp(0, curve.shape[-2] - 2)
    index = first[..., None].expand(*curve.shape[:-2], -1, 2)
    return curve.gather(-2, index).lerp(curve.gather(-2, index + 1), (positions - first)[..., None])


def _resample_outline(contour: Tensor, closed: bool) -> Tensor:
    """Resample the outline to `_STEPS_PER_SEGMENT` steps per segment. A ring repeats its first point."""
    curve = outline(contour, closed)
    curve = torch.cat([curve, curve[..., : int(closed), :]], dim=-2)
    return _interpolate_polyline(
        curve,
        torch.linspace(
            0,
            curve.shape[-2] - 1,
            SEGMENT_COUNT * _STEPS_PER_SEGMENT + 1,
            dtype=curve.dtype,
            device=curve.device,
        ),
    )


def _split_segments(dense: Tensor) -> Tensor:
    return dense.unfold(-2, _STEPS_PER_SEGMENT + 1, _STEPS_PER_SEGMENT).mT


def compute_segment_means(values: Tensor) -> Tensor:
    """Return the mean (..., 6) over each segment of ``values`` (..., N), evenly spaced along the contour."""
    rows = values.reshape(-1, 1, values.shape[-1])
    dense = torch.nn.functional.interpolate(
        rows, SEGMENT_COUNT * _STEPS_PER_SEGMENT + 1, mode="linear", align_corners=True
    )
    return (
        torch.trapezoid(dense.unfold(-1, _STEPS_PER_SEGMENT + 1, _STEPS_PER_SEGMENT)).reshape(
            *values.shape[:-1], -1
        )
        / _STEPS_PER_SEGMENT
    )


def extract_segment_arcs(contour: Tensor, closed: bool = False) -> Tensor:
    """Split the outline of ``contour`` (..., P, 2), a ring if ``closed``, into polylines (..., 6, V, 2)."""
    return _split_segments(_resample_outline(contour, closed))


def _compute_centroid(polygon: Tensor) -> Tensor:
    following = polygon.roll(-1, -2)
    weights = polygon[..., :1] * following[..., 1:] - polygon[..., 1:] * following[..., :1]
    return ((polygon + following) * weights).sum(-2) / (3 * weights.sum(-2))


def _compute_fan_areas(dense: Tensor, centre: Tensor) -> Tensor:
    spokes = _split_segments(dense - centre[..., None, :])
    return signed_area(torch.cat([torch.zeros_like(spokes[..., :1, :]), spokes], dim=-2))


def fractional_area_change(ed: Tensor, es: Tensor, closed: bool = False, floating: bool = False) -> Tensor:
    """Return the percentage (..., 6) of each segment's part of the cavity that is lost by ES.

    Args:
        ed: the endocardium at end-diastole, (..., P, 2).
        es: the endocardium at end-systole, (..., P, 2).
        closed: whether the contours are rings.
        floating: divide each frame's cavity from its own centroid, rather than from the centroid at ED.
    """
    ed_outline, es_outline = _resample_outline(ed, closed), _resample_outline(es, closed)
    centre = _compute_centroid(ed_outline)
    return 100 * (
        1
        - _compute_fan_areas(es_outline, _compute_centroid(es_outline) if floating else centre)
        / _compute_fan_areas(ed_outline, centre)
    )


def excursion(ed: Tensor, es: Tensor, closed: bool = False) -> Tensor:
    """Return the mean displacement (..., 6) along the ED normal, positive inwards, in the contours' units.

    Args:
        ed: the endocardium at end-diastole, (..., P, 2).
        es: the endocardium at end-systole, (..., P, 2).
        closed: whether the contours are rings.
    """
    ed_outline = _resample_outline(ed, closed)
    x, y = torch.nn.functional.normalize(torch.gradient(ed_outline, dim=-2)[0], dim=-1).unbind(-1)
    inward_normals = torch.stack([-y, x], dim=-1) * signed_area(ed_outline).sign()[..., None, None]
    return compute_segment_means(((_resample_outline(es, closed) - ed_outline) * inward_normals).sum(-1))


def compute_myocardial_area(endocardium: Tensor, epicardium: Tensor, closed: bool = False) -> Tensor:
    """Return each segment's wall area (..., 6) between two contours (..., P, 2), rings if ``closed``."""
    inner, outer = extract_segment_arcs(endocardium, closed), extract_segment_arcs(epicardium, closed)
    return signed_area(torch.cat([inner, outer.flip(-2)], dim=-2)).abs()


def _match_symmetric_neighbours(inner: Tensor, outer: Tensor, closed: bool) -> Tensor:
    """Return the point of ``outer`` that corresponds to each point of ``inner``.

    Mutual nearest neighbours correspond, and the correspondence is interpolated linearly between them.
    """
    # Squared differences, because the matrix product in `cdist` loses near ties in float32.
    x, y = (inner[..., :, None, axis] - outer[..., None, :, axis] for axis in (0, 1))
    squared_distances, step_count = (x * x).addcmul_(y, y), inner.shape[-2] - 1
    nearest, indices = squared_distances.argmin(-1), torch.arange(step_count + 1, device=inner.device)
    is_mutual = squared_distances.argmin(-2).gather(-1, nearest) == indices
    offsets = (nearest - indices).to(inner)
    if closed:  # three periods, so that the middle one has matches on both sides
        offsets = (offsets + step_count / 2) % step_count - step_count / 2
        is_mutual, offsets = (
            torch.cat([values[..., :-1], values[..., :-1], values], dim=-1) for values in (is_mutual, offsets)
        )
    offsets, positions = offsets * is_mutual, torch.arange(is_mutual.shape[-1], device=inner.device)
    previous_match = torch.where(is_mutual, positions, 0).cummax(-1).values
    next_match = torch.where(is_mutual, positions, len(positions) - 1).flip(-1).cummin(-1).values.flip(-1)
    weights = ((positions - previous_match) / (next_match - previous_match).clamp(min=1)).to(inner)
    offsets = offsets.gather(-1, previous_match).lerp(offsets.gather(-1, next_match), weights)
    return _interpolate_polyline(
        outer,
        (indices + offsets[..., step_count : 2 * step_count + 1]) % step_count
        if closed
        else indices + offsets,
    )


def wall_thickness(
    endocardium: Tensor, epicardium: Tensor, closed: bool = False, by: Correspondence = "symmetric"
) -> Tensor:
    """Return each segment's mean wall thickness, (..., 6).

    Args:
        endocardium: (..., P, 2).
        epicardium: (..., P, 2).
        closed: whether the contours are rings.
        by: the correspondence: ``symmetric`` (mutual) or ``nearest`` (one-way) nearest neighbours.
    """
    check_choice("correspondence", by, get_args(Correspondence))
    inner, outer = _resample_outline(endocardium, closed), _resample_outline(epicardium, closed)
    if by == "nearest":
        return compute_segment_means(distance(outer, inner, closed=False))
    return compute_segment_means((_match_symmetric_neighbours(inner, outer, closed) - inner).norm(dim=-1))


def segment_strain(ed: Tensor, es: Tensor, closed: bool = False) -> Tensor:
    """Return the percent change (..., 6) of each segment's length.

    Args:
        ed: points (..., P, 2) at end-diastole.
        es: the same tissue points (..., P, 2) at end-systole.
        closed: whether the contours are rings.
    """
    return percent_change(length(extract_segment_arcs(ed, closed)), length(extract_segment_arcs(es, closed)))


def compute_time_to_peak(strain: Tensor, times: Tensor) -> Tensor:
    """Return the time (...) from ED to the minimum of each strain curve; NaN without an interior minimum.

    Args:
        strain: curves (..., T) in percent that start at ED. A shorter curve repeats its last value.
        times: broadcastable to ``strain``. A shorter curve repeats its last time.
    """
    peak_strain, frame = strain.min(-1)
    peak_times = times.expand_as(strain).gather(-1, frame[..., None])[..., 0]
    has_peak = (peak_strain < strain[..., 0] - _MIN_PEAK_SHORTENING) & (peak_times < times[..., -1])
    return torch.where(has_peak, peak_times - times[..., 0], torch.nan)
