"""A stream's output files, and the ``run_stream_command`` command."""

import errno
import json
import signal
import subprocess
import sys
from contextlib import closing
from http.client import HTTPConnection
from urllib.parse import urlsplit

import numpy as np
import pytest
from scipy import ndimage
from typer.testing import CliRunner

import echotorch as et
from echotorch.cli import app
from echotorch.io.dicom_writer import write_dicom
from echotorch.stream import recorder
from echotorch.stream.frame_queue import FrameQueue
from echotorch.stream.screen import Screen
from echotorch.stream.statistics import Statistics


@pytest.fixture(scope="module")
def source(beating, tmp_path_factory):
    write_dicom(path := tmp_path_factory.mktemp("source") / "loop.dcm", beating)
    return path


def run_stream_command(*arguments):
    return CliRunner().invoke(app, ["stream", *map(str, arguments), "--unpaced", "--device", "cpu"])


def read_json_lines(output_directory):
    return list(map(json.loads, (output_directory / "stream.jsonl").read_text().splitlines()))


def test_command_output_matches_the_api(source, played, tmp_path):
    printed, written = (
        run_stream_command(source, "-o", tmp_path, "--no-page").stdout,
        read_json_lines(tmp_path),
    )
    assert [line["frame"] for line in written] == list(range(len(played)))
    assert (written[0]["reliable"], written[0]["endocardium"], written[0]["volume"]) == (False, None, None)
    np.testing.assert_allclose(written[-1]["endocardium"], played[-1].update.endocardium, atol=0.1)
    fractions = [each.update.beat.ejection_fraction for each in played if each.update.beat]
    assert [line["beat"]["ejection_fraction"] for line in written if line["beat"]] == pytest.approx(
        fractions, abs=0.1
    )
    assert f"Beats: {len(fractions)} measured, 0 withheld" in printed
    recording = et.read_cine(tmp_path / "recording.mp4")
    np.testing.assert_allclose(recording.times, [line["time"] for line in written], atol=1e-3)
    images = recording.frames[::4, :512]
    assert images[-1].mean() > 5
    assert ndimage.minimum_filter(images, (1, 9, 9)).max() < 200, "the banner shows"
    assert "replaces no file" in str(run_stream_command(source, "-o", tmp_path).exception)
    assert read_json_lines(tmp_path) == written


def test_ctrl_c_leaves_complete_files(source, tmp_path):
    command = [sys.executable, "-m", "echotorch", "stream", source, "--loop", "--unpaced", "-o", tmp_path]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True) as process:
        try:
            address = urlsplit(process.stdout.readline().split()[2])
            assert "found" in process.stdout.readline()
            with closing(HTTPConnection(address.netloc, timeout=20)) as connection:
                connection.request("GET", address.path)
                assert b"Single-plane EF" in connection.getresponse().read()
        finally:
            process.send_signal(signal.SIGINT)
        printed = process.stdout.read()
    assert process.returncode == 0
    assert f"Frames: {len(read_json_lines(tmp_path))} fitted" in printed
    assert len(et.read_cine(tmp_path / "recording.mp4").frames) == len(read_json_lines(tmp_path))


def test_a_full_disk_ends_the_stream_and_keeps_its_lines(source, tmp_path, monkeypatch):
    def fail(*_):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(recorder, "record_video", fail)
    failure = run_stream_command(source, "-o", tmp_path, "--no-page").exception
    assert isinstance(failure, et.OutputError)
    assert "recording.mp4: cannot be written: No space" in str(failure)
    assert len(read_json_lines(tmp_path)) < 10


def test_a_screen_of_text_is_not_shown(model):
    text = 255 * (np.random.default_rng(0).random((240, 320)) > 0.5).astype(np.uint8)
    statistics, screen = Statistics(30), Screen(1.0)
    for each in et.Player(et.Cine(np.stack([text] * 14)), model, rate=30, paced=False):
        assert not np.asarray(screen.draw(statistics.add(each)))[:512].any()
    assert statistics.format_summary()[-1].startswith("Not measured")


def test_a_full_queue_drops_its_oldest():
    queue = FrameQueue(3, blocking=False)
    for item in range(5):
        queue.put(item)
    queue.close()
    assert (list(queue.items()), queue.dropped) == ([2, 3, 4], 2)
