"""Symmetric block-diagonal and block-tridiagonal systems."""

from collections.abc import Callable

import torch
from torch import Tensor
from torch.nn.functional import pad

from echotorch_kernels.compilation import is_statically_true
from echotorch_kernels.constants import constant

Solver = Callable[[Tensor], Tensor]

_STRIDES = tuple(2**power for power in range(10))  # `chains` couples frames up to 1,023 apart


def _interleave(even: Tensor, odd: Tensor) -> Tensor:
    result = even.new_empty(len(even) + len(odd), *even.shape[1:])
    result[::2], result[1::2] = even, odd
    return result


def _invert_by_elimination(blocks: Tensor) -> Tensor:
    """Invert positive-definite ``blocks`` (..., K, K) by Gauss-Jordan elimination, with no row exchanges."""
    size = blocks.shape[-1]
    identity = torch.eye(size, dtype=torch.bool, device=blocks.device)
    augmented = torch.cat([blocks, identity.to(blocks.dtype).expand_as(blocks)], -1)
    for index, is_pivot in enumerate(identity[..., None]):
        row, column = augmented[..., index, None, :], augmented[..., index, None]
        scaled_row = row / row[..., index, None]
        # The pivot's row is replaced and not updated, which would cancel digits under a large pivot.
        augmented = torch.where(is_pivot, scaled_row, augmented.addcmul(column, scaled_row, value=-1))
    return augmented[..., size:]


def _invert_blocks(blocks: Tensor) -> Tensor:
    """On CUDA, torch 2.11 factorises a batch of over 16 with MAGMA, which a graph cannot capture."""
    if blocks.is_cuda:
        return _invert_by_elimination(blocks)
    inverses: Tensor = torch.linalg.inv_ex(blocks).inverse
    return inverses


def factorise(diagonal: Tensor, upper: Tensor | None = None) -> Solver:
    """Return a function that solves a positive-definite system for a right-hand side (T, K).

    Cyclic reduction takes linear work in log2(T) batched rounds. Each solve is then only matrix products.

    Args:
        diagonal: the diagonal blocks, (T, K, K). Without ``upper``, any leading axes are allowed.
        upper: the blocks (t, t + 1), (T - 1, K, K). A zero block separates independent systems.

    Examples:
        >>> solve = factorise(torch.full((2, 1, 1), 2.0), torch.ones(1, 1, 1))
        >>> solve(torch.tensor([[4.0], [5]]))
        tensor([[1.],
                [2.]])
    """
    if upper is None or len(diagonal) == 1:
        inverses = _invert_blocks(diagonal)
        return lambda right: (inverses * right[..., None, :]).sum(-1)
    count, size, _ = diagonal.shape
    # The off-diagonal blocks between each odd block and its two even neighbours.
    links = torch.cat([upper[::2].mT, pad(upper[1::2], (0, 0, 0, 0, 0, 1 - count % 2))], dim=-1)
    inverses = _invert_blocks(diagonal[1::2])
    solved_links = inverses.bmm(links)
    schur_terms, odd_count, inner_count = links.mT.bmm(solved_links), count // 2, (count - 1) // 2
    reduced = diagonal[::2].clone()
    reduced[:odd_count].sub_(schur_terms[:, :size, :size])
    reduced[1:].sub_(schur_terms[:inner_count, size:, size:])
    solve_even = factorise(reduced, -schur_terms[:inner_count, :size, size:])

    def solve(right: Tensor) -> Tensor:
        odd_right, even_right = right[1::2, :, None], right[::2].clone()
        before, after = solved_links.mT.bmm(odd_right).view(odd_count, 2, size).unbind(1)
        even_right[:odd_count].sub_(before)
        even_right[1:].sub_(after[:inner_count])
        even = solve_even(even_right)
        neighbours = torch.cat([even[:odd_count], pad(even[1:], (0, 0, 0, odd_count - inner_count))], dim=-1)
        return _interleave(
            even, inverses.bmm(odd_right).baddbmm_(solved_links, neighbours[..., None], alpha=-1)[..., 0]
        )

    return solve


def chains(anchors: Tensor, links: Tensor) -> Solver:
    """Return a function that minimises sum(anchors x^2 / 2 + links diff(x)^2 / 2 - right x) over time.

    These scalar tridiagonal systems are solved by parallel cyclic reduction. Every round has the same shapes
    and doubles the stride, so one traced program serves any length.

    Args:
        anchors: positive diagonal weights, (..., T, K).
        links: weights between each frame and the next, (..., T, K); the last must be zero.

    Examples:
        >>> solve = chains(torch.ones(2, 1), torch.tensor([[1.0], [0]]))
        >>> solve(torch.tensor([[3.0], [0]]))
        tensor([[2.],
                [1.]])
    """

    def get_neighbours(values: Tensor, stride: int) -> tuple[Tensor, Tensor]:
        padded = pad(values, (0, 0, stride, stride))
        return padded[..., : -2 * stride, :], padded[..., 2 * stride :, :]

    previous_links = get_neighbours(links, 1)[0]
    scale = (anchors + links + previous_links).reciprocal_()
    # Each unknown equals its right-hand side plus `couplings` times the unknowns at -stride and +stride.
    couplings, rounds = torch.stack([previous_links, links]) * scale, []
    for stride in _STRIDES:
        if is_statically_true(stride >= scale.shape[-2]):
            break
        before, after = get_neighbours(couplings, stride)
        previous_backward, previous_forward = before.unbind()
        next_backward, next_forward = after.unbind()
        pivot = torch.addcmul(constant((1,), scale), couplings[0], previous_forward, value=-1)
        pivot.addcmul_(couplings[1], next_backward, value=-1)
        rounds.append((stride, pivot, couplings[0], couplings[1]))
        couplings = torch.stack([previous_backward, next_forward]).mul_(couplings).div_(pivot)

    def solve(right: Tensor) -> Tensor:
        x = right * scale
        for stride, pivot, backward, forward in rounds:
            previous, following = get_neighbours(x, stride)
            x = x.addcmul(backward, previous).addcmul_(forward, following).div_(pivot)
        return x

    return solve
