"""`Table`, the named columns of a source in any format, and `DataSource`, the types from which one can be read."""

import os
from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any, NamedTuple, Protocol, TypeAlias, runtime_checkable

import polars as pl

from gibleed.io.cache import memoize
from gibleed.io.parsers.base import DecimalMark, ValueLabels, detect_decimal_mark
from gibleed.utils.diagnostics import Diagnostic
from gibleed.utils.text import normalize_header, normalize_whitespace, quote_text
from gibleed.utils.typing import BoolArray, IntArray


@dataclass(frozen=True)
class ColumnName:
    """The header of one column, with the other text that identifies it."""

    header: str
    # A second name: a variable label, a second row of headers, or the choice of a REDCap checkbox.
    label: str = ""
    # Text that can change what the name means, nearest first: spanning headers, a checkbox's question, an event.
    qualifiers: tuple[str, ...] = ()
    unit: str = ""
    # Other texts by which a study may name the column.
    aliases: tuple[str, ...] = ()

    @property
    def texts(self) -> tuple[str, ...]:
        return (self.header, self.label) if self.label else (self.header,)

    @cached_property
    def keys(self) -> set[str]:
        """The header and aliases, in the form of `normalize_header`."""
        return {normalize_header(text) for text in (self.header, *self.aliases) if text}


class MisalignedRows(NamedTuple):
    """Rows of a text file whose cells may be in the wrong columns. The table holds them as empty."""

    row_indices: IntArray
    diagnostic: Diagnostic


@dataclass(frozen=True)
class Table:
    """Named columns of raw cells, with the location of each row in the source."""

    # The name of the source in messages: the file, with its sheet or its legacy encoding.
    name: str
    column_names: tuple[ColumnName, ...]
    # One series for each name: text as it was typed, or numbers where the source has types.
    columns: tuple[pl.Series, ...]
    # Each row's number as a spreadsheet shows it.
    row_numbers: IntArray
    # SPSS, Stata and SAS: the label of each code, by column index.
    value_labels: Mapping[int, ValueLabels] = field(default_factory=dict)
    diagnostics: tuple[Diagnostic, ...] = ()
    separator: str | None = None
    assumed_encoding: str | None = None
    misaligned_rows: MisalignedRows | None = None
    # Workbooks only: the file, this sheet, and every sheet that has data.
    workbook_path: Path | None = None
    sheet: str | None = None
    workbook_sheets: tuple[str, ...] = ()
    # Where several rows were joined into each record: whether each data row of the source is the first of its record,
    # and by column index the row number that each cell came from.
    record_start_mask: BoolArray | None = None
    cell_row_numbers: Mapping[int, IntArray] = field(default_factory=dict)

    @property
    def row_count(self) -> int:
        return len(self.row_numbers)

    @cached_property
    def headers(self) -> tuple[str, ...]:
        return tuple(name.header for name in self.column_names)

    @cached_property
    def units(self) -> dict[int, str]:
        """The unit that a row of units or a variable label gives, by column index."""
        return {column_index: name.unit for column_index, name in enumerate(self.column_names) if name.unit}

    def find_column_indices(self, header: str) -> list[int]:
        """Return the columns with this header, or else with this alias. Case and spacing only break ties."""
        key = normalize_header(header)
        candidate_indices = self._column_indices_by_key.get(key, [])
        header_indices = [index for index in candidate_indices if normalize_header(self.headers[index]) == key]
        exact_indices = [index for index in header_indices if self.headers[index] == normalize_whitespace(header)]
        return exact_indices or header_indices or candidate_indices

    def get_row_number(self, row_index: int, column_index: int | None) -> int:
        """Return the spreadsheet's row number of one cell, or of its record if `column_index` is None."""
        if column_index is None:
            return int(self.row_numbers[row_index])
        return int(self.cell_row_numbers.get(column_index, self.row_numbers)[row_index])

    def format_location(self, row_index: int, column_index: int) -> str:
        """Format the source, row number and header of one cell for a message."""
        return (
            f"{self.name}, row {self.get_row_number(row_index, column_index)}, {quote_text(self.headers[column_index])}"
        )

    def with_diagnostics(self, *diagnostics: Diagnostic) -> "Table":
        """Return a copy with `diagnostics` appended."""
        return replace(self, diagnostics=(*self.diagnostics, *diagnostics))

    @cached_property
    def decimal_mark(self) -> DecimalMark | None:
        """The more frequent decimal mark in the first rows, or None if no number there is unambiguous."""
        # Spreadsheets separate with semicolons where the comma is the decimal mark.
        return _detect_table_decimal_mark(self.columns) or ("," if self.separator == ";" else None)

    @cached_property
    def _column_indices_by_key(self) -> dict[str, list[int]]:
        indices_by_key: dict[str, list[int]] = {}
        for column_index, name in enumerate(self.column_names):
            for key in name.keys:
                indices_by_key.setdefault(key, []).append(column_index)
        return indices_by_key


@memoize
def _detect_table_decimal_mark(columns: tuple[pl.Series, ...]) -> DecimalMark | None:
    text_columns = [column for column in columns if column.dtype == pl.String]
    return detect_decimal_mark(chain.from_iterable(column.head(200).to_list() for column in text_columns))


@runtime_checkable
class PandasDataFrame(Protocol):
    """The attributes that identify a `pandas.DataFrame`, since pandas is not a dependency."""

    @property
    def columns(self) -> Any: ...

    @property
    def index(self) -> Any: ...

    @property
    def iloc(self) -> Any: ...


DataSource: TypeAlias = str | os.PathLike[str] | pl.DataFrame | pl.LazyFrame | PandasDataFrame | Table
