"""Export of the segmentation module as a ``torch.export`` program, which needs torch but not echotorch."""

import json
from collections.abc import Iterable
from importlib.metadata import version
from typing import Any

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

from echotorch.core.cine import MAX_FRAMES, MAX_SIDE, MIN_SIDE
from echotorch.core.devices import translate_device_errors
from echotorch.io.atomic import write_atomically
from echotorch.io.reader_utils import PathArgument
from echotorch.segmentation.model import Model
from echotorch.segmentation.module import Segmenter
from echotorch.segmentation.stored_keys import OUTPUT_KEYS
from echotorch_kernels.trees import map_tensors

_MATRIX_PRODUCTS = {"__matmul__", "matmul", "mm", "bmm", "addmm", "baddbmm", "linear"}
# Distinct from each other and from the module's own sizes, so that none is specialised.
_EXAMPLE_SHAPE = 3, 11, 61, 83


class _Float64Products(TorchFunctionMode):
    """Traces float32 matrix products in float64, which no TF32 or bfloat16 setting of the caller affects."""

    def __torch_function__(self, function: Any, types: Any, arguments: Any = (), keywords: Any = None) -> Any:
        if getattr(function, "__name__", None) not in _MATRIX_PRODUCTS or arguments[0].dtype != torch.float32:
            return function(*arguments, **(keywords or {}))
        return function(*map_tensors(Tensor.double, arguments), **(keywords or {})).float()


class _DictOutputSegmenter(nn.Module):
    """Returns the outputs in a dictionary, since a named tuple cannot be loaded without its class."""

    def __init__(self, module: Segmenter) -> None:
        super().__init__()
        self.segmenter = module

    def forward(self, frames: Tensor, lengths: Tensor) -> dict[str, Tensor]:
        with _Float64Products():
            output = self.segmenter(frames, lengths)
        return {key: getattr(output, field) for field, key in OUTPUT_KEYS.items()}


def export_model(
    model: Model, path: PathArgument, view: str | None = None, inputs: Iterable[PathArgument] = ()
) -> None:
    """Write `Model.as_module` for any batch size, length and frame size, with the model's licence.

    Args:
        model: it runs on the device that it is exported from.
        path: the ``.pt2`` file, which ``torch.export.load`` reads without echotorch.
        view: as for `Model.as_module`.
        inputs: files that must not be overwritten.

    Examples:
        >>> import torch
        >>> et.export_model(et.load_model(device="cpu"), "model.pt2")
        >>> program = torch.export.load("model.pt2").module()
        >>> frames = torch.tensor(et.read_cine("loop.dcm").frames)
        >>> program(frames[None], torch.tensor([30]))["endocardium"].shape
        torch.Size([1, 30, 25, 2])
    """
    module = model.as_module(view)
    batch = torch.export.Dim("batch", min=1)
    frame_count = torch.export.Dim("frames", min=1, max=MAX_FRAMES)
    height, width = (torch.export.Dim(name, min=MIN_SIDE, max=MAX_SIDE) for name in ("height", "width"))
    dynamic_shapes = {0: batch, 1: frame_count, 2: height, 3: width}, {0: batch}
    about = {"echotorch": version("echotorch"), "model": dict(model.about)}
    extra_files = {"licence.txt": model.about.get("licence") or "", "echotorch.json": json.dumps(about)}
    with write_atomically(path, inputs) as temporary, translate_device_errors(model.device), torch.no_grad():
        frames = torch.zeros(_EXAMPLE_SHAPE, dtype=torch.uint8, device=model.device)
        lengths = torch.full(_EXAMPLE_SHAPE[:1], _EXAMPLE_SHAPE[1], device=model.device)
        program = torch.export.export(
            _DictOutputSegmenter(module), (frames, lengths), dynamic_shapes=dynamic_shapes
        )
        with temporary.open("wb") as file:
            torch.export.save(program, file, extra_files=extra_files)
