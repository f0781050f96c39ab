"""Stencils on images (..., H, W): smoothing by given taps, and differences.

Every smoothing is `smooth` with its own taps. Along each axis that is a banded matrix, which eager code
multiplies block by block, so the cost is linear in the pixel count. Compiled code instead sums shifted
copies, which fuse with neighbouring operations, if the taps are few and symmetric and the stride is 1 or that
of a halving blur.
"""

import math
from functools import lru_cache, partial, reduce
from typing import Literal

import torch
from torch import Tensor
from torch.nn.functional import pad

from echotorch_kernels.compilation import compilable, fuses
from echotorch_kernels.graphs import retain

Weights = tuple[float, ...]
Edge = Literal["repeat", "renormalise"]

_MAX_DENSE_SIDE = 192  # pixels; up to this size, one dense product is faster than blocks
# From this size, blocks are faster on a CPU for sides half as long, if the filter is short.
_MIN_BLOCKED_PIXELS = 2**16
_MAX_SHORT_FILTER_TAPS = 33
_BLOCK_WIDTH, _BLOCK_HEIGHT = 16, 8  # output pixels per block


@lru_cache(64)
def _compute_discrete_gaussian(sigma: float) -> list[float]:
    angles = torch.linspace(0, torch.pi, 8 * int(sigma) + 32, dtype=torch.float64, device="cpu")
    side = torch.fft.irfft((sigma**2 * (angles.cos() - 1)).exp())[: len(angles)]
    half: list[float] = side[: 1 + max(int((2 * side.cumsum(0) - side[0] < 0.9).sum()), 1)].tolist()
    return half[:0:-1] + half


def gaussian_taps(
    sigma: float, stride: int = 1, radius: float | None = None, discrete: bool = False
) -> Weights:
    """Return the weights of a Gaussian, which sum to one.

    Args:
        sigma: in pixels. Zero gives no smoothing.
        stride: the stride of `smooth`. An even one puts the centre between two pixels.
        radius: where the Gaussian is truncated; by default at 4 sigma.
        discrete: return Lindeberg's discrete Gaussian, truncated at 90% of its mass, as in ITK's demons. It
            needs a stride of 1.

    Examples:
        >>> [round(tap, 2) for tap in gaussian_taps(1.0, radius=1)]
        [0.27, 0.45, 0.27]
    """
    if not sigma:
        return (1 / stride,) * stride
    if discrete:
        weights = _compute_discrete_gaussian(sigma)
    else:
        cutoff, centre = (radius or 4 * sigma) + 0.5, (stride - 1) / 2
        margin = max(math.floor(cutoff - centre), 0)
        offsets = [abs(position - centre) for position in range(-margin, stride + margin)]
        weights = [math.exp(-0.5 * min(offset / sigma, 8) ** 2) * (offset <= cutoff) for offset in offsets]
    total = sum(weights)
    return tuple(weight / total for weight in weights)


def _build_filter_matrix(
    size: int, taps: Weights, stride: int, edge: Edge, dtype: torch.dtype, device: torch.device
) -> Tensor:
    """Return `smooth` on a line of ``size`` pixels as a matrix (N, size)."""
    starts = torch.arange(max(size // stride, 1), device=device) * stride - (len(taps) - stride) // 2
    indices = starts[:, None] + torch.arange(len(taps), device=device)
    clamped = indices.clamp(0, size - 1)
    weights = torch.tensor(taps, dtype=dtype, device=device) * ((indices == clamped) | (edge == "repeat"))
    matrix = weights.new_zeros(len(starts), size)
    return matrix.scatter_add(1, clamped, weights / weights.sum(1, keepdim=True))


_build_cached_filter_matrix = lru_cache(256)(torch.inference_mode(False)(_build_filter_matrix))


def _get_filter_matrix(size: int, taps: Weights, stride: int, edge: Edge, like: Tensor) -> Tensor:
    make = _build_filter_matrix if torch.compiler.is_compiling() else _build_cached_filter_matrix
    return retain(make(size, taps, stride, edge, like.dtype, like.device))


def _multiply_into(out: Tensor, weights: Tensor, lines: Tensor, step: int) -> None:
    """Write ``weights @ lines`` into ``out`` (B, N, L). ``lines`` start ``step`` apart in memory."""
    if out.shape[2] > 1:
        out.baddbmm_(weights.expand(len(out), -1, -1), lines, beta=0)
        return
    # BLAS does not accept overlapping rows, and torch would copy them.
    for index, (part, weight_part) in enumerate(
        zip(lines[..., 0].split(step, 1), weights.split(step, 1), strict=True)
    ):
        out[..., 0].addmm_(part, weight_part.T, beta=min(index, 1))


def _filter_in_blocks(lines: Tensor, taps: Weights, stride: int, edge: Edge, block: int) -> Tensor:
    """Filter ``lines`` (B, N, L) along N.

    All inner blocks have the same weights, so the batch is filtered as one long line. The ends are then
    overwritten, using the weights of a short line with the same boundary.
    """
    size, margin = lines.shape[1], (len(taps) - stride) // 2
    border, count = -(-margin // stride), max(size // stride, 1)
    short_size = min((2 * border + block) * stride + size % stride, size)
    weights = _get_filter_matrix(short_size, taps, stride, edge, lines)
    out = lines.new_empty(len(lines), count, lines.shape[2])
    if short_size == size:
        _multiply_into(out, weights, lines, size)
        return out
    start, step = border * stride - margin, block * stride
    windows = lines[:, : count * stride].flatten(0, 1)[start:].unfold(0, step + 2 * margin, step).mT
    inner = out.flatten(0, 1)[border : border + len(windows) * block].view(len(windows), block, -1)
    _multiply_into(inner, weights[border : border + block, start : start + step + 2 * margin], windows, step)
    _multiply_into(out[:, : border + block], weights[: border + block], lines[:, :short_size], short_size)
    _multiply_into(out[:, -border - block :], weights[border:], lines[:, -short_size:], short_size)
    return out


def _smooth_by_matmul(images: Tensor, taps: Weights, stride: int, edge: Edge) -> Tensor:
    *batch, height, width = images.shape
    eager_cpu = images.is_cpu and not torch.compiler.is_compiling()
    prefers_blocks = (
        eager_cpu and images.numel() >= _MIN_BLOCKED_PIXELS and len(taps) <= _MAX_SHORT_FILTER_TAPS
    )
    if (height + width if prefers_blocks else max(height, width)) <= _MAX_DENSE_SIDE or not images.numel():
        vertical, horizontal = (
            _get_filter_matrix(side, taps, stride, edge, images) for side in (height, width)
        )
        return vertical @ (images @ horizontal.T)
    rows = _filter_in_blocks(images.reshape(-1, height, width), taps, stride, edge, _BLOCK_HEIGHT)
    out = _filter_in_blocks(rows.view(-1, width, 1), taps, stride, edge, _BLOCK_WIDTH)
    return out.view(*batch, rows.shape[1], -1)


def _sum_shifted_windows(padded: Tensor, taps: Weights, dim: int, stride: int) -> Tensor:
    """Filter along ``dim``. Each pair of symmetric taps shares one multiplication."""
    windows, half = padded.unfold(dim, len(taps), stride).unbind(-1), len(taps) // 2
    if stride > 1 and dim == -1:  # strided loads are not vectorised, so each phase is stored in a row
        phases, count = torch.stack(padded.unfold(-1, stride, stride).unbind(-1), -2), windows[0].shape[-1]
        windows = tuple(phases[..., n % stride, :].narrow(-1, n // stride, count) for n in range(len(taps)))
    pairs = [(windows[n] + windows[-1 - n]) * taps[n] for n in range(half)]
    return reduce(torch.add, [windows[half] * taps[half]] * (len(taps) % 2) + pairs)


def _filter_flattened_rows(rows: Tensor, taps: Weights, columns: Tensor) -> Tensor:
    """Filter along x with each image flattened to one row. ``rows`` is padded above and below."""
    radius, (height, width) = len(taps) // 2, columns.shape

    def shift_columns(offset: int) -> Tensor:
        run = rows.flatten(-2).narrow(-1, radius * width + offset, height * width)
        return torch.unflatten(run, -1, (height, width))

    left = right = shift_columns(0)
    total = left * taps[radius]
    for offset in range(1, radius + 1):
        left, right = (
            shift_columns(-offset).where(columns >= offset, left),
            shift_columns(offset).where(columns < width - offset, right),
        )
        total = total + (left + right) * taps[radius + offset]
    return total


@partial(compilable, clamped=True)
def _smooth_by_shifted_sums(
    images: Tensor, taps: Weights, edge: Edge, columns: Tensor | None, stride: int = 1
) -> Tensor:
    radius, (height, width) = (len(taps) - stride) // 2, images.shape[-2:]

    def filter_vertically(planes: Tensor, margin: int) -> Tensor:
        indices = torch.arange(-margin, height + margin, device=images.device)
        clamped = indices.clamp(0, height - 1)
        padded = planes.index_select(-2, clamped)
        padded = padded if edge == "repeat" else padded * (indices == clamped)[:, None]
        return _sum_shifted_windows(padded, taps, -2, stride)

    def compute_coverage(size: int) -> Tensor:
        """Return the tap weight inside a line and its reciprocal, stacked so that they are stored."""
        line = _sum_shifted_windows(pad(images.new_ones(size), (radius, radius)), taps, 0, stride)
        return torch.stack([line, line.reciprocal()])

    if columns is not None:
        return _filter_flattened_rows(filter_vertically(images, 2 * radius), taps, columns)
    sides = filter_vertically(torch.cat([images[..., :1], images[..., -1:]], -1), radius)
    sides = sides if edge == "repeat" else torch.zeros_like(sides)
    left, right = (side.expand(*side.shape[:-1], radius) for side in sides.split(1, -1))
    summed = _sum_shifted_windows(
        torch.cat([left, filter_vertically(images, radius), right], -1), taps, -1, stride
    )
    return (
        summed
        if edge == "repeat"
        else summed * compute_coverage(height)[1, :, None] * compute_coverage(width)[1]
    )


def smooth(
    images: Tensor, taps: Weights, stride: int = 1, edge: Edge = "repeat", columns: Tensor | None = None
) -> Tensor:
    """Filter along both axes, at the centre of each ``stride`` x ``stride`` block.

    Args:
        images: (..., H, W).
        taps: weights that sum to one: ``stride`` of them, and equally many more on each side.
        stride: the downsampling factor.
        edge: ``repeat`` the outer pixels, or ``renormalise`` the taps that fall within the image.
        columns: the x of each pixel, (H, W), for repeated edges. With it, the compiled pass along x has no
            row boundaries, and fuses with the loop that uses its result.

    Returns:
        (..., H // stride, W // stride).

    Examples:
        >>> smooth(torch.tensor([[0.0, 4, 0, 8]]), (0.25, 0.5, 0.25))
        tensor([[1., 2., 3., 6.]])
    """
    if len(taps) == 1:
        return images
    is_halving = stride == 2 and edge == "renormalise" and min(images.shape[-2:]) > 1
    if (
        (stride == 1 or is_halving)
        and len(taps) <= _MAX_SHORT_FILTER_TAPS
        and taps == taps[::-1]
        and fuses(images)
    ):
        return _smooth_by_shifted_sums(images, taps, edge, columns, stride)
    return _smooth_by_matmul(images, taps, stride, edge)


def differences(images: Tensor, edge: float = 0.0) -> tuple[Tensor, Tensor]:
    """Return the gradient of images, by central differences.

    Args:
        images: (..., H, W), with H and W at least 2.
        edge: the factor on the one-sided difference at a border pixel: 0 as in ITK, 0.5 as if edges were
            repeated, or 1 as in NumPy.

    Returns:
        The derivatives in x and in y, each (..., H, W).

    Examples:
        >>> differences(torch.tensor([[0.0, 1, 4], [0, 1, 4]]), edge=1)[0][0]
        tensor([1., 2., 3.])
    """

    def differentiate(dim: int) -> Tensor:
        size = images.shape[dim]
        first, last = (images.narrow(dim, n + 1, 1) - images.narrow(dim, n, 1) for n in (0, size - 2))
        inner = images.narrow(dim, 2, size - 2) - images.narrow(dim, 0, size - 2)
        return torch.cat([first * edge, inner.mul_(0.5), last * edge], dim)

    return differentiate(-1), differentiate(-2)
