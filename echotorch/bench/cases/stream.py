"""The latency of `Stream.push` on host frames of 600 x 800 pixels."""

import time
from collections.abc import Iterator
from functools import cache, partial
from itertools import cycle, islice

import numpy as np
import torch

from echotorch.bench.cases.agreement import (
    check_against_truth,
    check_contours_against_cpu,
    check_ef_against_cpu,
    join_contours,
)
from echotorch.bench.inputs import CYCLE_FRAME_COUNT, SCREEN_SIZE, get_model, simulate_cycle
from echotorch.bench.machine import time_call
from echotorch.bench.trial import CPU, Case, Trial
from echotorch.stream.engine import Stream, Update

STREAMED_FRAME = "stream, per frame of 600 x 800"
WARM_UP_FRAME_COUNT = 4 * CYCLE_FRAME_COUNT  # these frames are also the ones checked against the CPU's
H100_P99_SECONDS = 0.001


def _start_stream(device: torch.device) -> tuple[Stream, list[Update]]:
    """Return a new stream, and its updates for the warm-up frames."""
    loop = simulate_cycle(SCREEN_SIZE)
    stream = Stream(get_model(device), rate=CYCLE_FRAME_COUNT * loop.heart_rate / 60)
    return stream, [stream.push(frame) for frame in islice(cycle(loop.cine.frames), WARM_UP_FRAME_COUNT)]


@cache
def _compute_cpu_updates() -> list[Update]:
    return _start_stream(CPU)[1]


def _list_ejection_fractions(updates: list[Update]) -> list[float | None]:
    return [update.beat.ejection_fraction for update in updates if update.beat]


def _run_stream(trial: Trial) -> None:
    loop = simulate_cycle(SCREEN_SIZE)
    beat_count = 100 if trial.is_gpu else 5 if trial.quick else 10
    get_model(trial.device)
    latencies, last_beat = [], list[Update]()

    def push_frame(frame: np.ndarray) -> None:
        last_beat.append(stream.push(frame))

    with trial.enter_mode():
        start = time.perf_counter()
        stream, updates = _start_stream(trial.device)
        trial.record(first_seconds=time.perf_counter() - start)
        for _ in range(beat_count):
            last_beat.clear()
            latencies += [time_call(partial(push_frame, frame), trial.device) for frame in loop.cine.frames]
    trial.record_durations(latencies)
    trial.record(frames_per_second=1 / np.mean(latencies))
    if trial.is_gpu:
        trial.record_limit("p99_seconds", H100_P99_SECONDS, "H100")
    check_against_truth(trial, np.stack(list(map(join_contours, last_beat))), loop)
    trial.check_below("unreliable_frames", sum(not update.reliable for update in last_beat), 1)
    if not trial.is_reference:
        pair = updates, _compute_cpu_updates()
        check_contours_against_cpu(trial, *(np.stack(list(map(join_contours, x)))[None] for x in pair))
        check_ef_against_cpu(trial, *map(_list_ejection_fractions, pair))


def build_cases() -> Iterator[Case]:
    yield Case("stream", STREAMED_FRAME, _run_stream, compiles=True)
