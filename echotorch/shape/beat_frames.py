"""The ED and ES frames of a batch of loops, in a fixed number of slots for each loop."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from echotorch.core.quantiles import compute_quantile


class BeatFrames(NamedTuple):
    """Up to N beats for each of B loops.

    Attributes:
        frames: the ED and ES indices, long (B, N, 2). Those of an unused slot are arbitrary but in range.
        valid: whether a slot holds a beat, bool (B, N).
    """

    frames: Tensor
    valid: Tensor

    def gather_values(self, values: Tensor) -> Tensor:
        """Return per-frame ``values`` (B, T, ...) at each beat's ED and ES, (B, N, 2, ...)."""
        if values.ndim == 2:
            return values.gather(1, self.frames.flatten(1)).view_as(self.frames)
        return values[torch.arange(values.shape[0], device=values.device)[:, None, None], self.frames]

    def mask_values(self, values: Tensor) -> Tensor:
        """Return per-beat ``values`` (B, C, N) with NaN in the unused slots."""
        return values.where(self.valid[:, None], torch.nan)

    def compute_median(self, values: Tensor) -> Tensor:
        """Return the median (B, C) of per-beat ``values`` (B, N, C); NaN for a loop without beats."""
        return compute_quantile(self.mask_values(values.mT))

    def count_steps(self) -> Tensor:
        """Return the number of frame intervals between each beat's ED and ES, (B, N)."""
        return (self.frames[..., 1] - self.frames[..., 0]).abs()


def make_beat_frames(contractions: Sequence[tuple[int, int]]) -> BeatFrames:
    """Convert one loop's (ED, ES) pairs to a batch of one on the host, with at least one slot."""
    frames = torch.tensor([list(contractions) or [(0, 0)]], dtype=torch.long)
    return BeatFrames(frames, torch.full(frames.shape[:2], bool(contractions)))
