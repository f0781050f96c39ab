import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image, ImageDraw

import echotorch as et
from echotorch.preprocessing.sector import (
    THUMBNAIL_COUNT,
    detect_sectors,
    find_sector,
    sample_thumbnails,
    select_moving_frames,
)
from echotorch_kernels.contours import rasterise


class Search(torch.nn.Module):
    def forward(self, frames, lengths, pane):
        return tuple(
            detect_sectors(
                sample_thumbnails(frames, select_moving_frames(frames, lengths, THUMBNAIL_COUNT)),
                frames.shape[2:],
                pane,
            )
        )


def search_sectors(frames, pane=0):
    loop = torch.from_numpy(frames.copy())[None]
    return [each[0] for each in Search()(loop, torch.tensor([len(frames)]), torch.tensor([pane]))]


def find_sector_mask(frames):
    return rasterise(find_sector(frames).polygon[None], frames.shape[1:])[0].numpy()


@pytest.fixture(scope="module")
def screen():
    """A scanner's screen: a flickering banner with a name, text, a grey bar and a scrolling trace."""
    loop = np.pad(et.simulate("4ch", 1, frames=10).cine.frames, ((0, 0), (50, 60), (70, 40)))
    frames = []
    for index, frame in enumerate(loop):
        image = Image.fromarray(frame.copy())
        draw = ImageDraw.Draw(image)
        draw.rectangle((0, 0, 470, 36), 60 + 9 * (index % 2))
        draw.multiline_text(
            (6, 4), f"DOE, JANE  1961-02-03\n12:00:{index:02}\n\n\nGain 54\nDepth 16\nMI 1.3", 255
        )
        draw.line([(x, 335 + 18 * np.sin((x + 13 * index) / 9) ** 9) for x in range(20, 450)], 200, 2)
        frames.append(np.array(image))
    frames = np.stack(frames)
    frames[:, 60:188, 450:465] = np.arange(128, 256)[:, None]
    return frames, loop.any(axis=0)


@pytest.mark.parametrize("count", [10, 2, 1])
def test_the_sector_is_found_among_overlays(screen, count):
    frames, truth = screen
    inside = find_sector_mask(frames[:count])
    assert (inside & truth).sum() > 0.93 * truth.sum()
    assert (inside & ~truth).sum() < 0.02 * truth.sum()
    assert not inside[:40].any()
    assert find_sector(frames[:count]).moving == (count > 1)


def test_flat_image_has_no_sector():
    assert not find_sector(np.full((3, 64, 64), 90, np.uint8)).found


def test_a_real_banner_stays_outside(shared):
    for name in ("philips-probe-in-air.dcm", "philips-calipers.dcm"):
        assert not find_sector_mask(et.read_cine(shared / "loops/scanners" / name).frames)[:58].any()


@given(noise=st.floats(0, 4), black=st.integers(0, 30), codec=st.sampled_from(["none", "jpeg", "h264"]))
def test_a_noisy_capture_has_the_same_sector(beat, captured, noise, black, codec):
    frames, truth = np.pad(beat, ((0, 0), (24, 0), (0, 0))), np.pad(beat.any(0), ((24, 0), (0, 0)))
    frames[:, 4:16:3, 10:200:3] = 240
    inside = find_sector_mask(captured(frames, noise, black, codec))
    assert (inside & truth).sum() > 0.92 * truth.sum()
    assert (inside & ~truth).sum() < 0.15 * truth.sum()
    assert not inside[:16].any()


def test_noisy_frozen_loop_is_static(beat, captured):
    assert not find_sector(captured(beat[[0] * 12], 3, 16, "none")).moving


@pytest.mark.parametrize("repeats", [2, 3, 6, 12, 24])
def test_no_period_hides_the_motion(beat, repeats):
    frames = torch.from_numpy(np.tile(beat[:, ::4, ::4], (repeats, 1, 1)))[None]
    chosen = select_moving_frames(frames, torch.tensor([12 * repeats]), 12)[0]
    assert (chosen.diff() > 0).all()
    assert len((chosen % 12).unique()) >= 6


@pytest.mark.parametrize("noise", [0, 3])
def test_a_long_freeze_is_passed_over(beat, captured, noise):
    frames = captured(beat[[0] * 100 + [*range(12)] + [11] * 40, ::2, ::2], noise, 12, "none")
    chosen = select_moving_frames(torch.from_numpy(frames)[None], torch.tensor([len(frames)]), 12)
    assert ((chosen >= 100) & (chosen < 112)).sum() >= 11
    assert find_sector(frames).moving


def test_padding_and_neighbours_in_the_batch_change_nothing(beat):
    frames, lengths = torch.from_numpy(np.stack([beat] * 3)), torch.tensor([7, 2, 1])
    assert select_moving_frames(frames, lengths, 12)[1:].tolist() == [[0] * 6 + [1] * 6, [0] * 12]
    together = Search()(frames, lengths, 0 * lengths)
    for index, length in enumerate(lengths):
        assert all(map(torch.equal, search_sectors(beat[:length]), (each[index] for each in together)))


def test_repeated_thumbnails_do_not_count(beat):
    frames = torch.from_numpy(beat)[None]
    once, repeated = (
        detect_sectors(sample_thumbnails(frames, torch.tensor([chosen])), beat.shape[1:]).polygon
        for chosen in ([0, 3, 6], [0, 0, 0, 0, 3, 3, 6, 6])
    )
    assert torch.equal(once, repeated)


@pytest.mark.parametrize("axis", [1, 2])
def test_a_flipped_loop_has_the_flipped_sector(screen, axis):
    frames, _ = screen
    assert (find_sector_mask(np.flip(frames, axis)) != np.flip(find_sector_mask(frames), axis - 1)).sum() < 20


@pytest.mark.parametrize("noise", [0, 3])
@pytest.mark.parametrize(("rows", "columns"), [(1, 2), (2, 1), (2, 2)])
def test_each_of_panes_that_touch_can_be_named(beat, captured, rows, columns, noise):
    used = np.flatnonzero(beat.any((0, 1)))
    pane = beat[..., used[12] : used[-12]]
    frames = captured(np.tile(pane[::2], (1, rows, columns)), noise, 12, "none")
    side = torch.tensor(pane.shape[:0:-1])
    for number in range(rows * columns + 1):
        polygon, _, _, count = search_sectors(frames, number)
        low, high = (polygon / side).aminmax(dim=0)
        assert count == rows * columns
        assert ((high - low > 0.8) & (high - low < 1.05)).all()
        if number:
            assert ((low + high) // 2).tolist() == [*divmod(number - 1, columns)][::-1]


@pytest.mark.parametrize(
    "dark", [np.s_[:, 60:, 160:200], np.s_[..., 170:190], np.s_[:, 110:140], np.s_[:, 70:190, 130:230]]
)
def test_a_sector_with_a_dark_part_is_one_pane(beat, dark):
    frames = beat.copy()
    frames[dark] = 0
    assert search_sectors(frames)[3] == 1
    assert find_sector_mask(frames).sum() > 0.95 * find_sector_mask(beat).sum()


def test_real_screens_with_colour_and_traces_are_one_pane(shared):
    for name in "scanners/ge-a3c-colour.dcm", "scanners/plax-palette-rle.dcm", "clips/apical-off-axis.mp4":
        assert search_sectors(et.read_cine(shared / "loops" / name).frames)[3] == 1


def test_it_exports_for_any_size_and_reads_nothing_back(beat):
    example = torch.from_numpy(np.stack([beat] * 2)), torch.tensor([12, 5]), torch.tensor([0, 1])
    assert Search()(*(each.to("meta") for each in example))[0].shape == (2, 32, 2)
    loops = {0: torch.export.Dim("loops")}
    sizes = loops | {axis: torch.export.Dim(f"axis{axis}") for axis in (1, 2, 3)}
    program = torch.export.export(Search(), example, dynamic_shapes=(sizes, loops, loops)).module()
    other = torch.from_numpy(beat[None, :5, 9:, 30:].copy()), torch.tensor([5]), torch.tensor([0])
    torch.testing.assert_close(program(*other), Search()(*other))
    with torch.autocast("cpu", torch.bfloat16):
        rounded = Search()(*other)
    torch.testing.assert_close(rounded, Search()(*other))
