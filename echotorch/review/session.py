"""A review session: loading loops, and refitting and saving after each action."""

import logging
import threading
from collections import OrderedDict, defaultdict, deque
from collections.abc import Collection, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass, replace
from enum import StrEnum, auto
from functools import cached_property
from pathlib import Path

from echotorch.batch.job import Task
from echotorch.core.cine import Cine
from echotorch.core.errors import EchoTorchError, InputError
from echotorch.datasets.study import Source, parse_view_from_name
from echotorch.io.decisions import ConflictError, Decision, Decisions, Edits
from echotorch.io.fingerprints import Fingerprint, compute_fingerprint
from echotorch.pipeline import LoopRequest, load_corrections, read_loop, run_pipeline
from echotorch.preprocessing.redaction import compute_redaction_mask
from echotorch.report.video.panels import Panel
from echotorch.review.worklist import LoopStatus, WorkList
from echotorch.segmentation.model import Fits, Model, Options
from echotorch.segmentation.result import Segmentation
from echotorch.segmentation.reviewed import make_acceptance

logger = logging.getLogger(__name__)

_MAX_CACHED_LOOPS = 3  # the previous, the current and the next
_MAX_UNDO_STEPS = 100  # for each loop; also the number of loops whose history is kept


class Action(StrEnum):
    """What a reader can do to a loop."""

    EDIT = auto()
    ACCEPT = auto()
    REJECT = auto()
    REOPEN = auto()
    UNDO = auto()
    REDO = auto()


@dataclass(frozen=True, eq=False)
class LoopDisplay:
    """A loop's frames, and the panel of them that redaction leaves visible."""

    cine: Cine
    fitted: Segmentation

    @cached_property
    def panel(self) -> Panel:
        return Panel.from_mask(
            compute_redaction_mask(self.cine.frames, self.fitted.sector), self.cine.aspect, 1
        )


@dataclass(frozen=True, eq=False)
class OpenLoop:
    """A loop in memory, fitted under its latest decision.

    Attributes:
        number: its index in the work list.
        content: the fingerprint of its files, which names its decision file.
        fits: the cache that makes a refit fast.
    """

    number: int
    content: Fingerprint
    display: LoopDisplay
    decision: Decision
    result: Segmentation
    fits: Fits

    @property
    def loop_status(self) -> LoopStatus:
        result = self.result
        return LoopStatus(
            "measured" if result.reliable else "declined",
            result.view,
            result.ejection_fraction,
            result.ejection_fraction_interval,
            float(result.confidence.mean()),
            result.reasons,
            result.review,
            self.decision.sign_off,
        )


class ReviewSession:
    """The loops, decisions and undo history of one reader. The methods are thread-safe.

    Args:
        work: the loops to review.
        decisions: where decisions are read and saved.
        model: the segmentation model.
        options: for `Model.segment`, unless a decision overrides them.
        small_animal: as for `read_cine`.
    """

    def __init__(
        self, work: WorkList, decisions: Decisions, model: Model, options: Options, small_animal: bool = False
    ) -> None:
        self.work, self.decisions, self.model = work, decisions, model
        self._options, self._small_animal, self._lock = options, small_animal, threading.RLock()
        self._cache: OrderedDict[int, OpenLoop] = OrderedDict()
        self._redo_stacks: defaultdict[int, deque[Decision]] = defaultdict(deque)
        self._undo_stacks: OrderedDict[int, deque[Decision]] = OrderedDict()

    def _get_task(self, number: int) -> Task:
        if not 0 <= number < len(self.work.items):
            raise InputError(
                f"there is no loop {number}: the list has {len(self.work.items)}, numbered from 0"
            )
        if (item := self.work.items[number]).is_blocked:
            raise InputError("; ".join(item.loop_status.reasons))
        return item.task

    def _fit(self, task: Task, cine: Cine, decision: Decision, fits: Fits) -> Segmentation:
        # `_merge_corrections` has moved the manifest's corrections into the decision.
        request = replace(self._make_request(task), cine=cine, decision=decision, corrections_path=None)
        (output,) = run_pipeline(self.model, [request], **self._options | Options(fits=fits))
        return output.loop.result

    def _make_request(self, task: Task) -> LoopRequest:
        path = Path(task.path)
        return task.to_request(Source(0, path, parse_view_from_name(path)), self._small_animal)

    def _merge_corrections(self, task: Task, cine: Cine, decision: Decision) -> Decision:
        """Return ``decision`` with the manifest's corrections as edits, on the frames that have none."""
        if decision.accepted:
            return decision
        request = replace(self._make_request(task), cine=cine, decision=decision)
        if not (corrections := load_corrections(self.model, request, self._options)):
            return decision
        tracings = {tracing.frame: tracing for tracing in (*corrections, *decision.edits.frames)}
        return replace(decision, edits=replace(decision.edits, frames=tuple(tracings.values())))

    def load_loop(self, number: int) -> OpenLoop:
        """Read loop ``number`` and fit it under its saved decision, without caching it."""
        task = self._get_task(number)
        try:
            content, cine = compute_fingerprint(*task.paths), read_loop(self._make_request(task))
            decision = self._merge_corrections(task, cine, self.decisions.read(content, task.pane))
            result = self._fit(task, cine, decision, fits := Fits())
        except EchoTorchError as error:
            logger.info("loop %d cannot be opened (%s)", number, type(error).__name__)
            reason = str(error).removeprefix(f"{task.path}: ")
            with self._lock:
                self.work.update(number, LoopStatus("failed", reasons=[reason]))
            raise InputError(reason) from error
        return OpenLoop(number, content, LoopDisplay(cine, result), decision, result, fits)

    def _cache_loop(self, loop: OpenLoop) -> OpenLoop:
        self._cache[loop.number] = loop
        self._cache.move_to_end(loop.number)
        if len(self._cache) > _MAX_CACHED_LOOPS:
            self._cache.popitem(last=False)
        self.work.update(loop.number, loop.loop_status)
        return loop

    def _refit(self, loop: OpenLoop, decision: Decision) -> OpenLoop:
        result = self._fit(self._get_task(loop.number), loop.display.cine, decision, loop.fits)
        is_same_pane = decision.edits.pane == loop.decision.edits.pane
        display = loop.display if is_same_pane else LoopDisplay(loop.display.cine, result)
        return replace(loop, display=display, decision=decision, result=result)

    def get_cached_loop(self, number: int) -> OpenLoop:
        """Return loop ``number`` as it was last opened, without waiting for a fit; open it if not cached."""
        return self._cache.get(number) or self.open(number)

    def open(self, number: int) -> OpenLoop:
        """Return loop ``number`` under the decision that is currently on disk."""
        loop = self._cache.get(number) or self.load_loop(number)
        with self._lock:
            loop = self._cache.get(number, loop)
            saved = self.decisions.read(loop.content, self._get_task(number).pane)
            if saved.revision != loop.decision.revision:
                self._undo_stacks.pop(loop.number, None)
                self._redo_stacks.pop(loop.number, None)
                loop = self._refit(loop, saved)
            return self._cache_loop(loop)

    def count_history_steps(self, loop: OpenLoop) -> tuple[int, int]:
        """Return how many actions on ``loop`` can be undone, and how many redone."""
        return len(self._undo_stacks.get(loop.number, ())), len(self._redo_stacks.get(loop.number, ()))

    def _build_decision(
        self, loop: OpenLoop, action: Action, edits: Edits, confirmed: Collection[int]
    ) -> Decision:
        """Return the decision that ``action`` leads to. The arguments are those of `act`."""
        reopened = Decision(loop.decision.edits)
        if loop.decision.rejected and action in (Action.REOPEN, Action.ACCEPT):
            # A loop that was rejected when it was loaded has not read its corrections yet.
            reopened = self._merge_corrections(self._get_task(loop.number), loop.display.cine, reopened)
        match action:
            case Action.EDIT:
                return Decision(edits)
            case Action.REJECT:
                return replace(reopened, rejected=True)
            case Action.REOPEN:
                return reopened
            case Action.ACCEPT:
                result = (self._refit(loop, reopened) if loop.decision.rejected else loop).result
                checked_frames = {*confirmed, *(tracing.frame for tracing in reopened.edits.frames)}
                return replace(reopened, accepted=make_acceptance(result, checked_frames))
        stacks = self._undo_stacks if action == Action.UNDO else self._redo_stacks
        if not (history := stacks.get(loop.number)):
            raise InputError(f"there is nothing to {action}")
        return history[-1]

    def _update_history(self, loop: OpenLoop, action: Action) -> None:
        undo_stack = self._undo_stacks.setdefault(loop.number, deque(maxlen=_MAX_UNDO_STEPS))
        redo_stack = self._redo_stacks[loop.number]
        if action == Action.UNDO:
            undo_stack.pop()
            redo_stack.append(loop.decision)
        else:
            undo_stack.append(loop.decision)
            redo_stack.pop() if action == Action.REDO else redo_stack.clear()
        self._undo_stacks.move_to_end(loop.number)
        if len(self._undo_stacks) > _MAX_UNDO_STEPS:
            self._redo_stacks.pop(self._undo_stacks.popitem(last=False)[0], None)

    def act(
        self,
        number: int,
        revision: int,
        action: Action,
        edits: Edits | None = None,
        confirmed: Collection[int] = (),
    ) -> OpenLoop:
        """Apply ``action``, refit the loop and save the decision. If the fit fails, nothing is saved.

        Args:
            number: the loop's index in the work list.
            revision: the revision of the decision that the reader saw.
            action: what the reader did.
            edits: the complete edits, for `Action.EDIT`.
            confirmed: the frames whose contours the reader has confirmed, for `Action.ACCEPT`.

        Raises:
            ConflictError: if ``revision`` is no longer the latest.
        """
        with self._lock:
            loop = self.open(number)
            if revision != loop.decision.revision:
                raise ConflictError
            task = self._get_task(number)
            if task.pane and edits and edits.pane not in (None, task.pane):
                raise InputError(f"the batch names pane {task.pane} for this row, not pane {edits.pane}")
            decision = replace(
                self._build_decision(loop, action, edits or Edits(), confirmed), revision=revision
            )
            fitted = self._refit(loop, decision)
            saved = self.decisions.save(loop.content, decision, task.path, task.pane)
            logger.info("loop %d: saved %s as revision %d", number, action, saved.revision)
            self._update_history(loop, action)
            return self._cache_loop(replace(fitted, decision=saved))

    def _fit_waiting_loops(self, stop: threading.Event) -> None:
        for number, item in enumerate(self.work.items):
            if item.loop_status.status == "waiting" and not stop.is_set():
                with suppress(InputError):
                    loop_status = self.load_loop(number).loop_status
                    with self._lock:
                        if item.loop_status.status == "waiting":
                            self.work.update(number, loop_status)

    @contextmanager
    def fit_in_background(self) -> Iterator[None]:
        """Fit the waiting loops in a thread, until the context exits."""
        thread = threading.Thread(target=self._fit_waiting_loops, args=(stop := threading.Event(),))
        thread.start()
        try:
            yield
        finally:
            stop.set()
            thread.join()
