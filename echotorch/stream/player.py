"""Playback of a file, pipe or capture device through a `Stream`."""

import math
import threading
from collections.abc import Iterator
from contextlib import closing, nullcontext
from dataclasses import dataclass, replace
from time import monotonic

import numpy as np
from numpy.typing import NDArray

from echotorch.core.cine import Cine
from echotorch.core.errors import InputError
from echotorch.core.measures import Beat
from echotorch.core.reasons import Reason
from echotorch.core.validation import check_range
from echotorch.io import read_cine
from echotorch.io.reader_utils import PathArgument
from echotorch.segmentation.model import Model
from echotorch.segmentation.storage import load_model
from echotorch.stream.engine import MAX_RATE, Stream, Update
from echotorch.stream.sources import Capture, Playback, is_live
from echotorch_kernels.compilation import compiled

_WRAP_MARGIN_SECONDS = 0.15  # an extremum this near the end of a looped file may be an artefact of the cut


@dataclass(frozen=True, eq=False)
class Played:
    """One fitted frame.

    Attributes:
        number: the frame's index in the source.
        frame: its grey levels (H, W), with any burnt-in text.
        update: the stream's result for it.
        latency: seconds from when the frame was due, or was decoded, until the update.
        dropped: the number of frames skipped just before it.
    """

    number: int
    frame: NDArray[np.uint8]
    update: Update
    latency: float
    dropped: int


class Player:
    """A single-use iterable with one `Played` for each fitted frame. The constructor warms up the stream.

    Args:
        source: a cine or its file, a named pipe, or a capture device: ``v4l2:/dev/video0``,
            ``dshow:video=NAME`` or ``avfoundation:0``.
        model: by default the bundled one.
        view: this, and the options from ``spacing`` to ``small_animal``, are as for `Stream`.
        rate: frames per second; it replaces a file's own times, or is requested from a device.
        loop: whether a file starts again at its end.
        paced: false takes every frame as fast as it can be fitted, and drops none.
        size: the frame size to request from a device, such as ``1280x720``.
        pixel_format: FFmpeg's name of the pixel format to request.
        compile: whether the fit goes through ``torch.compile``.

    Attributes:
        rate: the source's frames a second.
        aspect: a pixel's height over its width.
        notes: what a file's reader ignored, and why.

    Examples:
        >>> cine = et.read_cine("loop.dcm", frames=slice(0, 4))
        >>> [(played.number, played.dropped) for played in et.Player(cine, paced=False)]
        [(0, 0), (1, 0), (2, 0), (3, 0)]
    """

    def __init__(
        self,
        source: PathArgument | Cine,
        model: Model | None = None,
        view: str | None = None,
        *,
        spacing: float | tuple[float, float] | None = None,
        mirrored: bool | None = None,
        apex_down: bool | None = None,
        pane: int | None = None,
        small_animal: bool = False,
        rate: float | None = None,
        loop: bool = False,
        paced: bool = True,
        size: str | None = None,
        pixel_format: str | None = None,
        compile: bool = False,
    ) -> None:
        if rate is not None:
            check_range("rate", rate, 1, MAX_RATE)
        model, self._stop = model or load_model(), threading.Event()
        self._compilation_context = compiled if compile else nullcontext
        self._source: Playback | Capture
        self._complete_beats: list[tuple[float, float]] | None = None
        self.paced, regions = paced, Cine.regions
        self.notes: tuple[str, ...] = ()
        if not isinstance(source, Cine) and is_live(source):
            if loop:
                raise InputError(f"only a file can be looped, but {source} is a live source")
            self._source = Capture(source, rate, size, pixel_format, paced)
        elif size or pixel_format:
            raise InputError(
                f"size ({size}) and pixel_format ({pixel_format}) can be requested only of a capture device"
            )
        else:
            cine = source if isinstance(source, Cine) else read_cine(source, spacing)
            regions = cine.regions if spacing is None else ()
            self._source, self.notes = Playback(cine, rate, loop, paced), cine.notes
            if loop:
                cine = replace(cine, small_animal=True) if small_animal else cine
                beats = model.segment(
                    cine, view, mirrored=mirrored, apex_down=apex_down, pane=pane
                ).contractions
                self._complete_beats = [(self._source.times[ed], self._source.times[es]) for ed, es in beats]
        try:
            with self._compilation_context():
                self._stream = Stream(
                    model,
                    self._source.rate,
                    view,
                    spacing=self._source.spacing if spacing is None else spacing,
                    aspect=self._source.aspect,
                    mirrored=mirrored,
                    apex_down=apex_down,
                    pane=pane,
                    small_animal=small_animal or (isinstance(source, Cine) and source.small_animal),
                    regions=regions,
                )
        except BaseException:
            self.close()
            raise
        self.rate, self.aspect = self._stream.rate, self._stream.aspect

    def __iter__(self) -> Iterator[Played]:
        with closing(self):
            previous_number = None
            for number, frame, time, arrival_time in self._source.iter_frames(self._stop):
                with self._compilation_context():
                    update = self._stream.push(frame, time)
                if (beat := update.beat) and not beat.reasons and self._is_beat_cut(beat):
                    update = replace(update, beat=Beat(beat.ed, beat.es, reason_codes=(Reason.BEAT_CUT,)))
                dropped_count = 0 if previous_number is None else number - previous_number - 1
                yield Played(number, frame, update, monotonic() - arrival_time, dropped_count)
                previous_number = number

    def _is_beat_cut(self, beat: Beat[float]) -> bool:
        """Return whether ``beat`` touches a looped file's ends, and is none of the file's complete beats."""
        if self._complete_beats is None or not isinstance(self._source, Playback):
            return False
        period, middle = self._source.period, (beat.ed + beat.es) / 2
        spans_wrap = math.floor((beat.ed - _WRAP_MARGIN_SECONDS) / period) != math.floor(
            (beat.es + _WRAP_MARGIN_SECONDS) / period
        )
        return spans_wrap and not any(
            (middle - ed) % period <= (es - ed) % period for ed, es in self._complete_beats
        )

    def stop(self) -> None:
        """End the iteration after the current frame. Another thread or a signal handler may call it."""
        self._stop.set()

    def close(self) -> None:
        """Stop, and release the source. The end of the iteration also calls this."""
        self.stop()
        self._source.close()
