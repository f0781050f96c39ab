import json

import numpy as np
import pytest
import typer
from PIL import Image
from typer.testing import CliRunner

import echotorch as et
from echotorch.cli import motion
from echotorch.io.contours import write_contours
from echotorch.io.fields import read_field

app = typer.Typer()
app.command("register")(motion.run_register_command)
app.command("track")(motion.run_track_command)


def run_command(*arguments):
    return CliRunner().invoke(app, [str(argument) for argument in arguments], catch_exceptions=False).output


@pytest.fixture(scope="module")
def loop():
    return et.simulate("4ch", 52, frames=12, size=(160, 224))


def save_frames(directory, frames, name="loop.npy"):
    np.save(directory / name, frames)
    return directory / name


def test_register_writes_field_and_redacts_burnt_in_text(tmp_path, loop):
    named = loop.cine.frames.copy()
    named[:, 2:8, 2:40:2] = 255
    for name, frames in (("plain", loop.cine.frames), ("named", named)):
        run_command("register", save_frames(tmp_path, frames), "--fixed-frame", 1, "-o", tmp_path / name)
    expected = et.register(named[1], named[2]).displacement[0]
    np.testing.assert_allclose(read_field(tmp_path / "named/displacement.mha"), expected, atol=1e-4)
    plain, hidden = (
        np.asarray(Image.open(tmp_path / name / "registration.png"), int) for name in ("plain", "named")
    )
    assert plain[100:200, 200:280].mean() > 20
    assert np.abs(plain - hidden)[:200].max() < 100


def test_track_reports_strain_and_method(tmp_path, loop):
    write_contours(tmp_path / "wall.json", [et.Tracing(0, loop.endocardium[0])])
    options = ["--points", tmp_path / "wall.json", "--ed", 0, "--es", loop.es, "-o", tmp_path]
    assert "by speckle tracking" in run_command("track", save_frames(tmp_path, loop.cine.frames), *options)
    result = json.loads((tmp_path / "strain.json").read_text())
    assert result["global_strain"] == pytest.approx(loop.strain[loop.es], abs=2.5)
    assert len(et.read_cine(tmp_path / "tracking.mp4").frames) == 12


def test_input_is_not_overwritten_and_missing_frame_is_named(tmp_path, loop):
    Image.fromarray(loop.cine.frames[0]).save(path := tmp_path / "registration.png")
    with pytest.raises(et.OutputError, match="is an input"):
        run_command("register", path, path, "-o", tmp_path)
    with pytest.raises(et.InputError, match="no frame 1"):
        run_command("register", path, "-o", tmp_path)
    assert list(tmp_path.iterdir()) == [path]
