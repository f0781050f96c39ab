"""Gzip through ISA-L, which inflates twice as fast as zlib."""

from typing import Any, BinaryIO

from isal.igzip import IGzipFile

_CHUNK_BYTES = 2**18  # small enough for the CPU cache


class GzipReader(IGzipFile):
    """Fills a buffer in chunks. The base class decompresses into a second buffer and then copies it."""

    def __init__(self, file: BinaryIO) -> None:
        super().__init__(fileobj=file, mode="rb")  # type: ignore[no-untyped-call]

    def readinto(self, buffer: Any) -> int:
        target, offset = memoryview(buffer).cast("B"), 0
        while chunk := self.read(min(_CHUNK_BYTES, len(target) - offset)):
            target[offset : offset + len(chunk)] = chunk
            offset += len(chunk)
        return offset
