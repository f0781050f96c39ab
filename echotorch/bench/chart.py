"""A run's rows as an SVG bar chart. It needs no plotting library."""

import math
from collections.abc import Sequence
from xml.etree.ElementTree import Element, SubElement, tostring

from echotorch.bench.table import format_contender, format_duration, format_number
from echotorch.bench.trial import Row

WIDTH, LABEL_WIDTH, VALUE_WIDTH, MARGIN, LINE_HEIGHT = 960, 340, 170, 16, 17  # pixels
TEXT_COLOUR, GRID_COLOUR = "#222", "#d5d5d5"
BAR_COLOURS = {
    "echotorch, CPU": "#3f6fa8",
    "echotorch, GPU": "#2e9c6a",
    "peer": "#a3a3a3",
    "failed its check": "#c8402f",
}


def _add_element(parent: Element, tag: str, text: str | None = None, **attributes: float | str) -> None:
    values = {
        name.replace("_", "-"): value if isinstance(value, str) else f"{value:.1f}"
        for name, value in attributes.items()
    }
    SubElement(parent, tag, values).text = text


def _get_bar_colour(row: Row) -> str:
    if "failures" in row or row["peer"]:
        return BAR_COLOURS["failed its check" if "failures" in row else "peer"]
    return BAR_COLOURS["echotorch, CPU" if row["device"] == "cpu" else "echotorch, GPU"]


def _compute_speedups(rows: Sequence[Row]) -> dict[str, list[tuple[Row, float]]]:
    """Return each work's timed rows, ours first, each with its speed over that of the first."""
    timed = [row for row in rows if "seconds" in row]
    speedups = {}
    for work in dict.fromkeys(row["work"] for row in timed):
        members = sorted((row for row in timed if row["work"] == work), key=lambda row: bool(row["peer"]))
        speedups[work] = [(row, members[0]["seconds"] / row["seconds"]) for row in members]
    return speedups


def draw_chart(rows: Sequence[Row], captions: Sequence[str]) -> str:
    """Return SVG with a bar for each timed row, on a logarithmic axis, below the lines of ``captions``."""
    works = _compute_speedups(rows)
    exponents = [math.log10(speedup) for members in works.values() for _, speedup in members]
    lowest, highest = math.floor(min([-1, *exponents])), math.ceil(max([1, *exponents]))

    def get_x(speedup: float) -> float:
        fraction = (math.log10(speedup) - lowest) / (highest - lowest)
        return LABEL_WIDTH + fraction * (WIDTH - LABEL_WIDTH - VALUE_WIDTH)

    top = (len(captions) + 4.5) * LINE_HEIGHT
    bottom = top + LINE_HEIGHT * sum(len(members) + 1.5 for members in works.values())
    height = math.ceil(bottom + MARGIN)
    svg = Element(
        "svg", xmlns="http://www.w3.org/2000/svg", viewBox=f"0 0 {WIDTH} {height}", fill=TEXT_COLOUR
    )
    svg.attrib |= {"width": str(WIDTH), "height": str(height), "font-family": "sans-serif", "font-size": "12"}
    _add_element(svg, "rect", width=WIDTH, height=height, fill="white")
    title = "Speed relative to the first row of each work. Right is faster."
    _add_element(svg, "text", title, x=MARGIN, y=1.3 * LINE_HEIGHT, font_size=15, font_weight="bold")
    for index, caption in enumerate(captions):
        _add_element(svg, "text", caption, x=MARGIN, y=(index + 2.4) * LINE_HEIGHT)
    for index, (name, colour) in enumerate(BAR_COLOURS.items()):
        x, y = MARGIN + 140.0 * index, top - 2 * LINE_HEIGHT
        _add_element(svg, "rect", x=x, y=y - 10, width=11, height=11, fill=colour)
        _add_element(svg, "text", name, x=x + 16, y=y)
    for exponent in range(lowest, highest + 1):
        x = get_x(10**exponent)
        _add_element(svg, "text", f"{format_number(10**exponent)}x", x=x, y=top - 5, text_anchor="middle")
    y = top
    for work, members in works.items():
        y += LINE_HEIGHT
        _add_element(svg, "text", work, x=MARGIN, y=y - 4, font_weight="bold")
        for exponent in range(lowest, highest + 1):
            x, colour = get_x(10**exponent), GRID_COLOUR if exponent else TEXT_COLOUR
            _add_element(svg, "line", x1=x, x2=x, y1=y, y2=y + len(members) * LINE_HEIGHT, stroke=colour)
        for row, speedup in members:
            left, right = sorted((get_x(1), get_x(speedup)))
            bar = {"x": left - 1.5, "y": y + 3, "width": right - left + 3, "height": LINE_HEIGHT - 6}
            _add_element(svg, "rect", None, fill=_get_bar_colour(row), **bar)
            y += LINE_HEIGHT
            _add_element(svg, "text", format_contender(row), x=2 * MARGIN, y=y - 4)
            for text, x in (
                (f"{format_number(speedup)}x", WIDTH - 95),
                (format_duration(row["seconds"]), WIDTH - MARGIN),
            ):
                _add_element(svg, "text", text, x=x, y=y - 4, text_anchor="end")
        y += LINE_HEIGHT / 2
    return tostring(svg, encoding="unicode")
