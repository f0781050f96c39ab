"""The inputs and the output of a feature extractor."""

from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import pad

from echotorch.features.canvas import ResamplingGrid
from echotorch.features.network import UNet


class Hints(NamedTuple):
    """What the caller knows about a batch. A field that is ``None`` is recognised; pixels default to square.

    Attributes:
        aspect: pixel height over pixel width, (B,).
        view: each loop's index in `VIEWS`, or -1 to recognise it, (B,).
        pane: the pane to measure on a screen with several, from 1 in reading order, (B,).
        mirrored: whether the displays are mirrored.
        apex_down: whether the apex is at the bottom.
        axis: the ventricle's apex and base in input pixels, (B, 2, 2).
        declared: the ED and ES frames of a loop that is one beat, or -1, (B, 2).
        stride: the tissue network runs on every ``stride``-th frame, as the frame rate allows.
        shortest: a lower bound of the loops' lengths.
        frame_sizes: each loop's unpadded height and width, long (B, 2), if its frames are padded with zeros.
    """

    aspect: Tensor | None = None
    view: Tensor | None = None
    pane: Tensor | None = None
    mirrored: bool | None = None
    apex_down: bool | None = None
    axis: Tensor | None = None
    declared: Tensor | None = None
    stride: int = 1
    shortest: int = 1
    frame_sizes: Tensor | None = None

    def compute_axes(self, like: Tensor) -> Tensor:
        """Return the known `ResamplingGrid.axes` (B, 2), with the dtype and device of ``like`` (B, ...)."""
        axes = like.new_ones(like.shape[0], 2)
        if self.aspect is not None:
            axes = pad(1 / self.aspect[:, None], (1, 0), value=1.0)
        if self.mirrored or self.apex_down:
            x, y = axes.unbind(1)
            axes = torch.stack([-x if self.mirrored else x, -y if self.apex_down else y], 1)
        return axes


class LoopBatch(NamedTuple):
    """A padded batch of loops with their sectors.

    Attributes:
        frames: uint8 (B, T, H, W).
        lengths: the number of valid frames in each loop, (B,).
        sector: the sector polygons, (B, V, 2).
        sample_indices: indices of the frames that represent each loop for the localiser, (B, n).
    """

    frames: Tensor
    lengths: Tensor
    sector: Tensor
    sample_indices: Tensor


class VentricleCrop(NamedTuple):
    """Each loop cropped round its ventricle, upright, at the scale of the tissue network's input.

    Attributes:
        images: normalised grey levels, (B, T, H, W).
        inside: mask of the pixels in the sector, (B, H, W).
        pose_from_maps: the similarity from feature-map pixels to crop pixels, (B, 4).
    """

    images: Tensor
    inside: Tensor
    pose_from_maps: Tensor


class FeatureOutput(NamedTuple):
    """The feature maps of a batch, with one canvas for each loop. Optional fields depend on the kind.

    Attributes:
        canvas: the grid on which the maps are sampled.
        maps: the features, (B, T, C, H, W).
        grey: normalised grey levels, (B, T, 1, H, W).
        handedness: the probability that the canvas has the correct mirroring, (B,).
        pose: the ventricle's pose on the canvas, (B, 4).
        sizes: the cavity's area in each frame, (B, T).
        views: the probability of each of `VIEWS`, (B, 4); the remainder is that of any other view.
        rejection_scores: the probability of no heart and the fraction of votes for another chamber, (B, 2).
        crop: the ventricle crop, if the features have already resampled one.
    """

    canvas: ResamplingGrid
    maps: Tensor
    grey: Tensor
    handedness: Tensor
    pose: Tensor | None = None
    sizes: Tensor | None = None
    views: Tensor | None = None
    rejection_scores: Tensor | None = None
    crop: VentricleCrop | None = None


class Features(nn.Module):
    """Base class of the feature extractors, which convert frames to feature maps.

    Attributes:
        networks: the original networks, for storing and fine-tuning. Inference runs frozen copies.
    """

    networks: tuple[UNet, ...] = ()

    @property
    def is_learned(self) -> bool:
        """Whether the maps come from networks."""
        return len(self.networks) > 0  # torch 2.11 cannot trace bool() of a tuple

    def observe(self, loops: LoopBatch, hints: Hints) -> FeatureOutput:
        """Return the feature maps of ``loops``, given the caller's ``hints``."""
        raise NotImplementedError


def make_valid_frame_mask(lengths: Tensor, frame_count: int) -> Tensor:
    """Return a bool mask (B, ``frame_count``) that is false on padding, from ``lengths`` (B,)."""
    return torch.arange(frame_count, device=lengths.device) < lengths[:, None]


def compute_frame_weights(lengths: Tensor, frame_count: int) -> Tensor:
    """Return weights that average over the valid frames of each padded loop.

    Args:
        lengths: number of valid frames in each loop, (B,).
        frame_count: padded length T.

    Returns:
        Weights (B, T) that sum to 1 over T and are 0 on padding.
    """
    return make_valid_frame_mask(lengths, frame_count) / lengths[:, None]


def take_frames(values: Tensor, indices: Tensor) -> Tensor:
    """Gather the frames ``indices`` (B, n) of ``values`` (B, T, ...), and return (B, n, ...)."""
    return values[torch.arange(values.shape[0], device=indices.device)[:, None], indices]
