"""Models for targets with too few patients: a fit that rests on the prior, or else an intercept alone.

The notes are stored in the model file, so their wording affects its checksum.
"""

import numpy as np
from scipy.special import logit

from gibleed.disclosure import MIN_GROUP_PATIENTS, count_patients
from gibleed.methods.base import Method, RiskFit
from gibleed.methods.core.dose import MIN_CONFORMAL_SCORES, fit_constant_dose
from gibleed.methods.target_data import TargetData
from gibleed.model.doses import DoseModel, round_to_units
from gibleed.model.functions.additive import AdditiveFunction
from gibleed.model.predictors import RawPredictor, RiskModel
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

MIN_PATIENTS_PER_CLASS = 10
MIN_DOSE_RECIPIENTS = 30
RARE_TARGET_NOTE = (
    f"Fewer than {MIN_PATIENTS_PER_CLASS} patients had it, so the predictors' effects come mainly from the prior, "
    "and these data cannot confirm them."
)
NO_INTERVAL_NOTE = f" There is no interval: 95% coverage takes {MIN_CONFORMAL_SCORES} cases."


def fit_risk_with_fallback(method: Method, target_data: TargetData) -> tuple[RiskFit, str | None]:
    """Fit a binary target by `method`. With too few patients, also return a note that says what was fitted and why."""
    if not (reason := get_risk_fallback_reason(target_data)):
        return method.fit_risk(target_data), None
    if method.fit_rare_risk and _can_fit_from_prior(target_data):
        return method.fit_rare_risk(target_data), RARE_TARGET_NOTE
    event_rate = target_data.smoothed_event_rate
    risk_model = RiskModel(raw_predictor=RawPredictor(function=AdditiveFunction(intercept=float(logit(event_rate)))))
    risk_fit = RiskFit(risk_model, np.full(len(target_data.observed), event_rate))
    return risk_fit, f"The probability is the same for every patient: {reason}."


def fit_dose_with_fallback(method: Method, target_data: TargetData) -> tuple[DoseModel, str | None]:
    """Fit a dose by `method`, or else by an intercept-only model with a note that gives the reason."""
    if not (reason := get_dose_fallback_reason(target_data)):
        return method.fit_dose(target_data), None
    dose_model = fit_constant_dose(target_data)
    note = f"The amount is the same for every patient: {reason}."
    if dose_model.interval_table is None:
        note += NO_INTERVAL_NOTE
    return dose_model, note


def get_risk_fallback_reason(target_data: TargetData) -> str | None:
    """Return why a binary target needs the intercept-only model, or None if a method can fit it."""
    non_event_count, event_count = count_patients_by_class(target_data.observed, target_data.patient_ids)
    if min(non_event_count, event_count) < MIN_PATIENTS_PER_CLASS:
        return (
            f"{event_count} patients had it and {non_event_count} did not; "
            f"predictors need {MIN_PATIENTS_PER_CLASS} of each"
        )
    return _get_constant_inputs_reason(target_data)


def get_dose_fallback_reason(target_data: TargetData) -> str | None:
    """Return why a dose needs the intercept-only model, or None if a method can fit it."""
    recipient_count = count_patients(target_data.patient_ids)
    if recipient_count < MIN_DOSE_RECIPIENTS:
        return f"{recipient_count} patients had it, and predictors need {MIN_DOSE_RECIPIENTS}"
    if np.ptp(round_to_units(target_data.observed)) == 0:
        return "every patient who had it was given the same number of units"
    return _get_constant_inputs_reason(target_data)


def count_patients_by_class(observed: FloatArray, patient_ids: IntArray) -> list[int]:
    """Count the distinct patients without the outcome and with it, in that order."""
    return [count_patients(patient_ids[observed == value]) for value in (0, 1)]


def _can_fit_from_prior(target_data: TargetData) -> bool:
    """Return whether `Method.fit_rare_risk` applies. Under MIN_GROUP_PATIENTS events it needs a prior curve."""
    non_event_count, event_count = count_patients_by_class(target_data.observed, target_data.patient_ids)
    if event_count == 0 or non_event_count < MIN_PATIENTS_PER_CLASS:
        return False
    varying_mask = _find_varying_inputs(target_data)
    if event_count < MIN_GROUP_PATIENTS:
        varying_mask = varying_mask[list(target_data.prior_curves)]
    return bool(varying_mask.any())


def _find_varying_inputs(target_data: TargetData) -> BoolArray:
    values = target_data.input_values
    return np.fmin.reduce(values) < np.fmax.reduce(values)


def _get_constant_inputs_reason(target_data: TargetData) -> str | None:
    return None if _find_varying_inputs(target_data).any() else "no predictor varies"
