"""Whole runs, with real workers and decoders."""

import signal
import subprocess
import sys
import time

import numpy as np
import psutil
import pytest
import torch

import echotorch as et
from echotorch.io.masks import read_masks


def test_mixed_tree_runs_from_script_without_main_guard(
    tmp_path, faults, read_table, trained_model_path, biplane_cines, save_dicom
):
    root = tmp_path / "in"
    save_dicom(root / "a/IM1", biplane_cines["2ch"])
    save_dicom(root / "b/IM1", biplane_cines["4ch"])
    for name in ("b/patient0001_4CH.npy", "b/patient0001_4CH_gt.npy", "b/segfault.npy", "b/hang.npy"):
        np.save(root / name, biplane_cines["4ch"].frames)
    np.save(root / "a/patient0001_2CH.npy", biplane_cines["2ch"].frames)
    np.save(root / "noise.npy", np.random.default_rng(0).integers(0, 255, (4, 64, 64), np.uint8))
    (root / "cut.dcm").write_bytes((root / "a/IM1").read_bytes()[:5000].replace(b"345.6", b"345.7"))
    (root / "text.dcm").write_text("no image")
    (root / "notes.txt").write_text("no image")
    (root / "gone.dcm").symlink_to("nowhere")
    (root / "b/up").symlink_to(root)
    (script := tmp_path / "script.py").write_text(
        "import echotorch as et\n"
        f"run = et.run_batch('in', 'in/out', model={str(trained_model_path)!r},"
        " masks=True, timeout=2, workers=1)\n"
        "print(run.failed)"
    )
    assert subprocess.check_output([sys.executable, script], cwd=tmp_path, text=True) == "5\n"

    rows = read_table(root / "out")
    assert [(row["path"], row["kind"], row["status"]) for row in rows] == [
        ("a/IM1", "loop", "measured"),
        ("b/IM1", "loop", "measured"),
        ("", "biplane", "measured"),
        ("a/patient0001_2CH.npy", "loop", "measured"),
        ("b/hang.npy", "loop", "failed"),
        ("b/patient0001_4CH.npy", "loop", "measured"),
        ("b/patient0001_4CH_gt.npy", "other", "declined"),
        ("b/segfault.npy", "loop", "failed"),
        ("cut.dcm", "loop", "failed"),
        ("gone.dcm", "loop", "failed"),
        ("noise.npy", "loop", "declined"),
        ("notes.txt", "other", "declined"),
        ("text.dcm", "loop", "failed"),
    ]
    assert all(
        bool(row["reason"]) == bool(row["reason_codes"]) == (row["status"] != "measured") for row in rows
    )
    assert "did not respond in 2 s" in rows[4]["reason"]
    assert "Segmentation fault" in rows[7]["reason"]
    assert not rows[10]["ejection_fraction"]
    model = et.load_model(trained_model_path, "cpu")
    single_results = [model.segment(et.read_cine(root / row["path"])) for row in rows[:2]]
    for row, result in zip(rows, [*single_results, et.biplane(*single_results)], strict=False):
        for measure in ("ejection_fraction", "edv", "esv"):
            assert float(row[measure]) == pytest.approx(getattr(result, measure), abs=0.05)
    assert rows[2]["from_rows"] == "1 and 2"
    for row, result in zip(rows, single_results, strict=False):
        assert (read_masks(root / "out" / row["outputs"] / "masks.nii.gz") != result.masks()).mean() < 1e-4
    for name in ("results.csv", "studies.csv", "segments.csv", "summary.html", "batch.sqlite"):
        written = (root / "out" / name).read_bytes()
        assert not any(secret in written.lower() for secret in (b"secret", b"id4711", b"1.2.345.6"))


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGKILL])
def test_interrupted_run_resumes(tmp_path, gated_inputs, read_table, stop, request):
    directory, expected = gated_inputs
    command = [
        sys.executable,
        "-m",
        "echotorch",
        "batch",
        directory,
        "-o",
        tmp_path / "out",
        "--workers",
        "1",
    ]
    with subprocess.Popen(
        command,
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as first:
        while not (directory / ".gate").exists():
            assert first.poll() is None, first.stderr.read()
            time.sleep(0.02)
        with pytest.raises(et.OutputError, match="another run"):
            et.run_batch(directory, tmp_path / "out")
        first.send_signal(stop)
        # The workers and decoders share this pipe, so it ends only when they all have.
        message = first.communicate(timeout=30)[1]
    assert not (tmp_path / "out/results.csv").exists()
    if stop == signal.SIGINT:
        assert (first.returncode, "resumes" in message, "Traceback" in message) == (130, True, False)
    reprocessed = request.getfixturevalue("dispatched_tasks")
    run = et.run_batch(directory, tmp_path / "out")
    assert 0 < run.reused == 8 - len(reprocessed) < 8
    rows, names = read_table(tmp_path / "out"), {task.name for task in reprocessed}
    assert [row["path"] for row in rows] == sorted(file.name for file in directory.glob("*.npy"))
    reused_fractions = [float(row["ejection_fraction"]) for row in rows if row["path"] not in names]
    assert reused_fractions == pytest.approx([expected] * run.reused, abs=0.05)


def test_killed_worker_is_replaced(tmp_path, gated_inputs, read_table, kill_at_gate):
    directory, expected = gated_inputs
    killed = kill_at_gate(directory)
    et.run_batch(directory, tmp_path / "out", workers=1, device="cpu")
    assert not psutil.pid_exists(killed.result().pid)
    actual = [float(row["ejection_fraction"]) for row in read_table(tmp_path / "out")]
    assert actual == pytest.approx([expected] * 8, abs=0.05)


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_gpu_results_match_cpu(tmp_path, gated_inputs, read_table):
    directory, expected = gated_inputs
    (directory / ".gate").touch()
    et.run_batch(directory, tmp_path / "out", device="cuda", reports=True)
    actual = [float(row["ejection_fraction"]) for row in read_table(tmp_path / "out")]
    assert actual == pytest.approx([expected] * 8, abs=0.5)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"workers": 0}, "workers"),
        ({"memory": float("nan")}, "memory"),
        ({"view": "5ch"}, "unknown view"),
        ({"spacing": -1}, "spacing"),
        ({"warp": "none"}, "warp"),
        ({"device": "tpu"}, "device"),
        ({"device": "cuda:1", "ray": "local"}, "on a cluster"),
        ({"model": "absent.safetensors"}, "no such model"),
        ({"inputs": "absent"}, "absent"),
    ],
)
def test_invalid_options_fail_before_writing(tmp_path, options, message):
    with pytest.raises(et.EchoTorchError, match=message):
        et.run_batch(**{"inputs": tmp_path, "output": tmp_path / "out"} | options)
    assert not list(tmp_path.iterdir())
