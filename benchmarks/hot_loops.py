"""The hot loops as calls on data that is already on a device, which may be ``meta``."""

from functools import partial

import torch

from echotorch.bench.inputs import CYCLE_FRAME_COUNT, LARGE_SIZE, get_model
from echotorch.bench.trial import CPU
from echotorch.features.observation import Hints
from echotorch.segmentation.online import OnlineFit
from echotorch_kernels import radon
from echotorch_kernels.demons import Variant, demons
from echotorch_kernels.filters import blur


def build_module(device):
    return get_model(CPU).as_module().to(device)


def generate_images(device, *shape):
    """Return smooth random grey levels. On an accelerator, a call's work is independent of its data."""
    return blur(255 * torch.rand(shape, device=device), 1.0)


def prepare_cycles(device, count):
    """Return a call of the whole module on ``count`` cycles, from uint8 frames to contours."""
    frames = generate_images(device, count, CYCLE_FRAME_COUNT, *LARGE_SIZE).byte()
    return partial(build_module(device), frames, torch.full((count,), CYCLE_FRAME_COUNT, device=device))


def _start_online_fit(device):
    fit, frame = OnlineFit(build_module(device), Hints()), generate_images(device, *LARGE_SIZE).byte()
    return fit, (frame, fit.begin(frame), torch.ones(3, device=device))


def prepare_stream_frame(device, _):
    fit, arguments = _start_online_fit(device)
    return partial(fit.follow, *arguments)


def prepare_checked_frame(device, _):
    fit, arguments = _start_online_fit(device)
    return partial(fit.follow_and_check, *arguments)


def prepare_stream_search(device, _):
    fit, arguments = _start_online_fit(device)
    return partial(fit.relocate, *arguments)


def prepare_demons(device, count):
    fixed = generate_images(device, count, 1, *LARGE_SIZE)
    return partial(demons, fixed, fixed.roll(1, -1), Variant(iterations=(50,)))


def prepare_radon(device, count):
    return partial(radon.descriptors, generate_images(device, count, *LARGE_SIZE))


HOT_LOOPS = {
    "The segmentation module, 20-frame cycles": (prepare_cycles, (1, 64)),
    "Streamed frames": (prepare_stream_frame, (1,)),
    "Streamed frames with their checks": (prepare_checked_frame, (1,)),
    "A stream's searches": (prepare_stream_search, (1,)),
    "Demons, 50 iterations, pairs": (prepare_demons, (1, 64)),
    "Radon descriptors, frames": (prepare_radon, (1, 64)),
}
