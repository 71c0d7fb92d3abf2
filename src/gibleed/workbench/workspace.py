"""The workspace directory and its projects.

    projects/<id>/project.json      the name
                  proposal.json     what `init` proposed for each column
                  data/             study.toml, beside the uploaded tables that it names
                  studies/ models/  uploaded study and model files
                  runs/<id>/        see `runs.py`

An uploaded file is never replaced, so a run's inputs stay as they were.
"""

import filecmp
import hashlib
import itertools
import re
import secrets
import shutil
import threading
import unicodedata
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import Literal

from filelock import FileLock, Timeout

from gibleed.exceptions import InputError, describe_os_error
from gibleed.study.loader import STUDY_FORMAT
from gibleed.utils.config import read_config_text
from gibleed.utils.files import PRIVATE_MODE
from gibleed.utils.text import quote_text
from gibleed.workbench.storage import TEMPORARY_PREFIX, JsonObject, create_private_directory, read_json, replace_json

FileKind = Literal["data", "study", "model"]
STUDY_FILE_NAME = "study.toml"
MAX_UPLOAD_BYTES = 200 * 10**6
MAX_FILE_NAME_BYTES = 200
_DIRECTORY_BY_KIND: dict[FileKind, str] = {"data": "data", "study": "studies", "model": "models"}
_KIND_BY_SUFFIX: dict[str, FileKind] = {".toml": "study", ".json": "model"}
_ID_PATTERN = re.compile(r"[0-9a-f]{12}")
# What some file system forbids or hides, what a study's path would expand, and Windows' device names.
_UNPORTABLE_PATTERN = re.compile(r'[<>:"|?*]|^[.~ ]|[. ]$|^(?=(?:con|prn|aux|nul|com\d|lpt\d)(?:\.|$))', re.IGNORECASE)


def create_id() -> str:
    """Return a new identifier for a project or a run."""
    return secrets.token_hex(6)


def is_id(text: str) -> bool:
    """Return whether `text` has the form of `create_id`, and so is safe as a directory's name."""
    return bool(_ID_PATTERN.fullmatch(text))


def compute_revision(study_text: str | None) -> str:
    """Return the digest by which a request states the version of the study that it is based on."""
    return hashlib.sha256((study_text or "").encode()).hexdigest()[:16]


def get_file_kind(name: str) -> FileKind:
    """Return the kind of the uploaded file `name`, by its suffix."""
    return _KIND_BY_SUFFIX.get(PurePath(name).suffix.lower(), "data")


def sanitize_file_name(name: str) -> str:
    """Return `name` as every file system accepts it, or raise InputError if it is a path or is too long."""
    name = unicodedata.normalize("NFC", name)
    is_path = "/" in name or "\\" in name or not name.strip(". ")
    has_control_character = any(unicodedata.category(character) in ("Cc", "Cs") for character in name)
    if is_path or has_control_character or len(name.encode()) > MAX_FILE_NAME_BYTES:
        raise InputError(
            f"The file name is {quote_text(name)}; expected at most {MAX_FILE_NAME_BYTES} bytes, with no directory or "
            "control character. Rename the file.",
            code="workbench.invalid_file_name",
        )
    return _UNPORTABLE_PATTERN.sub("_", name)


@dataclass(frozen=True)
class Project:
    """One study, with its uploaded files and its runs."""

    directory: Path
    # Held while the study, the uploads or the list of runs changes.
    lock: threading.Lock

    @property
    def id(self) -> str:
        return self.directory.name

    @property
    def name(self) -> str:
        """The name that the user gave, or else that of the first uploaded table."""
        name = read_json(self.directory / "project.json").get("name")
        return name or next((path.stem for path in self.list_files() if get_file_kind(path.name) == "data"), "")

    @property
    def data_directory(self) -> Path:
        return self.directory / _DIRECTORY_BY_KIND["data"]

    @property
    def runs_directory(self) -> Path:
        return self.directory / "runs"

    @property
    def study_path(self) -> Path:
        return self.data_directory / STUDY_FILE_NAME

    @property
    def proposal_path(self) -> Path:
        return self.directory / "proposal.json"

    @property
    def modification_time(self) -> float:
        """The POSIX time at which the study, the uploads or the list of runs last changed."""
        return max(path.stat().st_mtime for path in (self.directory, self.data_directory, self.runs_directory))

    def set_name(self, name: str) -> None:
        """Store `name`."""
        replace_json(self.directory / "project.json", {"name": name})

    def read_proposal_entries(self) -> list[JsonObject]:
        """Return the fields of each ProposalEntry from `init`."""
        return read_json(self.proposal_path).get("entries", [])

    def read_study_text(self) -> str | None:
        """Return the text of study.toml, or None if the project has no study yet."""
        return read_config_text(self.study_path, STUDY_FORMAT) if self.study_path.exists() else None

    @contextmanager
    def lock_study(self, revision: str | None) -> Iterator[str | None]:
        """Hold `lock` and yield the study's text. Raise InputError if `revision` is given and is not the study's."""
        with self.lock:
            study_text = self.read_study_text()
            if revision is not None and revision != compute_revision(study_text):
                raise InputError(
                    "The study was changed elsewhere, such as in another tab, so this request was not applied.",
                    code="workbench.stale_revision",
                )
            yield study_text

    def list_files(self) -> list[Path]:
        """Return the uploaded files, the oldest first."""
        paths = [
            path
            for directory_name in _DIRECTORY_BY_KIND.values()
            for path in (self.directory / directory_name).iterdir()
            if not path.name.startswith(".") and path != self.study_path and path.is_file()
        ]
        return sorted(paths, key=lambda path: (path.stat().st_mtime_ns, path.name))

    def get_file(self, name: str, kind: FileKind | None = None) -> Path:
        """Return the path of the uploaded file `name`, or raise InputError if there is none of that `kind`."""
        for path in self.list_files():
            if path.name == name and kind in (None, get_file_kind(name)):
                return path
        raise InputError(
            f"{quote_text(name)} is not among this project's {f'{kind} ' if kind else ''}files. Upload it first.",
            code="workbench.file_not_uploaded",
        )

    def add_file(self, name: str, temporary_path: Path) -> Path:
        """Move `temporary_path` into the project as `name`, numbered as in "audit (2).xlsx" if another file has it."""
        first_path = self.directory / _DIRECTORY_BY_KIND[get_file_kind(name)] / sanitize_file_name(name)
        with self.lock:
            for number in itertools.count(1):
                path = first_path if number == 1 else first_path.with_stem(f"{first_path.stem} ({number})")
                if not path.exists():
                    temporary_path.replace(path)
                    return path
                if filecmp.cmp(path, temporary_path, shallow=False):
                    break
            # The file system may ignore case.
            return next(stored_path for stored_path in self.list_files() if stored_path.samefile(path))


class Workspace:
    """The projects under one directory. Create it with `open_workspace`."""

    def __init__(self, projects_directory: Path) -> None:
        self._projects_directory = projects_directory
        self._locks: dict[str, threading.Lock] = {}

    def list_projects(self) -> list[Project]:
        """Return every project, the most recently changed first."""
        projects = filter(None, (self._find_project(path.name) for path in self._projects_directory.iterdir()))
        return sorted(projects, key=lambda project: project.modification_time, reverse=True)

    def get_project(self, project_id: str) -> Project:
        """Return the project `project_id`, or raise InputError."""
        if (project := self._find_project(project_id)) is None:
            raise InputError(f"There is no project {quote_text(project_id)}.", code="workbench.not_found")
        return project

    def create_project(self, name: str) -> Project:
        """Create an empty project."""
        project = self._build_project(create_id())
        _create_project_directories(project.directory)
        project.set_name(name)
        return project

    def delete_project(self, project: Project) -> None:
        """Delete `project`, with its uploads and runs."""
        shutil.rmtree(project.directory.rename(self._projects_directory / f"{TEMPORARY_PREFIX}{project.id}"))

    def _find_project(self, project_id: str) -> Project | None:
        is_project = is_id(project_id) and (self._projects_directory / project_id / "project.json").exists()
        return self._build_project(project_id) if is_project else None

    def _build_project(self, project_id: str) -> Project:
        return Project(self._projects_directory / project_id, self._locks.setdefault(project_id, threading.Lock()))


@contextmanager
def open_workspace(directory: Path) -> Iterator[Workspace]:
    """Create `directory` if necessary, and lock it against other workbenches. An existing one keeps its mode."""
    with ExitStack() as stack:
        try:
            directory.mkdir(mode=0o700, parents=True, exist_ok=True)
            projects_directory = create_private_directory(directory / "projects")
            stack.enter_context(FileLock(projects_directory / ".lock", blocking=False, mode=PRIVATE_MODE))
            _remove_temporary_files(projects_directory)
            # A copy of the workspace by git or an archiver may have lost its empty directories.
            for record_path in projects_directory.glob("*/project.json"):
                if is_id(record_path.parent.name):
                    _create_project_directories(record_path.parent)
        except Timeout as error:
            raise InputError(
                f"{directory}: is in use by another workbench. Stop that one, or choose another with --workspace.",
                code="workbench.workspace_in_use",
            ) from error
        except OSError as error:
            raise InputError(
                f"{directory}: cannot be the workspace ({describe_os_error(error)}). Choose another with --workspace.",
                code="workbench.workspace_not_writable",
            ) from error
        yield Workspace(projects_directory)


def _create_project_directories(project_directory: Path) -> None:
    for directory_name in ("", *_DIRECTORY_BY_KIND.values(), "runs"):
        create_private_directory(project_directory / directory_name)


def _remove_temporary_files(projects_directory: Path) -> None:
    """Remove what a killed workbench left: partial uploads, and projects that it was deleting."""
    for path in list(projects_directory.glob(f"{TEMPORARY_PREFIX}*")):
        shutil.rmtree(path, ignore_errors=True)
    for path in list(projects_directory.glob(f"*/{TEMPORARY_PREFIX}*")):
        if is_id(path.parent.name):
            path.unlink()
