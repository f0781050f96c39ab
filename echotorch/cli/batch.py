"""The ``batch`` command."""

import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated, Any

from typer import Argument, Context, Exit, Option

import echotorch as et
from echotorch.cli import options
from echotorch.core.spacing import parse_spacing


def run_batch_command(
    context: Context,
    inputs: Annotated[Path, Argument(help="A directory, a zip, or a CSV manifest with the column path.")],
    output: options.Output,
    study_folders: Annotated[
        bool, Option("--study-folders", help="The loops of each directory are one patient's study.")
    ] = False,
    masks: Annotated[bool, Option("--masks", help="Write each loop's masks and contours.")] = False,
    overlays: Annotated[bool, Option("--overlays", help="Write all that segment does.")] = False,
    reports: Annotated[bool, Option("--reports", help="Write each loop's report.")] = False,
    model: options.ModelFile = None,
    view: options.ViewName = None,
    spacing: Annotated[
        str | None, Option(help="Pixel size in mm, as 0.3 or 0.3x0.15, where a manifest gives none.")
    ] = None,
    pane: options.Pane = None,
    decisions: options.DecisionDirectory = None,
    small_animal: options.SmallAnimal = False,
    mirrored: options.Mirrored = None,
    apex_down: options.ApexDown = None,
    algorithm: options.Algorithm = "inverse",
    warp: options.Warp = "motion",
    whole_cycle: options.WholeCycle = True,
    speckle: options.Speckle = True,
    device: Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: every GPU, if any.")] = None,
    workers: Annotated[int | None, Option(help="Default: one for each GPU, or else for each core.")] = None,
    memory: Annotated[float | None, Option(help="The GB of loops that a worker may hold.")] = None,
    timeout: Annotated[float, Option(help="The seconds that decoding one file may take.")] = 300,
    ray: Annotated[
        str | None, Option(metavar="ADDRESS", help="Run on this Ray cluster; local starts one on loopback.")
    ] = None,
) -> None:
    """Measure a whole data set into tables.

    The same command resumes a run that was stopped.
    """
    from echotorch.batch.processes import preload_process
    from echotorch.datasets.batch_layout import OUTPUT_FILE_NAMES

    # The options have the names of the parameters of `run_batch`.
    arguments: dict[str, Any] = context.params | {"spacing": parse_spacing(spacing)}
    try:
        # The first worker imports torch while this process does.
        with nullcontext() if ray else preload_process("echotorch.batch.worker"):
            run = et.run_batch(**arguments, progress=options.show_progress)
    except KeyboardInterrupt:
        print("echotorch: stopped before the tables were written; the same command resumes", file=sys.stderr)
        raise Exit(130) from None
    if run.unused_columns:
        names = ", ".join(map(repr, run.unused_columns))
        print(f"echotorch: these columns of the manifest are not used: {names}", file=sys.stderr)
    print(f"Loops: {run.measured:,} measured, {run.declined:,} declined, {run.failed:,} failed")
    print(f"Studies and stages: {run.stages:,} measured, {run.biplane:,} of them biplane")
    print(f"Other files: {run.other:,}. Kept from earlier runs: {run.reused:,}")
    print(f"Wrote {', '.join(OUTPUT_FILE_NAMES)} to {output}")
