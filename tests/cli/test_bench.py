import json
import os
import signal
import subprocess
import sys
from unittest.mock import patch

import pytest
import torch
from typer.testing import CliRunner

from echotorch.bench import catalog, run
from echotorch.bench.machine import DeviceInfo
from echotorch.bench.trial import Case
from echotorch.cli import app
from echotorch.core.errors import InputError, OutputError

OUTPUT_NAMES = ["chart.svg", "rows.json", "table.md"]


@pytest.fixture
def invoke_bench(monkeypatch, tmp_path):
    """Return a function that runs the command into ``tmp_path``, on the given ``cases`` if any."""
    monkeypatch.setattr(run, "measure_device", lambda device: DeviceInfo("device", 1e9, 1e9))

    thread_count = torch.get_num_threads()

    def invoke(*options, cases=()):
        if cases:
            monkeypatch.setattr(catalog, "build_cases", lambda quick: cases)
        return CliRunner().invoke(app, ["bench", "-o", str(tmp_path), "--device", "cpu", *options])

    with patch.dict(os.environ):
        yield invoke
    torch.set_num_threads(thread_count)


def read_rows(directory):
    return json.loads((directory / "rows.json").read_text())["rows"]


def time_thread_count(trial):
    trial.record(threads=trial.time_calls(torch.get_num_threads))


def test_failing_cases_become_rows_and_the_exit_status(invoke_bench, tmp_path):
    def return_wrong_result(trial):
        trial.check_below("error", trial.time_calls(lambda: 3.0), 0.1)

    cases = [
        Case("cycle", "work", lambda trial: trial.time_calls(lambda: 1 / 0), peer="crashing"),
        Case("cycle", "work", return_wrong_result, peer="wrong"),
        Case("cycle", "work", time_thread_count, peer="absent", modules=("no_such_library.part",)),
        Case("cycle", "work", time_thread_count),
    ]
    result = invoke_bench("--quick", "--threads", "3", cases=cases)
    assert result.exit_code == 1
    assert [row.get("failures") for row in read_rows(tmp_path)] == [
        ["ZeroDivisionError: division by zero"],
        ["error is 3, expected below 0.1"],
        None,
    ]
    assert read_rows(tmp_path)[-1]["threads"] == 3
    for text in (result.stdout, (tmp_path / "table.md").read_text("utf-8")):
        assert "FAILED: ZeroDivisionError" in text
        assert "not installed: absent" in text
        assert "simulated" in text


@pytest.mark.parametrize("signal_number", [signal.SIGINT, signal.SIGTERM])
def test_interrupted_run_writes_its_finished_rows(invoke_bench, tmp_path, signal_number):
    cases = [
        Case("cycle", "first", time_thread_count),
        Case("cycle", "second", lambda trial: signal.raise_signal(signal_number)),
        Case("cycle", "third", time_thread_count),
    ]
    assert invoke_bench(cases=cases).exit_code == 130
    assert [row["work"] for row in read_rows(tmp_path)] == ["first"]
    assert "interrupted" in (tmp_path / "table.md").read_text("utf-8")


@pytest.mark.parametrize(
    ("options", "modes"),
    [
        ([], [False, True]),
        (["--no-compile"], [False]),
        (["--quick"], [False]),
        (["--quick", "--compile"], [False, True]),
    ],
)
def test_compiled_rows_follow_the_options(invoke_bench, tmp_path, options, modes):
    assert invoke_bench(*options, cases=[Case("cycle", "w", time_thread_count, compiles=True)]).exit_code == 0
    assert [row["compiled"] for row in read_rows(tmp_path)] == modes


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--case", "cycles!"], "no case matches 'cycles!'"),
        (["--device", "tpu"], "unknown device 'tpu'"),
        (["--device", "cuda:99"], "cuda:99 is not available"),
        (["--case", "Radon descriptors, 64"], "runs on cpu"),
    ],
)
def test_bad_option_is_named_and_nothing_is_written(invoke_bench, tmp_path, options, message):
    error = invoke_bench(*options).exception
    assert isinstance(error, InputError)
    assert message in str(error)
    assert not list(tmp_path.iterdir())


def test_unwritable_output_is_refused_before_any_case_runs(invoke_bench, tmp_path):
    (tmp_path / "chart.svg").mkdir()
    trials = []
    assert isinstance(invoke_bench(cases=[Case("cycle", "work", trials.append)]).exception, OutputError)
    assert not trials


def test_list_prints_names_and_measures_nothing(invoke_bench, tmp_path):
    assert invoke_bench("--list", "--case", "stream").stdout == "stream     stream, per frame of 600 x 800\n"
    assert not list(tmp_path.iterdir())


def test_command_needs_no_development_packages(tmp_path):
    absent = ["pytest", "matplotlib", "cv2", "skimage", "sklearn", "shapely", "benchmarks", "SimpleITK", "av"]
    program = (
        f"import sys; sys.modules.update(dict.fromkeys({absent})); from echotorch.cli import main; main()"
    )
    options = ["--quick", "--device", "cpu", "--case", "one 20-frame", "--case", "filters.blur, 4"]
    subprocess.run([sys.executable, "-c", program, "bench", "-o", tmp_path, *options], check=True)
    assert sorted(path.name for path in tmp_path.iterdir()) == OUTPUT_NAMES
    cycle, *blurs = read_rows(tmp_path)
    assert cycle["dice_loss"] < 0.15
    assert [(row["peer"], row["error"] < 1e-5) for row in blurs] == [
        (None, True),
        ("SciPy", True),
        ("kornia", True),
    ]
