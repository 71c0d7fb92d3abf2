"""Discrimination: the areas under the ROC curve (AUROC) and the precision-recall curve (AUPRC).

A case is a row with the outcome, and a control is a row without it.
"""

from functools import cached_property
from math import sqrt

import numpy as np
from numpy.typing import NDArray
from scipy.special import expit, logit

from gibleed.evaluation.bootstrap import Bootstrap
from gibleed.evaluation.estimate import Estimate
from gibleed.evaluation.observed import ObservedOutcome
from gibleed.utils.typing import FloatArray, IntArray

SEPARATION_REASON = "the risks separate the outcomes completely"


class RiskRanking:
    """The risks of cases and of controls, each sorted once. `risk` may be any score.

    `outcome` must contain both classes.
    """

    def __init__(self, outcome: ObservedOutcome, risk: FloatArray) -> None:
        self._outcome = outcome
        self._risk = risk
        self._case_risks = np.sort(risk.take(outcome.case_indices))
        self._control_risks = np.sort(risk.take(outcome.control_indices))
        self._controls_below = self._control_risks.searchsorted(self._case_risks, "left")

    @cached_property
    def auroc(self) -> float:
        """P(risk of a case > risk of a control) + P(equal risks) / 2."""
        pair_count = len(self._case_risks) * len(self._control_risks)
        return int(self._controls_below.sum() + self._controls_at_or_below.sum()) / (2 * pair_count)

    @cached_property
    def auprc(self) -> float:
        """The average precision: the mean over cases of TP / (TP + FP), with the threshold at that case's risk."""
        true_positives = len(self._case_risks) - self._case_risks.searchsorted(self._case_risks, "left")
        false_positives = len(self._control_risks) - self._controls_below
        return float((true_positives / (true_positives + false_positives)).sum()) / len(true_positives)

    @cached_property
    def auroc_influence(self) -> FloatArray:
        """Each row's influence on the AUROC: (placement - AUROC) / (number of rows in the row's class).

        A row's placement is the fraction of its case-control pairs in which the case has the higher risk, with ties
        counting half.
        """
        case_count = len(self._case_risks)
        control_count = len(self._control_risks)
        case_placements = (self._controls_below + self._controls_at_or_below) / (2 * control_count)
        cases_below = self._count_cases_before(self._controls_at_or_below)
        control_placements = 1 - (cases_below + self._count_cases_before(self._controls_below)) / (2 * case_count)
        case_indices, control_indices = self._sorted_indices
        influence = np.empty(len(self._risk))
        influence[case_indices] = (case_placements - self.auroc) / case_count
        influence[control_indices] = (control_placements - self.auroc) / control_count
        return influence

    def compute_auprc_replicates(self, bootstrap: Bootstrap) -> FloatArray:
        """Compute the AUPRC in each draw of `bootstrap`. It is NaN in a draw without a case."""
        thresholds, case_levels = np.unique(self._case_risks, return_inverse=True)
        level_count = len(thresholds)
        # A row's level is the first threshold, in descending order, that it reaches. One more level holds the rest.
        case_indices, control_indices = self._sorted_indices
        group_indices = np.empty(len(self._risk), dtype=np.int64)
        group_indices[case_indices] = level_count - 1 - case_levels
        group_indices[control_indices] = 2 * level_count - thresholds.searchsorted(self._control_risks, "right")
        replicates = []
        for counts in bootstrap.iterate_group_counts(group_indices, 2 * level_count + 1):
            case_counts = counts[:level_count]
            true_positives = _accumulate_rows(case_counts.copy())
            positives = true_positives + _accumulate_rows(counts[level_count:-1])
            precisions = true_positives / np.maximum(positives, 1, out=positives)
            precisions *= case_counts
            with np.errstate(invalid="ignore"):
                replicates.append(precisions.sum(axis=0, dtype=float) / true_positives[-1])
        return np.concatenate(replicates)

    @cached_property
    def _controls_at_or_below(self) -> IntArray:
        return self._control_risks.searchsorted(self._case_risks, "right")

    @cached_property
    def _sorted_indices(self) -> tuple[IntArray, ...]:
        """The rows of the cases, and of the controls, in ascending order of risk."""
        class_indices = (self._outcome.case_indices, self._outcome.control_indices)
        return tuple(indices[self._risk.take(indices).argsort()] for indices in class_indices)

    def _count_cases_before(self, insertion_indices: IntArray) -> IntArray:
        """Count the cases before each sorted control, if each case is inserted at its index among the controls."""
        return np.bincount(insertion_indices, minlength=len(self._control_risks) + 1)[:-1].cumsum()


def _accumulate_rows(values: NDArray[np.float32]) -> NDArray[np.float32]:
    """Compute `np.cumsum(values, axis=0)` in place, by adding whole rows pairwise, which is several times faster."""
    if len(values) > 1:
        values[1::2] += values[:-1:2]
        _accumulate_rows(values[1::2])
        values[2::2] += values[1:-1:2]
    return values


def estimate_auroc(outcome: ObservedOutcome, ranking: RiskRanking) -> Estimate:
    """Estimate the AUROC, with DeLong's interval on the logit scale.

    ::

        limits = expit(logit(AUROC) ± critical value * SE / (AUROC * (1 - AUROC)))

    An AUROC of 1 has no sample variance. Its lower limit is the exact bound 0.025^(1/m) for m independent pairs, where
    m is the number of patients in the rarer class.
    """
    logit_result = compute_logit_auroc(outcome, ranking)
    if isinstance(logit_result, str):
        bound = 0.025 ** (1 / min(outcome.case_patient_count, outcome.control_patient_count))
        return Estimate.from_limits(1, bound, 1) if ranking.auroc == 1 else Estimate.from_limits(0, 0, 1 - bound)
    logit_auroc, standard_error = logit_result
    margin = outcome.sample.critical_value * standard_error
    return Estimate.from_limits(ranking.auroc, expit(logit_auroc - margin), expit(logit_auroc + margin))


def compute_logit_auroc(outcome: ObservedOutcome, ranking: RiskRanking) -> tuple[float, float] | str:
    """Return logit(AUROC) and its standard error SE / (AUROC * (1 - AUROC)), or the reason that there are none."""
    auroc = ranking.auroc
    if auroc in (0, 1):
        return SEPARATION_REASON
    return float(logit(auroc)), compute_delong_error(outcome, ranking.auroc_influence) / (auroc * (1 - auroc))


def compute_delong_error(outcome: ObservedOutcome, influence: FloatArray) -> float:
    """Compute the standard error of an AUROC, or of a difference of two, from each row's `influence`.

    Of G patients, m have a case row and n have a control row. With U and V a patient's sums of influence over case
    rows and over control rows (DeLong 1988; Obuchowski 1997 for repeated visits)::

        SE² = m / (m - 1) * sum(U²) + n / (n - 1) * sum(V²) + 2G / (G - 1) * sum(UV)
    """
    sample = outcome.sample
    case_count = outcome.case_patient_count
    control_count = outcome.control_patient_count
    case_influence = influence * outcome.values
    case_sums = sample.sum_by_patient(case_influence)
    control_sums = sample.sum_by_patient(influence - case_influence)
    variance = (
        case_count / (case_count - 1) * (case_sums @ case_sums)
        + control_count / (control_count - 1) * (control_sums @ control_sums)
        + 2 * sample.patient_count / (sample.patient_count - 1) * (case_sums @ control_sums)
    )
    return sqrt(max(float(variance), 0))


def compute_auprc_interval(
    outcome: ObservedOutcome, auprc: float, replicates: FloatArray, bootstrap: Bootstrap
) -> Estimate:
    """Compute the percentile interval of `auprc` from its `replicates` in `bootstrap`.

    Average precision is biased upward in small samples, and the replicates carry that bias a second time, so the lower
    limit is reduced by 2 * max(mean(replicates) - auprc, 0). If `auprc` is 1, so is every replicate, and the lower
    limit is the exact bound 0.025^(1/m) for m patients with the outcome.
    """
    if auprc == 1:
        return Estimate.from_limits(1, 0.025 ** (1 / outcome.case_patient_count), 1)
    interval = bootstrap.compute_percentile_interval(auprc, replicates)
    if interval.low is None or interval.high is None:
        return interval
    bias = max(np.nanmean(replicates) - auprc, 0)
    return Estimate.from_limits(auprc, max(interval.low - 2 * bias, 0), interval.high)
