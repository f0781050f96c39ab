"""Writing a loop as an anonymous Ultrasound Multi-frame Image (PS3.3 A.7)."""

import hashlib
from fractions import Fraction

import numpy as np
from pydicom import Dataset, FileMetaDataset, uid
from pydicom.tag import Tag

from echotorch.core.cine import Cine
from echotorch.io.atomic import write_atomically
from echotorch.io.dicom.calibration import CENTIMETRES, FORMAT_2D, TISSUE
from echotorch.io.reader_utils import PathArgument

# Type 2 attributes: present, and empty for unknown.
_EMPTY_ATTRIBUTES = (
    "PatientBirthDate PatientSex StudyDate StudyTime ReferringPhysicianName StudyID AccessionNumber "
    "SeriesNumber InstanceNumber PatientOrientation"
)


def write_dicom(path: PathArgument, cine: Cine) -> None:
    """Write the frames, calibration, timing and R waves of ``cine`` to ``path``, deterministically."""
    dataset = Dataset()
    dataset.file_meta = FileMetaDataset()
    dataset.file_meta.TransferSyntaxUID = uid.ExplicitVRLittleEndian
    dataset.SOPClassUID = uid.UltrasoundMultiFrameImageStorage
    for keyword in _EMPTY_ATTRIBUTES.split():
        setattr(dataset, keyword, None)
    dataset.Modality, dataset.Manufacturer, dataset.BodyPartExamined = "US", "echotorch", "HEART"
    dataset.PatientName, dataset.PatientID = "Anonymous^", "ANONYMOUS"
    dataset.ImageType = ["DERIVED", "SECONDARY"]
    dataset.NumberOfFrames, dataset.Rows, dataset.Columns = cine.frames.shape
    dataset.SamplesPerPixel, dataset.PhotometricInterpretation = 1, "MONOCHROME2"
    dataset.BitsAllocated, dataset.BitsStored, dataset.HighBit, dataset.PixelRepresentation = 8, 8, 7, 0
    _add_scale(dataset, cine)
    _add_timing(dataset, cine)
    # An explicit value representation leaves 16 bits for a value's length (PS3.5 7.1.2).
    if len("\\".join(map(str, dataset.get("FrameTimeVector", ())))) >= 2**16 - 1:
        dataset.file_meta.TransferSyntaxUID = uid.ImplicitVRLittleEndian
    digest = hashlib.sha256(dataset.to_json().encode())
    digest.update(cine.frames.data)
    for keyword in ("StudyInstanceUID", "SeriesInstanceUID", "SOPInstanceUID"):
        setattr(dataset, keyword, uid.generate_uid(entropy_srcs=[digest.hexdigest(), keyword]))
    dataset.add_new("PixelData", "OB", cine.frames.tobytes())
    with write_atomically(path) as temporary:
        dataset.save_as(temporary, enforce_file_format=True)


def add_aspect(dataset: Dataset, aspect: float) -> None:
    """Set PixelAspectRatio to ``aspect``, height over width. The standard forbids a value of 1:1."""
    if (ratio := Fraction(aspect).limit_denominator(10_000)) != 1:
        dataset.PixelAspectRatio = list(ratio.as_integer_ratio())


def _add_scale(dataset: Dataset, cine: Cine) -> None:
    add_aspect(dataset, cine.aspect)
    if cine.spacing is not None:
        region = Dataset()
        region.RegionSpatialFormat, region.RegionDataType, region.RegionFlags = FORMAT_2D, TISSUE, 0
        region.RegionLocationMinX0 = region.RegionLocationMinY0 = 0
        region.RegionLocationMaxX1, region.RegionLocationMaxY1 = dataset.Columns - 1, dataset.Rows - 1
        region.PhysicalUnitsXDirection = region.PhysicalUnitsYDirection = CENTIMETRES
        region.PhysicalDeltaX, region.PhysicalDeltaY = (size / 10 for size in cine.spacing)
        dataset.SequenceOfUltrasoundRegions = [region]


def _add_timing(dataset: Dataset, cine: Cine) -> None:
    steps = np.empty(0) if cine.times is None else 1000 * np.diff(cine.times)
    if steps.size and np.ptp(steps) > 1e-6:
        dataset.FrameIncrementPointer = Tag("FrameTimeVector")
        dataset.FrameTimeVector = [f"{step:.9g}" for step in (0, *steps)]
    else:  # one of the two is required, and 0 stands for unknown
        dataset.FrameIncrementPointer = Tag("FrameTime")
        dataset.FrameTime = f"{steps.mean():.10g}" if steps.size else "0"
    if cine.heart_rate and 1 <= cine.heart_rate < 2**31 - 1:  # what the tag can hold
        dataset.HeartRate = round(cine.heart_rate)
    if cine.r_waves is not None:
        dataset.RWaveTimeVector = (1000 * cine.r_waves).tolist()
