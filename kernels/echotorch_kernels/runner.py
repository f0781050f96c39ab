"""One runner for fixed-shape tensor programs: eager at first, and a CUDA graph once a shape recurs."""

import logging
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from enum import Enum, auto
from typing import Any

import torch
from torch import Tensor

from echotorch_kernels.compilation import get_backend
from echotorch_kernels.graphs import CudaGraph
from echotorch_kernels.trees import get_signature, list_tensors, map_tensors, replace_tensors

logger = logging.getLogger(__name__)

GRAPH_TYPES: dict[str, type[CudaGraph]] = {"cuda": CudaGraph}  # by device type; other devices run eagerly
MAX_GRAPH_COUNT = 64
_MAX_SIGNATURE_COUNT = 1024


class _Status(Enum):
    """Why a signature that has been seen has no graph."""

    CALLED_ONCE = auto()
    CAPTURING = auto()
    EAGER_ONLY = auto()


def round_up_to_bucket(count: int, buckets_per_octave: int = 4) -> int:
    """Return the smallest bucket size that is at least ``count``.

    Args:
        count: a batch size or a length.
        buckets_per_octave: a power of two. Padding adds less than its reciprocal.

    Examples:
        >>> [round_up_to_bucket(count) for count in (1, 7, 20, 21, 65)]
        [1, 7, 20, 24, 80]
    """
    step = max((1 << count.bit_length() - 1) // buckets_per_octave, 1)
    return -(-count // step) * step


def uses_graphs(device: torch.device) -> bool:
    """Return whether a `Runner` replays graphs on ``device``, so that padding to bucket sizes pays.

    Examples:
        >>> uses_graphs(torch.device("cpu"))
        False
    """
    if device.type not in GRAPH_TYPES or torch.compiler.is_compiling():
        return False
    return not (device.type == "cuda" and torch.cuda.is_current_stream_capturing())


class Runner:
    """Calls functions of tensors, and replays each as a graph from the third call with the same signature.

    A function must read nothing back from its device. The runner is thread-safe, its results never alias its
    buffers, and a function whose capture fails runs eagerly. The least recently used graphs are evicted.

    Examples:
        >>> Runner().run(torch.add, torch.device("cpu"), torch.ones(2), 3)
        tensor([4., 4.])
    """

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._graphs: OrderedDict[Hashable, tuple[torch.device, CudaGraph]] = OrderedDict()
        self._statuses: dict[Hashable, _Status] = {}

    def __reduce__(self) -> tuple[type["Runner"], tuple[()]]:
        """Graphs hold addresses, so a copy or a pickle starts empty."""
        return Runner, ()

    @property
    def graph_count(self) -> int:
        """The number of graphs in the cache."""
        return len(self._graphs)

    def run(self, function: Callable[..., Any], device: torch.device, *arguments: Any) -> Any:
        """Return ``function(*arguments)`` on ``device``, without waiting for the device.

        Args:
            function: part of the cache key, so the same object or bound method on each call.
            device: where it runs. Tensors that are elsewhere are copied there.
            arguments: tensors, hashable constants, and tuples of those.
        """
        if not uses_graphs(device):
            return function(*arguments)
        if device.type == "cuda" and device.index is None:
            device = torch.device("cuda", torch.cuda.current_device())
        key = function, device, get_backend(), torch.is_inference_mode_enabled(), get_signature(arguments)
        with self._lock:
            status = self._statuses.get(key)
            if entry := self._graphs.get(key):
                self._graphs.move_to_end(key)
                return entry[1].replay(list_tensors(arguments))
            if status in (None, _Status.CALLED_ONCE):
                self._set_status(key, _Status.CAPTURING if status else _Status.CALLED_ONCE)
        try:
            if status is _Status.CALLED_ONCE:
                return self._capture(key, function, device, arguments)
            return function(*map_tensors(lambda tensor: tensor.to(device, non_blocking=True), arguments))
        except torch.OutOfMemoryError:
            self.clear()
            raise

    def clear(self) -> None:
        """Free every graph."""
        with self._lock:
            self._statuses.clear()
            self._graphs.clear()

    def _set_status(self, key: Hashable, status: _Status) -> None:
        self._statuses[key] = status
        if len(self._statuses) > _MAX_SIGNATURE_COUNT:
            del self._statuses[next(iter(self._statuses))]

    def _capture(
        self, key: Hashable, function: Callable[..., Any], device: torch.device, arguments: Any
    ) -> Any:
        """Return the result of one eager call, and cache the function's graph if it can be captured."""
        buffers = [_copy_to(tensor, device) for tensor in list_tensors(arguments)]
        buffered, graph_type = replace_tensors(arguments, buffers), GRAPH_TYPES[device.type]
        graph = graph_type(lambda: function(*buffered), buffers, device)
        result, error = graph.capture()
        result = map_tensors(Tensor.clone, result)  # it may be a view of a buffer
        limit = graph_type.get_memory_limit(device)
        with self._lock:
            if error or graph.byte_count > limit:
                logger.info("%s runs eagerly: %s", function, error or f"its graph exceeds {limit} bytes")
                self._set_status(key, _Status.EAGER_ONLY)
                return result
            self._statuses.pop(key, None)
            self._graphs[key] = device, graph
            while len(self._graphs) > MAX_GRAPH_COUNT or self._count_bytes(device) > limit:
                self._graphs.popitem(last=False)
        return result

    def _count_bytes(self, device: torch.device) -> int:
        return sum(graph.byte_count for owner, graph in self._graphs.values() if owner == device)


def _copy_to(tensor: Tensor, device: torch.device) -> Tensor:
    return tensor.to(device, copy=True, memory_format=torch.contiguous_format)


_engine_runner = Runner()


def requires_gradient(*tensors: Tensor | None) -> bool:
    """Return whether autograd would record an operation on ``tensors``.

    Examples:
        >>> requires_gradient(torch.ones(1, requires_grad=True), None)
        True
    """
    return torch.is_grad_enabled() and any(tensor is not None and tensor.requires_grad for tensor in tensors)


def run_batched(function: Callable[..., Tensor], *arguments: Any) -> Tensor:
    """Return ``function(*arguments)`` through the engine's shared runner, or directly if it needs a gradient.

    Args:
        function: treats each item of its batch independently, and returns a tensor (B, ...).
        arguments: constants, and tensors (B, ...) on one device, which are padded to a bucket size.

    Examples:
        >>> run_batched(torch.mul, torch.ones(3), 2)
        tensor([2., 2., 2.])
    """
    first, *others = list_tensors(arguments)
    if not len(first) or not uses_graphs(first.device) or requires_gradient(first, *others):
        return function(*arguments)
    batch_size = len(first)
    if padding := round_up_to_bucket(batch_size) - batch_size:
        arguments = map_tensors(lambda tensor: torch.cat([tensor, tensor[:padding]]), arguments)
    with torch.no_grad():
        result: Tensor = _engine_runner.run(function, first.device, *arguments)
    return result[:batch_size]
