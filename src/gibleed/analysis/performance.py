"""Performance of each outcome beyond its metrics: curves, rule-out thresholds and the scores' published cut-offs."""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace

import numpy as np

from gibleed.analysis.metrics import JsonObject, MetricSet, convert_to_json, withhold_estimates
from gibleed.analysis.validation import ValidationResult
from gibleed.clinical.scores.definitions import Score
from gibleed.clinical.scores.guidelines import LowRiskRule, evaluate_low_risk_rule, list_low_risk_rules
from gibleed.cohort.cohort import Cohort
from gibleed.disclosure import MIN_GROUP_PATIENTS, SMALL_GROUP_REASON, count_patients, is_small_count
from gibleed.evaluation.curves import (
    CurvePoints,
    compute_calibration_curve,
    compute_decision_curve,
    compute_grouped_calibration,
    compute_precision_recall_curve,
    compute_roc_curve,
    compute_treat_all_curve,
    widen_band,
)
from gibleed.evaluation.inputs import get_constant_risk_reason, get_single_class_reason
from gibleed.evaluation.observed import ObservedOutcome
from gibleed.evaluation.refit_error import widen_statistics
from gibleed.evaluation.thresholds import (
    RuleOutMetrics,
    RuleOutSearch,
    compute_confusion_statistics,
    compute_rule_out_metrics,
)
from gibleed.model.columns import format_column_name
from gibleed.model_selection.baselines import compute_clinical_baselines, is_clinical_baseline, list_compared_scores
from gibleed.model_selection.predictions import SMALL_CLASS_REASON, OutcomePredictions, SplitPredictions
from gibleed.study.schema import Study
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

MAX_COMPARATOR_CURVES = 5
MAX_BASELINE_CURVES = 3
_CALIBRATION_POINT_COUNT = 60
_SEARCH_REASON = "the threshold was chosen on these patients"
_FOLDS_REASON = "each fold set its own threshold from a few extreme risks, so the folds say little about the saved one"


@dataclass(frozen=True)
class DecisionCurves:
    """Net benefit by method, the chosen one first. There are no curves if there is a `reason`."""

    methods: Mapping[str, CurvePoints]
    treat_all: CurvePoints
    max_threshold: float = 0.0
    reason: str | None = None


@dataclass(frozen=True)
class CurveComparison:
    """ROC and decision curves of several methods on the same rows, the chosen method first."""

    row_count: int
    event_count: int
    roc: Mapping[str, CurvePoints]
    decision: DecisionCurves

    @property
    def event_rate(self) -> float:
        return self.event_count / self.row_count


@dataclass(frozen=True)
class OutcomeCurves:
    """The curves of one outcome on one split, for the chosen method and its closest comparators."""

    methods: tuple[str, ...]
    has_omitted_comparators: bool
    # These two hold the methods that predict every row that the chosen method does.
    all_rows: CurveComparison
    precision_recall: Mapping[str, CurvePoints]
    # These two are of the chosen method.
    calibration_band: CurvePoints
    calibration_groups: CurvePoints
    # The chosen method and the clinical baselines, on the rows where all are known, if some baseline lacks rows.
    shared_rows: CurveComparison | None


@dataclass(frozen=True)
class SplitRuleOut:
    """Whom a rule-out threshold cleared in one split."""

    model_count: int
    # The number of models that had enough events to set a threshold. Any other model clears nobody.
    threshold_count: int
    below_threshold: RuleOutMetrics
    # By the `low_risk` column, which is stricter.
    low_risk: RuleOutMetrics

    def to_json(self) -> JsonObject:
        return {
            "models": self.model_count,
            "models_with_threshold": self.threshold_count,
            "below_threshold": convert_to_json(self.below_threshold),
            "low_risk": convert_to_json(self.low_risk),
        }


@dataclass(frozen=True)
class RuleOutResult:
    """The search for a rule-out threshold, if this run made one, and the threshold's performance by split."""

    search: RuleOutSearch | None
    splits: Mapping[str, SplitRuleOut]


@dataclass(frozen=True)
class OutcomePerformance:
    # The distinct decision thresholds, by split and method. In cross-validation each fold may have chosen its own.
    thresholds: Mapping[str, Mapping[str, list[float]]]
    # By split.
    curves: Mapping[str, OutcomeCurves]
    rule_out: RuleOutResult | None


@dataclass(frozen=True)
class CutOff:
    """A published cut-off: a patient is positive above `limit`, or also at it if `is_inclusive`."""

    score: Score
    limit: float
    is_inclusive: bool

    @property
    def label(self) -> str:
        """The key of this cut-off in metrics.json."""
        return f"{self.limit:g} or more" if self.is_inclusive else f"above {self.limit:g}"


# Both are keyed first by outcome.
CutOffMetrics = Mapping[str, Mapping[CutOff, MetricSet]]
GuidelineMetrics = Mapping[str, Mapping[LowRiskRule, RuleOutMetrics]]


def analyze_performance(
    validation: ValidationResult, rule_out_searches: Mapping[str, RuleOutSearch]
) -> dict[str, OutcomePerformance]:
    """Collect each outcome's thresholds, curves and rule-out results.

    `rule_out_searches` holds each composite outcome's search for a rule-out threshold, if this run made one.
    """
    return {
        outcome: OutcomePerformance(
            thresholds={split.name: _list_thresholds(split, outcome) for split in validation.splits},
            curves={split.name: compute_outcome_curves(validation, outcome, split) for split in validation.splits},
            rule_out=_evaluate_rule_out(validation, outcome, rule_out_searches.get(outcome)),
        )
        for outcome in validation.outcomes
    }


def _list_thresholds(split: SplitPredictions, outcome: str) -> dict[str, list[float]]:
    return {
        method: np.unique(split.get_outcome_predictions(outcome, method).threshold).tolist()
        for method in split.list_methods(outcome)
    }


def compute_outcome_curves(validation: ValidationResult, outcome: str, split: SplitPredictions) -> OutcomeCurves:
    """Compute the curves of `outcome` on `split`. Curves are grouped only if they are of the same rows."""
    differences = validation.get_differences(outcome, split)
    auroc_gains = {
        method: gain for method, difference in differences.items() if (gain := difference["auroc"].estimate) is not None
    }
    ranked_comparators = sorted(auroc_gains, key=auroc_gains.__getitem__)
    baselines = [method for method in ranked_comparators if is_clinical_baseline(method)][:MAX_BASELINE_CURVES]
    fitted_methods = [method for method in ranked_comparators if not is_clinical_baseline(method)]
    comparators = [*fitted_methods[: MAX_COMPARATOR_CURVES - len(baselines)], *baselines]

    predictions = {method: split.get_outcome_predictions(outcome, method) for method in (split.method, *comparators)}
    complete_row_count = predictions[split.method].complete_mask.sum()
    partial_methods = [method for method in comparators if differences[method].row_count < complete_row_count]
    complete = {method: rows.drop_missing() for method, rows in predictions.items() if method not in partial_methods}

    shared_rows = None
    shared_mask = np.all([predictions[method].complete_mask for method in (split.method, *baselines)], axis=0)
    if partial_methods and shared_mask.any() and split is validation.find_primary_split(outcome):
        shared_rows = _compare_curves(
            {method: predictions[method].select_rows(shared_mask) for method in (split.method, *baselines)}
        )

    model_rows = complete[split.method]
    calibration_band = compute_calibration_band(model_rows)
    calibration_groups = CurvePoints(reason=calibration_band.reason)
    if not calibration_band.reason:
        calibration_groups = compute_grouped_calibration(
            model_rows.observed, model_rows.risk, patient_ids=model_rows.patient_ids
        )
    return OutcomeCurves(
        methods=tuple(predictions),
        has_omitted_comparators=len(comparators) < len(ranked_comparators),
        all_rows=_compare_curves(complete),
        precision_recall={
            method: _compute_ranking_curve(compute_precision_recall_curve, rows) for method, rows in complete.items()
        },
        calibration_band=calibration_band,
        calibration_groups=calibration_groups,
        shared_rows=shared_rows,
    )


def compute_calibration_band(predictions: OutcomePredictions) -> CurvePoints:
    """Compute the smooth calibration curve on an even grid, since its own knots are single patients' risks."""
    if reason := _get_no_curve_reason(predictions):
        return CurvePoints(reason=reason)
    smooth = compute_calibration_curve(predictions.observed, predictions.risk, patient_ids=predictions.patient_ids)
    fold_curves = [compute_calibration_curve(fold.observed, fold.risk, with_band=False) for fold in predictions.folds]
    # The last segment at each end would depend on very few patients.
    tail_fraction = max(0.005, min(MIN_GROUP_PATIENTS / count_patients(predictions.patient_ids), 0.25))
    grid = np.linspace(
        np.quantile(predictions.risk, tail_fraction),
        np.quantile(predictions.risk, 1 - tail_fraction),
        _CALIBRATION_POINT_COUNT,
    )
    y, low, high = (np.interp(grid, smooth.x, values).tolist() for values in (smooth.y, smooth.low, smooth.high))
    return widen_band(CurvePoints(grid.tolist(), y, low, high), fold_curves, metric="event_rate")


def compute_decision_band(predictions: OutcomePredictions, thresholds: FloatArray) -> CurvePoints:
    """Compute net benefit at each of `thresholds`, with a band that is widened in cross-validation."""
    curve = compute_decision_curve(
        predictions.observed, predictions.risk, patient_ids=predictions.patient_ids, thresholds=thresholds
    )
    fold_curves = [
        compute_decision_curve(fold.observed, fold.risk, thresholds=thresholds, with_band=False)
        for fold in predictions.folds
    ]
    return widen_band(curve, fold_curves, metric="net_benefit")


def _compare_curves(predictions: Mapping[str, OutcomePredictions]) -> CurveComparison:
    model_rows = next(iter(predictions.values()))
    return CurveComparison(
        row_count=len(model_rows.observed),
        event_count=int(model_rows.observed.sum()),
        roc={method: _compute_ranking_curve(compute_roc_curve, rows) for method, rows in predictions.items()},
        decision=_compute_decision_curves(predictions),
    )


def _compute_ranking_curve(
    compute_curve: Callable[[FloatArray, FloatArray], CurvePoints], predictions: OutcomePredictions
) -> CurvePoints:
    if reason := _get_no_curve_reason(predictions):
        return CurvePoints(reason=reason)
    return compute_curve(predictions.observed, predictions.ranking)


def _compute_decision_curves(predictions: Mapping[str, OutcomePredictions]) -> DecisionCurves:
    model_rows = next(iter(predictions.values()))
    if reason := SMALL_CLASS_REASON if model_rows.has_small_class else get_single_class_reason(model_rows.observed):
        return DecisionCurves({}, CurvePoints(reason=reason), reason=reason)
    event_rate = float(model_rows.observed.mean())
    max_threshold = max(np.quantile(model_rows.risk, 0.98), 1.25 * model_rows.threshold.max(), 2 * event_rate)
    thresholds = np.arange(1, int(np.clip(100 * max_threshold, 10, 90)) + 1) / 100
    # Only the chosen method's band is drawn.
    curves = {
        method: compute_decision_band(rows, thresholds)
        if rows is model_rows
        else compute_decision_curve(rows.observed, rows.risk, thresholds=thresholds, with_band=False)
        for method, rows in predictions.items()
    }
    treat_all = compute_treat_all_curve(model_rows.observed, thresholds=thresholds)
    return DecisionCurves(curves, treat_all, float(thresholds[-1]))


def _get_no_curve_reason(predictions: OutcomePredictions) -> str | None:
    if predictions.has_small_class:
        return SMALL_CLASS_REASON
    # With no small class, each class is either empty or has several patients.
    return get_single_class_reason(predictions.observed) or get_constant_risk_reason(predictions.ranking)


def _evaluate_rule_out(
    validation: ValidationResult, outcome: str, search: RuleOutSearch | None
) -> RuleOutResult | None:
    splits = {
        split.name: _evaluate_split_rule_out(split, outcome)
        for split in validation.splits
        if format_column_name(outcome, "low_risk") in split.columns
    }
    if search is None and not splits:
        return None
    if search and search.clearance:
        search = replace(search, clearance=search.clearance.drop_intervals(_SEARCH_REASON))
    return RuleOutResult(search, splits)


def _evaluate_split_rule_out(split: SplitPredictions, outcome: str) -> SplitRuleOut:
    predictions = split.get_outcome_predictions(outcome)
    complete_mask = predictions.complete_mask

    def evaluate_rule(cleared_mask: BoolArray) -> RuleOutMetrics:
        metrics = _evaluate_clearance(predictions.observed, cleared_mask, predictions.patient_ids, complete_mask)
        return metrics.drop_intervals(_FOLDS_REASON) if len(split.models) > 1 else metrics

    # Each row is held to the threshold of the model that predicted it; a model with no threshold clears nobody.
    row_thresholds = np.zeros(split.cohort.row_count)
    for model, row_indices in split.models:
        row_thresholds[row_indices] = model.outcomes[outcome].rule_out or 0
    return SplitRuleOut(
        model_count=len(split.models),
        threshold_count=sum(model.outcomes[outcome].rule_out is not None for model, _ in split.models),
        below_threshold=evaluate_rule(predictions.risk < row_thresholds),
        low_risk=evaluate_rule(split.columns[format_column_name(outcome, "low_risk")] == "yes"),
    )


def _evaluate_clearance(
    observed: FloatArray, cleared_mask: BoolArray, patient_ids: IntArray, row_mask: BoolArray
) -> RuleOutMetrics:
    """Evaluate a yes/no rule on the rows in `row_mask`, by treating "not cleared" as a risk of 1."""
    return compute_rule_out_metrics(
        observed[row_mask], ~cleared_mask[row_mask], threshold=0.5, patient_ids=patient_ids[row_mask]
    )


def evaluate_guidelines(study: Study, cohort: Cohort) -> GuidelineMetrics:
    """Evaluate each guideline's low-risk rule whose score the study can compute."""
    available_scores = compute_clinical_baselines(study, cohort.patients)
    bleed = study.data.bleed
    cleared_masks = {
        rule: evaluate_low_risk_rule(rule, cohort.patients, study.instability, bleed=bleed) == 1
        for rule in list_low_risk_rules(bleed)
        if rule.score.key in available_scores
    }
    return {
        outcome: {
            rule: _evaluate_clearance(observed, cleared_mask, cohort.patient_ids, ~np.isnan(observed))
            for rule, cleared_mask in cleared_masks.items()
        }
        for outcome, observed in cohort.outcomes.items()
        if cleared_masks
    }


def evaluate_cut_offs(study: Study, cohort: Cohort) -> CutOffMetrics:
    """Evaluate each score that the study can compute, as a yes/no test at each of its published cut-offs."""
    totals = compute_clinical_baselines(study, cohort.patients)
    test_results = {
        cut_off: _apply_cut_off(cut_off, totals[score.key])
        for score in list_compared_scores(study)
        if score.key in totals
        for cut_off in _iterate_cut_offs(score)
    }
    return {
        outcome: {
            cut_off: _evaluate_binary_test(observed, test_result, cohort.patient_ids)
            for cut_off, test_result in test_results.items()
        }
        for outcome, observed in cohort.outcomes.items()
        if test_results
    }


def convert_cut_offs_to_json(metrics: Mapping[CutOff, MetricSet]) -> JsonObject:
    """Convert one outcome's results, keyed by score and then by cut-off."""
    result: JsonObject = {}
    for cut_off, metric_set in metrics.items():
        result.setdefault(cut_off.score.key, {})[cut_off.label] = metric_set.to_json()
    return result


def _iterate_cut_offs(score: Score) -> Iterator[CutOff]:
    for limit, is_inclusive in ((score.low_at_most, False), (score.high_at_least, True), (score.high_above, False)):
        if limit is not None:
            yield CutOff(score, limit, is_inclusive)


def _apply_cut_off(cut_off: CutOff, totals: FloatArray) -> FloatArray:
    """Return 1 for a positive row, 0 for a negative one, and NaN where the score is not determined."""
    positive_mask = totals >= cut_off.limit if cut_off.is_inclusive else totals > cut_off.limit
    return np.where(np.isnan(totals), np.nan, positive_mask)


def _evaluate_binary_test(observed: FloatArray, test_result: FloatArray, patient_ids: IntArray) -> MetricSet:
    row_indices = np.flatnonzero(~np.isnan(observed + test_result))
    outcome = ObservedOutcome(observed[row_indices], patient_ids[row_indices])
    estimates = widen_statistics(compute_confusion_statistics(outcome, test_result[None, row_indices] == 1))
    if is_small_count(outcome.sample.patient_count):
        return MetricSet(withhold_estimates(estimates, SMALL_GROUP_REASON), len(row_indices), event_count=None)
    return MetricSet(estimates, len(row_indices), len(outcome.case_indices))
