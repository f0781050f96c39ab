"""The figures of docs/descriptors.md: ``python -m benchmarks.descriptors.accuracy [CAMUS_DIRECTORY]``."""

import sys
from collections.abc import Iterable

import numpy as np
import torch
from numpy.typing import NDArray

from benchmarks.descriptors.comparators import filter_bank
from benchmarks.descriptors.phantom import speckled_disc
from echotorch.features.clustering import cluster
from echotorch.features.descriptors import radon_descriptors
from echotorch.io.datasets import list_dataset

Mask = NDArray[np.bool_]
LOOP_COUNT = 30


def dice(actual: Mask, expected: Mask) -> float:
    return float(2 * (actual & expected).sum() / (actual.sum() + expected.sum()))


def print_agreement(name: str, images: Iterable[NDArray[np.generic]]) -> None:
    """Print relative errors against scikit-image's filters, for values above 1% of the image's maximum."""
    reference, errors = filter_bank(), []
    for image in images:
        batch = torch.tensor(image[None]).float()
        expected = reference(batch)
        actual = torch.stack([radon_descriptors(batch), radon_descriptors(batch, tolerance=0)])
        errors.append((actual / expected - 1).abs()[:, expected > expected.max() / 100])
    default, exact = torch.cat(errors, dim=1)
    print(f"{name}: mean {default.mean():.3%}, worst {default.max():.2%}; exact, worst {exact.max():.0e}")


def print_real_results(directory: str) -> None:
    loops = [entry.load() for entry in list_dataset(directory, sequences=False)[-LOOP_COUNT:]]
    print_agreement("real frames", (loop.cine.frames[0] for loop in loops[:6]))
    scores = []
    for loop in loops:
        assert loop.masks is not None
        blood = cluster(loop.cine).blood[list(loop.labelled)]
        cavity, wall = loop.masks == 1, loop.masks == 2
        scores.append((blood[cavity].mean(), 1 - blood[wall].mean(), dice(blood & (cavity | wall), cavity)))
    template = (
        "cavity called blood {:.2f}, wall called tissue {:.2f}, cavity Dice within the epicardium {:.2f}"
    )
    print(f"{len(loops)} real loops:", template.format(*np.mean(scores, axis=0)))


if __name__ == "__main__":
    generator = np.random.default_rng(0)
    print_agreement("speckled disc", [speckled_disc(32, 1, 0)[0]])
    print_agreement("uniform noise", [generator.random((128, 128))])
    print_agreement("zero-mean noise", [generator.normal(size=(128, 128))])
    for argument in sys.argv[1:]:
        print_real_results(argument)
