"""PCA and kernel PCA against scikit-learn. Errors are of the leading variances, against exact answers."""

import time
from functools import cache

import numpy as np
import pytest
from scipy.sparse.linalg import eigsh
from scipy.spatial.distance import pdist, squareform

from echotorch.shape.kernel_pca import Gaussian, kernel_pca
from echotorch.shape.pca import pca

MODE_COUNT = 20
SIZES = {"10,000 shapes": (10_000, 100), "400 textures of 30,000": (400, 30_000)}
pytestmark = [
    pytest.mark.parametrize("peer", [None, "scikit-learn"]),
    pytest.mark.parametrize("dtype", ["float64", "float32"]),
    pytest.mark.parametrize("data", SIZES),
]


@cache
def generate_samples(data, quick):
    """Return samples with a decaying spectrum above a noise floor."""
    count, size = SIZES[data] if not quick else (min(side, 500) for side in SIZES[data])
    rng = np.random.default_rng(0)
    factors = rng.normal(size=(count, 60)) / np.arange(1, 61)
    return factors @ rng.normal(size=(60, size)) + rng.normal(1, 0.05, (count, size))


@cache
def compute_exact_variances(data, quick, sigma=None):
    """Return the leading variances: by a full SVD or, with ``sigma``, from SciPy's pairwise distances."""
    samples = generate_samples(data, quick)
    if sigma is None:
        return np.linalg.svdvals(samples - samples.mean(0))[:MODE_COUNT] ** 2 / len(samples)
    # The kernel minus 1. Centring removes the constant.
    matrix = squareform(np.expm1(pdist(samples, "sqeuclidean") / (-2 * sigma**2)))
    for axis in (0, 1):
        matrix -= matrix.mean(axis, keepdims=True)
    return np.sort(eigsh(matrix, MODE_COUNT, return_eigenvectors=False))[::-1] / len(samples)


def check_variances(record_figures, samples, variances, expected, peer, side):
    """Record and check the error. The minimum arithmetic is one triangle of a ``side`` x ``side`` product."""
    error = np.abs(variances / expected - 1).max()
    record_figures(error=error, unit="relative", bytes=samples.nbytes, flops=samples.size * side)
    if peer:
        record_figures(target=2)
    assert error < (1e-9 if samples.dtype == np.float64 and not peer else 1e-3)


@pytest.fixture(autouse=True)
def _wait_for_idle_threads(quick):
    """Wait for the previous test's threads, which spin after their work and occupy the cores."""
    time.sleep(0 if quick else 1)


def test_pca(time_calls, record_figures, quick, data, dtype, peer):
    samples, work = generate_samples(data, quick).astype(dtype), f"PCA, {data}, {dtype}"
    if peer:
        model = pytest.importorskip("sklearn.decomposition").PCA(MODE_COUNT, random_state=0)
        variances = time_calls(lambda: model.fit(samples), work=work, peer=peer).explained_variance_
        variances = variances * (1 - 1 / len(samples))
    else:
        variances = time_calls(lambda: pca(samples, MODE_COUNT), work=work).variances
    check_variances(
        record_figures, samples, variances, compute_exact_variances(data, quick), peer, min(samples.shape)
    )


def test_kernel_pca(time_calls, record_figures, quick, data, dtype, peer):
    samples, work = generate_samples(data, quick).astype(dtype), f"kernel PCA, {data}, {dtype}"
    sigma, is_large = 1.5 * samples.shape[1] ** 0.5, len(samples) > 1000
    rounds = 2 if is_large else 9
    if peer:
        # With many samples its default, a dense solver, is far slower than the ARPACK that its guide advises.
        model = pytest.importorskip("sklearn.decomposition").KernelPCA(
            MODE_COUNT,
            kernel="rbf",
            gamma=0.5 / sigma**2,
            eigen_solver="arpack" if is_large else "auto",
            random_state=0,
        )
        variances = time_calls(lambda: model.fit(samples), rounds, work=work, peer=peer).eigenvalues_ / len(
            samples
        )
    else:
        variances = time_calls(
            lambda: kernel_pca(samples, MODE_COUNT, Gaussian(sigma)), rounds, work=work
        ).variances
    check_variances(
        record_figures, samples, variances, compute_exact_variances(data, quick, sigma), peer, len(samples)
    )
