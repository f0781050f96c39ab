"""Full float32 precision for geometry."""

import threading
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import torch

_BACKENDS: tuple[Any, ...] = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
# The settings are process-wide: the first thread to enter changes them, and the last to exit restores them.
_lock, _restore_stack, _active_count = threading.Lock(), ExitStack(), 0


def _restore_settings(settings: list[str]) -> None:
    for backend, setting in zip(_BACKENDS, settings, strict=True):
        backend.fp32_precision = "none"  # an inherited setting stays inherited
        if backend.fp32_precision != setting:
            backend.fp32_precision = setting


def _raise_precision() -> None:
    """Select IEEE float32 through torch's old and new interfaces. Torch raises an error if they disagree."""
    settings = [backend.fp32_precision for backend in _BACKENDS]
    if not set(settings) <= {"none", "ieee"}:
        _restore_stack.callback(_restore_settings, settings)
        with suppress(RuntimeError):  # they disagree already: the caller uses the new one
            _restore_stack.callback(torch.set_float32_matmul_precision, torch.get_float32_matmul_precision())
            torch.set_float32_matmul_precision("highest")
        for backend in _BACKENDS:
            backend.fp32_precision = "ieee"


@contextmanager
def full_precision() -> Iterator[None]:
    """Disable TF32 and bfloat16 matrix products inside the block: they cannot resolve a pixel position.

    Examples:
        >>> with torch.autocast("cpu"), full_precision():
        ...     (torch.eye(2) @ torch.eye(2)).dtype
        torch.float32
    """
    global _active_count
    if torch.compiler.is_compiling():
        yield
        return
    with _lock:
        _active_count += 1
        _raise_precision()
    try:
        with torch.autocast("cpu", enabled=False), torch.autocast("cuda", enabled=False):
            yield
    finally:
        with _lock:
            if not (_active_count := _active_count - 1):
                _restore_stack.close()
