"""Every command as a whole process, from its start to its exit, beside ``python -c "import torch"``.

The loops are pydicom's real one, enlarged, with added noise in place of speckle, and stored as
colour JPEG in DICOM, as scanners do. The labelled sets are simulated.
"""

import json
import os
import shlex
import subprocess
import sys
from functools import cache
from io import BytesIO
from itertools import count
from math import nan
from statistics import median

import numpy as np
import pydicom
import pytest
from PIL import Image
from pydicom.data import get_testdata_file
from pydicom.encaps import encapsulate

import echotorch as et
from echotorch.cli import app
from echotorch.io.dicom_writer import write_dicom
from echotorch.simulation import write_dataset

IMPORT, HELP, SEGMENT = (
    "import torch",
    "--help, whole process",
    "segment, 60 frames of 600 x 800, whole process",
)
OTHERS = "whole process"
# Frames, height and width of a loop; the patients of a set, with two loops each; the loops of a batch.
SIZES = {"small": (30, 240, 320, 5, 2), "large": (60, 600, 800, 20, 40)}
# Each command's arguments, and a substring of a successful run's output.
COMMANDS = {
    "demo": ("-o {out}", "single-plane EF"),
    "segment": ("{loop} -o {out}", "single-plane EF"),
    "analyze": ("{loop} -o {out}", "Input 1"),
    "stream": ("{loop} -o {out} --unpaced --no-page", "Frames: {frames} fitted"),
    "batch": ("{batch} -o {out}", "Loops: {loops} measured"),
    "train": ("{labelled} -o {out}.safetensors --features intensity", "{patients} 4ch loops"),
    "evaluate": ("{labelled}", "dice"),
    "register": ("{loop} -o {out}", "SSD"),
    "track": ("{loop} -o {out}", "strain.json"),
    "cluster": ("{loop} -o {out}", "clusters.mp4"),
    "simulate": ("-o {out}.dcm --frames {frames} --height {height} --width {width}", "true EF"),
    "info": ("{loop}", "{frames} of {width} x {height}"),
}
# A child's peak memory starts at its parent's, so the commands are started from a small process.
LAUNCHER = """
import json, os, subprocess, sys, time
for line in sys.stdin:
    start = time.perf_counter()
    command = [sys.executable, *json.loads(line)]
    child = subprocess.Popen(command, stdin=subprocess.DEVNULL, stdout=subprocess.PIPE, text=True)
    printed, (_, status, usage) = child.stdout.read(), os.wait4(child.pid, 0)
    peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
    used = time.perf_counter() - start, usage.ru_utime + usage.ru_stime
    print(json.dumps([status, printed, peak, *used]), flush=True)
"""


@pytest.fixture(scope="module")
def launch_python():
    """Yield a function that runs Python, and returns its stdout, peak bytes, wall seconds and CPU seconds."""
    # An installed package has its bytecode.
    environment = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", LAUNCHER], text=True, env=environment, **pipes) as launcher:

        def launch_python(*arguments):
            print(json.dumps(list(map(str, arguments))), file=launcher.stdin, flush=True)
            status, *results = json.loads(launcher.stdout.readline())
            assert status == 0
            return results

        yield launch_python


@pytest.fixture(scope="module")
def import_seconds(launch_python, quick):
    return nan if quick else median(launch_python("-c", IMPORT)[2] for _ in range(7))


@pytest.fixture
def time_command(launch_python, time_calls, record_figures, import_seconds, tmp_path):
    """Return a function from a command to its stdout and median seconds. Each round has a new ``{out}``."""

    def measure_command(line, rounds, **row):
        outputs, runs = count(), []

        def run():
            arguments = (
                word.replace("{out}", str(tmp_path / str(next(outputs)))) for word in shlex.split(line)
            )
            runs.append(launch_python("-m", "echotorch", *arguments))

        time_calls(run, rounds, warm_up=False, **row)
        stdout, peaks, seconds, cores = zip(*runs, strict=True)
        record_figures(peak_bytes=max(peaks), core_seconds=median(cores))
        record_figures(times_import_torch=median(seconds) / import_seconds)
        return stdout[-1], median(seconds)

    return measure_command


@pytest.fixture(scope="module")
def write_scanner_loop(tmp_path_factory):
    """Return a function that writes a loop of a given frame count, height and width, and returns its path."""
    real = et.read_cine(get_testdata_file("examples_ybr_color.dcm", download=False)).frames

    @cache
    def write_loop(frames, height, width):
        path, rng, streams = tmp_path_factory.mktemp("loop") / "loop.dcm", np.random.default_rng(0), []
        for frame in real[2:]:  # exactly one cycle, so that it can be repeated
            grey = np.asarray(Image.fromarray(frame).resize((width, height), Image.Resampling.BICUBIC))
            noisy = grey * (1 + 0.1 * (height > len(frame)) * rng.standard_normal(grey.shape))
            image = Image.fromarray(noisy.clip(0, 255).astype(np.uint8)).convert("RGB")
            image.save(stream := BytesIO(), "JPEG", quality=90, subsampling="4:2:2")
            streams.append(stream.getvalue())
        write_dicom(path, et.Cine(np.stack([grey, grey]), 240 / height, np.arange(2) / 30))
        data = pydicom.dcmread(path)
        data.file_meta.TransferSyntaxUID = pydicom.uid.JPEGBaseline8Bit
        data.SamplesPerPixel, data.PhotometricInterpretation, data.PlanarConfiguration = 3, "YBR_FULL_422", 0
        data.NumberOfFrames = frames
        data.PixelData = encapsulate([streams[number % len(streams)] for number in range(frames)])
        data.save_as(path)
        return path

    return write_loop


@pytest.fixture(scope="module", params=SIZES)
def inputs(request, write_scanner_loop, quick, tmp_path_factory):
    if quick and request.param == "large":
        pytest.skip("the small size runs the same commands")
    sizes = dict(zip(("frames", "height", "width", "patients", "loops"), SIZES[request.param], strict=True))
    loop, batch = write_scanner_loop(*SIZES[request.param][:3]), tmp_path_factory.mktemp("batch")
    for number in range(sizes["loops"]):
        (batch / f"{number}.dcm").write_bytes(loop.read_bytes())
    small = {"frames": 4, "size": (128, 160)} if request.param == "small" else {}
    write_dataset(labelled := tmp_path_factory.mktemp("labelled"), sizes["patients"], ["2ch", "4ch"], **small)
    paths = {"loop": loop, "batch": batch, "labelled": labelled}
    return request.param, sizes | {name: shlex.quote(str(path)) for name, path in paths.items()}


@pytest.mark.parametrize(
    ("work", "target"), [(HELP, 5), (SEGMENT, 0.5), (OTHERS, None)], ids=["help", "segment", "others"]
)
def test_import_torch(launch_python, time_calls, record_figures, quick, work, target):
    if quick and work != HELP:
        pytest.skip("a quick run times the import once")
    row = {"peer": IMPORT} if target else {"variant": IMPORT}
    record_figures(
        peak_bytes=time_calls(lambda: launch_python("-c", IMPORT), 7, work=work, warm_up=False, **row)[1]
    )
    record_figures(**{"target": target} if target else {})


def test_help(time_command):
    stdout, _ = time_command("--help", 9, work=HELP)
    # test_review.py times review, which serves until it is stopped.
    names = {*COMMANDS, "bench", "export", "review"}
    assert {item.name for item in app.registered_commands} == names <= set(stdout.split())


def test_export(time_command, quick):
    if quick:
        pytest.skip("tests/segmentation/test_module.py runs it")
    stdout, _ = time_command("export -o {out}.pt2", 1, work=OTHERS, variant="export")
    assert ".pt2" in stdout


@pytest.mark.parametrize("name", COMMANDS)
def test_command(time_command, inputs, name):
    (size, values), (arguments, expected) = inputs, COMMANDS[name]
    if (name, size) == ("demo", "large"):
        pytest.skip("it has one size")
    line = f"{name} {arguments.format(out='{out}', **values)}"
    if (name, size) == ("segment", "large"):
        stdout, _ = time_command(line, 7, work=SEGMENT)
    else:
        stdout, _ = time_command(line, 3 if size == "small" else 1, work=OTHERS, variant=f"{name}, {size}")
    assert expected.format(**values) in stdout


def test_long_loop(time_command, launch_python, record_figures, write_scanner_loop, quick, tmp_path):
    """The targets are 2.5 GB, and 12 times the time of a tenth of the frames."""
    if quick:
        pytest.skip("test_command runs segment")
    short, long = (write_scanner_loop(frames, 768, 1024) for frames in (100, 1000))
    short_seconds = median(
        launch_python("-m", "echotorch", "segment", short, "-o", tmp_path)[2] for _ in range(3)
    )
    line = f"segment {shlex.quote(str(long))} -o {{out}}"
    stdout, seconds = time_command(line, 1, work=OTHERS, variant="segment, 1,000 frames of 768 x 1024")
    record_figures(times_100_frames=seconds / short_seconds)
    assert "single-plane EF" in stdout
