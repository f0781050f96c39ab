"""Radon descriptors of a user's arrays, with argument validation."""

import torch
from torch import Tensor

from echotorch.core.errors import InputError
from echotorch.core.validation import Values, validate_int, validate_shape
from echotorch_kernels import radon


def validate_patch_options(side: object, angles: object, smoothing: object) -> tuple[int, int, int]:
    """Return ``side``, ``angles`` and ``smoothing`` of `radon_descriptors` as validated integers."""
    taps = validate_int("smoothing", smoothing, 1, 63)
    if not taps % 2:
        raise InputError(f"smoothing must be odd, not {taps}")
    return validate_int("side", side, 2, 48), validate_int("angles", angles, 1, 180), taps


def _validate_points(points: Values, images: Tensor) -> Tensor:
    """Return ``points`` as (B, P, 2) on the device of ``images`` (B, H, W)."""
    batch, height, width = images.shape
    positions = validate_shape("points", points, batch, "P", 2, device=images.device)
    if (
        positions.is_cpu
        and ((positions < -0.5) | (positions > positions.new_tensor([width, height]) - 0.5)).any()
    ):
        raise InputError(f"points must be (x, y) inside the images, which are {width} wide and {height} high")
    return positions


def radon_descriptors(
    images: Values,
    points: Values | None = None,
    *,
    side: int = 10,
    angles: int = 37,
    smoothing: int = 5,
    tolerance: float | None = None,
) -> Tensor:
    """The energy of each patch's smoothed Radon projection at each angle (Gondle, 5.3).

    Args:
        images: (B, H, W), reflected at the borders as often as the patch needs.
        points: (B, P, 2) as (x, y). Only the pixels nearest to them are described.
        side: of the patch.
        angles: K, evenly over [0, 180) degrees.
        smoothing: taps of the mean along each projection.
        tolerance: the fraction of a typical patch's energy that may be traded for speed; 0 is exact.
            The default is 0.2%, or 0 for an image with negative values, whose energy can lie in fine
            detail. On a GPU, an explicit value avoids the synchronisation that this check needs.

    Returns:
        (B, K, H, W), or (B, K, P) for points.

    Examples:
        >>> frames = et.read_cine("loop.dcm").frames[:2]
        >>> et.radon_descriptors(frames, angles=12).shape
        torch.Size([2, 12, 240, 320])
    """
    options = validate_patch_options(side, angles, smoothing)
    if tolerance is not None and not (isinstance(tolerance, int | float) and 0 <= tolerance < 1):
        raise InputError(f"tolerance must be at least 0 and under 1, not {tolerance!r}")
    pixels = validate_shape("images", images, *"BHW")
    max_magnitude = torch.finfo(pixels.dtype).max ** 0.5 / (2 * options[0] ** 2)
    if pixels.is_cpu and max(pixels.amax().item(), -pixels.amin().item()) > max_magnitude:
        raise InputError(f"images must stay within {max_magnitude:.0e} of zero, or their energy overflows")
    positions = None if points is None else _validate_points(points, pixels)

    def compute_descriptors(selection: slice | Tensor, energy_tolerance: float) -> Tensor:
        if positions is None:
            return radon.descriptors(pixels[selection], *options, energy_tolerance)
        return radon.descriptors_at(pixels[selection], positions[selection], *options, energy_tolerance)

    if tolerance is not None or pixels.is_meta or not (has_negatives := pixels.amin((1, 2)) < 0).any():
        return compute_descriptors(slice(None), radon.TOLERANCE if tolerance is None else tolerance)
    if has_negatives.all():
        return compute_descriptors(slice(None), 0)
    return compute_descriptors(slice(None), radon.TOLERANCE).index_put_(
        (has_negatives,), compute_descriptors(has_negatives, 0)
    )
