"""Tests common to all formats, and tests of the formats without their own test file."""

import gzip
import subprocess
import sys

import nibabel
import numpy as np
import pytest
import SimpleITK
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from echotorch.core.cine import Cine
from echotorch.core.errors import InputError
from echotorch.io import read_cine
from echotorch.io.dicom_writer import write_dicom

SUFFIXES = [".dcm", ".nii", ".nii.gz", ".mha", ".mhd", ".nrrd", ".npy", ".npz", ".gif", ".tif", ".png"]


def save_loop(path, loop, steps=(1, 1, 1), compress=False):
    if path.suffix == ".dcm":
        write_dicom(path, Cine(loop))
    elif path.suffix in (".npy", ".npz"):
        (np.save if path.suffix == ".npy" else np.savez_compressed)(path, loop)
    elif path.suffix in (".gif", ".tif", ".png"):
        first, *rest = map(Image.fromarray, loop)
        first.save(path, save_all=True, append_images=rest, duration=[20, 40, 20, 30, 20][: len(loop)])
    else:
        image = SimpleITK.GetImageFromArray(loop, isVector=loop.ndim == 4)
        image.SetSpacing(steps)
        SimpleITK.WriteImage(image, path, compress)
    return path


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("name", ["écho 12:30 %d{}", "ÉCHO{upper}", "IM0001"])
def test_all_formats_give_same_pixels_under_any_name(tmp_path, loop, suffix, name):
    path = save_loop(tmp_path / f"loop{suffix}", loop).rename(
        tmp_path / name.format(suffix, upper=suffix.upper())
    )
    cine = read_cine(str(path))
    assert_array_equal(cine.frames, loop, strict=True)
    assert cine.spacing is None
    assert (cine.times is not None) == (suffix in (".gif", ".png"))
    assert_array_equal(read_cine(path, frames=slice(1, -1, 2)).frames, loop[1:-1:2])
    assert read_cine(path, spacing=(0.2, 0.3)).spacing == (0.2, 0.3)


@pytest.mark.parametrize("suffix", SUFFIXES)
@pytest.mark.parametrize("fraction", [0.02, 0.5, 0.9])
@pytest.mark.parametrize("compress", [False, True])
def test_truncated_files(tmp_path, assert_read_error, suffix, fraction, compress):
    noise = np.random.default_rng(0).integers(0, 256, (5, 24, 32), np.uint8)
    path = save_loop(tmp_path / f"loop{suffix}", noise, compress=compress)
    data = max(tmp_path.iterdir(), key=lambda file: file.stat().st_size)
    data.write_bytes(data.read_bytes()[: int(fraction * data.stat().st_size)])
    assert_read_error(path, "truncated|not a DICOM")


def test_invalid_files_are_rejected(tmp_path, assert_read_error, loop):
    assert_read_error(tmp_path / "absent.dcm", "No such file")
    assert_read_error(tmp_path, "folder")
    for content, message in [
        (b"", "empty"),
        (b"A report.\n" * 99, "not a DICOM"),
        (gzip.compress(b"x"), "no NIfTI"),
    ]:
        (tmp_path / "loop.mp4").write_bytes(content)
        assert_read_error(tmp_path / "loop.mp4", message)
    assert_read_error(save_loop(tmp_path / "nan.npy", loop * np.nan), "NaN")
    assert_read_error(save_loop(tmp_path / "objects.npy", loop.astype(object)), "real numbers")
    assert_read_error(save_loop(tmp_path / "objects.npz", loop.astype(object)), "real numbers")
    save_loop(tmp_path / "lone.mhd", loop).with_suffix(".raw").unlink()
    assert_read_error(tmp_path / "lone.mhd", "data file that it names is missing")


def test_npz_with_several_arrays(tmp_path, assert_read_error, loop):
    np.savez(tmp_path / "named.npz", masks=0 * loop, frames=loop)
    assert_array_equal(read_cine(tmp_path / "named.npz").frames, loop)
    np.savez(tmp_path / "unnamed.npz", loop, loop)
    assert_read_error(tmp_path / "unnamed.npz", "called 'frames'")


@pytest.mark.parametrize("shape", [(1, 9000, 16), (30_000, 16, 16), (100, 8000, 8000)])
def test_size_limits_are_checked_before_reading_pixels(tmp_path, assert_read_error, shape):
    with (tmp_path / "a.npy").open("wb") as file:
        np.lib.format.write_array_header_1_0(file, {"descr": "u1", "fortran_order": False, "shape": shape})
    header = nibabel.Nifti1Header()
    header.set_data_shape(shape[::-1])
    (tmp_path / "a.nii").write_bytes(header.binaryblock + bytes(4))
    size = " ".join(map(str, shape[::-1]))
    (tmp_path / "a.mha").write_text(
        f"NDims = 3\nDimSize = {size}\nElementType = MET_UCHAR\nElementDataFile = LOCAL\n"
    )
    (tmp_path / "a.nrrd").write_text(f"NRRD0004\ntype: uchar\ndimension: 3\nsizes: {size}\nencoding: raw\n\n")
    for path in tmp_path.iterdir():
        assert_read_error(path, "over the limit")


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
def test_volume_geometry(tmp_path, loop, suffix):
    cine = read_cine(save_loop(tmp_path / f"a{suffix}", loop, (0.3, 0.5, 0.02)), frames=slice(1, 4))
    assert cine.spacing == pytest.approx((0.3, 0.5))
    assert_allclose(cine.times, [0, 0.02, 0.04])
    assert read_cine(save_loop(tmp_path / f"b{suffix}", loop, (0.3, 0.5, 1.54))).times is None
    assert_array_equal(read_cine(save_loop(tmp_path / f"c{suffix}", np.stack([loop] * 3, -1))).frames, loop)


@pytest.mark.parametrize("image_class", [nibabel.Nifti1Image, nibabel.Nifti2Image])
def test_nifti_time_axis_and_units(tmp_path, loop, assert_read_error, image_class):
    image = image_class(loop.T[:, :, None], np.eye(4))
    image.header.set_zooms((300, 500, 1, 250))
    image.header.set_xyzt_units("micron", "msec")
    image.to_filename(tmp_path / "a.nii")
    cine = read_cine(tmp_path / "a.nii", frames=slice(3, None))
    assert_array_equal(cine.frames, loop[3:])
    assert_allclose([*cine.spacing, *cine.times], [0.3, 0.5, 0, 0.25])
    image_class(np.stack([loop.T] * 2, -1), np.eye(4)).to_filename(tmp_path / "b.nii")
    assert_read_error(tmp_path / "b.nii", "not a 2D loop")


def test_image_timing_depth_orientation_and_limits(tmp_path, loop, assert_read_error):
    assert_allclose(read_cine(save_loop(tmp_path / "a.gif", loop), frames=slice(1, 4)).times, [0, 0.04, 0.06])
    Image.fromarray(loop[2] * np.uint16(257)).save(tmp_path / "deep.png")
    assert_array_equal(read_cine(tmp_path / "deep.png").frames, loop[2:3])
    exif = Image.Exif()
    exif[0x0112] = 6  # to be shown turned clockwise
    Image.fromarray(np.rot90(loop[0])).convert("RGB").save(tmp_path / "photo.jpg", exif=exif, quality=98)
    assert_allclose(read_cine(tmp_path / "photo.jpg").frames.astype(int), loop[:1], atol=2)
    Image.new("1", (9000, 8)).save(tmp_path / "wide.png")
    assert_read_error(tmp_path / "wide.png", "over the limit")


@pytest.mark.parametrize(
    ("frames", "message"),
    [
        (slice(7, 9), "frames 0 to 4"),
        (slice(None, None, -1), "forward"),
        (slice(0.5, 2), "whole"),
        (3, "slice"),
    ],
)
def test_invalid_frame_ranges(tmp_path, loop, assert_read_error, frames, message):
    assert_read_error(
        save_loop(tmp_path / "a.npy", loop), message, lambda path: read_cine(path, frames=frames)
    )


def test_camus_names_and_info_files_declare_the_phases(tmp_path, loop, assert_read_error):
    path = save_loop(tmp_path / "patient7_4CH_half_sequence.nii.gz", loop)
    assert (read_cine(path).ed, read_cine(path).es) == (0, 4)
    assert read_cine(save_loop(tmp_path / "patient7_4CH_sequence.mha", loop)).ed is None
    (tmp_path / "Info_4CH.cfg").write_bytes(b"\xef\xbb\xbfED: 5\r\nES: 3\r\nFrameRate: 50\r\n")
    cine = read_cine(path, frames=slice(2, None))
    assert (cine.ed, cine.es) == (2, 0)
    assert_allclose(cine.times, [0, 0.02, 0.04])
    assert read_cine(tmp_path / "patient7_4CH_sequence.mha").ed == 4
    partial_cine = read_cine(path, frames=slice(3))
    assert (partial_cine.ed, partial_cine.es, len(partial_cine.notes)) == (None, None, 1)
    for text, message in [
        ("ED: 1\nES: 6", "from 1 to 5"),
        ("ED: one\nES: 5", "whole"),
        ("", "empty"),
        ("ED = 5\nES = 1", "line 1"),
    ]:
        (tmp_path / "Info_4CH.cfg").write_text(text)
        assert_read_error(path, message)


@pytest.mark.parametrize("suffix", [".dcm", ".nii", ".npz", ".gif"])
@settings(suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(edits=st.lists(st.tuples(st.integers(0, 900), st.integers(0, 255)), min_size=1, max_size=6))
def test_corrupt_header_is_read_or_raises_one_line_error(tmp_path, loop, suffix, edits):
    path = save_loop(tmp_path / f"a{suffix}", loop)
    data = bytearray(path.read_bytes())
    for position, value in edits:
        data[position % len(data)] = value
    path.write_bytes(data)
    try:
        read_cine(path)
    except InputError as error:
        assert str(error).splitlines() == [str(error)]  # noqa: PT017


def test_format_imports_only_its_own_library(tmp_path, loop):
    script = """
import sys
from echotorch.io import datasets, read_cine
for path in sys.argv[1:]:
    read_cine(path)
    print(sorted({"torch", "pydicom", "av", "nibabel", "SimpleITK", "PIL"} & set(sys.modules)))
"""
    paths = [save_loop(tmp_path / name, loop) for name in ("a.npy", "a.mha", "a.gif")]
    lines = subprocess.check_output([sys.executable, "-c", script, *paths], text=True).splitlines()
    assert lines == ["[]", "['SimpleITK']", "['PIL', 'SimpleITK']"]


def test_real_camus_files(shared):
    directory = shared / "loops/camus"
    path = directory / "patient0001_2CH_half_sequence.nii.gz"
    cine = read_cine(path)
    assert_array_equal(cine.frames, SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path)).round())
    assert (cine.spacing, cine.times, cine.ed, cine.es) == ((0.308, 0.308), None, 0, 17)
    first_release = read_cine(directory / "patient0001_2CH_ED.mhd")
    assert first_release.spacing == (0.308, 0.154)
    assert np.corrcoef(first_release.frames[0, ::2].ravel(), cine.frames[0].ravel())[0, 1] > 0.98
