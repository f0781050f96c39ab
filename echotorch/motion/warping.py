"""Public wrappers of the engine's warps, with argument validation."""

import torch
from torch import Tensor

from echotorch.core.errors import InputError
from echotorch.core.validation import Values, validate_shape
from echotorch_kernels import image_alignment, similarity, tps
from echotorch_kernels.precision import full_precision

_MAX_LANDMARK_COUNT = 4096


def tps_warp(images: Values, source: Values, target: Values) -> Tensor:
    """Warp images by thin-plate splines, so that ``out(source) = images(target)``.

    Args:
        images: (B, C, H, W). Beyond their edges they are zero.
        source: landmarks in the result, (P, 2) as (x, y) in pixels.
        target: the same landmarks in each image, (B, P, 2).

    Returns:
        The warped images, (B, C, H, W).

    Examples:
        >>> loop = et.simulate("4ch", frames=4, size=(96, 128))
        >>> stabilised = et.tps_warp(loop.cine.frames[:, None], loop.endocardium[0], loop.endocardium)
        >>> stabilised.shape
        torch.Size([4, 1, 96, 128])
    """
    pixels = validate_shape("images", images, *"BCHW")
    fixed = validate_shape("source", source, "P", 2, device=pixels.device)
    moved = validate_shape("target", target, len(pixels), *fixed.shape, device=pixels.device)
    if len(fixed) > _MAX_LANDMARK_COUNT:
        raise InputError(f"{len(fixed)} landmarks is over the limit of {_MAX_LANDMARK_COUNT}")
    with full_precision():
        return tps.warp(pixels, fixed, moved)


def align_similarity(fixed: Values, moving: Values, precise: bool = False) -> Tensor:
    """Find the rotation, scale and shift that bring each moving image onto its fixed one.

    Args:
        fixed: (B, H, W).
        moving: of the same shape.
        precise: finish at full resolution, and not at about 64 pixels a side.

    Returns:
        Matrices (B, 2, 3) with ``fixed(p) ~ moving(matrix @ (x, y, 1))``.

    Examples:
        >>> frames = et.read_cine("loop.dcm").frames[:1]
        >>> matrices = et.align_similarity(frames[..., 3:], frames[..., :-3])
        >>> round(float(matrices[0, 0, 2]))  # the shift in x
        3
    """
    reference = validate_shape("fixed", fixed, *"BHW")
    images = validate_shape("moving", moving, *reference.shape, device=reference.device).to(reference.dtype)
    if min(images.shape[1:]) < 16:
        raise InputError(f"images need 16 pixels a side or more, not {images.shape[2]} x {images.shape[1]}")
    reduction = 1 if precise else 2 ** max((min(images.shape[1:]) // 48).bit_length() - 1, 0)
    parameters = image_alignment.align_similarity(reference[:, None], images[:, None], reduction)
    return torch.cat([similarity.matrix(parameters), parameters[:, 2:, None]], dim=2)
