"""The figures of docs/tracking.md and docs/streaming.md on real whole loops.

python -m benchmarks.segmentation.cycles DATA_DIRECTORY
"""

import argparse
from dataclasses import replace
from itertools import product
from pathlib import Path

import numpy as np
from pydicom.data import get_testdata_file

import echotorch as et
from echotorch.io.datasets import list_dataset
from echotorch.io.masks import read_masks
from echotorch.shape.landmarks import extract_mask_landmarks

LINK_WEIGHTS = (3, 10, 30, 60, 120, 300)


def compute_cavity_areas(masks):
    return (masks == 1).sum((1, 2))


def print_area_change_errors(model, data_directory):
    """Compare the area change with the labelled ED and ES of each half sequence, for several link weights."""
    paths = sorted((data_directory / "camus/loop-patients").glob("*/*sequence.nii.gz"))
    cines, patients = list(map(et.read_cine, paths)), np.array([path.parent.name for path in paths])
    truth = [compute_cavity_areas(read_masks(str(path).replace(".nii", "_gt.nii"))) for path in paths]

    def compute_errors(**options):
        actual = [compute_cavity_areas(result.masks()) for result in model.segment(cines, **options)]
        ends = zip(cines, truth, actual, strict=True)
        return np.array([100 * (t[c.es] / t[c.ed] - f[c.es] / f[c.ed]) for c, t, f in ends])

    rows = {"no speckle": compute_errors(speckle=False), "default": compute_errors()}
    link = model.get_modules(None)[0].speckle_fusion.link
    default_weight, errors_by_weight = float(link), []
    for weight in LINK_WEIGHTS:
        link.fill_(weight)
        errors_by_weight.append(compute_errors())
    link.fill_(default_weight)
    # Leave-one-patient-out: each patient is scored with the weight that is best for the others.
    best = [np.abs(errors_by_weight)[:, patients != patient].mean(1).argmin() for patient in patients]
    rows[f"cross-validated, choosing {sorted({LINK_WEIGHTS[i] for i in best})}"] = np.choose(
        best, errors_by_weight
    )
    for name, row in rows.items():
        print(f"Area change in {len(row)}, {name}: error {np.abs(row).mean():.2f}, bias {row.mean():+.2f}")


def print_outline_agreement(model, data_directory):
    for path in sorted((data_directory / "loops/camus").glob("*cycle.nii.gz")):
        cine = et.read_cine(path)
        result = model.segment(cine)
        outline = compute_cavity_areas(read_masks(str(path).replace(".nii", "_outline.nii")))
        correlation = np.corrcoef(compute_cavity_areas(result.masks()), outline)[0, 1]
        tracked = et.track(cine, points=result.endocardium[0]).points
        tracked_areas = compute_cavity_areas(replace(result, endocardium=tracked).masks())
        es_delays = [es - int(outline.argmin()) for _, es in result.contractions]
        print(
            f"{path.name}: ES late by {es_delays} frames, r {correlation:.3f}; "
            f"the separate tracker has r {np.corrcoef(tracked_areas, outline)[0, 1]:.3f} with the outline, "
            f"and {np.corrcoef(tracked_areas, compute_cavity_areas(result.masks()))[0, 1]:.3f} with the fit"
        )


def read_real_loops(data_directory):
    paths = [
        *sorted((data_directory / "loops/camus").glob("*cycle.nii.gz")),
        *sorted((data_directory / "loops/clips").glob("a4c*")),
    ]
    return {
        path.name: et.read_cine(path) for path in [*paths, Path(get_testdata_file("examples_ybr_color.dcm"))]
    }


def print_stream_agreement(model, data_directory):
    for name, cine in read_real_loops(data_directory).items():
        rate = 50 if cine.times is None else 1 / cine.times[1]
        frames = np.concatenate([cine.frames, cine.frames[-2:0:-1]]) if "ybr" in name else cine.frames
        frames = frames if "mp4" in name else np.tile(frames, (3, 1, 1))
        whole_beats = model.segment(et.Cine(frames, times=np.arange(len(frames)) / rate)).beats
        beats = [
            beat
            for update in map(et.Stream(model, rate).push, frames)
            if (beat := update.beat) and beat.reliable
        ]
        differences = [
            round(beat.ejection_fraction - other.ejection_fraction, 1)
            for beat, other in product(beats, whole_beats)
            if other.ed / rate < (beat.ed + beat.es) / 2 < other.es / rate
        ]
        print(f"{name}: the stream's beats against segment's {len(whole_beats)}: {differences}")


def print_segment_strains(model, data_directory):
    half_sequence_paths = sorted((data_directory / "camus/loop-patients").glob("*/*4CH_half_sequence.nii.gz"))
    loops = read_real_loops(data_directory) | {path.name: et.read_cine(path) for path in half_sequence_paths}
    for mirrored in (False, True):
        rows = []
        for name, loop in loops.items():
            cine = replace(loop, frames=loop.frames[:, :, ::-1]) if mirrored else loop
            segments = et.track(cine, model.segment(cine)).segments[:: -1 if mirrored else 1]
            rows.append(np.array([part.end_systolic for part in segments], float))
            if not mirrored:
                print(f"{name}: {rows[-1].round()}")
        differences = (strain_table := np.array(rows))[:, 2] - strain_table[:, 3]
        print(
            f"Mirrored {mirrored}: apical septal less lateral {np.nanmean(differences):+.1f}, "
            f"or {np.nanmean(np.abs(differences)):.1f} unsigned, in {np.isfinite(differences).sum()} loops; "
            f"mean {np.nanmean(strain_table, 0).round()}"
        )


def print_correction_effects(model, data_directory):
    """Print the effect on EDV of correcting only the ES contour, on frame pairs and on half sequences."""
    edv_changes = []
    for entry in list_dataset(data_directory / "camus/loop-patients"):
        loop = entry.load()
        traced = extract_mask_landmarks(loop.masks[loop.labelled.index(loop.cine.es)], loop.view)[:25]
        before = model.segment(loop.cine)
        after = model.segment(loop.cine, corrections=[et.Tracing(loop.cine.es, traced)])
        assert after.reliable or not before.reliable, after.reasons
        edv_changes += [100 * abs(after.edv / before.edv - 1)] if before.edv else []
    print(f"A corrected ES moves EDV by at most {max(edv_changes):.1f}% in {len(edv_changes)} loops")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("data_directory", type=Path, help="holds camus/loop-patients and loops")
    parser.add_argument("--model")
    parser.add_argument("--only", nargs="*")
    arguments = parser.parse_args()
    model = et.load_model(arguments.model)
    experiments = {
        "area_change": print_area_change_errors,
        "outlines": print_outline_agreement,
        "strains": print_segment_strains,
        "corrections": print_correction_effects,
        "streams": print_stream_agreement,
    }
    for name, run_experiment in experiments.items():
        if not arguments.only or name in arguments.only:
            run_experiment(model, arguments.data_directory)


if __name__ == "__main__":
    main()
