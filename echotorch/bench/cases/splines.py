"""Thin-plate spline warps beside kornia, and beside SciPy with OpenCV."""

from collections.abc import Callable, Iterator
from functools import partial

import numpy as np
import torch
from scipy import ndimage
from scipy.interpolate import RBFInterpolator
from torch import Tensor

from echotorch.bench.inputs import LARGE_SIZE, SMALL_SIZE, Size, choose_item_count, simulate_frames
from echotorch.bench.peers import Array, cv2, kornia
from echotorch.bench.trial import CPU_ONLY, Case, Group, Trial
from echotorch.motion.warping import tps_warp

LANDMARK_COUNT = 50


def _list_pixels(size: tuple[int, ...]) -> Array:
    return np.indices(size)[::-1].reshape(2, -1).T


def _warp_with_kornia(images: Tensor, source: Tensor, target: Tensor) -> Tensor:
    count, _, height, width = images.shape
    corner, transform = source.new_tensor([width - 1, height - 1]), kornia.geometry.transform
    fixed, moved = ((2 * points / corner - 1).float().expand(count, -1, -1) for points in (source, target))
    kernel, affine = transform.get_tps_transform(fixed, moved)
    warped: Tensor = transform.warp_image_tps(images, fixed, kernel, affine, align_corners=True)
    return warped


def _warp_with_scipy(images: Tensor, source: Tensor, target: Tensor) -> Tensor:
    size = images.shape[2:]
    spline = RBFInterpolator(source.numpy(), target.transpose(0, 1).numpy())
    maps = spline(_list_pixels(size)).astype(np.float32)
    frames = enumerate(images[:, 0].numpy())
    warped = [cv2.remap(frame, maps[:, i].reshape(*size, 2), None, cv2.INTER_LINEAR) for i, frame in frames]
    return torch.from_numpy(np.stack(warped))[:, None]


def _run_warp(
    trial: Trial, count: int, size: Size, warp: Callable[..., Tensor], tolerance: float, target: float = 0
) -> None:
    """Check the first frame against SciPy, to ``tolerance`` grey levels."""
    frames, random, corner = simulate_frames(count, size), np.random.default_rng(0), np.array(size[::-1])
    source = random.uniform(corner / 16, corner * 15 / 16, (LANDMARK_COUNT, 2))
    moved = source + random.normal(0, corner[0] / 180, (count, LANDMARK_COUNT, 2))
    arguments = [torch.from_numpy(array).to(trial.device) for array in (frames[:, None], source, moved)]
    warped = trial.time_calls(partial(warp, *arguments))
    coordinates = RBFInterpolator(source, moved[0])(_list_pixels(size)).T[::-1]
    expected = ndimage.map_coordinates(frames[0], coordinates, order=1, mode="grid-constant")
    trial.record(unit="grey", bytes=2 * frames.nbytes, flops=(4 * (LANDMARK_COUNT + 3) + 12) * frames.size)
    trial.check_below("error", np.abs(warped[0].cpu().numpy().ravel() - expected).mean(), tolerance)
    if target and count > 1 and not trial.is_gpu:
        trial.record(target=target)


def build_cases(quick: bool) -> Iterator[Case]:
    batch_size = choose_item_count(16, quick)
    inputs: list[tuple[Group, str, int, Size]] = [
        ("extended", "one, small", 1, SMALL_SIZE),
        ("operations", f"{batch_size} frames", batch_size, LARGE_SIZE),
    ]
    for group, name, count, size in inputs:
        work, run = (
            f"tps_warp, {LANDMARK_COUNT} landmarks, {name}",
            partial(_run_warp, count=count, size=size),
        )
        yield Case(group, work, partial(run, warp=tps_warp, tolerance=0.01), compiles=True)
        # kornia's spline is in coordinates that make the image square, and OpenCV rounds positions.
        with_kornia = partial(run, warp=_warp_with_kornia, tolerance=5, target=100)
        yield Case(group, work, with_kornia, peer="kornia", modules=("kornia",))
        with_scipy = partial(run, warp=_warp_with_scipy, tolerance=0.3, target=8)
        yield Case(group, work, with_scipy, peer="SciPy and OpenCV", modules=("cv2",), device_types=CPU_ONLY)
