"""The results that `train`, `validate` and `update` return, and the output directory that each writes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import polars as pl

from gibleed.analysis.comparison import REDUCED_MODEL_FILE
from gibleed.analysis.results import (
    Analysis,
    ModelAnalysis,
    ScoresAnalysis,
    TrainingAnalysis,
    UpdateAnalysis,
    ValidationAnalysis,
)
from gibleed.cohort.loading import LoadedCohort
from gibleed.cohort.prediction_frames import build_prediction_frame
from gibleed.io.table import DataSource
from gibleed.io.writers import write_csv
from gibleed.model.model import Model
from gibleed.model.performance import format_warning_codes
from gibleed.model.serialization import save_model
from gibleed.model_selection.predictions import (
    SplitPredictions,
    build_comparator_table,
    build_holdout_mask,
    build_predictions_table,
)
from gibleed.report.builders.scores import build_scores_report
from gibleed.report.builders.training import build_training_report
from gibleed.report.builders.validation import build_update_report, build_validation_report
from gibleed.report.document import Report
from gibleed.report.exports import REPORT_FILES, write_report
from gibleed.report.manuscript.builder import build_manuscript
from gibleed.report.notebook import ReportViewMixin
from gibleed.report.specification.section import SPECIFICATION_PATTERNS, write_specification
from gibleed.study.schema import Study
from gibleed.utils.diagnostics import Diagnostic
from gibleed.utils.display import DisplayMixin, DisplaySummary
from gibleed.utils.files import Reservation
from gibleed.utils.frames import ResultFrame, align_to_input, is_pandas_frame
from gibleed.utils.parallel import ProgressCallback, iterate_job_results
from gibleed.workflows.output import write_json
from gibleed.workflows.predict import FittedModel

TRAINING_FILES = replace(
    REPORT_FILES,
    purpose="gibleed train",
    names=(*REPORT_FILES.names, "metrics.json", "predictions.csv", "rival_predictions.csv", "site_predictions.csv"),
    patterns=(*REPORT_FILES.patterns, *SPECIFICATION_PATTERNS),
    permanent_names=("model.json", REDUCED_MODEL_FILE),
)
VALIDATION_FILES = replace(TRAINING_FILES, purpose="gibleed validate")
UPDATE_FILES = replace(TRAINING_FILES, purpose="gibleed update")


@dataclass(frozen=True, repr=False, eq=False)
class ValidationRun(ReportViewMixin, DisplayMixin):
    """The result of `validate`. A notebook shows it as the summary of its report.

    Attributes
    ----------
    metrics : dict
        The content of metrics.json, as in `metrics["outcomes"][outcome][split][method]["auroc"]`.
    predictions : polars.DataFrame or pandas.DataFrame
        The content of predictions.csv: each row's `split`, its predictions by a model that was not trained on it, and
        its observed outcomes. If `data` was a pandas frame, this is one with the same index, in which a row that was
        not evaluated has only its `row` number. Rows of a hold-out file follow, labelled "holdout:1" and so on.
    findings : tuple of Diagnostic
        The warnings and notes from checking the data.
    output_directory : Path or None
        Where the files were written, or None if nothing was.
    report : Report
        The content of report.html. It is built on first use.
    figures : mapping of {str: matplotlib.figure.Figure}
        The report's figures by name, each drawn when it is looked up.
    analysis : Analysis
        The typed results from which `metrics` and `report` are made. Its layout may change between versions.

    Examples
    --------
    >>> run = gibleed.validate("run/model.json", "other-hospital.toml")  # doctest: +SKIP
    >>> run.metrics["outcomes"]["transfusion"]["holdout"]["clinical"]["auroc"]  # doctest: +SKIP
    """

    metrics: dict[str, Any]
    predictions: ResultFrame
    findings: tuple[Diagnostic, ...]
    output_directory: Path | None
    analysis: Analysis

    @cached_property
    def report(self) -> Report:  # type: ignore[override]
        """The content of report.html."""
        if isinstance(self.analysis, TrainingAnalysis):
            return build_training_report(self.analysis)
        if isinstance(self.analysis, ValidationAnalysis):
            return build_validation_report(self.analysis)
        if isinstance(self.analysis, UpdateAnalysis):
            return build_update_report(self.analysis)
        assert isinstance(self.analysis, ScoresAnalysis)
        return build_scores_report(self.analysis)

    def _summarize(self) -> DisplaySummary:
        validation = self.analysis.validation
        fields = {
            "method": self.metrics["method"],
            "outcomes": list(validation.outcome_metrics),
            "splits": {split.name: split.cohort.row_count for split in validation.splits},
        }
        if self.output_directory:
            fields["output_directory"] = str(self.output_directory)
        return DisplaySummary(fields)


@dataclass(frozen=True, repr=False, eq=False)
class TrainingRun(ValidationRun):
    """The result of `train`, `update`, `demo` and `example`: a new model, and every attribute of `ValidationRun`.

    Attributes
    ----------
    model : FittedModel
        The model, equal to the one in model.json.

    Examples
    --------
    >>> run = gibleed.train("study.toml")  # doctest: +SKIP
    >>> run.model.predict("new.xlsx")  # doctest: +SKIP
    >>> list(run.figures)  # doctest: +SKIP
    """

    model: FittedModel


def finish_run(
    analysis: Analysis,
    loaded_cohort: LoadedCohort,
    splits: Sequence[SplitPredictions],
    *,
    model: Model | None,
    data: DataSource | None,
    reservation: Reservation | None,
    progress: ProgressCallback,
) -> ValidationRun:
    """Collect a run's results, and write every file but the model if there is a `reservation`.

    The predictions are those of `splits`, with the warnings of `model`, in the same kind of frame as `data`.
    """
    predictions = build_predictions_table(splits)
    if model is not None:
        predictions = predictions.with_columns(model_warnings=pl.lit(format_warning_codes(model)))
    run = ValidationRun(
        metrics=analysis.to_metrics(),
        predictions=_align_predictions(predictions, splits, loaded_cohort.study, data),
        findings=loaded_cohort.diagnostics,
        output_directory=reservation.directory if reservation else None,
        analysis=analysis,
    )
    if reservation is not None:
        tables = {"predictions": predictions, "rival_predictions": build_comparator_table(splits)}
        tables |= {name: build_prediction_frame(columns) for name, columns in analysis.tables.items()}
        for name, table in tables.items():
            write_csv(table, reservation / f"{name}.csv")
        if model is not None and isinstance(analysis, ModelAnalysis):
            write_specification(analysis, model, reservation)
        progress("Drawing", 0, 1)
        word_documents = build_manuscript(analysis, run.metrics, run.report)
        write_report(run.report, reservation, iterate_job_results, word_documents=word_documents)
        progress("Drawing", 1, 1)
        write_json(reservation / "metrics.json", run.metrics)
    return run


def attach_model(run: ValidationRun, model: Model, reservation: Reservation | None) -> TrainingRun:
    """Return `run` with its new `model`. The model is saved last, so a directory that holds one is complete."""
    if reservation is not None:
        save_model(model, reservation / "model.json")
    return TrainingRun(
        run.metrics, run.predictions, run.findings, run.output_directory, run.analysis, FittedModel.from_model(model)
    )


def _align_predictions(
    predictions: pl.DataFrame, splits: Sequence[SplitPredictions], study: Study, data: DataSource | None
) -> ResultFrame:
    """Rows of a hold-out file are also numbered from 1, and must not be mistaken for the rows of `data`."""
    holdout = study.validation.holdout
    if not (holdout and holdout.file and is_pandas_frame(data)):
        return align_to_input(predictions, data)
    holdout_file_mask = build_holdout_mask(splits)
    return align_to_input(
        predictions.filter(~holdout_file_mask), data, extra_rows=predictions.filter(holdout_file_mask)
    )
