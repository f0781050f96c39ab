import csv
import zipfile

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import echotorch as et
from echotorch.batch.cache_keys import compute_cache_key
from echotorch.batch.demographics import parse_demographics
from echotorch.batch.job import Task
from echotorch.batch.listing import list_inputs
from echotorch.batch.manifest import find_unused_columns

DEFAULTS = Task("", "", "", view="2ch", spacing=0.5)


def read_tasks(directory, text, encoding="utf-8"):
    (directory / "list.csv").write_bytes(text.encode(encoding))
    return [
        compute_cache_key(task, "")[0]
        for task in list_inputs(directory / "list.csv", directory / "out", DEFAULTS)
    ]


@pytest.mark.parametrize(
    "text",
    [
        "path,study,view,spacing\nsub/a.dcm,007,4ch,0.3x0.15\nb.dcm,,,\n",
        "\ufeffMy loops;;;\r\n;;;\r\nPath;Study;View;Spacing (mm)\r\n"
        "sub\\a.dcm;007;A4C;0,3 x 0,15\r\n;;;\r\nb.dcm\r\n",
        'view\tspacing\tsite\tPATH\tstudy\n4CH\t"0.3, 0.15 mm"\tx\t sub/a.dcm \t007\n\t\t\tb.dcm\t\n',
    ],
)
def test_manifest_parses_spreadsheet_dialects(tmp_path, text):
    assert [task[2:6] for task in read_tasks(tmp_path, text)] == [
        (str(tmp_path / "sub/a.dcm"), "007", "4ch", (0.3, 0.15)),
        (str(tmp_path / "b.dcm"), "", "2ch", 0.5),
    ]


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("a,s,5ch,", "line 2 of the manifest: unknown view"),
        ("a,s,,wide", "spacing must be"),
        ("a,s,,0", "spacing must be"),
        (",s,,", "no path"),
        ("a,1.23E+15,,", "rounded"),
        ("\xe9,s,,", "CSV UTF-8"),
        ("absent,s,,", "No such file"),
        ("empty,s,,", "not a file"),
    ],
)
def test_invalid_line_fails_alone(tmp_path, line, message):
    (tmp_path / "a").touch()
    (tmp_path / "empty").mkdir()
    bad, good = read_tasks(tmp_path, f"path,study,view,spacing\n{line}\na,t,,\n", "cp1252")
    assert message in bad.failure[1]
    assert not good.failure


@given(
    st.lists(st.text("ab,;\"' =\xe9", min_size=1).map(lambda name: f"x{name}y"), max_size=5),
    st.sampled_from(",;\t"),
)
def test_csv_writer_output_round_trips(tmp_path_factory, names, delimiter):
    directory = tmp_path_factory.mktemp("manifest")
    with (directory / "list.csv").open("w", encoding="utf-8", newline="") as file:
        csv.writer(file, delimiter=delimiter).writerows([("study", "path"), *(("s", name) for name in names)])
    assert [task.name for task in list_inputs(directory / "list.csv", directory, DEFAULTS)] == names


@pytest.mark.parametrize(("saved", "listed"), [("\xe9", "e\u0301"), ("e\u0301", "\xe9")])
def test_path_resolves_in_either_unicode_form(tmp_path, saved, listed):
    (tmp_path / saved).touch()
    (task,) = read_tasks(tmp_path, f"path\n{listed}\n")
    assert (tmp_path / saved).samefile(task.path)


def test_repeated_line_is_one_row_and_labels_stay_text(tmp_path, dispatched_tasks, read_table):
    (tmp_path / "a").touch()
    (tmp_path / "list.csv").write_text("path,study,spacing\na,=1,\na,=1,\na,007,0.3x0.2\n")
    et.run_batch(tmp_path / "list.csv", tmp_path / "out")
    assert [row["study"] for row in read_table(tmp_path / "out")] == ["'=1", "007"]
    assert [task.spacing for task in dispatched_tasks] == [None, (0.3, 0.2)]


@pytest.mark.parametrize(
    "text",
    [
        "path,ed,es,pane,sex,height,weight\na,0,12,2,f,165.5,62\n",
        "Path;ED frame;ES_Frame;Pane;Gender;Height (cm);Weight\xa0[kg]\na;0;12,0;2;Female;165,5 cm;62 kg\n",
        "path,ED,ES,pane,SEX,height_cm,weight_kg,bsa\na,0.0,12.0,2.0,F,165.50,62.0,NA\n",
    ],
)
def test_column_spellings_are_equivalent(tmp_path, text):
    (task,) = read_tasks(tmp_path, text)
    demographics, warnings = parse_demographics([task.demographics])
    assert (task.ed, task.es, task.pane, demographics.sex, warnings) == (0, 12, 2, "female", [])
    assert demographics.surface_area == pytest.approx((165.5 * 62 / 3600) ** 0.5)
    assert find_unused_columns(tmp_path / "list.csv") == []


@pytest.mark.parametrize(
    ("lines", "sex", "area", "warning"),
    [
        ([{"sex": "m"}, {"height": "180", "sex": "Male"}, {"weight": "80"}], "male", 2, ""),
        ([{"sex": "U", "bsa": "1,9 m2", "height": "180"}], None, 1.9, ""),
        ([{"sex": "1", "bsa": "2"}], None, 2, "male or female"),
        ([{"sex": "f", "height": "1.80", "weight": "80"}], "female", None, "from 30 to 250 cm"),
        ([{"height": "180", "weight": "176 lb"}], None, None, "number of kg"),
        ([{"height": "180", "weight": "80"}, {"weight": "90"}], None, None, "differ in weight"),
    ],
)
def test_invalid_demographic_cell_affects_only_dependent_values(lines, sex, area, warning):
    demographics, warnings = parse_demographics(lines)
    assert (demographics.sex, demographics.surface_area) == (sex, area)
    assert [warning in text for text in warnings] == [True] * bool(warning)


def test_directory_or_zip_resolves_to_single_loop_or_all_inputs(tmp_path):
    (tmp_path / "frames").mkdir()
    for number in range(9):
        Image.new("L", (16, 16), number).save(tmp_path / f"frames/{number}.png")
    np.save(tmp_path / "loop.npy", np.zeros((3, 16, 16), np.uint8))
    with zipfile.ZipFile(tmp_path / "many.zip", "w") as archive:
        archive.writestr("README", "")
        for name in ("x/a.npy", "x/b.npy"):
            archive.write(tmp_path / "loop.npy", name)
    members = ["many.zip/README", "many.zip/x/a.npy", "many.zip/x/b.npy"]
    listed = read_tasks(tmp_path, "path,study\nframes,1\nmany.zip,2\n")
    assert [(task.name, task.study, task.failure) for task in listed] == [
        ("frames", "1", None),
        *((name, "2", None) for name in members),
    ]
    found = list(list_inputs(tmp_path, tmp_path / "out", DEFAULTS))
    assert [task.name for task in found] == ["frames", "list.csv", "loop.npy", *members]
    assert all(task.path == str(tmp_path / task.name) for task in (*listed, *found))
    before = compute_cache_key(found[0], "")
    Image.new("L", (16, 16)).save(tmp_path / "frames/9.png")
    assert compute_cache_key(found[0], "") != before
