import numpy as np
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from echotorch.core.cine import Cine
from echotorch.core.grey import (
    convert_palette_to_grey,
    convert_rgb_to_grey,
    convert_ycbcr_to_grey,
    expand_to_full_range,
)


def test_full_range_matches_formula_for_every_level():
    levels = np.arange(256)
    assert_array_equal(
        expand_to_full_range(levels.astype(np.uint8)), np.rint((levels - 16) * 255 / 219).clip(0, 255)
    )


@given(st.integers(0, 1000), st.integers(0, 12))
def test_flow_is_set_to_15th_percentile_of_other_pixels(seed, tint):
    luma = np.random.default_rng(seed).integers(0, 256, (30, 41), np.uint8)
    cb, jet = np.full_like(luma, 128 - tint), np.zeros(luma.shape, bool)
    jet[5:13, 7:30] = True
    cr = np.where(jet, 250, 128).astype(np.uint8)
    tissue_levels = luma[::4, ::4][~jet[::4, ::4] & (luma[::4, ::4] > 4)]
    expected = np.where(jet, int(np.percentile(tissue_levels, 15) + 1e-9), luma)
    assert_array_equal(convert_ycbcr_to_grey((luma, cb, cr)), expected)


@given(st.integers(0, 1000), st.integers(0, 16))
def test_palette_conversion_matches_rgb_conversion(seed, rows):
    rng = np.random.default_rng(seed)
    palette = np.r_[np.arange(200).repeat(3).reshape(-1, 3), rng.integers(0, 256, (56, 3))].astype(np.uint8)
    frame = rng.integers(0, 200, (16, 20))
    frame[:rows, 3:9] = rng.integers(200, 256, (rows, 6))
    assert_array_equal(convert_palette_to_grey(frame, palette), convert_rgb_to_grey(palette[frame]))


def test_flow_map_holds_fraction_of_frames():
    frames = np.full((4, 18, 30, 3), 90, np.uint8)
    assert Cine(frames).flow is None
    frames[0, 4:8, 8:16] = (220, 40, 20)
    expected = np.zeros((5, 8))
    expected[1, 2:4] = 0.25
    assert_allclose(Cine(frames).flow, expected)
