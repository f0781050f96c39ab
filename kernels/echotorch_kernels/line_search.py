"""The cubic line search of Casero's appendix I, for all problems at once."""

from typing import NamedTuple

import torch
from torch import Tensor

_MAX_EXTRAPOLATION = 4.0  # an extrapolated step, as a multiple of the probed one


class Probe(NamedTuple):
    """The cost, and its slope along the search direction, each (B,)."""

    cost: Tensor
    slope: Tensor


def cubic_minimum(step: Tensor, start: Probe, end: Probe) -> Tensor:
    """Return the step length that minimises the cubic through two probes of the cost (I.1).

    Args:
        step: the distance between the probes along the search direction, (B,).
        start: the cost and slope at zero.
        end: the cost and slope at ``step``.

    Returns:
        (B,); not finite where the cubic has no minimum.

    Examples:
        >>> start, end = (Probe((t - 1) ** 2, 2 * (t - 1)) for t in torch.tensor([[0.0], [3]]))
        >>> cubic_minimum(torch.tensor([3.0]), start, end)
        tensor([1.])
    """
    z = 3 * (start.cost - end.cost) / step + start.slope + end.slope
    w = (z.square() - start.slope * end.slope).clamp(min=0).sqrt()
    return step * (z + w - start.slope) / (end.slope - start.slope + 2 * w)


def next_step(step: Tensor, start: Probe, end: Probe) -> Tensor:
    """Return the step length to try after a probe at ``step`` (figure I.1).

    Args:
        step: (B,).
        start: the cost and slope at zero.
        end: the cost and slope at ``step``.

    Returns:
        (B,).

    Examples:
        >>> start, end = (Probe((t - 1) ** 2, 2 * (t - 1)) for t in torch.tensor([[0.0], [3]]))
        >>> next_step(torch.tensor([3.0]), start, end)
        tensor([0.9000])
    """
    cubic = cubic_minimum(step, start, end).nan_to_num(0, 0, 0)
    interpolated = torch.where(step > 0.9, cubic.abs().clamp(max=1), cubic)
    extrapolated = torch.where(cubic > step, cubic.minimum(_MAX_EXTRAPOLATION * step), 2 * step + 1e-4)
    after_decrease = torch.where(end.slope >= 0, interpolated, extrapolated)
    after_increase = torch.where(end.slope > 0, 0.9 * cubic, step / 8)
    return torch.where(end.cost < start.cost, after_decrease, after_increase)
