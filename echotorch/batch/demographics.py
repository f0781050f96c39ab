"""Parsing a patient's sex and size from the manifest's cells."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from echotorch.clinical.demographics import PatientDemographics, make_demographics
from echotorch.core.errors import InputError

_UNITS = {"height": "cm", "weight": "kg", "bsa": "m2"}
_SEXES_WITHOUT_RANGES = ("u", "unknown", "o", "other")  # DICOM and HL7 have these sexes too


def _parse_cell(column: str, cell: str) -> str | float | None:
    if column == "sex":
        return None if cell.lower() in _SEXES_WITHOUT_RANGES else make_demographics(cell).sex
    unit = _UNITS[column]
    if not (match := re.fullmatch(rf"(\d+(?:[.,]\d+)?)\s*(?:{unit})?", cell.lower())):
        raise InputError(f"{column} must be a number of {unit}, not {cell!r:.40}")
    return float(match[1].replace(",", "."))


def parse_demographics(lines: Sequence[Mapping[str, str]]) -> tuple[PatientDemographics, list[str]]:
    """Merge the cells of a study's manifest ``lines``. An invalid cell affects only the values that need it.

    Returns:
        The demographics, and a warning for each column that is not used.
    """
    parsed: dict[str, str | float | None] = {}
    warnings = []
    for column in ("sex", *_UNITS):
        try:
            values = {_parse_cell(column, line[column]) for line in lines if column in line} - {None}
            if len(values) > 1:
                raise InputError(f"the study's lines differ in {column}")
            parsed[column] = values.pop() if values else None
        except InputError as error:
            warnings.append(f"The manifest's {column} is not used: {error}")
    size_columns = ("bsa",) if parsed.get("bsa") is not None else ("height", "weight")
    sizes: dict[str, Any] = {column: parsed.get(column) for column in size_columns}
    try:
        surface_area = make_demographics(**sizes).surface_area
    except InputError as error:
        surface_area = None
        warnings = warnings or [f"The manifest's body size is not used: {error}"]
    sex = str(parsed["sex"]) if parsed.get("sex") else None
    return PatientDemographics(sex, surface_area), warnings
