"""EchoNet-Dynamic's layout, made from simulated patients."""

import json
import shutil

import cv2
import numpy as np
import pytest
import shapely
from typer.testing import CliRunner

import echotorch as et
from echotorch.cli import app
from echotorch.core.errors import InputError
from echotorch.io.contours import Tracing
from echotorch.io.datasets import LabelledLoop, list_dataset
from echotorch.training.examples import extract_labelled_shapes

SPLITS = ["TRAIN"] * 8 + ["VAL", "TEST", "TEST"]


def make_chords(contour):
    """The long axis from the apex to mid-valve, then the middle chord of each of 20 disks."""
    apex, base, cavity = contour[12], (contour[0] + contour[-1]) / 2, shapely.Polygon(contour)
    across = (base - apex)[::-1] * (1, -1)
    centres = apex + (np.arange(20)[:, None] + 0.5) / 20 * (base - apex)
    cuts = (shapely.get_coordinates(cavity & shapely.LineString([c - across, c + across])) for c in centres)
    return [[*apex, *base], *([*cut[0], *cut[-1]] for cut in cuts)]


@pytest.fixture(scope="module")
def loops():
    return [
        et.simulate("4ch", seed, size=(112, 112), frames=6, start_phase=seed % 3 / 3) for seed in range(11)
    ]


@pytest.fixture(scope="module")
def echonet(tmp_path_factory, loops):
    directory = tmp_path_factory.mktemp("echonet")
    (directory / "Videos").mkdir()
    listed = ["FileName,EF,ESV,EDV,FrameHeight,FrameWidth,FPS,NumberOfFrames,Split"]
    traced = ["FileName,X1,Y1,X2,Y2,Frame"]
    for number, (loop, split) in enumerate(zip(loops, SPLITS, strict=True)):
        name = f"0X{number:02}AB"
        video = cv2.VideoWriter(
            f"{directory}/Videos/{name}.avi", cv2.VideoWriter_fourcc(*"MJPG"), 50, (112, 112)
        )
        for frame in loop.cine.frames:
            video.write(np.dstack([frame] * 3))
        video.release()
        listed.append(f"{name},{loop.ejection_fraction},40,100,112,112,50,6,{split}")
        for frame in sorted((loop.ed, loop.es)):
            rows = make_chords(loop.endocardium[frame])
            traced += [",".join([f"{name}.avi", *(f"{x:.3f}" for x in row), str(frame)]) for row in rows]
    # As in the published tables, a listed video has no tracing, and a traced one is not listed.
    (directory / "FileList.csv").write_text("\n".join([*listed, "0XFF,50,1,2,768,1024,50,6,TRAIN\n"]))
    (directory / "VolumeTracings.csv").write_text("\n".join([*traced, "0XEE.avi,1,2,3,4,0\n"]))
    return directory


@pytest.fixture
def edited(echonet, tmp_path):
    def edit(change):
        shutil.copytree(echonet, tmp_path / "copy")
        for table in (tmp_path / "copy").glob("*.csv"):
            table.write_bytes(change(table.read_text()).encode())
        return tmp_path / "copy"

    return edit


def load_test_contours(directory):
    return [
        t.endocardium.tolist()
        for entry in list_dataset(directory, split="test")
        for t in entry.load().tracings
    ]


def test_chords_give_the_traced_cavity_at_ed_and_es(echonet, loops):
    assert any(loop.es < loop.ed for loop in loops)
    for entry, truth in zip(list_dataset(echonet), loops, strict=True):
        loop = entry.load()
        assert (loop.view, loop.cine.spacing, loop.cine.ed, loop.cine.es) == ("4ch", None, 0, 1)
        for tracing, pixels, frame in zip(loop.tracings, loop.cine.frames, (truth.ed, truth.es), strict=True):
            assert np.abs(truth.cine.frames.astype(int) - pixels).sum((1, 2)).argmin() == frame
            actual, true = shapely.Polygon(tracing.endocardium), shapely.Polygon(truth.endocardium[frame])
            assert (actual ^ true).area < 0.1 * true.area
            # The data set's authors join the ends of the chords.
            ends = np.reshape(make_chords(truth.endocardium[frame])[1:], (-1, 2, 2))
            joined = shapely.Polygon([*ends[:, 0], *ends[::-1, 1]])
            assert (actual ^ joined).area < 0.04 * joined.area


def test_oblique_valve_and_second_tracing_are_excluded(edited):
    arc = np.linspace(0, np.pi, 25)
    contour = np.c_[56 - 20 * np.cos(arc), 80 - 60 * np.sin(arc) ** 0.7 + 10 * np.cos(arc) ** 9]
    rows = [*make_chords(contour), *make_chords(contour + 9)]
    table = "".join(f"0X09AB,{a},{b},{c},{d},{frame}\n" for frame in (0, 1) for a, b, c, d in rows)
    directory = edited(lambda text: text.replace("0X09AB.avi", "other") + table * (",X1," in text))
    points = np.array(load_test_contours(directory)[0])
    assert shapely.distance(shapely.points(points), shapely.LineString(contour)).max() < 0.01
    assert np.linalg.norm(points[-1] - contour[-1]) < 4


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text.replace("\n", "\r\n") + ",,,,,\r\n",
        lambda text: "sep=;\n" + text.replace(".avi", "").replace(",", ";").replace(".", ","),
        lambda text: "Export\n\n" + text.lower().replace(",", "\t"),
        lambda text: "\n".join('"' + '","'.join(line.split(",")[::-1]) + '"' for line in text.splitlines()),
        lambda text: text.replace("AB,", "AB.avi,"),
    ],
)
def test_spreadsheet_csv_dialects_parse_identically(echonet, edited, change):
    assert load_test_contours(edited(change)) == load_test_contours(echonet)


@pytest.mark.parametrize(
    ("old", "new", "cause"),
    [
        ("Split", "Part", r"FileList\.csv: .*FileName and Split"),
        ("1,2,3,4,0", "1,two,3,4,0", r"VolumeTracings\.csv: line 464: 'two'"),
        ("1,2,3,4,0", "1,5,2,5,3,4,0", "line 464 has 8 cells"),
        ("TEST", "VAL", "no traced video is in test; the splits are TRAIN, VAL"),
        ("0XFF", "0X09AB", "0X09AB is in two splits"),
        ("0X09AB", "0X77", r"there is no 0X77\.avi"),
        ("0XEE.avi,1,2,3,4,0", "0X09AB,1,2,3,4,6", "frame 6: the video has frames 0 to 5"),
        ("0XEE.avi,1,2,3,4,0", "0X09AB,1,2,3,4,5", "frame 5: .*three or more chords"),
    ],
)
def test_invalid_tables_raise(edited, old, new, cause):
    with pytest.raises(InputError, match=cause):
        load_test_contours(edited(lambda text: text.replace(old, new)))


@pytest.mark.parametrize("view", ["4ch", "sax"])
def test_inferred_wall_overlaps_true_wall(view):
    truth = et.simulate(view, 3, size=(112, 112), frames=4, lesion=None)
    tracings = tuple(Tracing(frame, truth.endocardium[frame]) for frame in range(4))
    shapes = extract_labelled_shapes(
        LabelledLoop("a", view, truth.cine, (0, 1, 2, 3), None, tracings), range(4)
    )
    for shape, inner, outer in zip(shapes.numpy(), truth.endocardium, truth.epicardium, strict=True):
        wall, true = (shapely.Polygon(c) - shapely.Polygon(inner) for c in (shape[len(inner) :], outer))
        assert 2 * (wall & true).area / (wall.area + true.area) > 0.7


def test_train_and_evaluate_use_their_splits_and_skip_epicardium(echonet, tmp_path):
    model = et.train(echonet, "intensity", device="cpu")
    assert (model.about["loops"], model.about["epicardium"]) == ({"4ch": 8}, "inferred")
    assert not model.segment(et.simulate(frames=4).cine).epicardial_confidence.any()
    metrics = et.evaluate(model, echonet)
    assert metrics["loops"] == 2
    assert metrics["dice"] > 0.88
    assert {value for name, value in metrics.items() if "epicardial" in name} == {None}
    et.save_model(model, tmp_path / "model")
    options = ["--model", tmp_path / "model", "--split", "val", "-o", tmp_path / "figures"]
    assert CliRunner().invoke(app, ["evaluate", *map(str, [echonet, *options])]).exit_code == 0
    assert json.loads((tmp_path / "figures").read_text())["loops"] == 1
    with pytest.raises(InputError, match="has splits"):
        et.evaluate(model, tmp_path, split="val")
