"""EchoNet-Dynamic: four-chamber videos with the cavity traced on two frames, as the chords of its disks."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from echotorch.core.cine import Cine
from echotorch.core.errors import InputError
from echotorch.io.cine_reader import read_cine
from echotorch.io.contours import Tracing
from echotorch.io.reader_utils import prefix_errors_with_path
from echotorch.io.tables import read_table

# By frame: the long axis, then the chords across it, each as X1, Y1, X2, Y2.
Chords = dict[float, list[list[float]]]


def _find_case_insensitive(directory: Path, name: str) -> Path:
    return next((path for path in directory.iterdir() if path.name.lower() == name.lower()), directory / name)


def _normalize_video_name(name: str) -> str:
    return name.lower().removesuffix(".avi")


def is_echonet(directory: Path) -> bool:
    """Return whether ``directory`` contains either of EchoNet-Dynamic's tables."""
    with prefix_errors_with_path(directory):
        return any(
            _find_case_insensitive(directory, name).is_file()
            for name in ("FileList.csv", "VolumeTracings.csv")
        )


def list_videos(directory: Path, split: str | None) -> dict[Path, Chords]:
    """Return the chords of each video in ``split`` (``None`` for all) with two or more traced frames."""
    traced: dict[str, Chords] = defaultdict(lambda: defaultdict(list))
    for (name,), (frame, *chord) in read_table(
        _find_case_insensitive(directory, "VolumeTracings.csv"),
        ["FileName"],
        ["Frame", "X1", "Y1", "X2", "Y2"],
    ):
        traced[_normalize_video_name(name)][frame].append(chord)
    if not traced:
        raise InputError(f"{directory}: VolumeTracings.csv has no rows")
    table, videos = (
        _find_case_insensitive(directory, "FileList.csv"),
        _find_case_insensitive(directory, "Videos"),
    )
    with prefix_errors_with_path(videos):
        files = {_normalize_video_name(path.name): path for path in videos.iterdir()}
    splits: dict[str, str] = {}
    for (name, split_name), _ in read_table(table, ["FileName", "Split"]):
        if splits.setdefault(_normalize_video_name(name), split_name.upper()) != split_name.upper():
            raise InputError(f"{table}: {name} is in two splits")
    selected = [
        name
        for name, split_name in splits.items()
        if split_name == (split or split_name).upper() and len(traced[name]) > 1
    ]
    if not selected:
        split_names = ", ".join(sorted(set(splits.values()))) or "none"
        raise InputError(
            f"{table}: no traced video is in {split or 'any split'}; the splits are {split_names:.80}"
        )
    if missing := [name for name in selected if name not in files]:
        raise InputError(f"{videos}: there is no {missing[0].upper()}.avi; {len(missing)} missing in all")
    return {files[name]: dict(traced[name]) for name in selected}


def read_traced_frames(path: Path, chords: Chords) -> tuple[Cine, tuple[Tracing, ...]]:
    """Read the frames at ``path`` with the largest and smallest ``chords`` as ED and ES, with tracings."""
    cine, contours = read_cine(path), {}
    for frame, rows in chords.items():
        with prefix_errors_with_path(f"{path}, traced frame {frame:g}"):
            if frame not in range(len(cine.frames)):
                raise InputError(f"the video has frames 0 to {len(cine.frames) - 1}")
            contours[int(frame)] = _convert_chords_to_contour(np.reshape(rows, (-1, 2, 2)))
    es, *_, ed = sorted(contours, key=lambda frame: _compute_polygon_area(contours[frame]))
    pair = replace(cine, frames=cine.frames[[ed, es]], times=None, ed=0, es=1)
    return pair, (Tracing(0, contours[ed]), Tracing(1, contours[es]))


def _compute_polygon_area(points: NDArray[np.float64]) -> float:
    x, y = points.T
    return float(abs(x @ np.roll(y, 1) - y @ np.roll(x, 1)) / 2)


def _convert_chords_to_contour(lines: NDArray[np.float64]) -> NDArray[np.float64]:
    """Return the hinge-to-hinge contour from ``lines`` (n, 2, 2): a long axis and its chords."""
    apex, base = sorted(lines[0], key=lambda end: end[1])  # the probe is at the top
    x, y = base - apex
    along, across = np.moveaxis((lines[1:] - apex) @ [[x, y], [y, -x]], -1, 0)
    # Some frames have two tracings: a second long axis ends the first.
    count = int(np.cumprod(np.ptp(along, axis=1) <= np.ptp(across, axis=1)).sum())
    if count < 3 or not (x or y):
        raise InputError("a tracing needs its long axis first, and then three or more chords across it")
    chords, sides = np.argsort(along[:count].mean(1)), []
    for sign in (-1, 1):
        ends = chords, (sign * across[chords]).argmax(1)
        # An oblique valve cuts the last chords short, so a wall ends at its outermost basal point.
        hinge = (along[ends] + sign * across[ends]).argmax()
        sides.append(lines[1:][ends][: hinge + 1])
    return np.concatenate([sides[0][::-1], [apex], sides[1]])
