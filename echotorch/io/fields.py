"""Displacement fields as ITK vector images, in physical units."""

from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike, NDArray

from echotorch.core.cine import validate_spacing
from echotorch.core.errors import InputError, OutputError
from echotorch.io.atomic import write_atomically
from echotorch.io.formats import detect_format
from echotorch.io.reader_utils import PathArgument, translate_parser_errors
from echotorch.io.volume_base import ITK_TO_NIFTI
from echotorch.io.volumes import open_volume

_READERS = {"nifti": "NiftiImageIO", "metaimage": "MetaImageIO", "nrrd": "NrrdImageIO"}
_SUFFIXES = (".mha", ".nrrd", ".nii", ".nii.gz")


def _read_itk_header(path: Path) -> Any:
    """Return a SimpleITK reader for a NIfTI, MetaImage or NRRD file; ``None`` for another format."""
    import SimpleITK

    if (image_io := _READERS.get(detect_format(path) or "")) is None:
        return None
    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO(image_io)
    reader.SetFileName(str(path))
    reader.ReadImageInformation()
    return reader


def _get_valid_direction(direction: NDArray[np.float64]) -> NDArray[np.float64]:
    return direction if abs(np.linalg.det(direction)) > 1e-6 else np.eye(2)


def _get_plane_geometry(image: Any) -> tuple[NDArray[np.float64], NDArray[np.float64]]:
    """Return the direction and spacing that SimpleITK assigns to a 2D slice of ``image``."""
    direction = np.reshape(image.GetDirection(), (image.GetDimension(), -1))[:2, :2]
    return _get_valid_direction(direction), np.array(image.GetSpacing()[:2])


def _read_plane_geometry(path: Path) -> tuple[NDArray[np.float64], NDArray[np.float64], Any] | None:
    """Return the ITK direction, spacing and origin of the frames of a volume; ``None`` for another format."""
    try:
        header = _read_itk_header(path)
    except RuntimeError:  # ITK rejects a NIfTI affine with shear
        with open_volume(path) as volume:
            affine = ITK_TO_NIFTI @ volume.affine
        steps = np.linalg.norm(affine[:3, :2], axis=0)
        return _get_valid_direction(affine[:2, :2] / steps), steps, affine[:2, 3].tolist()
    return None if header is None else (*_get_plane_geometry(header), header.GetOrigin()[:2])


def write_field(
    path: PathArgument,
    displacement: ArrayLike,
    spacing: float | tuple[float, float] | None = None,
    source: PathArgument | None = None,
) -> None:
    """Write one field (2, H, W) of pixels as SimpleITK's ``DisplacementFieldTransform`` takes it.

    Args:
        path: a name ending in .mha, .nrrd, .nii or .nii.gz.
        displacement: (2, H, W) in pixels.
        spacing: of the images, (x, y) in mm. Without it, units are pixels.
        source: the fixed image's file. NIfTI, MetaImage or NRRD gives its own spacing, origin and direction.
    """
    import SimpleITK

    field = np.asarray(displacement, dtype=np.float64)
    if not Path(path).name.endswith(_SUFFIXES):
        raise OutputError(f"{path}: a field's name must end in {', '.join(_SUFFIXES)}")
    if field.ndim != 3 or len(field) != 2:
        raise OutputError(f"{path}: a file holds one field (2, H, W), not {field.shape}")
    direction, steps, origin = np.eye(2), np.array(validate_spacing(spacing)[0] or (1.0, 1.0)), (0.0, 0.0)
    if source is not None:
        with translate_parser_errors(source):
            direction, steps, origin = _read_plane_geometry(Path(source)) or (direction, steps, origin)
    image = SimpleITK.GetImageFromArray(np.moveaxis(field, 0, -1) @ (direction * steps).T, isVector=True)
    image.SetSpacing(steps.tolist())
    image.SetOrigin(origin)
    image.SetDirection(direction.ravel().tolist())
    with write_atomically(path, () if source is None else (source,)) as temporary:
        try:
            SimpleITK.WriteImage(image, str(temporary))
        except RuntimeError as error:
            raise OutputError(f"{path}: cannot be written") from error


def read_field(path: PathArgument) -> NDArray[np.float32]:
    """Read the 2D ITK vector image at ``path`` as a displacement field (2, H, W) in pixels."""
    import SimpleITK

    with translate_parser_errors(path):
        reader = _read_itk_header(Path(path))
        if reader is None or (reader.GetDimension(), reader.GetNumberOfComponents()) != (2, 2):
            raise InputError("a field must be a 2D image of two components, as NIfTI, MetaImage or NRRD")
        direction, steps = _get_plane_geometry(reader)
        pixels = SimpleITK.GetArrayFromImage(reader.Execute()) @ np.linalg.inv(direction * steps).T
        return np.ascontiguousarray(np.moveaxis(pixels, -1, 0), dtype=np.float32)
