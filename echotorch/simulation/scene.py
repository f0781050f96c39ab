"""The scatterers around a ventricle, on a grid that moves with the tissue."""

from collections.abc import Iterator
from math import ceil, exp, pi

import numpy as np
import torch
from torch import Tensor

from echotorch.simulation.ventricle import LongAxis, Ventricle
from echotorch_kernels.contours import rasterise
from echotorch_kernels.filters import blur
from echotorch_kernels.sampling import pixel_grid

BLOOD = 0.0  # the amplitude that marks blood; myocardium is 1
Layer = tuple[Tensor, float]  # a polygon in mm and its amplitude; later layers cover earlier ones
Leaflet = tuple[Tensor, Tensor, float]  # hinge, vector to the closed tip, opening angle in radians


def _make_ellipse(x: float, y: float, x_radius: float, y_radius: float, shear: float = 0.0) -> Tensor:
    angle = torch.linspace(0, 2 * pi, 32)
    return torch.stack(
        [x + x_radius * angle.cos() + shear * y_radius * angle.sin(), y + y_radius * angle.sin()], -1
    )


def _make_chambers(*shapes: tuple[float, ...]) -> list[Layer]:
    """Return the layers of elliptical blood pools with thin bright walls."""
    walls = [
        (_make_ellipse(x, y, x_radius + 4, y_radius + 4, *shear), 1.7)
        for x, y, x_radius, y_radius, *shear in shapes
    ]
    return walls + [(_make_ellipse(*shape), BLOOD) for shape in shapes]


def _make_valve(left: Tensor, right: Tensor, fraction: float) -> list[Leaflet]:
    """Return two leaflets that meet at ``fraction`` of the annulus, tented towards the apex."""
    coaptation_point = left.lerp(right, fraction) - torch.tensor([0, 4])
    return [(left, coaptation_point - left, -0.9), (right, coaptation_point - right, 0.9)]


def _sample_anatomy(ventricle: Ventricle, random: np.random.Generator) -> tuple[list[Layer], list[Leaflet]]:
    inner, outer = ventricle.contours
    length, radius = ventricle.patient.length, ventricle.patient.radius
    edge = radius + ventricle.patient.thickness
    size, atrium = random.uniform(0.8, 1.2), random.uniform(20, 28)
    pericardium = [(outer + 0.4 * (outer - inner), random.uniform(1.8, 4))]
    if not isinstance(ventricle, LongAxis):
        right = _make_chambers((-0.75 * edge, -0.4 * edge, 0.75 * edge * size, 0.95 * edge, -0.3))
        muscles = [
            (_make_ellipse(x * radius, y * radius, 5 * size, 5), 1.0) for x, y in ((0.8, 0.3), (-0.3, 0.8))
        ]
        return [*pericardium, *right, (outer, 1.0), (inner, BLOOD), *muscles], []
    hinge = float(inner[-1, 0])
    blood_pools: list[tuple[float, ...]] = [(0, length + 0.7 * atrium, 1.15 * hinge, atrium)]
    leaflets = _make_valve(inner[0], inner[-1], 0.4 if ventricle.view == "3ch" else 0.6)
    right_ventricle: list[tuple[float, ...]] = []
    if ventricle.view == "4ch":
        right_ventricle = [(-edge - 2, 0.66 * length, 25 * size, 0.44 * length, -0.25)]
        blood_pools.append((-hinge - 28, length + 0.6 * atrium, 18 * size, atrium))
        leaflets += _make_valve(outer[0] - torch.tensor([32 * size, 6]), outer[0] - torch.tensor([0, 6]), 0.5)
    elif ventricle.view == "3ch":
        right_ventricle = [(edge + 3, 0.6 * length, 17 * size, 0.3 * length, 0.3)]
        blood_pools = [(-0.45 * hinge, length + 0.7 * atrium, 0.9 * hinge, atrium)]
        blood_pools.append((hinge + 4, length + 20, 11, 32, 0.5))  # outflow tract and aortic root
        leaflets = _make_valve(inner[0], inner[0].lerp(inner[-1], 0.62), 0.4)
    wall = torch.cat([inner[:1], outer, inner[-1:]])
    annulus = [(_make_ellipse(0, 0, 5, 4) + (outer[end] + inner[end]) / 2, 2.5) for end in (0, -1)]
    muscle = _make_ellipse((0.9 if ventricle.view == "4ch" else -0.9) * radius, 0.55 * length, 4 * size, 12)
    chambers = [*pericardium, *_make_chambers(*right_ventricle, *blood_pools)]
    return [*chambers, (wall, 1.0), *annulus, (inner, BLOOD), (muscle, random.uniform(0.2, 0.8))], leaflets


def sample_smooth_noise(shape: tuple[int, ...], cells: int, generator: torch.Generator) -> Tensor:
    """Return smooth noise of ``shape`` (H, W) and about unit variance, with ``cells`` knots per side."""
    coarse = torch.randn(1, 1, cells, cells, generator=generator)
    return torch.nn.functional.interpolate(coarse, shape, mode="bicubic")[0, 0]


def generate_scatterers(
    ventricle: Ventricle,
    corners: Tensor,
    pitch: float,
    openings: list[float],
    interval: float,
    contrast: bool,
    random: np.random.Generator,
    generator: torch.Generator,
) -> Iterator[Tensor]:
    """Yield each frame's complex scatterer field (2, H, W), in the tissue's coordinates at ED.

    Args:
        ventricle: the anatomy that the scene is built around.
        corners: the grid's first and last point in mm, (2, 2).
        pitch: the grid's step in mm.
        openings: how far the inflow valves are open on each frame, 0 to 1.
        interval: seconds between frames.
        contrast: a bright cavity and a faint wall.
        random: the source of the anatomy and amplitudes.
        generator: the source of the noise fields.
    """
    width, height = (ceil(extent / pitch) + 1 for extent in corners[1] - corners[0])
    shape = (height, width)
    layers, leaflets = _sample_anatomy(ventricle, random)
    echo = random.uniform(0.35, 0.7) * (0.5 * sample_smooth_noise(shape, 14, generator)).exp()
    for polygon, amplitude in layers:
        echo[rasterise((polygon[None] - corners[0]) / pitch, shape)[0]] = amplitude
    blood = echo == BLOOD
    texture = (
        0.4 * sample_smooth_noise(shape, 12, generator) + 0.3 * sample_smooth_noise(shape, 60, generator)
    ).exp()
    echo *= texture
    if isinstance(ventricle, LongAxis):  # the apex and the wall beside the lung return little
        x, y = (pixel_grid(*shape, echo) * pitch + corners[0]).unbind(-1)
        echo *= 1 - random.uniform(0.2, 0.65) * torch.sigmoid((35 + 1.2 * x - y) / 15)
    # Contrast imaging suppresses tissue, which leaves the outer wall faint.
    echo = echo**0.5 * random.uniform(0.15, 0.3) if contrast else echo
    echo[blood] = texture[blood] ** 0.4 * random.uniform(*((1.2, 2.2) if contrast else (0.07, 0.16)))
    echo = blur(echo.log(), random.uniform(0.8, 1.5) / pitch).exp()  # trabeculae and the slice's thickness
    correlation = ~blood * exp(-interval / random.uniform(0.4, 0.9))
    innovation_scale = (1 - correlation**2).sqrt()
    field = torch.randn(2, *shape, generator=generator)
    leaflet_echo = texture * (0.2 if contrast else 1.4)
    thickness_offsets = torch.tensor([[0, -1], [0, 0], [0, 1]])[:, None] * (1.0 if contrast else 0.4)  # mm
    for opening in openings:
        field = correlation * field + innovation_scale * torch.randn(2, *shape, generator=generator)
        amplitudes = echo.clone()
        for hinge, closed_tip, opening_angle in leaflets:
            tip = torch.view_as_real(torch.view_as_complex(closed_tip) * np.exp(1j * opening_angle * opening))
            cells = (hinge + thickness_offsets + torch.linspace(0, 1, 64)[:, None] * tip - corners[0]) / pitch
            x, y = cells.round().long().clamp(min=0).unbind(-1)
            cell = y.clamp(max=height - 1), x.clamp(max=width - 1)
            amplitudes[cell] = leaflet_echo[cell]
        yield field * amplitudes
