"""A phased-array transducer: its geometry, and image formation from echoes."""

from collections.abc import Iterable
from dataclasses import dataclass
from functools import cached_property
from math import cos, radians, sin

import numpy as np
import torch
from torch import Tensor

from echotorch.simulation.scene import sample_smooth_noise
from echotorch.simulation.ventricle import LongAxis, Ventricle
from echotorch_kernels.filters import blur
from echotorch_kernels.sampling import sample

MIN_STEP_MM = 0.5  # along a beam; a larger image shows the same speckle, magnified


@dataclass(frozen=True)
class Transducer:
    """A sector with its tip at the top centre of an image of ``size`` (H, W)."""

    size: tuple[int, int]
    depth: float  # mm
    half_angle: float  # radians
    tilt: float  # radians
    origin: tuple[float, float]  # of the ventricle's coordinates, in mm from the tip

    @property
    def spacing(self) -> float:
        """The side of a pixel in mm, such that the sector just fits."""
        return self.depth * max(1 / (self.size[0] - 1), 2 * sin(self.half_angle) / (self.size[1] - 1))

    @property
    def step(self) -> float:
        """The distance between samples along a beam, in mm."""
        return max(self.spacing, MIN_STEP_MM)

    @property
    def _tip(self) -> Tensor:
        return torch.tensor([(self.size[1] - 1) / 2, 0])

    @property
    def _rotation(self) -> Tensor:
        return torch.tensor([[cos(self.tilt), sin(self.tilt)], [-sin(self.tilt), cos(self.tilt)]])

    def to_pixels(self, points: Tensor) -> Tensor:
        """Convert ``points`` (..., 2) from the ventricle's coordinates to pixels."""
        return (points @ self._rotation + torch.tensor(self.origin)) / self.spacing + self._tip

    def from_pixels(self, pixels: Tensor) -> Tensor:
        """Convert ``pixels`` (..., 2) to the ventricle's coordinates."""
        return ((pixels - self._tip) * self.spacing - torch.tensor(self.origin)) @ self._rotation.T

    @cached_property
    def _polar(self) -> tuple[Tensor, Tensor]:
        samples = round(self.depth / self.step) + 1
        angles = torch.linspace(-self.half_angle, self.half_angle, round(0.7 * samples))
        return torch.linspace(0, self.depth, samples)[:, None], angles

    @cached_property
    def beams(self) -> Tensor:
        """Every sample of every beam in the ventricle's coordinates, (samples, beams, 2)."""
        ranges, angles = self._polar
        directions = torch.stack([angles.sin(), angles.cos()], -1)
        return self.from_pixels(ranges[..., None] * directions / self.spacing + self._tip)

    def render_frames(
        self, echoes: Iterable[Tensor], random: np.random.Generator, generator: torch.Generator
    ) -> Tensor:
        """Render uint8 frames (T, H, W) from each frame's complex echoes.

        Args:
            echoes: the real and imaginary parts for each frame, (1, 2, samples, beams).
            random: the source of the scanner's settings.
            generator: the source of the clutter.
        """
        ranges, angles = self._polar
        shape = (len(ranges), len(angles))
        shadow_angle = self.half_angle * random.choice([-1, 1]) * random.uniform(0.3, 1)
        shadow = (
            1
            - random.uniform(0, 0.85) * (-(((angles - shadow_angle) / random.uniform(0.06, 0.16)) ** 2)).exp()
        )
        attenuation = (-ranges * random.uniform(0, 0.005)).exp() * (1 - 0.5 * (angles / self.half_angle) ** 4)
        gain = attenuation * shadow
        # Reverberation in the chest wall is static and obscures the apex.
        reverberation = random.uniform(0.4, 1.1) * (-ranges / random.uniform(12, 26)).exp()
        reverberation = reverberation + random.uniform(0.02, 0.08)
        clutter = (
            reverberation
            * (0.4 * sample_smooth_noise(shape, 12, generator)).exp()
            * torch.randn(2, *shape, generator=generator)
        )
        white, decibels, smoothing = random.uniform((1, 36, 0.4), (2, 50, 0.7)).tolist()

        rows, columns = (torch.arange(float(side)) for side in self.size)
        x, y = columns - self._tip[0], rows[:, None]
        beam, relative_depth = (x.atan2(y) / self.half_angle + 1) / 2, x.hypot(y) * self.spacing / self.depth
        sector = (beam >= 0) & (beam <= 1) & (relative_depth <= 1)
        # Neighbouring beams are summed below, which shifts the scan lines by half a beam.
        positions = torch.stack(
            [beam[sector] * (shape[1] - 1) - 0.5, relative_depth[sector] * (shape[0] - 1)], -1
        )

        frames = []
        for echo in echoes:
            # A point-spread function of fixed width in beams widens in mm with depth.
            focused = blur(echo * gain + clutter, 0.7)
            power = (focused[..., 1:] + focused[..., :-1]).div(2).square().sum(1, keepdim=True)
            power = blur(power, smoothing)  # the scanner's speckle reduction
            grey = 1 + 10 / decibels * (power / white**2 + 10 ** (-decibels / 10)).log10()
            frame = torch.zeros(self.size, dtype=torch.uint8)
            converted = sample(grey, positions[None], "border").clamp(0, 1)
            frame[sector] = (255 * converted**1.5)[0, 0].clamp(min=1).byte()
            frames.append(frame)
        return torch.stack(frames)


def sample_transducer(ventricle: Ventricle, size: tuple[int, int], random: np.random.Generator) -> Transducer:
    """Return a random transducer whose depth covers ``ventricle``, for images of ``size`` (H, W)."""
    patient = ventricle.patient
    if isinstance(ventricle, LongAxis):
        origin = (random.uniform(-5, 5), patient.thickness + random.uniform(13, 24))
        bottom, tilt = origin[1] + patient.length, random.uniform(-12, 8)
    else:
        outer = patient.radius + patient.thickness
        origin = (random.uniform(-5, 12), outer + random.uniform(32, 48))
        bottom, tilt = origin[1] + outer, random.uniform(-15, 15)
    depth, half_angle = bottom * random.uniform(1.2, 1.55), radians(random.uniform(36, 45))
    return Transducer(size, depth, half_angle, radians(tilt), origin)
