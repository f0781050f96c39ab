"""Resuming from the database, and the tables, with the workers mocked."""

import os
import re
import resource
import shutil
import sqlite3

import pytest

import echotorch as et
from echotorch.batch.optional_outputs import get_loop_directory
from echotorch.segmentation.storage import BUNDLED_MODEL_PATH


@pytest.fixture
def root(tmp_path):
    (directory := tmp_path / "in").mkdir()
    for size, name in enumerate(("a.dcm", "b.dcm", "c.dcm"), 1):
        (directory / name).write_bytes(b"x" * size)
    return directory


@pytest.fixture
def rerun_batch(root, dispatched_tasks):
    """A function that runs into a directory inside the inputs, and returns the processed inputs' names."""

    def run(**options):
        dispatched_tasks.clear()
        et.run_batch(root, root / "out", **options)
        return [task.name for task in dispatched_tasks]

    return run


def test_only_changed_inputs_are_reprocessed(root, rerun_batch, read_table):
    assert rerun_batch() == ["a.dcm", "b.dcm", "c.dcm"]
    first = (root / "out/results.csv").read_bytes()
    assert rerun_batch(workers=3, memory=1) == []
    assert (root / "out/results.csv").read_bytes() == first
    before = (root / "a.dcm").stat()
    (root / "a.dcm").write_bytes(b"y")
    os.utime(root / "a.dcm", ns=(before.st_atime_ns, before.st_mtime_ns))
    (root / "b.dcm").unlink()
    (root / "d.dcm").write_bytes(b"four")
    assert rerun_batch() == ["a.dcm", "d.dcm"]
    assert [(row["path"], row["ejection_fraction"]) for row in read_table(root / "out")] == [
        ("a.dcm", "1.00"),
        ("c.dcm", "3.00"),
        ("d.dcm", "4.00"),
    ]


@pytest.mark.parametrize(
    "setting", [{"view": "2ch"}, {"spacing": 0.3}, {"mirrored": True}, {"warp": "shape"}, {"speckle": False}]
)
def test_changed_setting_invalidates_results(rerun_batch, setting):
    assert [len(rerun_batch()), len(rerun_batch(**setting)), len(rerun_batch(**setting))] == [3, 3, 0]


def test_model_is_identified_by_content(rerun_batch, tmp_path):
    copy = shutil.copy(BUNDLED_MODEL_PATH, tmp_path / "model")
    assert [len(rerun_batch()), len(rerun_batch(model=copy))] == [3, 0]
    copy.write_bytes(copy.read_bytes()[:-1] + b"?")
    assert len(rerun_batch(model=copy)) == 3


def test_companion_files_are_part_of_cache_key(root, rerun_batch):
    (root / "p.mhd").write_text("NDims = 2\r\nElementDataFile = p.raw\r\n")
    for name in ("p.raw", "patient0001_2CH_half_sequence.nii.gz"):
        (root / name).touch()
    rerun_batch()
    (root / "p.raw").write_text("new")
    (root / "Info_2CH.cfg").write_text("ED: 1")
    assert rerun_batch() == ["Info_2CH.cfg", "p.mhd", "p.raw", "patient0001_2CH_half_sequence.nii.gz"]


def test_only_transient_failures_are_retried(root, rerun_batch):
    (root / "file-fails").touch()
    (root / "machine-fails").touch()
    rerun_batch()
    assert rerun_batch() == ["machine-fails"]


def test_optional_files_are_kept_until_stale(root, rerun_batch, dispatched_tasks):
    rerun_batch()
    directory = root / "out" / get_loop_directory(dispatched_tasks[0].key)
    directory.mkdir(parents=True)
    for name in ("masks.nii.gz", "contours.json", "mine.txt", ".0123456789ab.mp4"):
        (directory / name).touch()
    assert rerun_batch(masks=True) == ["b.dcm", "c.dcm"]
    assert rerun_batch() == []
    assert len(rerun_batch(reports=True)) == 3
    assert sorted(file.name for file in directory.iterdir()) == ["contours.json", "masks.nii.gz", "mine.txt"]
    rerun_batch(spacing=0.5)
    assert [file.name for file in directory.iterdir()] == ["mine.txt"]


def test_full_disk_loses_no_results(root, rerun_batch, read_table):
    for number in range(400):
        (root / f"n{number:03}").touch()
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (600_000, limits[1]))
    try:
        with pytest.raises(et.OutputError, match="cannot be read or written"):
            rerun_batch()
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert 0 < len(rerun_batch()) < 403
    assert [row["path"] for row in read_table(root / "out")] == sorted(
        f.name for f in root.iterdir() if f.is_file()
    )


def test_empty_input_directory_keeps_results(root, rerun_batch, tmp_path):
    rerun_batch()
    (tmp_path / "unmounted").mkdir()
    with pytest.raises(et.InputError, match="no inputs"):
        et.run_batch(tmp_path / "unmounted", root / "out")
    assert rerun_batch() == []


def test_user_files_are_never_overwritten(root, rerun_batch):
    (root / "results.csv").write_text("path\na.dcm\n")
    with pytest.raises(et.OutputError, match="would be overwritten"):
        et.run_batch(root, root)
    rerun_batch()
    with pytest.raises(et.OutputError, match="would be overwritten"):
        et.run_batch(root / "out/results.csv", root / "out")
    (root / "list.csv").write_text("path\nout/outputs/ab/cd/overlay.mp4\n")
    with pytest.raises(et.InputError, match="which the run writes"):
        et.run_batch(root / "list.csv", root / "out")
    assert (root / "results.csv").read_text() == "path\na.dcm\n"
    assert rerun_batch() == ["list.csv"]


def test_file_names_are_escaped(root, rerun_batch, read_table):
    names = ["=1+1", "@a", "-a", "+1+1", "0012", "1-2", "-1", "<img src=x>", 'a,"b"\nc', "\xe9\u5fc3"]
    for name in (*names, os.fsdecode(b"\xff")):
        (root / name).touch()
    rerun_batch()
    paths = {row["path"] for row in read_table(root / "out")}
    assert paths > {*(f"./{name}" for name in names[:4]), *names[4:]}
    assert len(paths) == 14
    page = (root / "out/summary.html").read_text()
    assert "&lt;img src=x&gt;" in page
    assert "<img" not in page


def test_page_lists_lowest_confidence_first(root, rerun_batch):
    for size in range(10, 50):
        (root / f"size{size}").write_bytes(b"x" * size)
    rerun_batch()
    page = (root / "out/summary.html").read_text()
    assert 0 < page.index("size49") < page.index("size25")
    assert "size24" not in page
    assert page.count("<title>5 from 45</title>") == 1


def test_page_ranks_interval_width_before_confidence(root, rerun_batch, dispatched_tasks):
    for size in (10, 20):
        (root / f"interval{size}").write_bytes(b"x" * size)
    (root / "faint").write_bytes(b"x" * 90)
    rerun_batch()
    page = (root / "out/summary.html").read_text()
    assert (
        page.index("interval20")
        < page.index("0\N{EN DASH}20")
        < page.index("interval10")
        < page.index("faint")
    )


def test_run_uses_no_sql_that_old_sqlite_lacks(root, rerun_batch, read_table, monkeypatch):
    statements, connect = [], sqlite3.connect

    def connect_traced(*arguments, **options):
        database = connect(*arguments, **options)
        database.set_trace_callback(statements.append)
        return database

    monkeypatch.setattr(sqlite3, "connect", connect_traced)
    rerun_batch()
    assert len(read_table(root / "out")) == 3
    assert statements
    assert not [each for each in statements if re.search(r"\b(iif|json_\w+|OVER) ?\(|RETURNING", each)]
