import csv
import json
from dataclasses import replace
from datetime import date

import numpy as np
import pydicom
import pytest
import typer
from typer.testing import CliRunner

import echotorch as et
from echotorch.cli.analyze import run_analyze_command
from echotorch.clinical.tracings import contours_from_masks, disk_ejection_fraction, disk_volume
from echotorch.datasets.batch_layout import DATABASE_FILE_NAME
from echotorch.io.masks import read_masks
from echotorch.report.study import REPORT_FILE_NAMES
from tests.datasets.test_study import write_study_dicom

app = typer.Typer()
app.command()(run_analyze_command)


def run_command(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments), "--device", "cpu"], catch_exceptions=False).output


def test_stress_study_report_has_no_patient_identity(tmp_path, demo_loop):
    pytest.importorskip("highdicom")
    study, out, cine = tmp_path / "Roe", tmp_path / "out", replace(demo_loop, spacing=1.0)
    write_study_dicom(study / "Roe <b>1", cine, StageName="Rest Roe", StageNumber=1, HeartRate=60)
    write_study_dicom(
        study / "Roe 2", replace(cine, spacing=0.9), StageName="Peak", StageNumber=2, HeartRate=120
    )
    (study / "=Roe.txt").write_text("stray")
    (study / "scores.csv").write_text("stage,segment,score\nRest,3,1\nPeak,3,3\n")
    printed = run_command(study, "-o", out, "--scores", study / "scores.csv", "--sex", "f", "--dicom")
    assert "=Roe.txt: skipped: not a DICOM" in printed
    for name in REPORT_FILE_NAMES:
        text = (out / name).read_text(encoding="utf-8")
        assert not any(word in text for word in ("Roe ", "Roe.", "Roe^", "ID-4711", str(tmp_path)))
    rest, peak = json.loads((out / "report.json").read_text())["stages"]
    assert [(s["name"], s["method"], s["wall_motion_score_index"]) for s in (rest, peak)] == [
        ("Rest", "single-plane", 1),
        ("Peak", "single-plane", 3),
    ]
    assert peak["cardiac_output"] == pytest.approx(2 * 0.9**3 * rest["cardiac_output"])
    assert not rest["against_normal"], "the ranges are for the biplane method"
    assert "four grades, ASE/EACVI 2015" in (out / "report.html").read_text(encoding="utf-8")
    objects = [pydicom.dcmread(path) for path in sorted(out.glob("*.dcm"))]
    assert [(data.Modality, data.PatientID) for data in objects] == [
        ("SEG", "ID-4711"),
        ("SR", "ID-4711"),
        ("SR", "ID-4711"),
    ] * 2


def test_real_biplane_pair_gives_full_report(shared, tmp_path):
    pair = sorted((shared / "loops/camus").glob("patient0001_?CH_half_sequence.nii.gz"))
    run_command(*pair, "-o", tmp_path, "--bsa", 1.7)
    (stage,) = json.loads((tmp_path / "report.json").read_text())["stages"]
    labels = [read_masks(str(path).replace(".nii", "_gt.nii"))[[0, -1]] for path in pair]
    contours = [contours_from_masks(masks, "4ch", 0.308)[0] for masks in labels]
    assert stage["edv"] == pytest.approx(float(disk_volume(*contours)[0]), rel=0.15)
    assert stage["ejection_fraction"] == pytest.approx(float(disk_ejection_fraction(*contours)), abs=8)
    assert (stage["method"], stage["strain_views"]) == ("biplane", ["4ch", "2ch"])
    with (tmp_path / "segments.csv").open(newline="") as file:
        missing = {int(row["number"]) for row in csv.DictReader(file) if row["status"] == "not imaged"}
    assert missing == {2, 5, 8, 11}
    with pytest.raises(et.InputError, match="more than one patient"):
        run_command(shared / "loops/camus", "-o", tmp_path)


def test_named_loop_uses_its_spacing_and_phases(tmp_path, demo_loop, model):
    beat = model.segment(demo_loop).typical_beat
    np.save(loop := tmp_path / "pair.npy", demo_loop.frames[[beat.ed, beat.es]])
    assert "Not measured" in run_command(loop, "-o", tmp_path / "out")
    run_command(f"A4C={loop}", "-o", tmp_path / "out", "--phases", "4ch=0,1", "--spacing", "4ch=0.9")
    (stage,) = json.loads((tmp_path / "out/report.json").read_text())["stages"]
    assert stage["ejection_fraction"] == pytest.approx(beat.ejection_fraction, abs=8)
    assert stage["loops"][0]["spacing"] == [0.9, 0.9]


def test_file_name_changes_no_check_and_disputed_view_has_no_value(tmp_path, demo_loop, model):
    np.save(loop := tmp_path / "a2c.npy", demo_loop.frames)
    run_command(loop, "-o", tmp_path / "out")
    (stage,) = json.loads((tmp_path / "out/report.json").read_text())["stages"]
    assert (stage["volume_views"], stage["ejection_fraction"]) == (
        ["4ch"],
        model.segment(demo_loop).ejection_fraction,
    )
    assert "the file's name says 2ch, and the picture looks like 4ch" in stage["loops"][0]["notes"]
    run_command(f"2ch={loop}", "-o", tmp_path / "out", "--label", "<i>Site 3")
    page = (tmp_path / "out/report.html").read_text(encoding="utf-8")
    top = page.partition("<body>")[2].partition("What was withheld")[0]
    for expected in (
        "&lt;i&gt;Site 3",
        date.today().isoformat(),
        "<img src=",
        "named 2ch, but looks like 4ch",
    ):
        assert expected in top
    assert "single-plane" not in page.lower()


def test_view_model_refits_recognised_view(tmp_path, demo_loop, model):
    np.save(tmp_path / "loop.npy", demo_loop.frames)
    view_model = replace(model)
    (stage,) = et.analyze(tmp_path, model=model, models={"4ch": view_model}).stages
    assert stage.loops["4ch"].model is view_model


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--phases", "0,1"], "VIEW=ED,ES"),
        (["--spacing", "2ch=0.3"], "named as 2ch"),
        (["--spacing", "0"], "positive"),
        (["--model", "a", "--model", "b"], "twice"),
        ([], "no file of the study can be read"),
    ],
)
def test_invalid_options_fail_before_writing(tmp_path, options, message):
    (tmp_path / "loop.dcm").write_text("hello")
    with pytest.raises(et.InputError, match=message):
        run_command(tmp_path, "-o", tmp_path / "out", *options)
    assert not (tmp_path / "out").exists()


def test_batch_segments_table_is_not_overwritten(tmp_path, demo_loop):
    write_study_dicom(tmp_path / "in/loop", demo_loop)
    (tmp_path / "out").mkdir()
    (tmp_path / "out" / DATABASE_FILE_NAME).touch()
    with pytest.raises(et.OutputError, match="batch run"):
        run_command(tmp_path / "in", "-o", tmp_path / "out")
