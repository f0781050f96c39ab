"""The simulated loops and the model that the cases share."""

from functools import cache

import numpy as np
import torch
from numpy.typing import NDArray

from echotorch.segmentation.model import Model
from echotorch.segmentation.storage import load_model
from echotorch.simulation import Simulation, simulate

Size = tuple[int, int]

SMALL_SIZE, LARGE_SIZE, SCREEN_SIZE = (64, 96), (256, 360), (600, 800)
FIRST_SEED = 1000
CYCLE_FRAME_COUNT = 20
QUICK_ITEM_COUNT = 4


@cache
def simulate_cycle(size: Size, seed: int = FIRST_SEED) -> Simulation:
    """Return one four-chamber beat of 20 frames."""
    return simulate("4ch", seed, frames=CYCLE_FRAME_COUNT, size=size)


def simulate_frames(frame_count: int, size: Size) -> NDArray[np.float32]:
    """Return ``frame_count`` frames (T, H, W) of a repeating beat, in grey levels."""
    return np.resize(simulate_cycle(size).cine.frames, (frame_count, *size)).astype(np.float32)


@cache
def get_model(device: torch.device) -> Model:
    """Return the bundled model on ``device``."""
    return load_model(device=device)


def choose_item_count(item_count: int, quick: bool) -> int:
    """Return the size of a batch, which a quick run reduces."""
    return min(item_count, QUICK_ITEM_COUNT) if quick else item_count
