"""The settings, pyramid levels and stopping rule that `demons` and `variational` share."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from echotorch_kernels.chunks import chunk_count, part_count, split
from echotorch_kernels.forces import THIRION, Force
from echotorch_kernels.precision import full_precision
from echotorch_kernels.runner import requires_gradient, run_batched, uses_graphs

_Register = Callable[..., None]
# Pixels times channels of the pairs that are registered together.
_CPU_GROUP_ELEMENTS, _ACCELERATOR_GROUP_ELEMENTS = 2**21, 2**26


class Variant(NamedTuple):
    """The settings of a registration. Lengths are in the pixels of each level.

    Attributes:
        force: the update rule of `demons`.
        iterations: the maximum on each level, finest first.
        sigma: the smoothing of the field (diffusion).
        fluid: the smoothing of each update.
        window: the sigma of the force's window, if it has one.
        diffeomorphic: compose the field with the update's exponential, instead of adding the update.
        tolerance: a pair leaves a level once the RMS change of its field stays under this.
        stiffness: multiplies the prior of `variational`.
        patience: the number of consecutive iterations that must be under ``tolerance``.
    """

    force: Force = THIRION
    iterations: tuple[int, ...] = (50,)
    sigma: float = 1.5
    fluid: float = 0.0
    window: float = 0.0
    diffeomorphic: bool = False
    tolerance: float = 0.0
    stiffness: float = 1.0
    patience: int = 3


def pyramid(
    chunks: list[Tensor], halve: Callable[[Tensor], Tensor], count: int, channels: int
) -> list[list[Tensor]]:
    """Return the chunks of each pyramid level, finest first. Smaller images go in larger chunks.

    Args:
        chunks: the finest level, each (b, C, H, W).
        halve: downsamples a chunk by 2.
        count: the number of levels.
        channels: how many leading channels count towards the chunk size.

    Examples:
        >>> levels = pyramid([torch.ones(1, 1, 8, 8)], lambda images: images[..., ::2, ::2], 2, channels=1)
        >>> levels[1][0].shape
        torch.Size([1, 1, 4, 4])
    """
    levels = [chunks]
    for _ in range(count - 1):
        images = torch.cat([halve(chunk) for chunk in levels[-1]])
        levels.append(list(images.tensor_split(chunk_count(len(images), images[0, :channels]))))
    return levels


def _register_group(
    register: _Register, settings: Variant, fixed: Tensor, moving: Tensor, mask: Tensor | None
) -> Tensor:
    fields = fixed.new_empty(len(fixed), 2, *fixed.shape[2:])
    register(settings, fixed, moving, mask, fields)
    return fields


def in_groups(
    register: _Register, fixed: Tensor, moving: Tensor, mask: Tensor | None, settings: Variant | None = None
) -> Tensor:
    """Return the fields (B, 2, H, W) that ``register(fixed, moving, mask, out)`` writes to ``out``.

    It is called for a bounded number of pairs at a time. Any ``settings`` are passed as its first argument,
    and declare that it depends on its arguments alone, so that the engine's runner may replay it.

    Examples:
        >>> images = torch.ones(3, 1, 4, 5)
        >>> in_groups(lambda fixed, moving, mask, out: out.zero_(), images, images, None).shape
        torch.Size([3, 2, 4, 5])
    """
    out = fixed.new_empty(len(fixed), 2, *fixed.shape[2:])
    size = (_CPU_GROUP_ELEMENTS if fixed.is_cpu else _ACCELERATOR_GROUP_ELEMENTS) // fixed[0].numel()
    needs_gradient = requires_gradient(fixed, moving, mask)
    with full_precision(), torch.inference_mode(not needs_gradient):
        for *group, fields in split(part_count(len(fixed), size), fixed, moving, mask, out):
            if settings is None:
                register(*group, fields)
            elif uses_graphs(fixed.device) and not needs_gradient:
                fields.copy_(run_batched(_register_group, register, settings, *group))
            else:
                register(settings, *group, fields)
    return out


def iterate(step: Callable[[Tensor], Tensor], field: Tensor, count: int, settings: Variant) -> Tensor:
    """Return ``field`` after up to ``count`` steps. Converged pairs are frozen, so batching has no effect.

    Args:
        step: returns the next field.
        field: the initial field, (B, 2, H, W).
        count: the maximum number of steps.
        settings: provides the stopping rule.

    Examples:
        >>> iterate(lambda field: field / 2, torch.ones(1, 2, 1, 1), 3, Variant()).flatten()
        tensor([0.1250, 0.1250])
    """
    tolerance, required_steps = settings.tolerance, settings.patience
    converged_steps = field.new_zeros(len(field), 1, 1, 1)
    for iteration in range(count):
        updated = step(field)
        if tolerance and iteration >= required_steps:
            updated = torch.where(converged_steps < required_steps, updated, field)
        if tolerance and iteration < count - 1:
            change = torch.linalg.vector_norm(updated - field, dim=(1, 2, 3), keepdim=True)
            converged_steps = (converged_steps + 1) * (
                change < tolerance * (field.shape[2] * field.shape[3]) ** 0.5
            )
            if field.is_cpu and converged_steps.min().item() >= required_steps:
                return updated
        field = updated
    return field
