import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from echotorch.core.cine import Cine
from echotorch.segmentation.quality.calibration import resolve_calibration

FRAMES = np.zeros((1, 200, 200), np.uint8)


def make_ellipse(length=100, width=55, tilt=0.0):
    """A beating cavity about (100, 100), with these sides in pixels at its largest."""
    angles = np.linspace(0, 2 * np.pi, 24, endpoint=False)
    points = (width * np.cos(angles) + 1j * length * np.sin(angles)) / 2 * np.exp(1j * tilt)
    return 100 + np.array([1, 1, 0.9, 0.7])[:, None, None] * np.stack([points.real, points.imag], -1)


@given(st.floats(1.8, 12), st.floats(-1, 1))
def test_every_human_heart_passes_and_none_at_ten_times_or_a_tenth(centimetres, tilt):
    size, cavity = centimetres / 10, make_ellipse(tilt=tilt)
    assert resolve_calibration(Cine(FRAMES, size), cavity) == ((size, size), None)
    for wrong in (10 * size, size / 10):
        spacing, note = resolve_calibration(Cine(FRAMES, wrong), cavity)
        assert spacing is None
        assert "no heart is that size" in note


def test_one_wrong_axis_is_enough():
    assert resolve_calibration(Cine(FRAMES, (0.08, 0.8)), make_ellipse()).spacing is None


def test_a_mouse_needs_saying_so():
    assert "small animal" in resolve_calibration(Cine(FRAMES, 0.07), make_ellipse()).note
    assert resolve_calibration(Cine(FRAMES, 0.07, small_animal=True), make_ellipse()).spacing == (0.07, 0.07)
    assert resolve_calibration(Cine(FRAMES, 7, small_animal=True), make_ellipse()).spacing is None


@pytest.mark.parametrize(("diameter", "kept"), [(10, True), (85, True), (5, False), (130, False)])
def test_a_short_axis_shows_only_a_width(diameter, kept):
    assert (
        bool(resolve_calibration(Cine(FRAMES, diameter / 100), make_ellipse(100, 100), True).spacing) == kept
    )


@pytest.mark.parametrize(
    ("regions", "kept"),
    [([(0, 0, 30, 30)], False), ([(0, 0, 199, 100)], False), ([(0, 0, 30, 30), (70, 45, 130, 199)], True)],
)
def test_a_region_must_hold_the_ventricle(regions, kept):
    spacing, note = resolve_calibration(Cine(FRAMES, 0.8, regions=tuple(regions)), make_ellipse())
    assert spacing == ((0.8, 0.8) if kept else None)
    assert kept or "does not hold" in note
