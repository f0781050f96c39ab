"""Streaming 600 x 800 frames: rate, latency, agreement with the whole-cycle fit, and memory."""

import time
from itertools import cycle, islice

import numpy as np
import pytest
import torch
from torch.nn.functional import interpolate

import echotorch as et
from echotorch.shape.outline import rasterise_labels

psutil = pytest.importorskip("psutil")


@pytest.mark.cases("stream")
def test_simulated_stream(run_planned, planned):
    run_planned(planned)


@pytest.fixture(scope="module")
def frames():
    """pydicom's real loop, enlarged, played forward and backward because it is not a whole cycle."""
    path = pytest.importorskip("pydicom.data").get_testdata_file("examples_ybr_color.dcm", download=False)
    small = torch.from_numpy(et.read_cine(path).frames.copy())
    large = interpolate(small[:, None], (600, 800), mode="bicubic")[:, 0].numpy()
    return np.concatenate([large, large[-2:0:-1]])


@pytest.mark.parametrize("compiled", [False, True])
def test_stream(time_calls, record_figures, frames, quick, device, compiled):
    model, process, streams, updates = et.load_model(device=device), psutil.Process(), [], []
    source, latencies, fractions, resident = cycle(frames), np.zeros(20_000), [], []

    def push_frames():
        if not streams:
            streams.append(et.Stream(model))
            updates.extend(map(streams[0].push, islice(source, 2 * len(frames))))
        for index, frame in enumerate(islice(source, 100 if quick else len(latencies))):
            start = time.perf_counter()
            beat = streams[0].push(frame).beat
            latencies[index] = time.perf_counter() - start
            fractions.extend([beat.ejection_fraction] if beat else [])
            if index in (0, len(latencies) // 4):  # by then the allocator has its working set
                resident.append(process.memory_info().rss)

    time_calls(
        push_frames,
        1,
        work="stream, 20,000 frames of 600 x 800",
        compiled=compiled,
        device=device,
        warm_up=False,
    )
    growth, latencies = process.memory_info().rss - resident[-1], latencies[latencies > 0]
    offline_result, updates = model.segment(et.Cine(np.tile(frames, (2, 1, 1)))), updates[len(frames) :]
    shapes = torch.from_numpy(np.stack([np.concatenate([u.endocardium, u.epicardium]) for u in updates]))
    live = rasterise_labels(shapes, False, offline_result.size).numpy() == 1
    offline = offline_result.masks(slice(len(frames), None)) == 1
    dice = (2 * (live & offline).sum((1, 2)) / (live.sum((1, 2)) + offline.sum((1, 2)))).mean()
    difference = abs(np.mean(fractions) - np.mean([beat.ejection_fraction for beat in offline_result.beats]))
    record_figures(frames_per_second=1 / latencies.mean(), p99_ms=1000 * np.percentile(latencies, 99))
    record_figures(dice_against_offline=dice, ef_difference=difference, memory_growth_mb=growth / 1e6)
    assert all(update.reliable for update in updates)
    assert dice > 0.96
    assert difference < 3
    assert quick or growth < 10e6
