"""Similarity transforms as ``q`` (..., 4), zero being the identity (Casero 6.8, appendix H).

W(z; q) = [[1 + q1, -q2], [q2, 1 + q1]] z + (q3, q4)
"""

import torch
from torch import Tensor

from echotorch_kernels.constants import constant


def matrix(q: Tensor) -> Tensor:
    """Return the linear part (..., 2, 2) of transforms ``q`` (..., 4).

    Examples:
        >>> matrix(torch.tensor([1.0, 3, 0, 0]))
        tensor([[ 2., -3.],
                [ 3.,  2.]])
    """
    a, b, _, _ = q.view(*q.shape, 1, 1).unbind(-3)
    identity = constant((1, 0, 0, 1), q, (2, 2))
    return torch.addcmul(identity, a, identity).addcmul(b, constant((0, -1, 1, 0), q, (2, 2)))


def scale(q: Tensor) -> Tensor:
    """Return the scale factor (...) of transforms ``q`` (..., 4).

    Examples:
        >>> scale(torch.tensor([2.0, 4, 0, 0]))
        tensor(5.)
    """
    return torch.hypot(1 + q[..., 0], q[..., 1])


def apply(q: Tensor, points: Tensor) -> Tensor:
    """Transform points.

    Args:
        q: (..., 4).
        points: (..., P, 2).

    Returns:
        (..., P, 2).

    Examples:
        >>> apply(torch.tensor([1.0, 0, 10, 0]), torch.tensor([[1.0, 2]]))
        tensor([[12.,  4.]])
    """
    (from_x, from_y), (x, y) = matrix(q).unsqueeze(-2).unbind(-1), points.unsqueeze(-3).unbind(-1)
    return torch.addcmul(q[..., 2:, None], from_x, x).addcmul(from_y, y).mT


def _multiply_pairs(q: Tensor, linear: Tensor) -> Tensor:
    """Multiply both halves of ``q``, as rows, by ``linear``. Unlike a matmul, this fuses and ignores TF32."""
    return (torch.unflatten(q, -1, (2, 2, 1)) * linear.unsqueeze(-3)).sum(-2).flatten(-2)


def invert(q: Tensor) -> Tensor:
    """Return the exact inverse (..., 4) of transforms ``q`` (..., 4) (H.3).

    Examples:
        >>> apply(invert(torch.tensor([1.0, 0, 10, 0])), torch.tensor([[12.0, 4]]))
        tensor([[1., 2.]])
    """
    # The inverse composes with q to zero. The matrix's inverse is its transpose over its determinant.
    linear = matrix(q)
    determinant = linear[..., 0, :].square().sum(-1, keepdim=True)
    return _multiply_pairs(q, linear) / -determinant


def compose(outer: Tensor, inner: Tensor) -> Tensor:
    """Return the transform that applies ``inner`` and then ``outer`` (H.5).

    Args:
        outer: (..., 4).
        inner: (..., 4).

    Returns:
        (..., 4).

    Examples:
        >>> compose(torch.tensor([1.0, 0, 0, 0]), torch.tensor([0.0, 0, 3, 4]))
        tensor([1., 0., 6., 8.])
    """
    return outer + _multiply_pairs(inner, matrix(outer).mT)


def estimate(source: Tensor, target: Tensor, weights: Tensor | None = None) -> Tensor:
    """Return the least-squares transform from ``source`` to ``target``. It never reflects.

    Args:
        source: (..., P, 2).
        target: (..., P, 2).
        weights: the weight of each point, (..., P).

    Returns:
        (..., 4).

    Examples:
        >>> points = torch.tensor([[0.0, 0], [4, 0]])
        >>> estimate(points, 2 * points + 1)
        tensor([1., 0., 1., 1.])
    """
    point_weights = torch.ones_like(source[..., :1]) if weights is None else weights[..., None]
    point_weights = point_weights / point_weights.sum(-2, keepdim=True)
    source_centre, target_centre = (point_weights * source).sum(-2), (point_weights * target).sum(-2)
    centred_source, weighted_target = (
        source - source_centre[..., None, :],
        point_weights * (target - target_centre[..., None, :]),
    )
    norm = (point_weights * centred_source.square()).sum((-2, -1))
    a = (centred_source * weighted_target).sum((-2, -1)) / norm
    b = (
        centred_source[..., 0] * weighted_target[..., 1] - centred_source[..., 1] * weighted_target[..., 0]
    ).sum(-1) / norm
    x, y = source_centre.unbind(-1)
    shift = target_centre - torch.stack([a * x - b * y, b * x + a * y], dim=-1)
    return torch.cat([torch.stack([a - 1, b], dim=-1), shift], dim=-1)


def from_parts(turn: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """Return the transform that maps ``source`` to ``target``, and the vector (1, 0) to ``turn``.

    Args:
        turn: the scale times the cosine and sine of the rotation, (..., 2).
        source: a point, (..., 2).
        target: its image, (..., 2).

    Returns:
        (..., 4).

    Examples:
        >>> from_parts(torch.tensor([2.0, 0]), torch.tensor([1.0, 1]), torch.tensor([5.0, 5]))
        tensor([1., 0., 3., 3.])
    """
    (a, b), (x, y) = turn.unbind(-1), source.unbind(-1)
    parts = a - 1, b, target[..., 0] - a * x + b * y, target[..., 1] - b * x - a * y
    return torch.stack(torch.broadcast_tensors(*parts), dim=-1)


def resizing(factor: float, like: Tensor) -> Tensor:
    """Return the transform (4,) to the pixels of an image resized by ``factor``, on the device of ``like``.

    Examples:
        >>> resizing(2, torch.ones(1))
        tensor([1.0000, 0.0000, 0.5000, 0.5000])
    """
    return constant((factor - 1, 0, (factor - 1) / 2, (factor - 1) / 2), like)
