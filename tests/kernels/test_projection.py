"""Projecting textures out, against solving for their coefficients."""

import numpy as np
import pytest
import torch

from echotorch_kernels.matching import Template, hessian, mismatch, observe
from echotorch_kernels.sampling import pixel_grid, with_gradients


def make_problem(device="cpu"):
    """Two planar images, in which the residual is linear in the shift and the modes."""
    rng = np.random.default_rng(0)
    slopes, points, modes, mean, root, textures = (
        torch.from_numpy(rng.normal(size=size))
        for size in [(2, 3, 2), (2, 2, 20), (2, 2, 20), (2, 3, 20), (2, 3, 20), (60, 4)]
    )
    images = with_gradients(torch.einsum("fcd,hwd->fchw", slopes, pixel_grid(40, 40, slopes)))
    parts = 3 * points, modes, mean, root.square(), torch.linalg.qr(textures).Q.T.reshape(4, 3, 20)
    *parts, textures = (part[None].to(device) for part in parts)
    pose = torch.tensor([[[0.0, 0, 20, 20]] * 2], dtype=torch.float64, device=device)
    return images[None].to(device), Template(*parts, None, textures), pose


def test_cost_matches_least_squares_over_textures():
    images, template, pose = make_problem()
    cost, _ = mismatch(images, template, pose, template.points, template.points)
    whitened = (
        observe(images, template, pose, template.points)[0] - template.mean
    ) * template.precision.sqrt()
    _, squares, *_ = np.linalg.lstsq(template.textures[0].flatten(1).T, whitened[0].flatten(1).T)
    np.testing.assert_allclose(cost[0], squares / 2)


def test_gradient_and_hessian_match_autograd():
    images, template, pose = make_problem()

    def evaluate_step(step):
        points = template.points + step[:2, None] + torch.einsum("k,kdn->dn", step[2:], template.modes[0])
        return mismatch(images, template, pose, points, template.points)

    zero = torch.zeros(4, dtype=torch.float64)
    np.testing.assert_allclose(
        evaluate_step(zero)[1][..., 2:],
        torch.autograd.functional.jacobian(lambda s: evaluate_step(s)[0], zero),
    )
    actual = hessian(template, observe(images, template, pose, template.points)[1], template.points)
    expected = torch.autograd.functional.jacobian(lambda s: evaluate_step(s)[1], zero)
    np.testing.assert_allclose(actual[..., 2:], expected, atol=1e-8)


@pytest.mark.parametrize(
    "device",
    [
        "meta",
        pytest.param(
            "cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
        ),
    ],
)
def test_results_stay_on_device(device):
    images, template, pose = make_problem(device)
    slope = observe(images, template, pose, template.points)[1]
    results = (
        *mismatch(images, template, pose, *[template.points] * 2),
        hessian(template, slope, template.points),
    )
    assert {result.device.type for result in results} == {device}
