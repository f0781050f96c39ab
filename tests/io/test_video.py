from fractions import Fraction

import av
import cv2
import numpy as np
import pytest
from av.video.reformatter import ColorRange, VideoReformatter
from numpy.testing import assert_allclose, assert_array_equal

from echotorch.core.errors import OutputError
from echotorch.core.grey import convert_ycbcr_to_grey
from echotorch.io import read_cine
from echotorch.io.video import convert_video_frame_to_grey, write_video

CODECS = [
    ("mp4", "libx264", "yuv420p"),
    ("mov", "mpeg4", "yuv420p"),
    ("avi", "mjpeg", "yuvj420p"),
    ("avi", "rawvideo", "bgr24"),
    ("mkv", "ffv1", "gray"),
    ("flv", "libx264", "yuv420p"),
    ("webm", "libvpx", "yuv420p"),
    ("wmv", "wmv2", "yuv420p"),
]


def encode_video(
    path, frames, codec="libx264", pixels="yuv420p", timestamps=None, aspect=None, rotation=0, mirror=False
):
    with av.open(str(path), "w", options={"movflags": "+faststart"} if path.suffix == ".mp4" else {}) as file:
        file.metadata["title"] = "TITLE"
        quality = {"qmin": "1", "qmax": "2"} | ({"crf": "2"} if codec.startswith("lib") else {})
        stream = file.add_stream(codec, 25, options=quality)
        context = stream.codec_context
        context.height, context.width, context.pix_fmt = *frames.shape[1:], pixels
        if aspect:
            context.sample_aspect_ratio = aspect
        if rotation or mirror:
            stream.set_display_rotation(rotation, hflip=mirror)
        for timestamp, grey in zip(timestamps or range(len(frames)), frames, strict=True):
            frame = av.VideoFrame.from_ndarray(np.stack([grey] * 3, -1), format="rgb24")
            frame.pts = timestamp
            file.mux(stream.encode(frame))
        file.mux(stream.encode())
    return path


@pytest.mark.parametrize(
    ("suffix", "codec", "pixels"), [*CODECS, ("ts", "libx264", "yuv420p"), ("mpg", "mpeg2video", "yuv420p")]
)
def test_video_is_read_at_full_range(tmp_path, loop, suffix, codec, pixels):
    path = encode_video(tmp_path / f"a.{suffix}", loop, codec, pixels).rename(tmp_path / "écho 12:30")
    cine = read_cine(path)
    assert_allclose(cine.frames.astype(int), loop, atol=6)
    assert_allclose(cine.times, np.arange(5) / 25)
    assert (cine.spacing, cine.aspect) == (None, 1)
    assert_array_equal(read_cine(path, frames=slice(-3, None)).frames, cine.frames[-3:])


def test_non_utf8_title_is_tolerated(tmp_path, loop):
    path = encode_video(tmp_path / "a.avi", loop, "mjpeg", "yuvj420p")
    before, after = path.read_bytes().split(b"TITLE")
    path.write_bytes(before + "écho!".encode("latin-1") + after)
    assert_allclose(read_cine(path).frames.astype(int), loop, atol=6)


@pytest.mark.parametrize(("suffix", "codec", "pixels"), CODECS)
def test_truncated_video(tmp_path, assert_read_error, suffix, codec, pixels):
    noise = np.random.default_rng(0).integers(0, 256, (20, 48, 64), np.uint8)
    path = encode_video(tmp_path / f"a.{suffix}", noise, codec, pixels)
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])
    assert_read_error(path, "truncated")


@pytest.mark.parametrize(("suffix", "codec", "pixels"), CODECS[:3])
def test_dropped_frames_keep_their_times(tmp_path, loop, suffix, codec, pixels):
    path = encode_video(tmp_path / f"a.{suffix}", loop, codec, pixels, timestamps=[0, 1, 7, 8, 10])
    assert_allclose(read_cine(path, frames=slice(1, None)).times, [0, 0.24, 0.28, 0.36])


@pytest.mark.parametrize("suffix", ["mp4", "mkv"])
def test_longer_audio_track_is_not_truncation(tmp_path, loop, suffix):
    with av.open(str(tmp_path / f"a.{suffix}"), "w") as file:
        audio_stream = file.add_stream("aac", 8000, layout="mono")
        stream = file.add_stream("mpeg4", 25, width=32, height=24)
        for grey in loop:
            file.mux(stream.encode(av.VideoFrame.from_ndarray(grey, format="gray")))
        silence = av.AudioFrame.from_ndarray(np.zeros((1, 8000), np.float32), format="fltp", layout="mono")
        silence.sample_rate, silence.pts = 8000, 0
        file.mux([*stream.encode(), *audio_stream.encode(silence), *audio_stream.encode()])
    assert read_cine(tmp_path / f"a.{suffix}").frames.shape == loop.shape


def test_sample_aspect_and_rotation(tmp_path, loop):
    assert read_cine(encode_video(tmp_path / "a.mp4", loop, aspect=Fraction(2))).aspect == 0.5
    rotated = read_cine(encode_video(tmp_path / "b.mp4", loop, aspect=Fraction(2), rotation=90))
    assert_allclose(rotated.frames.astype(int), np.rot90(loop, axes=(1, 2)), atol=6)
    assert rotated.aspect == 2


def test_oversized_video_is_rejected(tmp_path, assert_read_error):
    assert_read_error(
        encode_video(tmp_path / "a.avi", np.zeros((1, 8, 8200), np.uint8), "rawvideo", "bgr24"),
        "over the limit",
    )


def test_real_clip_matches_opencv(shared):
    path = shared / "loops/clips/plax.mp4"
    cine, first = read_cine(path), cv2.VideoCapture(str(path)).read()[1]
    assert (len(cine.frames), 1 / cine.times[1]) == (47, pytest.approx(29.97, abs=0.01))
    assert np.abs(cine.frames[0] - first @ [0.114, 0.587, 0.299]).mean() < 2


@pytest.mark.parametrize(("height", "width"), [(24, 32), (23, 31)])
def test_written_video_plays_in_opencv(tmp_path, height, width):
    colours = [(200, 30, 30), (30, 200, 30), (30, 30, 200)]
    write_video(
        tmp_path / "a.mp4", (np.full((height, width, 3), colour, np.uint8) for colour in colours), 48.4
    )
    capture = cv2.VideoCapture(str(tmp_path / "a.mp4"))
    assert capture.get(cv2.CAP_PROP_FPS) == pytest.approx(48.4, abs=0.01)
    for colour in colours:
        frame = capture.read()[1]
        assert frame.shape == (height + height % 2, width + width % 2, 3)
        assert_allclose(frame[0, 0, ::-1].astype(int), colour, atol=16)
    assert not capture.read()[0]


@pytest.mark.parametrize(
    ("sizes", "fps", "message"), [([], 25, "no frames"), ([8, 10], 25, "one size"), ([8], 0, "frame rate")]
)
def test_failed_write_leaves_no_file(tmp_path, sizes, fps, message):
    with pytest.raises(OutputError, match=message):
        write_video(tmp_path / "a.mp4", [np.zeros((size, size, 3), np.uint8) for size in sizes], fps)
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("rotation_count", range(4))
@pytest.mark.parametrize("mirror", [False, True])
def test_every_display_matrix(tmp_path, loop, rotation_count, mirror):
    cine = read_cine(encode_video(tmp_path / "a.mp4", loop, rotation=90 * rotation_count, mirror=mirror))
    rotated = np.rot90(loop, rotation_count, axes=(1, 2))
    assert_allclose(cine.frames.astype(int), rotated[..., ::-1] if mirror else rotated, atol=6)


@pytest.mark.parametrize("pixels", ["yuv420p", "yuvj420p", "yuv422p", "yuv411p"])
@pytest.mark.parametrize("chroma", [0, 20, 24, 60])
def test_luma_plane_matches_ffmpeg_conversion(pixels, chroma):
    frame, rng = av.VideoFrame(50, 38, pixels), np.random.default_rng(0)
    for plane, spread in zip(frame.planes, (127, chroma, 0), strict=True):
        levels = np.full(plane.buffer_size, 128) + rng.integers(-spread, spread + 1, plane.buffer_size)
        plane.update(levels.astype(np.uint8).tobytes())
    full = frame.reformat(format="yuv444p", dst_color_range=ColorRange.JPEG).to_ndarray()
    assert_array_equal(convert_video_frame_to_grey(frame, VideoReformatter()), convert_ycbcr_to_grey(full))
