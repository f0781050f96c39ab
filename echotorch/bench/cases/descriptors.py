"""Radon descriptors beside one ``conv2d`` with a filter for every angle and bin."""

from collections.abc import Callable, Iterator
from functools import partial
from importlib.util import find_spec

import numpy as np
import torch
from torch import Tensor

from echotorch.bench.inputs import LARGE_SIZE, SMALL_SIZE, Size, choose_item_count, simulate_frames
from echotorch.bench.peers import Array, build_filter_bank, compute_patch_descriptors
from echotorch.bench.trial import CUDA_ONLY, Case, Group, Trial
from echotorch.features.descriptors import radon_descriptors

GPU_BATCH_SIZE = 64
H100_FRAME_SECONDS = 0.0003


def _compute_expected(image: Array, points: Array) -> Array:
    """Return descriptors (37, P): scikit-image's where it is installed, otherwise our exact float64 ones."""
    if find_spec("skimage"):
        return compute_patch_descriptors(image, points)
    return radon_descriptors(image[None], tolerance=0)[0].numpy()[:, points[:, 1], points[:, 0]]


def _measure_descriptors(
    trial: Trial, function: Callable[[Tensor], Tensor], count: int, size: Size, is_exact: bool
) -> None:
    frames = simulate_frames(count, size)
    call = partial(function, torch.from_numpy(frames).to(trial.device))
    descriptors = trial.time_calls(call, 3 if count > 1 else 9)
    points = np.random.default_rng(0).integers(size[::-1], size=(40, 2))
    expected = _compute_expected(frames[0].astype(np.float64), points)
    difference = np.abs(descriptors[0].cpu().numpy()[:, points[:, 1], points[:, 0]] - expected)
    trial.record(error=np.linalg.norm(difference) / np.linalg.norm(expected), unit="relative")
    trial.record(bytes=frames.nbytes + descriptors.nbytes)
    tolerance = 1e-5 * expected if is_exact else 0.02 * expected + expected.max() / 1e3
    if excess_count := np.count_nonzero(~(difference <= tolerance)):
        trial.record_failure(f"{excess_count} of {expected.size} descriptor values exceed their tolerance")


def _run_descriptors(trial: Trial, count: int, size: Size, is_exact: bool = False) -> None:
    function = partial(radon_descriptors, tolerance=0 if is_exact else None)
    _measure_descriptors(trial, function, count, size, is_exact)
    if count == GPU_BATCH_SIZE:
        trial.record_limit("seconds", count * H100_FRAME_SECONDS, "H100")


def _run_filter_bank(trial: Trial, count: int, size: Size) -> None:
    # cuDNN convolves in TF32 by default, which is not exact.
    _measure_descriptors(trial, build_filter_bank(trial.device), count, size, is_exact=not trial.is_gpu)
    if size == LARGE_SIZE and not trial.is_gpu:
        trial.record(target=15)


def build_cases(quick: bool) -> Iterator[Case]:
    batch_size = choose_item_count(8, quick)
    inputs: list[tuple[Group, str, int, Size]] = [
        ("extended", "one frame, small", 1, SMALL_SIZE),
        ("operations", "one frame", 1, LARGE_SIZE),
        ("extended", f"{batch_size} frames", batch_size, LARGE_SIZE),
    ]
    for group, name, count, size in inputs:
        work, run = f"Radon descriptors, {name}", partial(_run_descriptors, count=count, size=size)
        yield Case(group, work, run, compiles=True)
        yield Case("extended", work, partial(run, is_exact=True), variant="exact", compiles=True)
        bank = partial(_run_filter_bank, count=count, size=size)
        yield Case(group, work, bank, peer="one conv2d bank", modules=("skimage.transform",))
    run = partial(_run_descriptors, count=GPU_BATCH_SIZE, size=LARGE_SIZE)
    work = f"Radon descriptors, {GPU_BATCH_SIZE} frames"
    yield Case("operations", work, run, device_types=CUDA_ONLY, compiles=True)
