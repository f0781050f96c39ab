"""Conversion of colour frames and of any bit depth to 8-bit grey levels."""

from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
from numpy.typing import NDArray

from echotorch.core.errors import InputError

# Chroma, on the 0..128 scale of Cb and Cr, above which a pixel of an untinted image is colour flow.
FLOW_CHROMA = 24
# Grey level above which a pixel shows the image's tint.
_MIN_TINT_LEVEL = 40
# The percentile of the grey levels above black that is typical of blood.
_BLOOD_PERCENTILE = 15
# Lossy compression raises the black background to about this level.
_MAX_BACKGROUND_LEVEL = 4
# Colour is detected and counted at every fourth row and column.
FLOW_STEP = 4
_SAMPLE_GRID = np.s_[::FLOW_STEP, ::FLOW_STEP]


class FlowCounter:
    """Counts, for each sampled pixel, the frames in which colour flow was replaced."""

    def __init__(self) -> None:
        self._counts: NDArray[np.uint16] | None = None

    def add(self, flow_mask: NDArray[np.bool_]) -> None:
        """Accumulate one frame's ``flow_mask``, (H / 4, W / 4)."""
        if self._counts is None or self._counts.shape != flow_mask.shape:
            self._counts = np.zeros(flow_mask.shape, np.uint16)
        self._counts += flow_mask

    def compute_fractions(self, frame_count: int) -> NDArray[np.float32] | None:
        """Return `Cine.flow` for a loop of ``frame_count`` frames, or ``None`` if there was no flow."""
        if self._counts is None or not self._counts.any():
            return None
        return (self._counts / frame_count).astype(np.float32)


def _compute_luma_and_chroma(rgb: NDArray[np.uint8]) -> tuple[NDArray[np.uint8], NDArray[np.uint8]]:
    red, green, blue = (rgb[..., channel].astype(np.uint16) for channel in range(3))
    luma = ((77 * red + 150 * green + 29 * blue + 128) >> 8).astype(np.uint8)
    cb = np.abs(blue.view(np.int16) - luma) * 9 >> 4
    cr = np.abs(red.view(np.int16) - luma) * 23 >> 5
    return luma, np.maximum(cb, cr).astype(np.uint8)


def convert_rgb_to_grey(frame: NDArray[np.uint8], counter: FlowCounter | None = None) -> NDArray[np.uint8]:
    """Return the BT.601 luma (H, W) of ``frame`` (H, W, 3), with colour flow set to the level of blood.

    Args:
        counter: accumulates the frame's flow mask.
    """
    samples = frame.reshape(len(frame), -1)
    within_pixel = np.tile([True, True, False], frame.shape[1])[:-1]
    coloured_rows = np.flatnonzero(((samples[:, 1:] != samples[:, :-1]) & within_pixel).any(1))
    if len(coloured_rows) > len(frame) // 2:
        return _replace_flow(*_compute_luma_and_chroma(frame), counter)
    luma, chroma = frame[..., 1].copy(), np.zeros(frame.shape[:2], np.uint8)
    luma[coloured_rows], chroma[coloured_rows] = _compute_luma_and_chroma(frame[coloured_rows])
    return _replace_flow(luma, chroma, counter)


def convert_palette_to_grey(
    frame: NDArray[Any], palette: NDArray[np.uint8], counter: FlowCounter | None = None
) -> NDArray[np.uint8]:
    """As `convert_rgb_to_grey`, for a ``frame`` (H, W) of indices into the RGB ``palette`` (N, 3)."""
    luma, chroma = _compute_luma_and_chroma(palette)
    packed = (chroma.astype(np.uint16) << 8 | luma).take(frame)
    return _replace_flow(packed.astype(np.uint8), (packed >> 8).astype(np.uint8), counter)


def convert_ycbcr_to_grey(
    planes: Iterable[NDArray[np.uint8]], counter: FlowCounter | None = None
) -> NDArray[np.uint8]:
    """As `convert_rgb_to_grey`, for the full-range Y, Cb and Cr ``planes``, each (H, W)."""
    luma, cb, cr = planes

    def get_chroma(index: Any) -> NDArray[np.uint8]:
        blue, red = np.ascontiguousarray(cb[index]), np.ascontiguousarray(cr[index])
        return _compute_chroma(np.maximum(blue, red), np.minimum(blue, red))

    row_max_chroma = _compute_chroma(np.maximum(cb.max(1), cr.max(1)), np.minimum(cb.min(1), cr.min(1)))
    return _replace_flow_in_rows(luma, row_max_chroma, get_chroma, counter)


def _compute_chroma(high: NDArray[np.uint8], low: NDArray[np.uint8]) -> NDArray[np.uint8]:
    chroma: NDArray[np.uint8] = np.maximum(high, 255 - low) - 128
    return chroma


def expand_to_full_range(luma: NDArray[np.uint8]) -> NDArray[np.uint8]:
    """Map limited-range ``luma`` (16..235) to 0..255. Integer arithmetic is twice as fast as a table."""
    black, white = (np.full(luma.shape[-1], level, np.uint8) for level in (16, 235))  # faster than scalars
    clipped = np.maximum(luma, black)
    wide = np.minimum(clipped, white, out=clipped).astype(np.uint16)
    wide *= 85  # 255 / 219 is 85 / 73
    wide -= 16 * 85 - 36
    wide //= 73
    return wide.astype(np.uint8)


def _compute_percentile(levels: NDArray[np.uint8], percent: int) -> int:
    """Return ``np.percentile`` rounded down, or 0 if empty. A histogram is faster than a partition."""
    if not levels.size:
        return 0
    rank, remainder = divmod((levels.size - 1) * percent, 100)
    low, high = np.bincount(levels).cumsum().searchsorted((rank, rank + 1), "right").tolist()
    return int(low + (high - low) * remainder // 100)


def _replace_flow(
    luma: NDArray[np.uint8], chroma: NDArray[np.uint8], counter: FlowCounter | None
) -> NDArray[np.uint8]:
    return _replace_flow_in_rows(luma, chroma.max(1), chroma.__getitem__, counter)


def _replace_flow_in_rows(
    luma: NDArray[np.uint8],
    row_max_chroma: NDArray[np.uint8],
    get_chroma: Callable[[Any], NDArray[np.uint8]],
    counter: FlowCounter | None,
) -> NDArray[np.uint8]:
    """Set colour flow to the grey level of blood. In bright blood, a black jet would be fitted as the cavity.

    A tint adds chroma to most bright pixels, so it raises the flow threshold.

    Args:
        row_max_chroma: the maximum chroma of each row, (H,).
        get_chroma: returns the chroma of the pixels at a NumPy index.
    """
    if row_max_chroma.max() <= FLOW_CHROMA:
        return luma
    sampled_luma, sampled_chroma = luma[_SAMPLE_GRID].copy(), get_chroma(_SAMPLE_GRID)
    threshold = min(
        FLOW_CHROMA + 3 * _compute_percentile(sampled_chroma[sampled_luma > _MIN_TINT_LEVEL], 50), 255
    )
    if not (rows := np.flatnonzero(row_max_chroma > threshold)).size:
        return luma
    flow = sampled_chroma > threshold
    if counter is not None:
        counter.add(flow)
    blood_level = np.uint8(
        _compute_percentile(sampled_luma[~flow & (sampled_luma > _MAX_BACKGROUND_LEVEL)], _BLOOD_PERCENTILE)
    )
    grey, flow = luma.copy(), get_chroma(rows) > threshold
    grey[rows] = luma[rows] * ~flow + blood_level * flow  # several times as fast as np.where
    return grey


def to_uint8(array: NDArray[Any]) -> NDArray[np.uint8]:
    """Convert ``array`` (T, ...) to uint8.

    Levels in 0..255 are kept. Floats in 0..1 and deeper integers are scaled by their nominal range. Other
    values are stretched from their minimum, or 0, to their maximum.
    """
    if array.dtype == np.uint8:
        return array
    black, white = float(array.min()), float(array.max())
    if not np.isfinite(white - black):
        raise InputError("the frames hold NaN or infinite values")
    if black >= 0 and array.dtype.kind in "ui":
        black, white = 0, 2 ** max(int(white).bit_length(), 8) - 1
    elif black >= 0:
        black, white = 0, 1 if white <= 1.001 else max(white, 255)
    levels = np.empty(array.shape, np.uint8)
    for index, frame in enumerate(array):
        if (black, white) != (0, 255):
            frame = (frame - np.float64(black)) * (255 / (white - black or 1))
        levels[index] = np.rint(frame) if frame.dtype.kind == "f" else frame
    return levels
