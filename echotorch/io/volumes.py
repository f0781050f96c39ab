"""NIfTI through nibabel; MetaImage and NRRD through SimpleITK."""

from collections.abc import Iterator
from contextlib import contextmanager, nullcontext, suppress
from pathlib import Path
from typing import Any

import numpy as np
from numpy.lib.recfunctions import structured_to_unstructured
from numpy.typing import NDArray

from echotorch.core.cine import Cine
from echotorch.core.errors import InputError
from echotorch.io.archives import open_file
from echotorch.io.formats import detect_format
from echotorch.io.itk_volumes import open_itk_volume
from echotorch.io.reader_utils import select_frame_range
from echotorch.io.volume_base import FRAME_PERIOD_RANGE, Volume, is_invertible

_MILLIMETRES = {"meter": 1e3, "micron": 1e-3}
_SECONDS = {"sec": 1.0, "msec": 1e-3, "usec": 1e-6}
_PIXEL_SIZE_TOLERANCE = 0.005  # relative; it changes a volume by 1.5%


def read_volume_cine(path: Path, frames: slice, calibrate: bool) -> tuple[Cine, int]:
    """Return the selected ``frames`` of the volume at ``path``, and its total frame count.

    Args:
        calibrate: false if the caller supplies the spacing.
    """
    with open_volume(path) as volume:
        frame_indices = select_frame_range(frames, volume.count)
        pixels = volume.load(slice(frame_indices.start, frame_indices.stop, frame_indices.step))
    (x, y), (length_unit, time_unit) = volume.steps[:2], volume.units
    spacing, aspect, times = None, 1.0, None
    has_valid_steps = 0 < x < np.inf and 0 < y < np.inf
    has_default_steps = x == 1 and (y == 1 or length_unit == "unknown") and not volume.converted
    if volume.notes or has_default_steps:
        aspect = y / x if has_valid_steps else 1.0
    elif has_valid_steps:
        spacing = (x * _MILLIMETRES.get(length_unit, 1), y * _MILLIMETRES.get(length_unit, 1))
    if volume.times is not None:
        times = volume.times[frames]
    elif volume.count > 1:
        step = volume.steps[volume.shape.index(volume.count, 2)]
        seconds = step * _SECONDS.get(time_unit, 1)
        has_time_axis = time_unit in _SECONDS and volume.shape[2] == 1
        is_plausible = step not in (x, y) and FRAME_PERIOD_RANGE[0] <= seconds <= FRAME_PERIOD_RANGE[1]
        if step != 1 and 0 < seconds < np.inf and (has_time_axis or is_plausible):
            times = np.array(frame_indices) * seconds
    notes, affine = volume.notes if calibrate else (), volume.get_frame_affine(frame_indices)
    return Cine(pixels, spacing, times, aspect, notes=notes, affine=affine), volume.count


@contextmanager
def open_volume(path: Path) -> Iterator[Volume]:
    """Open the NIfTI, MetaImage or NRRD file at ``path``, and read only its header."""
    if (file_format := detect_format(path)) != "nifti":
        with open_itk_volume(path, file_format == "nrrd") as volume:
            yield volume
        return
    from echotorch.io.gzip_reader import GzipReader

    with open_file(path, verify=True) as file:
        is_compressed = file.read(2) == b"\x1f\x8b"
        file.seek(0)
        with GzipReader(file) if is_compressed else nullcontext(file) as stream:
            yield _read_nifti_header(stream)


def _read_nifti_header(stream: Any) -> Volume:
    from nibabel.nifti1 import Nifti1Image
    from nibabel.nifti2 import Nifti2Image

    header_bytes = stream.read(348)
    if header_bytes[344:347] != b"n+1" and header_bytes[4:7] != b"n+2":
        raise InputError("the file is compressed with gzip, but holds no NIfTI image: unpack it first")
    stream.seek(0)
    image_class: Any = Nifti2Image if header_bytes[4:7] == b"n+2" else Nifti1Image
    image = image_class.from_file_map(image_class.make_file_map({"image": stream}), mmap=False)
    shape = image.shape[:4]  # a fifth axis holds colour channels

    def load(frames: slice) -> NDArray[Any]:
        index = [
            frames if axis in (2, 3) and side > 1 else slice(None) for axis, side in enumerate(image.shape)
        ]
        array = np.asarray(image.dataobj[tuple(index)])
        if array.dtype.names:
            array = structured_to_unstructured(array)
        channels = array.shape[len(shape) :]
        return array.reshape(*shape[:2], -1, *channels).transpose(2, 1, 0, *range(3, 3 + len(channels)))

    # The shortest decimal that gives the stored float32: 0.308, not 0.30799999833.
    steps = tuple(float(str(step)) for step in image.header.get_zooms()[:4])
    affine = _select_affine(image.header)
    return Volume(
        shape=shape,
        steps=steps,
        units=image.header.get_xyzt_units(),
        affine=image.header.get_base_affine() if affine is None else affine,
        load=load,
        notes=() if affine is None else _check_pixel_size(steps, affine),
        has_geometry=affine is not None,
    )


def _select_affine(header: Any) -> NDArray[np.float64] | None:
    """Return the first of a NIfTI header's sform and qform that is set and valid."""
    for get_form in (header.get_sform, header.get_qform):
        with suppress(ValueError):  # a quaternion longer than 1
            affine: NDArray[np.float64] | None = get_form(coded=True)[0]
            if affine is not None and not affine[:3, 2].any():  # a 2D image needs no third axis
                normal = np.cross(affine[:3, 0], affine[:3, 1])
                affine[:3, 2] = normal / (np.linalg.norm(normal) or 1)
            if affine is not None and is_invertible(affine):
                return affine
    return None


def _check_pixel_size(steps: tuple[float, ...], affine: NDArray[np.float64]) -> tuple[str, ...]:
    """Return a note if pixdim's ``steps`` contradict ``affine``. An affine with 1 x 1 pixels is a default."""
    width, height = sizes = np.linalg.norm(affine[:3, :2], axis=0)
    if len(steps) < 2 or np.allclose(sizes, 1) or np.allclose(sizes, steps[:2], rtol=_PIXEL_SIZE_TOLERANCE):
        return ()
    return (
        f"the calibration is ignored: pixdim gives pixels of {steps[0]:.4g} x {steps[1]:.4g}, "
        f"and the sform {width:.4g} x {height:.4g}",
    )
