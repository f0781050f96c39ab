"""The rate at which this machine's cores only decode a file. Its processes do not import torch."""

import os
import time
from pathlib import Path

from loky import ProcessPoolExecutor

from echotorch.batch.processes import ENVIRONMENT
from echotorch.io import read_cine

_START_TIMEOUT_SECONDS = 120


def _decode_for(
    path: Path, barrier_directory: Path, process_count: int, seconds: float
) -> tuple[float, float]:
    """Return this process's loops per second, once all are warm, and the last loop's mean grey level."""
    read_cine(path)
    (barrier_directory / str(os.getpid())).touch()
    deadline = time.monotonic() + _START_TIMEOUT_SECONDS
    while len(list(barrier_directory.iterdir())) < process_count:
        if time.monotonic() > deadline:
            raise TimeoutError(f"{process_count} decoders did not start within {_START_TIMEOUT_SECONDS} s")
        time.sleep(0.01)
    start, loop_count = time.perf_counter(), 0
    while True:
        frames = read_cine(path).frames
        loop_count += 1
        if (elapsed := time.perf_counter() - start) >= seconds:
            return loop_count / elapsed, float(frames.mean())


def measure_decoding_rate(path: Path, process_count: int, seconds: float) -> tuple[float, list[float]]:
    """Return the loops per second of ``process_count`` processes that decode ``path`` at the same time.

    Also return the mean grey level that each process decoded. The directory of ``path`` must be writable.
    """
    barrier_directory = path.with_suffix(".decoders")
    barrier_directory.mkdir()
    with ProcessPoolExecutor(process_count, env=ENVIRONMENT) as executor:
        arguments = path, barrier_directory, process_count, seconds
        futures = [executor.submit(_decode_for, *arguments) for _ in range(process_count)]
        rates, grey_levels = zip(*(future.result() for future in futures), strict=True)
    return sum(rates), list(grey_levels)
