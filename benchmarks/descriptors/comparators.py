"""Dense descriptors to compare with Radon's. Each maps an image (H, W) to (H, W, D)."""

from collections.abc import Callable

import numpy as np
from numpy.typing import NDArray
from scipy import ndimage
from skimage import feature

from echotorch.bench.peers import build_filter_bank

Array = NDArray[np.float64]

filter_bank = build_filter_bank  # the name that the benchmarks notebook imports


def compute_hog(image: Array) -> Array:
    """Return scikit-image's HOG on a 10 x 10 block of 2 x 2 cells around every second pixel."""
    blocks = feature.hog(np.pad(image, 4, mode="reflect"), 9, (2, 2), (5, 5), feature_vector=False)
    return np.asarray(blocks.reshape(*blocks.shape[:2], -1).repeat(2, 0).repeat(2, 1))


def compute_daisy(image: Array, normalization: str = "l1") -> Array:
    """Return scikit-image's DAISY at every pixel, with its default radius of 15."""
    return np.asarray(feature.daisy(np.pad(image, 15, mode="reflect"), step=1, normalization=normalization))


def compute_geometric_blur(image: Array) -> Array:
    """Return the grey levels at each pixel and on three rings, blurred by 1 + radius / 2 (Gondle, 5.4.1)."""
    samples = [ndimage.gaussian_filter(image, 1)]
    for radius in (2, 4, 8):
        blurred = ndimage.gaussian_filter(image, 1 + radius / 2)
        for angle in np.arange(8) * np.pi / 4:
            offset = radius * np.sin(angle), radius * np.cos(angle)
            samples.append(ndimage.shift(blurred, offset, order=1, mode="mirror"))
    return np.stack(samples, axis=-1)


DESCRIPTORS: dict[str, Callable[[Array], Array]] = {
    "HOG": compute_hog,
    "DAISY": compute_daisy,
    "DAISY, not normalised": lambda image: compute_daisy(image, "off"),
    "geometric blur": compute_geometric_blur,
    "grey level": lambda image: image[..., None],
    "10 x 10 mean": lambda image: ndimage.uniform_filter(image, 10)[..., None],
}
