"""A bounded queue between two threads."""

import threading
from collections import deque
from collections.abc import Iterator
from typing import Generic, TypeVar

T = TypeVar("T")

POLL_INTERVAL_SECONDS = 0.1  # the maximum delay before a waiting thread notices a stop request


class FrameQueue(Generic[T]):
    """Holds up to ``capacity`` items. When full, `put` waits if ``blocking``, or else drops the oldest.

    Attributes:
        dropped: the number of dropped items.
    """

    def __init__(self, capacity: int, blocking: bool) -> None:
        self._items: deque[T] = deque(maxlen=capacity)
        self._blocking, self._condition = blocking, threading.Condition()
        self.dropped, self.closed = 0, False

    def _is_full(self) -> bool:
        return len(self._items) == self._items.maxlen

    def put(self, item: T) -> None:
        """Append ``item``, or discard it if the queue is closed."""
        with self._condition:
            self._condition.wait_for(lambda: self.closed or not (self._blocking and self._is_full()))
            if not self.closed:
                self.dropped += self._is_full()
                self._items.append(item)
                self._condition.notify_all()

    def close(self) -> None:
        """Stop accepting items, and wake all waiting threads. The producer or the consumer may call it."""
        with self._condition:
            self.closed = True
            self._condition.notify_all()

    def items(self, stop: threading.Event | None = None) -> Iterator[T]:
        """Yield items as they arrive, until the queue is closed and empty or ``stop`` is set."""
        while not (stop and stop.is_set()):
            with self._condition:
                if not self._condition.wait_for(lambda: self._items or self.closed, POLL_INTERVAL_SECONDS):
                    continue
                if not self._items:
                    return
                item = self._items.popleft()
                self._condition.notify_all()
            yield item
