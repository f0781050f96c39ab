"""The whole segmentation as one tensor program, from bytes to contours and measures.

It reads nothing back from its device, and no shape in it depends on the data.
"""

from collections.abc import Mapping
from typing import NamedTuple

import torch
from torch import Tensor, nn

from echotorch.core.errors import InputError
from echotorch.core.landmark_layout import LandmarkLayout
from echotorch.core.views import VIEWS, View, get_landmark_count, is_closed
from echotorch.features.canvas import ResamplingGrid, normalise
from echotorch.features.network import VENTRICLE_CROP
from echotorch.features.observation import (
    FeatureOutput,
    Features,
    Hints,
    LoopBatch,
    VentricleCrop,
    compute_frame_weights,
)
from echotorch.preprocessing.continuity import Continuity, compute_block_means, measure_continuity
from echotorch.preprocessing.sector import (
    THUMBNAIL_COUNT,
    VERTEX_COUNT,
    Sectors,
    detect_sectors,
    sample_thumbnails,
    select_moving_frames,
)
from echotorch.segmentation.atlas import ViewModel
from echotorch.segmentation.fit.fitter import Fitter, Method
from echotorch.segmentation.fit.temporal_fusion import SpeckleFusion
from echotorch.segmentation.inputs import LoopMetadata, ModuleInputs
from echotorch.segmentation.measures.measurement import Measurer
from echotorch.segmentation.output import FitOutput, Output
from echotorch.segmentation.quality.frame_metrics import (
    compute_cavity_uncertainty,
    compute_edge_sharpness,
    compute_sector_coverage,
    compute_wall_contrast,
)
from echotorch.segmentation.settings import Settings
from echotorch.shape.outline import get_spline_matrix, is_anatomical, reverse_landmark_order
from echotorch.shape.phase import Timing
from echotorch.shape.pose import compute_ventricle_pose
from echotorch.shape.volume import compute_chamber_sizes
from echotorch_kernels import similarity
from echotorch_kernels.constants import constant
from echotorch_kernels.precision import full_precision

_LOCALISER_FRAMES = slice(1, None, 3)  # among the frames that the sector is detected in


class FitState(NamedTuple):
    """B loops after the fit.

    Attributes:
        view: each loop's index among the module's views, (B,).
        shapes: in the pixels of the feature maps, (B, T, L, 2): both walls, and any atrium.
        agreement: of each frame with the atlas, (B, T).
        match: of the speckle at the endocardium, (B, T, P).
        continuity: of each frame with the previous one.
    """

    sectors: Sectors
    observation: FeatureOutput
    view: Tensor
    timing: Timing
    shapes: Tensor
    agreement: Tensor
    match: Tensor
    continuity: Continuity


class Outlines(NamedTuple):
    """The geometry of B fitted loops, which needs no image.

    Attributes:
        standard: the shapes in standard coordinates, (B, T, L, 2).
        walls: `FitOutput.endocardium` and then ``epicardium``, (B, T, 2P, 2).
        atrium: as in `FitOutput`, as are ``sizes``, ``atrial_sizes`` and ``crossing``.
    """

    standard: Tensor
    walls: Tensor
    atrium: Tensor
    sizes: Tensor
    atrial_sizes: Tensor
    crossing: Tensor


def find_loops(
    frames: Tensor, lengths: Tensor, pane: Tensor | None = None, frame_sizes: Tensor | None = None
) -> tuple[LoopBatch, Sectors]:
    """Detect the sectors of ``frames`` (B, T, H, W), and return the features' input with them.

    ``lengths`` is (B,); ``pane`` and ``frame_sizes`` are as in `Hints`.
    """
    frame_indices = select_moving_frames(frames, lengths, THUMBNAIL_COUNT, frame_sizes)
    size = (frames.shape[2], frames.shape[3]) if frame_sizes is None else frame_sizes
    sectors = detect_sectors(sample_thumbnails(frames, frame_indices, frame_sizes=frame_sizes), size, pane)
    return LoopBatch(frames, lengths, sectors.polygon, frame_indices[:, _LOCALISER_FRAMES]), sectors


def _check_arguments(frames: Tensor, lengths: Tensor, times: Tensor | None, spacing: Tensor | None) -> None:
    """Raise `InputError` for a wrong dtype or shape. Values are not read, so the device is not waited for."""
    if not isinstance(frames, Tensor):
        raise InputError(f"frames must be a uint8 tensor (B, T, H, W), not {type(frames).__name__}")
    if frames.dtype != torch.uint8 or frames.ndim != 4:
        raise InputError(
            f"frames must be uint8 (B, T, H, W) with grey levels from 0 to 255, not {frames.dtype} "
            f"{tuple(frames.shape)}"
        )
    batch_size, frame_count = frames.shape[:2]
    for name, value, shapes in (
        ("lengths", lengths, [(batch_size,)]),
        ("times", times, [(batch_size, frame_count)]),
        ("spacing", spacing, [(batch_size,), (batch_size, 2)]),
    ):
        if value is not None and not any(
            value.ndim == len(shape) and value.shape == shape for shape in shapes
        ):
            raise InputError(
                f"{name} must have shape {' or '.join(map(str, shapes))}, not {tuple(value.shape)}"
            )


class Segmenter(nn.Module):
    """A model's features and its views of one contour topology. `Model.as_module` returns one."""

    indices: Tensor
    spline: Tensor

    def __init__(
        self,
        features: Features,
        views: Mapping[View, ViewModel],
        settings: Settings,
        has_epicardium: bool = True,
    ) -> None:
        super().__init__()
        self.features, self.views, (first, *_) = features, tuple(views), views
        self.closed, device = is_closed(first), views[first].pose.device
        self.fitter = Fitter(list(views.values()), settings, uses_line_search=not features.is_learned)
        has_atrium = any(view.shape.layout.has_atrium for view in views.values())
        self.layout = LandmarkLayout(get_landmark_count(first), has_atrium)
        self.speckle_fusion = SpeckleFusion(self.layout, self.closed).to(device)
        self.measurer = Measurer(self.views, settings, has_atrium).to(device)
        self.has_epicardium = has_epicardium
        self.register_buffer("indices", torch.tensor([VIEWS.index(view) for view in views], device=device))
        self.register_buffer(
            "spline", get_spline_matrix(get_landmark_count(first), self.closed, torch.float32, device)
        )

    def get_frame_shapes(self) -> FitOutput[tuple[int, ...]]:
        """Return the shape of each output without its batch and frame axes."""
        point_count = self.spline.shape[1]
        shapes = {
            "endocardium": (point_count, 2),
            "epicardium": (point_count, 2),
            "atrium": (point_count if self.layout.has_atrium else 0, 2),
            "confidence": (point_count,),
            "epicardial_confidence": (point_count,),
            "match": (point_count,),
            "view_probabilities": (len(VIEWS),),
            "sector": (VERTEX_COUNT, 2),
        }
        return FitOutput(**{name: shapes.get(name, ()) for name in FitOutput._fields})

    def select_view(self, scores: Tensor, named_view: Tensor | None) -> Tensor:
        """Return each loop's index (B,) among the views: ``named_view``, or the best of ``scores`` (B, V)."""
        if named_view is None:
            return scores.argmax(1)
        # A named view without an atlas uses the first one.
        return torch.where(
            named_view[:, None] < 0, scores, (named_view[:, None] == self.indices).float()
        ).argmax(1)

    def _fit_views(
        self,
        view: Tensor,
        observation: FeatureOutput,
        lengths: Tensor,
        declared: Tensor | None,
        method: Method,
    ) -> list[Tensor]:
        """Fit each loop as its ``view``, and return the phases, steps, shapes and agreement."""
        shapes, timing = self.fitter(
            view, observation.maps, lengths, observation.pose, observation.sizes, declared, method
        )
        return [
            *timing,
            shapes,
            self.fitter.atlases[-1].compute_agreement(view, timing.phases, observation.maps, shapes),
        ]

    def _fit_all_views(
        self, observation: FeatureOutput, lengths: Tensor, hints: Hints, method: Method
    ) -> tuple[Tensor, list[Tensor]]:
        """Fit every view in one batch and keep the best, for features that do not classify the view."""
        view_count, device = len(self.views), lengths.device
        loop_indices = torch.arange(lengths.shape[0], device=device)
        copies = loop_indices.repeat_interleave(view_count)
        views = torch.arange(view_count, device=device).repeat(loop_indices.shape[0])
        pose, declared = (
            None if part is None else part[copies] for part in (observation.pose, hints.declared)
        )
        repeated = observation._replace(maps=observation.maps[copies], pose=pose)
        fits = self._fit_views(views, repeated, lengths[copies], declared, method)
        scores = (fits[-1] * compute_frame_weights(lengths[copies], observation.maps.shape[1])).sum(1)
        view = self.select_view(scores.view(-1, view_count), hints.view)
        return view, [part[loop_indices * view_count + view] for part in fits]

    def _crop_ventricle(self, loops: LoopBatch, canvas: ResamplingGrid, shapes: Tensor) -> VentricleCrop:
        """Crop each loop round the mean of its ``shapes``, which are in the pixels of ``canvas``."""
        frame_weights = compute_frame_weights(loops.lengths, shapes.shape[1])
        (height, width), axis_length = VENTRICLE_CROP.size, VENTRICLE_CROP.axis
        pose = compute_ventricle_pose(
            self.layout.get_ventricle((shapes * frame_weights[..., None, None]).sum(1)), self.closed
        )
        upright = constant(
            (1 / axis_length - 1, 0, -width / 2 / axis_length, -height / 2 / axis_length), pose
        )
        pose_on_maps = similarity.compose(pose, upright)
        crop_grid = ResamplingGrid(
            VENTRICLE_CROP.size, similarity.compose(canvas.pose, pose_on_maps), canvas.axes
        )
        inside = crop_grid.rasterise_polygon(loops.sector)
        return VentricleCrop(
            normalise(crop_grid.draw(loops.frames), inside, frame_weights),
            inside,
            similarity.invert(pose_on_maps),
        )

    def fit(self, frames: Tensor, lengths: Tensor, hints: Hints, method: Method) -> FitState:
        """Run sector detection, features, atlas fit and speckle fusion on the arguments of `forward`."""
        loops, sectors = find_loops(frames, lengths, hints.pane, hints.frame_sizes)
        observation = self.features.observe(loops, hints)
        if observation.views is None:
            view, fits = self._fit_all_views(observation, lengths, hints, method)
        else:
            view = self.select_view(observation.views[:, self.indices], hints.view)
            fits = self._fit_views(view, observation, lengths, None, method)
        phases, steps, shapes, agreement = fits
        images, inside, pose_from_maps = observation.crop or self._crop_ventricle(
            loops, observation.canvas, shapes
        )
        match = torch.zeros_like(shapes[:, :, : self.spline.shape[1], 0])
        block_means = compute_block_means(images)
        continuity = measure_continuity(block_means.roll(1, 1), block_means, inside)
        if method.uses_speckle:
            shapes, match = self.speckle_fusion(
                images, similarity.apply(pose_from_maps[:, None], shapes), lengths, steps
            )
            shapes = similarity.apply(similarity.invert(pose_from_maps)[:, None], shapes)
        return FitState(
            sectors=sectors,
            observation=observation,
            view=view,
            timing=Timing(phases, steps),
            shapes=shapes,
            agreement=agreement,
            match=match,
            continuity=continuity,
        )

    def _restore_order(self, shapes: Tensor, mirrored: Tensor, axes: Tensor) -> Tensor:
        """Return ``mirrored`` for the loops whose display reverses the landmarks, and else ``shapes``."""
        factor = axes.prod(1) if self.closed else axes[:, 0]
        return torch.where(factor[:, None, None, None] < 0, mirrored, shapes)

    def compute_outlines(self, shapes: Tensor, layout: LandmarkLayout, canvas: ResamplingGrid) -> Outlines:
        """Return the geometry of ``shapes`` (B, T, L, 2) in ``layout``, in the pixels of ``canvas``."""
        standard = similarity.apply(canvas.pose[:, None], shapes)
        points = standard * canvas.axes[:, None, None]
        walls, atrium = layout.get_ventricle(points), layout.get_atrium(points)
        walls = self._restore_order(walls, reverse_landmark_order(walls, self.closed), canvas.axes)
        if atrium is not None:
            atrium = self._restore_order(atrium, atrium.flip(2), canvas.axes)
        sizes, atrial_sizes = compute_chamber_sizes(
            walls.chunk(2, dim=2)[0], atrium, canvas.axes.abs(), self.spline, self.closed
        )
        return Outlines(
            standard=standard,
            walls=walls,
            atrium=points[:, :, :0] if atrium is None else atrium,
            sizes=sizes,
            atrial_sizes=atrial_sizes,
            crossing=~is_anatomical(layout.get_ventricle(standard), self.closed),
        )

    def check(self, fitted: FitState, frame_weights: Tensor) -> FitOutput[Tensor]:
        """Return ``fitted`` in input pixels with its quality values, given ``frame_weights`` (B, T)."""
        sectors, observation, view, _, map_shapes, agreement, match, continuity = fitted
        outlines = self.compute_outlines(map_shapes, self.layout, observation.canvas)
        axes = observation.canvas.axes
        walls = self.layout.get_ventricle(map_shapes)
        inside, apex, roof = compute_sector_coverage(
            map_shapes, self.layout, observation.canvas, sectors.polygon
        )
        visibility = compute_wall_contrast(observation.grey, walls, frame_weights)
        uncertainty = torch.zeros_like(agreement)
        if self.features.is_learned:
            visibility = compute_edge_sharpness(observation.maps, walls, visibility, self.closed)
            uncertainty = compute_cavity_uncertainty(observation.maps)
        scores = torch.stack([visibility * inside, match.repeat(1, 1, 2)], 3)
        inner, outer = self._restore_order(scores, reverse_landmark_order(scores, self.closed), axes).chunk(
            2, dim=2
        )
        endocardium, epicardium = outlines.walls.chunk(2, dim=2)
        pose = compute_ventricle_pose(self.layout.get_ventricle(outlines.standard), self.closed)
        mirrored, apex_down = (axes < 0).unbind(1)
        no_heart, competing_fraction = (
            torch.zeros_like(axes) if observation.rejection_scores is None else observation.rejection_scores
        ).unbind(1)
        probabilities = (
            axes.new_full((axes.shape[0], len(VIEWS)), torch.nan)
            if observation.views is None
            else observation.views
        )
        return FitOutput(
            endocardium=endocardium,
            epicardium=epicardium,
            atrium=outlines.atrium,
            confidence=inner[..., 0],
            epicardial_confidence=outer[..., 0],
            sizes=outlines.sizes,
            atrial_sizes=outlines.atrial_sizes,
            agreement=agreement,
            inside=inside.chunk(2, dim=2)[0].mean(2),
            apex_inside=apex,
            atrium_inside=roof,
            indecision=uncertainty,
            uprightness=(1 + pose[..., 0]) / similarity.scale(pose),
            crossing=outlines.crossing,
            match=inner[..., 1],
            likeness=continuity.likeness,
            zoom=continuity.zoom,
            change=continuity.change,
            view=self.indices[view],
            view_probabilities=probabilities,
            no_heart=no_heart,
            rival=competing_fraction,
            mirrored=mirrored,
            handedness=observation.handedness,
            apex_down=apex_down,
            sector=sectors.polygon,
            sector_found=sectors.found,
            moving=sectors.moving,
            panes=sectors.panes,
        )

    def measure(
        self,
        frames: Tensor,
        fit: FitOutput[Tensor],
        inputs: ModuleInputs,
        method: Method,
        regional: bool = False,
    ) -> Output[Tensor]:
        """Add the beats, reasons and measures to the result of `check`."""
        if not self.has_epicardium:
            fit = fit._replace(epicardial_confidence=torch.zeros_like(fit.confidence))
        output: Output[Tensor] = self.measurer(frames, fit, inputs, method, regional)
        return output

    def forward(
        self,
        frames: Tensor,
        lengths: Tensor,
        hints: Hints | None = None,
        method: Method | None = None,
        times: Tensor | None = None,
        spacing: Tensor | None = None,
        metadata: LoopMetadata | None = None,
        regional: bool = False,
    ) -> Output[Tensor]:
        """Outline the ventricle in every frame, and measure each loop that passes the checks.

        Args:
            frames: uint8 (B, T, H, W). Shorter loops are padded at their ends, with anything.
            lengths: long (B,), from 1 to T.
            hints: what is known of the display.
            method: another variant of the fit.
            times: of the frames in seconds, (B, T); a row of NaN is unknown.
            spacing: the pixel size in mm, as (x, y) (B, 2) or the width alone (B,); NaN is unknown.
            metadata: what else is known of the loops.
            regional: whether to compute `Output.regional`.
        """
        _check_arguments(frames, lengths, times, spacing)
        hints, method = hints or Hints(), method or Method()
        if times is not None:
            times = (times - times[:, :1]).float()
        if spacing is not None:
            spacing = spacing.float().masked_fill(spacing <= 0, torch.nan)
            if spacing.ndim == 2:
                aspect = spacing[:, 1] / spacing[:, 0]
                spacing = spacing[:, 0].masked_fill(aspect.isnan(), torch.nan)
                fallback = torch.ones_like(aspect) if hints.aspect is None else hints.aspect
                hints = hints._replace(aspect=torch.where(aspect.isnan(), fallback, aspect))
        with full_precision():
            fit = self.check(
                self.fit(frames, lengths, hints, method), compute_frame_weights(lengths, frames.shape[1])
            )
            inputs = ModuleInputs(lengths, hints, times, spacing, metadata or LoopMetadata())
            return self.measure(frames, fit, inputs, method, regional)
