"""Reading and writing label masks."""

import gzip
import re
from collections.abc import Mapping
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from echotorch.core.cine import Cine, to_channels_last
from echotorch.core.errors import InputError, OutputError
from echotorch.io import arrays, images
from echotorch.io.atomic import write_atomically
from echotorch.io.discovery import resolve_single_input
from echotorch.io.formats import detect_format, require_image_format
from echotorch.io.grid_alignment import align_to_reference
from echotorch.io.reader_utils import PathArgument, translate_parser_errors
from echotorch.io.volume_base import ITK_TO_NIFTI
from echotorch.io.volumes import open_volume

_VOLUME_FORMATS = ("nifti", "metaimage", "nrrd")
_STRUCTURES = {1: "the cavity", 2: "the myocardium", 3: "the atrium"}
# The first match wins, so "left atrium cavity" is the atrium. The right heart is background.
_LABEL_PATTERNS = (
    (r"\b(right|rv|ra)\b", 0),
    (r"atri(um|al)|\bla\b", 3),
    (r"myo|\bepi|\bwall\b", 2),
    (r"cavity|endo|lumen|blood|ventricle|\blv\b", 1),
)


def _get_standard_label(name: str) -> int | None:
    """Return the label for a segment's ``name``, or ``None`` if the name identifies no structure."""
    words = re.sub(r"[\W_]+", " ", name.lower())
    return next((label for pattern, label in _LABEL_PATTERNS if re.search(pattern, words)), None)


def _apply_label_names(labels: NDArray[np.uint8], names: Mapping[int, str]) -> NDArray[np.uint8]:
    """Renumber ``labels`` by their ``names``. A value whose name identifies no structure is kept."""
    standard = {value: _get_standard_label(name) for value, name in names.items() if 0 < value < 256}
    renumbered = {value: label for value, label in standard.items() if label is not None}
    if all(value == label for value, label in renumbered.items()):
        return labels
    lookup = np.arange(256, dtype=np.uint8)
    for value, label in renumbered.items():
        if label and label not in renumbered and (labels == label).any():
            raise InputError(
                f"the header names label {value} as {_STRUCTURES[label]}, which unnamed label {label} stands "
                "for too: name each segment cavity, myocardium or atrium"
            )
        lookup[value] = label
    return lookup[labels]


def read_masks(path: PathArgument, cine: Cine | None = None) -> NDArray[np.uint8]:
    """Read the labels (T, H, W) of a NIfTI, MetaImage, NRRD, NumPy, PNG or TIFF file.

    The named segments of a 3D Slicer segmentation become 1 cavity, 2 myocardium and 3 atrium.

    Args:
        path: the file.
        cine: the loop that they label, to whose grid they are aligned. Without it they are as stored.
    """
    path, affine = Path(path), None
    label_names: Mapping[int, str] = {}
    with translate_parser_errors(path):
        file_format = require_image_format(path)
        if file_format in _VOLUME_FORMATS:
            with open_volume(path) as volume:
                stored = to_channels_last(volume.load(slice(None)))
            affine, label_names = volume.get_frame_affine(range(volume.count)), volume.label_names
        elif file_format in ("numpy", "image"):
            stored = to_channels_last(
                arrays.load_array(path, "masks") if file_format == "numpy" else images.load_pages(path)
            )
        else:
            raise InputError("masks must be NIfTI, MetaImage, NRRD, NumPy, PNG or TIFF")
        if stored.shape[-1] != 1:
            raise InputError("masks must hold one label a pixel, not colours")
        with np.errstate(invalid="ignore"):
            labels = np.array(stored[..., 0], dtype=np.uint8, order="C")
        if not np.array_equal(labels, stored[..., 0]):
            raise InputError("labels must be whole numbers from 0 to 255")
        labels = _apply_label_names(labels, label_names)
        return labels if cine is None else align_to_reference(labels, affine, cine)


def write_masks(
    path: PathArgument,
    masks: NDArray[np.uint8],
    cine: Cine,
    source: PathArgument | None = None,
    first_frame: int = 0,
) -> None:
    """Write labels as NIfTI that overlays its source in a viewer.

    Args:
        path: a name ending in .nii.gz, or in .nii for no compression.
        masks: labels, (T, H, W).
        cine: the loop that they label.
        source: its file. A NIfTI, MetaImage or NRRD source gives its geometry, and nothing else.
        first_frame: the source's frame that the first mask belongs to.
    """
    from nibabel.nifti1 import Nifti1Image

    name = Path(path).name.lower()
    if not name.endswith((".nii.gz", ".nii")):
        raise OutputError(f"{path}: masks are written as NIfTI, so the name must end in .nii.gz or .nii")
    if masks.shape != cine.frames.shape:
        raise OutputError(f"{path}: the masks are {masks.shape}, but the loop is {cine.frames.shape}")
    # A width of exactly 1 in no unit reads back as uncalibrated, and keeps the aspect.
    steps: tuple[float, ...] = (*(cine.spacing or (1.0, cine.aspect)), 1.0)
    affine, units = ITK_TO_NIFTI @ np.diag([*steps, 1.0]), ("mm" if cine.spacing else "unknown", "unknown")
    labels = masks.astype(np.uint8, copy=False).T
    if source is not None:
        with translate_parser_errors(source):
            if detect_format(loop := resolve_single_input(Path(source))[0]) in _VOLUME_FORMATS:
                with open_volume(loop) as volume:
                    affine, steps, units = volume.affine.copy(), volume.steps, volume.units
                    axes = [len(masks) if side > 1 else 1 for side in volume.shape[2:]]
                    labels = labels.reshape(*labels.shape[:2], *axes)
    on_time_axis = labels.ndim == 4 and labels.shape[2] == 1
    if not on_time_axis:
        affine[:, 3] += first_frame * affine[:, 2]
    image = Nifti1Image(labels, affine)
    image.set_qform(affine, code="scanner")
    image.set_sform(affine, code="scanner")
    image.header.set_zooms(steps)
    image.header.set_xyzt_units(*units)
    if on_time_axis:
        image.header["toffset"] = first_frame * steps[3]
    with (
        write_atomically(path, () if source is None else (source,)) as temporary,
        temporary.open("wb") as file,
        # The empty name and the zero time keep the bytes the same from run to run.
        gzip.GzipFile("", "wb", 1, file, mtime=0) if name.endswith(".gz") else file as stream,
    ):
        image.to_stream(stream)
