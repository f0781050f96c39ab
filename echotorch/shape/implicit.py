"""The implicit 2D+t shape model (Casero 5.1): principal components of whole concatenated cycles."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from echotorch.core.errors import InputError
from echotorch.core.validation import Array, Values, as_array, as_coefficients, as_rows, validate_mode_count
from echotorch.shape.cyclic import align_cycles, validate_phases
from echotorch.shape.pca import Components, pca


def _compute_resampling_weights(source_phases: Array, target_phases: Array) -> Array:
    """Return periodic linear interpolation weights (target, source). Equal phases split their weight."""
    distinct, inverse_indices, counts = np.unique(
        (source_phases % 1).round(5), return_inverse=True, return_counts=True
    )
    hat_functions = [np.interp(target_phases, distinct, unit, period=1) for unit in np.eye(len(distinct))]
    return np.asarray((np.stack(hat_functions, axis=1) / counts)[:, inverse_indices])


@dataclass(frozen=True, eq=False)
class ImplicitModel:
    """``components`` of cycles (F, P, 2), whose frame i is at phase i / F."""

    components: Components

    def _interpolate_components(self, phases: Values, count: int) -> tuple[Array, Array]:
        """Return the mean (T, P, 2) and the axes (T, K, P, 2) at the ``phases`` of ``count`` shapes."""
        frames = len(self.components.mean)
        weights = _compute_resampling_weights(
            np.arange(frames) / frames, validate_phases([range(count)], [phases]).numpy()
        )
        mean = np.tensordot(weights, self.components.mean, 1)
        return mean, np.tensordot(weights, self.components.axes, (1, 1))

    def shapes(self, phases: Values, coefficients: Values) -> Array:
        """Return the shapes (T, P, 2) at ``phases`` (T,), for the leading ``coefficients`` (T, k) (5.14b)."""
        leading = as_coefficients(coefficients, len(self.components.axes))
        mean, axes = self._interpolate_components(phases, len(leading))
        return np.asarray(mean + np.einsum("tk,tkpd->tpd", leading, axes[:, : leading.shape[1]]))

    def coefficients(
        self, phases: Values, shapes: Values, modes: int | None = None, whole_cycle: bool = False
    ) -> Array:
        """Return the least-squares coefficients (T, K) of each aligned shape (5.14a).

        Args:
            phases: (T,).
            shapes: (T, P, 2).
            modes: the maximum number to use. A frame's axes are not orthogonal, so this also changes the
                leading coefficients.
            whole_cycle: fit one set of coefficients to all frames jointly.
        """
        rows = as_rows(shapes, self.components.mean.shape[1:])
        mean, axes = self._interpolate_components(phases, len(rows))
        axes = axes.reshape(*axes.shape[:2], -1)[:, : validate_mode_count(modes)]
        rows = rows - mean.reshape(rows.shape)
        if whole_cycle:
            return np.tile(rows.ravel() @ np.linalg.pinv(np.hstack(list(axes)), rcond=1e-8), (len(rows), 1))
        return np.asarray(np.einsum("tn,tnk->tk", rows, np.linalg.pinv(axes, rcond=1e-8)))


def train_implicit_model(
    cycles: Sequence[Values], phases: Sequence[Values], modes: int | None = None, frames: int = 16
) -> ImplicitModel:
    """Build the implicit model from the shapes of several loops.

    Each loop is resampled to ``frames`` even phases, which puts every end-diastole at the first frame and
    every end-systole at the middle one.

    Args:
        cycles: each loop's shapes, (L, P, 2).
        phases: each loop's phases, (L,).
        modes: the maximum number of modes.
        frames: the number of evenly spaced phases that each loop is resampled to. End-diastole is then the
            first frame, and end-systole the middle one.
    """
    if frames < 2 or frames % 2:
        raise InputError(f"frames must be even, so that one is at end-systole, and not {frames}")
    aligned, grid = align_cycles(cycles), np.arange(frames) / frames
    validate_phases(aligned, phases)
    resampled = [
        np.tensordot(
            _compute_resampling_weights(as_array("the phases", cycle_phases), grid), cycle.numpy(), 1
        )
        for cycle, cycle_phases in zip(aligned, phases, strict=True)
    ]
    return ImplicitModel(pca(resampled, modes))
