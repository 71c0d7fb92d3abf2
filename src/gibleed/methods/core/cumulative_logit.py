"""Penalized cumulative-logit regression with lower bounds. With two levels it is logistic regression.

The model is P(level > k) = expit(offset + design @ coefficients - cutpoints[k]). No library fits it with a full
Gaussian prior and bounds, and empirical Bayes needs its information matrix, so it is fitted here by proximal Newton
steps (Lee, Sun and Saunders, 2014): each moves toward the exact mode of the prior times a quadratic approximation of
the likelihood.
"""

import math
from dataclasses import dataclass
from typing import Protocol

import numpy as np
from scipy.special import expit, logit

from gibleed.methods.core.linear_algebra import Cholesky, Information
from gibleed.methods.core.ordinal_likelihood import OrdinalLikelihood
from gibleed.utils.typing import FloatArray, IntArray

_MAX_NEWTON_STEPS = 100
_MAX_STEP_HALVINGS = 30
_MAX_BLOCK_EXCHANGES = 25
_MAX_EXCHANGES = 200
# Root mean square changes in the scores, in log-odds. The information is recomputed after one step of the first size,
# and before a new fit or approximation once the steps since its computation add up to the second.
_MAX_STEP_DRIFT = 0.45
_MAX_TOTAL_DRIFT = 0.3
# It is also recomputed after a step whose gain exceeds this fraction of the previous step's.
_MAX_GAIN_RATIO = 0.1
_RELATIVE_ROUNDING_ERROR = 1e-12


@dataclass(frozen=True)
class RegressionData:
    """A design matrix with the ordinal response and the weight of each row."""

    design: FloatArray
    # Numbered from 0. Every level must occur, unless the cutpoints are fixed.
    levels: IntArray
    # A row with weight 0 is excluded, so that folds can share one design.
    weights: FloatArray
    # A known part of each row's score.
    offset: FloatArray | float = 0.0
    # Cutpoints to use instead of fitting them. An intercept with a prior is then a column of ones in `design`.
    fixed_cutpoints: FloatArray | None = None

    def compute_scores(self, coefficients: FloatArray) -> FloatArray:
        """Compute each row's linear predictor."""
        return self.offset + self.design @ coefficients


@dataclass(frozen=True)
class LogitSolution:
    """The parameters of a cumulative-logit model."""

    coefficients: FloatArray
    cutpoints: FloatArray


class Prior(Protocol):
    """A multivariate normal prior on the coefficients, truncated at `lower_bounds`."""

    @property
    def lower_bounds(self) -> FloatArray: ...

    def build_posterior(self, information: Information) -> "Posterior": ...


class Posterior(Protocol):
    """A prior combined with the information of a quadratic log-likelihood."""

    @property
    def prior(self) -> Prior: ...

    @property
    def information(self) -> Information: ...

    def find_mode(self, center: FloatArray, gradient: FloatArray) -> FloatArray:
        """Return the mode within the bounds, given the log-likelihood's `gradient` at the coefficients `center`."""


@dataclass(frozen=True)
class GaussianPrior:
    """A `Prior` that is given by its precision matrix."""

    mean: FloatArray
    precision: FloatArray
    # At most 0, so that the null model is feasible; -inf for an unbounded coefficient.
    lower_bounds: FloatArray

    def build_posterior(self, information: Information) -> Posterior:
        return _PrecisionPosterior(self, information)


class _PrecisionPosterior:
    def __init__(self, prior: GaussianPrior, information: Information) -> None:
        self.prior = prior
        self.information = information
        self._precision = information.matrix + prior.precision
        is_bounded = np.isfinite(prior.lower_bounds).any()
        self._unbounded_factor = None if is_bounded else Cholesky(self._precision.copy())

    def find_mode(self, center: FloatArray, gradient: FloatArray) -> FloatArray:
        rhs = gradient + self.information.multiply_vectors(center) + self.prior.precision @ self.prior.mean
        if self._unbounded_factor:
            return self._unbounded_factor.solve(rhs)
        return solve_bounded_quadratic(self._precision, rhs, self.prior.lower_bounds, center)


@dataclass(frozen=True)
class QuadraticApproximation:
    """The log-likelihood as a quadratic in the coefficients near `center`, with any cutpoints profiled out."""

    center: FloatArray
    gradient: FloatArray
    information: Information

    def maximize_posterior(self, prior: Prior) -> FloatArray:
        """Return the coefficients at the mode of this approximation combined with `prior`."""
        return prior.build_posterior(self.information).find_mode(self.center, self.gradient)


class NewtonSolver:
    """Finds the posterior modes of one data set under successive priors, each from the previous solution.

    The information is the costly part of a step, so it is reused while steps are short and converge quickly. The
    gradient is always exact, so the mode is too.
    """

    def __init__(self, data: RegressionData, start: LogitSolution | None = None) -> None:
        self.solution = start or fit_null_model(data)
        self._data = data
        self._likelihood = OrdinalLikelihood(data.levels, data.weights, len(self.solution.cutpoints))
        self._point = self._likelihood.evaluate(
            data.compute_scores(self.solution.coefficients), self.solution.cutpoints
        )
        # None when it must be recomputed.
        self._information: Information | None = None
        self._score_drift = 0.0

    def fit(self, prior: Prior, *, tolerance: float = 0.02) -> LogitSolution:
        """Find the posterior mode under `prior`.

        Iteration stops after a step whose second-order gain in log-likelihood is below `tolerance`. The remaining gain
        is then much smaller.
        """
        self.converge_to_mode(prior.build_posterior(self.get_information()), tolerance=tolerance)
        return self.solution

    def get_information(self) -> Information:
        """Return the information at `solution` or, if that is still valid, at an earlier step."""
        if self._information is None or self._score_drift > _MAX_TOTAL_DRIFT:
            fit_cutpoints = self._data.fixed_cutpoints is None
            self._information = self._likelihood.compute_information(
                self._point, self._data.design, fit_cutpoints=fit_cutpoints
            )
            self._score_drift = 0.0
        return self._information

    def approximate_log_likelihood(self) -> QuadraticApproximation:
        """Expand the log-likelihood to second order at `solution`."""
        information = self.get_information()
        return QuadraticApproximation(self.solution.coefficients, self._compute_gradient(information), information)

    def converge_to_mode(self, posterior: Posterior, *, tolerance: float) -> None:
        """Move `solution` to the mode under `posterior.prior`, starting with `posterior.information`.

        That information may be of a similar likelihood, such as that of the same rows with other weights.
        """
        self._information = posterior.information
        previous_gain = np.inf
        for _ in range(_MAX_NEWTON_STEPS):
            if self._information is None:
                posterior = posterior.prior.build_posterior(self.get_information())
                previous_gain = np.inf
            step_size, gain = self._take_step(posterior)
            step_drift = math.sqrt(2 * gain / max(self._point.comparison_curvatures.sum(), 1e-12))
            self._score_drift += step_drift
            if step_size < 1 or step_drift > _MAX_STEP_DRIFT or gain > _MAX_GAIN_RATIO * previous_gain:
                self._information = None
            if step_size == 0 or (step_size == 1 and gain < tolerance):
                return
            previous_gain = gain

    def _compute_gradient(self, information: Information) -> FloatArray:
        """Compute the gradient in the coefficients, with the cutpoints profiled out."""
        point = self._point
        return point.score_gradient @ self._data.design + point.cutpoint_gradient @ information.cutpoint_jacobian

    def _take_step(self, posterior: Posterior) -> tuple[float, float]:
        """Step toward the mode of `posterior`; return the step size, and the full step's second-order gain.

        The step is halved until the likelihood's curvature along it is small enough that the posterior cannot
        decrease, whatever the prior. The prior's density, which would need its precision, is thus never evaluated.
        """
        start = self.solution
        information = posterior.information
        gradient = self._compute_gradient(information)
        step = posterior.find_mode(start.coefficients, gradient) - start.coefficients
        cutpoint_step = information.cutpoint_covariance @ self._point.cutpoint_gradient
        cutpoint_curvature = cutpoint_step @ self._point.cutpoint_gradient
        cutpoint_step += information.cutpoint_jacobian @ step
        curvature = max(float(step @ information.multiply_vectors(step) + cutpoint_curvature), 0)
        slope = gradient @ step + cutpoint_curvature
        max_loss = self._point.loss * (1 + _RELATIVE_ROUNDING_ERROR)
        for halving_count in range(_MAX_STEP_HALVINGS):
            step_size = 0.5**halving_count
            cutpoints = start.cutpoints + step_size * cutpoint_step
            if (cutpoints[1:] <= cutpoints[:-1]).any():
                continue
            # Rounding could otherwise leave a coefficient just below its bound.
            coefficients = np.maximum(start.coefficients + step_size * step, posterior.prior.lower_bounds)
            point = self._likelihood.evaluate(self._data.compute_scores(coefficients), cutpoints)
            if point.loss <= max_loss + step_size * (curvature - slope):
                self.solution = LogitSolution(coefficients, cutpoints)
                self._point = point
                return step_size, curvature / 2
        return 0.0, 0.0


def fit_cumulative_logit(
    data: RegressionData, prior: Prior, start: LogitSolution | None = None, *, tolerance: float = 0.02
) -> LogitSolution:
    """Find the posterior mode. See `NewtonSolver.fit`."""
    return NewtonSolver(data, start).fit(prior, tolerance=tolerance)


def fit_null_model(data: RegressionData) -> LogitSolution:
    """Return zero coefficients, with the fixed cutpoints or else those of the levels' marginal distribution."""
    coefficients = np.zeros(data.design.shape[1])
    if data.fixed_cutpoints is not None:
        return LogitSolution(coefficients, data.fixed_cutpoints)
    level_weights = np.bincount(data.levels, data.weights)
    return LogitSolution(coefficients, logit(np.cumsum(level_weights)[:-1] / level_weights.sum()))


def compute_ordinal_losses(scores: FloatArray, levels: IntArray, cutpoints: FloatArray) -> FloatArray:
    """Compute the negative log-likelihood of each row."""
    padded_cutpoints = np.concatenate([[-np.inf], cutpoints, [np.inf]])
    probabilities = expit(scores - padded_cutpoints[levels]) - expit(scores - padded_cutpoints[levels + 1])
    return -np.log(np.maximum(probabilities, 1e-300))


def solve_bounded_quadratic(
    information: FloatArray, rhs: FloatArray, lower_bounds: FloatArray, start: FloatArray
) -> FloatArray:
    """Maximize rhs @ x - x @ information @ x / 2 within the bounds, by the primal-dual active-set method.

    Exchanging all the infeasible variables at once is fast but can cycle. Exchanging only the first (Murty, 1974)
    cannot, so it takes over when an active set recurs.
    """
    active_mask = (start <= lower_bounds) & (rhs - information @ start <= 0)
    visited_sets = set()
    is_cycling = False
    for exchange_count in range(_MAX_EXCHANGES):
        solution = np.where(active_mask, lower_bounds, 0.0)
        free_indices = np.flatnonzero(~active_mask)
        free_rows = information.take(free_indices, axis=0)
        factor = Cholesky(free_rows.take(free_indices, axis=1))
        solution[free_indices] = factor.solve(rhs[free_indices] - free_rows @ solution)
        infeasible_mask = np.where(active_mask, rhs - information @ solution > 0, solution < lower_bounds)
        if not infeasible_mask.any():
            break
        if active_mask.tobytes() in visited_sets or exchange_count == _MAX_BLOCK_EXCHANGES:
            is_cycling = True
        visited_sets.add(active_mask.tobytes())
        if is_cycling:
            infeasible_mask[infeasible_mask.argmax() + 1 :] = False
        active_mask ^= infeasible_mask
    return np.maximum(solution, lower_bounds)
