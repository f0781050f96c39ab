import numpy as np
import pytest

from echotorch.core.errors import InputError
from echotorch.io import read_cine


@pytest.fixture
def loop():
    """Five smooth frames with unequal sides, no symmetry, and both black and white."""
    t, y, x = np.mgrid[:5, :24, :32]
    return np.clip(6 * x + 3 * y + 8 * t - 20, 0, 255).astype(np.uint8)


@pytest.fixture
def assert_read_error(capfd):
    """Assert that reading raises a one-line error with the path and ``message``, and prints nothing."""

    def assert_error(path, message, read=read_cine):
        capfd.readouterr()
        with pytest.raises(InputError, match=message) as error_info:
            read(path)
        assert str(path) in str(error_info.value)
        assert "\n" not in str(error_info.value)
        assert capfd.readouterr() == ("", "")
        return str(error_info.value)

    return assert_error
