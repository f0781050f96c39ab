import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import linalg, ndimage

from echotorch_kernels import fields, stencils

CENTRE = torch.tensor([19.5, 15.5]).double()[:, None, None]
POSITIONS = fields.identity(torch.zeros(32, 40).double()) - CENTRE
INNER = np.s_[..., 12:20, 15:25]
matrices = st.lists(st.floats(-0.25, 0.25), min_size=4, max_size=4).map(lambda v: np.reshape(v, (2, 2)))


def make_linear_field(matrix):
    """Return the field of p -> ``matrix`` p about the centre."""
    return torch.einsum("ij,jhw->ihw", torch.tensor(matrix - np.eye(2)), POSITIONS)[None]


@given(matrices, matrices)
def test_linear_fields_follow_matrix_algebra(a, b):
    first, second = np.eye(2) + a, np.eye(2) + b
    composed = fields.compose(make_linear_field(first), make_linear_field(second))
    np.testing.assert_allclose(composed[INNER], make_linear_field(second @ first)[INNER], atol=1e-9)
    np.testing.assert_allclose(
        fields.jacobian_determinant(make_linear_field(first)), np.linalg.det(first), atol=1e-9
    )
    np.testing.assert_allclose(
        fields.exponential(make_linear_field(first), 8)[INNER],
        make_linear_field(linalg.expm(a))[INNER],
        atol=0.01,
    )


@pytest.mark.parametrize("matrix", [[[1.1, 0.2], [-0.1, 0.8]], [[2.5, 0], [0, 0.5]]])
def test_invert_matches_matrix_inverse(matrix):
    actual = fields.invert(make_linear_field(np.array(matrix)))
    np.testing.assert_allclose(actual[INNER], make_linear_field(np.linalg.inv(matrix))[INNER], atol=1e-6)


def test_folded_field_inverts_to_finite_values():
    assert (
        fields.invert(9 * torch.randn(1, 2, 20, 20, generator=torch.Generator().manual_seed(0)))
        .isfinite()
        .all()
    )


@pytest.mark.parametrize("order", [0, 1])
def test_warps_agree_with_scipy(order):
    random = np.random.default_rng(0)
    image, field = random.integers(1, 9, (32, 40)).astype(float), random.normal(0, 3, (2, 32, 40))
    expected = ndimage.map_coordinates(
        image, np.indices(image.shape) + field[::-1], order=order, mode="grid-constant"
    )
    images, batch = torch.tensor(image)[None], torch.tensor(field)[None]
    actual = fields.warp(images[None], batch)[0] if order else fields.warp_labels(images, batch)
    np.testing.assert_allclose(actual[0], expected, atol=1e-9)


def test_smooth_matches_scipy_with_filter_longer_than_image():
    images = torch.rand(2, 3, 5, 30, dtype=torch.float64)
    taps = stencils.gaussian_taps(4.0, discrete=True)
    expected = ndimage.correlate(images, np.outer(taps, taps)[None, None], mode="nearest")
    np.testing.assert_allclose(stencils.smooth(images, taps), expected, atol=1e-12)
