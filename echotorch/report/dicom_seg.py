"""Masks as a binary DICOM Segmentation (PS3.3 A.51), with frames that reference an ultrasound image's."""

from copy import deepcopy

import numpy as np
from pydicom import Dataset
from pydicom.sr.codedict import codes
from pydicom.tag import Tag

from echotorch.core.reasons import Review
from echotorch.io.dicom_writer import add_aspect
from echotorch.io.reader_utils import PathArgument
from echotorch.report.dicom.source import (
    CAUTION,
    SOFTWARE_NAME,
    SOFTWARE_VERSION,
    build_instance_arguments,
    format_remarks,
    read_source,
    require_highdicom,
    save_document,
)
from echotorch.segmentation.result import Segmentation

_SEGMENTS = {
    1: ("Left ventricular cavity", codes.SCT.LeftVentricle),
    2: ("Left ventricular myocardium", codes.SCT.LeftVentricleMyocardium),
    3: ("Left atrium", codes.SCT.LeftAtrium),
}


def _list_labels(result: Segmentation) -> list[int]:
    return [*_SEGMENTS][: 2 + (result.atrium is not None)]


def write_seg(path: PathArgument, source: PathArgument, result: Segmentation) -> None:
    """Write the cavity, myocardium and, if present, atrium masks of every frame as a DICOM SEG.

    Args:
        path: the file to write.
        source: the DICOM file that was segmented.
        result: its segmentation.

    Raises:
        InputError: if ``source`` is not DICOM, or differs from ``result`` in size or frame count.
    """
    with require_highdicom():
        loop = read_source(source, result)
        seg, masks = _create_single_frame_seg(loop.image, result), result.masks(atrium=True)
        if loop.frame_numbers != [1]:
            _expand_frames(seg, loop.frame_numbers)
        # One-bit frames are concatenated without padding to a byte boundary.
        bits = np.packbits(np.stack([masks == label for label in _list_labels(result)]), bitorder="little")
        seg.PixelData = bits.tobytes()
        seg.ImageComments = format_remarks(result)
        seg.PatientOrientation = None
        add_aspect(seg, result.aspect)
        save_document(path, seg, [loop])


def _create_single_frame_seg(image: Dataset, result: Segmentation) -> Dataset:
    """Return a SEG of ``image`` with one empty frame for each segment of ``result``."""
    import highdicom as hd

    algorithm = hd.AlgorithmIdentificationSequence(
        SOFTWARE_NAME, codes.DCM.DeformableModels, SOFTWARE_VERSION
    )
    algorithm_type = "SEMIAUTOMATIC" if result.review == Review.EDITED else "AUTOMATIC"
    segments = [
        hd.seg.SegmentDescription(label, name, codes.SCT.AnatomicalStructure, code, algorithm_type, algorithm)
        for label, (name, code) in _SEGMENTS.items()
        if label in _list_labels(result)
    ]
    return hd.seg.Segmentation(
        [image],
        np.zeros((1, *result.size), np.uint8),
        "BINARY",
        segments,
        omit_empty_frames=False,
        content_label="LEFT_VENTRICLE",
        content_description=CAUTION,
        **build_instance_arguments(9001, f"{result.view} masks"),
    )


def _expand_frames(seg: Dataset, frame_numbers: list[int]) -> None:
    """Give each segment of ``seg`` a frame, with a temporal index, for each of ``frame_numbers``."""
    time_dimension = deepcopy(seg.DimensionIndexSequence[0])
    time_dimension.DimensionIndexPointer = Tag("TemporalPositionIndex")
    time_dimension.FunctionalGroupPointer = Tag("FrameContentSequence")
    time_dimension.DimensionDescriptionLabel = "Temporal Position Index"
    seg.DimensionIndexSequence = [seg.DimensionIndexSequence[0], time_dimension]
    frames = []
    for label, first_frame in enumerate(seg.PerFrameFunctionalGroupsSequence, 1):
        for position, frame_number in enumerate(frame_numbers, 1):
            frames.append(frame := deepcopy(first_frame))
            frame.FrameContentSequence[0].DimensionIndexValues = [label, position]
            frame.FrameContentSequence[0].TemporalPositionIndex = position
            frame.DerivationImageSequence[0].SourceImageSequence[0].ReferencedFrameNumber = frame_number
    seg.PerFrameFunctionalGroupsSequence, seg.NumberOfFrames = frames, len(frames)
