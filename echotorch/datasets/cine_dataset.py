"""A torch ``Dataset`` of the loops in a directory tree."""

import os
from pathlib import Path
from typing import NamedTuple

from torch.utils.data import Dataset

from echotorch.core.cine import Cine, validate_spacing
from echotorch.core.errors import InputError
from echotorch.datasets.camus_stills import read_loop_or_stills
from echotorch.datasets.discovery import DiscoveredInput, discover_inputs, inspect_input
from echotorch.datasets.study import Source
from echotorch.io.archives import exists_on_disk_or_in_archive, get_disk_path
from echotorch.io.reader_utils import PathArgument, prefix_errors_with_path


class CineSample(NamedTuple):
    """One item of a `CineDataset`: the decoded loop, and the path that it was read from."""

    cine: Cine
    path: str


def _get_skip_reason(candidate: DiscoveredInput) -> str | None:
    if candidate.skip_reason:
        return candidate.skip_reason
    path = Path(candidate.path)
    if os.path.lexists(file := get_disk_path(path)) and not (file.is_file() or file.is_dir()):
        return "it is a broken link or a special file"  # opening a named pipe would block
    try:
        return inspect_input(Source(1, path), is_discovered=True).source.skipped
    except InputError:
        return None  # reading the item raises this error


class CineDataset(Dataset[CineSample]):
    """The loops under a directory or in a zip, as ``batch`` finds them, for a torch ``DataLoader``.

    The constructor reads headers only. Indexing decodes one loop and returns a `CineSample`, or raises
    `InputError` with the path if the file is damaged. No patient identity is kept from a header.

    Args:
        root: a directory or a zip, searched to any depth, or one file.
        spacing: pixel size in mm for every loop, as for `read_cine`.
        small_animal: as for `read_cine`.

    Attributes:
        paths: the path of each loop, by index.
        skipped: the reason for each path that is not a loop, such as a label file or a DICOMDIR.

    Raises:
        InputError: if ``root`` does not exist or holds no loop.

    Examples:
        >>> dataset = et.CineDataset(".")
        >>> cine, path = dataset[0]
        >>> len(dataset), cine.frames.shape, path
        (1, (30, 240, 320), 'loop.dcm')
    """

    def __init__(
        self,
        root: PathArgument,
        spacing: float | tuple[float, float] | None = None,
        small_animal: bool = False,
    ) -> None:
        validate_spacing(spacing)
        self._spacing, self._small_animal = spacing, small_animal
        self._inputs: list[DiscoveredInput] = []
        self.paths: list[str] = []
        self.skipped: dict[str, str] = {}
        with prefix_errors_with_path(root):
            if not exists_on_disk_or_in_archive(Path(root)):
                raise InputError("no such file or directory")
            # Absolute paths stay valid if the working directory changes.
            directory = str(Path(root).absolute())
            for candidate in discover_inputs(directory):
                path = str(Path(root) / Path(candidate.path).relative_to(directory))
                if reason := _get_skip_reason(candidate):
                    self.skipped[path] = reason
                else:
                    self.paths.append(path)
                    self._inputs.append(candidate)
            if not self.paths:
                raise InputError(f"found no loops (skipped files: {len(self.skipped):,})")

    def __len__(self) -> int:
        return len(self.paths)

    def __getitem__(self, index: int) -> CineSample:
        path, es_still, _ = self._inputs[index]
        cine = read_loop_or_stills(path, es_still, self._spacing, self._small_animal)
        return CineSample(cine, self.paths[index])
