"""A reader's wall-motion scores (Casero 3.3.3)."""

import re
from collections.abc import Iterable, Mapping
from pathlib import Path
from statistics import mean

from echotorch.clinical.segments import APEX_SEGMENT, SEGMENT_NAMES
from echotorch.core.errors import InputError
from echotorch.io.reader_utils import PathArgument, prefix_errors_with_path
from echotorch.io.tables import read_rows

Scores = dict[int, int]  # by segment number
GivenScores = PathArgument | Mapping[int | str, int | str]

GRADES = {1: "normal", 2: "hypokinetic", 3: "akinetic", 4: "dyskinetic", 5: "aneurysmal"}
_GRADES_BY_PREFIX = {"norm": 1, "hyperkine": 1, "hypokine": 2, "akine": 3, "dyskine": 4, "aneurysm": 5}
_UNSCORED = ("", "-", "x", "na", "n/a", "#n/a", "not seen")
_SEGMENTS_BY_NAME = {name: number for number, name in SEGMENT_NAMES.items()} | {"apex": APEX_SEGMENT}


def _normalize_cell(cell: object) -> str:
    """Return ``cell`` in lower case with single spaces; an integer loses its leading and decimal zeros."""
    text = " ".join(re.sub(r"(?<=[a-z])[_-]", " ", str(cell).lower()).split())
    integer_match = re.fullmatch(r"['+]?0*(\d{1,4})(?:[.,]0{1,2})?(?:e\+0+)?", text)
    return integer_match[1] if integer_match else text


def _add_score(scores: Scores, segment: object, score: object) -> None:
    name, grade_text = _normalize_cell(segment), _normalize_cell(score)
    number = int(name) if name.isdecimal() else _SEGMENTS_BY_NAME.get(name.replace("septum", "septal"))
    if number is None or not 1 <= number <= APEX_SEGMENT:
        raise InputError(f"unknown segment {segment!r}: use 1 to 17, or a name such as 'mid anteroseptal'")
    if grade_text in _UNSCORED:
        return
    if grade_text.isdecimal():
        grade = int(grade_text)
    else:
        grade = next(
            (value for prefix, value in _GRADES_BY_PREFIX.items() if grade_text.startswith(prefix)), 0
        )
    if grade not in GRADES:
        raise InputError(f"unknown score {score!r}: use 1 to 5, or leave it empty")
    if number != APEX_SEGMENT and scores.setdefault(number, grade) != grade:
        raise InputError(f"{SEGMENT_NAMES[number]} has two different scores, {scores[number]} and {grade}")


def read_scores(source: GivenScores) -> dict[str, Scores]:
    """Read wall-motion scores from ``source``, a CSV file or a mapping by segment.

    Returns:
        The scores by stage name or number. The key is ``""`` if no stage is given.
    """
    stages: dict[str, Scores] = {}
    if isinstance(source, Mapping):
        for segment, score in source.items():
            _add_score(stages.setdefault("", {}), segment, score)
        return stages
    for line, (segment, score, stage) in read_rows(Path(source), ("segment", "score"), ("stage",)):
        with prefix_errors_with_path(f"{source}: line {line}"):
            _add_score(stages.setdefault(_normalize_cell(stage), {}), segment, score)
    if not any(stages.values()):
        raise InputError(f"{source}: no segment is scored")
    return stages


def get_score_scale(grades: Iterable[int]) -> tuple[str, dict[int, str]]:
    """Return the name and grade labels of the scale that has ``grades``. The 2015 scale has no aneurysm."""
    if 5 in grades:
        return "five grades, ASE 2005", GRADES
    return "four grades, ASE/EACVI 2015", {grade: GRADES[grade] for grade in range(1, 5)}


def compute_score_index(scores: Scores) -> float | None:
    """Return the wall-motion score index, the mean of ``scores``; or ``None`` if there are none."""
    return float(mean(scores.values())) if scores else None
