"""Reading named columns from CSV files written by programs or spreadsheets."""

import csv
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import chain
from pathlib import Path
from typing import TYPE_CHECKING
from unicodedata import normalize

from echotorch.core.errors import InputError
from echotorch.io.reader_utils import translate_parser_errors

if TYPE_CHECKING:
    from _csv import Reader

Column = str | tuple[str, ...]  # a name, or aliases, of which the first non-empty cell is used


def _normalize_name(name: str) -> str:
    return re.sub(r'["\s_()\[\]^-]', "", normalize("NFKC", name)).lower()


def _normalize_aliases(column: Column) -> set[str]:
    return set(map(_normalize_name, [column] if isinstance(column, str) else column))


@contextmanager
def _open_table(path: Path, required: Sequence[str]) -> Iterator[tuple[int, list[str], "Reader"]]:
    """Yield the header's line number, its names, and a reader of the remaining rows."""
    required_names = set(map(_normalize_name, required))
    with translate_parser_errors(path), path.open(encoding="utf-8-sig", errors="replace", newline="") as file:
        for header_line, line in enumerate(file, 1):  # noqa: B007
            if required_names <= set(map(_normalize_name, re.split(r"[,;\t|]", line))):
                break
        else:
            raise InputError(f"expected CSV in UTF-8 with the columns {' and '.join(required)}")
        delimiter = max(",;\t|", key=re.sub(r'"[^"]*"', "", line).count)
        rows = csv.reader(chain([line], file), delimiter=delimiter, skipinitialspace=True)
        if not required_names <= set(map(_normalize_name, header := next(rows))):
            raise InputError(f"line {header_line} mixes separators: keep to commas, or to semicolons")
        yield header_line, header, rows


def list_unknown_columns(path: Path, required: Sequence[str], optional: Sequence[Column]) -> list[str]:
    """Return the header names at ``path`` that are in neither ``required`` nor ``optional``."""
    known_names = {""}.union(*map(_normalize_aliases, (*required, *optional)))
    with _open_table(path, required) as (_, header, _):
        return [name.strip() for name in header if _normalize_name(name) not in known_names]


def read_rows(
    path: Path, required: Sequence[str], optional: Sequence[Column] = ()
) -> Iterator[tuple[int, list[str]]]:
    """Yield each row's line number and its cells in the ``required`` and then ``optional`` columns.

    Title lines, empty rows and repeated headers are skipped. A missing cell is an empty string.
    """
    required_names = set(map(_normalize_name, required))
    with _open_table(path, required) as (header_line, header, rows):
        names = [_normalize_name(name) for name in header]
        matches_by_column = [
            [name for name in names if name in keys]
            for keys in map(_normalize_aliases, (*required, *optional))
        ]
        if any(len(set(matches)) < len(matches) for matches in matches_by_column):
            raise InputError(f"line {header_line} names a column twice")
        for row in rows:
            line = header_line - 1 + rows.line_num
            if "".join(row[len(names) :]).strip():
                raise InputError(f"line {line} has {len(row)} cells, and the header has {len(names)}")
            if not "".join(row).strip():
                continue
            starts_like_header = _normalize_name(row[0]) == names[0]
            if not (starts_like_header and required_names <= set(map(_normalize_name, row))):
                cells = dict(zip(names, map(str.strip, row), strict=False))
                yield line, [next(filter(None, map(cells.get, matches)), "") for matches in matches_by_column]


def read_table(
    path: Path, text_columns: Sequence[str], numeric_columns: Sequence[str] = ()
) -> Iterator[tuple[list[str], list[float]]]:
    """Yield each row's cells in ``text_columns`` and values in ``numeric_columns``. None may be empty."""
    columns = [*text_columns, *numeric_columns]
    for line, cells in read_rows(path, columns):
        if not all(cells):
            raise InputError(f"{path}: line {line} has no {columns[cells.index('')]}")
        values = [_parse_number(cell, f"{path}: line {line}") for cell in cells[len(text_columns) :]]
        yield cells[: len(text_columns)], values


def _parse_number(cell: str, location: str) -> float:
    try:
        if math.isfinite(value := float(cell.replace(",", "."))):
            return value
    except ValueError:
        pass
    raise InputError(f"{location}: {cell!r:.40} is not a number")
