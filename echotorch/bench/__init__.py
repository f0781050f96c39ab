"""The benchmark cases, their timing and their reports, for ``echotorch bench`` and ``pytest benchmarks``."""
