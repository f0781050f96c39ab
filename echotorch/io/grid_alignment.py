"""Alignment of masks and moving images to a loop's pixel grid, using the geometry in their headers."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from echotorch.core.cine import Cine
from echotorch.core.errors import InputError
from echotorch.io.volume_base import ITK_TO_NIFTI

_MIN_AXIS_COSINE = 0.999  # between two axes that count as parallel
_MAX_OFFSET_PIXELS = 0.5  # between two grids that count as coincident
_MAX_RESAMPLING_ERROR_PIXELS = 0.01  # below this, two grids are equal but for their headers' rounding
_MIN_OVERLAP_FRACTION = 0.5  # of the smaller image, for resampling


def _align_axes(
    frames: NDArray[Any], to_reference: NDArray[np.float64]
) -> tuple[NDArray[Any], NDArray[np.float64]]:
    """Transpose and flip ``frames`` (T, H, W) so that their axes point along the reference's.

    Args:
        to_reference: maps their indices (x, y, t, 1) to the reference's, (4, 4).

    Returns:
        A view of the frames, and ``to_reference`` for its indices.
    """
    cosines = to_reference[:3, :3] / np.linalg.norm(to_reference[:3, :3], axis=0)
    order = abs(cosines).argmax(1).tolist()
    if sorted(order) != [0, 1, 2]:
        return frames, to_reference
    voxels, to_reference = frames.T.transpose(order), to_reference[:, [*order, 3]]
    for axis in range(3):
        last_voxel = to_reference[:, 3] + (voxels.shape[axis] - 1) * to_reference[:, axis]
        # Writers choose the sign of a 2D loop's third axis freely, so time is reversed only if it then fits.
        if to_reference[axis, axis] < 0 and (axis < 2 or last_voxel[2] > -_MAX_OFFSET_PIXELS):
            voxels = np.flip(voxels, axis)
            to_reference[:, axis], to_reference[:, 3] = -to_reference[:, axis], last_voxel
    return voxels.T, to_reference


def _resample_frames(
    frames: NDArray[Any], plane_to_reference: NDArray[np.float64], size: tuple[int, ...]
) -> NDArray[Any] | None:
    """Interpolate ``frames`` linearly on a grid of ``size`` (H, W); ``None`` if they hardly overlap it."""
    from scipy.ndimage import affine_transform

    row_major = np.linalg.inv(plane_to_reference)[np.ix_([1, 0, 2], [1, 0, 2])]

    def resample_frame(frame: NDArray[Any]) -> NDArray[Any]:
        return affine_transform(frame, row_major, output_shape=size, order=1, mode="grid-constant")

    source_area = frames[0].size * abs(np.linalg.det(plane_to_reference))
    overlap_area = resample_frame(np.ones(frames.shape[1:], np.float32)).sum()
    if overlap_area < _MIN_OVERLAP_FRACTION * min(source_area, size[0] * size[1]):
        return None
    return np.stack([resample_frame(frame) for frame in frames])


def _is_default_geometry(affine: NDArray[np.float64]) -> bool:
    """Whether pixels are 1 x 1 with the origin at zero, as libraries write by default."""
    return bool(np.allclose(np.linalg.norm(affine[:3, :2], axis=0), 1) and not affine[:3, 3].any())


def align_to_reference(
    frames: NDArray[Any], affine: NDArray[np.float64] | None, reference: Cine, resample: bool = False
) -> NDArray[Any]:
    """Return ``frames`` on the grid of ``reference``, so that equal indices are the same point in space.

    Frames whose header gives no position stay as stored. The caller checks the shape of the result.

    Args:
        frames: masks or images as stored, (T, H, W).
        affine: their header's map from indices (x, y, t, 1) to NIfTI's world, (4, 4), if it has one.
        reference: the loop. Without a `Cine.affine`, it has the geometry that `write_masks` gives it.
        resample: interpolate images whose grid differs from the reference's by more than its storage order.

    Raises:
        InputError: if the headers give different orientations, and different positions too.
    """
    if affine is None:
        return frames
    if reference.affine is None:
        to_reference = ITK_TO_NIFTI @ affine
        to_reference[:3] /= np.linalg.norm(to_reference[:3, :3], axis=1, keepdims=True)
    else:
        to_reference = np.linalg.inv(reference.affine) @ affine
    reordered, reordered_to_reference = _align_axes(frames, to_reference)
    plane = reordered_to_reference[np.ix_([0, 1, 3], [0, 1, 3])]
    axes = reordered_to_reference[:3, :2]
    cosines = axes.diagonal() / np.linalg.norm(axes, axis=0)
    is_coincident = cosines.min() > _MIN_AXIS_COSINE and abs(plane[:2, 2]).max() < _MAX_OFFSET_PIXELS

    has_geometry = reference.affine is not None and not _is_default_geometry(reference.affine)
    if resample and has_geometry and not _is_default_geometry(affine) and abs(np.linalg.det(plane)) > 1e-6:
        size = reference.frames.shape[1:]
        max_error = (abs(plane - np.eye(3)) @ (size[1], size[0], 1)).max()
        if max_error > _MAX_RESAMPLING_ERROR_PIXELS or reordered.shape[1:] != size:
            resampled = _resample_frames(reordered, plane, size)
            if resampled is not None:
                return resampled
    if is_coincident:
        return np.ascontiguousarray(reordered)
    stored_cosines = to_reference.diagonal()[:2] / np.linalg.norm(to_reference[:3, :2], axis=0)
    if reference.affine is None or not has_geometry or not affine[:3, 3].any():
        return frames
    if stored_cosines.min() > _MIN_AXIS_COSINE:
        return frames
    raise InputError(
        f"it does not overlay the loop: its affine is {affine[:3].round(3).tolist()}, and the loop's is "
        f"{reference.affine[:3].round(3).tolist()}. Save it with the loop's geometry"
    )
