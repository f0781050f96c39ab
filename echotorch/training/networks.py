"""Training and fine-tuning the two networks of learned features."""

import hashlib
from collections.abc import Callable, Sequence
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

import torch

from echotorch.core.progress import Progress
from echotorch.features.learned import LearnedFeatures
from echotorch.features.network import UNet, build_localiser_network, build_tissue_network, get_crop
from echotorch.training.examples import Example
from echotorch.training.localiser import LocaliserTask, NegativeExample
from echotorch.training.optimisation import TrainingTask, train_network
from echotorch.training.tissue import TissueTask

_MAX_LOCALISER_STEPS = 5000
_SECOND_RUN_FRACTION = 2 / 3  # of the first one's steps
_LEARNING_RATE, _FINE_TUNING_RATE = 0.02, 0.001
# with this many patients, half of the tissue network's fine-tuning update is kept
_HALF_WEIGHT_PATIENT_COUNT = 20

TaskFactory = Callable[[Sequence[Example]], TrainingTask]


@dataclass(frozen=True)
class Trainer:
    """The settings that all runs of one training share.

    Attributes:
        negatives: loops that the localiser must decline.
        checkpoints: a directory, from which a run with the same data and settings resumes.
        report: a callback for lines of progress text.
    """

    steps: int
    seed: int
    negatives: Sequence[NegativeExample]
    checkpoints: Path | None
    device: torch.device
    progress: Progress
    report: Callable[[str], None]

    def _compute_fingerprint(self, initial_network: UNet, examples: Sequence[Example]) -> str:
        """Return a hash of a run's settings and data, so that it never resumes another run's checkpoint."""
        settings = version("echotorch"), self.steps, self.seed, [each.view for each in examples]
        digest = hashlib.sha256(repr((settings, [each.has_heart for each in self.negatives])).encode())
        labelled = (part for each in examples for part in (each.frames, each.shapes, each.atria))
        for part in (initial_network.classes.weight, *(each.images for each in self.negatives), *labelled):
            digest.update(b"" if part is None else part.detach().cpu().numpy().tobytes())
        return digest.hexdigest()[:12]

    def _train_network(
        self,
        initial_network: UNet,
        make_task: TaskFactory,
        examples: Sequence[Example],
        held_out: Sequence[Example],
        seed: int,
        step_fraction: float = 1.0,
        tuning: bool = False,
    ) -> UNet:
        network, task = deepcopy(initial_network).to(self.device), make_task(examples)
        steps = min(self.steps, _MAX_LOCALISER_STEPS) if isinstance(task, LocaliserTask) else self.steps
        name = f"{task.name}-{self._compute_fingerprint(initial_network, examples)}.safetensors"
        train_network(
            network,
            task,
            round(step_fraction * steps),
            _FINE_TUNING_RATE if tuning else _LEARNING_RATE,
            seed,
            self.checkpoints and self.checkpoints / name,
            self.progress,
            self.report,
            make_task(held_out) if held_out else None,
            tuning,
        )
        return network

    def _train_both_networks(
        self,
        initial_networks: Sequence[UNet],
        examples: Sequence[Example],
        held_out: Sequence[Example],
        seed: int,
        step_fraction: float,
    ) -> LearnedFeatures:
        task_factories: tuple[TaskFactory, TaskFactory] = (
            partial(LocaliserTask, negatives=self.negatives, device=self.device),
            partial(TissueTask, crop=get_crop(initial_networks[1]), device=self.device),
        )
        return LearnedFeatures(
            *(
                self._train_network(*pair, examples, held_out, seed, step_fraction)
                for pair in zip(initial_networks, task_factories, strict=True)
            )
        )

    def train_from_scratch(
        self, examples: Sequence[Example], held_out: Sequence[Example], atrium: bool
    ) -> LearnedFeatures:
        """Train both networks from random weights on ``examples``, reporting scores on ``held_out``.

        With ``atrium``, the tissue network has a channel for the atrium.
        """
        initial_networks = []
        for make in (build_localiser_network, partial(build_tissue_network, atrium=atrium)):
            with torch.random.fork_rng(devices=[]):
                torch.default_generator.manual_seed(self.seed)
                initial_networks.append(make())
        return self._train_both_networks(initial_networks, examples, held_out, self.seed, 1.0)

    def continue_training(self, features: LearnedFeatures, examples: Sequence[Example]) -> LearnedFeatures:
        """Return the networks of ``features`` after a second, shorter run on ``examples``."""
        return self._train_both_networks(features.networks, examples, (), self.seed + 1, _SECOND_RUN_FRACTION)

    def fine_tune(
        self,
        base: LearnedFeatures,
        examples: Sequence[Example],
        held_out: Sequence[Example],
        patient_count: int,
        tunes_localiser: bool,
    ) -> LearnedFeatures:
        """Fine-tune the tissue network, and optionally the localiser.

        A network overfits a few patients' labels as readily as it learns their convention. So only a fraction
        of the weight update is kept, and the contours are then shifted by one bias per map, which cannot
        overfit.

        Args:
            base: the features to start from, which are not modified.
            examples: the training loops.
            held_out: the loops that scores are reported on.
            patient_count: the number of patients in ``examples``; more keep more of the update.
            tunes_localiser: whether to fine-tune the localiser too.
        """
        localiser_network, base_tissue = base.networks
        if tunes_localiser:
            make_localiser_task = partial(
                LocaliserTask,
                negatives=self.negatives,
                device=self.device,
                base=self._freeze_network(localiser_network),
            )
            localiser_network = self._train_network(
                localiser_network, make_localiser_task, examples, held_out, self.seed, tuning=True
            )
        make_tissue_task = partial(
            TissueTask, crop=base.crop, device=self.device, base=self._freeze_network(base_tissue)
        )
        tissue = self._train_network(
            base_tissue, make_tissue_task, examples, held_out, self.seed, tuning=True
        )
        with torch.no_grad():
            for new, old in zip(tissue.parameters(), base_tissue.parameters(), strict=True):
                new.lerp_(
                    old.to(new), _HALF_WEIGHT_PATIENT_COUNT / (_HALF_WEIGHT_PATIENT_COUNT + patient_count)
                )
        make_tissue_task(examples).shift_edges(tissue)
        return LearnedFeatures(deepcopy(localiser_network).to(self.device), tissue)

    def _freeze_network(self, network: UNet) -> UNet:
        return network.copy_for_inference().to(self.device)
