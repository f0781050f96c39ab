"""Creating a review session from the command's arguments."""

from collections.abc import Sequence
from pathlib import Path

from echotorch.batch.database import read_run
from echotorch.batch.job import Spacing
from echotorch.core.errors import InputError
from echotorch.core.views import parse_view
from echotorch.datasets.batch_layout import DATABASE_FILE_NAME
from echotorch.io.decisions import DECISION_DIRECTORY_NAME, Decisions
from echotorch.review.session import ReviewSession
from echotorch.review.worklist import build_batch_worklist, build_input_worklist
from echotorch.segmentation.model import Options
from echotorch.segmentation.storage import load_model


def is_batch_output(inputs: Sequence[Path]) -> bool:
    """Return whether ``inputs`` is a single batch output directory."""
    return len(inputs) == 1 and (inputs[0] / DATABASE_FILE_NAME).is_file()


def open_session(
    inputs: Sequence[Path],
    decisions: Path | None = None,
    view: str | None = None,
    spacing: Spacing = None,
    small_animal: bool = False,
    model: Path | None = None,
    device: str | None = None,
) -> ReviewSession:
    """Open a review session.

    Args:
        inputs: a batch output directory, whose run's settings then apply; or loops, directories and zips.
        decisions: the directory to save to. By default ``decisions``, in the batch's or current directory.
        view: the view of every loop. Not allowed for a batch, nor are ``spacing`` and ``small_animal``.
        spacing: pixel size in mm, overriding the files'.
        small_animal: as for `read_cine`.
        model: a model file, overriding the batch's or the bundled one.
        device: as for `load_model`.
    """
    if is_batch_output(inputs):
        if view or spacing or small_animal:
            raise InputError(
                "a review uses the batch's settings: give --view, --spacing or --small-animal to the batch"
            )
        settings, rows = read_run(inputs[0])
        default_directory = inputs[0] / DECISION_DIRECTORY_NAME
        if not default_directory.is_dir():  # the run may have applied decisions from another directory
            applied_directories = (Path(task.decision_path).parent for task, _ in rows if task.decision_path)
            default_directory = next(applied_directories, default_directory)
        decision_store = Decisions(decisions or default_directory)
        worklist = build_batch_worklist(rows, decision_store)
        loaded_model, options = load_model(model or settings.model_path, device), settings.options
        small_animal = settings.small_animal
    else:
        decision_store = Decisions(decisions or Path(DECISION_DIRECTORY_NAME))
        worklist = build_input_worklist(inputs, parse_view(view) if view else None, spacing)
        loaded_model, options = load_model(model, device), Options()
    if not worklist.items:
        raise InputError(f"{inputs[0]}: it holds no loop")
    return ReviewSession(worklist, decision_store, loaded_model, options, small_animal)
