import numpy as np
import pytest

from gibleed.methods.core.imputation import _fit_m_matrix_precision
from gibleed.methods.core.preprocessing import fit_preprocessor
from gibleed.methods.registry import load_method
from support.target_data import build_target_data, predict_risk_range, sample_outcomes

COVARIANCE = np.array([[1, 0.8, 0.5], [0.8, 1, 0.4], [0.5, 0.4, 1]])


def sample_gaussian(seed, row_count):
    return np.random.default_rng(seed).multivariate_normal(np.zeros(3), COVARIANCE, row_count)


@pytest.mark.parametrize("constraints", [[0, 0, 0], [1, 1, 1], [1, 1, 0]])
def test_imputer_returns_gaussian_conditional_mean(constraints):
    preprocessor = fit_preprocessor(build_target_data(sample_gaussian(0, 20_000), np.zeros(20_000), constraints))

    one_imputed, two_imputed = preprocessor(np.array([[np.nan, 1.0, -0.5], [np.nan, np.nan, 1.0]]))

    assert one_imputed[0] == pytest.approx(COVARIANCE[0, 1:] @ np.linalg.solve(COVARIANCE[1:, 1:], [1, -0.5]), abs=0.05)
    assert two_imputed[:2] == pytest.approx(COVARIANCE[2, :2], abs=0.05)


@pytest.mark.parametrize(("column_count", "noise_std"), [(2, 1.0), (12, 0.1), (80, 1.0)])
def test_m_matrix_precision_satisfies_optimality_conditions(column_count, noise_std):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(200, 3)) @ rng.normal(size=(3, column_count))
    correlation = np.corrcoef(values + noise_std * rng.normal(size=values.shape), rowvar=False)
    off_diagonal_mask = ~np.eye(column_count, dtype=bool)

    precision = _fit_m_matrix_precision(correlation)

    excess_covariance = np.linalg.inv(precision) - correlation
    assert (precision[off_diagonal_mask] <= 0).all()
    assert excess_covariance.min() > -1e-3
    assert excess_covariance[precision != 0] == pytest.approx(0, abs=1e-3)


@pytest.mark.parametrize("method", ["clinical", "mcgb", "logistic"])
@pytest.mark.parametrize("missing_columns", [[0], [0, 1]])
def test_risk_range_covers_complete_data_risk_in_95_percent(method, missing_columns):
    values = sample_gaussian(0, 2000)
    test_values = sample_gaussian(1, 3000)
    observed = sample_outcomes(np.random.default_rng(2), values @ [1, 0.5, 0.5])
    risk_model = load_method(method).fit_risk(build_target_data(values, observed, [1, 1, 0])).risk_model
    complete_risks = risk_model(test_values)
    test_values[:, missing_columns] = np.nan

    risks, low, high = predict_risk_range(risk_model, test_values)

    assert 0.92 <= ((low - 1e-12 <= complete_risks) & (complete_risks <= high + 1e-12)).mean() <= 0.98
    assert np.corrcoef(risks, complete_risks)[0, 1] > 0.6


def test_sample_imputations_draws_one_level_in_proportion():
    rng = np.random.default_rng(0)
    values = np.c_[rng.choice(3, 3000, p=[0.6, 0.3, 0.1]), rng.random(3000) < 0.25].astype(float)
    preprocessor = fit_preprocessor(build_target_data(values, np.zeros(3000), kinds=["category", "yesno"]))

    samples = preprocessor.sample_imputations(np.full((1, 2), np.nan))

    indicators = np.array([samples.get_column(feature)[0] for feature in range(4)])
    assert (indicators[:3].sum(axis=0) == 1).all()
    assert indicators.mean(axis=1) == pytest.approx([0.6, 0.3, 0.1, 0.25], abs=0.04)
