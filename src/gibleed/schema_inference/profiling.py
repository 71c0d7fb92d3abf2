"""Profiling of one column's cells: word counts, trial parses and the inferred type."""

from collections.abc import Collection, Iterable
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from gibleed.clinical.variables import VariableKind
from gibleed.cohort.counts import parse_count
from gibleed.cohort.missing_codes import MAX_INVALID_FRACTION
from gibleed.io.header_matching import has_header_word, split_legend
from gibleed.io.parsers.base import (
    CASTOR_WORDS,
    MISSING_MEASUREMENT_WORDS,
    ParsedCells,
    factorize_cells,
    normalize_label_codes,
)
from gibleed.io.parsers.categories import parse_boolean_word, parse_booleans
from gibleed.io.parsers.dates import ParsedDates, parse_dates
from gibleed.io.parsers.numbers import parse_numbers
from gibleed.io.structure.heuristics import get_filled_mask
from gibleed.io.table import ColumnName, Table
from gibleed.utils.text import normalize_cell
from gibleed.utils.typing import BoolArray, FloatArray

MAX_LEVEL_COUNT = 20
# A word is written in the study file only if this many rows share it, so that it cannot identify a patient.
MIN_QUOTED_ROW_COUNT = 5
_MAX_SAMPLED_ROW_COUNT = 20_000


@dataclass(frozen=True)
class ProfiledColumn:
    """One column of a table, with cached statistics of its cells."""

    table: Table
    column_index: int
    _parsed_numbers: dict[str, ParsedCells] = field(default_factory=dict, compare=False)

    @property
    def name(self) -> ColumnName:
        return self.table.column_names[self.column_index]

    @property
    def header(self) -> str:
        return self.table.headers[self.column_index]

    @cached_property
    def cells(self) -> pl.Series:
        """All cells, or a sample of a very long table. The sample has the same rows in every column."""
        column = self.table.columns[self.column_index]
        return column if len(column) <= _MAX_SAMPLED_ROW_COUNT else column.sample(_MAX_SAMPLED_ROW_COUNT, seed=0)

    @cached_property
    def word_counts(self) -> dict[str, int]:
        """The number of rows with each normalised word, except the words that mean missing."""
        texts, text_indices = factorize_cells(self.cells)
        counts: dict[str, int] = {}
        for word, count in zip(
            map(normalize_cell, texts), np.bincount(text_indices, minlength=len(texts)).tolist(), strict=True
        ):
            if count and word not in MISSING_MEASUREMENT_WORDS and word not in CASTOR_WORDS:
                counts[word] = counts.get(word, 0) + count
        return counts

    @cached_property
    def non_missing_count(self) -> int:
        return sum(self.word_counts.values())

    @cached_property
    def empty_count(self) -> int:
        """The number of empty cells, which unlike "unknown" may mean no."""
        return int((~get_filled_mask(self.cells)).sum())

    def count_rows(self, words: Iterable[str]) -> int:
        """Return the number of rows that hold one of `words`."""
        return sum(self.word_counts.get(word, 0) for word in words)

    def get_word_mask(self, words: Collection[str]) -> BoolArray:
        """Return which rows hold one of `words`."""
        texts, text_indices = factorize_cells(self.cells)
        return np.isin([normalize_cell(text) for text in texts], list(words))[text_indices]

    def get_label(self, word: str) -> str:
        """Return the normalised label that the file or the header gives to the code `word`, or else `word`."""
        return normalize_cell(self.value_labels.get(word) or self.legend.get(word, word))

    def has_header_word(self, list_name: str) -> bool:
        """Return whether the header or the label has a word of the list `list_name` of header_words.toml."""
        return any(has_header_word(text, list_name) for text in (self.header, self.name.label))

    @cached_property
    def legend(self) -> dict[str, str]:
        """The labels that the header gives to codes. The parsers ignore them, so the study must repeat them."""
        return split_legend(self.header)[1] or split_legend(self.name.label)[1]

    @cached_property
    def value_labels(self) -> dict[str, str]:
        """The labels that a statistics package's file gives to codes."""
        return normalize_label_codes(self.table.value_labels.get(self.column_index))

    @cached_property
    def parsed_yesno(self) -> ParsedCells:
        return parse_booleans(self.cells, labels=self.table.value_labels.get(self.column_index))

    @cached_property
    def non_yesno_words(self) -> list[str]:
        """The sorted words that are not yes, no or missing."""
        texts, _ = factorize_cells(self.cells.gather(self.parsed_yesno.unparsable_indices))
        return sorted({normalize_cell(text) for text in texts} - {""})

    @cached_property
    def has_counts(self) -> bool:
        """Whether more than one cell holds a count above 1. Beside 0 and 1, 8 and 9 are codes for "not known"."""
        words = [word for word in self.non_yesno_words if word not in ("8", "9") and parse_count(word) > 0]
        return sum(self.word_counts.get(word, 0) for word in words) > 1

    @cached_property
    def dates(self) -> ParsedDates:
        return parse_dates(self.table.columns[self.column_index])

    @cached_property
    def has_dates(self) -> bool:
        return len(parse_dates(self.cells).unparsable_indices) < 0.1 * self.non_missing_count

    def parse_as_numbers(self, name: str = "") -> ParsedCells:
        """Parse the cells as numbers, in the notation of the dictionary variable `name`."""
        if name not in self._parsed_numbers:
            # `check` reports an ambiguous decimal mark. Here, either mark shows that the cells are numbers.
            self._parsed_numbers[name] = parse_numbers(
                self.cells,
                name=name,
                decimal=self.table.decimal_mark or ".",
                labels=self.table.value_labels.get(self.column_index),
            )
        return self._parsed_numbers[name]

    def get_known_numbers(self, name: str = "") -> FloatArray:
        """Return the parsed numbers, or an empty array if over a fifth of the non-missing cells are unparsable."""
        values = self.parse_as_numbers(name).values
        known_values = values[~np.isnan(values)]
        return (
            known_values
            if len(known_values) >= 4 * len(self.parse_as_numbers(name).unparsable_indices)
            else known_values[:0]
        )

    @cached_property
    def kind(self) -> VariableKind | None:
        """The inferred type, or None for free text."""
        is_ones_and_twos = self.word_counts.keys() == {"1", "2"} and not self.value_labels
        if (
            not is_ones_and_twos
            and self._count_other_numbers() <= MAX_INVALID_FRACTION * self.non_missing_count
            and len(self.parsed_yesno.unparsable_indices) <= MAX_INVALID_FRACTION * self.non_missing_count
            and not self.has_counts
        ):
            return "yesno"
        has_few_words = len(self.word_counts) <= MAX_LEVEL_COUNT
        if has_few_words and (is_ones_and_twos or self.legend or self.word_counts.keys() <= self.value_labels.keys()):
            return "category"
        unit_count = sum(
            len(row_indices) for unit, row_indices in self.parse_as_numbers().indices_by_unit.items() if unit != "%"
        )
        remark_count = sum(map(len, self.parse_as_numbers().indices_by_remark.values()))
        if len(self.get_known_numbers()) and unit_count + remark_count < self.non_missing_count / 2:
            return "number"
        return "category" if has_few_words or len(self.word_counts) <= min(100, self.non_missing_count / 20) else None

    def _count_other_numbers(self) -> int:
        """Count the rows with an unlabelled number that is not 0 or 1, which cannot be a yes or a no."""
        numbers = self.word_counts.keys() - {"0", "1", *self.value_labels}
        return self.count_rows(word for word in numbers if word.replace(".", "", 1).isdigit())

    def is_quotable(self, word: str) -> bool:
        """Return whether `word` can be written in the study file without identifying a patient."""
        is_code = len(word) <= 4 and word.removeprefix("-").isdigit()
        return len(self.word_counts) <= MAX_LEVEL_COUNT and (
            is_code or self.is_common(word) or parse_boolean_word(word) is not None
        )

    def is_common(self, word: str) -> bool:
        """Return whether `word` is short and in enough rows to be quoted, however many other words there are."""
        return self.word_counts.get(word, 0) >= MIN_QUOTED_ROW_COUNT and len(word) <= 30
