"""Calibration on synthetic scores whose errors follow a known law."""

from dataclasses import replace

import numpy as np
import pytest
import torch

from echotorch.core.reasons import Reason
from echotorch.io.datasets import Entry
from echotorch.shape.volume import Disks
from echotorch.training.build import select_held_out_patients
from echotorch.training.calibration import MIN_CALIBRATION_PATIENTS, fit_error_model
from echotorch.training.scores import LoopScore


def make_cylinder(fraction):
    return Disks(torch.ones(2, 20), torch.tensor([100, 100 - fraction]))


def make_scores(count):
    """Dice is 1.02 - 0.8 uncertainty, and both views share an EF error whose spread is 100 (1 - Dice)."""
    rng, result = np.random.default_rng(0), []
    for patient, uncertainty in enumerate(rng.uniform(0.06, 0.15, count)):
        dice = np.full(2, 1.02 - 0.8 * uncertainty)
        frames = {"expected_dice": np.full(2, 1 - uncertainty), "dice": dice + rng.normal(0, 0.005, 2)}
        disks = make_cylinder(50 + rng.normal(0, 100 * (1 - dice[0]))), make_cylinder(50.0)
        result += [
            LoopScore(str(patient), view, None, True, (), frames, 0, 1, *disks) for view in ("2ch", "4ch")
        ]
    return result


def test_regression_and_quantile_are_recovered():
    errors = fit_error_model(make_scores(500))
    assert (errors.intercept, errors.slope) == pytest.approx((1.02, -0.8), abs=0.02)
    assert (errors.single_plane, errors.biplane) == pytest.approx((164.5, 164.5), rel=0.1)  # the normal's 90%


def test_too_few_patients_give_no_interval():
    enough = make_scores(MIN_CALIBRATION_PATIENTS)
    assert fit_error_model(enough).biplane
    assert fit_error_model(enough[:-1]).biplane is None
    assert (
        fit_error_model(enough[:-2] + [replace(s, reason_codes=(Reason.POOR_FIT,)) for s in enough[-2:]])
        is None
    )


def test_split_holds_out_patients_of_every_view():
    views = {
        "a": ["4ch", "2ch"],
        "b": ["4ch", "2ch"],
        "c": ["4ch", "2ch"],
        "x": ["sax"],
        "y": ["sax"],
        "z": ["sax"],
    }
    entries = [
        Entry(patient, view, None) for patient, patient_views in views.items() for view in patient_views
    ]
    assert select_held_out_patients(entries) == {"a", "x"}
