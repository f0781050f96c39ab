"""Reading loops in processes that may crash or hang. Nothing here imports torch."""

import errno
import faulthandler
import logging
import re
import selectors
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Literal, NamedTuple

import numpy as np

from echotorch.batch.job import (
    IDENTITY_WITHOUT_UID,
    FailureCode,
    Outcome,
    Task,
    compute_digest,
    make_failure_outcome,
)
from echotorch.batch.processes import CrashError, WorkerProcess
from echotorch.batch.shared_frames import SharedFrameBuffer, map_shared_file
from echotorch.core import cine as limits
from echotorch.core.cine import MAX_PIXELS, Cine
from echotorch.core.errors import InputError
from echotorch.datasets.discovery import inspect_input
from echotorch.datasets.study import Source, StudyFile
from echotorch.io.decisions import read_decision
from echotorch.io.reader_utils import use_frame_buffer
from echotorch.pipeline import LoopRequest, read_loop

logger = logging.getLogger(__name__)

_MAX_ATTEMPTS = 2  # only the crash of a fresh process is certainly caused by its file
_CAMUS_NAME_PATTERN = re.compile(r"(patient\d+)_[24]ch")


class DecodedLoop(NamedTuple):
    """A pipeline request with its cine and decision, and the ``identity`` and ``stage`` for its `Outcome`."""

    request: LoopRequest
    identity: str
    stage: tuple[int, str, str] | None

    @property
    def cine(self) -> Cine:
        assert self.request.cine is not None
        return self.request.cine


Reply = DecodedLoop | Outcome | Literal["large"]


def _hash_identity(entry: StudyFile) -> str:
    """Return `Outcome.identity`. CAMUS-style patient numbers are unique only within one directory."""
    if isinstance(entry.identity, tuple):
        # The study's UID salts the digest, so that a guessed name or ID cannot be verified against it.
        return f"dicom{compute_digest(entry.identity)}" if entry.identity[2] else IDENTITY_WITHOUT_UID
    match = _CAMUS_NAME_PATTERN.match(entry.source.path.name.lower())
    return f"name{compute_digest(match[1], str(entry.source.path.parent))}" if match else ""


def _decode_task(task: Task, max_pixels: int, small_animal: bool) -> Reply:
    path, identity = Path(task.path), ""
    try:
        decision = read_decision(task.decision_path) if task.decision_path else None
    except InputError as error:
        return make_failure_outcome(
            FailureCode.CANNOT_BE_APPLIED, f"its decision cannot be read: {error}", is_retryable=True
        )
    limits.MAX_PIXELS = max_pixels  # every reader checks its header against this before decoding
    try:
        entry = inspect_input(Source(1, path, task.view), task.is_discovered)
        if entry.source.skipped:
            return make_failure_outcome(FailureCode.NOT_A_LOOP, entry.source.skipped)
        identity = _hash_identity(entry)
        stage = entry.stage and (entry.stage[0], compute_digest(entry.stage), entry.source.stage_name)
        request = task.to_request(entry.source, small_animal)
        return DecodedLoop(replace(request, cine=read_loop(request), decision=decision), identity, stage)
    except InputError as error:
        reason, cause = str(error).removeprefix(f"{path}: "), error.__cause__
        if max_pixels < MAX_PIXELS and "over the limit" in reason:
            return "large"
        is_os_error = isinstance(cause, OSError) and cause.errno not in (None, errno.EINVAL)
        code = FailureCode.OUT_OF_MEMORY if "not enough memory" in reason else FailureCode.UNREADABLE
        is_retryable = is_os_error or code == FailureCode.OUT_OF_MEMORY or "decoder" in reason
        return make_failure_outcome(code, reason, is_retryable)._replace(identity=identity)


class _DecoderHandler:
    """The request handler in a decoder process."""

    def __init__(self, timeout: float, small_animal: bool, prefault: bool, descriptor: int) -> None:
        self._timeout, self._small_animal = timeout, small_animal
        self._shared = np.frombuffer(map_shared_file(descriptor, prefault), np.uint8)

    def __call__(
        self, task: Task, max_pixels: int, free_range: slice
    ) -> tuple[Reply, tuple[int, ...] | None]:
        """Decode ``task``, into ``free_range`` of the shared memory if the frames fit.

        Returns:
            The reply and ``None``; or the reply without its frames, and their shape in shared memory.
        """
        available = self._shared[free_range]
        # If its worker is killed, nothing else can end a decoder that hangs with the GIL.
        faulthandler.dump_traceback_later(self._timeout + 60, exit=True)
        try:
            with use_frame_buffer(available):
                reply = _decode_task(task, max_pixels, self._small_animal)
        finally:
            faulthandler.cancel_dump_traceback_later()
        if not isinstance(reply, DecodedLoop) or reply.cine.frames.nbytes > len(available):
            return reply, None
        frames = vars(reply.cine).pop("frames")
        if frames.ctypes.data != available.ctypes.data:  # the format's library allocated them
            available[: frames.nbytes] = frames.ravel()
        return reply, frames.shape


@dataclass(eq=False)
class _Decoder:
    """A decoder process, and the shared memory that outlives it."""

    buffer: SharedFrameBuffer
    process: WorkerProcess


class _Request(NamedTuple):
    """A task in progress, with its ``offset`` in shared memory and its ``deadline`` in monotonic time."""

    index_in_chunk: int
    task: Task
    max_pixels: int
    attempt: int = 1
    offset: int = 0
    deadline: float = 0.0


def _count_frame_bytes(reply: Reply) -> int:
    return reply.cine.frames.nbytes if isinstance(reply, DecodedLoop) else 0


class DecoderPool:
    """Long-lived decoder processes, each replaced when it dies. The calling thread drives them all.

    Args:
        count: number of processes.
        timeout: seconds allowed for one file.
        small_animal: as for `read_cine`.
        shared_bytes: size of each decoder's shared memory. A loop that does not fit comes through a socket.
        prefault: whether each process allocates all its shared pages at start-up, as pinning needs.
    """

    def __init__(
        self, count: int, timeout: float, small_animal: bool, shared_bytes: int, prefault: bool = False
    ) -> None:
        self._factory = partial(_DecoderHandler, timeout, small_animal, prefault)
        self._timeout = timeout
        self.buffers = [SharedFrameBuffer(shared_bytes) for _ in range(count)]
        self._idle = [_Decoder(buffer, self._start_process(buffer)) for buffer in self.buffers]
        self._busy: dict[_Decoder, _Request] = {}  # earliest deadline first
        self._selector = selectors.PollSelector()

    def wait_until_started(self) -> None:
        """Block until every process has mapped its shared memory."""
        for decoder in self._idle:
            decoder.process.wait_until_started()

    def read(
        self, tasks: Sequence[Task], window: int = 1, max_pixels: int = MAX_PIXELS
    ) -> Iterator[tuple[Task, Reply]]:
        """Yield each task in order with its loop, its failure, or ``large`` if it exceeds ``max_pixels``.

        At most ``window * max_pixels`` bytes are read ahead. A loop counts as ``max_pixels`` while it is
        decoded and as its own size afterwards, so many small loops can overtake a slow one.
        """
        max_pixels = min(max_pixels, MAX_PIXELS)
        replies: dict[int, Reply] = {}
        next_index, available_bytes = 0, window * max_pixels
        try:
            for index, task in enumerate(tasks):
                while True:
                    while self._idle and next_index < len(tasks) and available_bytes >= max_pixels:
                        if failure := tasks[next_index].failure:
                            replies[next_index] = make_failure_outcome(*failure)
                        else:
                            self._dispatch(
                                self._idle.pop(), _Request(next_index, tasks[next_index], max_pixels)
                            )
                            available_bytes -= max_pixels
                        next_index += 1
                    if index in replies:
                        break
                    finished = self._collect_replies()
                    available_bytes += sum(
                        max_pixels - _count_frame_bytes(reply) for reply in finished.values()
                    )
                    replies |= finished
                    del finished  # a reference would keep the shared ranges allocated
                available_bytes += _count_frame_bytes(replies[index])
                yield task, replies.pop(index)
        finally:
            for decoder in list(self._busy):  # the consumer has stopped early
                self._finish_request(decoder)
                self._restart_process(decoder)
                self._idle.append(decoder)

    def close(self) -> None:
        """Kill the processes."""
        for decoder in (*self._idle, *self._busy):
            decoder.process.close()
            decoder.buffer.file.close()
        self._idle.clear()
        self._busy.clear()

    def _start_process(self, buffer: SharedFrameBuffer) -> WorkerProcess:
        return WorkerProcess(self._factory, [buffer.file.fileno()])

    def _restart_process(self, decoder: _Decoder) -> None:
        decoder.process.close()  # returns once the old process can no longer write to the buffer
        decoder.process = self._start_process(decoder.buffer)

    def _dispatch(self, decoder: _Decoder, request: _Request) -> None:
        free_range = decoder.buffer.find_free_range()
        decoder.process.send_request(request.task, request.max_pixels, free_range)
        deadline = time.monotonic() + self._timeout
        self._busy[decoder] = request._replace(offset=free_range.start, deadline=deadline)
        self._selector.register(decoder.process, selectors.EVENT_READ, decoder)

    def _finish_request(self, decoder: _Decoder) -> _Request:
        self._selector.unregister(decoder.process)
        return self._busy.pop(decoder)

    def _collect_replies(self) -> dict[int, Reply]:
        """Block until a decoder replies, crashes or times out. Return the final replies by task index."""
        oldest, oldest_request = next(iter(self._busy.items()))
        events = self._selector.select(oldest_request.deadline - time.monotonic())
        ready = [key.data for key, _ in events]
        replies: dict[int, Reply] = {}
        if oldest not in ready and time.monotonic() >= oldest_request.deadline:
            self._finish_request(oldest)
            self._restart_process(oldest)
            self._idle.insert(0, oldest)
            logger.info("task %s timed out: restarted its decoder", oldest_request.task.key)
            reason = f"its decoder did not respond in {self._timeout:g} s"
            replies[oldest_request.index_in_chunk] = make_failure_outcome(
                FailureCode.DECODER_TIMED_OUT, reason, is_retryable=True
            )
        for decoder in ready:
            request = self._finish_request(decoder)
            if (reply := self._receive_reply(decoder, request)) is None:
                self._dispatch(decoder, request._replace(attempt=request.attempt + 1))
            else:
                replies[request.index_in_chunk] = reply
                self._idle.insert(0, decoder)
        return replies

    def _receive_reply(self, decoder: _Decoder, request: _Request) -> Reply | None:
        """Return the reply to ``request``, or ``None`` if it must be retried."""
        reply: Reply
        try:
            reply, shape = decoder.process.receive_reply()
        except CrashError as crash:
            self._restart_process(decoder)
            logger.info("task %s crashed its decoder on attempt %d", request.task.key, request.attempt)
            if request.attempt < _MAX_ATTEMPTS:
                return None
            return make_failure_outcome(
                FailureCode.DECODER_CRASHED, f"it crashed its decoder ({crash})", crash.killed
            )
        except MemoryError:
            self._restart_process(decoder)
            return make_failure_outcome(
                FailureCode.OUT_OF_MEMORY, "there is not enough memory to hold it", is_retryable=True
            )
        if isinstance(reply, DecodedLoop) and shape is not None:
            vars(reply.cine)["frames"] = decoder.buffer.claim_frames(request.offset, shape)
        return reply
