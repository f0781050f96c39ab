"""Dense registration of pairs of images."""

from dataclasses import dataclass, replace
from typing import Unpack

import torch
from torch import Tensor

from echotorch.core.errors import InputError
from echotorch.core.validation import Values, as_fields, as_images, as_weights, to_float, to_numeric_tensor
from echotorch.motion.methods import RegistrationOptions, configure_method
from echotorch_kernels import fields


@dataclass(frozen=True, eq=False)
class Registration:
    """Displacement fields with ``fixed(p) ~ moving(p + u(p))``. A single field broadcasts over any batch.

    Attributes:
        displacement: u, (B, 2, H, W) in pixels, x first.
        method: the name of the method that estimated it.
    """

    displacement: Tensor
    method: str = "given"

    def __post_init__(self) -> None:
        vars(self)["displacement"] = as_fields(
            "displacement", to_numeric_tensor("displacement", self.displacement)
        )

    def _expand_to_batch(self, name: str, batch: Tensor, grid: bool = True) -> Tensor:
        """Return one field for each item of ``batch``. With ``grid``, their H and W must match too."""
        count, _, *size = self.displacement.shape
        if count not in (1, len(batch)) or (grid and list(batch.shape[-2:]) != size):
            raise InputError(
                f"{name} of shape {tuple(batch.shape)} do not suit {count} fields of {tuple(size)}"
            )
        return self.displacement.expand(len(batch), -1, -1, -1)

    def warp(self, images: Values) -> Tensor:
        """Resample moving ``images``, in any layout of `register`, on the fixed grid; zero outside."""
        values = to_numeric_tensor("images", images, self.displacement.device)
        batch = as_images("images", values).to(self.displacement.dtype)
        return fields.warp(batch, self._expand_to_batch("images", batch)).view(values.shape)

    def warp_labels(self, labels: Values) -> Tensor:
        """Apply `warp` to ``labels`` (H, W) or (B, H, W), with nearest-neighbour interpolation."""
        values = to_numeric_tensor("labels", labels, self.displacement.device)
        batch = as_images("labels", values).flatten(0, 1)
        return fields.warp_labels(batch, self._expand_to_batch("labels", batch)).view(values.shape)

    def carry(self, points: Values) -> Tensor:
        """Transform ``points`` (P, 2) or (B, P, 2) of the fixed image to the moving image."""
        values = to_numeric_tensor("points", points).to(self.displacement)
        if values.ndim not in (2, 3) or values.shape[-1] != 2:
            raise InputError(f"points must be (P, 2) or (B, P, 2), not {tuple(values.shape)}")
        batch = values.expand(len(self.displacement), -1, -1) if values.ndim == 2 else values
        transformed = fields.carry(batch, self._expand_to_batch("points", batch, grid=False))
        return transformed[0] if values.ndim == 2 and len(transformed) == 1 else transformed

    def inverse(self) -> "Registration":
        """Return the fields with fixed and moving exchanged. They are exact inverses where nothing folds."""
        return replace(self, displacement=fields.invert(self.displacement))

    def then(self, following: "Registration") -> "Registration":
        """Compose ``register(a, b)`` with ``following``, ``register(b, c)``, into fields from a to c."""
        first = (
            self._expand_to_batch("fields", following.displacement)
            if len(self.displacement) == 1
            else self.displacement
        )
        return replace(
            self, displacement=fields.compose(first, following._expand_to_batch("fields", first).to(first))
        )

    def jacobian_determinant(self) -> Tensor:
        """Return the local area ratio, (B, H, W). Where it is not positive, the field folds."""
        return fields.jacobian_determinant(self.displacement)


def register(
    fixed: Values,
    moving: Values,
    method: str = "variational",
    *,
    mask: Values | None = None,
    **options: Unpack[RegistrationOptions],
) -> Registration:
    """Estimate the displacement field that aligns each moving image with its fixed image.

    Args:
        fixed: (H, W), (B, H, W) or (B, C, H, W), of any real type and range.
        moving: of the same shape and intensity scale.
        method: a key of `methods.METHODS`. The default is the most accurate on echo.
        mask: the weights of the pixels of ``fixed``, (H, W) or (B, H, W).
        options: see `methods.RegistrationOptions`.

    Returns:
        The fields (B, 2, H, W) in pixels, with methods to warp images and transform points.

    Examples:
        >>> frames = et.simulate("4ch", frames=8, size=(96, 128)).cine.frames
        >>> result = et.register(frames[:3], frames[1:4])
        >>> result.displacement.shape, result.warp(frames[1:4]).shape
        (torch.Size([3, 2, 96, 128]), torch.Size([3, 96, 128]))
    """
    fixed_batch = as_images("fixed", to_float(to_numeric_tensor("fixed", fixed)))
    moving_batch = as_images("moving", to_numeric_tensor("moving", moving, fixed_batch.device))
    # uint8 lookups are faster
    moving_batch = moving_batch if moving_batch.dtype == torch.uint8 else moving_batch.to(fixed_batch)
    if fixed_batch.shape != moving_batch.shape:
        raise InputError(
            f"fixed and moving must be equal in shape, "
            f"not {tuple(fixed_batch.shape)} and {tuple(moving_batch.shape)}"
        )
    settings, _, features, run = configure_method(method, options, fixed_batch.shape[2:])
    weights = None if mask is None else as_weights(mask, fixed_batch)
    if features is None:
        return Registration(run(fixed_batch, moving_batch, settings, weights), method)
    if fixed_batch.shape[1] != 1:
        raise InputError(f"method {method!r} takes one channel, not {fixed_batch.shape[1]}")
    if torch.is_grad_enabled() and (fixed_batch.requires_grad or moving_batch.requires_grad):
        raise InputError(f"method {method!r} has no gradient: detach the images, or use another method")
    displacements = []
    for index in range(len(fixed_batch)):  # features are specific to a pair, and many times its size
        first, second = features(torch.stack([fixed_batch[index], moving_batch[index]]), options).split(1)
        displacements.append(run(first, second, settings, None if weights is None else weights[index, None]))
    return Registration(torch.cat(displacements), method)
