"""Descriptive statistics for a table of patient characteristics: summaries, group comparisons and correlations."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import combinations, combinations_with_replacement
from math import isnan, sqrt

import numpy as np
from numpy.typing import ArrayLike

from gibleed.disclosure import is_reportable
from gibleed.evaluation import hypothesis_tests
from gibleed.utils.typing import FloatArray, IntArray

_ONE_GROUP_REASON = "fewer than two groups have values"
_ONE_VALUE_REASON = "every patient has the same value"


@dataclass(frozen=True)
class GroupComparison:
    """A two-sided test that treats rows as independent, and the largest standardised difference of any two groups.

    `reason` says why the test, or otherwise the difference, is None.
    """

    test: str | None = None
    p_value: float | None = None
    standardised_difference: float | None = None
    reason: str | None = None


@dataclass(frozen=True)
class NumberSummary:
    """The counts of known and missing values of a numeric variable, and summaries of the known values."""

    known: int
    missing: int
    mean: float | None = None
    sd: float | None = None
    median: float | None = None
    lower_quartile: float | None = None
    upper_quartile: float | None = None


@dataclass(frozen=True)
class NumberDescription:
    """A numeric variable by group. The test matches the median and quartiles if `skewed`, else the mean and SD."""

    skewed: bool
    overall: NumberSummary
    groups: dict[str, NumberSummary]
    comparison: GroupComparison


@dataclass(frozen=True)
class CorrelationMatrix:
    """Correlations, and the number of rows behind each, as square tables in the order of the columns.

    A correlation is None if too few patients have both values, or if either column is constant.
    """

    values: list[list[float | None]]
    row_counts: list[list[int]]


def describe_number(groups: Mapping[str, ArrayLike], *, skewed: bool | None = None) -> NumberDescription:
    """Summarise and compare a numeric variable, from each group's values, with NaN for missing.

    Unless `skewed` is given, the variable is skewed if its skewness over all groups is beyond ±1. It is then compared
    by the Mann-Whitney or Kruskal-Wallis test, and otherwise by Welch's t test or analysis of variance. For two groups
    (Austin 2009)::

        standardised difference = |mean1 - mean2| / sqrt((variance1 + variance2) / 2)
    """
    arrays = {name: np.asarray(values, dtype=float) for name, values in groups.items()}
    samples = {name: np.sort(values.compress(np.isfinite(values))) for name, values in arrays.items()}
    all_values = np.sort(np.concatenate([np.empty(0), *samples.values()]))
    overall = _summarize_numbers(all_values, sum(map(len, arrays.values())))
    if skewed is None:
        skewed = _is_skewed(all_values)
    summaries = {name: _summarize_numbers(sample, len(arrays[name])) for name, sample in samples.items()}
    comparison = _compare_numbers([sample for sample in samples.values() if len(sample)], skewed)
    return NumberDescription(skewed, overall, summaries, comparison)


def compare_counts(counts: ArrayLike) -> GroupComparison:
    """Compare a categorical variable between groups, from its `counts` of shape (n_groups, n_levels).

    The test is Pearson's chi-square, uncorrected, or Fisher's if an expected count is below 5. The standardised
    difference is Yang and Dalton's (2012). For two levels::

        standardised difference = |p1 - p2| / sqrt((p1 * (1 - p1) + p2 * (1 - p2)) / 2)
    """
    table = np.array(counts, dtype=np.int64, ndmin=2)
    table = table[table.any(axis=1)][:, table.any(axis=0)]
    if min(table.shape) < 2:
        return GroupComparison(reason=_ONE_GROUP_REASON if len(table) < 2 else _ONE_VALUE_REASON)
    if hypothesis_tests.compute_expected_table(table).min() >= 5:
        test = "chi-square"
        p_value = hypothesis_tests.compute_chi_square_p_value(table)
    elif table.shape == (2, 2):
        test = "Fisher's exact"
        p_value = hypothesis_tests.compute_fisher_p_value(table)
    else:
        test = "Fisher's (simulated)"
        p_value = hypothesis_tests.simulate_fisher_p_value(table)
    proportions = table / table.sum(axis=1, keepdims=True)
    distance = max(_compute_mahalanobis_distance(*pair) for pair in combinations(proportions, 2))
    if distance == np.inf:
        return GroupComparison(test, p_value, reason="two groups have no level in common")
    return GroupComparison(test, p_value, distance)


def compute_sorted_quantiles(sorted_values: FloatArray, probabilities: Sequence[float]) -> list[float]:
    """Compute `np.quantile` of `sorted_values`, without its overhead."""
    quantiles = []
    for probability in probabilities:
        index, fraction = divmod(probability * (len(sorted_values) - 1), 1)
        low = float(sorted_values[int(index)])
        quantiles.append(low + fraction * (float(sorted_values[int(index) + 1]) - low) if fraction else low)
    return quantiles


def compute_correlations(columns: ArrayLike, patient_ids: IntArray | None = None) -> CorrelationMatrix:
    """Compute Spearman's correlation, that of the mid-ranks, for each pair of columns.

    `columns` has shape (n_rows, n_columns), with NaN for missing. Each pair is ranked on the rows where both values are
    known, as by R's cor(use = "pairwise.complete.obs").
    """
    data = np.ascontiguousarray(np.asarray(columns, dtype=float).T)
    known_mask = np.isfinite(data)
    dense_ranks = [np.unique(column, return_inverse=True)[1] for column in data]
    values = np.full((len(data), len(data)), np.nan)
    row_counts = np.zeros(values.shape, dtype=np.int64)
    # Columns with the same missing rows are ranked together.
    column_groups: dict[bytes, list[int]] = {}
    for column_index, column_mask in enumerate(known_mask):
        column_groups.setdefault(column_mask.tobytes(), []).append(column_index)
    for first, second in combinations_with_replacement(column_groups.values(), 2):
        row_indices = np.flatnonzero(known_mask[first[0]] & known_mask[second[0]])
        cells = np.ix_(first, second)
        row_counts[cells] = row_counts.T[cells] = len(row_indices)
        if is_reportable(row_indices if patient_ids is None else patient_ids[row_indices]):
            first_ranks, second_ranks = (
                np.array([_center_midranks(dense_ranks[index][row_indices]) for index in indices])
                for indices in (first, second)
            )
            scales = np.sqrt(np.vecdot(first_ranks, first_ranks)[:, None] * np.vecdot(second_ranks, second_ranks))
            values[cells] = values.T[cells] = first_ranks @ second_ranks.T / np.where(scales, scales, np.nan)
    return CorrelationMatrix(
        [[None if isnan(value) else value for value in row] for row in values.tolist()], row_counts.tolist()
    )


def _center_midranks(dense_ranks: IntArray) -> FloatArray:
    """Compute mid-ranks minus their mean by counting, which avoids a sort for every pair of columns."""
    counts = np.bincount(dense_ranks)
    return (counts.cumsum() - (counts + len(dense_ranks)) / 2)[dense_ranks]


def _is_skewed(sorted_values: FloatArray) -> bool:
    if len(sorted_values) < 3 or sorted_values[0] == sorted_values[-1]:
        return False
    scores = (sorted_values - sorted_values.mean()) / sorted_values.std()
    return bool(abs((scores * scores * scores).mean()) > 1)


def _summarize_numbers(sorted_values: FloatArray, row_count: int) -> NumberSummary:
    known_count = len(sorted_values)
    if known_count == 0:
        return NumberSummary(0, row_count)
    mean, variance = _compute_moments(sorted_values)
    quartiles = compute_sorted_quantiles(sorted_values, (0.5, 0.25, 0.75))
    return NumberSummary(
        known_count, row_count - known_count, mean, sqrt(variance) if known_count > 1 else None, *quartiles
    )


def _compute_moments(values: FloatArray) -> tuple[float, float]:
    """Return the mean and the sample variance, which is 0 for a single value."""
    mean = float(values.sum()) / len(values)
    return mean, float(np.square(values - mean).sum()) / max(len(values) - 1, 1)


def _compare_numbers(samples: list[FloatArray], skewed: bool) -> GroupComparison:
    """Compare `samples`, each of which is sorted and not empty."""
    if len(samples) < 2:
        return GroupComparison(reason=_ONE_GROUP_REASON)
    if min(sample[0] for sample in samples) == max(sample[-1] for sample in samples):
        return GroupComparison(reason=_ONE_VALUE_REASON)
    has_two_groups = len(samples) == 2
    constant_group_count = sum(sample[0] == sample[-1] for sample in samples)
    moments = [_compute_moments(sample) for sample in samples]
    difference = None
    reason = None
    if min(map(len, samples)) < 2:
        reason = "a group has only one value"
    elif constant_group_count > 1:
        reason = "the values do not vary within groups"
    else:
        difference = max(
            abs(mean - other_mean) / sqrt((variance + other_variance) / 2)
            for (mean, variance), (other_mean, other_variance) in combinations(moments, 2)
        )

    if skewed and has_two_groups:
        test = "Mann-Whitney"
        p_value = hypothesis_tests.compute_mann_whitney_p_value(*samples)
    elif skewed:
        test = "Kruskal-Wallis"
        p_value = hypothesis_tests.compute_kruskal_wallis_p_value(samples)
    elif reason or (constant_group_count and not has_two_groups):
        return GroupComparison(None, None, difference, reason or "the values do not vary within a group")
    else:
        test = "Welch's t" if has_two_groups else "Welch's ANOVA"
        means, variances = np.array(moments).T
        p_value = hypothesis_tests.compute_welch_p_value(means, variances, np.array(list(map(len, samples))))
    return GroupComparison(test, p_value, difference, reason)


def _compute_mahalanobis_distance(first: FloatArray, second: FloatArray) -> float:
    """Compute the distance between two vectors of proportions, under the mean of their multinomial covariances.

    That covariance is the mixture's minus a term of rank one, so no matrix needs to be inverted.
    """
    if not (first * second).any():
        return np.inf
    level_mask = first + second > 0
    mixture_distance = (np.square(first - second)[level_mask] / ((first + second)[level_mask] / 2)).sum()
    return float(np.sqrt(mixture_distance / (1 - mixture_distance / 4)))
