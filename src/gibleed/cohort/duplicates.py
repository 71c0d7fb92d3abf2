"""Detection of duplicate rows: rows that agree more often than different patients would by chance."""

from collections.abc import Sequence

import numpy as np
import polars as pl

from gibleed.utils.typing import FloatArray, IntArray

# Minimum ratio of observed to expected ties, for ties of the whole record and for ties of the predictors alone.
# The ratios are large because rounded and typical values are more correlated than the estimate of chance assumes.
_MIN_RECORD_EXCESS = 30
_MIN_PREDICTOR_EXCESS = 1000
_MIN_LOG_LIKELIHOOD_RATIO = np.log(100_000)
_PRIOR_ROW_COUNT = 20


def find_duplicate_rows(predictors: Sequence[FloatArray], other_columns: Sequence[np.ndarray]) -> IntArray:
    """Return, for each row, the index of the first row that it duplicates, or its own index.

    `other_columns` holds the rest of the record: outcomes, doses, site and other group labels.
    """
    if not _has_identical_rows(predictors):
        return np.arange(len(predictors[0]))
    predictor_matches = _match_duplicates(predictors, [], _MIN_PREDICTOR_EXCESS)
    group_ids = merge_groupings(predictor_matches, _match_duplicates(predictors, other_columns, _MIN_RECORD_EXCESS))
    return np.unique(group_ids, return_index=True)[1][group_ids]


def _has_identical_rows(columns: Sequence[FloatArray]) -> bool:
    """Return whether two rows may be identical. A collision of hashes only costs the exact comparison."""
    row_hashes = pl.DataFrame({str(index): column for index, column in enumerate(columns)}).hash_rows()
    return row_hashes.n_unique() < len(row_hashes)


def _match_duplicates(
    predictors: Sequence[FloatArray], other_columns: Sequence[np.ndarray], min_excess: float
) -> IntArray:
    """Map each row to the first identical row, where the tie is too unlikely to be chance.

    Different patients can tie on a few coarse predictors. Rows are therefore ranked by their expected number of chance
    ties, and ties count as duplicates only up to the rank at which they exceed `min_excess` times those expected.
    """
    row_count = len(predictors[0])
    row_indices = np.arange(row_count)
    group_ids, expected_tie_counts = _estimate_chance_ties([*predictors, *other_columns])
    first_indices = np.unique(group_ids, return_index=True)[1][group_ids]
    order = np.argsort(expected_tie_counts, kind="stable")
    repeat_mask = (first_indices != row_indices)[order]
    observed_totals = np.cumsum(repeat_mask)
    expected_totals = np.cumsum(expected_tie_counts[order]) / 2 + 1e-300
    # The Poisson log-likelihood ratio.
    log_likelihood_ratios = (
        observed_totals * (np.log(np.maximum(observed_totals, 1)) - np.log(expected_totals))
        - observed_totals
        + expected_totals
    )
    excess_ranks = np.flatnonzero(
        repeat_mask
        & (observed_totals >= min_excess * expected_totals)
        & (log_likelihood_ratios >= _MIN_LOG_LIKELIHOOD_RATIO)
    )
    if not len(excess_ranks):
        return row_indices
    # Where duplication is widespread, even a tie that chance could explain is more likely a duplicate.
    is_widespread = observed_totals[excess_ranks[-1]] >= max(10, 0.3 * excess_ranks[-1])
    return np.where(
        expected_tie_counts <= max(expected_tie_counts[order[excess_ranks[-1]]], float(is_widespread)),
        first_indices,
        row_indices,
    )


def _estimate_chance_ties(columns: Sequence[np.ndarray]) -> tuple[IntArray, FloatArray]:
    """Number the groups of identical rows, and estimate how many other rows each would match by chance.

    The chain rule is applied to the coarsest column first, so that correlated signs are not counted as separate
    evidence. As the number of matching rows falls, a column's conditional probability shrinks to its value's marginal
    frequency. The chain excludes a row's own ties, so for the commonest rows the estimate under independence is higher,
    and the higher, more conservative estimate is used.
    """
    row_count = len(columns[0])
    encoded_columns = [(np.unique(column, return_inverse=True)[1], column != column) for column in columns]
    encoded_columns.sort(key=lambda pair: pair[0].max())
    group_ids = np.zeros(row_count, dtype=np.int64)
    match_counts = [np.full(row_count, row_count)]
    for codes, _ in encoded_columns:
        group_ids = np.unique(group_ids * row_count + codes, return_inverse=True)[1]
        match_counts.append(_count_rows_with_same_code(group_ids))
    chain_probability = np.ones(row_count)
    independent_probability = np.ones(row_count)
    tie_counts = match_counts[-1]
    for (codes, missing_mask), counts_before, counts_after in zip(
        encoded_columns, match_counts, match_counts[1:], strict=False
    ):
        frequency = _count_rows_with_same_code(codes) / row_count
        # Extreme values cluster in very ill patients, so a rare value is little more evidence than a typical one.
        frequency = np.where(missing_mask, 1.0, np.maximum(frequency, frequency.mean() / 2))
        independent_probability *= frequency
        chain_probability *= (counts_after - tie_counts + _PRIOR_ROW_COUNT * frequency) / (
            counts_before - tie_counts + _PRIOR_ROW_COUNT
        )
    return group_ids, (row_count - 1) * np.maximum(chain_probability, independent_probability)


def merge_groupings(first_ids: IntArray, second_ids: IntArray) -> IntArray:
    """Number groups from 0 in order of appearance, merging rows that share an id in either grouping."""
    group_ids = np.arange(len(first_ids))
    while True:
        previous_ids = group_ids
        for grouping in (first_ids, second_ids):
            lowest_ids = np.full(grouping.max() + 1, len(group_ids))
            np.minimum.at(lowest_ids, grouping, group_ids)
            group_ids = lowest_ids[grouping]
        group_ids = group_ids[group_ids]
        if np.array_equal(group_ids, previous_ids):
            return np.unique(group_ids, return_inverse=True)[1]


def _count_rows_with_same_code(codes: IntArray) -> IntArray:
    return np.bincount(codes)[codes]
