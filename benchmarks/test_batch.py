"""1,000 simulated loops of mixed size and format: against ``segment`` per file, and against a baseline.

The loops are 40 different files, each under 25 names, so they are read from the page cache.
"""

import csv
import json
import subprocess
import sys
import time
from concurrent.futures import Future
from contextlib import nullcontext, suppress
from functools import partial

import numpy as np
import psutil
import pytest

import echotorch as et
from benchmarks.files import save_cine
from echotorch.batch import run
from echotorch.batch.job import Outcome
from echotorch.batch.pool import WorkerPool
from echotorch.batch.processes import ENVIRONMENT
from echotorch.clinical.loop import Region
from echotorch.clinical.loop_summary import LoopSummary
from echotorch.report.measures import REGIONAL_MEASURES

SHAPES = [(20, 256, 360), (48, 112, 112), (20, 480, 640), (30, 600, 800), (40, 256, 360)]
FORMATS = ("dcm", "jpeg.dcm", "nii.gz", "mp4", "npy", "mha", "jpeg.dcm", "dcm")
CORE_COUNT = len(psutil.Process().cpu_affinity())

# The baseline: only decoding, fitting and the studies' measures, warmed up, in batches, on one thread.
BASELINE_SCRIPT = """
import json, sys, time
import numpy as np
import echotorch as et
from echotorch.clinical.loop_summary import summarize_loop
from echotorch.clinical.loop import Loop

model, files = et.load_model(device="cpu"), sys.argv[1:]
model.segment([et.read_cine(file) for file in files[:8]])
print(flush=True), input()
seconds = np.zeros(3)
for first in range(0, len(files), 16):
    timestamps = [time.perf_counter()]
    cines = [et.read_cine(file) for file in files[first : first + 16]]
    timestamps.append(time.perf_counter())
    results = model.segment(cines)
    timestamps.append(time.perf_counter())
    for cine, result in zip(cines, results):
        if result.reliable:
            summarize_loop(loop := Loop(cine, result, model)), loop.regions
    seconds += np.diff([*timestamps, time.perf_counter()])
print(json.dumps((seconds / len(files)).tolist()))
"""


@pytest.fixture(scope="module")
def root(tmp_path_factory, quick):
    """Write every shape in every format to directory 00, and hard links to them in 01, 02 and so on."""
    root = tmp_path_factory.mktemp("loops")
    (root / "00").mkdir()
    for index, (frames, *size) in enumerate([(8, 112, 112)] if quick else SHAPES):
        cine = et.simulate("4ch", 1002 + index, frames=frames, size=tuple(size)).cine
        for number, suffix in enumerate(FORMATS[:3] if quick else FORMATS):
            save_cine(root / f"00/{number}{index}.{suffix}", cine)
    for copy in range(1, 2 if quick else 25):
        (root / f"{copy:02}").mkdir()
        for file in (root / "00").iterdir():
            (root / f"{copy:02}" / file.name).hardlink_to(file)
    return root


@pytest.fixture(scope="module")
def files(root):
    return sorted((root / "00").iterdir())


@pytest.fixture(scope="module")
def sequential_results(files):
    """Return each file's result from ``read_cine`` and ``segment``, and the mean seconds per file."""
    model = et.load_model(device="cpu")
    for file in files[::5]:
        model.segment(et.read_cine(file))
    start = time.perf_counter()
    results = {file.name: model.segment(et.read_cine(file)) for file in files}
    return results, (time.perf_counter() - start) / len(files)


def run_command(*arguments):
    """Run the command line. Return its seconds, and the peak sum of its processes' resident bytes."""
    start, peak = time.perf_counter(), 0
    with psutil.Popen([sys.executable, "-m", "echotorch", *arguments, "--device", "cpu"]) as process:
        while True:
            with suppress(psutil.TimeoutExpired):
                assert process.wait(0.25) == 0
                return time.perf_counter() - start, peak
            with suppress(psutil.NoSuchProcess):
                peak = max(peak, sum(item.memory_info().rss for item in (process, *process.children(True))))


def measure_baseline_seconds(files):
    """Return the seconds to decode, fit and measure a loop on one core, while all cores are loaded."""
    start = [sys.executable, "-c", BASELINE_SCRIPT, *files]
    pipes = {
        "stdin": subprocess.PIPE,
        "stdout": subprocess.PIPE,
        "env": psutil.Process().environ() | ENVIRONMENT,
    }
    processes = [subprocess.Popen(start, text=True, **pipes) for _ in range(CORE_COUNT)]
    for process in processes:
        process.stdout.readline()
    for process in processes:
        print(file=process.stdin, flush=True)
    return np.mean([json.loads(process.communicate()[0]) for process in processes], axis=0)


def check_results_table(directory, results):
    """Compare results.csv with the sequential ``results``. Return its rows and the largest EF difference."""
    with (directory / "results.csv").open(encoding="utf-8-sig", newline="") as file:
        rows, difference = list(csv.DictReader(file)), 0.0
    for row in rows:
        result = results[row["path"].rpartition("/")[2]]
        assert (row["status"], row["view"]) == ("measured" if result.reliable else "declined", result.view)
        assert float(row["confidence"]) == pytest.approx(result.confidence.mean(), abs=0.006)
        difference = max(
            difference, abs(float(row["ejection_fraction"] or 0) - (result.ejection_fraction or 0))
        )
    assert difference < 0.05
    return rows, difference


@pytest.mark.cases("batch")
def test_jpeg_dicom(run_planned, planned):
    run_planned(planned)


def test_thousand_loops(time_calls, record_figures, root, files, sequential_results, tmp_path, quick):
    """The peers are timed on a sample that has every shape and format."""
    sample = files[:1] if quick else [files[7 * index % len(files)] for index in range(12)]
    per_file = np.mean([run_command("segment", file, "-o", tmp_path / "one")[0] for file in sample])
    decoding, fitting, measuring = measure_baseline_seconds(files if quick else 2 * files)
    run_process = partial(run_command, "batch", root, "-o", tmp_path / "out")
    seconds, memory = time_calls(run_process, 1, work="batch, 1,000 loops, whole process", warm_up=False)
    rows, difference = check_results_table(tmp_path / "out", sequential_results[0])
    assert len(rows) == len(list(root.glob("*/*")))
    command_seconds, baseline_seconds = (
        len(rows) * per_file,
        len(rows) * (decoding + fitting + measuring) / CORE_COUNT,
    )
    record_figures(
        peers={
            "decoding, fitting and measuring alone": {"seconds": baseline_seconds, "target": 0.8},
            "the segment command for each": {"seconds": command_seconds, "target": 10},
        },
        error=difference,
        unit="EF points from one by one",
        peak_bytes=memory,
        measured=sum(row["status"] == "measured" for row in rows),
        mean_frames=np.mean([int(row["frames"]) for row in rows]),
        mean_file_MB=np.mean([file.stat().st_size for file in files]) / 1e6,
        core_ms_per_loop=1000 * CORE_COUNT * seconds / len(rows),
        baseline_decoding_ms=1000 * decoding,
        baseline_fitting_ms=1000 * fitting,
        baseline_strain_and_segments_ms=1000 * measuring,
        speedup_over_python_loop=sequential_results[1] * len(rows) / seconds,
    )
    if not quick:
        assert command_seconds / seconds >= 10
        assert baseline_seconds / seconds >= 0.8
        assert measuring <= (decoding + fitting) / 4
        assert memory < 3e9


def test_on_ray(time_calls, record_figures, root, files, sequential_results, tmp_path, quick):
    """The 40 different files. Most of the time is Ray's start."""
    if quick:
        pytest.skip("Ray is slow to start, and tests/batch starts it")
    pytest.importorskip("ray")
    run_process = partial(run_command, "batch", root / "00", "-o", tmp_path, "--ray", "local")
    _, memory = time_calls(run_process, 1, work="batch, 40 loops on a new local Ray cluster", warm_up=False)
    rows, difference = check_results_table(tmp_path, sequential_results[0])
    assert len(rows) == len(files)
    record_figures(error=difference, unit="EF points from one by one", peak_bytes=memory)


def test_bookkeeping(time_calls, record_figures, tmp_path, monkeypatch, quick):
    """Time the main process's serial overhead. The fit is mocked, and each study has two loops."""
    diameters = np.random.default_rng(0).uniform(20, 40, (2, 20)).tolist()
    template = LoopSummary(
        "4ch", is_apical=True, is_calibrated=True, diameters=diameters, axis_lengths=[80.0, 70.0]
    )
    region = Region(3, "basal inferoseptal", True, dict.fromkeys(REGIONAL_MEASURES, 12.3456))
    values = {"ejection_fraction": 60.0, "frames": 30, "confidence": 0.8}

    def build_outcome_for_view(view):
        summary = template._replace(view=view)
        return Outcome("measured", view=view, values=values, summary=summary, regions=[region] * 6)

    def submit(tasks):
        future = Future()
        future.set_result({task.key: build_outcome_for_view(task.view) for task in tasks})
        return future

    def measure_seconds_per_input(count):
        start = time.perf_counter()
        batch_run = et.run_batch(tmp_path / f"{count}.csv", tmp_path / f"out{count}")
        assert (batch_run.measured, batch_run.biplane) == (count, count // 2)
        return (time.perf_counter() - start) / count

    monkeypatch.setattr(run, "start_local_pool", lambda *_: nullcontext(WorkerPool([submit] * 8, 32)))
    (tmp_path / "loop").touch()
    small_count, large_count = (100, 1000) if quick else (10_000, 100_000)
    for count in (small_count, large_count):
        lines = (f"loop,s{index // 2},{2 + index % 2 * 2}ch\n" for index in range(count))
        (tmp_path / f"{count}.csv").write_text("path,study,view\n" + "".join(lines))
    small_seconds = measure_seconds_per_input(small_count)
    large_seconds = time_calls(
        partial(measure_seconds_per_input, large_count),
        1,
        work="batch, bookkeeping of 100,000 inputs",
        warm_up=False,
    )
    record_figures(
        bookkeeping_ms_per_input=1000 * large_seconds,
        ms_per_input_at_tenth_size=1000 * small_seconds,
        database_bytes_per_input=(tmp_path / f"out{large_count}/batch.sqlite").stat().st_size / large_count,
        table_bytes_per_input=(tmp_path / f"out{large_count}/results.csv").stat().st_size / large_count,
    )
    assert quick or large_seconds < 1.5 * small_seconds
