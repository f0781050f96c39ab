"""Volume headers: their affines and label names, and the placement of one file on another's grid."""

import itertools
import json

import nibabel
import numpy as np
import pytest
import SimpleITK
from numpy.testing import assert_allclose, assert_array_equal
from scipy.ndimage import binary_erosion

import echotorch as et
from echotorch.cli.motion import run_register_command
from echotorch.io.datasets import list_dataset
from echotorch.io.fields import read_field, write_field
from echotorch.io.grid_alignment import align_to_reference
from echotorch.io.masks import read_masks, write_masks

AFFINE = np.array([[-0.6, 0, 0, 12], [0, -0.3, 0, -7], [0, 0, 1, 3], [0, 0, 0, 1]])
LABELS = np.random.default_rng(0).integers(0, 4, (9, 24, 32), np.uint8)


@pytest.fixture
def save_nifti(tmp_path):
    def write_file(name, frames, affine=AFFINE, orientation=None):
        image = nibabel.Nifti1Image(frames.T, affine)
        (image if orientation is None else image.as_reoriented(np.array(orientation))).to_filename(
            tmp_path / name
        )
        return tmp_path / name

    return write_file


@pytest.mark.parametrize("order", list(itertools.permutations(range(3))))
def test_masks_in_any_storage_order_overlay_the_loop(save_nifti, order):
    cine = et.read_cine(save_nifti("loop.nii", LABELS))
    for signs in itertools.product((1, -1), repeat=3):
        path = save_nifti("masks.nii", LABELS, orientation=np.c_[order, signs])
        assert_array_equal(read_masks(path, cine), LABELS)


def test_masks_reoriented_by_itk_overlay_a_loop_without_geometry(tmp_path):
    cine = et.Cine(LABELS, spacing=(0.6, 0.3))
    write_masks(tmp_path / "masks.nii", LABELS, cine)
    reoriented = SimpleITK.DICOMOrient(SimpleITK.ReadImage(tmp_path / "masks.nii"), "RAS")
    SimpleITK.WriteImage(reoriented, tmp_path / "masks.nrrd")
    assert_array_equal(read_masks(tmp_path / "masks.nrrd"), LABELS[:, ::-1, ::-1])
    assert_array_equal(read_masks(tmp_path / "masks.nrrd", cine), LABELS)


@pytest.mark.parametrize("affine", [None, np.eye(4), np.diag([0.6, 0.3, 1, 1]), np.diag([-0.6, -0.3, -1, 1])])
def test_masks_without_a_position_stay_as_stored(save_nifti, affine):
    for cine in et.read_cine(save_nifti("loop.nii", LABELS)), et.Cine(LABELS):
        assert_array_equal(read_masks(save_nifti("masks.nii", LABELS, affine), cine), LABELS)


def test_masks_with_disjoint_geometry_are_rejected(save_nifti, assert_read_error):
    cine = et.read_cine(save_nifti("loop.nii", LABELS))
    path = save_nifti("masks.nii", LABELS, AFFINE @ np.diag([-1, 1, 1, 1]))
    assert_read_error(
        path, r"does not overlay the loop: its affine is \[\[0.6", lambda path: read_masks(path, cine)
    )


def test_dataset_masks_are_aligned(save_nifti, tmp_path):
    save_nifti("4ch.nii", LABELS)
    save_nifti("4ch_masks.nii", LABELS, orientation=[[0, -1], [1, -1], [2, 1]])
    assert_array_equal(list_dataset(tmp_path)[0].load().masks, LABELS)


def test_moving_image_is_resampled_as_itk_does(save_nifti, loop):
    angle = 0.2
    rotation = np.eye(4)
    rotation[:2] = [[np.cos(angle), -np.sin(angle), 0, 2], [np.sin(angle), np.cos(angle), 0, 1]]
    paths = (
        save_nifti("fixed.nii", loop),
        save_nifti("moving.nii", loop, rotation @ AFFINE @ np.diag([1.2, 1.5, 1, 1])),
    )
    fixed, moving = map(et.read_cine, paths)
    aligned = align_to_reference(moving.frames, moving.affine, fixed, resample=True)
    itk_fixed, itk_moving = (SimpleITK.ReadImage(path, SimpleITK.sitkFloat32) for path in paths)
    expected = SimpleITK.GetArrayFromImage(SimpleITK.Resample(itk_moving, itk_fixed, defaultPixelValue=-1))
    interior = binary_erosion(expected[0] >= 0, iterations=2)
    assert interior.mean() > 0.3
    assert_allclose(aligned[:, interior], expected[:, interior], atol=0.51)


def test_register_finds_no_motion_between_storage_orders(save_nifti, tmp_path, loop):
    fixed, moving = (
        save_nifti("fixed.nii", loop),
        save_nifti("moving.nii", loop, orientation=[[0, -1], [1, 1], [2, 1]]),
    )
    run_register_command(fixed, tmp_path / "out", moving, device="cpu")
    assert json.loads((tmp_path / "out/result.json").read_text())["ssd_before"] == 0
    assert abs(read_field(tmp_path / "out/displacement.mha")).max() < 1e-3


def test_pixdim_that_contradicts_the_sform_gives_no_spacing(tmp_path, loop):
    image, path = nibabel.Nifti1Image(loop.T, AFFINE), tmp_path / "loop.nii"
    image.header.set_zooms((0.5, 0.5, 1))
    image.to_filename(path)
    cine = et.read_cine(path)
    assert cine.spacing is None
    assert "pixdim gives pixels of 0.5 x 0.5, and the sform 0.6 x 0.3" in cine.notes[0]
    assert not et.read_cine(path, spacing=(0.6, 0.3)).notes

    image.set_sform(np.eye(4))
    image.to_filename(path)
    assert et.read_cine(path).spacing == (0.5, 0.5)


def test_zero_sform_falls_back_to_qform(tmp_path, loop):
    image, path = nibabel.Nifti1Image(loop.T, None), tmp_path / "loop.nii"
    image.header.set_qform(AFFINE, "scanner")
    image.header.set_sform(np.diag([0, 0, 0, 1]), "scanner")
    image.to_filename(path)
    cine = et.read_cine(path)
    write_masks(tmp_path / "masks.nii", loop % 3, cine, path)
    assert cine.spacing == (0.6, 0.3)
    assert_allclose(nibabel.load(tmp_path / "masks.nii").affine, AFFINE, atol=1e-6)


def test_field_takes_the_plane_of_a_sheared_source(save_nifti, tmp_path, loop):
    sheared = AFFINE.copy()
    sheared[0, 2] = 0.1
    fields = []
    for affine in AFFINE, sheared:
        write_field(tmp_path / "field.mha", np.ones((2, 24, 32)), source=save_nifti("loop.nii", loop, affine))
        field = SimpleITK.ReadImage(tmp_path / "field.mha")
        fields.append([*field.GetOrigin(), *field.GetSpacing(), *field.GetDirection(), *field[0, 0]])
    assert_allclose(*fields, atol=1e-6)


def save_segmentation(path, names):
    image = SimpleITK.GetImageFromArray(LABELS)
    for index, name in enumerate(names):
        image.SetMetaData(f"Segment{index}_Name", name)
        image.SetMetaData(f"Segment{index}_LabelValue", str(index + 1))
    SimpleITK.WriteImage(image, path)
    return path


@pytest.mark.parametrize(
    ("names", "expected"),
    [
        (["myocardium", "cavity"], [2, 1, 3]),
        (["Left atrium cavity", "Left ventricle", "LV_Myocardium"], [3, 1, 2]),
        (["Right ventricle", "LV endo", "LV epi"], [0, 1, 2]),
        (["Segment_1", "Segment_2", "Segment_3"], [1, 2, 3]),
    ],
)
def test_segment_names_determine_labels(tmp_path, names, expected):
    path = save_segmentation(tmp_path / "masks.seg.nrrd", names)
    assert_array_equal(read_masks(path), np.array([0, *expected])[LABELS])


def test_segment_name_that_collides_with_an_unnamed_label_is_refused(tmp_path, assert_read_error):
    path = save_segmentation(tmp_path / "masks.seg.nrrd", ["myocardium", "Doe"])
    assert "Doe" not in assert_read_error(path, "names label 1 as the myocardium", read_masks)
