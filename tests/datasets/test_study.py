import shutil

import numpy as np
import pydicom
import pytest
from PIL import Image

import echotorch as et
from echotorch.datasets.study import list_study
from echotorch.io.dicom_writer import write_dicom

FRAMES = np.zeros((2, 16, 16), np.uint8)
IDENTITY = {"PatientID": "ID-4711", "PatientName": "Roe^Jane", "StudyInstanceUID": "1.2.3"}


def write_study_dicom(path, cine=None, **tags):
    write_dicom(path, cine or et.Cine(FRAMES))
    data = pydicom.dcmread(path)
    data.update(IDENTITY | tags)
    data.save_as(path)
    return path


@pytest.mark.parametrize("other", [{"PatientID": "B"}, {"PatientName": "Doe"}, {"StudyInstanceUID": "1.2.4"}])
def test_mixed_study_error_lists_files_but_no_identity(tmp_path, other):
    files = (
        write_study_dicom(tmp_path / "a"),
        write_study_dicom(tmp_path / "b"),
        write_study_dicom(tmp_path / "c", **other),
    )
    for study in (tmp_path, files):
        with pytest.raises(et.InputError, match=r"Group 1: \S+a, \S+b; group 2: \S+c$") as error_info:
            list_study(study)
        assert not any(word in str(error_info.value) for word in ("Roe", "ID-4711", "Doe", "1.2.3"))


@pytest.mark.parametrize("names", [("patient01_2CH.npy", "patient02_4CH.npy"), ("a/2ch.npy", "b/4ch.npy")])
def test_headerless_files_are_grouped_by_name_and_directory(tmp_path, names):
    for name in names:
        (tmp_path / name).parent.mkdir(exist_ok=True)
        np.save(tmp_path / name, FRAMES)
    with pytest.raises(et.InputError, match="group 2"):
        list_study(tmp_path)


def test_simulated_views_form_one_study(tmp_path):
    write_dicom(tmp_path / "2ch.dcm", et.Cine(FRAMES))
    write_dicom(tmp_path / "A4C.DCM", et.Cine(FRAMES + 1))
    assert [source.view for source in list_study(tmp_path)] == ["2ch", "4ch"]


def test_unrelated_files_are_skipped_with_reason(tmp_path):
    loop = write_study_dicom(tmp_path / "série 1/IM 0001", HeartRate=0)
    write_study_dicom(tmp_path / "DICOMDIR", DirectoryRecordSequence=[], PatientID="")
    write_study_dicom(tmp_path / "seg", Modality="SEG")
    np.save(tmp_path / "4ch_masks.npy", FRAMES)
    for name, text in (("notes.txt", "hello"), ("empty.dcm", ""), (".DS_Store", "x")):
        (tmp_path / name).write_text(text)
    sources = {source.path.name: source for source in list_study([tmp_path, loop])}
    assert [name for name, source in sources.items() if not source.skipped] == [loop.name]
    assert (len(sources), et.read_cine(loop).heart_rate) == (6, None)
    assert "DICOMDIR" in sources["DICOMDIR"].skipped
    assert "empty" in sources["empty.dcm"].detail


def test_stages_are_ordered_and_keep_only_standard_words(tmp_path):
    for name, stage in enumerate(("Peak Jane Roe", "REST", "=cmd")):
        write_study_dicom(tmp_path / str(name), StageName=stage, HeartRate=70 + name)
    actual = [
        (source.stage, source.stage_name, et.read_cine(source.path).heart_rate)
        for source in list_study(tmp_path)
    ]
    assert actual == [(3, "peak", 70), (1, "rest", 71), (2, "", 72)]


def test_missing_empty_and_conflicting_inputs_are_rejected(tmp_path):
    loop = write_study_dicom(tmp_path / ".hidden/a")
    for study, message in (
        (tmp_path / "absent", "No such file"),
        (tmp_path, "no files"),
        ({"2ch": loop, "4ch": loop}, "both 2ch and 4ch"),
    ):
        with pytest.raises(et.InputError, match=message):
            list_study(study)


@pytest.mark.parametrize("uids", [("1.2.3", "1.2.4"), ("", "")])
def test_corrupted_study_uids_require_explicit_views(tmp_path, uids):
    two_chamber, four_chamber = (
        write_study_dicom(tmp_path / f"{i}/IM1", StudyInstanceUID=uid) for i, uid in enumerate(uids)
    )
    for study in (tmp_path, [two_chamber, four_chamber], [("2ch", two_chamber), four_chamber]):
        with pytest.raises(et.InputError, match=r"VIEW=FILE.*Group 1: \S+0/IM1; group 2: \S+1/IM1$"):
            list_study(study)
    assert [source.skipped for source in list_study({"2ch": two_chamber, "4ch": four_chamber})] == [
        None,
        None,
    ]
    for other in ({"PatientID": "B"}, {"StudyDate": "20200101"}):
        with pytest.raises(et.InputError, match="group 2"):
            list_study(
                {
                    "2ch": two_chamber,
                    "4ch": write_study_dicom(four_chamber, StudyInstanceUID=uids[1], **other),
                }
            )


def test_directory_without_uid_is_one_study_unless_headers_differ(tmp_path):
    for name in "ab":
        write_study_dicom(tmp_path / name, StudyInstanceUID="")
    assert len(list_study(tmp_path)) == 2
    write_study_dicom(tmp_path / "c", StudyInstanceUID="", StudyTime="101010")
    with pytest.raises(et.InputError, match="group 2"):
        list_study(tmp_path)


@pytest.mark.parametrize("zipped", [False, True])
def test_viewer_images_are_skipped(tmp_path, zipped):
    disc = write_study_dicom(tmp_path / "disc/DICOM/IM1").parents[1]
    (disc / "VIEWER").mkdir()
    black, white = (Image.new("L", (16, 16), level) for level in (0, 255))
    black.save(disc / "LOGO.GIF")
    black.save(disc / "VIEWER/WAIT.GIF", save_all=True, append_images=[white])
    sources = list_study(shutil.make_archive(disc, "zip", disc) if zipped else disc)
    assert {source.path.name: bool(source.skipped) for source in sources} == {
        "IM1": False,
        "LOGO.GIF": True,
        "WAIT.GIF": True,
    }


def test_frame_directories_are_views(tmp_path):
    for view in ("a2c", "a4c"):
        for index in range(8):
            write_study_dicom(
                tmp_path / f"{view}/{index}",
                et.Cine(FRAMES[0]),
                SeriesInstanceUID="1.2",
                InstanceNumber=index,
            )
    for study in (tmp_path, {"2ch": tmp_path / "a2c", "4ch": tmp_path / "a4c"}):
        actual = [(source.path.name, source.view, source.identified) for source in list_study(study)]
        assert actual == [("a2c", "2ch", True), ("a4c", "4ch", True)]
