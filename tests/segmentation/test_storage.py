"""The keys of model files and exported programs do not depend on the field names in the code."""

import json
from dataclasses import fields

import pytest
from safetensors import safe_open

import echotorch as et
from echotorch.segmentation import stored_keys
from echotorch.segmentation.atlas import Atlas
from echotorch.segmentation.output import Output
from echotorch.segmentation.quality.uncertainty import ErrorModel
from echotorch.segmentation.settings import Level, Settings
from echotorch.segmentation.storage import BUNDLED_MODEL_PATH


def read_model_file(path):
    with safe_open(path, "np") as file:
        tensors = {key: file.get_tensor(key).tobytes() for key in file.keys()}  # noqa: SIM118
        return json.loads(file.metadata()["echotorch"]), tensors


def test_every_stored_field_has_a_key():
    for stored_type, field_keys in (
        (Atlas, stored_keys.ATLAS_KEYS),
        (Level, stored_keys.LEVEL_KEYS),
        (Settings, stored_keys.SETTINGS_KEYS),
        (ErrorModel, stored_keys.ERROR_MODEL_KEYS),
    ):
        assert set(field_keys) == {field.name for field in fields(stored_type)}
    assert set(stored_keys.OUTPUT_KEYS) == set(Output._fields)


def test_saving_the_bundled_model_reproduces_its_file(model, tmp_path):
    et.save_model(model, tmp_path / "copy.safetensors")
    assert read_model_file(tmp_path / "copy.safetensors") == read_model_file(BUNDLED_MODEL_PATH)


def test_keys_are_written_and_read_through_the_mapping(model, tmp_path, monkeypatch):
    monkeypatch.setitem(stored_keys.LEVEL_KEYS, "pitch", "renamed_pitch")
    monkeypatch.setitem(stored_keys.ATLAS_KEYS, "slope", "renamed_slope")
    et.save_model(model, path := tmp_path / "renamed.safetensors")
    header, tensors = read_model_file(path)
    assert header["settings"]["levels"][0]["renamed_pitch"] == model.settings.levels[0].pitch
    assert "4ch.atlas0/renamed_slope" in tensors
    assert et.load_model(path, "cpu").settings == model.settings
    monkeypatch.undo()
    with pytest.raises(et.ModelError, match="damaged"):
        et.load_model(path, "cpu")
