import csv
import os
import shutil
import threading
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import nullcontext
from pathlib import Path

import numpy as np
import psutil
import pydicom
import pytest

import echotorch as et
from echotorch.batch import run
from echotorch.batch.job import FailureCode, Outcome, make_failure_outcome
from echotorch.batch.pool import WorkerPool
from echotorch.batch.processes import WorkerProcess
from echotorch.batch.worker import Worker
from echotorch.clinical.loop_summary import LoopSummary
from echotorch.io.dicom_writer import write_dicom
from echotorch.simulation import write_dataset

SMALL = {"frames": 8, "size": (96, 128)}

# Faults that a file's name triggers in its decoder. A "gate" blocks it once, and records its worker's PID.
FAULTS = """
import sys

if "popen_loky_posix" in " ".join(sys.orig_argv):
    import ctypes, os, resource, time
    import echotorch.io.cine_reader as loops

    def read_cine(path, read=loops.read_cine, **options):
        if "segfault" in path.name:
            resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
            ctypes.string_at(0)
        if "hang" in path.name:
            ctypes.PyDLL(None).sleep(100)
        if "gate" in path.name and not (mark := path.with_name(".gate")).exists():
            mark.with_name(".mark").write_text(str(os.getppid()))
            mark.with_name(".mark").rename(mark)
            time.sleep(100)
        return read(path, **options)

    loops.read_cine = read_cine
"""


@pytest.fixture
def faults(tmp_path_factory, monkeypatch):
    """Make decoder processes crash, hang or block, depending on the file name."""
    directory = tmp_path_factory.mktemp("faults")
    (directory / "sitecustomize.py").write_text(FAULTS)
    monkeypatch.setenv("PYTHONPATH", str(directory), prepend=os.pathsep)


@pytest.fixture(scope="session")
def read_table():
    """A function that parses one of a run's CSV files."""

    def read(directory, name="results.csv"):
        with (directory / name).open(encoding="utf-8-sig", newline="") as file:
            return list(csv.DictReader(file))

    return read


@pytest.fixture(scope="session")
def biplane_cines():
    """A simulated patient's 2CH and 4CH loops."""
    return {view: et.simulate(view, 0, **SMALL).cine for view in ("2ch", "4ch")}


@pytest.fixture(scope="session")
def trained_model_path(tmp_path_factory):
    """A model file for both views of `biplane_cines`; the bundled model recognises only real views."""
    directory = tmp_path_factory.mktemp("patients")
    write_dataset(directory, 4, ["2ch", "4ch"], **SMALL)
    et.save_model(et.train(directory, "intensity", device="cpu"), directory / "model")
    return directory / "model"


@pytest.fixture(scope="session")
def save_dicom():
    def save(path, cine, **tags):
        write_dicom(path, cine)
        data = pydicom.dcmread(path)
        data.update(
            {"PatientName": "Secret^Sam", "PatientID": "ID4711", "StudyInstanceUID": "1.2.345.6"} | tags
        )
        data.save_as(path)

    return save


@pytest.fixture
def gated_inputs(tmp_path, demo_loop, faults, model):
    """A directory of eight loops, of which the last blocks its decoder; and their ejection fraction."""
    (directory := tmp_path / "in").mkdir()
    np.save(directory / "gate.npy", demo_loop.frames)
    for number in range(7):
        shutil.copy(directory / "gate.npy", directory / f"a{number}.npy")
    return directory, model.segment(et.Cine(demo_loop.frames)).ejection_fraction


@pytest.fixture
def kill_at_gate():
    """A function that kills the worker whose decoder blocks at the gate, and returns it as a future."""
    test_finished = threading.Event()

    def kill(directory, before, is_own):
        while not (directory / ".gate").exists():
            assert not test_finished.wait(0.02)
        worker = psutil.Process(int((directory / ".gate").read_text()))
        assert is_own(worker)
        try:
            before()
        finally:
            worker.kill()
        return worker

    def start(directory, before=lambda: None, is_own=lambda worker: psutil.Process() in worker.parents()):
        return threads.submit(kill, directory, before, is_own)

    with ThreadPoolExecutor() as threads:
        yield start
        test_finished.set()


@pytest.fixture
def process_cleanup(monkeypatch):
    """Kill the worker processes that a test has started."""
    started, start = [], WorkerProcess.__init__
    monkeypatch.setattr(WorkerProcess, "__init__", lambda *both: (start(*both), started.append(both[0]))[0])
    yield
    for process in started:
        process.close()


@pytest.fixture
def dispatched_tasks(monkeypatch, model):
    """Mock the workers to return a file's size as its EF at once. The value is the tasks that they got."""
    received = []

    def submit(tasks):
        received.extend(tasks)
        future = Future()
        future.set_result({task.key: make_outcome(task) for task in tasks})
        return future

    def make_outcome(task):
        if task.failure or "fail" in task.name:
            return make_failure_outcome(
                *task.failure or (FailureCode.UNREADABLE, "it failed"), is_retryable="machine" in task.name
            )
        size = float(Path(task.path).stat().st_size)
        values = {"ejection_fraction": size, "frames": 1, "confidence": 1 / (1 + size)}
        values |= {"ejection_fraction_interval": (0.0, size)} if "interval" in task.name else {}
        summary = LoopSummary("4ch", is_apical=True, ejection_fraction=size, edv=100.0, esv=100 - size)
        return Outcome("measured", view="4ch", values=values, summary=summary)

    monkeypatch.setattr(run, "start_local_pool", lambda *_: nullcontext(WorkerPool([submit], 16)))
    monkeypatch.setattr(run, "load_model", lambda *_: model)
    return received


@pytest.fixture
def in_process_worker(monkeypatch, process_cleanup):
    """A real worker, in this process."""

    def start_pool(job, *_):
        worker = Worker(job, "cpu", 1)

        def submit(tasks):
            (future := Future()).set_result(worker(tasks))
            return future

        return nullcontext(WorkerPool([submit], 16))

    monkeypatch.setattr(run, "start_local_pool", start_pool)
