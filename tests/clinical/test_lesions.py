"""Simulated lesions are attributed to the correct named segment."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest

import echotorch as et
from echotorch.clinical.loop import Loop
from echotorch.core.views import WALLS
from echotorch.simulation import Lesion, write_dataset

SEVERITIES = ("hypokinetic", "akinetic", "dyskinetic")
RING = ("inferoseptal", "anteroseptal", "anterior", "anterolateral", "inferolateral", "inferior")
APICAL = {
    "inferoseptal": "septal",
    "anteroseptal": "anterior",
    "anterolateral": "lateral",
    "inferolateral": "lateral",
}
CASES = [("sax", wall, "mid") for wall in RING] + [
    (view, wall, level)
    for view, walls in WALLS.items()
    for wall in walls
    for level in ("basal", "mid", "apical")
]


def make_true_loop(simulated, mirrored=False, apex_down=False):
    """The simulator's contours as a display shows them. Rings start on the left, as a model's do."""
    cine, closed = simulated.cine, simulated.view == "sax"
    frames, shapes = cine.frames, np.stack([simulated.endocardium, simulated.epicardium])
    for axis, flipped in enumerate((mirrored, apex_down)):
        if flipped:
            frames, shapes[..., axis] = (
                np.flip(frames, 2 - axis),
                frames.shape[2 - axis] - 1 - shapes[..., axis],
            )
    if mirrored != (closed and apex_down):
        shapes = shapes[:, :, ::-1].copy()
    if closed:
        shapes = np.roll(shapes, -shapes[0, 0, :, 0].argmin(), 2)
    confidence, walls = np.ones(shapes.shape[1:3], np.float32), WALLS.get(simulated.view)
    height, width = frames.shape[1:]
    result = et.Segmentation(
        view=simulated.view,
        endocardium=shapes[0],
        epicardium=shapes[1],
        confidence=confidence,
        epicardial_confidence=confidence,
        contractions=((simulated.ed, simulated.es),),
        reason_codes=(),
        notes=(),
        validated=True,
        mirrored=mirrored,
        apex_down=apex_down,
        walls=walls and walls[:: -1 if mirrored else 1],
        sector=np.float32([[0, 0], [width, 0], [width, height], [0, height]]),
        size=(height, width),
        spacing=cine.spacing,
        aspect=1.0,
    )
    return Loop(replace(cine, frames=frames), result)


def get_values_by_segment(loop, measure):
    return {region.name: region.values[measure] for region in loop.regions if measure in region.values}


def simulate_small(view, lesion=None):
    return et.simulate(view, 0, ejection_fraction=48, lesion=lesion, frames=2, size=(48, 64))


@cache
def get_healthy_fac(view):
    return get_values_by_segment(make_true_loop(simulate_small(view)), "fac_fixed")


@pytest.mark.parametrize(("view", "wall", "level"), CASES)
def test_lesion_segment_has_lowest_relative_motion(view, wall, level):
    case_index = CASES.index((view, wall, level))
    name = f"{level} {APICAL.get(wall, wall) if level == 'apical' else wall}"
    simulated = simulate_small(view, Lesion(wall, level, SEVERITIES[(case_index + case_index // 3) % 3]))
    for mirrored in (False, True):
        actual = get_values_by_segment(
            make_true_loop(simulated, mirrored, apex_down=case_index % 2 == 1), "fac_fixed"
        )
        assert min(actual, key=lambda part: actual[part] / get_healthy_fac(view)[part]) == name


def test_strain_and_time_to_peak_match_simulator():
    simulated = et.simulate("2ch", 5, ejection_fraction=55, lesion=Lesion("anterior", "mid", "akinetic"))
    loop = make_true_loop(simulated, mirrored=True)
    strains, truth = get_values_by_segment(loop, "strain"), simulated.segment_strain
    assert max(strains, key=strains.get) == "mid anterior"
    assert np.mean([abs(strains[name] - truth[name][simulated.es]) for name in strains]) < 4
    times = 1000 * simulated.cine.times
    assert get_values_by_segment(loop, "time_to_peak")["mid inferior"] == pytest.approx(
        times[simulated.es], abs=1.1 * times[1]
    )


def test_invisible_walls_and_uncertain_names_are_withheld():
    loop = make_true_loop(simulate_small("4ch"))
    faint = loop.result.confidence.copy()
    faint[:, :5] = 0
    patchy = Loop(loop.cine, replace(loop.result, confidence=faint, epicardial_confidence=faint[:, ::-1]))
    assert set(get_values_by_segment(loop, "fac_fixed")) - set(
        get_values_by_segment(patchy, "fac_fixed")
    ) == {"basal inferoseptal"}
    assert set(get_values_by_segment(patchy, "fac_fixed")) - set(
        get_values_by_segment(patchy, "thickening")
    ) == {"basal anterolateral"}
    uncertain = Loop(loop.cine, replace(loop.result, walls=None, mirrored=None, spacing=None))
    assert (uncertain.regions[0].number, uncertain.regions[0].name) == (None, "basal left")
    assert not get_values_by_segment(uncertain, "excursion")


SMALL = {"size": (160, 200), "frames": 10}


@pytest.fixture(scope="module")
def ring_model(tmp_path_factory):
    directory = tmp_path_factory.mktemp("patients")
    write_dataset(directory, 8, ["sax"], **SMALL)
    return et.train(directory, "intensity", device="cpu")


@pytest.mark.parametrize(("wall", "mirrored"), [("anteroseptal", False), ("inferolateral", True)])
def test_fitted_short_axis_locates_lesion(model, ring_model, tmp_path, wall, mirrored):
    cine = et.simulate(
        "sax", 50, ejection_fraction=48, lesion=Lesion(wall, "mid", "dyskinetic"), **SMALL
    ).cine
    np.save(tmp_path / "loop.npy", np.tile(cine.frames[..., :: -1 if mirrored else 1], (2, 1, 1)))
    options = {"model": model, "models": {"sax": ring_model}, "mirrored": mirrored}
    (stage,) = et.analyze({"sax": tmp_path / "loop.npy"}, **options).stages
    motion = get_values_by_segment(stage.loops["sax"], "relative_motion")
    assert min(motion, key=motion.get) == f"mid {wall}"
    assert "ejection_fraction" not in stage.values
    if mirrored:
        assert not et.analyze(tmp_path, **options).stages, "that a ring fits does not prove a short axis"
