import os
import subprocess
import sys
import time
from concurrent.futures import Future
from functools import partial
from threading import Thread

import numpy as np
import psutil
import pytest
from hypothesis import given
from hypothesis import strategies as st

import echotorch as et
from echotorch.batch.job import Outcome, Task
from echotorch.batch.pool import WorkerPool, run_tasks
from echotorch.batch.processes import CrashError, WorkerProcess, preload_process, start_resource_tracker
from echotorch.batch.sizing import get_min_chunk_size
from echotorch.batch.worker import GpuError


def run_mock_worker(fatal_keys, tasks):
    future = Future()
    if any(int(task.key) in fatal_keys for task in tasks):
        future.set_exception(CrashError("Killed"))
    else:
        future.set_result({task.key: Outcome("measured") for task in tasks})
    return future


def find_failed_keys(pool, count):
    tasks = (Task(str(number), "", "") for number in range(count))
    done = [(int(key), outcome) for chunk in run_tasks(pool, tasks, count) for key, outcome in chunk.items()]
    assert sorted(key for key, _ in done) == list(range(count))
    return {key for key, outcome in done if outcome.status == "failed" and outcome.is_retryable}


@given(st.integers(1, 200), st.sets(st.integers(0, 199), max_size=5), st.integers(1, 4), st.integers(1, 99))
def test_only_tasks_that_kill_workers_fail(count, fatal_keys, workers, chunk):
    assert find_failed_keys(
        WorkerPool([partial(run_mock_worker, fatal_keys)] * workers, chunk), count
    ) == fatal_keys & set(range(count))


def test_gpu_chunks_do_not_shrink_below_the_minimum():
    def record_size(tasks):
        sizes.append(len(tasks))
        return run_mock_worker((), tasks)

    sizes = []
    assert not find_failed_keys(
        WorkerPool([record_size], 4096, min_chunk_size=get_min_chunk_size(True, 2000, 1)), 2000
    )
    assert sizes == [1001, 500, 256, 243]
    assert get_min_chunk_size(True, 10, 4) == 3


def test_worker_gets_its_next_chunk_before_the_backlog_is_consumed():
    def start_chunk(tasks):
        chunks.append((tasks, future := Future()))
        if len(chunks) == 1:
            future.set_result(run_mock_worker((), tasks).result())
        return future

    chunks = []
    results = run_tasks(
        WorkerPool([start_chunk], 100), (Task(str(index), "", "") for index in range(1000)), 1000
    )
    consumed = len(next(results))
    tasks, future = chunks[1]
    future.set_result(run_mock_worker((), tasks).result())
    consumed += len(next(results))
    assert consumed < 100
    assert len(chunks) == 3


def test_stalled_workers_chunks_are_reassigned():
    assert not find_failed_keys(
        WorkerPool([lambda tasks: Future(), partial(run_mock_worker, ())], 2, may_stall=True), 100
    )


def test_dead_worker_fails_no_task():
    def submit_to_dead_worker(tasks):
        (future := Future()).set_exception(CrashError("ActorUnavailableError"))
        return future

    assert not find_failed_keys(WorkerPool([submit_to_dead_worker, partial(run_mock_worker, ())], 2), 100)


@pytest.mark.parametrize(
    ("crash", "code", "message"),
    [
        (CrashError("Killed"), "worker_died", "memory runs out"),
        (GpuError("the GPU or its driver failed: an illegal memory access"), "gpu_error", "illegal memory"),
    ],
)
def test_worker_crash_cause_is_reported(crash, code, message):
    def fail_on_tasks(tasks):
        future = Future()
        future.set_exception(crash) if tasks else future.set_result({})
        return future

    ((outcome,),) = map(dict.values, run_tasks(WorkerPool([fail_on_tasks], 16), iter([Task("a", "", "")]), 1))
    assert outcome.reason_codes == [code]
    assert message in outcome.reasons[0]


@pytest.mark.usefixtures("process_cleanup")
def test_startup_failure_is_reported():
    with pytest.raises(et.EchoTorchError, match=r"could not start \(exit status 3\)"):
        WorkerProcess(partial(os._exit, 3)).submit().result()
    with pytest.raises(et.InputError, match="absent"):
        WorkerProcess(partial(et.read_cine, "absent")).submit().result()


def test_process_closes_during_startup():
    process = WorkerProcess(partial(time.sleep, 100))
    future = process.submit()
    (closing := Thread(target=process.close, daemon=True)).start()
    closing.join(30)
    assert not closing.is_alive()
    assert future.exception(0)


@pytest.mark.usefixtures("process_cleanup")
def test_arrays_round_trip_and_crash_is_reported_to_every_call():
    def make_arrays(count):
        return [np.arange(count), np.zeros(0), np.arange(6).reshape(2, 3).T] if count else os._exit(5)

    process = WorkerProcess(lambda: make_arrays)
    for count in (1_000_000, 7):
        for actual, expected in zip(process.submit(count).result(), make_arrays(count), strict=True):
            np.testing.assert_array_equal(actual, expected)
    for count in (0, 1):
        with pytest.raises(CrashError, match="exit status 5"):
            process.submit(count).result()
    assert not process.alive


@pytest.mark.usefixtures("process_cleanup")
def test_first_worker_takes_the_preloaded_process():
    def create_handler():
        return lambda: "wave" in sys.modules

    with preload_process("wave"):
        first, second = WorkerProcess(create_handler), WorkerProcess(create_handler)
    assert [first.submit().result(), second.submit().result()] == [True, False]


def test_unused_preloaded_process_is_killed():
    start_resource_tracker()
    with preload_process("wave"):
        children = set(psutil.Process().children())
    assert len(children - set(psutil.Process().children())) == 1


def test_program_exits_without_closing_its_process():
    script = (
        "from echotorch.batch.processes import WorkerProcess\n"
        "process = WorkerProcess(lambda: abs)\n"
        "print(process.submit(-2).result())"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True, timeout=60) == "2\n"


def test_closing_a_busy_process_fails_its_request():
    process = WorkerProcess(lambda: time.sleep)
    process.submit(0).result()
    future = process.submit(100)
    process.close()
    assert isinstance(future.exception(0), CrashError)
