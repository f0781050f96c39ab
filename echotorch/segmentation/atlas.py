"""The probabilistic atlas (Casero 4.8): feature statistics near the contours, as functions of phase."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from echotorch.core.landmark_layout import LandmarkLayout
from echotorch.segmentation.settings import Average, Level
from echotorch.shape.cyclic import ShapeModel
from echotorch.shape.outline import compute_region_polygons
from echotorch.shape.pca import pca
from echotorch.shape.phase import evaluate_fourier_series, regress_on_phase
from echotorch_kernels import similarity, tps
from echotorch_kernels.contours import distance
from echotorch_kernels.filters import pyramid
from echotorch_kernels.sampling import pixel_grid, sample, with_gradients

PHASE_BINS = 16
_VALVE_POINT_COUNT = 4
# Scales the ventricle's pitch and band: the atrium varies more, and its wall is less distinct.
_ATRIAL_PITCH_FACTOR = 1.4


def compute_phase_bins(phases: Tensor) -> Tensor:
    """Return, for each of ``phases``, the index of the nearest of `PHASE_BINS` evenly spaced phases."""
    return (phases * PHASE_BINS).round().long() % PHASE_BINS


@dataclass(frozen=True)
class Atlas:
    """One level of a view's atlas. An axis marked ``.`` holds Fourier coefficients over phase.

    Attributes:
        basis: maps a shape to its N sample points, (N, L).
        modes: the shape modes with the basis folded in, (K, 2, N).
        points: the mean shape's sample points, (., 2, N).
        mean: of each feature, or its median, (., C, N).
        log_spread: the logarithm of its standard deviation, (., C, N).
        slope: its mean gradient in ventricle coordinates, (., 2, C, N).
        textures: an active appearance model's modes (4.14): the principal components of the features'
            residuals from ``mean``, each in its own standard deviations, (M, C, N).
    """

    basis: Tensor
    modes: Tensor
    points: Tensor
    mean: Tensor
    log_spread: Tensor
    slope: Tensor
    textures: Tensor | None = None


@dataclass(frozen=True)
class ViewModel:
    """One view's shape model, its atlas at each level, and its typical pose (4,) on the feature maps."""

    shape: ShapeModel
    atlases: tuple[Atlas, ...]
    pose: Tensor


def select_ventricle_samples(atlas: Atlas, layout: LandmarkLayout) -> Tensor:
    """Return the mask (N,) of the sample points of ``atlas`` that depend on the ventricle alone."""
    return ~atlas.basis[:, layout.ventricle_size :].any(1)


def _make_sample_grid(pitch: float, like: Tensor) -> Tensor:
    """Return points (N, 2) in ventricle coordinates that cover the left heart."""
    side = round(2 / pitch)
    return (pixel_grid(side + side // 2, side, like).flatten(0, 1) - (side - 1) / 2) * pitch


def _build_sampling_basis(shape: Tensor, layout: LandmarkLayout, closed: bool, level: Level) -> Tensor:
    """Return the triple-mask basis (N, L) of grid points in a band round both walls and any atrium."""

    def is_near_walls(points: Tensor) -> Tensor:
        distances = (
            distance(polygon, points)
            for polygon in compute_region_polygons(layout.get_ventricle(shape), closed)
        )
        return torch.minimum(*distances) < level.band

    grid, landmarks = _make_sample_grid(level.pitch, shape), torch.eye(len(shape), device=shape.device)
    inner, outer = layout.get_ventricle(landmarks).chunk(2)
    if not closed:
        # Points held on the line between the hinges keep the valve straight, in the warps on both its sides.
        fractions = torch.linspace(0, 1, _VALVE_POINT_COUNT + 2, device=shape.device)[:, None]
        valve = torch.lerp(inner[-1], inner[0], fractions)
        inner, outer = torch.cat([inner, valve[1:-1]]), torch.cat([outer, valve])
    basis = tps.triple_basis(inner @ shape, outer @ shape, grid[is_near_walls(grid)]) @ torch.cat(
        [inner, outer]
    )
    if (atrium := layout.get_atrium(landmarks)) is None:
        return basis
    grid = _make_sample_grid(_ATRIAL_PITCH_FACTOR * level.pitch, shape)
    points = grid[
        (distance(atrium @ shape, grid, False) < _ATRIAL_PITCH_FACTOR * level.band) & ~is_near_walls(grid)
    ]
    return torch.cat([basis, tps.basis(atrium @ shape, points) @ atrium])


def _compute_phase_medians(phases: Tensor, values: Tensor) -> Tensor:
    """Replace each frame's ``values`` (F, ...) with the median over the frames of its phase bin."""
    bins, medians = compute_phase_bins(phases), torch.empty_like(values)
    for phase_bin in bins.unique():
        ordered = values[bins == phase_bin].sort(0).values
        medians[bins == phase_bin] = (ordered[(len(ordered) - 1) // 2] + ordered[len(ordered) // 2]) / 2
    return medians


def train_atlas(
    model: ShapeModel,
    loops: Sequence[tuple[Tensor, Tensor]],
    phases: Tensor,
    closed: bool,
    level: Level,
    floor: float,
    average: Average = "mean",
    texture_modes: int = 0,
) -> Atlas:
    """Estimate one level's feature statistics from labelled loops.

    Args:
        model: the view's shape model.
        loops: each loop's feature maps (T, C, H, W) and its shapes (T, L, 2) in map pixels.
        phases: of all their frames, concatenated.
        closed: whether the contours are rings.
        level: the resolution and sampling.
        floor: added to the variance, as a multiple of its mean.
        average: ``mean`` or ``median``.
        texture_modes: the maximum number that the fit projects out; with 0 the atlas is fixed.
    """
    basis = _build_sampling_basis(model.series[0], model.layout, closed, level)
    harmonics = len(model.series) // 2
    samples = []
    for maps, shapes in loops:
        shapes = similarity.apply(similarity.resizing(0.5**level.halvings, shapes), shapes)
        values = sample(with_gradients(pyramid(maps, level.halvings + 1)[-1]), basis @ shapes, "border")
        values = values.unflatten(1, (3, -1))
        linear_part = similarity.matrix(
            similarity.estimate(*map(model.layout.get_ventricle, (model.series[0], shapes.mean(0))))
        )
        values[:, 1:] = (linear_part.T @ values[:, 1:].flatten(2)).view_as(values[:, 1:])
        samples.append(values)
    values = torch.cat(samples)
    means = regress_on_phase(phases, values, harmonics)
    if average == "median":
        means[:, 0] = regress_on_phase(phases, _compute_phase_medians(phases, values[:, 0]), harmonics)
    residuals = values[:, 0] - evaluate_fourier_series(means[:, 0], phases)
    squares = residuals.square()
    variance_floor = floor * squares.mean((0, 2))[:, None] + 1e-6
    variance = (
        evaluate_fourier_series(regress_on_phase(phases, squares, harmonics), phases).clamp(min=0)
        + variance_floor
    )
    log_spread, textures = regress_on_phase(phases, variance.log() / 2, harmonics), None
    if texture_modes:
        whitened = residuals / evaluate_fourier_series(log_spread, phases).exp()
        textures = torch.from_numpy(pca(whitened.double(), texture_modes).axes).to(values)
    return Atlas(
        basis=basis,
        modes=(basis @ model.modes[: level.modes]).mT.contiguous(),
        points=(basis @ model.series).mT.contiguous(),
        mean=means[:, 0].contiguous(),
        log_spread=log_spread,
        slope=means[:, 1:].contiguous(),
        textures=textures,
    )
