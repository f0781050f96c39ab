"""Gradients through the public API, and where a root or a quotient could make them infinite."""

import numpy as np
import pytest
import torch
from scipy import ndimage
from torch.autograd import gradcheck

import echotorch as et
from echotorch.motion.measures import end_point_error
from echotorch.motion.registration import Registration
from echotorch_kernels import contours, fields, filters, sampling, tables
from echotorch_kernels.compilation import compilable, compiled

METHODS = (
    *("variational", "demons", "symmetric", "diffeomorphic", "contour"),
    *("lucas-kanade", "probabilistic", "lucas-kanade-flow", "probabilistic-flow"),
)
SQUARE = torch.tensor([[4.0, 4], [15, 4], [15, 13], [4, 13]], dtype=torch.float64)


def make_pair():
    fixed = ndimage.gaussian_filter(np.random.default_rng(0).normal(size=(2, 25, 30)), (0, 2, 2))
    moving = ndimage.shift(fixed, (0, 0.4, -0.6), mode="nearest")
    return [torch.tensor(images, requires_grad=True) for images in (fixed, moving)]


@pytest.mark.parametrize("method", METHODS)
def test_registration_passes_gradcheck(method):
    def estimate_displacement(fixed, moving):
        return et.register(fixed, moving, method, mask=torch.ones(25, 30).triu(), iterations=2).displacement

    assert gradcheck(estimate_displacement, make_pair(), eps=1e-8, atol=1e-7, fast_mode=True)
    with torch.no_grad():
        plain = estimate_displacement(*make_pair())
    assert not plain.requires_grad
    torch.testing.assert_close(estimate_displacement(*make_pair()), plain)


@pytest.mark.parametrize("method", METHODS)
def test_gradient_is_finite_on_blank_background(method):
    fixed, moving = (torch.nn.functional.pad(images.float(), (20, 0)) for images in make_pair())
    actual = et.register(fixed, moving, method, iterations=2).displacement
    loss = end_point_error(actual, torch.zeros_like(actual)).sum()
    for gradient in torch.autograd.grad(loss, (fixed, moving)):
        assert gradient.isfinite().all()
        assert gradient.any()


@pytest.mark.parametrize("method", ["label", "feature-distance", "feature-channels"])
def test_non_differentiable_method_raises(method):
    with pytest.raises(et.InputError, match="has no gradient"):
        et.register(*make_pair(), method)


def test_registration_operations_pass_gradcheck():
    def apply_operations(field, images, points):
        given = Registration(field)
        chained = given.then(given.inverse().then(given))
        return chained.warp(images), chained.carry(points), chained.jacobian_determinant()

    first, second = make_pair()
    assert gradcheck(
        apply_operations,
        (first[None], second, (SQUARE + 0.3).requires_grad_()),
        eps=1e-8,
        atol=1e-7,
        fast_mode=True,
    )


def test_compiled_look_up_propagates_image_gradient():
    # A side that is a power of two makes the normalised coordinates, and so the weights, exact.
    images, displacements = make_pair()[0][None, :, :8, :8].float(), torch.full((1, 1, 2, 2), 3.5)
    with compiled("eager"):
        actual = compilable(tables.look_up)(
            images, tables.packed(images), (displacements, displacements), torch.zeros(2)
        )[0]
    assert torch.autograd.grad(actual.sum(), images)[0][0, 0, 3:5, 3:5].eq(1).all()


@pytest.mark.parametrize("padding", ["zeros", "border"])
@pytest.mark.parametrize("spread", [0, 3])
def test_gather_warp_matches_eager_at_integer_positions(padding, spread):
    images = make_pair()[0][None]
    field = (spread * torch.randn(1, 2, 25, 30, generator=torch.Generator().manual_seed(0))).double()
    # Halving is exact, so on sides of 16 both forms see the same side of each kink.
    images, field = images[..., :16, :16], field[..., :16, :16].requires_grad_()
    actual = sampling._sample_by_gather(images, field.movedim(1, -1), padding, True)
    expected = fields.warp(images, field, padding)
    torch.testing.assert_close(actual, expected)
    slopes = [
        torch.autograd.grad(each.square().sum(), field)[0][..., 1:-1, 1:-1] for each in (actual, expected)
    ]
    torch.testing.assert_close(*slopes)


def test_blocked_blur_passes_gradcheck():
    images = torch.rand(2, 61, 200, dtype=torch.float64, requires_grad=True)
    assert gradcheck(lambda x: filters.blur(x, 1.5, 2), images, fast_mode=True)


@pytest.mark.parametrize("vertices", [SQUARE, SQUARE.flip(0)])
def test_soft_rasterise_value_and_gradient(vertices):
    grid = sampling.pixel_grid(20, 22, vertices)
    expected = (contours.signed_distance(vertices, grid.flatten(0, 1)) / 0.6).sigmoid().view(20, 22)
    torch.testing.assert_close(contours.soft_rasterise(vertices, (20, 22), 0.6), expected)
    # Every edge runs through the centres of pixels. Widening by 1 adds about the height.
    widening = torch.zeros((), dtype=torch.float64, requires_grad=True)
    moved = vertices + widening * (vertices == 15)
    (growth,) = torch.autograd.grad(contours.soft_rasterise(moved, (20, 22), 0.6).sum(), widening)
    assert growth == pytest.approx(9, rel=0.05)


def test_soft_rasterise_fits_contour_to_mask():
    angles = torch.arange(12) * torch.pi / 6
    ring = torch.stack([angles.cos(), angles.sin()], 1)
    target = contours.rasterise(ring * torch.tensor([11, 7]) + 17, (32, 32))
    vertices = (6 * ring + 14).requires_grad_()
    optimiser = torch.optim.Adam([vertices], 0.3)
    for _ in range(60):
        optimiser.zero_grad()
        (contours.soft_rasterise(vertices, (32, 32), 0.5) - target.float()).square().sum().backward()
        optimiser.step()
    assert (contours.rasterise(vertices, (32, 32)) ^ target).sum() < 0.04 * target.sum()
