"""Per-frame quality values of a fit, for loops and streams. `checks` turns them into reasons."""

import torch
from torch import Tensor
from torch.nn.functional import avg_pool1d

from echotorch.core.landmark_layout import LandmarkLayout
from echotorch.features.canvas import ResamplingGrid
from echotorch.shape.pose import compute_ventricle_pose
from echotorch_kernels import similarity
from echotorch_kernels.constants import constant
from echotorch_kernels.contours import contains
from echotorch_kernels.matching import sampled

MIN_CONFIDENT_PROBABILITY = 0.9  # the probability from which a recognised view or handedness is trusted

_FULL_CONTRAST = 0.8  # a step this large, in the loop's standard deviations, is a clearly seen edge
_EDGE_REACH = 0.025  # long axes either side of an edge
_ACROSS = (-2, -1, 0, 1, 2)  # where the maps are read, in those reaches from the contour
_SOFT, _SHARP = 0.2, 0.65  # the falls in probability over that reach, at an inferred edge and a clear one
_BRIDGED, _FAINT = 0.4, 0.15  # what is left of that with no contrast, and the contrast that leaves all
_CAP = 5  # landmarks round the apex
_APEX_MARGIN, _ROOF_MARGIN = 0.0, 0.05  # fractions of a landmark's distance from the valve


def compute_wall_contrast(grey: Tensor, shapes: Tensor, frame_weights: Tensor) -> Tensor:
    """From 0 to 1, how clearly images (B, T, 1, H, W) show an edge at each landmark (B, T, 2P, 2)."""
    inner, outer = shapes[:, :, None].chunk(2, dim=3)
    across = constant((-0.8, -0.4, 0.35, 0.7, 1.0, 1.3), shapes, (6, 1, 1))
    greys = sampled(grey, inner.lerp(outer, across).flatten(2, 3)).view(-1, 6, inner.shape[3])
    smooth = avg_pool1d(greys, 3, 1, 1, count_include_pad=False).view(*shapes.shape[:2], 3, 2, -1)
    step, beyond = smooth.mean(3).diff(dim=2).unbind(2)
    # The cavity is the darker side of the endocardium, or with contrast agent the brighter, all round.
    step = step * (step * frame_weights[..., None]).sum((1, 2), keepdim=True).sign()
    return (torch.cat([step, beyond.abs()], dim=2) / _FULL_CONTRAST).clamp(0, 1)


def compute_edge_sharpness(maps: Tensor, shapes: Tensor, contrast: Tensor, closed: bool) -> Tensor:
    """From 0 to 1, how sharply tissue maps (B, T, 2, H, W) fall across each landmark (B, T, 2P, 2).

    The network spreads its edge over the places where an expert might draw it, so an unclear wall is soft.
    It can bridge a short gap sharply, so an edge with next to no `compute_wall_contrast` counts for less.
    """
    inner, outer = shapes.chunk(2, dim=2)
    reach = _EDGE_REACH * similarity.scale(compute_ventricle_pose(shapes, closed))[..., None, None]
    wall = outer - inner
    across = (wall * (reach / torch.hypot(*wall.split(1, -1)).clamp(min=1e-6))).repeat(1, 1, 2, 1)
    # The steepest fall nearby counts, since the speckle or a reader may have moved the contour off it.
    points = shapes[:, :, None].addcmul(across[:, :, None], constant(_ACROSS, shapes, (-1, 1, 1)))
    values = sampled(maps, points.flatten(2, 3)).relu().unflatten(3, (len(_ACROSS), -1))
    cavity, wall = (values[:, :, :, :-2] - values[:, :, :, 2:]).amax(3).unbind(2)
    fall = torch.cat([cavity[..., : inner.shape[2]], wall[..., inner.shape[2] :]], 2)
    echoes = (_BRIDGED + contrast * ((1 - _BRIDGED) / _FAINT)).clamp(max=1)
    return ((fall - _SOFT) / (_SHARP - _SOFT)).clamp(0, 1) * echoes


def compute_cavity_uncertainty(maps: Tensor) -> Tensor:
    """The sum of p (1 - p) over the sum of p, for the cavity in tissue maps (B, T, 2, H, W)."""
    cavity = maps[:, :, 0].flatten(2)
    power: Tensor = torch.linalg.vector_norm(cavity, dim=2).square()
    return 1 - power / cavity.sum(2).clamp(min=1e-6)


def compute_sector_coverage(
    shapes: Tensor, layout: LandmarkLayout, canvas: ResamplingGrid, sector: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """What of shapes (B, T, L, 2) on a canvas lies within the sectors' outlines (B, V, 2).

    Returns:
        1 or 0 for each landmark of the walls, (B, T, 2P); and the fraction (B, T) of the apical cap and the
        atrium, that lies a little way in. A network ends a cut chamber at the cut, and not beyond it.
    """
    walls = layout.ventricle_size
    cap, roof = shapes[:, :, walls // 4 - _CAP // 2 :][:, :, :_CAP], shapes[:, :, walls:]
    valve = shapes[:, :, :1].lerp(shapes[:, :, walls // 2 - 1, None], 0.5)
    points = torch.cat(
        [shapes[:, :, :walls], cap.lerp(valve, -_APEX_MARGIN), roof.lerp(valve, -_ROOF_MARGIN)], 2
    )
    inside = contains(canvas.from_input(sector)[:, None], points).float()
    both, apex, atrium = inside.tensor_split([walls, walls + _CAP], 2)
    cropped = points[:, :, walls + _CAP :, 1] < canvas.size[0]
    return both, apex.mean(2), (atrium * cropped).sum(2) / max(roof.shape[2], 1)
