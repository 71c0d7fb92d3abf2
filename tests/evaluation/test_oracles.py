"""Agreement with independent implementations. oracles/pin.R and oracles/pin.py generated the pinned values."""

import json
from pathlib import Path

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit
from sklearn import metrics as sk
from statsmodels.stats.proportion import proportion_confint

from gibleed.evaluation.curves import compute_decision_curve, compute_treat_all_curve
from gibleed.evaluation.descriptive import compare_counts, describe_number
from gibleed.evaluation.meta_analysis import compute_site_effects, fit_random_effects, pool_sites
from gibleed.evaluation.outcomes import outcome_metrics
from gibleed.evaluation.sample_size import compute_riley_criteria, convert_c_to_r_squared
from gibleed.evaluation.sampling_error import Z_95, PatientSample
from support.evaluation import compute_outcome_differences

ORACLES = Path(__file__).parent / "oracles"
R_RESULTS, PYTHON_RESULTS = (json.loads((ORACLES / name).read_text()) for name in ("r.json", "python.json"))
DATA = np.genfromtxt(ORACLES / "patients.csv", delimiter=",", names=True)
OBSERVED = DATA["y"]
# `score` has eight distinct values, so it tests the handling of ties.
parametrize_columns = pytest.mark.parametrize("column", ["risk", "score"])


def approximate(expected):
    return pytest.approx(expected, abs=1e-6)


def convert_to_list(estimate):
    return [estimate.estimate, estimate.low, estimate.high]


def compute_metrics(column, **options):
    return outcome_metrics(OBSERVED, DATA[column], threshold=0.23, seed=1, **options)


@parametrize_columns
def test_outcome_metrics_match_rms_and_proc(column):
    actual = compute_metrics(column)
    reference = R_RESULTS[column]
    for name in ("auroc", "brier", "calibration_slope", "ici"):
        assert actual[name].estimate == approximate(reference[name]), name
    auroc = reference["auroc"]
    margin = Z_95 * reference["auroc_error"] / (auroc * (1 - auroc))
    assert convert_to_list(actual["auroc"]) == approximate(expit(logit(auroc) + np.array([0, -margin, margin])))


def test_paired_delong_interval_matches_proc():
    difference = compute_outcome_differences(OBSERVED, DATA["risk"], DATA["score"], threshold=0.2, seed=1)["auroc"]
    assert [difference.low, difference.high] == approximate(R_RESULTS["auroc_difference"])


def test_cluster_robust_errors_match_sandwich():
    effects = compute_site_effects(OBSERVED, DATA["risk"], patient_ids=DATA["person"])
    assert effects["calibration_slope"][1] == approximate(R_RESULTS["clustered"]["slope_error"])
    intercept = compute_metrics("risk", person=DATA["person"])["calibration_intercept"]
    error = (intercept.high - intercept.estimate) / PatientSample(len(OBSERVED), DATA["person"]).critical_value
    assert error == approximate(R_RESULTS["clustered"]["intercept_error"])


@pytest.mark.parametrize("name", ["auroc", "observed_expected", "calibration_slope"])
def test_random_effects_match_metafor(name):
    actual = pool_sites(OBSERVED, DATA["risk"], DATA["site"])[name]
    reference = R_RESULTS["pooled"][name]
    assert reference["tau2"] > 0.01
    assert convert_to_list(actual.summary) == approximate(reference["summary"])
    # metafor's prediction interval takes τ² as known, so only its centre is shared.
    assert actual.new_site.estimate == approximate(reference["new_site"][0])
    assert [actual.tau2, actual.i2] == approximate([reference["tau2"], reference["i2"]])


def test_random_effects_interval_of_agreeing_sites_is_the_fixed_effect_interval():
    errors = [0.2, 0.1, 0.3, 0.15, 0.25]
    mean, metafor_low, _ = R_RESULTS["homogeneous"]["summary"]
    margin = 1.959964 / sum(error**-2 for error in errors) ** 0.5
    pooled = fit_random_effects([0.9, 1, 1.1, 0.95, 1.02], errors)
    assert convert_to_list(pooled.summary) == approximate([mean, mean - margin, mean + margin])
    assert pooled.summary.low < metafor_low
    assert [pooled.tau2, pooled.i2] == approximate([0, 0])


@parametrize_columns
def test_outcome_metrics_match_scikit_learn(column):
    actual = compute_metrics(column)
    risk = DATA[column]
    expected = {"auprc": sk.average_precision_score(OBSERVED, risk), "log_loss": sk.log_loss(OBSERVED, risk)}
    for suffix, positive_mask in (("", risk >= 0.23), ("_at_half", risk >= 0.5)):
        cells = ("true_negatives", "false_positives", "false_negatives", "true_positives")
        scores = dict(zip(cells, sk.confusion_matrix(OBSERVED, positive_mask).ravel(), strict=True)) | {
            "sensitivity": sk.recall_score(OBSERVED, positive_mask),
            "specificity": sk.recall_score(OBSERVED, positive_mask, pos_label=0),
            "ppv": sk.precision_score(OBSERVED, positive_mask),
            "npv": sk.precision_score(OBSERVED, positive_mask, pos_label=0),
            "f1": sk.f1_score(OBSERVED, positive_mask),
            "accuracy": sk.accuracy_score(OBSERVED, positive_mask),
            "accuracy_always_no": sk.accuracy_score(OBSERVED, 0 * OBSERVED),
        }
        expected |= {name + suffix: value for name, value in scores.items()}
    assert {name: actual[name].estimate for name in expected} == approximate(expected)


def test_calibration_and_wilson_interval_match_statsmodels():
    actual = compute_metrics("score")
    log_odds = logit(DATA["score"])
    slope_fit = sm.Logit(OBSERVED, sm.add_constant(log_odds)).fit(disp=False)
    assert convert_to_list(actual["calibration_slope"]) == approximate([slope_fit.params[1], *slope_fit.conf_int()[1]])
    intercept_fit = sm.GLM(OBSERVED, np.ones(len(OBSERVED)), sm.families.Binomial(), offset=log_odds).fit(tol=1e-12)
    assert actual["calibration_intercept"].estimate == approximate(intercept_fit.params[0])
    assert abs(intercept_fit.params[0] - slope_fit.params[0]) > 0.1
    wilson = proportion_confint(actual["true_positives"].estimate, OBSERVED.sum(), method="wilson")
    assert convert_to_list(actual["sensitivity"])[1:] == approximate(wilson)


@parametrize_columns
def test_net_benefit_matches_dcurves(column):
    thresholds = PYTHON_RESULTS["thresholds"]
    reference = PYTHON_RESULTS["net_benefit"]
    assert compute_decision_curve(OBSERVED, DATA[column], thresholds=thresholds).y == approximate(reference[column])
    assert compute_treat_all_curve(OBSERVED, thresholds=thresholds).y == approximate(reference["all"])
    assert compute_metrics(column)["net_benefit"].estimate == approximate(reference[column][thresholds.index(0.23)])


@pytest.mark.parametrize("case", PYTHON_RESULTS["from_r_squared"] + PYTHON_RESULTS["from_c"])
def test_riley_criteria_match_pmsampsize(case):
    actual = compute_riley_criteria(
        parameter_count=case["parameters"], prevalence=case["prevalence"], r_squared=case["r_squared"]
    )
    assert [actual.shrinkage, actual.optimism, actual.overall_risk] == case["criteria"]
    assert actual.patients_needed == case["patients"]


@pytest.mark.parametrize("case", PYTHON_RESULTS["from_c"])
def test_convert_c_to_r_squared_matches_pmsampsize_simulation(case):
    assert convert_c_to_r_squared(case["cstatistic"], case["prevalence"]) == pytest.approx(case["r_squared"], abs=0.002)


def test_group_comparisons_match_r():
    def split_column(column, by):
        return {str(label): DATA[column][by == label] for label in np.unique(by)}

    site = DATA["site"]
    rows = {
        "welch_t": describe_number(split_column("risk", OBSERVED), skewed=False),
        "mann_whitney": describe_number(split_column("score", site > 3), skewed=True),
        "welch_anova": describe_number(split_column("risk", site), skewed=False),
        "kruskal": describe_number(split_column("score", site), skewed=True),
    }
    comparisons = {name: row.comparison for name, row in rows.items()} | {
        "chi_square": compare_counts([np.bincount(y.astype(int)) for y in split_column("y", site > 3).values()]),
        "fisher": compare_counts([[1, 9], [6, 5]]),
    }
    for name, comparison in comparisons.items():
        assert comparison.p_value == pytest.approx(R_RESULTS["tests"][name], rel=1e-6, abs=0), name
    assert compare_counts([[1, 9, 3], [6, 5, 2]]).p_value == pytest.approx(R_RESULTS["tests"]["fisher_wide"], abs=0.01)
