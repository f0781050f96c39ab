"""CUDA graph capture and replay: the only device-specific part of the runner."""

import gc
import threading
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache
from typing import Any, TypeVar

import torch
from torch import Tensor

from echotorch_kernels.trees import map_tensors

T = TypeVar("T")
_GPU_MEMORY_FRACTION = 0.25  # of a GPU, that the graphs of one runner may reserve

_capture_lock = threading.Lock()
_retained: ContextVar[list[Any] | None] = ContextVar("retained", default=None)


def retain(value: T) -> T:
    """Return ``value``, and keep it alive for as long as the graph that is being captured, if any.

    A graph refers to tensors by address, so every tensor that comes from an evicting cache needs this.

    Examples:
        >>> retain(torch.ones(1))
        tensor([1.])
    """
    if not torch.compiler.is_compiling() and (retained := _retained.get()) is not None:
        retained.append(value)
    return value


@cache
def _get_device_state(index: int) -> "tuple[torch.cuda.Stream, torch.cuda.Event, threading.RLock]":
    """Return a GPU's capture stream, the event that ends its latest replay, and the lock on both.

    Graphs that were captured on one stream share its cuBLAS workspace, so their replays must not overlap.
    Torch hands out streams from a pool for each priority; callers' own streams use the default priority.
    """
    return torch.cuda.Stream(index, priority=-1), torch.cuda.Event(), threading.RLock()


@contextmanager
def _pause_garbage_collection() -> Iterator[None]:
    """Freeing another graph during a capture would invalidate the capture."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


def _begin_capture(graph: torch.cuda.CUDAGraph, pool: Any) -> None:
    """Start a capture that restricts only this thread.

    The first capture allocates the random generator's state, which later captures and replays update in
    place, so it must not be an inference tensor.
    """
    with torch.inference_mode(False):
        graph.capture_begin(pool, capture_error_mode="thread_local")


class CudaGraph:
    """The kernels of ``function``, which reads ``buffers``, recorded for replay on any stream or thread.

    Attributes:
        byte_count: the GPU memory that the graph reserves, including its input buffers.
    """

    def __init__(self, function: Callable[[], Any], buffers: list[Tensor], device: torch.device) -> None:
        self._function, self._buffers, self._device = function, buffers, device
        self._graph = torch.cuda.CUDAGraph()
        self._retained: list[Any] = []
        self.byte_count = sum(buffer.nbytes for buffer in buffers)
        with _capture_lock:
            self._stream, self._replayed, self._lock = _get_device_state(device.index)
        # A replay on another stream may still use the buffers when the graph is freed.
        weakref.finalize(self, self._replayed.synchronize).atexit = False

    @staticmethod
    def get_memory_limit(device: torch.device) -> int:
        """Return the bytes that the graphs of one runner may reserve on ``device``."""
        return int(_GPU_MEMORY_FRACTION * torch.cuda.get_device_properties(device).total_memory)

    def capture(self) -> tuple[Any, Exception | None]:
        """Run the function once, and then record it. Return its result, and the error if recording failed.

        The eager call creates the library handles and workspaces that a capture cannot.
        """
        caller = torch.cuda.current_stream(self._device)
        with self._lock, torch.cuda.stream(self._stream):
            self._stream.wait_stream(caller)
            self._stream.wait_event(self._replayed)
            result = self._function()
            self._stream.synchronize()
            map_tensors(lambda tensor: tensor.record_stream(caller), result)
            try:
                with _capture_lock, _pause_garbage_collection():
                    self._record()
            except RuntimeError as error:
                return result, error
        return result, None

    def _record(self) -> None:
        pool, reserved = torch.cuda.graph_pool_handle(), torch.cuda.memory_reserved(self._device)
        _begin_capture(self._graph, pool)
        token = _retained.set(self._retained)
        try:
            self._outputs = self._function()
        finally:
            _retained.reset(token)
            try:
                self._graph.capture_end()
            except RuntimeError:
                self._recover(pool)
                raise
        self.byte_count += max(torch.cuda.memory_reserved(self._device) - reserved, 0)

    def _recover(self, pool: Any) -> None:
        """Take the allocator and the random generator out of capture mode, where a failure leaves them."""
        with suppress(RuntimeError):  # newer versions of torch have done this
            torch._C._cuda_endAllocateToPool(self._device.index, pool)
            torch._C._cuda_releasePool(self._device.index, pool)
        graph = torch.cuda.CUDAGraph()
        _begin_capture(graph, torch.cuda.graph_pool_handle())
        torch.ones((), device=self._device)
        graph.capture_end()

    def replay(self, inputs: list[Tensor]) -> Any:
        """Enqueue the graph for ``inputs`` on the current stream, and return copies of its outputs."""
        with self._lock, torch.cuda.device(self._device):
            stream = torch.cuda.current_stream()
            stream.wait_event(self._replayed)
            for buffer, tensor in zip(self._buffers, inputs, strict=True):
                buffer.copy_(tensor, non_blocking=True)
            self._graph.replay()
            outputs = map_tensors(Tensor.clone, self._outputs)
            self._replayed.record(stream)
        return outputs
