"""A reader's decisions, from the file to the values."""

import json
import shutil
import zipfile
from dataclasses import replace
from hashlib import sha256
from pathlib import Path

import numpy as np
import pytest
from pydicom.data import get_testdata_file

import echotorch as et
from echotorch.clinical.loop import Loop
from echotorch.io.decisions import ConflictError, Decision, Decisions, Edits, hash_input_path
from echotorch.io.fingerprints import compute_fingerprint
from echotorch.io.masks import write_masks
from echotorch.segmentation.corrected_masks import read_corrections
from echotorch.segmentation.reviewed import as_accepted, make_acceptance, segment_reviewed

LOOP = Path(get_testdata_file("examples_ybr_color.dcm", download=False))


@pytest.fixture(scope="module")
def result(model, demo_loop):
    return model.segment(demo_loop)


def test_decisions_are_keyed_by_file_content(tmp_path):
    decisions, content = Decisions(tmp_path / "decisions"), compute_fingerprint(LOOP)
    assert content == (sha256(LOOP.read_bytes()).hexdigest(), LOOP.stat().st_size)
    decisions.save(content, Decision(Edits(ed=0, es=3, mirrored=False)), LOOP)
    with zipfile.ZipFile(tmp_path / "a.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(LOOP, "IM1")
    (tmp_path / "changed").write_bytes(LOOP.read_bytes()[:-9] + b"123456789")
    for same in (shutil.copy(LOOP, tmp_path / "renamed"), tmp_path / "a.zip" / "IM1", tmp_path / "a.zip"):
        edits = decisions.find(same).edits
        assert (edits.ed, edits.es, edits.mirrored, edits.view) == (0, 3, False, None)
    assert decisions.find(tmp_path / "changed") is None
    assert LOOP.stem not in decisions.get_path(content).read_text()


def test_stale_decision_is_refused_and_reformatted_file_is_read(tmp_path):
    decisions, content = Decisions(tmp_path), compute_fingerprint(LOOP)
    decisions.save(content, Decision(rejected=True), LOOP)
    with pytest.raises(ConflictError):
        decisions.save(content, Decision(Edits(view="2ch")), LOOP)
    record = json.loads(decisions.get_path(content).read_text())
    for indent in (None, 2):
        assert [(each.path_hash, each.sign_off) for _, each in decisions.iter_statuses()] == [
            (hash_input_path(LOOP), "rejected")
        ]
        decisions.get_path(content).write_text(json.dumps(record, indent=indent))
    decisions.get_path(content).write_text(json.dumps(record | {"edits": {"ed": "3"}}))
    with pytest.raises(et.InputError, match=r'\.json: "ed" must hold whole numbers'):
        decisions.find(LOOP)


def test_accepted_contours_override_the_fit(model, demo_loop, result, tmp_path):
    frame = result.typical_beat.ed
    wider = result.endocardium.copy()
    wider[frame, 14:] += (2, 0)
    reviewed = replace(result, endocardium=wider, match=result.match / 2)
    assert reviewed.ejection_fraction > result.ejection_fraction + 0.5
    decisions = Decisions(tmp_path)
    decisions.save(compute_fingerprint(LOOP), Decision(accepted=make_acceptance(reviewed, ())), LOOP)
    actual = segment_reviewed(model, demo_loop, decisions.find(LOOP), "2ch", mirrored=True)
    np.testing.assert_allclose(actual.endocardium, wider, atol=0.006)
    np.testing.assert_allclose(actual.match, reviewed.match, atol=1e-3)
    assert actual.ejection_fraction == pytest.approx(reviewed.ejection_fraction, abs=0.02)
    assert (actual.review, actual.view, actual.walls) == ("accepted", "4ch", result.walls)


def test_cached_fit_gives_identical_results(model, demo_loop, result):
    fits, moved = {}, [et.Tracing(19, result.endocardium[19] + 2)]
    flipped = et.Cine(demo_loop.frames[..., ::-1])
    for cine, options in [
        (demo_loop, {"corrections": moved}),
        (demo_loop, {}),
        (demo_loop, {"mirrored": True}),
        (flipped, {"mirrored": True}),
    ]:
        cached, uncached = model.segment(cine, fits=fits, **options), model.segment(cine, **options)
        np.testing.assert_array_equal(cached.endocardium, uncached.endocardium)


def test_review_status_follows_the_decision(model, demo_loop, result):
    rejected = segment_reviewed(model, demo_loop, Decision(Edits(ed=19, es=3), rejected=True))
    assert (rejected.review, rejected.ejection_fraction, rejected.beats) == ("rejected", None, ())
    edited = segment_reviewed(model, demo_loop, Decision(Edits(ed=19, es=3)), ed=20, es=4)
    assert (edited.review, edited.contractions) == ("edited", ((19, 3),))
    none_left = segment_reviewed(model, demo_loop, Decision(Edits(excluded_frames=tuple(range(30)))))
    assert none_left.reason_codes == (et.Reason.NO_CONTRACTION,)
    assert result.review == "automatic"


def test_excluded_beat_counts_for_the_heart_rate_and_added_beat_is_kept(model, demo_loop):
    cycle = np.concatenate([demo_loop.frames[19:2:-1], demo_loop.frames[4:19]])[::2]
    cine, fits = et.Cine(np.tile(cycle, (4, 1, 1))[10:], times=np.arange(54) / 16), {}
    first, middle, last = model.segment(cine, fits=fits).contractions
    added = (first[0] + 1, first[1])
    actual = segment_reviewed(
        model, cine, Decision(Edits(beats=(added,), excluded_frames=middle[1:])), fits=fits
    )
    assert actual.contractions == (added, last)
    assert Loop(cine, actual).heart_rate == pytest.approx(60, abs=2)
    accepted = Decision(accepted=make_acceptance(actual, ()))
    assert Loop(cine, segment_reviewed(model, cine, accepted)).heart_rate == pytest.approx(60, abs=2)


def test_acceptance_overrules_only_non_blocking_reasons(demo_loop, result):
    declined = replace(result, reason_codes=(et.Reason.OUTFLOW_TRACT, et.Reason.POOR_FIT), walls=None)
    (ed, es), *_ = result.contractions
    with pytest.raises(et.InputError, match="first correct or confirm its ED and its ES"):
        make_acceptance(declined, [ed])
    accepted = make_acceptance(declined, [ed, es])
    overruled = as_accepted(declined, demo_loop, accepted)
    assert overruled.ejection_fraction == result.beats[0].ejection_fraction
    assert overruled.walls == result.walls
    assert as_accepted(declined, demo_loop, replace(accepted, beats=((es, ed),))).ejection_fraction is None
    for change, message in [
        ({"reason_codes": (et.Reason.SEVERAL_PANES,)}, "several panes"),
        ({"contractions": ()}, "turning points"),
        ({"epicardium": result.endocardium, "endocardium": result.epicardium}, "contours cross"),
    ]:
        with pytest.raises(et.InputError, match=message):
            make_acceptance(replace(declined, **change), range(30))


@pytest.mark.parametrize("wall", [True, False])
def test_only_edited_mask_frames_become_corrections(model, demo_loop, result, dice, tmp_path, wall):
    masks = result.masks() if wall else np.zeros_like(result.masks())
    masks[19] = np.roll(result.masks()[19], 4, axis=1)
    masks[masks == 2] = 2 * wall
    write_masks(tmp_path / "painted.nii.gz", masks, demo_loop)
    (tracing,) = read_corrections(tmp_path / "painted.nii.gz", model, demo_loop)
    assert (tracing.frame, tracing.epicardium is not None) == (19, wall)
    corrected = model.segment(demo_loop, corrections=[tracing])
    assert corrected.review == "edited"
    assert dice(corrected.masks() == 1, masks == 1)[19] > 0.97
