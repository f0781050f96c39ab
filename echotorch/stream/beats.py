"""Beats from cavity sizes as they arrive."""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from echotorch.core.devices import translate_device_errors
from echotorch.core.measures import Beat
from echotorch.core.reasons import Reason
from echotorch.segmentation.beats import BeatCues, BeatEstimator, load_beat_estimator
from echotorch.segmentation.quality.uncertainty import MAX_EF_INTERVAL_WIDTH, ErrorModel
from echotorch_kernels.precision import full_precision
from echotorch_kernels.runner import Runner, uses_graphs

Samples = NDArray[np.float64]

WINDOW_LENGTH = 256  # samples that the estimator is given; a longer history is subsampled

_HISTORY_SECONDS = 4.0  # two beats at 30 a minute
_MIN_SMALL_ANIMAL_HISTORY_SECONDS = 1.0
_MAX_HISTORY_FRAMES = 4000
_SEARCH_INTERVAL_SECONDS, _SMALL_ANIMAL_SEARCH_INTERVAL_SECONDS = 0.05, 0.01
_MIN_EXCURSION = 0.3  # of the sizes' range: the rise before ED and after ES that makes a beat final
# Standard deviations of the Gaussian means at ED and ES, as fractions of systole. The uncertainty is
# calibrated on a mean of several frames, and so is smoothed more.
_SIZE_SMOOTHING, _UNCERTAINTY_SMOOTHING = 0.11, 0.2
_HUMAN_SYSTOLE_SECONDS = 0.35  # a longer systole is smoothed no more than this one
# These three hold for a human systole, and are scaled to a small animal's.
_MAX_GAP_NEAR_EXTREMUM_SECONDS, _MAX_GAP_SECONDS = 0.055, 0.2
_MIN_FRAME_RATE = 8
_NEAR_EXTREMUM_LEVEL = 0.25  # of the stroke


def _estimate_window_beats(estimator: BeatEstimator, window: Tensor) -> Tensor:
    sizes, times, stretches = window.split(1)
    es_indices: Tensor = estimator(sizes, None, stretches.long(), BeatCues(times))
    return es_indices[0]


class WindowEstimator:
    """The beat estimator at one fixed shape on ``device``, where it is one graph if the device has graphs."""

    def __init__(self, device: torch.device) -> None:
        self._estimator, self._device, self._runner = load_beat_estimator().to(device), device, Runner()
        for _ in range(2 if uses_graphs(device) else 0):
            self.estimate(np.full((3, WINDOW_LENGTH), -1, np.float32))

    def estimate(self, window: NDArray[np.float32]) -> NDArray[np.int64]:
        """Return, for each sample, the index of its ES if it is an ED, and else -1.

        Args:
            window: (3, `WINDOW_LENGTH`): the sizes; their times in seconds, or NaN for a small animal; and 0
                for a sample or -1 for padding.
        """
        with torch.inference_mode(), full_precision(), translate_device_errors(self._device):
            arguments = self._estimator, torch.from_numpy(window)
            es_indices: Tensor = self._runner.run(_estimate_window_beats, self._device, *arguments)
            return es_indices.cpu().numpy()


class OnlineBeatDetector:
    """Reports each contraction once, early in the filling that follows it.

    Args:
        rate: of the source, in frames a second.
        apical: whether the sizes are volumes.
        millilitres: in one unit of size, if known.
        errors: the model's calibration, for each beat's interval.
        small_animal: whether the heart may beat faster than a human's.
        estimator: by default one on the CPU.
    """

    def __init__(
        self,
        rate: float,
        apical: bool,
        millilitres: float | None,
        errors: ErrorModel | None = None,
        small_animal: bool = False,
        estimator: WindowEstimator | None = None,
    ) -> None:
        self._rate, self._apical, self._millilitres = rate, apical, millilitres
        self._errors, self._small_animal = errors, small_animal
        self._estimator = estimator or WindowEstimator(torch.device("cpu"))
        self._history_seconds, self._search_interval = _HISTORY_SECONDS, _SEARCH_INTERVAL_SECONDS
        if small_animal:
            seconds = max(WINDOW_LENGTH / rate, _MIN_SMALL_ANIMAL_HISTORY_SECONDS)
            self._history_seconds = min(seconds, _HISTORY_SECONDS)
            self._search_interval = _SMALL_ANIMAL_SEARCH_INTERVAL_SECONDS
        self._samples = np.empty((3, 2 * _MAX_HISTORY_FRAMES))  # time, size and uncertainty
        self._sample_count = 0
        self._last_size = np.inf
        self._last_es_time = self._last_search_time = -np.inf

    def add_sample(self, time: float, size: float, uncertainty: float = 0.0) -> Beat[float] | None:
        """Record one frame, and return the beat that it completes, if any.

        Args:
            time: in seconds; it must increase from call to call.
            size: the cavity's volume, or a short axis's area.
            uncertainty: the frame's `Output.indecision`.
        """
        if self._sample_count == 2 * _MAX_HISTORY_FRAMES:
            self._samples[:, :_MAX_HISTORY_FRAMES] = self._samples[:, _MAX_HISTORY_FRAMES:]
            self._sample_count = _MAX_HISTORY_FRAMES
        self._samples[:, self._sample_count] = time, size, uncertainty
        self._sample_count += 1
        is_rising, self._last_size = size > self._last_size, size
        if not is_rising or time - self._last_search_time < self._search_interval:
            return None
        self._last_search_time = time
        history = self._samples[:, max(self._sample_count - _MAX_HISTORY_FRAMES, 0) : self._sample_count]
        return self._find_new_beat(history[:, history[0].searchsorted(time - self._history_seconds) :])

    def _find_new_beat(self, history: Samples) -> Beat[float] | None:
        """Return the first final beat after the last one reported, in the samples ``history`` (3, n)."""
        times, sizes, _ = history
        excursion = _MIN_EXCURSION * (sizes.max() - sizes.min())
        # Only a fall and a rise since the last ES can be a new beat, so the estimator runs about once a beat.
        recent = sizes[times.searchsorted(self._last_es_time) :]
        if (np.minimum(np.maximum.accumulate(recent), sizes[-1]) - recent).max() <= excursion:
            return None
        for ed, es in self._estimate_beats(times, sizes):
            is_final = min(sizes[-1] - sizes[es], sizes[ed] - sizes[: ed + 1].min()) > excursion
            if is_final and ed < es and times[ed] > self._last_es_time:
                self._last_es_time = times[es]
                return self._measure_beat(history, ed, es)
        return None

    def _estimate_beats(self, times: Samples, sizes: Samples) -> list[list[int]]:
        """Return the estimator's (ED, ES) indices into ``times`` and ``sizes``."""
        count = min(len(times), WINDOW_LENGTH)
        indices = np.linspace(0, len(times) - 1, count).round().astype(np.intp)
        window = np.full((3, WINDOW_LENGTH), -1, np.float32)
        window[0, :count] = sizes[indices]
        window[1, :count] = np.nan if self._small_animal else times[indices] - times[0]
        window[2, :count] = 0
        es_indices = self._estimator.estimate(window)
        (ed_indices,) = (es_indices >= 0).nonzero()
        return [[int(indices[ed]), int(indices[es_indices[ed]])] for ed in ed_indices]

    def _check_sampling(self, history: Samples, ed: int, es: int) -> Reason | None:
        """Return the reason if the frames are too sparse to show the beat's turning points."""
        times, sizes, _ = history
        scale = min((times[es] - times[ed]) / _HUMAN_SYSTOLE_SECONDS, 1) if self._small_animal else 1
        gaps = np.diff(times)
        if max(self._rate, 1 / np.median(gaps)) * scale < _MIN_FRAME_RATE:
            return Reason.FRAME_RATE_TOO_LOW
        levels = (sizes - sizes[es]) / (sizes[ed] - sizes[es])
        is_near_extremum = np.abs(levels - 0.5) > 0.5 - _NEAR_EXTREMUM_LEVEL
        limits = scale * np.where(
            is_near_extremum[1:] | is_near_extremum[:-1], _MAX_GAP_NEAR_EXTREMUM_SECONDS, _MAX_GAP_SECONDS
        )
        in_beat = times[1:] > times[ed] - scale * _MAX_GAP_SECONDS / 2
        return (
            Reason.FRAMES_MISSING if (in_beat & (gaps > np.maximum(limits, 1.5 / self._rate))).any() else None
        )

    def _measure_beat(self, history: Samples, ed: int, es: int) -> Beat[float]:
        times, sizes, uncertainty = history
        systole = min(times[es] - times[ed], _HUMAN_SYSTOLE_SECONDS)

        def smooth_around(frames: NDArray[np.intp], values: Samples, deviation: float) -> Samples:
            weights = np.exp(-0.5 * ((times - times[frames, None]) / (deviation * systole)) ** 2)
            return np.asarray(weights @ values / weights.sum(-1))

        # Move ED and ES by up to one sample of the estimator's window, to the smoothed curve's extrema.
        radius = math.ceil(len(times) / WINDOW_LENGTH)
        candidates = np.add.outer([ed, es], np.arange(-radius, radius + 1)).clip(0, len(times) - 1)
        near_ed, near_es = smooth_around(candidates, sizes, _SIZE_SMOOTHING)
        extrema = candidates[[0, 1], [near_ed.argmax(), near_es.argmin()]]
        ed_time, es_time = times[extrema].tolist()
        if reason := self._check_sampling(history, ed, es):
            return Beat(ed_time, es_time, reason_codes=(reason,))
        if not self._apical:
            return Beat(ed_time, es_time)
        # Smoothing biases an extremum in proportion to the kernel variance; cancel it by Richardson
        # extrapolation.
        narrow, wide = (smooth_around(extrema, sizes, _SIZE_SMOOTHING * factor**0.5) for factor in (1, 2))
        edv, esv = (2 * narrow - wide).tolist()
        mean_uncertainty = smooth_around(extrema, uncertainty, _UNCERTAINTY_SMOOTHING)
        margin = self._errors.compute_margin(*mean_uncertainty) if self._errors else None
        if margin and 2 * margin > MAX_EF_INTERVAL_WIDTH:
            return Beat(ed_time, es_time, reason_codes=(Reason.UNCERTAIN,))
        return Beat.measured(ed_time, es_time, edv, esv, self._millilitres, margin)
