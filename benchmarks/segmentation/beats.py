"""The beats of windows and ED-to-ED cuts of real loops, against those of the whole clips.

python -m benchmarks.segmentation.beats DATA_DIRECTORY

Each window is segmented on its own, with and without frame times. It takes a few minutes on one core.
"""

import argparse
import csv
from collections import Counter, defaultdict
from dataclasses import replace
from itertools import pairwise, product
from pathlib import Path

import numpy as np

import echotorch as et
from benchmarks.segmentation.cycles import read_real_loops

MAX_EF_ERROR = 8  # points
WITHOUT_APEX = "E00424.mp4"


def read_loops(data_directory):
    """Return the grey two- and four-chamber loops by name."""
    directory = data_directory / "loops/echopedia"
    with (directory / "index.csv").open() as index:
        rows = [
            row for row in csv.DictReader(index) if row["view"] in ("2ch", "4ch") and row["colour"] == "0"
        ]
    names = [row["file"] for row in rows if row["file"] != WITHOUT_APEX]
    return read_real_loops(data_directory) | {name: et.read_cine(directory / name) for name in names}


def list_cuts(name, ed_frames, frame_count):
    """Return the (start, stop) of each whole cycle, with each end moved by up to one frame."""
    if len(ed_frames) > 1:
        ends = product(pairwise(ed_frames), (-1, 0, 1), (0, 1))
        return [(first + early, second + late) for (first, second), early, late in ends if first + early >= 0]
    # The clips of one beat run from R wave to R wave, except pydicom's.
    return [] if name.endswith(".dcm") else list(product((0, 1), (frame_count, frame_count - 1)))


def draw_windows(cycle_frames, frame_count, window_count):
    """Return the (start, stop) of random windows of 0.3 to 1.5 cycles."""
    rng, windows = np.random.default_rng(0), []
    for _ in range(window_count):
        length = int(rng.integers(max(5, int(0.3 * cycle_frames)), min(int(1.5 * cycle_frames), frame_count)))
        start = int(rng.integers(frame_count - length + 1))
        windows.append((start, start + length))
    return windows


def compute_ef_errors(result, start, whole_beats, cycle_frames):
    """Yield the kind and absolute EF error of each beat of a window that the whole clip measures too.

    A filling is compared with the ejection that shares its ES.
    """
    for beat in result.beats:
        for reference in whole_beats:
            if abs(reference.es - start - beat.es) < cycle_frames / 2:
                kind = "ejections" if beat.ed < beat.es else "fillings"
                yield kind, abs(beat.ejection_fraction - reference.ejection_fraction)


def evaluate_loop(model, name, cine, window_count):
    """Yield, with and then without frame times, the loop's cut counts and EF errors by kind."""
    whole, frame_count = model.segment(cine), len(cine.frames)
    ed_frames = [ed for ed, _ in whole.contractions]
    has_several = len(ed_frames) > 1
    cycle_frames = int(np.median(np.diff(ed_frames))) if has_several else frame_count
    cuts = list_cuts(name, ed_frames, frame_count)
    ranges = cuts + draw_windows(cycle_frames, frame_count, window_count * (1 + has_several))
    for times in (cine.times, None):
        counts, errors = Counter(cuts=len(cuts)), defaultdict(list)
        for index, (start, stop) in enumerate(ranges):
            window_times = None if times is None else times[start:stop]
            result = model.segment(replace(cine, frames=cine.frames[start:stop], times=window_times))
            if index < len(cuts):
                counts.update(with_beat=int(bool(result.contractions)), reliable=int(result.reliable))
            for kind, error in compute_ef_errors(result, start, whole.beats, cycle_frames):
                errors[kind].append(error)
        yield counts, errors


def format_figures(counts, errors):
    parts = [f"of {counts['cuts']} cuts {counts['with_beat']} have a beat and {counts['reliable']} an EF"]
    for kind, values in sorted(errors.items()):
        wrong_count = sum(value > MAX_EF_ERROR for value in values)
        parts.append(
            f"{wrong_count} of {len(values)} {kind} are over {MAX_EF_ERROR} out (max {max(values):.1f})"
        )
    return "; ".join(parts)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="holds the loops directory")
    parser.add_argument("--model")
    parser.add_argument(
        "--windows", type=int, default=30, help="of a loop; twice as many if it has several beats"
    )
    arguments = parser.parse_args()
    model = et.load_model(arguments.model)
    totals = {label: (Counter(), defaultdict(list)) for label in ("as recorded", "without times")}
    for name, cine in read_loops(arguments.data_directory).items():
        figures = evaluate_loop(model, name, cine, arguments.windows)
        for (label, (total_counts, total_errors)), (counts, errors) in zip(
            totals.items(), figures, strict=True
        ):
            print(f"{name}, {label}: {format_figures(counts, errors)}", flush=True)
            total_counts.update(counts)
            for kind, values in errors.items():
                total_errors[kind] += values
    for label, total in totals.items():
        print(f"All loops, {label}: {format_figures(*total)}")


if __name__ == "__main__":
    main()
