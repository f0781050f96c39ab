"""Detection of freezes, cuts and depth changes in a batch of loops.

A stretch is a run of frames that was recorded without a break. A scene is a series of stretches that show
one view at one depth. Per-frame differences, such as ``likeness``, describe the step into that frame.
"""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from echotorch.preprocessing.continuity import MAX_REPEAT_SECONDS, is_same_scene, is_zoom, to_human_intervals
from echotorch.preprocessing.sector import sample_thumbnails
from echotorch.segmentation.fit.temporal_fusion import MIN_FUSION_FRAMES
from echotorch.segmentation.output import FitOutput
from echotorch_kernels.constants import constant

# Without times, the frame interval in seconds, unless the loop would then be shorter than one beat.
_DEFAULT_INTERVAL, _BEAT_SECONDS = 1 / 30, 0.8
# Limits on change, unlikeness and zoom, as multiples of a quantile of the loop's own values. The first is
# what noise leaves in a frozen image. The others separate a break from motion at any frame rate.
_LIMIT_FACTORS, _LIMIT_QUANTILES, _QUANTILE_DENOMINATOR = (0.003, 2.5, 2.5), (27, 20, 20), 30
_FADE_OFFSETS = tuple(range(-3, 4))  # frames
_MIN_STRETCH_FRAMES = MIN_FUSION_FRAMES - 2
_MIN_SCENE_CORRELATION = 0.85  # between the mean images of two stretches
_MAX_AVERAGED_FRAMES, _THUMBNAIL_SIDE = 200, 64  # of those mean images
_MAX_FIXED_DIFFERENCE = 2.0  # in a sum of four grey levels; it excludes the screen's fixed parts
_MAX_SEAM_JUMP = 0.3  # of the sizes' range: a beat may span a replayed loop's seam with a smaller jump


class Scenes(NamedTuple):
    """Per-frame labels, each (B, T). Ids increase with time, and are -1 for frozen frames and padding.

    Attributes:
        rescaled: whether the depth changed before the frame.
    """

    stretch_ids: Tensor
    scene_ids: Tensor
    rescaled: Tensor


def _find_lasting_runs(marked: Tensor, clock: Tensor, indices: Tensor) -> Tensor:
    """Return the ``marked`` steps (..., T) whose run outlasts a capture device's repeated frames."""
    clock, before_run = clock.expand_as(marked), indices.masked_fill(marked, 0).cummax(-1).values
    durations = clock.scatter_reduce(-1, before_run, clock, "amax") - clock
    return marked & (durations > MAX_REPEAT_SECONDS).gather(-1, before_run)


def _detect_breaks(
    fit: FitOutput[Tensor],
    is_step: Tensor,
    clock: Tensor,
    indices: Tensor,
    min_agreement: float,
    small_animal: Tensor | None,
) -> tuple[Tensor, Tensor]:
    """Return the steps (B, T) that are frozen, cut or zoomed, and those that are zoomed."""
    is_repeat = ~is_step | (fit.change <= 0)
    differences = torch.stack([fit.change, 1 - fit.likeness, fit.zoom])
    fresh_count = (~is_repeat).sum(1, keepdim=True)
    ranks = fresh_count * constant(_LIMIT_QUANTILES, fresh_count, (3, 1, 1)) // _QUANTILE_DENOMINATOR
    quantiles = differences.masked_fill(is_repeat, torch.inf).sort().values.gather(2, ranks)
    limits = quantiles * constant(_LIMIT_FACTORS, quantiles, (3, 1, 1))
    is_moving, is_unlike, is_scaled = ((differences > limits) & is_step).unbind()
    # Lasting flicker that the atlas does not match is noise, even if the images are still somewhat alike.
    is_flicker = is_unlike & (fit.agreement < min_agreement)
    is_frozen, is_noise = _find_lasting_runs(torch.stack([is_step ^ is_moving, is_flicker]), clock, indices)
    # A capture device's repeats put several frame intervals between two different images.
    earlier = torch.stack([clock, clock.masked_fill(is_repeat, 0).cummax(1).values]).roll(1, 2)
    interval, since_fresh = (clock - earlier).unbind()
    seconds = since_fresh.minimum(interval.clamp(min=MAX_REPEAT_SECONDS))
    if small_animal is not None:
        seconds = to_human_intervals(seconds, small_animal)
    is_cut = is_noise | (is_unlike & ~is_same_scene(fit.likeness, seconds))
    # An image fades out or in over a few frames, whose contours may already cross.
    nearby = (indices[..., None] + constant(_FADE_OFFSETS, indices)).clamp(0, indices.shape[1] - 1)
    is_fading = is_cut[..., None].expand_as(nearby).gather(1, nearby).any(2)
    is_tangled = is_fading & (fit.crossing | fit.crossing.roll(1, 1))
    is_zoomed = is_scaled & is_zoom(fit.zoom, seconds)
    return is_frozen | is_cut | is_tangled | is_zoomed, is_zoomed


def _compare_mean_images(images: Tensor, starts: Tensor, stops: Tensor) -> Tensor:
    """Return whether the mean images of two frame ranges (B, T, 2) differ more than two beats do, (B, T)."""
    rows_summed = images[:, :, ::2].float() + images[:, :, 1::2]  # 2 x 2 sums, faster than by `avg_pool2d`
    sums = pad((rows_summed[..., ::2] + rows_summed[..., 1::2]).flatten(2), (0, 0, 1, 0)).cumsum(1)
    rows = torch.arange(images.shape[0], device=images.device)[:, None, None]
    means = (sums[rows, stops] - sums[rows, starts]) / (stops - starts)[..., None]
    weights = ((means[:, :, :1] - means[:, :, 1:]).abs() > _MAX_FIXED_DIFFERENCE).float()
    centred = (means - (means * weights).sum(3, keepdim=True) / weights.sum(3, keepdim=True)) * weights
    covariance = (centred[:, :, 0] * centred[:, :, 1]).sum(2)
    norms: Tensor = torch.linalg.vector_norm(centred, dim=3)
    return covariance < _MIN_SCENE_CORRELATION * norms[..., 0] * norms[..., 1]


def detect_scenes(
    frames: Tensor,
    lengths: Tensor,
    fit: FitOutput[Tensor],
    times: Tensor | None,
    min_agreement: float,
    frame_sizes: Tensor | None = None,
    small_animal: Tensor | None = None,
) -> Scenes:
    """Label each frame with its stretch and its scene. A loop without a usable stretch is one whole scene.

    Args:
        frames: uint8 (B, T, H, W).
        lengths: (B,).
        fit: of those frames.
        times: seconds from the first frame, (B, T); NaN if unknown.
        min_agreement: `Settings.loop_agreement`.
        frame_sizes: as in `Hints`.
        small_animal: as in `BeatCues`.
    """
    indices = torch.arange(frames.shape[1], device=frames.device).expand(frames.shape[:2])
    lengths = lengths[:, None]
    is_present = indices < lengths
    is_step = is_present & (indices > 0) & (lengths >= MIN_FUSION_FRAMES)
    clock = indices * (_BEAT_SECONDS / lengths).clamp(min=_DEFAULT_INTERVAL)
    if times is not None:
        clock = torch.where(times.isnan(), clock, times)
    is_break, is_zoomed = _detect_breaks(fit, is_step, clock, indices, min_agreement, small_animal)

    is_start = is_break | ~is_step
    first = (indices * is_start).cummax(1).values
    last = indices.scatter_reduce(1, first, indices, "amax").gather(1, first)
    is_kept = last - first >= _MIN_STRETCH_FRAMES - 1
    is_start = is_start & is_kept

    # At the start of a stretch, `previous` is the last frame of the kept stretch before it.
    previous = (indices * is_kept).cummax(1).values.roll(1, 1)
    zoom_counts = is_zoomed.cumsum(1)
    is_rescaled = zoom_counts != zoom_counts.gather(1, previous)
    sizes = fit.sizes.where(is_present, fit.sizes[:, :1])
    max_jump = _MAX_SEAM_JUMP * (sizes.amax(1, keepdim=True) - sizes.amin(1, keepdim=True))
    is_jump = is_rescaled | ~is_kept.roll(1, 1) | ((sizes - sizes.roll(1, 1)).abs() >= max_jump)
    # The earlier mean image spans seams, since a short stretch shows only a part of the cycle.
    since_jump = (indices * (is_start & is_jump)).cummax(1).values.gather(1, previous)
    starts = torch.stack([since_jump.maximum(previous - _MAX_AVERAGED_FRAMES), indices], 2)
    stops = torch.stack([previous, last.minimum(indices + _MAX_AVERAGED_FRAMES)], 2) + 1
    images = sample_thumbnails(frames, indices, _THUMBNAIL_SIDE, frame_sizes)
    is_new_scene = is_rescaled | _compare_mean_images(images, starts, stops)

    ids = (torch.stack([is_new_scene | is_jump, is_new_scene]) & is_start).cumsum(2)
    is_used = torch.where(is_kept.any(1, keepdim=True), is_kept, is_present)
    stretch_ids, scene_ids = ids.masked_fill(~is_used, -1).unbind()
    return Scenes(stretch_ids, scene_ids, is_kept.logical_and(zoom_counts))
