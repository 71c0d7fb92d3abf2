"""Argument checks, row groupings and row weights that several statistics share."""

import numpy as np
from numpy.typing import ArrayLike

from gibleed.disclosure import is_reportable
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

# One threshold for all rows, or one for each row, as when each fold has chosen its own.
Threshold = float | FloatArray
CONSTANT_RISK_REASON = "every patient has the same predicted risk"
NO_PATIENTS_REASON = "there are no patients"
NO_EVENTS_REASON = "no patient had the outcome"
_MIN_MEAN_GROUP_SIZE = 10


def check_outcomes_and_risks(observed: ArrayLike, risk: ArrayLike) -> tuple[FloatArray, FloatArray]:
    """Convert `observed` and `risk` to float arrays, and raise ValueError if either is invalid.

    A missing value is an error, because dropping its row here would hide a change of denominator.
    """
    outcomes = np.asarray(observed, dtype=float)
    risks = np.asarray(risk, dtype=float)
    if outcomes.ndim != 1 or outcomes.shape != risks.shape:
        raise ValueError(
            f"`observed` has shape {outcomes.shape} and `risk` has shape {risks.shape}; "
            "expected two one-dimensional arrays of equal length."
        )
    if len(invalid_outcomes := outcomes[(outcomes != 0) & (outcomes != 1)]):
        raise ValueError(
            f"`observed` contains {invalid_outcomes[0]}; expected 0 or 1. Drop the rows whose outcome is missing."
        )
    if len(invalid_risks := risks[~((risks >= 0) & (risks <= 1))]):
        raise ValueError(
            f"`risk` contains {invalid_risks[0]}; expected a probability from 0 to 1. "
            "Drop the rows that have no prediction."
        )
    return outcomes, risks


def is_at_or_above(risk: FloatArray, threshold: Threshold) -> BoolArray:
    """Return the mask of positive predictions. For every statistic, a risk equal to the threshold is positive."""
    return risk >= threshold


def get_single_class_reason(observed: FloatArray | BoolArray) -> str | None:
    """Return the reason that `observed` does not contain both classes, or None if it does."""
    if len(observed) == 0:
        return NO_PATIENTS_REASON
    if not observed.any():
        return NO_EVENTS_REASON
    return "every patient had the outcome" if observed.all() else None


def get_constant_risk_reason(risk: FloatArray) -> str | None:
    """Return CONSTANT_RISK_REASON if `risk` is constant apart from rounding error, and otherwise None."""
    low = float(risk.min())
    high = float(risk.max())
    return CONSTANT_RISK_REASON if high - low <= 1e-12 * max(high, -low) else None


def find_run_boundaries(sorted_values: FloatArray) -> IntArray:
    """Return the index at which each run of equal values starts, followed by the number of values."""
    return np.flatnonzero(np.concatenate(([True], sorted_values[1:] > sorted_values[:-1], [True])))


def split_risk_groups(risk: FloatArray, max_group_count: int, patient_ids: ArrayLike | None = None) -> list[BoolArray]:
    """Split rows into quantile groups of risk, and return one row mask for each group, in ascending order.

    The groups average at least ten rows, and tied risks stay together. A group that has too few patients for the
    disclosure rule is omitted.
    """
    patient_ids = np.arange(len(risk)) if patient_ids is None else np.asarray(patient_ids)
    group_count = max(1, min(max_group_count, len(risk) // _MIN_MEAN_GROUP_SIZE))
    group_indices = np.searchsorted(np.quantile(risk, np.arange(1, group_count) / group_count), risk, "right")
    group_masks = (group_indices == index for index in np.unique(group_indices))
    return [mask for mask in group_masks if is_reportable(patient_ids[mask])]


def compute_dose_weights(observed_doses: FloatArray, trigger_outcome: FloatArray | None) -> FloatArray:
    """Compute each row's weight in a total of the recorded doses.

    `trigger_outcome` is the product's `when` outcome. Only a transfused patient can have a missing dose, so a
    transfused row has the weight (transfused rows) / (transfused rows with a recorded dose). Other rows have weight 1.
    """
    weights = np.ones(len(observed_doses))
    if trigger_outcome is not None:
        transfused_mask = trigger_outcome == 1
        recorded_count = (transfused_mask & ~np.isnan(observed_doses)).sum()
        weights[transfused_mask] = transfused_mask.sum() / max(recorded_count, 1)
    return weights
