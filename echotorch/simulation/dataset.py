"""Simulated patients as a labelled data set."""

import json
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path
from typing import Any

from echotorch.core.errors import InputError
from echotorch.core.progress import Progress, iter_without_progress
from echotorch.core.validation import check_range
from echotorch.core.views import parse_view
from echotorch.io.atomic import write_atomically
from echotorch.io.datasets import write_labelled_loop
from echotorch.simulation.loop import Simulation, simulate


def _serialize_truth(loop: Simulation) -> dict[str, object]:
    return {
        "ejection_fraction": loop.ejection_fraction,
        "heart_rate": loop.heart_rate,
        "lesion": asdict(loop.lesion) if loop.lesion else None,
        "ed": loop.ed,
        "es": loop.es,
        "volumes": loop.volumes.tolist(),
        "strain": loop.strain.tolist(),
        "segment_strain": {name: strain.tolist() for name, strain in loop.segment_strain.items()},
    }


def write_dataset(
    folder: str | Path,
    patients: int,
    views: Sequence[str],
    seed: int = 0,
    contrast: bool = False,
    progress: Progress = iter_without_progress,
    **options: Any,
) -> None:
    """Write simulated patients in the plain layout, with their ground truth as JSON.

    Args:
        folder: the output directory.
        patients: the number of patients, with seeds ``seed``, ``seed + 1``, ...
        views: the views to write for each patient.
        seed: the first patient's seed.
        contrast: as for `simulate`.
        progress: wraps the iteration over patients.
        options: passed to `simulate`.
    """
    check_range("patients", patients, 1, 100_000, integer=True)
    planes = [parse_view(view) for view in views]
    if not planes:
        raise InputError(f"views must name at least one view, not {views!r}")
    for patient_seed in progress(range(seed, seed + patients), "Simulating"):
        name = f"patient{patient_seed:04}"
        for view in planes:
            loop = simulate(view, patient_seed, contrast=contrast, **options)
            write_labelled_loop(folder, loop.labelled(name))
            with write_atomically(Path(folder) / name / f"{view}_truth.json") as temporary:
                temporary.write_text(json.dumps(_serialize_truth(loop)) + "\n")
