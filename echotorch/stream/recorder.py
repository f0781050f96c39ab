"""A stream's JSON lines and video recording, each written by a background thread."""

import json
import os
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any

import numpy as np

from echotorch.core.errors import OutputError
from echotorch.io.atomic import translate_write_errors
from echotorch.io.video import record_video
from echotorch.report.summary import FORMAT_VERSION, to_rounded_list
from echotorch.stream.frame_queue import FrameQueue
from echotorch.stream.player import Played, Player
from echotorch.stream.screen import Screen
from echotorch.stream.statistics import StreamSnapshot

LINES_FILE_NAME, VIDEO_FILE_NAME = "stream.jsonl", "recording.mp4"

_LINE_QUEUE_CAPACITY, _SNAPSHOT_QUEUE_CAPACITY = 4096, 32


def to_json_line(played: Played) -> str:
    """Serialize ``played``. The line identifies no patient or source, and unreliable contours are null."""
    update = played.update
    contours = {
        "endocardium": update.endocardium,
        "epicardium": update.epicardium,
        "confidence": update.confidence,
        "epicardial_confidence": update.epicardial_confidence,
    }
    entries = {
        "format_version": FORMAT_VERSION,
        "frame": played.number,
        "time": round(update.time, 6),
        "latency": round(played.latency, 5),
        "dropped": played.dropped,
        "view": update.view,
        "reliable": update.reliable,
        "reasons": update.reasons,
        "reason_codes": update.reason_codes,
        "event": update.event,
        "size": update.size,
        "volume": update.volume,
        "beat": update.beat and update.beat.record(),
    } | {key: to_rounded_list(values, 2) if update.reliable else None for key, values in contours.items()}
    return json.dumps(entries, allow_nan=False) + "\n"


def _write_lines(path: Path, lines: Iterable[str]) -> None:
    with translate_write_errors(path), path.open("x", encoding="utf-8", buffering=1) as file:
        file.writelines(lines)


def prepare_output_directory(output_directory: Path) -> None:
    """Create ``output_directory``. Refuse to overwrite an earlier run, since it cannot be repeated."""
    for path in (output_directory / LINES_FILE_NAME, output_directory / VIDEO_FILE_NAME):
        with translate_write_errors(path):
            output_directory.mkdir(parents=True, exist_ok=True)
            if os.path.lexists(path):
                raise OutputError(f"{path}: exists, and a stream replaces no file: name another directory")


class Recorder:
    """Writes the JSON lines and, with ``video``, the recording. Both files are complete after `close`.

    Every frame gets a line. If the encoder falls behind a paced ``player``, the recording drops frames.
    ``output_directory`` must have been passed to `prepare_output_directory`.
    """

    def __init__(self, output_directory: Path, player: Player, video: bool = True) -> None:
        self._lines: FrameQueue[str] = FrameQueue(_LINE_QUEUE_CAPACITY, blocking=True)
        self._snapshots: FrameQueue[StreamSnapshot] = FrameQueue(
            _SNAPSHOT_QUEUE_CAPACITY, blocking=not player.paced
        )
        self._executor, screen = ThreadPoolExecutor(2), Screen(player.aspect)
        self.files = (LINES_FILE_NAME, VIDEO_FILE_NAME) if video else (LINES_FILE_NAME,)
        self._futures = [
            self._start(self._lines, lambda lines: _write_lines(output_directory / LINES_FILE_NAME, lines))
        ]
        if video:

            def record(snapshots: Iterator[StreamSnapshot]) -> None:
                images = ((np.asarray(screen.draw(each)), each.played.update.time) for each in snapshots)
                with translate_write_errors(output_directory / VIDEO_FILE_NAME):
                    record_video(output_directory / VIDEO_FILE_NAME, images, player.rate)

            self._futures.append(self._start(self._snapshots, record))
        else:
            self._snapshots.close()

    def _start(self, queue: FrameQueue[Any], write: Callable[[Iterator[Any]], None]) -> "Future[None]":
        future = self._executor.submit(write, queue.items())
        future.add_done_callback(lambda _: queue.close())
        return future

    @property
    def unrecorded_frame_count(self) -> int:
        """The number of fitted frames that the recording dropped."""
        return self._snapshots.dropped

    def add(self, snapshot: StreamSnapshot) -> None:
        """Queue ``snapshot`` for writing. Raise `OutputError` if an earlier write failed."""
        for future in self._futures:
            if future.done():
                future.result()
        self._lines.put(to_json_line(snapshot.played))
        self._snapshots.put(snapshot)

    def close(self) -> None:
        """Write the queued items, close both files, and raise any error of the writers."""
        self._lines.close()
        self._snapshots.close()
        self._executor.shutdown()
        for future in self._futures:
            future.result()
