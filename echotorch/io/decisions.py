"""Review decisions: a directory with one JSON file per loop, named by the hash of the input's content."""

import hashlib
import json
import os
import re
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field, replace
from datetime import UTC, datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple

from echotorch.core.errors import InputError, OutputError
from echotorch.core.reasons import Review
from echotorch.core.views import View, parse_view
from echotorch.io.atomic import translate_write_errors, write_atomically
from echotorch.io.contours import Tracing, parse_tracings
from echotorch.io.fingerprints import Fingerprint, compute_fingerprint, compute_total_size, list_content_files
from echotorch.io.reader_utils import PathArgument, check_keys, prefix_errors_with_path, read_json

FORMAT_VERSION = 1
DECISION_DIRECTORY_NAME = "decisions"  # the default location, inside a command's output directory
_FILE_NAME_PATTERN = re.compile(r"[0-9a-f]{64}-(\d+)(?:-pane\d+)?\.json")
_HEADER_KEYS = ("format_version", "sha256", "size", "place", "revision", "saved", "review", "sign_off")
# Format version 1 fixes the JSON keys. These map each key to the name of its field.
_STATUS_FIELDS = {"place": "path_hash", "revision": "revision", "review": "review", "sign_off": "sign_off"}
_EDITS_FIELDS = {
    "view": "view",
    "ed": "ed",
    "es": "es",
    "mirrored": "mirrored",
    "apex_down": "apex_down",
    "pane": "pane",
    "beats": "beats",
    "left_out": "excluded_frames",
    "frames": "frames",
}
_ACCEPTANCE_FIELDS = {
    "view": "view",
    "mirrored": "mirrored",
    "apex_down": "apex_down",
    "beats": "beats",
    "frames": "frames",
    "match": "match",
}


class ConflictError(OutputError):
    """The decision has been changed since it was read."""

    def __str__(self) -> str:
        return "this loop's decision has been changed in another window, so this step is not saved"


@dataclass(frozen=True, eq=False)
class Edits:
    """The changes that a reader made to a loop. ``None`` leaves the value to the model.

    Attributes:
        pane: 1-based index of the pane, on a screen with several.
        beats: (ED, ES) frames that stay fixed, even if a correction moves the volume curve's extrema.
        excluded_frames: a beat with one of these frames between its ED and ES is not measured.
        frames: tracings (contours, or hinges and apex) that constrain the fit.
    """

    view: View | None = None
    ed: int | None = None
    es: int | None = None
    mirrored: bool | None = None
    apex_down: bool | None = None
    pane: int | None = None
    beats: tuple[tuple[int, int], ...] = ()
    excluded_frames: tuple[int, ...] = ()
    frames: tuple[Tracing, ...] = ()

    def __bool__(self) -> bool:
        return any(value not in (None, ()) for value in vars(self).values())


@dataclass(frozen=True, eq=False)
class Acceptance:
    """The result that the reader accepted. It is measured as stored, regardless of later models.

    Attributes:
        beats: the (ED, ES) frames of each beat.
        frames: the tracing of every frame.
        match: speckle match score of each endocardial landmark, (T, P). The strain depends on it.
    """

    view: View | None = None
    mirrored: bool | None = None
    apex_down: bool | None = None
    beats: tuple[tuple[int, int], ...] = ()
    frames: tuple[Tracing, ...] = ()
    match: list[list[float]] | None = None


@dataclass(frozen=True, eq=False)
class Decision:
    """The review state of one loop.

    Attributes:
        revision: number of times that the decision has been saved.
    """

    edits: Edits = field(default_factory=Edits)
    accepted: Acceptance | None = None
    rejected: bool = False
    revision: int = 0

    @property
    def view(self) -> View | None:
        """The view that the reader accepted or selected."""
        return (self.accepted and self.accepted.view) or self.edits.view

    @property
    def sign_off(self) -> str | None:
        """``accepted``, ``rejected``, or ``None`` while the review is pending."""
        return Review.REJECTED if self.rejected else Review.ACCEPTED if self.accepted else None

    @property
    def review(self) -> Review:
        """The status of the loop's values."""
        if self.edits and not self.rejected:
            return Review.EDITED
        return Review(self.sign_off or Review.AUTOMATIC)


class ReviewStatus(NamedTuple):
    """The header line of a decision file, which suffices to list loops.

    Attributes:
        path_hash: `hash_input_path` of the input when the decision was saved.
    """

    path_hash: str
    revision: int
    review: str
    sign_off: str | None


def serialize_section(section: Edits | Acceptance) -> dict[str, Any]:
    """Return ``section`` as JSON-serializable values under its stored keys."""
    field_names = _EDITS_FIELDS if isinstance(section, Edits) else _ACCEPTANCE_FIELDS
    record = {key: getattr(section, name) for key, name in field_names.items()}
    return record | {"frames": [tracing.record() for tracing in section.frames]}


def _parse_index(key: str, value: Any) -> int:
    if type(value) is not int or value < 0:
        raise InputError(f'"{key}" must hold whole numbers from 0, not {value!r:.40}')
    return value


def _parse_field(key: str, value: Any) -> Any:
    if key in ("left_out", "frames", "beats") and not isinstance(value, list):
        raise InputError(f'"{key}" must be a list')
    match key:
        case "view":
            return parse_view(value)
        case "frames":
            return tuple(parse_tracings(value))
        case "left_out":
            return tuple(_parse_index(key, frame) for frame in value)
        case "beats":
            if not all(isinstance(beat, list) and len(beat) == 2 for beat in value):
                raise InputError('"beats" must hold pairs of an ED and an ES frame')
            return tuple((_parse_index(key, ed), _parse_index(key, es)) for ed, es in value)
        case "match":
            rows = value if isinstance(value, list) else [None]
            if not all(isinstance(row, list) and {*map(type, row)} <= {int, float} for row in rows):
                raise InputError('"match" must hold a list of numbers for each frame')
            return value
        case "mirrored" | "apex_down":
            if not isinstance(value, bool):
                raise InputError(f'"{key}" must be true, false or null')
            return value
    return _parse_index(key, value)


def _parse_section(section_name: str, record: Any, field_names: dict[str, str]) -> dict[str, Any]:
    """Validate ``record`` and return its non-null values by field name."""
    if not isinstance(record, dict):
        raise InputError(f"the {section_name} must be a JSON object, in braces")
    check_keys(record, tuple(field_names))
    return {field_names[key]: _parse_field(key, value) for key, value in record.items() if value is not None}


def parse_edits(record: Any) -> Edits:
    """Validate the JSON object ``record`` and return its edits: the inverse of `serialize_section`."""
    return Edits(**_parse_section("edits", record, _EDITS_FIELDS))


def _parse_decision(content: dict[str, Any]) -> Decision:
    if (version := content.get("format_version")) != FORMAT_VERSION:
        raise InputError(f"format_version is {version!r}, and this release reads {FORMAT_VERSION}")
    check_keys(content, (*_HEADER_KEYS, "edits", "accepted"))
    if (sign_off := content.get("sign_off")) not in (None, Review.ACCEPTED, Review.REJECTED):
        raise InputError(f'"sign_off" must be "accepted", "rejected" or null, not {sign_off!r:.40}')
    accepted = None
    if sign_off == Review.ACCEPTED:
        accepted = Acceptance(**_parse_section("acceptance", content.get("accepted"), _ACCEPTANCE_FIELDS))
    revision = _parse_index("revision", content.get("revision"))
    return Decision(parse_edits(content.get("edits", {})), accepted, sign_off == Review.REJECTED, revision)


def hash_input_path(path: PathArgument, pane: int | None = None) -> str:
    """Hash the absolute ``path`` and ``pane``.

    The hash finds a decision without reading the input. It does not prove that the content is the same.
    """
    return hashlib.sha256(os.fsencode(f"{os.path.abspath(path)}\0{pane}")).hexdigest()[:24]  # noqa: PTH100


@dataclass(frozen=True)
class Decisions:
    """A directory of decision files, which need not exist yet."""

    directory: Path

    @classmethod
    def from_existing(cls, directory: PathArgument) -> "Decisions":
        """Open ``directory``, which must exist, so that a mistyped path is not read as no decisions."""
        if not Path(directory).is_dir():
            raise InputError(f"{directory}: there is no such folder of decisions")
        return cls(Path(directory))

    @classmethod
    def for_run(cls, given: PathArgument | None, output: PathArgument) -> "Decisions":
        """Open the existing directory ``given`` or, if that is ``None``, the default one in ``output``."""
        return cls(Path(output, DECISION_DIRECTORY_NAME)) if given is None else cls.from_existing(given)

    def get_path(self, fingerprint: Fingerprint, pane: int | None = None) -> Path:
        """Return the path of the decision file for the input with ``fingerprint``.

        A ``pane`` has its own file, unless the decision for the whole input selects that pane.
        """
        input_file = self.directory / f"{fingerprint.sha256}-{fingerprint.size}.json"
        if pane is None:
            return input_file
        pane_file = input_file.with_stem(f"{input_file.stem}-pane{pane}")
        if pane_file.exists() or not input_file.exists():
            return pane_file
        selected_pane = read_decision(input_file).edits.pane or 1
        return input_file if selected_pane == pane else pane_file

    def _match_file_names(self) -> list[re.Match[str]]:
        with prefix_errors_with_path(self.directory), suppress(FileNotFoundError, NotADirectoryError):
            matches = (_FILE_NAME_PATTERN.fullmatch(file.name) for file in self.directory.iterdir())
            return [match for match in matches if match]
        return []

    @cached_property
    def _input_sizes(self) -> set[int]:
        return {int(match[1]) for match in self._match_file_names()}

    def locate(self, *paths: PathArgument, pane: int | None = None) -> Path | None:
        """Return the decision file for the loop or pair of stills at ``paths``, or ``None``.

        The directory is listed once. An input is hashed only if its size equals that of a reviewed input.
        """
        if not self._input_sizes or compute_total_size(list_content_files(paths)) not in self._input_sizes:
            return None
        file = self.get_path(compute_fingerprint(*paths), pane)
        return file if file.exists() else None

    def find(self, *paths: PathArgument, pane: int | None = None) -> Decision | None:
        """Read the decision that `locate` finds for ``paths`` and ``pane``, or return ``None``."""
        return read_decision(file) if (file := self.locate(*paths, pane=pane)) else None

    def read(self, fingerprint: Fingerprint, pane: int | None = None) -> Decision:
        """Return the decision for ``fingerprint`` and ``pane``, or an empty one if none is saved."""
        file = self.get_path(fingerprint, pane)
        return read_decision(file) if file.exists() else Decision()

    def save(
        self, fingerprint: Fingerprint, decision: Decision, path: PathArgument, pane: int | None = None
    ) -> Decision:
        """Write ``decision`` atomically, and return it with its revision incremented.

        Args:
            fingerprint: identifies the input's content.
            decision: its ``revision`` must equal the stored one.
            path: the input. Only its hash is stored.
            pane: 1-based pane index, if the decision applies to one pane.

        Raises:
            ConflictError: if another page or process has saved a newer revision.
        """
        from filelock import FileLock

        saved = replace(decision, revision=decision.revision + 1)
        header = {
            "format_version": FORMAT_VERSION,
            "sha256": fingerprint.sha256,
            "size": fingerprint.size,
            "place": hash_input_path(path, pane),
            "revision": saved.revision,
            "saved": datetime.now(UTC).isoformat(timespec="milliseconds"),
            "review": saved.review,
            "sign_off": saved.sign_off,
        }
        edits, accepted = (
            json.dumps(None if section is None else serialize_section(section), allow_nan=False)
            for section in (saved.edits, saved.accepted)
        )
        text = f'{json.dumps(header)[:-1]},\n"edits": {edits},\n"accepted": {accepted}}}\n'
        with translate_write_errors(self.directory):
            self.directory.mkdir(parents=True, exist_ok=True)
            with FileLock(self.directory / ".lock"):
                if self.read(fingerprint, pane).revision != decision.revision:
                    raise ConflictError
                target = self.get_path(fingerprint, pane)
                with write_atomically(target) as temporary, temporary.open("w") as file:
                    file.write(text)
                    file.flush()
                    os.fsync(file.fileno())  # manual work cannot be recomputed
        return saved

    def iter_statuses(self) -> Iterator[tuple[str, ReviewStatus]]:
        """Yield each file's name and status. A damaged file is skipped, and fails when its loop is opened."""
        for match in self._match_file_names():
            path = self.directory / match[0]
            with suppress(InputError, OSError, KeyError), path.open("rb") as file:
                try:
                    header = json.loads(file.readline().rstrip(b",\r\n") + b"}")
                    header["sign_off"]
                except (ValueError, KeyError):  # an editor has reformatted the file
                    header = read_json(path)
                yield path.name, ReviewStatus(**{name: header[key] for key, name in _STATUS_FIELDS.items()})


def read_decision(path: PathArgument) -> Decision:
    """Read and validate the decision file at ``path``."""
    with prefix_errors_with_path(path):
        return _parse_decision(read_json(Path(path)))
