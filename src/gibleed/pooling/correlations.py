"""Correlations between inputs, computed so that none gives away a small cell of a two-way table."""

from collections.abc import Mapping
from itertools import pairwise, starmap

import numpy as np

from gibleed.disclosure import MIN_GROUP_PATIENTS, find_suppressed_cells
from gibleed.pooling.summary import MISSING_LABEL, InputSummary
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

_SCALING_SWEEP_COUNT = 30
_SCALING_TOLERANCE = 1e-12


def build_features(summary: InputSummary) -> dict[str, FloatArray]:
    """Return the value in each bin of each feature of an input, by label.

    A number has its normal score, the score's absolute value, and an indicator of missingness. The absolute value
    records that the same patients are extreme in several inputs, at either end. Other inputs have an indicator of each
    group but the largest.
    """
    indicators = {group.label: 1.0 * (summary.bin_groups == index) for index, group in enumerate(summary.groups)}
    if summary.kind != "number":
        largest_group = max(summary.groups, key=lambda group: group.row_count)
        return {label: values for label, values in indicators.items() if label != largest_group.label}
    recorded_mask = ~np.isnan(summary.bin_values)
    magnitudes = np.abs(summary.bin_scores)
    magnitudes -= recorded_mask * np.average(magnitudes, weights=recorded_mask * summary.bin_counts)
    features = {"normal score": summary.bin_scores, "absolute normal score": magnitudes}
    if len(summary.levels) < 3:
        del features["absolute normal score"]
    return features | {label: values for label, values in indicators.items() if label == MISSING_LABEL}


def build_feature_matrix(summary: InputSummary) -> FloatArray:
    """Return the input's features in an array of shape (n_bins, n_features)."""
    return np.column_stack(list(build_features(summary).values()))


def summarize_correlations(
    inputs: Mapping[str, InputSummary], bin_codes: Mapping[str, IntArray], patient_ids: IntArray
) -> tuple[tuple[str, tuple[float, ...]], ...]:
    """Return the labelled lower triangle of the features' correlations at each patient's first visit."""
    row_indices = np.unique(patient_ids, return_index=True)[1]
    features = {name: build_feature_matrix(summary) for name, summary in inputs.items()}
    codes = {name: bin_codes[name][row_indices] for name in inputs}
    values = np.hstack([features[name][codes[name]] for name in inputs])
    values -= values.mean(axis=0)
    covariance = values.T @ values / len(values)
    offsets = np.cumsum([0, *(matrix.shape[1] for matrix in features.values())])
    slices = dict(zip(inputs, starmap(slice, pairwise(offsets)), strict=True))
    for first, second in _find_pairs_with_small_cells(inputs, codes):
        shape = (len(features[first]), len(features[second]))
        counts = np.bincount(codes[first] * shape[1] + codes[second], minlength=shape[0] * shape[1]).reshape(shape)
        table = _protect_table(counts.astype(float), inputs[first], inputs[second])
        deviations = (table - np.outer(table.sum(axis=1), table.sum(axis=0)) / table.sum()) / table.sum()
        block = features[first].T @ deviations @ features[second]
        covariance[slices[first], slices[second]] = block
        covariance[slices[second], slices[first]] = block.T
    stds = np.sqrt(np.maximum(np.diag(covariance), 1e-9))
    correlation = np.clip(covariance / np.outer(stds, stds), -1, 1).round(2) + 0.0
    labels = [f"{name}: {label}" for name, summary in inputs.items() for label in build_features(summary)]
    return tuple((label, tuple(correlation[index, :index].tolist())) for index, label in enumerate(labels))


def _get_bin_cells(summary: InputSummary) -> IntArray:
    """Return each bin's row in a two-way table: its group, or one row for all of a continuous number's values."""
    return np.isnan(summary.bin_values).astype(np.int64) if summary.is_continuous else summary.bin_groups


def _find_pairs_with_small_cells(
    inputs: Mapping[str, InputSummary], bin_codes: Mapping[str, IntArray]
) -> list[tuple[str, str]]:
    """Return the pairs of inputs whose two-way table has a cell of too few rows, or of none."""
    blocks = []
    for name, summary in inputs.items():
        cells = _get_bin_cells(summary)
        blocks.append(np.eye(cells.max() + 1)[cells[bin_codes[name]]])
    indicators = np.hstack(blocks)
    starts = np.cumsum([0, *(block.shape[1] for block in blocks[:-1])])
    min_counts = np.minimum.reduceat(np.minimum.reduceat(indicators.T @ indicators, starts), starts, axis=1)
    names = list(inputs)
    return [(names[row], names[column]) for row, column in np.argwhere(np.triu(min_counts < MIN_GROUP_PATIENTS, k=1))]


def _protect_table(table: FloatArray, first: InputSummary, second: InputSummary) -> FloatArray:
    """Replace the small cells of a table of bins by estimates that depend only on its margins and its other cells."""
    row_cells, column_cells = map(_get_bin_cells, (first, second))
    row_membership, column_membership = (np.eye(cells.max() + 1)[cells] for cells in (row_cells, column_cells))
    counts = (row_membership.T @ table @ column_membership).round().astype(np.int64)
    small_mask = counts < MIN_GROUP_PATIENTS
    # Zeros are suppressed too, since they would narrow down the other small cells.
    suppressed_mask = find_suppressed_cells(np.maximum(counts, 1)) | small_mask
    estimates = _fill_suppressed_cells(counts, suppressed_mask, small_mask)
    estimates = np.where(suppressed_mask, estimates, counts)
    row_fractions = _compute_fractions(table.sum(axis=1), row_membership)
    column_fractions = _compute_fractions(table.sum(axis=0), column_membership)
    cell_indices = np.ix_(row_cells, column_cells)
    bin_fractions = table / np.maximum(counts, 1)[cell_indices]
    protected = estimates[cell_indices] * np.where(
        small_mask[cell_indices], np.outer(row_fractions, column_fractions), bin_fractions
    )
    # Subtraction would give a small cell's mean score, so the largest cell takes what was removed from each bin.
    if first.is_continuous:
        protected += np.outer((table - protected).sum(axis=1), column_fractions * (column_cells == counts[0].argmax()))
    if second.is_continuous:
        protected += np.outer(row_fractions * (row_cells == counts[:, 0].argmax()), (table - protected).sum(axis=0))
    return protected


def _compute_fractions(bin_counts: FloatArray, membership: FloatArray) -> FloatArray:
    """Return each bin's fraction of its group."""
    return bin_counts / np.maximum(membership @ (bin_counts @ membership), 1)


def _fill_suppressed_cells(counts: IntArray, suppressed_mask: BoolArray, small_mask: BoolArray) -> FloatArray:
    """Fit independence to the suppressed cells by proportional scaling, with the small ones kept small."""
    suppressed_counts = counts * suppressed_mask
    limits = np.where(small_mask, MIN_GROUP_PATIENTS - 1, np.inf)
    estimates = suppressed_mask.astype(float)
    for _ in range(_SCALING_SWEEP_COUNT):
        previous_estimates = estimates
        for axis in (0, 1):
            totals = np.maximum(estimates.sum(axis=axis, keepdims=True), 1e-12)
            estimates = np.minimum(estimates * suppressed_counts.sum(axis=axis, keepdims=True) / totals, limits)
        if np.abs(estimates - previous_estimates).max() < _SCALING_TOLERANCE:
            break
    return estimates
