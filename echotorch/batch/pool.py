"""Dispatching chunks of tasks to any workers, with one retry policy; and the local worker pool."""

import logging
import time
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import islice
from queue import Empty, SimpleQueue
from threading import Timer
from typing import NamedTuple

from loky import cpu_count

from echotorch.batch.job import FailureCode, Job, Outcome, Outcomes, Task, make_failure_outcome
from echotorch.batch.processes import CrashError, WorkerProcess, start_resource_tracker
from echotorch.batch.sizing import (
    CPU_DECODER_COUNT,
    choose_gpu_decoder_count,
    get_max_chunk_size,
    get_min_chunk_size,
)
from echotorch.batch.worker import GpuError, create_worker
from echotorch.core.devices import list_cuda_devices, resolve_device
from echotorch.core.logs import get_log_level

logger = logging.getLogger(__name__)

_POLL_INTERVAL_SECONDS = 1.0  # for a worker that does not respond
_MAX_YIELD_SIZE = 32  # outcomes that the consumer handles between two checks for idle workers
_STALL_FACTOR = 2  # a chunk is stalled after this multiple of the slowest chunk's duration


class WorkerPool(NamedTuple):
    """A set of workers, and the chunk sizes that suit them.

    Attributes:
        workers: functions that each submit a chunk. The future raises `CrashError` if the worker dies.
        max_chunk_size: the maximum number of tasks in a chunk.
        may_stall: whether a worker can wait indefinitely for a machine.
        min_chunk_size: the size below which chunks do not shrink.
    """

    workers: Sequence[Callable[[list[Task]], Future[Outcomes]]]
    max_chunk_size: int
    may_stall: bool = False
    min_chunk_size: int = 1


@dataclass(eq=False)
class _Chunk:
    tasks: list[Task]
    is_suspect: bool = False
    start_time: float = 0.0


def _make_crash_outcome(crash: CrashError) -> Outcome:
    if isinstance(crash, GpuError):
        return make_failure_outcome(FailureCode.GPU_ERROR, str(crash), is_retryable=True)
    hint = ", as when the machine's memory runs out" if crash.killed else ""
    return make_failure_outcome(
        FailureCode.WORKER_DIED, f"its worker died ({crash}){hint}", is_retryable=True
    )


def run_tasks(pool: WorkerPool, tasks: Iterator[Task], remaining_count: int) -> Iterator[Outcomes]:
    """Run ``remaining_count`` ``tasks`` on ``pool``, and yield each outcome once, in small groups.

    The chunk of a worker that dies is bisected until the task that kills workers is isolated. The worker gets
    no more tasks until it has completed an empty chunk, so that no task fails because the worker is absent.
    """
    idle_indices, suspects = list(range(len(pool.workers))), deque[_Chunk]()
    unfinished: dict[_Chunk, None] = {}  # oldest first
    finished: SimpleQueue[tuple[int, _Chunk, float, Future[Outcomes]]] = SimpleQueue()
    max_duration, completed = 0.0, deque[tuple[str, Outcome]]()

    def take_chunk() -> _Chunk | None:
        nonlocal remaining_count
        if suspects:
            return suspects.popleft()
        # Chunks shrink towards the end, so that the workers finish together.
        size = remaining_count // (2 * len(pool.workers)) + 1
        size = min(max(size, pool.min_chunk_size), pool.max_chunk_size)
        if new_tasks := list(islice(tasks, size)):
            remaining_count -= len(new_tasks)
            return _Chunk(new_tasks)
        oldest = next(iter(unfinished), None)
        is_stalled = (
            oldest and max_duration and time.monotonic() - oldest.start_time > _STALL_FACTOR * max_duration
        )
        return oldest if pool.may_stall and is_stalled else None

    def submit_chunk(index: int, chunk: _Chunk) -> None:
        chunk.start_time = time.monotonic()
        if chunk.tasks:
            unfinished[chunk] = unfinished.pop(chunk, None)
        future = pool.workers[index](chunk.tasks)
        enqueue_result = partial(finished.put, (index, chunk, chunk.start_time, future))

        def handle_completion(_: object) -> None:
            if chunk.tasks or not future.exception():
                enqueue_result()
            else:  # a failed probe of a dead worker is repeated after a delay
                Timer(_POLL_INTERVAL_SECONDS, enqueue_result).start()

        future.add_done_callback(handle_completion)

    while remaining_count or suspects or unfinished or completed:
        while idle_indices and (chunk := take_chunk()):
            submit_chunk(idle_indices.pop(0), chunk)
        # Workers are served first, so that none waits for the consumer unless a whole chunk is backlogged.
        if completed and (finished.empty() or len(completed) >= pool.max_chunk_size):
            yield dict(completed.popleft() for _ in range(min(len(completed), _MAX_YIELD_SIZE)))
            continue
        try:
            index, chunk, start_time, future = finished.get(timeout=_POLL_INTERVAL_SECONDS)
        except Empty:
            continue
        is_needed = chunk in unfinished
        unfinished.pop(chunk, None)
        try:
            outcomes = future.result()
        except CrashError as crash:
            logger.info("worker %d died on a chunk of %d tasks", index, len(chunk.tasks))
            submit_chunk(index, _Chunk([]))
            if is_needed and chunk.is_suspect and len(chunk.tasks) == 1:
                completed.append((chunk.tasks[0].key, _make_crash_outcome(crash)))
            elif is_needed:
                suspects.extend(_Chunk(half, True) for half in (chunk.tasks[::2], chunk.tasks[1::2]) if half)
        else:
            idle_indices.append(index)
            if is_needed:
                duration = time.monotonic() - start_time
                logger.info("worker %d finished %d tasks in %.2f s", index, len(outcomes), duration)
                max_duration = max(max_duration, duration)
                completed.extend(outcomes.items())


@contextmanager
def start_local_pool(
    job: Job, device: str | None, worker_count: int | None, task_count: int
) -> Iterator[WorkerPool]:
    """Provide one process per core or per GPU. Each starts with its first chunk, and restarts if it dies.

    Args:
        job: the run's settings.
        device: ``cpu``, ``cuda``, ``cuda:N``, or ``None`` for all GPUs if there are any.
        worker_count: overrides the number of processes.
        task_count: the number of pending tasks, which limits the number of processes.
    """
    resolved_device = resolve_device(device)
    if resolved_device.type == "cpu":
        devices, decoder_count = ["cpu"] * (worker_count or cpu_count()), CPU_DECODER_COUNT
    else:
        gpu_indices = (
            [resolved_device.index] if device and resolved_device.index is not None else list_cuda_devices()
        )
        devices = [
            f"cuda:{gpu_indices[index % len(gpu_indices)]}"
            for index in range(worker_count or len(gpu_indices))
        ]
        decoder_count = choose_gpu_decoder_count(min(cpu_count(), task_count) / len(devices))
    processes: dict[int, WorkerProcess] = {}

    def submit_chunk(index: int, tasks: list[Task]) -> Future[Outcomes]:
        if index in processes and not processes[index].alive:
            processes.pop(index).close()
        if index not in processes:
            logger.info("starting worker %d on %s with %d decoders", index, devices[index], decoder_count)
            factory = partial(create_worker, job, devices[index], decoder_count, get_log_level())
            processes[index] = WorkerProcess(factory)
        return processes[index].submit(tasks)

    start_resource_tracker()
    try:
        submitters = [partial(submit_chunk, index) for index in range(min(len(devices), task_count))]
        on_gpu = resolved_device.type == "cuda"
        yield WorkerPool(
            submitters,
            get_max_chunk_size(job, on_gpu),
            min_chunk_size=get_min_chunk_size(on_gpu, task_count, len(submitters)),
        )
    finally:
        for process in processes.values():
            process.close()
