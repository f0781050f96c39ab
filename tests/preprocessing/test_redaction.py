import base64
import io
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw, ImageFont
from scipy import ndimage

import echotorch as et
from echotorch.clinical.loop import Loop
from echotorch.preprocessing.redaction import compute_redaction_mask
from echotorch.preprocessing.sector import find_sector
from echotorch.report.html.cine_player import build_cine_player
from echotorch.report.registration import draw_registration
from echotorch.report.strain import render_tracking_frames
from echotorch.report.video.overlay import render_overlay_frames
from echotorch.stream.screen import Screen
from echotorch.stream.statistics import Statistics

captures = st.tuples(st.floats(0, 4), st.integers(0, 30), st.sampled_from(["none", "jpeg", "h264", "mpeg4"]))
positions = st.tuples(st.floats(0, 0.8), st.floats(0, 0.92))


def draw_text(frames, position, size=12, ink=255, when=slice(None)):
    """Frames with a name burnt in at shares (x, y) of them, and the pixels of its letters."""
    height, width = frames.shape[1:]
    cover = Image.new("L", (width, height))
    corner = position[0] * width, position[1] * height
    ImageDraw.Draw(cover).text(corner, "DOE, Jane 1961", 255, ImageFont.load_default(size))
    alpha, frames = np.asarray(cover) / 255, frames.copy()
    frames[when] = frames[when] * (1 - alpha) + ink * alpha
    return frames, alpha > 0.4


def compute_visible_mask(frames):
    return compute_redaction_mask(frames, find_sector(frames).shown)


@given(capture=captures, position=positions, size=st.integers(9, 22), ink=st.sampled_from([0, 200, 255]))
def test_text_is_redacted_at_any_position(beat, captured, capture, position, size, ink):
    frames, letters = draw_text(beat, position, size, ink)
    clear = compute_visible_mask(captured(frames, *capture))
    # Black letters cannot be read on blood or beside the sector, whose edge may keep a part of one.
    assert (clear & letters & (np.abs(beat.mean(0) - ink) > 50)).sum() < letters.sum() / 12
    assert ink == 0 or not clear[ndimage.binary_dilation(letters, iterations=2)].any()
    assert clear.sum() > 0.55 * beat.any(0).sum()


@given(capture=captures, position=positions, count=st.sampled_from([1, 2]), frozen=st.booleans())
def test_text_is_redacted_on_stills_pairs_and_frozen_loops(beat, captured, capture, position, count, frozen):
    frames, letters = draw_text(beat[[0, 0, 0] if frozen else [0, 5][:count]], position)
    assert not compute_visible_mask(captured(frames, *capture))[letters].any()


@pytest.mark.parametrize("when", [slice(0, 1), slice(9, 17), slice(35, 36)])
def test_transient_text_is_redacted(beat, when):
    frames, letters = draw_text(np.tile(beat, (3, 1, 1)), (0.4, 0.5), when=when)
    assert not compute_visible_mask(frames)[letters].any()


def test_text_between_panes_is_redacted(beat, captured):
    frames, letters = draw_text(np.concatenate([beat, beat], 2)[..., 20:-20], (0.43, 0.6))
    assert not compute_visible_mask(captured(frames, 2, 12, "jpeg"))[letters].any()


def test_low_contrast_text_is_redacted():
    speckle = ndimage.gaussian_filter(np.random.default_rng(0).normal(120, 90, (16, 200, 280)), (0, 1, 1))
    frames, letters = draw_text(speckle.clip(0, 255).astype(np.uint8), (0.3, 0.5), 16, 120)
    clear = compute_visible_mask(frames)
    assert not clear[letters].any()
    assert clear.mean() > 0.75


def test_loops_without_text_look_whole(beat, demo_loop, shared):
    paths = [shared / "loops/clips/a4c-normal.mp4", *(shared / "loops/camus").glob("*cycle.nii.gz")]
    for frames in beat, demo_loop.frames, *(et.read_cine(path).frames for path in paths):
        sector = find_sector(frames).shown
        assert (
            compute_redaction_mask(frames, sector).sum()
            > 0.97 * compute_redaction_mask(0 * frames[:1], sector).sum()
        )


def test_every_writer_blanks_text(model, demo_loop):
    """The loop is at most half white, so what is brighter in red, green and blue is the name."""
    frames, letters = draw_text(demo_loop.frames // 2, (0.42, 0.45))
    cine = et.Cine(frames, times=demo_loop.times)
    result = model.segment(et.Cine(demo_loop.frames, times=demo_loop.times))
    address = build_cine_player(Loop(cine, result)).frames[0][0]
    registration = draw_registration(cine, cine, (0, 1), et.register(frames[0], frames[1], iterations=1))
    images = {
        "overlay": next(render_overlay_frames(cine, result))[:560],
        "player": Image.open(io.BytesIO(base64.b64decode(address.partition(",")[2]))).convert("RGB"),
        "registration": np.asarray(registration)[28 : registration.height // 2],
        "tracking": np.asarray(next(render_tracking_frames(cine, et.track(cine, result), [0])))[54:530, :488],
    }
    for name, image in images.items():
        assert 30 < np.asarray(image).min(2).max() < 170, name
    assert not et.cluster(frames[::8]).labels[:, letters].any()
    assert et.cluster(frames[:1], whole_frame=True).labels.all()


def test_a_stream_blanks_text_from_the_frame_that_brings_it(model, demo_loop):
    frames, _ = draw_text(demo_loop.frames // 2, (0.42, 0.45), when=slice(22, None))
    statistics, screen = Statistics(30), Screen(1.0)
    brightest = [
        np.asarray(screen.draw(statistics.add(replace(each, frame=frames[each.number]))))[:512].min(2).max()
        for each in et.Player(demo_loop, model, rate=30, paced=False)
    ]
    assert max(brightest) < 170
    assert min(brightest[20:]) > 30


@pytest.mark.parametrize("noise", [0, 4])
def test_a_still_that_is_all_text_shows_none(captured, noise):
    page = Image.new("L", (320, 240))
    ImageDraw.Draw(page).multiline_text((0, 0), ("DOE,Jane,1961-02-03," * 4 + "\n") * 30, 255, spacing=0)
    whole = np.float32([[0, 0], [320, 0], [320, 240], [0, 240]]) - 0.5
    assert not compute_redaction_mask(captured(np.asarray(page)[None], noise, 12, "jpeg"), whole).any()
