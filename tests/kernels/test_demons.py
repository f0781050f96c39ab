from unittest import mock

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from echotorch_kernels import chunks, forces, tables
from echotorch_kernels.compilation import compiled
from echotorch_kernels.demons import demons
from echotorch_kernels.fields import identity, jacobian_determinant
from echotorch_kernels.schedule import Variant
from echotorch_kernels.stencils import gaussian_taps
from echotorch_kernels.variational import variational

VARIANTS = [
    (variational, Variant(iterations=(1, 2, 2))),
    (demons, Variant(forces.THIRION, (40, 40), tolerance=0.02)),
    (demons, Variant(forces.SYMMETRIC, (3,), fluid=1.0, diffeomorphic=True)),
    *(
        (demons, Variant(f, (2, 2), window=2.0))
        for f in (forces.CONTOUR, forces.LUCAS_KANADE, forces.PROBABILISTIC)
    ),
]


def make_pairs(count=3, size=(50, 70), channels=1):
    """Return random textures, and copies that are each shifted by a different amount."""
    noise = np.random.default_rng(0).normal(size=(count, channels, *size))
    fixed = 128 + 300 * ndimage.gaussian_filter(noise, (0, 0, 2, 2))
    moving = np.stack(
        [ndimage.shift(image, (0, -0.7, 0.9 * n), mode="nearest") for n, image in enumerate(fixed)]
    )
    return torch.tensor(fixed).float(), torch.tensor(moving).float()


@pytest.mark.parametrize("sigma", [0.8, 1.5, 3.0])
def test_classic_demons_matches_simpleitk(sigma):
    fixed, moving = (images[2:] for images in make_pairs())
    reference_filter = sitk.DemonsRegistrationFilter()
    reference_filter.SetNumberOfIterations(50)
    reference_filter.SetStandardDeviations(sigma)
    reference_filter.SetMaximumRMSError(0)
    expected = sitk.GetArrayFromImage(
        reference_filter.Execute(*(sitk.GetImageFromArray(x[0, 0].numpy()) for x in (fixed, moving)))
    )
    error = np.linalg.norm(
        demons(fixed, moving, Variant(sigma=sigma))[0].permute(1, 2, 0).numpy() - expected, axis=2
    )
    assert error.mean() < 1e-3
    assert error.max() < 0.05


@pytest.mark.parametrize(("run", "settings"), VARIANTS)
def test_result_is_independent_of_batch(run, settings):
    fixed, moving = (images.double() for images in make_pairs(channels=2))
    torch.testing.assert_close(run(fixed, moving, settings)[1:2], run(fixed[1:2], moving[1:2], settings))


@pytest.mark.parametrize(("run", "settings"), [*VARIANTS, (demons, Variant(forces.LABEL, (2,), window=2.0))])
def test_runs_without_host_reads(run, settings):
    images = torch.empty(2, 2, 40, 50, device="meta")
    once = settings._replace(iterations=(1,) * len(settings.iterations))
    assert run(images, images, once, images[:, :1]).shape == (2, 2, 40, 50)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="no CUDA GPU")
@pytest.mark.parametrize(("run", "settings"), VARIANTS)
def test_cuda_matches_cpu(run, settings):
    fixed, moving = make_pairs()
    assert (
        run(fixed.cuda(), moving.cuda(), settings).cpu() - run(fixed, moving, settings)
    ).abs().mean() < 0.01


@pytest.mark.parametrize("run", [demons, variational])
def test_new_sizes_do_not_recompile(monkeypatch, run):
    monkeypatch.setattr(chunks, "_CACHED_ELEMENTS_PER_THREAD", 1)  # many chunks, and pairs left over
    settings, first, second = (
        Variant(iterations=(3, 1), sigma=1.2),
        make_pairs(2, (24, 24)),
        make_pairs(7, (21, 30)),
    )
    with compiled("aot_eager"):
        run(*first, settings)
        with torch.compiler.set_stance("fail_on_recompile"):
            actual = run(*second, settings)
    torch.testing.assert_close(actual, run(*second, settings), atol=1e-3, rtol=0)


def test_compiled_demons_on_uint8_matches_float():
    settings, (fixed, moving) = (
        Variant(iterations=(9,), sigma=0),
        (x.clamp(0, 255).round() for x in make_pairs(channels=2)),
    )
    with compiled("eager"):
        actual = demons(fixed, moving.byte(), settings)
    assert (actual - demons(fixed, moving, settings)).abs().mean() < 1e-4


@given(st.integers(0, 10_000), st.booleans(), st.sampled_from([0.25, 1, 1e6]))
def test_look_up_matches_scipy_inside_and_outside_image(seed, as_bytes, unit):
    rng = np.random.default_rng(seed)
    images = torch.tensor(rng.integers(256, size=(2, 2, 5, 7), dtype=np.uint8))
    table = tables.packed(images, torch.eye(2)[[1, 1], :, None, None] if as_bytes else None)
    field = torch.tensor(rng.integers(-9, 10, (2, 2, 5, 7)) * unit).float()
    with mock.patch("torch.compiler.is_compiling", return_value=True):
        actual = tables.look_up(images.float(), table, field.split(1, 1), identity(field))[0]
    positions = (field + identity(field))[1].flip(0)
    expected = ndimage.map_coordinates(images[1, 1].double(), positions, order=1, mode="nearest")
    np.testing.assert_allclose(actual[1, 1], expected, atol=1e-4)


@pytest.mark.parametrize("grey", [0.0, 7.3, 1e6])
def test_constant_images_give_zero_field(grey):
    flat = torch.full((1, 1, 37, 45), grey)
    assert not variational(flat, flat, Variant(iterations=(2, 2))).any()


def test_variational_is_invariant_to_intensity_scale():
    (fixed, moving), settings = make_pairs(), Variant(iterations=(1, 2))
    actual = variational(fixed / 1000 + 3, moving / 1000 + 3, settings)
    torch.testing.assert_close(actual, variational(fixed, moving, settings), atol=0.01, rtol=0)


def test_stops_after_three_iterations_under_tolerance():
    images = make_pairs()
    stopped = demons(*images, Variant(iterations=(50,), tolerance=10.0))
    torch.testing.assert_close(stopped, demons(*images, Variant(iterations=(3,))))


def test_probabilistic_force_is_smallest_eigenvector():
    fixed, warped = ((images[1:2].double() - 128) / 40 for images in make_pairs())
    window = gaussian_taps(2.0, discrete=True)
    state = forces.State(fixed, warped, torch.ones_like(fixed), window)
    y, x = np.gradient((fixed + warped)[0, 0].numpy() / 2)
    radius = len(window) // 2
    rows = np.stack([x, y, (warped - fixed)[0, 0].numpy()])[
        :, 20 - radius : 21 + radius, 30 - radius : 31 + radius
    ]
    tensor = np.einsum("iyx,jyx,y,x->ij", rows, rows, window, window)
    vector = np.linalg.eigh(tensor + (forces._DAMPING + tensor[2, 2]) * np.diag([1, 1, 0]))[1][:, 0]
    actual = [plane[0, 0, 20, 30] for plane in forces.PROBABILISTIC.push(state, ())]
    np.testing.assert_allclose(actual, vector[:2] / vector[2], atol=1e-4)


def test_unrelated_images_do_not_fold_the_variational_field():
    fixed, _ = make_pairs(4, (96, 96))
    assert (
        jacobian_determinant(
            variational(fixed, fixed.roll(1, 0), Variant(iterations=(4, 4, 4), stiffness=0.01))
        ).min()
        > 0
    )
