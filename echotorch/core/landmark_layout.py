"""The order of the landmarks in a shape (..., L, 2)."""

from dataclasses import dataclass

import torch
from torch import Tensor

from echotorch_kernels.constants import constant


@dataclass(frozen=True)
class LandmarkLayout:
    """A shape holds the endocardium's P landmarks, the epicardium's P, and optionally the atrium's P - 2.

    The atrium's two end landmarks are the endocardium's hinges, and are not repeated.

    Attributes:
        contour_size: P, the number of landmarks on each contour.
        has_atrium: whether the atrium's landmarks follow the epicardium's.
    """

    contour_size: int
    has_atrium: bool = False

    @property
    def ventricle_size(self) -> int:
        """The number of landmarks on the endocardium and the epicardium, 2P."""
        return 2 * self.contour_size

    def get_ventricle(self, shapes: Tensor) -> Tensor:
        """Return the endocardium and epicardium (..., 2P, 2) of ``shapes`` (..., L, 2)."""
        return shapes[..., : self.ventricle_size, :]

    def get_atrium(self, shapes: Tensor) -> Tensor | None:
        """Return the atrium (..., P, 2) of ``shapes`` from hinge to hinge; ``None`` if there is none."""
        if not self.has_atrium:
            return None
        first_hinge, last_hinge = shapes[..., :1, :], shapes[..., self.contour_size - 1, None, :]
        return torch.cat([first_hinge, shapes[..., self.ventricle_size :, :], last_hinge], -2)

    def replace_ventricle(self, shapes: Tensor, walls: Tensor) -> Tensor:
        """Return ``shapes`` (..., L, 2) with the ventricle's landmarks replaced by ``walls`` (..., 2P, 2).

        An atrium follows each hinge's displacement, with a weight that falls linearly to 0 at its roof.
        """
        if not self.has_atrium:
            return walls
        count = self.contour_size
        first, last = (walls - self.get_ventricle(shapes))[..., : count : count - 1, :].split(1, -2)
        ramp = tuple(max(1 - 2 * index / count, 0) for index in range(1, count - 1))
        weights = constant(ramp, walls, (-1, 1))
        atrium = shapes[..., self.ventricle_size :, :].addcmul(first, weights).addcmul(last, weights.flip(0))
        return torch.cat([walls, atrium], -2)


def join_atrium(ventricle: Tensor, atrium: Tensor) -> Tensor:
    """Return one shape (..., 3P - 2, 2) from ``ventricle`` (..., 2P, 2) and ``atrium`` (..., P, 2)."""
    return torch.cat([ventricle, atrium[..., 1:-1, :]], dim=-2)
