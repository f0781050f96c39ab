"""A segmentation's summary line, and the content of result.json."""

from importlib.metadata import version
from typing import Any

import numpy as np

from echotorch.core.measures import Interval
from echotorch.core.reasons import Review
from echotorch.segmentation.result import Segmentation

FORMAT_VERSION = 1

_UNITS = {
    **dict.fromkeys(("ejection_fraction", "ejection_fraction_interval", "atrial_emptying_fraction"), "%"),
    **dict.fromkeys(("edv", "esv", "volumes", "atrial_volume"), "mL"),
    **dict.fromkeys(("spacing", "septal_mapse", "lateral_mapse"), "mm"),
}


def format_ejection_fraction(fraction: float, interval: Interval | None) -> str:
    """Format an ejection ``fraction`` in percent, followed by its 90% ``interval`` if there is one."""
    return f"{fraction:.0f}%" + (" (90% interval {:.0f} to {:.0f})".format(*interval) if interval else "")


def format_result_summary(result: Segmentation) -> str:
    """Return one line with the measures of ``result``, or the reasons for withholding them."""
    if not result.reliable:
        return f"Not measured: {'; '.join(result.reasons)}"
    parts = [result.view.upper() + ("" if result.validated else " (not validated)")]
    if result.ejection_fraction is not None:
        text = format_ejection_fraction(result.ejection_fraction, result.ejection_fraction_interval)
        parts.append(f"single-plane EF {text}")
    if result.edv is not None:
        parts += [f"EDV {result.edv:.0f} mL", f"ESV {result.esv:.0f} mL"]
    if result.atrial_volume is not None:
        parts.append(f"left atrium {result.atrial_volume:.0f} mL")
    if result.ejection_fraction_spread is not None:
        parts.append(f"median of {len(result.beats)} beats, SD {result.ejection_fraction_spread:.1f}")
    if result.review != Review.AUTOMATIC:
        parts.append(f"{result.review} by a reader")
    return ", ".join(parts)


def to_rounded_list(values: np.ndarray | None, digits: int) -> Any:
    """Return ``values`` as nested lists for JSON, rounded to ``digits`` decimals. ``None`` stays ``None``."""
    return None if values is None else values.astype(np.float64).round(digits).tolist()


def serialize_segmentation(result: Segmentation) -> dict[str, Any]:
    """Return the content of result.json for ``result``. It identifies neither the patient nor the file."""
    return {
        "format_version": FORMAT_VERSION,
        "echotorch": version("echotorch"),
        "view": result.view,
        "reliable": result.reliable,
        **result.measures.record(),
        "review": result.review,
        "validated": result.validated,
        "notes": result.notes,
        "ejection_fraction_spread": result.ejection_fraction_spread,
        "beats": [beat.record() for beat in result.beats],
        "mirrored": result.mirrored,
        "apex_down": result.apex_down,
        "walls": result.walls,
        "frames": len(result.endocardium),
        "spacing": result.spacing,
        "units": _UNITS,
        "volumes": to_rounded_list(result.volumes, 2),
        "relative_sizes": to_rounded_list(result.relative_sizes, 4),
        "expected_dice": to_rounded_list(result.expected_dice, 3),
        "confidence": to_rounded_list(result.confidence, 2),
        "epicardial_confidence": to_rounded_list(result.epicardial_confidence, 2),
    }
