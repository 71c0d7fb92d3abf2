"""Conclusions from paired comparisons: with current practice, with other methods, and with the reduced model.

Each conclusion follows from the 95% intervals alone. `gibleed.analysis.sentences` formats its rationale.
"""

from collections import Counter
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Literal

from gibleed.analysis.metrics import (
    JsonObject,
    MetricSet,
    PairedDifferences,
    build_paired_evaluators,
    convert_to_json,
    finalize_statistics,
    locate_interval,
)
from gibleed.analysis.validation import ValidationResult
from gibleed.evaluation.estimate import Estimate
from gibleed.evaluation.inputs import get_constant_risk_reason
from gibleed.evaluation.thresholds import compute_net_benefit_difference
from gibleed.model.columns import format_column_name
from gibleed.model.inputs import ModelInput
from gibleed.model.model import Model
from gibleed.model_selection.baselines import CONSTANT_DOSE_METHOD, is_clinical_baseline
from gibleed.model_selection.cross_validation import TrainingResult
from gibleed.model_selection.predictions import SplitPredictions
from gibleed.study.schema import REDUCED_MODEL_SUFFIX

REDUCED_MODEL_FILE = "model-short.json"
# A smaller gain in AUROC is not worth changing practice for.
MIN_AUROC_GAIN = 0.01
# A model whose whole AUROC interval lies below this is of no use.
MIN_USEFUL_AUROC = 0.6

ComparisonResult = Literal["better", "worse", "same", "mixed", "unclear"]
ConclusionAnswer = Literal["yes", "no", "cannot tell"]
# Why a conclusion has its answer. A ComparisonResult is the result against the deciding clinical baseline.
Rationale = (
    ComparisonResult
    | Literal["not_estimable", "not_above_chance", "no_baseline", "constant_folds", "development_patients"]
)
Caution = Literal[
    "risks_too_low",
    "risks_too_high",
    "risks_too_moderate",
    "risks_too_extreme",
    "no_better_than_treat_all",
    "no_better_than_treat_none",
]

# In order of precedence: the first result that any clinical baseline has decides the answer.
_ANSWERS: dict[ComparisonResult, ConclusionAnswer] = {
    "worse": "no",
    "same": "no",
    "mixed": "cannot tell",
    "unclear": "cannot tell",
    "better": "yes",
}


@dataclass(frozen=True)
class ConstantFolds:
    """The cross-validation folds whose model gave every patient the same risk."""

    constant_count: int
    fold_count: int


@dataclass(frozen=True)
class Conclusion:
    """Whether the model predicts one outcome better than haemoglobin alone and each published score."""

    split: str
    answer: ConclusionAnswer
    rationale: Rationale
    metrics: MetricSet
    # These two are by comparator.
    differences: Mapping[str, PairedDifferences]
    comparison_results: Mapping[str, ComparisonResult]
    # The comparators that were shown to be better than the model.
    worse_than: tuple[str, ...]
    # The clinical baselines that could be evaluated, and the closest of those whose result decided the answer.
    baselines: tuple[str, ...]
    deciding_baseline: str | None
    cautions: tuple[Caution, ...]
    # Whether the answer would have been "yes" if haemoglobin had been known for enough patients.
    lacks_haemoglobin_comparison: bool = False
    constant_folds: ConstantFolds | None = None


@dataclass(frozen=True)
class DoseConclusion:
    """Whether one product's forecasts have a lower mean absolute error than the same forecast for every patient."""

    split: str
    answer: ConclusionAnswer
    # The ratio of the forecast total to the observed total, if it is shown to differ from 1.
    biased_total_ratio: Estimate | None

    def to_json(self) -> JsonObject:
        return {"split": self.split, "answer": self.answer}


@dataclass(frozen=True)
class ReducedModelResult:
    """The inputs of the reduced model, and what it loses against the full model on the same patients."""

    method: str
    # The most important first. Derived inputs are counted in neither model.
    inputs: tuple[ModelInput, ...]
    full_input_count: int
    fold_count: int
    # For each input, the number of folds whose reduced model also has it.
    selection_counts: Mapping[str, int]
    # The full model minus the reduced model, by outcome and split.
    differences: Mapping[str, Mapping[str, MetricSet]]

    def to_json(self) -> JsonObject:
        return {
            "method": self.method,
            "inputs": [model_input.name for model_input in self.inputs],
            "folds_kept": dict(self.selection_counts),
            "cost": convert_to_json(self.differences),
        }


def classify_difference(difference: Mapping[str, Estimate]) -> ComparisonResult:
    """Classify the model's paired difference from one comparator.

    "better" requires an AUROC that is shown to be higher, by an estimated MIN_AUROC_GAIN or more, with neither the
    Brier score nor the net benefit shown to be worse.
    """
    auroc, brier, net_benefit = (locate_interval(difference[metric]) for metric in ("auroc", "brier", "net_benefit"))
    has_gain = auroc == "above" or brier == "below" or net_benefit == "above"
    has_loss = auroc == "below" or brier == "above" or net_benefit == "below"
    if has_loss:
        return "mixed" if has_gain else "worse"
    # A large cohort can show a gain that is too small to matter.
    if locate_interval(difference["auroc"], MIN_AUROC_GAIN) == "below" and net_benefit != "above":
        return "same"
    return "better" if auroc == "above" and (difference["auroc"].estimate or 0) >= MIN_AUROC_GAIN else "unclear"


def draw_conclusion(split_name: str, metrics: MetricSet, differences: Mapping[str, PairedDifferences]) -> Conclusion:
    """Decide whether the model is better than the clinical baselines among `differences`.

    "yes" requires beating every baseline, so no adjustment for their number is needed (an intersection-union test).
    """
    results = {comparator: classify_difference(difference) for comparator, difference in differences.items()}
    # A baseline that could not be evaluated, such as one that is always missing, is no evidence either way.
    baselines = [
        comparator
        for comparator, difference in differences.items()
        if is_clinical_baseline(comparator) and difference["auroc"].estimate is not None
    ]
    auroc = metrics["auroc"]
    answer: ConclusionAnswer = "cannot tell"
    rationale: Rationale
    deciding_baseline = None
    if auroc.estimate is None:
        rationale = "not_estimable"
    elif locate_interval(auroc, 0.5) != "above":
        rationale = "not_above_chance"
        if locate_interval(auroc, MIN_USEFUL_AUROC) == "below":
            answer = "no"
    elif not baselines:
        rationale = "no_baseline"
    else:
        deciding_result = next(result for result in _ANSWERS if any(results[name] == result for name in baselines))
        rationale = deciding_result
        answer = _ANSWERS[deciding_result]
        deciding_baseline = find_closest_comparator(
            {name: differences[name] for name in baselines if results[name] == deciding_result}
        )
    lacks_haemoglobin = answer == "yes" and "haemoglobin" in differences and "haemoglobin" not in baselines
    return Conclusion(
        split=split_name,
        answer="cannot tell" if lacks_haemoglobin else answer,
        rationale=rationale,
        metrics=metrics,
        differences=differences,
        comparison_results=results,
        worse_than=tuple(comparator for comparator, result in results.items() if result == "worse"),
        baselines=tuple(baselines),
        deciding_baseline=deciding_baseline,
        cautions=_find_cautions(metrics),
        lacks_haemoglobin_comparison=lacks_haemoglobin,
    )


def draw_conclusions(validation: ValidationResult, *, has_development_patients: bool = False) -> dict[str, Conclusion]:
    """Draw a conclusion for each outcome. There is none to draw from patients that the model was fitted to."""
    conclusions = {}
    for outcome in validation.outcomes:
        split = validation.find_primary_split(outcome)
        conclusion = draw_conclusion(
            split.name, validation.get_metrics(outcome, split), validation.get_differences(outcome, split)
        )
        if constant_folds := find_constant_folds(split, outcome):
            conclusion = replace(_suspend_conclusion(conclusion, "constant_folds"), constant_folds=constant_folds)
        if has_development_patients:
            conclusion = replace(_suspend_conclusion(conclusion, "development_patients"), worse_than=())
        conclusions[outcome] = conclusion
    return conclusions


def draw_dose_conclusions(
    validation: ValidationResult, *, has_development_patients: bool = False
) -> dict[str, DoseConclusion]:
    """Draw a conclusion for each product that was compared with a constant forecast."""
    conclusions = {}
    for product in validation.products:
        split = validation.find_primary_split(product)
        difference = validation.get_dose_differences(product, split).get(CONSTANT_DOSE_METHOD)
        if difference is None:
            continue
        answer = "cannot tell" if has_development_patients else _classify_dose_error(difference["mae"])
        total_ratio = validation.dose_metrics[product][split.name][split.method]["total_ratio_all"]
        is_biased = locate_interval(total_ratio, 1) != "overlapping"
        conclusions[product] = DoseConclusion(split.name, answer, total_ratio if is_biased else None)
    return conclusions


def find_closest_comparator(differences: Mapping[str, PairedDifferences]) -> str | None:
    """Return the comparator over which the model's estimated gain in AUROC is smallest, if any has an estimate."""
    gains = {
        name: gain for name, difference in differences.items() if (gain := difference["auroc"].estimate) is not None
    }
    return min(gains, key=gains.__getitem__, default=None)


def find_constant_folds(split: SplitPredictions, outcome: str) -> ConstantFolds | None:
    """Count the folds with a constant risk, which make cross-validation no fair test of `outcome`; None if none."""
    folds = split.fold_predictions.get(split.method, ())
    constant_count = sum(
        bool(get_constant_risk_reason(columns[format_column_name(outcome, "risk")])) for columns in folds
    )
    return ConstantFolds(constant_count, len(folds)) if constant_count else None


def is_miscalibrated(metrics: MetricSet) -> bool:
    """Return whether observed/expected or the calibration slope is shown to differ from 1."""
    positions = {locate_interval(metrics[metric], 1) for metric in ("observed_expected", "calibration_slope")}
    return positions != {"overlapping"}


def _suspend_conclusion(conclusion: Conclusion, rationale: Rationale) -> Conclusion:
    return replace(
        conclusion,
        answer="cannot tell",
        rationale=rationale,
        deciding_baseline=None,
        cautions=(),
        lacks_haemoglobin_comparison=False,
    )


def _classify_dose_error(error_difference: Estimate) -> ConclusionAnswer:
    position = locate_interval(error_difference)
    if position == "above" or error_difference.estimate == 0:
        return "no"
    return "yes" if position == "below" else "cannot tell"


def _find_cautions(metrics: MetricSet) -> tuple[Caution, ...]:
    cautions: list[Caution] = []
    ratio_position = locate_interval(metrics["observed_expected"], 1)
    if ratio_position != "overlapping":
        cautions.append("risks_too_low" if ratio_position == "above" else "risks_too_high")
    slope_position = locate_interval(metrics["calibration_slope"], 1)
    if locate_interval(metrics["auroc"], 0.5) == "above" and slope_position != "overlapping":
        cautions.append("risks_too_moderate" if slope_position == "above" else "risks_too_extreme")
    net_benefit = metrics["net_benefit"].estimate
    treat_all_benefit = metrics["net_benefit_treat_all"].estimate or 0
    if net_benefit is not None and net_benefit <= max(treat_all_benefit, 0):
        cautions.append("no_better_than_treat_all" if treat_all_benefit > 0 else "no_better_than_treat_none")
    return tuple(cautions)


def compare_reduced_model(training_result: TrainingResult, validation: ValidationResult) -> ReducedModelResult | None:
    """Compare the chosen method with its reduced model, if the study asked for one."""
    full_model = training_result.chosen_fit.model
    method = full_model.method + REDUCED_MODEL_SUFFIX
    if method not in training_result.final_fits:
        return None
    inputs = _rank_raw_inputs(training_result.final_fits[method].model)
    fold_fits = training_result.fold_fits[method]
    selection_counts = Counter(model_input.name for fit in fold_fits for model_input in _rank_raw_inputs(fit.model))
    return ReducedModelResult(
        method=method,
        inputs=inputs,
        full_input_count=len(_rank_raw_inputs(full_model)),
        fold_count=len(fold_fits),
        selection_counts={model_input.name: selection_counts[model_input.name] for model_input in inputs},
        differences={
            outcome: {split.name: _compare_on_split(validation, split, outcome, method) for split in validation.splits}
            for outcome in validation.outcomes
        },
    )


def _rank_raw_inputs(model: Model) -> tuple[ModelInput, ...]:
    raw_inputs = [model_input for model_input in model.inputs if not model_input.components]
    return tuple(sorted(raw_inputs, key=lambda model_input: -model_input.importance))


def _compare_on_split(validation: ValidationResult, split: SplitPredictions, outcome: str, method: str) -> MetricSet:
    difference = validation.get_differences(outcome, split)[method]
    full, reduced = build_paired_evaluators(
        split.get_outcome_predictions(outcome), split.get_outcome_predictions(outcome, method)
    )
    # At a threshold of 0.5, the difference in accuracy equals that in net benefit.
    accuracy = compute_net_benefit_difference(full.outcome, full.risks, reduced.risks, 0.5)
    estimates = {metric: difference[metric] for metric in ("auroc", "brier")}
    estimates |= finalize_statistics({"accuracy_at_half": accuracy}, full, reduced)
    return MetricSet(estimates, difference.row_count, difference.event_count)
