"""Frame-to-frame motion of the wall's speckle relative to the contours.

The wall is unwrapped into a strip. If the landmarks follow the tissue, the strip is stationary however the
wall bends, shortens and thickens. Lucas-Kanade flow in the strip therefore gives the landmarks' residual
motion.
"""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate

from echotorch.shape.outline import get_spline_matrix
from echotorch_kernels.matching import sampled

_ROW_COUNT, _SAMPLES_PER_LANDMARK = 10, 8  # samples across the strip, and between landmarks
# Smoothing across the strip, in samples; and along it, as each neighbour's weight.
_RADIAL_SIGMA, _NEIGHBOUR_WEIGHT = 0.4, 0.135
_MARGIN = 0.3  # of the strip beyond the wall on either side, in thicknesses
_WINDOW_SIGMA_ALONG = 1.3  # the standard deviation of a landmark's window along the wall, in landmarks
# The same across the wall, in thicknesses; one centre for each contour.
_WINDOW_SIGMA_ACROSS, _WINDOW_CENTRES = 0.2, (0.15, 0.85)
_SHADING_SIGMA = 0.5  # in landmarks, of the local mean brightness that is subtracted
_RIDGE = 0.05  # Regulariser, as a fraction of a window's texture: an edge then gives no motion along itself.


class ResidualMotion(NamedTuple):
    """Motion from each frame to the next at the 2P landmarks. Pairs are along the wall, then across it.

    Attributes:
        shift: the speckle's displacement minus the landmark's, in pixels, (B, T, 2P, 2).
        information: the precision of ``shift`` for one sample, in inverse square pixels, (B, T, 2P, 2).
        match: the correlation of the two frames' gradients, (B, T, 2P).
    """

    shift: Tensor
    information: Tensor
    match: Tensor


def make_gaussian_windows(centres: Tensor, count: int, sigma: float, closed: bool = False) -> Tensor:
    """Return normalised Gaussian weights (N, ``count``) about ``centres`` (N,), periodic if ``closed``."""
    distances = (torch.arange(count) - centres[:, None]).abs()
    if closed:
        distances = distances.minimum(count - distances)
    return (-0.5 * (distances / sigma).square()).clamp(min=-40).softmax(1)


def _make_difference_matrix(count: int, closed: bool) -> Tensor:
    """Return the matrix (``count``, ``count``) of central differences along a line."""
    identity = torch.eye(count)
    return (identity.roll(1, 1) - identity.roll(-1, 1)) / 2 if closed else torch.gradient(identity, dim=0)[0]


class WallStrip(nn.Module):
    """Unwraps the wall between two contours of ``count`` landmarks, and estimates the flow in it."""

    spline: Tensor
    tangents: Tensor
    shading: Tensor
    depths: Tensor
    across: Tensor
    along_windows: Tensor
    across_windows: Tensor

    def __init__(self, count: int, closed: bool) -> None:
        super().__init__()
        self.closed = closed
        spline = get_spline_matrix(count, closed, torch.float32, torch.device("cpu"))
        spline = torch.cat([spline, spline[: int(closed)]]).T[None]
        columns = (count - 1 + closed) * _SAMPLES_PER_LANDMARK + 1
        depths, width = torch.linspace(-_MARGIN, 1 + _MARGIN, _ROW_COUNT), columns - closed
        rows_per_thickness = (_ROW_COUNT - 1) / (1 + 2 * _MARGIN)  # across the wall
        across = make_gaussian_windows(torch.arange(_ROW_COUNT), _ROW_COUNT, _RADIAL_SIGMA) / (
            1 + 2 * _NEIGHBOUR_WEIGHT
        )
        buffers = {
            "spline": interpolate(spline, columns, mode="linear", align_corners=True)[0, :, :width],
            "tangents": _make_difference_matrix(count, closed),
            "shading": make_gaussian_windows(
                torch.arange(width), width, _SAMPLES_PER_LANDMARK * _SHADING_SIGMA, closed
            ).T,
            "depths": depths[:, None],
            # The derivative for each thickness across the wall, and the value.
            "across": torch.cat(
                [rows_per_thickness * _make_difference_matrix(_ROW_COUNT, False) @ across, across]
            ),
            "along_windows": make_gaussian_windows(
                _SAMPLES_PER_LANDMARK * torch.arange(count),
                width,
                _SAMPLES_PER_LANDMARK * _WINDOW_SIGMA_ALONG,
                closed,
            ).T,
            "across_windows": make_gaussian_windows(
                rows_per_thickness * (torch.tensor(_WINDOW_CENTRES) + _MARGIN),
                _ROW_COUNT,
                rows_per_thickness * _WINDOW_SIGMA_ACROSS,
            ),
        }
        for name, value in buffers.items():
            self.register_buffer(name, value.contiguous())

    def compute_directions(self, shapes: Tensor) -> tuple[Tensor, Tensor]:
        """Return unit vectors along and across the wall, (B, T, 2P, 2, 2), of ``shapes`` (B, T, 2P, 2).

        The second result is their lengths before normalisation, (B, T, 2P, 2).
        """
        contours = shapes.unflatten(2, (2, -1))
        tangents = (contours.mT.contiguous() @ self.tangents.T).mT
        vectors = torch.stack([tangents, contours.diff(dim=2).expand_as(tangents)], -2).flatten(2, 3)
        lengths = torch.hypot(*vectors.unbind(-1)).clamp(min=0.5)
        return vectors / lengths[..., None], lengths

    def _get_neighbours(self, strips: Tensor) -> tuple[Tensor, Tensor]:
        """Return the previous and the next sample of each sample along the wall."""
        first, last = strips[..., :1], strips[..., -1:]
        padded = torch.cat([last, strips, first] if self.closed else [first, strips, last], -1)
        return padded[..., :-2], padded[..., 2:]

    def unwrap(self, images: Tensor, shapes: Tensor) -> Tensor:
        """Sample the wall ``shapes`` (B, T, 2P, 2) in ``images`` (B, T, H, W).

        Returns:
            The gradients along and across the wall and the speckle, (B, T, 3, rows, columns).
        """
        inner, outer = (shapes.unflatten(2, (2, -1)).mT.contiguous() @ self.spline).unbind(2)
        points = inner[:, :, :, None].lerp(outer[:, :, :, None], self.depths).flatten(3)
        strips = sampled(images[:, :, None], points.mT).unflatten(3, (_ROW_COUNT, -1))[:, :, 0]
        smoothed = strips.add(torch.add(*self._get_neighbours(strips)), alpha=_NEIGHBOUR_WEIGHT)
        radial_gradient, values = (self.across @ smoothed).chunk(2, -2)
        before, after = self._get_neighbours(values)
        tangential_gradient = (after - before).mul_(_SAMPLES_PER_LANDMARK / 2)
        # A wall's brightness changes with its angle to the beam, which would be measured as motion.
        return torch.stack(
            [tangential_gradient, radial_gradient, values - values.mean(-2, keepdim=True) @ self.shading], 2
        )

    def estimate_residual_motion(self, before: Tensor, after: Tensor, lengths: Tensor) -> ResidualMotion:
        """Solve the Lucas-Kanade system at each landmark.

        Args:
            before: strips from `unwrap`.
            after: the next frames' strips.
            lengths: from `compute_directions`, (B, T, 2P, 2).
        """
        total, change = before + after, after - before
        gradients = total[:, :, :2]
        products = [
            gradients * gradients,
            gradients * change[:, :, 2:],
            change * change,
            gradients[:, :, :1] * gradients[:, :, 1:],
        ]
        sums = (self.across_windows @ torch.cat(products, 2) @ self.along_windows).flatten(3).mT
        diagonal, projection, gradient_change, residual, off_diagonal = sums.split([2, 2, 2, 1, 1], -1)
        # The gradients are those of the two strips' sum, which is twice their mean.
        unit = 0.5 / lengths
        diagonal = diagonal * unit * unit
        gradient_change = gradient_change * unit * unit
        projection = projection * unit
        off_diagonal, texture = off_diagonal * unit.prod(-1, keepdim=True), diagonal.sum(-1, keepdim=True)
        regularised = torch.add(diagonal + 1e-6, texture, alpha=_RIDGE)
        determinant = regularised.prod(-1, keepdim=True) - off_diagonal * off_diagonal
        shift = (off_diagonal * projection.flip(-1) - regularised.flip(-1) * projection) / determinant
        unexplained = (residual + (shift * projection).sum(-1, keepdim=True)).clamp(min=0)
        noise = gradient_change.sum(-1, keepdim=True)
        return ResidualMotion(
            shift, diagonal / (unexplained + 1e-4), ((texture - noise) / (texture + noise + 1e-4))[..., 0]
        )
