"""Line search, banded systems, Gauss-Newton and template matching against SciPy and autograd."""

from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, optimize
from scipy.interpolate import CubicHermiteSpline

from echotorch_kernels import similarity
from echotorch_kernels.alignment import MovingWarp, SharedWarp, decouple
from echotorch_kernels.banded import _invert_by_elimination, chains, factorise
from echotorch_kernels.gauss_newton import damped, minimise
from echotorch_kernels.image_alignment import align_similarity
from echotorch_kernels.line_search import Probe, cubic_minimum, next_step
from echotorch_kernels.matching import Template, hessian
from echotorch_kernels.sampling import pixel_grid, sample, with_gradients


def sample_normal(seed, *shape):
    return torch.from_numpy(np.random.default_rng(seed).normal(size=shape))


def make_probe(cost, slope):
    return Probe(torch.tensor([cost], dtype=torch.float64), torch.tensor([slope], dtype=torch.float64))


@given(st.floats(0.1, 3), st.floats(-1, 1), st.floats(-3, -0.1), st.floats(0.1, 3))
def test_cubic_minimum_matches_scipy(step, rise, first, last):
    cubic = CubicHermiteSpline([0, step], [0, rise], [first, last])
    minimiser = cubic_minimum(
        torch.tensor([step], dtype=torch.float64), make_probe(0, first), make_probe(rise, last)
    ).item()
    assert 0 < minimiser < step
    assert cubic(minimiser) <= cubic(np.linspace(0, step, 500)).min() + 1e-9


@pytest.mark.parametrize(
    ("end", "expected"),
    [((2, 6), 0.9 * 0.25), ((-1 / 3, 4 / 3), 0.6), ((-1.5, -1), 2), ((-2, -2), 2.0001), ((1, -1), 1 / 8)],
    ids=["cost increased", "overshoot", "undershoot", "linear", "cost increased with negative slope"],
)
def test_next_step_in_each_line_search_case(end, expected):
    assert next_step(torch.ones(1).double(), make_probe(0, -2), make_probe(*end)).item() == pytest.approx(
        expected
    )


@given(st.integers(1, 21))
def test_cyclic_reduction_matches_a_dense_solve(count):
    upper, right, root = (
        sample_normal(0, count - 1, 3, 3),
        sample_normal(1, count, 3),
        sample_normal(2, count, 3, 3),
    )
    diagonal = root @ root.mT + 9 * torch.eye(3)
    dense = torch.block_diag(*diagonal)
    for t, block in enumerate(upper):
        dense[3 * t : 3 * t + 3, 3 * t + 3 : 3 * t + 6] = block
        dense[3 * t + 3 : 3 * t + 6, 3 * t : 3 * t + 3] = block.T
    expected = np.linalg.solve(dense, right.flatten())
    np.testing.assert_allclose(factorise(diagonal, upper)(right).flatten(), expected, atol=1e-12)


@given(st.integers(1, 70), st.floats(0, 300))
def test_chains_match_a_dense_solve(count, stiffness):
    anchors, links, right = (
        sample_normal(0, count, 1).exp(),
        stiffness * sample_normal(1, count, 1).relu(),
        sample_normal(2, count, 1),
    )
    links[-1] = 0
    steps = np.diff(np.eye(count), axis=0)
    dense = np.diag(anchors[:, 0]) + steps.T @ np.diag(links[:-1, 0]) @ steps
    np.testing.assert_allclose(chains(anchors, links)(right), np.linalg.solve(dense, right), atol=1e-9)


@dataclass
class Residuals:
    """Any small least-squares problem, differentiated by autograd."""

    function: object

    def compute_jacobians(self, state):
        return torch.stack([torch.autograd.functional.jacobian(self.function, row) for row in state])

    def evaluate(self, state):
        residuals = torch.stack([self.function(row) for row in state])
        return residuals.square().sum(1) / 2, (residuals[:, None] @ self.compute_jacobians(state))[:, 0]

    def solver(self, state, damping=None):
        return factorise(damped(self.compute_jacobians(state).mT @ self.compute_jacobians(state), damping))

    def advance(self, state, step):
        return state + step

    def travel(self, state, step):
        return step.norm(dim=1)


def test_minimise_matches_scipy_with_monotone_cost():
    def compute_residuals(p):
        return torch.stack([10 * (p[1] - p[0] ** 2), 1 - p[0], 0.3 * p[1]])

    starts = torch.tensor([[-1.2, 1], [3, -2], [0.5, 0.5]], dtype=torch.float64)
    solution = minimise(Residuals(compute_residuals), starts, 60, 1e-7)
    expected = optimize.least_squares(
        lambda p: compute_residuals(torch.from_numpy(p)).numpy(), [0.0, 0], xtol=1e-14, ftol=1e-14
    ).x
    np.testing.assert_allclose(solution.state, np.tile(expected, (3, 1)), atol=1e-3)
    assert (solution.costs.diff(dim=0) <= 0).all()


def test_damping_recovers_from_failed_line_search():
    # From here the undamped step lands so far along the flat tail that an eighth of it is still worse.
    problem = Residuals(torch.atan)
    solution = minimise(problem, torch.tensor([[16.0]], dtype=torch.float64), 40, 1e-6)
    assert solution.costs[1] == solution.costs[0]
    assert solution.costs[-1] < 0.1 * solution.costs[0]


def make_planar_problems():
    """Both kinds of problem on images that are planes, where sampled gradients are exact."""
    slopes = sample_normal(0, 3, 2, 2)
    images = with_gradients(torch.einsum("fcd,hwd->fchw", slopes, pixel_grid(60, 60, slopes)))[None, None]
    points, mean, root_precision = (sample_normal(seed, 1, 1, 3, 2, 20) for seed in (1, 3, 4))
    template = Template(4 * points, sample_normal(2, 1, 2, 2, 20), mean, root_precision.square(), None)
    pose, root = torch.tensor([[[0.2, 0.3, 30, 30]]], dtype=torch.float64), sample_normal(5, 1, 6, 6)
    moving = MovingWarp(
        images,
        template,
        pose,
        sample_normal(6, 1, 1, 3, 1).exp(),
        sample_normal(10, 6).square(),
        root @ root.mT,
        pose.new_tensor([1, 3, 0]).view(1, 1, 3, 1),
        sample_normal(9, 1, 1, 3, 6),
    )
    shared = SharedWarp(images, template), torch.cat([pose, sample_normal(7, 1, 1, 2)], 2)
    return shared, (moving, 0.1 * sample_normal(8, 1, 1, 3, 6))


@pytest.mark.parametrize("kind", [0, 1], ids=["shared", "moving"])
def test_analytic_gradient_matches_autograd(kind):
    problem, state = make_planar_problems()[kind]
    step = torch.zeros_like(state, requires_grad=True)
    (expected,) = torch.autograd.grad(problem.evaluate(problem.advance(state, step))[0].sum(), step)
    np.testing.assert_allclose(problem.evaluate(state)[1], expected, rtol=1e-8)


def test_one_banded_step_solves_a_linear_problem():
    problem, state = make_planar_problems()[1]
    gradient = problem.evaluate(state)[1]
    # The step is scaled down to stay on the images; a linear gradient shrinks in proportion.
    nearer = state + 1e-3 * problem.solver(state, state.new_full((1, 1), -1e-6))(-gradient)
    np.testing.assert_allclose(problem.evaluate(nearer)[1], (1 - 1e-3) * gradient, rtol=1e-8)


def test_frames_with_one_hessian_are_solved_as_scalar_chains():
    problem, state = make_planar_problems()[1]
    points, modes, mean, precision, *_ = problem.template
    slope, points = (each[:, :, :1].expand_as(each) for each in (sample_normal(0, 1, 1, 3, 2, 2, 20), points))
    unit = Template(points, modes, mean, precision[:, :, :1].expand_as(mean), slope)
    template = unit._replace(precision=unit.precision * problem.shares[..., None])
    problem, right = (
        replace(problem, images=problem.images[:, :, :, :2], template=template),
        sample_normal(1, 1, 1, 3, 6),
    )
    decoupling = decouple(hessian(unit, slope, points)[:, 0, 0] + problem.prior.diag(), problem.stiffness)
    actual = replace(problem, decoupling=decoupling).solver(state)(right)
    np.testing.assert_allclose(actual, problem.solver(state, state.new_full((1, 1), -1e-6))(right), atol=1e-9)


@pytest.mark.parametrize("inverse", [True, False])
def test_alignment_recovers_known_similarities(inverse):
    moving = torch.from_numpy(ndimage.gaussian_filter(sample_normal(0, 3, 1, 96, 128), (0, 0, 4, 4))).float()
    truth = torch.tensor([[0.03, 0.04, 2, -4], [-0.04, 0, 1, 3], [0, 0, 0, 0]])
    pixels = pixel_grid(96, 128, moving).flatten(0, 1)
    fixed = sample(moving, similarity.apply(truth, pixels), "border").view_as(moving)
    actual = align_similarity(fixed, moving, 2, inverse=inverse)
    assert (similarity.apply(actual, pixels) - similarity.apply(truth, pixels)).norm(dim=-1).max() < 0.1


@pytest.mark.parametrize("size", [1, 4, 36])
def test_elimination_matches_lapack_on_badly_scaled_blocks(size):
    generator = torch.Generator().manual_seed(size)
    factors = torch.randn(2, 3, size, 2 * size, generator=generator)
    scales = 10 ** (8 * torch.rand(size, 1, generator=generator) - 4)
    blocks = (scales * factors) @ (scales * factors).mT
    actual, expected = _invert_by_elimination(blocks), torch.linalg.inv(blocks.double()).float()
    torch.testing.assert_close(scales * actual * scales.T, scales * expected * scales.T, atol=1e-4, rtol=1e-4)
