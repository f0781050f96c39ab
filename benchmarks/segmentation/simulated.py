"""Intensity models trained on simulated patients, scored on unseen ones in every view."""

from tempfile import TemporaryDirectory

import numpy as np

import echotorch as et
from echotorch.core.views import VIEWS
from echotorch.simulation import write_dataset
from echotorch.training.metrics import summarise_scores
from echotorch.training.scores import score_loop

TRAINING_COUNT, TEST_COUNT = 30, 24

print(
    "| View | Contrast | Dice | Frames diverged | Declined | EF error | Worst EF error |\n" + "|---" * 7 + "|"
)
for view in VIEWS:
    for contrast in (False, True):
        with TemporaryDirectory() as directory:
            write_dataset(directory, TRAINING_COUNT, [view], contrast=contrast)
            model = et.train(directory, "intensity")
        scores, errors = [], []
        for seed, fraction in enumerate(np.linspace(20, 75, TEST_COUNT), 1000):
            loop = et.simulate(view, seed, contrast=contrast, ejection_fraction=fraction)
            result = model.segment(loop.cine)
            scores.append(score_loop(loop.labelled("test"), result))
            if result.ejection_fraction is not None:
                errors.append(abs(result.ejection_fraction - fraction))
        figures = summarise_scores(scores)
        cells = [f"{figures['dice']:.3f}", f"{figures['diverged']:.1%}", f"{figures['declined']:.0%}"]
        cells += [f"{np.mean(errors):.1f}", f"{max(errors):.1f}"] if errors else ["", ""]
        print(f"| {view} | {'yes' if contrast else 'no'} | {' | '.join(cells)} |", flush=True)
