"""Pairs of frames with known motion or known labels."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage

from echotorch.core.views import VIEWS
from echotorch.io.datasets import list_dataset
from echotorch.simulation import simulate

Array = NDArray[Any]


class Case(NamedTuple):
    """Two uint8 frames, the true displacement (2, H, W), and the pixels at which it is scored."""

    fixed: Array
    moving: Array
    truth: Array
    region: Array


def _add_speckle(image: Array, strength: float, random: np.random.Generator) -> Array:
    """Multiply ``image`` by a blend of 1 and a unit-mean Rayleigh field with a grain of about two pixels."""
    envelope = np.hypot(*ndimage.gaussian_filter(random.normal(size=(2, *image.shape)), (0, 0.7, 0.7)))
    return (image * (1 + strength * (envelope / envelope.mean() - 1))).clip(0, 255).round().astype(np.uint8)


def iter_labelled_pairs(directory: Path, count: int) -> Iterator[tuple[Array, Array]]:
    """Yield the ED and ES frames (2, H, W) and labels of the first ``count`` views in ``directory``."""
    for entry in list_dataset(directory, sequences=False)[:count]:
        loop = entry.load()
        yield loop.cine.frames, np.asarray(loop.masks)


def build_warped_case(frame: Array, strength: float, random: np.random.Generator) -> Case:
    """Warp ``frame`` smoothly by at most 4 to 12 pixels, and add independent speckle to both images."""
    image = frame.astype(np.float64)
    truth = ndimage.gaussian_filter(random.normal(size=(2, *image.shape)), (0, 25, 25), mode="wrap")
    truth *= random.uniform(4, 12) / np.hypot(*truth).max()
    moved = ndimage.map_coordinates(image, np.indices(image.shape) + truth[::-1], order=3)
    sector = ndimage.binary_erosion(ndimage.binary_fill_holes(image > 0), iterations=10)
    return Case(_add_speckle(moved, strength, random), _add_speckle(image, strength, random), truth, sector)


def iter_warped_cases(directory: Path, count: int, seed: int) -> Iterator[Case]:
    """Yield `build_warped_case` of ``count`` real frames, with speckle of three strengths."""
    random = np.random.default_rng(seed)
    for index, (frames, _) in enumerate(iter_labelled_pairs(directory, count)):
        yield build_warped_case(frames[index % 2], (0.3, 0.6, 1.0)[index % 3], random)


def iter_simulated_cases(seeds: range, gap: int | None) -> Iterator[Case]:
    """Yield frames ``gap`` apart in systole and in filling, or ED and ES for ``None``. The wall is scored."""
    for seed in seeds:
        loop = simulate(VIEWS[seed % 4], seed)
        frames, masks, es = loop.cine.frames, loop.masks(), loop.es or 0
        grid = np.indices(frames.shape[1:])[::-1].transpose(1, 2, 0)
        for start, end in [(0, es)] if gap is None else [(2, 2 + gap), (es + 1, es + 1 + gap)]:
            truth = (loop.track(grid, start, end) - grid).transpose(2, 0, 1)
            yield Case(frames[start], frames[end], truth, (masks[start] == 2) & (frames[start] > 0))
