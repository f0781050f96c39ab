"""Metrics of a model over many loops, and a row of scores for each case."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, Unpack

import numpy as np
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from echotorch.core.measures import compute_ef_interval, compute_ejection_fraction
from echotorch.core.progress import Progress, iter_without_progress
from echotorch.core.reasons import Reason
from echotorch.io.reader_utils import PathArgument
from echotorch.segmentation.model import Model, Options
from echotorch.shape.volume import compute_volume
from echotorch.training.scores import LoopScore, score_dataset

_VIEW_REASONS = {Reason.NO_HEART, Reason.OUTFLOW_TRACT, Reason.UNKNOWN_VIEW, Reason.COMPETING_CHAMBERS}


class Comparison(NamedTuple):
    """A measure of each patient with both views, or of each apical loop.

    Attributes:
        cases: the two loops that each value comes from; the same one twice for a single plane.
    """

    cases: list[tuple[LoopScore, LoopScore]]
    found: NDArray[np.float64]
    labelled: NDArray[np.float64]

    @property
    def errors(self) -> NDArray[np.float64]:
        return self.found - self.labelled

    @property
    def given(self) -> NDArray[np.bool_]:
        """Whether each value is reported to a user, and not withheld."""
        return np.array([not (a.reason_codes or b.reason_codes) for a, b in self.cases], dtype=bool)

    @property
    def scales(self) -> NDArray[np.float64]:
        """The expected scale of each ejection fraction's error."""
        return np.array([(a.error_scale + b.error_scale) / 2 for a, b in self.cases])


def _compare_volumes(
    scores: Sequence[LoopScore], biplane: bool, parts: tuple[str, str], measure: Callable[[Tensor], float]
) -> Comparison:
    """Compare ``measure`` of the fitted and labelled volumes. ``parts`` names their `LoopScore` fields."""
    scores = [score for score in scores if getattr(score, parts[0]) is not None]
    two_chamber = {score.patient: score for score in scores if score.view == "2ch"}
    paired = [
        (two_chamber[score.patient], score)
        for score in scores
        if score.view == "4ch" and score.patient in two_chamber
    ]
    cases = paired if biplane else [(score, score) for score in scores]
    values = (
        [measure(compute_volume(getattr(a, part), getattr(b, part))) for a, b in cases] for part in parts
    )
    return Comparison(cases, *map(np.array, values))


def compare_ejection_fractions(scores: Sequence[LoopScore], biplane: bool) -> Comparison:
    """Return the fitted and labelled EF in percent, for each patient if ``biplane``, and else each loop."""
    return _compare_volumes(
        scores, biplane, ("found", "labelled"), lambda sizes: compute_ejection_fraction(*sizes.tolist())
    )


def compare_atrial_volumes(scores: Sequence[LoopScore], biplane: bool) -> Comparison:
    """Return the fitted and labelled atrial volumes at ES in mL, where the sector does not cut the atrium."""
    return _compare_volumes(
        scores, biplane, ("found_atrium", "labelled_atrium"), lambda size: float(size) / 1000
    )


def _compute_nanmean(values: ArrayLike) -> float | None:
    known = np.extract(~np.isnan(values), values)
    return float(known.mean()) if len(known) else None


def _compute_agreement(comparison: Comparison) -> dict[str, float | None]:
    """Return the mean absolute error, the correlation, and the Bland-Altman bias and 95% limits."""
    errors = comparison.errors
    half_width = 1.96 * errors.std(ddof=1) if len(errors) > 1 else np.nan
    return {
        "error": _compute_nanmean(np.abs(errors)),
        "bias": _compute_nanmean(errors),
        "lower_limit": _compute_nanmean(errors - half_width),
        "upper_limit": _compute_nanmean(errors + half_width),
        "r": np.corrcoef(comparison.found, comparison.labelled)[0, 1]
        if len(set(comparison.labelled)) > 2
        else None,
    }


def compute_ef_intervals(comparison: Comparison, biplane: bool) -> NDArray[np.float64]:
    """Return the interval (n, 2) of each EF in ``comparison``, even if withheld; NaN if uncalibrated."""
    errors = comparison.cases[0][0].errors if comparison.cases else None
    factor = None if errors is None else errors.biplane if biplane else errors.single_plane
    pairs = zip(comparison.found, comparison.scales, strict=True)
    return np.reshape(
        [compute_ef_interval(ef, factor and factor * scale) or (np.nan,) * 2 for ef, scale in pairs], (-1, 2)
    )


def _summarise_reported(comparison: Comparison, biplane: bool) -> dict[str, float | None]:
    """Return the fraction of ejection fractions that are reported, and their error and interval coverage."""
    reported, (low, high) = comparison.given, compute_ef_intervals(comparison, biplane).T
    covered = np.where(np.isnan(low), np.nan, (low <= comparison.labelled) & (comparison.labelled <= high))
    return {
        "given": _compute_nanmean(reported),
        "given_error": _compute_nanmean(np.abs(comparison.errors[reported])),
        "coverage": _compute_nanmean(covered[reported]),
        "interval_width": _compute_nanmean((high - low)[reported]),
    }


def summarise_scores(scores: Sequence[LoopScore]) -> dict[str, float | None]:
    """Return the metrics of ``scores`` by name; ``None`` for any that they do not determine."""
    from scipy.stats import spearmanr

    metrics: dict[str, Any] = {"loops": len(scores)}
    frame_values = {
        name: np.concatenate([score.frames[name] for score in scores]) for name in scores[0].frames
    }
    for name in ("dice", "epicardial_dice", "atrial_dice"):
        metrics[f"{name}_ed"] = _compute_nanmean([score.frames[name][score.ed] for score in scores])
        metrics[f"{name}_es"] = _compute_nanmean([score.frames[name][score.es] for score in scores])
    metrics |= {name: _compute_nanmean(values) for name, values in frame_values.items()}
    metrics["worst_dice"] = frame_values["dice"].min()
    pair = frame_values["expected_dice"], frame_values["dice"]
    metrics["expected_dice_rho"] = spearmanr(*pair).statistic if np.ptp(pair, 1).min() > 0 else None
    metrics["declined"] = np.mean([bool(score.reason_codes) for score in scores])
    metrics["declined_for_view"] = np.mean([not _VIEW_REASONS.isdisjoint(s.reason_codes) for s in scores])
    metrics["view_recognised"] = np.mean([score.recognised for score in scores])
    for method, biplane in (("biplane", True), ("single_plane", False)):
        fractions, atria = (
            compare_ejection_fractions(scores, biplane),
            compare_atrial_volumes(scores, biplane),
        )
        parts = {
            "ef": _compute_agreement(fractions) | _summarise_reported(fractions, biplane),
            "atrial_volume": _compute_agreement(atria),
        }
        metrics |= {
            f"{method}_{measure_name}_{name}": value
            for measure_name, part in parts.items()
            for name, value in part.items()
        }
    return {name: None if value is None else float(value) for name, value in metrics.items()}


def build_case_rows(scores: Sequence[LoopScore]) -> list[dict[str, Any]]:
    """Return a row for each of ``scores``, and a ``biplane`` row for each patient with both views."""
    rows: dict[tuple[str, str], dict[str, Any]] = {}
    for score in scores:
        phase_values = {
            f"{name}_{phase}": _compute_nanmean(values[[frame]])
            for name, values in score.frames.items()
            for phase, frame in (("ed", score.ed), ("es", score.es))
        }
        rows[score.patient, score.view] = {
            "quality": score.quality,
            "reason_codes": score.reason_codes,
        } | phase_values
    for biplane in (False, True):
        fractions = compare_ejection_fractions(scores, biplane)
        for (a, b), bounds in zip(fractions.cases, compute_ef_intervals(fractions, biplane), strict=True):
            row = rows.setdefault((a.patient, "biplane" if biplane else a.view), {})
            row["reason_codes"] = tuple(dict.fromkeys(a.reason_codes + b.reason_codes))
            row |= {"ef_low": _compute_nanmean(bounds[:1]), "ef_high": _compute_nanmean(bounds[1:])}
        for name, comparison in (
            ("ef", fractions),
            ("atrial_volume", compare_atrial_volumes(scores, biplane)),
        ):
            for (a, _), found, labelled in zip(*comparison, strict=True):
                rows[a.patient, "biplane" if biplane else a.view] |= {
                    name: found,
                    f"labelled_{name}": labelled,
                }
    return [{"patient": patient, "view": view} | row for (patient, view), row in sorted(rows.items())]


def evaluate(
    model: Model,
    dataset: PathArgument,
    name_views: bool = False,
    progress: Progress = iter_without_progress,
    split: str | None = None,
    **options: Unpack[Options],
) -> dict[str, float | None]:
    """Segment a directory of labelled loops, and score the contours and measures against the labels.

    Args:
        model: it is given each loop's ED and ES frames, and no other label.
        dataset: a directory in the plain, CAMUS or EchoNet-Dynamic layout.
        name_views: also give the model each loop's view.
        progress: wraps each long iteration, to show progress.
        split: the EchoNet-Dynamic split to score, instead of TEST.
        options: as for `Model.segment`.

    Returns:
        Metrics by name, such as ``dice_ed`` and ``declined``; ``None`` for any that the loops do not
        determine.

    Examples:
        >>> from echotorch.simulation import write_dataset
        >>> _ = write_dataset("data", 2, ["4ch"], frames=6, size=(96, 128))
        >>> metrics = et.evaluate(et.load_model(), "data")
        >>> metrics["loops"], 0 <= metrics["dice_ed"] <= 1
        (2.0, True)
    """
    return summarise_scores(score_dataset(model, dataset, name_views, progress, split, **options))
