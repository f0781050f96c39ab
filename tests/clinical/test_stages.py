"""Global values, and which loops are measured together."""

from dataclasses import replace
from functools import cache
from pathlib import Path

import numpy as np
import pytest

import echotorch as et
from echotorch.clinical.analysis import analyze_loops
from echotorch.clinical.demographics import make_demographics
from echotorch.clinical.loop import Loop
from echotorch.core.reasons import Review
from echotorch.datasets.study import Source
from tests.clinical.test_lesions import make_true_loop


@cache
def simulate_view(view, rate=60, ef=60):
    options = {"frames": 4, "beats": 2, "size": (48, 64), "lesion": None}
    return et.simulate(view, 3, heart_rate=rate, ejection_fraction=ef, **options)


def make_loop(view, rate=60, ef=60, identified=True, **tags):
    source = Source(1, Path(f"{view}.mp4"), identified=identified, **tags)
    return replace(make_true_loop(simulate_view(view, rate, ef)), source=source)


def test_global_values_match_the_simulator():
    views = [simulate_view("2ch", 58), simulate_view("4ch", 66)]
    (stage,) = analyze_loops([make_true_loop(view) for view in views], make_demographics("F", 180, 80)).stages
    edv = np.sqrt(views[0].volumes.max() * views[1].volumes.max())
    expected = {
        "ejection_fraction": 60,
        "edv": edv,
        "stroke_volume": 0.6 * edv,
        "esv_index": 0.4 * edv / 2,
        "heart_rate": 62,
        "cardiac_output": 0.6 * edv * 62 / 1000,
        "global_longitudinal_strain": np.mean([view.strain.min() for view in views]),
    }
    assert {name: stage.values[name] for name in expected} == pytest.approx(expected, rel=0.02)
    assert (stage.method, stage.strain_method, stage.foreshortened) == ("biplane", "contour", None)


def test_foreshortened_long_axis_is_flagged():
    two = make_loop("2ch")
    shrunk = replace(two.result, spacing=tuple(0.85 * np.array(two.result.spacing)))
    (stage,) = analyze_loops([replace(two, result=shrunk), make_loop("4ch")]).stages
    assert stage.foreshortened == "2ch"
    assert stage.values["long_axis_difference"] == pytest.approx(15, abs=1)


def test_distant_heart_rates_are_not_paired():
    untimed = make_loop("2ch")
    untimed = replace(untimed, cine=et.Cine(untimed.cine.frames))
    loops = [make_loop("4ch", 130, 75), make_loop("2ch", 64), untimed, make_loop("4ch", 60)]
    rest, stress, unknown = analyze_loops(loops).stages
    assert [(s.method, s.resting) for s in (rest, stress, unknown)] == [
        ("biplane", True),
        ("single-plane", False),
        ("single-plane", False),
    ]
    assert [s.values["ejection_fraction"] for s in (rest, stress)] == pytest.approx([60, 75], abs=1)


def test_heart_rate_does_not_split_unidentified_files():
    with pytest.raises(et.InputError, match=r"several patients.*64 bpm: 2ch\.mp4; 130 bpm: 4ch\.mp4"):
        analyze_loops([make_loop("4ch", 130, 75, identified=False), make_loop("2ch", 64, identified=False)])
    (stage,) = analyze_loops(
        [make_loop("4ch", identified=False), make_loop("2ch", 64, identified=False)]
    ).stages
    assert stage.method == "biplane"


def test_stage_tags_split_loops_and_select_scores():
    loops = [
        make_loop("4ch", stage=2, stage_name="peak"),
        make_loop("2ch", stage=1, stage_name="rest"),
        make_loop("4ch"),
    ]
    stages = analyze_loops(loops, scores={"peak": {1: 3, 2: 2}, "1": {1: 1}}).stages
    assert [(s.name, s.method) for s in stages[:2]] == [("Rest", "single-plane"), ("Peak", "single-plane")]
    assert [s.values.get("wall_motion_score_index") for s in stages] == [1, 2.5, None]
    with pytest.raises(et.InputError, match="stage column"):
        analyze_loops(loops, scores={"": {1: 1}})


def test_highest_confidence_loop_of_view_is_selected():
    clear = make_loop("4ch")
    faint = replace(clear, result=replace(clear.result, confidence=clear.result.confidence / 2))
    broken = Loop(clear.cine, replace(clear.result, reason_codes=(et.Reason.CONTOURS_CROSS,)))
    analysis = analyze_loops([faint, broken, clear])
    assert analysis.stages[0].loops == {"4ch": clear}
    assert [bool(source.skipped) for source in analysis.sources] == [True, False]
    assert analysis.rejected == ("the contours cross",)


@pytest.mark.parametrize(
    ("view", "changes", "message"),
    [("2ch", {"view_disputed": True}, "may be of another view"), ("3ch", {"validated": False}, "no labels")],
)
def test_uncertain_view_has_no_value_until_accepted(view, changes, message):
    original = make_loop(view)
    analysis = analyze_loops(
        [replace(original, result=replace(original.result, **changes)), make_loop("4ch")]
    )
    assert (list(analysis.stages[0].loops), analysis.stages[0].volume_views) == (["4ch"], ("4ch",))
    assert message in analysis.declined[0].reasons[0]
    accepted = replace(
        original, result=replace(original.result, **changes, confirmed=True, review=Review.ACCEPTED)
    )
    (stage,) = analyze_loops(
        [accepted, make_loop("4ch"), make_loop("2ch" if view == "3ch" else "3ch")]
    ).stages
    assert (stage.strain_views, stage.review) == (("4ch", "2ch", "3ch"), "automatic and accepted")


@pytest.mark.parametrize(("is_confident", "view"), [(True, "4ch"), (False, "2ch")])
def test_file_name_selects_view_only_if_recognition_is_uncertain(model, is_confident, view):
    original = make_loop("4ch")
    named = Loop.from_source(
        original.cine, replace(original.result, view_sure=is_confident), model, Source(1, Path(), "2ch"), None
    )
    assert (named.view, named.result.ejection_fraction) == (view, original.result.ejection_fraction)


def test_normal_ranges_depend_on_sex_and_rounded_value():
    comparisons = [
        make_demographics(sex).compare_with_normal("ejection_fraction", 51.6) for sex in ("m", "female", None)
    ]
    assert comparisons == ["within", "below", None]


@pytest.mark.parametrize(
    "arguments", [{"height": 1.8, "weight": 80}, {"height": 180}, {"bsa": float("nan")}, {"sex": "x"}]
)
def test_invalid_demographics_are_rejected(arguments):
    with pytest.raises(et.InputError):
        make_demographics(**arguments)
