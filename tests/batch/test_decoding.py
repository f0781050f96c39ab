"""Decoder processes, and the shared memory in which their frames reach the worker."""

import gc
from contextlib import closing
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import echotorch as et
from echotorch.batch.decoding import DecoderPool
from echotorch.batch.job import Job, Task
from echotorch.batch.pinning import pin_buffer
from echotorch.batch.shared_frames import SharedFrameBuffer
from echotorch.batch.worker import Worker
from echotorch.io.dicom_writer import write_dicom
from echotorch.io.reader_utils import use_frame_buffer
from echotorch.io.video import write_video
from echotorch.segmentation.storage import BUNDLED_MODEL_PATH

requires_cuda = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")


def make_frames(length, seed=0):
    return np.random.default_rng(seed).integers(0, 256, (length, 32, 32), np.uint8)


def save_task(path, frames):
    write_dicom(path, et.Cine(frames)) if path.suffix == ".dcm" else np.save(path, frames)
    return Task(path.name, path.name, str(path))


@given(st.lists(st.integers(-4, 3000), max_size=40))
def test_allocator_never_overlaps_live_arrays(operations):
    """A positive number allocates that many bytes, and any other frees an array."""
    buffer, live = SharedFrameBuffer(10_000), []
    for marker, operation in enumerate(operations):
        free_range = buffer.find_free_range()
        if 0 < operation <= free_range.stop - free_range.start:
            buffer.data[free_range] = marker
            live.append((marker, buffer.claim_frames(free_range.start, (operation,))))
        elif operation <= 0 and live:
            live.pop(operation % len(live))
        assert all((array == expected).all() for expected, array in live)
    live.clear()
    assert buffer.find_free_range() == slice(0, 10_000)


def test_views_and_tensors_keep_their_range_allocated():
    buffer = SharedFrameBuffer(8192)
    for derive in (lambda frames: frames[1:][:, ::2], lambda frames: et.Cine(frames).pixels[1:]):
        derived = derive(buffer.claim_frames(0, (4, 32, 32)))
        assert buffer.find_free_range() == slice(4096, 8192)
        del derived
        assert buffer.find_free_range() == slice(0, 8192)


def test_dicom_and_video_are_decoded_in_place(tmp_path):
    save_task(tmp_path / "loop.dcm", make_frames(4))
    write_video(tmp_path / "loop.mp4", np.repeat(make_frames(4)[..., None], 3, -1), 25)
    for path in tmp_path.iterdir():
        with use_frame_buffer(buffer := np.zeros(5000, np.uint8)):
            frames, second = et.read_cine(path).frames, et.read_cine(path).frames
        assert frames.ctypes.data == buffer.ctypes.data
        assert not np.shares_memory(second, buffer)
        np.testing.assert_array_equal(frames, second)


def test_frames_arrive_in_shared_memory_unless_it_is_full(tmp_path):
    expected = [make_frames(length, seed) for seed, length in enumerate((40, 40, 80, 10))]
    names = ("0.dcm", "1.npy", "2.dcm", "3.dcm")
    tasks = [save_task(tmp_path / name, frames) for name, frames in zip(names, expected, strict=True)]
    with closing(DecoderPool(1, 60, False, 100 * 1024, prefault=True)) as decoders:
        for _ in range(2):  # the second pass reuses the ranges that the first has freed
            cines = [reply.cine for _, reply in decoders.read(tasks, 2, 10**6)]
            is_shared = [np.shares_memory(cine.pixels.numpy(), decoders.buffers[0].data) for cine in cines]
            assert is_shared == [True, True, False, True]
            assert all(map(np.array_equal, (cine.frames for cine in cines), expected))
            del cines


@pytest.mark.usefixtures("faults")
def test_crash_and_timeout_leave_other_frames_intact(tmp_path):
    names = ("first.npy", "segfault.npy", "hang.npy", "last.npy")
    tasks = [save_task(tmp_path / name, make_frames(4, seed)) for seed, name in enumerate(names)]
    with closing(DecoderPool(1, 2, False, 2**16)) as decoders:
        first, crashed, timed_out, last = (reply for _, reply in decoders.read(tasks, 2, 10**6))
    assert (crashed.reason_codes, timed_out.reason_codes) == (["decoder_crashed"], ["decoder_timed_out"])
    np.testing.assert_array_equal(first.cine.frames, make_frames(4, 0))
    np.testing.assert_array_equal(last.cine.frames, make_frames(4, 3))


def test_abandoned_read_leaves_no_stale_reply(tmp_path):
    tasks = [save_task(tmp_path / f"{seed}.npy", make_frames(4, seed)) for seed in range(3)]
    with closing(DecoderPool(1, 60, False, 2**16)) as decoders:
        with closing(decoders.read(tasks, 4, 10**6)) as replies:
            next(replies)
        ((_, reply),) = decoders.read(tasks[2:])
    np.testing.assert_array_equal(reply.cine.frames, make_frames(4, 2))


def test_worker_frees_shared_memory_without_garbage_collection(tmp_path, demo_loop):
    tasks = [save_task(tmp_path / "0.npy", demo_loop.frames), save_task(tmp_path / "1.npy", make_frames(4))]
    with closing(
        Worker(Job(BUNDLED_MODEL_PATH.read_bytes(), et.__version__, {}, tmp_path), "cpu", 1)
    ) as worker:
        gc.disable()
        try:
            assert [outcome.status for outcome in worker(tasks).values()] == ["measured", "declined"]
            (buffer,) = worker._decoders.buffers
            assert buffer.find_free_range() == slice(0, len(buffer.data))
        finally:
            gc.enable()


def test_pinned_buffer_is_unregistered_when_released(monkeypatch):
    calls = []
    runtime = SimpleNamespace(
        cudaHostRegister=lambda *arguments: calls.append(arguments) or 0, cudaHostUnregister=calls.append
    )
    monkeypatch.setattr(torch.cuda, "cudart", lambda: runtime)
    buffer = SharedFrameBuffer(4096)
    address = buffer.data.ctypes.data
    assert pin_buffer(buffer, -1)  # torch.cuda.device(-1) selects no device
    del buffer
    assert calls == [(address, 4096, 1), address]


@requires_cuda
def test_gpu_worker_passes_pinned_frames_to_segment(tmp_path, demo_loop, model, monkeypatch):
    is_pinned, segment = [], et.Model.segment
    expected = model.segment(et.Cine(demo_loop.frames)).ejection_fraction

    def record_pinning(self, cines, *arguments, **options):
        is_pinned.extend(cine.pixels.is_pinned() for cine in cines)
        return segment(self, cines, *arguments, **options)

    monkeypatch.setattr(et.Model, "segment", record_pinning)
    tasks = [save_task(tmp_path / f"{index}.npy", demo_loop.frames) for index in range(20)]
    with closing(
        Worker(Job(BUNDLED_MODEL_PATH.read_bytes(), et.__version__, {}, tmp_path), "cuda:0", 2)
    ) as worker:
        actual = [outcome.values["ejection_fraction"] for outcome in worker(tasks).values()]
    assert is_pinned == [True] * 20
    assert actual == pytest.approx([expected] * 20, abs=0.5)


@requires_cuda
def test_refused_pinning_leaves_cuda_usable():
    buffer, device = SharedFrameBuffer(2**20), torch.device("cuda:0")
    assert pin_buffer(buffer, device)
    assert not pin_buffer(buffer, device)  # the range is registered already
    buffer.data[:] = 1
    assert torch.from_numpy(buffer.data).to(device, non_blocking=True).sum().item() == 2**20
