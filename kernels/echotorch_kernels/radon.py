"""Radon descriptors: the energy of a patch's smoothed projection at each angle (Gondle, 5.3).

A projection is linear in the patch, so the descriptor is a filter bank, squared and summed. The bank is
truncated to a few profiles per angle, and has two symmetries: a 180-degree rotation reverses a projection,
and a reflection swaps the angles ``a`` and ``180 - a``. So each patch is folded into four parts, even or odd
in x and in y, and each part is multiplied by a quarter-size bank for half of the angles.
"""

import math
from functools import lru_cache
from itertools import pairwise

import torch
from torch import Tensor

from echotorch_kernels.compilation import compilable
from echotorch_kernels.graphs import retain
from echotorch_kernels.precision import full_precision

TOLERANCE = 0.002
_CORRELATION = 0.95  # of neighbouring pixels in a typical patch

# Filter responses per chunk: within one CPU thread's cache, or enough to saturate an accelerator.
_CPU_RESPONSES, _ACCELERATOR_RESPONSES = 1 << 20, 1 << 27


# The filters (profiles, A, pixels) of a patch's four folded parts, at ``2 * x + y`` for parities x and y.
Bank = tuple[Tensor, ...]


def _compute_projections(side: int, angles: int, smoothing: int) -> Tensor:
    """Return smoothed ray sums of bilinear samples on a centred window, (angles // 2 + 1, bins, S, S)."""
    half = math.ceil(math.sqrt(2) * side) // 2
    bins, window = (torch.arange(-n, n + 1, dtype=torch.float64, device="cpu") for n in (half, side // 2))
    across, along = bins[:, None], bins
    angle = torch.arange(angles // 2 + 1, device="cpu").to(bins)[:, None, None] * (math.pi / angles)
    x, y = angle.cos() * across + angle.sin() * along, angle.cos() * along - angle.sin() * across
    columns, rows = ((1 - (coordinate[..., None] - window).abs()).clamp(min=0) for coordinate in (x, y))
    mean = ((bins[:, None] - bins).abs() <= smoothing // 2).to(bins) / smoothing
    return torch.einsum("sb,abyx->asyx", mean, rows.mT @ columns)


def _fold_rows(lines: Tensor) -> tuple[Tensor, Tensor]:
    """Return the sums and differences of the rows of ``lines`` (N, side, W) mirrored about ``side // 2``."""
    rows, half = lines.unbind(1), lines.shape[1] // 2
    # An even side lacks the last row.
    padding = [] if len(rows) % 2 else [torch.zeros_like(rows[0])]
    mirrored = torch.stack([*padding, *reversed(rows[half:])], 1)
    odd = lines[:, :half] - mirrored[:, :half]
    return mirrored.add_(lines[:, : half + 1]), odd


def _make_fold_matrices(size: int) -> tuple[Tensor, Tensor]:
    """Return `_fold_rows` as two matrices with orthogonal rows, for an odd ``size``."""
    even, odd = _fold_rows(torch.eye(size, dtype=torch.float64, device="cpu")[None])
    return even[0], odd[0]


def _select_dominant_profiles(projections: Tensor, side: int, tolerance: float) -> list[Tensor]:
    """Return the even and odd profiles, each (A, R, S, S), that hold most of a typical patch's energy."""
    pixels = torch.arange(projections.shape[2], device="cpu").to(projections)
    within = (torch.maximum(pixels[:, None], pixels) < side).to(pixels)
    covariance = (within + within.flip(0, 1)) * _CORRELATION ** (pixels[:, None] - pixels).abs()
    energy = ((covariance @ projections @ covariance) * projections).sum((1, 2, 3))[:, None]
    dominant = []
    for fold in _make_fold_matrices(projections.shape[1]):
        profiles = torch.einsum("rb,abyx->aryx", fold / fold.norm(dim=1, keepdim=True), projections)
        gram = torch.einsum("aryx,asyx->ars", covariance @ profiles @ covariance, profiles)
        eigenvalues, eigenvectors = torch.linalg.eigh(gram)
        dropped_count = int((eigenvalues.abs().cumsum(1) < tolerance / 2 * energy).sum(1).min())
        kept = eigenvectors[..., min(dropped_count, len(fold) - 1) :]
        dominant.append(torch.einsum("ars,aryx->asyx", kept, profiles))
    return dominant


@lru_cache(maxsize=16)
@torch.inference_mode(False)
def filter_bank(
    side: int, angles: int, smoothing: int, tolerance: float, dtype: torch.dtype, device: torch.device
) -> Bank:
    """Return the filters of `descriptors`. They are cached and shared, and must not be modified.

    Args:
        side: as for `descriptors`, as are ``angles``, ``smoothing`` and ``tolerance``.
        dtype: the dtype of the filters.
        device: the device of the filters.

    Examples:
        >>> len(filter_bank(4, 6, 3, 0.0, torch.float32, torch.device("cpu")))
        4
    """
    projections = _compute_projections(side, angles, smoothing)
    profiles = _select_dominant_profiles(projections, side, tolerance)
    folds = [fold / fold.square().sum(1, keepdim=True) for fold in _make_fold_matrices(projections.shape[2])]
    filters = (
        (folds[y] @ profiles[x ^ y] @ folds[x].T).transpose(0, 1).flatten(2) for x in (0, 1) for y in (0, 1)
    )
    return tuple(part.to(device, dtype).contiguous() for part in filters)


def _reflect(index: Tensor, size: int) -> Tensor:
    """Any index, mirrored into ``range(size)`` about the centres of the edge pixels."""
    period = max(2 * size - 2, 1)
    return torch.minimum(index % period, -index % period)


def _compute_responses(lines: Tensor, bank: Bank, step: int) -> list[Tensor]:
    """Return the response (R, profiles, A * W) of each of the bank's four parts.

    Args:
        lines: rows of patches, (L, side, W). A patch is ``side`` consecutive lines.
        step: the number of lines from one patch to the next.
    """
    side, width = lines.shape[1:]
    responses = []
    for x, across in enumerate(_fold_rows(lines)):
        patches = across.flatten(1).unfold(0, side, step).mT
        for part, filters in zip(_fold_rows(patches), bank[2 * x : 2 * x + 2], strict=True):
            products = torch.bmm(
                filters.flatten(0, 1).expand(len(part), -1, -1), part.reshape(len(part), -1, width)
            )
            responses.append(products.view(len(part), len(filters), -1))
    return responses


@compilable
def _compute_energies(responses: list[Tensor]) -> tuple[Tensor, Tensor]:
    """Return descriptors at the first half of the angles and at their mirror images: sums of (u +- v)^2."""
    both_even, odd_in_y, odd_in_x, both_odd = (part.unbind(1) for part in responses)
    (u, v), *others = zip(both_even + odd_in_y, both_odd + odd_in_x, strict=True)
    power, cross = (u * u).addcmul_(v, v), u * v
    for u, v in others:
        power.addcmul_(u, u).addcmul_(v, v)
        cross.addcmul_(u, v)
    return power.add(cross, alpha=2).clamp_(min=0), power.sub_(cross, alpha=2).clamp_(min=0)


def _write_descriptors(out: Tensor, lines: Tensor, bank: Bank, step: int) -> None:
    """Write the descriptors of the patches in ``lines`` into ``out`` (R, K, ...)."""
    with full_precision():
        halves = _compute_energies(_compute_responses(lines, bank, step))
    first, mirrored = (half.view(len(out), -1, *out.shape[2:]) for half in halves)
    count = first.shape[1]
    out[:, :count] = first
    out[:, count:] = mirrored[:, 1 : out.shape[1] - count + 1].flip(1)


def _get_chunk_size(bank: Bank) -> int:
    budget = _CPU_RESPONSES * torch.get_num_threads() if bank[0].is_cpu else _ACCELERATOR_RESPONSES
    return max(budget // sum(part.shape[0] * part.shape[1] for part in bank), 1)


def descriptors(
    images: Tensor, side: int = 10, angles: int = 37, smoothing: int = 5, tolerance: float = TOLERANCE
) -> Tensor:
    """Compute the Radon descriptor of the patch around every pixel.

    Args:
        images: (B, H, W).
        side: the patch size, 2 or more. It starts ``side // 2`` before the pixel; borders are reflected.
        angles: K, evenly over [0, 180) degrees. The first sums the patch's columns.
        smoothing: the odd width of the moving average along each projection.
        tolerance: the fraction of a typical patch's energy that the bank may drop; 0 is exact.

    Returns:
        (B, K, H, W).

    Examples:
        >>> descriptors(torch.rand(2, 16, 20), side=4, angles=6).shape
        torch.Size([2, 6, 16, 20])
    """
    bank = retain(filter_bank(side, angles, smoothing, tolerance, images.dtype, images.device))
    return filtered(images, bank, side, angles)


def filtered(images: Tensor, bank: Bank, side: int, angles: int) -> Tensor:
    """Compute `descriptors` with a given `filter_bank`, which a traced program can hold as a buffer.

    Args:
        images: (B, H, W).
        bank: from `filter_bank`.
        side: the patch size of ``bank``.
        angles: the number K of angles of ``bank``.

    Returns:
        (B, K, H, W).

    Examples:
        >>> bank = filter_bank(4, 6, 3, 0.0, torch.float32, torch.device("cpu"))
        >>> filtered(torch.rand(2, 16, 20), bank, 4, 6).shape
        torch.Size([2, 6, 16, 20])
    """
    batch, height, width = images.shape
    rows, columns = (
        _reflect(torch.arange(size + side - 1, device=images.device) - side // 2, size)
        for size in (height, width)
    )

    def fill(out: Tensor, group: Tensor, bands: int) -> Tensor:
        padded = group.index_select(1, rows).index_select(2, columns)
        lines = padded.unfold(2, side, 1).permute(1, 3, 0, 2)  # the group's images, side by side
        for top, end in pairwise(height * n // bands for n in range(bands + 1)):
            part = lines[top : end + side - 1].contiguous().flatten(2)
            _write_descriptors(out[:, :, top:end].permute(2, 1, 0, 3), part, bank, 1)
        return out

    out = images.new_empty(batch, angles, height, width)
    if torch.compiler.is_compiling():
        return fill(out, images, 1)
    band = max(_get_chunk_size(bank) // width, 2)  # a single row would trigger a recompilation
    bands, group = max(height // band, 1), max(band // height, 1)
    for first in range(0, batch, group):
        fill(out[first : first + group], images[first : first + group], bands)
    return out


def descriptors_at(
    images: Tensor,
    points: Tensor,
    side: int = 10,
    angles: int = 37,
    smoothing: int = 5,
    tolerance: float = TOLERANCE,
) -> Tensor:
    """Compute `descriptors` only at the pixels nearest to ``points``.

    Args:
        images: (B, H, W).
        points: (B, P, 2).
        side: as for `descriptors`.
        angles: K, as for `descriptors`.
        smoothing: as for `descriptors`.
        tolerance: as for `descriptors`.

    Returns:
        (B, K, P).

    Examples:
        >>> descriptors_at(torch.rand(1, 16, 20), torch.tensor([[[5.0, 9]]]), side=4, angles=6).shape
        torch.Size([1, 6, 1])
    """
    batch, height, width = images.shape
    bank = retain(filter_bank(side, angles, smoothing, tolerance, images.dtype, images.device))
    offsets = torch.arange(side, device=images.device)[:, None] - side // 2
    out = images.new_empty(batch, angles, points.shape[1])
    count = _get_chunk_size(bank)
    group = max(count // max(points.shape[1], 1), 1)
    for first in range(0, batch, group):
        batch_slice = slice(first, first + group)
        for start in range(0, points.shape[1], count):
            x, y = points[batch_slice, None, start : start + count].round().long().unbind(-1)
            index = _reflect(y + offsets, height)[:, :, None] * width + _reflect(x + offsets, width)[:, None]
            patches = images[batch_slice].flatten(1).gather(1, index.flatten(1)).view(index.shape)
            _write_descriptors(out[batch_slice, :, start : start + count], patches.flatten(0, 1), bank, side)
    return out
