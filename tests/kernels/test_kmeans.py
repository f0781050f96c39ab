import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.cluster.vq import kmeans2, vq
from torch.testing import assert_close

from echotorch_kernels.kmeans import assign, distances, kmeans


def make_blobs(batch, count, clusters, spread=0.3, seed=0):
    """Return points around the corners of a simplex, and each point's corner index."""
    generator = torch.Generator().manual_seed(seed)
    truth = torch.randint(clusters, (batch, count), generator=generator)
    return torch.eye(clusters)[truth] + spread * torch.randn(
        batch, count, clusters, generator=generator
    ), truth


def compute_inertia(points, clustering):
    return distances(points, clustering).square().sum().item()


def test_matches_hand_computed_clusters():
    points = torch.tensor([[[0.0], [2], [10], [14]]])
    clustering = kmeans(points, 2)
    assert clustering.centroids[0, clustering.labels[0], 0].tolist() == [1, 1, 12, 12]
    assert distances(points, clustering).tolist() == [[1, 1, 2, 2]]
    assert kmeans(points, 1).centroids.item() == 6.5


@pytest.mark.parametrize("count", [900, 60_000])
def test_overlapping_blobs_reach_scipys_optimum(count):
    points = make_blobs(1, count, 4, 0.45)[0].double()
    clustering = kmeans(points, 4)
    best = kmeans2(points[0].numpy(), np.eye(4), 40, minit="matrix")[0]
    assert compute_inertia(points, clustering) == pytest.approx(
        np.square(vq(points[0].numpy(), best)[1]).sum(), rel=2e-4
    )


@given(st.integers(1, 6), st.sampled_from([50, 13_000]), st.integers(0, 99))
def test_result_is_fixed_point_of_lloyd_iteration(clusters, count, seed):
    points = make_blobs(1, count, 3, seed=seed)[0].double()
    centroids, labels = (part[0].numpy() for part in kmeans(points, clusters, seed))
    assert (labels == vq(points[0].numpy(), centroids)[0]).all()
    means = [points[0, labels == label].mean(0) for label in range(clusters)]
    assert np.square(np.stack(means) - centroids).sum() < 2e-4 * points.var(1).mean()


@pytest.mark.parametrize("count", [200, 9000])
def test_result_depends_on_seed_and_not_on_batch(count):
    points = make_blobs(3, count, 2, 1)[0]
    clustering = kmeans(points, 4, 7, restarts=2)
    assert_close(kmeans(points[1:2], 4, 7, restarts=2), [part[1:2] for part in clustering])
    assert not torch.equal(kmeans(points, 4, 8, restarts=2).labels, clustering.labels)


def test_masked_batch_matches_cpu_early_exit(monkeypatch):
    points = make_blobs(3, 6500, 3, 0.5)[0].double()
    expected = kmeans(points, 3, restarts=2)
    monkeypatch.setattr(torch.Tensor, "is_cpu", False, raising=False)
    assert_close(kmeans(points, 3, restarts=2), expected)


def test_restarts_escape_local_minima():
    corners = torch.tensor([[[0, 0], [0, 1], [1.1, 0], [1.1, 1]]])
    single_run, restarted = (
        [compute_inertia(corners, kmeans(corners, 2, seed, restarts=n)) for seed in range(12)]
        for n in (1, 16)
    )
    assert max(single_run) > 1.2
    assert restarted == pytest.approx([1] * 12)


def test_sampling_keeps_outliers():
    points = make_blobs(1, 50_000, 2)[0]
    points[0, 777:780] = 500
    labels = kmeans(points, 2).labels[0]
    assert (labels == labels[777]).sum() == 3


def test_is_accurate_far_from_origin():
    points, truth = make_blobs(1, 5000, 2, 0.05)
    assert (kmeans(points + 1e4, 2).labels == truth).float().mean() in (0, 1)


@pytest.mark.parametrize(("count", "values"), [(2, 2), (40, 1), (11_000, 1), (11_000, 3)])
def test_more_clusters_than_distinct_points(count, values):
    points = (torch.arange(count) % values).float().view(1, -1, 1)
    clustering = kmeans(points, 5)
    assert clustering.centroids.isfinite().all()
    assert len(clustering.labels.unique()) == values
    assert compute_inertia(points, clustering) < 1e-6


def test_tie_goes_to_first_centroid():
    assert assign(torch.tensor([[[1.0], [2]]]), torch.tensor([[[2.0], [0], [2]]])).tolist() == [[0, 0]]


def test_runs_on_meta_device():
    points = torch.empty(2, 9000, 4, device="meta")
    clustering = kmeans(points, 3, iterations=4, restarts=2)
    assert clustering.centroids.shape == (2, 3, 4)
    assert distances(points, clustering).shape == (2, 9000)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
def test_cuda_matches_cpu():
    points = make_blobs(3, 9000, 3)[0].double()
    assert_close(kmeans(points.cuda(), 3), kmeans(points, 3), check_device=False)
