"""The calibration slope, the intercept and the observed/expected ratio (Cox 1958; Van Calster 2016)."""

from dataclasses import dataclass
from math import log, sqrt

import numpy as np

from gibleed.evaluation.discrimination import SEPARATION_REASON
from gibleed.evaluation.logistic import compute_expected_counts, fit_logistic_models
from gibleed.evaluation.observed import ObservedOutcome
from gibleed.utils.arrays import iter_blocks
from gibleed.utils.typing import FloatArray

# A statistic and its standard error, or the reason that it is not estimable.
ValueAndError = tuple[float, float] | str

_NO_CONVERGENCE_REASON = "the calibration model did not converge"
_BOUNDARY_REASON = "some risks are exactly 0 or 1, which have no log-odds"
_MAX_INITIAL_SLOPE = 2


@dataclass(frozen=True)
class CalibrationFit:
    """One calibration statistic of several sets of risks for the same rows."""

    # Of shape (n_sets,), with NaN where the statistic is not estimable.
    values: FloatArray
    # These two are of the first set. Each row's `influence` on the statistic is None if it is not estimable.
    first_result: ValueAndError
    influence: FloatArray | None = None


class CalibrationFitter:
    """Fits the calibration of several sets of `risks`, of shape (n_sets, n_rows), for the rows of `outcome`."""

    def __init__(self, outcome: ObservedOutcome, risks: FloatArray) -> None:
        self._outcome = outcome
        self._risks = risks
        with np.errstate(divide="ignore"):
            self._log_odds = np.log(risks / (1 - risks))
        self._boundary_reasons = [None if np.isfinite(row).all() else _BOUNDARY_REASON for row in self._log_odds]

    def fit_slope(self) -> CalibrationFit:
        """Fit the calibration slope, the maximum-likelihood estimate of b in::

            logit P(outcome) = a + b * logit(risk)

        It is 1 for calibrated risks, and below 1 if the risks are too extreme. The standard error is model-based, or
        cluster-robust if a patient has several rows.
        """
        outcome = self._outcome
        values = np.full(len(self._risks), np.nan)
        reasons = [
            outcome.get_unrankable_reason(risk) or boundary_reason or self._get_separation_reason(log_odds)
            for risk, log_odds, boundary_reason in zip(self._risks, self._log_odds, self._boundary_reasons, strict=True)
        ]
        first_result: ValueAndError = reasons[0] or _NO_CONVERGENCE_REASON
        influence = None
        coefficients = np.full((1, 2), np.nan)
        for set_indices in self._split_fitted_sets(reasons):
            designs = np.ones((len(set_indices), 2, len(outcome.values)))
            log_odds = self._log_odds[set_indices]
            log_odds -= log_odds.mean(axis=1, keepdims=True)
            stds = np.sqrt(np.vecdot(log_odds, log_odds) / log_odds.shape[1])
            np.divide(log_odds, stds[:, None], out=designs[:, 1])
            # The sets are alike, so start from the previous fit. Without one, start from a slope of 1, and from the
            # intercept that gives the event rate if the log-odds are normal.
            slopes = np.minimum(stds, _MAX_INITIAL_SLOPE)
            default_start = np.array([self._event_log_odds * np.sqrt(1 + 0.35 * slopes**2), slopes]).T
            start = np.where(np.isnan(coefficients[-1]), default_start, coefficients[-1])
            coefficients = fit_logistic_models(outcome.values, designs, start)
            values[set_indices] = coefficients[:, 1] / stds
            if set_indices[0] == 0 and not np.isnan(values[0]):
                influence, model_error = self._compute_influence(designs[0], coefficients[0] @ designs[0])
                error = outcome.sample.compute_standard_error(influence) if outcome.sample.is_clustered else model_error
                first_result = float(values[0]), error / float(stds[0])
                influence /= stds[0]
        return CalibrationFit(values, first_result, influence)

    def fit_intercept(self) -> CalibrationFit:
        """Fit the calibration intercept (calibration in the large), the maximum-likelihood estimate of a in::

            logit P(outcome) = a + logit(risk)

        The standard error is always the sandwich, because the model-based one is wrong if the true slope is not 1.
        """
        outcome = self._outcome
        values = np.full(len(self._risks), np.nan)
        reasons = [outcome.single_class_reason or reason for reason in self._boundary_reasons]
        for set_indices in self._split_fitted_sets(reasons):
            risks = self._risks[set_indices]
            expected_log_odds = np.log(risks.sum(axis=1)) - np.log((1 - risks).sum(axis=1))
            values[set_indices] = fit_logistic_models(
                outcome.values,
                np.ones((len(set_indices), 1, len(outcome.values))),
                (self._event_log_odds - expected_log_odds)[:, None],
                offsets=self._log_odds[set_indices],
            )[:, 0]
        if np.isnan(values[0]):
            return CalibrationFit(values, reasons[0] or _NO_CONVERGENCE_REASON)
        influence, _ = self._compute_influence(np.ones((1, len(outcome.values))), values[0] + self._log_odds[0])
        return CalibrationFit(values, (float(values[0]), outcome.sample.compute_standard_error(influence)), influence)

    def fit_log_observed_expected(self) -> CalibrationFit:
        """Compute log(O / E), where O = sum(observed) and E = sum(risk).

        By the delta method, a row's influence is observed / O - risk / E.
        """
        outcome = self._outcome
        expected_counts = self._risks.sum(axis=1)
        if reason := outcome.single_class_reason:
            reason = f"{reason}, where {expected_counts[0]:,.1f} were expected to" if len(outcome.values) else reason
            return CalibrationFit(np.full(len(self._risks), np.nan), reason)
        event_count = len(outcome.case_indices)
        values = np.log(event_count / np.where(expected_counts < 1e-12, np.nan, expected_counts))
        if np.isnan(values[0]):
            return CalibrationFit(values, "no events were expected")
        influence = outcome.values / event_count - self._risks[0] / expected_counts[0]
        return CalibrationFit(values, (float(values[0]), outcome.sample.compute_standard_error(influence)), influence)

    @property
    def _event_log_odds(self) -> float:
        return log(len(self._outcome.case_indices) / len(self._outcome.control_indices))

    def _get_separation_reason(self, log_odds: FloatArray) -> str | None:
        cases = log_odds.take(self._outcome.case_indices)
        controls = log_odds.take(self._outcome.control_indices)
        return SEPARATION_REASON if cases.min() >= controls.max() or cases.max() <= controls.min() else None

    def _split_fitted_sets(self, reasons: list[str | None]) -> list[list[int]]:
        """Return the indices of the sets that have no reason against a fit, in batches that fit the CPU cache."""
        set_indices = [index for index, reason in enumerate(reasons) if not reason]
        return [set_indices[block] for block in iter_blocks(len(set_indices), 4 * len(self._outcome.values))]

    def _compute_influence(self, design: FloatArray, log_odds: FloatArray) -> tuple[FloatArray, float]:
        """Compute each row's influence on the last coefficient of a fit, and its model-based standard error."""
        probabilities, information = compute_expected_counts(design, log_odds)
        covariances = np.linalg.inv(information)[-1]
        return (covariances @ design) * (self._outcome.values - probabilities), sqrt(covariances[-1])
