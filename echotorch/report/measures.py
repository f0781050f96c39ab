"""The label, unit and precision of each measure of a study."""

from typing import NamedTuple


class MeasureFormat(NamedTuple):
    """A measure's label, its unit, and the number of decimals to display."""

    label: str
    unit: str
    digits: int = 0

    def format_value(self, value: float | None) -> str:
        """Return ``value`` rounded to `digits` decimals, or a dash for ``None``."""
        return "\N{EN DASH}" if value is None else f"{value:z.{self.digits}f}".replace("-", "\N{MINUS SIGN}")


GLOBAL_MEASURES = {
    "ejection_fraction": MeasureFormat("Ejection fraction", "%"),
    "ejection_fraction_low": MeasureFormat("Ejection fraction, 90% interval from", "%"),
    "ejection_fraction_high": MeasureFormat("Ejection fraction, 90% interval to", "%"),
    "edv": MeasureFormat("End-diastolic volume", "mL"),
    "esv": MeasureFormat("End-systolic volume", "mL"),
    "global_longitudinal_strain": MeasureFormat("Global longitudinal strain", "%", 1),
    "stroke_volume": MeasureFormat("Stroke volume", "mL"),
    "heart_rate": MeasureFormat("Heart rate", "bpm"),
    "cardiac_output": MeasureFormat("Cardiac output", "L/min", 1),
    "edv_index": MeasureFormat("End-diastolic volume index", "mL/m2"),
    "esv_index": MeasureFormat("End-systolic volume index", "mL/m2"),
    "stroke_volume_index": MeasureFormat("Stroke volume index", "mL/m2"),
    "cardiac_output_index": MeasureFormat("Cardiac index", "L/min/m2", 1),
    "atrial_volume": MeasureFormat("Left atrial volume", "mL"),
    "atrial_volume_index": MeasureFormat("Left atrial volume index", "mL/m2"),
    "atrial_emptying_fraction": MeasureFormat("Left atrial emptying fraction", "%"),
    "septal_mapse": MeasureFormat("MAPSE, septal", "mm", 1),
    "lateral_mapse": MeasureFormat("MAPSE, lateral", "mm", 1),
    "long_axis_difference": MeasureFormat("Difference of the long axes", "%"),
    "wall_motion_score_index": MeasureFormat("Wall-motion score index", "", 2),
}
REGIONAL_MEASURES = {
    "relative_motion": MeasureFormat("Motion vs. reference", "%"),
    "fac_fixed": MeasureFormat("FAC, fixed", "%"),
    "reference_fac": MeasureFormat("FAC, reference", "%"),
    "fac_floating": MeasureFormat("FAC, floating", "%"),
    "excursion": MeasureFormat("Excursion", "mm", 1),
    "strain": MeasureFormat("Strain", "%"),
    "time_to_peak": MeasureFormat("Time to peak", "ms"),
    "myocardial_area_change": MeasureFormat("Wall area change", "%"),
    "thickening": MeasureFormat("Thickening, SNN", "%"),
    "thickening_nearest": MeasureFormat("Thickening, NN", "%"),
}
