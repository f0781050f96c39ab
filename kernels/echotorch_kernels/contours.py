"""Rasterising and measuring polygons (..., V, 2). The last vertex joins the first."""

from contextlib import nullcontext

import torch
from torch import Tensor

from echotorch_kernels.sampling import pixel_grid

_ONE_PER_BYTE = 0x0101010101010101  # a one in each byte of a little-endian int64
_WINDING_BIAS = 64  # keeps a negative winding number from borrowing from the next byte
# Pixel-edge pairs per chunk: within the cache on a CPU, enough to saturate an accelerator.
_CPU_PAIRS, _ACCELERATOR_PAIRS = 1 << 18, 1 << 26


def _compute_cross_product(a: Tensor, b: Tensor) -> Tensor:
    return a[..., 0] * b[..., 1] - a[..., 1] * b[..., 0]


def _find_crossings(polygons: Tensor, levels: Tensor) -> tuple[Tensor, Tensor]:
    """Return the x and direction (1, -1, or 0 if none) of each edge's crossing of each level, (..., L, V)."""
    x0, y0 = polygons[..., None, :, :].unbind(-1)
    x1, y1, y = x0.roll(-1, -1), y0.roll(-1, -1), levels[..., None]
    # Signs stay in floating point, whose loops are several times faster than those of comparisons.
    y_offset = y0 - y
    is_below = y_offset.sign().relu_()
    slope = (x0 - x1) / torch.where(y1 == y0, 1, y1 - y0)
    return y_offset.mul_(slope).add_(x0), is_below.roll(-1, -1).sub_(is_below)


def signed_area(polygons: Tensor) -> Tensor:
    """Return the area (...) of polygons (..., V, 2); positive if the vertices run clockwise on screen.

    Examples:
        >>> signed_area(torch.tensor([[0.0, 0], [4, 0], [4, 3]]))
        tensor(6.)
    """
    centred = polygons - polygons[..., :1, :]
    return _compute_cross_product(centred, centred.roll(-1, -2)).sum(-1) / 2


def length(curves: Tensor) -> Tensor:
    """Return the length (...) of open polylines ``curves`` (..., V, 2).

    Examples:
        >>> length(torch.tensor([[0.0, 0], [4, 0], [4, 3]]))
        tensor(7.)
    """
    return torch.hypot(*curves.diff(dim=-2).unbind(-1)).sum(-1)


def widths(polygons: Tensor, levels: Tensor) -> Tensor:
    """Return the length of each horizontal line's intersection with a polygon.

    Args:
        polygons: (..., V, 2).
        levels: the y of each line, (..., L).

    Returns:
        (..., L).

    Examples:
        >>> widths(torch.tensor([[0.0, 0], [4, 0], [4, 4]]), torch.tensor([1.0, 3]))
        tensor([3., 1.])
    """
    x, direction = _find_crossings(polygons, levels)
    return (x * direction).sum(-1).abs()


def contains(polygons: Tensor, points: Tensor) -> Tensor:
    """Return whether points lie inside polygons.

    Args:
        polygons: (..., V, 2).
        points: (..., N, 2).

    Returns:
        bool, (..., N).

    Examples:
        >>> contains(torch.tensor([[0.0, 0], [4, 0], [4, 4]]), torch.tensor([[3.0, 1], [1, 3]]))
        tensor([ True, False])
    """
    x, direction = _find_crossings(polygons, points[..., 1])
    return x.sub_(points[..., :1]).sign_().relu_().mul_(direction).sum(-1) != 0


def _find_row_crossings(polygons: Tensor, height: int) -> tuple[Tensor, Tensor, Tensor]:
    """Return the batch-wide row index, x and direction of each row crossing of ``polygons`` (B, V, 2).

    Only eager CPU code can count the crossings without a synchronisation. Elsewhere every edge is tested
    against every row.
    """
    batch_indices = torch.arange(polygons.shape[0], device=polygons.device)[:, None]
    if not polygons.is_cpu or torch.compiler.is_compiling():
        levels = torch.arange(height, device=polygons.device)
        x, direction = _find_crossings(polygons, levels.to(polygons.dtype))
        return levels.add(batch_indices, alpha=height)[..., None], x, direction.long()
    vertices = polygons.permute(2, 0, 1).contiguous()
    (x, y), (dx, dy) = vertices.unbind(), vertices.roll(-1, 2).sub_(vertices).unbind()
    rows = y.ceil().nan_to_num_().clamp_(0, height).long()
    next_rows, slope = rows.roll(-1, 1), dx.div_(dy)
    first_rows, direction = rows.minimum(next_rows), next_rows.sub_(rows).sign()
    counts, start = next_rows.abs_().view(-1), (first_rows - y).mul_(slope).add_(x)
    edge = torch.repeat_interleave(counts)
    parts = (
        first_rows.add_(batch_indices, alpha=height),
        counts.cumsum(0).sub_(counts),
        start,
        slope,
        direction,
    )
    row, offset, start, slope, direction = [part.view(-1).index_select(0, edge) for part in parts]
    steps = torch.arange(len(edge)).sub_(offset)
    return row.add_(steps), start.addcmul_(steps, slope), direction


def rasterise(polygons: Tensor, size: tuple[int, int]) -> Tensor:
    """Return a mask of the pixels whose centres lie inside polygons.

    Each edge adds its direction where it crosses a row, so a cumulative sum gives the winding number. The sum
    processes eight pixels at a time, as the bytes of one int64.

    Args:
        polygons: (..., V, 2).
        size: the height and width.

    Returns:
        bool, (..., H, W).

    Examples:
        >>> rasterise(torch.tensor([[0.5, -1], [2.5, -1], [2.5, 1], [0.5, 1]]), (1, 4))
        tensor([[False,  True,  True, False]])
    """
    (height, width), batch = size, polygons.detach().reshape(-1, *polygons.shape[-2:])
    pixel_count, is_traced = batch.shape[0] * height * width, torch.compiler.is_compiling()
    # A row's directions sum to zero, so the batch is one long row.
    increments = batch.new_zeros(pixel_count // 8 + 2, dtype=torch.int64)
    with nullcontext() if is_traced else torch.inference_mode():  # it makes small operations cheaper
        row, x, direction = _find_row_crossings(batch, height)
        pixel = x.ceil_().nan_to_num_().clamp_(0, width).long().add_(row, alpha=width).flatten()
        word, full_word = pixel >> 3, direction.mul_(_ONE_PER_BYTE).flatten()
        partial_word = full_word << pixel.bitwise_and_(7).mul_(8)
        increments[:1].fill_(_WINDING_BIAS * _ONE_PER_BYTE)
        increments.scatter_add_(0, word, partial_word)[1:].scatter_add_(0, word, full_word.sub_(partial_word))
    winding = increments.cumsum_(0).view(torch.int8)[:pixel_count].view(*polygons.shape[:-2], height, width)
    # Eager torch vectorises a comparison only where its result keeps the type.
    return winding != _WINDING_BIAS if is_traced else winding.ne_(_WINDING_BIAS).view(torch.bool)


def _compute_edge_offsets(start: Tensor, edge: Tensor, points: Tensor) -> tuple[Tensor, Tensor]:
    """Return the x and y offsets from the nearest point of each edge to each point; inputs are (..., 2)."""
    (edge_x, edge_y), x, y = edge.unbind(-1), points[..., 0] - start[..., 0], points[..., 1] - start[..., 1]
    squared_length = (edge_x.square() + edge_y.square()).clamp(min=1e-12)
    # The distance is minimal at this fraction of the edge, so the fraction needs no gradient.
    with torch.no_grad():
        fraction = (x * (edge_x / squared_length)).addcmul_(y, edge_y / squared_length).clamp_(0, 1)
    return x.addcmul_(fraction, edge_x, value=-1), y.addcmul_(fraction, edge_y, value=-1)


def _compute_squared_distances(curves: Tensor, points: Tensor, closed: bool) -> Tensor:
    """Return the squared distance from each point to each edge, (..., N, E)."""
    start = curves if closed else curves[..., :-1, :]
    edge = (curves.roll(-1, -2) if closed else curves[..., 1:, :]) - start
    x, y = _compute_edge_offsets(start[..., None, :, :], edge[..., None, :, :], points[..., None, :])
    return x.square_().addcmul_(y, y)


def soft_rasterise(polygons: Tensor, size: tuple[int, int], softness: float = 1.0) -> Tensor:
    """Return a differentiable mask: the sigmoid of each pixel's `signed_distance` over ``softness``.

    Only each pixel's nearest edge is kept for the backward pass, so memory does not grow with the vertices.

    Args:
        polygons: (..., V, 2).
        size: the height and width.
        softness: in pixels. The gradient is significant up to about four times this distance from the
            contour.

    Returns:
        Values from 0 to 1, and 0.5 on the contour, (..., H, W).

    Examples:
        >>> square = torch.tensor([[2.0, 2], [9, 2], [9, 9], [2, 9]], requires_grad=True)
        >>> mask = soft_rasterise(square, (12, 12), 0.5)
        >>> mask[5, :5].detach().round(decimals=2)
        tensor([0.0200, 0.1200, 0.5000, 0.8800, 0.9800])
        >>> torch.autograd.grad(mask.sum(), square)[0].sign()[0]  # outwards
        tensor([-1., -1.])
    """
    points, edges = pixel_grid(*size, polygons).flatten(0, 1), polygons.roll(-1, -2) - polygons
    with torch.no_grad():
        chunk_size = max((_CPU_PAIRS if points.is_cpu else _ACCELERATOR_PAIRS) // polygons[..., 0].numel(), 1)
        parts = [
            _compute_squared_distances(polygons, part, True).min(-1).indices
            for part in points.split(chunk_size)
        ]
        nearest = torch.cat(parts, -1)[..., None].expand(*polygons.shape[:-2], -1, 2)
    edge = edges.gather(-2, nearest)
    x, y = _compute_edge_offsets(polygons.gather(-2, nearest), edge, points)
    with torch.no_grad():
        # The gradient of the signed distance. On the contour itself, it is the inward normal.
        distances, sign = x.hypot(y), torch.where(rasterise(polygons, size).flatten(-2), 1, -1)
        normal_scale = signed_area(polygons).sign()[..., None] / torch.hypot(*edge.unbind(-1)).clamp(
            min=1e-12
        )
        inward_x = torch.where(distances > 1e-3, sign * x / distances, -normal_scale * edge[..., 1])
        inward_y = torch.where(distances > 1e-3, sign * y / distances, normal_scale * edge[..., 0])
    return torch.unflatten(((x * inward_x + y * inward_y) / softness).sigmoid(), -1, size)


def distance(curves: Tensor, points: Tensor, closed: bool = True) -> Tensor:
    """Return the distance from each point to the nearest edge of a curve.

    Args:
        curves: (..., V, 2).
        points: (..., N, 2).
        closed: whether the last vertex joins the first.

    Returns:
        (..., N).

    Examples:
        >>> distance(torch.tensor([[0.0, 0], [4, 0]]), torch.tensor([[2.0, 1], [7, 4]]), closed=False)
        tensor([1., 5.])
    """
    # The derivative of sqrt is infinite at zero; `relu` zeroes the gradient there.
    return _compute_squared_distances(curves, points, closed).amin(-1).relu().sqrt()


def signed_distance(polygons: Tensor, points: Tensor) -> Tensor:
    """Return `distance` with a sign: positive inside the polygon and negative outside.

    Args:
        polygons: (..., V, 2).
        points: (..., N, 2).

    Returns:
        (..., N).

    Examples:
        >>> signed_distance(torch.tensor([[0.0, 0], [8, 0], [8, 8]]), torch.tensor([[5.0, 1], [5, -2]]))
        tensor([ 1., -2.])
    """
    return distance(polygons, points) * torch.where(contains(polygons, points), 1, -1)


def crosses_itself(polygons: Tensor) -> Tensor:
    """Return whether any two edges of ``polygons`` (..., V, 2) cross, as bool (...).

    Examples:
        >>> crosses_itself(torch.tensor([[0.0, 0], [4, 4], [4, 0], [0, 4]]))
        tensor(True)
    """
    centred = polygons - polygons.mean(-2, keepdim=True)
    x, y = (centred.roll(-1, -2) - centred).unbind(-1)
    normals = torch.stack([-y, x], dim=-1)
    side = (normals @ centred.mT).sub_((normals * centred).sum(-1, keepdim=True))
    straddles = side * side.roll(-1, -1) < 0
    # Neighbouring edges share a vertex, where rounding decides the side. The last edge neighbours the first.
    crossings = (straddles & straddles.mT).triu(2)
    crossings[..., 0, -1].zero_()
    return crossings.flatten(-2).any(-1)
