import tomllib
import warnings
from inspect import signature
from pathlib import Path

import pytest
from typer.testing import CliRunner

import echotorch as et
from echotorch.cli import app
from echotorch.cli.batch import run_batch_command
from echotorch.io.reader_utils import suppress_parser_warnings


def test_version():
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text())["project"]
    result = CliRunner().invoke(app, ["--version"])
    assert (result.exit_code, result.output) == (0, f"echotorch {project['version']}\n")


def test_help_shows_full_command_summaries():
    help_text = "".join(CliRunner().invoke(app, ["--help"], terminal_width=60).output.split())
    assert "notamedicaldevice" in help_text
    for command in app.registered_commands:
        assert "".join(command.callback.__doc__.splitlines()[0].split()) in help_text


@pytest.mark.parametrize("category", [DeprecationWarning, FutureWarning])
def test_parser_warning_filter_keeps_deprecation_errors(category):
    with pytest.raises(category), suppress_parser_warnings():
        warnings.warn_explicit("old", category, "video.py", 1, "echotorch.io.video")


def test_batch_command_defaults_match_run_batch():
    command, function = (
        {name: parameter.default for name, parameter in signature(call).parameters.items()}
        for call in (run_batch_command, et.run_batch)
    )
    del command["context"], function["progress"]
    assert command == function
