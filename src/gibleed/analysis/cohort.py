"""Description of the study population: patient flow, and correlations between predictors.

Every value that would describe too few patients is withheld here, so that the report cannot show one.
"""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import islice

import numpy as np

from gibleed.analysis.metrics import JsonObject, convert_to_json
from gibleed.analysis.validation import sample_row_indices
from gibleed.clinical.patients import Patients
from gibleed.cohort.cohort import Cohort, FlowStep
from gibleed.cohort.loading import LoadedCohort
from gibleed.disclosure import (
    count_patients,
    microaggregate,
)
from gibleed.evaluation.descriptive import (
    compute_correlations,
)
from gibleed.model_selection.predictions import SplitPredictions
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

MAX_CORRELATED_PREDICTORS = 30
MAX_CORRELATION_ROWS = 5000


@dataclass(frozen=True)
class CohortSize:
    row_count: int
    patient_count: int


@dataclass(frozen=True)
class EventCounts:
    """The rows in which an outcome or product was recorded, and those among them that had it."""

    row_count: int
    event_count: int

    @classmethod
    def from_values(cls, observed: FloatArray) -> "EventCounts":
        return cls(int((observed >= 0).sum()), int((observed > 0).sum()))

    def to_json(self) -> JsonObject:
        return {"n": self.row_count, "events": self.event_count}


@dataclass(frozen=True)
class PatientFlow:
    """The number of rows at each step from the data file to each analysis."""

    steps: tuple[FlowStep, ...]
    eligible: CohortSize
    # Rows that were not used because the patient is also in the hold-out.
    removed_row_count: int
    split_sizes: Mapping[str, CohortSize]
    # By outcome or product, then by split.
    event_counts: Mapping[str, Mapping[str, EventCounts]]

    def to_json(self) -> JsonObject:
        return {
            "steps": convert_to_json(self.steps),
            "also_in_holdout": self.removed_row_count,
            "splits": {
                name: {"rows": size.row_count, "patients": size.patient_count}
                for name, size in self.split_sizes.items()
            },
        }


@dataclass(frozen=True)
class PredictorCorrelations:
    """Spearman's correlations. A coefficient is NaN if too few patients have both values."""

    names: tuple[str, ...]
    coefficients: FloatArray
    # Whether weaker predictors were left out.
    is_truncated: bool
    # The size of the random sample used, or None if every row was used.
    sampled_row_count: int | None


def compute_patient_flow(
    loaded_cohort: LoadedCohort, splits: Sequence[SplitPredictions], removed_row_count: int = 0
) -> PatientFlow:
    """Count the rows, patients and events of each split."""
    cohort = loaded_cohort.cohort
    targets_by_split = {split.name: {**split.cohort.outcomes, **split.cohort.doses} for split in splits}
    return PatientFlow(
        steps=loaded_cohort.flow,
        eligible=_get_cohort_size(cohort),
        removed_row_count=removed_row_count,
        split_sizes={split.name: _get_cohort_size(split.cohort) for split in splits},
        event_counts={
            target: {name: EventCounts.from_values(targets[target]) for name, targets in targets_by_split.items()}
            for target in (*cohort.outcomes, *cohort.doses)
        },
    )


def list_data_checks(loaded_cohort: LoadedCohort) -> tuple[str, ...]:
    """Return the distinct summaries of the diagnostics. Unlike a message, a summary never quotes a cell or a row."""
    return tuple(dict.fromkeys(diagnostic.summary for diagnostic in loaded_cohort.diagnostics))


def compute_predictor_correlations(cohort: Cohort, ranked_names: Sequence[str]) -> PredictorCorrelations | None:
    """Correlate the first numeric and yes/no predictors in `ranked_names` that vary; None if fewer than two do."""
    sample = cohort.take(sample_row_indices(cohort.row_count, MAX_CORRELATION_ROWS))
    patients = sample.patients
    candidates = (
        name
        for name in ranked_names
        if name not in patients.levels and _has_reportable_variation(patients.get_column(name), sample.patient_ids)
    )
    varying_names = list(islice(candidates, MAX_CORRELATED_PREDICTORS + 1))
    names = tuple(name for name in patients.values if name in varying_names[:MAX_CORRELATED_PREDICTORS])
    if len(names) < 2:
        return None
    matrix = compute_correlations(np.column_stack([patients.get_column(name) for name in names]), sample.patient_ids)
    return PredictorCorrelations(
        names=names,
        coefficients=np.array(matrix.values, dtype=float),
        is_truncated=len(varying_names) > len(names),
        sampled_row_count=sample.row_count if sample.row_count < cohort.row_count else None,
    )


def find_complete_rows(patients: Patients, names: Iterable[str]) -> BoolArray:
    """Return the mask of the rows in which every variable in `names` is recorded."""
    complete_mask = np.ones(patients.size, dtype=bool)
    for name in names:
        complete_mask &= ~np.isnan(patients.get_column(name))
    return complete_mask


def _get_cohort_size(cohort: Cohort) -> CohortSize:
    return CohortSize(cohort.row_count, count_patients(cohort.patient_ids))


def _has_reportable_variation(values: FloatArray, patient_ids: IntArray) -> bool:
    """Return whether `values` vary between groups of patients that are large enough to describe."""
    aggregated = microaggregate(values, patient_ids)
    return bool(np.fmin.reduce(aggregated) < np.fmax.reduce(aggregated))
