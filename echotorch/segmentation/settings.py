"""Hyperparameters for building and fitting a model. Lengths are fractions of the ventricle's long axis."""

from dataclasses import dataclass, replace
from typing import Literal

from echotorch.segmentation.quality.uncertainty import ErrorModel

Algorithm = Literal["inverse", "forward"]
Average = Literal["mean", "median"]
Warp = Literal["similarity", "shape", "motion"]


@dataclass(frozen=True)
class Level:
    """One resolution level of the atlas.

    Attributes:
        halvings: the number of times that the feature maps are downsampled by 2.
        band: the maximum distance of a sample from the contours.
        pitch: the distance between samples.
        modes: the number of shape modes that are fitted.
        weight: of one frame against the shape prior, as a number of independent samples.
        iterations: the maximum in each of the three steps; 0 skips the level in that step.
    """

    halvings: int
    band: float
    pitch: float
    modes: int
    weight: float
    iterations: tuple[int, int, int]


@dataclass(frozen=True)
class Settings:
    """A model's fitting schedule and quality limits.

    Attributes:
        levels: coarse to fine.
        floor: added to the atlas's variance, as a multiple of its mean.
        key_frames: the number of frames used by the steps that fit one warp to the whole cycle.
        passes: the number of repetitions of the last step at each of its levels.
        stiffness: weight of the prior on the patient's own motion.
        smoothing: the time over which that motion is smoothed, in cycles.
        tolerance: the update size that ends a step, in feature-map pixels.
        loop_agreement: the minimum mean correlation between features and atlas in a reliable fit.
        frame_agreement: the minimum correlation in a measured frame.
        errors: the calibration of the network's uncertainty, if enough patients were held out.
    """

    levels: tuple[Level, ...]
    floor: float
    key_frames: int
    passes: int
    stiffness: float
    smoothing: float
    tolerance: float
    loop_agreement: float
    frame_agreement: float
    errors: ErrorModel | None = None


LEARNED = Settings(
    levels=(Level(1, 0.14, 0.07, 8, 300, (0, 1, 0)), Level(0, 0.06, 0.04, 28, 200, (0, 0, 1))),
    floor=3.0,
    key_frames=4,
    passes=2,
    stiffness=0.05,
    smoothing=0.025,
    tolerance=0.03,
    loop_agreement=0.97,
    frame_agreement=0.92,
)
# An atrium adds landmarks to deform, and samples that divide a frame's weight. Its edge lies among the
# samples at the valve, so 1 - agreement of a good fit is about 1.5 times as large.
LEFT_HEART = replace(
    LEARNED,
    levels=(Level(1, 0.16, 0.09, 12, 360, (0, 2, 0)), Level(0, 0.06, 0.045, 32, 250, (0, 0, 1))),
    loop_agreement=0.96,
    frame_agreement=0.87,
)
INTENSITY = Settings(
    levels=(
        Level(2, 0.25, 0.09, 4, 60, (3, 1, 0)),
        Level(1, 0.16, 0.055, 10, 100, (0, 1, 2)),
        Level(0, 0.11, 0.035, 16, 150, (0, 0, 2)),
    ),
    floor=0.3,
    key_frames=4,
    passes=1,
    stiffness=0.3,
    smoothing=0.025,
    tolerance=0.1,
    loop_agreement=0.5,
    frame_agreement=0.35,
)
