"""Cluster-robust confidence intervals, with the patient as the sampling unit."""

from functools import cached_property
from math import exp, nan, sqrt

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import ndtri, stdtrit

from gibleed.evaluation.estimate import Estimate, make_not_estimable
from gibleed.evaluation.inputs import NO_PATIENTS_REASON
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

Z_95 = float(ndtri(0.975))


class PatientSample:
    """The assignment of rows to patients, and the interval methods that depend on it.

    Parameters
    ----------
    row_count : int
        Number of rows.
    patient_ids : array-like of shape (row_count,), default=None
        Patient identifier of each row. If None, or if no identifier repeats, rows are independent.

    Attributes
    ----------
    row_count, patient_count : int
        Numbers of rows and of distinct patients.
    patient_ids : ndarray of shape (row_count,)
        The identifiers, which default to the row indices.
    patient_indices : ndarray of shape (row_count,)
        The index of each row's patient in the result of `sum_by_patient`.
    """

    def __init__(self, row_count: int, patient_ids: ArrayLike | None = None) -> None:
        self.row_count = row_count
        self.patient_count = row_count
        self.patient_indices: IntArray = np.arange(row_count)
        self.patient_ids = identifiers = self.patient_indices if patient_ids is None else np.asarray(patient_ids)
        if identifiers.shape != (row_count,):
            raise ValueError(
                f"Patient identifiers have shape {identifiers.shape}; expected ({row_count},), one for each row."
            )
        patient_indices = _encode_identifiers(identifiers)
        self.patient_count = int(patient_indices.max(initial=-1)) + 1
        if self.is_clustered:
            self.patient_indices = patient_indices

    @property
    def is_clustered(self) -> bool:
        """Whether any patient has more than one row."""
        return self.patient_count < self.row_count

    @cached_property
    def critical_value(self) -> float:
        """The 97.5th percentile of Student's t on patient_count - 1 degrees of freedom if clustered, else Z_95."""
        return float(stdtrit(self.patient_count - 1, 0.975)) if self.is_clustered else Z_95

    def sum_by_patient(self, values: FloatArray | BoolArray) -> FloatArray:
        """Sum `values` over the rows of each patient."""
        if not self.is_clustered:
            return np.asarray(values, dtype=float)
        return np.asarray(np.bincount(self.patient_indices, values, self.patient_count), dtype=float)

    def count_patients(self, row_mask: BoolArray) -> int:
        """Count the patients with at least one row in `row_mask`."""
        return int(np.count_nonzero(self.sum_by_patient(row_mask) > 0 if self.is_clustered else row_mask))

    def find_shared_patients(self, other: "PatientSample") -> tuple[IntArray, IntArray]:
        """Return the indices of the patients who are in both samples: in this one, and in `other`."""
        first, second = (sample._list_patient_ids() for sample in (self, other))
        return np.intersect1d(first, second, assume_unique=True, return_indices=True)[1:]

    def compute_standard_error(self, influence: FloatArray) -> float:
        """Compute the cluster-robust sandwich error of an estimate whose error is about sum(influence).

        For G patients, where U is a patient's sum of `influence` (Liang and Zeger 1986)::

            SE = sqrt(G / (G - 1) * sum(U²))
        """
        patient_influence = self.sum_by_patient(influence)
        return sqrt(self._variance_factor * (patient_influence @ patient_influence))

    def compute_cell_errors(self, cell_indices: IntArray, cell_influence: FloatArray) -> FloatArray:
        """Compute `compute_standard_error` for several estimates, on which a row's influence depends only on its cell.

        `cell_influence` has shape (n_estimates, n_cells).
        """
        products = self._sum_count_products(cell_indices, cell_influence.shape[1])
        sums_of_squares = np.maximum(np.vecdot(cell_influence @ products, cell_influence), 0)
        return np.sqrt(self._variance_factor * sums_of_squares)

    def compute_wald_interval(self, estimate: float, standard_error: float) -> Estimate:
        """Compute the interval estimate ± critical_value * standard_error."""
        margin = self.critical_value * standard_error
        return Estimate.from_limits(estimate, estimate - margin, estimate + margin)

    def estimate_mean(self, values: FloatArray) -> Estimate:
        """Estimate the mean of `values`, with a Wald interval. A row's influence is (value - mean) / row_count."""
        mean = float(values.sum()) / self.row_count
        return self.compute_wald_interval(mean, self.compute_standard_error(values - mean) / self.row_count)

    def estimate_positive_mean(self, values: FloatArray) -> Estimate:
        """Estimate the mean of skewed, non-negative `values`, with the interval mean * exp(± critical * SE / mean)."""
        mean = float(values.sum()) / self.row_count
        if mean == 0:
            return self.estimate_mean(values)
        factor = exp(self.critical_value * self.compute_standard_error(values / mean - 1) / self.row_count)
        return Estimate.from_limits(mean, mean / factor, mean * factor)

    def estimate_proportion(
        self,
        success_mask: BoolArray,
        denominator_mask: BoolArray | None = None,
        *,
        empty_reason: str = NO_PATIENTS_REASON,
    ) -> Estimate:
        """Estimate the proportion of the rows in `denominator_mask` that are also in `success_mask`.

        If the denominator is empty, the proportion is not estimable, for `empty_reason`.
        """
        cell_indices = (1 + success_mask) * (True if denominator_mask is None else denominator_mask)
        (estimate,) = self.estimate_proportions(cell_indices, np.array([[0, 0, 1]]), np.array([[0, 1, 1]]))
        return estimate or make_not_estimable(empty_reason)

    def estimate_proportions(
        self, cell_indices: IntArray, numerators: IntArray, denominators: IntArray
    ) -> list[Estimate | None]:
        """Estimate several proportions from one division of the rows into cells; None if a denominator is empty.

        `numerators` and `denominators` have shape (n_proportions, n_cells), with 1 for each cell that counts. The
        interval is Wilson's, on the number of rows divided by the design effect.
        """
        cell_counts = np.bincount(cell_indices, minlength=numerators.shape[1])
        row_counts = denominators @ cell_counts
        sizes = row_counts.astype(float)
        with np.errstate(divide="ignore", invalid="ignore"):
            proportions = numerators @ cell_counts / sizes
            if self.is_clustered:
                products = self._sum_count_products(cell_indices, len(cell_counts))
                residuals = numerators - proportions[:, None] * denominators
                squared_residuals = self._variance_factor * np.vecdot(residuals @ products, residuals)
                design_effects = np.maximum(squared_residuals / (sizes * proportions * (1 - proportions)), 1)
                squared_sizes = np.vecdot(denominators @ products, denominators)
                # Without both classes and two patients, the within-patient correlation is assumed to be 1.
                estimable_mask = (proportions > 0) & (proportions < 1) & (squared_sizes < sizes**2)
                sizes /= np.where(estimable_mask, design_effects, squared_sizes / sizes)
            limits = np.array([proportions, *compute_wilson_interval(proportions, sizes)]).T.tolist()
        return [Estimate.from_limits(*row) if count else None for row, count in zip(limits, row_counts, strict=True)]

    def _list_patient_ids(self) -> np.ndarray:
        patient_ids = np.empty(self.patient_count, dtype=self.patient_ids.dtype)
        patient_ids[self.patient_indices] = self.patient_ids
        return patient_ids

    @property
    def _variance_factor(self) -> float:
        return self.patient_count / (self.patient_count - 1) if self.patient_count > 1 else nan

    @cached_property
    def _repeated_rows(self) -> tuple[IntArray, IntArray]:
        """The rows of the patients who have several, and the index of each one's patient among those patients."""
        row_indices = np.flatnonzero(np.bincount(self.patient_indices)[self.patient_indices] > 1)
        return row_indices, _encode_identifiers(self.patient_indices[row_indices])

    def _sum_count_products(self, cell_indices: IntArray, cell_count: int) -> FloatArray:
        """Sum over patients the outer product of their numbers of rows in each cell."""
        cell_counts = np.bincount(cell_indices, minlength=cell_count).astype(float)
        if not self.is_clustered:
            return np.diag(cell_counts)
        row_indices, patient_indices = self._repeated_rows
        repeated_cells = cell_indices[row_indices]
        table_size = (int(patient_indices.max()) + 1) * cell_count
        counts = np.bincount(patient_indices * cell_count + repeated_cells, np.ones(len(row_indices)), table_size)
        counts = counts.reshape(-1, cell_count)
        return counts.T @ counts + np.diag(cell_counts - np.bincount(repeated_cells, minlength=cell_count))


def _encode_identifiers(identifiers: np.ndarray) -> IntArray:
    """Return each identifier's index among the distinct ones, in ascending order."""
    # A cohort's identifiers are small integers, which are counted several times faster than they are sorted.
    if (
        identifiers.dtype == int
        and len(identifiers)
        and 0 <= identifiers.min() <= identifiers.max() < 16 * len(identifiers)
    ):
        present_mask = np.bincount(identifiers) > 0
        return np.cumsum(present_mask)[identifiers] - 1
    return np.unique(identifiers, return_inverse=True)[1]


def compute_wilson_interval(
    proportion: FloatArray | float, sample_size: FloatArray | float
) -> tuple[FloatArray, FloatArray]:
    """Compute the 95% score interval of a proportion p in a sample of size n (Wilson 1927).

    ::

        (p + z²/2n ± z * sqrt(p(1 - p)/n + z²/4n²)) / (1 + z²/n)
    """
    correction = Z_95**2 / sample_size
    center = proportion + correction / 2
    margin = np.sqrt(correction * proportion * (1 - proportion) + correction**2 / 4)
    return np.maximum((center - margin) / (1 + correction), 0), np.minimum((center + margin) / (1 + correction), 1)
