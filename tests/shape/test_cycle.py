"""Phase, volumes and the cyclic shape model."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from echotorch.shape.cyclic import train_shape_model
from echotorch.shape.phase import Turn, regress_on_phase, reparameterise, timing_from_turns
from echotorch.shape.volume import compute_volume, disks
from echotorch_kernels import contours, similarity


@given(st.floats(0.1, 0.9))
def test_phase_is_monotone_and_half_at_end_systole(systole):
    systole = torch.tensor(systole, dtype=torch.float64)
    np.testing.assert_allclose(
        reparameterise(torch.tensor([0, systole, 1]), systole), [0, 0.5, 1], atol=1e-12
    )
    assert (reparameterise(torch.linspace(0, 1, 200), systole).diff() > 0).all()


def test_phase_is_the_thesis_quadratic_where_that_is_monotone():
    time = np.linspace(0, 1, 9)
    np.testing.assert_allclose(
        reparameterise(torch.tensor(time), torch.tensor(np.float64(0.4))),
        np.polyval(np.polyfit([0, 0.4, 1], [0, 0.5, 1], 2), time),
        atol=1e-12,
    )


@given(st.lists(st.integers(1, 30), min_size=2, max_size=6), st.booleans(), st.integers(1, 60))
def test_timing_is_exact_at_every_extremum(gaps, full, tail):
    extrema = [Turn(int(frame), (index % 2 == 0) == full) for index, frame in enumerate(np.cumsum(gaps))]
    timing = timing_from_turns(extrema[-1].frame + tail, extrema)
    np.testing.assert_allclose(
        timing.phases[[extremum.frame for extremum in extrema]],
        [0.5 * (not extremum.full) for extremum in extrema],
        atol=1e-6,
    )
    assert (timing.steps > 0).all()
    assert timing.steps[extrema[0].frame : extrema[-1].frame].sum() == pytest.approx(
        len(extrema) - 1, abs=1e-5
    )


def make_half_ellipse(radius, length):
    angles = torch.linspace(0, np.pi, 73, dtype=torch.float64)
    return torch.stack([-radius * angles.cos(), -length * angles.sin()], dim=1)


@given(st.floats(-3, 3))
def test_disks_give_half_an_ellipsoid_at_any_rotation(angle):
    q = torch.tensor([np.cos(angle) - 1, np.sin(angle), 40, 9])
    first, second = (
        disks(similarity.apply(q, make_half_ellipse(25, 80))),
        disks(make_half_ellipse(20, 80).flip(0)),
    )
    assert compute_volume(first, second) == pytest.approx(2 / 3 * np.pi * 25 * 20 * 80, rel=0.003)


def test_only_the_harmonics_that_the_phases_determine_are_kept():
    phases = torch.tensor([0, 0.5] * 5)
    np.testing.assert_allclose(
        regress_on_phase(phases, 3 + 2 * (2 * np.pi * phases).cos(), 2), [3, 2, 0, 0, 0], atol=1e-5
    )
    phases = torch.arange(12) / 12
    np.testing.assert_allclose(
        regress_on_phase(phases, 1 + (4 * np.pi * phases).sin(), 2), [1, 0, 0, 0, 1], atol=1e-5
    )


@pytest.mark.parametrize("frames", [2, 12])
def test_the_shape_model_separates_time_from_patient(frames):
    def make_shape(phase, width):
        radius = width + 4 * np.cos(2 * np.pi * phase) + 2 * np.sin(4 * np.pi * phase)
        return torch.cat([make_half_ellipse(radius, 80)[::3], make_half_ellipse(width + 14, 90)[::3]]).float()

    phases, poses = (
        torch.arange(frames) / frames,
        torch.rand(9, 4, generator=torch.Generator().manual_seed(0)),
    )
    patients = [
        similarity.apply(pose, torch.stack([make_shape(float(phase), width) for phase in phases]))
        for width, pose in zip(np.linspace(16, 24, 9), poses, strict=True)
    ]
    model = train_shape_model(patients, [phases] * 9, False, modes=6, harmonics=2)
    mean = model.shapes(phases, torch.zeros(frames, 6))
    areas, truth = (contours.signed_area(s[:, :25]) for s in (mean, patients[4]))
    np.testing.assert_allclose(areas / areas[0], truth / truth[0], rtol=0.005)
    np.testing.assert_allclose(mean.mean(0)[[0, 12, 24], 1], [0.5, -0.5, 0.5], atol=0.01)
    # One mode, width, explains a patient.
    aligned = similarity.apply(similarity.estimate(patients[0].mean(0), mean.mean(0)), patients[0])
    rebuilt = model.shapes(phases, model.coefficients(phases, aligned)[:, :1])
    assert (rebuilt - aligned).norm() < 0.2 * (mean - aligned).norm()
