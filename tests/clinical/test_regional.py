"""Measures of contours whose answers are known in closed form, or from Shapely."""

import math

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from shapely import Polygon

import echotorch as et
from echotorch.clinical import regional
from echotorch.clinical.tracings import (
    contours_from_masks,
    contours_from_tracings,
    disk_ejection_fraction,
    disk_volume,
)
from echotorch.io.camus_metadata import read_info
from echotorch.io.datasets import list_dataset

angles = st.floats(-math.pi, math.pi)


def to_points(complex_points):
    return torch.view_as_real(torch.as_tensor(complex_points))


def make_ring(radius, centre=0):
    return to_points(centre + radius * np.exp(2j * np.pi * np.arange(15) / 15))


def make_half_ellipse(radius, length, count=25):
    """Half an ellipse, as complex numbers."""
    angle = np.linspace(np.pi, 0, count)
    return radius * np.cos(angle) - 1j * length * np.sin(angle)


def assert_close(actual, expected, tolerance):
    np.testing.assert_allclose(actual, np.broadcast_to(expected, actual.shape), atol=tolerance)


@given(angles, st.floats(0.4, 2.5), st.floats(18, 35), st.floats(18, 35), st.floats(60, 100))
def test_volumes_of_half_ellipsoids_at_any_rotation_and_pixel_aspect(rotation, aspect, a, b, length):
    spacing = 0.3, 0.3 * aspect
    tracings = [
        to_points(make_half_ellipse(r, length, 40) * np.exp(1j * rotation) + 100).numpy() / spacing
        for r in (a, b)
    ]
    first, second = contours_from_tracings(tracings, "4ch", spacing)
    assert disk_volume(first, second) == pytest.approx(2 / 3 * np.pi * a * b * length / 1000, rel=0.01)
    assert disk_volume(first) == pytest.approx(2 / 3 * np.pi * a * a * length / 1000, rel=0.01)


@pytest.mark.parametrize(("rotation", "spacing"), [(0, (0.3, 0.3)), (0.6, (0.3, 0.5)), (-2.5, (0.45, 0.25))])
def test_volumes_of_masks(rotation, spacing):
    y, x = np.mgrid[-100 : 100 : spacing[1], -110 : 110 : spacing[0]]
    z = (x + 1j * y) * np.exp(1j * rotation)
    cavity, whole = (
        ((z.real / r) ** 2 + (z.imag / h) ** 2 < 1) & (z.imag < 0) for r, h in ((25, 80), (35, 88))
    )
    inner, _ = contours_from_masks([2 * whole - cavity], "2ch", spacing)
    assert disk_volume(inner).tolist() == pytest.approx([2 / 3 * np.pi * 25**2 * 80 / 1000], rel=0.01)


def test_one_height_ignores_long_axis_shortening():
    phases = to_points(np.stack([make_half_ellipse(25, 80), make_half_ellipse(20, 64)]))
    assert disk_ejection_fraction(phases) == pytest.approx(100 * (1 - 0.8**3), abs=0.1)
    assert disk_ejection_fraction(phases, one_height=True) == pytest.approx(100 * (1 - 0.8**2), abs=0.1)


def test_one_height_matches_the_camus_field(shared):
    directory, views = shared / "camus/validation", {}
    for entry in list_dataset(directory):
        loop = entry.load()
        views.setdefault(entry.patient, []).append(
            contours_from_masks(loop.masks, loop.view, loop.cine.spacing)[0]
        )
    actual = disk_ejection_fraction(*map(torch.stack, zip(*views.values(), strict=True)), one_height=True)
    errors = actual.numpy() - [float(read_info(directory / patient, "4ch")["ef"]) for patient in views]
    print(f"{len(errors)} patients: bias {errors.mean():.2f}, mean absolute error {abs(errors).mean():.2f}")
    assert abs(errors).mean() < 1


@given(st.floats(0.5, 1.2), st.booleans())
def test_shrinking_ring_matches_closed_form(scale, reverse):
    ed, es, outer = (make_ring(r).flip(0) if reverse else make_ring(r) for r in (20, 20 * scale, 30))
    assert_close(regional.fractional_area_change(ed, es, True), 100 * (1 - scale**2), 0.01)
    assert_close(regional.excursion(ed, es, True), 20 * (1 - scale), 0.02)
    assert_close(regional.segment_strain(ed, es, True), 100 * (scale - 1), 0.01)
    assert_close(regional.compute_myocardial_area(ed, outer, True), np.pi * (30**2 - 20**2) / 6, 1.5)
    for by in ("symmetric", "nearest"):
        assert_close(regional.wall_thickness(es, outer, True, by), 30 - 20 * scale, 0.08)


def test_only_floating_centroid_ignores_translation():
    ed, es = make_ring(20), make_ring(20, 4)
    assert_close(regional.fractional_area_change(ed, es, True, floating=True), 0, 1e-6)
    edges = np.arange(7) * np.pi / 3
    assert_close(
        regional.fractional_area_change(ed, es, True),
        -100 * 4 / 20 * np.diff(np.sin(edges)) / (np.pi / 3),
        0.1,
    )


@given(angles)
def test_fractional_area_change_matches_shapely(rotation):
    ed, es = (to_points(make_half_ellipse(*size) * np.exp(1j * rotation)) for size in ((25, 80), (17, 72)))
    arcs = regional.extract_segment_arcs(torch.stack([ed, es])).numpy()
    centre = Polygon(arcs[0].reshape(-1, 2)).centroid.coords[0]
    full, empty = np.array([[Polygon([centre, *arc]).area for arc in phase] for phase in arcs])
    assert_close(regional.fractional_area_change(ed, es), 100 * (1 - empty / full), 1e-6)


def test_symmetric_neighbours_measure_bulge_that_nearest_miss():
    x = np.linspace(0, 120, 25)
    inner, outer = to_points(x + 0j), to_points(x + 1j * (8 + 12 * np.exp(-(((x - 50) / 6) ** 2))))
    plain, symmetric = (regional.wall_thickness(inner, outer, by=by) for by in ("nearest", "symmetric"))
    assert_close(symmetric[[0, 4, 5]], 8, 0.02)
    assert plain[2] < 12 < symmetric[2] < 20


def test_wall_thickness_is_invariant_to_ring_start():
    assert_close(regional.wall_thickness(make_ring(20), make_ring(30).roll(2, 0), True), 10, 0.05)


def test_batched_results_match_single():
    inner = to_points(np.array([[make_half_ellipse(r, h) for r in (20, 25, 30)] for h in (70, 90)]))
    outer = to_points(make_half_ellipse(40, 100)).expand_as(inner)
    for measure in (regional.wall_thickness, regional.excursion, regional.fractional_area_change):
        assert_close(measure(inner, outer)[1, 2], measure(inner[1, 2], outer[1, 2]), 1e-9)


def test_time_to_peak_needs_interior_minimum():
    times = torch.linspace(0, 0.6, 13)
    curves = torch.stack([-20 * (times * math.pi / 0.7).sin(), -30 * times, 5 * times.sin()])
    np.testing.assert_allclose(
        regional.compute_time_to_peak(curves, times + 3), [0.35, np.nan, np.nan], atol=1e-5
    )


@pytest.mark.parametrize("tracings", [[], [[1, 2, 3]], [[[0, 0], [1, np.nan], [2, 0]]]])
def test_invalid_tracings_are_rejected(tracings):
    with pytest.raises(et.InputError):
        contours_from_tracings(tracings, "4ch", 0.3)
