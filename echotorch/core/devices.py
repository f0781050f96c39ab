"""Device selection, and translation of device failures."""

import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from echotorch.core.errors import DeviceError, InputError

# Torch raises a plain RuntimeError for failures of a driver, of CUDA's libraries and of the host's allocator.
_GPU_ERROR_PATTERN, _HOST_OOM_MESSAGE = re.compile(r"CUDA|NVIDIA|cuDNN|CUBLAS|CUSOLVER"), "allocate memory"


def _is_supported(index: int) -> bool:
    """Return whether torch has a binary for this GPU's architecture, or PTX for it or an earlier one."""
    capability = torch.cuda.get_device_capability(index)
    targets = [
        match for name in torch.cuda.get_arch_list() if (match := re.match(r"(sm|compute)_(\d+)(\d)", name))
    ]
    for target in targets:
        is_ptx, major, minor = target[1] == "compute", int(target[2]), int(target[3])
        if (major, minor) <= capability and (is_ptx or major == capability[0]):
            return True
    return not targets


def list_cuda_devices() -> list[int]:
    """Return the indices of the CUDA GPUs that the installed torch supports."""
    return list(filter(_is_supported, range(torch.cuda.device_count()))) if torch.cuda.is_available() else []


def resolve_device(device: str | torch.device | None) -> torch.device:
    """Validate ``device``. ``None`` selects the first supported GPU, or else the CPU."""
    if device is None or device == "":
        if not (gpu_indices := list_cuda_devices()):
            return torch.device("cpu")
        return torch.device("cuda") if 0 in gpu_indices else torch.device("cuda", gpu_indices[0])
    try:
        resolved = torch.device(device)
    except RuntimeError:
        raise InputError(f"unknown device {device!r}: use cpu, cuda or cuda:N") from None
    if resolved.type != "cpu" and (
        resolved.type != "cuda" or (resolved.index or 0) >= torch.cuda.device_count()
    ):
        raise InputError(f"device {resolved} is not available here")
    with translate_device_errors(resolved):
        if resolved.type == "cuda" and not _is_supported(resolved.index or 0):
            raise DeviceError(
                f"torch {torch.__version__} has no code for the GPU {resolved}: use the device cpu"
            )
    return resolved


@contextmanager
def translate_device_errors(device: torch.device) -> Iterator[None]:
    """Convert GPU, driver and out-of-memory failures on ``device`` to `DeviceError`."""
    try:
        yield
    except (RuntimeError, MemoryError) as error:
        cause = str(error).strip().partition("\n")[0]
        if isinstance(error, torch.OutOfMemoryError):
            raise DeviceError(f"{device} is out of memory") from error
        if isinstance(error, MemoryError) or _HOST_OOM_MESSAGE in cause:
            raise DeviceError("the computer is out of memory") from error
        if isinstance(error, torch.AcceleratorError) or _GPU_ERROR_PATTERN.search(cause):
            raise DeviceError(f"{device} or its driver failed: {cause}") from error
        raise
