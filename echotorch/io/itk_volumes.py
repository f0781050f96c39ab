"""MetaImage and NRRD through SimpleITK, which leaves units and 3D Slicer's sequences to its caller."""

import os
import re
import shutil
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path, PurePosixPath
from tempfile import TemporaryDirectory
from types import SimpleNamespace
from typing import Any

import numpy as np
from numpy.typing import NDArray

from echotorch.core.errors import InputError
from echotorch.io.archives import is_member, open_file
from echotorch.io.reader_utils import DAMAGED_FILE_MESSAGE
from echotorch.io.volume_base import FRAME_PERIOD_RANGE, ITK_TO_NIFTI, Volume

_MILLIMETRES = {
    r"|mm|millimet(er|re)s?|\?+": 1.0,
    r"cm|centimet(er|re)s?": 10.0,
    r"m|met(er|re)s?": 1e3,
    r"[u\xb5\u03bc]m|microns?|micromet(er|re)s?": 1e-3,
}
_SECONDS = {r"s|sec|seconds?": 1.0, r"ms|msec|milliseconds?": 1e-3}
_MAX_HEADER_BYTES = 2**20
_HEADER_END = re.compile(rb"\A(?=NRRD)(?s:.*?)(?:\n\r?\n|\Z)|(?<![^\n])[ \t]*ElementDataFile[^\n]*\n?")
_DATA_FILE = re.compile(rb"(?im)((?:ElementDataFile\s*[=:]|^data ?file:(?!=))[ \t]*+)(?!LOCAL\s*$)([^\r\n]*)")
_MISSING_DATA_MESSAGE = f"{DAMAGED_FILE_MESSAGE}, or the data file that it names is missing"
_STDERR_LOCK = threading.Lock()


@contextmanager
def open_itk_volume(path: Path, is_nrrd: bool) -> Iterator[Volume]:
    """Open the volume at ``path``, as NRRD if ``is_nrrd`` and otherwise as MetaImage.

    ITK opens only files on disk, so an archive member is extracted, after its header has been validated.
    """
    with open_file(path) as file:
        leading_bytes = file.read(_MAX_HEADER_BYTES)
    if not (end := _HEADER_END.search(leading_bytes)) or end.end() == _MAX_HEADER_BYTES:
        raise InputError(DAMAGED_FILE_MESSAGE)
    header = leading_bytes[: end.end()]
    if not is_member(path):
        yield _read_volume_header(path, header.decode(errors="replace"), is_nrrd, lambda: None)
        return
    with TemporaryDirectory() as directory:
        copy, data_file_match = Path(directory, "image"), _DATA_FILE.search(header)
        copy.write_bytes(_DATA_FILE.sub(rb"\1data", header))
        data_path = (
            PurePosixPath(data_file_match[2].decode(errors="replace").strip()) if data_file_match else None
        )
        if data_path is not None and (data_path.is_absolute() or ".." in data_path.parts):
            raise InputError("it names a data file outside its folder in the archive")

        def unpack() -> None:
            source, target = (
                (path, copy) if data_path is None else (path.parent / data_path, copy.with_name("data"))
            )
            try:
                with open_file(source, verify=True) as file, target.open("ab") as output:
                    file.seek(len(header) if data_path is None else 0)
                    shutil.copyfileobj(file, output)
            except FileNotFoundError:
                raise InputError(_MISSING_DATA_MESSAGE) from None

        yield _read_volume_header(copy, header.decode(errors="replace"), is_nrrd, unpack)


def _get_field_values(header: str, field: str) -> list[str]:
    """Return the values of a header ``field``, in lower case and without quotes."""
    line = re.search(rf"(?im)^(?:{field})[ \t]*(?::=|[:=])(.*)", header)
    return [word.strip('"').lower() for word in re.findall(r'"[^"]*"|\S+', line[1])] if line else []


def _get_unit_factor(unit: str, factors: dict[str, float]) -> float | None:
    return next((factor for names, factor in factors.items() if re.fullmatch(names, unit)), None)


def _parse_index_times(header: str, axis: int, count: int) -> NDArray[np.float64] | None:
    """Return a sequence's index values if they are plausible times. They may be frame numbers instead."""
    unit = _get_unit_factor("".join(_get_field_values(header, "units")[axis : axis + 1]), _SECONDS)
    with suppress(ValueError):
        times = np.array(_get_field_values(header, f"axis {axis} index values"), dtype=np.float64) * (
            unit or 1
        )
        steps = np.diff(times)
        if (
            len(times) == count > 1
            and (steps > 0).all()
            and FRAME_PERIOD_RANGE[0] <= np.median(steps) <= FRAME_PERIOD_RANGE[1]
        ):
            return times
    return None


def _parse_label_names(header: str) -> dict[int, str]:
    """Return the name of each label value in the header of a 3D Slicer segmentation."""
    values = dict(re.findall(r"(?m)^Segment(\d{1,4})_LabelValue ?:?= ?(\d{1,9})\s*$", header))
    names = re.findall(r"(?m)^Segment(\d{1,4})_Name ?:?=(.*)", header)
    return {int(values[index]): name.strip() for index, name in names if index in values}


def _read_volume_header(path: Path, header: str, is_nrrd: bool, unpack: Callable[[], None]) -> Volume:
    import SimpleITK

    reader = SimpleITK.ImageFileReader()
    reader.SetImageIO("NrrdImageIO" if is_nrrd else "MetaImageIO")
    reader.SetFileName(str(path))
    with _translate_itk_errors():
        reader.ReadImageInformation()
    shape, steps, channels = reader.GetSize(), np.array(reader.GetSpacing()), reader.GetNumberOfComponents()
    axes, affine = min(len(shape), 3), np.eye(4)
    affine[:axes, :axes] = (np.reshape(reader.GetDirection(), (len(shape), -1)) * steps)[:axes, :axes]
    affine[:axes, 3] = reader.GetOrigin()[:axes]

    kinds, units = _get_field_values(header, "kinds"), _get_field_values(header, "units")
    list_axis = next((axis for axis, kind in enumerate(kinds) if kind == "list"), None)
    # ITK reads a list axis as channels, unless there is also a colour axis.
    is_sequence = (
        list_axis is not None and len(shape) < len(kinds) and {*kinds} <= {"list", "domain", "space"}
    )
    if not is_sequence and channels not in (1, 3, 4):
        raise InputError(f"pixels of {channels} channels are neither grey nor colour")
    if is_sequence:
        shape, steps = (*(*shape, 1)[:3], *shape[3:], channels), np.r_[np.r_[steps, 1][:3], steps[3:], 1]
    times = None if list_axis is None else _parse_index_times(header, list_axis, shape[-1])
    time_factor = _get_unit_factor(units[-1], _SECONDS) if units and list_axis is None else None
    if times is not None:
        steps[-1] = np.diff(times).mean()
    elif time_factor:
        steps[-1] *= time_factor

    spatial_units = [
        unit for axis, unit in enumerate(units) if kinds[axis : axis + 1] in ([], ["domain"], ["space"])
    ]
    length_units = (_get_field_values(header, "space units|DistanceUnits") or spatial_units or [""])[:2]
    factors = {_get_unit_factor(unit, _MILLIMETRES) for unit in length_units}
    factor = factors.pop() if len(factors) == 1 else None
    steps[:2] *= factor or 1
    affine[:3] *= factor or 1

    def load(frames: slice) -> NDArray[Any]:
        unpack()
        with _translate_itk_errors():
            image = reader.Execute()
        # The array takes over the image's memory, and keeps the image alive.
        layout = SimpleITK.GetArrayViewFromImage(image).__array_interface__
        owner = SimpleNamespace(
            image=image, __array_interface__=layout | {"data": (layout["data"][0], False)}
        )
        pixels = np.asarray(owner).reshape(-1, shape[1], shape[0], channels)
        pixels = pixels.swapaxes(0, -1) if is_sequence else pixels
        return pixels if len(pixels[frames]) == len(pixels) else pixels[frames].copy()

    return Volume(
        shape,
        tuple(steps.tolist()),
        ("mm" if factor else "unknown", "sec" if times is not None or time_factor else "unknown"),
        ITK_TO_NIFTI @ affine,
        load,
        times,
        converted=factor not in (None, 1),
        notes=() if factor else ("the calibration is ignored: it is not in one of mm, cm, m and microns",),
        label_names=_parse_label_names(header),
    )


@contextmanager
def _translate_itk_errors() -> Iterator[None]:
    """Convert ITK failures to `InputError`, and suppress the MetaImage reader's output on stderr."""
    with _STDERR_LOCK, Path(os.devnull).open("wb") as sink:
        stderr = os.dup(2)
        try:
            os.dup2(sink.fileno(), 2)
            yield
        except RuntimeError as error:
            raise InputError(_MISSING_DATA_MESSAGE) from error
        finally:
            os.dup2(stderr, 2)
            os.close(stderr)
