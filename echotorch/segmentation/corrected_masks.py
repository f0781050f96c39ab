"""Reading corrections from a file: contours, or label masks edited in a viewer."""

from pathlib import Path
from typing import Unpack

import numpy as np
from numpy.typing import NDArray

from echotorch.core.cine import Cine
from echotorch.core.errors import InputError
from echotorch.core.views import is_closed
from echotorch.io.contours import Tracing, read_contours
from echotorch.io.formats import detect_format
from echotorch.io.masks import read_masks
from echotorch.io.reader_utils import PathArgument, prefix_errors_with_path, translate_parser_errors
from echotorch.segmentation.model import Model, Options
from echotorch.segmentation.result import Segmentation
from echotorch.shape.landmarks import extract_cavity_landmarks, extract_mask_landmarks


def _convert_mask_to_tracing(frame: int, mask: NDArray[np.uint8], fitted: Segmentation) -> Tracing:
    """Trace ``mask`` (H, W). The epicardium is omitted if the wall does not enclose the cavity."""
    scale = (1, fitted.aspect)
    hinges = fitted.endocardium[frame, [0, -1]].astype(np.float64) * scale
    cavity = extract_cavity_landmarks(mask == 1, fitted.view, hinges, fitted.aspect)
    try:
        inner, outer = np.split(extract_mask_landmarks(mask, fitted.view, fitted.aspect), 2)
    except InputError:
        return Tracing(frame, cavity / scale)
    # A gap in the wall's label may be mistaken for the valve, or split the wall in two.
    valve_offset = np.linalg.norm(inner[[0, -1]].mean(0) - cavity[[0, -1]].mean(0))
    is_valve_misplaced = (
        not is_closed(fitted.view) and valve_offset > np.linalg.norm(cavity[0] - cavity[-1]) / 2
    )
    is_wall_broken = np.linalg.norm(outer - inner, axis=1).min() < 1
    return (
        Tracing(frame, cavity / scale)
        if is_valve_misplaced or is_wall_broken
        else Tracing(frame, inner / scale, outer / scale)
    )


def convert_masks_to_corrections(masks: NDArray[np.uint8], fitted: Segmentation) -> list[Tracing]:
    """Trace each frame of ``masks`` (T, H, W) that has a cavity and differs from ``fitted``."""
    if masks.shape != (shape := (len(fitted.endocardium), *fitted.size)):
        raise InputError(f"the masks are {masks.shape}, but the loop is {shape}: save them uncropped")
    labelled_frames = np.flatnonzero((masks == 1).any((1, 2))).tolist()
    if not labelled_frames:
        raise InputError("no frame has a cavity: its label is 1, and the myocardium's 2")
    tracings = []
    for frame in labelled_frames:
        if (np.where(masks[frame] > 2, 0, masks[frame]) != fitted.masks(slice(frame, frame + 1))).any():
            with prefix_errors_with_path(f"frame {frame}"):
                tracings.append(_convert_mask_to_tracing(frame, masks[frame], fitted))
    return tracings


def read_corrections(
    path: PathArgument, model: Model, cine: Cine, view: str | None = None, **options: Unpack[Options]
) -> list[Tracing]:
    """Read the corrections in a contour file or a file of label masks.

    Args:
        path: the file.
        model: segments ``cine``, to find the frames in which masks were edited.
        cine: the loop that the corrections belong to.
        view: as for `Model.segment`, as are ``options``.
    """
    with translate_parser_errors(path):
        mask_format = detect_format(Path(path))
    if not mask_format:
        return read_contours(path)
    masks, fitted = read_masks(path, cine), model.segment(cine, view, **options)
    with prefix_errors_with_path(path):
        return convert_masks_to_corrections(masks, fitted)
