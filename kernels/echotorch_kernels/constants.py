"""Cached constant tensors. Creating a small tensor costs more than using it, and on a GPU it is an upload."""

from functools import cache

import torch
from torch import Tensor


@cache
@torch.inference_mode(False)
def _make_constant(
    values: tuple[float, ...], shape: tuple[int, ...], dtype: torch.dtype, device: torch.device
) -> Tensor:
    return torch.tensor(values, dtype=dtype, device=device).view(shape)


def constant(values: tuple[float, ...], like: Tensor, shape: tuple[int, ...] = (-1,)) -> Tensor:
    """Return ``values`` as a cached tensor, which is shared and must not be modified.

    Args:
        values: the elements in row-major order.
        like: gives the dtype and device.
        shape: the shape of the result.

    Examples:
        >>> constant((1, 0, 0, 1), torch.ones(1), (2, 2))
        tensor([[1., 0.],
                [0., 1.]])
    """
    if torch.compiler.is_compiling():
        # Values may be sizes that the compiler keeps symbolic.
        return torch.stack([like.new_full((), value) for value in values]).view(shape)
    return _make_constant(values, shape, like.dtype, like.device)
