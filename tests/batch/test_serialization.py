"""The database's stored keys, against rows that format version 2 was released with."""

import json

import pytest

from echotorch.batch import serialization
from echotorch.batch.job import Outcome, RunSettings, Task
from echotorch.clinical.loop import Region
from echotorch.clinical.loop_summary import LoopSummary

SETTINGS = '{"model": "/models/a.safetensors", "options": {"warp": "motion"}, "small_animal": true}'
TASK = """{
    "key": "1b3e", "name": "a.dcm", "path": "/scans/a.dcm", "study": "s1", "view": null,
    "spacing": [0.3, 0.31],
    "found": true, "failure": null, "pane": 2, "ed": 0, "es": 9, "es_still": null, "body": {"sex": "f"},
    "corrections": "/scans/a.json", "decision": "/out/decisions/ab.json"
}"""
OUTCOME = """{
    "status": "measured", "reason_codes": [], "reasons": [], "kind": "loop", "view": "4ch",
    "values": {"frames": 30, "confidence": 0.71}, "notes": [], "review": "automatic", "retry": false,
    "identity": "dicomc367", "stage": null, "merit": [0, true, 0.71],
    "findings": {
        "view": "4ch", "heart_rate": null, "apical": true, "recognised": true, "identified": false,
        "calibrated": true, "ejection_fraction": 69.2, "edv": 2.8, "esv": 0.9, "diameters": [[14.0], [9.0]],
        "lengths": [24.5, 19.0], "strain": -26.1, "strain_method": "speckle", "interval": [56.7, 81.7],
        "margin": 9.6, "atrium_cut": false, "atrial_diameters": [[13.0], [8.0]],
        "atrial_lengths": [15.8, 9.4],
        "atrial_volume": 1.6, "atrial_emptying_fraction": 72.6, "septal_mapse": 3.3, "lateral_mapse": 5.3
    },
    "regions": [{"number": 3, "name": "basal inferoseptal", "seen": true, "values": {"fac_fixed": 28.6}}]
}"""


@pytest.mark.parametrize(
    ("keys", "fields"),
    [
        (serialization.SETTINGS_KEYS, RunSettings._fields),
        (serialization.TASK_KEYS, Task._fields),
        (serialization.OUTCOME_KEYS, Outcome._fields),
        (serialization.SUMMARY_KEYS, LoopSummary._fields),
        (serialization.REGION_KEYS, Region.__dataclass_fields__),
    ],
)
def test_every_field_has_a_stored_key(keys, fields):
    assert set(keys) == set(fields)


@pytest.mark.parametrize(
    ("text", "decode", "encode"),
    [
        (SETTINGS, serialization.decode_settings, serialization.encode_settings),
        (TASK, serialization.decode_task, serialization.encode_task),
        (OUTCOME, serialization.decode_outcome, serialization.encode_outcome),
    ],
)
def test_stored_rows_round_trip(text, decode, encode):
    assert json.loads(encode(decode(text))) == json.loads(text)


def test_stored_keys_map_to_their_fields():
    task, outcome = serialization.decode_task(TASK), serialization.decode_outcome(OUTCOME)
    assert (task.spacing, task.is_discovered, task.demographics) == ((0.3, 0.31), True, {"sex": "f"})
    assert (task.corrections_path, task.decision_path) == ("/scans/a.json", "/out/decisions/ab.json")
    assert (outcome.selection_score, outcome.is_retryable) == ([0, True, 0.71], False)
    assert (outcome.summary.axis_lengths, outcome.summary.biplane_margin) == ([24.5, 19.0], 9.6)
    assert (outcome.summary.is_recognised, outcome.summary.is_identified) == (True, False)
    assert outcome.regions == [Region(3, "basal inferoseptal", True, {"fac_fixed": 28.6})]
