"""NumPy's .npy and .npz files. Nothing is ever unpickled."""

import zipfile
from pathlib import Path
from typing import IO, Any

import numpy as np
from numpy.lib import format as npy
from numpy.typing import NDArray

from echotorch.core.cine import Cine, to_channels_last
from echotorch.core.errors import InputError
from echotorch.io.archives import open_file
from echotorch.io.reader_utils import select_frame_range


def read_array_cine(path: Path, frames: slice) -> tuple[Cine, int]:
    """Return the selected ``frames`` of the NumPy file at ``path``, and its total frame count."""
    array = load_array(path, "frames", memory_map=frames != slice(None))
    select_frame_range(frames, len(array))
    return Cine(array if frames == slice(None) else np.array(array[frames])), len(array)


def load_array(path: Path, name: str, memory_map: bool = False) -> NDArray[Any]:
    """Load the only array at ``path``, or the one called ``name``, as (T, H, W, C).

    Args:
        memory_map: map an .npy file on disk instead of reading it.
    """
    with open_file(path, verify=True) as file:
        if file.read(2) != b"PK":
            _check_header(file)
            is_mapped = memory_map and path.exists()
            return to_channels_last(
                np.load(path, mmap_mode="r") if is_mapped else npy.read_array(file, allow_pickle=False)
            )
        with zipfile.ZipFile(file) as archive:
            members = [member for member in archive.namelist() if member.endswith(".npy")]
            if len(members) != 1 and f"{name}.npy" not in members:
                raise InputError(f"the archive must hold one NumPy array, or one called {name!r}")
            with archive.open(members[0] if len(members) == 1 else f"{name}.npy") as member:
                _check_header(member)
                return to_channels_last(npy.read_array(member, allow_pickle=False))


def _check_header(file: IO[bytes]) -> None:
    file.seek(0)
    read_header = npy.read_array_header_1_0 if npy.read_magic(file) == (1, 0) else npy.read_array_header_2_0
    shape, _, dtype = read_header(file)
    if dtype.kind not in "buif":
        raise InputError(f"the array must hold real numbers, not {dtype.name}")
    to_channels_last(np.broadcast_to(np.uint8(0), shape))
    file.seek(0)
