"""Checks of contours and ejection fractions, against the simulator's truth and against the CPU's."""

from collections.abc import Sequence
from typing import Protocol

import numpy as np
import torch
from numpy.typing import NDArray

from echotorch.bench.trial import Trial
from echotorch.shape.outline import rasterise_labels
from echotorch.simulation import Simulation

MAX_CONTOUR_DIFFERENCE = 0.1  # pixels, the mean over the landmarks of one loop
MAX_EF_DIFFERENCE = 0.3  # percentage points
MAX_DICE_LOSS = 0.15

Landmarks = NDArray[np.float32]


class HasContours(Protocol):
    @property
    def endocardium(self) -> Landmarks: ...

    @property
    def epicardium(self) -> Landmarks: ...


def join_contours(result: HasContours) -> Landmarks:
    """Return the endocardium followed by the epicardium, (..., 2 P, 2)."""
    return np.concatenate([result.endocardium, result.epicardium], axis=-2)


def check_against_truth(trial: Trial, landmarks: Landmarks, loop: Simulation) -> None:
    """Record the mean error of ``landmarks`` (T, 2 P, 2), and check the cavity's overlap with the truth."""
    trial.record(error=np.linalg.norm(landmarks - join_contours(loop), axis=-1).mean(), unit="px")
    expected = loop.masks() == 1
    actual = rasterise_labels(torch.from_numpy(landmarks), False, expected.shape[1:]).numpy() == 1
    dice = 2 * (actual & expected).sum() / (actual.sum() + expected.sum())
    trial.check_below("dice_loss", 1 - dice, MAX_DICE_LOSS)


def check_contours_against_cpu(trial: Trial, actual: Landmarks, expected: Landmarks) -> None:
    """Check the loop with the largest mean distance between landmarks (B, T, P, 2)."""
    distances = np.linalg.norm(actual - expected, axis=-1)
    trial.check_below("px_from_cpu", distances.mean((1, 2)).max(), MAX_CONTOUR_DIFFERENCE)
    trial.record(max_px_from_cpu=distances.max())


def check_ef_against_cpu(
    trial: Trial, actual: Sequence[float | None], expected: Sequence[float | None]
) -> None:
    """Check the largest difference between ejection fractions. One that is withheld fails the row."""
    if not expected or len(actual) != len(expected) or None in (*actual, *expected):
        trial.record_failure(f"ejection fractions are {actual[:4]}, and the CPU's are {expected[:4]}")
        return
    trial.check_below("ef_from_cpu", np.abs(np.array(actual) - np.array(expected)).max(), MAX_EF_DIFFERENCE)
