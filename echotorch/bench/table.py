"""A run's rows as text: one line each, and Markdown tables."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

from echotorch.bench.machine import DeviceInfo
from echotorch.bench.trial import Row

DEFAULT_TARGET = 2  # times the speed of the fastest peer, where its row names no other
# Keys that have a column of their own, or that only feed one.
_COLUMN_KEYS = {
    *("work", "peer", "variant", "compiled", "device", "seconds", "p99_seconds", "first_seconds", "rounds"),
    *("error", "unit", "target", "gpu_target", "peak_bytes", "bytes", "flops", "limits", "failures"),
}


class Comparison(NamedTuple):
    """One of echotorch's rows beside a peer's, which is empty where there is none."""

    ours: Row
    peer: Row

    @property
    def ratio(self) -> float:
        return float(self.peer["seconds"] / self.ours["seconds"])

    @property
    def target(self) -> float | None:
        """The ratio that the peer's row asks of this device, if it names one."""
        return self.peer.get("target" if self.ours["device"] == "cpu" else "gpu_target")

    @property
    def is_below_target(self) -> bool:
        has_default_target = self.ours["device"] == self.peer["device"] and "gpu_target" not in self.peer
        return self.ratio < (self.target or DEFAULT_TARGET * has_default_target)


def iter_comparisons(rows: Sequence[Row]) -> Iterator[Comparison]:
    """Yield each of our timed rows beside the fastest peer of its work, and beside any with a target.

    A peer counts if it passed its check and ran on the same device or on the CPU.
    """
    peers = [row for row in rows if row["peer"] and "seconds" in row and "failures" not in row]
    peers.sort(key=lambda row: row["seconds"])
    for ours in (row for row in rows if not row["peer"] and "seconds" in row):
        pairs = [
            Comparison(ours, peer)
            for peer in peers
            if peer["work"] == ours["work"] and peer["device"] in ("cpu", ours["device"])
        ]
        yield from pairs[:1] + [pair for pair in pairs[1:] if pair.target] or [Comparison(ours, {})]


def format_number(value: Any) -> str:
    """Return three significant digits, with no exponent for values above 1."""
    if isinstance(value, bool) or not isinstance(value, int | float):
        return str(value)
    return f"{value:,.0f}" if abs(value) >= 100 else f"{value:.3g}"


def format_duration(seconds: float) -> str:
    unit, scale = ("s", 1.0) if seconds >= 1 else ("ms", 1e3) if seconds >= 1e-3 else ("µs", 1e6)
    return f"{format_number(seconds * scale)} {unit}"


def format_contender(row: Row) -> str:
    """Return the library, variant, mode and device of ``row``."""
    parts = (row["peer"] or "echotorch", row["variant"], "compiled" * row["compiled"], row["device"])
    return ", ".join(filter(None, parts))


def _format_key(row: Row, key: str, format_value: Callable[[Any], str] = format_duration) -> str:
    return format_value(row[key]) if key in row else ""


def _format_figures(row: Row) -> str:
    keys = [key for key in row if key not in _COLUMN_KEYS]
    return ", ".join(f"{key.replace('_', ' ')} {format_number(row[key])}" for key in keys)


def _format_error(row: Row) -> str:
    return _format_key(row, "error", lambda error: f"{error:.2g} {row.get('unit', '')}".strip())


def _format_failures(row: Row) -> str:
    return _format_key(row, "failures", lambda failures: f"FAILED: {'; '.join(failures)}")


def format_line(row: Row) -> str:
    """Return ``row`` as one line of a log."""
    labelled = {
        "p99": _format_key(row, "p99_seconds"),
        "first call": _format_key(row, "first_seconds"),
        "error": _format_error(row),
    }
    details = [f"{label} {text}" for label, text in labelled.items() if text]
    summary = ", ".join(filter(None, [*details, _format_figures(row), _format_failures(row)]))
    return f"{_format_key(row, 'seconds'):>9}  {row['work']} [{format_contender(row)}]  {summary}".rstrip()


def _format_floor(row: Row, device: DeviceInfo) -> str:
    """Return the time as a multiple of the minimum that the bytes or the arithmetic allow."""
    floor, bound = max(
        (row.get("bytes", 0) / device.bytes_per_second, "memory"),
        (row.get("flops", 0) / device.flops_per_second, "arithmetic"),
    )
    return f"{format_number(row['seconds'] / floor)}x {bound}" if floor and "seconds" in row else ""


def _format_speedup(row: Row, rows: Sequence[Row], **changed: Any) -> str:
    """Return the speed of ``row`` over that of the row that differs from it by ``changed``, if any."""
    identity = {key: row[key] for key in ("work", "peer", "variant", "compiled", "device")} | changed
    for other in rows:
        if other is not row and "seconds" in other and identity.items() <= other.items():
            return f"{format_number(other['seconds'] / row['seconds'])}x"
    return ""


def _format_markdown(header: Sequence[str], body: Iterable[Sequence[str]]) -> str:
    lines = [[cell.replace("|", r"\|") for cell in cells] for cells in (header, ["---"] * len(header), *body)]
    return "".join(f"| {' | '.join(cells)} |\n" for cells in lines)


def format_comparisons(rows: Sequence[Row]) -> str:
    """Return the table of our speed-ups over the CPU, over eager mode and over the peers."""
    body = []
    for pair in iter_comparisons(rows):
        ours, peer_cells = pair.ours, ["", "", ""]
        if pair.peer:
            ratio = f"{format_number(pair.ratio)}x" + (f" (target {pair.target:g}x)" if pair.target else "")
            ratio = f"**{ratio}**" if pair.is_below_target else ratio
            peer_cells = [format_contender(pair.peer), format_duration(pair.peer["seconds"]), ratio]
        name = format_contender(ours).removeprefix("echotorch, ") + " (FAILED)" * ("failures" in ours)
        speedups = _format_speedup(ours, rows, device="cpu"), _format_speedup(ours, rows, compiled=False)
        body.append([ours["work"], name, format_duration(ours["seconds"]), *speedups, *peer_cells])
    header = ("Work", "echotorch", "Time", "Against CPU", "Against eager", "Peer", "Peer's time", "Ratio")
    return _format_markdown(header, body)


def format_measurements(rows: Sequence[Row], devices: Mapping[str, DeviceInfo]) -> str:
    """Return the table of every row, with its checks."""
    header = ("Work", "Contender", "Median", "p99", "First call", "Error", "Peak MB", "Over floor", "Figures")
    body = [
        [
            row["work"],
            format_contender(row),
            *(_format_key(row, key) for key in ("seconds", "p99_seconds", "first_seconds")),
            _format_error(row),
            _format_key(row, "peak_bytes", lambda peak: format_number(round(peak / 1e6, 1))),
            _format_floor(row, devices[row["device"]]),
            ", ".join(filter(None, [_format_figures(row), _format_failures(row)])),
        ]
        for row in rows
    ]
    return _format_markdown(header, body)


def format_limits(rows: Sequence[Row]) -> str:
    """Return the table of the absolute targets, or an empty string if no row has one."""
    body = []
    for row in rows:
        for limit in row.get("limits", ()):
            figure = limit["figure"]
            format_value = format_duration if figure.endswith("seconds") else format_number
            name = {"seconds": "median", "p99_seconds": "p99"}.get(figure, figure.replace("_", " "))
            target = format_value(limit["max"]) + (f" on an {limit['hardware']}" if limit["hardware"] else "")
            outcome = "met" if row[figure] <= limit["max"] else "**missed**"
            body.append(
                [row["work"], format_contender(row), name, format_value(row[figure]), target, outcome]
            )
    header = ("Work", "Contender", "Figure", "Measured", "At most", "Target")
    return _format_markdown(header, body) if body else ""
