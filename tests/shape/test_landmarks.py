import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from scipy.interpolate import CubicSpline

from echotorch import InputError
from echotorch.core.landmark_layout import LandmarkLayout, join_atrium
from echotorch.shape.landmarks import contour_landmarks, extract_atrial_landmarks, extract_mask_landmarks
from echotorch.shape.outline import (
    VERTICES_PER_INTERVAL,
    is_anatomical,
    outline,
    rasterise_labels,
    reverse_landmark_order,
)


def make_ventricle_mask(aspect=1.0, angle=0.0):
    """Half ellipses about (100, 150): the cavity 30 x 100, and the wall 12 thick."""
    y, x = np.mgrid[: round(200 / aspect), :200].astype(float)
    x, y = x - 100, y * aspect - 150
    x, y = x * np.cos(angle) + y * np.sin(angle), y * np.cos(angle) - x * np.sin(angle)
    return ((2 * (np.hypot(x / 42, y / 112) < 1) - (np.hypot(x / 30, y / 100) < 1)) * (y < 0.5)).astype(
        np.uint8
    )


@pytest.mark.parametrize("closed", [False, True])
def test_outline_matches_scipy(closed):
    points = np.random.default_rng(0).random((9, 2))
    knots = np.concatenate([points, points[:closed]])
    spline = CubicSpline(np.arange(len(knots)), knots, bc_type="periodic" if closed else "natural")
    curve = outline(torch.from_numpy(points), closed)
    np.testing.assert_allclose(curve, spline(np.arange(len(curve)) / VERTICES_PER_INTERVAL), atol=1e-12)


@given(st.floats(-0.6, 0.6), st.sampled_from([0.5, 1.0, 1.3]))
def test_landmarks_match_hinges_and_apex(angle, aspect):
    shape = extract_mask_landmarks(make_ventricle_mask(aspect, angle), "4ch", aspect)
    upright = (shape - (100, 150)) @ np.array(
        [[np.cos(angle), -np.sin(angle)], [np.sin(angle), np.cos(angle)]]
    )
    expected = [(-30, 0.5), (0, -100), (30, 0.5), (-42, 0.5), (0, -112), (42, 0.5)]
    np.testing.assert_allclose(upright[[0, 12, 24, 25, 37, 49]], expected, atol=2)
    steps = np.linalg.norm(np.diff(shape[:13], axis=0), axis=1)
    assert steps.std() < 0.03 * steps.mean()


def test_mask_round_trip_ignores_holes_islands_and_atrium():
    clean = make_ventricle_mask()
    messy = clean.copy()
    messy[100:104, 98:102], messy[5:9, 5:9], messy[190:, :4], messy[151:190, 80:120] = 0, 1, 2, 3
    shape = extract_mask_landmarks(messy, "2ch")
    np.testing.assert_allclose(shape, extract_mask_landmarks(clean, "2ch"), atol=1e-6)
    redrawn = rasterise_labels(torch.from_numpy(shape)[None], False, clean.shape)[0].numpy()
    assert (redrawn != clean).sum() < 0.02 * (clean > 0).sum()


def test_a_ring_starts_on_the_left_and_runs_clockwise():
    radius = np.hypot(*(np.mgrid[:100, :100] - 50))
    shape = extract_mask_landmarks((2 * (radius < 40) - (radius < 25)).astype(np.uint8), "sax")
    angles = np.pi + np.arange(15) * 2 * np.pi / 15
    circle = np.stack([np.cos(angles), np.sin(angles)], axis=1)
    np.testing.assert_allclose(shape, 50 + np.concatenate([25 * circle, 40 * circle]), atol=0.7)


def test_landmarks_are_invariant_to_direction_and_repeated_points():
    angles = np.pi * np.array([0, 0.1, 0.15, 0.3, 0.3, 0.42, 0.5, 0.6, 0.75, 0.9, 1])
    traced = np.stack([-30 * np.cos(angles), -60 * np.sin(angles)], axis=1)
    landmarks = contour_landmarks(traced, "4ch")
    np.testing.assert_allclose(np.hypot(*(landmarks / (30, 60)).T), 1, atol=0.01)
    np.testing.assert_allclose(contour_landmarks(traced[::-1], "4ch"), landmarks, atol=1e-9)


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (0 * make_ventricle_mask(), "no cavity"),
        (make_ventricle_mask() % 2, "no myocardium"),
        (np.pad(make_ventricle_mask()[90:110, 90:110], 9, constant_values=2), "encloses"),
    ],
)
def test_invalid_masks_raise(mask, cause):
    with pytest.raises(InputError, match=cause):
        extract_mask_landmarks(mask, "4ch")


def test_is_anatomical_detects_crossing_contours():
    shape = torch.from_numpy(extract_mask_landmarks(make_ventricle_mask(), "4ch"))
    crossed, pierced = shape.clone(), shape.clone()
    crossed[4, 0], pierced[6, 0] = shape[20, 0] + 5, shape[31, 0] - 5
    assert is_anatomical(torch.stack([shape, crossed, pierced]), False).tolist() == [True, False, False]


def test_reversed_ring_keeps_first_landmark():
    shape = torch.arange(6)[:, None]
    assert reverse_landmark_order(shape, False).flatten().tolist() == [2, 1, 0, 5, 4, 3]
    assert reverse_landmark_order(shape, True).flatten().tolist() == [0, 2, 1, 3, 5, 4]


@pytest.mark.parametrize("centre", [(30, 20), (2, 3), (58, 39), (-40, 20), (30, 90)])
def test_masks_of_rings_within_across_and_beyond_the_frame(centre):
    angle = torch.arange(24) * torch.pi / 12
    ring = torch.stack([angle.cos(), angle.sin()], 1)
    shapes = torch.cat([6.5 * ring, 10.6 * ring]).expand(17, -1, -1) + torch.tensor(centre)
    y, x = np.mgrid[:40, :60]
    radius = np.hypot(x - centre[0], y - centre[1])
    assert (rasterise_labels(shapes, True, (40, 60)).numpy() == 2 * (radius < 10.6) - (radius < 6.5)).all()


@given(st.floats(25, 45), st.sampled_from([0.5, 1.0]))
def test_atrium_landmarks_span_hinges_and_reproduce_mask(depth, aspect):
    mask, (y, x) = make_ventricle_mask(aspect), np.mgrid[: round(200 / aspect), :200]
    mask[(np.hypot((x - 100) / 30, (y * aspect - 150) / depth) < 1) & (mask == 0)] = 3
    shape = extract_mask_landmarks(mask, "4ch", aspect)
    atrium = extract_atrial_landmarks(mask, shape[:25], aspect)
    np.testing.assert_allclose(atrium[[0, 12, 24]], [shape[0], (100, 150 + depth), shape[24]], atol=1.5)
    whole = join_atrium(torch.from_numpy(shape), torch.from_numpy(atrium))
    np.testing.assert_allclose(LandmarkLayout(25, has_atrium=True).get_atrium(whole), atrium)
    walls, atria = (torch.from_numpy(points / (1, aspect))[None] for points in (shape, atrium))
    drawn = rasterise_labels(walls, False, mask.shape, atria)[0].numpy()
    assert ((drawn == 3) != (mask == 3)).sum() < 0.05 * (mask == 3).sum()


def test_missing_or_detached_atrium_gives_none():
    mask = make_ventricle_mask()
    endocardium = extract_mask_landmarks(mask, "4ch")[:25]
    assert extract_atrial_landmarks(mask, endocardium) is None
    mask[5:25, 5:25] = 3
    assert extract_atrial_landmarks(mask, endocardium) is None
