"""The raw cells of one sheet or text file, and what its format records about them."""

from array import array
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

import numpy as np
import polars as pl

from gibleed.utils.typing import BoolArray, IntArray


class CellRange(NamedTuple):
    """A rectangle of cells. Indices count from 0, and the stops are exclusive."""

    row_start: int
    row_stop: int
    column_start: int
    column_stop: int


class CellRanges:
    """A compact list of rectangles, since every cell of a sheet may be in it."""

    def __init__(self) -> None:
        self._bounds = array("q")

    def __bool__(self) -> bool:
        return bool(self._bounds)

    def __iter__(self) -> Iterator[CellRange]:
        return (CellRange(*self._bounds[start : start + 4]) for start in range(0, len(self._bounds), 4))

    def add(self, row_index: int, column_index: int, row_count: int = 1, column_count: int = 1) -> None:
        self._bounds.extend((row_index, row_index + row_count, column_index, column_index + column_count))

    def to_mask(self, shape: tuple[int, int]) -> BoolArray:
        """Return a boolean array of `shape` that is true inside the rectangles."""
        mask = np.zeros(shape, dtype=bool)
        for row_start, row_stop, column_start, column_stop in self:
            mask[row_start:row_stop, column_start:column_stop] = True
        return mask


@dataclass
class SheetMetadata:
    """What a workbook records beside the values that fastexcel returns."""

    has_values: bool = False
    # Row index, column index and text of each error, such as #DIV/0!.
    errors: list[tuple[int, int, str]] = field(default_factory=list)
    merged_cells: CellRanges = field(default_factory=CellRanges)
    percent_cells: CellRanges = field(default_factory=CellRanges)
    struck_cells: CellRanges = field(default_factory=CellRanges)
    # Formulas with no saved value.
    uncalculated_cells: CellRanges = field(default_factory=CellRanges)
    hidden_rows: CellRanges = field(default_factory=CellRanges)


@dataclass(frozen=True, eq=False)
class Grid:
    """Cells as text, from row 1 and column A."""

    # The name of the source in messages: the file, with its sheet or its assumed encoding.
    name: str
    cells: pl.DataFrame
    metadata: SheetMetadata = field(default_factory=SheetMetadata)
    # Text files only: the separator, and the number of fields in each record.
    separator: str | None = None
    field_counts: IntArray | None = None
    # The encoding, if it was guessed.
    assumed_encoding: str | None = None
    # Workbooks only: the file, this sheet, and every sheet that has data.
    workbook_path: Path | None = None
    sheet: str | None = None
    workbook_sheets: tuple[str, ...] = ()


def format_column_letters(column_index: int) -> str:
    """Return A for 0, and AA for 26."""
    prefix_number, letter_index = divmod(column_index, 26)
    return (format_column_letters(prefix_number - 1) if prefix_number else "") + chr(ord("A") + letter_index)
