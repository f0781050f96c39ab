"""A segmented loop, and its regional measures."""

import math
from dataclasses import dataclass, replace
from functools import cached_property, lru_cache
from typing import Any

import numpy as np
import torch
from torch import Tensor

from echotorch.clinical import regional
from echotorch.clinical.segments import SEGMENT_NAMES, get_view_segments
from echotorch.core.cine import Cine
from echotorch.core.landmark_layout import LandmarkLayout
from echotorch.core.reasons import Reason
from echotorch.core.views import View, is_closed
from echotorch.datasets.study import Source
from echotorch.motion.strain import Tracking, list_segment_names
from echotorch.motion.tracking import track
from echotorch.segmentation.measures.regional_measures import (
    SEGMENT_MEASURES,
    RegionalValues,
    TimingConflict,
    align_rings,
    get_recorded_rate,
)
from echotorch.segmentation.model import Model
from echotorch.segmentation.result import Segmentation, to_optional
from echotorch.shape.phase import evaluate_fourier_series
from echotorch.shape.strain import MIN_SYSTOLIC_STEPS, SEGMENT_COUNT

_MIN_REFERENCE_FAC = 5.0  # percent; a ratio to a smaller area change is meaningless


@dataclass(frozen=True)
class Region:
    """One segment in one view.

    Attributes:
        number: in the 17-segment model; ``None`` if the walls are not named.
        name: its level and wall, or else its position in the image.
        is_visible: whether the image shows its endocardium.
        values: the median over beats of each measure. Withheld measures are omitted.
    """

    number: int | None
    name: str
    is_visible: bool
    values: dict[str, float]


def _align_loop(rings: Tensor, axes: tuple[float, float]) -> Tensor:
    """Run `align_rings` on one loop's rings (T, R, P, C)."""
    return align_rings(rings[None], torch.ones(1, len(rings)), torch.tensor([axes]))[0]


@lru_cache(16)
def _compute_reference_fac(series: Tensor, layout: LandmarkLayout, closed: bool) -> list[float]:
    """Return the six area changes of the mean ventricle of a shape model's Fourier ``series``."""
    shapes = torch.unflatten(
        evaluate_fourier_series(layout.get_ventricle(series).cpu(), torch.tensor([0, 0.5])), 1, (2, -1)
    )
    ed, es = (_align_loop(shapes, (1, 1)) if closed else shapes)[:, 0]
    return regional.fractional_area_change(ed, es, closed).tolist()


def _check_view(result: Segmentation, model: Model | None, source: Source | None) -> tuple[Reason, ...]:
    """Return the reason to decline a view that is not validated, disputed by the image, or guessed.

    An unnamed short axis is a guess if it is only the best fit among several views.
    """
    if result.confirmed or not result.reliable:
        return ()
    if not result.validated:
        return (Reason.VIEW_NOT_VALIDATED,)
    is_guessed = source and not source.view and is_closed(result.view) and model and len(model.views) > 1
    return (Reason.VIEW_NOT_SURE,) if result.view_disputed or is_guessed else ()


@dataclass(frozen=True, eq=False)
class Loop:
    """A cine and its segmentation. The measures are computed on first use.

    Attributes:
        result: the segmentation, declined unless its view is confident and validated or a reader has accepted
            the loop. Reports, tables and the review page therefore agree.
        model: the model that produced ``result``, which holds the reference motion.
        source: the input file, if any.
    """

    cine: Cine
    result: Segmentation
    model: Model | None = None
    source: Source | None = None

    def __post_init__(self) -> None:
        if reasons := _check_view(self.result, self.model, self.source):
            vars(self)["result"] = replace(self.result, reason_codes=reasons, walls=None)

    @classmethod
    def from_source(
        cls, cine: Cine, result: Segmentation, model: Model, source: Source, named_view: View | None
    ) -> "Loop":
        """Build the loop of a file that was fitted as ``named_view``, or with view recognition if ``None``.

        A view in the file name changes no contour and no check. It only selects between apical views when
        recognition is uncertain.
        """
        if named_view is None and source.view not in (None, result.view):
            apical_views = {view for view in model.views if not is_closed(view)}
            if not result.view_sure and source.view and {source.view, result.view} <= apical_views:
                result, note = replace(result, view=source.view), "the view is taken from the file's name"
            else:
                note = f"the file's name says {source.view}, and the picture looks like {result.view}"
            result = result.annotate([note])
        return cls(
            cine, result, model, source if source.view == named_view else replace(source, view=named_view)
        )

    @property
    def view(self) -> View:
        return self.result.view

    @property
    def selection_score(self) -> tuple[int, bool, float]:
        """Sort key: accepted loops first, then calibrated ones, then the highest mean confidence."""
        result, confidence = self.result, self.result.confidence
        return int(result.confirmed), result.spacing is not None, float(confidence.sum()) / confidence.size

    @property
    def closed(self) -> bool:
        return is_closed(self.result.view)

    @property
    def _is_reversed(self) -> bool:
        return bool(self.result.mirrored) != (self.closed and self.result.apex_down)

    @property
    def segment_numbers(self) -> tuple[int, ...] | None:
        """The segments along the contour; ``None`` unless both the view and the mirroring are confident."""
        result = self.result
        is_confident = result.mirrored is not None if self.closed else result.walls is not None
        return get_view_segments(result.view, self._is_reversed) if is_confident else None

    @cached_property
    def aligned(self) -> Segmentation:
        """The result, with each ring rotated to start at its first segment."""
        if not self.closed:
            return self.result
        result = self.result
        match = result.confidence if result.match is None else result.match
        layers = (
            (result.endocardium, result.confidence, match),
            (result.epicardium, result.epicardial_confidence, match),
        )
        rings = torch.from_numpy(np.stack([np.dstack(layer) for layer in layers], axis=1))
        axes = -1.0 if result.mirrored else 1.0, -result.aspect if result.apex_down else result.aspect
        inner, outer = _align_loop(rings, axes).numpy().swapaxes(0, 1)
        return replace(
            result,
            endocardium=inner[..., :2],
            epicardium=outer[..., :2],
            confidence=inner[..., 2],
            epicardial_confidence=outer[..., 2],
            match=None if result.match is None else inner[..., 3],
        )

    @cached_property
    def tracking(self) -> Tracking:
        """The endocardium's tracks, by speckle tracking."""
        return track(self.cine, self.aligned, device=self.model.device if self.model else None)

    @property
    def separate_tracking(self) -> Tracking | None:
        """`tracking`, if the contours do not follow the speckle and tracking could give a strain."""
        result = self.result
        if result.match is not None or not result.reliable or not result.contractions:
            return None
        has_enough_frames = all(abs(es - ed) >= MIN_SYSTOLIC_STEPS for ed, es in result.contractions)
        return self.tracking if has_enough_frames else None

    @cached_property
    def regional_values(self) -> RegionalValues[Any]:
        """The segments, timing and disks, as lists and numbers."""
        tracking = self.separate_tracking
        tracks = (tracking.points, tracking.quality) if tracking and tracking.reliable else None
        return self.result.measure_regions(self.cine, tracks)

    @property
    def timing_conflict(self) -> str | None:
        """Why the frame times are implausible, as in a clip saved in slow motion; or ``None``."""
        values = self.regional_values
        if values.timing_conflict == TimingConflict.LONG_SYSTOLE:
            milliseconds = 1000 * values.systole_seconds
            return f"by the frames' times ejection lasts {milliseconds:.0f} ms, and no heart's does"
        if values.timing_conflict == TimingConflict.RATE_MISMATCH:
            rate = get_recorded_rate(self.cine)
            return f"the frames' times do not agree with the recorded heart rate of {rate:.0f} bpm"
        return None

    @cached_property
    def heart_rate(self) -> float | None:
        """In bpm: from the R waves, else the header, else the times of successive beats."""
        return get_recorded_rate(self.cine) or to_optional(self.regional_values.heart_rate)

    def _get_reference_fac(self) -> list[float] | None:
        """Return the area changes of the model's mean ventricle, in this contour's order."""
        if self.segment_numbers is None or self.model is None or self.view not in self.model.views:
            return None
        shape_model = self.model.views[self.view].shape
        changes = _compute_reference_fac(shape_model.series, shape_model.layout, self.closed)
        return changes[::-1] if self._is_reversed else changes

    @cached_property
    def regions(self) -> tuple[Region, ...]:
        """The six segments, in order along the contour."""
        table, reference, numbers = self.regional_values, self._get_reference_fac(), self.segment_numbers
        if numbers:
            names = [SEGMENT_NAMES[number] for number in numbers]
        else:
            names = list_segment_names(None if self.closed else ("left", "right"))
        regions = []
        for index in range(SEGMENT_COUNT):
            pairs = zip(SEGMENT_MEASURES, table.segments[index], strict=True)
            values = {name: value for name, value in pairs if not math.isnan(value)}
            is_visible = bool(table.is_observed[index])
            if reference and is_visible:
                values["reference_fac"] = reference[index]
                if reference[index] > _MIN_REFERENCE_FAC and "fac_fixed" in values:
                    values["relative_motion"] = 100 * values["fac_fixed"] / reference[index]
            regions.append(Region(numbers[index] if numbers else None, names[index], is_visible, values))
        return tuple(regions)
