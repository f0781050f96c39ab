"""The ``stream`` command."""

from collections.abc import Iterator
from contextlib import ExitStack, closing
from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import echotorch as et
from echotorch.cli import options
from echotorch.cli.signals import handle_stop_signals
from echotorch.core.spacing import parse_spacing


def _format_events(update: "et.Update") -> Iterator[str]:
    from echotorch.stream.statistics import format_beat

    if update.event:
        yield f"{update.event}: {'; '.join(update.reasons) or update.view.upper()}"
    if update.beat:
        yield f"beat: {format_beat(update.beat)}"


def run_stream_command(
    source: Annotated[
        str,
        Argument(
            help="A loop's file, a named pipe, or v4l2:/dev/video0, dshow:video=NAME or avfoundation:0."
        ),
    ],
    output: Annotated[
        Path | None, Option("--output", "-o", help="Write stream.jsonl and recording.mp4 to this directory.")
    ] = None,
    record: Annotated[bool, Option(help="Whether -o includes the recording.")] = True,
    page: Annotated[bool, Option(help="Whether to serve the live page, to this machine only.")] = True,
    port: options.Port = 0,
    loop: Annotated[bool, Option("--loop", help="Repeat a file until Ctrl-C.")] = False,
    unpaced: Annotated[bool, Option("--unpaced", help="Fit every frame, as fast as possible.")] = False,
    rate: Annotated[
        float | None, Option(help="Frames a second, in place of a file's own or to ask of a device.")
    ] = None,
    size: Annotated[str | None, Option(help="The frame size to ask of a device, as 1280x720.")] = None,
    pixel_format: Annotated[
        str | None, Option(help="The pixel format to ask of a device, as yuyv422.")
    ] = None,
    view: options.ViewName = None,
    spacing: options.Spacing = None,
    mirrored: options.Mirrored = None,
    apex_down: options.ApexDown = None,
    pane: options.Pane = None,
    small_animal: options.SmallAnimal = False,
    model: options.ModelFile = None,
    compile: Annotated[bool, Option("--compile", help="Start slowly, and then fit faster.")] = False,
    device: options.Device = None,
) -> None:
    """Outline the left ventricle live, with EF for each beat, from a capture device or a file."""
    import torch

    from echotorch.stream.recorder import Recorder, prepare_output_directory
    from echotorch.stream.statistics import Statistics
    from echotorch.web.stream import serve_live_page

    if output is not None:
        prepare_output_directory(output)
    with ExitStack() as stack:
        # Torch's threads synchronize, so one that shares a core with the renderer stalls them all.
        stack.callback(torch.set_num_threads, torch.get_num_threads())
        torch.set_num_threads(max(torch.get_num_threads() - 1, 1))
        player = et.Player(
            source,
            et.load_model(model, device),
            view,
            spacing=parse_spacing(spacing),
            mirrored=mirrored,
            apex_down=apex_down,
            pane=pane,
            small_animal=small_animal,
            rate=rate,
            loop=loop,
            paced=not unpaced,
            size=size,
            pixel_format=pixel_format,
            compile=compile,
        )
        stack.enter_context(closing(player))
        stack.enter_context(handle_stop_signals(player.stop))
        statistics = Statistics(player.rate)
        print(*(f"Note: {note}\n" for note in player.notes), sep="", end="")
        if page:
            address = stack.enter_context(serve_live_page(statistics, player.aspect, port))
            print(f"Watch at {address} and stop with Ctrl-C", flush=True)
        recorder = output and stack.enter_context(closing(Recorder(output, player, record)))
        try:
            for played in player:
                snapshot = statistics.add(played)
                if recorder:
                    recorder.add(snapshot)
                for line in _format_events(played.update):
                    print(f"{played.update.time:8.2f} s  {line}", flush=True)
        finally:
            print(*statistics.format_summary(), sep="\n")
    if recorder and statistics.snapshot:
        dropped_count = recorder.unrecorded_frame_count
        warning = f"; the encoder fell behind and left out {dropped_count:,} frames" if dropped_count else ""
        print(f"Wrote {', '.join(recorder.files)} to {output}{warning}")
