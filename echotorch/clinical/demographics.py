"""The patient's sex and body size, and the normal ranges that depend on them."""

import math
from dataclasses import dataclass

from echotorch.core.errors import InputError
from echotorch.core.validation import check_range

# Resting adults, by the biplane method of disks: Lang et al., J Am Soc Echocardiogr 28:1-39, 2015.
NORMAL_RANGES = {
    "ejection_fraction": {"male": (52, 72), "female": (54, 74)},
    "edv": {"male": (62, 150), "female": (46, 106)},
    "esv": {"male": (21, 61), "female": (14, 42)},
    "edv_index": {"male": (34, 74), "female": (29, 61)},
    "esv_index": {"male": (11, 31), "female": (8, 24)},
    "atrial_volume_index": {"male": (16, 34), "female": (16, 34)},
}
_SEXES = {"m": "male", "male": "male", "f": "female", "female": "female"}


@dataclass(frozen=True)
class PatientDemographics:
    """The sex (``male`` or ``female``) and the body surface area in m2, each ``None`` if not given."""

    sex: str | None = None
    surface_area: float | None = None

    def compare_with_normal(self, measure: str, value: float) -> str | None:
        """Compare ``value``, rounded as it is printed, with the normal range of ``measure``.

        Returns:
            ``below``, ``within`` or ``above``; or ``None`` if there is no range, or it needs an unknown sex.
        """
        ranges = {limits for sex, limits in NORMAL_RANGES.get(measure, {}).items() if self.sex in (None, sex)}
        if len(ranges) != 1:
            return None
        low, high = ranges.pop()
        return "below" if round(value) < low else "above" if round(value) > high else "within"


def make_demographics(
    sex: str | None = None, height: float | None = None, weight: float | None = None, bsa: float | None = None
) -> PatientDemographics:
    """Validate the arguments, and compute the body surface area by Mosteller's formula.

    Args:
        sex: ``male``, ``female``, ``m`` or ``f``, in any case.
        height: in cm.
        weight: in kg.
        bsa: the body surface area in m2, instead of ``height`` and ``weight``.
    """
    limits = ("height", height, 30, 250, "cm"), ("weight", weight, 1, 400, "kg"), ("bsa", bsa, 0.1, 4, "m2")
    for name, value, low, high, unit in limits:
        if value is not None:
            check_range(name, value, low, high, unit=unit)
    if (height is None) != (weight is None) or (height and bsa):
        raise InputError(f"give both height and weight, or bsa alone, not {height=}, {weight=}, {bsa=}")
    if sex is not None and (sex := _SEXES.get(str(sex).strip().lower())) is None:
        # The value is not repeated: in a manifest with shifted columns it may be a patient's name.
        raise InputError("sex must be male or female")
    return PatientDemographics(sex, math.sqrt(height * weight / 3600) if height and weight else bsa)
