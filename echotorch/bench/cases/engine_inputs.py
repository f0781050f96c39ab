"""Seeded inputs for the engine's functions."""

from dataclasses import dataclass
from functools import cached_property

import torch
from torch import Tensor

from echotorch_kernels import fields, filters, stencils

VERTEX_COUNT, MODE_COUNT, CHAIN_LENGTH = 50, 20, 20
BLUR_SIGMA, BLUR_TAP_COUNT = 2.0, 17
SMOOTHING_TAPS = stencils.gaussian_taps(1.5, discrete=True)


@dataclass(frozen=True)
class EngineInputs:
    """``count`` items of each kind, in float32. Images fade to zero, so border modes do not matter."""

    count: int
    height: int
    width: int

    def draw_noise(self, *shape: int) -> Tensor:
        """Return normal samples (count, *shape), the same for the same ``shape``."""
        return torch.randn(self.count, *shape, generator=torch.Generator().manual_seed(sum(shape)))

    def _draw_smooth_images(self, channels: int, sigma: float) -> Tensor:
        y, x = (torch.hann_window(side, periodic=False) ** 2 for side in (self.height, self.width))
        values = filters.blur(self.draw_noise(channels, self.height, self.width), sigma)
        return values / values.std() * y[:, None] * x

    @cached_property
    def images(self) -> Tensor:
        return self._draw_smooth_images(1, 2)

    @cached_property
    def flow(self) -> Tensor:
        return self._draw_smooth_images(2, 12)

    @cached_property
    def grid(self) -> Tensor:
        return (fields.identity(self.flow) + self.flow).movedim(1, -1).contiguous()

    @cached_property
    def polygons(self) -> Tensor:
        angles = torch.arange(VERTEX_COUNT) * 2 * torch.pi / VERTEX_COUNT
        radii = self.height / 3 * (1 + 0.03 * self.draw_noise(VERTEX_COUNT, 1))
        return torch.stack([angles.cos(), angles.sin()], 1) * radii + self.height / 2

    @cached_property
    def moved_polygons(self) -> Tensor:
        return 0.9 * self.polygons + self.draw_noise(VERTEX_COUNT, 2)

    @cached_property
    def tangled_polygons(self) -> Tensor:
        """Every second polygon crosses itself."""
        is_tangled = (torch.arange(self.count) % 2 == 0)[:, None, None]
        return self.polygons + self.height / 30 * self.draw_noise(VERTEX_COUNT, 2) * is_tangled

    @cached_property
    def points(self) -> Tensor:
        return self.height * self.draw_noise(self.width, 2).sigmoid().clamp(0.1, 0.9)

    @cached_property
    def poses(self) -> Tensor:
        return 0.1 * self.draw_noise(4)

    @cached_property
    def vectors(self) -> Tensor:
        return self.draw_noise(self.height * self.width // 4, 37)

    @cached_property
    def banded_systems(self) -> tuple[Tensor, ...]:
        """The diagonal blocks, upper blocks and right-hand side of a block-tridiagonal system."""
        side = MODE_COUNT + 4
        upper, roots = (
            self.draw_noise(CHAIN_LENGTH, side, side),
            self.draw_noise(CHAIN_LENGTH, side, side + 1),
        )
        upper[:, -1] = 0
        return roots @ roots.mT + 20 * torch.eye(side), upper, self.draw_noise(CHAIN_LENGTH, side)

    @cached_property
    def decays(self) -> tuple[Tensor, ...]:
        """The times and noisy values of an exponential decay."""
        times = torch.linspace(0, 2, self.width).expand(self.count, -1)
        return times, 2 * (-(1.5 + self.poses[:, :1]) * times).exp() + 0.01 * self.draw_noise(self.width)

    @cached_property
    def templates(self) -> tuple[Tensor, ...]:
        """Images, poses and the fields of a `matching.Template`, as one problem of ``count`` frames."""
        mean, slope = self.draw_noise(1, self.width), self.draw_noise(2, 1, self.width)
        modes = self.draw_noise(MODE_COUNT, 2, self.width)[0]
        parts = self.images, self.poses / 10, self.points.mT.contiguous(), modes, mean, mean.exp(), slope
        return tuple(part[None] for part in parts)
