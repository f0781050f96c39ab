import os
import pickle
import shutil

import numpy as np
import pydicom
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image
from torch.utils.data import DataLoader

import echotorch as et
from echotorch.io.dicom_writer import write_dicom
from echotorch.io.masks import write_masks


def make_cine(length, height, width, **fields):
    return et.Cine(
        np.random.default_rng(length).integers(0, 256, (length, height, width), np.uint8), **fields
    )


@pytest.fixture
def scans(tmp_path):
    """A directory with three loops, one of them a pair of stills, and files that are not loops."""
    root = tmp_path / "scans"
    write_dicom(root / "a/IM1", make_cine(5, 16, 24, spacing=(0.5, 0.25), times=np.arange(5) / 50))
    header = pydicom.dcmread(root / "a/IM1")
    header.update({"PatientName": "Secret^Sam", "PatientID": "ID4711"})
    header.save_as(root / "a/IM1")
    np.save(root / "b.npy", make_cine(3, 32, 8).frames)
    np.save(root / "b_gt.npy", make_cine(3, 32, 8).frames)
    for phase in ("ED", "ES"):
        still = make_cine(1, 16, 16)
        write_masks(root / f"patient0001_4CH_{phase}.nii.gz", still.frames % 3, still)
    Image.new("L", (64, 64)).save(root / "logo.png")
    (root / "notes.txt").write_text("no image")
    return root


def test_dataset_lists_loops_and_skips_other_files(scans):
    (scans / "broken.dcm").symlink_to("missing")
    os.mkfifo(scans / "pipe")
    (scans / "out/outputs").mkdir(parents=True)
    (scans / "out/batch.sqlite").touch()
    shutil.copy(scans / "b.npy", scans / "out/outputs")
    dataset = et.CineDataset(scans)
    assert dataset.paths == [str(scans / name) for name in ("a/IM1", "b.npy", "patient0001_4CH_ED.nii.gz")]
    skipped = ("b_gt.npy", "broken.dcm", "logo.png", "notes.txt", "patient0001_4CH_ES.nii.gz", "pipe")
    assert list(dataset.skipped) == [str(scans / name) for name in skipped]
    assert [len(cine.frames) for cine, _ in dataset] == [5, 3, 2]


def test_dataset_reads_zip_and_single_file(scans):
    archive = shutil.make_archive(scans.parent / "export", "zip", scans)
    assert sorted(len(cine.frames) for cine, _ in et.CineDataset(archive)) == [2, 3, 5]
    ((cine, path),) = et.CineDataset(scans / "b.npy", spacing=0.3)
    assert (cine.spacing, path) == ((0.3, 0.3), str(scans / "b.npy"))


@pytest.mark.parametrize("options", [{}, {"num_workers": 1}])
def test_loader_yields_padded_batches_without_identity(scans, options):
    dataset = et.CineDataset(scans)
    (batch,) = DataLoader(dataset, batch_size=32, collate_fn=et.collate_cines, **options)
    assert (batch.frames.shape, batch.frames.dtype) == ((3, 5, 32, 24), torch.uint8)
    assert (batch.lengths.tolist(), batch.paths) == ([5, 3, 2], dataset.paths)
    torch.testing.assert_close(batch.times[0], torch.arange(5) / 50)
    torch.testing.assert_close(batch.spacing[0], torch.tensor([0.5, 0.25]))
    assert batch.times[1].isnan().all()
    assert batch.spacing[1].isnan().all()
    assert batch.hints.aspect.tolist() == [0.5, 1, 1]
    serialized = pickle.dumps((dataset, dataset[0], batch.paths)).lower()
    assert b"secret" not in serialized
    assert b"id4711" not in serialized


def test_pinning_keeps_batch_type(scans, monkeypatch):
    monkeypatch.setattr(torch.Tensor, "pin_memory", lambda tensor, *_: tensor.to("meta"))
    dataset = et.CineDataset(scans)
    batch = torch.utils.data._utils.pin_memory.pin_memory(et.collate_cines(list(dataset)))
    assert all(tensor.is_meta for tensor in (batch.frames, batch.lengths, batch.times, batch.spacing))
    assert batch.paths == dataset.paths


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs CUDA")
def test_loader_pins_batches_for_cuda(tmp_path, demo_loop):
    np.save(tmp_path / "loop.npy", demo_loop.frames)
    options = {"collate_fn": et.collate_cines, "num_workers": 1, "pin_memory": True}
    (batch,) = DataLoader(et.CineDataset(tmp_path), **options)
    assert batch.frames.is_pinned()
    on_gpu = batch.to("cuda", non_blocking=True)
    assert on_gpu.hints.frame_sizes.is_cuda
    assert torch.equal(on_gpu.frames[0].cpu(), demo_loop.pixels)


@given(st.lists(st.tuples(st.integers(1, 6), st.integers(8, 20), st.integers(8, 20)), min_size=1, max_size=4))
def test_collation_keeps_every_pixel_at_its_index(shapes):
    cines = [make_cine(*shape, times=np.arange(shape[0]) / 25) for shape in shapes]
    batch = et.collate_cines(cines)
    assert batch.frames.shape[1:] == tuple(np.max(shapes, axis=0))
    for row, (cine, (length, height, width)) in enumerate(zip(cines, shapes, strict=True)):
        assert torch.equal(batch.frames[row, :length, :height, :width], cine.pixels)
        assert batch.times[row].isfinite().sum() == batch.lengths[row] == length


def test_padded_batch_gives_the_results_of_segment(model, demo_loop):
    frames = demo_loop.frames
    cines = [
        et.Cine(frames, spacing=0.9),
        et.Cine(frames[:24].repeat(2, 1).repeat(3, 2), aspect=1.5, ed=20, es=4),
        et.Cine(frames, flow=np.ones((60, 80), np.float32)),
    ]
    with torch.no_grad():
        output = model.as_module()(**et.collate_cines(cines).to("cpu").inputs)
    assert output.reliable.tolist() == [True, True, False]
    for row, result in enumerate(map(model.segment, cines)):
        length = len(result.endocardium)
        np.testing.assert_allclose(output.endocardium[row, :length], result.endocardium, atol=0.1)
        actual = [output.ejection_fraction[row].item(), output.edv[row].item()]
        assert actual == pytest.approx(
            [result.ejection_fraction or np.nan, result.edv or np.nan], abs=0.1, nan_ok=True
        )


def test_errors_name_the_path_or_argument(scans, tmp_path):
    with pytest.raises(et.InputError, match="absent: no such file"):
        et.CineDataset(tmp_path / "absent")
    with pytest.raises(et.InputError, match=r"notes.txt: found no loops \(skipped files: 1\)"):
        et.CineDataset(scans / "notes.txt")
    with pytest.raises(et.InputError, match="spacing"):
        et.CineDataset(scans, spacing=-1)
    (scans / "a/IM1").write_bytes((scans / "a/IM1").read_bytes()[:-100])
    with pytest.raises(et.InputError, match="IM1: the file is truncated"):
        next(iter(DataLoader(et.CineDataset(scans), collate_fn=et.collate_cines, num_workers=1)))
    with pytest.raises(et.InputError, match="samples is empty"):
        et.collate_cines([])
    with pytest.raises(et.InputError, match=r"samples\[0\] must be a Cine .* not ndarray"):
        et.collate_cines([np.zeros((2, 8, 8))])
    with pytest.raises(et.InputError, match="not one CineSample"):
        et.collate_cines(et.CineDataset(scans)[1])
