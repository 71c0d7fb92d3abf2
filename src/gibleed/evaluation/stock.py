"""The distribution of the total units that a group of patients receives, and the stock that covers it.

A distribution is an array whose last axis holds the probabilities of 0, 1, 2, ... units.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np

from gibleed.utils.typing import FloatArray, IntArray

# The probabilities with which a reported stock is sufficient.
STOCK_LEVELS = (0.9, 0.95)
_NEGLIGIBLE = 1e-12
_QUADRATURE_NODE_COUNT = 15
_MAX_BATCH_CELL_COUNT = 100_000


def build_unit_distributions(
    any_dose_probability: FloatArray, doses: FloatArray, dose_probabilities: FloatArray
) -> FloatArray:
    """Build each patient's distribution of whole units.

    A fractional dose is divided between the two adjacent integers, so that the mean is preserved.

    Parameters
    ----------
    any_dose_probability : ndarray of shape (n_patients,)
        Probability of receiving any of the product.
    doses, dose_probabilities : ndarray of shape (n_patients, n_doses)
        The possible doses, and their probabilities conditional on receiving any.
    """
    floors = np.floor(doses).astype(np.int64)
    probabilities = any_dose_probability[:, None] * dose_probabilities
    patient_indices = np.arange(len(any_dose_probability))[:, None]
    distributions = np.zeros((len(any_dose_probability), floors.max() + 2))
    distributions[:, 0] = 1 - any_dose_probability
    np.add.at(distributions, (patient_indices, floors), probabilities * (1 - (doses - floors)))
    np.add.at(distributions, (patient_indices, floors + 1), probabilities * (doses - floors))
    return distributions


def convolve_distributions(distributions: FloatArray) -> FloatArray:
    """Compute the distribution of the sum of the independent counts along axis -2, by pairwise FFT convolution."""
    while distributions.shape[-2] > 1:
        if distributions.shape[-2] % 2:
            zero_count = np.zeros_like(distributions[..., :1, :])
            zero_count[..., 0] = 1
            distributions = np.concatenate([distributions, zero_count], axis=-2)
        length = 2 * distributions.shape[-1] - 1
        fft_length = 1 << (length - 1).bit_length()
        spectra = np.fft.rfft(distributions, fft_length)
        distributions = np.fft.irfft(spectra[..., ::2, :] * spectra[..., 1::2, :], fft_length)[..., :length].clip(0)
        support_mask = (distributions > _NEGLIGIBLE).reshape(-1, length).any(axis=0)
        distributions = distributions[..., : np.flatnonzero(support_mask)[-1] + 1]
    return distributions[..., 0, :]


def scale_distribution(distribution: FloatArray, factor: float = 1, log_std: FloatArray | float = 0) -> FloatArray:
    """Compute the distribution of round(total * F), for a log-normal F with mean `factor` and SD(log F) `log_std`.

    `log_std` may have one value for each of several distributions.
    """
    nodes, weights = _compute_quadrature()
    distributions = distribution.reshape(-1, 1, distribution.shape[-1])
    log_stds = np.broadcast_to(np.reshape(log_std, (-1, 1, 1)), (len(distributions), 1, 1))
    factors = factor * np.exp(log_stds * nodes[:, None] - log_stds**2 / 2)
    units = np.rint(factors * np.arange(distribution.shape[-1])).astype(np.int64)
    length = int(units[..., -1].max()) + 1
    units += length * np.arange(len(distributions))[:, None, None]
    probabilities = np.bincount(units.ravel(), (weights[:, None] * distributions).ravel(), len(distributions) * length)
    return np.asarray(probabilities, dtype=float).reshape(*distribution.shape[:-1], length)


@cache
def _compute_quadrature() -> tuple[FloatArray, FloatArray]:
    """Compute the Gauss-Hermite nodes and weights of the standard normal distribution."""
    nodes, weights = np.polynomial.hermite_e.hermegauss(_QUADRATURE_NODE_COUNT)
    return nodes, weights / weights.sum()


def add_level_error(
    distribution: FloatArray, expected_recipients: FloatArray | float, training_recipients: float
) -> FloatArray:
    """Widen the distribution of a total for the error in the model's overall level.

    All patients share that error, so it does not average out. The level is as uncertain as the total of the
    `training_recipients` from whom it was estimated. The variance therefore grows by the fraction
    expected_recipients / training_recipients, through a log-normal factor with::

        log_std² = log(1 + variance / mean² * expected_recipients / training_recipients)
    """
    units = np.arange(distribution.shape[-1])
    mean = distribution @ units
    variance = np.vecdot(distribution, np.square(units - mean[..., None]))
    relative_variance = variance / np.where(mean > _NEGLIGIBLE, mean, np.inf) ** 2
    log_std = np.sqrt(np.log1p(relative_variance * expected_recipients / training_recipients))
    return scale_distribution(distribution, log_std=log_std)


def compute_stock(distribution: FloatArray, level: float) -> int:
    """Compute the smallest number of units k for which P(total <= k) >= `level`."""
    return int(_compute_stocks(distribution, (level,))[0])


def _compute_stocks(distributions: FloatArray, levels: Sequence[float]) -> IntArray:
    """Apply `compute_stock` to each distribution. The last axis of the result is that of `levels`."""
    return (distributions.cumsum(axis=-1)[..., None, :] < np.array(levels)[:, None] - 1e-9).sum(axis=-1)


@dataclass(frozen=True)
class BackTestTrial:
    """Means over random groups of one size. The field names are keys of backtest.json.

    Attributes
    ----------
    size, groups : int
        Patients in each group, and the number of groups.
    expected, given : float
        Predicted and observed total units.
    stock : list of float
        The stock for each of STOCK_LEVELS.
    sufficed : list of float
        For each of STOCK_LEVELS, the proportion of groups whose observed total was within the stock.
    """

    size: int
    groups: int
    expected: float
    given: float
    stock: list[float]
    sufficed: list[float]


def run_back_test_trial(
    distributions: FloatArray,
    observed_doses: FloatArray,
    training_recipients: float,
    *,
    group_size: int,
    group_count: int,
    seed: int,
    weights: FloatArray | None = None,
) -> BackTestTrial:
    """Sample groups of patients, and compare each group's stock with its observed total.

    `distributions` has one row for each patient. Sampling is proportional to `weights`, and with replacement, because
    groups that are a large fraction of the cohort would otherwise vary too little.
    """
    probabilities = None if weights is None else weights / weights.sum()
    generator = np.random.default_rng(seed)
    patient_indices: IntArray = generator.choice(len(observed_doses), (group_count, group_size), p=probabilities)
    batch_count = min(group_count, 1 + patient_indices.size * distributions.shape[1] // _MAX_BATCH_CELL_COUNT)
    stocks = []
    for batch_indices in np.array_split(patient_indices, batch_count):
        total_distributions = convolve_distributions(distributions[batch_indices])
        recipient_counts = (1 - distributions[batch_indices, 0]).sum(axis=1)
        widened_distributions = add_level_error(total_distributions, recipient_counts, training_recipients)
        stocks.extend(_compute_stocks(widened_distributions, STOCK_LEVELS).tolist())
    observed_totals = observed_doses[patient_indices].sum(axis=1)
    expected_doses = distributions @ np.arange(distributions.shape[1])
    return BackTestTrial(
        size=group_size,
        groups=group_count,
        expected=float(expected_doses[patient_indices].sum(axis=1).mean()),
        given=float(observed_totals.mean()),
        stock=np.mean(stocks, axis=0).tolist(),
        sufficed=(observed_totals[:, None] <= np.array(stocks) + 1e-9).mean(axis=0).tolist(),
    )
