"""Cropping of a frame to its visible pixels, resampling to square pixels, and JPEG encoding."""

import base64
import io
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image


def encode_jpeg(image: Image.Image, quality: int) -> bytes:
    """Return ``image`` as JPEG bytes at ``quality``, from 0 to 100."""
    image.save(buffer := io.BytesIO(), "JPEG", quality=quality)
    return buffer.getvalue()


def encode_data_url(image: Image.Image, quality: int = 78) -> str:
    """Return ``image`` as a JPEG data URL at ``quality``, for embedding in a page."""
    return f"data:image/jpeg;base64,{base64.b64encode(encode_jpeg(image, quality)).decode()}"


@dataclass(frozen=True, eq=False)
class Panel:
    """A rectangular crop of a frame, and its display size.

    Attributes:
        visible_mask: the frame's pixels that may be shown, (H, W).
        min_corner: the crop's first pixel, as (x, y).
        max_corner: its exclusive end, as (x, y).
        size: the display size, as (width, height).
    """

    visible_mask: NDArray[np.bool_]
    min_corner: NDArray[Any]
    max_corner: NDArray[Any]
    size: NDArray[Any]

    @classmethod
    def from_mask(cls, visible_mask: NDArray[np.bool_], aspect: float, side: int) -> "Panel":
        """Return the panel of a mask's bounding box, or of the whole frame if the mask is empty.

        Args:
            visible_mask: the pixels that may be shown, (H, W).
            aspect: pixel height over pixel width.
            side: the longer side of the display size.
        """
        mask = visible_mask if visible_mask.any() else ~visible_mask
        columns, rows = np.flatnonzero(mask.any(0)), np.flatnonzero(mask.any(1))
        min_corner = np.array([columns[0], rows[0]])
        max_corner = np.array([columns[-1], rows[-1]]) + 1
        extent = (max_corner - min_corner) * (1, aspect)
        size = np.maximum(extent * side / extent.max(), 1).astype(int)
        return cls(visible_mask, min_corner, max_corner, size)

    def render_image(self, pixels: NDArray[np.uint8]) -> Image.Image:
        """Return grey (H, W) or RGB (H, W, 3) ``pixels`` as an RGB image: masked, cropped and resized."""
        image = Image.fromarray((pixels.T * self.visible_mask.T).T)
        box = (*self.min_corner.tolist(), *self.max_corner.tolist())
        return image.resize(self.size.tolist(), Image.Resampling.BILINEAR, box).convert("RGB")

    def map_points(self, points: NDArray[Any]) -> NDArray[np.float64]:
        """Map ``points`` (..., 2) from frame coordinates to panel coordinates."""
        return np.asarray(
            (points + 0.5 - self.min_corner) * self.size / (self.max_corner - self.min_corner) - 0.5
        )
