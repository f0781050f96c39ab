"""Each synthetic structure changes only its own region."""

import pytest
import torch

from echotorch.training import synthetic_structures
from echotorch.training.augmentation import RandomSampler
from echotorch_kernels.sampling import pixel_grid

COUNT = 16
POSITIONS = ((pixel_grid(160, 96, torch.empty(0)) - torch.tensor([47.5, 55.5])) / 72).expand(
    COUNT, -1, -1, -1
)
X, Y = POSITIONS.unbind(-1)
# A box of a ventricle over a box of an atrium, with a bright valve between them.
CAVITY, ATRIUM = (
    torch.minimum(0.25 - X.abs(), 0.5 - Y.abs()),
    torch.minimum(0.25 - X.abs(), 0.3 - (Y - 0.8).abs()),
)
ANATOMY = synthetic_structures.Anatomy(
    POSITIONS, CAVITY, CAVITY + 0.15, ATRIUM, torch.tensor([[-0.25, 0.5], [0.25, 0.5]]).expand(COUNT, 2, 2)
)
GREY = torch.where(CAVITY.maximum(ATRIUM) > 0.02, 0.1, 0.7)


def apply_painter(paint):
    return paint(GREY, ANATOMY, RandomSampler(COUNT, torch.Generator().manual_seed(0)))


def test_open_valve_clears_orifice_and_keeps_walls():
    grey = apply_painter(synthetic_structures.paint_open_valve)
    assert grey[(X.abs() < 0.1) & ((Y - 0.5).abs() < 0.015)].max() < 0.2
    assert (grey >= GREY - 1e-6)[X.abs() > 0.25].all()
    assert (grey[(CAVITY > 0.03) & (Y > 0.2)] > 0.4).any()  # the leaflets


def test_papillary_muscle_is_bright_and_inside_cavity():
    added = apply_painter(synthetic_structures.paint_papillary_muscle) - GREY
    assert (added.amax((1, 2)) > 0.4).all()
    assert added[(CAVITY < -0.06) | (Y > 0.5)].abs().max() == 0


def test_colour_flow_is_one_grey_level_inside_blood():
    grey = apply_painter(synthetic_structures.paint_colour_flow)
    assert [len(new[new != old].unique()) for new, old in zip(grey, GREY, strict=True)] == [1] * COUNT
    assert (grey != GREY)[CAVITY.maximum(ATRIUM) < -0.1].float().mean() == pytest.approx(0, abs=1e-3)
