"""Speckle fusion against known motion."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

import echotorch as et
from echotorch.core.landmark_layout import LandmarkLayout
from echotorch.segmentation.fit.temporal_fusion import SpeckleFusion
from echotorch_kernels.contours import rasterise

ANGLES = np.linspace(0, np.pi, 25)
ARCS = [np.c_[48 - (22 + wall) * np.cos(ANGLES), 102 - (72 + wall) * np.sin(ANGLES)] for wall in (0, 9)]
SHAPE = torch.tensor(np.concatenate(ARCS)).float()
FRAME_COUNT = 16


def make_speckle(seed):
    texture = ndimage.gaussian_filter(np.random.default_rng(seed).normal(size=(128, 96)), 1.2)
    return texture / texture.std()


def make_moving_loop(path):
    """Return images of one speckle pattern, and shapes that move with it, along ``path`` (T, 2) of (x, y)."""
    images = np.stack([ndimage.shift(make_speckle(0), position[::-1], mode="wrap") for position in path])
    return torch.tensor(images).float()[None], (SHAPE + torch.tensor(path).float()[:, None])[None]


def fuse_shapes(images, shapes, length=FRAME_COUNT):
    steps = torch.full(shapes.shape[:2], 0.06)
    return SpeckleFusion(LandmarkLayout(25), False)(images, shapes, torch.tensor([length]), steps)


@given(st.floats(-0.5, 0.5), st.floats(-0.5, 0.5))
def test_residual_motion_of_static_contours_equals_the_image_shift(x, y):
    strip, (images, _) = (
        SpeckleFusion(LandmarkLayout(25), False).strip,
        make_moving_loop(np.array([[0, 0], [x, y]])),
    )
    shapes = SHAPE.expand(1, 2, -1, -1)
    (directions, direction_lengths), strips = (
        strip.compute_directions(shapes[:, :1]),
        strip.unwrap(images, shapes),
    )
    motion = strip.estimate_residual_motion(strips[:, :1], strips[:, 1:], direction_lengths)
    np.testing.assert_allclose((motion.shift[..., None] * directions).sum(-2).mean(2)[0, 0], [x, y], atol=0.1)
    assert motion.match.min() > 0.7


def test_brightness_change_gives_no_motion():
    inside = 1 - rasterise(SHAPE[:25], (128, 96)).float().numpy()
    still = make_speckle(0) + 3 * ndimage.gaussian_filter(inside, 2)
    strip, shapes = SpeckleFusion(LandmarkLayout(25), False).strip, SHAPE.expand(1, 2, -1, -1)
    strips = strip.unwrap(torch.tensor(np.stack([still, still + 0.5])).float()[None], shapes)
    assert (
        strip.estimate_residual_motion(
            strips[:, :1], strips[:, 1:], strip.compute_directions(shapes[:, :1])[1]
        )
        .shift.abs()
        .max()
        < 0.01
    )


@pytest.fixture(scope="module")
def loop_with_jump():
    """A wall that moves steadily, and a fit that jumps off it for three frames."""
    images, truth = make_moving_loop(np.linspace(-1, 1, FRAME_COUNT)[:, None] * [5, 7])
    fitted = truth.clone()
    fitted[0, 7:10, :, 0] += 0.8
    return images, truth, fitted


def test_fusion_removes_a_jump_of_the_fit(loop_with_jump):
    images, truth, fitted = loop_with_jump
    assert (fuse_shapes(images, fitted)[0] - truth)[0, 8].norm(dim=1).mean() < 0.35


def test_causal_fusion_removes_a_jump_of_the_fit(loop_with_jump):
    (images, truth, fitted), fusion = loop_with_jump, SpeckleFusion(LandmarkLayout(25), False)
    state = fusion.begin(images[:, :1], fitted[:, :1])
    for frame in range(9):
        state, shapes, _ = fusion.advance(
            state, images[:, frame, None], fitted[:, frame, None], torch.tensor(0.06)
        )
    assert (shapes - truth[:, 8]).norm(dim=-1).mean() < 0.4


def test_unmatched_speckle_leaves_the_fit_unchanged(loop_with_jump):
    noise, (_, truth, _) = (
        torch.tensor(np.stack([make_speckle(n) for n in range(FRAME_COUNT)])).float()[None],
        loop_with_jump,
    )
    shapes, match = fuse_shapes(noise, truth)
    assert (shapes - truth).norm(dim=-1).mean() < 0.15
    assert match.mean().abs() < 0.15


def test_fusion_is_skipped_for_two_frames(model, demo_loop):
    pair = et.Cine(demo_loop.frames[[19, 3]], ed=0, es=1)
    result = model.segment(pair)
    np.testing.assert_allclose(result.endocardium, model.segment(pair, speckle=False).endocardium, atol=1e-3)
    assert result.match is None


def test_small_correction_preserves_the_strain(model, demo_loop):
    result = model.segment(demo_loop)
    displaced = result.endocardium[(ed := result.contractions[0][0])].copy()
    displaced[3:6, 0] -= 1
    before, after = (
        et.track(demo_loop, each)
        for each in (result, model.segment(demo_loop, corrections=[et.Tracing(ed, displaced)]))
    )
    assert after.global_strain == pytest.approx(before.global_strain, abs=1)


def test_contours_and_strain_come_from_one_result(model, demo_loop):
    result = model.segment(demo_loop)
    tracking = et.track(demo_loop, result)
    np.testing.assert_array_equal(tracking.points, result.endocardium)
    lengths = np.linalg.norm(np.diff(result.endocardium[list(result.contractions[0])], axis=1), axis=2).sum(1)
    assert tracking.method == "speckle"
    assert tracking.global_strain == pytest.approx(100 * (lengths[1] / lengths[0] - 1), abs=1e-3)


@pytest.fixture(scope="module")
def fast_loop():
    return et.simulate("4ch", 3, frames=45, heart_rate=80, ejection_fraction=60)


@pytest.mark.parametrize(("count", "rate"), [(45, 60), (44, 60), (44, 90)])
def test_strided_inference_preserves_accuracy(model, fast_loop, count, rate):
    batch_sizes, frames = [], fast_loop.cine.frames[:count]
    unstrided = model.segment(et.Cine(frames))
    hook = model.features.tissue.register_forward_pre_hook(
        lambda _, inputs: batch_sizes.append(len(inputs[0]))
    )
    strided = model.segment(et.Cine(frames, times=np.arange(count) / rate))
    hook.remove()
    assert sum(batch_sizes) <= count * 30 / rate + 2
    strided_errors, unstrided_errors = (
        np.linalg.norm(r.endocardium - fast_loop.endocardium[:count], axis=-1).mean(1)
        for r in (strided, unstrided)
    )
    assert strided_errors.mean() < 1.05 * unstrided_errors.mean()
    assert (strided_errors - unstrided_errors).max() < 1


def test_strided_batch_equals_single_loops(model, fast_loop):
    cines = [
        et.Cine(fast_loop.cine.frames[:count], times=np.arange(count) / rate)
        for count, rate in ((45, 60), (40, 60), (42, 30))
    ]
    for cine, result in zip(cines, model.segment(cines), strict=True):
        np.testing.assert_allclose(result.endocardium, model.segment(cine).endocardium, atol=0.05)


def test_strided_maps_are_not_interpolated_across_a_cut(model, fast_loop):
    frames = fast_loop.cine.frames[[*range(22, 40), *range(16, 40)]]  # from late filling back to end-systole
    results = (model.segment(et.Cine(frames, times=times)) for times in (None, np.arange(42) / 60))
    unstrided, strided = ((result.masks() == 1).sum((1, 2)) for result in results)
    assert strided[17] == pytest.approx(unstrided[17], abs=(unstrided[17] - unstrided[18]) / 6)


@pytest.mark.parametrize("options", [{"speckle": False}, {"whole_cycle": False}, {"warp": "shape"}])
def test_stride_is_disabled_without_fusion(model, fast_loop, options):
    timed, untimed = (
        model.segment(et.Cine(fast_loop.cine.frames, times=times), **options)
        for times in (np.arange(45) / 60, None)
    )
    np.testing.assert_array_equal(timed.endocardium, untimed.endocardium)
