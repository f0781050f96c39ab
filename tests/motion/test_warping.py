import numpy as np
import pytest
import torch
from scipy import ndimage

import echotorch as et

CORNERS = np.array([[0.0, 0], [30, 0], [0, 20], [30, 20]])


def test_tps_warp_uses_documented_direction_for_uint8():
    image = np.zeros((1, 1, 24, 32), np.uint8)
    image[..., 9, 14] = 200
    assert et.tps_warp(image, CORNERS, CORNERS[None] + (4, 2))[0, 0, 7, 10] == pytest.approx(200, abs=0.01)


@pytest.mark.parametrize("precise", [False, True])
def test_alignment_recovers_scipy_transform(precise):
    moving = ndimage.gaussian_filter(np.random.default_rng(0).random((100, 140)), 4)
    matrix = np.array([[1.02, -0.03, 2], [0.03, 1.02, -3]])
    fixed = ndimage.affine_transform(moving, matrix[::-1, 1::-1], matrix[::-1, 2], mode="nearest")
    np.testing.assert_allclose(
        et.align_similarity(fixed[None], moving[None], precise)[0], matrix, atol=0.05, rtol=0.002
    )


@pytest.mark.parametrize(
    ("images", "target", "message"),
    [
        (np.ones((24, 32)), CORNERS[None], "B, C, H, W"),
        (np.ones((2, 1, 24, 32)), CORNERS[None], r"target must be \(2, 4, 2\)"),
        (np.ones((1, 1, 24, 32)), CORNERS[None] * np.nan, "NaN"),
    ],
)
def test_errors_name_invalid_argument(images, target, message):
    with pytest.raises(et.InputError, match=message):
        et.tps_warp(images, CORNERS, target)


def test_compiled_warp_does_not_recompile_for_new_shapes():
    images, target = (
        np.random.default_rng(0).random((5, 1, 27, 41)),
        CORNERS + np.arange(5)[:, None, None] / 3,
    )
    with et.compiled("eager"):
        et.tps_warp(images[:2, :, :24, :24], CORNERS, target[:2].copy())
        with torch.compiler.set_stance("fail_on_recompile"):
            warped = et.tps_warp(images, CORNERS, target)
    np.testing.assert_allclose(warped, et.tps_warp(images, CORNERS, target), atol=1e-9)
