"""What a fitted model contains: SHAP summaries, interactions, monotonicity, and what tuning and selection chose."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from gibleed.analysis.effects import (
    EffectCalculator,
    OutcomeEffects,
    WorkedExamples,
    build_worked_examples,
    compute_effects,
)
from gibleed.analysis.metrics import JsonObject, convert_to_json
from gibleed.analysis.units import get_study_unit
from gibleed.analysis.validation import has_repeated_patients, sample_row_indices
from gibleed.clinical.units import Unit
from gibleed.cohort.cohort import Cohort
from gibleed.disclosure import MIN_GROUP_PATIENTS, count_patients
from gibleed.evaluation.descriptive import compute_sorted_quantiles
from gibleed.methods.base import RiskFit
from gibleed.methods.core.interactions import PairScreenRecord
from gibleed.methods.fitting import ModelFit
from gibleed.model.doses import QuantileDose
from gibleed.model.functions.ensembles import StackingEnsemble
from gibleed.model.functions.trees import TreeEnsemble
from gibleed.model.inputs import ModelInput
from gibleed.model.inspection import compute_influence_percentages, explain_outcome, is_explanation_approximate
from gibleed.model.model import Model
from gibleed.model.monotonicity import MonotonicitySweep, audit_monotonicity
from gibleed.model_selection.cross_validation import TrainingResult
from gibleed.study.schema import Study
from gibleed.utils.parallel import run_jobs
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

MAX_INSPECTION_ROWS = 2000
MIN_SHAP_GROUP_PATIENTS = 2 * MIN_GROUP_PATIENTS
# The hyperparameter that lists the inputs which feature selection retained, separated by ", ".
SELECTED_INPUTS_KEY = "selected"

Hyperparameters = Mapping[str, float | int | str]


@dataclass(frozen=True)
class ShapGroup:
    """The SHAP values of one input in a group of patients with similar values of it."""

    row_count: int
    mean: float
    percentile_10: float
    percentile_90: float

    def to_json(self) -> JsonObject:
        return {"n": self.row_count, "mean": self.mean, "p10": self.percentile_10, "p90": self.percentile_90}


@dataclass(frozen=True)
class ShapSummary:
    """How far one input moves the log-odds, in groups of patients and never for a single one."""

    mean_absolute: float
    # Keyed by "low", "middle" and "high". A group that is too small is left out.
    groups: Mapping[str, ShapGroup]


@dataclass(frozen=True)
class ScreenedPair:
    """A pair's result in the interaction screen, and whether its interaction is in the final model."""

    record: PairScreenRecord
    is_in_model: bool

    def to_json(self) -> JsonObject:
        return convert_to_json(self.record) | {"in_model": self.is_in_model}


@dataclass(frozen=True)
class OutcomeInspection:
    """What moves the risk of one outcome."""

    # These two are by input name, the largest first.
    shap_summaries: Mapping[str, ShapSummary]
    influence_percentages: Mapping[str, float]
    # Whether the percentages are Friedman's relative influence; otherwise they are of the mean absolute SHAP value.
    is_relative_influence: bool
    is_additive: bool
    is_approximate: bool
    # None if the model is constant.
    effects: OutcomeEffects | None
    # These two are empty unless the model was fitted in this run.
    screened_pairs: tuple[ScreenedPair, ...]
    residual_interactions: tuple[tuple[str, str], ...]


@dataclass(frozen=True)
class ModelInspection:
    model: Model
    # The size of the sample behind the SHAP values, and whether its cohort has patients with several rows.
    sample_row_count: int
    has_repeated_patients: bool
    outcomes: Mapping[str, OutcomeInspection]
    examples: WorkedExamples | None
    monotonicity_sweeps: Sequence[MonotonicitySweep]

    @property
    def is_approximate(self) -> bool:
        """Whether the SHAP values of any outcome are approximate."""
        return any(result.is_approximate for result in self.outcomes.values())

    def to_metrics(self) -> JsonObject:
        results = self.outcomes.items()
        metrics = {
            "shap": {outcome: result.shap_summaries for outcome, result in results},
            "shap_is_approximate": {outcome: result.is_approximate for outcome, result in results},
            "contributions_percent": {outcome: result.influence_percentages for outcome, result in results},
            "interaction_screen": {outcome: result.screened_pairs for outcome, result in results},
            "weak_pairs": {outcome: result.residual_interactions for outcome, result in results},
            "monotonicity": self.monotonicity_sweeps,
        }
        return convert_to_json(metrics)


@dataclass(frozen=True)
class MethodTuning:
    """What one method chose in its final fit and in each cross-validation fold."""

    candidate_inputs: tuple[ModelInput, ...]
    fold_count: int
    # These two are by outcome.
    hyperparameters: Mapping[str, Hyperparameters]
    fold_hyperparameters: Mapping[str, Sequence[Hyperparameters]]
    # By outcome, or "doses": each input that the final fit selected, with the number of folds that also did.
    selection_counts: Mapping[str, Mapping[str, int]]


def inspect_model(
    model: Model, study: Study, cohort: Cohort, risk_fits: Mapping[str, RiskFit] | None = None
) -> ModelInspection:
    """Inspect `model`, with a sample of `cohort` as the background for SHAP values.

    Values are in the units of `study`, whose primary outcome comes first. `risk_fits`, which only training has, records
    how interactions were selected.
    """
    if model.is_equation:
        # Its terms are its interpretation: SHAP values and examples need the development patients.
        return ModelInspection(model, 0, False, {}, None, ())
    row_indices = sample_row_indices(cohort.row_count, MAX_INSPECTION_ROWS)
    # Shuffled, so that the first few rows are a random sample too.
    sample = cohort.take(np.random.default_rng(0).permutation(row_indices))
    input_values = model.encode_patients(sample.patients)
    units = {model_input.name: get_study_unit(study, model_input.name) for model_input in model.inputs}
    outcomes = sorted(model.outcomes, key=lambda outcome: outcome != study.primary_outcome)
    jobs: list[Callable[[], Any]] = [
        partial(audit_monotonicity, model),
        partial(build_worked_examples, model, next(iter(outcomes), None), input_values, units),
    ]
    jobs += [
        partial(
            _inspect_outcome, model, outcome, input_values, sample.patient_ids, units, (risk_fits or {}).get(outcome)
        )
        for outcome in outcomes
    ]
    sweeps, examples, *outcome_results = run_jobs(jobs)
    return ModelInspection(
        model=model,
        sample_row_count=sample.row_count,
        has_repeated_patients=has_repeated_patients(cohort),
        outcomes=dict(zip(outcomes, outcome_results, strict=True)),
        examples=examples,
        monotonicity_sweeps=sweeps,
    )


def _inspect_outcome(
    model: Model,
    outcome: str,
    input_values: FloatArray,
    patient_ids: IntArray,
    units: Mapping[str, Unit],
    risk_fit: RiskFit | None,
) -> OutcomeInspection:
    risk_model = model.outcomes[outcome].risk_model
    function = risk_model.raw_predictor.function
    contributions = explain_outcome(model, input_values, outcome).contributions
    importances = np.abs(contributions).mean(axis=0)
    calculator = EffectCalculator.from_risk_model(model.inputs, risk_model, input_values, units)
    return OutcomeInspection(
        shap_summaries={
            model.inputs[index].name: ShapSummary(
                float(importances[index]),
                _group_shap_values(model.inputs[index], input_values[:, index], contributions[:, index], patient_ids),
            )
            for index in np.argsort(-importances, kind="stable").tolist()
        },
        influence_percentages=compute_influence_percentages(model, outcome, input_values),
        is_relative_influence=isinstance(function, TreeEnsemble) and function.influence is not None,
        is_additive=calculator.additive_function is not None,
        is_approximate=is_explanation_approximate(model, outcome),
        effects=None if risk_model.is_constant else compute_effects(calculator, importances),
        screened_pairs=_match_screened_pairs(risk_fit, calculator) if risk_fit else (),
        residual_interactions=risk_fit.residual_interactions if risk_fit else (),
    )


def _group_shap_values(
    model_input: ModelInput, values: FloatArray, contributions: FloatArray, patient_ids: IntArray
) -> dict[str, ShapGroup]:
    groups = {}
    for name, row_mask in _split_by_value(model_input, values).items():
        if count_patients(patient_ids[row_mask]) >= MIN_SHAP_GROUP_PATIENTS:
            group_values = np.sort(contributions[row_mask])
            percentiles = compute_sorted_quantiles(group_values, (0.1, 0.9))
            groups[name] = ShapGroup(len(group_values), float(group_values.sum()) / len(group_values), *percentiles)
    return groups


def _split_by_value(model_input: ModelInput, values: FloatArray) -> dict[str, BoolArray]:
    """Split rows into no and yes, or into the lowest fifth, the middle and the highest fifth."""
    if model_input.kind == "yesno":
        return {"low": values == 0, "high": values == 1}
    recorded_mask = ~np.isnan(values)
    if model_input.kind == "category" or not recorded_mask.any():
        return {"middle": recorded_mask}
    lower, upper = compute_sorted_quantiles(np.sort(values[recorded_mask]), (0.2, 0.8))
    low_mask = values <= lower if lower < upper else values < lower
    high_mask = values >= upper if lower < upper else values > upper
    return {"low": low_mask, "middle": recorded_mask & ~low_mask & ~high_mask, "high": high_mask}


def _match_screened_pairs(risk_fit: RiskFit, calculator: EffectCalculator) -> tuple[ScreenedPair, ...]:
    model_pairs = [{calculator.inputs[index].name for index in pair} for pair in calculator.find_interacting_pairs()]
    residual_pairs = [set(pair) for pair in risk_fit.residual_interactions]

    def is_in_model(record: PairScreenRecord) -> bool:
        return set(record.inputs) in model_pairs and (record.passed or set(record.inputs) in residual_pairs)

    return tuple(ScreenedPair(record, is_in_model(record)) for record in risk_fit.screen_records)


def collect_tuning(training_result: TrainingResult) -> dict[str, MethodTuning]:
    """Collect the hyperparameters and selected inputs of each fitted method, the chosen one first."""
    results = {}
    for method, final_fit in training_result.final_fits.items():
        fold_fits = training_result.fold_fits[method]
        fold_selections = [_list_selected_inputs(fit) for fit in fold_fits]
        results[method] = MethodTuning(
            candidate_inputs=final_fit.model.inputs,
            fold_count=len(fold_fits),
            hyperparameters={outcome: fit.hyperparameters for outcome, fit in final_fit.risk_fits.items()},
            fold_hyperparameters={
                outcome: [fit.risk_fits[outcome].hyperparameters for fit in fold_fits]
                for outcome in final_fit.risk_fits
            },
            selection_counts={
                target: {
                    name: sum(name in selection.get(target, ()) for selection in fold_selections) for name in names
                }
                for target, names in _list_selected_inputs(final_fit).items()
            },
        )
    return results


def _list_selected_inputs(fit: ModelFit) -> dict[str, list[str]]:
    """Return the inputs that feature selection retained for each outcome and, under "doses", for any product."""
    input_names = [model_input.name for model_input in fit.model.inputs]
    selections = {
        outcome: [
            name for name in input_names if f", {name}, " in f", {risk_fit.hyperparameters[SELECTED_INPUTS_KEY]}, "
        ]
        for outcome, risk_fit in fit.risk_fits.items()
        if SELECTED_INPUTS_KEY in risk_fit.hyperparameters
    }
    dose_input_indices: set[int] = set()
    for product_model in fit.model.products.values():
        if not isinstance(product_model.dose_model, QuantileDose):
            continue
        for predictor in product_model.dose_model.raw_predictors:
            function = predictor.function
            if isinstance(function, StackingEnsemble) and predictor.preprocessor:
                feature_indices = [*function.forest.used_features, *function.xgboost.used_features]
                dose_input_indices.update(predictor.preprocessor.input_indices[feature_indices].tolist())
    if dose_input_indices:
        selections["doses"] = [input_names[index] for index in sorted(dose_input_indices)]
    return selections
