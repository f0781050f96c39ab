"""Wall points through a loop, and their strain where it is reliable."""

from numbers import Integral
from typing import NamedTuple, get_args

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from echotorch.core.cine import Cine
from echotorch.core.devices import resolve_device
from echotorch.core.errors import InputError
from echotorch.core.progress import Progress, iter_without_progress
from echotorch.core.validation import Values, to_numeric_tensor
from echotorch.core.views import is_closed
from echotorch.motion.speckle import TrackedPoints, track_speckle
from echotorch.motion.strain import Curve, Segment, StrainMethod, Tracking, list_segment_names
from echotorch.preprocessing.sector import Sector, find_sector
from echotorch.segmentation.beats import find_cine_beats
from echotorch.segmentation.result import Segmentation
from echotorch.segmentation.storage import load_model
from echotorch.shape import strain
from echotorch.shape.arc_length import compute_arc_lengths
from echotorch.shape.beat_frames import BeatFrames, make_beat_frames
from echotorch.shape.strain import SEGMENT_COUNT

Beats = tuple[tuple[int, int], ...]

_MAX_POINT_COUNT = 1000
_MAX_DRIFT = 0.08  # of the points' extent
# Of the fitted contour's shortening. Below this, the speckle has not followed the wall.
_MIN_SHORTENING_FRACTION = 0.4


class _Seeds(NamedTuple):
    points: NDArray[np.float32]
    frame: int
    closed: bool
    sector: Sector


def _validate_seeds(cine: Cine, points: Values, frame: int | None, closed: bool) -> _Seeds:
    seeds, (count, height, width) = (
        to_numeric_tensor("points", points).detach().float().cpu().numpy(),
        cine.frames.shape,
    )
    if seeds.ndim != 2 or seeds.shape[1] != 2 or len(seeds) > _MAX_POINT_COUNT:
        raise InputError(f"points must be (P, 2), with P up to {_MAX_POINT_COUNT}, not {seeds.shape}")
    if not ((seeds >= -0.5) & (seeds <= (width - 0.5, height - 0.5))).all():
        raise InputError(
            f"points must be (x, y) within the frame of {width} x {height} pixels, "
            f"but range from {seeds.min(0).tolist()} to {seeds.max(0).tolist()}"
        )
    frame = (cine.ed or 0) if frame is None else frame
    if not isinstance(frame, Integral) or frame not in range(count):
        raise InputError(f"the points' frame must be a whole number from 0 to {count - 1}, not {frame!r}")
    return _Seeds(seeds, int(frame), bool(closed), find_sector(cine.frames))


def _get_segmentation_seeds(cine: Cine, segmentation: Segmentation) -> _Seeds:
    shape = (len(segmentation.endocardium), *segmentation.size)
    if shape != cine.pixels.shape:
        raise InputError(f"segmentation has shape {shape}, but cine has {cine.pixels.shape}")
    frame = segmentation.contractions[0][0] if segmentation.contractions else 0
    sector = Sector(torch.from_numpy(segmentation.sector), bool(segmentation.sector.any()), True)
    return _Seeds(segmentation.endocardium[frame], frame, is_closed(segmentation.view), sector)


def _find_contractions(cine: Cine, segmentation: Segmentation | None, lengths: Curve) -> Beats:
    """Return the segmentation's beats, the declared beat, or those of ``lengths`` cubed as a volume proxy."""
    if segmentation is not None:
        return segmentation.contractions
    if cine.ed is not None and cine.es is not None:
        return ((cine.ed, cine.es),)
    return tuple(find_cine_beats(cine, lengths**3))


def _list_speckle_reasons(paths: TrackedPoints, beats: BeatFrames) -> list[str]:
    is_lost, is_short = strain.check_tracking(paths.quality[None], beats)
    checks = {
        "the speckle cannot be followed along much of the wall": bool(is_lost),
        f"speckle tracking needs {strain.MIN_SYSTOLIC_STEPS + 1} frames or more from ED to ES": bool(
            is_short
        ),
        "the tracked points do not come back to where they started": (paths.drift or 0) > _MAX_DRIFT,
    }
    return [reason for reason, failed in checks.items() if failed]


def _measure_arcs(points: Tensor, closed: bool, aspect: float) -> Tensor:
    """Return the distances (T, P or P + 1) along lines (T, P, 2) in pixels, in pixel widths."""
    return compute_arc_lengths(points.double() * torch.tensor([1, aspect]), closed)


def _measure_line(lengths: Tensor, frame: int, beats: BeatFrames) -> tuple[Curve, float]:
    """Return the strain of ``lengths`` (T,) since ``frame``, and its median from ED to ES."""
    systolic = strain.compute_systolic_strain(lengths[None, :, None], beats)
    return strain.percent_change(lengths[frame], lengths).numpy(), float(systolic)


def _build_segments(
    arcs: Tensor, seeds: _Seeds, segmentation: Segmentation | None, quality: Tensor, beats: BeatFrames | None
) -> tuple[Segment, ...]:
    """Cut landmarks by index, which puts a cut at the apex, and a user's points by length."""
    if len(quality) <= SEGMENT_COUNT:
        return ()
    cuts, reference = strain.get_even_cuts(arcs), arcs[seeds.frame].numpy()
    if segmentation is None:
        distances = np.linspace(0, reference[-1], SEGMENT_COUNT + 1)
        cuts = torch.from_numpy(np.interp(distances, reference, np.arange(len(reference))))
    names = list_segment_names(
        None if segmentation is None or seeds.closed else segmentation.walls or ("left", "right")
    )
    members = strain.find_segment_points(cuts, len(reference))
    lengths = strain.compute_segment_lengths(arcs, cuts)
    qualities = strain.compute_segment_quality(quality, cuts, seeds.closed).tolist()
    segments = []
    for index, mean_quality in enumerate(qualities):
        points = tuple((members[index].nonzero()[:, 0] % len(quality)).tolist())
        curve, end_systolic = None, None
        if beats is not None and mean_quality >= strain.MIN_TRACKING_QUALITY:
            curve, end_systolic = _measure_line(lengths[:, index], seeds.frame, beats)
        segments.append(Segment(names[index], points, mean_quality, curve, end_systolic))
    return tuple(segments)


def _build_tracking(
    cine: Cine, seeds: _Seeds, segmentation: Segmentation | None, paths: TrackedPoints, method: StrainMethod
) -> Tracking:
    points, quality, is_speckle = paths.points.numpy(), paths.quality.numpy(), method == "speckle"
    arcs = _measure_arcs(paths.points, seeds.closed, cine.aspect)
    lengths, reasons, notes = arcs[:, -1], list(() if segmentation is None else segmentation.reasons), []
    if lengths[seeds.frame] < 8:
        beats: Beats = ()
        reasons.append("strain needs a line of points 8 pixels long or more")
    elif not (beats := _find_contractions(cine, segmentation, lengths.numpy())) and not reasons:
        reasons.append("the loop does not show both ends of a contraction; declare ED and ES")
    beat_frames, contradicted = make_beat_frames(beats), False
    curve, global_strain = _measure_line(lengths, seeds.frame, beat_frames)
    if is_speckle and not reasons:
        reasons = _list_speckle_reasons(paths, beat_frames)
        if segmentation is not None and not reasons:
            contours = torch.tensor(segmentation.endocardium)
            perimeters = _measure_arcs(contours, seeds.closed, cine.aspect)[:, -1]
            _, contour_strain = _measure_line(perimeters, seeds.frame, beat_frames)
            contradicted = global_strain > min(_MIN_SHORTENING_FRACTION * contour_strain, contour_strain + 5)
            if contradicted:
                reasons.append("the speckle moves far less than the fitted wall")
    if not reasons and global_strain >= 0:
        reasons.append("the line does not shorten from ED to ES")

    # Without speckle tracking the landmarks are evenly spaced, so they have no segmental information.
    segments = _build_segments(
        arcs, seeds, segmentation, paths.quality, beat_frames if is_speckle and not reasons else None
    )
    if not is_speckle:
        notes.append("fitted contours give no segmental strain")
    elif paths.drift is None and (segmentation is None or segmentation.match is None):
        notes.append("no drift was corrected: the loop does not return to its reference frame")
    if is_speckle and not reasons and (lost := [part.name for part in segments if part.strain is None]):
        notes.append(f"too poorly tracked to measure alone: {', '.join(lost)}")
    if segmentation is None:
        notes.append("the strain is that of the line through the given points, in their order")
    elif not segmentation.validated:
        notes.append(f"not validated: the model has no {segmentation.view} labels")
    return Tracking(
        method=method,
        closed=seeds.closed,
        points=points,
        quality=quality,
        frame=seeds.frame,
        contractions=beats,
        strain=None if reasons else curve,
        global_strain=None if reasons else global_strain,
        segments=segments,
        reasons=tuple(reasons),
        notes=tuple(notes),
        sector=seeds.sector.shown,
        contradicted=contradicted,
    )


def _compute_match_quality(match: NDArray[np.float32], contractions: Beats) -> Tensor:
    """Return each landmark's mean ``match`` (P,) over the contractions or, without any, the whole loop."""
    beats = make_beat_frames(contractions or [(0, len(match) - 1)])
    return strain.compute_systolic_match(torch.tensor(match)[None], beats)[0]


def track(
    cine: Cine,
    segmentation: Segmentation | None = None,
    *,
    points: Values | None = None,
    frame: int | None = None,
    closed: bool = False,
    method: StrainMethod = "speckle",
    device: str | torch.device | None = None,
    progress: Progress = iter_without_progress,
) -> Tracking:
    """Track the endocardium, or given points, through a loop, and measure the strain.

    Args:
        cine: the loop.
        segmentation: a result for ``cine``. If its contours already follow the speckle they are used;
            otherwise they seed the points at its first ED. Without ``points`` or this, the bundled model
            segments the loop.
        points: (P, 2) as (x, y), in order along the wall.
        frame: the index of the frame that ``points`` lie on; by default the declared ED, or the first.
        closed: whether ``points`` form a ring, as in a short axis.
        method: ``speckle`` follows the tissue; ``contour`` measures the fitted contours.
        device: by default CUDA if a GPU is available.
        progress: wraps each long iteration, to show progress.

    Returns:
        The points (T, P, 2) in pixels, and their strain in percent where it is reliable.

    Examples:
        >>> loop = et.simulate("4ch", seed=1, size=(128, 180))
        >>> result = et.track(loop.cine, points=loop.endocardium[0], frame=0)
        >>> result.points.shape, bool(abs(result.global_strain - loop.strain[loop.es]) < 3)
        ((20, 25, 2), True)
    """
    if not isinstance(cine, Cine) or len(cine.pixels) < 2:
        actual = f"{len(cine.pixels)} frame" if isinstance(cine, Cine) else type(cine).__name__
        raise InputError(f"tracking needs a Cine of two frames or more, not {actual}")
    if method not in get_args(StrainMethod):
        raise InputError(f"unknown method {method!r}: use {' or '.join(get_args(StrainMethod))}")
    if points is not None:
        if segmentation is not None or method == "contour":
            raise InputError("given points are tracked by speckle, with no segmentation")
        seeds = _validate_seeds(cine, points, frame, closed)
    elif frame is not None or closed:
        raise InputError(f"frame={frame} and closed={closed} describe given points, and there are none")
    elif not isinstance(segmentation, Segmentation | None):
        raise InputError(
            f"segmentation must be the result of Model.segment, not {type(segmentation).__name__}; "
            "give coordinates as points="
        )
    else:
        segmentation = segmentation or load_model(device=device).segment(cine)
        seeds = _get_segmentation_seeds(cine, segmentation)
    if segmentation is not None and method == "contour":
        paths = TrackedPoints(
            torch.tensor(segmentation.endocardium), torch.tensor(segmentation.confidence).mean(0), None
        )
    elif segmentation is not None and segmentation.match is not None:
        quality = _compute_match_quality(segmentation.match, segmentation.contractions)
        paths = TrackedPoints(torch.tensor(segmentation.endocardium), quality, None)
    else:
        paths = track_speckle(
            cine,
            torch.tensor(seeds.points),
            seeds.frame,
            seeds.closed,
            seeds.sector,
            resolve_device(device),
            progress,
        )
    return _build_tracking(cine, seeds, segmentation, paths, method)
