"""Scanner overlays do not change the result."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from scipy import ndimage

import echotorch as et
from echotorch.shape.volume import compute_cavity_sizes


@pytest.fixture(scope="module")
def baseline(model, demo_loop):
    """The ED and ES frames of a real loop, and their result."""
    beat = model.segment(demo_loop).typical_beat
    cine = et.Cine(demo_loop.frames[[beat.ed, beat.es]], 0.8, ed=0, es=1)
    return cine, model.segment(cine, "4ch")


def add_tint(colours, cavity):
    return (colours * (1, 0.87, 0.7)).round().astype(np.uint8)


def add_colour_doppler(colours, cavity):
    depth = np.stack([ndimage.distance_transform_edt(frame) for frame in cavity])
    blood = depth > depth.max() / 2
    colours[blood] = np.where(np.nonzero(blood)[2][:, None] % 40 < 20, (255, 170, 0), (0, 150, 255))
    return colours


def add_annotations(colours, cavity):
    colours = np.pad(colours, ((0, 0), (0, 40), (0, 60), (0, 0)))
    colours[:, 4:14, 4:90:3] = 255  # text
    colours[:, 20:148, -16:-6] = np.arange(255, 0, -2)[:, None, None]  # grey bar
    for index, frame in enumerate(colours):  # a sweeping ECG
        x = np.arange(10, 100 + 70 * index)
        frame[(-20 + 10 * np.sin(x / 7)).astype(int), x] = (0, 220, 120)
    return colours


def assert_result_unchanged(model, cine, before, draw):
    frames = draw(np.stack([cine.frames] * 3, -1), before.masks() == 1)
    after = model.segment(replace(cine, frames=frames), "4ch")
    assert np.linalg.norm((after.endocardium - before.endocardium) * cine.spacing, axis=-1).mean() < 1
    assert after.reason_codes == (et.Reason.COLOUR_FLOW,) * (draw is add_colour_doppler)
    ed_size, es_size = compute_cavity_sizes(torch.from_numpy(after.endocardium), False).tolist()
    assert 100 * (1 - es_size / ed_size) == pytest.approx(before.ejection_fraction, abs=3)


@pytest.mark.parametrize("draw", [add_tint, add_colour_doppler, add_annotations])
def test_overlays_do_not_change_result(model, baseline, draw):
    assert_result_unchanged(model, *baseline, draw)


def test_jet_in_bright_blood_is_not_fitted_as_cavity(model, shared):
    half = et.read_cine(shared / "loops/camus/patient0001_4CH_half_sequence.nii.gz")
    cine = et.Cine(half.frames[[half.ed, half.es]], half.spacing, ed=0, es=1)
    assert_result_unchanged(model, cine, model.segment(cine, "4ch"), add_colour_doppler)
