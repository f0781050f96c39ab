"""Aligning pairs of images by a similarity, coarse to fine."""

import torch
from torch import Tensor

from echotorch_kernels import similarity
from echotorch_kernels.alignment import SharedWarp
from echotorch_kernels.filters import block_means, pyramid
from echotorch_kernels.gauss_newton import descend, minimise
from echotorch_kernels.matching import Template, hessian
from echotorch_kernels.precision import full_precision
from echotorch_kernels.runner import run_batched
from echotorch_kernels.sampling import pixel_planes, with_gradients
from echotorch_kernels.stencils import differences, smooth

_LINE_SEARCH_TOLERANCE = 0.3  # pixels of a level; below this, full steps need no line search
_BINOMIAL_TAPS = tuple(tap / 16 for tap in (1, 4, 6, 4, 1))
_REFINEMENT_STEPS = 2  # full steps on the finest level


def _align_level(
    reference: Tensor, images: Tensor, q: Tensor, iterations: int, refinement_steps: int, inverse: bool
) -> Tensor:
    """Run one level of `align_similarity` on every second row and column, inside a margin of 1/8."""
    height, width = reference.shape[-2:]

    def subsample(planes: Tensor) -> Tensor:
        top, left = max(height // 8, 1), max(width // 8, 1)
        return planes[..., top : height - top : 2, left : width - left : 2].flatten(-2)

    points, values = subsample(pixel_planes(height, width, q)).expand(len(q), -1, -1), subsample(reference)
    slope = torch.stack([subsample(along) for along in differences(reference)], 1)
    images = images if inverse else with_gradients(images)
    images, points, values, slope = (each[None, :, None] for each in (images, points, values, slope))
    modes = points.new_zeros(1, 0, *points.shape[-2:])
    template = Template(points, modes, values, torch.ones_like(values), slope if inverse else None)
    problem = SharedWarp(images, template, hessian(template, slope, points)[:, :, 0] if inverse else None)
    solve = problem.solver(q[None])
    solution = minimise(problem, q[None], iterations, _LINE_SEARCH_TOLERANCE, solve)
    return descend(problem, solution.state, solve, refinement_steps)[0]


def align_similarity(
    fixed: Tensor, moving: Tensor, reduction: int = 4, iterations: int = 10, inverse: bool = True
) -> Tensor:
    """Estimate the similarity transforms q with ``fixed(p) ~ moving(W(p; q))``.

    Args:
        fixed: (B, C, H, W).
        moving: (B, C, H, W).
        reduction: the downsampling factor of the finest level.
        iterations: the maximum on each level.
        inverse: use the inverse compositional algorithm; otherwise the forward additive one.

    Returns:
        q, (B, 4).

    Examples:
        >>> wave = (torch.arange(49.0) / 4).sin()
        >>> image = (wave[:, None] + wave)[None, None]
        >>> q = align_similarity(image[..., 1:], image[..., :-1], reduction=1)
        >>> round(q[0, 2].item(), 1)
        1.0
    """
    if torch.compiler.is_compiling():
        return _align_pyramids(fixed, moving, reduction, iterations, inverse)
    with full_precision():
        return run_batched(_align_pyramids, fixed, moving, reduction, iterations, inverse)


def _align_pyramids(fixed: Tensor, moving: Tensor, reduction: int, iterations: int, inverse: bool) -> Tensor:
    def rescale_transform(q: Tensor, factor: float) -> Tensor:
        inner = similarity.compose(q, similarity.resizing(1 / factor, q))
        return similarity.compose(similarity.resizing(factor, q), inner)

    levels = max((min(fixed.shape[2:]) // (24 * reduction)).bit_length(), 2)
    pyramids = [
        pyramid(smooth(block_means(images, reduction), _BINOMIAL_TAPS), levels) for images in (fixed, moving)
    ]
    q = fixed.new_zeros(len(fixed), 4)
    for level, (fixed_level, moving_level) in reversed(list(enumerate(zip(*pyramids, strict=True)))):
        q = _align_level(
            fixed_level,
            moving_level,
            rescale_transform(q, 2),
            iterations,
            0 if level else _REFINEMENT_STEPS,
            inverse,
        )
    return rescale_transform(q, reduction)
