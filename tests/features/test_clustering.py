import numpy as np
import pytest
import torch
from scipy.ndimage import binary_erosion

import echotorch as et
from echotorch_kernels.contours import rasterise


def add_speckle(levels, seed=0):
    return np.clip(levels * np.random.default_rng(seed).rayleigh(0.8, levels.shape), 0, 255).astype(np.uint8)


@pytest.fixture(scope="module")
def loop():
    return et.simulate("4ch", seed=1, frames=4, size=(160, 200))


@pytest.mark.parametrize("seed", range(4))
def test_a_small_dark_disc_in_fully_developed_speckle(seed):
    disc = np.hypot(*(np.indices((96, 96)) - 47.5)) < 14
    blood = et.cluster(add_speckle(np.where(disc, 20, 80), seed), seed=seed, whole_frame=True).blood[0]
    assert 2 * (blood & disc).sum() / (blood.sum() + disc.sum()) > 0.87


@pytest.mark.parametrize("seed", range(3))
def test_labels_rise_with_brightness_and_mean_the_same_in_every_frame(seed):
    levels = np.array([[70, 15, 130], [130, 130, 70], [15, 15, 15]]).repeat(40, 1)[:, None].repeat(30, 1)
    clustering = et.cluster(add_speckle(levels), 3, seed=seed, whole_frame=True)
    assert clustering.labels[:, 15, 20::40].tolist() == [[2, 1, 3], [3, 3, 2], [1, 1, 1]]
    assert clustering.centroids.shape == (3, 37)


def test_a_simulated_cavity_is_blood(loop):
    labels = et.cluster(loop.cine).labels
    cavity = rasterise(torch.as_tensor(loop.endocardium), (160, 200)).numpy()
    assert (labels[binary_erosion(cavity, np.ones((1, 7, 7)))] == 1).mean() > 0.9
    assert (labels == 2).mean() > 0.05


def test_text_outside_the_sector_is_ignored():
    frames = np.zeros((4, 80, 100), np.uint8)
    frames[:, 10:70, 30:90] = add_speckle(np.full((4, 60, 60), [30] * 30 + [90] * 30))
    expected = et.cluster(frames).labels
    frames[:, 20:60:2, 5:28] = 255
    assert not expected[..., :29].any()
    assert (expected[:, 12:68, 85:89] == 2).all()
    assert np.array_equal(et.cluster(frames).labels, expected)


def test_frames_smaller_than_the_patch():
    frames = np.stack([np.full((8, 8), level, np.uint8) for level in (200, 10)])
    assert (et.cluster(frames).labels.T == [2, 1]).all()
    with pytest.raises(et.InputError, match="too few distinct patches for 9"):
        et.cluster(frames, 9)


@pytest.mark.parametrize(
    ("frames", "options", "message"),
    [
        (np.full((2, 20, 20), 7), {}, "one grey level"),
        (np.full((2, 20, 20), np.nan), {}, "NaN"),
        ([np.eye(20), np.eye(21)], {}, "same size"),
        (np.eye(5), {}, "too small"),
        (np.eye(20), {"clusters": 1}, "clusters"),
        (np.eye(20), {"seed": -1}, "seed"),
        (np.eye(20), {"side": 0}, "side"),
    ],
)
def test_invalid_input_raises_input_error(frames, options, message):
    with pytest.raises(et.InputError, match=message):
        et.cluster(frames, **options)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
def test_cuda_matches_the_cpu(loop):
    clustering = et.cluster(loop.cine, device=torch.device("cuda"))
    assert (clustering.labels == et.cluster(loop.cine).labels).mean() > 0.995
