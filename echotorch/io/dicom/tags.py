"""DICOM header parsing. Tags are accessed by keyword, since a misplaced delimiter breaks iteration."""

from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, BinaryIO

import numpy as np
from numpy.typing import NDArray

from echotorch.io.archives import open_file
from echotorch.io.reader_utils import suppress_parser_warnings

if TYPE_CHECKING:
    from pydicom import Dataset

_PIXEL_DATA = 0x7FE00010
_NUMBER_OF_FRAMES = 0x00280008
_MAX_ZERO_TAG_COUNT = 1000


def parse_header(file: BinaryIO) -> "Dataset":
    """Parse the elements before PixelData, and leave ``file`` positioned at that element."""
    from pydicom.filereader import read_partial

    zero_tag_counter = count()

    def is_end_of_header(tag: int, vr: str | None, length: int) -> bool:
        # An unfinished copy ends in zeros, which parse as millions of empty elements.
        return tag == _PIXEL_DATA or (tag == 0 and next(zero_tag_counter) > _MAX_ZERO_TAG_COUNT)

    return read_partial(file, is_end_of_header, force=True)


def read_header(path: Path) -> "Dataset":
    """Read the header of the file or archive member at ``path``."""
    with suppress_parser_warnings(), open_file(path) as file:
        return parse_header(file)


def read_frame_count(path: Path) -> int | None:
    """Return NumberOfFrames, if present, without parsing the elements after it or keeping those before."""
    from pydicom.filereader import read_partial
    from pydicom.tag import Tag

    def is_past_frame_count(tag: int, vr: str | None, length: int) -> bool:
        return not 0 < int(tag) <= _NUMBER_OF_FRAMES

    with suppress_parser_warnings(), open_file(path) as file:
        header = read_partial(file, is_past_frame_count, force=True, specific_tags=[Tag(_NUMBER_OF_FRAMES)])
        return next(map(int, get_numeric_values(header, "NumberOfFrames")), None)


def is_ultrasound(header: "Dataset") -> bool:
    """Return whether ``header`` describes an ultrasound image or a screen capture."""
    return "Rows" in header and (header.get("Modality") or "US") in ("US", "OT")


def get_numeric_values(header: "Dataset", keyword: str) -> NDArray[np.float64]:
    """Return the values (N,) of the tag ``keyword``; empty if it is absent, empty or not numeric."""
    try:
        value = header.get(keyword)
        if isinstance(value, bytes):  # text of over 64 KiB has the VR "unknown" in explicit files
            value = value.rstrip(b"\0").split(b"\\")
        values = np.atleast_1d(np.array(value, dtype=np.float64))
    except (TypeError, ValueError):
        return np.empty(0)
    return values if np.isfinite(values).all() else np.empty(0)


def get_functional_group(header: "Dataset", keyword: str) -> list["Dataset"]:
    """Return each frame's item of the functional group ``keyword``, or the shared one (PS3.3 C.7.6.16)."""
    for sequence_keyword in ("PerFrameFunctionalGroupsSequence", "SharedFunctionalGroupsSequence"):
        if items := [
            groups.get(keyword)[0] for groups in header.get(sequence_keyword) or () if groups.get(keyword)
        ]:
            return items
    return []
