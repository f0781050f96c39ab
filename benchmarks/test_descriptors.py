"""Radon descriptors against a filter bank, k-means against scikit-learn, and the memory of clustering."""

import subprocess
import sys
from functools import partial

import numpy as np
import pytest
import torch

import echotorch as et
from benchmarks.descriptors.phantom import NOISE, RADII, speckled_disc
from echotorch.bench.inputs import LARGE_SIZE, SMALL_SIZE, simulate_frames
from echotorch_kernels import kmeans


@pytest.mark.cases("Radon descriptors")
def test_descriptors(run_planned, planned):
    run_planned(planned)


@pytest.mark.parametrize("contender", ["echotorch", "scikit-learn"])
@pytest.mark.parametrize(
    ("size", "clusters"), [(SMALL_SIZE, 2), (LARGE_SIZE, 2), (LARGE_SIZE, 4), (LARGE_SIZE, 8)]
)
def test_kmeans(time_calls, record_figures, quick, device, size, clusters, contender):
    """A round is five seeds, as the number of iterations depends on the seed."""
    peer = pytest.importorskip("sklearn.cluster").KMeans
    work = f"k-means, one {'small ' * (size == SMALL_SIZE)}frame's descriptors, {clusters} clusters, 5 seeds"
    points = (
        et.radon_descriptors(torch.from_numpy(simulate_frames(1, SMALL_SIZE if quick else size)))
        .sqrt()
        .flatten(2)
        .mT.contiguous()
    )

    def run_peer():
        return [
            peer(clusters, n_init=1, random_state=seed).fit(points[0].numpy()).inertia_ for seed in range(5)
        ]

    if contender == "scikit-learn":
        if device != "cpu":
            pytest.skip("the peer runs on the CPU alone")
        record_figures(inertia=float(np.median(time_calls(run_peer, 5, work=work, peer=contender))))
        return
    device_points = points.to(device)
    runs = time_calls(
        lambda: [kmeans.kmeans(device_points, clusters, seed) for seed in range(5)],
        5,
        work=work,
        device=device,
    )
    inertia = float(
        np.median([kmeans.distances(device_points, actual).square().sum().item() for actual in runs])
    )
    record_figures(inertia=inertia, bytes=5 * points.nbytes)
    assert inertia <= (1.02 if quick or size == SMALL_SIZE else 1.002) * np.median(run_peer())


@pytest.mark.parametrize("noise", NOISE)
def test_speckled_disc_dice(noise):
    for radius in RADII:
        image, disc = speckled_disc(radius, NOISE[noise], 100 * radius)
        blood = et.cluster(image, whole_frame=True).blood[0]
        assert 2 * (blood & disc).sum() / (blood.sum() + disc.sum()) >= 0.87


CLUSTER_SCRIPT = """
import re, sys, numpy as np, echotorch as et
labels = et.cluster(np.load(sys.argv[1])).labels
assert all(frame.max() == 2 for frame in labels)
print(re.search(r"VmHWM:\\s*(\\d+)", open("/proc/self/status").read())[1])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_long_loop_clustering_memory_is_under_2_gb(time_calls, record_figures, quick, tmp_path):
    beat = et.simulate("4ch", frames=4 if quick else 20, size=SMALL_SIZE if quick else LARGE_SIZE).cine.frames
    np.save(tmp_path / "loop.npy", np.tile(beat, (2 if quick else 10, 1, 1)))
    run = partial(subprocess.check_output, [sys.executable, "-c", CLUSTER_SCRIPT, tmp_path / "loop.npy"])
    peak = 1024 * int(time_calls(run, 1, work="cluster, 200 frames, as a whole process", warm_up=False))
    record_figures(peak_bytes=peak)
    assert peak < 2e9
