"""Loops stored as one file per frame: numbered images, or the single-frame DICOM files of a series."""

import math
import re
from collections import defaultdict
from collections.abc import Hashable, Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from echotorch.core.cine import Cine, check_size
from echotorch.core.errors import InputError
from echotorch.core.grey import FlowCounter
from echotorch.io import images
from echotorch.io.archives import get_file_version
from echotorch.io.dicom import calibration as dicom_calibration
from echotorch.io.dicom import reader as dicom_reader
from echotorch.io.dicom import timing as dicom_timing
from echotorch.io.dicom.tags import get_numeric_values, is_ultrasound, read_frame_count, read_header
from echotorch.io.formats import Format, detect_format
from echotorch.io.reader_utils import (
    select_frame_range,
    stack_frames,
    suppress_parser_warnings,
    translate_parser_errors,
)

_PROBE_FILE_COUNT = 16  # files probed in a directory before concluding that it has no frames
_MIN_ACQUISITION_GAP_SECONDS = 2.0  # a longer gap separates two acquisitions
_MAX_FRAME_PERIOD_SECONDS = 0.2
_NUMBER = re.compile(r"(patient[ _-]?\d+)|(\d+)")  # a patient number is not a frame number
_TIME_KEYWORDS = "AcquisitionDateTime", "AcquisitionTime", "ContentTime"


class FileHeader(NamedTuple):
    """The header fields that identify a frame sequence.

    Attributes:
        file_format: ``None`` if the file is not an ultrasound image, or is unreadable.
        is_still: whether the file has a single frame.
        series_hash: hash of the patient, study and series of a DICOM image.
        geometry: the image size and, for DICOM, the spacing.
        instance_number: InstanceNumber.
        timestamps: TriggerTime and the tags of `_TIME_KEYWORDS`, in seconds; NaN if absent.
        position: the slice position.
        instance_hash: hash of SOPInstanceUID.
    """

    file_format: Format | None = None
    is_still: bool = False
    series_hash: int = 0
    geometry: Hashable = None
    instance_number: int | None = None
    timestamps: tuple[float, ...] = ()
    position: tuple[float, ...] = ()
    instance_hash: int = 0


def probe_header(path: Path) -> FileHeader:
    """Read the header at ``path``. On failure return an empty one; decoding will report the error."""
    with suppress(InputError), translate_parser_errors(path), suppress_parser_warnings():
        return _read_file_header(path, get_file_version(path))
    return FileHeader()


@lru_cache(2**15)
def _read_file_header(path: Path, version: tuple[int, ...]) -> FileHeader:
    file_format = detect_format(path)
    if file_format == "image":
        size, is_still = images.probe_image(path)
        return FileHeader(file_format, is_still, geometry=size)
    if file_format != "dicom":
        return FileHeader(file_format)
    if not is_ultrasound(dataset := read_header(path)):
        return FileHeader()
    series_keywords = "PatientID", "PatientName", "StudyInstanceUID", "SeriesInstanceUID", "SeriesNumber"
    trigger_time = next(iter(get_numeric_values(dataset, "TriggerTime") / 1000), np.nan)
    times_of_day = [dicom_timing.read_time_of_day(dataset, keyword) for keyword in _TIME_KEYWORDS]
    return FileHeader(
        file_format=file_format,
        is_still=dataset.get("NumberOfFrames") in (None, 1),
        series_hash=hash(tuple(str(dataset.get(keyword)) for keyword in series_keywords)),
        geometry=(dataset.Rows, dataset.Columns, dicom_calibration.read_scales(dataset).sizes),
        instance_number=next(map(int, get_numeric_values(dataset, "InstanceNumber")), None),
        timestamps=(trigger_time, *times_of_day),
        position=(
            *get_numeric_values(dataset, "ImagePositionPatient"),
            *get_numeric_values(dataset, "SliceLocation"),
        ),
        instance_hash=hash(str(dataset.get("SOPInstanceUID"))),
    )


def _split_name(path: Path) -> tuple[str, tuple[int, ...]]:
    """Return the file name without its numbers, and those numbers."""
    name = path.name.lower()
    numbers = tuple(int(match[2]) for match in _NUMBER.finditer(name) if match[2])
    return _NUMBER.sub(lambda match: match[1] or "/", name), numbers


def _find_frame_counter(files: Sequence[Path]) -> tuple[int, bool]:
    """Return which number in the file names is the frame counter, and whether it is unique per file."""
    distinct_counts = [
        len(set(column)) for column in zip(*(_split_name(file)[1] for file in files), strict=True)
    ]
    varying = [index for index, count in enumerate(distinct_counts) if count > 1] or [0]
    is_unique = bool(distinct_counts) and distinct_counts[varying[0]] == len(files)
    return varying[0] if is_unique else varying[-1], is_unique


def _iter_image_sequences(files: Sequence[Path]) -> Iterator[list[Path]]:
    """Group names that differ only in numbers. An unreadable file stays in its sequence and fails it."""
    counter_index, is_unique = _find_frame_counter(files)
    sequences = defaultdict(list)
    for file in files:
        sequences[() if is_unique else _split_name(file)[1][:counter_index]].append(file)
    for sequence in sequences.values():
        signatures = {
            (header.file_format, header.is_still, header.geometry)
            for header in map(probe_header, sequence)
            if header.file_format
        }
        if len(signatures) == 1 and signatures.pop()[:2] == ("image", True):
            yield sequence


def _iter_dicom_sequences(series: Sequence[tuple[Path, FileHeader]]) -> Iterator[list[Path]]:
    """Split one series into sequences. A study's stills share a series too, but have gaps or adjoin loops."""
    if not all(header.is_still for _, header in series):
        return
    if len({header.instance_number for _, header in series}) > 1:
        unique_files = {
            (header.instance_number, header.instance_hash): (file, header)
            for file, header in reversed(series)
        }
        if len({number for number, _ in unique_files} - {None}) < len(unique_files):
            return
        series = [unique_files[key] for key in sorted(unique_files)]
    sequence: list[Path] = []
    previous = series[0][1]
    for file, header in series:
        intervals = abs(np.subtract(header.timestamps, previous.timestamps)[1:])  # without TriggerTime
        has_gap = (intervals >= _MIN_ACQUISITION_GAP_SECONDS).any()
        if has_gap or header.geometry != previous.geometry:
            yield sequence
            sequence = []
        sequence.append(file)
        previous = header
    yield sequence


def _is_still(path: Path) -> bool:
    """Return ``probe_header(path).is_still``, in a fraction of the time for a multi-frame DICOM file."""
    with suppress(InputError), translate_parser_errors(path):
        if detect_format(path) == "dicom" and (read_frame_count(path) or 1) > 1:
            return False
    return probe_header(path).is_still


def find_frame_sequences(files: Sequence[Path], min_length: int) -> list[list[Path]]:
    """Return the ordered sequences of at least ``min_length`` frames among one directory's ``files``."""
    if len(files) < min_length:
        return []
    probe_step = math.ceil(len(files) / _PROBE_FILE_COUNT)
    if not any(map(_is_still, files[::probe_step])):
        return []
    series, files_by_pattern = defaultdict(list), defaultdict(list)
    for file in sorted(files, key=_split_name):
        if (header := probe_header(file)).file_format == "dicom":
            series[header.series_hash].append((file, header))
        else:
            files_by_pattern[_split_name(file)[0]].append(file)
    sequences = [sequence for members in series.values() for sequence in _iter_dicom_sequences(members)]
    sequences += [
        sequence
        for similar_files in files_by_pattern.values()
        for sequence in _iter_image_sequences(similar_files)
    ]
    return [sequence for sequence in sequences if len(sequence) >= min_length]


def _decode_frame_file(file: Path, counter: FlowCounter) -> NDArray[Any]:
    with translate_parser_errors(file.name):
        if detect_format(file) != "dicom":
            return images.read_first_page(file, counter)
        from echotorch.io.dicom.pixels import decode_grey_frames
        from echotorch.io.dicom.storage import open_image

        with open_image(file) as image:
            if image.count > 1 or image.is_video:
                raise InputError("it is a loop among single frames: name it alone")
            return decode_grey_frames(image, range(1), counter).squeeze(0)


def _compute_frame_times(
    headers: Sequence[FileHeader], positions: NDArray[Any], period: float | None
) -> NDArray[np.float64] | None:
    for timestamps in np.transpose([header.timestamps for header in headers]):
        steps = np.diff(timestamps)
        if (steps > 0).all() and np.median(steps) <= _MAX_FRAME_PERIOD_SECONDS and period is None:
            return np.array(timestamps, dtype=np.float64)
    return None if period is None else positions * period


def read_frame_sequence(files: Sequence[Path], frames: slice, calibrate: bool) -> tuple[Cine, int]:
    """Return the selected ``frames`` of the sequence ``files``, and its total frame count.

    Args:
        calibrate: false if the caller supplies the spacing.
    """
    headers = [probe_header(file) for file in files]
    frame_indices = select_frame_range(frames, len(files))
    counter = FlowCounter()
    first: Any = next(header for header in headers if header.file_format)
    check_size(len(files), *first.geometry[:2])
    if len({header.position for header in headers}) > 1:
        raise InputError("its images are the slices of a 3D volume, not a 2D loop")
    if first.file_format == "dicom":
        frame_numbers = [header.instance_number or 0 for header in headers]
    else:
        counter_index = _find_frame_counter(files)[0]
        frame_numbers = [(*_split_name(file)[1], 0)[counter_index] for file in files]
    steps = np.diff(frame_numbers)
    positions = np.r_[0, np.cumsum(steps / steps.min())] if steps.min() > 0 else np.arange(len(files))
    missing_count = round(positions[-1]) + 1 - len(files) if steps.min() == 1 else 0
    notes = (f"the files' numbers skip {missing_count:,}, so frames may be missing",) if missing_count else ()
    with suppress_parser_warnings():
        pixels = stack_frames(
            (_decode_frame_file(files[index], counter) for index in frame_indices), len(frame_indices)
        )
        cine = Cine(pixels, notes=notes, flow=counter.compute_fractions(len(frame_indices)))
        if first.file_format != "dicom":
            return cine, len(files)
        dataset = read_header(files[0])
        times = _compute_frame_times(headers, positions, dicom_timing.read_frame_period(dataset))
        if times is not None:
            cine = replace(cine, times=times[frames])
        return dicom_reader.apply_calibration(cine, dataset, calibrate), len(files)
