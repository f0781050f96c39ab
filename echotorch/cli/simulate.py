"""The ``simulate`` command."""

from pathlib import Path
from typing import Annotated, Any

from typer import Option

from echotorch.cli.options import show_progress
from echotorch.core.errors import InputError


def run_simulate_command(
    output: Annotated[
        Path, Option("--output", "-o", help="A .dcm file for one loop, or a directory for a labelled set.")
    ],
    view: Annotated[
        list[str] | None, Option(help="2ch, 3ch, 4ch or sax; may be repeated for a set. Default: 4ch.")
    ] = None,
    patients: int = 1,
    seed: Annotated[int, Option(help="The first patient's seed; the others count up from it.")] = 0,
    contrast: Annotated[bool, Option("--contrast", help="A bright cavity and a faint wall.")] = False,
    ejection_fraction: Annotated[float | None, Option(help="Percent. Default: drawn from 20 to 75.")] = None,
    heart_rate: Annotated[float | None, Option(help="Beats a minute. Default: drawn from 50 to 110.")] = None,
    frames: Annotated[int, Option(help="Frames in a beat.")] = 20,
    beats: float = 1.0,
    start_phase: Annotated[
        float, Option(help="The fraction of a beat after ED at which the loop starts.")
    ] = 0.0,
    height: int = 256,
    width: int = 360,
) -> None:
    """Simulate loops with known contours, motion and volumes."""
    from echotorch import simulation
    from echotorch.io.dicom_writer import write_dicom

    views = view or ["4ch"]
    options: dict[str, Any] = {
        "contrast": contrast,
        "ejection_fraction": ejection_fraction,
        "heart_rate": heart_rate,
        "frames": frames,
        "beats": beats,
        "start_phase": start_phase,
        "size": (height, width),
    }
    if output.suffix.lower() != ".dcm":
        simulation.write_dataset(output, patients, views, seed, progress=show_progress, **options)
        print(f"Wrote {patients * len(views)} labelled loops to {output}")
    elif patients != 1 or len(views) != 1:
        raise InputError(f"{output} can hold one loop, not {patients * len(views)}: name a directory")
    else:
        loop = simulation.simulate(views[0], seed, **options)
        write_dicom(output, loop.cine)
        print(f"Wrote {output}: {loop.view}, true EF {loop.ejection_fraction:.1f}%")
