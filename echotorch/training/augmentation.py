"""Augmentations that imitate other scanners and acquisition settings."""

import math
from dataclasses import dataclass, replace

import torch
from kornia.enhance import adjust_gamma, jpeg_codec_differentiable
from kornia.filters import gaussian_blur2d
from torch import Tensor
from torch.nn.functional import interpolate

from echotorch.features.canvas import Size
from echotorch_kernels.sampling import pixel_grid


@dataclass(frozen=True)
class RandomSampler:
    """Seeded random values for a batch. Each has shape (B, 1, 1), which broadcasts over images (B, H, W)."""

    count: int
    generator: torch.Generator

    def make_subsampler(self, count: int) -> "RandomSampler":
        """Return a sampler with the same generator for a batch of ``count`` items."""
        return replace(self, count=count)

    def sample_rows(self, fraction: float) -> tuple[Tensor, "RandomSampler"]:
        """Return the indices of a random ``fraction`` of the batch, and a sampler for them."""
        order = torch.randperm(self.count, generator=self.generator, device=self.generator.device)
        count = math.ceil(fraction * self.count)
        return order[:count], self.make_subsampler(count)

    def sample_uniform(self, low: float, high: float) -> Tensor:
        """Return values that are uniform between ``low`` and ``high``."""
        draw = torch.rand(self.count, 1, 1, generator=self.generator, device=self.generator.device)
        return low + (high - low) * draw

    def sample_normal(self, std: float, size: Size = (1, 1)) -> Tensor:
        """Return zero-mean normal values (B, *``size``) with standard deviation ``std``."""
        return std * torch.randn(self.count, *size, generator=self.generator, device=self.generator.device)

    def sample_bernoulli(self, probability: float) -> Tensor:
        """Return booleans that are true with ``probability``."""
        return self.sample_uniform(0, 1) < probability

    def sample_sign(self) -> Tensor:
        """Return -1 or 1 with equal probability."""
        return 2.0 * self.sample_bernoulli(0.5) - 1

    def sample_field(self, std: float, knots: Size, size: Size) -> Tensor:
        """Return smooth noise (B, *``size``), interpolated from ``knots`` values with deviation ``std``."""
        coarse = self.sample_normal(std, knots)[:, None]
        return interpolate(coarse, size, mode="bilinear", align_corners=True)[:, 0]


def _draw_overlay_line(images: Tensor, sampler: RandomSampler) -> Tensor:
    """Add a thin bright line, solid or dashed, at any angle: a cursor, caliper, trace or line of text."""
    height, width = images.shape[1:]
    x, y = pixel_grid(height, width, images).unbind(-1)
    x, y, angle = (
        x - sampler.sample_uniform(0, width),
        y - sampler.sample_uniform(0, height),
        sampler.sample_uniform(0, math.pi),
    )
    along, across = x * angle.cos() + y * angle.sin(), y * angle.cos() - x * angle.sin()
    drawn = (along.abs() < sampler.sample_uniform(4, height)) & (
        (along * sampler.sample_uniform(0, 2)).cos() > -0.3
    )
    return torch.maximum(
        images, (1 - across.abs()) * drawn * sampler.sample_uniform(0.4, 1) * sampler.sample_bernoulli(0.12)
    )


def add_clutter_and_dropout(images: Tensor, sampler: RandomSampler) -> Tensor:
    """Return ``images`` (B, H, W) with another image's echoes as clutter, and a dropout patch."""
    size = images.shape[1], images.shape[2]
    clutter = images.roll((1, size[0] // 4, size[1] // 5), (0, 1, 2)).flip(2)
    fraction = sampler.sample_field(0.3, (4, 4), size).clamp(0, 0.6) * sampler.sample_bernoulli(0.4)
    x, y = pixel_grid(*size, images).unbind(-1)
    x, y = (
        (positions - side * sampler.sample_uniform(0.15, 0.85)) / (side * sampler.sample_uniform(0.06, 0.2))
        for positions, side in ((x, size[1]), (y, size[0]))
    )
    patch = (
        (2 - 2 * (x.square() + y.square())).clamp(0, 1)
        * sampler.sample_uniform(0.5, 1)
        * sampler.sample_bernoulli(0.3)
    )
    blood = 0.5 * images.mean((1, 2), keepdim=True)
    return torch.lerp(torch.lerp(images, clutter, fraction), torch.minimum(images, blood), patch)


def _compress_jpeg(images: Tensor, sampler: RandomSampler) -> Tensor:
    """Return ``images`` (B, H, W) after JPEG. Their pixels are coarser than a file's, so this is harsher."""
    colour = images.clamp(0, 1)[:, None].expand(-1, 3, -1, -1)
    return jpeg_codec_differentiable(colour, sampler.sample_uniform(35, 95).flatten()).mean(1)


def augment_acquisition(
    images: Tensor, bearing: Tensor, depth: Tensor, sampler: RandomSampler, dark_fraction: float
) -> Tensor:
    """Randomise the sharpness, shadows, gain, grey map, noise, compression and overlays of images.

    Args:
        images: (B, H, W), from 0 to 1.
        bearing: each pixel's angle from the probe's axis in radians, (B, H, W).
        depth: each pixel's distance from the probe, 1 at the sector's far edge, (B, H, W).
        sampler: the source of randomness.
        dark_fraction: the fraction of images that get the dark, high-contrast grey map of many scanners.
    """
    size = images.shape[1], images.shape[2]
    softened = gaussian_blur2d(images[None], 5, (1.0, 1.0))[0]
    images = torch.lerp(images, softened, sampler.sample_uniform(-0.8, 1.1) * sampler.sample_bernoulli(0.6))
    beam = torch.exp(
        -((bearing - sampler.sample_normal(0.3)) / sampler.sample_uniform(0.03, 0.16)).square().clamp(max=20)
    )
    shadow = 1 - beam * sampler.sample_uniform(0.3, 1) * sampler.sample_bernoulli(0.2) * (
        8 * (depth - sampler.sample_uniform(-0.3, 0.4))
    ).clamp(0, 1)
    gain = (
        sampler.sample_field(0.12, (4, 4), size)
        + sampler.sample_normal(0.25) * (depth - 0.5)
        + sampler.sample_normal(0.12)
    ).exp()
    images = images * shadow * gain + sampler.sample_field(0.03, (7, 6), size) * sampler.sample_bernoulli(0.4)
    dark, mean = sampler.sample_bernoulli(dark_fraction), images.mean((1, 2), keepdim=True)
    black = mean * sampler.sample_uniform(0, 1.1) * dark
    # Bedside scanners also saturate the walls.
    white = torch.where(
        dark & sampler.sample_bernoulli(0.35),
        mean + sampler.sample_uniform(0.15, 0.5),
        black.clamp(min=0.9) + 0.1,
    )
    gamma = (sampler.sample_normal(0.25) + sampler.sample_uniform(0, 0.6) * dark).exp()
    images = adjust_gamma(((images - black) / (white - black)).clamp(1e-4, 1), gamma.flatten())
    # A frame grabber raises the black level and adds noise.
    images = images + (sampler.sample_normal(1, size) + 2) * (
        sampler.sample_uniform(0, 0.025) * sampler.sample_bernoulli(0.4)
    )
    rows, subsampler = sampler.sample_rows(1 / 8)
    images[rows] = _compress_jpeg(images[rows], subsampler)
    return _draw_overlay_line(images, sampler)
