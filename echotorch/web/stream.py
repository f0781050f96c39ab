"""A stream's live page. Rendering is throttled so that it does not delay the fit."""

import json
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from time import monotonic, thread_time
from typing import Any

import numpy as np
from numpy.typing import NDArray
from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

from echotorch.core.measures import Measures
from echotorch.report.video.panels import encode_data_url
from echotorch.stream.screen import Screen
from echotorch.stream.statistics import CURVE_WINDOW_SECONDS, Statistics, StreamSnapshot, format_beat
from echotorch.web import player
from echotorch.web.server import serve_page

_LIVE_TIMEOUT_SECONDS = 1.5  # without a new frame for this long, the last one is no longer shown
_MIN_INTERVAL_SECONDS, _MAX_INTERVAL_SECONDS = 1 / 30, 2.0  # between rendered images
_STALL_SECONDS = 0.05  # a longer gap between fitted frames drops enough frames to miss a beat
_MAX_RENDER_TIME_FRACTION = 0.25  # of the elapsed time


def _serialize_snapshot(snapshot: StreamSnapshot) -> dict[str, Any]:
    update, (times, sizes, latencies) = snapshot.played.update, snapshot.curve.T
    last_beat = snapshot.beats[-1] if snapshot.beats and update.reliable else Measures()
    fraction, interval = last_beat.ejection_fraction, last_beat.ejection_fraction_interval
    return {
        "state": f"Following {update.view.upper()}" if update.reliable else "Not measured",
        "reliable": update.reliable,
        "reasons": "; ".join(update.reasons),
        "fraction": None if fraction is None else f"{fraction:.0f}%",
        "interval": interval and "90% interval {:.0f} to {:.0f}".format(*interval),
        "beats": [[f"{beat.ed:.1f} s", format_beat(beat)] for beat in reversed(snapshot.history)],
        "latency": f"{1000 * np.median(latencies):.1f} ms, slowest {1000 * latencies.max():.1f} ms",
        "frames": f"{snapshot.frames:,} fitted, {snapshot.dropped:,} dropped",
        "curve": {
            "span": [update.time - CURVE_WINDOW_SECONDS, update.time],
            "times": times.tolist(),
            "sizes": [None if np.isnan(size) else round(size, 1) for size in sizes.tolist()],
            "unit": "mL" if snapshot.millilitres else "%",
            "beats": [
                {"ed": beat.ed, "es": beat.es, "excluded": not beat.reliable} for beat in snapshot.beats
            ],
        },
    }


class RenderThrottle:
    """The interval between images. It doubles after a stall of the fit, and otherwise decays slowly."""

    def __init__(self) -> None:
        self.interval_seconds, self._last_frame_time = 4 * _MIN_INTERVAL_SECONDS, -np.inf

    def update(self, times: NDArray[np.float64], render_seconds: float) -> None:
        """Update `interval_seconds` after rendering an image.

        Args:
            times: of the latest fitted frames, in seconds, (N,).
            render_seconds: the CPU time that rendering took.
        """
        gaps = np.diff(times)
        is_stall = gaps > max(_STALL_SECONDS, 1.5 * gaps.min(initial=np.inf))
        is_new = times[1:] > self._last_frame_time
        growth = 2 if is_stall[is_new].any() else 0.8**self.interval_seconds
        min_interval = max(render_seconds / _MAX_RENDER_TIME_FRACTION, _MIN_INTERVAL_SECONDS)
        self.interval_seconds = min(max(growth * self.interval_seconds, min_interval), _MAX_INTERVAL_SECONDS)
        self._last_frame_time = times[-1]


class LiveView:
    """The live page's state. It is rendered only on request, and once for all concurrent requests."""

    def __init__(self, statistics: Statistics, aspect: float) -> None:
        self._statistics, self._aspect, self._screen = statistics, aspect, Screen(aspect)
        self._lock = threading.Lock()
        self._has_ended, self._final_state_sent = threading.Event(), threading.Event()
        self._throttle = RenderThrottle()
        self._rendered_at, self._rendered_json = -np.inf, ""

    def _render_live_state(self) -> dict[str, Any]:
        if (snapshot := self._statistics.snapshot) is None:
            return {"state": "Waiting for frames"}
        if monotonic() - snapshot.created_at > _LIVE_TIMEOUT_SECONDS:
            return {"state": "Waiting for frames", "beats": _serialize_snapshot(snapshot)["beats"]}
        start, state, update = thread_time(), _serialize_snapshot(snapshot), snapshot.played.update
        if panel := self._screen.get_panel(snapshot):
            image_url = encode_data_url(player.crop_frame(panel, snapshot.played.frame), 80)
            state |= player.serialize_geometry(panel, self._aspect) | {"image": image_url}
            state |= {"contours": player.serialize_contours(update)} if update.reliable else {}
        self._throttle.update(snapshot.curve[:, 0], thread_time() - start)
        return state | {"throttled": self._throttle.interval_seconds > 0.25}

    def _render_final_state(self) -> dict[str, Any]:
        medians = self._statistics.compute_median_ejection_fractions()
        return self._render_live_state() | {
            "state": "The stream has ended",
            "ended": True,
            "reasons": "",
            "interval": "",
            "throttled": False,
            "fraction": ", ".join(
                f"{view.upper() if len(medians) > 1 else ''} {median:.0f}%".strip()
                for view, median in medians.items()
            ),
            "summary": self._statistics.format_summary(),
        }

    def get_state(self, _: Request) -> Response:
        """Wait until the next image is due, and return the page's state as JSON."""
        requested_at = monotonic()
        with self._lock:
            if self._rendered_at < requested_at or self._has_ended.is_set():
                due_at = self._rendered_at + self._throttle.interval_seconds
                ended = self._has_ended.wait(max(due_at - monotonic(), 0))
                state = self._render_final_state() if ended else self._render_live_state()
                self._rendered_json, self._rendered_at = json.dumps(state), monotonic()
                if ended:
                    self._final_state_sent.set()
            return Response(self._rendered_json, media_type="application/json")

    def finish(self) -> None:
        """Mark the stream as ended, and wait up to a second for an open page to fetch the final state."""
        self._has_ended.set()
        if monotonic() - self._rendered_at < 2 * _MAX_INTERVAL_SECONDS:
            self._final_state_sent.wait(1)


@contextmanager
def serve_live_page(statistics: Statistics, aspect: float, port: int = 0) -> Iterator[str]:
    """Serve the live page for the duration of the block, and yield its URL.

    Args:
        statistics: the stream's running statistics.
        aspect: pixel height over pixel width.
        port: on 127.0.0.1, or 0 for any free port.
    """
    view = LiveView(statistics, aspect)
    with serve_page("stream.html", [Route("/state", view.get_state)], port) as urls:
        try:
            yield urls.page
        finally:
            view.finish()
