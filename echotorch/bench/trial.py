"""A benchmark case, and one trial of it on one device in one mode, which produces a row."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from importlib import import_module
from importlib.util import find_spec
from typing import Any, Literal, TypeVar

import numpy as np
import torch

from echotorch.bench.machine import synchronize_device, time_call, track_peak_memory
from echotorch_kernels.compilation import compiled

T = TypeVar("T")

Row = dict[str, Any]
"""One measurement, as it is stored in rows.json. The manual's page on benchmarks lists the keys."""

Repeat = Callable[[Callable[[], None], int], Sequence[float]]
"""``repeat(call, round_count)`` returns the seconds of each round. ``call`` waits for its device."""

Group = Literal["cycle", "stream", "operations", "batch", "extended"]

CPU = torch.device("cpu")
CPU_ONLY, CUDA_ONLY = ("cpu",), ("cuda",)
MAX_ROUNDS = 300
SLOW_PEER_SECONDS = 0.5  # a CPU peer whose first call takes longer gets no more warm-up calls


@dataclass(frozen=True)
class Case:
    """One implementation of one piece of work.

    Attributes:
        group: by which ``--case`` selects it. ``extended`` cases run only on request.
        work: cases with the same name do the same work, and are compared.
        run: prepares the inputs, times the call and checks its result.
        peer: the other library's name, or None for echotorch.
        variant: distinguishes echotorch's cases of one work.
        modules: optional modules without which the case is skipped.
        device_types: on which it runs.
        compiles: whether it also has a row under `compiled`.
        is_host_limit: a CPU peer that bounds the GPU's rate, and so runs whichever devices are chosen.
    """

    group: Group
    work: str
    run: Callable[["Trial"], None]
    peer: str | None = None
    variant: str = ""
    modules: tuple[str, ...] = ()
    device_types: tuple[str, ...] = ("cpu", "cuda")
    compiles: bool = False
    is_host_limit: bool = False

    @property
    def is_installed(self) -> bool:
        return all(find_spec(module.partition(".")[0]) for module in self.modules)


@dataclass(frozen=True)
class Timing:
    """How long to measure.

    Attributes:
        quick: use at most 3 rounds unless they take less than ``min_seconds``, and shorter sequences.
        min_seconds: a fast call is repeated for this long, up to `MAX_ROUNDS` times.
        backend: of `compiled`, for compiled rows.
        repeat: replaces the loop over the timed rounds.
    """

    quick: bool = False
    min_seconds: float = 0.25
    backend: str = "inductor"
    repeat: Repeat | None = None


class Trial:
    """Collects the timings, figures and failed checks of one row.

    Attributes:
        row: what has been recorded so far.
    """

    def __init__(
        self,
        work: str,
        timing: Timing,
        device: torch.device = CPU,
        *,
        peer: str | None = None,
        variant: str = "",
        is_compiled: bool = False,
    ) -> None:
        self.device, self.is_compiled, self.quick, self._timing = device, is_compiled, timing.quick, timing
        self.row: Row = {
            "work": work,
            "peer": peer,
            "variant": variant,
            "compiled": is_compiled,
            "device": str(device),
        }

    @property
    def is_gpu(self) -> bool:
        return self.device.type == "cuda"

    @property
    def is_reference(self) -> bool:
        """Whether this is eager mode on the CPU, against which other devices and modes are checked."""
        return not (self.is_gpu or self.is_compiled)

    def enter_mode(self) -> AbstractContextManager[None]:
        """Return the context of the timed calls: `compiled` for a compiled row."""
        return compiled(self._timing.backend) if self.is_compiled else nullcontext()

    def record(self, **figures: Any) -> None:
        """Add ``figures`` to the row. NumPy and torch scalars become Python numbers."""
        self.row |= {name: item.item() if hasattr(item, "item") else item for name, item in figures.items()}

    def record_durations(self, seconds: Sequence[float]) -> None:
        """Record the median of ``seconds`` and, if there are at least 100, their 99th percentile."""
        self.record(seconds=np.median(seconds), rounds=len(seconds))
        if len(seconds) >= 100:
            self.record(p99_seconds=np.percentile(seconds, 99))

    def record_limit(self, figure: str, max_value: float, hardware: str = "") -> None:
        """Set a speed target on the recorded ``figure``. Exceeding it is reported, and is not a failure."""
        self.row.setdefault("limits", []).append({"figure": figure, "max": max_value, "hardware": hardware})

    def record_failure(self, message: str) -> None:
        self.row.setdefault("failures", []).append(message)

    def check_below(self, figure: str, value: Any, limit: float) -> None:
        """Record ``value`` as ``figure``, and fail the row unless it is below ``limit``. NaN fails."""
        self.record(**{figure: float(value)})
        if not value < limit:
            self.record_failure(f"{figure} is {float(value):.3g}, expected below {limit:.3g}")

    def time_calls(
        self, function: Callable[[], T], min_rounds: int = 9, *, item_count: int = 1, warm_up: bool = True
    ) -> T:
        """Time ``function`` after three warm-up calls, and return its last result.

        The first call compiles and is recorded separately. The second captures any CUDA graph and gives
        the peak memory. The third estimates the number of rounds.

        Args:
            function: the timed call.
            min_rounds: the minimum number of timed calls.
            item_count: divides the times, for a work that is named per item.
            warm_up: false for whole processes, which have no state to warm.
        """
        results: list[T] = []

        def call() -> None:
            results.clear()
            results.append(function())
            synchronize_device(self.device)

        round_count = min(min_rounds, 3) if self.quick else min_rounds
        memory: AbstractContextManager[None] = track_peak_memory(self.device, self.record)
        with self.enter_mode():
            if warm_up:
                self.record(first_seconds=time_call(call, self.device))
                if self.row["peer"] and not self.is_gpu and self.row["first_seconds"] > SLOW_PEER_SECONDS:
                    round_count = 1 if self.quick else min(round_count, 2)
                else:
                    results.clear()
                    with memory:
                        call()
                    memory = nullcontext()
                    affordable_rounds = int(self._timing.min_seconds / time_call(call, self.device))
                    round_count = max(round_count, min(affordable_rounds, MAX_ROUNDS))
            with memory:
                if self._timing.repeat:
                    seconds = self._timing.repeat(call, round_count)
                else:
                    seconds = [time_call(call, self.device) for _ in range(round_count)]
        self.record_durations([value / item_count for value in seconds])
        return results[0]


def create_trial(case: Case, timing: Timing, device: torch.device, is_compiled: bool) -> Trial:
    """Return an empty trial of ``case``."""
    return Trial(case.work, timing, device, peer=case.peer, variant=case.variant, is_compiled=is_compiled)


def run_case(case: Case, trial: Trial) -> None:
    """Run ``case`` into ``trial``. Its modules are imported first, so that no first call includes that."""
    for module in case.modules:
        import_module(module)
    with torch.no_grad(), torch.cuda.device(trial.device) if trial.is_gpu else nullcontext():
        case.run(trial)
