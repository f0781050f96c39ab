import numpy as np
import pytest
import typer
from PIL import Image, ImageDraw
from typer.testing import CliRunner

import echotorch as et
from echotorch.cli.cluster import run_cluster_command
from echotorch.io.masks import read_masks, write_masks

app = typer.Typer()
app.command()(run_cluster_command)


def run_command(*arguments):
    return CliRunner().invoke(app, [*map(str, arguments), "--device", "cpu"], catch_exceptions=False)


@pytest.fixture
def loop(tmp_path):
    """A dark and a bright half, and a white label beside them."""
    frames = np.zeros((4, 80, 100), np.uint8)
    frames[:, 10:70, 30:90] = np.random.default_rng(0).random((4, 60, 60)) * ([60] * 30 + [250] * 30)
    frames[:, 30:40, 2:14] = 255
    np.save(tmp_path / "loop.npy", frames)
    return tmp_path / "loop.npy"


def test_writes_labels_and_redacted_video(loop, tmp_path):
    assert "clusters.mp4" in run_command(loop, "-o", tmp_path / "out", "--clusters", 3, "--seed", 2).output
    assert np.array_equal(
        read_masks(tmp_path / "out/labels.nii.gz"), et.cluster(np.load(loop), 3, seed=2).labels
    )
    video = et.read_cine(tmp_path / "out/clusters.mp4").frames
    assert video.shape == (4, 80, 100)
    assert video[..., :16].max() < 8 < video[:, 20:60, 70:85].mean()


@pytest.mark.parametrize("whole_frame", [False, True])
def test_single_frame_gives_image(loop, tmp_path, whole_frame):
    run_command(loop, "-o", tmp_path, "--frames", "1:2", *["--whole-frame"] * whole_frame)
    image = np.asarray(Image.open(tmp_path / "clusters.png"))
    assert image[:, :16].any() == whole_frame
    assert (image[40, 40].argmax(), image[40, 80].argmax()) == (0, 2)


def test_input_is_never_overwritten(loop, tmp_path):
    source, frames = tmp_path / "out/labels.nii.gz", np.load(loop)
    write_masks(source, frames, et.Cine(frames))
    with pytest.raises(et.OutputError, match="is an input"):
        run_command(source, "-o", source.parent)
    assert list(source.parent.iterdir()) == [source]
    assert np.array_equal(read_masks(source), frames)


def test_failure_leaves_no_labels(loop, tmp_path):
    (tmp_path / "out/clusters.mp4").mkdir(parents=True)
    with pytest.raises(et.OutputError, match="folder"):
        run_command(loop, "-o", tmp_path / "out")
    assert [path.name for path in (tmp_path / "out").iterdir()] == ["clusters.mp4"]


def test_text_screen_needs_whole_frame_option(tmp_path):
    screen = Image.new("L", (320, 240))
    ImageDraw.Draw(screen).text((20, 20), "DOE, JANE  1950-01-31", 255)
    screen.save(tmp_path / "screen.png")
    with pytest.raises(et.InputError, match="no ultrasound sector"):
        run_command(tmp_path / "screen.png", "-o", tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert (
        "clusters.png" in run_command(tmp_path / "screen.png", "-o", tmp_path / "out", "--whole-frame").output
    )
