from dataclasses import replace

import numpy as np
import polars as pl
import pytest
from sklearn.metrics import roc_auc_score

from gibleed.analysis.subgroups import build_site_folds, compute_subgroup_metrics, evaluate_by_site
from gibleed.evaluation.estimate import make_not_estimable
from gibleed.evaluation.inputs import CONSTANT_RISK_REASON
from support.analysis import MARKUP_SITE_NAMES, build_split, read_predictions
from support.cohorts import make_cohort_frame


def test_compute_subgroup_metrics_has_no_auroc_for_constant_risk(loaded_cohort):
    cohort = loaded_cohort.cohort
    risks = np.where(cohort.group_labels["site"] == "A", 0.3, np.linspace(0.1, 0.9, 200))

    results = compute_subgroup_metrics([build_split(cohort, risks)], ["transfusion"])

    aurocs = {result.level: result.metrics["auroc"] for result in results if result.variable == "site"}
    assert aurocs["A"] == make_not_estimable(CONSTANT_RISK_REASON)
    assert aurocs["B"].estimate is not None


def build_site_split(loaded_cohort, event_counts):
    """Return a split of four sites of 50 patients, with `event_counts` transfusions."""
    observed = (np.arange(50) < np.array(event_counts)[:, None]).ravel().astype(float)
    sites = np.repeat(list("ABCD"), 50)
    cohort = replace(loaded_cohort.cohort, outcomes={"transfusion": observed}, group_labels={"site": sites})
    return build_split(cohort, np.random.default_rng(0).uniform(0.1, 0.9, 200))


@pytest.mark.parametrize(
    ("event_counts", "expected"),
    [
        ([25, 21, 9, 6], [25, 21, 9, 6]),
        ([25, 21, 9, 2], [25, 21, None, None]),
        ([25, 21, 3, 3], [25, 21, None, None]),
        ([25, 21, 1, 1], [25, None, None, None]),
        ([25, 21, 0, 2], [25, None, None, None]),
        ([25, 21, 9, 48], [25, 21, None, None]),
        ([0, 0, 0, 3], [None, None, None, None]),
    ],
)
def test_compute_subgroup_metrics_leaves_no_small_count_to_subtraction(loaded_cohort, event_counts, expected):
    results = compute_subgroup_metrics([build_site_split(loaded_cohort, event_counts)], ["transfusion"])

    assert [result.metrics.event_count for result in results] == expected


def test_evaluate_by_site_leaves_no_small_count_to_subtraction(loaded_cohort):
    split = build_site_split(loaded_cohort, [25, 21, 0, 2])

    metrics = evaluate_by_site(split.cohort, split.columns, ["transfusion"])["transfusion"]

    assert [site.event_count for site in (*metrics.large_sites.values(), metrics.small_sites)] == [25, None, None]
    assert metrics.large_sites["B"]["sensitivity"].estimate is None
    assert metrics.large_sites["B"]["auroc"].estimate is not None


def test_compute_subgroup_metrics_matches_predictions_file(training_run):
    rows = read_predictions(training_run, "holdout")
    rows = rows.filter(make_cohort_frame(1200)["Year"].gather(rows["row"] - 1) == 2022)

    (metrics,) = (
        result.metrics
        for result in training_run.analysis.subgroups
        if (result.outcome, result.split, result.variable, result.level) == ("transfusion", "holdout", "period", "2022")
    )

    expected_ratio = rows["transfusion"].sum() / rows["transfusion_risk"].sum()
    assert metrics["observed_expected"].estimate == pytest.approx(expected_ratio)


@pytest.mark.parametrize("max_fold_count", [2, 3, 10])
def test_build_site_folds_separates_sites_and_patients(loaded_cohort, max_fold_count):
    sites = np.array(list("ABCDEFG"))[np.arange(200) % 7]
    cohort = replace(loaded_cohort.cohort, group_labels={"site": sites}, patient_ids=np.arange(200) % 190)

    folds = build_site_folds(cohort, np.arange(195), "transfusion", max_fold_count)

    assert len(folds) == min(max_fold_count, 7)
    assert sorted(np.concatenate([test_indices for _, test_indices in folds])) == list(range(195))
    for train_indices, test_indices in folds:
        assert train_indices.max() < 195
        assert not set(sites[train_indices]) & set(sites[test_indices])
        assert not set(cohort.patient_ids[train_indices]) & set(cohort.patient_ids[test_indices])


def test_site_cross_validation_reports_large_sites_and_pools_small_ones(edge_case_run):
    site = MARKUP_SITE_NAMES[2]
    rows = pl.read_csv(edge_case_run.output_directory / "site_predictions.csv").filter(site=site)

    result = edge_case_run.analysis.sites

    metrics = result.outcomes["transfusion"]
    assert result.design.refit_count == 2
    assert set(metrics.large_sites) == set(MARKUP_SITE_NAMES)
    expected_auroc = roc_auc_score(rows["transfusion"], rows["transfusion_risk"])
    assert metrics.large_sites[site]["auroc"].estimate == pytest.approx(expected_auroc)
    assert (metrics.small_site_count, metrics.small_sites.event_count) == (1, 0)
    assert metrics.small_sites["auroc"] == make_not_estimable("no patient had the outcome")
