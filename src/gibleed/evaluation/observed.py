"""`ObservedOutcome`: what every method's metrics on the same rows share."""

from functools import cached_property

import numpy as np
from numpy.typing import ArrayLike

from gibleed.evaluation.inputs import get_constant_risk_reason, get_single_class_reason
from gibleed.evaluation.sampling_error import PatientSample
from gibleed.utils.typing import FloatArray


class ObservedOutcome:
    """A binary outcome in a sample of patients.

    Parameters
    ----------
    values : ndarray of shape (n_rows,)
        Outcome of each row, 0 or 1.
    patient_ids : array-like of shape (n_rows,), default=None
        Patient identifier of each row.

    Attributes
    ----------
    case_mask : ndarray of shape (n_rows,)
        The rows with the outcome.
    case_indices, control_indices : ndarray
        The rows with the outcome, and those without it.
    single_class_reason : str or None
        Why one of the two classes is empty.
    """

    def __init__(self, values: FloatArray, patient_ids: ArrayLike | None = None) -> None:
        self.values = values
        self.sample = PatientSample(len(values), patient_ids)
        self.case_mask = values == 1
        self.case_indices = np.flatnonzero(self.case_mask)
        self.control_indices = np.flatnonzero(~self.case_mask)
        self.single_class_reason = get_single_class_reason(self.case_mask)

    @cached_property
    def case_patient_count(self) -> int:
        """The number of patients with a row that has the outcome."""
        return self.sample.count_patients(self.case_mask)

    @cached_property
    def control_patient_count(self) -> int:
        """The number of patients with a row that is free of the outcome."""
        return self.sample.count_patients(~self.case_mask)

    def get_unrankable_reason(self, risk: FloatArray) -> str | None:
        """Return the reason that the discrimination of `risk` is not estimable, or None if it is."""
        if reason := self.single_class_reason or get_constant_risk_reason(risk):
            return reason
        if self.case_patient_count < 2:
            return "only one patient had the outcome"
        return "only one patient was free of the outcome" if self.control_patient_count < 2 else None
