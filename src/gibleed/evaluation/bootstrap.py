"""The bootstrap of patients. A draw is a number of copies of each patient, so a statistic needs only weighted sums."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import lru_cache

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csc_array

from gibleed.evaluation.estimate import Estimate, make_not_estimable
from gibleed.evaluation.sampling_error import PatientSample
from gibleed.utils.typing import FloatArray, IntArray

# The reason on an estimate whose interval needs the bootstrap, when the caller passed `draws=0`.
NO_DRAWS_REASON = "no bootstrap was requested"
_CACHE_CELL_COUNT = 2**18
_MIN_CHUNK_DRAW_COUNT = 16
# With long-tailed doses, the nominal 2.5% in each tail covers 92 to 95%, and these quantiles cover 93 to 97%.
_STUDENTIZED_QUANTILES = (0.98, 0.02)


@dataclass(frozen=True)
class Bootstrap:
    """Resamples of the patients of `sample`, which depend only on their number and on `seed`.

    By default there are 1,000 `draws`, falling from 20,000 rows to 200 at 100,000 rows.
    """

    sample: PatientSample
    seed: int
    draws: int | None = None

    def draw_copy_counts(self) -> tuple[NDArray[np.uint8], ...]:
        """Return the number of copies of each patient, in read-only chunks of shape (patient_count, n_draws)."""
        draw_count = self.draws or min(max(20_000_000 // self.sample.row_count, 200), 1000)
        return _draw_copy_counts(self.sample.patient_count, draw_count, self.seed)

    def compute_sums(self, values: FloatArray) -> FloatArray:
        """Sum each row of `values`, of shape (n_terms, row_count), in each draw. The shape is (n_terms, n_draws)."""
        return self._compute_patient_sums(np.array([self.sample.sum_by_patient(term) for term in values]))

    def iterate_group_counts(self, group_indices: IntArray, group_count: int) -> Iterator[NDArray[np.float32]]:
        """Yield each draw's number of rows in each group, in chunks of shape (group_count, n_draws).

        Single precision halves the cost, and is exact for counts.
        """
        matrix = csc_array(
            (np.ones(len(group_indices), dtype=np.float32), (group_indices, self.sample.patient_indices)),
            shape=(group_count, self.sample.patient_count),
        )
        return (matrix @ copy_counts.astype(np.float32) for copy_counts in self.draw_copy_counts())

    def compute_percentile_interval(self, estimate: float, replicates: FloatArray) -> Estimate:
        """Compute the 2.5th and 97.5th percentiles of the finite `replicates`, which must be at least 80% of all."""
        finite_replicates = replicates[np.isfinite(replicates)]
        if self.sample.patient_count < 2 or len(finite_replicates) < 0.8 * len(replicates):
            return make_not_estimable("too few patients for an interval")
        return Estimate.from_limits(estimate, *np.quantile(finite_replicates, [0.025, 0.975], method="weibull"))

    def estimate_ratio(self, numerator: FloatArray, denominator: FloatArray) -> Estimate:
        """Estimate R = sum(numerator) / sum(denominator), with the bootstrap-t interval (Efron and Tibshirani 1993).

        The limits are R - q * SE, for the upper and lower quantiles q of the pivot (R* - R) / SE*. This suits long
        tails. If ties leave more than 1% of the draws without a standard error, the limits are percentiles of R*.
        """
        ratio = float(numerator.sum() / denominator.sum())
        residuals = self.sample.sum_by_patient(numerator - ratio * denominator)
        sizes = self.sample.sum_by_patient(denominator)
        sum_of_squares = residuals @ residuals
        residual_sums, size_sums, residual_squares, cross_products, size_squares = self._compute_patient_sums(
            np.array([residuals, sizes, residuals**2, residuals * sizes, sizes**2])
        )
        with np.errstate(divide="ignore", invalid="ignore"):
            shifts = residual_sums / size_sums
            variances = residual_squares - 2 * shifts * cross_products + shifts**2 * size_squares
            valid_mask = variances > 1e-9 * sum_of_squares
        if np.mean(~valid_mask) > 0.01:
            return self.compute_percentile_interval(ratio, ratio + shifts)
        pivots = residual_sums[valid_mask] / np.sqrt(variances[valid_mask])
        quantiles = np.quantile(pivots, _STUDENTIZED_QUANTILES, method="weibull")
        return Estimate.from_limits(ratio, *(ratio - quantiles * np.sqrt(sum_of_squares) / denominator.sum()))

    def _compute_patient_sums(self, patient_values: FloatArray) -> FloatArray:
        return np.hstack([patient_values @ copy_counts.astype(float) for copy_counts in self.draw_copy_counts()])


# Drawing costs more than computing a statistic, and many statistics use the same draws.
@lru_cache(maxsize=2)
def _draw_copy_counts(patient_count: int, draw_count: int, seed: int) -> tuple[NDArray[np.uint8], ...]:
    generator = np.random.default_rng(seed)
    # Small chunks stay in the processor's cache, but matrix products need several draws at once.
    chunk_size = max(_CACHE_CELL_COUNT // patient_count, _MIN_CHUNK_DRAW_COUNT)
    chunks = []
    for start in range(0, draw_count, chunk_size):
        draws = generator.integers(patient_count, size=(min(chunk_size, draw_count - start), patient_count))
        copy_counts = np.array([np.bincount(draw, minlength=patient_count) for draw in draws], dtype=np.uint8)
        chunk = np.ascontiguousarray(copy_counts.T)
        chunk.flags.writeable = False
        chunks.append(chunk)
    return tuple(chunks)
