"""Random-effects meta-analysis of performance across sites (Debray, BMJ 2017;356:i6460)."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike
from scipy.special import chdtrc, expit, logit, ndtr, ndtri, stdtrit

from gibleed.evaluation.calibration_slope import CalibrationFitter, ValueAndError
from gibleed.evaluation.discrimination import RiskRanking, compute_logit_auroc
from gibleed.evaluation.estimate import Estimate, make_not_estimable
from gibleed.evaluation.inputs import check_outcomes_and_risks
from gibleed.evaluation.observed import ObservedOutcome
from gibleed.utils.bisection import bisect_interval
from gibleed.utils.typing import FloatArray

MIN_SITES_FOR_PREDICTION = 5


class _PoolingScale(NamedTuple):
    """How to transform a metric to the scale on which it is pooled, and back."""

    transform: Callable[[FloatArray], FloatArray]
    inverse: Callable[[float], float]


_POOLING_SCALES = {
    "auroc": _PoolingScale(logit, expit),
    "observed_expected": _PoolingScale(np.log, np.exp),
    "calibration_slope": _PoolingScale(np.asarray, float),
}


@dataclass(frozen=True)
class PooledEstimate:
    """The random-effects summary of one metric. The field names are keys of metrics.json.

    Attributes
    ----------
    summary : Estimate
        The mean over sites, with its 95% confidence interval.
    new_site : Estimate
        The same mean, with the 95% prediction interval for a new site.
    sites : int
        Number of sites pooled.
    tau2, i2 : float or None
        The between-site variance τ², on the scale of pooling, and I².
    left_out : mapping of {str: str}
        The sites at which the metric is not estimable, and the reasons.
    """

    summary: Estimate
    new_site: Estimate
    sites: int
    tau2: float | None = None
    i2: float | None = None
    left_out: Mapping[str, str] = field(default_factory=dict)


def pool_sites(
    observed: ArrayLike, risk: ArrayLike, site: ArrayLike, *, patient_ids: ArrayLike | None = None
) -> dict[str, PooledEstimate]:
    """Pool `auroc`, `observed_expected` and `calibration_slope` over the sites that `site` assigns to the rows.

    They are pooled on the scales of `compute_site_effects`, and returned on their usual scales.
    """
    outcomes, risks = check_outcomes_and_risks(observed, risk)
    site_names, site_indices = np.unique(np.asarray(site), return_inverse=True)
    effects_by_site = {}
    for index, site_name in enumerate(site_names):
        site_mask = site_indices == index
        site_patient_ids = None if patient_ids is None else np.asarray(patient_ids)[site_mask]
        effects_by_site[str(site_name)] = compute_site_effects(
            outcomes[site_mask], risks[site_mask], patient_ids=site_patient_ids
        )
    return {
        metric: _pool_effects(scale, {name: effects[metric] for name, effects in effects_by_site.items()})
        for metric, scale in _POOLING_SCALES.items()
    }


def pool_estimates(metric: str, estimates: Mapping[str, Estimate]) -> PooledEstimate:
    """Pool sites' `estimates` of one of the metrics of `pool_sites`, with standard errors from their 95% intervals."""
    scale = _POOLING_SCALES[metric]
    effects: dict[str, ValueAndError] = {}
    for site, estimate in estimates.items():
        with np.errstate(all="ignore"):
            value, low, high = scale.transform(np.array([estimate.estimate, estimate.low, estimate.high], dtype=float))
        if np.isfinite([value, low, high]).all() and low < high:
            effects[site] = (value, (high - low) / (2 * ndtri(0.975)))
        else:
            effects[site] = estimate.reason or "its interval gives no standard error"
    return _pool_effects(scale, effects)


def _pool_effects(scale: _PoolingScale, effects: Mapping[str, ValueAndError]) -> PooledEstimate:
    estimable_effects = [effect for effect in effects.values() if not isinstance(effect, str)]
    pooled = fit_random_effects(*np.array(estimable_effects).reshape(-1, 2).T)
    with np.errstate(over="ignore"):
        return replace(
            pooled,
            summary=pooled.summary.transform(scale.inverse),
            new_site=pooled.new_site.transform(scale.inverse),
            left_out={name: effect for name, effect in effects.items() if isinstance(effect, str)},
        )


def compute_site_effects(
    observed: ArrayLike, risk: ArrayLike, *, patient_ids: ArrayLike | None = None
) -> dict[str, ValueAndError]:
    """Compute one site's logit(AUROC), log(observed / expected) and calibration slope, with standard errors."""
    outcomes, risks = check_outcomes_and_risks(observed, risk)
    outcome = ObservedOutcome(outcomes, patient_ids)
    fitter = CalibrationFitter(outcome, risks[None])
    effects = {
        "auroc": outcome.get_unrankable_reason(risks) or compute_logit_auroc(outcome, RiskRanking(outcome, risks)),
        "observed_expected": fitter.fit_log_observed_expected().first_result,
        "calibration_slope": fitter.fit_slope().first_result,
    }
    for metric, effect in effects.items():
        is_valid = isinstance(effect, str) or effect[1] > 1e-9
        effects[metric] = effect if is_valid else "too few patients for a standard error"
    return effects


def fit_random_effects(values: ArrayLike, standard_errors: ArrayLike) -> PooledEstimate:
    """Pool k site `values`, with τ² by REML and Hartung and Knapp's (2001) variance v.

    ::

        w = 1 / (SE² + τ²)
        mean = sum(w * value) / sum(w)
        v = sum(w * (value - mean)²) / ((k - 1) * sum(w))
        limits = mean ± t * sqrt(v), for t on k - 1 degrees of freedom
        I² = τ² / (τ² + typical within-site variance)

    This is metafor's rma(method = "REML", test = "knha"), except that the interval is never narrower than the normal
    one, mean ± 1.96 / sqrt(sum(w)). Sites that agree by chance would otherwise claim more precision than their
    patients give.
    """
    effects = np.asarray(values, dtype=float)
    variances = np.square(np.asarray(standard_errors, dtype=float))
    site_count = len(effects)
    new_site = make_not_estimable(f"it takes {MIN_SITES_FOR_PREDICTION} sites with an estimate, not {site_count}")
    if site_count < 2:
        return PooledEstimate(make_not_estimable("fewer than two sites have an estimate"), new_site, site_count)
    tau2 = _estimate_tau2(effects, variances)
    weights = 1 / (variances + tau2)
    mean = float(np.average(effects, weights=weights))
    dispersion = weights @ np.square(effects - mean) / (site_count - 1)
    margin = max(stdtrit(site_count - 1, 0.975) * np.sqrt(dispersion), ndtri(0.975)) / np.sqrt(weights.sum())
    if site_count >= MIN_SITES_FOR_PREDICTION:
        new_site = Estimate.from_limits(mean, *_compute_prediction_limits(effects, variances))
    precisions = 1 / variances
    typical_variance = (site_count - 1) * precisions.sum() / (precisions.sum() ** 2 - precisions @ precisions)
    summary = Estimate.from_limits(mean, mean - margin, mean + margin)
    return PooledEstimate(summary, new_site, site_count, tau2, float(tau2 / (tau2 + typical_variance)))


def _compute_prediction_limits(effects: FloatArray, variances: FloatArray) -> tuple[float, float]:
    """Return the 95% limits for a new site, averaged over the confidence distribution of τ².

    That distribution follows from Cochran's generalised Q(τ²) being chi-square. The usual mean ± t sqrt(v + τ²) takes
    the estimate of τ² as exact, and covers about 87% when it is often 0.
    """
    grid = np.append(0, np.geomspace(1e-4 * variances.min(), 1e3 * (np.ptp(effects) ** 2 + variances.max()), 400))
    weights = 1 / (variances + grid[:, None])
    means = weights @ effects / weights.sum(axis=1)
    q_statistics = (weights * np.square(effects - means[:, None])).sum(axis=1)
    probabilities = np.diff(chdtrc(len(effects) - 1, q_statistics), prepend=0)
    deviations = np.sqrt(grid + 1 / weights.sum(axis=1))

    def find_quantile(level: float) -> float:
        def is_below(limit: float) -> bool:
            return bool(probabilities @ ndtr((limit - means) / deviations) < level * probabilities.sum())

        return bisect_interval(is_below, effects.min() - 3 * deviations[-1], effects.max() + 3 * deviations[-1])

    return find_quantile(0.025), find_quantile(0.975)


def _estimate_tau2(effects: FloatArray, variances: FloatArray) -> float:
    """Estimate τ² by REML. The likelihood can have several maxima, so search a grid, then bisect its gradient."""

    def is_increasing(tau2: float) -> bool:
        weights = 1 / (variances + tau2)
        total_weight = weights.sum()
        weighted_residuals = weights * (effects - weights @ effects / total_weight)
        return bool(weighted_residuals @ weighted_residuals - total_weight + weights @ weights / total_weight > 0)

    grid = np.append(0, np.geomspace(1e-4 * variances.min(), 4 * (np.ptp(effects) ** 2 + variances.max()), 100))
    weights = 1 / (variances + grid[:, None])
    total_weights = weights.sum(axis=1)
    squared_residuals = np.square(effects - (weights @ effects / total_weights)[:, None])
    best_index = int(np.argmax((np.log(weights) - weights * squared_residuals).sum(axis=1) - np.log(total_weights)))
    return bisect_interval(is_increasing, grid[max(best_index - 1, 0)], grid[min(best_index + 1, len(grid) - 1)])
