"""Which pixels of a loop may be shown: its sector, less the blocks that may hold burnt-in text.

Letters have sharp edges in two directions at once, which the sector's border, a colour box and layers of
tissue lack. That is the smaller eigenvalue of the structure tensor (Shi and Tomasi, 1994). Here it is taken
between two pictures made from different frames, so that speckle and noise cancel and what stays put remains.
"""

import math

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import avg_pool2d, max_pool2d, pad

from echotorch.preprocessing.sector import select_moving_frames
from echotorch_kernels.contours import rasterise

_CELL = 4  # pixels a side of the blocks that are judged
_LARGE = 3  # large letters are sought in a picture this many times smaller
_SIDE = 900  # larger sectors are shrunk to about this, as their letters are larger too
_SMALL = 260  # pixels across a sector, below which the thresholds rise
_FRAMES = 24  # that are averaged
_STRIDE = 4  # text that comes and goes is sought in pairs of frames this far apart
_BORDER = 2  # pixels of the sector's rim, whose own edge is not judged


def _cells(maps: Tensor) -> Tensor:
    """Means of maps (..., H, W) over the three by three cells round each cell."""
    rows = maps.unflatten(-2, (-1, _CELL)).sum(-2)
    return avg_pool2d(avg_pool2d(rows, (1, _CELL)), 3, 1, 1) / _CELL


def _corners(pair: Tensor, judged: Tensor) -> Tensor:
    """How strong the corners are that two pictures (2, H, W) share, for each cell, in their own units.

    One picture (1, H, W) is taken for both. Only the pixels ``judged`` (H, W) count.
    """
    padded = pad(pair, (1, 1, 1, 1))
    x, y = padded[:, 1:-1, 2:] - padded[:, 1:-1, :-2], padded[:, 2:, 1:-1] - padded[:, :-2, 1:-1]
    across, down = x[0] * judged, y[0] * judged
    xx, yy, xy = _cells(
        torch.stack([across * x[-1], down * y[-1], torch.addcmul(across * y[-1], down, x[-1])])
    )
    middle, radius = (xx + yy) / 2, torch.hypot(xx - yy, xy) / 2
    # A tenth of the larger eigenvalue allows for the steps along a slanted line.
    return torch.relu(middle - radius - 0.1 * (middle + radius)).sqrt()


def _enlarged(maps: Tensor, factor: int) -> Tensor:
    return maps.repeat_interleave(factor, -2).repeat_interleave(factor, -1)


def _lasting(pictures: Tensor, judged: Tensor, speckle: float, fine: float) -> Tensor:
    """Evidence of text in most of two or more pictures (N, H, W), 1 at the threshold."""
    halves = pictures[::2], pictures[1::2]
    means = torch.stack([half.mean(0) for half in halves])
    variances = torch.stack([half.square().mean(0) for half in halves]).sub_(means.square()).relu_()
    activity = _cells((variances.mean(0) + means.diff(dim=0).square() / 4).sqrt())[0]
    small = _corners(means, judged) / (max(14 * fine**0.5, min(1.1 * speckle, 23)) + 0.4 * activity)
    # Text as grey as the tissue behind it still leaves letter-shaped holes in the motion.
    spread = variances.sqrt().minimum(_enlarged(activity, _CELL))
    holes = _corners(spread.add_(5).log_(), judged) / (0.2 * fine)
    large = _corners(avg_pool2d(means, _LARGE), avg_pool2d(judged[None], _LARGE)[0].floor()) / (26 * fine)
    return torch.stack([small, holes, _enlarged(large, _LARGE)]).amax(0)


def _speckled(picture: Tensor, judged: Tensor, cells: Tensor) -> bool:
    """Whether slopes in those cells are near to Gaussian, whose mean is 0.8 of its RMS. Print's is less."""
    slopes = pad(picture.diff(dim=1), (0, 1)).abs() * judged
    mean, power, covered = _cells(torch.stack([slopes, slopes * slopes, judged]))[:, cells]
    return bool((mean / (power * covered).sqrt().clamp(min=1e-3)).median() > 0.76)


def _grown(cells: Tensor, down: int, across: int) -> Tensor:
    return max_pool2d(cells[None].float(), (2 * down + 1, 2 * across + 1), 1, (down, across))[0] > 0


def _text(frames: Tensor, shrink: int, judged: Tensor) -> Tensor:
    """The cells of frames (T, H, W) to blank, where ``judged`` has the size of a shrunk frame."""

    def pictures(chosen: list[int]) -> Tensor:
        grey = frames[chosen].float()
        grey = avg_pool2d(grey, shrink, ceil_mode=True) if shrink > 1 else grey
        return pad(grey, (0, judged.shape[1] - grey.shape[2], 0, judged.shape[0] - grey.shape[1]))

    count, covered = len(frames), _cells(judged[None])[0]
    within = covered > 0
    ends = torch.stack([_corners(pictures([frame]), judged) for frame in {0, count - 1}])
    speckle, passing = float(ends[:, within].quantile(0.75, 1).min()), ends.amax(0)
    for frame in range(_STRIDE, count, _STRIDE):
        passing = passing.maximum(_corners(pictures([frame - _STRIDE, frame]), judged))
    # In a small picture the walls themselves are nearly as fine as letters.
    fine = max(_SMALL / max(judged.shape), 1)
    lasting = torch.zeros_like(passing)
    if count > 1:
        chosen = (
            select_moving_frames(frames.contiguous()[None], torch.tensor([count]), _FRAMES).unique().tolist()
        )
        lasting = _lasting(pictures(chosen if len(chosen) > 1 else [0, count - 1]), judged, speckle, fine)
    # Speckle has corners too, so a rough picture raises the threshold: but little, if it may be all text.
    threshold, limit = max(2 * speckle, 28 * fine**0.5), 38 * fine**0.5
    if threshold > limit and not _speckled(pictures([0])[0], judged, within & (passing >= speckle)):
        threshold = limit
    # At the sector's edge only a part of each cell is judged.
    evidence = (lasting.maximum(passing / threshold) * covered.clamp(min=0.6).rsqrt()).clamp(max=2.5)
    lines = avg_pool2d(evidence[None], (1, 5), 1, (0, 2))[0]
    # Fainter evidence counts beside strong, since a word can run from dark blood onto a bright wall.
    return _grown((lines > 0.62) & _grown(lines > 1, 1, 8), 2, 4)


def compute_redaction_mask(frames: NDArray[np.uint8], sector: NDArray[np.float32]) -> NDArray[np.bool_]:
    """The pixels (H, W) of frames (T, H, W) that an output may show, within the outline ``sector`` (V, 2)."""
    shown = rasterise(torch.from_numpy(sector)[None], (frames.shape[1], frames.shape[2]))[0].numpy()
    if not shown.any():
        return shown
    box = tuple(slice(used[0], used[-1] + 1) for used in (np.flatnonzero(shown.any(axis)) for axis in (1, 0)))
    inside = shown[box]
    shrink = math.ceil(max(inside.shape) / _SIDE)
    rim = np.pad(inside[::shrink, ::shrink], _BORDER)
    near, far, middle = slice(-2 * _BORDER), slice(2 * _BORDER, None), slice(_BORDER, -_BORDER)
    judged = rim[near, middle] & rim[far, middle] & rim[middle, near] & rim[middle, far]
    if judged.any():
        judged = np.pad(judged, [(0, -side % (_CELL * _LARGE)) for side in judged.shape])
        loop = torch.from_numpy(np.require(frames, requirements=("C", "W")))[:, *box]
        text = _text(loop, shrink, torch.from_numpy(judged).float()).numpy()
        inside &= ~text.repeat(_CELL * shrink, 0).repeat(_CELL * shrink, 1)[: len(inside), : inside.shape[1]]
    return shown
