"""Content hashes of inputs, which are invariant to copying, renaming and zipping."""

import hashlib
import os
import re
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from echotorch.io.archives import open_file
from echotorch.io.discovery import resolve_single_input
from echotorch.io.reader_utils import PathArgument, prefix_errors_with_path

_DATA_FILE = re.compile(rb"(?im)^\s*(?:ElementDataFile\s*=|data ?file\s*:)(?!\s*LOCAL\s)\s*(.+?)\s*$")
_CHUNK_BYTES = 2**20


class Fingerprint(NamedTuple):
    """The SHA-256 and byte count of an input. Multiple files are concatenated."""

    sha256: str
    size: int


def list_data_files(path: Path) -> list[Path]:
    """Return the pixel data files named by the detached MetaImage or NRRD header at ``path``."""
    if path.suffix.lower() not in (".mhd", ".nhdr"):
        return []
    with open_file(path) as file:
        return [path.parent / os.fsdecode(name) for name in _DATA_FILE.findall(file.read(2**16))]


def list_content_files(paths: Sequence[PathArgument]) -> list[Path]:
    """Return, in order, every file that holds part of the loop at ``paths``."""
    with prefix_errors_with_path(paths[0]):
        files = [file for path in paths for file in resolve_single_input(Path(path))[1]]
        return [part for file in files for part in (file, *list_data_files(file))]


def compute_total_size(files: Sequence[Path]) -> int:
    """Return the total size of ``files`` in bytes, without reading or decompressing them."""
    size = 0
    for path in files:
        with prefix_errors_with_path(path), open_file(path) as file:
            size += file.seek(0, os.SEEK_END)
    return size


def compute_fingerprint(*paths: PathArgument) -> Fingerprint:
    """Hash the loop at one path, or the ED and ES stills at two ``paths``."""
    digest, size = hashlib.sha256(), 0
    for path in list_content_files(paths):
        with prefix_errors_with_path(path), open_file(path) as file:
            while chunk := file.read(_CHUNK_BYTES):
                digest.update(chunk)
                size += len(chunk)
    return Fingerprint(digest.hexdigest(), size)
