"""Updating one dose model. Candidates are compared by the ranked probability score of the predicted distribution.

Every candidate preserves the original model's ranking of patients, and therefore its monotonic constraints.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
from scipy.special import bdtrc

from gibleed.disclosure import count_patients
from gibleed.methods.core.cumulative_logit import GaussianPrior, RegressionData, fit_cumulative_logit
from gibleed.methods.core.dose import (
    build_interval_table,
    build_quantile_dose,
    coarsen_dose_levels,
    compute_conformal_quantile,
    compute_required_levels,
)
from gibleed.methods.fallbacks import MIN_DOSE_RECIPIENTS
from gibleed.methods.updating.regression import fit_changes
from gibleed.methods.updating.rescaling import rescale_predictor, rescale_values, to_linear_scale
from gibleed.methods.updating.selection import (
    UpdateChoice,
    UpdateData,
    UpdatePrior,
    choose_update,
    get_small_sample_choice,
)
from gibleed.model.doses import (
    INTERVAL_COVERAGE,
    DoseModel,
    OrdinalDose,
    QuantileDose,
    compute_level_probabilities,
    round_to_units,
)
from gibleed.utils.typing import FloatArray, IntArray

# With this many recipients, the intervals are recalibrated. With fewer, recalibration is noisy, so it is done only if
# a binomial test at _UNDERCOVERAGE_P_VALUE shows that the original intervals miss too often.
MIN_RECIPIENTS_FOR_NEW_INTERVALS = 100
_UNDERCOVERAGE_P_VALUE = 0.1

# An ordinal refit includes the original distribution as this many pseudo-patients, at these quantiles of the score.
# That preserves an upper tail that a few new recipients would not show.
_PSEUDO_PATIENT_COUNT = 20
_PSEUDO_PATIENT_QUANTILES = (0.1, 0.3, 0.5, 0.7, 0.9)

# The standard deviation of the logistic distribution, which converts a prior on log-odds to one on standardized doses.
_LOGISTIC_STD = np.pi / np.sqrt(3)
# The sampling variance of a median, relative to that of a mean.
_MEDIAN_VARIANCE_RATIO = np.pi / 2


@dataclass(frozen=True)
class UpdatedDose:
    """An updated dose model, and how it was chosen."""

    dose_model: DoseModel
    choice: UpdateChoice
    # Whether the intervals' conformal level or margin comes from the new cohort.
    has_new_intervals: bool


def update_dose(
    dose_model: DoseModel, data: UpdateData, prior: UpdatePrior, *, unit_scale: float | None = None
) -> UpdatedDose:
    """Cross-validate the candidate updates of `dose_model`, and apply the chosen one.

    If `data` is in another unit than the model, `unit_scale` is the number of those units in one of the model's.
    """
    if unit_scale is None and (choice := get_small_sample_choice(data.patient_ids)):
        return UpdatedDose(dose_model, choice, has_new_intervals=False)
    updater: Any
    if isinstance(dose_model, OrdinalDose):
        updater = OrdinalDoseUpdater(dose_model, data, prior, unit_scale or 1)
    else:
        updater = QuantileDoseUpdater(dose_model, data, prior, unit_scale or 1)
    row_count = len(data.observed)
    recipient_count = count_patients(data.patient_ids)
    note = None
    if unit_scale is not None:
        candidates = ["refit"]
        note = "the doses had to be refitted, to be expressed in the study's unit"
    elif recipient_count < MIN_DOSE_RECIPIENTS:
        candidates = ["none", "intercept"]
        note = f"changing more than the intercept requires {MIN_DOSE_RECIPIENTS} recipients"
    elif updater.is_constant:
        candidates = ["none", "intercept", "refit"]
    else:
        candidates = ["none", "intercept", "slope", "refit"]

    folds = data.split_folds()
    full_fits = {}
    fold_fits = {}
    losses = {}
    for name in candidates:
        full_fits[name], *fits = updater.fit(name, folds)
        fold_fits[name] = [(fit, test_indices) for fit, (_, test_indices) in zip(fits, folds, strict=True)]
        losses[name] = np.empty(row_count)
        for fit, test_indices in fold_fits[name]:
            doses, probabilities = updater.predict_distribution(fit, test_indices)
            observed = data.observed[test_indices]
            losses[name][test_indices] = compute_ranked_probability_scores(doses, probabilities, observed)
    choice = choose_update(losses, data.patient_ids, prior, note)

    chosen_fold_fits = fold_fits[choice.chosen]
    miss_count = updater.count_interval_misses(chosen_fold_fits) if unit_scale is None else None
    has_new_intervals = bool(
        miss_count is None
        or recipient_count >= MIN_RECIPIENTS_FOR_NEW_INTERVALS
        or (miss_count > 0 and bdtrc(miss_count - 1, row_count, 1 - INTERVAL_COVERAGE) < _UNDERCOVERAGE_P_VALUE)
    )
    full_fit = full_fits[choice.chosen]
    updated_model = updater.build_model(full_fit, chosen_fold_fits, recalibrate_intervals=has_new_intervals)
    return UpdatedDose(updated_model, choice, has_new_intervals)


def compute_ranked_probability_scores(doses: FloatArray, probabilities: FloatArray, observed: FloatArray) -> FloatArray:
    """Compute E|X - y| - E|X - X'| / 2 (Gneiting and Raftery, 2007), with `doses` ascending along each row.

    Unlike the log loss, it is finite for a dose to which the original model gives zero probability.
    """
    half_mean_differences = doses * (2 * np.cumsum(probabilities, axis=1) - probabilities - 1)
    return (probabilities * (np.abs(doses - observed[:, None]) - half_mean_differences)).sum(axis=1)


def _list_training_rows(row_count: int, folds: Sequence[tuple[IntArray, IntArray]]) -> list[IntArray]:
    """Return the indices of all rows, and then those of each fold's training rows."""
    return [np.arange(row_count), *(train_indices for train_indices, _ in folds)]


class OrdinalUpdateFit(NamedTuple):
    """The fields of an updated `OrdinalDose`, whose score is the original score times `slope`."""

    slope: float
    units: FloatArray
    means: FloatArray
    cutpoints: FloatArray


class OrdinalDoseUpdater:
    """Fits the candidate updates of an `OrdinalDose`."""

    def __init__(self, dose_model: OrdinalDose, data: UpdateData, prior: UpdatePrior, unit_scale: float) -> None:
        self._original = dose_model
        self._observed = data.observed
        self._prior = prior
        self._unit_scale = unit_scale
        self._scores = dose_model.raw_predictor(data.input_values)
        self.is_constant = not np.ptp(self._scores)

    def fit(self, candidate: str, folds: Sequence[tuple[IntArray, IntArray]]) -> list[OrdinalUpdateFit]:
        """Fit one of UPDATE_CANDIDATES to all rows, and then to the training rows of each fold."""
        original = self._original
        scores = self._scores
        if candidate == "refit":
            return [self._refit(row_indices) for row_indices in _list_training_rows(len(scores), folds)]
        if candidate == "none" or not len(original.cutpoints):
            return [OrdinalUpdateFit(1, original.units, original.means, original.cutpoints)] * (1 + len(folds))
        level_midpoints = (original.units[1:] + original.units[:-1]) / 2
        levels = np.searchsorted(level_midpoints, round_to_units(self._observed))
        # The columns are the changes in intercept and in slope.
        column_count = 2 if candidate == "slope" else 1
        design = np.c_[np.ones(len(scores)), scores - scores.mean()][:, :column_count]
        prior_stds = np.array([self._prior.intercept_std, self._prior.slope_std])[:column_count]
        lower_bounds = np.array([-np.inf, -1])[:column_count]
        data = RegressionData(design, levels, np.ones(len(levels)), offset=scores, fixed_cutpoints=original.cutpoints)
        prior = GaussianPrior(np.zeros(column_count), np.diag(prior_stds**-2.0), lower_bounds)
        full_changes, fold_changes = fit_changes(data, prior, [test_indices for _, test_indices in folds])
        fits = []
        for changes in (full_changes, *fold_changes):
            slope_change = float(changes[1:].sum())
            cutpoints = original.cutpoints - changes[0] + slope_change * scores.mean()
            fits.append(OrdinalUpdateFit(1 + slope_change, original.units, original.means, cutpoints))
        return fits

    def predict_distribution(self, fit: OrdinalUpdateFit, row_indices: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return the possible doses and their probabilities for some rows."""
        return fit.means[None], compute_level_probabilities(fit.slope * self._scores[row_indices], fit.cutpoints)

    def count_interval_misses(self, fold_fits: Sequence[tuple[OrdinalUpdateFit, IntArray]]) -> int | None:
        """Count the doses outside intervals of the original nominal level; None if there were no intervals."""
        table = self._original.interval_table
        return None if table is None else int((self._compute_required_levels(fold_fits) > table.level + 1e-9).sum())

    def build_model(
        self,
        fit: OrdinalUpdateFit,
        fold_fits: Sequence[tuple[OrdinalUpdateFit, IntArray]],
        *,
        recalibrate_intervals: bool,
    ) -> OrdinalDose:
        """Build the updated model. `fold_fits` pairs each fold's fit with its test indices."""
        original_table = self._original.interval_table
        nominal_level: float | None
        if original_table and not recalibrate_intervals:
            nominal_level = original_table.level
        else:
            nominal_level = compute_conformal_quantile(self._compute_required_levels(fold_fits))
        table = None if nominal_level is None else build_interval_table(fit.units, fit.cutpoints, nominal_level)
        return OrdinalDose(
            raw_predictor=rescale_predictor(self._original.raw_predictor, 0, fit.slope),
            units=fit.units,
            means=fit.means,
            cutpoints=fit.cutpoints,
            interval_table=table,
        )

    def _refit(self, row_indices: IntArray) -> OrdinalUpdateFit:
        """Fit the slope, the levels and every cutpoint."""
        original = self._original
        pseudo_scores = np.quantile(self._scores[row_indices], _PSEUDO_PATIENT_QUANTILES)
        pseudo_probabilities = np.maximum(compute_level_probabilities(pseudo_scores, original.cutpoints), 1e-6)
        pseudo_weights = pseudo_probabilities.ravel() * _PSEUDO_PATIENT_COUNT / len(pseudo_scores)
        scores = np.r_[self._scores[row_indices], np.repeat(pseudo_scores, len(original.units))]
        doses = np.r_[self._observed[row_indices], np.tile(original.means * self._unit_scale, len(pseudo_scores))]
        weights = np.r_[np.ones(len(row_indices)), pseudo_weights]
        units, levels = np.unique(coarsen_dose_levels(round_to_units(doses)), return_inverse=True)
        means = np.bincount(levels, weights * doses) / np.bincount(levels, weights)
        if len(units) == 1:
            return OrdinalUpdateFit(1, units, means, np.empty(0))
        data = RegressionData((scores - pseudo_scores.mean())[:, None], levels, weights)
        prior = GaussianPrior(np.ones(1), np.eye(1) / self._prior.slope_std**2, lower_bounds=np.zeros(1))
        solution = fit_cumulative_logit(data, prior, tolerance=1e-4)
        slope = float(solution.coefficients[0])
        return OrdinalUpdateFit(slope, units, means, solution.cutpoints + slope * pseudo_scores.mean())

    def _compute_required_levels(self, fold_fits: Sequence[tuple[OrdinalUpdateFit, IntArray]]) -> FloatArray:
        doses = round_to_units(self._observed)
        return np.concatenate(
            [
                compute_required_levels(self.predict_distribution(fit, test_indices)[1], fit.units, doses[test_indices])
                for fit, test_indices in fold_fits
            ]
        )


class QuantileUpdateFit(NamedTuple):
    """The arguments of `rescale_predictor` for an updated `QuantileDose`."""

    shift: float
    slope: float
    # The ratios of observed to predicted dose; None keeps the original ratios.
    ratios: FloatArray | None = None


class QuantileDoseUpdater:
    """Fits the candidate updates of a `QuantileDose`."""

    def __init__(self, dose_model: QuantileDose, data: UpdateData, prior: UpdatePrior, unit_scale: float) -> None:
        self._original = dose_model
        self._observed = data.observed
        self._prior = prior
        self._unit_scale = unit_scale
        self._function = dose_model.raw_predictors[0].function
        # Of shape (n_quantiles, n_rows).
        self._log_quantiles = np.sort([predictor(data.input_values) for predictor in dose_model.raw_predictors], axis=0)
        self._median_index = len(self._log_quantiles) // 2
        self.is_constant = not np.ptp(self._log_quantiles[self._median_index])

    def fit(self, candidate: str, folds: Sequence[tuple[IntArray, IntArray]]) -> list[QuantileUpdateFit]:
        """Fit one of UPDATE_CANDIDATES to all rows, and then to the training rows of each fold."""
        return [self._fit_rows(candidate, indices) for indices in _list_training_rows(len(self._observed), folds)]

    def _fit_rows(self, candidate: str, row_indices: IntArray) -> QuantileUpdateFit:
        if candidate == "none":
            return QuantileUpdateFit(0, 1)
        log_medians = self._log_quantiles[self._median_index, row_indices]
        observed = self._observed[row_indices]
        predictions = to_linear_scale(self._function, log_medians)
        converted_predictions = to_linear_scale(self._function, log_medians + np.log(self._unit_scale))
        unit_shift = float((converted_predictions - predictions).mean())
        residuals = to_linear_scale(self._function, np.log(observed)) - predictions - unit_shift
        deviations = predictions - predictions.mean()
        slope_change = 0.0
        if candidate != "intercept":
            ridge_penalty = residuals.var() / self._prior.slope_std**2
            slope_change = max(deviations @ residuals / (deviations @ deviations + ridge_penalty + 1e-12), -1)
        # The prior variance of the shift, relative to the sampling variance of a mean.
        variance_ratio = len(row_indices) * (self._prior.intercept_std / _LOGISTIC_STD) ** 2
        median_residual = float(np.median(residuals - slope_change * deviations))
        shift = median_residual * variance_ratio / (variance_ratio + _MEDIAN_VARIANCE_RATIO)
        fit = QuantileUpdateFit(float(unit_shift + shift - slope_change * predictions.mean()), float(1 + slope_change))
        if candidate == "refit":
            return fit._replace(ratios=build_quantile_dose((), self._predict_logs(fit, row_indices), observed).ratios)
        return fit

    def predict_distribution(self, fit: QuantileUpdateFit, row_indices: IntArray) -> tuple[FloatArray, FloatArray]:
        """Return the possible doses and their probabilities for some rows."""
        doses = np.exp(self._predict_logs(fit, row_indices)[self._median_index])[:, None] * self._get_ratios(fit)
        return doses, np.full(doses.shape, 1 / doses.shape[1])

    def count_interval_misses(self, fold_fits: Sequence[tuple[QuantileUpdateFit, IntArray]]) -> int | None:
        """Count the doses outside intervals with the original margin; None if there were no intervals."""
        if (margin := self._original.margin) is None:
            return None
        log_quantiles = self._predict_out_of_fold(fold_fits)
        doses = round_to_units(self._observed)
        low = round_to_units(np.exp(log_quantiles[0] - margin))
        high = round_to_units(np.exp(log_quantiles[-1] + margin))
        return int(((doses < low) | (doses > high)).sum())

    def build_model(
        self,
        fit: QuantileUpdateFit,
        fold_fits: Sequence[tuple[QuantileUpdateFit, IntArray]],
        *,
        recalibrate_intervals: bool,
    ) -> QuantileDose:
        """Build the updated model. `fold_fits` pairs each fold's fit with its test indices."""
        margin = self._original.margin
        if recalibrate_intervals:
            margin = build_quantile_dose((), self._predict_out_of_fold(fold_fits), self._observed).margin
        raw_predictors = tuple(
            rescale_predictor(raw_predictor, fit.shift, fit.slope) for raw_predictor in self._original.raw_predictors
        )
        return QuantileDose(raw_predictors=raw_predictors, margin=margin, ratios=self._get_ratios(fit))

    def _predict_logs(self, fit: QuantileUpdateFit, row_indices: IntArray) -> FloatArray:
        return rescale_values(self._function, self._log_quantiles[:, row_indices], fit.shift, fit.slope)

    def _predict_out_of_fold(self, fold_fits: Sequence[tuple[QuantileUpdateFit, IntArray]]) -> FloatArray:
        log_quantiles = np.empty(self._log_quantiles.shape)
        for fit, test_indices in fold_fits:
            log_quantiles[:, test_indices] = self._predict_logs(fit, test_indices)
        return log_quantiles

    def _get_ratios(self, fit: QuantileUpdateFit) -> FloatArray:
        return self._original.ratios if fit.ratios is None else fit.ratios
