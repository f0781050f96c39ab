"""Bilinear sampling. Points are (x, y) in pixels, with pixel centres at integers."""

from functools import partial
from typing import Literal, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import grid_sample

from echotorch_kernels.chunks import in_chunks
from echotorch_kernels.compilation import compilable, fuses
from echotorch_kernels.constants import constant
from echotorch_kernels.stencils import differences

Padding = Literal["zeros", "border"]
_CACHED_PIXEL_RANGE = range(2**14, 2**18)  # image sizes that are worth a copy and fit one thread's cache
_TAP_SPACING = 0.65  # between the pixels that `taps` blends, in grid steps


def pixel_grid(height: int, width: int, like: Tensor) -> Tensor:
    """Return the pixel centres (``height``, ``width``, 2), with the dtype and device of ``like``.

    Examples:
        >>> pixel_grid(4, 6, torch.ones(1))[1, 5]
        tensor([5., 1.])
    """
    y = torch.arange(height, dtype=like.dtype, device=like.device)
    x = torch.arange(width, dtype=like.dtype, device=like.device)
    return torch.stack(torch.meshgrid(x, y, indexing="xy"), dim=-1)


def pixel_planes(height: int, width: int, like: Tensor) -> Tensor:
    """Return `pixel_grid` as a plane of x and a plane of y, (2, ``height``, ``width``).

    Examples:
        >>> pixel_planes(4, 6, torch.ones(1))[:, 1, 5]
        tensor([5., 1.])
    """
    y, x = (torch.arange(side, dtype=like.dtype, device=like.device) for side in (height, width))
    return torch.stack([x.expand(height, -1), y[:, None].expand(-1, width)])


@partial(compilable, clamped=True)
def _sample_by_gather(images: Tensor, points: Tensor, padding: Padding, relative: bool) -> Tensor:
    """Apply `sample` on a grid with one index tensor. Inductor would expand ``grid_sample`` into eight."""
    (batch, channels, height, width), planes = images.shape, points.movedim(-1, 1)
    if relative:
        planes = planes + pixel_planes(planes.shape[2], planes.shape[3], points)
    x, y = planes.split(1, 1)
    left, top = x.int().clamp(0, width - 2), y.int().clamp(0, height - 2)
    index = (top * width + left).long().flatten(2).expand(-1, channels, -1)
    x_offset, y_offset = x - left, y - top
    a, b, c, d = (
        images.flatten(2)[..., start:].gather(2, index).view(batch, channels, *x.shape[2:])
        for start in (0, 1, width, width + 1)
    )
    x_weight, y_weight = x_offset.clamp(0, 1), y_offset.clamp(0, 1)
    a, c = a + x_weight * (b - a), c + x_weight * (d - c)
    values: Tensor = a + y_weight * (c - a)
    if padding == "zeros":
        values = values * (1 - (x_offset - x_weight).abs()).relu() * (1 - (y_offset - y_weight).abs()).relu()
    return values


def sample_normalised(images: Tensor, grid: Tensor, padding: Padding = "zeros") -> Tensor:
    """Apply `sample` at normalised coordinates, which run from -1 to 1 between the outer edges.

    Args:
        images: (B, C, H, W).
        grid: (B, h, w, 2).
        padding: how to sample outside the image.

    Returns:
        (B, C, h, w).

    Examples:
        >>> sample_normalised(torch.tensor([[[[0.0, 4], [8, 12]]]]), torch.zeros(1, 1, 1, 2))
        tensor([[[[6.]]]])
    """
    read = partial(grid_sample, padding_mode=padding, align_corners=False)
    if (
        torch.compiler.is_compiling()
        or not images.is_cpu
        or grid.shape[1:3].numel() < _CACHED_PIXEL_RANGE.start
    ):
        return read(images, grid)
    # Gathering is over twice as fast from the cache, and a copy loads the images into it.
    images = images.clone() if images.numel() // torch.get_num_threads() in _CACHED_PIXEL_RANGE else images
    if len(grid) != 1 or grid.shape[1] % 2:
        return read(images, grid)
    halves = read(images.expand(2, -1, -1, -1), grid[0].unflatten(0, (2, -1)))  # one half per thread
    return halves.transpose(0, 1).flatten(1, 2)[None]


def sample(images: Tensor, points: Tensor, padding: Padding = "zeros", relative: bool = False) -> Tensor:
    """Sample each image bilinearly at its own points.

    Args:
        images: (B, C, H, W).
        points: (B, ..., 2).
        padding: how to sample outside the image.
        relative: whether ``points`` is a grid (B, h, w, 2) of displacements, each from its own pixel.

    Returns:
        (B, C, ...).

    Examples:
        >>> sample(torch.tensor([[[[0.0, 4], [8, 12]]]]), torch.tensor([[[0.5, 0], [0.5, 0.5]]]))
        tensor([[[2., 6.]]])
    """
    (batch, channels, height, width), is_grid = images.shape, points.ndim == 4
    if is_grid and fuses(points[..., 0]) and height > 1 and width > 1:
        return _sample_by_gather(images, points, padding, relative)
    if torch.compiler.is_compiling():  # a symbolic size must stay an integer
        pitch = 2 / constant((width, height), points, (2, 1))
        start = pitch / 2 - 1
    else:
        pitch = constant((2 / width, 2 / height), points, (2, 1))
        start = constant((1 / width - 1, 1 / height - 1), points, (2, 1))
    # Passes are vectorised only along a long axis: a plane of x or of y, or else a whole row of a grid.
    if not relative and not (is_grid and points.is_contiguous()):
        grid = torch.addcmul(start, points.reshape(batch, 1, -1, 2).mT.contiguous(), pitch).mT
        return sample_normalised(images, grid, padding).reshape(batch, channels, *points.shape[1:-1])
    pitch = pitch[..., None] if relative else pitch.T.repeat(points.shape[2], 1)
    start = pitch / 2 - 1
    if relative:
        start = pixel_planes(points.shape[1], points.shape[2], points).mul_(pitch).add_(start)
    axis = 1 if relative else -1

    def read(images: Tensor, points: Tensor) -> Tensor:
        return sample_normalised(
            images, start.addcmul(points.movedim(-1, axis), pitch).movedim(axis, -1), padding
        )

    return in_chunks(read, images, points)


def with_gradients(images: Tensor) -> Tensor:
    """Concatenate images with their `differences`, so that one `sample` gives values and gradients.

    Args:
        images: (B, C, H, W). Their edges are taken to repeat.

    Returns:
        The images, their derivatives in x, and those in y: (B, 3C, H, W).

    Examples:
        >>> with_gradients(torch.arange(9.0).view(1, 1, 3, 3))[0, :, 1, 1]
        tensor([4., 1., 3.])
    """
    return torch.cat([images, *differences(images, 0.5)], dim=1)


class Taps(NamedTuple):
    """The flat indices (``places``) and ``weights`` of each grid point's four pixels, (..., 4, 1, h, w)."""

    places: Tensor
    weights: Tensor


def taps(affine: Tensor, size: tuple[int, int], source: tuple[int, int]) -> Taps:
    """Return the indices and weights with which `blend` resamples frames, with zero padding.

    The interpolation is bilinear, but its four pixels are spaced more widely on a coarser grid, to reduce
    aliasing.

    Args:
        affine: from the grid's pixels to the frames', (..., 2, 3).
        size: the grid's height and width.
        source: the frames' height and width.

    Examples:
        >>> taps(torch.tensor([[1, 0, 0.5], [0, 1, 0]]), (1, 1), (2, 3)).weights.flatten()
        tensor([0.5000, 0.5000, 0.0000, 0.0000])
    """
    height, width = source
    x_step, y_step, origin = affine[..., None, None].unbind(-3)
    rows, columns = (torch.arange(side, dtype=affine.dtype, device=affine.device) for side in size)
    points = torch.addcmul(origin.addcmul(y_step, rows[:, None]), x_step, columns).flatten(-2)
    radius = (torch.hypot(x_step, y_step)[..., 0] * (_TAP_SPACING / 2) - 0.5).clamp(min=0)
    low, high = (points - radius).floor_(), (points + radius).floor_().add_(1)
    coordinates, weights = torch.stack([low, high], -2), torch.stack([high - points, points - low], -2)
    max_coordinates = torch.stack([affine.new_full((1, 1), side - 1) for side in (width, height)])
    clamped = coordinates.clamp(min=0).clamp(max=max_coordinates).nan_to_num_()
    x_weights, y_weights = (weights / (high - low)[..., None, :] * (clamped == coordinates)).unbind(-3)
    x, y = clamped.long().unbind(-3)
    indices = torch.add(x[..., None, :, :], y[..., None, :], alpha=width)
    shape = (*affine.shape[:-2], 4, 1, *size)
    weights = x_weights[..., None, :, :] * y_weights[..., None, :]
    return Taps(indices.view(shape), weights.view(shape))


def blend(frames: Tensor, by: Taps) -> Tensor:
    """Resample ``frames`` (..., T, H, W) of any dtype with the taps ``by``, as (..., T, h, w).

    The result has the weights' dtype. Only the required pixels are read and converted, so the cost does not
    depend on H and W.

    Examples:
        >>> frames = torch.tensor([[[0, 10, 20], [30, 40, 50]]], dtype=torch.uint8)
        >>> blend(frames, taps(torch.tensor([[1, 0, 0.5], [0, 1, 0]]), (1, 2), (2, 3)))
        tensor([[[ 5., 15.]]])
    """
    pixels = frames.flatten(-2)
    first, *others = (
        (pixels.gather(-1, index.expand(*pixels.shape[:-1], -1)), weight)
        for index, weight in zip(*(part.flatten(-2).unbind(-3) for part in by), strict=True)
    )
    values = first[0].to(by.weights.dtype, copy=True).mul_(first[1])
    # Reuse one conversion buffer, as allocation costs a CPU more than the sum. Autograd needs separate ones.
    converted = None if by.weights.requires_grad else torch.empty_like(values)
    for value, weight in others:
        values.addcmul_(value if converted is None else converted.copy_(value), weight)
    return torch.unflatten(values, -1, by.places.shape[-2:])
