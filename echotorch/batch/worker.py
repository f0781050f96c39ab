"""Turning a chunk of tasks into outcomes. The same worker runs on a core, on a GPU and in a Ray actor."""

import errno
import logging
import os
from collections import deque
from collections.abc import Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from importlib.metadata import version
from pathlib import Path
from tempfile import TemporaryDirectory

import torch

from echotorch.batch import optional_outputs
from echotorch.batch.decoding import DecodedLoop, DecoderPool, Reply
from echotorch.batch.job import FailureCode, Job, Outcome, Outcomes, Task, make_failure_outcome
from echotorch.batch.outcomes import build_outcome
from echotorch.batch.pinning import pin_buffer
from echotorch.batch.processes import CrashError
from echotorch.batch.sizing import compute_worker_limits, get_host_memory_bytes, get_max_batch_size
from echotorch.core.devices import resolve_device, translate_device_errors
from echotorch.core.errors import DeviceError, EchoTorchError, InputError
from echotorch.core.logs import enable_stderr_logging
from echotorch.io.atomic import translate_write_errors
from echotorch.pipeline import PipelineOutput, group_requests, run_pipeline
from echotorch.segmentation.model import Options
from echotorch.segmentation.storage import load_model

logger = logging.getLogger(__name__)

_FIT_BYTES_PER_FRAME = 2**17  # independent of the frame's size
_DISK_ERRORS = (errno.ENOSPC, errno.EDQUOT, errno.EFBIG, errno.EROFS, errno.EACCES, errno.EIO)

_Batch = Sequence[tuple[Task, DecodedLoop]]


class GpuError(CrashError):
    """A GPU failure that persists until the process exits."""


def _make_error_outcome(prefix: str, error: Exception) -> Outcome:
    if isinstance(error, DeviceError):
        code = FailureCode.OUT_OF_MEMORY if "out of memory" in str(error) else FailureCode.GPU_ERROR
    else:
        code = (
            FailureCode.CANNOT_BE_APPLIED if isinstance(error, InputError) else FailureCode.UNEXPECTED_ERROR
        )
    message = str(error) if isinstance(error, EchoTorchError) else f"{error!r:.200}"
    return make_failure_outcome(code, f"{prefix}: {message}", is_retryable=True)


class Worker:
    """Holds the model. Decoder processes read ahead while threads fit batches, each on its own CUDA stream.

    Args:
        job: the run's settings.
        device: ``cpu`` or ``cuda:N``.
        decoder_count: the number of decoder processes.
    """

    def __init__(self, job: Job, device: str, decoder_count: int) -> None:
        if (release := version("echotorch")) != job.release:
            raise EchoTorchError(f"a worker has echotorch {release}, and the run has {job.release}")
        self._job = job
        self._on_gpu = torch.device(device).type == "cuda"
        gpu_bytes = None
        if self._on_gpu:
            with translate_device_errors(torch.device(device)):
                gpu_bytes = torch.cuda.get_device_properties(resolve_device(device)).total_memory
        self._limits = compute_worker_limits(job.memory, decoder_count, gpu_bytes, get_host_memory_bytes())
        # The decoders start, and allocate their shared memory, while the model loads.
        self._decoders = DecoderPool(
            decoder_count, job.timeout, job.small_animal, self._limits.shared_bytes, self._on_gpu
        )
        with translate_write_errors("the temporary directory"), TemporaryDirectory() as directory:
            (file := Path(directory) / "model").write_bytes(job.model)
            self._model = load_model(file, device)
        if self._on_gpu:
            with translate_device_errors(self._model.device):
                self._model.get_modules(None)  # built now: the streams do not wait for each other's uploads
                torch.cuda.synchronize(self._model.device)
                self._decoders.wait_until_started()
                for buffer in self._decoders.buffers:
                    if not pin_buffer(buffer, self._model.device):
                        break
        self._fit_threads = ThreadPoolExecutor(self._limits.stream_count, initializer=self._create_stream)
        self._writer_threads = ThreadPoolExecutor(
            decoder_count if self._on_gpu else 1, initializer=self._create_stream
        )
        self._oom_batch_size: int | None = None  # the batch size limit after running out of memory
        self._has_gpu_fault = False

    def close(self) -> None:
        """Kill the decoder processes."""
        self._decoders.close()

    def _create_stream(self) -> None:
        if self._on_gpu:
            torch.cuda.set_stream(torch.cuda.Stream(self._model.device))

    def __call__(self, tasks: Sequence[Task]) -> Outcomes:
        """Return each task's outcome. Larger loops are retried with less read-ahead, the largest alone."""
        if self._has_gpu_fault:  # the pool has received the error, and will replace this process
            os._exit(1)
        outcomes, read_ahead_count = Outcomes(), self._limits.read_ahead_count
        while tasks and read_ahead_count > 1:
            max_pixels = min(self._limits.read_ahead_bytes // read_ahead_count, self._limits.batch_bytes)
            outcomes |= self._process_replies(
                self._decoders.read(tasks, read_ahead_count, max_pixels), get_max_batch_size(len(tasks))
            )
            tasks = [task for task in tasks if task.key not in outcomes]
            read_ahead_count //= 2
        for task in tasks:
            outcomes |= self._process_replies(self._decoders.read([task]), 1)
        return outcomes

    def _process_replies(self, replies: Iterator[tuple[Task, Reply]], max_batch_size: int) -> Outcomes:
        """Form batches in input order, so that timing cannot change a result, and process them."""
        outcomes, futures = Outcomes(), deque[Future[Outcomes]]()
        batch: list[tuple[Task, DecodedLoop]] = []
        batch_bytes = 0

        def submit_batch() -> None:
            if len(futures) == self._limits.stream_count:
                outcomes.update(futures.popleft().result())
            futures.append(self._fit_threads.submit(self._process_batch, batch))

        for task, reply in replies:
            if isinstance(reply, Outcome):
                outcomes[task.key] = reply
            elif isinstance(reply, DecodedLoop):
                loop_bytes = reply.cine.frames.nbytes + len(reply.cine.frames) * _FIT_BYTES_PER_FRAME
                is_full = batch_bytes + loop_bytes > self._limits.batch_bytes or len(batch) == max_batch_size
                if batch and is_full:
                    submit_batch()
                    batch, batch_bytes = [], 0
                batch.append((task, reply))
                batch_bytes += loop_bytes
        if batch:
            submit_batch()
        for future in futures:
            outcomes |= future.result()
        return outcomes

    def _fit_group(self, loops: _Batch) -> list[PipelineOutput | Outcome]:
        """Run the pipeline on ``loops``. A batch that fails is bisected to isolate the failing loop."""
        if len(loops) <= (self._oom_batch_size or len(loops)):
            requests = [decoded.request for _, decoded in loops]
            try:
                return [*run_pipeline(self._model, requests, **self._job.options | Options(regional=True))]
            except Exception as error:
                logger.info("a batch of %d failed with %s", len(loops), type(error).__name__)
                failure = _make_error_outcome("it could not be fitted", error)
            if len(loops) > 1 and FailureCode.OUT_OF_MEMORY in failure.reason_codes:
                self._oom_batch_size = (len(loops) + 1) // 2
                logger.info("out of memory: batches are now limited to %d loops", self._oom_batch_size)
            self._recover_gpu()  # outside the handler, whose traceback holds the tensors
            if len(loops) == 1:
                return [failure]
        half = len(loops) // 2
        return self._fit_group(loops[:half]) + self._fit_group(loops[half:])

    def _recover_gpu(self) -> None:
        if self._on_gpu:
            try:
                with translate_device_errors(self._model.device):
                    # Not the whole device, which fails while another thread captures a graph.
                    torch.cuda.current_stream(self._model.device).synchronize()
                    torch.cuda.empty_cache()
            except DeviceError as error:
                self._has_gpu_fault = True
                raise GpuError(str(error)) from None

    def _process_batch(self, batch: _Batch) -> Outcomes:
        # Each group is fitted separately, so that a failure repeats no other group's work.
        index_groups = group_requests([decoded.request for _, decoded in batch])
        groups = [[batch[index] for index in indices] for indices in index_groups]
        ordered = [loop for group in groups for loop in group]
        outputs = [output for group in groups for output in self._fit_group(group)]
        # Only writing files releases the GIL.
        map_loops = self._writer_threads.map if self._job.optional else map
        outcomes = map_loops(self._finish_loop, *zip(*ordered, strict=True), outputs)
        return {
            task.key: outcome._replace(identity=decoded.identity, stage=decoded.stage)
            for (task, decoded), outcome in zip(ordered, outcomes, strict=True)
        }

    def _finish_loop(self, task: Task, decoded: DecodedLoop, output: PipelineOutput | Outcome) -> Outcome:
        """Write the optional files of a fitted loop and return its outcome, or pass on its failure."""
        if isinstance(output, Outcome):
            return output
        try:
            with translate_device_errors(self._model.device):
                if self._job.optional:
                    optional_outputs.write_outputs(self._job, task, output.loop)
                outcome = build_outcome(output.loop)
            decision = decoded.request.decision
            revision = {"revision": decision.revision} if decision else {}
            return outcome._replace(values={**outcome.values, **revision})
        except Exception as error:
            if getattr(error.__cause__, "errno", None) in _DISK_ERRORS:
                raise  # every later loop would fail too
            failure = _make_error_outcome("its results could not be written", error)
        self._recover_gpu()
        return failure


def create_worker(job: Job, device: str, decoder_count: int, log_level: int) -> Worker:
    """Create a `Worker` in a new process, which logs to standard error if ``log_level`` is verbose."""
    if log_level < logging.WARNING:
        enable_stderr_logging(log_level)
    return Worker(job, device, decoder_count)
