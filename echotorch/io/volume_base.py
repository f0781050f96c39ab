"""The common representation of NIfTI, MetaImage and NRRD files."""

import math
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray

from echotorch.core.cine import check_size
from echotorch.core.errors import InputError

# ITK's axes point left and back, NIfTI's right and forward.
ITK_TO_NIFTI = np.diag([-1.0, -1.0, 1.0, 1.0])
# A step without a unit is interpreted as seconds only at 5 to 1,000 frames per second.
FRAME_PERIOD_RANGE = (0.001, 0.2)


@dataclass(frozen=True)
class Volume:
    """An open file whose header has been read and checked.

    Attributes:
        shape: the axes in file order: (x, y), (x, y, t) or (x, y, 1, t).
        steps: the step along each of them, in ``units``.
        units: NIfTI's names for the units of length and time.
        affine: from voxel indices to NIfTI's world, (4, 4).
        load: returns the stored values of a slice of frames, (T, H, W) or (T, H, W, C).
        times: of each frame in seconds, where the file lists them.
        converted: whether the steps were in another unit, in which case a step of 1 is not a default.
        notes: why the steps are not used as the pixel spacing.
        has_geometry: false if ``affine`` is a library's substitute for one that the file does not state.
        label_names: the name of each label value, in a 3D Slicer segmentation.
    """

    shape: tuple[int, ...]
    steps: tuple[float, ...]
    units: tuple[str, str]
    affine: NDArray[np.float64]
    load: Callable[[slice], NDArray[Any]]
    times: NDArray[np.float64] | None = None
    converted: bool = False
    notes: tuple[str, ...] = ()
    has_geometry: bool = True
    label_names: Mapping[int, str] = field(default_factory=dict)

    def __post_init__(self) -> None:
        if len(self.shape) < 2:
            raise InputError(f"an image of size {self.shape} is not a 2D loop")
        if sum(side != 1 for side in self.shape[2:]) > 1:
            raise InputError(f"an image of size {self.shape} is a 3D sequence, not a 2D loop")
        check_size(self.count, self.shape[1], self.shape[0])

    @property
    def count(self) -> int:
        """The number of frames."""
        return math.prod(self.shape[2:])

    def get_frame_affine(self, frames: range) -> NDArray[np.float64] | None:
        """Return `Cine.affine` for the selected ``frames``, or ``None`` if the file states no geometry."""
        if not self.has_geometry or not is_invertible(self.affine):
            return None
        selection = np.eye(4)
        selection[2, 2:] = frames.step, frames.start
        return self.affine @ selection


def is_invertible(affine: NDArray[np.float64]) -> bool:
    """Whether ``affine`` (4, 4) is finite, and maps distinct voxels to distinct points."""
    return bool(np.isfinite(affine).all() and np.linalg.matrix_rank(affine[:3, :3]) == 3)
