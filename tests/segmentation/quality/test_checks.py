"""The tensor quality checks, on hand-made values."""

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from echotorch.core.quantiles import compute_quantile
from echotorch.core.reasons import Reason
from echotorch.segmentation.output import FitOutput
from echotorch.segmentation.quality import checks

GOOD_FIT = {
    **dict.fromkeys(("inside", "apex_inside", "uprightness", "agreement"), (1, 1, 0)),
    **dict.fromkeys(("sector_found", "moving", "panes"), 1),
    **dict.fromkeys(("no_heart", "rival"), 0),
    "confidence": ((1,), (1,), (0,)),
    "crossing": (0, 0, 1),
    "view_probabilities": (0.1, 0, 0.9, 0),
}


def get_reasons(named_view=None, pane=None, **changes):
    """Check a loop of two frames, plus a third of zero weight that would fail every check."""
    values = {name: torch.tensor([value]).float() for name, value in (GOOD_FIT | changes).items()}
    fit = FitOutput(**dict.fromkeys(FitOutput._fields) | values)
    named_view, pane = (None if value is None else torch.tensor([value]) for value in (named_view, pane))
    failures = (
        checks.check_image(fit, pane)
        | checks.check_view(fit, ("2ch", "4ch"), named_view)
        | checks.check_fit(fit, torch.tensor([[0.5, 0.5, 0]]), 0.9, closed=False)
    )
    return [reason.value for reason in Reason.from_mask(checks.encode_failures(failures))]


@pytest.mark.parametrize(
    ("changes", "expected"),
    [
        ({}, []),
        ({"sector_found": 0, "moving": 0}, ["no_sector"]),
        ({"moving": 0, "rival": 0.5}, ["no_motion", "competing_chambers"]),
        ({"panes": 2}, ["several_panes"]),
        ({"panes": 2, "pane": 2}, []),
        ({"no_heart": 0.9, "view_probabilities": (0, 0, 0, 0), "agreement": (0, 0, 0)}, ["no_heart"]),
        ({"view_probabilities": (0, 0.3, 0.2, 0.5)}, ["unknown_view"]),
        ({"view_probabilities": (0, 0.6, 0, 0)}, ["outflow_tract"]),
        ({"view_probabilities": (0, 1, 0, 0), "named_view": 1}, []),
        ({"view_probabilities": (np.nan,) * 4, "named_view": -1}, []),
        ({"named_view": 3}, ["view_needs_model"]),
        ({"apex_inside": (0, 0, 1)}, ["apex_cut"]),
        ({"apex_inside": (0, 0, 1), "inside": (1, 0, 1)}, ["outside_sector"]),
        ({"crossing": (0, 1, 0), "uprightness": (0.5, 0.5, 1)}, ["axis_tilted", "contours_cross"]),
        ({"agreement": (1, np.nan, 1)}, ["poor_fit"]),
    ],
)
def test_checks_report_root_causes(changes, expected):
    assert get_reasons(**changes) == expected


@given(st.sets(st.sampled_from(Reason)))
def test_reason_mask_round_trip(reasons):
    assert set(Reason.from_mask(Reason.to_mask(reasons))) == reasons


def test_flow_fraction_counts_only_the_cavity():
    flow = torch.zeros(2, 30, 40)
    flow[0, :, :15], flow[1, :, 30:] = 0.5, 1
    contour = torch.tensor([[20.0, 90], [20, 10], [100, 10], [100, 90]]).expand(2, -1, -1)
    assert checks.compute_flow_fraction(flow, contour).tolist() == [0.25, 0]


@given(st.lists(st.floats(-9, 9), max_size=9), st.floats(0, 1))
def test_quantile_matches_numpy(values, fraction):
    actual = compute_quantile(torch.tensor([np.nan, *values, np.nan], dtype=torch.float64), fraction)
    np.testing.assert_allclose(actual, np.quantile(values or np.nan, fraction), atol=1e-9)
