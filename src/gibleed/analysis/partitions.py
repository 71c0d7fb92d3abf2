"""Metrics of the groups that make up a split, with complementary suppression of their event counts."""

from collections.abc import Sequence

import numpy as np

from gibleed.analysis.metrics import MetricSet, evaluate_group, withhold_estimates
from gibleed.disclosure import count_patients, is_small_count
from gibleed.evaluation.outcomes import RiskEvaluator

_COMPLEMENT_REASON = "withheld, since subtraction would otherwise give the events of a smaller group"
# The metrics that complementary suppression retains, since subgroups are compared by them.
_COMPLEMENT_METRICS = ("auroc", "calibration_intercept", "calibration_slope")


def evaluate_partition(groups: Sequence[RiskEvaluator]) -> list[MetricSet]:
    """Evaluate `groups`, which divide rows whose total number of events is reported.

    Subtraction gives the events of all withheld groups together. While that would describe too few patients, the
    events of a further group are withheld. Every table takes groups in one order, so that none undoes another's choice.
    """
    results = [evaluate_group(group) for group in groups]
    withheld_groups = [group for group, metrics in zip(groups, results, strict=True) if metrics.event_count is None]
    candidate_indices = [index for index, metrics in enumerate(results) if metrics.event_count is not None]
    for index in sorted(candidate_indices, key=lambda index: _count_minority_class(groups[index])):
        if not _has_small_class(withheld_groups):
            break
        withheld_groups.append(groups[index])
        metrics = results[index]
        estimates = withhold_estimates(metrics, _COMPLEMENT_REASON)
        estimates |= {name: metrics[name] for name in _COMPLEMENT_METRICS if metrics[name].estimate is not None}
        results[index] = MetricSet(estimates, metrics.row_count, event_count=None)
    return results


def _count_minority_class(group: RiskEvaluator) -> int:
    """Count the patients with the outcome, or those without it if they are fewer."""
    return min(group.outcome.case_patient_count, group.outcome.control_patient_count)


def _has_small_class(groups: Sequence[RiskEvaluator]) -> bool:
    """Return whether `groups` together have too few patients with the outcome, or without it, to describe."""
    outcomes = [group.outcome for group in groups]
    return bool(outcomes) and any(
        is_small_count(
            count_patients(
                np.concatenate([outcome.sample.patient_ids[outcome.values == value] for outcome in outcomes])
            )
        )
        for value in (0, 1)
    )
