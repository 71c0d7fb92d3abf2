"""Differences between subgroups: which are compared, and which reach the summary."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
from scipy.special import expit
from sklearn.metrics import roc_auc_score
from statsmodels.stats.multitest import multipletests

from gibleed.analysis.subgroup_differences import select_notable_differences
from gibleed.analysis.subgroups import compare_subgroups, compute_subgroup_metrics
from gibleed.analysis.validation import ValidationResult
from gibleed.report.sections.subgroup_differences import describe_notable_differences
from support.analysis import build_split, read_predictions

ROW_COUNT = 2000


def simulate_validation(loaded_cohort, seed, noise_std=0.0):
    """Return a validation with four grouping variables. The model's risks for women have noise of `noise_std`."""
    generator = np.random.default_rng(seed)
    log_odds = generator.normal(-1.5, 1.5, ROW_COUNT)
    levels = {"sex": ["female", "male", "male"], "site": [*"ABCD", "unknown"], "period": [*"123"], "ward": [*"XYZ"]}
    labels = {name: generator.choice(choices, ROW_COUNT) for name, choices in levels.items()}
    cohort = replace(
        loaded_cohort.cohort.take(np.zeros(ROW_COUNT, dtype=int)),
        outcomes={"transfusion": (generator.random(ROW_COUNT) < expit(log_odds)).astype(float)},
        patient_ids=np.arange(ROW_COUNT),
        group_labels=labels,
    )
    split = build_split(
        cohort, expit(log_odds + (labels["sex"] == "female") * generator.normal(0, noise_std, ROW_COUNT))
    )
    counts = {"transfusion": {"holdout": {"clinical": SimpleNamespace(row_count=ROW_COUNT)}}}
    return ValidationResult(loaded_cohort.study, (split,), counts, {}, {}, {})


def list_differences(validation):
    return compare_subgroups(compute_subgroup_metrics(validation.splits, validation.outcomes), validation)


def test_compare_subgroups_finds_planted_difference_and_summary_states_it(loaded_cohort):
    validation = simulate_validation(loaded_cohort, 0, noise_std=2)
    results = list_differences(validation)

    (notable,) = select_notable_differences(results, "transfusion")

    assert (notable.variable, notable.level, notable.reference, notable.metric) == ("sex", "female", "male", "auroc")
    assert notable.is_significant and notable.difference.high < 0
    assert "unknown" not in {result.level for result in results}
    text = describe_notable_differences(SimpleNamespace(subgroup_differences=results, validation=validation))
    assert "{:.2f} in women and {:.2f} in men".format(*notable.values) in text


def test_compare_subgroups_seldom_finds_significant_difference_if_there_is_none(loaded_cohort):
    runs = [list_differences(simulate_validation(loaded_cohort, seed)) for seed in range(40)]

    assert sum(any(result.is_nominally_significant for result in results) for results in runs) > 15
    assert sum(any(result.is_significant for result in results) for results in runs) <= 4


def test_select_notable_differences_keeps_unadjusted_result_only_for_sex_and_primary_outcome(loaded_cohort):
    results = [
        replace(result, p_value=0.01, adjusted_p_value=0.2)
        for result in list_differences(simulate_validation(loaded_cohort, 1))
    ]

    assert [result.variable for result in select_notable_differences(results, "transfusion")] == ["sex"]
    assert select_notable_differences(results, "death") == []


def test_subgroup_differences_in_metrics_can_be_recomputed(training_run):
    differences = training_run.metrics["subgroup_differences"]["transfusion"]["holdout"]
    rows = read_predictions(training_run, "holdout")
    periods = training_run.analysis.validation.primary_split.cohort.group_labels["period"]
    aurocs = {
        period: roc_auc_score(*rows.filter(periods == period).select("transfusion", "transfusion_risk"))
        for period in set(periods)
    }

    reference = differences["period"]["reference"]
    for level, metrics in differences["period"]["levels"].items():
        assert metrics["auroc"]["estimate"] == pytest.approx(aurocs[level] - aurocs[reference], abs=1e-4)
    tests = [
        test for variable in differences.values() for level in variable["levels"].values() for test in level.values()
    ]
    expected = multipletests([test["p_value"] for test in tests], method="holm")[1]
    assert [test["adjusted_p_value"] for test in tests] == pytest.approx(expected)
