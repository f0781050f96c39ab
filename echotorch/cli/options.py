"""Options that several commands share."""

import re
import sys
import time
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Annotated, TypeVar

from typer import Argument, Option

from echotorch.core.errors import InputError
from echotorch.segmentation import settings

T = TypeVar("T")

Output = Annotated[Path, Option("--output", "-o", help="The directory to write to.")]
LoopFile = Annotated[
    Path, Argument(help="DICOM, NIfTI, MetaImage, NRRD, video, GIF, NumPy, a zip or a directory of frames.")
]
ViewName = Annotated[str | None, Option(help="2ch, 3ch, 4ch or sax. Default: recognised.")]
Spacing = Annotated[str | None, Option(help="Pixel size in mm, as 0.3 or 0.3x0.15.")]
SmallAnimal = Annotated[
    bool, Option("--small-animal", help="Trust a calibration that makes the heart smaller than a newborn's.")
]
Frames = Annotated[str | None, Option(help="Read only START:STOP. Other frame numbers count from START.")]
EndDiastole = Annotated[int | None, Option(help="Declare the end-diastolic frame, from 0.")]
EndSystole = Annotated[int | None, Option(help="Declare the end-systolic frame.")]
Mirrored = Annotated[bool | None, Option("--mirrored/--not-mirrored", help="Default: recognised.")]
ApexDown = Annotated[bool | None, Option("--apex-down/--apex-up", help="Default: recognised.")]
Pane = Annotated[int | None, Option(help="The pane of a dual or quad screen, from 1 in reading order.")]
DecisionDirectory = Annotated[
    Path | None,
    Option(
        "--decisions",
        help="The directory that `review` saved to. Default: decisions in the output directory.",
    ),
]
Port = Annotated[
    int, Option(min=0, max=65535, show_default=False, help="The page's port. Default: a free one.")
]
Device = Annotated[str | None, Option(help="cpu, cuda or cuda:N. Default: CUDA if there is a GPU.")]
ModelFile = Annotated[Path | None, Option("--model", help="A trained model. Default: the bundled one.")]
Algorithm = Annotated[settings.Algorithm, Option(help="Inverse compositional or forward additive.")]
Warp = Annotated[settings.Warp, Option(help="The last step of the fit.")]
Speckle = Annotated[bool, Option(help="Whether the contours follow the speckle from frame to frame.")]
WholeCycle = Annotated[
    bool, Option("--whole-cycle/--frame-by-frame", help="Fit the frames jointly or separately.")
]


def show_progress(items: Sequence[T], description: str, /) -> Iterable[T]:
    """Yield ``items`` with a progress bar on a terminal, or else with one line every ten seconds."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import track

        yield from track(items, description, console=Console(stderr=True), transient=True)
        return
    last_print_time = time.monotonic()
    for index, item in enumerate(items):
        if time.monotonic() - last_print_time > 10:
            last_print_time = time.monotonic()
            print(f"{description}: {index} of {len(items)}", file=sys.stderr)
        yield item


def parse_frames(text: str | None) -> slice:
    """Parse ``START:STOP`` into a zero-based, half-open slice. Either limit may be omitted."""
    if not (match := re.fullmatch(r"\s*(\d*)\s*:\s*(\d*)\s*", text or ":")):
        raise InputError(f"--frames must be START:STOP, such as 0:100, not {text!r}")
    return slice(int(match[1] or 0), int(match[2]) if match[2] else None)
