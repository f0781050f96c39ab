"""Images and contours in the format that static/player.js expects."""

from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from echotorch.core.views import is_closed
from echotorch.io.contours import CONTOUR_NAMES
from echotorch.report.summary import to_rounded_list
from echotorch.report.video.overlay import Contours
from echotorch.report.video.panels import Panel


def crop_frame(panel: Panel, frame: NDArray[np.uint8]) -> Image.Image:
    """Return the visible pixels of ``frame`` (H, W), cropped to ``panel`` and not resized."""
    box = np.s_[panel.min_corner[1] : panel.max_corner[1], panel.min_corner[0] : panel.max_corner[0]]
    return Image.fromarray(frame[box] * panel.visible_mask[box])


def serialize_geometry(panel: Panel, aspect: float) -> dict[str, Any]:
    """Return the crop box of ``panel`` in input pixels, and the pixels' ``aspect``."""
    return {"box": [*panel.min_corner.tolist(), *panel.max_corner.tolist()], "aspect": aspect}


def serialize_contours(contours: Contours) -> dict[str, Any]:
    """Return the JSON form of ``contours``, which are those of a loop or of one frame."""
    return {
        "closed": is_closed(contours.view),
        "walls": {
            name: to_rounded_list(wall, 2)
            for name in CONTOUR_NAMES
            if (wall := getattr(contours, name, None)) is not None
        },
        "confidence": {"endocardium": to_rounded_list(contours.confidence, 2)},
    }
