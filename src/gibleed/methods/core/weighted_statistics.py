"""Summary statistics of a column. With `weights=None`, each weighted one is NumPy's unweighted function."""

import numpy as np
from numpy.typing import ArrayLike

from gibleed.utils.typing import FloatArray


def sort_recorded_values(values: FloatArray) -> FloatArray:
    """Return the values that are not NaN, in ascending order."""
    sorted_values = np.sort(values)
    return sorted_values[: sorted_values.searchsorted(np.nan)]


def interpolate_percentiles(sorted_values: FloatArray, percentiles: ArrayLike) -> FloatArray:
    """Compute `np.percentile` of values that are already sorted, in constant time."""
    positions = np.divide(percentiles, 100) * (len(sorted_values) - 1)
    lower_indices = positions.astype(np.int64)
    lower_values = sorted_values[lower_indices]
    upper_values = sorted_values.take(lower_indices + 1, mode="clip")
    return lower_values + (upper_values - lower_values) * (positions - lower_indices)


def compute_std(values: FloatArray, weights: FloatArray | None) -> FloatArray:
    """Compute the standard deviation along the first axis."""
    if weights is None:
        return values.std(axis=0)
    deviations = values - np.average(values, axis=0, weights=weights)
    return np.sqrt(np.average(deviations**2, axis=0, weights=weights))


def compute_quantile(values: FloatArray, probability: float, weights: FloatArray | None) -> float:
    """Compute a quantile. NumPy supports weights only for the inverted distribution function."""
    if weights is None:
        return float(np.quantile(values, probability))
    return float(np.quantile(values, probability, weights=weights, method="inverted_cdf"))


def compute_median(values: FloatArray, weights: FloatArray | None) -> float:
    """Compute the median."""
    return float(np.median(values)) if weights is None else compute_quantile(values, 0.5, weights)
