"""The module's beats, reasons and measures: against closed forms, `segment`, and a loop measured alone."""

import pickle
from dataclasses import replace
from statistics import median, stdev

import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch.utils._pytree import tree_leaves, tree_map_only

import echotorch as et
from echotorch.batch.outcomes import build_outcome
from echotorch.bench.counts import count_traffic
from echotorch.clinical.loop import Loop
from echotorch.features.observation import Hints, compute_frame_weights
from echotorch.segmentation import result as result_module
from echotorch.segmentation.fit.fitter import Method
from echotorch.segmentation.inputs import Request, make_module_inputs
from echotorch.segmentation.measures.beat_selection import select_beats
from echotorch.segmentation.measures.loop_measures import LoopGeometry, compute_loop_measures
from echotorch.segmentation.output import FitOutput, Output, pack_output, unpack_output
from echotorch.segmentation.quality.scenes import Scenes, detect_scenes
from echotorch.shape.beat_frames import BeatFrames, make_beat_frames

MEASURED_FIELDS = Output._fields[len(FitOutput._fields) :]


def make_fit(**values):
    tensors = {name: torch.tensor(np.array([value])) for name, value in values.items()}
    return FitOutput(**dict.fromkeys(FitOutput._fields) | tensors)


@pytest.fixture(scope="module")
def module(model):
    return model.as_module()


@pytest.fixture(scope="module")
def cine(demo_loop):
    """Two beats of the real loop."""
    return et.Cine(np.tile(demo_loop.frames[2:], (3, 1, 1))[10:70], 0.6, np.arange(60) / 30)


@pytest.fixture(scope="module")
def result(model, cine):
    return model.segment(cine, regional=True)


@pytest.fixture(scope="module")
def full_request(demo_loop):
    """A request that uses every optional input."""
    cine = et.Cine(
        demo_loop.frames[:12],
        (0.6, 0.7),
        np.arange(12) / 30,
        r_waves=[0, 0.9],
        flow=np.zeros((60, 80), np.float32),
        small_animal=True,
        regions=((0, 0, 319, 239),),
        heart_rate=66,
    )
    return Request(cine, "4ch", (11, 3), 1)


@given(st.lists(st.floats(0.5, 0.95), min_size=1, max_size=6))
def test_measures_of_scaled_contours_match_closed_forms(scales):
    """Beat i runs from frame 5 i, at full size, to frame 5 i + 4, scaled about the apex."""
    frame_scales = torch.tensor([[1, 1, 1, 1, scale] for scale in scales], dtype=torch.float64).view(1, -1)
    angles = torch.linspace(0, np.pi, 25, dtype=torch.float64)
    contour = torch.stack([-30 * angles.cos(), 40 - 40 * angles.sin()], 1)  # hinges 50 from the apex
    loops = LoopGeometry(
        endocardium=frame_scales[..., None, None] * contour,
        lengths=torch.tensor([frame_scales.shape[1]]),
        sizes=1e6 * frame_scales**3,
        atrial_sizes=2e5 / frame_scales,
        pixel_width=torch.tensor([0.5]),
        expected_dice=torch.full_like(frame_scales, 0.95),
        match=torch.ones(*frame_scales.shape, 25),
        closed=False,
    )
    beats = make_beat_frames([(5 * index, 5 * index + 4) for index in range(len(scales))])
    actual, fractions = compute_loop_measures(loops, beats, 200), [100 * (1 - scale**3) for scale in scales]
    expected = {
        "ejection_fraction": median(fractions),
        "ejection_fraction_margin": 10,
        "ejection_fraction_spread": stdev(fractions) if len(scales) > 1 else np.nan,
        "edv": 125,
        "esv": 125 * median(scale**3 for scale in scales),
        "global_strain": 100 * (median(scales) - 1),
        "atrial_volume": median(25 / scale for scale in scales),
        "atrial_emptying_fraction": 100 * (1 - median(scales)),
        "left_mapse": 25 * (1 - median(scales)),
    }
    assert {name: float(getattr(actual, name)) for name in expected} == pytest.approx(
        expected, abs=1e-4, nan_ok=True
    )
    assert scales[actual.typical_frames[0, 0] // 5] == pytest.approx(sorted(scales)[(len(scales) - 1) // 2])


@given(st.lists(st.tuples(st.sampled_from(["freeze", "cut", "zoom"]), st.integers(12, 20)), max_size=3))
def test_scenes_follow_the_events_of_a_synthetic_recording(events):
    """Each event is followed by a number of moving frames. A cut changes the image, and a freeze does not."""
    rng = np.random.default_rng(0)
    image, stretch_id, scene_id = rng.integers(20, 200, (32, 32)), 0, 0
    moving, rows = {"likeness": 0.95, "zoom": 0.001, "change": 1.0}, []
    for event, frame_count in [("start", 12), *events]:
        if event == "freeze":
            rows += [(image, moving | {"change": 0.0}, -1, -1)] * 7
            rows[-1] = (*rows[-1][:2], stretch_id + 1, scene_id)  # the last repeat starts the next stretch
        if event == "cut":
            image = rng.integers(20, 200, (32, 32))
        stretch_id, scene_id = stretch_id + (event != "start"), scene_id + (event in ("cut", "zoom"))
        first = moving | {"cut": {"likeness": 0.1}, "zoom": {"zoom": 0.1}}.get(event, {})
        rows += [(image, moving if index else first, stretch_id, scene_id) for index in range(frame_count)]
    images, steps, *expected_ids = zip(*rows, strict=True)
    ones = np.ones(len(rows), np.float32)
    per_frame = {name: np.float32([step[name] for step in steps]) for name in moving}
    fit = make_fit(**per_frame, agreement=ones, crossing=ones < 0, sizes=ones)
    scenes = detect_scenes(torch.tensor(np.uint8([images])), torch.tensor([len(rows)]), fit, None, 0.9)
    for actual, expected in zip(scenes[:2], expected_ids, strict=True):
        assert torch.where(actual < 0, -1, actual - actual[0, 0])[0].tolist() == list(expected)
    assert bool(scenes.rescaled[0, -1]) == any(event == "zoom" for event, _ in events)


@pytest.mark.parametrize(
    ("found", "declared", "expected", "reasons"),
    [
        ({0: 2, 4: 6, 9: 8}, None, [[4, 6]], []),  # the longer scene, and its ejection before its filling
        ({0: 2}, None, [[0, 2]], []),
        ({9: 8}, None, [[9, 8]], []),
        ({4: 6, 7: 8}, None, [[4, 6]], []),  # frame 7 is poorly fitted
        ({7: 8}, None, [[7, 8]], ["poor_fit"]),
        ({}, None, [], ["interrupted"]),
        ({4: 6}, (0, 3), [[0, 3]], []),  # the frozen frame 3 belongs to the first scene
        ({4: 6}, (0, 6), [[0, 6]], ["interrupted"]),
        ({}, (6, 4), [[6, 4]], ["cavity_does_not_shrink"]),
    ],
)
def test_beat_selection(found, declared, expected, reasons):
    ids = torch.tensor([[0, 0, 0, -1, 1, 1, 1, 1, 1, 1, -1]])
    fit = make_fit(agreement=1.0 * (np.arange(11) != 7), sizes=20.0 - np.arange(11))
    es_frames = torch.tensor([[found.get(index, -1) for index in range(11)]])
    scenes, declared = Scenes(ids, ids, ids < -1), torch.tensor([declared or (-1, -1)])
    selection = select_beats(fit, torch.tensor([10]), scenes, es_frames, declared, 0.9)
    assert selection.beats.frames[selection.beats.valid].tolist() == expected
    assert [reason.value for reason, failed in selection.failures.items() if failed] == reasons


def test_unused_beat_slots_are_ignored():
    beats = BeatFrames(torch.zeros(2, 3, 2).long(), torch.tensor([[True, False, True], [False] * 3]))
    np.testing.assert_array_equal(
        beats.compute_median(torch.tensor([1.0, 9, 2]).expand(2, 3)[..., None]), [[1.5], [np.nan]]
    )


def test_module_measures_equal_those_of_segment_and_track(module, cine, result):
    frames = torch.stack([cine.pixels, cine.pixels, torch.zeros_like(cine.pixels)])
    times = torch.tensor(cine.times + 1e9).expand(3, -1)
    spacing = torch.tensor([[0.6, 0.6], [np.nan, np.nan], [0.6, 0.6]])
    output = module(frames, torch.tensor([60, 60, 60]), times=times, spacing=spacing)
    strain = et.track(cine, result).global_strain
    for name, expected in {
        "ejection_fraction": [result.ejection_fraction] * 2 + [np.nan],
        "edv": [result.edv, np.nan, np.nan],
        "esv": [result.esv, np.nan, np.nan],
        "global_strain": [strain, strain, np.nan],
    }.items():
        np.testing.assert_allclose(getattr(output, name), expected, atol=0.1)
    assert output.reliable.tolist() == [True, True, False]
    assert et.Reason.NO_SECTOR in et.Reason.from_mask(output.reason_mask[2])


def test_measures_do_not_depend_on_padding_or_other_loops(module, cine, full_request):
    """Both runs measure the same fit. The other loop turns each optional input from None into a tensor."""
    request, frames = Request(et.Cine(cine.frames), None, None, None), cine.pixels[None]
    inputs = make_module_inputs([request], 1, 60, Hints())
    fit = module.check(
        module.fit(frames, inputs.lengths, inputs.hints, Method()), torch.full((1, 60), 1 / 60)
    )
    alone = module.measure(frames, fit, inputs, Method(), regional=True)

    def pad_batch(part):
        if part.ndim > 1 and part.shape[1] == 60:
            part = torch.cat([part, part[:, 5:25].flip(1)], 1)
        return torch.cat([part] * 3)

    inputs = make_module_inputs([request, full_request], 3, 80, Hints(), regional=True)
    padded = module.measure(
        pad_batch(frames), FitOutput(*map(pad_batch, fit)), inputs, Method(), regional=True
    )
    assert alone.reliable
    for name in MEASURED_FIELDS:
        expected = getattr(alone, name)
        actual = getattr(padded, name)[tuple(map(slice, expected.shape))]
        torch.testing.assert_close(actual, expected, atol=1e-3, rtol=1e-5, equal_nan=True, msg=name)


def test_unpack_inverts_pack_with_every_reason_bit(module, full_request):
    inputs = make_module_inputs([full_request], 1, 12, Hints(), regional=True)
    output = module(full_request.cine.pixels[None], regional=True, **inputs._asdict())
    output = output._replace(reason_mask=torch.tensor([et.Reason.to_mask(et.Reason)]))
    for actual, expected in zip(
        unpack_output(pack_output(output).numpy(), 12, module.get_frame_shapes()), output, strict=True
    ):
        np.testing.assert_array_equal(actual, expected.numpy(), strict=False)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"frames": torch.rand(1, 4, 16, 16)}, r"uint8.* not torch.float32 \(1, 4, 16, 16\)"),
        ({"frames": torch.zeros(4, 16, 16).byte()}, r"\(4, 16, 16\)"),
        ({"frames": np.zeros((1, 4, 16, 16), np.uint8)}, "not ndarray"),
        ({"times": torch.zeros(4)}, r"times must have shape \(1, 4\), not \(4,\)"),
        ({"spacing": torch.ones(2)}, "spacing must have shape"),
    ],
)
def test_module_refuses_invalid_arguments(module, changes, message):
    with pytest.raises(et.InputError, match=message):
        module(**{"frames": torch.zeros(1, 4, 16, 16).byte(), "lengths": torch.tensor([4])} | changes)


def test_measuring_compiles_as_one_graph_without_host_operations(module, full_request):
    inputs, frames = (
        make_module_inputs([full_request], 1, 12, Hints(), regional=True),
        full_request.cine.pixels[None],
    )
    graphs = []

    def record_graph(graph, _):
        graphs.append(graph)
        return graph

    with torch.no_grad():
        fit = module.check(
            module.fit(frames, inputs.lengths, inputs.hints, Method()),
            compute_frame_weights(inputs.lengths, 12),
        )
        arguments = frames, fit, inputs, Method(), True
        actual = torch.compile(module.measure, backend=record_graph, fullgraph=True)(*arguments)
        torch.testing.assert_close(
            pack_output(actual), pack_output(module.measure(*arguments)), equal_nan=True
        )
    assert "solve" not in graphs[0].code


def test_operation_count_does_not_grow_with_the_batch(model, module, full_request):
    """On the meta device, which raises an error for any read-back or operand from the host."""
    measurer, counts = model.as_module().measurer.to("meta"), []
    for batch_size in (1, 16):
        inputs = make_module_inputs([full_request], batch_size, 12, Hints(), regional=True)
        inputs = tree_map_only(torch.Tensor, lambda tensor: tensor.to("meta"), inputs)
        sample = module(full_request.cine.pixels[None, :1], torch.tensor([1]))
        parts = [
            part.new_empty(
                batch_size, *[12] * (index < FitOutput._fields.index("view")), *shape, device="meta"
            )
            for index, (part, shape) in enumerate(zip(sample, module.get_frame_shapes(), strict=False))
        ]
        arguments = (
            parts[0].new_empty(batch_size, 12, 240, 320).byte(),
            FitOutput(*parts),
            inputs,
            Method(),
            True,
        )
        assert all(part.is_meta for part in tree_leaves(measurer(*arguments)))
        counts.append(count_traffic(lambda: measurer(*arguments), "meta")["operations"])  # noqa: B023
    assert counts[1] <= counts[0]


def test_tables_need_no_computation_on_the_host(model, cine, result, monkeypatch):
    expected = build_outcome(Loop(cine, replace(result), model))
    monkeypatch.delattr(result_module, "compute_loop_measures")
    monkeypatch.delattr(result_module, "compute_regional_values")
    actual = build_outcome(Loop(cine, result.annotate(["a note"]), model))
    assert actual.values["beats"] == 2
    assert actual.values.keys() == expected.values.keys()
    for name in ("ejection_fraction", "atrial_volume", "septal_mapse", "heart_rate", "strain", "diameters"):
        np.testing.assert_allclose(getattr(actual.summary, name), getattr(expected.summary, name), atol=1e-3)
    for region, expected_region in zip(actual.regions, expected.regions, strict=True):
        assert region.values == pytest.approx(expected_region.values, abs=0.05)


def test_replacing_fields_recomputes_the_measures(model, cine, result):
    assert replace(result, spacing=(0.3, 0.3)).edv == pytest.approx(result.edv / 8)
    assert replace(result, endocardium=2 * result.endocardium).edv == pytest.approx(8 * result.edv)
    for beat in result.beats:
        assert replace(result, contractions=((beat.ed, beat.es),)).esv == pytest.approx(beat.esv)
    faster = replace(cine, times=cine.times / 1.25)
    assert Loop(faster, result, model).heart_rate == pytest.approx(
        1.25 * Loop(cine, result, model).heart_rate
    )
    assert pickle.loads(pickle.dumps(result)).measures == result.measures


def test_more_beats_than_slots_are_all_measured(model, cine, monkeypatch):
    expected = Loop(cine, model.segment(cine, regional=True), model).regions
    monkeypatch.setattr("echotorch.segmentation.measures.regional_measures._MAX_SLOTS", 1)
    loop = Loop(cine, model.segment(cine, regional=True), model)
    assert loop.heart_rate == pytest.approx(60 * 30 / 28, abs=3)
    assert loop.regions[0].values == pytest.approx(expected[0].values, abs=0.05)
