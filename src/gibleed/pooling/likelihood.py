"""The likelihood of a site's tables of one target, as a function of the model's scores for its synthetic rows.

A row's response is the number of the target's numerators that it is in: 0 or 1 for an outcome. The tables give the sum
of the response times each moment (a group's indicator, or a normal score). Their expectation is computed on the
synthetic rows and corrected by the site's `adjustments`: the amount by which its real rows' expectation exceeds the
synthetic one under a working model. The synthetic rows then need only be right about the difference between two
similar models. The sums are treated as normal, which gives the score and information of the generalised method of
moments. Each site has its own cutpoints, so effects are estimated within sites.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy.linalg import solve_triangular
from scipy.optimize import brentq
from scipy.special import expit, gammaln, logit, softmax

from gibleed.pooling.summary import ALL_ROWS, SiteSummary, TargetSummary, parse_count
from gibleed.pooling.synthesis import BinnedRows
from gibleed.utils.typing import FloatArray

# Added to the variance of each sum, for rounding and for the error of the synthetic rows: in events, and as a fraction.
MOMENT_VARIANCE_FLOOR = 0.05
MOMENT_VARIANCE_FRACTION = 0.02
# The least fraction of an exact count's information that a range is taken to hold.
_MIN_INFORMATION_FRACTION = 0.05
_RAKING_STEP_COUNT = 12
_RAKING_PENALTY = 1.0


def solve_cutpoints(scores: FloatArray, weights: FloatArray, counts_above: FloatArray) -> FloatArray:
    """Find the cutpoints at which the expected weight of the rows above each is the one in `counts_above`."""

    def compute_excess(cutpoint: float, count: float) -> float:
        return float(weights @ expit(scores - cutpoint) - count)

    bracket = (scores.min() - 40, scores.max() + 40)
    return np.array([brentq(compute_excess, *bracket, args=(count,)) for count in counts_above])


def get_subset_sums(summary: SiteSummary, subset_name: str) -> FloatArray:
    """Return the lowest and highest possible sum of each moment in a subset, with shape (2, n_moments)."""
    subset = summary.subsets[subset_name]
    limits: list[tuple[float, float]] = []
    for name, input_summary in summary.tabulated_inputs.items():
        table = subset.inputs[name]
        limits += map(parse_count, table.row_counts.values())
        if input_summary.is_continuous:
            mean = np.nan if table.mean_normal_score is None else table.mean_normal_score
            limits.append((mean * subset.row_count, mean * subset.row_count))
    return np.array(limits, dtype=float).T


def compute_subset_weights(rows: BinnedRows, subset_name: str) -> FloatArray:
    """Weight the synthetic `rows` to match the tables of a subset, by penalized raking. They sum to its row count."""
    summary = rows.summary
    row_count = rows.patients.size
    if subset_name == ALL_ROWS:
        return np.full(row_count, summary.row_count / row_count)
    sums = get_subset_sums(summary, subset_name).mean(axis=0)
    moments = np.c_[np.ones(row_count), rows.build_moments()[:, ~np.isnan(sums)]]
    total = summary.subsets[subset_name].row_count
    sums = np.r_[total, sums[~np.isnan(sums)]]
    coefficients = np.zeros(len(sums))
    for _ in range(_RAKING_STEP_COUNT):
        weights = total / row_count * np.exp(moments @ coefficients)
        information = (moments.T * weights) @ moments + _RAKING_PENALTY * np.eye(len(sums))
        step = np.linalg.solve(information, sums - weights @ moments - _RAKING_PENALTY * coefficients)
        coefficients += step / max(1, np.abs(moments @ step).max() / 2)
    return weights * total / weights.sum()


@dataclass(frozen=True)
class SiteLikelihood:
    """One site's tables of a target that has a denominator, with the site's synthetic rows."""

    rows: BinnedRows
    target: TargetSummary

    @cached_property
    def weights(self) -> FloatArray:
        """The weights with which the synthetic rows represent the target's denominator."""
        assert self.target.denominator
        return compute_subset_weights(self.rows, self.target.denominator)

    @cached_property
    def counts_above(self) -> FloatArray:
        """The row count of each numerator."""
        return np.array([self.rows.summary.subsets[name].row_count for name in self.target.numerators], dtype=float)

    @property
    def minority_count(self) -> float:
        """The row count of the first numerator, or of the rest of the denominator if that is smaller."""
        return min(self.counts_above[0], self.weights.sum() - self.counts_above[0])

    @cached_property
    def limits(self) -> FloatArray:
        """The lowest and highest sums, with shape (2, n_numerators, n_moments), and NaN where they are withheld."""
        return np.stack([get_subset_sums(self.rows.summary, name) for name in self.target.numerators], axis=1)

    @cached_property
    def _adjustments(self) -> FloatArray:
        values = [value for input_values in self.target.adjustments.values() for value in input_values]
        return np.array(values, dtype=float) if values else np.zeros(self.limits.shape[2])

    def compute_probabilities(self, scores: FloatArray, weights: FloatArray) -> FloatArray:
        """Return each row's probability of being in each numerator, with cutpoints that match the site's totals."""
        return expit(scores[:, None] - solve_cutpoints(scores, weights, self.counts_above))

    def compute_derivatives(self, design: FloatArray, coefficients: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the gradient and information of the coefficients of `design`, with the cutpoints profiled out."""
        probabilities = self.compute_probabilities(design @ coefficients, self.weights)
        moments = self.rows.build_moments()
        residuals, censoring_variances = self._compute_residuals(probabilities, moments, self._adjustments)
        published_mask = ~np.isnan(residuals)
        derivatives = self.weights * (probabilities * (1 - probabilities)).sum(axis=1)
        moments = moments[:, published_mask]
        moments -= derivatives @ moments / derivatives.sum()
        scaled_moments = moments * np.sqrt(self._compute_variances(probabilities))[:, None]
        covariance = scaled_moments.T @ scaled_moments
        error_variances = MOMENT_VARIANCE_FLOOR + MOMENT_VARIANCE_FRACTION * np.diag(covariance)
        covariance += np.diag(error_variances + censoring_variances[published_mask])
        moments *= derivatives[:, None]
        whitened = solve_triangular(
            np.linalg.cholesky(covariance), np.c_[residuals[published_mask], moments.T @ design], lower=True
        )
        jacobian = whitened[:, 1:]
        return whitened[:, 0] @ jacobian, jacobian.T @ jacobian

    def compute_marginal_tests(self) -> tuple[FloatArray, FloatArray]:
        """Return each moment's residual and its variance, under a model with no predictors."""
        probabilities = self.compute_probabilities(np.zeros(len(self.weights)), self.weights)
        moments = self.rows.build_moments()
        deviations = moments - np.average(moments, axis=0, weights=self.weights)
        residuals, censoring_variances = self._compute_residuals(probabilities, moments, 0)
        return residuals, self._compute_variances(probabilities) @ deviations**2 + censoring_variances

    def _compute_residuals(
        self, probabilities: FloatArray, moments: FloatArray, adjustments: FloatArray | float
    ) -> tuple[FloatArray, FloatArray]:
        """Return each moment's observed less expected sum, NaN if withheld, and the variance that censoring adds."""
        expected_sums = (probabilities.T * self.weights) @ moments + adjustments / len(self.counts_above)
        lows, highs = self.limits
        residuals = lows - expected_sums
        variances = np.zeros(residuals.shape)
        if (censored_mask := lows < highs).any():
            group_sizes = np.broadcast_to(self.weights @ moments, lows.shape)
            residuals[censored_mask], variances[censored_mask] = approximate_censored_counts(
                *(array[censored_mask] for array in (lows, highs, expected_sums, group_sizes))
            )
        return residuals.sum(axis=0), variances.sum(axis=0)

    def _compute_variances(self, probabilities: FloatArray) -> FloatArray:
        # The response is a sum of nested indicators, so its square is their sum weighted by 1, 3, 5 and so on.
        squares = probabilities @ (2 * np.arange(probabilities.shape[1]) + 1)
        return self.weights * (squares - probabilities.sum(axis=1) ** 2)


def approximate_censored_counts(
    lows: FloatArray, highs: FloatArray, expected_counts: FloatArray, group_sizes: FloatArray
) -> tuple[FloatArray, FloatArray]:
    """Replace each range of a binomial count by a noisy observation that has the same score and information.

    Returns the observation less `expected_counts`, and the variance of its noise.
    """
    sizes = np.maximum(group_sizes, highs)
    means = np.clip(expected_counts, 0.05, sizes - 0.05)
    variances = means * (1 - means / sizes)
    # Of shape (n_values, n_counts). A range that is narrower than the widest repeats its highest value.
    offsets = np.arange((highs - lows).max() + 1)[:, None]
    values = np.minimum(lows + offsets, highs)
    log_probabilities = values * logit(means / sizes) - gammaln(values + 1) - gammaln(sizes - values + 1)
    probabilities = softmax(np.where(lows + offsets <= highs, log_probabilities, -np.inf), axis=0)
    conditional_means = (probabilities * values).sum(axis=0)
    conditional_variances = (probabilities * (values - conditional_means) ** 2).sum(axis=0)
    information_fractions = np.maximum(1 - conditional_variances / variances, _MIN_INFORMATION_FRACTION)
    residuals = (conditional_means - means) / information_fractions + means - expected_counts
    return residuals, variances * (1 / information_fractions - 1)
