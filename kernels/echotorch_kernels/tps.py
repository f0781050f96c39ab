"""Thin-plate splines (Casero, appendix C)."""

import math

import torch
from torch import Tensor
from torch.nn.functional import pad

from echotorch_kernels.chunks import chunk_count, split
from echotorch_kernels.compilation import compilable
from echotorch_kernels.constants import constant
from echotorch_kernels.contours import contains
from echotorch_kernels.sampling import sample_normalised

# Ridges that keep coincident and collinear landmarks solvable, for landmarks of unit spread.
_KERNEL_RIDGE, _AFFINE_RIDGE = 1e-9, 1e-7
_CACHED_ELEMENTS_PER_THREAD = 2**16

_NODE_SPACING = 4  # pixels
_BORDER_NODES = 3  # before the first pixel
_TILE_SIZE = 24  # pixels
_NODES_PER_TILE = _TILE_SIZE // _NODE_SPACING + 2 * _BORDER_NODES + 1  # the nodes that a tile depends on
# Lagrange interpolation weights of the eight nodes around each pixel of a tile.
_LAGRANGE_WEIGHTS = tuple(
    math.prod(
        (pixel / _NODE_SPACING + _BORDER_NODES - other) / (node - other) for other in near if other != node
    )
    * (node in near)
    for pixel in range(_TILE_SIZE)
    for near in [range(pixel // _NODE_SPACING, pixel // _NODE_SPACING + 2 * _BORDER_NODES + 2)]
    for node in range(_NODES_PER_TILE)
)


def _evaluate_radial_kernel(squared: Tensor) -> Tensor:
    return squared * (squared + 1e-30).log()


def _build_design_matrix(source: Tensor, points: Tensor) -> Tensor:
    """Return the kernel, constant and linear terms of C.3 at each point, (..., N, P + 3)."""
    x, y = points[..., 0:1] - source[..., None, :, 0], points[..., 1:2] - source[..., None, :, 1]
    return torch.cat(
        [
            _evaluate_radial_kernel(x * x + y * y),
            torch.ones_like(x[..., :1]),
            points.expand(*x.shape[:-1], 2),
        ],
        -1,
    )


def _standardise_landmarks(source: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return the landmarks in float64 with zero mean and unit spread, and their mean and spread."""
    centre = source.double().mean(-2, keepdim=True)
    spread = (source - centre).square().mean((-2, -1), keepdim=True).sqrt()
    spread = torch.where(spread > 1e-6, spread, 100)  # landmarks at one point have no scale
    return (source - centre) / spread, centre, spread


def _solve_coefficients(source: Tensor, values: Tensor) -> Tensor:
    """Solve C.4 for the spline that takes ``values`` (..., P, D) at the landmarks: (..., P + 3, D)."""
    count = source.shape[-2]
    top = _build_design_matrix(source, source)
    system = torch.cat([top, pad(top[..., count:].mT, (0, 3))], -2)
    index = torch.arange(count + 3, device=source.device)
    ridge = torch.where(index < count, _KERNEL_RIDGE, -_AFFINE_RIDGE).diag()
    right = pad(values.double(), (0, 0, 0, 3))
    solution: Tensor = torch.linalg.solve_ex(system + ridge, right).result
    return solution


def interpolate(source: Tensor, values: Tensor, points: Tensor) -> Tensor:
    """Evaluate the spline that takes given values at landmarks.

    Args:
        source: the landmarks, (..., P, 2).
        values: (..., P, D).
        points: (..., N, 2).

    Returns:
        (..., N, D).

    Examples:
        >>> corners = torch.tensor([[0.0, 0], [4, 0], [4, 4], [0, 4]])
        >>> interpolate(corners, torch.tensor([[0.0], [0], [8], [0]]), torch.tensor([[2.0, 2]]))
        tensor([[2.0000]])
    """
    standardised, centre, spread = _standardise_landmarks(source)
    return (
        _build_design_matrix(standardised, (points - centre) / spread)
        @ _solve_coefficients(standardised, values)
    ).to(points.dtype)


def basis(source: Tensor, points: Tensor) -> Tensor:
    """Return the matrix that maps target landmarks to the warped points (G.21).

    Args:
        source: the landmarks, (P, 2).
        points: (N, 2).

    Returns:
        (N, P).

    Examples:
        >>> basis(torch.tensor([[0.0, 0], [4, 0], [4, 4], [0, 4]]), torch.tensor([[2.0, 2]]))
        tensor([[0.2500, 0.2500, 0.2500, 0.2500]])
    """
    return interpolate(source, torch.eye(len(source), device=source.device), points)


def triple_basis(inner: Tensor, outer: Tensor, points: Tensor) -> Tensor:
    """Return the `basis` for two nested polygons of landmarks (figure C.2).

    Points inside ``inner`` depend on it alone, points outside ``outer`` on that alone, and points between
    them on both.

    Args:
        inner: (P, 2).
        outer: (Q, 2).
        points: (N, 2).

    Returns:
        (N, P + Q).

    Examples:
        >>> square = torch.tensor([[-1.0, -1], [1, -1], [1, 1], [-1, 1]])
        >>> triple_basis(square, 2 * square, torch.zeros(1, 2))
        tensor([[0.2500, 0.2500, 0.2500, 0.2500, 0.0000, 0.0000, 0.0000, 0.0000]])
    """
    inner_basis, outer_basis = (
        pad(basis(inner, points), (0, len(outer))),
        pad(basis(outer, points), (len(inner), 0)),
    )
    between = torch.where(
        contains(outer, points)[:, None], basis(torch.cat([inner, outer]), points), outer_basis
    )
    return torch.where(contains(inner, points)[:, None], inner_basis, between)


def compose_inverse(mean: Tensor, current: Tensor, increment: Tensor) -> Tensor:
    """Return the landmarks of ``mean -> current`` composed with the inverse of ``mean -> increment`` (G.38b).

    Args:
        mean: (..., P, 2).
        current: (..., P, 2).
        increment: (..., P, 2).

    Returns:
        (..., P, 2).

    Examples:
        >>> mean = torch.tensor([[0.0, 0], [4, 0], [4, 4], [0, 4]])
        >>> compose_inverse(mean, mean + 3, mean + 1)[0]
        tensor([2.0000, 2.0000])
    """
    undone = mean + interpolate(increment, mean - increment, mean)
    return undone + interpolate(mean, current - mean, undone)


@compilable
def _evaluate_kernel_grids(x: Tensor, y: Tensor) -> Tensor:
    """Return the kernel (P, h, w) at offsets ``x`` (P, w) and ``y`` (P, h) from each landmark."""
    return _evaluate_radial_kernel(x.square()[:, None] + y.square()[..., None])


def _evaluate_on_grid(source: Tensor, weights: Tensor, x: Tensor, y: Tensor) -> Tensor:
    """Evaluate splines with ``weights`` (D, P + 3) at columns ``x`` and rows ``y``, as (D, h, w)."""
    kernel, (offset, by_x, by_y) = weights[:, :-3], weights[:, -3:, None, None].unbind(1)
    x_offsets, bands = x - source[:, :1], [y]
    if y.is_cpu and not torch.compiler.is_compiling():
        rows = max(_CACHED_ELEMENTS_PER_THREAD * torch.get_num_threads() // x_offsets.numel(), 2)
        bands = list(y.tensor_split(max(len(y) // rows, 1)))
    non_affine = torch.cat(
        [kernel @ _evaluate_kernel_grids(x_offsets, band - source[:, 1:]).flatten(1) for band in bands], 1
    )
    return non_affine.view(-1, len(y), len(x)).add_(offset + by_x * x).add_(by_y * y[:, None])


def _make_grid_positions(side: int, step: int, like: Tensor) -> Tensor:
    """Return the pixel positions along a side or, if ``step`` is over 1, the nodes that they depend on."""
    ends = (0, side) if step == 1 else (-_BORDER_NODES * step, side + _BORDER_NODES * step + 1)
    return torch.arange(*ends, step, dtype=like.dtype, device=like.device)


def _upsample_nodes(nodes: Tensor) -> Tensor:
    """Interpolate ``nodes`` (D, h, w) at the pixels of all complete tiles."""
    weights = constant(_LAGRANGE_WEIGHTS, nodes, (_TILE_SIZE, _NODES_PER_TILE))
    wide = (nodes.unfold(2, _NODES_PER_TILE, _TILE_SIZE // _NODE_SPACING).contiguous() @ weights.T).flatten(2)
    return (weights @ wide.unfold(1, _NODES_PER_TILE, _TILE_SIZE // _NODE_SPACING).mT).flatten(1, 2)


def _compute_tile_residuals(source: Tensor, spread: Tensor, size: tuple[int, int]) -> tuple[Tensor, Tensor]:
    """Return flat pixel indices (P, n) of a tile at each landmark, and its kernel's interpolation error."""
    corners = (source.detach().nan_to_num() / _NODE_SPACING).round() * _NODE_SPACING - _TILE_SIZE // 2
    last_corner = constant((size[1] - _TILE_SIZE, size[0] - _TILE_SIZE), source)
    corners = corners.clamp(min=0).minimum(last_corner).T[..., None]
    pixels, nodes = (corners + _make_grid_positions(_TILE_SIZE, step, source) for step in (1, _NODE_SPACING))
    exact, coarse = (
        _evaluate_kernel_grids(*((positions - source.T[..., None]) / spread).float())
        for positions in (pixels, nodes)
    )
    x, y = pixels.long()
    return (x[:, None] + size[1] * y[..., None]).flatten(1), (exact - _upsample_nodes(coarse)).flatten(1)


def warp(images: Tensor, source: Tensor, target: Tensor) -> Tensor:
    """Warp images so that ``out(source) = images(target)``, with zero padding.

    The spline is fitted to the displacements, so any direction that degenerate landmarks leave undetermined
    does not move. For float32 images it is exact at every fourth pixel, and interpolated between. A
    landmark's own term is not smooth near it, so that term is evaluated exactly on a tile of 24 pixels around
    the landmark.

    Args:
        images: (B, C, H, W).
        source: landmarks in the result, (P, 2).
        target: the same landmarks in each image, (B, P, 2).

    Returns:
        (B, C, H, W).

    Examples:
        >>> corners = torch.tensor([[0.0, 0], [3, 0], [3, 3], [0, 3]])
        >>> warp(torch.arange(16.0).view(1, 1, 4, 4), corners, corners[None] + 1)[0, 0, 0].round()
        tensor([5., 6., 7., 0.])
    """
    batch, _, height, width = images.shape
    standardised, centre, spread = _standardise_landmarks(source)
    # Add the identity map to the affine terms, and convert to the sampler's coordinates, from -1 to 1.
    pitch = 2 / constant((width, height), standardised, (2, 1))
    identity = torch.cat([centre.T + 0.5 - 1 / pitch, spread * torch.eye(2, device=images.device)], 1)
    weights = _solve_coefficients(standardised, (target.double() - source).transpose(0, 1).flatten(1)).T
    weights = ((weights.unflatten(0, (batch, 2)) + pad(identity, (len(source), 0))) * pitch).flatten(0, 1)

    def evaluate_grid(size: tuple[int, int], step: int) -> Tensor:
        x, y = (
            (_make_grid_positions(side, step, standardised) - centre[0, n]) / spread[0]
            for n, side in enumerate(size[::-1])
        )
        return _evaluate_on_grid(standardised, weights, x, y).to(images.dtype)

    def sample_planes(image_chunk: Tensor, planes: Tensor) -> Tensor:
        return sample_normalised(
            image_chunk, planes.unflatten(0, (-1, 2))[..., :height, :width].movedim(1, -1)
        )

    if images.dtype != torch.float32:
        return sample_planes(images, evaluate_grid((height, width), 1))
    tiled = height + -height % _TILE_SIZE, width + -width % _TILE_SIZE
    nodes = evaluate_grid(tiled, _NODE_SPACING)
    index, residuals = _compute_tile_residuals(source.double(), spread, tiled)
    parts = 1 if torch.compiler.is_compiling() else chunk_count(batch, images[0])
    kernel, warped = weights[:, :-3, None].float().unflatten(0, (batch, 2)), []
    for image_chunk, coarse, kernel_weights in split(parts, images, nodes.unflatten(0, (batch, 2)), kernel):
        planes, terms = (
            _upsample_nodes(coarse.flatten(0, 1)),
            (kernel_weights * residuals).view(2 * len(image_chunk), -1),
        )
        planes.view(len(terms), -1).scatter_add_(1, index.view(1, -1).expand_as(terms), terms)
        warped.append(sample_planes(image_chunk, planes))
    return torch.cat(warped)
