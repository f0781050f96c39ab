"""The measures that are shared by results, stream output and batch rows."""

from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeVar

from echotorch.core.reasons import QualityFlagsMixin, Reason

if TYPE_CHECKING:
    from torch import Tensor

TimePoint = TypeVar("TimePoint", int, float)
Volume = TypeVar("Volume", float, "Tensor")
Interval = tuple[float, float]


@dataclass(frozen=True, kw_only=True)
class Measures(QualityFlagsMixin):
    """Ventricular function of a beat or a loop. Each value is ``None`` if there are ``reason_codes``.

    Attributes:
        ejection_fraction: single-plane, in percent; ``None`` for a short axis.
        ejection_fraction_interval: 90% interval for an expert's value; ``None`` if the model has
            no calibration for it.
        edv: in mL; ``None`` without the pixel spacing.
        esv: in mL; ``None`` without the pixel spacing.
    """

    ejection_fraction: float | None = None
    ejection_fraction_interval: Interval | None = None
    edv: float | None = None
    esv: float | None = None
    reason_codes: tuple[Reason, ...] = ()

    def record(self) -> dict[str, Any]:
        """Return the values by their keys in the output files, followed by ``reasons``."""
        return self._serialize_fields() | {"reasons": self.reasons}

    def _serialize_fields(self) -> dict[str, Any]:
        """The keys belong to the file formats, and must not follow a renamed field."""
        return {
            "ejection_fraction": self.ejection_fraction,
            "ejection_fraction_interval": self.ejection_fraction_interval,
            "edv": self.edv,
            "esv": self.esv,
            "reason_codes": self.reason_codes,
        }


@dataclass(frozen=True, kw_only=True)
class LoopMeasures(Measures):
    """Measures that need a whole loop. The atrial ones are ``None`` if the sector cuts the atrium.

    Attributes:
        atrial_volume: maximum left atrial volume, single-plane, in mL.
        atrial_emptying_fraction: in percent.
        septal_mapse: excursion of the septal mitral annulus in a four-chamber view, in mm.
        lateral_mapse: the same at the lateral hinge.
    """

    atrial_volume: float | None = None
    atrial_emptying_fraction: float | None = None
    septal_mapse: float | None = None
    lateral_mapse: float | None = None

    def _serialize_fields(self) -> dict[str, Any]:
        return super()._serialize_fields() | {
            "atrial_volume": self.atrial_volume,
            "atrial_emptying_fraction": self.atrial_emptying_fraction,
            "septal_mapse": self.septal_mapse,
            "lateral_mapse": self.lateral_mapse,
        }


@dataclass(frozen=True)
class Beat(Measures, Generic[TimePoint]):
    """One contraction. ``ed`` and ``es`` are frames of a loop, or seconds of a stream.

    Examples:
        >>> beat = et.Beat.measured(0, 12, full=120, empty=48, millilitres=1, margin=None)
        >>> beat.ed, beat.es, round(beat.ejection_fraction)
        (0, 12, 60)
    """

    ed: TimePoint
    es: TimePoint

    def _serialize_fields(self) -> dict[str, Any]:
        return super()._serialize_fields() | {"ed": self.ed, "es": self.es}

    @classmethod
    def measured(
        cls,
        ed: TimePoint,
        es: TimePoint,
        full: float,
        empty: float,
        millilitres: float | None,
        margin: float | None,
    ) -> "Beat[TimePoint]":
        """Build a beat from its volumes.

        Args:
            ed: frame index or time of end-diastole.
            es: frame index or time of end-systole.
            full: end-diastolic volume, in any unit.
            empty: end-systolic volume, in the same unit.
            millilitres: mL per unit of volume; ``None`` if uncalibrated.
            margin: half-width of the EF interval in percentage points; ``None`` for no interval.
        """
        edv, esv = (None, None) if millilitres is None else (full * millilitres, empty * millilitres)
        fraction = compute_ejection_fraction(full, empty)
        interval = compute_ef_interval(fraction, margin)
        return cls(ed, es, ejection_fraction=fraction, ejection_fraction_interval=interval, edv=edv, esv=esv)


def compute_ef_interval(fraction: float | None, margin: float | None) -> Interval | None:
    """Return the EF ``fraction`` plus and minus ``margin``, clamped to 0..100 or a negative EF itself."""
    if fraction is None or margin is None:
        return None
    return max(fraction - margin, min(fraction, 0.0)), min(fraction + margin, 100.0)


def compute_ejection_fraction(edv: Volume, esv: Volume) -> Volume:
    """Return the ejection fraction in percent from volumes ``edv`` and ``esv`` (Casero 3.1)."""
    return 100 * (edv - esv) / edv
