"""Stopping a long-running command on a signal."""

import signal
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager


@contextmanager
def handle_stop_signals(stop: Callable[[], None]) -> Iterator[None]:
    """Make SIGINT, SIGTERM and SIGHUP call ``stop``, so that they cannot interrupt a write."""
    with ExitStack() as stack:
        for number in signal.Signals:
            is_hangup = (
                number.name == "SIGHUP" and signal.getsignal(number) != signal.SIG_IGN
            )  # nohup ignores it
            if is_hangup or number in (signal.SIGINT, signal.SIGTERM):
                stack.callback(signal.signal, number, signal.signal(number, lambda *_: stop()))
        yield
