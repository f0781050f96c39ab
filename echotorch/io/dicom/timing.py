"""Timing from a DICOM header. A zero in any of these tags means unknown."""

import re
from typing import TYPE_CHECKING

import numpy as np
from numpy.typing import NDArray

from echotorch.io.dicom.tags import get_functional_group, get_numeric_values

if TYPE_CHECKING:
    from pydicom import Dataset

_FRAME_TIME = 0x00181063


def read_frame_period(header: "Dataset") -> float | None:
    """Return the constant frame period in seconds, or ``None`` if ``header`` has none."""
    period_ms, rate = (
        float(get_numeric_values(header, keyword)[:1].sum()) for keyword in ("FrameTime", "CineRate")
    )
    if period_ms > 0:
        return period_ms / 1000
    return 1 / rate if rate > 0 else None


def read_time_of_day(header: "Dataset", keyword: str) -> float:
    """Return the TM or DT tag ``keyword`` as seconds since midnight; NaN if absent."""
    text = str(header.get(keyword) or "").replace(":", "")[8 if keyword.endswith("DateTime") else 0 :]
    match = re.match(r"(\d\d)(\d\d)(\d\d(?:\.\d+)?)", text)
    return 3600 * int(match[1]) + 60 * int(match[2]) + float(match[3]) if match else np.nan


def read_frame_times(header: "Dataset", frame_count: int) -> NDArray[np.float64] | None:
    """Return the times (``frame_count``,) in seconds, preferring the tag in FrameIncrementPointer."""
    uses_frame_time = (
        _FRAME_TIME in get_numeric_values(header, "FrameIncrementPointer")
        and get_numeric_values(header, "FrameTime").any()
    )
    steps = get_numeric_values(header, "FrameTimeVector")  # ms since the frame before; the first is 0
    if not uses_frame_time and len(steps) == frame_count > 1 and (steps[1:] > 0).all():
        return np.cumsum(np.r_[0, steps[1:]] / 1000, dtype=np.float64)
    if period := read_frame_period(header):
        return np.arange(frame_count, dtype=np.float64) * period
    contents = get_functional_group(header, "FrameContentSequence")
    offsets = get_functional_group(header, "TemporalPositionSequence")
    for times in (
        [time for item in offsets for time in get_numeric_values(item, "TemporalPositionTimeOffset")],
        [read_time_of_day(item, "FrameReferenceDateTime") for item in contents],
        [read_time_of_day(item, "FrameAcquisitionDateTime") for item in contents],
    ):
        if len(times) == frame_count > 1 and (np.diff(times) > 0).all():
            return np.array(times, dtype=np.float64)
    return None


def read_r_waves(header: "Dataset") -> NDArray[np.float64] | None:
    """Return the R-wave times in seconds. A single zero is a beat at frame 0, unless there was no ECG."""
    times = get_numeric_values(header, "RWaveTimeVector") / 1000
    return times if times.any() or (len(times) == 1 and header.get("HeartRate") != 0) else None


def read_heart_rate(header: "Dataset") -> float | None:
    """Return the heart rate in beats per minute, or ``None``. Scanners write 0 if there was no ECG."""
    return next((rate for rate in get_numeric_values(header, "HeartRate")[:1].tolist() if rate > 0), None)


def read_trim_range(header: "Dataset", frame_count: int) -> range:
    """Return the 0-based frames from StartTrim to StopTrim. A trim that leaves under two is ignored."""
    start, stop = (
        int(get_numeric_values(header, keyword)[:1].sum()) for keyword in ("StartTrim", "StopTrim")
    )
    if stop > 0 and header.get("StartTrim") == 0:  # the writer counted from 0, and the standard from 1
        stop += 1
    trim_range = range(frame_count)[max(start - 1, 0) : stop if stop > 0 else frame_count]
    return trim_range if len(trim_range) > 1 else range(frame_count)
