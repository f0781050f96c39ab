"""The time of a biplane study's report against `segment`, and the localisation of simulated lesions."""

from collections import Counter
from dataclasses import replace
from itertools import product

import numpy as np
import pytest

import echotorch as et
from echotorch.clinical.loop import Loop
from echotorch.core.views import VIEWS, WALLS
from echotorch.io.dicom_writer import write_dicom
from echotorch.report.study import write_report
from echotorch.simulation import Lesion, write_dataset
from echotorch.simulation.patient import CONTRACTION_LOSSES, LEVELS, WALL_NAMES

WORK = "analyze, a biplane study, from files to its report"
BIPLANE_VIEWS = ("2ch", "4ch")


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    """The bundled model declines many simulated loops."""
    write_dataset(directory := tmp_path_factory.mktemp("patients"), 8, BIPLANE_VIEWS, frames=8)
    return et.train(directory, "intensity", device="cpu")


@pytest.fixture(scope="module")
def study(tmp_path_factory, quick):
    directory = tmp_path_factory.mktemp("study")
    for view in BIPLANE_VIEWS:
        options = {"frames": 20} if quick else {"frames": 30, "size": (434, 636)}
        write_dicom(directory / f"{view}.dcm", et.simulate(view, 1000, beats=2, **options).cine)
    return directory


def test_segment(time_calls, record_figures, model, study, tmp_path):
    def segment_study():
        for view in BIPLANE_VIEWS:
            cine = et.read_cine(source := study / f"{view}.dcm")
            et.write_results(tmp_path / view, cine, result := model.segment(cine, view), source)
        return result

    assert time_calls(segment_study, 5, work=WORK, peer="segment, with its files").reliable
    record_figures(target=1 / 3)


def test_analyze(time_calls, model, study, tmp_path):
    def analyze_study():
        write_report(tmp_path, analysis := et.analyze(study, model=model))
        return analysis

    (stage,) = time_calls(analyze_study, 5, work=WORK).stages
    assert (stage.method, stage.strain_method) == ("biplane", "speckle")


@pytest.mark.parametrize("view", VIEWS)
def test_lesions(view, quick, tmp_path, capsys):
    """Count how often the worst segment is the lesion's, from pixels. Every second loop is mirrored."""
    size = {"size": (192, 256), "frames": 16}
    write_dataset(tmp_path, 4 if quick else 10, [view], **size)
    trained_model, counts = et.train(tmp_path, "intensity", device="cpu"), Counter()
    cases = list(
        product(WALLS.get(view, WALL_NAMES), LEVELS if view in WALLS else ["mid"], CONTRACTION_LOSSES)
    )
    for seed, case in enumerate(cases[-1:] if quick else cases, 100):
        truth, step = (
            et.simulate(view, seed, ejection_fraction=48, lesion=Lesion(*case), **size),
            (-1) ** seed,
        )
        cine = replace(truth.cine, frames=truth.cine.frames[..., ::step], ed=truth.ed, es=truth.es)
        regions = Loop(cine, trained_model.segment(cine, view, mirrored=step < 0), trained_model).regions[
            ::step
        ]
        lesion = list(truth.segment_strain).index(f"{case[1]} {case[0]}")
        for measure, sign in (("strain", -1), ("relative_motion", 1)):
            values = [sign * region.values.get(measure, np.nan) for region in regions]
            segment_offset = None if np.isnan(values[lesion]) else (np.nanargmin(values) - lesion) % 6
            counts[
                measure, {None: "withheld", 0: "right", 1: "next", 5: "next"}.get(segment_offset, "wrong")
            ] += 1
    with capsys.disabled():
        print(f"\n{view}:", ", ".join(f"{' '.join(key)} {count}" for key, count in sorted(counts.items())))
