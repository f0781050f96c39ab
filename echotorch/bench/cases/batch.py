"""`run_batch` on colour JPEG DICOM, beside the rate at which the same cores only decode it."""

import csv
import time
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

from echotorch.bench.cases.agreement import check_ef_against_cpu
from echotorch.bench.files import add_ecg_strip, write_jpeg_dicom
from echotorch.bench.inputs import CYCLE_FRAME_COUNT, SCREEN_SIZE, get_model, simulate_cycle
from echotorch.bench.trial import CPU, CPU_ONLY, Case, Trial
from echotorch.core.cine import Cine
from echotorch.io import read_cine

DECODING_PEER = "decoding alone"
MIN_DECODING_RATE_FRACTION = 0.8  # the target of a batch on a GPU
LOOPS_PER_CORE = {"cpu": 16, "cuda": 128}
SHORT_RUN_FRACTION = 1 / 8


def _build_cine(beat_count: int) -> Cine:
    loop = simulate_cycle(SCREEN_SIZE)
    frames = np.tile(loop.cine.frames, (beat_count, 1, 1))
    return Cine(frames, loop.cine.spacing, np.arange(len(frames)) * 60 / loop.heart_rate / CYCLE_FRAME_COUNT)


@contextmanager
def _write_temporary_loop(cine: Cine) -> Iterator[Path]:
    with TemporaryDirectory(prefix="echotorch-bench-") as directory:
        path = Path(directory) / "loop.dcm"
        write_jpeg_dicom(path, cine, add_ecg_strip(cine))
        yield path


def _measure_batch(trial: Trial, path: Path, loop_count: int) -> tuple[float, list[float | None]]:
    """Return the seconds of a whole run over ``loop_count`` studies of ``path``, and each loop's EF."""
    from echotorch.batch.run import run_batch

    manifest = path.with_name(f"{loop_count}.csv")
    manifest.write_text("path,study\n" + "".join(f"{path.name},s{index}\n" for index in range(loop_count)))
    start = time.perf_counter()
    run = run_batch(manifest, manifest.with_suffix(""), device=str(trial.device))
    seconds = time.perf_counter() - start
    with run.table.open(encoding="utf-8-sig", newline="") as file:
        rows = list(csv.DictReader(file))
    if unmeasured := [row for row in rows if row["status"] != "measured"]:
        trial.record_failure(f"{len(unmeasured)} of {len(rows)} loops unmeasured: {unmeasured[0]['reason']}")
    return seconds, [float(row["ejection_fraction"]) if row["ejection_fraction"] else None for row in rows]


def _run_batch(trial: Trial, beat_count: int) -> None:
    """The steady state is the difference between a long and a short run, in which start-up cancels."""
    from loky import cpu_count

    loop_count = cpu_count() * LOOPS_PER_CORE[trial.device.type] // (2 if trial.quick else 1)
    short_count = round(SHORT_RUN_FRACTION * loop_count)
    with _write_temporary_loop(_build_cine(beat_count)) as path:
        expected = get_model(CPU).segment(read_cine(path)).ejection_fraction
        # This reads the device's libraries into the page cache. The long run is first, so that any other
        # one-time cost lowers the steady rate instead of raising it.
        get_model(trial.device).segment(read_cine(path))
        seconds, ejection_fractions = _measure_batch(trial, path, loop_count)
        short_seconds, _ = _measure_batch(trial, path, short_count)
    check_ef_against_cpu(trial, ejection_fractions, [expected] * loop_count)
    trial.record(loops=loop_count, whole_run_seconds=seconds, whole_run_loops_per_second=loop_count / seconds)
    steady_seconds = (seconds - short_seconds) / (loop_count - short_count)
    if steady_seconds > 0:
        startup_seconds = seconds - loop_count * steady_seconds
        trial.record(
            seconds=steady_seconds, loops_per_second=1 / steady_seconds, startup_seconds=startup_seconds
        )
    else:
        trial.record(seconds=seconds / loop_count, steady_state="unresolved, so the time is the whole run's")


def _run_decoding(trial: Trial, beat_count: int) -> None:
    from loky import cpu_count

    from echotorch.bench.decoding import measure_decoding_rate

    cine = _build_cine(beat_count)
    with _write_temporary_loop(cine) as path:
        rate, grey_levels = measure_decoding_rate(path, cpu_count(), 0.5 if trial.quick else 2)
    trial.record(seconds=1 / rate, loops_per_second=rate, processes=cpu_count())
    trial.record(gpu_target=MIN_DECODING_RATE_FRACTION)
    trial.check_below("mean_grey_error", np.abs(np.array(grey_levels) - cine.frames.mean()).max(), 2)


def build_cases(quick: bool) -> Iterator[Case]:
    beat_count = 1 if quick else 3
    work = f"batch, per JPEG DICOM of {beat_count * CYCLE_FRAME_COUNT} frames of 600 x 800, steady state"
    decode = partial(_run_decoding, beat_count=beat_count)
    yield Case("batch", work, partial(_run_batch, beat_count=beat_count))
    yield Case("batch", work, decode, peer=DECODING_PEER, device_types=CPU_ONLY, is_host_limit=True)
