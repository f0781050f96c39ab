"""The engine's work on one item, as NumPy arrays, by libraries that take no batch."""

import numpy as np
from scipy import spatial
from scipy.linalg import solveh_banded
from scipy.optimize import least_squares

from echotorch.bench.peers import Array, cv2, shapely, sitk


def remap_by_flow(image: Array, flow: Array, interpolation: int = 1, border: int = 0) -> Array:
    """OpenCV takes displacements with its flag for a relative map."""
    return np.asarray(cv2.remap(image, *flow, interpolation | cv2.WARP_RELATIVE_MAP, borderMode=border))


def compose_flows(first: Array, second: Array) -> Array:
    return np.asarray(first + [remap_by_flow(plane, first, border=cv2.BORDER_REPLICATE) for plane in second])


def compute_flow_exponential(flow: Array) -> Array:
    flow = flow / np.float32(16)
    for _ in range(4):
        flow = compose_flows(flow, flow).astype(np.float32, copy=False)
    return flow


def invert_flow(flow: Array) -> Array:
    field = sitk.GetImageFromArray(flow.transpose(1, 2, 0), isVector=True)
    inverse = sitk.InvertDisplacementField(field, 20, 1e-3, 1e-4, False)
    return np.asarray(sitk.GetArrayFromImage(inverse)).transpose(2, 0, 1)


def compute_jacobian_determinant(flow: Array) -> Array:
    field = sitk.GetImageFromArray(flow.transpose(1, 2, 0), isVector=True)
    return np.asarray(sitk.GetArrayFromImage(sitk.DisplacementFieldJacobianDeterminant(field)))


def compute_gradients(image: Array) -> list[Array]:
    return [cv2.Sobel(image[0], -1, x, 1 - x, ksize=1, scale=0.5) for x in (1, 0)]


def compute_pyramid_level(image: Array) -> Array:
    """Apply our pyramid's filter, which is centred between pixels, unlike ``pyrDown``'s."""
    for _ in range(2):
        image = cv2.resize(cv2.GaussianBlur(image, None, 2**0.5), None, None, 0.5, 0.5, cv2.INTER_AREA)
    return image


def fill_polygon(polygon: Array, size: tuple[int, int]) -> Array:
    vertices = np.rint(16 * polygon).astype(np.int32)
    return np.asarray(cv2.fillPoly(np.zeros(size, np.uint8), [vertices], 1, shift=4))


def compute_chord_lengths(polygon: Array, levels: Array) -> Array:
    lines = shapely.linestrings([[-1, 1e4]], np.stack([levels, levels], 1))
    return np.asarray(shapely.length(shapely.intersection(shapely.Polygon(polygon), lines)))


def convert_to_matrix(pose: Array) -> Array:
    return np.array([[1 + pose[0], -pose[1], pose[2]], [pose[1], 1 + pose[0], pose[3]], [0, 0, 1]])


def convert_to_poses(matrices: Array) -> Array:
    return np.concatenate([matrices[:, :2, 0] - (1, 0), matrices[:, :2, 2]], 1)


def align_shapes(shapes: Array) -> Array:
    """SciPy aligns one pair. Two iterations against the mean converge for these shapes."""
    mean = shapes[0]
    for _ in range(2):
        shapes = np.array([spatial.procrustes(mean, shape)[1] for shape in shapes])
        mean = shapes.mean(0)
    return shapes


def solve_banded(diagonal: Array, upper: Array, right: Array) -> Array:
    count, size, _ = diagonal.shape
    rows, index = np.concatenate([diagonal, upper, 0 * upper], 2), np.arange(size)[:, None]
    bands = rows[:, index, index + np.arange(2 * size)].reshape(count * size, -1).T
    return np.asarray(solveh_banded(bands, right.ravel(), lower=True, check_finite=False))


def fit_decay(times: Array, values: Array) -> Array:
    """Return the least-squares (a, b) of a exp(-b t)."""

    def compute_residuals(state: Array) -> Array:
        return np.asarray(state[0] * np.exp(-state[1] * times) - values)

    def compute_jacobian(state: Array) -> Array:
        curve = np.exp(-state[1] * times)
        return np.stack([curve, -state[0] * times * curve], 1)

    return least_squares(compute_residuals, (1, 1), compute_jacobian, method="lm", xtol=1e-4).x
