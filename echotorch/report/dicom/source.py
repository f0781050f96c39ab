"""The attributes that a derived DICOM object copies from its source image, and its equipment attributes."""

import re
import warnings
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from importlib.metadata import version
from importlib.util import find_spec
from pathlib import Path
from typing import Any

from pydicom import DataElement, Dataset, uid
from pydicom.datadict import dictionary_VR
from pydicom.valuerep import DA, TM

from echotorch.core.errors import InputError, OutputError
from echotorch.core.reasons import Review
from echotorch.io.atomic import write_atomically
from echotorch.io.dicom.reader import read_frame_range
from echotorch.io.dicom.tags import read_header
from echotorch.io.formats import require_image_format
from echotorch.io.reader_utils import PathArgument, translate_parser_errors
from echotorch.segmentation.result import Segmentation

SOFTWARE_NAME, SOFTWARE_VERSION = "echotorch", version("echotorch")
CAUTION = "Unverified research output, not for clinical use"

_UID_KEYWORDS = ("SOPClassUID", "SOPInstanceUID", "SeriesInstanceUID", "StudyInstanceUID")
# Type 2 attributes: required, but empty if unknown. Scanners and anonymisers often omit them.
_REQUIRED_KEYWORDS = (
    "PatientID PatientName PatientBirthDate PatientSex StudyID StudyDate StudyTime AccessionNumber"
)
_OPTIONAL_KEYWORDS = (
    "IssuerOfPatientID ReferringPhysicianName StudyDescription TimezoneOffsetFromUTC "
    "LossyImageCompression LossyImageCompressionRatio LossyImageCompressionMethod"
)


@dataclass(frozen=True)
class DicomSource:
    """A DICOM loop and its segmentation.

    Attributes:
        image: the loop's identifiers and size, as a single-frame image. highdicom accepts neither a retired
            SOP class nor multiple frames without spatial positions.
        sop_class: the file's actual SOP class.
        frame_numbers: one-based numbers in the file of the result's frames. A trimmed loop starts above 1.
    """

    path: PathArgument
    result: Segmentation
    image: Dataset
    sop_class: str
    frame_numbers: list[int]


@contextmanager
def require_highdicom() -> Iterator[None]:
    """Check that highdicom is installed, and suppress warnings, which can quote the patient's name."""
    if find_spec("highdicom") is None:
        raise OutputError("DICOM SR and SEG need highdicom: pip install 'echotorch[dicom]'")
    with warnings.catch_warnings(action="ignore"):
        yield


def read_source(path: PathArgument, result: Segmentation) -> DicomSource:
    """Read the header of ``path``, which ``result`` was computed from, and complete or clear invalid values.

    Raises:
        InputError: if the file is not DICOM, lacks a UID, or differs from ``result`` in (T, H, W).
    """
    with translate_parser_errors(path):
        if require_image_format(Path(path)) != "dicom":
            raise InputError("not a DICOM file, so a DICOM SR or SEG cannot refer to it")
        header, frames = read_header(Path(path)), read_frame_range(Path(path))
        file_shape = (len(frames), header.get("Rows"), header.get("Columns"))
        result_shape = (len(result.endocardium), *result.size)
        if file_shape != result_shape:
            raise InputError(f"the file has shape (T, H, W) = {file_shape}, but result has {result_shape}")
        image = Dataset()
        image.Rows, image.Columns = result.size
        for keyword in _UID_KEYWORDS:
            if not header.get(keyword):
                raise InputError(f"the file has no {keyword}, so a DICOM SR or SEG cannot refer to it")
            setattr(image, keyword, header.get(keyword))
        for keyword in _REQUIRED_KEYWORDS.split():
            setattr(image, keyword, _normalise_value(keyword, header.get(keyword)))
        for keyword in _OPTIONAL_KEYWORDS.split():
            if value := header.get(keyword):
                setattr(image, keyword, value)
    sop_class, image.SOPClassUID = image.SOPClassUID, uid.UltrasoundImageStorage
    return DicomSource(path, result, image, sop_class, [frame + 1 for frame in frames])


def _normalise_value(keyword: str, value: Any) -> str:
    """Return a valid value for ``keyword``, or an empty one. Legacy date and time separators are removed."""
    text, value_representation = str(value or ""), dictionary_VR(keyword)
    if keyword == "PatientSex":
        return text.upper() if text.upper() in ("M", "F", "O") else ""
    if value_representation in ("DA", "TM"):
        text = re.sub(r"[./-]" if value_representation == "DA" else ":", "", text)
        try:
            (DA if value_representation == "DA" else TM)(text)
        except ValueError:
            return ""
    return text


def build_instance_arguments(series_number: int, subject: str) -> dict[str, Any]:
    """Return highdicom's constructor arguments for the first instance of a new research series.

    Args:
        series_number: of the new series.
        subject: part of the series description.
    """
    return {
        "series_instance_uid": uid.generate_uid(),
        "series_number": series_number,
        "series_description": f"{SOFTWARE_NAME} {subject} (research)",
        "sop_instance_uid": uid.generate_uid(),
        "instance_number": 1,
        "manufacturer": SOFTWARE_NAME,
        "manufacturer_model_name": SOFTWARE_NAME,
        "software_versions": SOFTWARE_VERSION,
        "device_serial_number": "none",
        "content_qualification": "RESEARCH",
        "specific_character_set": "ISO_IR 192",
    }


def save_document(path: PathArgument, document: Dataset, sources: Sequence[DicomSource]) -> None:
    """Write ``document`` atomically to ``path``. References to ``sources`` get their actual SOP class."""
    sop_classes = {source.image.SOPInstanceUID: source.sop_class for source in sources}

    def restore_sop_class(item: Dataset, element: DataElement) -> None:
        if element.keyword == "ReferencedSOPClassUID":
            element.value = sop_classes[item.ReferencedSOPInstanceUID]

    document.walk(restore_sop_class)
    with write_atomically(path, [source.path for source in sources]) as temporary_path:
        document.save_as(temporary_path, enforce_file_format=True)


def list_warnings(result: Segmentation) -> list[str]:
    """Return the review state, the reasons and the notes of ``result`` as sentences."""
    review_notes = [] if result.review == Review.AUTOMATIC else [f"{result.review} by a reader"]
    return [*review_notes, *(f"not reliable: {reason}" for reason in result.reasons), *result.notes]


def format_remarks(result: Segmentation) -> str:
    """Return `CAUTION` followed by the warnings of ``result``."""
    return "; ".join([CAUTION, *list_warnings(result)])
