"""Splitting a batch into chunks that fit the CPU's caches."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from echotorch_kernels.compilation import is_active

_CACHED_ELEMENTS_PER_THREAD = 2**17  # pixels times channels


def part_count(count: int, size: int) -> int:
    """Return the number of parts of about ``size`` items to split ``count`` items into.

    Under `compiled` no part has a single item, because size 1 would trigger a recompilation.

    Examples:
        >>> part_count(9, 4)
        2
    """
    return max(count // max(size, 2 if is_active() else 1), 1)


def chunk_count(count: int, image: Tensor) -> int:
    """Return the number of cache-sized chunks for ``count`` pairs of images like ``image`` (C, H, W).

    Examples:
        >>> chunk_count(4, torch.ones(1, 16, 16))
        1
    """
    images_per_thread = max(_CACHED_ELEMENTS_PER_THREAD // image.numel(), 1)
    return part_count(count, images_per_thread * torch.get_num_threads()) if image.is_cpu else 1


def split(parts: int, *tensors: Tensor | None) -> list[tuple[Any, ...]]:
    """Split each of ``tensors`` (B, ...) into ``parts`` nearly equal parts, and return a tuple for each part.

    Examples:
        >>> split(2, torch.arange(3), None)
        [(tensor([0, 1]), None), (tensor([2]), None)]
    """
    return list(zip(*([None] * parts if t is None else t.tensor_split(parts) for t in tensors), strict=True))


def in_chunks(function: Callable[..., Tensor], images: Tensor, grid: Tensor) -> Tensor:
    """Return ``function(images, grid)``, evaluated chunk by chunk unless the code is compiled.

    Args:
        function: treats each batch item independently.
        images: (B, ...).
        grid: (B, H, W, 2).

    Examples:
        >>> in_chunks(torch.add, torch.ones(4, 3, 3, 1), torch.ones(4, 3, 3, 2)).shape
        torch.Size([4, 3, 3, 2])
    """
    is_unchunked = torch.compiler.is_compiling() or is_active() or not grid.numel()
    if is_unchunked or (count := chunk_count(len(grid), grid[0, ..., 0])) == 1:
        return function(images, grid)
    return torch.cat([function(*part) for part in split(count, images, grid)])
