"""Parsing of the pixel spacing given on the command line or in a manifest."""

import math
import re

from echotorch.core.errors import InputError

_NUMBER = r"((?:\d+\.?\d*|\.\d+)(?:e[+-]?\d+)?)(?:\s*mm)?"
_SIZES = re.compile(rf"{_NUMBER}(?:(?:\s*[x\xd7;,]\s*|\s+){_NUMBER})?")


def parse_spacing(text: str | None) -> float | tuple[float, float] | None:
    """Parse ``text`` as mm per pixel: ``0.3``, or ``0.3x0.15`` for x and y.

    A comma is a decimal mark, unless a space follows it or the text has a decimal point.

    >>> parse_spacing("0,3"), parse_spacing("0.3,0.15 mm")
    (0.3, (0.3, 0.15))
    """
    if text is None:
        return None
    normalized = text.strip().lower()
    if re.fullmatch(r"([1-9]),\1(\s*mm)?", normalized):
        raise InputError(
            f"the spacing {normalized} is ambiguous: write one number with a point, or two as XxY"
        )
    match = _SIZES.fullmatch(normalized if "." in normalized else re.sub(r",(?=\d)", ".", normalized))
    sizes = [float(size) for size in match.groups() if size] if match else []
    if not sizes or not all(0 < size < math.inf for size in sizes):
        raise InputError(
            f"the spacing must be a positive size in mm a pixel, such as 0.3 or 0.3x0.15, not {text!r:.40}"
        )
    return sizes[0] if len(sizes) == 1 else (sizes[0], sizes[1])
