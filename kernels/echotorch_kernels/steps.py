"""Whole steps of a module, compiled at fixed shapes and reused from disk."""

import hashlib
import io
import pickle
import sys
import threading
from collections.abc import Callable, Hashable
from functools import cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from torch import Tensor, nn

from echotorch_kernels.compilation import INDUCTOR_OPTIONS, get_backend, uncompiled
from echotorch_kernels.trees import get_signature, list_tensors, map_tensors, replace_tensors

_FlatProgram = Callable[[list[Tensor]], list[Tensor]]
_STEP_OPTIONS = INDUCTOR_OPTIONS | {"freezing": True}
_compile_lock = threading.Lock()  # tracing changes process-wide state


class _FlatStep(nn.Module):
    """A method of ``module`` as a function from flat tensors to flat tensors."""

    def __init__(self, module: nn.Module, method: str, arguments: Any) -> None:
        super().__init__()
        self.module, self.method = module, method
        self.template = map_tensors(lambda tensor: tensor.new_empty(0, device="meta"), arguments)

    def forward(self, tensors: list[Tensor]) -> list[Tensor]:
        return list_tensors(getattr(self.module, self.method)(*replace_tensors(self.template, tensors)))


class _Hasher(pickle.Pickler):
    """Hashes an object by its values, and by the source code of the packages that define its classes."""

    def __init__(self) -> None:
        self.stream = io.BytesIO()
        super().__init__(self.stream)
        self.fast = True  # the memo would make the result depend on object identity

    def persistent_id(self, value: Any) -> Any:
        if isinstance(value, Tensor):
            data = value.detach().cpu().flatten().contiguous().view(torch.uint8)
            return repr((value.shape, value.dtype)), hashlib.sha256(data.numpy().data).hexdigest()
        if isinstance(value, set):
            return sorted(value)
        if isinstance(value, type):
            return value.__qualname__, _hash_package(value.__module__.partition(".")[0])
        return None


@cache
def _hash_package(name: str) -> str:
    """Return a digest of a top-level package's source. Torch is identified by its version instead."""
    file = getattr(sys.modules[name], "__file__", None)
    if file is None or name == "torch" or name in sys.stdlib_module_names:
        return name
    path = Path(file)
    sources = sorted(path.parent.rglob("*.py")) if path.stem == "__init__" else [path]
    return hashlib.sha256(b"".join(source.read_bytes() for source in sources)).hexdigest()


def _describe_platform(device: torch.device) -> tuple[object, ...]:
    """Return all that compiled code assumes of this process and its hardware."""
    processor = sorted(torch.cpu.get_capabilities().items()), torch.backends.cpu.get_cpu_capability()
    target = torch.cuda.get_device_name(device) if device.type == "cuda" else torch.get_num_threads()
    return str(torch.__version__), _hash_package("echotorch_kernels"), repr(processor), str(device), target


class CompiledStep:
    """A method of a module that runs as one compiled program inside `compiled`, and eagerly elsewhere.

    There is a program for each signature of the arguments, but the height and width of the first argument
    stay dynamic. Inductor's programs are stored on disk, keyed by weights, source code and hardware, and
    load without tracing. The module's tensors must not change afterwards.

    Examples:
        >>> CompiledStep(torch.nn.ReLU())(torch.tensor([[-1.0, 2]]))
        tensor([[0., 2.]])
    """

    def __init__(self, module: nn.Module, method: str = "forward") -> None:
        self._module, self._method = module, method
        self._programs: dict[Hashable, tuple[_FlatProgram, Any, threading.Lock]] = {}

    def __reduce__(self) -> tuple[type["CompiledStep"], tuple[nn.Module, str]]:
        """Loaded programs cannot be copied; a copy loads them again."""
        return CompiledStep, (self._module, self._method)

    def __repr__(self) -> str:
        return f"{type(self._module).__name__}.{self._method}"

    def __call__(self, images: Tensor, *arguments: Any) -> Any:
        """Return the method's result for ``images`` (..., H, W) and trees of tensors and constants."""
        if (backend := get_backend()) is None:
            return getattr(self._module, self._method)(images, *arguments)
        signature = tuple(images.shape[:-2]), images.dtype, get_signature(arguments)
        key = backend, images.device, signature
        tensors = [tensor.contiguous() for tensor in (images, *list_tensors(arguments))]
        if key not in self._programs:
            with _compile_lock, uncompiled():
                if key not in self._programs:
                    self._programs[key] = self._build(backend, signature, (images, *arguments), tensors)
        program, template, lock = self._programs[key]
        with lock:
            return replace_tensors(template, program(tensors))

    def _build(
        self, backend: str, signature: Hashable, arguments: Any, tensors: list[Tensor]
    ) -> tuple[_FlatProgram, Any, threading.Lock]:
        # The eager call gives the result's structure, and fills the caches of constants with real tensors.
        result = getattr(self._module, self._method)(*arguments)
        template = map_tensors(lambda tensor: tensor.new_empty(0, device="meta"), result)
        step, device = _FlatStep(self._module, self._method, arguments), tensors[0].device
        if backend != "inductor":
            return _compile_just_in_time(step, backend), template, threading.Lock()
        hasher = _Hasher()
        hasher.dump((self._module, self._method, repr(signature), _describe_platform(device)))
        digest = hashlib.sha256(hasher.stream.getvalue()).hexdigest()[:32]
        path = _get_step_directory() / f"{digest}.pt2"
        if not path.exists():
            with TemporaryDirectory(dir=path.parent) as directory:
                partial_path = str(Path(directory, path.name))
                torch._inductor.aoti_compile_and_package(
                    _export_step(step, tensors),
                    package_path=partial_path,
                    inductor_configs=dict(_STEP_OPTIONS),
                )
                Path(partial_path).replace(path)
        # The multi-threaded runtime queries CUDA events, which a graph capture forbids.
        index = device.index if device.type == "cuda" else -1
        package = torch._inductor.aoti_load_package(str(path), run_single_threaded=True, device_index=index)
        return package.loader.boxed_run, template, threading.Lock()


def _compile_just_in_time(step: _FlatStep, backend: str) -> _FlatProgram:
    program = torch.compile(step, backend=backend, dynamic=False, fullgraph=True)

    def run_program(tensors: list[Tensor]) -> list[Tensor]:
        # Clone, so that the dynamic mark is not left on the original and no guard depends on its origin.
        images = tensors[0].clone()
        torch._dynamo.maybe_mark_dynamic(images, [images.ndim - 2, images.ndim - 1])
        outputs: list[Tensor] = program([images, *tensors[1:]])
        return outputs

    return run_program


def _get_step_directory() -> Path:
    from torch._inductor.runtime.cache_dir_utils import cache_dir

    directory = Path(cache_dir(), "echotorch")
    directory.mkdir(exist_ok=True)
    return directory


def _export_step(step: _FlatStep, tensors: list[Tensor]) -> torch.export.ExportedProgram:
    """Trace ``step`` with the last two axes of its first input dynamic."""
    with torch.inference_mode(False), torch.no_grad():
        examples = [tensor.clone() for tensor in tensors]  # the tracer would merge inputs that alias
        sides = dict.fromkeys((examples[0].ndim - 2, examples[0].ndim - 1), torch.export.Dim.DYNAMIC)
        shapes = [sides, *[None] * (len(examples) - 1)]
        return torch.export.export(step, (examples,), dynamic_shapes=(shapes,))
