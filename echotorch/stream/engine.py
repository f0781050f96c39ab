"""Frame-by-frame segmentation: the public `Stream` and its `Update`."""

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np
import torch
from numpy.typing import ArrayLike
from torch import Tensor

from echotorch.core.cine import MIN_SIDE, Cine, is_gpu_frames
from echotorch.core.devices import translate_device_errors
from echotorch.core.errors import InputError, ModelError
from echotorch.core.measures import Beat
from echotorch.core.reasons import QualityFlagsMixin, Reason
from echotorch.core.validation import check_range, validate_int
from echotorch.core.views import VIEWS, View, is_closed, parse_view
from echotorch.features.kinds import get_feature_kind
from echotorch.segmentation.inputs import Request, make_module_inputs
from echotorch.segmentation.model import MAX_PANE_COUNT, Model, make_display_hints
from echotorch.segmentation.online import OnlineFit
from echotorch.segmentation.quality.calibration import resolve_calibration
from echotorch.segmentation.quality.checks import compute_flow_fraction
from echotorch.segmentation.result import Array
from echotorch.stream.beats import OnlineBeatDetector, WindowEstimator
from echotorch.stream.tracker import TrackedFrame, Tracker, make_tracker_steps
from echotorch_kernels.precision import full_precision
from echotorch_kernels.trees import map_tensors

Event = Literal["found", "lost", "view changed"]

MAX_RATE = 1000  # frames a second
_GRACE_PERIOD_SECONDS = 0.1  # for which poor fits count as dropped frames, before the heart counts as lost
_FLOW_AVERAGING_SECONDS = 1.0  # colour flow is averaged, since it varies within each beat


@dataclass(frozen=True, eq=False)
class Update(QualityFlagsMixin):
    """The result for one frame. The contours are always given, but mean little unless it is `reliable`.

    Attributes:
        time: of the frame, in seconds.
        view: as named, or as recognised.
        endocardium: (P, 2), in pixels of the frame, in the order of `Segmentation`'s.
        epicardium: likewise.
        confidence: for each endocardial landmark, from 0 (inferred) to 1 (clearly seen), over half a second.
        epicardial_confidence: likewise.
        size: the single-plane volume in cubic pixel widths, or a short axis's area; ``None`` if unreliable.
        volume: that volume in mL, where the spacing is known.
        beat: the contraction that this frame completes, if any.
        reason_codes: why the frame is not reliable.
        event: the change of tracking state at this frame, if any.
        sector: the outline of the ultrasound sector, (V, 2).

    Examples:
        >>> update = et.Stream(et.load_model()).push(et.read_cine("loop.dcm").frames[0])
        >>> update.endocardium.shape, update.reliable  # one frame is too little to rely on
        ((25, 2), False)
    """

    time: float
    view: View
    endocardium: Array
    epicardium: Array
    confidence: Array
    epicardial_confidence: Array
    size: float | None
    volume: float | None
    beat: Beat[float] | None
    reason_codes: tuple[Reason, ...]
    event: Event | None
    sector: Array


class Stream:
    """Segments frames one at a time, causally and in constant memory. The constructor warms it up.

    Args:
        model: one with learned features, such as the bundled one.
        rate: the source's frames a second.
        view: omitted, it is recognised.
        spacing: the pixel size in mm, one number or (x, y).
        aspect: a pixel's height over its width, where ``spacing`` does not say.
        mirrored: whether the display is mirrored, if it is not to be recognised.
        apex_down: whether the apex is at the bottom, likewise.
        pane: the one to follow on a screen of several, from 1 in reading order.
        small_animal: accept a ventricle smaller than a newborn's, and a heart rate above a human's.
        regions: the parts of the frame that ``spacing`` holds for, as `Cine.regions`.

    Examples:
        >>> stream = et.Stream(et.load_model(), rate=30)
        >>> updates = [stream.push(frame) for frame in et.read_cine("loop.dcm").frames]
        >>> fractions = [update.beat.ejection_fraction for update in updates if update.beat]
        >>> round(updates[15].time, 3)
        0.5
    """

    def __init__(
        self,
        model: Model,
        rate: float = 30.0,
        view: str | None = None,
        *,
        spacing: float | tuple[float, float] | None = None,
        aspect: float = 1.0,
        mirrored: bool | None = None,
        apex_down: bool | None = None,
        pane: int | None = None,
        small_animal: bool = False,
        regions: tuple[tuple[int, int, int, int], ...] = (),
    ) -> None:
        if not model.features.is_learned:
            raise ModelError(
                f"streaming needs learned features, not {get_feature_kind(model.features)} features"
            )
        check_range("rate", rate, 1, MAX_RATE)
        self._named_view = None if view is None else parse_view(view)
        if self._named_view is not None and self._named_view not in model.views:
            raise ModelError(f"a {self._named_view} stream needs a model trained for that view")
        noise = np.random.default_rng(0).integers(256, size=(16 * MIN_SIDE,) * 2, dtype=np.uint8)
        self._calibration = Cine(noise, spacing, aspect=aspect, small_animal=small_animal, regions=regions)  # type: ignore[arg-type]
        self._model, self.rate, self.aspect = model, rate, self._calibration.aspect
        pane = None if pane is None else validate_int("pane", pane, 1, MAX_PANE_COUNT)
        request = Request(self._calibration, self._named_view, None, pane)
        hints = make_module_inputs([request], 1, 1, make_display_hints(mirrored, apex_down)).hints
        with torch.inference_mode(), full_precision(), translate_device_errors(model.device):
            hints = map_tensors(lambda tensor: tensor.to(model.device), hints)
            self._fit = OnlineFit(model.get_modules(self._named_view)[0], hints)
            self._beat_estimator = WindowEstimator(model.device)
        self._steps = make_tracker_steps(self._fit)
        self._tracker: Tracker | None = None
        self.reset()
        self.push(noise)
        self.reset()

    def reset(self) -> None:
        """Discard the state of all earlier frames, and restart the clock."""
        self._time: float | None = None
        self._tracked_view: View | None = None
        self._beat_detector: OnlineBeatDetector | None = None
        self._voxel_millilitres: float | None = None  # mL in a cubic pixel
        self._flow_fraction, self._last_reliable_time = 0.0, -math.inf
        if self._tracker is not None:
            self._tracker.reset()

    def push(self, frame: ArrayLike | Tensor, time: float | None = None) -> Update:
        """Segment the next frame: grey (H, W) or RGB (H, W, 3), of any size.

        Args:
            frame: of any real type; uint8 is taken as it is.
            time: in seconds; by default one frame after the last. A longer gap marks dropped frames.

        Returns:
            The frame's contours and volume, and any beat that it completes.
        """
        still = Cine(frame[None] if isinstance(frame, Tensor) and is_gpu_frames(frame, 2) else frame)  # type: ignore[arg-type]
        grey, *extra_frames = still.pixels
        if extra_frames:
            raise InputError(f"push takes one frame, not {1 + len(extra_frames)}")
        if time is None:
            time = 0.0 if self._time is None else self._time + 1 / self.rate
        if not math.isfinite(time) or (self._time is not None and time <= self._time):
            raise InputError(f"times must increase from frame to frame, but {time} follows {self._time}")
        self._time = time = float(time)
        with torch.inference_mode(), full_precision(), translate_device_errors(self._model.device):
            if self._tracker is None or self._tracker.size != grey.shape:
                self._tracker = Tracker(
                    self._fit, self._steps, grey, self.rate, self._calibration.small_animal
                )
            tracked = self._tracker.push(grey, time, self._flow_fraction)
        flow = 0.0
        if still.flow is not None:
            endocardium = torch.from_numpy(tracked.result.walls[0]).chunk(2, 1)[0]
            flow = compute_flow_fraction(torch.from_numpy(still.flow)[None], endocardium).item()
        self._flow_fraction += (flow - self._flow_fraction) / (_FLOW_AVERAGING_SECONDS * self.rate)
        return self._build_update(tracked, time)

    def _detect_event(self, tracked: TrackedFrame, time: float) -> Event | None:
        """Return what changed. Beat detection restarts after any event, since sizes no longer compare."""
        if tracked.reasons:
            is_brief = (
                tracked.reasons == (Reason.POOR_FIT,)
                and time - self._last_reliable_time < _GRACE_PERIOD_SECONDS
            )
            if self._beat_detector is None or is_brief:
                return None
            self._beat_detector = None
            return "lost"
        self._last_reliable_time = time
        probabilities = dict(zip(VIEWS, tracked.check.view_probabilities[0].tolist(), strict=True))
        view = max(self._fit.module.views, key=probabilities.__getitem__)
        if self._beat_detector is not None and view == self._tracked_view:
            return None
        event: Event = "found" if self._tracked_view in (None, view) else "view changed"
        endocardium, _ = np.split(tracked.result.walls[0], 2, 1)
        spacing, _ = resolve_calibration(self._calibration, endocardium, is_closed(view))
        self._voxel_millilitres = None if spacing is None or is_closed(view) else spacing[0] ** 3 / 1000
        self._tracked_view = view
        self._beat_detector = OnlineBeatDetector(
            self.rate,
            not is_closed(view),
            self._voxel_millilitres,
            self._model.settings.errors,
            self._calibration.small_animal,
            self._beat_estimator,
        )
        return event

    def _build_update(self, tracked: TrackedFrame, time: float) -> Update:
        result, check, reasons = tracked
        event, size, beat = self._detect_event(tracked, time), None, None
        if not reasons and self._beat_detector is not None:
            size = result.sizes.item()
            beat = self._beat_detector.add_sample(time, size, result.indecision.item())
        endocardium, epicardium = result.walls.reshape(2, -1, 2)
        confidence, epicardial_confidence = check.confidence.reshape(2, -1).copy()
        return Update(
            time=time,
            view=VIEWS[int(check.view.item())],
            endocardium=endocardium,
            epicardium=epicardium,
            confidence=confidence,
            epicardial_confidence=epicardial_confidence,
            size=size,
            volume=None
            if size is None or self._voxel_millilitres is None
            else size * self._voxel_millilitres,
            beat=beat,
            reason_codes=reasons,
            event=event,
            sector=check.sector[0].copy() if check.sector_found.item() else np.zeros((3, 2), np.float32),
        )
