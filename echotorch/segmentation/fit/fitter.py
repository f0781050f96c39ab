"""The three-step fit of shape models and their atlases to the feature maps of a batch of loops."""

from collections.abc import Sequence
from itertools import product as cartesian_product
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from echotorch.features.observation import compute_frame_weights, make_valid_frame_mask, take_frames
from echotorch.segmentation.atlas import ViewModel
from echotorch.segmentation.fit.atlas_stack import StackedAtlas, evaluate_series, stack_with_padding
from echotorch.segmentation.settings import Algorithm, Settings, Warp
from echotorch.shape.phase import Timing, compute_timing, constrain_phases_to_volume, mark_extrema
from echotorch_kernels import similarity
from echotorch_kernels.alignment import Decoupling, MovingWarp, SharedWarp
from echotorch_kernels.banded import Solver
from echotorch_kernels.contours import signed_area
from echotorch_kernels.filters import pyramid
from echotorch_kernels.gauss_newton import Problem, descend, minimise
from echotorch_kernels.matching import product
from echotorch_kernels.sampling import with_gradients

_LAST_STEP_ITERATIONS = 10  # at every level, where the fit stops after step 1 or 2
# Starting poses relative to the typical one, if the features give none: (scale - 1, rotation, x, y).
_START_OFFSETS = [
    (s, 0, x, y) for s, x, y in cartesian_product((-0.15, 0.15), (-0.15, 0, 0.15), (-0.12, 0.12))
]

Trace = list[tuple[str, Tensor]]


class Method(NamedTuple):
    """A variant of the fit.

    Attributes:
        algorithm: inverse compositional or forward additive.
        warp: the last step: one similarity, one shape, or the patient's own motion.
        whole_cycle: if false, every frame is a cycle of its own.
        speckle: whether a whole cycle's motion is then fused with the speckle's.
        trace: a list to which each solve appends its step, and its costs (I + 1, problems) by iteration.
    """

    algorithm: Algorithm = "inverse"
    warp: Warp = "motion"
    whole_cycle: bool = True
    speckle: bool = True
    trace: Trace | None = None

    @property
    def uses_speckle(self) -> bool:
        """Whether the fit ends with `SpeckleFusion`."""
        return self.speckle and self.whole_cycle and self.warp == "motion"


class Cycles(NamedTuple):
    """B loops, each split into G cycles of T frames that are fitted independently.

    Attributes:
        view: each loop's index among the fitter's views, (B,).
        maps: the feature pyramid, whose finest level is (B, G, T, C, H, W).
        phases: (B, G, T).
        lengths: the number of frames in each cycle, (B,).
        steps: half cycles from each frame to the next, (B, G, T).
    """

    view: Tensor
    maps: Sequence[Tensor]
    phases: Tensor
    lengths: Tensor
    steps: Tensor


def _rescale_pose(state: Tensor, halvings: int) -> Tensor:
    """Convert the poses in ``state`` to maps that are downsampled ``halvings`` more times by 2."""
    if not halvings:
        return state
    factor = 0.5**halvings
    pose = torch.add(similarity.resizing(factor, state), state[..., :4], alpha=factor)
    return torch.cat([pose, state[..., 4:]], -1)


def _pad_parameters(state: Tensor, size: int) -> Tensor:
    return pad(state, (0, size - state.shape[-1]))


class Fitter(nn.Module):
    """Fits those views of a model that have one contour topology.

    Args:
        views: their shape models and atlases.
        settings: the model's.
        uses_line_search: whether steps need a line search. On tissue probabilities, full steps are as good.
    """

    series: Tensor
    modes: Tensor
    starts: Tensor

    def __init__(self, views: Sequence[ViewModel], settings: Settings, uses_line_search: bool) -> None:
        super().__init__()
        self.settings, self.uses_line_search = settings, uses_line_search
        self.atlases = [StackedAtlas(views, settings, index) for index in range(len(settings.levels))]
        self.levels = nn.ModuleList(self.atlases)
        poses = torch.stack([view.pose for view in views])
        self.register_buffer("series", stack_with_padding([view.shape.series.flatten(1) for view in views]))
        self.register_buffer("modes", stack_with_padding([view.shape.modes.flatten(1) for view in views]))
        self.register_buffer("starts", similarity.compose(poses[:, None], poses.new_tensor(_START_OFFSETS)))

    def compute_mean_shapes(self, view: Tensor, phases: Tensor) -> Tensor:
        """Return the mean shapes (B, ..., L, 2) of each loop's ``view`` (B,) at ``phases`` (B, ...)."""
        return torch.unflatten(evaluate_series(self.series[view], phases), -1, (-1, 2))

    def _solve(
        self,
        step: Warp,
        problem: Problem,
        state: Tensor,
        solve: Solver | None,
        iteration_count: int,
        method: Method,
    ) -> tuple[Tensor, Tensor | None]:
        """Return the state after ``iteration_count`` iterations, and its cost if that was computed."""
        if solve is None or self.uses_line_search or method.warp != "motion":
            state, costs = minimise(problem, state, iteration_count, self.settings.tolerance, solve)
        elif method.trace is None:
            return descend(problem, state, solve, iteration_count), None
        else:
            states = [state, *(state := descend(problem, state, solve, 1) for _ in range(iteration_count))]
            costs = torch.stack([problem.evaluate(each)[0] for each in states])
        if method.trace is not None:
            method.trace.append((step, costs.flatten(1)))
        return state, costs[-1]

    @staticmethod
    def _get_level_images(cycles: Cycles, atlas: StackedAtlas, method: Method) -> Tensor:
        maps = cycles.maps[atlas.level.halvings]
        if method.algorithm == "inverse":
            return maps
        return torch.unflatten(with_gradients(maps.flatten(0, 2)), 0, maps.shape[:3])

    def _fit_shared_warp(
        self, step: Warp, atlases: Sequence[StackedAtlas], cycles: Cycles, state: Tensor, method: Method
    ) -> tuple[Tensor, Tensor | None]:
        """Run step 1 or 2: return one warp (B, G, D) for each cycle, and its cost."""
        with_modes, inverse, cost = step == "shape", method.algorithm == "inverse", None
        view, _, phases, lengths, _ = cycles
        for atlas in atlases:
            iteration_count = (
                _LAST_STEP_ITERATIONS
                if step == method.warp
                else atlas.level.iterations[1 if with_modes else 0]
            )
            if iteration_count:
                # Neighbouring frames have correlated errors, so a cycle weighs at most two frames.
                is_valid = make_valid_frame_mask(lengths, phases.shape[2])
                weights = (is_valid * (2 / lengths).clamp(max=1)[:, None])[:, None]
                size = atlas.prior.shape[0] if with_modes else 4
                problem = SharedWarp(
                    self._get_level_images(cycles, atlas, method),
                    atlas.build_template(view, phases, weights, with_modes, inverse),
                    atlas.sum_hessians(view, phases, weights, size) if inverse else None,
                    atlas.landmarks[view]
                    if with_modes and (self.uses_line_search or step == method.warp)
                    else None,
                )
                state = _pad_parameters(_rescale_pose(state, atlas.level.halvings), size)
                state, cost = self._solve(
                    step, problem, state, problem.solver(state) if inverse else None, iteration_count, method
                )
                state = _rescale_pose(state, -atlas.level.halvings)
        return state, cost

    def _fit_motion(
        self, atlases: Sequence[StackedAtlas], cycles: Cycles, shared: Tensor, method: Method
    ) -> Tensor:
        """Run step 3: return each frame's warp (B, G, T, D) relative to its cycle's pose."""
        view, _, phases, lengths, steps = cycles
        inverse, frame_count = method.algorithm == "inverse", phases.shape[2]
        # A frame's weight is its duration in half cycles, so the fit is independent of the frame rate.
        steps = torch.where(lengths[:, None, None] > 1, steps, 1)
        weights = make_valid_frame_mask(lengths, frame_count)[:, None] * steps
        links = (make_valid_frame_mask(lengths - 1, frame_count)[:, None] / steps)[..., None]
        state = pad(shared[..., None, 4:], (4, 0)).expand(*phases.shape, -1)
        for atlas in atlases:
            if iteration_count := atlas.level.iterations[2]:
                state, solve = _pad_parameters(state, atlas.prior.shape[0]), None
                terms = (
                    self._get_level_images(cycles, atlas, method),
                    atlas.build_template(view, phases, weights, inverse=inverse),
                    _rescale_pose(shared[..., :4], atlas.level.halvings),
                    weights[..., None].clamp(min=1e-9),
                    atlas.prior,
                    atlas.stiffness[view],
                    links,
                )
                decoupling = Decoupling(atlas.axes[view], atlas.rates[view]) if inverse else None
                for _ in range(self.settings.passes):
                    # Each pass smooths about the previous one, which restores the amplitude that smoothing
                    # removed.
                    problem = MovingWarp(*terms, state, decoupling)
                    if inverse and solve is None:
                        solve = problem.solver(state)
                    state, _ = self._solve("motion", problem, state, solve, iteration_count, method)
        return state

    def _select_key_frames(self, cycles: Cycles) -> Cycles:
        """Select a few frames of each whole cycle, evenly spaced in the order of their phases."""
        count, lengths = self.settings.key_frames, cycles.lengths
        phases = cycles.phases[:, 0]
        order = phases.masked_fill(~make_valid_frame_mask(lengths, phases.shape[1]), 2).argsort(
            stable=True, dim=1
        )
        key_counts, slots = lengths.clamp(max=count), torch.arange(count, device=lengths.device)
        key_indices = order.gather(
            1, (2 * (slots % key_counts[:, None]) + 1) * lengths[:, None] // (2 * key_counts[:, None])
        )
        *maps, phases = (
            take_frames(each[:, 0], key_indices)[:, None] for each in (*cycles.maps, cycles.phases)
        )
        return cycles._replace(maps=maps, phases=phases, lengths=key_counts)

    def _fit_best_start(
        self, atlases: Sequence[StackedAtlas], cycles: Cycles, starts: Tensor, method: Method
    ) -> Tensor:
        """Run step 1 from each of ``starts`` (B, S, 4), and return the pose of lowest cost, (B, G, 4)."""
        cycle_count, start_count = cycles.phases.shape[1], starts.shape[1]
        if start_count == 1:
            return self._fit_shared_warp(
                "similarity", atlases, cycles, starts.expand(-1, cycle_count, -1), method
            )[0]
        *maps, phases = (each.repeat_interleave(start_count, 1) for each in (*cycles.maps, cycles.phases))
        repeated = cycles._replace(maps=maps, phases=phases)
        state, cost = self._fit_shared_warp(
            "similarity", atlases, repeated, starts.repeat(1, cycle_count, 1), method
        )
        assert cost is not None
        best = torch.unflatten(cost, 1, (-1, start_count, 1, 1)).argmin(2).expand(-1, -1, -1, 4)
        return torch.unflatten(state, 1, (-1, start_count)).gather(2, best)[:, :, 0]

    def _fit(self, atlases: Sequence[StackedAtlas], cycles: Cycles, starts: Tensor, method: Method) -> Tensor:
        uses_key_frames = self.uses_line_search and method.warp == "motion" and method.whole_cycle
        key_cycles = self._select_key_frames(cycles) if uses_key_frames else cycles
        state = self._fit_best_start(atlases, key_cycles, starts, method)
        if method.warp != "similarity":
            state, _ = self._fit_shared_warp("shape", atlases, key_cycles, state, method)
        shapes = self.compute_mean_shapes(cycles.view, cycles.phases)
        coefficients = state[:, :, None, 4:]
        if method.warp == "motion":
            frame_poses, coefficients = self._fit_motion(atlases, cycles, state, method).tensor_split([4], -1)
            shapes = similarity.apply(frame_poses, shapes)
        deformation = product(coefficients, self.modes[cycles.view, : coefficients.shape[-1]])
        shapes = shapes + deformation.unflatten(-1, (-1, 2))
        return similarity.apply(state[:, :, None, :4], shapes).flatten(1, 2)

    def forward(
        self,
        view: Tensor,
        maps: Tensor,
        lengths: Tensor,
        pose: Tensor | None,
        sizes: Tensor | None,
        declared: Tensor | None,
        method: Method,
    ) -> tuple[Tensor, Timing]:
        """Fit a batch of loops.

        Args:
            view: each loop's index among the fitter's views, (B,).
            maps: the features, (B, T, C, H, W).
            lengths: the number of valid frames, (B,).
            pose: the ventricle's pose (B, 4), if the features give it.
            sizes: the cavity's areas (B, T). If ``None``, a quick phase-free fit estimates them.
            declared: the ED and ES frames (B, 2), or -1, which override the extrema of that quick fit.
            method: the variant of the fit.

        Returns:
            The shapes (B, T, L, 2) in map pixels, and their timing.
        """
        starts = self.starts[view] if pose is None else pose[:, None]
        levels = pyramid(maps, 1 + max(atlas.level.halvings for atlas in self.atlases))

        def make_cycles(timing: Timing, whole_cycle: bool) -> Cycles:
            *parts, phases, steps = (each.unsqueeze(1 if whole_cycle else 2) for each in (*levels, *timing))
            return Cycles(view, parts, phases, lengths if whole_cycle else torch.ones_like(lengths), steps)

        if sizes is not None:
            phases, steps = compute_timing(mark_extrema(sizes, lengths))
            timing = Timing(constrain_phases_to_volume(phases, sizes, lengths), steps)
        else:
            phase_free = make_cycles(compute_timing(maps.new_zeros(maps.shape[:2])), True)
            initial_shapes = self._fit(self.atlases[:-1] or self.atlases, phase_free, starts, Method())
            mean = (initial_shapes * compute_frame_weights(lengths, maps.shape[1])[..., None, None]).sum(1)
            starts = similarity.estimate(self.series[view, 0].view_as(mean), mean)[:, None]
            extrema = mark_extrema(signed_area(initial_shapes.chunk(2, dim=2)[0]).abs(), lengths)
            if declared is not None:
                frame_indices = torch.arange(maps.shape[1], device=maps.device)
                ed, es = (frame_indices == declared[..., None]).float().unbind(1)
                extrema = torch.where(declared[:, :1] < 0, extrema, ed - es)
            timing = compute_timing(extrema)
        return self._fit(self.atlases, make_cycles(timing, method.whole_cycle), starts, method), timing
