"""The beat estimator on curves whose turning points are known."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import PchipInterpolator

import echotorch as et
from echotorch.segmentation.beats import BeatCues, find_cine_beats, load_beat_estimator, make_beat_cues

ESTIMATOR = load_beat_estimator()
# Ejection, relaxation, rapid filling, a plateau with a dip, and the atrial kick; EF 60.
BEAT = PchipInterpolator([0, 0.05, 0.36, 0.42, 0.58, 0.8, 0.94, 1], [100, 99, 40, 41, 86, 83, 99, 100])
FAST = np.array([100, 91, 81, 68, 65, 62, 61, 59, 58, 58, 57, 69, 78, 85, 90, 96.0])  # 112 a minute


def sample_cycles(start, beat_count, cycle_frames=40):
    phases = start + np.arange(round(beat_count * cycle_frames)) / cycle_frames
    return BEAT(phases % 1), phases - start


def make_cine(frame_count, **timing):
    return et.Cine(np.zeros((frame_count, 8, 8), np.uint8), **timing)


def list_beats(es_frames):
    return [(ed, es) for ed, es in enumerate(es_frames.tolist()) if es >= 0]


def find_beats(sizes, times=None, r_waves=None, **timing):
    return find_cine_beats(make_cine(len(sizes), times=times, r_waves=r_waves, **timing), sizes)


@given(st.floats(0, 1), st.floats(0.2, 4))
def test_a_clip_gives_the_true_ejection_fraction_or_none(start, length):
    sizes, times = sample_cycles(start, length)
    beats = find_beats(sizes, times)
    for ed, es in beats:
        assert 100 * (1 - sizes[es] / sizes[ed]) == pytest.approx(60, abs=3)
    assert len(beats) >= int(length - 0.35)


def test_whole_cycles_are_measured_and_half_cycles_are_not():
    assert find_beats(*sample_cycles(0, 1)) == [(0, 15)]
    assert len(find_beats(*sample_cycles(0.37, 1))) == 1
    assert find_beats(*sample_cycles(0, 0.38)) == []
    assert find_beats(*sample_cycles(0.15, 0.62)) == []
    assert find_beats(np.full(30, 80.0)) == []


def test_a_whole_cycle_cut_just_before_a_sharp_peak_is_measured():
    sizes = np.interp(np.arange(58), [0, 5, 29, 38, 50, 57], [95, 100, 40, 72, 72, 96])
    sizes[6:29] -= 8 * np.sin(np.linspace(0, np.pi, 23)) ** 0.5
    assert [ed for ed, _ in find_beats(sizes)] == [5]


def test_an_r_wave_confirms_ed_on_the_first_frame():
    sizes, times = sample_cycles(0, 0.5)
    assert find_beats(sizes, times) == []
    assert find_beats(sizes, times, np.array([0.01])) == [(0, 15)]
    assert find_beats(sizes, times, np.array([-0.2, 0.8])) == []


def test_the_recorded_heart_rate_tells_a_fast_cycle_from_part_of_a_slow_one():
    times = np.arange(len(FAST)) / 30
    assert [ed for ed, _ in find_beats(FAST, times, heart_rate=112)] == [0]
    assert find_beats(FAST, times, heart_rate=60) == find_beats(FAST, times) == []


def test_a_clip_that_starts_slowly_needs_no_more_than_the_start_of_filling():
    assert find_beats(*sample_cycles(0, 0.62)) == [(0, 15)]


def test_the_dip_as_the_valve_opens_is_not_end_systole():
    sizes = np.array([80, 92, 100, 92, 80, 66, 58, 54, 52, 51, 51, 38, 66, 80, 88.0])
    ((_, es),) = find_beats(sizes)
    assert sizes[es] == 51


@pytest.mark.parametrize("pause", [10, 60, 100])
def test_a_long_pause_in_diastole_does_not_move_end_systole(pause):
    emptying = 70 + 30 * np.cos(np.linspace(0, np.pi, 17))
    filling = 70 - 30 * np.cos(np.linspace(0, np.pi, 9))
    sizes = np.tile(np.r_[np.linspace(101, 100, pause), emptying, filling[1:]], 3)
    assert [sizes[es] for _, es in find_beats(sizes)] == pytest.approx([40] * 3, abs=1)
    one = np.r_[emptying[6:], filling[1:], np.linspace(100, 104, pause), emptying[:6]]
    assert [(ed > es, one[es]) for ed, es in find_beats(one)] == [(True, pytest.approx(40, abs=1))]


def test_irregular_beats_are_each_found():
    lengths, depths = [30, 22, 47, 26, 35], [1, 0.7, 1.1, 0.8, 1]
    beats = [
        100 - depth * (100 - sample_cycles(0, 1, frames)[0])
        for frames, depth in zip(lengths, depths, strict=True)
    ]
    sizes = np.concatenate([sample_cycles(0.6, 0.4)[0], *beats])
    np.testing.assert_allclose(
        [100 - sizes[es] for _, es in find_beats(sizes)], 60 * np.array(depths), atol=0.5
    )


def test_a_few_frames_of_noise_or_of_one_ejection_are_no_beat():
    sizes = np.array([90, 96, 100, 94, 87, 82, 77, 81, 88.0])
    assert find_beats(sizes) == find_beats(sizes, np.arange(9) / 15) == [(2, 6)]
    assert not find_beats(sizes, np.arange(9) / 29)
    assert not find_beats(np.array([90, 96, 100, 94, 87, 82, 77, 78, 99.0]))


@pytest.mark.parametrize("cycle_frames", [8, 16, 40, 100, 300])
@pytest.mark.parametrize("has_times", [False, True])
def test_all_beats_are_found_at_any_frame_rate(cycle_frames, has_times):
    sizes, times = sample_cycles(0.6, 5, cycle_frames)
    beats = find_beats(sizes, times if has_times else None)
    assert [100 * (1 - sizes[es] / sizes[ed]) for ed, es in beats] == pytest.approx([60] * 5, abs=3)


def test_small_animal_beats_are_found_at_600_per_minute():
    sizes, times = sample_cycles(0.6, 4, 25)
    assert len(find_beats(sizes, times / 10, heart_rate=600, small_animal=True)) == 4


def test_loop_of_maximum_length_gives_every_beat():
    sizes, times = sample_cycles(0.6, 500)
    assert [round(0.6 + ed / 40) for ed, _ in find_beats(sizes, times)] == list(range(1, 501))


@pytest.mark.parametrize("frame_count", [1, 2, 3])
def test_too_few_frames_give_no_beat(frame_count):
    assert find_beats(np.array([100.0, 40, 100])[:frame_count], np.arange(frame_count) / 30) == []


@given(st.floats(0, 1), st.floats(0.5, 3), st.sampled_from([0.0, -7.0, 1e30]), st.integers(0, 9))
def test_a_stretch_is_independent_of_padding_batch_and_unit(start, length, filler, offset):
    sizes, times = sample_cycles(start, length)
    expected = find_beats(sizes, times)
    frames = slice(offset, offset + len(sizes))
    batch, stretches = torch.full((3, 200), filler), torch.full((3, 200), -1)
    batch[0], stretches[0] = torch.tensor(sample_cycles(0, 5)[0]), 0
    batch[1, frames], stretches[1, frames] = 1024 * torch.tensor(sizes), 0
    batch[1, frames.stop :], stretches[1, frames.stop :] = batch[0, frames.stop :], 1
    cines = [
        make_cine(200, times=np.arange(200) / 40, r_waves=np.arange(5), heart_rate=60),
        make_cine(200, times=np.arange(200) / 40),
        make_cine(1, small_animal=True),
    ]
    atrial_sizes = torch.full((3, 200), torch.nan).index_copy(0, torch.tensor(0), 150 - batch[:1])
    es_frames = ESTIMATOR(batch, atrial_sizes, stretches, make_beat_cues(cines, 200))
    assert list_beats(es_frames[1, frames] - offset) == expected
    assert (es_frames[stretches < 0] == -1).all()


def test_unknown_cues_are_none():
    assert make_beat_cues([make_cine(5), make_cine(3, r_waves=[0.1])], 8) == BeatCues()


def test_loading_leaves_the_random_generator_and_other_estimators_unchanged():
    state = torch.get_rng_state()
    load_beat_estimator().head.weight.zero_()
    assert torch.equal(load_beat_estimator().head.weight, ESTIMATOR.head.weight)
    assert ESTIMATOR.head.weight.any()
    assert torch.equal(torch.get_rng_state(), state)


def test_the_exported_estimator_takes_any_batch_size_and_length():
    def make_inputs(batch_size, beat_count):
        sizes, times = sample_cycles(0.6, beat_count)
        cine = make_cine(
            len(sizes), times=times, r_waves=np.arange(9) + 0.4, heart_rate=60, small_animal=True
        )
        curves = torch.tensor(sizes).float().repeat(batch_size, 1)
        cues = make_beat_cues([cine] * batch_size, len(sizes))
        return curves, 150 - curves, torch.zeros_like(curves, dtype=torch.long), cues

    batch = {0: torch.export.Dim("batch", max=1024)}
    both = batch | {1: torch.export.Dim("length", max=20_000)}
    shapes = both, both, both, BeatCues(both, both, batch, batch)
    program = torch.export.export(ESTIMATOR, make_inputs(2, 2), dynamic_shapes=shapes).module()
    for batch_size, beat_count in (1, 1), (3, 7):
        inputs = make_inputs(batch_size, beat_count)
        assert torch.equal(program(*inputs), ESTIMATOR(*inputs))
        assert len(list_beats(program(*inputs)[0])) == beat_count
