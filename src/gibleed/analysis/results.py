"""The complete analysis of each kind of run, its warnings, and the layout of metrics.json."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Literal

from gibleed.analysis.case_mix import CaseMix
from gibleed.analysis.characteristics import GroupedCharacteristics
from gibleed.analysis.coefficients import LogisticEquation
from gibleed.analysis.cohort import PatientFlow, PredictorCorrelations, find_complete_rows
from gibleed.analysis.comparison import Conclusion, ConstantFolds, DoseConclusion, ReducedModelResult
from gibleed.analysis.complete_case import CompleteCaseResult
from gibleed.analysis.doses import JointTaskResult, ProductResult
from gibleed.analysis.inspection import MethodTuning, ModelInspection
from gibleed.analysis.metrics import JsonObject, convert_to_json
from gibleed.analysis.performance import (
    CutOffMetrics,
    GuidelineMetrics,
    OutcomeCurves,
    OutcomePerformance,
    convert_cut_offs_to_json,
)
from gibleed.analysis.robustness import (
    AblationResult,
    FoldModelResult,
    RejectedRowsResult,
    WithheldInputResult,
    convert_withheld_inputs_to_json,
)
from gibleed.analysis.sample_size import OutcomeSampleSize
from gibleed.analysis.score_ranking import ScoreRanking, SiteRankings
from gibleed.analysis.sentences import (
    NO_SITE_REFIT_REASON,
    format_cautions,
    format_fitted_comparisons,
    format_rationale,
    format_site_design,
)
from gibleed.analysis.subgroup_differences import SubgroupDifference, convert_differences_to_json
from gibleed.analysis.subgroups import SiteResult, SubgroupResult, convert_subgroups_to_json
from gibleed.analysis.updating import UpdateResult
from gibleed.analysis.validation import ValidationResult
from gibleed.evaluation.sample_size import DevelopmentSampleSize, ValidationSampleSize
from gibleed.evaluation.stability import PredictionInstability
from gibleed.evaluation.thresholds import RuleOutMetrics
from gibleed.model.model import Model
from gibleed.model.performance import find_model_warnings
from gibleed.model_selection.overlap import OverlapStatus
from gibleed.model_selection.predictions import PredictionColumns
from gibleed.utils.diagnostics import Diagnostic

_STORED_SAMPLE_SIZE_KEYS = ("enough", "patients", "events", "parameters", "patients_needed")


@dataclass(frozen=True)
class SmallSampleWarning:
    """There were too few patients to develop or to validate the model, for the outcomes in `sample_sizes`."""

    purpose: Literal["development", "validation"]
    sample_sizes: Mapping[str, DevelopmentSampleSize | ValidationSampleSize]
    # The number of outcomes assessed, including those with enough patients.
    outcome_count: int


@dataclass(frozen=True)
class FallbackModelWarning:
    """The method could not be fitted as specified. `notes` has the stored explanation for each such outcome."""

    notes: Mapping[str, str]


@dataclass(frozen=True)
class RejectedRowsWarning:
    """A large fraction of the primary split lacks a required input, and would get no risk in use."""

    fraction: float


@dataclass(frozen=True)
class RuleOutMissWarning:
    """The rule-out threshold missed a larger fraction of events than the study's `tolerance`."""

    outcome: str
    metrics: RuleOutMetrics
    tolerance: float


@dataclass(frozen=True)
class RuleOutDroppedWarning:
    """The parent model had a rule-out threshold and the updated model has none."""

    outcome: str
    # Why the search found none. None if the study does not record the outcome.
    reason: str | None


@dataclass(frozen=True)
class NotUpdatedWarning:
    """The updated model keeps the parent's predictors of `targets`, which this run did not validate."""

    targets: tuple[str, ...]


@dataclass(frozen=True)
class UnitChangeWarning:
    """The updated model counts some products in the study's `units` rather than the parent's."""

    units: Mapping[str, str]


AnalysisWarning = (
    SmallSampleWarning
    | FallbackModelWarning
    | RejectedRowsWarning
    | RuleOutMissWarning
    | RuleOutDroppedWarning
    | NotUpdatedWarning
    | UnitChangeWarning
)


@dataclass(frozen=True, kw_only=True, repr=False)
class CohortDescription:
    """The patients of a run."""

    flow: PatientFlow
    # By outcome.
    sample_sizes: Mapping[str, OutcomeSampleSize]
    data_checks: tuple[str, ...]
    characteristics: Sequence[GroupedCharacteristics]
    # The rows of all splits as one group.
    overall: GroupedCharacteristics

    def to_metrics(self, validation: ValidationResult) -> JsonObject:
        sample_sizes = {
            outcome: ({"development": size.development} if size.development else {}) | dict(size.validation)
            for outcome, size in self.sample_sizes.items()
        }
        study = validation.study
        recorded_names = [name for name, spec in study.predictors.items() if spec.is_recorded]
        variables = (*self.overall.predictors, *self.overall.other_variables)
        cohort = {
            "rows": validation.row_count,
            "patients": validation.patient_count,
            "sites": validation.site_count,
            "years": validation.year_range,
            "folds": next((len(split.models) for split in validation.splits if split.name == "cv"), None),
            "predictors": len(study.predictors),
            "incomplete_rows": sum(
                int((~find_complete_rows(split.cohort.patients, recorded_names)).sum()) for split in validation.splits
            ),
            "characteristics": {variable.name: variable for variable in variables},
        }
        return convert_to_json(
            {"cohort": cohort, "flow": self.flow, "sample_size": sample_sizes, "data_checks": self.data_checks}
        )


@dataclass(frozen=True, kw_only=True, repr=False)
class Analysis:
    """What every kind of run has."""

    validation: ValidationResult
    cohort: CohortDescription
    # Each clinical baseline that could not be evaluated, with the reason.
    omitted_baselines: Mapping[str, str]
    # In the order of the report's summary.
    warnings: tuple[AnalysisWarning, ...]

    @property
    def holdout_kind(self) -> Literal["holdout", "temporal", "apparent"]:
        """What the split "holdout" is: other patients, later patients, or patients that the model was fitted to."""
        return "holdout"

    @property
    def tables(self) -> dict[str, PredictionColumns]:
        """Row-level tables to write beside the predictions, by file stem."""
        return {}

    def to_metrics(self) -> JsonObject:
        """Return the contents of metrics.json."""
        raise NotImplementedError


@dataclass(frozen=True, kw_only=True, repr=False)
class ScoresAnalysis(Analysis):
    """The validation of the published scores alone. The reference score takes the place of the chosen method."""

    # By outcome, for those that the reference score could be evaluated on.
    curves: Mapping[str, OutcomeCurves]
    # These two are by outcome, the primary one first.
    rankings: Mapping[str, ScoreRanking]
    site_rankings: Mapping[str, SiteRankings]
    cut_offs: CutOffMetrics
    guidelines: GuidelineMetrics

    def to_metrics(self) -> JsonObject:
        return {
            "simulated": self.validation.study.data.simulated,
            "method": None,
            "reference": self.validation.method,
            **self.validation.to_metrics(),
            "primary_outcome": next(iter(self.rankings), None),
            "score_ranking": convert_to_json(self.rankings),
            **({"sites": {"outcomes": convert_to_json(self.site_rankings)}} if self.site_rankings else {}),
            "not_compared": dict(self.omitted_baselines),
            **self.cohort.to_metrics(self.validation),
            **_convert_published_rules(self.cut_offs, self.guidelines),
        }


@dataclass(frozen=True, kw_only=True, repr=False)
class ModelAnalysis(Analysis):
    """What every run that evaluates a model has. Unless stated, a mapping is by outcome or product."""

    model: Model
    conclusions: Mapping[str, Conclusion]
    dose_conclusions: Mapping[str, DoseConclusion]
    performance: Mapping[str, OutcomePerformance]
    # For the outcomes that have any such cross-validation fold.
    constant_folds: Mapping[str, ConstantFolds]
    products: Mapping[str, ProductResult]
    sites: SiteResult | None
    subgroups: Sequence[SubgroupResult]
    subgroup_differences: Sequence[SubgroupDifference]
    # None if there is no outcome.
    complete_case: CompleteCaseResult | None
    withheld_inputs: Sequence[WithheldInputResult]
    # By split.
    rejected_rows: Mapping[str, RejectedRowsResult]
    inspection: ModelInspection

    @property
    def tables(self) -> dict[str, PredictionColumns]:
        if self.sites and self.sites.predictions is not None:
            return {"site_predictions": self.sites.predictions}
        return {}

    def _build_stored_performance(self, method: str) -> JsonObject:
        performance: JsonObject = {
            key: {
                target: {split: methods[method].to_json() for split, methods in splits.items()}
                for target, splits in metrics.items()
            }
            for key, metrics in (("outcomes", self.validation.outcome_metrics), ("doses", self.validation.dose_metrics))
        }
        # The conclusions are of the chosen method. Its reduced model inherits them, less any loss to itself.
        performance["worse_than"] = {
            outcome: [comparator for comparator in conclusion.worse_than if comparator != method]
            for outcome, conclusion in self.conclusions.items()
        }
        return performance

    def _convert_comparisons(self) -> JsonObject:
        return {
            **self.validation.to_metrics(),
            "verdicts": {outcome: _convert_conclusion(conclusion) for outcome, conclusion in self.conclusions.items()},
            "dose_verdicts": convert_to_json(self.dose_conclusions),
            "not_compared": dict(self.omitted_baselines),
        }

    def _convert_performance(self) -> JsonObject:
        results = self.performance.items()
        method = self.validation.method
        thresholds = {
            outcome: {split: methods[method] for split, methods in result.thresholds.items()}
            for outcome, result in results
        }
        rule_outs = {outcome: result.rule_out for outcome, result in results if result.rule_out}
        return convert_to_json({"thresholds": thresholds, "rule_out": rule_outs})

    def _convert_products(self) -> JsonObject:
        metrics: JsonObject = {"product_chances": {}, "doses_above_threshold": {}}
        for product, product_result in self.products.items():
            for split, result in product_result.splits.items():
                metrics["product_chances"].setdefault(product, {})[split] = result.any_dose_metrics
                metrics["doses_above_threshold"].setdefault(product, {})[split] = result.above_threshold_metrics
        return convert_to_json(metrics)

    def _convert_groups(self) -> JsonObject:
        metrics = {"sites": _convert_sites(self.sites)} if self.sites else {}
        return metrics | {
            "subgroups": convert_subgroups_to_json(self.subgroups, self.validation),
            "subgroup_differences": convert_differences_to_json(self.subgroup_differences),
        }

    def _convert_missing_data(self) -> JsonObject:
        metrics: JsonObject = {"complete_case": self.complete_case}
        if self.withheld_inputs:
            metrics["blanked"] = convert_withheld_inputs_to_json(self.withheld_inputs, self.validation)
        if self.rejected_rows:
            metrics["would_be_refused"] = {
                outcome: {
                    split: {"refused": result.rejected_metrics[outcome], "scored": result.scored_metrics[outcome]}
                    for split, result in self.rejected_rows.items()
                }
                for outcome in self.validation.outcomes
            }
        return convert_to_json(metrics)


@dataclass(frozen=True, kw_only=True, repr=False)
class TrainingAnalysis(ModelAnalysis):
    """The development and validation of a model. An analysis that does not apply is None or empty."""

    correlations: PredictorCorrelations | None
    # By split.
    cut_offs: Mapping[str, CutOffMetrics]
    joint_task: JointTaskResult | None
    reduced_model: ReducedModelResult | None
    fold_models: FoldModelResult | None
    ablation: AblationResult | None
    stability: Mapping[str, PredictionInstability]
    # By method, the chosen one first.
    tuning: Mapping[str, MethodTuning]
    # By outcome; empty unless `logistic` is the method or a comparator.
    logistic_equations: Mapping[str, LogisticEquation]

    @property
    def holdout_kind(self) -> Literal["holdout", "temporal"]:
        holdout = self.validation.study.validation.holdout
        return "temporal" if holdout and holdout.start is not None else "holdout"

    def to_metrics(self) -> JsonObject:
        return {
            "simulated": self.validation.study.data.simulated,
            "method": self.model.method,
            **self._convert_comparisons(),
            **self.cohort.to_metrics(self.validation),
            **self._convert_performance(),
            **self._convert_cut_offs(),
            **self._convert_products(),
            **self._convert_paper_analyses(),
            **self._convert_groups(),
            **self._convert_missing_data(),
            **self._convert_refits(),
            **self.inspection.to_metrics(),
            **self._convert_tuning(),
        }

    def to_model_performance(self, method: str) -> JsonObject:
        """Return the `performance` entry of the model file of `method`: the chosen method, or its reduced model."""
        sample_sizes = {
            outcome: {key: convert_to_json(size.development)[key] for key in _STORED_SAMPLE_SIZE_KEYS}
            for outcome, size in self.cohort.sample_sizes.items()
        }
        return self._build_stored_performance(method) | {"sample_size": sample_sizes}

    def _convert_cut_offs(self) -> JsonObject:
        cut_offs = {
            outcome: {
                split: convert_cut_offs_to_json(metrics.get(outcome, {})) for split, metrics in self.cut_offs.items()
            }
            for outcome in self.validation.outcomes
        }
        return {"cut_offs_by_split": cut_offs}

    def _convert_paper_analyses(self) -> JsonObject:
        metrics: JsonObject = {}
        if self.joint_task:
            metrics["joint_loss"] = {self.joint_task.need_outcome: self.joint_task.losses}
            metrics["gate"] = {self.joint_task.need_outcome: self.joint_task.gates}
        if self.reduced_model:
            metrics["short_form"] = self.reduced_model
        return convert_to_json(metrics)

    def _convert_refits(self) -> JsonObject:
        metrics: JsonObject = {}
        if self.fold_models:
            metrics["fold_models"] = self.fold_models
        if self.ablation is not None:
            split_name = self.validation.primary_split.name
            metrics["ablation"] = {
                outcome: {split_name: {component.key: difference for component, difference in differences.items()}}
                for outcome, differences in self.ablation.items()
            }
        if self.stability:
            metrics["stability"] = self.stability
        return convert_to_json(metrics)

    def _convert_tuning(self) -> JsonObject:
        hyperparameters = {method: tuning.hyperparameters for method, tuning in self.tuning.items()}
        metrics: JsonObject = {"tuning": hyperparameters.pop(self.model.method), "rival_tuning": hyperparameters}
        selections = {
            method: tuning.selection_counts for method, tuning in self.tuning.items() if tuning.selection_counts
        }
        if selections:
            metrics["selected"] = selections
        return convert_to_json(metrics)


@dataclass(frozen=True, kw_only=True, repr=False)
class ExternalAnalysis(ModelAnalysis):
    """What a saved model's validation and its update share: patients other than the development patients."""

    # Whether the cohort includes development patients after all.
    overlap: OverlapStatus
    # The warnings on how the study differs from the model's.
    study_differences: tuple[Diagnostic, ...]
    # None if the model does not describe its development patients.
    case_mix: CaseMix | None
    cut_offs: CutOffMetrics
    guidelines: GuidelineMetrics

    @property
    def holdout_kind(self) -> Literal["holdout", "apparent"]:
        return "apparent" if self.overlap == "certain" else "holdout"

    def _convert_external(self, origin: JsonObject) -> JsonObject:
        """Return the contents of metrics.json, with the keys in `origin` after the conclusions."""
        return {
            "simulated": self.validation.study.data.simulated or self.model.population.simulated,
            "method": self.model.method,
            "development_patients": self.overlap,
            "study_differences": [diagnostic.code for diagnostic in self.study_differences],
            "model_warnings": find_model_warnings(self.model),
            **self._convert_comparisons(),
            **origin,
            **self.cohort.to_metrics(self.validation),
            "case_mix": self.case_mix.to_json() if self.case_mix else None,
            **self._convert_performance(),
            **_convert_published_rules(self.cut_offs, self.guidelines),
            **self._convert_products(),
            **self._convert_groups(),
            **self._convert_missing_data(),
            **self.inspection.to_metrics(),
        }


@dataclass(frozen=True, kw_only=True, repr=False)
class ValidationAnalysis(ExternalAnalysis):
    """The external validation of a saved model."""

    checksum: str
    # Whether any outcome is shown to be miscalibrated, which an update would correct.
    is_miscalibrated: bool

    def to_metrics(self) -> JsonObject:
        return self._convert_external({"model": self.checksum})


@dataclass(frozen=True, kw_only=True, repr=False)
class UpdateAnalysis(ExternalAnalysis):
    """The cross-validated update of a saved model. `model` is the updated model."""

    update: UpdateResult

    def to_metrics(self) -> JsonObject:
        return self._convert_external({"update": self.update.to_json()})

    def to_model_performance(self) -> JsonObject:
        """Return the `performance` entry of the updated model's file."""
        # An update does not make up for the patients that the model was developed without.
        sample_sizes = self.update.parent.performance.get("sample_size", {})
        return self._build_stored_performance(self.model.method) | {"sample_size": sample_sizes}


def _convert_conclusion(conclusion: Conclusion) -> JsonObject:
    result: JsonObject = {
        "split": conclusion.split,
        "answer": conclusion.answer,
        "grounds": format_rationale(conclusion),
        "comparison": format_fitted_comparisons(conclusion),
        "detail": format_cautions(conclusion),
        "worse_than": list(conclusion.worse_than),
        "standings": dict(conclusion.comparison_results),
    }
    if conclusion.constant_folds:
        result["unlearnt"] = True
    return result


def _convert_sites(sites: SiteResult) -> JsonObject:
    if sites.design:
        design = {"refits": sites.design.refit_count, "design": format_site_design(sites.design)}
        return design | {"outcomes": convert_to_json(sites.outcomes)}
    if sites.is_estimable:
        return {"outcomes": convert_to_json(sites.outcomes)}
    return {"refits": 0, "reason": NO_SITE_REFIT_REASON}


def _convert_published_rules(cut_offs: CutOffMetrics, guidelines: GuidelineMetrics) -> JsonObject:
    return {
        "cut_offs": {outcome: convert_cut_offs_to_json(metrics) for outcome, metrics in cut_offs.items()},
        "guidelines": {
            outcome: {rule.key: convert_to_json(metrics) for rule, metrics in rules.items()}
            for outcome, rules in guidelines.items()
        },
    }
