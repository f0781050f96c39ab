"""Similarity alignment of noisy frames beside OpenCV's ECC."""

from collections.abc import Iterator
from functools import cache, partial

import numpy as np
import torch
from scipy import ndimage

from echotorch.bench.cases.agreement import MAX_CONTOUR_DIFFERENCE
from echotorch.bench.inputs import LARGE_SIZE, SMALL_SIZE, Size, choose_item_count, simulate_frames
from echotorch.bench.peers import Array, cv2
from echotorch.bench.trial import CPU_ONLY, Case, Group, Trial
from echotorch.motion.warping import align_similarity

MAX_ERROR = 0.15  # pixels


@cache
def _build_pairs(count: int, size: Size) -> tuple[Array, Array, Array]:
    """Return noisy fixed and moving frames (B, H, W), and the matrices (B, 2, 3) between them."""
    frames, random, centre = simulate_frames(count, size), np.random.default_rng(0), np.array(size[::-1]) / 2
    a, b = random.normal(0, 0.02, (2, count))
    linear = np.stack([1 + a, -b, b, 1 + a], axis=1).reshape(-1, 2, 2)
    shift = centre - linear @ centre + random.normal(0, size[0] / 64, (count, 2))
    matrices = np.concatenate([linear, shift[..., None]], axis=2)
    fixed = [
        ndimage.affine_transform(frame, matrix[::-1, 1::-1], matrix[::-1, 2])
        for frame, matrix in zip(frames, matrices, strict=True)
    ]
    fixed_noise, moving_noise = random.normal(0, 10, (2, *frames.shape)).astype(np.float32)
    return np.stack(fixed) + fixed_noise, frames + moving_noise, matrices


def _compute_distance(actual: Array, expected: Array, size: Size) -> float:
    """Return the mean distance in pixels between four points as two batches of matrices map them."""
    points = np.array([[1, 1, 3, 3], [1, 3, 1, 3], [4, 4, 4, 4]]) * [[size[1]], [size[0]], [1]] / 4
    return float(np.linalg.norm((actual - expected) @ points, axis=1).mean())


def _align_with_ecc(fixed: Array, moving: Array, halvings: int) -> Array:
    """OpenCV has no similarity model, so fit an affine one: on the images, or on our two pyramid levels."""
    levels, matrix = [[fixed, moving]], np.eye(2, 3, dtype=np.float32)
    criteria = (cv2.TERM_CRITERIA_COUNT | cv2.TERM_CRITERIA_EPS, 30, 1e-4)
    if not halvings:
        return np.asarray(cv2.findTransformECC(fixed, moving, matrix, cv2.MOTION_AFFINE, criteria)[1])
    for _ in range(halvings):
        levels.append([cv2.pyrDown(image) for image in levels[-1]])
    for level in levels[:-3:-1]:
        matrix = cv2.findTransformECC(*level, matrix, cv2.MOTION_AFFINE, criteria, None, 1)[1]
        matrix[:, 2] *= 2
    return np.asarray(matrix * (1, 1, 2 ** (halvings - 2)))


def _run_alignment(trial: Trial, count: int, size: Size, precise: bool) -> None:
    fixed, moving, expected = _build_pairs(count, size)
    images = [torch.from_numpy(array).to(trial.device) for array in (fixed, moving)]
    call = partial(align_similarity, images[0], images[1], precise)
    matrices = trial.time_calls(call, 3 if precise else 9).cpu().numpy()
    trial.record(unit="px", bytes=2 * fixed.nbytes)
    trial.check_below("error", _compute_distance(matrices, expected, size), MAX_ERROR)
    if not trial.is_reference:
        on_cpu = align_similarity(fixed, moving, precise).numpy()
        trial.check_below("px_from_cpu", _compute_distance(matrices, on_cpu, size), MAX_CONTOUR_DIFFERENCE)


def _run_ecc(trial: Trial, count: int, size: Size, precise: bool) -> None:
    fixed, moving, expected = _build_pairs(count, size)
    align = partial(_align_with_ecc, halvings=0 if precise else 3 if size == LARGE_SIZE else 1)
    matrices = trial.time_calls(lambda: np.stack(list(map(align, fixed, moving))), 3 if precise else 9)
    trial.record(unit="px")
    trial.check_below("error", _compute_distance(matrices, expected, size), MAX_ERROR)


def build_cases(quick: bool) -> Iterator[Case]:
    batch_size = choose_item_count(64, quick)
    inputs: list[tuple[Group, str, int, Size, bool]] = [
        ("extended", "one, small", 1, SMALL_SIZE, False),
        ("operations", f"{batch_size} pairs", batch_size, LARGE_SIZE, False),
        ("extended", f"precise, {batch_size} pairs", batch_size, LARGE_SIZE, True),
    ]
    for group, name, count, size, precise in inputs:
        ours, ecc = (
            partial(run, count=count, size=size, precise=precise) for run in (_run_alignment, _run_ecc)
        )
        work = f"align_similarity, {name}"
        yield Case(group, work, ours, compiles=True)
        yield Case(
            group, work, ecc, peer="OpenCV's findTransformECC", modules=("cv2",), device_types=CPU_ONLY
        )
