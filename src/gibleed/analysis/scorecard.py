"""Derivation and validation of a scorecard (points chart) for one outcome.

The full model is refitted on its strongest inputs, and `gibleed.methods.scorecard` distils that reduced model into
points. Each fold of cross-validation repeats all three steps.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from itertools import pairwise
from typing import Any

import numpy as np
import polars as pl

from gibleed.analysis.comparison import classify_difference
from gibleed.analysis.metrics import (
    MetricSet,
    build_paired_evaluators,
    compare_risks,
    compare_risks_analytic,
    convert_to_json,
    evaluate_group,
    evaluate_risks,
    locate_interval,
)
from gibleed.analysis.sample_size import count_candidate_parameters, count_patients_and_events
from gibleed.clinical.safety import format_ternary
from gibleed.clinical.units import Unit
from gibleed.clinical.variables import find_unit, find_variable
from gibleed.cohort.cohort import Cohort
from gibleed.cohort.prediction_frames import build_prediction_frame
from gibleed.disclosure import is_reportable
from gibleed.evaluation.sample_size import DevelopmentSampleSize, assess_development_size
from gibleed.exceptions import InputError
from gibleed.methods.feature_selection import restrict_predictors, select_strongest_inputs
from gibleed.methods.fitting import fit_model
from gibleed.methods.inputs import anonymize_inputs
from gibleed.methods.scorecard import Scorecard, distill_scorecard
from gibleed.methods.training_data import TrainingData
from gibleed.model.columns import format_column_name
from gibleed.model.inputs import ModelInput, encode_inputs
from gibleed.model.model import Model
from gibleed.model.prediction import predict_patients
from gibleed.model_selection.baselines import add_baseline_predictions
from gibleed.model_selection.predictions import (
    OutcomePredictions,
    SplitPredictions,
    build_outcome_predictions,
    build_tied_rankings,
)
from gibleed.model_selection.splits import SplitIndices, split_cohort
from gibleed.study.schema import REDUCED_MODEL_SUFFIX, Study
from gibleed.utils.parallel import ProgressCallback, run_jobs
from gibleed.utils.typing import FloatArray

# The keys of the scorecard, the reduced model and the full model in chart.json and chart-predictions.csv.
PREDICTOR_NAMES = ("chart", "short", "full")
# The difference between the scorecard's risk and the full model's above which the two are said to disagree.
MAX_RISK_DIFFERENCE = 0.2
# The distance of observed/expected from 1 above which a significant miscalibration is a warning.
_MAX_CALIBRATION_RATIO_ERROR = 0.1
_RISK_BAND_EDGES = (0, 0.05, 0.1, 0.2, 0.4, 0.6, 0.8, np.inf)


@dataclass(frozen=True)
class ScorecardFit:
    """A scorecard and the two models from which it was derived, all fitted to the same patients."""

    full_model: Model
    reduced_model: Model
    scorecard: Scorecard


@dataclass(frozen=True)
class RiskBand:
    """The rows whose scorecard risk is in [low, high). A None was withheld under the disclosure rule."""

    low: float
    high: float
    row_count: int
    mean_risk: float | None
    event_count: int | None


@dataclass(frozen=True)
class ScorecardEvaluation:
    """The performance of a scorecard on one split.

    Attributes
    ----------
    metrics : dict of {str: MetricSet}
        The metrics of each of PREDICTOR_NAMES.
    difference : MetricSet
        The scorecard's metrics minus the full model's.
    rejected_metrics : MetricSet
        The scorecard's metrics on the rows that lack a required item, which the printed page gives no total.
    risk_bands : list of RiskBand
        Observed against predicted risk, in the bands that contain any rows.
    """

    metrics: dict[str, MetricSet]
    difference: MetricSet
    rejected_metrics: MetricSet
    risk_bands: list[RiskBand]

    @property
    def is_better_than_chance(self) -> bool:
        """Whether the interval of the scorecard's AUROC lies above 0.5."""
        return locate_interval(self.metrics["chart"]["auroc"], 0.5) == "above"

    @property
    def miscalibrated_ratio(self) -> float | None:
        """The scorecard's observed/expected ratio if it differs from 1 both significantly and materially."""
        ratio = self.metrics["chart"]["observed_expected"]
        if ratio.estimate is None or locate_interval(ratio, 1) == "overlapping":
            return None
        return ratio.estimate if abs(ratio.estimate - 1) > _MAX_CALIBRATION_RATIO_ERROR else None

    def to_json(self) -> dict[str, Any]:
        """Convert the evaluation to its form in chart.json."""
        return {
            **{name: metrics.to_json() for name, metrics in self.metrics.items()},
            "difference": self.difference.to_json(),
            "would_be_refused": {"n": self.rejected_metrics.row_count, "events": self.rejected_metrics.event_count},
        }


@dataclass(frozen=True)
class ScorecardAnalysis:
    """The result of `analyze_scorecard`.

    Attributes
    ----------
    outcome : str
        The predicted outcome.
    scorecard : Scorecard
        The scorecard derived from all development patients.
    full_model : Model
        The model behind it. Its `performance` holds what `find_model_warnings` needs.
    sample_size : DevelopmentSampleSize
        Riley's criteria for the development patients.
    evaluations : dict of {str: ScorecardEvaluation}
        The performance on each split, from the strictest to cross-validation.
    predictions : polars.DataFrame
        The content of chart-predictions.csv.
    underestimated_count, overestimated_count : int
        Rows of `predictions` where the scorecard's risk is more than MAX_RISK_DIFFERENCE below, or above, the full
        model's.
    fold_count : int
        Number of cross-validation folds.
    item_fold_counts : Counter of str
        For each input, the number of folds whose scorecard included it.
    """

    outcome: str
    scorecard: Scorecard
    full_model: Model
    sample_size: DevelopmentSampleSize
    evaluations: dict[str, ScorecardEvaluation]
    predictions: pl.DataFrame
    underestimated_count: int
    overestimated_count: int
    fold_count: int
    item_fold_counts: Counter[str]

    @property
    def strictest_split(self) -> str:
        """The split that tests the scorecard most strictly: "holdout", else "internal", else "cv"."""
        return next(iter(self.evaluations))


@dataclass(frozen=True)
class _ScorecardSplit:
    """One split's rows, with the columns of `_predict_columns` from a fit that was not trained on them."""

    name: str
    cohort: Cohort
    columns: dict[str, FloatArray]
    # In cross-validation, the columns of each fold's fit on every row.
    fold_columns: Sequence[dict[str, FloatArray]] = ()

    def get_predictions(self, predictor_name: str, outcome: str) -> OutcomePredictions:
        """Pair the risks of one of PREDICTOR_NAMES with the observed outcomes."""
        pooled_columns, *fold_columns = (
            {
                format_column_name(outcome, "risk"): columns[predictor_name],
                format_column_name(outcome, "threshold"): columns["threshold"],
            }
            for columns in (self.columns, *self.fold_columns)
        )
        pooled_columns |= build_tied_rankings(fold_columns)
        return build_outcome_predictions(self.cohort, pooled_columns, outcome, fold_columns)


def analyze_scorecard(study: Study, cohort: Cohort, outcome: str, progress: ProgressCallback) -> ScorecardAnalysis:
    """Derive a scorecard for `outcome`, and validate it on the same splits as the study's model."""
    split_indices = split_cohort(study, cohort)
    outcome_study = _restrict_study_to_outcome(study, outcome)
    progress("Fitting", 0, 1)
    training_sets = [split_indices.development_indices, *split_indices.get_train_indices("cv")]
    final_fit, *fold_fits = run_jobs(
        [partial(derive_scorecard, outcome_study, cohort.take(row_indices), outcome) for row_indices in training_sets]
    )
    progress("Fitting", 1, 1)
    if len(set(final_fit.scorecard.risks)) < 2:
        raise InputError(
            f"No input changes the risk of {outcome} enough to earn a point, so there is no chart.",
            code="chart.no_points",
        )

    development_cohort = cohort.take(split_indices.development_indices)
    counts = count_patients_and_events(development_cohort.patient_ids, development_cohort.outcomes[outcome])
    sample_size = assess_development_size(*counts, count_candidate_parameters(study, cohort))
    splits = _predict_splits(cohort, split_indices, final_fit, fold_fits, outcome)
    performance = {
        "sample_size": {outcome: convert_to_json(sample_size)},
        "worse_than": {outcome: _find_better_baselines(outcome_study, cohort, split_indices, splits[0], outcome)},
    }
    predictions = pl.concat(_build_predictions_table(split, outcome) for split in splits)
    risk_differences = predictions["chart_risk"] - predictions["full_risk"]
    return ScorecardAnalysis(
        outcome=outcome,
        scorecard=final_fit.scorecard,
        full_model=final_fit.full_model.model_copy(update={"performance": performance}),
        sample_size=sample_size,
        evaluations={split.name: _evaluate_split(split, outcome, study.model.seed) for split in splits},
        predictions=predictions.sort("row", maintain_order=True),
        underestimated_count=int((risk_differences < -MAX_RISK_DIFFERENCE).sum()),
        overestimated_count=int((risk_differences > MAX_RISK_DIFFERENCE).sum()),
        fold_count=len(fold_fits),
        item_fold_counts=Counter(item.input.name for fit in fold_fits for item in fit.scorecard.items),
    )


def derive_scorecard(study: Study, cohort: Cohort, outcome: str) -> ScorecardFit:
    """Fit the full model, the reduced model and the scorecard, using only `cohort`."""
    method = study.model.method.removesuffix(REDUCED_MODEL_SUFFIX)
    training_data = TrainingData(study, cohort)
    full_model = fit_model(training_data, method).model
    importances = np.array([model_input.importance for model_input in full_model.inputs])
    selected_names = select_strongest_inputs(full_model.inputs, importances)
    reduced_model = full_model
    if len(selected_names) < len(full_model.inputs):
        reduced_data = replace(training_data, study=restrict_predictors(study, selected_names))
        reduced_model = fit_model(reduced_data, method).model
    # A derived input would need division at the bedside, so it acts only through its components.
    raw_inputs = [model_input for model_input in reduced_model.inputs if not model_input.components]
    scorecard = distill_scorecard(
        raw_inputs,
        anonymize_inputs(raw_inputs, encode_inputs(raw_inputs, cohort.patients).values, cohort.patient_ids),
        _predict_risks(reduced_model, cohort, outcome),
        training_data.get_constraints(outcome),
        [_get_display_unit(study, model_input) for model_input in raw_inputs],
    )
    return ScorecardFit(full_model, reduced_model, scorecard)


def _restrict_study_to_outcome(study: Study, outcome: str) -> Study:
    """Keep only `outcome` and its components.

    The red-cell dose is kept only if it identifies an outcome of another name as transfusion, which determines that
    outcome's monotonic constraints.
    """
    names = {outcome, *study.get_component_outcomes(outcome)}
    outcomes = {name: spec for name, spec in study.outcomes.items() if name in names}
    doses = {
        name: spec for name, spec in study.doses.items() if name == "red_cells" and spec.when in names - {"transfusion"}
    }
    return study.model_copy(update={"outcomes": outcomes, "doses": doses})


def _get_display_unit(study: Study, model_input: ModelInput) -> Unit:
    """Return the unit that the study declares for an input, which is the one used on its wards."""
    variable = find_variable(model_input.name)
    unit_name = study.predictors[model_input.name].unit
    unit = find_unit(variable, unit_name) if variable and unit_name else None
    return unit or Unit(model_input.unit, "")


def _predict_risks(model: Model, cohort: Cohort, outcome: str) -> FloatArray:
    return predict_patients(model, cohort.patients, reject=False).columns[format_column_name(outcome, "risk")]


def _predict_columns(fit: ScorecardFit, cohort: Cohort, outcome: str) -> dict[str, FloatArray]:
    """Predict every row. A missing required item scores as any other missing value, and sets `would_be_refused`."""
    inputs = fit.reduced_model.inputs
    input_columns = encode_inputs(inputs, cohort.patients).values.T
    values = {model_input.name: column for model_input, column in zip(inputs, input_columns, strict=True)}
    totals = fit.scorecard.compute_totals(values)
    rejected_mask = np.zeros(cohort.row_count, dtype=bool)
    for item in fit.scorecard.items:
        if item.input.required:
            rejected_mask |= np.isnan(values[item.input.name])
    return {
        "total": totals.astype(float),
        "chart": fit.scorecard.get_risks(totals),
        "short": _predict_risks(fit.reduced_model, cohort, outcome),
        "full": _predict_risks(fit.full_model, cohort, outcome),
        "threshold": np.full(cohort.row_count, fit.full_model.outcomes[outcome].threshold),
        "would_be_refused": rejected_mask.astype(float),
    }


def _predict_splits(
    cohort: Cohort, split_indices: SplitIndices, final_fit: ScorecardFit, fold_fits: list[ScorecardFit], outcome: str
) -> list[_ScorecardSplit]:
    """Predict each split that has rows, from the strictest to cross-validation."""
    splits = []
    for name, row_indices in (("holdout", split_indices.holdout_indices), ("internal", split_indices.internal_indices)):
        if len(row_indices):
            test_cohort = cohort.take(row_indices)
            splits.append(_ScorecardSplit(name, test_cohort, _predict_columns(final_fit, test_cohort, outcome)))
    development_cohort = cohort.take(split_indices.development_indices)
    fold_columns = [_predict_columns(fit, development_cohort, outcome) for fit in fold_fits]
    fold_indices = np.unique(split_indices.fold_ids, return_inverse=True)[1]
    row_indices = np.arange(development_cohort.row_count)
    out_of_fold_columns = {
        key: np.array([columns[key] for columns in fold_columns])[fold_indices, row_indices] for key in fold_columns[0]
    }
    return [*splits, _ScorecardSplit("cv", development_cohort, out_of_fold_columns, fold_columns)]


def _find_better_baselines(
    study: Study, cohort: Cohort, split_indices: SplitIndices, split: _ScorecardSplit, outcome: str
) -> list[str]:
    """Return the clinical baselines, such as haemoglobin, that outperform the scorecard or its full model."""
    if split.name == "cv":
        folds = [
            (train_indices, np.searchsorted(split_indices.development_indices, test_indices))
            for train_indices, test_indices in split_indices.build_folds()
        ]
    else:
        folds = [(split_indices.development_indices, np.arange(split.cohort.row_count))]
    training_cohort = replace(cohort, outcomes={outcome: cohort.outcomes[outcome]})
    baselines = add_baseline_predictions(SplitPredictions(split.name, split.cohort, {}), study, training_cohort, folds)
    candidates = [split.get_predictions(name, outcome) for name in ("chart", "full")]
    return [
        method
        for method in baselines.predictions
        if any(_is_worse(candidate, baselines.get_outcome_predictions(outcome, method)) for candidate in candidates)
    ]


def _is_worse(predictions: OutcomePredictions, comparator: OutcomePredictions) -> bool:
    differences = compare_risks_analytic(*build_paired_evaluators(predictions, comparator))
    return classify_difference(differences) == "worse"


def _evaluate_split(split: _ScorecardSplit, outcome: str, seed: int) -> ScorecardEvaluation:
    predictions = {name: split.get_predictions(name, outcome) for name in PREDICTOR_NAMES}
    return ScorecardEvaluation(
        metrics={name: evaluate_risks(predictions[name], seed) for name in PREDICTOR_NAMES},
        difference=compare_risks(predictions["chart"], predictions["full"], seed),
        rejected_metrics=evaluate_group(
            predictions["chart"].select_rows(split.columns["would_be_refused"] == 1).build_evaluator()
        ),
        risk_bands=_summarize_risk_bands(predictions["chart"]),
    )


def _summarize_risk_bands(predictions: OutcomePredictions) -> list[RiskBand]:
    bands = []
    for low, high in pairwise(_RISK_BAND_EDGES):
        band = predictions.select_rows((low <= predictions.risk) & (predictions.risk < high))
        if len(band.risk):
            mean_risk = float(band.risk.mean()) if is_reportable(band.patient_ids) else None
            event_count = None if band.has_small_class else int(band.observed.sum())
            bands.append(RiskBand(low, high, len(band.risk), mean_risk, event_count))
    return bands


def _build_predictions_table(split: _ScorecardSplit, outcome: str) -> pl.DataFrame:
    columns = {
        "row": split.cohort.row_numbers,
        "split": np.full(split.cohort.row_count, split.name),
        "total": split.columns["total"].astype(np.int64),
        **{format_column_name(name, "risk"): split.columns[name] for name in PREDICTOR_NAMES},
        "would_be_refused": format_ternary(split.columns["would_be_refused"]),
        "observed": split.cohort.outcomes[outcome],
    }
    return build_prediction_frame(columns).cast({"observed": pl.Int8})
