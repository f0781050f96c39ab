import itertools
import math

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from echotorch.bench import machine
from echotorch.bench.cases.agreement import check_contours_against_cpu, check_ef_against_cpu
from echotorch.bench.trial import MAX_ROUNDS, Timing, Trial
from echotorch_kernels.compilation import is_active


@pytest.fixture
def build_timed_call(monkeypatch):
    """Return a factory of calls that advance a fake clock by given durations, and return their call count."""
    clock = [0.0]
    monkeypatch.setattr(machine.time, "perf_counter", lambda: clock[0])

    def build(durations):
        calls = enumerate(durations, 1)

        def call():
            call_count, seconds = next(calls)
            clock[0] += seconds
            return call_count

        return call

    return build


def test_warm_up_calls_are_excluded_from_the_median(build_timed_call):
    trial = Trial("work", Timing())
    assert trial.time_calls(build_timed_call([100, 50, 20, 2, 8, 4]), 3, item_count=2) == 6
    assert (trial.row["first_seconds"], trial.row["seconds"], trial.row["rounds"]) == (100, 2, 3)
    assert "p99_seconds" not in trial.row


@pytest.mark.parametrize(("seconds", "round_count"), [(1 / 8, 9), (1 / 128, 128), (1 / 1024, MAX_ROUNDS)])
def test_fast_calls_repeat_for_min_seconds(build_timed_call, seconds, round_count):
    trial = Trial("work", Timing(min_seconds=1))
    assert trial.time_calls(build_timed_call(itertools.repeat(seconds))) == 3 + round_count
    assert trial.row.get("p99_seconds") == (seconds if round_count >= 100 else None)


def test_slow_cpu_peer_gets_one_warm_up_call(build_timed_call):
    trial = Trial("work", Timing(), peer="other")
    assert trial.time_calls(build_timed_call([9, 2, 4])) == 3
    assert trial.row["seconds"] == 3


def test_gpu_time_includes_queued_work_but_not_earlier_work(build_timed_call, monkeypatch):
    drain = build_timed_call([100, 7])
    monkeypatch.setattr(torch.cuda, "synchronize", lambda device: drain())
    assert machine.time_call(build_timed_call([1]), torch.device("cuda", 0)) == 8


@pytest.mark.parametrize("is_compiled", [False, True])
def test_only_timed_calls_of_a_compiled_row_are_compiled(is_compiled):
    trial = Trial("work", Timing(min_seconds=0, backend="eager"), is_compiled=is_compiled)
    assert trial.time_calls(is_active) == is_compiled
    assert not is_active()


@pytest.mark.parametrize(("value", "fails"), [(0.09, False), (0.1, True), (math.nan, True), (math.inf, True)])
def test_check_fails_unless_below_its_limit(value, fails):
    trial = Trial("work", Timing())
    trial.check_below("distance", np.float64(value), 0.1)
    assert ("failures" in trial.row) == fails


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.floats(0, 0.099) | st.floats(0.101, 5), st.integers(1, 40))
def test_one_shifted_loop_is_not_averaged_over_the_batch(shift, loop_count):
    expected = np.zeros((loop_count, 3, 50, 2))
    actual = expected.copy()
    actual[-1] += (0.6 * shift, 0.8 * shift)
    check_contours_against_cpu(trial := Trial("work", Timing()), actual, expected)
    assert trial.row["px_from_cpu"] == pytest.approx(shift, abs=1e-9)
    assert ("failures" in trial.row) == (shift > 0.1)


@pytest.mark.parametrize(
    ("actual", "expected", "fails"),
    [
        ([50.2, 40], [50, 40], False),
        ([50, 39.6], [50, 40], True),
        ([50, None], [50, 40], True),
        ([None], [None], True),
        ([50], [50, 50], True),
        ([], [], True),
    ],
)
def test_ef_check_fails_on_a_different_or_missing_value(actual, expected, fails):
    check_ef_against_cpu(trial := Trial("work", Timing()), actual, expected)
    assert ("failures" in trial.row) == fails
