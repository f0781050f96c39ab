import pytest

import echotorch as et
from echotorch.clinical.scores import compute_score_index, read_scores


@pytest.mark.parametrize(
    "content",
    [
        b"segment,score\nbasal anterior,1\n14,3\nmid inferior,\n17,4\n",
        b'\xef\xbb\xbf"Score","Segment"\r\n"Normal","Basal  Anterior"\r\n"akinesis","apical septum"\r\n',
        b"sep=;\nReader: M\xfcller;;\n\nsegment;score;note\n1;1,0;caf\xe9\n;;\n14.0;3;=1+1\n",
        b"segment\tscore\rbasal_anterior\t 1\rapical-septal\t3\r",
    ],
)
def test_scores_parse_in_any_csv_dialect(tmp_path, content):
    (tmp_path / "scores.csv").write_bytes(content)
    (scores,) = read_scores(tmp_path / "scores.csv").values()
    assert (scores, compute_score_index(scores)) == ({1: 1, 14: 3}, 2)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("segment,score\n1,6", "line 2: unknown score"),
        ("segment,score\n1,1.5", "line 2: unknown score"),
        ("segment,score\n1,1,5", "line 2 has 3 cells"),
        ("segment,score\nanterior,1", "line 2: unknown segment"),
        ("segment,score\n1,1\nbasal anterior,2", "line 3: basal anterior has two"),
        ("segment,score\n", "no segment is scored"),
        ("1,1\n", "columns segment and score"),
    ],
)
def test_errors_name_line_number(tmp_path, text, message):
    (tmp_path / "scores.csv").write_text(text)
    with pytest.raises(et.InputError, match=message):
        read_scores(tmp_path / "scores.csv")
