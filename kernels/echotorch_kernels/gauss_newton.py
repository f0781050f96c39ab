"""Gauss-Newton with line search and Levenberg-Marquardt damping, for many problems at once.

The problems lie along the leading axes (...) of a state, and each has one or more further axes.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from echotorch_kernels.banded import Solver
from echotorch_kernels.line_search import Probe, next_step

_INITIAL_DAMPING, _MAX_DAMPING = 0.3, 10.0
# A full step this close to the line's minimum achieves 94% of the decrease, and needs no second probe.
_STEP_ACCEPTANCE_TOLERANCE = 0.25


class Problem(Protocol):
    """A batch of least-squares problems over a state that is updated by steps."""

    def evaluate(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cost (...) at ``state``, and its gradient in the shape of a step."""

    def solver(self, state: Tensor, damping: Tensor | None = None) -> Solver:
        """Return the solver of the Gauss-Newton system at ``state``, with ``damping`` (...)."""

    def advance(self, state: Tensor, step: Tensor) -> Tensor:
        """Return ``state`` updated by ``step``."""

    def travel(self, state: Tensor, step: Tensor) -> Tensor:
        """Return how far ``step`` moves each problem's points from ``state``, in pixels, (...)."""


class Solution(NamedTuple):
    """The final state, and each problem's cost before and after every iteration (I + 1, ...)."""

    state: Tensor
    costs: Tensor


def along(values: Tensor, like: Tensor) -> Tensor:
    """Append singleton axes to ``values`` (...) so that it broadcasts over the leading axes of ``like``.

    Examples:
        >>> along(torch.ones(3), torch.ones(3, 5, 2)).shape
        torch.Size([3, 1, 1])
    """
    return values.view(*values.shape, *[1] * (like.ndim - values.ndim))


def damped(blocks: Tensor, damping: Tensor | None) -> Tensor:
    """Return invertible Hessian ``blocks`` (..., K, K), with diagonals raised by the fraction ``damping``.

    Examples:
        >>> damped(torch.eye(2)[None], torch.tensor([0.5])).diagonal(0, 1, 2)
        tensor([[1.5000, 1.5000]])
    """
    diagonal = blocks.diagonal(dim1=-2, dim2=-1)
    factor = 1e-6 if damping is None else along(damping, diagonal) + 1e-6
    return blocks + (diagonal * factor + 1e-12).diag_embed()


def _can_skip(flags: Tensor) -> bool:
    """Return whether no flag is set and reading them is free, which it is only in eager CPU code."""
    return flags.is_cpu and not torch.compiler.is_compiling() and not flags.any()


def minimise(
    problem: Problem, state: Tensor, iterations: int, tolerance: float = 0.01, first: Solver | None = None
) -> Solution:
    """Minimise the problems from ``state``. No problem's cost ever increases.

    A problem terminates when its step is under ``tolerance`` (I.3), its slope vanishes (I.2), or steps still
    fail at the maximum damping (I.5). It is then masked, so nothing is read back from a GPU.

    Args:
        problem: the batch of problems.
        state: the initial state, with the problems on its leading axes.
        iterations: the maximum number of iterations.
        tolerance: in pixels.
        first: the first iteration's solver, if the caller already has it.

    Examples:
        >>> from types import SimpleNamespace
        >>> problem = SimpleNamespace(  # the minimum of (x - 3)^2 / 2
        ...     evaluate=lambda x: ((x - 3).square().sum(1) / 2, x - 3),
        ...     solver=lambda x, damping: lambda right: right,
        ...     advance=torch.add,
        ...     travel=lambda x, step: step.norm(dim=1),
        ... )
        >>> minimise(problem, torch.zeros(1, 1), iterations=5).state
        tensor([[3.]])
    """
    cost, gradient = problem.evaluate(state)

    def compute_slope(gradient: Tensor, direction: Tensor) -> Tensor:
        return (gradient * direction).flatten(cost.ndim).sum(-1)

    costs, damping, active = [cost], torch.zeros_like(cost), torch.ones_like(cost, dtype=torch.bool)
    for iteration in range(iterations):
        solve = first if first is not None and not iteration else problem.solver(state, damping)
        direction = solve(-gradient)
        start = Probe(cost, compute_slope(gradient, direction))
        moving = problem.travel(state, direction) > tolerance
        active = active & moving & (start.slope.abs() > 1e-6 * cost) & (damping < _MAX_DAMPING)
        if _can_skip(active):
            break
        origin, step, searching = state, torch.ones_like(cost), active
        for probe in range(2):
            trial = problem.advance(origin, direction * along(step, direction))
            trial_cost, trial_gradient = problem.evaluate(trial)
            improved = searching & (trial_cost < cost)
            cost, accepted = torch.where(improved, trial_cost, cost), along(improved, state)
            state, gradient = (
                torch.where(accepted, trial, state),
                torch.where(accepted, trial_gradient, gradient),
            )
            if probe:
                break
            step = next_step(step, start, Probe(trial_cost, compute_slope(trial_gradient, direction)))
            searching = active & ~(improved & ((step - 1).abs() < _STEP_ACCEPTANCE_TOLERANCE))
            if _can_skip(searching):
                break
        damping = torch.where(cost < start.cost, damping / 10, (damping * 10).clamp(min=_INITIAL_DAMPING))
        costs.append(cost)
    return Solution(state, torch.stack(costs + [cost] * (iterations + 1 - len(costs))))


def descend(problem: Problem, state: Tensor, solve: Solver, iterations: int) -> Tensor:
    """Return the state after full steps with a fixed system. Near a minimum it costs less than `minimise`.

    Args:
        problem: the batch of problems.
        state: the initial state.
        solve: the solver of the fixed system.
        iterations: the number of steps.

    Examples:
        >>> from types import SimpleNamespace
        >>> problem = SimpleNamespace(evaluate=lambda x: (None, x - 3), advance=torch.add)
        >>> descend(problem, torch.zeros(1, 1), lambda right: right / 2, iterations=2)
        tensor([[2.2500]])
    """
    for _ in range(iterations):
        state = problem.advance(state, solve(-problem.evaluate(state)[1]))
    return state
