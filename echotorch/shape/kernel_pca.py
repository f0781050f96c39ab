"""Kernel principal components, and their pre-images (Casero, appendix F)."""

import math
from dataclasses import dataclass
from functools import partial
from numbers import Real
from typing import Any, Literal, get_args

import numpy as np
from scipy.linalg import eigh, get_blas_funcs

from echotorch.core.errors import InputError
from echotorch.core.validation import Array, Samples, as_coefficients, as_rows, as_samples, check_range
from echotorch.shape.pca import (
    compute_leading_eigenpairs,
    is_near_origin,
    multiply_symmetric,
    normalise_signs,
)

Sigma = Literal["arias", "cremers-rousson", "cremers-kohlberger", "casero"]
SIGMAS: tuple[Sigma, ...] = get_args(Sigma)
MAX_SAMPLE_COUNT = 20_000  # the kernel matrix then takes 3.2 GB


@dataclass(frozen=True)
class Gaussian:
    """exp(-|a - b|^2 / 2 sigma^2). ``sigma`` is a length, or the rule that finds one (F.9a to c, F.10)."""

    sigma: float | Sigma = "casero"

    def __post_init__(self) -> None:
        if self.sigma not in SIGMAS and not (isinstance(self.sigma, Real) and self.sigma > 0):
            raise InputError(f"sigma must be above 0, or one of {', '.join(SIGMAS)}, not {self.sigma!r}")


@dataclass(frozen=True)
class Polynomial:
    """(a . b + offset) ^ degree."""

    degree: int = 2
    offset: float = 0.0

    def __post_init__(self) -> None:
        check_range("the degree", self.degree, 1, integer=True)
        check_range("the offset", self.offset, 0)


def _convert_to_squared_distances(products: Array, first: Array, second: Array) -> Array:
    """Overwrite the ``products`` a . b with |a - b|^2, given |a|^2 and |b|^2."""
    products *= -2
    products += first
    products += second
    return np.maximum(products, 0, out=products)


def _estimate_sigma(squares: list[Array], rule: Sigma) -> float:
    """Return sigma by ``rule``, from the rows of the lower triangle of squared distances."""
    if rule == "casero":
        mean = sum(float(np.sqrt(line).sum()) for line in squares) / math.comb(len(squares), 2)
        return mean / math.sqrt(2 * math.log(2))
    nearest = np.array([line[:-1].min(initial=np.inf) for line in squares])
    for index, line in enumerate(squares):
        np.minimum(nearest[:index], line[:-1], out=nearest[:index])
    if rule == "arias":
        return float(np.sqrt(nearest).mean())
    return math.sqrt(nearest.mean()) * (1.5 if rule == "cremers-kohlberger" else 1)


def _compute_gram_matrix(rows: Array) -> tuple[Array, list[Array]]:
    """Return the lower triangle of ``rows @ rows.T``, and views of its rows, each of which fits the cache."""
    syrk: Any = get_blas_funcs("syrk", [rows])
    matrix = syrk(1, rows.T, trans=1).T
    return matrix, [line[: index + 1] for index, line in enumerate(matrix)]


def _apply_gaussian(squares: Array, sigma: float) -> Array:
    squares *= -0.5 / sigma**2
    return np.exp(squares, out=squares)


@dataclass(frozen=True, eq=False)
class KernelComponents:
    """Principal components in a kernel's feature space.

    Attributes:
        kernel: the kernel, with a numeric sigma.
        training: the samples, (M, ...). They are not copied.
        weights: each axis as a sum of the samples' features (F.3a), (K, M).
        variances: along the axes, with M as the divisor, (K,).
        means: the row means of the kernel matrix, (M,).
    """

    kernel: Gaussian | Polynomial
    training: Array
    weights: Array
    variances: Array
    means: Array

    @property
    def _rows(self) -> Array:
        return self.training.reshape(len(self.training), -1)

    def _compute_squared_distances(self, rows: Array) -> Array:
        a, b = (each - self._rows[0] for each in (rows, self._rows))
        return _convert_to_squared_distances(a @ b.T, np.vecdot(a, a)[:, None], np.vecdot(b, b))

    def coefficients(self, samples: Samples) -> Array:
        """Return the coefficients (m, K) of ``samples`` (m, ...) (F.8)."""
        rows = as_rows(samples, self.training.shape[1:])
        if isinstance(self.kernel, Gaussian):
            values = _apply_gaussian(self._compute_squared_distances(rows), float(self.kernel.sigma))
        else:
            values = (rows @ self._rows.T + self.kernel.offset) ** self.kernel.degree
        return (values - self.means) @ self.weights.T

    def samples(self, coefficients: Samples, iterations: int = 0) -> Array:
        """Return the pre-images (m, ...) of the leading ``coefficients`` (m, k).

        They are found in one step (F.16, F.24), and then refined by ``iterations`` of the fixed point (F.15).
        """
        leading = as_coefficients(coefficients, len(self.weights))
        weights, rows, count = self.weights[: leading.shape[1]], self._rows, len(self.means)
        expansion = 1 / count + leading @ weights  # F.19
        # F.20 and F.18, without the kernel matrix: the weights are eigenvectors of its centred form.
        products = (count * leading * self.variances[: len(weights)]) @ weights + self.means
        products += (leading @ (weights @ self.means))[:, None]
        norms = np.vecdot(products, expansion)[:, None]
        if isinstance(self.kernel, Gaussian):
            sample_weights = expansion * (1 - norms + 2 * products)
            preimages = sample_weights @ rows / sample_weights.sum(1, keepdims=True)
            for _ in range(iterations):
                squares = self._compute_squared_distances(preimages)
                sample_weights = expansion * _apply_gaussian(
                    squares - squares.min(1, keepdims=True), float(self.kernel.sigma)
                )
                preimages = sample_weights @ rows / sample_weights.sum(1, keepdims=True)
        else:
            degree, offset = self.kernel.degree, self.kernel.offset
            preimages = (expansion * np.abs(products / norms) ** (1 - 1 / degree)) @ rows
            for _ in range(iterations):
                ratios = (preimages @ rows.T + offset) / (np.vecdot(preimages, preimages)[:, None] + offset)
                # A full step would overshoot the length by a factor of the degree.
                preimages += ((expansion * ratios ** (degree - 1)) @ rows - preimages) / degree
        return np.asarray(preimages).reshape(-1, *self.training.shape[1:])


def kernel_pca(
    samples: Samples, modes: int | None = None, kernel: Gaussian | Polynomial | None = None
) -> KernelComponents:
    """Compute kernel principal components.

    Args:
        samples: (M, ...).
        modes: the maximum number of components.
        kernel: by default `Gaussian()`.
    """
    samples, kernel = as_samples(samples), kernel or Gaussian()
    if len(samples) > MAX_SAMPLE_COUNT:
        raise InputError(f"kernel PCA takes up to {MAX_SAMPLE_COUNT} samples, not {len(samples)}")
    rows = samples.reshape(len(samples), -1)
    if (rows[0] == rows[-1]).all() and (rows == rows[0]).all():
        raise InputError(f"the samples are all the same: {len(rows)} copies of one")
    if isinstance(kernel, Gaussian):
        matrix, lines = _compute_gram_matrix(rows if is_near_origin(rows) else rows - rows.mean(0))
        norms = matrix.diagonal().copy()
        for line, norm in zip(lines, norms, strict=True):
            _convert_to_squared_distances(line, norm, norms[: len(line)])
        sigma = _estimate_sigma(lines, kernel.sigma) if isinstance(kernel.sigma, str) else kernel.sigma
        if not sigma > 0:
            raise InputError("sigma comes to zero, because every sample is the same as another")
        kernel = Gaussian(sigma)
        for line in lines:
            _apply_gaussian(line, sigma)
    elif isinstance(kernel, Polynomial):
        matrix, lines = _compute_gram_matrix(rows)
        for line in lines:
            line += kernel.offset
            line **= kernel.degree
    else:
        raise InputError(f"the kernel must be Gaussian(...) or Polynomial(...), not {kernel!r}")
    means = multiply_symmetric(matrix, np.full(len(rows), 1 / len(rows), rows.dtype))
    largest, centred_means = float(matrix.diagonal().max()), means - means.mean()
    for line, mean in zip(lines, means, strict=True):
        line -= centred_means[: len(line)] + mean  # F.4
    values, vectors = compute_leading_eigenpairs(matrix, modes, largest, partial(eigh, driver="evd"))
    weights = normalise_signs(vectors - vectors.mean(1, keepdims=True)) / np.sqrt(values)[:, None]
    return KernelComponents(kernel, samples, weights, values / len(rows), means)
