"""Other libraries, imported on first use, and their registration and Radon descriptors."""

from collections.abc import Callable
from importlib import import_module
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray
from scipy import ndimage
from torch import Tensor
from torch.nn.functional import conv2d, pad

Array = NDArray[Any]

# The module that each peer needs, beyond NumPy and SciPy.
PEER_MODULES = {
    "NumPy": (),
    "SciPy": (),
    "OpenCV": ("cv2",),
    "SimpleITK": ("SimpleITK",),
    "Shapely": ("shapely",),
    "scikit-image": ("skimage.draw", "skimage.measure", "skimage.transform"),
    "scikit-learn": ("sklearn.metrics",),
    "kornia": ("kornia",),
    "CuPy": ("cupy", "cupyx.scipy.ndimage"),
}


class LazyModule:
    """A module that is imported on first use, so that a missing one affects only its own cases."""

    def __init__(self, name: str) -> None:
        self._name = name

    def __getattr__(self, attribute: str) -> Any:
        vars(self)[attribute] = value = getattr(import_module(self._name), attribute)
        return value


cv2, sitk, shapely, kornia = map(LazyModule, ("cv2", "SimpleITK", "shapely", "kornia"))
skimage, sklearn_metrics = map(LazyModule, ("skimage", "sklearn.metrics"))
cupy, cupy_ndimage = map(LazyModule, PEER_MODULES["CuPy"])


def run_itk_demons(
    fixed: Array, moving: Array, iterations: int = 50, sigma: float = 1.5, levels: int = 1
) -> Array:
    """Return the field (2, H, W) of SimpleITK's demons, coarse to fine, with no early stop."""
    demons, field = sitk.DemonsRegistrationFilter(), None
    demons.SetNumberOfIterations(iterations)
    demons.SetStandardDeviations(sigma)
    demons.SetMaximumRMSError(0)
    images = [sitk.GetImageFromArray(image.astype(np.float32)) for image in (fixed, moving)]
    for level in reversed(range(levels)):
        pair = [
            sitk.Shrink(sitk.SmoothingRecursiveGaussian(image, 2**level / 2), [2**level] * 2)
            if level
            else image
            for image in images
        ]
        start: list[Any] = (
            [] if field is None else [sitk.Resample(field, pair[0], useNearestNeighborExtrapolator=True)]
        )
        field = demons.Execute(*pair, *start)
    return np.asarray(sitk.GetArrayFromImage(field)).transpose(2, 0, 1)


def compute_dis_flow(fixed: Array, moving: Array) -> Array:
    """Return the field (2, H, W) of OpenCV's dense inverse search, with its medium preset."""
    flow = cv2.DISOpticalFlow.create(cv2.DISOPTICAL_FLOW_PRESET_MEDIUM)
    return np.asarray(flow.calc(fixed, moving, None)).transpose(2, 0, 1)


def compute_farneback_flow(
    fixed: Array, moving: Array, window: int = 45, gaussian: bool = True, poly: int = 7
) -> Array:
    """Return the field (2, H, W) of OpenCV's Farnebäck flow."""
    flags = cv2.OPTFLOW_FARNEBACK_GAUSSIAN * gaussian
    flow = cv2.calcOpticalFlowFarneback(fixed, moving, None, 0.5, 4, window, 3, poly, 0.2 * poly + 0.1, flags)
    return np.asarray(flow).transpose(2, 0, 1)


def _project_patch(patch: Array) -> Array:
    """Return scikit-image's Radon transform at 37 angles, smoothed by a 5-tap mean, (37, bins)."""
    sinogram = skimage.transform.radon(patch, np.arange(37) * 180 / 37, circle=False)
    return np.asarray(ndimage.uniform_filter1d(sinogram.T, 5, mode="constant"))


def compute_patch_descriptors(image: Array, points: Array) -> Array:
    """Return Radon descriptors (37, P) at the pixels ``points`` (P, 2), one 10 x 10 patch at a time."""
    padded = np.pad(image, 5, mode="reflect")
    return np.stack([(_project_patch(padded[y : y + 10, x : x + 10]) ** 2).sum(1) for x, y in points], axis=1)


def build_filter_bank(device: torch.device | str = "cpu") -> Callable[[Tensor], Tensor]:
    """Return a function from images (B, H, W) to Radon descriptors, by one ``conv2d`` over all bins."""
    responses = np.stack([_project_patch(unit.reshape(10, 10)) for unit in np.eye(100)], axis=-1)
    bank = torch.from_numpy(responses).float().view(-1, 1, 10, 10).to(device)

    def compute_descriptors(images: Tensor) -> Tensor:
        padded = pad(images[:, None], (5, 4, 5, 4), mode="reflect")
        energies = conv2d(padded, bank.to(images.device)).square_()
        return torch.unflatten(energies, 1, (37, -1)).sum(2)

    return compute_descriptors
