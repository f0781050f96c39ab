"""A request handler in a loky process, which may crash, and which exits with its parent.

Unlike ``multiprocessing``, loky neither re-imports the caller's main module nor forks its CUDA context.
"""

import gc
import os
import pickle
import re
import signal
import socket
import struct
import traceback
from array import array
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import contextmanager, suppress
from importlib import import_module
from threading import Thread
from typing import Any, NamedTuple

import numpy as np
from loky import BrokenProcessPool, ProcessPoolExecutor
from loky.backend import resource_tracker
from loky.process_executor import ShutdownExecutorError

from echotorch.core.errors import EchoTorchError

# One thread, and glibc keeps freed memory for the next loop, which would otherwise fault in every page again.
ENVIRONMENT = {
    **dict.fromkeys(("OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS", "MKL_NUM_THREADS", "MALLOC_ARENA_MAX"), "1"),
    "MALLOC_MMAP_THRESHOLD_": str(2**25),
    "MALLOC_TRIM_THRESHOLD_": str(2**28),
    "LOKY_MAX_MEMORY_LEAK_SIZE": "1e18",  # otherwise loky treats a large loop as a leak, and restarts
    "PYTHONFAULTHANDLER": "",  # a crash is a row of the table, not a traceback
    "PYTHONSAFEPATH": "1",  # no file in the working directory can shadow a module
}

_HEADER = struct.Struct("QQ")  # byte counts of a message's list of buffer sizes, and of its pickle
_MAX_IN_BAND_BYTES = 2**16

_child_state: dict[str, Any] = {}  # in a child process: its connection and its handler


class CrashError(Exception):
    """The process exited before replying, or cannot continue. The message gives the cause."""

    @property
    def killed(self) -> bool:
        """Whether the process received SIGKILL, as when the system runs out of memory."""
        return str(self).startswith(str(signal.strsignal(signal.SIGKILL)))


def _make_crash_error(error: BaseException) -> CrashError:
    """Parse loky's ``error``, which gives the exit code only in its message, as ``SIGSEGV(-11)``."""
    if not (match := re.search(r"\((-?\d+)\)", str(error))):
        return CrashError("its reply was truncated")
    return CrashError(signal.strsignal(-code) if (code := int(match[1])) < 0 else f"exit status {code}")


def _send_message(connection: socket.socket, message: object) -> None:
    """Write a header, the pickle, and then each large array straight from its own memory."""
    large_buffers: list[memoryview] = []

    def keep_in_band(buffer: pickle.PickleBuffer) -> bool:
        if (view := buffer.raw()).nbytes <= _MAX_IN_BAND_BYTES:
            return True
        large_buffers.append(view)
        return False

    payload = pickle.dumps(message, 5, buffer_callback=keep_in_band)
    sizes = array("Q", map(len, large_buffers)).tobytes()
    connection.sendall(_HEADER.pack(len(sizes), len(payload)) + sizes + payload)
    for view in large_buffers:
        connection.sendall(view)


def _receive_bytes(connection: socket.socket, byte_count: int) -> memoryview:
    remaining = received = np.empty(byte_count, np.uint8).data
    while remaining:
        if not (count := connection.recv_into(remaining, len(remaining), socket.MSG_WAITALL)):
            raise EOFError
        remaining = remaining[count:]
    return received


def _receive_message(connection: socket.socket) -> Any:
    sizes_bytes, payload_bytes = _HEADER.unpack(_receive_bytes(connection, _HEADER.size))
    body = _receive_bytes(connection, sizes_bytes + payload_bytes)
    buffers = [_receive_bytes(connection, size) for size in body[:sizes_bytes].cast("Q")]
    return pickle.loads(body[sizes_bytes:], buffers=buffers)


def _initialize_child(connection: socket.socket, parent_sentinel: socket.socket) -> None:
    def exit_with_parent() -> None:
        try:
            parent_sentinel.recv(1)
        finally:
            os._exit(0)

    os.setsid()  # only the parent handles Ctrl-C
    connection.setblocking(True)
    parent_sentinel.setblocking(True)
    _child_state["connection"] = connection
    Thread(target=exit_with_parent, daemon=True).start()
    gc.disable()  # imports create many objects and no garbage; they are frozen before collection resumes


def _create_handler(factory: Callable[..., Callable[..., Any]], descriptor_count: int) -> None:
    descriptors: list[int] = []
    if descriptor_count:
        descriptors = socket.recv_fds(_child_state["connection"], 1, descriptor_count)[1]
    _child_state["handler"] = factory(*descriptors)
    gc.freeze()
    gc.enable()
    # As a loky task, the loop would block the exit of a parent that has not called `close`.
    Thread(target=_serve_requests, daemon=True).start()


def _handle_request(arguments: tuple[object, ...]) -> tuple[Any, Exception | None]:
    try:
        return _child_state["handler"](*arguments), None
    except Exception as error:
        if not isinstance(error, EchoTorchError | CrashError):
            error.add_note(traceback.format_exc())  # a pickle has no traceback
        return None, error


def _serve_requests() -> None:
    """Answer requests until the parent disconnects.

    Loky's own queues would pass each request through three threads and copy each reply several times, and
    their reader blocks for ever if the process dies in the middle of a long message.
    """
    with _child_state["connection"] as connection, suppress(EOFError, ConnectionError):
        while True:
            _send_message(connection, _handle_request(_receive_message(connection)))


class _Child(NamedTuple):
    """A running process, and the parent's ends of its sockets. It exits when ``sentinel`` is closed."""

    executor: ProcessPoolExecutor
    connection: socket.socket
    sentinel: socket.socket

    def kill(self) -> None:
        self.executor.shutdown(kill_workers=True)
        self.sentinel.close()
        with suppress(OSError):  # already closed
            self.connection.shutdown(socket.SHUT_RDWR)


_preloaded_children: list[_Child] = []


def start_resource_tracker() -> None:
    """Start loky's tracker silently: it removes killed processes' semaphores, and would warn of each."""
    from unittest.mock import patch  # slow to import, and decoders do not need it

    with patch.dict(os.environ, PYTHONWARNINGS="ignore"):
        resource_tracker.ensure_running()


def _import_module(name: str) -> None:
    import_module(name)  # not returned: a module cannot be pickled


def _spawn_child(module_name: str = __name__) -> _Child:
    """Start a process that imports ``module_name``."""
    (connection, child_connection), (sentinel, child_sentinel) = socket.socketpair(), socket.socketpair()
    connection.setblocking(True)
    executor = ProcessPoolExecutor(
        1, initializer=_initialize_child, initargs=(child_connection, child_sentinel), env=ENVIRONMENT
    )
    with child_connection, child_sentinel:
        executor.submit(_import_module, module_name)
    return _Child(executor, connection, sentinel)


@contextmanager
def preload_process(module_name: str) -> Iterator[None]:
    """Start a process that imports ``module_name`` now, for the first `WorkerProcess` in the block to use."""
    start_resource_tracker()
    _preloaded_children.append(_spawn_child(module_name))
    try:
        yield
    finally:
        while _preloaded_children:
            (child := _preloaded_children.pop()).kill()
            child.connection.close()


class WorkerProcess:
    """Runs ``handler = factory(*descriptors)`` in a new process, and then ``handler`` for each request.

    Attributes:
        alive: false once a request has found that the process is gone.
    """

    def __init__(self, factory: Callable[..., Callable[..., Any]], descriptors: Sequence[int] = ()) -> None:
        self._child = _preloaded_children.pop() if _preloaded_children else _spawn_child()
        self._connection = self._child.connection
        if descriptors:
            with suppress(ConnectionError):  # `wait_until_started` reports the crash
                socket.send_fds(self._connection, [b"\0"], descriptors)
        self._started = self._run_in_child(_create_handler, factory, len(descriptors))
        self._caller = ThreadPoolExecutor(1)
        self.alive = True

    def _run_in_child(self, function: Callable[..., Any], *arguments: object) -> Future[Any]:
        future: Future[Any] = Future()
        try:
            future = self._child.executor.submit(function, *arguments)
        except (BrokenProcessPool, ShutdownExecutorError) as error:
            future.set_exception(error)
        return future

    def fileno(self) -> int:
        """Return a descriptor that is readable once a reply has arrived or the process has ended."""
        return self._connection.fileno()

    def wait_until_started(self) -> None:
        """Block until ``factory`` has returned, and raise its exception if it failed."""
        try:
            self._started.result()
        except BrokenProcessPool as error:
            raise EchoTorchError(
                f"a process of the run could not start ({_make_crash_error(error)})"
            ) from error

    def send_request(self, *arguments: object) -> None:
        """Start ``handler(*arguments)``. The previous request's reply must have been received."""
        self.wait_until_started()
        with suppress(ConnectionError):  # `receive_reply` reports the crash
            _send_message(self._connection, arguments)

    def receive_reply(self) -> Any:
        """Return the handler's result or raise its exception; raise `CrashError` if the process has ended."""
        try:
            result, error = _receive_message(self._connection)
        except (EOFError, ConnectionError) as disconnection:
            self.alive = False
            # Loky fails any task of a dead process with its exit code.
            raise _make_crash_error(self._run_in_child(os.getpid).exception() or disconnection) from None
        if error is not None:
            raise error
        return result

    def submit(self, *arguments: object) -> Future[Any]:
        """Send a request and receive its reply on a background thread."""

        def call_handler() -> Any:
            self.send_request(*arguments)
            return self.receive_reply()

        return self._caller.submit(call_handler)

    def close(self) -> None:
        """Kill the process and its descendants."""
        self._child.kill()
        self._caller.shutdown()
        self._connection.close()
