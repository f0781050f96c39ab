"""Utilities for all readers: error translation, frame selection, threaded decoding and JSON."""

import json
import math
import os
import warnings
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Executor, Future, ThreadPoolExecutor
from contextlib import contextmanager
from contextvars import ContextVar
from os import PathLike
from pathlib import Path
from typing import Any, TypeVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from echotorch.core.errors import InputError

S = TypeVar("S")
T = TypeVar("T")
PathArgument = str | PathLike[str]
DAMAGED_FILE_MESSAGE = "the file is truncated or damaged"
_MAX_DECODER_THREADS = 8
_FRAME_BUFFER = ContextVar[NDArray[np.uint8] | None]("frame_buffer", default=None)


@contextmanager
def prefix_errors_with_path(path: PathArgument) -> Iterator[None]:
    """Prefix `InputError` messages in the block with ``path``, and convert `OSError` to `InputError`."""
    try:
        yield
    except InputError as error:
        raise InputError(f"{path}: {error}") from error.__cause__
    except OSError as error:
        raise InputError(f"{path}: {error.strerror or DAMAGED_FILE_MESSAGE}") from error


@contextmanager
def translate_parser_errors(path: PathArgument) -> Iterator[None]:
    """As `prefix_errors_with_path`, but also convert any exception from a third-party parser.

    Parsers raise arbitrary exceptions on corrupt data, and their messages can quote the header, which holds
    the patient's identity. The original message is therefore kept only in the exception's cause.
    """
    with prefix_errors_with_path(path):
        try:
            yield
        except (InputError, FileNotFoundError, IsADirectoryError, PermissionError):
            raise
        except MemoryError:
            raise InputError("not enough memory: choose a range of frames") from None
        except Exception as error:
            raise InputError(DAMAGED_FILE_MESSAGE) from error


@contextmanager
def suppress_parser_warnings() -> Iterator[None]:
    """Suppress parser warnings, which quote header values. Deprecation warnings are kept."""
    with warnings.catch_warnings(action="ignore", category=UserWarning):
        warnings.simplefilter("ignore", RuntimeWarning)
        yield


def select_frame_range(frames: slice, frame_count: int) -> range:
    """Return the indices that the slice ``frames`` selects from a loop of ``frame_count`` frames."""
    try:
        frame_indices = range(frame_count)[frames]
    except (TypeError, ValueError):
        frame_indices = None
    if not isinstance(frame_indices, range) or frame_indices.step < 1:
        raise InputError(f"frames must be a forward slice of whole numbers, not {frames!r}")
    if not frame_indices:
        raise InputError(f"the frame range is empty: the loop has frames 0 to {frame_count - 1}")
    return frame_indices


@contextmanager
def use_frame_buffer(buffer: NDArray[np.uint8]) -> Iterator[None]:
    """Make the first uint8 loop that a reader allocates in this block use the bytes of ``buffer``."""
    token = _FRAME_BUFFER.set(buffer)
    try:
        yield
    finally:
        _FRAME_BUFFER.reset(token)


def allocate_frames(shape: tuple[int, ...], dtype: DTypeLike) -> NDArray[Any]:
    """Return an uninitialised loop (T, H, W): in the buffer of `use_frame_buffer`, if that is suitable."""
    buffer, size = _FRAME_BUFFER.get(), math.prod(shape)
    # A single frame may be a temporary on its way into a loop.
    if buffer is None or np.dtype(dtype) != np.uint8 or shape[0] == 1 or size > len(buffer):
        return np.empty(shape, dtype)
    _FRAME_BUFFER.set(None)
    return buffer[:size].reshape(shape)


def stack_frames(frames: Iterable[NDArray[Any]], count: int) -> NDArray[Any]:
    """Stack up to ``count`` ``frames`` into (T, ...) as they are decoded, without a second copy."""
    stack, filled_count = None, 0
    for filled_count, frame in zip(range(1, count + 1), frames, strict=False):
        if stack is None:
            stack = allocate_frames((count, *frame.shape), frame.dtype)
        if frame.shape != stack.shape[1:]:
            raise InputError(f"the frames differ in size: {stack.shape[1:]} and {frame.shape}")
        stack[filled_count - 1] = frame
    if stack is None:
        raise InputError(DAMAGED_FILE_MESSAGE)
    return stack[:filled_count]


def get_decoder_thread_count() -> int:
    """Return OMP_NUM_THREADS, which is 1 in a batch worker, or else the CPU count; at most 8."""
    setting = os.environ.get("OMP_NUM_THREADS", "")
    return min((int(setting) if setting.isdecimal() else os.cpu_count()) or 1, _MAX_DECODER_THREADS)


def map_with_prefetch(
    pool: Executor, function: Callable[[S], T], items: Iterable[S], window: int
) -> Iterator[T]:
    """Like ``pool.map(function, items)``, but with at most ``window`` items in flight."""
    pending = deque[Future[T]]()
    for item in items:
        pending.append(pool.submit(function, item))
        if len(pending) == window:
            yield pending.popleft().result()
    while pending:
        yield pending.popleft().result()


def decode_in_threads(decode: Callable[[S], T], encoded: Iterator[S]) -> Iterator[T]:
    """Map ``decode``, which must release the GIL, over ``encoded`` in threads, with a bounded prefetch."""
    with ThreadPoolExecutor(threads := get_decoder_thread_count()) as pool:
        yield from (
            map(decode, encoded)
            if threads == 1
            else map_with_prefetch(pool, decode, encoded, 2 * threads + 1)
        )


def read_json(path: Path) -> dict[str, Any]:
    """Read the JSON object at ``path``. Duplicate keys are an error."""
    try:
        content = json.loads(path.read_bytes(), object_pairs_hook=_reject_duplicate_keys)
    except (ValueError, RecursionError) as error:
        raise InputError(f"not valid JSON: {error}") from None
    if not isinstance(content, dict):
        raise InputError("expected a JSON object, in braces")
    return content


def check_keys(content: dict[str, Any], allowed_keys: tuple[str, ...]) -> None:
    """Raise `InputError` for a key of ``content`` outside ``allowed_keys``, to catch misspellings."""
    for key in content:
        if key not in allowed_keys:
            raise InputError(f"unknown key {key!r}: use {', '.join(allowed_keys)}")


def _reject_duplicate_keys(pairs: list[tuple[str, Any]]) -> dict[str, Any]:
    content: dict[str, Any] = {}
    for key, value in pairs:
        if key in content:
            raise InputError(f"the key {key!r} is given twice")
        content[key] = value
    return content
