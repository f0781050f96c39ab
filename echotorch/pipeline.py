"""The one path from a loop's files to its measures, for ``segment``, ``analyze``, ``batch`` and ``review``.

Importing this module does not import torch, because a batch's decoder processes call `read_loop`.
"""

import logging
import time
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, NamedTuple, Unpack

from echotorch.core.cine import Cine
from echotorch.core.views import View
from echotorch.datasets.camus_stills import read_loop_or_stills
from echotorch.datasets.study import Source
from echotorch.io.cine_reader import read_cine
from echotorch.io.contours import Tracing
from echotorch.io.decisions import Decision
from echotorch.io.reader_utils import PathArgument

if TYPE_CHECKING:
    from echotorch.clinical.loop import Loop
    from echotorch.segmentation.model import Model, Options
    from echotorch.segmentation.result import Segmentation

logger = logging.getLogger(__name__)


@dataclass(frozen=True, eq=False)
class LoopRequest:
    """One loop, and the settings that apply to it alone.

    Attributes:
        source: the input file, and the view that its name suggests.
        cine: the decoded loop. If ``None``, `run_pipeline` reads it with the next six fields.
        es_still: the ES still, if ``source`` is the ED still of a pair.
        spacing: pixel size in mm, overriding the file's.
        frames: the range of frames to read; by default all.
        small_animal: as for `read_cine`.
        ed: the declared end-diastolic frame.
        es: the declared end-systolic frame.
        view: the view that the user named, or ``None`` to recognise it.
        pane: the pane of a split screen, from 1.
        corrections_path: a file of contours or label masks that the fit must meet.
        decision: a reader's decision, which overrides ``view``, ``pane`` and the options.
    """

    source: Source
    cine: Cine | None = None
    es_still: str | None = None
    spacing: float | tuple[float, float] | None = None
    frames: slice | None = None
    small_animal: bool = False
    ed: int | None = None
    es: int | None = None
    view: View | None = None
    pane: int | None = None
    corrections_path: PathArgument | None = None
    decision: Decision | None = None

    @property
    def named_view(self) -> View | None:
        """The view of the decision or, if that has none, ``view``."""
        return (self.decision and self.decision.view) or self.view


class PipelineOutput(NamedTuple):
    """The result for one `LoopRequest`.

    Attributes:
        segmentation: the fit, with the corrections and the decision applied.
        loop: the cine and that fit for reports and tables, which also decline an uncertain view.
            It computes the regional measures on first use.
    """

    segmentation: "Segmentation"
    loop: "Loop"


def read_loop(request: LoopRequest) -> Cine:
    """Return ``request.cine``, or else decode the request's files and declare its ED and ES frames."""
    if request.cine is not None:
        return request.cine
    start_time = time.perf_counter()
    path = request.source.path
    if request.es_still is None:
        cine = read_cine(
            path, spacing=request.spacing, frames=request.frames, small_animal=request.small_animal
        )
    else:
        cine = read_loop_or_stills(str(path), request.es_still, request.spacing, request.small_animal)
    if request.ed is not None or request.es is not None:
        cine = replace(cine, ed=request.ed, es=request.es)
    logger.debug("read frames of shape %s in %.3f s", cine.frames.shape, time.perf_counter() - start_time)
    return cine


def load_corrections(model: "Model", request: LoopRequest, options: "Options") -> list[Tracing]:
    """Return the tracings in ``request.corrections_path``.

    The file is not opened for a rejected loop: no correction can give that loop a value, so a missing or
    damaged file must not turn the rejection into a failure.

    Args:
        model: fits the loop if the file holds label masks, to find the frames that were painted.
        request: the loop.
        options: for that fit.
    """
    from echotorch.segmentation.corrected_masks import read_corrections

    if not request.corrections_path or (request.decision and request.decision.rejected):
        return []
    options = options | {"pane": request.pane}
    return read_corrections(
        request.corrections_path, model, read_loop(request), request.named_view, **options
    )


def group_requests(requests: Sequence[LoopRequest]) -> list[list[int]]:
    """Return the indices of ``requests``, grouped into one call of `Model.segment` each.

    Loops with the same pane share a call. A loop with a decision or corrections has its own.
    """
    groups = defaultdict(list)
    for index, request in enumerate(requests):
        is_steered = request.decision is not None or bool(request.corrections_path)
        groups[index if is_steered else None, request.pane].append(index)
    return list(groups.values())


def _segment_group(
    model: "Model", requests: Sequence[LoopRequest], options: "Options"
) -> list["Segmentation"]:
    """Segment the decoded loops of one group from `group_requests`."""
    from echotorch.segmentation.reviewed import segment_reviewed

    first, cines = requests[0], [read_loop(request) for request in requests]
    options = options | {"pane": first.pane}
    if first.decision is None and not first.corrections_path:
        return model.segment(cines, [request.view for request in requests], **options)
    if corrections := load_corrections(model, first, options):
        options["corrections"] = corrections
    return [segment_reviewed(model, cines[0], first.decision, first.view, **options)]


def run_pipeline(
    model: "Model", requests: Sequence[LoopRequest], **options: Unpack["Options"]
) -> list[PipelineOutput]:
    """Read loops, apply their corrections and decisions, segment them in batches, and measure them.

    A rejected loop is fitted without its corrections file, and is declined with `Reason.REJECTED`.

    Args:
        model: the segmentation model.
        requests: the loops, decoded or not.
        options: as for `Model.segment`, for every loop. Each request has its own pane and corrections.

    Returns:
        One output for each request, in order.

    Raises:
        InputError: if a loop cannot be read, or its pane, corrections or decision cannot be applied.
    """
    from echotorch.clinical.loop import Loop

    requests = [
        request if request.cine else replace(request, cine=read_loop(request)) for request in requests
    ]
    outputs: dict[int, PipelineOutput] = {}
    for indices in group_requests(requests):
        start_time = time.perf_counter()
        results = _segment_group(model, [requests[index] for index in indices], options)
        logger.info("segmented a batch of %d in %.3f s", len(indices), time.perf_counter() - start_time)
        for index, result in zip(indices, results, strict=True):
            request = requests[index]
            loop = Loop.from_source(read_loop(request), result, model, request.source, request.named_view)
            outputs[index] = PipelineOutput(result, loop)
            reason_codes = ", ".join(result.reason_codes) or "none"
            logger.debug("view %s, review %s, reason codes: %s", result.view, result.review, reason_codes)
    return [outputs[index] for index in range(len(requests))]
