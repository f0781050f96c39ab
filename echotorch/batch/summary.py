"""The data of the summary page, accumulated in constant memory."""

import heapq
from collections import Counter, defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from echotorch.batch.optional_outputs import get_loop_directory
from echotorch.batch.studies import ResultRow
from echotorch.report.html.page import load_template

_MAX_RANKED_COUNT = 25  # of uncertain loops, and of reasons
_MAX_LISTED_COUNT = 200  # of declined loops, and of failed loops
_ACCEPTED_RANK = 1  # the first element of an accepted loop's selection score
_BIN_COUNT = 20
_BIN_WIDTHS = {"ejection_fraction": 5, "edv": 20, "confidence": 0.05}
_LINK_LABELS = {"report.html": "report", "overlay.mp4": "overlay", "masks.nii.gz": "masks"}


def compute_uncertainty_key(values: Mapping[str, Any]) -> tuple[float, float]:
    """Return a sort key for a row's ``values``: the EF interval's width, then the negated confidence."""
    low, high = values.get("ejection_fraction_interval") or (0, 0)
    return high - low, -values["confidence"]


def _list_links(row: ResultRow) -> list[tuple[str, str]]:
    return [
        (f"{get_loop_directory(row.task.key)}/{name}", label)
        for name, label in _LINK_LABELS.items()
        if name in row.files
    ]


class BatchSummary:
    """Counts, histograms, reasons, and the loops that most need review.

    Attributes:
        counts: the number of rows by kind and status. A study's stage has the kind ``stage``.
    """

    def __init__(self) -> None:
        self.counts = Counter[tuple[str, str]]()
        self._reason_counts = Counter[tuple[str, str]]()
        self._example_messages: dict[tuple[str, str], str] = {}
        self._histograms: dict[tuple[str, str], list[int]] = defaultdict(lambda: [0] * _BIN_COUNT)
        self._uncertain_heap: list[tuple[tuple[float, float], ResultRow]] = []
        self._listed_rows: dict[str, list[ResultRow]] = {"declined": [], "failed": []}

    def add_row(self, row: ResultRow) -> None:
        """Accumulate one row of the table of results."""
        outcome = row.outcome
        self.counts[outcome.kind, outcome.status] += 1
        if outcome.status != "measured":
            if outcome.kind == "loop":
                for code, reason in zip(outcome.reason_codes, outcome.reasons, strict=False):
                    self._reason_counts[key := (outcome.status, code)] += 1
                    self._example_messages.setdefault(key, reason)
                if len(self._listed_rows[outcome.status]) < _MAX_LISTED_COUNT:
                    self._listed_rows[outcome.status].append(row)
            return
        for measure, bin_width in _BIN_WIDTHS.items():
            if (value := outcome.values.get(measure)) is not None:
                self._histograms[outcome.kind, measure][
                    min(max(int(value / bin_width), 0), _BIN_COUNT - 1)
                ] += 1
        if outcome.kind == "loop" and outcome.selection_score[:1] != [_ACCEPTED_RANK]:
            push = heapq.heappush if len(self._uncertain_heap) < _MAX_RANKED_COUNT else heapq.heappushpop
            push(self._uncertain_heap, (compute_uncertainty_key(outcome.values), row))

    def render_page(self, release: str, unused_columns: Sequence[str]) -> str:
        """Return a self-contained HTML page, which names the ``release`` and any ``unused_columns``."""
        return load_template("batch.html").render(
            release=release,
            unused_columns=unused_columns,
            counts=self.counts,
            reasons=[
                (*key, self._example_messages[key], count)
                for key, count in self._reason_counts.most_common(_MAX_RANKED_COUNT)
            ],
            histograms=dict(self._histograms),
            bin_widths=_BIN_WIDTHS,
            uncertain_rows=[row for _, row in sorted(self._uncertain_heap, reverse=True)],
            listed_rows=self._listed_rows,
            links=_list_links,
        )
