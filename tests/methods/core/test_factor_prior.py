import numpy as np
import pytest
from scipy import sparse
from scipy.optimize import minimize
from scipy.stats import multivariate_normal

from gibleed.methods.core.cumulative_logit import RegressionData, compute_ordinal_losses, fit_cumulative_logit
from gibleed.methods.core.factor_prior import FactorPrior, Loadings
from gibleed.methods.core.linear_algebra import Information

COLUMN_COUNT = 20


def build_prior(rng):
    """Return a prior with bounds on every other coefficient, its loadings as an array, and its covariance."""
    loadings = np.c_[rng.normal(0, 0.3, (COLUMN_COUNT, 3)), np.eye(COLUMN_COUNT) + np.eye(COLUMN_COUNT, k=1) / 2]
    variances = rng.uniform(0.05, 0.5, loadings.shape[1])
    prior = FactorPrior.from_loadings(
        mean=rng.normal(0, 0.1, COLUMN_COUNT),
        lower_bounds=np.tile([0, -np.inf], COLUMN_COUNT // 2),
        variances=variances,
        loadings=Loadings(loadings[:, :3], sparse.csr_array(loadings[:, 3:])),
    )
    return prior, loadings, loadings * variances @ loadings.T


@pytest.mark.parametrize("row_count", [12, 200], ids=["fewer rows than columns", "more rows than columns"])
@pytest.mark.parametrize("level_count", [2, 4])
def test_factor_prior_mode_matches_general_optimizer(row_count, level_count):
    rng = np.random.default_rng(0)
    prior, _, covariance = build_prior(rng)
    design = rng.normal(size=(row_count, COLUMN_COUNT))
    data = RegressionData(design, np.arange(row_count) % level_count, rng.uniform(0.5, 2, row_count))

    def compute_objective(parameters):
        coefficients, cutpoint_gaps = np.split(parameters, [COLUMN_COUNT])
        deviations = coefficients - prior.mean
        loss = data.weights @ compute_ordinal_losses(design @ coefficients, data.levels, cutpoint_gaps.cumsum())
        return loss + deviations @ np.linalg.solve(covariance, deviations) / 2

    bounds = [(bound, None) for bound in [*prior.lower_bounds, -np.inf, *[0.01] * (level_count - 2)]]
    start = np.r_[np.zeros(COLUMN_COUNT), np.ones(level_count - 1)]
    expected = minimize(compute_objective, start, bounds=bounds, tol=1e-14).x

    solution = fit_cumulative_logit(data, prior, tolerance=1e-10)

    assert solution.coefficients == pytest.approx(expected[:COLUMN_COUNT], abs=1e-4)
    assert solution.cutpoints == pytest.approx(expected[COLUMN_COUNT:].cumsum(), abs=1e-4)
    assert (solution.coefficients == 0).sum() == (expected == 0).sum() > 0


def test_factor_posterior_matches_posterior_of_factors():
    rng = np.random.default_rng(0)
    prior, loadings, _ = build_prior(rng)
    root = rng.normal(size=(8, COLUMN_COUNT))
    information = root.T @ root
    center, gradient = rng.normal(size=(2, COLUMN_COUNT))
    covariance = np.linalg.inv(loadings.T @ information @ loadings + np.diag(1 / prior.variances))
    expected_factors = covariance @ loadings.T @ (gradient + information @ (center - prior.mean))

    posterior = prior.build_posterior(Information(information))

    assert posterior.estimate_factors(center, gradient) == pytest.approx(expected_factors)
    assert posterior.compute_effective_dfs() == pytest.approx(1 - np.diag(covariance) / prior.variances)
    assert posterior.multiply_covariance(np.eye(COLUMN_COUNT)) == pytest.approx(loadings @ covariance @ loadings.T)


def test_factor_prior_without_information_gives_its_mean():
    prior, _, _ = build_prior(np.random.default_rng(0))
    unbounded_prior = FactorPrior.from_loadings(
        prior.mean, np.full(COLUMN_COUNT, -np.inf), prior.variances, prior.loadings
    )
    data = RegressionData(np.zeros((50, COLUMN_COUNT)), np.arange(50) % 2, np.ones(50))

    assert fit_cumulative_logit(data, unbounded_prior).coefficients == pytest.approx(prior.mean)
    assert (fit_cumulative_logit(data, prior).coefficients >= prior.lower_bounds).all()


def test_append_coefficients_adds_independent_variances():
    prior, _, covariance = build_prior(np.random.default_rng(0))
    expected = sparse.block_diag([covariance, 9 * np.eye(2)]).toarray()

    assert np.linalg.inv(prior.append_coefficients(2, 9.0).precision) == pytest.approx(expected)


@pytest.mark.parametrize("row_count", [12, 200], ids=["fewer rows than columns", "more rows than columns"])
def test_log_evidence_matches_marginal_density_of_linear_model(row_count):
    rng = np.random.default_rng(0)
    prior, _, covariance = build_prior(rng)
    design = rng.normal(size=(row_count, COLUMN_COUNT))
    response = rng.normal(size=row_count)
    center = rng.normal(size=COLUMN_COUNT)
    information = Information(design, is_root=True) if row_count < COLUMN_COUNT else Information(design.T @ design)
    noise = np.eye(row_count)
    log_marginal = multivariate_normal.logpdf(response, design @ prior.mean, noise + design @ covariance @ design.T)
    expected = log_marginal - multivariate_normal.logpdf(response, design @ center, noise)

    log_evidence = prior.build_posterior(information).compute_log_evidence(
        center, (response - design @ center) @ design
    )

    assert log_evidence == pytest.approx(expected)
