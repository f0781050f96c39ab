"""The SQLite database of a run's inputs and results. Writes are atomic, and one run holds an exclusive lock.

The ``stamp`` columns hold each input's cache key.
"""

import json
import logging
import sqlite3
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import closing, contextmanager
from pathlib import Path
from unicodedata import normalize

from echotorch.batch.job import IDENTITY_WITHOUT_UID, Outcome, RunSettings, Task
from echotorch.batch.serialization import (
    decode_outcome,
    decode_settings,
    decode_task,
    decode_version_1_outcome,
    encode_outcome,
    encode_settings,
    encode_task,
)
from echotorch.core.errors import InputError, OutputError
from echotorch.datasets.batch_layout import DATABASE_FILE_NAME

logger = logging.getLogger(__name__)

FORMAT_VERSION = 2
_TASKS_PER_QUERY = 256
_MAX_INPUT_NUMBER = 2**63 - 1
_SCHEMA = """
PRAGMA journal_mode = WAL;
PRAGMA synchronous = NORMAL;
PRAGMA cache_size = -65536;
BEGIN EXCLUSIVE;
CREATE TABLE IF NOT EXISTS results (
    key TEXT UNIQUE, stamp TEXT, retry INT, fitted INT, study TEXT, outcome TEXT
);
CREATE TABLE IF NOT EXISTS settings (settings TEXT);
CREATE TABLE IF NOT EXISTS inputs (
    number INTEGER PRIMARY KEY, key TEXT UNIQUE, stamp TEXT, label TEXT, task TEXT
);
CREATE TEMP TABLE pending (number INTEGER PRIMARY KEY, stale INT);
COMMIT;
PRAGMA temp.cache_size = -65536;
"""


def _convert_version_1_outcome(text: str) -> str:
    return encode_outcome(decode_version_1_outcome(text))


def _migrate_version_1(connection: sqlite3.Connection) -> None:
    """Convert every row, and mark every loop for retry: version 1 lacks the values for the study tables."""
    connection.create_function("from_version_1", 1, _convert_version_1_outcome)
    connection.create_function("get_item", 2, lambda text, index: json.loads(text)[index])
    is_other = "get_item(outcome, 2) = 'other'"
    connection.execute(
        f"UPDATE results SET outcome = from_version_1(outcome), retry = NOT {is_other},"
        f" study = CASE WHEN {is_other} THEN '' ELSE nullif(get_item(outcome, 14), '') END"
    )


def _normalize_label(task: Task) -> str | None:
    """Return the task's study label in one form of white space and accents, or ``None`` if it has none."""
    return f"label {' '.join(normalize('NFC', task.study).split())}" if task.study else None


def _get_study_identity(outcome: Outcome) -> str | None:
    """Return the identity that groups ``outcome`` with others: ``None`` if unknown, empty if not a loop."""
    if outcome.kind == "other":
        return ""
    return None if outcome.identity in ("", IDENTITY_WITHOUT_UID) else outcome.identity


class ResultDatabase:
    """The results of all runs into one directory, with the last run's settings and inputs."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection

    def register_inputs(self, inputs: Iterable[tuple[Task, str]], settings: RunSettings) -> int:
        """Replace the stored inputs and settings, unless ``inputs`` is empty.

        Args:
            inputs: each task with its cache key. A repeated task is stored once.
            settings: the run's settings.

        Returns:
            The number of distinct inputs.
        """
        rows = (
            (task.key, cache_key, _normalize_label(task), encode_task(task)) for task, cache_key in inputs
        )
        with self._connection as connection:
            connection.execute("DELETE FROM inputs")
            connection.execute("DELETE FROM settings")
            connection.execute("INSERT INTO settings VALUES (?)", [encode_settings(settings)])
            count = connection.executemany(
                "INSERT OR IGNORE INTO inputs VALUES (NULL, ?, ?, ?, ?)", rows
            ).rowcount
            if count < 1:
                connection.rollback()
        return max(count, 0)

    def read_settings(self) -> RunSettings:
        """Return the settings of the last run."""
        if not (row := self._connection.execute("SELECT settings FROM settings").fetchone()):
            raise InputError("no run of this release has listed its inputs here: run the batch again")
        return decode_settings(row[0])

    def plan_pending(self, has_files: Callable[[str], bool]) -> int:
        """Delete the results of removed inputs, and return the number of inputs that need processing.

        Args:
            has_files: returns whether the fitted loop with a given key has all its requested output files.
        """
        self._connection.create_function("has_files", 1, has_files)
        with self._connection as connection:
            connection.execute("DELETE FROM results WHERE key NOT IN (SELECT key FROM inputs)")
            return connection.execute(
                "INSERT INTO pending SELECT number, results.stamp IS NOT inputs.stamp"
                " FROM inputs LEFT JOIN results USING (key)"
                " WHERE results.stamp IS NOT inputs.stamp OR retry OR (fitted AND NOT has_files(key))"
            ).rowcount

    def iter_pending(self) -> Iterator[tuple[Task, bool]]:
        """Yield each pending task, and whether its files are stale. A stale result is deleted first."""
        last_number = 0
        while page := self._connection.execute(
            "SELECT number, key, task, stale FROM pending JOIN inputs USING (number)"
            " WHERE number > ? ORDER BY number LIMIT ?",
            (last_number, _TASKS_PER_QUERY),
        ).fetchall():
            with self._connection as connection:
                connection.executemany(
                    "DELETE FROM results WHERE key = ?", [row[1:2] for row in page if row[3]]
                )
            last_number = page[-1][0]
            yield from ((decode_task(task), is_stale) for *_, task, is_stale in page)

    def record_outcomes(self, outcomes: Mapping[str, Outcome]) -> None:
        """Store ``outcomes``, by task key, in one transaction."""
        rows = (
            (
                outcome.is_retryable,
                "frames" in outcome.values,
                _get_study_identity(outcome),
                encode_outcome(outcome),
                key,
            )
            for key, outcome in outcomes.items()
        )
        with self._connection as connection:
            connection.executemany(
                "INSERT OR REPLACE INTO results SELECT key, stamp, ?, ?, ?, ? FROM inputs WHERE key = ?", rows
            )
            connection.executemany(
                "DELETE FROM pending WHERE number = (SELECT number FROM inputs WHERE key = ?)",
                ((key,) for key in outcomes),
            )

    def _select_rows(self, after: int, before: int, order: str) -> Iterator[tuple[int, int, Task, Outcome]]:
        """Yield (number, first number of its study, task, outcome) for finished inputs in an open range."""
        # No window function or iif(): Python links to the system's SQLite, which may predate them.
        study = "CASE WHEN study IS '' THEN number ELSE coalesce(label, study, number) END"
        finished = "inputs JOIN results USING (key, stamp) WHERE number > ? AND number < ?"
        with self._connection as connection:
            connection.execute("CREATE TEMP TABLE IF NOT EXISTS studies (name PRIMARY KEY, first INT)")
            connection.execute(
                f"INSERT OR IGNORE INTO studies SELECT {study}, min(number) FROM {finished} GROUP BY 1",
                (after, before),
            )
        for number, first, task, outcome in self._connection.execute(
            f"SELECT number, (SELECT first FROM studies WHERE name = {study}) AS first, task, outcome"
            f" FROM {finished} ORDER BY {order}",
            (after, before),
        ):
            yield number, first, decode_task(task), decode_outcome(outcome)

    def read_finished_prefix(self, after: int) -> Iterator[tuple[int, int, Task, Outcome]]:
        """Yield the inputs from number ``after + 1`` up to the first pending one, as `_select_rows` does."""
        (first_pending,) = self._connection.execute("SELECT min(number) FROM pending").fetchone()
        return self._select_rows(after, first_pending or _MAX_INPUT_NUMBER, "number")

    def iter_rows(self) -> Iterator[tuple[int, Task, Outcome]]:
        """Yield (first number of its study, task, outcome) in input order, with each study contiguous."""
        return (row[1:] for row in self._select_rows(0, _MAX_INPUT_NUMBER, "first, number"))


@contextmanager
def _connect_exclusively(directory: Path) -> Iterator[tuple[sqlite3.Connection, int]]:
    """Yield the connection, which is locked from its first read on, and the format version."""
    path = directory / DATABASE_FILE_NAME
    try:
        with closing(sqlite3.connect(path, timeout=0)) as connection:
            # Set first, so that the write-ahead log needs no shared memory, which network file systems lack.
            connection.execute("PRAGMA locking_mode = EXCLUSIVE")
            if (version := connection.execute("PRAGMA user_version").fetchone()[0]) > FORMAT_VERSION:
                raise OutputError(
                    f"{path}: it has format version {version}; this echotorch reads up to {FORMAT_VERSION}"
                )
            yield connection, version
    except sqlite3.DatabaseError as error:
        if error.sqlite_errorcode & 0xFF == sqlite3.SQLITE_BUSY:
            raise OutputError(f"{directory}: another run is writing to it") from None
        raise OutputError(f"{path}: cannot be read or written: {error}") from error


@contextmanager
def open_database(
    directory: Path, before_migrating: Callable[[], None] = lambda: None
) -> Iterator[ResultDatabase]:
    """Open the database in ``directory`` exclusively, and migrate version 1 in one transaction.

    Args:
        directory: the run's output directory.
        before_migrating: called before a migration; it may raise to prevent it.
    """
    with _connect_exclusively(directory) as (connection, version):
        if version == 1:
            before_migrating()
            logger.info("migrating the database from version 1 to version %d", FORMAT_VERSION)
        connection.executescript(_SCHEMA)
        with connection:
            if version == 1:
                _migrate_version_1(connection)
            connection.execute(f"PRAGMA user_version = {FORMAT_VERSION}")
        yield ResultDatabase(connection)


def read_run(directory: Path) -> tuple[RunSettings, list[tuple[Task, Outcome]]]:
    """Return the settings and the finished inputs of the last run into ``directory``, changing nothing."""
    if not (directory / DATABASE_FILE_NAME).is_file():
        raise InputError(f"{directory}: it is not the output directory of a batch")
    with _connect_exclusively(directory) as (connection, version):
        if version < FORMAT_VERSION:
            raise InputError(
                f"{directory}: an earlier release kept no list of its inputs: run the batch again"
            )
        database = ResultDatabase(connection)
        return database.read_settings(), [(task, outcome) for _, task, outcome in database.iter_rows()]
