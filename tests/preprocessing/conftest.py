import io

import av
import numpy as np
import pytest
from PIL import Image

import echotorch as et


def _compress_as_jpeg(frames):
    for frame in frames:
        Image.fromarray(frame).save(content := io.BytesIO(), "JPEG", quality=80)
        yield np.asarray(Image.open(content))


def _compress_as_video(frames, codec, **options):
    with av.open(content := io.BytesIO(), "w", "mp4") as container:
        stream = container.add_stream(codec, rate=30, options=options)
        stream.codec_context.height, stream.codec_context.width = frames.shape[1:]
        for frame in [*(av.VideoFrame.from_ndarray(each, "gray") for each in frames), None]:
            container.mux(stream.encode(frame))
    with av.open(io.BytesIO(content.getvalue())) as container:
        return [frame.to_ndarray(format="gray") for frame in container.decode(video=0)]


CODECS = {
    "none": list,
    "jpeg": _compress_as_jpeg,
    "h264": lambda frames: _compress_as_video(frames, "libx264", crf="24", preset="veryfast", threads="1"),
    "mpeg4": lambda frames: _compress_as_video(frames, "mpeg4", qmax="4"),
}


@pytest.fixture(scope="session")
def captured():
    """Frames as a frame grabber stores them: with noise, a lifted black level and a codec."""

    def capture(frames, noise, black, codec):
        analogue = (
            black + frames * (1 - black / 255) + np.random.default_rng(0).normal(0, noise, frames.shape)
        )
        return np.stack([*CODECS[codec](analogue.round().clip(0, 255).astype(np.uint8))])

    return capture


@pytest.fixture(scope="session")
def beat():
    """One simulated beat of 12 frames, each 256 by 360."""
    return et.simulate("4ch", 1, frames=12).cine.frames
