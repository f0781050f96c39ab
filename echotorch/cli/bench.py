"""The ``bench`` command."""

import sys
from functools import partial
from pathlib import Path
from typing import Annotated, NoReturn

from typer import Exit, Option

from echotorch.cli.signals import handle_stop_signals
from echotorch.core.errors import InputError


def _raise_interrupt() -> NoReturn:
    raise KeyboardInterrupt


def run_bench_command(
    output_directory: Annotated[
        Path | None, Option("--output", "-o", help="The directory for table.md, rows.json and chart.svg.")
    ] = None,
    patterns: Annotated[
        list[str] | None,
        Option(
            "--case",
            help="cycle, stream, operations, batch, extended, all, or part of a name; may be repeated. "
            "Default: the first four.",
        ),
    ] = None,
    device_names: Annotated[
        list[str] | None,
        Option("--device", help="cpu, cuda or cuda:N; may be repeated. Default: the CPU and every GPU."),
    ] = None,
    compile: Annotated[
        bool | None,
        Option(
            "--compile/--no-compile",
            help="Add compiled rows, whose first calls take minutes. Default: yes, unless --quick.",
        ),
    ] = None,
    thread_count: Annotated[
        int | None,
        Option("--threads", min=1, max=1024, help="For torch and its peers. A batch uses every core."),
    ] = None,
    quick: Annotated[bool, Option("--quick", help="Small batches and few rounds: under a minute.")] = False,
    list_only: Annotated[bool, Option("--list", help="Print the selected cases' names, and exit.")] = False,
) -> None:
    """Time echotorch on this machine, against other libraries.

    The inputs are simulated. Every result is checked, and the exit status is 1 if a check or a case fails.
    """
    import torch

    from echotorch.bench.catalog import build_cases, plan_trials, select_cases
    from echotorch.bench.machine import set_thread_count
    from echotorch.bench.output import FILE_NAMES
    from echotorch.bench.run import INTERRUPTED_NOTE, resolve_devices, run_trials
    from echotorch.bench.table import format_line
    from echotorch.bench.trial import Timing

    cases, devices = select_cases(build_cases(quick), patterns or ()), resolve_devices(device_names or ())
    trials = plan_trials(cases, devices, compile=not quick if compile is None else compile)
    if not trials:
        raise InputError(f"no case of {patterns} runs on {', '.join(map(str, devices))}")
    if list_only:
        print(*dict.fromkeys(f"{trial.case.group:11}{trial.case.work}" for trial in trials), sep="\n")
        return
    if output_directory is None:
        raise InputError("bench needs an output directory: give --output, or --list")
    set_thread_count(thread_count or torch.get_num_threads())
    timing = Timing(quick=True, min_seconds=0.05) if quick else Timing()
    with handle_stop_signals(_raise_interrupt):
        results = run_trials(trials, timing, output_directory, partial(print, flush=True))
    print(f"Wrote {', '.join(FILE_NAMES)} to {output_directory}")
    for row in results.failed_rows:
        print(f"echotorch: {format_line(row).strip()}", file=sys.stderr)
    if INTERRUPTED_NOTE in results.notes:
        print(f"echotorch: {INTERRUPTED_NOTE}", file=sys.stderr)
        raise Exit(130)
    if results.failed_rows:
        raise Exit(1)
