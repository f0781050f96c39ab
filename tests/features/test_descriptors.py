import numpy as np
import pytest
import torch
from torch.testing import assert_close

import echotorch as et

IMAGES = np.random.default_rng(0).integers(0, 256, (2, 12, 14), dtype=np.uint8)


def test_the_first_angle_is_the_energy_of_the_column_sums():
    actual = et.radon_descriptors(IMAGES, side=3, angles=5, smoothing=1, tolerance=0)
    assert actual.shape == (2, 5, 12, 14)
    assert actual[1, 0, 6, 4].item() == pytest.approx(np.square(IMAGES[1, 5:8, 3:6].sum(0)).sum())


def test_points_are_x_then_y():
    assert_close(
        et.radon_descriptors(IMAGES, [[[13, 2]]] * 2)[..., 0], et.radon_descriptors(IMAGES)[..., 2, 13]
    )


@pytest.mark.parametrize("points", [None, np.ones((2, 3, 2))])
def test_only_images_with_negative_values_are_exact_by_default(points):
    images = IMAGES - np.array([0.0, 128])[:, None, None]
    actual, exact = et.radon_descriptors(images, points), et.radon_descriptors(images, points, tolerance=0)
    assert actual.dtype == torch.float64
    assert_close(actual[1], exact[1])
    assert_close(et.radon_descriptors(images[1:], None if points is None else points[1:]), exact[1:])
    assert 1e-6 < (actual[0] / exact[0] - 1).abs().max() < 0.01


def test_meta_device():
    assert et.radon_descriptors(torch.empty(2, 9, 9, device="meta")).shape == (2, 37, 9, 9)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"images": IMAGES[0]}, "B, H, W"),
        ({"images": IMAGES[:0]}, "at least one"),
        ({"images": IMAGES * np.nan}, "NaN"),
        ({"images": IMAGES * np.float32(-1e20)}, "overflows"),
        ({"points": [[[1, 1]]]}, r"\(2, P, 2\)"),
        ({"points": [[[2, 13]]] * 2}, "inside"),
        ({"points": [[[np.nan, 1]]] * 2}, "NaN"),
        ({"side": 1}, "side"),
        ({"side": 4.5}, "side"),
        ({"angles": 0}, "angles"),
        ({"smoothing": 4}, "odd"),
        ({"tolerance": np.nan}, "tolerance"),
    ],
)
def test_invalid_input_raises_input_error(arguments, message):
    with pytest.raises(et.InputError, match=message):
        et.radon_descriptors(**{"images": IMAGES} | arguments)
