import pickle

import numpy as np
import pytest
import SimpleITK
from numpy.testing import assert_array_equal

from echotorch.core.cine import Cine
from echotorch.core.errors import InputError, OutputError
from echotorch.io.contours import Tracing
from echotorch.io.datasets import LabelledLoop, list_dataset, write_labelled_loop

CONTOURS = '{"frames": [{"frame": 5, "endocardium": [[1, 2], [3, 4], [5, 0]]}]}'


@pytest.mark.parametrize(("parent", "suffix"), [("database_nifti", ".nii.gz"), ("", ".mhd")])
def test_reads_camus_layout(tmp_path, loop, parent, suffix):
    directory = tmp_path / parent / "patient0003"
    directory.mkdir(parents=True)
    parts = {
        "2CH_ED": loop[4],
        "2CH_ES": loop[0],
        "2CH_half_sequence": loop,
        "4CH_ED": loop[1],
        "4CH_ES": loop[2],
    }
    for name, pixels in parts.items():
        for label_suffix, array in (("", pixels), ("_gt", pixels // 80)):
            image = SimpleITK.GetImageFromArray(array.astype(np.float32))
            image.SetSpacing((0.308, 0.154, 1)[: array.ndim])
            SimpleITK.WriteImage(image, directory / f"patient0003_{name}{label_suffix}{suffix}")
    (directory / "Info_2CH.cfg").write_text("ED: 5\nES: 1\nImageQuality: Poor\n")
    two_chamber, four_chamber = (pickle.loads(pickle.dumps(entry)).load() for entry in list_dataset(tmp_path))
    assert (two_chamber.patient, two_chamber.view, two_chamber.quality, two_chamber.labelled) == (
        "patient0003",
        "2ch",
        "Poor",
        (0, 1, 2, 3, 4),
    )
    assert (
        two_chamber.cine.ed,
        two_chamber.cine.es,
        four_chamber.cine.ed,
        four_chamber.cine.es,
        four_chamber.quality,
    ) == (4, 0, 0, 1, None)
    assert four_chamber.cine.spacing == pytest.approx((0.308, 0.154))
    assert_array_equal(two_chamber.masks, loop // 80)
    assert_array_equal(four_chamber.cine.frames, loop[1:3])
    assert_array_equal(list_dataset(directory, sequences=False)[0].load().cine.frames, loop[[4, 0]])
    for view in ("2CH", "4CH"):
        (directory / f"patient0003_{view}_ES_gt{suffix}").unlink()
    two_chamber, four_chamber = list_dataset(directory, sequences=False)
    assert_array_equal(two_chamber.load().masks, loop[[4, 0]] // 80)
    with pytest.raises(InputError, match="no file for 4CH_ES_gt"):
        four_chamber.load()


def test_labelled_loop_round_trip(tmp_path, loop):
    cine = Cine(loop, (0.3, 0.5), np.arange(5) / 50, ed=3, es=1)
    write_labelled_loop(tmp_path, LabelledLoop("b", "sax", cine, (1, 3), loop[[1, 3]] // 80, None, "Good"))
    reloaded = list_dataset(tmp_path)[0].load()
    assert (reloaded.patient, reloaded.view, reloaded.labelled, reloaded.quality) == (
        "b",
        "sax",
        (1, 3),
        "Good",
    )
    assert (reloaded.cine.ed, reloaded.cine.es, reloaded.cine.spacing) == (3, 1, (0.3, 0.5))
    assert_array_equal(reloaded.masks, loop[[1, 3]] // 80)
    traced = LabelledLoop("b", "sax", Cine(loop), (2,), None, (Tracing(2, np.eye(3)[:, :2]),), None)
    write_labelled_loop(tmp_path, traced)
    reloaded = list_dataset(tmp_path)[0].load()
    assert (reloaded.masks, reloaded.labelled, reloaded.cine.ed) == (None, (2,), None)
    assert_array_equal(reloaded.tracings[0].endocardium, np.eye(3)[:, :2])
    with pytest.raises(OutputError, match="name of a folder"):
        write_labelled_loop(tmp_path, LabelledLoop("a/b", "sax", cine, (1,), loop[:1] // 80))


@pytest.fixture
def patient(tmp_path, loop):
    directory = tmp_path / "Zoë 1"
    directory.mkdir()
    np.save(directory / "4CH.npy", loop)
    np.save(directory / "4ch_Masks.npy", loop // 80 * np.array([0, 1, 0, 0, 1])[:, None, None])
    return directory


def test_ignores_case_and_unrelated_files(tmp_path, patient):
    (tmp_path / "results").mkdir()
    for name in ("4ch.txt", "2ch.csv", "._4CH.npy", "DICOMDIR", "../notes.md"):
        (patient / name).write_text("stray")
    for name in ("4ch.npy.bak", "4ch_old.npy", "4ch.png"):
        (patient / name).write_bytes(b"\x89PNG")
    (patient / "4CH.JSON").write_text('{"ed": 1, "es": 4.0, "spacing": [0.3, 0.5]}')
    (loaded,) = (entry.load() for entry in list_dataset(tmp_path))
    assert (loaded.patient, loaded.labelled, loaded.cine.es, loaded.cine.spacing) == (
        "Zoë 1",
        (1, 4),
        4,
        (0.3, 0.5),
    )


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"4ch_Masks.npy": None}, "no 4ch_masks image or 4ch_contours.json"),
        ({"4CH.npy": None}, "no loop"),
        ({"4CH.npy": ""}, "4CH.npy: the file is empty"),
        ({"4ch_contours.json": CONTOURS}, "only one of"),
        ({"4ch_Masks.npy": None, "4ch_contours.json": CONTOURS}, "contours.json: frame 5 is labelled"),
        ({"4ch_Masks.npy": np.ones((5, 32, 24))}, r"Masks.npy: the masks are \(5, 32, 24\)"),
        ({"4ch_Masks.npy": np.zeros((5, 24, 32))}, "Masks.npy: no frame is labelled"),
        ({"4ch_Masks.npy": np.full((5, 24, 32), 255)}, "label 255"),
        ({"4ch.json": '{"ed": 0, "es": 5}'}, "4ch.json: es must be"),
        ({"4ch.json": '{"spacing": -1}'}, "4ch.json: spacing must be"),
        ({"4ch.json": '{"spaceing": 1}'}, "4ch.json: unknown key"),
    ],
)
def test_errors_name_file(patient, assert_read_error, changes, message):
    for name, content in changes.items():
        if content is None:
            (patient / name).unlink()
        elif isinstance(content, str):
            (patient / name).write_text(content)
        else:
            np.save(patient / name, content)
    assert_read_error(patient, message, lambda directory: list_dataset(directory)[0].load())


def test_directory_without_dataset_raises(tmp_path, assert_read_error):
    assert_read_error(tmp_path, "no labelled loops", list_dataset)
    assert_read_error(tmp_path / "absent", "No such file", list_dataset)


def test_real_camus(shared):
    entries = list_dataset(shared / "camus/validation")
    assert [entry.view for entry in entries] == ["2ch", "4ch"] * 50
    two_chamber = entries[0].load()
    assert (two_chamber.cine.spacing, two_chamber.labelled, np.unique(two_chamber.masks).tolist()) == (
        (0.616, 0.616),
        (0, 1),
        [0, 1, 2, 3],
    )
    assert (two_chamber.masks[0] == 1).sum() > (two_chamber.masks[1] == 1).sum()
