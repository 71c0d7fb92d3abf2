from dataclasses import replace

import numpy as np
import pytest
import statsmodels.api as sm
from scipy.optimize import minimize, nnls
from sklearn.linear_model import LogisticRegression
from statsmodels.miscmodels.ordinal_model import OrderedModel
from statsmodels.tools.numdiff import approx_hess3

from gibleed.methods.core.cumulative_logit import (
    GaussianPrior,
    LogitSolution,
    NewtonSolver,
    RegressionData,
    compute_ordinal_losses,
    fit_cumulative_logit,
    solve_bounded_quadratic,
)


def simulate_regression_data(level_count, seed=0):
    rng = np.random.default_rng(seed)
    design = rng.normal(size=(400, 4))
    latent_scores = design @ [1.0, -0.6, 0.0, 0.3] + rng.logistic(size=400)
    cutpoints = np.linspace(-1.5, 1.5, level_count + 1)[1:-1]
    return RegressionData(design, np.searchsorted(cutpoints, latent_scores), np.ones(400))


def build_ridge_prior(penalty, lower_bounds=(-np.inf,) * 4):
    return GaussianPrior(np.zeros(4), penalty * np.eye(4), np.array(lower_bounds))


def test_fit_cumulative_logit_with_two_levels_matches_weighted_ridge_logistic_regression():
    data = replace(simulate_regression_data(2), weights=np.random.default_rng(1).uniform(0.2, 2, 400))
    reference = LogisticRegression(C=1 / 5, tol=1e-12).fit(data.design, data.levels, data.weights)

    solution = fit_cumulative_logit(data, build_ridge_prior(5), tolerance=1e-10)

    assert solution.coefficients == pytest.approx(reference.coef_[0], abs=1e-6)
    assert -solution.cutpoints == pytest.approx(reference.intercept_, abs=1e-6)


def test_fit_cumulative_logit_with_many_levels_matches_statsmodels():
    data = simulate_regression_data(6)
    reference = OrderedModel(data.levels, data.design, distr="logit")
    expected = reference.fit(method="newton", disp=False).params

    solution = fit_cumulative_logit(data, build_ridge_prior(1e-9), tolerance=1e-10)

    assert solution.coefficients == pytest.approx(expected[:4], abs=1e-5)
    assert solution.cutpoints == pytest.approx(reference.transform_threshold_params(expected)[1:-1], abs=1e-5)


@pytest.mark.parametrize("bound", [0, -0.25])
def test_fit_cumulative_logit_with_bounds_matches_general_optimizer(bound):
    data = simulate_regression_data(2)

    def compute_objective(parameters):
        coefficients, cutpoints = np.split(parameters, [4])
        loss = compute_ordinal_losses(data.design @ coefficients, data.levels, cutpoints).sum()
        return loss + coefficients @ coefficients / 2

    expected = minimize(
        compute_objective, np.zeros(5), bounds=[(0, None), (bound, None), (0, None)] + [(None, None)] * 2
    ).x

    solution = fit_cumulative_logit(data, build_ridge_prior(1, (0, bound, 0, -np.inf)), tolerance=1e-10)

    assert solution.coefficients[1] == pytest.approx(bound, abs=1e-15)
    assert np.r_[solution.coefficients, solution.cutpoints] == pytest.approx(expected, abs=1e-4)


@pytest.mark.parametrize("fixed_cutpoints", [None, np.zeros(1)], ids=["with intercept", "without intercept"])
def test_fit_cumulative_logit_with_offset_matches_statsmodels(fixed_cutpoints):
    offset = np.random.default_rng(1).normal(0.5, 1, 400)
    data = replace(simulate_regression_data(2), offset=offset, fixed_cutpoints=fixed_cutpoints)
    design = np.c_[data.design, np.ones(400)] if fixed_cutpoints is None else data.design
    expected = sm.GLM(data.levels, design, family=sm.families.Binomial(), offset=offset).fit().params

    solution = fit_cumulative_logit(data, build_ridge_prior(1e-9), tolerance=1e-10)

    assert solution.coefficients == pytest.approx(expected[:4], abs=1e-6)
    assert -solution.cutpoints[0] == pytest.approx(expected[4:].sum(), abs=1e-6)


def test_fit_cumulative_logit_with_fixed_cutpoints_accepts_absent_level():
    cutpoints = np.array([-1.0, 0.0, 1.0, 2.0])
    data = replace(simulate_regression_data(3), offset=0.3, fixed_cutpoints=cutpoints)

    def compute_objective(coefficients):
        loss = compute_ordinal_losses(0.3 + data.design @ coefficients, data.levels, cutpoints).sum()
        return loss + coefficients @ coefficients / 2

    solution = fit_cumulative_logit(data, build_ridge_prior(1), tolerance=1e-10)

    assert (solution.cutpoints == cutpoints).all()
    assert solution.coefficients == pytest.approx(minimize(compute_objective, np.zeros(4)).x, abs=1e-5)


@pytest.mark.parametrize("level_count", [2, 5])
def test_fit_cumulative_logit_excludes_rows_with_zero_weight(level_count):
    data = simulate_regression_data(level_count)
    subset = RegressionData(data.design[100:], data.levels[100:], data.weights[100:])
    expected = fit_cumulative_logit(subset, build_ridge_prior(1))

    solution = fit_cumulative_logit(replace(data, weights=1.0 * (np.arange(400) >= 100)), build_ridge_prior(1))

    assert solution.coefficients == pytest.approx(expected.coefficients, abs=1e-10)
    assert solution.cutpoints == pytest.approx(expected.cutpoints, abs=1e-10)


@pytest.mark.parametrize("level_count", [2, 5])
@pytest.mark.parametrize("start_coefficient", [-30, 30])
def test_fit_cumulative_logit_converges_from_distant_start(level_count, start_coefficient):
    data = simulate_regression_data(level_count)
    expected = fit_cumulative_logit(data, build_ridge_prior(1), tolerance=1e-10)
    start = LogitSolution(np.full(4, float(start_coefficient)), np.arange(level_count - 1) * 0.01)

    solution = fit_cumulative_logit(data, build_ridge_prior(1), start, tolerance=1e-10)

    assert solution.coefficients == pytest.approx(expected.coefficients, abs=1e-5)


@pytest.mark.parametrize("is_separable", [False, True])
def test_newton_solver_reaches_each_mode_along_penalty_path(is_separable):
    data = simulate_regression_data(2)
    if is_separable:
        data = replace(data, levels=(data.design[:, 0] > 0.5).astype(int))
    solver = NewtonSolver(data)

    for penalty in (100, 80, 1, 1e-3, 1000):
        reference = LogisticRegression(C=1 / penalty, solver="newton-cholesky", tol=1e-12).fit(data.design, data.levels)
        solution = solver.fit(build_ridge_prior(penalty), tolerance=1e-12)
        assert solution.coefficients == pytest.approx(reference.coef_[0], rel=1e-5, abs=1e-5)


@pytest.mark.parametrize("row_count", [12, 60], ids=["fewer rows than columns", "more rows than columns"])
@pytest.mark.parametrize("level_count", [2, 4])
def test_information_matches_finite_differences(row_count, level_count):
    rng = np.random.default_rng(0)
    design = rng.normal(size=(row_count, 14))
    design[:, 0] = design[:, 1]
    data = RegressionData(design, np.arange(row_count) % level_count, rng.uniform(0.5, 2, row_count))
    center = LogitSolution(rng.normal(0, 0.2, 14), np.arange(level_count - 1.0))

    def compute_loss(parameters):
        return data.weights @ compute_ordinal_losses(design @ parameters[:14], data.levels, parameters[14:])

    hessian = approx_hess3(np.r_[center.coefficients, center.cutpoints], compute_loss)
    expected = hessian[:14, :14] - hessian[:14, 14:] @ np.linalg.solve(hessian[14:, 14:], hessian[14:, :14])

    information = NewtonSolver(data, center).get_information()

    assert information.matrix == pytest.approx(expected, abs=1e-4)
    assert information.root.T @ information.root == pytest.approx(expected, abs=1e-4)
    assert len(information.root) <= min(row_count, 14)


def test_solve_bounded_quadratic_matches_non_negative_least_squares():
    rng = np.random.default_rng(0)
    # Ill-conditioned problems, in some of which exchanging all the infeasible variables at once cycles.
    for _ in range(300):
        design = rng.normal(size=(8, 8)) * np.geomspace(1, 0.01, 8) @ rng.normal(size=(8, 8))
        response = rng.normal(size=8)

        solution = solve_bounded_quadratic(design.T @ design, design.T @ response, np.zeros(8), np.zeros(8))

        assert np.linalg.norm(design @ solution - response) == pytest.approx(nnls(design, response)[1], abs=1e-5)
