"""Displacement fields (B, 2, H, W): pixels, x first, with ``fixed(p) ~ moving(p + u(p))``."""

import torch
from torch import Tensor
from torch.nn.functional import pad

from echotorch_kernels.chunks import in_chunks
from echotorch_kernels.compilation import compilable, fuses
from echotorch_kernels.sampling import Padding, pixel_planes, sample
from echotorch_kernels.stencils import differences


def identity(field: Tensor) -> Tensor:
    """Return the position (2, H, W) of every pixel of ``field`` (..., H, W).

    Examples:
        >>> identity(torch.zeros(1, 2, 4, 6))[:, 1, 5]
        tensor([5., 1.])
    """
    return pixel_planes(field.shape[-2], field.shape[-1], field)


def warp(images: Tensor, field: Tensor, padding: Padding = "zeros") -> Tensor:
    """Return ``images(p + u(p))``: the moving images resampled on the fixed grid.

    Args:
        images: (B, C, H, W).
        field: (B, 2, H, W).
        padding: how to sample outside the image.

    Returns:
        (B, C, H, W).

    Examples:
        >>> field = torch.tensor([0.5, 0]).view(1, 2, 1, 1).expand(-1, -1, 1, 4)
        >>> warp(torch.tensor([[[[0.0, 2, 4, 6]]]]), field, "border")
        tensor([[[[1., 3., 5., 6.]]]])
    """
    return sample(images, field.movedim(1, -1), padding, relative=True)


def _sample_nearest(padded: Tensor, field: Tensor, origins: Tensor) -> Tensor:
    (height, width), (x, y) = padded.shape[1:], (field + origins).int().unbind(1)
    index = x.clamp(0, width - 1).add_(y.clamp(0, height - 1), alpha=width).long()
    return padded.flatten(1).gather(1, index.flatten(1)).view_as(index)


_compiled_sample_nearest = compilable(_sample_nearest, clamped=True)


def warp_labels(labels: Tensor, field: Tensor) -> Tensor:
    """Apply `warp` with nearest-neighbour interpolation.

    Args:
        labels: (B, H, W), of any dtype. They are zero outside the image.
        field: (B, 2, H, W).

    Returns:
        (B, H, W), with the dtype of ``labels``.

    Examples:
        >>> field = torch.tensor([0.8, 0]).view(1, 2, 1, 1).expand(-1, -1, 1, 4)
        >>> warp_labels(torch.tensor([[[1, 2, 3, 4]]]), field)
        tensor([[[2, 3, 4, 0]]])
    """
    padded, origins = pad(labels, (1, 1, 1, 1)), identity(field).add_(1.5)
    if fuses(field) or torch.compiler.is_compiling() or not field.is_cpu:
        return _compiled_sample_nearest(padded, field, origins)
    return in_chunks(
        lambda label_chunk, field_chunk: _sample_nearest(label_chunk, field_chunk.movedim(-1, 1), origins),
        padded,
        field.movedim(1, -1),
    )


def carry(points: Tensor, field: Tensor) -> Tensor:
    """Return ``p + u(p)``: points of the fixed image transformed to the moving image.

    Args:
        points: (B, P, 2).
        field: (B, 2, H, W).

    Returns:
        (B, P, 2).

    Examples:
        >>> carry(torch.tensor([[[2.0, 1]]]), torch.ones(1, 2, 4, 4))
        tensor([[[3., 2.]]])
    """
    return points + sample(field, points, "border").mT


def _compose_fields(first: Tensor, second: Tensor) -> Tensor:
    return first + warp(second, first, "border")


_compiled_compose_fields = compilable(_compose_fields, clamped=True)


def compose(first: Tensor, second: Tensor) -> Tensor:
    """Return the field that transforms points by ``first`` and then by ``second``.

    Args:
        first: (B, 2, H, W).
        second: (B, 2, H, W).

    Returns:
        (B, 2, H, W).

    Examples:
        >>> compose(torch.ones(1, 2, 8, 8), torch.full((1, 2, 8, 8), 2.0))[0, :, 0, 0]
        tensor([3., 3.])
    """
    return (_compiled_compose_fields if fuses(first) else _compose_fields)(first, second)


def exponential(velocity: Tensor, squarings: int) -> Tensor:
    """Integrate a stationary velocity field over unit time, by scaling and squaring.

    Args:
        velocity: (B, 2, H, W).
        squarings: n, for steps of ``velocity / 2**n``, which should be under a pixel.

    Returns:
        The field, (B, 2, H, W).

    Examples:
        >>> exponential(torch.full((1, 2, 8, 8), 2.0), 3)[0, :, 0, 0]
        tensor([2., 2.])
    """
    field: Tensor = velocity / 2**squarings
    for _ in range(squarings):
        field = compose(field, field)
    return field


def solve_2x2(a: Tensor, b: Tensor, c: Tensor, d: Tensor, right: Tensor) -> Tensor:
    """Solve [[a, b], [c, d]] v = ``right`` at every pixel. The determinant must be positive.

    Args:
        a: the top-left entry, (B, H, W).
        b: the top-right entry, (B, H, W).
        c: the bottom-left entry, (B, H, W).
        d: the bottom-right entry, (B, H, W).
        right: (B, 2, H, W).

    Returns:
        v, (B, 2, H, W).

    Examples:
        >>> one = torch.ones(1, 1, 1)
        >>> solve_2x2(2 * one, 0 * one, 0 * one, 4 * one, torch.ones(1, 2, 1, 1)).flatten()
        tensor([0.5000, 0.2500])
    """
    x, y = right.unbind(1)
    return torch.stack([d * x - b * y, a * y - c * x], 1) / (a * d - b * c).clamp(min=1e-20)[:, None]


def invert(field: Tensor, iterations: int = 20) -> Tensor:
    """Solve ``v(q) + u(q + v(q)) = 0`` for v by Newton's method. It exists where the field does not fold.

    The plain fixed-point iteration diverges wherever the field more than doubles a length.

    Args:
        field: u, (B, 2, H, W).
        iterations: the number of Newton steps.

    Returns:
        v, (B, 2, H, W).

    Examples:
        >>> invert(torch.ones(1, 2, 8, 8))[0, :, 4, 4]
        tensor([-1., -1.])
    """
    field_and_gradients, inverse = torch.cat([field, *differences(field, 1)], 1), -field
    for _ in range(iterations):
        value, along_x, along_y = warp(field_and_gradients, inverse, "border").chunk(3, 1)
        error = inverse + value
        step = solve_2x2(1 + along_x[:, 0], along_y[:, 0], along_x[:, 1], 1 + along_y[:, 1], error)
        # The bound on each step keeps it finite at a fold, and stops it from cycling.
        max_step = 4 * error.abs().amax(1, keepdim=True).clamp(max=1)
        inverse = inverse - step / (step.abs().amax(1, keepdim=True) / (max_step + 1e-12)).clamp(min=1)
    return inverse


def area_change(along_x: Tensor, along_y: Tensor) -> Tensor:
    """Return the determinant of the identity plus a field's gradient.

    Args:
        along_x: the field's derivatives in x, (..., 2, H, W).
        along_y: the field's derivatives in y, (..., 2, H, W).

    Returns:
        (..., H, W).

    Examples:
        >>> area_change(*torch.eye(2).view(2, 2, 1, 1))
        tensor([[4.]])
    """
    (xx, yx), (xy, yy) = along_x.unbind(-3), along_y.unbind(-3)
    return (1 + xx) * (1 + yy) - xy * yx


def jacobian_determinant(field: Tensor) -> Tensor:
    """Return the local area ratio (B, H, W) of ``field`` (B, 2, H, W). It is not positive at a fold.

    Examples:
        >>> doubling = identity(torch.zeros(1, 2, 4, 4))[None]
        >>> jacobian_determinant(doubling)[0, 0]
        tensor([4., 4., 4., 4.])
    """
    return area_change(*differences(field, 1))
