"""Collation of loops of any size and length into the padded tensors that the module takes."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from echotorch.core.cine import Cine
from echotorch.core.errors import InputError
from echotorch.datasets.cine_dataset import CineSample
from echotorch.features.observation import Hints
from echotorch.segmentation.inputs import LoopMetadata, Request, make_module_inputs
from echotorch_kernels.trees import map_tensors


class CineBatch(NamedTuple):
    """B loops, padded to the largest length T, height H and width W among them.

    Attributes:
        frames: uint8 (B, T, H, W). Each loop starts at index 0 of every axis, so contours are in its pixels.
        lengths: number of valid frames in each loop, int64 (B,).
        times: frame times in seconds, float32 (B, T); NaN on padding and where unknown.
        spacing: pixel size (x, y) in mm, float32 (B, 2); NaN where unknown.
        paths: the file of each row; ``None`` for a `Cine` that was passed without one.
        hints: each loop's own frame size and pixel aspect. Without them, padding changes the sector found.
        metadata: the R waves, heart rate, declared phases, colour flow and calibrated regions of the files.
    """

    frames: Tensor
    lengths: Tensor
    times: Tensor
    spacing: Tensor
    paths: list[str | None]
    hints: Hints
    metadata: LoopMetadata

    @property
    def inputs(self) -> dict[str, Any]:
        """All the module's arguments, for ``module(**batch.inputs)``."""
        return {name: value for name, value in self._asdict().items() if name != "paths"}

    def to(self, device: str | torch.device, non_blocking: bool = False) -> "CineBatch":
        """Return the batch with its tensors on ``device``."""
        moved: CineBatch = map_tensors(lambda tensor: tensor.to(device, non_blocking=non_blocking), self)
        return moved


def collate_cines(samples: Sequence[CineSample | Cine]) -> CineBatch:
    """Pad loops into one batch on the CPU: the ``collate_fn`` of a ``DataLoader`` that feeds the module.

    Args:
        samples: items of a `CineDataset`, or `Cine` objects.

    Returns:
        A `CineBatch` with a row for each sample, in order.

    Examples:
        >>> from torch.utils.data import DataLoader
        >>> loader = DataLoader(et.CineDataset("."), batch_size=32, collate_fn=et.collate_cines)
        >>> batch = next(iter(loader))
        >>> batch.frames.shape, batch.lengths, batch.paths
        (torch.Size([1, 30, 240, 320]), tensor([30]), ['loop.dcm'])
    """
    if not isinstance(samples, Sequence) or isinstance(samples, CineSample):
        raise InputError(f"samples must be a list of loops, not one {type(samples).__name__}")
    if not samples:
        raise InputError("samples is empty: a batch needs at least one loop")
    for index, sample in enumerate(samples):
        if not isinstance(sample, CineSample | Cine):
            kind = type(sample).__name__
            raise InputError(f"samples[{index}] must be a Cine or a CineDataset item, not {kind}")
    cines = [sample.cine if isinstance(sample, CineSample) else sample for sample in samples]
    shapes = [cine.pixels.shape for cine in cines]
    frame_count, height, width = (max(sizes) for sizes in zip(*shapes, strict=True))
    frames = torch.zeros(len(cines), frame_count, height, width, dtype=torch.uint8)
    for row, cine in zip(frames, cines, strict=True):
        row[tuple(map(slice, cine.pixels.shape))] = cine.pixels
    requests = [
        Request(cine, None, None if cine.ed is None or cine.es is None else (cine.ed, cine.es), None)
        for cine in cines
    ]
    inputs = make_module_inputs(requests, len(cines), frame_count, Hints(), padded_size=(height, width))
    unknown_times = torch.full((len(cines), frame_count), torch.nan, dtype=torch.float32)
    return CineBatch(
        frames=frames,
        lengths=inputs.lengths,
        times=unknown_times if inputs.times is None else inputs.times,
        spacing=torch.tensor([cine.spacing or (torch.nan, torch.nan) for cine in cines], dtype=torch.float32),
        paths=[sample.path if isinstance(sample, CineSample) else None for sample in samples],
        hints=inputs.hints,
        metadata=inputs.metadata,
    )
