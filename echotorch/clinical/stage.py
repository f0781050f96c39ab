"""The global function of one stage: a resting study, or one level of stress."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from statistics import mean
from typing import Any

from echotorch.clinical.biplane import Biplane, measure_biplane
from echotorch.clinical.demographics import PatientDemographics
from echotorch.clinical.loop import Loop
from echotorch.clinical.loop_summary import LoopSummary, summarize_loop
from echotorch.clinical.scores import Scores, compute_score_index
from echotorch.core.reasons import Review
from echotorch.core.views import View
from echotorch.motion.strain import StrainMethod

_MAX_LONG_AXIS_DIFFERENCE = 10  # percent of the longer axis; a larger difference indicates foreshortening


@dataclass(frozen=True, eq=False)
class GlobalFunction:
    """The global ventricular measures from one loop of each view.

    Attributes:
        values: by measure, such as ``ejection_fraction``. Withheld measures are omitted.
        volume_views: two views for the biplane method, or one for single-plane.
        strain_views: the views over which the global longitudinal strain is averaged.
        strain_method: ``speckle`` or ``contour``.
        foreshortened: the view whose long axis is over 10% shorter than the other's, if any.
        warnings: caveats on the values that are given.
        withheld: each measure that is not given, with the reason.
    """

    values: dict[str, float]
    volume_views: tuple[View, ...]
    strain_views: tuple[View, ...]
    strain_method: StrainMethod | None
    foreshortened: View | None
    warnings: tuple[str, ...]
    withheld: tuple[str, ...]

    @property
    def method(self) -> str | None:
        """The method of the volumes and the ejection fraction: ``biplane``, ``single-plane`` or ``None``."""
        return (None, "single-plane", "biplane")[len(self.volume_views)]


@dataclass(frozen=True, eq=False)
class Stage(GlobalFunction):
    """The loops and global measures of one stage.

    Attributes:
        resting: whether the normal ranges apply.
        loops: the selected loop of each view.
        scores: the reader's wall-motion scores, by segment number.
    """

    name: str
    resting: bool
    loops: Mapping[View, Loop]
    scores: Scores

    @property
    def review(self) -> str:
        """The combined review status of the loops."""
        return Review.summarize(loop.result.review for loop in self.loops.values())


def _measure_volumes(loops: Sequence[LoopSummary]) -> Biplane:
    """Return the biplane measures of two ``loops``, or the single-plane measures of one."""
    if len(loops) == 2:
        return measure_biplane(loops[0].plane, loops[1].plane)
    if not loops:
        return Biplane(None, None, None)
    (loop,) = loops
    limits = loop.ejection_fraction_interval
    return Biplane(
        edv=loop.edv,
        esv=loop.esv,
        ejection_fraction=loop.ejection_fraction,
        ejection_fraction_interval=(limits[0], limits[1]) if limits else None,
        atrial_volume=loop.atrial_volume,
        atrial_emptying_fraction=loop.atrial_emptying_fraction,
    )


def _select_strains(loops: Sequence[LoopSummary]) -> tuple[dict[View, float], StrainMethod | None]:
    """Return the speckle strains by view if there are any, or else the contour strains; never a mixture."""
    for method in ("speckle", "contour"):
        matching = [loop for loop in loops if loop.strain_method == method]
        if strains := {loop.view: loop.strain for loop in matching if loop.strain is not None}:
            return strains, method
    return {}, None


def _compare_long_axes(loops: Sequence[LoopSummary]) -> tuple[float | None, View | None]:
    """Return the percent difference of two calibrated ED long axes, and the foreshortened view, if any."""
    lengths = {loop.view: loop.axis_lengths[0] for loop in loops if loop.is_calibrated and loop.axis_lengths}
    if len(lengths) != 2:
        return None, None
    difference = 100 * (1 - min(lengths.values()) / max(lengths.values()))
    shorter_view = min(lengths, key=lengths.__getitem__)
    return difference, shorter_view if difference > _MAX_LONG_AXIS_DIFFERENCE else None


def _describe_withheld_regional(loop: Loop) -> list[str]:
    """Return one sentence for each regional measure that some segment of ``loop`` lacks."""
    visible_regions = [region for region in loop.regions if region.is_visible]
    hidden_names = ", ".join(region.name for region in loop.regions if not region.is_visible)

    def list_missing(measure: str) -> str:
        names = [region.name for region in visible_regions if measure not in region.values]
        return "all segments" if len(names) == len(visible_regions) > 0 else ", ".join(names)

    tracking_reason = "; ".join(loop.tracking.reasons) or "the speckle is too poorly tracked"
    timing_reason = loop.timing_conflict or (
        "the frames have no times" if loop.cine.times is None else "the beat shows no peak of shortening"
    )
    unnamed = "" if loop.segment_numbers else "all segments"
    entries = [
        ("wall names", unnamed, "the view or its mirroring is not sure; name both"),
        ("regional measures", hidden_names, "the wall is not seen"),
        ("wall thickening", list_missing("thickening"), "the epicardium is not seen"),
        ("segmental strain", list_missing("strain"), tracking_reason),
        ("time to peak", list_missing("time_to_peak") if loop.tracking.reliable else "", timing_reason),
    ]
    view = loop.view.upper()
    return [f"{view} {measure} ({segments}): {reason}" for measure, segments, reason in entries if segments]


def compute_global_function(
    loops: Sequence[LoopSummary], demographics: PatientDemographics, scores: Scores
) -> GlobalFunction:
    """Compute the global measures of a stage, for both ``analyze`` and ``batch``.

    Args:
        loops: one reliable loop of each view.
        demographics: supplies the body surface area for the indexed volumes.
        scores: the reader's wall-motion scores.
    """
    apical_loops = [
        loop for view in ("4ch", "2ch", "3ch") for loop in loops if loop.view == view and loop.is_apical
    ]
    volume_loops = [loop for loop in apical_loops if loop.view != "3ch"] or apical_loops
    is_biplane = len(volume_loops) == 2
    volumes = _measure_volumes(volume_loops)
    strains, strain_method = _select_strains(apical_loops)
    axis_difference, foreshortened_view = _compare_long_axes(volume_loops)
    rates = [loop.heart_rate for loop in volume_loops or loops if loop.heart_rate]
    heart_rate = mean(rates) if rates else None
    area = demographics.surface_area
    stroke_volume = volumes.edv - volumes.esv if volumes.edv and volumes.esv else None
    cardiac_output = stroke_volume * heart_rate / 1000 if stroke_volume and heart_rate else None
    indexable = {
        "edv": volumes.edv,
        "esv": volumes.esv,
        "stroke_volume": stroke_volume,
        "cardiac_output": cardiac_output,
        "atrial_volume": volumes.atrial_volume,
    }
    low, high = volumes.ejection_fraction_interval or (None, None)
    four_chamber = next((loop for loop in volume_loops if loop.view == "4ch"), LoopSummary("4ch"))
    cut_views = " and ".join(loop.view.upper() for loop in volume_loops if loop.atrium_cut)
    values = {
        "ejection_fraction": volumes.ejection_fraction,
        "ejection_fraction_low": low,
        "ejection_fraction_high": high,
        **indexable,
        **{f"{measure}_index": size / area for measure, size in indexable.items() if size and area},
        "atrial_emptying_fraction": volumes.atrial_emptying_fraction,
        "septal_mapse": four_chamber.septal_mapse,
        "lateral_mapse": four_chamber.lateral_mapse,
        "heart_rate": heart_rate,
        "global_longitudinal_strain": mean(strains.values()) if strains else None,
        "long_axis_difference": axis_difference,
        "wall_motion_score_index": compute_score_index(scores),
    }
    has_uncertain_view = is_biplane and not all(loop.is_recognised for loop in volume_loops)
    has_unidentified_file = is_biplane and not all(loop.is_identified for loop in volume_loops)
    warnings = {
        "A view or its mirroring was not recognised with certainty: check that the pair is a 2CH and a "
        "4CH view": has_uncertain_view,
        f"The {str(foreshortened_view).upper()} view looks foreshortened: its long axis is "
        f"{axis_difference or 0:.0f}% shorter than the other's, so the volumes may "
        "read low": foreshortened_view,
        "The files do not say whose they are: they are paired because they were given "
        "together": has_unidentified_file,
    }
    views_disagree = is_biplane and volumes.ejection_fraction is None
    withheld = {
        f"Volumes and ejection fraction: {'; '.join(volumes.reasons)}": views_disagree,
        "Volumes, ejection fraction and global strain: there is no usable apical loop": not volume_loops,
        "Biplane values: they need a usable 2CH and a usable 4CH view": len(volume_loops) == 1,
        "Volumes in mL, cardiac output and excursion: the pixel spacing is unknown": volume_loops
        and not (stroke_volume or views_disagree),
        "The check for foreshortening: it needs both views' pixel spacing": is_biplane
        and axis_difference is None,
        "Heart rate and cardiac output: they need R waves, a recorded rate or two timed "
        "beats": not heart_rate,
        f"Atrial measures{' and MAPSE' * four_chamber.atrium_cut}: "
        f"the picture's edge cuts the atrium in {cut_views}": cut_views,
        "Indexed volumes: no body size was given": stroke_volume and not area,
        "Global longitudinal strain: the wall cannot be followed": volume_loops and not strains,
    }
    return GlobalFunction(
        values={measure: value for measure, value in values.items() if value is not None},
        volume_views=tuple(loop.view for loop in volume_loops),
        strain_views=tuple(strains),
        strain_method=strain_method,
        foreshortened=foreshortened_view,
        warnings=tuple(text for text, applies in warnings.items() if applies),
        withheld=tuple(text for text, applies in withheld.items() if applies),
    )


def measure_stage(
    name: str, resting: bool, loops: Mapping[View, Loop], demographics: PatientDemographics, scores: Scores
) -> Stage:
    """Measure a stage, globally and by segment.

    Args:
        name: the stage's name in reports.
        resting: whether the normal ranges apply.
        loops: one reliable loop of each view.
        demographics: supplies the body surface area for the indexed volumes.
        scores: the reader's wall-motion scores.
    """
    function = compute_global_function(
        [summarize_loop(loop) for loop in loops.values()], demographics, scores
    )
    withheld_regional = (text for loop in loops.values() for text in _describe_withheld_regional(loop))
    entries: dict[str, Any] = vars(function) | {"withheld": (*function.withheld, *withheld_regional)}
    return Stage(**entries, name=name, resting=resting, loops=loops, scores=scores)
