"""Fitting the final models, and cross-validating the whole procedure that produced them."""

from collections.abc import Mapping
from dataclasses import dataclass

import numpy as np

from gibleed.cohort.cohort import Cohort
from gibleed.cohort.loading import LoadedCohort
from gibleed.methods.fitting import ModelFit
from gibleed.methods.training_data import TrainingData
from gibleed.model_selection.baselines import add_baseline_predictions
from gibleed.model_selection.predictions import SplitPredictions, predict_cross_validation_split, predict_unseen_split
from gibleed.model_selection.refitting import FitRequest, fit_models
from gibleed.model_selection.splits import SplitIndices
from gibleed.utils.parallel import ProgressCallback


@dataclass(frozen=True)
class TrainingResult:
    """Every fit of a training run, and its predictions on each split."""

    loaded_cohort: LoadedCohort
    split_indices: SplitIndices
    # By method: the fit on all development rows, and the fit of each fold.
    final_fits: Mapping[str, ModelFit]
    fold_fits: Mapping[str, list[ModelFit]]
    # Cross-validation, then the internal split and the hold-out if the study has them.
    splits: tuple[SplitPredictions, ...]

    @property
    def chosen_fit(self) -> ModelFit:
        """The final fit of the study's `method`."""
        return self.final_fits[self.loaded_cohort.study.model.method]


def fit_and_cross_validate(
    loaded_cohort: LoadedCohort, split_indices: SplitIndices, progress: ProgressCallback
) -> TrainingResult:
    """Fit each of the study's methods on the development rows and on each fold, and predict every split."""
    study = loaded_cohort.study
    training_data = TrainingData(study, loaded_cohort.cohort)
    methods = study.model.method_names
    requests = [
        FitRequest(training_data, method, row_indices)
        for row_indices in (split_indices.development_indices, *split_indices.get_train_indices("cv"))
        for method in methods
    ]
    fits = fit_models(requests, "Fitting", progress)
    final_fits = dict(zip(methods, fits[: len(methods)], strict=True))
    fold_fits = {method: fits[len(methods) + index :: len(methods)] for index, method in enumerate(methods)}

    splits = _predict_splits(loaded_cohort.cohort, split_indices, final_fits, fold_fits, study.model.method)
    splits = [_add_baselines(loaded_cohort, split_indices, split) for split in splits]
    return TrainingResult(loaded_cohort, split_indices, final_fits, fold_fits, tuple(splits))


def _predict_splits(
    cohort: Cohort,
    split_indices: SplitIndices,
    final_fits: Mapping[str, ModelFit],
    fold_fits: Mapping[str, list[ModelFit]],
    chosen_method: str,
) -> list[SplitPredictions]:
    development_indices = split_indices.development_indices
    test_indices = [np.searchsorted(development_indices, indices) for _, indices in split_indices.build_folds()]
    fold_models = {method: [fit.model for fit in fits] for method, fits in fold_fits.items()}
    splits = [
        predict_cross_validation_split(cohort.take(development_indices), fold_models, test_indices, chosen_method)
    ]
    final_models = {method: fit.model for method, fit in final_fits.items()}
    for name, row_indices in (("internal", split_indices.internal_indices), ("holdout", split_indices.holdout_indices)):
        if len(row_indices):
            splits.append(predict_unseen_split(name, cohort.take(row_indices), final_models, chosen_method))
    return splits


def _add_baselines(
    loaded_cohort: LoadedCohort, split_indices: SplitIndices, split: SplitPredictions
) -> SplitPredictions:
    """Calibrate the baselines on the same training rows as each of the split's models."""
    test_indices = [indices for _, indices in split.models]
    folds = list(zip(split_indices.get_train_indices(split.name), test_indices, strict=True))
    return add_baseline_predictions(split, loaded_cohort.study, loaded_cohort.cohort, folds)
