"""The bundled model on pydicom's loop, under the transformations that scanners and users apply."""

from dataclasses import replace

import numpy as np
import pytest
from PIL import Image

import echotorch as et


@pytest.fixture(scope="module")
def result(model, demo_loop):
    return model.segment(demo_loop)


def compute_mean_distance(a, b):
    return np.linalg.norm(a - b, axis=-1).mean()


def test_a_real_loop_is_outlined_and_measured(result):
    assert result.reliable
    assert (result.view, result.mirrored, result.walls) == ("4ch", False, ("inferoseptal", "anterolateral"))
    assert result.endocardium.shape == result.epicardium.shape == (30, 25, 2)
    assert 55 < result.ejection_fraction < 75
    assert result.edv is None
    masks = result.masks()
    # Model-labelled points of the last diastolic frames: mid cavity, septum, right ventricle, left atrium.
    assert [masks[19, y, x] for x, y in [(180, 100), (153, 105), (135, 120), (180, 165)]] == [1, 2, 0, 0]


@pytest.mark.parametrize(("mirrored", "apex_down"), [(True, False), (False, True), (True, True)])
def test_flipped_displays_are_recognised(model, demo_loop, result, mirrored, apex_down):
    flipped = model.segment(et.Cine(demo_loop.frames[:, :: -1 if apex_down else 1, :: -1 if mirrored else 1]))
    assert (flipped.mirrored, flipped.apex_down) == (mirrored, apex_down)
    assert flipped.walls == result.walls[:: -1 if mirrored else 1]
    expected = np.where([mirrored, apex_down], [319, 239] - result.endocardium, result.endocardium)
    assert compute_mean_distance(flipped.endocardium, expected[:, :: -1 if mirrored else 1]) < 1
    assert flipped.ejection_fraction == pytest.approx(result.ejection_fraction, abs=2)


def test_volumes_are_invariant_to_pixel_size_and_aspect(model, demo_loop):
    square = model.segment(replace(demo_loop, spacing=(0.8, 0.8)))
    frames = np.stack(
        [Image.fromarray(frame).resize((400, 600), Image.Resampling.BICUBIC) for frame in demo_loop.frames]
    )
    stretched = model.segment(et.Cine(frames, spacing=(0.64, 0.32)))
    assert stretched.edv == pytest.approx(square.edv, rel=0.04)
    assert compute_mean_distance((stretched.endocardium + 0.5) / (1.25, 2.5) - 0.5, square.endocardium) < 1


def test_batch_of_mixed_shapes_equals_single_loops(model, demo_loop):
    cines = [
        demo_loop,
        et.Cine(demo_loop.frames[:1, 10:, 30:]),
        et.Cine(demo_loop.frames[[19, 3]], ed=0, es=1),
    ]
    views = [None, "4ch", "2CH"]
    for cine, view, batched in zip(cines, views, model.segment(cines, views), strict=True):
        single = model.segment(cine, view)
        np.testing.assert_allclose(batched.endocardium, single.endocardium, atol=0.02)
        assert batched.reasons == single.reasons
    assert model.segment([]) == []


def test_repeated_beats_agree(model, demo_loop):
    result = model.segment(et.Cine(np.tile(demo_loop.frames[2:], (4, 1, 1))))
    assert len(result.beats) >= 3
    assert result.ejection_fraction_spread < 1


def test_half_cycles_are_measured_only_where_declared(model, demo_loop, result):
    ((ed, es),) = result.contractions  # the clip's whole half beat is a filling
    half, last = et.Cine(demo_loop.frames[es : ed + 1][::-1]), ed - es
    assert "turning points" in model.segment(half).reasons[0]
    assert model.segment(half, ed=0, es=last).ejection_fraction == pytest.approx(
        result.ejection_fraction, abs=3
    )
    assert "no smaller" in model.segment(half, ed=last, es=0).reasons[0]


def test_smoothing_does_not_shrink_the_ejection_fraction(model, demo_loop):
    ((ed, es),) = (result := model.segment(demo_loop, speckle=False)).contractions
    per_frame = model.segment(demo_loop, ed=ed, es=es, whole_cycle=False)
    assert result.ejection_fraction == pytest.approx(per_frame.ejection_fraction, abs=2)
    assert (
        np.abs(np.diff(result.endocardium, 2, axis=0)).mean()
        < 0.7 * np.abs(np.diff(per_frame.endocardium, 2, axis=0)).mean()
    )


def test_both_algorithms_converge_to_the_same_contours(model, demo_loop, result):
    assert (
        compute_mean_distance(model.segment(demo_loop, algorithm="forward").endocardium, result.endocardium)
        < 0.5
    )


UNMEASURABLE = {
    "noise": lambda frames: np.random.default_rng(0).integers(0, 256, frames.shape, np.uint8),
    "black": lambda frames: 0 * frames,
    "tiny": lambda frames: frames[:, 100:108, 150:158],
    "a strip": lambda frames: np.tile(frames[:, 100:108], 4),
    "still": lambda frames: frames[:1],
    "frozen": lambda frames: frames[[5] * 20],
    "on its side": lambda frames: np.rot90(frames, axes=(1, 2)),
    "ventricle cut off": lambda frames: frames * (np.arange(320) < 165),
    "atria only": lambda frames: frames[:, 135:],
    "contrast": lambda _: et.simulate("4ch", 2, contrast=True, beats=1.5).cine.frames,
    "short axis": lambda _: et.simulate("sax", 2, beats=1.5).cine.frames,
}


@pytest.mark.parametrize("corrupt", UNMEASURABLE.values(), ids=UNMEASURABLE)
def test_unmeasurable_loops_give_no_measures_with_a_named_view(model, demo_loop, corrupt):
    result = model.segment(et.Cine(corrupt(demo_loop.frames), spacing=0.8), view="4ch")
    assert result.reasons
    assert (result.reliable, result.ejection_fraction, result.edv, result.volumes, result.beats) == (
        False,
        None,
        None,
        None,
        (),
    )
    assert np.isfinite(result.endocardium).all()


def test_a_named_short_axis_is_declined(model, demo_loop):
    result = model.segment(demo_loop, view="sax")
    assert "needs a model trained" in result.reasons[0]
    assert result.ejection_fraction is None


def test_a_named_three_chamber_view_is_marked(model, demo_loop):
    result = model.segment(demo_loop, view="3ch")
    assert (result.view, result.validated) == ("3ch", False)
    assert any("not validated" in note for note in result.notes)


def test_a_shadowed_wall_is_marked_as_inferred(model, demo_loop, result):
    frames = demo_loop.frames.copy()
    frames[:, 80:115, :185] = 0
    shadowed = model.segment(et.Cine(frames))
    x, y = np.moveaxis(shadowed.endocardium, -1, 0)
    hidden = (y > 88) & (y < 107) & (x < 172)
    assert shadowed.confidence[hidden].mean() < 0.3 < 0.8 < result.confidence[hidden].mean()


def test_correction_is_exact_and_propagates(model, demo_loop, result):
    expected = result.endocardium[19].copy()
    expected[15:22, 0] -= 4 * np.hanning(7)
    # As users do, one frame is edited in the whole contour file.
    tracings = [
        et.Tracing(t, expected if t == 19 else result.endocardium[t], result.epicardium[t]) for t in range(30)
    ]
    corrected = model.segment(demo_loop, corrections=tracings)
    np.testing.assert_allclose(corrected.endocardium[19], expected, atol=0.01)
    displacements = corrected.endocardium - result.endocardium
    ((_, es),) = result.contractions
    assert (displacements[17:22, 18, 0] < -3).all()
    assert np.abs(displacements[es]).max() < 0.2
    assert np.abs(displacements[:, :12]).max() < 0.01


@pytest.mark.parametrize("shift", [(2, -3), (-35, 10)], ids=["near", "on another chamber"])
def test_hinge_and_apex_corrections_accept_either_order(model, demo_loop, result, shift):
    points = result.endocardium[3, [0, 12, 24]] + shift
    corrected = model.segment(demo_loop, corrections=[et.Tracing(3, points[::-1])])
    np.testing.assert_allclose(corrected.endocardium[3, [0, 12, 24]], points, atol=0.01)
    assert (
        np.sign((corrected.endocardium - result.endocardium)[:, 12, 0]).tolist() == [np.sign(shift[0])] * 30
    )


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"view": "plax"}, "unknown view"),
        ({"ed": 0}, "both ed and es"),
        ({"ed": 0, "es": 30}, "0 to 29"),
        ({"algorithm": "newton"}, "unknown algorithm"),
        ({"corrections": [et.Tracing(30, np.eye(3, 2) * 50)]}, "frame 30"),
        ({"corrections": [et.Tracing(0, np.ones((3, 2)))]}, "no cavity"),
        ({"corrections": [et.Tracing(0, np.eye(3, 2) * 5000)]}, "far outside"),
    ],
)
def test_invalid_options_raise_input_error(model, demo_loop, options, message):
    with pytest.raises(et.InputError, match=message):
        model.segment(demo_loop, **options)
