"""Arc length along open and closed polylines."""

import torch
from torch import Tensor
from torch.nn.functional import pad


def close_line(values: Tensor, closed: bool, dim: int) -> Tensor:
    """Append a ring's first point to its ``values`` along ``dim``. An open line is returned unchanged."""
    return torch.cat([values, values.narrow(dim, 0, 1)], dim) if closed else values


def compute_arc_lengths(points: Tensor, closed: bool = False) -> Tensor:
    """Return the distance along lines (..., P, 2) to each point, (..., P), or (..., P + 1) around a ring."""
    steps = torch.hypot(*close_line(points, closed, -2).diff(dim=-2).unbind(-1))
    return pad(steps.cumsum(-1), (1, 0))
