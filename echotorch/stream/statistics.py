"""A stream's recent history and its totals, in constant memory."""

from collections import Counter, defaultdict, deque
from dataclasses import dataclass
from math import nan
from time import monotonic

import numpy as np
from numpy.typing import NDArray

from echotorch.core.measures import Beat, compute_ef_interval
from echotorch.report.summary import format_ejection_fraction
from echotorch.stream.player import Played

CURVE_WINDOW_SECONDS = 6.0  # of the curve and the beats that are displayed
# Faint text is detected only over several frames: the number that are kept, and their interval.
REDACTION_FRAME_COUNT, _REDACTION_INTERVAL_SECONDS = 8, 0.06


@dataclass(frozen=True, eq=False)
class StreamSnapshot:
    """Everything that one rendered image shows. It is immutable, so other threads may render it later.

    Attributes:
        played: the newest frame.
        curve: time, size and latency of the latest frames, (N, 3). Sizes are NaN where unreliable, and before
            the heart was last found.
        millilitres: whether the sizes are in mL.
        beats: the beats within the curve.
        history: the latest beats, including those before the curve's start.
        recent: up to `REDACTION_FRAME_COUNT` earlier frames of this size, for detecting burnt-in text.
        frames: the number of frames fitted so far.
        dropped: the number of frames dropped so far.
        created_at: the time of creation on `monotonic`.
    """

    played: Played
    curve: NDArray[np.float64]
    millilitres: bool
    beats: tuple[Beat[float], ...]
    history: tuple[Beat[float], ...]
    recent: tuple[Played, ...]
    frames: int
    dropped: int
    created_at: float


def format_beat(beat: Beat[float]) -> str:
    """Return the measures of ``beat`` as text, or the reasons why it has none."""
    if beat.reasons:
        return f"withheld: {'; '.join(beat.reasons)}"
    if beat.ejection_fraction is None:
        return "a short axis gives no EF"
    volumes = "" if beat.edv is None else f", EDV {beat.edv:.0f} mL, ESV {beat.esv:.0f} mL"
    text = format_ejection_fraction(beat.ejection_fraction, beat.ejection_fraction_interval)
    return f"single-plane EF {text}{volumes}"


def _compute_weighted_quantile(counts: Counter[float], fraction: float) -> float:
    return float(np.quantile(list(counts), fraction, weights=list(counts.values()), method="inverted_cdf"))


class Statistics:
    """Accumulates the results of a source with ``rate`` frames per second.

    Attributes:
        snapshot: the state after the last frame.
    """

    def __init__(self, rate: float) -> None:
        self.snapshot: StreamSnapshot | None = None
        self._curve = np.full((round(CURVE_WINDOW_SECONDS * rate) + 1, 3), nan)
        self._millilitres = False
        self._beats: deque[Beat[float]] = deque(maxlen=32)
        self._history: deque[Beat[float]] = deque(maxlen=32)
        self._recent: deque[Played] = deque(maxlen=REDACTION_FRAME_COUNT)
        self._counts: Counter[str] = Counter()
        # Histograms of rounded values, whose size is therefore bounded.
        self._latencies: Counter[float] = Counter()
        self._ejection_fractions: defaultdict[str, Counter[float]] = defaultdict(Counter)
        self._margins: defaultdict[str, Counter[float]] = defaultdict(Counter)

    def add(self, played: Played) -> StreamSnapshot:
        """Record the frame ``played``, and return the new snapshot."""
        update, counts = played.update, self._counts
        size = nan if update.size is None else update.volume or update.size
        self._curve = np.concatenate([self._curve[1:], [[update.time, size, played.latency]]])
        if update.event:
            self._beats.clear()
        if update.event in ("found", "view changed"):
            self._curve[:-1, 1], self._millilitres = nan, update.volume is not None
        if beat := update.beat:
            self._beats.append(beat)
            self._history.append(beat)
            counts["withheld" if beat.reasons else "measured"] += 1
            if beat.ejection_fraction is not None:
                self._ejection_fractions[update.view][round(beat.ejection_fraction, 1)] += 1
            if beat.ejection_fraction_interval is not None:
                low, high = beat.ejection_fraction_interval
                self._margins[update.view][round((high - low) / 2, 1)] += 1
        counts.update(frames=1, dropped=played.dropped, reliable=int(update.reliable))
        self._latencies[float(f"{1000 * played.latency:.2g}")] += 1
        if self._recent and self._recent[-1].frame.shape != played.frame.shape:
            self._recent.clear()
        if not self._recent or update.time - self._recent[-1].update.time >= _REDACTION_INTERVAL_SECONDS:
            self._recent.append(played)
        start = update.time - CURVE_WINDOW_SECONDS
        beats = tuple(beat for beat in self._beats if beat.ed >= start)
        curve = self._curve[self._curve[:, 0] >= start]
        self.snapshot = StreamSnapshot(
            played=played,
            curve=curve,
            millilitres=self._millilitres,
            beats=beats,
            history=tuple(self._history),
            recent=tuple(self._recent),
            frames=counts["frames"],
            dropped=counts["dropped"],
            created_at=monotonic(),
        )
        return self.snapshot

    def _format_median(self, view: str) -> str:
        fraction = _compute_weighted_quantile(self._ejection_fractions[view], 0.5)
        margins = self._margins[view]
        return format_ejection_fraction(
            fraction,
            compute_ef_interval(fraction, _compute_weighted_quantile(margins, 0.5) if margins else None),
        )

    def compute_median_ejection_fractions(self) -> dict[str, float]:
        """Return each view's median ejection fraction over all measured beats."""
        return {
            view: _compute_weighted_quantile(values, 0.5) for view, values in self._ejection_fractions.items()
        }

    def format_summary(self) -> list[str]:
        """Return the totals as lines of text."""
        if self.snapshot is None:
            return ["No frame arrived"]
        counts, update = self._counts, self.snapshot.played.update
        median_latency, tail_latency = (
            _compute_weighted_quantile(self._latencies, fraction) for fraction in (0.5, 0.99)
        )
        return [
            "Frames: {frames:,} fitted, {reliable:,} reliable, {dropped:,} dropped".format_map(counts),
            f"Latency: median {median_latency:g} ms, 99th percentile {tail_latency:g} ms",
            f"Beats: {counts['measured']:,} measured, {counts['withheld']:,} withheld",
            *(
                f"{view.upper()}: median single-plane EF {self._format_median(view)}"
                for view in self._ejection_fractions
            ),
            *([] if counts["reliable"] else [f"Not measured: {'; '.join(update.reasons)}"]),
        ]
