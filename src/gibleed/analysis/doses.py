"""Blood-product forecasts beyond their metrics, and the Shanxi paper's joint loss and gate for need and doses."""

from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial

import numpy as np

from gibleed.analysis.metrics import (
    DoseForecasts,
    Estimates,
    EstimateSet,
    JsonObject,
    MetricSet,
    build_metric_set,
    compute_with_refit_error,
    convert_to_json,
    get_dose_forecasts,
    withhold_estimates,
)
from gibleed.analysis.validation import ValidationResult
from gibleed.disclosure import count_patients, is_reportable
from gibleed.evaluation.bootstrap import Bootstrap
from gibleed.evaluation.doses import (
    FEW_RECIPIENTS_REASON,
    GATE_THRESHOLD,
    apply_dose_gate,
    compute_dose_metrics,
    compute_joint_loss,
    compute_joint_loss_replicates,
    estimate_total_ratio,
)
from gibleed.evaluation.estimate import Estimate, make_not_estimable, make_point_estimate
from gibleed.evaluation.inputs import CONSTANT_RISK_REASON, split_risk_groups
from gibleed.evaluation.refit_error import widen_interval
from gibleed.evaluation.sampling_error import PatientSample
from gibleed.model_selection.baselines import CONSTANT_DOSE_METHOD
from gibleed.model_selection.predictions import OutcomePredictions, SplitPredictions
from gibleed.study.schema import REDUCED_MODEL_SUFFIX, Study
from gibleed.utils.parallel import run_jobs
from gibleed.utils.typing import BoolArray, FloatArray

MIN_RECIPIENTS_FOR_AGREEMENT = 20
_AGREEMENT_GROUP_COUNT = 10
_SELECTED_REASON = "the model itself selected these patients, and many have a dose of zero"
_GATED_REASON = "the errors of gated doses are mostly zero, with a long tail"
_FEW_GATED_REASON = "too few recipients have both a forecast and a recorded amount"

# One method's predictions of need, and its forecasts by product.
JointPredictions = tuple[OutcomePredictions, Mapping[str, DoseForecasts]]


@dataclass(frozen=True)
class SplitDoseResult:
    """Further metrics of one product on one split, by method."""

    # The AUROC for receiving any of the product.
    any_dose_metrics: Mapping[str, MetricSet]
    # Errors among the patients whom the chosen method put at or above its threshold.
    above_threshold_metrics: Mapping[str, MetricSet]
    # Above 1 if transfused patients are weighted up to stand in for those with no recorded dose.
    max_weight: float


@dataclass(frozen=True)
class DoseAgreement:
    """Forecast and observed doses as means of groups of patients, so that no single patient is shown."""

    # All patients, grouped by their expected dose.
    expected_means: list[float]
    observed_means: list[float]
    # Bland-Altman: recipients, grouped by the average of their median forecast and observed dose.
    average_doses: list[float]
    mean_differences: list[float]
    difference_stds: list[float]


@dataclass(frozen=True)
class ProductResult:
    # The outcome whose threshold decides whether the product is prepared. If None, its own probability decides.
    trigger_outcome: str | None
    splits: Mapping[str, SplitDoseResult]
    # On the primary split. None if there are too few recipients.
    agreement: DoseAgreement | None


@dataclass(frozen=True)
class JointLossResult:
    """One method's joint loss, with its unweighted terms."""

    total: Estimate
    need_loss: float
    dose_losses: Mapping[str, float]
    # The chosen method's total minus this method's, on the same bootstrap samples. None for the chosen method.
    difference: Estimate | None = None

    def to_json(self) -> JsonObject:
        result = {"total": self.total, "need": self.need_loss, "doses": self.dose_losses}
        return convert_to_json(result if self.difference is None else result | {"difference": self.difference})


@dataclass(frozen=True)
class GateResult:
    """The effect on one method of forecasting no blood where the risk of need is below GATE_THRESHOLD."""

    row_count: int
    event_count: int
    # Rows that needed blood but were forecast none.
    missed_count: int
    missed_fraction: Estimate
    # Errors of the gated doses, by product.
    dose_errors: Mapping[str, EstimateSet]

    def to_json(self) -> JsonObject:
        return {
            "n": self.row_count,
            "events": self.event_count,
            "left_at_zero": self.missed_count,
            "share_left_at_zero": convert_to_json(self.missed_fraction),
            "doses": convert_to_json(self.dose_errors),
        }


@dataclass(frozen=True)
class JointTaskResult:
    """Joint losses and gates by split and method, the chosen method first."""

    need_outcome: str
    losses: Mapping[str, Mapping[str, JointLossResult]]
    gates: Mapping[str, Mapping[str, GateResult]]


def analyze_products(validation: ValidationResult) -> dict[str, ProductResult]:
    """Analyse each blood product that the chosen method forecasts."""
    jobs = {}
    for product in validation.products:
        trigger_outcome = _find_trigger_outcome(validation, product)
        for split in validation.splits:
            forecasts = {method: get_dose_forecasts(split, product, method) for method in split.list_methods(product)}
            if trigger_outcome:
                trigger = split.get_outcome_predictions(trigger_outcome)
                selected_mask = trigger.risk >= trigger.threshold
            else:
                selected_mask = forecasts[split.method].any_dose_probability >= 0.5
            jobs[product, split.name] = partial(_evaluate_split, forecasts, selected_mask, validation.seed)
    results = dict(zip(jobs, run_jobs(list(jobs.values())), strict=True))
    return {
        product: ProductResult(
            trigger_outcome=_find_trigger_outcome(validation, product),
            splits={split.name: results[product, split.name] for split in validation.splits},
            agreement=_compute_agreement(get_dose_forecasts(validation.primary_split, product)),
        )
        for product in validation.products
    }


def _find_trigger_outcome(validation: ValidationResult, product: str) -> str | None:
    configured_outcome = validation.study.doses[product].when  # type: ignore[index]
    return configured_outcome or ("transfusion" if "transfusion" in validation.outcomes else None)


def _evaluate_split(forecasts: Mapping[str, DoseForecasts], selected_mask: BoolArray, seed: int) -> SplitDoseResult:
    model_forecasts = next(iter(forecasts.values()))
    any_dose_metrics = {}
    above_threshold_metrics = {}
    for method, method_forecasts in forecasts.items():
        evaluator = method_forecasts.drop_missing().to_any_dose_predictions().build_evaluator()
        metrics = build_metric_set({"auroc": evaluator.auroc}, evaluator)
        auroc = metrics["auroc"]
        if method == CONSTANT_DOSE_METHOD:
            auroc = make_not_estimable(CONSTANT_RISK_REASON)
            # These patients were selected for their high risk, so the overall probability would be an unfair baseline.
            missing_mask = np.isnan(method_forecasts.any_dose_probability)
            probability = np.where(missing_mask, np.nan, model_forecasts.any_dose_probability)
            method_forecasts = replace(method_forecasts, any_dose_probability=probability)
        any_dose_metrics[method] = replace(metrics, estimates={"auroc": auroc})
        above_threshold_metrics[method] = _evaluate_selected_rows(method_forecasts.select_rows(selected_mask), seed)
    max_weight = float(model_forecasts.drop_missing().weights.max(initial=1))
    return SplitDoseResult(any_dose_metrics, above_threshold_metrics, max_weight)


def _evaluate_selected_rows(forecasts: DoseForecasts, seed: int) -> MetricSet:
    estimates = compute_dose_metrics(
        forecasts.observed,
        forecasts.median,
        forecasts.any_dose_probability * forecasts.mean,
        forecasts.low,
        forecasts.high,
        observed_units=forecasts.observed_units,
        patient_ids=forecasts.patient_ids,
        seed=seed,
        draws=0,
    )
    estimates["total_ratio"] = forecasts.estimate_total_ratio(seed, draws=0)
    row_count = len(forecasts.observed)
    if forecasts.has_few_recipients:
        return MetricSet(withhold_estimates(estimates, FEW_RECIPIENTS_REASON), row_count, event_count=None)
    point_estimates = {metric: estimate.drop_interval(_SELECTED_REASON) for metric, estimate in estimates.items()}
    return MetricSet(point_estimates, row_count, forecasts.recipient_count)


def _compute_agreement(forecasts: DoseForecasts) -> DoseAgreement | None:
    recipients = forecasts.select_recipients()
    if count_patients(recipients.patient_ids) < MIN_RECIPIENTS_FOR_AGREEMENT:
        return None
    complete = forecasts.drop_missing()
    expected = complete.any_dose_probability * complete.mean
    expected_group_masks = split_risk_groups(expected, _AGREEMENT_GROUP_COUNT, complete.patient_ids)

    def compute_weighted_means(values: FloatArray) -> list[float]:
        return [float(np.average(values[mask], weights=complete.weights[mask])) for mask in expected_group_masks]

    averages = (recipients.median + recipients.observed) / 2
    differences = recipients.median - recipients.observed
    recipient_group_masks = split_risk_groups(averages, _AGREEMENT_GROUP_COUNT, recipients.patient_ids)
    return DoseAgreement(
        expected_means=compute_weighted_means(expected),
        observed_means=compute_weighted_means(complete.observed),
        average_doses=[float(averages[mask].mean()) for mask in recipient_group_masks],
        mean_differences=[float(differences[mask].mean()) for mask in recipient_group_masks],
        difference_stds=[float(differences[mask].std(ddof=1)) for mask in recipient_group_masks],
    )


def analyze_joint_task(validation: ValidationResult) -> JointTaskResult | None:
    """Evaluate need and doses together, if the study has doses and `multitask` is among its methods."""
    need_outcome = _find_need_outcome(validation.study)
    if need_outcome is None:
        return None
    losses = {}
    gates = {}
    for split in validation.splits:
        if not split.get_outcome_predictions(need_outcome).complete_mask.any():
            continue
        predictions = {
            method: get_joint_predictions(split, need_outcome, method) for method in validation.study.model.method_names
        }
        losses[split.name] = compute_joint_losses(predictions, validation.seed)
        jobs = [partial(_evaluate_gate, need, doses, validation.seed) for need, doses in predictions.values()]
        gates[split.name] = dict(zip(predictions, run_jobs(jobs), strict=True))
    return JointTaskResult(need_outcome, losses, gates)


def get_joint_predictions(split: SplitPredictions, need_outcome: str, method: str) -> JointPredictions:
    """Return the predictions of `need_outcome` and the forecasts of every product by `method`."""
    doses = {product: get_dose_forecasts(split, product, method) for product in split.cohort.doses}
    return split.get_outcome_predictions(need_outcome, method), doses


def compute_joint_losses(
    predictions: Mapping[str, JointPredictions], seed: int, draws: int | None = None
) -> dict[str, JointLossResult]:
    """Compute each method's joint loss. The first method in `predictions` is the chosen one."""
    model_need, model_doses = next(iter(predictions.values()))
    bootstrap = Bootstrap(PatientSample(len(model_need.patient_ids), model_need.patient_ids), seed, draws)
    # As elsewhere, a product is evaluated only if every row has a forecast of it.
    products = [product for product, forecasts in model_doses.items() if len(forecasts.drop_missing().observed)]

    def get_arrays(
        need: OutcomePredictions, doses: Mapping[str, DoseForecasts]
    ) -> tuple[FloatArray, FloatArray, dict[str, tuple[FloatArray, FloatArray]]]:
        return need.observed, need.risk, {name: (doses[name].observed, doses[name].median) for name in products}

    def compute_fold_loss(need: OutcomePredictions, doses: Mapping[str, DoseForecasts], fold_index: int) -> float:
        fold_doses = {product: forecasts.folds[fold_index] for product, forecasts in doses.items()}
        return compute_joint_loss(*get_arrays(need.folds[fold_index], fold_doses)).total

    method_arrays = [get_arrays(need, doses) for need, doses in predictions.values()]
    bootstrap_losses = [compute_joint_loss_replicates(*arrays, bootstrap) for arrays in method_arrays]
    losses = [compute_joint_loss(*arrays) for arrays in method_arrays]
    fold_losses = np.array(
        [
            [compute_fold_loss(need, doses, fold_index) for fold_index in range(len(need.folds))]
            for need, doses in predictions.values()
        ]
    )
    results = {}
    for index, (method, loss) in enumerate(zip(predictions, losses, strict=True)):
        total = bootstrap.compute_percentile_interval(loss.total, bootstrap_losses[index])
        total = widen_interval(total, fold_losses[index].tolist(), metric="joint_loss")
        difference = None
        if index > 0:
            difference = bootstrap.compute_percentile_interval(
                losses[0].total - loss.total, bootstrap_losses[0] - bootstrap_losses[index]
            )
            fold_differences = (fold_losses[0] - fold_losses[index]).tolist()
            difference = widen_interval(difference, fold_differences, metric="joint_loss", paired=True)
        results[method] = JointLossResult(total, loss.need, loss.doses, difference)
    return results


def _find_need_outcome(study: Study) -> str | None:
    """Return the outcome that the doses follow, or None if the joint task does not apply to `study`."""
    base_methods = {method.removesuffix(REDUCED_MODEL_SUFFIX) for method in study.model.method_names}
    if not study.doses or "multitask" not in base_methods:
        return None
    candidates = [*(dose.when for dose in study.doses.values()), "transfusion", *sorted(study.outcomes)]
    return next((name for name in candidates if name in study.outcomes), None)


def _evaluate_gate(need: OutcomePredictions, doses: Mapping[str, DoseForecasts], seed: int) -> GateResult:
    complete = need.drop_missing()
    event_mask = complete.observed == 1

    def estimate_miss_rate(rows: OutcomePredictions, _draws: int | None) -> Estimates:
        sample = PatientSample(len(event_mask), rows.patient_ids)
        below_gate_mask = rows.risk < GATE_THRESHOLD
        miss_rate = sample.estimate_proportion(below_gate_mask, event_mask, empty_reason="no patient had the outcome")
        return {"miss_rate": miss_rate}

    return GateResult(
        row_count=len(event_mask),
        event_count=int(event_mask.sum()),
        missed_count=int(((complete.risk < GATE_THRESHOLD) & event_mask).sum()),
        missed_fraction=compute_with_refit_error(estimate_miss_rate, complete, draws=None)["miss_rate"],
        dose_errors={product: _evaluate_gated_doses(need, forecasts, seed) for product, forecasts in doses.items()},
    )


def _evaluate_gated_doses(need: OutcomePredictions, forecasts: DoseForecasts, seed: int) -> EstimateSet:
    # Few transfused patients receive platelets, so passing the gate does not imply a dose of every product.
    doses_if_needed = np.minimum(forecasts.any_dose_probability / need.risk, 1) * forecasts.mean
    row_mask = ~np.isnan(forecasts.observed + doses_if_needed)
    observed = forecasts.observed[row_mask]
    gated = apply_dose_gate(need.risk, doses_if_needed)[row_mask]
    weights = forecasts.weights[row_mask]
    patient_ids = forecasts.patient_ids[row_mask]
    if not is_reportable(patient_ids[observed > 0]) or np.isnan(forecasts.any_dose_probability).any():
        estimates = dict.fromkeys(("mae", "mse", "total_ratio"), make_not_estimable(_FEW_GATED_REASON))
        return EstimateSet(estimates, len(observed))
    ratio = estimate_total_ratio(weights * observed, weights * gated, patient_ids=patient_ids, seed=seed, draws=0)
    estimates = {
        "mae": make_point_estimate(np.abs(gated - observed).mean(), _GATED_REASON),
        "mse": make_point_estimate(np.square(gated - observed).mean(), _GATED_REASON),
        "total_ratio": ratio.drop_interval(_GATED_REASON),
    }
    return EstimateSet(estimates, len(observed))
