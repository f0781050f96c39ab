"""What the bundled model knows of its own error, and the pictures that it must not measure."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file
from scipy import ndimage

import echotorch as et
from echotorch.features.learned import LearnedFeatures
from echotorch.features.network import NO_HEART, build_localiser_network, build_tissue_network
from echotorch.segmentation.quality.frame_metrics import compute_cavity_uncertainty
from echotorch.segmentation.settings import LEARNED
from echotorch.training.calibration import replace_error_model
from echotorch.training.examples import build_example
from echotorch.training.views import AtlasTrainingConfig, train_shapes, train_view


@pytest.fixture(scope="module")
def result(model, demo_loop):
    return model.segment(demo_loop)


def test_cavity_uncertainty_matches_its_definition():
    maps = torch.rand(2, 3, 2, 8, 6, generator=torch.Generator().manual_seed(0))
    p = maps[:, :, 0]
    torch.testing.assert_close(compute_cavity_uncertainty(maps), (p * (1 - p)).sum((2, 3)) / p.sum((2, 3)))


def test_atrium_ends_at_the_hinges_in_any_display(model, demo_loop, result):
    mirrored = model.segment(et.Cine(demo_loop.frames[:, :, ::-1]))
    for each in (result, mirrored):
        np.testing.assert_array_equal(each.atrium[:, [0, -1]], each.endocardium[:, [0, -1]])
    assert np.abs(mirrored.atrium[:, ::-1] * (-1, 1) + (319, 0) - result.atrium).mean() < 1
    assert result.masks(atrium=True)[3, 155, 178] == 3  # a model-labelled point


def test_an_atrium_at_the_edge_is_not_measured(model, demo_loop, result):
    cut = model.segment(et.Cine(demo_loop.frames[:, :160]))
    assert result.atrial_emptying_fraction
    assert (cut.reliable, cut.atrium_cut, cut.atrial_emptying_fraction) == (True, True, None)


def test_degraded_image_has_a_lower_expected_dice(model, demo_loop, result):
    noise = ndimage.gaussian_filter(np.random.default_rng(0).normal(0, 60, demo_loop.frames.shape), (0, 2, 2))
    worse = np.clip(0.5 * demo_loop.frames + np.abs(noise) * (demo_loop.frames.std(0) > 1), 0, 255)
    low, high = result.ejection_fraction_interval
    assert low < result.ejection_fraction < high < low + 30
    assert (
        model.segment(et.Cine(worse.astype(np.uint8))).expected_dice.mean()
        < result.expected_dice.mean() - 0.01
    )


def test_too_wide_an_interval_withholds_all_measures(model, demo_loop):
    uncertain = replace_error_model(model, replace(model.settings.errors, single_plane=1000))
    declined = uncertain.segment(demo_loop)
    assert (declined.reason_codes, declined.ejection_fraction_interval) == ((et.Reason.UNCERTAIN,), None)
    assert declined.ejection_fraction is declined.atrial_emptying_fraction is None


def test_a_cut_apex_is_declined(model, demo_loop):
    assert et.Reason.APEX_CUT in model.segment(et.Cine(demo_loop.frames[:, 80:])).reason_codes


@pytest.mark.parametrize(("columns", "declined"), [(slice(170, 195), True), (slice(125, 145), False)])
def test_colour_flow_counts_only_in_the_cavity(model, demo_loop, columns, declined):
    frames = np.repeat(demo_loop.frames[..., None], 3, -1)
    frames[::2, 100:130, columns] = 220, 60, 20
    expected = (et.Reason.COLOUR_FLOW,) * declined
    assert model.segment(et.Cine(frames)).reason_codes == expected
    stream = et.Stream(model)
    assert [stream.push(frame) for frame in frames][-1].reason_codes == expected


def test_two_similar_chambers_are_declined(model, demo_loop):
    """The left ventricle beside its own reflection in the septum."""
    right = demo_loop.frames[:, :, 153:]
    assert (
        et.Reason.COMPETING_CHAMBERS
        in model.segment(et.Cine(np.dstack([right[..., ::-1], right]))).reason_codes
    )


def test_networks_of_the_older_formats_open_and_give_no_atrium(demo_loop, tmp_path):
    """Those have two maps, a shorter crop, no logit for a missing heart, and no calibration."""
    features = LearnedFeatures(build_localiser_network(NO_HEART), build_tissue_network((16, 24, 48, 72, 96)))
    examples = [build_example(et.simulate("4ch", seed, frames=4).labelled(str(seed))) for seed in range(3)]
    shape = train_shapes(examples, LEARNED, AtlasTrainingConfig(), atrium=False)["4ch"]
    view = train_view(examples, features, LEARNED, shape, torch.device("cpu"))
    et.save_model(et.Model(features, {"4ch": view}, LEARNED), tmp_path / "model")
    with safe_open(tmp_path / "model", "pt") as file:
        header = json.loads(file.metadata()["echotorch"]) | {"format_version": 2}
    del header["settings"]["errors"]
    save_file(load_file(tmp_path / "model"), tmp_path / "old", {"echotorch": json.dumps(header)})
    result = (old := et.load_model(tmp_path / "old", "cpu")).segment(demo_loop)
    assert old.features.crop.size == (128, 96)
    assert result.atrium is result.expected_dice is None
    assert et.Reason.NO_HEART not in result.reason_codes
