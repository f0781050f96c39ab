"""Selection of the scene and the beats to measure in each loop of a batch."""

from typing import NamedTuple

import torch
from torch import Tensor

from echotorch.core.cine import MAX_FRAMES
from echotorch.core.reasons import Reason
from echotorch.segmentation.output import FitOutput
from echotorch.segmentation.quality.checks import Failures
from echotorch.segmentation.quality.scenes import Scenes
from echotorch.shape.beat_frames import BeatFrames

# The plausible standard deviation of EF over beats, in points: in a steady rhythm, and the increase for each
# unit of the cycle length's coefficient of variation, since a long filling gives a deep beat.
_STEADY_SPREAD, _IRREGULAR_SPREAD = 9.0, 30.0


class BeatSelection(NamedTuple):
    """The frames to measure.

    Attributes:
        beats: with one slot for each frame, which holds the beat whose ED is that frame.
        frame_mask: the frames of the selected scene, bool (B, T).
        interrupted: whether the beats were searched for in a loop that has a break, (B,).
        usable: whether none of the ``failures`` applies, (B,).
    """

    beats: BeatFrames
    frame_mask: Tensor
    interrupted: Tensor
    usable: Tensor
    failures: Failures


def _select_scene(scene_ids: Tensor, is_beat: Tensor) -> Tensor:
    """Return the id (B, 1) of the longest scene that has a beat or, if none has, of the longest scene."""
    slots, zeros = scene_ids.relu(), torch.zeros_like(scene_ids)
    bonus = zeros.scatter_reduce(1, slots, is_beat * MAX_FRAMES, "amax")
    return bonus.scatter_add(1, slots, (scene_ids >= 0).long()).argmax(1, keepdim=True)


def select_beats(
    fit: FitOutput[Tensor],
    lengths: Tensor,
    scenes: Scenes,
    es_frames: Tensor,
    declared: Tensor | None,
    min_agreement: float,
) -> BeatSelection:
    """Select the declared beat, or else the well-fitted beats of the longest scene that has any.

    Args:
        fit: of B loops of T frames.
        lengths: (B,).
        scenes: of those loops.
        es_frames: from the `BeatEstimator`, (B, T).
        declared: ED and ES frames, or -1, (B, 2).
        min_agreement: `Settings.frame_agreement`.
    """
    indices = torch.arange(es_frames.shape[1], device=es_frames.device).expand_as(es_frames)
    is_beat = es_frames >= 0
    scene = _select_scene(scenes.scene_ids, is_beat)
    frame_mask = scenes.scene_ids == scene
    is_beat = is_beat & frame_mask
    is_ejection = is_beat & (es_frames > indices)
    is_beat = torch.where(is_ejection.any(1, keepdim=True), is_ejection, is_beat)
    interrupted = ((scenes.stretch_ids != scenes.stretch_ids[:, :1]) & (indices < lengths[:, None])).any(1)
    failed, failures = ~is_beat.any(1), {}
    failures[Reason.INTERRUPTED] = failed & interrupted
    failures[Reason.NO_CONTRACTION] = failed ^ failures[Reason.INTERRUPTED]
    if declared is not None:
        is_declared = declared[:, :1] >= 0
        is_found = ~is_declared[:, 0]
        # A frozen frame belongs to the nearest scene.
        distances = (indices[:, None] - declared[..., None]).abs()
        nearest = distances.masked_fill(scenes.scene_ids[:, None] < 0, MAX_FRAMES).argmin(2)
        ed_scene, es_scene = scenes.scene_ids.gather(1, nearest).unbind(1)
        ed_size, es_size = fit.sizes.gather(1, declared.relu()).unbind(1)
        frame_mask = torch.where(is_declared, scenes.scene_ids == ed_scene[:, None], frame_mask)
        is_beat = torch.where(is_declared, indices == declared[:, :1], is_beat)
        es_frames = torch.where(is_declared, declared[:, 1:], es_frames)
        interrupted = interrupted & is_found
        failures = {
            Reason.INTERRUPTED: torch.where(is_found, failures[Reason.INTERRUPTED], ed_scene != es_scene),
            Reason.NO_CONTRACTION: is_found & failures[Reason.NO_CONTRACTION],
            Reason.CAVITY_DOES_NOT_SHRINK: is_declared[:, 0] & (es_size >= ed_size),
        }
        failed = torch.stack(list(failures.values())).any(0)
    beats = BeatFrames(torch.stack([indices, es_frames.relu()], 2), is_beat)
    is_fitted = is_beat & beats.gather_values(fit.agreement >= min_agreement).all(2)
    usable = is_fitted.any(1) & ~failed
    failures[Reason.POOR_FIT] = usable == failed  # neither, since both cannot hold
    beats = BeatFrames(beats.frames, torch.where(usable[:, None], is_fitted, is_beat))
    return BeatSelection(beats, frame_mask, interrupted, usable, failures)


def check_beat_agreement(beats: BeatFrames, spread: Tensor) -> Tensor:
    """Return whether the EF's ``spread`` (B,) over ``beats`` exceeds what the rhythm explains.

    The beats must be in time order. A spread of NaN, from fewer than two beats, passes.
    """
    es_frames = beats.frames[..., 1]
    previous = es_frames.masked_fill(~beats.valid, -1).cummax(1).values
    # The first frame holds no second beat, so the value that the roll puts there is masked too.
    previous = previous.roll(1, 1)
    is_cycle = beats.valid & (previous >= 0) & (previous < es_frames)
    cycles = (es_frames - previous) * is_cycle
    ratio = is_cycle.sum(1) * (cycles * cycles).sum(1) / cycles.sum(1).square()
    return spread > _STEADY_SPREAD + _IRREGULAR_SPREAD * (ratio - 1).relu().sqrt()
