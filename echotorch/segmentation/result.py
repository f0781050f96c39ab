"""`Segmentation`: one loop's contours and measures."""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any, NamedTuple, SupportsFloat

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from echotorch.core.cine import Cine
from echotorch.core.measures import Beat, Interval, LoopMeasures, compute_ef_interval
from echotorch.core.reasons import QualityFlagsMixin, Reason, Review
from echotorch.core.views import WALLS, View, is_closed
from echotorch.segmentation.measures.loop_measures import LoopGeometry, MeasureValues, compute_loop_measures
from echotorch.segmentation.measures.regional_measures import (
    RegionalInputs,
    RegionalValues,
    compute_planes,
    compute_regional_values,
    get_recorded_rate,
)
from echotorch.segmentation.output import split_rows
from echotorch.segmentation.quality.uncertainty import ErrorModel, compute_error_scale
from echotorch.shape.beat_frames import make_beat_frames
from echotorch.shape.outline import get_spline_matrix, rasterise_labels
from echotorch.shape.volume import Disks, compute_chamber_sizes
from echotorch_kernels.precision import full_precision

Array = NDArray[np.float32]
Tracks = tuple[Array, Array]  # points (T, P, 2) in pixels, and their tracking quality (P,)


def to_optional(value: SupportsFloat) -> float | None:
    """Return ``value`` as a float, or ``None`` for NaN."""
    return None if math.isnan(value) else float(value)


def _to_batch(values: ArrayLike) -> Tensor:
    return torch.from_numpy(np.array(values, np.float32))[None]


class RegionalRecord(NamedTuple):
    """The module's regional values for one loop, and the fields of the `Cine` that they depend on."""

    times: NDArray[np.float64] | None
    r_waves: NDArray[np.float64] | None
    heart_rate: float | None
    values: RegionalValues[Any]

    def has_timing_of(self, cine: Cine) -> bool:
        """Return whether the values were computed with the timing of ``cine``."""
        return (
            self.times is cine.times and self.r_waves is cine.r_waves and self.heart_rate == cine.heart_rate
        )


@dataclass(frozen=True, eq=False)
class Segmentation(QualityFlagsMixin):
    """The contours of one loop, and its measures where they are reliable.

    Attributes:
        view: as named, or as recognised.
        endocardium: (T, P, 2), in pixels of the input. Apical contours start at the hinge on the left.
        epicardium: likewise.
        confidence: for each endocardial landmark (T, P), from 0 (inferred) to 1 (clearly seen).
        epicardial_confidence: likewise.
        contractions: the (ED, ES) frames, declared or found.
        reason_codes: why the result is not reliable.
        notes: what else a reader should know.
        validated: false where the model has no labels for the view.
        mirrored: whether the display is mirrored; ``None`` if unsure.
        apex_down: whether the apex is at the bottom.
        walls: the names of the walls on the image's left and right; ``None`` if unsure.
        sector: the outline of the ultrasound sector, (V, 2).
        size: the frames' height and width.
        spacing: their pixel size (x, y) in mm, if known.
        aspect: a pixel's height over its width.
        view_disputed: whether the view was named, and is recognised as another.
        review: what a reader has done with it.
        confirmed: whether a reader has accepted exactly these contours, which also confirms the view.
        view_sure: false where the view was not named, and is only the likeliest of the model's.
        left_out: the contractions that a reader excluded. They still count for the heart rate.
        atrium: the left atrium (T, P, 2), from the endocardium's first hinge over its roof to the last;
            ``None`` from a model that has none.
        atrium_cut: whether it reaches the edge of the image, so that it cannot be measured.
        expected_dice: each frame's predicted Dice between the cavity and an expert's, (T,).
        errors: the model's calibration, without which there is no expected Dice and no interval.
        match: the speckle's correlation with the next frame's at each endocardial landmark, (T, P); ``None``
            where the contours do not follow it.

    Examples:
        >>> result = et.load_model().segment(et.read_cine("loop.dcm"))
        >>> result.endocardium.shape, result.masks().shape
        ((30, 25, 2), (30, 240, 320))
        >>> answer = result.ejection_fraction if result.reliable else result.reasons
    """

    view: View
    endocardium: Array
    epicardium: Array
    confidence: Array
    epicardial_confidence: Array
    contractions: tuple[tuple[int, int], ...]
    reason_codes: tuple[Reason, ...]
    notes: tuple[str, ...]
    validated: bool
    mirrored: bool | None
    apex_down: bool
    walls: tuple[str, str] | None
    sector: Array
    size: tuple[int, int]
    spacing: tuple[float, float] | None
    aspect: float
    view_disputed: bool = False
    review: Review = Review.AUTOMATIC
    confirmed: bool = False
    view_sure: bool = True
    left_out: tuple[tuple[int, int], ...] = ()
    atrium: Array | None = None
    atrium_cut: bool = False
    expected_dice: Array | None = None
    errors: ErrorModel | None = None
    match: Array | None = None

    def masks(self, frames: slice = slice(None), *, atrium: bool = False) -> NDArray[np.uint8]:
        """Return label masks (T, H, W): 1 cavity, 2 myocardium and 3 atrium.

        Args:
            frames: the frames to rasterise.
            atrium: whether to label the atrium, if the model has one.
        """
        shapes = torch.from_numpy(np.concatenate([self.endocardium[frames], self.epicardium[frames]], axis=1))
        atria = torch.from_numpy(self.atrium[frames].copy()) if atrium and self.atrium is not None else None
        return rasterise_labels(shapes, is_closed(self.view), self.size, atria).numpy()

    @property
    def _pixel_aspect(self) -> float:
        return self.spacing[1] / self.spacing[0] if self.spacing else self.aspect

    def _to_square_pixels(self, contours: Array) -> Tensor:
        """Convert contours (T, P, 2) to pixel widths along both axes, as a batch of one."""
        return _to_batch(contours) * _to_batch([1, self._pixel_aspect])

    def cavity(self) -> Tensor:
        """The endocardium (T, P, 2) in mm or, where uncalibrated, in pixel widths."""
        return torch.from_numpy(self.endocardium * np.array(self.spacing or (1, self.aspect), np.float64))

    def atrial_extremes(self, beat: Beat[int]) -> Tensor | None:
        """Return the largest and smallest atrium (2, P, 2) of ``beat`` in `cavity`'s units, if measurable."""
        if self.atrium is None or self.atrium_cut:
            return None
        frames = replace(self, contractions=((beat.ed, beat.es),)).values.typical_frames[2:]
        return torch.from_numpy(self.atrium[frames] * np.array(self.spacing or (1, self.aspect), np.float64))

    def error_scale(self, ed: int, es: int) -> float | None:
        """Return the scale of the EF error of the contraction from ``ed`` to ``es``, if it is known."""
        return (
            None if self.expected_dice is None else float(compute_error_scale(self.expected_dice[[ed, es]]))
        )

    def _get_atrium(self) -> Tensor | None:
        return None if self.atrium is None or self.atrium_cut else self._to_square_pixels(self.atrium)

    def _build_geometry(self) -> LoopGeometry:
        closed, (frame_count, point_count, _) = is_closed(self.view), self.endocardium.shape
        atrium = None if self.atrium is None or self.atrium_cut else _to_batch(self.atrium)
        spline = get_spline_matrix(point_count, closed, torch.float32, torch.device("cpu"))
        axes = 1 / _to_batch([1, self._pixel_aspect])
        sizes, atrial_sizes = compute_chamber_sizes(_to_batch(self.endocardium), atrium, axes, spline, closed)
        return LoopGeometry(
            endocardium=self._to_square_pixels(self.endocardium),
            lengths=torch.tensor([frame_count]),
            sizes=sizes,
            atrial_sizes=None if atrium is None else atrial_sizes,
            pixel_width=_to_batch(self.spacing[0] if self.spacing else np.nan),
            expected_dice=_to_batch(
                [np.nan] * frame_count if self.expected_dice is None else self.expected_dice
            ),
            match=_to_batch(np.zeros(self.endocardium.shape[:2]) if self.match is None else self.match),
            closed=closed,
        )

    @cached_property
    @full_precision()
    def values(self) -> MeasureValues[Any]:
        """The numbers behind the measures, NaN where there is none. Read them only if `reliable`.

        `Model.segment` supplies the module's. A copy by ``dataclasses.replace`` computes its own.
        """
        factor = self.errors.single_plane if self.errors else 0.0
        batch = compute_loop_measures(self._build_geometry(), make_beat_frames(self.contractions), factor)
        return MeasureValues(*split_rows([part.numpy() for part in batch])[0])

    def set_computed_values(self, values: MeasureValues[Any], regional: RegionalRecord | None) -> None:
        """Store what the module computed for these fields. ``dataclasses.replace`` does not copy it."""
        vars(self).update(values=values, _regional=regional)

    def annotate(self, notes: Sequence[str] = (), review: Review | None = None) -> "Segmentation":
        """Return a copy with more ``notes`` or another ``review``, which keeps the computed measures."""
        result = copy(self)
        vars(result).update(notes=(*self.notes, *notes), review=review or self.review)
        return result

    @full_precision()
    def compute_planes(self) -> tuple[Disks, float]:
        """Return the disks (4, ...) at `Output.typical_frames`, and the typical beat's error scale."""
        frames = _to_batch(self.values.typical_frames).long()
        (diameters, lengths), scale = compute_planes(self._build_geometry(), self._get_atrium(), frames)
        return Disks(diameters[0].double(), lengths[0].double()), float(scale)

    def measure_regions(self, cine: Cine, tracks: Tracks | None = None) -> RegionalValues[Any]:
        """Return this loop's `RegionalValues` as Python values: the module's if they apply, or new ones.

        Args:
            cine: gives the frame times and the recorded heart rate.
            tracks: points that were tracked apart from the contours.
        """
        record: RegionalRecord | None = vars(self).get("_regional")
        if record and tracks is None and record.has_timing_of(cine):
            return record.values
        return self._compute_regions(cine, tracks)

    @full_precision()
    def _compute_regions(self, cine: Cine, tracks: Tracks | None) -> RegionalValues[Any]:
        inputs = RegionalInputs(
            epicardium=self._to_square_pixels(self.epicardium),
            atrium=self._get_atrium(),
            confidence=_to_batch(self.confidence),
            epicardial_confidence=_to_batch(self.epicardial_confidence),
            flips=_to_batch([-1 if self.mirrored else 1, -1 if self.apex_down else 1]),
            times=_to_batch([np.nan] * len(self.endocardium) if cine.times is None else cine.times),
            recorded_rate=_to_batch(get_recorded_rate(cine) or np.nan),
            typical_frames=_to_batch(self.values.typical_frames).long(),
            is_tracked=torch.tensor(
                [self.reliable and (tracks is not None or self.values.global_strain < 0)]
            ),
        )
        batch = compute_regional_values(
            self._build_geometry(),
            inputs,
            make_beat_frames(self.contractions),
            make_beat_frames(sorted(self.contractions + self.left_out) if self.contractions else ()),
            tracks and (self._to_square_pixels(tracks[0]), _to_batch(tracks[1])),
        )
        return RegionalValues(*(part[0].tolist() for part in batch))

    def _get_curve(self, values: NDArray[Any]) -> NDArray[np.float64]:
        return values[: len(self.endocardium)].astype(np.float64)

    @property
    def _has_volumes(self) -> bool:
        return not (self.reason_codes or is_closed(self.view))

    @property
    def relative_sizes(self) -> NDArray[np.float64] | None:
        """Each frame's volume, or a short axis's area, as a fraction of the maximum. It needs no spacing."""
        if not self.reliable:
            return None
        sizes = self._get_curve(self.values.sizes)
        return sizes / float(sizes.max())

    @property
    def volumes(self) -> NDArray[np.float64] | None:
        """Each frame's single-plane volume in mL, (T,)."""
        return self._get_curve(self.values.volumes) if self._has_volumes and self.spacing else None

    @cached_property
    def beats(self) -> tuple[Beat[int], ...]:
        """Every measured contraction. A short axis gives only their frames."""
        if not self._has_volumes:
            return tuple(Beat(ed, es) for ed, es in self.contractions if self.reliable)
        values = self.values
        slots = np.flatnonzero(~np.isnan(values.beat_ejection_fractions))  # in the order of the contractions
        beats = []
        for slot, (ed, es) in zip(slots.tolist(), self.contractions, strict=False):
            fraction, margin = values.beat_ejection_fractions[slot], values.beat_margins[slot]
            beats.append(
                Beat(
                    ed,
                    es,
                    ejection_fraction=to_optional(fraction),
                    ejection_fraction_interval=compute_ef_interval(
                        to_optional(fraction), to_optional(margin) or None
                    ),
                    edv=to_optional(values.volumes[ed]),
                    esv=to_optional(values.volumes[es]),
                )
            )
        return tuple(beats)

    @property
    def typical_beat(self) -> Beat[int] | None:
        """The beat of median depth; of two middle ones, the deeper."""
        if not self.beats:
            return None
        ed, es = self.values.typical_frames[:2].tolist()
        return self.beats[self.contractions.index((ed, es))]

    @cached_property
    def measures(self) -> LoopMeasures:
        """The medians over beats."""
        if not self._has_volumes:
            return LoopMeasures(reason_codes=self.reason_codes)
        values, fraction = self.values, self.ejection_fraction
        septal = lateral = None
        if self.view == "4ch" and self.walls:
            septal, lateral = to_optional(values.left_mapse), to_optional(values.right_mapse)
            if self.walls[0] != WALLS["4ch"][0]:
                septal, lateral = lateral, septal
        return LoopMeasures(
            ejection_fraction=fraction,
            ejection_fraction_interval=compute_ef_interval(
                fraction, to_optional(values.ejection_fraction_margin) or None
            ),
            edv=to_optional(values.edv),
            esv=to_optional(values.esv),
            atrial_volume=to_optional(values.atrial_volume),
            atrial_emptying_fraction=to_optional(values.atrial_emptying_fraction),
            septal_mapse=septal,
            lateral_mapse=lateral,
        )

    @property
    def ejection_fraction(self) -> float | None:
        """The median over beats, single-plane, in percent."""
        return to_optional(self.values.ejection_fraction) if self._has_volumes else None

    @property
    def ejection_fraction_interval(self) -> Interval | None:
        """Where an expert's single-plane ejection fraction lies, nine times in ten."""
        return self.measures.ejection_fraction_interval

    @property
    def ejection_fraction_spread(self) -> float | None:
        """The standard deviation over two or more beats, in points."""
        return to_optional(self.values.ejection_fraction_spread) if self._has_volumes else None

    @property
    def edv(self) -> float | None:
        """The median end-diastolic volume in mL."""
        return self.measures.edv

    @property
    def esv(self) -> float | None:
        """The median end-systolic volume in mL."""
        return self.measures.esv

    @property
    def atrial_volume(self) -> float | None:
        """The left atrium's greatest single-plane volume in mL, as the median over beats."""
        return self.measures.atrial_volume

    @property
    def atrial_emptying_fraction(self) -> float | None:
        """The fraction of that volume which the atrium loses, in percent."""
        return self.measures.atrial_emptying_fraction

    @property
    def septal_mapse(self) -> float | None:
        """How far a four-chamber view's septal hinge moves towards the apex in systole, in mm."""
        return self.measures.septal_mapse

    @property
    def lateral_mapse(self) -> float | None:
        """How far the lateral hinge moves towards the apex in systole, in mm."""
        return self.measures.lateral_mapse
