"""The content tree of a DICOM SR: a Measurement Report (PS3.16 TID 1500) or an echo report (TID 5300)."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

from highdicom import sr
from pydicom import Dataset, uid
from pydicom.sr.coding import Code

from echotorch.report.dicom.codes import DCM, SCT, STAGE, VIEWS, MeasureCoding, get_stage_code
from echotorch.report.dicom.source import SOFTWARE_NAME, SOFTWARE_VERSION, DicomSource, format_remarks

_CYCLE_POINT = Code("272518008", "SCT", "Cardiac Cycle Point")
_IMAGE_MODE = Code("399264008", "SCT", "Image Mode")
_SURFACE_AREA = Code("8277-6", "LN", "Body Surface Area")
_CYCLE_POINTS: dict[tuple[str, ...], Code] = {("ed",): SCT.EndDiastole, ("es",): SCT.EndSystole}

Item = TypeVar("Item", bound=Dataset)


class CodedMeasurement(NamedTuple):
    """A measure's codes and value, with its source loops, method and warnings."""

    coding: MeasureCoding
    value: float
    loops: Sequence[DicomSource]
    method: Code | None
    warnings: Sequence[str]

    @property
    def views(self) -> list[str]:
        return [view for view in VIEWS if any(loop.result.view == view for loop in self.loops)]

    @property
    def unit(self) -> Code:
        return Code(self.coding.unit, "UCUM", self.coding.unit)

    @property
    def images(self) -> list[sr.SourceImageForMeasurement]:
        return [
            sr.SourceImageForMeasurement(*_get_image_reference(loop, self.coding.phases))
            for loop in self.loops
        ]


def _get_image_reference(loop: DicomSource, phases: Sequence[str]) -> tuple[str, str, list[int] | None]:
    """Return the loop's UIDs, and the one-based frames of its typical beat's ``phases``, if it has one."""
    image, beat = loop.image, loop.result.typical_beat
    frames = [loop.frame_numbers[getattr(beat, phase)] for phase in phases] if beat else None
    return image.SOPClassUID, image.SOPInstanceUID, frames


def _build_observer_context() -> sr.ObservationContext:
    device = sr.DeviceObserverIdentifyingAttributes(
        uid.generate_uid(entropy_srcs=[SOFTWARE_NAME, SOFTWARE_VERSION]), SOFTWARE_NAME
    )
    return sr.ObservationContext(observer_device_context=sr.ObserverContext(DCM.Device, device))


def _append_children(parent: Item, children: Sequence[sr.ContentItem]) -> Item:
    if children:
        parent.ContentSequence = sr.ContentSequence([*parent.get("ContentSequence", ()), *children])
    return parent


def _build_modifier(name: Code, value: Code) -> sr.CodeContentItem:
    return sr.CodeContentItem(name, value, "HAS CONCEPT MOD")


def _build_stage_item(name: str) -> sr.CodeContentItem:
    return sr.CodeContentItem(STAGE, get_stage_code(name), "HAS ACQ CONTEXT")


def _build_measurement(measurement: CodedMeasurement) -> sr.Measurement:
    """Return the content items of TID 300."""
    site = measurement.coding.site
    items = sr.Measurement(
        measurement.coding.name,
        measurement.value,
        measurement.unit,
        method=measurement.method,
        finding_sites=None if site == SCT.LeftVentricle else [sr.FindingSite(site)],
        referenced_images=measurement.images,
    )
    _append_children(
        items[0],
        [
            *(_build_modifier(DCM.ImageView, VIEWS[view]) for view in measurement.views),
            *(sr.TextContentItem(DCM.Comment, warning, "HAS PROPERTIES") for warning in measurement.warnings),
        ],
    )
    return items


def build_measurement_report(
    measurements: Sequence[CodedMeasurement], loops: Sequence[DicomSource], stage: str | None
) -> Any:
    """Return the content tree of TID 1500.

    Args:
        measurements: form one measurement group.
        loops: each gets a group with its view and remarks.
        stage: the name of the stress-test stage, if any.
    """

    def build_group(
        name: str, *extra_items: sr.ContentItem, **content: Any
    ) -> sr.MeasurementsAndQualitativeEvaluations:
        new_group = sr.MeasurementsAndQualitativeEvaluations(
            sr.TrackingIdentifier(uid.generate_uid(), name),
            algorithm_id=sr.AlgorithmIdentification(SOFTWARE_NAME, SOFTWARE_VERSION),
            finding_sites=[sr.FindingSite(SCT.LeftVentricle)],
            time_point_context=sr.TimePointContext(stage) if stage else None,
            **content,
        )
        _append_children(new_group[0], [*([_build_stage_item(stage)] if stage else []), *extra_items])
        return new_group

    groups = (
        [build_group("Global function", measurements=list(map(_build_measurement, measurements)))]
        if measurements
        else []
    )
    groups += [
        build_group(
            f"{loop.result.view} loop",
            sr.TextContentItem(DCM.Comment, format_remarks(loop.result), "CONTAINS"),
            qualitative_evaluations=[sr.QualitativeEvaluation(DCM.ImageView, VIEWS[loop.result.view])],
            source_images=[sr.SourceImageForMeasurementGroup(*_get_image_reference(loop, ("ed", "es")))],
        )
        for loop in loops
    ]
    return sr.MeasurementReport(_build_observer_context(), SCT.Echocardiography, groups)[0]


def _find_core_code(measurement: CodedMeasurement) -> Code | None:
    """Return the pre-coordinated code for the measurement's method and views, or None if there is none."""
    if len(measurement.views) == 1:
        return measurement.coding.core.get(measurement.views[0])
    is_multi_view = measurement.views and (
        measurement.method is None or measurement.method != DCM.MethodOfDisksSinglePlane
    )
    return measurement.coding.core.get("several") if is_multi_view else None


def _build_echo_measurement(measurement: CodedMeasurement) -> sr.NumContentItem:
    """Return a TID 5301 item if there is a pre-coordinated code, and otherwise a TID 5302 item."""
    coding, core = measurement.coding, _find_core_code(measurement)
    modifiers = {
        DCM.MeasurementType: coding.kind,
        SCT.FindingSite: coding.site,
        DCM.FindingObservationType: coding.observed,
        DCM.MeasuredProperty: coding.measured,
        SCT.MeasurementMethod: measurement.method,
        _IMAGE_MODE: SCT._2DMode,
        DCM.ImageView: VIEWS[measurement.views[0]] if len(measurement.views) == 1 else None,
        _CYCLE_POINT: _CYCLE_POINTS.get(coding.phases),
        DCM.MeasurementDivisor: _SURFACE_AREA if coding.kind == DCM.Indexed else None,
    }
    # The label is the only text that a pre-coordinated measurement may have, so it includes the warnings.
    qualifiers = filter(
        None, ["+".join(measurement.views).upper(), measurement.method and measurement.method.meaning]
    )
    label = "; check: ".join([f"{coding.label} ({', '.join(qualifiers)})", *measurement.warnings])
    item = sr.NumContentItem(
        core or coding.name, measurement.value, measurement.unit, relationship_type="CONTAINS"
    )
    children = [
        *measurement.images,
        *(_build_modifier(name, value) for name, value in modifiers.items() if value and not core),
        sr.TextContentItem(DCM.ShortLabel, label, "HAS PROPERTIES"),
    ]
    return _append_children(item, children)


def _build_container(name: Code, items: Sequence[sr.ContentItem]) -> sr.ContainerContentItem:
    return _append_children(sr.ContainerContentItem(name, False, relationship_type="CONTAINS"), items)


def _build_sections(measurements: Sequence[CodedMeasurement]) -> list[sr.ContainerContentItem]:
    """Return the three containers that TID 5300 requires, including empty ones."""
    pre_coordinated = [_build_echo_measurement(item) for item in measurements if _find_core_code(item)]
    post_coordinated = [_build_echo_measurement(item) for item in measurements if not _find_core_code(item)]
    return [
        _build_container(DCM.PreCoordinatedMeasurements, pre_coordinated),
        _build_container(DCM.PostCoordinatedMeasurements, post_coordinated),
        _build_container(DCM.AdhocMeasurements, []),
    ]


def build_echo_report(measurements: Sequence[CodedMeasurement], stage: str | None) -> sr.ContainerContentItem:
    """Return the content tree of TID 5300. With a ``stage``, ``measurements`` are staged measurements."""
    sections = _build_sections(measurements)
    if stage:
        sections = [
            *_build_sections([]),
            _build_container(DCM.StagedMeasurements, [_build_stage_item(stage), *sections]),
        ]
    report = sr.ContainerContentItem(DCM.AdultEchocardiographyProcedureReport, False, "5300")
    return _append_children(report, [*_build_observer_context(), *sections])
