"""Labelled loops reduced to what training needs."""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import groupby

import numpy as np
import torch
from numpy.typing import NDArray
from scipy.signal import find_peaks
from torch import Tensor

from echotorch.core.errors import InputError
from echotorch.core.views import View, is_closed
from echotorch.features.canvas import make_standard_axes
from echotorch.io.datasets import LabelledLoop
from echotorch.io.reader_utils import prefix_errors_with_path
from echotorch.preprocessing.sector import find_sector, select_evenly_spaced_frames
from echotorch.shape.landmarks import (
    compute_curve_length,
    contour_landmarks,
    extract_atrial_landmarks,
    extract_mask_landmarks,
    resample_atrial_wall,
)
from echotorch.shape.phase import Turn, is_one_beat, timing_from_turns
from echotorch.shape.volume import compute_cavity_sizes

_MAX_FRAMES_PER_LOOP = 12
# as fractions of the sizes' range and of their maximum
_MIN_RANGE_PROMINENCE, _MIN_SIZE_PROMINENCE = 0.35, 0.05
_WALL_THICKNESS_FRACTION = 0.05  # of the endocardium's length at end-diastole: about 10 mm in 200


@dataclass(frozen=True)
class Example:
    """The labelled frames of one loop, on a standard display.

    Attributes:
        frames: (L, H, W).
        axes: from standard coordinates to their pixels, (2,).
        sector: its outline in those pixels, (V, 2).
        shapes: (L, 2P, 2) in standard coordinates.
        phases: (L,), 0 at end-diastole and 0.5 at end-systole.
        has_epicardium: false if the epicardium is inferred from a typical wall thickness.
        atria: (L, P, 2) in standard coordinates, if every frame has that label.
    """

    view: View
    frames: Tensor
    axes: Tensor
    sector: Tensor
    shapes: Tensor
    phases: Tensor
    has_epicardium: bool = True
    atria: Tensor | None = None


def _infer_epicardium(inner: NDArray[np.float64], closed: bool, max_length: float) -> NDArray[np.float64]:
    """Return an epicardium for clockwise ``inner`` (P, 2). The wall's area is constant over the cycle."""
    padded = np.pad(inner, ((2, 2), (0, 0)), "wrap" if closed else "edge")
    outward = (padded[4:] - padded[:-4]) @ [[0, -1], [1, 0]]
    thickness = _WALL_THICKNESS_FRACTION * max_length**2 / compute_curve_length(inner)
    return np.asarray(inner + thickness * outward / np.linalg.norm(outward, axis=1, keepdims=True))


def extract_labelled_shapes(loop: LabelledLoop, label_indices: Sequence[int]) -> Tensor:
    """Return the shapes (n, 2P, 2) of the n ``label_indices`` of ``loop``, in standard coordinates."""
    shapes, pixel_scale = [], (1, loop.cine.aspect)
    for index in label_indices:
        with prefix_errors_with_path(f"{loop.patient}, {loop.view}, frame {loop.labelled[index]}"):
            if loop.masks is not None:
                shapes.append(extract_mask_landmarks(loop.masks[index], loop.view, loop.cine.aspect))
                continue
            assert loop.tracings is not None
            tracing = loop.tracings[index]
            inner = contour_landmarks(np.multiply(tracing.endocardium, pixel_scale), loop.view)
            if tracing.epicardium is None:
                max_length = max(
                    compute_curve_length(np.multiply(each.endocardium, pixel_scale)) for each in loop.tracings
                )
                outer = _infer_epicardium(inner, is_closed(loop.view), max_length)
            else:
                outer = contour_landmarks(np.multiply(tracing.epicardium, pixel_scale), loop.view)
            shapes.append(np.concatenate([inner, outer]))
    return torch.from_numpy(np.stack(shapes)).float()


def _extract_atrium(
    loop: LabelledLoop, index: int, cavity: NDArray[np.float64]
) -> NDArray[np.float64] | None:
    if loop.masks is not None:
        return extract_atrial_landmarks(loop.masks[index], cavity, loop.cine.aspect)
    assert loop.tracings is not None
    traced = loop.tracings[index].atrium
    return (
        None if traced is None else resample_atrial_wall(np.multiply(traced, (1, loop.cine.aspect)), cavity)
    )


def extract_labelled_atria(loop: LabelledLoop, label_indices: Sequence[int], shapes: Tensor) -> Tensor | None:
    """Return the atria (n, P, 2) for ``shapes`` from `extract_labelled_shapes`; ``None`` if one is absent."""
    if is_closed(loop.view):
        return None
    cavities = shapes.chunk(2, dim=1)[0].double().numpy()
    candidates = [
        _extract_atrium(loop, index, cavity) for index, cavity in zip(label_indices, cavities, strict=True)
    ]
    atria = [atrium for atrium in candidates if atrium is not None]
    return torch.from_numpy(np.stack(atria)).float() if len(atria) == len(candidates) else None


def _find_extrema(sizes: NDArray[np.floating]) -> list[Turn]:
    """Return the prominent maxima and minima of the labelled frames' ``sizes``, the first and last included.

    Labels can be any number of frames apart, so the beat estimator does not apply to them.
    """
    prominence = max(_MIN_RANGE_PROMINENCE * np.ptp(sizes), _MIN_SIZE_PROMINENCE * sizes.max())
    extrema = sorted(
        Turn(int(index) - 1, sign > 0)
        for sign in (1, -1)
        for index in find_peaks(np.pad(sign * sizes, 1, "minimum"), prominence=prominence)[0]
    )
    # Equal maxima with no prominent minimum between them are one extremum.
    return [next(equal) for _, equal in groupby(extrema, lambda extremum: extremum.full)]


def find_labelled_extrema(loop: LabelledLoop) -> list[Turn]:
    """Return the declared ED and ES of ``loop``, or else the labelled frames of extreme cavity size."""
    ed, es = loop.cine.ed, loop.cine.es
    if ed is not None and es is not None and is_one_beat((ed, es), len(loop.cine.frames)):
        return sorted([Turn(ed, True), Turn(es, False)])
    shapes = extract_labelled_shapes(loop, range(len(loop.labelled)))
    sizes = compute_cavity_sizes(shapes.chunk(2, dim=1)[0], is_closed(loop.view)).numpy()
    if not (extrema := _find_extrema(sizes)):
        raise InputError(
            f"{loop.patient}, {loop.view}: label at least an end-diastolic and an end-systolic frame"
        )
    return [Turn(loop.labelled[frame], full) for frame, full in extrema]


def build_example(loop: LabelledLoop) -> Example:
    """Return the first two extrema of ``loop`` and a subsample of its labelled frames, as an `Example`."""
    cine, extrema = loop.cine, find_labelled_extrema(loop)
    extremum_frames = {extremum.frame for extremum in extrema[:2]}
    extremum_indices = [index for index, frame in enumerate(loop.labelled) if frame in extremum_frames]
    label_indices = sorted(
        {*select_evenly_spaced_frames(len(loop.labelled), _MAX_FRAMES_PER_LOOP).tolist(), *extremum_indices}
    )
    frames = [loop.labelled[index] for index in label_indices]
    phases = timing_from_turns(len(cine.frames), extrema).phases[frames]
    shapes = extract_labelled_shapes(loop, label_indices)
    axes, sector = make_standard_axes(cine.aspect), find_sector(cine.frames).polygon
    images, atria = torch.from_numpy(cine.frames[frames]), extract_labelled_atria(loop, label_indices, shapes)
    return Example(loop.view, images, axes, sector, shapes, phases, loop.has_epicardium, atria)
