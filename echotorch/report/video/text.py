"""Text rendering on images with a black background."""

from functools import lru_cache

from PIL import Image, ImageDraw, ImageFont

TEXT_COLOUR, WARNING_COLOUR, MUTED_COLOUR = "#ebebeb", "#ffc440", "#8c8c8c"


@lru_cache(256)
def _render_text_mask(text: str, size: int, anchor: str) -> tuple[Image.Image, tuple[float, float]]:
    """Return the mask of ``text`` and its offset from the anchor. Uncached, this dominates a frame's time."""
    font = ImageFont.load_default(size)
    left, top, right, bottom = font.getbbox(text, anchor=anchor)
    mask = Image.new("L", (int(right - left), int(bottom - top)))
    ImageDraw.Draw(mask).text((-left, -top), text, 255, font, anchor)
    return mask, (left, top)


def draw_text(
    image: Image.Image,
    x: float,
    y: float,
    text: str,
    colour: str = MUTED_COLOUR,
    anchor: str = "la",
    size: int = 12,
) -> None:
    """Draw one line of ``text`` on ``image``, in font ``size``, with Pillow's ``anchor`` at (x, y)."""
    mask, (left, top) = _render_text_mask(text, size, anchor)
    image.paste(colour, (round(x + left), round(y + top)), mask)
