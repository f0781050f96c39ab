"""Reading a loop to grey frames, against the usual library for its format."""

from functools import partial

import numpy as np
import pydicom
import pytest
import SimpleITK
from PIL import Image, ImageSequence

import echotorch as et
from benchmarks.files import save_cine
from echotorch.bench.files import add_ecg_strip, write_jpeg_dicom


@pytest.fixture(scope="module")
def cine(quick):
    grey = et.simulate("4ch", 1000, frames=2 if quick else 10, size=(600, 800)).cine.frames
    return et.Cine(np.tile(grey, (1 if quick else 5, 1, 1)), 0.3)


@pytest.fixture(scope="module", params=["no flow declared", "flow possible", "flow shown"])
def colour_loop(request, tmp_path_factory, cine):
    path, colours = tmp_path_factory.mktemp("reading") / "loop.dcm", add_ecg_strip(cine)
    if request.param == "flow shown":
        colours[:, 500:560, 350:450] = (255, 60, 0)
    write_jpeg_dicom(path, cine, colours, UltrasoundColorDataPresent=int(request.param != "no flow declared"))
    return request.param, path


def read_with_echotorch(path):
    return et.read_cine(path).frames


def read_colour_with_pydicom(path):
    data = pydicom.dcmread(path)
    data.pixel_array_options(decoding_plugin="pillow")  # its fastest, and the one that needs no extra
    return np.stack([Image.fromarray(frame).convert("L") for frame in data.pixel_array])


def read_with_simpleitk(path):
    return SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path))


def read_with_opencv(path):
    cv2 = pytest.importorskip("cv2")
    video, frames = cv2.VideoCapture(path), []
    while (frame := video.read()[1]) is not None:
        frames.append(cv2.cvtColor(frame, cv2.COLOR_BGR2GRAY))
    return np.stack(frames)


def read_with_pillow(path):
    with Image.open(path) as image:
        return np.stack([np.asarray(frame.convert("L")) for frame in ImageSequence.Iterator(image)])


def read_with_pydicom(path):
    return pydicom.pixels.pixel_array(path, decoding_plugin="pillow" if "jpeg" in path.name else "")


def read_rgb_with_pydicom(path):
    cv2 = pytest.importorskip("cv2")
    return np.stack([cv2.cvtColor(frame, cv2.COLOR_RGB2GRAY) for frame in read_with_pydicom(path)])


# By file suffix: the peer, its reader, and echotorch's target speed-up.
PEERS = {
    "dcm": ("pydicom", read_with_pydicom, 1),
    "rgb.dcm": ("pydicom", read_rgb_with_pydicom, 1),
    "rle.dcm": ("SimpleITK", read_with_simpleitk, 1),
    "grey-jpeg.dcm": ("pydicom", read_with_pydicom, 2),
    "nii.gz": ("SimpleITK", read_with_simpleitk, 1),
    "mha": ("SimpleITK", read_with_simpleitk, 1),
    "nrrd": ("SimpleITK", read_with_simpleitk, 1),
    "mp4": ("OpenCV", read_with_opencv, 2),
    "ecg.mp4": ("OpenCV", read_with_opencv, 2),
    "gif": ("Pillow", read_with_pillow, 1),
    "npy": ("NumPy", np.load, 1),
}


def measure_reading(time_calls, record_figures, cine, path, kind, peer, peer_reader, target):
    """Return the frames and the mean error above row 496. Colour lower down is not read as its brightness."""
    work = f"read_cine, 50 frames of 800 x 600, {kind}"
    frames = time_calls(partial(peer_reader if peer else read_with_echotorch, path), 5, work=work, peer=peer)
    error = np.abs(frames[:, :496].astype(np.int16) - cine.frames[:, :496]).mean()
    record_figures(error=error, unit="grey levels", bytes=path.stat().st_size + frames.nbytes)
    if peer:
        record_figures(target=target)
    return frames, error


@pytest.mark.parametrize("peer", [None, "pydicom"])
def test_colour_jpeg(time_calls, record_figures, cine, colour_loop, peer):
    case, path = colour_loop
    frames, _ = measure_reading(
        time_calls,
        record_figures,
        cine,
        path,
        f"colour JPEG DICOM, {case}",
        peer,
        read_colour_with_pydicom,
        2,
    )
    assert np.abs(frames[:, :496].astype(np.int16) - read_colour_with_pydicom(path)[:, :496]).max() <= 1


@pytest.fixture(scope="module", params=PEERS)
def saved_loop(request, tmp_path_factory, cine):
    save_cine(path := tmp_path_factory.mktemp("reading") / f"loop.{request.param}", cine)
    return request.param, path


@pytest.mark.parametrize("by_peer", [False, True])
def test_formats(time_calls, record_figures, cine, saved_loop, by_peer):
    suffix, path = saved_loop
    peer, peer_reader, target = PEERS[suffix]
    _, error = measure_reading(
        time_calls, record_figures, cine, path, suffix, peer if by_peer else None, peer_reader, target
    )
    assert error <= (5 if suffix.endswith(("mp4", "jpeg.dcm")) else 0)
