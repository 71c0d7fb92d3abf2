import json
from dataclasses import asdict

import numpy as np
import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from scipy import stats

from gibleed.evaluation.descriptive import compare_counts, compute_correlations, describe_number
from gibleed.evaluation.stability import compute_prediction_instability

pytestmark = pytest.mark.filterwarnings("error")
MISSING = np.nan


def test_describe_number_excludes_missing_values_from_denominators():
    description = describe_number({"a": [1, 2, 3, MISSING], "b": [3, 5, 7]})
    assert list(asdict(description.groups["a"]).values()) == [3, 1, 2, 1, 2, 1.5, 2.5]
    assert description.comparison.standardised_difference == pytest.approx(3 / np.sqrt(2.5))


def test_compare_counts_difference_matches_formula_for_two_levels():
    expected = 0.25 / np.sqrt((0.25 * 0.75 + 0.25) / 2)
    assert compare_counts([[1, 3], [2, 2]]).standardised_difference == pytest.approx(expected)


def test_compare_counts_difference_matches_mahalanobis_distance():
    a = np.array([0.2, 0.3, 0.4])
    b = np.array([0.5, 0.1, 0.2])
    covariance = (np.diag(a + b) - np.outer(a, a) - np.outer(b, b)) / 2
    comparison = compare_counts([[2, 3, 4, 1], [5, 1, 2, 2]])
    assert comparison.standardised_difference**2 == pytest.approx((a - b) @ np.linalg.solve(covariance, a - b))


def test_describe_number_chooses_test_by_skewness():
    a, b = np.random.default_rng(1).normal(size=(2, 200))
    assert describe_number({"a": a, "b": b}).comparison.test == "Welch's t"
    assert describe_number({"a": np.exp(a), "b": np.exp(b)}).comparison.test == "Mann-Whitney"


@given(st.lists(st.lists(st.sampled_from([0, 1, 1, 0.1, 50, MISSING]), max_size=6), max_size=3))
def test_descriptions_give_finite_numbers_or_reason(samples):
    groups = {str(index): sample for index, sample in enumerate(samples)}
    descriptions = [describe_number(groups, skewed=skewed) for skewed in (True, False)]
    counts = [[sample.count(level) for level in (0, 1, 0.1, 50)] for sample in samples]
    json.dumps([asdict(result) for result in (*descriptions, compare_counts(counts))], allow_nan=False)
    for comparison in (*(description.comparison for description in descriptions), compare_counts(counts)):
        assert bool(comparison.reason) == (None in (comparison.p_value, comparison.standardised_difference))


def test_correlations_match_pandas_with_missing_values():
    generator = np.random.default_rng(1)
    data = generator.normal(size=(80, 5)).cumsum(axis=1).round()
    data[generator.random(data.shape) < 0.2] = MISSING
    data[:, 3] = 7
    data[:, 4] = MISSING
    correlations = compute_correlations(data)
    np.testing.assert_allclose(np.array(correlations.values, dtype=float), pd.DataFrame(data).corr("spearman"))
    assert (correlations.values[0][3], correlations.row_counts[0][4]) == (None, 0)


def test_prediction_instability_matches_worked_example():
    risk = np.array([0.15, 0.5, 0.8])
    result = compute_prediction_instability(risk, [risk - 0.1, risk + 0.1], threshold=0.2)
    assert result.mean_absolute_change.estimate == pytest.approx(0.1)
    assert result.decisions_changed.estimate == pytest.approx(1 / 6)
    stable_result = compute_prediction_instability(risk, [risk, risk], threshold=0.2)
    assert stable_result.range_width.estimate == 0
    assert stable_result.band.low == stable_result.band.high
    assert (
        compute_prediction_instability(risk, [risk], threshold=0.2).range_width.reason
        == "there are fewer than two refits"
    )


def test_compare_counts_detects_difference_in_large_sparse_table():
    comparison = compare_counts([[7] * 350 + [1] * 350, [1] * 350 + [7] * 350])
    assert (comparison.test, comparison.p_value) == ("Fisher's (simulated)", 0.0001)


@pytest.mark.parametrize("digits", [0, 8])
@pytest.mark.parametrize("sizes", [(2, 3), (5, 9), (8, 400), (9, 9), (60, 300), (4, 30, 7), (50, 20, 80, 10)])
def test_describe_number_matches_scipy(sizes, digits):
    generator = np.random.default_rng(1)
    samples = [generator.normal(index, 2 + index, size).round(digits) for index, size in enumerate(sizes)]
    groups = dict(zip("abcd", samples, strict=False))
    rank_test = stats.mannwhitneyu if len(sizes) == 2 else stats.kruskal
    for skewed, expected in ((True, rank_test(*samples)), (False, stats.f_oneway(*samples, equal_var=False))):
        description = describe_number(groups, skewed=skewed)
        assert description.comparison.p_value == pytest.approx(expected.pvalue, rel=1e-9, abs=0)
    summary = description.overall
    assert [summary.lower_quartile, summary.median, summary.upper_quartile] == pytest.approx(
        np.quantile(np.concatenate(samples), [0.25, 0.5, 0.75])
    )


@pytest.mark.parametrize("table", [[[3, 3], [3, 3]], [[0, 7], [4, 1]], [[2, 50_000], [9, 30_000]], [[1, 4], [4, 1]]])
def test_compare_counts_matches_scipy_exact_test(table):
    assert compare_counts(table).p_value == pytest.approx(stats.fisher_exact(table).pvalue, rel=1e-7)


def test_compare_counts_matches_scipy_simulation_with_three_groups():
    table = [[6, 1, 3, 0], [2, 4, 3, 2], [9, 2, 1, 3]]
    method = stats.MonteCarloMethod(n_resamples=20_000, rng=np.random.default_rng(1))
    assert compare_counts(table).p_value == pytest.approx(stats.fisher_exact(table, method=method).pvalue, abs=0.015)
