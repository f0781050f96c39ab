"""Shared memory that a decoder process writes frames into, and that its worker reads without a copy."""

import mmap
import operator
import os
import resource
import sys
import weakref
from tempfile import TemporaryFile

import numpy as np
from numpy.typing import NDArray

_ALIGNMENT_BYTES = 256


def map_shared_file(descriptor: int, prefault: bool = False) -> mmap.mmap:
    """Map the whole file ``descriptor``. With ``prefault``, allocate and map every page now (Linux only)."""
    return mmap.mmap(descriptor, 0, mmap.MAP_SHARED | (mmap.MAP_POPULATE if prefault else 0))


class SharedFrameBuffer:
    """The worker's side of one decoder's shared memory, with its allocator.

    The memory is an anonymous file, so the size of ``/dev/shm`` does not limit it, and the system frees it
    when its processes end in any way. A range stays allocated while its array, or any view or tensor of that
    array, is alive.

    Attributes:
        file: the anonymous file, for a decoder to map.
        data: all of its bytes.
    """

    def __init__(self, byte_count: int) -> None:
        if sys.platform == "linux":
            self.file = os.fdopen(os.memfd_create("echotorch-frames"), "r+b")
        else:
            self.file = TemporaryFile()  # noqa: SIM115
        max_file_bytes = resource.getrlimit(resource.RLIMIT_FSIZE)[0]  # applies to anonymous files too
        if max_file_bytes != resource.RLIM_INFINITY:
            byte_count = min(byte_count, max_file_bytes)
        self.file.truncate(max(byte_count, 1))
        self._mapping = map_shared_file(self.file.fileno())
        self.data = np.frombuffer(self._mapping, np.uint8)
        self._allocation_ends: dict[int, int] = {}  # by offset

    def find_free_range(self) -> slice:
        """Return the largest range of bytes that no live array uses."""
        allocations = self._allocation_ends.copy()  # any thread may free an array meanwhile
        starts, stops = [0, *sorted(allocations.values())], [*sorted(allocations), len(self.data)]
        sizes = list(map(operator.sub, stops, starts))
        largest = sizes.index(max(sizes))
        return slice(starts[largest], stops[largest])

    def claim_frames(self, offset: int, shape: tuple[int, ...]) -> NDArray[np.uint8]:
        """Return the frames of ``shape`` that the decoder wrote at ``offset``, and allocate their range."""
        # With the mapping as its base, this array is the base of all its views, which so keep it alive.
        frames: NDArray[np.uint8] = np.ndarray(shape, np.uint8, self._mapping, offset)
        end = offset + frames.nbytes
        self._allocation_ends[offset] = min(end + -end % _ALIGNMENT_BYTES, len(self.data))
        weakref.finalize(frames, self._allocation_ends.pop, offset)
        return frames
