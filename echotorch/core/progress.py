"""A progress-reporting interface that is independent of the terminal."""

from collections.abc import Iterable, Sequence
from typing import Protocol, TypeVar

T = TypeVar("T")


class Progress(Protocol):
    """Yields ``items`` while displaying progress, like ``rich.progress.track``."""

    def __call__(self, items: Sequence[T], description: str, /) -> Iterable[T]: ...


def iter_without_progress(items: Sequence[T], description: str, /) -> Iterable[T]:
    """Return ``items`` without displaying progress."""
    return items
