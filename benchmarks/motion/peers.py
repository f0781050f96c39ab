"""SimpleITK's demons, and the denoising that the thesis applies before them."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from echotorch.bench.peers import run_itk_demons

Array = NDArray[Any]

itk_demons = run_itk_demons  # the name that the benchmarks notebook imports


def denoise_image(image: Array) -> Array:
    """Return ``image`` after wavelet shrinkage, the preprocessing for demons in Gondle 4.6.1."""
    from skimage.restoration import denoise_wavelet

    return np.asarray(255 * denoise_wavelet(image / 255, wavelet="sym4", rescale_sigma=True), np.float32)
