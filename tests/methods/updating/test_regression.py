import numpy as np
import pytest
from scipy.optimize import minimize

from gibleed.methods.core.cumulative_logit import GaussianPrior, RegressionData
from gibleed.methods.updating.regression import fit_changes
from support.target_data import sample_outcomes


@pytest.mark.parametrize("row_count", [30, 500])
def test_fit_changes_matches_exact_refit_of_each_fold(row_count):
    rng = np.random.default_rng(0)
    design = np.c_[np.ones(row_count), rng.normal(size=(row_count, 3))]
    offset = rng.normal(size=row_count)
    observed = sample_outcomes(rng, offset + design @ [-1.5, 0.5, -0.5, 0])
    data = RegressionData(design, observed.astype(int), np.ones(row_count), offset, fixed_cutpoints=np.zeros(1))
    prior = GaussianPrior(np.zeros(4), np.eye(4) / 0.4**2, np.array([-np.inf, 0, 0, 0]))
    fold_ids = np.arange(row_count) % 10

    def fit_exactly(row_mask):
        def compute_objective(coefficients):
            log_odds = offset + design @ coefficients
            losses = np.logaddexp(0, log_odds) - observed * log_odds
            return losses[row_mask].sum() + coefficients @ prior.precision @ coefficients / 2

        return minimize(compute_objective, np.zeros(4), bounds=[(None, None)] + [(0, None)] * 3, tol=1e-12).x

    changes, fold_changes = fit_changes(data, prior, [np.flatnonzero(fold_ids == fold) for fold in range(10)])

    expected_fold_changes = np.array([fit_exactly(fold_ids != fold) for fold in range(10)])
    assert changes == pytest.approx(fit_exactly(fold_ids >= 0), abs=1e-4)
    # The error is small beside the test rows' influence, which cross-validation has to remove.
    assert np.linalg.norm(fold_changes - expected_fold_changes) < 0.05 * np.linalg.norm(changes - expected_fold_changes)
