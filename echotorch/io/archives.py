"""Uniform access to files on disk and in zip archives. A member's path is ``export.zip/DICOM/IM1``.

A member is decompressed into memory, only as far as it is read. Its name is never used as a write path.
"""

import errno
import io
import os
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import lru_cache
from itertools import count
from pathlib import Path
from typing import IO, Any, BinaryIO, cast

from echotorch.core import cine
from echotorch.core.errors import InputError

MAX_MEMBERS = 100_000
_MAX_DEPTH = 64
_CHUNK_BYTES = 2**20
# Office documents and Java programs are zips too.
_DOCUMENT_MEMBER_NAMES = {"[Content_Types].xml", "mimetype", "META-INF/MANIFEST.MF"}

_DirectoryTree = dict[str, "_DirectoryTree | zipfile.ZipInfo"]


@dataclass(frozen=True)
class _Archive:
    file: zipfile.ZipFile
    root: _DirectoryTree
    is_container: bool


def get_file_version(path: Path) -> tuple[int, ...]:
    """Return a tuple that changes whenever the file at ``path``, or its archive, is modified."""
    status = get_disk_path(path).stat()
    return status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns


@lru_cache(2)  # otherwise reading n members would parse the central directory n times
def _load_archive(path: Path, version: tuple[int, ...], process_id: int) -> _Archive:
    try:
        file = zipfile.ZipFile(path)
    except (zipfile.BadZipFile, NotImplementedError, ValueError):
        raise InputError("the zip archive is truncated or damaged") from None
    names, root = file.namelist(), _DirectoryTree()
    if len(names) > MAX_MEMBERS:
        raise InputError(f"the archive has {len(names):,} entries, and the limit is {MAX_MEMBERS:,}")
    duplicate_numbers = count(2)
    for member in file.infolist():
        parts = [part for part in re.split(r"[/\\]", member.filename) if part.strip(".")]
        if len(parts) > _MAX_DEPTH:
            raise InputError(f"the archive has folders more than {_MAX_DEPTH} deep")
        if not parts or member.filename[-1] in "/\\":
            continue
        directory = root
        for part in parts[:-1]:
            while not isinstance(child := directory.setdefault(part, {}), dict):
                part += "~"
            directory = child
        while directory.setdefault(parts[-1], member) is not member:  # a zip can hold a name twice
            parts[-1] += f"~{next(duplicate_numbers)}"
    has_only_arrays = all(name.endswith(".npy") for name in names) and bool(names)
    is_npz = has_only_arrays and (path.suffix.lower() != ".zip" or "frames.npy" in names)
    return _Archive(file, root, not is_npz and _DOCUMENT_MEMBER_NAMES.isdisjoint(names))


def _open_archive(path: Path) -> _Archive | None:
    with path.open("rb") as file:
        if file.read(4) not in (b"PK\x03\x04", b"PK\x05\x06"):
            return None
    archive = _load_archive(
        path, get_file_version(path), os.getpid()
    )  # a forked process must not share the file's position
    return archive if archive.is_container else None


def get_disk_path(path: Path) -> Path:
    """Return the archive that contains ``path``, or ``path`` itself if it is not a member."""
    if os.path.lexists(path):
        return path
    nearest = next(filter(os.path.lexists, path.parents), path)
    return nearest if os.path.isfile(nearest) else path  # noqa: PTH113


def _find_archive_node(path: Path) -> tuple[_Archive, "_DirectoryTree | zipfile.ZipInfo | None"] | None:
    """Return the archive that is or contains ``path``, and the node at ``path``; else ``None``."""
    disk_path = get_disk_path(path)
    if not os.path.isfile(disk_path) or (archive := _open_archive(disk_path)) is None:  # noqa: PTH113
        return None
    node: _DirectoryTree | zipfile.ZipInfo | None = archive.root
    for part in path.relative_to(disk_path).parts:
        node = node.get(part) if isinstance(node, dict) else None
    return archive, node


def is_member(path: Path) -> bool:
    """Return whether ``path`` is inside an archive."""
    return get_disk_path(path) != path


def exists_on_disk_or_in_archive(path: Path) -> bool:
    """Return whether ``path`` is an existing file or directory, on disk or in an archive."""
    return os.path.lexists(path) or ((found := _find_archive_node(path)) is not None and found[1] is not None)


def is_directory(path: Path) -> bool:
    """Return whether ``path`` is a directory, an archive, or a directory in an archive."""
    if os.path.isdir(path):  # noqa: PTH112
        return True
    return (found := _find_archive_node(path)) is not None and isinstance(found[1], dict)


def list_directory(directory: Path) -> tuple[list[Path], list[Path]]:
    """Return the sorted files and subdirectories of ``directory``, except hidden ones and directory links."""
    if (found := _find_archive_node(directory)) is not None and isinstance(found[1], dict):
        children = [(name, isinstance(node, dict)) for name, node in found[1].items()]
    else:
        with os.scandir(directory) as scan:
            entries = [entry for entry in scan if entry.is_file() or entry.is_dir(follow_symlinks=False)]
            children = [(entry.name, entry.is_dir()) for entry in entries]
    visible = sorted(child for child in children if child[0][0] != "." and child[0] != "__MACOSX")
    files = [directory / name for name, is_dir in visible if not is_dir]
    return files, [directory / name for name, is_dir in visible if is_dir]


@contextmanager
def open_file(path: Path, verify: bool = False) -> Iterator[BinaryIO]:
    """Open the file or archive member at ``path`` as a seekable binary stream.

    Args:
        verify: on exit, read a member to its end so that its checksum is verified.
    """
    if not is_member(path) or (found := _find_archive_node(path)) is None:
        with path.open("rb") as file:
            yield file
        return
    archive, member = found
    if not isinstance(member, zipfile.ZipInfo):
        raise FileNotFoundError(errno.ENOENT, "the archive holds no such file")
    if member.flag_bits & 1:
        raise InputError("the archive is encrypted: unpack it with its password")
    # Python inflates the other methods with no bound on memory.
    if member.compress_type not in (zipfile.ZIP_STORED, zipfile.ZIP_DEFLATED):
        raise InputError("the archive is compressed by another method than deflate: unpack it first")
    if member.file_size > cine.MAX_PIXELS:
        raise InputError(f"it unpacks to {member.file_size:,} bytes, over the limit of {cine.MAX_PIXELS:,}")
    with archive.file.open(member) as stream:
        yield cast(BinaryIO, _CachedMemberReader(stream, member.file_size))
        while verify and stream.read(_CHUNK_BYTES):
            pass


class _CachedMemberReader(io.RawIOBase):
    """Caches decompressed bytes, because `zipfile` restarts from offset 0 on every backward seek."""

    def __init__(self, stream: IO[bytes], size: int) -> None:
        self._stream, self._size, self._cache, self._position = stream, size, bytearray(), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = max(offset + (0, self._position, self._size)[whence], 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        end = self._size if size < 0 else min(self._position + size, self._size)
        while len(self._cache) < end and (
            chunk := self._stream.read(min(max(end - len(self._cache), 4096), _CHUNK_BYTES))
        ):
            self._cache += chunk
        data = bytes(memoryview(self._cache)[self._position : end])
        self._position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        target = memoryview(buffer).cast("B")
        data = self.read(len(target))
        target[: len(data)] = data
        return len(data)
