"""Segmentation of a loop with a reader's decision applied."""

from collections.abc import Collection
from dataclasses import replace
from typing import Any, Unpack

import numpy as np
import torch

from echotorch.core.cine import Cine
from echotorch.core.errors import InputError
from echotorch.core.reasons import Reason, Review
from echotorch.core.views import get_landmark_count, get_wall_names, is_closed
from echotorch.io.contours import CONTOUR_NAMES, Tracing
from echotorch.io.decisions import Acceptance, Decision
from echotorch.segmentation.model import Model, Options
from echotorch.segmentation.quality.calibration import resolve_calibration
from echotorch.segmentation.result import Segmentation
from echotorch.shape.outline import is_anatomical
from echotorch.shape.volume import compute_cavity_sizes

# A reader can overrule the model about the view, the walls and the fit, but cannot supply what the image
# lacks, or measure contours that allow no measure.
_IMAGE_REASONS = (
    *(Reason.VIEW_NEEDS_MODEL, Reason.NO_SECTOR, Reason.SEVERAL_PANES, Reason.STILL, Reason.NO_MOTION),
    *(Reason.OUTSIDE_SECTOR, Reason.SHARED_WARP),
)


Beats = tuple[tuple[int, int], ...]


def _exclude_overlapping(beats: Beats, others: Beats) -> Beats:
    """Return those of ``beats`` that overlap none of ``others``."""
    return tuple(
        beat for beat in beats if all(max(beat) <= min(other) or max(other) <= min(beat) for other in others)
    )


def extract_tracings(result: Segmentation) -> list[Tracing]:
    """Return the contours of ``result`` as one `Tracing` for each frame."""
    parts = [part for name in CONTOUR_NAMES if (part := getattr(result, name)) is not None]
    return [Tracing(frame, *contours) for frame, contours in enumerate(zip(*parts, strict=True))]


def get_blocking_reasons(result: Segmentation) -> tuple[Reason, ...]:
    """Return the reasons against measuring ``result`` that a reader's acceptance cannot overrule."""
    closed = is_closed(result.view)
    shapes = torch.from_numpy(np.concatenate([result.endocardium, result.epicardium], axis=1))
    sizes = compute_cavity_sizes(result.cavity(), closed)
    contour_failures = {
        Reason.CONTOURS_CROSS: not is_anatomical(shapes, closed).all(),
        Reason.NO_CONTRACTION: not result.contractions,
        Reason.CAVITY_DOES_NOT_SHRINK: any(sizes[es] >= sizes[ed] for ed, es in result.contractions),
    }
    image_reasons = tuple(reason for reason in result.reason_codes if reason in _IMAGE_REASONS)
    return image_reasons or tuple(reason for reason, has_failed in contour_failures.items() if has_failed)


def make_acceptance(result: Segmentation, checked: Collection[int]) -> Acceptance:
    """Return the record of accepting ``result``, whose ``checked`` frames a reader drew or confirmed."""
    if reasons := get_blocking_reasons(result):
        raise InputError(f"it cannot be accepted: {'; '.join(reason.sentence for reason in reasons)}")
    beats = tuple(beat for beat in result.contractions if result.reliable or {*beat} <= {*checked})
    if not beats:
        raise InputError("the model has declined this loop, so first correct or confirm its ED and its ES")
    match = None if result.match is None else result.match.astype(np.float64).round(3).tolist()
    return Acceptance(
        result.view, result.mirrored, result.apex_down, beats, tuple(extract_tracings(result)), match
    )


def _validate_accepted_contours(accepted: Acceptance, cine: Cine) -> dict[str, Any]:
    """Return the accepted contours (T, P, 2) by name, and their speckle match (T, P)."""
    frame_count, frames = len(cine.pixels), accepted.frames
    beat_frames = [frame for beat in accepted.beats for frame in beat]
    if [tracing.frame for tracing in frames] != list(range(frame_count)) or not 0 <= max(
        beat_frames, default=-1
    ) < frame_count:
        raise InputError(
            f"the decision needs a beat, and contours for each of the loop's {frame_count} frames"
        )
    parts = {name: [getattr(tracing, name) for tracing in frames] for name in CONTOUR_NAMES}
    if all(points is None for points in parts["atrium"]):
        del parts["atrium"]
    for name, contours in parts.items():
        if not accepted.view or {np.shape(points) for points in contours} != {
            (get_landmark_count(accepted.view), 2)
        }:
            raise InputError(f"the decision needs a view, and that view's landmarks on every {name}")
    if accepted.match is not None:
        if list(map(len, accepted.match)) != list(map(len, parts["endocardium"])):
            raise InputError('the decision\'s "match" needs a number for each landmark of each frame')
        parts["match"] = accepted.match
    return {name: np.array(values, dtype=np.float32) for name, values in parts.items()}


def as_accepted(result: Segmentation, cine: Cine, accepted: Acceptance) -> Segmentation:
    """Return ``result`` for ``cine`` with the ``accepted`` contours and beats, and only blocking reasons."""
    contours: dict[str, Any] = {"atrium": None, "match": None} | _validate_accepted_contours(accepted, cine)
    if result.view != accepted.view:
        return replace(result, reason_codes=(Reason.VIEW_NEEDS_MODEL,))
    spacing, calibration_note = resolve_calibration(cine, contours["endocardium"], is_closed(result.view))
    left_out = _exclude_overlapping(result.contractions + result.left_out, accepted.beats)
    result = replace(result, **contours, contractions=accepted.beats, left_out=left_out, spacing=spacing)
    reasons = get_blocking_reasons(result)
    overruled = "; ".join(reason.sentence for reason in result.reason_codes if reason not in reasons)
    notes = (
        *result.notes,
        calibration_note,
        overruled and f"a reader overruled the model's doubt: {overruled}",
    )
    return replace(
        result,
        reason_codes=reasons,
        notes=tuple(dict.fromkeys(filter(None, notes))),
        mirrored=accepted.mirrored,
        walls=None if reasons else get_wall_names(result.view, accepted.mirrored),
        view_disputed=False,
        confirmed=True,
    )


def _add_beats(result: Segmentation, added_beats: Beats) -> Segmentation:
    if max(map(max, added_beats)) >= len(result.endocardium):
        raise InputError(f"the decision has a beat past the loop's {len(result.endocardium)} frames")
    result = replace(
        result,
        contractions=tuple(sorted(added_beats + _exclude_overlapping(result.contractions, added_beats))),
    )
    return replace(result, reason_codes=result.reason_codes or get_blocking_reasons(result))


def _remove_beats(result: Segmentation, left_out: Collection[int]) -> Segmentation:
    beats = tuple(
        beat for beat in result.contractions if not any(min(beat) <= frame <= max(beat) for frame in left_out)
    )
    if len(beats) == len(result.contractions):
        return result
    note = f"a reader left out {len(result.contractions) - len(beats)} of {len(result.contractions)} beats"
    reasons = result.reason_codes if beats else (*result.reason_codes, Reason.NO_CONTRACTION)
    others = _exclude_overlapping(result.contractions, beats)
    return replace(
        result, contractions=beats, left_out=others, notes=(*result.notes, note), reason_codes=reasons
    )


def as_rejected(result: Segmentation) -> Segmentation:
    """Return ``result`` marked as rejected, which withholds all measures."""
    return replace(result, reason_codes=(Reason.REJECTED,), walls=None, review=Review.REJECTED)


def segment_reviewed(
    model: Model, cine: Cine, decision: Decision | None, view: str | None = None, **options: Unpack[Options]
) -> Segmentation:
    """Segment a loop as `Model.segment` does, and apply a reader's decision.

    Args:
        model: the model to segment with.
        cine: the loop.
        decision: takes precedence over ``view`` and ``options``; ``None`` if there is none.
        view: as for `Model.segment`, as are ``options``.

    Returns:
        The segmentation, whose ``review`` is automatic, accepted, edited or rejected.
    """
    if decision is None:
        return model.segment(cine, view, **options)
    edits, accepted = decision.edits, None if decision.rejected else decision.accepted
    ignored_corrections = accepted and options.pop("corrections", None)
    overrides: Any = {name: getattr(edits, name) for name in ("ed", "es", "mirrored", "apex_down", "pane")}
    tracings = {tracing.frame: tracing for tracing in (*(options.get("corrections") or ()), *edits.frames)}
    if accepted:
        _validate_accepted_contours(accepted, cine)
        # The accepted contours constrain the fit, so that its confidence and checks apply to them.
        tracings |= {frame: accepted.frames[frame] for frame in accepted.beats[0]}
        overrides |= {"mirrored": accepted.mirrored, "apex_down": accepted.apex_down}
    options |= {name: value for name, value in overrides.items() if value is not None}  # type: ignore[typeddict-item]
    options["corrections"] = list(tracings.values())
    result = model.segment(cine, decision.view or view, **options)
    if decision.rejected:
        return as_rejected(result)
    result = _remove_beats(_add_beats(result, edits.beats) if edits.beats else result, edits.excluded_frames)
    if accepted:
        result = as_accepted(result, cine, accepted)
    if ignored_corrections:
        note = "the contours are those that a reader accepted, whatever the file of corrections holds now"
        result = result.annotate([note])
    return result.annotate(review=decision.review) if accepted or edits else result
