"""What a column holds, whatever the study does with it: its distinct values, its kind and its histograms."""

from dataclasses import dataclass

import numpy as np
import polars as pl

from gibleed.clinical.range_checks import MAX_MAGNITUDE
from gibleed.cohort.sources import ColumnChunk, SourceColumn
from gibleed.io.cache import memoize
from gibleed.io.parsers.base import factorize_cells
from gibleed.io.parsers.numbers import parse_numbers
from gibleed.schema_inference.profiling import ProfiledColumn
from gibleed.utils.typing import FloatArray, IntArray
from gibleed.workbench.storage import JsonObject

MAX_LISTED_VALUE_COUNT = 60
MAX_LISTED_TEXT_LENGTH = 500
_MAX_BIN_COUNT = 20
# The bins span these quantiles, so that one code such as 999 does not compress the rest into one bin.
_BINNED_QUANTILES = (0.005, 0.995)


@dataclass(frozen=True, eq=False)
class ColumnProfile:
    """The cells of one column. The arrays cover the rows of all tables, including any that lack the column."""

    kind: str
    distinct_count: int
    # The most frequent texts with their counts, and each row's index into them or -1. An empty cell is "".
    value_counts: list[tuple[str, int]]
    value_indices: IntArray
    empty_counts: list[int]
    # As written, before any conversion of units.
    numbers: FloatArray
    # One for each table.
    histograms: list[JsonObject | None]


@memoize
def profile_column(source: SourceColumn, parser_name: str) -> ColumnProfile:
    """Profile `source`, parsing numbers in the notation of the variable or product `parser_name`."""
    recorded_mask = source.recorded_mask
    texts, text_indices = factorize_cells(source.texts.str.strip_chars().replace("", None))
    counts = np.bincount(text_indices[recorded_mask], minlength=len(texts))
    ranked_indices = (index for index in np.argsort(-counts, kind="stable").tolist() if counts[index])
    listed_indices = [index for index in ranked_indices if len(texts[index]) <= MAX_LISTED_TEXT_LENGTH]
    del listed_indices[MAX_LISTED_VALUE_COUNT:]
    ranks = np.full(len(texts), -1)
    ranks[listed_indices] = np.arange(len(listed_indices))
    empty_mask = (text_indices == texts.index("")) & recorded_mask
    kind = _infer_kind(source)
    numbers = np.full(len(text_indices), np.nan)
    if kind == "number" or parser_name:
        numbers = np.concatenate([_parse_chunk_numbers(chunk, parser_name) for chunk in source.chunks])
    return ColumnProfile(
        kind=kind,
        distinct_count=int(np.count_nonzero(counts)),
        value_counts=[(texts[index], int(counts[index])) for index in listed_indices],
        value_indices=np.where(recorded_mask, ranks[text_indices], -1),
        empty_counts=[int(empty_mask[chunk.row_slice].sum()) for chunk in source.chunks],
        numbers=numbers,
        histograms=[compute_histogram(numbers[chunk.row_slice]) for chunk in source.chunks],
    )


def compute_histogram(numbers: FloatArray) -> JsonObject | None:
    """Return the histogram of the known `numbers`, or None without any. The outer bins also count the outliers."""
    numbers = numbers[np.abs(numbers) <= MAX_MAGNITUDE]
    if not len(numbers):
        return None
    low, high = np.quantile(numbers, _BINNED_QUANTILES, method="nearest")
    if high - low < _MAX_BIN_COUNT and (numbers == numbers.round()).all():
        edges = np.arange(low - 0.5, high + 1)
    else:
        edges = np.linspace(low, high, _MAX_BIN_COUNT + 1) if high > low else np.array([low - 0.5, high + 0.5])
    return {
        "edges": edges.tolist(),
        "counts": np.histogram(numbers.clip(low, high), edges)[0].tolist(),
        "median": float(np.median(numbers)),
        "minimum": float(numbers.min()),
        "maximum": float(numbers.max()),
    }


def _parse_chunk_numbers(chunk: ColumnChunk, parser_name: str) -> FloatArray:
    decimal = chunk.source_table.decimal or chunk.source_table.table.decimal_mark
    return parse_numbers(chunk.cells, name=parser_name, decimal=decimal, labels=chunk.value_labels).values


def _infer_kind(source: SourceColumn) -> str:
    """Return the kind that `init` infers from the table with the most cells in this column."""
    chunk = max(source.chunks, key=lambda candidate: candidate.cells.count())
    if chunk.column_index is None:
        return "empty"
    column = ProfiledColumn(chunk.source_table.table, chunk.column_index)
    if not column.non_missing_count:
        return "empty"
    if column.kind in ("yesno", "number"):
        return column.kind
    return "date" if chunk.cells.dtype == pl.String and column.has_dates else column.kind or "text"
