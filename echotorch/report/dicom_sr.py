"""Global measures as a DICOM Structured Report."""

import re
from collections.abc import Mapping, Sequence
from datetime import datetime
from typing import Literal, get_args

from pydicom import Dataset, uid

from echotorch.core.errors import InputError
from echotorch.core.validation import check_choice
from echotorch.core.views import View, is_closed
from echotorch.io.reader_utils import PathArgument
from echotorch.motion.strain import StrainMethod
from echotorch.report.dicom.codes import DCM, MEASURE_CODINGS, PRIVATE_SCHEME, STRAIN_METHODS
from echotorch.report.dicom.source import (
    SOFTWARE_NAME,
    DicomSource,
    build_instance_arguments,
    list_warnings,
    read_source,
    require_highdicom,
    save_document,
)
from echotorch.segmentation.result import Segmentation

Template = Literal[1500, 5300]


def write_sr(
    path: PathArgument,
    views: Sequence[tuple[PathArgument, Segmentation]],
    *,
    biplane: bool,
    edv: float | None,
    esv: float | None,
    ejection_fraction: float | None,
    global_strain: float | None,
    template: Template = 1500,
    stage: str | None = None,
    others: Mapping[str, float] | None = None,
    strain_method: StrainMethod | None = None,
    strain_views: Sequence[View] | None = None,
    warnings: Sequence[str] = (),
) -> None:
    """Write each measure that is not ``None`` as a DICOM SR, with its method, views, frames and warnings.

    Args:
        path: the file to write.
        views: one patient's DICOM files, each with its segmentation.
        biplane: whether the volumes and EF combine the 2ch and 4ch views, or come from a single plane.
        edv: end-diastolic volume in mL.
        esv: end-systolic volume in mL.
        ejection_fraction: in percent.
        global_strain: global longitudinal strain in percent.
        template: 1500 for a Measurement Report, or 5300 for the echo report that reporting systems import.
        stage: the name of a stress study's stage, such as ``Peak``.
        others: further values of a stage, such as ``stroke_volume``. Keys without a DICOM code are ignored.
            ``ejection_fraction_low`` and ``ejection_fraction_high`` are written as the EF's interval.
        strain_method: how ``global_strain`` was measured.
        strain_views: the views that ``global_strain`` averages. The default is all apical views.
        warnings: sentences attached to every value, in addition to each segmentation's own.

    Raises:
        InputError: if a file is not DICOM, does not match its segmentation, or is of another patient.
    """
    check_choice("template", template, get_args(Template))
    main_values = {"edv": edv, "esv": esv, "ejection_fraction": ejection_fraction}
    values = {**(others or {}), **main_values, "global_longitudinal_strain": global_strain}
    with require_highdicom():
        from highdicom import sr

        from echotorch.report.dicom.templates import (
            CodedMeasurement,
            build_echo_report,
            build_measurement_report,
        )

        loops = [read_source(source, result) for source, result in views]
        patients = {(loop.image.PatientID, str(loop.image.PatientName)) for loop in loops}
        if len(patients) != 1:
            raise InputError(
                f"{path}: a DICOM SR needs loops of exactly one patient, but got {len(patients)} patients"
            )
        apical_loops = [loop for loop in loops if loop.result.beats and not is_closed(loop.result.view)]
        volume_loops = [loop for loop in apical_loops if loop.result.view != "3ch"] or apical_loops
        strain_loops = [
            loop for loop in apical_loops if strain_views is None or loop.result.view in strain_views
        ]
        disk_method = DCM.MethodOfDisksBiplane if biplane else DCM.MethodOfDisksSinglePlane
        sources = {
            "disks": (volume_loops, disk_method),
            "tracking": (strain_loops, STRAIN_METHODS.get(strain_method or "")),
            "hinges": ([loop for loop in apical_loops if loop.result.view == "4ch"], None),
        }
        measurements = []
        for key, coding in MEASURE_CODINGS.items():
            if (value := values.get(key)) is not None:
                source_loops, method = sources[coding.source]
                loop_warnings = [
                    f"{loop.result.view.upper()}: {text}"
                    for loop in source_loops
                    for text in list_warnings(loop.result)
                ]
                if (high := values.get(f"{key}_high")) is not None:
                    loop_warnings.insert(0, f"90% interval {values[f'{key}_low']:.0f} to {high:.0f}")
                measurements.append(
                    CodedMeasurement(
                        coding, round(float(value), 2), source_loops, method, [*warnings, *loop_warnings]
                    )
                )
        if template == 1500:
            content = build_measurement_report(measurements, loops, stage)
            series_number, subject = 9002, "measurements"
        else:
            content = build_echo_report(measurements, stage)
            series_number, subject = 9003, "echo report"
        instance = build_instance_arguments(series_number, f"{subject}, {stage[:24]}" if stage else subject)
        document = sr.ComprehensiveSR([loop.image for loop in loops], content, **instance)
        _declare_private_codes(document)
        if template == 5300:
            _convert_to_simplified_echo(document, loops[0])
        save_document(path, document, loops)


def _declare_private_codes(document: Dataset) -> None:
    if any(element.value == PRIVATE_SCHEME for element in document.iterall()):
        scheme = Dataset()
        scheme.CodingSchemeDesignator, scheme.CodingSchemeName = PRIVATE_SCHEME, SOFTWARE_NAME
        document.CodingSchemeIdentificationSequence = [scheme]


def _convert_to_simplified_echo(document: Dataset, source: DicomSource) -> None:
    """Set the SOP class of TID 5300. It requires a time zone: the source's, or else the local one."""
    document.SOPClassUID = document.file_meta.MediaStorageSOPClassUID = uid.SimplifiedAdultEchoSRStorage
    offset = str(source.image.get("TimezoneOffsetFromUTC", "")).strip()
    zone = datetime.strptime(offset, "%z").tzinfo if re.fullmatch(r"[+-][01]\d[0-5]\d", offset) else None
    now = datetime.now().astimezone(zone)
    document.TimezoneOffsetFromUTC = f"{now:%z}"
    document.ContentDate = document.InstanceCreationDate = f"{now:%Y%m%d}"
    document.ContentTime = document.InstanceCreationTime = f"{now:%H%M%S}"
