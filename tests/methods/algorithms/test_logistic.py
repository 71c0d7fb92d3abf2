import numpy as np
import pytest
from sklearn.linear_model import LogisticRegression
from sklearn.metrics import log_loss

from gibleed.methods.algorithms.logistic import RIDGE_PENALTIES, fit_risk
from support.target_data import build_target_data, sample_outcomes


@pytest.mark.parametrize(
    ("row_count", "column_count", "effect_size"), [(300, 5, 3.0), (300, 12, 0.4), (300, 12, 0.05), (60, 90, 1.0)]
)
def test_fit_risk_matches_exhaustive_search_with_scikit_learn(row_count, column_count, effect_size):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(row_count, column_count))
    observed = sample_outcomes(rng, effect_size * values[:, :4].sum(axis=1))
    target_data = build_target_data(values, observed)
    clipped = values.clip(*np.percentile(values, [1, 99], axis=0))
    design = (clipped - clipped.mean(axis=0)) / clipped.std(axis=0)

    def fit_reference(penalty, row_indices):
        regression = LogisticRegression(C=1 / penalty, solver="newton-cholesky", tol=1e-10)
        return regression.fit(design[row_indices], observed[row_indices]).predict_proba(design)[:, 1]

    expected_risks = [
        target_data.select_out_of_fold(
            np.array([fit_reference(penalty, train_indices) for train_indices, _ in target_data.split_folds()])
        )
        for penalty in RIDGE_PENALTIES
    ]
    best_index = np.argmin([log_loss(observed, risks) for risks in expected_risks])

    risk_fit = fit_risk(target_data)

    assert risk_fit.hyperparameters["penalty"] == RIDGE_PENALTIES[best_index]
    assert risk_fit.out_of_fold_risks == pytest.approx(expected_risks[best_index], abs=0.003)
    assert risk_fit.risk_model(values) == pytest.approx(
        fit_reference(RIDGE_PENALTIES[best_index], slice(None)), abs=1e-3
    )


def test_fit_risk_finds_signal_in_difference_of_collinear_inputs():
    rng = np.random.default_rng(0)
    values = rng.uniform(-2, 2, size=(400, 4)).round(1)
    differences = 0.02 * rng.normal(size=400)
    observed = sample_outcomes(rng, 100 * differences)

    risk_fit = fit_risk(build_target_data(np.c_[values, values[:, 0] + differences], observed))

    assert risk_fit.hyperparameters["penalty"] == RIDGE_PENALTIES.min()
