"""Wrapping the module's downloaded output in one `Segmentation` for each loop, with its notes."""

import math
from collections.abc import Collection, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

from echotorch.core.errors import InputError
from echotorch.core.reasons import Reason
from echotorch.core.views import VIEWS, View, get_wall_names, is_closed
from echotorch.segmentation.inputs import Request
from echotorch.segmentation.measures.loop_measures import MeasureValues
from echotorch.segmentation.measures.regional_measures import (
    REGIONAL_SHAPES,
    RegionalValues,
    count_beat_slots,
)
from echotorch.segmentation.output import Output, split_rows, unpack_rows
from echotorch.segmentation.quality.calibration import describe_calibration
from echotorch.segmentation.quality.frame_metrics import MIN_CONFIDENT_PROBABILITY
from echotorch.segmentation.quality.uncertainty import ErrorModel
from echotorch.segmentation.result import RegionalRecord, Segmentation

HostOutput = Output[NDArray[Any]]

# Only the fields that a `Segmentation` uses are split by loop.
_LOOP_FIELDS = (
    *("view", "panes", "reason_mask", "mirrored", "handedness", "apex_down", "sector_found"),
    *("interrupted", "atrium_cut", "is_matched", "calibration"),
)


def compute_fit_scores(output: HostOutput, lengths: Sequence[int]) -> list[float]:
    """Return each loop's score for choosing between modules: its view's probability, or its agreement."""
    probabilities = [
        float(output.view_probabilities[row, int(output.view[row])]) for row in range(len(lengths))
    ]
    return [
        float(output.agreement[row, :length].mean()) if math.isnan(probability) else probability
        for row, (length, probability) in enumerate(zip(lengths, probabilities, strict=True))
    ]


def _list_contractions(es_frames: NDArray[Any]) -> list[list[tuple[int, int]]]:
    rows, ed_frames = np.nonzero(es_frames >= 0)
    contractions: list[list[tuple[int, int]]] = [[] for _ in range(len(es_frames))]
    pairs = zip(ed_frames.tolist(), es_frames[rows, ed_frames].astype(int).tolist(), strict=True)
    for row, pair in zip(rows.tolist(), pairs, strict=True):
        contractions[row].append(pair)
    return contractions


def build_segmentations(
    requests: Sequence[Request],
    output: HostOutput,
    views: Collection[View],
    errors: ErrorModel | None,
    has_epicardium: bool = True,
) -> list[Segmentation]:
    """Return one result for each request. Its arrays are views of ``output``, which must not be reused.

    Args:
        requests: in the order of the rows of ``output``, which may have more.
        output: from `unpack`.
        views: those that the model has labels for.
        errors: the model's.
        has_epicardium: false if the model had no labels for it.
    """
    has_atrium, slot_count = output.atrium.shape[2] > 0, count_beat_slots(output.sizes.shape[1])
    measures = split_rows(MeasureValues(*(getattr(output, name) for name in MeasureValues._fields)))
    regional = None
    if output.regional.shape[1]:
        regional = list(
            zip(*(part.tolist() for part in unpack_rows(output.regional, REGIONAL_SHAPES)), strict=True)
        )
    contractions, probabilities = _list_contractions(output.es_frames), output.view_probabilities.tolist()
    view_indices = [(view, VIEWS.index(view)) for view in views]
    flags = zip(*(getattr(output, name).tolist() for name in _LOOP_FIELDS), strict=True)
    results = []
    for row, ((cine, named_view, _, pane), values) in enumerate(zip(requests, flags, strict=False)):
        (
            view_index,
            panes,
            mask,
            mirrored,
            handedness,
            apex_down,
            sector_found,
            interrupted,
            atrium_cut,
            matched,
            status,
        ) = values
        if pane is not None and pane > max(panes, 1):
            raise InputError(f"there is no pane {pane}: the screen shows {max(int(panes), 1)}")
        view = VIEWS[int(view_index)]
        reasons = Reason.from_mask(mask)
        (length, height, width) = cine.pixels.shape
        closed = is_closed(view)
        view = named_view if named_view and is_closed(named_view) == closed else view
        recognised = next(
            (each for each, index in view_indices if probabilities[row][index] >= MIN_CONFIDENT_PROBABILITY),
            None,
        )
        validated = view in views
        disputed = validated and recognised not in (None, view)
        is_view_certain = bool(named_view or recognised or len(views) == 1)
        # Features that cannot recognise a view or a display take the standard ones, and name no walls.
        mirrored = bool(mirrored) if handedness >= MIN_CONFIDENT_PROBABILITY else None
        spacing, notes = cine.spacing, list(cine.notes)
        if not validated:
            notes.append(f"not validated: the model has no {view} labels")
        if closed:
            notes.append("a short axis gives no volumes and no ejection fraction")
        elif spacing is None:
            notes.append("volumes in mL need the pixel spacing")
        if status:
            spacing, note = describe_calibration(cine, int(status), output.cavity_extents[row])
            notes += [note] if note and not reasons else []
        if atrium_cut and not reasons:
            notes.append("the atrium is not measured: it reaches the edge of the picture")
        if interrupted and not reasons:
            first, last = np.flatnonzero(output.frame_mask[row])[[0, -1]]
            notes.append(f"the recording is frozen or cut, so only frames {first} to {last} are measured")
        if disputed:
            notes.append(f"the view is named {view}, but looks like {recognised}")
        if not has_epicardium:
            notes.append("the epicardium is a typical one: the model had no labels for it")
        result = Segmentation(
            view=view,
            endocardium=output.endocardium[row, :length],
            epicardium=output.epicardium[row, :length],
            confidence=output.confidence[row, :length],
            epicardial_confidence=output.epicardial_confidence[row, :length],
            contractions=tuple(contractions[row]),
            reason_codes=reasons,
            notes=tuple(notes),
            validated=validated,
            mirrored=mirrored,
            apex_down=bool(apex_down),
            walls=get_wall_names(view, mirrored) if is_view_certain and not reasons else None,
            sector=output.sector[row] if sector_found else np.zeros((3, 2), np.float32),
            size=(height, width),
            spacing=spacing,
            aspect=cine.aspect,
            view_disputed=disputed,
            view_sure=is_view_certain,
            atrium=output.atrium[row, :length] if has_atrium else None,
            atrium_cut=bool(atrium_cut),
            expected_dice=output.expected_dice[row, :length] if errors else None,
            errors=errors,
            match=output.match[row, :length] if matched else None,
        )
        record = None
        if regional and len(contractions[row]) <= slot_count:
            record = RegionalRecord(cine.times, cine.r_waves, cine.heart_rate, RegionalValues(*regional[row]))
        result.set_computed_values(MeasureValues(*measures[row]), record)
        results.append(result)
    return results
