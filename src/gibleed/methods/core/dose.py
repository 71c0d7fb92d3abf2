"""The two forms of dose model, and their cross-conformal 95% prediction intervals.

An ordinal dose is a cumulative logit over whole units; its interval is the shortest range of units that holds a
conformally chosen probability. A quantile dose wraps any model of the log dose's quantiles; its interval is widened
by a conformal margin.
"""

from collections.abc import Callable, Sequence

import numpy as np

from gibleed.methods.core.cumulative_logit import LogitSolution, RegressionData, fit_null_model
from gibleed.methods.core.regression_folds import RegressionFold, build_regression_folds
from gibleed.methods.target_data import TargetData
from gibleed.model.doses import (
    INTERVAL_COVERAGE,
    IntervalTable,
    OrdinalDose,
    QuantileDose,
    compute_level_probabilities,
    round_to_units,
    sort_quantiles,
)
from gibleed.model.functions.additive import AdditiveFunction
from gibleed.model.predictors import RawPredictor
from gibleed.utils.typing import FloatArray, IntArray

MAX_DOSE_LEVELS = 60
# With fewer nonconformity scores, the rank needed for 95% coverage exceeds their number.
MIN_CONFORMAL_SCORES = 19
_PROBABILITY_TOLERANCE = 1e-9
_CANDIDATE_NOMINAL_LEVELS = np.r_[np.arange(INTERVAL_COVERAGE, 0.999, 0.005), 1.0]
_RATIO_COUNT = 100


def compute_conformal_quantile(scores: FloatArray, sample_weights: FloatArray | None = None) -> float | None:
    """Return the value that a new nonconformity score does not exceed with probability 0.95.

    It is the score of rank ceil(0.95 * (n + 1)), where n is the total frequency weight; None if that rank exceeds n.
    """
    weights = np.ones(len(scores)) if sample_weights is None else sample_weights
    order = np.argsort(scores)
    index = np.searchsorted(np.cumsum(weights[order]), round((float(weights.sum()) + 1) * INTERVAL_COVERAGE, 9))
    return float(scores[order[index]]) if index < len(scores) else None


def fit_ordinal_dose(
    target_data: TargetData,
    design: FloatArray,
    fit_regression: Callable[[RegressionData, LogitSolution | None], LogitSolution],
    build_predictor: Callable[[FloatArray], RawPredictor],
) -> OrdinalDose:
    """Fit an ordinal dose model, and calibrate its intervals on the inner folds.

    Parameters
    ----------
    target_data : TargetData
        The doses of the product's recipients.
    design : ndarray of shape (n_rows, n_columns)
        The design matrix.
    fit_regression : callable
        Fits a cumulative logit to some rows of `design`, from a starting solution if it is given one.
    build_predictor : callable
        Converts coefficients to a predictor of `design @ coefficients`.
    """
    weights = target_data.row_weights
    levels = assign_dose_levels(target_data.observed)[1]
    data = RegressionData(design, levels, weights)
    solution = fit_regression(data, None) if levels.any() else fit_null_model(data)
    fold_solutions = []
    for fold in build_regression_folds(levels, solution, target_data.split_folds()):
        train_indices = fold.train_indices
        fold_data = RegressionData(design[train_indices], fold.levels[train_indices], weights[train_indices])
        fold_solutions.append((fold, fit_regression(fold_data, fold.start) if fold.has_cutpoints else fold.start))
    return build_ordinal_dose(target_data, design, solution, fold_solutions, build_predictor(solution.coefficients))


def assign_dose_levels(observed: FloatArray) -> tuple[FloatArray, IntArray]:
    """Return the units of each level of an ordinal dose model, and the level of each of the `observed` doses."""
    return np.unique(coarsen_dose_levels(round_to_units(observed)), return_inverse=True)


def build_ordinal_dose(
    target_data: TargetData,
    design: FloatArray,
    solution: LogitSolution,
    fold_solutions: Sequence[tuple[RegressionFold, LogitSolution]],
    raw_predictor: RawPredictor,
) -> OrdinalDose:
    """Build a dose model from a `solution` for the levels of `assign_dose_levels`, with conformal intervals."""
    doses = round_to_units(target_data.observed)
    units, levels = assign_dose_levels(target_data.observed)
    weights = target_data.row_weights
    required_levels = np.ones(len(doses))
    for fold, fold_solution in fold_solutions:
        scores = design[fold.test_indices] @ fold_solution.coefficients
        probabilities = compute_level_probabilities(scores, fold_solution.cutpoints)
        required_levels[fold.test_indices] = compute_required_levels(
            probabilities, units[fold.present_levels], doses[fold.test_indices]
        )
    nominal_level = compute_conformal_quantile(required_levels, weights)
    interval_table = None if nominal_level is None else build_interval_table(units, solution.cutpoints, nominal_level)
    return OrdinalDose(
        raw_predictor=raw_predictor,
        units=units,
        means=np.bincount(levels, weights * target_data.observed) / np.bincount(levels, weights),
        cutpoints=solution.cutpoints,
        interval_table=interval_table,
    )


def fit_constant_dose(target_data: TargetData) -> OrdinalDose:
    """Fit the marginal distribution of the doses: the baseline comparator, and the fallback for few recipients."""
    empty_design = np.empty((len(target_data.observed), 0))
    constant_predictor = RawPredictor(function=AdditiveFunction(intercept=0))
    return fit_ordinal_dose(
        target_data, empty_design, lambda data, _: fit_null_model(data), lambda _: constant_predictor
    )


def coarsen_dose_levels(doses: FloatArray) -> FloatArray:
    """Round `doses` up to at most MAX_DOSE_LEVELS of their distinct values, which include the largest."""
    units = np.unique(doses)
    if len(units) <= MAX_DOSE_LEVELS:
        return doses
    coarse_units = np.unique(units[np.geomspace(1, len(units), MAX_DOSE_LEVELS).round().astype(int) - 1])
    return coarse_units[np.searchsorted(coarse_units, doses)]


def find_shortest_intervals(
    probabilities: FloatArray, units: FloatArray, nominal_level: float | FloatArray, *, monotone: bool = False
) -> tuple[FloatArray, FloatArray]:
    """Return the ends of each row's shortest interval of `units` with probability at least `nominal_level`.

    `nominal_level` is a number, or a column with one for each row. Ties go to the interval with the highest
    probability. With `monotone`, the rows must be sorted by score, and an end that would decrease from one row to the
    next is raised.
    """
    end_indices, masses = _find_interval_ends(probabilities, nominal_level)
    valid_mask = masses >= nominal_level - 2 * _PROBABILITY_TOLERANCE
    low_indices = np.where(valid_mask, units[end_indices] - units - masses / 2, np.inf).argmin(axis=1)
    if monotone:
        low_indices = np.maximum.accumulate(low_indices)
    high_indices = end_indices[np.arange(len(probabilities)), low_indices]
    if monotone:
        high_indices = np.maximum.accumulate(high_indices)
    return units[low_indices], units[high_indices]


def _find_interval_ends(probabilities: FloatArray, nominal_level: float | FloatArray) -> tuple[IntArray, FloatArray]:
    """For each row and start index, return the end index that reaches `nominal_level`, and the interval's mass.

    If no end reaches it, the interval ends at the last level and its mass is lower.
    """
    row_count, level_count = probabilities.shape
    mass_through = np.cumsum(probabilities, axis=1)
    mass_before = mass_through - probabilities
    # Offsetting each row by twice its index keeps the flattened array sorted, so that one search serves all rows.
    row_indices = np.arange(row_count)[:, None]
    search_values = mass_before + 2 * row_indices + nominal_level - _PROBABILITY_TOLERANCE
    flat_indices = np.searchsorted((mass_through + 2 * row_indices).ravel(), search_values)
    end_indices = np.minimum(flat_indices - level_count * row_indices, level_count - 1)
    return end_indices, np.take_along_axis(mass_through, end_indices, axis=1) - mass_before


def compute_required_levels(probabilities: FloatArray, units: FloatArray, doses: FloatArray) -> FloatArray:
    """Compute each row's lowest nominal level from which all intervals contain its dose; 1 if there is none."""
    # Every interval contains a dose that has more than the non-coverage probability on both sides of it.
    lower_masses = (probabilities * (units <= doses[:, None])).sum(axis=1)
    upper_masses = (probabilities * (units >= doses[:, None])).sum(axis=1)
    tail_indices = np.flatnonzero(np.minimum(lower_masses, upper_masses) < 1 - INTERVAL_COVERAGE + 1e-6)
    candidate_count = len(_CANDIDATE_NOMINAL_LEVELS) - 1
    row_indices = np.tile(tail_indices, candidate_count)
    level_indices = np.arange(candidate_count).repeat(len(tail_indices))
    nominal_levels = _CANDIDATE_NOMINAL_LEVELS[level_indices, None]
    low, high = find_shortest_intervals(probabilities[row_indices], units, nominal_levels)
    miss_mask = (doses[row_indices] < low) | (doses[row_indices] > high)
    required_levels = np.full(len(doses), INTERVAL_COVERAGE)
    np.maximum.at(required_levels, row_indices[miss_mask], _CANDIDATE_NOMINAL_LEVELS[level_indices[miss_mask] + 1])
    return required_levels


def build_interval_table(units: FloatArray, cutpoints: FloatArray, nominal_level: float) -> IntervalTable:
    """Tabulate the interval as a function of the score, so that prediction is a lookup."""
    score_grid = np.arange(cutpoints.min(initial=0) - 8, cutpoints.max(initial=0) + 8, 0.02)
    probabilities = compute_level_probabilities(score_grid, cutpoints)
    low, high = find_shortest_intervals(probabilities, units, nominal_level, monotone=True)
    # A score between two grid points gets the union of their intervals.
    low = np.r_[low[0], low]
    high = np.r_[high, high[-1]]
    change_indices = np.flatnonzero((np.diff(low) != 0) | (np.diff(high) != 0))
    start_indices = np.r_[0, change_indices + 1]
    return IntervalTable(
        edges=score_grid[change_indices], low=low[start_indices], high=high[start_indices], level=nominal_level
    )


def build_quantile_dose(
    raw_predictors: Sequence[RawPredictor],
    out_of_fold_logs: FloatArray,
    observed: FloatArray,
    sample_weights: FloatArray | None = None,
) -> QuantileDose:
    """Add a conformal margin and a residual distribution to predictors of the log dose.

    Parameters
    ----------
    raw_predictors : sequence of RawPredictor
        Predictors of the low, middle and high quantiles in any order, or of the middle alone.
    out_of_fold_logs : ndarray of shape (n_predictors, n_rows)
        Their out-of-fold predictions.
    observed : ndarray of shape (n_rows,)
        The doses.
    sample_weights : ndarray of shape (n_rows,), optional
        Frequency weights.
    """
    weights = np.ones(len(observed)) if sample_weights is None else sample_weights
    low, middle, high = sort_quantiles(out_of_fold_logs)
    doses = round_to_units(observed)
    # An interval's end rounds to the dose from half a unit away, and no interval starts below one unit.
    scores = np.maximum(low - np.log(doses + 0.5), np.where(doses > 1, np.log(doses - 0.5) - high, -np.inf))
    margin = compute_conformal_quantile(scores, weights)

    # Summarize the ratios of observed to predicted dose by their sums over equally likely quantile bins.
    predicted = np.exp(middle)
    row_ratios = observed / predicted
    order = np.argsort(row_ratios)
    cumulative_weights = np.r_[0, weights[order].cumsum()]
    cumulative_ratios = np.r_[0, (weights * row_ratios)[order].cumsum()]
    bin_edges = np.linspace(0, cumulative_weights[-1], _RATIO_COUNT + 1)
    ratios = np.diff(np.interp(bin_edges, cumulative_weights, cumulative_ratios))
    # Exponentiating gives a median, not a mean, so totals would be too low without this rescaling.
    ratios *= (weights * observed).sum() / (weights * predicted).sum() / ratios.mean()
    return QuantileDose(
        raw_predictors=tuple(raw_predictors), margin=None if margin is None else max(margin + 1e-9, 0), ratios=ratios
    )
