"""A trained model, and its `Model.segment` from cines to segmentations."""

from collections.abc import Hashable, Iterable, Mapping, Sequence
from copy import deepcopy
from dataclasses import dataclass, field
from functools import cached_property
from operator import itemgetter
from typing import Any, TypedDict, Unpack, get_args, overload

import torch

from echotorch.core.cine import Cine, validate_ed_es
from echotorch.core.devices import translate_device_errors
from echotorch.core.errors import InputError, ModelError
from echotorch.core.reasons import Review
from echotorch.core.validation import check_choice, validate_int
from echotorch.core.views import View, is_closed, parse_view
from echotorch.features.observation import Features, Hints
from echotorch.io.contours import Tracing
from echotorch.segmentation.atlas import ViewModel
from echotorch.segmentation.execution import Executor
from echotorch.segmentation.fit.corrections import check_tracings, compute_corrected_fit
from echotorch.segmentation.fit.fitter import Method, Trace
from echotorch.segmentation.inputs import Request
from echotorch.segmentation.module import FitState, Segmenter
from echotorch.segmentation.output import pack_output
from echotorch.segmentation.postprocessing import HostOutput, build_segmentations, compute_fit_scores
from echotorch.segmentation.result import Segmentation
from echotorch.segmentation.settings import Algorithm, Settings, Warp
from echotorch_kernels.compilation import uncompiled
from echotorch_kernels.precision import full_precision

MAX_PANE_COUNT = 4

Fits = dict[Hashable, FitState]


class Options(TypedDict, total=False):
    """The keywords of `Model.segment`. Each but ``corrections`` applies to every loop of a batch.

    Attributes:
        ed: the declared end-diastolic frame, in place of the cine's own.
        es: the declared end-systolic frame.
        mirrored: whether the display is mirrored, if it is not to be recognised.
        apex_down: whether the apex is at the bottom, likewise.
        pane: the one to measure on a screen of several, from 1 in reading order.
        corrections: a user's contours, or hinges and apex, on any frames of one loop.
        algorithm: inverse compositional (the default) or forward additive.
        warp: the last step: ``similarity``, ``shape`` or ``motion`` (the default).
        whole_cycle: false fits frame by frame.
        speckle: false skips the fit's last step, in which the contours follow the speckle.
        regional: also compute on the device the regional values that reports and batch tables need.
        trace: a list to which each solve appends its step and costs, to plot the convergence.
        fits: a dict, empty at first, that caches one loop's fit for repeated corrections.
    """

    ed: int | None
    es: int | None
    mirrored: bool | None
    apex_down: bool | None
    pane: int | None
    corrections: Sequence[Tracing] | None
    algorithm: Algorithm
    warp: Warp
    whole_cycle: bool
    speckle: bool
    regional: bool
    trace: Trace | None
    fits: Fits | None


@dataclass(frozen=True, eq=False)
class Model:
    """Features, and a shape model and atlas for each view.

    Attributes:
        about: its provenance: training data, seed, licence and credit.

    Examples:
        >>> sorted(et.load_model().views)
        ['2ch', '4ch']
    """

    features: Features
    views: Mapping[View, ViewModel]
    settings: Settings
    about: Mapping[str, Any] = field(default_factory=dict)

    @property
    def device(self) -> torch.device:
        return next(iter(self.views.values())).pose.device

    @cached_property
    def _modules(self) -> dict[bool, Segmenter]:
        """The modules, by whether their contours are closed. Rings have a different landmark count."""
        with torch.inference_mode(False), torch.no_grad(), full_precision():
            return {
                closed: Segmenter(
                    self.features, views, self.settings, self.about.get("epicardium") != "inferred"
                ).eval()
                for closed in (False, True)
                if (views := {view: part for view, part in self.views.items() if is_closed(view) == closed})
            }

    @cached_property
    def _executors(self) -> dict[bool, Executor]:
        return {closed: Executor(module) for closed, module in self._modules.items()}

    def as_module(self, view: str | None = None) -> Segmenter:
        """The whole segmentation as a ``torch.nn.Module``, from frames and lengths to an `Output`.

        It is the caller's own copy, to move, compile or export.

        Args:
            view: in a model that has both, ``sax`` chooses the short axis in place of the apical views.

        Returns:
            A module that takes uint8 frames (B, T, H, W) and each loop's length (B,).

        Examples:
            >>> import torch
            >>> module = et.load_model(device="cpu").as_module().to("meta")
            >>> frames = torch.empty(2, 10, 96, 128, dtype=torch.uint8, device="meta")
            >>> module(frames, torch.tensor([10, 7], device="meta")).endocardium.shape
            torch.Size([2, 10, 25, 2])
        """
        if view is not None and is_closed(parse_view(view)) not in self._modules:
            raise ModelError(f"a {view} view needs a model trained for it")
        return deepcopy(self.get_modules(None if view is None else parse_view(view))[0])

    def get_modules(self, view: View | None) -> list[Segmenter]:
        """Return the model's shared modules that may fit a loop of ``view``, the apical one first."""
        module = None if view is None else self._modules.get(is_closed(view))
        return list(self._modules.values()) if module is None else [module]

    @overload
    def segment(self, cines: Cine, view: str | None = None, **options: Unpack[Options]) -> Segmentation: ...

    @overload
    def segment(
        self,
        cines: Sequence[Cine],
        view: str | Sequence[str | None] | None = None,
        **options: Unpack[Options],
    ) -> list[Segmentation]: ...

    def segment(
        self,
        cines: Cine | Sequence[Cine],
        view: str | Sequence[str | None] | None = None,
        **options: Unpack[Options],
    ) -> Segmentation | list[Segmentation]:
        """Outline the ventricle in every frame of a cine, or of each of several of any sizes and lengths.

        Args:
            cines: one loop, or a sequence of them to fit in batches.
            view: ``2ch``, ``3ch``, ``4ch`` or ``sax``, or one for each cine. Omitted, it is recognised.
            options: see `Options`.

        Returns:
            A `Segmentation`, or a list with one for each cine.

        Examples:
            >>> cine = et.read_cine("loop.dcm")
            >>> results = et.load_model().segment([cine, et.Cine(cine.frames[:12])])
            >>> [result.endocardium.shape for result in results]
            [(30, 25, 2), (12, 25, 2)]
        """
        requests = _make_requests(cines, view, options)
        method = Method(**{name: options[name] for name in Method._fields if name in options})  # type: ignore[literal-required]
        display = make_display_hints(options.get("mirrored"), options.get("apex_down"))
        candidates: list[list[tuple[float, Segmentation]]] = [[] for _ in requests]
        with torch.inference_mode(), full_precision(), translate_device_errors(self.device):
            for closed, executor in self._executors.items():
                # A view that the model has no module for is fitted by the other, which declines it.
                request_indices = [
                    index
                    for index, (_, named_view, _, _) in enumerate(requests)
                    if named_view is None or len(self._executors) == 1 or is_closed(named_view) == closed
                ]
                module_requests = [requests[index] for index in request_indices]
                for indices, output in _run_requests(executor, module_requests, display, method, options):
                    batch = [module_requests[index] for index in indices]
                    segmentations = build_segmentations(
                        batch, output, self.views, self.settings.errors, executor.module.has_epicardium
                    )
                    scores = [0.0] * len(segmentations)
                    if len(self._executors) > 1:
                        scores = compute_fit_scores(output, [len(each.endocardium) for each in segmentations])
                    for index, score, result in zip(indices, scores, segmentations, strict=True):
                        candidates[request_indices[index]].append((score, result))
        results = [max(each, key=itemgetter(0))[1] for each in candidates]
        if options.get("corrections"):
            results = [results[0].annotate(review=Review.EDITED)]
        return results[0] if isinstance(cines, Cine) else results


def make_display_hints(mirrored: object, apex_down: object) -> Hints:
    """Return the hints for a user's flags, each of which is ``None`` if it is to be recognised."""
    return Hints(
        mirrored=None if mirrored is None else bool(mirrored),
        apex_down=None if apex_down is None else bool(apex_down),
    )


def _run_requests(
    executor: Executor, requests: Sequence[Request], display: Hints, method: Method, options: Options
) -> Iterable[tuple[list[int], HostOutput]]:
    """As `Executor.run`. A loop with corrections or a cached fit runs eagerly, since the host steers it."""
    tracings, fits = options.get("corrections") or (), options.get("fits")
    regional, module = bool(options.get("regional")), executor.module
    if len(requests) != 1 or (not tracings and fits is None):
        return executor.run(requests, display, method, regional)
    (request,), fits = requests, {} if fits is None else fits
    frames, inputs = executor.prepare_single(request, display, method, regional)
    declared = None if module.features.is_learned else request.declared
    key = module, request.cine, request.view, request.pane, display, declared, repr(method)
    arguments = frames, inputs.lengths, inputs.hints, method
    with uncompiled():
        if key not in fits:
            fits.clear()
            fits[key] = module.fit(*arguments)
        fit = compute_corrected_fit(module, fits[key], *arguments, tracings, request.declared)
        packed = pack_output(module.measure(frames, fit, inputs, method, regional))
    return [([0], executor.download(packed, frames.shape[1])())]


def _make_requests(
    cines: Cine | Sequence[Cine], view: str | Sequence[str | None] | None, options: Options
) -> list[Request]:
    """Validate the arguments of `Model.segment`, and return one `Request` for each loop."""
    if unknown := set(options) - set(Options.__annotations__):
        raise TypeError(f"segment() got an unexpected keyword argument {unknown.pop()!r}")
    for name, choices in (("algorithm", get_args(Algorithm)), ("warp", get_args(Warp))):
        check_choice(name, options.get(name, choices[0]), choices)
    batch = list(cines) if isinstance(cines, Sequence) else [cines]
    if not all(isinstance(cine, Cine) for cine in batch):
        raise InputError("segment takes a Cine or a list of them: use read_cine(path) or Cine(frames)")
    if tracings := options.get("corrections"):
        if len(batch) != 1:
            raise InputError(f"corrections belong to one loop, not to a batch of {len(batch)}")
        check_tracings(tracings, batch[0])
    if (pane := options.get("pane")) is not None:
        validate_int("pane", pane, 1, MAX_PANE_COUNT)
    view_names = [view] * len(batch) if view is None or isinstance(view, str) else list(view)
    if len(view_names) != len(batch):
        raise InputError(f"there are {len(view_names)} views for {len(batch)} loops")
    requests = []
    for cine, named_view in zip(batch, view_names, strict=True):
        ed, es = validate_ed_es(options.get("ed"), options.get("es"), len(cine.pixels))
        ed, es = (cine.ed, cine.es) if ed is None else (ed, es)
        declared = None if ed is None or es is None else (ed, es)
        requests.append(Request(cine, None if named_view is None else parse_view(named_view), declared, pane))
    return requests
