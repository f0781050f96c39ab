"""Padded buckets and graph replay give each loop the result that it gets alone."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import echotorch as et
from echotorch.features import learned
from echotorch.segmentation.buckets import group_into_buckets
from echotorch_kernels import runner

loop_shapes = st.tuples(st.integers(1, 400), st.sampled_from([90, 96, 600]), st.sampled_from([120, 128, 800]))


@pytest.mark.parametrize("replays", [False, True])
@given(st.lists(loop_shapes, max_size=40))
def test_buckets_hold_every_loop_once(replays, shapes):
    with pytest.MonkeyPatch.context() as patch:
        if replays:
            patch.setitem(runner.GRAPH_TYPES, "cpu", None)
        buckets = list(group_into_buckets(list(map(torch.Size, shapes)), torch.device("cpu")))
    assert sorted(index for bucket in buckets for index in bucket.indices) == list(range(len(shapes)))
    for bucket in buckets:
        members = np.array([shapes[index] for index in bucket.indices])
        assert len(members) <= bucket.batch_size < 2 * len(members)
        assert members[:, 0].max() <= bucket.frame_count < 1.25 * members[:, 0].max()
        assert members[-1, 0] == members[:, 0].min()
        assert (members[:, 1:] <= (bucket.padded_size or members[:, 1:].min(0))).all()


def compute_mean_distance(actual, expected):
    return np.linalg.norm(actual.endocardium - expected.endocardium, axis=-1).mean()


def test_mixed_sizes_use_one_graph_and_match_unpadded_results(model, demo_loop, graph_device):
    frames, graph_model = demo_loop.frames, et.load_model(device=graph_device)
    cines = [et.Cine(frames[:29, 6:, 9:]), et.Cine(frames, 0.5), et.Cine(frames[1:, :-12, :-3], aspect=1.1)]
    rounds = [graph_model.segment(cines[shift:] + cines[:shift]) for shift in range(3)]
    assert graph_model._executors[False].runner.graph_count == 1
    with pytest.MonkeyPatch.context() as patch:
        patch.delitem(runner.GRAPH_TYPES, "cpu", raising=False)
        expected = [model.segment(cine) for cine in cines]
    assert all(result.reliable for result in expected)
    for shift, results in enumerate(rounds):
        for actual, unbatched in zip(results, expected[shift:] + expected[:shift], strict=True):
            assert compute_mean_distance(actual, unbatched) < (0.1 if graph_device.type == "cuda" else 0.02)
            assert actual.ejection_fraction == pytest.approx(unbatched.ejection_fraction, abs=0.3)
            assert (actual.size, actual.reason_codes) == (unbatched.size, unbatched.reason_codes)
            np.testing.assert_allclose(actual.sector, unbatched.sector, atol=1e-3)


def test_segment_is_thread_safe(model, demo_loop, graph_device):
    graph_model = replace(model) if graph_device.type == "cpu" else et.load_model(device=graph_device)
    cines = [et.Cine(demo_loop.frames[start : start + 6]) for start in (0, 8, 16)] * 3
    with ThreadPoolExecutor(3) as executor:
        results = list(executor.map(graph_model.segment, cines))
    assert graph_model._executors[False].runner.graph_count == 1
    for index, result in enumerate(results):
        np.testing.assert_allclose(result.endocardium, results[index % 3].endocardium, atol=0.02)
    assert compute_mean_distance(results[0], results[1]) > 1


def test_float16_networks_match_float32_and_stay_finite(demo_loop, monkeypatch):
    """CUDA's precision, on the CPU."""
    blank = np.zeros((6, 96, 128), np.uint8)
    blank[0, 48, 64] = 255
    results = []
    for dtype in (torch.float16, torch.float32):
        monkeypatch.setattr(learned, "_get_inference_dtype", lambda network, dtype=dtype: dtype)
        cines = [et.Cine(demo_loop.frames[::4], ed=4, es=0), et.Cine(blank)]
        results.append(et.load_model(device="cpu").segment(cines))
    (half, half_blank), (single, _) = results
    assert 0 < compute_mean_distance(half, single) < 0.1
    assert half.ejection_fraction == pytest.approx(single.ejection_fraction, abs=0.3)
    assert single.reliable
    assert np.isfinite(half_blank.endocardium).all()
