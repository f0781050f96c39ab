"""PS3.16 codes for views, stages and measures."""

import re
from collections.abc import Mapping
from typing import Literal, NamedTuple

from pydicom.sr.codedict import codes
from pydicom.sr.coding import Code

DCM, LN, SCT = codes.DCM, codes.LN, codes.SCT
PRIVATE_SCHEME = "99ECHOTORCH"  # coding scheme of the concepts that have no standard code

STAGE = Code("18139-6", "LN", "Stage")
VIEWS = {
    "4ch": SCT.ApicalFourChamber,
    "2ch": SCT.ApicalTwoChamber,
    "3ch": SCT.ApicalLongAxis,
    "sax": SCT.ParasternalShortAxis,
}
STRAIN_METHODS = {
    "speckle": DCM._2DSpeckleTracking,
    "contour": Code("CONTOURS", PRIVATE_SCHEME, "Length of fitted contours"),
}
# CID 3207. The first pattern that matches a stage's name applies. "Post" may mean peak or recovery.
_STAGE_PATTERNS = {
    "recovery": SCT.CardiacStressRecoveryState,
    "peak": SCT.PeakCardiacStressState,
    "rest(ing)?|base(line)?|pre": SCT.RestingState,
    "^(?!.*post).*(low|mid|high|dose|stress|exercise|dobutamine)": SCT.CardiacStressState,
}


def get_stage_code(name: str) -> Code:
    """Return the stress-test phase that the stage ``name`` denotes, or else ``name`` as a private code."""
    for pattern, code in _STAGE_PATTERNS.items():
        if re.search(rf"\b({pattern})\b", name, re.IGNORECASE):
            return Code(*code[:3])
    return Code(re.sub(r"\W+", "-", name.upper()), PRIVATE_SCHEME, name[:64])


class MeasureCoding(NamedTuple):
    """The DICOM codes of one measure.

    Attributes:
        label: short label for display.
        name: the concept, independent of method and view.
        unit: in UCUM.
        measured: the measured property, from CID 12304.
        core: the pre-coordinated codes of CID 12300, by view, or under ``several`` for multiple views.
        phases: the frames of the typical beat that the measure is computed from.
        kind: the measurement type, from CID 12303. An indexed measure is divided by the body surface area.
        observed: the observation type at ``site``, from CID 12302.
        site: the finding site, from CID 12305.
        source: the method of disks, strain tracking, or the hinges of the four-chamber view.
    """

    label: str
    name: Code
    unit: str
    measured: Code
    core: Mapping[str, Code] = {}
    phases: tuple[str, ...] = ("ed", "es")
    kind: Code = DCM.Calculated
    observed: Code = SCT.HemodynamicMeasurements
    site: Code = SCT.LeftVentricle
    source: Literal["disks", "tracking", "hinges"] = "disks"


def _get_disk_method_codes(stem: str) -> dict[str, Code]:
    suffixes = {"several": "Biplane", "4ch": "SinglePlane4C", "2ch": "SinglePlane2C"}
    return {views: getattr(LN, f"{stem}{suffix}MOD") for views, suffix in suffixes.items()}


_EDV = MeasureCoding(
    "LV EDV",
    LN.LeftVentricularEndDiastolicVolume,
    "ml",
    SCT.Volume,
    _get_disk_method_codes("LeftVentricularEndDiastolicVolume"),
    ("ed",),
    observed=DCM.StructureOfTheFindingSite,
)
_ESV = _EDV._replace(
    label="LV ESV",
    name=LN.LeftVentricularEndSystolicVolume,
    core=_get_disk_method_codes("LeftVentricularEndSystolicVolume"),
    phases=("es",),
)
_ATRIUM = MeasureCoding(
    "LA volume",
    SCT.LeftAtriumSystolicVolume,
    "ml",
    SCT.Volume,
    _get_disk_method_codes("LeftAtrialEndSystolicVolume"),
    ("es",),
    observed=DCM.StructureOfTheFindingSite,
    site=SCT.LeftAtrium,
)
_MAPSE = MeasureCoding(
    "MAPSE septal",
    Code("MAPSE-S", PRIVATE_SCHEME, "Septal mitral annular plane systolic excursion"),
    "mm",
    DCM.ExcursionDistance,
    kind=DCM.DirectlyMeasured,
    observed=DCM.BehaviorOfTheFindingSite,
    site=SCT.MedialMitralAnnulus,
    source="hinges",
)
# Keyed as `Stage.values` is.
MEASURE_CODINGS = {
    "edv": _EDV,
    "esv": _ESV,
    "ejection_fraction": MeasureCoding(
        "LV EF",
        LN.LeftVentricularEjectionFractionByUS,
        "%",
        SCT.CardiacEjectionFraction,
        _get_disk_method_codes("LeftVentricularEjectionFraction"),
    ),
    "global_longitudinal_strain": MeasureCoding(
        "LV GLS",
        DCM.LongitudinalLagrangianStrain,
        "%",
        DCM.LongitudinalLagrangianStrain,
        {
            "several": DCM.LVEndSystolicGLSMultiviewMeanEndocardial,
            "4ch": DCM.LVEndSystolicGLS4CHEndocardial,
            "2ch": DCM.LVEndSystolicGLS2CHEndocardial,
            "3ch": DCM.LVEndSystolicGLSALAXEndocardial,
        },
        observed=DCM.BehaviorOfTheFindingSite,
        source="tracking",
    ),
    "stroke_volume": MeasureCoding("LV SV", SCT.StrokeVolume, "ml", SCT.StrokeVolume),
    "cardiac_output": MeasureCoding("LV CO", SCT.CardiacOutput, "l/min", LN.VolumeFlowRate),
    "edv_index": _EDV._replace(
        label="LV EDVI",
        name=Code("LVEDVI", PRIVATE_SCHEME, "Left ventricular end diastolic volume / BSA"),
        unit="ml/m2",
        core={"several": LN.LeftVentricularEndDiastolicVolumeBiplaneMODBSA},
        kind=DCM.Indexed,
    ),
    "esv_index": _ESV._replace(
        label="LV ESVI",
        name=Code("LVESVI", PRIVATE_SCHEME, "Left ventricular end systolic volume / BSA"),
        unit="ml/m2",
        core={"several": LN.LeftVentricularEndSystolicVolumeBiplaneMODBSA},
        kind=DCM.Indexed,
    ),
    "stroke_volume_index": MeasureCoding(
        "LV SI", SCT.StrokeIndex, "ml/m2", SCT.StrokeVolume, kind=DCM.Indexed
    ),
    "cardiac_output_index": MeasureCoding(
        "LV CI", SCT.CardiacIndex, "l/min/m2", LN.VolumeFlowRate, kind=DCM.Indexed
    ),
    "atrial_volume": _ATRIUM,
    "atrial_volume_index": _ATRIUM._replace(
        label="LAVI",
        name=Code("LAVI", PRIVATE_SCHEME, "Left atrial end systolic volume / BSA"),
        unit="ml/m2",
        core={"several": LN.LeftAtrialEndSystolicVolumeBiplaneMODBSA},
        kind=DCM.Indexed,
    ),
    "atrial_emptying_fraction": MeasureCoding(
        "LA EF",
        Code("LAEF", PRIVATE_SCHEME, "Left atrial emptying fraction"),
        "%",
        SCT.CardiacEjectionFraction,
        site=SCT.LeftAtrium,
    ),
    "septal_mapse": _MAPSE,
    "lateral_mapse": _MAPSE._replace(
        label="MAPSE lateral",
        name=Code("MAPSE-L", PRIVATE_SCHEME, "Lateral mitral annular plane systolic excursion"),
        site=SCT.LateralMitralAnnulus,
    ),
}
