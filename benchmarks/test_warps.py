"""Thin-plate splines against kornia and SciPy, and similarity alignment against OpenCV."""

import pytest


@pytest.mark.cases("tps_warp")
def test_tps_warp(run_planned, planned):
    run_planned(planned)


@pytest.mark.cases("align_similarity")
def test_alignment(run_planned, planned):
    run_planned(planned)
