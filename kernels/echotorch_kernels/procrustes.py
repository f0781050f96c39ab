"""Generalised Procrustes analysis (Casero, appendix B and 5.3)."""

import torch
from torch import Tensor
from torch.nn.functional import normalize

from echotorch_kernels import similarity


def generalised(shapes: Tensor, iterations: int = 12) -> tuple[Tensor, Tensor]:
    """Align point configurations by rotation, scale and translation.

    The iteration count is fixed, so nothing is read back.

    Args:
        shapes: M configurations, (..., M, P, 2).
        iterations: each reduces the error by about the ratio of shape variance to shape size.

    Returns:
        The aligned configurations, whose squared norms average 1, and the transforms (..., M, 4).

    Examples:
        >>> triangle = torch.tensor([[0.0, 0], [4, 0], [4, 3]])
        >>> aligned, _ = generalised(torch.stack([triangle, 2 * triangle + 5]))
        >>> torch.allclose(aligned[0], aligned[1], atol=1e-6)
        True
    """
    centred = shapes - shapes.mean(-2, keepdim=True)
    unit = centred / centred.norm(dim=(-2, -1), keepdim=True)
    # A shape and its 90-degree rotation are an orthonormal basis of all its rotations and scales.
    bases = torch.stack([unit, torch.stack([-unit[..., 1], unit[..., 0]], -1)], -3)
    rows, consensus = bases.flatten(-2).flatten(-3, -2), unit[..., :1, :, :].flatten(-2)
    for _ in range(iterations):
        # The least-squares scale is the fixed point of the weight ratio B.8, and is never complex.
        weights = normalize(consensus @ rows.mT, dim=-1)
        consensus = weights @ rows
    aligned = (weights.view(*bases.shape[:-2], 1, 1) * bases).sum(-3) * shapes.shape[-3] ** 0.5
    return aligned, similarity.estimate(shapes, aligned)


def over_cycles(shapes: Tensor, owners: Tensor, count: int) -> tuple[Tensor, Tensor]:
    """Align cycles by their mean shapes, which preserves the motion within each (5.10).

    Args:
        shapes: the frames of all cycles, (F, P, 2).
        owners: the cycle index of each frame, (F,).
        count: the number of cycles.

    Returns:
        The aligned frames, and each cycle's transform (count, 4).

    Examples:
        >>> frames = torch.tensor([[0.0, 0], [4, 0], [4, 3]]) * torch.tensor([1, 2, 3, 6]).view(4, 1, 1)
        >>> aligned, _ = over_cycles(frames, torch.tensor([0, 0, 1, 1]), 2)
        >>> torch.allclose(aligned[:2], aligned[2:], atol=1e-6)
        True
    """
    frame_counts = shapes.new_zeros(count).index_add_(0, owners, torch.ones_like(shapes[:, 0, 0]))
    means = (
        shapes.new_zeros(count, *shapes.shape[1:]).index_add_(0, owners, shapes) / frame_counts[:, None, None]
    )
    _, transforms = generalised(means)
    return similarity.apply(transforms[owners], shapes), transforms
