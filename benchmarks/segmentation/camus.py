"""The model card's figures: accuracy with intervals, by image quality, and under changed inputs."""

import argparse
import io
from collections import Counter
from dataclasses import replace

import numpy as np
import torch
from PIL import Image

import echotorch as et
from echotorch.io.datasets import list_dataset
from echotorch.shape.outline import compute_region_polygons
from echotorch.training.examples import extract_labelled_shapes
from echotorch.training.metrics import compare_atrial_volumes, compare_ejection_fractions, summarise_scores
from echotorch.training.scores import score_loop
from echotorch_kernels.contours import distance

ROWS = {
    "Cavity Dice, ED": ("dice_ed", ".3f"),
    "Cavity Dice, ES": ("dice_es", ".3f"),
    "Epicardial Dice, ED": ("epicardial_dice_ed", ".3f"),
    "Epicardial Dice, ES": ("epicardial_dice_es", ".3f"),
    "Atrial Dice, ED": ("atrial_dice_ed", ".3f"),
    "Atrial Dice, ES": ("atrial_dice_es", ".3f"),
    "Cavity mean distance, mm": ("mean_distance_mm", ".2f"),
    "Cavity Hausdorff distance, mm": ("hausdorff_mm", ".2f"),
    "Epicardial Hausdorff distance, mm": ("epicardial_hausdorff_mm", ".2f"),
    "Biplane EF error, points": ("biplane_ef_error", ".2f"),
    "Biplane EF bias, points": ("biplane_ef_bias", "+.2f"),
    "Biplane EF correlation": ("biplane_ef_r", ".3f"),
    "Patients given a biplane EF": ("biplane_ef_given", ".0%"),
    "EF error among those, points": ("biplane_ef_given_error", ".2f"),
    "Labels' EF inside the interval": ("biplane_ef_coverage", ".0%"),
    "Mean width of the interval, points": ("biplane_ef_interval_width", ".1f"),
    "Rank correlation of expected and true Dice": ("expected_dice_rho", ".2f"),
    "Loops declined for their view": ("declined_for_view", ".0%"),
    "Loops declined": ("declined", ".0%"),
    "View recognised": ("view_recognised", ".0%"),
}


def resize_frame(frame, factor):
    image = Image.fromarray(frame)
    return image.resize((round(image.width * factor), round(image.height * factor)), Image.Resampling.BICUBIC)


def compress_frame(frame):
    Image.fromarray(frame).save(stream := io.BytesIO(), "JPEG", quality=30)
    return Image.open(stream)


def rescale_points(points, before, after):
    return (points + 0.5) * before / after - 0.5


def keep_points(points, before, after):
    return points


# Each perturbation of a frame, and its inverse on contour points, given (width, height) before and after.
PERTURBATIONS = {
    "Half size": (lambda frame: resize_frame(frame, 0.5), rescale_points),
    "Double size": (lambda frame: resize_frame(frame, 2), rescale_points),
    "Padded by 40 to 150 pixels": (
        lambda frame: np.pad(frame, ((40, 90), (150, 60))),
        lambda points, *_: points - (150, 40),
    ),
    "Mirrored": (np.fliplr, lambda points, size, _: (points * (-1, 1) + (size[0] - 1, 0))[:, ::-1]),
    "Apex down": (np.flipud, lambda points, size, _: points * (1, -1) + (0, size[1] - 1)),
    "JPEG, quality 30": (compress_frame, keep_points),
    "Gamma 0.6": (lambda frame: 255 * (frame / 255) ** 0.6, keep_points),
    "Gamma 1.6": (lambda frame: 255 * (frame / 255) ** 1.6, keep_points),
}


def segment_perturbed(model, cine, perturbation, restore):
    """Return the segmentation of the perturbed ``cine``, in the coordinates of the original."""
    other = et.Cine(np.stack([perturbation(frame) for frame in cine.frames]), ed=cine.ed, es=cine.es)
    result, sizes = model.segment(other), [np.array(item.frames.shape[:0:-1]) for item in (cine, other)]
    contours = {
        name: np.float32(restore(getattr(result, name), *sizes)) for name in ("endocardium", "epicardium")
    }
    return replace(result, size=cine.frames.shape[1:], atrium=None, **contours)


def print_accuracy(scores):
    patients = {}
    for score in scores:
        patients.setdefault(score.patient, []).append(score)
    groups, rng = list(patients.values()), np.random.default_rng(0)
    bootstrap_samples = [
        summarise_scores(
            [
                replace(s, patient=str(n))
                for n, i in enumerate(rng.integers(len(groups), size=len(groups)))
                for s in groups[i]
            ]
        )
        for _ in range(1000)
    ]
    # CAMUS grades each view, but some copies keep the grade of one only: take the first that a patient has.
    grades = {"Good": [], "Medium": [], "Poor": []}
    for group in groups:
        grades.get(next((score.quality for score in group if score.quality), None), []).append(group)
    columns = {
        f"{grade} ({len(subset)})": summarise_scores([s for group in subset for s in group])
        for grade, subset in grades.items()
        if len(subset) > 2
    }
    figures = summarise_scores(scores)
    print(f"| | All ({len(groups)}) | 95% interval | {' | '.join(columns)} |\n{'|---' * (3 + len(columns))}|")
    for label, (name, format_spec) in ROWS.items():
        low, high = np.percentile([sample[name] for sample in bootstrap_samples], [2.5, 97.5])
        cells = [
            f"{figures[name]:{format_spec}}",
            f"{low:{format_spec}} to {high:{format_spec}}",
            *(f"{c[name]:{format_spec}}" for c in columns.values()),
        ]
        print(f"| {label} | {' | '.join(cells)} |")
    print(
        f"\nWorst Dice {figures['worst_dice']:.3f}; frames with crossing contours {figures['crossing']:.1%}\n"
    )
    for name in figures:
        if name.startswith("single_plane") or "atrial_volume" in name:
            print(f"{name}: {figures[name]:.3g}")
    counts = (len(compare_atrial_volumes(scores, biplane).cases) for biplane in (False, True))
    print("Whole atria: {} views and {} pairs".format(*counts))
    print("Reasons:", dict(Counter(str(code) for score in scores for code in score.reason_codes)), "\n")


def print_confidence(loops, results):
    """Print the distance from the endocardial landmarks to the label, grouped by their confidence."""
    distances = [
        distance(
            compute_region_polygons(extract_labelled_shapes(loop, range(len(loop.labelled))), False)[0],
            torch.tensor(r.endocardium),
        )
        * loop.cine.spacing[0]
        for loop, r in zip(loops, results, strict=True)
    ]
    distances, confidence = (
        np.concatenate(distances),
        np.concatenate([result.confidence for result in results]),
    )
    print("| Confidence | Landmarks | Mean distance, mm | Over 3 mm |\n|---|---|---|---|")
    for quarter in range(4):
        subset = distances[np.minimum(4 * confidence // 1, 3) == quarter]
        cells = f"{subset.size / distances.size:.0%} | {subset.mean():.1f} | {(subset > 3).mean():.0%}"
        print(f"| {quarter / 4} to {(quarter + 1) / 4} | {cells} |")
    print()


def plot_agreement(fractions, path):
    import matplotlib.pyplot as plt

    error, mean_fraction = fractions.errors, (fractions.found + fractions.labelled) / 2
    figure, axes = plt.subplots(figsize=(6, 3.6), layout="constrained")
    axes.scatter(mean_fraction[fractions.given], error[fractions.given], 14, label="Given")
    axes.scatter(mean_fraction[~fractions.given], error[~fractions.given], 24, marker="x", label="Withheld")
    axes.legend()
    for deviations, line_style in ((0, "-"), (-1.96, "--"), (1.96, "--")):
        level = error.mean() + deviations * error.std(ddof=1)
        axes.axhline(level, color="grey", linestyle=line_style, linewidth=1)
        axes.annotate(f"{level:+.1f}", (1.01, level), xycoords=("axes fraction", "data"), va="center")
    axes.set(xlabel="Mean of both biplane EFs (%)", ylabel="echotorch minus labels (points)")
    figure.savefig(path, dpi=110)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("dataset")
    parser.add_argument("--model")
    parser.add_argument("--plot", help="where to save the Bland-Altman plot")
    arguments = parser.parse_args()
    model = et.load_model(arguments.model)
    loops = [entry.load() for entry in list_dataset(arguments.dataset, sequences=False)]
    results = model.segment([loop.cine for loop in loops])
    scores = list(map(score_loop, loops, results))
    print_accuracy(scores)
    print_confidence(loops, results)
    fractions, dice = compare_ejection_fractions(scores, biplane=True), summarise_scores(scores)["dice"]
    if arguments.plot:
        plot_agreement(fractions, arguments.plot)
    print("| Input | Dice change | EF moves by | Declined | View right | Mirroring right | Unsure |")
    print("|---" * 7 + "|")
    for name, perturbation in {"Unchanged": (np.asarray, keep_points), **PERTURBATIONS}.items():
        results = [segment_perturbed(model, loop.cine, *perturbation) for loop in loops]
        scores = list(map(score_loop, loops, results))
        figures, ef_changes = (
            summarise_scores(scores),
            np.abs(compare_ejection_fractions(scores, True).found - fractions.found),
        )
        correct, undecided = (
            np.mean([r.mirrored is expected for r in results]) for expected in (name == "Mirrored", None)
        )
        percentages = " | ".join(
            f"{fraction:.0%}"
            for fraction in (figures["declined"], figures["view_recognised"], correct, undecided)
        )
        print(
            f"| {name} | {figures['dice'] - dice:+.4f} | {ef_changes.mean():.2f} | {percentages} |",
            flush=True,
        )


if __name__ == "__main__":
    main()
