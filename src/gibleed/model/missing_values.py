"""The positions of missing values, and the fixed imputation samples from which a risk's range is computed."""

import hashlib
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cache
from statistics import NormalDist
from typing import NamedTuple

import numpy as np

from gibleed.utils.arrays import iter_blocks, iter_runs
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

# With 60 evenly spaced samples, the second from each end is exactly the 2.5th or 97.5th percentile.
IMPUTATION_COUNT = 60
# In array elements. It limits the memory of a group's linear systems.
_GROUP_SIZE = 500_000


class MissingGroup(NamedTuple):
    """Consecutive patients with the same number of missing features, whose linear systems are solved together."""

    # The group's rows and cells in `MissingCells`.
    rows: slice
    cells: slice
    # Shape (n_patients,): indices into `pattern_columns`.
    pattern_indices: IntArray
    # Shape (n_patterns, n_missing): the missing features of each distinct pattern.
    pattern_columns: IntArray


class MissingCells:
    """The missing cells of a feature matrix that has at least one, sorted by row and then by column.

    Attributes
    ----------
    patient_indices : ndarray of shape (n_incomplete,)
        The rows that have a missing cell, sorted by their number of missing cells and then by pattern.
    row_indices : ndarray of shape (n_cells,)
        Each cell's row, as an index into `patient_indices`.
    column_indices : ndarray of shape (n_cells,)
        Each cell's feature.
    missing_counts : ndarray of shape (n_incomplete,)
        The number of cells in each row.
    """

    def __init__(self, missing_mask: BoolArray) -> None:
        feature_count = missing_mask.shape[1]
        missing_counts = np.bincount(missing_mask.ravel().nonzero()[0] // feature_count)
        incomplete_indices = missing_counts.nonzero()[0]
        pattern_keys = np.packbits(missing_mask.take(incomplete_indices, axis=0), axis=1).T
        order = np.lexsort((*pattern_keys, missing_counts[incomplete_indices]))
        self.patient_indices = incomplete_indices[order]
        self.missing_counts = missing_counts[self.patient_indices]
        self.row_indices = np.arange(len(order)).repeat(self.missing_counts)
        flat_indices = missing_mask.take(self.patient_indices, axis=0).ravel().nonzero()[0]
        self.column_indices = flat_indices - self.row_indices * feature_count
        pattern_keys = pattern_keys.take(order, axis=1)
        self._new_pattern_mask = np.ones(len(order), dtype=bool)
        self._new_pattern_mask[1:] = (pattern_keys[:, 1:] != pattern_keys[:, :-1]).any(axis=0)

    def iter_groups(self, system_count: int = 1) -> Iterator[MissingGroup]:
        """Yield the rows in groups that are small enough to hold `system_count` linear systems for each row."""
        cell_start = 0
        for run in iter_runs(self.missing_counts):
            missing_count = int(self.missing_counts[run.start])
            for block in iter_blocks(run.stop - run.start, system_count * missing_count**2, _GROUP_SIZE):
                rows = slice(run.start + block.start, min(run.start + block.stop, run.stop))
                cells = slice(cell_start, cell_start + (rows.stop - rows.start) * missing_count)
                cell_start = cells.stop
                first_mask = self._new_pattern_mask[rows].copy()
                first_mask[0] = True
                pattern_columns = self.column_indices[cells].reshape(-1, missing_count)[first_mask]
                yield MissingGroup(rows, cells, first_mask.cumsum() - 1, pattern_columns)


class CellValues(NamedTuple):
    """Each function's value for the missing cells of a feature matrix. `values` has shape (n_cells, n_functions)."""

    row_indices: IntArray
    column_indices: IntArray
    values: FloatArray


def find_cells(
    cells: "CellValues | SampledPatients", shape: tuple[int, ...], row_indices: IntArray, column_indices: IntArray
) -> IntArray:
    """Return the index in `cells` of each given missing cell of a feature matrix with `shape`."""
    cell_indices = np.empty(shape, dtype=np.int64)
    cell_indices[cells.row_indices, cells.column_indices] = np.arange(len(cells.row_indices))
    return cell_indices[row_indices, column_indices]


class ScoreSamples(NamedTuple):
    """The imputation samples of missing cells, for several functions.

    A number's samples are normal scores: the function's estimate plus the cell's deviations. Those of a yes/no feature
    or a level are `indicator_values`.
    """

    # Shape (n_functions, n_cells).
    centers: FloatArray
    # Shape (n_cells, n_samples), and the largest magnitude in each row.
    deviations: FloatArray
    max_deviations: FloatArray
    # The sorted cells that are indicators, and their samples, with shape (n_functions, n_indicators, n_samples).
    indicator_indices: IntArray
    indicator_values: BoolArray

    def select(self, function_indices: IntArray, cell_indices: IntArray) -> "ScoreSamples":
        """Return the samples of `cell_indices`, for `function_indices` of shape (n_functions, 1) or (1, n_cells)."""
        indicator_ranks = np.full(len(self.deviations), -1)
        indicator_ranks[self.indicator_indices] = np.arange(len(self.indicator_indices))
        indicator_ranks = indicator_ranks[cell_indices]
        indicator_indices = (indicator_ranks >= 0).nonzero()[0]
        indicator_functions = function_indices.take(indicator_indices, axis=1, mode="clip")
        return ScoreSamples(
            self.centers[function_indices, cell_indices],
            self.deviations.take(cell_indices, axis=0),
            self.max_deviations[cell_indices],
            indicator_indices,
            self.indicator_values[indicator_functions, indicator_ranks[indicator_indices]],
        )


class SampledPatients(NamedTuple):
    """Consecutive rows of `MissingCells`: their features with NaN for missing, their cells and the cells' samples."""

    features: FloatArray
    row_indices: IntArray
    column_indices: IntArray
    samples: ScoreSamples


@dataclass(frozen=True)
class ImputationSamples:
    """Sampled values for the missing cells of patients who each have at least one.

    Attributes
    ----------
    features : ndarray of shape (n_patients, n_features)
        The patients' features, with NaN for missing.
    row_indices, column_indices : ndarray of shape (n_cells,)
        The missing cells, in row-major order.
    values : ndarray of shape (n_cells, n_samples)
        The samples, as feature values.
    """

    features: FloatArray
    row_indices: IntArray
    column_indices: IntArray
    values: FloatArray

    def get_column(self, feature: int) -> FloatArray:
        """Return one feature's values, with shape (n_patients, n_samples)."""
        values = np.repeat(self.features[:, feature, None], IMPUTATION_COUNT, axis=1)
        cell_mask = self.column_indices == feature
        values[self.row_indices[cell_mask]] = self.values[cell_mask]
        return values


def slice_cells(row_indices: IntArray, block: slice) -> tuple[slice, IntArray]:
    """Return the cells whose sorted `row_indices` lie in `block`, and their rows relative to its start."""
    cell_slice = slice(*row_indices.searchsorted((block.start, block.stop)))
    return cell_slice, row_indices[cell_slice] - block.start


def compute_central_range(totals: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the second lowest and second highest value along the last axis.

    This overwrites `totals`, and is much faster than a sort.
    """
    rows = totals.reshape(-1, IMPUTATION_COUNT)
    flat_totals = totals.reshape(-1)
    row_offsets = np.arange(0, len(flat_totals), IMPUTATION_COUNT)
    minimum_indices = row_offsets + rows.argmin(axis=1)
    maximum_indices = row_offsets + rows.argmax(axis=1)
    minimums = flat_totals[minimum_indices]
    # Each extreme in turn is masked by overwriting it with the opposite extreme.
    flat_totals[minimum_indices] = flat_totals[maximum_indices]
    low = flat_totals[row_offsets + rows.argmin(axis=1)]
    flat_totals[minimum_indices] = minimums
    flat_totals[maximum_indices] = minimums
    high = flat_totals[row_offsets + rows.argmax(axis=1)]
    return low.reshape(totals.shape[:-1]), high.reshape(totals.shape[:-1])


@cache
def get_uniform_samples(feature_count: int) -> FloatArray:
    """Return a fixed Latin hypercube of shape (feature_count, IMPUTATION_COUNT).

    It is shuffled by a hash, since NumPy's random streams may change between versions.
    """
    keys = [
        np.frombuffer(hashlib.shake_128(str(feature).encode()).digest(4 * IMPUTATION_COUNT), "<u4")
        for feature in range(feature_count)
    ]
    return (np.argsort(keys, axis=1, kind="stable") + 0.5) / IMPUTATION_COUNT


@cache
def get_normal_samples(feature_count: int) -> FloatArray:
    """Return the standard normal quantiles of `get_uniform_samples`."""
    quantiles = np.array([NormalDist().inv_cdf((rank + 0.5) / IMPUTATION_COUNT) for rank in range(IMPUTATION_COUNT)])
    return quantiles[(get_uniform_samples(feature_count) * IMPUTATION_COUNT).astype(int)]
