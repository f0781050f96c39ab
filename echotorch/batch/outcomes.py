"""Reducing a measured loop to the `Outcome` that the database stores."""

from typing import Any

from echotorch.batch.job import Outcome
from echotorch.clinical.loop import Loop, Region
from echotorch.clinical.loop_summary import summarize_loop

_ROUNDING_SCALE = 10_000  # regional values are stored with four decimals


def _round_region(region: Region) -> Region:
    """Round to the stored precision. ``round(value, 4)`` formats a string, which takes five times as long."""
    values = {name: round(value * _ROUNDING_SCALE) / _ROUNDING_SCALE for name, value in region.values.items()}
    return Region(region.number, region.name, region.is_visible, values)


def build_outcome(loop: Loop) -> Outcome:
    """Return the row of ``loop`` and, if it is reliable, the values that its study's rows need."""
    result, selection_score = loop.result, loop.selection_score
    *_, confidence = selection_score
    values: dict[str, Any] = {"frames": len(result.endocardium), "confidence": confidence, "beats": 0}
    common: dict[str, Any] = {"view": result.view, "notes": result.notes, "review": result.review}
    if not result.reliable:
        return Outcome("declined", result.reason_codes, result.reasons, values=values, **common)
    values |= {name: value for name, value in vars(result.measures).items() if name != "reason_codes"}
    values["ejection_fraction_spread"] = result.ejection_fraction_spread
    values["beats"] = len(result.contractions)
    values["heart_rate"] = loop.heart_rate
    if result.expected_dice is not None:
        values["expected_dice"] = float(result.expected_dice.sum()) / len(result.expected_dice)
    if result.contractions:
        values["ed"], values["es"] = map(int, result.values.typical_frames[:2].tolist())
    return Outcome(
        status="measured",
        values={name: value for name, value in values.items() if value is not None},
        selection_score=selection_score,
        summary=summarize_loop(loop),
        regions=[_round_region(region) for region in loop.regions],
        **common,
    )
