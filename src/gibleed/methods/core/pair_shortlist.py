"""The interaction screen's first stage: a shortlist of pairs, from contingency tables of quartiles."""

import numpy as np

from gibleed.utils.typing import FloatArray, IntArray

_SHORTLIST_SIZE = 15
_BIN_COUNT = 4
_CELL_PRODUCTS = np.outer(np.arange(_BIN_COUNT) - 1.5, np.arange(_BIN_COUNT) - 1.5).ravel()
_DISTINCT_PRODUCTS = np.unique(_CELL_PRODUCTS)
_CELL_PRODUCT_INDICATORS = np.equal.outer(_CELL_PRODUCTS, _DISTINCT_PRODUCTS).astype(float)


class PairShortlister:
    """Finds the pairs of features whose product is most associated with the residuals of an additive model.

    Pairs are ordered by their summed rank on mutual information and distance correlation. The features and the
    residuals are binned into quartiles, so that matrix products give the contingency table of every pair, from which
    both measures are computed.

    Parameters
    ----------
    ranks : ndarray of shape (n_rows, n_features)
        The features' ranks, from 0 to 1.
    pairs : ndarray of shape (n_pairs, 2)
        The candidates, as columns of `ranks`. Fewer distinct first members make the products smaller.
    """

    def __init__(self, ranks: FloatArray, pairs: IntArray) -> None:
        bin_indices = np.minimum(ranks * _BIN_COUNT, _BIN_COUNT - 1).astype(np.int8)
        indicators = (bin_indices[:, None, :] == np.arange(_BIN_COUNT, dtype=np.int8)[:, None]).reshape(len(ranks), -1)
        # Of shape (n_pairs, 2, n_bins): the columns of `indicators` for each member of each pair.
        column_indices = pairs[:, :, None] + ranks.shape[1] * np.arange(_BIN_COUNT)
        # One empty column stands for all of them: a yes/no feature fills only two bins.
        filled_mask = indicators.any(axis=0)
        column_indices[~filled_mask[column_indices]] = filled_mask.argmin()
        first_columns, first_positions = np.unique(column_indices[:, 0], return_inverse=True)
        second_columns, second_positions = np.unique(column_indices[:, 1], return_inverse=True)
        self._first_indicators = indicators.take(first_columns, axis=1)
        self._second_indicators = indicators.take(second_columns, axis=1)
        # The position of each pair's cells in the flattened product of those two.
        cell_indices = first_positions[:, :, None] * len(second_columns) + second_positions[:, None, :]
        self._cell_indices = cell_indices.reshape(len(pairs), -1)

    def select_pairs(
        self, row_indices: IntArray, *, observed: FloatArray, risks: FloatArray, weights: FloatArray
    ) -> IntArray:
        """Return the indices of the shortlisted pairs, from some rows and their `observed`, `risks` and `weights`."""
        residual_weights = _bin_quantile_residuals(observed, risks) * (weights / weights.sum())
        cell_masses = np.array([self._sum_cells(row_indices, bin_weights) for bin_weights in residual_weights])
        tables = np.ascontiguousarray((cell_masses @ _CELL_PRODUCT_INDICATORS).swapaxes(0, 1))
        measures = [
            compute_mutual_information(tables),
            compute_distance_correlation(tables, np.arange(_BIN_COUNT, dtype=float), _DISTINCT_PRODUCTS),
        ]
        rank_sums = np.argsort(np.argsort(-np.array(measures), axis=1, kind="stable"), axis=1).sum(axis=0)
        return np.argsort(rank_sums, kind="stable")[:_SHORTLIST_SIZE]

    def _sum_cells(self, row_indices: IntArray, weights: FloatArray) -> FloatArray:
        """Sum the rows' `weights` in each cell of each pair, in an array of shape (n_pairs, n_cells)."""
        positive_mask = weights > 0
        row_indices = row_indices[positive_mask]
        first = self._first_indicators.take(row_indices, axis=0).astype(np.float32)
        first *= weights[positive_mask, None].astype(np.float32)
        second = self._second_indicators.take(row_indices, axis=0).astype(np.float32)
        return (first.T @ second).take(self._cell_indices).astype(float)


def _bin_quantile_residuals(observed: FloatArray, risks: FloatArray) -> FloatArray:
    """Return the probability that each row's quantile residual is in each quartile, of shape (4, n_rows).

    Under a correct model the residual is uniform, whatever the risk.
    """
    risks = np.clip(risks, 1e-6, 1 - 1e-6)
    low = np.where(observed, 1 - risks, 0)
    high = np.where(observed, 1, 1 - risks)
    edges = np.linspace(0, 1, _BIN_COUNT + 1)[:, None]
    return np.diff(np.clip(edges, low, high), axis=0) / (high - low)


def compute_mutual_information(tables: FloatArray) -> FloatArray:
    """Compute the mutual information, in nats, of each joint distribution along the first axis of `tables`."""

    def compute_entropy(masses: FloatArray) -> FloatArray:
        return -np.einsum("ij,ij->i", masses, np.log(np.maximum(masses, 1e-30)))

    row_masses, column_masses = _compute_marginals(tables)
    joint_entropy = compute_entropy(tables.reshape(len(tables), -1))
    return compute_entropy(row_masses) + compute_entropy(column_masses) - joint_entropy


def compute_distance_correlation(tables: FloatArray, row_values: FloatArray, column_values: FloatArray) -> FloatArray:
    """Compute the distance correlation (Székely, Rizzo and Bakirov, 2007) of each joint distribution in `tables`."""
    row_distances, column_distances = (np.abs(values[:, None] - values) for values in (row_values, column_values))

    def compute_variance(masses: FloatArray, distances: FloatArray) -> FloatArray:
        mean_distances = masses @ distances
        overall_mean = np.einsum("ij,ij->i", masses, mean_distances)
        return np.einsum("ij,ij->i", masses, masses @ distances**2 - 2 * mean_distances**2) + overall_mean**2

    row_masses, column_masses = _compute_marginals(tables)
    dependence = (tables - np.einsum("ij,ik->ijk", row_masses, column_masses)).reshape(len(tables), -1)
    covariance = np.einsum("ij,ij->i", dependence @ np.kron(row_distances, column_distances), dependence)
    variances = compute_variance(row_masses, row_distances) * compute_variance(column_masses, column_distances)
    return np.sqrt(np.maximum(covariance, 0) / np.sqrt(np.maximum(variances, 1e-30)))


def _compute_marginals(tables: FloatArray) -> tuple[FloatArray, FloatArray]:
    return np.einsum("ijk->ij", tables), np.einsum("ijk->ik", tables)
