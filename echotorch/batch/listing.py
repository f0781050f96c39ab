"""Listing the inputs of a directory tree, a zip or a manifest."""

import os
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path

from echotorch.batch.job import FailureCode, Task, compute_digest
from echotorch.batch.manifest import read_manifest
from echotorch.core.errors import InputError
from echotorch.datasets.batch_layout import LOOP_OUTPUT_DIRECTORY
from echotorch.datasets.discovery import DiscoveredInput, discover_inputs, pair_stills
from echotorch.io import decisions
from echotorch.io.archives import exists_on_disk_or_in_archive
from echotorch.io.discovery import resolve_single_input


def is_manifest(source: Path) -> bool:
    """Return whether ``source`` is neither a directory nor a zip."""
    return not source.is_dir() and source.suffix.lower() != ".zip"


def _apply_pairing(task: Task, discovered: DiscoveredInput) -> Task:
    """Return ``task`` with the ES still or the skip reason of ``discovered``."""
    if task.failure:
        return task
    failure = (FailureCode.NOT_A_LOOP, discovered.skip_reason) if discovered.skip_reason else None
    return task._replace(es_still=discovered.es_still, failure=failure)


def _iter_directory_tasks(root: str, template: Task) -> Iterator[Task]:
    """Yield a task per input in the directory or zip ``root``, with the other fields of ``template``."""
    for discovered in discover_inputs(root):
        name = f"{template.name.rstrip('/')}/{discovered.path[len(root) :].lstrip('/')}".rstrip("/")
        name = name if template.name else name[1:] or "."
        key = compute_digest(name, *filter(None, [template.key]))
        yield _apply_pairing(
            template._replace(key=key, name=name, path=discovered.path, is_discovered=True), discovered
        )


def _iter_manifest_tasks(manifest: Path, output: Path, defaults: Task) -> Iterator[Task]:
    """Yield the manifest's tasks. A directory or zip resolves to its only loop, or else to all its inputs."""
    for task in read_manifest(manifest, defaults):
        for path in () if task.failure else filter(None, [task.path, task.corrections_path]):
            if os.path.realpath(path).startswith(f"{output / LOOP_OUTPUT_DIRECTORY}{os.sep}"):
                raise InputError(
                    f"{manifest}: {path} is in a directory which the run writes: copy it elsewhere"
                )
        if task.failure or not (task.path.lower().endswith(".zip") or os.path.isdir(task.path)):  # noqa: PTH112
            yield _apply_pairing(
                task, pair_stills(task.path, lambda path: exists_on_disk_or_in_archive(Path(path)))
            )
            continue
        try:
            yield task._replace(path=str(resolve_single_input(Path(task.path))[0]))
        except (InputError, OSError):
            yield from list(_iter_directory_tasks(task.path, task)) or [task]


def list_inputs(source: Path, output: Path, defaults: Task, study_folders: bool = False) -> Iterator[Task]:
    """Yield a task for each input.

    Args:
        source: the resolved path of a directory, a zip or a manifest.
        output: the resolved output directory.
        defaults: the view, spacing and pane for inputs to which a manifest gives none.
        study_folders: whether an input without a study label takes its directory's name.
    """
    tasks = (
        _iter_manifest_tasks(source, output, defaults)
        if is_manifest(source)
        else _iter_directory_tasks(str(source), defaults)
    )
    root = (source.parent if is_manifest(source) else source).name
    for task in tasks:
        if study_folders and not task.study:
            task = task._replace(study=task.name.replace("\\", "/").rstrip("/").rpartition("/")[0] or root)
        yield task


def add_decision_path(task: Task, store: decisions.Decisions) -> Task:
    """Return ``task`` with the path of its decision in ``store``, if there is one."""
    with suppress(InputError):  # the decoder reports an unreadable input
        if not task.failure and (file := store.locate(*task.paths, pane=task.pane)):
            return task._replace(decision_path=str(file.absolute()))
    return task
