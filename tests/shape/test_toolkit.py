"""Gaussianisation, the implicit model and Quamus contours."""

import numpy as np
import pytest
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra.numpy import arrays
from scipy import stats
from scipy.interpolate import BSpline

from echotorch import InputError
from echotorch.features.gaussianised import GaussianisedFeatures, recover_clipped
from echotorch.shape.cyclic import align_cycles
from echotorch.shape.gaussianisation import gaussianiser
from echotorch.shape.implicit import train_implicit_model
from echotorch.shape.outline import outline
from echotorch.shape.phase import Turn, timing_from_turns
from echotorch.shape.quamus import quamus_contour, quamus_landmarks

# A cavity 170 pixels long. A doubled control point puts a corner at each hinge.
APICAL = np.array(
    [[100, 200], [100, 200], [88, 130], [105, 55], [140, 20], [180, 70], [192, 140], [178, 205], [178, 205]]
)
RING = 150 + np.array([[-60, 0], [-40, -48], [5, -62], [50, -40], [58, 10], [35, 52], [-20, 58]])


def test_a_lognormal_variable_becomes_its_logarithm_with_the_same_mean_and_spread():
    normal = np.random.default_rng(0).normal(size=(4000, 2))
    skewed = np.exp(normal) * (1, 30)
    mapped = gaussianiser(skewed).forward(skewed)
    np.testing.assert_allclose([mapped.mean(0), mapped.std(0)], [skewed.mean(0), skewed.std(0)], rtol=1e-3)
    assert np.abs(stats.zscore(mapped) - normal).mean() < 0.03


@given(arrays(float, (6, 2), elements=st.integers(0, 4)), arrays(float, (9, 2), elements=st.floats(-20, 20)))
def test_gaussianising_is_invertible_despite_ties_and_linear_in_the_tails(training, values):
    model = gaussianiser(training)
    np.testing.assert_allclose(model.inverse(model.forward(values)), values, atol=1e-9)
    tails = model.forward(np.array([[-9.0], [-2], [5], [12]]).repeat(2, 1))
    np.testing.assert_allclose(tails[1::2] - tails[::2], 7)


def test_only_clipped_pixels_are_recovered():
    image = np.full((57, 57), 100, np.uint8)
    image[10, 10], image[40, 40], image[20, 20] = 0, 255, 1
    # The window is 3 pixels a side with a sigma of 1.5, which gives its middle this weight.
    own = 1 / (1 + 2 * np.exp(-1 / 4.5)) ** 2
    expected = image.astype(float)
    expected[10, 10], expected[40, 40] = 100 - 100 * own, 100 + 155 * own
    np.testing.assert_allclose(recover_clipped(image), expected, rtol=1e-5)


def test_gaussianised_features_do_not_depend_on_gamma():
    grey = 0.1 + 0.8 * torch.rand(3, 40, 40, generator=torch.Generator().manual_seed(0))
    levels = [
        GaussianisedFeatures().map_grey_levels(
            255 * grey[None] ** gamma, torch.ones(1, 1, 40, 40), torch.ones(1, 3)
        )
        for gamma in (0.5, 2)
    ]
    assert np.abs(np.subtract(*(stats.zscore(each.numpy(), None) for each in levels))).mean() < 0.002


def make_ellipse_cycle(count, es, width, shortening):
    """A cycle that narrows evenly in phase, from frame 0 to frame ``es`` and back."""
    phases = timing_from_turns(count + 1, [Turn(0, True), Turn(es, False), Turn(count, True)]).phases[:-1]
    angles, depth = np.linspace(0, 6, 10), 1 - np.abs(1 - 2 * phases.numpy())
    x = (width - shortening * depth)[:, None] * np.cos(angles)
    return np.stack([x, np.broadcast_to(2 * np.sin(angles), x.shape)], axis=2), phases


def test_the_implicit_model_aligns_ed_and_es_of_loops_of_any_length():
    cycles, phases = zip(
        make_ellipse_cycle(10, 3, 1, 0.3),
        make_ellipse_cycle(17, 8, 1.2, 0.1),
        make_ellipse_cycle(23, 9, 0.8, 0.5),
        strict=True,
    )
    model, aligned = train_implicit_model(cycles, phases, frames=8), align_cycles(cycles)
    extreme_shapes = [cycle[[0, es]] for cycle, es in zip(aligned, (3, 8, 9), strict=True)]
    np.testing.assert_allclose(model.components.mean[[0, 4]], np.mean(extreme_shapes, axis=0), atol=1e-5)
    for shapes, own in zip(aligned, phases, strict=True):
        np.testing.assert_allclose(model.shapes(own, model.coefficients(own, shapes)), shapes, atol=1e-5)


def test_whole_cycle_coefficients_match_pca_projection():
    rng = np.random.default_rng(0)
    cycles, phases = rng.normal(make_ellipse_cycle(4, 2, 1, 0.3)[0], 0.1, (7, 4, 10, 2)), np.arange(4) / 4
    model, unseen = train_implicit_model(cycles[1:], [phases] * 6, frames=4), align_cycles(cycles)[0]
    expected = model.components.coefficients(unseen[None])[:, :3].repeat(4, 0)
    np.testing.assert_allclose(model.coefficients(phases, unseen, 3, whole_cycle=True), expected)
    # A frame on its own can come nearer.
    errors = (
        np.linalg.norm(model.shapes(phases, actual) - unseen.numpy(), axis=(1, 2))
        for actual in (model.coefficients(phases, unseen, 3), expected)
    )
    assert np.less(*errors).all()


def test_invalid_cycles_raise():
    shapes, phases = make_ellipse_cycle(10, 3, 1, 0.3)
    for cycles, times, cause in [
        ([shapes], [phases], "too few samples"),
        ([shapes, shapes[:, 1:]], [phases] * 2, "equal landmark counts"),
        ([shapes, shapes[1:]], [phases] * 2, "one phase for each"),
    ]:
        with pytest.raises(InputError, match=cause):
            train_implicit_model(cycles, times)


def test_a_quamus_contour_is_the_periodic_quadratic_b_spline():
    spline = BSpline(np.arange(-2, len(RING) + 3), np.concatenate([RING, RING[:2]]), 2)
    np.testing.assert_allclose(quamus_contour(RING, 5), spline(np.arange(5 * len(RING)) / 5))


@given(st.integers(0, 6), st.sampled_from([1, -1]), st.booleans())
def test_quamus_landmarks_are_within_a_pixel_however_the_contour_was_drawn(start, direction, closed):
    controls = np.roll(RING if closed else APICAL, start, axis=0)[::direction]
    anchors = [RING[:2].mean(0)] if closed else APICAL[[0, -1]][::direction]
    landmarks = quamus_landmarks(controls, "sax" if closed else "4ch", anchors)
    actual = outline(torch.from_numpy(landmarks), closed).numpy()
    rings = shapely.LinearRing(actual), shapely.LinearRing(quamus_contour(controls, 50))
    assert shapely.hausdorff_distance(*rings) < 1
    assert len(landmarks) == (15 if closed else 25)
    assert np.hypot(*(landmarks[0] - (anchors[0] if closed else APICAL[0]))) < 0.1


def test_quamus_contour_beyond_tolerance_raises():
    angles = np.arange(24) * np.pi / 12
    star = np.stack([np.cos(angles), np.sin(angles)], axis=1) * np.tile([60, 40], 12)[:, None]
    with pytest.raises(InputError, match="landmarks miss"):
        quamus_landmarks(star, "sax", [-55, 0])
    assert len(quamus_landmarks(star, "sax", [-55, 0], tolerance=20)) == 15
