import json

import numpy as np
import pytest

from echotorch.core.errors import InputError
from echotorch.io.datasets import list_dataset
from echotorch.simulation import Lesion, simulate, write_dataset


def test_dataset_round_trips(tmp_path):
    options = {"contrast": True, "size": (48, 64), "frames": 5, "lesion": Lesion("inferior")}
    calls = []
    write_dataset(
        tmp_path, 2, ["A4C", "sax"], seed=3, progress=lambda items, _: calls.extend(items) or items, **options
    )
    entries = list_dataset(tmp_path)
    assert [(each.patient, each.view) for each in entries] == [
        (patient, view) for patient in ("patient0003", "patient0004") for view in ("4ch", "sax")
    ]
    assert calls == [3, 4]

    read, loop = entries[2].load(), simulate("4ch", 4, **options)
    np.testing.assert_array_equal(read.cine.frames, loop.cine.frames)
    np.testing.assert_array_equal(read.masks, loop.masks())
    assert read.cine.spacing == pytest.approx(loop.cine.spacing)
    assert (read.cine.ed, read.cine.es) == (loop.ed, loop.es)
    truth = json.loads((tmp_path / "patient0004" / "4ch_truth.json").read_text())
    assert truth["ejection_fraction"] == loop.ejection_fraction
    assert truth["lesion"] == {"wall": "inferior", "level": "mid", "severity": "hypokinetic"}


@pytest.mark.parametrize(("patients", "views"), [(0, ["4ch"]), (1, []), (1, ["4ch", "5ch"])])
def test_invalid_arguments_write_nothing(tmp_path, patients, views):
    with pytest.raises(InputError):
        write_dataset(tmp_path, patients, views)
    assert not list(tmp_path.iterdir())


def test_partial_beat_declares_no_ed_or_es(tmp_path):
    write_dataset(tmp_path, 1, ["4ch"], size=(48, 64), beats=0.15)
    read = list_dataset(tmp_path)[0].load()
    assert (read.labelled, read.cine.ed, read.cine.es) == ((0, 1, 2), None, None)
