"""Quality checks shared by loops and streams: per-frame values in, one reason mask per loop out."""

import math
from collections.abc import Collection, Mapping

import torch
from torch import Tensor

from echotorch.core.grey import FLOW_STEP
from echotorch.core.reasons import Reason
from echotorch.core.views import VIEWS, View, is_closed
from echotorch.segmentation.output import FitOutput
from echotorch_kernels.constants import constant

Failures = dict[Reason, Tensor]  # for each reason, whether it applies to each loop, bool (B,)

_MIN_INSIDE_FRACTION = 0.6  # of the endocardial landmarks, in the sector
_MIN_APEX_FRACTION = 0.3  # of the apical cap's landmarks, in the sector
_MIN_CONFIDENCE = 0.2
_MIN_UPRIGHTNESS = math.cos(math.radians(45))  # of the angle between the long axis and the probe's axis
_MAX_NO_HEART_PROBABILITY = 0.5
_MAX_UNKNOWN_VIEW_PROBABILITY = 0.35
_MAX_OUTFLOW_PROBABILITY = 0.25
_MAX_COMPETING_VOTE_FRACTION = 0.15
_MAX_FLOW_FRACTION = 0.03  # of the cavity
_CHORD_POSITIONS = tuple(index / 11 for index in range(1, 11))  # where flow is sampled between the walls

# Each of these two groups is in order of precedence, and only its first failure is reported.
_IMAGE_REASONS = Reason.NO_SECTOR, Reason.STILL, Reason.NO_MOTION, Reason.SEVERAL_PANES
_VIEW_REASONS = Reason.NO_HEART, Reason.UNKNOWN_VIEW, Reason.OUTFLOW_TRACT
_FIT_REASONS = (
    *(Reason.COMPETING_CHAMBERS, Reason.OUTSIDE_SECTOR, Reason.COLOUR_FLOW, Reason.WALL_NOT_VISIBLE),
    *(Reason.AXIS_TILTED, Reason.CONTOURS_CROSS, Reason.POOR_FIT),
)
_BEAT_REASONS = (
    *(Reason.NO_CONTRACTION, Reason.CAVITY_DOES_NOT_SHRINK, Reason.INTERRUPTED),
    *(Reason.UNCERTAIN, Reason.BEATS_DISAGREE),
)
# For each reason, the mask of the root causes that suppress it.
_SUPPRESSORS = {
    **dict.fromkeys(Reason, 0),
    **{reason: Reason.to_mask(_IMAGE_REASONS[:index]) for index, reason in enumerate(_IMAGE_REASONS)},
    **{reason: Reason.to_mask(_VIEW_REASONS[:index]) for index, reason in enumerate(_VIEW_REASONS)},
    **dict.fromkeys(_FIT_REASONS, Reason.to_mask(_VIEW_REASONS)),
    **dict.fromkeys(_BEAT_REASONS, Reason.to_mask(_IMAGE_REASONS + _VIEW_REASONS)),
    Reason.APEX_CUT: Reason.to_mask((*_VIEW_REASONS, Reason.OUTSIDE_SECTOR)),
}
_BITS = {reason: reason.bit for reason in Reason}


def encode_failures(failures: Mapping[Reason, Tensor]) -> Tensor:
    """Return the reason mask, long (B,), omitting each failure that a root cause explains."""
    flags = torch.stack(list(failures.values()), 1).long()
    bits = flags * constant(tuple(_BITS[reason] for reason in failures), flags)
    suppressors = constant(tuple(_SUPPRESSORS[reason] for reason in failures), flags)
    return (bits * ((bits.sum(1, keepdim=True) & suppressors) == 0)).sum(1)


def check_image(fit: FitOutput[Tensor], pane: Tensor | None, is_still: Tensor | None = None) -> Failures:
    """Check that the frames show one moving sector.

    Args:
        fit: only its per-loop fields are read. Flags may be bool or float.
        pane: `Hints.pane`.
        is_still: whether each loop has a single frame, (B,).
    """
    is_static, is_ambiguous = fit.moving.logical_not(), fit.panes > 1
    if pane is not None:
        is_ambiguous = is_ambiguous & ((pane < 1) | (pane > fit.panes))
    failures = {
        Reason.NO_SECTOR: fit.sector_found.logical_not(),
        Reason.NO_MOTION: is_static,
        Reason.SEVERAL_PANES: is_ambiguous,
    }
    if is_still is not None:
        failures[Reason.STILL] = is_static & is_still
    return failures


def check_view(fit: FitOutput[Tensor], views: tuple[View, ...], named_view: Tensor | None = None) -> Failures:
    """Check that the image shows a supported view. NaN probabilities, from fixed features, pass.

    Args:
        fit: only its per-loop fields are read.
        views: the module's views, either all apical or a short axis.
        named_view: `Hints.view`. A named view with the same contour type is accepted too.
    """
    probabilities, failures = fit.view_probabilities, {}
    supported = _get_indicator(views, probabilities)
    if named_view is not None:
        is_named = named_view[:, None] == constant(tuple(range(len(VIEWS))), named_view)
        compatible_views = [view for view in VIEWS if is_closed(view) == is_closed(views[0])]
        accepted = is_named * _get_indicator(compatible_views, probabilities)
        supported = supported.maximum(accepted)
        failures[Reason.VIEW_NEEDS_MODEL] = (accepted != is_named).any(1)
    covered = probabilities * supported
    outflow = (probabilities - covered)[:, VIEWS.index("3ch")]
    unknown = 1 - outflow - covered.sum(1)
    failures[Reason.NO_HEART] = fit.no_heart > _MAX_NO_HEART_PROBABILITY
    failures[Reason.UNKNOWN_VIEW] = unknown > outflow.clamp(min=_MAX_UNKNOWN_VIEW_PROBABILITY)
    failures[Reason.OUTFLOW_TRACT] = outflow > _MAX_OUTFLOW_PROBABILITY
    return failures


def _get_indicator(views: Collection[View], like: Tensor) -> Tensor:
    return constant(tuple(float(view in views) for view in VIEWS), like)


def check_fit(
    fit: FitOutput[Tensor],
    frame_weights: Tensor,
    min_agreement: float,
    closed: bool,
    flow_fraction: Tensor | None = None,
) -> Failures:
    """Check the contours of a loop, or of a stream's latest frames in any order.

    Args:
        fit: with finite values in the frames of zero weight. Flags may be bool or float.
        frame_weights: (B, T), summing to 1 over T.
        min_agreement: `Settings.loop_agreement`.
        closed: whether the view is a short axis, which has no apex.
        flow_fraction: from `compute_flow_fraction`, (B,).
    """
    minima = {
        Reason.OUTSIDE_SECTOR: (fit.inside, _MIN_INSIDE_FRACTION),
        Reason.APEX_CUT: (fit.apex_inside, -1.0 if closed else _MIN_APEX_FRACTION),
        Reason.WALL_NOT_VISIBLE: (fit.confidence.mean(2), _MIN_CONFIDENCE),
        Reason.AXIS_TILTED: (fit.uprightness, _MIN_UPRIGHTNESS),
        Reason.CONTOURS_CROSS: (fit.crossing * -1.0, 0.0),
        Reason.POOR_FIT: (fit.agreement, min_agreement),
    }
    means = (torch.stack([values for values, _ in minima.values()]) * frame_weights).sum(2)
    passed = means >= constant(tuple(limit for _, limit in minima.values()), means, (-1, 1))
    failures = dict(zip(minima, (~passed).unbind(), strict=True))  # so that NaN fails
    failures[Reason.COMPETING_CHAMBERS] = fit.rival > _MAX_COMPETING_VOTE_FRACTION
    if flow_fraction is not None:
        failures[Reason.COLOUR_FLOW] = flow_fraction > _MAX_FLOW_FRACTION
    return failures


def compute_flow_fraction(flow: Tensor, endocardium: Tensor) -> Tensor:
    """Return the mean (B,) of `Cine.flow` maps (B, h, w) inside one contour per loop, (B, P, 2)."""
    contour, (height, width) = endocardium[:, None], flow.shape[1:]
    points = contour.lerp(contour.flip(2), constant(_CHORD_POSITIONS, contour, (-1, 1, 1)))
    x, y = (points / FLOW_STEP).long().flatten(1, 2).unbind(2)
    indices = x.clamp(0, width - 1).add(y.clamp(0, height - 1), alpha=width)
    return flow.flatten(1).gather(1, indices).mean(1)
