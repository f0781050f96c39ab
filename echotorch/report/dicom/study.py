"""A study as DICOM objects, for ``echotorch analyze --dicom``."""

from contextlib import ExitStack
from pathlib import Path

from echotorch.clinical.analysis import Analysis
from echotorch.core.errors import InputError
from echotorch.io.atomic import write_atomically
from echotorch.io.reader_utils import PathArgument
from echotorch.report.dicom_seg import write_seg
from echotorch.report.dicom_sr import Template, write_sr

_TEMPLATE_SUFFIXES: dict[Template, str] = {1500: "sr", 5300: "echo-sr"}


def write_dicom_report(output_directory: PathArgument, analysis: Analysis) -> list[str]:
    """Write two DICOM SRs for each stage and a DICOM SEG for each of its loops, and return the file names.

    Unlike the other outputs, these contain the patient's identity.

    Args:
        output_directory: created if it does not exist.
        analysis: of loops that were read from DICOM files.
    """
    file_names = []
    has_stage_tags = any(source.stage for source in analysis.sources if not source.skipped)
    is_staged = has_stage_tags or len(analysis.stages) > 1
    with ExitStack() as stack:

        def open_output(name: str) -> Path:
            file_names.append(name)
            return stack.enter_context(write_atomically(Path(output_directory) / name, analysis.inputs))

        for number, stage in enumerate(analysis.stages, 1):
            views = [(loop.source.path, loop.result) for loop in stage.loops.values() if loop.source]
            if len(views) < len(stage.loops):
                raise InputError(
                    "DICOM outputs need loops that were read from DICOM files, "
                    f"but stage {number} has a source file for {len(views)} of its {len(stage.loops)} loops"
                )
            for source, result in views:
                write_seg(open_output(f"stage{number}-{result.view}.seg.dcm"), source, result)
            measured_views = {*stage.volume_views, *stage.strain_views} or set(stage.loops)
            for template, suffix in _TEMPLATE_SUFFIXES.items():
                write_sr(
                    open_output(f"stage{number}.{suffix}.dcm"),
                    [(source, result) for source, result in views if result.view in measured_views],
                    biplane=stage.method == "biplane",
                    edv=stage.values.get("edv"),
                    esv=stage.values.get("esv"),
                    ejection_fraction=stage.values.get("ejection_fraction"),
                    global_strain=stage.values.get("global_longitudinal_strain"),
                    template=template,
                    stage=stage.name if is_staged else None,
                    others=stage.values,
                    strain_method=stage.strain_method,
                    strain_views=stage.strain_views,
                    warnings=stage.warnings,
                )
    return file_names
