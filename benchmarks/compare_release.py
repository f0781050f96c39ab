"""Time the cycle and the stream of this checkout beside another's, through the public API of both.

Each checkout and mode has one process, and their rounds are interleaved, so that a change in the machine's
load affects all equally. All use the same simulated frames and, by default, the other checkout's weights.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from contextlib import ExitStack, nullcontext
from itertools import product
from pathlib import Path
from tempfile import TemporaryDirectory
from unittest.mock import patch

import numpy as np

THIS_CHECKOUT = Path(__file__).resolve().parents[1]
WEIGHTS = "echotorch/models/camus.safetensors"
AVX2_ENVIRONMENT = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
    "TORCHINDUCTOR_CPP_MARCH": "x86-64-v3",
}
CYCLES_PER_ROUND, BEATS_PER_ROUND = 10, 3
# The minimum speed-up of this checkout over the other's eager mode, by work and by this checkout's mode.
TARGETS = {
    ("cycle", "eager"): 1,
    ("cycle", "compiled"): 1.4,
    ("stream", "eager"): 1.5,
    ("stream", "compiled"): 2.5,
}


def measure_calls(function, arguments):
    """Return the seconds of ``function`` on each of ``arguments``, and its last result."""
    seconds = []
    for argument in arguments:
        start = time.perf_counter()
        result = function(argument)
        seconds.append(time.perf_counter() - start)
    return seconds, result


def serve_rounds(settings):
    """In a checkout's process: answer each line of stdin, which names a work, with one round as JSON."""
    import torch

    import echotorch as et

    if not Path(et.__file__).is_relative_to(settings["checkout"]):
        sys.exit(f"imported {et.__file__}, expected the package in {settings['checkout']}")
    torch.set_num_threads(settings["threads"])
    # The networks run in bfloat16 where torch reports instructions for it, whatever the environment allows.
    capabilities = {name: value for name, value in torch.cpu.get_capabilities().items() if "bf16" not in name}
    float32 = patch("torch.cpu.get_capabilities", lambda: capabilities) if settings["avx2"] else nullcontext()
    with float32, et.compiled(settings["backend"]) if settings["mode"] == "compiled" else nullcontext():
        inputs, model, stream = (
            dict(np.load(settings["inputs"])),
            et.load_model(settings["model"], "cpu"),
            None,
        )

        def segment_cycle(frames):
            result = model.segment(et.Cine(frames))
            return result, result.ejection_fraction

        for line in sys.stdin:
            if line.strip() == "cycle":
                seconds, (result, _) = measure_calls(segment_cycle, [inputs["cycle"]] * CYCLES_PER_ROUND)
                typical_seconds = np.median(seconds)
            else:
                stream = stream or et.Stream(model, rate=float(inputs["rate"]))
                seconds, result = measure_calls(stream.push, [*inputs["stream"]] * BEATS_PER_ROUND)
                typical_seconds = np.mean(seconds)  # a stream's rate includes its occasional searches
            reply = {"seconds": typical_seconds, "endocardium": result.endocardium.tolist()}
            print(json.dumps(reply | {"reliable": bool(result.reliable)}), flush=True)


def write_inputs(path):
    """Write the inputs of the cycle and the stream of ``echotorch bench``."""
    from echotorch.bench.inputs import LARGE_SIZE, SCREEN_SIZE, simulate_cycle

    cycle, stream = simulate_cycle(LARGE_SIZE).cine, simulate_cycle(SCREEN_SIZE).cine
    np.savez(path, cycle=cycle.frames, stream=stream.frames, rate=1 / stream.times[1])


def start_process(checkout, mode, inputs, options):
    settings = {
        "checkout": str(checkout),
        "mode": mode,
        "inputs": str(inputs),
        "model": str((checkout if options.own_weights else options.checkout) / WEIGHTS),
        **{name: getattr(options, name) for name in ("threads", "avx2", "backend")},
    }
    environment = os.environ | (AVX2_ENVIRONMENT if options.avx2 else {})
    environment["PYTHONPATH"] = os.pathsep.join(map(str, (checkout, checkout / "kernels")))
    environment |= dict.fromkeys(("OMP_NUM_THREADS", "MKL_NUM_THREADS"), str(options.threads))
    command = [sys.executable, "-P", __file__, "--serve", json.dumps(settings)]
    return subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True, env=environment
    )


def run_round(process, work):
    print(work, file=process.stdin, flush=True)
    if not (line := process.stdout.readline()):
        sys.exit(f"a checkout's process ended with status {process.wait()} during the {work}")
    return json.loads(line)


def measure_work(processes, work, round_count):
    """Return each process's replies, after one round that warms up and compiles."""
    replies = {name: [] for name in processes}
    for index in range(1 + round_count):
        for name in list(processes)[:: -1 if index % 2 else 1]:
            replies[name].append(run_round(processes[name], work))
    return {name: rounds[1:] for name, rounds in replies.items()}


def format_rows(work, replies):
    """Yield a Markdown row for each process. Speeds are ratios within a round to the other's eager time."""
    baseline = replies["other", "eager"]
    for (side, mode), rounds in replies.items():
        seconds = np.array([reply["seconds"] for reply in rounds])
        speeds = np.array([reply["seconds"] for reply in baseline]) / seconds
        offsets = np.array(rounds[-1]["endocardium"]) - baseline[-1]["endocardium"]
        target = TARGETS[work, mode]
        cells = [
            work,
            f"{side}, {mode}",
            f"{1000 * np.median(seconds):.2f}",
            f"{np.median(speeds):.2f}x ({speeds.min():.2f} to {speeds.max():.2f})",
            f"{target}x: {'met' if np.median(speeds) >= target else 'MISSED'}" if side == "this" else "",
            f"{np.linalg.norm(offsets, axis=-1).mean():.2g}",
            "yes" if all(reply["reliable"] for reply in rounds) else "NO",
        ]
        yield f"| {' | '.join(cells)} |"


def parse_options(arguments):
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("checkout", type=lambda text: Path(text).resolve(), help="the other checkout")
    parser.add_argument("--work", choices=["cycle", "stream"], action="append", help="default: both")
    parser.add_argument("--threads", type=int, default=os.cpu_count(), help="of each process")
    parser.add_argument("--rounds", type=int, default=7)
    parser.add_argument("--avx2", action="store_true", help="hold torch to AVX2, with float32 networks")
    parser.add_argument("--compile", action="store_true", help="also time both under et.compiled()")
    parser.add_argument("--backend", default="inductor", help="of et.compiled()")
    parser.add_argument("--own-weights", action="store_true", help="give each checkout its bundled model")
    options = parser.parse_args(arguments)
    if not (options.checkout / WEIGHTS).is_file():
        parser.error(f"{options.checkout} is not a checkout of echotorch: it has no {WEIGHTS}")
    if min(options.threads, options.rounds) < 1:
        parser.error(f"--threads and --rounds must be at least 1, not {options.threads} and {options.rounds}")
    return options


def main(arguments=None):
    options = parse_options(arguments)
    checkouts = {"other": options.checkout, "this": THIS_CHECKOUT}
    modes = ["eager", "compiled"] if options.compile else ["eager"]
    instructions = "held to AVX2, float32 networks" if options.avx2 else "all instructions"
    print(f"Simulated frames; threads: {options.threads}; {instructions}; rounds: {options.rounds}.\n")
    print("| Work | Checkout | ms | Speed over the other's eager | Target | px from it | Reliable |")
    print("|---" * 7 + "|", flush=True)
    with TemporaryDirectory() as directory, ExitStack() as stack:
        write_inputs(inputs := Path(directory) / "inputs.npz")
        processes = {
            (side, mode): stack.enter_context(start_process(checkouts[side], mode, inputs, options))
            for mode, side in product(modes, checkouts)
        }
        for work in options.work or ("cycle", "stream"):
            print(*format_rows(work, measure_work(processes, work, options.rounds)), sep="\n", flush=True)


if __name__ == "__main__":
    if sys.argv[1:2] == ["--serve"]:
        serve_rounds(json.loads(sys.argv[2]))
    else:
        main()
