"""Loading any supported file or data frame as one table of headers and raw cells."""

import codecs
import os
import re
from collections import Counter
from collections.abc import Collection, Sequence, Set
from dataclasses import replace
from pathlib import Path

from gibleed.exceptions import InputError, describe_os_error
from gibleed.io.cache import memoize
from gibleed.io.grid import Grid
from gibleed.io.limits import MAX_FILE_BYTES
from gibleed.io.readers.base import ReadOptions
from gibleed.io.readers.dataframe import build_typed_table, read_dataframe
from gibleed.io.readers.registry import describe_formats, select_reader
from gibleed.io.structure.alignment import ENCODING_REMEDY
from gibleed.io.structure.builder import build_table
from gibleed.io.structure.long_tables import pivot_long_table
from gibleed.io.structure.records import join_record_rows
from gibleed.io.table import ColumnName, DataSource, Table
from gibleed.utils.diagnostics import Diagnostic
from gibleed.utils.text import format_count, format_list, normalize_header, quote_text

# The header of a REDCap checkbox, in a labelled export and in a raw one.
_CHECKBOX_HEADERS = (
    re.compile(r"(?P<question>.*?) ?\(choice ?= ?['\"]?(?P<choice>.+?)['\"]?\)"),
    re.compile(r"(?P<question>\w+?)___(?P<choice>[a-z]\w*)"),
)


def read_table(
    source: DataSource,
    *,
    sheet: str | int | None = None,
    expected_headers: Collection[str] = (),
    encoding: str | None = None,
) -> Table:
    """Read a file or data frame as a table with one row for each record.

    Parameters
    ----------
    source : path, polars or pandas data frame, or Table
        The data. A `Table` is returned unchanged.
    sheet : str or int, optional
        A workbook's sheet, by name or by number from 1. By default, the visible sheet with most of
        `expected_headers`, or else the largest.
    expected_headers : collection of str, default=()
        The headers that the caller will use, which are also the columns to check. If empty, all may be used.
    encoding : str, optional
        The file's text encoding. By default it is detected.

    Raises
    ------
    InputError
        If the source cannot be read, has no data, or has rows that cannot be joined into records.
    """
    if isinstance(source, Table):
        return source
    expected_keys = {normalize_header(header) for header in expected_headers}
    tables = read_raw_tables(source, sheet=sheet, expected_keys=expected_keys, encoding=encoding)
    return finalize_table(_select_sheet(tables, expected_keys), expected_keys)


def read_raw_tables(
    source: DataSource, *, sheet: str | int | None, expected_keys: Set[str], encoding: str | None
) -> list[Table]:
    """Read the source's table, or that of each visible sheet unless `sheet` names one. Each needs `finalize_table`."""
    if not isinstance(source, str | os.PathLike):
        return [read_dataframe(source)]
    if encoding:
        _check_encoding(encoding)
    path = Path(source)
    try:
        _check_file(path)
        status = path.stat()
        contents = _read_file(path, ReadOptions(sheet, encoding), (status.st_ino, status.st_size, status.st_mtime_ns))
    except FileNotFoundError as error:
        raise InputError(f"{path}: there is no such file.", code="file.not_found") from error
    except OSError as error:
        raise InputError(f"{path}: cannot be read ({describe_os_error(error)}).", code="file.unreadable") from error
    tables = [build_table(content, expected_keys) if isinstance(content, Grid) else content for content in contents]
    return tables or [build_typed_table(path.name, [])]


@memoize
def _read_file(path: Path, options: ReadOptions, _file_version: tuple[int, ...]) -> Sequence[Grid | Table]:
    return select_reader(path).read(path, options)


@memoize
def finalize_table(table: Table, expected_keys: Set[str]) -> Table:
    """Return `table` with one row for each record, or raise InputError if it has no data or cannot be joined."""
    if not any(table.headers):
        raise InputError(f"{table.name}: is empty. Export the data again.", code="file.empty")
    if not table.row_count:
        raise InputError(f"{table.name}: has headers but no rows of data.", code="file.no_data_rows")
    table = replace(table, column_names=tuple(map(_parse_checkbox, table.column_names)))
    table = join_record_rows(pivot_long_table(table, expected_keys), expected_keys)
    if table.assumed_encoding:
        message = f"{table.name}: declares no encoding, so {table.assumed_encoding} was assumed. {ENCODING_REMEDY}"
        table = table.with_diagnostics(Diagnostic.from_message("file.assumed_encoding", "note", message))
    repeated_headers = [quote_text(header) for header, count in Counter(table.headers).items() if header and count > 1]
    if repeated_headers:
        message = f"{table.name}: more than one column is headed {format_list(repeated_headers)}."
        table = table.with_diagnostics(Diagnostic.from_message("columns.repeated_header", "note", message))
    return table


def collect_table_diagnostics(tables: Sequence[Table]) -> list[Diagnostic]:
    """Return the diagnostics of `tables`, and a note for each workbook that has other sheets with data."""
    read_sheets = {(table.workbook_path, table.sheet) for table in tables}
    unread_sheets: dict[Path, list[str]] = {}
    for table in tables:
        if path := table.workbook_path:
            names = [quote_text(name) for name in table.workbook_sheets if (path, name) not in read_sheets]
            unread_sheets.setdefault(path, names)
    diagnostics = [diagnostic for table in tables for diagnostic in table.diagnostics]
    for path, names in unread_sheets.items():
        if names:
            verb = "was" if len(names) == 1 else "were"
            summary = f"{format_count(len(names), 'other sheet')} with data {verb} not read"
            message = f"{path.name}: {summary}: {format_list(names, 100)}."
            diagnostics.append(Diagnostic("file.unread_sheets", "note", message, f"{summary}."))
    return diagnostics


def _check_encoding(encoding: str) -> None:
    try:
        codecs.lookup(encoding)
    except (LookupError, ValueError) as error:
        raise InputError(
            f'encoding: {quote_text(encoding)} is not known. Try "utf-8", "gbk" or "cp1252".',
            code="file.unknown_encoding",
        ) from error


def _check_file(path: Path) -> None:
    """Raise InputError unless `path` is a regular file of at most MAX_FILE_BYTES."""
    byte_count = path.stat().st_size
    if not path.is_file():
        raise InputError(f"{path}: is not a file. Name a {describe_formats()} file.", code="file.not_a_file")
    if byte_count > MAX_FILE_BYTES:
        raise InputError(
            f"{path.name}: is {byte_count // 10**6:,} MB, and the limit is {MAX_FILE_BYTES // 10**6:,} MB. "
            "Remove columns that the study does not use, or split the file.",
            code="file.too_large",
        )


def _select_sheet(tables: Sequence[Table], expected_keys: Set[str]) -> Table:
    """Return the first table with most of the expected headers, or the largest if none is expected."""
    if not expected_keys:
        return max(tables, key=lambda table: table.row_count * sum(map(bool, table.headers)))
    match_counts = [
        len(expected_keys & set().union(*(name.keys for name in table.column_names))) if table.row_count else -1
        for table in tables
    ]
    selected_table = tables[match_counts.index(max(match_counts))]
    similar_sheets = [
        table.sheet
        for table, match_count in zip(tables, match_counts, strict=True)
        if table is not selected_table and match_count > 0 and 2 * match_count >= max(match_counts)
    ]
    if not similar_sheets:
        return selected_table
    sheet_list = format_list([*map(quote_text, similar_sheets)], 30)
    message = (
        f"{selected_table.name}: only this sheet was read, though {sheet_list} can hold patients too. To read several, "
        "list each with its `sheet` under [[data.files]] in a study file; `gibleed init` does so. To read one, set "
        "`sheet` under [data]."
    )
    summary = "One of several sheets with the study's columns was read."
    warning = Diagnostic("file.several_patient_sheets", "warning", message, summary)
    unreported_sheets = tuple(name for name in selected_table.workbook_sheets if name not in similar_sheets)
    return replace(selected_table.with_diagnostics(warning), workbook_sheets=unreported_sheets)


def _parse_checkbox(name: ColumnName) -> ColumnName:
    """Give a checkbox such as "Symptoms (choice=Melaena)" its choice as label, and its question as qualifier."""
    for text in (name.label, name.header):
        for pattern in _CHECKBOX_HEADERS if "choice" in text or "___" in text else ():
            if checkbox := pattern.fullmatch(text):
                return replace(name, label=checkbox["choice"], qualifiers=(checkbox["question"], *name.qualifiers))
    return name
