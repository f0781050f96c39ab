"""Simulated volume curves with known turning points: the training data of the beat estimator.

Durations are in seconds. A level is a size as a fraction of the stroke: 0 at ES and 1 at ED.
"""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d, maximum_filter1d
from scipy.signal import lfilter

from echotorch.segmentation.beats import compute_r_wave_offsets

Array = NDArray[np.float64]

_BEAT_COUNT = 10
_CLIPS_PER_RECORDING = 6
_MAX_CLIP_FRAMES = 400
_MIN_CYCLE_FRAMES = 5
# A frame's validity falls from 1 to 0 between these errors of the EF that it would give, in points,
_EF_ERROR_RANGE = 3.5, 7.5
_LEVEL_ERROR_RANGE = 0.15, 0.35  # and between these errors of its level
_MIN_VISIBLE_LEVEL = 0.1  # that a clip must show on both sides of ES, unless it holds a whole cycle
_MIN_SYSTOLE_FRAMES = 2.5  # of a single beat, so that its ED and ES are three frames apart
_MIN_CLIP_FRAMES, _MIN_CLIP_SECONDS = 7, 0.34
_SPARSE_CYCLE_FRAMES, _MAX_INITIAL_SLOPE = 20, 0.85
_WHOLE_CYCLE = 0.88  # of the cycle length


class Clip(NamedTuple):
    """One training example. Every field is (T,), and NaN where unknown.

    Attributes:
        sizes, atrial_sizes, times, r_waves, heart_rate: the estimator's inputs.
        state: 1 in the runs around ED, and 0 in those around ES.
        location: 1 at the best frame of each run, and 0 elsewhere.
        validity: from 0 to 1, whether the frame can stand for its run's turning point.
    """

    sizes: Array
    atrial_sizes: Array
    times: Array
    r_waves: Array
    heart_rate: Array
    state: Array
    location: Array
    validity: Array


class Recording(NamedTuple):
    """Several beats, from which clips are cut.

    Attributes:
        times, sizes, atrial_sizes: (T,).
        runs: 2 k around the ED of beat k, and 2 k + 1 around its ES, (T,).
        scores: highest at the turning point of each run, (T,).
        ed_times: of each beat.
        r_waves: their times.
        systole: the time from ED to ES.
        early_filling_end: the time from ED until most of the early filling is over.
        ejection_onset: the time from ED until the cavity starts to shrink.
    """

    times: Array
    sizes: Array
    atrial_sizes: Array
    runs: NDArray[np.intp]
    scores: Array
    ed_times: Array
    r_waves: Array
    systole: float
    early_filling_end: float
    ejection_onset: float


def _draw_log_uniform(rng: Generator, low: float, high: float) -> float:
    return float(low * (high / low) ** rng.random())


def _draw_ramp(rng: Generator, progress: Array, min_onset: float = 1.2) -> Array:
    """Return a monotone transition from 0 to 1 over ``progress`` 0 to 1: a random Kumaraswamy CDF."""
    onset, offset = rng.uniform(min_onset, 2.2), rng.uniform(1, 3)
    return np.asarray(1 - (1 - progress.clip(0, 1) ** onset) ** offset)


def _draw_noise(rng: Generator, positions: Array) -> Array:
    """Return noise of about unit variance, correlated over one unit of increasing ``positions``."""
    knots = rng.standard_normal(int(positions.max()) + 3)
    shifted = positions + rng.random()
    index = shifted.astype(np.intp)
    weight = np.sin(np.pi / 2 * (shifted - index)) ** 2
    return np.asarray(knots[index] + weight * (knots[index + 1] - knots[index]))


def _draw_frame_times(rng: Generator, period: float, duration: float) -> tuple[Array, Array]:
    """Return the frames' time stamps, and the times that they show, which differ where frames repeat."""
    low, high = ((5, 20), (20, 65), (65, 200))[np.searchsorted([0.14, 0.92], rng.random())]
    rate = max(_draw_log_uniform(rng, low, high), _MIN_CYCLE_FRAMES / period)
    times = np.arange(rng.random() / rate, duration, 1 / rate)
    if rate * period > 15 and rng.random() < 0.12:
        gaps = np.convolve(rng.random(len(times)) < rng.uniform(0.01, 0.06), np.ones(rng.integers(1, 5)))
        times = times[gaps[: len(times)] == 0]
    source_rate = rate / rng.choice([1.2, 1.5, 2, 2, 3, 4])
    if source_rate * period > 10 and rng.random() < 0.1:
        return times, np.floor(times * source_rate) / source_rate
    return times, times


def _draw_rhythm(rng: Generator, period: float) -> tuple[Array, Array, Array, bool]:
    """Return the beats' cycle lengths, ED levels and ES levels, and whether the atrium contracts."""
    kind, (lengths, ed_levels, es_levels) = rng.random(), rng.standard_normal((3, _BEAT_COUNT + 1))
    if kind < 0.2:  # one beat repeated
        return np.full(_BEAT_COUNT + 1, period), 1 + 0 * ed_levels, 0 * es_levels, True
    variation = _draw_log_uniform(rng, 0.015, 0.18)
    ed_levels, es_levels = 1 + variation * ed_levels.clip(-2, 2), 0.6 * variation * es_levels.clip(-2, 2)
    if kind < 0.32:  # atrial fibrillation: a short cycle fills less, and the next beat ejects less
        lengths = np.exp(rng.uniform(0.1, 0.28) * lengths.clip(-1.5, 2))
        preload = np.log(np.roll(lengths, 1))
        ed_levels += rng.uniform(0, 0.4) * preload
        es_levels -= rng.uniform(0, 0.4) * preload
        return period * lengths, ed_levels, es_levels, rng.random() < 0.2
    lengths = 1 + rng.uniform(0, 0.05) * lengths
    if kind < 0.38:  # a premature beat, and its compensatory pause
        index, prematurity = rng.integers(2, _BEAT_COUNT - 1), rng.uniform(0.15, 0.35)
        lengths[index - 1 : index + 1] += (-prematurity, prematurity)
        ed_levels[index] -= rng.uniform(0, 0.25)
        es_levels[index] += rng.uniform(0, 0.25)
    return period * lengths, ed_levels, es_levels, True


def simulate_recording(rng: Generator) -> Recording:
    """Simulate a heart's ventricular and atrial curves, with the errors of a fit to its images."""
    heart_rate = np.clip(81 * np.exp(rng.normal(0, 0.27 if rng.random() < 0.7 else 0.55)), 26, 220)
    period = float(60 / heart_rate)
    lengths, ed_levels, es_levels, atrium_contracts = _draw_rhythm(rng, period)
    ed_times = np.concatenate([[0], lengths[:-1].cumsum()])
    times, shown_times = _draw_frame_times(rng, period, ed_times[-1])
    beat = np.searchsorted(ed_times, shown_times, "right") - 1
    elapsed, length = shown_times - ed_times[beat], lengths[beat]

    # Systole lengthens with the square root of the cycle length (Bazett).
    systole = min(0.37 * min(period, 1.3) ** 0.5 * np.exp(rng.normal(0, 0.15)), 0.6 * lengths.min())
    isovolumic = systole * max(rng.uniform(-0.08, 0.22), 0)
    ejection = _draw_ramp(rng, (elapsed - isovolumic) / (systole - isovolumic), 1.35)
    valve_opening = min(systole * max(rng.uniform(0.92, 1.35), 1), 0.78 * lengths.min())
    if rng.random() < 0.3:  # the cavity pauses, and shrinks again until the valve opens
        late_duration = valve_opening * rng.uniform(0.15, 0.35)
        early_ejection = _draw_ramp(rng, elapsed / (valve_opening * rng.uniform(0.42, 0.85)), 1.25)
        late_ejection = _draw_ramp(rng, 1 + (elapsed - valve_opening) / late_duration)
        ejection = early_ejection + rng.uniform(0.03, 0.28) * (late_ejection - early_ejection)
        trough_time = 0.92 * valve_opening
    else:
        trough_time = (0.9 * systole + valve_opening) / 2
    if rng.random() < 0.18:  # the closing valve takes some volume off, before ejection starts
        closure = _draw_ramp(rng, elapsed / (systole * rng.uniform(0.15, 0.35)), 1.0)
        ejection += rng.uniform(0.05, 0.25) * (closure - ejection)
    early_duration = min(systole * rng.uniform(0.22, 0.95), lengths.min() - valve_opening)
    atrial_duration = min(systole * rng.uniform(0.2, 0.55), lengths.min() - valve_opening)
    if rng.random() < 0.1:  # fusion: a single filling wave lasts the whole diastole
        early_duration = period - valve_opening
    early = _draw_ramp(rng, (elapsed - valve_opening) / np.minimum(early_duration, length - valve_opening))
    diastasis = ((elapsed - valve_opening) / (length - valve_opening)).clip(0, 1)
    kick = _draw_ramp(rng, 1 + (elapsed - length) / atrial_duration, 1.4)
    kick_weight = 0.68 * rng.beta(1.9, 2.3) * (atrium_contracts and rng.random() < 0.92)
    slow_weight = (1 - kick_weight) * (rng.uniform(-0.12, 0.2) if rng.random() < 0.7 else rng.uniform(0, 0.6))
    filling = (1 - kick_weight - slow_weight) * early + slow_weight * diastasis + kick_weight * kick
    ed_level, es_level = ed_levels[beat], es_levels[beat]
    levels = ed_level - (ed_level - es_level) * ejection + (ed_levels[beat + 1] - es_level) * filling

    levels = (
        gaussian_filter1d(levels, rng.uniform(0.1, 0.75), mode="nearest") if times is shown_times else levels
    )

    # The fit's errors: some recur in each beat, and some do not. The open valve can pass for the base.
    def draw_errors(scale: float) -> Array:
        phase = elapsed / length
        recurring = _draw_noise(rng, phase * period / (systole * rng.uniform(0.15, 0.5)))
        recurring *= np.minimum(10 * np.minimum(phase, 1 - phase), 1)  # continuous from beat to beat
        drift = _draw_noise(rng, shown_times / (systole * _draw_log_uniform(rng, 0.15, 3)))
        jitter = rng.standard_normal(len(times))[np.searchsorted(shown_times, shown_times)]
        recurring_weight, drift_weight, jitter_weight = scale * rng.random(3)
        return np.asarray(recurring_weight * recurring + drift_weight * drift + 0.35 * jitter_weight * jitter)

    fraction = rng.uniform(0.08, 0.85) if rng.random() < 0.5 else rng.uniform(0.3, 0.7)
    noise = _draw_log_uniform(rng, 0.02, 0.11) * (0.5 / fraction) ** 0.4 * (rng.random() < 0.85)
    levels = levels + draw_errors(noise)
    width = max(0.07 * systole, 0.4 * (times[-1] - times[0]) / len(times))
    valve_artefact = np.exp(-(((elapsed - valve_opening - rng.uniform(0, 0.1) * systole) / width) ** 2))
    valve_artefact *= rng.uniform(0, 0.3, _BEAT_COUNT + 1)[beat] * (rng.random() < 0.15)
    hesitation = np.exp(-(((elapsed / systole - rng.uniform(0.35, 0.7)) / rng.uniform(0.08, 0.2)) ** 2))
    hesitation *= rng.uniform(0, 0.45, _BEAT_COUNT + 1)[beat] * (rng.random() < 0.06)
    sizes = np.maximum(1 + fraction * (levels + hesitation - valve_artefact - 1), 0.04)
    if rng.random() < 0.15:  # breathing or the probe moves the imaging plane
        plane_drift = _draw_noise(rng, shown_times / (period * rng.uniform(1.5, 3)))
        sizes *= np.exp(rng.uniform(0, 0.35) * fraction * plane_drift)

    # The atrium fills until the valve opens, and empties in the two filling waves.
    reservoir = _draw_ramp(rng, (elapsed - isovolumic) / (valve_opening * rng.uniform(1, 1.1)))
    reservoir = np.where(elapsed > valve_opening * 1.1 + isovolumic, 1, reservoir)
    booster = np.clip(kick_weight * rng.uniform(0.4, 2) + rng.normal(0, 0.1), 0, 0.95)
    conduit = rng.uniform(-0.4, 0.25)
    atrial_levels = reservoir - (1 - booster - conduit) * early - conduit * diastasis - booster * kick
    atrial_levels += rng.beta(1, 2) * (1 - levels - atrial_levels)  # the shared annulus couples the two
    atrial_range = _draw_log_uniform(rng, 0.1, 0.9)
    atrial_noise = _draw_log_uniform(rng, 0.02, 0.1) / atrial_range
    atrial_levels = atrial_levels * (1 if rng.random() < 0.85 else rng.uniform(-0.3, 0.5))
    atrial_sizes = np.exp(atrial_range * (atrial_levels + draw_errors(atrial_noise)))

    # ED is the largest frame near the start of ejection. ES is near the middle of the trough.
    runs = 2 * beat + (ejection > 0.55) + (filling > 0.35)
    near_ed = runs % 2 == 0
    ed_offsets = (shown_times - ed_times[runs // 2] - 0.5 * isovolumic) / systole
    es_offsets = (elapsed - trough_time) / systole
    ed_scores = levels - 0.5 * ed_offsets**2 / (1 + np.abs(ed_offsets))
    trough_radius = int(0.1 * systole * len(times) / (times[-1] - times[0]) + 0.25)
    trough_levels = maximum_filter1d(levels, 2 * trough_radius + 1)
    es_scores = -trough_levels - 0.15 * levels - 2 * valve_artefact - 0.25 * (es_offsets - 0.12) ** 2
    scores = np.where(near_ed, ed_scores, es_scores)
    return Recording(
        times=times,
        sizes=sizes,
        atrial_sizes=atrial_sizes,
        runs=np.maximum.accumulate(runs),
        scores=scores,
        ed_times=ed_times,
        r_waves=ed_times + systole * rng.uniform(-0.2, 0.1),
        systole=systole,
        early_filling_end=valve_opening + min(0.85 * early_duration, 0.55 * systole),
        ejection_onset=isovolumic,
    )


def _draw_frame_range(rng: Generator, recording: Recording) -> tuple[int, int]:
    """Return the start and stop of a clip: whole cycles, as scanners store them, or a random window."""
    kind, beat = rng.random(), rng.integers(1, 4)
    period = recording.ed_times[beat + 1] - recording.ed_times[beat]
    if kind < 0.33:
        triggers = recording.r_waves if rng.random() < 0.5 else recording.ed_times
        beat_count = 1 if rng.random() < 0.88 else rng.integers(2, 4)
        ends = triggers[[beat, beat + beat_count]] + 0.05 * recording.systole * rng.standard_normal(2)
        ends += rng.uniform(-1, 0.7, 2) * (recording.times[1] - recording.times[0])
    elif kind < 0.36:  # a half sequence, from ED to ES
        ends = recording.ed_times[beat] + recording.systole * np.array([0, rng.uniform(0.9, 1.2)])
    elif kind < 0.9:
        cycles = rng.triangular(0.1, 0.7, 1.6)
        ends = recording.ed_times[beat] + period * (rng.random() + np.array([0, cycles]))
    else:
        cycles = _draw_log_uniform(rng, 1.3, np.clip(150 * _BEAT_COUNT / len(recording.times), 3, 8.5))
        ends = period * (0.3 + rng.random() + np.array([0, cycles]))
    start, stop = np.searchsorted(recording.times, ends).tolist()
    start = min(start, len(recording.times) - 2)
    return start, int(np.clip(stop + rng.integers(2), start + 2, start + _MAX_CLIP_FRAMES))


def _compute_validity(recording: Recording, extrema: NDArray[np.intp]) -> Array:
    """Return how well each frame (T,) stands for the turning point of its run, among frames ``extrema``."""
    sizes, index = recording.sizes, np.unique(recording.runs, return_inverse=True)[1]
    own = sizes[extrema[index]]
    opposite = sizes[extrema[np.where(index + 1 < len(extrema), index + 1, index - 1)]]
    near_ed = recording.runs % 2 == 0
    ef_errors = 100 * np.where(near_ed, opposite / sizes - opposite / own, (sizes - own) / opposite)
    level_errors = (own - sizes) / (own - opposite + 1e-9)
    ef_validity = np.interp(np.abs(ef_errors), _EF_ERROR_RANGE, (1, 0))
    return np.asarray(np.minimum(ef_validity, np.interp(level_errors, _LEVEL_ERROR_RANGE, (1, 0))))


def _split_runs(runs: NDArray[np.intp]) -> list[slice]:
    return [slice(*ends) for ends in pairwise([0, *(np.flatnonzero(np.diff(runs)) + 1).tolist(), len(runs)])]


def _cut_clip(rng: Generator, recording: Recording, validity: Array) -> Clip:
    frames = slice(*_draw_frame_range(rng, recording))
    times, sizes, runs = recording.times[frames], recording.sizes[frames], recording.runs[frames]
    scores, validity = recording.scores[frames], validity[frames].copy()
    location, unknown = np.zeros(len(times)), np.full(len(times), np.nan)
    period = recording.ed_times[-1] / _BEAT_COUNT
    has_times = rng.random() < (0.7 if len(recording.times) > 14 * _BEAT_COUNT else 0.85)
    # Exported videos often play at another rate than they were acquired at.
    clock_rate = _draw_log_uniform(rng, 0.7, 3) if rng.random() < 0.12 else 1
    heart_rate = 60 / period * np.exp(rng.normal(0, 0.04 if rng.random() < 0.95 else 0.5))
    has_heart_rate = rng.random() < 0.3
    r_waves = recording.r_waves + period * rng.random() * (rng.random() < 0.2)  # some trigger wrongly
    if rng.random() < 0.5:  # only those within the clip are recorded
        r_waves = r_waves[(r_waves > times[0] - 0.05) & (r_waves < times[-1] + 0.05)]
    if not has_times or rng.random() > 0.28:
        r_waves = r_waves[:0]

    clip_runs = _split_runs(runs)
    extrema = np.array([run.start + scores[run].argmax() for run in clip_runs])
    location[extrema] = 1
    duration = (times[-1] - times[0]) * len(times) / (len(times) - 1)
    valid_es_count = ((validity[extrema] > 0.5) & (runs[extrema] % 2 == 1)).sum()
    valid_ed_count = (validity[extrema] > 0.5).sum() - valid_es_count
    frame_interval = duration / len(times)
    # An end of the clip is measured only on evidence that the curve turns there, however near the turn it is.
    for run, extremum in zip(clip_runs, extrema, strict=True):
        if runs[extremum] % 2:
            visible = min(sizes[: extremum + 1].max(), sizes[extremum:].max()) - sizes[extremum]
            is_whole_cycle = valid_es_count > 1 or (visible > 0 and duration > _WHOLE_CYCLE * period)
            validity[run] *= is_whole_cycle or visible > _MIN_VISIBLE_LEVEL * (sizes.max() - sizes[extremum])
        elif valid_ed_count < 3:
            ed_time = recording.ed_times[runs[extremum] // 2]
            before, after = ed_time - times[0], times[-1] - ed_time
            tolerance = max(1.6 * frame_interval, 0.1 * recording.systole)
            validity[run] *= before + recording.ejection_onset > -tolerance and after > -tolerance
            is_confirmed = (np.abs(r_waves - ed_time) < 0.3 * recording.systole).any()
            # A start near the peak rate of ejection needs a cue, unless the frames are sparse.
            if extremum == 0 and period > _SPARSE_CYCLE_FRAMES * frame_interval and len(sizes) > 4:
                falls = sizes[:-2] - sizes[2:]
                is_gradual = falls[0] < _MAX_INITIAL_SLOPE * falls.max()
                validity[run] *= is_gradual or is_confirmed or (has_heart_rate and has_times)
            validity[run] *= (
                min(before, after) > 0.1 * recording.systole
                or after > recording.early_filling_end
                or duration > _WHOLE_CYCLE * period
                or is_confirmed
            )
    # Jitter of the fit cannot be told from a single beat of very few frames.
    ed_to_es_frames = recording.systole / frame_interval
    validity *= ed_to_es_frames > _MIN_SYSTOLE_FRAMES or duration > 1.5 * period
    validity *= len(times) >= _MIN_CLIP_FRAMES and not (
        has_times and duration * clock_rate < _MIN_CLIP_SECONDS
    )
    if runs[-1] % 2 and ed_to_es_frames > 3 and len(clip_runs) < 4 and rng.random() < 0.2:
        # The fit jumps to another structure on the last frame, which is no filling.
        sizes = np.append(sizes[:-1], sizes.max() + np.ptp(sizes) * rng.uniform(-0.2, 0.2))
        validity[clip_runs[-1]] *= sizes[-2] > sizes.min() + 2 * _MIN_VISIBLE_LEVEL * np.ptp(sizes)
    return Clip(
        sizes=sizes,
        atrial_sizes=recording.atrial_sizes[frames] if rng.random() < 0.6 else unknown,
        times=(times - times[0]) * clock_rate if has_times else unknown,
        r_waves=compute_r_wave_offsets(times, r_waves) if len(r_waves) else unknown,
        heart_rate=np.full(len(times), heart_rate) if has_heart_rate else unknown,
        state=(runs % 2 == 0).astype(np.float64),
        location=location,
        validity=validity,
    )


def simulate_non_cardiac_clip(rng: Generator) -> Clip:
    """Simulate a curve with no beat: constant, jitter, drift or a step."""
    count = int(_draw_log_uniform(rng, 2, 200) if rng.random() < 0.5 else rng.uniform(6, 16))
    frames, unknown = np.arange(count, dtype=np.float64), np.full(count, np.nan)

    def draw_curve() -> Array:
        memory = rng.choice([0, 0.5, 0.8, 0.95])
        noise = lfilter([(1 - memory**2) ** 0.5], [1, -memory], rng.standard_normal(count))
        noise *= _draw_log_uniform(rng, 0.002, 0.1) * (rng.random() < 0.95)
        drift = _draw_log_uniform(rng, 0.001, 0.02) * _draw_noise(rng, frames / rng.uniform(2, 30))
        step = rng.normal(0, 0.3) * _draw_ramp(rng, (frames / count - rng.random()) * rng.uniform(1, 30))
        return np.asarray(np.exp(noise + drift * (rng.random() < 0.7) + step * (rng.random() < 0.2)))

    times = frames / _draw_log_uniform(rng, 12, 100) if rng.random() < 0.7 else unknown
    r_waves = (frames + rng.uniform(0, 40)) % 40 - 20
    return Clip(
        sizes=draw_curve(),
        atrial_sizes=draw_curve() if rng.random() < 0.6 else unknown,
        times=times,
        r_waves=r_waves if rng.random() < 0.15 else unknown,
        heart_rate=np.full(count, rng.uniform(45, 130)) if rng.random() < 0.3 else unknown,
        state=unknown,
        location=unknown,
        validity=np.zeros(count),
    )


def generate_clips(rng: Generator) -> Iterator[Clip]:
    """Yield training examples without end."""
    while True:
        recording = simulate_recording(rng)
        extrema = np.array(
            [run.start + recording.scores[run].argmax() for run in _split_runs(recording.runs)]
        )
        validity = _compute_validity(recording, extrema)
        for _ in range(_CLIPS_PER_RECORDING):
            yield _cut_clip(rng, recording, validity)
        if rng.random() < 0.5:
            yield simulate_non_cardiac_clip(rng)
