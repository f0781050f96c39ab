"""Registration error measures (Gondle 6.6).

Each returns (B,). Images and labels are (H, W), (B, H, W) or (B, C, H, W), and fields are (B, 2, H, W). An
optional ``mask`` (H, W) or (B, H, W) weights the pixels.
"""

from collections.abc import Callable

import torch
from torch import Tensor

from echotorch.core.errors import InputError
from echotorch.core.validation import Values, as_fields, as_images, as_weights, to_float, to_numeric_tensor


def _validate_pair(
    first: Values, second: Values, layout: Callable[[str, Tensor], Tensor]
) -> tuple[Tensor, Tensor]:
    a, b = (
        layout("a measure's argument", to_float(to_numeric_tensor("a measure's argument", x)))
        for x in (first, second)
    )
    if a.shape != b.shape:
        raise InputError(f"a measure needs equal shapes, not {tuple(a.shape)} and {tuple(b.shape)}")
    return a, b.to(a)


def _compute_masked_mean(values: Tensor, mask: Values | None) -> Tensor:
    if mask is None:
        return values.mean((1, 2, 3))
    weights = as_weights(mask, values)
    return (values * weights).mean((1, 2, 3)) / weights.mean((1, 2, 3))


def _compute_magnitude(field: Tensor) -> Tensor:
    # The derivative of sqrt is infinite at zero; `relu` zeroes the gradient there.
    return (field[:, :1].square() + field[:, 1:].square()).relu().sqrt()


def ssd(fixed: Values, warped: Values, mask: Values | None = None) -> Tensor:
    """Return the mean squared difference (B,) between the images ``fixed`` and ``warped``."""
    return _compute_masked_mean(torch.sub(*_validate_pair(fixed, warped, as_images)).square(), mask)


def end_point_error(found: Values, truth: Values, mask: Values | None = None) -> Tensor:
    """Return the mean distance (B,) between the vectors of the fields ``found`` and ``truth``, in pixels."""
    return _compute_masked_mean(_compute_magnitude(torch.sub(*_validate_pair(found, truth, as_fields))), mask)


def mddf(found: Values, truth: Values, mask: Values | None = None) -> Tensor:
    """Return the mean absolute difference (B,) between the vector lengths of two fields, in pixels."""
    a, b = _validate_pair(found, truth, as_fields)
    return _compute_masked_mean((_compute_magnitude(a) - _compute_magnitude(b)).abs(), mask)


def rddf(found: Values, truth: Values, mask: Values | None = None) -> Tensor:
    """Return the mean angle (B,) between the vectors of two fields, in degrees. A zero vector has angle 0."""
    a, b = _validate_pair(found, truth, as_fields)
    cross, dot = a[:, :1] * b[:, 1:] - a[:, 1:] * b[:, :1], (a * b).sum(1, keepdim=True)
    return _compute_masked_mean(cross.abs().atan2(dot + 1e-30).rad2deg(), mask)


def dice(found: Values, truth: Values, label: int = 1) -> Tensor:
    """Return the Dice overlap (B,) of ``label`` in two label images. It is 1 if neither has the label."""
    a, b = (labels == label for labels in _validate_pair(found, truth, as_images))
    total = a.sum((1, 2, 3)) + b.sum((1, 2, 3))
    return torch.where(total > 0, 2 * (a & b).sum((1, 2, 3)) / total, 1)


def misclassification_rate(found: Values, truth: Values, mask: Values | None = None) -> Tensor:
    """Return the fraction (B,) of pixels whose labels differ between ``found`` and ``truth``."""
    return _compute_masked_mean(torch.ne(*_validate_pair(found, truth, as_images)).float(), mask)
