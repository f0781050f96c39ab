"""Limits on how much a worker decodes, holds and fits at a time."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from echotorch.batch.job import Job

CPU_DECODER_COUNT = 2
_MAX_DECODER_COUNT = 64
_CPU_BYTES_PER_DECODER, _GPU_BYTES_PER_DECODER = 2**27, 2**29  # defaults
_GPU_MEMORY_DIVISOR = 4  # a GPU's worker holds loops of at most 1/4 of the GPU's memory
_HOST_MEMORY_DIVISOR = 8  # a GPU's worker holds at most 1/8 of the host's memory, as it may be one of eight
_CGROUP_MEMORY_LIMITS = "/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes"
_MIN_BATCH_LOOPS, _MAX_BATCH_LOOPS = 8, 256
# Balances the decoders' idle time between chunks against that of tabulating the last chunk.
_MIN_GPU_CHUNK = 256
_GPU_STREAM_COUNT = 2  # one fits, while the other uploads or works on the host


class WorkerLimits(NamedTuple):
    """A worker's memory budget: half for loops that are read ahead, and half for batches.

    Attributes:
        stream_count: the number of batches that are fitted concurrently. One more is being filled.
        batch_bytes: the maximum size of a batch.
        read_ahead_count: the number of loops that are read ahead.
        read_ahead_bytes: the maximum total size of those loops.
        shared_bytes: each decoder's shared memory, which holds most loops of both halves.
    """

    stream_count: int
    batch_bytes: int
    read_ahead_count: int
    read_ahead_bytes: int
    shared_bytes: int


def choose_gpu_decoder_count(cores: float) -> int:
    """Return one decoder for each of the ``cores`` per GPU, within limits. The worker mostly waits."""
    return min(max(int(cores), CPU_DECODER_COUNT), _MAX_DECODER_COUNT)


def get_max_chunk_size(job: Job, on_gpu: bool) -> int:
    """Return a chunk size of a few seconds' work, which a killed run loses. Optional outputs are slow."""
    return (64 if job.optional else 4096) if on_gpu else 32


def get_min_chunk_size(on_gpu: bool, task_count: int, worker_count: int) -> int:
    """Return the size below which chunks do not shrink towards the end of a run."""
    return min(_MIN_GPU_CHUNK, -(-task_count // worker_count)) if on_gpu else 1


def get_max_batch_size(task_count: int) -> int:
    """Return the maximum batch size: a power of two, and few enough that decoding overlaps fitting."""
    return min(1 << max(task_count // 4, _MIN_BATCH_LOOPS).bit_length() - 1, _MAX_BATCH_LOOPS)


def get_host_memory_bytes() -> int:
    """Return the machine's memory, or its container's limit if that is lower."""
    limits = [os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")]
    for path in _CGROUP_MEMORY_LIMITS:
        with suppress(OSError, ValueError):  # absent, or "max"
            limits.append(int(Path(path).read_text()))
    return min(limits)


def compute_worker_limits(
    memory: int | None, decoder_count: int, gpu_bytes: int | None, host_bytes: int = 2**63
) -> WorkerLimits:
    """Divide a worker's memory budget.

    Args:
        memory: the user's budget in bytes, or ``None`` to derive one from the other arguments.
        decoder_count: the worker's number of decoder processes.
        gpu_bytes: the GPU's memory, or ``None`` on a CPU.
        host_bytes: the host's memory.
    """
    if gpu_bytes is None:
        stream_count, read_ahead_count = 1, decoder_count
        default_bytes = decoder_count * _CPU_BYTES_PER_DECODER
    else:  # reading further ahead keeps the decoders busy behind a slow file
        stream_count, read_ahead_count = _GPU_STREAM_COUNT, 2 * decoder_count
        default_bytes = min(
            gpu_bytes // _GPU_MEMORY_DIVISOR,
            decoder_count * _GPU_BYTES_PER_DECODER,
            host_bytes // _HOST_MEMORY_DIVISOR,
        )
    half_bytes = (memory or default_bytes) // 2
    return WorkerLimits(
        stream_count=stream_count,
        batch_bytes=half_bytes // (stream_count + 1),
        read_ahead_count=read_ahead_count,
        read_ahead_bytes=half_bytes,
        shared_bytes=half_bytes // decoder_count,
    )
