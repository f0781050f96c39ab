"""Every timed call is a row of one table. ``--quick`` runs each once at a small size, to show that it works.

The cases of ``echotorch bench`` are defined in ``echotorch/bench/cases``. A test selects some and runs them::

    @pytest.mark.cases("tps_warp")
    def test_tps_warp(run_planned, planned):
        run_planned(planned)

For a row that the command does not have, a test times one implementation with ``time_calls``, checks its
result, and records further figures with ``record_figures``::

    @pytest.mark.parametrize("method", ["echotorch", "kornia"])
    def test_blur(time_calls, record_figures, device, method):
        peer = None if method == "echotorch" else method
        actual = time_calls(blur, work="blur, 16 frames", peer=peer, device=device)
        record_figures(error=abs(actual - expected).max(), unit="grey", bytes=2 * frames.nbytes)

``time_calls(function, rounds=9, ...)`` warms up with three calls, and returns the last result.
A fast call is repeated for more than ``rounds`` rounds.

- ``work``: rows of one work are compared, so they do the same amount. The default is the benchmark's group.
- ``peer``: the library's name, or None for echotorch. Import a peer with ``pytest.importorskip``.
- ``variant``: distinguishes echotorch's rows of one work, such as "exact".
- ``compiled``: run under ``et.compiled()``. Skipped with ``--quick``.
- ``device``: it is synchronised after each call. The ``device`` fixture is "cpu", and also "cuda" with a GPU.
- ``warm_up=False``: no warm-up, for whole processes and very slow peers.

``record_figures(...)`` takes these, and any other number or word as an extra figure.

- ``error`` and ``unit``: the distance from an independent answer.
- ``bytes`` and ``flops``: each input read and each output written once, and the minimum arithmetic.
  They give the lower bound on the time.
- ``target``: on a peer's row, how many times faster echotorch should be. That peer gets its own line.
- ``peak_bytes``: for work in another process. ``time_calls`` measures it for this one.
- ``peers``: ``{name: {"seconds": ..., "target": ...}}``, for peers whose time the test computes itself.
"""

from pathlib import Path

import pytest
import torch

from echotorch.bench.catalog import build_cases, plan_trials, select_cases
from echotorch.bench.machine import measure_device, set_thread_count, time_call
from echotorch.bench.output import collect_results
from echotorch.bench.run import resolve_devices
from echotorch.bench.table import format_contender
from echotorch.bench.trial import Timing, Trial, create_trial, run_case

ROWS = pytest.StashKey[list]()
QUICK_NOTE = "A quick run: some sizes are smaller than their names say, and the times mean nothing."

set_thread_count(torch.get_num_threads())


def pytest_addoption(parser):
    parser.addoption("--quick", action="store_true", help="small inputs, one round")
    parser.addoption("--table", type=Path, help="the directory of the table and the chart; default out/bench")


def pytest_configure(config):
    config.addinivalue_line("markers", "cases(*patterns): parametrise by the cases that --case would select")
    # The stream and the batch read their own clocks.
    config.addinivalue_line("filterwarnings", "ignore:Benchmark fixture was not used")


def pytest_generate_tests(metafunc):
    if marker := metafunc.definition.get_closest_marker("cases"):
        quick = metafunc.config.getoption("--quick")
        cases = select_cases(build_cases(quick), marker.args)
        trials = plan_trials(cases, resolve_devices(()), compile=not quick)
        rows = [create_trial(case, Timing(), *mode).row for case, *mode in trials]
        metafunc.parametrize(
            "planned", trials, ids=[f"{row['work']}-{format_contender(row)}" for row in rows]
        )


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    """Store the row of each timed test. A failed test's row keeps its figures and records the failure."""
    report = yield
    benchmark = getattr(item, "funcargs", {}).get("benchmark")
    if call.when == "call" and not report.skipped and benchmark and "work" in benchmark.extra_info:
        row = dict(benchmark.extra_info)
        base = {name: row[name] for name in ("work", "variant", "compiled", "device")}
        peers = [base | {"peer": name} | figures for name, figures in row.pop("peers", {}).items()]
        if report.failed:
            row.setdefault("failures", [call.excinfo.exconly().partition("\n")[0]])
        item.config.stash.setdefault(ROWS, []).extend([row, *peers])
    return report


def pytest_terminal_summary(terminalreporter, config):
    rows, quick = config.stash.get(ROWS, None), config.getoption("--quick")
    if rows and not config.getoption("--benchmark-disable"):
        default_directory = config.rootpath / "out" / ("bench-quick" if quick else "bench")
        output_directory = config.getoption("--table") or default_directory
        with collect_results(output_directory) as results:
            results.rows, results.notes = rows, [QUICK_NOTE] * quick
            for name in sorted({row["device"] for row in rows}):
                results.devices[name] = measure_device(torch.device(name))
        terminalreporter.write_line(f"The table is {output_directory / 'table.md'}")


@pytest.fixture(scope="session")
def quick(request):
    return request.config.getoption("--quick")


@pytest.fixture(scope="session", params=["cpu", "cuda"][: 1 + torch.cuda.is_available()])
def device(request):
    return request.param


@pytest.fixture
def timing(benchmark, quick):
    """The command's timing, with its rounds run by pytest-benchmark."""

    def repeat(call, round_count):
        seconds = []
        rounds = 1 if quick else round_count
        benchmark.pedantic(lambda: seconds.append(time_call(call, torch.device("cpu"))), rounds=rounds)
        return seconds

    return Timing(quick=quick, min_seconds=1.0, repeat=repeat)


@pytest.fixture
def run_planned(benchmark, timing):
    """Run one of the command's trials, and fail if a check does."""

    def run(planned):
        if not planned.case.is_installed:
            pytest.skip(f"{planned.case.peer} is not installed")
        trial = create_trial(planned.case, timing, planned.device, planned.is_compiled)
        benchmark.group, benchmark.extra_info = planned.case.work, trial.row
        run_case(planned.case, trial)
        assert not trial.row.get("failures")

    return run


@pytest.fixture
def start_trial(benchmark, timing):
    """Return a function that starts the test's row as a `Trial` on the CPU."""

    def start(work):
        trial = Trial(work, timing)
        benchmark.group, benchmark.extra_info = work, trial.row
        return trial

    return start


@pytest.fixture
def record_figures(benchmark):
    return lambda **figures: benchmark.extra_info.update(
        {name: value.item() if hasattr(value, "item") else value for name, value in figures.items()}
    )


@pytest.fixture
def time_calls(benchmark, timing, quick, request):
    def run(
        function, rounds=9, *, work=None, peer=None, variant="", compiled=False, device="cpu", warm_up=True
    ):
        if compiled and quick:
            pytest.skip("compiling takes minutes")
        benchmark.group = work or benchmark.group or request.node.name
        device = resolve_devices([str(device)])[0]
        trial = Trial(benchmark.group, timing, device, peer=peer, variant=variant, is_compiled=compiled)
        result = trial.time_calls(function, rounds, warm_up=warm_up and not quick)
        benchmark.extra_info.update(trial.row)
        return result

    return run
