"""The explicit cyclic 2D+t shape model (Casero 5.2), in ventricle coordinates."""

from collections.abc import Mapping, Sequence, Sized
from dataclasses import dataclass

import torch
from torch import Tensor

from echotorch.core.errors import InputError
from echotorch.core.landmark_layout import LandmarkLayout
from echotorch.core.validation import Values, as_array, as_samples, to_numeric_tensor
from echotorch.shape.dimension import Criterion, choose_modes
from echotorch.shape.pca import pca
from echotorch.shape.phase import evaluate_fourier_series, regress_on_phase
from echotorch.shape.pose import compute_ventricle_pose
from echotorch_kernels import procrustes, similarity

# A Gaussian-process covariance is added to every model, so that a few patients do not make it rigid.
_REGULARISER_STD, _REGULARISER_LENGTH_SCALE = 0.008, 0.25
_ANATOMICAL_TOLERANCE = 0.1  # of the wall thickness: 1.5 pixels of a wall 15 thick at end-diastole


@dataclass(frozen=True)
class ShapeModel:
    """shape = series(phase) + coefficients @ modes (5.8).

    Attributes:
        series: the mean shape's Fourier coefficients over phase, (1 + 2 harmonics, L, 2).
        modes: orthogonal, each one standard deviation long, (K, L, 2).
        motion: covariance of the coefficients' change over half a cycle, (K, K).
        layout: the order of the L landmarks.
    """

    series: Tensor
    modes: Tensor
    motion: Tensor
    layout: LandmarkLayout

    def to_tensors(self) -> dict[str, Tensor]:
        """Return the tensors under their keys in a model file."""
        return {"series": self.series, "modes": self.modes, "motion": self.motion}

    @classmethod
    def from_tensors(cls, tensors: Mapping[str, Tensor], contour_size: int) -> "ShapeModel":
        """Return the model that `to_tensors` stored, which has ``contour_size`` landmarks on each contour."""
        # The file does not store the layout, so it is recovered here, once.
        layout = LandmarkLayout(contour_size, has_atrium=tensors["series"].shape[1] > 2 * contour_size)
        return cls(series=tensors["series"], modes=tensors["modes"], motion=tensors["motion"], layout=layout)

    def shapes(self, phases: Tensor, coefficients: Tensor) -> Tensor:
        """Return the shapes (F, L, 2) at ``phases`` (F,), for the leading ``coefficients`` (F, k)."""
        deformation = torch.einsum("fk,kpd->fpd", coefficients, self.modes[: coefficients.shape[1]])
        return evaluate_fourier_series(self.series, phases) + deformation

    def coefficients(self, phases: Tensor, shapes: Tensor) -> Tensor:
        """Return the least-squares coefficients (F, K) of aligned ``shapes`` at ``phases`` (F,) (5.15a)."""
        modes = self.modes.flatten(1)
        return (
            (shapes - evaluate_fourier_series(self.series, phases)).flatten(1)
            @ modes.T
            / modes.square().sum(1)
        )


def align_cycles(cycles: Sequence[Values]) -> list[Tensor]:
    """Procrustes-align ``cycles``, each (L, P, 2), by their mean shapes, which preserves motion (5.10)."""
    parts = [torch.from_numpy(as_array("a loop's shapes", cycle)).double() for cycle in cycles]
    if any(part.ndim != 3 or part.shape[2] != 2 for part in parts):
        raise InputError(f"each loop's shapes must be (L, P, 2), not {[tuple(part.shape) for part in parts]}")
    as_samples([part[0] for part in parts], 1)
    lengths = [len(part) for part in parts]
    aligned, _ = procrustes.over_cycles(
        torch.cat(parts), torch.repeat_interleave(torch.tensor(lengths)), len(parts)
    )
    return list(aligned.split(lengths))


def validate_phases(cycles: Sequence[Sized], phases: Sequence[Values]) -> Tensor:
    """Return the concatenated ``phases`` of all ``cycles``, after checking that each shape has one."""
    parts = [to_numeric_tensor("the phases", each).detach().double() for each in phases]
    if [part.shape for part in parts] != [(len(cycle),) for cycle in cycles]:
        raise InputError(
            f"each loop needs one phase for each of its shapes: the loops have {[len(c) for c in cycles]} "
            f"shapes, but their phases have shapes {[tuple(part.shape) for part in parts]}"
        )
    return torch.cat(parts)


def _compute_principal_modes(
    mean: Tensor, residuals: Tensor, modes: int, correlation: bool
) -> tuple[Tensor, Tensor]:
    """Return the standard deviations (K,) and the orthonormal axes (K, 2L) of ``residuals``."""
    correlations = torch.exp(-0.5 * (torch.cdist(mean, mean) / _REGULARISER_LENGTH_SCALE).square())
    regulariser = _REGULARISER_STD**2 * torch.kron(correlations, torch.eye(2))
    components = pca(residuals.flatten(1), modes, correlation=correlation, slack=regulariser.numpy())
    deviations, axes = (
        torch.from_numpy(components.variances**0.5),
        torch.from_numpy(components.axes * components.scale),
    )
    if correlation:
        # The fit needs orthogonal modes, and these span the same space with the same covariance.
        _, deviations, axes = torch.linalg.svd(deviations[:, None] * axes, full_matrices=False)
    return deviations, axes


def train_shape_model(
    cycles: Sequence[Tensor],
    phases: Sequence[Tensor],
    closed: bool,
    modes: int | Criterion,
    harmonics: int,
    correlation: bool = False,
    layout: LandmarkLayout | None = None,
) -> ShapeModel:
    """Build the model from each loop's shapes (L, 2P, 2) and phases (L,).

    The shapes are regressed on the harmonics, and the modes are the principal components of what is
    left. Unlike 5.9, that holds for several harmonics and for labels at ED and ES alone.

    Args:
        modes: their number, or the criterion that chooses it.
        correlation: take the modes from the correlation matrix.
        layout: the order of the landmarks; by default two contours and no atrium.
    """
    if not len(cycles):
        raise InputError("a shape model needs at least one loop, but cycles is empty")
    layout = layout or LandmarkLayout(cycles[0].shape[-2] // 2)
    # Only the ventricles are aligned, and each atrium gets its ventricle's transform.
    ventricles, all_phases = (
        [layout.get_ventricle(cycle) for cycle in cycles],
        validate_phases(cycles, phases),
    )
    poses = similarity.estimate(torch.cat(ventricles).double(), torch.cat(align_cycles(ventricles)))
    aligned = similarity.apply(poses, torch.cat(list(cycles)).double())
    mean = layout.get_ventricle(regress_on_phase(all_phases, aligned, harmonics)[0])
    # A ring has no long axis, so it keeps its mean orientation in the images.
    upright = torch.cat(
        [
            similarity.apply(similarity.invert(compute_ventricle_pose(c.mean(0), closed)), c)
            for c in ventricles
        ]
    )
    aligned = similarity.apply(similarity.estimate(mean, upright.mean(0).double()), aligned)
    series = regress_on_phase(all_phases, aligned, harmonics)
    # Drop trailing harmonics that the labelled phases leave at zero; they would only cost time.
    last_term = int(series.flatten(1).any(1).nonzero().max())
    series = series[: (last_term + 1) // 2 * 2 + 1]
    residuals = aligned - evaluate_fourier_series(series, all_phases)
    if isinstance(modes, str):
        inner, outer = layout.get_ventricle(evaluate_fourier_series(series, series.new_zeros(1))[0]).chunk(2)
        tolerance = _ANATOMICAL_TOLERANCE * float((outer - inner).norm(dim=1).median())
        modes = choose_modes(residuals, modes, tolerance=tolerance, correlation=correlation)
    deviations, axes = _compute_principal_modes(series[0], residuals, modes, correlation)
    coefficients = (residuals.flatten(1) @ axes.T / deviations).split([len(cycle) for cycle in cycles])
    # Pair each frame with the one nearest to half a cycle away.
    opposite = [((p[:, None] - p) % 1 - 0.5).abs().argmin(1) for p in phases]
    changes = torch.cat([b - b[other] for b, other in zip(coefficients, opposite, strict=True)])
    motion = changes.T @ changes / len(changes) + 0.1 * torch.eye(len(axes))
    scaled_modes = (axes * deviations[:, None]).unflatten(1, (-1, 2))
    return ShapeModel(series=series.float(), modes=scaled_modes.float(), motion=motion.float(), layout=layout)
