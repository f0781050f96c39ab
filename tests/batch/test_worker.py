"""A worker in this process, with real decoders."""

import resource
import threading
from dataclasses import replace

import numpy as np
import pydicom
import pytest
import torch
from PIL import Image

import echotorch as et
from echotorch.batch import optional_outputs
from echotorch.batch.decoding import DecoderPool
from echotorch.batch.job import IDENTITY_WITHOUT_UID, Job, Outcome, Task
from echotorch.batch.sizing import compute_worker_limits, get_max_chunk_size
from echotorch.batch.studies import ResultRow, build_biplane_outcome, measure_study_stages
from echotorch.batch.worker import Worker
from echotorch.report import export, study
from echotorch.segmentation.storage import BUNDLED_MODEL_PATH

pytestmark = pytest.mark.usefixtures("process_cleanup")


@pytest.fixture
def run_chunk(tmp_path):
    """Run files, or else all that the directory holds, as one chunk."""

    def run(*names, **changes):
        job = Job(
            BUNDLED_MODEL_PATH.read_bytes(), et.__version__, {}, tmp_path / "out", frozenset(), None, 60
        )
        names = names or sorted(file.name for file in tmp_path.iterdir())
        outcomes = Worker(replace(job, **changes), "cpu", 2)(
            [Task(name, name, str(tmp_path / name), is_discovered=True) for name in names]
        )
        return [outcomes[name] for name in names]

    return run


@pytest.fixture
def batches(monkeypatch, model, demo_loop):
    """The frame counts of each batch. More than two loops run out of memory, and 13 frames break the fit."""
    frame_counts, result = [], model.segment(demo_loop)

    def segment(self, cines, views, **options):
        frame_counts.append([len(cine.frames) for cine in cines])
        if len(cines) > 2:
            raise et.DeviceError("cuda:0 is out of memory")
        if 13 in frame_counts[-1]:
            raise torch.linalg.LinAlgError
        return [result] * len(cines)

    monkeypatch.setattr(et.Model, "segment", segment)
    monkeypatch.setattr("echotorch.batch.worker.build_outcome", lambda loop: Outcome("measured"))
    return frame_counts


def save_blank_loops(directory, counts, side=16):
    for index, count in enumerate(counts):
        np.save(directory / f"{index}.npy", np.zeros((count, side, side), np.uint8))


def test_out_of_memory_halves_batch_and_error_fails_one_loop(tmp_path, run_chunk, batches):
    save_blank_loops(tmp_path, range(10, 19))
    assert [outcome.status == "failed" for outcome in run_chunk()] == [count == 13 for count in range(10, 19)]
    assert [len(batch) for batch in batches] == [8, 4, 2, 2, 1, 1, 2, 2, 1]


def test_batches_respect_memory_budget(tmp_path, run_chunk, batches):
    save_blank_loops(tmp_path, [2, 2, 3, 9, 2, 1], side=1000)
    assert {outcome.status for outcome in run_chunk(memory=20_000_000)} == {"measured"}
    assert batches == [[2, 2], [3], [2, 1], [9]]


def test_gpu_batch_size_grows_with_memory():
    job, loop = Job(b"", "", {}, None), 20 * (256 * 360 + 2**17)
    small, large = (compute_worker_limits(None, 16, gigabytes * 2**30) for gigabytes in (4, 24))
    assert 16 < small.batch_bytes // loop < large.batch_bytes // loop / 5 < get_max_chunk_size(job, True) / 40
    for sizes, memory in (small, 2**30), (compute_worker_limits(10**8, 16, 2**36), 10**8):
        assert 0.99 * memory < sizes.read_ahead_bytes + (sizes.stream_count + 1) * sizes.batch_bytes <= memory


def test_decoding_overlaps_fitting(tmp_path, run_chunk, batches, monkeypatch):
    save_blank_loops(tmp_path, [2, 2, 2, 2], side=1000)
    last_requested, dispatch, segment = threading.Event(), DecoderPool._dispatch, et.Model.segment

    def record_dispatch(decoders, decoder, request):
        dispatch(decoders, decoder, request)
        if request.task.name == "3.npy":
            last_requested.set()

    monkeypatch.setattr(DecoderPool, "_dispatch", record_dispatch)
    monkeypatch.setattr(et.Model, "segment", lambda *a, **k: last_requested.wait(20) and segment(*a, **k))
    assert {outcome.status for outcome in run_chunk(memory=10_000_000)} == {"measured"}
    assert batches == [[2]] * 4


def test_device_errors_are_classified(tmp_path, run_chunk, monkeypatch):
    errors = {
        2: torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2.00 GiB"),
        3: RuntimeError("DefaultCPUAllocator: can't allocate memory"),
        4: torch.AcceleratorError("CUDA error: no kernel image is available\nFor debugging consider"),
    }

    def run(self, requests, *_):
        raise errors[len(requests[0].cine.frames)]

    monkeypatch.setattr("echotorch.segmentation.execution.Executor.run", run)
    save_blank_loops(tmp_path, errors)
    assert [
        (*each.reason_codes, each.reasons[0].partition(": ")[2], each.is_retryable) for each in run_chunk()
    ] == [
        ("out_of_memory", "cpu is out of memory", True),
        ("out_of_memory", "the computer is out of memory", True),
        ("gpu_error", "cpu or its driver failed: CUDA error: no kernel image is available", True),
    ]


def test_logo_is_not_a_loop_and_oversized_file_is_not_retried(tmp_path, run_chunk):
    Image.new("L", (64, 64)).save(tmp_path / "logo.gif")
    np.save(tmp_path / "wide.npy", np.zeros((1, 8, 9000), np.uint8))
    logo, outcome = run_chunk()
    assert logo.kind == "other"
    assert (outcome.status, outcome.is_retryable) == ("failed", False)
    assert "4 GiB" in outcome.reasons[0]


def test_optional_outputs_and_full_disk(tmp_path, run_chunk, demo_loop):
    np.save(tmp_path / "loop.npy", demo_loop.frames)
    save_blank_loops(tmp_path, [2])
    outcomes = run_chunk(optional=frozenset({"overlays", "reports"}))
    assert [outcome.status for outcome in outcomes] == ["declined", "measured"]
    for key in ("0.npy", "loop.npy"):
        directory = tmp_path / "out" / optional_outputs.get_loop_directory(key)
        assert {file.name for file in directory.iterdir()} == {
            *export.RESULT_FILE_NAMES,
            *study.REPORT_FILE_NAMES,
        }

    job = Job(
        BUNDLED_MODEL_PATH.read_bytes(), et.__version__, {}, tmp_path / "full", frozenset({"masks"}), None, 60
    )
    worker, limits = Worker(job, "cpu", 1), resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (1000, limits[1]))
    try:
        with pytest.raises(et.OutputError, match="too large"):
            worker([Task("loop", "", str(tmp_path / "loop.npy"))])
        with pytest.raises(et.OutputError, match="temporary directory"):
            Worker(job, "cpu", 1)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert not [file for file in (tmp_path / "full").rglob("*") if file.is_file()]


def test_view_in_file_name_only_adds_note(tmp_path, run_chunk, model, demo_loop):
    for name in ("2ch", "4ch", "a3c", "sax"):
        np.save(tmp_path / f"{name}.npy", demo_loop.frames)
    outcomes, expected_result = run_chunk(), model.segment(et.Cine(demo_loop.frames))
    assert {(outcome.status, outcome.view) for outcome in outcomes} == {("measured", "4ch")}
    assert [each.values["ejection_fraction"] for each in outcomes] == pytest.approx(
        [expected_result.ejection_fraction] * 4, abs=0.05
    )
    assert all(outcome.summary.is_apical for outcome in outcomes)
    assert [any("name says" in note for note in each.notes) for each in outcomes] == [True, False, True, True]


def test_release_mismatch_is_rejected(run_chunk):
    with pytest.raises(et.EchoTorchError, match=r"the run has 0\.0"):
        run_chunk(release="0.0")


def test_identities_group_studies_and_pairs(
    tmp_path, run_chunk, biplane_cines, save_dicom, trained_model_path
):
    (two, four), model = biplane_cines.values(), et.load_model(trained_model_path, "cpu")
    save_dicom(tmp_path / "a", two, StageName="Rest", StageNumber=1)
    save_dicom(tmp_path / "b", replace(four, spacing=None), StageName="Rest", StageNumber=1)
    save_dicom(tmp_path / "c", four, StageName="Peak", StageNumber=2)
    save_dicom(tmp_path / "d", four, PatientID="another")
    save_dicom(tmp_path / "e", four, StudyInstanceUID="1.2.9")
    save_dicom(tmp_path / "f", four, StudyInstanceUID="")
    save_dicom(tmp_path / "f2", four, StudyInstanceUID="", StudyDate="20200102")
    save_dicom(tmp_path / "g", four, DirectoryRecordSequence=[pydicom.Dataset()])
    for name in ("patient0001_2CH.npy", "patient0001_4CH.npy", "patient0002_4CH.npy"):
        np.save(tmp_path / name, biplane_cines[name[12:15].lower()].frames)
    a, b, c, d, e, f, f2, index, named, partner, other_patient = run_chunk(
        model=trained_model_path.read_bytes()
    )
    assert a.identity == b.identity == c.identity not in (d.identity, e.identity)
    assert named.identity == partner.identity != other_patient.identity
    assert (f.identity, index.kind) == (IDENTITY_WITHOUT_UID, "other")

    def build_biplane_rows(**loops):
        rows = [
            ResultRow(n, Task("", name, str(tmp_path / name)), "", loops[name])
            for n, name in enumerate(loops)
        ]
        return map(build_biplane_outcome, measure_study_stages(rows))

    (rest, rows), (peak, _) = build_biplane_rows(a=a, b=b, c=c)
    expected = et.biplane(model.segment(two), model.segment(replace(four, spacing=None)))
    assert (rows, rest.values.get("edv")) == ([0, 1], None)
    assert rest.values["ejection_fraction"] == pytest.approx(expected.ejection_fraction, abs=0.05)
    assert (peak.status, peak.notes) == ("declined", ["stage: Peak"])
    for (mixed, _), *_ in build_biplane_rows(a=a, d=d), build_biplane_rows(f=f, f2=f2):
        assert mixed.reason_codes == ["several_patients"]
    assert not any(
        "several_patients" in outcome.reason_codes for outcome, _ in build_biplane_rows(a=a, e=e, f=f)
    )
    assert not set(a.identity.split()) & set(e.identity.split()), (
        "a digest of the patient alone can be guessed"
    )
