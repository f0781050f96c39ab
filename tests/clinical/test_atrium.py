"""Atrial measures and intervals of half ellipses, whose volumes are known."""

import json
from dataclasses import replace

import numpy as np
import pytest

import echotorch as et
from echotorch.clinical.demographics import PatientDemographics
from echotorch.clinical.loop import Loop
from echotorch.clinical.loop_summary import LoopSummary, summarize_loop
from echotorch.clinical.stage import compute_global_function
from echotorch.core.views import WALLS
from echotorch.report.summary import format_result_summary, serialize_segmentation
from echotorch.segmentation.quality.uncertainty import ErrorModel

ANGLES = np.linspace(0, np.pi, 25)


def make_half_ellipse(radius, length, valve):
    return np.c_[100 - radius * np.cos(ANGLES), valve - length * np.sin(ANGLES)]


def make_result(view, radius=40, **changes):
    """At 0.5 mm a pixel. The valve rises by 10 mm, and the atrium grows from 40 to 50 mm."""
    inner = np.float32([make_half_ellipse(radius, 160, 170), make_half_ellipse(radius, 140, 150)])
    atrium = np.float32([make_half_ellipse(radius, -80, 170), make_half_ellipse(radius, -100, 150)])
    confidence, fields = np.ones((2, 25), np.float32), (((0, 1),), (), (), True, False, False, WALLS[view])
    result = et.Segmentation(
        view, inner, 1.1 * inner - 10, confidence, confidence, *fields, inner[0], (280, 200), (0.5, 0.5), 1.0
    )
    calibration = {"expected_dice": np.float32([0.96, 0.94]), "errors": ErrorModel(1, -1, 200, 100)}
    return replace(result, **{"atrium": atrium, **calibration} | changes)


def test_single_plane_measures():
    result = make_result("4ch")
    assert result.atrial_volume == pytest.approx(2 / 3 * np.pi * 2**2 * 5, rel=0.01)
    assert result.atrial_emptying_fraction == pytest.approx(20, abs=0.1)
    assert result.septal_mapse == result.lateral_mapse == pytest.approx(10 * 160 / np.hypot(160, 40))
    assert result.ejection_fraction_interval == pytest.approx((2.5, 22.5), abs=0.1)
    assert "(90% interval 7 to 18)" in format_result_summary(
        replace(result, errors=ErrorModel(1, -1, 105, None))
    )
    assert np.bincount(result.masks(atrium=True)[1].ravel())[3] == pytest.approx(np.pi * 40 * 50, rel=0.02)
    assert result.masks().max() == 2
    assert make_result("2ch").septal_mapse is None


def test_mapse_follows_walls_of_mirrored_display():
    inner = make_result("4ch").endocardium.copy()
    inner[1, 0, 1] += 20  # the left hinge stays where it was
    plain, mirrored = (make_result("4ch", endocardium=inner, walls=WALLS["4ch"][::step]) for step in (1, -1))
    assert plain.septal_mapse == mirrored.lateral_mapse == 0 < plain.lateral_mapse
    assert make_result("4ch", walls=None).lateral_mapse is None


def test_biplane_measures_survive_serialization():
    results = make_result("2ch", 30, expected_dice=np.float32([0.93, 0.93])), make_result("4ch")
    study = et.biplane(*results)
    assert study.atrial_volume == pytest.approx(2 / 3 * np.pi * 1.5 * 2 * 5, rel=0.01)
    assert study.ejection_fraction_interval == pytest.approx((6.5, 18.5), abs=0.1)
    cine = et.Cine(np.zeros((2, 280, 200), np.uint8), 0.5)
    stored = [LoopSummary(*json.loads(json.dumps(summarize_loop(Loop(cine, result))))) for result in results]
    values = compute_global_function(stored, PatientDemographics(None, 2.0), {}).values
    assert values["atrial_volume_index"] == pytest.approx(study.atrial_volume / 2)
    assert values["ejection_fraction_high"] == pytest.approx(study.ejection_fraction_interval[1])
    assert values["septal_mapse"] == results[1].septal_mapse
    assert [PatientDemographics().compare_with_normal("atrial_volume_index", v) for v in (15, 34, 35)] == [
        "below",
        "within",
        "above",
    ]


@pytest.mark.parametrize(
    "changes", [{"atrium_cut": True}, {"atrium": None}, {"reason_codes": (et.Reason.STILL,)}]
)
def test_cut_or_missing_atrium_gives_no_measure(changes):
    result = make_result("4ch", **changes)
    assert not any(
        value for name, value in serialize_segmentation(result).items() if "atrial" in name or "mapse" in name
    )
    assert et.biplane(make_result("2ch"), result).atrial_volume is None


def test_uncalibrated_loop_gives_only_emptying_fraction():
    result = make_result("4ch", spacing=None)
    assert (
        result.atrial_volume,
        result.septal_mapse,
        et.biplane(make_result("2ch"), result).atrial_volume,
    ) == (None,) * 3
    assert et.biplane(make_result("2ch"), result).atrial_emptying_fraction == pytest.approx(20, abs=0.1)
