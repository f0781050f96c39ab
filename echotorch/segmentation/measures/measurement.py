"""The module's last step: from fitted contours to beats, reasons and measures, for a whole batch."""

import torch
from torch import Tensor, nn

from echotorch.core.reasons import Reason
from echotorch.core.views import View, is_closed
from echotorch.features.observation import Hints, compute_frame_weights
from echotorch.segmentation.beats import BeatCues, load_beat_estimator
from echotorch.segmentation.fit.fitter import Method
from echotorch.segmentation.inputs import ModuleInputs
from echotorch.segmentation.measures.beat_selection import BeatSelection, check_beat_agreement, select_beats
from echotorch.segmentation.measures.loop_measures import (
    SCALAR_COUNT,
    LoopGeometry,
    MeasureValues,
    compute_loop_measures,
)
from echotorch.segmentation.measures.regional_measures import (
    RegionalInputs,
    compact_beats,
    compute_regional_values,
    count_beat_slots,
)
from echotorch.segmentation.output import FitOutput, Output, pack_tensors
from echotorch.segmentation.quality import checks
from echotorch.segmentation.quality.calibration import CalibrationStatus, check_calibration
from echotorch.segmentation.quality.frame_metrics import MIN_CONFIDENT_PROBABILITY
from echotorch.segmentation.quality.scenes import Scenes, detect_scenes
from echotorch.segmentation.quality.uncertainty import MAX_EF_INTERVAL_WIDTH
from echotorch.segmentation.settings import Settings
from echotorch.shape.beat_frames import BeatFrames
from echotorch_kernels.constants import constant
from echotorch_kernels.contours import signed_area

_MIN_ATRIUM_FRACTION = 0.9  # of its landmarks, in the sector
_MIN_MATCHED_FRACTION = 0.75  # of the landmarks; where a correction leaves fewer, `track` starts again
_IS_STRAIN = tuple(float(name.endswith("_strain")) for name in MeasureValues._fields[:SCALAR_COUNT])


def _detect_atrium_cut(fit: FitOutput[Tensor], lengths: Tensor, beats: BeatFrames) -> Tensor:
    """Return whether the atrium reaches the image's edge at ES or, without beats, on average, (B,)."""
    surplus = fit.atrium_inside - _MIN_ATRIUM_FRACTION
    at_es = surplus.gather(1, beats.frames[..., 1]) * beats.valid
    overall = surplus * compute_frame_weights(lengths, surplus.shape[1])
    return torch.where(beats.valid.any(1, keepdim=True), at_es, overall).sum(1) < 0


def _convert_to_square_pixels(contours: Tensor, hints: Hints) -> Tensor:
    """Convert contours (B, T, P, 2) from pixels to pixel widths along both axes."""
    if hints.aspect is None:
        return contours
    return contours * hints.aspect[:, None, None, None] ** constant((0, 1), contours)


class Measurer(nn.Module):
    """Finds the beats of fitted loops, checks them, and measures those that pass.

    Args:
        views: those of the fit, either all apical or a short axis.
        settings: the model's.
    """

    def __init__(self, views: tuple[View, ...], settings: Settings, has_atrium: bool) -> None:
        super().__init__()
        self.has_atrium = has_atrium
        self.views, self.closed, self.settings = views, is_closed(views[0]), settings
        self.beat_estimator = load_beat_estimator()

    def _find_beats(
        self, frames: Tensor, fit: FitOutput[Tensor], inputs: ModuleInputs
    ) -> tuple[Scenes, BeatSelection]:
        lengths, metadata, settings = inputs.lengths, inputs.metadata, self.settings
        scenes = detect_scenes(
            frames,
            lengths,
            fit,
            inputs.times,
            settings.loop_agreement,
            inputs.hints.frame_sizes,
            metadata.small_animal,
        )
        cues = BeatCues(inputs.times, metadata.r_waves, metadata.heart_rate, metadata.small_animal)
        atrial_areas = signed_area(fit.atrium).abs() if fit.atrium.shape[2] else None
        es_frames = self.beat_estimator(fit.sizes, atrial_areas, scenes.stretch_ids, cues)
        return scenes, select_beats(
            fit, lengths, scenes, es_frames, metadata.declared, settings.frame_agreement
        )

    def _calibrate(
        self, fit: FitOutput[Tensor], inputs: ModuleInputs, scenes: Scenes, frame_mask: Tensor
    ) -> tuple[Tensor, Tensor, Tensor]:
        """Return the pixel width to measure with, the `CalibrationStatus` and the cavity's extents."""
        if inputs.spacing is None:
            unknown = torch.full_like(fit.rival, torch.nan)
            return unknown, torch.zeros_like(inputs.lengths), unknown[:, None].expand(-1, 2)
        metadata, spacing = inputs.metadata, inputs.spacing[:, None, None, None]
        spacing = _convert_to_square_pixels(spacing, inputs.hints)[:, 0, 0]
        status, extents = check_calibration(
            fit.endocardium, frame_mask, spacing, self.closed, metadata.regions, metadata.small_animal
        )
        is_rescaled = (scenes.rescaled & frame_mask).any(1) & (status == 0)
        status = status.add(is_rescaled, alpha=int(CalibrationStatus.DEPTH_CHANGED))
        return inputs.spacing.masked_fill(status > 0, torch.nan), status, extents

    def _check_loops(
        self,
        fit: FitOutput[Tensor],
        inputs: ModuleInputs,
        selection: BeatSelection,
        measures: MeasureValues[Tensor],
        method: Method,
    ) -> Tensor:
        """Return the reason mask (B,)."""
        frame_weights = selection.frame_mask / selection.frame_mask.sum(1, keepdim=True)
        flow_fraction = None
        if inputs.metadata.flow is not None:
            mean_contour = (fit.endocardium * frame_weights[..., None, None]).sum(1)
            flow_fraction = checks.compute_flow_fraction(inputs.metadata.flow, mean_contour)
        failures = checks.check_fit(
            fit, frame_weights, self.settings.loop_agreement, self.closed, flow_fraction
        )
        is_poor_fit = failures[Reason.POOR_FIT] | selection.failures[Reason.POOR_FIT]
        failures.update(selection.failures)
        failures[Reason.POOR_FIT] = is_poor_fit
        failures.update(checks.check_image(fit, inputs.hints.pane, inputs.lengths == 1))
        failures.update(checks.check_view(fit, self.views, inputs.hints.view))
        disagree = check_beat_agreement(selection.beats, measures.ejection_fraction_spread)
        failures[Reason.BEATS_DISAGREE] = selection.usable & disagree
        if not self.closed:
            failures[Reason.UNCERTAIN] = selection.usable & (
                measures.ejection_fraction_margin > MAX_EF_INTERVAL_WIDTH / 2
            )
        if method.whole_cycle and method.warp != "motion":
            failures[Reason.SHARED_WARP] = torch.ones_like(disagree)
        return checks.encode_failures(failures)

    def _measure_regions(
        self,
        fit: FitOutput[Tensor],
        inputs: ModuleInputs,
        loops: LoopGeometry,
        beats: BeatFrames,
        measures: MeasureValues[Tensor],
    ) -> Tensor:
        """Return the packed `RegionalValues`."""
        rate, unknown = inputs.metadata.recorded_rate, torch.full_like(fit.sizes, torch.nan)
        is_flipped = torch.stack(
            [fit.mirrored & (fit.handedness >= MIN_CONFIDENT_PROBABILITY), fit.apex_down], 1
        )
        regional_inputs = RegionalInputs(
            epicardium=_convert_to_square_pixels(fit.epicardium, inputs.hints),
            atrium=None
            if loops.atrial_sizes is None
            else _convert_to_square_pixels(fit.atrium, inputs.hints),
            confidence=fit.confidence,
            epicardial_confidence=fit.epicardial_confidence,
            flips=1 - 2.0 * is_flipped,
            times=unknown if inputs.times is None else inputs.times,
            recorded_rate=unknown[:, 0] if rate is None else rate,
            typical_frames=measures.typical_frames,
            is_tracked=measures.global_strain < 0,
        )
        beats = compact_beats(beats, count_beat_slots(fit.sizes.shape[1]))
        return pack_tensors(compute_regional_values(loops, regional_inputs, beats, beats))

    def forward(
        self, frames: Tensor, fit: FitOutput[Tensor], inputs: ModuleInputs, method: Method, regional: bool
    ) -> Output[Tensor]:
        """Measure the ``fit`` of ``frames``. ``inputs`` are as `make_module_inputs` gives them."""
        errors, has_atrium = self.settings.errors, self.has_atrium
        scenes, selection = self._find_beats(frames, fit, inputs)
        beats, frame_mask = selection.beats, selection.frame_mask
        pixel_width, calibration, extents = self._calibrate(fit, inputs, scenes, frame_mask)
        atrium_cut = (
            _detect_atrium_cut(fit, inputs.lengths, beats) if has_atrium else torch.zeros_like(fit.moving)
        )
        is_matched = fit.match.any(1).sum(1) > _MIN_MATCHED_FRACTION * fit.match.shape[2]
        loops = LoopGeometry(
            endocardium=_convert_to_square_pixels(fit.endocardium, inputs.hints),
            lengths=inputs.lengths,
            sizes=fit.sizes,
            atrial_sizes=fit.atrial_sizes.masked_fill(atrium_cut[:, None], torch.nan) if has_atrium else None,
            pixel_width=pixel_width,
            expected_dice=errors.predict_dice(fit.indecision)
            if errors
            else torch.full_like(fit.sizes, torch.nan),
            match=fit.match * is_matched[:, None, None],
            closed=self.closed,
        )
        measures = compute_loop_measures(loops, beats, errors.single_plane if errors else 0.0)
        reason_mask = self._check_loops(fit, inputs, selection, measures, method)

        is_withheld = (reason_mask != 0)[:, None]
        scalars = torch.stack(measures[:SCALAR_COUNT], 1).masked_fill(is_withheld, torch.nan)
        curves = torch.stack([measures.volumes, measures.beat_ejection_fractions, measures.beat_margins])
        curves = curves.masked_fill(is_withheld, torch.nan)
        if self.closed:
            scalars = scalars.masked_fill(constant(_IS_STRAIN, scalars) == 0, torch.nan)
            curves = torch.full_like(curves, torch.nan)
        return Output(
            **dict(zip(FitOutput._fields, fit, strict=True)),
            **dict(zip(MeasureValues._fields, scalars.unbind(1), strict=False)),
            reliable=~is_withheld[:, 0],
            reason_mask=reason_mask,
            typical_frames=measures.typical_frames,
            es_frames=beats.frames[..., 1].masked_fill(~beats.valid, -1),
            volumes=curves[0],
            beat_ejection_fractions=curves[1],
            beat_margins=curves[2],
            expected_dice=loops.expected_dice,
            frame_mask=frame_mask,
            interrupted=selection.interrupted,
            atrium_cut=atrium_cut,
            is_matched=is_matched,
            calibration=calibration,
            cavity_extents=extents,
            regional=self._measure_regions(fit, inputs, loops, beats, measures)
            if regional
            else scalars[:, :0],
        )
