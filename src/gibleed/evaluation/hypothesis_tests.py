"""Two-sided P values of the tests in a table of characteristics. `scipy.stats` takes a second to import.

Each sample is sorted, and the samples together have at least two distinct values.
"""

from collections.abc import Sequence
from math import comb, sqrt

import numpy as np
from scipy.special import chdtrc, fdtrc, gammaln, ndtr, stdtr

from gibleed.evaluation.inputs import find_run_boundaries
from gibleed.utils.typing import FloatArray, IntArray

_MAX_EXACT_SAMPLE_SIZE = 8
_SIMULATED_TABLE_COUNT = 9999
# Tables whose log-probabilities differ by less than this are equally probable.
_LOG_PROBABILITY_TOLERANCE = 1e-7


def compute_mann_whitney_p_value(first: FloatArray, second: FloatArray) -> float:
    """Use the exact distribution of U for a small sample without ties, and otherwise the corrected normal one."""
    (rank_sum, _), tie_factor = _compute_rank_sums([first, second])
    pair_count = len(first) * len(second)
    statistic = rank_sum - len(first) * (len(first) + 1) / 2
    statistic = min(statistic, pair_count - statistic)
    small_size, large_size = sorted((len(first), len(second)))
    if tie_factor < 1 or small_size > _MAX_EXACT_SAMPLE_SIZE:
        std = sqrt(pair_count * (small_size + large_size + 1) * tie_factor / 12)
        return min(2 * float(ndtr((statistic + 0.5 - pair_count / 2) / std)), 1.0)
    # The numbers of orderings with each U are the coefficients of the product of (1 - q^(n + i)) / (1 - q^i).
    ordering_counts = np.zeros(round(statistic) + 1)
    ordering_counts[0] = 1
    for step in range(1, small_size + 1):
        ordering_counts[large_size + step :] -= ordering_counts[: -large_size - step]
        for start in range(step):
            ordering_counts[start::step] = ordering_counts[start::step].cumsum()
    return min(2 * float(ordering_counts.sum()) / comb(small_size + large_size, small_size), 1.0)


def compute_kruskal_wallis_p_value(samples: Sequence[FloatArray]) -> float:
    """Use the chi-square distribution of H, corrected for ties."""
    rank_sums, tie_factor = _compute_rank_sums(samples)
    sizes = np.array([len(sample) for sample in samples])
    total_size = int(sizes.sum())
    sum_of_squares = (np.square(rank_sums - sizes * (total_size + 1) / 2) / sizes).sum()
    return float(chdtrc(len(samples) - 1, 12 * sum_of_squares / (total_size * (total_size + 1) * tie_factor)))


def compute_welch_p_value(means: FloatArray, variances: FloatArray, sizes: IntArray) -> float:
    """Use Welch's t test for two groups, of which one may be constant, and Welch's (1951) ANOVA for more."""
    squared_errors = variances / sizes
    group_count = len(means)
    if group_count == 2:
        degrees_of_freedom = 1 / (np.square(squared_errors / squared_errors.sum()) / (sizes - 1)).sum()
        return 2 * float(stdtr(degrees_of_freedom, -abs(means[0] - means[1]) / sqrt(squared_errors.sum())))
    weights = 1 / squared_errors
    mean_square = weights @ np.square(means - weights @ means / weights.sum()) / (group_count - 1)
    correction = (np.square(1 - weights / weights.sum()) / (sizes - 1)).sum() / (group_count**2 - 1)
    return float(fdtrc(group_count - 1, 1 / (3 * correction), mean_square / (1 + 2 * (group_count - 2) * correction)))


def compute_expected_table(table: IntArray) -> FloatArray:
    """Compute the counts that independence of the rows and columns would give."""
    return np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()


def compute_chi_square_p_value(table: IntArray) -> float:
    """Use Pearson's statistic, without a continuity correction."""
    expected = compute_expected_table(table)
    return float(chdtrc((table.shape[0] - 1) * (table.shape[1] - 1), (np.square(table - expected) / expected).sum()))


def compute_fisher_p_value(table: IntArray) -> float:
    """Sum the probabilities of the 2-by-2 tables with the same margins that are no more probable than `table`."""
    shifts = np.arange(-table.diagonal().min(), min(table[0, 1], table[1, 0]) + 1)
    tables = table.ravel() + shifts[:, None] * np.array([1, -1, -1, 1])
    log_probabilities = -gammaln(tables + 1).sum(axis=1)
    extreme_mask = log_probabilities <= log_probabilities[shifts == 0] + _LOG_PROBABILITY_TOLERANCE
    weights = np.exp(log_probabilities - log_probabilities.max())
    return float(weights[extreme_mask].sum() / weights.sum())


def simulate_fisher_p_value(table: IntArray) -> float:
    """Return the proportion of 10,000 tables with the same margins, `table` included, that are no more probable.

    The seed is fixed so that a table always has the same P value.
    """
    generator = np.random.default_rng(0)
    log_factorials = gammaln(np.arange(table.sum() + 1) + 1)
    # With fixed margins, the sum of the cells' log-factorials is -log(probability) plus a constant.
    statistics = np.zeros(_SIMULATED_TABLE_COUNT)
    row_remainders = np.repeat(table.sum(axis=1)[:, None], _SIMULATED_TABLE_COUNT, axis=1)
    # Each cell is hypergeometric, given those before it. The last column, the largest, takes what remains of each row.
    for column_total in np.sort(table.sum(axis=0))[:-1]:
        column_remainder = np.full(_SIMULATED_TABLE_COUNT, column_total)
        later_total = row_remainders.sum(axis=0)
        for row_index, row_remainder in enumerate(row_remainders):
            later_total -= row_remainder
            is_last = row_index == len(table) - 1
            cells = (
                column_remainder.copy()
                if is_last
                else generator.hypergeometric(row_remainder, later_total, column_remainder)
            )
            statistics += log_factorials[cells]
            row_remainder -= cells
            column_remainder -= cells
    statistics += log_factorials[row_remainders].sum(axis=0)
    extreme_count = np.count_nonzero(statistics >= log_factorials[table].sum() - _LOG_PROBABILITY_TOLERANCE)
    return float(1 + extreme_count) / (1 + _SIMULATED_TABLE_COUNT)


def _compute_rank_sums(samples: Sequence[FloatArray]) -> tuple[FloatArray, float]:
    """Return each sample's sum of mid-ranks, and the factor by which ties reduce the variance of the ranks."""
    values = np.sort(np.concatenate(samples))
    start_indices = find_run_boundaries(values)
    tie_sizes = np.diff(start_indices).astype(float)
    midranks = start_indices[:-1] + (tie_sizes + 1) / 2
    levels = values[start_indices[:-1]]
    rank_sums = np.array([midranks[levels.searchsorted(sample)].sum() for sample in samples])
    return rank_sums, 1 - float((tie_sizes**3 - tie_sizes).sum()) / (len(values) ** 3 - len(values))
