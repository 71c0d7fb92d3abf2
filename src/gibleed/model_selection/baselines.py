"""The comparators that a hospital has without a model: haemoglobin alone, the published scores, and a constant dose."""

from collections.abc import Collection, Sequence
from dataclasses import replace

import numpy as np
from scipy.special import expit

from gibleed.clinical.patients import Patients
from gibleed.clinical.scores.compute import compute_scores
from gibleed.clinical.scores.definitions import Score, list_scores
from gibleed.clinical.transfusion_guidelines import find_variceal_patients, is_variceal_cause
from gibleed.clinical.variables import find_variable, get_variable_label
from gibleed.cohort.cohort import Cohort
from gibleed.evaluation.logistic import fit_logistic_models
from gibleed.methods.core.dose import fit_constant_dose
from gibleed.methods.feature_selection import restrict_predictors
from gibleed.methods.training_data import TrainingData
from gibleed.model.columns import PRODUCT_QUANTITIES, format_column_name
from gibleed.model_selection.predictions import PredictionColumns, SplitPredictions, combine_fold_columns
from gibleed.model_selection.splits import FoldIndices
from gibleed.study.schema import Study
from gibleed.utils.parallel import limit_to_one_thread
from gibleed.utils.text import format_list
from gibleed.utils.typing import FloatArray, IntArray

CONSTANT_DOSE_METHOD = "same_for_everyone"
# A baseline is calibrated only if every fold's training rows have this many with the outcome, and as many without.
_MIN_CLASS_ROW_COUNT = 3
# A baseline's ranking is reversed only if its slope has the unexpected sign by this many standard errors in every fold.
_MIN_REVERSAL_Z_SCORE = 3
_MAX_LOG_ODDS = 30
# Child-Pugh and MELD are comparators if at least this fraction of the rows has cirrhosis or a variceal cause.
MIN_CIRRHOSIS_FRACTION = 0.8


def compute_clinical_baselines(study: Study, patients: Patients) -> dict[str, FloatArray]:
    """Return haemoglobin and each computable score by name. The names depend on `study` alone.

    A value is NaN where haemoglobin is missing, or where the known items do not determine the score.
    """
    baselines = {}
    if "haemoglobin" in _list_available_variables(study):
        baselines["haemoglobin"] = patients.get_column("haemoglobin")
    computed_scores = compute_scores(patients, _list_usable_scores(study), invalid_as_missing=True)
    return baselines | {computed.score.key: computed.total for computed in computed_scores}


def is_clinical_baseline(method: str) -> bool:
    """Return whether `method` is haemoglobin or a published score."""
    return method == "haemoglobin" or any(score.key == method for score in list_scores())


def resolve_liver_scores(study: Study, cohort: Cohort) -> Study:
    """Return `study`, with `liver_scores` set if `cohort` is one of cirrhosis or variceal bleeding."""
    cirrhosis_mask = (cohort.patients.get_column("cirrhosis") == 1) | find_variceal_patients(cohort.patients)
    if (causes := cohort.group_labels.get("cause")) is not None:
        cirrhosis_mask |= np.isin(causes, [cause for cause in np.unique(causes).tolist() if is_variceal_cause(cause)])
    if cirrhosis_mask.sum() < MIN_CIRRHOSIS_FRACTION * cohort.row_count:
        return study
    return study.model_copy(update={"model": study.model.model_copy(update={"liver_scores": True})})


def list_compared_scores(study: Study) -> list[Score]:
    """Return the scores that apply to the patients of `study`, which is a result of `resolve_liver_scores`."""
    return [
        score
        for score in list_scores()
        if score.applies_to(study.data.bleed) and (score.population != "cirrhosis" or study.model.liver_scores)
    ]


def explain_omitted_baselines(study: Study, compared_methods: Collection[str]) -> dict[str, str]:
    """Return the reason for each baseline that applies to the study's patients but is not in `compared_methods`."""
    available_variables = _list_available_variables(study)
    missing_variables: dict[str, tuple[str, ...]] = {
        "haemoglobin": () if "haemoglobin" in available_variables else ("haemoglobin",)
    }
    for score in list_compared_scores(study):
        if not score.variant:
            missing_variables[score.key] = score.find_missing_variables(available_variables)
    compared_variants = [score.key for score in list_scores() if score.variant and score.key in compared_methods]
    reasons = {}
    for key, names in missing_variables.items():
        if key in compared_methods or any(variant.startswith(f"{key}_") for variant in compared_variants):
            continue
        labels = [get_variable_label(name) for name in names]
        reasons[key] = f"lacks {format_list(labels, 4)}" if labels else "known for too few patients, or too few events"
    return reasons


def add_baseline_predictions(
    split: SplitPredictions, study: Study, training_cohort: Cohort, folds: Sequence[FoldIndices]
) -> SplitPredictions:
    """Return `split` with the predictions of every baseline, each calibrated fold by fold.

    The cohort's `external_risks` are added too, without calibration.

    Parameters
    ----------
    split : SplitPredictions
        The rows to predict. Baselines are evaluated at the thresholds of its models. If it has none, the threshold
        is the study's, or else the event rate of the fold's training rows.
    study : Study
        Determines which baselines can be computed.
    training_cohort : Cohort
        The rows that the baselines are calibrated on.
    folds : sequence of (ndarray, ndarray)
        For each fold, indices into `training_cohort` to fit on, and indices into `split.cohort` to predict.
    """
    row_count = split.cohort.row_count
    # By baseline, the columns from each fold's fit on every row of the split.
    fold_columns = _predict_clinical_baselines(split, study, training_cohort, folds)
    fold_columns |= _collect_external_risks(split, study, training_cohort, folds)
    if split.predictions and study.doses:
        # A constant needs no predictors, which are costly to copy and to describe.
        dose_study = restrict_predictors(study, ())
        dose_cohort = replace(training_cohort, patients=Patients(training_cohort.row_count, {}, {}))
        fold_columns[CONSTANT_DOSE_METHOD] = [
            _predict_constant_doses(dose_study, dose_cohort.take(train_indices), row_count)
            for train_indices, _ in folds
        ]
    out_of_fold_columns = {
        baseline: combine_fold_columns(columns_by_fold, [test_indices for _, test_indices in folds])
        for baseline, columns_by_fold in fold_columns.items()
    }
    fold_predictions = {**split.fold_predictions, **fold_columns} if len(folds) > 1 else split.fold_predictions
    return replace(split, predictions={**split.predictions, **out_of_fold_columns}, fold_predictions=fold_predictions)


def _list_available_variables(study: Study) -> set[str]:
    """Return the predictors, and the [describe] variables that are known at the prediction time."""
    described_names = {
        name for name in study.describe if (variable := find_variable(name)) and variable.is_known_at(study.data.moment)
    }
    return {*study.predictors, *described_names}


def _list_usable_scores(study: Study) -> list[Score]:
    """Return the computable scores, with a variant only where its standard form cannot be computed."""
    available_variables = _list_available_variables(study)
    scores = [
        score
        for score in list_scores()
        if score.applies_to(study.data.bleed) and score.is_computable(available_variables)
    ]
    standard_prefixes = tuple(f"{score.key}_" for score in scores if not score.variant)
    return [score for score in scores if not (score.variant and score.key.startswith(standard_prefixes))]


def _predict_clinical_baselines(
    split: SplitPredictions, study: Study, training_cohort: Cohort, folds: Sequence[FoldIndices]
) -> dict[str, list[PredictionColumns]]:
    fold_columns: dict[str, list[PredictionColumns]] = {}
    training_values = compute_clinical_baselines(study, training_cohort.patients)
    compared_keys = {
        "haemoglobin",
        *(score.key for score in list_compared_scores(resolve_liver_scores(study, training_cohort))),
    }
    for baseline, values in compute_clinical_baselines(study, split.cohort.patients).items():
        if baseline not in compared_keys:
            continue
        calibrator = _BaselineCalibrator(baseline, training_values[baseline], values, folds)
        for outcome, observed in training_cohort.outcomes.items():
            for fold_index, columns in enumerate(calibrator.calibrate(outcome, observed)):
                train_indices, _ = folds[fold_index]
                threshold = _get_threshold(split, study, outcome, observed[train_indices], fold_index)
                columns[format_column_name(outcome, "threshold")] = np.broadcast_to(threshold, split.cohort.row_count)
                fold_columns.setdefault(baseline, [{} for _ in folds])[fold_index].update(columns)
    return fold_columns


def _collect_external_risks(
    split: SplitPredictions, study: Study, training_cohort: Cohort, folds: Sequence[FoldIndices]
) -> dict[str, list[PredictionColumns]]:
    fold_columns: dict[str, list[PredictionColumns]] = {}
    for name, comparator in split.cohort.external_risks.items():
        for outcome in (outcome for outcome in split.cohort.outcomes if outcome in comparator.risks):
            for fold_index, (train_indices, _) in enumerate(folds):
                observed = training_cohort.outcomes[outcome][train_indices]
                threshold = _get_threshold(split, study, outcome, observed, fold_index)
                columns = fold_columns.setdefault(name, [{} for _ in folds])[fold_index]
                columns[format_column_name(outcome, "risk")] = comparator.risks[outcome]
                columns[format_column_name(outcome, "threshold")] = np.broadcast_to(threshold, split.cohort.row_count)
    return fold_columns


def compute_default_threshold(observed: FloatArray) -> float:
    """Return the event rate as a whole percentage, for risks that have no threshold of their own."""
    return float(np.clip(np.nanmean(observed).round(2), 0.01, 0.99))


def _get_threshold(split: SplitPredictions, study: Study, outcome: str, observed: FloatArray, fold_index: int) -> float:
    if split.models:
        # A saved model has one threshold for all of the folds in which the baselines are calibrated.
        model, _ = split.models[min(fold_index, len(split.models) - 1)]
        if (threshold := model.outcomes[outcome].threshold) is not None:
            return threshold
    return study.outcomes[outcome].threshold or compute_default_threshold(observed)


class _BaselineCalibrator:
    """Calibrates one baseline in every fold. A score has few distinct values, or levels, so the fits are of counts."""

    def __init__(
        self, baseline: str, training_values: FloatArray, values: FloatArray, folds: Sequence[FoldIndices]
    ) -> None:
        self._expected_sign = -1 if baseline == "haemoglobin" else 1
        self._values = values
        known_mask = ~np.isnan(training_values)
        self._levels, known_levels = np.unique(training_values[known_mask], return_inverse=True)
        self._level_indices = np.zeros(len(training_values), dtype=np.int64)
        self._level_indices[known_mask] = known_levels
        self._train_indices = [train_indices[known_mask[train_indices]] for train_indices, _ in folds]

    def calibrate(self, outcome: str, observed: FloatArray) -> list[PredictionColumns]:
        """Return each fold's risks and ranking, or nothing if any fold has too few of either class."""
        # Each level has three cells: no event, event, and outcome missing.
        cell_indices = 3 * self._level_indices + np.nan_to_num(observed, nan=2).astype(np.int64)
        counts = np.array(
            [np.bincount(cell_indices[indices], minlength=3 * len(self._levels)) for indices in self._train_indices]
        )
        non_event_counts = counts[:, 0::3]
        event_counts = counts[:, 1::3]
        if min(non_event_counts.sum(axis=1).min(), event_counts.sum(axis=1).min()) < _MIN_CLASS_ROW_COUNT:
            return []
        intercepts, slopes, standard_errors = _fit_platt_scaling(self._levels, event_counts, non_event_counts)
        # Each fold's own calibration would break a score's ties and lower its AUROC, so its points are ranked as they
        # are. They are reversed only for an outcome that clearly has the opposite direction, such as safe discharge.
        is_reversed = (self._expected_sign * slopes < -_MIN_REVERSAL_Z_SCORE * standard_errors).all()
        ranking = (-self._expected_sign if is_reversed else self._expected_sign) * self._values
        return [
            {
                format_column_name(outcome, "risk"): expit(
                    np.clip(intercept + slope * self._values, -_MAX_LOG_ODDS, _MAX_LOG_ODDS)
                ),
                format_column_name(outcome, "ranking"): ranking,
            }
            for intercept, slope in zip(intercepts, slopes, strict=True)
        ]


def _fit_platt_scaling(
    levels: FloatArray, event_counts: IntArray, non_event_counts: IntArray
) -> tuple[FloatArray, FloatArray, FloatArray]:
    """Fit Platt's (1999) regression, whose smoothed labels keep it finite, to counts of shape (n_folds, n_levels).

    Returns each fold's intercept and slope, and the standard error of the slope if it is truly 0.
    """
    row_counts = (event_counts + non_event_counts).astype(float)
    event_totals = event_counts.sum(axis=1, keepdims=True)
    non_event_totals = non_event_counts.sum(axis=1, keepdims=True)
    row_totals = event_totals + non_event_totals
    smoothed_counts = event_counts * (event_totals + 1) / (event_totals + 2) + non_event_counts / (non_event_totals + 2)
    means = (row_counts * levels).sum(axis=1, keepdims=True) / row_totals
    is_constant = np.count_nonzero(row_counts, axis=1, keepdims=True) < 2
    variances = np.where(is_constant, 1, (row_counts * (levels - means) ** 2).sum(axis=1, keepdims=True) / row_totals)
    stds = np.sqrt(variances)
    # With a constant value the fit is singular, and gives NaN.
    standardized = np.where(is_constant | (row_counts == 0), 0, (levels - means) / stds)
    null_coefficients = np.hstack([np.log(event_totals / non_event_totals), np.zeros_like(means)])
    designs = np.stack([np.ones_like(standardized), standardized], axis=1)
    with limit_to_one_thread():
        coefficients = fit_logistic_models(smoothed_counts, designs, null_coefficients, row_counts=row_counts)
    intercepts, slopes = np.hsplit(np.where(np.isnan(coefficients), null_coefficients, coefficients), 2)
    standard_errors = np.sqrt(row_totals / (event_totals * non_event_totals * variances))
    return (intercepts - slopes * means / stds).ravel(), (slopes / stds).ravel(), standard_errors.ravel()


def _predict_constant_doses(study: Study, training_cohort: Cohort, row_count: int) -> PredictionColumns:
    """Give every row the same prediction of each product, or NaN if no training row received it."""
    columns: PredictionColumns = {}
    training_data = TrainingData(study, training_cohort)
    for product, spec in study.doses.items():
        values: Sequence[FloatArray | float] = [np.nan] * len(PRODUCT_QUANTITIES)
        recipients = training_data.build_dose_target(product)
        if len(recipients.row_indices):
            probability = _compute_any_dose_probability(training_cohort, product, spec.when)
            dose = fit_constant_dose(recipients).predict(np.empty((1, 0)))
            values = (probability, dose.median, dose.low, dose.high, probability * dose.mean)
        for quantity, value in zip(PRODUCT_QUANTITIES, values, strict=True):
            columns[format_column_name(product, quantity)] = np.broadcast_to(value, row_count)
    return columns


def _compute_any_dose_probability(cohort: Cohort, product: str, when_outcome: str | None) -> float:
    """With `when_outcome`, use two factors as the models do: only patients with that outcome can lack a dose."""
    doses = cohort.doses[product]
    if when_outcome is None:
        return float((doses[~np.isnan(doses)] > 0).mean())
    observed = cohort.outcomes[when_outcome]
    return float(np.nanmean(observed) * (doses[(observed == 1) & ~np.isnan(doses)] > 0).mean())
