"""Lengths and tracking quality of lines of wall points, whole and in six segments, for batches of loops."""

import torch
from torch import Tensor

from echotorch.core.quantiles import compute_quantile
from echotorch.shape.arc_length import close_line
from echotorch.shape.beat_frames import BeatFrames
from echotorch_kernels.constants import constant

SEGMENT_COUNT = 6
MIN_TRACKING_QUALITY = 0.45  # of a segment that is measured
MIN_SYSTOLIC_STEPS = 4  # frame intervals from ED to ES that speckle tracking needs

_MAX_LOST_FRACTION = 1 / 3  # of a line's points, below `MIN_TRACKING_QUALITY`


def get_even_cuts(arc_lengths: Tensor) -> Tensor:
    """Return the 7 fractional point indices that give each segment the same number of intervals."""
    last = arc_lengths.shape[-1] - 1
    return constant(tuple(last * index / SEGMENT_COUNT for index in range(SEGMENT_COUNT + 1)), arc_lengths)


def compute_segment_lengths(arc_lengths: Tensor, cuts: Tensor) -> Tensor:
    """Return the lengths (..., 6) between the fractional point indices ``cuts`` (7,)."""
    lower = cuts.long().clamp(max=arc_lengths.shape[-1] - 2)
    before, after = arc_lengths.index_select(-1, lower), arc_lengths.index_select(-1, lower + 1)
    return before.lerp(after, cuts - lower).diff()


def find_segment_points(cuts: Tensor, point_count: int) -> Tensor:
    """Return which points lie on or bound each segment, bool (6, ``point_count``)."""
    indices = torch.arange(point_count, device=cuts.device)
    return (indices > cuts[:-1, None] - 1) & (indices < cuts[1:, None] + 1)


def compute_segment_quality(quality: Tensor, cuts: Tensor, closed: bool) -> Tensor:
    """Return the mean (..., 6) of the points' ``quality`` (..., P) over each segment."""
    quality = close_line(quality, closed, -1)
    members = find_segment_points(cuts, quality.shape[-1])
    return (quality[..., None, :] * members).sum(-1) / members.sum(-1)


def percent_change(ed: Tensor, es: Tensor) -> Tensor:
    """Return the percent change from ``ed`` to ``es``: strain from lengths, thickening from thicknesses."""
    return 100 * (es / ed - 1)


def compute_systolic_strain(lengths: Tensor, beats: BeatFrames) -> Tensor:
    """Return the median over ``beats`` of the strain (B, C) of lines with ``lengths`` (B, T, C)."""
    return beats.compute_median(percent_change(*beats.gather_values(lengths).unbind(2)))


def compute_systolic_match(match: Tensor, beats: BeatFrames) -> Tensor:
    """Return each point's tracking quality (B, P): its mean ``match`` (B, T, P) between ED and ES."""
    signs = (beats.frames.flip(2) - beats.frames).sign() * beats.valid[..., None]  # 1 at the earlier frame
    edges = signs.new_zeros(match.shape[:2]).scatter_add_(1, beats.frames.flatten(1), signs.flatten(1))
    counts = edges.cumsum(1)[..., None]
    return ((match * counts).sum(1) / counts.sum(1)).clamp(0, 1)


def check_tracking(quality: Tensor, beats: BeatFrames) -> tuple[Tensor, Tensor]:
    """Return whether too many points of this ``quality`` (B, P) are lost, and whether a beat is too short."""
    is_lost = compute_quantile(quality, _MAX_LOST_FRACTION) < MIN_TRACKING_QUALITY
    return is_lost, (beats.valid & (beats.count_steps() < MIN_SYSTOLIC_STEPS)).any(1)
