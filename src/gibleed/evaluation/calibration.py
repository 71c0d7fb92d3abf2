"""The lowess calibration curve, the integrated calibration index (ICI) and the expected calibration error (ECE).

The ECE and the ICI sum absolute differences, so noise alone makes them positive, and resampling adds noise a second
time. A percentile interval would therefore never reach 0, and could exclude the estimate itself. The ICI has the
interval of `LowessCalibration.estimate_ici` instead. The ECE has none: its bins are so noisy that the same method
covers nearly 100%.
"""

from functools import cached_property

import numpy as np

from gibleed.evaluation.bootstrap import Bootstrap
from gibleed.evaluation.estimate import Estimate, make_not_estimable, make_point_estimate
from gibleed.evaluation.inputs import find_run_boundaries
from gibleed.evaluation.observed import ObservedOutcome
from gibleed.evaluation.sampling_error import PatientSample
from gibleed.utils.arrays import iter_blocks
from gibleed.utils.typing import FloatArray, IntArray

ECE_BIN_COUNT = 10
MIN_CALIBRATION_ERROR_PATIENTS = 10
ECE_INTERVAL_REASON = "noise inflates the ECE by an unknown amount, so no interval covers close to 95%"
_TOO_FEW_PATIENTS_REASON = f"there are fewer than {MIN_CALIBRATION_ERROR_PATIENTS} patients"
LOWESS_SPAN = 2 / 3
# Cleveland's cut-offs: the fraction of the radius beyond which a row has no weight, and the fraction of the range of
# risks that their weighted standard deviation must exceed for the local fit to have a slope.
_MAX_SCALED_DISTANCE = 0.999
_MIN_SCALED_STD = 0.001
_BLOCK_SIZE = 2**14
# A bin of the bootstrap spans at most this fraction of the rows, and of the range of risks, unless its risks are equal.
_MAX_BIN_FRACTION = 1 / 128
_TAIL_PROBABILITY = 0.025


def compute_ece(outcome: ObservedOutcome, risk: FloatArray) -> Estimate:
    """Compute the expected calibration error (Naeini 2015), without an interval.

    Over ten equal-width bins of risk, each of which includes its lower edge::

        ECE = sum over bins of |events - sum of risks| / n
    """
    if outcome.sample.patient_count < MIN_CALIBRATION_ERROR_PATIENTS:
        return make_not_estimable(_TOO_FEW_PATIENTS_REASON)
    bin_indices = np.searchsorted(np.arange(1, ECE_BIN_COUNT) / ECE_BIN_COUNT, risk, "right")
    ece = np.abs(np.bincount(bin_indices, outcome.values - risk)).sum() / len(risk)
    return make_point_estimate(ece, ECE_INTERVAL_REASON)


class LowessCalibration:
    """The lowess calibration curve, and the integrated calibration index (Austin and Steyerberg 2019).

    ::

        ICI = mean |lowess(risk) - risk|

    This is `Eavg` of rms::val.prob. The curve is Cleveland's (1979), as R's lowess(risk, observed, iter = 0) computes
    it: local linear fits with tricube weights on the nearest two thirds of the rows, at knots about 1% of the range
    apart, joined by straight lines. The fits need only the numbers of rows and events at each distinct risk, or level.

    Attributes
    ----------
    knots, fitted : ndarray of shape (n_knots,)
        The risks at which the curve is fitted, and its values there.
    ici : float
        The integrated calibration index.
    """

    def __init__(self, observed: FloatArray, risk: FloatArray) -> None:
        self._observed = observed
        self._risk = risk
        sorted_risks = np.sort(risk)
        start_indices = find_run_boundaries(sorted_risks)
        self._levels = sorted_risks[start_indices[:-1]]
        self._row_counts = start_indices[1:] - start_indices[:-1]
        case_levels = self._levels.searchsorted(np.sort(risk.compress(observed == 1)))
        self.knots = _select_knots(self._levels)
        self._radii = _compute_radii(sorted_risks, self.knots)
        # Every neighbourhood contains the median, so moments about it lose no precision.
        self._median = sorted_risks[len(risk) // 2]
        self._fit(np.bincount(case_levels, minlength=len(self._levels)))
        self._smoothed_levels = np.interp(self._levels, self.knots, self.fitted)
        self._absolute_errors = np.abs(self._smoothed_levels - self._levels)
        self.ici = float(self._absolute_errors @ self._row_counts) / len(risk)

    def estimate_ici(self, bootstrap: Bootstrap) -> Estimate:
        """Estimate the ICI with an interval.

        The lower limit inverts a test: the calibration errors at the knots are shrunk until, with bootstrap noise
        added, they reach the observed total in only 2.5% of draws. It is 0 if noise alone does so more often. The upper
        limit fixes the signs of the errors, which makes the total linear, and does not correct for the upward bias.
        """
        if bootstrap.sample.patient_count < MIN_CALIBRATION_ERROR_PATIENTS:
            return make_not_estimable(_TOO_FEW_PATIENTS_REASON)
        nearest_knots = np.searchsorted((self.knots[1:] + self.knots[:-1]) / 2, self._levels)
        knot_fractions = np.bincount(nearest_knots, self._row_counts, len(self.knots)) / len(self._risk)
        errors = knot_fractions * (self.fitted - self.knots)
        curve_shifts, case_mix_shifts = self._compute_bootstrap_shifts(bootstrap)
        noise = knot_fractions * curve_shifts
        standard_error = float(np.std(noise @ np.where(errors < 0, -1.0, 1.0) + case_mix_shifts))
        return Estimate.from_limits(
            self.ici,
            _find_min_shrinkage(errors, noise, case_mix_shifts) * self.ici,
            min(self.ici + bootstrap.sample.critical_value * standard_error, 1),
        )

    def compute_effective_sizes(self, sample: PatientSample) -> FloatArray:
        """Compute the effective sample size at each knot: 1 / sum(smoother weights²), over the design effect."""
        sizes = np.empty(len(self.knots))
        for block in iter_blocks(len(self.knots), len(self._levels), _BLOCK_SIZE):
            weights = self._compute_weights(self._levels, block)
            sizes[block] = 1 / (np.square(weights) @ self._row_counts)
            if sample.is_clustered:
                for knot_index, level_weights in enumerate(weights, block.start):
                    influence = level_weights[self._level_indices] * self._residuals
                    patient_influence = sample.sum_by_patient(influence)
                    if (independent_variance := influence @ influence) > 0:
                        sizes[knot_index] /= max(1, patient_influence @ patient_influence / independent_variance)
        return sizes

    def _fit(self, event_counts: IntArray) -> None:
        """Set `fitted`, and the line in the centred risk by which each knot's kernel is multiplied to give weights."""
        centered = self._levels - self._median
        row_moments = self._row_counts * centered
        terms = np.array([self._row_counts, row_moments, row_moments * centered, event_counts, event_counts * centered])
        sums = np.zeros((5, len(self.knots)))
        for block in iter_blocks(len(centered), len(self.knots), _BLOCK_SIZE):
            sums += terms[:, block] @ self._compute_kernel(self._levels[block], slice(None)).T
        means, mean_squares, event_rates, event_moments = sums[1:] / sums[0]
        variances = mean_squares - means**2
        min_variance = max((_MIN_SCALED_STD * (self._levels[-1] - self._levels[0])) ** 2, 1e-200)
        slopes = (self.knots - self._median - means) / np.where(variances > min_variance, variances, np.inf)
        self.fitted = event_rates + slopes * (event_moments - means * event_rates)
        self._weight_intercepts = (1 - slopes * means) / sums[0]
        self._weight_slopes = slopes / sums[0]

    def _compute_kernel(self, risks: FloatArray, knot_block: slice) -> FloatArray:
        """Compute the tricube kernel, with shape (n_knots, n_risks)."""
        distances = np.subtract(risks, self.knots[knot_block, None])
        np.abs(distances, out=distances)
        distances *= 1 / self._radii[knot_block, None]
        np.putmask(distances, distances > _MAX_SCALED_DISTANCE, 1)
        kernel = np.square(distances)
        kernel *= distances
        np.subtract(1, kernel, out=kernel)
        kernel *= np.square(kernel, out=distances)
        return kernel

    def _compute_weights(self, risks: FloatArray, knot_block: slice) -> FloatArray:
        """Compute the weight in the curve of an outcome at each of `risks`, with shape (n_knots, n_risks)."""
        lines = self._weight_intercepts[knot_block, None] + self._weight_slopes[knot_block, None] * (
            risks - self._median
        )
        return self._compute_kernel(risks, knot_block) * lines

    @cached_property
    def _level_indices(self) -> IntArray:
        level_indices = np.empty(len(self._risk), dtype=np.int64)
        level_indices[self._risk.argsort()] = np.repeat(np.arange(len(self._levels)), self._row_counts)
        return level_indices

    @cached_property
    def _residuals(self) -> FloatArray:
        return self._observed - self._smoothed_levels[self._level_indices]

    def _compute_bootstrap_shifts(self, bootstrap: Bootstrap) -> tuple[FloatArray, FloatArray]:
        """Compute each draw's shift of the curve, with shape (n_draws, n_knots), and of the ICI through case mix.

        The curve is linear in the outcomes, and its weights hardly vary within a narrow bin of risks. So a draw needs
        only its numbers of rows with and without the outcome in each bin.
        """
        end_fractions = self._row_counts.cumsum() / len(self._risk)
        range_fractions = (self._levels - self._levels[0]) / (self._levels[-1] - self._levels[0])
        fractions = np.array([end_fractions - self._row_counts / len(self._risk), end_fractions, range_fractions])
        bin_keys = np.floor(fractions / _MAX_BIN_FRACTION).sum(axis=0)
        boundary_mask = np.concatenate(([True], bin_keys[1:] != bin_keys[:-1], [True]))
        start_indices = np.flatnonzero(boundary_mask)
        weights = self._compute_weights(self._levels[(start_indices[:-1] + start_indices[1:]) // 2], slice(None))
        group_indices = 2 * (boundary_mask.cumsum() - 1)[self._level_indices] + (self._observed == 1)
        row_counts, residual_sums, error_sums = (
            np.bincount(group_indices, values, 2 * weights.shape[1])
            for values in (None, self._residuals, self._absolute_errors[self._level_indices])
        )
        mean_residuals, mean_errors = np.array([residual_sums, error_sums]) / np.maximum(row_counts, 1)
        # The effect of one more row of each group on the curve at each knot, on the total error, and on the size.
        effects = np.vstack(
            [weights.repeat(2, axis=1) * mean_residuals, mean_errors - self.ici, np.ones(len(row_counts))]
        )
        count_changes = np.hstack(list(bootstrap.iterate_group_counts(group_indices, len(row_counts))))
        count_changes -= row_counts.astype(np.float32)[:, None]
        shifts = (count_changes.T @ effects.T.astype(np.float32)).astype(float)
        return shifts[:, :-2], shifts[:, -2] / (len(self._risk) + shifts[:, -1])


def _select_knots(levels: FloatArray) -> FloatArray:
    """From the lowest of the sorted `levels`, step to the last one within 1% of the range, or else to the next."""
    max_step = 0.01 * (levels[-1] - levels[0])
    knot_indices = [0]
    while (index := knot_indices[-1]) < len(levels) - 1:
        knot_indices.append(max(index + 1, int(levels.searchsorted(levels[index] + max_step, "right")) - 1))
    return levels[knot_indices]


def _compute_radii(sorted_risks: FloatArray, knots: FloatArray) -> FloatArray:
    """Compute the distance from each knot within which LOWESS_SPAN of the rows lie. Ties may leave it nearly 0."""
    neighbor_count = max(2, int(LOWESS_SPAN * len(sorted_risks) + 1e-7))
    lows = sorted_risks[: len(sorted_risks) - neighbor_count + 1]
    highs = sorted_risks[neighbor_count - 1 :]
    # The nearest rows are a window whose midpoint is the last below the knot, or the first above it.
    window_indices = np.searchsorted(lows + highs, 2 * knots) - np.array([[1], [0]])
    radii = np.maximum(knots - lows.take(window_indices, mode="clip"), highs.take(window_indices, mode="clip") - knots)
    return np.maximum(radii.min(axis=0), 1e-300)


def _find_min_shrinkage(errors: FloatArray, noise: FloatArray, case_mix_shifts: FloatArray) -> float:
    """Bisect for the smallest multiple of `errors` that, with `noise`, reaches their total in over 2.5% of draws."""
    observed_total = np.abs(errors).sum()
    min_draw_count = _TAIL_PROBABILITY * len(noise)

    def find_reaching_draws(shrinkage: float, draw_indices: IntArray) -> np.ndarray:
        totals = np.abs(shrinkage * errors + noise[draw_indices]).sum(axis=1)
        return totals + shrinkage * case_mix_shifts[draw_indices] >= observed_total

    draw_indices = np.arange(len(noise))
    noise_mask = find_reaching_draws(0, draw_indices)
    if noise_mask.sum() > min_draw_count:
        return 0.0
    low = 0.0
    high = 1.0
    while high - low > 1e-4:
        middle = (low + high) / 2
        reaching_mask = find_reaching_draws(middle, draw_indices)
        if reaching_mask.sum() > min_draw_count:
            high = middle
            # A total is convex in the shrinkage, so a draw that falls short at 0 and at `high` does so between them.
            draw_indices = draw_indices[reaching_mask | noise_mask[draw_indices]]
        else:
            low = middle
    return low
