import errno
import subprocess
import sys

import pytest

from echotorch.core.errors import OutputError
from echotorch.io.atomic import write_all_atomically, write_atomically


def write_target(target, inputs=(), failure=None):
    with write_atomically(target, inputs) as temporary:
        temporary.write_text("new")
        if failure:
            raise failure


def test_target_appears_only_on_success(tmp_path):
    target = tmp_path / "new/folder/masks.nii.gz"
    with write_atomically(target, [tmp_path / "absent"]) as temporary:
        temporary.write_text("new")
        assert (temporary.parent, temporary.suffixes) == (target.parent, [".nii", ".gz"])
        assert not target.exists()
    assert [(path, path.read_text()) for path in target.parent.iterdir()] == [(target, "new")]


@pytest.mark.parametrize(
    ("failure", "expected_type"), [(OSError(errno.ENOSPC, "No space"), OutputError), (KeyError(), KeyError)]
)
def test_failure_keeps_previous_file(tmp_path, failure, expected_type):
    (tmp_path / "a").write_text("old")
    with pytest.raises(expected_type):
        write_target(tmp_path / "a", failure=failure)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["old"]


@pytest.mark.parametrize("name", ["input", "soft", "hard", "absent/../input"])
def test_input_is_never_overwritten(tmp_path, name):
    source = tmp_path / "input"
    source.write_text("old")
    (tmp_path / "soft").symlink_to(source)
    (tmp_path / "hard").hardlink_to(source)
    with pytest.raises(OutputError, match="is an input"):
        write_target(tmp_path / name, [source])
    assert source.read_text() == "old"


def test_unwritable_targets_raise_output_error(tmp_path):
    (tmp_path / "file").touch()
    for target, message in [(tmp_path, "is a folder"), (tmp_path / "file/a", "in the place of its folder")]:
        with pytest.raises(OutputError, match=message):
            write_target(target)


KILLED_WRITER_SCRIPT = """
import os, signal, sys
from echotorch.io.atomic import write_atomically as atomic_path, write_all_atomically as atomic_paths
with atomic_paths(sys.argv[1], ["a.json", "b.nii.gz"]) as (first, second), atomic_path(second) as inner:
    first.touch(), inner.touch()
    os.kill(os.getpid(), signal.SIGKILL)
"""


def write_two_files(directory):
    with write_all_atomically(directory, ["a.json", "b.nii.gz"]) as files:
        for file in files:
            file.touch()


def test_temporaries_of_killed_process_are_removed(tmp_path):
    subprocess.run([sys.executable, "-c", KILLED_WRITER_SCRIPT, tmp_path], check=False)
    assert len(list(tmp_path.iterdir())) == 2
    (tmp_path / ".notes.json").touch()
    write_two_files(tmp_path)
    assert sorted(file.name for file in tmp_path.iterdir()) == [".notes.json", "a.json", "b.nii.gz"]


def test_temporaries_of_active_writer_are_kept(tmp_path):
    with write_atomically(tmp_path / "other.json") as temporary:
        temporary.write_text("new")
        write_two_files(tmp_path)
    assert (tmp_path / "other.json").read_text() == "new"


def test_full_disk_error_names_the_output_and_not_the_temporary_file(tmp_path):
    full_disk = OSError(errno.ENOSPC, "No space left on device")
    with (
        pytest.raises(OutputError) as nested,
        write_all_atomically(tmp_path, ["a.json", "b.json"]) as (first, _),
        write_atomically(first),
    ):
        raise full_disk
    assert str(nested.value) == f"{tmp_path / 'a.json'}: cannot be written: No space left on device"
    assert nested.value.__cause__ is full_disk
    with pytest.raises(OutputError) as direct, write_all_atomically(tmp_path, ["a.json", "b.json"]):
        raise full_disk
    assert str(direct.value) == f"{tmp_path}: cannot be written: No space left on device"
