import numpy as np
import pydicom
import pytest
import SimpleITK
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_array_equal

from echotorch.core.cine import Cine
from echotorch.io import read_cine
from echotorch.io.dicom_writer import write_dicom

SIZES = st.floats(0.1, 2)


@given(
    shape=st.tuples(st.integers(2, 5), st.integers(8, 13), st.integers(8, 13)),
    spacing=st.none() | st.tuples(SIZES, SIZES),
    aspect=SIZES,
    power=st.sampled_from([None, 1, 1.3]),
    r_waves=st.sampled_from([None, [0.0], [0.01], [-0.2, 0.7]]),
)
def test_round_trip(tmp_path_factory, shape, spacing, aspect, power, r_waves):
    frames = np.random.default_rng(0).integers(0, 256, shape, np.uint8)
    times = power and np.arange(shape[0]) ** power / 48.4
    cine, path = (
        Cine(frames, spacing, times, aspect, power and r_waves),
        tmp_path_factory.mktemp("a") / "a.dcm",
    )
    write_dicom(path, cine)
    reloaded = read_cine(path)
    assert_array_equal(reloaded.frames, frames)
    assert reloaded.aspect == pytest.approx(cine.aspect, abs=1e-4)
    for name in ("spacing", "times", "r_waves"):
        assert getattr(reloaded, name) == pytest.approx(getattr(cine, name))


def test_output_is_readable_by_simpleitk_and_pydicom(tmp_path, loop):
    write_dicom(tmp_path / "a.dcm", Cine(loop, (0.3, 0.5), np.arange(5) / 50, r_waves=[0.01, 0.07]))
    assert_array_equal(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(tmp_path / "a.dcm")), loop)
    data = pydicom.dcmread(tmp_path / "a.dcm")
    region = data.SequenceOfUltrasoundRegions[0]
    assert data.SOPClassUID.name == "Ultrasound Multi-frame Image Storage"
    assert (region.PhysicalDeltaX, region.PhysicalDeltaY, data.FrameTime) == pytest.approx((0.03, 0.05, 20))
    assert list(data.RWaveTimeVector) == pytest.approx([10, 70])


def test_output_bytes_and_uids_are_deterministic(tmp_path, loop):
    for name, cine in zip("abcd", [Cine(loop), Cine(loop.copy()), Cine(loop, 0.3), Cine(~loop)], strict=True):
        write_dicom(tmp_path / name, cine)
    assert (tmp_path / "a").read_bytes() == (tmp_path / "b").read_bytes()
    assert len({pydicom.dcmread(tmp_path / name).SOPInstanceUID for name in "acd"}) == 3


def test_long_frame_time_vector_round_trip(tmp_path):
    times = np.cumsum(np.random.default_rng(0).uniform(0.01, 0.03, 9000))
    write_dicom(tmp_path / "a.dcm", Cine(np.zeros((9000, 8, 8), np.uint8), times=times))
    data = pydicom.dcmread(tmp_path / "a.dcm")
    assert len(data.FrameTimeVector) == 9000
    data.file_meta.TransferSyntaxUID = pydicom.uid.ExplicitVRLittleEndian
    with pytest.warns(UserWarning, match="UN"):  # as other programs store it
        pydicom.dcmwrite(tmp_path / "b.dcm", data)
    for name in ("a.dcm", "b.dcm"):
        np.testing.assert_allclose(read_cine(tmp_path / name).times, times - times[0], atol=1e-6)
