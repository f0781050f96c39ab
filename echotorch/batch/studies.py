"""Measuring a study's stages as ``analyze`` does, from the stored outcomes of its loops."""

import math
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

from echotorch.batch.demographics import parse_demographics
from echotorch.batch.job import IDENTITY_WITHOUT_UID, FailureCode, Outcome, Task
from echotorch.clinical.demographics import PatientDemographics
from echotorch.clinical.stage import GlobalFunction, compute_global_function
from echotorch.core.reasons import Reason, Review
from echotorch.core.views import View
from echotorch.datasets.grouping import group_stages, select_best_per_view
from echotorch.datasets.study import Source, read_entry

_BIPLANE_FAILURE_CODES = (FailureCode.SEVERAL_PATIENTS, Reason.VIEWS_DISAGREE)


class ResultRow(NamedTuple):
    """A row of the table of results.

    Attributes:
        files: the names of the loop's optional output files.
        pair: for a biplane row, the row numbers of its 2CH and 4CH views.
    """

    number: int
    task: Task
    study: str
    outcome: Outcome
    files: Sequence[str] = ()
    pair: Sequence[int] = ()


class StudyStage(NamedTuple):
    """A row of the table of studies.

    Attributes:
        rows: the loops that it is measured from or, if there are none, those that were tried.
        function: the global measures, or ``None`` if no loop is usable.
        reasons: the code and message of each reason that it has no ejection fraction.
    """

    name: str
    rows: Sequence[ResultRow]
    demographics: PatientDemographics
    function: GlobalFunction | None
    reasons: Sequence[tuple[str, str]] = ()
    warnings: Sequence[str] = ()

    @property
    def review(self) -> str:
        """The combined review status of its loops."""
        return Review.summarize(row.outcome.review for row in self.rows)


class _Candidate(NamedTuple):
    source: Source
    heart_rate: float | None
    view: View
    selection_score: tuple[int, bool, float]
    row: ResultRow


def _iter_candidates(loops: Sequence[ResultRow]) -> Iterator[_Candidate]:
    """Yield ``loops`` for grouping. They count as identified: a label or headers made them one study."""
    stage_tags = sorted({tuple(row.outcome.stage) for row in loops if row.outcome.stage})
    for row in loops:
        outcome, tag = row.outcome, row.outcome.stage
        stage, stage_name = (stage_tags.index(tuple(tag)) + 1, tag[2]) if tag else (None, "")
        is_accepted, is_calibrated, confidence = outcome.selection_score or (0, 0, 0)
        yield _Candidate(
            source=Source(row.number, Path(), stage=stage, stage_name=stage_name, identified=True),
            heart_rate=outcome.values.get("heart_rate"),
            view=outcome.view or "4ch",
            selection_score=(int(is_accepted), bool(is_calibrated), confidence),
            row=row,
        )


def _collect_reasons(loops: Sequence[ResultRow]) -> list[tuple[str, str]]:
    pairs = (zip(row.outcome.reason_codes, row.outcome.reasons, strict=False) for row in loops)
    return list(dict.fromkeys(pair for row_pairs in pairs for pair in row_pairs))


def _measure_stage(
    name: str, candidates: Sequence[_Candidate], demographics: PatientDemographics, warnings: Sequence[str]
) -> StudyStage:
    rows = [best.row for best in select_best_per_view(candidates).values()]
    summaries = [row.outcome.summary._replace(is_identified=True) for row in rows if row.outcome.summary]
    function = compute_global_function(summaries, demographics, {})
    notes = [f"{str(row.outcome.view).upper()}: {note}" for row in rows for note in row.outcome.notes]
    reasons: list[tuple[str, str]]
    reasons = [] if function.method else [(FailureCode.VIEW_MISSING, "there is no measured apical view")]
    if function.method == "biplane" and "ejection_fraction" not in function.values:
        reasons = [(Reason.VIEWS_DISAGREE, Reason.VIEWS_DISAGREE.sentence)]
    return StudyStage(name, rows, demographics, function, reasons, [*function.warnings, *warnings, *notes])


def measure_study_stages(loops: Sequence[ResultRow]) -> list[StudyStage]:
    """Return the stages of one study's ``loops``, rest first.

    A study or tagged stage with no measured loop gets a stage that holds the reasons.
    """
    demographics, warnings = parse_demographics([row.task.demographics for row in loops])
    paths_by_identity = {
        row.task.path if identity == IDENTITY_WITHOUT_UID else identity: row.task.path
        for row in loops
        if (identity := row.outcome.identity).startswith("dicom")
    }
    if len(paths_by_identity) > 1:  # the database holds no patient identity, so the headers are read again
        entries = [read_entry(Source(0, Path(path)), False) for path in paths_by_identity.values()]
        if len({(entry.identity and entry.identity[:2], entry.visit) for entry in entries}) > 1:
            reason = FailureCode.SEVERAL_PATIENTS, "its DICOM files are of more than one patient or visit"
            return [StudyStage("Study", loops, PatientDemographics(), None, [reason])]
        warnings.append("Its DICOM files share no study UID: check that they are of one visit")
    candidates = list(_iter_candidates(loops))
    measured = [candidate for candidate in candidates if candidate.row.outcome.summary]
    measured_stages = {candidate.source.stage for candidate in measured}
    unmeasured = [
        candidate
        for candidate in candidates
        if candidate.source.stage and candidate.source.stage not in measured_stages
    ]
    groups = [*group_stages(measured), *group_stages(unmeasured)]
    stages = []
    for group in sorted(groups, key=lambda group: group.loops[0].source.stage or math.inf):
        rows = [candidate.row for candidate in group.loops]
        if rows[0].outcome.summary:
            stages.append(_measure_stage(group.name, group.loops, demographics, warnings))
        else:
            stages.append(StudyStage(group.name, rows, demographics, None, _collect_reasons(rows), warnings))
    return stages or [StudyStage("Study", loops, demographics, None, _collect_reasons(loops), warnings)]


def build_biplane_outcome(stage: StudyStage) -> tuple[Outcome, list[int]]:
    """Return the outcome of ``stage`` for the table of results, and the rows of its 2CH and 4CH views."""
    function, notes = stage.function, [] if stage.name == "Study" else [f"stage: {stage.name}"]
    if not function or function.method != "biplane" or stage.reasons:
        missing_views = [view for view in ("2ch", "4ch") if not function or view not in function.volume_views]
        default_reason = (
            FailureCode.VIEW_MISSING,
            f"there is no measured loop that is surely {' or '.join(missing_views)}",
        )
        code, reason = next(
            (entry for entry in stage.reasons if entry[0] in _BIPLANE_FAILURE_CODES), default_reason
        )
        return Outcome("declined", [code], [reason], "biplane", notes=notes), []
    pair = [row for view in ("2ch", "4ch") for row in stage.rows if row.outcome.view == view]
    values = function.values | {"confidence": min(row.outcome.values["confidence"] for row in pair)}
    notes += [] if "edv" in values else ["volumes in mL need both views' pixel spacing"]
    review = Review.summarize(row.outcome.review for row in pair)
    outcome = Outcome("measured", kind="biplane", values=values, notes=notes, review=review)
    return outcome, [row.number for row in pair]
