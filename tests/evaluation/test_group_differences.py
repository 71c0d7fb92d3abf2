"""Differences between groups, against statsmodels and a bootstrap of patients, and their coverage."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit
from scipy.stats import mannwhitneyu
from statsmodels.stats.multitest import multipletests

from gibleed.evaluation.estimate import Estimate
from gibleed.evaluation.group_differences import (
    GROUP_METRICS,
    adjust_p_values,
    compute_group_differences,
    compute_p_value,
)
from support.evaluation import build_evaluator


def simulate_visits(seed, patient_count=600, visit_count=3):
    """Return rows whose visits are correlated, and are assigned to two equivalent groups one by one."""
    generator = np.random.default_rng(seed)
    patient_ids = np.repeat(np.arange(patient_count), visit_count)
    log_odds = generator.normal(-1, 1.2, patient_count)[patient_ids] + generator.normal(0, 0.3, len(patient_ids))
    observed = (generator.logistic(size=patient_count)[patient_ids] < log_odds).astype(float)
    return observed, expit(log_odds), patient_ids, generator.random(len(patient_ids)) < 0.4


def compute_differences(observed, risk, patient_ids, group_mask):
    groups = [
        build_evaluator(observed[mask], risk[mask], person=patient_ids[mask]) for mask in (group_mask, ~group_mask)
    ]
    return {metric: statistic.estimate for metric, statistic in compute_group_differences(*groups).items()}


@pytest.mark.parametrize("metric", ["calibration_intercept", "calibration_slope"])
def test_calibration_difference_matches_cluster_robust_interaction(metric):
    observed, risk, patient_ids, group_mask = simulate_visits(0)
    log_odds = logit(risk)
    design = np.column_stack([np.ones(len(risk)), group_mask, log_odds, group_mask * log_odds])
    options = {"exog": design} if metric == "calibration_slope" else {"exog": design[:, :2], "offset": log_odds}
    fit = sm.GLM(observed, family=sm.families.Binomial(), **options).fit(
        cov_type="cluster", cov_kwds={"groups": patient_ids}
    )

    difference = compute_differences(observed, risk, patient_ids, group_mask)[metric]

    assert difference.estimate == pytest.approx(fit.params[-1], abs=1e-6)
    assert difference.high - difference.low == pytest.approx(2 * 1.96 * fit.bse[-1], rel=0.01)


def test_auroc_difference_matches_bootstrap_of_patients():
    observed, risk, patient_ids, group_mask = simulate_visits(1)

    def subtract_aurocs(row_indices):
        aurocs = []
        for indices in (row_indices[group_mask[row_indices]], row_indices[~group_mask[row_indices]]):
            cases, controls = (risk[indices][observed[indices] == value] for value in (1, 0))
            aurocs.append(mannwhitneyu(cases, controls).statistic / len(cases) / len(controls))
        return aurocs[0] - aurocs[1]

    rows_by_patient = np.arange(len(risk)).reshape(600, 3)
    draws = np.random.default_rng(0).integers(600, size=(400, 600))
    standard_error = np.std([subtract_aurocs(rows_by_patient[draw].ravel()) for draw in draws])

    difference = compute_differences(observed, risk, patient_ids, group_mask)["auroc"]

    assert difference.estimate == pytest.approx(subtract_aurocs(np.arange(len(risk))))
    assert difference.high - difference.low == pytest.approx(2 * 1.96 * standard_error, rel=0.1)


@pytest.mark.parametrize(("patient_count", "visit_count"), [(120, 1), (200, 3)])
def test_intervals_cover_zero_if_groups_are_equivalent(patient_count, visit_count):
    results = [compute_differences(*simulate_visits(seed, patient_count, visit_count)) for seed in range(400)]

    for metric in GROUP_METRICS:
        assert 0.92 <= np.mean([result[metric].low <= 0 <= result[metric].high for result in results]) <= 0.98


def test_difference_is_not_estimable_for_constant_risk():
    observed, risk, patient_ids, group_mask = simulate_visits(2)

    differences = compute_differences(observed, np.where(group_mask, risk, 0.3), patient_ids, group_mask)

    assert differences["auroc"].estimate is None
    assert compute_p_value(differences["auroc"]) is None


@pytest.mark.parametrize("difference", [Estimate(0.1, 0.0, 0.3), Estimate(-0.1, -0.15, 0.0)])
def test_compute_p_value_is_five_percent_if_a_limit_is_zero(difference):
    assert compute_p_value(difference) == pytest.approx(0.05)


def test_adjust_p_values_matches_statsmodels():
    p_values = [0.04, 0.001, 0.5, 0.012, 0.012, 0.9]

    assert adjust_p_values(p_values) == pytest.approx(multipletests(p_values, method="holm")[1])
    assert adjust_p_values([]) == []
