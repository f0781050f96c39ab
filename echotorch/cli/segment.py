"""The ``segment`` and ``demo`` commands."""

from pathlib import Path
from typing import Annotated

from typer import Option

import echotorch as et
from echotorch.cli import options
from echotorch.core.spacing import parse_spacing


def _print_result(result: "et.Segmentation", output: Path) -> None:
    from echotorch.report.export import RESULT_FILE_NAMES
    from echotorch.report.summary import format_result_summary

    print(format_result_summary(result), *(f"Note: {note}" for note in result.notes), sep="\n")
    print(f"Wrote {', '.join(RESULT_FILE_NAMES)} to {output}")


def run_segment_command(
    loop: options.LoopFile,
    output: options.Output,
    view: options.ViewName = None,
    spacing: options.Spacing = None,
    frames: options.Frames = None,
    ed: options.EndDiastole = None,
    es: options.EndSystole = None,
    mirrored: options.Mirrored = None,
    apex_down: options.ApexDown = None,
    pane: options.Pane = None,
    small_animal: options.SmallAnimal = False,
    corrections: Annotated[
        Path | None, Option(help="Contours to fit to, in the format of contours.json, or label masks.")
    ] = None,
    decisions: options.DecisionDirectory = None,
    model: options.ModelFile = None,
    algorithm: options.Algorithm = "inverse",
    warp: options.Warp = "motion",
    whole_cycle: options.WholeCycle = True,
    speckle: options.Speckle = True,
    device: options.Device = None,
) -> None:
    """Outline the left ventricle in every frame of a loop, and measure it."""
    from echotorch.core.views import parse_view
    from echotorch.datasets.study import Source
    from echotorch.io.decisions import Decisions
    from echotorch.pipeline import LoopRequest, run_pipeline

    frame_range = options.parse_frames(frames)
    pixel_spacing = parse_spacing(spacing)
    if (decision := Decisions.for_run(decisions, output).find(loop, pane=pane)) and frames:
        raise et.InputError("a reader's decision on this loop is for all its frames, so leave out --frames")
    request = LoopRequest(
        Source(1, loop),
        spacing=pixel_spacing,
        frames=frame_range,
        small_animal=small_animal,
        view=None if view is None else parse_view(view),
        pane=pane,
        corrections_path=corrections,
        decision=decision,
    )
    (processed,) = run_pipeline(
        et.load_model(model, device),
        [request],
        ed=ed,
        es=es,
        mirrored=mirrored,
        apex_down=apex_down,
        algorithm=algorithm,
        warp=warp,
        whole_cycle=whole_cycle,
        speckle=speckle,
    )
    cine, result = processed.loop.cine, processed.segmentation
    inputs = [path for path in (corrections, model) if path is not None]
    et.write_results(
        output,
        cine,
        result,
        loop,
        first_frame=frame_range.start,
        inputs=inputs,
        progress=options.show_progress,
    )
    _print_result(result, output)


def run_demo_command(output: options.Output = Path("out/demo"), device: options.Device = None) -> None:
    """Segment and report the real four-chamber loop that pydicom installs."""
    from pydicom.data import get_testdata_file

    from echotorch.report.study import write_loop_report

    loop = Path(str(get_testdata_file("examples_ybr_color.dcm", download=False)))
    cine, model = et.read_cine(loop), et.load_model(device=device)
    result = model.segment(cine)
    et.write_results(output, cine, result, loop, progress=options.show_progress)
    write_loop_report(output, cine, result, model)
    _print_result(result, output)
    print(f"Open {output / 'report.html'} for the report")
