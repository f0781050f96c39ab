import sys
from collections import Counter

import numpy as np
import pytest
import torch
from scipy import ndimage

from echotorch.bench.cases import engine_gpu_peers
from echotorch.bench.catalog import PlannedTrial, build_cases, plan_trials, select_cases
from echotorch.bench.run import measure_row, resolve_devices
from echotorch.bench.trial import CPU, Timing, create_trial
from echotorch.bench.unet import BaselineUNet
from echotorch.core.errors import InputError

TIMING = Timing(quick=True, min_seconds=0, backend="eager")
CASES = build_cases(quick=True)
GPUS = [torch.device("cuda", 0), torch.device("cuda", 1)]


def find_case(pattern, peer=None):
    return next(case for case in select_cases(CASES, [pattern]) if case.peer == peer)


@pytest.mark.parametrize("quick", [False, True])
def test_every_trial_has_a_distinct_name_and_every_peer_has_our_row(quick):
    trials = plan_trials(build_cases(quick), [CPU, *GPUS], compile=True)
    names = Counter((case.work, case.peer, case.variant, *mode) for case, *mode in trials)
    assert max(names.values()) == 1
    assert {case.work for case, *_ in trials} == {case.work for case, *_ in trials if not case.peer}


def test_cases_are_selected_by_group_or_by_name():
    assert {case.group for case in select_cases(CASES, [])} == {"cycle", "stream", "operations", "batch"}
    assert select_cases(CASES, ["all"]) == CASES
    assert {case.group for case in select_cases(CASES, ["batch"])} == {"batch"}
    works = {case.work for case in select_cases(CASES, ["FILTERS.blur", "stream"])}
    assert works == {"filters.blur, one, small", "filters.blur, 4 frames", "stream, per frame of 600 x 800"}


@pytest.mark.parametrize("pattern", ["blurr", ""])
def test_unknown_pattern_is_refused(pattern):
    with pytest.raises(InputError, match=f"no case matches '{pattern}'"):
        select_cases(CASES, ["cycle", pattern])


def test_gpu_plan_has_gpu_peers_and_the_decoding_rate_and_compiles_last():
    trials = plan_trials(select_cases(CASES, []), GPUS, compile=True)
    assert [case.peer for case, device, _ in trials if device == CPU] == ["decoding alone"]
    peers = {case.peer for case, device, _ in trials if device == GPUS[1]}
    assert peers == {None, "kornia", "CuPy", "one conv2d bank", "U-Net of nnU-Net's shape (timing baseline)"}
    modes = [trial.is_compiled for trial in trials]
    assert modes == sorted(modes)
    assert modes[-1]
    assert not any(case.peer for case, _, is_compiled in trials if is_compiled)


def test_repeated_device_is_listed_once():
    assert resolve_devices(["cpu", "cpu:0"]) == [CPU]


@pytest.mark.parametrize("name", ["filters.blur", "stencils.smooth", "sampling.sample", "fields.warp"])
def test_cupy_peer_is_correct_with_scipy_in_place_of_cupy(monkeypatch, name):
    monkeypatch.setattr(engine_gpu_peers, "cupy", np)
    monkeypatch.setattr(engine_gpu_peers, "cupy_ndimage", ndimage)
    case = find_case(f"{name}, 4 frames", "CuPy")
    case.run(trial := create_trial(case, TIMING, CPU, is_compiled=False))
    assert trial.row["error"] < 1e-4


@pytest.mark.parametrize(
    ("pattern", "module", "limit"),
    [("demons, 50 iterations, one pair, small", "SimpleITK", 1e-3), ("one frame, small", "skimage", 0.01)],
)
def test_our_row_is_checked_without_the_optional_reference(monkeypatch, pattern, module, limit):
    monkeypatch.setitem(sys.modules, module, None)
    row = measure_row(PlannedTrial(find_case(pattern), CPU, is_compiled=False), TIMING)
    assert 0 < row["error"] < limit
    assert "failures" not in row


def test_compiled_row_is_checked_against_eager():
    row = measure_row(PlannedTrial(find_case("align_similarity, one"), CPU, is_compiled=True), TIMING)
    assert row["compiled"]
    assert row["px_from_cpu"] < 0.01
    assert "failures" not in row


def test_unet_has_the_size_of_nnunet_and_keeps_the_image_size():
    with torch.device("meta"):
        network = BaselineUNet()
        assert network(torch.empty(2, 1, 256, 384)).shape == (2, 4, 256, 384)
    assert 30e6 < sum(parameter.numel() for parameter in network.parameters()) < 36e6


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_gpu_peers_pass_their_checks():
    trials = plan_trials(select_cases(CASES, ["cycle", "operations"]), resolve_devices(["cuda:0"]), False)
    rows = [measure_row(trial, TIMING) for trial in trials if trial.case.peer and trial.case.is_installed]
    assert rows
    assert [row for row in rows if "failures" in row] == []
