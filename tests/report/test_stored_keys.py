"""The JSON keys of version 1 of each output file. Renaming a field must not change them."""

import pytest

import echotorch as et
from echotorch.report.strain import serialize_tracking
from echotorch.report.summary import serialize_segmentation

BEAT_KEYS = "ejection_fraction ejection_fraction_interval edv esv reason_codes ed es reasons"
RESULT_KEYS = (
    "format_version echotorch view reliable ejection_fraction ejection_fraction_interval edv esv "
    "reason_codes atrial_volume atrial_emptying_fraction septal_mapse lateral_mapse reasons review validated "
    "notes ejection_fraction_spread beats mirrored apex_down walls frames spacing units volumes "
    "relative_sizes expected_dice confidence epicardial_confidence"
)
STRAIN_KEYS = (
    "format_version echotorch method kind reliable reasons notes global_strain frame contractions units "
    "strain segments quality points"
)
STRAIN_SEGMENT_KEYS = "name points quality strain end_systolic"


@pytest.fixture(scope="module")
def result(model, demo_loop):
    return model.segment(demo_loop)


def test_result_json_keys(result):
    document = serialize_segmentation(result)
    assert list(document) == RESULT_KEYS.split()
    assert list(document["beats"][0]) == BEAT_KEYS.split()


def test_strain_json_keys(result, demo_loop):
    document = serialize_tracking(et.track(demo_loop, result))
    assert list(document) == STRAIN_KEYS.split()
    assert list(document["segments"][0]) == STRAIN_SEGMENT_KEYS.split()
