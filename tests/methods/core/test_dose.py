import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gibleed.methods.core.dose import (
    build_quantile_dose,
    compute_conformal_quantile,
    compute_required_levels,
    find_shortest_intervals,
)
from gibleed.methods.fallbacks import NO_INTERVAL_NOTE, fit_dose_with_fallback
from gibleed.methods.registry import load_method
from support.target_data import build_target_data

METHODS = ["clinical", "mcgb", "logistic"]


def simulate_recipients(seed, row_count):
    rng = np.random.default_rng(seed)
    values = rng.normal(size=(row_count, 4))
    return values, np.ceil(np.exp(0.9 + 0.5 * values[:, 0] + 0.5 * rng.normal(size=row_count)))


def fit_dose(method, values, doses):
    return fit_dose_with_fallback(load_method(method), build_target_data(values, doses, [1, 0, 0, 0]))


def test_conformal_quantile_is_38th_of_39_scores_and_requires_19():
    assert compute_conformal_quantile(np.random.default_rng(0).permutation(np.arange(1.0, 40))) == 38
    assert compute_conformal_quantile(np.arange(1.0, 20)) == 19
    assert compute_conformal_quantile(np.arange(1.0, 19)) is None


@given(st.lists(st.tuples(st.integers(0, 50), st.integers(1, 9)), min_size=1, max_size=30))
def test_weighted_conformal_quantile_equals_that_of_repeated_scores(scores_and_weights):
    scores, weights = np.array(scores_and_weights).T
    repeated_scores = np.sort(np.repeat(scores, weights))
    rank = -(-19 * (len(repeated_scores) + 1) // 20)
    expected = repeated_scores[rank - 1] if rank <= len(repeated_scores) else None
    assert compute_conformal_quantile(scores.astype(float), weights.astype(float)) == expected


def test_weighted_quantile_dose_equals_that_of_repeated_rows():
    values, doses = simulate_recipients(0, 150)
    log_doses = 0.9 + 0.5 * values[:, 0]
    weights = np.where(doses > 4, 5, 1)
    expected = build_quantile_dose((), np.repeat(log_doses, weights)[None], np.repeat(doses, weights))

    dose_model = build_quantile_dose((), log_doses[None], doses, weights.astype(float))

    assert dose_model.margin == expected.margin != build_quantile_dose((), log_doses[None], doses).margin
    assert dose_model.ratios == pytest.approx(expected.ratios)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("doses", [[2.0] * 30, [0.5] * 30, [2.0] * 29 + [3.0], [1.0] * 39 + [40.0]])
def test_fit_dose_gives_ordered_positive_interval_for_tied_doses(method, doses):
    values, _ = simulate_recipients(0, len(doses))
    dose_model, _ = fit_dose(method, values, np.array(doses))

    prediction = dose_model.predict(values)

    assert (prediction.low > 0).all()
    assert ((prediction.low <= prediction.median) & (prediction.median <= prediction.high)).all()
    assert prediction.mean.mean() == pytest.approx(np.mean(doses), rel=0.05)


@pytest.mark.parametrize("method", METHODS)
@pytest.mark.parametrize("recipient_count", [1, 2, 18])
def test_fit_dose_gives_note_instead_of_interval_for_few_recipients(method, recipient_count):
    values, doses = simulate_recipients(0, recipient_count)
    dose_model, note = fit_dose(method, values, doses)

    prediction = dose_model.predict(values)

    assert np.isnan(prediction.low).all() and np.isnan(prediction.high).all()
    assert prediction.mean == pytest.approx(doses.mean())
    assert note.endswith(NO_INTERVAL_NOTE) and "19" in note


@pytest.mark.parametrize("method", METHODS)
def test_fit_dose_covers_new_patients_and_predicts_their_total(method):
    values, doses = simulate_recipients(99, 4000)
    dose_models = [fit_dose(method, *simulate_recipients(seed, 200))[0] for seed in range(3)]

    predictions = [dose_model.predict(values) for dose_model in dose_models]

    coverage = np.mean([(prediction.low <= doses) & (doses <= prediction.high) for prediction in predictions])
    assert 0.94 <= coverage <= 0.99
    assert np.mean([prediction.mean.sum() for prediction in predictions]) == pytest.approx(doses.sum(), rel=0.08)
    mean_absolute_error = np.mean([np.abs(prediction.median - doses) for prediction in predictions])
    assert mean_absolute_error < 0.85 * np.abs(np.median(doses) - doses).mean()
    possible_doses, probabilities = dose_models[0].predict_distribution(values)
    assert (possible_doses * probabilities).sum(axis=1) == pytest.approx(predictions[0].mean)


@given(st.dictionaries(st.integers(1, 30), st.integers(1, 200), min_size=1, max_size=12))
def test_find_shortest_intervals_matches_exhaustive_search(unit_counts):
    units = np.array(sorted(unit_counts), dtype=float)
    probabilities = np.array([unit_counts[unit] for unit in sorted(unit_counts)]) / sum(unit_counts.values())

    def is_covering(low, high):
        return probabilities[(low <= units) & (units <= high)].sum() >= 0.95 - 1e-9

    (low,), (high,) = find_shortest_intervals(probabilities[None], units, 0.95)

    assert is_covering(low, high)
    assert high - low == min(end - start for start in units for end in units if is_covering(start, end))


def test_compute_required_levels_matches_search_of_every_level():
    rng = np.random.default_rng(0)
    units = np.array([1.0, 2, 3, 5, 8, 13])
    probabilities = rng.dirichlet([3, 3, 1, 0.3, 0.1, 0.1], 500)
    doses = rng.integers(1, 15, 500).astype(float)
    nominal_levels = np.linspace(0.95, 1, 11)
    expected_levels = np.full(500, 0.95)
    for nominal_level in nominal_levels[:-1]:
        low, high = find_shortest_intervals(probabilities, units, nominal_level)
        expected_levels[(doses < low) | (doses > high)] = nominal_level + 0.005

    assert compute_required_levels(probabilities, units, doses) == pytest.approx(expected_levels)
