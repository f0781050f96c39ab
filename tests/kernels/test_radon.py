import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from skimage.transform import radon as sinogram
from torch.testing import assert_close

from echotorch_kernels import radon
from echotorch_kernels.compilation import compiled


def make_noise(*shape, seed=0, dtype=torch.float32):
    return torch.rand(shape, generator=torch.Generator().manual_seed(seed), dtype=dtype)


def compute_reference_descriptors(image, pixels, side=10, angles=37, smoothing=5):
    """Return scikit-image's descriptors (K, P), with the patch centred on an odd number of bins."""
    bins = math.ceil(math.sqrt(2) * side) | 1
    padded, before, columns = np.pad(image.double().numpy(), side, "reflect"), bins // 2 - side // 2, []
    for x, y in np.add(pixels, side - side // 2):
        patch, theta = padded[y : y + side, x : x + side], np.arange(angles) * 180 / angles
        if side == 10:
            rays = sinogram(patch, theta, circle=False)
        else:
            rays = sinogram(np.pad(patch, (before, bins - side - before)), theta)
        columns.append(
            [np.square(np.convolve(ray, np.ones(smoothing) / smoothing, "same")).sum() for ray in rays.T]
        )
    return torch.tensor(columns).T


PIXELS = [(0, 0), (22, 0), (0, 16), (22, 16), (3, 8), (11, 9)]
X, Y = np.transpose(PIXELS)


@pytest.mark.filterwarnings("ignore:Radon transform")
@pytest.mark.parametrize("options", [(10, 37, 5), (7, 12, 3), (8, 2, 1), (5, 1, 5), (2, 4, 1)])
def test_exact_descriptors_match_scikit_image(options):
    images = make_noise(1, 17, 23, dtype=torch.float64) - 0.5
    assert_close(
        radon.descriptors(images, *options, 0)[0][:, Y, X],
        compute_reference_descriptors(images[0], PIXELS, *options),
    )


def test_default_tolerance_is_within_one_percent_on_speckle():
    images = (-make_noise(1, 17, 23).log()).sqrt()
    actual = radon.descriptors(images)[0][:, Y, X]
    assert_close(actual, compute_reference_descriptors(images[0], PIXELS).float(), rtol=0.01, atol=0)


def test_descriptor_of_line_peaks_at_its_angle():
    images = torch.zeros(3, 21, 21)
    images[0, :, 10], images[1, 10], images[2] = 1, 1, torch.eye(21)
    assert radon.descriptors(images, 11, 4, 1, 0)[..., 10, 10].argmax(1).tolist() == [0, 2, 1]


@pytest.mark.parametrize("size", [(1, 1), (2, 3), (4, 30)])
def test_images_smaller_than_patch_are_reflected_repeatedly(size):
    images = make_noise(1, *size)
    assert_close(
        radon.descriptors(images, tolerance=0)[0, :, 0, :1],
        compute_reference_descriptors(images[0], [(0, 0)]).float(),
    )


@given(st.integers(1, 4), st.integers(1, 30), st.integers(1, 30), st.integers(2, 11), st.integers(0, 99))
def test_points_agree_with_the_dense_map(batch, height, width, side, seed):
    images = make_noise(batch, height, width, seed=seed)
    points = make_noise(batch, 7, 2, seed=seed) * torch.tensor([width - 1, height - 1])
    x, y = points.round().long().unbind(-1)
    dense = radon.descriptors(images, side, 6)[torch.arange(batch)[:, None], :, y, x].mT
    assert_close(radon.descriptors_at(images, points, side, 6), dense, rtol=1e-5, atol=1e-5)


@pytest.mark.parametrize("responses", [1, 20_000, 200_000])
def test_result_is_independent_of_batch_and_chunk_size(monkeypatch, responses):
    images, points = make_noise(3, 17, 23), 16 * make_noise(3, 120, 2)
    dense = torch.cat([radon.descriptors(image[None]) for image in images])
    sparse = radon.descriptors_at(images, points)
    monkeypatch.setattr(radon, "_CPU_RESPONSES", responses)
    assert_close(radon.descriptors(images), dense)
    assert_close(radon.descriptors_at(images, points), sparse)


def test_gradcheck_passes_after_inference_mode():
    images = make_noise(2, 4, 5, dtype=torch.float64)
    with torch.inference_mode():
        radon.descriptors(images, 4, 3, 3)
    assert torch.autograd.gradcheck(lambda x: radon.descriptors(x, 4, 3, 3), images.requires_grad_())


def test_runs_on_meta_device():
    images = torch.empty(2, 20, 30, device="meta")
    assert radon.descriptors(images).shape == (2, 37, 20, 30)
    assert radon.descriptors_at(images, torch.empty(2, 5, 2, device="meta")).shape == (2, 37, 5)


def test_new_sizes_do_not_recompile(monkeypatch):
    monkeypatch.setattr(radon, "_CPU_RESPONSES", 20_000)  # bands of a few rows, and a row left over
    images = make_noise(3, 17, 23)
    with compiled("aot_eager"):
        radon.descriptors(make_noise(1, 12, 12))
        with torch.compiler.set_stance("fail_on_recompile"):
            actual = radon.descriptors(images)
    assert_close(actual, radon.descriptors(images))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda_matches_cpu():
    images, points = make_noise(3, 40, 50), 39 * make_noise(3, 9, 2)
    assert_close(radon.descriptors(images.cuda()).cpu(), radon.descriptors(images), rtol=1e-5, atol=0)
    actual = radon.descriptors_at(images.cuda(), points.cuda()).cpu()
    assert_close(actual, radon.descriptors_at(images, points), rtol=1e-5, atol=0)
