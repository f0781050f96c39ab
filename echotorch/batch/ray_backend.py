"""Running the workers as Ray actors."""

import logging
import os
import socket
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any
from unittest.mock import patch

import torch

from echotorch.batch.job import Job, Outcomes, Task
from echotorch.batch.pool import WorkerPool
from echotorch.batch.processes import CrashError
from echotorch.batch.sizing import (
    CPU_DECODER_COUNT,
    choose_gpu_decoder_count,
    get_max_chunk_size,
    get_min_chunk_size,
)
from echotorch.batch.worker import Worker, create_worker
from echotorch.core.errors import EchoTorchError, InputError
from echotorch.core.logs import get_log_level

logger = logging.getLogger(__name__)

_CLOSE_TIMEOUT_SECONDS = 5
_OBJECT_STORE_BYTES = 2**27  # only the model passes through it


class _WorkerActor:
    """Wraps a `Worker`. Each call passes the job: Ray drops a large constructor argument before a restart."""

    def __init__(self, device: str, decoder_count: int, log_level: int) -> None:
        torch.set_num_threads(1)
        self._arguments = device, decoder_count, log_level
        self._worker: Worker | None = None

    def run(self, job: Job, tasks: list[Task]) -> Outcomes:
        self._worker = self._worker or create_worker(job, *self._arguments)
        return self._worker(tasks)

    def close(self) -> None:
        """Close the decoders. Ray kills loky's tracker with the actor, which would leak their semaphores."""
        if self._worker:
            self._worker.close()


@contextmanager
def restrict_ray_to_loopback() -> Iterator[None]:
    """Make the Ray nodes that start in this context listen on loopback and open no outside connection.

    Ray has no public option for either. It replaces a loopback address with the machine's own unless its
    cluster mode is off. With the dashboard and usage reports disabled, it still starts the dashboard process,
    whose usage module queries cloud metadata services. The ``ray`` extra allows only releases that have these
    private names; if one is missing, nothing starts.
    """
    settings = {"RAY_USAGE_STATS_ENABLED": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    with (
        patch("ray._private.ray_constants.ENABLE_RAY_CLUSTER", False),
        patch("ray._private.node.Node.start_api_server", lambda *_, **__: None),
        patch.dict(os.environ, settings),
    ):
        yield


def _check_listening(address: str) -> None:
    """Fail fast if nothing listens at ``address``: Ray itself retries for many minutes."""
    host, _, port = address.rpartition("://")[2].rpartition(":")
    try:
        socket.create_connection((host.strip("[]"), int(port)), timeout=10).close()
    except (ValueError, OverflowError):
        raise InputError(f"the Ray address must be local, auto or HOST:PORT, not {address!r}") from None
    except OSError as error:
        raise InputError(f"no Ray cluster answers at {address}: {error.strerror or error}") from None


@contextmanager
def _connect_to_ray(address: str) -> Iterator[Any]:
    try:
        import ray
    except ImportError:
        raise InputError("a cluster needs Ray: pip install 'echotorch[ray]'") from None
    with ExitStack() as stack:
        if not ray.is_initialized():
            init_options: dict[str, Any] = {}
            if address == "local":
                stack.enter_context(restrict_ray_to_loopback())
                init_options = {
                    "include_dashboard": False,
                    "object_store_memory": _OBJECT_STORE_BYTES,
                    "resources": {"TPU": 0},  # otherwise Ray queries Google's metadata service about TPUs
                }
            elif address != "auto":
                _check_listening(address)
            stack.callback(ray.shutdown)
            try:
                ray.init(address, logging_level=logging.ERROR, log_to_driver=False, **init_options)
            except ray.exceptions.AuthenticationError as error:
                raise InputError(
                    f"the Ray cluster at {address} requires its token: copy ~/.ray/auth_token from its head"
                ) from error
            except (ConnectionError, RuntimeError, ValueError, ray.exceptions.RayError) as error:
                raise InputError(f"Ray cannot use {address}: {' '.join(str(error).split())}") from error
        elif address != "auto":
            raise InputError("this program is already connected to Ray: give auto as the address")
        yield ray


def _submit_chunk(actor: Any, job: object, tasks: list[Task]) -> Future[Outcomes]:
    from ray.exceptions import RayTaskError

    result: Future[Outcomes] = Future()

    def translate_result(future: Future[Outcomes]) -> None:
        if (error := future.exception()) is None:
            result.set_result(future.result())
        elif isinstance(error, RayTaskError):
            is_expected = isinstance(error.cause, EchoTorchError | CrashError)
            result.set_exception(error.cause if is_expected else error)
        elif getattr(error, "actor_init_failed", False):
            result.set_exception(EchoTorchError(f"a worker could not start: {str(error).splitlines()[-1]}"))
        else:
            result.set_exception(CrashError(type(error).__name__))

    actor.run.remote(job, tasks).future().add_done_callback(translate_result)
    return result


@contextmanager
def start_ray_pool(
    address: str, job: Job, device: str | None, worker_count: int | None, task_count: int
) -> Iterator[WorkerPool]:
    """Start one actor per GPU of the cluster, or per CPU. Ray schedules them, and restarts any that dies.

    Args:
        address: ``local``, ``auto`` or ``HOST:PORT``.
        job: the run's settings.
        device: ``cpu``, ``cuda``, or ``None`` for GPUs if the cluster has any.
        worker_count: overrides the number of actors.
        task_count: the number of pending tasks, which limits the number of actors.
    """
    with _connect_to_ray(address) as ray:
        nodes = [node["Resources"] for node in ray.nodes() if node["Alive"]]
        cores_per_gpu = [node.get("CPU", 0) // node["GPU"] for node in nodes if node.get("GPU")]
        if device == "cuda" and not cores_per_gpu and not worker_count:
            raise InputError("the cluster has no GPU: give the number of workers if it scales up on demand")
        on_gpu = device == "cuda" or (device is None and bool(cores_per_gpu))
        decoder_count = (
            choose_gpu_decoder_count(min(cores_per_gpu, default=1)) if on_gpu else CPU_DECODER_COUNT
        )
        worker_count = (
            worker_count or sum(int(node.get("GPU" if on_gpu else "CPU", 0)) for node in nodes) or 1
        )
        actor_class = ray.remote(_WorkerActor).options(
            num_gpus=int(on_gpu),
            num_cpus=min(decoder_count + 1, min(cores_per_gpu, default=1)) if on_gpu else 1,
            max_restarts=-1,
            max_task_retries=0,  # `run_tasks` handles retries
        )
        job_reference = ray.put(job)
        actors = [
            actor_class.remote("cuda" if on_gpu else "cpu", decoder_count, get_log_level())
            for _ in range(min(worker_count, task_count))
        ]
        try:
            logger.info("started %d Ray actors with %d decoders each", len(actors), decoder_count)
            submitters = [partial(_submit_chunk, actor, job_reference) for actor in actors]
            min_chunk_size = get_min_chunk_size(on_gpu, task_count, len(submitters))
            yield WorkerPool(
                submitters, get_max_chunk_size(job, on_gpu), may_stall=True, min_chunk_size=min_chunk_size
            )
            ray.wait(
                [actor.close.remote() for actor in actors],
                num_returns=len(actors),
                timeout=_CLOSE_TIMEOUT_SECONDS,
            )
        finally:
            for actor in actors:
                ray.kill(actor)
