"""Format detection from a file's leading bytes, since the names of exported files are unreliable."""

import re
from pathlib import Path
from typing import Literal

from echotorch.core.errors import InputError
from echotorch.io.archives import exists_on_disk_or_in_archive, is_directory, open_file

Format = Literal["dicom", "nifti", "metaimage", "nrrd", "numpy", "image", "video", "directory"]

_SIGNATURES: dict[Format, bytes] = {
    # With a preamble, which may imitate a TIFF; or bare, from an early element of group 2 or 8.
    "dicom": rb".{128}DICM|[\x02\x08]\x00[\x00-\x20]\x00",
    "numpy": rb"\x93NUMPY|PK\x03\x04.{26}[^\x00]{1,255}?\.npy",
    "nifti": rb"\x1f\x8b|.{344}n\+1\x00|.{4}n\+2\x00",
    "nrrd": rb"NRRD000",
    "metaimage": rb"([^\x00]*\n)?\s*NDims\s*=",
    "image": rb"GIF8|\x89PNG|\xff\xd8\xff|BM.{4}\x00{4}|II[*+]\x00|MM\x00[*+]|RIFF.{4}WEBP",
    # MP4 and QuickTime, AVI, Matroska and WebM, WMV, MPEG program and transport streams, FLV, Ogg.
    "video": rb".{4}(ftyp|moov|mdat|wide|free)|RIFF.{4}AVI |\x1aE\xdf\xa3|0&\xb2u|\x00\x00\x01[\xb3\xba]"
    rb"|(.{4})?G.{187}(.{4})?G.{187}(.{4})?G|FLV\x01|OggS",
}
_OTHER_ARCHIVES = rb"PK\x03\x04|7z\xbc\xaf|Rar!\x1a|.{257}ustar"


def _read_leading_bytes(path: Path) -> bytes:
    with open_file(path) as file:
        return file.read(1024)


def detect_format(path: Path) -> Format | None:
    """Return the format of ``path``, or ``None``. A zip or a frame sequence is a ``directory``."""
    if is_directory(path) or (".." in path.name and not exists_on_disk_or_in_archive(path)):
        return "directory"
    leading_bytes = _read_leading_bytes(path)
    return next(
        (name for name, signature in _SIGNATURES.items() if re.match(signature, leading_bytes, re.DOTALL)),
        None,
    )


def require_image_format(path: Path) -> Format:
    """Return the format of the file at ``path``, or raise `InputError` if it is not a supported image."""
    if is_directory(path):
        raise InputError("this is a folder or an archive: name one file in it")
    if not (leading_bytes := _read_leading_bytes(path)):
        raise InputError("the file is empty")
    if file_format := detect_format(path):
        return file_format
    archive_match = re.match(_OTHER_ARCHIVES, leading_bytes, re.DOTALL)
    raise InputError(
        "not a DICOM, NIfTI, MetaImage, NRRD, NumPy, video or picture file"
        + ("; unpack any archive but a zip on disk" if archive_match else "")
    )
