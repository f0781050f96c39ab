"""An untrained U-Net of nnU-Net's 2D shape. It is a timing baseline, and segments nothing."""

from itertools import pairwise

import torch
from torch import Tensor, nn

# nnU-Net's plain 2D configuration doubles 32 channels up to 512, and halves the image down to 4 pixels.
STAGE_CHANNELS = (32, 64, 128, 256, 512, 512, 512)
SIZE_MULTIPLE = 2 ** (len(STAGE_CHANNELS) - 1)


def _build_stage(input_channels: int, channels: int, stride: int = 1) -> nn.Sequential:
    layers: list[nn.Module] = []
    for layer_inputs, layer_stride in ((input_channels, stride), (channels, 1)):
        layers += [
            nn.Conv2d(layer_inputs, channels, 3, layer_stride, padding=1),
            nn.InstanceNorm2d(channels, affine=True),
            nn.LeakyReLU(inplace=True),
        ]
    return nn.Sequential(*layers)


class BaselineUNet(nn.Module):
    """Maps images (B, 1, H, W) to logits (B, class_count, H, W). H and W are multiples of `SIZE_MULTIPLE`."""

    def __init__(self, class_count: int = 4) -> None:
        super().__init__()
        steps = list(pairwise(STAGE_CHANNELS))
        self.stem = _build_stage(1, STAGE_CHANNELS[0])
        self.encoder = nn.ModuleList(_build_stage(fine, coarse, stride=2) for fine, coarse in steps)
        self.upsamplers = nn.ModuleList(
            nn.ConvTranspose2d(coarse, fine, 2, 2) for fine, coarse in steps[::-1]
        )
        self.decoder = nn.ModuleList(_build_stage(2 * fine, fine) for fine, _ in steps[::-1])
        self.head = nn.Conv2d(STAGE_CHANNELS[0], class_count, 1)

    def forward(self, images: Tensor) -> Tensor:
        features, skips = self.stem(images), []
        for stage in self.encoder:
            skips.append(features)
            features = stage(features)
        for upsample, stage in zip(self.upsamplers, self.decoder, strict=True):
            features = stage(torch.cat([upsample(features), skips.pop()], dim=1))
        logits: Tensor = self.head(features)
        return logits
