"""The ``cluster`` command."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

import echotorch as et
from echotorch.cli.options import Device, Output, parse_frames, show_progress
from echotorch.core.errors import InputError


def run_cluster_command(
    loop: Annotated[Path, Argument(help="DICOM, NIfTI, MetaImage, NRRD, video, image or NumPy.")],
    output: Output,
    clusters: Annotated[int, Option(help="The number of clusters. Label 1 is the darkest.")] = 2,
    frames: Annotated[str | None, Option(help="Read only START:STOP.")] = None,
    side: Annotated[int, Option(help="The side of the patch around each pixel, in pixels.")] = 10,
    seed: Annotated[int, Option(help="The seed of the sampling and of k-means++.")] = 0,
    whole_frame: Annotated[
        bool, Option("--whole-frame", help="Label and show every pixel, burnt-in text too.")
    ] = False,
    device: Device = None,
) -> None:
    """Divide a loop into blood and tissue by clustering Radon descriptors, with no model."""
    from echotorch.preprocessing.sector import find_sector
    from echotorch.report.clusters import write_clusters

    frame_range = parse_frames(frames)
    cine = et.read_cine(loop, None, frame_range)
    if not (whole_frame or find_sector(cine.frames).found):
        raise InputError(
            f"{loop}: no ultrasound sector was found; --whole-frame shows every pixel, burnt-in text too"
        )
    result = et.cluster(
        cine, clusters, seed=seed, side=side, whole_frame=whole_frame, device=device, progress=show_progress
    )
    names = write_clusters(output, cine, result, loop, frame_range.start, show_progress)
    print(f"Wrote {' and '.join(names)} to {output}")
