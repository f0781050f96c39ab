"""The runner's cache and buffers: with CUDA graphs on a GPU, and with a stand-in for them on the CPU."""

import copy
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import echotorch as et
from echotorch_kernels import runner as runner_module
from echotorch_kernels import stencils, variational
from echotorch_kernels.replay import Recurrence
from echotorch_kernels.runner import Runner, round_up_to_bucket

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")


def scale_and_sum(values, options):
    factor, offset = options
    return values * factor + offset, (values.sum(), None)


@given(st.integers(1, 20_000), st.sampled_from([1, 2, 4, 8]))
def test_bucket_is_idempotent_and_bounds_padding(count, buckets_per_octave):
    size = round_up_to_bucket(count, buckets_per_octave)
    assert count <= size < count * (1 + 1 / buckets_per_octave)
    assert round_up_to_bucket(size, buckets_per_octave) == size


def test_graph_is_captured_when_signature_recurs(graph_device):
    runner, graph_counts = Runner(), []
    for length, factor in [(3, 2), (4, 2), (3, 5), (3, 2), (3, 2), (4, 2)]:
        values, offset = torch.rand(length), torch.rand(())
        scaled, (total, nothing) = runner.run(scale_and_sum, graph_device, values, (factor, offset))
        torch.testing.assert_close((scaled.cpu(), total.cpu()), (values * factor + offset, values.sum()))
        assert nothing is None
        graph_counts.append(runner.graph_count)
    assert graph_counts == [0, 0, 0, 1, 1, 2]
    assert copy.deepcopy(runner).graph_count == 0


@pytest.mark.parametrize("function", [torch.neg, torch.flatten], ids=["new tensor", "view of input"])
def test_results_never_alias_buffers(graph_device, function):
    runner, inputs = Runner(), torch.rand(5, 2, 3, device=graph_device)
    results = [runner.run(function, graph_device, values) for values in inputs]
    torch.testing.assert_close(results, [function(values) for values in inputs])


def test_least_recently_used_graph_is_evicted(graph_device, monkeypatch):
    monkeypatch.setattr(runner_module, "MAX_GRAPH_COUNT", 2)
    runner = Runner()
    for length in (1, 1, 2, 2, 1, 3, 3):
        runner.run(torch.neg, graph_device, torch.ones(length))
    assert [graph._buffers[0].numel() for _, graph in runner._graphs.values()] == [1, 3]


def test_cache_respects_memory_limit(graph_device, monkeypatch):
    graph_type = runner_module.GRAPH_TYPES[graph_device.type]
    monkeypatch.setattr(graph_type, "get_memory_limit", staticmethod(lambda device: 2**26))
    runner = Runner()
    for length in [2**22 + extra for extra in range(5)] + [2**25]:
        for _ in range(3):
            assert runner.run(torch.sum, graph_device, torch.ones(length)) == length
        assert 0 < sum(graph.byte_count for _, graph in runner._graphs.values()) <= 2**26


def test_failed_capture_runs_eagerly(graph_device, monkeypatch):
    def read_back(values):
        return values * values.sum().item()

    runner = Runner()
    with monkeypatch.context() as patch:
        if graph_device.type == "cpu":
            graph_type = runner_module.GRAPH_TYPES["cpu"]
            patch.setattr(graph_type, "capture", lambda graph: (graph._function(), RuntimeError("host read")))
        for value in (1.0, 2.0, 3.0, 4.0):
            assert runner.run(read_back, graph_device, torch.full((2,), value)).tolist() == [2 * value**2] * 2
    assert runner.graph_count == 0
    assert torch.rand(2, device=graph_device).isfinite().all()
    torch.cuda.empty_cache()
    for _ in range(3):
        assert runner.run(torch.neg, graph_device, torch.ones(1)).item() == -1
    assert runner.graph_count == 1


def test_threads_get_their_own_results(graph_device):
    runner, matrix = Runner(), torch.rand(64, 64, device=graph_device)

    def multiply(values):
        return values @ matrix

    def run_calls(seed):
        if graph_device.type == "cuda":
            torch.cuda.set_stream(torch.cuda.Stream())
        generator = torch.Generator().manual_seed(seed)
        for index in range(40):
            values = torch.rand(1 + index % 3, 64, generator=generator)
            torch.testing.assert_close(runner.run(multiply, graph_device, values).cpu(), values @ expected)

    expected = matrix.cpu()
    with ThreadPoolExecutor(4) as executor:
        list(executor.map(run_calls, range(4)))
    assert runner.graph_count == 3


def test_recurrence_advances_once_per_call(graph_device):
    def accumulate(state, frame, number):
        total = state[0] + number * frame
        return (total, None), (total, state[1])

    recurrence = Recurrence(lambda frame: (frame, -frame), [accumulate], torch.ones(2), graph_device)
    totals = []
    for value in (1.0, 2.0, 3.0):
        recurrence.load(torch.full((2,), value))
        totals.append(recurrence.advance(accumulate, 10))
    assert [(total.tolist(), first[0]) for total, first in totals] == [([x, x], -1) for x in (11, 31, 61)]
    recurrence.restart()
    assert recurrence.advance(accumulate, 1)[0].tolist() == [6, 6]


def make_pairs(seed, count=9):
    generator = torch.Generator().manual_seed(seed)
    images = stencils.smooth(torch.rand(count, 1, 50, 66, generator=generator), stencils.gaussian_taps(2.0))
    return images[:, 0, 1:-1, 2:], images[:, 0, 2:, :-2]


ENGINE_CALLS = {
    "variational": lambda fixed, moving: et.register(fixed, moving).displacement,
    "demons": lambda fixed, moving: et.register(fixed, moving, "demons", iterations=4).displacement,
    "align_similarity": et.align_similarity,
}


@requires_cuda
@pytest.mark.parametrize("call", ENGINE_CALLS.values(), ids=ENGINE_CALLS)
def test_engine_call_is_replayed_and_survives_cache_eviction(call):
    runner_module._engine_runner.clear()
    for seed in range(4):
        fixed, moving = make_pairs(seed)
        torch.testing.assert_close(
            call(fixed.cuda(), moving.cuda()).cpu(), call(fixed, moving), atol=0.02, rtol=0
        )
        if seed == 1:
            stencils._build_cached_filter_matrix.cache_clear()
            variational._build_level.cache_clear()
            overwritten = [torch.full((2**power,), torch.nan, device="cuda") for power in [*range(16)] * 50]
    assert overwritten[0].isnan().all()
    assert runner_module._engine_runner.graph_count == 1


@requires_cuda
@pytest.mark.parametrize("call", ENGINE_CALLS.values(), ids=ENGINE_CALLS)
def test_engine_call_keeps_its_gradient(call):
    for _ in range(3):
        fixed, moving = (images.cuda().requires_grad_() for images in make_pairs(0, 2))
        assert torch.autograd.grad(call(fixed, moving).square().sum(), moving)[0].abs().sum() > 0
