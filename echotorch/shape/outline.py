"""Smooth outlines through landmarks, and the regions that they bound."""

from functools import cache

import numpy as np
import torch
from torch import Tensor

from echotorch_kernels import contours

VERTICES_PER_INTERVAL = 3  # outline vertices per landmark interval
_MASK_CHUNK_SIZE = 32


@cache
@torch.inference_mode(False)
def get_spline_matrix(count: int, closed: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
    """Return the cached weights (V, ``count``) of the cubic spline through evenly spaced landmarks.

    The spline is periodic if ``closed``, and otherwise natural. The result has the given ``dtype`` and
    ``device``.
    """
    identity = torch.eye(count, dtype=torch.float64)
    neighbours = identity.roll(1, 0) + identity.roll(-1, 0)
    system, bending = 4 * identity + neighbours, 6 * (neighbours - 2 * identity)
    if not closed:
        system[[0, -1]], bending[[0, -1]] = identity[[0, -1]], 0
    curvature = torch.linalg.solve(system, bending)
    vertex = torch.arange(
        count * VERTICES_PER_INTERVAL if closed else (count - 1) * VERTICES_PER_INTERVAL + 1
    )
    left, right = vertex // VERTICES_PER_INTERVAL, (vertex // VERTICES_PER_INTERVAL + 1) % count
    t = (vertex % VERTICES_PER_INTERVAL).double()[:, None] / VERTICES_PER_INTERVAL
    cubic = ((1 - t) ** 3 - (1 - t)) * curvature[left] + (t**3 - t) * curvature[right]
    weights: Tensor = (1 - t) * identity[left] + t * identity[right] + cubic / 6
    return weights.to(device, dtype)


def _get_spline_matrix(count: int, closed: bool, dtype: torch.dtype, device: torch.device) -> Tensor:
    return get_spline_matrix(count, closed, dtype, device)


# As `torch.compiler.assume_constant_result`, which would import the compiler. Otherwise `torch.compile`
# bypasses the cache, and puts a solve on the host and an upload into its graph.
vars(_get_spline_matrix)["_dynamo_marked_constant"] = True


def outline(landmarks: Tensor, closed: bool) -> Tensor:
    """Return the spline through ``landmarks`` (..., P, 2) as a polyline (..., V, 2), open or ``closed``."""
    return _get_spline_matrix(landmarks.shape[-2], closed, landmarks.dtype, landmarks.device) @ landmarks


def compute_region_polygons(shapes: Tensor, closed: bool) -> tuple[Tensor, Tensor]:
    """Return the polygons (..., V, 2) of the cavity, and of cavity plus wall, for ``shapes`` (..., 2P, 2).

    Unless the contours are ``closed``, both polygons end at the straight line between the hinges.
    """
    cavity, outer = (outline(contour, closed) for contour in shapes.chunk(2, dim=-2))
    if closed:
        return cavity, outer
    return cavity, torch.cat([outer, cavity[..., -1:, :], cavity[..., :1, :]], dim=-2)


def rasterise_labels(
    shapes: Tensor, closed: bool, size: tuple[int, int], atria: Tensor | None = None
) -> Tensor:
    """Return label masks, uint8 (T, H, W): 1 cavity, 2 myocardium and 3 atrium.

    Args:
        shapes: the endocardium and epicardium, (T, 2P, 2).
        closed: whether the contours are rings.
        size: (H, W).
        atria: from hinge to hinge, (T, P, 2); without them no pixel has label 3.
    """
    mask_shape = (len(shapes), *size)
    if shapes.is_cpu:
        masks = torch.from_numpy(np.zeros(mask_shape, np.uint8))  # NumPy allocates zeros lazily
    else:
        masks = shapes.new_zeros(mask_shape, dtype=torch.uint8)
    for start in range(0, len(shapes), _MASK_CHUNK_SIZE):
        chunk = slice(start, start + _MASK_CHUNK_SIZE)
        polygons = list(compute_region_polygons(shapes[chunk], closed))
        if atria is not None:
            polygons.append(outline(atria[chunk], False))
        # Rasterise only the contours' bounding box, which is a small part of a scanner's frame.
        low, high = torch.cat(polygons, dim=1).flatten(0, 1).nan_to_num().aminmax(dim=0)
        box = torch.stack([low, high + 1]).floor().clamp(min=0).minimum(low.new_tensor(size[::-1]))
        (left, top), (right, bottom) = box.long().tolist()
        cavity, ventricle, *atrium_masks = (
            contours.rasterise(polygon - box[0], (bottom - top, right - left)).view(torch.uint8)
            for polygon in polygons
        )
        labels = torch.add(cavity, ventricle.gt_(cavity), alpha=2, out=masks[chunk, top:bottom, left:right])
        for atrium in atrium_masks:
            labels.add_(atrium.gt_(labels), alpha=3)
    return masks


def is_anatomical(shapes: Tensor, closed: bool) -> Tensor:
    """Return whether ``shapes`` (..., 2P, 2) have simple contours with the epicardium outside, as (...)."""
    cavity, outer = shapes.chunk(2, dim=-2)
    if closed:
        crossed = contours.crosses_itself(cavity) | contours.crosses_itself(outer)
        return contours.contains(outer, cavity).all(-1) & ~crossed
    # One polygon encloses the whole wall: out along the epicardium and back along the endocardium.
    wall = torch.cat([outer, cavity.flip(-2)], dim=-2)
    outside = contours.signed_area(wall) * contours.signed_area(cavity) > 0
    return outside & ~contours.crosses_itself(wall) & ~contours.crosses_itself(cavity)


def reverse_landmark_order(shapes: Tensor, closed: bool) -> Tensor:
    """Reverse each contour of ``shapes`` (..., 2P, C), as in a mirror. A ring keeps its first point."""
    reverse = torch.unflatten(shapes, -2, (2, -1)).flip(-2)
    return (reverse.roll(1, -2) if closed else reverse).flatten(-3, -2)
