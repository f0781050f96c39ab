"""Reading a loop from a file of any format."""

from dataclasses import replace
from pathlib import Path

from echotorch.core.cine import Cine
from echotorch.io import arrays, camus_metadata, frame_files, images, video, volumes
from echotorch.io.dicom import reader as dicom_reader
from echotorch.io.discovery import resolve_single_input
from echotorch.io.formats import require_image_format
from echotorch.io.reader_utils import (
    PathArgument,
    prefix_errors_with_path,
    select_frame_range,
    translate_parser_errors,
)


def read_cine(
    path: PathArgument,
    spacing: float | tuple[float, float] | None = None,
    frames: slice | None = None,
    small_animal: bool = False,
) -> Cine:
    """Read a DICOM, NIfTI, MetaImage, NRRD, video, GIF, image or NumPy file, whatever its extension.

    Args:
        path: the file; a directory or zip with one loop in it, or with a file for each frame; or a zip's
            member, as ``export.zip/DICOM/IM1``.
        spacing: pixel size (x, y) in mm, in place of the file's. One number is a pixel's width,
            and its height follows from the file's pixel aspect.
        frames: the frames to keep. Times, R waves, ``ed`` and ``es`` then count from the first of them.
        small_animal: accept a spacing that makes the heart far smaller than a newborn's.

    Returns:
        Grey frames, uint8 (T, H, W), with the calibration and timing that the file holds.

    Raises:
        InputError: with the file's name and the cause, in one line.

    Examples:
        >>> cine = et.read_cine("loop.dcm", spacing=0.9, frames=slice(0, 10))
        >>> cine.frames.shape, cine.spacing
        ((10, 240, 320), (0.9, 0.9))
    """
    path, frames = Path(path), slice(None) if frames is None else frames
    with translate_parser_errors(path):
        path, files = resolve_single_input(path)
    with translate_parser_errors(path):
        match "directory" if len(files) > 1 else require_image_format(path):
            case "directory":
                cine, frame_count = frame_files.read_frame_sequence(files, frames, calibrate=spacing is None)
            case "dicom":
                cine, frame_count = dicom_reader.read_dicom(path, frames, calibrate=spacing is None)
            case "numpy":
                cine, frame_count = arrays.read_array_cine(path, frames)
            case "image":
                cine, frame_count = images.read_image_cine(path, frames)
            case "video":
                cine, frame_count = video.read_video(path, frames)
            case _:
                cine, frame_count = volumes.read_volume_cine(path, frames, calibrate=spacing is None)
    with prefix_errors_with_path(path):
        cine = camus_metadata.apply_camus_metadata(
            cine, path, select_frame_range(frames, frame_count), frame_count
        )
        return replace(cine, spacing=cine.spacing if spacing is None else spacing, small_animal=small_animal)  # type: ignore[arg-type]
