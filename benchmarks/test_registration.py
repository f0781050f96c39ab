"""Registration beside SimpleITK and OpenCV, on neighbouring frames of a simulated loop."""

import os
import subprocess
import sys

import pytest

from echotorch.bench.cases.registration import CLASSIC_DEMONS


@pytest.mark.cases("demons")
def test_classic_demons(run_planned, planned):
    run_planned(planned)


@pytest.mark.cases("default registration")
def test_default_registration(run_planned, planned):
    run_planned(planned)


def run_script(script, **variables):
    output = subprocess.check_output([sys.executable, "-c", script], env=os.environ | variables)
    return list(map(float, output.split()))


RESTART_SCRIPT = """
import echotorch as et, torch
images = torch.randint(256, (7, 90, 110), dtype=torch.uint8)
with et.compiled():
    et.register(images[:2, :64], images[1:3, :64], **{options})
    with torch.compiler.set_stance("fail_on_recompile"):
        et.register(images[:5], images[2:], **{options})
print(*(torch._dynamo.utils.counters["inductor"][f"fxgraph_cache_{{kind}}"] for kind in ("hit", "miss")))
"""


def test_second_process_hits_compilation_cache(time_calls, quick):
    if quick:
        pytest.skip("compiling takes minutes")
    script = RESTART_SCRIPT.format(options=CLASSIC_DEMONS)
    hits, misses = time_calls(lambda: run_script(script), 1, work="compiled demons, a second process")
    assert (hits, misses) == (1, 0)


def test_first_compilation_on_empty_cache(time_calls, quick, tmp_path):
    """Inductor keeps its precompiled headers in the temporary directory, so that is empty too."""
    if quick:
        pytest.skip("compiling takes minutes")
    script, empty_cache_variables = (
        RESTART_SCRIPT.format(options=CLASSIC_DEMONS),
        dict.fromkeys(("TORCHINDUCTOR_CACHE_DIR", "TMPDIR"), str(tmp_path)),
    )
    work = "compiled demons, a first process on an empty cache"
    assert time_calls(lambda: run_script(script, **empty_cache_variables), 1, work=work, warm_up=False) == [
        0,
        1,
    ]


TRACKING_SCRIPT = """
import echotorch as et, numpy as np
loop = et.simulate("4ch", 1000, size={size})
cine = et.Cine(np.tile(loop.cine.frames, ({beats}, 1, 1)))
result = et.track(cine, points=loop.endocardium[0], device="cpu")
peak = next(line for line in open("/proc/self/status") if line.startswith("VmHWM")).split()[1]
print(1024 * int(peak), result.global_strain - loop.strain[loop.es])
"""


@pytest.mark.skipif(sys.platform != "linux", reason="reads the peak memory from /proc")
def test_tracking_memory(time_calls, record_figures, quick):
    script = TRACKING_SCRIPT.format(beats=2 if quick else 10, size=(192, 270) if quick else (256, 360))
    peak, error = time_calls(
        lambda: run_script(script), 1, work="track, 200 frames, as a whole process", warm_up=False
    )
    record_figures(peak_bytes=peak, error=abs(error), unit="points of strain")
    assert peak < 2e9
    assert abs(error) < 1.5
