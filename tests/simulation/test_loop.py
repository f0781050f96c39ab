"""The simulator's stated truth, against its own masks and pixels."""

from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import ndimage

from echotorch.core.errors import InputError
from echotorch.core.views import VIEWS, WALLS
from echotorch.simulation import Lesion, simulate

SMALL = {"size": (96, 128), "frames": 4}
TINY = {"size": (32, 32), "frames": 2}
# The standard short-axis display, in hours of the clock.
HOURS = {
    "anterior": 0,
    "anterolateral": 2,
    "inferolateral": 4,
    "inferior": 6,
    "inferoseptal": 8,
    "anteroseptal": 10,
}


@cache
def simulate_healthy(view):
    return simulate(view, 1, ejection_fraction=60, heart_rate=60, lesion=None)


def compute_edge_lengths(contour):
    return np.linalg.norm(np.diff(contour, axis=-2), axis=-1)


def measure_mask_volume(loop, frame):
    """Volume in mL from the mask's widths across the long axis."""
    left, apex, right = loop.endocardium[frame, [0, 12, 24]]
    axis = (left + right) / 2 - apex
    length = np.linalg.norm(axis)
    along, across = np.meshgrid((np.arange(100) + 0.5) / 100, np.arange(-80, 80, 0.1), indexing="ij")
    x, y = (apex + along[..., None] * axis + across[..., None] * [axis[1], -axis[0]] / length).T
    widths = 0.1 * ndimage.map_coordinates(loop.masks()[frame] == 1, [y, x], order=0).sum(0)
    return np.pi / 4 * np.mean(widths**2) * length * loop.cine.spacing[0] ** 3 / 1000


@pytest.mark.parametrize("view", WALLS)
def test_volumes_match_masks(view):
    loop = simulate_healthy(view)
    full, empty = measure_mask_volume(loop, loop.ed), measure_mask_volume(loop, loop.es)
    assert [full, empty] == pytest.approx(loop.volumes[[loop.ed, loop.es]], rel=0.02)
    assert 100 * (1 - empty / full) == pytest.approx(60, abs=1)


def test_views_have_same_patient_parameters():
    loops = [simulate(view, 7, **TINY) for view in VIEWS]
    for name, tolerance in (("ejection_fraction", 1e-3), ("heart_rate", 0)):
        assert [getattr(loop, name) for loop in loops] == pytest.approx(
            [getattr(loops[0], name)] * 4, tolerance
        )
    assert [loop.volumes[0] for loop in loops] == pytest.approx([loops[0].volumes[0]] * 4, rel=0.15)
    axes = [
        np.linalg.norm(loop.endocardium[0, [0, 24]].mean(0) - loop.endocardium[0, 12]) * loop.cine.spacing[0]
        for loop in loops[:3]
    ]
    assert np.ptp(axes) < 0.1


@pytest.mark.parametrize("view", VIEWS)
def test_speckle_follows_true_motion_and_decorrelates(view):
    loop = simulate_healthy(view)
    frames = loop.cine.frames.astype(float)
    speckle = frames - ndimage.gaussian_filter(frames, (0, 2, 2))

    def compute_correlation(label, end, shift=(0, 0)):
        y, x = np.nonzero(ndimage.binary_erosion(loop.masks()[3] == label, iterations=3))
        moved = loop.track(np.stack([x, y], -1), 3, end) + shift
        return np.corrcoef(speckle[3, y, x], ndimage.map_coordinates(speckle[end], moved.T[::-1]))[0, 1]

    tracked = compute_correlation(2, 4)
    assert tracked > 0.5
    assert all(
        compute_correlation(2, 4, shift) < tracked for shift in [(0.5, 0), (-0.5, 0), (0, 0.5), (0, -0.5)]
    )
    assert compute_correlation(2, 16) < tracked - 0.2
    assert compute_correlation(1, 4) < tracked / 2


@pytest.mark.parametrize("view", WALLS)
def test_apical_landmarks_and_contraction(view):
    loop = simulate_healthy(view)
    inner, outer = loop.endocardium, loop.epicardium
    assert inner.shape == outer.shape == (20, 25, 2)
    assert inner[0, 0, 0] < inner[0, 24, 0]
    assert inner[0, :, 1].argmin() in (11, 12, 13)
    for side in (
        *compute_edge_lengths(inner[0]).reshape(2, 12),
        *compute_edge_lengths(outer[0]).reshape(2, 12),
    ):
        assert side == pytest.approx(side.mean(), rel=0.03)
    descent = (inner[0] - inner[loop.es])[[0, 24], 1].mean() * loop.cine.spacing[1]
    assert 8 < descent < 20
    thickness = np.linalg.norm(outer - inner, axis=-1)[:, [6, 18]]
    assert (thickness[loop.es] > 1.2 * thickness[0]).all()
    lengths = compute_edge_lengths(inner).sum(1)
    assert loop.strain == pytest.approx(100 * (lengths / lengths[0] - 1), abs=0.5)


def test_short_axis_runs_clockwise_from_seven_o_clock():
    ring = simulate_healthy("sax").endocardium[0]
    x, y = (ring - ring.mean(0)).T
    hours = np.unwrap(np.arctan2(x, -y) % (2 * np.pi)) * 6 / np.pi
    assert hours == pytest.approx(7 + 0.8 * np.arange(15), abs=0.65)


def test_volume_curve_has_rapid_filling_a_plateau_and_a_kick():
    loop = simulate_healthy("4ch")
    assert (loop.volumes.argmax(), loop.volumes.argmin()) == (loop.ed, loop.es)
    inflow = np.diff([*loop.volumes, loop.volumes[0]])[loop.es :]
    early, plateau, kick = inflow[:6].max(), inflow[6:9].max(), inflow[9:].max()
    assert early > kick > 3 * plateau
    assert simulate(heart_rate=120, size=(32, 32)).es > loop.es


@pytest.mark.parametrize("view", WALLS)
@pytest.mark.parametrize("side", [0, 1])
@pytest.mark.parametrize(("level", "segment"), [("basal", 0), ("mid", 1), ("apical", 2)])
def test_apical_lesion_affects_named_segment(view, side, level, segment):
    wall = WALLS[view][side]
    loop = simulate(view, 2, ejection_fraction=50, lesion=Lesion(wall, level, "akinetic"), **TINY)
    full, empty = compute_edge_lengths(loop.endocardium).reshape(2, 6, 4).sum(-1)
    assert (empty / full).argmax() == (5 - segment if side else segment)
    assert max(loop.segment_strain, key=lambda name: loop.segment_strain[name][1]) == f"{level} {wall}"


@pytest.mark.parametrize("wall", HOURS)
def test_short_axis_lesion_affects_named_segment(wall):
    loop = simulate("sax", 2, lesion=Lesion(wall), **TINY)
    full, empty = loop.endocardium - loop.endocardium[0].mean(0)
    x, y = full[(np.linalg.norm(empty, axis=1) / np.linalg.norm(full, axis=1)).argmax()]
    assert abs((np.arctan2(x, -y) * 6 / np.pi - HOURS[wall] + 6) % 12 - 6) < 1
    assert max(loop.segment_strain, key=lambda name: loop.segment_strain[name][1]) == f"mid {wall}"


@pytest.mark.parametrize(
    ("severity", "low", "high"),
    [("hypokinetic", 0.2, 0.7), ("akinetic", -0.1, 0.1), ("dyskinetic", -0.7, -0.2)],
)
def test_severity_sets_the_inward_excursion(severity, low, high):
    loop = simulate("4ch", 2, ejection_fraction=50, lesion=Lesion("inferoseptal", "mid", severity), **TINY)
    full, empty = loop.endocardium
    axis = full[[0, 24]].mean(0) - full[12]
    left, right = (empty - full)[[6, 18]] @ [axis[1], -axis[0]]
    assert low < left / -right < high


@pytest.mark.parametrize("view", VIEWS)
def test_contrast_reverses_cavity_and_wall_and_nothing_else(view):
    plain, contrast = (simulate(view, 3, contrast=each, **SMALL) for each in (False, True))
    np.testing.assert_array_equal(plain.endocardium, contrast.endocardium)
    for loop, sign in ((plain, -1), (contrast, 1)):
        cavity, wall = ndimage.mean(loop.cine.frames, loop.masks(), [1, 2])
        assert sign * (cavity - wall) > 25
        assert not loop.cine.frames[:, :30, :25].any()


def test_same_seed_gives_identical_frames():
    first, repeated, other = (simulate("3ch", seed, **SMALL).cine.frames.tobytes() for seed in (5, 5, 6))
    assert first == repeated != other


def test_timing_of_several_beats_and_of_part_of_one():
    loop = simulate(heart_rate=60, frames=10, beats=2.5, start_phase=0.2, size=(32, 32))
    assert loop.cine.times == pytest.approx(np.arange(25) / 10)
    assert loop.cine.r_waves == pytest.approx([0.8, 1.8])
    assert (loop.ed, loop.es, loop.cine.ed, loop.cine.es) == (8, 12, None, None)
    part = simulate(heart_rate=60, frames=10, beats=0.5, start_phase=0.2, size=(32, 32))
    assert (part.ed, part.es) == (None, 2)


lesions = st.builds(
    Lesion,
    st.sampled_from(list(HOURS)),
    st.sampled_from(["basal", "mid", "apical"]),
    st.sampled_from(["hypokinetic", "akinetic", "dyskinetic"]),
)


@given(st.sampled_from(VIEWS), st.integers(0, 10**6), st.floats(10, 80), st.none() | lesions)
def test_ejection_fraction_is_exact_and_motion_is_invertible(view, seed, fraction, lesion):
    fraction = min(fraction, {"akinetic": 65, "dyskinetic": 50}.get(lesion and lesion.severity, 80))
    loop = simulate(view, seed, ejection_fraction=fraction, lesion=lesion, **SMALL)
    assert 100 * (1 - loop.volumes[loop.es] / loop.volumes[loop.ed]) == pytest.approx(fraction, abs=0.02)
    for contour in (loop.endocardium, loop.epicardium):
        np.testing.assert_allclose(loop.track(contour[loop.es], loop.es, 3), contour[3], atol=0.01)
        assert ((contour >= 0) & (contour <= [127, 95])).all()
    grid = np.stack(np.meshgrid(np.arange(128), np.arange(96)), -1)
    np.testing.assert_allclose(loop.track(loop.track(grid, 0, loop.es), loop.es, 0), grid, atol=0.01)


@pytest.mark.parametrize(
    "options",
    [
        {"view": "5ch"},
        {"seed": -1},
        {"ejection_fraction": 0.6},
        {"heart_rate": float("nan")},
        {"frames": 2.5},
        {"beats": 0},
        {"beats": 50, "size": (2048, 2048)},
        {"start_phase": 2},
        {"size": (8, 64)},
        {"size": 64},
        {"lesion": "anterior"},
        {"lesion": Lesion("anterior", severity="dyskinetic"), "ejection_fraction": 60},
    ],
    ids=str,
)
def test_invalid_options_raise(options):
    with pytest.raises(InputError):
        simulate(**options)


def test_invalid_lesion_and_track_arguments_raise():
    with pytest.raises(InputError, match="inferoseptal"):
        Lesion("septum")
    with pytest.raises(InputError, match="shape"):
        simulate_healthy("4ch").track([1, 2, 3], 0, 1)
    with pytest.raises(InputError, match="0 to 19"):
        simulate_healthy("4ch").track([1, 2], 0, 20)


def test_numpy_numbers_give_the_same_loop():
    plain, wrapped = (
        simulate("sax", ejection_fraction=kind(40), heart_rate=kind(70), frames=2, size=(32, 32)).cine.frames
        for kind in (float, np.float64)
    )
    np.testing.assert_array_equal(wrapped, plain)
