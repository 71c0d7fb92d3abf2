"""A study's source tables, stacked row-wise, and the lookup of one column across all of them."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from os import PathLike
from pathlib import Path

import numpy as np
import polars as pl

from gibleed.exceptions import InputError
from gibleed.io.cache import memoize
from gibleed.io.grid import format_column_letters
from gibleed.io.header_matching import match_header
from gibleed.io.loading import collect_table_diagnostics, read_table
from gibleed.io.parsers.base import DecimalMark, ValueLabels, create_empty_indices
from gibleed.io.parsers.categories import parse_labels
from gibleed.io.parsers.dates import DateOrder
from gibleed.io.structure.alignment import ENCODING_REMEDY
from gibleed.io.table import DataSource, Table
from gibleed.study.schema import ROLE_KEYS, DataFile, Study, list_study_headers
from gibleed.utils.diagnostics import Diagnostic, KeyPath, Subject
from gibleed.utils.text import format_list, format_suggestion, normalize_cell, quote_text
from gibleed.utils.typing import BoolArray, IntArray, StrArray

MAX_TITLED_TABLE_COUNT = 5


@dataclass(frozen=True)
class SourceTable:
    """One table, with the settings that apply only to it."""

    table: Table
    # Overrides of headers and units, by study name. A header of "" declares that the table has no such column.
    headers: Mapping[str, str] = field(default_factory=dict)
    units: Mapping[str, str] = field(default_factory=dict)
    # The declared site of all rows.
    site: str | None = None
    # The site of all rows if none is declared and the table has no site column.
    fallback_site: str | None = None
    decimal: DecimalMark | None = None
    date_order: DateOrder | None = None
    is_holdout: bool = False
    # The index of its entry in `data.files`, if it has one.
    file_index: int | None = None

    @property
    def decimal_mark(self) -> DecimalMark | None:
        """The declared decimal mark, or else the one that the table shows."""
        return self.decimal or self.table.decimal_mark

    def select_overrides(self, name: str) -> "SourceTable":
        """Return a copy whose only override is the unit of `name`, so that a column is independent of the others."""
        if not (self.headers or self.units):
            return self
        return replace(self, headers={}, units={name: self.units[name]} if name in self.units else {})

    def get_option_path(self, key: str) -> KeyPath:
        """Return the path of a file option, such as `date_order`, that applies to this table."""
        return ("data", key) if self.file_index is None else ("data", "files", self.file_index, key)


@dataclass(frozen=True)
class ColumnChunk:
    """One table's rows of a SourceColumn. If the table lacks the column, `column_index` is None and cells are null."""

    source_table: SourceTable
    start_index: int
    column_index: int | None
    # Cells that replace the table's own; see `cohort.intervals`.
    computed_cells: pl.Series | None = None

    @property
    def cells(self) -> pl.Series:
        if self.computed_cells is not None:
            return self.computed_cells
        table = self.source_table.table
        return (
            pl.Series(dtype=pl.String).clear(table.row_count)
            if self.column_index is None
            else table.columns[self.column_index]
        )

    @property
    def value_labels(self) -> ValueLabels | None:
        return None if self.column_index is None else self.source_table.table.value_labels.get(self.column_index)

    @property
    def header(self) -> str:
        return "" if self.column_index is None else self.source_table.table.headers[self.column_index]

    @property
    def title(self) -> str:
        return f"{self.source_table.table.name}, {quote_text(self.header)}"

    @property
    def row_slice(self) -> slice:
        return slice(self.start_index, self.start_index + self.source_table.table.row_count)


@dataclass(frozen=True)
class SourceColumn:
    """One column of the study, across all tables. Row indices count through the stacked tables."""

    name: str
    header: str
    chunks: tuple[ColumnChunk, ...]
    # Errors for tables that lack the column without declaring so, and for tables that have it twice.
    missing_diagnostics: tuple[Diagnostic, ...]
    duplicate_diagnostics: tuple[Diagnostic, ...]
    # The study's entry that reads the column.
    entry_path: KeyPath = ()

    @property
    def is_present(self) -> bool:
        return any(chunk.column_index is not None for chunk in self.chunks)

    @property
    def diagnostics(self) -> list[Diagnostic]:
        return [*self.missing_diagnostics, *self.duplicate_diagnostics]

    @property
    def recorded_mask(self) -> BoolArray:
        """The rows whose table has the column."""
        return np.concatenate(
            [np.full(chunk.source_table.table.row_count, chunk.column_index is not None) for chunk in self.chunks]
        )

    @property
    def computed_mask(self) -> BoolArray:
        """The rows whose cells were computed, and so hold no code and no unit of the user's."""
        return np.repeat(
            [chunk.computed_cells is not None for chunk in self.chunks],
            [chunk.source_table.table.row_count for chunk in self.chunks],
        )

    @cached_property
    def texts(self) -> pl.Series:
        return pl.concat([chunk.cells.cast(pl.String) for chunk in self.chunks])

    def get_chunk(self, row_index: int) -> ColumnChunk:
        """Return the chunk that holds `row_index`."""
        return next(chunk for chunk in reversed(self.chunks) if chunk.start_index <= row_index)

    def format_location(self, row_index: int) -> str:
        """Format the file, row and header of one cell."""
        chunk = self.get_chunk(row_index)
        return chunk.source_table.table.format_location(row_index - chunk.start_index, chunk.column_index or 0)

    def format_row_number(self, row_index: int) -> str:
        """Format a row's number in its file, with the file's name if there are several tables."""
        chunk = self.get_chunk(row_index)
        row_number = chunk.source_table.table.get_row_number(row_index - chunk.start_index, chunk.column_index)
        return f"{row_number} of {chunk.source_table.table.name}" if len(self.chunks) > 1 else str(row_number)

    def get_chunks(self, row_indices: IntArray) -> list[ColumnChunk]:
        """Return the chunks that hold any of `row_indices`."""
        chunk_indices = np.searchsorted([chunk.start_index for chunk in self.chunks], row_indices, side="right") - 1
        return [self.chunks[index] for index in np.unique(chunk_indices)]

    def format_title(self, row_indices: IntArray | None = None) -> str:
        """Name the file, sheet and header of each table that has the column, or of those that hold `row_indices`."""
        chunks = self.chunks if row_indices is None or not len(row_indices) else self.get_chunks(row_indices)
        titles = [chunk.title for chunk in chunks if chunk.column_index is not None]
        return (
            format_list(titles, MAX_TITLED_TABLE_COUNT)
            or f"{chunks[0].source_table.table.name}, {quote_text(self.header)}"
        )

    def get_subject(self, row_indices: IntArray | None = None, site: str | None = None) -> Subject:
        """Return the subject of a diagnostic about the whole column, or about the cells at `row_indices`."""
        chunks = self.chunks if row_indices is None or not len(row_indices) else self.get_chunks(row_indices)
        subject = self.get_chunk_subject(chunks[0]) if len(chunks) == 1 else Subject(self.entry_path, self.header)
        return replace(subject, site=site)

    def get_chunk_subject(self, chunk: ColumnChunk) -> Subject:
        """Return the subject of a diagnostic about one table's part of the column."""
        header = chunk.header or self.header
        return _build_subject(self.entry_path, header, chunk.source_table if len(self.chunks) > 1 else None)

    @memoize
    def parse_labels(self) -> StrArray:
        """Parse the cells as group labels, with one spelling for each label across tables."""
        return _concatenate_labels([parse_labels(chunk.cells, chunk.value_labels) for chunk in self.chunks])


@dataclass(frozen=True)
class SiteLabels:
    """The site of every row."""

    labels: StrArray

    @cached_property
    def row_indices_by_site(self) -> dict[str, IntArray]:
        names, counts = np.unique(self.labels, return_counts=True)
        return dict(
            zip(names.tolist(), np.split(np.argsort(self.labels, kind="stable"), counts.cumsum()[:-1]), strict=True)
        )

    def get_row_indices(self, site: str) -> IntArray:
        """Return the rows at `site`, compared after `normalize_cell`."""
        return next(
            (
                row_indices
                for name, row_indices in self.row_indices_by_site.items()
                if normalize_cell(name) == normalize_cell(site)
            ),
            create_empty_indices(),
        )


@dataclass(frozen=True)
class TableSet:
    """The tables of one study, stacked in order."""

    source_tables: tuple[SourceTable, ...]
    # The study's entry for each variable and role.
    entry_paths: Mapping[str, KeyPath] = field(default_factory=dict)

    @property
    def row_count(self) -> int:
        return sum(source_table.table.row_count for source_table in self.source_tables)

    @property
    def diagnostics(self) -> list[Diagnostic]:
        """The diagnostics from reading the tables."""
        return [*self._list_misalignment_errors(), *collect_table_diagnostics(self._list_tables())]

    @property
    def prediction_diagnostics(self) -> list[Diagnostic]:
        """Like `diagnostics`, except that misaligned rows are a warning, so that the other rows are scored."""
        warnings = [
            replace(error, severity="warning", message=f"Not scored: {error.message}")
            for error in self._list_misalignment_errors()
        ]
        return [*warnings, *collect_table_diagnostics(self._list_tables())]

    @property
    def misaligned_mask(self) -> BoolArray:
        """The rows whose cells may be in the wrong columns."""
        mask = np.zeros(self.row_count, dtype=bool)
        for source_table, start_index in self._iter_start_indices():
            if source_table.table.misaligned_rows:
                mask[start_index + source_table.table.misaligned_rows.row_indices] = True
        return mask

    @property
    def row_numbers(self) -> IntArray:
        """Each record's first data row, numbered consecutively across files. A hold-out file restarts at 1."""
        numbers = []
        row_counts = {False: 0, True: 0}
        for source_table in self.source_tables:
            start_mask = source_table.table.record_start_mask
            start_mask = np.ones(source_table.table.row_count, dtype=bool) if start_mask is None else start_mask
            numbers.append(row_counts[source_table.is_holdout] + 1 + np.flatnonzero(start_mask))
            row_counts[source_table.is_holdout] += len(start_mask)
        return np.concatenate(numbers)

    @property
    def holdout_mask(self) -> BoolArray:
        return np.repeat(
            [source_table.is_holdout for source_table in self.source_tables],
            [source_table.table.row_count for source_table in self.source_tables],
        )

    def get_column(self, name: str, header: str, entry_path: KeyPath = ()) -> SourceColumn:
        """Return the column for the study name `name`, headed `header` in each table that does not override it.

        `entry_path` is needed only for an outcome or a dose, whose name a variable may share.
        """
        entry_path = entry_path or self.entry_paths.get(name, ())
        chunks = []
        missing_errors = []
        duplicate_errors = []
        has_several_tables = len(self.source_tables) > 1
        for source_table, start_index in self._iter_start_indices():
            table = source_table.table
            table_header = _resolve_header(source_table.headers, name, header)
            column_indices = table.find_column_indices(table_header) if table_header else []
            is_optional = name == "site" and bool(source_table.site or source_table.fallback_site)
            subject = _build_subject(entry_path, table_header, source_table if has_several_tables else None)
            if table_header and not column_indices and not is_optional:
                error = _build_missing_column_error(table, name, table_header, has_several_tables=has_several_tables)
                missing_errors.append(replace(error, subject=subject))
            if any(not table.columns[index].equals(table.columns[column_indices[0]]) for index in column_indices[1:]):
                error = _build_duplicate_column_error(table, name, table_header, column_indices)
                duplicate_errors.append(replace(error, subject=subject))
            column_index = column_indices[0] if column_indices else None
            chunks.append(ColumnChunk(source_table.select_overrides(name), start_index, column_index))
        return SourceColumn(name, header, tuple(chunks), tuple(missing_errors), tuple(duplicate_errors), entry_path)

    def read_sites(self, header: str | None) -> tuple[SiteLabels | None, list[Diagnostic]]:
        """Return each row's site, from its table's declared site, the site column or the file's name."""
        has_file_sites = (
            sum(bool(source_table.fallback_site) and not source_table.is_holdout for source_table in self.source_tables)
            > 1
        )
        has_declared_sites = any(
            source_table.site or source_table.headers.get("site") for source_table in self.source_tables
        )
        if not (header or has_file_sites or has_declared_sites):
            return None, []
        column = self.get_column("site", header or "")
        return _parse_sites(column.chunks), column.diagnostics

    def _list_tables(self) -> list[Table]:
        return [source_table.table for source_table in self.source_tables]

    def _list_misalignment_errors(self) -> list[Diagnostic]:
        return [table.misaligned_rows.diagnostic for table in self._list_tables() if table.misaligned_rows]

    def _iter_start_indices(self) -> Iterator[tuple[SourceTable, int]]:
        start_index = 0
        for source_table in self.source_tables:
            yield source_table, start_index
            start_index += source_table.table.row_count


def read_study_tables(study: Study, source: DataSource | None = None, *, include_holdout: bool = True) -> TableSet:
    """Read the study's files, or `source` instead of them. Raise one InputError with the problems of every file."""
    data = study.data
    files = data.files or ([DataFile(file=data.file)] if data.file else [])
    if source is None and not files:
        message = 'The study names no data. Add `file = "cohort.xlsx"` under [data], or pass `data`.'
        raise InputError(message, code="file.not_specified")
    holdout_file = study.validation.holdout.file if include_holdout and study.validation.holdout else None
    headers = list_study_headers(study)
    source_tables = list[SourceTable]()
    problems = list[str]()
    codes = list[str]()
    entries: list[tuple[DataSource, DataFile]] = [(entry.file, entry) for entry in files]
    if source is not None:
        # If `source` is one of the study's files, it keeps that entry's headers and units.
        matching_entries = [
            pair for pair in entries if isinstance(source, str | PathLike) and _is_same_file(source, pair[1].file)
        ]
        holdout_entries = [pair for pair in entries if pair[0] == holdout_file and pair not in matching_entries]
        entries = [*(matching_entries or [(source, DataFile(file=""))]), *holdout_entries]
    if holdout_file and all(entry.file != holdout_file for _, entry in entries):
        entries.append((holdout_file, DataFile(file=holdout_file)))
    for entry_source, entry in entries:
        # A hold-out file often comes from elsewhere, with other sheets and in another encoding.
        defaults = data if entry in files or entry.file != holdout_file else entry
        try:
            table = read_table(
                entry_source,
                sheet=entry.sheet or defaults.sheet,
                expected_headers={_resolve_header(entry.columns, *pair) for pair in headers} - {""},
                encoding=entry.encoding or defaults.encoding,
            )
        except InputError as error:
            problems += error.problems
            codes += error.codes
            continue
        is_holdout = entry.file == holdout_file
        fallback_site = str(entry.sheet or Path(entry.file).stem) if is_holdout or len(data.files) > 1 else None
        decimal = entry.decimal or data.decimal
        date_order = entry.date_order or data.date_order
        overrides = dict(entry.columns)
        if data.date and "date" in overrides:
            # An age or a duration finds the date by its header.
            overrides.setdefault(data.date, overrides["date"])
        file_index = data.files.index(entry) if entry in data.files else None
        source_tables.append(
            SourceTable(
                table,
                overrides,
                entry.units,
                entry.site,
                fallback_site,
                decimal,
                date_order,
                is_holdout,
                file_index,
            )
        )
    if problems:
        raise InputError(*problems, codes=codes)
    entry_paths: dict[str, KeyPath] = {
        **{role: ("data", role) for role in (*ROLE_KEYS, "period")},
        **{name: ("describe", name) for name in study.describe},
        **{name: ("predictors", name) for name in study.predictors},
    }
    return TableSet(tuple(source_tables), entry_paths)


@memoize
def _parse_sites(chunks: Sequence[ColumnChunk]) -> SiteLabels:
    labels_by_chunk = []
    for chunk in chunks:
        table_site = chunk.source_table.site
        if not table_site and chunk.column_index is None:
            table_site = chunk.source_table.fallback_site
        if table_site:
            labels_by_chunk.append(np.full(chunk.source_table.table.row_count, table_site))
        else:
            labels_by_chunk.append(parse_labels(chunk.cells, chunk.value_labels))
    return SiteLabels(_concatenate_labels(labels_by_chunk))


def _build_subject(entry_path: KeyPath, header: str, source_table: SourceTable | None) -> Subject:
    if source_table is None:
        return Subject(entry_path, header)
    return Subject(entry_path, header, source_table.table.name, source_table.table.sheet, source_table.file_index)


def _is_same_file(first: str | PathLike[str], second: str) -> bool:
    return Path(first).resolve() == Path(second).resolve()


def _resolve_header(overrides: Mapping[str, str], name: str, header: str) -> str:
    return overrides.get(name, overrides.get(header, header))


def _concatenate_labels(labels_by_chunk: Sequence[StrArray]) -> StrArray:
    return labels_by_chunk[0] if len(labels_by_chunk) == 1 else parse_labels(pl.Series(np.concatenate(labels_by_chunk)))


def _build_duplicate_column_error(table: Table, name: str, header: str, column_indices: Sequence[int]) -> Diagnostic:
    full_headers = [table.headers[column_index] for column_index in column_indices]
    remedy = f"Rename all but the one that holds {name}."
    if len(set(full_headers)) == len(column_indices):
        remedy = (
            f"Set `column` to the one that holds {name}: " + " or ".join(f'"{text}"' for text in full_headers) + "."
        )
    letters = format_list([*map(format_column_letters, column_indices)])
    message = f"{table.name}: columns {letters} are all headed {quote_text(header)}, and differ. {remedy}"
    return Diagnostic.from_message("columns.duplicate_header", "stop", message)


def _is_different_variable(candidate: str, header: str) -> bool:
    """Return whether a similar header is another variable, as "DBP (mmHg)" is to "SBP (mmHg)", or a later value."""
    candidate_matches, header_matches = (
        {(match.entry, match.is_later) for match in match_header(text) if not match.is_approximate}
        for text in (candidate, header)
    )
    return bool(candidate_matches and header_matches) and candidate_matches.isdisjoint(header_matches)


def _build_missing_column_error(table: Table, name: str, header: str, *, has_several_tables: bool) -> Diagnostic:
    headers = list(filter(None, table.headers))
    candidates = (
        text for text in headers if format_suggestion(header, [text]) and not _is_different_variable(text, header)
    )
    hint = format_suggestion(header, candidates) or f" Its headers are {format_list([*map(quote_text, headers)])}."
    if table.assumed_encoding:
        hint += f" {ENCODING_REMEDY}"
    key = name if name.isascii() and name.isidentifier() else quote_text(name)
    remedy = f' Under [[data.files]], give its header, or "" for none: `columns = {{ {key} = "..." }}`.'
    purpose = "" if name == header else f" for {name}"
    message = f"{table.name}: has no column {quote_text(header)}{purpose}.{hint}{remedy if has_several_tables else ''}"
    return Diagnostic("columns.not_found", "stop", message, f"The column for {name} was not found.")
