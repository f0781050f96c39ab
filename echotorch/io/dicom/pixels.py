"""Decoding of DICOM pixel data in any encoding to grey frames."""

from collections.abc import Iterator
from typing import Any, cast

import numpy as np
from numpy.typing import NDArray
from pydicom import uid
from pydicom.encaps import encapsulate
from pydicom.pixels.decoders.base import Decoder, get_decoder
from pydicom.pixels.processing import apply_color_lut
from pydicom.pixels.utils import as_pixel_options

from echotorch.core.errors import InputError
from echotorch.core.grey import (
    FlowCounter,
    convert_palette_to_grey,
    convert_rgb_to_grey,
    convert_ycbcr_to_grey,
    expand_to_full_range,
)
from echotorch.io.dicom.calibration import may_show_flow
from echotorch.io.dicom.jpeg import JpegDecoder
from echotorch.io.dicom.storage import StoredImage
from echotorch.io.reader_utils import DAMAGED_FILE_MESSAGE, allocate_frames, decode_in_threads, stack_frames

_NATIVE_SYNTAXES = uid.ImplicitVRLittleEndian, uid.ExplicitVRLittleEndian
_PILLOW_GREY_SYNTAXES = uid.JPEGBaseline8Bit, uid.JPEGLossless, uid.JPEGLosslessSV1
# Several times as fast as pylibjpeg, which pydicom would try first.
_PREFERRED_PLUGINS = {
    uid.JPEGBaseline8Bit: "pillow",
    uid.JPEGLSLossless: "pyjpegls",
    uid.JPEGLSNearLossless: "pyjpegls",
}
# If the header declares no flow, this many frames are probed for colour that changes over this area.
_FLOW_PROBE_FRAME_COUNT, _MIN_FLOW_AREA_FRACTION = 3, 0.005


def _is_grey_bytes(image: StoredImage) -> bool:
    keywords = "SamplesPerPixel", "BitsAllocated", "BitsStored", "PixelRepresentation"
    return image.photometric == "MONOCHROME2" and list(map(image.header.get, keywords)) == [1, 8, 8, 0]


def decode_grey_frames(image: StoredImage, frame_indices: range, counter: FlowCounter) -> NDArray[Any]:
    """Decode the frames of ``image`` at ``frame_indices`` to grey (T, H, W), at their stored bit depth.

    Args:
        counter: accumulates the colour flow.
    """
    if _is_grey_bytes(image) and image.syntax in _NATIVE_SYNTAXES and not image.fragments:
        return _read_native_frames(image, frame_indices)
    if _is_grey_bytes(image) and image.syntax in _PILLOW_GREY_SYNTAXES:
        return _decode_jpeg_frames(image, frame_indices, False, counter)
    if image.syntax == uid.JPEGBaseline8Bit and image.photometric.startswith("YBR_FULL"):
        with_chroma = may_show_flow(image.header) or _has_moving_colour(image, frame_indices)
        return _decode_jpeg_frames(image, frame_indices, with_chroma, counter)
    return stack_frames(_iter_decoded_frames(image, frame_indices, counter), len(frame_indices))


def _read_native_frames(image: StoredImage, frame_indices: range) -> NDArray[np.uint8]:
    frames = allocate_frames((len(frame_indices), image.header.Rows, image.header.Columns), np.uint8)
    for index, frame in zip(frame_indices, frames, strict=True):
        image.file.seek(image.start + index * (frame.size + image.frame_padding))
        if cast(Any, image.file).readinto(frame) != frame.size:
            raise InputError(DAMAGED_FILE_MESSAGE)
    return frames


def _convert_to_grey(
    decoded: NDArray[np.uint8] | list[NDArray[np.uint8]], counter: FlowCounter
) -> NDArray[np.uint8]:
    """Convert a result of `JpegDecoder.decode_frame`, and add its colour flow to ``counter``."""
    if isinstance(decoded, list):
        return convert_ycbcr_to_grey(decoded, counter)
    return decoded if decoded.ndim == 2 else convert_rgb_to_grey(decoded, counter)


def _has_moving_colour(image: StoredImage, frame_indices: range) -> bool:
    counter, probe_indices = (
        FlowCounter(),
        frame_indices[:: -(-len(frame_indices) // _FLOW_PROBE_FRAME_COUNT)],
    )
    decoder = JpegDecoder((image.header.Columns, image.header.Rows), with_chroma=True, reduction=4)
    for decoded in decode_in_threads(decoder.decode_frame, map(image.read_encoded_frame, probe_indices)):
        _convert_to_grey(decoded, counter)
    flow_fractions = counter.compute_fractions(len(probe_indices))
    return flow_fractions is not None and bool(
        ((flow_fractions > 0) & (flow_fractions < 1)).mean() > _MIN_FLOW_AREA_FRACTION
    )


def _decode_jpeg_frames(
    image: StoredImage, frame_indices: range, with_chroma: bool, counter: FlowCounter
) -> NDArray[np.uint8]:
    decoder = JpegDecoder((image.header.Columns, image.header.Rows), with_chroma)
    frames = allocate_frames((len(frame_indices), image.header.Rows, image.header.Columns), np.uint8)
    outputs = list(frames)
    jobs = zip(map(image.read_encoded_frame, frame_indices), outputs, strict=True)
    results = decode_in_threads(lambda job: decoder.decode_frame(*job), jobs)
    for output, decoded in zip(outputs, results, strict=True):
        if decoded is not output:
            output[:] = _convert_to_grey(decoded, counter)
    return frames


def _iter_decoded_frames(
    image: StoredImage, frame_indices: range, counter: FlowCounter
) -> Iterator[NDArray[Any]]:
    header, syntax = image.header, image.syntax
    decoder = _get_decoder(syntax)
    palette = _read_palette(image) if image.photometric == "PALETTE COLOR" else None
    options = as_pixel_options(
        header,
        transfer_syntax_uid=syntax,
        pixel_keyword="PixelData",
        pixel_vr=image.vr,
        number_of_frames=1 if image.fragments else image.count,
        photometric_interpretation=image.photometric.replace("PARTIAL", "FULL"),
        decoding_plugin=_PREFERRED_PLUGINS[syntax]
        if _PREFERRED_PLUGINS.get(syntax) in decoder.available_plugins
        else "",
    )
    options.pop("extended_offsets", None)
    if image.fragments and "planar_configuration" in options:
        options["planar_configuration"] = 0  # a codestream has its own layout (PS3.5 8.2)
    photometric = None
    try:
        for index in frame_indices:  # pydicom 3.0's iterator fails on the second frame of native YBR_FULL_422
            if image.fragments:
                frame, properties = decoder.as_array(
                    encapsulate([image.read_encoded_frame(index)]), index=0, raw=True, **options
                )
            else:
                image.file.seek(image.start + index * image.frame_padding)
                frame, properties = decoder.as_array(image.file, index=index, raw=True, **options)
            bits = int(properties["bits_stored"])
            if frame.ndim == 3:
                frame = (
                    (frame >> bits - 8).astype(np.uint8) if bits > 8 else frame.astype(np.uint8, copy=False)
                )
            photometric = photometric or _infer_photometric(
                image, frame, str(properties["photometric_interpretation"])
            )
            yield (
                _convert_samples_to_grey(frame, photometric, bits, counter)
                if palette is None
                else convert_palette_to_grey(frame, palette, counter)
            )
    except RuntimeError as error:  # every plug-in failed, as Pillow alone does on 12-bit JPEG
        if syntax == uid.JPEGExtended12Bit and "pylibjpeg" not in decoder.available_plugins:
            raise _make_missing_decoder_error(syntax) from error
        raise


def _infer_photometric(image: StoredImage, frame: NDArray[Any], decoded: str) -> str:
    """Infer the colour space from a mostly grey frame, since decompression tools leave a stale tag."""
    if not decoded.startswith("YBR_FULL") or frame.ndim != 3:
        return decoded
    first, second, third = np.moveaxis(frame[::4, ::4].astype(np.int16), -1, 0)
    is_tag_stale = image.photometric != image.header.PhotometricInterpretation
    if is_tag_stale and np.median(abs(first - second) + abs(first - third)) < np.median(
        abs(second - 128) + abs(third - 128)
    ):
        return "RGB"
    # In partial range, black is 16.
    return "YBR_PARTIAL" if "PARTIAL" in image.photometric and np.percentile(first, 2) >= 8 else decoded


def _get_decoder(syntax: uid.UID) -> Decoder:
    try:
        decoder = get_decoder(syntax)
    except NotImplementedError:
        raise InputError(f"there is no decoder for the transfer syntax {syntax.name!r}") from None
    if not decoder.is_available:
        raise _make_missing_decoder_error(syntax)
    return decoder


def _make_missing_decoder_error(syntax: uid.UID) -> InputError:
    return InputError(
        f"the transfer syntax {syntax.name!r} needs a decoder: pip install 'echotorch[jpeg]', "
        "which includes one under the GPL"
    )


def _read_palette(image: StoredImage) -> NDArray[np.uint8]:
    """Return the RGB colour of every stored value, (2 ** bits, 3)."""
    header = image.header
    try:
        table = apply_color_lut(np.arange(2**header.BitsAllocated), header)[:, :3]
    except (AttributeError, TypeError, ValueError, IndexError) as error:
        raise InputError("it is PALETTE COLOR, but its palette is missing or incomplete") from error
    if image.syntax == uid.ExplicitVRBigEndian and "RedPaletteColorLookupTableData" in header:
        table = table.byteswap()  # pydicom reads plain tables in the machine's byte order
    # Some scanners keep 8-bit colours in 16-bit entries.
    return (table >> 8 if table.max() > 255 else table).astype(np.uint8)


def _convert_samples_to_grey(
    frame: NDArray[Any], photometric: str, bits: int, counter: FlowCounter
) -> NDArray[Any]:
    if frame.ndim == 2:
        white = -1 if frame.dtype.kind == "i" else 2**bits - 1
        return white - frame if photometric == "MONOCHROME1" else frame
    if photometric in ("RGB", "YBR_ICT", "YBR_RCT"):  # JPEG 2000 decoders undo the last two
        return convert_rgb_to_grey(frame, counter)
    if not photometric.startswith("YBR"):
        raise InputError(f"the photometric interpretation {photometric!r} is not supported")
    luma, cb, cr = np.ascontiguousarray(frame.transpose(2, 0, 1))
    return convert_ycbcr_to_grey(
        (expand_to_full_range(luma) if photometric == "YBR_PARTIAL" else luma, cb, cr), counter
    )
