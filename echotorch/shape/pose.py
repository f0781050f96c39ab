"""The pose of a ventricle, as one similarity transform.

In *ventricle coordinates* the cavity's centre is the origin, the apex is at (0, -0.5) and the
middle of the valve at (0, 0.5). A short-axis ring is upright, with an outer radius of 0.4.
"""

import torch
from torch import Tensor

from echotorch_kernels import similarity
from echotorch_kernels.constants import constant


def compute_pose_from_axis(apex: Tensor, base: Tensor) -> Tensor:
    """Return the transform (..., 4) from ventricle coordinates, given ``apex`` and ``base`` (..., 2)."""
    linear_part = torch.addcmul(constant((-1, 0), apex), (base - apex).flip(-1), constant((1, -1), apex))
    return torch.cat([linear_part, apex.lerp(base, 0.5)], -1)


def compute_long_axis(pose: Tensor) -> Tensor:
    """Return the apex and the base (..., 2, 2) of a ventricle at ``pose`` (..., 4)."""
    return similarity.apply(pose, constant((0, -0.5, 0, 0.5), pose, (2, 2)))


def compute_ventricle_pose(shapes: Tensor, closed: bool) -> Tensor:
    """Return the transform (..., 4) from ventricle coordinates to open or ``closed`` shapes (..., 2P, 2)."""
    endocardium, epicardium = shapes.chunk(2, dim=-2)
    if not closed:
        return compute_pose_from_axis(
            endocardium[..., endocardium.shape[-2] // 2, :],
            (endocardium[..., 0, :] + endocardium[..., -1, :]) / 2,
        )
    centre = epicardium.mean(-2)
    radius = (epicardium - centre[..., None, :]).norm(dim=-1).mean(-1)
    half_axis = torch.stack([torch.zeros_like(radius), radius / 0.8], dim=-1)
    return compute_pose_from_axis(centre - half_axis, centre + half_axis)
