"""A run's results, and its three files."""

import json
import math
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import asdict, dataclass, field
from importlib.metadata import distributions
from pathlib import Path
from typing import Any

import torch

from echotorch.bench.chart import draw_chart
from echotorch.bench.machine import DeviceInfo
from echotorch.bench.table import format_comparisons, format_limits, format_measurements
from echotorch.bench.trial import Row
from echotorch.io.atomic import write_all_atomically

FILE_NAMES = ("table.md", "rows.json", "chart.svg")
_DISTRIBUTIONS = ("echotorch", "torch", "numpy", "scipy", "kornia", "simpleitk", "scikit-image")


@dataclass
class Results:
    """What a run has measured.

    Attributes:
        devices: by the name that rows give them, such as ``cuda:0``.
        notes: sentences on the data and on how the run went.
        rows: in the order of measurement.
    """

    devices: dict[str, DeviceInfo] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    rows: list[Row] = field(default_factory=list)

    @property
    def failed_rows(self) -> list[Row]:
        return [row for row in self.rows if "failures" in row]

    @property
    def captions(self) -> list[str]:
        """A line for each device and each note."""
        return [
            f"{name}: {device.name}, torch {torch.__version__}: {device.bytes_per_second / 1e9:,.0f} GB/s, "
            f"{device.flops_per_second / 1e9:,.0f} GFLOP/s."
            for name, device in self.devices.items()
        ] + self.notes


def _sort_by_work(rows: list[Row]) -> list[Row]:
    works = list(dict.fromkeys(row["work"] for row in rows))
    return sorted(rows, key=lambda row: (works.index(row["work"]), bool(row["peer"])))


def _format_page(results: Results) -> str:
    rows = _sort_by_work(results.rows)
    sections = {
        "# Benchmarks": "".join(f"- {caption}\n" for caption in results.captions),
        "## Targets": format_limits(rows),
        "## Speed-ups": f"Bold ratios are below their target.\n\n{format_comparisons(rows)}",
        f"## All rows: {len(rows)}, of which {len(results.failed_rows)} failed": format_measurements(
            rows, results.devices
        ),
    }
    return "\n".join(f"{heading}\n\n{body}" for heading, body in sections.items() if body)


def _replace_non_finite(value: Any) -> Any:
    """JSON has no NaN or infinity."""
    return None if isinstance(value, float) and not math.isfinite(value) else value


def _format_json(results: Results) -> str:
    document = {
        "versions": {name: found.version for name in _DISTRIBUTIONS for found in distributions(name=name)},
        "devices": {name: asdict(device) for name, device in results.devices.items()},
        "notes": results.notes,
        "rows": [{key: _replace_non_finite(value) for key, value in row.items()} for row in results.rows],
    }
    return json.dumps(document, indent=1, default=str)


@contextmanager
def collect_results(output_directory: Path) -> Iterator[Results]:
    """Yield empty results, and write `FILE_NAMES` from them if the block succeeds.

    Raises:
        OutputError: before the block, if ``output_directory`` cannot be written.
    """
    with write_all_atomically(output_directory, FILE_NAMES) as paths:
        for path in paths:
            path.touch()
        yield (results := Results())
        texts = _format_page(results), _format_json(results), draw_chart(results.rows, results.captions)
        for path, text in zip(paths, texts, strict=True):
            path.write_text(text, encoding="utf-8")
