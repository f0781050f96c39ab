"""The tables of studies and segments, the workbook and the page."""

import json
import sqlite3
from contextlib import closing
from dataclasses import replace

import nibabel
import numpy as np
import openpyxl
import pytest
from hypothesis import given
from hypothesis import strategies as st

import echotorch as et
from echotorch.batch.columns import build_result_cells, build_study_cells
from echotorch.batch.database import open_database, read_run
from echotorch.batch.job import Outcome, RunSettings, Task
from echotorch.batch.optional_outputs import get_loop_directory
from echotorch.batch.studies import ResultRow, build_biplane_outcome, measure_study_stages
from echotorch.clinical.loop_summary import LoopSummary
from echotorch.io.contours import write_contours
from echotorch.io.decisions import Decision, Decisions, Edits
from echotorch.io.fingerprints import compute_fingerprint
from echotorch.report.measures import GLOBAL_MEASURES, REGIONAL_MEASURES
from echotorch.report.study_json import build_report_document
from echotorch.report.tables import workbook
from echotorch.report.tables.spreadsheets import escape_formula, flatten_intervals
from echotorch.segmentation.reviewed import extract_tracings, make_acceptance


def parse_number(cell):
    return float(cell) if cell else None


def test_study_rows_match_analyze(
    tmp_path, in_process_worker, read_table, biplane_cines, trained_model_path, save_dicom
):
    tags = {
        "a": ("2ch", 1, "Rest"),
        "b": ("4ch", 1, "Rest"),
        "c": ("4ch", 2, "Peak"),
        "d": ("4ch", 3, "Recovery"),
    }
    for name, (view, stage, stage_name) in tags.items():
        cine = replace(biplane_cines[view], frames=biplane_cines[view].frames * (name != "d"))
        save_dicom(
            tmp_path / "in" / name, cine, StageNumber=stage, StageName=stage_name, HeartRate=60 * stage
        )
    lines = "".join(f"in/{name},001,f,165,62,3\n" for name in tags)
    (tmp_path / "list.csv").write_text(f"path,study,sex,height,weight,Site\n{lines}")
    run = et.run_batch(tmp_path / "list.csv", tmp_path / "out", model=trained_model_path)
    assert (run.stages, run.biplane, run.unused_columns) == (2, 1, ("Site",))
    assert "not used: Site" in run.page.read_text()

    analysis = et.analyze(
        tmp_path / "in", model=et.load_model(trained_model_path, "cpu"), sex="f", height=165, weight=62
    )
    *rows, recovery = read_table(tmp_path / "out", "studies.csv")
    segments = read_table(tmp_path / "out", "segments.csv")
    assert (recovery["stage_name"], recovery["status"], recovery["edv"]) == ("Recovery", "declined", "")
    assert recovery["reason_codes"]
    assert all(rows[0][name] for name in ("edv_index", "cardiac_output", "global_longitudinal_strain"))
    for row, stage in zip(rows, build_report_document(analysis)["stages"], strict=True):
        assert (row["study"], row["stage_name"], row["method"]) == ("001", stage["name"], stage["method"])
        expected = flatten_intervals({name: stage[name] for name in GLOBAL_MEASURES})
        assert {name: parse_number(row[name]) for name in expected} == pytest.approx(expected, abs=0.05)
        stage_segments = [each for each in segments if each["stage"] == row["stage"]]
        actual = {
            (each["view"], each["segment"], each["measure"]): parse_number(each["value"])
            for each in stage_segments
        }
        regional = {
            (loop["view"], part["name"], measure): part[measure]
            for loop in stage["loops"]
            for part in loop["segments"]
            for measure in REGIONAL_MEASURES
        }
        assert actual == pytest.approx(regional, abs=0.2)


def test_stills_declared_frames_and_withheld_views(tmp_path, in_process_worker, read_table, model, demo_loop):
    beat = model.segment(et.Cine(demo_loop.frames)).typical_beat
    for phase, frame in (("ED", beat.ed), ("ES", beat.es)):
        still = nibabel.Nifti1Image(demo_loop.frames[frame].T, np.eye(4))
        nibabel.save(still, tmp_path / f"patient0001_4CH_{phase}.nii.gz")
    np.save(tmp_path / "a.npy", demo_loop.frames)
    (tmp_path / "list.csv").write_text(
        "path,view,ed,es\npatient0001_4CH_ED.nii.gz\npatient0001_4CH_ES.nii.gz\n"
        f"a.npy\na.npy,,{beat.ed},{beat.es - 2}\na.npy,,0,999\na.npy,3ch\na.npy,2ch\n"
    )
    et.run_batch(tmp_path / "list.csv", tmp_path / "out", masks=True, reports=True)
    stills, es_still, found, declared, out_of_range, *withheld = read_table(tmp_path / "out")
    two = model.segment(et.Cine(demo_loop.frames[[beat.ed, beat.es]], ed=0, es=1))
    early = model.segment(et.Cine(demo_loop.frames, ed=beat.ed, es=beat.es - 2))
    assert [parse_number(row["ejection_fraction"]) for row in (stills, declared)] == pytest.approx(
        [two.ejection_fraction, early.ejection_fraction], abs=0.05
    )
    assert [(int(row["ed"]), int(row["es"])) for row in (found, declared)] == [
        (beat.ed, beat.es),
        (beat.ed, beat.es - 2),
    ]
    assert (es_still["kind"], out_of_range["status"]) == ("other", "failed")
    assert [(row["status"], row["ejection_fraction"]) for row in withheld] == [("declined", "")] * 2
    for row in (stills, found, *withheld):
        stages = json.loads((tmp_path / "out" / row["outputs"] / "report.json").read_text())["stages"]
        assert any(stage["ejection_fraction"] for stage in stages) == (row["status"] == "measured")


def test_decisions_reach_every_table(tmp_path, in_process_worker, read_table, model, demo_loop):
    names, out = ["accepted", "rejected", "edited", "corrected", "damaged", "untouched"], tmp_path / "out"
    for index, name in enumerate(names):
        np.savez(tmp_path / f"{name}.npz", frames=demo_loop.frames, unused=index)
    fitted = model.segment(et.Cine(demo_loop.frames))
    ed, es = fitted.contractions[0]
    drawn = fitted.endocardium.copy()
    drawn[es] = 0.9 * drawn[es] + 0.1 * drawn[es].mean(0)
    drawn = replace(fitted, endocardium=drawn)
    write_contours(tmp_path / "drawn.json", [extract_tracings(drawn)[es]])
    lines = "".join(f"{name}.npz,{name},{'drawn.json' * (name == 'corrected')}\n" for name in names)
    (tmp_path / "list.csv").write_text(f"path,study,corrections\n{lines}untouched.npz,accepted\n")
    et.run_batch(tmp_path / "list.csv", out)

    directory, files = Decisions(out / "decisions"), {}
    for name, decision in {
        "accepted": Decision(accepted=make_acceptance(drawn, ())),
        "rejected": Decision(rejected=True),
        "edited": Decision(Edits(ed=ed, es=es - 2)),
        "damaged": Decision(rejected=True),
    }.items():
        directory.save(content := compute_fingerprint(path := tmp_path / f"{name}.npz"), decision, path)
        files[name] = directory.get_path(content)
    files["damaged"].write_text("{")
    run = et.run_batch(tmp_path / "list.csv", out)
    assert run.reused == 3
    early = model.segment(et.Cine(demo_loop.frames), ed=ed, es=es - 2)
    rows = read_table(out, "studies.csv")
    assert [row["review"] for row in rows] == ["accepted", "rejected", "edited", "edited", "", "automatic"]
    corrected = model.segment(et.Cine(demo_loop.frames), corrections=[extract_tracings(drawn)[es]])
    expected = [drawn, None, early, corrected, None, fitted]
    assert [parse_number(row["ejection_fraction"]) for row in rows] == pytest.approx(
        [result and result.ejection_fraction for result in expected], abs=0.5
    )
    assert min(drawn.ejection_fraction, corrected.ejection_fraction) > fitted.ejection_fraction + 1
    assert (rows[1]["reason_codes"], rows[4]["reason_codes"]) == ("rejected", "cannot_be_applied")
    segments = {row["study"]: row["review"] for row in read_table(out, "segments.csv")}
    assert segments == {row["study"]: row["review"] for row in rows if row["ejection_fraction"]}
    assert "accepted.npz" not in run.page.read_text()
    settings, inputs = read_run(out)
    assert [outcome.values.get("revision") for _, outcome in inputs] == [1, None, 1, 1, None, None, None]
    assert (settings.model_path, settings.options["warp"]) == (None, "motion")
    assert [(task.name, outcome.review) for task, outcome in inputs] == [
        (row["path"], row["review"]) for row in read_table(out) if row["path"]
    ]


def test_each_line_uses_its_pane_and_its_decision(tmp_path, in_process_worker, read_table, model, demo_loop):
    frames = np.concatenate([demo_loop.frames, demo_loop.frames[::-1]], axis=2)
    np.save(path := tmp_path / "dual.npy", frames)
    (tmp_path / "list.csv").write_text("path,pane\ndual.npy,1\ndual.npy,2\ndual.npy,4\ndual.npy\n")
    et.run_batch(tmp_path / "list.csv", out := tmp_path / "out")
    *panes, absent, unnamed = read_table(out)
    beats = [model.segment(et.Cine(frames), pane=pane).typical_beat for pane in (1, 2)]
    assert [int(row["es"]) for row in panes] == [beat.es for beat in beats] != [beats[0].es] * 2
    assert (absent["reason_codes"], unnamed["reason_codes"]) == ("cannot_be_applied", "several_panes")
    Decisions(out / "decisions").save(compute_fingerprint(path), Decision(Edits(pane=2), rejected=True), path)
    et.run_batch(tmp_path / "list.csv", out)
    assert [row["review"] for row in read_table(out)[:2]] == ["automatic", "rejected"]


@pytest.mark.parametrize(
    ("widths", "expected"),
    [((28, 30), ("measured", pytest.approx(47.5), "")), ((20, 39), ("declined", None, "views_disagree"))],
)
def test_disagreeing_views_are_declined_in_both_tables(widths, expected):
    """Cylinders 40 wide at ED, and of these widths at ES."""
    rows = []
    for view, empty in zip(("2ch", "4ch"), widths, strict=True):
        summary = LoopSummary(
            view, is_apical=True, diameters=[[40] * 20, [empty] * 20], axis_lengths=[80, 80]
        )
        outcome = Outcome("measured", view=view, values={"confidence": 1}, summary=summary)
        rows.append(ResultRow(len(rows), Task("", "", ""), "s", outcome))
    (stage,) = measure_study_stages(rows)
    for cells in (
        build_study_cells(1, stage),
        build_result_cells(rows[0]._replace(outcome=build_biplane_outcome(stage)[0])),
    ):
        assert (cells["status"], cells.get("ejection_fraction"), cells["reason_codes"]) == expected


def test_directory_defines_study_only_on_request(tmp_path, dispatched_tasks, read_table):
    for name in ("001/a.mp4", "001/b.mp4", "site/002/a.mp4"):
        (tmp_path / "in" / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / "in" / name).touch()
    for is_requested, expected in ((False, ["auto-1", "auto-2", "auto-3"]), (True, ["001", "site/002"])):
        et.run_batch(tmp_path / "in", tmp_path / "out", study_folders=is_requested)
        assert [row["study"] for row in read_table(tmp_path / "out", "studies.csv")] == expected
    assert len(dispatched_tasks) == 3


def test_study_labels_are_exact_and_not_formulas(tmp_path, dispatched_tasks, read_table):
    labels = ["001", "1-2", "TRUE", "-5", "P\xa01", "<r>&</r>", "=1+1", "-A1", "@x"]
    (tmp_path / "a").write_text("abc")
    lines = "".join(f"a,{label}\n" for label in (*labels, "P 1"))
    (tmp_path / "list.csv").write_text(f"path,study\n{lines}", encoding="utf-8")
    et.run_batch(tmp_path / "list.csv", tmp_path / "out")
    written = [row["study"] for row in read_table(tmp_path / "out", "studies.csv")]
    assert written == [*labels[:6], *(f"'{label}" for label in labels[6:])]
    book = openpyxl.load_workbook(tmp_path / "out/studies.xlsx")
    header, *rows = book["studies"].rows
    assert [(row[0].value, row[0].data_type) for row in rows] == [(label, "s") for label in labels]
    assert rows[0][[cell.value for cell in header].index("ejection_fraction")].value == 3
    assert not [file.name for file in (tmp_path / "out").glob(".*")]


@given(st.sampled_from(["", " ", "\t", "\r", "\n"]), st.sampled_from("=+-@"), st.text(max_size=5))
def test_csv_escapes_formula_prefixes(space, sign, rest):
    assert escape_formula(f"{space}{sign}{rest}(") == f"'{space}{sign}{rest}("


def test_full_sheet_continues_in_new_sheet(tmp_path, monkeypatch):
    monkeypatch.setattr(workbook, "_MAX_ROW_COUNT", 3)
    with workbook.open_workbook(tmp_path / "a.xlsx") as book:
        sheet = workbook.Sheet(book, "rows", ["n"])
        for value in range(3):
            sheet.add([value])
    assert {sheet.title: list(sheet.values) for sheet in openpyxl.load_workbook(tmp_path / "a.xlsx")} == {
        "rows": [("n",), (0,), (1,)],
        "rows 2": [("n",), (2,)],
    }


def test_summary_page_lists_failures_and_keeps_links(tmp_path, dispatched_tasks, read_table):
    (root := tmp_path / "in").mkdir()
    for name in ("a.dcm", "it-fails.dcm"):
        (root / name).touch()
    et.run_batch(root, tmp_path / "out")
    (directory := tmp_path / "out" / get_loop_directory(dispatched_tasks[0].key)).mkdir(parents=True)
    (directory / "report.html").touch()
    page = et.run_batch(root, tmp_path / "out").page.read_text()
    assert f'href="{get_loop_directory(dispatched_tasks[0].key)}/report.html"' in page
    assert "it-fails.dcm" in page.partition('id="failed"')[2]
    assert [row["outputs"] for row in read_table(tmp_path / "out")] == [
        get_loop_directory(dispatched_tasks[0].key),
        "",
    ]
    assert [row["status"] for row in read_table(tmp_path / "out", "studies.csv")] == ["measured", "failed"]


# As release 0.1.0 wrote them, with whether each was fitted.
VERSION_1 = {
    "a.dcm": (1, '"measured", "", "loop", "4ch", 59.1, 126.0, 51.5, null, 1, 72.0, 69, 0.8, "one | two"'),
    "b.dcm": (1, f'"declined", "the contours cross", "loop", "2ch", {"null, " * 4}0, null, 9, 0.1, ""'),
    "c.dcm": (0, f'"failed", "the file is empty", "loop", {"null, " * 9}""'),
    "d.txt": (0, f'"declined", "it is not an image", "other", {"null, " * 9}""'),
}


def test_version_1_database_migrates_and_resumes(tmp_path, dispatched_tasks, read_table):
    (root := tmp_path / "in").mkdir()
    for name in VERSION_1:
        (root / name).touch()
    et.run_batch(root, out := tmp_path / "out")
    tasks = list(dispatched_tasks)
    with closing(sqlite3.connect(out / "batch.sqlite")) as database, database:
        keyed_tasks = [
            *zip(tasks, (row[0] for row in database.execute("SELECT stamp FROM inputs")), strict=True)
        ]
        database.executescript("DROP TABLE inputs; DROP TABLE settings; PRAGMA user_version = 1")
        for task, (fitted, prefix) in zip(tasks, VERSION_1.values(), strict=True):
            text = f'[{prefix}, false, "", null, [true, true, 0.8], null]'
            database.execute(
                "UPDATE results SET fitted = ?, outcome = ? WHERE key = ?", (fitted, text, task.key)
            )

    with pytest.raises(et.InputError, match="run the batch again"):
        read_run(out)
    # That release wrote no studies.csv, so one beside its database is the user's.
    with pytest.raises(et.OutputError, match=r"studies\.csv: is not from a batch run"):
        et.run_batch(root, out)
    for name in ("studies.csv", "segments.csv", "studies.xlsx"):
        (out / name).unlink()
    with open_database(out) as database:
        database.register_inputs(keyed_tasks, RunSettings(None, {}, False))
        measured, declined, failed, _ = (outcome for *_, outcome in database.iter_rows())
    sizes = {"ejection_fraction": 59.1, "edv": 126, "esv": 51.5, "beats": 1, "heart_rate": 72}
    assert (measured.values, measured.notes) == (sizes | {"frames": 69, "confidence": 0.8}, ["one", "two"])
    assert (declined.reason_codes, failed.reasons) == (["contours_cross"], ["the file is empty"])

    dispatched_tasks.clear()
    assert et.run_batch(root, out).reused == 1
    assert [task.name for task in dispatched_tasks] == ["a.dcm", "b.dcm", "c.dcm"]
    assert [(row["kind"], row["reason"], row["reason_codes"]) for row in read_table(out)[3:]] == [
        ("other", "it is not an image", "not_a_loop"),
    ]
