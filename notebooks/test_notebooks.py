"""Every notebook runs at a small size, and is stored without outputs. CAMUS may name real data."""

from pathlib import Path

import nbformat
import pytest
from nbclient import NotebookClient

HERE = Path(__file__).parent


@pytest.mark.parametrize("path", sorted(HERE.glob("*.ipynb")), ids=lambda path: path.stem)
def test_notebook_runs(path, monkeypatch):
    notebook = nbformat.read(path, 4)
    assert not any(cell.get("outputs") for cell in notebook.cells), "clear the outputs before committing"
    monkeypatch.setenv("QUICK", "1")
    NotebookClient(notebook, timeout=600, resources={"metadata": {"path": HERE}}).execute()
