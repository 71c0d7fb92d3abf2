"""ROC, precision-recall, calibration and decision curves, as lists of points for plotting."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
from numpy.typing import ArrayLike

from gibleed.disclosure import SMALL_GROUP_REASON
from gibleed.evaluation.calibration import LowessCalibration
from gibleed.evaluation.estimate import Estimate
from gibleed.evaluation.inputs import (
    NO_PATIENTS_REASON,
    check_outcomes_and_risks,
    find_run_boundaries,
    get_constant_risk_reason,
    get_single_class_reason,
    split_risk_groups,
)
from gibleed.evaluation.refit_error import widen_interval
from gibleed.evaluation.sampling_error import PatientSample, compute_wilson_interval
from gibleed.evaluation.thresholds import MIN_PATIENTS_FOR_INTERVAL, compute_positive_benefits
from gibleed.utils.typing import FloatArray, IntArray

_THINNING_STEP_COUNT = 200
_MAX_CALIBRATION_GROUP_COUNT = 10


@dataclass(frozen=True)
class CurvePoints:
    """The points of a curve. The field names are keys of metrics.json.

    Attributes
    ----------
    x, y : list of float
        Coordinates of the points.
    low, high : list of float
        A pointwise 95% band, with NaN at a point that has no interval. Empty if the curve has no band.
    reason : str or None
        Why the curve is not estimable. The lists are then empty.
    """

    x: list[float] = field(default_factory=list)
    y: list[float] = field(default_factory=list)
    low: list[float] = field(default_factory=list)
    high: list[float] = field(default_factory=list)
    reason: str | None = None


def compute_roc_curve(observed: FloatArray, ranking: FloatArray) -> CurvePoints:
    """Compute sensitivity (y) against 1 - specificity (x), from (0, 0) to (1, 1), to be joined by straight lines."""
    if reason := get_single_class_reason(observed) or get_constant_risk_reason(ranking):
        return CurvePoints(reason=reason)
    true_positives, false_positives = _count_positives(observed, ranking)
    return _thin_curve(
        np.append(0, false_positives / false_positives[-1]), np.append(0, true_positives / true_positives[-1])
    )


def compute_precision_recall_curve(observed: FloatArray, ranking: FloatArray) -> CurvePoints:
    """Compute PPV (y) against sensitivity (x). As in the AUPRC, each y is a step that extends to the previous x."""
    if reason := get_single_class_reason(observed) or get_constant_risk_reason(ranking):
        return CurvePoints(reason=reason)
    true_positives, false_positives = _count_positives(observed, ranking)
    precisions = true_positives / (true_positives + false_positives)
    return _thin_curve(np.append(0, true_positives / true_positives[-1]), np.append(precisions[0], precisions))


def compute_calibration_curve(
    observed: ArrayLike, risk: ArrayLike, *, patient_ids: ArrayLike | None = None, with_band: bool = True
) -> CurvePoints:
    """Compute the lowess curve of the ICI, clipped to [0, 1], with Wilson's band on its effective sample size."""
    outcomes, risks = check_outcomes_and_risks(observed, risk)
    if reason := get_single_class_reason(outcomes) or get_constant_risk_reason(risks):
        return CurvePoints(reason=reason)
    lowess = LowessCalibration(outcomes, risks)
    fitted = np.clip(lowess.fitted, 0, 1)
    if not with_band:
        return CurvePoints(lowess.knots.tolist(), fitted.tolist())
    low, high = compute_wilson_interval(fitted, lowess.compute_effective_sizes(PatientSample(len(risks), patient_ids)))
    return CurvePoints(
        lowess.knots.tolist(), fitted.tolist(), np.minimum(low, fitted).tolist(), np.maximum(high, fitted).tolist()
    )


def compute_grouped_calibration(
    observed: ArrayLike, risk: ArrayLike, *, patient_ids: ArrayLike | None = None
) -> CurvePoints:
    """Compute the event rate (y) against the mean risk (x) in up to ten groups from `split_risk_groups`."""
    outcomes, risks = check_outcomes_and_risks(observed, risk)
    if len(risks) == 0:
        return CurvePoints(reason=NO_PATIENTS_REASON)
    sample = PatientSample(len(risks), patient_ids)
    group_masks = split_risk_groups(risks, _MAX_CALIBRATION_GROUP_COUNT, patient_ids)
    if not group_masks:
        return CurvePoints(reason=SMALL_GROUP_REASON)
    event_rates = [sample.estimate_proportion(outcomes == 1, mask) for mask in group_masks]
    return _build_banded_curve([risks[mask].mean() for mask in group_masks], event_rates)


def compute_decision_curve(
    observed: ArrayLike,
    risk: ArrayLike,
    *,
    patient_ids: ArrayLike | None = None,
    thresholds: ArrayLike | None = None,
    with_band: bool = True,
) -> CurvePoints:
    """Compute net benefit (y) against the threshold (x), by default at 0.01, 0.02, ..., 0.99.

    The net benefit of treating no patient is 0 at every threshold. The band is that of `compute_threshold_statistics`.
    """
    outcomes, risks = check_outcomes_and_risks(observed, risk)
    if reason := get_single_class_reason(outcomes):
        return CurvePoints(reason=reason)
    # Division gives exactly the float that the literal 0.07 denotes; stepping by 0.01 does not.
    grid = np.arange(1, 100) / 100 if thresholds is None else np.asarray(thresholds, dtype=float)
    # A row's benefit at every threshold follows from its cell: its outcome, and the highest threshold that it reaches.
    edges = np.sort(grid)
    reached_counts = edges.searchsorted(risks, "right")
    cell_indices = 2 * reached_counts + (outcomes == 1)
    positive_masks = np.append(-1, edges) >= grid[:, None]
    cell_benefits = positive_masks[:, :, None] * compute_positive_benefits(np.arange(2.0), grid[:, None, None])
    cell_benefits = cell_benefits.reshape(len(grid), -1)
    net_benefits = cell_benefits @ np.bincount(cell_indices, minlength=cell_benefits.shape[1]) / len(risks)
    if not with_band:
        return CurvePoints(grid.tolist(), net_benefits.tolist())
    sample = PatientSample(len(risks), patient_ids)
    errors = sample.compute_cell_errors(cell_indices, (cell_benefits - net_benefits[:, None]) / len(risks))
    patient_reached_counts = np.zeros(sample.patient_count, dtype=np.int64)
    np.maximum.at(patient_reached_counts, sample.patient_indices, reached_counts)
    positive_counts = positive_masks @ np.bincount(patient_reached_counts, minlength=len(grid) + 1)
    margins = np.where(positive_counts < MIN_PATIENTS_FOR_INTERVAL, np.nan, sample.critical_value * errors)
    return CurvePoints(
        grid.tolist(), net_benefits.tolist(), (net_benefits - margins).tolist(), (net_benefits + margins).tolist()
    )


def compute_treat_all_curve(observed: ArrayLike, *, thresholds: ArrayLike | None = None) -> CurvePoints:
    """Compute the decision curve of treating every patient: p - (1 - p) * t / (1 - t), for the event rate p."""
    return compute_decision_curve(observed, np.ones(np.shape(observed)), thresholds=thresholds, with_band=False)


def widen_band(curve: CurvePoints, fold_curves: Sequence[CurvePoints], *, metric: str) -> CurvePoints:
    """Apply `widen_interval` at each point of a cross-validated curve, from each fold model's curve on all patients."""
    if curve.reason or not fold_curves:
        return curve
    if any(fold_curve.reason for fold_curve in fold_curves):
        return CurvePoints(curve.x, curve.y)
    fold_values = np.array([np.interp(curve.x, fold_curve.x, fold_curve.y) for fold_curve in fold_curves]).T.tolist()
    estimates = [
        Estimate(y) if np.isnan(low) else widen_interval(Estimate(y, low, high), values, metric=metric)
        for y, low, high, values in zip(curve.y, curve.low, curve.high, fold_values, strict=True)
    ]
    return _build_banded_curve(curve.x, estimates)


def _count_positives(observed: FloatArray, risk: FloatArray) -> tuple[IntArray, IntArray]:
    """Count true and false positives with the threshold at each distinct risk, in descending order."""
    keys = np.sort(-risk)
    positives = find_run_boundaries(keys)[1:]
    true_positives = np.sort(-risk.compress(observed == 1)).searchsorted(keys[positives - 1], "right")
    return true_positives, positives - true_positives


def _thin_curve(x: FloatArray, y: FloatArray) -> CurvePoints:
    """Keep the points on both sides of each 1/200 of the path length, so that long steps keep their corners."""
    path_lengths = np.append(0, np.cumsum(np.abs(np.diff(x)) + np.abs(np.diff(y))))
    crossing_indices = np.flatnonzero(np.diff(np.floor(path_lengths / path_lengths[-1] * _THINNING_STEP_COUNT)))
    point_indices = np.unique(np.concatenate([[0, len(x) - 1], crossing_indices, crossing_indices + 1]))
    return CurvePoints(x[point_indices].tolist(), y[point_indices].tolist())


def _build_banded_curve(x: list[float], estimates: list[Estimate]) -> CurvePoints:
    if reasons := [point.reason for point in estimates if point.estimate is None]:
        return CurvePoints(reason=reasons[0])
    # The float conversion turns absent limits into NaN.
    values = np.array([(point.estimate, point.low, point.high) for point in estimates], dtype=float)
    y, low, high = values.reshape(-1, 3).T.tolist()
    return CurvePoints([float(value) for value in x], y, low, high)
