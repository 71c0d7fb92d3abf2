"""Metrics of one set of predictions, and paired differences between two, under the disclosure rule.

The statistics themselves are in `gibleed.evaluation`. This module selects the rows, widens cross-validated intervals,
and withholds every estimate that would describe too few patients.
"""

from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, fields, is_dataclass
from typing import Any, Literal

import numpy as np

from gibleed.disclosure import MIN_GROUP_PATIENTS, SMALL_GROUP_REASON, count_patients, is_small_count
from gibleed.evaluation.doses import (
    FEW_RECIPIENTS_REASON,
    compute_dose_differences,
    compute_dose_metrics,
    estimate_total_ratio,
)
from gibleed.evaluation.estimate import Estimate, make_not_estimable
from gibleed.evaluation.inputs import CONSTANT_RISK_REASON, compute_dose_weights, get_constant_risk_reason
from gibleed.evaluation.observed import ObservedOutcome
from gibleed.evaluation.outcomes import RiskEvaluator, Statistics
from gibleed.evaluation.refit_error import widen_intervals, widen_statistics
from gibleed.model.columns import PRODUCT_QUANTITIES, format_column_name
from gibleed.model.doses import round_to_units
from gibleed.model_selection.predictions import (
    SMALL_CLASS_REASON,
    OutcomePredictions,
    PredictionColumns,
    SplitPredictions,
    get_ranking,
    take_rows,
)
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

JsonObject = dict[str, Any]
Estimates = dict[str, Estimate]
IntervalPosition = Literal["below", "overlapping", "above"]

NO_DOSE_MODEL_REASON = f"a model had fewer than {MIN_GROUP_PATIENTS} recipients to learn from, and gives no forecast"
_CONSTANT_FOLD_REASON = f"in at least one fold, {CONSTANT_RISK_REASON}"
_RANKING_METRICS = ("auroc", "auprc", "calibration_slope", "ici")


@dataclass(frozen=True)
class EstimateSet(Mapping[str, Estimate]):
    """Estimates by metric name, all computed on the same `row_count` rows."""

    estimates: Mapping[str, Estimate]
    row_count: int

    def __getitem__(self, metric: str) -> Estimate:
        return self.estimates[metric]

    def __iter__(self) -> Iterator[str]:
        return iter(self.estimates)

    def __len__(self) -> int:
        return len(self.estimates)

    def to_json(self) -> JsonObject:
        return {"n": self.row_count, **convert_to_json(self.estimates)}


@dataclass(frozen=True)
class MetricSet(EstimateSet):
    """Estimates with the number of rows that had the outcome, or received the product.

    `event_count` is None if it is withheld under the disclosure rule.
    """

    event_count: int | None

    def to_json(self) -> JsonObject:
        return {"n": self.row_count, "events": self.event_count, **convert_to_json(self.estimates)}


@dataclass(frozen=True)
class PairedDifferences(MetricSet):
    """The model's metrics minus a comparator's, on the rows that both predicted."""

    # The model's AUROC, Brier score and net benefit on those rows.
    model_estimates: Mapping[str, Estimate]

    def to_json(self) -> JsonObject:
        return super().to_json() | {"model": convert_to_json(self.model_estimates)}


@dataclass(frozen=True)
class DoseForecasts:
    """One method's forecasts of one product, with the observed doses.

    `median`, `mean`, `low` and `high` are conditional on receiving any of the product.
    """

    observed: FloatArray
    any_dose_probability: FloatArray
    median: FloatArray
    mean: FloatArray
    low: FloatArray
    high: FloatArray
    patient_ids: IntArray
    # Each row's weight in totals; see `compute_dose_weights`.
    weights: FloatArray
    # These two are as in `OutcomePredictions`, for the probability of any dose.
    ranking: FloatArray
    folds: tuple["DoseForecasts", ...] = ()

    @property
    def observed_units(self) -> FloatArray:
        """The observed doses in whole units, which is what prediction intervals are meant to cover."""
        return np.where(self.observed > 0, round_to_units(self.observed), 0)

    @property
    def recipient_count(self) -> int:
        """The number of rows with a dose above zero."""
        return int((self.observed > 0).sum())

    @property
    def has_few_recipients(self) -> bool:
        """Whether the patients who received the product are too few to describe."""
        return is_small_count(count_patients(self.patient_ids[self.observed > 0]))

    def select_rows(self, row_mask: BoolArray) -> "DoseForecasts":
        """Return the rows in `row_mask` that have a recorded dose, or no rows if any of them has no forecast."""
        recorded_mask = row_mask & ~np.isnan(self.observed)
        return take_rows(self, recorded_mask & ~np.isnan(self.any_dose_probability[recorded_mask]).any())

    def select_recipients(self) -> "DoseForecasts":
        return self.select_rows(self.observed > 0)

    def drop_missing(self) -> "DoseForecasts":
        return self.select_rows(self.observed >= 0)

    def to_any_dose_predictions(self) -> OutcomePredictions:
        """Return the prediction of receiving any of the product, as a binary outcome with a threshold of 0.5."""
        observed = (self.observed > 0).astype(float)
        thresholds = np.full(len(observed), 0.5)
        folds = tuple(fold.to_any_dose_predictions() for fold in self.folds)
        return OutcomePredictions(
            observed, self.any_dose_probability, thresholds, self.patient_ids, self.ranking, folds
        )

    def estimate_total_ratio(self, seed: int, draws: int | None = None) -> Estimate:
        """Estimate the ratio of the forecast total to the observed total."""
        observed = self.weights * self.observed
        expected = self.weights * self.any_dose_probability * self.mean
        return estimate_total_ratio(observed, expected, patient_ids=self.patient_ids, seed=seed, draws=draws)


def get_dose_forecasts(split: SplitPredictions, product: str, method: str | None = None) -> DoseForecasts:
    """Return the forecasts of `product` by `method`, which defaults to the split's chosen method."""
    observed = split.cohort.doses[product]
    trigger_outcome = split.models[0][0].products[product].when
    weights = compute_dose_weights(observed, split.cohort.outcomes.get(trigger_outcome or ""))

    def build_forecasts(columns: PredictionColumns, folds: tuple[DoseForecasts, ...] = ()) -> DoseForecasts:
        probability, median, low, high, expected = (
            columns[format_column_name(product, quantity)] for quantity in PRODUCT_QUANTITIES
        )
        return DoseForecasts(
            observed=observed,
            any_dose_probability=probability,
            median=median,
            mean=expected / probability,
            low=low,
            high=high,
            patient_ids=split.cohort.patient_ids,
            weights=weights,
            ranking=get_ranking(columns, product),
            folds=folds,
        )

    method = method or split.method
    folds = tuple(map(build_forecasts, split.fold_predictions.get(method, ())))
    return build_forecasts(split.predictions[method], folds)


def evaluate_risks(predictions: OutcomePredictions, seed: int, draws: int | None = None) -> MetricSet:
    """Compute every outcome metric, on the rows that have both an outcome and a risk.

    `draws` is the number of bootstrap samples. With 0 the estimates come quickly, but no interval is valid.
    """
    evaluator = predictions.drop_missing().build_evaluator(seed, draws)
    return build_metric_set(evaluator.compute_metrics(), evaluator)


def evaluate_risks_analytic(evaluator: RiskEvaluator) -> MetricSet:
    """Compute the metrics that need no bootstrap."""
    return build_metric_set(evaluator.compute_analytic_metrics(), evaluator)


def evaluate_group(evaluator: RiskEvaluator) -> MetricSet:
    """Call `evaluate_risks_analytic` on part of a split, such as a subgroup or site.

    If too few of its patients had the outcome, or were free of it, every statistic would describe them:
    `event_count` is then None, and nothing is estimated.
    """
    metrics = evaluate_risks_analytic(evaluator)
    if not has_small_class(evaluator.outcome):
        return metrics
    return MetricSet(withhold_estimates(metrics, SMALL_CLASS_REASON), metrics.row_count, event_count=None)


def build_paired_evaluators(
    predictions: OutcomePredictions, comparator: OutcomePredictions, seed: int = 0, draws: int | None = None
) -> tuple[RiskEvaluator, RiskEvaluator]:
    """Return evaluators of `predictions` and `comparator`, on the rows that both predicted."""
    evaluator = predictions.select_rows(comparator.complete_mask).build_evaluator(seed, draws)
    comparator_rows = comparator.select_rows(predictions.complete_mask)
    return evaluator, comparator_rows.build_evaluator(seed, draws, outcome=evaluator.outcome)


def compare_risks(
    predictions: OutcomePredictions, comparator: OutcomePredictions, seed: int, draws: int | None = None
) -> PairedDifferences:
    """Compute the metrics of `predictions` minus those of `comparator`, on the rows that both predicted."""
    return compute_paired_differences(*build_paired_evaluators(predictions, comparator, seed, draws))


def compute_paired_differences(evaluator: RiskEvaluator, comparator: RiskEvaluator) -> PairedDifferences:
    """Compute the metrics of `evaluator` minus those of `comparator`, which has the same rows."""
    model_statistics = {
        "auroc": evaluator.auroc,
        "brier": evaluator.brier,
        "net_benefit": evaluator.threshold_metrics["net_benefit"],
    }
    model_metrics = build_metric_set(model_statistics, evaluator)
    return PairedDifferences(
        estimates=finalize_statistics(evaluator.compute_differences(comparator), evaluator, comparator),
        row_count=model_metrics.row_count,
        event_count=model_metrics.event_count,
        model_estimates=model_metrics.estimates,
    )


def compare_risks_analytic(evaluator: RiskEvaluator, comparator: RiskEvaluator) -> Estimates:
    """Compute the differences that need no bootstrap. Both arguments must have the same rows."""
    return finalize_statistics(evaluator.compute_analytic_differences(comparator), evaluator, comparator)


def build_metric_set(statistics: Statistics, evaluator: RiskEvaluator) -> MetricSet:
    """Call `finalize_statistics`, and add the numbers of rows and events."""
    outcome = evaluator.outcome
    return MetricSet(finalize_statistics(statistics, evaluator), len(outcome.values), len(outcome.case_indices))


def finalize_statistics(statistics: Statistics, *evaluators: RiskEvaluator) -> Estimates:
    """Widen cross-validated intervals, and withhold what may not be reported. Two `evaluators` mean differences."""
    outcome = evaluators[0].outcome
    estimates = widen_statistics(statistics, paired=len(evaluators) > 1)
    if is_small_count(outcome.sample.patient_count):
        return withhold_estimates(estimates, SMALL_GROUP_REASON)
    ranking_estimates = {metric: estimates[metric] for metric in _RANKING_METRICS if metric in estimates}
    if has_small_class(outcome):
        estimates |= withhold_estimates(ranking_estimates, SMALL_CLASS_REASON)
    pooled_rankings = [evaluator.rankings[0] for evaluator in evaluators if len(evaluator.rankings) > 1]
    if len(outcome.values) and any(map(get_constant_risk_reason, pooled_rankings)):
        estimates |= withhold_estimates(ranking_estimates, _CONSTANT_FOLD_REASON)
    return estimates


def has_small_class(outcome: ObservedOutcome) -> bool:
    """Return whether the patients with the outcome, or those without it, are too few to describe."""
    return is_small_count(outcome.case_patient_count) or is_small_count(outcome.control_patient_count)


def evaluate_doses(forecasts: DoseForecasts, seed: int, draws: int | None = None) -> MetricSet:
    """Compute errors among recipients, and `total_ratio_all` over all rows, as a blood bank would sum them."""

    def compute_estimates(rows: DoseForecasts, draws: int | None) -> Estimates:
        recipients = rows.select_recipients()
        errors = compute_dose_metrics(
            recipients.observed,
            recipients.median,
            recipients.mean,
            recipients.low,
            recipients.high,
            observed_units=recipients.observed_units,
            patient_ids=recipients.patient_ids,
            seed=seed,
            draws=draws,
        )
        return errors | {"total_ratio_all": rows.estimate_total_ratio(seed, draws)}

    estimates = compute_with_refit_error(compute_estimates, forecasts.drop_missing(), draws=draws)
    if forecasts.has_few_recipients:
        estimates = withhold_estimates(estimates, FEW_RECIPIENTS_REASON)
    elif np.isnan(forecasts.any_dose_probability).any():
        estimates = withhold_estimates(estimates, NO_DOSE_MODEL_REASON)
    return MetricSet(estimates, int((forecasts.observed >= 0).sum()), forecasts.recipient_count)


def compare_doses(
    forecasts: DoseForecasts, comparator: DoseForecasts, seed: int, draws: int | None = None
) -> EstimateSet:
    """Compute the errors of `forecasts` minus those of `comparator`, among recipients."""

    def compute_estimates(first: DoseForecasts, second: DoseForecasts, draws: int | None) -> Estimates:
        return compute_dose_differences(
            first.observed,
            (first.median, first.low, first.high),
            (second.median, second.low, second.high),
            observed_units=first.observed_units,
            patient_ids=first.patient_ids,
            seed=seed,
            draws=draws,
        )

    has_missing_forecast = np.isnan(forecasts.any_dose_probability + comparator.any_dose_probability).any()
    recipient_mask = (forecasts.observed > 0) & ~has_missing_forecast
    model_rows = forecasts.select_rows(recipient_mask)
    comparator_rows = comparator.select_rows(recipient_mask)
    estimates = compute_with_refit_error(compute_estimates, model_rows, comparator_rows, draws=draws)
    return EstimateSet(estimates, len(model_rows.observed))


def compute_with_refit_error(
    compute_estimates: Callable[..., Estimates], *predictions: OutcomePredictions | DoseForecasts, draws: int | None
) -> Estimates:
    """Call `compute_estimates(*predictions, draws)` and, in cross-validation, widen its intervals using each fold.

    With two sets of predictions, `compute_estimates` returns paired differences; one set may be of a fixed model.
    """
    estimates = compute_estimates(*predictions, draws)
    if is_small_count(count_patients(predictions[0].patient_ids)):
        return withhold_estimates(estimates, SMALL_GROUP_REASON)
    if draws == 0:
        return estimates
    fold_estimates = [
        compute_estimates(*(rows.folds[fold_index] if rows.folds else rows for rows in predictions), 0)
        for fold_index in range(max(len(rows.folds) for rows in predictions))
    ]
    return widen_intervals(estimates, fold_estimates, paired=len(predictions) > 1)


def withhold_estimates(estimates: Mapping[str, Estimate], reason: str) -> Estimates:
    """Return the same metrics, each marked as not estimable for `reason`."""
    return dict.fromkeys(estimates, make_not_estimable(reason))


def locate_interval(estimate: Estimate, reference: float = 0) -> IntervalPosition:
    """Return where the whole interval lies relative to `reference`; "overlapping" if there is no interval."""
    if estimate.low is not None and estimate.low > reference:
        return "above"
    if estimate.high is not None and estimate.high < reference:
        return "below"
    return "overlapping"


def convert_to_json(value: Any) -> Any:
    """Convert results to plain values, recursively.

    An object's `to_json` method is used if it has one. The field names of any other dataclass become keys, so they
    are part of the format of metrics.json.
    """
    if isinstance(value, Estimate):
        return value.as_json()
    if hasattr(value, "to_json"):
        return value.to_json()
    if is_dataclass(value):
        return {field.name: convert_to_json(getattr(value, field.name)) for field in fields(value)}
    if isinstance(value, Mapping):
        return {key: convert_to_json(item) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [convert_to_json(item) for item in value]
    return value
