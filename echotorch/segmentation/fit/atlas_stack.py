"""The atlases of several views, stacked so that each loop of a batch selects its own by index."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torch.nn.functional import cosine_similarity, pad

from echotorch.segmentation.atlas import PHASE_BINS, ViewModel, compute_phase_bins, select_ventricle_samples
from echotorch.segmentation.settings import Settings
from echotorch.shape.phase import compute_fourier_basis
from echotorch_kernels.alignment import decouple
from echotorch_kernels.matching import Template, hessian, product, sampled

# Standard deviations of a frame's pose about the cycle's, and of its change over half a cycle.
_POSE_STD, _POSE_DRIFT_STD = 0.08, 0.04
_LOG_ZERO = -200.0  # the logarithm of a precision that is zero in float32


def stack_with_padding(parts: Sequence[Tensor]) -> Tensor:
    """Stack ``parts`` along a new first axis, padding each other axis with zeros to its maximum."""
    size = [max(sides) for sides in zip(*(part.shape for part in parts), strict=True)]
    stacked = parts[0].new_zeros(len(parts), *size)
    for index, part in enumerate(parts):
        stacked[index][tuple(slice(side) for side in part.shape)] = part
    return stacked


def evaluate_series(series: Tensor, phases: Tensor) -> Tensor:
    """Evaluate Fourier coefficients ``series`` (B, 1 + 2H, X) at ``phases`` (B, ...), as (B, ..., X)."""
    return product(compute_fourier_basis(phases, series.shape[1] // 2), series)


class StackedAtlas(nn.Module):
    """One level of V views. Methods take each loop's ``view`` (B,), and its frames along axes (B, ...).

    Attributes:
        series: over phase, of the points, mean, logarithm of the precision and slope, (V, ., (2 + 4C) N).
        walls: 1 for the sample points of the ventricle, and 0 for the atrium's and for padding, (V, 1, N).
        hessians: of a frame of weight 1, at evenly spaced phases, (V, bins, D, D).
        landmarks: the mean shape and the level's modes, (V, 1 + K, 2P, 2).
        prior: the precision that ties a frame to its cycle's pose and to the mean shape, (D,).
        stiffness: the precision of a patient's own motion over half a cycle, (V, D, D).
    """

    basis: Tensor
    modes: Tensor
    series: Tensor
    walls: Tensor
    textures: Tensor | None
    hessians: Tensor
    landmarks: Tensor
    prior: Tensor
    stiffness: Tensor
    axes: Tensor
    rates: Tensor

    def __init__(self, views: Sequence[ViewModel], settings: Settings, index: int) -> None:
        super().__init__()
        self.level, atlases = settings.levels[index], [view.atlases[index] for view in views]
        self.channels = atlases[0].mean.shape[1]

        def register_stacked(name: str, parts: Sequence[Tensor]) -> None:
            self.register_buffer(name, stack_with_padding(parts))

        register_stacked("basis", [atlas.basis.T for atlas in atlases])
        register_stacked("modes", [atlas.modes for atlas in atlases])
        register_stacked(
            "walls",
            [
                select_ventricle_samples(view.atlases[index], view.shape.layout)[None].float()
                for view in views
            ],
        )
        register_stacked(
            "landmarks", [torch.cat([v.shape.series[:1], v.shape.modes[: self.level.modes]]) for v in views]
        )
        textures = [atlas.textures for atlas in atlases if atlas.textures is not None]
        self.register_buffer("textures", stack_with_padding(textures) if textures else None)
        series = stack_with_padding(
            [torch.cat([a.points, a.mean, -2 * a.log_spread, a.slope.flatten(1, 2)], 1) for a in atlases]
        )
        is_sample = stack_with_padding([torch.ones_like(atlas.mean[0, :1]) for atlas in atlases])
        sample_weights = is_sample / is_sample.sum(2, keepdim=True) / self.channels
        series[:, 0, 2 + self.channels : 2 + 2 * self.channels] += sample_weights.log().clamp(min=_LOG_ZERO)
        self.register_buffer("series", series.flatten(2))

        phases = (torch.arange(PHASE_BINS, device=series.device) / PHASE_BINS).expand(len(views), -1)
        view_indices = torch.arange(len(views), device=series.device)
        template = self.build_template(view_indices, phases, torch.ones_like(phases))
        assert template.slope is not None
        self.register_buffer("hessians", hessian(template, template.slope, template.points))
        self._register_motion_prior([view.shape.motion for view in views], settings)

    def _register_motion_prior(self, covariances: Sequence[Tensor], settings: Settings) -> None:
        """Register the prior, the stiffness and their decoupling.

        The stiffness term that is proportional to the data's Hessian smooths every parameter over the same
        short time. The other term favours the motion patterns of the training patients.
        """
        mode_count, mean_hessian = self.modes.shape[1], self.hessians.mean(1)
        drift_covariance = _POSE_DRIFT_STD**2 * torch.eye(4, device=mean_hessian.device)
        motion_precision = stack_with_padding(
            [
                torch.block_diag(drift_covariance, each[:mode_count, :mode_count]).inverse()
                for each in covariances
            ]
        )
        self.register_buffer("prior", pad(mean_hessian.new_ones(mode_count), (4, 0), value=_POSE_STD**-2) / 2)
        self.register_buffer(
            "stiffness", settings.stiffness * motion_precision + (2 * settings.smoothing) ** 2 * mean_hessian
        )
        for name, value in decouple(mean_hessian + self.prior.diag(), self.stiffness)._asdict().items():
            self.register_buffer(name, value)

    def build_template(
        self, view: Tensor, phases: Tensor, weights: Tensor, with_modes: bool = True, inverse: bool = True
    ) -> Template:
        """Return the template that frames are aligned to.

        Args:
            view: each loop's index among the views, (B,).
            phases: of the frames, (B, ...).
            weights: the number of frames that each one represents, (B, ...).
            with_modes: whether the shape modes are fitted, besides the pose.
            inverse: whether to include the atlas's gradient, for the inverse compositional algorithm.
        """
        rows, sizes = 2 + 4 * self.channels, [2, self.channels, self.channels, 2 * self.channels]
        points, mean, log_precision, slope = (
            evaluate_series(self.series[view], phases).unflatten(-1, (rows, -1)).split(sizes, -2)
        )
        return Template(
            points,
            (self.modes if with_modes else self.modes[:, :0])[view],
            mean,
            log_precision.exp() * (self.level.weight * weights)[..., None, None],
            slope.unflatten(-2, (2, -1)) if inverse else None,
            None if self.textures is None else self.textures[view],
        )

    def sum_hessians(self, view: Tensor, phases: Tensor, weights: Tensor, size: int) -> Tensor:
        """Return the Hessians of frames summed over T and cut to ``size``, (B, G, size, size).

        A Hessian affects the steps of the fit but not its solution, so all phases of a bin use the same one.

        Args:
            view: each loop's index among the views, (B,).
            phases: of the frames, (B, G, T).
            weights: broadcastable to ``phases``.
            size: the number of parameters.
        """
        is_in_bin = compute_phase_bins(phases)[..., None] == torch.arange(PHASE_BINS, device=view.device)
        table = self.hessians[:, :, :size, :size][view].flatten(2)
        return torch.unflatten((is_in_bin * weights[..., None]).sum(2) @ table, 2, (size, size))

    def compute_agreement(self, view: Tensor, phases: Tensor, maps: Tensor, shapes: Tensor) -> Tensor:
        """Return each frame's correlation (B, T) between the features near the ventricle and the atlas.

        Args:
            view: each loop's index among the views, (B,).
            phases: (B, T).
            maps: the features, (B, T, C, H, W).
            shapes: in map pixels, (B, T, L, 2).
        """
        observed = sampled(maps, product(shapes.mT, self.basis[view]).mT)
        sample_count = self.walls.shape[2]
        series = self.series[:, :, 2 * sample_count : (2 + self.channels) * sample_count]
        pair = torch.stack([observed, evaluate_series(series[view], phases).view_as(observed)])
        mask = self.walls[view, None]
        means = (pair * mask).sum(-1, keepdim=True) / mask.sum(-1, keepdim=True)
        observed, expected = ((pair - means) * mask).flatten(-2).unbind()
        return cosine_similarity(observed, expected, dim=-1)
