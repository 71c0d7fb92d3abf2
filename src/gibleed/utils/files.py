"""Output files: reservation, the replacement rule, and atomic writing. Every writer goes through this module.

A command reserves its output before it starts work. A reservation holds an operating-system lock, which is released
however the process ends, and stages files in a hidden directory. They are moved into position when the block succeeds.

The replacement rule: an existing file is replaced or removed only if the manifest beside it shows that gibleed wrote
it for the same purpose, its SHA-256 digest is unchanged, and it is not an input of the command.
"""

import hashlib
import itertools
import json
import os
import shutil
import stat
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path, PurePath
from typing import BinaryIO

from filelock import FileLock, Timeout

from gibleed.exceptions import InputError, describe_os_error

PRIVATE_MODE = 0o600
_DEFAULT_MODE = 0o666
_SYNC_THREAD_COUNT = 8


@dataclass(frozen=True)
class OutputSpec:
    """The files that a command may write in one directory.

    Attributes
    ----------
    purpose : str
        The command or function that writes them, such as "gibleed predict". It is stored in the manifest.
    label : str
        Names the hidden lock, manifest and staging directory. Specs that share a file name must share a label.
    names : tuple of str
        Files that a later run with the same `purpose` may replace.
    patterns : tuple of str
        Glob patterns of such files, where the names depend on the results.
    permanent_names : tuple of str
        Files that are never replaced: models, and files that users fill in.
    replaces_empty_file : bool
        Whether a file of zero bytes, as `mktemp` creates, counts as absent.
    """

    purpose: str
    label: str
    names: tuple[str, ...] = ()
    patterns: tuple[str, ...] = ()
    permanent_names: tuple[str, ...] = ()
    replaces_empty_file: bool = False


@dataclass(frozen=True)
class DefaultDirectory:
    """The first unused directory among `name`, `name`-2, `name`-3 and so on."""

    name: str


class Reservation:
    """Exclusive access to the files of `spec` in `directory`. `reservation / name` is a destination for a writer."""

    def __init__(self, directory: Path, spec: OutputSpec) -> None:
        self.directory = directory
        self.spec = spec
        self._manifest_path = directory / f".{spec.label}.gibleed"
        self._lock_path = directory / f".{spec.label}.gibleed-lock"
        self._staging_directory = directory / f".{spec.label}.gibleed-staging"
        self._staged_paths: dict[str, Path] = {}
        self._has_private_file = False

    def __truediv__(self, name: str) -> "ReservedFile":
        return ReservedFile(self, name)

    def check_replaceable(self, inputs: Iterable[object] = ()) -> None:
        """Raise InputError if writing could destroy a file. Items of `inputs` that are not paths are ignored."""
        input_paths = [Path(item) for item in inputs if isinstance(item, str | os.PathLike)]
        with _translate_os_errors(self.directory):
            digests = self._read_manifest()
            names = [*self.spec.permanent_names, *self.spec.names, *self._staged_paths, *digests]
            # Beside earlier output, an unlisted match is a user's renamed copy, whose name no run will choose.
            for pattern in () if digests else self.spec.patterns:
                names += [path.relative_to(self.directory).as_posix() for path in self.directory.glob(pattern)]
            for name in dict.fromkeys(names):
                self._check_file(name, digests.get(name, []), input_paths)
            for parent in {(self.directory / name).parent for name in (*names, *self.spec.patterns)}:
                if os.path.lexists(parent) and not parent.is_dir():
                    raise _build_not_directory_error(parent)

    def _check_file(self, name: str, expected_digests: list[str], input_paths: list[Path]) -> None:
        path = self.directory / name
        if not os.path.lexists(path):
            return
        status = path.lstat()
        if path.exists() and any(source.exists() and path.samefile(source) for source in input_paths):
            code = "output.is_input"
            problem = f"{path} is one of the inputs, and would be lost"
        elif name in self.spec.permanent_names:
            code = "output.never_replaced"
            problem = f"{self.directory.absolute()} already holds a {name}, and such a file is never replaced"
        elif not stat.S_ISREG(status.st_mode):
            code = "output.not_regular_file"
            problem = f"{path} is a directory, link or device; expected a regular file"
        elif status.st_size == 0 and self.spec.replaces_empty_file:
            return
        elif not expected_digests:
            code = "output.foreign_file"
            problem = f"{path} exists, and there is no record that `{self.spec.purpose}` wrote it"
        elif _compute_digest(path) not in expected_digests:
            code = "output.modified_file"
            problem = f"{path} has been changed since `{self.spec.purpose}` wrote it"
        else:
            return
        raise InputError(
            f"{problem}. Nothing was replaced. Choose another output with -o, or move that file.", code=code
        )

    def _read_manifest(self) -> dict[str, list[str]]:
        """Return the accepted digests by file name. A missing or malformed manifest accepts nothing."""
        try:
            manifest = json.loads(self._manifest_path.read_bytes())
            recorded = manifest["sha256"] if manifest["purpose"] == self.spec.purpose else {}
            return {name: list(digests) for name, digests in recorded.items() if _is_inside_directory(name)}
        except (FileNotFoundError, ValueError, LookupError, TypeError, AttributeError, RecursionError):
            return {}

    def _write_manifest(self, digests: dict[str, list[str]]) -> None:
        staged_path = self._staging_directory / "manifest"
        with _create_file(staged_path, private=self._has_private_file) as file:
            file.write(json.dumps({"purpose": self.spec.purpose, "sha256": digests}, indent=1).encode())
        _sync_file(staged_path)
        staged_path.replace(self._manifest_path)

    @contextmanager
    def _stage_file(self, name: str, *, private: bool) -> Iterator[BinaryIO]:
        staged_path = self._staged_paths.setdefault(name, self._staging_directory / str(len(self._staged_paths)))
        self._has_private_file |= private
        with _translate_os_errors(self.directory / name), _create_file(staged_path, private=private) as file:
            yield file

    def _commit(self) -> None:
        """Move the staged files into position in the order written, and remove the rest of the earlier output."""
        # A file system commits concurrent requests together, which is several times faster than one after another.
        with _translate_os_errors(self.directory), ThreadPoolExecutor(_SYNC_THREAD_COUNT) as executor:
            list(executor.map(_sync_file, self._staged_paths.values()))
        # Files may have been created or edited while the command ran.
        self.check_replaceable()
        with _translate_os_errors(self.directory):
            old_digests = self._read_manifest()
            new_digests = {
                name: [_compute_digest(staged_path)]
                for name, staged_path in self._staged_paths.items()
                if name not in self.spec.permanent_names
            }
            # Until the last move, both versions are accepted, so that a run killed here can be repeated.
            merged = {name: old_digests.get(name, []) + new_digests.get(name, []) for name in old_digests | new_digests}
            if merged:
                self._write_manifest(merged)
            for name in old_digests.keys() - new_digests.keys():
                (self.directory / name).unlink(missing_ok=True)
        for name, staged_path in self._staged_paths.items():
            path = self.directory / name
            with _translate_os_errors(path):
                path.parent.mkdir(parents=True, exist_ok=True)
                staged_path.replace(path)
        if old_digests:
            with _translate_os_errors(self._manifest_path):
                self._write_manifest(new_digests)

    def _acquire(self, cleanup: ExitStack) -> bool:
        """Lock the output and create the staging directory. Return False if another run holds the lock."""
        lock = FileLock(self._lock_path, blocking=False)
        try:
            cleanup.enter_context(lock)
        except Timeout:
            return False
        # Unlinked while still held: filelock rejects a lock that it obtains on an unlinked file.
        cleanup.callback(_remove_if_possible, self._lock_path)
        # A killed run may have left one.
        shutil.rmtree(self._staging_directory, ignore_errors=True)
        self._staging_directory.mkdir()
        cleanup.callback(shutil.rmtree, self._staging_directory, ignore_errors=True)
        return True

    def _has_only_working_files(self) -> bool:
        """Return whether the directory holds a lock file and no output: its run is in progress, or was killed."""
        paths = set(self.directory.iterdir()) if self.directory.is_dir() else set()
        return paths - {self._staging_directory} == {self._lock_path}


@dataclass(frozen=True)
class ReservedFile:
    """The file `name` in a reserved directory."""

    reservation: Reservation
    name: str

    def __str__(self) -> str:
        return str(self.reservation.directory / self.name)


OutputDirectory = str | os.PathLike[str] | DefaultDirectory | Reservation
# A plain path must not exist yet.
Destination = ReservedFile | Path


@contextmanager
def reserve_directory(
    output: OutputDirectory, spec: OutputSpec, inputs: Iterable[object] = ()
) -> Iterator[Reservation]:
    """Reserve the files of `spec` in a directory, and commit those written if the block succeeds.

    Parameters
    ----------
    output : path, DefaultDirectory or Reservation
        The directory, which is created if necessary. A reservation is reused, and committed by its own block.
    spec : OutputSpec
        The files that may be written.
    inputs : iterable
        The command's inputs, which are never replaced.

    Raises
    ------
    InputError
        If another run holds the reservation, the directory is not writable, or the replacement rule would be broken.
    """
    if isinstance(output, Reservation):
        output.check_replaceable(inputs)
        yield output
        return
    with ExitStack() as cleanup:
        if isinstance(output, DefaultDirectory):
            reservation = _acquire_default_directory(output.name, spec, cleanup)
        else:
            reservation = _acquire_directory(Path(output), spec, cleanup)
        reservation.check_replaceable(inputs)
        yield reservation
        reservation._commit()


@contextmanager
def reserve_file(
    path: str | os.PathLike[str], purpose: str | None, inputs: Iterable[object] = ()
) -> Iterator[ReservedFile]:
    """Reserve one file, as `reserve_directory` does. If `purpose` is None, the file is never replaced."""
    path = Path(path)
    if not path.name:
        raise InputError(
            f"{path} is a directory; expected a file name. Choose another output with -o.",
            code="output.missing_file_name",
        )
    if purpose is None:
        spec = OutputSpec("", path.name, permanent_names=(path.name,))
    else:
        spec = OutputSpec(purpose, path.name, names=(path.name,), replaces_empty_file=True)
    with reserve_directory(path.parent, spec, inputs) as reservation:
        yield reservation / path.name


@contextmanager
def open_output(destination: Destination, *, private: bool = False) -> Iterator[BinaryIO]:
    """Open `destination` for writing. A `private` file is readable by its owner alone from its creation."""
    with ExitStack() as stack:
        if not isinstance(destination, ReservedFile):
            destination = stack.enter_context(reserve_file(destination, None))
        yield stack.enter_context(destination.reservation._stage_file(destination.name, private=private))


def write_bytes(destination: Destination, content: bytes, *, private: bool = False) -> None:
    """Write `content` to `destination` atomically."""
    with open_output(destination, private=private) as file:
        file.write(content)


def write_text(destination: Destination, text: str, *, private: bool = False) -> None:
    """Write `text` to `destination` atomically, in UTF-8."""
    # A file name that is not valid in the system's encoding reaches `text` as lone surrogates.
    write_bytes(destination, text.encode(errors="replace"), private=private)


def _acquire_directory(directory: Path, spec: OutputSpec, cleanup: ExitStack) -> Reservation:
    reservation = Reservation(directory, spec)
    with _translate_os_errors(directory):
        for ancestor in reversed((directory, *directory.parents)):
            if not ancestor.exists():
                _create_directory(ancestor, cleanup)
        if not directory.is_dir():
            raise _build_not_directory_error(directory)
        if not reservation._acquire(cleanup):
            path = directory / (*spec.names, *spec.permanent_names)[0]
            raise InputError(
                f"{path} is reserved by another run. Wait for it, or choose another output with -o.",
                code="output.reserved",
            )
    return reservation


def _acquire_default_directory(name: str, spec: OutputSpec, cleanup: ExitStack) -> Reservation:
    for number in itertools.count(1):
        reservation = Reservation(Path(name if number == 1 else f"{name}-{number}"), spec)
        with _translate_os_errors(reservation.directory), ExitStack() as attempt:
            is_new = _create_directory(reservation.directory, attempt)
            # Another user's directory is merely in use.
            with suppress(*() if is_new else (PermissionError, FileNotFoundError)):
                is_candidate = is_new or reservation._has_only_working_files()
                # Checked again under the lock, since its holder may have finished meanwhile.
                if is_candidate and reservation._acquire(attempt) and reservation._has_only_working_files():
                    cleanup.enter_context(attempt.pop_all())
                    break
    return reservation


def _build_not_directory_error(path: Path) -> InputError:
    return InputError(
        f"{path} exists and is not a directory. Move it, or choose another output with -o.", code="output.not_directory"
    )


def _create_directory(directory: Path, cleanup: ExitStack) -> bool:
    """Create `directory` unless it exists, and remove it again on cleanup if it is empty. Return whether it is new."""
    try:
        directory.mkdir()
    except FileExistsError:
        return False
    cleanup.callback(_remove_if_possible, directory)
    return True


def _create_file(path: Path, *, private: bool) -> BinaryIO:
    mode = PRIVATE_MODE if private else _DEFAULT_MODE
    return open(path, "xb", opener=lambda name, flags: os.open(name, flags, mode))


def _sync_file(path: Path) -> None:
    # Windows requires write access.
    with path.open("r+b") as file:
        os.fsync(file.fileno())


def _remove_if_possible(path: Path) -> None:
    with suppress(OSError):
        if path.is_dir():
            path.rmdir()
        else:
            path.unlink()


def _compute_digest(path: Path) -> str:
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").hexdigest()


def _is_inside_directory(name: str) -> bool:
    path = PurePath(name)
    return not path.anchor and ".." not in path.parts


@contextmanager
def _translate_os_errors(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise InputError(
            f"{path}: cannot be written ({describe_os_error(error)}). Correct that, or choose another output with -o.",
            code="output.not_writable",
        ) from error
