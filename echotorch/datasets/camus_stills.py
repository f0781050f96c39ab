"""CAMUS stores a view's ED and ES as two stills, which are measured as one loop."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from echotorch.core.cine import Cine
from echotorch.core.errors import InputError
from echotorch.io.cine_reader import read_cine

_STILL = re.compile(r"(?i)(.+_[24]ch_e)([ds])(\.(?:nii|nii\.gz|mhd|mha))", re.DOTALL)
_OPPOSITE_PHASE_LETTER = {"d": "s", "D": "S", "s": "d", "S": "D"}


def get_paired_still(path: str) -> tuple[bool, str] | None:
    """For a ``path`` such as ``patient0001_4CH_ED.nii.gz``, return whether it is ED, and its pair's path."""
    match = _STILL.fullmatch(path)
    return match and (match[2] in "dD", match[1] + _OPPOSITE_PHASE_LETTER[match[2]] + match[3])


def join_stills(ed: Cine, es: Cine) -> Cine:
    """Concatenate the single-frame cines ``ed`` and ``es`` into a loop with declared phases."""
    if ed.frames.shape != es.frames.shape or len(ed.frames) != 1:
        raise InputError(
            f"the ED and ES stills must be single frames of one size, "
            f"not {ed.frames.shape} and {es.frames.shape}"
        )
    return replace(ed, frames=np.concatenate([ed.frames, es.frames]), times=None, ed=0, es=1)


def read_loop_or_stills(
    path: str, es_still: str | None, spacing: float | tuple[float, float] | None, small_animal: bool
) -> Cine:
    """Read the loop at ``path``, or join the ED still at ``path`` with the one at ``es_still``."""
    cine = read_cine(Path(path), spacing=spacing, small_animal=small_animal)
    if es_still is None:
        return cine
    return join_stills(cine, read_cine(Path(es_still), spacing=spacing, small_animal=small_animal))
