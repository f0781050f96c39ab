"""Scheduling of a stream's device steps, and the reasons that their latest results give."""

import math
from collections import deque
from functools import lru_cache
from itertools import compress
from typing import Any, NamedTuple

import torch
from numpy.typing import NDArray
from torch import Tensor

from echotorch.core.reasons import Reason
from echotorch.preprocessing.continuity import MAX_REPEAT_SECONDS, get_continuity_limits
from echotorch.segmentation.online import MAX_CHECK_COUNT, CheckResult, FrameResult, OnlineFit, TrackerState
from echotorch.segmentation.quality.checks import encode_failures
from echotorch_kernels.replay import Recurrence, Step
from echotorch_kernels.steps import CompiledStep
from echotorch_kernels.trees import map_tensors

_CHECK_WINDOW_SECONDS = 0.5  # that quality control averages over
_CHECK_INTERVAL_SECONDS = 0.095  # between checked frames; just under 0.1, so that rounding skips none
# Searches for the sector and the ventricle start at the minimum interval, for the initial count. The interval
# then grows to the maximum, so that a whole beat is soon sampled.
_MIN_SEARCH_INTERVAL_SECONDS, _MAX_SEARCH_INTERVAL_SECONDS = 0.045, 0.35
_INITIAL_SEARCH_COUNT = 5
_AVERAGED_SEARCH_COUNT = 20  # in the localiser's running mean
_HALF_CYCLE_SECONDS = 0.4  # typical
_MAX_CATCH_UP_STEPS = 3  # on a frame in which rapid filling outran the fit


class TrackerSteps(NamedTuple):
    """The methods of one `OnlineFit` as `Recurrence` steps, whose compiled programs serve any frame size."""

    follow: Step[TrackerState]
    follow_and_check: Step[TrackerState]
    relocate: Step[TrackerState]


def make_tracker_steps(fit: OnlineFit) -> TrackerSteps:
    """Return the steps of ``fit``, which are compiled inside `compiled`."""

    def make_step(method: str) -> Step[TrackerState]:
        step = CompiledStep(fit, method)
        return lambda state, frame, parameters: step(frame, state, parameters)

    return TrackerSteps(*map(make_step, TrackerSteps._fields))


class TrackedFrame(NamedTuple):
    """One frame's result, that of the latest check, and why the frame is not reliable."""

    result: FrameResult[NDArray[Any]]
    check: CheckResult[NDArray[Any]]
    reasons: tuple[Reason, ...]


@lru_cache(256)
def _resolve_reasons(mask: int) -> tuple[Reason, ...]:
    """Return the failures in ``mask`` that no root cause among them explains."""
    failures = {reason: torch.tensor([bool(mask & reason.bit)]) for reason in Reason}
    return Reason.from_mask(encode_failures(failures))


def _get_display(check: CheckResult[NDArray[Any]]) -> tuple[float, ...]:
    return check.view.item(), check.mirrored.item(), check.apex_down.item()


class Tracker:
    """Follows the ventricle through frames of one size, and restarts after each cut.

    Agreement, crossing contours and continuity are tested on every frame. The checks that average over half a
    second sample ten frames a second, and each frame after a search.
    """

    def __init__(
        self, fit: OnlineFit, steps: TrackerSteps, frame: Tensor, rate: float, small_animal: bool = False
    ) -> None:
        self._small_animal = small_animal
        self._steps, self._rate, self.size = steps, rate, frame.shape
        self._recurrence = Recurrence(fit.begin, steps, frame, fit.module.indices.device, (3,))
        self._min_agreement = fit.module.fitter.settings.frame_agreement
        self._check_times: deque[float] = deque(maxlen=MAX_CHECK_COUNT)
        self._is_tracking = False

    def reset(self) -> None:
        """Treat the next frame as a first one."""
        self._is_tracking = False

    def push(self, frame: Tensor, time: float, flow_fraction: float) -> TrackedFrame:
        """Fit a frame (H, W) at ``time`` seconds. Colour flow covers ``flow_fraction`` of the cavity."""
        self._recurrence.load(frame)
        result = self._follow(time, flow_fraction) if self._is_tracking else None
        if result is None:
            result = self._restart(time, flow_fraction)
        self._time, self._agreement = time, result.agreement.item()
        if result.crossing.item():
            self._crossing_time = time
        reasons = self._get_reasons()
        self._search_if_due()
        return TrackedFrame(result, self._check, reasons)

    def _restart(self, time: float, flow_fraction: float) -> FrameResult[NDArray[Any]]:
        self._recurrence.restart()
        self._check_times.clear()
        self._is_tracking, self._search_count = True, 1
        self._was_similar: bool | None = None
        self._search_time = self._change_time = time
        self._crossing_time = -math.inf
        self._run_step(1 / self._rate)  # the mean shape is too far away for one step
        return self._run_checked_step(1 / self._rate, time, flow_fraction)

    def _run_step(self, seconds: float) -> FrameResult[NDArray[Any]]:
        result = self._recurrence.advance(self._steps.follow, (seconds / _HALF_CYCLE_SECONDS, 0, 0))
        return FrameResult(*map(Tensor.numpy, result))

    def _run_checked_step(
        self, seconds: float, time: float, flow_fraction: float
    ) -> FrameResult[NDArray[Any]]:
        self._check_times.append(time)
        while time - self._check_times[0] >= _CHECK_WINDOW_SECONDS:
            self._check_times.popleft()
        parameters = seconds / _HALF_CYCLE_SECONDS, len(self._check_times), flow_fraction
        result, check = map_tensors(
            Tensor.numpy, self._recurrence.advance(self._steps.follow_and_check, parameters)
        )
        self._check: CheckResult[NDArray[Any]] = check
        self._check_mask = Reason.to_mask(compress(Reason, self._check.reasons[0].tolist()))
        self._is_check_due = False
        return FrameResult(*result)

    def _follow(self, time: float, flow_fraction: float) -> FrameResult[NDArray[Any]] | None:
        """Continue from the last frame. Return ``None`` if this frame does not continue it."""
        if self._is_check_due or time - self._check_times[-1] >= _CHECK_INTERVAL_SECONDS:
            display = _get_display(self._check)
            result = self._run_checked_step(time - self._time, time, flow_fraction)
            if _get_display(self._check) != display:  # earlier scores belong to other contours
                self._check_times.clear()
                self._check_times.append(time)
                self._crossing_time, self._is_check_due = -math.inf, True
        else:
            result = self._run_step(time - self._time)
        if not self._is_continuous(result, time):
            return None
        for _ in range(_MAX_CATCH_UP_STEPS):
            if result.agreement.item() < self._min_agreement <= self._agreement:
                result = self._run_step(1 / self._rate)
        return result

    def _is_continuous(self, result: FrameResult[NDArray[Any]], time: float) -> bool:
        """Return false at a cut or a zoom, and where an image emerges from noise or black."""
        min_correlation, max_zoom = get_continuity_limits(
            time - self._time, time - self._change_time, self._small_animal
        )
        was_similar, self._was_similar = self._was_similar, result.likeness.item() > min_correlation
        if result.change.item():
            self._change_time = time
        return was_similar in (None, self._was_similar) and not result.zoom.item() > max_zoom

    def _get_reasons(self) -> tuple[Reason, ...]:
        if self._search_count < _INITIAL_SEARCH_COUNT:  # too few frames to find the sector by its motion
            return (Reason.STARTING,)
        mask = self._check_mask
        if self._time - self._change_time > MAX_REPEAT_SECONDS:
            mask |= Reason.NO_MOTION.bit
        if self._time - self._crossing_time < _CHECK_WINDOW_SECONDS:
            mask |= Reason.CONTOURS_CROSS.bit
        if not self._agreement >= self._min_agreement:
            mask |= Reason.POOR_FIT.bit
        return _resolve_reasons(mask)

    def _search_if_due(self) -> None:
        """Start a search, which runs on a GPU while the caller handles the frame's result."""
        interval = _MIN_SEARCH_INTERVAL_SECONDS * max(self._search_count - _INITIAL_SEARCH_COUNT, 1)
        if self._time - self._search_time >= min(interval, _MAX_SEARCH_INTERVAL_SECONDS):
            self._search_count, self._search_time = self._search_count + 1, self._time
            # The initial sectors are less certain, so the localiser's mean does not include them.
            averaged_count = min(max(self._search_count - _INITIAL_SEARCH_COUNT, 1), _AVERAGED_SEARCH_COUNT)
            self._recurrence.advance(self._steps.relocate, (1 / averaged_count, 0, 0))
            self._is_check_due = True
