import subprocess
import sys
from unittest import mock

import numpy as np
import pytest
import SimpleITK as sitk
import torch
from scipy import ndimage

import echotorch as et
from echotorch.io.fields import read_field, write_field
from echotorch.motion import measures
from echotorch.motion.methods import METHODS
from echotorch.motion.registration import Registration
from echotorch_kernels import variational

SHAPE = (60, 76)
MOVING = 128 + 400 * ndimage.gaussian_filter(np.random.default_rng(0).normal(size=SHAPE), 2)
ROWS, COLUMNS = np.indices(SHAPE)
TRUTH = np.stack([1.5 + np.sin(ROWS / 20), -1 + 0.8 * np.cos(COLUMNS / 20)])
FIXED = ndimage.map_coordinates(MOVING, np.indices(SHAPE) + TRUTH[::-1], mode="nearest")
INNER = np.pad(np.ones((40, 56), bool), 10)


@pytest.mark.parametrize("method", [name for name in METHODS if name != "label"])
def test_each_method_recovers_known_warp(method):
    error = measures.end_point_error(et.register(FIXED, MOVING, method).displacement, TRUTH, INNER)
    assert error < (0.05 if method == "variational" else 0.4)


def test_default_stops_early_unless_iterations_are_given():
    def count_steps(moving, **options):
        with mock.patch.object(variational, "_solve_step", wraps=variational._solve_step) as solve:
            et.register(MOVING, moving, **options)
        return solve.call_count

    assert count_steps(MOVING) == 3 < count_steps(np.roll(MOVING, 4, 1))  # one on each level
    assert count_steps(MOVING, iterations=5) == 15
    assert count_steps(MOVING, iterations=5, tolerance=0.1) == 9


def test_early_stopping_is_independent_of_batch():
    moving = np.stack([np.roll(MOVING, shift, 1) for shift in (1, 5)])
    together = et.register(np.stack([MOVING, MOVING]), moving).displacement
    for image, field in zip(moving, together, strict=True):
        torch.testing.assert_close(et.register(MOVING, image).displacement[0], field)


def test_label_demons_moves_each_border():
    fixed, moving = (
        2 - np.digitize(np.hypot(ROWS - 30, COLUMNS - x), radii)
        for x, radii in ((38, (9, 18)), (41, (13, 21)))
    )
    warped = et.register(fixed, moving, "label").warp_labels(moving)
    assert (
        measures.misclassification_rate(warped, fixed)
        < 0.02
        < measures.misclassification_rate(moving, fixed) / 5
    )


def test_mask_excludes_static_region():
    static_region = (abs(ROWS - 30) < 10) & (abs(COLUMNS - 38) < 10)
    fixed, outside = (
        np.where(static_region, MOVING, FIXED),
        ~ndimage.binary_dilation(static_region, iterations=2),
    )
    masked, plain = (
        measures.end_point_error(et.register(fixed, MOVING, mask=mask).displacement, TRUTH, static_region)
        for mask in (outside, None)
    )
    assert masked < 0.3 < plain


@pytest.mark.parametrize("method", METHODS)
def test_constant_images_give_no_motion(method):
    actual = et.register(np.full((16, 17), 7), np.full((16, 17), 9), method, iterations=2).displacement
    assert actual.abs().max() < 0.05


@pytest.mark.parametrize(
    ("fixed", "moving", "options", "message"),
    [
        (FIXED, MOVING[1:], {}, "equal in shape"),
        (FIXED * np.nan, MOVING, {}, "NaN"),
        ("a.png", MOVING, {}, "real numbers"),
        (FIXED[:8], MOVING[:8], {}, "16 pixels"),
        (FIXED, MOVING, {"levels": 5}, "room for 3 levels"),
        (FIXED, MOVING, {"method": "best"}, "unknown method"),
        (FIXED, MOVING, {"method": "label"}, "label images"),
        (FIXED, MOVING, {"sigma": 1}, "and not sigma"),
        (FIXED, MOVING, {"iterations": 0.5}, "whole number"),
        (FIXED, MOVING, {"mask": np.zeros(SHAPE)}, "empty"),
    ],
)
def test_register_rejects_invalid_input(fixed, moving, options, message):
    with pytest.raises(et.InputError, match=message):
        et.register(fixed, moving, **options)


def test_point_transform_opposes_warp_and_inverts():
    shift, dot = Registration(np.ones((2, *SHAPE)) * [[[3]], [[-2]]]), (ROWS == 20) & (COLUMNS == 30)
    assert shift.warp(dot)[22, 27] == pytest.approx(1)
    assert shift.then(shift).carry([[27, 22]]).tolist() == [pytest.approx([33, 18])]
    deformation = Registration(TRUTH)
    assert deformation.inverse().carry(deformation.carry([[27, 22]])).tolist() == [
        pytest.approx([27, 22], abs=0.01)
    ]


def test_measures_match_hand_computed_values():
    right, up = (np.ones((2, 2, 2)) * np.reshape(vector, (2, 1, 1)) for vector in ((3, 0), (0, -4)))
    assert [float(f(right, up)) for f in (measures.end_point_error, measures.mddf, measures.rddf)] == [
        5,
        1,
        90,
    ]
    a, b = [[1, 1], [1, 0]], [[1, 3], [0, 0]]
    assert [float(f(a, b)) for f in (measures.ssd, measures.dice, measures.misclassification_rate)] == [
        1.25,
        0.5,
        0.5,
    ]


@pytest.mark.parametrize("suffix", [".mha", ".nii.gz", ".nrrd"])
def test_saved_field_gives_same_warp_in_simpleitk(tmp_path, suffix):
    image = sitk.GetImageFromArray(MOVING)
    image.SetSpacing((0.3, 0.5))
    image.SetOrigin((4, -7))
    image.SetDirection((0.6, -0.8, 0.8, 0.6))
    sitk.WriteImage(image, source := tmp_path / f"moving{suffix}")
    write_field(path := tmp_path / f"field{suffix}", TRUTH, source=source)
    expected = sitk.Resample(
        image, sitk.DisplacementFieldTransform(sitk.ReadImage(path, sitk.sitkVectorFloat64))
    )
    actual = Registration(torch.tensor(TRUTH)).warp(MOVING).numpy()
    np.testing.assert_allclose(sitk.GetArrayFromImage(expected)[INNER], actual[INNER], atol=0.01)
    np.testing.assert_allclose(read_field(path), TRUTH, atol=1e-5)
    with pytest.raises(et.OutputError, match="is an input"):
        write_field(source, TRUTH, source=source)


def test_arrays_need_no_file_libraries():
    blocked = "import sys; sys.modules.update(dict.fromkeys(['pydicom', 'av', 'kornia', 'SimpleITK']))"
    call = "import echotorch as et, torch; et.register(torch.rand(16, 16), torch.rand(16, 16))"
    subprocess.run([sys.executable, "-c", f"{blocked}; {call}"], check=True)
