"""PCA, kernel PCA and the choice of modes, against scikit-learn and SciPy."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import optimize, stats
from scipy.spatial.distance import pdist, squareform
from sklearn.decomposition import PCA, KernelPCA
from sklearn.decomposition._pca import _assess_dimension
from sklearn.metrics.pairwise import pairwise_kernels
from sklearn.preprocessing import StandardScaler

from echotorch import InputError
from echotorch.shape import pca as pca_module
from echotorch.shape.dimension import choose_modes, compute_information_criterion
from echotorch.shape.kernel_pca import Gaussian, Polynomial, kernel_pca
from echotorch.shape.pca import combine, pca

KERNELS = [
    (Gaussian(6.0), {"kernel": "rbf", "gamma": 1 / 72}),
    (Polynomial(2), {"kernel": "poly", "degree": 2, "gamma": 1, "coef0": 0}),
    (Polynomial(3, 5.0), {"kernel": "poly", "degree": 3, "gamma": 1, "coef0": 5}),
]


def sample_factor_model(count, size, rank=3, noise=0.1, seed=0):
    rng = np.random.default_rng(seed)
    return rng.normal(size=(count, rank)) @ rng.normal(size=(rank, size)) + rng.normal(
        3, noise, (count, size)
    )


@given(st.integers(5, 40), st.integers(4, 40), st.booleans())
def test_primal_and_dual_pca_match_scikit_learn(count, size, correlation):
    samples = sample_factor_model(count, size)
    scaled = StandardScaler().fit_transform(samples) if correlation else samples
    actual, expected = pca(samples, 3, correlation=correlation), PCA(3, svd_solver="full").fit(scaled)
    np.testing.assert_allclose(actual.axes, expected.components_, atol=1e-8)
    np.testing.assert_allclose(actual.variances * count / (count - 1), expected.explained_variance_)
    np.testing.assert_allclose(actual.coefficients(samples), expected.transform(scaled), atol=1e-7)
    full_rank = pca(samples, correlation=correlation)
    assert len(full_rank.axes) == min(count - 1, size)
    np.testing.assert_allclose(full_rank.samples(full_rank.coefficients(samples)), samples, atol=1e-6)


@pytest.mark.parametrize("size", [(300, 8), (8, 300)])
def test_float32_far_from_the_origin_stays_accurate_across_chunks(size, monkeypatch):
    monkeypatch.setattr(pca_module, "_CHUNK_ELEMENTS", 1)
    samples = np.float32(sample_factor_model(*size) + 1000)
    actual, expected = pca(torch.from_numpy(samples), 3), PCA(3, svd_solver="full").fit(np.float64(samples))
    assert actual.axes.dtype == np.float32
    np.testing.assert_allclose(actual.axes, expected.components_, atol=1e-3)


@given(st.integers(0, 99), st.sampled_from([0, 20, 1e6]), st.sampled_from([30, 5000]))
def test_rounding_adds_no_modes(seed, offset, count):
    assert len(pca(sample_factor_model(count, 12, noise=0, seed=seed) + offset).axes) == 3


def test_correlation_pca_ignores_constant_variable():
    samples = np.c_[sample_factor_model(7, 4), np.full(7, 0.1)]
    assert pca(samples, correlation=True).variances.sum() == pytest.approx(4)


def test_combined_groups_have_equal_variance():
    shapes, textures = (
        sample_factor_model(30, 10).reshape(30, 5, 2),
        70 * sample_factor_model(30, 200, seed=1),
    )
    joined, weights = combine(shapes, textures)
    np.testing.assert_allclose([part.var(0).sum() for part in np.hsplit(joined, [10])], shapes.var(0).sum())
    np.testing.assert_allclose(joined[:, 10:] / weights[1], textures)


@given(st.integers(0, 99), st.integers(1, 6), st.sampled_from([0.1, 1, 3]))
def test_laplace_and_variance_criteria_match_scikit_learn(seed, rank, noise):
    samples = sample_factor_model(60, 10, rank, noise, seed)
    assert choose_modes(samples, "laplace") == PCA("mle").fit(samples).n_components_
    assert choose_modes(samples, "variance", share=0.9) == PCA(0.9).fit(samples).n_components_
    spectrum = pca(samples).variances
    expected = [_assess_dimension(spectrum, k, 60) for k in range(1, 10)]
    np.testing.assert_allclose(compute_information_criterion(spectrum, 60, "laplace") / -2, expected)


def test_information_criteria_penalise_the_probabilistic_pca_likelihood():
    samples, k = sample_factor_model(30, 6), np.arange(1, 6)
    covariances = (PCA(each).fit(samples).get_covariance() * 29 / 30 for each in k)
    fits = np.array(
        [stats.multivariate_normal(samples.mean(0), c).logpdf(samples).sum() for c in covariances]
    )
    deviance, parameter_counts = -2 * fits - 180 * np.log(2 * np.pi * np.e), np.array([7, 12, 16, 19, 21])
    penalties = {
        "aic": 2 * parameter_counts,
        "aicc": 2 * parameter_counts
        + 2 * (parameter_counts + 1) * (parameter_counts + 2) / (28 - parameter_counts),
        "bic": np.log(30) * parameter_counts,
        "caic": np.log(30 * np.e) * parameter_counts,
    }
    for name, penalty in penalties.items():
        np.testing.assert_allclose(
            compute_information_criterion(pca(samples).variances, 30, name), deviance + penalty
        )
        assert (
            choose_modes(sample_factor_model(500, 10), name)
            == choose_modes(sample_factor_model(500, 10, noise=0), name)
            == 3
        )
    assert np.isinf(compute_information_criterion(pca(samples).variances, 18, "aicc")).tolist() == [
        0,
        0,
        1,
        1,
        1,
    ]


def test_the_anatomical_criterion_stops_at_the_tolerance():
    # Three uncorrelated modes move one landmark of four each, by 12, 8 and 4: mean errors of 3, 1 and 0.
    signs = np.array([[1, 1, 1], [1, -1, -1], [-1, 1, -1], [-1, -1, 1]])
    shapes = np.zeros((4, 4, 2))
    shapes[:, :3, 0] = signs * [12, 8, 4]
    assert [choose_modes(shapes, "anatomical", tolerance=t) for t in (3.1, 2.9, 1.1, 0.9)] == [1, 2, 2, 3]


@pytest.mark.parametrize("count", [40, 520], ids=["dense", "iterative"])
@pytest.mark.parametrize(("kernel", "options"), KERNELS)
def test_kernel_pca_matches_scikit_learn(count, kernel, options):
    unseen, samples = np.split(sample_factor_model(count + 5, 6), [5])
    actual, expected = kernel_pca(samples, 4, kernel), KernelPCA(4, **options).fit(samples)
    np.testing.assert_allclose(actual.variances * count, expected.eigenvalues_)
    np.testing.assert_allclose(actual.coefficients(unseen), expected.transform(unseen), rtol=1e-6)


@pytest.mark.parametrize(("offset", "dtype"), [(1e7, np.float64), (1e3, np.float32)])
def test_the_gaussian_kernel_does_not_depend_on_the_origin(offset, dtype):
    moved, kernel = dtype(sample_factor_model(40, 6) + offset), Gaussian(6.0)
    expected = KernelPCA(4, **KERNELS[0][1]).fit(np.float64(moved) - offset).eigenvalues_
    np.testing.assert_allclose(kernel_pca(moved, 4, kernel).variances * 40, expected, rtol=1e-4)


def test_sigma_rules_match_definitions():
    samples = sample_factor_model(20, 5)
    nearest = np.sort(squareform(pdist(samples)))[:, 1]
    root = np.sqrt(np.mean(nearest**2))
    for rule, sigma in {
        "arias": nearest.mean(),
        "cremers-rousson": root,
        "cremers-kohlberger": 1.5 * root,
        "casero": 0.8493 * pdist(samples).mean(),
    }.items():
        assert kernel_pca(samples, 2, Gaussian(rule)).kernel.sigma == pytest.approx(sigma, rel=1e-4)


@pytest.mark.parametrize(("kernel", "options"), KERNELS)
def test_pre_images_minimise_the_distance_in_feature_space(kernel, options):
    samples = sample_factor_model(30, 4)
    model = kernel_pca(samples, None, kernel)
    coefficients = model.coefficients(samples[:1])
    np.testing.assert_allclose(model.samples(coefficients), samples[:1], atol=1e-4)
    expansion, settings = 1 / 30 + coefficients[0, :2] @ model.weights[:2], dict(options)
    metric = settings.pop("kernel")

    def compute_feature_distance(point):
        values = pairwise_kernels([point], [point, *samples], metric, **settings)[0]
        return values[0] - 2 * expansion @ values[1:]

    best = optimize.minimize(compute_feature_distance, samples[0]).x
    np.testing.assert_allclose(model.samples(coefficients[:, :2], iterations=60)[0], best, atol=1e-3)


def test_linear_kernel_matches_pca():
    samples = sample_factor_model(20, 6)
    linear, plain = kernel_pca(samples, 2, Polynomial(1)), pca(samples, 2)
    np.testing.assert_allclose(*(model.samples(model.coefficients(samples)) for model in (linear, plain)))


@pytest.mark.parametrize(
    "build", [pca, kernel_pca, combine, lambda samples: choose_modes(samples, "variance")]
)
@pytest.mark.parametrize(
    ("samples", "cause"),
    [
        (np.ones((1, 25, 2)), "too few samples: 1"),
        ([np.ones((25, 2)), np.ones((24, 2))], r"equal landmark counts.*number 1 is \(24, 2\)"),
        (np.full((7, 3), 0.1), "the same"),
        ([[1, np.nan], [2, 3]], "NaN"),
        ([], "at least one"),
    ],
)
def test_invalid_samples_raise(build, samples, cause):
    with pytest.raises(InputError, match=cause):
        build(samples)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda: choose_modes(sample_factor_model(10, 20), "bic"), "too few samples: 10, where 21"),
        (lambda: pca(sample_factor_model(9, 4)).coefficients(sample_factor_model(9, 5)), r"size \(4,\)"),
        (lambda: pca(sample_factor_model(9, 4), 2).samples(np.ones((1, 3))), "2 or fewer"),
        (lambda: pca(sample_factor_model(9, 4), 0.95), "1 or more"),
        (lambda: kernel_pca(np.ones((20_001, 1))), "up to 20000"),
        (lambda: kernel_pca(np.full((7, 3), 0.1), 2, Polynomial()), "the same"),
        (lambda: Gaussian("wide"), "casero"),
        (lambda: combine(sample_factor_model(9, 4), sample_factor_model(8, 4)), "equally many"),
    ],
)
def test_invalid_arguments_raise(call, cause):
    with pytest.raises(InputError, match=cause):
        call()
