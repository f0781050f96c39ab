"""Beats from curves whose ejection fraction is known."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from echotorch.core.reasons import Reason
from echotorch.segmentation.quality.uncertainty import ErrorModel
from echotorch.stream.beats import OnlineBeatDetector

FRAMES_MISSING, RATE_TOO_LOW = Reason.FRAMES_MISSING, Reason.FRAME_RATE_TOO_LOW


def compute_volume_curve(times, period, fraction):
    """Return volumes that are 100 at each multiple of ``period``, with their minimum 40% into the cycle."""
    phase = np.interp(times / period % 1, [0, 0.4, 1], [0, 0.5, 1])
    return 100 - fraction * np.sin(np.pi * phase) ** 2


def detect_beats(times, sizes, rate, apical=True, unit=None):
    detector = OnlineBeatDetector(rate, apical, unit)
    return [
        (time, beat)
        for time, size in zip(times, sizes, strict=True)
        if (beat := detector.add_sample(time, size))
    ]


@given(st.floats(0.5, 1.6), st.floats(15, 75), st.floats(25, 120), st.floats(0, 1))
def test_each_beat_is_measured_once_and_promptly(period, fraction, rate, start):
    times = np.arange(start * period, 6.9 * period, 1 / rate)
    detected = detect_beats(times, compute_volume_curve(times, period, fraction), rate, unit=0.5)
    numbers = [round(beat.ed / period) for _, beat in detected]
    assert numbers[-5:] == [2, 3, 4, 5, 6]
    assert len(numbers) == len(set(numbers))
    for _, beat in detected:
        assert beat.ejection_fraction == pytest.approx(fraction, abs=1.5)
        assert beat.edv == pytest.approx(50, abs=1)
    assert all(time - beat.es < 0.25 * period + 0.12 for time, beat in detected[1:])


@pytest.mark.parametrize(
    ("gap", "withheld"), [((1.92, 2.08), True), ((2.3, 2.5), True), ((2.16, 2.23), False)]
)
def test_a_gap_withholds_only_the_beat_whose_extreme_it_hides(gap, withheld):
    times = np.arange(0.5, 4, 0.02)
    times = times[(times < gap[0]) | (times > gap[1])]
    first, second, third = (beat for _, beat in detect_beats(times, compute_volume_curve(times, 1, 60), 50))
    assert (second.reason_codes, second.ejection_fraction is None) == ((FRAMES_MISSING,) * withheld, withheld)
    assert first.ejection_fraction == pytest.approx(third.ejection_fraction) == pytest.approx(60, abs=0.5)


def test_gaps_are_judged_against_the_stated_rate():
    times = np.arange(0.5, 4, 0.08)
    assert all(
        beat.ejection_fraction for _, beat in detect_beats(times, compute_volume_curve(times, 1, 60), 12.5)
    )
    assert [beat.reason_codes for _, beat in detect_beats(times, compute_volume_curve(times, 1, 60), 50)] == [
        (FRAMES_MISSING,)
    ] * 3


def test_low_frame_rate_withholds_the_measures():
    times = np.arange(0.5, 4, 0.17)
    assert {
        beat.reason_codes for _, beat in detect_beats(times, compute_volume_curve(times, 1, 60), 1 / 0.17)
    } == {(RATE_TOO_LOW,)}


def test_frames_may_come_faster_than_the_stated_rate():
    times = np.arange(0.5, 4, 0.004)
    detected = [
        beat.ejection_fraction for _, beat in detect_beats(times, compute_volume_curve(times, 1, 60), 5)
    ]
    assert detected == pytest.approx([60] * 3, abs=0.5)


def test_beat_without_its_end_diastole_is_not_reported():
    """The first fits of a stream are still settling, and their rise is no end-diastole."""
    times = np.arange(0.12, 2.7, 0.02)
    sizes = compute_volume_curve(times, 1, 60)
    sizes[0] -= 15
    assert [round(beat.ed) for _, beat in detect_beats(times, sizes, 50)] == [1, 2]


def test_pause_in_ejection_is_not_end_systole():
    times = np.arange(0.5, 4, 0.02)
    sizes = compute_volume_curve(times, 1, 60)
    sizes[times > 2] = np.interp(times[times > 2], [2.1, 2.2, 2.3, 2.5, 2.7, 3], [100, 70, 85, 40, 40, 100])
    detected = [beat.ejection_fraction for _, beat in detect_beats(times, sizes, 50)]
    assert detected == pytest.approx([60, 60], abs=2)


def test_noise_gives_no_beat():
    assert not detect_beats(np.arange(500) / 50, np.random.default_rng(0).normal(100, 0.7, 500), 50)


def test_a_ring_has_beats_but_no_measures():
    times = np.arange(0.5, 3, 0.02)
    detected = [
        (round(b.es, 1), b.ejection_fraction)
        for _, b in detect_beats(times, compute_volume_curve(times, 1, 50), 50, False)
    ]
    assert detected == [(1.4, None), (2.4, None)]


@pytest.mark.parametrize(("uncertainty", "interval"), [(0.05, (50, 70)), (0.1, None)])
def test_a_beat_has_an_interval_unless_that_is_too_wide(uncertainty, interval):
    detector = OnlineBeatDetector(50, True, None, ErrorModel(1, -1, 200, None))
    detected = [
        detector.add_sample(time, compute_volume_curve(time, 1, 60), uncertainty)
        for time in np.arange(0, 3, 0.02)
    ]
    beat = list(filter(None, detected))[-1]
    assert beat.ejection_fraction_interval == pytest.approx(interval, abs=0.5)
    assert beat.reason_codes == (() if interval else (Reason.UNCERTAIN,))


@pytest.mark.parametrize(("heart_rate", "rate"), [(480, 200), (480, 1000), (700, 300), (70, 30)])
def test_a_small_animal_stream_reports_each_beat(heart_rate, rate):
    period = 60 / heart_rate
    times = np.arange(0.5 * period, 20.9 * period, 1 / rate)
    detector = OnlineBeatDetector(rate, True, None, small_animal=True)
    detected = list(filter(None, map(detector.add_sample, times, compute_volume_curve(times, period, 60))))
    assert [round(beat.ed / period) for beat in detected] == list(range(1, 21))
    assert [beat.ejection_fraction for beat in detected] == pytest.approx([60] * 20, abs=1.5)


def test_a_long_stream_reports_each_beat():
    times = np.arange(0.5, 20.9, 1 / 500)
    assert [
        round(beat.ed) for _, beat in detect_beats(times, compute_volume_curve(times, 1, 60), 500)
    ] == list(range(1, 21))
