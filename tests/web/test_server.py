"""The server's responses and access control."""

import json
from contextlib import closing
from dataclasses import replace
from http.client import HTTPConnection
from io import BytesIO
from urllib.parse import urlsplit

import numpy as np
import pytest
from PIL import Image

import echotorch as et
from echotorch.io.decisions import Decisions
from echotorch.io.dicom_writer import write_dicom
from echotorch.review.session import ReviewSession
from echotorch.review.worklist import build_input_worklist
from echotorch.stream.statistics import Statistics
from echotorch.web import stream
from echotorch.web.review import build_review_routes
from echotorch.web.server import serve_page


def send_request(url, path="", body=None, **headers):
    parts = urlsplit(url)
    with closing(HTTPConnection(parts.netloc, timeout=60)) as connection:
        connection.request("GET" if body is None else "POST", parts.path + path, body, headers)
        response = connection.getresponse()
        return response.status, response.read()


@pytest.fixture(scope="module")
def review_server(model, demo_loop, tmp_path_factory):
    """Serve a dim loop with a white banner outside its sector. Yield the URLs and the decision directory."""
    directory, frames = tmp_path_factory.mktemp("served"), demo_loop.frames // 2
    frames[:, 24:40, 95:130] = 255
    write_dicom(directory / "loop.dcm", replace(demo_loop, frames=frames))
    work = build_input_worklist([directory / "loop.dcm"], None, None)
    with serve_page(
        "review.html", build_review_routes(ReviewSession(work, Decisions(directory / "decisions"), model, {}))
    ) as urls:
        yield urls, directory / "decisions"


def test_requests_need_token_local_host_and_same_origin(review_server):
    urls, decisions = review_server
    parts, step = urlsplit(urls.page), json.dumps({"revision": 0, "action": "reject"})
    root_url = f"http://{parts.netloc}/"
    assert parts.hostname == "127.0.0.1"
    assert [
        send_request(root_url, path)[0] for path in ("", "list/0", f"{parts.path[1:-2]}/list/0", "%C3%A9/")
    ] == [403] * 4
    assert send_request(urls.page, "list/0", Host=f"elsewhere.test:{parts.port}")[0] == 400
    for origin in ("http://elsewhere.test", "null", "http://127.0.0.1:1"):
        assert send_request(urls.page, "loops/0", step, Origin=origin)[0] == 403
    assert not decisions.exists()
    assert send_request(urls.page, "list/0", Origin=root_url[:-1])[0] == 200
    assert [send_request(urls.launch)[0] for _ in range(2)] == [307, 403]
    with pytest.raises(et.OutputError, match=f"port {parts.port}"), serve_page("review.html", [], parts.port):
        pass


def test_only_static_files_are_served_and_invalid_steps_are_not_saved(review_server):
    urls, decisions = review_server
    paths = (
        "static/player.js",
        "static/../server.py",
        "static/%2e%2e/server.py",
        "loops/1",
        "loops/0/frames/30",
    )
    assert [send_request(urls.page, path)[0] for path in paths] == [200, 404, 404, 422, 422]
    out_of_bounds_edits = {"frames": [{"frame": 0, "endocardium": [[0, 0], [9e5, 0], [0, 9e5]]}]}
    for body, expected_message in [
        ("[1", "needs a revision"),
        (
            json.dumps({"revision": 0, "action": "edit", "edits": out_of_bounds_edits}),
            "far outside the 320 x 240 image",
        ),
        (json.dumps({"revision": 0, "action": "edit", "edits": {"pane": 2}}), "there is no pane 2"),
    ]:
        status, response = send_request(urls.page, "loops/0", body)
        assert (status, expected_message in json.loads(response)["error"]) == (422, True)
    assert not decisions.exists()


def test_no_pixel_outside_the_sector_is_served(review_server):
    image = np.asarray(Image.open(BytesIO(send_request(review_server[0].page, "loops/0/frames/3")[1])))
    assert 60 < image.max() < 150


def test_render_throttle_backs_off_on_dropped_frames_and_recovers():
    throttle, intervals = stream.RenderThrottle(), []
    for second in range(300):  # at 50 frames a second, two in a row are dropped at first, and later one
        throttle.update(
            second + np.delete(np.arange(50), [7, 8] if second < 6 else [7]) / 50, render_seconds=0.002
        )
        intervals.append(throttle.interval_seconds)
    assert intervals[0] < intervals[1] < intervals[5] == max(intervals) >= 1
    assert intervals[-1] == pytest.approx(1 / 30)
    throttle.update(np.array([300.0]), render_seconds=0.1)
    assert throttle.interval_seconds >= 0.4


def test_timed_out_source_is_not_shown_as_live(model, demo_loop, monkeypatch):
    statistics = Statistics(30)
    statistics.add(next(iter(et.Player(demo_loop, model, paced=False))))
    monkeypatch.setattr(stream, "_LIVE_TIMEOUT_SECONDS", 0)
    state = json.loads(stream.LiveView(statistics, 1.0).get_state(None).body)
    assert state == {"state": "Waiting for frames", "beats": []}
