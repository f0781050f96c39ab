"""Registration by Gauss-Newton steps on the whole field, under a bending prior; coarse to fine.

The cost is the squared residual over its local variance, which down-weights decorrelated speckle, plus a
quadratic prior that is diagonal in the cosine basis. Where the images have no texture, the prior
interpolates. The field has a node for each square cell of pixels. One pass over the pixels sums their moments
by cell, and conjugate gradients solve for the step from those sums alone.
"""

import math
from collections.abc import Callable
from functools import lru_cache, partial, reduce
from itertools import product
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import interpolate, pad

from echotorch_kernels.chunks import chunk_count, split
from echotorch_kernels.compilation import compilable
from echotorch_kernels.constants import constant
from echotorch_kernels.fields import area_change
from echotorch_kernels.filters import blur
from echotorch_kernels.graphs import retain
from echotorch_kernels.sampling import pixel_planes, sample_normalised
from echotorch_kernels.schedule import Variant, in_groups, iterate, pyramid
from echotorch_kernels.stencils import smooth

# One value per level, finest first. Coarser levels use the last value.
_CELL_SIZES = (8, 4, 4, 2)  # pixels
_STIFFNESS = (0.1, 0.45, 0.8, 2.0, 2.5)
_NOISE_FLOOR = (0.08, 0.12, 0.18, 0.27, 0.405)  # added to the local variance of every residual
_NOISE_WINDOW = (2.2, 2.2, 1.1, 2.2)  # cells
_BANDWIDTH = (0.5, 0.5, 1.0)  # the fraction of the nodes' frequencies kept; the prior suppresses the rest
_CG_ITERATIONS = (6, 6, 4, 3)
# Noise inflates the gradients' products, and so shortens each step. Coarse levels have little of it.
_OVERRELAXATION = (1.4, 1.2, 1.0)

_MEMBRANE_WEIGHT, _MAGNITUDE_WEIGHT = 0.025, 1e-4  # relative to the bending term
_MIN_AREA_RATIO = 0.15


class _Level(NamedTuple):
    """The constants of a level, whose h x w cells cover H x W pixels. Padding is one element on each side.

    Attributes:
        analyse: transforms planes of nodes to their lowest cosine coefficients; ``synthesise`` transforms
            back.
        window: averages planes of nodes over the noise window.
        prior: the weight on each coefficient of x and then of y.
        moment_scales: converts `_compute_cell_moments` over the noise to the terms of a step, (6, 1, 1).
        pitch: a pixel in the coordinates of `sample_normalised` on the padded image, (2, 1, 1).
        node_positions: the padded nodes in those coordinates, (2, h + 2, w + 2).
        column_weights: interpolates a padded row of nodes at a padded row of pixels, (w + 2, W + 2).
        row_weights: the weight of the lower node in each pixel row between two nodes, (cell, 1).
        edge_distances: from each node to the image's start and to its end, in cells plus 0.5, each (2, h, w).
    """

    level_index: int
    cell: int
    analyse: Callable[[Tensor], Tensor]
    synthesise: Callable[[Tensor], Tensor]
    window: Callable[[Tensor], Tensor]
    prior: Tensor
    moment_scales: Tensor
    pitch: Tensor
    node_positions: Tensor
    column_weights: Tensor
    row_weights: Tensor
    edge_distances: tuple[Tensor, Tensor]


def _get_level_value(values: tuple[float, ...], level: int) -> float:
    return values[min(level, len(values) - 1)]


def _build_axis_operators(count: int, level: int, like: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the cosine basis of ``count`` nodes, its squared frequencies, and the noise window's matrix."""
    index = torch.arange(count, dtype=like.dtype, device=like.device)
    frequency = index[: max(math.ceil(count * _get_level_value(_BANDWIDTH, level)), 8)] * (math.pi / count)
    basis = (frequency[:, None] * (index + 0.5)).cos()
    # Smoothing the identity along both axes squares the filter.
    window = blur(torch.diag(torch.ones_like(index)), _get_level_value(_NOISE_WINDOW, level) / 2**0.5)
    return basis / basis.norm(dim=1, keepdim=True), frequency.square(), window / window.sum(1, keepdim=True)


def _make_separable_product(left: Tensor, right: Tensor, count: int) -> Callable[[Tensor], Tensor]:
    """Return a function that computes ``left @ plane @ right`` for each of a tensor's ``count`` planes."""
    lefts, right, (inner, outer) = left.expand(count, -1, -1), right.contiguous(), right.shape
    return lambda planes: lefts.bmm(planes.reshape(-1, inner).mm(right).view(count, -1, outer))


@lru_cache(maxsize=64)
@torch.inference_mode(False)
def _build_level(
    level_index: int, padded_size: torch.Size, shape: torch.Size, dtype: torch.dtype, device: torch.device
) -> _Level:
    """Build a level from the size of its padded images and the ``shape`` of the fixed batch."""
    like, cell = torch.empty((), dtype=dtype, device=device), int(_get_level_value(_CELL_SIZES, level_index))
    (y_basis, y_frequencies, y_window), (x_basis, x_frequencies, x_window) = (
        _build_axis_operators((side - 2) // cell, level_index, like) for side in padded_size
    )
    frequency_scale = (_CELL_SIZES[0] / (cell << level_index)) ** 2
    squared_frequencies = (y_frequencies[:, None] + x_frequencies).flatten().repeat(2) * frequency_scale
    penalty = squared_frequencies * (squared_frequencies + _MEMBRANE_WEIGHT) + _MAGNITUDE_WEIGHT
    nodes = pixel_planes(len(y_window) + 2, len(x_window) + 2, like)
    positions = (nodes - 0.5) * cell + 0.5
    pixels = torch.arange(padded_size[1], dtype=dtype, device=device)
    pitch = 2 / constant(padded_size[::-1], like, (2, 1, 1))
    inner_nodes = nodes[:, 1:-1, 1:-1].contiguous()
    extent = constant((shape[3], shape[2]), like, (2, 1, 1)) / (cell << level_index)
    hessian_scale = 1 / 16 / _get_level_value(_OVERRELAXATION, level_index)
    return _Level(
        level_index=level_index,
        cell=cell,
        analyse=_make_separable_product(y_basis, x_basis.T, 2 * shape[0]),
        synthesise=_make_separable_product(y_basis.T, x_basis, 2 * shape[0]),
        window=_make_separable_product(y_window, x_window.T, shape[0]),
        prior=_get_level_value(_STIFFNESS, level_index) * penalty,
        moment_scales=constant((*[hessian_scale] * 3, 1 / 4, 1 / 4, 1), like, (6, 1, 1)),
        pitch=pitch,
        node_positions=(positions + 0.5) * pitch - 1,
        column_weights=(1 - (pixels - positions[0, 0, :, None]).abs() / cell).clamp(min=0),
        row_weights=(pixels[:cell, None] + 0.5) / cell,
        edge_distances=(inner_nodes, extent + 1 - inner_nodes),
    )


def _replicate_border(images: Tensor, height: int, width: int) -> Tensor:
    """Fill ``images`` in place around the ``height`` x ``width`` pixels at (1, 1), by repeating edges."""
    images[..., :1] = images[..., 1:2]
    images[..., width + 1 :] = images[..., width : width + 1]
    images[..., :1, :] = images[..., 1:2, :]
    images[..., height + 1 :, :] = images[..., height : height + 1, :]
    return images


def _downsample_padded(images: Tensor) -> Tensor:
    """Halve padded ``images`` with the filter (1, 3, 3, 1) / 8, and pad the result."""
    return pad(smooth(images[..., 1:-1, 1:-1], (1 / 8, 3 / 8, 3 / 8, 1 / 8), 2), (1, 1, 1, 1), "replicate")


def _upsample_field(nodes: Tensor, level: _Level) -> Tensor:
    """Interpolate padded ``nodes`` (B, 2, h + 2, w + 2) at the padded pixels, (B, 2, H + 2, W + 2)."""
    wide, count, cell = (nodes @ level.column_weights).unsqueeze(3), nodes.shape[2] - 2, level.cell
    tall = torch.lerp(wide.narrow(2, 0, count + 1), wide.narrow(2, 1, count + 1), level.row_weights)
    return tall.flatten(2, 3).narrow(2, cell // 2 - 1, count * cell + 2)


@compilable
def _compute_moments(fixed: Tensor, warped: Tensor, mask: Tensor | None, count: int) -> Tensor:
    """Return the products xx, xy, yy, xr, yr and rr of four times the mean gradient and the residual.

    They are summed in ``count`` bands of rows, (B, 6, count, W). The images are padded, and ``mask`` is not.
    """
    both, r = fixed + warped, (fixed - warped)[..., 1:-1, 1:-1]
    x, y = both[..., 1:-1, 2:] - both[..., 1:-1, :-2], both[..., 2:, 1:-1] - both[..., :-2, 1:-1]
    bands = (len(r), r.shape[1], count, -1, r.shape[3])
    x, y, r = x.view(bands), y.view(bands), r.view(bands)
    wx, wy, wr = (x, y, r) if mask is None else (each * mask.unflatten(2, (count, -1)) for each in (x, y, r))
    pairs = (wx, x), (wx, y), (wy, y), (wx, r), (wy, r), (wr, r)
    return torch.stack([(a * b).sum((1, 3)) for a, b in pairs], 1)


def _compute_cell_moments(field: Tensor, chunks: list[Tensor], level: _Level, masked: bool) -> Tensor:
    """Return the sum of `_compute_moments` over each cell, (B, 6, h, w), from a level's image ``chunks``."""
    grids, cells = level.node_positions.addcmul(pad(field, (1, 1, 1, 1), "replicate"), level.pitch), []
    for images, grid in zip(chunks, grids.tensor_split(len(chunks)), strict=True):
        fixed, moving, *_ = images.split(images.shape[1] // 2, 1)
        warped = sample_normalised(moving, _upsample_field(grid, level).permute(0, 2, 3, 1), "border")
        bands = _compute_moments(
            fixed, warped, images[:, -1:, 1:-1, 1:-1] if masked else None, field.shape[2]
        )
        cells.append(bands.view(-1, level.cell).mv(constant((1,) * level.cell, field)))
    # Weight each cell by the fraction of it that lies inside both images.
    (before, after), step = level.edge_distances, 1 / level.cell
    overlap = before.add(field, alpha=step).minimum(after.sub(field.relu(), alpha=step))
    x, y = overlap.clamp(0, 1).chunk(2, 1)
    return torch.cat(cells).view(-1, 6, *field.shape[2:]) * (x * y)


def _solve_step(field: Tensor, cells: Tensor, level: _Level, prior: Tensor, noise: Tensor) -> Tensor:
    """Return the Gauss-Newton step from the moments ``cells`` and their ``noise`` floor (B, 1, 1, 1)."""
    analyse, flat, epsilon = level.analyse, (len(field), 1, -1), constant((1e-30,), field)
    cells = (cells / (level.window(cells[:, 5]).unsqueeze(1) + noise)).mul_(level.moment_scales)
    hessian_x, hessian_y, gradient = cells[:, :2], cells[:, 1:3], cells[:, 3:5]
    diagonal = prior.add(cells[:, :3:2].mean((1, 2, 3)).view(flat), alpha=0.36)
    residual = analyse(gradient).view(flat).addcmul(prior, analyse(field).view(flat), value=-1)
    direction = residual / diagonal
    residual_norm, update = epsilon.baddbmm(residual, direction.mT), torch.zeros_like(direction)
    for remaining in reversed(range(int(_get_level_value(_CG_ITERATIONS, level.level_index)))):
        x, y = level.synthesise(direction).view_as(field).chunk(2, 1)
        hessian_product = analyse((hessian_x * x).addcmul_(hessian_y, y)).view(flat).addcmul(prior, direction)
        step_length = residual_norm / epsilon.baddbmm(direction, hessian_product.mT, beta=1e10)
        update = update.addcmul(step_length, direction)
        if remaining:
            residual = residual.addcmul(step_length, hessian_product, value=-1)
            preconditioned, previous_norm = residual / diagonal, residual_norm
            residual_norm = epsilon.baddbmm(residual, preconditioned.mT)
            direction = preconditioned.addcmul(direction, residual_norm / previous_norm)
    return level.synthesise(update).view_as(field)


def _apply_update_without_folding(field: Tensor, update: Tensor, cell: float) -> Tensor:
    """Add the largest of 1, 1/2, 1/4 or 0 times ``update`` that keeps every cell clear of folding."""
    updated = field + update
    # If no derivative exceeds s, no area ratio is under 1 - 2 s. Only the CPU can test this without a stall.
    max_difference = cell * (1 - _MIN_AREA_RATIO) / 2
    if field.is_cpu and all(updated.diff(dim=d).abs_().max().item() < max_difference for d in (2, 3)):
        return updated
    step_sizes = constant((0, 0.25, 0.5, 1), field, (4, 1))
    nodes = (field + step_sizes[..., None, None, None] * update) / cell
    along_x, along_y = nodes[..., 1:] - nodes[..., :-1], nodes[..., 1:, :] - nodes[..., :-1, :]
    # Within a bilinear cell, the area ratio is smallest at a corner.
    corners = product((along_x[..., 1:, :], along_x[..., :-1, :]), (along_y[..., 1:], along_y[..., :-1]))
    areas = reduce(torch.minimum, [area_change(x, y) for x, y in corners]).amin((2, 3))
    allowed = areas >= (0.8 * areas[0]).clamp(max=_MIN_AREA_RATIO)
    return field + update * (step_sizes * allowed).amax(0)[:, None, None, None]


def _build_finest_level(fixed: Tensor, moving: Tensor, mask: Tensor | None, count: int) -> Tensor:
    """Stack the fixed and moving channels and any mask, padded to whole cells on ``count`` levels."""
    (batch, channels, height, width), unit = (
        fixed.shape,
        int(_get_level_value(_CELL_SIZES, count - 1)) << count - 1,
    )
    planes = 2 * channels + (mask is not None)
    images = fixed.new_empty(batch, planes, height + -height % unit + 2, width + -width % unit + 2)
    inner = images[..., 1 : height + 1, 1 : width + 1]
    # Subtracting one grey level makes a constant image exactly zero, so rounding errors cause no motion.
    inner[:, :channels], inner[:, channels : 2 * channels] = fixed, moving
    inner[:, : 2 * channels].unflatten(1, (2, -1)).sub_(fixed[:, None, :, :1, :1])
    if mask is not None:
        inner[:, -1:] = mask
    return _replicate_border(images, height, width)


def _sum_products(a: Tensor, b: Tensor) -> Tensor:
    return (a * b).sum((1, 2, 3), keepdim=True)


def _compute_pair_variance(images: Tensor, channels: int) -> Tensor:
    """Return the masked variance (B, 1, 1, 1) of both images about the fixed image's mean."""
    pair, mask = images.tensor_split([2 * channels], 1)
    weight = mask if mask.numel() else torch.ones_like(images[:1, :1])
    total = channels * weight.sum((1, 2, 3), keepdim=True).clamp(min=1e-6)
    centred = pair - _sum_products(pair[:, :channels], weight) / total
    return _sum_products(centred.square(), weight) / (2 * total) + 1e-12


def _register(settings: Variant, fixed: Tensor, moving: Tensor, mask: Tensor | None, out: Tensor) -> None:
    (channels, height, width), count = fixed.shape[1:], len(settings.iterations)
    chunks = chunk_count(len(fixed), fixed[0])
    finest = [
        _build_finest_level(f, m, weights, count) for f, m, weights in split(chunks, fixed, moving, mask)
    ]
    levels = pyramid(finest, _downsample_padded, max(count, 2), channels)
    variance = channels * torch.cat([_compute_pair_variance(images, channels) for images in levels[1]])
    field = fixed.new_zeros(len(fixed), 2, 1, 1)

    def step(level: _Level, prior: Tensor, noise: Tensor, field: Tensor) -> Tensor:
        cells = _compute_cell_moments(field, levels[level.level_index], level, mask is not None)
        return _apply_update_without_folding(
            field, _solve_step(field, cells, level, prior, noise), level.cell
        )

    for level_index, steps in reversed(list(enumerate(settings.iterations))):
        level = retain(
            _build_level(
                level_index, levels[level_index][0].shape[2:], fixed.shape, fixed.dtype, fixed.device
            )
        )
        prior, noise = (
            settings.stiffness * level.prior,
            level.cell**2 * _get_level_value(_NOISE_FLOOR, level_index) * variance,
        )
        field = interpolate(2 * field, level.edge_distances[0].shape[1:], mode="bilinear")
        field = iterate(partial(step, level, prior, noise), field, steps, settings)
    for target, nodes in split(chunks, out, pad(field, (1, 1, 1, 1), "replicate")):
        target.copy_(_upsample_field(nodes, level)[..., 1 : height + 1, 1 : width + 1])


def variational(fixed: Tensor, moving: Tensor, settings: Variant, mask: Tensor | None = None) -> Tensor:
    """Estimate the displacement u with ``fixed(p) ~ moving(p + u(p))`` by Gauss-Newton steps.

    Args:
        fixed: (B, C, H, W).
        moving: (B, C, H, W), of the same dtype or uint8.
        settings: only ``iterations``, ``tolerance``, ``patience`` and ``stiffness`` apply.
        mask: the weight of each pixel of ``fixed``, from 0 to 1, (B, 1, H, W).

    Returns:
        u, (B, 2, H, W).

    Examples:
        >>> waves = (torch.arange(33.0) / 3).sin().expand(1, 1, 32, -1)
        >>> field = variational(waves[..., 1:], waves[..., :-1], Variant(iterations=(3, 3)))
        >>> round(field[0, 0, 16, 16].item(), 1)
        1.0
    """
    return in_groups(_register, fixed, moving, mask, settings)
