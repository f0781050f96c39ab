"""The rest of the public API, on single inputs and on batches, beside a peer where there is one."""

from functools import partial
from itertools import pairwise

import numpy as np
import pytest
import torch

import echotorch as et
from echotorch.io.contours import write_contours
from echotorch.motion.methods import METHODS
from echotorch.simulation import write_dataset

BIPLANE_VIEWS = ("2ch", "4ch")


@pytest.fixture(scope="module")
def options(quick):
    return {"frames": 12, "size": (96, 128)} if quick else {"frames": 20, "size": (256, 360)}


@pytest.fixture(scope="module")
def loop(options):
    return et.simulate("4ch", 0, **options)


@pytest.fixture(scope="module")
def dataset_directory(tmp_path_factory, options, quick):
    write_dataset(
        directory := tmp_path_factory.mktemp("patients"), 4, BIPLANE_VIEWS, **options | {"frames": 6}
    )
    return directory


@pytest.fixture(scope="module")
def trained_model(dataset_directory):
    return et.train(dataset_directory, "intensity", device="cpu")


@pytest.fixture(scope="module")
def result(trained_model, loop):
    return trained_model.segment(loop.cine, "4ch")


def dice(first, second):
    return 2 * (first & second).sum() / (first.sum() + second.sum())


@pytest.mark.parametrize("count", [1, 32])
def test_segment(time_calls, record_figures, quick, device, loop, count):
    model, cines = et.load_model(device=device), [loop.cine] * (min(count, 2) if quick else count)
    actual = time_calls(
        partial(model.segment, cines), 3, work=f"segment, batch of {count} cycles", device=device
    )
    difference = np.abs(actual[-1].endocardium - model.segment(loop.cine).endocardium).mean()
    record_figures(error=difference, unit="px from one alone", bytes=count * loop.cine.frames.nbytes)
    assert difference < 0.05


@pytest.mark.parametrize("peer", [None, "OpenCV"])
def test_track(time_calls, record_figures, device, loop, peer):
    """OpenCV's pyramidal Lucas-Kanade flow, from frame to frame."""
    if peer and device != "cpu":
        pytest.skip("the peer runs on the CPU alone")
    frames, seeds = loop.cine.frames, loop.endocardium[0]

    def run_peer():
        cv2, paths = pytest.importorskip("cv2"), [seeds]
        for before, after in pairwise(frames):
            paths.append(cv2.calcOpticalFlowPyrLK(before, after, paths[-1], None)[0])
        return np.stack(paths)

    def run_echotorch():
        return et.track(loop.cine, points=seeds, device=device).points

    actual = time_calls(
        run_peer if peer else run_echotorch, 3, work="track, one cycle", peer=peer, device=device
    )
    error = np.linalg.norm(actual - loop.endocardium, axis=-1).mean()
    record_figures(error=error, unit="px", bytes=frames.nbytes)
    assert peer or error < np.linalg.norm(seeds - loop.endocardium, axis=-1).mean() / 2


@pytest.mark.parametrize("method", [name for name in METHODS if name not in ("variational", "label")])
def test_register(time_calls, record_figures, quick, device, loop, method):
    """The peers of the default method, in test_registration.py, apply to all these methods."""
    fixed, moving = torch.tensor(loop.cine.frames[1:3], device=device)
    call = partial(et.register, fixed, moving, method, iterations=2 if quick else None)
    actual = time_calls(call, 3, work=f"register, one pair, {method}", device=device).carry(
        loop.endocardium[1]
    )
    error = np.linalg.norm(actual.cpu().numpy() - loop.endocardium[2], axis=-1).mean()
    record_figures(error=error, unit="px", bytes=10 * fixed.numel())
    assert error < 3


@pytest.mark.parametrize("count", [1, 20])
def test_cluster(time_calls, record_figures, device, loop, count):
    call = partial(et.cluster, loop.cine.frames[:count], device=device)
    blood = time_calls(call, 3, work=f"cluster, {count} of a cycle's frames", device=device).blood
    record_figures(error=(missed := 1 - blood[loop.masks()[:count] == 1].mean()), unit="of the cavity missed")
    assert missed < 0.3


def test_simulate(time_calls, loop, options):
    actual = time_calls(partial(et.simulate, "4ch", 0, **options), 2, work="simulate, one cycle")
    assert np.array_equal(actual.cine.frames, loop.cine.frames)


def test_train(time_calls, device, dataset_directory):
    call = partial(et.train, dataset_directory, "intensity", device=device)
    assert set(time_calls(call, 1, work="train, intensity model, 8 loops", device=device).views) == set(
        BIPLANE_VIEWS
    )


def test_evaluate(time_calls, record_figures, trained_model, dataset_directory):
    figures = time_calls(
        partial(et.evaluate, trained_model, dataset_directory, True), 1, work="evaluate, 8 loops"
    )
    record_figures(error=1 - figures["dice"], unit="1 - Dice")
    assert figures["dice"] > 0.85


def test_masks(time_calls, record_figures, result, loop):
    masks = time_calls(result.masks, work="Segmentation.masks, one cycle")
    record_figures(
        error=(error := 1 - dice(masks == 1, loop.masks() == 1)), unit="1 - Dice", bytes=masks.nbytes
    )
    assert error < 0.15


def test_biplane(time_calls, record_figures, trained_model, result, loop, options):
    other = trained_model.segment(et.simulate("2ch", 0, **options).cine, "2ch")
    actual = time_calls(partial(et.biplane, other, result), work="biplane, one study")
    record_figures(error=(error := abs(actual.ejection_fraction - loop.ejection_fraction)), unit="EF points")
    assert error < 10


def test_write_results(time_calls, result, loop, tmp_path):
    time_calls(partial(et.write_results, tmp_path, loop.cine, result), 3, work="write_results, one cycle")
    assert len(et.read_contours(tmp_path / "contours.json")) == len(loop.cine.frames)


def test_read_contours(time_calls, record_figures, loop, tmp_path):
    write_contours(path := tmp_path / "contours.json", map(et.Tracing, range(99), loop.endocardium))
    actual = time_calls(partial(et.read_contours, path), work="read_contours, one cycle")
    record_figures(
        error=(error := np.abs([item.endocardium for item in actual] - loop.endocardium).max()), unit="px"
    )
    assert error < 0.006


def test_load_model(time_calls, device):
    model = time_calls(partial(et.load_model, device=device), work="load_model, bundled", device=device)
    assert model.device.type == device


def test_save_model(time_calls, tmp_path):
    model = et.load_model(device="cpu")
    time_calls(partial(et.save_model, model, tmp_path / "model"), work="save_model, bundled")
    assert torch.equal(et.load_model(tmp_path / "model", "cpu").views["4ch"].pose, model.views["4ch"].pose)
