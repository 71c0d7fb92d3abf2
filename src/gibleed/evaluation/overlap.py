"""Detecting that two samples share rows, when only summaries of the first one were kept.

Two independent samples differ by their sampling error even if they come from one population, and a change of
population only adds to that. Samples that share rows share the error, so their summaries agree too well.

The summaries are histograms of random projections: a weighted sum of several inputs, modulo 1, in BIN_COUNT bins. They
are counts over the whole sample, in which every row shares its bin with an eighth of the others.
"""

import hashlib
from collections.abc import Collection, Iterable, Mapping, Sequence
from functools import reduce
from typing import TypedDict

import numpy as np
from scipy.special import chdtr, ndtr

from gibleed.evaluation.inputs import find_run_boundaries
from gibleed.utils.typing import FloatArray, IntArray

BIN_COUNT = 8
ROWS_PER_HISTOGRAM = 28
MIN_HISTOGRAMS = 12
MAX_HISTOGRAMS = 36
CORE_HISTOGRAMS = 8
MIN_COMPARED_HISTOGRAMS = 3
MIN_PROJECTED_INPUTS = 4
# A projection takes further inputs until a row has at most this many identical rows, on average.
MAX_DUPLICATES_PER_ROW = 0.01
# Above this correlation from duplicates alone, a few common patterns dominate and the correlation test is invalid.
MAX_NULL_CORRELATION = 0.1
MAX_COVARIANCE_ROWS = 5000
# Cycles per standard deviation: enough to spread rows evenly over the bins, few enough to survive a unit conversion.
FREQUENCY_RANGE = (4, 12)


class Histogram(TypedDict):
    """The bin counts of one projection, and the weight of each input in it. The keys are stored in the model file."""

    weights: dict[str, float]
    counts: list[int]
    # The probability that two rows agree on all of the projected inputs.
    duplicate_probability: float


def build_histograms(
    columns: Mapping[str, FloatArray], scales: Mapping[str, float], *, core_names: Collection[str], seed: int
) -> list[Histogram]:
    """Summarise a sample for `compute_histogram_p_value`.

    Parameters
    ----------
    columns : mapping of str to ndarray of shape (n_rows,)
        Each input's values, with NaN for missing.
    scales : mapping of str to float
        A positive standard deviation for each input to project.
    core_names : collection of str
        Inputs that any later sample will have. CORE_HISTOGRAMS further histograms use these alone.
    seed : int
        Seed for the choice of inputs and weights.
    """
    if not scales:
        return []
    generator = np.random.default_rng(seed)
    row_count = len(next(iter(columns.values())))
    histogram_count = int(np.clip(row_count // ROWS_PER_HISTOGRAM, MIN_HISTOGRAMS, MAX_HISTOGRAMS))
    core_scales = {name: scale for name, scale in scales.items() if name in core_names}
    candidates = [scales] * histogram_count
    if 0 < len(core_scales) < len(scales):
        candidates += [core_scales] * CORE_HISTOGRAMS

    def draw_weights(scales: Mapping[str, float]) -> Iterable[tuple[str, float]]:
        for name in generator.permutation(sorted(scales)).tolist():
            yield name, generator.uniform(*FREQUENCY_RANGE) / scales[name]

    columns = _fill_missing(columns, scales)
    return [_build_histogram(columns, draw_weights(candidate_scales)) for candidate_scales in candidates]


def build_comparable_histograms(columns: Mapping[str, FloatArray]) -> list[Histogram]:
    """Summarise a sample for `compute_histogram_p_value`, and for `compare_histograms` with another such summary.

    The weights depend only on each input's name and on the power of 4 below its standard deviation, so samples of the
    same inputs mostly have the same projections.
    """
    columns = {name: values for name, values in columns.items() if np.fmin.reduce(values) < np.fmax.reduce(values)}
    if not columns:
        return []
    scales = {name: 4 ** np.floor(np.log2(np.nanstd(values)) / 2) for name, values in columns.items()}

    def hash_to_fraction(*keys: object) -> float:
        return int.from_bytes(hashlib.sha256(repr(keys).encode()).digest()[:6]) / 2**48

    def list_weights(index: int) -> Iterable[tuple[str, float]]:
        for name in sorted(columns, key=lambda name: hash_to_fraction("order", index, name)):
            frequency = np.interp(hash_to_fraction("weight", index, name), (0, 1), FREQUENCY_RANGE)
            yield name, frequency / scales[name]

    filled_columns = _fill_missing(columns, scales)
    return [_build_histogram(filled_columns, list_weights(index)) for index in range(MAX_HISTOGRAMS)]


def compare_histograms(first: Sequence[Histogram], second: Sequence[Histogram]) -> float:
    """Return the P value for the hypothesis that two results of `build_comparable_histograms` share no row.

    It is 1 if they have too few projections in common in which rows are nearly all distinct.
    """
    correlations = []
    null_correlations = []
    for pair in zip(first, second, strict=False):
        duplicate_probability = max(histogram["duplicate_probability"] for histogram in pair)
        duplicates_per_row = duplicate_probability * np.array([sum(histogram["counts"]) for histogram in pair])
        null_correlation = np.sqrt(np.prod(duplicates_per_row / (1 + duplicates_per_row)))
        if pair[0]["weights"] == pair[1]["weights"] and null_correlation <= MAX_NULL_CORRELATION:
            correlations.append(np.prod([_standardize(np.array(item["counts"])) for item in pair], axis=0).sum())
            null_correlations.append(null_correlation)
    if len(correlations) < MIN_COMPARED_HISTOGRAMS:
        return 1.0
    difference = np.arctanh(np.clip(np.mean(correlations), 0, 1 - 1e-12)) - np.arctanh(np.mean(null_correlations))
    return float(ndtr(-difference * np.sqrt(len(correlations) * (BIN_COUNT - 1) - 2)))


def _build_histogram(columns: Mapping[str, FloatArray], candidate_weights: Iterable[tuple[str, float]]) -> Histogram:
    weights: dict[str, float] = {}
    projection = np.zeros(len(next(iter(columns.values()))))
    for name, weight in candidate_weights:
        weights[name] = float(f"{weight:.8g}")
        projection += weights[name] * columns[name]
        if (
            len(weights) >= MIN_PROJECTED_INPUTS
            and _compute_duplicate_probability(projection) * len(projection) <= MAX_DUPLICATES_PER_ROW
        ):
            break
    counts = np.bincount(_assign_bins(projection), minlength=BIN_COUNT).tolist()
    return Histogram(weights=weights, counts=counts, duplicate_probability=_compute_duplicate_probability(projection))


def compute_histogram_p_value(histograms: Sequence[Histogram], columns: Mapping[str, FloatArray]) -> float:
    """Return the P value for the hypothesis that `columns` share no row with the sample behind `histograms`.

    Where rows are nearly all distinct, every bin expects the same count, and the test is of the correlation between the
    two samples' departures from it. That also finds a small subset or a large superset. Otherwise the test is
    `compute_agreement_p_value`.
    """
    stored_size = sum(histograms[0]["counts"])
    distinct_histograms = [
        histogram for histogram in histograms if histogram["duplicate_probability"] * stored_size < MAX_NULL_CORRELATION
    ]
    histograms = distinct_histograms if len(distinct_histograms) >= CORE_HISTOGRAMS else histograms
    columns = _fill_missing(columns, {name for histogram in histograms for name in histogram["weights"]})
    projections = [_project(columns, histogram["weights"]) for histogram in histograms]
    indicators = np.hstack([np.eye(BIN_COUNT, dtype=bool)[_assign_bins(projection)] for projection in projections])
    stored_counts = np.concatenate([histogram["counts"] for histogram in histograms])
    row_count = len(indicators)
    duplicate_probability = max(
        np.mean([histogram["duplicate_probability"] for histogram in histograms]),
        np.mean([_compute_duplicate_probability(projection) for projection in projections]),
    )
    duplicates_per_row = duplicate_probability * np.array([stored_size, row_count])
    null_correlation = np.sqrt(np.prod(duplicates_per_row / (1 + duplicates_per_row)))
    if null_correlation > MAX_NULL_CORRELATION:
        return compute_agreement_p_value(indicators, stored_counts / stored_size, stored_size)
    correlation = np.sum(_standardize(stored_counts) * _standardize(indicators.sum(axis=0))) / len(histograms)
    difference = np.arctanh(min(correlation, 1 - 1e-12)) - np.arctanh(null_correlation)
    degrees_of_freedom = min(_compute_degrees_of_freedom(indicators), len(histograms) * (BIN_COUNT - 1))
    return float(ndtr(-difference * np.sqrt(max(degrees_of_freedom - 2, 0))))


def compute_agreement_p_value(features: np.ndarray, stored_means: FloatArray, stored_size: int) -> float:
    """Return the probability that an independent sample's means would be at least this close to `stored_means`.

    The sum of squared differences is a scaled chi-square, with Satterthwaite's (1946) degrees of freedom.

    Parameters
    ----------
    features : ndarray of shape (n_rows, n_features)
        Indicators, or other values between 0 and 1, of the new sample.
    stored_means : ndarray of shape (n_features,)
        Their means in the earlier sample of `stored_size` rows.
    """
    expected_distance = features.var(axis=0).sum() * (1 / len(features) + 1 / stored_size)
    if not expected_distance:
        return 1.0
    # Means are counts over a size, so a distance below half a row in each is no more surprising than that.
    min_distance = features.shape[1] * (0.5 / max(len(features), stored_size)) ** 2
    distance = max(np.square(features.mean(axis=0) - stored_means).sum(), min_distance)
    degrees_of_freedom = _compute_degrees_of_freedom(features)
    return float(chdtr(degrees_of_freedom, degrees_of_freedom * distance / expected_distance))


def _fill_missing(columns: Mapping[str, FloatArray], names: Iterable[str]) -> dict[str, FloatArray]:
    """Give missing values an arbitrary constant that no measurement is likely to equal."""
    return {name: np.nan_to_num(columns[name], nan=-np.pi) for name in names}


def _project(columns: Mapping[str, FloatArray], weights: Mapping[str, float]) -> FloatArray:
    return reduce(np.add, (weight * columns[name] for name, weight in weights.items()))


def _assign_bins(projection: FloatArray) -> IntArray:
    return np.floor(projection * BIN_COUNT).astype(np.int64) % BIN_COUNT


def _standardize(counts: IntArray) -> FloatArray:
    """Centre each histogram and scale it to unit length, so that one whose bins are uneven cannot decide the test."""
    histograms = counts.reshape(-1, BIN_COUNT)
    deviations = histograms - histograms.mean(axis=1, keepdims=True)
    return deviations / np.maximum(np.linalg.norm(deviations, axis=1, keepdims=True), 1e-12)


def _compute_duplicate_probability(projection: FloatArray) -> float:
    values = np.sort(projection)
    start_indices = find_run_boundaries(values)
    counts = start_indices[1:] - start_indices[:-1]
    return (int(counts @ counts) - len(values)) / max(len(values) * (len(values) - 1), 1)


def _compute_degrees_of_freedom(features: np.ndarray) -> float:
    """Return tr(C)² / tr(C²) for the covariance C, with the bias of tr(C²) removed (Bai and Saranadasa 1996)."""
    sample = features[:: 1 + len(features) // MAX_COVARIANCE_ROWS]
    covariance = np.atleast_2d(np.cov(sample, rowvar=False))
    squared_trace = np.trace(covariance) ** 2
    trace_of_square = np.square(covariance).sum() - squared_trace / (len(sample) - 1)
    return float(np.clip(squared_trace / max(trace_of_square, 1e-300), 1, features.shape[1]))
