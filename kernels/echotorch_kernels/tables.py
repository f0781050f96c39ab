"""Bilinear lookup on whole frames, from a packed form of the images that suits compiled code."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from echotorch_kernels.forces import Planes
from echotorch_kernels.sampling import sample


class Table(NamedTuple):
    """Images packed for `look_up`, with a border of repeated edge pixels. The layout is little-endian.

    Attributes:
        bits: (B, C, H + 1, W + 2). An int64 holds a float32 pixel and the one below it. An int32 holds two
            8-bit pixels in the same way, and then their neighbours to the right.
        grey: the mean to subtract from 8-bit pixels, and the scale to apply after that, (B, 2, 1, 1).
    """

    bits: Tensor
    grey: Tensor | None


def packed(images: Tensor, grey: Tensor | None = None) -> Table:
    """Pack float ``images`` (B, C, H, W) into a `Table`, or uint8 ones with their normalisation ``grey``.

    Examples:
        >>> packed(torch.ones(1, 1, 4, 6)).bits.shape
        torch.Size([1, 1, 5, 8])
    """
    padded = pad(images.detach().float() if grey is None else images, (1, 2, 1, 1), "replicate").contiguous()
    sides = [padded[..., :-1]] if grey is None else [padded[..., :-1], padded[..., 1:]]
    corners = torch.stack([rows for side in sides for rows in (side[:, :, :-1], side[:, :, 1:])], 4)
    return Table(corners.flatten(3).view(torch.int64 if grey is None else torch.int32), grey)


def look_up(images: Tensor, table: Table, planes: Planes, grid: Tensor) -> tuple[Tensor, Planes, Planes]:
    """Apply `sample` with border padding at the positions that a displacement field gives.

    Inductor gathers one lane at a time, and `sample` needs four gathers. The table needs one or two, which
    outweighs the cost of packing if the same images are read many times. Its bits have no gradient.

    Args:
        images: (B, C, H, W).
        table: ``images`` after `packed`.
        planes: the field's x and y, each (B, 1, H, W).
        grid: the position of each pixel, (2, H, W).

    Returns:
        The values, ``planes``, and the sampled positions. Compiled code stores the planes beside its indices.
        That splits its loop in two, whose shorter dependency chains the processor overlaps better.

    Examples:
        >>> images, half = torch.arange(4.0).view(1, 1, 2, 2), torch.full((1, 1, 1, 1), 0.5)
        >>> look_up(images, packed(images), (half, half), torch.zeros(2, 1, 1))[0]
        tensor([[[[1.5000]]]])
    """
    x, y = planes[0] + grid[0], planes[1] + grid[1]
    if not torch.compiler.is_compiling() or images.dtype != torch.float32 or images.requires_grad:
        return sample(images, torch.cat([x, y], 1).movedim(1, -1), "border"), planes, (x, y)
    _, channels, height, width = table.bits.shape
    index = (y + 1).int().clamp(0, height - 1) * width + (x + 1).int().clamp(0, width - 2)
    u, v, index = torch.stack([each[:, 0] for each in (*planes, index.view(torch.float32))], 1).split(1, 1)
    index = index.view(torch.int32).flatten(2).expand(-1, channels, -1)
    x, y = u + grid[0], v + grid[1]

    def gather_bits(offset: int) -> Tensor:
        return table.bits.flatten(2)[..., offset:].gather(2, index).view(-1, channels, *x.shape[2:])

    if table.grey is None:
        a, c, b, d = (
            half.int().view(torch.float32) for bits in map(gather_bits, (0, 1)) for half in (bits, bits >> 32)
        )
    else:
        bits = gather_bits(0)
        a, c, b, d = (((bits >> shift) & 255).float() for shift in (0, 8, 16, 24))
    x_weight, y_weight = (p + 1 - (p + 1).floor() for p in (x, y))
    upper, lower = a + x_weight * (b - a), c + x_weight * (d - c)
    values: Tensor = upper + y_weight * (lower - upper)
    if table.grey is not None:
        values = (values - table.grey[:, :1]) * table.grey[:, 1:2]
    return values, (u, v), (x, y)
