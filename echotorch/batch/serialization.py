"""The JSON that the result database stores.

Each mapping goes from a field's name to its stored key. The keys are part of the file format, and must not
change when a field is renamed.
"""

import json
from collections.abc import Mapping
from typing import Any

from echotorch.batch.job import SEPARATOR, FailureCode, Outcome, RunSettings, Task
from echotorch.clinical.loop import Region
from echotorch.clinical.loop_summary import LoopSummary
from echotorch.core.reasons import Reason, Review

SETTINGS_KEYS = {"model_path": "model", "options": "options", "small_animal": "small_animal"}
TASK_KEYS = {
    "key": "key",
    "name": "name",
    "path": "path",
    "study": "study",
    "view": "view",
    "spacing": "spacing",
    "is_discovered": "found",
    "failure": "failure",
    "pane": "pane",
    "ed": "ed",
    "es": "es",
    "es_still": "es_still",
    "demographics": "body",
    "corrections_path": "corrections",
    "decision_path": "decision",
}
OUTCOME_KEYS = {
    "status": "status",
    "reason_codes": "reason_codes",
    "reasons": "reasons",
    "kind": "kind",
    "view": "view",
    "values": "values",
    "notes": "notes",
    "review": "review",
    "is_retryable": "retry",
    "identity": "identity",
    "stage": "stage",
    "selection_score": "merit",
    "summary": "findings",
    "regions": "regions",
}
SUMMARY_KEYS = {
    "view": "view",
    "heart_rate": "heart_rate",
    "is_apical": "apical",
    "is_recognised": "recognised",
    "is_identified": "identified",
    "is_calibrated": "calibrated",
    "ejection_fraction": "ejection_fraction",
    "edv": "edv",
    "esv": "esv",
    "diameters": "diameters",
    "axis_lengths": "lengths",
    "strain": "strain",
    "strain_method": "strain_method",
    "ejection_fraction_interval": "interval",
    "biplane_margin": "margin",
    "atrium_cut": "atrium_cut",
    "atrial_diameters": "atrial_diameters",
    "atrial_lengths": "atrial_lengths",
    "atrial_volume": "atrial_volume",
    "atrial_emptying_fraction": "atrial_emptying_fraction",
    "septal_mapse": "septal_mapse",
    "lateral_mapse": "lateral_mapse",
}
REGION_KEYS = {"number": "number", "name": "name", "is_visible": "seen", "values": "values"}

# Version 1 stored an outcome as a list in this order, with reasons and notes each joined into a string.
_VERSION_1_VALUE_KEYS = (
    *("ejection_fraction", "edv", "esv", "ejection_fraction_spread"),
    *("beats", "heart_rate", "frames", "confidence"),
)
_VERSION_1_KEYS = (
    *("status", "reason", "kind", "view"),
    *_VERSION_1_VALUE_KEYS,
    *("notes", "retry", "identity", "stage", "merit"),
)


def _to_record(instance: object, keys: Mapping[str, str]) -> dict[str, Any]:
    return {key: getattr(instance, field) for field, key in keys.items()}


def _to_fields(record: Mapping[str, Any], keys: Mapping[str, str]) -> dict[str, Any]:
    return {field: record[key] for field, key in keys.items() if key in record}


def encode_settings(settings: RunSettings) -> str:
    """Return the stored JSON of ``settings``."""
    return json.dumps(_to_record(settings, SETTINGS_KEYS))


def decode_settings(text: str) -> RunSettings:
    """Parse the JSON ``text`` from `encode_settings`."""
    return RunSettings(**_to_fields(json.loads(text), SETTINGS_KEYS))


def encode_task(task: Task) -> str:
    """Return the stored JSON of ``task``."""
    return json.dumps(_to_record(task, TASK_KEYS))


def decode_task(text: str) -> Task:
    """Parse the JSON ``text`` from `encode_task`."""
    fields = _to_fields(json.loads(text), TASK_KEYS)
    if isinstance(fields["spacing"], list):
        fields["spacing"] = tuple(fields["spacing"])
    return Task(**fields)


def encode_outcome(outcome: Outcome) -> str:
    """Return the stored JSON of ``outcome``."""
    record = _to_record(outcome, OUTCOME_KEYS)
    record[OUTCOME_KEYS["summary"]] = outcome.summary and _to_record(outcome.summary, SUMMARY_KEYS)
    record[OUTCOME_KEYS["regions"]] = [_to_record(region, REGION_KEYS) for region in outcome.regions]
    return json.dumps(record)


def decode_outcome(text: str) -> Outcome:
    """Parse the JSON ``text`` from `encode_outcome`."""
    fields = _to_fields(json.loads(text), OUTCOME_KEYS)
    if fields["summary"]:
        fields["summary"] = LoopSummary(**_to_fields(fields["summary"], SUMMARY_KEYS))
    fields["regions"] = [Region(**_to_fields(record, REGION_KEYS)) for record in fields["regions"]]
    return Outcome(**fields)


def decode_version_1_outcome(text: str) -> Outcome:
    """Parse the JSON ``text`` of an outcome in a version 1 database."""
    record: dict[str, Any] = dict(zip(_VERSION_1_KEYS, json.loads(text), strict=False))
    reasons, notes = ([*filter(None, str(record[key]).split(SEPARATOR))] for key in ("reason", "notes"))
    codes_by_sentence = {code.sentence: code for code in Reason}
    is_fitted = bool(record["frames"])
    failure_code = FailureCode.NOT_A_LOOP if record["kind"] == "other" else FailureCode.UNREADABLE
    return Outcome(
        status=record["status"],
        reason_codes=[codes_by_sentence.get(reason, "" if is_fitted else failure_code) for reason in reasons],
        reasons=reasons,
        kind=record["kind"],
        view=record["view"],
        values={key: record[key] for key in _VERSION_1_VALUE_KEYS if record[key] is not None},
        notes=notes,
        review=Review.AUTOMATIC if is_fitted else "",
        is_retryable=record["retry"],
        identity=record["identity"],
        stage=record["stage"],
        selection_score=record["merit"],
    )
