"""Widening cross-validated intervals so that they cover the performance of the saved model.

An interval that takes out-of-fold predictions as fixed allows only for the sampling of the patients scored. It misses
two things: the fold models differ from each other and from the saved model, and each was trained on fewer patients.
Both are estimated by computing the statistic again for each fold model on all of the patients. The weights below were
chosen by simulation; benchmarks/interval_coverage.py measures them on other cohorts.
"""

from collections.abc import Mapping, Sequence
from math import hypot, inf, isfinite, sqrt
from typing import NamedTuple

from gibleed.evaluation.estimate import Estimate, Statistic
from gibleed.evaluation.sampling_error import Z_95
from gibleed.evaluation.thresholds import CONFUSION_COUNT_NAMES


class WideningWeights(NamedTuple):
    """The two weights of `widen_interval` for one metric."""

    # The fraction of the jackknife variance over fold models that is added. Most of that variance is already in the
    # interval, because the estimate and the saved model move together.
    variance: float
    # The fraction of the fold models' optimism by which one end moves, with five or more folds.
    optimism: float


_PROPORTIONS = {"sensitivity", "specificity", "ppv", "npv", "f1", "accuracy", "coverage", "miss_rate"}
DEFAULT_WEIGHTS = WideningWeights(0.15, 0.25)
WEIGHTS = {
    # Pooling folds whose risks differ in level lowers these, beyond the loss from training on fewer patients.
    **dict.fromkeys(("auroc", "auprc"), WideningWeights(0.15, 0.375)),
    **dict.fromkeys(("brier", "log_loss", "joint_loss"), WideningWeights(0.3, 0.375)),
    **dict.fromkeys(("mae", "total_ratio_all"), WideningWeights(0.3, 0.25)),
    **dict.fromkeys(
        (*_PROPORTIONS, *CONFUSION_COUNT_NAMES, "net_benefit", "ici", "event_rate"), WideningWeights(0.15, 0.125)
    ),
    **dict.fromkeys(("bland_altman_bias", "total_ratio"), WideningWeights(0.15, 0.125)),
    # These follow the proportion of patients above the threshold, which differs most between models.
    **dict.fromkeys(("sensitivity", "specificity", "miss_rate"), WideningWeights(0.25, 0.125)),
    # A prediction interval moves in whole units, so the saved model's coverage can be a step from every fold's.
    "coverage": WideningWeights(0.6, 0),
}
# These differences come from a few patients whom the two methods treat differently, and vary widely between folds.
PAIRED_WEIGHTS = WEIGHTS | {"net_benefit": WideningWeights(0.05, 0.125), "mae": WideningWeights(0.15, 0.25)}
_BETWEEN_0_AND_1 = {*_PROPORTIONS, "auroc", "auprc", "brier", "ici", "event_rate"}
_NON_NEGATIVE = {
    *CONFUSION_COUNT_NAMES,
    "log_loss",
    "joint_loss",
    "observed_expected",
    "mae",
    "width",
    "total_ratio",
    "total_ratio_all",
}


def widen_statistics(statistics: Mapping[str, Statistic], *, paired: bool = False) -> dict[str, Estimate]:
    """Apply `widen_interval` to each of `statistics`, by the metric's name."""
    return {
        name: widen_interval(estimate, fold_values.tolist(), metric=name, paired=paired)
        for name, (estimate, fold_values) in statistics.items()
    }


def widen_intervals(
    estimates: Mapping[str, Estimate], fold_estimates: Sequence[Mapping[str, Estimate]], *, paired: bool = False
) -> dict[str, Estimate]:
    """Apply `widen_interval` to each of `estimates`, with the values of the same name in `fold_estimates`."""
    return {
        name: widen_interval(estimate, [fold[name].estimate for fold in fold_estimates], metric=name, paired=paired)
        for name, estimate in estimates.items()
    }


def widen_interval(
    estimate: Estimate, fold_values: Sequence[float | None], *, metric: str, paired: bool = False
) -> Estimate:
    """Add the error of refitting to the interval of a cross-validated estimate.

    Each half of the interval grows, in quadrature, by a fraction of the jackknife variance of `fold_values`. One end
    then moves toward their mean by a fraction of the distance to it, which is the optimism on training patients.
    For the estimate T, K folds, and the metric's weights a (variance) and b (optimism)::

        margin = 1.96 * sqrt(a * (K - 1) * variance(fold_values))
        shift = b * max(1, 4 / (K - 1)) * (mean(fold_values) - T)
        low = T - sqrt((T - low)² + margin²) + min(shift, 0)
        high = T + sqrt((high - T)² + margin²) + max(shift, 0)

    Parameters
    ----------
    estimate : Estimate
        The statistic of the pooled out-of-fold predictions, with an interval that takes them as fixed.
    fold_values : sequence of float or None
        The statistic of each fold model on all of the patients; None or not finite where it is undefined. If empty,
        `estimate` is of one fixed model and is returned unchanged.
    metric : str
        The statistic's key in metrics.json.
    paired : bool, default=False
        Whether this is a difference between two methods, which has no natural bounds.
    """
    if not fold_values or estimate.estimate is None or estimate.low is None or estimate.high is None:
        return estimate
    values = [value for value in fold_values if value is not None and isfinite(value)]
    if len(values) < len(fold_values):
        return estimate.drop_interval("the statistic is undefined for at least one fold's model")
    metric = metric.removesuffix("_at_half")
    fold_count = len(fold_values)
    center = estimate.estimate
    mean = sum(values) / fold_count
    variance = sum([(value - mean) ** 2 for value in values]) / fold_count
    weights = (PAIRED_WEIGHTS if paired else WEIGHTS).get(metric, DEFAULT_WEIGHTS)
    margin = Z_95 * sqrt(weights.variance * (fold_count - 1) * variance)
    # With fewer folds, each model lacks more of the patients.
    shift = weights.optimism * max(1, 4 / (fold_count - 1)) * (mean - center)
    low = center - hypot(center - estimate.low, margin) + min(shift, 0)
    high = center + hypot(estimate.high - center, margin) + max(shift, 0)
    if not paired and (metric in _BETWEEN_0_AND_1 or metric in _NON_NEGATIVE):
        low = max(low, 0)
        high = min(high, 1 if metric in _BETWEEN_0_AND_1 else inf)
    return (
        Estimate.from_limits(center, round(low), round(high))
        if metric in CONFUSION_COUNT_NAMES
        else Estimate.from_limits(center, low, high)
    )
