"""Differences in discrimination and calibration between two groups of rows, and Holm's adjustment of their P values."""

from collections.abc import Sequence

import numpy as np
from scipy.special import ndtr

from gibleed.evaluation.estimate import Estimate, Statistic, make_not_estimable
from gibleed.evaluation.outcomes import RiskEvaluator
from gibleed.evaluation.sampling_error import Z_95

GROUP_METRICS = ("auroc", "calibration_intercept", "calibration_slope")


def get_group_statistic(group: RiskEvaluator, metric: str) -> Statistic:
    """Return one of GROUP_METRICS."""
    return group.auroc if metric == "auroc" else group.calibration_metrics[metric]


def compute_group_differences(group: RiskEvaluator, reference: RiskEvaluator) -> dict[str, Statistic]:
    """Estimate each of GROUP_METRICS in `group` minus its value in `reference`.

    The interval combines the two groups' own by the method of variance estimates recovery, so it keeps the skew of an
    AUROC near 1. For estimates a and b with limits (a₋, a₊) and (b₋, b₊)::

        low = a - b - sqrt((a - a₋)² + (b₊ - b)² - 2r(a - a₋)(b₊ - b))
        high = a - b + sqrt((a₊ - a)² + (b - b₋)² - 2r(a₊ - a)(b - b₋))

    The correlation r is that of the patients' influences. It is 0 unless a patient has rows in both groups.

    Parameters
    ----------
    group, reference : RiskEvaluator
        Two sets of different rows, with patient identifiers.

    Returns
    -------
    dict of {str: Statistic}
        By metric. A difference is not estimable if either group's metric has no interval.
    """
    group_indices, reference_indices = group.outcome.sample.find_shared_patients(reference.outcome.sample)

    def estimate_difference(metric: str) -> Statistic:
        first, fold_values = get_group_statistic(group, metric)
        second, reference_fold_values = get_group_statistic(reference, metric)
        if first.estimate is None or first.low is None or first.high is None:
            return Statistic(make_not_estimable(str(first.reason)))
        if second.estimate is None or second.low is None or second.high is None:
            return Statistic(make_not_estimable(f"in the reference group, {second.reason}"))
        correlation = 0.0
        if len(group_indices):
            influence = group.outcome.sample.sum_by_patient(group.get_influence(metric))
            reference_influence = reference.outcome.sample.sum_by_patient(reference.get_influence(metric))
            if scale := np.linalg.norm(influence) * np.linalg.norm(reference_influence):
                correlation = float(influence[group_indices] @ reference_influence[reference_indices] / scale)

        def combine_margins(margin: float, other_margin: float) -> float:
            return float(np.sqrt(max(margin**2 + other_margin**2 - 2 * correlation * margin * other_margin, 0)))

        difference = first.estimate - second.estimate
        estimate = Estimate.from_limits(
            difference,
            difference - combine_margins(first.estimate - first.low, second.high - second.estimate),
            difference + combine_margins(first.high - first.estimate, second.estimate - second.low),
        )
        return Statistic(estimate, fold_values - reference_fold_values)

    return {metric: estimate_difference(metric) for metric in GROUP_METRICS}


def compute_p_value(difference: Estimate) -> float | None:
    """Return the two-sided P value for no difference, or None if `difference` has no interval.

    The standard error is recovered from the half of the interval that faces 0, so P is below 0.05 exactly if the
    interval excludes 0.
    """
    if difference.estimate is None or difference.low is None or difference.high is None:
        return None
    margin = difference.estimate - difference.low if difference.estimate > 0 else difference.high - difference.estimate
    return float(2 * ndtr(-Z_95 * abs(difference.estimate) / margin)) if margin > 0 else None


def adjust_p_values(p_values: Sequence[float]) -> list[float]:
    """Adjust `p_values` by Holm's step-down method, which controls the family-wise error rate under any dependence."""
    sorted_indices = np.argsort(p_values, kind="stable")
    adjusted = np.empty(len(p_values))
    multiplied = np.asarray(p_values)[sorted_indices] * np.arange(len(p_values), 0, -1)
    adjusted[sorted_indices] = np.minimum(np.maximum.accumulate(multiplied), 1)
    return adjusted.tolist()
