import base64
import csv
import io
import json
import os
import re
import shutil
import subprocess
from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image

import echotorch as et
from echotorch.clinical.analysis import analyze_loops
from echotorch.clinical.demographics import make_demographics
from echotorch.report.charts import Chart, build_histogram, build_loop_chart, format_svg_path
from echotorch.report.html.bulls_eye import compute_wedge
from echotorch.report.study import REPORT_FILE_NAMES, write_loop_report
from echotorch.report.study_json import build_report_document
from tests.clinical.test_stages import make_loop

CHROMIUM_FLAGS = (
    "--headless --disable-gpu --disable-quic --no-first-run --disable-background-networking "
    "--disable-component-update --disable-sync"
)
# Checks that playback advances, moves the slider, and stores the observed state in the page title.
PROBE_SCRIPT = """<script>
const slider = document.querySelector("input");
const svg = document.querySelector(".player svg");
const getState = () => [slider.value, svg.children[0].href.baseVal, svg.children[1].getAttribute("d")];
const first = getState();
setTimeout(() => {
  const played = getState().every((value, i) => value !== first[i]);
  slider.value = 7;
  slider.dispatchEvent(new Event("input"));
  setTimeout(() => document.title = JSON.stringify([
    played, document.querySelector("output").value, document.querySelector("button").textContent,
    document.querySelector("#ejection_fraction b").textContent,
    document.querySelectorAll(".bulls-eye path").length,
    document.querySelectorAll("footer img").length, document.documentElement.scrollWidth <= innerWidth,
  ]), 300);
}, 300);
</script>"""


@pytest.fixture(scope="module")
def result(model, demo_loop):
    return model.segment(demo_loop)


@pytest.fixture(scope="module")
def report_directory(tmp_path_factory, model, demo_loop, result):
    directory = tmp_path_factory.mktemp("report")
    write_loop_report(directory, demo_loop, result, replace(model, about={"licence": "</p><img src=x>"}))
    return directory


def test_report_page_plays_and_seeks_in_browser(report_directory, result, tmp_path):
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    page = tmp_path / "page.html"
    page.write_bytes((report_directory / "report.html").read_bytes() + PROBE_SCRIPT.encode())
    sandbox_flags = ["--no-sandbox"] if hasattr(os, "geteuid") and os.geteuid() == 0 else []
    command = [chromium, *CHROMIUM_FLAGS.split(), *sandbox_flags, f"--user-data-dir={tmp_path / 'profile'}"]
    command += ["--virtual-time-budget=1000", "--dump-dom", page.as_uri()]
    dom = subprocess.run(command, capture_output=True, encoding="utf-8", check=True, timeout=120).stdout
    observed = json.loads(re.search("<title>(.*?)</title>", dom)[1])
    assert observed == [True, "7", "Play", f"{result.ejection_fraction:.0f}", 32, 0, True]


def test_json_and_csv_agree_and_withhold_uncalibrated_volumes(report_directory, result):
    document = json.loads((report_directory / "report.json").read_text())
    (stage,) = document["stages"]
    with (report_directory / "global.csv").open(newline="") as file:
        values = {row["measure"]: row["value"] for row in csv.DictReader(file)}
    assert stage["ejection_fraction"] == result.ejection_fraction
    assert float(values["ejection_fraction"]) == pytest.approx(result.ejection_fraction, abs=0.01)
    assert (values["edv"], stage["edv"], document["units"]["edv"]) == ("", None, "mL")
    assert any("pixel spacing" in reason for reason in stage["withheld"])


def test_images_are_black_outside_the_sector(demo_loop, result, tmp_path):
    (left, top), (right, bottom) = result.epicardium.min((0, 1)), result.epicardium.max((0, 1))
    sector = np.float32([[left, top], [right, top], [right, bottom], [left, bottom]])
    white = replace(demo_loop, frames=np.full_like(demo_loop.frames, 255))
    write_loop_report(tmp_path, white, replace(result, sector=sector))
    encoded_images = re.findall(r"base64,([\w+/=]+)", (tmp_path / "report.html").read_text(encoding="utf-8"))
    images = np.stack([Image.open(io.BytesIO(base64.b64decode(text))) for text in encoded_images])
    assert len(images) == len(white.frames) + 3
    assert images[:, 200:280, 200:280].min() == 255
    assert not images[:, np.r_[:48, -48:0]].any()
    assert not images[:, :, np.r_[:48, -48:0]].any()


def test_unreliable_loop_reason_is_html_escaped(demo_loop, result, tmp_path):
    write_loop_report(
        tmp_path, demo_loop, replace(result, reason_codes=(SimpleNamespace(sentence="<i>blurred"),))
    )
    page = (tmp_path / "report.html").read_text(encoding="utf-8")
    assert "Nothing was measured" in page
    assert "&lt;i&gt;blurred" in page


def test_normal_ranges_apply_only_to_resting_biplane_values_and_score_scale_is_named():
    pair = [make_loop("2ch", ef=30), make_loop("4ch", ef=30)]
    peak = [make_loop(view, ef=30, stage=2, stage_name="peak") for view in ("2ch", "4ch")]
    biplane, single, stress = (
        build_report_document(analyze_loops(loops, make_demographics("m"), {"": {1: 5}}))
        for loops in (pair, pair[:1], peak)
    )
    assert biplane["stages"][0]["against_normal"]["ejection_fraction"] == "below"
    assert not single["stages"][0]["against_normal"]
    assert not stress["stages"][0]["against_normal"]
    assert biplane["wall_motion_scale"]["name"].startswith("five grades")


def test_no_file_is_written_if_one_would_replace_an_input(demo_loop, result, tmp_path):
    (scores := tmp_path / REPORT_FILE_NAMES[-1]).write_text("mine")
    with pytest.raises(et.OutputError, match="is an input"):
        write_loop_report(
            tmp_path, demo_loop, replace(result, reason_codes=(et.Reason.POOR_FIT,)), inputs=[scores]
        )
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_bulls_eye_has_standard_layout():
    hours = {
        n: round(np.arctan2(compute_wedge(n).x, -compute_wedge(n).y) * 6 / np.pi) % 12 for n in range(1, 17)
    }
    assert list(hours.values()) == [0, 10, 8, 6, 4, 2] * 2 + [0, 9, 6, 3]


def test_curve_points_align_with_axis_ticks():
    chart, _ = build_loop_chart([0, 0.5, 1], {"global-curve": [0, -20, -5]}, 0, 1)
    x = {label.text: label.x for label in chart.labels if label.style == "tick"}
    y = {label.text: label.y for label in chart.labels if label.style == "end"}
    paths = [format_svg_path(line.points) for line in chart.lines if line.style == "curve global-curve"]
    assert paths == [f"M{x['0']} {y['0']} {(x['0'] + x['1']) / 2} {y['-20']} {x['1']} {y['-5']}"]


def test_rasterised_curve_has_expected_pixels_and_gaps():
    values = [10, 10, np.nan, 30, 30]
    chart, image = Chart((0, 4), values, (50, 10, 450, 110)), Image.new("RGB", (500, 120))
    chart.add_curve(range(5), values, "red")
    chart.draw_on(image, {"red": ("red", 1)})
    red = (np.asarray(image) == (255, 0, 0)).all(2)
    assert (red[110, 50:151].all(), red[10, 350:451].all(), red.sum()) == (True, True, 202)


def test_histogram_has_integer_ticks():
    chart = build_histogram([0, 1, 0, 2], 5, "")
    y = {label.text: label.y for label in chart.labels if label.style == "end"}
    bars = [(line.title, line.points[:, 1].min()) for line in chart.lines if line.style == "bar"]
    assert list(y) == list("012345")
    assert bars == [("1 from 5", y["1"]), ("2 from 15", y["2"])]
