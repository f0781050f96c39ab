"""docs/theses.md names real functions, and every table of figures on it has its experiment."""

import re
from pkgutil import resolve_name

from benchmarks.theses.__main__ import PAGE, build_experiments
from benchmarks.theses.tables import format_comparison, replace_marked_section
from echotorch.motion.methods import METHODS

TEXT = PAGE.read_text(encoding="utf-8")


def test_documented_functions_and_methods_exist():
    names = re.findall(r"`(echotorch\w*\.[\w.]+)`", TEXT)
    assert len(names) > 30
    assert all(callable(resolve_name(name)) for name in names)
    assert set(re.findall(r'`"([\w-]+)"`', TEXT)) <= set(METHODS)


def test_regeneration_replaces_only_result_tables():
    page, names = TEXT, list(build_experiments(None, quick=True))
    for name in names:
        page = replace_marked_section(page, name, "NEW")
    assert page.count("NEW") == page.count("<!-- end -->") == len(names)
    assert re.findall("#+ .*", page) == re.findall("#+ .*", TEXT)
    assert not re.search(r"\| \d+\.\d+ \(", page)


def test_intervals_use_paired_differences():
    table = format_comparison(["Method", "Error"], {"a": [[1, 5, 9]], "b": [[3, 7, 11]]})
    assert table.splitlines()[2:] == ["| a | 5.00 |", "| b | 7.00 (+2.00 to +2.00) |"]
