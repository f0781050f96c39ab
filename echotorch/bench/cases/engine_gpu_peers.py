"""The engine's work on a whole batch, by kornia and CuPy.

Each function takes the engine function's tensors, converts them to the peer's layout, and returns the call to
time. That call returns a tensor or a CuPy array.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from echotorch.bench.cases.engine_inputs import BLUR_SIGMA, BLUR_TAP_COUNT, SMOOTHING_TAPS
from echotorch.bench.peers import cupy, cupy_ndimage, kornia
from echotorch_kernels.fields import identity

Call = Callable[[], Any]


def prepare_kornia_blur(images: Tensor) -> Call:
    return partial(kornia.filters.gaussian_blur2d, images, BLUR_TAP_COUNT, (BLUR_SIGMA, BLUR_SIGMA))


def prepare_kornia_smooth(images: Tensor) -> Call:
    taps = images.new_tensor(SMOOTHING_TAPS)[None]
    return partial(kornia.filters.filter2d_separable, images, taps, taps)


def prepare_kornia_sample(images: Tensor, grid: Tensor) -> Call:
    x, y = grid.movedim(-1, 0).contiguous()
    return partial(kornia.geometry.transform.remap, images, x, y, align_corners=True)


def prepare_kornia_warp(images: Tensor, flow: Tensor) -> Call:
    pixels, remap = identity(flow), kornia.geometry.transform.remap
    return lambda: remap(images, *(pixels + flow).unbind(1), align_corners=True)


def _convert_to_cupy(tensor: Tensor) -> Any:
    return cupy.from_dlpack(tensor.contiguous())


def prepare_cupy_blur(images: Tensor) -> Call:
    return partial(cupy_ndimage.gaussian_filter, _convert_to_cupy(images[:, 0]), (0, BLUR_SIGMA, BLUR_SIGMA))


def prepare_cupy_smooth(images: Tensor) -> Call:
    array, taps = _convert_to_cupy(images[:, 0]), _convert_to_cupy(images.new_tensor(SMOOTHING_TAPS))
    return lambda: cupy_ndimage.correlate1d(cupy_ndimage.correlate1d(array, taps, axis=2), taps, axis=1)


def _stack_coordinates(points: Tensor) -> Any:
    """Return ``map_coordinates``' (frame, y, x), (3, B, H, W), for ``points`` (B, 2, H, W) as (x, y)."""
    x, y = points.unbind(1)
    frames = torch.arange(len(points)).to(x)[:, None, None].expand_as(x)
    return _convert_to_cupy(torch.stack([frames, y, x]))


def prepare_cupy_sample(images: Tensor, grid: Tensor) -> Call:
    coordinates = _stack_coordinates(grid.movedim(-1, 1))
    return partial(cupy_ndimage.map_coordinates, _convert_to_cupy(images[:, 0]), coordinates, order=1)


def prepare_cupy_warp(images: Tensor, flow: Tensor) -> Call:
    array, pixels = _convert_to_cupy(images[:, 0]), _stack_coordinates(identity(flow).expand_as(flow))
    x, y = flow.unbind(1)
    displacement = _convert_to_cupy(torch.stack([torch.zeros_like(x), y, x]))
    return lambda: cupy_ndimage.map_coordinates(array, pixels + displacement, order=1)
