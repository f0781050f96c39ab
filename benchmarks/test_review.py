"""The review page's latency: the refit after a drag, and a work list of 10,000 loops."""

import json
from dataclasses import replace
from itertools import count
from urllib.request import urlopen

import numpy as np
import pytest
from PIL import Image
from pydicom.data import get_testdata_file

import echotorch as et
from echotorch.batch.job import Outcome, Task
from echotorch.io.decisions import Decision, Decisions
from echotorch.io.fingerprints import Fingerprint
from echotorch.review.opening import open_session
from echotorch.review.worklist import build_batch_worklist
from echotorch.segmentation.reviewed import extract_tracings, make_acceptance
from echotorch.web.review import build_review_routes
from echotorch.web.server import serve_page


@pytest.fixture(scope="module")
def cine():
    return et.read_cine(get_testdata_file("examples_ybr_color.dcm", download=False))


@pytest.mark.parametrize("frames", [60, 240])
def test_refit(time_calls, record_figures, cine, frames, quick, tmp_path):
    """Time a request until its response, including the saved decision. The loop runs forward and backward."""
    large = [Image.fromarray(frame).resize((320, 240) if quick else (800, 600)) for frame in cine.frames]
    np.save(tmp_path / "loop.npy", np.resize(large + large[-2:0:-1], (frames, *np.shape(large[0]))))
    session, revisions = open_session([tmp_path / "loop.npy"], tmp_path, device="cpu"), count()
    before = session.open(0).result
    tracing = extract_tracings(before)[before.contractions[0][0]]

    def submit_drag():
        moved = replace(tracing, endocardium=tracing.endocardium + (revision := next(revisions)) % 2 + 1)
        step = {"revision": revision, "action": "edit", "edits": {"frames": [moved.record()]}}
        with urlopen(f"{urls.page}loops/0", json.dumps(step).encode()) as response:
            return np.abs(
                json.load(response)["contours"]["walls"]["endocardium"][moved.frame] - moved.endocardium
            )

    with serve_page("review.html", build_review_routes(session)) as urls:
        error = time_calls(
            submit_drag, work=f"review, the refit after a drag, {frames} frames of 600 x 800"
        ).max()
    record_figures(error=error, unit="px")
    assert error < 0.1


def test_work_list(time_calls, cine, quick, tmp_path):
    """Time the conversion of a batch's rows to the page's JSON. Every tenth loop is accepted."""
    decisions, loops = Decisions(tmp_path), 100 if quick else 10_000
    accepted = Decision(accepted=make_acceptance(et.load_model(device="cpu").segment(cine), ()))
    values = {"ejection_fraction": 55.0, "ejection_fraction_interval": [48.0, 62.0], "confidence": 0.8}
    rows = [
        (Task("", f"{n}.dcm", f"/scans/{n}.dcm"), Outcome("measured", values=values)) for n in range(loops)
    ]
    for number in range(0, loops, 10):
        decisions.save(Fingerprint(f"{number:064}", 1), accepted, rows[number][0].path)
    response_json = time_calls(
        lambda: json.dumps(build_batch_worklist(rows, decisions).list_rows()),
        3,
        work="review, listing 10,000 loops",
    )
    assert sum(row["sign_off"] == "accepted" for row in json.loads(response_json)) == loops // 10
