import csv
import json
import subprocess
import sys

import numpy as np
import pytest
from scipy import ndimage

import echotorch as et
from echotorch.cli import main
from echotorch.core.spacing import parse_spacing
from echotorch.io.masks import read_masks
from echotorch.report import study
from echotorch.report.export import RESULT_FILE_NAMES
from echotorch.report.video.overlay import render_overlay_frames


@pytest.fixture
def run_command(monkeypatch, capsys):
    """A function that runs a command, and returns its exit message (falsy on success) and its output."""

    def call(*arguments):
        monkeypatch.setattr(sys, "argv", ["echotorch", *map(str, arguments)])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, capsys.readouterr().out

    return call


def test_demo_outputs_match_api(run_command, tmp_path, model, demo_loop):
    failure, printed = run_command("demo", "-o", tmp_path, "--device", "cpu")
    result = model.segment(demo_loop)
    assert not failure
    assert f"EF {result.ejection_fraction:.0f}%" in printed
    assert sorted(path.name for path in tmp_path.iterdir()) == sorted(
        RESULT_FILE_NAMES + study.REPORT_FILE_NAMES
    )
    assert json.loads((tmp_path / "result.json").read_text())["ejection_fraction"] == result.ejection_fraction
    np.testing.assert_array_equal(read_masks(tmp_path / "masks.nii.gz"), result.masks())
    np.testing.assert_allclose(
        [t.epicardium for t in et.read_contours(tmp_path / "contours.json")], result.epicardium, atol=0.006
    )
    assert len(et.read_cine(tmp_path / "overlay.mp4").frames) == 30


def test_declined_loop_has_reason_and_no_values(run_command, tmp_path, demo_loop):
    np.save(tmp_path / "still.npy", demo_loop.frames[0])
    failure, printed = run_command(
        "segment", tmp_path / "still.npy", "-o", tmp_path / "out", "--spacing", "0.8"
    )
    summary = json.loads((tmp_path / "out/result.json").read_text())
    assert not failure
    assert printed.startswith("Not measured: the picture is a still")
    assert [summary[key] for key in ("reliable", "ejection_fraction", "edv", "volumes")] == [
        False,
        None,
        None,
        None,
    ]


def test_corrections_are_applied_and_never_overwritten(run_command, tmp_path, demo_loop):
    np.save(tmp_path / "loop.npy", demo_loop.frames)
    text = '{"frames": [{"frame": 4, "endocardium": [[168, 140], [172, 62], [203, 141]]}]}'
    (tmp_path / "contours.json").write_text(text)
    command = (
        "segment",
        tmp_path / "loop.npy",
        "--frames",
        "15:",
        "--corrections",
        tmp_path / "contours.json",
        "-o",
    )
    assert "would be overwritten" in run_command(*command, tmp_path)[0]
    assert (tmp_path / "contours.json").read_text() == text
    assert not (tmp_path / "result.json").exists()
    assert not run_command(*command, tmp_path / "out")[0]
    assert et.read_contours(tmp_path / "out/contours.json")[4].endocardium[12].tolist() == [172, 62]


def test_overlay_hides_pixels_outside_sector(model, demo_loop):
    named = demo_loop.frames.copy()
    named[:, 28:40, 95:135:2] = 255
    result = model.segment(et.Cine(named))
    np.testing.assert_array_equal(
        next(render_overlay_frames(et.Cine(named), result)), next(render_overlay_frames(demo_loop, result))
    )


def test_simulate_train_evaluate_and_info(run_command, tmp_path):
    small, path = ("--height", 128, "--width", 160, "--frames", 6), tmp_path / "model.safetensors"
    assert not run_command(
        "simulate", "-o", tmp_path / "set", "--patients", 5, "--view", "2ch", "--view", "4ch", *small
    )[0]
    assert not run_command(
        "train", tmp_path / "set", "-o", path, "--features", "intensity", "--harmonics", 2
    )[0]
    assert not run_command(
        "evaluate", tmp_path / "set", "--model", path, "--name-views", "-o", tmp_path / "figures.json"
    )[0]
    figures = json.loads((tmp_path / "figures.json").read_text())
    assert figures["dice"] > 0.92
    assert figures["biplane_ef_error"] < 5
    with (tmp_path / "figures-cases.csv").open(newline="") as file:
        cases = list(csv.DictReader(file))
    assert [case["view"] for case in cases] == ["2ch", "4ch", "biplane"] * 5
    errors = np.array([float(case["ef"]) - float(case["labelled_ef"]) for case in cases[2::3]])
    assert figures["biplane_ef_upper_limit"] == pytest.approx(
        errors.mean() + 1.96 * errors.std(ddof=1), abs=0.01
    )
    patient = tmp_path / "set/patient0000"
    labels_json, scoring = (patient / "4ch.json").read_text(), ("evaluate", patient, "--model", path, "-o")
    assert "is an input" in run_command(*scoring, patient / "4ch.json")[0]
    assert (patient / "4ch.json").read_text() == labels_json
    (patient / "figures.json").touch()
    assert not run_command(*scoring, patient / "figures.json")[0]
    assert "harmonic terms: 4" in run_command("info", path)[1]
    assert not run_command("simulate", "-o", tmp_path / "one.dcm", *small)[0]
    assert "6 of 160 x 128" in run_command("info", tmp_path / "one.dcm")[1]
    assert "CAMUS" in run_command("info")[1]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (("segment", "absent.dcm"), "absent.dcm"),
        (("segment", "absent.dcm", "--spacing", "1,1"), "ambiguous"),
        (("segment", "absent.dcm", "--frames", "7"), "START:STOP"),
        (("demo", "--device", "tpu"), "device"),
        (("train", "."), "no labelled loops"),
    ],
)
def test_errors_are_one_line_and_write_nothing(run_command, tmp_path, monkeypatch, arguments, message):
    monkeypatch.chdir(tmp_path)
    failure, _ = run_command(*arguments, "-o", "out")
    assert message in failure
    assert "\n" not in failure
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("text", ["0.3x0.15", "0.3,0.15", "0.3 0.15", " 0.3 X 0.15 mm"])
def test_parse_spacing_accepts_common_formats(text):
    assert parse_spacing(text) == (0.3, 0.15)


def test_help_imports_no_torch_and_arrays_need_no_codecs():
    program = """if True:
        import sys, echotorch.cli, echotorch as et
        assert "torch" not in sys.modules
        sys.modules.update(dict.fromkeys(["kornia", "pydicom", "av", "nibabel", "SimpleITK", "contourpy"]))
        print(et.load_model().segment(et.Cine([[0] * 32] * 32)).reliable)
    """
    assert (
        subprocess.run([sys.executable, "-c", program], capture_output=True, text=True, check=True).stdout
        == "False\n"
    )


@pytest.mark.parametrize(
    ("command", "image_name"),
    [("cluster", "clusters.mp4"), ("track", "tracking.mp4"), ("register", "registration.png")],
)
def test_burnt_in_text_is_redacted_in_every_image(run_command, tmp_path, demo_loop, command, image_name):
    """The name lies beside the fan's tip, inside any crop to the sector. Nothing else there is near white."""
    frames = demo_loop.frames[2:26:2] // 3
    frames[:, 28:44, 100:135] = 255
    np.save(tmp_path / "loop.npy", frames)
    options = ("--fixed-frame", 0, "--moving-frame", 1) if command == "register" else ()
    assert not run_command(command, tmp_path / "loop.npy", "-o", tmp_path, *options)[0]
    image = et.read_cine(tmp_path / image_name).frames[0, :300]
    assert image.max() > 30
    assert ndimage.minimum_filter(image, 9).max() < 230
