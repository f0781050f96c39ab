"""Resampling of any cine onto a canvas: a grid of fixed size, square pixels and standard orientation.

*Standard coordinates* are the input's pixels made square, with mirroring and inversion undone. A similarity
transform maps a canvas to them, so all later geometry is independent of the display.
"""

from typing import NamedTuple

import torch
from torch import Tensor

from echotorch_kernels import similarity
from echotorch_kernels.contours import rasterise
from echotorch_kernels.filters import block_means
from echotorch_kernels.sampling import Taps, blend, taps

Size = tuple[int, int]


class ResamplingGrid(NamedTuple):
    """The canvas of one loop, or of each loop of a batch.

    Attributes:
        size: height and width in pixels.
        pose: the similarity from canvas pixels to standard coordinates, (..., 4).
        axes: the factors from standard coordinates to input pixels, (..., 2); negative for a flipped axis.
    """

    size: Size
    pose: Tensor
    axes: Tensor

    def to_input(self, points: Tensor) -> Tensor:
        """Convert ``points`` (..., P, 2) from canvas pixels to input pixels."""
        return similarity.apply(self.pose, points) * self.axes[..., None, :]

    def from_input(self, points: Tensor) -> Tensor:
        """Convert ``points`` (..., P, 2) from input pixels to canvas pixels."""
        return similarity.apply(similarity.invert(self.pose), points / self.axes[..., None, :])

    def rasterise_polygon(self, polygon: Tensor) -> Tensor:
        """Return the bool mask (..., H, W) on the canvas of ``polygon`` (..., V, 2), in input pixels."""
        return rasterise(self.from_input(polygon), self.size)

    def resize(self, factor: float) -> "ResamplingGrid":
        """Return a grid over the same region, with ``factor`` times the pixels along each side."""
        pose = similarity.compose(self.pose, similarity.resizing(1 / factor, self.pose))
        return ResamplingGrid((round(self.size[0] * factor), round(self.size[1] * factor)), pose, self.axes)

    def compute_taps(self, frames: Tensor) -> Taps:
        """Return the interpolation taps that resample ``frames`` (..., H, W) onto the canvas."""
        affine = torch.cat([similarity.matrix(self.pose), self.pose[..., 2:, None]], -1)
        return taps(affine * self.axes[..., None], self.size, (frames.shape[-2], frames.shape[-1]))

    def draw(self, frames: Tensor, oversampling: int = 1) -> Tensor:
        """Resample frames onto the canvas, with zeros outside the frame.

        Args:
            frames: grey levels, (..., T, H, W).
            oversampling: samples averaged along each side of a pixel, against aliasing in a strong reduction.

        Returns:
            Grey levels (..., T, *size).
        """
        if oversampling > 1:
            return block_means(self.resize(oversampling).draw(frames), oversampling)
        return blend(frames, self.compute_taps(frames))


def make_standard_axes(aspect: float) -> Tensor:
    """Return `ResamplingGrid.axes` (2,) of an unflipped display with pixel height / width ``aspect``."""
    return torch.tensor([1, 1 / aspect])


def compute_grid_centre(size: Size) -> Tensor:
    """Return the centre (x, y) of a grid whose height and width are ``size``."""
    return (torch.tensor(size[::-1]) - 1) / 2


def make_sector_grid(polygon: Tensor, axes: Tensor, size: Size) -> ResamplingGrid:
    """Return the grid of ``size`` whose height is filled by a sector.

    Args:
        polygon: the sector in input pixels, (..., V, 2).
        axes: `ResamplingGrid.axes`, (..., 2).
        size: the grid's height and width.
    """
    low, high = (polygon / axes[..., None, :]).aminmax(dim=-2)
    pitch = ((high - low)[..., 1] + 1) / size[0]
    x, y = ((low + high) / 2).unbind(-1)
    corner = x.sub(pitch, alpha=(size[1] - 1) / 2), y.sub(pitch, alpha=(size[0] - 1) / 2)
    return ResamplingGrid(size, torch.stack([pitch - 1, torch.zeros_like(pitch), *corner], -1), axes)


def _round_to_bfloat16(values: Tensor) -> Tensor:
    """Round to 8 significant bits, as float32. A compiler would remove a conversion there and back."""
    return ((values.float().view(torch.int32) + 0x8000) & -0x10000).view(torch.float32)


def normalise(
    images: Tensor, inside: Tensor, frame_weights: Tensor | None = None, rounded: bool = False
) -> Tensor:
    """Mask each loop, and standardise it to zero mean and unit variance (Casero 4.10).

    The statistics come from all frames together, so the contraction does not change them.

    Args:
        images: grey levels, (..., T, H, W).
        inside: mask of the pixels to keep, (..., H, W).
        frame_weights: each frame's weight in the statistics, (..., T), summing to 1; by default equal.
        rounded: round the mean and standard deviation to 8 bits. Their last bits depend on the batch and the
            thread count, and a network that runs in bfloat16 would amplify the difference.

    Returns:
        Standardised grey levels, (..., T, H, W).
    """
    mask = inside[..., None, :, :].to(images.dtype)
    pixels = (images * mask).flatten(-2)
    sums = torch.stack([pixels.sum(-1), torch.linalg.vector_norm(pixels, dim=-1).square()])
    loop_sums = sums.mean(-1) if frame_weights is None else (sums * frame_weights).sum(-1)
    mean, mean_square = (loop_sums / mask.sum((-3, -2, -1)).clamp(min=1))[..., None, None].unbind()
    std = (mean_square - mean.square()).clamp(min=1e-6).sqrt()
    if rounded:
        mean, std = _round_to_bfloat16(mean), _round_to_bfloat16(std)
    return pixels.sub_(mean.to(images.dtype)).div_(std.to(images.dtype)).view_as(images)
