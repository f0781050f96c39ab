"""Batched k-means.

Seeding (greedy k-means++) and the first Lloyd iterations run on a small importance sample, which favours
outlying points. The remaining iterations run on all points, of which few can still change cluster.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor

from echotorch_kernels.precision import full_precision

_SAMPLE_PER_CLUSTER = 1024
_OVERRELAXATION = 1.7
_MAX_FULL_PASSES = 8  # passes over all points
_BORDERLINE_DIVISOR = 80  # the borderline fraction of points is min(K, 16) over this
# Elements per chunk: within the cache on a CPU, enough to saturate an accelerator.
_CPU_CHUNK_ELEMENTS, _ACCELERATOR_CHUNK_ELEMENTS = 1 << 19, 1 << 26


class Clusters(NamedTuple):
    """``centroids`` (B, K, D), and the ``labels`` (B, N) of the nearest one to each point."""

    centroids: Tensor
    labels: Tensor


def _get_chunk_size(points: Tensor, clusters: int) -> int:
    """Return how many of each problem's ``points`` (B, N, D) to process at once."""
    budget = _CPU_CHUNK_ELEMENTS if points.is_cpu else _ACCELERATOR_CHUNK_ELEMENTS // len(points)
    return max(budget // (points.shape[2] + clusters), 1)


def _compute_squared_distances(points: Tensor, centres: Tensor) -> Tensor:
    """Return distances from (B, N, D) to (B, 1 or N, D), by differences so that equal points give 0."""
    return (points - centres).square_().sum(2)


def _make_cluster_indices(centroids: Tensor) -> Tensor:
    return torch.arange(centroids.shape[1], dtype=centroids.dtype, device=centroids.device)[:, None]


def _find_nearest(points: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """Return each point's first nearest centroid (B, 1, N), and its excess squared distances (B, K, N).

    Labels stay floats, as ``argmin`` and boolean masks are several times slower on a CPU.
    """
    middle = centroids.mean(1, keepdim=True)
    offsets = centroids - middle
    excess = torch.bmm(-2 * offsets, points.mT).add_((offsets * (centroids + middle)).sum(2, keepdim=True))
    excess.sub_(excess.amin(1, keepdim=True))
    ranks = torch.add(_make_cluster_indices(centroids), excess.sign(), alpha=centroids.shape[1])
    return ranks.amin(1, keepdim=True), excess


def _sum_clusters(points: Tensor, weights: Tensor | None, centroids: Tensor) -> Tensor:
    """Return the sum of each cluster's points, followed by their total weight, (B, K, D + 1)."""
    members = _make_one_hot(_find_nearest(points, centroids)[0], centroids)
    return _sum_members(points, members if weights is None else members.mul_(weights[:, None]))


def _sum_clusters_with_margins(points: Tensor, centroids: Tensor) -> tuple[Tensor, Tensor]:
    """Return `_sum_clusters`, and each point's margin between its two nearest centroids, (B, N)."""
    labels, excess = _find_nearest(points, centroids)
    members = _make_one_hot(labels, centroids)
    return _sum_members(points, members), excess.add_(members, alpha=torch.finfo(points.dtype).max).amin(1)


def _make_one_hot(labels: Tensor, centroids: Tensor) -> Tensor:
    return (labels - _make_cluster_indices(centroids)).eq_(0)


def _sum_members(points: Tensor, members: Tensor) -> Tensor:
    return torch.cat([torch.bmm(members, points), members.sum(2, keepdim=True)], dim=2)


def _update_centroids(
    centroids: Tensor, totals: Tensor, active: Tensor, threshold: Tensor
) -> tuple[Tensor, Tensor]:
    """Return the updated centroids and active flags. An empty cluster keeps its centroid."""
    sums, mass = totals[..., :-1], totals[..., -1:]
    moved = torch.where(active & (mass > 0), sums / mass, centroids)
    return moved, (moved - centroids).square_().sum((1, 2), keepdim=True) > threshold


def _run_lloyd(
    sum_clusters: Callable[[Tensor], Tensor],
    centroids: Tensor,
    active: Tensor,
    iterations: int,
    threshold: Tensor,
) -> Tensor:
    """Update ``centroids`` (B, K, D) until their squared shifts sum to ``threshold`` or less."""
    for iteration in range(iterations):
        means, active = _update_centroids(centroids, sum_clusters(centroids), active, threshold)
        # Over-relaxation accelerates slow convergence. Any factor under 2 still lowers the inertia.
        overrelax = 2 <= iteration < iterations - 1
        centroids = torch.where(active, centroids.lerp(means, _OVERRELAXATION), means) if overrelax else means
        if active.is_cpu and not active.any():
            break
    return centroids


def _refine_centroids(points: Tensor, centroids: Tensor, iterations: int, threshold: Tensor) -> Tensor:
    """Run Lloyd's iterations on all points. Between full passes, only borderline points are reassigned."""
    parts, active = points.split(_get_chunk_size(points, centroids.shape[1]), 1), threshold >= 0
    count = points.shape[1] * min(centroids.shape[1], 16) // _BORDERLINE_DIVISOR
    for _ in range(_MAX_FULL_PASSES):
        partial_sums, margins = zip(
            *(_sum_clusters_with_margins(part, centroids) for part in parts), strict=True
        )
        totals = torch.stack(partial_sums).sum(0)
        moved, active = _update_centroids(centroids, totals, active, threshold)
        if active.is_cpu and not active.any():
            return moved
        closest = torch.cat(margins, 1).topk(count, largest=False, sorted=False)
        borderline = _gather_rows(points, closest.indices.sort().values)
        interior_sums = totals - _sum_clusters(borderline, None, centroids)

        def sum_clusters(
            centroids: Tensor, borderline: Tensor = borderline, interior_sums: Tensor = interior_sums
        ) -> Tensor:
            return interior_sums + _sum_clusters(borderline, None, centroids)

        centroids = _run_lloyd(sum_clusters, moved, active, iterations // 4, threshold)
    return centroids


def _sample_indices(weights: Tensor, uniform: Tensor) -> Tensor:
    """Sample indices (B, S) in proportion to ``weights`` (B, N), from ``uniform`` (S,) or (B, S)."""
    total = weights.cumsum(1, dtype=torch.float64)
    targets = uniform.to(weights.device) * total[:, -1:]
    return torch.searchsorted(total, targets, right=True).clamp(max=weights.shape[1] - 1)


def _gather_rows(points: Tensor, index: Tensor) -> Tensor:
    """Return the rows ``index`` (B, S) of ``points`` (B, N, D)."""
    return points[torch.arange(len(points), device=points.device)[:, None], index]


def _seed_centroids(points: Tensor, weights: Tensor, uniform: Tensor) -> Tensor:
    """Run greedy k-means++: each seed is the best of a few candidates, from ``uniform`` (K, B, draws)."""
    seeds = [_gather_rows(points, _sample_indices(weights, uniform[0, :, :1]))]
    costs = weights * _compute_squared_distances(points, seeds[0])
    for draws in uniform[1:]:
        candidates = _gather_rows(points, _sample_indices(costs, draws))
        trials = torch.stack(
            [_compute_squared_distances(points, each) for each in candidates.split(1, 1)], dim=1
        )
        trials = torch.minimum(trials * weights[:, None], costs[:, None])
        best = trials.sum(2).argmin(1, keepdim=True)
        seeds.append(_gather_rows(candidates, best))
        costs = _gather_rows(trials, best)[:, 0]
    return torch.cat(seeds, dim=1)


def _run_restarts(
    points: Tensor, weights: Tensor, uniform: Tensor, iterations: int, threshold: Tensor
) -> Tensor:
    """Return the centroids of minimum inertia over the restarts in ``uniform`` (K, restarts, draws)."""
    batch, restarts = len(points), uniform.shape[1]
    points, weights, threshold = (
        part.repeat_interleave(restarts, 0) for part in (points, weights, threshold)
    )
    seeds = _seed_centroids(points, weights, uniform.repeat(1, batch, 1))
    centroids = _run_lloyd(
        partial(_sum_clusters, points, weights), seeds, threshold >= 0, iterations, threshold
    )
    if restarts == 1:
        return centroids
    inertia = (weights * distances(points, Clusters(centroids, assign(points, centroids))).square()).sum(1)
    best = inertia.view(batch, restarts).argmin(1, keepdim=True)
    return _gather_rows(centroids.unflatten(0, (batch, restarts)), best)[:, 0]


def _fit_centroids(
    points: Tensor, offset: Tensor, uniform: Tensor, iterations: int, tolerance: float
) -> Tensor:
    """Return centroids (B, K, D). ``offset`` (1,) randomises the sample, and ``uniform`` the seeding."""
    mean, size = points.mean(1, keepdim=True), _SAMPLE_PER_CLUSTER * len(uniform)
    squared_distances = torch.cat(
        [_compute_squared_distances(part, mean) for part in points.split(_get_chunk_size(points, 0), 1)],
        dim=1,
    )
    variance = squared_distances.mean(1, keepdim=True).clamp(min=torch.finfo(points.dtype).tiny)
    threshold = tolerance * variance[..., None] / points.shape[2]
    if points.shape[1] <= 2 * size:
        return _run_restarts(points, torch.ones_like(squared_distances), uniform, iterations, threshold)
    importance = 1 + squared_distances / variance
    indices = _sample_indices(importance, (torch.arange(size, device="cpu") + offset) / size)
    initial = _run_restarts(
        _gather_rows(points, indices), 1 / importance.gather(1, indices), uniform, iterations, threshold
    )
    return _refine_centroids(points, initial, iterations, threshold)


def assign(points: Tensor, centroids: Tensor) -> Tensor:
    """Return the label of the centroid nearest to each point.

    Args:
        points: (B, N, D).
        centroids: (B, K, D).

    Returns:
        long, (B, N).

    Examples:
        >>> assign(torch.tensor([[[1.0], [8]]]), torch.tensor([[[10.0], [0]]]))
        tensor([[1, 0]])
    """
    with full_precision():
        parts = [
            _find_nearest(part, centroids)[0]
            for part in points.split(_get_chunk_size(points, centroids.shape[1]), 1)
        ]
    return torch.cat(parts, dim=2)[:, 0].long()


def distances(points: Tensor, clusters: Clusters) -> Tensor:
    """Return the distance from each point to its centroid. The squares sum to the inertia.

    Args:
        points: (B, N, D).
        clusters: the clustering of ``points``.

    Returns:
        (B, N).

    Examples:
        >>> points = torch.tensor([[[0.0], [2], [9]]])
        >>> distances(points, kmeans(points, 2))
        tensor([[1., 1., 0.]])
    """
    size = _get_chunk_size(points, 0)
    parts = zip(points.split(size, 1), clusters.labels.split(size, 1), strict=True)
    squares = [
        _compute_squared_distances(part, _gather_rows(clusters.centroids, labels)) for part, labels in parts
    ]
    return torch.cat(squares, dim=1).sqrt()


@torch.no_grad()
def kmeans(
    points: Tensor,
    clusters: int,
    seed: int = 0,
    iterations: int = 100,
    tolerance: float = 1e-4,
    restarts: int = 1,
) -> Clusters:
    """Cluster each set of points. With fewer distinct points than clusters, spare centroids repeat others.

    Args:
        points: (B, N, D), which may be a transposed view of channels (B, D, N).
        clusters: K.
        seed: the random seed. The draws are the same on every device.
        iterations: the maximum on the sample; a quarter as many follow each pass over all points. An
            accelerator runs them all, with converged problems masked.
        tolerance: the summed squared centroid shift at which a problem has converged, as a fraction of the
            mean variance of its coordinates.
        restarts: the number of seedings to try on the sample. Only the best is refined.

    Returns:
        The centroids (B, K, D) and the labels (B, N).

    Examples:
        >>> kmeans(torch.tensor([[[0.0], [2], [9]]]), 2).centroids.flatten().sort().values
        tensor([1., 9.])
    """
    # Drawn on the CPU and shared, so that the result depends on neither the device nor the batch.
    draw = partial(
        torch.rand, generator=torch.Generator().manual_seed(seed), dtype=torch.float64, device="cpu"
    )
    offset, uniform = draw(1), draw(clusters, restarts, 2 + int(math.log(clusters)))
    with full_precision():
        groups = points.split(1) if points.is_cpu else (points,)
        centroids = [_fit_centroids(group, offset, uniform, iterations, tolerance) for group in groups]
    labels = [
        assign(group, group_centroids) for group, group_centroids in zip(groups, centroids, strict=True)
    ]
    return Clusters(torch.cat(centroids), torch.cat(labels))
