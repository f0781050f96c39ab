"""JPEG frame decoding with Pillow, with minimal per-frame overhead around libjpeg."""

from io import BytesIO
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray
from PIL import Image

from echotorch.core.errors import InputError

# The start-of-frame markers of JPEG (ITU-T T.81, table B.1) and of JPEG-LS.
_START_OF_FRAME_MARKERS = {*range(0xC0, 0xD0), 0xF7} - {0xC4, 0xC8, 0xCC}


def read_precision(data: bytes) -> int | None:
    """Return the bits per sample of a JPEG or JPEG-LS stream; ``None`` if ``data`` is neither."""
    offset = 2 if data.startswith(b"\xff\xd8") else len(data)
    while offset + 4 < len(data) and data[offset] == 0xFF:
        if (marker := data[offset + 1]) in _START_OF_FRAME_MARKERS:
            return data[offset + 4]
        offset += 1 if marker == 0xFF else 2 + int.from_bytes(data[offset + 2 : offset + 4])
    return None


class _ParsedHeader(NamedTuple):
    """A stream's bytes before its first scan, and the Pillow decoder settings that they give."""

    prefix: bytes
    mode: str
    size: tuple[int, int]
    codec_arguments: tuple[Any, ...]


class JpegDecoder:
    """Decodes frames of one size, on any number of threads. A header is parsed only when it changes.

    Args:
        size: the width and height that every frame must have.
        with_chroma: false decodes only the luma of a YCbCr stream.
        reduction: 1, 2, 4 or 8: the factor by which libjpeg scales each side down.
    """

    def __init__(self, size: tuple[int, int], with_chroma: bool, reduction: int = 1) -> None:
        self._size, self._reduction = size, reduction
        self._mode = "YCbCr" if with_chroma else "L"
        self._last_header: _ParsedHeader | None = None

    def _parse_header(self, data: bytes) -> _ParsedHeader:
        if (header := self._last_header) and data.startswith(header.prefix):
            return header
        image = Image.open(stream := BytesIO(data), formats=["JPEG"])
        if image.size != self._size:
            raise InputError(f"a JPEG frame's size is {image.size}, and the header's is {self._size}")
        if image.info.get("adobe_transform") != 0:  # 0 marks a stream that holds RGB
            image.draft(self._mode, (image.width // self._reduction, image.height // self._reduction))
        arguments = (*(image.tile[0].args or ()), *image.decoderconfig)
        self._last_header = header = _ParsedHeader(data[: stream.tell()], image.mode, image.size, arguments)
        return header

    def decode_frame(
        self, data: bytes, output: NDArray[np.uint8] | None = None
    ) -> NDArray[np.uint8] | list[NDArray[np.uint8]]:
        """Return grey levels (H, W), RGB (H, W, 3), or a list of the Y, Cb and Cr planes (H, W).

        Args:
            data: one JPEG stream.
            output: a contiguous array (H, W). Grey levels are decoded straight into it, and it is returned.
        """
        _, mode, size, codec_arguments = self._parse_header(data)
        output = output if mode == "L" else None
        if output is not None:
            image = Image.frombuffer(mode, size, output, "raw", mode, 0, 1)
        else:
            image = Image.new(mode, size, None)
        image.frombytes(data, "jpeg", *codec_arguments)
        if output is not None and image.readonly:  # Pillow clears the flag if it makes a copy
            return output
        if mode != "YCbCr":
            return np.asarray(image)
        planes = [image.tobytes("raw", band) for band in image.getbands()]  # faster than split()
        return [np.frombuffer(plane, np.uint8).reshape(-1, image.width) for plane in planes]
