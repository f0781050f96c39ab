"""The ``analyze`` command."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

import echotorch as et
from echotorch.cli import options
from echotorch.core.errors import InputError, OutputError
from echotorch.core.spacing import parse_spacing
from echotorch.core.views import parse_view

if TYPE_CHECKING:
    from echotorch.clinical.analysis import Analysis


def _split_view_prefix(text: str) -> tuple[str, str]:
    """Split ``VIEW=VALUE`` into its parts. The view is empty if ``text`` has no prefix."""
    match = re.fullmatch(r"(\w{2,4})=(.+)", text)
    return (parse_view(match[1]), match[2]) if match and not Path(text).exists() else ("", text)


def _parse_by_view(option: str, texts: Sequence[str] | None) -> dict[str, str]:
    values = dict(map(_split_view_prefix, texts or ()))
    if len(values) < len(texts or ()):
        raise InputError(f"--{option} is given twice for the same view: {texts}")
    return values


def _parse_phases(view: str, text: str) -> tuple[int, int]:
    if not view or not (match := re.fullmatch(r"\s*(\d+)\s*[,:]\s*(\d+)\s*", text)):
        raise InputError(f"--phases must be VIEW=ED,ES, such as 4ch=0,12, not {text!r}")
    return int(match[1]), int(match[2])


def _print_analysis(analysis: "Analysis") -> None:
    from echotorch.report.measures import GLOBAL_MEASURES
    from echotorch.report.strain import STRAIN_METHOD_LABELS

    usage_by_number = {
        loop.source.number: f"{view.upper()}, {stage.name}".removesuffix(", Study")
        for stage in analysis.stages
        for view, loop in stage.loops.items()
        if loop.source
    }
    for source in analysis.sources:
        outcome = usage_by_number.get(source.number) or f"skipped: {source.detail or source.skipped}"
        print(f"Input {source.number}, {repr(str(source.path))[1:-1]}: {outcome}")
    for stage in analysis.stages:
        print(f"{stage.name}{f' ({stage.method})' if stage.method else ''}:")
        print(f"  Review: {stage.review}")
        for name, measure in GLOBAL_MEASURES.items():
            if name in stage.values:
                line = f"  {measure.label}: {stage.values[name]:.{measure.digits}f} {measure.unit}".rstrip()
                method = stage.strain_method if "strain" in name else None
                print(f"{line}, by {STRAIN_METHOD_LABELS[method]}" if method else line)
        for heading, texts in (("Warning", stage.warnings), ("Withheld", stage.withheld)):
            print(*(f"  {heading}: {text}\n" for text in texts), sep="", end="")
    if not analysis.stages:
        print("Not measured: no input is a usable loop")


def run_analyze_command(
    study: Annotated[
        list[str], Argument(help="One patient's directory or zip, or loops, each as FILE or VIEW=FILE.")
    ],
    output: options.Output,
    model: Annotated[list[str] | None, Option(help="FILE, or VIEW=FILE for one view. Repeatable.")] = None,
    spacing: Annotated[
        list[str] | None, Option(help="Pixel size in mm for all loops, as 0.3, or for each, as 4ch=0.3x0.15.")
    ] = None,
    phases: Annotated[
        list[str] | None, Option(help="Declare a view's ED and ES frames, as 4ch=0,12.")
    ] = None,
    corrections: Annotated[
        list[str] | None, Option(help="A view's contours or label masks to fit to, as 4ch=FILE.")
    ] = None,
    decisions: options.DecisionDirectory = None,
    mirrored: options.Mirrored = None,
    apex_down: options.ApexDown = None,
    small_animal: options.SmallAnimal = False,
    sex: Annotated[str | None, Option(help="male or female, for the normal ranges.")] = None,
    height: Annotated[float | None, Option(help="In cm; with --weight, it indexes the volumes.")] = None,
    weight: Annotated[float | None, Option(help="In kg.")] = None,
    bsa: Annotated[
        float | None, Option(help="Body surface area in m2, in place of height and weight.")
    ] = None,
    scores: Annotated[Path | None, Option(help="Wall-motion scores: CSV with segment and score.")] = None,
    label: Annotated[str | None, Option(help="A heading for the report, such as a study's number.")] = None,
    dicom: Annotated[
        bool, Option("--dicom", help="Also write DICOM SR and SEG, which name the patient.")
    ] = False,
    device: options.Device = None,
) -> None:
    """Measure a patient's study, and write a report as HTML, JSON and CSV."""
    from echotorch.clinical.analysis import analyze as analyze_study
    from echotorch.datasets.batch_layout import DATABASE_FILE_NAME
    from echotorch.io.decisions import Decisions
    from echotorch.report.study import REPORT_FILE_NAMES, write_report

    if (output / DATABASE_FILE_NAME).exists():
        raise OutputError(f"{output}: holds a batch run, whose segments.csv would be overwritten")
    model_files = _parse_by_view("model", model)
    spacings = {
        view: parsed_spacing
        for view, text in _parse_by_view("spacing", spacing).items()
        if (parsed_spacing := parse_spacing(text)) is not None
    }
    if "" in spacings and len(spacings) > 1:
        raise InputError(f"give --spacing once for all loops, or for each view by name, not {spacing}")
    if "" in (correction_files := _parse_by_view("corrections", corrections)):
        raise InputError(
            f"--corrections must be VIEW=FILE, such as 4ch=masks.nii.gz, not {correction_files['']!r}"
        )
    decision_directory = Decisions.for_run(decisions, output).directory
    analysis = analyze_study(
        [(view, path) if view else path for view, path in map(_split_view_prefix, study)],
        model=et.load_model(model_files.get(""), device),
        models={view: et.load_model(path, device) for view, path in model_files.items() if view},
        spacing=spacings.get("", spacings),
        phases={view: _parse_phases(view, text) for view, text in _parse_by_view("phases", phases).items()},
        corrections=correction_files,
        decisions=decision_directory if decision_directory.is_dir() else None,
        mirrored=mirrored,
        apex_down=apex_down,
        small_animal=small_animal,
        sex=sex,
        height=height,
        weight=weight,
        bsa=bsa,
        scores=scores,
        progress=options.show_progress,
    )
    write_report(output, analysis, list(model_files.values()), label)
    _print_analysis(analysis)
    print(f"Wrote {', '.join(REPORT_FILE_NAMES)} to {output}")
    if dicom and analysis.stages:
        from echotorch.report.dicom.study import write_dicom_report

        print(f"Wrote {', '.join(write_dicom_report(output, analysis))} to {output}")
