"""One 20-frame cycle at 256 x 360, from array to contours, against an AAM and a U-Net."""

import subprocess
from pathlib import Path

import numpy as np
import pytest
import torch

import echotorch as et
from echotorch.bench.cases.cycle import ONE_CYCLE
from echotorch.simulation import write_dataset

MENPOFIT = Path(__file__).parents[1] / ".venv-menpofit/bin/python"
LONG_CYCLE = "segment, one 60-frame cycle"


def join_walls(result):
    return np.concatenate([result.endocardium, result.epicardium], axis=1)


@pytest.fixture(scope="module")
def loop():
    return et.simulate("4ch", 1000)


@pytest.fixture(scope="module")
def models(tmp_path_factory, quick, device):
    directory = tmp_path_factory.mktemp("patients")
    write_dataset(directory, 4 if quick else 20, ["4ch"])
    return {
        "bundled": et.load_model(device=device),
        "intensity": et.train(directory, "intensity", device=device),
    }


@pytest.mark.cases("cycle")
def test_cycle(run_planned, planned):
    run_planned(planned)


@pytest.mark.parametrize(
    ("features", "algorithm"),
    [
        ("bundled", "no speckle"),
        ("bundled", "forward"),
        ("intensity", "inverse"),
        ("intensity", "forward"),
    ],
)
def test_echotorch(time_calls, record_figures, models, loop, device, features, algorithm):
    options = {"speckle": False} if algorithm == "no speckle" else {"algorithm": algorithm}
    result = time_calls(
        lambda: models[features].segment(et.Cine(loop.cine.frames), **options),
        100,
        work=ONE_CYCLE,
        variant=f"{features}, {algorithm}",
        device=device,
    )
    record_figures(error=np.linalg.norm(join_walls(result) - join_walls(loop), axis=-1).mean(), unit="px")
    actual, expected = result.masks() == 1, loop.masks() == 1
    assert 2 * (actual & expected).sum() / (actual.sum() + expected.sum()) > 0.85


@pytest.mark.skipif(not MENPOFIT.exists(), reason="needs `make .venv-menpofit/installed`")
@pytest.mark.parametrize(("frames", "work", "target"), [(20, ONE_CYCLE, 27), (60, LONG_CYCLE, 50)])
def test_menpofit(time_calls, record_figures, quick, tmp_path, frames, work, target):
    loop = et.simulate("4ch", 1000, frames=frames)
    training = [et.simulate("4ch", seed, frames=4) for seed in range(16 if quick else 20)]
    np.savez(
        tmp_path / "data.npz",
        training_frames=np.concatenate([item.cine.frames for item in training]),
        training_shapes=np.concatenate([join_walls(item) for item in training]),
        frames=loop.cine.frames,
        shapes=join_walls(loop),
    )
    command = [MENPOFIT, Path(__file__).parent / "segmentation/menpofit_peer.py", tmp_path / "data.npz"]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as peer:
        assert peer.stdout.readline() == "ready\n"

        def fit():
            print(file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        record_figures(error=time_calls(fit, work=work, peer="menpofit"), unit="px", target=target)


@pytest.mark.parametrize("speckle", [True, False])
def test_cycle_at_60_frames_per_second(time_calls, record_figures, models, device, speckle):
    loop = et.simulate("4ch", 1000, frames=60)
    result = time_calls(
        lambda: models["bundled"].segment(
            et.Cine(loop.cine.frames, times=np.arange(60) / 60), speckle=speckle
        ),
        50,
        work=LONG_CYCLE,
        variant=f"speckle {speckle}",
        device=device,
    )
    record_figures(error=np.linalg.norm(join_walls(result) - join_walls(loop), axis=-1).mean(), unit="px")
    assert len(result.contractions) == 1


def test_contours_and_strain(time_calls, models, loop, device):
    cine = et.Cine(loop.cine.frames, times=loop.cine.times)
    work = "segment and track, one 20-frame cycle"
    motion = time_calls(lambda: et.track(cine, models["bundled"].segment(cine)), 50, work=work, device=device)
    assert len(motion.segments) == 6


def test_unet(time_calls, record_figures, quick, device):
    """Untrained, at 256 x 256, in the memory layout and batch size that are fastest for it."""
    network = pytest.importorskip("monai.networks.nets").BasicUNet(2, 1, 3).eval()
    network.to(device, memory_format=torch.channels_last)
    batches = torch.rand(1 if quick else 20, 1, 256, 256, device=device).split(1 if device == "cpu" else 20)
    with torch.inference_mode():
        outputs = time_calls(
            lambda: list(map(network, batches)), 3, work=ONE_CYCLE, peer="MONAI", device=device
        )
    record_figures(target=60)
    assert outputs[0].shape[1:] == (3, 256, 256)


@pytest.mark.parametrize(("loops", "beats"), [(1, 10), (1, 100), (100, 1)])
def test_many_cycles(time_calls, models, loop, quick, device, loops, beats):
    work = f"segment, {loops} x {20 * beats:,} frames"
    loops, beats = (min(loops, 2), min(beats, 2)) if quick else (loops, beats)
    cines = [et.Cine(np.tile(loop.cine.frames, (beats, 1, 1)))] * loops
    results = time_calls(lambda: models["bundled"].segment(cines), 3, work=work, device=device)
    assert [len(result.contractions) for result in results] == [beats] * loops
