"""Quantiles over the last axis that skip NaN. Unlike ``torch.nanquantile``, they run in a CUDA graph."""

import torch
from torch import Tensor


def replace_nan(values: Tensor) -> Tensor:
    """Replace NaN by infinity, to sort it last. CUDA's radix sort orders a NaN by its sign bit."""
    return values.nan_to_num(torch.inf, torch.inf, -torch.inf)


def compute_quantile(values: Tensor, fraction: float = 0.5) -> Tensor:
    """Return the linearly interpolated quantile (...) of ``values`` (..., N), or NaN if all are NaN.

    The default is the median, which for an even count is the mean of the two middle values.
    """
    position = ((values == values).sum(-1, keepdim=True, dtype=values.dtype) - 1).relu() * fraction
    indices = torch.cat([position, position.ceil()], -1).long()
    lower, upper = replace_nan(values).sort(-1).values.gather(-1, indices).unbind(-1)
    return lower.lerp(upper, position[..., 0].frac())
