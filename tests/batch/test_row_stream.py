"""Writing the tables while the run is in progress."""

from itertools import pairwise
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import echotorch as et
from echotorch.batch import row_stream
from echotorch.batch.database import open_database
from echotorch.batch.job import Outcome, RunSettings, Task
from echotorch.batch.row_stream import ScatteredStudyError, iter_completed_rows


@settings(max_examples=60)
@given(st.lists(st.sampled_from(["", "", *"abcdef"]), min_size=1, max_size=20), st.randoms())
def test_streamed_rows_are_grouped_by_study_or_rejected(identities, random):
    studies = {}
    for index, identity in enumerate(identities):
        studies.setdefault(identity or index, []).append(index)
    is_scattered = any(b - a > 4 for indices in studies.values() for a, b in pairwise(indices))
    expected = [(indices[0] + 1, str(index)) for indices in studies.values() for index in indices]

    def record_in_random_order():
        for index in random.sample(range(len(identities)), len(identities)):
            yield database.record_outcomes({str(index): Outcome("declined", identity=identities[index])})

    with (
        TemporaryDirectory() as directory,
        open_database(Path(directory)) as database,
        patch.object(row_stream, "MAX_STUDY_GAP", 4),
    ):
        tasks = [(Task(str(index), "", ""), "stamp") for index in range(len(identities))]
        database.register_inputs(tasks, RunSettings(None, {}, False))
        database.plan_pending(lambda key: True)
        rows = iter_completed_rows(database, chunks := record_in_random_order())
        if is_scattered:
            with pytest.raises(ScatteredStudyError):
                list(rows)
            list(chunks)
        else:
            assert [(first, task.key) for first, task, _ in rows] == expected
        assert [(first, task.key) for first, task, _ in database.iter_rows()] == expected


@pytest.mark.parametrize("study_count", [20, 50])
def test_tables_written_during_the_run_equal_those_written_after_it(
    tmp_path, dispatched_tasks, monkeypatch, study_count
):
    """With 20 studies, each one's inputs are too far apart for streaming."""
    monkeypatch.setattr(row_stream, "MAX_STUDY_GAP", 4)
    (tmp_path / "loop").write_bytes(b"x" * 50)
    lines = (f"loop,s{index % study_count},0.{index + 1:02}\n" for index in range(50))
    (manifest := tmp_path / "list.csv").write_text("path,study,spacing\n" + "".join(lines))
    contents = []
    for reused in 0, 50:
        assert et.run_batch(manifest, tmp_path / "out").reused == reused
        contents.append({file.name: file.read_bytes() for file in (tmp_path / "out").glob("*.csv")})
    assert contents[0] == contents[1]
    assert contents[0]["studies.csv"].count(b"\n") == 1 + study_count
    assert not list((tmp_path / "out").glob(".*"))
