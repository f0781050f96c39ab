"""The measures that only reports and batch tables need: segments, timing and the disks for biplane volumes.

The module calls this for its batch on request, and a `Loop` without those values for a batch of one.
"""

import math
from collections.abc import Sequence
from enum import IntEnum
from itertools import pairwise
from statistics import median
from typing import Generic, NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import normalize

from echotorch.clinical import regional
from echotorch.core.cine import Cine
from echotorch.core.quantiles import compute_quantile
from echotorch.features.observation import compute_frame_weights, take_frames
from echotorch.segmentation.measures.loop_measures import LoopGeometry
from echotorch.segmentation.output import Values
from echotorch.segmentation.quality.uncertainty import compute_error_scale
from echotorch.shape import strain
from echotorch.shape.arc_length import close_line, compute_arc_lengths
from echotorch.shape.beat_frames import BeatFrames
from echotorch.shape.outline import VERTICES_PER_INTERVAL, outline
from echotorch.shape.strain import SEGMENT_COUNT
from echotorch.shape.volume import DISK_COUNT, Disks, compute_landmark_disks
from echotorch_kernels.constants import constant

SEGMENT_MEASURES = (
    *("fac_fixed", "fac_floating", "excursion", "myocardial_area_change", "thickening", "thickening_nearest"),
    *("strain", "time_to_peak"),
)

_MIN_SEGMENT_CONFIDENCE = 0.2
_HEART_RATE_RANGE = 30, 240  # beats per minute
# The longest ejection and the latest peak of shortening: in seconds, and as a fraction of the cycle.
_MAX_SYSTOLE_SECONDS, _MAX_SYSTOLE_FRACTION = 0.6, 0.7
_MAX_PEAK_SECONDS, _MAX_PEAK_FRACTION = 0.8, 0.8
_MAX_RATE_RATIO = 1.3  # between the heart rate by the frame times and the recorded one
_MAX_CYCLE_SYSTOLES = 6  # a longer interval between two beats means that others are missing
_INSERTION_DIRECTION = -0.5, math.sqrt(0.75)  # seven o'clock: the inferoseptal insertion, standard display
_FRAMES_PER_SLOT, _MAX_SLOTS = 12, 16


class TimingConflict(IntEnum):
    """Why the frame times cannot be this heart's, as in a clip that was saved in slow motion."""

    NONE = 0
    RATE_MISMATCH = 1
    LONG_SYSTOLE = 2


class RegionalInputs(NamedTuple):
    """What the regional measures read besides the `LoopGeometry`, in its units.

    Attributes:
        epicardium: (B, T, P, 2).
        atrium: likewise, or ``None``.
        confidence: (B, T, P), as is ``epicardial_confidence``.
        flips: -1 for an x or y axis that is reversed from the standard display, else 1, (B, 2).
        times: in seconds, (B, T); NaN if unknown.
        recorded_rate: from `get_recorded_rate`, (B,); NaN if unknown.
        typical_frames: as in `Output`, (B, 4).
        is_tracked: whether the speckle gives a reliable strain, (B,).
    """

    epicardium: Tensor
    atrium: Tensor | None
    confidence: Tensor
    epicardial_confidence: Tensor
    flips: Tensor
    times: Tensor
    recorded_rate: Tensor
    typical_frames: Tensor
    is_tracked: Tensor


class RegionalValues(NamedTuple, Generic[Values]):
    """Values of B loops, NaN where withheld. Lengths are in mm or, if uncalibrated, in pixel widths.

    Attributes:
        segments: each segment's `SEGMENT_MEASURES` as medians over beats, (B, 6, 8).
        is_observed: whether the image shows each segment's endocardium, (B, 6).
        diameters: of the disks at the ``typical_frames``, (B, 4, 20).
        axis_lengths: of those disks' long axes, (B, 4).
        error_scale: of the typical beat, (B,).
        heart_rate: in beats per minute, (B,).
        systole_seconds: the median time from ED to ES, (B,).
        timing_conflict: a `TimingConflict`, (B,).
    """

    segments: Values
    is_observed: Values
    diameters: Values
    axis_lengths: Values
    error_scale: Values
    heart_rate: Values
    systole_seconds: Values
    timing_conflict: Values


REGIONAL_SHAPES: Sequence[tuple[int, ...]] = RegionalValues(
    (SEGMENT_COUNT, len(SEGMENT_MEASURES)), (SEGMENT_COUNT,), (4, DISK_COUNT), (4,), (), (), (), ()
)


def get_recorded_rate(cine: Cine) -> float | None:
    """Return the plausible heart rate that the R waves give, or else the one in the file's header."""
    waves = [] if cine.r_waves is None else cine.r_waves.tolist()
    cycles = [later - earlier for earlier, later in pairwise(waves)]
    for rate in (60 / median(cycles) if cycles else None, cine.heart_rate):
        if rate and _HEART_RATE_RANGE[0] <= rate <= _HEART_RATE_RANGE[1]:
            return float(rate)
    return None


def count_beat_slots(frame_count: int) -> int:
    """Return how many beats of each loop the module measures regionally, at a padded ``frame_count``."""
    return min(frame_count // _FRAMES_PER_SLOT + 1, _MAX_SLOTS)


def compact_beats(beats: BeatFrames, slot_count: int) -> BeatFrames:
    """Keep each loop's first ``slot_count`` beats, in adjacent slots."""
    slots = (~beats.valid).long().argsort(dim=1, stable=True)[:, :slot_count]
    return BeatFrames(take_frames(beats.frames, slots), beats.valid.gather(1, slots))


def align_rings(rings: Tensor, frame_weights: Tensor, axes: Tensor) -> Tensor:
    """Resample rings so that they start at the inferoseptal insertion, where their first segment does.

    Args:
        rings: (B, T, R, P, C): x and y, then any other values of each landmark.
        frame_weights: (B, T).
        axes: the factors (B, 2) from x and y to square pixels of a standard display.
    """
    outlines = outline(rings, True)
    mean = (outlines[..., :2] * frame_weights[..., None, None, None]).sum(1)
    spokes = normalize((mean - mean.mean(2, keepdim=True)) * axes[:, None, None], dim=3)
    starts = (spokes * constant(_INSERTION_DIRECTION, spokes)).sum(3).argmax(2, keepdim=True)
    vertex_count = outlines.shape[3]
    indices = (
        starts + torch.arange(0, vertex_count, VERTICES_PER_INTERVAL, device=starts.device)
    ) % vertex_count
    return outlines.gather(3, indices[:, None, :, :, None].expand_as(rings))


def _get_length_unit(loops: LoopGeometry) -> Tensor:
    return loops.pixel_width.nan_to_num(1.0)[:, None, None, None]


def compute_planes(
    loops: LoopGeometry, atrium: Tensor | None, typical_frames: Tensor
) -> tuple[Disks, Tensor]:
    """Return the disks (B, 4, ...) at ``typical_frames``, and the typical beat's error scale (B,)."""
    beat, extremes = typical_frames.chunk(2, 1)
    ventricle = take_frames(loops.endocardium, beat)
    contours = torch.cat([ventricle, ventricle if atrium is None else take_frames(atrium, extremes)], 1)
    disks = compute_landmark_disks(contours * _get_length_unit(loops))
    return disks, compute_error_scale(loops.expected_dice.gather(1, beat))


def _measure_timing(inputs: RegionalInputs, beats: BeatFrames) -> tuple[Tensor, Tensor, Tensor]:
    """Return the heart rate, the duration of systole and the `TimingConflict`, from beats in time order."""
    ed_times, es_times = beats.mask_values(beats.gather_values(inputs.times).mT).unbind(1)
    durations, recorded = es_times - ed_times, inputs.recorded_rate
    systole = compute_quantile(durations).relu()
    cycles = es_times.diff(prepend=es_times[:, :1] * torch.nan)
    max_cycle = _MAX_CYCLE_SYSTOLES * durations.abs().nan_to_num().amax(1, keepdim=True)
    rate = 60 / compute_quantile(cycles.where(cycles < max_cycle, torch.nan))
    is_mismatch = (systole * recorded > 60 * _MAX_SYSTOLE_FRACTION) | (
        (rate / recorded).maximum(recorded / rate) >= _MAX_RATE_RATIO
    )
    conflict = is_mismatch.long().masked_fill(
        systole > _MAX_SYSTOLE_SECONDS, int(TimingConflict.LONG_SYSTOLE)
    )
    is_plausible = (conflict == 0) & (rate.clamp(*_HEART_RATE_RANGE) == rate)
    return torch.where(recorded.isnan(), rate.where(is_plausible, torch.nan), recorded), systole, conflict


def _measure_walls(
    walls: Tensor, is_wall_observed: Tensor, pixel_width: Tensor, closed: bool
) -> list[Tensor]:
    """Return the first six `SEGMENT_MEASURES`, each (B, N, 6), of walls (B, N, ED and ES, 2, P, 2)."""
    inner, outer = walls.unbind(3)
    ed, es = inner.unbind(2)
    thicknesses = (
        regional.compute_myocardial_area(inner, outer, closed),
        regional.wall_thickness(inner, outer, closed),
        regional.wall_thickness(inner, outer, closed, "nearest"),
    )
    return [
        regional.fractional_area_change(ed, es, closed),
        regional.fractional_area_change(ed, es, closed, floating=True),
        regional.excursion(ed, es, closed) * pixel_width[:, None, None],
        *(
            strain.percent_change(*each.unbind(2)).where(is_wall_observed[:, None], torch.nan)
            for each in thicknesses
        ),
    ]


def _measure_peak_times(segment_lengths: Tensor, lengths: Tensor, inputs: RegionalInputs) -> Tensor:
    """Return the seconds (B, 6) from the typical beat's ED to each segment's peak of shortening."""
    ed, es, last = inputs.typical_frames[:, :1], inputs.typical_frames[:, 1:2], lengths[:, None] - 1
    # Systole, and as long again: enough for late shortening, and short of the next beat's.
    window_end = (2 * es - ed).minimum(last)
    window = (ed + torch.arange(segment_lengths.shape[1], device=ed.device)).minimum(window_end).relu()
    curves = take_frames(segment_lengths, window).mT
    curves, times = strain.percent_change(curves[..., :1], curves), inputs.times.gather(1, window)
    return regional.compute_time_to_peak(curves, times[:, None]).where((ed < es) & (es < last), torch.nan)


def compute_regional_values(
    loops: LoopGeometry,
    inputs: RegionalInputs,
    beats: BeatFrames,
    timed_beats: BeatFrames,
    tracks: tuple[Tensor, Tensor] | None = None,
) -> RegionalValues[Tensor]:
    """Measure the six segments along each loop's contour, its timing, and its typical beat's disks.

    Args:
        loops: the contours.
        inputs: their other values.
        beats: the contractions to measure.
        timed_beats: those that give the heart rate, in time order and in adjacent slots.
        tracks: separately tracked points (B, T, P, 2) and their quality (B, P), in place of the contours.
    """
    closed, frame_weights = loops.closed, compute_frame_weights(loops.lengths, loops.sizes.shape[1])
    contours = torch.stack([loops.endocardium, inputs.epicardium], 2)
    confidence = torch.stack([inputs.confidence, inputs.epicardial_confidence], 2)
    match = loops.match
    if closed:
        extras = torch.stack([confidence, match[:, :, None].expand_as(confidence)], 4)
        rings = align_rings(torch.cat([contours, extras], 4), frame_weights, inputs.flips)
        contours, confidence, match = rings[..., :2], rings[..., 2], rings[:, :, 0, :, 3]
    mean_confidence = close_line((confidence * frame_weights[..., None, None]).sum(1), closed, 2)
    is_observed, is_wall_observed = (
        regional.compute_segment_means(mean_confidence) >= _MIN_SEGMENT_CONFIDENCE
    ).unbind(1)
    per_beat = _measure_walls(beats.gather_values(contours), is_wall_observed, loops.pixel_width, closed)
    wall_measures = beats.compute_median(torch.stack(per_beat, 3).flatten(2)).unflatten(
        1, (SEGMENT_COUNT, -1)
    )

    points, quality = tracks or (contours[:, :, 0], strain.compute_systolic_match(match, beats))
    arc_lengths = compute_arc_lengths(points, closed)
    cuts = strain.get_even_cuts(arc_lengths)
    is_tracked = strain.compute_segment_quality(quality, cuts, closed) >= strain.MIN_TRACKING_QUALITY
    segment_lengths = strain.compute_segment_lengths(arc_lengths, cuts)
    heart_rate, systole, conflict = _measure_timing(inputs, timed_beats)
    peak_times = _measure_peak_times(segment_lengths, loops.lengths, inputs)
    latest = (60 * _MAX_PEAK_FRACTION / heart_rate.nan_to_num(1.0)).clamp(max=_MAX_PEAK_SECONDS)
    milliseconds = (1000 * peak_times).where(
        (peak_times <= latest[:, None]) & (conflict == 0)[:, None], torch.nan
    )
    tracked = torch.stack([strain.compute_systolic_strain(segment_lengths, beats), milliseconds], 2)
    tracked = tracked.where((is_tracked & inputs.is_tracked[:, None])[..., None], torch.nan)

    segments = torch.cat([wall_measures, tracked], 2)
    disks, error_scale = compute_planes(loops, inputs.atrium, inputs.typical_frames)
    return RegionalValues(
        segments=segments.where(is_observed[..., None] & segments.isfinite(), torch.nan),
        is_observed=is_observed,
        diameters=disks.diameters,
        axis_lengths=disks.length,
        error_scale=error_scale,
        heart_rate=heart_rate,
        systole_seconds=systole,
        timing_conflict=conflict,
    )
