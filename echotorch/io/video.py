"""Video decoding and encoding, through PyAV."""

import math
import os
import re
from collections.abc import Iterable, Iterator
from fractions import Fraction
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any, BinaryIO, NamedTuple

import numpy as np
from numpy.typing import NDArray

from echotorch.core.cine import MAX_FRAMES, Cine, check_size
from echotorch.core.errors import InputError, OutputError
from echotorch.core.grey import FLOW_CHROMA, FlowCounter, convert_ycbcr_to_grey, expand_to_full_range
from echotorch.io.archives import is_member, open_file
from echotorch.io.atomic import write_atomically
from echotorch.io.reader_utils import (
    DAMAGED_FILE_MESSAGE,
    PathArgument,
    get_decoder_thread_count,
    select_frame_range,
    stack_frames,
)

if TYPE_CHECKING:
    from av import VideoFrame
    from av.container import InputContainer
    from av.video.reformatter import VideoReformatter

# FFmpeg also opens playlists, which name other files and addresses.
_DEMUXER_OPTIONS = {"format_whitelist": "mov,avi,matroska,asf,mpeg,mpegvideo,mpegts,flv,ogg,h264,hevc"}
# The GUID of a WMV file's File Properties object, which has the file's size 40 bytes on.
_ASF_PROPERTIES = bytes.fromhex("a1dcab8c47a9cf118ee400c00c205365")
_X264_OPTIONS = {"preset": "ultrafast", "crf": "22"}  # slower presets halve the file, in four times the time
_TIME_BASE = Fraction(1, 90_000)  # seconds: MPEG's usual clock
_PLANAR = re.compile(r"yuv(j?)4\d\dp")  # with a byte for each sample; j marks full range
_GREY_CHROMA = FLOW_CHROMA * 224 // 255 - 1  # no flow, even once it is brought to full range and rounded

VideoFile = str | BinaryIO


def read_video(path: Path, frames: slice) -> tuple[Cine, int]:
    """Return the selected ``frames`` of the video at ``path``, and its total frame count."""
    with open_file(path, verify=True) as file:
        _check_asf_size(file)
        # An absolute path cannot be parsed as a protocol, as "12:30.mp4" would be.
        source = file if is_member(path) else str(path.absolute())
        count = count_frames(source)
        return decode_video(source, select_frame_range(frames, count)), count


def count_frames(source: VideoFile) -> int:
    """Return the frame count of ``source``, after checking for truncation and the size limits."""
    with _open_container(source) as container:
        return _count_frames(container)


def decode_video(source: VideoFile, frame_indices: range) -> Cine:
    """Decode the frames of ``source`` at ``frame_indices``, in their display orientation."""
    from av.video.reformatter import VideoReformatter

    timestamps, counter, orientation = [], FlowCounter(), _Orientation()
    with _open_container(source) as container:
        stream, reformatter = container.streams.video[0], VideoReformatter()
        aspect, rate = 1 / float(stream.sample_aspect_ratio or 1), stream.guessed_rate
        stream.codec_context.thread_count = get_decoder_thread_count()
        stream.codec_context.thread_type = "AUTO"

        def iter_frames() -> Iterator[NDArray[np.uint8]]:
            nonlocal orientation
            for index, frame in enumerate(islice(container.decode(stream), frame_indices[-1] + 1)):
                if index == 0:
                    orientation = _Orientation.from_frame(frame)
                if index in frame_indices:
                    timestamps.append(frame.time)
                    yield orientation.apply(convert_video_frame_to_grey(frame, reformatter, counter))

        pixels = stack_frames(iter_frames(), len(frame_indices))
    stored_times = np.array(timestamps, dtype=np.float64)  # NaN where a frame has no time
    nominal_times = np.array(frame_indices[: len(pixels)]) / float(rate) if rate else None
    times = (
        stored_times
        if np.isfinite(stored_times).all() and (np.diff(stored_times) > 0).all()
        else nominal_times
    )
    flow = counter.compute_fractions(len(pixels))
    return Cine(
        pixels,
        times=times,
        aspect=1 / aspect if orientation.transposed else aspect,
        flow=None if flow is None else orientation.apply(flow).copy(),
    )


class _Orientation(NamedTuple):
    """One of an image's eight orientations. PyAV's ``rotation`` reports a mirror as 180 degrees."""

    transposed: bool = False
    column_step: int = 1
    row_step: int = 1

    @classmethod
    def from_frame(cls, frame: "VideoFrame") -> "_Orientation":
        """Decode FFmpeg's display matrix, which maps (x, y) to (a x + c y, b x + d y)."""
        if (matrix := frame.side_data.get("DISPLAYMATRIX")) is None:
            return cls()
        a, b, _, c, d = np.frombuffer(bytes(matrix), np.int32)[:5].tolist()
        transposed = abs(b) > abs(a)
        x_scale, y_scale = (c, b) if transposed else (a, d)
        return cls(transposed, column_step=-1 if x_scale < 0 else 1, row_step=-1 if y_scale < 0 else 1)

    def apply(self, image: NDArray[Any]) -> NDArray[Any]:
        return (image.T if self.transposed else image)[:: self.row_step, :: self.column_step]


def convert_video_frame_to_grey(
    frame: "VideoFrame", reformatter: "VideoReformatter", counter: FlowCounter | None = None
) -> NDArray[np.uint8]:
    """Return the full-range luma (H, W) of ``frame``, with colour flow set to the level of blood.

    The result may share the frame's memory.

    Args:
        reformatter: reused between frames for pixel format conversion.
        counter: accumulates the colour flow.
    """
    from av.video.reformatter import ColorRange

    if planar := _PLANAR.fullmatch(frame.format.name):
        luma, *chroma = _get_planes(frame)
        if all(max(128 - int(plane.min()), int(plane.max()) - 128) <= _GREY_CHROMA for plane in chroma):
            return luma if planar[1] or frame.color_range == ColorRange.JPEG else expand_to_full_range(luma)
    full_range_frame = reformatter.reformat(
        frame, format="yuv444p", src_color_range=frame.color_range, dst_color_range=ColorRange.JPEG, threads=1
    )
    return convert_ycbcr_to_grey(_get_planes(full_range_frame), counter)


def _get_planes(frame: "VideoFrame") -> list[NDArray[np.uint8]]:
    return [
        np.frombuffer(plane, np.uint8).reshape(plane.height, -1)[:, : plane.width]  # type: ignore[call-overload]
        for plane in frame.planes
    ]


def _open_container(source: VideoFile) -> "InputContainer":
    import av

    if not isinstance(source, str):
        source.seek(0)
    return av.open(source, "r", options=_DEMUXER_OPTIONS)


def _check_asf_size(file: BinaryIO) -> None:
    """Detect a truncated WMV file. FFmpeg discards its declared duration, which hides the truncation."""
    size = file.read(2**16).partition(_ASF_PROPERTIES)[2][24:32]
    if int.from_bytes(size, "little") > file.seek(0, os.SEEK_END):
        raise InputError(DAMAGED_FILE_MESSAGE)


def _count_frames(container: "InputContainer") -> int:
    """Count packets without decoding, and compare them with the header's frame count and duration."""
    if not container.streams.video:
        raise InputError("the file holds no video")
    stream = container.streams.video[0]
    if (codec := stream.codec_context) is None:
        raise InputError("there is no decoder for the video's codec")
    if not codec.width:
        raise InputError(DAMAGED_FILE_MESSAGE)
    check_size(stream.frames or 1, codec.height, codec.width)
    count, packet_count, end_time = 0, 0, 0.0
    for packet in container.demux():
        if packet.size and packet.is_corrupt:
            raise InputError(DAMAGED_FILE_MESSAGE)
        end_time = max(
            end_time, float(((packet.pts or packet.dts or 0) + (packet.duration or 0)) * packet.time_base)
        )
        if packet.size and packet.stream is stream:
            packet_count += 1
            count += not packet.is_discard
            if count > MAX_FRAMES:
                break
    check_size(count, codec.height, codec.width)
    # Dropped frames and edit lists also leave packets missing, but they keep the duration.
    period = 1 / float(stream.guessed_rate or 1)
    declared_duration = (
        stream.frames * period if container.format.name == "avi" else (container.duration or 0) / 1e6
    )
    tolerance = 2.5 * period + (
        0.25 if container.streams.audio else 0
    )  # seconds; sound encoders pad their start
    if packet_count != stream.frames and end_time < declared_duration - tolerance:
        raise InputError(DAMAGED_FILE_MESSAGE)
    return count


def write_video(path: PathArgument, frames: Iterable[NDArray[np.uint8]], fps: float) -> None:
    """Encode RGB ``frames`` (H, W, 3) at ``fps`` as H.264 in the MP4 file ``path``, atomically.

    Players need even sides, so an odd side gains a black row or column at its far end.
    """
    if not (math.isfinite(fps) and fps >= 0.01):
        raise OutputError(f"{path}: the frame rate must be positive, not {fps}")
    with write_atomically(path) as temporary:
        if not _encode_video(temporary, path, ((frame, None) for frame in frames), fps, "+faststart", {}):
            raise OutputError(f"{path}: there are no frames to write")


def record_video(path: Path, frames: Iterable[tuple[NDArray[np.uint8], float]], fps: float) -> None:
    """As `write_video`, for (frame, seconds) pairs, written directly to ``path`` as they arrive.

    The file grows by one-second fragments, so it is always playable and no index is kept in memory.
    """
    fragments = "+frag_keyframe+empty_moov+default_base_moof+skip_trailer"
    settings = {"tune": "zerolatency", "threads": "1", "g": f"{fps:.0f}"}
    _encode_video(path.absolute(), path, frames, fps, fragments, settings)


def _encode_video(
    file: Path,
    name: PathArgument,
    frames: Iterable[tuple[NDArray[np.uint8], float | None]],
    fps: float,
    flags: str,
    settings: dict[str, str],
) -> bool:
    """Encode to ``file``, using ``name`` in error messages. Return whether any frame was written."""
    import av

    shape, pts = None, -1
    try:
        with av.open(
            str(file), "w", format="mp4", options={"movflags": flags, "flush_packets": "1"}
        ) as container:
            rate = Fraction(float(fps)).limit_denominator(1001)
            stream = container.add_stream("libx264", rate, options=_X264_OPTIONS | settings)
            for frame, time in frames:
                shape = shape or (*frame.shape[:2], 3)
                if frame.shape != shape or frame.dtype != np.uint8:
                    raise OutputError(
                        f"{name}: video frames must be uint8 (H, W, 3), all of one size: "
                        f"expected {shape}, not {frame.dtype} {frame.shape}"
                    )
                if shape[0] % 2 or shape[1] % 2:
                    frame = np.pad(frame, ((0, shape[0] % 2), (0, shape[1] % 2), (0, 0)))
                if not (codec := stream.codec_context).is_open:
                    codec.height, codec.width, codec.pix_fmt = *frame.shape[:2], "yuv420p"
                    codec.time_base = 1 / rate if time is None else _TIME_BASE
                video_frame = av.VideoFrame.from_ndarray(frame, format="rgb24")
                pts = pts + 1 if time is None else max(round(time / _TIME_BASE), pts + 1)
                video_frame.pts = pts
                container.mux(stream.encode(video_frame))
            if shape is not None:
                container.mux(stream.encode())
    except av.FFmpegError as error:
        raise OutputError(f"{name}: {error.strerror}") from error
    return shape is not None
