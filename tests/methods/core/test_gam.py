import numpy as np
import pytest

from gibleed.methods.core import gam
from gibleed.methods.core.cumulative_logit import RegressionData
from gibleed.methods.core.gam import CrossValidatedGam, GamFitter
from gibleed.methods.core.losses import log_loss
from gibleed.methods.core.preprocessing import fit_preprocessor, preprocess_target
from gibleed.methods.core.spline_basis import build_basis
from support.target_data import build_target_data, sample_outcomes, simulate_additive_cohort


def build_gam(values, observed, constraints=None):
    target_data = build_target_data(values, observed, constraints)
    data = preprocess_target(target_data, fit_preprocessor(target_data))
    return CrossValidatedGam(data, GamFitter(build_basis(data)))


@pytest.mark.parametrize("shape", [(400, 10), (120, 40)], ids=["more rows than columns", "fewer rows than columns"])
def test_fold_fits_match_fits_that_never_saw_test_rows(shape):
    rng, values, log_odds = simulate_additive_cohort(0, *shape)
    observed = sample_outcomes(rng, log_odds)
    model = build_gam(values, observed, [1, -1] * (shape[1] // 2))
    target_data = model.data.target_data
    independent_fits = [
        model.fitter.fit(RegressionData(model.design[indices], observed[indices].astype(int), np.ones(len(indices))))
        for indices, _ in target_data.split_folds()
    ]

    fold_loss, independent_loss = (
        log_loss(observed, target_data.select_out_of_fold(model.predict_log_odds(fits))).mean()
        for fits in (model.fold_fits, independent_fits)
    )

    assert fold_loss == pytest.approx(independent_loss, rel=0.003)


@pytest.mark.parametrize("slope", [1, 6, 30])
def test_extrapolated_variance_updates_are_as_accurate_as_six_plain_ones(slope, monkeypatch):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(5300, 15))
    observed = sample_outcomes(rng, slope * values[:, 0] + 0.3 * values[:, 1] ** 2 - 1)

    def compute_test_loss():
        model = build_gam(values[:300], observed[:300])
        design = model.fitter.basis.build_design(model.data.preprocessor(values[300:]))
        return log_loss(observed[300:], model.full_fit.predict_log_odds(design)).mean()

    loss = compute_test_loss()
    monkeypatch.setattr(gam, "_EXTRAPOLATION_EXPONENTS", (0,) * 6)

    assert loss < 1.01 * compute_test_loss()


def test_build_design_matches_additive_function_over_several_blocks():
    rng, values, log_odds = simulate_additive_cohort(0, 300, 4)
    values[:, 3] = np.exp(values[:, 3])
    basis = build_gam(values, sample_outcomes(rng, log_odds), [1, -1, 0, -1]).fitter.basis.with_pairs([(0, 3), (1, 2)])
    features = rng.normal(0, 3, (9000, 4))
    design = basis.build_design(features)
    coefficients = rng.normal(size=design.shape[1])

    assert design @ coefficients == pytest.approx(basis.to_function(coefficients, 0)(features))


@pytest.mark.parametrize("weight", [1e4, 1e6])
def test_fit_separates_separable_levels_with_large_weights(weight):
    rng = np.random.default_rng(0)
    values = rng.normal(size=(60, 18))
    levels = np.searchsorted([-1, -0.5, 0, 0.5, 1], values[:, 0] + 0.3 * rng.normal(size=60))
    model = build_gam(values, levels > 2, [1, -1, 0] * 6)

    solution = model.fitter.fit(RegressionData(model.design, levels, np.full(60, weight))).solution

    assert (np.searchsorted(solution.cutpoints, model.design @ solution.coefficients) == levels).all()
