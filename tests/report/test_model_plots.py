"""Plots of a model, and ``info -o``."""

import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

import echotorch as et
from echotorch.cli.info import run_info_command
from echotorch.report.model_plots import plot_convergence, plot_modes

MODEL = Path(__file__).parents[1] / "training" / "format1.safetensors"


def test_info_writes_every_plot(tmp_path, capsys):
    run_info_command(MODEL, tmp_path)
    assert f"plots: 4 in {tmp_path}" in capsys.readouterr().out
    for name in ("modes", "cycle", "atlas", "convergence"):
        assert np.asarray(Image.open(tmp_path / f"sax-{name}.png").convert("L")).std() > 10


def test_plotted_lines_match_model_shapes_and_costs():
    model = et.load_model(MODEL, "cpu")
    shape = model.views["sax"].shape
    positive_mode_points = plot_modes(model, "sax", 2).axes[3].lines[2].get_xydata()
    np.testing.assert_allclose(
        positive_mode_points[:-1:3],
        shape.shapes(torch.tensor([0.5]), torch.tensor([[0, 3.0]]))[0, :15],
        atol=1e-6,
    )
    (axes,) = plot_convergence([("shape", torch.tensor([[9.0, 7], [4, 6]]))]).axes
    assert [line.get_ydata().tolist() for line in axes.lines] == [[9, 4], [7, 6]]


def test_missing_matplotlib_error_names_the_extra(tmp_path, monkeypatch):
    monkeypatch.setitem(sys.modules, "matplotlib.figure", None)
    with pytest.raises(et.OutputError, match=r"echotorch\[plots\]"):
        run_info_command(MODEL, tmp_path / "out")
    assert not list(tmp_path.iterdir())


def test_info_rejects_plot_output_for_a_loop(tmp_path):
    np.save(tmp_path / "loop.npy", np.zeros((2, 8, 8)))
    with pytest.raises(et.InputError, match="draws a model"):
        run_info_command(tmp_path / "loop.npy", tmp_path)
