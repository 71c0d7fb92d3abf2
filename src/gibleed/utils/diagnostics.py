"""Diagnostics: the messages, with stable codes and severities, that checking a study and its data produces."""

import json
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from gibleed.exceptions import InputError

Severity = Literal["stop", "warning", "note"]
# In display order.
Topic = Literal[
    "study", "file", "columns", "units", "codes", "cells", "dates", "outcomes", "doses", "leakage", "duplicates",
    "notes", "missing", "sites", "sample_size",
]  # fmt: skip
# The keys that lead to a value in a study file. An integer is an index into `data.files`, from 0.
KeyPath = tuple[str | int, ...]


@dataclass(frozen=True)
class Subject:
    """The part of the study and of the data that a diagnostic concerns."""

    # The study's entry, such as ("predictors", "haemoglobin") or ("data", "date"); empty if it has none.
    entry_path: KeyPath = ()
    header: str | None = None
    # The next three are set only if the diagnostic concerns one of several tables.
    table_name: str | None = None
    sheet: str | None = None
    file_index: int | None = None
    site: str | None = None


class StudyEdit(NamedTuple):
    """One key of a study file, with its complete new value. The value None removes the key."""

    key_path: KeyPath
    value: Any


@dataclass(frozen=True)
class Remedy:
    """Edits to the study file that together resolve a diagnostic, under the condition that its message states."""

    edits: tuple[StudyEdit, ...]
    # Whether the data support this remedy alone. If not, it asserts a fact that only the user knows, or ends a check.
    is_safe: bool = False

    @classmethod
    def from_setting(cls, key_path: KeyPath, value: Any, *, is_safe: bool = False) -> "Remedy":
        """Build a remedy of one edit."""
        return cls((StudyEdit(key_path, value),), is_safe)

    @property
    def setting(self) -> str:
        """The keys that are set, as TOML in backticks for a message, such as `yes = [1], no = [2]`."""
        return f"`{', '.join(_format_edit(*edit) for edit in self.edits if edit.value is not None)}`"


def _format_edit(key_path: KeyPath, value: Any) -> str:
    if key_path[:2] == ("data", "files") and key_path[-2] == "units":
        return f"units = {_format_value({key_path[-1]: value})}"
    return f"{key_path[-1]} = {_format_value(value)}"


def _format_value(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"{{ {', '.join(f'{_format_value(key)} = {_format_value(item)}' for key, item in value.items())} }}"
    # A JSON string, number, boolean or flat array is valid TOML.
    return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True)
class Diagnostic:
    """One result of checking a study and its data.

    Attributes
    ----------
    code : str
        The stable identifier, `<topic>.<cause>`, such as "units.implausible_median".
    severity : {"stop", "warning", "note"}
        "stop" is an error, which prevents training.
    message : str
        The text for the terminal. It may quote cells and name rows.
    summary : str
        The text for the report, with no cell value, identifier or row.
    subject : Subject or None
        The study entry and header concerned, with the sheet or site if the result is specific to one.
    remedies : tuple of Remedy
        The remedies of `message` that are edits to the study file. Like `message`, they may hold cell values.
    """

    code: str
    severity: Severity
    message: str
    summary: str
    subject: Subject | None = field(default=None, compare=False)
    remedies: tuple[Remedy, ...] = field(default=(), compare=False, repr=False)

    @property
    def topic(self) -> str:
        """The part of `code` before the dot."""
        return self.code.partition(".")[0]

    @classmethod
    def from_message(
        cls,
        code: str,
        severity: Severity,
        message: str,
        subject: Subject | None = None,
        remedies: tuple[Remedy, ...] = (),
    ) -> "Diagnostic":
        """Build a diagnostic whose `message` describes no individual patient, and so also serves as its summary."""
        return cls(code, severity, message, message, subject, remedies)


def raise_for_errors(diagnostics: Iterable[Diagnostic]) -> None:
    """Raise one InputError with the message and code of every diagnostic whose severity is "stop"."""
    if errors := [diagnostic for diagnostic in diagnostics if diagnostic.severity == "stop"]:
        raise InputError(*(error.message for error in errors), codes=[error.code for error in errors])
