"""The data and priors of an update, and the rule that selects among candidate updates."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gibleed.disclosure import count_patients
from gibleed.evaluation.sampling_error import PatientSample
from gibleed.methods.sampling import assign_folds, split_by_fold
from gibleed.utils.typing import FloatArray, IntArray

# From the smallest change to the largest.
UPDATE_CANDIDATES = ("none", "intercept", "slope", "refit")
# With fewer patients than this, nothing is changed.
MIN_UPDATE_PATIENTS = 20
UPDATE_FOLD_COUNT = 10


@dataclass(frozen=True)
class UpdateData:
    """The rows of the new cohort in which one outcome, or one product's dose, is recorded."""

    # Encoded for the original model.
    input_values: FloatArray
    observed: FloatArray
    patient_ids: IntArray
    seed: int

    def split_folds(self) -> list[tuple[IntArray, IntArray]]:
        """Return the training and test indices of each fold.

        The folds are not stratified: equal event rates would hide the sampling error of a fitted intercept, so that
        any change to it would appear to lower the loss.
        """
        strata = np.zeros(len(self.patient_ids))
        return split_by_fold(assign_folds(strata, self.patient_ids, UPDATE_FOLD_COUNT, self.seed))


@dataclass(frozen=True)
class UpdatePrior:
    """The expected miscalibration in a new population, as standard deviations of priors centered on no change."""

    # In log-odds.
    intercept_std: float = 0.4
    slope_std: float = 0.15
    # Of the multiplier of each input's effect.
    effect_std: float = 0.15
    # Of a linear term added for each feature, in log-odds per standard deviation.
    linear_term_std: float = 0.05
    # A simpler candidate is preferred if its loss is within this many standard errors of the lowest.
    tolerance_standard_errors: float = 0.5


DEFAULT_UPDATE_PRIOR = UpdatePrior()


@dataclass(frozen=True)
class UpdateChoice:
    """The selected candidate. The field names are keys of metrics.json."""

    chosen: str
    # The mean out-of-fold loss of each candidate that was evaluated.
    losses: dict[str, float]
    # Why some candidates were not evaluated.
    note: str | None = None


def choose_update(
    candidate_losses: Mapping[str, FloatArray], patient_ids: IntArray, prior: UpdatePrior, note: str | None = None
) -> UpdateChoice:
    """Choose the simplest candidate whose loss is within the tolerance of the lowest.

    `candidate_losses` holds the out-of-fold loss of each row, with the simplest candidate first.
    """
    mean_losses = {name: float(losses.mean()) for name, losses in candidate_losses.items()}
    best_losses = candidate_losses[min(mean_losses, key=mean_losses.__getitem__)]
    sample = PatientSample(len(patient_ids), patient_ids)

    def is_within_tolerance(losses: FloatArray) -> bool:
        excess = losses - best_losses
        standard_error = np.sqrt(np.square(sample.sum_by_patient(excess - excess.mean())).sum()) / len(excess)
        return bool(excess.mean() <= prior.tolerance_standard_errors * standard_error)

    chosen = next(name for name, losses in candidate_losses.items() if is_within_tolerance(losses))
    return UpdateChoice(chosen, mean_losses, note)


def get_small_sample_choice(patient_ids: IntArray) -> UpdateChoice | None:
    """Return the choice of no change if there are fewer than MIN_UPDATE_PATIENTS patients, and otherwise None."""
    patient_count = count_patients(patient_ids)
    if patient_count >= MIN_UPDATE_PATIENTS:
        return None
    return UpdateChoice(
        "none", {}, f"an update requires {MIN_UPDATE_PATIENTS} patients, and there were {patient_count}"
    )
