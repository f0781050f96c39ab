"""Fine-tuning on a few patients with another grey map and label style, scored on others of that style."""

import argparse
import tempfile
from dataclasses import replace

import numpy as np
from scipy import ndimage

import echotorch as et
from echotorch.io.datasets import list_dataset, write_labelled_loop
from echotorch.training.metrics import summarise_scores
from echotorch.training.scores import score_loop

COLUMNS = {
    "Cavity Dice": ("dice", ".3f"),
    "Epicardial Dice": ("epicardial_dice", ".3f"),
    "Declined": ("declined", ".0%"),
    "Declined for the view": ("declined_for_view", ".0%"),
    "View recognised": ("view_recognised", ".0%"),
}
BIPLANE_VIEWS = ["2ch", "4ch"]
RUNS = {True: [(6, BIPLANE_VIEWS), (6, ["4ch"]), (30, BIPLANE_VIEWS)], False: [(6, BIPLANE_VIEWS)]}


def apply_label_style(loop, inwards):
    """Apply a dark, steep grey map to ``loop``, and move its labelled endocardium two pixels in or out."""
    frames = 255 * np.clip((loop.cine.frames / 255 - 0.1) / 0.7, 0, 1) ** 1.7
    growing_label, shrinking_label = (2, 1) if inwards else (1, 2)
    is_near = np.stack([ndimage.distance_transform_edt(mask != growing_label) <= 2 for mask in loop.masks])
    masks = np.where(is_near & (loop.masks == shrinking_label), growing_label, loop.masks).astype(np.uint8)
    return replace(loop, cine=et.Cine(frames.astype(np.uint8), loop.cine.spacing, ed=0, es=1), masks=masks)


def print_row(name, model, loops):
    figures = summarise_scores(list(map(score_loop, loops, model.segment([loop.cine for loop in loops]))))
    print(
        f"| {name} | {' | '.join(f'{figures[key]:{style}}' for key, style in COLUMNS.values())} |", flush=True
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("training")
    parser.add_argument("scored")
    parser.add_argument("--model")
    arguments = parser.parse_args()
    base, entries = et.load_model(arguments.model), list_dataset(arguments.training, sequences=False)
    patients = sorted({entry.patient for entry in entries})
    print(f"| Endocardium | Model | {' | '.join(COLUMNS)} |\n{'|---' * (2 + len(COLUMNS))}|")
    for inwards, runs in RUNS.items():
        style = "Further in" if inwards else "Further out"
        scored = [
            apply_label_style(entry.load(), inwards)
            for entry in list_dataset(arguments.scored, sequences=False)
        ]
        print_row(f"{style} | Base", base, scored)
        for count, views in runs:
            name = f"{style} | {count} patients, {' and '.join(views)}"
            with tempfile.TemporaryDirectory() as directory:
                for entry in entries:
                    if entry.patient in patients[:count]:
                        write_labelled_loop(directory, apply_label_style(entry.load(), inwards))
                try:
                    print_row(name, et.train(directory, views=views, base=base), scored)
                except et.ModelError as error:
                    print(f"| {name} | {error} |")


if __name__ == "__main__":
    main()
