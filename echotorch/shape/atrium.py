"""The motion of the mitral annulus, which the atrium shares with the ventricle."""

import torch
from torch import Tensor


def compute_annular_excursion(ed_contour: Tensor, es_contour: Tensor) -> Tensor:
    """Return each hinge's motion (..., 2) towards the apex, between endocardia (..., P, 2) at ED and ES.

    As in M-mode from the apex, only the motion along the line to the end-diastolic apex counts.
    """
    hinges = slice(None, None, ed_contour.shape[-2] - 1)
    start, end = ed_contour[..., hinges, :], es_contour[..., hinges, :]
    axis = ed_contour[..., ed_contour.shape[-2] // 2, None, :] - start
    return ((end - start) * axis).sum(-1) / torch.hypot(*axis.unbind(-1))
