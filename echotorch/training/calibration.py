"""Split conformal calibration of a model's error, on patients that its networks did not train on."""

import math
from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from echotorch.core.progress import Progress
from echotorch.io.datasets import Entry
from echotorch.segmentation.model import Model
from echotorch.segmentation.quality.uncertainty import COVERAGE, ErrorModel
from echotorch.training.metrics import compare_ejection_fractions
from echotorch.training.scores import LoopScore, score_entries

MIN_CALIBRATION_PATIENTS = 19  # below this, the 90% quantile is the largest or second-largest error
_IDENTITY_ERROR_MODEL = ErrorModel(1.0, -1.0, 0.0, None)  # expected Dice = 1 - uncertainty; withholds nothing


def replace_error_model(model: Model, errors: ErrorModel | None) -> Model:
    """Return a copy of ``model`` with the calibration ``errors``, or with none."""
    return replace(model, settings=replace(model.settings, errors=errors))


def _compute_conformal_factor(scores: Sequence[LoopScore], biplane: bool) -> float | None:
    """Return the conformal quantile of the absolute ejection fraction errors, each divided by its scale."""
    comparison = compare_ejection_fractions(scores, biplane)
    if len({first.patient for first, _ in comparison.cases}) < MIN_CALIBRATION_PATIENTS:
        return None
    ratios = np.sort(np.abs(comparison.errors) / comparison.scales)
    return float(ratios[math.ceil(COVERAGE * (len(ratios) + 1)) - 1])


def fit_error_model(scores: Sequence[LoopScore]) -> ErrorModel | None:
    """Fit an error model to ``scores`` whose expected Dice is 1 - uncertainty; ``None`` if too few."""
    usable = [score for score in scores if not score.reason_codes and score.found is not None]
    if len({score.patient for score in usable}) < MIN_CALIBRATION_PATIENTS:
        return None
    uncertainties = [1 - score.frames["expected_dice"].astype(np.float32) for score in usable]
    dice = np.concatenate([score.frames["dice"] for score in usable])
    slope = min(float(np.polyfit(np.concatenate(uncertainties), dice, 1)[0]), 0)
    regression = ErrorModel(
        float(dice.mean() - slope * np.concatenate(uncertainties).mean()), slope, 0.0, None
    )
    scaled = [
        replace(
            score,
            frames=score.frames | {"expected_dice": regression.predict_dice(uncertainty).astype(np.float64)},
        )
        for score, uncertainty in zip(usable, uncertainties, strict=True)
    ]
    return replace(
        regression,
        single_plane=_compute_conformal_factor(scaled, False) or 0.0,
        biplane=_compute_conformal_factor(scaled, True),
    )


def calibrate_error_model(model: Model, held_out: Sequence[Entry], progress: Progress) -> ErrorModel | None:
    """Score ``model`` on the ``held_out`` entries and fit its error model; ``None`` if too few patients."""
    if len({entry.patient for entry in held_out}) < MIN_CALIBRATION_PATIENTS:
        return None
    return fit_error_model(
        score_entries(replace_error_model(model, _IDENTITY_ERROR_MODEL), held_out, progress=progress)
    )
