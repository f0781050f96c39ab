"""The experiments' patients, split into a training set and a test set."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import echotorch as et
from echotorch.io.datasets import LabelledLoop, list_dataset
from echotorch.training.examples import Example, build_example


@dataclass(frozen=True)
class Patients:
    """The training loops, and the test loops that are ``scored``."""

    training_loops: Sequence[LabelledLoop]
    scored: Sequence[LabelledLoop]

    @cached_property
    def training_examples(self) -> list[Example]:
        return [build_example(loop) for loop in self.training_loops]

    @cached_property
    def test_examples(self) -> list[Example]:
        return [build_example(loop) for loop in self.scored]


def real(directory: str, count: int | None = None, view: str = "4ch") -> Patients:
    """Split ``count`` CAMUS patients in ``directory`` alternately: ED and ES, with cardiologists' labels."""
    entries = [entry for entry in list_dataset(directory, sequences=False) if entry.view == view]
    loops = [entry.load() for entry in entries[:count]]
    return Patients(loops[::2], loops[1::2])


def simulated(count: int = 60, frames: int = 12, size: tuple[int, int] = (256, 360)) -> Patients:
    """Return ``count`` four-chamber contrast cycles, labelled in every frame. A third are for training."""
    loops = [
        et.simulate("4ch", seed, contrast=True, frames=frames, size=size).labelled(str(seed))
        for seed in range(count)
    ]
    return Patients(loops[: count // 3], loops[count // 3 :])
