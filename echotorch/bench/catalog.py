"""All cases, and the selection of their trials by name, device and mode."""

from collections.abc import Sequence
from typing import NamedTuple, get_args

import torch

from echotorch.bench.cases import alignment, batch, cycle, descriptors, engine, registration, splines, stream
from echotorch.bench.trial import CPU, Case, Group
from echotorch.core.errors import InputError

GROUPS: tuple[str, ...] = get_args(Group)


class PlannedTrial(NamedTuple):
    case: Case
    device: torch.device
    is_compiled: bool


def build_cases(quick: bool = False) -> list[Case]:
    """Return every case, in the order in which they run. With ``quick``, batches are smaller."""
    modules = (registration, splines, alignment, descriptors, engine, batch)
    sized_cases = [case for module in modules for case in module.build_cases(quick)]
    return [*cycle.build_cases(), *stream.build_cases(), *sized_cases]


def _is_match(case: Case, pattern: str) -> bool:
    if pattern in GROUPS:
        return case.group == pattern
    return pattern == "all" or pattern.casefold() in case.work.casefold()


def select_cases(cases: Sequence[Case], patterns: Sequence[str]) -> list[Case]:
    """Return the cases that match any of ``patterns``: a group, ``all``, or part of a work's name.

    Without patterns, that is every group but ``extended``.
    """
    if not patterns:
        return [case for case in cases if case.group != "extended"]
    for pattern in patterns:
        if not pattern.strip() or not any(_is_match(case, pattern) for case in cases):
            raise InputError(
                f"no case matches {pattern!r}: use {', '.join(GROUPS)}, all, or part of a name from --list"
            )
    return [case for case in cases if any(_is_match(case, pattern) for pattern in patterns)]


def plan_trials(cases: Sequence[Case], devices: Sequence[torch.device], compile: bool) -> list[PlannedTrial]:
    """Return each case on each of ``devices`` that it supports, with the compiled trials last.

    Compilation takes minutes, so a run that is interrupted has its eager rows.
    """
    eager = [
        PlannedTrial(case, device, is_compiled=False)
        for case in cases
        for device in ([CPU] if case.is_host_limit else devices)
        if device.type in case.device_types
    ]
    return eager + [trial._replace(is_compiled=True) for trial in eager if compile and trial.case.compiles]
