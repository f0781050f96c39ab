"""The rows of the tables while a run is in progress, so that writing them overlaps the workers' work."""

from collections import OrderedDict
from collections.abc import Iterable, Iterator
from itertools import chain

from echotorch.batch.database import ResultDatabase
from echotorch.batch.job import Outcome, Task

MAX_STUDY_GAP = 64  # inputs after a study's last one, beyond which the study is assumed to be complete


class ScatteredStudyError(Exception):
    """An input belongs to a study whose rows have been yielded already."""


def iter_completed_rows(
    database: ResultDatabase, recorded_chunks: Iterable[object]
) -> Iterator[tuple[int, Task, Outcome]]:
    """Yield the rows of `ResultDatabase.iter_rows`, each study as soon as it seems to be complete.

    Args:
        database: the run's database.
        recorded_chunks: advances the run, and yields whenever it has recorded outcomes in ``database``.

    Raises:
        ScatteredStudyError: if two inputs of one study are over `MAX_STUDY_GAP` apart. The rows so far are
            then invalid, and ``recorded_chunks`` can be resumed.
    """
    open_studies = OrderedDict[int, list[tuple[int, Task, Outcome]]]()  # by their first input's number
    last_numbers: dict[int, int] = {}
    last_read = 0
    for _ in chain(recorded_chunks, [None]):
        for number, first, task, outcome in database.read_finished_prefix(last_read):
            if first != number and number - last_numbers.get(first, -MAX_STUDY_GAP) > MAX_STUDY_GAP:
                raise ScatteredStudyError
            open_studies.setdefault(first, []).append((first, task, outcome))
            last_numbers[first] = last_read = number
            while number - last_numbers[oldest := next(iter(open_studies))] > MAX_STUDY_GAP:
                del last_numbers[oldest]
                yield from open_studies.pop(oldest)
    yield from chain.from_iterable(open_studies.values())
