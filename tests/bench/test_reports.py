import json
import math
from xml.etree import ElementTree

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from echotorch.bench import chart, table
from echotorch.bench.machine import DeviceInfo
from echotorch.bench.output import collect_results

DEVICES = dict.fromkeys(("cpu", "cuda:0"), DeviceInfo("device", 1e9, 1e10))
SVG = "{http://www.w3.org/2000/svg}"


def build_row(seconds, **fields):
    row = {"work": "w", "peer": None, "variant": "", "compiled": False, "device": "cpu", "seconds": seconds}
    return row | fields


def parse_table(text):
    return [[cell.strip() for cell in line.split("|")[1:-1]] for line in text.splitlines()[2:]]


def test_row_is_compared_with_its_fastest_peer_and_any_with_a_target():
    rows = [
        build_row(0.004),
        build_row(0.4, peer="slow", target=50),
        build_row(0.1, peer="middle"),
        build_row(0.002, peer="fast"),
        build_row(0.0001, peer="wrong", failures=["error is 1"]),
        build_row(0.001, peer="fast", device="cuda:0"),
        build_row(2, work="alone"),
    ]
    assert parse_table(table.format_comparisons(rows)) == [
        ["w", "cpu", "4 ms", "", "", "fast, cpu", "2 ms", "**0.5x**"],
        ["w", "cpu", "4 ms", "", "", "slow, cpu", "400 ms", "100x (target 50x)"],
        ["alone", "cpu", "2 s", "", "", "", "", ""],
    ]


def test_speedups_are_against_the_same_mode_on_the_cpu_and_the_same_device_in_eager_mode():
    rows = [
        build_row(1.2),
        build_row(0.6, compiled=True),
        build_row(0.04, device="cuda:0"),
        build_row(0.01, device="cuda:0", compiled=True),
    ]
    cells = [line[3:5] for line in parse_table(table.format_comparisons(rows))]
    assert cells == [["", ""], ["", "2x"], ["30x", ""], ["60x", "4x"]]


def test_gpu_target_applies_to_gpu_rows_only():
    rows = [build_row(4), build_row(2, device="cuda:0"), build_row(1, peer="decoding", gpu_target=0.8)]
    assert [line[-1] for line in parse_table(table.format_comparisons(rows))] == [
        "0.25x",
        "**0.5x (target 0.8x)**",
    ]


def test_measurements_show_the_floor_and_failures():
    rows = [
        build_row(0.004, bytes=2e6, flops=1e6, error=0.1, unit="px", peak_bytes=3e6, first_seconds=1.5),
        build_row(2, flops=1e9, px_from_cpu=0.25, failures=["too far"]),
    ]
    assert [line[2:] for line in parse_table(table.format_measurements(rows, DEVICES))] == [
        ["4 ms", "", "1.5 s", "0.1 px", "3", "2x memory", ""],
        ["2 s", "", "", "", "", "20x arithmetic", "px from cpu 0.25, FAILED: too far"],
    ]


def test_limits_are_met_or_missed():
    limits = [{"figure": name, "max": 0.001, "hardware": "H100"} for name in ("seconds", "p99_seconds")]
    lines = parse_table(table.format_limits([build_row(0.0005, p99_seconds=0.002, limits=limits)]))
    assert [line[2:] for line in lines] == [
        ["median", "500 µs", "1 ms on an H100", "met"],
        ["p99", "2 ms", "1 ms on an H100", "**missed**"],
    ]


@settings(derandomize=True, deadline=None, max_examples=25)
@given(st.lists(st.floats(1e-7, 1e3), min_size=1, max_size=6))
def test_chart_bars_stay_inside_the_axes_and_point_right_when_faster(durations):
    rows = [build_row(1), *(build_row(seconds, peer="<a & b>") for seconds in durations)]
    bars = list(ElementTree.fromstring(chart.draw_chart(rows, ["caption"])).iter(f"{SVG}rect"))[-len(rows) :]
    lefts, widths = ([float(bar.get(name)) for bar in bars] for name in ("x", "width"))
    for seconds, left, width in zip(durations, lefts[1:], widths[1:], strict=True):
        assert chart.LABEL_WIDTH - 2 <= left < left + width <= chart.WIDTH - chart.VALUE_WIDTH + 2
        fixed_edge = left if seconds <= 1 else left + width - widths[0]
        assert fixed_edge == pytest.approx(lefts[0], abs=0.21)


def test_json_is_strict_when_an_error_is_nan(tmp_path):
    with collect_results(tmp_path) as results:
        results.devices, results.rows = DEVICES, [build_row(1, error=math.nan)]
    document = json.loads((tmp_path / "rows.json").read_text(), parse_constant=pytest.fail)
    assert document["rows"] == [build_row(1, error=None)]


def test_failed_run_keeps_the_previous_files(tmp_path):
    (tmp_path / "table.md").write_text("previous")
    with pytest.raises(ZeroDivisionError), collect_results(tmp_path):
        raise ZeroDivisionError
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == {"table.md": "previous"}
