"""The results of tracking: wall points, and their strain as a whole line and in six segments."""

from dataclasses import dataclass
from typing import Literal

import numpy as np
from numpy.typing import NDArray

from echotorch.shape.strain import SEGMENT_COUNT

StrainMethod = Literal["speckle", "contour"]
Curve = NDArray[np.float64]

_LEVELS = ("basal", "mid", "apical")


@dataclass(frozen=True, eq=False)
class Segment:
    """One sixth of the tracked line.

    Attributes:
        name: its level and wall, its level and side of the image, or its number.
        points: the indices of the points that lie on it or bound it.
        quality: the mean quality of those points.
        strain: percent since the reference frame, (T,); ``None`` if withheld.
        end_systolic: the median over beats of the change from ED to ES, in percent; ``None`` if withheld.
    """

    name: str
    points: tuple[int, ...]
    quality: float
    strain: Curve | None
    end_systolic: float | None


@dataclass(frozen=True, eq=False)
class Tracking:
    """Wall points through one loop, and their strain where it is reliable. Shortening is negative.

    Attributes:
        method: the source of the points and the strain: ``speckle`` tracking or the fitted ``contour``.
        closed: whether the points form a ring.
        points: (T, P, 2), in pixels of the input.
        quality: for each point (P,), from 0 (lost or outside the sector) to 1.
        frame: the reference frame, on which the points were seeded.
        contractions: the (ED, ES) frames.
        strain: of the whole line, in percent since the reference frame, (T,); ``None`` if withheld.
        global_strain: the median over beats of the change from ED to ES, in percent; ``None`` if withheld.
        segments: in the order of the points. Fewer than seven points have none.
        reasons: why the strain is withheld.
        notes: caveats that do not withhold the strain.
        sector: the outline of the ultrasound sector, (V, 2).
        contradicted: whether the speckle was well tracked, and moved far less than the fitted contours.
    """

    method: StrainMethod
    closed: bool
    points: NDArray[np.float32]
    quality: NDArray[np.float32]
    frame: int
    contractions: tuple[tuple[int, int], ...]
    strain: Curve | None
    global_strain: float | None
    segments: tuple[Segment, ...]
    reasons: tuple[str, ...]
    notes: tuple[str, ...]
    sector: NDArray[np.float32]
    contradicted: bool = False

    @property
    def reliable(self) -> bool:
        """Whether the strain is reported. The points are always reported."""
        return not self.reasons

    @property
    def kind(self) -> str:
        """The direction of the strain."""
        return "circumferential" if self.closed else "longitudinal"


def list_segment_names(walls: tuple[str, str] | None) -> list[str]:
    """Return the six names from the left hinge to the right, or numbered names if ``walls`` is ``None``."""
    if walls is None:
        return [f"segment {number + 1}" for number in range(SEGMENT_COUNT)]
    return [f"{level} {walls[0]}" for level in _LEVELS] + [f"{level} {walls[1]}" for level in _LEVELS[::-1]]
