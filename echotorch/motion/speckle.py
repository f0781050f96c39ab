"""Point tracking through a loop by registration of consecutive frames."""

from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor
from torch.nn.functional import cosine_similarity, max_pool2d, normalize

from echotorch.core.cine import Cine
from echotorch.core.progress import Progress
from echotorch.features.canvas import ResamplingGrid, compute_grid_centre, make_standard_axes
from echotorch.preprocessing.sector import Sector
from echotorch.shape.phase import mark_extrema
from echotorch_kernels import similarity
from echotorch_kernels.contours import contains, rasterise
from echotorch_kernels.fields import carry
from echotorch_kernels.filters import blur
from echotorch_kernels.sampling import pixel_grid, sample
from echotorch_kernels.schedule import Variant
from echotorch_kernels.variational import variational

_COARSE_ITERATIONS, _FINE_ITERATIONS = (0, 1, 2, 2), (2, 2, 2, 2)  # per level, finest first
_STIFFNESS = {False: 0.6, True: 0.15}  # a ring's motion falls off steeply across its wall
_POINT_SPAN, _MARGIN = 128, 30  # grid pixels across the points, and around them
_MAX_SECTOR_SPAN = 256  # grid pixels across the sector; limits the zoom for points that are close together
_BATCH_SIZE = 256  # frame pairs
_PATCH_SIZE = 13
_VALVE_EXTENSION = 0.25  # as a fraction of the distance between the hinges
_CAVITY_INSET = 3  # grid pixels of the cavity that are tracked with the wall
_MIN_RECURRENCE_SIMILARITY = 0.65  # 1 is the first frame, and 0 the frame least similar to it


class TrackedPoints(NamedTuple):
    """Tracked points.

    Attributes:
        points: (T, P, 2), in pixels of the input.
        quality: the mean correlation of each point's patch with the next frame's, (P,); 0 outside the sector.
        drift: the largest mean correction of a beat, over the points' extent; ``None`` if none was made.
    """

    points: Tensor
    quality: Tensor
    drift: float | None


class _TrackingWindow(NamedTuple):
    canvas: ResamplingGrid
    frames: NDArray[np.uint8]
    clutter: Tensor
    mask: Tensor
    closed: bool


class _FrameRun(NamedTuple):
    """Frame indices in tracking order, and whether the last is at the same cardiac phase as the first."""

    order: range
    is_periodic: bool


def _make_tracking_grid(seeds: Tensor, sector: Sector, axes: Tensor) -> ResamplingGrid:
    """Return a grid around ``seeds`` (P, 2), at about the same scale for every heart."""
    low, high = (seeds / axes).aminmax(dim=0)
    top, bottom = (sector.polygon[:, 1] / axes[1]).aminmax()
    pitch = ((high - low).amax() / _POINT_SPAN).maximum((bottom - top) / _MAX_SECTOR_SPAN).clamp(min=0.1)
    width, height = (16 * (((high - low) / pitch + 2 * _MARGIN) / 16).ceil().int()).tolist()
    pose = similarity.from_parts(
        torch.stack([pitch, 0 * pitch]), compute_grid_centre((height, width)), (low + high) / 2
    )
    return ResamplingGrid((height, width), pose, axes)


def _resample_frames(canvas: ResamplingGrid, frames: NDArray[np.uint8], device: torch.device) -> Tensor:
    device_grid = canvas._replace(pose=canvas.pose.to(device), axes=canvas.axes.to(device))
    return device_grid.draw(torch.from_numpy(frames.copy()).to(device), 2)


def _estimate_clutter(canvas: ResamplingGrid, frames: NDArray[np.uint8], device: torch.device) -> Tensor:
    """Return the fine texture of the loop's mean, which is static and would bias the motion to zero.

    The mean of a few frames still contains their own speckle, so the estimate for a short loop is zero.
    """
    mean = _resample_frames(
        canvas, frames.mean(0, np.float32, keepdims=True).round().astype(np.uint8), device
    )
    return (mean - blur(mean, 3.0)) * (0.5 if len(frames) >= 8 else 0)


def _find_recurrences(canvas: ResamplingGrid, frames: NDArray[np.uint8], device: torch.device) -> list[int]:
    """Return the indices of the frames that resemble the first: the same phase of later beats."""
    if len(frames) < 6:
        return []
    parts = (
        _resample_frames(canvas, frames[start : start + _BATCH_SIZE], device)
        for start in range(0, len(frames), _BATCH_SIZE)
    )
    coarse = torch.cat([blur(part, 4.0, 4) for part in parts]).flatten(1)
    distances = (coarse - coarse[0]).square().mean(1).cpu()
    similarities = 1 - distances / (distances.max() + 1e-9)
    peaks = (mark_extrema(similarities[None], torch.tensor([len(frames)]))[0] > 0).nonzero()[:, 0].tolist()
    # The first peak is the first frame itself.
    return [frame for frame in peaks[1:] if similarities[frame] > _MIN_RECURRENCE_SIMILARITY]


def _split_into_runs(window: _TrackingWindow, frame: int) -> list[_FrameRun]:
    """Split the loop at its recurrences into runs that lead from ``frame`` to both ends."""
    runs, indices = [], range(len(window.frames))
    for direction in (slice(frame, None), slice(frame, None, -1)):
        order, ends = (
            indices[direction],
            [0, *_find_recurrences(window.canvas, window.frames[direction], window.mask.device)],
        )
        runs += [_FrameRun(order[a : b + 1], True) for a, b in pairwise(ends)]
        runs.append(_FrameRun(order[ends[-1] :], False))
    return runs


def _make_cavity_polygons(walls: Tensor, closed: bool) -> Tensor:
    """Return polygons just inside ``walls`` (B, P, 2). An open contour's extends over the valve."""
    outward = normalize(walls - walls.mean(1, keepdim=True), dim=2)
    ends, gap = walls[:, [-1, 0]], (walls[:, :1] - walls[:, -1:]).norm(dim=2, keepdim=True)
    valve_points = ends + _VALVE_EXTENSION * gap * normalize(outward[:, :1] + outward[:, -1:], dim=2)
    return (
        walls - _CAVITY_INSET * outward
        if closed
        else torch.cat([walls - _CAVITY_INSET * outward, valve_points], 1)
    )


def _register_steps(
    window: _TrackingWindow,
    runs: Sequence[_FrameRun],
    iterations: tuple[int, ...],
    walls: Tensor | None,
    progress: Progress,
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield images (2, 1, H, W) and a field (1, 2, H, W) for each step, and across each periodic run.

    Args:
        walls: the approximate points, (T, P, 2). The blood and the valve between them are masked out.
    """
    settings = Variant(iterations=iterations, stiffness=_STIFFNESS[window.closed])
    pairs = [
        pair
        for order, is_periodic in runs
        for pair in [*pairwise(order), *[(order[0], order[-1])] * is_periodic]
    ]
    for start in progress(range(0, len(pairs), _BATCH_SIZE), "Tracking"):
        batch_pairs = np.array(pairs[start : start + _BATCH_SIZE])
        frame_indices, positions = np.unique(batch_pairs, return_inverse=True)
        resampled = _resample_frames(window.canvas, window.frames[frame_indices], window.mask.device).sub_(
            window.clutter
        )
        images = resampled[torch.from_numpy(positions.reshape(-1, 2))][:, :, None]
        mask = window.mask.expand(len(images), -1, -1, -1)
        if walls is not None:
            mask = (
                mask
                * ~rasterise(
                    _make_cavity_polygons(walls[batch_pairs[:, 0].tolist()], window.closed),
                    window.canvas.size,
                )[:, None]
            )
        yield from zip(images, variational(images[:, 0], images[:, 1], settings, mask).split(1), strict=True)


def _compute_patch_correlation(images: Tensor, points: Tensor) -> Tensor:
    """Return the correlation (P,) of the patches around ``points`` (2, P, 2) in two ``images``."""
    offsets = pixel_grid(_PATCH_SIZE, _PATCH_SIZE, points).flatten(0, 1) - _PATCH_SIZE // 2
    first, second = sample(images, points[:, :, None] + offsets)[:, 0]
    return cosine_similarity(
        first - first.mean(1, keepdim=True), second - second.mean(1, keepdim=True), eps=0.1
    )


def _propagate_points(
    start: Tensor, runs: Sequence[_FrameRun], steps: Iterator[tuple[Tensor, Tensor]]
) -> tuple[Tensor, Tensor, list[float]]:
    """Return the points (T, P, 2) propagated along ``steps``, their match (T, P), and each run's drift.

    The direct field across a periodic run gives the expected end points. Their difference from the
    accumulated steps is drift, which is removed linearly over the run.
    """
    paths, matches, drifts = start.clone(), torch.zeros_like(start[..., 0]), []
    for order, is_periodic in runs:
        for before, after in pairwise(order):
            images, field = next(steps)
            paths[after] = carry(paths[before, None], field)[0]
            matches[after] = _compute_patch_correlation(images, paths[[before, after]])
        if is_periodic:
            drift = paths[order[-1]] - carry(paths[order[0], None], next(steps)[1])[0]
            paths[list(order)] -= drift * torch.linspace(0, 1, len(order)).to(drift)[:, None, None]
            drifts.append(float(drift.norm(dim=1).mean()) / _POINT_SPAN)
    return paths, matches, drifts


def track_speckle(
    cine: Cine,
    seeds: Tensor,
    frame: int,
    closed: bool,
    sector: Sector,
    device: torch.device,
    progress: Progress,
) -> TrackedPoints:
    """Track points to both ends of a loop: a coarse pass, and then a fine one with the cavity masked out.

    Args:
        cine: the loop.
        seeds: the points in pixels, (P, 2).
        frame: the index of the frame that ``seeds`` lie on.
        closed: whether the points form a ring.
        sector: the ultrasound sector of ``cine``.
        device: where the registration runs.
        progress: wraps the iteration over batches of frame pairs.
    """
    canvas, count = _make_tracking_grid(seeds, sector, make_standard_axes(cine.aspect)), len(cine.frames)
    # The sector's edge is static, like clutter, so it is masked out.
    mask = 1 - max_pool2d((~canvas.rasterise_polygon(sector.polygon)).float()[None, None], 5, 1, 2).to(device)
    window = _TrackingWindow(
        canvas, cine.frames, _estimate_clutter(canvas, cine.frames, device), mask, closed
    )
    runs, start = _split_into_runs(window, frame), canvas.from_input(seeds).to(device).expand(count, -1, -1)
    coarse_paths, *_ = _propagate_points(
        start, runs, _register_steps(window, runs, _COARSE_ITERATIONS, None, progress)
    )
    paths, matches, drifts = _propagate_points(
        start, runs, _register_steps(window, runs, _FINE_ITERATIONS, coarse_paths, progress)
    )
    points = canvas.to_input(paths).cpu()
    visible_matches = matches.cpu() * torch.stack([contains(sector.polygon, each) for each in points])
    return TrackedPoints(
        points, (visible_matches.sum(0) / (count - 1)).clamp(0, 1), max(drifts, default=None)
    )
