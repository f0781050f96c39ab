"""The command line. Each command is a thin wrapper of the Python API, which it imports when it runs."""

import atexit
import gc
import logging
import sys
from collections.abc import Callable
from typing import Annotated

import typer

import echotorch
from echotorch.cli import (
    analyze,
    batch,
    bench,
    cluster,
    export,
    info,
    motion,
    review,
    segment,
    simulate,
    stream,
    train,
)
from echotorch.core.errors import EchoTorchError
from echotorch.core.logs import enable_stderr_logging

_COMMANDS: dict[str, Callable[..., None]] = {
    "demo": segment.run_demo_command,
    "segment": segment.run_segment_command,
    "analyze": analyze.run_analyze_command,
    "stream": stream.run_stream_command,
    "batch": batch.run_batch_command,
    "review": review.run_review_command,
    "train": train.run_train_command,
    "evaluate": train.run_evaluate_command,
    "export": export.run_export_command,
    "register": motion.run_register_command,
    "track": motion.run_track_command,
    "cluster": cluster.run_cluster_command,
    "simulate": simulate.run_simulate_command,
    "bench": bench.run_bench_command,
    "info": info.run_info_command,
}

app = typer.Typer(
    help="Left-ventricle contours and function from echo loops. Research software, not a medical device.",
    no_args_is_help=True,
    add_completion=False,
    rich_markup_mode=None,
    pretty_exceptions_enable=False,
)
for name, command in _COMMANDS.items():
    # Click truncates a summary that it derives itself, but wraps an explicit one.
    app.command(name, short_help=(command.__doc__ or "").partition("\n")[0])(command)


def _print_version(is_requested: bool) -> None:
    if is_requested:
        print(f"echotorch {echotorch.__version__}")
        raise typer.Exit


@app.callback()
def _apply_global_options(
    context: typer.Context,
    version: Annotated[
        bool,
        typer.Option("--version", callback=_print_version, is_eager=True, help="Show the version and exit."),
    ] = False,
    verbose: Annotated[
        bool, typer.Option("--verbose", "-v", help="Log each step to standard error.")
    ] = False,
) -> None:
    if verbose:
        context.call_on_close(enable_stderr_logging(logging.DEBUG))


def main() -> None:
    """Run a command, and report an `EchoTorchError` in one line."""
    # Full collections over torch's objects would take a fifth of a short command, mostly at exit.
    gc.set_threshold(*gc.get_threshold()[:2], 100)
    atexit.register(gc.freeze)
    try:
        app()
    except EchoTorchError as error:
        sys.exit(f"echotorch: {' '.join(str(error).splitlines())}")
