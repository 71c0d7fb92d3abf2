"""`TargetData`: the training data of one target, which is all that a method receives."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any

import numpy as np

from gibleed.methods.sampling import assign_folds, split_by_fold
from gibleed.model.functions.additive import MainEffect
from gibleed.model.inputs import ModelInput
from gibleed.study.schema import ModelSettings
from gibleed.utils.typing import FloatArray, IntArray

INNER_FOLD_COUNT = 5


@dataclass(frozen=True)
class TargetData:
    """The training rows in which one outcome, or one product's dose, is recorded.

    Attributes
    ----------
    inputs : tuple of ModelInput
        Description of each input column.
    all_inputs : ndarray of shape (n_training_rows, n_inputs)
        Inputs of every training row, with or without this target. Clipping and imputation are fitted on all of them.
    row_indices : ndarray of shape (n_rows,)
        The rows of `all_inputs` in which the target is recorded.
    observed : ndarray of shape (n_rows,)
        The target: 0 or 1, or a positive dose.
    monotonic_constraints : ndarray of shape (n_inputs,)
        1 if the prediction must not decrease as the input increases, -1 if it must not increase, and otherwise 0.
    prior_signs : ndarray of shape (n_inputs,)
        Expected sign of each input's effect, whether or not it is a constraint.
    patient_ids : ndarray of shape (n_rows,)
        Patient of each row. A patient's rows share an inner fold.
    group_ids : ndarray of shape (n_rows,)
        Stratum of hospital, cause and period, for group-robust reweighting.
    settings : ModelSettings
        The study's `[model]` table.
    prior_curves : mapping of int to MainEffect
        Prior mean of the log-odds as a function of an input, by input index.
    excluded_pairs : frozenset of frozenset of str
        Pairs of input names that must not interact, for ablation.
    inner_fold_count : int
        Number of inner cross-validation folds.
    sample_weights : ndarray of shape (n_rows,), optional
        Positive frequency weight of each row. Only the scikit-learn estimators set this.
    preprocessing_cache : dict
        What `fit_preprocessor` has computed from `all_inputs`, by clipping percentile. Targets that have the same
        `all_inputs` may share it.
    """

    inputs: tuple[ModelInput, ...]
    all_inputs: FloatArray
    row_indices: IntArray
    observed: FloatArray
    monotonic_constraints: IntArray
    prior_signs: IntArray
    patient_ids: IntArray
    group_ids: IntArray
    settings: ModelSettings
    prior_curves: Mapping[int, MainEffect] = field(default_factory=dict)
    excluded_pairs: frozenset[frozenset[str]] = frozenset()
    inner_fold_count: int = INNER_FOLD_COUNT
    sample_weights: FloatArray | None = None
    preprocessing_cache: dict[float, Any] = field(default_factory=dict, repr=False, compare=False)

    @property
    def input_values(self) -> FloatArray:
        """Inputs of the rows in which the target is recorded."""
        return self.all_inputs[self.row_indices]

    @property
    def row_weights(self) -> FloatArray:
        """`sample_weights`, or ones if there are none."""
        return np.ones(len(self.observed)) if self.sample_weights is None else self.sample_weights

    @property
    def smoothed_event_rate(self) -> float:
        """The rate of a binary target after adding half an event and half a non-event, so it is never 0 or 1."""
        return float((self.row_weights @ self.observed + 0.5) / (self.row_weights.sum() + 1))

    @cached_property
    def fold_ids(self) -> IntArray:
        """Inner fold of each row, numbered from 0 with no empty fold."""
        fold_ids = assign_folds(self.observed, self.patient_ids, self.inner_fold_count, self.settings.seed)
        return np.unique(fold_ids, return_inverse=True)[1]

    def get_sample_weights(self, row_indices: IntArray | slice) -> FloatArray | None:
        """Return the `sample_weights` of some rows, or None if there are none."""
        return None if self.sample_weights is None else self.sample_weights[row_indices]

    def compute_mean(self, row_values: FloatArray) -> float:
        """Compute the weighted mean of one value for each row."""
        return float(np.average(row_values, weights=self.sample_weights))

    def split_folds(self) -> list[tuple[IntArray, IntArray]]:
        """Return the training and test indices of each inner fold, as indices into `observed`."""
        return split_by_fold(self.fold_ids)

    def select_out_of_fold(self, fold_scores: FloatArray) -> FloatArray:
        """Select from `fold_scores`, of shape (n_folds, n_rows), each row's score by the model that excluded it."""
        return fold_scores[self.fold_ids, np.arange(len(self.observed))]

    def with_observed(self, observed: FloatArray) -> "TargetData":
        """Return a copy with other target values, such as log doses."""
        return replace(self, observed=observed)

    def without_constraints(self) -> "TargetData":
        """Return a copy with no monotonic constraints."""
        return replace(self, monotonic_constraints=np.zeros_like(self.monotonic_constraints))
