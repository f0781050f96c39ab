import os

import pytest

from echotorch_kernels.compilation import _set_persistent_cache_directory, compiled

CACHE = "TORCHINDUCTOR_CACHE_DIR"


@pytest.mark.parametrize("custom_directory", [None, "own"])
def test_inductor_cache_defaults_to_torch_home(monkeypatch, tmp_path, custom_directory):
    monkeypatch.setenv("TORCH_HOME", str(tmp_path))
    monkeypatch.setenv(CACHE, str(tmp_path / "own"))
    if not custom_directory:
        monkeypatch.delenv(CACHE)
    _set_persistent_cache_directory.cache_clear()  # it acts once in a process
    with compiled():
        assert os.environ[CACHE] == str(tmp_path / (custom_directory or "hub/inductor"))
