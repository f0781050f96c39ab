"""The bundled model on loops from other scanners."""

import numpy as np
import pytest

import echotorch as et
from echotorch.io.masks import read_masks


@pytest.mark.parametrize(("patient", "frames"), [("0008", 3), ("0010", 2), ("0012", 2)])
def test_whole_cycles_follow_the_published_outline(model, shared, dice, patient, frames):
    stem = shared / f"loops/camus/patient{patient}_4CH_cycle"
    result, outline = model.segment(et.read_cine(f"{stem}.nii.gz")), read_masks(f"{stem}_outline.nii.gz") == 1
    (beat,) = result.beats
    areas = outline.sum((1, 2))  # flat for several frames around their minimum
    assert areas[beat.es] < 1.05 * areas.min()
    assert abs(beat.es - areas.argmin()) <= frames
    assert dice(result.masks() == 1, outline).mean() > 0.85
    assert np.diff(result.relative_sizes, 2).std() < 0.04


def test_a_biplane_pair_matches_its_labels(model, shared, dice):
    stems = [shared / f"loops/camus/patient0001_{view}_half_sequence" for view in ("2CH", "4CH")]
    results = model.segment([et.read_cine(f"{stem}.nii.gz") for stem in stems])
    for stem, result in zip(stems, results, strict=True):
        assert dice(result.masks() == 1, read_masks(f"{stem}_gt.nii.gz") == 1).mean() > 0.9
    assert 55 < et.biplane(*results).ejection_fraction < 72


def test_three_copies_of_one_beat_agree(model, shared):
    fractions = [
        beat.ejection_fraction
        for beat in model.segment(et.read_cine(shared / "loops/clips/a4c-normal.mp4")).beats
    ]
    assert len(fractions) == 3
    assert np.ptp(fractions) < 1


@pytest.mark.parametrize(
    ("name", "left", "right"), [("tamponade", (400, 250), (300, 270)), ("dilated-rv", (440, 240), (310, 240))]
)
def test_the_left_ventricle_is_chosen(model, shared, name, left, right):
    """The points are model-labelled: one in each ventricle."""
    result = model.segment(et.read_cine(shared / f"loops/clips/a4c-{name}.mp4", frames=slice(40)))
    cavity = (result.masks() == 1).mean(0)
    assert result.view == "4ch"
    assert cavity[left[::-1]] > 0.8
    assert cavity[right[::-1]] == 0


@pytest.mark.parametrize(
    "name",
    [
        *(f"clips/{name}.mp4" for name in ("apical-off-axis", "plax", "sax-1", "sax-2")),
        *(
            f"scanners/{name}.dcm"
            for name in ("ge-a3c-colour", "plax-palette-rle", "plax-nonsquare", "philips-probe-in-air")
        ),
    ],
)
def test_other_views_are_declined_with_a_view_reason(model, shared, name):
    result = model.segment(et.read_cine(shared / "loops" / name))
    assert any("view" in reason or "disagrees" in reason for reason in result.reasons)
    assert result.ejection_fraction is None


@pytest.mark.parametrize(
    "name",
    ["clips/lung-1.mp4", "clips/lung-2.mp4", "clips/vena-cava.mp4", "scanners/philips-probe-in-air.dcm"],
)
def test_loops_without_a_heart_report_no_heart(model, shared, name):
    """Only the last of these is new to the model."""
    assert model.segment(et.read_cine(shared / "loops" / name)).reason_codes == (et.Reason.NO_HEART,)


@pytest.mark.parametrize("step", [2, 3, 4])
def test_fast_contraction_is_not_detected_as_zoom(model, shared, step):
    frames = et.read_cine(shared / "loops/clips/a4c-normal.mp4").frames[::step]
    assert len(model.segment(et.Cine(frames, times=np.arange(len(frames)) * 0.015 * step)).beats) == 3


@pytest.mark.parametrize("name", ["E00545", "E00546"])
@pytest.mark.parametrize("has_times", [True, False])
def test_one_beat_from_r_wave_to_r_wave_is_measured(model, shared, name, has_times):
    cine = et.read_cine(shared / f"loops/echopedia/{name}.mp4")
    (beat,) = model.segment(cine if has_times else et.Cine(cine.frames)).beats
    assert 14 <= beat.es <= 20  # the frames with the smallest cavity, model-labelled


def test_whole_cycle_cut_just_before_es_is_measured(model, demo_loop):
    result = model.segment(et.Cine(demo_loop.frames[2:], times=demo_loop.times[2:]))
    assert result.ejection_fraction == pytest.approx(model.segment(demo_loop).ejection_fraction, abs=2)
