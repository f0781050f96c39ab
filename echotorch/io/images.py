"""Still images, animations and multi-page TIFF, through Pillow."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from echotorch.core.cine import MAX_SIDE, Cine, check_size
from echotorch.core.errors import InputError
from echotorch.core.grey import FlowCounter, convert_rgb_to_grey
from echotorch.io.archives import open_file
from echotorch.io.reader_utils import (
    DAMAGED_FILE_MESSAGE,
    select_frame_range,
    stack_frames,
    suppress_parser_warnings,
)

if TYPE_CHECKING:
    from PIL.Image import Image


def read_image_cine(path: Path, frames: slice) -> tuple[Cine, int]:
    """Return the selected ``frames`` of the image file at ``path``, and its total frame count."""
    with _open_image(path) as (image, count):
        frame_indices, durations, counter = select_frame_range(frames, count), [], FlowCounter()

        def iter_frames() -> Iterator[NDArray[Any]]:
            for index, page in enumerate(_iter_pages(image, frame_indices[-1] + 1)):
                durations.append(page.info.get("duration", 0) / 1000)
                if index in frame_indices:
                    yield _convert_to_grey(page, counter)

        pixels = stack_frames(iter_frames(), len(frame_indices))
    start_times = np.cumsum([0, *durations[:-1]])
    has_timing = count > 1 and (np.diff(start_times) > 0).all()
    return Cine(
        pixels,
        times=start_times[list(frame_indices)] if has_timing else None,
        flow=counter.compute_fractions(len(pixels)),
    ), count


def read_first_page(path: Path, counter: FlowCounter) -> NDArray[Any]:
    """Return the first page at ``path`` as grey (H, W) at its stored depth. Flow is added to ``counter``."""
    with _open_image(path) as (image, _):
        return _convert_to_grey(image, counter)


def probe_image(path: Path) -> tuple[tuple[int, int], bool]:
    """Return the (height, width) of the image at ``path``, and whether it has a single page."""
    from PIL import Image

    with open_file(path) as file, Image.open(file) as image:
        return (image.height, image.width), not getattr(image, "is_animated", False)


def load_pages(path: Path) -> NDArray[Any]:
    """Return the stored values (T, H, W[, C]) at ``path``. For a palette image these are indices."""
    with _open_image(path) as (image, count):
        return stack_frames((np.asarray(page) for page in _iter_pages(image, count)), count)


@contextmanager
def _open_image(path: Path) -> Iterator[tuple["Image", int]]:
    from PIL import Image

    try:
        with (
            suppress_parser_warnings(),
            open_file(path, verify=True) as file,
            Image.open(file) as image,
        ):
            count = getattr(image, "n_frames", 1)
            check_size(count, image.height, image.width)
            if image.format == "GIF":  # Pillow treats truncation between frames as the end
                _check_trailer(file)
            yield image, count
    except Image.DecompressionBombError:
        raise InputError(f"the picture is over the limit of {MAX_SIDE:,} pixels a side") from None


def _check_trailer(file: BinaryIO) -> None:
    position = file.tell()
    file.seek(max(file.seek(0, os.SEEK_END) - 256, 0))
    if b"\x00;" not in file.read():
        raise InputError(DAMAGED_FILE_MESSAGE)
    file.seek(position)


def _iter_pages(image: "Image", count: int) -> Iterator["Image"]:
    for index in range(count):
        image.seek(index)
        check_size(count, image.height, image.width)
        image.load()
        yield image


def _convert_to_grey(image: "Image", counter: FlowCounter) -> NDArray[Any]:
    from PIL import ExifTags, ImageOps

    if image.getexif().get(ExifTags.Base.Orientation, 1) != 1:
        image = ImageOps.exif_transpose(image)
    if image.mode in ("L", "F") or image.mode.startswith("I"):
        return np.asarray(image)
    return convert_rgb_to_grey(np.asarray(image if image.mode == "RGB" else image.convert("RGB")), counter)
