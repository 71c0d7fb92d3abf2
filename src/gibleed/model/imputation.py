"""Imputation of missing features: the Gaussian imputer of every model, and the overrides that some methods add."""

from functools import cached_property
from typing import Annotated, Literal

import numpy as np
from pydantic import Field

from gibleed.model._kernels.piecewise_linear import CurveLookup
from gibleed.model._kernels.sample_lookup import invert_scale
from gibleed.model.base import Record, StoredArray
from gibleed.model.functions.additive import MainEffect
from gibleed.model.functions.trees import TreeEnsemble
from gibleed.model.missing_values import MissingCells, MissingGroup, get_normal_samples, slice_cells
from gibleed.utils.arrays import iter_blocks
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

CHAIN_PASS_COUNT = 3
# Inverting a pattern's matrix costs about as much as solving this many patients' systems.
_MIN_PATIENTS_PER_INVERSE = 3


class GaussianImputer(Record):
    """Estimates missing features from the observed ones, with a Gaussian model of their normal scores."""

    # Each maps a feature's value to its normal score. It is increasing, and so can be inverted.
    scales: tuple[MainEffect, ...]
    # A missing feature's score is the one that makes its row of `constrained_precision @ scores` zero. Unlike
    # `precision`, this matrix is sign-constrained so that no estimate can reverse a constrained input's effect.
    constrained_precision: StoredArray
    precision: StoredArray

    @cached_property
    def _to_score(self) -> CurveLookup:
        return CurveLookup([(scale.knots, scale.knot_values) for scale in self.scales])

    @cached_property
    def to_value(self) -> CurveLookup:
        """Converts normal scores to feature values."""
        return CurveLookup([invert_scale((scale.knots, scale.knot_values)) for scale in self.scales])

    def estimate_scores(self, features: FloatArray, missing_cells: MissingCells, precisions: FloatArray) -> FloatArray:
        """Estimate the normal score of each missing cell.

        Parameters
        ----------
        features : ndarray of shape (n_incomplete, n_features)
            The rows `missing_cells.patient_indices`.
        missing_cells : MissingCells
            Their missing cells.
        precisions : ndarray of shape (n_matrices, n_features, n_features)
            Constrained precision matrices, each of which gives one estimate.

        Returns
        -------
        ndarray of shape (n_cells, n_matrices)
        """
        # Only the rows of the matrices that belong to a missing feature are needed.
        needed_mask = np.bincount(missing_cells.column_indices) > 0
        needed_rows = precisions.take(needed_mask.nonzero()[0], axis=1).transpose(1, 0, 2)
        needed_ranks = needed_mask.cumsum() - 1
        rhs = np.empty((len(missing_cells.row_indices), len(precisions)))
        for block in iter_blocks(len(features), features.shape[1]):
            cells, row_indices = slice_cells(missing_cells.row_indices, block)
            column_indices = missing_cells.column_indices[cells]
            observed_scores = self._to_score(features[block])
            observed_scores[row_indices, column_indices] = 0
            products = (observed_scores @ needed_rows.reshape(-1, features.shape[1]).T).reshape(-1, len(precisions))
            rhs[cells] = products.take(row_indices * len(needed_rows) + needed_ranks[column_indices], axis=0)
        scores = [
            _solve_group(precisions, group, rhs[group.cells]) for group in missing_cells.iter_groups(rhs.shape[1])
        ]
        # Rounding removes the last-digit differences between batch sizes and between linear algebra libraries.
        return -np.concatenate(scores).round(6)

    def sample_deviations(self, missing_cells: MissingCells) -> tuple[FloatArray, IntArray]:
        """Sample jointly the deviations of the missing cells' scores from their estimates.

        Returns
        -------
        deviations : ndarray of shape (n_distinct, n_samples)
            A row for each missing feature of each pattern.
        deviation_indices : ndarray of shape (n_cells,)
            Each cell's row of `deviations`.
        """
        normal_samples = get_normal_samples(len(self.scales))
        deviations = []
        deviation_indices = []
        distinct_count = 0
        for _, _, pattern_indices, columns in missing_cells.iter_groups():
            covariances = np.linalg.inv(self.precision[columns[:, :, None], columns[:, None, :]])
            deviations.append((np.linalg.cholesky(covariances) @ normal_samples[columns]).reshape(columns.size, -1))
            pattern_rows = np.arange(distinct_count, distinct_count + columns.size).reshape(columns.shape)
            deviation_indices.append(pattern_rows.take(pattern_indices, axis=0).ravel())
            distinct_count += columns.size
        return np.concatenate(deviations), np.concatenate(deviation_indices)


def _solve_group(precisions: FloatArray, group: MissingGroup, rhs: FloatArray) -> FloatArray:
    """Solve each patient's system in the missing features. `rhs` and the result have shape (n_cells, n_matrices)."""
    columns = group.pattern_columns
    matrix_count, feature_count, _ = precisions.shape
    flat_indices = columns[:, :, None] * feature_count + columns[:, None, :]
    systems = precisions.reshape(matrix_count, -1).take(flat_indices, axis=1)
    rhs = rhs.reshape(-1, columns.shape[1], matrix_count)
    if len(rhs) < _MIN_PATIENTS_PER_INVERSE * len(columns):
        solutions = np.linalg.solve(systems.take(group.pattern_indices, axis=1), rhs.transpose(2, 0, 1)[..., None])
        return solutions.reshape(matrix_count, -1).T
    inverses = np.linalg.inv(systems).transpose(1, 2, 3, 0).take(group.pattern_indices, axis=0)
    return np.einsum("pijm,pjm->pim", inverses, rhs).reshape(-1, matrix_count)


class ConstantImputer(Record):
    """A fixed value for some features. Their missing indicators carry what missingness meant in training."""

    form: Literal["constants"] = "constants"
    values: dict[int, float]

    def impute(self, features: FloatArray, missing_mask: BoolArray) -> None:
        """Overwrite in place the Gaussian estimates that `features` holds where `missing_mask` is true."""
        for feature, value in self.values.items():
            features[missing_mask[:, feature], feature] = value


class LogisticImputer(Record):
    """A logistic model of one yes/no feature, or of a category's levels, from all the other features."""

    features: tuple[int, ...]
    # One row and one intercept for each of `features`. For a yes/no feature, they give the log-odds of yes.
    coefficients: StoredArray
    intercepts: StoredArray

    def impute(self, features: FloatArray, missing_mask: BoolArray) -> None:
        """Overwrite the missing values of `self.features` in place with the most probable level."""
        row_indices = np.flatnonzero(missing_mask[:, self.features[0]])
        # Rounding removes the last-digit differences between a patient predicted alone and in a batch.
        scores = (features[row_indices] @ self.coefficients.T + self.intercepts).round(9)
        indicators = scores > 0 if len(self.features) == 1 else np.eye(len(self.features))[scores.argmax(axis=1)]
        features[row_indices[:, None], self.features] = indicators


class ChainedImputer(Record):
    """The Shanxi paper's three stages: medians, then chained logistic models, then random forests."""

    form: Literal["by_kind"] = "by_kind"
    medians: ConstantImputer
    chain: tuple[LogisticImputer, ...]
    forests: dict[int, TreeEnsemble]

    def impute(self, features: FloatArray, missing_mask: BoolArray) -> None:
        """Overwrite in place the Gaussian estimates that `features` holds where `missing_mask` is true."""
        self.medians.impute(features, missing_mask)
        missing_features = set(np.flatnonzero(missing_mask.any(axis=0)).tolist())
        active_imputers = [imputer for imputer in self.chain if imputer.features[0] in missing_features]
        for _ in range(CHAIN_PASS_COUNT):
            for imputer in active_imputers:
                imputer.impute(features, missing_mask)
        # No forest depends on another's output, so a model stores only the forests of the features that it uses.
        estimates = {
            feature: forest(features[missing_mask[:, feature]])
            for feature, forest in self.forests.items()
            if feature in missing_features
        }
        for feature, values in estimates.items():
            features[missing_mask[:, feature], feature] = values


# A method's own imputer, whose values replace the Gaussian point estimates.
ImputerOverride = Annotated[ConstantImputer | ChainedImputer, Field(discriminator="form")]
