"""Functional analysis of one patient's study (Casero chapter 3)."""

import logging
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import TypeVar

import numpy as np
import torch
from numpy.typing import NDArray

from echotorch.clinical.demographics import PatientDemographics, make_demographics
from echotorch.clinical.loop import Loop
from echotorch.clinical.scores import GivenScores, Scores, read_scores
from echotorch.clinical.stage import Stage, measure_stage
from echotorch.clinical.tracings import Spacing
from echotorch.core.cine import validate_spacing
from echotorch.core.errors import InputError
from echotorch.core.progress import Progress, iter_without_progress
from echotorch.core.views import View, parse_view
from echotorch.datasets.grouping import StageGroup, group_stages, select_best_per_view
from echotorch.datasets.study import Source, Study, list_study
from echotorch.io.decisions import Decisions
from echotorch.io.reader_utils import PathArgument, prefix_errors_with_path
from echotorch.pipeline import LoopRequest, read_loop, run_pipeline
from echotorch.preprocessing.redaction import compute_redaction_mask
from echotorch.segmentation.model import Model, Options
from echotorch.segmentation.storage import load_model

logger = logging.getLogger(__name__)

T = TypeVar("T")


@dataclass(frozen=True, eq=False)
class DeclinedLoop:
    """What a report shows of a declined loop, so that its other frames can be released.

    Attributes:
        number: the number of its `Source`, if it has one.
        image: one frame (H, W), zero outside ``visible_mask``.
        visible_mask: the pixels (H, W) that redaction keeps.
    """

    number: int | None
    reasons: tuple[str, ...]
    notes: tuple[str, ...]
    image: NDArray[np.uint8]
    visible_mask: NDArray[np.bool_]
    aspect: float

    @classmethod
    def from_loop(cls, loop: Loop) -> "DeclinedLoop":
        """Keep the first ED frame of ``loop`` or, if it has no contraction, its middle frame."""
        result, frames = loop.result, loop.cine.frames
        visible_mask = compute_redaction_mask(frames, result.sector)
        frame_index = result.contractions[0][0] if result.contractions else len(frames) // 2
        return cls(
            number=loop.source.number if loop.source else None,
            reasons=result.reasons,
            notes=result.notes,
            image=frames[frame_index] * visible_mask,
            visible_mask=visible_mask,
            aspect=result.aspect,
        )


@dataclass(frozen=True, eq=False)
class Analysis:
    """The result of `analyze`.

    Attributes:
        stages: the measured stages, rest first.
        sources: each input file, used or skipped.
        body: the patient's sex and body surface area.
        rejected: for each unused loop that came from no file, the reason.
        inputs: every file that was read.
        declined: one image and the reasons for each declined loop.
    """

    stages: tuple[Stage, ...]
    sources: tuple[Source, ...]
    body: PatientDemographics
    rejected: tuple[str, ...] = ()
    inputs: tuple[Path, ...] = ()
    declined: tuple[DeclinedLoop, ...] = ()


def _assign_scores_to_stages(
    groups: Sequence[StageGroup[Loop]], scores_by_key: Mapping[str, Scores]
) -> list[Scores]:
    """Return each group's scores. A key is a stage's number or name, ``rest``, or empty for a sole stage."""
    if not groups:
        return []
    names = [group.name.lower() for group in groups]
    resting_indices = [index for index, group in enumerate(groups) if group.resting]
    assigned = [Scores() for _ in groups]
    for key, scores in scores_by_key.items():
        matches = [index for index, name in enumerate(names) if key in (str(index + 1), name)]
        if not key and len(names) == 1:
            matches = [0]
        elif key == "rest" and not matches:
            matches = resting_indices
        if len(matches) != 1 or assigned[matches[0]]:
            choices = ", ".join(f"{number} ({name})" for number, name in enumerate(names, 1))
            raise InputError(
                f"the scores' stage column must name one stage, in one spelling, not {key!r}: use {choices}"
            )
        assigned[matches[0]] = scores
    return assigned


def analyze_loops(
    loops: Sequence[Loop], body: PatientDemographics | None = None, scores: Mapping[str, Scores] | None = None
) -> Analysis:
    """Group one patient's segmented loops into stages, and measure the best loop of each view.

    Args:
        loops: reliable and declined loops.
        body: the patient's sex and size, if known.
        scores: wall-motion scores, as `read_scores` returns them.
    """
    body = body or PatientDemographics()
    groups = group_stages([loop for loop in loops if loop.result.reliable])
    stages = tuple(
        measure_stage(group.name, group.resting, select_best_per_view(group.loops), body, stage_scores)
        for group, stage_scores in zip(groups, _assign_scores_to_stages(groups, scores or {}), strict=True)
    )
    used_loops = {loop for stage in stages for loop in stage.loops.values()}
    skip_reasons = {
        loop: "; ".join(loop.result.reasons)
        or f"another {loop.result.view} loop of its stage is as good or better"
        for loop in loops
        if loop not in used_loops
    }
    sources = tuple(replace(loop.source, skipped=skip_reasons.get(loop)) for loop in loops if loop.source)
    rejected = tuple(reason for loop, reason in skip_reasons.items() if not loop.source)
    declined = tuple(DeclinedLoop.from_loop(loop) for loop in loops if not loop.result.reliable)
    return Analysis(stages, sources, body, rejected, tuple(source.path for source in sources), declined)


@dataclass(frozen=True)
class _ViewRouter:
    """Runs the pipeline on a loop with the model for its view, recognising the view first if needed."""

    default_model: Model
    models_by_view: Mapping[View, Model]

    def _get_named_view(self, request: LoopRequest) -> View | None:
        """A view in a file name counts only if the default model cannot recognise it from the image."""
        source = request.source
        if request.decision and request.decision.view:
            return request.decision.view
        needs_view_model = source.view in self.models_by_view and source.view not in self.default_model.views
        is_recognisable = self.default_model.features.is_learned and not needs_view_model
        return None if source.view_from_name and is_recognisable else source.view

    def _segment_as(self, request: LoopRequest, view: View | None, options: Options) -> Loop:
        model = self.models_by_view.get(view, self.default_model) if view else self.default_model
        (output,) = run_pipeline(model, [replace(request, view=view)], **options)
        return output.loop

    def segment_loop(self, request: LoopRequest, options: Options) -> Loop:
        """Segment ``request``, and refit it if its recognised view has a model of its own."""
        named_view = self._get_named_view(request)
        loop = self._segment_as(request, named_view, options)
        first = loop.result
        if named_view or not first.reliable or first.view not in self.models_by_view:
            return loop
        # The view's model is given the recognised display, so it adds no evidence for the walls' names.
        options = options | Options(mirrored=first.mirrored, apex_down=first.apex_down)
        result = self._segment_as(request, first.view, options).result
        if not first.walls:
            result = replace(result, walls=None)
        return Loop.from_source(loop.cine, result, self.models_by_view[first.view], request.source, None)


def _parse_view_keys(values: Mapping[str, T] | None) -> dict[View, T]:
    return {parse_view(view): value for view, value in (values or {}).items()}


def analyze(
    study: Study,
    *,
    model: Model | None = None,
    models: Mapping[str, Model] | None = None,
    spacing: Spacing | Mapping[str, Spacing] | None = None,
    phases: Mapping[str, tuple[int, int]] | None = None,
    corrections: Mapping[str, PathArgument] | None = None,
    decisions: PathArgument | None = None,
    mirrored: bool | None = None,
    apex_down: bool | None = None,
    small_animal: bool = False,
    sex: str | None = None,
    height: float | None = None,
    weight: float | None = None,
    bsa: float | None = None,
    scores: GivenScores | None = None,
    device: str | torch.device | None = None,
    progress: Progress = iter_without_progress,
) -> Analysis:
    """Pick the usable loop of each view and stage of one patient's study, and measure them.

    Args:
        study: a directory or a zip; files, each alone or as (view, file); or files by view.
        model: the default model. If omitted, the bundled one is loaded on ``device``.
        models: models by view, which override ``model`` for those views.
        spacing: pixel size in mm, overriding the files', for all loops or by named view.
        phases: the ED and ES frames, by named view.
        corrections: a file of contours or of label masks, by named view.
        decisions: the directory that ``echotorch review`` saved a reader's decisions to.
        mirrored: whether the displays are mirrored. By default it is recognised.
        apex_down: whether the apex is at the bottom. By default it is recognised.
        small_animal: accept a spacing that makes the heart far smaller than a newborn's.
        sex: ``male`` or ``female``, for the normal ranges.
        height: in cm; with ``weight`` in kg, or ``bsa`` in square metres, it indexes the volumes.
        weight: in kg.
        bsa: the body surface area in square metres.
        scores: a reader's wall-motion scores, as a CSV file or by segment.
        device: for the bundled model; by default CUDA if a GPU is available.
        progress: wraps each long iteration, to show progress.

    Returns:
        The measures of each stage, and whether each file was used or skipped.

    Examples:
        >>> rest = et.analyze({"4ch": "loop.dcm"}, sex="female").stages[0]
        >>> list(rest.loops), 0 < rest.values["ejection_fraction"] < 100
        (['4ch'], True)
    """
    body = make_demographics(sex, height, weight, bsa)
    stage_scores = None if scores is None else read_scores(scores)
    sources, phases_by_view = list_study(study), _parse_view_keys(phases)
    spacing_by_view, common_spacing = (
        (_parse_view_keys(spacing), None) if isinstance(spacing, Mapping) else ({}, spacing)
    )
    for pixel_spacing in (common_spacing, *spacing_by_view.values()):
        validate_spacing(pixel_spacing)
    corrections_by_view = _parse_view_keys(corrections)
    decision_store = Decisions.from_existing(decisions) if decisions else None
    for view in (*spacing_by_view, *phases_by_view, *corrections_by_view):
        if sum(source.view == view and not source.skipped for source in sources) != 1:
            raise InputError(
                f"a spacing, phases or corrections for {view} need exactly one loop that is named as {view}"
            )
    router = _ViewRouter(model or load_model(device=device), _parse_view_keys(models))
    options = Options(mirrored=mirrored, apex_down=apex_down, regional=True)
    loops, declined = [], []
    skipped = [source for source in sources if source.skipped]
    logger.info("the study has %d files, of which %d are not loops", len(sources), len(skipped))
    for source in progress([source for source in sources if not source.skipped], "Segmenting"):
        try:
            loop_spacing = spacing_by_view.get(source.view, common_spacing) if source.view else common_spacing
            cine = read_loop(LoopRequest(source, spacing=loop_spacing, small_animal=small_animal))
        except InputError as error:
            logger.info("input %d is skipped: it cannot be read", source.number)
            skipped.append(source.mark_unreadable(error))
            continue
        if source.view in phases_by_view:
            with prefix_errors_with_path(source.path):
                ed, es = phases_by_view[source.view]
                cine = replace(cine, ed=ed, es=es)
        request = LoopRequest(
            source,
            cine,
            corrections_path=source.view and corrections_by_view.get(source.view),
            decision=decision_store.find(source.path) if decision_store else None,
        )
        loop = router.segment_loop(request, options)
        if loop.result.reliable:
            loops.append(loop)
        else:  # release its frames
            declined.append(DeclinedLoop.from_loop(loop))
            skipped.append(replace(source, skipped="; ".join(loop.result.reasons)))
    if not loops and all(source.detail for source in skipped):
        raise InputError(f"no file of the study can be read; {skipped[0].path}: {skipped[0].detail}")
    analysis = analyze_loops(loops, body, stage_scores)
    score_files = [] if scores is None or isinstance(scores, Mapping) else [Path(scores)]
    return replace(
        analysis,
        declined=tuple(declined),
        sources=tuple(sorted([*analysis.sources, *skipped], key=lambda source: source.number)),
        inputs=(*(source.path for source in sources), *score_files, *map(Path, corrections_by_view.values())),
    )
