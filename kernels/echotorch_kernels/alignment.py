"""Template-to-image alignment problems for `gauss_newton.minimise`.

There are (B, G) problems of T frames each. Sums are plain reductions, which are deterministic on a GPU.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from echotorch_kernels import similarity, tps
from echotorch_kernels.banded import Solver, chains, factorise
from echotorch_kernels.gauss_newton import along, damped
from echotorch_kernels.matching import Template, displaced, hessian, mismatch, observe, product


@dataclass(frozen=True)
class _AlignmentProblem:
    """Images (B, G, T, C, H, W) and the template that each is aligned to."""

    images: Tensor
    template: Template

    def _compute_hessians(self, pose: Tensor, points: Tensor, anchors: Tensor) -> Tensor:
        return hessian(self.template, observe(self.images, self.template, pose, points)[1], anchors)

    def _compute_rms_motion(self, pose: Tensor, steps: Tensor) -> Tensor:
        """Return the RMS motion (B, G) of the points under ``steps`` (B, G, T, 4 + K), maximised over T."""
        squared_radius = self.template.points[:, 0, 0].square().sum(1).mean(1, keepdim=True).expand(-1, 2)
        translation_weights = torch.ones_like(squared_radius)
        mode_weights = self.template.modes.square().sum(2).mean(2)
        weights = torch.cat([squared_radius, translation_weights, mode_weights], 1)
        return similarity.scale(pose) * (steps.square() * weights[:, None, None]).sum(-1).amax(-1).sqrt()


@dataclass(frozen=True)
class SharedWarp(_AlignmentProblem):
    """One warp for all the frames of each problem (6.4; algorithms G.1 and G.2).

    The state (B, G, 4 + K) is the pose and K coefficients, which have a standard normal prior.

    Attributes:
        hessians: the template's Hessians summed over frames, (B, G, 4 + K, 4 + K). They are constant in the
            inverse compositional algorithm.
        landmarks: the mean landmarks and their K modes, (B, 1 + K, P, 2). If given, the inverse compositional
            update composes the two splines; otherwise it adds the coefficients.
    """

    hessians: Tensor | None = None
    landmarks: Tensor | None = None

    def _unpack_state(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the pose, points and anchors that `mismatch` takes."""
        pose, coefficients = state[:, :, None].tensor_split([4], -1)
        points = displaced(self.template, coefficients) if coefficients.shape[-1] else self.template.points
        return pose, points, points

    def evaluate(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cost (B, G) and its gradient (B, G, 4 + K) at ``state`` (B, G, 4 + K)."""
        cost, gradient = mismatch(self.images, self.template, *self._unpack_state(state))
        coefficients = pad(state[..., 4:], (4, 0))
        return cost.sum(2).add_(coefficients.square().sum(-1), alpha=0.5), gradient.sum(2) + coefficients

    def solver(self, state: Tensor, damping: Tensor | None = None) -> Solver:
        """Return the solver of the Gauss-Newton system at ``state``, with ``damping`` (B, G)."""
        data_term = (
            self._compute_hessians(*self._unpack_state(state)).sum(2)
            if self.hessians is None
            else self.hessians
        )
        prior = pad(state.new_ones(state.shape[-1] - 4), (4, 0)).diag()
        return factorise(damped(data_term + prior, damping))

    def advance(self, state: Tensor, step: Tensor) -> Tensor:
        """Return ``state`` updated by ``step``, both (B, G, 4 + K)."""
        # Composition is linear in the small similarity, so it equals the additive update exactly.
        (pose, coefficients), (pose_step, coefficient_step) = (
            state.tensor_split([4], -1),
            step.tensor_split([4], -1),
        )
        is_inverse = self.template.slope is not None
        pose = similarity.compose(pose, similarity.invert(-pose_step) if is_inverse else pose_step)
        if not is_inverse or self.landmarks is None or not coefficients.shape[-1]:
            return torch.cat([pose, coefficients + coefficient_step], -1)
        mean, modes = self.landmarks[:, :1], self.landmarks[:, 1:].flatten(2)
        current, increment = (
            mean + (b @ modes).unflatten(-1, (-1, 2)) for b in (coefficients, -coefficient_step)
        )
        moved = (tps.compose_inverse(mean, current, increment) - mean).flatten(2)
        # The modes are orthogonal but not of unit length (5.15a).
        return torch.cat([pose, moved @ modes.mT / modes.square().sum(2)[:, None].clamp(min=1e-30)], -1)

    def travel(self, state: Tensor, step: Tensor) -> Tensor:
        """Return the RMS motion (B, G) of the points under ``step`` from ``state``, in pixels."""
        return self._compute_rms_motion(state[..., :4], step[:, :, None])


class Decoupling(NamedTuple):
    """Eigenvectors ``axes`` (B, D, D), as columns, and eigenvalues ``rates`` (B, D) from `decouple`.

    In this basis a frame's Hessian is the identity, and the stiffness is diagonal.
    """

    axes: Tensor
    rates: Tensor


def decouple(curvature: Tensor, stiffness: Tensor) -> Decoupling:
    """Solve the generalised eigenproblem of ``stiffness`` against ``curvature``.

    Args:
        curvature: positive definite, (B, D, D).
        stiffness: symmetric, (B, D, D).

    Examples:
        >>> decouple(2 * torch.eye(2)[None], torch.diag(torch.tensor([2.0, 6]))[None]).rates
        tensor([[1., 3.]])
    """
    whitening = torch.linalg.inv(torch.linalg.cholesky(curvature.double()))
    rates, axes = torch.linalg.eigh(whitening @ stiffness.double() @ whitening.mT)
    return Decoupling((whitening.mT @ axes).to(curvature.dtype), rates.clamp(min=0).to(curvature.dtype))


@dataclass(frozen=True)
class MovingWarp(_AlignmentProblem):
    """One warp for each frame, with a temporal smoothness prior.

    The state (B, G, T, D) is a small similarity and K coefficients for each frame.

    Attributes:
        pose: the fixed pose of each problem, (B, G, 4).
        shares: positive frame weights, as in the template's precision, (B, G, T, 1).
        prior: the precision of the zero-mean prior on each parameter, for a frame of weight 1, (D,).
        stiffness: the precision of the change between neighbouring frames, (B, D, D).
        links: the factor on ``stiffness`` from each frame to the next, zero after the last, (B, G, T, 1).
        rest: reference states, whose frame-to-frame changes have zero cost, (B, G, T, D).
        decoupling: given if all frames have nearly the same Hessian, as in the inverse compositional
            algorithm. The block-tridiagonal system then separates into D scalar tridiagonal systems.
    """

    pose: Tensor
    shares: Tensor
    prior: Tensor
    stiffness: Tensor
    links: Tensor
    rest: Tensor
    decoupling: Decoupling | None = None

    def _unpack_state(self, state: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the pose, points and anchors that `mismatch` takes."""
        (pose_offset, coefficients), anchors = state.tensor_split([4], -1), self.template.points
        transformed = self.template._replace(points=similarity.apply(pose_offset, anchors.mT).mT)
        return self.pose[:, :, None], displaced(transformed, coefficients), anchors

    def evaluate(self, state: Tensor) -> tuple[Tensor, Tensor]:
        """Return the cost (B, G) and its gradient (B, G, T, D) at ``state`` (B, G, T, D)."""
        cost, gradient = mismatch(self.images, self.template, *self._unpack_state(state))
        prior_gradient = self.shares * self.prior * state
        cost, gradient = (
            cost.sum(2).add_((prior_gradient * state).sum((2, 3)), alpha=0.5),
            gradient + prior_gradient,
        )
        if state is self.rest:
            return cost, gradient
        offset = state - self.rest
        change = offset.roll(-1, 2) - offset
        link_gradient = self.links * product(change, self.stiffness)
        return cost + (link_gradient * change).sum((2, 3)) / 2, gradient + link_gradient.roll(
            1, 2
        ) - link_gradient

    def solver(self, state: Tensor, damping: Tensor | None = None) -> Solver:
        """Return the solver of the Gauss-Newton system at ``state``, with ``damping`` (B, G)."""
        if self.decoupling is not None:
            axes, rates = self.decoupling
            anchors = self.shares if damping is None else self.shares * (1 + along(damping, state))
            solve_decoupled = chains(anchors, self.links * rates[:, None, None])
            return lambda right: product(solve_decoupled(product(right, axes)), axes.mT)
        coupling = self.links[..., None] * self.stiffness[:, None, None]
        blocks = self._compute_hessians(*self._unpack_state(state)) + (self.shares * self.prior).diag_embed()
        blocks = damped(blocks + coupling + coupling.roll(1, 2), damping)
        solve = factorise(blocks.flatten(0, 2), -coupling.flatten(0, 2)[:-1])
        return lambda right: solve(right.flatten(0, 2)).view_as(right)

    def advance(self, state: Tensor, step: Tensor) -> Tensor:
        """Return ``state`` updated by ``step``, both (B, G, T, D)."""
        return state + step

    def travel(self, state: Tensor, step: Tensor) -> Tensor:
        """Return the largest RMS motion (B, G) of any frame's points under ``step``, in pixels."""
        return self._compute_rms_motion(self.pose, step)
