"""The U-Nets of the learned features. Submodule names are keys of the model file, and must not change."""

from collections.abc import Mapping, Sequence
from copy import deepcopy
from itertools import count, pairwise, takewhile
from typing import NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.functional import interpolate, pixel_shuffle
from torch.nn.utils.fusion import fuse_conv_bn_eval

from echotorch.core.views import VIEWS
from echotorch_kernels import similarity
from echotorch_kernels.sampling import pixel_grid

# Outputs of the classification head: a logit for each view, then these. Model formats 1 and 2 lack the last,
# which separates images without a heart from the rest of OTHER_VIEW.
OTHER_VIEW, MIRRORED, APEX_DOWN, NO_HEART = range(len(VIEWS), len(VIEWS) + 4)
_KEEP_PROBABILITY = 0.8  # of a residual block's channels, under dropout
_TISSUE_ZOOM = 2  # the tissue network's maps are half the size of its images


class _Convolution(nn.Sequential):
    def __init__(self, inputs: int, outputs: int, side: int = 3, stride: int = 1) -> None:
        convolution = nn.Conv2d(inputs, outputs, side, stride, (side - 1) // 2, bias=False)
        super().__init__(convolution, nn.BatchNorm2d(outputs))


class _Down(nn.Module):
    """Halve the resolution, then one residual block."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.reduce = _Convolution(inputs, outputs, stride=2)
        self.first, self.second = _Convolution(outputs, outputs), _Convolution(outputs, outputs)

    def forward(self, x: Tensor, dropout: torch.Generator | None) -> Tensor:
        x = self.reduce(x).relu_()
        inner = self.first(x).relu_()
        if dropout is not None:
            inner = inner * (
                x.new_empty(*x.shape[:2], 1, 1).bernoulli_(_KEEP_PROBABILITY, generator=dropout)
                / _KEEP_PROBABILITY
            )
        return torch.relu_(self.second(inner).add_(x))


class _Up(nn.Module):
    """Double the resolution and merge with the encoder's skip connection."""

    def __init__(self, inputs: int, outputs: int) -> None:
        super().__init__()
        self.narrow, self.merge = _Convolution(inputs, outputs, side=1), _Convolution(outputs, outputs)

    def forward(self, x: Tensor, skip: Tensor) -> Tensor:
        return torch.relu_(self.merge(interpolate(self.narrow(x), scale_factor=2.0).add_(skip)))


class UNet(nn.Module):
    """Converts images (B, 1, H, W) to maps at ``zoom`` / 4 of their size, and logits (B, classes).

    Only the first convolution runs above a quarter of the input's resolution, which would dominate the cost.
    """

    def __init__(self, widths: Sequence[int], maps: int, zoom: int, classes: int = NO_HEART) -> None:
        super().__init__()
        self.zoom = zoom
        self.stem = _Convolution(1, widths[0], side=4, stride=2)
        self.down = nn.ModuleList(_Down(a, b) for a, b in pairwise(widths))
        self.up = nn.ModuleList(_Up(a, b) for a, b in pairwise(widths[:0:-1]))
        self.maps = nn.Conv2d(widths[1], maps * zoom**2, 3, padding=1, padding_mode="replicate")
        self.classes = nn.Linear(widths[-1], classes)
        self.to(memory_format=torch.channels_last)  # type: ignore[call-overload]

    def encode(self, images: Tensor, dropout: torch.Generator | None = None) -> tuple[list[Tensor], Tensor]:
        """Return each encoder level's features of ``images`` (B, 1, H, W), and the logits (B, classes)."""
        x = self.stem(images).relu_().contiguous(memory_format=torch.channels_last)
        return [x := level(x, dropout) for level in self.down], self.classes(x.mean((2, 3)))

    def forward(self, images: Tensor, dropout: torch.Generator | None = None) -> tuple[Tensor, Tensor]:
        """Return the maps and logits of ``images``. In training, the generator ``dropout`` drops channels."""
        (*skips, x), classes = self.encode(images, dropout)
        for level, skip in zip(self.up, skips[::-1], strict=True):
            x = level(x, skip)
        return pixel_shuffle(self.maps(x), self.zoom).contiguous(), classes

    def copy_for_inference(self) -> "UNet":
        """Return a frozen copy with each batch normalisation folded into its convolution."""
        network = deepcopy(self).eval()
        for name, module in list(network.named_modules()):
            if isinstance(module, _Convolution):
                network.set_submodule(name, fuse_conv_bn_eval(*module))
        return network.requires_grad_(False)


LOCALISER_SIZE = (64, 96)


class Crop(NamedTuple):
    """The geometry of the tissue network's input: an upright crop round the ventricle.

    Attributes:
        size: height and width in pixels.
        axis: the length of the ventricle's long axis, in pixels.
        row: the y coordinate of the cavity's centre.
    """

    size: tuple[int, int]
    axis: float
    row: float

    @property
    def centre(self) -> Tensor:
        """The cavity's centre, (2,)."""
        return torch.tensor([(self.size[1] - 1) / 2, self.row])

    @property
    def upright(self) -> Tensor:
        """The similarity (4,) from its pixels to ventricle coordinates."""
        return similarity.from_parts(torch.tensor([1 / self.axis, 0]), self.centre, torch.zeros(2))


VENTRICLE_CROP, LEFT_HEART_CROP = Crop((128, 96), 76.0, 63.5), Crop((160, 96), 72.0, 55.5)


def build_localiser_network(classes: int = NO_HEART + 1) -> UNet:
    """Build the localiser. Each cell outputs a logit, its offset to the centre (2) and the long axis (2)."""
    return UNet((16, 24, 48, 80), maps=5, zoom=1, classes=classes)


def build_tissue_network(widths: Sequence[int] = (16, 24, 32, 64, 96), atrium: bool = False) -> UNet:
    """Build the tissue network. Its maps are the cavity, the cavity with its wall, and the ``atrium``."""
    return UNet(widths, maps=2 + atrium, zoom=_TISSUE_ZOOM)


def has_atrium_channel(tissue: UNet) -> bool:
    """Return whether the network ``tissue`` outputs the atrium's map."""
    return tissue.maps.out_channels > 2 * _TISSUE_ZOOM**2


def get_crop(tissue: UNet) -> Crop:
    """Return the crop that the network ``tissue`` takes as input."""
    return LEFT_HEART_CROP if has_atrium_channel(tissue) else VENTRICLE_CROP


def load_networks(localiser: Mapping[str, Tensor], tissue: Mapping[str, Tensor]) -> tuple[UNet, UNet]:
    """Build both networks from their state dicts, whose shapes give the widths and outputs of any format."""
    levels = takewhile(tissue.__contains__, (f"down.{level}.reduce.0.weight" for level in count()))
    widths = [len(tissue[name]) for name in ("stem.0.weight", *levels)]
    networks = (
        build_localiser_network(len(localiser["classes.bias"])),
        build_tissue_network(widths, atrium=len(tissue["maps.bias"]) > 2 * _TISSUE_ZOOM**2),
    )
    for network, weights in zip(networks, (localiser, tissue), strict=True):
        network.load_state_dict(weights)
    return networks


def decode_localiser_votes(maps: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Decode ``maps`` (B, 5, h, w) as each cell's logit (B, N), pose (B, N, 4) and position (N, 2)."""
    cells = (pixel_grid(maps.shape[-2], maps.shape[-1], maps) * 4 + 1.5).flatten(0, 1)
    logits, x, y, length, tilt = maps.flatten(2).unbind(1)
    poses = torch.stack([32 + 8 * length - 1, 8 * tilt, cells[:, 0] + 4 * x, cells[:, 1] + 4 * y], dim=-1)
    return logits, poses, cells
