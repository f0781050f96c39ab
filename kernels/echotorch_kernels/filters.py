"""Blurring and downsampling of images (..., H, W)."""

from functools import reduce

from torch import Tensor

from echotorch_kernels.stencils import gaussian_taps, smooth


def blur(images: Tensor, sigma: float, stride: int = 1, radius: int | None = None) -> Tensor:
    """Smooth by a Gaussian, which is renormalised at the edges.

    Args:
        images: (..., H, W).
        sigma: in pixels.
        stride: the downsampling factor.
        radius: where the Gaussian is truncated; by default at 4 sigma.

    Returns:
        (..., H // stride, W // stride).

    Examples:
        >>> blur(torch.ones(3, 8, 12), 2.0, stride=2).shape
        torch.Size([3, 4, 6])
    """
    return smooth(images, gaussian_taps(sigma, stride, radius), stride, "renormalise")


def _sum_tensors(parts: list[Tensor]) -> Tensor:
    return reduce(Tensor.add_, parts[2:], parts[0] + parts[1]) if len(parts) > 1 else parts[0]


def block_means(images: Tensor, side: int) -> Tensor:
    """Return the mean of each complete, non-overlapping block. This needs no weights, and traces at any size.

    Args:
        images: (..., H, W).
        side: the side of a block in pixels.

    Returns:
        (..., H // side, W // side).

    Examples:
        >>> block_means(torch.arange(8.0).view(2, 4), 2)
        tensor([[2.5000, 4.5000]])
    """
    height, width = images.shape[-2] // side, images.shape[-1] // side
    rows = _sum_tensors([images[..., start : height * side : side, :] for start in range(side)])
    return _sum_tensors([rows[..., start : width * side : side] for start in range(side)]) / side**2


def pyramid(images: Tensor, levels: int, sigma: float = 1.5) -> list[Tensor]:
    """Build a Gaussian pyramid by repeated blurring and halving.

    Args:
        images: (..., H, W).
        levels: the number of levels, including ``images`` itself.
        sigma: of the blur before each halving.

    Returns:
        The levels, finest first. Point ``p`` of the finest is at ``(p + 0.5) / 2**level - 0.5`` on another.

    Examples:
        >>> [tuple(level.shape) for level in pyramid(torch.ones(16, 24), 3)]
        [(16, 24), (8, 12), (4, 6)]
    """
    result = [images]
    for _ in range(levels - 1):
        result.append(blur(result[-1], sigma, stride=2))
    return result
