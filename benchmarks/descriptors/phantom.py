"""A dark disc in speckle (Gondle, 5.5.1)."""

import numpy as np
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter

RADII = (40, 32, 24, 16)
NOISE = {"low": 1 / 3, "medium": 2 / 3, "fully developed": 1.0}


def speckled_disc(
    radius: float, noise: float, seed: int, size: tuple[int, int] = (128, 128)
) -> tuple[NDArray[np.uint8], NDArray[np.bool_]]:
    """Return the uint8 image and the disc's mask, both of ``size``.

    The background is 1, and the disc ``1 - 0.9 exp(-r^2 / 2 radius^2)``. Both are multiplied by
    ``1 - w + w s``, where ``s`` is Rayleigh speckle of mean 1 with a Gaussian grain of 1 pixel, and
    ``w`` is ``noise`` in the background and half of it in the disc.
    """
    y, x = np.indices(size) - (np.array(size)[:, None, None] - 1) / 2
    distance = np.hypot(x, y) / radius
    disc = distance <= 1
    clean = np.where(disc, 1 - 0.9 * np.exp(-(distance**2) / 2), 1)
    speckle = np.hypot(
        *gaussian_filter(np.random.default_rng(seed).normal(size=(2, *size)), (0, 1, 1), mode="wrap")
    )
    weight = np.where(disc, noise / 2, noise)
    image = clean * (1 - weight + weight * speckle / speckle.mean())
    return np.rint(image * (255 / image.max())).astype(np.uint8), disc
