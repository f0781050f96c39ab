"""Discovery of inputs in directories and archives. Each input is one `Path`, which every reader accepts.

An archive member is ``export.zip/DICOM/IM1``. A frame sequence is its directory or, if that contains other
images too, ``directory/first..last``.
"""

import os
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from pathlib import Path

from echotorch.core.errors import InputError
from echotorch.io.archives import (
    exists_on_disk_or_in_archive,
    get_disk_path,
    is_directory,
    is_member,
    list_directory,
)
from echotorch.io.frame_files import find_frame_sequences, probe_header

_MIN_SEQUENCE_LENGTH = 8  # shorter sequences are loops only if their directory is passed explicitly
_MAX_LISTED_LOOPS = 4  # in an error message
_NON_IMAGE_RANK = 4  # the worst rank
_DERIVED_NAME_PATTERN = re.compile(r"(?:_gt|_outline|masks)\.|^overlay\.mp4$")


def is_label_or_result(path: Path) -> bool:
    """Return whether the name of ``path`` marks it as labels or as a result."""
    return bool(_DERIVED_NAME_PATTERN.search(path.name.lower()))


def _make_sequence_path(sequence: Sequence[Path]) -> Path:
    return sequence[0].with_name(f"{sequence[0].name}..{sequence[-1].name}")


def _find_sequences(files: Sequence[Path], min_length: int) -> dict[Path, list[Path]]:
    files = [file for file in files if not is_label_or_result(file)]
    sequences = find_frame_sequences(files, min_length)
    if len(sequences) == 1:
        frame_keys = {
            key for key in map(_get_dicom_key, sequences[0]) if key
        }  # a duplicate is not another image
        if not any(
            probe_header(file).file_format and _get_dicom_key(file) not in frame_keys
            for file in set(files) - set(sequences[0])
        ):
            return {files[0].parent: sequences[0]}
    return {_make_sequence_path(sequence): sequence for sequence in sequences}


def _get_dicom_key(file: Path) -> tuple[int, int | None, int] | None:
    header = probe_header(file)
    return (
        (header.series_hash, header.instance_number, header.instance_hash)
        if header.file_format == "dicom"
        else None
    )


def group_into_inputs(files: Sequence[Path]) -> list[Path]:
    """Return one directory's ``files`` with each zip expanded and each frame sequence as one path."""
    sequences = _find_sequences(files, _MIN_SEQUENCE_LENGTH)
    frame_files = {file for sequence in sequences.values() for file in sequence}
    inputs = list(sequences)
    for file in files:
        if file not in frame_files:
            is_archive = file.suffix.lower() == ".zip" and not is_member(file)
            inputs += (list(find_inputs(file)) if is_archive else None) or [file]
    return inputs


def find_inputs(path: Path) -> Iterator[Path]:
    """Yield every input under the directory or zip ``path``. Any other or unlistable path yields itself."""
    try:
        files, subdirectories = list_directory(path) if is_directory(path) else ([], None)
    except (InputError, OSError):
        files, subdirectories = [], None
    if subdirectories is None:
        yield path
        return
    yield from group_into_inputs(files)
    for subdirectory in subdirectories:
        yield from find_inputs(subdirectory)


def list_backing_files(path: Path) -> list[Path]:
    """Return the files on disk that the input ``path`` depends on, without opening any image."""
    if os.path.isfile(disk_path := get_disk_path(path)):  # noqa: PTH113
        return [disk_path]
    with suppress(OSError):
        if is_directory(path):
            return list_directory(path)[0] or [path]
        if ".." in path.name:
            return list_directory(path.parent)[0] or [path]
    return [path]


def _find_sequence_files(path: Path) -> list[Path] | None:
    """Return the files of the frame sequence at ``path``, or ``None``."""
    if is_directory(path):
        return _find_sequences(list_directory(path)[0], 2).get(path)
    if ".." in path.name and not exists_on_disk_or_in_archive(path) and is_directory(path.parent):
        return next(
            (
                sequence
                for sequence in _find_sequences(list_directory(path.parent)[0], 2).values()
                if _make_sequence_path(sequence) == path
            ),
            None,
        )
    return None


def _rank_input(path: Path) -> int:
    """Rank an input: 0 for a loop, and higher for stills and for a bundled viewer's images."""
    header = probe_header(path)
    with suppress(InputError, OSError):
        if frames := _find_sequence_files(path):
            header = probe_header(frames[-1])._replace(is_still=False)
    if header.file_format is None or is_label_or_result(path):
        return _NON_IMAGE_RANK
    return 2 * header.is_still + (header.file_format == "image")


def resolve_single_input(path: Path) -> tuple[Path, list[Path]]:
    """Return the input at ``path``, or the only loop under it, and that input's files in order."""
    if frames := _find_sequence_files(path):
        return path, frames
    if not is_directory(path):
        return path, [path]
    inputs_by_rank: dict[int, list[Path]] = {}
    for candidate in find_inputs(path):
        inputs_by_rank.setdefault(_rank_input(candidate), []).append(candidate)
        if len(inputs_by_rank.get(0, ())) > _MAX_LISTED_LOOPS:
            break
    best_rank = min(inputs_by_rank, default=_NON_IMAGE_RANK)
    # If nothing is readable, the first file's reader reports the cause.
    candidates = inputs_by_rank.get(best_rank, [])[: 1 if best_rank == _NON_IMAGE_RANK else None]
    if not candidates or candidates == [path]:
        raise InputError("this folder or archive holds no file")
    if len(candidates) > 1:
        names = ", ".join(repr(str(candidate))[1:-1] for candidate in candidates[:_MAX_LISTED_LOOPS])
        more = " and more" if len(candidates) > _MAX_LISTED_LOOPS else ""
        raise InputError(
            f"it holds several images that are not the frames of one loop, so name one: {names}{more}"
        )
    return resolve_single_input(candidates[0])
