"""The stream against the whole-cycle fit, on pydicom's real loop."""

import gc
from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy.ndimage import affine_transform

import echotorch as et
from echotorch.features.intensity import IntensityFeatures
from echotorch.shape.outline import rasterise_labels
from echotorch.stream.engine import Stream


@pytest.fixture(scope="module")
def frames(demo_loop):
    """The loop forwards and backwards, because its first and last frames differ."""
    return np.tile(np.concatenate([demo_loop.frames, demo_loop.frames[-2:0:-1]]), (2, 1, 1))


@pytest.fixture(scope="module")
def updates(model, frames):
    return list(map(Stream(model, spacing=0.5).push, frames))


def list_events(updates):
    return [update.event for update in updates if update.event]


def test_stream_agrees_with_the_whole_cycle_fit(model, frames, updates, dice):
    offline = model.segment(et.Cine(frames, 0.5))
    shapes = torch.from_numpy(np.stack([np.concatenate([u.endocardium, u.epicardium]) for u in updates]))
    assert (
        dice(rasterise_labels(shapes, False, offline.size).numpy() == 1, offline.masks() == 1).mean() > 0.96
    )
    beats = [update.beat for update in updates if update.beat]
    assert len(beats) >= 2
    for beat in beats:
        nearest = min(offline.beats, key=lambda other: abs(other.ed / 30 - beat.ed))
        assert beat.ejection_fraction == pytest.approx(nearest.ejection_fraction, abs=3)
    assert np.median([b.edv for b in beats]) == pytest.approx(offline.edv, rel=0.06)
    assert max(u.volume for u in updates if u.reliable) == pytest.approx(offline.volumes.max(), rel=0.1)
    assert list_events(updates) == ["found"]
    assert (updates[0].size, updates[0].volume, updates[0].reliable) == (None, None, False)


def test_buffer_reuse_and_reset_give_identical_results(model, frames, updates):
    stream, buffer = Stream(model, spacing=0.5), frames[40].copy()
    stream.push(buffer, 99)
    stream.reset()
    for frame, update in zip(frames[:20], updates, strict=False):
        buffer[:] = frame
        np.testing.assert_array_equal(stream.push(buffer).endocardium, update.endocardium)


def test_a_mirrored_stream_gives_mirrored_contours(model, frames, updates):
    last = list(map(Stream(model).push, frames[:25, :, ::-1]))[-1]
    restored = last.endocardium[::-1] * (-1, 1) + (frames.shape[2] - 1, 0)
    assert np.linalg.norm(restored - updates[24].endocardium, axis=1).mean() < 1.5


@pytest.mark.parametrize("fault", ["black", "noise", "frozen", "sideways"])
def test_stream_reports_loss_and_recovers(model, frames, fault):
    faulty_frames = {
        "black": 0 * frames[:12],
        "noise": np.random.default_rng(0).integers(256, size=frames[:12].shape, dtype=np.uint8),
        "frozen": frames[[14] * 8],
        "sideways": frames[:15].swapaxes(1, 2),
    }[fault]
    stream = Stream(model)
    before, during, after = (
        list(map(stream.push, part)) for part in (frames[:15], faulty_frames, frames[15:42])
    )
    assert (list_events(before), list_events(during), list_events(after)) == (["found"], ["lost"], ["found"])
    assert during[-1].reasons
    assert during[-1].size is None
    assert not any(update.beat for update in during)
    assert after[-1].reliable


@pytest.mark.parametrize("scale", [0.93, 0.96, 1.04, 1.07])
def test_no_beat_spans_a_change_of_depth(model, frames, updates, scale):
    """A small change leaves the images similar, but moves the EF by ten points."""
    beat, probe = [update.beat for update in updates if update.beat][-1], np.array([0, 20, 175])
    change, scales = round(15 * (beat.ed + beat.es)), np.array([1, scale, scale])
    zoomed = affine_transform(frames[change : change + 15], 1 / scales, probe - probe / scales, order=1)
    found = list(map(Stream(model).push, [*frames[change - 25 : change], *zoomed]))
    assert list_events(found[25:]) == ["lost", "found"]
    assert not any(update.beat for update in found[25:])


def test_a_slow_scanner_behind_a_fast_capture_device_is_followed(model, shared):
    half = et.read_cine(shared / "loops/camus/patient0001_2CH_half_sequence.nii.gz").frames[::3]
    repeated = np.repeat([*half, *half[-2:0:-1], *half], 4, axis=0)
    assert list_events(map(Stream(model, 60).push, repeated)) == ["found"]


def assert_stream_matches_segment_at_480_per_minute(model, frames, frames_per_beat, beat_count):
    rate = frames_per_beat * 480 / 60
    offline = model.segment(et.Cine(frames, times=np.arange(len(frames)) / rate, small_animal=True))
    assert len(offline.beats) == beat_count
    updates = list(map(Stream(model, rate, small_animal=True).push, frames))
    assert list_events(updates) == ["found"]
    beats = [update.beat for update in updates if update.beat]
    expected = [beat for beat in offline.beats if beat.ed / rate > 0.22 and beat.es < len(frames) - 6]
    assert len(expected) >= 4
    assert [beat.ed * rate for beat in beats] == pytest.approx([beat.ed for beat in expected], abs=1.5)
    fractions = [beat.ejection_fraction for beat in beats]
    assert np.median(fractions) == pytest.approx(offline.ejection_fraction, abs=3)


def test_small_animal_stream_finds_the_beats_of_segment(model, demo_loop):
    """The stream needs 0.2 s to start, and part of the next filling to report a beat."""
    cycle = np.concatenate([demo_loop.frames[19:2:-1], demo_loop.frames[4:19]])[::2]
    assert_stream_matches_segment_at_480_per_minute(model, np.tile(cycle, (7, 1, 1))[8:], len(cycle), 6)


def test_small_animal_contraction_is_not_detected_as_a_cut_or_zoom(model, shared):
    cine = et.read_cine(shared / "loops/clips/a4c-normal.mp4")
    (first_ed, _), (second_ed, _), *_ = model.segment(cine).contractions
    frames = np.tile(cine.frames[first_ed:second_ed], (7, 1, 1))[::4]
    assert_stream_matches_segment_at_480_per_minute(model, frames, (second_ed - first_ed) / 4, 7)


def test_rapid_filling_withholds_no_beat(model, shared):
    cine = et.read_cine(shared / "loops/clips/a4c-dilated-rv.mp4")
    found = [update.beat.ejection_fraction for update in map(Stream(model).push, cine.frames) if update.beat]
    assert len(found) >= 6
    assert None not in found


def test_stream_detects_a_view_change(model, shared):
    stream, updates_by_view = Stream(model), []
    for view in ("4CH", "2CH"):
        half = et.read_cine(shared / f"loops/camus/patient0001_{view}_half_sequence.nii.gz").frames
        updates_by_view.append([stream.push(frame[:380, :540]) for frame in half])
    assert [(list_events(part), part[-1].view) for part in updates_by_view] == [
        (["found"], "4ch"),
        (["lost", "view changed"], "2ch"),
    ]


@pytest.mark.parametrize("name", ["apical-off-axis", "plax", "sax-2"])
def test_other_views_are_never_measured(model, shared, name):
    cine = et.read_cine(shared / f"loops/clips/{name}.mp4")
    assert not any(update.reliable for update in map(Stream(model, 25).push, cine.frames))


def test_dropped_frames_withhold_the_beat(model, frames, updates):
    beat, stream = [update.beat for update in updates if update.beat][-1], Stream(model)
    kept = [(f, u.time) for f, u in zip(frames, updates, strict=True) if not -0.08 < u.time - beat.es < 0.05]
    last = [update.beat for update in (stream.push(*each) for each in kept) if update.beat][-1]
    assert last.ed == pytest.approx(beat.ed, abs=0.1)
    assert last.ejection_fraction is None
    assert "missing" in last.reasons[0]


def test_tensor_count_does_not_grow(model, frames):
    stream, counts = Stream(model), []
    for part in np.split(frames, 2):
        for frame in part:
            stream.push(frame)
        counts.append(sum(type(each) is torch.Tensor for each in gc.get_objects()))
    assert counts[1] - counts[0] < len(frames) / 4


def test_invalid_input_raises_and_the_stream_continues(model, frames):
    for options in ({"rate": 0}, {"rate": float("nan")}, {"view": "sax"}, {"spacing": -1}):
        with pytest.raises(et.EchoTorchError):
            Stream(model, **options)
    with pytest.raises(et.ModelError, match="learned"):
        Stream(replace(model, features=IntensityFeatures()))
    stream = Stream(model)
    stream.push(frames[0], 5)
    for arguments in ((frames[:2],), (frames[1], 5), (frames[1], float("nan")), ("text",)):
        with pytest.raises(et.InputError):
            stream.push(*arguments)
    assert stream.push(np.dstack([frames[1]] * 3)).time == pytest.approx(5 + 1 / 30)
