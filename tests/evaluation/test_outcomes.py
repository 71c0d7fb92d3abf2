import json

import numpy as np
import pytest
from hypothesis import example, given, settings
from hypothesis import strategies as st
from scipy.special import expit, ndtr
from sklearn import metrics as sk

from gibleed.evaluation import curves
from gibleed.evaluation.bootstrap import Bootstrap
from gibleed.evaluation.discrimination import RiskRanking
from gibleed.evaluation.meta_analysis import fit_random_effects, pool_sites
from gibleed.evaluation.observed import ObservedOutcome
from gibleed.evaluation.outcomes import outcome_metrics
from gibleed.evaluation.sampling_error import PatientSample
from support.evaluation import compute_analytic_metrics, compute_outcome_differences

pytestmark = pytest.mark.filterwarnings("error")


def simulate_calibrated_risks(row_count, seed=1):
    generator = np.random.default_rng(seed)
    risk = expit(generator.normal(-1, 1.3, row_count))
    return (generator.random(row_count) < risk).astype(float), risk


def compute_metrics(observed, risk, **options):
    return outcome_metrics(observed, risk, **{"threshold": 0.2, "seed": 1} | options)


def draw_row_weights(row_count, seed, patient_ids=None, draws=50):
    sample = PatientSample(row_count, patient_ids)
    return np.hstack(Bootstrap(sample, seed, draws).draw_copy_counts())[sample.patient_indices].T.astype(float)


METRIC_NAMES = list(compute_metrics(*simulate_calibrated_risks(50)))
RISKS = st.sampled_from([0.0, 1.0, 0.2, 0.5, 1e-15, 1 - 1e-15]) | st.floats(0, 1)


@settings(max_examples=150)
@given(st.lists(st.tuples(st.booleans(), RISKS, RISKS, st.integers(0, 20)), max_size=30), st.booleans())
@example([], False)
@example([(True, 0.3, 0.1, 0), (False, 0.6, 0.2, 0), (True, 0.9, 0.2, 0), (False, 0.1, 0.3, 0)], True)
def test_metrics_and_curves_give_ordered_finite_numbers_or_reason(rows, is_clustered):
    observed, risk, comparator_risk, patient_ids = np.array(rows, dtype=float).reshape(-1, 4).T
    options = {"person": patient_ids if is_clustered else None}
    metrics = compute_metrics(observed, risk, draws=50, **options)
    assert list(metrics) == METRIC_NAMES
    differences = compute_outcome_differences(
        observed, risk, comparator_risk, threshold=0.2, seed=1, draws=50, **options
    )
    pooled = [
        estimate.summary
        for estimate in pool_sites(observed, risk, patient_ids % 2, patient_ids=options["person"]).values()
    ]
    for estimate in [*metrics.values(), *differences.values(), *pooled]:
        json.dumps(estimate.as_json(), allow_nan=False)
        assert estimate.reason if estimate.low is None else estimate.low <= estimate.estimate <= estimate.high
    for curve in (
        curves.compute_roc_curve(observed, risk),
        curves.compute_precision_recall_curve(observed, risk),
        curves.compute_calibration_curve(observed, risk, patient_ids=options["person"]),
        curves.compute_grouped_calibration(observed, risk, patient_ids=options["person"]),
        curves.compute_decision_curve(observed, risk, thresholds=[0.2], patient_ids=options["person"]),
    ):
        assert np.isfinite([curve.x, curve.y]).all() and (np.isnan(curve.low) == np.isnan(curve.high)).all()
        assert bool(curve.x) != bool(curve.reason)


def test_outcome_metrics_give_reason_without_events():
    metrics = compute_metrics(np.zeros(40), np.linspace(0.01, 0.4, 40))
    for name in ("auroc", "auprc", "brier", "calibration_slope", "ici", "sensitivity"):
        assert metrics[name].as_json() == {"estimate": None, "reason": "no patient had the outcome"}
    assert metrics["observed_expected"].reason == "no patient had the outcome, where 8.2 were expected to"
    assert metrics["specificity"].estimate == 0.475


def test_outcome_metrics_give_calibration_but_no_discrimination_for_constant_risk():
    metrics = compute_metrics([1] * 10 + [0] * 30, [0.125] * 40)
    for name in ("auroc", "auprc", "calibration_slope", "ici"):
        assert metrics[name].reason == "every patient has the same predicted risk"
    assert metrics["observed_expected"].estimate == pytest.approx(2)
    assert metrics["calibration_intercept"].estimate == pytest.approx(np.log(7 / 3))


def test_outcome_metrics_give_no_slope_and_wide_intervals_under_separation():
    metrics = compute_metrics([0] * 20 + [1] * 4, np.linspace(0.1, 0.9, 24))
    assert "separate" in metrics["calibration_slope"].reason
    for name in ("auroc", "auprc"):
        assert metrics[name].estimate == 1
        assert metrics[name].low < 0.5


def test_outcome_metrics_do_not_clip_infinite_log_loss():
    observed, risk = simulate_calibrated_risks(100)
    risk[observed.argmax()] = 0
    metrics = compute_metrics(observed, risk)
    assert "infinite" in metrics["log_loss"].reason
    assert "exactly 0 or 1" in metrics["calibration_slope"].reason
    assert metrics["auroc"].estimate == pytest.approx(sk.roc_auc_score(observed, risk))


def test_metrics_and_curves_count_risk_equal_to_threshold_as_positive():
    observed = [1, 0, 0, 1]
    risk = [0.07, 0.07, 0.01, 0.5]
    metrics = compute_metrics(observed, risk, threshold=0.07)
    assert [metrics[name].estimate for name in ("true_positives", "false_positives")] == [2, 1]
    assert metrics["true_positives_at_half"].estimate == 1
    curve = curves.compute_decision_curve(observed, risk)
    assert [curve.y[curve.x.index(0.07)], metrics["net_benefit"].estimate] == pytest.approx([(2 - 7 / 93) / 4] * 2)


@pytest.mark.parametrize(("observed", "risk"), [([1, np.nan], [0.1, 0.2]), ([1, 0], [0.1, np.nan]), ([1, 0], [0.1])])
def test_outcome_metrics_reject_missing_values(observed, risk):
    with pytest.raises(ValueError, match=r"`observed`|`risk`"):
        compute_metrics(observed, risk)


def test_analytic_metrics_are_subset_of_outcome_metrics():
    observed, risk = simulate_calibrated_risks(200)
    assert compute_analytic_metrics(observed, risk, threshold=0.2).items() <= compute_metrics(observed, risk).items()


def test_intervals_do_not_narrow_with_duplicated_patients():
    observed, risk = simulate_calibrated_risks(400)
    metrics = compute_metrics(observed, risk)
    duplicated_metrics = compute_metrics(
        np.repeat(observed, 4), np.repeat(risk, 4), person=np.repeat(np.arange(400), 4)
    )
    for name in METRIC_NAMES:
        if not name.startswith(("true_", "false_", "ece")):
            assert duplicated_metrics[name].high - duplicated_metrics[name].low == pytest.approx(
                metrics[name].high - metrics[name].low, rel=0.1
            ), name
    band = curves.compute_calibration_curve(observed, risk)
    duplicated_band = curves.compute_calibration_curve(
        np.repeat(observed, 4), np.repeat(risk, 4), patient_ids=np.repeat(np.arange(400), 4)
    )
    assert duplicated_band.high == pytest.approx(band.high, abs=0.01)


def test_bootstrap_auprc_matches_scikit_learn_on_resampled_rows():
    observed, risk = simulate_calibrated_risks(120)
    risk = risk.round(1)
    patient_ids = np.arange(120) // 3
    weights = draw_row_weights(120, 3, patient_ids, draws=10)
    assert (weights[:, ::3] == weights[:, 2::3]).all()
    outcome = ObservedOutcome(observed, patient_ids)
    precisions = RiskRanking(outcome, risk).compute_auprc_replicates(Bootstrap(outcome.sample, seed=3, draws=10))
    for counts, precision in zip(weights.astype(int), precisions, strict=True):
        resampled = np.repeat(observed, counts), np.repeat(risk, counts)
        assert precision == pytest.approx(sk.average_precision_score(*resampled))


def test_clustered_auroc_interval_matches_bootstrap():
    observed, risk = simulate_calibrated_risks(900)
    patient_ids = np.argsort(np.argsort(observed + risk)) // 3
    auroc = compute_analytic_metrics(observed, risk, threshold=0.2, person=patient_ids)["auroc"]
    weights = draw_row_weights(900, 1, patient_ids, draws=2000)
    cases = weights[:, observed == 1]
    controls = weights[:, observed == 0]
    concordant_mask = risk[observed == 1, None] > risk[observed == 0]
    draws = (cases @ concordant_mask * controls).sum(axis=1) / cases.sum(axis=1) / controls.sum(axis=1)
    assert [auroc.low, auroc.high] == pytest.approx(np.quantile(draws, [0.025, 0.975]), abs=0.008)


def test_outcome_metrics_depend_only_on_data_and_seed():
    observed, risk = simulate_calibrated_risks(200)
    assert compute_metrics(observed, risk) == compute_metrics(observed, risk)
    assert compute_metrics(observed, risk)["auprc"] != compute_metrics(observed, risk, seed=2)["auprc"]


def test_outcome_differences_are_paired_and_signed_like_metrics():
    observed, risk = simulate_calibrated_risks(500)
    comparator_risk = expit(np.log(risk / (1 - risk)) + np.random.default_rng(5).normal(0, 0.2, 500))
    metrics = compute_metrics(observed, risk)
    comparator_metrics = compute_metrics(observed, comparator_risk)
    for name, difference in compute_outcome_differences(observed, risk, comparator_risk, threshold=0.2, seed=1).items():
        assert difference.estimate == pytest.approx(metrics[name].estimate - comparator_metrics[name].estimate)
        if name == "ece":
            assert difference.low is None and "no interval" in difference.reason
        else:
            assert difference.high - difference.low < metrics[name].high - metrics[name].low
    self_differences = compute_outcome_differences(observed, risk, risk, threshold=0.2, seed=1)
    assert {estimate.estimate for estimate in self_differences.values()} == {0} and (
        self_differences["auroc"].low,
        self_differences["auroc"].high,
    ) == (0, 0)


def test_ece_bins_include_lower_edge():
    observed = [1] * 5 + [0] * 5
    risk = [0.3] * 5 + [0.29] * 5
    assert compute_metrics(observed, risk)["ece"].estimate == pytest.approx((0.7 + 0.29) / 2)


def test_ici_interval_reaches_zero_only_for_calibrated_risks():
    samples = [simulate_calibrated_risks(400, seed) for seed in range(20)]
    assert sum(compute_metrics(observed, risk, draws=200)["ici"].low == 0 for observed, risk in samples) >= 18
    assert all(compute_metrics(observed, risk / 2, draws=200)["ici"].low > 0.03 for observed, risk in samples)


def test_thinned_curves_preserve_area():
    observed, risk = simulate_calibrated_risks(20_000)
    roc = curves.compute_roc_curve(observed, risk)
    precision = curves.compute_precision_recall_curve(observed, risk)
    assert max(len(roc.x), len(precision.x)) <= 402
    assert np.trapezoid(roc.y, roc.x) == pytest.approx(sk.roc_auc_score(observed, risk), abs=1e-3)
    assert np.diff(precision.x) @ precision.y[1:] == pytest.approx(sk.average_precision_score(observed, risk), abs=3e-3)


def test_grouped_calibration_matches_scikit_learn():
    from sklearn.calibration import calibration_curve

    observed, risk = simulate_calibrated_risks(500)
    rates, risks = calibration_curve(observed, risk, n_bins=10, strategy="quantile")
    groups = curves.compute_grouped_calibration(observed, risk)
    assert groups.x + groups.y == pytest.approx([*risks, *rates])


def test_pool_sites_names_excluded_sites_and_needs_five_for_prediction():
    observed, risk = simulate_calibrated_risks(500)
    site = np.repeat(list("ABCDE"), 100)
    assert pool_sites(observed, risk, site)["auroc"].new_site.estimate is not None
    observed[site == "C"] = 0
    for pooled in pool_sites(observed, risk, site).values():
        reasons = {site: reason.partition(",")[0] for site, reason in pooled.left_out.items()}
        assert (pooled.sites, reasons) == (4, {"C": "no patient had the outcome"})
        assert pooled.summary.estimate is not None
        assert pooled.new_site.reason == "it takes 5 sites with an estimate, not 4"


def test_prediction_interval_covers_a_new_site():
    generator = np.random.default_rng(0)
    coverages = []
    for _ in range(400):
        errors = generator.uniform(0.15, 0.35, 8)
        interval = fit_random_effects(generator.normal(0, np.hypot(0.2, errors)), errors).new_site
        coverages.append(np.diff(ndtr(np.array([interval.low, interval.high]) / 0.2))[0])
    assert 0.93 < np.mean(coverages) < 0.98


def test_bootstrap_weights_depend_only_on_patients_and_seed():
    weights = draw_row_weights(3000, 1)
    assert (weights.sum(axis=1) == 3000).all() and not np.array_equal(weights, draw_row_weights(3000, 2))
    weights[:] = 0
    assert (
        np.array_equal(draw_row_weights(6000, 1, np.arange(6000) // 2)[:, ::2], draw_row_weights(3000, 1))
        and draw_row_weights(3000, 1).any()
    )
