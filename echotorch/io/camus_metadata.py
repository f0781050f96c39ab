"""Metadata from CAMUS file names and ``Info_<view>.cfg`` files."""

import re
from dataclasses import replace
from pathlib import Path

import numpy as np

from echotorch.core.cine import Cine
from echotorch.core.errors import InputError
from echotorch.io.archives import list_directory, open_file
from echotorch.io.reader_utils import translate_parser_errors


def read_info(directory: Path, view: str) -> dict[str, str]:
    """Return the fields of the Info file for ``view`` by lower-case name; empty if there is none."""
    path = next(
        (path for path in list_directory(directory)[0] if path.name.lower() == f"info_{view.lower()}.cfg"),
        None,
    )
    if path is None:
        return {}
    with translate_parser_errors(path.name), open_file(path, verify=True) as file:
        try:
            lines = file.read(2**16).decode("utf-8-sig").splitlines()
        except UnicodeError:
            raise InputError("not UTF-8 text") from None
        fields: dict[str, str] = {}
        for line_number, line in enumerate(lines, 1):
            name, colon, value = (part.strip() for part in line.partition(":"))
            if name and not colon and not name.startswith("#"):
                raise InputError(f'line {line_number} is not of the form "Name: value"')
            if value and fields.setdefault(name.lower(), value) != value:
                raise InputError(f"line {line_number} contradicts an earlier line")
        if not fields:
            raise InputError("the file is empty")
    return fields


def apply_camus_metadata(cine: Cine, path: Path, frame_indices: range, frame_count: int) -> Cine:
    """Return ``cine`` with ED, ES and frame times, if ``path`` is a CAMUS sequence.

    Args:
        frame_indices: the file's frames that ``cine`` holds.
        frame_count: the total number of frames in the file.
    """
    name = re.search(r"(?:_([24]ch))?_(half_)?sequence", path.name.lower())
    if name is None or frame_count < 2:
        return cine
    view, half_sequence = name.groups()
    info = read_info(path.parent, view) if view else {}
    try:
        frame_rate = float(info.get("framerate", 0))
        phases = [int(info[key]) - 1 for key in ("ed", "es") if key in info]
    except ValueError:
        raise InputError(
            "its Info file needs whole numbers for ED and ES, and a number for FrameRate"
        ) from None
    if cine.times is None and 0 < frame_rate < np.inf:
        cine = replace(cine, times=np.array(frame_indices) / frame_rate)
    if not phases and not half_sequence:
        return cine
    phases = phases or [0, frame_count - 1]
    if len(set(phases)) != 2 or not all(0 <= frame < frame_count for frame in phases):
        raise InputError(f"its Info file needs ED and ES to be two different frames from 1 to {frame_count}")
    if not all(frame in frame_indices for frame in phases):
        return replace(cine, notes=(*cine.notes, "the frame range leaves out the declared ED or ES"))
    return replace(cine, ed=frame_indices.index(phases[0]), es=frame_indices.index(phases[1]))
