"""Segmenting 20-frame cycles of 256 x 360 pixels, from arrays to contours and ejection fractions."""

from collections.abc import Iterator, Sequence
from functools import cache, partial

import numpy as np
import torch
from torch.nn.functional import pad

from echotorch.bench.cases.agreement import (
    check_against_truth,
    check_contours_against_cpu,
    check_ef_against_cpu,
    join_contours,
)
from echotorch.bench.inputs import (
    CYCLE_FRAME_COUNT,
    FIRST_SEED,
    LARGE_SIZE,
    choose_item_count,
    get_model,
    simulate_cycle,
    simulate_frames,
)
from echotorch.bench.trial import CPU, CUDA_ONLY, Case, Trial
from echotorch.bench.unet import SIZE_MULTIPLE, BaselineUNet
from echotorch.core.cine import Cine
from echotorch.segmentation.model import Model
from echotorch.segmentation.result import Segmentation

ONE_CYCLE = "segment, one 20-frame cycle"
MANY_CYCLES = "segment, per 20-frame cycle of a batch"
UNET = "U-Net of nnU-Net's shape (timing baseline)"
SEEDS = range(FIRST_SEED, FIRST_SEED + 4)
BATCH_SIZES = {"cpu": 12, "cuda": 256}  # a CPU compiles only a full bucket, which is 12 cycles
H100_CYCLE_SECONDS, H100_CYCLES_PER_SECOND = 0.003, 5000


def segment_with_ef(model: Model, cines: Sequence[Cine]) -> tuple[list[Segmentation], list[float | None]]:
    """Segment ``cines`` and read each ejection fraction, so that any lazy work is timed too."""
    results = model.segment(cines)
    return results, [result.ejection_fraction for result in results]


def build_cines(count: int, device: torch.device = CPU) -> list[Cine]:
    """Return ``count`` cycles that repeat `SEEDS`. Each has its own memory, on ``device``."""
    loops = [simulate_cycle(LARGE_SIZE, SEEDS[index % len(SEEDS)]).cine.frames for index in range(count)]
    if device.type == "cpu":
        return [Cine(frames.copy()) for frames in loops]
    return [Cine(torch.tensor(frames, device=device)) for frames in loops]  # type: ignore[arg-type]


@cache
def _segment_on_cpu(seed: int) -> Segmentation:
    return get_model(CPU).segment(Cine(simulate_cycle(LARGE_SIZE, seed).cine.frames))


def check_cycles(trial: Trial, results: Sequence[Segmentation]) -> None:
    """Check the results of `build_cines`: the first against the truth, and each against the CPU's alone."""
    check_against_truth(trial, join_contours(results[0]), simulate_cycle(LARGE_SIZE, SEEDS[0]))
    if trial.is_reference and len(results) == 1:
        return
    expected = [_segment_on_cpu(SEEDS[index % len(SEEDS)]) for index in range(len(results))]
    check_contours_against_cpu(trial, *(np.stack(list(map(join_contours, x))) for x in (results, expected)))
    check_ef_against_cpu(trial, *([result.ejection_fraction for result in x] for x in (results, expected)))


def _run_one_cycle(trial: Trial) -> None:
    model, frames = get_model(trial.device), simulate_cycle(LARGE_SIZE, SEEDS[0]).cine.frames
    results, _ = trial.time_calls(lambda: segment_with_ef(model, [Cine(frames)]), 100 if trial.is_gpu else 15)
    if trial.is_gpu:
        trial.record_limit("seconds", H100_CYCLE_SECONDS, "H100")
    check_cycles(trial, results)


def _run_many_cycles(trial: Trial, from_host: bool) -> None:
    batch_size = BATCH_SIZES[trial.device.type]
    batch_size = choose_item_count(batch_size, trial.quick) if trial.is_reference else batch_size
    cines = build_cines(batch_size, CPU if from_host else trial.device)
    call = partial(segment_with_ef, get_model(trial.device), cines)
    results, _ = trial.time_calls(call, 7 if trial.is_gpu else 3, item_count=batch_size)
    trial.record(batch_size=batch_size, cycles_per_second=1 / trial.row["seconds"])
    if trial.is_gpu:
        trial.record_limit("seconds", 1 / H100_CYCLES_PER_SECOND, "H100")
    check_cycles(trial, results)


def _run_unet(trial: Trial) -> None:
    """Time the network alone on one cycle that is already on the GPU, in float16, as one CUDA graph."""
    frames = torch.from_numpy(simulate_frames(CYCLE_FRAME_COUNT, LARGE_SIZE))[:, None] / 255
    height, width = LARGE_SIZE
    images = pad(frames, (0, -width % SIZE_MULTIPLE, 0, -height % SIZE_MULTIPLE)).half().to(trial.device)
    with trial.device:
        network = BaselineUNet().half().eval()
    # Capture needs cuDNN's plans and workspaces to exist, from calls on a stream other than the default.
    stream, graph = torch.cuda.Stream(trial.device), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    was_benchmarking, torch.backends.cudnn.benchmark = torch.backends.cudnn.benchmark, True  # as nnU-Net does
    try:
        with torch.cuda.stream(stream):
            for _ in range(3):
                expected = network(images)
        with torch.cuda.graph(graph, stream=stream):
            logits = network(images)
    finally:
        torch.backends.cudnn.benchmark = was_benchmarking
    trial.time_calls(graph.replay)
    del trial.row["peak_bytes"]  # a replay allocates nothing
    trial.check_below("replay_error", (logits - expected).float().norm() / expected.float().norm(), 0.01)


def build_cases() -> Iterator[Case]:
    yield Case("cycle", ONE_CYCLE, _run_one_cycle, compiles=True)
    yield Case("cycle", ONE_CYCLE, _run_unet, peer=UNET, device_types=CUDA_ONLY)
    from_host, from_gpu = (partial(_run_many_cycles, from_host=value) for value in (True, False))
    yield Case("cycle", MANY_CYCLES, from_host, variant="host arrays", compiles=True)
    yield Case("cycle", MANY_CYCLES, from_gpu, variant="GPU tensors", device_types=CUDA_ONLY, compiles=True)
