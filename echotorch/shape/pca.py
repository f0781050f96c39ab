"""Principal components of shapes, textures, or both at once (Casero 4.5, 4.11 to 4.13).

This is NumPy, whose product of a matrix with its own transpose takes half the work of torch's.
"""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from operator import iadd
from typing import Any

import numpy as np

from echotorch.core.errors import InputError
from echotorch.core.validation import (
    Array,
    Samples,
    as_coefficients,
    as_rows,
    as_samples,
    validate_mode_count,
)

_CHUNK_ELEMENTS = 1 << 17  # centred at a time, so that they are multiplied while still in the cache
# By item size: the squared norm of a sample, over its squared distance to others, at which skipping the
# centring costs float64 3 digits and float32 2 bits.
_MAX_SQUARED_OFFSET = {8: 500, 4: 2}
_MIN_LANCZOS_SIZE = 500  # from this size, Lanczos iteration finds a few eigenvectors faster


@dataclass(frozen=True, eq=False)
class Components:
    """sample = mean + scale * (coefficients @ axes) (4.3).

    Attributes:
        mean: the sample mean, (...).
        scale: each variable's standard deviation under the correlation matrix, and otherwise 1, (...).
        axes: orthonormal, each with its largest entry positive, (K, ...).
        variances: along the axes, in descending order, with M as the divisor (4.5), (K,).
    """

    mean: Array
    scale: Array
    axes: Array
    variances: Array

    def coefficients(self, samples: Samples) -> Array:
        """Return the coefficients (M, K) of ``samples`` (M, ...) (4.36)."""
        rows = (as_rows(samples, self.mean.shape) - self.mean.ravel()) / self.scale.ravel()
        return rows @ self.axes.reshape(len(self.axes), -1).T

    def samples(self, coefficients: Samples) -> Array:
        """Return the samples (M, ...) reconstructed from the leading ``coefficients`` (M, k) (4.29)."""
        leading = as_coefficients(coefficients, len(self.axes))
        return self.mean + self.scale * np.tensordot(leading, self.axes[: leading.shape[1]], 1)


def is_near_origin(rows: Array) -> bool:
    """Return whether the products of ``rows`` (M, n) are accurate enough without centring."""
    gaps = np.square(rows[1:4] - rows[0]).sum(1)
    return bool(np.square(rows[0]).sum() < _MAX_SQUARED_OFFSET[rows.itemsize] * gaps.min())


def _compute_centred_products(rows: Array, mean: Array, dual: bool) -> Array:
    """Return S^T S (n, n), or S S^T (M, M) if ``dual``, without materialising S = ``rows - mean``."""
    side, length = rows.shape if dual else rows.shape[::-1]
    step = max(_CHUNK_ELEMENTS // side, 4 * side)
    spans = (slice(start, start + step) for start in range(0, length, step))
    parts = (rows[:, span] - mean[span] if dual else (rows[span] - mean).T for span in spans)
    return np.asarray(reduce(iadd, (part @ part.T for part in parts)))


def multiply_symmetric(matrix: Array, vector: Array) -> Array:
    """Return ``matrix @ vector`` from the lower triangle alone, which halves the memory traffic."""
    from scipy.linalg import get_blas_funcs

    symv: Any = get_blas_funcs("symv", [matrix])
    return np.asarray(symv(1, matrix.T, vector))


def compute_leading_eigenpairs(
    matrix: Array, count: int | None, magnitude: float = 0, eigh: Callable[[Array], Any] = np.linalg.eigh
) -> tuple[Array, Array]:
    """Return the largest eigenvalues (K,) and their vectors (K, n), without any below the rounding error.

    Args:
        matrix: symmetric, (n, n). Only its lower triangle is read.
        count: the maximum number of eigenpairs.
        magnitude: of the terms that ``matrix`` is a difference of, which sets its rounding error.
        eigh: the solver of the library that computed ``matrix``; otherwise NumPy's and SciPy's thread pools
            contend for cores.
    """
    count, rounding = validate_mode_count(count), np.finfo(matrix.dtype).eps * len(matrix) ** 0.5
    if not np.isfinite(trace := matrix.trace()):
        raise InputError(f"the samples' products overflow {matrix.dtype}: scale them down")
    if trace <= rounding * magnitude * len(matrix) ** 0.5:
        raise InputError(f"the samples are all the same, to the precision of {matrix.dtype}")
    if count is not None and len(matrix) >= max(_MIN_LANCZOS_SIZE, 20 * count):
        from scipy.sparse.linalg import LinearOperator, eigsh

        start = np.random.default_rng(0).standard_normal(len(matrix)).astype(matrix.dtype)
        operator = LinearOperator(matrix.shape, partial(multiply_symmetric, matrix), dtype=matrix.dtype)
        values, vectors = eigsh(operator, count, which="LA", v0=start, tol=rounding**0.75)
    else:
        values, vectors = eigh(matrix)
    values, vectors = values[::-1][:count], vectors.T[::-1][:count]
    kept = values >= min(rounding * max(values[0], 4 * magnitude), values[0])
    return values[kept], vectors[kept]


def normalise_signs(axes: Array) -> Array:
    """Flip ``axes`` (K, n) so that the largest entry of each is positive, whichever solver found them."""
    return np.asarray(axes * np.sign(axes.max(1) + axes.min(1) + np.finfo(axes.dtype).tiny)[:, None])


def compute_mean_row(rows: Array) -> Array:
    """Return the mean (n,) of ``rows`` (M, n)."""
    mean: Array = np.full(len(rows), 1 / len(rows), rows.dtype) @ rows
    # A constant column's mean must be exact, or its rounding error would count as variance.
    constant_columns = np.flatnonzero(rows[0] == rows[-1])
    constant_columns = constant_columns[(rows[:, constant_columns] == rows[0, constant_columns]).all(0)]
    mean[constant_columns] = rows[0, constant_columns]
    return mean


def pca(
    samples: Samples, modes: int | None = None, *, correlation: bool = False, slack: Array | None = None
) -> Components:
    """Compute principal components. With more variables than samples, solve the dual problem (4.9).

    Args:
        samples: (M, ...).
        modes: the maximum number to keep. Directions with no variance are never kept.
        correlation: standardise each variable first (4.12).
        slack: a covariance (n, n) to add to the samples' own.
    """
    samples = as_samples(samples)
    rows, size = samples.reshape(len(samples), -1), samples.shape[1:]
    mean = compute_mean_row(rows)
    scale, centre = np.ones_like(mean), mean
    if correlation:
        rows, centre = rows - mean, np.zeros_like(mean)
        spread = np.sqrt(np.square(rows).mean(0) + (0 if slack is None else slack.diagonal()))
        scale = np.where(spread > 0, spread, scale)
        rows /= scale
    dual = slack is None and rows.shape[1] > len(rows)
    if not dual and is_near_origin(rows):
        matrix, offset = rows.T @ rows / len(rows) - np.outer(centre, centre), float(centre @ centre)
    else:
        matrix, offset = _compute_centred_products(rows, centre, dual) / len(rows), 0
    if slack is not None:
        matrix += slack / np.outer(scale, scale)
    variances, axes = compute_leading_eigenpairs(matrix, modes, offset)
    if dual:
        weights = axes[: len(rows) - 1] / np.sqrt(len(rows) * variances[: len(rows) - 1, None])
        axes = weights @ rows - np.outer(weights.sum(1), centre)
    return Components(
        mean.reshape(size),
        scale.reshape(size),
        normalise_signs(axes).reshape(-1, *size),
        variances[: len(axes)],
    )


def combine(*groups: Samples) -> tuple[Array, Array]:
    """Concatenate ``groups`` of variables, each (M, ...), scaled to the first group's total variance (4.50).

    Returns:
        The joined samples (M, n), and the factor that each group was multiplied by.
    """
    parts = [part.reshape(len(part), -1) for part in map(as_samples, groups)]
    if len({len(part) for part in parts}) != 1:
        raise InputError(f"the groups must have equally many samples, not {[len(part) for part in parts]}")
    totals = np.array([np.square(part - compute_mean_row(part)).sum() for part in parts])
    if not totals.all():
        raise InputError(f"the samples of group {totals.argmin()} are all the same")
    factors = np.sqrt(totals[0] / totals)
    return np.hstack([factor * part for factor, part in zip(factors, parts, strict=True)]), factors
