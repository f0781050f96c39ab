"""Review sessions: from a reader's actions to a report and a data set."""

import json
import re
from dataclasses import replace

import numpy as np
import pydicom
import pytest
from PIL import Image
from typer.testing import CliRunner

import echotorch as et
from echotorch.cli import app
from echotorch.io.datasets import list_dataset
from echotorch.io.decisions import Edits
from echotorch.io.dicom_writer import write_dicom
from echotorch.review.opening import open_session
from echotorch.review.session import Action


def run_command(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments), "--device", "cpu"], catch_exceptions=False).stdout


@pytest.fixture
def scans(demo_loop, tmp_path):
    """A loop, and the same one rotated by 180 degrees, with a banner."""
    flipped = demo_loop.frames[:, ::-1, ::-1] // 2
    flipped[:, :16, :40] = 255
    for name, frames in {"a": demo_loop.frames, "b": flipped}.items():
        write_dicom(tmp_path / "scans" / f"{name}.dcm", et.Cine(frames, 0.8, np.arange(len(frames)) / 30))
    return tmp_path / "scans"


def test_accepted_loops_are_exported_upright_and_redacted(scans, model, tmp_path):
    session = open_session([scans], tmp_path / "decided", device="cpu")
    accepted = session.act(1, 0, Action.ACCEPT).result
    session.act(0, 0, Action.EDIT, Edits(view="2ch"))
    export = "review", scans, "--decisions", tmp_path / "decided", "--export", tmp_path / "data"
    assert "Wrote 1 accepted loop " in run_command(*export)
    (loop,) = (entry.load() for entry in list_dataset(tmp_path / "data"))
    assert (loop.view, loop.labelled) == ("4ch", tuple(sorted(accepted.contractions[0])))
    assert loop.cine.frames.max() < 128
    upright = model.segment(loop.cine)
    assert (upright.apex_down, upright.mirrored) == (False, False)
    for tracing in loop.tracings:
        assert np.linalg.norm(tracing.endocardium - upright.endocardium[tracing.frame], axis=1).mean() < 1.5
    with pytest.raises(et.OutputError, match="is not empty"):
        run_command(*export)


def test_unrelated_files_are_skipped_and_damaged_loops_listed(scans, tmp_path):
    (scans / "notes.txt").write_text("hello")
    (scans / "empty.dcm").touch()
    Image.new("L", (40, 40)).save(scans / "logo.png")
    session = open_session([scans], tmp_path, device="cpu")
    assert [row["name"] for row in session.work.list_rows()] == ["a.dcm", "b.dcm", "empty.dcm"]
    with pytest.raises(et.InputError, match="the file is empty"):
        session.open(2)
    assert session.work.list_rows(0)[0]["status"] == "failed"


def test_each_pane_has_its_own_decision(demo_loop, tmp_path):
    write_dicom(
        path := tmp_path / "dual.dcm",
        replace(demo_loop, frames=np.dstack([demo_loop.frames] * 2), regions=()),
    )
    session = open_session([path], tmp_path, device="cpu")
    with pytest.raises(et.InputError, match="cannot be accepted: the screen shows several panes"):
        session.act(0, 0, Action.ACCEPT, confirmed=range(30))
    assert session.act(0, 0, Action.EDIT, Edits(pane=2)).display.panel.min_corner[0] > 320
    session.act(0, 1, Action.ACCEPT)
    found = [session.decisions.find(path, pane=pane) for pane in (None, 1, 2)]
    assert [each and each.sign_off for each in found] == ["accepted", None, "accepted"]


def test_analyze_applies_decisions_and_reports_review_status(scans, tmp_path):
    session = open_session([scans], tmp_path / "out" / "decisions", device="cpu")
    session.act(0, 0, Action.REJECT)
    assert "skipped: a reader rejected the loop" in run_command(
        "analyze", scans / "a.dcm", "-o", tmp_path / "out"
    )
    assert not json.loads((tmp_path / "out" / "report.json").read_text())["stages"]
    session.act(1, 0, Action.EDIT, Edits(ed=20, es=4))
    run_command("analyze", scans / "b.dcm", "-o", tmp_path / "out", "--dicom")
    for name in ("report.html", "report.json", "global.csv", "segments.csv", "stage1.sr.dcm"):
        assert re.search(rb'edited by a reader|[,"]edited["\r]', (tmp_path / "out" / name).read_bytes()), name
    (seg,) = (tmp_path / "out").glob("*.seg.dcm")
    assert pydicom.dcmread(seg).SegmentSequence[0].SegmentAlgorithmType == "SEMIAUTOMATIC"
