"""Grouping a study's loops into stress stages, and selecting the best loop of each view."""

from collections.abc import Mapping, Sequence
from typing import Generic, NamedTuple, NoReturn, Protocol, TypeVar

from echotorch.core.errors import InputError
from echotorch.core.views import View
from echotorch.datasets.study import Source

# A heart rate starts a new stage if it exceeds the current stage's by both limits.
_MIN_STAGE_RATE_DIFFERENCE = 20  # bpm
_MIN_STAGE_RATE_RATIO = 1.25
_RESTING_WORDS = {"rest", "resting", "base", "baseline", "pre"}


class Candidate(Protocol):
    """The properties of a loop that grouping uses. A batch supplies them without frames or contours."""

    @property
    def source(self) -> Source | None: ...
    @property
    def heart_rate(self) -> float | None: ...
    @property
    def view(self) -> View: ...
    @property
    def selection_score(self) -> tuple[int, bool, float]: ...


L = TypeVar("L", bound=Candidate)


class StageGroup(NamedTuple, Generic[L]):
    """The loops of one stage. ``resting`` is false if the stage is, or may be, under stress."""

    name: str
    resting: bool
    loops: list[L]


def _raise_ambiguous_patients(loops_by_rate: Mapping[float, Sequence[Candidate]]) -> NoReturn:
    groups = "; ".join(
        f"{rate:.0f} bpm: {', '.join(str(loop.source.path) for loop in loops if loop.source)}"
        for rate, loops in loops_by_rate.items()
    )
    raise InputError(
        "the heart rates are far apart and the files do not say whose they are, so they may be of several "
        f"patients: give the files of one, or put patient1 in the name of every stage's files. At {groups}"
    )


def _group_by_heart_rate(loops: Sequence[L], is_whole_study: bool) -> list[StageGroup[L]]:
    """Group untagged ``loops``, slowest first. A loop without a rate joins only a study's sole stage."""
    loops_by_rate: dict[float, list[L]] = {}  # keyed by the stage's lowest rate
    for loop in sorted((loop for loop in loops if loop.heart_rate), key=lambda loop: loop.heart_rate or 0):
        rate, stage_rate = loop.heart_rate or 0, max(loops_by_rate, default=0)
        is_new_stage = rate > max(stage_rate + _MIN_STAGE_RATE_DIFFERENCE, stage_rate * _MIN_STAGE_RATE_RATIO)
        loops_by_rate.setdefault(rate if is_new_stage else stage_rate, []).append(loop)
    if is_whole_study and len(loops_by_rate) < 2:
        return [StageGroup("Study", True, list(loops))] if loops else []
    if len(loops_by_rate) > 1 and any(loop.source and not loop.source.identified for loop in loops):
        _raise_ambiguous_patients(loops_by_rate)
    prefix = "Heart rate" if is_whole_study else "Untagged,"
    groups = [
        StageGroup(f"{prefix} {rate:.0f} bpm", is_whole_study and index == 0, members)
        for index, (rate, members) in enumerate(loops_by_rate.items())
    ]
    return groups + [StageGroup("Unknown stage", False, [loop]) for loop in loops if not loop.heart_rate]


def group_stages(loops: Sequence[L]) -> list[StageGroup[L]]:
    """Group ``loops`` by their headers' stage tags, and untagged loops of one patient by heart rate.

    Raises:
        InputError: if only the heart rate separates files that do not identify their patient.
    """
    tagged: dict[int, StageGroup[L]] = {}
    untagged = []
    for loop in loops:
        if loop.source and (stage := loop.source.stage):
            words = loop.source.stage_name
            resting = bool(_RESTING_WORDS & set(words.split())) and "peak" not in words
            name = words.capitalize() or f"Stage {stage}"
            tagged.setdefault(stage, StageGroup(name, resting, [])).loops.append(loop)
        else:
            untagged.append(loop)
    return [
        *(tagged[stage] for stage in sorted(tagged)),
        *_group_by_heart_rate(untagged, is_whole_study=not tagged),
    ]


def select_best_per_view(loops: Sequence[L]) -> dict[View, L]:
    """Return the loop with the highest ``selection_score`` for each view in ``loops``."""
    order: tuple[View, ...] = ("4ch", "2ch", "3ch", "sax")
    candidates = {view: [loop for loop in loops if loop.view == view] for view in order}
    return {
        view: max(view_loops, key=lambda loop: loop.selection_score)
        for view, view_loops in candidates.items()
        if view_loops
    }
