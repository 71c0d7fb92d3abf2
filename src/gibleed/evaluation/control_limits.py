"""Control limits for the patients of a monitoring period, from summaries of a baseline sample.

Each `alpha` is the probability of falling beyond one limit if nothing has changed. A count equal to a limit is within
it.
"""

from functools import lru_cache
from math import ceil, floor

import numpy as np
from scipy.special import expit, logit, ndtri

from gibleed.evaluation.sample_size import compute_auroc_variance
from gibleed.evaluation.stock import convolve_distributions
from gibleed.utils.typing import FloatArray

# The grid, in standard deviations of the model's intercept, over which the event count is averaged.
_INTERCEPT_GRID = np.linspace(-6, 6, 25)
_BLOCK_ROW_COUNT = 31


# Periods of equal size, and the percentiles of every complete input, have the same limits.
@lru_cache(maxsize=4096)
def compute_upper_count_limit(row_count: int, baseline_count: float, baseline_size: float, alpha: float) -> int:
    """Compute the upper limit for a count among `row_count` rows, given `baseline_count` among `baseline_size`.

    The limit is that of Fisher's exact test::

        count ~ BetaBinomial(row_count, baseline_count + 1, baseline_size - baseline_count)
    """
    if baseline_count >= baseline_size:
        return row_count
    counts = np.arange(row_count, dtype=float)
    remainders = row_count - counts
    # P(count + 1) / P(count)
    ratios = (
        remainders
        * (counts + (baseline_count + 1))
        / ((counts + 1) * (remainders + (baseline_size - baseline_count - 1)))
    )
    log_weights = np.concatenate(([0], np.log(ratios).cumsum()))
    weights = np.exp(log_weights - log_weights.max())
    return _find_upper_limit(weights, alpha * weights.sum())


def compute_count_limits(row_count: int, baseline_count: float, baseline_size: float, alpha: float) -> tuple[int, int]:
    """Compute the lower and upper limits for a count, each as in `compute_upper_count_limit`."""
    max_complement = compute_upper_count_limit(row_count, baseline_size - baseline_count, baseline_size, alpha)
    return row_count - max_complement, compute_upper_count_limit(row_count, baseline_count, baseline_size, alpha)


def count_beyond_percentile(percentile: float, baseline_size: int) -> tuple[int, int]:
    """Return the maximum numbers of baseline values strictly below, and strictly above, an interpolated percentile.

    Ties only reduce these numbers, so limits based on them also hold on a coarse scale.
    """
    position = round((baseline_size - 1) * percentile / 100, 9)
    return ceil(position), baseline_size - 1 - floor(position)


def compute_event_limits(risks: FloatArray, baseline_size: float, alpha: float) -> tuple[int, int]:
    """Compute limits for the event count, if `risks` are correct apart from a shared error e in their log-odds.

    The error has the variance of an intercept fitted to `baseline_size` similar patients, with an SD of at most 2::

        event ~ Bernoulli(expit(logit(risk) + e))
        e ~ Normal(0, 1 / (baseline_size * mean(risk * (1 - risk))))
    """
    risks = risks.clip(1e-6, 1 - 1e-6)
    intercept_std = min(1 / np.sqrt(baseline_size * np.mean(risks * (1 - risks))), 2)
    shifted_risks = expit(logit(risks) + intercept_std * _INTERCEPT_GRID[:, None])
    conditional_distributions = convolve_distributions(_compute_block_distributions(shifted_risks))
    probabilities = np.exp(-(_INTERCEPT_GRID**2) / 2) @ conditional_distributions
    probabilities /= probabilities.sum()
    lower_limit = len(probabilities) - 1 - _find_upper_limit(probabilities[::-1], alpha)
    return lower_limit, _find_upper_limit(probabilities, alpha)


def _compute_block_distributions(risks: FloatArray) -> FloatArray:
    """Compute the distribution of the number of events in each block of rows, with shape (n_sets, n_blocks, n_counts).

    `risks` has shape (n_sets, n_rows). For so few rows, adding one at a time is much faster than FFT convolution.
    """
    block_size = min(_BLOCK_ROW_COUNT, risks.shape[1])
    padded_risks = np.pad(risks, ((0, 0), (0, -risks.shape[1] % block_size))).reshape(len(risks), block_size, -1)
    distributions = np.zeros((block_size + 1, len(risks), padded_risks.shape[2]))
    distributions[0] = 1
    for index in range(block_size):
        moved_probabilities = distributions[: index + 1] * padded_risks[:, index]
        distributions[: index + 1] -= moved_probabilities
        distributions[1 : index + 2] += moved_probabilities
    return np.ascontiguousarray(np.moveaxis(distributions, 0, -1))


def compute_lower_auroc_limit(
    baseline_auroc: float, baseline_error: float, event_count: int, nonevent_count: int, alpha: float
) -> float:
    """Compute the lower limit for a period's AUROC, from the validated AUROC A and its standard error.

    The limit is set on the logit scale, because the lower tail is the longer. With V from `compute_auroc_variance`::

        limit = expit(logit(A) + z(alpha) * sqrt(V + baseline_error²) / (A * (1 - A)))
    """
    auroc = min(max(baseline_auroc, 0.01), 0.99)
    variance = compute_auroc_variance(auroc, event_count, nonevent_count)
    return float(expit(logit(auroc) + ndtri(alpha) * np.sqrt(variance + baseline_error**2) / (auroc * (1 - auroc))))


def _find_upper_limit(probabilities: FloatArray, alpha: float) -> int:
    """Return the largest k for which P(count >= k) > alpha."""
    return int(np.count_nonzero(probabilities[::-1].cumsum() > alpha)) - 1
