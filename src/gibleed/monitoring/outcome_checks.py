"""Checks of a period's outcomes and doses against the model's predictions and its validated performance."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gibleed.cohort.cohort import Cohort
from gibleed.evaluation.control_limits import compute_event_limits, compute_lower_auroc_limit, compute_upper_count_limit
from gibleed.evaluation.discrimination import RiskRanking
from gibleed.evaluation.observed import ObservedOutcome
from gibleed.model.columns import format_column_name
from gibleed.model.doses import INTERVAL_COVERAGE, round_to_units
from gibleed.model.model import Model
from gibleed.model.performance import compute_effective_patient_count, get_validated_metric
from gibleed.monitoring.checks import ControlCheck, build_count_check
from gibleed.utils.typing import FloatArray

# In order of preference: the split most similar to the patients of the input baseline comes first.
_BASELINE_SPLITS = ("cv", "internal", "holdout")
_MIN_CLASS_SIZE_FOR_AUROC = 10
# The fractions of `alpha` allocated to each kind of check.
_CALIBRATION_WEIGHT = 0.6
_DISCRIMINATION_WEIGHT = 0.2
_COVERAGE_WEIGHT = 0.2


def check_outcome_drift(
    model: Model, cohort: Cohort, predictions: Mapping[str, Any], alpha: float
) -> list[ControlCheck]:
    """Check calibration, discrimination and dose-interval coverage, with a total false-alarm probability `alpha`.

    `cohort` holds the patients whose follow-up should be complete, and `predictions` their prediction columns.
    """
    checks: list[ControlCheck] = []
    outcome_count = len(cohort.outcomes)
    for name in cohort.outcomes:
        risk = predictions[format_column_name(name, "risk")]
        # An equation gives no risk for an incomplete row.
        scored_mask = ~np.isnan(risk)
        observed = cohort.outcomes[name][scored_mask]
        risk = risk[scored_mask]
        checks += _check_calibration(model, name, observed, risk, alpha * _CALIBRATION_WEIGHT / outcome_count)
        checks += _check_discrimination(model, name, observed, risk, alpha * _DISCRIMINATION_WEIGHT / outcome_count)
    for name, doses in cohort.doses.items():
        low = predictions[format_column_name(name, "low")]
        high = predictions[format_column_name(name, "high")]
        checks += _check_coverage(model, name, doses, low, high, alpha * _COVERAGE_WEIGHT / len(cohort.doses))
    return checks


def count_pending_outcomes(model: Model, name: str, observed: FloatArray) -> float:
    """Count the missing values in `observed` in excess of the proportion that was missing in development."""
    recorded_fraction = 1.0
    if name in model.outcomes and model.has_development_data:
        recorded_fraction = min(model.outcomes[name].patient_count / model.population.patient_count, 1)
    return max(float(np.isnan(observed).sum() - (1 - recorded_fraction) * len(observed)), 0)


def _check_calibration(
    model: Model, name: str, observed: FloatArray, risk: FloatArray, alpha: float
) -> Iterator[ControlCheck]:
    known_mask = ~np.isnan(observed)
    if not known_mask.any():
        return
    baseline_size = compute_effective_patient_count(model, model.outcomes[name].patient_count)
    low, high = compute_event_limits(risk[known_mask], baseline_size, alpha / 2)
    # Events are often recorded days before non-events, so the limits must hold for any result of the pending rows.
    if pending_count := count_pending_outcomes(model, name, observed):
        pending_risk = risk[~known_mask].mean()
        low -= round(pending_count * (1 - pending_risk))
        high += round(pending_count * pending_risk)
    yield build_count_check(
        "calibration",
        name,
        "had the outcome",
        count=observed[known_mask].sum(),
        row_count=int(known_mask.sum()),
        expected_fraction=risk[known_mask].mean(),
        count_limits=(low, high),
    )


def _check_discrimination(
    model: Model, name: str, observed: FloatArray, risk: FloatArray, alpha: float
) -> Iterator[ControlCheck]:
    baseline = get_validated_metric(model, "outcomes", name, "auroc", _BASELINE_SPLITS)
    event_count = int((observed == 1).sum())
    nonevent_count = int((observed == 0).sum())
    if not baseline or min(event_count, nonevent_count) < _MIN_CLASS_SIZE_FOR_AUROC:
        return
    known_mask = ~np.isnan(observed)
    auroc = RiskRanking(ObservedOutcome(observed[known_mask]), risk[known_mask]).auroc
    # A 95% interval is 2 * 1.96 standard errors wide.
    baseline_error = (baseline["high"] - baseline["low"]) / 3.92
    low = compute_lower_auroc_limit(baseline["estimate"], baseline_error, event_count, nonevent_count, alpha)
    yield ControlCheck(
        "discrimination", name, "AUROC", event_count + nonevent_count, auroc, baseline["estimate"], low, 1
    )


def _check_coverage(
    model: Model, name: str, doses: FloatArray, low: FloatArray, high: FloatArray, alpha: float
) -> Iterator[ControlCheck]:
    recipient_mask = (doses > 0) & ~np.isnan(low)
    recipient_count = int(recipient_mask.sum())
    if not recipient_count:
        return
    baseline = get_validated_metric(model, "doses", name, "coverage", _BASELINE_SPLITS)
    # Intervals in whole units often exceed their nominal coverage, and losing only that excess is not an alarm.
    expected_coverage = min(baseline["estimate"], INTERVAL_COVERAGE) if baseline else INTERVAL_COVERAGE
    baseline_size = compute_effective_patient_count(model, model.products[name].recipient_count)
    max_uncovered_count = compute_upper_count_limit(
        recipient_count, (1 - expected_coverage) * baseline_size, baseline_size, alpha
    )
    units = round_to_units(doses)
    yield build_count_check(
        "coverage",
        name,
        "inside the 95% interval",
        count=(recipient_mask & (low <= units) & (units <= high)).sum(),
        row_count=recipient_count,
        expected_fraction=expected_coverage,
        count_limits=(recipient_count - max_uncovered_count, recipient_count),
    )
