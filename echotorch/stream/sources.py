"""Frame sources: a file played at its own frame times, a capture device or a pipe."""

import os
import re
import threading
from collections.abc import Iterator
from concurrent.futures import Future
from pathlib import Path
from time import monotonic, sleep
from typing import TYPE_CHECKING, NamedTuple

import numpy as np
from numpy.typing import NDArray

from echotorch.core.cine import Cine, check_size
from echotorch.core.errors import InputError
from echotorch.io.reader_utils import PathArgument, prefix_errors_with_path
from echotorch.io.video import convert_video_frame_to_grey
from echotorch.report.export import compute_playback_rate
from echotorch.stream.frame_queue import POLL_INTERVAL_SECONDS, FrameQueue

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer

# None of these formats can name another file or an address, as playlists and lavfi's graphs can.
_DEVICE_PATTERN = re.compile(r"(v4l2|dshow|avfoundation):(.+)", re.IGNORECASE)
_PIPE_FORMATS = "yuv4mpegpipe,nut,matroska,mpegts,avi,flv"
_PROBE_MICROSECONDS = "200000"  # of a live source, that FFmpeg may buffer to estimate its rate
_DEFAULT_RATE, _MAX_STATED_RATE = 30.0, 240  # some devices report their clock rate as the frame rate


class TimestampedFrame(NamedTuple):
    """A source's frame (H, W): its index, its time in seconds, and its arrival on `monotonic`."""

    number: int
    frame: NDArray[np.uint8]
    time: float
    arrival_time: float


class Playback:
    """Plays a cine at its own frame times, or at ``rate``.

    Attributes:
        times: of the frames, in seconds.
        period: the duration of one pass, in seconds.
    """

    def __init__(self, cine: Cine, rate: float | None, loop: bool, paced: bool) -> None:
        self.cine, self._loop, self._paced = cine, loop, paced
        self.rate, self.spacing, self.aspect = rate or compute_playback_rate(cine), cine.spacing, cine.aspect
        frame_count = len(cine.frames)
        self.times = np.arange(frame_count) / self.rate if rate or cine.times is None else cine.times
        self.period = (
            float(self.times[-1]) * frame_count / (frame_count - 1) if frame_count > 1 else 1 / self.rate
        )

    def iter_frames(self, stop: threading.Event) -> Iterator[TimestampedFrame]:
        """Yield the newest frame that is due or, if unpaced, every frame, until ``stop`` is set."""
        frame_count, number, start = len(self.times), 0, monotonic()
        while (self._loop or number < frame_count) and not stop.is_set():
            now = monotonic()
            if self._paced and number:
                pass_count, remainder = divmod(now - start, self.period)
                due_number = (
                    int(pass_count) * frame_count + int(self.times.searchsorted(remainder, "right")) - 1
                )
                number = max(number, due_number if self._loop else min(due_number, frame_count - 1))
            time = number // frame_count * self.period + float(self.times[number % frame_count])
            if self._paced and start + time > now:
                sleep(min(start + time - now, POLL_INTERVAL_SECONDS))
                continue
            yield TimestampedFrame(
                number, self.cine.frames[number % frame_count], time, start + time if self._paced else now
            )
            number += 1

    def close(self) -> None:
        """Do nothing: the file was closed after it was read."""


def is_live(source: PathArgument) -> bool:
    """Return whether ``source`` is a device or a pipe. A network address raises `InputError`."""
    if Path(source).is_file():
        return False
    if re.match(r"[a-z][a-z0-9+.-]+://", os.fspath(source), re.IGNORECASE):
        # The message omits the address, which may contain a password.
        raise InputError("network addresses are not opened: name a file, a pipe or a capture device")
    return (
        bool(_DEVICE_PATTERN.match(os.fspath(source)))
        or Path(source).is_fifo()
        or Path(source).is_char_device()
    )


def _open_container(source: str, options: dict[str, str]) -> "InputContainer":
    import av

    if match := _DEVICE_PATTERN.match(source):
        kind, name = match[1].lower(), match[2]
    else:
        kind, name = None if Path(source).is_fifo() else "v4l2", str(Path(source).absolute())
    if kind is None:
        options = {"format_whitelist": _PIPE_FORMATS}
    elif not any(kind in names.split(",") for names in av.formats_available):
        raise InputError(f"this system has no {kind}: Linux has v4l2, Windows dshow and macOS avfoundation")
    options = options | {"protocol_whitelist": "file", "analyzeduration": _PROBE_MICROSECONDS}
    container = av.open(name, "r", format=kind, options=options)
    if not container.streams.video:
        container.close()
        raise InputError("the source has no video stream")
    return container


def _iter_decoded_frames(
    container: "InputContainer", queue: FrameQueue[TimestampedFrame]
) -> Iterator["VideoFrame"]:
    import av

    packets = container.demux(video=0)
    while not queue.closed:
        try:
            if (packet := next(packets, None)) is None:
                return
        except BlockingIOError:  # avfoundation raises this while the next frame is not ready
            sleep(0.002)
            packets = container.demux(video=0)
            continue
        try:
            yield from packet.decode()
        except av.InvalidDataError:  # a corrupt frame only leaves a gap in the times
            continue


class Capture:
    """A device or a pipe. A thread reads it and keeps the newest frame or, if unpaced, blocks on each one.

    Args:
        source: the device or named pipe.
        rate: the frame rate to request from a device.
        size: the frame size to request, such as ``1280x720``.
        pixel_format: FFmpeg's name of the pixel format to request.
        paced: whether frames are dropped when the consumer is late.
    """

    spacing = None

    def __init__(
        self,
        source: PathArgument,
        rate: float | None,
        size: str | None,
        pixel_format: str | None,
        paced: bool,
    ) -> None:
        device_options = {"framerate": rate, "video_size": size, "pixel_format": pixel_format}
        options = {key: str(value) for key, value in device_options.items() if value}
        self._queue: FrameQueue[TimestampedFrame] = FrameQueue(1, blocking=not paced)
        self._header: Future[tuple[float, float]] = Future()
        self._error: BaseException | None = None
        # Opening and reading can block in FFmpeg, where Ctrl-C has no effect, so a daemon thread does both.
        threading.Thread(target=self._run, args=(os.fspath(source), rate, options), daemon=True).start()
        try:
            self.rate, self.aspect = self._header.result()
        except BaseException:
            self.close()
            raise

    def _run(self, source: str, rate: float | None, options: dict[str, str]) -> None:
        import av

        try:
            with prefix_errors_with_path(source):
                try:
                    with _open_container(source, options) as container:
                        self._read(container, rate)
                except av.FFmpegError as error:
                    raise InputError(f"cannot be read as live video: {error.strerror}") from error
        except BaseException as error:
            self._error = error
            if not self._header.done():
                self._header.set_exception(error)
        finally:
            self.close()

    def _read(self, container: "InputContainer", rate: float | None) -> None:
        from av.video.reformatter import VideoReformatter

        stream, reformatter = container.streams.video[0], VideoReformatter()
        stated_rate = float(stream.guessed_rate or 0)
        rate = rate or (stated_rate if 1 <= stated_rate <= _MAX_STATED_RATE else _DEFAULT_RATE)
        self._header.set_result((rate, 1 / float(stream.sample_aspect_ratio or 1)))
        time, previous_timestamp = -1 / rate, None
        for number, frame in enumerate(_iter_decoded_frames(container, self._queue)):
            arrival_time, timestamp = monotonic(), frame.time
            check_size(1, frame.height, frame.width)
            if timestamp is not None and previous_timestamp is not None and timestamp > previous_timestamp:
                time += timestamp - previous_timestamp
            else:  # the timestamp is missing or does not increase
                time += 1 / rate
            previous_timestamp = timestamp
            self._queue.put(
                TimestampedFrame(number, convert_video_frame_to_grey(frame, reformatter), time, arrival_time)
            )

    def iter_frames(self, stop: threading.Event) -> Iterator[TimestampedFrame]:
        """Yield the newest frame each time, until the source ends or ``stop`` is set."""
        yield from self._queue.items(stop)
        if self._error is not None:
            raise self._error

    def close(self) -> None:
        """Release the source once it delivers its next frame."""
        self._queue.close()
