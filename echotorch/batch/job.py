"""The data types that the main process and its workers exchange. Nothing here imports torch."""

import hashlib
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from enum import StrEnum, auto
from pathlib import Path
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

from echotorch.core.views import View
from echotorch.datasets.study import Source
from echotorch.pipeline import LoopRequest

if TYPE_CHECKING:
    from echotorch.clinical.loop import Region
    from echotorch.clinical.loop_summary import LoopSummary
    from echotorch.segmentation.model import Options

Status = Literal["measured", "declined", "failed"]
SEPARATOR = " | "  # between reasons, and between notes
IDENTITY_WITHOUT_UID = "dicom"  # of a DICOM file with a patient but no study UID; it groups nothing
Spacing = float | tuple[float, float] | None


def compute_digest(*parts: object) -> str:
    """Return a 24-digit one-way hash of ``parts``, which must have stable representations."""
    return hashlib.sha256(ascii(parts).encode()).hexdigest()[:24]


class FailureCode(StrEnum):
    """Why a row has no values, where the cause is not one of a fitted loop's `Reason` codes."""

    NOT_A_LOOP = auto()
    BAD_MANIFEST_LINE = auto()
    UNREADABLE = auto()
    CANNOT_BE_APPLIED = auto()  # a pane, a decision or corrections
    DECODER_CRASHED = auto()
    DECODER_TIMED_OUT = auto()
    WORKER_DIED = auto()
    OUT_OF_MEMORY = auto()
    GPU_ERROR = auto()
    UNEXPECTED_ERROR = auto()
    VIEW_MISSING = auto()
    SEVERAL_PATIENTS = auto()


@dataclass(frozen=True)
class Job:
    """The settings that all inputs of a run share.

    Attributes:
        model: the contents of the model file, so that every machine uses the same model.
        release: the echotorch version, which every worker must have.
        options: for `Model.segment`.
        output: the run's output directory.
        optional: the requested per-loop outputs, among ``masks``, ``overlays`` and ``reports``.
        memory: the bytes of loops that a worker may hold, or ``None`` for the default.
        timeout: seconds allowed for decoding one file.
        small_animal: as for `read_cine`.
    """

    model: bytes
    release: str
    options: "Options"
    output: Path
    optional: frozenset[str] = frozenset()
    memory: int | None = None
    timeout: float = 300
    small_animal: bool = False


class RunSettings(NamedTuple):
    """The settings with which a review refits an input as the run did.

    Attributes:
        model_path: the absolute path of the model file, or ``None`` for the bundled model.
    """

    model_path: str | None
    options: "Options"
    small_animal: bool


class Task(NamedTuple):
    """One input of a run.

    Attributes:
        key: its identifier in the database, which also names its output directory.
        name: its path as shown in the tables.
        path: its absolute path.
        study: the manifest's study label, or the name of the directory that defines its study.
        is_discovered: whether it was found by searching a directory, rather than named.
        failure: the code and message of a failure that listing has already detected.
        pane: the pane of a split screen, from 1.
        ed: the manifest's end-diastolic frame.
        es: the manifest's end-systolic frame.
        es_still: the path of the ES still, if the input is the ED still of a pair.
        demographics: the manifest's cells for the patient's sex and size, by column.
        corrections_path: the manifest's file of contours or label masks.
        decision_path: the file of a reader's decision.
    """

    key: str
    name: str
    path: str
    study: str = ""
    view: View | None = None
    spacing: Spacing = None
    is_discovered: bool = False
    failure: tuple[str, str] | None = None
    pane: int | None = None
    ed: int | None = None
    es: int | None = None
    es_still: str | None = None
    demographics: Mapping[str, str] = {}
    corrections_path: str | None = None
    decision_path: str | None = None

    @property
    def paths(self) -> list[str]:
        """The path of the loop, or the paths of its pair of stills."""
        return [self.path, self.es_still] if self.es_still else [self.path]

    def to_request(self, source: Source, small_animal: bool) -> LoopRequest:
        """Return the pipeline's request for this task's ``source``, without the decision."""
        return LoopRequest(
            source,
            es_still=self.es_still,
            spacing=self.spacing,
            small_animal=small_animal,
            ed=self.ed,
            es=self.es,
            view=self.view,
            pane=self.pane,
            corrections_path=self.corrections_path,
        )


class Outcome(NamedTuple):
    """The result for one input, or for one biplane pair.

    Attributes:
        reason_codes: values of `Reason` or `FailureCode`.
        reasons: the message for each code.
        kind: ``other`` for label files, indexes and files that are not images.
        values: by table column, without withheld measures; and the ``revision`` of the applied decision.
        review: a `Review` value, if the loop was fitted.
        is_retryable: whether the failure may be transient, so that the next run retries it.
        identity: ``dicom`` or ``name``, followed by one digest of the patient and the study.
        stage: the header's stage number, a digest of its stage name, and the standard words in that name.
        selection_score: `Loop.selection_score`, if measured.
        summary: the global measures, if measured.
        regions: the segmental measures, if measured.
    """

    status: Status
    reason_codes: Sequence[str] = ()
    reasons: Sequence[str] = ()
    kind: Literal["loop", "biplane", "other"] = "loop"
    view: View | None = None
    values: Mapping[str, Any] = {}
    notes: Sequence[str] = ()
    review: str = ""
    is_retryable: bool = False
    identity: str = ""
    stage: tuple[int, str, str] | None = None
    selection_score: Sequence[float] = ()
    summary: "LoopSummary | None" = None
    regions: Sequence["Region"] = ()


Outcomes = dict[str, Outcome]  # by `Task.key`


def make_failure_outcome(code: str, reason: str, is_retryable: bool = False) -> Outcome:
    """Return the outcome of an input that was not fitted: declined if it is not a loop, or else failed."""
    if code == FailureCode.NOT_A_LOOP:
        return Outcome("declined", [code], [reason], "other")
    return Outcome("failed", [code], [reason], is_retryable=is_retryable)
