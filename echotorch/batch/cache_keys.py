"""Cache keys, which change when an input's files or the run's settings change."""

import os
import secrets
import stat
from contextlib import suppress
from functools import lru_cache
from pathlib import Path

from echotorch.batch.job import FailureCode, Task, compute_digest
from echotorch.core.errors import InputError
from echotorch.io.archives import is_member
from echotorch.io.discovery import list_backing_files
from echotorch.io.fingerprints import list_data_files


@lru_cache(64)
def _list_camus_info_files(directory: Path, change_time: int) -> list[Path]:
    """Return the files that declare ED and ES. ``change_time`` only invalidates the cache."""
    return sorted(directory.glob("[iI][nN][fF][oO]_*.[cC][fF][gG]"))


def _list_companion_files(path: str) -> list[Path]:
    """Return the other files that reading ``path`` opens."""
    name = path.rpartition(os.sep)[2].lower()
    files: list[Path] = []
    if ("sequence" in name or name.endswith((".mhd", ".nhdr"))) and is_member(Path(path)):
        return files  # they are in the same zip
    if "sequence" in name:
        directory = Path(path).parent
        files += _list_camus_info_files(directory, directory.stat().st_ctime_ns)
    if name.endswith((".mhd", ".nhdr")):
        files += list_data_files(Path(path))
    return files


def _get_file_statuses(path: str) -> list[os.stat_result]:
    """Return the status of a regular file, the common case; or else of its zip or its frame files."""
    with suppress(OSError):
        if stat.S_ISREG((status := os.stat(path)).st_mode):  # noqa: PTH116
            return [status]
    return [file.stat() for file in list_backing_files(Path(path))]


def compute_cache_key(task: Task, settings_digest: str) -> tuple[Task, str]:
    """Return ``task`` with any failure that its files reveal, and its key under ``settings_digest``."""
    if task.failure:
        return task, compute_digest(task.failure[1])
    try:
        statuses = [status for path in task.paths for status in _get_file_statuses(path)]
    except OSError as error:
        return compute_cache_key(
            task._replace(failure=(FailureCode.UNREADABLE, error.strerror or "it cannot be read")),
            settings_digest,
        )
    if not all(stat.S_ISREG(status.st_mode) for status in statuses):
        failure = "it is not a file" + (
            ", or is a directory that cannot be listed" if task.is_discovered else ""
        )
        return compute_cache_key(task._replace(failure=(FailureCode.UNREADABLE, failure)), settings_digest)
    try:
        review_paths = [*filter(None, [task.corrections_path, task.decision_path])]
        statuses += [Path(path).stat() for path in review_paths]
        statuses += [
            file.stat() for path in (*task.paths, *review_paths) for file in _list_companion_files(path)
        ]
    except (InputError, OSError, ValueError):  # a random key: an input with unknown files is always redone
        return task, secrets.token_hex()
    # Copying can preserve mtime, but not ctime.
    times = [(status.st_size, status.st_mtime_ns, status.st_ctime_ns) for status in statuses]
    return task, compute_digest(
        settings_digest, task.path, task.view, task.spacing, task.is_discovered, times, task.pane
    )
