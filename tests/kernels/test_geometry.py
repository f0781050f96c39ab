"""Sampling, filters, similarities, splines, Procrustes and polygons against other libraries."""

from unittest import mock

import numpy as np
import pytest
import shapely
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage, spatial
from scipy.interpolate import RBFInterpolator
from skimage.measure import points_in_poly
from skimage.transform import SimilarityTransform

from echotorch_kernels import contours, filters, procrustes, sampling, similarity, stencils, tps

seeds = st.integers(0, 10_000)


def sample_uniform(seed, *shape):
    return torch.from_numpy(np.random.default_rng(seed).random(shape))


def make_star(seed, count=17):
    """Return a simple, non-convex polygon, clockwise on screen."""
    angles = torch.linspace(0, 2 * np.pi, count + 1, dtype=torch.float64)[:-1]
    return torch.stack([angles.cos(), angles.sin()], 1) * (5 + 14 * sample_uniform(seed, count, 1)) + 15.3


def to_homogeneous(q):
    return np.array([[1 + q[0], -q[1], q[2]], [q[1], 1 + q[0], q[3]], [0, 0, 1]])


@pytest.mark.parametrize(("padding", "mode"), [("zeros", "grid-constant"), ("border", "nearest")])
def test_sampling_matches_scipy(padding, mode):
    image, points = sample_uniform(0, 9, 14), sample_uniform(1, 200, 2) * 18 - 2
    expected = ndimage.map_coordinates(image, points.T.flip(0), order=1, mode=mode)
    np.testing.assert_allclose(
        sampling.sample(image[None, None], points[None], padding)[0, 0], expected, atol=1e-12
    )


def test_gradients_match_numpy():
    image = sample_uniform(0, 9, 14)
    _, along_x, along_y = sampling.with_gradients(image[None, None])[0, :, 1:-1, 1:-1]
    np.testing.assert_allclose([along_y, along_x], np.array(np.gradient(image.numpy()))[:, 1:-1, 1:-1])


def test_blur_matches_scipy_and_preserves_constants():
    image = sample_uniform(0, 30, 41)
    np.testing.assert_allclose(
        filters.blur(image, 1.5)[6:-6, 6:-6], ndimage.gaussian_filter(image, 1.5)[6:-6, 6:-6]
    )
    np.testing.assert_allclose(filters.blur(torch.full((7, 9), 3.0), 4), 3, rtol=1e-6)


@given(st.integers(4, 60), st.integers(193, 260), st.floats(0.3, 12), st.integers(1, 4), st.booleans())
def test_blocked_blur_matches_dense_weights(short, long, sigma, stride, tall):
    def compute_weights(size):
        offsets = np.abs(np.arange(size) - (np.arange(size // stride) * stride + (stride - 1) / 2)[:, None])
        values = np.exp(-0.5 * (offsets / sigma) ** 2) * (offsets <= 4 * sigma + 0.5)
        return values / values.sum(1, keepdims=True)

    height, width = (long, short) if tall else (short, long)
    images = sample_uniform(0, 3, height, width)
    images[1] = torch.nan  # must not reach its neighbours in the batch
    expected = compute_weights(height) @ images.numpy() @ compute_weights(width).T
    np.testing.assert_allclose(filters.blur(images, sigma, stride), expected, atol=1e-12)


@pytest.mark.parametrize("edge", ["repeat", "renormalise"])
def test_shifted_sum_filter_matches_matmul(edge):
    images, taps = sample_uniform(0, 2, 31, 205), stencils.gaussian_taps(1.5)
    torch.testing.assert_close(
        stencils._smooth_by_shifted_sums(images, taps, edge, None), stencils.smooth(images, taps, 1, edge)
    )


@given(seeds, st.integers(2, 21), st.integers(2, 21), st.floats(0.3, 3))
def test_shifted_sum_halving_matches_renormalised_convolution(seed, height, width, sigma):
    images, taps = sample_uniform(seed, height, width), stencils.gaussian_taps(sigma, 2)
    margin, kernel = len(taps) // 2 - 1, torch.from_numpy(np.outer(taps, taps))[None, None]
    sums, weights = torch.conv2d(torch.stack([images, 1 + 0 * images])[:, None], kernel, None, 2, margin)[
        :, 0
    ]
    torch.testing.assert_close(
        stencils._smooth_by_shifted_sums(images, taps, "renormalise", None, 2), sums / weights
    )


@given(seeds, st.integers(1, 12), st.integers(1, 19))
def test_rasterise_keeps_rows_and_batch_items_independent(seed, height, width):
    polygons = 40 * sample_uniform(seed, 4, 7, 2) - 12
    polygons[1, 3] = torch.nan
    actual = contours.rasterise(polygons, (height, width))
    points = sampling.pixel_grid(height, width, polygons).flatten(0, 1)
    assert actual.is_contiguous()
    assert not actual.is_inference()
    assert actual.flatten(1)[[0, 2, 3]].equal(contours.contains(polygons[[0, 2, 3]], points))


@given(seeds)
def test_eager_and_traced_rasterise_match_winding_number(seed):
    polygons = (60 * sample_uniform(seed, 3, 9, 2) - 15).round()  # on whole rows, where the ties lie
    polygons[..., 0] -= 1e-9
    expected = contours.contains(polygons, sampling.pixel_grid(25, 32, polygons).flatten(0, 1))
    assert contours.rasterise(polygons, (25, 32)).flatten(1).equal(expected)
    with mock.patch("torch.compiler.is_compiling", return_value=True):
        assert contours.rasterise(polygons, (25, 32)).flatten(1).equal(expected)


@pytest.mark.parametrize("device", ["cpu", "meta"])
@pytest.mark.parametrize(("count", "size"), [(0, (4, 5)), (2, (0, 5)), (2, (4, 0))])
def test_rasterise_handles_empty_shapes(device, count, size):
    assert contours.rasterise(sample_uniform(0, count, 3, 2).to(device), size).shape == (count, *size)


def test_block_means_match_pooling():
    images = sample_uniform(0, 2, 14, 19)
    np.testing.assert_allclose(filters.block_means(images, 3), torch.nn.functional.avg_pool2d(images, 3))


def test_resizing_maps_points_across_pyramid_levels():
    ramps = sampling.pixel_grid(96, 128, sample_uniform(0, 1)).permute(2, 0, 1)[None]
    point = torch.tensor([[[61.3, 44.8]]], dtype=torch.float64)
    for level, image in enumerate(filters.pyramid(ramps, 3)):
        level_point = similarity.apply(similarity.resizing(0.5**level, point), point)
        np.testing.assert_allclose(sampling.sample(image, level_point).flatten(), point.flatten(), atol=1e-6)


@given(seeds)
def test_similarities_form_the_matrix_group(seed):
    p, q = sample_uniform(seed, 2, 4) * 1.6 - 0.8
    points = sample_uniform(seed, 5, 2)
    np.testing.assert_allclose(
        to_homogeneous(similarity.compose(p, q)), to_homogeneous(p) @ to_homogeneous(q), atol=1e-12
    )
    np.testing.assert_allclose(
        to_homogeneous(similarity.invert(q)), np.linalg.inv(to_homogeneous(q)), atol=1e-9
    )
    np.testing.assert_allclose(similarity.apply(q, points), SimilarityTransform(to_homogeneous(q))(points))
    np.testing.assert_allclose(similarity.scale(q), SimilarityTransform(to_homogeneous(q)).scale)


@given(seeds)
def test_estimate_matches_scikit_image_and_weights_repeat_points(seed):
    source, target = sample_uniform(seed, 2, 8, 2)
    expected = SimilarityTransform.from_estimate(source.numpy(), target.numpy()).params
    np.testing.assert_allclose(to_homogeneous(similarity.estimate(source, target)), expected, atol=1e-9)
    repeats = torch.arange(8) % 3
    repeated = similarity.estimate(*(points.repeat_interleave(repeats, 0) for points in (source, target)))
    np.testing.assert_allclose(similarity.estimate(source, target, repeats.double()), repeated, atol=1e-9)


def test_from_parts_maps_point_and_direction():
    q = similarity.from_parts(*torch.tensor([[0.0, 2], [1, 1], [5, 7]]))
    assert similarity.apply(q, torch.tensor([[1.0, 1], [2, 1]])).tolist() == [[5, 7], [5, 9]]


@given(seeds)
def test_spline_basis_matches_scipy(seed):
    source, points = make_star(seed), sample_uniform(seed + 1, 40, 2) * 30
    target = source + sample_uniform(seed + 2, 17, 2) * 3
    expected = RBFInterpolator(source, target, kernel="thin_plate_spline")(points)
    np.testing.assert_allclose(tps.basis(source, points) @ target, expected, atol=1e-4)


def test_warp_matches_scipy():
    images, source = sample_uniform(0, 2, 2, 150, 130).float(), sample_uniform(1, 12, 2) * 130
    target = source + sample_uniform(2, 2, 12, 2) * 8
    pixels = sampling.pixel_grid(150, 130, source).flatten(0, 1)
    for image, landmarks, warped in zip(images, target, tps.warp(images, source, target), strict=True):
        where = RBFInterpolator(source, landmarks, kernel="thin_plate_spline")(pixels).T[::-1]
        expected = ndimage.map_coordinates(image[1], where, order=1, mode="grid-constant")
        np.testing.assert_allclose(warped[1].flatten(), expected, atol=1e-3)


@given(seeds, st.integers(2, 60), st.integers(2, 60), st.sampled_from([torch.float32, torch.float64]))
def test_warp_coordinates_match_scipy(seed, height, width, dtype):
    """Warping an image of pixel coordinates gives the sampled positions. Some landmarks lie outside it."""
    source = (
        30 * sampling.pixel_grid(4, 4, sample_uniform(seed, 1)).flatten(0, 1)
        - 30
        + 27 * sample_uniform(seed, 16, 2)
    )
    target, pixels = (
        source + 2 * sample_uniform(seed + 1, 16, 2) - 1,
        sampling.pixel_grid(height, width, source),
    )
    expected = RBFInterpolator(source, target)(pixels.flatten(0, 1)).reshape(height, width, 2)
    inside = ((expected > 0) & (expected < (width - 1, height - 1))).all(2)
    actual = tps.warp(pixels.movedim(2, 0)[None].to(dtype), source, target[None])[0].movedim(0, 2)
    np.testing.assert_allclose(
        actual[inside], expected[inside], atol=3e-4 if dtype == torch.float32 else 1e-5
    )


def test_interpolated_warp_gradient_matches_exact():
    images, source = filters.blur(sample_uniform(0, 2, 1, 40, 50), 3), 40 * sample_uniform(1, 9, 2)
    given = [each.requires_grad_() for each in (images, source, source + sample_uniform(2, 2, 9, 2))]
    exact, interpolated = (
        torch.autograd.grad(tps.warp(images.to(dtype), *given[1:]).square().sum(), given)
        for dtype in (torch.float64, torch.float32)
    )
    for actual, expected in zip(interpolated, exact, strict=True):
        assert (actual - expected).norm() < 0.01 * expected.norm()


@pytest.mark.parametrize("height", [130, 131])
def test_large_single_image_sampling_matches_scipy(height):
    image, points = sample_uniform(0, 1, 2, 140, 150), 160 * sample_uniform(1, 1, height, 140, 2) - 5
    for actual, plane in zip(sampling.sample(image, points)[0], image[0], strict=True):
        expected = ndimage.map_coordinates(
            plane, points[0].movedim(2, 0).flip(0), order=1, mode="grid-constant"
        )
        np.testing.assert_allclose(actual, expected, atol=1e-9)


@pytest.mark.parametrize(
    "source",
    [
        [[2, 3], [30, 4], [9, 20], [25, 25]],
        [[1, 1], [5, 5], [9, 9]],
        [[4, 4], [4, 4], [20, 9], [7, 22]],
        [[6, 6]] * 3,
    ],
    ids=["general", "collinear", "coincident", "one point"],
)
def test_integer_shift_reproduces_image(source):
    image, source = sample_uniform(0, 1, 1, 28, 36).float(), torch.tensor(source).float()
    warped = tps.warp(image, source, (source + torch.tensor([3, 1]))[None])
    np.testing.assert_allclose(warped[..., :-1, :-3], image[..., 1:, 3:], atol=5e-4)


def test_triple_basis_regions_depend_on_their_own_contour():
    angles = torch.arange(12, dtype=torch.float64) * np.pi / 6
    ring = torch.stack([angles.cos(), angles.sin()], 1)
    points = torch.tensor([[0.5, 0], [1.5, 0], [3, 0]], dtype=torch.float64)
    moved = tps.triple_basis(ring, 2 * ring, points) @ torch.cat([1.5 * ring, 2 * ring])
    between = RBFInterpolator(torch.cat([ring, 2 * ring]), torch.cat([1.5 * ring, 2 * ring]))(points[1:2])
    np.testing.assert_allclose(moved, [[0.75, 0], between[0], [3, 0]], atol=1e-5)


def test_composing_an_inverse_matches_scipy():
    mean = make_star(0)
    current, increment = mean + sample_uniform(1, 17, 2), mean + sample_uniform(2, 17, 2)
    expected = RBFInterpolator(mean, current)(RBFInterpolator(increment, mean)(mean))
    np.testing.assert_allclose(tps.compose_inverse(mean, current, increment), expected, atol=1e-5)


def test_procrustes_finds_the_full_procrustes_mean():
    shapes = similarity.apply(sample_uniform(1, 9, 4) * 4 - 2, make_star(0) + 3 * sample_uniform(2, 9, 17, 2))
    aligned, transforms = procrustes.generalised(shapes)
    # In the plane, that mean is the leading eigenvector of the complex sum of squares (Kent, 1994).
    z = torch.view_as_complex((shapes - shapes.mean(1, keepdim=True)).contiguous()).numpy()
    z /= np.linalg.norm(z, axis=1, keepdims=True)
    mean = np.linalg.eigh(z.T @ z.conj())[1][:, -1]
    assert spatial.procrustes(np.stack([mean.real, mean.imag], 1), aligned.mean(0).numpy())[2] < 1e-12
    assert aligned.square().sum((1, 2)).mean() == pytest.approx(1)
    np.testing.assert_allclose(similarity.apply(transforms, shapes), aligned, atol=1e-12)


def test_procrustes_never_reflects():
    aligned, _ = procrustes.generalised(torch.stack([make_star(0), make_star(0) * torch.tensor([-1, 1])]))
    assert contours.signed_area(aligned).sign().tolist() == [1, -1]


def test_aligning_cycles_removes_pose_and_keeps_contraction():
    cycle = (make_star(0) - 15) * torch.tensor([1, 0.8, 0.6])[:, None, None]
    owners = torch.arange(2).repeat_interleave(3)
    aligned, _ = procrustes.over_cycles(
        similarity.apply(sample_uniform(1, 2, 4)[owners], cycle.repeat(2, 1, 1)), owners, 2
    )
    np.testing.assert_allclose(aligned[:3], aligned[3:], atol=1e-9)
    np.testing.assert_allclose(
        contours.signed_area(aligned[:3]) / contours.signed_area(aligned[0]), [1, 0.64, 0.36]
    )


@given(seeds)
def test_polygon_measures_match_shapely(seed):
    polygon, points = make_star(seed), sample_uniform(seed + 1, 30, 2) * 40 - 5
    reference, reference_points = shapely.Polygon(polygon.numpy()), shapely.points(points.numpy())
    assert contours.signed_area(polygon) == pytest.approx(reference.area)
    assert contours.length(polygon) == pytest.approx(shapely.LineString(polygon.numpy()).length)
    expected = shapely.distance(reference.exterior, reference_points) * np.where(
        shapely.contains(reference, reference_points), 1, -1
    )
    np.testing.assert_allclose(contours.signed_distance(polygon, points), expected, atol=1e-9)
    chords = [
        reference.intersection(shapely.LineString([(-99, y), (99, y)])).length for y in points[:, 1].tolist()
    ]
    np.testing.assert_allclose(contours.widths(polygon, points[:, 1]), chords, atol=1e-9)


@given(seeds)
def test_crossings_match_shapely(seed):
    polygon = sample_uniform(seed, 5, 2)
    assert bool(contours.crosses_itself(polygon)) != shapely.LinearRing(polygon.numpy()).is_simple


@given(seeds)
def test_rasterise_matches_scikit_image_for_clipped_polygon(seed):
    polygon = make_star(seed)
    expected = points_in_poly(sampling.pixel_grid(25, 29, polygon).flatten(0, 1).numpy(), polygon.numpy())
    for vertices in (polygon, polygon.flip(0)):
        np.testing.assert_array_equal(contours.rasterise(vertices[None], (25, 29)).flatten(), expected)


def test_sample_handles_empty_batch_of_large_grids():
    assert sampling.sample(torch.rand(0, 1, 8, 8), torch.rand(0, 128, 128, 2)).shape == (0, 1, 128, 128)
