"""Units of NRRD and MetaImage, and 3D Slicer's sequences."""

import nibabel
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from echotorch.io import read_cine
from echotorch.io.masks import write_masks
from tests.io.test_cine_reader import save_loop


def write_nrrd_sequence(path, frames, is_list_first, values="", unit="mm", step=0.3, depth=1, colour=False):
    count, height, width = frames.shape
    axes = [(width, f"({step},0,0)"), (height, f"(0,{2 * step},0)"), (depth, "(0,0,1)")]
    axes = [(*axis, "domain") for axis in axes]
    axes.insert(0 if is_list_first else 3, (count, "none", "list"))
    data = np.repeat(frames[:, None], depth, 1)
    data = np.moveaxis(data, 0, -1) if is_list_first else data
    if colour:
        axes, data = [(3, "none", "RGB-color"), *axes], np.stack([data] * 3, -1)
    sizes, directions, kinds = (" ".join(map(str, row)) for row in zip(*axes, strict=True))
    header = (
        f"NRRD0005\ntype: uchar\ndimension: {len(axes)}\nspace: left-posterior-superior\nsizes: {sizes}\n"
        f'space directions: {directions}\nkinds: {kinds}\nspace units: "{unit}" "{unit}" "{unit}"\n'
        f"encoding: raw\nspace origin: (1,2,0)\naxis {kinds.split().index('list')} index values:={values}\n\n"
    )
    path.write_bytes(header.encode() + data.tobytes())
    return path


@pytest.mark.parametrize("is_list_first", [False, True])
@pytest.mark.parametrize("count", [3, 4, 5])
def test_list_axis_is_time_not_colour(tmp_path, loop, is_list_first, count):
    times = [1, 1.02, 1.05, 1.06, 1.09][:count]
    path = write_nrrd_sequence(
        tmp_path / "a.seq.nrrd", loop[:count], is_list_first, " ".join(map(str, times))
    )
    assert_array_equal(read_cine(path).frames, loop[:count])
    cine = read_cine(path, frames=slice(1, None))
    assert_array_equal(cine.frames, loop[1:count])
    assert_allclose([*cine.spacing, *cine.times], [0.3, 0.6, *np.subtract(times[1:], times[1])])


def test_frame_numbers_are_not_times_and_volumes_are_rejected(tmp_path, loop, assert_read_error):
    assert read_cine(write_nrrd_sequence(tmp_path / "a.nrrd", loop, True, "0 1 2 3 4")).times is None
    assert_read_error(write_nrrd_sequence(tmp_path / "b.nrrd", loop, True, depth=4), "3D")


def test_reads_rgb_sequence(tmp_path, loop):
    assert_array_equal(
        read_cine(write_nrrd_sequence(tmp_path / "a.nrrd", loop, False, colour=True)).frames, loop
    )


@pytest.mark.parametrize(
    ("unit", "step"), [("cm", 0.03), ("CM", 0.03), ("m", 0.0003), ("\xb5m", 300), ("", 0.3)]
)
def test_space_units_apply_to_spacing_and_masks(tmp_path, loop, unit, step):
    cine = read_cine(path := write_nrrd_sequence(tmp_path / "a.nrrd", loop, False, unit=unit, step=step))
    assert cine.spacing == pytest.approx((0.3, 0.6))
    write_masks(tmp_path / "masks.nii", loop, cine, path)
    assert_allclose(np.diag(nibabel.load(tmp_path / "masks.nii").affine)[:2], [-0.3, -0.6], rtol=1e-6)


def test_unknown_unit_gives_no_spacing(tmp_path, loop):
    cine = read_cine(write_nrrd_sequence(tmp_path / "a.nrrd", loop, False, unit="pixels"))
    assert (cine.spacing, cine.aspect, len(cine.notes)) == (None, 2, 1)


def test_reads_nrrd_and_metaimage_in_centimetres(tmp_path, loop):
    header = (
        'NRRD0004\ntype: uchar\ndimension: 3\nsizes: 32 24 5\nspacings: 0.1 0.1 20\nunits: "cm" "cm" "ms"\n'
    )
    (tmp_path / "a.nrrd").write_bytes(f"{header}encoding: raw\n\n".encode() + loop.tobytes())
    cine = read_cine(tmp_path / "a.nrrd")
    assert_allclose([*cine.spacing, cine.times[1]], [1, 1, 0.02])
    path = save_loop(tmp_path / "a.mha", loop, (0.03, 0.05, 1))
    path.write_bytes(path.read_bytes().replace(b"DimSize", b"DistanceUnits = cm\nDimSize"))
    assert read_cine(path).spacing == pytest.approx((0.3, 0.5))
