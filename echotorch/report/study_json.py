"""A study as JSON. Inputs appear by number, so only a user's label can identify the patient or a file."""

import hashlib
from datetime import date
from importlib.metadata import version
from statistics import mean
from typing import Any

from echotorch.clinical.analysis import Analysis
from echotorch.clinical.demographics import NORMAL_RANGES, PatientDemographics
from echotorch.clinical.loop import Loop
from echotorch.clinical.scores import get_score_scale
from echotorch.clinical.segments import SEGMENT_NAMES, TERRITORIES
from echotorch.clinical.stage import Stage
from echotorch.report.measures import GLOBAL_MEASURES, REGIONAL_MEASURES
from echotorch.report.summary import serialize_segmentation, to_rounded_list
from echotorch.segmentation.model import Model

FORMAT_VERSION = 1

Document = dict[str, Any]

# The keys of result.json that each loop of report.json repeats.
_RESULT_KEYS = (
    *("view", "validated", "notes", "ejection_fraction", "ejection_fraction_spread", "edv", "esv"),
    *("ejection_fraction_interval", "atrial_volume", "atrial_emptying_fraction"),
    *("septal_mapse", "lateral_mapse"),
    *("beats", "mirrored", "apex_down", "frames", "spacing", "volumes", "relative_sizes"),
)


def _serialize_model(model: Model) -> Document:
    """The version is a digest of the shape models and atlases, which change with the data or the network."""
    digest = hashlib.sha256()
    for view_model in model.views.values():
        for values in (view_model.shape.series, view_model.atlases[-1].mean):
            digest.update(values.cpu().numpy().tobytes())
    return {
        "version": digest.hexdigest()[:12],
        "views": list(model.views),
        "licence": model.about.get("licence"),
    }


def _serialize_loop(loop: Loop) -> Document:
    summary, tracking = serialize_segmentation(loop.result), loop.tracking
    return {
        "input": loop.source.number if loop.source else None,
        "model": _serialize_model(loop.model) if loop.model else None,
        **{key: summary[key] for key in _RESULT_KEYS},
        "review": loop.result.review,
        "heart_rate": loop.heart_rate,
        "times": to_rounded_list(loop.cine.times, 4),
        "strain_kind": tracking.kind,
        "global_strain": tracking.global_strain,
        "strain": to_rounded_list(tracking.strain, 2),
        "segments": [
            {
                "number": region.number,
                "name": region.name,
                "territory": TERRITORIES.get(region.number or 0),
                "seen": region.is_visible,
                **{measure: region.values.get(measure) for measure in REGIONAL_MEASURES},
                "strain_curve": to_rounded_list(segment.strain, 2) if "strain" in region.values else None,
            }
            for region, segment in zip(loop.regions, tracking.segments, strict=True)
        ],
    }


def _serialize_segment(stage: Stage, number: int) -> Document:
    """Average segment ``number`` over the views. Short-axis strain is circumferential, so it is excluded."""
    loop_regions = [
        (loop, region) for loop in stage.loops.values() for region in loop.regions if region.number == number
    ]
    motions = [
        region.values["relative_motion"] for _, region in loop_regions if "relative_motion" in region.values
    ]
    strains = [
        region.values["strain"]
        for loop, region in loop_regions
        if "strain" in region.values and not loop.closed
    ]
    status = "measured" if any(region.is_visible for _, region in loop_regions) else "not seen"
    return {
        "number": number,
        "name": SEGMENT_NAMES[number],
        "territory": TERRITORIES[number],
        "status": status if loop_regions else "not imaged",
        "relative_motion": mean(motions) if motions else None,
        "longitudinal_strain": mean(strains) if strains else None,
        "score": stage.scores.get(number),
    }


def _serialize_stage(stage: Stage, demographics: PatientDemographics) -> Document:
    return {
        "name": stage.name,
        "resting": stage.resting,
        "review": stage.review,
        "method": stage.method,
        "volume_views": stage.volume_views,
        **{measure: stage.values.get(measure) for measure in GLOBAL_MEASURES},
        "against_normal": {
            measure: comparison
            for measure, value in stage.values.items()
            if stage.resting
            and stage.method == "biplane"
            and (comparison := demographics.compare_with_normal(measure, value))
        },
        "strain_views": stage.strain_views,
        "strain_layer": "endocardial",
        "strain_method": stage.strain_method,
        "foreshortened": stage.foreshortened,
        "warnings": stage.warnings,
        "withheld": stage.withheld,
        "segments": [_serialize_segment(stage, number) for number in SEGMENT_NAMES],
        "loops": [_serialize_loop(loop) for loop in stage.loops.values()],
    }


def build_report_document(analysis: Analysis, label: str | None = None) -> Document:
    """Return the content of ``report.json``, without images or contours. Withheld values are ``None``.

    Args:
        analysis: the study's measures.
        label: the user's title for the report.
    """
    units = {name: measure.unit for name, measure in (GLOBAL_MEASURES | REGIONAL_MEASURES).items()}
    other_units = {"volumes": "mL", "times": "s", "spacing": "mm", "body_surface_area": "m2"}
    strain_units = dict.fromkeys(("global_strain", "longitudinal_strain", "strain_curve"), "%")
    scores = [score for stage in analysis.stages for score in stage.scores.values()]
    scale = dict(zip(("name", "grades"), get_score_scale(scores), strict=True)) if scores else None
    return {
        "format_version": FORMAT_VERSION,
        "echotorch": version("echotorch"),
        "date": date.today().isoformat(),
        "label": label and label.encode(errors="replace").decode(),
        "caution": "Research use only. Regional values are exploratory; thickening is the least reliable.",
        "units": units | other_units | strain_units,
        "sex": analysis.body.sex,
        "body_surface_area": analysis.body.surface_area,
        "normal_ranges": NORMAL_RANGES,
        "wall_motion_scale": scale,
        "stages": [_serialize_stage(stage, analysis.body) for stage in analysis.stages],
        "inputs": [
            *({"input": source.number, "skipped": source.skipped} for source in analysis.sources),
            *({"input": None, "skipped": reason} for reason in analysis.rejected),
        ],
    }
