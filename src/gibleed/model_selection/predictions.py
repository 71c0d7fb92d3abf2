"""Predictions for patients who were not in the predicting model's training data, and the tables made from them."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gibleed.clinical.safety import format_ternary
from gibleed.cohort.cohort import Cohort
from gibleed.cohort.prediction_frames import build_prediction_frame
from gibleed.disclosure import MIN_GROUP_PATIENTS, is_reportable
from gibleed.evaluation.inputs import get_constant_risk_reason
from gibleed.evaluation.observed import ObservedOutcome
from gibleed.evaluation.outcomes import RiskEvaluator
from gibleed.model.columns import PRODUCT_QUANTITIES, Quantity, format_column_name, parse_column_target
from gibleed.model.model import Model
from gibleed.model.prediction import predict_patients
from gibleed.utils.arrays import iter_blocks
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

# Arrays with one entry for each row, keyed by the names of `gibleed.model.columns`.
PredictionColumns = dict[str, NDArray[Any]]
_Predictions = TypeVar("_Predictions")
SMALL_CLASS_REASON = f"fewer than {MIN_GROUP_PATIENTS} patients had the outcome, or were free of it"
_BLOCK_SIZE = 400_000
_COMPARATOR_QUANTITIES: tuple[Quantity, ...] = ("ranking", *PRODUCT_QUANTITIES)


@dataclass(frozen=True)
class OutcomePredictions:
    """One method's predicted risks of one outcome, with the observed values."""

    observed: FloatArray
    risk: FloatArray
    threshold: FloatArray
    patient_ids: IntArray
    # The values that patients are ranked by: a published score's points, or else the risk.
    ranking: FloatArray
    # In cross-validation, the same rows as predicted by each fold's model, from which intervals are widened.
    folds: tuple["OutcomePredictions", ...] = ()

    @property
    def complete_mask(self) -> BoolArray:
        """The rows that have both an observed value and a risk."""
        return ~np.isnan(self.observed + self.risk)

    @property
    def counts(self) -> dict[str, int]:
        """The numbers of rows and events, under their metrics.json keys."""
        return {"n": len(self.observed), "events": int(self.observed.sum())}

    @property
    def has_small_class(self) -> bool:
        """Whether the patients with the outcome, or those without it, are too few to describe."""
        return any(
            len(patient_ids) > 0 and not is_reportable(patient_ids)
            for patient_ids in (self.patient_ids.compress(self.observed == value) for value in (0, 1))
        )

    def select_rows(self, row_mask: BoolArray) -> "OutcomePredictions":
        """Return the complete rows among those of `row_mask`."""
        return take_rows(self, row_mask & self.complete_mask)

    def drop_missing(self) -> "OutcomePredictions":
        """Return the complete rows."""
        return take_rows(self, self.complete_mask)

    def build_evaluator(
        self, seed: int = 0, draws: int | None = None, *, outcome: ObservedOutcome | None = None
    ) -> RiskEvaluator:
        """Return an evaluator of these rows, which must be complete. `outcome` is that of another on the same rows."""
        sets = (self, *self.folds)
        return RiskEvaluator(
            outcome or ObservedOutcome(self.observed, self.patient_ids),
            [rows.risk for rows in sets],
            thresholds=[rows.threshold for rows in sets],
            rankings=[rows.ranking for rows in sets],
            seed=seed,
            draws=draws,
        )


def take_rows(predictions: _Predictions, row_mask: BoolArray) -> _Predictions:
    """Select `row_mask` in a dataclass of columns and in its `folds`. A column that they share is copied once."""
    if row_mask.all():
        return predictions
    row_indices = np.flatnonzero(row_mask)
    selected_columns: dict[int, NDArray[Any]] = {}

    def take_column(column: NDArray[Any]) -> NDArray[Any]:
        if id(column) not in selected_columns:
            selected_columns[id(column)] = column[row_indices]
        return selected_columns[id(column)]

    def take_columns(rows: Any) -> Any:
        columns = {name: take_column(column) for name, column in vars(rows).items() if name != "folds"}
        return type(rows)(**columns, folds=tuple(map(take_columns, rows.folds)))

    return take_columns(predictions)


@dataclass(frozen=True)
class SplitPredictions:
    """Every method's predictions for the rows of one split.

    Attributes
    ----------
    name : {"cv", "internal", "holdout"}
        The split.
    cohort : Cohort
        The split's rows.
    predictions : mapping of str to PredictionColumns
        By method, the columns of `predict_all_rows`. A comparator may have only those of `predict_without_ranges`,
        and a baseline only those of what it predicts, with NaN in a row that it cannot score.
    models : tuple of (Model, ndarray)
        The models of `method`, each with the indices of the rows that it predicted. Empty if no model was fitted.
    fold_predictions : mapping of str to sequence of PredictionColumns
        In cross-validation, by method, the columns of `predict_without_ranges` from each fold's model on every row.
    method : str
        The key of `predictions` that the others are compared with. It may be omitted if there is only one.
    """

    name: str
    cohort: Cohort
    predictions: Mapping[str, PredictionColumns]
    models: tuple[tuple[Model, IntArray], ...] = ()
    fold_predictions: Mapping[str, Sequence[PredictionColumns]] = field(default_factory=dict)
    method: str = field(default="", kw_only=True)

    def __post_init__(self) -> None:
        if not self.method and len(self.predictions) == 1:
            (only_method,) = self.predictions
            object.__setattr__(self, "method", only_method)

    @property
    def columns(self) -> PredictionColumns:
        """The predictions of `method`."""
        return self.predictions[self.method]

    @property
    def comparators(self) -> list[str]:
        """Every method but `method`."""
        return [method for method in self.predictions if method != self.method]

    def list_methods(self, target: str) -> list[str]:
        """Return the methods that predict `target`."""
        risk_column = format_column_name(target, "risk")
        return [method for method, columns in self.predictions.items() if risk_column in columns]

    def get_outcome_predictions(self, outcome: str, method: str | None = None) -> OutcomePredictions:
        """Return the predictions of `outcome` by `method`, or by the split's own method."""
        method = method or self.method
        return build_outcome_predictions(
            self.cohort, self.predictions[method], outcome, self.fold_predictions.get(method, ())
        )


def build_outcome_predictions(
    cohort: Cohort, columns: PredictionColumns, outcome: str, fold_columns: Sequence[PredictionColumns] = ()
) -> OutcomePredictions:
    """Pair the predictions of `outcome` in `columns`, and in each of `fold_columns`, with the observed values."""
    return OutcomePredictions(
        observed=cohort.outcomes[outcome],
        risk=columns[format_column_name(outcome, "risk")],
        threshold=columns[format_column_name(outcome, "threshold")],
        patient_ids=cohort.patient_ids,
        ranking=get_ranking(columns, outcome),
        folds=tuple(build_outcome_predictions(cohort, fold, outcome) for fold in fold_columns),
    )


def get_ranking(columns: PredictionColumns, target: str) -> FloatArray:
    """Return the ranking column of `target`, or its risk column if it has none."""
    return columns.get(format_column_name(target, "ranking"), columns[format_column_name(target, "risk")])


def predict_all_rows(model: Model, cohort: Cohort) -> PredictionColumns:
    """Return the columns of `predict`, each outcome's threshold, and `would_be_refused`.

    Rows that `predict` would reject are predicted too: they are often the sickest, so validation must include them.
    """
    predictions = predict_patients(model, cohort.patients, reject=False)
    thresholds = {
        format_column_name(name, "threshold"): np.full(cohort.row_count, outcome.threshold or np.nan)
        for name, outcome in model.outcomes.items()
    }
    rejected = format_ternary(predictions.flags.rejected_mask.astype(float))
    return {**predictions.columns, **thresholds, "would_be_refused": rejected}


def predict_without_ranges(model: Model, inputs: FloatArray) -> PredictionColumns:
    """Return the risks, thresholds and doses of `predict_all_rows`, without the costly ranges for missing inputs."""
    # Blocks keep the working arrays small.
    blocks = [
        model.predict_risks(inputs[block], with_ranges=False).to_columns()
        for block in iter_blocks(max(len(inputs), 1), inputs.shape[1], _BLOCK_SIZE)
    ]
    columns: PredictionColumns = {name: np.concatenate([block[name] for block in blocks]) for name in blocks[0]}
    # site_predictions.csv has this order, with each outcome's threshold beside its risk.
    outcome_columns: PredictionColumns = {}
    for name, outcome in model.outcomes.items():
        risk_column = format_column_name(name, "risk")
        outcome_columns[risk_column] = columns[risk_column]
        outcome_columns[format_column_name(name, "threshold")] = np.broadcast_to(
            outcome.threshold or np.nan, len(inputs)
        )
    return outcome_columns | columns


def predict_unseen_split(
    name: str, cohort: Cohort, models: Mapping[str, Model], method: str | None = None
) -> SplitPredictions:
    """Predict `cohort` with each of `models`, which are keyed by method. `method` is needed if there are several."""
    if method is None:
        (method,) = models
    predictions = {model_method: predict_all_rows(model, cohort) for model_method, model in models.items()}
    return SplitPredictions(name, cohort, predictions, ((models[method], np.arange(cohort.row_count)),), method=method)


def predict_cross_validation_split(
    cohort: Cohort, models: Mapping[str, Sequence[Model]], test_indices: Sequence[IntArray], method: str
) -> SplitPredictions:
    """Predict each fold's `test_indices` with that fold's model. `models` has one model a fold for each method."""
    predictions = {}
    fold_predictions = {}
    for model_method, fold_models in models.items():
        fold_columns = [predict_without_ranges(model, model.encode_patients(cohort.patients)) for model in fold_models]
        # No output has a comparator's ranges for missing inputs.
        if model_method == method:
            out_of_fold_columns = _predict_out_of_fold(cohort, fold_models, test_indices)
        else:
            out_of_fold_columns = combine_fold_columns(fold_columns, test_indices)
        predictions[model_method] = out_of_fold_columns | build_tied_rankings(fold_columns)
        fold_predictions[model_method] = fold_columns
    chosen_models = tuple(zip(models[method], test_indices, strict=True))
    return SplitPredictions("cv", cohort, predictions, chosen_models, fold_predictions, method=method)


def combine_fold_columns(
    fold_columns: Sequence[PredictionColumns], test_indices: Sequence[IntArray]
) -> PredictionColumns:
    """Select each fold's `test_indices` from its predictions for every row."""
    columns = {}
    for name, first_column in fold_columns[0].items():
        columns[name] = first_column
        if any(fold[name] is not first_column for fold in fold_columns):
            columns[name] = first_column.copy()
            for fold, row_indices in zip(fold_columns[1:], test_indices[1:], strict=True):
                columns[name][row_indices] = fold[name][row_indices]
    return columns


def _predict_out_of_fold(
    cohort: Cohort, fold_models: Sequence[Model], test_indices: Sequence[IntArray]
) -> PredictionColumns:
    folds = [
        predict_all_rows(model, cohort.take(indices)) for model, indices in zip(fold_models, test_indices, strict=True)
    ]
    row_order = np.argsort(np.concatenate(test_indices))
    columns = {}
    for name in dict.fromkeys(name for fold in folds for name in fold):
        # A fold with too few events for a rule-out threshold has no low-risk column, which counts as "no".
        chunks = [fold[name] if name in fold else format_ternary(np.zeros(len(fold["status"]))) for fold in folds]
        columns[name] = np.concatenate(chunks)[row_order]
    return columns


def build_tied_rankings(model_columns: Sequence[PredictionColumns]) -> PredictionColumns:
    """Return a constant ranking for each target that some model gives a constant risk, so that it has no pooled AUROC.

    Such a risk is the rate in the model's training patients. Pooled with other models' risks it says nothing of
    discrimination, and ranks patients backwards. Each of `model_columns` is one model's predictions for every row.
    """
    return {
        format_column_name(target, "ranking"): np.zeros(len(risks))
        for columns in model_columns
        for name, risks in columns.items()
        if (target := parse_column_target(name, "risk")) and len(risks) and get_constant_risk_reason(risks)
    }


def drop_ranking_columns(columns: PredictionColumns) -> PredictionColumns:
    """Remove the ranking columns, so that a file's columns do not depend on the number of events."""
    return {name: values for name, values in columns.items() if not parse_column_target(name, "ranking")}


def build_predictions_table(splits: Sequence[SplitPredictions]) -> pl.DataFrame:
    """Build predictions.csv: the predictions of each split's own method, with the observed outcomes and doses."""
    frames = []
    for split in splits:
        cohort = split.cohort
        columns = {
            **_build_key_columns(split),
            **drop_ranking_columns(split.columns),
            **cohort.outcomes,
            **cohort.doses,
        }
        frames.append(build_prediction_frame(columns).cast(dict.fromkeys(cohort.outcomes, pl.Int8)))
    return _concatenate_in_file_order(frames)


def build_comparator_table(splits: Sequence[SplitPredictions]) -> pl.DataFrame:
    """Build rival_predictions.csv: the comparators' predictions as `<method>.<column>`, ordered as predictions.csv."""
    frames = []
    for split in splits:
        comparator_columns = {
            f"{method}.{name}": values
            for method in split.comparators
            for name, values in split.predictions[method].items()
            if values.dtype == float and any(parse_column_target(name, quantity) for quantity in _COMPARATOR_QUANTITIES)
        }
        frames.append(build_prediction_frame(_build_key_columns(split) | comparator_columns))
    return _concatenate_in_file_order(frames)


def build_holdout_mask(splits: Sequence[SplitPredictions]) -> pl.Series:
    """Return whether the study's `holdout` rule selects each line of `build_predictions_table`.

    That is not the same as the split "holdout": an update cross-validates such rows, and the published scores are
    validated on all rows.
    """
    frames = [
        build_prediction_frame(_build_key_columns(split)).with_columns(is_holdout=split.cohort.holdout_mask)
        for split in splits
    ]
    return _concatenate_in_file_order(frames)["is_holdout"]


def _build_key_columns(split: SplitPredictions) -> PredictionColumns:
    return {"row": split.cohort.row_numbers, "split": np.full(split.cohort.row_count, split.name)}


def _concatenate_in_file_order(frames: list[pl.DataFrame]) -> pl.DataFrame:
    """The hold-out comes last, since it may be a separate file whose rows are also numbered from 1."""
    return pl.concat(frames, how="diagonal_relaxed").sort(pl.col("split") == "holdout", "row", maintain_order=True)
