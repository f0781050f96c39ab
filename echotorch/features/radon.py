"""Radon descriptors as the atlas's features."""

import math

import torch
from torch import Tensor

from echotorch.features.canvas import normalise
from echotorch.features.intensity import GAIN_SIGMA, IntensityFeatures, compute_local_mean
from echotorch_kernels import radon
from echotorch_kernels.filters import blur

# In canvas pixels, where a patch of 5 is about as wide as the wall.
_PATCH_SIDE, _ANGLE_COUNT, _SMOOTHING_TAPS = 5, 12, 3
_ORIENTATION_WEIGHT = 0.5  # of the cosine and sine channels


class RadonFeatures(IntensityFeatures):
    """Four channels from the square root of the Radon descriptor.

    They are its mean over the angles, that mean's local contrast, and its first harmonic over the angles
    (cosine and sine), which encodes a wall's orientation.
    """

    def __init__(self) -> None:
        super().__init__()
        bank = radon.filter_bank(
            _PATCH_SIDE, _ANGLE_COUNT, _SMOOTHING_TAPS, radon.TOLERANCE, torch.float32, torch.device("cpu")
        )
        for index, part in enumerate(bank):
            self.register_buffer(f"filters{index}", part.clone())

    def compute_channels(
        self, grey: Tensor, smoothed: Tensor, inside: Tensor, frame_weights: Tensor
    ) -> list[Tensor]:
        minimum = smoothed.amin((2, 3)).masked_fill(frame_weights == 0, torch.inf).amin(1)
        nonnegative = (smoothed - minimum[:, None, None, None]).flatten(0, 1)
        amplitudes = radon.filtered(nonnegative, tuple(self.buffers()), _PATCH_SIDE, _ANGLE_COUNT).sqrt_()
        angles = torch.arange(_ANGLE_COUNT, device=grey.device) * (2 * math.pi / _ANGLE_COUNT)
        harmonics = torch.stack([torch.ones_like(angles), angles.cos(), angles.sin()])
        components = torch.einsum("ck,fkhw->cfhw", harmonics, amplitudes).unflatten(1, grey.shape[:2])
        level = normalise(components[0], inside[:, 0], frame_weights) * inside

        def normalise_locally(maps: Tensor) -> Tensor:
            energy = (maps.square().mean(0) * frame_weights[..., None, None]).sum(1, keepdim=True)
            power = compute_local_mean(energy, inside, GAIN_SIGMA)
            return maps / (power + 0.1 * power.mean((2, 3), keepdim=True) + 1e-6).sqrt()

        contrast = normalise_locally(((level - compute_local_mean(level, inside, GAIN_SIGMA)) * inside)[None])
        # Erode the mask, since the sector's edge would give the strongest response.
        orientation = normalise_locally(components[1:] * (blur(inside, _PATCH_SIDE / 2) > 0.97))
        return [level, contrast[0], *(_ORIENTATION_WEIGHT * orientation).unbind()]
