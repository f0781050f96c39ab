"""Clocks, peak memory, and the description and speed limits of each device."""

import ctypes
import os
import platform
import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

import torch

_PEER_THREAD_VARIABLES = (
    "ITK_GLOBAL_DEFAULT_NUMBER_OF_THREADS",
    "OPENCV_FOR_THREADS_NUM",
    "OPENCV_FFMPEG_THREADS",
)
_LIMIT_ROUNDS = 5


@dataclass(frozen=True)
class DeviceInfo:
    """A device's name and measured limits.

    Attributes:
        name: the processor or GPU model.
        bytes_per_second: read plus written by a large copy.
        flops_per_second: of a large float32 matrix product.
    """

    name: str
    bytes_per_second: float
    flops_per_second: float


def set_thread_count(thread_count: int) -> None:
    """Give ``thread_count`` threads to torch, and to OpenCV and SimpleITK if they are not yet imported."""
    torch.set_num_threads(thread_count)
    os.environ.update(dict.fromkeys(_PEER_THREAD_VARIABLES, str(thread_count)))


def synchronize_device(device: torch.device) -> None:
    """Wait for the work queued on every stream of ``device``, including that of other libraries."""
    if device.type == "cuda":
        torch.cuda.synchronize(device)


def time_call(function: Callable[[], object], device: torch.device) -> float:
    """Return the seconds from calling ``function`` on an idle ``device`` until ``device`` is idle again."""
    synchronize_device(device)
    start = time.perf_counter()
    function()
    synchronize_device(device)
    return time.perf_counter() - start


def _get_processor_name() -> str:
    name = platform.processor() or platform.machine()
    with suppress(OSError):
        if match := re.search(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text()):
            name = match[1]
    return f"{name}, {torch.backends.cpu.get_cpu_capability()}, {torch.get_num_threads()} threads"


def measure_device(device: torch.device) -> DeviceInfo:
    """Time a copy that exceeds the caches of ``device``, and a matrix product."""
    is_gpu = device.type == "cuda"
    element_count, side = (2**27, 8192) if is_gpu else (2**26, 1536)
    source, matrix = torch.ones(element_count, device=device), torch.rand(side, side, device=device)
    copy, product = source.clone(), matrix.clone()

    def measure_min_seconds(function: Callable[[], object]) -> float:
        return min(time_call(function, device) for _ in range(_LIMIT_ROUNDS))

    return DeviceInfo(
        name=torch.cuda.get_device_name(device) if is_gpu else _get_processor_name(),
        bytes_per_second=2 * source.nbytes / measure_min_seconds(lambda: copy.copy_(source)),
        flops_per_second=2 * side**3 / measure_min_seconds(lambda: torch.mm(matrix, matrix, out=product)),
    )


def _read_status_bytes(field: str) -> int:
    match = re.search(rf"{field}:\s*(\d+)", Path("/proc/self/status").read_text())
    return 1024 * int(match[1]) if match else 0


@contextmanager
def track_peak_memory(device: torch.device, record: Callable[..., None]) -> Iterator[None]:
    """Call ``record(peak_bytes=...)`` with the peak memory that the block adds.

    That is torch's allocation on a GPU, and otherwise the resident memory, which needs Linux and glibc.
    """
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats(device)
        initial_bytes = torch.cuda.memory_allocated(device)
        yield
        record(peak_bytes=torch.cuda.max_memory_allocated(device) - initial_bytes)
        return
    initial_bytes = 0
    with suppress(OSError, AttributeError, TypeError):
        ctypes.CDLL(None).malloc_trim(0)  # otherwise the block reuses freed pages, which are not counted
        Path("/proc/self/clear_refs").write_text("5")  # resets VmHWM
        initial_bytes = _read_status_bytes("VmRSS")
    yield
    if initial_bytes:
        record(peak_bytes=max(_read_status_bytes("VmHWM") - initial_bytes, 0))
