"""The engine's interface to ``torch.compile``."""

import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from contextvars import ContextVar
from functools import cache, wraps
from pathlib import Path
from typing import Any, ParamSpec, TypeVar

import torch
from torch import Tensor

P = ParamSpec("P")
R = TypeVar("R")

# Fuse multiplications with additions, as torch's own kernels do. The guards have checked the sizes already.
INDUCTOR_OPTIONS: dict[str, Any] = {"cpp.enable_floating_point_contract_flag": "fast", "size_asserts": False}
# Inductor's heuristics would leave a loop of many gathers scalar, which is four times slower.
_CLAMPED_INDEX_OPTIONS = {"assert_indirect_indexing": False, "cpp.enable_tiling_heuristics": False}
_MAX_UNCOMPILED_PIXELS = 2**14  # a filter or warp of this size is too little work to compile
_backend: ContextVar[str | None] = ContextVar("backend", default=None)


@cache
def _set_persistent_cache_directory() -> None:
    """Move Inductor's cache out of the temporary directory, unless the home directory is read-only."""
    with suppress(OSError):
        (directory := Path(torch.hub.get_dir(), "inductor")).mkdir(parents=True, exist_ok=True)
        os.environ.setdefault("TORCHINDUCTOR_CACHE_DIR", str(directory))


@contextmanager
def compiled(backend: str = "inductor") -> Iterator[None]:
    """Run the engine's hot functions through ``torch.compile`` inside the block.

    Args:
        backend: the ``torch.compile`` backend.

    Examples:
        >>> with compiled():
        ...     is_active()
        True
    """
    from torch.fx.experimental import _config as shapes

    _set_persistent_cache_directory()
    token = _backend.set(backend)
    try:
        # By default the compiler ties sizes that happen to be equal, and compiles again once they differ.
        # It also passes every float as a tensor, though the engine's are constants.
        with (
            shapes.patch(use_duck_shape=False),  # type: ignore[attr-defined]
            torch._dynamo.config.patch(specialize_float=True, recompile_limit=32),
        ):
            yield
    finally:
        _backend.reset(token)


@contextmanager
def uncompiled() -> Iterator[None]:
    """Suspend `compiled` inside the block.

    Examples:
        >>> with compiled(), uncompiled():
        ...     is_active()
        False
    """
    token = _backend.set(None)
    try:
        yield
    finally:
        _backend.reset(token)


def get_backend() -> str | None:
    """Return the backend of the enclosing `compiled` block, or ``None`` outside one.

    Examples:
        >>> with compiled("eager"):
        ...     get_backend()
        'eager'
    """
    return _backend.get()


def is_active() -> bool:
    """Return whether the caller is inside a `compiled` block.

    Examples:
        >>> is_active()
        False
    """
    return _backend.get() is not None


def is_statically_true(condition: bool) -> bool:
    """Return whether a condition on sizes holds, without tying a traced program to a dynamic size.

    Examples:
        >>> is_statically_true(len(torch.ones(3)) > 2)
        True
    """
    if not torch.compiler.is_compiling():
        return condition
    from torch.fx.experimental.symbolic_shapes import statically_known_true

    return statically_known_true(condition)


def fuses(images: Tensor) -> bool:
    """Return whether a filter or warp of ``images`` (..., H, W) should use its compiler-friendly form.

    Examples:
        >>> fuses(torch.ones(256, 360))  # only within `compiled`
        False
    """
    is_small = images.shape[-2] * images.shape[-1] <= _MAX_UNCOMPILED_PIXELS
    if torch.compiler.is_compiling():
        return not torch.compiler.is_exporting() and not is_statically_true(is_small)
    return is_active() and not is_small


@cache
def _compile(function: Callable[..., Any], backend: str, clamped: bool) -> Callable[..., Any]:
    options = (
        INDUCTOR_OPTIONS | (_CLAMPED_INDEX_OPTIONS if clamped else {}) if backend == "inductor" else None
    )
    # Without ``fullgraph``, a function that has used up its recompilations runs eagerly instead of failing.
    return torch.compile(function, backend=backend, dynamic=True, options=options)


def compilable(function: Callable[P, R], clamped: bool = False) -> Callable[P, R]:
    """Wrap ``function`` so that it is compiled inside `compiled`, and runs eagerly elsewhere.

    Args:
        function: a function of tensors.
        clamped: whether it clamps all its gather indices, so that compiled code can skip bounds checks.

    Examples:
        >>> compilable(torch.square)(torch.tensor(3))
        tensor(9)
    """

    @wraps(function)
    def dispatch(*args: P.args, **kwargs: P.kwargs) -> R:
        if torch.compiler.is_compiling() or (backend := _backend.get()) is None:
            return function(*args, **kwargs)
        result: R = _compile(function, backend, clamped)(*args, **kwargs)
        return result

    return dispatch
