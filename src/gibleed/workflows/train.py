"""`gibleed.train`: fit a study's model, validate it, and write its report."""

from datetime import date
from typing import Any

from gibleed import __version__
from gibleed.analysis.comparison import REDUCED_MODEL_FILE
from gibleed.analysis.pipelines import analyze_training
from gibleed.analysis.results import TrainingAnalysis
from gibleed.cohort.loading import load_cohort
from gibleed.cohort.prediction_input import build_input_schema
from gibleed.io.table import DataSource
from gibleed.methods.feature_selection import restrict_predictors
from gibleed.methods.registry import check_methods
from gibleed.model.model import HISTOGRAMS_KEY, OUTCOME_HEADERS_KEY, PRIMARY_OUTCOME_KEY, LineageStep, Model
from gibleed.model.serialization import save_model
from gibleed.model_selection.cross_validation import TrainingResult, fit_and_cross_validate
from gibleed.model_selection.external_comparators import add_external_comparators
from gibleed.model_selection.overlap import build_overlap_histograms
from gibleed.model_selection.splits import split_cohort
from gibleed.study.loader import StudySource, load_study
from gibleed.study.schema import REDUCED_MODEL_SUFFIX
from gibleed.utils.files import OutputDirectory
from gibleed.utils.parallel import ProgressCallback, ignore_progress, limit_to_one_thread
from gibleed.workflows.arguments import check_trainable, resolve_data
from gibleed.workflows.output import list_study_files, reserve_output_directory
from gibleed.workflows.runs import TRAINING_FILES, TrainingRun, attach_model, finish_run
from gibleed.workflows.startup import use_run_workers


def train(
    study: StudySource,
    output: OutputDirectory | None = None,
    *,
    data: DataSource | None = None,
    progress: ProgressCallback = ignore_progress,
) -> TrainingRun:
    """Fit a study's model, and validate it against haemoglobin, the published scores and other methods.

    Parameters
    ----------
    study : str, Path, dict, Study, Proposal or Simulation
        A study file, its content as a dict, or the result of `init` or `simulate`.
    output : str or Path, optional
        A directory for model.json, report.html, metrics.json, predictions.csv, and the report's figures, tables and
        Word file. By default nothing is written.
    data : str, Path, or polars or pandas frame, optional
        Patients to use in place of the study's own.
    progress : callable, optional
        Called with the name of a stage, the number of its steps that are complete, and their total number.

    Returns
    -------
    TrainingRun
        The `model`, its `metrics` and `predictions`, and the report's `figures`.

    Raises
    ------
    InputError
        If `check` would stop the study, there are too few patients, or `output` holds a model or a file that may not
        be replaced.

    Examples
    --------
    >>> run = gibleed.train("study.toml", data=frame)  # doctest: +SKIP
    >>> run.metrics["outcomes"]["transfusion"]["cv"]["clinical"]["auroc"]  # doctest: +SKIP
    >>> frame["out_of_fold_risk"] = run.predictions["transfusion_risk"]  # doctest: +SKIP
    """
    data = resolve_data(study, data)
    study = load_study(study)
    check_trainable(study)
    check_methods(study.model)
    with (
        reserve_output_directory(output, TRAINING_FILES, list_study_files(study, data)) as reservation,
        limit_to_one_thread(),
        use_run_workers(),
    ):
        loaded_cohort = add_external_comparators(load_cohort(study, data))
        training_result = fit_and_cross_validate(loaded_cohort, split_cohort(study, loaded_cohort.cohort), progress)
        analysis = analyze_training(training_result, progress)
        model = _build_final_model(training_result, analysis, study.model.method)
        run = finish_run(
            analysis,
            loaded_cohort,
            training_result.splits,
            model=model,
            data=data,
            reservation=reservation,
            progress=progress,
        )
        reduced_method = study.model.method + REDUCED_MODEL_SUFFIX
        if reservation is not None and reduced_method in training_result.final_fits:
            save_model(_build_final_model(training_result, analysis, reduced_method), reservation / REDUCED_MODEL_FILE)
        return attach_model(run, model, reservation)


def _build_final_model(training_result: TrainingResult, analysis: TrainingAnalysis, method: str) -> Model:
    """Return the final fit of `method`, with the input schema, performance and lineage that a model file holds."""
    study = training_result.loaded_cohort.study
    model = training_result.final_fits[method].model
    if method.endswith(REDUCED_MODEL_SUFFIX):
        study = restrict_predictors(study, [model_input.name for model_input in model.inputs])
    development_cohort = training_result.splits[0].cohort
    histograms: Any = build_overlap_histograms(model, development_cohort, study.model.seed)
    # The paths of comparators' files do not belong in a model file.
    settings: Any = study.model.model_dump(mode="json") | {"compare": study.model.fitted_comparators}
    training_step = LineageStep(
        action="trained",
        date=date.today().isoformat(),
        version=__version__,
        patient_count=model.population.patient_count,
        details={
            "settings": settings,
            PRIMARY_OUTCOME_KEY: study.primary_outcome,
            OUTCOME_HEADERS_KEY: {name: spec.column for name, spec in study.outcomes.items() if spec.column},
            HISTOGRAMS_KEY: histograms,
        },
    )
    return model.model_copy(
        update={
            "input_schema": build_input_schema(study),
            "performance": analysis.to_model_performance(method),
            "lineage": (training_step,),
        }
    )
