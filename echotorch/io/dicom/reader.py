"""Reading a DICOM file as a loop. No tag that identifies a person is read."""

from dataclasses import replace
from io import BytesIO
from pathlib import Path
from typing import TYPE_CHECKING, Any

from numpy.typing import NDArray

from echotorch.core.cine import Cine
from echotorch.core.errors import InputError
from echotorch.core.grey import FlowCounter
from echotorch.io import video
from echotorch.io.dicom import calibration as dicom_calibration
from echotorch.io.dicom import timing as dicom_timing
from echotorch.io.dicom.tags import read_header as read_header
from echotorch.io.reader_utils import select_frame_range, suppress_parser_warnings

if TYPE_CHECKING:
    from pydicom import Dataset

    from echotorch.io.dicom.storage import StoredImage


def read_dicom(path: Path, frames: slice, calibrate: bool) -> tuple[Cine, int]:
    """Return the selected ``frames`` of the DICOM file at ``path``, and its frame count after trimming.

    Args:
        calibrate: false if the caller supplies the spacing.
    """
    from echotorch.io.dicom.pixels import decode_grey_frames
    from echotorch.io.dicom.storage import open_image

    with suppress_parser_warnings(), open_image(path) as image:
        header = image.header
        frame_count, stream = _count_frames(image)
        trim_range = dicom_timing.read_trim_range(header, frame_count)
        frame_indices = trim_range[_as_slice(select_frame_range(frames, len(trim_range)))]
        if stream is None:
            counter = FlowCounter()
            pixels = decode_grey_frames(image, frame_indices, counter)
            cine = Cine(pixels, flow=counter.compute_fractions(len(frame_indices)))
        else:
            cine = video.decode_video(stream, frame_indices)
            header.Rows, header.Columns = _validate_video_size(header, cine.frames)
            frame_indices = frame_indices[: len(cine.frames)]
        if (times := dicom_timing.read_frame_times(header, frame_count)) is not None:
            cine = replace(
                cine, times=times[_as_slice(frame_indices)], r_waves=dicom_timing.read_r_waves(header)
            )
        notes = []
        if frame_count != image.declared_count:
            notes.append(
                f"the header states {image.declared_count:,} frames, but the file holds {frame_count:,}"
            )
        if len(trim_range) < frame_count:
            notes.append(
                f"StartTrim and StopTrim leave frames "
                f"{trim_range[0] + 1} to {trim_range[-1] + 1} of {frame_count}"
            )
        return apply_calibration(replace(cine, notes=tuple(notes)), header, calibrate), len(trim_range)


def read_frame_range(path: Path) -> range:
    """Return the 0-based indices of the frames at ``path`` that `read_cine` returns."""
    from echotorch.io.dicom.storage import open_image

    with suppress_parser_warnings(), open_image(path) as image:
        return dicom_timing.read_trim_range(image.header, _count_frames(image)[0])


def apply_calibration(cine: Cine, header: "Dataset", calibrate: bool) -> Cine:
    """Return ``cine`` with the heart rate, spacing and aspect from ``header``.

    Args:
        calibrate: false if the caller supplies the spacing. Regions, notes and conflicts are then ignored.
    """
    sizes, regions, notes = dicom_calibration.read_scales(header)
    if calibrate and len(sizes) > 1:
        raise InputError("its 2D regions have different scales: give the spacing of the ventricle's region")
    return replace(
        cine,
        spacing=sizes[0] if len(sizes) == 1 else None,
        aspect=dicom_calibration.read_aspect(header) if "PixelAspectRatio" in header else cine.aspect,
        heart_rate=dicom_timing.read_heart_rate(header),
        regions=regions if calibrate else (),
        notes=(*cine.notes, *notes) if calibrate else cine.notes,
    )


def _as_slice(frames: range) -> slice:
    return slice(frames.start, frames.stop, frames.step)


def _count_frames(image: "StoredImage") -> tuple[int, BytesIO | None]:
    """Return the frame count, and the encoded stream if the pixel data are video."""
    if not image.is_video:
        return image.count, None
    import av

    stream = BytesIO(image.read_encoded_frame(0))
    try:
        return video.count_frames(stream), stream
    except av.FFmpegError as error:
        raise InputError(f"its {image.syntax.name} video is truncated or damaged") from error


def _validate_video_size(header: "Dataset", frames: NDArray[Any]) -> tuple[int, int]:
    """Return the padded size. Encoders pad to 16-pixel blocks; any other size invalidates the scale."""
    height, width = frames.shape[1:]
    if not (abs(height - header.Rows) < 16 and abs(width - header.Columns) < 16):
        raise InputError(
            f"its video is {width} x {height} pixels, and its header states {header.Columns} x {header.Rows}"
        )
    return max(height, header.Rows), max(width, header.Columns)
