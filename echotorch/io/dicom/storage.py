"""Location of the frames in a DICOM file. They are counted, since NumberOfFrames can be wrong."""

import os
import struct
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from typing import Any, BinaryIO, cast

from pydicom import Dataset, uid

from echotorch.core.cine import check_size
from echotorch.core.errors import InputError
from echotorch.io.archives import open_file
from echotorch.io.dicom.calibration import is_volume
from echotorch.io.dicom.jpeg import read_precision
from echotorch.io.dicom.tags import get_numeric_values, parse_header
from echotorch.io.reader_utils import DAMAGED_FILE_MESSAGE

_PIXEL_DATA, _ITEM, _SEQUENCE_DELIMITER = (0x7FE0, 0x0010), (0xFFFE, 0xE000), (0xFFFE, 0xE0DD)
_UNDEFINED_LENGTH = 0xFFFFFFFF
# The first bytes of a frame: JPEG and JPEG-LS, a JPEG 2000 codestream, and a JP2 box.
_FRAME_SIGNATURES = b"\xff\xd8\xff", b"\xff\x4f\xff\x51", b"\0\0\0\x0cjP  "

_ALIGNMENTS = 2, 4  # bytes to which faulty writers pad each frame or row

_Fragment = tuple[int, int]  # its offset and length


@dataclass(frozen=True)
class StoredImage:
    """An open file whose header has been checked.

    Attributes:
        start: the offset of the pixel data, whose value representation is ``vr``.
        photometric: the photometric interpretation, corrected to agree with the data's length.
        declared_count: NumberOfFrames.
        count: the number of stored frames; 1 for video, which is one stream.
        fragments: the fragments of each frame, if the pixel data are encapsulated.
        frame_padding: bytes after each uncompressed frame, which some decompressors leave.
    """

    header: Dataset
    file: BinaryIO
    syntax: uid.UID
    start: int
    vr: str
    photometric: str
    declared_count: int
    count: int
    fragments: list[list[_Fragment]]
    frame_padding: int

    @property
    def is_video(self) -> bool:
        """Whether the pixel data are MPEG-2, H.264 or HEVC."""
        return self.syntax in uid.MPEGTransferSyntaxes

    def read_encoded_frame(self, index: int) -> bytes:
        """Return the bytes of the encapsulated frame at ``index``."""
        chunks = []
        for offset, length in self.fragments[index]:
            self.file.seek(offset)
            chunks.append(self.file.read(length))
        return b"".join(chunks)


@contextmanager
def open_image(path: Path) -> Iterator[StoredImage]:
    """Open the DICOM file at ``path``, check that it is a 2D image within limits, and locate its frames."""
    with open_file(path, verify=True) as file:
        header = parse_header(file)
        if "DirectoryRecordSequence" in header:
            raise InputError("a DICOMDIR is an index of other files, and holds no image")
        # A bare data set has no file meta group, and is in the encoding that pydicom found.
        default_syntax = (
            uid.ImplicitVRLittleEndian if header.original_encoding[0] else uid.ExplicitVRLittleEndian
        )
        syntax = header.file_meta.get("TransferSyntaxUID") or default_syntax
        if syntax == uid.DeflatedExplicitVRLittleEndian:
            file = cast(Any, header).buffer
        vr, length = _read_pixel_element_header(file, ">" if syntax == uid.ExplicitVRBigEndian else "<")
        if is_volume(header):
            raise InputError("it is a 3D volume, not a 2D loop: export an apical plane from it")
        declared_count = int(next(iter(get_numeric_values(header, "NumberOfFrames")), 1))
        check_size(max(declared_count, 1), header.Rows, header.Columns)
        start, photometric, fragments = file.tell(), str(header.PhotometricInterpretation), []
        padding = 0
        if length == _UNDEFINED_LENGTH:
            fragments = _group_fragments(file, _read_fragment_table(file), syntax, declared_count)
            count = len(fragments)
        elif start + length > file.seek(0, os.SEEK_END):
            raise InputError(DAMAGED_FILE_MESSAGE)
        elif padding := _find_frame_padding(header, length, declared_count):
            count = declared_count
        else:
            count, photometric = _count_native_frames(header, length, declared_count)
        check_size(count, header.Rows, header.Columns)
        image = StoredImage(
            header, file, syntax, start, vr, photometric, declared_count, count, fragments, padding
        )
        if fragments and syntax in (*uid.JPEGTransferSyntaxes, *uid.JPEGLSTransferSyntaxes):
            _correct_bit_depth(header, read_precision(image.read_encoded_frame(0)))
        yield image


def _correct_bit_depth(header: Dataset, precision: int | None) -> None:
    """Take the bit depth from the codestream's ``precision`` if BitsAllocated contradicts it."""
    if precision is not None and header.BitsAllocated != (bits_allocated := 8 if precision <= 8 else 16):
        header.BitsAllocated, header.BitsStored, header.HighBit = bits_allocated, precision, precision - 1


def _read_pixel_element_header(file: BinaryIO, byte_order: str) -> tuple[str, int]:
    """Read the VR and length of PixelData. Lengths are even, so none can be mistaken for a VR."""
    header_bytes = file.read(8)
    if len(header_bytes) < 8 or struct.unpack(f"{byte_order}HH", header_bytes[:4]) != _PIXEL_DATA:
        raise InputError("the DICOM file holds no image, or is truncated")
    is_explicit_vr = header_bytes[4:6] in (b"OB", b"OW", b"UN")
    (length,) = struct.unpack(f"{byte_order}L", file.read(4) if is_explicit_vr else header_bytes[4:])
    return header_bytes[4:6].decode() if is_explicit_vr else "OW", length


def _read_fragment_table(file: BinaryIO) -> list[_Fragment]:
    """Return the items after the offset table. pydicom's parser treats truncation as the end."""
    items: list[_Fragment] = []
    while len(header_bytes := file.read(8)) == 8:
        group, element, length = struct.unpack("<HHL", header_bytes)
        if (group, element) == _SEQUENCE_DELIMITER:
            return items[1:]
        if (group, element) != _ITEM:
            break
        items.append((file.tell(), length))
        file.seek(items[-1][0] + length)
    raise InputError(DAMAGED_FILE_MESSAGE)


def _group_fragments(
    file: BinaryIO, fragments: list[_Fragment], syntax: uid.UID, declared_count: int
) -> list[list[_Fragment]]:
    if syntax in uid.MPEGTransferSyntaxes:
        return [fragments]
    if len(fragments) == declared_count or syntax == uid.RLELossless:
        return [[fragment] for fragment in fragments]
    starts = [0]
    for index, (offset, _) in enumerate(fragments[1:], 1):
        file.seek(offset)
        if file.read(8).startswith(_FRAME_SIGNATURES):
            starts.append(index)
    return [fragments[first:last] for first, last in pairwise([*starts, len(fragments)])]


def _find_frame_padding(header: Dataset, length: int, declared_count: int) -> int:
    """Return the pad bytes per frame if ``length`` matches ``declared_count`` aligned frames, else 0."""
    row_bytes, extra_bits = divmod(header.Columns * header.SamplesPerPixel * header.BitsAllocated, 8)
    if extra_bits or declared_count < 1:
        return 0
    frame_bytes = header.Rows * row_bytes
    if length - declared_count * frame_bytes <= 1:  # the element as a whole has an even length
        return 0
    for alignment in _ALIGNMENTS:
        if length == declared_count * (frame_bytes + (padding := -frame_bytes % alignment)):
            return int(padding)
        if length == declared_count * header.Rows * (row_bytes + -row_bytes % alignment):
            raise InputError(
                f"its pixel data have {length:,} bytes, "
                f"and its header implies {declared_count * frame_bytes:,}: "
                f"each row seems to be padded to a multiple of {alignment} bytes"
            )
    return 0


def _count_native_frames(header: Dataset, length: int, declared_count: int) -> tuple[int, str]:
    """Return the number of frames in ``length`` bytes, and their photometric interpretation."""
    photometric = str(header.PhotometricInterpretation)
    frame_bits = header.Rows * header.Columns * header.SamplesPerPixel * header.BitsAllocated
    if photometric.endswith("_422"):  # decompressing a JPEG often leaves this tag on full samples
        if declared_count * frame_bits <= 8 * length < (declared_count + 1) * frame_bits and (
            declared_count > 2 or 8 * length - declared_count * frame_bits <= 8
        ):
            return declared_count, photometric.removesuffix("_422")
        frame_bits = frame_bits * 2 // 3
    count, remaining_bits = divmod(8 * length, frame_bits)
    # Too few bytes, or a partial frame, may also mean that the declared frame size is wrong.
    if count < max(declared_count, 1) or (count > declared_count and remaining_bits > 8):
        raise InputError(
            f"{DAMAGED_FILE_MESSAGE}: its header states {declared_count:,} frames, "
            f"and its pixels fill {8 * length / frame_bits:,.6g}"
        )
    return count, photometric
