"""Grey levels, normalised over the whole loop (Casero 4.10)."""

import torch
from torch import Tensor

from echotorch.features.canvas import make_sector_grid, normalise
from echotorch.features.observation import FeatureOutput, Features, Hints, LoopBatch, compute_frame_weights
from echotorch.shape.pose import compute_pose_from_axis
from echotorch_kernels.filters import blur

_CANVAS_SIZE = (112, 160)
_SPECKLE_SIGMA = 0.8  # canvas pixels: the scale of the speckle that is smoothed away
GAIN_SIGMA = 7.0  # canvas pixels: the scale over which the local gain varies


def compute_local_mean(images: Tensor, inside: Tensor, sigma: float) -> Tensor:
    """Return the Gaussian mean over the mask ``inside`` of ``images`` (..., H, W), which are 0 outside it."""
    return blur(images, sigma) / blur(inside, sigma).clamp(min=1e-3)


class IntensityFeatures(Features):
    """Two channels: the grey level, and its local contrast, which is invariant to gain and haze.

    In the methods, ``inside`` (B, 1, H, W) is the sector mask, and ``frame_weights`` is (B, T).
    """

    def map_grey_levels(self, images: Tensor, inside: Tensor, frame_weights: Tensor) -> Tensor:
        """Transform the resampled ``images`` (B, T, H, W) before normalisation; here the identity."""
        return images

    def compute_channels(
        self, grey: Tensor, smoothed: Tensor, inside: Tensor, frame_weights: Tensor
    ) -> list[Tensor]:
        """Return the channels, each (B, T, H, W), from the normalised ``grey`` and its ``smoothed`` copy."""
        fine_mean = smoothed / blur(inside, _SPECKLE_SIGMA).clamp(min=1e-3)
        detail = (fine_mean - compute_local_mean(grey, inside, GAIN_SIGMA)) * inside
        power = (detail.square() * frame_weights[..., None, None]).sum(1, keepdim=True)
        return [smoothed, detail / (compute_local_mean(power, inside, GAIN_SIGMA) + 0.02).sqrt()]

    def observe(self, loops: LoopBatch, hints: Hints) -> FeatureOutput:
        canvas = make_sector_grid(loops.sector, hints.compute_axes(loops.sector), _CANVAS_SIZE)
        inside = canvas.rasterise_polygon(loops.sector).float()
        frame_weights = compute_frame_weights(loops.lengths, loops.frames.shape[1])
        mask = inside[:, None]
        images = self.map_grey_levels(canvas.draw(loops.frames, 2), mask, frame_weights)
        grey = normalise(images, inside, frame_weights) * mask
        smoothed = blur(grey, _SPECKLE_SIGMA)
        return FeatureOutput(
            canvas=canvas,
            maps=torch.stack(self.compute_channels(grey, smoothed, mask, frame_weights), 2),
            grey=smoothed[:, :, None],
            handedness=torch.full_like(frame_weights[:, 0], 0.5 if hints.mirrored is None else 1),
            pose=None
            if hints.axis is None
            else compute_pose_from_axis(*canvas.from_input(hints.axis).unbind(1)),
        )
