"""Training on simulated patients, and the models that come of it."""

import json
from dataclasses import replace

import numpy as np
import pytest
import torch
from safetensors import safe_open
from safetensors.torch import load_file, save_file

import echotorch as et
from echotorch.features.learned import LearnedFeatures
from echotorch.features.network import OTHER_VIEW, build_localiser_network, build_tissue_network
from echotorch.io.datasets import write_labelled_loop
from echotorch.segmentation.storage import FORMAT_VERSION
from echotorch.simulation import write_dataset
from echotorch.training import networks, optimisation
from echotorch.training.augmentation import RandomSampler
from echotorch.training.examples import build_example
from echotorch.training.localiser import LocaliserTask, build_negative_example

SMALL = {"size": (160, 200), "frames": 8}


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    directory = tmp_path_factory.mktemp("patients")
    write_dataset(directory, 10, ["4ch", "sax"], **SMALL)
    return directory


@pytest.fixture(scope="module")
def trained(patients):
    return et.train(patients, "intensity", device="cpu")


@pytest.mark.parametrize("view", ["4ch", "sax"])
@pytest.mark.parametrize("algorithm", ["inverse", "forward"])
def test_unseen_patients_are_outlined(trained, dice, view, algorithm):
    loop = et.simulate(view, 101, beats=1.5, start_phase=0.7, **SMALL)
    result = trained.segment(loop.cine, algorithm=algorithm)
    assert (result.view, result.reliable) == (view, True)
    assert dice(result.masks() == 1, loop.masks() == 1).mean() > 0.92
    assert dice(result.masks() > 0, loop.masks() > 0).mean() > 0.92
    assert (result.ejection_fraction is None) == (view == "sax")


def test_only_deformable_stage_measures_contraction(trained):
    cines = [
        et.simulate("4ch", 102, ejection_fraction=ef, lesion=None, beats=2, **SMALL).cine for ef in (25, 70)
    ]
    np.testing.assert_allclose([r.ejection_fraction for r in trained.segment(cines, "4ch")], [25, 70], atol=5)
    weak, strong = trained.segment(cines, "4ch", warp="similarity", ed=0, es=3)
    assert weak.ejection_fraction is None
    area_ratios = [
        (result.masks()[3] == 1).sum() / (result.masks()[0] == 1).sum() for result in (weak, strong)
    ]
    assert area_ratios[0] == pytest.approx(area_ratios[1], abs=0.02)


def test_tracings_at_ed_and_es_alone_are_enough(tmp_path, dice):
    for seed in range(8):
        loop = et.simulate("2ch", seed, contrast=True, **SMALL)
        tracings = tuple(et.Tracing(t, loop.endocardium[t], loop.epicardium[t]) for t in (loop.ed, loop.es))
        labelled = replace(
            loop.labelled(f"p{seed}"),
            cine=loop.cine,
            labelled=(loop.ed, loop.es),
            masks=None,
            tracings=tracings,
        )
        write_labelled_loop(tmp_path, labelled)
    unseen = et.simulate("2ch", 103, contrast=True, **SMALL)
    model = et.train(tmp_path, "intensity", device="cpu")
    assert dice(model.segment(unseen.cine).masks() == 1, unseen.masks() == 1).mean() > 0.92
    assert et.evaluate(model, tmp_path)["dice"] > 0.92


@pytest.mark.parametrize("features", ["intensity", "radon"])
def test_a_saved_model_gives_the_same_contours(patients, tmp_path, features):
    trained = et.train(patients, features, views=["sax"], device="cpu")
    et.save_model(trained, tmp_path / "model.safetensors")
    cine = et.simulate("sax", 104, **SMALL).cine
    loaded = et.load_model(tmp_path / "model.safetensors", "cpu")
    np.testing.assert_array_equal(loaded.segment(cine).epicardium, trained.segment(cine).epicardium)


def test_invalid_and_newer_model_files_raise(trained, tmp_path):
    path = tmp_path / "model.safetensors"
    et.save_model(trained, path)
    with safe_open(path, "pt") as file:
        header = json.loads(file.metadata()["echotorch"])
    save_file(load_file(path), tmp_path / "newer", {"echotorch": json.dumps(header | {"format_version": 4})})
    (tmp_path / "cut").write_bytes(path.read_bytes()[:5000])
    for name, cause in [("newer", "newer echotorch"), ("cut", "damaged"), ("absent", "no such")]:
        with pytest.raises(et.ModelError, match=cause):
            et.load_model(tmp_path / name)


def test_an_interrupted_run_resumes_to_the_same_weights(patients, tmp_path, monkeypatch):
    monkeypatch.setattr(optimisation, "_CHECKPOINT_INTERVAL", 2)
    monkeypatch.setattr(optimisation, "BATCH_SIZE", 4)
    resumed_at = []

    def report_progress(items, description, stop=False):
        resumed_at.extend(items[:1] if "tissue" in description else [])
        for item in items:
            if stop and "tissue" in description and item == 3:
                raise KeyboardInterrupt
            yield item

    options = {"views": ["sax"], "steps": 4, "seed": 5, "device": "cpu"}
    uninterrupted = et.train(patients, **options)
    with pytest.raises(KeyboardInterrupt):
        et.train(
            patients,
            checkpoints=tmp_path,
            progress=lambda *args: report_progress(*args, stop=True),
            **options,
        )
    resumed = et.train(patients, checkpoints=tmp_path, progress=report_progress, **options)
    assert resumed_at == [0, 2, 0]  # the first run twice, and then the second
    for name in ("localiser", "tissue"):
        torch.testing.assert_close(
            *(getattr(m.features, name).state_dict() for m in (uninterrupted, resumed)), rtol=0, atol=0
        )


def test_fine_tuning_improves_dice_and_keeps_licence(model, patients, demo_loop, monkeypatch):
    monkeypatch.setattr(optimisation, "BATCH_SIZE", 16)
    before = {name: value.clone() for name, value in model.features.networks[1].state_dict().items()}
    lines = []
    tuned = et.train(patients, views=["4ch"], base=model, steps=25, device="cpu", report=lines.append)
    assert (
        et.evaluate(tuned, patients)["epicardial_dice"]
        > et.evaluate(model, patients)["epicardial_dice"] + 0.01
    )
    assert (list(tuned.views), tuned.settings.errors) == (["2ch", "4ch"], None)
    torch.testing.assert_close(*(each.features.networks[0].state_dict() for each in (tuned, model)))
    assert tuned.segment(demo_loop).atrial_emptying_fraction == pytest.approx(
        model.segment(demo_loop).atrial_emptying_fraction, abs=8
    )
    assert [line.split(",")[0] for line in lines if "held-out" in line and "Dice" in line] == [
        "Base model",
        "Tissue network",
        "Fine-tuned model",
    ]
    assert "CC BY-NC-SA 4.0" in tuned.about["licence"]
    torch.testing.assert_close(model.features.networks[1].state_dict(), before, rtol=0, atol=0)


def test_fine_tuning_that_lowers_dice_raises(model, patients, monkeypatch):
    monkeypatch.setattr(optimisation, "BATCH_SIZE", 2)
    monkeypatch.setattr(networks, "_FINE_TUNING_RATE", 1.0)
    with pytest.raises(et.ModelError, match="worse on held-out patients"):
        et.train(patients, views=["4ch"], base=model, steps=3, device="cpu")


def test_batch_norm_folding_preserves_output():
    network, images = build_tissue_network(), torch.randn(2, 1, 64, 32)
    network(3 * images + 1)
    torch.testing.assert_close(
        network.copy_for_inference()(images), network.eval()(images), atol=1e-5, rtol=1e-4
    )


def test_too_few_loops_raise(patients):
    with pytest.raises(et.ModelError, match="2ch has 0 labelled loops"):
        et.train(patients, "intensity", views=["2ch"])


@pytest.mark.parametrize("widths", [(16, 32, 64, 96, 128), (16, 24, 48, 72, 96)])
def test_networks_of_any_width_are_stored_in_the_newest_format(model, tmp_path, widths):
    features = LearnedFeatures(build_localiser_network(), build_tissue_network(widths))
    et.save_model(replace(model, features=features), tmp_path / "model")
    with safe_open(tmp_path / "model", "pt") as file:
        assert json.loads(file.metadata()["echotorch"])["format_version"] == FORMAT_VERSION
    assert et.load_model(tmp_path / "model", "cpu").features.tissue.maps.in_channels == widths[1]


def test_wrong_views_reach_localiser_batch_with_labels():
    examples = [build_example(et.simulate("4ch", 0, **SMALL).labelled("a"))]
    other = et.simulate("sax", 1, **SMALL).cine
    for heart in (True, False):
        task = LocaliserTask(examples, [build_negative_example(other, heart)], torch.device("cpu"))
        batch = task.make_batch(
            torch.zeros(32, dtype=torch.long), RandomSampler(32, torch.Generator().manual_seed(0))
        )
        # Synthetic images give five of no view, one of them with no heart.
        assert (int((batch.classes == OTHER_VIEW).sum()), int(batch.no_heart.sum())) == (7, 1 if heart else 3)
