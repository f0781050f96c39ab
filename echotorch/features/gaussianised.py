"""Grey levels with clipped pixels recovered and a Gaussian histogram (Casero, appendix E)."""

import torch
from torch import Tensor

from echotorch.core.errors import InputError
from echotorch.core.validation import Array, Values, as_array
from echotorch.features.intensity import IntensityFeatures
from echotorch_kernels.filters import blur

_HEIGHT_TO_FILTER_RATIO = 19  # the image's height over the filter's side
_BINS_PER_LEVEL = 16  # in the histogram


def _replace_clipped(grey: Tensor) -> Tensor:
    side = max(round(grey.shape[-2] / _HEIGHT_TO_FILTER_RATIO), 2)
    return torch.where((grey < 0.5) | (grey > 254.5), blur(grey, side / 2, radius=side // 2), grey)


def recover_clipped(images: Values) -> Array:
    """Replace each pixel of ``images`` (..., H, W) that is clipped at 0 or 255 with a local mean."""
    grey = as_array("the images", images)
    if grey.ndim < 2:
        raise InputError(f"the images must be (..., H, W), not {grey.shape}")
    return _replace_clipped(torch.tensor(grey)).numpy()


class GaussianisedFeatures(IntensityFeatures):
    """`IntensityFeatures` after mapping the sector's histogram to a Gaussian, which undoes any gamma."""

    def map_grey_levels(self, images: Tensor, inside: Tensor, frame_weights: Tensor) -> Tensor:
        bins = (
            (_replace_clipped(images) * _BINS_PER_LEVEL).long().clamp(0, 256 * _BINS_PER_LEVEL - 1).flatten(1)
        )
        is_counted = ((inside > 0) & (frame_weights > 0)[..., None, None]).flatten(1).long()
        # Integer sums are independent of their order, so they are deterministic on a GPU.
        counts = bins.new_zeros(bins.shape[0], 256 * _BINS_PER_LEVEL).scatter_add_(1, bins, is_counted)
        # Mid-ranks keep the extremes finite, and put equal values in the middle of their step.
        ranks = (counts.cumsum(1) - counts / 2) / counts.sum(1, keepdim=True).clamp(min=1)
        return torch.erfinv(2 * ranks.clamp(1e-6, 1 - 1e-6) - 1).gather(1, bins).view_as(images)
