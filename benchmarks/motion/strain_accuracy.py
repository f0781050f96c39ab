"""Print the tables of docs/tracking.md.

python benchmarks/motion/strain_accuracy.py simulated
python benchmarks/motion/strain_accuracy.py model LOOP_DIRECTORY
"""

import sys
from dataclasses import replace
from pathlib import Path

import numpy as np

import echotorch as et
from echotorch.core.views import VIEWS, WALLS
from echotorch.io.masks import read_masks
from echotorch.shape.landmarks import compute_curve_length, extract_mask_landmarks
from echotorch.simulation import Lesion
from echotorch.simulation.patient import LEVELS, WALL_NAMES

SEEDS = range(1000, 1006)  # the settings were chosen on seeds under 100


def _print_row(*cells):
    print(
        "|",
        " | ".join(f"{cell:.1f}" if isinstance(cell, float) else str(cell) for cell in cells),
        "|",
        flush=True,
    )


def _summarise_errors(errors):
    measured = np.array([error for error in errors if error is not None] or [np.nan])
    count = f"{np.isfinite(measured).sum()} of {len(errors)}"
    return count, float(np.abs(measured).mean()), float(measured.mean()), float(np.abs(measured).max())


def _track_true_contour(loop):
    return et.track(loop.cine, points=loop.endocardium[0], closed=loop.view == "sax")


def _compute_strain_error(result, loop):
    return result.global_strain - float(loop.strain[loop.es]) if result.reliable else None


def _get_segment_strains(result, loop):
    """Return the tracked and true end-systolic strain, (2, 6), with NaN where a segment is withheld."""
    truth = [curve[loop.es] for curve in loop.segment_strain.values()]
    return np.array([[segment.end_systolic for segment in result.segments], truth], dtype=float)


def print_simulated_table():
    """Evaluate speckle tracking from the true ED contour, which needs no model."""
    _print_row(
        "View", "Measured", "Mean error", "Bias", "Worst", "Segment error", "Lesion is the weakest segment"
    )
    for view in VIEWS:
        loops = [et.simulate(view, seed) for seed in SEEDS]
        results = [_track_true_contour(loop) for loop in loops]
        segment_strains = np.array([_get_segment_strains(*pair) for pair in zip(results, loops, strict=True)])
        lesion_sites = (
            [(wall, "mid") for wall in WALL_NAMES]
            if view == "sax"
            else [(w, v) for w in WALLS[view] for v in LEVELS]
        )
        localised_count = 0
        for seed, (wall, level) in zip(SEEDS, lesion_sites, strict=True):
            loop = et.simulate(
                view, seed + 100, ejection_fraction=50, lesion=Lesion(wall, level, "hypokinetic")
            )
            tracked = np.nan_to_num(_get_segment_strains(_track_true_contour(loop), loop)[0], nan=-100)
            localised_count += list(loop.segment_strain)[tracked.argmax()] == f"{level} {wall}"
        errors = _summarise_errors(
            [_compute_strain_error(*pair) for pair in zip(results, loops, strict=True)]
        )
        _print_row(
            view,
            *errors,
            float(np.nanmean(np.abs(np.diff(segment_strains, axis=1)))),
            f"{localised_count} of 6",
        )


def print_model_tables(directory):
    """Evaluate both methods from the bundled model's contours, on simulated and on labelled real loops."""
    bundled, methods = et.load_model(), ("speckle", "contour")
    loops = [et.simulate(view, seed) for view in bundled.views for seed in SEEDS]
    fits = bundled.segment([loop.cine for loop in loops], [loop.view for loop in loops])
    _print_row("Simulated", "Measured", "Mean error", "Bias", "Worst")
    for method in methods:
        pairs = zip(loops, fits, strict=True)
        _print_row(
            method,
            *_summarise_errors(
                [_compute_strain_error(et.track(loop.cine, fit, method=method), loop) for loop, fit in pairs]
            ),
        )
    _print_row("Real loop", "Labelled contours", "Speckle from the label", *methods)
    for labels in sorted(
        [*Path(directory).glob("*sequence_gt.nii.gz"), *Path(directory).glob("*_outline.nii.gz")]
    ):
        name = labels.name.rsplit("_", 1)[0]
        cine, masks, view = (
            et.read_cine(labels.with_name(f"{name}.nii.gz")),
            read_masks(labels),
            name[12:15].lower(),
        )
        es = cine.es or int((masks == 1).sum((1, 2)).argmin())
        traced = np.stack([extract_mask_landmarks(masks[frame], view)[:25] for frame in (0, es)])
        ed_length, es_length = map(compute_curve_length, traced)
        fit = bundled.segment(cine, view)
        results = [et.track(replace(cine, ed=0, es=es), points=traced[0])]
        results += [et.track(cine, fit, method=method) for method in methods]
        _print_row(
            name,
            float(100 * (es_length / ed_length - 1)),
            *(result.global_strain or "withheld" for result in results),
        )


if __name__ == "__main__":
    {"simulated": print_simulated_table, "model": print_model_tables}[sys.argv[1]](*sys.argv[2:])
