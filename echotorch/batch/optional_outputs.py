"""The optional output files of each loop: masks, overlays and reports."""

import os
import shutil
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from echotorch.batch.demographics import parse_demographics
from echotorch.batch.job import Job, Task
from echotorch.clinical.analysis import analyze_loops
from echotorch.clinical.loop import Loop
from echotorch.datasets.batch_layout import LOOP_OUTPUT_DIRECTORY
from echotorch.io.atomic import is_temporary
from echotorch.io.contours import write_contours
from echotorch.io.masks import write_masks
from echotorch.report import export, study
from echotorch.segmentation.reviewed import extract_tracings

_FILE_NAMES_BY_KIND = {
    "masks": ("masks.nii.gz", "contours.json"),
    "overlays": export.RESULT_FILE_NAMES,
    "reports": study.REPORT_FILE_NAMES,
}
_ALL_FILE_NAMES = (*study.REPORT_FILE_NAMES, *export.RESULT_FILE_NAMES)


def get_loop_directory(key: str) -> str:
    """Return the relative output directory of task ``key``. Two levels keep lookups fast among a million."""
    return f"{LOOP_OUTPUT_DIRECTORY}/{key[:2]}/{key[2:]}"


def has_all_outputs(job: Job, key: str) -> bool:
    """Return whether task ``key`` has every file that ``job`` requests."""
    return all(
        (job.output / get_loop_directory(key) / name).exists()
        for kind in job.optional
        for name in _FILE_NAMES_BY_KIND[kind]
    )


def list_outputs(output: Path, key: str) -> list[str]:
    """Return the files of task ``key`` under ``output``, from this run or an earlier one."""
    try:
        existing_names = os.listdir(f"{output}/{get_loop_directory(key)}")  # noqa: PTH208
    except FileNotFoundError:
        return []
    return [name for name in _ALL_FILE_NAMES if name in existing_names]


def clear_outputs(directory: Path, is_stale: bool) -> None:
    """Remove a killed run's temporary files from ``directory`` and, if ``is_stale``, the outputs too."""
    with suppress(FileNotFoundError):
        for file in directory.iterdir():
            if is_temporary(file.name) and file.is_dir():
                shutil.rmtree(file)
            elif is_temporary(file.name) or (is_stale and file.name in _ALL_FILE_NAMES):
                file.unlink()


def write_outputs(job: Job, task: Task, loop: Loop) -> None:
    """Write the masks, overlay and report that ``job`` requests for ``loop`` to the directory of ``task``."""
    directory, result = job.output / get_loop_directory(task.key), loop.result
    source = None if task.es_still else task.path  # a still has no geometry for two frames
    if "overlays" in job.optional:
        export.write_results(directory, loop.cine, result, source)
    elif "masks" in job.optional:
        masks, contours = (directory / name for name in _FILE_NAMES_BY_KIND["masks"])
        write_masks(masks, result.masks(), replace(loop.cine, spacing=result.spacing), source)
        write_contours(contours, extract_tracings(result))
    if "reports" in job.optional:
        study.write_report(directory, analyze_loops([loop], parse_demographics([task.demographics])[0]))
