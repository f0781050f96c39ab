import numpy as np
import pytest
import torch
from torch.testing import assert_close

from echotorch.features.observation import Hints, LoopBatch
from echotorch.features.radon import RadonFeatures

SECTOR = torch.tensor([[[0, 0], [160, 0], [160, 111], [0, 111]]]) - 0.5
Y, X = np.indices((112, 160)) - np.array([56, 80])[:, None, None]


def compute_maps(image, **hints):
    frames, length = torch.from_numpy(image.astype(np.uint8))[None, None], torch.tensor([1])
    return (
        RadonFeatures()
        .observe(LoopBatch(frames, length, SECTOR, length[None] - 1), Hints(**hints))
        .maps[0, 0]
    )


@pytest.mark.parametrize(("across", "angle"), [(X, 0), (X - Y, 45), (Y, 90), (X + Y, 135)])
def test_wall_response_encodes_its_orientation(across, angle):
    actual = compute_maps(20 + 200 * (np.abs(across) <= 1))[:, 55:57, 79:82].mean((1, 2))
    assert (actual[:2] > 1).all()
    doubled_angle = np.radians(2 * angle)
    assert (
        actual[2:] @ torch.tensor([np.cos(doubled_angle), np.sin(doubled_angle)]).float()
        > 0.95 * actual[2:].norm()
        > 0.1
    )


def test_maps_are_invariant_to_gain():
    image = np.random.default_rng(0).integers(0, 80, X.shape)
    assert_close(compute_maps(3 * image), compute_maps(image), atol=2e-3, rtol=0)


def test_mirroring_is_undone():
    image = 20 + 200 * (np.abs(X - Y) <= 1)
    assert compute_maps(image)[3, 56, 80] * compute_maps(image, mirrored=True)[3, 56, 79] < -0.1


def test_a_blank_loop_gives_finite_maps():
    assert compute_maps(0 * X).isfinite().all()
