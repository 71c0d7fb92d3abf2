"""Blocking and grouping the rows of an array. A row's result never depends on the other rows."""

from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray

from gibleed.utils.typing import FloatArray, IntArray

# In array elements: few enough for working arrays to stay in the CPU cache, and enough to outweigh the call overhead.
DEFAULT_BLOCK_SIZE = 80_000
# Just below the maximum to which glibc raises its mmap threshold.
_RETAINED_BYTE_COUNT = 31 * 2**20


def retain_freed_memory() -> None:
    """Make the C allocator reuse the working arrays of a loop over blocks, instead of returning them to the system.

    Otherwise page faults can double the loop's time. glibc raises its trim threshold to twice the size of the largest
    allocation that it has freed. The array is never written, so it costs nothing under another allocator.
    """
    np.empty(_RETAINED_BYTE_COUNT, dtype=np.uint8)


def iter_blocks(row_count: int, elements_per_row: int, block_size: int | None = None) -> Iterator[slice]:
    """Yield consecutive slices of rows, each of about `block_size` elements (by default DEFAULT_BLOCK_SIZE)."""
    step = max(1, (block_size or DEFAULT_BLOCK_SIZE) // max(elements_per_row, 1))
    return (slice(start, start + step) for start in range(0, row_count, step))


def iter_runs(values: IntArray) -> Iterator[slice]:
    """Yield the slice of each run of equal consecutive `values`, which must not be empty."""
    boundaries = ((values[1:] != values[:-1]).nonzero()[0] + 1).tolist()
    return map(slice, [0, *boundaries], [*boundaries, len(values)])


def iter_by_rank(sorted_keys: IntArray) -> Iterator[IntArray]:
    """Yield the indices of the first occurrence of each key, then those of the second occurrences, and so on."""
    repeat_mask = np.concatenate(([False], sorted_keys[1:] == sorted_keys[:-1], [False]))
    indices = (~repeat_mask[:-1]).nonzero()[0]
    while len(indices):
        yield indices
        indices = indices + 1
        indices = indices[repeat_mask[indices]]


def add_to_rows(totals: FloatArray, row_indices: IntArray, values: FloatArray) -> None:
    """Add `values` to `totals[row_indices]` in place and in order, where `row_indices` may have repeats.

    `np.add.at` and `np.add.reduceat` are several times slower on wide rows.
    """
    order = row_indices.argsort(kind="stable")
    for ranked_indices in iter_by_rank(row_indices[order]):
        indices = order[ranked_indices]
        sums = totals.take(row_indices[indices], axis=0)
        sums += values.take(indices, axis=0)
        totals[row_indices[indices]] = sums


def find_distinct_rows(table: NDArray[Any]) -> tuple[IntArray, IntArray]:
    """Find the distinct rows of `table` by hashing, which is faster than the sorting in `np.unique`.

    Returns
    -------
    example_indices : ndarray of shape (n_distinct,)
        The index of one row with each distinct content.
    pattern_indices : ndarray of shape (n_rows,)
        For each row, the index into `example_indices` of its content.
    """
    keys = np.ascontiguousarray(table).view(f"S{table.shape[1] * table.itemsize}")[:, 0].tolist()
    example_by_key = dict(zip(keys, range(len(keys)), strict=True))
    pattern_by_key = dict(zip(example_by_key, range(len(example_by_key)), strict=True))
    return np.fromiter(example_by_key.values(), np.int64), np.fromiter(map(pattern_by_key.__getitem__, keys), np.int64)
