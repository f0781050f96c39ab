from dataclasses import replace

import numpy as np
import pytest

import echotorch as et
from echotorch.core.views import WALLS
from echotorch.preprocessing.sector import find_sector
from echotorch.simulation import Lesion


def make_true_segmentation(loop, **changes):
    confidence = np.ones(loop.endocardium.shape[:2], np.float32)
    fitted = et.Segmentation(
        view=loop.view,
        endocardium=loop.endocardium,
        epicardium=loop.epicardium,
        confidence=confidence,
        epicardial_confidence=confidence,
        contractions=((loop.ed, loop.es),),
        reason_codes=(),
        notes=(),
        validated=True,
        mirrored=False,
        apex_down=False,
        walls=WALLS.get(loop.view),
        sector=find_sector(loop.cine.frames).polygon.numpy(),
        size=loop.cine.frames.shape[1:],
        spacing=loop.cine.spacing,
        aspect=1.0,
    )
    return replace(fitted, **changes)


@pytest.fixture(scope="module")
def loop():
    return et.simulate("4ch", 50, ejection_fraction=50, lesion=Lesion("anterolateral", "mid", "hypokinetic"))


def test_strain_and_weak_segment_match_simulator(loop):
    result = et.track(loop.cine, make_true_segmentation(loop))
    assert (result.method, result.kind) == ("speckle", "longitudinal")
    assert result.global_strain == pytest.approx(loop.strain[loop.es], abs=1.5)
    assert [part.name for part in result.segments] == list(loop.segment_strain)
    assert max(result.segments, key=lambda part: part.end_systolic).name == "mid anterolateral"
    assert np.linalg.norm(result.points - loop.endocardium, axis=2).mean() < 1.5


def test_ring_is_tracked_in_both_directions_without_drift():
    loop = et.simulate("sax", 51, ejection_fraction=55, frames=14, beats=2.5, start_phase=0.7)
    result = et.track(loop.cine, points=loop.endocardium[loop.ed], frame=loop.ed, closed=True)
    assert (result.kind, result.segments[0].name) == ("circumferential", "segment 1")
    assert result.global_strain == pytest.approx(loop.strain[loop.es], abs=1.5)
    assert np.abs(result.strain - loop.strain).max() < 2.5
    assert abs(result.strain[loop.ed + 28]) < 0.7


def test_strain_is_correct_for_non_square_pixels(loop):
    wide = et.Cine(loop.cine.frames.repeat(2, axis=2), aspect=2.0, ed=loop.ed, es=loop.es)
    result = et.track(wide, points=loop.endocardium[0] * (2, 1) + (0.5, 0))
    assert result.global_strain == pytest.approx(loop.strain[loop.es], abs=1.5)


def test_contour_method_gives_only_global_strain(loop):
    result = et.track(loop.cine, make_true_segmentation(loop, walls=None), method="contour")
    np.testing.assert_allclose(result.strain, loop.strain, atol=0.3)
    assert (result.method, result.segments[0].name, result.segments[0].strain) == (
        "contour",
        "basal left",
        None,
    )


@pytest.mark.parametrize(
    ("frames", "changes", "reason"),
    [
        (lambda frames: frames, {"reason_codes": (et.Reason.UNKNOWN_VIEW,)}, "not a view"),
        (lambda frames: frames, {"contractions": ((0, 2),)}, "5 frames or more"),
        (lambda frames: frames[[0] * 20], {}, "moves far less"),
        (lambda frames: np.random.default_rng(0).integers(0, 256, frames.shape), {}, "cannot be followed"),
    ],
)
def test_strain_is_withheld_with_a_reason(loop, frames, changes, reason):
    result = et.track(et.Cine(frames(loop.cine.frames)), make_true_segmentation(loop, **changes))
    assert reason in " ".join(result.reasons)
    assert {result.strain, result.global_strain, *(part.end_systolic for part in result.segments)} == {None}
    assert np.isfinite(result.points).all()


def test_single_point_is_tracked_without_strain(loop):
    result = et.track(et.Cine(loop.cine.frames[:4]), points=loop.epicardium[0, 3:4])
    assert result.strain is None
    assert np.linalg.norm(result.points[3, 0] - loop.epicardium[3, 3]) < 1


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"points": [[1, np.nan]]}, "NaN"),
        ({"points": [[1, 999]]}, "within the frame"),
        ({"points": [1, 2]}, r"\(P, 2\)"),
        ({"points": [[1, 2]], "frame": 20}, "from 0 to 19"),
        ({"method": "best"}, "unknown method"),
    ],
)
def test_track_rejects_invalid_input(loop, options, message):
    with pytest.raises(et.InputError, match=message):
        et.track(loop.cine, **options)
