"""Running the selected trials. One that fails becomes a row, and the others still run."""

import logging
from collections.abc import Callable, Sequence
from pathlib import Path

import torch

from echotorch.bench.catalog import PlannedTrial
from echotorch.bench.machine import measure_device
from echotorch.bench.output import Results, collect_results
from echotorch.bench.table import format_line
from echotorch.bench.trial import Row, Timing, create_trial, run_case
from echotorch.core.devices import list_cuda_devices, resolve_device, translate_device_errors

logger = logging.getLogger(__name__)

DATA_NOTE = "All inputs are simulated or generated."
QUICK_NOTE = "A quick run: batches are small and rounds are few, so the times are approximate."
INTERRUPTED_NOTE = "The run was interrupted, so some rows are missing."


def resolve_devices(names: Sequence[str]) -> list[torch.device]:
    """Return the devices that ``names`` give. ``cuda`` is every GPU, and the default is those and the CPU."""
    gpus = [torch.device("cuda", index) for index in list_cuda_devices()]
    if not names:
        return [torch.device("cpu"), *gpus]
    devices = []
    for device in map(resolve_device, names):
        devices += (
            [torch.device("cpu")] if device.type == "cpu" else gpus if device.index is None else [device]
        )
    return list(dict.fromkeys(devices))


def measure_row(planned: PlannedTrial, timing: Timing) -> Row:
    """Return the row of one trial. An exception is recorded as its failure, and logged with its traceback."""
    trial = create_trial(planned.case, timing, planned.device, planned.is_compiled)
    try:
        run_case(planned.case, trial)
    except Exception as error:
        logger.exception("%s failed on %s", planned.case.work, planned.device)
        trial.record_failure(f"{type(error).__name__}: {' '.join(str(error).split()):.300}")
    return trial.row


def run_trials(
    trials: Sequence[PlannedTrial], timing: Timing, output_directory: Path, log: Callable[[str], None]
) -> Results:
    """Measure ``trials``, pass each row to ``log`` as a line, and write the files to ``output_directory``.

    After a KeyboardInterrupt the finished rows are written, with `INTERRUPTED_NOTE`.
    """
    installed = [trial for trial in trials if trial.case.is_installed]
    missing = sorted({str(trial.case.peer) for trial in trials if not trial.case.is_installed})
    with collect_results(output_directory) as results:
        for device in dict.fromkeys(trial.device for trial in installed):
            with translate_device_errors(device):
                results.devices[str(device)] = measure_device(device)
        results.notes += [DATA_NOTE, *[QUICK_NOTE] * timing.quick]
        if missing:
            results.notes.append(f"Peers that are not installed: {', '.join(missing)}.")
        for caption in results.captions:
            log(caption)
        try:
            for trial in installed:
                results.rows.append(measure_row(trial, timing))
                log(format_line(results.rows[-1]))
        except KeyboardInterrupt:
            results.notes.append(INTERRUPTED_NOTE)
    return results
