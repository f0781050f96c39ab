"""The pipeline function, and that every command treats a loop as it does."""

import logging
import subprocess
import sys

import numpy as np
import pydicom
from typer.testing import CliRunner

import echotorch as et
from echotorch.cli import app
from echotorch.datasets.study import Source
from echotorch.io.decisions import Decision, Edits
from echotorch.io.dicom_writer import write_dicom
from echotorch.pipeline import LoopRequest, run_pipeline


def test_plain_loops_use_one_call_and_outputs_keep_request_order(model, demo_loop, tmp_path, monkeypatch):
    np.save(path := tmp_path / "loop.npy", demo_loop.frames)
    source, cine = Source(1, path), et.Cine(demo_loop.frames)
    expected = [
        model.segment(cine),
        model.segment(cine, ed=19, es=5),
        model.segment(et.Cine(cine.frames[:26])),
    ]
    batch_sizes, segment = [], et.Model.segment

    def record_batch_size(self, cines, *arguments, **options):
        batch_sizes.append(1 if isinstance(cines, et.Cine) else len(cines))
        return segment(self, cines, *arguments, **options)

    monkeypatch.setattr(et.Model, "segment", record_batch_size)
    requests = [
        LoopRequest(source, cine),
        LoopRequest(source, cine, decision=Decision(Edits(ed=19, es=5))),
        LoopRequest(source, frames=slice(26)),
    ]
    results = [output.segmentation for output in run_pipeline(model, requests)]
    assert batch_sizes == [2, 1]
    assert [result.review for result in results] == ["automatic", "edited", "automatic"]
    for actual, reference in zip(results, expected, strict=True):
        np.testing.assert_allclose(actual.endocardium, reference.endocardium, atol=0.05)
        assert actual.contractions == reference.contractions


def test_disputed_view_is_declined_for_reports_only(model, demo_loop, tmp_path):
    (output,) = run_pipeline(model, [LoopRequest(Source(1, tmp_path), demo_loop, view="2ch")])
    assert output.segmentation.reliable
    assert output.loop.result.reason_codes == (et.Reason.VIEW_NOT_SURE,)


def test_import_does_not_load_torch():
    program = "import sys, echotorch.pipeline, echotorch.batch.decoding; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program], check=False).returncode == 0


def test_verbose_logs_steps_without_patient_identity(demo_loop, tmp_path, capfd):
    path = tmp_path / "Roe" / "Roe_Jane.dcm"
    write_dicom(path, demo_loop)
    dataset = pydicom.dcmread(path)
    dataset.update({"PatientName": "Roe^Jane", "PatientID": "ID-4711"})
    dataset.save_as(path)
    (path.parent / "Roe_damaged.dcm").write_bytes(path.read_bytes()[:5000])

    def get_log(*arguments):
        arguments = [*map(str, arguments), str(path.parent), "--device", "cpu"]
        result = CliRunner().invoke(app, arguments, catch_exceptions=False)
        assert result.exit_code == 0
        return result.stderr + capfd.readouterr().err  # worker processes write to the file descriptor

    batch_log = get_log("--verbose", "batch", "-o", tmp_path / "batch", "--workers", 1, "--study-folders")
    analyze_log = get_log("-v", "analyze", "-o", tmp_path / "report")
    assert "2 of 2 inputs need processing" in batch_log
    assert "failed unreadable" in batch_log
    for log in batch_log, analyze_log:
        assert "segmented a batch of 1" in log
        assert not any(secret in log for secret in ("Roe", "Jane", "ID-4711", str(tmp_path)))
    assert not logging.getLogger("echotorch").handlers
    assert not get_log("batch", "-o", tmp_path / "batch")
