"""The ``review`` command."""

import threading
import webbrowser
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Option

from echotorch.cli import options
from echotorch.cli.signals import handle_stop_signals
from echotorch.core.spacing import parse_spacing

if TYPE_CHECKING:
    from echotorch.review.session import ReviewSession


def _serve_review_page(session: "ReviewSession", port: int, browser: bool) -> None:
    from echotorch.web.review import build_review_routes
    from echotorch.web.server import serve_page

    stop = threading.Event()
    with (
        handle_stop_signals(stop.set),
        session.fit_in_background(),
        serve_page("review.html", build_review_routes(session), port) as address,
    ):
        print(f"Review at {address.page} and stop with Ctrl-C", flush=True)
        print(f"Each decision is saved at once, in {session.decisions.directory}", flush=True)
        if browser:  # a text browser would not return
            threading.Thread(target=webbrowser.open, args=(address.launch,), daemon=True).start()
        while not stop.wait(0.2):  # on Windows, no signal ends a wait
            pass


def run_review_command(
    inputs: Annotated[
        list[Path], Argument(help="A batch's output directory; or loops, and directories and zips of them.")
    ],
    decisions: Annotated[
        Path | None,
        Option(
            help="The directory to save to. Default: decisions, in a batch's directory or the current one."
        ),
    ] = None,
    export: Annotated[
        Path | None,
        Option(help="Write the accepted loops to this directory as a data set, and open no page."),
    ] = None,
    view: options.ViewName = None,
    spacing: options.Spacing = None,
    small_animal: options.SmallAnimal = False,
    browser: Annotated[bool, Option(help="Whether to open the page in a browser.")] = True,
    port: options.Port = 0,
    model: options.ModelFile = None,
    device: options.Device = None,
) -> None:
    """See, correct and accept contours in the browser, the most uncertain loop first."""
    from echotorch.review.dataset import export_dataset
    from echotorch.review.opening import is_batch_output, open_session

    session = open_session(inputs, decisions, view, parse_spacing(spacing), small_animal, model, device)
    if export is not None:
        count = export_dataset(session, export, options.show_progress)
        print(f"Wrote {count:,} accepted loop{'s' * (count > 1)} to {export}")
        return
    _serve_review_page(session, port, browser)
    if (decision_directory := session.decisions.directory).is_dir():
        command = "the same batch again" if is_batch_output(inputs) else "segment, analyze or batch"
        option = (
            ""
            if is_batch_output(inputs) and decision_directory.parent == inputs[0]
            else f" with --decisions {decision_directory}"
        )
        print(f"To apply the decisions, run {command}{option}")
