"""The shape models and atlases of a model's views."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, TypeVar, get_args

import torch

from echotorch.core.landmark_layout import LandmarkLayout, join_atrium
from echotorch.core.validation import check_choice, check_range, validate_mode_count
from echotorch.core.views import View, get_landmark_count, is_closed
from echotorch.features.observation import Features, Hints, LoopBatch
from echotorch.io.reader_utils import prefix_errors_with_path
from echotorch.segmentation.atlas import Atlas, ViewModel, train_atlas
from echotorch.segmentation.settings import Average, Settings
from echotorch.shape.cyclic import ShapeModel, train_shape_model
from echotorch.shape.dimension import CRITERIA, Criterion
from echotorch.shape.pose import compute_long_axis, compute_ventricle_pose
from echotorch.training.examples import Example
from echotorch_kernels import similarity

MIN_LOOPS_PER_VIEW = 3
# the coarsest level has only a few hundred values, and some must remain to be fitted
_MAX_TEXTURE_MODES = 100

_Part = TypeVar("_Part", ShapeModel, Atlas)


@dataclass(frozen=True)
class AtlasTrainingConfig:
    """The options for shape models and atlases, which `train` documents."""

    harmonics: int = 3
    modes: int | Criterion | None = None
    correlation: bool = False
    average: Average = "mean"
    texture_modes: int = 0

    def __post_init__(self) -> None:
        if isinstance(self.modes, str):
            check_choice("criterion of modes", self.modes, CRITERIA)
        else:
            validate_mode_count(self.modes)
        check_choice("average", self.average, get_args(Average))
        check_range("texture modes", self.texture_modes, 0, _MAX_TEXTURE_MODES, integer=True)


def group_by_view(examples: Sequence[Example]) -> dict[View, list[Example]]:
    """Return ``examples`` grouped by view, sorted by the views' names."""
    views = sorted({example.view for example in examples})
    return {view: [example for example in examples if example.view == view] for view in views}


def has_enough_atrial_labels(examples: Sequence[Example]) -> bool:
    """Return whether enough of one view's ``examples`` have a labelled atrium to model it."""
    return sum(example.atria is not None for example in examples) >= max(
        MIN_LOOPS_PER_VIEW, len(examples) / 2
    )


def _select_complete_examples(
    examples: Sequence[Example], atrium: bool
) -> list[tuple[Example, torch.Tensor]]:
    """Return the examples that have every landmark, each with its shapes."""
    if not atrium:
        return [(example, example.shapes) for example in examples]
    return [
        (example, join_atrium(example.shapes, example.atria))
        for example in examples
        if example.atria is not None
    ]


def train_shapes(
    examples: Sequence[Example], settings: Settings, config: AtlasTrainingConfig, atrium: bool
) -> dict[View, ShapeModel]:
    """Return a shape model for each view of ``examples``.

    Args:
        examples: the labelled loops.
        settings: its finest level gives the default number of modes.
        config: the options of the shape models.
        atrium: include the atrium in each view that `has_enough_atrial_labels`.
    """
    shapes = {}
    for view, view_examples in group_by_view(examples).items():
        layout = LandmarkLayout(get_landmark_count(view), atrium and has_enough_atrial_labels(view_examples))
        loops, cycles = zip(*_select_complete_examples(view_examples, layout.has_atrium), strict=True)
        modes, phases = config.modes or settings.levels[-1].modes, [loop.phases for loop in loops]
        with prefix_errors_with_path(f"the labelled frames of {view}"):
            shapes[view] = train_shape_model(
                cycles, phases, is_closed(view), modes, config.harmonics, config.correlation, layout
            )
    return shapes


def match_settings_to_modes(settings: Settings, shapes: Mapping[View, ShapeModel]) -> Settings:
    """Return ``settings`` with a finest level that fits every mode of ``shapes``."""
    finest = replace(settings.levels[-1], modes=max(len(shape.modes) for shape in shapes.values()))
    return replace(settings, levels=(*settings.levels[:-1], finest))


def _move_to_device(part: _Part, device: torch.device) -> _Part:
    tensors: dict[str, Any] = {
        name: value.to(device) for name, value in vars(part).items() if isinstance(value, torch.Tensor)
    }
    return replace(part, **tensors)


def move_view_model(view: ViewModel, device: torch.device) -> ViewModel:
    """Return a copy of ``view`` on ``device``."""
    atlases = tuple(_move_to_device(atlas, device) for atlas in view.atlases)
    return ViewModel(_move_to_device(view.shape, device), atlases, view.pose.to(device))


def train_view(
    examples: Sequence[Example],
    features: Features,
    settings: Settings,
    shape: ShapeModel,
    device: torch.device,
    average: Average = "mean",
    texture_modes: int = 0,
) -> ViewModel:
    """Train one view's atlases for a shape model.

    Args:
        examples: the labelled loops of that view.
        features: computes their feature maps.
        settings: gives the levels, each of which gets an atlas.
        shape: the view's shape model.
        device: where the atlases are built.
        average: as for `train`.
        texture_modes: as for `train`.
    """
    closed, loops = is_closed(examples[0].view), []
    labelled = _select_complete_examples(examples, shape.layout.has_atrium)
    for example, shapes in labelled:
        frames = example.frames.to(device).contiguous()[None]
        lengths = torch.tensor([len(example.frames)], device=device)
        axis = (compute_long_axis(compute_ventricle_pose(example.shapes.mean(0), closed)) * example.axes).to(
            device
        )
        hints = Hints(1 / example.axes[1:].to(device), None, None, False, False, axis[None])
        output = features.observe(
            LoopBatch(frames, lengths, example.sector[None].to(device), lengths[None] - 1), hints
        )
        loops.append((output.maps[0], output.canvas.from_input((shapes * example.axes).to(device))))
    phases = torch.cat([example.phases for example, _ in labelled]).to(device)
    shape = _move_to_device(shape, device)
    atlases = tuple(
        train_atlas(shape, loops, phases, closed, level, settings.floor, average, texture_modes)
        for level in settings.levels
    )
    means = torch.stack([shape.layout.get_ventricle(shapes).mean(0) for _, shapes in loops])
    return ViewModel(
        shape, atlases, similarity.estimate(shape.layout.get_ventricle(shape.series[0]), means).mean(0)
    )
