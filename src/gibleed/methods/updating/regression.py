"""The regression behind a candidate update: changes to the original model's scores, with a prior centered on zero."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from gibleed.methods.core.cumulative_logit import (
    GaussianPrior,
    NewtonSolver,
    RegressionData,
    fit_cumulative_logit,
    solve_bounded_quadratic,
)
from gibleed.utils.typing import FloatArray, IntArray

# The gain in log posterior below which fitting stops.
_SOLVER_TOLERANCE = 1e-6


def fit_changes(
    data: RegressionData, prior: GaussianPrior, fold_test_indices: Sequence[IntArray]
) -> tuple[FloatArray, list[FloatArray]]:
    """Fit the coefficients to all rows, and to all but the test rows of each fold.

    A fold's fit is one Newton step from the fit to all rows, which removes the test rows' influence up to terms of
    second order. All folds together then cost one pass over the rows.

    Parameters
    ----------
    data : RegressionData
        It has fixed cutpoints, and the original scores as its offset.
    prior : GaussianPrior
        The prior of the coefficients.
    fold_test_indices : sequence of ndarray
        A partition of the rows.
    """
    solution = fit_cumulative_logit(data, prior, tolerance=_SOLVER_TOLERANCE)
    center = solution.coefficients
    test_approximations = [
        NewtonSolver(_select_rows(data, test_indices), solution).approximate_log_likelihood()
        for test_indices in fold_test_indices
    ]
    total_gradient = np.sum([approximation.gradient for approximation in test_approximations], axis=0)
    total_information = np.sum([approximation.information.matrix for approximation in test_approximations], axis=0)
    fold_coefficients = []
    for approximation in test_approximations:
        information = total_information - approximation.information.matrix
        rhs = total_gradient - approximation.gradient + information @ center + prior.precision @ prior.mean
        fold_coefficients.append(
            solve_bounded_quadratic(information + prior.precision, rhs, prior.lower_bounds, center)
        )
    return center, fold_coefficients


def _select_rows(data: RegressionData, row_indices: IntArray) -> RegressionData:
    return replace(
        data,
        design=data.design[row_indices],
        levels=data.levels[row_indices],
        weights=data.weights[row_indices],
        offset=np.asarray(data.offset)[row_indices],
    )
