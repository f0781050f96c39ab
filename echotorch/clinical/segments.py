"""The 16-segment model, in the numbering of the 17-segment one (Casero 3.3.1, Table 3.1)."""

from echotorch.core.views import View

_WALLS = ("anterior", "anteroseptal", "inferoseptal", "inferior", "inferolateral", "anterolateral")
_NAMES = [
    *(f"{level} {wall}" for level in ("basal", "mid") for wall in _WALLS),
    *(f"apical {wall}" for wall in ("anterior", "septal", "inferior", "lateral")),
]
_ARTERIES = "LAD LAD RCA RCA RCA/CX LAD/CX LAD LAD RCA/LAD RCA RCA/CX LAD/CX LAD LAD LAD LAD/CX"

SEGMENT_NAMES = dict(enumerate(_NAMES, 1))
TERRITORIES = dict(enumerate(_ARTERIES.split(), 1))  # after Lang et al. 2005
APEX_SEGMENT = 17  # the apical cap: drawn, but not measured

# Clockwise on a standard display: from the left hinge, or from the inferoseptal insertion at the mid level.
_SEGMENTS_BY_VIEW: dict[View, tuple[int, ...]] = {
    "2ch": (4, 10, 15, 13, 7, 1),
    "3ch": (5, 11, 16, 13, 8, 2),
    "4ch": (3, 9, 14, 16, 12, 6),
    "sax": (9, 8, 7, 12, 11, 10),
}


def get_view_segments(view: View, reverse: bool = False) -> tuple[int, ...]:
    """Return the six segment numbers of ``view`` in contour order; ``reverse`` is for a mirrored display."""
    return _SEGMENTS_BY_VIEW[view][::-1] if reverse else _SEGMENTS_BY_VIEW[view]
