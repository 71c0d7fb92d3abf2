"""Synthetic rows that have a site's histograms and correlations, and stand in for its inputs. They have no outcomes."""

from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from itertools import pairwise, starmap

import numpy as np

from gibleed.clinical.patients import Patients
from gibleed.pooling.binning import decode_patients
from gibleed.pooling.correlations import build_feature_matrix
from gibleed.pooling.summary import SiteSummary
from gibleed.utils.typing import FloatArray, IntArray

MIN_SYNTHETIC_ROWS = 2000
MAX_SYNTHETIC_ROWS = 6000
SWEEP_COUNT = 12
_MIN_GAIN = 1e-12


@dataclass(frozen=True)
class BinnedRows:
    """Real or synthetic rows of a site, as the bin of each input."""

    summary: SiteSummary
    bin_codes: Mapping[str, IntArray]

    @cached_property
    def patients(self) -> Patients:
        """The rows, with each input at the value of its bin."""
        return decode_patients(self.summary.inputs, self.bin_codes)

    def build_moments(self) -> FloatArray:
        """Return the `bin_moments` of every tabulated input, in an array of shape (n_rows, n_moments)."""
        inputs = self.summary.tabulated_inputs
        return np.hstack([summary.bin_moments[self.bin_codes[name]] for name, summary in inputs.items()])


def synthesize_rows(summary: SiteSummary) -> BinnedRows:
    """Shuffle each input's histogram, then swap values between rows until they have the summary's correlations.

    The result is a function of `summary` alone. The summary's adjustments refer to it, so a change to this function
    needs a new format version.
    """
    row_count = int(np.clip(2 * summary.row_count, MIN_SYNTHETIC_ROWS, MAX_SYNTHETIC_ROWS))
    # Unlike a Generator's, this stream is the same in every version of NumPy.
    generator = np.random.RandomState(summary.row_count)
    bin_codes = {name: np.zeros(row_count, dtype=np.int64) for name in summary.inputs}
    blocks = {}
    for name, input_summary in summary.tabulated_inputs.items():
        positions = (generator.permutation(row_count) + 0.5) * summary.row_count / row_count
        bin_codes[name] = np.searchsorted(input_summary.bin_counts.cumsum(), positions)
        block = build_feature_matrix(input_summary)[bin_codes[name]]
        # With unit length, the product of two columns is their correlation.
        blocks[name] = (block - block.mean(axis=0)) / np.maximum(block.std(axis=0) * np.sqrt(row_count), 1e-9)
    features = np.hstack(list(blocks.values()))
    feature_names = np.repeat(list(blocks), [block.shape[1] for block in blocks.values()])
    correlation = np.eye(len(feature_names))
    for index, (_, row) in enumerate(summary.correlations):
        correlation[index, :index] = row
        correlation[:index, index] = row
    errors = correlation - features.T @ features
    errors[feature_names[:, None] == feature_names] = 0
    offsets = np.cumsum([0, *(block.shape[1] for block in blocks.values())])
    for _ in range(SWEEP_COUNT):
        for name, columns in zip(blocks, starmap(slice, pairwise(offsets)), strict=True):
            pairs, errors[columns] = _select_swaps(features, columns, errors[columns], generator.permutation(row_count))
            errors[:, columns] = errors[columns].T
            bin_codes[name][pairs] = bin_codes[name][pairs[::-1]]
            features[pairs, columns] = features[pairs[::-1], columns]
    return BinnedRows(summary, bin_codes)


def _select_swaps(
    features: FloatArray, columns: slice, errors: FloatArray, row_order: IntArray
) -> tuple[IntArray, FloatArray]:
    """Pair the rows; return the pairs between which to swap one input, of shape (2, n_swaps), and the new `errors`.

    Of the swaps that would each reduce the squared `errors` of the input's correlations, the best leading run is taken.
    """
    pairs = row_order[: len(row_order) // 2 * 2].reshape(2, -1)
    input_differences = features[pairs[1], columns] - features[pairs[0], columns]
    projections = features @ errors.T
    gains = 2 * (input_differences * (projections[pairs[0]] - projections[pairs[1]])).sum(axis=1)
    # The second-order term only lowers a gain, so whole rows are compared only for the pairs that may keep one.
    gain_mask = gains > _MIN_GAIN
    pairs = pairs[:, gain_mask]
    input_differences = input_differences[gain_mask]
    differences = features[pairs[0]]
    differences -= features[pairs[1]]
    differences[:, columns] = 0
    costs = np.square(input_differences).sum(axis=1) * np.einsum("ij,ij->i", differences, differences)
    candidate_indices = np.flatnonzero(gains[gain_mask] - costs > _MIN_GAIN)
    best_loss = np.square(errors).sum()
    swap_count = 0
    while swap_count < len(candidate_indices):
        batch = candidate_indices[swap_count : swap_count + 1 + swap_count // 2]
        new_errors = errors - input_differences[batch].T @ differences[batch]
        if (loss := np.square(new_errors).sum()) > best_loss:
            break
        errors = new_errors
        best_loss = loss
        swap_count += len(batch)
    return pairs[:, candidate_indices[:swap_count]], errors
