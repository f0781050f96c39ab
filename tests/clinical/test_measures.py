"""Measures and scores of results whose contours are the simulator's truth."""

from dataclasses import replace

import numpy as np
import pytest
from scipy.spatial.distance import directed_hausdorff

import echotorch as et
from echotorch.training.metrics import summarise_scores
from echotorch.training.scores import score_loop


def simulate_exact_result(view, seed=0, **options):
    loop = et.simulate(view, seed, **{"frames": 6, "lesion": None} | options)
    confidence = np.ones(loop.endocardium.shape[:2], np.float32)
    return loop, et.Segmentation(
        view,
        np.float32(loop.endocardium),
        np.float32(loop.epicardium),
        confidence,
        confidence,
        ((loop.ed, loop.es),),
        (),
        (),
        True,
        False,
        False,
        None,
        np.zeros((3, 2), np.float32),
        loop.cine.frames.shape[1:],
        loop.cine.spacing,
        1.0,
    )


def test_single_plane_measures_match_the_simulator():
    loop, result = simulate_exact_result("4ch")
    np.testing.assert_allclose(result.volumes, loop.volumes, rtol=0.01)
    assert result.ejection_fraction == pytest.approx(loop.ejection_fraction, abs=0.3)


def test_biplane_uses_each_views_own_scale_and_frames():
    (two, a) = simulate_exact_result("2ch", size=(128, 160), frames=11, heart_rate=95)
    (four, b) = simulate_exact_result("4ch")
    study = et.biplane(a, b)
    assert study.edv == pytest.approx(np.sqrt(two.volumes.max() * four.volumes.max()), rel=0.02)
    assert study.ejection_fraction == pytest.approx(four.ejection_fraction, abs=0.5)
    uncalibrated = et.biplane(replace(a, spacing=None), b)
    assert uncalibrated.edv is None
    assert uncalibrated.ejection_fraction == pytest.approx(study.ejection_fraction, abs=0.5)


def test_biplane_withholds_unreliable_results():
    (_, two), (_, four) = simulate_exact_result("2ch"), simulate_exact_result("4ch")
    assert et.biplane(replace(two, reason_codes=(et.Reason.CONTOURS_CROSS,)), four) == et.Biplane(
        None, None, None, ("2ch: the contours cross",)
    )
    assert et.biplane(four, four).ejection_fraction is None


def test_scores_match_known_shift(dice):
    loop, result = simulate_exact_result("4ch")
    labelled = loop.labelled("p")
    assert summarise_scores([score_loop(labelled, result)])["dice"] > 0.99
    shifted = replace(
        result,
        endocardium=result.endocardium + np.float32([30, 0]),
        epicardium=result.epicardium + np.float32([30, 0]),
    )
    score = score_loop(labelled, shifted)
    actual, truth = shifted.masks() == 1, loop.masks() == 1
    np.testing.assert_allclose(score.frames["dice"], dice(actual, truth))
    pixels = directed_hausdorff(np.argwhere(actual[0]), np.argwhere(truth[0]))[0]
    assert score.frames["hausdorff_mm"][0] == pytest.approx(pixels * loop.cine.spacing[0], rel=0.04)
    assert score.frames["landmark_error_mm"][0] == pytest.approx(30 * loop.cine.spacing[0], rel=0.03)
    figures = summarise_scores([score])
    assert figures["diverged"] > 0.5
    assert figures["single_plane_ef_error"] < 1
    assert figures["biplane_ef_error"] is None
