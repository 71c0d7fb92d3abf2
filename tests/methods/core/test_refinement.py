from dataclasses import replace

import numpy as np
import pytest
from scipy.special import expit

from gibleed.methods.algorithms.clinical import preprocess_clinical
from gibleed.methods.core import refinement
from gibleed.methods.core.additive_terms import add_functions
from gibleed.methods.core.gam import CrossValidatedGam, GamFitter
from gibleed.methods.core.refinement import GamRefiner
from gibleed.methods.core.spline_basis import build_basis
from support.target_data import build_target_data, sample_outcomes

ROW_COUNT = 3000


def fit_gam(compute_log_odds, constraints):
    """Return the arguments of `GamRefiner` for simulated outcomes, and the GAM's function."""
    rng = np.random.default_rng(0)
    values = rng.normal(size=(ROW_COUNT, len(constraints)))
    data = preprocess_clinical(build_target_data(values, sample_outcomes(rng, compute_log_odds(values.T)), constraints))
    basis = build_basis(data)
    gam = CrossValidatedGam(data, GamFitter(basis))
    solutions = [fit.solution for fit in (gam.full_fit, *gam.fold_fits)]
    functions = [basis.to_function(solution.coefficients, -solution.cutpoints[0]) for solution in solutions]
    return (data, basis, solutions, np.array([function(data.features) for function in functions])), functions[0]


def compute_interacting_log_odds(x):
    # The true effects of x[0] and x[1] change sign with x[2], so a constraint on either is active.
    return 0.5 * x[0] - 0.5 * x[1] + 0.5 * x[2] + 0.7 * x[2] * (x[0] + x[1]) + 0.5 * x[0] * x[1]


def test_fit_curves_sharpens_step():
    def compute_log_odds(x):
        return 3.0 * (x[0] > 0.1) - 1.5 + 0.5 * x[1]

    arguments, gam_function = fit_gam(compute_log_odds, [1, 0])
    features = arguments[0].features

    added_function = GamRefiner(*arguments).fit_curves().function

    true_risks = expit(compute_log_odds(features.T))
    gam_error = np.mean((expit(gam_function(features)) - true_risks) ** 2)
    refined_error = np.mean((expit(gam_function(features) + added_function(features)) - true_risks) ** 2)
    assert refined_error < 0.8 * gam_error


@pytest.mark.parametrize("constraints", [[1, -1, 0], [1, -1, 1], [0, -1, 0], [-1, 1, -1]])
def test_fit_surfaces_preserves_constraints_that_data_contradict(constraints):
    arguments, gam_function = fit_gam(compute_interacting_log_odds, constraints)
    function = add_functions((1, gam_function), (1, GamRefiner(*arguments).fit_surfaces().function))

    axis_values = np.linspace(-3, 3, 41)
    grid = np.stack(np.meshgrid(*[axis_values] * 3, indexing="ij"), axis=-1)
    log_odds = function(grid.reshape(-1, 3)).reshape(grid.shape[:3])

    for axis, constraint in enumerate(constraints):
        assert (constraint * np.diff(log_odds, axis=axis)).min() > -1e-9


def test_fit_surfaces_recovers_unconstrained_interactions():
    arguments, gam_function = fit_gam(compute_interacting_log_odds, [0, 0, 0])
    features = arguments[0].features

    added_log_odds = GamRefiner(*arguments).fit_surfaces().function(features)

    gam_errors = compute_interacting_log_odds(features.T) - gam_function(features)
    assert np.corrcoef(added_log_odds, gam_errors)[0, 1] > 0.85


def test_fit_surfaces_returns_none_for_additive_outcomes():
    arguments, _ = fit_gam(lambda x: x.sum(axis=0) / 2, [1, 0, 0, 0])

    assert GamRefiner(*arguments).fit_surfaces() is None


def test_fold_log_odds_ignore_held_out_outcomes():
    (data, *gam_arguments), _ = fit_gam(compute_interacting_log_odds, [1, 0, 0])
    target_data = data.target_data
    flipped_target = target_data.with_observed(np.abs(target_data.observed - (target_data.fold_ids == 0)))
    # The folds are stratified by outcome, so they would otherwise change too.
    flipped_target.__dict__["fold_ids"] = target_data.fold_ids

    original = GamRefiner(data, *gam_arguments).fit_curves().fold_log_odds
    flipped = GamRefiner(replace(data, target_data=flipped_target), *gam_arguments).fit_curves().fold_log_odds

    np.testing.assert_allclose(flipped[0], original[0], atol=1e-10)
    assert np.abs(flipped[1] - original[1]).max() > 0.01


def test_refinement_is_independent_of_block_size(monkeypatch):
    arguments, _ = fit_gam(compute_interacting_log_odds, [1, 0, 0])
    expected = GamRefiner(*arguments).fit_surfaces().fold_log_odds

    monkeypatch.setattr(refinement, "_BLOCK_ROW_COUNT", 128)

    np.testing.assert_allclose(GamRefiner(*arguments).fit_surfaces().fold_log_odds, expected, atol=1e-8)
