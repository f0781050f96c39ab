"""What happens during a recording, and on the screen, to pydicom's real loop."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.ndimage import affine_transform

import echotorch as et
from echotorch.clinical.loop import Loop
from echotorch.segmentation.measures.beat_selection import check_beat_agreement
from echotorch.shape.beat_frames import make_beat_frames

BEAT = 28  # frames; an ejection runs from about frame 18 of each to frame 30


@pytest.fixture(scope="module")
def frames(demo_loop):
    return np.tile(demo_loop.frames[2:], (3, 1, 1))


def make_timed_cine(frames, rate=30):
    return et.Cine(np.asarray(frames, np.uint8), 0.6, np.arange(len(frames)) / rate)


@pytest.fixture(scope="module")
def plain(model, frames):
    return model.segment(make_timed_cine(frames))


def simulate_depth_change(frames):
    probe = np.array([0, 20, 175])
    return affine_transform(frames, [1, 1.1, 1.1], -0.1 * probe, order=1)


def simulate_probe_lift(frames):
    fade = np.linspace(0, 5, len(frames)).clip(0, 1)[:, None, None]
    return (1 - fade) * frames + fade * (frames.std(0) > 3) * np.random.default_rng(0).rayleigh(
        10, frames.shape
    )


@pytest.mark.parametrize(
    "spoil",
    [simulate_depth_change, simulate_probe_lift, lambda frames: frames[:, :, ::-1]],
    ids=["depth", "lift", "cut"],
)
def test_a_beat_that_is_interrupted_is_left_out(model, frames, plain, spoil):
    result = model.segment(
        make_timed_cine(np.concatenate([frames[: BEAT + 23], spoil(frames[BEAT + 23 : 2 * BEAT + 12])]))
    )
    (beat,) = result.beats
    assert beat.es < BEAT + 10
    assert beat.ejection_fraction == pytest.approx(plain.beats[0].ejection_fraction, abs=3)
    assert any("frozen or cut" in note for note in result.notes)


def test_declared_frames_on_either_side_of_a_change_of_depth_are_declined(model, frames):
    cine = make_timed_cine(np.concatenate([frames[:23], simulate_depth_change(frames[23:40])]))
    assert et.Reason.INTERRUPTED in model.segment(cine, ed=18, es=30).reason_codes


def test_no_volume_is_given_after_a_change_of_depth(model, frames):
    result = model.segment(make_timed_cine(np.concatenate([frames[:10], simulate_depth_change(frames[10:])])))
    assert result.ejection_fraction
    assert result.edv is None


def test_frozen_image_is_not_selected_as_end_diastole(model, frames):
    assert model.segment(make_timed_cine(frames[[23] * 20 + list(range(23, 38))])).reason_codes == (
        et.Reason.INTERRUPTED,
    )


def test_a_mostly_frozen_loop_is_measured(model, frames, plain):
    result = model.segment(make_timed_cine(frames[[0] * 200 + list(range(2 * BEAT))]))
    assert result.ejection_fraction == pytest.approx(plain.ejection_fraction, abs=3)


def test_repeated_capture_frames_are_not_a_freeze(model, frames, plain):
    result = model.segment(make_timed_cine(frames.repeat(3, 0), 90))
    assert len(result.beats) == len(plain.beats)
    assert result.ejection_fraction == pytest.approx(plain.ejection_fraction, abs=3)


def test_several_panes_are_declined_until_one_is_named(model, demo_loop):
    screen = et.Cine(
        np.concatenate([demo_loop.frames[::-1, :, 50:300], demo_loop.frames[:, :, 50:300]], axis=2)
    )
    assert et.Reason.SEVERAL_PANES in model.segment(screen).reason_codes
    right = model.segment(screen, pane=2)
    assert right.endocardium[..., 0].min() > 250
    assert right.ejection_fraction == pytest.approx(model.segment(demo_loop).ejection_fraction, abs=3)
    with pytest.raises(et.InputError, match="no pane 3"):
        model.segment(screen, pane=3)


@pytest.mark.parametrize(
    ("fractions", "cycles", "refused"),
    [((35, 44, 59), (30, 30), True), ((35, 44, 59), (22, 40), False), ((55, 61, 58), (30, 30), False)],
)
def test_beats_may_differ_as_far_as_the_rhythm_explains(fractions, cycles, refused):
    beats = make_beat_frames([(es - 10, es) for es in np.cumsum([10, *cycles])])
    assert check_beat_agreement(beats, torch.tensor([np.std(fractions, ddof=1)])) == refused


def test_inconsistent_views_give_no_biplane_value(plain):
    weak = replace(plain, view="2ch", endocardium=0.9 * plain.endocardium[18] + 0.1 * plain.endocardium)
    assert et.biplane(replace(plain, view="2ch"), plain).ejection_fraction
    assert et.biplane(weak, plain) == et.Biplane(None, None, None, (et.Reason.VIEWS_DISAGREE.sentence,))


@pytest.mark.parametrize(
    ("rate", "recorded", "conflict"),
    [(30, 64, None), (12, None, "no heart's does"), (30, 110, "recorded heart rate")],
)
def test_implausible_timing_is_withheld(model, frames, plain, rate, recorded, conflict):
    loop = Loop(replace(make_timed_cine(frames, rate), heart_rate=recorded), plain, model)
    assert (conflict or "") in (loop.timing_conflict or "")
    assert any("time_to_peak" in region.values for region in loop.regions) == (conflict is None)
    assert loop.heart_rate == recorded


@pytest.mark.parametrize("whole", [False, True], ids=["pair", "loop"])
def test_a_corrected_end_systole_leaves_end_diastole_alone(model, frames, plain, whole):
    ed, es = plain.contractions[0]
    cine = make_timed_cine(frames) if whole else et.Cine(frames[[ed, es]], 0.6, ed=0, es=1)
    before, frame = model.segment(cine), es if whole else 1
    wider = (wall := before.endocardium[frame]) + 0.25 * (wall - wall.mean(0)) * [1, 0]
    after = model.segment(cine, corrections=[et.Tracing(frame, wider)])
    assert after.reliable
    assert after.edv == pytest.approx(before.edv, rel=0.01)
    assert after.esv > 1.3 * before.esv
