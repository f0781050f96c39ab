"""The demons loop (Gondle 3.2): smooth the field, warp, compute forces and update, coarse to fine."""

from collections.abc import Iterable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from echotorch_kernels.chunks import chunk_count, split
from echotorch_kernels.compilation import compilable
from echotorch_kernels.constants import constant
from echotorch_kernels.fields import compose, exponential, identity
from echotorch_kernels.forces import Push, State, Terms
from echotorch_kernels.schedule import Variant, in_groups, iterate, pyramid
from echotorch_kernels.stencils import Weights, gaussian_taps, smooth
from echotorch_kernels.tables import Table, look_up, packed

_DOWNSAMPLING_TAPS = tuple(tap / 32 for tap in (2, 5, 9, 9, 5, 2))


class _DemonsLevel(NamedTuple):
    """The constants of one pyramid level.

    Attributes:
        images: the fixed channels, the moving channels and the mask, (B, 2C + 1, H, W).
        table: the moving channels, packed for `look_up`.
        terms: the result of `Force.prepare`.
        grid: the position of each pixel, (2, H, W).
        half_size: half the width and height of the images without their padding.
        taps: for diffusion, for fluid smoothing and for the window.
    """

    images: Tensor
    table: Table
    terms: Terms
    grid: Tensor
    half_size: Tensor
    taps: tuple[Weights, ...]


def _stack_planes(planes: Iterable[Tensor]) -> Tensor:
    """Stack planes (B, 1, H, W) as channels. `torch.cat` may be compiled to a channels-last layout."""
    return torch.stack([plane[:, 0] for plane in planes], 1)


def _update_field(level: _DemonsLevel, push: Push, diffeomorphic: bool, field: Tensor) -> Tensor:
    # Counting the channels makes their number a constant of the graph.
    (diffusion, fluid, window), channels = level.taps, len(level.images.unbind(1)) // 2
    fixed, moving, mask = level.images.split([channels, channels, 1], 1)
    blur_plane = partial(smooth, columns=level.grid[0])
    smoothed = blur_plane(field[:, :1], diffusion), blur_plane(field[:, 1:2], diffusion)
    warped, planes, positions = look_up(moving, level.table, smoothed, level.grid)
    # A pixel that maps outside the moving image gets zero weight.
    x_excess, y_excess = (
        (p - (level.half_size[n] - 0.5)).abs_().sub_(level.half_size[n]) for n, p in enumerate(positions)
    )
    weight = torch.where(x_excess.maximum(y_excess) < 0, mask, 0)
    forces = push(State(fixed, warped, weight, window), level.terms)
    update = [blur_plane(force, fluid) for force in forces]
    if diffeomorphic:
        return compose(exponential(_stack_planes(update), 2), _stack_planes(planes))
    return _stack_planes([planes[0] + update[0], planes[1] + update[1]])


_compiled_update_field = compilable(_update_field, clamped=True)


def _standardise_images(fixed: Tensor, moving: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return a level's ``images`` at about unit masked variance, and their mean and scale (B, 2, 1, 1)."""
    weight = mask / (fixed.shape[1] * mask.sum((1, 2, 3), keepdim=True)).clamp(min=1e-6)
    mean = (fixed * weight).sum((1, 2, 3), keepdim=True)
    fixed, moving = fixed - mean, moving - mean
    power = (fixed * fixed).addcmul_(moving, moving).mul_(weight).sum((1, 2, 3), keepdim=True)
    scale = (power / 2 + 1e-12).rsqrt()
    images = torch.cat([fixed * scale, moving * scale, mask.expand(len(fixed), -1, -1, -1)], 1)
    return images, torch.cat([mean, scale], 1)


def _pad_for_pyramid(images: Tensor, top_level: int) -> Tensor:
    """Pad a level's ``images`` to a multiple of ``2**top_level``, with a zero mask in the padding."""
    height, width = images.shape[2:]
    if any(margins := (0, -width % 2**top_level, 0, -height % 2**top_level)):
        images = pad(images, margins, "replicate")
        images[:, -1, height:], images[:, -1, :, width:] = 0, 0
    return images


def _register(settings: Variant, fixed: Tensor, moving: Tensor, mask: Tensor | None, out: Tensor) -> None:
    (batch, channels, height, width), top_level = fixed.shape, len(settings.iterations) - 1
    sigmas = settings.sigma, settings.fluid, settings.window
    taps = tuple(gaussian_taps(sigma, discrete=True) for sigma in sigmas)
    chunks, tables = [], []
    for fixed_chunk, moving_chunk, mask_chunk in split(chunk_count(batch, fixed[0]), fixed, moving, mask):
        images, normalisation = _standardise_images(
            fixed_chunk,
            moving_chunk,
            torch.ones_like(fixed_chunk[:1, :1]) if mask_chunk is None else mask_chunk,
        )
        chunks.append(_pad_for_pyramid(images, top_level))
        # Coarser levels are not 8-bit, and would need a second compiled graph.
        if moving_chunk.dtype == torch.uint8 and not top_level:
            tables.append(packed(moving_chunk, normalisation))
    levels = pyramid(chunks, partial(smooth, taps=_DOWNSAMPLING_TAPS, stride=2), top_level + 1, channels)
    field = fixed.new_zeros(batch, 2, *levels[top_level][0].shape[2:])
    for level_index, iteration_count in reversed(list(enumerate(settings.iterations))):
        level_chunks = levels.pop()
        if level_index < top_level:
            field = interpolate(2 * field, scale_factor=2, mode="bilinear").contiguous()
        grid, half_size = identity(field), constant((width, height), field) / 2 ** (level_index + 1)
        for images, field_chunk in zip(level_chunks, field.tensor_split(len(level_chunks)), strict=True):
            table = tables.pop(0) if tables else packed(images[:, channels:-1])
            terms = settings.force.prepare(images[:, :channels])
            # A graph that was compiled for a view would not serve a whole tensor.
            level = _DemonsLevel(
                images.clone() if level_index else images, table, terms, grid, half_size, taps
            )
            step = partial(_compiled_update_field, level, settings.force.push, settings.diffeomorphic)
            field_chunk.copy_(iterate(step, field_chunk.clone(), iteration_count, settings))
    out.copy_(field[..., :height, :width])


def demons(fixed: Tensor, moving: Tensor, settings: Variant, mask: Tensor | None = None) -> Tensor:
    """Estimate the displacement u with ``fixed(p) ~ moving(p + u(p))`` by the demons algorithm.

    Args:
        fixed: (B, C, H, W), with at least 3 pixels a side on the coarsest level.
        moving: (B, C, H, W), of the same dtype or uint8.
        settings: the force, the smoothing, and the iterations on each level.
        mask: the weight of each pixel of ``fixed``, from 0 to 1, (B, 1, H, W).

    Returns:
        u, (B, 2, H, W).

    Examples:
        >>> waves = (torch.arange(33.0) / 3).sin().expand(1, 1, 32, -1)
        >>> round(demons(waves[..., 1:], waves[..., :-1], Variant())[0, 0, 16, 16].item(), 1)
        1.0
    """
    return in_groups(_register, fixed, moving, mask, settings)
