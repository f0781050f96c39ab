"""The ``export`` command."""

from pathlib import Path
from typing import Annotated

from typer import Option

import echotorch as et
from echotorch.cli.options import Device, ModelFile


def run_export_command(
    output: Annotated[Path, Option("--output", "-o", help="The .pt2 file to write.")],
    model: ModelFile = None,
    view: Annotated[
        str | None, Option(help="sax exports the short axis of a model that has apical views too.")
    ] = None,
    device: Device = None,
) -> None:
    """Write the segmentation as a program for torch alone."""
    from echotorch.segmentation.storage import BUNDLED_MODEL_PATH

    et.export_model(et.load_model(model, device), output, view, [model or BUNDLED_MODEL_PATH])
    print(f"Wrote {output}")
