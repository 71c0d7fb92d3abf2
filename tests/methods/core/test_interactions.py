import numpy as np
import pytest
from scipy.spatial.distance import cdist
from scipy.special import expit
from sklearn.metrics import mutual_info_score

from gibleed.methods.core.gam import CrossValidatedGam, GamFitter
from gibleed.methods.core.interactions import _compute_score_statistics, _select_forward, screen_interactions
from gibleed.methods.core.pair_shortlist import (
    PairShortlister,
    compute_distance_correlation,
    compute_mutual_information,
)
from gibleed.methods.core.preprocessing import fit_preprocessor, preprocess_target
from gibleed.methods.core.spline_basis import build_basis
from gibleed.methods.registry import load_method
from support.target_data import build_target_data, sample_outcomes, simulate_additive_cohort


def run_screen(values, observed):
    target_data = build_target_data(values, observed)
    data = preprocess_target(target_data, fit_preprocessor(target_data))
    return screen_interactions(CrossValidatedGam(data, GamFitter(build_basis(data))), include_all_indicators=False)


@pytest.mark.parametrize("pair", [(0, 1), (5, 8)], ids=["with main effects", "without main effects"])
@pytest.mark.parametrize("seed", range(3))
def test_screen_finds_strong_interaction(pair, seed):
    rng, values, log_odds = simulate_additive_cohort(seed)

    screen = run_screen(values, sample_outcomes(rng, log_odds + 0.8 * values[:, pair[0]] * values[:, pair[1]]))

    assert screen.pairs == [pair]
    assert np.median(screen.records[0].strengths) > 0.1


def test_screen_false_positive_rate_is_at_most_one_in_ten():
    cohorts = (simulate_additive_cohort(seed) for seed in range(20))
    screens = [run_screen(values, sample_outcomes(rng, log_odds)) for rng, values, log_odds in cohorts]
    assert sum(bool(screen.pairs) for screen in screens) <= 2


@pytest.mark.parametrize("method", ["clinical", "mcgb"])
def test_fit_risk_includes_only_screened_pairs(method):
    rng, values, additive_log_odds = simulate_additive_cohort(0)
    interaction_log_odds = additive_log_odds + values[:, 0] * values[:, 1]

    def fit_pairs(log_odds, **settings):
        risk_fit = load_method(method).fit_risk(build_target_data(values, sample_outcomes(rng, log_odds), **settings))
        return [effect.features for effect in risk_fit.risk_model.raw_predictor.function.pairwise_effects]

    assert fit_pairs(additive_log_odds) == []
    assert fit_pairs(interaction_log_odds) == [(0, 1)]
    assert fit_pairs(interaction_log_odds, interactions=False) == []


def test_shortlist_measures_match_their_definitions():
    rng = np.random.default_rng(0)
    x = rng.integers(0, 4, 300)
    y = (x**2 + rng.integers(0, 3, 300)) % 5
    tables = np.histogram2d(x, y, [np.arange(5), np.arange(6)])[0][None] / 300

    def compute_centered_distances(values):
        distances = cdist(values[:, None], values[:, None])
        return distances - distances.mean(axis=0) - distances.mean(axis=1)[:, None] + distances.mean()

    x_distances = compute_centered_distances(x)
    y_distances = compute_centered_distances(y)
    scale = np.sqrt((x_distances**2).mean() * (y_distances**2).mean())
    expected_correlation = np.sqrt((x_distances * y_distances).mean() / scale)
    assert compute_distance_correlation(tables, np.arange(4.0), np.arange(5.0))[0] == pytest.approx(
        expected_correlation
    )
    assert compute_mutual_information(tables)[0] == pytest.approx(mutual_info_score(x, y))


def test_pair_shortlister_ranks_interaction_with_indicator_first():
    rng = np.random.default_rng(0)
    ranks = np.c_[rng.random((3000, 3)), rng.random((3000, 3)) < 0.4]
    pairs = np.array([(first, second) for first in range(3) for second in range(first + 1, 6)])
    # Only the selected rows have the interaction of (1, 4); the others have a stronger one of (0, 2).
    centered = ranks - ranks.mean(axis=0)
    observed = sample_outcomes(rng, 6 * centered[:, 1] * centered[:, 4])
    observed[1000:] = centered[1000:, 0] * centered[1000:, 2] > 0

    indices = PairShortlister(ranks, pairs).select_pairs(
        np.arange(1000), observed=observed[:1000], risks=np.full(1000, 0.5), weights=np.ones(1000)
    )

    assert pairs[indices[0]].tolist() == [1, 4]


def test_score_statistics_match_schur_complement():
    rng, values, log_odds = simulate_additive_cohort(0, row_count=500)
    target_data = build_target_data(values, sample_outcomes(rng, log_odds + 0.5 * values[:, 0] * values[:, 1]))
    data = preprocess_target(target_data, fit_preprocessor(target_data))
    gam = CrossValidatedGam(data, GamFitter(build_basis(data)))
    fit = gam.full_fit
    risks = expit(fit.predict_log_odds(gam.design))
    # The last column is mostly absorbed by a main effect.
    products = np.c_[np.tanh(values[:, :3]) * np.tanh(values[:, 1:4]), values[:, 4] + 0.3 * rng.normal(size=500)]
    columns = np.c_[np.ones(500), gam.design, products]
    padding = (1, 4)
    precision = np.pad(fit.posterior.prior.precision, padding)
    deviations = np.pad(fit.solution.coefficients - fit.posterior.prior.mean, padding)
    covariance = np.linalg.inv(columns.T * risks * (1 - risks) @ columns + precision)
    newton_step = covariance @ ((target_data.observed - risks) @ columns - precision @ deviations)
    expected_information = np.linalg.inv(covariance[-4:, -4:])

    gradient, information = _compute_score_statistics(fit, gam.get_regression_data(slice(None)), risks, products, 1.0)

    stds = np.sqrt(np.diag(expected_information))
    std_ratios = np.sqrt(np.diag(information)) / stds
    # An inexact projection can only overstate the information, which makes the score test conservative.
    assert (std_ratios >= 1).all()
    assert (std_ratios < [1.02, 1.02, 1.02, 1.05]).all()
    assert gradient / stds == pytest.approx(expected_information @ newton_step[-4:] / stds, abs=0.03)


@pytest.mark.parametrize("scale", [1e2, 1e8, 1e16])
def test_select_forward_selects_only_independent_columns_at_any_scale(scale):
    rng = np.random.default_rng(0)
    columns = rng.normal(size=(50, 4)) @ rng.normal(size=(4, 10))
    gradient = scale * columns.T @ rng.normal(0, 100, 50) + np.sqrt(scale) * 1e-6 * rng.normal(size=10)

    selected_indices = _select_forward(gradient, scale * columns.T @ columns, critical_z=2.5)

    assert len(selected_indices) == len(set(selected_indices)) == 4
