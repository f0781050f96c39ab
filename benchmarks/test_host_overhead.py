"""The host's work around the segmentation module, which limits the rate that any GPU can give."""

import pickle
import time
from contextlib import closing
from dataclasses import replace
from unittest.mock import patch

import pytest

import echotorch as et
from echotorch.batch.decoding import DecoderPool
from echotorch.batch.job import Job, Task
from echotorch.batch.worker import Worker
from echotorch.bench.cases.cycle import build_cines, check_cycles, segment_with_ef
from echotorch.bench.inputs import LARGE_SIZE, get_model, simulate_cycle
from echotorch.bench.trial import CPU
from echotorch.io.dicom_writer import write_dicom
from echotorch.segmentation.module import Segmenter
from echotorch.segmentation.storage import BUNDLED_MODEL_PATH

MAX_PERCENT_OUTSIDE_MODULE = 1.5
MIN_WORKER_LOOPS_PER_SECOND = 1000


def test_time_outside_the_module(start_trial, quick):
    trial, cycle_count = start_trial("segment, 256 cycles with their EFs"), 4 if quick else 256
    model, cines, forward = get_model(CPU), build_cines(cycle_count), Segmenter.forward
    module_seconds, percents = [], []

    def measure_forward(*arguments, **options):
        start = time.perf_counter()
        output = forward(*arguments, **options)
        module_seconds.append(time.perf_counter() - start)
        return output

    def segment_cycles():
        module_seconds.clear()
        start = time.perf_counter()
        results, _ = segment_with_ef(model, cines)
        percents.append(100 * (1 - sum(module_seconds) / (time.perf_counter() - start)))
        return results

    segment_with_ef(model, cines[:32])
    with patch.object(Segmenter, "forward", measure_forward):
        results = trial.time_calls(segment_cycles, 3, warm_up=False)
    assert module_seconds
    percent = sorted(percents)[len(percents) // 2]
    trial.record(percent_outside_module=percent)
    trial.record(ms_outside_per_cycle=10 * percent * trial.row["seconds"] / cycle_count)
    trial.record_limit("percent_outside_module", MAX_PERCENT_OUTSIDE_MODULE)
    check_cycles(trial, results)
    assert "failures" not in trial.row


def test_worker_with_replayed_module(start_trial, quick, tmp_path):
    """Times all that the worker's process does for a decoded loop, up to the pickled reply to the run."""
    trial = start_trial("batch worker, per decoded loop, with the module replayed")
    write_dicom(path := tmp_path / "loop.dcm", simulate_cycle(LARGE_SIZE).cine)
    tasks = [Task(str(index), path.name, str(path)) for index in range(8 if quick else 1024)]
    forward, read, recordings, decoded_loops = Segmenter.forward, DecoderPool.read, {}, []

    def replay_forward(module, frames, *arguments, **options):
        """All the loops are equal, so the shape of a batch determines its output."""
        if frames.shape not in recordings:
            recordings[frames.shape] = forward(module, frames, *arguments, **options)
        return recordings[frames.shape]

    def replay_read(decoders, chunk, *arguments, **options):
        """Each loop gets a new `Cine`, as it does from a decoder."""
        if not decoded_loops:
            decoded_loops.extend(decoded for _, decoded in read(decoders, chunk[:1]))
        (loop,) = decoded_loops
        for task in chunk:
            yield task, loop._replace(request=replace(loop.request, cine=replace(loop.cine)))

    job = Job(BUNDLED_MODEL_PATH.read_bytes(), et.__version__, {}, tmp_path, memory=2**31)
    with closing(Worker(job, "cpu", 2)) as worker:
        (expected,) = worker(tasks[:1]).values()
        with (
            patch.object(Segmenter, "forward", replay_forward),
            patch.object(DecoderPool, "read", replay_read),
        ):
            reply = trial.time_calls(lambda: pickle.dumps(worker(tasks)), 5, item_count=len(tasks))
            start = time.process_time()
            pickle.dumps(worker(tasks))
            trial.record(cpu_ms_per_loop=1000 * (time.process_time() - start) / len(tasks))
    trial.record(loops_per_second=1 / trial.row["seconds"])
    trial.record_limit("seconds", 1 / MIN_WORKER_LOOPS_PER_SECOND)
    outcomes = pickle.loads(reply)
    assert list(outcomes) == [task.key for task in tasks]
    assert len(expected.regions) == 6
    for outcome in outcomes.values():
        assert outcome.status == "measured"
        assert outcome.values.keys() == expected.values.keys()
        assert outcome.summary.view == expected.summary.view
        for name in ("ejection_fraction", "edv", "esv"):
            assert outcome.values[name] == pytest.approx(expected.values[name], abs=0.1)
        for region, expected_region in zip(outcome.regions, expected.regions, strict=True):
            assert region.values == pytest.approx(expected_region.values, rel=0.01, abs=0.1)
