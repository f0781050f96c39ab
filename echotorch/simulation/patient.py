"""The parameters that all views of a simulated patient share: ventricle size, beat and lesion."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from echotorch.core.errors import InputError
from echotorch.core.validation import check_choice

# Clockwise in the short axis, from the inferoseptal insertion of the right ventricle.
WALL_NAMES = ("inferoseptal", "anteroseptal", "anterior", "anterolateral", "inferolateral", "inferior")
LEVELS = ("apical", "mid", "basal")
# The fraction of normal contraction that is lost. Above 1, the wall bulges.
CONTRACTION_LOSSES = {"hypokinetic": 0.6, "akinetic": 1.0, "dyskinetic": 1.4}
# The maximum ejection fraction that the other segments can compensate to.
MAX_EJECTION_FRACTIONS = {"hypokinetic": 80, "akinetic": 65, "dyskinetic": 50}


@dataclass(frozen=True)
class Lesion:
    """One segment that contracts less than the rest. It shows in the views that cut it."""

    wall: str
    level: str = "mid"
    severity: str = "hypokinetic"

    def __post_init__(self) -> None:
        for name, known in (("wall", WALL_NAMES), ("level", LEVELS), ("severity", CONTRACTION_LOSSES)):
            check_choice(f"lesion {name}", getattr(self, name), known)

    def get_contraction_loss(self, wall: str, level: str) -> float:
        """Return the fraction of contraction that the segment at ``wall`` and ``level`` loses."""
        return CONTRACTION_LOSSES[self.severity] if (wall, level) == (self.wall, self.level) else 0.0


LesionOption = Lesion | Literal["random"] | None


@dataclass(frozen=True)
class Patient:
    """One heart. Lengths are in mm at end-diastole."""

    ejection_fraction: float
    heart_rate: float
    lesion: Lesion | None
    length: float
    radius: float
    thickness: float
    longitudinal_ratio: float  # longitudinal over radial shortening
    atrial_kick: float  # fraction of the filling


def sample_patient(
    seed: int, ejection_fraction: float | None, heart_rate: float | None, lesion: LesionOption
) -> Patient:
    """Return the patient of ``seed``. A given ``ejection_fraction``, ``heart_rate`` or ``lesion`` overrides.

    Every value is sampled regardless, so that overriding one does not shift the random sequence.
    """
    random = np.random.default_rng([seed, 0])
    max_fraction = MAX_EJECTION_FRACTIONS[lesion.severity if isinstance(lesion, Lesion) else "hypokinetic"]
    if ejection_fraction is not None and ejection_fraction > max_fraction:
        raise InputError(
            f"ejection_fraction can be at most {max_fraction} with this lesion, not {ejection_fraction}"
        )
    sampled_fraction, sampled_rate = random.uniform(20, min(75, max_fraction)), random.uniform(50, 110)
    sampled_lesion = Lesion(WALL_NAMES[random.integers(6)], LEVELS[random.integers(3)])
    diseased = random.random() < 0.3
    fraction = sampled_fraction if ejection_fraction is None else float(ejection_fraction)
    dilation = max(0.0, 55 - fraction) / 35  # failing ventricles are larger and rounder
    length = random.uniform(70, 94) * (1 + 0.08 * dilation)
    return Patient(
        ejection_fraction=fraction,
        heart_rate=sampled_rate if heart_rate is None else float(heart_rate),
        lesion=(sampled_lesion if diseased else None) if isinstance(lesion, str) else lesion,
        length=length,
        radius=length * (random.uniform(0.24, 0.31) + 0.04 * dilation),
        thickness=random.uniform(7, 12),
        longitudinal_ratio=random.uniform(0.5, 0.7),
        atrial_kick=random.uniform(0.15, 0.3),
    )


def count_systolic_frames(heart_rate: float, frames: int) -> int:
    """Return the steps from ED to ES in a beat of ``frames``. Their fraction grows with ``heart_rate``."""
    systolic_fraction = min(0.37 * (heart_rate / 60) ** 0.5, 0.6)
    return max(1, round(systolic_fraction * frames))


def compute_contraction(
    phase: NDArray[np.float64], systole: float, atrial_kick: float
) -> NDArray[np.float64]:
    """Return 0 at ED and 1 at ES, through ejection, rapid filling, diastasis and the atrial kick.

    Args:
        phase: the fraction of the beat since ED, in [0, 1), (T,).
        systole: the fraction of the beat at ES.
        atrial_kick: the fraction of the filling that the atrium adds.
    """
    knots = [0, *(systole + (1 - systole) * np.array([0, 0.45, 0.72, 1]))]
    values = np.array([0, 1, atrial_kick + 0.03, atrial_kick, 0])
    stage, stage_fraction = np.divmod(np.interp(phase, knots, range(5)), 1)
    return np.asarray(np.interp(stage + (1 - np.cos(np.pi * stage_fraction)) / 2, range(5), values))
