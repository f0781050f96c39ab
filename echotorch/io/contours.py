"""Contours as JSON, in the pixels of the input. Users edit these files, so errors name the frame."""

import json
from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from echotorch.core.errors import InputError, OutputError
from echotorch.io.atomic import write_atomically
from echotorch.io.reader_utils import PathArgument, check_keys, prefix_errors_with_path, read_json

FORMAT_VERSION = 1
# The JSON keys of format version 1, which are also the names of the fields of `Tracing`.
CONTOUR_NAMES = ("endocardium", "epicardium", "atrium")


@dataclass(frozen=True, eq=False)
class Tracing:
    """The contours of one frame, counted from 0. Each is (n, 2), as (x, y) in pixels.

    Examples:
        >>> import numpy as np
        >>> hinge_apex_hinge = np.array([[166.0, 138], [172, 62], [203, 141]])
        >>> corrections = [et.Tracing(19, hinge_apex_hinge)]
        >>> result = et.load_model().segment(et.read_cine("loop.dcm"), corrections=corrections)
        >>> result.endocardium[19, 0].round().tolist()
        [166.0, 138.0]
    """

    frame: int
    endocardium: NDArray[np.floating[Any]]
    epicardium: NDArray[np.floating[Any]] | None = None
    atrium: NDArray[np.floating[Any]] | None = None

    def record(self) -> dict[str, Any]:
        """Return the tracing's JSON entry, with coordinates rounded to 0.01 pixels."""
        contours = {name: points for name in CONTOUR_NAMES if (points := getattr(self, name)) is not None}
        return {"frame": int(self.frame)} | {
            name: np.asarray(points, dtype=np.float64).round(2).tolist() for name, points in contours.items()
        }


def write_contours(path: PathArgument, tracings: Iterable[Tracing]) -> None:
    """Write ``tracings`` to the JSON file ``path`` atomically, one frame per line."""
    lines = []
    for tracing in tracings:
        try:
            lines.append(json.dumps(tracing.record(), allow_nan=False))
        except ValueError:
            raise OutputError(f"{path}: frame {tracing.frame} has a point that is not finite") from None
    frames = ",\n".join(lines)
    with write_atomically(path) as temporary:
        temporary.write_bytes(f'{{"format_version": {FORMAT_VERSION}, "frames": [\n{frames}\n]}}\n'.encode())


def read_contours(path: PathArgument) -> list[Tracing]:
    """Read a file of contours, such as a reader's corrections.

    Args:
        path: a JSON file in the format of the ``contours.json`` that `write_results` writes.

    Returns:
        A tracing for each traced frame, in frame order.

    Examples:
        >>> from pathlib import Path
        >>> text = '{"frames": [{"frame": 19, "endocardium": [[166, 138], [172, 62], [203, 141]]}]}'
        >>> _ = Path("contours.json").write_text(text)
        >>> [(each.frame, each.endocardium.shape) for each in et.read_contours("contours.json")]
        [(19, (3, 2))]
    """
    with prefix_errors_with_path(path):
        content = read_json(Path(path))
        if (version := content.get("format_version", FORMAT_VERSION)) != FORMAT_VERSION:
            raise InputError(f"format_version is {version!r}, and this release reads {FORMAT_VERSION}")
        entries = content.get("frames")
        if not isinstance(entries, list) or not entries:
            raise InputError('"frames" must be a list of one or more traced frames')
        return parse_tracings(entries)


def parse_tracings(entries: list[Any]) -> list[Tracing]:
    """Validate the ``entries`` of a file's ``frames`` list, and return them sorted by frame."""
    tracings: dict[int, Tracing] = {}
    for position, entry in enumerate(entries, 1):
        frame = entry.get("frame") if isinstance(entry, dict) else None
        if not _is_number(frame) or frame < 0 or frame % 1:  # type: ignore[operator]
            raise InputError(f'entry {position} of "frames" needs a "frame": a whole number from 0')
        frame = int(entry["frame"])
        with prefix_errors_with_path(f"frame {frame}"):
            if frame in tracings:
                raise InputError("it is traced twice")
            check_keys(entry, ("frame", *CONTOUR_NAMES))
            optional_contours = (
                None if entry.get(name) in (None, []) else _parse_points(entry, name)
                for name in CONTOUR_NAMES[1:]
            )
            tracings[frame] = Tracing(frame, _parse_points(entry, "endocardium"), *optional_contours)
    return [tracings[frame] for frame in sorted(tracings)]


def _is_number(value: Any) -> bool:
    return type(value) in (int, float) and abs(value) < 1e9


def _parse_points(entry: dict[str, Any], name: str) -> NDArray[np.float64]:
    points = entry.get(name)
    if not isinstance(points, list):
        raise InputError(f'"{name}" must be a list of [x, y] points')
    for position, point in enumerate(points, 1):
        if not (isinstance(point, list) and len(point) == 2 and all(map(_is_number, point))):
            raise InputError(f"point {position} of the {name} must be two numbers [x, y], not {point!r:.40}")
    if (distinct_count := len(set(map(tuple, points)))) < 3:
        raise InputError(f"the {name} needs at least 3 different points, and has {distinct_count}")
    return np.array(points, dtype=np.float64)
