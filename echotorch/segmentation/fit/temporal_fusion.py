"""The fit's last step: fusion of the wall's position, from appearance, with its motion, from the speckle.

Each landmark is anchored to its position in the frame's own fit, and linked to the next frame by the measured
motion, with a weight that depends on the speckle match. Along and across the wall, these are tridiagonal
systems in time.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from echotorch.core.landmark_layout import LandmarkLayout
from echotorch.features.observation import make_valid_frame_mask
from echotorch.segmentation.fit.wall_flow import ResidualMotion, WallStrip, make_gaussian_windows
from echotorch_kernels.banded import chains

MIN_FUSION_FRAMES = 5  # in a loop whose frames are close enough in time to compare

_LINK_WEIGHT = 60.0  # of a perfect link, relative to that of a half cycle's appearance
_HALF_WEIGHT_INFORMATION = 1.0  # the information at which a link has half that weight
_MATCH_RANGE = (0.15, 0.6)  # over which a link's weight rises from 0 to its maximum
# Tangential weight of the apex: near-field clutter would drag it, and appearance locates it well.
_APEX_ANCHOR_WEIGHT = 6.0
# In landmarks. Without this smoothing, the clutter's edge would be measured as strain.
_TANGENTIAL_SIGMA = 1.2
_MAX_SMOOTHED_STEP = 0.16  # Half cycles between frames, above which apparent jitter is the beat itself.


class FusionState(NamedTuple):
    """The causal filter's state between two frames of a stream. Each tensor is a batch of one frame.

    Attributes:
        strip: the last frame's unwrapped wall.
        offsets: of its landmarks from their own fit, along and across the wall, (1, 1, 2P, 2).
        precision: of the offsets, (1, 1, 2P, 2).
    """

    strip: Tensor
    offsets: Tensor
    precision: Tensor


def _remove_jitter(values: Tensor, is_linked: Tensor, steps: Tensor) -> Tensor:
    """Low-pass filter ``values`` (B, T, X) with a fourth difference, which preserves the extrema."""

    def compute_second_difference(series: Tensor) -> Tensor:
        slope = (series.roll(-1, 1) - series) * is_linked
        return slope - slope.roll(1, 1)

    divisor = ((steps[..., None] / _MAX_SMOOTHED_STEP) ** 4 + 4).square()
    return values - compute_second_difference(compute_second_difference(values) / divisor)


class SpeckleFusion(nn.Module):
    """Fuses the two walls of shapes in ``layout``, on crops with a long axis of about 76 pixels."""

    anchor_weights: Tensor
    link: Tensor
    tangential_smoothing: Tensor

    def __init__(self, layout: LandmarkLayout, closed: bool) -> None:
        super().__init__()
        self.layout, landmark_count = layout, layout.contour_size
        self.strip, anchor_weights = WallStrip(landmark_count, closed), torch.ones(2, landmark_count, 2)
        anchor_weights[:, landmark_count // 2, 0] = 1 if closed else _APEX_ANCHOR_WEIGHT
        windows = make_gaussian_windows(
            torch.arange(landmark_count), landmark_count, _TANGENTIAL_SIGMA, closed
        )
        tangential_smoothing = torch.eye(4 * landmark_count)
        tangential_smoothing[::2, ::2] = torch.block_diag(windows, windows).T
        self.register_buffer("anchor_weights", anchor_weights.flatten(0, 1))
        self.register_buffer("link", torch.tensor(_LINK_WEIGHT))
        self.register_buffer("tangential_smoothing", tangential_smoothing)

    def _compute_link_weights(self, motion: ResidualMotion) -> Tensor:
        match_weights = ((motion.match - _MATCH_RANGE[0]) / (_MATCH_RANGE[1] - _MATCH_RANGE[0])).clamp(0, 1)
        return (
            match_weights[..., None]
            * self.link
            * motion.information
            / (motion.information + _HALF_WEIGHT_INFORMATION)
        )

    def _smooth_offsets(self, offsets: Tensor) -> Tensor:
        return torch.unflatten(offsets.flatten(2) @ self.tangential_smoothing, 2, (-1, 2))

    def forward(
        self, images: Tensor, shapes: Tensor, lengths: Tensor, steps: Tensor
    ) -> tuple[Tensor, Tensor]:
        """Move the shapes so that they follow the tissue.

        Args:
            images: normalised crops, (B, T, H, W).
            shapes: in crop pixels, (B, T, L, 2).
            lengths: the number of valid frames, (B,).
            steps: the half cycles from each frame to the next, (B, T).

        Returns:
            The moved shapes, and the endocardium's `ResidualMotion.match` (B, T, P), 0 where not measured.
        """
        walls = self.layout.get_ventricle(shapes)
        link_counts = (lengths - 1) * (lengths >= MIN_FUSION_FRAMES)
        is_linked = make_valid_frame_mask(link_counts, walls.shape[1])[..., None].float()
        directions, direction_lengths = self.strip.compute_directions(walls)
        strips = self.strip.unwrap(images, walls)
        motion = self.strip.estimate_residual_motion(strips, strips.roll(-1, 1), direction_lengths)
        weights = self._compute_link_weights(motion).flatten(2) * is_linked
        forces = weights * motion.shift.flatten(2)
        offsets = chains(steps[..., None] * self.anchor_weights.flatten(), weights)(
            forces.roll(1, 1) - forces
        )
        moved = walls + (self._smooth_offsets(offsets)[..., None] * directions).sum(-2)
        moved = _remove_jitter(moved.flatten(2), is_linked, steps).view_as(moved)
        return self.layout.replace_ventricle(shapes, moved), motion.match.chunk(2, 2)[0] * is_linked

    def begin(self, image: Tensor, shapes: Tensor) -> FusionState:
        """Return the initial state for `advance`. Its zero precision leaves the first frame unlinked."""
        walls = self.layout.get_ventricle(shapes)
        zeros = torch.zeros_like(walls)
        return FusionState(self.strip.unwrap(image, walls), zeros, zeros)

    def advance(
        self, state: FusionState, image: Tensor, shapes: Tensor, step: Tensor
    ) -> tuple[FusionState, Tensor, Tensor]:
        """Fuse one frame causally, by one step of the tridiagonal system's forward sweep.

        Args:
            state: from the previous frame.
            image: a normalised crop, (1, 1, H, W).
            shapes: in crop pixels, (1, 1, L, 2).
            step: the half cycles since the previous frame, ().

        Returns:
            The new state, and the two results of `forward`.
        """
        walls, anchors = self.layout.get_ventricle(shapes), step * self.anchor_weights
        directions, direction_lengths = self.strip.compute_directions(walls)
        strip = self.strip.unwrap(image, walls)
        motion = self.strip.estimate_residual_motion(state.strip, strip, direction_lengths)
        weights = self._compute_link_weights(motion)
        predicted_precision = weights * state.precision / (weights + state.precision + 1e-9)
        offsets = (
            (state.offsets + self._smooth_offsets(motion.shift))
            * predicted_precision
            / (predicted_precision + anchors)
        )
        moved = walls + (offsets[..., None] * directions).sum(-2)
        new_state = FusionState(strip, offsets, predicted_precision + anchors)
        return new_state, self.layout.replace_ventricle(shapes, moved), motion.match.chunk(2, 2)[0]
