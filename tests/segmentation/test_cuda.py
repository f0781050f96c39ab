"""CUDA against the CPU. The loops are simulated, so that these tests need no file reader."""

import numpy as np
import pytest
import torch

import echotorch as et

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")


@pytest.fixture(scope="module")
def gpu_model():
    return et.load_model(device="cuda")


@pytest.fixture(scope="module")
def frames():
    return et.simulate("4ch", 1000, beats=3).cine.frames


def compute_mean_distance(actual, expected):
    return np.linalg.norm(actual.endocardium - expected.endocardium, axis=-1).mean()


def test_batch_contours_match_the_cpu(model, gpu_model, frames):
    cines = [
        et.Cine(frames),
        et.Cine(frames[:51]),
        et.Cine(frames[[0, 7]]),
        et.Cine(frames[:20, 8:], aspect=1.1),
    ]
    assert max(map(compute_mean_distance, gpu_model.segment(cines), model.segment(cines))) < 0.1


def test_host_and_gpu_inputs_give_identical_results(gpu_model, frames):
    gpu_cine = et.Cine(torch.from_numpy(frames).cuda())
    for cine in (et.Cine(frames), gpu_cine, gpu_cine):
        np.testing.assert_array_equal(
            gpu_model.segment(cine).endocardium, gpu_model.segment(et.Cine(frames)).endocardium
        )
    assert "frames" not in vars(gpu_cine)


@pytest.mark.parametrize("source", ["cpu", "cuda"])
def test_the_replayed_graph_matches_the_cpu(model, gpu_model, frames, source):
    actual = map(et.Stream(gpu_model, 20).push, torch.from_numpy(frames).to(source))
    assert np.mean(list(map(compute_mean_distance, actual, map(et.Stream(model, 20).push, frames)))) < 0.1
