"""Training choices: modes, the atlas's average, textures and gaussianised grey levels; and their files."""

import json
from dataclasses import replace
from pathlib import Path

import numpy as np
import pytest
import torch
from safetensors import safe_open

import echotorch as et
from echotorch.segmentation import module
from echotorch.segmentation.atlas import train_atlas
from echotorch.segmentation.settings import INTENSITY
from echotorch.segmentation.storage import FORMAT_VERSION
from echotorch.shape.phase import evaluate_fourier_series
from echotorch.simulation import write_dataset
from echotorch_kernels import similarity

SMALL = {"size": (160, 200), "frames": 8}


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    directory = tmp_path_factory.mktemp("patients")
    write_dataset(directory, 6, ["sax"], **SMALL)
    return directory


@pytest.fixture(scope="module")
def unseen():
    return et.simulate("sax", 101, **SMALL)


@pytest.fixture(scope="module")
def released():
    """Written by echotorch 0.1.0, from ten simulated short-axis loops, with a sparse atlas."""
    return et.load_model(Path(__file__).with_name("format1.safetensors"), "cpu")


def test_format_1_model_reproduces_stored_contours(released, unseen, monkeypatch):
    """An intensity atlas is framed by the sector's outline, so the strict check uses the stored outline."""
    expected, sector = (
        np.load(Path(__file__).with_name(f"format1-{n}.npy")) for n in ("endocardium", "sector")
    )
    np.testing.assert_allclose(released.segment(unseen.cine, speckle=False).endocardium, expected, atol=1)
    detect_sectors = module.detect_sectors
    monkeypatch.setattr(
        module, "detect_sectors", lambda *a: detect_sectors(*a)._replace(polygon=torch.tensor(sector)[None])
    )
    # The packed output's layout depends on the vertex count, and is cached, so this needs a new model.
    monkeypatch.setattr(module, "VERTEX_COUNT", len(sector))
    actual = replace(released).segment(unseen.cine, speckle=False).endocardium
    np.testing.assert_allclose(actual, expected, atol=0.25)


@pytest.mark.parametrize(
    "choices",
    [
        {"features": "intensity", "average": "median", "modes": 20, "correlation": True},
        {"features": "intensity", "texture_modes": 3},
        {"features": "gaussianised", "modes": "anatomical"},
    ],
)
def test_each_choice_segments_and_is_stored(patients, unseen, dice, tmp_path, choices):
    model = et.train(patients, device="cpu", **choices)
    et.save_model(model, path := tmp_path / "model.safetensors")
    with safe_open(path, "pt") as file:
        assert json.loads(file.metadata()["echotorch"])["format_version"] == FORMAT_VERSION
    result = et.load_model(path, "cpu").segment(unseen.cine)
    np.testing.assert_array_equal(result.endocardium, model.segment(unseen.cine).endocardium)
    assert dice(result.masks() == 1, unseen.masks() == 1).mean() > 0.88
    finest = model.views["sax"].atlases[-1]
    assert len(finest.modes) in {20: [20], None: [16], "anatomical": range(1, 10)}[choices.get("modes")]
    assert (0 if finest.textures is None else len(finest.textures)) == choices.get("texture_modes", 0)
    products = model.views["sax"].shape.modes.flatten(1) @ model.views["sax"].shape.modes.flatten(1).T
    torch.testing.assert_close(products, products.diag().diag(), atol=1e-6, rtol=0)


def train_flat_atlas(released, levels, **choices):
    """The atlas of loops that each have one grey level at ED and another at ES."""
    shape = released.views["sax"].shape
    shapes = similarity.apply(torch.tensor([19.0, 0, 20, 20]), shape.series[0]).expand(2, -1, -1)
    loops = [(pair[:, None, None, None].expand(2, 1, 40, 40), shapes) for pair in levels]
    phases = torch.tensor([0, 0.5]).repeat(len(levels))
    return train_atlas(shape, loops, phases, True, INTENSITY.levels[0], 0.3, **choices)


@pytest.mark.parametrize(("average", "oracle"), [("mean", np.mean), ("median", np.median)])
def test_atlas_mean_is_per_phase_average(released, average, oracle):
    levels = torch.tensor([[1.0, 9], [2, -50], [4, 7], [90, 6]])
    found = evaluate_fourier_series(
        train_flat_atlas(released, levels, average=average).mean, torch.tensor([0, 0.5])
    )
    np.testing.assert_allclose(found[:, 0].T, [oracle(levels.numpy(), axis=0)] * found.shape[2], rtol=1e-4)


def test_loops_that_differ_in_brightness_give_a_flat_texture(released):
    first = train_flat_atlas(released, torch.tensor([[1.0, 1], [2, 2], [6, 6]]), texture_modes=1).textures[0]
    np.testing.assert_allclose(first, first.numel() ** -0.5, rtol=1e-3)


@pytest.mark.parametrize(
    ("choices", "cause"),
    [
        ({"modes": 0}, "1 or more"),
        ({"modes": "mdl"}, "laplace"),
        ({"modes": "bic"}, "frames of sax: there are too few samples: 48, where 61"),
        ({"average": "mode"}, "mean or median"),
        ({"texture_modes": -1}, "0 to 100"),
    ],
)
def test_invalid_training_options_raise(patients, choices, cause):
    with pytest.raises(et.InputError, match=cause):
        et.train(patients, "intensity", **choices)
