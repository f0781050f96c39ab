"""Frame-to-frame continuity: the statistics that detect a cut, a zoom or a freeze."""

from typing import NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.nn.functional import avg_pool2d

from echotorch_kernels.constants import constant
from echotorch_kernels.filters import block_means

MAX_REPEAT_SECONDS = 0.15  # for which a capture device may repeat a slow scanner's image

_BLOCK_SIDE = 4  # images are compared in blocks of this side, which average out the speckle
_VENTRICLE_ROWS = 28  # of blocks; the atria below them change too fast to detect a cut
# (seconds, limits): images of one scene correlate more than this, which falls with their interval.
_MIN_CORRELATION_CURVE = (0, 0.15), (0.85, 0.4)
# (seconds, limits): the heart's own motion gives a smaller zoom than this, which rises with the interval.
_MAX_ZOOM_CURVE = (0.02, 0.045, 0.2), (0.012, 0.0215, 0.11)
# (seconds, human seconds): a small animal's heart moves up to 7 times as far between two frames. The scaling
# stops at 75 ms, about 12 frames a beat, so that a change of depth is still detected at a low frame rate.
_SMALL_ANIMAL_INTERVAL_CURVE = (0, 0.075 / 7, 0.075, 0.2), (0, 0.075, 0.075, 0.2)
_COARSE_ZOOM_WEIGHT = 0.8  # the heart's motion resembles a zoom more closely in larger blocks


class Continuity(NamedTuple):
    """Statistics of pairs of images, each (B, T). The names are those of `Output`.

    Attributes:
        likeness: their correlation within the sector; 0 where either is blank.
        zoom: the change of scale, times the fraction of their difference that it explains.
        change: the sum of their squared differences.
    """

    likeness: Tensor
    zoom: Tensor
    change: Tensor


def compute_block_means(images: Tensor) -> Tensor:
    """Downsample ventricle crops ``images`` (B, T, H, W) for `measure_continuity`."""
    return block_means(images, _BLOCK_SIDE)


def _estimate_zoom(before: Tensor, after: Tensor, mask: Tensor) -> tuple[Tensor, Tensor]:
    """Return `Continuity.zoom` and ``change``. A depth change scales about the probe, at the top centre."""
    total, (height, width) = before + after, after.shape[2:]
    x = torch.arange((1 - width) / 2, width / 2, device=after.device)[1:-1]
    y = torch.arange(height - 2, device=after.device)[:, None]
    interior = (avg_pool2d(mask, 3, 1) > 0.99).to(after.dtype)
    gradient_x = total[..., 1:-1, 2:] - total[..., 1:-1, :-2]
    gradient_y = total[..., 2:, 1:-1] - total[..., :-2, 1:-1]
    jacobian = torch.addcmul(gradient_x * x, gradient_y, y) * interior / 4
    difference = (before - after)[..., 1:-1, 1:-1] * interior
    products = torch.stack([jacobian * difference, jacobian * jacobian, difference * difference])
    projection, curvature, squared_difference = products.sum((3, 4)).unbind()
    scale = projection / (curvature + 1e-3)
    return scale.abs() * scale * projection / (squared_difference + 1e-3), squared_difference


def measure_continuity(before: Tensor, after: Tensor, inside: Tensor) -> Continuity:
    """Compare pairs of images within the sector.

    A contraction resembles a zoom, but less so with the atrium, which moves the opposite way. A large zoom
    displaces the blocks by more than their size, and is detected only in larger blocks.

    Args:
        before: from `compute_block_means`, (B, T, h, w).
        after: the following images, (B, T, h, w).
        inside: the sector mask at full resolution, (B, H, W).
    """
    mask = inside[:, None, _BLOCK_SIDE // 2 :: _BLOCK_SIDE, _BLOCK_SIDE // 2 :: _BLOCK_SIDE].to(after.dtype)
    pair = torch.stack([before, after])[..., :_VENTRICLE_ROWS, :] * (
        ventricle_mask := mask[..., :_VENTRICLE_ROWS, :]
    )
    means = pair.sum((3, 4), keepdim=True) / ventricle_mask.sum((2, 3), keepdim=True).clamp(min=1)
    a, b = pair.addcmul(means, ventricle_mask, value=-1).unbind()
    ab, aa, bb = torch.stack([a * b, a * a, b * b]).sum((3, 4)).unbind()
    fine_zoom, change = _estimate_zoom(before, after, mask)
    coarse_zoom, _ = _estimate_zoom(*(avg_pool2d(each, 2) for each in (before, after, mask)))
    return Continuity(
        ab / ((aa * bb).sqrt() + 1e-3), fine_zoom.maximum(_COARSE_ZOOM_WEIGHT * coarse_zoom), change
    )


def _interpolate(x: Tensor, knots: tuple[float, ...], values: tuple[float, ...]) -> Tensor:
    """Evaluate the piecewise linear function through ``knots`` and ``values``, constant outside them."""
    slopes = [(values[i + 1] - values[i]) / (knots[i + 1] - knots[i]) for i in range(len(knots) - 1)]
    offset = values[0] - sum([slope * knots[i] for i, slope in enumerate(slopes)])
    result = constant((offset,), x, ())
    for i, slope in enumerate(slopes):
        result = result.add(x.clamp(knots[i], knots[i + 1]), alpha=slope)
    return result


def get_continuity_limits(
    correlation_seconds: float, zoom_seconds: float, small_animal: bool = False
) -> tuple[float, float]:
    """Return the limits of `is_same_scene` and `is_zoom` on the host, for a stream's scheduling."""
    if small_animal:
        intervals = np.interp((correlation_seconds, zoom_seconds), *_SMALL_ANIMAL_INTERVAL_CURVE)
        correlation_seconds, zoom_seconds = intervals.tolist()
    min_correlation = np.interp(correlation_seconds, *_MIN_CORRELATION_CURVE)
    return float(min_correlation), float(np.interp(zoom_seconds, *_MAX_ZOOM_CURVE))


def to_human_intervals(seconds: Tensor, small_animal: Tensor) -> Tensor:
    """Scale the frame intervals ``seconds`` (B, T) to a human heart's where ``small_animal`` (B,) is true."""
    return torch.where(small_animal[:, None], _interpolate(seconds, *_SMALL_ANIMAL_INTERVAL_CURVE), seconds)


def is_same_scene(correlation: Tensor, seconds: Tensor) -> Tensor:
    """Return whether images that are ``seconds`` apart and have this ``correlation`` show one scene."""
    return correlation > _interpolate(seconds, *_MIN_CORRELATION_CURVE)


def is_zoom(zoom: Tensor, seconds: Tensor) -> Tensor:
    """Return whether the depth changed between images that are ``seconds`` apart."""
    return zoom > _interpolate(seconds, *_MAX_ZOOM_CURVE)
