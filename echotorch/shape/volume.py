"""Cavity volume by the method of disks (Casero 3.2)."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from echotorch.shape.outline import outline
from echotorch_kernels.constants import constant
from echotorch_kernels.contours import signed_area, widths

DISK_COUNT = 20
_DISK_LEVELS = tuple(
    1 - (disk + 0.5) / DISK_COUNT for disk in range(DISK_COUNT)
)  # from the valve, in long axes


class Disks(NamedTuple):
    """Diameters (..., 20) from apex to valve, and the long axis that they divide (...)."""

    diameters: Tensor
    length: Tensor


def disks(cavity: Tensor) -> Disks:
    """Slice apical outlines ``cavity`` (..., V, 2), from hinge to hinge in square units, into disks.

    The long axis joins the middle of the valve to the point furthest from it, averaged over the cap.
    """
    rays = cavity - (cavity[..., :1, :] + cavity[..., -1:, :]) / 2
    distances = torch.hypot(*rays.split(1, -1))
    length = distances.amax(-2)
    cap = ((distances / length[..., None]).clamp(min=0.5) ** 100 * rays).sum(-2, keepdim=True)
    axis_direction = cap / torch.linalg.vector_norm(cap, dim=-1, keepdim=True).clamp(min=1e-12)
    upright = (
        rays
        @ torch.cat([axis_direction.flip(-1) * constant((1, -1), axis_direction), axis_direction], dim=-2).mT
    )
    return Disks(widths(upright, constant(_DISK_LEVELS, length) * length), length[..., 0])


def compute_landmark_disks(endocardium: Tensor) -> Disks:
    """Return the `disks` of the outlines through the apical landmarks ``endocardium`` (..., P, 2)."""
    return disks(outline(endocardium, False))


def compute_volume(first: Disks, second: Disks) -> Tensor:
    """Return the biplane volume (...) of two views' disks, on the longer axis.

    With the same view as ``first`` and ``second``, this is the single-plane volume.
    """
    return math.pi / 4 * (first.diameters * second.diameters).mean(-1) * first.length.maximum(second.length)


def compute_enclosed_sizes(cavity: Tensor, closed: bool) -> Tensor:
    """Return the single-plane volumes (...) of outlines ``cavity`` (..., V, 2), or areas if ``closed``."""
    if closed:
        return signed_area(cavity).abs()
    slices = disks(cavity)
    return compute_volume(slices, slices)


def compute_cavity_sizes(endocardium: Tensor, closed: bool) -> Tensor:
    """Return `compute_enclosed_sizes` (T,) of the outlines through ``endocardium`` (T, P, 2)."""
    return compute_enclosed_sizes(outline(endocardium, closed), closed)


def compute_chamber_sizes(
    endocardium: Tensor, atrium: Tensor | None, axes: Tensor, spline: Tensor, closed: bool
) -> tuple[Tensor, Tensor]:
    """Return the enclosed sizes (B, T) of both chambers in one pass; zeros for a missing ``atrium``.

    Args:
        endocardium: (B, T, P, 2) in pixels, as is ``atrium``.
        axes: pixels per unit of length along x and y, (B, 2).
        spline: from `get_spline_matrix`.
        closed: whether the contours are rings.
    """
    chambers = torch.stack([endocardium] if atrium is None else [endocardium, atrium]) / axes[:, None, None]
    sizes = compute_enclosed_sizes((chambers.mT @ spline.T).mT, closed)
    return sizes[0], torch.zeros_like(sizes[0]) if atrium is None else sizes[1]
