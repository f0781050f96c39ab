"""Registration beside SimpleITK and OpenCV, on consecutive frames of a simulated loop."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache, cached_property, partial
from importlib.util import find_spec
from typing import Any

import numpy as np
import torch
from torch import Tensor

from echotorch.bench import peers
from echotorch.bench.cases.agreement import MAX_CONTOUR_DIFFERENCE
from echotorch.bench.inputs import (
    CYCLE_FRAME_COUNT,
    LARGE_SIZE,
    SMALL_SIZE,
    Size,
    simulate_cycle,
)
from echotorch.bench.peers import Array
from echotorch.bench.trial import CPU_ONLY, CUDA_ONLY, Case, Group, Trial
from echotorch.motion.measures import end_point_error
from echotorch.motion.registration import register

CLASSIC_DEMONS: dict[str, Any] = {"method": "demons", "iterations": 50, "sigma": 1.5, "levels": 1}
FLOW_PEERS: dict[str, Callable[[Array, Array], Array]] = {
    "OpenCV's DIS": peers.compute_dis_flow,
    "OpenCV's Farnebäck": peers.compute_farneback_flow,
}
QUICK_BATCH_SIZE, BATCH_SIZE, GPU_BATCH_SIZE = 2, 16, 64
MAX_DEMONS_DIFFERENCE = 0.001  # pixels
H100_DEMONS_PAIR_SECONDS = 0.00025
DEMONS_FLOPS_PER_PIXEL = 36 + 12 + 10  # for each iteration: smoothing the field, warping, and the force


@dataclass(frozen=True)
class Pairs:
    """``count`` pairs of consecutive frames of ``size``, from early systole."""

    count: int
    size: Size

    @cached_property
    def _starts(self) -> Array:
        return np.arange(self.count) % (CYCLE_FRAME_COUNT - 3) + 2

    @cached_property
    def images(self) -> tuple[Array, Array]:
        """The fixed and the moving frames, uint8 (B, H, W)."""
        frames = simulate_cycle(self.size).cine.frames
        return frames[self._starts], frames[self._starts + 1]

    @cached_property
    def _truth(self) -> tuple[Array, Array]:
        loop, grid = simulate_cycle(self.size), np.indices(self.size)[::-1].transpose(1, 2, 0)
        fields = np.stack([loop.track(grid, start, start + 1) - grid for start in self._starts])
        return fields.transpose(0, 3, 1, 2), loop.masks()[self._starts] == 2

    def compute_error(self, fields: Array | Tensor) -> float:
        """Return the mean end-point error of ``fields`` (B, 2, H, W) in the myocardium, in pixels."""
        return float(end_point_error(fields, *self._truth).mean())

    def check_error(self, trial: Trial, fields: Array | Tensor) -> None:
        """Check that ``fields`` are nearer to the true motion than a zero field is."""
        trial.record(unit="px")
        trial.check_below("error", self.compute_error(fields), self.compute_error(0 * self._truth[0]))


def _measure_registration(trial: Trial, pairs: Pairs, min_rounds: int, **options: Any) -> Tensor:
    """Time `register` on the device, and check its last pair against the CPU's."""
    fixed, moving = (torch.from_numpy(images).to(trial.device) for images in pairs.images)
    fields = trial.time_calls(lambda: register(fixed, moving, **options).displacement, min_rounds).cpu()
    trial.record(bytes=2 * fixed.nbytes + fields.nbytes)
    if not trial.is_reference:
        expected = register(fixed[-1].cpu(), moving[-1].cpu(), **options).displacement
        trial.check_below("px_from_cpu", end_point_error(fields[-1:], expected), MAX_CONTOUR_DIFFERENCE)
    return fields


def _run_demons(trial: Trial, pairs: Pairs) -> None:
    is_slow = pairs.count > 1 and trial.is_reference
    fields = _measure_registration(trial, pairs, 3 if is_slow else 9, **CLASSIC_DEMONS)
    trial.record(flops=CLASSIC_DEMONS["iterations"] * DEMONS_FLOPS_PER_PIXEL * pairs.images[0].size)
    if pairs.count == GPU_BATCH_SIZE:
        trial.record_limit("seconds", pairs.count * H100_DEMONS_PAIR_SECONDS, "H100")
    fixed, moving = (images[-1] for images in pairs.images)
    if find_spec("SimpleITK"):
        _check_demons(trial, fields[-1], peers.run_itk_demons(fixed, moving), "SimpleITK")
    else:
        _check_demons(trial, fields[-1], _run_demons_in_float64(pairs), "float64")


def _run_demons_in_float64(pairs: Pairs) -> Tensor:
    """Return the field (2, H, W) of the last pair."""
    fixed, moving = (images[-1].astype(np.float64) for images in pairs.images)
    return register(fixed, moving, **CLASSIC_DEMONS).displacement[0]


def _check_demons(trial: Trial, actual: Array | Tensor, expected: Array | Tensor, reference: str) -> None:
    trial.record(unit=f"px from {reference}")
    trial.check_below("error", end_point_error(actual, expected), MAX_DEMONS_DIFFERENCE)


def _run_default(trial: Trial, pairs: Pairs) -> None:
    fields = _measure_registration(trial, pairs, 9)
    pairs.check_error(trial, fields)
    if pairs.count == BATCH_SIZE and find_spec("cv2"):
        trial.check_below("error", pairs.compute_error(fields), _compute_best_peer_error(pairs))


@cache
def _compute_best_peer_error(pairs: Pairs) -> float:
    return min(pairs.compute_error(np.stack(list(map(flow, *pairs.images)))) for flow in FLOW_PEERS.values())


def _measure_peer(
    trial: Trial, pairs: Pairs, function: Callable[[Array, Array], Array], target: float
) -> Array:
    trial.record(target=target)
    return trial.time_calls(lambda: np.stack(list(map(function, *pairs.images))), 3 if pairs.count > 1 else 9)


def _run_itk_demons(trial: Trial, pairs: Pairs) -> None:
    fields = _measure_peer(trial, pairs, peers.run_itk_demons, 20 if pairs.count > 1 else 2)
    _check_demons(trial, fields[-1], _run_demons_in_float64(pairs), "echotorch in float64")


def _run_flow_peer(trial: Trial, pairs: Pairs, peer: str) -> None:
    pairs.check_error(trial, _measure_peer(trial, pairs, FLOW_PEERS[peer], 2 if pairs.count > 1 else 1))


def build_cases(quick: bool) -> Iterator[Case]:
    batch_size = QUICK_BATCH_SIZE if quick else BATCH_SIZE
    inputs: list[tuple[Group, str, Pairs]] = [
        ("extended", "one pair, small", Pairs(1, SMALL_SIZE)),
        ("extended", "one pair", Pairs(1, LARGE_SIZE)),
        ("operations", f"{batch_size} pairs", Pairs(batch_size, LARGE_SIZE)),
    ]
    for group, name, pairs in inputs:
        work = f"demons, 50 iterations, {name}"
        yield Case(group, work, partial(_run_demons, pairs=pairs), compiles=True)
        run = partial(_run_itk_demons, pairs=pairs)
        yield Case(group, work, run, peer="SimpleITK", modules=("SimpleITK",), device_types=CPU_ONLY)
        work = f"default registration, {name}"
        yield Case(group, work, partial(_run_default, pairs=pairs), compiles=True)
        for peer in FLOW_PEERS:
            run = partial(_run_flow_peer, pairs=pairs, peer=peer)
            yield Case(group, work, run, peer=peer, modules=("cv2",), device_types=CPU_ONLY)
    run = partial(_run_demons, pairs=Pairs(GPU_BATCH_SIZE, LARGE_SIZE))
    work = f"demons, 50 iterations, {GPU_BATCH_SIZE} pairs"
    yield Case("operations", work, run, device_types=CUDA_ONLY, compiles=True)
