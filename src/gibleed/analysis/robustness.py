"""Sensitivity of the results to missing inputs, to the training sample, and to each component of the method."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain
from typing import Literal

import numpy as np

from gibleed.analysis.metrics import (
    Estimates,
    JsonObject,
    MetricSet,
    PairedDifferences,
    build_paired_evaluators,
    compare_risks,
    compare_risks_analytic,
    convert_to_json,
    evaluate_doses,
    evaluate_risks,
    evaluate_risks_analytic,
    get_dose_forecasts,
)
from gibleed.analysis.partitions import evaluate_partition
from gibleed.analysis.validation import ValidationResult, sample_row_indices
from gibleed.cohort.cohort import Cohort
from gibleed.evaluation.stability import PredictionInstability, compute_prediction_instability
from gibleed.methods.registry import find_method
from gibleed.methods.training_data import TrainingData
from gibleed.model.columns import format_column_name
from gibleed.model.inputs import ModelInput
from gibleed.model.model import Model
from gibleed.model_selection.cross_validation import TrainingResult
from gibleed.model_selection.predictions import (
    OutcomePredictions,
    build_outcome_predictions,
    predict_unseen_split,
    predict_without_ranges,
)
from gibleed.model_selection.refitting import FitRequest, build_outcome_training_data, fit_models, predict_fold_risks
from gibleed.utils.parallel import ProgressCallback, iterate_job_results, run_jobs
from gibleed.utils.typing import IntArray

# This many of the most important inputs are withheld in turn, and so is every required input.
WITHHELD_INPUT_COUNT = 6
# A job compiles the models, and evaluates them with every input, once.
_INPUTS_PER_JOB = 3
ABLATION_THRESHOLD = 0.2
MAX_STABILITY_ROWS = 5000


@dataclass(frozen=True)
class WithheldInputResult:
    """Performance on the primary split with one input missing for every patient, by outcome."""

    model_input: ModelInput
    metrics: Mapping[str, MetricSet]
    # Without the input minus with it.
    changes: Mapping[str, Estimates]


@dataclass(frozen=True)
class RejectedRowsResult:
    """Performance in one split, by outcome, for the rows that `predict` would leave unscored and for the others."""

    row_count: int
    rejected_count: int
    rejected_metrics: Mapping[str, MetricSet]
    scored_metrics: Mapping[str, MetricSet]


@dataclass(frozen=True)
class FoldVariation:
    """One metric of each fold's model. `mean` and `std` are None unless every fold has an estimate."""

    mean: float | None
    std: float | None
    fold_values: tuple[float | None, ...]

    def to_json(self) -> JsonObject:
        return {"mean": self.mean, "sd": self.std, "folds": list(self.fold_values)}


# By target, method and metric.
FoldVariations = Mapping[str, Mapping[str, Mapping[str, FoldVariation]]]


@dataclass(frozen=True)
class FoldModelResult:
    """The cross-validation models on a split that none was fitted to, as the Chongqing paper reports them."""

    split: str
    fold_count: int
    outcomes: FoldVariations
    doses: FoldVariations

    def to_json(self) -> JsonObject:
        return {
            key: {target: {self.split: convert_to_json(methods)} for target, methods in variations.items()}
            for key, variations in (("outcomes", self.outcomes), ("doses", self.doses))
        }


@dataclass(frozen=True)
class AblatedComponent:
    """A component of the method that can be left out of a refit."""

    kind: Literal["constraints", "pair", "interactions", "group_weights"]
    # For the kind "pair", the two inputs whose interaction is excluded.
    pair: tuple[str, ...] = ()

    @property
    def key(self) -> str:
        """The key of this component in metrics.json."""
        return " x ".join(self.pair) or self.kind


# The refit without a component minus the full model, on the primary split, by outcome and component.
AblationResult = Mapping[str, Mapping[AblatedComponent, PairedDifferences]]


def start_withheld_inputs(validation: ValidationResult, model: Model) -> Iterator[WithheldInputResult]:
    """Withhold each main input of `model` in turn, and predict each row again with the model that first did.

    The work starts in the background, and the iterator waits for it.
    """
    candidates = [model_input for model_input in model.inputs if model_input.importance > 0 or model_input.required]
    candidates.sort(key=lambda model_input: -model_input.importance)
    main_inputs = [
        model_input
        for rank, model_input in enumerate(candidates)
        if rank < WITHHELD_INPUT_COUNT or model_input.required
    ]
    # An equation imputes nothing.
    if model.is_equation or not (main_inputs and validation.outcomes):
        return iter(())
    # The products and the comparators are dropped, so that they are not copied to each worker.
    split = validation.primary_split
    models = [(fitted.model_copy(update={"products": {}}), row_indices) for fitted, row_indices in split.models]
    predictions = {outcome: split.get_outcome_predictions(outcome) for outcome in validation.outcomes}
    jobs = [
        partial(
            _evaluate_without_inputs, models, split.cohort, predictions, main_inputs[start : start + _INPUTS_PER_JOB]
        )
        for start in range(0, len(main_inputs), _INPUTS_PER_JOB)
    ]
    return chain.from_iterable(iterate_job_results(jobs))


def convert_withheld_inputs_to_json(results: Sequence[WithheldInputResult], validation: ValidationResult) -> JsonObject:
    """Nest `results` by outcome, split and input."""

    def convert_result(result: WithheldInputResult, outcome: str) -> JsonObject:
        return result.metrics[outcome].to_json() | {"change": convert_to_json(result.changes[outcome])}

    split_name = validation.primary_split.name
    return {
        outcome: {split_name: {result.model_input.name: convert_result(result, outcome) for result in results}}
        for outcome in validation.outcomes
    }


def _evaluate_without_inputs(
    models: Sequence[tuple[Model, IntArray]],
    cohort: Cohort,
    predictions: Mapping[str, OutcomePredictions],
    model_inputs: Sequence[ModelInput],
) -> list[WithheldInputResult]:
    evaluators = {outcome: rows.drop_missing().build_evaluator() for outcome, rows in predictions.items()}
    results = []
    for model_input in model_inputs:
        columns, fold_columns = predict_fold_risks(models, cohort, withheld_input=model_input.name)
        metrics = {}
        changes = {}
        for outcome, with_input in evaluators.items():
            rows = build_outcome_predictions(cohort, columns, outcome, fold_columns)
            if np.array_equal(rows.complete_mask, predictions[outcome].complete_mask):
                pair = rows.drop_missing().build_evaluator(outcome=with_input.outcome), with_input
            else:
                pair = build_paired_evaluators(rows, predictions[outcome])
            metrics[outcome] = evaluate_risks_analytic(pair[0])
            changes[outcome] = compare_risks_analytic(*pair)
        results.append(WithheldInputResult(model_input, metrics, changes))
    return results


def evaluate_rejected_rows(validation: ValidationResult) -> dict[str, RejectedRowsResult]:
    """Evaluate separately, by split, the rows that lack a required input. Every other metric includes them."""
    if not validation.outcomes or "would_be_refused" not in validation.primary_split.columns:
        return {}
    results = {}
    for split in validation.splits:
        rejected_mask = split.columns["would_be_refused"] == "yes"
        rejected_metrics = {}
        scored_metrics = {}
        for outcome in validation.outcomes:
            predictions = split.get_outcome_predictions(outcome)
            groups = [
                predictions.select_rows(row_mask).build_evaluator() for row_mask in (rejected_mask, ~rejected_mask)
            ]
            rejected_metrics[outcome], scored_metrics[outcome] = evaluate_partition(groups)
        results[split.name] = RejectedRowsResult(
            row_count=len(rejected_mask),
            rejected_count=int(rejected_mask.sum()),
            rejected_metrics=rejected_metrics,
            scored_metrics=scored_metrics,
        )
    return results


def evaluate_fold_models(training_result: TrainingResult, validation: ValidationResult) -> FoldModelResult | None:
    """Evaluate every fold's model on the primary split. Return None if that split is cross-validation itself."""
    split = validation.primary_split
    if split.name == "cv":
        return None
    fold_fits = training_result.fold_fits
    jobs = [partial(_evaluate_model, fit.model, split.cohort) for fits in fold_fits.values() for fit in fits]
    job_results = iter(run_jobs(jobs))
    outcomes: dict[str, dict[str, dict[str, FoldVariation]]] = {}
    doses: dict[str, dict[str, dict[str, FoldVariation]]] = {}
    for method, fits in fold_fits.items():
        outcome_metrics, dose_metrics = zip(*(next(job_results) for _ in fits), strict=True)
        for variations, fold_metrics in ((outcomes, outcome_metrics), (doses, dose_metrics)):
            for target, first_fold in fold_metrics[0].items():
                variations.setdefault(target, {})[method] = {
                    metric: _summarize_folds([fold[target][metric].estimate for fold in fold_metrics])
                    for metric in first_fold
                }
    return FoldModelResult(split.name, len(fold_fits[split.method]), outcomes, doses)


def _evaluate_model(model: Model, cohort: Cohort) -> tuple[dict[str, MetricSet], dict[str, MetricSet]]:
    """Return point estimates for each outcome, and for each product."""
    split = predict_unseen_split("", cohort, {model.method: model})
    return (
        {name: evaluate_risks(split.get_outcome_predictions(name), seed=0, draws=0) for name in model.outcomes},
        {name: evaluate_doses(get_dose_forecasts(split, name), seed=0, draws=0) for name in model.products},
    )


def _summarize_folds(fold_values: Sequence[float | None]) -> FoldVariation:
    values = np.array(fold_values, dtype=float)
    if np.isnan(values).any():
        return FoldVariation(None, None, tuple(fold_values))
    return FoldVariation(float(values.mean()), float(values.std(ddof=1)), tuple(fold_values))


def run_ablation(
    training_result: TrainingResult, validation: ValidationResult, progress: ProgressCallback
) -> AblationResult | None:
    """Refit without each component of the method.

    Return None if the study does not ask for ablation, and an empty result if the model has no component to remove.
    """
    if not (validation.study.validation.ablation and validation.outcomes):
        return None
    variants = _build_ablation_variants(training_result)
    if not variants:
        return {}
    split = validation.primary_split
    requests = [
        FitRequest(training_data, split.method, train_indices)
        for training_data in variants.values()
        for train_indices in training_result.split_indices.get_train_indices(split.name)
    ]
    fits = iter(fit_models(requests, "Ablation", progress))
    jobs = {}
    for component in variants:
        models = [(next(fits).model, row_indices) for _, row_indices in split.models]
        columns, fold_columns = predict_fold_risks(models, split.cohort)
        for outcome in validation.outcomes:
            thresholds = {format_column_name(outcome, "threshold"): np.full(split.cohort.row_count, ABLATION_THRESHOLD)}
            ablated = build_outcome_predictions(
                split.cohort, columns | thresholds, outcome, [fold | thresholds for fold in fold_columns]
            )
            full = split.get_outcome_predictions(outcome)
            jobs[outcome, component] = partial(compare_risks, ablated, full, validation.seed)
    differences = dict(zip(jobs, run_jobs(list(jobs.values())), strict=True))
    return {
        outcome: {component: differences[outcome, component] for component in variants}
        for outcome in validation.outcomes
    }


def _build_ablation_variants(training_result: TrainingResult) -> dict[AblatedComponent, TrainingData]:
    """Return the training data without each component that the chosen fit could have used."""
    training_data = build_outcome_training_data(training_result.loaded_cohort)
    study = training_data.study
    fit = training_result.chosen_fit

    def disable_setting(key: str) -> TrainingData:
        settings = study.model.model_copy(update={key: False})
        return replace(training_data, study=study.model_copy(update={"model": settings}))

    variants = {}
    if fit.model.constrained:
        variants[AblatedComponent("constraints")] = replace(training_data, use_constraints=False)
    pairs = dict.fromkeys(
        record.inputs for risk_fit in fit.risk_fits.values() for record in risk_fit.screen_records if record.passed
    )
    for pair in pairs:
        variants[AblatedComponent("pair", pair)] = replace(training_data, excluded_pairs=frozenset([frozenset(pair)]))
    if len(pairs) > 1 or any(risk_fit.residual_interactions for risk_fit in fit.risk_fits.values()):
        variants[AblatedComponent("interactions")] = disable_setting("interactions")
    method_entry = find_method(study.model.method)
    if study.model.group_weights and method_entry and "groups" in method_entry.description.steps:
        development_cohort = training_data.cohort.take(training_result.split_indices.development_indices)
        if np.ptp(TrainingData(study, development_cohort).group_ids):
            variants[AblatedComponent("group_weights")] = disable_setting("group_weights")
    return variants


def assess_stability(
    training_result: TrainingResult, validation: ValidationResult, progress: ProgressCallback
) -> dict[str, PredictionInstability]:
    """Measure how far each patient's risk moves over bootstrap refits, by outcome; empty if the study asks for none."""
    refit_count = validation.study.validation.stability_refits
    if not (refit_count and validation.outcomes):
        return {}
    cohort = training_result.loaded_cohort.cohort
    development_indices = training_result.split_indices.development_indices
    model = training_result.chosen_fit.model
    generator = np.random.default_rng(validation.seed)
    training_data = build_outcome_training_data(training_result.loaded_cohort)
    patient_ids = cohort.patient_ids[development_indices]
    requests = [
        FitRequest(training_data, model.method, development_indices[resample_patients(patient_ids, generator)])
        for _ in range(refit_count)
    ]
    refitted_models = [fit.model for fit in fit_models(requests, "Stability", progress)]
    sample = cohort.take(development_indices[sample_row_indices(len(development_indices), MAX_STABILITY_ROWS)])
    columns, *refitted_columns = (
        predict_without_ranges(fitted, fitted.encode_patients(sample.patients)) for fitted in (model, *refitted_models)
    )
    return {
        outcome: compute_prediction_instability(
            columns[format_column_name(outcome, "risk")],
            [refit[format_column_name(outcome, "risk")] for refit in refitted_columns],
            threshold=outcome_model.threshold or np.nan,
            patient_ids=sample.patient_ids,
        )
        for outcome, outcome_model in model.outcomes.items()
    }


def resample_patients(patient_ids: IntArray, generator: np.random.Generator) -> IntArray:
    """Return the row indices of a bootstrap sample of whole patients.

    Copies of a patient keep their identifier, and so share an inner fold.
    """
    distinct_ids, patient_codes = np.unique(patient_ids, return_inverse=True)
    patient_count = len(distinct_ids)
    copy_counts = np.bincount(generator.integers(patient_count, size=patient_count), minlength=patient_count)
    return np.repeat(np.arange(len(patient_ids)), copy_counts[patient_codes])
