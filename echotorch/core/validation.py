"""Validation and conversion of user-supplied options and arrays."""

import math
from collections.abc import Callable, Iterable, Sequence
from numbers import Integral, Real
from typing import Any

import numpy as np
import torch
from numpy.typing import ArrayLike, NDArray
from torch import Tensor

from echotorch.core.errors import InputError

Values = ArrayLike | Tensor
Samples = Values | Sequence[Values]  # M shapes, textures or other arrays of equal size
Array = NDArray[np.floating[Any]]


def check_choice(name: str, value: Any, choices: Iterable[str | int]) -> None:
    """Raise `InputError` if ``value``, the option ``name``, is not one of ``choices``."""
    *others, last = allowed = list(choices)
    if not (isinstance(value, str | Real) and value in allowed):
        raise InputError(f"unknown {name} {value!r}: use {', '.join(map(str, others))} or {last}")


def check_range(
    name: str, value: Any, minimum: float, maximum: float = math.inf, integer: bool = False, unit: str = ""
) -> None:
    """Raise `InputError` unless ``value`` is a number from ``minimum`` to ``maximum``, inclusive.

    Args:
        name: the option's name, for the message.
        integer: also reject non-integer types.
        unit: the unit of the limits, for the message.
    """
    is_numeric = isinstance(value, Integral if integer else Real) and not isinstance(value, bool)
    if not (is_numeric and minimum <= value <= maximum):
        kind = "a whole number" if integer else "a number"
        limits = (
            f"of {minimum} or more" if maximum == math.inf else f"from {minimum} to {maximum} {unit}".rstrip()
        )
        raise InputError(f"{name} must be {kind} {limits}, not {value!r}")


def validate_int(name: str, value: Any, minimum: int, maximum: float = math.inf) -> int:
    """Return ``value``, the option ``name``, as an ``int`` from ``minimum`` to ``maximum``."""
    check_range(name, value, minimum, maximum, integer=True)
    return int(value)


def to_numeric_tensor(
    name: str,
    value: Values,
    device: torch.device | None = None,
    sum_function: Callable[[Tensor], Any] = torch.sum,
) -> Tensor:
    """Convert ``value`` to a non-empty tensor of real numbers, keeping its dtype and gradient.

    Only CPU tensors are checked for NaN and infinity, because the check would synchronize a GPU.

    Args:
        name: the argument's name, for error messages.
        device: the device of the result; ``None`` keeps the current one.
        sum_function: sums the tensor for the finiteness check.
    """
    if isinstance(value, Tensor):
        tensor = value
    else:
        try:
            array = np.asarray(value)
            # Torch lacks most operations on wide unsigned types.
            dtype = (
                np.int64 if array.dtype.kind == "u" and array.itemsize > 1 else array.dtype.newbyteorder("=")
            )
            tensor = torch.from_numpy(np.require(array, dtype, ("C", "W")))
        except (TypeError, ValueError):
            raise InputError(
                f"{name} must be an array of real numbers, not this {type(value).__name__}"
            ) from None
    if tensor.is_complex() or not tensor.numel():
        raise InputError(
            f"{name} must hold real numbers, and at least one; its shape is {tuple(tensor.shape)}"
        )
    # A sum is the fastest reduction that propagates NaN and infinity, but large values can overflow it.
    if (
        tensor.is_cpu
        and tensor.is_floating_point()
        and not (math.isfinite(sum_function(tensor.detach())) or tensor.isfinite().all())
    ):
        raise InputError(f"there are NaN or infinite values in {name}")
    return tensor.to(device)


def to_float(tensor: Tensor) -> Tensor:
    """Return ``tensor`` unchanged if it is float64, else as float32."""
    return tensor if tensor.dtype == torch.float64 else tensor.float()


def validate_shape(name: str, value: Values, *shape: int | str, device: torch.device | None = None) -> Tensor:
    """Convert ``value`` to a floating-point tensor on ``device``, and check its shape.

    Args:
        name: the argument's name, for error messages.
        shape: the expected size of each axis. A string matches any size.
    """
    tensor = to_numeric_tensor(name, value, device)
    if tensor.ndim != len(shape) or any(
        isinstance(expected, int) and expected != size
        for expected, size in zip(shape, tensor.shape, strict=True)
    ):
        raise InputError(f"{name} must be ({', '.join(map(str, shape))}), not {tuple(tensor.shape)}")
    return to_float(tensor)


def as_images(name: str, tensor: Tensor) -> Tensor:
    """Reshape ``tensor``, the argument ``name``, from (H, W), (B, H, W) or (B, C, H, W) to (B, C, H, W)."""
    if not 2 <= tensor.ndim <= 4:
        raise InputError(f"{name} must be (H, W), (B, H, W) or (B, C, H, W), not {tuple(tensor.shape)}")
    return tensor if tensor.ndim == 4 else tensor.reshape(-1, 1, *tensor.shape[-2:])


def as_fields(name: str, tensor: Tensor) -> Tensor:
    """Convert ``tensor``, the argument ``name``, from (2, H, W) or (B, 2, H, W) to float (B, 2, H, W)."""
    if tensor.ndim not in (3, 4) or tensor.shape[-3] != 2 or min(tensor.shape[-2:]) < 2:
        raise InputError(f"{name} must be (2, H, W) or (B, 2, H, W), not {tuple(tensor.shape)}")
    return to_float(tensor.reshape(-1, *tensor.shape[-3:]))


def as_weights(mask: Values, like: Tensor) -> Tensor:
    """Convert ``mask`` to weights (B, 1, H, W) of 0 and 1.

    Args:
        mask: (H, W) for the whole batch, or (B, H, W).
        like: images (B, C, H, W) that give the shape, device and precision.
    """
    weights = as_images("mask", to_numeric_tensor("mask", mask, like.device))
    if weights.shape[1:] != (1, *like.shape[2:]) or len(weights) not in (1, len(like)):
        raise InputError(
            f"mask must be {tuple(like.shape[2:])}, once or for each image, not {tuple(weights.shape)}"
        )
    if weights.is_cpu and not weights.flatten(1).any(1).all():
        raise InputError("the mask is empty")
    return (weights != 0).to(to_float(like[:0]).dtype).expand(len(like), -1, -1, -1)


def _to_float_array(name: str, values: Any) -> Array:
    # Torch's threads spin for milliseconds after a sum, which would slow NumPy's matrix products.
    validated = to_numeric_tensor(
        name, values, sum_function=lambda tensor: np.einsum("i->", to_float(tensor).numpy().ravel())
    )
    return to_float(validated).detach().cpu().numpy()


def as_array(name: str, values: Samples) -> Array:
    """Convert ``values``, the argument ``name``, to a finite array: float64 if it is that, else float32."""
    if not (isinstance(values, list | tuple) and values and hasattr(values[0], "__len__")):
        return _to_float_array(name, values)
    parts = [_to_float_array(name, part) for part in values]
    for index, part in enumerate(parts):
        if part.shape != parts[0].shape:
            raise InputError(
                f"{name} must have equal landmark counts and sizes: "
                f"number {index} is {part.shape}, and number 0 is {parts[0].shape}"
            )
    return np.stack(parts)


def as_samples(values: Samples, min_count: int = 2) -> Array:
    """Convert ``values`` to a training set (M, ...) with at least ``min_count`` samples."""
    samples = np.atleast_1d(as_array("the samples", values))
    if len(samples) < min_count:
        raise InputError(f"there are too few samples: {len(samples)}, where {min_count} or more are needed")
    return samples


def as_rows(values: Samples, size: tuple[int, ...]) -> Array:
    """Check that ``values`` is (M, *size), and flatten it to (M, n)."""
    samples = np.atleast_1d(as_array("the samples", values))
    if samples.shape[1:] != size:
        raise InputError(
            f"the model was built on samples of size {size}, so it needs {('M', *size)}, not {samples.shape}"
        )
    return samples.reshape(len(samples), -1)


def as_coefficients(values: Samples, modes: int) -> Array:
    """Convert ``values`` to leading coefficients (M, k), where k is at most ``modes``."""
    coefficients = as_array("the coefficients", values)
    if coefficients.ndim != 2 or coefficients.shape[1] > modes:
        raise InputError(f"the coefficients must be (M, {modes} or fewer), not {coefficients.shape}")
    return coefficients


def validate_mode_count(modes: int | None) -> int | None:
    """Validate ``modes``, the maximum number of modes to keep. ``None`` keeps all."""
    return None if modes is None else validate_int("the number of modes", modes, 1)
