from io import BytesIO

import numpy as np
import pydicom
import pytest
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image
from pydicom import Dataset, FileMetaDataset, examples, uid
from pydicom.encaps import encapsulate, generate_fragments
from pydicom.pixels import apply_color_lut, convert_color_space, get_decoder

from echotorch.io import read_cine
from echotorch.io.dicom.reader import read_frame_range
from echotorch.io.dicom.tags import parse_header
from tests.io.test_video import encode_video

CHANNELS = ("Red", "Green", "Blue")


@pytest.fixture
def save_dicom(tmp_path, loop):
    def write_file(pixels=loop, colours="MONOCHROME2", syntax=uid.ExplicitVRLittleEndian, bits=None, **tags):
        data = Dataset()
        data.set_pixel_data(pixels, colours, bits or 8 * pixels.itemsize)
        data.SOPClassUID, data.PatientName = uid.UltrasoundMultiFrameImageStorage, "Doe^Jane"
        data.update(tags)
        if syntax in (uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless) and "PixelData" not in tags:
            data.compress(syntax)
        data.file_meta = FileMetaDataset()
        data.file_meta.TransferSyntaxUID = syntax
        pydicom.dcmwrite(tmp_path / "IM 0001", data, enforce_file_format=True)
        return tmp_path / "IM 0001"

    return write_file


def make_region(dx=0.03, dy=0.05, spatial_format=1, data_type=1, units=(3, 3), corner=(31, 23)):
    item = Dataset()
    item.RegionSpatialFormat, item.RegionDataType = spatial_format, data_type
    item.RegionLocationMinX0 = item.RegionLocationMinY0 = 0
    item.RegionLocationMaxX1, item.RegionLocationMaxY1 = corner
    item.PhysicalUnitsXDirection, item.PhysicalUnitsYDirection = units
    item.PhysicalDeltaX, item.PhysicalDeltaY = dx, dy
    return item


def to_rgb(grey):
    return np.stack([grey] * 3, -1)


def encode_jpeg_pixel_data(frames, **options):
    streams = [BytesIO() for _ in frames]
    for frame, stream in zip(frames, streams, strict=True):
        Image.fromarray(frame).save(stream, "JPEG", quality=98, **options)
    return encapsulate([stream.getvalue() for stream in streams], has_bot=False)


def make_palette_tags(table, depth=16, prefix=""):
    return {f"{name}PaletteColorLookupTableDescriptor": [256, 0, depth] for name in CHANNELS} | {
        f"{prefix}{name}PaletteColorLookupTableData": table.tobytes() for name in CHANNELS
    }


DESCENDING_LEVELS, BIG_ENDIAN = np.arange(255, -1, -1), uid.ExplicitVRBigEndian
ENCODINGS = {
    "implicit": lambda grey: {"syntax": uid.ImplicitVRLittleEndian},
    "deflated": lambda grey: {"syntax": uid.DeflatedExplicitVRLittleEndian},
    "rle": lambda grey: {"syntax": uid.RLELossless},
    "monochrome1": lambda grey: {"pixels": 255 - grey, "colours": "MONOCHROME1"},
    "monochrome1 12": lambda grey: {
        "pixels": 4095 - (grey * np.uint16(257) >> 4),
        "colours": "MONOCHROME1",
        "bits": 12,
    },
    "16 bit": lambda grey: {"pixels": grey * np.uint16(257)},
    "8 bits in 16": lambda grey: {"pixels": grey.astype(np.uint16)},
    "signed": lambda grey: {"pixels": (grey * np.int32(257) - 32768).astype(np.int16)},
    "big-endian": lambda grey: {"pixels": (grey * np.uint16(257) >> 4).byteswap(), "syntax": BIG_ENDIAN},
    "rgb": lambda grey: {"pixels": to_rgb(grey), "colours": "RGB"},
    "rgb 16": lambda grey: {"pixels": to_rgb(grey * np.uint16(257)), "colours": "RGB"},
    "planar": lambda grey: {
        "pixels": to_rgb(grey),
        "colours": "RGB",
        "PlanarConfiguration": 1,
        "PixelData": np.stack([grey] * 3, 1).tobytes(),
    },
    "ybr": lambda grey: {
        "pixels": convert_color_space(to_rgb(grey), "RGB", "YBR_FULL"),
        "colours": "YBR_FULL",
    },
    "ybr 422": lambda grey: {
        "pixels": convert_color_space(to_rgb(grey), "RGB", "YBR_FULL"),
        "colours": "YBR_FULL_422",
    },
}
PALETTES = {
    "8": make_palette_tags(DESCENDING_LEVELS.astype("u1"), depth=8),
    "16": make_palette_tags((DESCENDING_LEVELS * 256).astype("<u2")),
    "8 in 16": make_palette_tags(DESCENDING_LEVELS.astype("<u2")),
    "big-endian": make_palette_tags((DESCENDING_LEVELS * 256 + 7).astype(">u2")) | {"syntax": BIG_ENDIAN},
    "segmented": make_palette_tags(np.array([0, 1, 65535, 1, 255, 0], "<u2"), prefix="Segmented"),
}


@pytest.mark.parametrize("encoding", ENCODINGS)
def test_all_encodings_decode_to_same_grey(save_dicom, loop, encoding):
    path = save_dicom(**ENCODINGS[encoding](loop))
    assert_array_equal(read_cine(path).frames, loop, strict=True)
    assert_array_equal(read_cine(path, frames=slice(1, 4)).frames, loop[1:4])


@pytest.mark.parametrize("table", PALETTES)
def test_palettes(save_dicom, loop, table):
    assert_array_equal(read_cine(save_dicom(255 - loop, "PALETTE COLOR", **PALETTES[table])).frames, loop)


def test_jpeg_2000_colour(save_dicom, loop):
    pytest.importorskip("openjpeg")
    loop = np.tile(loop, (1, 2, 2))  # the encoder needs 32 pixels a side
    assert_array_equal(read_cine(save_dicom(to_rgb(loop), "RGB", uid.JPEG2000Lossless)).frames, loop)


@pytest.mark.parametrize("flow", [0, 1])
@pytest.mark.parametrize(
    ("colours", "keep_rgb"), [("YBR_FULL_422", False), ("RGB", True), ("YBR_FULL", True)]
)
def test_colour_jpeg_is_converted_once(save_dicom, loop, colours, keep_rgb, flow):
    tags = {
        "PixelData": encode_jpeg_pixel_data(to_rgb(loop), keep_rgb=keep_rgb),
        "UltrasoundColorDataPresent": flow,
    }
    frames = read_cine(
        save_dicom(to_rgb(loop), colours, uid.JPEGBaseline8Bit, **tags), frames=slice(0, 5, 2)
    ).frames
    assert_allclose(frames.astype(int), loop[::2], atol=2)


def test_jpeg_colour_flow_is_as_dark_as_blood(save_dicom, loop):
    frames = to_rgb(loop)
    frames[:, :16, 16:] = (255, 200, 0)
    cine = read_cine(
        save_dicom(frames, "YBR_FULL_422", uid.JPEGBaseline8Bit, PixelData=encode_jpeg_pixel_data(frames))
    )
    for jet, frame in zip(cine.frames[:, :15, 17:], loop, strict=True):
        assert np.ptp(jet) == 0
        assert 0 < jet.max() <= np.percentile(frame, 20)
    assert_allclose(cine.frames[:, 18:].astype(int), loop[:, 18:], atol=2)


def test_reads_dataset_without_preamble(save_dicom, loop):
    path = save_dicom()
    data = pydicom.dcmread(path)
    data.preamble = None
    del data.file_meta
    pydicom.dcmwrite(path, data, implicit_vr=True, little_endian=True)
    assert_array_equal(read_cine(path).frames, loop)


def test_error_names_missing_decoder(save_dicom, assert_read_error, monkeypatch):
    pixels = encapsulate([b"\0\0"])
    assert "pip" not in assert_read_error(save_dicom(syntax=uid.MPEG4HP41, PixelData=pixels), "MPEG-4 AVC")
    monkeypatch.setattr(get_decoder(uid.JPEGLSLossless), "_available", {})
    assert_read_error(
        save_dicom(syntax=uid.JPEGLSLossless, PixelData=pixels), r"JPEG-LS Lossless.*echotorch\[jpeg\]"
    )


@pytest.mark.parametrize(
    "regions",
    [
        [make_region()],
        [make_region(data_type=2)],
        [make_region(dy=-0.05)],
        [make_region(corner=(32, 24))],
        [make_region(1, 1, units=(0, 0)), make_region()],
        [make_region(0, 0), make_region()],
        [
            make_region(0.01, 0.02, spatial_format=2, units=(4, 3)),
            make_region(),
            make_region(0.01, 1, spatial_format=4, data_type=10, units=(4, 0)),
        ],
        [make_region(), make_region(data_type=2, corner=(9, 9))],
    ],
)
def test_spacing_comes_from_2d_region(save_dicom, regions):
    assert read_cine(save_dicom(SequenceOfUltrasoundRegions=regions)).spacing == pytest.approx((0.3, 0.5))


@pytest.mark.parametrize("corner", [(33, 23), (31, 25)])
def test_region_outside_image_is_ignored(save_dicom, corner):
    cine = read_cine(
        save_dicom(SequenceOfUltrasoundRegions=[make_region(corner=corner)], PixelSpacing=[0.5, 0.3])
    )
    assert cine.spacing is None
    assert "resized or cropped" in cine.notes[0]


def test_conflicting_region_scales_require_spacing(save_dicom, assert_read_error):
    path = save_dicom(SequenceOfUltrasoundRegions=[make_region(), make_region(0.02, 0.02)])
    assert_read_error(path, "different scales")
    assert read_cine(path, spacing=0.2).spacing == (0.2, 0.2)


def test_pixel_spacing_and_aspect_are_stored_rows_first(save_dicom):
    assert read_cine(save_dicom(PixelSpacing=[0.5, 0.3])).spacing == (0.3, 0.5)
    assert read_cine(save_dicom(PixelSpacing=[1, 1])).spacing is None
    assert read_cine(save_dicom(PixelAspectRatio=[3, 2]), spacing=0.5).spacing == (0.5, 0.75)


@pytest.mark.parametrize(
    ("tags", "milliseconds"),
    [
        ({"FrameTime": 20}, [0, 20, 40, 60, 80]),
        ({"FrameTimeVector": [0, 10, 20, 30, 10], "FrameTime": 20}, [0, 10, 30, 60, 70]),
        ({"FrameTimeVector": [0] * 5, "FrameTime": 0, "CineRate": 100}, [0, 10, 20, 30, 40]),
        ({"FrameTime": 0}, None),
        ({"FrameTime": None}, None),
        ({}, None),
    ],
)
def test_timing(save_dicom, tags, milliseconds):
    cine = read_cine(save_dicom(RWaveTimeVector=0.0, HeartRate=0, **tags))
    assert cine.times is None if milliseconds is None else np.allclose(1000 * cine.times, milliseconds)
    assert cine.r_waves is None


def test_frame_range_shifts_times(save_dicom):
    path = save_dicom(FrameTimeVector=[0, 10, 20, 30, 10], RWaveTimeVector=[5.0, 65.0])
    cine = read_cine(path, frames=slice(2, None))
    assert_allclose([*cine.times, *cine.r_waves], [0, 0.03, 0.04, -0.025, 0.035])


def test_frames_outside_the_range_are_not_decoded(save_dicom, loop, assert_read_error):
    valid_frame = next(
        pydicom.encaps.generate_frames(encode_jpeg_pixel_data(to_rgb(loop[:1])), number_of_frames=1)
    )
    path = save_dicom(
        to_rgb(loop),
        "YBR_FULL_422",
        uid.JPEGBaseline8Bit,
        PixelData=encapsulate([b"junk"] * 4 + [valid_frame]),
    )
    assert read_cine(path, frames=slice(4, 5)).frames.shape == (1, 24, 32)
    assert_read_error(path, "damaged")


def test_misplaced_sequence_delimiter_is_tolerated(save_dicom, loop):
    path = save_dicom(SequenceOfUltrasoundRegions=[make_region()], FrameTime=20)
    samples = b"\x28\x00\x02\x00US"
    path.write_bytes(path.read_bytes().replace(samples, b"\xfe\xff\xdd\xe0\0\0\0\0" + samples))
    assert_array_equal(read_cine(path).frames, loop)


@pytest.mark.parametrize(
    "tags",
    [{"Rows": 8193}, {"NumberOfFrames": 20_001}, {"Rows": 8000, "Columns": 8000, "NumberOfFrames": 70}],
)
def test_limits_are_checked_on_the_header(save_dicom, assert_read_error, tags):
    assert_read_error(save_dicom(**tags), "over the limit")


def test_errors_contain_no_patient_identity(save_dicom, assert_read_error):
    assert "Doe" not in assert_read_error(save_dicom(NumberOfFrames=6), "truncated")
    assert "DOE" not in assert_read_error(save_dicom(PhotometricInterpretation="DOE JANE"), "damaged")


def test_dicomdir_is_rejected(assert_read_error):
    assert_read_error(examples.get_path("dicomdir"), "DICOMDIR is an index")


def test_reads_pydicom_example_loop():
    cine = read_cine(examples.get_path("ybr_color"))
    assert cine.spacing is None
    assert_allclose(cine.frames, examples.ybr_color.pixel_array @ [0.299, 0.587, 0.114], atol=12)
    assert np.median(cine.frames[:, 40:200, 40:60]) <= 2


def test_real_scanners(shared):
    directory = shared / "loops/scanners"
    pytest.importorskip("libjpeg")
    calipers = read_cine(directory / "philips-calipers.dcm")
    assert np.hypot(*np.multiply((689 - 629, 435 - 319), calipers.spacing)) == pytest.approx(33, abs=0.5)
    assert read_cine(directory / "plax-nonsquare.dcm").aspect == pytest.approx(4 / 3)
    air = read_cine(directory / "philips-probe-in-air.dcm")
    assert air.times is None
    assert air.spacing == pytest.approx((0.2623, 0.2623), abs=1e-4)
    rle, jpegls = (read_cine(directory / f"plax-palette-{name}.dcm") for name in ("rle", "jpegls"))
    assert_array_equal(rle.frames, jpegls.frames)
    data = pydicom.dcmread(directory / "plax-palette-rle.dcm")
    colours = apply_color_lut(data.pixel_array[0], data) >> 8
    grey = np.ptp(colours, axis=-1) == 0
    assert_array_equal(rle.frames[0][grey], colours[grey, 0])


def test_real_colour_flow_is_dark_and_tissue_is_kept(shared):
    path = shared / "loops/scanners/ge-a3c-colour.dcm"
    cine = read_cine(path, frames=slice(0, 27, 9))
    assert 60 / np.diff(cine.r_waves)[0] == pytest.approx(57, abs=2)
    for frame, colours in zip(cine.frames, pydicom.pixels.iter_pixels(path, indices=[0, 9, 18]), strict=True):
        spread = np.ptp(colours, axis=-1)
        assert (frame[spread > 120] < 10).mean() > 0.95
        luma = colours @ [0.299, 0.587, 0.114]
        tissue = (spread < 15) & (luma > 20)
        assert_allclose(frame[tissue], luma[tissue], atol=8)


def make_item(**tags):
    dataset = Dataset()
    dataset.update(tags)
    return dataset


def encode_jpeg_streams(frames):
    return list(pydicom.encaps.generate_frames(encode_jpeg_pixel_data(frames), number_of_frames=len(frames)))


@pytest.mark.parametrize("declared_count", [0, 1, 2, 6, 10, None])
@pytest.mark.parametrize(("fragment_count", "table"), [(1, False), (3, False), (3, True)])
def test_encapsulated_frames_are_counted(save_dicom, loop, declared_count, fragment_count, table):
    pixels = encapsulate(encode_jpeg_streams(loop), fragment_count, table)
    cine = read_cine(
        save_dicom(syntax=uid.JPEGBaseline8Bit, PixelData=pixels, NumberOfFrames=declared_count, FrameTime=20)
    )
    assert_allclose(cine.frames.astype(int), loop, atol=2)
    assert cine.times[-1] == pytest.approx(0.08)
    assert cine.notes == (
        f"the header states {1 if declared_count is None else declared_count} frames, but the file holds 5",
    )


def test_native_frames_are_counted(save_dicom, loop, assert_read_error):
    for declared_count in (0, 1, 3):
        cine = read_cine(save_dicom(NumberOfFrames=declared_count))
        assert_array_equal(cine.frames, loop)
        assert "holds 5" in cine.notes[0]
    assert_read_error(save_dicom(NumberOfFrames=7), "states 7 frames, and its pixels fill 5$")
    assert_read_error(save_dicom(Columns=25), "states 5 frames, and its pixels fill 6.4$")


def test_truncation_between_fragments_is_detected(save_dicom, loop, assert_read_error):
    path = save_dicom(syntax=uid.JPEGBaseline8Bit, PixelData=encode_jpeg_pixel_data(loop))
    path.write_bytes(path.read_bytes().rpartition(b"\xfe\xff\x00\xe0")[0])
    assert_read_error(path, "truncated")


@pytest.mark.parametrize("stored_photometric", ["YBR_FULL", "RGB"])
def test_full_samples_with_stale_422_tag(save_dicom, loop, stored_photometric):
    frames = to_rgb(loop)
    frames[:, :2] = (90, 100, 100)
    pixels = convert_color_space(frames, "RGB", stored_photometric)
    cine = read_cine(save_dicom(pixels, stored_photometric, PhotometricInterpretation="YBR_FULL_422"))
    assert_array_equal(cine.frames[:, 2:], loop[:, 2:])
    assert_allclose(cine.frames[:, :2].astype(int), 97, atol=1)


@pytest.mark.parametrize("compressed", [False, True])
def test_partial_range_is_expanded(save_dicom, loop, compressed):
    luma = np.rint(16 + loop * (219 / 255)).astype(np.uint8)  # PS3.3 C.7.6.3.1.2
    pairs = luma.reshape(-1, 2)
    native = {"PixelData": np.c_[pairs, 0 * pairs + 128].tobytes()}
    tags = (
        {"PixelData": encode_jpeg_pixel_data(to_rgb(luma)), "syntax": uid.JPEGBaseline8Bit}
        if compressed
        else native
    )
    cine = read_cine(
        save_dicom(to_rgb(loop), "YBR_FULL", PhotometricInterpretation="YBR_PARTIAL_422", **tags)
    )
    assert_allclose(cine.frames.astype(int), loop, atol=3 if compressed else 1)


@pytest.mark.parametrize(
    ("syntax", "codec", "suffix"),
    [
        (uid.MPEG4HP41, "libx264", "mp4"),
        (uid.MPEG4HP41F, "libx264", "ts"),
        (uid.MPEG4HP41, "libx264", "h264"),
        (uid.MPEG2MPML, "mpeg2video", "m2v"),
        (uid.MPEG2MPHL, "mpeg2video", "mpg"),
        (uid.HEVCMP51, "libx265", "mp4"),
    ],
)
def test_video_in_dicom(save_dicom, loop, tmp_path, assert_read_error, syntax, codec, suffix):
    pixels = encapsulate([encode_video(tmp_path / f"a.{suffix}", loop, codec).read_bytes()], 2, has_bot=False)
    tags = {"PixelData": pixels, "PhotometricInterpretation": "YBR_PARTIAL_420", "FrameTime": 20}
    path = save_dicom(to_rgb(loop), "RGB", syntax, SequenceOfUltrasoundRegions=[make_region()], **tags)
    cine = read_cine(path, frames=slice(1, None))
    assert_allclose(cine.frames.astype(int), loop[1:], atol=8)
    assert_allclose([*cine.spacing, *cine.times], [0.3, 0.5, 0, 0.02, 0.04, 0.06])
    assert_read_error(save_dicom(to_rgb(loop), "RGB", syntax, Rows=48, **tags), "32 x 24 pixels")


@pytest.mark.parametrize(
    ("start", "stop", "expected_slice"),
    [(2, 4, slice(1, 4)), (3, None, slice(2, 5)), (0, 0, slice(5)), (0, 4, slice(5)), (1, 9, slice(5))],
)
def test_start_and_stop_trim_select_frames(save_dicom, loop, start, stop, expected_slice):
    path = save_dicom(StartTrim=start, StopTrim=stop, FrameTime=20, RWaveTimeVector=[50.0])
    cine = read_cine(path)
    assert_array_equal(cine.frames, loop[expected_slice])
    assert cine.r_waves == pytest.approx([0.05 - 0.02 * (expected_slice.start or 0)])
    assert len(cine.notes) == (len(loop[expected_slice]) < 5)
    assert read_frame_range(path) == range(5)[expected_slice]
    assert_array_equal(read_cine(path, frames=slice(1, None)).frames, loop[expected_slice][1:])


@pytest.mark.parametrize(("pointer", "last"), [("FrameTime", 0.08), ("FrameTimeVector", 0.24)])
def test_frame_increment_pointer_selects_timing_tag(save_dicom, pointer, last):
    path = save_dicom(
        FrameIncrementPointer=pydicom.tag.Tag(pointer), FrameTime=20, FrameTimeVector=[0] + [60] * 4
    )
    assert read_cine(path).times[-1] == pytest.approx(last)


def test_functional_groups(save_dicom):
    def make_frame_groups(width, index=0):
        content = make_item(FrameAcquisitionDateTime=f"20260104101010.{20 * index:03}")
        return make_item(
            PixelMeasuresSequence=[make_item(PixelSpacing=[0.5, width])], FrameContentSequence=[content]
        )

    assert read_cine(save_dicom(SharedFunctionalGroupsSequence=[make_frame_groups(0.3)])).spacing == (
        0.3,
        0.5,
    )
    cine = read_cine(
        save_dicom(PerFrameFunctionalGroupsSequence=[make_frame_groups(0.3, index) for index in range(5)])
    )
    assert_allclose([*cine.spacing, cine.times[-1]], [0.3, 0.5, 0.08])
    zoomed = read_cine(
        save_dicom(PerFrameFunctionalGroupsSequence=[make_frame_groups(0.3)] * 4 + [make_frame_groups(0.2)])
    )
    assert (zoomed.spacing, len(zoomed.notes)) == (None, 1)


def test_regions_are_kept_only_with_file_spacing(save_dicom):
    path = save_dicom(SequenceOfUltrasoundRegions=[make_region(corner=(9, 12))])
    assert (read_cine(path).regions, read_cine(path, spacing=0.3).regions) == (((0, 0, 9, 12),), ())
    assert (
        read_cine(save_dicom(SequenceOfUltrasoundRegions=[make_region(data_type=2, corner=(9, 12))])).regions
        == ()
    )


def test_volumes_are_rejected(save_dicom, assert_read_error, loop):
    def make_plane_groups(step):
        return [
            make_item(PlanePositionVolumeSequence=[make_item(ImagePositionVolume=[0, 0, z * step])])
            for z in range(5)
        ]

    volume = {"SOPClassUID": uid.EnhancedUSVolumeStorage}
    assert_read_error(save_dicom(**volume), "3D volume")
    assert_read_error(save_dicom(PerFrameFunctionalGroupsSequence=make_plane_groups(1)), "3D volume")
    assert_array_equal(
        read_cine(save_dicom(PerFrameFunctionalGroupsSequence=make_plane_groups(0), **volume)).frames, loop
    )
    data = pydicom.dcmread(path := save_dicom(NumberOfFrames=1))
    data.private_block(0x3001, "Philips3D", create=True).add_new(1, "UL", 5)
    data.save_as(path)
    assert_read_error(path, "3D volume")


def test_error_names_missing_palette(save_dicom, assert_read_error):
    assert_read_error(save_dicom(colours="PALETTE COLOR"), "palette is missing")


def test_undeclared_colour_flow_is_detected(save_dicom, loop):
    frames = to_rgb(np.tile(loop, (1, 4, 4)))
    frames[1:3, 16:64, 32:96] = (255, 60, 0)
    tags = {"PixelData": encode_jpeg_pixel_data(frames), "UltrasoundColorDataPresent": 0}
    cine = read_cine(save_dicom(frames, "YBR_FULL_422", uid.JPEGBaseline8Bit, **tags))
    assert_allclose([cine.flow[40 // 4, 60 // 4], cine.flow[80 // 4, 60 // 4]], [0.4, 0])


@pytest.mark.parametrize("threads", ["1", "2"])
def test_jpeg_frames_keep_their_order_on_any_number_of_threads(save_dicom, monkeypatch, threads):
    monkeypatch.setenv("OMP_NUM_THREADS", threads)
    frames = np.broadcast_to(np.arange(0, 240, 8, dtype=np.uint8)[:, None, None], (30, 24, 32)).copy()
    assert_array_equal(
        read_cine(
            save_dicom(frames, syntax=uid.JPEGBaseline8Bit, PixelData=encode_jpeg_pixel_data(frames))
        ).frames,
        frames,
    )


def test_parsing_stops_early_in_zero_filled_file(save_dicom, assert_read_error):
    path = save_dicom()
    header = path.read_bytes().partition(b"\x28\x00\x02\x00US")[0]
    path.write_bytes(header + bytes(100_000))
    assert_read_error(path, "truncated")
    with path.open("rb") as file:
        parse_header(file)
        assert file.tell() < 10_000


def update_tags(path, **tags):
    data = pydicom.dcmread(path)
    data.update(tags)
    data.save_as(path)
    return path


@pytest.mark.parametrize("syntax", [uid.RLELossless, uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_planar_configuration_is_ignored_for_compressed_frames(save_dicom, loop, syntax):
    frames = np.tile(loop, (1, 2, 1))  # the JPEG 2000 encoder needs 32 rows
    path = update_tags(save_dicom(to_rgb(frames), "RGB", syntax), PlanarConfiguration=1)
    assert_array_equal(read_cine(path).frames, frames)


def test_planar_configuration_is_ignored_for_baseline_jpeg(save_dicom, loop):
    path = save_dicom(
        to_rgb(loop),
        "RGB",
        uid.JPEGBaseline8Bit,
        PixelData=encode_jpeg_pixel_data(to_rgb(loop)),
        PlanarConfiguration=1,
    )
    assert_allclose(read_cine(path).frames, loop, atol=3)


def test_jpeg_ls_with_separate_planes_is_read(save_dicom, loop):
    jpeg_ls = pytest.importorskip("jpeg_ls")
    streams = [bytes(jpeg_ls.encode_array(np.stack([frame] * 3), interleave_mode=0)) for frame in loop]
    path = save_dicom(
        to_rgb(loop), "RGB", uid.JPEGLSLossless, PixelData=encapsulate(streams), PlanarConfiguration=1
    )
    assert_array_equal(read_cine(path).frames, loop)


@pytest.mark.parametrize("bits_stored", [8, 16])
@pytest.mark.parametrize("syntax", [uid.JPEGBaseline8Bit, uid.JPEGLSLossless, uid.JPEG2000Lossless])
def test_codestream_precision_overrides_bits_allocated(save_dicom, loop, syntax, bits_stored):
    frames = np.tile(loop, (1, 2, 1))
    path = save_dicom(
        frames,
        syntax=syntax,
        **{"PixelData": encode_jpeg_pixel_data(frames)} if syntax == uid.JPEGBaseline8Bit else {},
    )
    expected = read_cine(path).frames
    update_tags(path, BitsAllocated=16, BitsStored=bits_stored, HighBit=bits_stored - 1)
    assert_array_equal(read_cine(path).frames, expected)


@pytest.mark.parametrize("is_colour", [False, True])
@pytest.mark.parametrize(("width", "alignment"), [(31, 2), (30, 4)])
def test_padding_after_each_frame_is_skipped(save_dicom, loop, is_colour, width, alignment):
    expected = loop[:, :23, :width]
    pixels = to_rgb(expected) if is_colour else expected
    padded = b"".join(frame.tobytes() + bytes(-frame.size % alignment) for frame in pixels)
    path = save_dicom(pixels, "RGB" if is_colour else "MONOCHROME2", PixelData=padded)
    assert_array_equal(read_cine(path, frames=slice(1, None)).frames, expected[1:])


def test_padding_after_each_row_is_refused_with_both_lengths(save_dicom, loop, assert_read_error):
    assert_read_error(
        save_dicom(loop[..., :31], PixelData=loop.tobytes()), "3,840 bytes, and its header implies 3,720"
    )


@pytest.mark.parametrize("options", [{}, {"optimize": True}, {"progressive": True}])
def test_jpeg_frames_equal_those_of_pillow(save_dicom, loop, options):
    """With ``optimize``, every frame has its own header."""
    pixel_data = encode_jpeg_pixel_data(loop, **options)
    expected = [np.asarray(Image.open(BytesIO(frame))) for frame in generate_fragments(pixel_data[8:])]
    assert_array_equal(
        read_cine(save_dicom(syntax=uid.JPEGBaseline8Bit, PixelData=pixel_data)).frames, expected
    )


def test_later_jpeg_frame_of_another_size_is_refused(save_dicom, loop, assert_read_error):
    pixel_data = encode_jpeg_pixel_data([*loop[:4], np.tile(loop[4], (2, 2))])
    assert_read_error(save_dicom(syntax=uid.JPEGBaseline8Bit, PixelData=pixel_data), r"size is \(64, 48\)")
