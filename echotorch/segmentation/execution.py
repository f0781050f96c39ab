"""Running the module on a list of loops: buckets, uploads, graph replay and downloads."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import nullcontext
from functools import partial

import numpy as np
import torch
from torch import Tensor, nn

from echotorch.core.cine import Cine
from echotorch.features.learned import quantize_min_length
from echotorch.features.observation import Hints
from echotorch.segmentation.buckets import Bucket, group_into_buckets, upload_frames
from echotorch.segmentation.fit.fitter import Method
from echotorch.segmentation.inputs import ModuleInputs, Request, make_module_inputs
from echotorch.segmentation.module import Segmenter
from echotorch.segmentation.output import pack_output, unpack_output
from echotorch.segmentation.postprocessing import HostOutput
from echotorch_kernels.compilation import uncompiled
from echotorch_kernels.runner import Runner
from echotorch_kernels.steps import CompiledStep
from echotorch_kernels.trees import map_tensors

_MIN_NETWORK_RATE = 29  # frames a second that the tissue network sees of a fast loop
_MAX_STRIDE = 4
_MIN_STRIDED_LENGTH = 16


def _choose_stride(cine: Cine, method: Method) -> int:
    """Return `Hints.stride`. Only the speckle can give the motion in the frames that the network skips."""
    if (
        cine.times is None
        or cine.small_animal
        or len(cine.times) < _MIN_STRIDED_LENGTH
        or not method.uses_speckle
    ):
        return 1
    return min(max(int(1 / (_MIN_NETWORK_RATE * np.diff(cine.times).max())), 1), _MAX_STRIDE)


class _PackedSegmenter(nn.Module):
    """The module with all its outputs in one tensor, for a single download."""

    def __init__(self, segmenter: Segmenter) -> None:
        super().__init__()
        self.segmenter = segmenter

    def forward(self, frames: Tensor, inputs: ModuleInputs, method: Method, regional: bool) -> Tensor:
        lengths, hints, times, spacing, metadata = inputs
        return pack_output(self.segmenter(frames, lengths, hints, method, times, spacing, metadata, regional))


class Executor:
    """Runs one module through the engine's runner. It may be called from several threads."""

    def __init__(self, module: Segmenter) -> None:
        self.module, self.runner = module, Runner()
        self._step = CompiledStep(_PackedSegmenter(module))
        self._frame_shapes = module.get_frame_shapes()

    def run(
        self, requests: Sequence[Request], display: Hints, method: Method, regional: bool
    ) -> Iterator[tuple[list[int], HostOutput]]:
        """Yield the indices of each bucket's ``requests`` with its output, which may have further rows.

        A GPU works on the next bucket while the caller handles this one.

        Args:
            requests: the loops.
            display: the hints that apply to all of them.
            method: the variant of the fit.
            regional: whether to compute the regional measures.
        """
        strides = [_choose_stride(request.cine, method) for request in requests]
        previous: tuple[list[int], Callable[[], HostOutput]] | None = None
        for stride in sorted(set(strides)):
            request_indices = [index for index, loop_stride in enumerate(strides) if loop_stride == stride]
            shapes = [requests[index].cine.pixels.shape for index in request_indices]
            for bucket in group_into_buckets(shapes, self.module.indices.device):
                indices = [request_indices[index] for index in bucket.indices]
                batch = [requests[index] for index in indices]
                frames, inputs = self._prepare(batch, bucket, display._replace(stride=stride), regional)
                pending = indices, self._start(frames, inputs, method, regional, bucket.is_compilable)
                if previous:
                    yield previous[0], previous[1]()
                previous = pending
        if previous:
            yield previous[0], previous[1]()

    def prepare_single(
        self, request: Request, display: Hints, method: Method, regional: bool
    ) -> tuple[Tensor, ModuleInputs]:
        """Return one loop's frames and other inputs on the device, unpadded, for a caller's own steps."""
        bucket = Bucket([0], 1, len(request.cine.pixels))
        hints = display._replace(stride=_choose_stride(request.cine, method))
        frames, inputs = self._prepare([request], bucket, hints, regional)
        return frames, map_tensors(lambda tensor: tensor.to(frames.device), inputs)

    def download(self, packed: Tensor, frame_count: int) -> Callable[[], HostOutput]:
        """Start copying a result of `pack_output` to the host, and return the function that waits for it."""
        if not packed.is_cuda:
            return partial(unpack_output, packed.numpy(), frame_count, self._frame_shapes)
        pinned = packed.to("cpu", non_blocking=True)
        copied = torch.cuda.current_stream(packed.device).record_event()

        def wait_for_output() -> HostOutput:
            copied.synchronize()
            rows = pinned.clone().numpy()  # results would otherwise hold pinned memory
            return unpack_output(rows, frame_count, self._frame_shapes)

        return wait_for_output

    def _prepare(
        self, requests: Sequence[Request], bucket: Bucket, hints: Hints, regional: bool
    ) -> tuple[Tensor, ModuleInputs]:
        loops = [request.cine.pixels for request in requests]
        frames = upload_frames(loops, bucket, self.module.indices.device)
        inputs = make_module_inputs(
            requests,
            bucket.batch_size,
            bucket.frame_count,
            hints._replace(shortest=quantize_min_length(len(loops[-1]), hints.stride)),
            has_networks=self.module.features.is_learned,
            regional=regional,
            padded_size=bucket.padded_size,
        )
        return frames, inputs

    def _start(
        self, frames: Tensor, inputs: ModuleInputs, method: Method, regional: bool, is_compilable: bool
    ) -> Callable[[], HostOutput]:
        if method.trace is None:
            with nullcontext() if is_compilable else uncompiled():
                packed = self.runner.run(self._step, frames.device, frames, inputs, method, regional)
        else:  # a trace is appended to in Python, which a replay or a compiled program would skip
            inputs = map_tensors(lambda tensor: tensor.to(frames.device), inputs)
            with uncompiled():
                packed = self._step(frames, inputs, method, regional)
        return self.download(packed, frames.shape[1])
