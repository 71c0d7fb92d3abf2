"""Metrics of dose forecasts, and the Shanxi paper's joint loss of need and dose."""

from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
from numpy.typing import ArrayLike

from gibleed.disclosure import MIN_GROUP_PATIENTS, SMALL_GROUP_REASON
from gibleed.evaluation.bootstrap import NO_DRAWS_REASON, Bootstrap
from gibleed.evaluation.estimate import Estimate, make_not_estimable, make_point_estimate
from gibleed.evaluation.inputs import NO_PATIENTS_REASON
from gibleed.evaluation.sampling_error import PatientSample
from gibleed.utils.typing import BoolArray, FloatArray

# Doses have a long tail. With fewer recipients, even the bootstrap-t interval of a mean covers too rarely.
MIN_RECIPIENTS_FOR_INTERVAL = 50
LONG_TAIL_REASON = "it depends on rare, very large doses, which a sample often lacks, so no interval covers 95%"
FEW_RECIPIENTS_REASON = f"fewer than {MIN_GROUP_PATIENTS} patients were given any"
_MODEL_DEPENDENT_REASON = "it varies with the fitted model, and hardly with the patients who are scored"
_NO_INTERVAL_REASON = "no forecast has an interval"
_POINT_METRIC_NAMES = (
    "mae",
    "mse",
    "rmse",
    "r2",
    "bland_altman_bias",
    "bland_altman_lower",
    "bland_altman_upper",
    "total_ratio",
)
_INTERVAL_METRIC_NAMES = ("width", "interval_score")

# The weights of the joint loss, and the risk of transfusion below which the paper predicts a dose of 0.
NEED_WEIGHT = 2.0
DOSE_WEIGHTS = {"red_cells": 1.0, "plasma": 1.0, "platelets": 0.5, "cryoprecipitate": 0.5}
GATE_THRESHOLD = 0.5


def compute_dose_metrics(
    observed: ArrayLike,
    median: ArrayLike,
    mean: ArrayLike,
    low: ArrayLike,
    high: ArrayLike,
    *,
    observed_units: FloatArray | None = None,
    patient_ids: ArrayLike | None = None,
    seed: int,
    draws: int | None = None,
) -> dict[str, Estimate]:
    """Evaluate each kind of dose forecast with the metrics for which it is optimal (Gneiting 2011).

    Parameters
    ----------
    observed : array-like of shape (n_rows,)
        Observed doses.
    median, mean : array-like of shape (n_rows,)
        Predicted median and mean doses.
    low, high : array-like of shape (n_rows,) or float
        Limits of the 95% prediction interval, both included. NaN if a row has no interval.
    observed_units : ndarray of shape (n_rows,), default=None
        Observed doses in whole units, which replace `observed` in `coverage` and `interval_score`.
    patient_ids : array-like of shape (n_rows,), default=None
        Patient identifier of each row.
    seed : int
        Seed for the bootstrap.
    draws : int, default=None
        Number of bootstrap draws. With 0, only `coverage` has a confidence interval.

    Returns
    -------
    dict of {str: Estimate}
        With error = median - observed (Bland and Altman 1986)::

            mae = mean(|error|)
            bland_altman_bias = mean(error)
            bland_altman_lower, bland_altman_upper = mean(error) ± 1.96 * SD(error)
            mse = mean((mean - observed)²), and rmse = sqrt(mse)
            r2 = 1 - mse / variance(observed)
            total_ratio = sum(mean) / sum(observed)
            with_interval = proportion of rows that have a prediction interval

        On the rows that have a prediction interval::

            coverage = proportion with low <= observed <= high
            width = mean(high - low)
            interval_score = mean of `compute_interval_scores`

        Only `mae`, `bland_altman_bias`, `total_ratio` and `coverage` have confidence intervals: see LONG_TAIL_REASON.
    """
    doses, medians, means = _check_finite_arrays(observed, median, mean)
    lows, highs = _broadcast_limits(doses, low, high)
    sample = PatientSample(len(doses), patient_ids)
    interval_mask = ~np.isnan(lows + highs)
    units = doses if observed_units is None else observed_units
    covered_mask = (lows <= units) & (units <= highs)
    proportions = {
        "coverage": sample.estimate_proportion(covered_mask, interval_mask, empty_reason=_NO_INTERVAL_REASON),
        "with_interval": sample.estimate_proportion(interval_mask).drop_interval(_MODEL_DEPENDENT_REASON),
    }
    if reason := _get_small_sample_reason(sample):
        return dict.fromkeys(_POINT_METRIC_NAMES + _INTERVAL_METRIC_NAMES, make_not_estimable(reason)) | proportions

    errors = medians - doses
    mse = np.square(means - doses).mean()
    agreement_margin = 1.96 * errors.std(ddof=1)
    with np.errstate(divide="ignore", invalid="ignore"):
        tail_dependent_values = {
            "mse": mse,
            "rmse": np.sqrt(mse),
            "r2": 1 - mse / doses.var(),
            "bland_altman_lower": errors.mean() - agreement_margin,
            "bland_altman_upper": errors.mean() + agreement_margin,
            "interval_score": np.nansum(compute_interval_scores(units, lows, highs)) / interval_mask.sum(),
        }
    metrics = {name: make_point_estimate(value, LONG_TAIL_REASON) for name, value in tail_dependent_values.items()}
    mean_width = np.nansum(highs - lows) / max(interval_mask.sum(), 1)
    metrics["width"] = make_point_estimate(mean_width, _MODEL_DEPENDENT_REASON)

    def estimate_ratio(numerator: FloatArray, denominator: FloatArray) -> Estimate:
        return _estimate_ratio(numerator, denominator, doses, sample, seed=seed, draws=draws)

    ones = np.ones(len(doses))
    metrics["mae"] = _clip_at_zero(estimate_ratio(np.abs(errors), ones))
    metrics["bland_altman_bias"] = estimate_ratio(errors, ones)
    metrics["total_ratio"] = _clip_at_zero(estimate_ratio(means, doses))
    if np.ptp(doses) == 0:
        metrics["r2"] = make_not_estimable("every patient had the same dose")
    if not doses.any():
        metrics["total_ratio"] = make_not_estimable("none was given")
    if not interval_mask.any():
        metrics |= dict.fromkeys(_INTERVAL_METRIC_NAMES, make_not_estimable(_NO_INTERVAL_REASON))
    return {name: metrics[name] for name in _POINT_METRIC_NAMES + _INTERVAL_METRIC_NAMES} | proportions


def compute_dose_differences(
    observed: ArrayLike,
    forecast: tuple[ArrayLike, ArrayLike, ArrayLike],
    comparator_forecast: tuple[ArrayLike, ArrayLike, ArrayLike],
    *,
    observed_units: FloatArray | None = None,
    patient_ids: ArrayLike | None = None,
    seed: int,
    draws: int | None = None,
) -> dict[str, Estimate]:
    """Compute `mae` and `interval_score` of `forecast` minus those of `comparator_forecast`.

    Each forecast is (median, low, high), and a negative difference favours `forecast`. Interval scores are compared on
    the rows where both have an interval. The other parameters are those of `compute_dose_metrics`.
    """
    doses, medians, comparator_medians = _check_finite_arrays(observed, forecast[0], comparator_forecast[0])
    sample = PatientSample(len(doses), patient_ids)
    if reason := _get_small_sample_reason(sample):
        return dict.fromkeys(("mae", "interval_score"), make_not_estimable(reason))
    error_differences = np.abs(medians - doses) - np.abs(comparator_medians - doses)
    units = doses if observed_units is None else observed_units
    scores = compute_interval_scores(units, *_broadcast_limits(doses, *forecast[1:]))
    comparator_scores = compute_interval_scores(units, *_broadcast_limits(doses, *comparator_forecast[1:]))
    score_differences = scores - comparator_scores
    if np.isnan(score_differences).all():
        interval_score = make_not_estimable("no patient has an interval from both forecasts")
    else:
        interval_score = make_point_estimate(float(np.nanmean(score_differences)), LONG_TAIL_REASON)
    mae = _estimate_ratio(error_differences, np.ones(len(doses)), doses, sample, seed=seed, draws=draws)
    return {"mae": mae, "interval_score": interval_score}


def estimate_total_ratio(
    observed: ArrayLike,
    expected: ArrayLike,
    *,
    patient_ids: ArrayLike | None = None,
    seed: int,
    draws: int | None = None,
) -> Estimate:
    """Estimate sum(expected) / sum(observed), over rows that include those with a dose of 0."""
    doses, expected_doses = _check_finite_arrays(observed, expected)
    sample = PatientSample(len(doses), patient_ids)
    if sample.count_patients(doses > 0) < MIN_GROUP_PATIENTS:
        return make_not_estimable(FEW_RECIPIENTS_REASON)
    return _clip_at_zero(_estimate_ratio(expected_doses, doses, doses, sample, seed=seed, draws=draws))


def compute_interval_scores(observed: FloatArray, low: FloatArray, high: FloatArray) -> FloatArray:
    """Compute each row's interval score for a 95% prediction interval (Gneiting and Raftery 2007).

    ::

        score = high - low + 2 / 0.05 * (max(low - observed, 0) + max(observed - high, 0))
    """
    return high - low + 2 / 0.05 * (np.maximum(low - observed, 0) + np.maximum(observed - high, 0))


def _estimate_ratio(
    numerator: FloatArray,
    denominator: FloatArray,
    doses: FloatArray,
    sample: PatientSample,
    *,
    seed: int,
    draws: int | None,
) -> Estimate:
    """Estimate sum(numerator) / sum(denominator), with the bootstrap-t interval, or percentiles for heavy ties."""
    with np.errstate(divide="ignore", invalid="ignore"):
        ratio = numerator.sum() / denominator.sum()
    if draws == 0 or not np.isfinite(ratio):
        return make_point_estimate(ratio, NO_DRAWS_REASON)
    if sample.count_patients(doses > 0) < MIN_RECIPIENTS_FOR_INTERVAL:
        return make_point_estimate(ratio, f"fewer than {MIN_RECIPIENTS_FOR_INTERVAL} patients were given the product")
    return Bootstrap(sample, seed, draws).estimate_ratio(numerator, denominator)


def _clip_at_zero(estimate: Estimate) -> Estimate:
    return estimate.transform(lambda value: max(value, 0))


def _get_small_sample_reason(sample: PatientSample) -> str | None:
    if sample.row_count == 0:
        return NO_PATIENTS_REASON
    return SMALL_GROUP_REASON if sample.patient_count < MIN_GROUP_PATIENTS else None


def _check_finite_arrays(*values: ArrayLike) -> list[FloatArray]:
    arrays = [np.asarray(value, dtype=float) for value in values]
    if any(array.ndim != 1 or array.shape != arrays[0].shape for array in arrays):
        raise ValueError(
            f"The doses and forecasts have shapes {[array.shape for array in arrays]}; "
            "expected one-dimensional arrays of equal length."
        )
    if not np.isfinite(arrays).all():
        raise ValueError("A dose or forecast is NaN or infinite; expected finite values. Drop the incomplete rows.")
    return arrays


def _broadcast_limits(doses: FloatArray, low: ArrayLike, high: ArrayLike) -> tuple[FloatArray, FloatArray]:
    """Broadcast the limits to the shape of `doses`, with NaN for both wherever either is not finite."""
    lows = np.broadcast_to(np.asarray(low, dtype=float), doses.shape)
    highs = np.broadcast_to(np.asarray(high, dtype=float), doses.shape)
    finite_mask = np.isfinite(lows) & np.isfinite(highs)
    return np.where(finite_mask, lows, np.nan), np.where(finite_mask, highs, np.nan)


class JointLoss(NamedTuple):
    """The joint loss, and its unweighted terms: the log-loss of need, and each product's mean squared error."""

    total: float
    need: float
    doses: dict[str, float]


class _LossTerm(NamedTuple):
    """The rows that count toward one term of the joint loss, and the loss of every row."""

    row_mask: BoolArray
    losses: FloatArray


def compute_joint_loss(
    observed: FloatArray, risk: FloatArray, doses: Mapping[str, tuple[FloatArray, FloatArray]]
) -> JointLoss:
    """Compute the Shanxi paper's joint loss of need and dose.

    ::

        loss = 2 * log-loss + MSE(red cells) + MSE(plasma) + 0.5 * MSE(platelets) + 0.5 * MSE(cryoprecipitate)

    `doses` maps each product to its observed doses and its predicted doses conditional on receiving any. Each MSE is
    over the product's recipients, after `normalize_doses`. That scale depends on the observed doses alone, so it is the
    same for every method. Rows with NaN are omitted, and so is a product without recipients. The paper's complexity
    term is omitted, because different kinds of model have no common measure of complexity.
    """
    need_term, dose_terms = _compute_loss_terms(observed, risk, doses)
    need_loss = float(need_term.losses[need_term.row_mask].mean()) if need_term.row_mask.any() else float("nan")
    dose_losses = {product: float(term.losses[term.row_mask].mean()) for product, term in dose_terms.items()}
    return JointLoss(compute_weighted_loss(need_loss, dose_losses), need_loss, dose_losses)


def compute_joint_loss_replicates(
    observed: FloatArray, risk: FloatArray, doses: Mapping[str, tuple[FloatArray, FloatArray]], bootstrap: Bootstrap
) -> FloatArray:
    """Compute the joint loss in each draw of `bootstrap`. Each product keeps the scale of the whole sample."""
    need_term, dose_terms = _compute_loss_terms(observed, risk, doses)
    terms = [need_term, *dose_terms.values()]
    sums = bootstrap.compute_sums(np.array([np.where(row_mask, losses, 0) for row_mask, losses in terms]))
    row_counts = bootstrap.compute_sums(np.array([term.row_mask for term in terms], dtype=float))
    return np.array([NEED_WEIGHT, *(DOSE_WEIGHTS[name] for name in dose_terms)]) @ (sums / np.maximum(row_counts, 1))


def compute_weighted_loss(need_loss: float, dose_losses: Mapping[str, float]) -> float:
    """Sum the terms of the joint loss with NEED_WEIGHT and DOSE_WEIGHTS."""
    return NEED_WEIGHT * need_loss + sum(DOSE_WEIGHTS[product] * loss for product, loss in dose_losses.items())


def normalize_doses(doses: FloatArray, max_dose: float) -> FloatArray:
    """Scale doses to log(1 + dose) / log(1 + max_dose)."""
    return np.log1p(doses) / np.log1p(max_dose)


def apply_dose_gate(risk: FloatArray, doses: FloatArray) -> FloatArray:
    """Apply the paper's decision rule: the dose where `risk` is at least GATE_THRESHOLD, and 0 elsewhere.

    The sum of gated doses is not a forecast of demand, because many transfused patients have a risk below the gate.
    """
    return np.where(np.isnan(risk), np.nan, np.where(risk >= GATE_THRESHOLD, doses, 0.0))


def _compute_loss_terms(
    observed: FloatArray, risk: FloatArray, doses: Mapping[str, tuple[FloatArray, FloatArray]]
) -> tuple[_LossTerm, dict[str, _LossTerm]]:
    log_losses = -np.log(np.maximum(np.where(observed == 1, risk, 1 - risk), 1e-15))
    dose_terms = {}
    for product, (observed_doses, predicted_doses) in doses.items():
        row_mask = (observed_doses > 0) & ~np.isnan(predicted_doses)
        if row_mask.any():
            max_dose = float(np.nanmax(observed_doses))
            errors = normalize_doses(observed_doses, max_dose) - normalize_doses(predicted_doses, max_dose)
            dose_terms[product] = _LossTerm(row_mask, errors**2)
    return _LossTerm(~np.isnan(observed + risk), log_losses), dose_terms
