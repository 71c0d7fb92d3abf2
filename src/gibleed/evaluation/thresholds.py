"""Statistics at a risk threshold: the confusion matrix, net benefit and the rule-out threshold.

A risk at or above the threshold t is positive. TP, FP, FN and TN are the cells of the confusion matrix, and n is their
sum.
"""

from dataclasses import dataclass, replace
from math import ceil, hypot, log, log1p
from typing import Any

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import betaincinv

from gibleed.evaluation.estimate import Estimate, Statistic, make_not_estimable
from gibleed.evaluation.inputs import (
    NO_EVENTS_REASON,
    NO_PATIENTS_REASON,
    Threshold,
    check_outcomes_and_risks,
    is_at_or_above,
)
from gibleed.evaluation.observed import ObservedOutcome
from gibleed.evaluation.sampling_error import PatientSample
from gibleed.utils.typing import BoolArray, FloatArray

CONFUSION_COUNT_NAMES = ("true_positives", "false_positives", "false_negatives", "true_negatives")
# Net benefit is a mean to which only positive patients contribute. With fewer of them, it is far from normal.
MIN_PATIENTS_FOR_INTERVAL = 10
_FEW_POSITIVES_REASON = f"fewer than {MIN_PATIENTS_FOR_INTERVAL} patients reach the threshold"
_CELLS = ("TN", "FN", "FP", "TP")
# Each proportion's numerator and denominator, and the reason that it is not estimable if the denominator is empty.
_PROPORTIONS = {
    "true_positives": (("TP",), _CELLS, NO_PATIENTS_REASON),
    "false_positives": (("FP",), _CELLS, NO_PATIENTS_REASON),
    "false_negatives": (("FN",), _CELLS, NO_PATIENTS_REASON),
    "true_negatives": (("TN",), _CELLS, NO_PATIENTS_REASON),
    "sensitivity": (("TP",), ("TP", "FN"), NO_EVENTS_REASON),
    "specificity": (("TN",), ("TN", "FP"), "no patient was free of the outcome"),
    "ppv": (("TP",), ("TP", "FP"), "no risk was at or above the threshold"),
    "npv": (("TN",), ("TN", "FN"), "no risk was below the threshold"),
    "f1": (("TP",), ("TP", "FP", "FN"), NO_EVENTS_REASON),
    "accuracy": (("TP", "TN"), _CELLS, NO_PATIENTS_REASON),
    "accuracy_always_no": (("TN", "FP"), _CELLS, NO_PATIENTS_REASON),
}
_NUMERATORS = np.array([np.isin(_CELLS, cells) for cells, _, _ in _PROPORTIONS.values()], dtype=int)
_DENOMINATORS = np.array([np.isin(_CELLS, cells) for _, cells, _ in _PROPORTIONS.values()], dtype=int)


def compute_threshold_statistics(
    outcome: ObservedOutcome, risks: FloatArray, thresholds: Threshold
) -> dict[str, Statistic]:
    """Compute the results of `compute_confusion_statistics`, and net benefit (Vickers and Elkin 2006).

    ::

        net benefit = TP / n - FP / n * t / (1 - t)

    `net_benefit` and `net_benefit_treat_all` have the interval of a mean. `risks` has shape (n_sets, n_rows), as in
    `RiskEvaluator`, and `thresholds` are broadcast to it.
    """
    positive_masks = is_at_or_above(risks, thresholds)
    benefits = np.broadcast_to(compute_positive_benefits(outcome.values, thresholds), risks.shape)
    return compute_confusion_statistics(outcome, positive_masks) | {
        "net_benefit": _estimate_net_benefit(
            outcome, benefits * positive_masks, outcome.sample.count_patients(positive_masks[0])
        ),
        "net_benefit_treat_all": _estimate_net_benefit(outcome, benefits, outcome.sample.patient_count),
    }


def compute_confusion_statistics(outcome: ObservedOutcome, positive_masks: BoolArray) -> dict[str, Statistic]:
    """Compute the confusion matrix and its proportions, from `positive_masks` of shape (n_sets, n_rows).

    ::

        sensitivity = TP / (TP + FN)            specificity = TN / (TN + FP)
        ppv = TP / (TP + FP)                    npv = TN / (TN + FN)
        accuracy = (TP + TN) / n                accuracy_always_no = (TN + FP) / n
        f1 = 2J / (1 + J), where J = TP / (TP + FP + FN)

    The proportions, J included, have Wilson's interval. A count has that of its proportion, times n.
    """
    row_count = outcome.sample.row_count
    cell_indices = 2 * positive_masks.view(np.uint8) + outcome.case_mask
    estimates = outcome.sample.estimate_proportions(cell_indices[0], _NUMERATORS, _DENOMINATORS)
    fold_counts = np.array([np.bincount(cells, minlength=len(_CELLS)) for cells in cell_indices[1:]])
    fold_counts = fold_counts.reshape(-1, len(_CELLS)).T
    with np.errstate(invalid="ignore"):
        fold_proportions = (_NUMERATORS @ fold_counts) / (_DENOMINATORS @ fold_counts)
    statistics = {}
    for (name, (*_, reason)), estimate, fold_values in zip(
        _PROPORTIONS.items(), estimates, fold_proportions, strict=True
    ):
        if estimate is None:
            statistics[name] = Statistic(make_not_estimable(reason))
        elif name in CONFUSION_COUNT_NAMES:
            count = estimate.transform(lambda proportion: round(proportion * row_count))
            statistics[name] = Statistic(count, np.rint(fold_values * row_count))
        elif name == "f1":
            statistics[name] = Statistic(
                estimate.transform(_convert_jaccard_to_f1), _convert_jaccard_to_f1(fold_values)
            )
        else:
            statistics[name] = Statistic(estimate, fold_values)
    return statistics


def _convert_jaccard_to_f1(jaccard: Any) -> Any:
    return 2 * jaccard / (1 + jaccard)


def compute_positive_benefits(observed: FloatArray, threshold: Threshold) -> FloatArray:
    """Compute each row's net benefit if it is positive: 1 with the outcome, and -t / (1 - t) without it."""
    thresholds = np.asarray(threshold)
    if not ((thresholds >= 0) & (thresholds < 1)).all():
        raise ValueError(f"`threshold` is {np.unique(thresholds)}; expected at least 0 and below 1.")
    return observed - (1 - observed) * (thresholds / (1 - thresholds))


def compute_row_benefits(observed: FloatArray, risk: FloatArray, threshold: Threshold) -> FloatArray:
    """Compute each row's net benefit: 1 for a true positive, -t / (1 - t) for a false positive, and otherwise 0."""
    return is_at_or_above(risk, threshold) * compute_positive_benefits(observed, threshold)


def _estimate_net_benefit(outcome: ObservedOutcome, benefits: FloatArray, positive_patient_count: int) -> Statistic:
    if reason := outcome.single_class_reason:
        return Statistic(make_not_estimable(reason))
    estimate = outcome.sample.estimate_mean(benefits[0])
    if positive_patient_count < MIN_PATIENTS_FOR_INTERVAL:
        estimate = estimate.drop_interval(_FEW_POSITIVES_REASON)
    return Statistic(estimate, benefits[1:].sum(axis=1) / benefits.shape[1])


def compute_net_benefit_difference(
    outcome: ObservedOutcome, risks: FloatArray, comparator_risks: FloatArray, thresholds: Threshold
) -> Statistic:
    """Compute the net benefit of `risks` minus that of `comparator_risks`, with the interval of a paired mean.

    The arrays are as in `compute_threshold_statistics`. Few events are classified differently, so half a patient is
    added in each direction (Agresti and Min 2005): for G patients, the variance is SE² + 1 / G².
    """
    if reason := outcome.single_class_reason:
        return Statistic(make_not_estimable(reason))
    sample = outcome.sample
    signs = is_at_or_above(risks, thresholds).view(np.int8) - is_at_or_above(comparator_risks, thresholds).view(np.int8)
    differences = signs * compute_positive_benefits(outcome.values, thresholds)
    means = differences.sum(axis=1) / sample.row_count
    error = sample.compute_standard_error(differences[0] - means[0]) / sample.row_count
    estimate = sample.compute_wald_interval(means[0], hypot(error, 1 / sample.patient_count))
    if sample.count_patients(signs[0] != 0) < MIN_PATIENTS_FOR_INTERVAL:
        reason = f"the two classify fewer than {MIN_PATIENTS_FOR_INTERVAL} patients differently"
        estimate = estimate.drop_interval(reason)
    return Statistic(estimate, means[1:])


@dataclass(frozen=True)
class RuleOutMetrics:
    """The result of clearing every row whose risk is below a threshold. The field names are keys of metrics.json.

    Attributes
    ----------
    events : int
        Patients with the outcome.
    missed : int
        Those among them for whom any visit with the outcome was cleared.
    bound : float
        The one-sided 95% upper bound on the miss rate.
    miss_rate : Estimate
        missed / events.
    share_cleared : Estimate
        The proportion of visits that were cleared.
    risk_if_cleared : Estimate
        The proportion of cleared visits that had the outcome.
    """

    events: int
    missed: int
    bound: float
    miss_rate: Estimate
    share_cleared: Estimate
    risk_if_cleared: Estimate

    def drop_intervals(self, reason: str) -> "RuleOutMetrics":
        """Return the same metrics without confidence intervals, for `reason`."""
        return replace(
            self,
            miss_rate=self.miss_rate.drop_interval(reason),
            share_cleared=self.share_cleared.drop_interval(reason),
            risk_if_cleared=self.risk_if_cleared.drop_interval(reason),
        )


@dataclass(frozen=True)
class RuleOutSearch:
    """The result of `find_rule_out_threshold`. The field names are keys of metrics.json.

    Attributes
    ----------
    tolerance : float
        The maximum acceptable miss rate.
    events, events_needed : int
        Patients with the outcome, and the minimum number that can demonstrate `tolerance`.
    bound : float
        The upper bound on the miss rate at `threshold` or, if there is no threshold, with no patient missed.
    threshold : float or None
        The rule-out threshold.
    clearance : RuleOutMetrics or None
        The metrics at `threshold`.
    reason : str or None
        Why there is no threshold.
    """

    tolerance: float
    events: int
    events_needed: int
    bound: float
    threshold: float | None = None
    clearance: RuleOutMetrics | None = None
    reason: str | None = None


def find_rule_out_threshold(
    observed: ArrayLike, risk: ArrayLike, *, tolerance: float = 0.01, patient_ids: ArrayLike | None = None
) -> RuleOutSearch:
    """Find the highest threshold at which `compute_miss_rate_bound` is at most `tolerance`.

    The risks must be out of fold. The threshold is an order statistic of the events' risks, so the bound holds although
    the threshold is chosen on the same data (Wilks 1941). It needs at least log(0.05) / log(1 - tolerance) events.
    """
    if not 0 < tolerance < 1:
        raise ValueError(f"`tolerance` is {tolerance}; expected above 0 and below 1.")
    outcomes, risks = check_outcomes_and_risks(observed, risk)
    event_risks = _get_lowest_event_risks(outcomes, risks, patient_ids)
    event_count = len(event_risks)
    min_event_count = ceil(log(0.05) / log1p(-tolerance))
    min_bound = float(compute_miss_rate_bound(0, event_count))
    search = RuleOutSearch(tolerance, event_count, min_event_count, min_bound)
    if min_bound > tolerance:
        reason = (
            f"it takes {min_event_count:,} patients with the outcome to show a miss rate of at most "
            f"{100 * tolerance:g}%; with {event_count:,}, even missing none shows only that it is at most "
            f"{100 * min_bound:.3g}%"
        )
        return replace(search, reason=reason)
    max_missed_count = np.count_nonzero(compute_miss_rate_bound(np.arange(event_count), event_count) <= tolerance) - 1
    threshold = float(event_risks[max_missed_count])
    if is_at_or_above(risks, threshold).all():
        return replace(search, reason="no threshold within the tolerance clears any patient")
    metrics = compute_rule_out_metrics(outcomes, risks, threshold=threshold, patient_ids=patient_ids)
    return replace(search, bound=metrics.bound, threshold=threshold, clearance=metrics)


def compute_rule_out_metrics(
    observed: ArrayLike, risk: ArrayLike, *, threshold: float, patient_ids: ArrayLike | None = None
) -> RuleOutMetrics:
    """Compute the miss rate and the proportion cleared. A risk equal to `threshold` is not cleared."""
    outcomes, risks = check_outcomes_and_risks(observed, risk)
    sample = PatientSample(len(risks), patient_ids)
    cleared_mask = ~is_at_or_above(risks, threshold)
    missed_mask = ~is_at_or_above(_get_lowest_event_risks(outcomes, risks, patient_ids), threshold)
    event_count = len(missed_mask)
    return RuleOutMetrics(
        events=event_count,
        missed=int(missed_mask.sum()),
        bound=float(compute_miss_rate_bound(missed_mask.sum(), event_count)),
        miss_rate=PatientSample(event_count).estimate_proportion(missed_mask, empty_reason=NO_EVENTS_REASON),
        share_cleared=sample.estimate_proportion(cleared_mask),
        risk_if_cleared=sample.estimate_proportion(outcomes == 1, cleared_mask, empty_reason="no patient was cleared"),
    )


def compute_miss_rate_bound(missed_count: ArrayLike, event_count: int) -> FloatArray:
    """Compute the one-sided 95% exact upper bound on the miss rate (Clopper and Pearson 1934).

    For k missed of n events, it is the 95th percentile of Beta(k + 1, n - k), or 1 if k = n.
    """
    missed_counts = np.asarray(missed_count)
    bounds = betaincinv(missed_counts + 1, np.maximum(event_count - missed_counts, 1), 0.95)
    return np.where(missed_counts < event_count, bounds, 1.0)


def _get_lowest_event_risks(observed: FloatArray, risk: FloatArray, patient_ids: ArrayLike | None) -> FloatArray:
    """Return each patient's lowest risk at an event, in ascending order. An exact bound needs independent events."""
    event_indices = np.flatnonzero(observed)
    event_indices = event_indices[np.argsort(risk[event_indices], kind="stable")]
    if patient_ids is not None:
        first_indices = np.unique(np.asarray(patient_ids)[event_indices], return_index=True)[1]
        event_indices = event_indices[np.sort(first_indices)]
    return risk[event_indices]
