"""Validation of a loop's pixel spacing against the fitted ventricle."""

import math
from collections.abc import Sequence
from enum import IntEnum
from typing import NamedTuple

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from echotorch.core.cine import Cine
from echotorch.core.quantiles import compute_quantile
from echotorch_kernels.constants import constant

# The cavity at its largest, in mm: from below a very preterm newborn's to above the most dilated adult's.
# An adult's with the spacing in cm, and a newborn's at ten times the spacing, both fall outside.
_LENGTH_RANGE, _WIDTH_RANGE = (14.0, 140.0), (6.0, 110.0)
_SMALL_ANIMAL_SCALE = 0.1  # of the lower limits, which then admit a mouse
_MIN_REGION_COVERAGE = 0.9  # the fraction of the landmarks that calibrated regions must contain
_DIASTOLE_QUANTILE = 0.9  # of the frames' extents; unlike the maximum, it ignores one outlier frame
_DIRECTIONS = tuple(part(math.pi * index / 16) for part in (math.cos, math.sin) for index in range(16))
_REGION_BLOCK = 4  # the region count is padded to a multiple of this, so that few shapes occur


class CalibrationStatus(IntEnum):
    """Why a loop's spacing is ignored. Of several causes, the one with the highest value is reported."""

    VALID = 0
    TOO_SMALL = 1
    TOO_LARGE = 2
    OUTSIDE_REGION = 3
    DEPTH_CHANGED = 4


class Calibration(NamedTuple):
    """The pixel size (x, y) in mm to measure with, and why the loop's own is not used."""

    spacing: tuple[float, float] | None
    note: str | None = None


def check_calibration(
    endocardium: Tensor,
    frame_mask: Tensor,
    spacing: Tensor,
    closed: bool,
    regions: Tensor | None = None,
    small_animal: Tensor | None = None,
) -> tuple[Tensor, Tensor]:
    """Check that ``spacing`` applies where the ventricle is, and gives it a plausible size.

    Args:
        endocardium: (B, T, P, 2), in pixels.
        frame_mask: the frames to use, bool (B, T).
        spacing: (B, 2) in mm; NaN if unknown, which passes the size check.
        closed: whether the view is a short axis, which shows no length.
        regions: (B, R, 4), from `stack_regions`.
        small_animal: bool (B,).

    Returns:
        Each loop's `CalibrationStatus`, long (B,), and its cavity's length and width in mm, (B, 2).
    """
    x, y = (endocardium * spacing[:, None, None])[..., None].unbind(3)
    cosines, sines = constant(_DIRECTIONS, x, (2, -1)).unbind()
    projections = (x * cosines).addcmul(y, sines)
    spans = projections.amax(2) - projections.amin(2)
    frame_extents = torch.stack([spans.amax(2), spans.amin(2)], 1)
    extents = compute_quantile(frame_extents.masked_fill(~frame_mask[:, None], torch.nan), _DIASTOLE_QUANTILE)
    limits = constant((*(_WIDTH_RANGE if closed else _LENGTH_RANGE), *_WIDTH_RANGE), extents, (2, 2))
    minima, maxima = limits.unbind(1)
    if small_animal is not None:
        minima = torch.where(small_animal[:, None], minima * _SMALL_ANIMAL_SCALE, minima)
    status = (extents < minima).long().masked_fill(extents > maxima, int(CalibrationStatus.TOO_LARGE)).amax(1)
    if regions is not None:
        points, (top_left, bottom_right) = endocardium[:, :, :, None], regions[:, None, None].chunk(2, 4)
        is_inside = ((points >= top_left - 0.5) & (points <= bottom_right + 0.5)).all(4).any(3)
        surplus = ((is_inside.float().mean(2) - _MIN_REGION_COVERAGE) * frame_mask).sum(1)
        status = status.masked_fill(surplus < 0, int(CalibrationStatus.OUTSIDE_REGION))
    return status, extents


def stack_regions(cines: Sequence[Cine]) -> Tensor | None:
    """Return the `Cine.regions` as (B, R, 4), padded by repetition, or ``None`` if no cine has any."""
    if not (count := max(len(cine.regions) for cine in cines)):
        return None
    count += -count % _REGION_BLOCK
    unbounded = ((-math.inf, -math.inf, math.inf, math.inf),)
    rows = [(list(cine.regions or unbounded) * count)[:count] for cine in cines]
    return torch.from_numpy(np.array(rows, np.float32))


def describe_calibration(cine: Cine, status: int, extents: Sequence[float]) -> Calibration:
    """Convert one loop's results of `check_calibration` to the spacing to use, or a note for the user."""
    if cine.spacing is None or not status:
        return Calibration(cine.spacing)
    if status == CalibrationStatus.DEPTH_CHANGED:
        cause = "the depth changes before the measured beats"
    elif status == CalibrationStatus.OUTSIDE_REGION:
        cause = "the file's calibrated region does not hold the ventricle; give the spacing"
    else:
        cause = (
            f"{cine.spacing[0]:.3g} x {cine.spacing[1]:.3g} mm a pixel makes the cavity {extents[0]:.3g} by "
            f"{extents[1]:.3g} mm, and no heart is that size; give the spacing in mm"
        )
        if status == CalibrationStatus.TOO_SMALL and not cine.small_animal:
            cause += ", or say that this is a small animal"
    return Calibration(None, f"the calibration is ignored: {cause}")


def resolve_calibration(cine: Cine, endocardium: ArrayLike, closed: bool = False) -> Calibration:
    """Run `check_calibration` for one loop whose ``endocardium`` (T, P, 2) is on the host."""
    if cine.spacing is None:
        return Calibration(None)
    contours = torch.from_numpy(np.array(endocardium, np.float32))[None]
    status, extents = check_calibration(
        contours,
        torch.ones(contours.shape[:2], dtype=torch.bool),
        torch.tensor([cine.spacing]),
        closed,
        stack_regions([cine]),
        torch.tensor([bool(cine.small_animal)]),
    )
    return describe_calibration(cine, int(status), extents[0].tolist())
