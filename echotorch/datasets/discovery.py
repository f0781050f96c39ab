"""Discovery of the loops in a directory tree or a zip, for ``batch`` and `CineDataset`. It needs no torch."""

import os
import re
from collections.abc import Callable, Container, Iterator
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from echotorch.datasets.batch_layout import DATABASE_FILE_NAME, RESERVED_NAMES
from echotorch.datasets.camus_stills import get_paired_still
from echotorch.datasets.study import Source, StudyFile, read_entry
from echotorch.io.discovery import find_inputs, group_into_inputs
from echotorch.io.formats import detect_format
from echotorch.io.frame_files import probe_header
from echotorch.io.reader_utils import translate_parser_errors

# Image suffixes, and those that scanners use (none, or numeric). An unrecognised file with one is damaged.
_IMAGE_SUFFIX = re.compile(
    r"|\..*\d.*|\.(dcm|dicom|ima|nii|gz|mh[ad]|nrrd|nhdr|np[yz]|gif|png|jpe?g|bmp|tiff?|web[pm]|mov|avi|mkv|wmv"
    r"|mpe?g|ts|flv|og[gv])"
)


class DiscoveredInput(NamedTuple):
    """A candidate loop.

    Attributes:
        path: a file, a zip member, or a sequence of frame files.
        es_still: path of the ES still, if ``path`` is the ED still of a pair.
        skip_reason: why it is not a loop, if its name shows that.
    """

    path: str
    es_still: str | None = None
    skip_reason: str | None = None


def pair_stills(path: str, exists: Callable[[str], bool]) -> DiscoveredInput:
    """Attach a view's ES still to its ED still if both exist, so that the pair is one loop."""
    if not (still := get_paired_still(path)) or not exists(still[1]):
        return DiscoveredInput(path)
    is_ed, other_path = still
    if is_ed:
        return DiscoveredInput(path, es_still=other_path)
    return DiscoveredInput(path, skip_reason="an ES still is measured in the row of its ED still")


def _walk_directory(
    directory: str, ancestors: frozenset[str] = frozenset()
) -> Iterator[tuple[str, Container[str]]]:
    """Yield each input's path with its siblings' paths. Links are followed, except to an ancestor."""
    if (real_path := os.path.realpath(directory)) in ancestors:
        return
    try:
        with os.scandir(directory) as scan:
            entries = [entry for entry in scan if entry.name[0] != "."]
        if any(entry.name == DATABASE_FILE_NAME for entry in entries):
            entries = [entry for entry in entries if entry.name not in RESERVED_NAMES]
        subdirectories = {entry.path for entry in entries if entry.is_dir()}
        files = sorted(entry.path for entry in entries if entry.is_file())
    except OSError:
        yield directory, ()
        return
    # Broken links and device files are reported as inputs without being opened.
    inputs = {entry.path for entry in entries}.difference(subdirectories, files)
    inputs.update(map(str, group_into_inputs([Path(file) for file in files])))
    for path in sorted(inputs | subdirectories):
        if path in subdirectories:
            yield from _walk_directory(path, ancestors | {real_path})
        else:
            yield path, inputs


def discover_inputs(root: str) -> Iterator[DiscoveredInput]:
    """Yield the inputs under the directory or zip ``root``, without hidden files and batch outputs."""
    if os.path.isdir(root):  # noqa: PTH112
        inputs = _walk_directory(root)
    else:
        members = dict.fromkeys(map(str, find_inputs(Path(root))))
        inputs = ((path, members) for path in members)
    for path, siblings in inputs:
        yield pair_stills(path, siblings.__contains__)


def inspect_input(source: Source, is_discovered: bool) -> StudyFile:
    """Read the header of an input, and decide whether it is a loop.

    Args:
        source: the input.
        is_discovered: false for a file that the user named, which is a loop whatever its name.

    Returns:
        An entry whose ``source.skipped`` is the reason why it is not a loop, or ``None``. A damaged image
        counts as a loop, so that reading it reports the damage.
    """
    path = source.path
    with translate_parser_errors(path):
        if is_discovered and not _IMAGE_SUFFIX.fullmatch(path.suffix.lower()) and not detect_format(path):
            return StudyFile(replace(source, skipped="it is not an image"))
    entry = read_entry(source, is_discovered)
    if entry.source.detail:
        entry = replace(entry, source=replace(entry.source, skipped=None, detail=None))
    could_be_still = is_discovered and not entry.source.skipped and not isinstance(entry.identity, tuple)
    if could_be_still and (header := probe_header(path)).file_format == "image" and header.is_still:
        return StudyFile(replace(source, skipped="it is a still picture"))
    return entry
