"""Fitting the Gaussian model of normal scores from which missing values are imputed.

An ordinary conditional mean could violate a monotonic constraint: a higher pulse might imply a higher haemoglobin,
and so a lower risk. Here an unconstrained feature is imputed from unconstrained features alone, and constrained
features may only move each other in the same direction of risk. That holds for every pattern of missing values if
their precision matrix is an M-matrix (Slawski and Hein, 2015).
"""

import numpy as np
from scipy.linalg import inv
from scipy.linalg.lapack import dposv
from scipy.special import ndtri

from gibleed.methods.core.weighted_statistics import sort_recorded_values
from gibleed.methods.sampling import subsample_rows
from gibleed.model.functions.additive import MainEffect
from gibleed.model.imputation import GaussianImputer
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

_SCALE_PROBABILITIES = np.array([0, 2.5, 10, 25, 50, 75, 90, 97.5, 100]) / 100
_MIN_EIGENVALUE = 0.02
_MAX_CORRELATION_ROWS = 20_000
_MAX_DESCENT_SWEEPS = 200
_MAX_BLOCK_PIVOTS = 10
_MAX_PIVOTS = 1000


class ImputerFitter:
    """The normal scores and correlations of `features`, in which NaN is missing, for imputers under any constraints."""

    def __init__(self, features: FloatArray) -> None:
        self._scales = tuple(_fit_normal_scale(index, column) for index, column in enumerate(features.T))
        sample = subsample_rows(features, _MAX_CORRELATION_ROWS)
        scores = np.array([scale(sample[:, scale.feature]) for scale in self._scales]).T
        self._correlation = _estimate_correlation(scores)
        self._precision = inv(self._correlation).round(6)
        self._imputers: dict[tuple[int, ...], GaussianImputer] = {}

    def fit(self, monotonic_constraints: IntArray) -> GaussianImputer:
        """Fit the imputer that preserves `monotonic_constraints`, which has one sign for each feature."""
        key = tuple(monotonic_constraints.tolist())
        if key not in self._imputers:
            constrained_precision = _compute_constrained_precision(self._correlation, monotonic_constraints)
            self._imputers[key] = GaussianImputer(
                scales=self._scales, constrained_precision=constrained_precision.round(6), precision=self._precision
            )
        return self._imputers[key]


def compute_midrank_fraction(sorted_values: FloatArray, points: FloatArray) -> FloatArray:
    """Compute the fraction of `sorted_values` below each of `points`, counting ties as half."""
    below_counts = np.searchsorted(sorted_values, points)
    at_or_below_counts = np.searchsorted(sorted_values, points, side="right")
    return (below_counts + at_or_below_counts) / (2 * len(sorted_values))


def _fit_normal_scale(feature: int, values: FloatArray) -> MainEffect:
    """Fit a piecewise-linear map from a feature to standardized normal scores."""
    sorted_values = sort_recorded_values(values)
    knot_ranks = np.rint(_SCALE_PROBABILITIES * (len(sorted_values) - 1)).astype(np.int64)
    knots = np.array(sorted(set(sorted_values[knot_ranks].tolist())))
    knot_scores = ndtri(compute_midrank_fraction(sorted_values, knots))
    scores = np.interp(sorted_values, knots, knot_scores)
    mean = scores.sum() / len(scores)
    scores -= mean
    std = np.sqrt(scores @ scores / len(scores))
    return MainEffect(feature=feature, knots=knots, knot_values=(knot_scores - mean) / std)


def _estimate_correlation(scores: FloatArray) -> FloatArray:
    """Estimate pairwise correlations, shrink those within noise of zero, and make the matrix positive definite."""
    recorded_mask = ~np.isnan(scores)
    recorded_indicators = recorded_mask.astype(float)
    scores = np.where(recorded_mask, scores, 0)
    squared_sums = (scores**2).T @ recorded_indicators
    raw_correlation = scores.T @ scores / np.sqrt(np.maximum(squared_sums * squared_sums.T, 1e-12))
    test_statistics = np.maximum(recorded_indicators.T @ recorded_indicators - 3, 0) * raw_correlation**2
    correlation = raw_correlation * test_statistics / (test_statistics + 1 - np.minimum(raw_correlation**2, 0.99))
    np.fill_diagonal(correlation, 1)
    eigenvalues, eigenvectors = np.linalg.eigh(correlation)
    covariance = (eigenvectors * np.maximum(eigenvalues, _MIN_EIGENVALUE)) @ eigenvectors.T
    stds = np.sqrt(np.diag(covariance))
    return covariance / np.outer(stds, stds)


def _compute_constrained_precision(correlation: FloatArray, monotonic_constraints: IntArray) -> FloatArray:
    """Compute the block-triangular matrix whose conditional means preserve the constraints."""
    free_indices = np.flatnonzero(monotonic_constraints == 0)
    constrained_indices = np.flatnonzero(monotonic_constraints)
    free_block = np.ix_(free_indices, free_indices)
    constrained_block = np.ix_(constrained_indices, constrained_indices)
    cross_block = np.ix_(constrained_indices, free_indices)

    free_precision = inv(correlation[free_block])
    # The regression of the constrained features on the free ones.
    slopes = correlation[cross_block] @ free_precision
    residual_covariance = (
        correlation[constrained_block] - slopes @ correlation[np.ix_(free_indices, constrained_indices)]
    )
    signs = monotonic_constraints[constrained_indices]
    sign_products = np.outer(signs, signs)
    residual_precision = sign_products * _fit_m_matrix_precision(sign_products * residual_covariance)

    precision = np.zeros_like(correlation)
    precision[free_block] = free_precision
    precision[constrained_block] = residual_precision
    precision[cross_block] = -residual_precision @ slopes
    return precision


def _fit_m_matrix_precision(covariance: FloatArray) -> FloatArray:
    """Find the maximum-likelihood precision with no positive off-diagonal entry, by block coordinate descent."""
    size = len(covariance)
    if size < 2:
        return inv(covariance)
    fitted_covariance = covariance.copy()
    # Row k is the non-negative regression of feature k on the others.
    coefficients = np.zeros((size, size))
    for _ in range(_MAX_DESCENT_SWEEPS):
        previous_covariance = fitted_covariance.copy()
        for index in range(size):
            coefficients[index], fitted_row = _fit_non_negative_regression(
                fitted_covariance, covariance[index], index, coefficients[index] > 0
            )
            fitted_row[index] = covariance[index, index]
            fitted_covariance[index] = fitted_row
            fitted_covariance[:, index] = fitted_row
        if np.abs(fitted_covariance - previous_covariance).max() < 1e-6:
            break
    residual_variances = np.diag(covariance) - (coefficients * covariance).sum(axis=1)
    return (np.eye(size) - coefficients) / residual_variances[:, None]


def _fit_non_negative_regression(
    covariance: FloatArray, target_covariances: FloatArray, target_index: int, support_mask: BoolArray
) -> tuple[FloatArray, FloatArray]:
    """Regress one feature on the others with non-negative coefficients, by block principal pivoting.

    Return the coefficients and `covariance @ coefficients`. `support_mask` is a guess at the positive coefficients, and
    is overwritten. Only the rows of the support are read, so the cost is about linear in the number of features.
    """
    for pivot_count in range(_MAX_PIVOTS):
        support_indices = support_mask.nonzero()[0]
        support_rows = covariance.take(support_indices, axis=0)
        support_coefficients = target_covariances[support_indices]
        if len(support_indices):
            support_coefficients = dposv(support_rows.take(support_indices, axis=1), support_coefficients)[1]
        fitted_covariances = support_coefficients @ support_rows
        violation_mask = target_covariances - fitted_covariances > 1e-12
        violation_mask[support_indices] = support_coefficients < 0
        violation_mask[target_index] = False
        violation_indices = violation_mask.nonzero()[0]
        if not len(violation_indices):
            break
        # Exchanging every violation at once can cycle. Exchanging only the first cannot (Murty's rule).
        support_mask[violation_indices if pivot_count < _MAX_BLOCK_PIVOTS else violation_indices[0]] ^= True
    coefficients = np.zeros(len(covariance))
    coefficients[support_indices] = np.maximum(support_coefficients, 0)
    return coefficients, fitted_covariances
