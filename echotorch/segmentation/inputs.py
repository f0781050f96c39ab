"""The module's inputs besides the frames, and their construction on the host from a batch of requests."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import torch
from numpy.typing import DTypeLike
from torch import Tensor

from echotorch.core.cine import Cine
from echotorch.core.grey import FLOW_STEP
from echotorch.core.views import VIEWS, View
from echotorch.features.observation import Hints
from echotorch.segmentation.beats import make_beat_cues
from echotorch.segmentation.measures.regional_measures import get_recorded_rate
from echotorch.segmentation.quality.calibration import stack_regions
from echotorch.shape.phase import is_one_beat


class Request(NamedTuple):
    """A loop, and what its caller specified.

    Attributes:
        declared: the ED and ES frames.
    """

    cine: Cine
    view: View | None
    declared: tuple[int, int] | None
    pane: int | None


class LoopMetadata(NamedTuple):
    """Optional values that the measures use. A field that is ``None`` adds no operations.

    Attributes:
        r_waves: as in `BeatCues`, as are ``heart_rate`` and ``small_animal``.
        declared: the ED and ES frames to measure, or -1, long (B, 2).
        flow: `Cine.flow`, (B, h, w).
        regions: `Cine.regions`, (B, R, 4).
        recorded_rate: the heart rate to report, (B,); NaN if unknown. Only the regional measures read it.
    """

    r_waves: Tensor | None = None
    heart_rate: Tensor | None = None
    small_animal: Tensor | None = None
    declared: Tensor | None = None
    flow: Tensor | None = None
    regions: Tensor | None = None
    recorded_rate: Tensor | None = None


class ModuleInputs(NamedTuple):
    """The tensor arguments of `Segmenter.forward` besides the frames, by name."""

    lengths: Tensor
    hints: Hints
    times: Tensor | None
    spacing: Tensor | None
    metadata: LoopMetadata


def _stack_optional(values: Sequence[Any], default: Any, dtype: DTypeLike) -> Tensor | None:
    """Return ``values`` as a tensor with ``default`` for each ``None``, or ``None`` if all are."""
    if all(value is None for value in values):
        return None
    return torch.from_numpy(np.array([default if value is None else value for value in values], dtype))


def _stack_flows(cines: Sequence[Cine], frame_size: Sequence[int]) -> Tensor | None:
    if all(cine.flow is None for cine in cines):
        return None
    height, width = (math.ceil(side / FLOW_STEP) for side in frame_size)
    flows = np.zeros((len(cines), height, width), np.float32)
    for row, cine in zip(flows, cines, strict=True):
        if cine.flow is not None:
            # `replace(cine, frames=...)` keeps a map of the earlier size.
            row[: cine.flow.shape[0], : cine.flow.shape[1]] = cine.flow[:height, :width]
    return torch.from_numpy(flows)


def make_module_inputs(
    requests: Sequence[Request],
    batch_size: int,
    frame_count: int,
    hints: Hints,
    *,
    has_networks: bool = True,
    regional: bool = False,
    padded_size: tuple[int, int] | None = None,
) -> ModuleInputs:
    """Build the CPU tensors for a batch of loops. A tensor that no loop needs is ``None``.

    Args:
        requests: at most ``batch_size``. Further rows repeat the last one.
        batch_size: the padded B.
        frame_count: the padded T.
        hints: the fields that are not tensors, which are passed through.
        has_networks: whether the features are learned. Fixed features take their phases from a declared beat.
        regional: whether the regional measures will be requested.
        padded_size: the padded H and W; ``None`` if the loops have one frame size, which is not padded.
    """
    requests = [*requests, *[requests[-1]] * (batch_size - len(requests))]
    cines = [request.cine for request in requests]
    lengths, cues = [cine.pixels.shape[0] for cine in cines], make_beat_cues(cines, frame_count)
    hints = hints._replace(
        aspect=_stack_optional([None if cine.aspect == 1 else cine.aspect for cine in cines], 1, np.float32),
        view=_stack_optional(
            [request.view and VIEWS.index(request.view) for request in requests], -1, np.int64
        ),
        pane=_stack_optional([request.pane for request in requests], 0, np.int64),
    )
    if padded_size:
        hints = hints._replace(frame_sizes=torch.tensor([cine.pixels.shape[1:] for cine in cines]))
    declared = [request.declared for request in requests]
    if not has_networks:
        beats = [
            beat if is_one_beat(beat, length) else (-1, -1)
            for beat, length in zip(declared, lengths, strict=True)
        ]
        hints = hints._replace(declared=_stack_optional(beats, None, np.int64))
    metadata = LoopMetadata(
        r_waves=cues.r_waves,
        heart_rate=cues.heart_rate,
        small_animal=cues.small_animal,
        declared=_stack_optional(declared, (-1, -1), np.int64),
        flow=_stack_flows(cines, padded_size or cines[0].pixels.shape[1:]),
        regions=stack_regions(cines),
        recorded_rate=_stack_optional(
            [get_recorded_rate(cine) for cine in cines if regional], np.nan, np.float32
        ),
    )
    return ModuleInputs(
        lengths=torch.from_numpy(np.array(lengths, np.int64)),
        hints=hints,
        times=cues.times,
        spacing=_stack_optional([cine.spacing and cine.spacing[0] for cine in cines], np.nan, np.float32),
        metadata=metadata,
    )
