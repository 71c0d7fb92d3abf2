"""The batched and grouped computations, against direct ones."""

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.special import expit, logit

from gibleed.evaluation.bootstrap import Bootstrap
from gibleed.evaluation.calibration import LowessCalibration
from gibleed.evaluation.curves import compute_decision_curve
from gibleed.evaluation.logistic import fit_logistic_models
from gibleed.evaluation.observed import ObservedOutcome
from gibleed.evaluation.outcomes import RiskEvaluator, outcome_metrics
from gibleed.evaluation.sampling_error import PatientSample

pytestmark = pytest.mark.filterwarnings("error")


def simulate_visits(row_count, mean_log_odds=-1):
    generator = np.random.default_rng(1)
    log_odds = generator.normal(mean_log_odds, 1.3, row_count)
    observed = (generator.random(row_count) < expit(log_odds)).astype(float)
    return observed, log_odds, generator.integers(row_count, size=row_count)


def compute_smoother_weights(risk, knot):
    """Return the first row of the weighted least-squares solution, which gives the fitted value at `knot`."""
    distances = np.abs(risk - knot)
    kernel = np.clip(1 - (distances / np.sort(distances)[2 * len(risk) // 3 - 1]) ** 3, 0, 1) ** 3
    design = np.array([np.ones(len(risk)), risk - knot])
    return np.linalg.solve(design * kernel @ design.T, design * kernel)[0]


@pytest.mark.parametrize("row_count", [200, 12_000])
def test_fold_values_equal_estimates_of_each_fold_alone(row_count):
    observed, log_odds, patient_ids = simulate_visits(row_count)
    noisy_risk = expit(log_odds + np.random.default_rng(2).normal(size=row_count))
    boundary_risk = np.where(np.arange(row_count) == observed.argmax(), 0, noisy_risk)
    separated_risk = 0.1 + observed / 2 + noisy_risk / 10
    risks = [expit(log_odds), noisy_risk, np.full(row_count, 0.1), boundary_risk, separated_risk, expit(-9 * log_odds)]
    thresholds = [0.2, 0.3, 0.2, 0.1, 0.4, 0.25]

    evaluator = RiskEvaluator(ObservedOutcome(observed, patient_ids), risks, thresholds=thresholds, draws=20)
    statistics = evaluator.compute_metrics()

    for fold_index, (risk, threshold) in enumerate(zip(risks[1:], thresholds[1:], strict=True)):
        expected = outcome_metrics(observed, risk, threshold=threshold, person=patient_ids, seed=1, draws=0)
        for name in statistics.keys() - {"ece"}:
            value = statistics[name].fold_values[fold_index]
            assert (value if np.isfinite(value) else None) == pytest.approx(expected[name].estimate), name


def test_fit_logistic_models_matches_statsmodels_from_poor_start_and_marks_singular_model():
    observed, log_odds, _ = simulate_visits(300)
    predictors = [log_odds, np.exp(log_odds), np.zeros(300)]
    designs = np.array([[np.ones(300), predictor] for predictor in predictors])

    coefficients = fit_logistic_models(observed, designs, np.full((3, 2), -3.0))

    for design, actual in zip(designs[:2], coefficients, strict=False):
        assert actual == pytest.approx(sm.Logit(observed, design.T).fit(disp=0).params, abs=1e-8)
    assert np.isnan(coefficients[2]).all()


def test_calibration_intercept_converges_for_extreme_risks():
    observed, log_odds, _ = simulate_visits(300)
    risk = expit(5 * log_odds - 12)
    intercept = outcome_metrics(observed, risk, threshold=0.2, seed=1, draws=0)["calibration_intercept"].estimate
    assert expit(intercept + logit(risk)).sum() == pytest.approx(observed.sum())


@pytest.mark.parametrize("mean_log_odds", [-1, -4])
def test_binned_ici_interval_matches_bootstrap_of_rows(mean_log_odds):
    observed, log_odds, patient_ids = simulate_visits(3000, mean_log_odds)
    risk = expit(0.8 * log_odds)
    sample = PatientSample(3000, patient_ids)
    bootstrap = Bootstrap(sample, seed=1, draws=300)
    lowess = LowessCalibration(observed, risk)
    weights = np.array([compute_smoother_weights(risk, knot) for knot in lowess.knots])
    assert lowess.fitted == pytest.approx(weights @ observed, abs=1e-6)
    smoothed = np.interp(risk, lowess.knots, lowess.fitted)
    copy_counts = np.hstack(bootstrap.draw_copy_counts())[sample.patient_indices].astype(float)
    fractions = np.bincount(np.abs(risk[:, None] - lowess.knots).argmin(axis=1)) / 3000
    errors = fractions * (lowess.fitted - lowess.knots)
    noise = fractions * (weights * (observed - smoothed) @ (copy_counts - 1)).T
    case_mix_shifts = np.abs(smoothed - risk) @ copy_counts / copy_counts.sum(axis=0) - lowess.ici
    margin = sample.critical_value * np.std(noise @ np.sign(errors) + case_mix_shifts)
    shrinkage = next(
        value
        for value in np.linspace(0, 1, 1001)
        if np.mean(np.abs(value * errors + noise).sum(axis=1) + value * case_mix_shifts >= np.abs(errors).sum()) > 0.025
    )

    estimate = lowess.estimate_ici(bootstrap)

    assert shrinkage > 0
    assert [estimate.low, estimate.high] == pytest.approx(
        [shrinkage * lowess.ici, lowess.ici + margin], abs=margin / 50
    )


def test_decision_curve_band_equals_net_benefit_intervals_with_repeated_visits():
    observed, log_odds, patient_ids = simulate_visits(300)
    risk = expit(log_odds)
    thresholds = [0.5, 0.05, 0.2, 0.9]

    curve = compute_decision_curve(observed, risk, patient_ids=patient_ids, thresholds=thresholds)

    assert np.isnan(curve.low[-1])
    for threshold, *actual in zip(thresholds, curve.y, curve.low, curve.high, strict=True):
        metrics = outcome_metrics(observed, risk, threshold=threshold, person=patient_ids, seed=1, draws=0)
        expected = metrics["net_benefit"]
        np.testing.assert_allclose(actual, np.array([expected.estimate, expected.low, expected.high], dtype=float))
