"""A batch's directory, reviewed and run again."""

import json

import numpy as np
import pytest
from typer.testing import CliRunner

import echotorch as et
from echotorch.cli import app
from echotorch.io.decisions import Decision, Decisions, Edits
from echotorch.io.fingerprints import compute_fingerprint
from echotorch.review.opening import open_session
from echotorch.review.session import Action


def test_rerun_applies_review_decisions(demo_loop, tmp_path, in_process_worker, read_table):
    (scans := tmp_path / "scans").mkdir()
    for name, frames in {
        "a": demo_loop.frames,
        "b": demo_loop.frames // 2,
        "c": 0 * demo_loop.frames[:2],
    }.items():
        np.save(scans / f"{name}.npy", frames)
    (scans / "d.dcm").write_bytes(bytes(200))
    et.run_batch(scans, out := tmp_path / "out")
    session = open_session([out], device="cpu")
    rows = sorted(session.work.list_rows(), key=lambda row: row["priority"], reverse=True)
    assert [row["status"] for row in rows] == ["declined", "measured", "measured", "failed"]
    assert all(rows[index]["reasons"] for index in (0, 3))
    session.act(0, 0, Action.REJECT)
    edited = session.act(1, 0, Action.EDIT, Edits(ed=19, es=5))
    session.act(1, 1, Action.ACCEPT)
    # The batch's values of these two are out of date, and are not shown.
    later = open_session([out], device="cpu").work.list_rows()[:2]
    assert [(row["sign_off"], row["ejection_fraction"]) for row in later] == [
        ("rejected", None),
        ("accepted", None),
    ]
    et.run_batch(scans, out)
    rejected, accepted, *_ = read_table(out)
    assert (rejected["review"], rejected["ejection_fraction"], accepted["review"]) == (
        "rejected",
        "",
        "edited",
    )
    assert float(accepted["ejection_fraction"]) == pytest.approx(edited.result.ejection_fraction, abs=0.06)
    rows = open_session([out], device="cpu").work.list_rows()
    assert [(row["status"], row["sign_off"]) for row in rows[:2]] == [
        ("declined", "rejected"),
        ("measured", "accepted"),
    ]


CORRECTIONS = '{"frames": [{"frame": 4, "endocardium": [[168, 140], [172, 62], [203, 141]]}]}'


@pytest.mark.parametrize("corrections_text", [CORRECTIONS, "{"], ids=["valid", "damaged"])
def test_every_command_ignores_corrections_of_rejected_loop(
    demo_loop, model, tmp_path, in_process_worker, read_table, corrections_text
):
    np.save(path := tmp_path / "loop.npy", demo_loop.frames)
    (corrections := tmp_path / "corrections.json").write_text(corrections_text)
    (tmp_path / "list.csv").write_text("path,view,corrections\nloop.npy,4ch,corrections.json\n")
    Decisions(decisions := tmp_path / "decisions").save(
        compute_fingerprint(path), Decision(rejected=True), path
    )
    expected = model.segment(et.Cine(demo_loop.frames), "4ch").endocardium

    arguments = "segment", path, "--view", "4ch", "--corrections", corrections, "--decisions", decisions
    arguments += "-o", tmp_path / "segment", "--device", "cpu"
    CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    result = json.loads((tmp_path / "segment/result.json").read_text())
    assert (result["review"], result["ejection_fraction"]) == ("rejected", None)

    analysis = et.analyze({"4ch": path}, model=model, corrections={"4ch": corrections}, decisions=decisions)
    assert (analysis.stages, analysis.declined[0].reasons) == ((), (et.Reason.REJECTED.sentence,))

    et.run_batch(tmp_path / "list.csv", out := tmp_path / "batch", decisions=decisions, masks=True)
    (row,) = read_table(out)
    assert (row["status"], row["reason_codes"], row["ejection_fraction"]) == ("declined", "rejected", "")

    session = open_session([out], device="cpu")
    reviewed = session.open(0).result
    assert reviewed.reason_codes == (et.Reason.REJECTED,)
    np.testing.assert_allclose(reviewed.endocardium, expected, atol=0.02)
    for directory in tmp_path / "segment", out / row["outputs"]:
        tracings = et.read_contours(directory / "contours.json")
        np.testing.assert_allclose([tracing.endocardium for tracing in tracings], expected, atol=0.02)

    # Reopening the loop applies its corrections again.
    if corrections_text == CORRECTIONS:
        reopened = session.act(0, 1, Action.REOPEN).result
        assert reopened.endocardium[4, 12].tolist() == pytest.approx([172, 62], abs=0.01)
    else:
        with pytest.raises(et.InputError, match=r"corrections\.json"):
            session.act(0, 1, Action.REOPEN)
