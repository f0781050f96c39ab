import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from echotorch.core.cine import Cine
from echotorch.core.errors import InputError

RAMP = np.arange(2 * 8 * 16, dtype=np.uint8).reshape(2, 8, 16)


def test_uint8_frames_are_not_copied():
    assert Cine(RAMP).frames is RAMP


@pytest.mark.parametrize(
    "frames",
    [
        RAMP.tolist(),
        RAMP.astype(np.float32),
        RAMP.astype(np.int16),
        RAMP / 255,
        RAMP / 127.5 - 1,
        RAMP.astype(np.uint16) * 257,
        (RAMP.astype(np.uint16) * 257).astype(">u2"),
        RAMP.astype(np.uint16) * 257 >> 4,
        RAMP[..., None],
        RAMP[:, None],
        np.stack([RAMP] * 3, -1),
        np.stack([RAMP] * 3, 1),
        np.stack([RAMP] * 3 + [0 * RAMP], -1),
        torch.tensor(RAMP),
        torch.tensor(RAMP, dtype=torch.bfloat16, requires_grad=True),
    ],
)
def test_all_array_types_give_same_levels(frames):
    np.testing.assert_array_equal(Cine(frames).frames, RAMP, strict=True)


def test_dark_float_frame_is_not_rescaled():
    np.testing.assert_array_equal(Cine(RAMP[0].astype(float)).frames, RAMP[:1], strict=True)


@pytest.mark.parametrize("tint", [(1, 0.87, 0.7), (0.75, 0.85, 1), (1, 0.7, 0.3)])
def test_tint_becomes_luma_and_flow_becomes_blood_level(tint):
    image = (np.random.default_rng(0).integers(0, 256, (64, 64, 1)) * tint).astype(np.uint8)
    luma = np.asarray(Image.fromarray(image).convert("L"))
    np.testing.assert_allclose(Cine(image).frames[0].astype(int), luma, atol=1)
    if min(tint) > 0.5:
        image[:8, :8], image[:8, 8:16] = (255, 40, 0), (0, 90, 255)
        np.testing.assert_allclose(Cine(image).frames[0, :8, :16], np.percentile(luma, 15), atol=8)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"frames": np.where(RAMP == 9, np.nan, RAMP)}, "NaN"),
        ({"frames": np.where(RAMP == 9, np.inf, RAMP)}, "infinite"),
        ({"frames": RAMP[:0]}, "empty"),
        ({"frames": RAMP[:, :4]}, "too small"),
        ({"frames": RAMP.ravel()}, "must be"),
        ({"frames": [RAMP[0], RAMP[1, 1:]]}, "same size"),
        ({"frames": "loop.dcm"}, "real numbers"),
        ({"frames": RAMP * 1j}, "real numbers"),
        ({"frames": np.broadcast_to(0.0, (1, 8193, 8))}, "limit"),
        ({"frames": np.broadcast_to(np.uint8(0), (20_001, 8, 8))}, "limit"),
        ({"frames": np.broadcast_to(np.uint8(0), (65, 8192, 8192))}, "limit"),
        ({"spacing": 0}, "positive"),
        ({"spacing": (0.3, -0.3)}, "positive"),
        ({"spacing": (1, 2, 3)}, "spacing"),
        ({"spacing": np.nan}, "finite"),
        ({"spacing": "wide"}, "numeric"),
        ({"aspect": 0}, "aspect"),
        ({"times": [0]}, "1 times for 2 frames"),
        ({"times": [1, 1]}, "increase"),
        ({"ed": 0}, "both"),
        ({"ed": 1, "es": 1}, "different"),
        ({"ed": 0, "es": 2}, "from 0 to 1"),
        ({"ed": -1, "es": 0}, "from 0 to 1"),
        ({"ed": 0.5, "es": 1}, "whole"),
    ],
)
def test_invalid_arguments_raise_input_error(arguments, message):
    with pytest.raises(InputError, match=message):
        Cine(**{"frames": RAMP} | arguments)


def test_spacing_and_aspect_are_consistent():
    assert Cine(RAMP, 0.5).spacing == (0.5, 0.5)
    assert Cine(RAMP, 0.5, aspect=1.5).spacing == (0.5, 0.75)
    assert Cine(RAMP, [0.5, 0.25], aspect=3).aspect == 0.5


@given(st.floats(-100, 100))
def test_times_are_relative_to_first_frame(start):
    cine = Cine(RAMP, times=[start, start + 0.02], r_waves=[start + 0.5])
    np.testing.assert_allclose([*cine.times, *cine.r_waves], [0, 0.02, 0.5], atol=1e-9)
