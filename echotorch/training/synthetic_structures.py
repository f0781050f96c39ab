"""Synthetic structures that labelled frames lack: outflow tracts, open valves, muscles and colour flow."""

import math
from typing import NamedTuple

import torch
from torch import Tensor

from echotorch.core.views import VIEWS
from echotorch.training.augmentation import RandomSampler


class Anatomy(NamedTuple):
    """The geometry of images (B, H, W). Lengths are in long axes.

    Attributes:
        positions: each pixel in ventricle coordinates, (B, H, W, 2).
        cavity: each pixel's signed distance to the cavity's outline, positive inside.
        ventricle: the signed distance to the epicardium.
        atrium: the signed distance to the atrium's outline.
        hinges: the left and the right hinge, (B, 2, 2).
    """

    positions: Tensor
    cavity: Tensor
    ventricle: Tensor
    atrium: Tensor
    hinges: Tensor


def _apply_ramp(distance: Tensor, width: float | Tensor) -> Tensor:
    """Return a ramp from 0 to 1 over ``width``, centred on the zero of ``distance``."""
    return (distance / width + 0.5).clamp(0, 1)


def _compute_masked_mean(grey: Tensor, mask: Tensor) -> Tensor:
    return (grey * mask).sum((1, 2), keepdim=True) / mask.sum((1, 2), keepdim=True).clamp(min=1)


def _sample_speckle(grey: Tensor, sampler: RandomSampler) -> Tensor:
    """Return noise of about unit variance whose grains are elongated across the beam."""
    size = grey.shape[1], grey.shape[2]
    return sampler.sample_field(1.5, (size[0] * 3 // 4, size[1] // 3), size)


def paint_open_valve(grey: Tensor, anatomy: Anatomy, sampler: RandomSampler) -> Tensor:
    """Return ``grey`` (B, H, W) with blood instead of the closed valve, and usually open leaflets."""
    left, right = anatomy.hinges[:, :, None, None].unbind(1)
    span = (right - left).norm(dim=-1)
    (x, y), (cos, sin) = (anatomy.positions - left).unbind(-1), ((right - left) / span[..., None]).unbind(-1)
    along, height = x * cos + y * sin, x * sin - y * cos
    inset = torch.minimum(along, span - along)
    orifice = torch.where(height > 0.04, anatomy.cavity, inset) - sampler.sample_uniform(0.02, 0.06)
    band = _apply_ramp(sampler.sample_uniform(0.18, 0.32) - height, 0.1) * _apply_ramp(
        height + sampler.sample_uniform(0.08, 0.14), 0.06
    )
    pool = (anatomy.cavity > 0.08) & (height > 0.25) | (anatomy.atrium > 0.1)
    blood, grain = _compute_masked_mean(grey, pool), _sample_speckle(grey, sampler)
    spread = _compute_masked_mean(grey.diff(dim=1, prepend=grey[:, :1]).abs(), pool)
    leaflet = _compute_masked_mean(grey, (height.abs() < 0.05) & (inset > -0.05)).maximum(blood + 0.1)
    grey = torch.lerp(grey, blood + spread * grain, _apply_ramp(orifice, 0.04) * band)
    for inward, extent in ((along, 0.8), (span - along, 0.55)):
        angle, length = sampler.sample_uniform(0.7, 1.75), span * extent * sampler.sample_uniform(0.5, 1.2)
        out, off = inward * angle.cos() + height * angle.sin(), height * angle.cos() - inward * angle.sin()
        line = _apply_ramp(
            sampler.sample_uniform(0.008, 0.03) - (off - sampler.sample_normal(0.8) * out.square()).abs(),
            0.03,
        )
        shown = (
            line
            * _apply_ramp(out, 0.03)
            * _apply_ramp(length - out, 0.06)
            * sampler.sample_uniform(-0.3, 1.5).clamp(0, 1)
        )
        echo = (
            leaflet
            * sampler.sample_uniform(0.8, 1.4)
            * (1 + 0.15 * grain + 0.2 * (out * 30 + 9 * angle).sin())
        )
        grey = torch.lerp(grey, grey.maximum(echo), shown)
    return grey


def paint_papillary_muscle(grey: Tensor, anatomy: Anatomy, sampler: RandomSampler) -> Tensor:
    """Return ``grey`` (B, H, W) with a muscle along a mid wall, which by convention is part of the cavity."""
    x, y = anatomy.positions.unbind(-1)
    side = 2.0 * sampler.sample_bernoulli(0.75) - 1
    along, radius = (
        (y - sampler.sample_uniform(-0.1, 0.2)) / sampler.sample_uniform(0.1, 0.22),
        sampler.sample_uniform(0.03, 0.06),
    )
    # Its root is in the wall, and its tip stands off it towards the valve.
    middle = radius + sampler.sample_uniform(0, 0.04) + along * sampler.sample_uniform(0.01, 0.06)
    body = 1 - along.square() - ((anatomy.cavity - middle) / radius).square()
    beside = (x * side > 0) & (along.abs() < 1)
    wall = _compute_masked_mean(grey, beside & (anatomy.cavity < 0) & (anatomy.ventricle > 0))
    echo = wall * sampler.sample_uniform(0.9, 1.35) * (1 + 0.12 * _sample_speckle(grey, sampler))
    return torch.lerp(grey, grey.maximum(echo), _apply_ramp(body, 1.0) * _apply_ramp(x * side - 0.04, 0.06))


def paint_colour_flow(grey: Tensor, anatomy: Anatomy, sampler: RandomSampler) -> Tensor:
    """Return ``grey`` (B, H, W) with flat patches in the blood, as the readers leave colour Doppler."""
    size = grey.shape[1], grey.shape[2]
    bleed = sampler.sample_uniform(-0.04, 0.03) + sampler.sample_field(0.015, (12, 8), size)
    blood = (anatomy.cavity.maximum(anatomy.atrium) > -bleed.clamp(max=0.04)) & (
        anatomy.positions[..., 1] > sampler.sample_uniform(-0.5, 0.3)
    )
    speed = torch.where(
        sampler.sample_bernoulli(0.5),
        sampler.sample_field(1.5, (32, 20), size),
        sampler.sample_field(1.5, (9, 7), size),
    )
    level = _compute_masked_mean(grey, anatomy.cavity > 0.05) * sampler.sample_uniform(0.5, 1.05)
    return torch.where(blood & (speed.abs() > sampler.sample_uniform(0.1, 1)), level, grey)


def paint_outflow_tract(
    grey: Tensor, positions: Tensor, views: Tensor, sampler: RandomSampler
) -> tuple[Tensor, Tensor]:
    """Paint a bright-walled vessel that leaves the base, as in three- and five-chamber views.

    Args:
        grey: the images, (B, H, W).
        positions: each pixel in ventricle coordinates, (B, H, W, 2).
        views: each image's index in `VIEWS`, (B, 1, 1). In a four-chamber view the vessel is on the septal
            side.
        sampler: the source of randomness.

    Returns:
        The images, and the vessel's side (B, 1, 1): -1 for left, 1 for right.
    """
    side, size = (
        torch.where(views == VIEWS.index("4ch"), -1, sampler.sample_sign()),
        (grey.shape[1], grey.shape[2]),
    )
    x, y = (
        positions[..., 0] * side - sampler.sample_uniform(0.06, 0.2),
        positions[..., 1] - sampler.sample_uniform(0.25, 0.45),
    )
    angle = sampler.sample_uniform(0.15, 0.9)
    along, across = x * angle.sin() + y * angle.cos(), x * angle.cos() - y * angle.sin()
    valve = along - sampler.sample_uniform(0.15, 0.35)
    radius = sampler.sample_uniform(0.08, 0.13) + sampler.sample_uniform(0, 0.05) * (
        1 - (valve / 0.15 - 0.7).square()
    ).clamp(min=0)
    edge = (across - sampler.sample_normal(0.2) * along.square()).abs() - radius
    extent = ((along + 0.1) / 0.1).clamp(0, 1) * ((sampler.sample_uniform(0.4, 1) - along) / 0.15).clamp(0, 1)
    radial = positions.square().sum(-1)
    blood = _compute_masked_mean(grey, radial < 0.02)
    bright = (grey * (radial < 0.5)).amax((1, 2), keepdim=True) * sampler.sample_uniform(0.45, 0.9)
    texture = 1 + sampler.sample_field(0.2, (20, 24), size) + sampler.sample_normal(0.08, size)
    echo = torch.maximum(blood, bright * (texture + sampler.sample_field(0.25, (8, 8), size)))
    wall = (1 - (edge - 0.04).abs() / sampler.sample_uniform(0.04, 0.08)).clamp(0, 1) * (along / 0.15).clamp(
        0, 1
    )
    cusps = (1 - valve.abs() / 0.04).clamp(min=0) * sampler.sample_uniform(-0.5, 0.9).clamp(min=0)
    grey = torch.lerp(grey, torch.maximum(grey, echo), wall * extent)
    lumen = torch.lerp(blood * texture, echo, cusps)
    return torch.lerp(grey, lumen, (0.5 - edge / 0.04).clamp(0, 1) * extent), side


def generate_non_cardiac_images(bearing: Tensor, depth: Tensor, sampler: RandomSampler) -> Tensor:
    """Return noise, uniform tissue, ringing in air or lung lines at ``bearing`` and ``depth`` (B, H, W)."""
    size = depth.shape[1], depth.shape[2]
    noise = sampler.sample_field(1, (5, 7), size) * sampler.sample_uniform(0, 0.15) + sampler.sample_normal(
        1, size
    ) * sampler.sample_uniform(0, 0.15)
    ringing = (-depth / sampler.sample_uniform(0.03, 0.5)).exp() * sampler.sample_uniform(0, 1)
    pleura = sampler.sample_uniform(0.1, 0.3)
    repeats = (math.pi * depth / pleura).cos() ** 20 * (-2 * depth).exp() * sampler.sample_bernoulli(0.4)
    comets = sum(
        (bearing * sampler.sample_uniform(3, 25) + sampler.sample_uniform(0, 7)).cos() for _ in range(3)
    ) * (depth > pleura)
    return (
        sampler.sample_uniform(0, 0.5)
        + noise
        + ringing
        + repeats
        + 0.1 * comets * sampler.sample_bernoulli(0.4)
    )
