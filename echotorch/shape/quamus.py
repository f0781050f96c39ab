"""Quamus contours: closed quadratic splines whose control points lie off the curve (Casero, appendix A)."""

import numpy as np
import torch

from echotorch.core.errors import InputError
from echotorch.core.validation import Values, as_array
from echotorch.core.views import is_closed, parse_view
from echotorch.shape.landmarks import Points, compute_curve_length, contour_landmarks
from echotorch.shape.outline import outline
from echotorch_kernels.contours import distance

_VERTEX_COUNT = 1000  # enough for the nearest vertex to be within a fraction of a pixel of any landmark


def quamus_contour(controls: Values, density: int = 16) -> Points:
    """Return the spline (A.2) of ``controls`` (K, 2) as a closed polyline, ``density`` vertices per piece."""
    points = as_array("the control points", controls).astype(np.float64)
    if points.ndim != 2 or points.shape[1] != 2 or len(points) < 3:
        raise InputError(f"the control points must be (K, 2) with K of 3 or more, not {points.shape}")
    s = np.arange(density) / density
    weights = np.stack([(1 - s) ** 2 / 2, 0.5 + s - s**2, s**2 / 2], axis=1)
    triples = np.stack([np.roll(points, -shift, axis=0) for shift in range(3)], axis=1)
    return np.asarray(weights @ triples).reshape(-1, 2)


def quamus_landmarks(controls: Values, view: str, anchors: Values, tolerance: float = 1.0) -> Points:
    """Return the landmarks (P, 2) on a Quamus contour, in square pixels (Casero 2.4).

    Args:
        controls: the control points, (K, 2).
        view: the imaging plane.
        anchors: points on or near the curve: the two hinges (2, 2) of an apical view, between which the
            shorter arc is dropped, or the start (1, 2) of a short-axis ring.
        tolerance: the maximum distance in pixels from the curve to the outline through the landmarks.
    """
    plane, points = parse_view(view), np.atleast_2d(as_array("the anchors", anchors))
    closed, curve = is_closed(plane), quamus_contour(controls, 1)
    if points.shape != (expected_shape := (1 if closed else 2, 2)):
        raise InputError(f"the anchors of a {plane} contour must be {expected_shape}, not {points.shape}")
    curve = quamus_contour(controls, _VERTEX_COUNT // len(curve) + 1)
    first, *others = np.linalg.norm(curve - points[:, None], axis=2).argmin(1)
    curve = np.roll(curve, -first, axis=0)
    if not closed:
        if not (last := (others[0] - first) % len(curve)):
            raise InputError(f"both hinges are at the same place on the contour: {points.tolist()}")
        arcs = curve[: last + 1], np.concatenate([curve[last:], curve[:1]])
        curve = max(arcs, key=compute_curve_length)
    landmarks = contour_landmarks(curve, plane)
    gap = float(distance(outline(torch.from_numpy(landmarks), closed), torch.from_numpy(curve)).max())
    if gap > tolerance:
        raise InputError(
            f"landmarks miss this contour by {gap:.1f} pixels: smooth it, or raise the tolerance "
            f"of {tolerance}"
        )
    return landmarks
