"""Labelled data sets: the layouts of CAMUS and EchoNet-Dynamic, and a plain one for users' own loops."""

import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path

import numpy as np
from numpy.typing import NDArray

from echotorch.core.cine import Cine, validate_spacing
from echotorch.core.errors import InputError, OutputError
from echotorch.core.views import VIEWS, View
from echotorch.datasets.camus_stills import join_stills
from echotorch.datasets.echonet import Chords, is_echonet, list_videos, read_traced_frames
from echotorch.io.atomic import write_atomically
from echotorch.io.camus_metadata import read_info
from echotorch.io.cine_reader import read_cine
from echotorch.io.contours import Tracing, read_contours, write_contours
from echotorch.io.formats import detect_format
from echotorch.io.masks import read_masks, write_masks
from echotorch.io.reader_utils import PathArgument, check_keys, prefix_errors_with_path, read_json

_CAMUS_IMAGE = re.compile(r".+_([24]ch)_(ed|es|half_sequence)(_gt)?\.(?:nii|nii\.gz|mhd|mha)")
_PREVIEW_SUFFIXES = (".png", ".jpg", ".jpeg", ".gif", ".bmp")
_ATRIUM_LABEL = 3


@dataclass(frozen=True, eq=False)
class LabelledLoop:
    """A loop with labels on some of its frames: either masks or tracings.

    Attributes:
        patient: the name of the patient's directory or, in EchoNet-Dynamic, video.
        view: the imaging plane.
        cine: the loop, with ``ed`` and ``es`` where the data set declares them.
        labelled: the labelled frames, in order.
        masks: one for each labelled frame, uint8 (L, H, W): 1 cavity, 2 myocardium, 3 atrium.
        tracings: one for each labelled frame.
        quality: the data set's image quality grade.
    """

    patient: str
    view: View
    cine: Cine
    labelled: tuple[int, ...]
    masks: NDArray[np.uint8] | None = None
    tracings: tuple[Tracing, ...] | None = None
    quality: str | None = None

    def __post_init__(self) -> None:
        count, *size = self.cine.frames.shape
        if (self.masks is None) == (self.tracings is None):
            raise InputError("a labelled loop needs either masks or tracings")
        if not self.labelled:
            raise InputError("no frame is labelled")
        if list(self.labelled) != sorted(set(self.labelled)):
            raise InputError(f"the labelled frames must be in order, each once, not {self.labelled}")
        for frame in self.labelled:
            if not 0 <= frame < count:
                raise InputError(f"frame {frame} is labelled, but the loop has frames 0 to {count - 1}")
        if self.masks is not None and self.masks.shape != (len(self.labelled), *size):
            raise InputError(f"the masks are {self.masks.shape}, not {(len(self.labelled), *size)}")
        if self.tracings is not None and [each.frame for each in self.tracings] != list(self.labelled):
            raise InputError("the tracings must be those of the labelled frames, in order")

    @property
    def has_epicardium(self) -> bool:
        """Whether every label shows the wall as well as the cavity."""
        return all(tracing.epicardium is not None for tracing in self.tracings or ())


@dataclass(frozen=True)
class Entry:
    """One view of one patient. ``load()`` reads its files."""

    patient: str
    view: View
    load: Callable[[], LabelledLoop] = field(repr=False, compare=False)


def list_dataset(folder: PathArgument, sequences: bool = True, split: str | None = None) -> list[Entry]:
    """List the loops of a data set or of one patient, sorted by patient and view, without reading pixels.

    Args:
        folder: has a subdirectory for each patient, or EchoNet-Dynamic's tables and videos.
        sequences: use CAMUS's labelled half sequences where they exist, instead of only ED and ES.
        split: keep only this split of EchoNet-Dynamic. The other layouts have no splits.
    """
    folder = Path(folder)
    if is_echonet(folder):
        videos = sorted(list_videos(folder, split).items())
        return [Entry(path.stem, "4ch", partial(_load_echonet, path, chords)) for path, chords in videos]
    with prefix_errors_with_path(folder):
        subdirectories = _list_subdirectories(folder)
        nested = [each for each in subdirectories if each.name.lower() == "database_nifti"]
        patients = _list_subdirectories(nested[0]) if nested else subdirectories
        entries = [entry for patient in patients for entry in _iter_entries(patient, sequences)]
        entries = entries or list(_iter_entries(folder, sequences))
        if not entries:
            raise InputError(
                "no labelled loops: expected PATIENT/PATIENT_4CH_ED.nii.gz as in CAMUS, "
                "FileList.csv as in EchoNet-Dynamic, or PATIENT/4ch.dcm with PATIENT/4ch_masks.nii.gz"
            )
    return sorted(entries, key=lambda entry: (entry.patient, entry.view))


def list_dataset_files(directory: Path) -> list[Path]:
    """List the files in ``directory`` that no output may overwrite: tables, nested files and view files."""
    with prefix_errors_with_path(directory):
        views = [entry.view for entry in _iter_entries(directory, True)]
        view_files = [
            path for path in directory.iterdir() if any(view in path.name.lower() for view in views)
        ]
        return view_files + [path for name in ("*.csv", "*/*", "*/*/*") for path in directory.glob(name)]


def write_labelled_loop(folder: PathArgument, loop: LabelledLoop) -> None:
    """Write ``loop`` to the data set ``folder`` in the plain layout, replacing any earlier version."""
    from echotorch.io.dicom_writer import write_dicom

    if Path(loop.patient).name != loop.patient or loop.patient[:1] in ("", "."):
        raise OutputError(f"{folder}: the patient {loop.patient!r} cannot be the name of a folder")
    patient_directory, cine = Path(folder) / loop.patient, loop.cine
    masks_path, contours_path = (
        patient_directory / f"{loop.view}_masks.nii.gz",
        patient_directory / f"{loop.view}_contours.json",
    )
    write_dicom(patient_directory / f"{loop.view}.dcm", cine)
    if loop.masks is None:
        write_contours(contours_path, loop.tracings or ())
    else:
        masks = np.zeros_like(cine.frames)
        masks[list(loop.labelled)] = loop.masks
        write_masks(masks_path, masks, cine)
    metadata = {"ed": cine.ed, "es": cine.es, "quality": loop.quality}
    with write_atomically(patient_directory / f"{loop.view}.json") as temporary:
        temporary.write_text(
            json.dumps({key: value for key, value in metadata.items() if value is not None}) + "\n"
        )
        (masks_path if loop.masks is None else contours_path).unlink(missing_ok=True)


def _list_subdirectories(directory: Path) -> list[Path]:
    return [path for path in directory.iterdir() if path.is_dir() and not path.name.startswith(".")]


def _iter_entries(directory: Path, sequences: bool) -> Iterator[Entry]:
    patient = directory.absolute().name
    files = sorted(path for path in directory.iterdir() if not path.name.startswith(".") and path.is_file())
    names = [(_CAMUS_IMAGE.fullmatch(path.name.lower()), path) for path in files]
    for view in VIEWS:
        camus_files = {name[2] + (name[3] or ""): path for name, path in names if name and name[1] == view}
        if camus_files:
            yield Entry(patient, view, partial(_load_camus, directory, patient, view, camus_files, sequences))
            continue
        has_images = any(_find_images(files, stem) for stem in (view, f"{view}_masks"))
        if has_images or _find_json_files(files, f"{view}_contours"):
            yield Entry(patient, view, partial(_load_plain, directory, patient, view, files))


def _find_images(files: list[Path], stem: str) -> list[Path]:
    """Return the images named ``stem`` with at most one extension, which excludes ``4ch.dcm.bak``."""
    name = re.compile(rf"{stem}(\.(?!bak$|raw$|zraw$)\w+|\.nii\.gz)?")
    images = [path for path in files if name.fullmatch(path.name.lower()) and _is_image(path)]
    # A still image with the same stem as a loop is its preview.
    return [path for path in images if path.suffix.lower() not in _PREVIEW_SUFFIXES] or images


def _is_image(path: Path) -> bool:
    """Return true also for a damaged file with an image suffix, so that loading it reports the damage."""
    image_suffixes = (".dcm", ".nii", ".gz", ".mha", ".mhd", ".nrrd", ".npy", ".npz", ".mp4", ".avi")
    return path.suffix.lower() in image_suffixes or detect_format(path) is not None


def _find_json_files(files: list[Path], stem: str) -> list[Path]:
    return [path for path in files if path.name.lower() == f"{stem}.json"]


def _require_single_file(paths: list[Path], description: str) -> Path:
    if not paths:
        raise InputError(f"there is no {description}")
    if len(paths) > 1:
        raise InputError(f"keep only one of {' and '.join(path.name for path in paths)}")
    return paths[0]


def _read_checked_masks(cine: Cine, path: Path) -> NDArray[np.uint8]:
    masks = read_masks(path, cine)
    if masks.shape != cine.frames.shape:
        raise InputError(
            f"{path}: the masks are {masks.shape} as (T, H, W), but the loop is {cine.frames.shape}"
        )
    if masks.max() > _ATRIUM_LABEL:
        raise InputError(f"{path}: label {masks.max()} is not 1 (cavity), 2 (myocardium) or 3 (atrium)")
    if not masks.any():
        raise InputError(f"{path}: no frame is labelled")
    return masks


def _build_masked_loop(
    patient: str, view: View, cine: Cine, masks: NDArray[np.uint8], quality: str | None
) -> LabelledLoop:
    labelled = np.flatnonzero(masks.any(axis=(1, 2)))
    return LabelledLoop(patient, view, cine, tuple(labelled.tolist()), masks[labelled], None, quality)


def _load_camus(
    directory: Path, patient: str, view: View, files: dict[str, Path], sequences: bool
) -> LabelledLoop:
    with prefix_errors_with_path(directory):
        quality = read_info(directory, view).get("imagequality")
    missing = [part for part in ("ED", "ED_gt", "ES", "ES_gt") if part.lower() not in files]
    if "half_sequence" in files and "half_sequence_gt" in files and (sequences or missing):
        cine = read_cine(files["half_sequence"])
        masks = _read_checked_masks(cine, files["half_sequence_gt"])
        if not sequences:
            phase_frames = [cine.ed or 0, cine.es or 0]
            cine, masks = Cine(cine.frames[phase_frames], cine.spacing, ed=0, es=1), masks[phase_frames]
        return _build_masked_loop(patient, view, cine, masks, quality)
    if missing:
        raise InputError(f"{directory}: there is no file for {view.upper()}_{missing[0]}")
    ed, es = read_cine(files["ed"]), read_cine(files["es"])
    with prefix_errors_with_path(f"{directory}, {view.upper()}"):
        cine = join_stills(ed, es)
    masks = np.concatenate([_read_checked_masks(ed, files["ed_gt"]), _read_checked_masks(es, files["es_gt"])])
    return _build_masked_loop(patient, view, cine, masks, quality)


def _load_echonet(path: Path, chords: Chords) -> LabelledLoop:
    cine, tracings = read_traced_frames(path, chords)
    return LabelledLoop(path.stem, "4ch", cine, (0, 1), None, tracings)


def _load_plain(directory: Path, patient: str, view: View, files: list[Path]) -> LabelledLoop:
    with prefix_errors_with_path(directory):
        source = _require_single_file(
            _find_images(files, view), f"loop for the {view} labels, such as {view}.dcm"
        )
        labels = _require_single_file(
            _find_images(files, f"{view}_masks") + _find_json_files(files, f"{view}_contours"),
            f"{view}_masks image or {view}_contours.json to label {source.name}",
        )
    sidecar = next(iter(_find_json_files(files, view)), None)
    with prefix_errors_with_path(sidecar or source):
        metadata = read_json(sidecar) if sidecar else {}
        check_keys(metadata, ("ed", "es", "spacing", "quality"))
        if not isinstance(quality := metadata.get("quality"), str | None):
            raise InputError(f'quality must be a word such as "Good", not {quality!r}')
        spacing = metadata.get("spacing")
        validate_spacing(spacing)
    cine = read_cine(source, spacing)
    with prefix_errors_with_path(sidecar or source):
        cine = replace(cine, ed=metadata.get("ed"), es=metadata.get("es"))
    if labels.suffix.lower() != ".json":
        return _build_masked_loop(patient, view, cine, _read_checked_masks(cine, labels), quality)
    tracings = tuple(read_contours(labels))
    with prefix_errors_with_path(labels):
        return LabelledLoop(
            patient, view, cine, tuple(each.frame for each in tracings), None, tracings, quality
        )
