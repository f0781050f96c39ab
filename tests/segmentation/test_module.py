"""The module's requirements for a GPU, tested without one: single graphs, and no host synchronisation."""

import subprocess
import sys
from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves

import echotorch as et
from echotorch.bench.counts import count_traffic
from echotorch.core.devices import resolve_device, translate_device_errors
from echotorch.features.kinds import FIXED_FEATURES
from echotorch.features.observation import Hints
from echotorch.segmentation.fit.fitter import Method
from echotorch.segmentation.inputs import Request, make_module_inputs
from echotorch.segmentation.online import OnlineFit
from echotorch.segmentation.output import FitOutput
from echotorch.simulation import write_dataset
from echotorch.stream.tracker import TrackerSteps
from echotorch_kernels.demons import demons
from echotorch_kernels.image_alignment import align_similarity
from echotorch_kernels.schedule import Variant
from echotorch_kernels.steps import CompiledStep
from echotorch_kernels.trees import list_tensors, map_tensors
from echotorch_kernels.variational import variational


def make_meta_inputs(batch_size, frame_count=20, size=(256, 360)):
    return torch.empty(batch_size, frame_count, *size, dtype=torch.uint8, device="meta"), torch.ones(
        batch_size
    ).long().to("meta")


def count_operations(module, count):
    arguments = make_meta_inputs(count)
    module(*arguments)  # which makes the constants
    return count_traffic(lambda: module(*arguments), "meta")["operations"]


def test_operation_count_is_independent_of_batch_size(model):
    module = model.as_module().to("meta")
    assert count_operations(module, 64) <= count_operations(module, 1) <= 2500
    assert model.device.type == "cpu"
    assert next(model.features.parameters()).is_cpu


@pytest.fixture(scope="module")
def patients(tmp_path_factory):
    write_dataset(
        directory := tmp_path_factory.mktemp("patients"), 3, ["2ch", "4ch"], size=(96, 128), frames=4
    )
    return directory


@pytest.mark.parametrize(
    ("features", "method"),
    [("learned", Method("forward", whole_cycle=False)), *((kind, Method()) for kind in FIXED_FEATURES)],
)
def test_no_feature_kind_synchronises_with_the_host(model, patients, features, method):
    model = model if features == "learned" else et.train(patients, features, device="cpu")
    coarse_level = replace(model.settings.levels[0], iterations=(1, 1, 1))  # meta tensors are slow
    settings = replace(
        model.settings,
        levels=(coarse_level, *(replace(x, iterations=(0, 0, 0)) for x in model.settings.levels[1:])),
    )
    output = replace(model, settings=settings).as_module().to("meta")(*make_meta_inputs(2, 6), method=method)
    assert output.endocardium.shape == (2, 6, 25, 2)
    assert all(part.is_meta for part in output)


class UploadRecorder(TorchDispatchMode):
    """Records the operations that take a host tensor. On a GPU each would synchronise and break a capture."""

    def __init__(self):
        super().__init__()
        self.found = []

    def __torch_dispatch__(self, operation, types, args=(), kwargs=None):
        if any(torch.is_tensor(each) and each.is_cpu and each.ndim for each in tree_leaves((args, kwargs))):
            self.found.append(operation)
        return operation(*args, **(kwargs or {}))


def test_no_host_upload_after_warm_up(model):
    fit, (frames, lengths) = OnlineFit(model.as_module().to("meta"), Hints()), make_meta_inputs(1)
    frame, parameters = frames[0, 0], torch.ones(3, device="meta")
    for _ in range(2):
        with UploadRecorder() as uploads:
            state = fit.begin(frame)
            for name in TrackerSteps._fields:
                assert all(
                    tensor.is_meta for tensor in list_tensors(getattr(fit, name)(frame, state, parameters))
                )
            fit.module(frames, lengths)
    assert not uploads.found


def test_no_host_upload_with_every_input_or_in_engine_calls(model, demo_loop):
    flow, r_waves = np.zeros((60, 80), np.float32), [0.1, 0.9]
    cine = replace(
        demo_loop, spacing=(0.5, 0.6), flow=flow, r_waves=r_waves, heart_rate=75, small_animal=True
    )
    request = Request(replace(cine, regions=((0, 0, 300, 200),)), "4ch", (0, 9), 1)
    inputs = make_module_inputs([request], 2, 32, Hints(stride=2), regional=True, padded_size=(256, 384))
    inputs = map_tensors(lambda tensor: tensor.to("meta"), inputs)
    module, (frames, _) = model.as_module().to("meta"), make_meta_inputs(2, 32, (256, 384))
    images = torch.empty(2, 1, 48, 64, device="meta")
    for _ in range(2):
        with UploadRecorder() as uploads:
            assert module(frames, **inputs._asdict(), regional=True).regional.numel()
            variational(images, images, Variant(iterations=(1, 1), tolerance=0.1))
            demons(images, images, Variant(iterations=(1, 1)))
            align_similarity(images, images, reduction=1, iterations=1)
    assert not uploads.found


def test_padded_module_output_equals_segment(model, demo_loop):
    lengths, frames = [30, 17, 2, 1], demo_loop.pixels.repeat(4, 1, 1, 1)
    for loop, length in zip(frames, lengths, strict=True):
        loop[length:].random_(generator=torch.Generator().manual_seed(length))
    output = model.as_module()(frames, torch.tensor(lengths))
    assert all(getattr(output, name).isfinite().all() for name in FitOutput._fields)
    for found, length in zip(output.epicardium, lengths, strict=True):
        single = model.segment(et.Cine(demo_loop.frames[:length]))
        np.testing.assert_allclose(found[:length], single.epicardium, atol=0.02)


STANDALONE_SCRIPT = """
import re, sys, numpy, torch
sys.modules["echotorch"] = sys.modules["echotorch_kernels"] = None
program = torch.export.load("model.pt2", extra_files=(files := {"licence.txt": ""})).module()
torch.set_float32_matmul_precision("medium")
frames = torch.from_numpy(numpy.load("frames.npy"))
numpy.save("batch.npy", program(frames.repeat(2, 1, 1, 1), torch.tensor([30, 2]))["endocardium"].numpy())
still = frames[None, :1, 9:, 5:].contiguous()
numpy.save("still.npy", program(still, torch.tensor([1]))["endocardium"].numpy())
print(files["licence.txt"])
loops = torch.stack([frames, torch.from_numpy(numpy.load("no_heart.npy"))])
numpy.savez("measures.npz", **program(loops, torch.tensor([30, 30])))
try:
    program(loops / 255, torch.tensor([30, 30]))
except (AssertionError, RuntimeError):
    print("refused floats")
pattern = re.compile(r"aten.(matmul|[a-z]*mm|linear|einsum)_?[.]")
tensors = [node.meta["val"] for node in program.graph.nodes if pattern.search(str(node.target))]
assert tensors and all(tensor.dtype != torch.float32 for tensor in tensors), "a product depends on TF32"
"""


@pytest.fixture
def no_heart(request, demo_loop):
    """A real lung clip at the demo loop's size or, without the real data, speckle in its sector."""
    frames = demo_loop.frames
    try:
        lung = et.read_cine(request.getfixturevalue("shared") / "loops/clips/lung-1.mp4").pixels[:30]
    except pytest.skip.Exception:
        return np.uint8(np.random.default_rng(0).rayleigh(30, frames.shape) * (frames.std(0) > 3))
    return (
        torch.nn.functional.interpolate(lung[None].float(), frames.shape[1:], mode="area")[0].byte().numpy()
    )


def test_the_exported_program_runs_without_echotorch(model, demo_loop, no_heart, tmp_path):
    et.export_model(model, tmp_path / "model.pt2")
    np.save(tmp_path / "frames.npy", frames := demo_loop.frames)
    np.save(tmp_path / "no_heart.npy", no_heart)
    run = subprocess.run(
        [sys.executable, "-c", STANDALONE_SCRIPT], cwd=tmp_path, capture_output=True, text=True, check=False
    )
    assert run.returncode == 0, run.stderr
    assert "CC BY-NC-SA" in run.stdout
    found = [*np.load(tmp_path / "batch.npy"), *np.load(tmp_path / "still.npy")]
    for contours, part in zip(found, (frames, frames[:2], frames[:1, 9:, 5:]), strict=True):
        np.testing.assert_allclose(contours[: len(part)], model.segment(et.Cine(part)).endocardium, atol=0.1)
    measures, (heart, other) = (
        np.load(tmp_path / "measures.npz"),
        model.segment([et.Cine(frames), et.Cine(no_heart)]),
    )
    assert measures["reliable"].tolist() == [True, False]
    assert et.Reason.from_mask(measures["reason_mask"][1]) == other.reason_codes
    np.testing.assert_allclose(measures["ejection_fraction"], [heart.ejection_fraction, np.nan], atol=0.1)
    assert "refused floats" in run.stdout


def test_cine_keeps_frames_on_their_device():
    cine = et.Cine(make_meta_inputs(1)[0][0], spacing=0.3, ed=0, es=5)
    assert cine.pixels.is_meta


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 MiB"), "out of memory"),
        (
            RuntimeError("The NVIDIA driver on your system is too old\nmore"),
            "driver failed: The NVIDIA.*old$",
        ),
    ],
)
def test_device_failure_raises_device_error(monkeypatch, error, message):
    def fail(*_, **__):
        raise error

    monkeypatch.setattr(torch.Tensor, "to", fail)
    with pytest.raises(et.DeviceError, match=message):
        et.load_model(device="cpu")


def test_other_errors_pass_through():
    with pytest.raises(RuntimeError, match="size of tensor"), translate_device_errors(torch.device("cpu")):
        torch.ones(2) + torch.ones(3)


@pytest.mark.parametrize(
    ("capabilities", "expected"),
    [
        ([(6, 1)], "cpu"),
        ([(6, 1), (8, 9)], "cuda:1"),
        ([(7, 5)], "cuda"),
        ([(7, 0)], "cpu"),
        ([(13, 0)], "cuda"),
    ],
)
def test_unsupported_gpu_is_not_selected(monkeypatch, capabilities, expected):
    mocks = {
        "is_available": lambda: True,
        "device_count": lambda: len(capabilities),
        "get_device_capability": capabilities.__getitem__,
        "get_arch_list": lambda: ["sm_75", "sm_80", "sm_86", "sm_90a", "sm_120", "compute_120"],
    }
    for name, mock in mocks.items():
        monkeypatch.setattr(torch.cuda, name, mock)
    assert str(resolve_device(None)) == expected
    if expected != "cuda":
        with pytest.raises(et.DeviceError, match="no code for the GPU"):
            resolve_device("cuda:0")


def test_module_compiles_as_one_graph_for_all_frame_sizes_and_lengths_of_a_bucket(model, demo_loop):
    graphs, model = torch._dynamo.utils.counters["stats"], replace(model)
    with et.compiled("eager"):
        before = graphs["unique_graphs"]
        model.segment(demo_loop)
        first = graphs["unique_graphs"]
        other = replace(demo_loop, frames=demo_loop.frames[:29, 5:, 9:], times=demo_loop.times[:29])
        result = model.segment(other)
    assert graphs["unique_graphs"] == first == before + 1
    np.testing.assert_allclose(result.endocardium, model.segment(other).endocardium, atol=1e-3)


def test_stream_step_compiles_as_one_graph(model, demo_loop):
    fit = OnlineFit(model.as_module(), Hints())
    with torch.inference_mode():
        arguments = demo_loop.pixels[1], fit.begin(demo_loop.pixels[0]), torch.tensor([0.1, 1, 0])
        with et.compiled("eager"):  # which traces with fullgraph=True
            compiled_output = CompiledStep(fit, "follow_and_check")(*arguments)
        torch.testing.assert_close(compiled_output[1], fit.follow_and_check(*arguments)[1])
