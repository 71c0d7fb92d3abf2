"""The estimators' `sample_weight`, against row repetition, statsmodels and the weighted population's true values."""

import numpy as np
import pandas as pd
import pytest
import statsmodels.api as sm
from scipy.special import expit

import gibleed
from support.diagnostics import raises_input_error
from support.estimators import CLASSIFIER_NAMES, REGRESSOR_NAMES, build_estimator, predict_numbers
from support.search_budgets import use_small_search_budgets
from support.target_data import sample_outcomes


@pytest.fixture(autouse=True)
def small_search_budgets(monkeypatch):
    use_small_search_budgets(monkeypatch)


def simulate_cohort(row_count, seed=0):
    """Return integer predictors, which clipping does not change, with an outcome, a dose and integer weights."""
    rng = np.random.default_rng(seed)
    values = rng.integers(-2, 3, (row_count, 3)).astype(float)
    observed = sample_outcomes(rng, 0.8 * values[:, 0] - 0.4 * values[:, 1] - 0.5)
    doses = np.ceil(np.exp(0.9 + 0.3 * values[:, 0] + 0.4 * rng.normal(size=row_count)))
    return values, observed, doses, rng.integers(1, 4, row_count)


def fit_repeated_rows(estimator, values, target, weights):
    row_indices = np.repeat(np.arange(len(values)), weights)
    return estimator.fit(values[row_indices], target[row_indices], person=row_indices)


@pytest.mark.parametrize("name", [*CLASSIFIER_NAMES, *REGRESSOR_NAMES])
def test_zero_weight_equals_dropping_row(name):
    values, observed, doses, weights = simulate_cohort(260)
    frame = pd.DataFrame(values, columns=list("abc")).assign(site=np.where(np.arange(260) % 2, "north", "south"))
    target = observed if name in CLASSIFIER_NAMES else doses
    patient_ids = np.arange(260) // 2
    dropped_mask = np.arange(260) % 5 == 0
    # These rows would change the clipping limits, the levels and the classes, or be rejected.
    frame.loc[dropped_mask, ["a", "site"]] = [1e9, "other"]
    target[dropped_mask] = -1
    weights[dropped_mask] = 0
    retained_mask = ~dropped_mask
    expected_model = build_estimator(name).fit(
        frame[retained_mask],
        target[retained_mask],
        sample_weight=weights[retained_mask],
        person=patient_ids[retained_mask],
    )

    model = build_estimator(name).fit(frame, target, sample_weight=weights, person=patient_ids)

    assert (predict_numbers(model, frame[retained_mask]) == predict_numbers(expected_model, frame[retained_mask])).all()


@pytest.mark.parametrize("name", ["ClinicalClassifier", "MCGBDoseRegressor"])
def test_unit_weights_equal_no_weights(name):
    values, observed, doses, _ = simulate_cohort(200)
    target = observed if name in CLASSIFIER_NAMES else doses
    expected = predict_numbers(build_estimator(name).fit(values, target), values)
    model = build_estimator(name).fit(values, target, sample_weight=np.ones(200))
    assert (predict_numbers(model, values) == expected).all()


@pytest.mark.parametrize("calibration", ["logistic", "temperature"])
def test_weighted_logistic_classifier_equals_repeated_rows(calibration):
    values, observed, _, weights = simulate_cohort(300)
    weights[observed == 1] += 2
    expected_model = fit_repeated_rows(gibleed.LogisticClassifier(calibration=calibration), values, observed, weights)

    model = gibleed.LogisticClassifier(calibration=calibration).fit(values, observed, sample_weight=weights)

    assert model.hyperparameters_ == expected_model.hyperparameters_
    assert model.predict_proba(values) == pytest.approx(expected_model.predict_proba(values), abs=1e-7)


@pytest.mark.parametrize("row_count", [300, 15], ids=["regression", "intercept only"])
def test_weighted_logistic_dose_regressor_equals_repeated_rows(row_count):
    values, _, doses, weights = simulate_cohort(row_count)
    weights[doses > 3] += 4
    expected_model = fit_repeated_rows(gibleed.LogisticDoseRegressor(), values, doses, weights)

    model = gibleed.LogisticDoseRegressor().fit(values, doses, sample_weight=weights)

    assert model.predict(values) == pytest.approx(expected_model.predict(values), abs=1e-7)
    assert (model.predict_interval(values) == expected_model.predict_interval(values)).all()


def test_weighted_logistic_classifier_matches_statsmodels():
    values, observed, _, _ = simulate_cohort(500)
    weights = np.random.default_rng(1).uniform(0.2, 3, 500) * (1 + observed)
    model = gibleed.LogisticClassifier().fit(values, observed, sample_weight=weights)
    # statsmodels penalizes unscaled coefficients, and divides the log-likelihood by the number of rows.
    variances = np.cov(values.T, aweights=weights, ddof=0).diagonal()
    penalties = np.r_[0, model.hyperparameters_["penalty"] * variances / 500]

    reference = sm.GLM(observed, sm.add_constant(values), family=sm.families.Binomial(), var_weights=weights)
    expected = reference.fit_regularized(alpha=penalties, L1_wt=0).params

    assert [model.intercept_, *model.coefficients_.values()] == pytest.approx(expected, abs=1e-3)


def simulate_two_populations(row_count, seed=0):
    """Return the generator, predictors, a mask of one population, and weights that nearly remove the other."""
    rng = np.random.default_rng(seed)
    values = rng.uniform(-2, 2, (row_count, 3)).round(1)
    target_population_mask = np.arange(row_count) % 2 == 0
    return rng, values, target_population_mask, np.where(target_population_mask, 1.99, 0.01)


@pytest.mark.parametrize("name", CLASSIFIER_NAMES)
def test_weighted_classifier_fits_weighted_population(name):
    rng, values, population_mask, weights = simulate_two_populations(1600)
    true_log_odds = 1.2 * values[:, 0] - 1
    observed = sample_outcomes(rng, np.where(population_mask, true_log_odds, -true_log_odds))
    groups = np.arange(1600) // 400

    weighted_risks, unweighted_risks = (
        predict_numbers(build_estimator(name).fit(values, observed, sample_weight=row_weights, groups=groups), values)
        for row_weights in (weights, None)
    )

    assert np.abs(weighted_risks - expit(true_log_odds)).mean() < 0.07
    assert weighted_risks.mean() == pytest.approx(np.average(observed, weights=weights), abs=0.02)
    assert np.abs(unweighted_risks - expit(true_log_odds)).mean() > 0.2


@pytest.mark.parametrize("name", REGRESSOR_NAMES)
def test_weighted_regressor_fits_weighted_population(name):
    rng, values, population_mask, weights = simulate_two_populations(1200)
    log_means = np.where(population_mask, 1 + 0.4 * values[:, 0], 2.5 - 0.4 * values[:, 0])
    doses = np.ceil(np.exp(log_means + 0.25 * rng.normal(size=1200)))
    population_values = values[population_mask]
    population_doses = doses[population_mask]
    reference_model = build_estimator(name).fit(population_values, population_doses)
    reference_low, _, reference_high = reference_model.predict_interval(population_values).T

    model = build_estimator(name).fit(values, doses, sample_weight=weights)

    mean_doses = model.predict(population_values)
    assert np.corrcoef(mean_doses, reference_model.predict(population_values))[0, 1] > 0.9
    assert mean_doses.mean() == pytest.approx(np.average(doses, weights=weights), rel=0.05)
    low, _, high = model.predict_interval(population_values).T
    assert ((low <= population_doses) & (population_doses <= high)).mean() > 0.93
    assert (high - low).mean() < 1.5 * (reference_high - reference_low).mean()


@pytest.mark.parametrize("name", ["ClinicalClassifier", "MCGBClassifier"])
def test_weighted_screen_finds_interaction_of_weighted_population(name):
    rng, values, population_mask, weights = simulate_two_populations(1200)
    observed = sample_outcomes(rng, np.where(population_mask, 1, -1) * values[:, 0] * values[:, 1])
    assert build_estimator(name).fit(values, observed, sample_weight=weights).interactions_ == [("x0", "x1")]
    assert build_estimator(name).fit(values, observed).interactions_ == []


@pytest.mark.parametrize(
    ("weights", "expected_code"),
    [
        (np.ones(99), "estimator.sample_weight_shape"),
        (np.r_[-1, np.ones(99)], "estimator.negative_sample_weight"),
        (np.r_[1e7, np.ones(99)], "estimator.large_sample_weight"),
        (np.zeros(100), "estimator.zero_sample_weights"),
    ],
)
def test_fit_rejects_invalid_weights(weights, expected_code):
    values, observed, _, _ = simulate_cohort(100)
    with raises_input_error(expected_code):
        gibleed.LogisticClassifier().fit(values, observed, sample_weight=weights)


@pytest.mark.parametrize("name", [*CLASSIFIER_NAMES, *REGRESSOR_NAMES])
def test_fit_warns_of_weights_normalized_to_sum_to_one(name):
    values, observed, doses, weights = simulate_cohort(100)
    target = observed if name in CLASSIFIER_NAMES else doses
    with pytest.warns(UserWarning, match="sums to 1 over 100 rows"):
        model = build_estimator(name).fit(values, target, sample_weight=weights / weights.sum())
    assert np.isfinite(predict_numbers(model, values)).all()
