"""Accepted loops as a data set for ``train --fine-tune`` and ``evaluate``."""

from collections import Counter
from dataclasses import replace
from pathlib import Path

import numpy as np

from echotorch.core.cine import Cine
from echotorch.core.errors import InputError, OutputError
from echotorch.core.progress import Progress, iter_without_progress
from echotorch.core.views import is_closed
from echotorch.io.atomic import translate_write_errors
from echotorch.io.contours import CONTOUR_NAMES, Tracing
from echotorch.io.datasets import LabelledLoop, write_labelled_loop
from echotorch.review.session import OpenLoop, ReviewSession
from echotorch.segmentation.reviewed import extract_tracings


def build_labelled_loop(loop: OpenLoop, patient: str) -> LabelledLoop:
    """Return ``loop`` in the standard orientation and without burnt-in text, as a loop of ``patient``.

    Each ED frame, ES frame and edited frame is labelled.
    """
    result, cine, beat = loop.result, loop.display.cine, loop.result.typical_beat
    assert beat is not None
    is_flipped = bool(result.mirrored), result.apex_down  # along x and y
    max_corner = np.array(result.size[::-1]) - 1
    flipped_axes = tuple(2 - axis for axis in (0, 1) if is_flipped[axis])
    frames = np.flip(cine.frames * loop.display.panel.visible_mask, flipped_axes)
    phase_frames = {frame for contraction in result.contractions for frame in contraction}
    labelled_frames = sorted(phase_frames | {tracing.frame for tracing in loop.decision.edits.frames})
    tracings = extract_tracings(result)

    def standardize_tracing(tracing: Tracing) -> Tracing:
        walls = [
            np.where(is_flipped, max_corner - wall, wall)
            for name in CONTOUR_NAMES
            if (wall := getattr(tracing, name)) is not None
        ]
        if result.mirrored:
            walls = [np.roll(wall[::-1], int(is_closed(result.view)), 0) for wall in walls]
        return Tracing(tracing.frame, *walls)

    redacted = Cine(frames, result.spacing, cine.times, cine.aspect, cine.r_waves, beat.ed, beat.es)
    redacted = replace(redacted, small_animal=cine.small_animal)
    labels = tuple(standardize_tracing(tracings[frame]) for frame in labelled_frames)
    return LabelledLoop(patient, result.view, redacted, tuple(labelled_frames), tracings=labels)


def export_dataset(
    session: ReviewSession, output_directory: Path, progress: Progress = iter_without_progress
) -> int:
    """Write each accepted loop of ``session`` into the empty ``output_directory``, and return their count.

    A study's directory is named by a prefix of its first loop's SHA-256. Each further loop of a view gets a
    directory with a numeric suffix.
    """
    with translate_write_errors(output_directory):
        if output_directory.exists() and any(output_directory.iterdir()):
            raise OutputError(
                f"{output_directory}: is not empty, and may hold loops that are no longer accepted"
            )
    directory_names: dict[str, str] = {}
    view_counts: Counter[tuple[str, str]] = Counter()
    written_fingerprints = set()
    for index in progress(range(len(session.work.items)), "Exporting"):
        item = session.work.items[index]
        if item.is_blocked or item.loop_status.status == "failed" or not _is_accepted(session, index):
            continue
        if (loop := session.load_loop(index)).result.reliable and loop.content not in written_fingerprints:
            key = directory_names.setdefault(item.patient, loop.content.sha256[:12]), loop.result.view
            view_counts[key] += 1
            suffix = f"-{view_counts[key]}" if view_counts[key] > 1 else ""
            write_labelled_loop(output_directory, build_labelled_loop(loop, key[0] + suffix))
            written_fingerprints.add(loop.content)
    if not written_fingerprints:
        raise InputError(f"{session.decisions.directory}: none of these loops is accepted in it")
    return len(written_fingerprints)


def _is_accepted(session: ReviewSession, index: int) -> bool:
    task = session.work.items[index].task
    decision = session.decisions.find(*task.paths, pane=task.pane)
    return decision is not None and decision.accepted is not None
