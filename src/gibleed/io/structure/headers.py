"""Detecting the header among a grid's first rows, and naming each column from the header's one or more rows.

A band is a header cell that spans several columns, such as "Vitals" above "SBP" and "Pulse".
"""

import re
from collections import Counter
from collections.abc import Sequence, Set
from dataclasses import dataclass, replace
from itertools import takewhile

from gibleed.io.cache import memoize
from gibleed.io.grid import CellRange, Grid
from gibleed.io.structure.heuristics import (
    find_named_entry,
    get_text_shape,
    is_missing,
    is_number_or_date,
    is_numeric_column,
)
from gibleed.io.table import ColumnName
from gibleed.utils.text import normalize_header, normalize_key, normalize_whitespace
from gibleed.utils.typing import IntArray

MAX_HEADER_ROW = 50
_BODY_SAMPLE_ROW_COUNT = 30
# The most rows that a header may have on either side of its main row.
_MAX_EXTRA_ROWS = 3
_MAX_CELL_CHARACTERS = 1000
_UNIT = re.compile(
    r"[(\[].*[)\]]|%|s|secs?|y|yrs?|years?|days?|h|hours?|units?|kg|lb|ml|fl"
    r"|[mμunp]?(?:g|mol|eq)|dl|mm ?hg|kpa|bpm|°?[cf]|岁|.*/(?:[dmμu]?l|min|分)"
)
# A number with a unit or a remark, as in "62 g/L" and "62 (VBG)", but not the unit 10e9/L or the time "24 h".
_ANNOTATED_NUMBER = re.compile(
    r"[<>]?\d+(?:[.,]\d+)? ?(?:\(.*\)|(?!(?:h|hrs?|hours?|d|days?|st|nd|rd|th)\b)(?:[^\W\d]|%|/min)[^\d=]*)"
)
_TITLE_WORDS = re.compile(r"\b(?:audit|study|table|cohort|export(?:ed)?|report|registry|dataset|sheet|patients)\b|表$")
_FULL_DATE = re.compile(r"\d{1,4}[-/.]\d\d?[-/.]\d{2,4}\b")
_TIME_PHRASE = re.compile(r"(?:at|on|after|post)\b")
_MIN_TITLE_WORDS = 4
_TYPE_NAMES = frozenset({
    "int", "integer", "float", "double", "real", "number", "numeric", "text", "string", "str", "bool", "boolean",
    "binary", "categorical", "date", "datetime",
})  # fmt: skip

Row = tuple[str, ...]


@dataclass(frozen=True)
class TableHeader:
    """The column names of a grid, and the rows that hold them."""

    column_names: tuple[ColumnName, ...]
    # Grid indices of the header's rows, in order, and of the one that holds most of the names.
    row_indices: tuple[int, ...]
    main_row_index: int


def parse_header(grid: Grid, filled_indices: IntArray, expected_keys: Set[str]) -> TableHeader:
    """Find and parse the header. `filled_indices` are the grid's non-empty rows.

    `expected_keys` matter only if another row has more of them than the header that is found without them, so a study
    reads the table from which `init` proposed it.
    """
    sample_indices = filled_indices[: MAX_HEADER_ROW + _BODY_SAMPLE_ROW_COUNT]
    header, rows = _parse_likeliest_header(grid, sample_indices)
    match_count = len(expected_keys & set().union(*(name.keys for name in header.column_names)))
    if match_count < len(expected_keys):
        row_match_counts = [_count_matches(row, expected_keys) for row in rows]
        if max(row_match_counts) > match_count:
            return _HeaderParser(grid, sample_indices).parse(row_match_counts.index(max(row_match_counts)))
    return header


@memoize
def _parse_likeliest_header(grid: Grid, sample_indices: IntArray) -> tuple[TableHeader, Sequence[Row]]:
    """Return the header that the cells alone suggest, and all rows that could be a header."""
    parser = _HeaderParser(grid, sample_indices)
    return parser.parse(parser.find_main_row()), parser.rows[:MAX_HEADER_ROW]


def _count_matches(row: Row, expected_keys: Set[str]) -> int:
    """Count the expected headers in `row`. In a long table, a data row holds one beside its value."""
    match_count = len(expected_keys & {normalize_header(cell) for cell in row if cell})
    return match_count if match_count > 2 * sum(map(is_number_or_date, row)) or match_count > 2 else 0


class _HeaderParser:
    """Parses the header from a grid's first non-empty rows. Its row indices count only the non-empty rows."""

    def __init__(self, grid: Grid, grid_indices: IntArray) -> None:
        self.rows: list[Row] = [
            tuple(normalize_whitespace(cell[:_MAX_CELL_CHARACTERS]) if cell else "" for cell in row)
            for row in grid.cells[grid_indices].iter_rows()
        ]
        self._grid_indices: list[int] = grid_indices.tolist()
        row_indices = {grid_index: index for index, grid_index in enumerate(self._grid_indices)}
        self._merges: list[dict[int, CellRange]] = [{} for _ in self.rows]
        for merge in grid.metadata.merged_cells:
            if merge.row_start in row_indices:
                self._merges[row_indices[merge.row_start]][merge.column_start] = merge

    def find_main_row(self) -> int:
        """Return the first row that has about as many different words as any, alone or with the row below it."""
        word_counts = [len(_get_words(row)) for row in self.rows[:MAX_HEADER_ROW]]
        min_word_count = 0.8 * max(word_counts)
        for index, word_count in enumerate(word_counts):
            if word_count >= min_word_count:
                return index
            if word_count > 1 and index + 1 < len(self.rows):
                pairs = list(zip(self.rows[index], self.rows[index + 1], strict=True))
                is_interleaved = any(upper and not lower for upper, lower in pairs)
                name_count = len(_get_words([lower or upper for upper, lower in pairs]))
                if is_interleaved and name_count >= min_word_count and self._is_subheader(index + 1):
                    return index
        raise AssertionError("The row with most words always qualifies.")

    def parse(self, main_index: int) -> TableHeader:
        last_index = main_index
        units_index = None
        while last_index + 1 < len(self.rows) and last_index - main_index < _MAX_EXTRA_ROWS:
            if units_index is None and self._is_units_row(last_index + 1):
                units_index = last_index + 1
            elif not self._is_subheader(last_index + 1):
                break
            last_index += 1
        first_index = main_index
        while first_index and main_index - first_index < _MAX_EXTRA_ROWS and self._is_band(first_index - 1, last_index):
            first_index -= 1

        levels = self._build_levels(first_index, last_index)
        names = [_build_column_name(column_levels, main_index, units_index) for column_levels in levels]
        row_indices = tuple(self._grid_indices[first_index : last_index + 1])
        return TableHeader(_qualify_duplicates(names), row_indices, self._grid_indices[main_index])

    def _get_body_columns(self, index: int) -> list[Row]:
        """Return the columns of the rows below row `index`, without later copies of the rows down to it."""
        header_rows = set(self.rows[: index + 1])
        body = [row for row in self.rows[index + 1 : index + 1 + _BODY_SAMPLE_ROW_COUNT] if row not in header_rows]
        return list(zip(*body, strict=True)) or [()] * len(self.rows[index])

    def _has_measurement(self, index: int) -> bool:
        """Return whether the row has a number with a unit or a remark over a column of numbers."""
        return any(
            _ANNOTATED_NUMBER.fullmatch(cell) and is_numeric_column(column)
            for cell, column in zip(self.rows[index], self._get_body_columns(index), strict=True)
        )

    def _is_units_row(self, index: int) -> bool:
        """Return whether the row has no number, and mostly units over the columns of numbers."""
        if any(map(is_number_or_date, self.rows[index])) or self._has_measurement(index):
            return False
        cells = [
            normalize_key(cell)
            for cell, column in zip(self.rows[index], self._get_body_columns(index), strict=True)
            if not is_missing(cell) and any(map(is_number_or_date, column))
        ]
        units = [cell for cell in cells if _UNIT.fullmatch(cell)]
        # A lone letter may be a patient's F or Y.
        return any(len(unit) > 1 for unit in units) and 2 * len(units) >= len(cells)

    def _is_subheader(self, index: int) -> bool:
        """Return whether row `index` continues the header row above it, and is not the first patient."""
        upper_row = self.rows[index - 1]
        row = self.rows[index]
        if any(merge.row_stop > self._grid_indices[index] for merge in self._merges[index - 1].values()):
            return True
        gap_indices = [column for column, cell in enumerate(row) if cell and not upper_row[column]]
        if not gap_indices and self._has_measurement(index):
            return False
        if any(map(is_number_or_date, row)):
            # Such as hours 0, 6 and 24 under "Hb": the row is empty wherever the upper row has no band.
            unbanded = [row[column] for column, cell in enumerate(upper_row[:-1]) if cell and upper_row[column + 1]]
            return bool(gap_indices) and len(unbanded) > 1 and not any(unbanded)

        known_cells = [
            (cell, column)
            for cell, column in zip(row, self._get_body_columns(index), strict=True)
            if not is_missing(cell)
        ]
        if any(_resembles_values(cell, column) for cell, column in known_cells):
            return False
        words_over_numbers = {cell for cell, column in known_cells if is_numeric_column(column)}
        if len(words_over_numbers) >= (1 if gap_indices else 3):
            return True
        candidates = [cell for cell, _ in known_cells] if gap_indices else list(words_over_numbers)
        return sum(find_named_entry(cell) is not None for cell in candidates) >= 2

    def _is_band(self, index: int, last_index: int) -> bool:
        """Return whether row `index` names groups of the columns below it, and is not a title."""
        if any(merge.row_stop > self._grid_indices[index + 1] for merge in self._merges[index].values()):
            return any(not self.rows[index + 1][column] for column in self._merges[index]) and (
                sum(map(bool, self.rows[index])) > 1
            )
        # Some files have an empty line after every row.
        row_spacings = [
            self._grid_indices[start + 1] - self._grid_indices[start]
            for start in (index, last_index)
            if start + 1 < len(self.rows)
        ]
        if row_spacings[0] > row_spacings[-1]:
            return False
        row = self.rows[index]
        filled_columns = [column for column, cell in enumerate(row) if cell]
        named_columns = [column for column, cell in enumerate(self.rows[index + 1]) if cell]
        if not filled_columns or not named_columns or row[filled_columns[0]].endswith((":", "：")):
            return False
        # A caption and its date, as in "Date run", 2024-05-01.
        if filled_columns[:2] == [0, 1] and _FULL_DATE.match(row[1]) and not _FULL_DATE.match(row[0]):
            return False
        if len(filled_columns) > 2:
            return True
        if any(_TITLE_WORDS.search(normalize_key(row[column])) for column in filled_columns):
            return False
        spans_table = filled_columns[-1] <= named_columns[:2][-1] and filled_columns[-1] not in self._merges[index]
        if spans_table and len(row[filled_columns[-1]].split()) >= _MIN_TITLE_WORDS:
            return False
        if len(filled_columns) == 2 or filled_columns[0] > named_columns[0]:
            return True
        if _TIME_PHRASE.match(normalize_key(row[filled_columns[0]])):
            return True
        merge = self._merges[index].get(filled_columns[0])
        return merge is not None and merge.column_stop <= named_columns[-1]

    def _build_levels(self, first_index: int, last_index: int) -> list[list["_HeaderLevel"]]:
        """Return each column's texts from the top down, with each band repeated over the columns that it spans."""
        column_count = len(self.rows[first_index])
        levels: list[list[_HeaderLevel]] = [[] for _ in range(column_count)]
        # A band cannot reach past the start or the end of a band above it.
        boundaries = {column_count}
        for index in range(first_index, last_index + 1):
            row = self.rows[index]
            lower_rows = self.rows[index + 1 : last_index + 1]
            has_lower_text = [any(lower_row[column] for lower_row in lower_rows) for column in range(column_count)]
            filled_columns = [column for column, cell in enumerate(row) if cell]
            boundaries.update(filled_columns)
            for start in filled_columns:
                stop = start + 1
                if merge := self._merges[index].get(start):
                    stop = merge.column_stop
                elif has_lower_text[start]:
                    while stop not in boundaries and has_lower_text[stop]:
                        stop += 1
                boundaries.add(stop)
                # pandas repeats a band's text over each of its columns.
                is_band = any(has_lower_text[start + 1 : stop]) or (bool(lower_rows) and row.count(row[start]) > 1)
                for column in range(start, stop):
                    if column == start or has_lower_text[column]:
                        levels[column].append(_HeaderLevel(row[start], index, is_band))
        return levels


@dataclass(frozen=True)
class _HeaderLevel:
    """One of the header cells above a column."""

    text: str
    row_index: int
    # Whether it spans several columns.
    is_band: bool


def _get_words(cells: Sequence[str]) -> set[str]:
    return {cell for cell in cells if cell and not is_number_or_date(cell)}


def _resembles_values(cell: str, column: Row) -> bool:
    """Return whether `cell` is among the column's values, or is a code like theirs, such as P001."""
    shape = get_text_shape(cell)
    if "9" in shape and shape in map(get_text_shape, column):
        return True
    return cell.casefold() in map(str.casefold, column)


def _build_column_name(levels: list[_HeaderLevel], main_index: int, units_index: int | None) -> ColumnName:
    unit = ""
    if len(levels) > 1 and not levels[-2].is_band and levels[-1].row_index > main_index:
        text = levels[-1].text
        is_unit = _UNIT.fullmatch(normalize_key(text)) and not find_named_entry(text)
        if is_unit or (levels[-1].row_index == units_index and not find_named_entry(text)):
            unit = levels.pop().text
    if not levels:
        return ColumnName("")
    if len(levels) == 1:
        return ColumnName(levels[0].text, unit=unit)

    # Among the texts that only this column has, the header is one that the dictionary lists, or else the main row's.
    unshared_levels = [levels[-1], *takewhile(lambda level: not level.is_band, reversed(levels[:-1]))][::-1]
    header_level = min(
        unshared_levels, key=lambda level: (find_named_entry(level.text) is None, abs(level.row_index - main_index))
    )
    header_index = levels.index(header_level)
    texts = [level.text for level in levels]
    header = header_level.text
    label = next((text for text in texts[header_index + 1 :] if normalize_key(text) not in _TYPE_NAMES), "")
    qualifiers = tuple(text for text in reversed(texts[:header_index]) if text != header)
    unshared_texts = [level.text for level in unshared_levels if level is not header_level]
    return ColumnName(header, label, qualifiers, unit, (*unshared_texts, " ".join(texts[-2:]), " ".join(texts)))


def _qualify_duplicates(names: list[ColumnName]) -> tuple[ColumnName, ...]:
    """Add the band or label to each header that several columns share: "Admission Hb" and "Discharge Hb"."""
    for alias_index in (-2, -1):
        header_counts = Counter(normalize_header(name.header) for name in names)
        names = [
            replace(
                name,
                header=name.aliases[alias_index],
                label=name.label or name.header,
                aliases=(name.header, *name.aliases),
            )
            if name.aliases and header_counts[normalize_header(name.header)] > 1
            else name
            for name in names
        ]
    return tuple(names)
