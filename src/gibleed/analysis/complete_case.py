"""The complete-case sensitivity analysis: performance without the rows whose predictors were imputed."""

from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np

from gibleed.analysis.cohort import find_complete_rows
from gibleed.analysis.metrics import (
    Estimates,
    JsonObject,
    MetricSet,
    build_paired_evaluators,
    compare_risks_analytic,
    convert_to_json,
    evaluate_group,
)
from gibleed.analysis.validation import ValidationResult
from gibleed.disclosure import MIN_GROUP_PATIENTS, count_patients, is_small_count
from gibleed.evaluation.outcomes import RiskEvaluator
from gibleed.methods.fitting import ModelFit
from gibleed.model.model import Model
from gibleed.model_selection.cross_validation import TrainingResult
from gibleed.model_selection.predictions import SplitPredictions, build_outcome_predictions
from gibleed.model_selection.refitting import FitRequest, build_outcome_training_data, predict_fold_risks, start_fitting
from gibleed.utils.parallel import ProgressCallback
from gibleed.utils.typing import BoolArray

# A refit needs this many complete development patients with the outcome, and as many without it.
MIN_REFIT_CLASS_PATIENTS = 30
NO_MISSING_DATA_REASON = "no predictor value was missing"
EQUATION_REASON = "the equation requires every predictor"
_METRICS = ("auroc", "brier", "calibration_slope", "calibration_intercept", "observed_expected")


@dataclass(frozen=True)
class CompleteCaseMetrics:
    """One outcome's metrics in the rows with every predictor, and in the other rows."""

    complete: MetricSet
    incomplete: MetricSet
    # For the primary outcome, in the complete rows: the refit's metrics, and those minus the main model's.
    refit: MetricSet | None = None
    refit_difference: Estimates | None = None


@dataclass(frozen=True)
class CompleteCaseResult:
    """The complete-case analysis of the split on which the primary outcome is evaluated."""

    split: str
    row_count: int
    complete_count: int
    # The fraction missing of each predictor that has missing values, the largest first.
    missing_fractions: Mapping[str, float]
    # Why the complete rows were not evaluated, in which case `outcomes` is empty.
    reason: str | None
    outcomes: Mapping[str, CompleteCaseMetrics] = field(default_factory=dict)
    # If this run trained the model: the number of complete development rows, and why there is no refit.
    refit_row_count: int | None = None
    refit_reason: str | None = None

    def to_json(self) -> JsonObject:
        return {
            "split": self.split,
            "n": self.row_count,
            "complete_rows": self.complete_count,
            "missing_fractions": dict(self.missing_fractions),
            "reason": self.reason,
            "refit_rows": self.refit_row_count,
            "refit_reason": self.refit_reason,
            "outcomes": convert_to_json(self.outcomes),
        }


def evaluate_complete_cases(validation: ValidationResult, model: Model) -> CompleteCaseResult | None:
    """Evaluate the existing predictions in the complete rows and in the others. Return None if there is no outcome."""
    if validation.primary_outcome is None:
        return None
    split = validation.find_primary_split(validation.primary_outcome)
    patients = split.cohort.patients
    names = _list_recorded_inputs(model)
    complete_mask = find_complete_rows(patients, names)
    fractions = {name: float(np.isnan(patients.get_column(name)).mean()) for name in names}
    reason = EQUATION_REASON if model.is_equation else _get_no_analysis_reason(split, complete_mask)
    return CompleteCaseResult(
        split=split.name,
        row_count=len(complete_mask),
        complete_count=int(complete_mask.sum()),
        missing_fractions={
            name: fractions[name] for name in sorted(names, key=lambda name: -fractions[name]) if fractions[name]
        },
        reason=reason,
        outcomes={
            outcome: _evaluate_outcome(split, outcome, complete_mask) for outcome in validation.outcomes if not reason
        },
    )


def start_complete_case_refit(
    result: CompleteCaseResult | None,
    training_result: TrainingResult,
    validation: ValidationResult,
    progress: ProgressCallback,
) -> Callable[[], CompleteCaseResult | None]:
    """Start to refit the primary outcome on the complete rows of each training set.

    The returned function waits, and gives `result` with the refit's metrics or with the reason that there are none.
    """
    if result is None:
        return lambda: None
    outcome = validation.outcomes[0]
    split = validation.find_primary_split(outcome)
    model = training_result.chosen_fit.model
    cohort = training_result.loaded_cohort.cohort
    split_indices = training_result.split_indices
    complete_mask = find_complete_rows(cohort.patients, _list_recorded_inputs(model))
    complete_indices = split_indices.development_indices[complete_mask[split_indices.development_indices]]
    result = replace(result, refit_row_count=len(complete_indices))
    observed = cohort.outcomes[outcome][complete_indices]
    class_counts = [count_patients(cohort.patient_ids[complete_indices][observed == value]) for value in (0, 1)]
    if len(complete_indices) == len(split_indices.development_indices):
        return partial(replace, result, refit_reason="every development record was complete")
    if min(class_counts) < MIN_REFIT_CLASS_PATIENTS:
        reason = (
            f"fewer than {MIN_REFIT_CLASS_PATIENTS} development patients with complete data "
            f"{'had the outcome' if class_counts[1] <= class_counts[0] else 'were free of the outcome'}"
        )
        return partial(replace, result, refit_reason=reason)
    if evaluation_reason := result.reason or result.outcomes[outcome].complete["auroc"].reason:
        return partial(replace, result, refit_reason=f"it could not have been evaluated, as {evaluation_reason}")

    # The other outcomes are made missing, so that no time is spent on fitting them.
    training_data = build_outcome_training_data(training_result.loaded_cohort)
    fitted_outcomes = {outcome, *validation.study.get_component_outcomes(outcome)}
    outcomes = {
        name: values if name in fitted_outcomes else np.full(cohort.row_count, np.nan)
        for name, values in cohort.outcomes.items()
    }
    training_data = replace(training_data, cohort=replace(training_data.cohort, outcomes=outcomes))
    requests = [
        FitRequest(training_data, split.method, train_indices[complete_mask[train_indices]])
        for train_indices in split_indices.get_train_indices(split.name)
    ]
    return partial(_evaluate_refit, result, model, split, outcome, start_fitting(requests, "Complete cases", progress))


def _evaluate_refit(
    result: CompleteCaseResult, model: Model, split: SplitPredictions, outcome: str, fits: Iterable[ModelFit]
) -> CompleteCaseResult:
    models = [(fit.model, row_indices) for fit, (_, row_indices) in zip(fits, split.models, strict=True)]
    columns, fold_columns = predict_fold_risks(models, split.cohort)
    test_mask = find_complete_rows(split.cohort.patients, _list_recorded_inputs(model))
    refit_rows, main_rows = build_paired_evaluators(
        build_outcome_predictions(split.cohort, columns, outcome, fold_columns).select_rows(test_mask),
        split.get_outcome_predictions(outcome).select_rows(test_mask),
    )
    metrics = result.outcomes[outcome]
    refit = replace(_evaluate_rows(refit_rows), event_count=metrics.complete.event_count)
    metrics = replace(metrics, refit=refit, refit_difference=compare_risks_analytic(refit_rows, main_rows))
    return replace(result, outcomes={**result.outcomes, outcome: metrics})


def _list_recorded_inputs(model: Model) -> list[str]:
    return [model_input.name for model_input in model.inputs if not model_input.components]


def _get_no_analysis_reason(split: SplitPredictions, complete_mask: BoolArray) -> str | None:
    if complete_mask.all():
        return NO_MISSING_DATA_REASON
    if not complete_mask.any():
        return "no patient had every predictor recorded"
    for row_mask, description in ((complete_mask, "complete"), (~complete_mask, "missing")):
        if is_small_count(count_patients(split.cohort.patient_ids[row_mask])):
            return f"fewer than {MIN_GROUP_PATIENTS} patients had {description} data"
    return None


def _evaluate_outcome(split: SplitPredictions, outcome: str, complete_mask: BoolArray) -> CompleteCaseMetrics:
    predictions = split.get_outcome_predictions(outcome)
    groups = [
        _evaluate_rows(predictions.select_rows(row_mask).build_evaluator())
        for row_mask in (complete_mask, ~complete_mask)
    ]
    if any(metrics.event_count is None for metrics in groups):
        # One group's events and the total would give the other's.
        groups = [replace(metrics, event_count=None) for metrics in groups]
    return CompleteCaseMetrics(groups[0], groups[1])


def _evaluate_rows(evaluator: RiskEvaluator) -> MetricSet:
    metrics = evaluate_group(evaluator)
    return replace(metrics, estimates={name: metrics[name] for name in _METRICS})
