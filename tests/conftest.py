from pathlib import Path

import pytest
import torch
from hypothesis import settings

import echotorch as et
from echotorch_kernels import runner
from echotorch_kernels.trees import map_tensors

settings.register_profile("quick", derandomize=True, max_examples=20, deadline=None, database=None)
settings.load_profile("quick")


@pytest.fixture(scope="session")
def shared():
    """The directory of real data beside the checkout."""
    directory = Path(__file__).resolve().parents[2] / "shared"
    if not (directory / "loops").is_dir():
        pytest.skip("the real data directory ../shared is absent")
    return directory


@pytest.fixture(scope="session")
def model():
    """The bundled model."""
    return et.load_model(device="cpu")


@pytest.fixture(scope="session")
def demo_loop():
    """The real four-chamber loop that pydicom installs."""
    from pydicom.data import get_testdata_file

    return et.read_cine(get_testdata_file("examples_ybr_color.dcm", download=False))


@pytest.fixture(scope="session")
def dice():
    """A function that returns the per-frame Dice coefficient of two masks (T, H, W)."""
    return lambda a, b: 2 * (a & b).sum((1, 2)) / (a.sum((1, 2)) + b.sum((1, 2)))


class SimulatedGraph:
    """Behaves on the CPU as a CUDA graph does: every call reads the same input buffers."""

    def __init__(self, function, buffers, device):
        self._function, self._buffers = function, buffers
        self.byte_count = sum(buffer.nbytes for buffer in buffers)

    @staticmethod
    def get_memory_limit(device):
        return 2**30

    def capture(self):
        return self._function(), None

    def replay(self, inputs):
        for buffer, tensor in zip(self._buffers, inputs, strict=True):
            buffer.copy_(tensor)
        return map_tensors(torch.clone, self._function())


@pytest.fixture(params=["cpu", "cuda"])
def graph_device(request, monkeypatch):
    """A device on which the runner replays graphs."""
    if request.param == "cpu":
        monkeypatch.setitem(runner.GRAPH_TYPES, "cpu", SimulatedGraph)
    elif not torch.cuda.is_available():
        pytest.skip("needs a CUDA GPU")
    return torch.device(request.param)
