"""The cumulative-logit likelihood and its derivatives.

The probability of a level between two cutpoints is
expit(score - lower) * expit(upper - score) * (1 - exp(lower - upper)). The likelihood is therefore that of one binary
comparison of each row with each cutpoint next to its level, times a factor for each gap between cutpoints. A binary
response has one comparison a row and no gap.
"""

from dataclasses import dataclass

import numpy as np

from gibleed.methods.core.linear_algebra import Cholesky, Information
from gibleed.utils.typing import FloatArray, IntArray

# Small enough for a scaled block of the design to stay in the processor's cache.
_BLOCK_ROW_COUNT = 1024
# Absolute and relative. It keeps the cutpoints' information invertible when the levels are separable.
_CUTPOINT_RIDGE = 1e-9


@dataclass(frozen=True)
class LikelihoodPoint:
    """The negative log-likelihood at some parameters, and the derivatives of the log-likelihood there."""

    loss: float
    score_gradient: FloatArray
    cutpoint_gradient: FloatArray
    # The negative second derivatives in each comparison's margin, and in each gap between cutpoints.
    comparison_curvatures: FloatArray
    gap_curvatures: FloatArray


class OrdinalLikelihood:
    """The likelihood of weighted ordinal `levels`, as a function of their scores and the cutpoints."""

    def __init__(self, levels: IntArray, weights: FloatArray, cutpoint_count: int) -> None:
        included_mask = weights > 0
        above_indices = np.flatnonzero(included_mask & (levels > 0))
        below_indices = np.flatnonzero(included_mask & (levels < cutpoint_count))
        self._included_indices = np.flatnonzero(included_mask)
        self._row_count = len(levels)
        self._cutpoint_count = cutpoint_count
        # These four have one element for each comparison.
        self._row_indices = np.concatenate([above_indices, below_indices])
        self._cutpoint_indices = np.concatenate([levels[above_indices] - 1, levels[below_indices]])
        self._signs = np.repeat([1.0, -1.0], [len(above_indices), len(below_indices)])
        self._weights = weights[self._row_indices]
        self._gap_weights = np.bincount(levels, weights, cutpoint_count + 1)[1:-1]

    def evaluate(self, scores: FloatArray, cutpoints: FloatArray) -> LikelihoodPoint:
        """Evaluate the likelihood at strictly increasing `cutpoints`."""
        margins = self._signs * (scores[self._row_indices] - cutpoints[self._cutpoint_indices])
        odds = np.exp(-np.abs(margins))
        minor_probabilities = odds / (1 + odds)
        residuals = self._weights * self._signs * np.where(margins > 0, minor_probabilities, 1 - minor_probabilities)
        gap_probabilities = -np.expm1(cutpoints[:-1] - cutpoints[1:])
        gap_gradient = self._gap_weights * (1 / gap_probabilities - 1)
        cutpoint_gradient = -np.bincount(self._cutpoint_indices, residuals, self._cutpoint_count).astype(float)
        cutpoint_gradient[1:] += gap_gradient
        cutpoint_gradient[:-1] -= gap_gradient
        comparison_loss = self._weights @ (np.log1p(odds) - np.minimum(margins, 0))
        return LikelihoodPoint(
            loss=float(comparison_loss - self._gap_weights @ np.log(gap_probabilities)),
            score_gradient=np.bincount(self._row_indices, residuals, self._row_count).astype(float, copy=False),
            cutpoint_gradient=cutpoint_gradient,
            comparison_curvatures=self._weights * minor_probabilities * (1 - minor_probabilities),
            gap_curvatures=gap_gradient / gap_probabilities,
        )

    def compute_information(self, point: LikelihoodPoint, design: FloatArray, *, fit_cutpoints: bool) -> Information:
        """Compute the information at `point` in the coefficients of `design`."""
        # The mixed second derivatives in each cutpoint and each row's score.
        curvatures = np.zeros((self._cutpoint_count, self._row_count))
        curvatures[self._cutpoint_indices, self._row_indices] = point.comparison_curvatures
        row_scales = np.sqrt(curvatures.sum(axis=0))
        if fit_cutpoints:
            cutpoint_covariance = _invert_cutpoint_information(curvatures.sum(axis=1), point.gap_curvatures)
        else:
            cutpoint_covariance = np.zeros((self._cutpoint_count,) * 2)
        cross_terms = curvatures @ design
        jacobian = cutpoint_covariance @ cross_terms

        def scale_rows(row_indices: IntArray) -> FloatArray:
            rows = design[row_indices]
            rows *= row_scales[row_indices, None]
            return rows

        included_indices = self._included_indices
        if len(included_indices) < design.shape[1]:
            scaled_curvatures = (curvatures / np.maximum(row_scales, 1e-150))[:, included_indices]
            root = scale_rows(included_indices)
            root -= _compute_root_correction(scaled_curvatures, cutpoint_covariance) @ jacobian
            return Information(root, True, cutpoint_covariance, jacobian)
        matrix = np.dot(-cross_terms.T, jacobian)
        for start in range(0, len(included_indices), _BLOCK_ROW_COUNT):
            block = scale_rows(included_indices[start : start + _BLOCK_ROW_COUNT])
            matrix += block.T @ block
        return Information(matrix, False, cutpoint_covariance, jacobian)


def _invert_cutpoint_information(cutpoint_curvatures: FloatArray, gap_curvatures: FloatArray) -> FloatArray:
    identity = np.eye(len(cutpoint_curvatures))
    differences = identity[1:] - identity[:-1]
    information = identity * cutpoint_curvatures + differences.T * gap_curvatures @ differences
    information += identity * _CUTPOINT_RIDGE * (1 + information)
    return Cholesky(information).solve(identity)


def _compute_root_correction(scaled_curvatures: FloatArray, cutpoint_covariance: FloatArray) -> FloatArray:
    """Compute the array whose product with the cutpoints' Jacobian, subtracted from a root, profiles them out.

    With A = scaled_curvatures.T and V = cutpoint_covariance, profiling multiplies the root by the square root of
    I - A V A.T, which is I - inv(I + sqrt(I - A V A.T)) A V A.T. The QR decomposition of A reduces that to a problem
    with one dimension for each cutpoint.
    """
    vectors, triangle = np.linalg.qr(scaled_curvatures.T)
    eigenvalues, eigenvectors = np.linalg.eigh(triangle @ cutpoint_covariance @ triangle.T)
    factors = 1 / (1 + np.sqrt(np.maximum(1 - eigenvalues, 0)))
    return vectors @ (eigenvectors * factors @ eigenvectors.T @ triangle)
