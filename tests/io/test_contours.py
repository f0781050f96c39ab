import json

import numpy as np
import pytest

from echotorch.core.errors import OutputError
from echotorch.io.contours import Tracing, read_contours, write_contours

TRIANGLE = [[1, 2], [3, 4], [5, 0]]


def test_written_json_format(tmp_path):
    points = np.array(TRIANGLE, np.float32) + 0.126
    write_contours(tmp_path / "a.json", [Tracing(np.int64(0), points, points + 1), Tracing(3, points)])
    text = (tmp_path / "a.json").read_text()
    assert json.loads(text)["format_version"] == 1
    assert text.splitlines()[2] == '{"frame": 3, "endocardium": [[1.13, 2.13], [3.13, 4.13], [5.13, 0.13]]}'
    np.testing.assert_allclose(read_contours(tmp_path / "a.json")[0].epicardium, points + 1, atol=0.005)
    with pytest.raises(OutputError, match="frame 4"):
        write_contours(tmp_path / "a.json", [Tracing(4, points * np.nan)])


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_reads_manually_edited_file(tmp_path, encoding):
    frames = [
        {"frame": 9.0, "endocardium": TRIANGLE, "epicardium": None},
        {"endocardium": TRIANGLE, "frame": 2},
    ]
    (tmp_path / "a.json").write_text(json.dumps({"frames": frames}, indent="\t"), encoding, newline="\r\n")
    parsed = [
        (tracing.frame, tracing.endocardium.tolist(), tracing.epicardium)
        for tracing in read_contours(tmp_path / "a.json")
    ]
    assert parsed == [(2, TRIANGLE, None), (9, TRIANGLE, None)]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"frame": 0}, "frame 0: it is traced twice"),
        ({"frame": -1}, "entry 2"),
        ({"frame": 1.5}, "entry 2"),
        ({"frame": True}, "entry 2"),
        ({"endocardium": None}, 'frame 7: "endocardium" must be a list'),
        ({"endocardium": [[1, 2]] * 3}, "frame 7: the endocardium needs at least 3"),
        ({"epicardium": [*TRIANGLE, [1, 5, 2]]}, "frame 7: point 4 of the epicardium"),
        ({"epicardium": [*TRIANGLE, [1, np.nan]]}, "frame 7: point 4 of the epicardium"),
        ({"epicardum": TRIANGLE}, "frame 7: unknown key 'epicardum'"),
    ],
)
def test_entry_errors_name_frame(tmp_path, assert_read_error, change, message):
    valid_entry = {"frame": 0, "endocardium": TRIANGLE}
    (tmp_path / "a.json").write_text(
        json.dumps({"frames": [valid_entry, valid_entry | {"frame": 7} | change]})
    )
    assert_read_error(tmp_path / "a.json", message, read_contours)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('{"frames": [\n{},\n]}', "line [23]"),
        ("[]", "JSON object"),
        ('{"frames": []}', "one or more"),
        ('{"frames": [], "frames": []}', "twice"),
        ('{"format_version": 2}', "format_version is 2"),
    ],
)
def test_file_level_errors(tmp_path, assert_read_error, text, message):
    (tmp_path / "a.json").write_text(text)
    assert_read_error(tmp_path / "a.json", message, read_contours)
