"""Real Ray clusters, on loopback."""

import os
import re
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import suppress
from ipaddress import ip_address
from pathlib import Path

import psutil
import pytest

import echotorch as et

ray = pytest.importorskip("ray")

# Ray binds to loopback with its cluster mode off, but then lets no second node join. So the `ray` command
# alone has the mode on, and is told that the machine's address is loopback.
RAY_ON_LOOPBACK = """#!{python}
from ray._private import ray_constants, services
from ray.scripts.scripts import main

ray_constants.ENABLE_RAY_CLUSTER = True
services.node_ip_address_from_perspective = lambda *_: "127.0.0.1"
main()
"""


@pytest.fixture(autouse=True)
def private_ray(monkeypatch):
    """An empty home directory, with a path short enough for Ray's sockets; and a proxy nothing may use."""
    with (
        tempfile.TemporaryDirectory(ignore_cleanup_errors=True) as directory,
        socket.create_server(("127.0.0.1", 0)) as proxy,
    ):
        for name in ("RAY_TMPDIR", "HOME"):
            monkeypatch.setenv(name, directory)
        address = f"http://127.0.0.1:{proxy.getsockname()[1]}"
        for name, value in (("http_proxy", address), ("https_proxy", address), ("no_proxy", "127.0.0.1")):
            monkeypatch.setenv(name, value)
            monkeypatch.setenv(name.upper(), value)
        yield
        proxy.setblocking(False)
        with pytest.raises(BlockingIOError):
            proxy.accept()


def assert_loopback(processes):
    connections = []
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            connections += process.net_connections()
    addresses = [ip_address(end.ip) for each in connections for end in (each.laddr, each.raddr) if end]
    assert sum(each.status == psutil.CONN_LISTEN for each in connections) >= 3
    assert all((getattr(address, "ipv4_mapped", None) or address).is_loopback for address in addresses)


@pytest.fixture
def shell(tmp_path, monkeypatch):
    """A function that runs a line in a new session. ``iter_processes`` lists those sessions' processes."""
    (directory := tmp_path / "bin").mkdir()
    (directory / "ray").write_text(RAY_ON_LOOPBACK.format(python=sys.executable))
    (directory / "ray").chmod(0o700)
    monkeypatch.setenv("PATH", f"{directory}{os.pathsep}{Path(sys.executable).parent}", prepend=os.pathsep)
    monkeypatch.setenv("RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER", "0")
    monkeypatch.setenv("RAY_OVERRIDE_RESOURCES", '{"CPU": 1, "GPU": 0, "TPU": 0}')
    monkeypatch.setenv("RAY_DEFAULT_OBJECT_STORE_MAX_MEMORY_BYTES", str(2**27))
    sessions = set()

    def run(line):
        with subprocess.Popen(line, shell=True, start_new_session=True) as process:
            sessions.add(process.pid)
        assert process.returncode == 0, line

    def iter_processes():
        for process in psutil.process_iter():
            with suppress(ProcessLookupError):
                if os.getsid(process.pid) in sessions:
                    yield process

    run.iter_processes = iter_processes
    yield run
    for process in iter_processes():
        with suppress(psutil.NoSuchProcess):
            process.send_signal(signal.SIGKILL)


def test_documented_cluster_recipe_survives_killed_worker(
    tmp_path, gated_inputs, read_table, kill_at_gate, shell
):
    directory, expected = gated_inputs
    with socket.create_server(("127.0.0.1", 0)) as free:
        port = free.getsockname()[1]
    recipe = re.search(r"```sh\n(.*?)```", (Path(__file__).parents[2] / "docs/batch.md").read_text(), re.S)[1]
    substitutions = {
        "6379": port,
        "HEAD": "127.0.0.1",
        "/data/scans": directory,
        "/data/out": tmp_path / "out",
    }
    nodes = set()

    def record_actor_nodes():
        """The other node's actor may still be starting, so the gate stays shut until it is there."""
        for _ in range(600):
            for each in shell.iter_processes():
                with suppress(psutil.Error):
                    if "ray::_WorkerActor" in " ".join(each.cmdline()):
                        nodes.add(each.ppid())
            if len(nodes) > 1:
                break
            time.sleep(0.1)
        assert_loopback(shell.iter_processes())

    killed = kill_at_gate(directory, record_actor_nodes, lambda worker: worker in shell.iter_processes())
    for line in re.sub(
        "|".join(substitutions), lambda match: str(substitutions[match[0]]), recipe
    ).splitlines():
        shell(line)
    assert not killed.result().is_running()
    assert len(nodes) == 2
    actual = [float(row["ejection_fraction"]) for row in read_table(tmp_path / "out")]
    assert actual == pytest.approx([expected] * 8, abs=0.05)


def test_local_cluster_listens_on_loopback_only(tmp_path, gated_inputs):
    (gated_inputs[0] / ".gate").touch()

    def check_processes(items, description):
        yield from items
        processes = [psutil.Process(), *psutil.Process().children(recursive=True)]
        assert_loopback(processes)
        commands.extend(word for process in processes for word in process.cmdline())

    commands = []
    run = et.run_batch(gated_inputs[0], tmp_path / "out", ray="local", workers=1, progress=check_processes)
    assert (run.measured, ray.is_initialized()) == (8, False)
    assert any(word.endswith("raylet") for word in commands)
    assert not any(word.endswith("dashboard.py") for word in commands)


def test_invalid_address_fails_immediately(tmp_path):
    (tmp_path / "a").touch()
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        with pytest.raises(et.InputError, match="no Ray cluster answers"):
            et.run_batch(tmp_path, tmp_path / "out", ray=f"127.0.0.1:{unused.getsockname()[1]}")
    with pytest.raises(et.InputError, match="HOST:PORT"):
        et.run_batch(tmp_path, tmp_path / "out", ray="nonsense")
