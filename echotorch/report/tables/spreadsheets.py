"""CSV output. A study's text cells come from a fixed vocabulary, so they need no formula escaping."""

import csv
import io
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, TextIO

from echotorch.core.reasons import Review
from echotorch.report.measures import GLOBAL_MEASURES, REGIONAL_MEASURES
from echotorch.report.study_json import Document

_FORMULA_PATTERN = re.compile(r"\s*[=@]|[\t\r]|\s*[+-](?!\d+(\.\d+)?\Z)")


def escape_formula(cell: str, prefix: str = "'") -> str:
    """Return ``cell``, with ``prefix`` prepended if a spreadsheet would evaluate it as a formula."""
    return prefix + cell if _FORMULA_PATTERN.match(cell) else cell


def write_rows(file: TextIO, rows: Iterable[Sequence[object]]) -> None:
    """Write ``rows`` to ``file`` as CSV without buffering them. Floats get two decimals."""
    csv.writer(file).writerows(
        [f"{value:z.2f}" if isinstance(value, float) else value for value in row] for row in rows
    )


def flatten_intervals(values: Mapping[str, Any]) -> dict[str, Any]:
    """Return ``values`` with each ``NAME_interval`` pair split into ``NAME_low`` and ``NAME_high``."""
    cells = {}
    for name, value in values.items():
        if name.endswith("_interval"):
            stem = name.removesuffix("interval")
            cells[f"{stem}low"], cells[f"{stem}high"] = value or (None, None)
        else:
            cells[name] = value
    return cells


def format_csv(rows: Sequence[Sequence[object]]) -> str:
    """Return ``rows`` as CSV text, formatted as by `write_rows`."""
    write_rows(text := io.StringIO(), rows)
    return text.getvalue()


def format_cases_csv(cases: Sequence[Mapping[str, Any]]) -> str:
    """Return the per-case rows ``cases`` of ``evaluate`` as CSV, with four decimals for Dice scores."""

    def format_cell(value: object) -> object:
        if isinstance(value, float):
            return f"{value:z.4f}"
        return "; ".join(value) if isinstance(value, tuple) else value and escape_formula(str(value))

    columns = list(dict.fromkeys(name for case in cases for name in case))
    return format_csv([columns, *([format_cell(case.get(name)) for name in columns] for case in cases)])


def format_global_csv(document: Document) -> str:
    """Return global.csv for ``document``: a row for each stage and measure. Withheld values are empty."""
    rows: list[Sequence[object]] = [
        ("stage", "stage_name", "measure", "value", "unit", "method", "views", "review")
    ]
    for number, stage in enumerate(document["stages"], 1):
        for name, measure in GLOBAL_MEASURES.items():
            method, views = stage["method"], stage["volume_views"]
            if name == "global_longitudinal_strain":
                method, views = f"endocardial {stage['strain_method']}", stage["strain_views"]
            if name.endswith("mapse"):
                method, views = "hinge to apex", ("4ch",)
            if stage[name] is None or name in ("heart_rate", "wall_motion_score_index"):
                method, views = None, ()
            review = Review.summarize(loop["review"] for loop in stage["loops"] if loop["view"] in views)
            cells = name, stage[name], measure.unit, method, " ".join(views), review
            rows.append((number, stage["name"], *cells))
    return format_csv(rows)


def format_segments_csv(document: Document) -> str:
    """Return segments.csv for ``document``: a row for each segment of each view.

    Each of the 16 segments that is in no view gets a row without values.
    """
    columns = [
        f"{name}_{measure.unit.replace('%', 'percent')}" for name, measure in REGIONAL_MEASURES.items()
    ]
    id_columns = "stage", "stage_name", "view", "number", "segment", "territory"
    rows: list[Sequence[object]] = [(*id_columns, "status", "score", *columns, "review")]
    for number, stage in enumerate(document["stages"], 1):
        scores = {segment["number"]: segment["score"] for segment in stage["segments"]}
        reviews = {loop["view"]: loop["review"] for loop in stage["loops"]}
        entries = [
            (loop["view"], segment, "measured" if segment["seen"] else "not seen")
            for loop in stage["loops"]
            for segment in loop["segments"]
        ]
        not_imaged = [segment for segment in stage["segments"] if segment["status"] == "not imaged"]
        entries += [(None, segment, "not imaged") for segment in not_imaged]
        for view, segment, status in entries:
            segment_cells = segment["number"], segment["name"], segment["territory"], status
            values = scores.get(segment["number"]), *map(segment.get, REGIONAL_MEASURES)
            rows.append((number, stage["name"], view, *segment_cells, *values, reviews.get(view)))
    return format_csv(rows)
