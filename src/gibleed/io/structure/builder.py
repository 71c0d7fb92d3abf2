"""Building a table from a grid, with diagnostics on what only a workbook records: merges, strikethrough, formulas."""

from collections.abc import Iterator, Sequence, Set
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from gibleed.io.cache import memoize
from gibleed.io.grid import Grid, format_column_letters
from gibleed.io.structure.alignment import align_row_names, find_misaligned_rows
from gibleed.io.structure.headers import TableHeader, parse_header
from gibleed.io.structure.heuristics import get_filled_mask
from gibleed.io.structure.long_tables import is_value_header
from gibleed.io.structure.rows import RowContent, scan_content, select_data_rows
from gibleed.io.table import Table
from gibleed.utils.diagnostics import Diagnostic
from gibleed.utils.text import format_count, format_list, format_rows, quote_text
from gibleed.utils.typing import BoolArray, IntArray


class _TableBody(NamedTuple):
    """A grid's table before merged cells are filled. `grid` and `header` include any column of row names."""

    table: Table
    grid: Grid
    header: TableHeader


def build_table(grid: Grid, expected_keys: Set[str]) -> Table:
    """Detect the header and data rows of `grid`. `expected_keys` are the headers to be used; if empty, all may be."""
    filled_indices = np.flatnonzero(_scan_grid(grid).cell_counts)
    if not len(filled_indices):
        return _create_empty_table(grid)
    table, grid, header = _select_body(grid, parse_header(grid, filled_indices, expected_keys))
    row_indices = table.row_numbers - 1
    used_column_indices = [
        column_index
        for column_index, name in enumerate(header.column_names)
        if name.header and (not expected_keys or name.keys & expected_keys or is_value_header(name.header))
    ]
    columns, merge_diagnostics = _fill_merged_cells(grid, header, table.columns, row_indices)
    return replace(table, columns=tuple(columns)).with_diagnostics(
        *_check_struck_cells(grid, header, table.columns, row_indices, used_column_indices),
        *_check_formulas(grid, header, row_indices, used_column_indices, is_used=bool(expected_keys)),
        *_check_hidden_rows(grid, row_indices),
        *merge_diagnostics,
    )


@memoize
def _scan_grid(grid: Grid) -> RowContent:
    return scan_content(grid.cells.get_columns(), grid.cells.height)


@memoize
def _select_body(grid: Grid, header: TableHeader) -> _TableBody:
    content = _scan_grid(grid)
    grid, header, diagnostics = align_row_names(grid, header, np.flatnonzero(content.cell_counts))
    has_row_names = bool(diagnostics)
    row_indices, row_diagnostics = select_data_rows(grid, header, content)
    diagnostics += row_diagnostics
    misaligned_rows = find_misaligned_rows(grid, header, row_indices)

    is_contiguous = len(row_indices) > 0 and row_indices[-1] - row_indices[0] + 1 == len(row_indices)
    body = grid.cells.slice(int(row_indices[0]), len(row_indices)) if is_contiguous else grid.cells[row_indices]
    columns = body.get_columns()
    if misaligned_rows:
        columns = [column.clone().scatter(misaligned_rows.row_indices, None) for column in columns]
    diagnostics += _check_unnamed_columns(grid, header, columns, int(has_row_names))
    table = replace(
        _create_empty_table(grid),
        column_names=header.column_names,
        columns=tuple(columns),
        row_numbers=row_indices + 1,
        diagnostics=tuple(diagnostics),
        misaligned_rows=misaligned_rows,
    )
    return _TableBody(table, grid, header)


def _create_empty_table(grid: Grid) -> Table:
    """Create a table with no cells that describes the same source as `grid`."""
    return Table(
        grid.name,
        column_names=(),
        columns=(),
        row_numbers=np.empty(0, dtype=np.int64),
        separator=grid.separator,
        assumed_encoding=grid.assumed_encoding,
        workbook_path=grid.workbook_path,
        sheet=grid.sheet,
        workbook_sheets=grid.workbook_sheets,
    )


def _check_unnamed_columns(
    grid: Grid, header: TableHeader, columns: Sequence[pl.Series], first_column_index: int
) -> Iterator[Diagnostic]:
    letters = [
        format_column_letters(column_index)
        for column_index in range(first_column_index, len(columns))
        if not header.column_names[column_index].header and get_filled_mask(columns[column_index]).any()
    ]
    if letters:
        message = (
            f"{grid.name}: {format_count(len(letters), 'column')} with no header cannot be used: "
            f"{format_list(letters)}."
        )
        yield Diagnostic.from_message("file.unnamed_columns", "note", message)


def _check_struck_cells(
    grid: Grid, header: TableHeader, columns: Sequence[pl.Series], row_indices: IntArray, used_column_indices: list[int]
) -> Iterator[Diagnostic]:
    """Warn of struck-through rows and cells. They are still read: strikethrough may mean withdrawn, or only done."""
    if not grid.metadata.struck_cells:
        return
    filled_mask = np.column_stack([get_filled_mask(column) for column in columns])
    struck_mask = grid.metadata.struck_cells.to_mask(grid.cells.shape)[row_indices] & filled_mask
    key_column_index = next(column_index for column_index, name in enumerate(header.column_names) if name.header)
    struck_row_mask = (2 * struck_mask.sum(axis=1) > filled_mask.sum(axis=1)) | struck_mask[:, key_column_index]
    if struck_row_mask.any():
        summary = f"{format_count(int(struck_row_mask.sum()), 'row')} struck through, and read like the others"
        message = (
            f"{grid.name}, {format_rows(row_indices[struck_row_mask] + 1)}: struck through, and read like the others. "
            "Delete any row that was withdrawn, and remove the strikethrough from the rest."
        )
        yield Diagnostic("file.struck_rows", "warning", message, f"{summary}.")
    for location, count in _locate_cells(
        grid, header, row_indices, struck_mask & ~struck_row_mask[:, None], used_column_indices
    ):
        message = f"{location}: struck through, and read like other cells. Clear or correct any that was withdrawn."
        yield Diagnostic(
            "file.struck_cells",
            "warning",
            message,
            f"{format_count(count, 'cell')} struck through, and read like the others.",
        )


def _check_formulas(
    grid: Grid, header: TableHeader, row_indices: IntArray, used_column_indices: list[int], *, is_used: bool
) -> Iterator[Diagnostic]:
    """Report formulas with no saved value. They are read as empty cells, which a study may treat as no or as zero."""
    if not grid.metadata.uncalculated_cells:
        return
    formula_mask = grid.metadata.uncalculated_cells.to_mask(grid.cells.shape)[row_indices]
    for location, count in _locate_cells(grid, header, row_indices, formula_mask, used_column_indices):
        summary = f"{format_count(count, 'formula')} with no saved value."
        message = (
            f"{location}: {summary} Open the workbook in a spreadsheet program, recalculate it (Ctrl+Alt+F9 in Excel, "
            "Ctrl+Shift+F9 in LibreOffice) and save it."
        )
        yield Diagnostic("file.uncalculated_formulas", "stop" if is_used else "warning", message, summary)


def _locate_cells(
    grid: Grid, header: TableHeader, row_indices: IntArray, cell_mask: BoolArray, column_indices: list[int]
) -> Iterator[tuple[str, int]]:
    """Yield the location and the count of the cells in `cell_mask`, for each of `column_indices` that has any."""
    for column_index in column_indices:
        if len(row_numbers := row_indices[cell_mask[:, column_index]] + 1):
            column_header = quote_text(header.column_names[column_index].header)
            yield f"{grid.name}, {format_rows(row_numbers)}, {column_header}", len(row_numbers)


def _check_hidden_rows(grid: Grid, row_indices: IntArray) -> Iterator[Diagnostic]:
    if not grid.metadata.hidden_rows:
        return
    hidden_mask = grid.metadata.hidden_rows.to_mask((grid.cells.height, 1))[row_indices, 0]
    if hidden_mask.any():
        summary = f"{format_count(int(hidden_mask.sum()), 'row')} hidden or filtered out, and read like the others"
        yield Diagnostic(
            "file.hidden_rows",
            "note",
            f"{grid.name}: {summary}: {format_rows(row_indices[hidden_mask] + 1)}.",
            f"{summary}.",
        )


@memoize
def _fill_merged_cells(
    grid: Grid, header: TableHeader, columns: Sequence[pl.Series], row_indices: IntArray
) -> tuple[list[pl.Series], list[Diagnostic]]:
    """Copy a merged cell's value to every row that it spans, in its first column only."""
    source_indices: dict[int, IntArray] = {}
    wide_row_numbers = set()
    for merge in grid.metadata.merged_cells:
        start, stop = np.searchsorted(row_indices, (merge.row_start, merge.row_stop))
        if start == stop or merge.row_start <= header.row_indices[-1]:
            continue
        if merge.row_stop - merge.row_start > 1:
            if merge.column_start not in source_indices:
                source_indices[merge.column_start] = row_indices.copy()
            source_indices[merge.column_start][start:stop] = merge.row_start
        if any(name.header for name in header.column_names[merge.column_start + 1 : merge.column_stop]):
            wide_row_numbers.add(merge.row_start + 1)
    filled_columns = [
        grid.cells.to_series(column_index).gather(source_indices[column_index])
        if column_index in source_indices
        else column
        for column_index, column in enumerate(columns)
    ]
    diagnostics = []
    if source_indices:
        headers = [quote_text(header.column_names[column_index].header) for column_index in sorted(source_indices)]
        message = (
            f"{grid.name}: merged cells under {format_list(headers)} were read as the value of every row that "
            "they span."
        )
        diagnostics.append(Diagnostic.from_message("file.merged_rows", "note", message))
    if wide_row_numbers:
        message = (
            f"{grid.name}, {format_rows(sorted(wide_row_numbers))}: a cell is merged across several columns. Its value "
            "was read in the first, and the others as missing. Unmerge it, and fill in each column."
        )
        diagnostics.append(
            Diagnostic(
                "file.merged_columns", "warning", message, "Cells merged across columns counted in the first alone."
            )
        )
    return filled_columns, diagnostics
