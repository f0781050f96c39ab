"""A complete batch run: list the inputs, dispatch the tasks, record the outcomes and write the tables."""

import logging
import math
import os
from collections.abc import Callable, Generator, Iterator, Sequence
from contextlib import closing, suppress
from dataclasses import dataclass
from functools import partial
from importlib.metadata import version
from pathlib import Path

from echotorch.batch import optional_outputs
from echotorch.batch.cache_keys import compute_cache_key
from echotorch.batch.database import ResultDatabase, open_database
from echotorch.batch.job import Job, Outcomes, RunSettings, Spacing, Task, compute_digest
from echotorch.batch.listing import add_decision_path, is_manifest, list_inputs
from echotorch.batch.manifest import find_unused_columns
from echotorch.batch.pool import run_tasks, start_local_pool
from echotorch.batch.ray_backend import start_ray_pool
from echotorch.batch.row_stream import ScatteredStudyError, iter_completed_rows
from echotorch.batch.summary import BatchSummary
from echotorch.batch.table import write_tables
from echotorch.core.cine import validate_spacing
from echotorch.core.devices import resolve_device
from echotorch.core.errors import InputError, OutputError
from echotorch.core.progress import Progress, iter_without_progress
from echotorch.core.views import parse_view
from echotorch.datasets.batch_layout import (
    COHORT_FILE_NAMES,
    DATABASE_FILE_NAME,
    LOOP_OUTPUT_DIRECTORY,
    OUTPUT_FILE_NAMES,
    RESERVED_NAMES,
    RESULTS_FILE_NAME,
    STUDIES_FILE_NAME,
    SUMMARY_FILE_NAME,
)
from echotorch.io.decisions import Decisions
from echotorch.io.reader_utils import PathArgument, prefix_errors_with_path
from echotorch.segmentation.model import Options
from echotorch.segmentation.settings import Algorithm, Warp
from echotorch.segmentation.storage import BUNDLED_MODEL_PATH, load_model

logger = logging.getLogger(__name__)


@dataclass(frozen=True)
class BatchRun:
    """The output files and row counts of a finished run.

    Attributes:
        table: the CSV file with a row for every input.
        studies: the CSV file with a row for each study and stage.
        page: the HTML summary.
        measured: the number of measured loops.
        declined: the number of loops whose measures are not reliable.
        failed: the number of inputs that could not be read or fitted.
        other: the number of label files, indexes and files that are not images.
        biplane: the number of measured biplane rows.
        reused: the number of inputs that an earlier run had finished.
        stages: the number of measured rows in ``studies``.
        unused_columns: the manifest's columns that the run ignored.
    """

    table: Path
    studies: Path
    page: Path
    measured: int
    declined: int
    failed: int
    other: int
    biplane: int
    reused: int
    stages: int
    unused_columns: tuple[str, ...]


def _check_not_existing(output: Path, names: Sequence[str]) -> None:
    for name in names:
        if os.path.lexists(output / name):
            raise OutputError(f"{output / name}: is not from a batch run, and would be overwritten")


def _prepare_output_directory(source: Path, output: Path) -> None:
    """Create ``output``, unless the run would overwrite ``source`` or files that no run wrote."""
    with prefix_errors_with_path(source):
        source.stat()
    if any(source.resolve().is_relative_to(output / name) for name in RESERVED_NAMES):
        raise OutputError(f"{source}: is among the run's own files, and would be overwritten")
    if not os.path.lexists(output / DATABASE_FILE_NAME):
        _check_not_existing(output, (*OUTPUT_FILE_NAMES, LOOP_OUTPUT_DIRECTORY))
    output.mkdir(parents=True, exist_ok=True)


def _iter_pending_tasks(database: ResultDatabase, job: Job) -> Iterator[Task]:
    for task, is_stale in database.iter_pending():
        optional_outputs.clear_outputs(job.output / optional_outputs.get_loop_directory(task.key), is_stale)
        yield task


def _record_chunks(
    database: ResultDatabase, chunks: Iterator[Outcomes], steps: Iterator[int]
) -> Generator[None, None, None]:
    """Record each chunk, advance the progress ``steps`` by its size, and yield."""
    next(steps)  # shows the progress bar
    for chunk in chunks:
        database.record_outcomes(chunk)
        for key, outcome in chunk.items():
            logger.debug("task %s: %s %s", key, outcome.status, " ".join(outcome.reason_codes))
            next(steps, None)
        yield


def _finish_run(
    database: ResultDatabase, recorded_chunks: Iterator[None], write_output: Callable[..., BatchSummary]
) -> BatchSummary:
    """Exhaust ``recorded_chunks``, and write the tables: concurrently if the input order allows it."""
    with suppress(ScatteredStudyError):
        return write_output(iter_completed_rows(database, recorded_chunks))
    for _ in recorded_chunks:
        pass
    return write_output(database.iter_rows())


def run_batch(
    inputs: PathArgument,
    output: PathArgument,
    *,
    model: PathArgument | None = None,
    view: str | None = None,
    spacing: Spacing = None,
    pane: int | None = None,
    small_animal: bool = False,
    study_folders: bool = False,
    decisions: PathArgument | None = None,
    mirrored: bool | None = None,
    apex_down: bool | None = None,
    algorithm: Algorithm = "inverse",
    warp: Warp = "motion",
    whole_cycle: bool = True,
    speckle: bool = True,
    masks: bool = False,
    overlays: bool = False,
    reports: bool = False,
    device: str | None = None,
    workers: int | None = None,
    memory: float | None = None,
    timeout: float = 300,
    ray: str | None = None,
    progress: Progress = iter_without_progress,
) -> BatchRun:
    """Measure every loop of a data set, or those that an earlier run into ``output`` has not.

    Args:
        inputs: a directory or a zip, searched recursively, or a CSV manifest with the column ``path``.
        output: the directory for the tables, and for the database from which a run resumes.
        model: a model file. By default the bundled model is used.
        view: the view of the loops to which a manifest gives none.
        spacing: the pixel size in mm of those to which it gives none.
        pane: the pane of those to which it gives none.
        small_animal: as for `read_cine`.
        study_folders: whether the loops of each directory are one study, named after the directory.
        decisions: the directory of a reader's decisions, by default ``decisions`` in ``output``.
        mirrored: as for `Model.segment`, as are the next five.
        masks: write each loop's masks and contours.
        overlays: write all that `write_results` does.
        reports: write each loop's report.
        device: ``cpu``, ``cuda`` for every GPU (the default where there is one), or ``cuda:N``.
        workers: by default one for each GPU, or else for each core.
        memory: the GB of loops that a worker may hold.
        timeout: the seconds that decoding one file may take.
        ray: a Ray cluster's address, ``auto``, or ``local`` to start one on loopback.
        progress: wraps each long iteration, to show progress.

    Returns:
        The paths of the tables, and how many inputs were measured, declined and failed.

    Examples:
        >>> import shutil
        >>> from pathlib import Path
        >>> Path("scans").mkdir()
        >>> _ = shutil.copy("loop.dcm", "scans")
        >>> run = et.run_batch("scans", "out", workers=1)
        >>> run.studies.name, run.failed
        ('studies.csv', 0)
    """
    for name, value in (("workers", workers), ("memory", memory), ("timeout", timeout)):
        if value is not None and not 0 < value <= 1e6:
            raise InputError(f"{name} must be above 0 and at most a million, not {value}")
    device = None if device is None else str(device)
    if not ray:
        resolve_device(device)
    elif device not in (None, "cpu", "cuda"):
        raise InputError(f"on a cluster the device is cpu or cuda, not {device!r}")
    validate_spacing(spacing)
    named_view = None if view is None else parse_view(view)
    options = Options(
        mirrored=mirrored,
        apex_down=apex_down,
        algorithm=algorithm,
        warp=warp,
        whole_cycle=whole_cycle,
        speckle=speckle,
    )
    # An empty call validates the model and the options before any work starts.
    load_model(model, "cpu").segment([], **options | Options(pane=pane))
    input_path, output_directory = Path(inputs), Path(os.path.realpath(output))
    # A manifest's paths are relative to the directory that lists it, even if it is a symbolic link.
    source = (
        Path(os.path.realpath(input_path))
        if input_path.is_dir()
        else input_path.parent.resolve() / input_path.name
    )
    requested = {"masks": masks, "overlays": overlays, "reports": reports}
    job = Job(
        model=Path(model or BUNDLED_MODEL_PATH).read_bytes(),
        release=version("echotorch"),
        options=options,
        output=output_directory,
        optional=frozenset(filter(requested.get, requested)),
        memory=None if memory is None else math.ceil(memory * 1e9),
        timeout=timeout,
        small_animal=small_animal,
    )
    decision_store = Decisions.for_run(decisions, output_directory)
    settings = RunSettings(None if model is None else os.path.realpath(model), options, small_animal)
    settings_digest = compute_digest(job.model, job.release, options, small_animal)
    defaults = Task("", "", "", view=named_view, spacing=spacing, pane=pane)
    start_pool = partial(start_ray_pool, ray) if ray else start_local_pool
    try:
        _prepare_output_directory(source, output_directory)
        unused = tuple(find_unused_columns(source)) if is_manifest(source) else ()
        # Version 1 wrote no cohort tables, so any beside its database belong to the user.
        check_cohort_files = partial(_check_not_existing, output_directory, COHORT_FILE_NAMES)
        with open_database(output_directory, check_cohort_files) as database:
            tasks = (
                add_decision_path(task, decision_store)
                for task in list_inputs(source, output_directory, defaults, study_folders)
            )
            keyed_tasks = (compute_cache_key(task, settings_digest) for task in tasks)
            input_count = database.register_inputs(keyed_tasks, settings)
            if not input_count:
                raise InputError(f"{input_path}: it holds no inputs")
            optional_outputs.clear_outputs(output_directory, is_stale=False)
            write_output = partial(write_tables, job=job, source=source, unused_columns=unused)
            pending_count = database.plan_pending(partial(optional_outputs.has_all_outputs, job))
            logger.info("%d of %d inputs need processing", pending_count, input_count)
            if pending_count:
                with start_pool(job, device, workers, pending_count) as pool:
                    chunks = run_tasks(pool, _iter_pending_tasks(database, job), pending_count)
                    recorded = _record_chunks(
                        database, chunks, iter(progress(range(pending_count), "Measuring"))
                    )
                    with closing(recorded):
                        counts = _finish_run(database, recorded, write_output).counts
            else:
                counts = write_output(database.iter_rows()).counts
    except OSError as error:
        raise OutputError(f"{error.filename or output}: {error.strerror or error}") from error
    return BatchRun(
        Path(output) / RESULTS_FILE_NAME,
        Path(output) / STUDIES_FILE_NAME,
        Path(output) / SUMMARY_FILE_NAME,
        measured=counts["loop", "measured"],
        declined=counts["loop", "declined"],
        failed=counts["loop", "failed"],
        other=counts["other", "declined"],
        biplane=counts["biplane", "measured"],
        reused=input_count - pending_count,
        stages=counts["stage", "measured"],
        unused_columns=unused,
    )
