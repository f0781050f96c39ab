"""File playback on a mock clock, and live video through a named pipe."""

import os
import socket
import threading
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import echotorch as et
from echotorch.stream import player, sources
from echotorch_kernels.compilation import uncompiled
from echotorch_kernels.steps import CompiledStep
from echotorch_kernels.trees import list_tensors, replace_tensors


class MockClock:
    def __init__(self, patch):
        self.now = 100.0
        patch.setattr(sources, "sleep", self.wait)
        for module in (sources, player):
            patch.setattr(module, "monotonic", lambda: self.now)

    def wait(self, seconds):
        self.now += seconds + 1e-9


@given(
    steps=st.lists(st.floats(0.005, 0.3), min_size=1, max_size=8),
    costs=st.lists(st.floats(0, 0.5), min_size=20, max_size=20),
    loop=st.booleans(),
)
def test_a_file_gives_the_newest_frame_that_is_due(steps, costs, loop):
    times = np.cumsum([0, *steps])
    cine = et.Cine(
        np.arange(len(times), dtype=np.uint8)[:, None, None] * np.ones((8, 8), np.uint8), None, times
    )
    passes = np.arange(2000 if loop else 1)[:, None]
    schedule = 100 + (times + passes * (times[-1] + np.mean(steps))).ravel()
    with pytest.MonkeyPatch.context() as patch:
        clock, numbers = MockClock(patch), []
        arrivals = sources.Playback(cine, None, loop, True).iter_frames(threading.Event())
        for cost, arrival in zip(costs, arrivals, strict=False):
            assert arrival.arrival_time == pytest.approx(schedule[arrival.number])
            assert arrival.arrival_time <= clock.now < np.append(schedule, np.inf)[arrival.number + 1] + 1e-6
            assert arrival.frame[0, 0] == arrival.number % len(times)
            numbers.append(arrival.number)
            clock.wait(cost)
    assert numbers == sorted(set(numbers))
    assert loop or numbers[-1] == len(steps)


def test_falling_behind_counts_the_frames_and_withholds_the_beat(model, beating, played, monkeypatch):
    beat, clock, results = (
        next(each.update.beat for each in played if each.update.beat),
        MockClock(monkeypatch),
        [],
    )
    assert beat.ejection_fraction > 0
    assert not any(each.dropped for each in played)
    for each in et.Player(beating, model):
        results.append(each)
        clock.wait(0.15 if each.number == round(30 * beat.es) - 2 else 0.01)
    (late,) = (each for each in results if each.dropped)
    assert (late.dropped, len(results)) == (3, len(played) - 3)
    assert late.latency == pytest.approx(0.15 - 4 / 30, abs=1e-6)
    withheld = next(each.update.beat for each in results if each.update.beat)
    assert (withheld.ejection_fraction, withheld.reason_codes) == (None, (et.Reason.FRAMES_MISSING,))


@pytest.mark.parametrize("whole", [False, True])
def test_looped_file_measures_only_its_complete_beats(model, beating, played, whole):
    """The file runs down to end-systole and back, from before end-diastole or from well after it."""
    beat = next(each.update.beat for each in played if each.update.beat)
    ed, es = round(30 * beat.ed), round(30 * beat.es)
    part = beating.frames[ed + (0 if whole else (es - ed) // 3) : es + 1]
    cine = et.Cine(np.concatenate([part, part[-2:0:-1]]), **{"ed": 0, "es": es - ed} if whole else {})
    looped = islice(et.Player(cine, model, rate=30, loop=True, paced=False), 3 * len(cine.frames))
    reasons = {each.update.beat.reasons for each in looped if each.update.beat}
    assert reasons == {() if whole else (et.Reason.BEAT_CUT.sentence,)}


def test_compilation_finishes_before_the_first_frame(model, beating, monkeypatch):
    built, called = [], set()

    def build_eager_program(step, backend, signature, arguments, tensors):
        built.append(repr(step))
        method = getattr(step._module, step._method)

        def run_program(inputs):
            called.add(repr(step))
            with uncompiled():
                return list_tensors(method(*replace_tensors(arguments, inputs)))

        return run_program, method(*arguments), threading.Lock()

    monkeypatch.setattr(CompiledStep, "_build", build_eager_program)
    compiling = et.Player(beating, model, paced=False, compile=True)
    built_at_start = list(built)
    called.clear()
    assert list(islice(compiling, 15))[-1].update.reliable
    assert built == built_at_start
    assert called == set(built) != set()


def start_pipe_writer(path, data):
    """Create a named pipe at ``path``, and return the thread that writes ``data`` into it."""
    os.mkfifo(path)
    (writer := threading.Thread(target=path.write_bytes, args=(data,), daemon=True)).start()
    return writer


def encode_y4m(frames, aspect="1:1"):
    header = f"YUV4MPEG2 W{frames.shape[2]} H{frames.shape[1]} F30:1 A{aspect} Cmono XCOLORRANGE=FULL\n"
    return header.encode() + b"".join(b"FRAME\n" + frame.tobytes() for frame in frames)


def test_pipe_matches_the_file(model, beating, played, tmp_path):
    start_pipe_writer(tmp_path / "pipe", encode_y4m(beating.frames[:15]))
    live = list(et.Player(tmp_path / "pipe", model, spacing=0.5, paced=False))
    np.testing.assert_array_equal([each.frame for each in live], beating.frames[:15])
    assert [each.update.time for each in live] == pytest.approx(beating.times[:15])
    assert live[-1].update.volume == pytest.approx(played[14].update.volume, rel=0.01)


def test_a_live_source_keeps_only_its_newest_frame(beating, tmp_path):
    writer = start_pipe_writer(tmp_path / "pipe", encode_y4m(beating.frames, "2:1"))
    capture = sources.Capture(tmp_path / "pipe", None, None, None, paced=True)
    writer.join(20)
    numbers = [arrival.number for arrival in capture.iter_frames(threading.Event())]
    assert (capture.rate, capture.aspect) == (30, 0.5)
    assert len(numbers) < 10
    assert numbers[-1] == len(beating.frames) - 1


def test_bad_sources_are_refused(model, beating, tmp_path):
    start_pipe_writer(tmp_path / "pipe", b"no video")
    for source, options, message in (
        (tmp_path / "pipe", {}, "cannot be read as live video"),
        (tmp_path / "absent.mp4", {}, "absent.mp4"),
        (f"v4l2:{tmp_path / 'absent'}", {}, "absent"),
        (f"v4l2:{tmp_path / 'absent'}", {"loop": True}, "only a file"),
        (beating, {"size": "640x480"}, "only of a capture device"),
        (beating, {"rate": 0}, "rate must be"),
    ):
        with pytest.raises(et.InputError, match=message):
            et.Player(source, model, **options)


def test_network_address_is_refused_and_omitted_from_the_error(model):
    with socket.create_server(("127.0.0.1", 0)) as server:
        server.setblocking(False)
        with pytest.raises(et.InputError, match="network addresses") as refusal:
            et.Player(f"rtsp://me:secret@127.0.0.1:{server.getsockname()[1]}/echo", model)
        with pytest.raises(BlockingIOError):
            server.accept()
    assert "secret" not in str(refusal.value)
