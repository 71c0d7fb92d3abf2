"""Refining a fitted GAM with finer curves for its strongest features, and with surfaces for pairs of them.

The GAM's log-odds are an offset, and the added effects are fitted by one Newton step under a normal prior with mean
zero. They are sums of ramps and of products of two ramps, where a ramp moves by 1 between two knots of one feature.
"""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from itertools import combinations

import numpy as np
from scipy.linalg import cho_factor, cho_solve
from scipy.special import expit

from gibleed.methods.core.additive_terms import compute_knot_weights
from gibleed.methods.core.cumulative_logit import LogitSolution, solve_bounded_quadratic
from gibleed.methods.core.preprocessing import PreprocessedTarget
from gibleed.methods.core.spline_basis import SplineBasis, SplineTerm
from gibleed.model.functions.additive import AdditiveFunction, MainEffect, PairwiseEffect
from gibleed.utils.typing import FloatArray, IntArray

STRONG_FEATURE_COUNT = 10
CURVE_KNOT_COUNT = 14
SURFACE_KNOT_RANKS = (0.03, 0.3, 0.7, 0.97)
MAX_SURFACE_COUNT = 24
# In log-odds, for features whose GAM curves have a standard deviation of 1: the prior standard deviations of a ramp's
# coefficient, of the change at one knot alone, and of the coefficient of a product of ramps.
RAMP_PRIOR_STD = 0.05
KNOT_PRIOR_STD = 0.2
SURFACE_PRIOR_STD = 1.1
# Surfaces are fitted only if the score statistic of all pairs exceeds its null mean by this many standard deviations.
MIN_SURFACE_SCORE_Z = 2.5
# Keeps the prior variances positive for a feature whose GAM curve is flat.
_MIN_STRENGTH = 0.02
_BLOCK_ROW_COUNT = 4096

# Two indices into the list of strong features.
_CurvePair = tuple[int, int]


@dataclass(frozen=True)
class Refinement:
    """The function to add to the GAM, and the refined log-odds of each training row by each inner fold's model."""

    function: AdditiveFunction
    # Of shape (n_folds, n_rows).
    fold_log_odds: FloatArray


@dataclass(frozen=True)
class _Curve:
    """The ramps of one strong feature. They are centered, and rise in the direction of its constraint."""

    feature: int
    knots: FloatArray
    # Of shape (n_knots, n_ramps): the value of each ramp at each knot.
    ramp_values: FloatArray
    # Of shape (n_fits, n_ramps): the lowest coefficients that keep the sum with each fit's GAM curve monotonic.
    lower_bounds: FloatArray
    surface_knot_indices: IntArray
    # Of shape (n_ramps, n_surface_ramps): each of the wider ramps that surfaces use, as a sum of the curve's ramps.
    surface_loadings: FloatArray
    # Multiplies the prior standard deviations, since a strong predictor tends to have larger details and interactions.
    prior_scale: float

    @cached_property
    def surface_ramp_values(self) -> FloatArray:
        return self.ramp_values[self.surface_knot_indices] @ self.surface_loadings

    def build_ramps(self, features: FloatArray) -> FloatArray:
        """Evaluate the ramps, in an array of shape (n_ramps, n_rows)."""
        positions = np.interp(features[:, self.feature], self.knots, np.arange(len(self.knots)))
        fractions = np.clip(positions - np.arange(len(self.knots) - 1)[:, None], 0, 1)
        first_values, last_values = self.ramp_values[[0, -1], :, None]
        return first_values + (last_values - first_values) * fractions

    def compute_prior_precision(self) -> FloatArray:
        """Compute the precision of the ramps' coefficients."""
        differences = np.diff(np.eye(len(self.knots)), axis=0)
        covariance = RAMP_PRIOR_STD**2 * np.eye(len(differences)) + KNOT_PRIOR_STD**2 * differences @ differences.T
        return np.linalg.inv(covariance) / self.prior_scale**2


class GamRefiner:
    """Refines a GAM's fit to all rows, and its fit to each inner fold without that fold's held-out rows.

    Parameters
    ----------
    data : PreprocessedTarget
        The features, binary target and monotonic constraints.
    basis : SplineBasis
        The GAM's basis.
    solutions : list of LogitSolution
        The GAM's fit to all rows, then its fit to each inner fold.
    log_odds : ndarray of shape (1 + n_folds, n_rows)
        The prediction of every row by each of `solutions`.
    """

    def __init__(
        self, data: PreprocessedTarget, basis: SplineBasis, solutions: list[LogitSolution], log_odds: FloatArray
    ) -> None:
        target_data = data.target_data
        self._data = data
        self._log_odds = log_odds
        risks = expit(log_odds)
        # Every fit uses the Hessian weights of the fit to all rows, so that each row's outer product is computed once.
        self._hessian_weights = target_data.row_weights * risks[0] * (1 - risks[0])
        training_mask = target_data.fold_ids != np.arange(-1, len(solutions) - 1)[:, None]
        self._residuals = training_mask * target_data.row_weights * (target_data.observed - risks)
        self._curves = _build_strong_curves(data, basis, solutions, self._hessian_weights)

    def fit_curves(self) -> Refinement:
        """Fit finer curves only."""
        return self._fit([[]] * len(self._log_odds))

    def fit_surfaces(self) -> Refinement | None:
        """Fit finer curves and surfaces, or return None if a score test finds no sign of interactions.

        Each fold selects its own pairs, so that the out-of-fold loss is not biased by the selection.
        """
        pairs = [
            (first, second)
            for first, second in combinations(range(len(self._curves)), 2)
            if _is_pair_allowed(self._data, (self._curves[first].feature, self._curves[second].feature))
        ]
        if not pairs:
            return None
        squared_scores, null_means, null_variances = self._compute_pair_scores(pairs)
        if squared_scores[0].sum() - null_means.sum() <= MIN_SURFACE_SCORE_Z * np.sqrt(null_variances.sum()):
            return None
        selections = np.argsort(-squared_scores, axis=1, kind="stable")[:, :MAX_SURFACE_COUNT]
        return self._fit([[pairs[index] for index in sorted(selection)] for selection in selections])

    def _compute_pair_scores(self, pairs: list[_CurvePair]) -> tuple[FloatArray, FloatArray, FloatArray]:
        """Compute each pair's squared score in each fit, with its null mean and variance in the fit to all rows."""
        weights = self._hessian_weights
        directions = []
        for curve in self._curves:
            ramps = curve.surface_loadings.T @ curve.build_ramps(self._data.features)
            # Uncorrelated combinations of a feature's ramps have nearly independent scores.
            directions.append(curve.prior_scale * np.linalg.eigh((ramps * weights) @ ramps.T)[1].T @ ramps)
        block_starts = np.cumsum([0, *map(len, directions[:-1])])
        first_indices, second_indices = np.transpose(pairs)

        def sum_by_pair(matrix: FloatArray) -> FloatArray:
            block_sums = np.add.reduceat(np.add.reduceat(matrix, block_starts, axis=0), block_starts, axis=1)
            return block_sums[first_indices, second_indices]

        columns = np.vstack(directions)
        variances = (columns**2 * weights) @ (columns**2).T
        # The divisor is that of a ridge estimate, so half of each term is the gain in log posterior from one product.
        divisors = variances + SURFACE_PRIOR_STD**-2
        squared_scores = [sum_by_pair(((columns * row) @ columns.T) ** 2 / divisors) for row in self._residuals]
        null_means = variances / divisors
        return np.array(squared_scores), sum_by_pair(null_means), sum_by_pair(2 * null_means**2)

    def _fit(self, pair_lists: list[list[_CurvePair]]) -> Refinement:
        basis = _RampBasis(self._curves, sorted({pair for pairs in pair_lists for pair in pairs}))
        fit_count = len(pair_lists)
        gradients = np.zeros((fit_count, basis.column_count))
        # The information in the rows that each fit holds out, of which the first has none.
        held_out_information = np.zeros((fit_count, basis.column_count, basis.column_count))
        for fold, row_indices in self._iterate_row_blocks():
            columns = basis.build_columns(self._data.features[row_indices])
            gradients += self._residuals[:, row_indices] @ columns.T
            columns *= np.sqrt(self._hessian_weights[row_indices])
            held_out_information[1 + fold] += columns @ columns.T
        information = held_out_information.sum(axis=0) + basis.compute_prior_precision()
        coefficients = np.array(
            [
                basis.solve_monotonic(information - held_out_information[index], gradients[index], index, pairs)
                for index, pairs in enumerate(pair_lists)
            ]
        )
        fold_log_odds = self._log_odds[1:].copy()
        for _, row_indices in self._iterate_row_blocks():
            fold_log_odds[:, row_indices] += coefficients[1:] @ basis.build_columns(self._data.features[row_indices])
        return Refinement(basis.to_function(coefficients[0]), fold_log_odds)

    def _iterate_row_blocks(self) -> Iterator[tuple[int, IntArray]]:
        """Yield each fold with its held-out rows, in blocks that bound the memory of the design matrix."""
        for fold, (_, test_indices) in enumerate(self._data.target_data.split_folds()):
            for start in range(0, len(test_indices), _BLOCK_ROW_COUNT):
                yield fold, test_indices[start : start + _BLOCK_ROW_COUNT]


class _RampBasis:
    """An intercept, the ramps of each curve, and the products of the surface ramps of each pair."""

    def __init__(self, curves: list[_Curve], pairs: list[_CurvePair]) -> None:
        self._curves = curves
        shapes = [tuple(curves[index].surface_loadings.shape[1] for index in pair) for pair in pairs]
        sizes = [1, *(len(curve.knots) - 1 for curve in curves), *(rows * columns for rows, columns in shapes)]
        self.column_count = sum(sizes)
        self._main_column_count = sum(sizes[: 1 + len(curves)])
        _, *index_blocks = np.split(np.arange(self.column_count), np.cumsum(sizes)[:-1])
        self._curve_indices = index_blocks[: len(curves)]
        # For each pair, the column of each product, in an array of shape (n_first_ramps, n_second_ramps).
        self._product_indices = {
            pair: indices.reshape(shape)
            for pair, indices, shape in zip(pairs, index_blocks[len(curves) :], shapes, strict=True)
        }

    def build_columns(self, features: FloatArray) -> FloatArray:
        """Build the transposed design matrix."""
        ramps = [curve.build_ramps(features) for curve in self._curves]
        wide_ramps = [curve.surface_loadings.T @ values for curve, values in zip(self._curves, ramps, strict=True)]
        products = [
            (wide_ramps[first][:, None] * wide_ramps[second]).reshape(-1, len(features))
            for first, second in self._product_indices
        ]
        return np.vstack([np.ones(len(features)), *ramps, *products])

    def compute_prior_precision(self) -> FloatArray:
        precision = np.zeros((self.column_count,) * 2)
        precision[0, 0] = 1e-6
        for curve, indices in zip(self._curves, self._curve_indices, strict=True):
            precision[np.ix_(indices, indices)] = curve.compute_prior_precision()
        for (first, second), indices in self._product_indices.items():
            prior_std = SURFACE_PRIOR_STD * self._curves[first].prior_scale * self._curves[second].prior_scale
            precision[indices, indices] = prior_std**-2
        return precision

    def solve_monotonic(
        self, information: FloatArray, gradient: FloatArray, fit_index: int, pairs: list[_CurvePair]
    ) -> FloatArray:
        """Maximize the quadratic log posterior with surfaces only for `pairs`, subject to the constraints.

        A product lowers the slope of one feature for some values of the other. Each product therefore keeps the sign of
        its unconstrained estimate, and is combined with the multiple of a constrained feature's ramp that cancels its
        lowest slope. In those variables the constraints are lower bounds.
        """
        used_indices = np.concatenate(
            [np.arange(self._main_column_count), *(self._product_indices[pair].ravel() for pair in pairs)]
        )
        information = information.take(used_indices, axis=0).take(used_indices, axis=1)
        gradient = gradient[used_indices]
        estimates = np.zeros(self.column_count)
        estimates[used_indices] = cho_solve(cho_factor(information, check_finite=False), gradient)
        signs = np.where(estimates < 0, -1.0, 1.0)
        signs[: self._main_column_count] = 1
        lower_bounds, corrections = self._build_constraints(signs, fit_index, pairs)

        def transform_columns(matrix: FloatArray) -> FloatArray:
            return matrix * signs[used_indices] + matrix[..., : len(corrections)] @ corrections[:, used_indices]

        variables = np.zeros(self.column_count)
        variables[used_indices] = solve_bounded_quadratic(
            transform_columns(transform_columns(information).T),
            transform_columns(gradient),
            lower_bounds[used_indices],
            (signs * estimates)[used_indices],
        )
        coefficients = signs * variables
        coefficients[: len(corrections)] += corrections @ variables
        return coefficients

    def _build_constraints(
        self, signs: FloatArray, fit_index: int, pairs: list[_CurvePair]
    ) -> tuple[FloatArray, FloatArray]:
        """Return each variable's lower bound, and what it adds to the intercept and to each ramp's coefficient."""
        lower_bounds = np.full(self.column_count, -np.inf)
        corrections = np.zeros((self._main_column_count, self.column_count))
        for curve, indices in zip(self._curves, self._curve_indices, strict=True):
            lower_bounds[indices] = curve.lower_bounds[fit_index]
        for pair in pairs:
            indices = self._product_indices[pair]
            for curve_index, other_index, grid in ((*pair, indices), (*pair[::-1], indices.T)):
                curve = self._curves[curve_index]
                if np.isfinite(curve.lower_bounds[0, 0]):
                    lowest_slopes = (signs[grid] * self._curves[other_index].surface_ramp_values[:, None]).min(axis=0)
                    ramp_indices = self._curve_indices[curve_index][:, None, None]
                    corrections[ramp_indices, grid] = -curve.surface_loadings[:, :, None] * lowest_slopes
                    lower_bounds[grid] = 0
        return lower_bounds, corrections

    def to_function(self, coefficients: FloatArray) -> AdditiveFunction:
        """Convert fitted coefficients to the equivalent additive function."""
        main_effects = tuple(
            MainEffect(feature=curve.feature, knots=curve.knots, knot_values=curve.ramp_values @ coefficients[indices])
            for curve, indices in zip(self._curves, self._curve_indices, strict=True)
        )
        pairwise_effects = []
        for pair, indices in self._product_indices.items():
            first, second = (self._curves[index] for index in pair)
            if coefficients[indices].any():
                effect = PairwiseEffect(
                    features=(first.feature, second.feature),
                    knots=(first.knots[first.surface_knot_indices], second.knots[second.surface_knot_indices]),
                    knot_values=first.surface_ramp_values @ coefficients[indices] @ second.surface_ramp_values.T,
                )
                pairwise_effects.append(effect)
        return AdditiveFunction(
            intercept=coefficients[0], main_effects=main_effects, pairwise_effects=tuple(pairwise_effects)
        )


def _build_strong_curves(
    data: PreprocessedTarget, basis: SplineBasis, solutions: list[LogitSolution], row_weights: FloatArray
) -> list[_Curve]:
    """Build the ramps of the features whose GAM curves vary most, in the order of the features."""
    coefficients = np.array([solution.coefficients for solution in solutions])
    term_ends = np.cumsum([term.basis_values.shape[1] for term in basis.terms])
    # For each term, its curve in each fit, in an array of shape (n_fits, n_knots).
    gam_curves = [
        slopes @ term.basis_values.T
        for term, slopes in zip(basis.terms, np.hsplit(coefficients, term_ends)[:-1], strict=True)
    ]
    strengths = np.array(
        [
            np.interp(data.features[:, term.feature], term.knots, values[0]).std()
            for term, values in zip(basis.terms, gam_curves, strict=True)
        ]
    )
    return [
        _build_curve(basis.terms[index], gam_curves[index], strengths[index], data.features, row_weights)
        for index in sorted(np.argsort(-strengths, kind="stable")[:STRONG_FEATURE_COUNT])
    ]


def _build_curve(
    term: SplineTerm, gam_curves: FloatArray, strength: float, features: FloatArray, row_weights: FloatArray
) -> _Curve:
    knot_indices = np.unique(np.linspace(0, len(term.knots) - 1, CURVE_KNOT_COUNT).round().astype(int))
    knots = term.knots[knot_indices]
    widths = np.diff(knots)
    sign = term.monotonic_constraint or 1
    steps = np.tri(len(knots), len(widths), k=-1)
    step_means = compute_knot_weights(features[:, term.feature], knots, row_weights) @ steps

    lower_bounds = np.full((len(gam_curves), len(widths)), -np.inf)
    if term.monotonic_constraint:
        gam_slopes = np.maximum(sign * np.diff(gam_curves) / np.diff(term.knots), 0)
        lower_bounds = -widths * np.minimum.reduceat(gam_slopes, knot_indices[:-1], axis=1)

    surface_knot_indices = np.unique(np.abs(term.knot_ranks[knot_indices, None] - SURFACE_KNOT_RANKS).argmin(axis=0))
    if len(surface_knot_indices) == 1:
        surface_knot_indices = np.array([0, len(widths)])
    # Each surface ramp is linear between its two knots, so it weights the ramps between them by their widths.
    surface_loadings = np.diff(steps[surface_knot_indices], axis=0).T * widths[:, None]
    return _Curve(
        feature=term.feature,
        knots=knots,
        ramp_values=sign * (steps - step_means),
        lower_bounds=lower_bounds,
        surface_knot_indices=surface_knot_indices,
        surface_loadings=surface_loadings / surface_loadings.sum(axis=0),
        prior_scale=float(np.sqrt(max(strength, _MIN_STRENGTH))),
    )


def _is_pair_allowed(data: PreprocessedTarget, features: tuple[int, int]) -> bool:
    input_names = frozenset(data.get_input_names(features))
    # An interaction with a missing indicator would let one missing value change the effect of another input.
    has_missing_indicator = any(data.feature_kinds[feature] == "missing_indicator" for feature in features)
    return len(input_names) == 2 and not has_missing_indicator and input_names not in data.target_data.excluded_pairs
