"""End-to-end tests of the review page and the live page in Chromium."""

import json
import shutil
from contextlib import ExitStack
from dataclasses import replace

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright
from typer.testing import CliRunner

import echotorch as et
from echotorch.batch.job import Task
from echotorch.cli import app
from echotorch.io.decisions import Decisions
from echotorch.io.dicom_writer import write_dicom
from echotorch.review.session import ReviewSession
from echotorch.review.worklist import LoopStatus, WorkItem, WorkList, build_input_worklist
from echotorch.stream.statistics import Statistics
from echotorch.web.review import build_review_routes
from echotorch.web.server import serve_page
from echotorch.web.stream import serve_live_page

CHROMIUM_FLAGS = (
    "--disable-gpu --disable-quic --no-first-run --disable-background-networking --disable-component-update "
    "--disable-sync"
)
expect.set_options(timeout=30_000)


@pytest.fixture(scope="module")
def browser():
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS.split())


@pytest.fixture
def open_tab(browser):
    """Return a function that opens a URL at 1024 x 768. Script errors and external requests fail the test."""
    errors = []
    with browser.new_context(viewport={"width": 1024, "height": 768}, reduced_motion="reduce") as context:
        context.on("weberror", lambda error: errors.append(error.error))
        context.on(
            "request",
            lambda request: request.url.startswith("http://127.0.0.1:") or errors.append(request.url),
        )

        def open_url(url):
            page = context.new_page()
            page.goto(url)
            return page

        yield open_url
    assert not errors


@pytest.fixture
def loop_path(demo_loop, tmp_path):
    write_dicom(path := tmp_path / "<b>loop.dcm", replace(demo_loop, spacing=(0.8, 0.8)))
    return path


@pytest.fixture
def serve_review(model, tmp_path):
    with ExitStack() as stack:

        def serve_work_list(work):
            session = ReviewSession(work, Decisions(tmp_path / "out" / "decisions"), model, {})
            return stack.enter_context(serve_page("review.html", build_review_routes(session))).page

        yield serve_work_list


def press_keys(page, *keys):
    for key in keys:
        page.keyboard.press(key)
        page.wait_for_selector("body:not(.busy)")


def get_landmark_position(page, wall, index):
    """Return the screen coordinates of landmark ``index`` of ``wall``."""
    box = page.locator(f"circle.{wall}").nth(index).bounding_box()
    return np.array([box["x"] + box["width"] / 2, box["y"] + box["height"] / 2])


def drag_mouse(page, start, shift):
    page.mouse.move(*start)
    page.mouse.down()
    page.mouse.move(*(start + shift), steps=2)
    page.mouse.up()
    page.wait_for_selector("body:not(.busy)")


def open_review_page(open_tab, url):
    page = open_tab(url)
    expect(page.locator("#phase")).to_contain_text("ED")
    page.wait_for_selector("body:not(.busy)")
    return page


def test_dragged_wall_is_refitted_saved_and_applied_by_segment(open_tab, serve_review, loop_path, tmp_path):
    original_bytes, page = (
        loop_path.read_bytes(),
        open_review_page(open_tab, serve_review(build_input_worklist([loop_path], None, None))),
    )
    expect(page.locator("#name")).to_have_text(loop_path.name)
    fraction, start = page.inner_text("#fraction"), get_landmark_position(page, "endocardium", 18)
    drag_mouse(page, start, (-25, 0))
    expect(page.locator("#status")).to_have_text("Edited")
    np.testing.assert_allclose(get_landmark_position(page, "endocardium", 18), start - (25, 0), atol=1)
    edited = page.inner_text("#measures")
    press_keys(page, "z")
    assert (page.inner_text("#status"), page.inner_text("#fraction")) == ("Automatic", fraction)
    press_keys(page, "y")
    assert page.inner_text("#measures") == edited
    press_keys(page, "a")
    expect(page.locator("#count")).to_have_text("1 of 1 done")
    expect(page.locator("#reopen")).to_be_in_viewport()
    CliRunner().invoke(app, ["segment", str(loop_path), "-o", str(tmp_path / "out"), "--device", "cpu"])
    written = json.loads((tmp_path / "out" / "result.json").read_text())
    assert (written["review"], f"{written['ejection_fraction']:.0f}%") == (
        "edited",
        page.inner_text("#fraction"),
    )
    assert f"{written['edv']:.0f} mL" in edited
    assert loop_path.read_bytes() == original_bytes


def test_declined_loop_is_accepted_after_ed_and_es_are_confirmed(open_tab, serve_review, loop_path):
    page = open_review_page(open_tab, serve_review(build_input_worklist([loop_path], "3ch", None)))
    expect(page.locator("#fraction")).to_have_text("Not measured")
    corners = [get_landmark_position(page, "endocardium", index) for index in (0, 12, 24)]
    press_keys(page, "r")
    for corner in corners:
        page.mouse.click(*(corner + 3))
    expect(page.locator("#phase")).to_contain_text("edited")
    np.testing.assert_allclose(get_landmark_position(page, "endocardium", 24), corners[2] + 3, atol=1.5)
    press_keys(page, "a")
    expect(page.locator("#message")).to_contain_text("first correct or confirm its ED and its ES")
    press_keys(page, "s")
    expect(page.locator("#phase")).to_have_text("ES")
    press_keys(page, "c", "a")
    expect(page.locator("#status")).to_have_text("Edited, accepted")
    expect(page.locator("#fraction")).to_contain_text("%")


def test_stale_tab_cannot_overwrite_decision(open_tab, serve_review, loop_path, tmp_path):
    url = serve_review(build_input_worklist([loop_path], None, None))
    first, second = open_review_page(open_tab, url), open_review_page(open_tab, url)
    expect(first.locator("#strain")).to_contain_text("Global longitudinal strain")
    press_keys(first, "x")
    press_keys(second, "a")
    expect(second.locator("#message")).to_contain_text("changed in another window")
    assert (second.inner_text("#status"), second.inner_text("#fraction")) == ("Rejected", "Not measured")
    assert Decisions(tmp_path / "out" / "decisions").find(loop_path).sign_off == "rejected"


def test_large_work_list_is_sorted_searchable_and_virtualised(open_tab, serve_review, loop_path):
    listings = [LoopStatus("measured", "4ch", 50, (45, 55 + number % 5000 / 500)) for number in range(10_000)]
    listings[7:9] = (
        LoopStatus("declined", reasons=["no heart"]),
        LoopStatus("failed", reasons=["it is damaged"]),
    )
    items = [
        WorkItem(Task("", f"loop-{number}", str(loop_path)), "", listing, listing.status == "failed")
        for number, listing in enumerate(listings)
    ]
    page = open_review_page(open_tab, serve_review(WorkList(items)))
    names = page.locator(".row .name").all_inner_texts()
    assert names[:3] == ["loop-7", "loop-4999", "loop-9999"]
    assert len(names) < 20
    press_keys(page, "/", *"damaged", "Enter")
    expect(page.locator("#reasons")).to_have_text("It is damaged")
    assert page.locator(".row .name").all_inner_texts() == ["loop-8"]


def test_live_page_shows_ef_in_viewport_and_keeps_final_state(open_tab, model, demo_loop, monkeypatch):
    monkeypatch.setattr("echotorch.web.stream._LIVE_TIMEOUT_SECONDS", 600)
    frames = np.concatenate([demo_loop.frames, demo_loop.frames[-2:0:-1]])
    statistics = Statistics(30)
    with serve_live_page(statistics, 1.0) as url:
        page = open_tab(url)
        expect(page.locator("#state")).to_have_text("Waiting for frames")
        for played in et.Player(et.Cine(frames), model, rate=30, paced=False):
            snapshot = statistics.add(replace(played, latency=0.004, dropped=int(played.number == 3)))
        expect(page.locator("#frames")).to_have_text("58 fitted, 1 dropped")
        expect(page.locator("#fraction")).to_have_text(f"{snapshot.beats[-1].ejection_fraction:.0f}%")
        expect(page.locator("#fraction")).to_be_in_viewport(ratio=1)
        assert page.inner_text("#latency") == "4.0 ms, slowest 4.0 ms"
    expect(page.locator("#state")).to_have_text("The stream has ended")
    assert page.locator("path.endocardium").first.bounding_box()["height"] > 150
    assert page.locator("path.sizes").bounding_box()["width"] > 50
    assert page.locator("#summary li").all_inner_texts() == statistics.format_summary()
    assert page.locator("#beats tr").count() == len(snapshot.history) > 0
    assert page.inner_text("#fraction") == f"{statistics.compute_median_ejection_fractions()['4ch']:.0f}%"
