"""Fitting many models in parallel, and predicting with refits for the analyses that need only outcome risks."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import chain, groupby

import numpy as np

from gibleed.cohort.cohort import Cohort
from gibleed.cohort.loading import LoadedCohort
from gibleed.methods.fitting import ModelFit, fit_model
from gibleed.methods.training_data import TrainingData
from gibleed.model.columns import format_column_name
from gibleed.model.model import Model
from gibleed.model_selection.predictions import PredictionColumns, build_tied_rankings, predict_without_ranges
from gibleed.utils.parallel import ProgressCallback, iterate_job_results
from gibleed.utils.typing import FloatArray, IntArray


@dataclass(frozen=True)
class FitRequest:
    """One model to fit."""

    training_data: TrainingData
    method: str
    # Indices into the cohort of `training_data`. The fit receives only these rows.
    row_indices: IntArray


def start_fitting(requests: Sequence[FitRequest], stage: str, progress: ProgressCallback) -> Iterator[ModelFit]:
    """Start `requests` in the background, and return an iterator of their fits that reports progress as `stage`.

    Consecutive requests for the same rows of the same data are one job, so that their methods share preprocessing.
    """
    groups = groupby(requests, key=lambda request: (id(request.training_data), id(request.row_indices)))
    job_results = iterate_job_results([partial(_fit_same_rows, list(group)) for _, group in groups])

    def iterate_fits() -> Iterator[ModelFit]:
        progress(stage, 0, len(requests))
        for completed_count, fit in enumerate(chain.from_iterable(job_results), 1):
            progress(stage, completed_count, len(requests))
            yield fit

    return iterate_fits()


def fit_models(requests: Sequence[FitRequest], stage: str, progress: ProgressCallback) -> list[ModelFit]:
    """Run `requests` in parallel and return their fits in order, reporting progress under the name `stage`."""
    return list(start_fitting(requests, stage, progress))


def _fit_same_rows(requests: Sequence[FitRequest]) -> list[ModelFit]:
    training_data = requests[0].training_data
    training_data = replace(training_data, cohort=training_data.cohort.take(requests[0].row_indices))
    return [fit_model(training_data, request.method) for request in requests]


def build_outcome_training_data(loaded_cohort: LoadedCohort) -> TrainingData:
    """Return training data with every dose missing, so that only the outcomes are fitted.

    The doses stay in the study, because their `when` also identifies the transfusion outcome.
    """
    cohort = loaded_cohort.cohort
    return TrainingData(
        loaded_cohort.study, replace(cohort, doses={name: np.full(cohort.row_count, np.nan) for name in cohort.doses})
    )


def predict_fold_risks(
    models: Sequence[tuple[Model, IntArray]], cohort: Cohort, *, withheld_input: str = ""
) -> tuple[PredictionColumns, list[PredictionColumns]]:
    """Predict the rows paired with each of `models`, with NaN in any other row and `withheld_input` set to missing.

    Also return each model's predictions for every row, if there is more than one model.
    """
    model_columns = [
        predict_without_ranges(
            # A copy would be compiled again.
            model.model_copy(update={"products": {}}) if model.products else model,
            withhold_input(model, model.encode_patients(cohort.patients), withheld_input),
        )
        for model, _ in models
    ]
    columns: PredictionColumns = {}
    for (model, row_indices), predictions in zip(models, model_columns, strict=True):
        for name, values in predictions.items():
            columns.setdefault(name, np.full(cohort.row_count, np.nan))[row_indices] = values[row_indices]
        # An outcome that no training row recorded has no risk, though the other outcomes still do.
        for name in (name for name, outcome in model.outcomes.items() if not outcome.patient_count):
            columns[format_column_name(name, "risk")][row_indices] = np.nan
    return columns | build_tied_rankings(model_columns), model_columns if len(models) > 1 else []


def withhold_input(model: Model, inputs: FloatArray, name: str) -> FloatArray:
    """Set the input `name`, and every input derived from it, to missing in `inputs`, which is modified and returned."""
    for input_index, model_input in enumerate(model.inputs):
        if model_input.name == name:
            inputs[:, input_index] = np.nan
        elif name in model_input.components:
            withhold_input(model, inputs, model_input.name)
    return inputs
