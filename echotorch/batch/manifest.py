"""Parsing a CSV manifest into tasks."""

import os
import re
from collections.abc import Iterator
from pathlib import Path
from unicodedata import normalize

from echotorch.batch.job import FailureCode, Task, compute_digest
from echotorch.core.errors import InputError
from echotorch.core.spacing import parse_spacing
from echotorch.core.views import parse_view
from echotorch.io.tables import list_unknown_columns, read_rows

# The accepted spellings of each column. Case, spaces, underscores and brackets are ignored.
_COLUMNS = (
    ("study",),
    ("view",),
    ("spacing", "spacing mm"),
    ("pane",),
    ("ed", "ed frame"),
    ("es", "es frame"),
    ("sex", "gender"),
    ("height", "height cm"),
    ("weight", "weight kg"),
    ("bsa", "bsa m2"),
    ("corrections",),
)
_INTEGER_COLUMN_MINIMUMS = {"pane": 1, "ed": 0, "es": 0}
_MISSING_VALUES = (
    "",
    "-",
    "na",
    "n/a",
    "#n/a",
    "nan",
    "null",
)  # as written by R, pandas, databases and people


def find_unused_columns(manifest: Path) -> list[str]:
    """Return the column names in ``manifest`` that a run ignores."""
    return list_unknown_columns(manifest, ["path"], _COLUMNS)


def _resolve_path(directory: Path, name: str) -> Path:
    """Return the existing variant of ``name``: Windows writes backslashes, and macOS decomposes accents."""
    posix_name = name.replace("\\", "/")
    variants = name, posix_name, normalize("NFC", posix_name), normalize("NFD", posix_name)
    return next(
        filter(os.path.lexists, (directory / variant for variant in variants)), directory / posix_name
    )


def _parse_integer(column: str, cell: str) -> int:
    if (
        not (match := re.fullmatch(r"(\d{1,6})(?:[.,]0{1,2})?", cell))
        or int(match[1]) < _INTEGER_COLUMN_MINIMUMS[column]
    ):
        raise InputError(
            f"{column} must be an integer of at least {_INTEGER_COLUMN_MINIMUMS[column]}, not {cell!r:.40}"
        )
    return int(match[1])


def _apply_cells(task: Task, study: str, cells: dict[str, str]) -> Task:
    if not task.name or "\0" in task.name + (task.corrections_path or ""):
        raise InputError("there is no path")
    if "\ufffd" in task.name + study:
        raise InputError("the text is not UTF-8: save the manifest as CSV UTF-8")
    if _is_scientific_notation(study):
        raise InputError("a spreadsheet has rounded the study's number: format its column as text")
    numbers = {
        column: _parse_integer(column, cells[column])
        for column in _INTEGER_COLUMN_MINIMUMS
        if column in cells
    }
    return task._replace(
        view=parse_view(cells["view"]) if "view" in cells else task.view,
        spacing=parse_spacing(cells.get("spacing")) or task.spacing,
        pane=numbers.get("pane", task.pane),
        ed=numbers.get("ed"),
        es=numbers.get("es"),
    )


def _is_scientific_notation(study: str) -> bool:
    return bool(re.fullmatch(r"\d([.,]\d+)?E\+\d+", study))


def read_manifest(manifest: Path, defaults: Task) -> Iterator[Task]:
    """Yield a task per line of ``manifest``, with ``defaults`` for empty cells. A bad line has a failure."""
    for line, (name, study, view, spacing, *other_cells) in read_rows(manifest, ["path"], _COLUMNS):
        column_cells = zip(_COLUMNS[1:], (view, spacing, *other_cells), strict=True)
        cells = {column: cell for (column, *_), cell in column_cells if cell.lower() not in _MISSING_VALUES}
        corrections = cells.pop("corrections", None)
        cells = {column: normalize("NFKC", cell) for column, cell in cells.items()}
        task = defaults._replace(
            corrections_path=corrections and str(_resolve_path(manifest.parent, corrections)),
            key=compute_digest(
                name,
                study,
                view.lower(),
                spacing,
                not name and line,
                *(other_cells if any(other_cells) else ()),
            ),
            name=name,
            path=str(_resolve_path(manifest.parent, name)),
            study="" if "\ufffd" in study or _is_scientific_notation(study) else study,
            demographics={
                column: cells[column] for column in ("sex", "height", "weight", "bsa") if column in cells
            },
        )
        try:
            yield _apply_cells(task, study, cells)
        except InputError as error:
            yield task._replace(
                failure=(FailureCode.BAD_MANIFEST_LINE, f"line {line} of the manifest: {error}")
            )
