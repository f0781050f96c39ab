"""The properties that docs/engine.md lists for each engine function, and its docstring example."""

import doctest
import inspect
import pkgutil
import re
from contextlib import suppress
from importlib import import_module
from pathlib import Path

import pytest
import torch

import echotorch_kernels
from echotorch_kernels import (
    banded,
    contours,
    fields,
    filters,
    kmeans,
    line_search,
    matching,
    procrustes,
    radon,
    sampling,
    similarity,
    stencils,
    tps,
)
from echotorch_kernels.alignment import MovingWarp, SharedWarp, decouple
from echotorch_kernels.compilation import compiled
from echotorch_kernels.demons import demons
from echotorch_kernels.gauss_newton import along, damped, descend, minimise
from echotorch_kernels.image_alignment import align_similarity
from echotorch_kernels.precision import full_precision
from echotorch_kernels.schedule import Variant
from echotorch_kernels.variational import variational

MODULES = {
    each.name: import_module(f"echotorch_kernels.{each.name}")
    for each in pkgutil.iter_modules(echotorch_kernels.__path__)
}
PUBLIC = {
    f"{module_name}.{name}": function
    for module_name, module in MODULES.items()
    for name, function in vars(module).items()
    if name[0] != "_"
    and inspect.isfunction(inspect.unwrap(function))
    and function.__module__ == module.__name__
}
MACHINERY = (
    *("chunks", "compilation", "constants", "forces", "graphs", "precision"),
    *("runner", "schedule", "tables", "trees"),
)
PAGE = (Path(__file__).parents[2] / "docs/engine.md").read_text(encoding="utf-8")
TABLE = {
    f"{module}.{name}": [answer == "yes" for answer in re.findall("yes|no", answers)]
    for module, names, answers in re.findall(r"^\| `(\w+)` \|([^|]+)((?:\| (?:yes|no) ){4})\|$", PAGE, re.M)
    for name in re.findall(r"`(\w+)`", names)
}


def make_inputs():
    """Return a batch of three smooth images, polygons and small similarity transforms."""
    noise = torch.randn(3, 2, 40, 48, generator=torch.Generator().manual_seed(0), dtype=torch.float64)
    angles = torch.arange(10) * torch.pi / 5
    polygons = torch.stack([angles.cos(), angles.sin()], 1) * (12 + noise[:, 0, :10, :1]) + 20.3
    return 10 * filters.blur(noise, 3), polygons, 0.02 * noise[:, 1, 0, :4]


def make_circle(like):
    angles = torch.arange(10, device=like.device, dtype=like.dtype) * torch.pi / 5
    return torch.stack([angles.cos(), angles.sin()], 1) * 12 + 20


def make_template(images, polygons, frames):
    """Return images with ``frames`` identical frames for each input, and their template."""
    values = sampling.sample(sampling.with_gradients(images), polygons + 0.5).unflatten(1, (3, -1))
    modes = torch.stack([make_circle(images).T.sin(), make_circle(images).T.cos()]).expand(
        len(images), -1, -1, -1
    )
    images, points, mean, slope = (
        each[:, None, None].repeat_interleave(frames, 2)
        for each in (images, polygons.mT, values[:, 0], values[:, 1:])
    )
    return images, matching.Template(points, modes, mean, 50 + 0 * mean, slope)


def minimise_shared_warp(images, polygons, q, iterations=3):
    images, model = make_template(images, polygons, 1)
    landmarks = torch.cat([make_circle(q).expand(len(q), 1, -1, -1), model.modes.mT], 1)
    return minimise(
        SharedWarp(images, model, None, landmarks), torch.cat([q, q[:, :2]], 1)[:, None], iterations
    ).state


def minimise_moving_warp(images, polygons, q):
    state, eye = q.new_zeros(len(q), 1, 2, 6), torch.eye(6, dtype=q.dtype, device=q.device)
    frame_weights, links = state[..., :1] + 1, state[..., :1] + eye[:2, :1]
    terms = q[:, None], frame_weights, eye.diag(), eye.expand(len(q), 6, 6), links, state
    return minimise(MovingWarp(*make_template(images, polygons, 2), *terms), state, 3).state


def run_descend(images, polygons, q):
    problem = SharedWarp(*make_template(images, polygons, 1))
    return descend(problem, torch.cat([q, q[:, :2]], 1)[:, None], lambda right: right / 1e6, 1)


def wrap_matching_call(function):
    """Adapt ``function(images, template, pose)`` to the signature of `CALLS`."""
    return lambda i, p, q: function(*make_template(i, p, 1), q[:, None, None])


def wrap_line_search_call(function):
    return lambda i, p, q: function(1 + q[:, 0], line_search.Probe(*q.T[:2]), line_search.Probe(*q.T[2:]))


def wrap_registration_call(run):
    return lambda i, p, q: run(i[:, :1, :16, :16], i[:, :1, 1:17, :16], Variant(iterations=(1,), sigma=0.5))


def make_cycle_indices(like):
    return torch.arange(len(like), device=like.device)


def run_filtered(i, p, q):
    return radon.filtered(i[:, 0], tuple(part.to(i) for part in BANK), 2, 2)


def run_blend(i, p, q):
    return sampling.blend(i, sampling.taps(p[:, :3].mT / 10, (9, 7), (40, 48)))


BANK = radon.filter_bank(2, 2, 1, 0, torch.float64, torch.device("cpu"))
CALLS = {
    "alignment.decouple": lambda i, p, q: decouple(p.mT @ p, p.mT.sin() @ p.sin()).rates,
    "banded.factorise": lambda i, p, q: banded.factorise(p.mT @ p, 0 * p[1:, :2])(q[:, :2]),
    "banded.chains": lambda i, p, q: banded.chains(
        p[:, :2], p[:, 2:4] * (torch.arange(2, device=p.device) < 1)[:, None]
    )(p[:, :2].sin()),
    "contours.signed_area": lambda i, p, q: contours.signed_area(p),
    "contours.length": lambda i, p, q: contours.length(p),
    "contours.widths": lambda i, p, q: contours.widths(p, p[..., 0] + 0.1),
    "contours.contains": lambda i, p, q: contours.contains(p, p.flip(-1)),
    "contours.rasterise": lambda i, p, q: contours.rasterise(p, (40, 48)),
    "contours.soft_rasterise": lambda i, p, q: contours.soft_rasterise(p, (24, 28)),
    "contours.distance": lambda i, p, q: contours.distance(p, p.flip(-1)),
    "contours.signed_distance": lambda i, p, q: contours.signed_distance(p, p.flip(-1)),
    "contours.crosses_itself": lambda i, p, q: contours.crosses_itself(p.sin()),
    "demons.demons": wrap_registration_call(demons),
    "variational.variational": wrap_registration_call(variational),
    "fields.identity": lambda i, p, q: fields.identity(i),
    "fields.warp": lambda i, p, q: fields.warp(i, i),
    "fields.warp_labels": lambda i, p, q: fields.warp_labels(i[:, 0] > 0, i),
    "fields.carry": lambda i, p, q: fields.carry(p, i),
    "fields.compose": lambda i, p, q: fields.compose(i, -i),
    "fields.exponential": lambda i, p, q: fields.exponential(i, 2),
    "fields.invert": lambda i, p, q: fields.invert(i, 1),
    "fields.solve_2x2": lambda i, p, q: fields.solve_2x2(9 + i[:, 0], i[:, 0], i[:, 1], 9 + i[:, 1], i),
    "fields.area_change": lambda i, p, q: fields.area_change(i, i.sin()),
    "fields.jacobian_determinant": lambda i, p, q: fields.jacobian_determinant(i),
    "stencils.smooth": lambda i, p, q: stencils.smooth(i.repeat(1, 1, 1, 5), (0.25, 0.5, 0.25)),
    "filters.blur": lambda i, p, q: filters.blur(i, 1.0),
    "filters.block_means": lambda i, p, q: filters.block_means(i, 3),
    "filters.pyramid": lambda i, p, q: filters.pyramid(i, 3)[-1],
    "stencils.differences": lambda i, p, q: torch.cat(stencils.differences(i, 1), 1),
    "gauss_newton.along": lambda i, p, q: along(q[:, 0], p),
    "gauss_newton.damped": lambda i, p, q: damped(p.mT @ p, q[:, 0]),
    "gauss_newton.descend": run_descend,
    "gauss_newton.minimise": lambda i, p, q: minimise_shared_warp(i, p, q, 1),
    "gauss_newton.minimise, shared warp": minimise_shared_warp,
    "gauss_newton.minimise, moving warp": minimise_moving_warp,
    "image_alignment.align_similarity": lambda i, p, q: align_similarity(i.roll(1, -1), i, 1, 0),
    "image_alignment.align_similarity, with a line search": lambda i, p, q: align_similarity(
        i.roll(1, -1), i, 1, 3
    ),
    "image_alignment.align_similarity, forward additive": lambda i, p, q: align_similarity(
        i.roll(1, -1), i, 1, 3, inverse=False
    ),
    "kmeans.assign": lambda i, p, q: kmeans.assign(p, p[:, :3]),
    "kmeans.distances": lambda i, p, q: kmeans.distances(
        p, kmeans.Clusters(q[:, None, :2], 0 * p[..., 0].long())
    ),
    "kmeans.kmeans": lambda i, p, q: kmeans.kmeans(p, 2, iterations=3).centroids,
    "line_search.cubic_minimum": wrap_line_search_call(line_search.cubic_minimum),
    "line_search.next_step": wrap_line_search_call(line_search.next_step),
    "matching.product": lambda i, p, q: matching.product(p, p.mT),
    "matching.displaced": wrap_matching_call(lambda i, t, q: matching.displaced(t, q[..., :2])),
    "matching.sampled": lambda i, p, q: matching.sampled(i, p),
    "matching.observe": wrap_matching_call(lambda i, t, q: matching.observe(i, t, q, t.points)[0]),
    "matching.mismatch": wrap_matching_call(
        lambda i, t, q: matching.mismatch(i, t, q, t.points, t.points)[1]
    ),
    "matching.hessian": wrap_matching_call(lambda i, t, q: matching.hessian(t, t.slope, t.points)),
    "procrustes.generalised": lambda i, p, q: procrustes.generalised(torch.stack([p, p.square()], 1), 3)[0],
    "procrustes.over_cycles": lambda i, p, q: procrustes.over_cycles(p, make_cycle_indices(p), len(p))[0],
    "radon.descriptors": lambda i, p, q: radon.descriptors(i[:, 0], 2, 2, 1),
    "radon.descriptors_at": lambda i, p, q: radon.descriptors_at(i[:, 0], p, 2, 2, 1),
    "radon.filtered": run_filtered,
    "sampling.pixel_grid": lambda i, p, q: sampling.pixel_grid(4, 5, q),
    "sampling.pixel_planes": lambda i, p, q: sampling.pixel_planes(4, 5, q),
    "sampling.sample": lambda i, p, q: sampling.sample(i, p),
    "sampling.sample_normalised": lambda i, p, q: sampling.sample_normalised(i, p[:, None] / 20 - 1),
    "sampling.with_gradients": lambda i, p, q: sampling.with_gradients(i),
    "sampling.taps": run_blend,
    "sampling.blend": run_blend,
    "similarity.matrix": lambda i, p, q: similarity.matrix(q),
    "similarity.scale": lambda i, p, q: similarity.scale(q),
    "similarity.apply": lambda i, p, q: similarity.apply(q, p),
    "similarity.invert": lambda i, p, q: similarity.invert(q),
    "similarity.compose": lambda i, p, q: similarity.compose(q.sin(), 2 * q),
    "similarity.estimate": lambda i, p, q: similarity.estimate(p, p.square()),
    "similarity.from_parts": lambda i, p, q: similarity.from_parts(q[:, :2], p[:, 0], p[:, 1]),
    "similarity.resizing": lambda i, p, q: similarity.resizing(2, q),
    "tps.interpolate": lambda i, p, q: tps.interpolate(p, p.sin(), p + 1),
    "tps.basis": lambda i, p, q: tps.basis(p[0], p[0] + 1),
    "tps.triple_basis": lambda i, p, q: tps.triple_basis(p[0], 2 * p[0] - 20, 1.5 * p[0] - 12),
    "tps.compose_inverse": lambda i, p, q: tps.compose_inverse(make_circle(p), p, p + 1),
    "tps.warp": lambda i, p, q: tps.warp(i, make_circle(p), p),
}
BUILT_ON_THE_HOST = ("stencils.gaussian_taps", "radon.filter_bank")
every_call = pytest.mark.parametrize("call", CALLS.values(), ids=CALLS)


def is_differentiable(call):
    """Run gradcheck along one random direction of each input and two of the output."""
    given, random = make_inputs(), torch.Generator().manual_seed(1)
    directions = [torch.randn(x.shape, generator=random, dtype=x.dtype) for x in given]
    weights = torch.randn(2, call(*given).numel(), generator=random, dtype=torch.float64)

    def project_output(steps):
        moved = call(
            *(x + step * direction for x, step, direction in zip(given, steps, directions, strict=True))
        )
        return weights @ moved.flatten().double()

    steps = torch.zeros(3, dtype=torch.float64, requires_grad=True)
    return project_output(steps).requires_grad and torch.autograd.gradcheck(
        project_output, steps, eps=1e-8, atol=1e-3
    )


def is_batched(call):
    alone, together = call(*(x[1:2] for x in make_inputs())), call(*make_inputs())
    return (len(alone), len(together)) == (1, 3) and torch.allclose(alone, together[1:2], 1e-7, 1e-7)


def is_compilable(call):
    """Return whether torch.compile traces ``call`` as one graph that matches eager execution."""
    try:
        actual = torch.compile(call, backend="eager", fullgraph=True, dynamic=False)(*make_inputs())
    except torch._dynamo.exc.TorchDynamoException:
        return False
    return torch.allclose(actual, call(*make_inputs()))


def has_no_host_reads(call):
    result = call(*(x.float().to("meta") for x in make_inputs()))
    return result.is_meta and result.shape == call(*make_inputs()).shape


def test_documented_table_lists_every_function():
    names = {name for name in PUBLIC if name.split(".")[0] not in MACHINERY} - set(BUILT_ON_THE_HOST)
    assert set(TABLE) == names == {name.split(",")[0] for name in CALLS}


@pytest.mark.filterwarnings("ignore:Dynamo detected a call to a `functools.lru_cache`")
@pytest.mark.parametrize("name", CALLS)
def test_documented_properties_hold(name):
    function, _, variant = name.partition(",")
    checks = is_differentiable, is_batched, is_compilable, has_no_host_reads
    for check, documented in zip(checks, TABLE[function], strict=True):
        if not (variant and check is is_compilable):  # tracing their iterations takes seconds
            assert check(CALLS[name]) == documented, check.__name__


@pytest.mark.parametrize("function", PUBLIC.values(), ids=PUBLIC)
def test_docstring_example_runs(function):
    (example,) = doctest.DocTestFinder().find(function, extraglobs={"torch": torch})
    result = doctest.DocTestRunner().run(example)
    assert result.attempted
    assert not result.failed


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
@every_call
def test_cuda_matches_the_cpu(call):
    torch.testing.assert_close(
        call(*(x.cuda() for x in make_inputs())).cpu(), call(*make_inputs()), rtol=1e-6, atol=1e-6
    )


@pytest.mark.parametrize("name", ["tps.warp", "gauss_newton.minimise, moving warp"])
def test_compiles_without_graph_breaks_and_matches_eager(name):
    torch._dynamo.utils.counters.clear()
    with compiled("aot_eager"):
        result = CALLS[name](*make_inputs())
    assert torch._dynamo.utils.counters["stats"]["unique_graphs"]
    assert not torch._dynamo.utils.counters["graph_break"]
    torch.testing.assert_close(result, CALLS[name](*make_inputs()))


CUDA, CPU = torch.backends.cuda.matmul, torch.backends.mkldnn.matmul
LOWERED = {
    "new": lambda: setattr(CUDA, "fp32_precision", "tf32"),
    "new, inherited": lambda: setattr(torch.backends, "fp32_precision", "tf32"),
    "old flag": lambda: setattr(CUDA, "allow_tf32", True),
    "old function": lambda: torch.set_float32_matmul_precision("medium"),
    "none": lambda: None,
}


def get_precision_settings():
    settings = [torch.backends.fp32_precision, CUDA.fp32_precision, CPU.fp32_precision]
    for read in (torch.get_float32_matmul_precision, lambda: CUDA.allow_tf32):
        with suppress(RuntimeError):  # torch refuses the old interface once the new one is used
            settings.append(read())
    return settings


@pytest.mark.parametrize("lower", LOWERED.values(), ids=LOWERED)
def test_full_precision_restores_previous_settings(lower):
    matrix = torch.randn(64, 64, generator=torch.Generator().manual_seed(0))
    try:
        lower()
        before = get_precision_settings()
        with torch.autocast("cpu"), full_precision(), full_precision():
            assert not CUDA.allow_tf32  # every CUDA matmul reads this, and fails if it cannot
            assert CUDA.fp32_precision != "tf32"
            torch.testing.assert_close(matrix @ matrix, (matrix.double() @ matrix.double()).float())
        assert get_precision_settings() == before
    finally:
        torch.set_float32_matmul_precision("highest")
        torch.backends.fp32_precision = CUDA.fp32_precision = CPU.fp32_precision = "none"
