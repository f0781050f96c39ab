"""Training a whole model: networks, shape models, atlases and the calibration of its error."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, replace
from importlib.metadata import version
from pathlib import Path
from statistics import mean
from typing import Any, Literal

import torch

from echotorch.core.devices import resolve_device
from echotorch.core.errors import InputError, ModelError
from echotorch.core.progress import Progress, iter_without_progress
from echotorch.core.validation import check_choice, check_range
from echotorch.core.views import View, parse_view
from echotorch.features.kinds import FIXED_FEATURES
from echotorch.features.learned import LearnedFeatures
from echotorch.features.observation import Features
from echotorch.io.cine_reader import read_cine
from echotorch.io.datasets import Entry, list_dataset
from echotorch.io.reader_utils import PathArgument, prefix_errors_with_path
from echotorch.segmentation.model import Model
from echotorch.segmentation.settings import INTENSITY, LEARNED, LEFT_HEART, Average, Settings
from echotorch.shape.cyclic import ShapeModel
from echotorch.shape.dimension import Criterion
from echotorch.training.calibration import (
    MIN_CALIBRATION_PATIENTS,
    calibrate_error_model,
    replace_error_model,
)
from echotorch.training.examples import Example, build_example
from echotorch.training.localiser import build_negative_example
from echotorch.training.metrics import summarise_scores
from echotorch.training.networks import Trainer
from echotorch.training.scores import score_entries
from echotorch.training.views import (
    MIN_LOOPS_PER_VIEW,
    AtlasTrainingConfig,
    group_by_view,
    has_enough_atrial_labels,
    match_settings_to_modes,
    move_view_model,
    train_shapes,
    train_view,
)
from echotorch_kernels.precision import full_precision

FeatureKind = Literal["learned", "intensity", "gaussianised", "radon"]

DEFAULT_STEPS, DEFAULT_FINE_TUNING_STEPS = 9000, 150
_HOLDOUT_STRIDE = 4  # every n-th patient is held out
_MIN_LOOPS_TO_REBUILD_VIEW = 100  # from this many loops, fine-tuning builds a new shape model and atlas
_MAX_UNRECOGNISED_FRACTION = 0.25  # of the loops; above this, the base's localiser is fine-tuned too
_UNCALIBRATED_MESSAGE = (
    f"No intervals: they need {MIN_CALIBRATION_PATIENTS} held-out patients that are measured, "
    f"so {_HOLDOUT_STRIDE * (MIN_CALIBRATION_PATIENTS - 1) + 1} or more in all"
)


def select_held_out_patients(entries: Sequence[Entry]) -> set[str]:
    """Return the patients of ``entries`` that are excluded from a first run, and from fine-tuning."""
    held_out_ids: set[str] = set()
    for view in sorted({entry.view for entry in entries}, reverse=True):
        patients = sorted({entry.patient for entry in entries if entry.view == view})
        already_considered = {entry.patient for entry in entries if entry.view > view}
        held_out_ids.update(
            [patient for patient in patients if patient not in already_considered][::_HOLDOUT_STRIDE]
        )
    return held_out_ids


@dataclass(frozen=True)
class _ModelBuilder:
    """The steps of training, on one data set whose entries and examples are in the same order."""

    dataset: PathArgument
    entries: Sequence[Entry]
    examples: Sequence[Example]
    config: AtlasTrainingConfig
    trainer: Trainer

    def _split_examples(self) -> tuple[list[Example], list[Example], list[Entry]]:
        """Return the training examples, the held-out examples, and the held-out entries."""
        held_out_ids = select_held_out_patients(self.entries)
        pairs = list(zip(self.entries, self.examples, strict=True))
        training_set = [example for entry, example in pairs if entry.patient not in held_out_ids]
        validation_set = [example for entry, example in pairs if entry.patient in held_out_ids]
        return (
            training_set,
            validation_set,
            [entry for entry in self.entries if entry.patient in held_out_ids],
        )

    def _train_shape_models(
        self, examples: Sequence[Example], settings: Settings, atrium: bool = False
    ) -> dict[View, ShapeModel]:
        with prefix_errors_with_path(self.dataset):
            return train_shapes(examples, settings, self.config, atrium)

    def _build_model(
        self,
        features: Features,
        examples: Sequence[Example],
        settings: Settings,
        shapes: Mapping[View, ShapeModel],
    ) -> Model:
        grouped, device, config = group_by_view(examples), self.trainer.device, self.config
        settings = match_settings_to_modes(settings, shapes)
        with torch.no_grad(), full_precision():
            views = {
                view: train_view(
                    grouped[view],
                    features,
                    settings,
                    shapes[view],
                    device,
                    config.average,
                    config.texture_modes,
                )
                for view in self.trainer.progress(list(shapes), "Building atlases")
            }
        return Model(features, views, settings)

    def _calibrate_model(self, model: Model, scored: Model | None, held_out: Sequence[Entry]) -> Model:
        errors = calibrate_error_model(scored, held_out, self.trainer.progress) if scored else None
        self.trainer.report(
            "Calibrated the intervals on held-out patients" if errors else _UNCALIBRATED_MESSAGE
        )
        return replace_error_model(model, errors)

    def build_fixed_model(self, features: Features) -> Model:
        """Return a model on ``features`` that have no networks."""
        return self._build_model(
            features, self.examples, INTENSITY, self._train_shape_models(self.examples, INTENSITY)
        )

    def build_learned_model(self) -> Model:
        """Train without the held-out patients, calibrate on them, and then continue training on all."""
        atrium = any(map(has_enough_atrial_labels, group_by_view(self.examples).values()))
        settings = LEFT_HEART if atrium else LEARNED
        training_set, validation_set, held_out = self._split_examples()
        # The shape models come first, so that a criterion that cannot be met does not cost a training run.
        shapes, first_model = self._train_shape_models(self.examples, settings, atrium), None
        can_calibrate = len({entry.patient for entry in held_out}) >= MIN_CALIBRATION_PATIENTS
        first_shapes = self._train_shape_models(training_set, settings, atrium) if can_calibrate else None
        features = self.trainer.train_from_scratch(training_set, validation_set, atrium)
        if first_shapes:
            first_model = self._build_model(features, training_set, settings, first_shapes)
        model = self._build_model(
            self.trainer.continue_training(features, self.examples), self.examples, settings, shapes
        )
        return self._calibrate_model(model, first_model, held_out)

    def _score_model(self, name: str, model: Model, entries: Sequence[Entry]) -> dict[str, float]:
        metrics = summarise_scores(score_entries(model, entries, progress=self.trainer.progress))
        names = "dice", "epicardial_dice", "declined", "declined_for_view"
        known = {key: value for key in names if (value := metrics[key]) is not None}
        wall = f", epicardial Dice {known['epicardial_dice']:.3f}" if "epicardial_dice" in known else ""
        summary = f"Dice {known['dice']:.3f}{wall}, {known['declined']:.0%} declined"
        self.trainer.report(f"{name}, on {len(entries)} held-out loops: {summary}")
        return known

    def _should_keep_view(self, base: Model, view: View, view_examples: Sequence[Example]) -> bool:
        """Return whether to keep the base's shape model and atlas. Few patients would overfit them."""
        if view not in base.views or self.config != AtlasTrainingConfig():
            return False
        has_atrium = base.views[view].shape.layout.has_atrium
        return len(view_examples) < _MIN_LOOPS_TO_REBUILD_VIEW or (
            has_atrium and not has_enough_atrial_labels(view_examples)
        )

    def fine_tune_model(self, base: Model, features: LearnedFeatures) -> Model:
        """Return ``base`` with ``features`` fine-tuned, or raise `ModelError` if held-out scores fall."""
        training_set, validation_set, held_out = self._split_examples()
        rebuilt = [
            example
            for view, view_examples in group_by_view(training_set).items()
            if not self._should_keep_view(base, view, view_examples)
            for example in view_examples
        ]
        shapes = self._train_shape_models(rebuilt, base.settings, features.has_atrium)
        before = self._score_model("Base model", base, held_out)
        new_views = not {entry.view for entry in self.entries} <= set(base.views)
        localiser = (
            new_views
            or bool(self.trainer.negatives)
            or before["declined_for_view"] > _MAX_UNRECOGNISED_FRACTION
        )
        patients = len({entry.patient for entry in self.entries} - {entry.patient for entry in held_out})
        features = self.trainer.fine_tune(features, training_set, validation_set, patients, localiser)
        views = {view: move_view_model(part, self.trainer.device) for view, part in base.views.items()}
        if shapes:
            views |= self._build_model(features, rebuilt, base.settings, shapes).views
        settings = match_settings_to_modes(base.settings, {view: part.shape for view, part in views.items()})
        model = Model(features, dict(sorted(views.items())), settings)
        model = self._calibrate_model(model, model, held_out)
        after = self._score_model("Fine-tuned model", model, held_out)
        old, new = (
            mean(value for key, value in scores.items() if key.endswith("dice")) for scores in (before, after)
        )
        if new < old or after["declined"] > before["declined"]:
            raise ModelError(
                f"fine-tuning made the model worse on held-out patients, so it is not kept: "
                f"Dice {old:.3f} to {new:.3f}, declined {before['declined']:.0%} to {after['declined']:.0%}"
            )
        return replace(model, about={"held_out": {"base": before, "fine_tuned": after}})


def train(
    dataset: PathArgument,
    features: FeatureKind = "learned",
    *,
    views: Sequence[str] | None = None,
    base: Model | None = None,
    steps: int | None = None,
    harmonics: int = 3,
    modes: int | Criterion | None = None,
    correlation: bool = False,
    average: Average = "mean",
    texture_modes: int = 0,
    wrong_views: Sequence[PathArgument] = (),
    no_heart: Sequence[PathArgument] = (),
    seed: int = 0,
    checkpoints: PathArgument | None = None,
    licence: str | None = None,
    device: str | torch.device | None = None,
    progress: Progress = iter_without_progress,
    report: Callable[[str], None] = lambda line: None,
) -> Model:
    """Train a model on a directory of labelled loops; for EchoNet-Dynamic, on the TRAIN split.

    Args:
        dataset: a directory in the plain, CAMUS or EchoNet-Dynamic layout.
        features: ``learned``, or ``intensity``, ``gaussianised`` or ``radon`` for a small set.
        views: the views to train; by default all that ``dataset`` has.
        base: a learned model to fine-tune.
        steps: optimiser steps for each run of each network; the localiser takes at most 5,000.
        harmonics: the number of Fourier harmonics over the cycle, as far as the labelled phases determine
            them.
        modes: the number of shape modes, or a criterion of `choose_modes`.
        correlation: take the modes from the correlation matrix, not the covariance.
        average: the atlas's statistic of the features, ``mean`` or ``median``.
        texture_modes: if above 0, build an active appearance model with this many modes, which the fit
            projects out.
        wrong_views: loops of the heart that learned features must decline.
        no_heart: loops without a heart that learned features must decline.
        seed: the random seed.
        checkpoints: a directory for checkpoints. Repeating the call resumes from them.
        licence: terms and credit to store in the model, after those of ``base``.
        device: by default CUDA if a GPU is available.
        progress: wraps each long iteration, to show progress.
        report: a callback such as ``print``, for lines with the loss and the held-out scores.

    Returns:
        The model, for `Model.segment` and `save_model`.

    Raises:
        ModelError: if fine-tuning makes the model worse on the patients that it holds out.

    Examples:
        >>> from echotorch.simulation import write_dataset
        >>> _ = write_dataset("data", 4, ["4ch"], frames=6, size=(96, 128))
        >>> list(et.train("data", features="intensity").views)
        ['4ch']
    """
    check_choice("features", features, ("learned", *FIXED_FEATURES))
    if base is not None and not (base.features.is_learned and features == "learned"):
        raise ModelError("only learned features can be fine-tuned")
    if (wrong_views or no_heart) and features != "learned":
        raise InputError(f"only learned features learn from loops to decline, not {features!r}")
    steps = (DEFAULT_STEPS if base is None else DEFAULT_FINE_TUNING_STEPS) if steps is None else steps
    check_range("steps", steps, 1)
    check_range("harmonics", harmonics, 1, 16)
    check_range("seed", seed, 0, 2**32 - 1)
    config = AtlasTrainingConfig(harmonics, modes, correlation, average, texture_modes)
    resolved_device, entries = resolve_device(device), list_dataset(dataset, split="TRAIN")
    counts = Counter(entry.view for entry in entries)
    selected_views = sorted({parse_view(view) for view in views} if views else counts)
    if underrepresented := [view for view in selected_views if counts[view] < MIN_LOOPS_PER_VIEW]:
        name = underrepresented[0]
        raise ModelError(
            f"{dataset}: {name} has {counts[name]} labelled loops, and needs {MIN_LOOPS_PER_VIEW}"
        )
    entries = [entry for entry in entries if entry.view in selected_views]
    declined = [(path, True) for path in wrong_views] + [(path, False) for path in no_heart]
    negatives = [build_negative_example(read_cine(path), heart) for path, heart in declined]
    examples = [build_example(entry.load()) for entry in progress(entries, "Reading labels")]
    checkpoint_directory = None if checkpoints is None else Path(checkpoints)
    trainer = Trainer(steps, seed, negatives, checkpoint_directory, resolved_device, progress, report)
    builder = _ModelBuilder(dataset, entries, examples, config, trainer)
    if base is not None and isinstance(base.features, LearnedFeatures):
        model = builder.fine_tune_model(base, base.features)
    else:
        model = (
            builder.build_learned_model()
            if features == "learned"
            else builder.build_fixed_model(FIXED_FEATURES[features]())
        )
    licence_texts = [text for text in (base.about.get("licence") if base else None, licence) if text]
    about: dict[str, Any] = {
        "echotorch": version("echotorch"),
        "loops": {view: counts[view] for view in selected_views},
        "seed": seed,
        "steps": steps if features == "learned" else None,
        "fine_tuned": base is not None,
        "mode_criterion": modes if isinstance(modes, str) else None,
        "shape_matrix": "correlation" if correlation else "covariance",
        "atlas_average": average,
        "licence": "\n\n".join(licence_texts) or None,
    }
    inherited = base is not None and base.about.get("epicardium") == "inferred"
    if inherited or not all(example.has_epicardium for example in examples):
        about["epicardium"] = "inferred"
    return replace(model, about=about | dict(model.about))
