"""Choosing the number of modes (Casero 4.6)."""

import math
from typing import Literal, get_args

import numpy as np
from scipy.special import gammaln

from echotorch.core.errors import InputError
from echotorch.core.validation import Array, Samples, as_samples, check_choice
from echotorch.shape.pca import Components, pca

Criterion = Literal["variance", "aic", "aicc", "caic", "bic", "laplace", "anatomical"]
CRITERIA: tuple[Criterion, ...] = get_args(Criterion)


def landmark_errors(model: Components, shapes: Samples) -> Array:
    """Return the mean landmark distance (4.27) of shapes that are reconstructed from 1 to K modes.

    Args:
        model: the result of `pca`, with K modes.
        shapes: (M, P, 2).

    Returns:
        The distances, (K, M).
    """
    if model.mean.ndim != 2:
        raise InputError(f"landmark distances need shapes (M, P, 2), not samples of size {model.mean.shape}")
    coefficients, errors = model.coefficients(shapes), []
    residuals = as_samples(shapes, 1) - model.mean
    for mode_coefficients, axis in zip(coefficients.T, model.axes, strict=True):
        residuals = residuals - mode_coefficients[:, None, None] * (axis * model.scale)
        errors.append(np.linalg.norm(residuals, axis=2).mean(1))
    return np.stack(errors)


def _compute_log_evidence(spectrum: Array, k: int, count: int) -> float:
    """Return the term that Minka's Laplace approximation (4.20) adds to the log likelihood of ``k`` modes."""
    n, halves = len(spectrum), (len(spectrum) - np.arange(k)) / 2
    fitted = np.concatenate([spectrum[:k], np.full(n - k, spectrum[k:].mean())])
    i, j = np.triu_indices(k, 1, n)
    gaps = (1 / fitted[j] - 1 / fitted[i]) * (spectrum[i] - spectrum[j]) * count
    if (gaps <= 0).any():  # the approximation assumes distinct eigenvalues
        return -math.inf
    prior = (gammaln(halves) - halves * math.log(math.pi)).sum() - k * math.log(2)
    return float(
        prior + ((len(i) + k) * math.log(2 * math.pi) - np.log(gaps).sum() - k * math.log(count)) / 2
    )


def compute_information_criterion(spectrum: Array, count: int, criterion: Criterion) -> Array:
    """Return ``criterion`` (4.16) for 1 to n - 1 modes, from the ``spectrum`` (n,) of ``count`` samples.

    Lower is better. The Laplace criterion is -2 times its log evidence, to be on the scale of the others.
    """
    n, k = len(spectrum), np.arange(1, len(spectrum))
    noise = np.cumsum(spectrum[::-1])[-2::-1] / (n - k)
    deviance = count * (np.cumsum(np.log(spectrum))[:-1] + (n - k) * np.log(noise))
    if criterion == "laplace":
        return np.asarray(
            deviance - 2 * np.array([_compute_log_evidence(spectrum, each, count) for each in range(1, n)])
        )
    parameter_count = n * k + 1 - k * (k - 1) / 2
    weight = {"aic": 2, "aicc": 2, "caic": math.log(count) + 1, "bic": math.log(count)}[criterion]
    scores: Array = deviance + weight * parameter_count
    if criterion == "aicc":
        degrees_of_freedom = count - parameter_count - 2
        scores += np.where(
            degrees_of_freedom > 0,
            2 * (parameter_count + 1) * (parameter_count + 2) / degrees_of_freedom.clip(min=1),
            np.inf,
        )
    return scores


def choose_modes(
    samples: Samples,
    criterion: Criterion,
    *,
    share: float = 0.95,
    tolerance: float = 1.5,
    correlation: bool = False,
) -> int:
    """Return the number of principal components to keep.

    Args:
        samples: (M, ...).
        criterion: one of `CRITERIA`.
        share: the fraction of the variance to keep, for ``variance`` (4.11).
        tolerance: for ``anatomical``: the median of `landmark_errors`, in the shapes' own units.
        correlation: as in `pca`.
    """
    check_choice("criterion", criterion, CRITERIA)
    if not 0 < share <= 1 or not tolerance > 0:
        raise InputError(
            f"the share must be above 0 and at most 1, and the tolerance above 0, not {share} and {tolerance}"
        )
    samples = as_samples(samples).astype(np.float64, copy=False)
    model = pca(samples, correlation=correlation)
    variances, count, n = model.variances, len(samples), model.mean.size
    if criterion == "variance":
        return int(np.searchsorted(variances.cumsum()[:-1], share * variances.sum())) + 1
    if criterion == "anatomical":
        is_within_tolerance = np.median(landmark_errors(model, samples), axis=1) <= tolerance
        return (
            int(is_within_tolerance.argmax()) + 1 if is_within_tolerance.any() else len(is_within_tolerance)
        )
    # With fewer samples the modes explain them exactly, and no noise is left to estimate.
    as_samples(samples, n + 4 if criterion == "aicc" else n + 1)
    if n == 1:
        return 1
    spectrum = np.pad(variances, (0, n - len(variances)), constant_values=np.finfo(float).eps * variances[0])
    return int(compute_information_criterion(spectrum, count, criterion)[: len(variances)].argmin()) + 1
