"""The list of loops to review, with the status of each."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from echotorch.batch.job import IDENTITY_WITHOUT_UID, FailureCode, Outcome, Spacing, Status, Task
from echotorch.batch.summary import compute_uncertainty_key
from echotorch.core.reasons import Review
from echotorch.core.views import View
from echotorch.datasets.study import Source, read_entry
from echotorch.io.decisions import Decisions, ReviewStatus, hash_input_path
from echotorch.io.discovery import find_inputs, list_backing_files
from echotorch.io.frame_files import probe_header
from echotorch.io.reader_utils import prefix_errors_with_path

# A batch decodes in separate processes, but a session does not: these files could crash the server.
_UNSAFE_FAILURE_CODES = {
    FailureCode.DECODER_CRASHED,
    FailureCode.DECODER_TIMED_OUT,
    FailureCode.WORKER_DIED,
    FailureCode.OUT_OF_MEMORY,
}


@dataclass(frozen=True)
class LoopStatus:
    """The values that the work list shows for a loop. The page receives them under these field names.

    Attributes:
        status: ``waiting`` until the loop has been fitted under its latest decision.
        interval: of the ejection fraction.
        sign_off: as `Decision.sign_off`.
    """

    status: Status | Literal["waiting"] = "waiting"
    view: View | None = None
    ejection_fraction: float | None = None
    interval: Sequence[float] | None = None
    confidence: float = 0
    reasons: Sequence[str] = ()
    review: str = Review.AUTOMATIC
    sign_off: str | None = None

    @property
    def priority(self) -> tuple[int, float, float]:
        """Descending sort key: declined loops, measured ones, failed or waiting ones, signed-off ones."""
        if self.sign_off or self.status in ("failed", "waiting"):
            return (0 if self.sign_off else 1), 0, 0
        if self.status == "declined":
            return 3, 0, self.confidence  # the most confident fit is the easiest to correct
        return 2, *compute_uncertainty_key(
            {"ejection_fraction_interval": self.interval, "confidence": self.confidence}
        )


@dataclass
class WorkItem:
    """One loop in the work list.

    Attributes:
        patient: a key that the loops of one study share.
        is_blocked: whether the file must not be opened.
        changed_version: the list's ``version`` when ``loop_status`` was last set.
    """

    task: Task
    patient: str
    loop_status: LoopStatus = field(default_factory=LoopStatus)
    is_blocked: bool = False
    changed_version: int = 0


class WorkList:
    """The loops of a session. A loop's number is its index in ``items``."""

    def __init__(self, items: Sequence[WorkItem]) -> None:
        self.items, self.version = items, 0

    def update(self, number: int, loop_status: LoopStatus) -> None:
        """Set the status of loop ``number``, and increment ``version``."""
        item = self.items[number]
        item.loop_status, item.changed_version = loop_status, self.version + 1
        self.version += 1

    def list_rows(self, since: int = -1) -> list[dict[str, Any]]:
        """Return the items that have changed after version ``since``, as JSON-serializable values."""
        return [
            vars(item.loop_status)
            | {
                "number": number,
                "name": item.task.name,
                "study": item.task.study,
                "priority": item.loop_status.priority,
            }
            for number, item in enumerate(self.items)
            if item.changed_version > since
        ]


def _build_loop_status(outcome: Outcome, header: ReviewStatus | None) -> LoopStatus:
    review_fields: dict[str, Any] = {"review": header.review, "sign_off": header.sign_off} if header else {}
    review_fields.setdefault("review", outcome.review or Review.AUTOMATIC)
    if outcome.status != "failed" and outcome.values.get("revision") != (header and header.revision):
        return LoopStatus(view=outcome.view, **review_fields)
    values = outcome.values
    return LoopStatus(
        outcome.status,
        outcome.view,
        values.get("ejection_fraction"),
        values.get("ejection_fraction_interval"),
        values.get("confidence", 0),
        outcome.reasons,
        **review_fields,
    )


def build_batch_worklist(rows: Sequence[tuple[Task, Outcome]], decisions: Decisions) -> WorkList:
    """List the loops in a run's ``rows``, with ``decisions`` made before or after it. No loop is read."""
    headers_by_file = dict(decisions.iter_statuses())
    headers_by_location = {header.path_hash: header for header in headers_by_file.values()}
    items = []
    for task, outcome in rows:
        if outcome.kind == "loop":
            applied_header = (
                headers_by_file.get(Path(task.decision_path).name) if task.decision_path else None
            )
            loop_status = _build_loop_status(
                outcome, applied_header or headers_by_location.get(hash_input_path(task.path, task.pane))
            )
            patient = task.study or outcome.identity.removesuffix(IDENTITY_WITHOUT_UID) or task.key
            is_blocked = bool(task.failure) or not _UNSAFE_FAILURE_CODES.isdisjoint(outcome.reason_codes)
            items.append(WorkItem(task, patient, loop_status, is_blocked))
    return WorkList(items)


def _is_unrelated_file(source: Source) -> bool:
    """Return whether a file found in a directory is not a loop. A damaged image is listed, as failed."""
    header = probe_header(source.path)
    if source.detail:
        return (
            bool(source.path.suffix) and source.path.suffix.lower() != ".dcm" and header.file_format is None
        )
    return bool(source.skipped) or (header.file_format == "image" and header.is_still)


def _find_loops(path: Path, is_only_input: bool) -> Iterator[tuple[Path, str, str]]:
    """Yield the path, display name and patient key of each loop at ``path``."""
    with prefix_errors_with_path(path):
        list_backing_files(path)[0].stat()
    for loop_path in sorted(find_inputs(path)):
        entry = read_entry(Source(0, loop_path), is_discovered := loop_path != path)
        if not (is_discovered and _is_unrelated_file(entry.source)):
            name = loop_path.relative_to(path).as_posix() if is_discovered else path.absolute().name
            yield (
                loop_path,
                name if is_only_input else loop_path.as_posix(),
                repr((entry.identity or loop_path, loop_path.parent)),
            )


def build_input_worklist(paths: Sequence[Path], view: View | None, spacing: Spacing) -> WorkList:
    """List the loops in ``paths`` (files, directories or zips), to fit as ``view`` at ``spacing``."""
    loops = {
        loop_path.absolute(): details
        for path in paths
        for loop_path, *details in _find_loops(path, len(paths) == 1)
    }
    return WorkList(
        [
            WorkItem(Task("", name, str(path), view=view, spacing=spacing), patient)
            for path, (name, patient) in loops.items()
        ]
    )
