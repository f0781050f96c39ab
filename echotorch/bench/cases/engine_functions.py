"""Each engine function with its arguments and its peers."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np
import torch
from scipy import ndimage
from scipy.cluster.vq import vq
from scipy.interpolate import RBFInterpolator
from torch import Tensor

from echotorch.bench.cases import engine_cpu_peers as cpu
from echotorch.bench.cases import engine_gpu_peers as gpu
from echotorch.bench.cases.engine_inputs import (
    BLUR_SIGMA,
    BLUR_TAP_COUNT,
    CHAIN_LENGTH,
    MODE_COUNT,
    SMOOTHING_TAPS,
    VERTEX_COUNT,
    EngineInputs,
)
from echotorch.bench.peers import Array, cv2, shapely, skimage, sklearn_metrics
from echotorch_kernels import (
    banded,
    contours,
    fields,
    filters,
    gauss_newton,
    kmeans,
    matching,
    procrustes,
    radon,
    sampling,
    similarity,
    stencils,
    tps,
)

SHAPES, SYSTEMS = ("shapes", 256), ("problems", 64)
_KERNEL = np.array(SMOOTHING_TAPS, np.float32)


@dataclass(frozen=True)
class EngineFunction:
    """``function(*arguments(inputs))``, on arguments that each hold ``inputs.count`` items.

    Attributes:
        item_peers: each takes one item's arguments as NumPy arrays.
        items: what an item is, and how many are in a large batch.
        tolerance: the relative distance from the float64 result that ours and a peer's may have.
        batch_peers: each takes the arguments as tensors, and returns the call to time.
        layout: converts the item peers' stacked results to our layout. It is not timed.
        flops: the minimum arithmetic, where it can outweigh the bytes.
        sparse: whether it reads the images at a few points only, so that they do not count for the floor.
        compiles: whether `compiled` applies to it.
    """

    function: Callable[..., Any]
    arguments: Callable[[EngineInputs], tuple[Any, ...]]
    item_peers: Mapping[str, Callable[..., Any]] = field(default_factory=dict)
    items: tuple[str, int] = ("frames", 16)
    tolerance: float = 1e-3
    batch_peers: Mapping[str, Callable[..., gpu.Call]] = field(default_factory=dict)
    layout: Callable[[Array], Array] = np.asarray
    flops: Callable[[EngineInputs], float] = lambda _: 0
    sparse: bool = False
    compiles: bool = False


class _DecayProblem(NamedTuple):
    """Least squares for the (a, b) of a exp(-b t), as a `gauss_newton` problem."""

    times: Tensor
    values: Tensor

    def compute_jacobian(self, state: Tensor) -> Tensor:
        curve = (-state[:, 1:] * self.times).exp()
        return torch.stack([curve, -state[:, :1] * self.times * curve], 1)

    def evaluate(self, state: Tensor) -> tuple[Tensor, Tensor]:
        jacobian = self.compute_jacobian(state)
        residual = state[:, :1] * jacobian[:, 0] - self.values
        return residual.square().sum(1) / 2, (jacobian * residual[:, None]).sum(2)

    def solver(self, state: Tensor, damping: Tensor | None = None) -> Callable[[Tensor], Tensor]:
        jacobian = self.compute_jacobian(state)
        return banded.factorise(gauss_newton.damped(jacobian @ jacobian.mT, damping))

    def advance(self, state: Tensor, step: Tensor) -> Tensor:
        return state + step

    def travel(self, state: Tensor, step: Tensor) -> Tensor:
        return step.square().sum(1).sqrt()


def _fit_decays(times: Tensor, values: Tensor) -> Tensor:
    return gauss_newton.minimise(_DecayProblem(times, values), torch.ones_like(times[:, :2]), 10, 1e-4).state


def _solve_banded(diagonal: Tensor, upper: Tensor, right: Tensor) -> Tensor:
    return banded.factorise(diagonal.flatten(0, 1), upper.flatten(0, 1)[:-1])(right.flatten(0, 1))


def _compute_mismatch(images: Tensor, pose: Tensor, points: Tensor, *template: Tensor) -> Tensor:
    return matching.mismatch(images, matching.Template(points, *template), pose, points, points)[1]


def _compute_hessian(images: Tensor, pose: Tensor, points: Tensor, *template: Tensor) -> Tensor:
    return matching.hessian(matching.Template(points, *template), template[-1], points)


def _count_spline_flops(inputs: EngineInputs) -> float:
    """One factorisation, and the kernel at each point."""
    return inputs.count * (2 / 3 * VERTEX_COUNT**3 + 10 * VERTEX_COUNT * inputs.width)


ENGINE_FUNCTIONS = {
    "sampling.sample": EngineFunction(
        sampling.sample,
        lambda data: (data.images, data.grid),
        {
            "OpenCV": lambda image, grid: cv2.remap(image[0], grid, None, cv2.INTER_LINEAR),
            "SciPy": lambda image, grid: ndimage.map_coordinates(image[0], grid.T[::-1], order=1).T,
        },
        batch_peers={"kornia": gpu.prepare_kornia_sample, "CuPy": gpu.prepare_cupy_sample},
        tolerance=0.01,
        compiles=True,
    ),
    "sampling.with_gradients": EngineFunction(
        sampling.with_gradients,
        lambda data: (data.images,),
        {"OpenCV": lambda image: np.stack([image[0], *cpu.compute_gradients(image)])},
    ),
    "filters.blur": EngineFunction(
        lambda images: filters.blur(images, BLUR_SIGMA),
        lambda data: (data.images,),
        {
            "OpenCV": lambda image: cv2.GaussianBlur(image[0], None, BLUR_SIGMA),
            "SciPy": lambda image: ndimage.gaussian_filter(image[0], BLUR_SIGMA),
        },
        batch_peers={"kornia": gpu.prepare_kornia_blur, "CuPy": gpu.prepare_cupy_blur},
        flops=lambda data: 2 * 2 * BLUR_TAP_COUNT * data.images.numel(),
        compiles=True,
    ),
    "filters.block_means": EngineFunction(
        lambda images: filters.block_means(images, 4),
        lambda data: (data.images,),
        {
            "OpenCV": lambda image: cv2.resize(image[0], None, None, 0.25, 0.25, cv2.INTER_AREA),
            "scikit-image": lambda image: skimage.transform.downscale_local_mean(image[0], 4),
        },
    ),
    "filters.pyramid": EngineFunction(
        lambda images: filters.pyramid(images, 3)[-1],
        lambda data: (data.images,),
        {"OpenCV": lambda image: cpu.compute_pyramid_level(image[0])},
        tolerance=0.01,
        compiles=True,
    ),
    "stencils.smooth": EngineFunction(
        lambda images: stencils.smooth(images, SMOOTHING_TAPS),
        lambda data: (data.images,),
        {"OpenCV": lambda image: cv2.sepFilter2D(image[0], -1, _KERNEL, _KERNEL)},
        batch_peers={"kornia": gpu.prepare_kornia_smooth, "CuPy": gpu.prepare_cupy_smooth},
        compiles=True,
    ),
    "stencils.differences": EngineFunction(
        stencils.differences,
        lambda data: (data.images,),
        {"OpenCV": cpu.compute_gradients},
        layout=lambda results: results.swapaxes(0, 1),
    ),
    "fields.warp": EngineFunction(
        fields.warp,
        lambda data: (data.images, data.flow),
        {"OpenCV": lambda image, flow: cpu.remap_by_flow(image[0], flow)},
        batch_peers={"kornia": gpu.prepare_kornia_warp, "CuPy": gpu.prepare_cupy_warp},
        compiles=True,
        tolerance=0.01,
    ),
    "fields.warp_labels": EngineFunction(
        fields.warp_labels,
        lambda data: (contours.rasterise(data.polygons, (data.height, data.width)).byte(), data.flow),
        {"OpenCV": lambda labels, flow: cpu.remap_by_flow(labels, flow, cv2.INTER_NEAREST)},
        compiles=True,
        tolerance=0.02,
    ),
    "fields.carry": EngineFunction(
        fields.carry,
        lambda data: (data.points, data.flow),
        {"OpenCV": lambda p, flow: p + np.stack([cv2.remap(f, p[None], None, 1)[0] for f in flow], 1)},
        sparse=True,
    ),
    "fields.compose": EngineFunction(
        fields.compose,
        lambda data: (data.flow, -data.flow / 2),
        {"OpenCV": cpu.compose_flows},
        tolerance=0.01,
        compiles=True,
    ),
    "fields.exponential": EngineFunction(
        lambda flow: fields.exponential(flow, 4),
        lambda data: (data.flow,),
        {"OpenCV": cpu.compute_flow_exponential},
        tolerance=0.01,
    ),
    "fields.invert": EngineFunction(
        fields.invert, lambda data: (data.flow,), {"SimpleITK": cpu.invert_flow}, ("frames", 4), 0.01
    ),
    "fields.jacobian_determinant": EngineFunction(
        fields.jacobian_determinant,
        lambda data: (data.flow,),
        {"SimpleITK": cpu.compute_jacobian_determinant},
    ),
    "contours.rasterise": EngineFunction(
        contours.rasterise,
        lambda data: (data.polygons, (data.height, data.width)),
        {
            "OpenCV": cpu.fill_polygon,
            "scikit-image": lambda polygon, size: skimage.draw.polygon2mask(size, polygon[:, ::-1]),
        },
        tolerance=0.3,  # OpenCV also fills the pixels that an edge touches
    ),
    "contours.signed_area": EngineFunction(
        contours.signed_area,
        lambda data: (data.polygons,),
        {"OpenCV": lambda polygon: cv2.contourArea(polygon, True)},
        SHAPES,
    ),
    "contours.length": EngineFunction(
        contours.length,
        lambda data: (data.polygons,),
        {"OpenCV": lambda curve: cv2.arcLength(curve, False)},
        SHAPES,
    ),
    "contours.widths": EngineFunction(
        contours.widths,
        lambda data: (data.polygons, data.points[:, :20, 1]),
        {"Shapely": cpu.compute_chord_lengths},
        SHAPES,
    ),
    "contours.contains": EngineFunction(
        contours.contains,
        lambda data: (data.polygons, data.points),
        {
            "scikit-image": lambda polygon, points: skimage.measure.points_in_poly(points, polygon),
            "Shapely": lambda polygon, points: shapely.contains_xy(shapely.Polygon(polygon), points),
        },
        SHAPES,
        0.01,
        flops=lambda data: 2 * VERTEX_COUNT * data.points[..., 0].numel(),
    ),
    "contours.distance": EngineFunction(
        contours.distance,
        lambda data: (data.polygons, data.points),
        {"Shapely": lambda ring, points: shapely.distance(shapely.LinearRing(ring), shapely.points(points))},
        SHAPES,
        flops=lambda data: 13 * VERTEX_COUNT * data.points[..., 0].numel(),
    ),
    "contours.signed_distance": EngineFunction(
        contours.signed_distance,
        lambda data: (data.polygons, data.points),
        {"OpenCV": lambda polygon, points: [cv2.pointPolygonTest(polygon, p, True) for p in points.tolist()]},
        SHAPES,
        flops=lambda data: 15 * VERTEX_COUNT * data.points[..., 0].numel(),
    ),
    "contours.crosses_itself": EngineFunction(
        contours.crosses_itself,
        lambda data: (data.tangled_polygons,),
        {"Shapely": lambda polygon: not shapely.LinearRing(polygon).is_simple},
        SHAPES,
        flops=lambda data: 4 * VERTEX_COUNT**2 * data.count,
    ),
    "similarity.apply": EngineFunction(
        similarity.apply,
        lambda data: (data.poses, data.points),
        {"OpenCV": lambda q, points: cv2.transform(points[None], cpu.convert_to_matrix(q)[:2])},
        SHAPES,
    ),
    "similarity.compose, invert": EngineFunction(
        lambda outer, inner: similarity.compose(outer, similarity.invert(inner)),
        lambda data: (data.poses, -2 * data.poses),
        {
            "NumPy": lambda outer, inner: (
                cpu.convert_to_matrix(outer) @ np.linalg.inv(cpu.convert_to_matrix(inner))
            )
        },
        SHAPES,
        layout=cpu.convert_to_poses,
    ),
    "similarity.estimate": EngineFunction(
        similarity.estimate,
        lambda data: (data.polygons, data.moved_polygons),
        {
            "scikit-image": lambda *pair: skimage.transform.estimate_transform("similarity", *pair).params,
            "OpenCV": lambda *pair: cv2.estimateAffinePartial2D(*pair, ransacReprojThreshold=100)[0],
        },
        SHAPES,
        layout=cpu.convert_to_poses,
    ),
    "procrustes.generalised": EngineFunction(
        lambda shapes: procrustes.generalised(shapes)[0],
        lambda data: (data.polygons[:, None] + data.height / 200 * data.draw_noise(20, VERTEX_COUNT, 2),),
        {"SciPy": cpu.align_shapes},
        ("sets of 20 shapes", 16),
    ),
    "procrustes.over_cycles": EngineFunction(
        lambda shapes, owners: procrustes.over_cycles(shapes.flatten(0, 1), owners, len(shapes))[0],
        lambda data: (
            data.polygons[:, None] + data.draw_noise(20, VERTEX_COUNT, 2),
            torch.arange(20 * data.count) // 20,
        ),
        items=("cycles", 256),
    ),
    "tps.interpolate": EngineFunction(
        tps.interpolate,
        lambda data: (data.polygons, data.moved_polygons, data.points),
        {"SciPy": lambda source, values, points: RBFInterpolator(source, values)(points)},
        SYSTEMS,
        flops=_count_spline_flops,
    ),
    "tps.basis": EngineFunction(
        lambda source, points: tps.basis(source[0], points.flatten(0, 1)),
        lambda data: (data.polygons[:1].expand(data.count, -1, -1), data.points),
        {"SciPy": lambda source, points: RBFInterpolator(source, np.eye(VERTEX_COUNT))(points)},
        ("set of points", 1),
        flops=lambda data: _count_spline_flops(data) + 2 * data.width * VERTEX_COUNT**2,
    ),
    "tps.triple_basis": EngineFunction(
        lambda ring, points: tps.triple_basis(ring[0], 1.3 * ring[0] - 0.3 * ring.mean(), points[0]),
        lambda data: (data.polygons, data.points),
        items=("set of points", 1),
    ),
    "tps.compose_inverse": EngineFunction(
        tps.compose_inverse,
        lambda data: (data.polygons, data.moved_polygons, 1.01 * data.polygons),
        items=SYSTEMS,
    ),
    "matching.mismatch": EngineFunction(
        _compute_mismatch, lambda data: data.templates, sparse=True, compiles=True
    ),
    "matching.hessian": EngineFunction(
        _compute_hessian,
        lambda data: data.templates,
        sparse=True,
        flops=lambda data: (MODE_COUNT + 4) ** 2 * data.width * data.count,
    ),
    "banded.factorise": EngineFunction(
        _solve_banded,
        lambda data: data.banded_systems,
        {"SciPy": cpu.solve_banded},
        SYSTEMS,
        flops=lambda data: 7 / 3 * (MODE_COUNT + 4) ** 3 * CHAIN_LENGTH * data.count,
    ),
    "gauss_newton.minimise": EngineFunction(
        _fit_decays, lambda data: data.decays, {"SciPy": cpu.fit_decay}, SYSTEMS
    ),
    "radon.descriptors_at": EngineFunction(
        radon.descriptors_at, lambda data: (data.images[:, 0].exp(), data.points.round()), sparse=True
    ),
    "kmeans.assign": EngineFunction(
        kmeans.assign,
        lambda data: (data.vectors, data.draw_noise(4, 37)),
        {
            "scikit-learn": lambda points, centroids: sklearn_metrics.pairwise_distances_argmin(
                points, centroids
            ),
            "SciPy": lambda points, centroids: vq(points, centroids, False)[0],
        },
        tolerance=0.01,
    ),
}
