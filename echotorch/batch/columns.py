"""The tables' columns and cells. The measures are those of `LoopMeasures` and of ``analyze``'s report."""

from collections.abc import Iterator
from typing import Any

from echotorch.batch.job import SEPARATOR, Status
from echotorch.batch.optional_outputs import get_loop_directory
from echotorch.batch.studies import ResultRow, StudyStage
from echotorch.clinical.segments import TERRITORIES
from echotorch.core.measures import LoopMeasures
from echotorch.report.measures import GLOBAL_MEASURES, REGIONAL_MEASURES
from echotorch.report.tables.spreadsheets import escape_formula, flatten_intervals, format_csv

Cells = dict[str, Any]

_LEADING_RESULT_COLUMNS = (
    *("row", "path", "study", "status", "reason", "kind", "view", "ejection_fraction", "edv", "esv"),
    *("ejection_fraction_spread", "beats", "heart_rate", "frames", "confidence", "notes", "from_rows"),
    *("outputs", "reason_codes", "ed", "es", "pane", "review", "expected_dice"),
)
RESULT_COLUMNS = tuple(
    dict.fromkeys(
        [
            *_LEADING_RESULT_COLUMNS,
            *(name for name in flatten_intervals(LoopMeasures().record()) if name != "reasons"),
        ]
    )
)
_STAGE_COLUMNS = ("study", "stage", "stage_name")
STUDY_COLUMNS = (
    *(*_STAGE_COLUMNS, "status", "review", "method", *flatten_intervals(dict.fromkeys(GLOBAL_MEASURES))),
    *("volume_views", "strain_views", "strain_method", "sex", "body_surface_area"),
    *("reason", "reason_codes", "warnings", "withheld", "from_rows", "paths"),
)
SEGMENT_COLUMNS = (
    *_STAGE_COLUMNS,
    "view",
    "number",
    "segment",
    "territory",
    "status",
    "review",
    "measure",
    "value",
    "unit",
)


def _format_path(row: ResultRow) -> str:
    return escape_formula(row.task.name, "./")


def build_result_cells(row: ResultRow) -> Cells:
    """Return the cells of ``row``, an input or a biplane pair, for the table of results."""
    outcome = row.outcome
    return flatten_intervals(outcome.values) | {
        "row": row.number,
        "path": _format_path(row),
        "study": row.study,
        "status": outcome.status,
        "reason": SEPARATOR.join(outcome.reasons),
        "reason_codes": SEPARATOR.join(outcome.reason_codes),
        "kind": outcome.kind,
        "view": outcome.view,
        "notes": SEPARATOR.join(outcome.notes),
        "from_rows": " and ".join(map(str, row.pair)),
        "outputs": get_loop_directory(row.task.key) if row.files else "",
        "pane": row.task.pane,
        "review": outcome.review,
    }


def get_stage_status(stage: StudyStage) -> Status:
    """Return the status of ``stage``, which is ``failed`` only if all its loops have failed."""
    if not stage.reasons:
        return "measured"
    return "failed" if all(row.outcome.status == "failed" for row in stage.rows) else "declined"


def build_study_cells(number: int, stage: StudyStage) -> Cells:
    """Return the cells of ``stage``, which is stage ``number`` of its study, for the table of studies."""
    cells = {
        "study": stage.rows[0].study,
        "stage": number,
        "stage_name": stage.name,
        "status": get_stage_status(stage),
        "review": stage.review,
        "sex": stage.demographics.sex,
        "body_surface_area": stage.demographics.surface_area,
        "reason": SEPARATOR.join(reason for _, reason in stage.reasons),
        "reason_codes": SEPARATOR.join(dict.fromkeys(code for code, _ in stage.reasons)),
        "warnings": SEPARATOR.join(stage.warnings),
        "from_rows": " and ".join(str(row.number) for row in stage.rows),
        "paths": SEPARATOR.join(map(_format_path, stage.rows)),
    }
    if function := stage.function:
        cells |= flatten_intervals(function.values) | {
            "method": function.method,
            "volume_views": " ".join(function.volume_views),
            "strain_views": " ".join(function.strain_views),
            "strain_method": function.strain_method,
            "withheld": SEPARATOR.join(function.withheld),
        }
    return cells


def format_segment_lines(number: int, stage: StudyStage) -> Iterator[str]:
    """Yield one CSV line per view, segment and measure of ``stage``, stage ``number`` of its study."""
    for row in stage.rows if stage.function else ():
        for region in row.outcome.regions:
            territory = TERRITORIES.get(region.number) if region.number else None
            segment_cells = row.outcome.view, region.number, region.name, territory
            status = "measured" if region.is_visible else "not seen"
            cells = escape_formula(row.study), number, stage.name, *segment_cells, status, row.outcome.review
            prefix = format_csv([cells]).removesuffix("\r\n")  # quoted once for all its measures
            for name, measure in REGIONAL_MEASURES.items():
                value = f"{region.values[name]:z.2f}" if name in region.values else ""
                yield f"{prefix},{name},{value},{measure.unit}\r\n"
