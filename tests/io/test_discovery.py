"""Archives, and directories with one file per frame."""

import io
import tempfile
import zipfile

import nibabel
import numpy as np
import pydicom
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from echotorch.core.cine import Cine
from echotorch.io import archives, read_cine
from echotorch.io.discovery import find_inputs, list_backing_files
from echotorch.io.masks import write_masks
from tests.datasets.test_study import write_study_dicom
from tests.io.test_cine_reader import SUFFIXES, save_loop
from tests.io.test_video import encode_video

FRAMES = np.random.default_rng(0).integers(0, 256, (12, 16, 24), np.uint8)


def write_zip(path, members, method=zipfile.ZIP_DEFLATED):
    with zipfile.ZipFile(path, "w", method) as archive:
        for name, content in members.items():
            archive.writestr(name, content if isinstance(content, bytes) else content.read_bytes())
    return path


def compress_directory(directory):
    files = {str(file.relative_to(directory)): file for file in directory.rglob("*") if file.is_file()}
    return write_zip(directory.with_suffix(".zip"), files)


def write_image_frames(directory, name="frame{}.png", frames=FRAMES):
    directory.mkdir(parents=True, exist_ok=True)
    for index, frame in enumerate(frames):
        Image.fromarray(frame).save(directory / name.format(index, 1000 - 7 * index))
    return directory


def write_dicom_frames(directory, name="IM{}", frames=FRAMES, tags=lambda index: {}):
    """Write frames whose file names are in the reverse order of their InstanceNumber."""
    for index, frame in enumerate(frames):
        frame_tags = {"InstanceNumber": index + 1, "SeriesInstanceUID": "1.2.5"} | tags(index)
        write_study_dicom(
            directory / name.format(len(frames) - index),
            Cine(frame, frame_tags.pop("spacing", 0.5)),
            **frame_tags,
        )
    return directory


def list_input_names(directory):
    return sorted(str(input_path.relative_to(directory)) for input_path in find_inputs(directory))


@pytest.mark.parametrize("suffix", [*SUFFIXES, ".mp4"])
def test_all_formats_read_identically_from_zip(tmp_path, loop, suffix, monkeypatch):
    for name in ("in", "scratch"):
        (tmp_path / name).mkdir()
    monkeypatch.setattr(tempfile, "tempdir", str(tmp_path / "scratch"))
    path = tmp_path / f"in/loop{suffix}"
    expected = read_cine(
        encode_video(path, loop) if suffix == ".mp4" else save_loop(path, loop, (0.3, 0.5, 0.02))
    )
    (tmp_path / "in/README.txt").write_text("An export.")
    archive = compress_directory(tmp_path / "in")
    for archive_path in (archive, archive / path.name):
        assert_array_equal(read_cine(archive_path, frames=slice(1, None)).frames, expected.frames[1:])
        assert read_cine(archive_path).spacing == expected.spacing
    assert not list((tmp_path / "scratch").iterdir())


def test_every_member_is_an_input_regardless_of_name(tmp_path, loop, assert_read_error):
    files = [save_loop(tmp_path / f"{index}.npy", loop // index) for index in (1, 2, 3, 4)]
    members = dict(zip(["../../a", "/a", "b\\c", "b"], files, strict=True))
    archive = write_zip(tmp_path / "x.zip", members | {"__MACOSX/b": b"fork", ".DS_Store": b"x"})
    before, inputs = set(tmp_path.parent.iterdir()), list(find_inputs(archive))
    assert sorted(read_cine(input_path).frames.max() for input_path in inputs) == [63, 85, 127, 255]
    assert all(
        archive in input_path.parents and list_backing_files(input_path) == [archive] for input_path in inputs
    )
    assert set(tmp_path.parent.iterdir()) == before
    assert_read_error(archive, r"name one: \S+x.zip/a, ")
    assert_read_error(archive / "absent", "no such file")


def test_exported_disc_resolves_to_its_only_loop(tmp_path, loop):
    save_loop(tmp_path / "logo.gif", loop)
    write_study_dicom(tmp_path / "DICOM/IM1", Cine(loop))
    write_study_dicom(tmp_path / "DICOM/IM2", Cine(loop[0]))
    write_study_dicom(tmp_path / "DICOM/SR1", Modality="SR")
    assert_array_equal(read_cine(tmp_path).frames, loop)


def test_invalid_archives_are_rejected(tmp_path, loop, assert_read_error, monkeypatch):
    members, path = {"a": save_loop(tmp_path / "a.dcm", loop)}, tmp_path / "x.zip"
    valid_bytes = write_zip(path, members, zipfile.ZIP_STORED).read_bytes()
    middle, entry = valid_bytes.index(loop[2].tobytes()), valid_bytes.index(b"PK\x01\x02")
    for content, message in [
        (valid_bytes[:-30], "zip archive is truncated"),
        (valid_bytes[:middle] + b"\x77" + valid_bytes[middle + 1 :], "damaged"),
        (valid_bytes[: entry + 8] + b"\x01" + valid_bytes[entry + 9 :], "encrypted"),
        (valid_bytes[: entry + 8 + 2] + b"\x0c" + valid_bytes[entry + 11 :], "another method"),
    ]:
        path = tmp_path / f"{len(message)}.zip"
        path.write_bytes(content)
        assert_read_error(path, message, lambda path: read_cine(path, frames=slice(1)))
    assert_read_error(write_zip(tmp_path / "empty.zip", {}), "holds no file")
    assert_read_error(
        write_zip(tmp_path / "nested.zip", {"b.zip": write_zip(tmp_path / "b.zip", members)}), "unpack"
    )
    monkeypatch.setattr("echotorch.core.cine.MAX_PIXELS", 1000)
    assert_read_error(tmp_path / "b.zip", "unpacks to .* over the limit")
    monkeypatch.setattr(archives, "MAX_MEMBERS", 1)
    assert_read_error(write_zip(tmp_path / "many.zip", {"a": b"", "b": b""}), "2 entries")


def test_oversized_member_is_rejected_before_decompression(tmp_path, assert_read_error, monkeypatch):
    data = pydicom.dcmread(write_study_dicom(tmp_path / "a"))
    data.NumberOfFrames, data.PixelData = 30_000, bytes(30_000 * 256)
    data.save_as(tmp_path / "a")
    archive, inflated, read = (
        write_zip(tmp_path / "x.zip", {"a": tmp_path / "a"}),
        [],
        zipfile.ZipExtFile.read,
    )
    monkeypatch.setattr(
        zipfile.ZipExtFile, "read", lambda file, size: inflated.append(size) or read(file, size)
    )
    assert_read_error(archive, "over the limit")
    assert 0 < sum(inflated) < 100_000


@pytest.mark.parametrize(
    "line", ["ElementDataFile = {}", "ElementDataFile : {}", "ElementDataFile = ../a.raw"]
)
def test_header_in_zip_cannot_reference_external_file(tmp_path, loop, assert_read_error, line):
    header = save_loop(tmp_path / "a.mhd", loop).read_text()
    header = header.replace("ElementDataFile = a.raw", line.format(tmp_path / "a.raw"))
    assert_read_error(write_zip(tmp_path / "x.zip", {"a.mhd": header.encode()}), "outside its folder")


@given(st.lists(st.tuples(st.integers(0, 12_000), st.integers(-1, 6000)), max_size=8))
def test_member_seek_and_read_match_bytesio(tmp_path_factory, steps):
    content = np.random.default_rng(0).bytes(10_000)
    reference = io.BytesIO(content)
    with archives.open_file(
        write_zip(tmp_path_factory.mktemp("zip") / "x.zip", {"a": content}) / "a"
    ) as member:
        for position, size in steps:
            assert (member.seek(position), member.read(size)) == (
                reference.seek(position),
                reference.read(size),
            )
            assert member.tell() == reference.tell()


def test_member_keeps_geometry_and_camus_metadata(tmp_path, loop):
    (tmp_path / "in").mkdir()
    source = save_loop(tmp_path / "in/patient1_4CH_sequence.nii.gz", loop, (0.3, 0.5, 2))
    (tmp_path / "in/Info_4CH.cfg").write_text("ED: 2\nES: 4\n")
    cine = read_cine(archive := compress_directory(tmp_path / "in"))
    write_masks(tmp_path / "masks.nii", loop, cine, archive)
    assert (cine.ed, cine.es) == (1, 3)
    assert_allclose(nibabel.load(tmp_path / "masks.nii").affine, nibabel.load(source).affine)


@pytest.mark.parametrize("name", ["frame{}.png", "{:04}.TIF", "2026-01-04 f{} 4ch.bmp", "f{}_{}ms.png"])
def test_image_frames_are_read_in_natural_order(tmp_path, name):
    directory = write_image_frames(tmp_path / "loop", name)
    (directory / "notes.txt").write_text("A loop.")
    for path in (directory, compress_directory(directory)):
        cine = read_cine(path)
        assert_array_equal(cine.frames, FRAMES)
        assert (cine.spacing, cine.times, cine.notes) == (None, None, ())
    assert list_input_names(tmp_path) == ["loop", "loop.zip", "loop.zip/notes.txt", "loop/notes.txt"]


def test_16_bit_frames_use_one_grey_scale(tmp_path):
    deep = np.stack([FRAMES[0] * np.uint16(257), FRAMES[1] // 4 * np.uint16(257)])
    assert_array_equal(read_cine(write_image_frames(tmp_path, frames=deep)).frames, deep // 257)


@pytest.mark.parametrize(
    "tags",
    [
        lambda index: {"FrameTime": 20},
        lambda index: {"TriggerTime": 20 * index},
        lambda index: {"AcquisitionTime": f"101010.{20 * index:03}"},
    ],
)
def test_dicom_frames_are_ordered_by_instance_number(tmp_path, tags):
    write_dicom_frames(tmp_path, tags=tags)
    (tmp_path / "IM3 copy").write_bytes((tmp_path / "IM3").read_bytes())
    cine = read_cine(tmp_path, frames=slice(2, None))
    assert_array_equal(cine.frames, FRAMES[2:])
    assert_allclose([*cine.spacing, *cine.times], [0.5, 0.5, *np.arange(10) / 50], atol=1e-9)


def test_missing_frame_is_noted_and_damaged_frame_raises(tmp_path, assert_read_error):
    (write_dicom_frames(tmp_path / "a", tags=lambda index: {"FrameTime": 20}) / "IM10").unlink()
    cine = read_cine(tmp_path / "a")
    assert "skip 1" in cine.notes[0]
    assert_allclose(cine.times[:4], [0, 0.02, 0.06, 0.08])
    (write_image_frames(tmp_path / "b") / "frame4.png").write_bytes(b"")
    assert_read_error(tmp_path / "b", "frame4.png: .*damaged")


def test_each_sequence_in_directory_is_an_input(tmp_path, assert_read_error):
    for view, frames in ((2, FRAMES), (4, 255 - FRAMES)):
        write_image_frames(tmp_path, f"{view}ch_{{}}.png", frames)
    for name, patient in (("A", "one"), ("B", "two")):
        write_dicom_frames(tmp_path, name + "{}", tags=lambda index, patient=patient: {"PatientID": patient})
    assert list_input_names(tmp_path) == [
        "2ch_0.png..2ch_11.png",
        "4ch_0.png..4ch_11.png",
        "A12..A1",
        "B12..B1",
    ]
    assert_array_equal(read_cine(tmp_path / "4ch_0.png..4ch_11.png").frames, 255 - FRAMES)
    assert_read_error(tmp_path, "name one")


@pytest.mark.parametrize(
    "tags",
    [
        lambda index: {"ContentTime": f"10{index:02}00"},
        lambda index: {"spacing": 0.3 + index % 2},
        lambda index: {"PatientID": str(index)},
        lambda index: {"InstanceNumber": index // 2},
    ],
)
def test_unrelated_stills_are_not_a_sequence(tmp_path, tags):
    assert len(list_input_names(write_dicom_frames(tmp_path, tags=tags))) == len(FRAMES)


def test_stills_beside_loops_of_many_patients_or_slices_are_not_a_sequence(tmp_path, assert_read_error):
    write_study_dicom(
        write_dicom_frames(tmp_path / "a") / "loop", SeriesInstanceUID="1.2.5", InstanceNumber=20
    )
    write_image_frames(tmp_path / "b", "patient{:04}_4CH_ED.png")
    assert len(list_input_names(tmp_path)) == 2 * len(FRAMES) + 1
    assert_read_error(
        write_dicom_frames(tmp_path / "c", tags=lambda index: {"ImagePositionPatient": [0, 0, index]}), "3D"
    )
