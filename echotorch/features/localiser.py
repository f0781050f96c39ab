"""The ventricle's position, the view and the display's orientation, from images of the whole sector."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad

from echotorch.features.canvas import make_sector_grid, normalise
from echotorch.features.network import (
    APEX_DOWN,
    LOCALISER_SIZE,
    MIRRORED,
    NO_HEART,
    UNet,
    decode_localiser_votes,
)
from echotorch.features.observation import Hints
from echotorch.shape.pose import compute_long_axis
from echotorch_kernels.constants import constant

_MAX_FLOAT16_INPUT = 64.0  # standard deviations
_VOTE_RADIUS = 7.0  # pixels round the best cell; a second ventricle is further away
_COMPETING_VOTE_OFFSET = 0.25  # lateral distance, in long axes, of a vote for another chamber
_ABSENT_LOGIT = -20.0  # the no-heart logit of a network that lacks this output


class VentricleLocation(NamedTuple):
    """The localiser's result. Results of several frames may be averaged field by field.

    Attributes:
        axis: the ventricle's apex and base, in input pixels, (B, 2, 2).
        logits: of the views, a mirrored display, an inverted display and no heart, (B, 8).
        competing_logit: the logit of the fraction of votes for another chamber, (B,).
    """

    axis: Tensor
    logits: Tensor
    competing_logit: Tensor

    def compute_axes(self, hints: Hints) -> Tensor:
        """Return the display's `ResamplingGrid.axes` (B, 2). Flips in ``hints`` override the logits."""
        flipped = self.logits[:, MIRRORED : APEX_DOWN + 1] > 0
        unknown = constant((hints.mirrored is None, hints.apex_down is None), flipped)
        return torch.where(flipped & unknown, -1.0, 1.0) * hints.compute_axes(self.axis)

    def compute_rejection_scores(self) -> Tensor:
        """Return the probability of no heart and the fraction of competing votes, (B, 2)."""
        return torch.stack([self.logits[:, NO_HEART], self.competing_logit], 1).sigmoid()

    def compute_handedness(self, hints: Hints) -> Tensor:
        """Return the probability (B,) that `compute_axes` has the correct mirroring, given ``hints``."""
        confidence = self.logits[:, MIRRORED].abs().sigmoid()
        return confidence if hints.mirrored is None else torch.ones_like(confidence)


def _to_network_input(network: UNet, images: Tensor) -> Tensor:
    dtype = network.classes.weight.dtype
    if dtype == torch.float16:  # a few bright pixels in a blank loop would overflow the activations
        images = images.clamp(-_MAX_FLOAT16_INPUT, _MAX_FLOAT16_INPUT)
    return images.flatten(0, -3).to(dtype)[:, None]


def run_network(network: UNet, images: Tensor) -> tuple[Tensor, Tensor]:
    """Return the maps and logits of ``network`` for ``images`` (..., H, W), always in float32."""
    maps, logits = network(_to_network_input(network, images))
    return maps.float().unflatten(0, images.shape[:-2]), logits.float().unflatten(0, images.shape[:-2])


def locate_ventricle(network: UNet, frames: Tensor, sector: Tensor, hints: Hints) -> VentricleLocation:
    """Run the localiser on each image and its mirror image, so that the result is equivariant to mirroring.

    Args:
        network: the localiser.
        frames: a few frames of each loop, (B, n, H, W).
        sector: the sector polygons, (B, V, 2).
        hints: only ``aspect`` and ``apex_down`` are read.
    """
    canvas = make_sector_grid(sector, hints._replace(mirrored=None).compute_axes(sector), LOCALISER_SIZE)
    images = normalise(canvas.draw(frames, 2), canvas.rasterise_polygon(sector), rounded=True)
    inversion_logit = images.new_zeros(images.shape[0])
    if hints.apex_down is None:
        _, logits = network.encode(_to_network_input(network, images[:, ::2]))
        inversion_logit = logits[:, APEX_DOWN].float().view(images.shape[0], -1).mean(1)
        images = torch.where(inversion_logit[:, None, None, None] > 0, images.flip(-2), images)
    paired_maps, paired_logits = run_network(network, torch.stack([images, images.flip(-1)]))
    maps, mirrored_maps = paired_maps.mean(2)
    logits, mirrored_logits = paired_logits.mean(2)

    unmirrored_maps = mirrored_maps.flip(-1) * constant((1, -1, 1, 1, -1), maps, (5, 1, 1))
    votes, poses, cells = decode_localiser_votes(maps.lerp(unmirrored_maps, 0.5))
    is_far = (cells - cells[votes.argmax(1)][:, None]).square().sum(-1) >= _VOTE_RADIUS**2
    pose = (votes.masked_fill(is_far, -torch.inf).softmax(1)[..., None] * poses).sum(1)
    is_competing = (poses[..., 2] - pose[:, 2:3]).abs() > _COMPETING_VOTE_OFFSET * (1 + pose[:, :1])
    x, y = compute_long_axis(pose).unbind(-1)
    axis = torch.stack([x, torch.where(inversion_logit[:, None] > 0, LOCALISER_SIZE[0] - 1 - y, y)], -1)

    symmetric, antisymmetric = logits.lerp(mirrored_logits, 0.5), (logits - mirrored_logits) / 2
    view_logits, no_heart_logit = symmetric[:, :MIRRORED], symmetric[:, NO_HEART:]
    mirror_logit = antisymmetric[:, MIRRORED, None]
    logits = torch.cat([view_logits, mirror_logit, inversion_logit[:, None], no_heart_logit], 1)
    return VentricleLocation(
        axis=canvas.to_input(axis),
        logits=pad(logits, (0, NO_HEART + 1 - logits.shape[1]), value=_ABSENT_LOGIT),
        competing_logit=(votes.softmax(1) * is_competing).sum(1).logit(1e-4),
    )
