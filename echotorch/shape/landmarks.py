"""Corresponding landmarks from traced contours and from label masks (Casero 2.4).

Points here are in square pixels. Contours come out clockwise on screen, which in an apical view
with the apex up is from the left hinge over the apex to the right hinge.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage

from echotorch.core.errors import InputError
from echotorch.core.views import View, get_landmark_count, is_closed
from echotorch.shape.arc_length import compute_arc_lengths
from echotorch_kernels.contours import signed_area

Points = NDArray[np.float64]
_MIN_ATRIUM_PIXELS = 36  # pixels; fewer cannot be outlined


def _to_arc_lengths(curve: Points) -> Points:
    return compute_arc_lengths(torch.from_numpy(np.array(curve, np.float64))).numpy()


def compute_curve_length(curve: Points) -> float:
    """Return the length of the open polyline ``curve`` (n, 2)."""
    return float(_to_arc_lengths(curve)[-1])


def _interpolate_curve(curve: Points, arcs: Points) -> Points:
    return np.stack([np.interp(arcs, _to_arc_lengths(curve), axis) for axis in curve.T], axis=1)


def _is_clockwise(curve: Points) -> bool:
    return bool(signed_area(torch.from_numpy(curve.copy())) > 0)


def _locate_apex(curve: Points, base: Points) -> float:
    """Return the arc length to the point furthest from ``base``, averaged over the flat apical cap."""
    distances = np.linalg.norm(curve - base, axis=1)
    return float(np.average(_to_arc_lengths(curve), weights=(distances / distances.max()) ** 60))


def contour_landmarks(points: Points, view: View) -> Points:
    """Return the landmarks (P, 2) on the centripetal cubic spline through a traced contour.

    An apical contour runs from one hinge to the other, in either direction. A short-axis contour
    starts at its anatomical landmark.

    Args:
        points: the contour, (n, 2). An apical one runs from one hinge to the other, in either direction. A
            short-axis one starts at its anatomical landmark.
        view: determines P, and whether the contour is closed.
    """
    from scipy.interpolate import CubicSpline  # its import takes as long as fitting a loop

    closed, count = is_closed(view), get_landmark_count(view)
    points = np.concatenate([points, points[:1]]) if closed else np.asarray(points)
    points = points[np.concatenate([[True], np.diff(_to_arc_lengths(points)) > 0])].astype(np.float64)
    if len(points) < 3 + closed:
        raise InputError(f"a contour needs at least three distinct points, not {len(points) - closed}")
    if not _is_clockwise(points):
        points = points[::-1]
    knots = np.concatenate([[0], np.cumsum(np.sqrt(np.diff(_to_arc_lengths(points))))])
    spline = CubicSpline(knots, points, bc_type="periodic" if closed else "natural")
    curve = spline(np.linspace(0, knots[-1], 600))
    total = compute_curve_length(curve)
    if closed:
        return _interpolate_curve(curve, np.linspace(0, total, count, endpoint=False))
    curve = _interpolate_curve(curve, np.linspace(0, total, 600))
    apex = _locate_apex(curve, (curve[0] + curve[-1]) / 2)
    return _interpolate_curve(
        curve, np.interp(np.arange(count), [0, count // 2, count - 1], [0, apex, total])
    )


def _select_largest_component(region: NDArray[np.bool_]) -> NDArray[np.bool_]:
    labels, count = ndimage.label(region)
    if count == 0:
        raise InputError("the mask has no cavity (label 1)")
    return np.asarray(ndimage.binary_fill_holes(labels == np.bincount(labels.ravel())[1:].argmax() + 1))


def _trace_boundary(region: NDArray[np.bool_]) -> Points:
    """Return the sub-pixel boundary of ``region``, clockwise, with about one point per pixel."""
    from contourpy import contour_generator

    smooth = ndimage.gaussian_filter(np.pad(region, 3).astype(np.float64), 0.7)
    lines = [np.asarray(line) for line in contour_generator(z=smooth).lines(0.5)]
    if not lines or len(curve := max(lines, key=len) - 3) < 16:
        raise InputError(f"the cavity in the mask is too small to outline: {region.sum()} pixels")
    total = compute_curve_length(curve)
    curve = _interpolate_curve(curve, np.linspace(0, total, round(total), endpoint=False))
    return curve if _is_clockwise(curve) else curve[::-1]


def _roll_to_nearest(ring: Points, point: Points) -> Points:
    return np.roll(ring, -int(np.linalg.norm(ring - point, axis=1).argmin()), axis=0)


def _find_basal_corner(curve: Points, search_length: int) -> int:
    """Return the index at which ``curve`` leaves the wall's basal cut for the wall's outer side."""
    offset, chord = curve[:search_length] - curve[0], curve[search_length] - curve[0]
    return int(np.abs(offset[:, 0] * chord[1] - offset[:, 1] * chord[0]).argmax())


def _project_ends(curve: Points, first_cut: Points, last_cut: Points) -> Points:
    """Project the ends of ``curve`` onto the straight cuts that they meet, to restore rounded corners."""
    curve = curve.copy()
    for end, cut in ((0, first_cut), (-1, last_cut)):
        if len(middle := cut[len(cut) // 4 : len(cut) - len(cut) // 4]) >= 3:
            normal = np.linalg.svd(middle - middle.mean(axis=0))[2][1]
            curve[end] -= normal * (normal @ (curve[end] - middle.mean(axis=0)))
    return curve


def _cut_at_valve(inner: Points, outer: Points) -> tuple[Points, Points]:
    """Open both boundaries at the valve: the longest run of cavity boundary that no wall covers."""
    thickness = np.linalg.norm(inner[:, None] - outer, axis=2).min(axis=1)
    is_uncovered = thickness < max(0.75, 0.1 * np.median(thickness))
    if not is_uncovered.any():
        raise InputError("the myocardium in the mask encloses the cavity, which no apical view does")
    start = int(thickness.argmax())
    inner, (runs, _) = np.roll(inner, -start, axis=0), ndimage.label(np.roll(is_uncovered, -start))
    valve = np.flatnonzero(runs == np.bincount(runs)[1:].argmax() + 1)
    inner = _project_ends(
        np.concatenate([inner[valve[-1] :], inner[: valve[0] + 1]]), inner[valve], inner[valve]
    )
    outer = _roll_to_nearest(outer, inner[0])
    outer = outer[: int(np.linalg.norm(outer - inner[-1], axis=1).argmin()) + 1]
    if min(len(inner), len(outer)) < 1.5 * len(valve):
        raise InputError(
            f"the myocardium in the mask covers too little of the cavity: {min(len(inner), len(outer))} "
            f"pixels of its boundary, under 1.5 times the {len(valve)} of the valve"
        )
    search_length = min(round(3 * float(np.median(thickness[~is_uncovered]))), len(outer) // 4)
    first, last = (
        _find_basal_corner(outer, search_length),
        len(outer) - _find_basal_corner(outer[::-1], search_length),
    )
    return inner, _project_ends(outer[first:last], outer[:first], outer[last:])


def extract_mask_landmarks(mask: NDArray[np.uint8], view: View, aspect: float = 1.0) -> Points:
    """Return the shape (2P, 2) of a label mask.

    Islands and holes are ignored. A short-axis mask shows no anatomical landmark, so its contours
    start straight left of the cavity's centre.

    Args:
        mask: (H, W), with 1 for cavity and 2 for myocardium.
        view: determines P, and whether the contours are closed.
        aspect: a pixel's height over its width. The result's y is multiplied by it.
    """
    (box, *_) = ndimage.find_objects(((mask == 1) | (mask == 2)).astype(np.uint8)) or [np.s_[0:, 0:]]
    mask, origin = mask[box], np.array([box[1].start, box[0].start])
    cavity = _select_largest_component(mask == 1)
    ventricle = _select_largest_component(cavity | (mask == 2))
    if ventricle.sum() <= cavity.sum() or not ventricle[cavity].all():
        raise InputError("the mask has no myocardium (label 2) around its cavity")
    curves = _trace_boundary(cavity), _trace_boundary(ventricle)
    if is_closed(view):
        centre = curves[0].mean(axis=0)
        angles = (np.abs(np.arctan2(*(centre - curve).T[::-1])) for curve in curves)
        inner, outer = (np.roll(c, -int(b.argmin()), axis=0) for c, b in zip(curves, angles, strict=True))
    else:
        inner, outer = _cut_at_valve(*curves)
    return np.concatenate(
        [contour_landmarks((curve + origin) * (1, aspect), view) for curve in (inner, outer)]
    )


def extract_cavity_landmarks(
    cavity: NDArray[np.bool_], view: View, ends: Points, aspect: float = 1.0
) -> Points:
    """Return the landmarks (P, 2) of a cavity mask, which has no wall to locate the valve by.

    Args:
        cavity: bool (H, W).
        view: determines P, and whether the contour is closed.
        ends: the approximate first and last landmarks, (2, 2), in square pixels like the result.
        aspect: a pixel's height over its width.
    """
    curve = _roll_to_nearest(_trace_boundary(_select_largest_component(cavity)) * (1, aspect), ends[0])
    if not is_closed(view):
        cut = int(np.linalg.norm(curve - ends[1], axis=1).argmin())
        curve = curve[: cut + 1] if 2 * cut > len(curve) else np.concatenate([curve[cut:], curve[:1]])
    return contour_landmarks(curve, view)


def extract_atrial_landmarks(
    mask: NDArray[np.uint8], endocardium: Points, aspect: float = 1.0
) -> Points | None:
    """Return evenly spaced landmarks (P, 2) around the atrium, from the first hinge to the last.

    The result is ``None`` if the mask has no atrium that adjoins the valve.

    Args:
        mask: (H, W), with 3 for the atrium.
        endocardium: the landmarks (P, 2) from `extract_mask_landmarks` with the same ``aspect``.
        aspect: a pixel's height over its width.
    """
    hinges, boxes = endocardium[[0, -1]], ndimage.find_objects((mask == 3).astype(np.uint8))
    if not boxes:
        return None
    box = boxes[0]
    region = _select_largest_component(mask[box] == 3)
    if region.sum() < _MIN_ATRIUM_PIXELS:
        return None
    # Anticlockwise, the path from the first hinge to the last passes over the roof.
    boundary = np.add(_trace_boundary(region), (box[1].start, box[0].start)) * (1, aspect)
    ring = _roll_to_nearest(boundary[::-1], hinges[0])
    wall = ring[: int(np.linalg.norm(ring - hinges[1], axis=1).argmin()) + 1]
    gap = np.linalg.norm(wall[[0, -1]] - hinges, axis=1).sum()
    if not gap < compute_curve_length(hinges) < compute_curve_length(wall):
        return None
    return resample_atrial_wall(wall, endocardium)


def resample_atrial_wall(wall: Points, endocardium: Points) -> Points:
    """Return evenly spaced landmarks (P, 2) on ``wall`` (n, 2), ending at the hinges of ``endocardium``."""
    first, last = np.linalg.norm(wall[[0, -1]] - endocardium[0], axis=1)
    curve = np.concatenate([endocardium[:1], (wall if first < last else wall[::-1])[1:-1], endocardium[-1:]])
    return _interpolate_curve(curve, np.linspace(0, compute_curve_length(curve), len(endocardium)))
