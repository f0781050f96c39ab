import gzip

import nibabel
import numpy as np
import pytest
import SimpleITK
from numpy.testing import assert_allclose, assert_array_equal
from PIL import Image

from echotorch.core.cine import Cine
from echotorch.core.errors import OutputError
from echotorch.io import read_cine
from echotorch.io.masks import read_masks, write_masks


@pytest.mark.parametrize(("spacing", "aspect"), [((0.3, 0.5), 1), ((1, 0.5), 1), (None, 1), (None, 1.25)])
def test_masks_round_trip_with_calibration(tmp_path, loop, spacing, aspect):
    cine, path = Cine(loop, spacing, aspect=aspect), tmp_path / "masks.nii.gz"
    write_masks(path, loop // 80, cine)
    assert_array_equal(read_masks(path), loop // 80, strict=True)
    assert_array_equal(SimpleITK.GetArrayFromImage(SimpleITK.ReadImage(path)), loop // 80)
    reloaded = read_cine(path)
    assert (reloaded.spacing, reloaded.aspect, reloaded.times) == (spacing, cine.aspect, None)


@pytest.mark.parametrize("suffix", [".nii.gz", ".mha", ".nrrd"])
@pytest.mark.parametrize("axes", [2, 3])
def test_masks_overlay_their_source_in_itk(tmp_path, loop, suffix, axes):
    image = SimpleITK.GetImageFromArray(loop if axes == 3 else loop[0])
    image.SetSpacing((0.3, 0.5, 2.0)[:axes])
    image.SetOrigin((5.0, -7.0, 9.0)[:axes])
    image.SetDirection(np.array([[0.6, -0.8, 0], [0.8, 0.6, 0], [0, 0, 1]])[:axes, :axes].ravel())
    image.SetMetaData("ITK_FileNotes", "Jane Doe")
    source, first = tmp_path / f"loop{suffix}", 2 * (axes - 2)
    SimpleITK.WriteImage(image, source)
    cine = read_cine(source, frames=slice(first, None))
    write_masks(tmp_path / "masks.nii.gz", cine.frames, cine, source, first)
    masks = SimpleITK.ReadImage(tmp_path / "masks.nii.gz")
    resampled = SimpleITK.Resample(masks, image, interpolator=SimpleITK.sitkNearestNeighbor)
    assert_array_equal(SimpleITK.GetArrayFromImage(resampled).reshape(-1, 24, 32)[first:], cine.frames)
    assert b"Doe" not in gzip.decompress((tmp_path / "masks.nii.gz").read_bytes())


def test_masks_of_a_source_with_a_time_axis(tmp_path, loop):
    image = nibabel.Nifti1Image(loop.T[:, :, None], np.diag([0.3, 0.5, 1, 1]))
    image.header.set_zooms((0.3, 0.5, 1, 0.02))
    image.to_filename(tmp_path / "loop.nii")
    write_masks(tmp_path / "masks.nii", loop[2:], Cine(loop[2:], (0.3, 0.5)), tmp_path / "loop.nii", 2)
    masks = nibabel.load(tmp_path / "masks.nii")
    assert_array_equal(masks.dataobj, image.dataobj[..., 2:])
    assert_allclose(masks.affine, image.affine)
    assert masks.header["toffset"] == pytest.approx(0.04)
    with pytest.raises(OutputError, match="is an input"):
        write_masks(tmp_path / "loop.nii", loop, Cine(loop), tmp_path / "loop.nii")


def test_labels_are_never_rescaled(tmp_path, loop, assert_read_error):
    labels = (loop > 99).astype(np.uint8)
    for stored in (labels.astype(np.float32), labels.astype(bool)):
        np.save(tmp_path / "a.npy", stored)
        assert_array_equal(read_masks(tmp_path / "a.npy"), labels, strict=True)
    image = Image.fromarray(labels[0])
    image.putpalette([0, 0, 0, 255, 0, 0])
    image.save(tmp_path / "a.png")
    assert_array_equal(read_masks(tmp_path / "a.png"), labels[:1])
    image.convert("RGB").save(tmp_path / "a.png")
    assert_read_error(tmp_path / "a.png", "not colours", read_masks)
    for factor in (0.5, 300, -1, np.nan):
        np.save(tmp_path / "a.npy", labels * np.float32(factor))
        assert_read_error(tmp_path / "a.npy", "whole numbers", read_masks)


@pytest.mark.parametrize(
    ("name", "count", "message"), [("a.png", 5, "must end in"), ("a.nii", 4, "the loop is")]
)
def test_invalid_write_arguments_raise_output_error(tmp_path, loop, name, count, message):
    with pytest.raises(OutputError, match=message):
        write_masks(tmp_path / name, loop[:count], Cine(loop))
