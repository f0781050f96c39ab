"""Markdown tables, and comparisons between methods on the same patients."""

import re
from collections.abc import Iterable, Sequence

import numpy as np


def format_table(header: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    lines = [f"| {' | '.join(map(str, row))} |" for row in (header, *rows)]
    return "\n".join([lines[0], "|---" * len(header) + "|", *lines[1:]])


def format_mean_with_interval(values, reference, digits: int = 2) -> str:
    """Format the mean of ``values``, and the 95% bootstrap interval of its difference from ``reference``."""
    mean = f"{np.mean(values):.{digits}f}"
    if values is reference:
        return mean
    differences = np.subtract(values, reference)
    bootstrap_means = np.random.default_rng(0).choice(differences, (2000, len(differences))).mean(1)
    low, high = np.percentile(bootstrap_means, [2.5, 97.5])
    return f"{mean} ({low:+.{digits}f} to {high:+.{digits}f})"


def format_comparison(header: Sequence[str], results: dict, digits: Sequence[int] | None = None) -> str:
    """Tabulate each method's ``results`` (measures, cases), compared with those of the first method."""
    rows = {name: list(values) for name, values in results.items()}
    first = next(iter(rows.values()))
    column_digits = digits or [2] * len(first)
    return format_table(
        header,
        (
            [name, *map(format_mean_with_interval, values, first, column_digits)]
            for name, values in rows.items()
        ),
    )


def replace_marked_section(page: str, name: str, text: str) -> str:
    """Return ``page`` with ``text`` between the marker ``name`` and the next end marker."""
    page, count = re.subn(rf"(?s)(<!-- {name} -->).*?(<!-- end -->)", rf"\1\n\n{text}\n\n\2", page)
    assert count == 1, f"expected one pair of markers for {name}, found {count}"
    return page
