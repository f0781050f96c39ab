"""The segmentation module's output, and its packing for a single copy to the host."""

import math
from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

Values = TypeVar("Values", covariant=True)


class FitOutput(NamedTuple, Generic[Values]):
    """Contours of B loops of T frames, and the numbers that quality control needs.

    Frames beyond a loop's length hold arbitrary finite values.

    Attributes:
        endocardium: (B, T, P, 2), in pixels of the input and in the order of `Segmentation`'s.
        epicardium: likewise.
        atrium: from the endocardium's first hinge to its last; (B, T, 0, 2) from a model that has none.
        confidence: for each endocardial landmark (B, T, P), from 0 (inferred) to 1 (clearly seen).
        epicardial_confidence: likewise.
        sizes: the single-plane volume in cubic pixel widths, or a short axis's area, (B, T).
        atrial_sizes: the atrium's single-plane volume in the same unit, (B, T); 0 without an atrium.
        agreement: the correlation between the features and the atlas, (B, T).
        inside: the fraction of the endocardium that lies in the sector, (B, T).
        apex_inside: the same fraction of the apical cap, with a margin, (B, T).
        atrium_inside: the same fraction of the atrium, (B, T); points beyond the crop count as outside.
        indecision: the sum of p (1 - p) over the sum of p in the cavity's map, (B, T); 0 without networks.
        uprightness: the cosine of the angle between the long axis and the probe's, (B, T).
        crossing: whether a contour crosses itself or the other, (B, T).
        match: the correlation of the speckle at each endocardial landmark with the next frame's, (B, T, P);
            0 where it was not followed.
        likeness: the correlation of the image with the previous one, (B, T).
        zoom: the change of scale between the two, times the fraction of their difference it explains, (B, T).
        change: the sum of their squared differences, (B, T).
        view: the index in ``("2ch", "3ch", "4ch", "sax")`` of the atlas that was fitted, (B,).
        view_probabilities: of those views (B, 4), the remainder being any other view's; NaN without networks.
        no_heart: the probability that the image shows no heart, (B,).
        rival: the fraction of the localiser's votes for another chamber, (B,).
        mirrored: whether the display is mirrored, as given or recognised, (B,).
        handedness: the probability that ``mirrored`` is correct, (B,).
        apex_down: whether the apex is at the bottom, (B,).
        sector: its outline, (B, V, 2).
        sector_found: whether any part of the frames looks like ultrasound, (B,).
        moving: whether it changes from frame to frame, (B,).
        panes: the number of moving panes on the screen, (B,).
    """

    endocardium: Values
    epicardium: Values
    atrium: Values
    confidence: Values
    epicardial_confidence: Values
    sizes: Values
    atrial_sizes: Values
    agreement: Values
    inside: Values
    apex_inside: Values
    atrium_inside: Values
    indecision: Values
    uprightness: Values
    crossing: Values
    match: Values
    likeness: Values
    zoom: Values
    change: Values
    view: Values
    view_probabilities: Values
    no_heart: Values
    rival: Values
    mirrored: Values
    handedness: Values
    apex_down: Values
    sector: Values
    sector_found: Values
    moving: Values
    panes: Values


class Output(NamedTuple, Generic[Values]):
    """The fields of `FitOutput`, followed by each loop's measures. A withheld measure is NaN.

    Attributes:
        ejection_fraction: single-plane, in percent, as the median over beats, (B,).
        ejection_fraction_margin: half the width of its 90% interval, in points, (B,).
        ejection_fraction_spread: its standard deviation over two or more beats, (B,).
        edv: in mL, (B,).
        esv: in mL, (B,).
        global_strain: in percent, where the speckle is tracked well, as `track` gives it, (B,).
        contour_strain: the same value without the conditions on the speckle, (B,).
        atrial_volume: the largest, in mL, (B,).
        atrial_emptying_fraction: in percent, (B,).
        left_mapse: the excursion of the hinge on the image's left, in mm, (B,).
        right_mapse: that of the other hinge, (B,).
        reliable: whether the measures are given, (B,).
        reason_mask: the sum of `Reason.bit` over the reasons for withholding them, long (B,).
        typical_frames: the median beat's ED, ES, largest atrium and smallest atrium, long (B, 4).
        es_frames: at the ED frame of each selected beat its ES frame, elsewhere -1, long (B, T).
        volumes: in mL, (B, T).
        beat_ejection_fractions: at each measured beat's ED frame, (B, T).
        beat_margins: of their intervals, (B, T).
        expected_dice: between the cavity and an expert's, (B, T); NaN without an error model.
        frame_mask: the frames of the scene that is checked and measured, (B, T).
        interrupted: whether the beats were searched for in a loop that freezes, cuts or changes depth, (B,).
        atrium_cut: whether the atrium reaches the image's edge, (B,).
        is_matched: whether the contours follow the speckle, (B,).
        calibration: 0, or the `CalibrationStatus` that says why the spacing is ignored, long (B,).
        cavity_extents: the length and width in mm that the given spacing implies, (B, 2).
        regional: the packed `RegionalValues` if they were requested, or else (B, 0).
    """

    endocardium: Values
    epicardium: Values
    atrium: Values
    confidence: Values
    epicardial_confidence: Values
    sizes: Values
    atrial_sizes: Values
    agreement: Values
    inside: Values
    apex_inside: Values
    atrium_inside: Values
    indecision: Values
    uprightness: Values
    crossing: Values
    match: Values
    likeness: Values
    zoom: Values
    change: Values
    view: Values
    view_probabilities: Values
    no_heart: Values
    rival: Values
    mirrored: Values
    handedness: Values
    apex_down: Values
    sector: Values
    sector_found: Values
    moving: Values
    panes: Values
    ejection_fraction: Values
    ejection_fraction_margin: Values
    ejection_fraction_spread: Values
    edv: Values
    esv: Values
    global_strain: Values
    contour_strain: Values
    atrial_volume: Values
    atrial_emptying_fraction: Values
    left_mapse: Values
    right_mapse: Values
    reliable: Values
    reason_mask: Values
    typical_frames: Values
    es_frames: Values
    volumes: Values
    beat_ejection_fractions: Values
    beat_margins: Values
    expected_dice: Values
    frame_mask: Values
    interrupted: Values
    atrium_cut: Values
    is_matched: Values
    calibration: Values
    cavity_extents: Values
    regional: Values


PER_FRAME = FitOutput._fields.index("view")  # the fields before this one have a value for each frame
LoopOutput = FitOutput[NDArray[Any]]  # one loop's, on the host and without padding

_MASK_BASE = 2**16  # float32 holds 24 bits, so a reason mask is packed as two digits in this base
_MEASURE_CURVES = (
    "es_frames",
    "volumes",
    "beat_ejection_fractions",
    "beat_margins",
    "expected_dice",
    "frame_mask",
)


def pack_tensors(parts: Sequence[Tensor]) -> Tensor:
    """Flatten and concatenate ``parts`` (B, ...) into one float32 tensor (B, X), for a single download."""
    return torch.cat([part.reshape(part.shape[0], math.prod(part.shape[1:])) for part in parts], 1)


def unpack_rows(rows: NDArray[Any], shapes: Sequence[Sequence[int]]) -> list[NDArray[Any]]:
    """Invert `pack_tensors`: return views (..., *shape) of ``rows`` (..., X), one for each of ``shapes``."""
    parts, start = [], 0
    for shape in shapes:
        stop = start + math.prod(shape)
        parts.append(rows[..., start:stop].reshape((*rows.shape[:-1], *shape)))
        start = stop
    return parts


def pack_output(output: Output[Tensor]) -> Tensor:
    """Concatenate all fields into one float32 tensor (B, X), for a single download."""
    digits = torch.stack([output.reason_mask // _MASK_BASE, output.reason_mask % _MASK_BASE], 1)
    return pack_tensors(output._replace(reason_mask=digits))


def unpack_output(
    rows: NDArray[np.float32], frame_count: int, frame_shapes: FitOutput[tuple[int, ...]]
) -> Output[NDArray[Any]]:
    """Invert `pack_output` with views of ``rows`` (B, X). All fields but ``reason_mask`` are float32.

    Args:
        rows: the downloaded array.
        frame_count: the padded T.
        frame_shapes: from `Segmenter.get_frame_shapes`.
    """
    shapes: dict[str, tuple[int, ...]] = dict.fromkeys(Output._fields[:-1], ())
    shapes |= frame_shapes._asdict() | {"reason_mask": (2,), "typical_frames": (4,), "cavity_extents": (2,)}
    for name in (*FitOutput._fields[:PER_FRAME], *_MEASURE_CURVES):
        shapes[name] = (frame_count, *shapes[name])
    shapes["regional"] = (rows.shape[1] - sum(map(math.prod, shapes.values())),)
    output = Output(*unpack_rows(rows, list(shapes.values())))
    return output._replace(reason_mask=output.reason_mask.astype(np.int64) @ (_MASK_BASE, 1))


def split_rows(parts: Sequence[NDArray[Any]]) -> list[tuple[Any, ...]]:
    """Return one tuple for each row of arrays (B, ...): Python numbers for (B,), and views otherwise."""
    return list(zip(*(part.tolist() if part.ndim == 1 else part for part in parts), strict=True))
