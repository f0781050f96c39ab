"""Atomic file writes that never overwrite an input."""

import os
import re
import secrets
import sys
import time
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from echotorch.core.errors import OutputError
from echotorch.io.archives import get_disk_path
from echotorch.io.reader_utils import PathArgument

_STALE_AFTER_SECONDS = 24 * 3600  # since the last write; used only if the directory lock is unavailable


def is_temporary(name: str) -> bool:
    """Return whether ``name`` is that of a temporary file of `write_atomically`."""
    return bool(re.fullmatch(r"\.[0-9a-f]{12}\..+", name))


@contextmanager
def translate_write_errors(target: PathArgument) -> Iterator[None]:
    """Convert an `OSError` in the block to an `OutputError` that names ``target``."""
    try:
        yield
    except (FileExistsError, NotADirectoryError) as error:
        raise OutputError(f"{target}: cannot be written: a file is in the place of its folder") from error
    except OSError as error:
        raise OutputError(f"{target}: cannot be written: {error.strerror or error}") from error


@contextmanager
def _try_lock_directory(directory: Path, exclusive: bool) -> Iterator[bool]:
    """Yield whether the lock was acquired. Writers share it, and the OS releases it if one is killed."""
    is_acquired = False
    with ExitStack() as stack:
        if sys.platform != "win32":
            import fcntl

            with suppress(OSError):
                stack.callback(os.close, descriptor := os.open(directory, os.O_RDONLY))
                fcntl.flock(descriptor, (fcntl.LOCK_EX if exclusive else fcntl.LOCK_SH) | fcntl.LOCK_NB)
                is_acquired = True
        yield is_acquired


def _remove_stale_temporaries(directory: Path, suffixes: set[str], inputs: Sequence[PathArgument]) -> None:
    with suppress(OSError):
        # List before locking, so that the lock is brief and no later writer's file is included.
        temporaries = [
            file
            for file in directory.iterdir()
            if is_temporary(file.name) and "".join(file.suffixes) in suffixes
        ]
        if not temporaries:
            return
        with _try_lock_directory(directory, exclusive=True) as has_no_writers:
            input_paths = set(map(os.path.realpath, inputs))
        for file in temporaries:
            if os.path.realpath(file) not in input_paths and (
                has_no_writers or time.time() - file.stat().st_mtime > _STALE_AFTER_SECONDS
            ):
                file.unlink()


@contextmanager
def write_atomically(target: PathArgument, inputs: Iterable[PathArgument] = ()) -> Iterator[Path]:
    """Yield a temporary path beside ``target``, with its suffixes, that replaces it on success.

    Raises:
        OutputError: if ``target`` is one of ``inputs`` under any name, or cannot be written.
    """
    target = Path(target)
    with translate_write_errors(target):
        target.parent.mkdir(parents=True, exist_ok=True)
        if target.exists():
            if not target.is_file():
                raise OutputError(f"{target}: is a folder or a device, not a file")
            if any(file.exists() and target.samefile(file) for file in map(get_disk_path, map(Path, inputs))):
                raise OutputError(f"{target}: is an input, and would be overwritten")
        temporary = target.absolute().with_name(f".{secrets.token_hex(6)}{''.join(target.suffixes)}")
        with _try_lock_directory(temporary.parent, exclusive=False):
            try:
                yield temporary
                temporary.replace(target)
            except OutputError as error:  # a writer in the block knows only the temporary path
                error.args = (str(error).replace(str(temporary), str(target)),)
                raise
            finally:
                with suppress(OSError):
                    temporary.unlink()


@contextmanager
def write_all_atomically(
    directory: PathArgument, names: Iterable[str], inputs: Sequence[PathArgument] = ()
) -> Iterator[list[Path]]:
    """Yield a temporary path for each of ``names`` in ``directory``. On failure, no target is replaced.

    Temporary files left by a killed process are removed first, unless another process is writing there. No
    file in ``inputs`` is overwritten or removed.
    """
    names = list(names)
    _remove_stale_temporaries(Path(directory), {"".join(Path(name).suffixes) for name in names}, inputs)
    with ExitStack() as stack:
        paths = [stack.enter_context(write_atomically(Path(directory) / name, inputs)) for name in names]
        with translate_write_errors(directory):  # a failed write does not say which file it was for
            yield paths
