"""Listing the files of one patient's study. Identities are compared here and never written out."""

import re
from collections.abc import Hashable, Mapping, Sequence
from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from echotorch.core.errors import InputError
from echotorch.core.views import View, parse_view
from echotorch.io.archives import exists_on_disk_or_in_archive, is_directory
from echotorch.io.dicom.tags import is_ultrasound, read_header
from echotorch.io.discovery import find_inputs, is_label_or_result, list_backing_files, resolve_single_input
from echotorch.io.formats import require_image_format
from echotorch.io.frame_files import probe_header
from echotorch.io.reader_utils import (
    PathArgument,
    prefix_errors_with_path,
    suppress_parser_warnings,
    translate_parser_errors,
)

Study = PathArgument | Sequence[PathArgument | tuple[str, PathArgument]] | Mapping[str, PathArgument]

_VIEW = re.compile(r"(?<![a-z0-9])(?:[234]ch|a[234]ch?|p?sax)(?![a-z0-9])")
_PATIENT = re.compile(r"patient[ _-]?0*(\d+)")
# A stage name is free text that may identify a person, so only these words are kept.
_STAGE_WORDS = re.compile(
    r"(?<![a-z])(?:rest(?:ing)?|base(?:line)?|pre|post|low|mid|high|dose|peak|stress|exercise|dobutamine"
    r"|recovery)(?![a-z])"
)
_VISIT_KEYWORDS = "StudyDate", "StudyTime", "PatientBirthDate", "PatientSex"
_MAX_LISTED_FILES = 4  # per group, in an error message


@dataclass(frozen=True)
class Source:
    """One input file.

    Attributes:
        number: 1-based index that replaces the file name in all outputs.
        view: from the caller or the file name.
        view_from_name: whether only the file name gives the view.
        stage: 1-based stage of a stress study, if the header has one.
        stage_name: the standard words in the header's stage name.
        identified: whether the file identifies its patient.
        skipped: why the file is not used. It contains no file names.
        detail: the reader's error message, which may contain file names.
    """

    number: int
    path: Path
    view: View | None = None
    stage: int | None = None
    stage_name: str = ""
    identified: bool = False
    skipped: str | None = None
    detail: str | None = None
    view_from_name: bool = False

    def mark_unreadable(self, error: InputError) -> "Source":
        """Return a copy that is skipped because reading raised ``error``."""
        detail = str(error).removeprefix(f"{self.path}: ")
        return replace(self, skipped="it cannot be read as an ultrasound loop", detail=detail)


@dataclass(frozen=True)
class StudyFile:
    """A source with its identifying fields, which must not be written out.

    Attributes:
        identity: the header's patient ID, name and study UID, or else the patient number in the file name.
        stage: the header's stage number and name.
        visit: other header fields that distinguish studies if anonymisation has corrupted their UIDs.
    """

    source: Source
    identity: tuple[str, str, str] | str | None = None
    stage: tuple[int, str] | None = None
    visit: tuple[str, ...] = ()


def _read_dicom_entry(source: Source, file: Path) -> StudyFile:
    with suppress_parser_warnings():
        header = read_header(file)
        if "DirectoryRecordSequence" in header:
            return StudyFile(replace(source, skipped="a DICOMDIR is an index of other files"))
        if not is_ultrasound(header):
            return StudyFile(replace(source, skipped="it is DICOM, but no ultrasound image"))
        keywords = "PatientID", "PatientName", "StudyInstanceUID", "Manufacturer", "StageName"
        patient, name, study, manufacturer, stage = (str(header.get(key) or "").strip() for key in keywords)
        codes = header.get("StageCodeSequence")
        stage = (stage or (str(codes[0].get("CodeMeaning") or "") if codes else "")).lower()
        number = header.get("StageNumber")
        visit = tuple(str(header.get(keyword) or "") for keyword in _VISIT_KEYWORDS)
    # `write_dicom` writes no patient, and derives the study UID from each loop's pixels.
    is_identified = (manufacturer, patient) != ("echotorch", "ANONYMOUS") and any((patient, name, study))
    return StudyFile(
        replace(source, stage_name=" ".join(_STAGE_WORDS.findall(stage))),
        (patient, name.rstrip("^ ").casefold(), study) if is_identified else None,
        (int(number or 0), stage) if stage or number not in (None, "") else None,
        visit,
    )


def parse_view_from_name(path: Path) -> View | None:
    """Return the view in the file name of ``path``; ``None`` unless there is exactly one."""
    views = {parse_view(word) for word in _VIEW.findall(path.name.lower())}
    return views.pop() if len(views) == 1 else None


def read_entry(source: Source, is_discovered: bool) -> StudyFile:
    """Read the name and header of ``source``. ``is_discovered`` is false if the user named the file."""
    name = source.path.name.lower()
    if is_discovered and is_label_or_result(source.path):
        return StudyFile(replace(source, skipped="its name marks it as labels or as a result"))
    if source.view is None and (view := parse_view_from_name(source.path)):
        source = replace(source, view=view, view_from_name=True)
    try:
        with translate_parser_errors(source.path):
            file = resolve_single_input(source.path)[1][0]
            entry = (
                _read_dicom_entry(source, file)
                if require_image_format(file) == "dicom"
                else StudyFile(source)
            )
    except InputError as error:
        return StudyFile(source.mark_unreadable(error))
    if entry.identity is None and (patient := _PATIENT.search(name)):
        return replace(entry, identity=patient[1])
    return entry


def _list_study_files(study: Study) -> list[tuple[View | None, Path, bool]]:
    """Return each file once, with its given view and whether it was discovered in a directory."""
    if isinstance(study, str | PathLike):
        study = [study]
    files: dict[Path, tuple[View | None, Path, bool]] = {}
    for item in study.items() if isinstance(study, Mapping) else study:
        view, path = (parse_view(item[0]), Path(item[1])) if isinstance(item, tuple) else (None, Path(item))
        with prefix_errors_with_path(path):
            if not exists_on_disk_or_in_archive(path):
                list_backing_files(path)[0].stat()  # raises for a missing path, but not for a frame sequence
            inputs = [resolve_single_input(path)[0]] if view else sorted(find_inputs(path))
            is_discovered = (
                is_directory(path) and not view and (len(inputs) > 1 or path.is_dir()) and inputs != [path]
            )
            for file in inputs:
                previous_view = files.get(file.resolve(), (None,))[0]
                if view and previous_view not in (None, view):
                    raise InputError(f"it is named as both {previous_view} and {view}")
                files[file.resolve()] = view or previous_view, file, is_discovered
    return list(files.values())


def _check_single_group(members: Sequence[tuple[Hashable, Path]], message: str) -> None:
    groups: dict[Hashable, list[str]] = {}
    for key, path in members:
        groups.setdefault(key, []).append(str(path))
    if len(groups) > 1:
        listed = "; ".join(
            f"group {number}: {', '.join(paths[:_MAX_LISTED_FILES])}"
            + (f" and {len(paths) - _MAX_LISTED_FILES} more" if len(paths) > _MAX_LISTED_FILES else "")
            for number, paths in enumerate(groups.values(), 1)
        )
        raise InputError(f"{message}, so name the files of one. {listed[0].upper()}{listed[1:]}")


def _check_single_study(entries: Sequence[StudyFile], named_paths: set[Path]) -> None:
    """Raise `InputError` if ``entries`` belong to several patients or studies.

    Anonymisers give all patients one name, and each file its own study UID or none. Without a UID, files are
    grouped by directory. Files in ``named_paths``, given as VIEW=FILE, may differ in UID.
    """
    by_header: list[tuple[Hashable, Path]] = []
    by_patient: list[tuple[Hashable, Path]] = []
    for entry in entries:
        if (identity := entry.identity) is not None:
            path, is_dicom = entry.source.path, isinstance(identity, tuple)
            lacks_uid = is_dicom and not identity[2]
            by_header.append(((identity, entry.visit, path.parent) if lacks_uid else identity, path))
            by_patient.append(((identity[:2], entry.visit) if is_dicom else identity, path))
    if len({patient for patient, _ in by_patient}) > 1:
        _check_single_group(by_header, "the files are of more than one patient or study")
    elif not named_paths >= {path for _, path in by_header}:
        _check_single_group(
            by_header,
            "the files are of more than one patient or study, by their study UIDs or folders "
            "(if an anonymiser spoilt the UIDs, give each file as VIEW=FILE)",
        )


def _skip_unrelated_files(entries: Sequence[StudyFile], discovered_paths: set[Path]) -> list[StudyFile]:
    """Skip the logos and videos of a DICOM viewer that is bundled with the loops."""
    dicom_directories = {entry.source.path.parent for entry in entries if isinstance(entry.identity, tuple)}

    def check_entry(entry: StudyFile) -> StudyFile:
        source = entry.source
        if source.skipped or entry.identity is not None or source.path not in discovered_paths:
            return entry
        header = probe_header(source.path)
        if header.file_format == "image" and header.is_still:
            return StudyFile(replace(source, skipped="it is a still picture"))
        if (
            dicom_directories
            and header.file_format != "dicom"
            and source.path.parent not in dicom_directories
        ):
            reason = "it lies apart from the study's DICOM files, and does not say whose it is"
            return StudyFile(replace(source, skipped=reason))
        return entry

    return [check_entry(entry) for entry in entries]


def _get_stage_sort_key(stage: tuple[int, str]) -> tuple[int, bool, bool, str]:
    """Order stages by number, and then with rest first and recovery last."""
    number, name = stage
    return number, not re.search("rest|base|pre", name), "recov" in name, name


def list_study(study: Study) -> list[Source]:
    """List the files of a study, reading only their headers.

    Args:
        study: a directory or a zip, to any depth; files, each alone or as (view, file); or files by view.

    Raises:
        InputError: if the files are of several patients or studies. Groups are named by their files.
    """
    files = _list_study_files(study)
    entries = [
        read_entry(Source(i, path, view), discovered_paths)
        for i, (view, path, discovered_paths) in enumerate(files, 1)
    ]
    if not entries:
        raise InputError("the study holds no files")
    _check_single_study(entries, {path for view, path, _ in files if view})
    discovered_paths = {path for _, path, is_discovered in files if is_discovered}
    entries = _skip_unrelated_files(entries, discovered_paths)
    loops = [entry for entry in entries if entry.source.path in discovered_paths and not entry.source.skipped]
    if any(entry.identity is None for entry in loops):
        _check_single_group(
            [(entry.source.path.parent, entry.source.path) for entry in loops],
            "files that do not say whose they are lie in several folders and may be of several patients",
        )
    stages = sorted({entry.stage for entry in entries if entry.stage}, key=_get_stage_sort_key)
    return [
        replace(
            entry.source,
            stage=stages.index(entry.stage) + 1 if entry.stage else None,
            identified=entry.identity is not None,
        )
        for entry in entries
    ]
