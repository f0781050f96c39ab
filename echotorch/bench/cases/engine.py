"""The cases of `ENGINE_FUNCTIONS`. Ours and each peer's result is checked against ours in float64."""

from collections.abc import Callable, Iterator, Sequence
from functools import lru_cache, partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from echotorch.bench.cases.engine_functions import ENGINE_FUNCTIONS
from echotorch.bench.cases.engine_inputs import EngineInputs
from echotorch.bench.counts import count_stored_bytes, count_traffic
from echotorch.bench.inputs import LARGE_SIZE, SMALL_SIZE, choose_item_count
from echotorch.bench.peers import PEER_MODULES, Array
from echotorch.bench.trial import CPU_ONLY, CUDA_ONLY, Case, Group, Trial

# Large batches of these are the hot primitives. Their target is OpenCV's speed.
PRIMITIVES = (
    *("filters.blur", "filters.pyramid", "stencils.smooth", "sampling.sample"),
    *("fields.warp", "fields.warp_labels", "fields.compose", "contours.rasterise"),
)
MAX_OWN_ERROR = 0.02


def _map_tensors(function: Callable[[Tensor], Any], arguments: Sequence[Any]) -> list[Any]:
    return [function(value) if torch.is_tensor(value) else value for value in arguments]


def _convert_to_array(result: Any) -> Array:
    """Return a tensor, a tuple of tensors or a CuPy array as float64 on the host."""
    tensor = torch.stack(result) if isinstance(result, tuple) else result
    return (tensor if torch.is_tensor(tensor) else from_dlpack(tensor)).cpu().double().numpy()


@lru_cache(maxsize=1)  # a function's cases run one after another
def _prepare_arguments(name: str, inputs: EngineInputs) -> tuple[tuple[Any, ...], Array]:
    """Return the arguments on the CPU, and the result in float64."""
    arguments = ENGINE_FUNCTIONS[name].arguments(inputs)
    doubles = _map_tensors(lambda value: value.double() if value.is_floating_point() else value, arguments)
    return arguments, _convert_to_array(ENGINE_FUNCTIONS[name].function(*doubles))


def _check_result(trial: Trial, actual: Array, expected: Array, tolerance: float) -> None:
    trial.record(unit="relative")
    error = np.linalg.norm(actual.ravel() - expected.ravel()) / np.linalg.norm(expected)
    trial.check_below("error", error, tolerance)


def _run_function(trial: Trial, name: str, inputs: EngineInputs) -> None:
    entry, (host_arguments, expected) = ENGINE_FUNCTIONS[name], _prepare_arguments(name, inputs)
    arguments = _map_tensors(lambda value: value.to(trial.device), host_arguments)
    call, size = partial(entry.function, *arguments), (inputs.height, inputs.width)
    result = trial.time_calls(call)
    read = _map_tensors(lambda value: None if entry.sparse and value.shape[-2:] == size else value, arguments)
    trial.record(bytes=count_stored_bytes(read, result), flops=entry.flops(inputs))
    _check_result(trial, _convert_to_array(result), expected, min(entry.tolerance, MAX_OWN_ERROR))
    if not trial.is_compiled:
        traffic = count_traffic(call, trial.device.type)
        trial.record(operations=traffic["operations"], MB_moved=traffic["bytes"] / 1e6)


def _run_item_peer(trial: Trial, name: str, inputs: EngineInputs, peer: str) -> None:
    entry, (arguments, expected) = ENGINE_FUNCTIONS[name], _prepare_arguments(name, inputs)
    arrays = _map_tensors(lambda value: value.contiguous().numpy(), arguments)
    items = [
        [value[index] if isinstance(value, np.ndarray) else value for value in arrays]
        for index in range(inputs.count)
    ]
    function = entry.item_peers[peer]
    results = trial.time_calls(lambda: [function(*item) for item in items])
    if peer == "OpenCV" and name in PRIMITIVES and inputs.count > 1:
        trial.record(target=1)
    _check_result(trial, entry.layout(np.array(results, float)), expected, entry.tolerance)


def _run_batch_peer(trial: Trial, name: str, inputs: EngineInputs, peer: str) -> None:
    entry, (arguments, expected) = ENGINE_FUNCTIONS[name], _prepare_arguments(name, inputs)
    call = entry.batch_peers[peer](*_map_tensors(lambda value: value.to(trial.device), arguments))
    result = trial.time_calls(call)
    if peer == "CuPy":
        del trial.row["peak_bytes"]  # torch does not count CuPy's allocations
    _check_result(trial, _convert_to_array(result), expected, entry.tolerance)


def _build_function_cases(group: Group, name: str, size_name: str, inputs: EngineInputs) -> Iterator[Case]:
    entry, work = ENGINE_FUNCTIONS[name], f"{name}, {size_name}"
    yield Case(group, work, partial(_run_function, name=name, inputs=inputs), compiles=entry.compiles)
    for peer in entry.item_peers:
        run = partial(_run_item_peer, name=name, inputs=inputs, peer=peer)
        yield Case(group, work, run, peer=peer, modules=PEER_MODULES[peer], device_types=CPU_ONLY)
    for peer in entry.batch_peers:
        run = partial(_run_batch_peer, name=name, inputs=inputs, peer=peer)
        device_types = CUDA_ONLY if peer == "CuPy" else CPU_ONLY + CUDA_ONLY
        yield Case(group, work, run, peer=peer, modules=PEER_MODULES[peer], device_types=device_types)


def build_cases(quick: bool) -> Iterator[Case]:
    for name, entry in ENGINE_FUNCTIONS.items():
        yield from _build_function_cases("extended", name, "one, small", EngineInputs(1, *SMALL_SIZE))
        noun, count = entry.items[0], choose_item_count(entry.items[1], quick)
        group: Group = "operations" if name in PRIMITIVES else "extended"
        yield from _build_function_cases(group, name, f"{count} {noun}", EngineInputs(count, *LARGE_SIZE))
