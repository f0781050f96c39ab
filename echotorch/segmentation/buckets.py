"""Grouping loops of any sizes and lengths into padded batches, and copying those to the device."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import cache
from typing import NamedTuple

import torch
from torch import Tensor

from echotorch_kernels.compilation import is_active
from echotorch_kernels.runner import round_up_to_bucket, uses_graphs

_MAX_CPU_FRAMES = 256  # in a batch: enough to share the cost of each operation, and few enough for the cache
_MAX_GPU_FRAMES = 2560
_BYTES_PER_FRAME = 2**21  # at most, that the module allocates for a frame of any size
_GPU_MEMORY_FRACTION = 0.125  # for one batch, so that the runner's cache holds two
_MAX_LENGTH_RATIO = 1.25  # of a batch's longest loop to its shortest
_MIN_COST_FRAMES = 8  # the tissue network runs this many frames for even the shortest loop


class Bucket(NamedTuple):
    """Loops that run as one batch.

    Attributes:
        indices: of the loops, longest first.
        batch_size: with padding, as is ``frame_count``.
        padded_size: the padded height and width, or ``None`` for the loops' common frame size.
        is_compilable: whether it is worth compiling for this shape.
    """

    indices: list[int]
    batch_size: int
    frame_count: int
    padded_size: tuple[int, int] | None = None
    is_compilable: bool = True


def _get_frame_capacity(device: torch.device, pixel_count: int) -> int:
    """Return how many frames of ``pixel_count`` pixels a batch may have."""
    if device.type != "cuda":
        return _MAX_CPU_FRAMES
    byte_count = _GPU_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory
    return min(int(byte_count) // (3 * pixel_count + _BYTES_PER_FRAME), _MAX_GPU_FRAMES)


@cache
def _pad_side(side: int) -> int:
    return round_up_to_bucket(side, 2)


def group_into_buckets(shapes: Sequence[torch.Size], device: torch.device) -> Iterator[Bucket]:
    """Group loops of the given shapes (T, H, W). Only graphs and compiled programs need padded sizes."""
    replays = uses_graphs(device)
    groups: dict[tuple[int, int], list[int]] = defaultdict(list)
    for index, (_, height, width) in enumerate(shapes):
        groups[(_pad_side(height), _pad_side(width)) if replays else (height, width)].append(index)
    for size, order in groups.items():
        order.sort(key=lambda index: -shapes[index][0])
        frame_capacity, start = _get_frame_capacity(device, size[0] * size[1]), 0
        while start < len(order):
            frame_count = length = shapes[order[start]][0]
            if replays or is_active():
                frame_count = round_up_to_bucket(length, 4 if replays else 8)
            capacity = max(frame_capacity // max(frame_count, _MIN_COST_FRAMES), 1)
            capacity = 1 << capacity.bit_length() - 1 if replays else capacity
            indices = [
                index
                for index in order[start : start + capacity]
                if _MAX_LENGTH_RATIO * max(shapes[index][0], _MIN_COST_FRAMES) >= length
            ]
            start += len(indices)
            if replays:
                # Several loops of one size come from a scanner whose size will recur, and need no padding.
                is_uniform = len(indices) > 1 and len({shapes[index][1:] for index in indices}) == 1
                yield Bucket(
                    indices, round_up_to_bucket(len(indices), 1), frame_count, None if is_uniform else size
                )
            elif len(indices) in (1, capacity):
                yield Bucket(indices, len(indices), frame_count)
            else:  # a CPU loses more on padded rows than it gains from compilation
                yield Bucket(indices, len(indices), length, is_compilable=False)


@cache
def _get_upload_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


def _stack_loops(loops: Sequence[Tensor], bucket: Bucket, device: torch.device) -> Tensor:
    shape = (bucket.batch_size, bucket.frame_count, *(bucket.padded_size or loops[0].shape[1:]))
    frames = (torch.zeros if bucket.padded_size else torch.empty)(shape, dtype=torch.uint8, device=device)
    for row, loop in enumerate(loops):
        length, height, width = loop.shape
        source = loop.pin_memory() if loop.is_cpu and frames.is_cuda else loop
        frames[row, :length, :height, :width].copy_(source, non_blocking=frames.is_cuda)
    return frames


def upload_frames(loops: Sequence[Tensor], bucket: Bucket, device: torch.device) -> Tensor:
    """Return a bucket's uint8 loops (T, H, W) as one batch on ``device``. Padded frames hold any values.

    Copies from the host overlap the GPU's work on earlier batches. Pinned loops are not staged again.
    """
    is_unpadded = (bucket.batch_size, bucket.frame_count, bucket.padded_size) == (1, len(loops[0]), None)
    if is_unpadded and loops[0].device == device:
        return loops[0].contiguous()[None]
    if device.type != "cuda" or not all(loop.is_cpu for loop in loops):
        return _stack_loops(loops, bucket, device)
    consumer, producer = torch.cuda.current_stream(device), _get_upload_stream(device)
    with torch.cuda.stream(producer):
        frames = _stack_loops(loops, bucket, device)
    consumer.wait_stream(producer)
    frames.record_stream(consumer)
    return frames
