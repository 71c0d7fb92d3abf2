"""Filling of patients' yes/no findings from a study's free-text columns. No message here quotes a note."""

from collections import Counter
from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Literal

import numpy as np

from gibleed.clinical.derived import add_derived_values
from gibleed.clinical.patients import Patients
from gibleed.cohort.sources import SourceColumn, TableSet
from gibleed.io.cache import memoize
from gibleed.io.parsers.base import MISSING_WORDS, normalize_cells
from gibleed.io.parsers.categories import parse_boolean_word
from gibleed.nlp.extraction import MAX_NOTE_LENGTH, Mention, extract_mentions
from gibleed.study.schema import Study
from gibleed.utils.config import ConfigSection
from gibleed.utils.diagnostics import Diagnostic, Remedy
from gibleed.utils.text import format_count, format_list, normalize_cell, quote_text
from gibleed.utils.typing import BoolArray, FloatArray

_VALUES_BY_ANSWER = {"yes": 1.0, "no": 0.0}
# A fraction of fewer notes is too imprecise to warn of.
_MIN_CHECKED_NOTE_COUNT = 20
# A finding that is unmentioned in this fraction of rows, and is less often denied, gets a warning.
_MIN_UNMENTIONED_FRACTION = 0.2
_MAX_MISSING_TEXT_LENGTH = 40
# An unrecognised text in this many rows is probably a local abbreviation.
_MIN_REPEATED_TEXT_COUNT = 5


class NoteSource(ConfigSection):
    """The note columns and the findings to extract. Model files store these fields, which hold no text of a note."""

    headers: list[str]
    findings: list[str]
    unmentioned: Literal["unknown", "no"] = "unknown"
    missing: tuple[str, ...] = ()

    @property
    def missing_words(self) -> frozenset[str]:
        """The normalised texts that stand for an absent note."""
        return MISSING_WORDS | normalize_cells(self.missing)

    def select_findings(self, names: Collection[str]) -> "NoteSource | None":
        """Return a copy with only the findings in `names`, or None if there are none."""
        findings = [name for name in self.findings if name in names]
        return self.model_copy(update={"findings": findings}) if findings else None


def build_note_source(study: Study) -> NoteSource | None:
    """Build the study's NoteSource, or return None if it has no `[notes]` table."""
    if not study.notes:
        return None
    return NoteSource(
        headers=study.notes.column,
        findings=[name for name, spec in study.variables.items() if spec.notes],
        unmentioned=study.notes.unmentioned,
        missing=tuple(study.data.missing),
    )


@dataclass(frozen=True)
class ParsedNotes:
    """The mentions extracted from the note columns of every row."""

    source: NoteSource
    source_columns: tuple[SourceColumn, ...]
    # Each row's mentions by finding; None where it has no note.
    mentions: list[Mapping[str, Mention] | None]
    length_diagnostics: tuple[Diagnostic, ...]

    @property
    def is_present(self) -> bool:
        return any(column.is_present for column in self.source_columns)

    @property
    def diagnostics(self) -> list[Diagnostic]:
        return [
            *(diagnostic for column in self.source_columns for diagnostic in column.diagnostics),
            *self.length_diagnostics,
        ]

    def get_stated_values(self, name: str) -> FloatArray:
        """Return 1 or 0 where a note affirms or denies the finding `name`, and NaN elsewhere."""
        answers = (
            row_mentions[name].answer if row_mentions and name in row_mentions else "" for row_mentions in self.mentions
        )
        return np.array([_VALUES_BY_ANSWER.get(answer, np.nan) for answer in answers])

    def get_unmentioned_mask(self, name: str) -> BoolArray:
        """Return the rows with a note that neither answers the finding nor raises it as a possibility."""
        absent_or_uncertain = [
            row_mentions is None or (name in row_mentions and row_mentions[name].is_uncertain)
            for row_mentions in self.mentions
        ]
        return np.isnan(self.get_stated_values(name)) & ~np.array(absent_or_uncertain, dtype=bool)

    def get_values(self, name: str) -> FloatArray:
        """Return the stated values, with 0 for an unmentioned finding if `unmentioned` is "no"."""
        stated_values = self.get_stated_values(name)
        return (
            np.where(self.get_unmentioned_mask(name), 0.0, stated_values)
            if self.source.unmentioned == "no"
            else stated_values
        )


def read_note_columns(tables: TableSet, source: NoteSource) -> ParsedNotes:
    """Extract the mentions from each row's notes. Nothing is extracted if a note exceeds MAX_NOTE_LENGTH."""
    return _parse_notes(tuple(tables.get_column(header, header) for header in source.headers), source)


@memoize
def _parse_notes(source_columns: tuple[SourceColumn, ...], source: NoteSource) -> ParsedNotes:
    missing_words = source.missing_words
    length_errors = list[Diagnostic]()
    texts_by_column = []
    for column in source_columns:
        texts = [text or "" for text in column.texts]
        if long_indices := [row for row, text in enumerate(texts) if len(text) > MAX_NOTE_LENGTH]:
            summary = f"{format_count(len(long_indices), 'note')} longer than {MAX_NOTE_LENGTH:,} characters."
            location = column.format_location(long_indices[0])
            message = f"{location}: the first of {summary} Keep only what was written on arrival."
            length_errors.append(Diagnostic("cells.note_too_long", "stop", message, summary))
        texts_by_column.append(
            [None if length_errors or _is_missing_note(text, missing_words) else text for text in texts]
        )
    # Short notes, such as presenting complaints, repeat, so each distinct text is parsed once.
    texts_by_row = [tuple(filter(None, row)) for row in zip(*texts_by_column, strict=True)]
    distinct_texts = {texts for texts in texts_by_row if texts and not length_errors}
    mentions_by_texts = _extract_all_mentions(distinct_texts)
    return ParsedNotes(
        source, source_columns, [mentions_by_texts.get(texts) for texts in texts_by_row], tuple(length_errors)
    )


@memoize
def _extract_all_mentions(distinct_texts: set[tuple[str, ...]]) -> dict[tuple[str, ...], dict[str, Mention]]:
    return {texts: extract_mentions(*texts) for texts in distinct_texts}


def _is_missing_note(text: str, missing_words: frozenset[str]) -> bool:
    text = text.strip()
    return len(text) <= _MAX_MISSING_TEXT_LENGTH and normalize_cell(text) in missing_words


def derive_structured_findings(patients: Patients, source: NoteSource) -> Patients:
    """Add each finding of `source` as the structured columns give it, directly or through its components."""
    finding_values = {name: patients.get_column(name) for name in source.findings}
    return add_derived_values(replace(patients, values={**patients.values, **finding_values}))


def get_unanswered_mask(patients: Patients, name: str) -> BoolArray:
    """Return the rows that a note may fill: those with a missing value. An invalid cell stays invalid."""
    return np.isnan(patients.get_column(name)) & ~patients.invalid_masks.get(name, np.False_)


def fill_from_notes(patients: Patients, notes: ParsedNotes | None) -> Patients:
    """Fill missing values from `notes`. A value from a structured column takes precedence."""
    if notes is None:
        return patients
    patients = derive_structured_findings(patients, notes.source)
    filled_values = {
        name: np.where(get_unanswered_mask(patients, name), notes.get_values(name), patients.get_column(name))
        for name in notes.source.findings
    }
    return add_derived_values(replace(patients, values={**patients.values, **filled_values}))


def check_notes(structured_patients: Patients, notes: ParsedNotes, row_mask: BoolArray) -> Iterator[Diagnostic]:
    """Report what the notes contribute in the rows of `row_mask`. `structured_patients` precedes `fill_from_notes`."""
    if not notes.is_present or notes.length_diagnostics:
        return
    patients = derive_structured_findings(structured_patients, notes.source)
    row_count = int(row_mask.sum())
    note_count = sum(notes.mentions[row_index] is not None for row_index in np.flatnonzero(row_mask))
    count_labels = []
    unmentioned_labels = []
    disagreement_labels = []
    for name in notes.source.findings:
        fillable_mask = get_unanswered_mask(patients, name) & row_mask
        stated_values = notes.get_stated_values(name)
        values = np.where(fillable_mask, notes.get_values(name), patients.get_column(name))[row_mask]
        unmentioned_count = int((notes.get_unmentioned_mask(name) & fillable_mask).sum())
        filled_values = stated_values[fillable_mask]
        count_labels.append(f"{name} ({(filled_values == 1).sum():,} yes, {(filled_values == 0).sum():,} no)")
        if unmentioned_count >= _MIN_UNMENTIONED_FRACTION * row_count and unmentioned_count > (values == 0).sum():
            unmentioned_labels.append(f"{name} ({unmentioned_count / row_count:.0%})")
        if disagreement_count := int((row_mask & (patients.get_column(name) + stated_values == 1)).sum()):
            disagreement_labels.append(f"{name} ({format_count(disagreement_count, 'row')})")
    extracted = format_list(count_labels, 100) or "nothing, as no variable has `notes = true`"
    message = (
        f"{note_count:,} of {format_count(row_count, 'row')} have a note. Extracted by rules, which make errors: "
        f"{extracted}. Review them with `gibleed notes`."
    )
    yield Diagnostic.from_message("notes.extracted", "note", message)
    if unmentioned_labels:
        remedy = Remedy.from_setting(("notes", "unmentioned"), "no")
        message = (
            f"Often unmentioned, and seldom denied: {format_list(unmentioned_labels, 100)}. An unmentioned finding is "
            "missing, so a model learns little from these, and imputes most missing values as yes. If your notes "
            f"would mention them whenever present, set {remedy.setting} under [notes]."
        )
        yield Diagnostic.from_message("notes.often_unmentioned", "warning", message, remedies=(remedy,))
    if notes.source.unmentioned == "no":
        message = (
            "A finding that a note does not mention is read as no, as the study sets. Without a note it is missing."
        )
        yield Diagnostic.from_message("notes.unmentioned_read_as_no", "note", message)
        yield from _check_repeated_texts(notes)
    if disagreement_labels:
        message = f"The note and the column differ, and the column is used: {format_list(disagreement_labels, 100)}."
        yield Diagnostic.from_message("notes.differs_from_column", "note", message)
    yield from _check_unrecognised_notes(notes)


def check_prediction_notes(notes: ParsedNotes, has_column: Mapping[str, bool]) -> Iterator[Diagnostic]:
    """Check the notes of data for prediction, which may lack the notes or the structured columns, but not both.

    `has_column` tells, for each variable with a structured column in the study, whether the data have that column.
    """
    if notes.is_present or not has_column:
        yield from (*notes.diagnostics, *_check_unrecognised_notes(notes))
    if not notes.is_present:
        headers = format_list([*map(quote_text, notes.source.headers)])
        message = f"There is no column {headers}, so nothing is read from notes."
        yield Diagnostic.from_message("notes.column_not_found", "warning", message)
    elif names := [name for name in notes.source.findings if not has_column.get(name, True)]:
        message = f"Read from the notes alone, because the column is missing: {format_list(names)}."
        yield Diagnostic.from_message("notes.only_source", "warning", message)


def _check_repeated_texts(notes: ParsedNotes) -> Iterator[Diagnostic]:
    """Warn of texts that fill several cells and contain no known finding, since each is read as no for every one."""
    missing_words = notes.source.missing_words
    for column in notes.source_columns:
        texts = [text or "" for text in column.texts]
        repeated_texts = [
            (text, count)
            for text, count in Counter(texts).most_common()
            if count >= _MIN_REPEATED_TEXT_COUNT
            and not _is_missing_note(text, missing_words)
            and parse_boolean_word(normalize_cell(text)) is not False
            and not extract_mentions(text)
        ]
        if repeated_texts:
            row_count = sum(count for _, count in repeated_texts)
            summary = f"{format_count(row_count, 'note')} repeat a text with no recognised finding, and are read as no."
            locations = [
                f"{column.format_location(texts.index(text))} ({count:,} rows)" for text, count in repeated_texts
            ]
            message = (
                f"{summary} If one is an abbreviation of a finding, write it in full: {format_list(locations, 5)}."
            )
            yield Diagnostic("notes.repeated_text_unrecognised", "warning", message, summary)


def _check_unrecognised_notes(notes: ParsedNotes) -> Iterator[Diagnostic]:
    note_count = sum(row_mentions is not None for row_mentions in notes.mentions)
    empty_count = sum(row_mentions is not None and not row_mentions for row_mentions in notes.mentions)
    if note_count >= _MIN_CHECKED_NOTE_COUNT and empty_count > note_count / 2:
        message = (
            f"No finding was recognised in {empty_count:,} of {format_count(note_count, 'note')}, so all their "
            f"findings are {notes.source.unmentioned}. Check `column` under [notes]. Only English and Chinese are read."
        )
        yield Diagnostic.from_message("notes.mostly_unrecognised", "warning", message)
