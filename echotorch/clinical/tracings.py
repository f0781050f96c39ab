"""Contours and volumes from a user's masks and tracings (Casero 3.2)."""

from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from echotorch.core.cine import validate_spacing
from echotorch.core.errors import InputError
from echotorch.core.views import parse_view
from echotorch.shape.landmarks import contour_landmarks, extract_mask_landmarks
from echotorch.shape.volume import Disks, compute_landmark_disks, compute_volume

Spacing = float | tuple[float, float]


def contours_from_masks(masks: ArrayLike, view: str, spacing: Spacing) -> tuple[Tensor, Tensor]:
    """Extract evenly spaced landmarks from label masks.

    Args:
        masks: labels (..., H, W): 1 for the cavity and 2 for the myocardium.
        view: ``2ch``, ``3ch``, ``4ch`` or ``sax``.
        spacing: pixel size in mm.

    Returns:
        The endocardium and the epicardium in mm, each (..., P, 2).
    """
    labels = np.asarray(masks)
    size, aspect = validate_spacing(spacing)
    if labels.ndim < 2 or not labels.size or size is None:
        raise InputError(
            f"masks must be (..., H, W) with a pixel spacing, not {labels.shape} with {spacing=}"
        )
    flat_labels = labels.reshape(-1, *labels.shape[-2:])
    shapes = np.stack([extract_mask_landmarks(mask, parse_view(view), aspect) for mask in flat_labels])
    landmarks = torch.from_numpy(size[0] * shapes).reshape(*labels.shape[:-2], -1, 2)
    endocardium, epicardium = landmarks.chunk(2, -2)
    return endocardium, epicardium


def contours_from_tracings(tracings: Sequence[ArrayLike], view: str, spacing: Spacing) -> Tensor:
    """Resample tracings to evenly spaced landmarks.

    Args:
        tracings: N polylines (V, 2) in pixels, from hinge to hinge or around a ring.
        view: ``2ch``, ``3ch``, ``4ch`` or ``sax``.
        spacing: pixel size in mm.

    Returns:
        Landmarks (N, P, 2) in mm.
    """
    lines = [np.asarray(line, dtype=np.float64) for line in tracings]
    size, _ = validate_spacing(spacing)
    if size is None or not lines:
        raise InputError(
            f"a tracing and a pixel spacing are needed, not {len(lines)} tracings with {spacing=}"
        )
    for index, line in enumerate(lines):
        if line.shape[1:] != (2,) or not np.isfinite(line).all():
            raise InputError(f"tracings[{index}] must be finite points (V, 2); its shape is {line.shape}")
    return torch.from_numpy(np.stack([contour_landmarks(line * size, parse_view(view)) for line in lines]))


def long_axis_length(endocardium: Tensor) -> Tensor:
    """Return the distance (...) from the valve's midpoint to the apex of ``endocardium`` (..., P, 2)."""
    return compute_landmark_disks(endocardium).length


def disk_volume(first: Tensor, second: Tensor | None = None) -> Tensor:
    """Return the volume (...) in mL by the method of disks.

    Args:
        first: apical contours (..., P, 2) in mm.
        second: the other view's contours, for the biplane method. Without it the volume is single-plane.
    """
    return (
        compute_volume(
            compute_landmark_disks(first), compute_landmark_disks(first if second is None else second)
        )
        / 1000
    )


def disk_ejection_fraction(first: Tensor, second: Tensor | None = None, one_height: bool = False) -> Tensor:
    """Return the ejection fraction (...) in percent by the method of disks.

    Args:
        first: apical contours (..., 2, P, 2) at ED and ES.
        second: the other view's contours, for the biplane method.
        one_height: use one disk height in both phases, as CAMUS's EF field does. That ignores long-axis
            shortening and underestimates EF, so use it only to compare with that field.
    """
    views = [compute_landmark_disks(first), compute_landmark_disks(first if second is None else second)]
    if one_height:
        views = [Disks(view.diameters, torch.ones_like(view.length)) for view in views]
    edv, esv = compute_volume(*views).unbind(-1)
    return 100 * (1 - esv / edv)
