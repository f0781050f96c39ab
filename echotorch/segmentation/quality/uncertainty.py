"""The calibrated relation between the tissue network's uncertainty and its error against an expert."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, TypeVar

import numpy as np
from numpy.typing import NDArray

if TYPE_CHECKING:  # the command line imports this module, and `--help` must not load torch
    from torch import Tensor

FloatArray = TypeVar("FloatArray", "Tensor", NDArray[Any])

COVERAGE = 0.9  # of the intervals
MAX_EF_INTERVAL_WIDTH = (
    35.0  # points of ejection fraction: a wider interval spans normal and severely reduced alike
)


@dataclass(frozen=True)
class ErrorModel:
    """Calibrated on patients that the network did not train on.

    Attributes:
        intercept: of the line from a frame's `Output.indecision` to its cavity's Dice.
        slope: likewise.
        single_plane: half an interval's width, in points, for a unit of `compute_error_scale`.
        biplane: likewise, for the mean scale of two views; ``None`` if too few patients had both.
    """

    intercept: float
    slope: float
    single_plane: float
    biplane: float | None

    def predict_dice(self, uncertainty: FloatArray) -> FloatArray:
        """Return the cavity's expected Dice for each frame's ``uncertainty``."""
        dice: FloatArray = (self.intercept + self.slope * uncertainty).clip(0, 0.99)
        return dice

    def compute_margin(self, ed_uncertainty: float, es_uncertainty: float) -> float:
        """Return half the width of a single-plane EF interval, from the uncertainty at ED and ES."""
        return self.single_plane * float(
            compute_error_scale(self.predict_dice(np.array([ed_uncertainty, es_uncertainty])))
        )


def compute_error_scale(dice: FloatArray) -> FloatArray:
    """Return what a beat's EF error is proportional to, from the expected ``dice`` (..., 2) at ED and ES."""
    scale: FloatArray = 1 - dice.mean(-1)
    return scale
