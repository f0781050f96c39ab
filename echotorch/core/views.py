"""The imaging planes and the topology of their contours."""

from typing import Literal

from echotorch.core.errors import InputError

View = Literal["2ch", "3ch", "4ch", "sax"]
VIEWS: tuple[View, ...] = ("2ch", "3ch", "4ch", "sax")

# The walls on the left and right of a standard display: apex up, not mirrored.
WALLS: dict[View, tuple[str, str]] = {
    "2ch": ("inferior", "anterior"),
    "3ch": ("inferolateral", "anteroseptal"),
    "4ch": ("inferoseptal", "anterolateral"),
}

_VIEW_ALIASES: dict[str, View] = {
    alias: view
    for view in VIEWS
    for alias in ((view, "psax") if view == "sax" else (view, view[:2], f"a{view[:2]}", f"a{view}"))
}


def parse_view(name: str) -> View:
    """Return the view for ``name``, which may be an alias such as ``4CH`` or ``A4C``."""
    try:
        return _VIEW_ALIASES[str(name).strip().lower()]
    except KeyError:
        raise InputError(f"unknown view {name!r}: use one of {', '.join(VIEWS)}") from None


def get_wall_names(view: View, mirrored: bool | None) -> tuple[str, str] | None:
    """Return the walls on the image's left and right; ``None`` for a short axis or unknown ``mirrored``."""
    walls = None if mirrored is None else WALLS.get(view)
    return (walls[1], walls[0]) if walls and mirrored else walls


def is_closed(view: View) -> bool:
    """Return whether the contours of ``view`` are rings, with no gap at the mitral valve."""
    return view == "sax"


def get_landmark_count(view: View) -> int:
    """Return the number of landmarks on each contour of ``view`` (Casero 2.4)."""
    return 15 if is_closed(view) else 25
