"""The ``register`` and ``track`` commands."""

from dataclasses import replace
from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Option

import echotorch as et
from echotorch.cli import options
from echotorch.core.errors import InputError

_METHODS = (
    "variational, demons, symmetric, diffeomorphic, contour, label, lucas-kanade, probabilistic, "
    "lucas-kanade-flow, probabilistic-flow, feature-distance or feature-channels."
)


def run_register_command(
    fixed: Annotated[Path, Argument(help="An image or a loop.")],
    output: options.Output,
    moving: Annotated[Path | None, Argument(help="Another of the same size. Default: FIXED itself.")] = None,
    fixed_frame: Annotated[int, Option(help="Counted from 0.")] = 0,
    moving_frame: Annotated[int | None, Option(help="Default: 0, or within one loop the next frame.")] = None,
    method: Annotated[str, Option(help=_METHODS)] = "variational",
    iterations: Annotated[int | None, Option(help="The maximum on each level.")] = None,
    levels: Annotated[int | None, Option(help="The number of pyramid levels.")] = None,
    tolerance: Annotated[float | None, Option(help="Stop at a change of this many pixels.")] = None,
    sigma: Annotated[float | None, Option(help="Smoothing of the field, in pixels.")] = None,
    fluid: Annotated[float | None, Option(help="Smoothing of each update, in pixels.")] = None,
    diffeomorphic: Annotated[
        bool | None, Option("--diffeomorphic/--additive", help="The update rule.")
    ] = None,
    stiffness: Annotated[float | None, Option(help="The variational method's stiffness. Default: 1.")] = None,
    mask: Annotated[Path | None, Option(help="A mask of the fixed pixels that count.")] = None,
    device: options.Device = None,
) -> None:
    """Find the displacement field that brings one frame onto another."""
    import torch

    from echotorch.core.devices import resolve_device
    from echotorch.io.grid_alignment import align_to_reference
    from echotorch.io.masks import read_masks
    from echotorch.io.reader_utils import prefix_errors_with_path
    from echotorch.motion import registration
    from echotorch.report.registration import REGISTRATION_FILE_NAMES, write_registration

    fixed_cine = et.read_cine(fixed)
    moving_cine = fixed_cine
    if moving is not None:
        stored = et.read_cine(moving)
        with prefix_errors_with_path(moving):
            moving_cine = et.Cine(align_to_reference(stored.frames, stored.affine, fixed_cine, resample=True))
    if moving_frame is None:
        moving_frame = 0 if moving else fixed_frame + 1
    frames = fixed_frame, moving_frame
    for path, cine, frame in zip((fixed, moving or fixed), (fixed_cine, moving_cine), frames, strict=True):
        if frame not in range(len(cine.frames)):
            raise InputError(f"{path}: has frames 0 to {len(cine.frames) - 1}, and no frame {frame}")
    masks = None if mask is None else read_masks(mask, fixed_cine)
    result = registration.register(
        torch.tensor(fixed_cine.frames[frames[0]], device=resolve_device(device)),
        moving_cine.frames[frames[1]],
        method,
        mask=masks[fixed_frame] if masks is not None and len(masks) == len(fixed_cine.frames) else masks,
        iterations=iterations,
        levels=levels,
        tolerance=tolerance,
        sigma=sigma,
        fluid=fluid,
        diffeomorphic=diffeomorphic,
        stiffness=stiffness,
    )
    summary = write_registration(
        output, fixed_cine, moving_cine, frames, result, [path for path in (fixed, moving, mask) if path]
    )
    line = "SSD {ssd_before:.1f} before and {ssd_after:.1f} after, {folded_percent:.2g}% folded"
    print(line.format_map(summary))
    print(f"Wrote {', '.join(REGISTRATION_FILE_NAMES)} to {output}")


def run_track_command(
    loop: options.LoopFile,
    output: options.Output,
    view: options.ViewName = None,
    points: Annotated[
        Path | None,
        Option(help="Track the endocardium of this contour file's first frame; a ring with --view sax."),
    ] = None,
    method: Annotated[
        Literal["speckle", "contour"], Option(help="Follow the tissue, or measure the fitted contours.")
    ] = "speckle",
    frames: options.Frames = None,
    ed: options.EndDiastole = None,
    es: options.EndSystole = None,
    mirrored: options.Mirrored = None,
    apex_down: options.ApexDown = None,
    model: options.ModelFile = None,
    device: options.Device = None,
) -> None:
    """Track the wall through a loop, and measure its strain."""
    from echotorch.core.views import is_closed, parse_view
    from echotorch.motion import tracking
    from echotorch.report.strain import TRACKING_FILE_NAMES, format_strain_summary, write_tracking

    cine = et.read_cine(loop, None, options.parse_frames(frames))
    cine = cine if ed is None and es is None else replace(cine, ed=ed, es=es)
    if points is None:
        segmentation = et.load_model(model, device).segment(
            cine, view, mirrored=mirrored, apex_down=apex_down
        )
        result = tracking.track(
            cine, segmentation, method=method, device=device, progress=options.show_progress
        )
    else:
        tracing = et.read_contours(points)[0]
        result = tracking.track(
            cine,
            points=tracing.endocardium,
            frame=tracing.frame,
            closed=view is not None and is_closed(parse_view(view)),
            method=method,
            device=device,
            progress=options.show_progress,
        )
    write_tracking(
        output, cine, result, [path for path in (loop, points, model) if path], options.show_progress
    )
    print(format_strain_summary(result), *(f"Note: {note}" for note in result.notes), sep="\n")
    print(f"Wrote {', '.join(TRACKING_FILE_NAMES)} to {output}")
