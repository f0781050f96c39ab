"""The manual's examples run, and its links resolve."""

import doctest
import re
import shutil
from pathlib import Path

import pytest
from pydicom.data import get_testdata_file

import echotorch as et

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", *sorted((ROOT / "docs").rglob("*.md"))]


def get_page_id(page):
    return page.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/")


def extract_examples(page):
    return re.findall(r"^```python\n(.*?)^```", page.read_text("utf-8"), re.DOTALL | re.MULTILINE)


def extract_anchors(page):
    headings = re.findall(r"^#+ (.*)", page.read_text("utf-8"), re.MULTILINE)
    return {re.sub(r"[^\w\- ]", "", heading).lower().replace(" ", "-") for heading in headings}


@pytest.fixture
def example_directory(tmp_path, monkeypatch):
    """Change to a directory that contains ``loop.dcm``, which no example may change."""
    source = Path(get_testdata_file("examples_ybr_color.dcm", download=False))
    shutil.copy(source, tmp_path / "loop.dcm")
    monkeypatch.chdir(tmp_path)
    yield
    assert (tmp_path / "loop.dcm").read_bytes() == source.read_bytes()


@pytest.mark.parametrize("page", [page for page in PAGES if extract_examples(page)], ids=get_page_id)
def test_page_examples_run(page, example_directory):
    exec(compile("".join(extract_examples(page)), page, "exec"), {})


# An export takes a minute, and the engine's examples run with its own tests.
@pytest.mark.parametrize("name", sorted(set(et.__all__) - {"export_model", "compiled"}))
def test_exported_name_has_passing_doctest(name, example_directory):
    runner = doctest.DocTestRunner(optionflags=doctest.ELLIPSIS)
    for docstring in doctest.DocTestFinder().find(getattr(et, name), globs={"et": et}):
        runner.run(docstring)
    assert runner.tries
    assert not runner.failures


def test_reference_lists_every_exported_name():
    page = (ROOT / "docs/reference/echotorch.md").read_text("utf-8")
    assert set(re.findall(r"^::: echotorch\.(\w+)$", page, re.MULTILINE)) == set(et.__all__)


@pytest.mark.parametrize("page", PAGES, ids=get_page_id)
def test_links_resolve(page):
    for name, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in extract_anchors(target)
