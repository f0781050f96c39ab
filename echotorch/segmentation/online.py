"""The module's steps for a stream: one frame at a time, from past frames, with all state on the device."""

from typing import Any, Generic, NamedTuple, TypeVar

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from echotorch.core.landmark_layout import LandmarkLayout
from echotorch.core.quantiles import compute_quantile
from echotorch.core.reasons import Reason
from echotorch.features.canvas import ResamplingGrid, normalise
from echotorch.features.learned import LearnedFeatures, compute_view_probabilities
from echotorch.features.localiser import VentricleLocation, locate_ventricle
from echotorch.features.network import NO_HEART
from echotorch.features.observation import FeatureOutput, Hints, compute_frame_weights
from echotorch.preprocessing.continuity import compute_block_means, measure_continuity
from echotorch.preprocessing.sector import Sectors, detect_sectors, sample_thumbnails
from echotorch.segmentation.fit.temporal_fusion import FusionState
from echotorch.segmentation.module import FitState, Segmenter
from echotorch.segmentation.output import FitOutput
from echotorch.segmentation.quality import checks
from echotorch.segmentation.quality.frame_metrics import compute_cavity_uncertainty
from echotorch.shape.phase import Timing
from echotorch_kernels import similarity
from echotorch_kernels.alignment import SharedWarp
from echotorch_kernels.filters import block_means
from echotorch_kernels.gauss_newton import damped, descend
from echotorch_kernels.matching import Template
from echotorch_kernels.sampling import Taps, blend

Values = TypeVar("Values", covariant=True)
MAX_CHECK_COUNT = 8  # the latest checked frames, whose scores the state keeps
_REASONS = tuple(Reason)  # torch 2.11 cannot trace iteration over an enumeration
_THUMBNAIL_HISTORY_LENGTH = 8  # thumbnails that the sector is detected in
_MAX_CANVAS_DRIFT = 0.025  # in long axes, of the apex or base, before the canvas is moved
_PROBE_MOTION_THRESHOLD = 0.2  # in long axes: a larger change is the probe's motion, not the heart's
# A search's minimum weight for the view and display, which are constant over a beat.
_MIN_VIEW_UPDATE_WEIGHT = 0.2
_TEMPLATE_PHASE, _ITERATION_COUNT = 0.25, 2
_DAMPING = 0.1  # without it, landmarks slide along the wall and the fit diverges in rapid filling


class RegionOfInterest(NamedTuple):
    """Where the ventricle is, as of the last search. Each tensor is a batch of one.

    Attributes:
        thumbnails: of recent frames, oldest first.
        location: the localiser's running mean.
        axis: the apex and base that the canvas is aligned with.
        pose: that of the canvas's maps, with ``axes``.
        inside: the canvas's pixels that lie in the sector.
        views: their probabilities.
        view: the fitted view's index among the module's views.
        inverse: of that view's Gauss-Newton system.
        landmarks: its mean shape and modes, (1, 1 + K, 2L).
    """

    thumbnails: Tensor
    sectors: Sectors
    location: VentricleLocation
    axis: Tensor
    pose: Tensor
    axes: Tensor
    taps: Taps
    inside: Tensor
    views: Tensor
    handedness: Tensor
    rejection_scores: Tensor
    view: Tensor
    template: Template
    inverse: Tensor
    landmarks: Tensor


class TrackerState(NamedTuple):
    """The state that one frame passes to the next.

    Attributes:
        block_images: the last crop's block means.
        warp: the last fit's pose and shape coefficients, (1, 1, 4 + K).
        agreement: its agreement with the atlas, (1,).
        logits: the running mean of the tissue network's logits.
        logit_weight: the total weight in that mean, for its bias correction, ().
        fusion: the state of `SpeckleFusion.advance`.
        scores: of the latest checked frames, newest first, (1, MAX_CHECK_COUNT, 2P + 4).
    """

    region: RegionOfInterest
    block_images: Tensor
    warp: Tensor
    agreement: Tensor
    logits: Tensor
    logit_weight: Tensor
    fusion: FusionState
    scores: Tensor


class FrameResult(NamedTuple, Generic[Values]):
    """What every frame gives, as a batch of one frame. The fields are those of `Outlines` and `FitOutput`."""

    walls: Values
    sizes: Values
    crossing: Values
    agreement: Values
    indecision: Values
    likeness: Values
    zoom: Values
    change: Values


class CheckResult(NamedTuple, Generic[Values]):
    """What a checked frame gives besides. The other fields are those of `FitOutput`.

    Attributes:
        confidence: of both walls, as the mean over the latest checked frames, (1, 2P).
        reasons: 1 or 0 for each member of `Reason`, over the same frames, (1, R).
    """

    confidence: Values
    reasons: Values
    view: Values
    view_probabilities: Values
    mirrored: Values
    apex_down: Values
    sector: Values
    sector_found: Values


def _crop_frame(frame: Tensor, region: RegionOfInterest) -> Tensor:
    return normalise(blend(frame[None, None], region.taps), region.inside)


def _compute_axis_distance(axis: Tensor, other: Tensor) -> Tensor:
    return torch.div((axis - other).norm(dim=2).amax(), axis.diff(dim=1).norm())


def _compute_shapes(warp: Tensor, region: RegionOfInterest) -> Tensor:
    """Return the shapes (1, 1, L, 2) of ``warp``, in map pixels."""
    pose, coefficients = warp.tensor_split([4], 2)
    return similarity.apply(
        pose, pad(coefficients, (1, 0), value=1).bmm(region.landmarks).unflatten(2, (-1, 2))
    )


class OnlineFit(nn.Module):
    """Causal fit of one frame: step 2 on the finest atlas, followed by speckle fusion.

    No phase is known yet, so every frame is matched to that of mid-systole.

    Each step takes a frame (H, W), the state and parameters (3,), reads nothing back from the device, and
    returns a `Recurrence` update and a result.
    """

    def __init__(self, module: Segmenter, hints: Hints) -> None:
        super().__init__()
        assert isinstance(module.features, LearnedFeatures)
        self.module, self.features, self.hints = module, module.features, hints
        self.atlas = module.fitter.atlases[-1]
        view_indices = torch.arange(len(module.views)).to(module.indices)
        phases = module.spline.new_full((len(view_indices), 1, 1), _TEMPLATE_PHASE)
        weights, size = torch.ones_like(phases), len(self.atlas.prior)
        self.template = self.atlas.build_template(view_indices, phases, weights)
        prior = pad(phases.new_ones(size - 4), (4, 0)).diag()
        hessians = self.atlas.sum_hessians(view_indices, phases, weights, size) + prior
        self.inverses = damped(hessians, torch.full_like(phases[:, 0], _DAMPING))[:, 0].inverse()
        means = module.fitter.compute_mean_shapes(view_indices, phases)[:, 0]
        self.landmarks = torch.cat([means, self.atlas.landmarks[:, 1:]], 1).flatten(2)

    def _search(self, thumbnails: Tensor, frame: Tensor) -> tuple[Sectors, VentricleLocation]:
        sectors = detect_sectors(thumbnails, (frame.shape[0], frame.shape[1]), self.hints.pane)
        return sectors, locate_ventricle(
            self.features.localiser, frame[None, None], sectors.polygon, self.hints
        )

    def _make_thumbnail(self, frame: Tensor) -> Tensor:
        return sample_thumbnails(frame[None, None], self.module.indices.new_zeros(1, 1))

    def _make_state(
        self,
        frame: Tensor,
        thumbnails: Tensor,
        sectors: Sectors,
        location: VentricleLocation,
        axis: Tensor,
        logits: Tensor,
    ) -> TrackerState:
        """Return a state whose canvas is aligned with ``axis``, with the mean shape at its default pose."""
        canvas, start = self.features.make_crop_grid(axis, location.compute_axes(self.hints))
        views = compute_view_probabilities(location.logits, logits)
        view = self.module.select_view(views[:, self.module.indices], self.hints.view)
        region = RegionOfInterest(
            thumbnails=thumbnails,
            sectors=sectors,
            location=location,
            axis=axis,
            pose=canvas.resize(0.5).pose,
            axes=canvas.axes,
            taps=canvas.compute_taps(frame),
            inside=canvas.rasterise_polygon(sectors.polygon),
            views=views,
            handedness=location.compute_handedness(self.hints),
            rejection_scores=location.compute_rejection_scores(),
            view=view,
            template=Template(*(part if part is None else part[view] for part in self.template)),  # type: ignore[arg-type]
            inverse=self.inverses[view],
            landmarks=self.landmarks[view],
        )
        image = _crop_frame(frame, region)
        warp = pad(start, (0, len(self.atlas.prior) - 4))[:, None]
        return TrackerState(
            region=region,
            block_images=compute_block_means(image),
            warp=warp,
            agreement=start.new_ones(1),
            logits=logits,
            logit_weight=start.new_zeros(()),
            fusion=self.module.speckle_fusion.begin(image, 2 * _compute_shapes(warp, region) + 0.5),
            scores=start.new_zeros(1, MAX_CHECK_COUNT, 2 * self.module.spline.shape[1] + 4),
        )

    def begin(self, frame: Tensor) -> TrackerState:
        """Return the initial state for the first ``frame`` (H, W)."""
        thumbnails = self._make_thumbnail(frame).repeat(1, _THUMBNAIL_HISTORY_LENGTH, 1, 1)
        sectors, location = self._search(thumbnails, frame)
        return self._make_state(
            frame,
            thumbnails,
            sectors,
            location,
            location.axis,
            torch.zeros_like(location.logits[:, :NO_HEART]),
        )

    def relocate(self, frame: Tensor, state: TrackerState, parameters: Tensor) -> tuple[Any, None]:
        """Search for the sector and the ventricle again, with the weight ``parameters[0]`` in the mean."""
        old_region, weight = state.region, parameters[0]
        thumbnails = torch.cat([old_region.thumbnails[:, 1:], self._make_thumbnail(frame)], 1)
        sectors, new_location = self._search(thumbnails, frame)
        has_probe_moved = (
            _compute_axis_distance(new_location.axis, old_region.location.axis) > _PROBE_MOTION_THRESHOLD
        )
        view_weight = weight.clamp(min=_MIN_VIEW_UPDATE_WEIGHT)
        weights = weight.where(~has_probe_moved, view_weight.clamp(min=0.5)), view_weight, view_weight
        location = VentricleLocation(*map(torch.lerp, old_region.location, new_location, weights))
        same_display = (location.compute_axes(self.hints) == old_region.axes).all()
        axis = torch.where(
            same_display & (_compute_axis_distance(location.axis, old_region.axis) <= _MAX_CANVAS_DRIFT),
            old_region.axis,
            location.axis,
        )
        new_state = self._make_state(frame, thumbnails, sectors, location, axis, state.logits)
        old_to_new = similarity.compose(similarity.invert(new_state.region.pose), old_region.pose)
        pose = similarity.compose(old_to_new, state.warp[..., :4])
        is_warp_valid = (
            same_display
            & (new_state.region.view == old_region.view)
            & (state.agreement >= self.module.fitter.settings.frame_agreement)
        )
        warp = torch.where(is_warp_valid, torch.cat([pose, state.warp[..., 4:]], 2), new_state.warp)
        # Strips are relative to the wall, so they stay valid when the canvas moves.
        fusion = state.fusion._replace(precision=state.fusion.precision * is_warp_valid)
        return new_state._replace(warp=warp, logits=None, logit_weight=None, fusion=fusion, scores=None), None  # type: ignore[arg-type]

    def _fit_frame(self, frame: Tensor, state: TrackerState, step: Tensor) -> tuple[Any, FitState]:
        """Fit the frame that comes ``step`` half cycles after the last. Its ``grey`` is at full size."""
        region, view = state.region, state.region.view
        image = _crop_frame(frame, region)
        block_images = compute_block_means(image)
        maps, logits = self.features.predict_maps(image)
        problem = SharedWarp(maps[:, None], region.template)
        warp = descend(problem, state.warp, lambda gradient: gradient.bmm(region.inverse), _ITERATION_COUNT)
        shapes, phases = _compute_shapes(warp, region), torch.full_like(warp[..., 0], _TEMPLATE_PHASE)
        agreement, timing = self.atlas.compute_agreement(view, phases, maps, shapes), Timing(phases, phases)
        canvas = ResamplingGrid((maps.shape[3], maps.shape[4]), region.pose, region.axes)
        observation = FeatureOutput(
            canvas,
            maps,
            image[:, :, None],
            region.handedness,
            views=region.views,
            rejection_scores=region.rejection_scores,
        )
        fusion, fused_shapes, match = self.module.speckle_fusion.advance(
            state.fusion, image, 2 * shapes + 0.5, step
        )
        continuity = measure_continuity(state.block_images, block_images, region.inside)
        fitted = FitState(
            region.sectors, observation, view, timing, fused_shapes / 2 - 0.25, agreement, match, continuity
        )
        update_weight = step.clamp(max=1)
        logit_weight = state.logit_weight.lerp(torch.ones_like(update_weight), update_weight)
        mean_logits = state.logits.lerp(logits[0], update_weight / logit_weight)
        # `Recurrence` keeps the fields that are None.
        update = TrackerState(
            region=None,  # type: ignore[arg-type]
            block_images=block_images,
            warp=warp,
            agreement=agreement[0],
            logits=mean_logits,
            logit_weight=logit_weight,
            fusion=fusion,
            scores=None,  # type: ignore[arg-type]
        )
        return update, fitted

    def follow(
        self, frame: Tensor, state: TrackerState, parameters: Tensor
    ) -> tuple[Any, FrameResult[Tensor]]:
        """Fit the frame that comes ``parameters[0]`` half cycles after the last."""
        update, fitted = self._fit_frame(frame, state, parameters[0])
        layout = LandmarkLayout(self.module.layout.contour_size)  # a stream does not report the atrium
        outlines = self.module.compute_outlines(
            layout.get_ventricle(fitted.shapes), layout, fitted.observation.canvas
        )
        return update, FrameResult(
            walls=outlines.walls,
            sizes=outlines.sizes,
            crossing=outlines.crossing,
            agreement=fitted.agreement,
            indecision=compute_cavity_uncertainty(fitted.observation.maps),
            likeness=fitted.continuity.likeness,
            zoom=fitted.continuity.zoom,
            change=fitted.continuity.change,
        )

    def follow_and_check(self, frame: Tensor, state: TrackerState, parameters: Tensor) -> tuple[Any, Any]:
        """Run `follow` and a loop's quality checks, and return a `FrameResult` and a `CheckResult`.

        ``parameters[1]`` is how many of the latest checked frames count, this one included, and
        ``parameters[2]`` is the fraction of the cavity that colour flow covers.
        """
        update, fitted = self._fit_frame(frame, state, parameters[0])
        observation = fitted.observation._replace(grey=block_means(fitted.observation.grey, 2))
        fit = self.module.check(fitted._replace(observation=observation), torch.ones_like(fitted.agreement))
        scalars = torch.stack([fit.inside, fit.apex_inside, fit.uprightness, fit.agreement], 2)
        latest = torch.cat([fit.confidence, fit.epicardial_confidence, scalars], 2)
        scores = torch.cat([latest, state.scores[:, :-1]], 1)
        weights = compute_frame_weights(parameters[1:2], MAX_CHECK_COUNT)
        walls = torch.cat([fit.endocardium, fit.epicardium], 2)
        frame_result = FrameResult(walls, *(getattr(fit, name) for name in FrameResult._fields[1:]))
        check_result = CheckResult(
            (scores[..., :-4] * weights[..., None]).sum(1),
            self._check_scores(fit, scores, weights, parameters[2:]),
            *(getattr(fit, name) for name in CheckResult._fields[2:]),
        )
        return update._replace(scores=scores), (frame_result, check_result)

    def _check_scores(self, fit: FitOutput[Tensor], scores: Tensor, weights: Tensor, flow: Tensor) -> Tensor:
        """Return `CheckResult.reasons`. Agreement is the median, so that one poor frame costs only itself."""
        inside, apex_inside, uprightness, agreement = scores[..., -4:].unbind(2)
        median = compute_quantile(agreement.masked_fill(weights == 0, torch.nan))
        recent = fit._replace(
            confidence=scores[..., : fit.confidence.shape[2]],
            inside=inside,
            apex_inside=apex_inside,
            uprightness=uprightness,
            agreement=median[:, None].expand_as(weights),
            crossing=fit.crossing.expand_as(weights),
        )
        module = self.module
        failures = (
            checks.check_image(fit, self.hints.pane)
            | checks.check_view(fit, module.views)
            | checks.check_fit(recent, weights, module.fitter.settings.loop_agreement, module.closed, flow)
        )
        passed = torch.zeros_like(fit.moving)
        return torch.stack([failures.get(reason, passed) for reason in _REASONS], 1)
