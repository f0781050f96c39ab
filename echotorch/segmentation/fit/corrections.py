"""User corrections: constraints that hold exactly on their own frames and decay with distance in phase."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor

from echotorch.core.cine import Cine
from echotorch.core.errors import InputError
from echotorch.core.landmark_layout import LandmarkLayout
from echotorch.core.views import View, get_landmark_count, is_closed
from echotorch.features.observation import Hints, compute_frame_weights
from echotorch.io.contours import CONTOUR_NAMES, Tracing
from echotorch.segmentation.fit.fitter import Method
from echotorch.segmentation.module import FitState, Segmenter
from echotorch.segmentation.output import FitOutput
from echotorch.shape.landmarks import contour_landmarks
from echotorch.shape.phase import Timing, Turn, is_one_beat, timing_from_turns
from echotorch.shape.pose import compute_long_axis, compute_ventricle_pose
from echotorch_kernels import similarity, tps
from echotorch_kernels.contours import signed_area

_REFIT_DISTANCE_THRESHOLD = (
    0.15  # Distance from the fit, in long axes, above which a correction restarts the fit.
)
_MAX_MATCHED_DISPLACEMENT = 0.05  # in long axes, of a landmark that keeps its speckle match
_TIME_DISTANCE_WEIGHT = 0.02  # of two corrections at one phase, the nearer in time weighs more
_UNCHANGED_TOLERANCE = 0.05  # pixels; contour files are rounded to 0.01


class Correction(NamedTuple):
    """Target positions for some landmarks of one frame: indices (n,) and standard coordinates (n, 2)."""

    frame: int
    landmarks: Tensor
    points: Tensor


def check_tracings(tracings: Sequence[Tracing], cine: Cine) -> None:
    """Raise `InputError` for any of ``tracings`` that cannot belong to ``cine``."""
    frame_count, height, width = cine.pixels.shape
    for tracing in tracings:
        if not 0 <= tracing.frame < frame_count:
            raise InputError(
                f"a correction is for frame {tracing.frame}, but the loop has frames 0 to {frame_count - 1}"
            )
        for points in (part for name in CONTOUR_NAMES if (part := getattr(tracing, name)) is not None):
            if np.ndim(points) != 2 or np.shape(points)[1] != 2 or len(points) < 3:
                raise InputError(
                    f"the correction of frame {tracing.frame} needs three or more (x, y) points, "
                    f"but has shape {np.shape(points)}"
                )
            if not (np.abs(np.asarray(points) / (width, height) - 0.5) < 1).all():
                raise InputError(
                    f"the correction of frame {tracing.frame} lies far outside the {width} x {height} image"
                )
            if abs(signed_area(torch.tensor(np.array(points, dtype=float)))) < 4:
                raise InputError(f"the correction of frame {tracing.frame} encloses no cavity")


def _convert_trace_to_landmarks(points: np.ndarray, view: View, axes: Tensor) -> tuple[Tensor, Tensor]:
    """Return the landmark indices that the traced ``points`` define, and their positions."""
    count, curve = get_landmark_count(view), torch.tensor(np.array(points, dtype=np.float32)) / axes
    if signed_area(curve) < 0:
        curve = curve.flip(0).roll(int(is_closed(view)), 0)
    if len(curve) == 3 and not is_closed(view):
        return torch.tensor([0, count // 2, count - 1]), curve
    if len(curve) != count:
        curve = torch.from_numpy(contour_landmarks(curve.double().numpy(), view)).float()
    return torch.arange(count), curve


def _iter_traced_landmarks(
    tracing: Tracing, shape: Tensor, layout: LandmarkLayout, view: View, axes: Tensor
) -> Iterator[tuple[Tensor, Tensor]]:
    """Yield, for each contour of ``tracing``, its indices in ``shape`` (L, 2) and their positions."""
    count = layout.contour_size
    for offset, traced in ((0, tracing.endocardium), (count, tracing.epicardium)):
        if traced is not None:
            landmarks, points = _convert_trace_to_landmarks(traced, view, axes)
            start = int((points - shape[offset]).norm(dim=1).argmin()) if is_closed(view) else 0
            yield landmarks + offset, points.roll(-start, 0)
    if tracing.atrium is not None and layout.has_atrium:
        # The atrium runs opposite to the endocardium, and its ends are the endocardium's hinges.
        landmarks, points = _convert_trace_to_landmarks(tracing.atrium, view, axes)
        yield landmarks[1:-1] + 2 * count - 1, points.flip(0)[1:-1]


def make_corrections(
    tracings: Sequence[Tracing], shapes: Tensor, layout: LandmarkLayout, view: View, axes: Tensor
) -> list[Correction]:
    """Convert tracings to corrections.

    Users edit a few frames of a complete contour file, so its unchanged contours are not constraints.

    Args:
        tracings: in input pixels.
        shapes: the fitted shapes in standard coordinates, (T, L, 2).
        layout: the order of their L landmarks.
        view: determines whether the contours are closed.
        axes: `ResamplingGrid.axes`, (2,).
    """
    covers_all_frames, corrections = len({tracing.frame for tracing in tracings}) == len(shapes), []
    for tracing in tracings:
        shape = shapes[tracing.frame]
        constraints = [
            (landmarks, points)
            for landmarks, points in _iter_traced_landmarks(tracing, shape, layout, view, axes)
            if not covers_all_frames
            or ((points - shape[landmarks]) * axes).abs().max() > _UNCHANGED_TOLERANCE
        ]
        if constraints:
            corrections.append(
                Correction(tracing.frame, *(torch.cat(part) for part in zip(*constraints, strict=True)))
            )
    return corrections


def apply_correction(shapes: Tensor, layout: LandmarkLayout, correction: Correction) -> Tensor:
    """Return the shape (L, 2) of the corrected frame of ``shapes`` (T, L, 2).

    Landmarks that ``correction`` does not give move with the endocardium.
    """
    shape, (_, landmarks, points) = shapes[correction.frame], correction
    walls, inner = layout.get_ventricle(shape), landmarks < layout.contour_size
    displacements = points[inner] - shape[landmarks[inner]]
    if len(displacements) == len(walls) // 2:
        walls = walls + displacements.repeat(2, 1)
    elif len(displacements):
        walls = walls + tps.interpolate(shape[landmarks[inner]], displacements, walls)
    moved = layout.replace_ventricle(shape, walls)
    if (roof := landmarks >= len(walls)).sum() == 1:  # the atrium's roof alone
        knots = torch.cat([walls[[0, len(walls) // 2 - 1]], moved[landmarks[roof]]])
        displacements = torch.cat([torch.zeros(2, 2), points[roof] - knots[2:]])
        moved = torch.cat(
            [walls, moved[len(walls) :] + tps.interpolate(knots, displacements, moved[len(walls) :])]
        )
    return moved.index_put((landmarks,), points)


def propagate_corrections(
    shapes: Tensor, layout: LandmarkLayout, corrections: Sequence[Correction], timing: Timing
) -> Tensor:
    """Displace ``shapes`` (T, L, 2) like the ``corrections`` that are nearest in phase.

    The displacement is zero at the opposite phase of ``timing``, and rotates and scales with the ventricle.
    """
    frames = [correction.frame for correction in corrections]
    offsets = (
        torch.stack([apply_correction(shapes, layout, correction) for correction in corrections])
        - shapes[frames]
    )
    linear_parts = similarity.matrix(
        similarity.estimate(layout.get_ventricle(shapes).mean(0), layout.get_ventricle(shapes))
    )
    phases, elapsed = timing.phases.flatten().cpu(), timing.steps.flatten().cumsum(0).cpu()
    phase_distances = (math.pi * (phases[:, None] - phases[frames])).sin().square()
    proximity = 1 / (
        phase_distances + (_TIME_DISTANCE_WEIGHT * (elapsed[:, None] - elapsed[frames])).square() + 1e-12
    )
    decay = (1 - phase_distances).sum(1, keepdim=True).clamp(max=1)
    weights = decay * proximity / proximity.sum(1, keepdim=True)
    blend: Tensor = torch.tensordot(weights, offsets @ linear_parts[frames].inverse().mT, 1)
    return shapes + blend @ linear_parts.mT


def compute_corrected_fit(
    module: Segmenter,
    fitted: FitState,
    frames: Tensor,
    lengths: Tensor,
    hints: Hints,
    method: Method,
    tracings: Sequence[Tracing],
    declared: tuple[int, int] | None,
) -> FitOutput[Tensor]:
    """Return the `FitOutput` of one loop with a user's corrections applied.

    Args:
        module: the segmenter.
        fitted: its fit of the loop.
        frames: the arguments of that fit, as are ``lengths``, ``hints`` and ``method``.
        tracings: the corrections, in input pixels.
        declared: the ED and ES frames, if any.
    """

    def to_standard_shapes(fitted: FitState) -> Tensor:
        return similarity.apply(fitted.observation.canvas.pose, fitted.shapes[0]).cpu()

    frame_weights = compute_frame_weights(lengths, frames.shape[1])
    shapes, axes = to_standard_shapes(fitted), fitted.observation.canvas.axes[0].cpu()
    if not (corrections := make_corrections(tracings, shapes, module.layout, module.views[0], axes)):
        return module.check(fitted, frame_weights)
    original, target = map(
        module.layout.get_ventricle,
        (shapes[corrections[0].frame], apply_correction(shapes, module.layout, corrections[0])),
    )
    pose = compute_ventricle_pose(target, module.closed)
    if (target - original).norm(dim=1).mean() > _REFIT_DISTANCE_THRESHOLD * similarity.scale(pose):
        mirrored, apex_down = (axes < 0).tolist()
        axis, view = (compute_long_axis(pose) * axes)[None].to(frames.device), module.indices[fitted.view]
        refitted = module.fit(
            frames,
            lengths,
            hints._replace(view=view, mirrored=mirrored, apex_down=apex_down, axis=axis),
            method,
        )
        fitted, shapes = refitted, to_standard_shapes(refitted)
    timing = fitted.timing
    if declared and is_one_beat(declared, len(shapes)):
        timing = timing_from_turns(len(shapes), [Turn(declared[0], True), Turn(declared[1], False)])
    moved = propagate_corrections(shapes, module.layout, corrections, timing)
    map_shapes = similarity.apply(similarity.invert(fitted.observation.canvas.pose), moved.to(frames.device))
    # The quality values are the uncorrected fit's, so that a correction cannot make a loop unreliable.
    uncorrected = module.check(fitted, frame_weights)
    corrected = module.check(fitted._replace(shapes=map_shapes[None]), frame_weights)
    # A landmark that was displaced far is no longer on the speckle that it followed.
    displacements = (
        ((corrected.endocardium - uncorrected.endocardium) / axes.to(frames.device))
        .norm(dim=3)
        .amax(1, keepdim=True)
    )
    is_matched = displacements < _MAX_MATCHED_DISPLACEMENT * float(similarity.scale(pose))
    return uncorrected._replace(
        **{
            name: getattr(corrected, name)
            for name in (*CONTOUR_NAMES, "sizes", "atrial_sizes", "atrium_inside")
        },
        crossing=uncorrected.crossing & corrected.crossing,
        match=uncorrected.match * is_matched,
    )
