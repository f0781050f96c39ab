"""The preview image and the files that ``echotorch register`` writes."""

import json
from collections.abc import Sequence
from importlib.metadata import version
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageDraw

from echotorch.core.cine import Cine
from echotorch.io.atomic import write_all_atomically
from echotorch.io.fields import write_field
from echotorch.io.reader_utils import PathArgument
from echotorch.motion.measures import ssd
from echotorch.motion.registration import Registration
from echotorch.preprocessing.redaction import compute_redaction_mask
from echotorch.preprocessing.sector import find_sector
from echotorch.report.video.panels import Panel
from echotorch.report.video.text import TEXT_COLOUR, draw_text

REGISTRATION_FILE_NAMES = ("result.json", "displacement.mha", "registration.png")
_PANEL_SIDE, _TITLE_HEIGHT, _ARROWS_PER_SIDE = 480, 28, 26


def _compute_visible_mask(cine: Cine) -> NDArray[np.bool_]:
    return compute_redaction_mask(cine.frames, find_sector(cine.frames).shown)


def _draw_arrows(canvas: Image.Image, panel: Panel, field: NDArray[Any]) -> Image.Image:
    """Draw the displacement ``field`` (2, H, W) on a grid of the panel's visible pixels."""
    draw = ImageDraw.Draw(canvas)
    step = max(int((panel.max_corner - panel.min_corner).max()) // _ARROWS_PER_SIDE, 1)
    for y, x in np.argwhere(panel.visible_mask[::step, ::step]) * step:
        tail, head = panel.map_points(np.array([x, y]) + [[0], [1]] * field[:, y, x]).tolist()
        draw.line([*tail, *head], (255, 220, 64))
        draw.circle(head, 1.2, (255, 96, 72))
    return canvas


def draw_registration(
    fixed: Cine, moving: Cine, frames: tuple[int, int], result: Registration
) -> Image.Image:
    """Return four panels: the pair before and after registration, the displacement, and the area change.

    Args:
        fixed: the fixed loop. All its frames are used to detect the sector.
        moving: the moving loop, likewise.
        frames: index of the registered frame in ``fixed`` and in ``moving``.
        result: the registration. Only its first displacement field is drawn.
    """
    first_pair = Registration(result.displacement[:1].cpu())
    visible_mask = _compute_visible_mask(fixed)
    moving_mask = visible_mask if moving is fixed else _compute_visible_mask(moving)
    panel = Panel.from_mask(visible_mask, fixed.aspect, _PANEL_SIDE)
    fixed_frame, moving_frame = fixed.frames[frames[0]], moving.frames[frames[1]] * moving_mask
    warped = first_pair.warp(moving_frame).round().byte().numpy()
    area = first_pair.jacobian_determinant()[0].numpy()
    log_area = np.log2(np.clip(area, 0.5, 2))[..., None]
    attenuation = np.abs(log_area) * np.where(log_area < 0, (1, 0.6, 0), (0, 0.8, 1))
    colours = 235 * (1 - attenuation) * (area[..., None] > 0)
    images = {
        "Before: fixed magenta, moving green": panel.render_image(
            np.stack([fixed_frame, moving_frame, fixed_frame], -1)
        ),
        f"After: {result.method}": panel.render_image(np.stack([fixed_frame, warped, fixed_frame], -1)),
        "Displacement, to scale, ending at the dots": _draw_arrows(
            panel.render_image(fixed_frame), panel, first_pair.displacement[0].numpy()
        ),
        "Area: blue halved, red doubled, black folded": panel.render_image(colours.astype(np.uint8)),
    }
    row_height = int(panel.size[1]) + _TITLE_HEIGHT
    canvas = Image.new("RGB", (2 * _PANEL_SIDE, 2 * row_height))
    for index, (title, image) in enumerate(images.items()):
        x, y = index % 2 * _PANEL_SIDE, index // 2 * row_height
        canvas.paste(image, (x + (_PANEL_SIDE - image.width) // 2, y + _TITLE_HEIGHT))
        caption = title if visible_mask.any() else "No ultrasound sector was found, so nothing is shown"
        draw_text(canvas, x + _PANEL_SIDE // 2, y + 6, caption, TEXT_COLOUR, "ma", 14)
    return canvas


def write_registration(
    output_directory: PathArgument,
    fixed: Cine,
    moving: Cine,
    frames: tuple[int, int],
    result: Registration,
    inputs: Sequence[PathArgument] = (),
) -> dict[str, Any]:
    """Write `REGISTRATION_FILE_NAMES` atomically, and return the content of ``result.json``.

    Args:
        output_directory: created if it does not exist.
        fixed: the fixed loop.
        moving: the moving loop.
        frames: index of the registered frame in ``fixed`` and in ``moving``.
        result: the registration of that pair.
        inputs: files that must not be overwritten. The first gives the field's geometry.
    """
    fixed_frame, moving_frame = fixed.frames[frames[0]], moving.frames[frames[1]]
    field = result.displacement[0].cpu()
    summary = {
        "format_version": 1,
        "echotorch": version("echotorch"),
        "method": result.method,
        "frames": frames,
        "ssd_before": float(ssd(fixed_frame, moving_frame)),
        "ssd_after": float(ssd(fixed_frame, result.warp(moving_frame))),
        "largest_displacement_pixels": float(field.norm(dim=0).max()),
        "folded_percent": 100 * float((result.jacobian_determinant() <= 0).float().mean()),
    }
    with write_all_atomically(output_directory, REGISTRATION_FILE_NAMES, inputs) as paths:
        result_path, field_path, image_path = paths
        result_path.write_text(json.dumps(summary, indent=1, allow_nan=False) + "\n", encoding="utf-8")
        write_field(field_path, field.numpy(), fixed.spacing, next(iter(inputs), None))
        draw_registration(fixed, moving, frames, result).save(image_path)
    return summary
