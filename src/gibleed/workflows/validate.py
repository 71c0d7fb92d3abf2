"""`gibleed.validate`: external validation of a saved model, or of the published scores alone."""

from dataclasses import replace
from os import PathLike
from pathlib import Path

from gibleed.analysis.pipelines import analyze_scores, analyze_validation
from gibleed.cohort.loading import LoadedCohort, load_cohort
from gibleed.exceptions import InputError
from gibleed.io.table import DataSource
from gibleed.methods.thresholds import CONFIGURED_THRESHOLD_BASIS
from gibleed.model.model import Model
from gibleed.model.serialization import compute_checksum
from gibleed.model_selection.baselines import (
    add_baseline_predictions,
    compute_clinical_baselines,
    explain_omitted_baselines,
)
from gibleed.model_selection.external_cohort import (
    check_validation_size,
    fill_missing_thresholds,
    load_cohort_for_model,
    select_external_cohort,
)
from gibleed.model_selection.external_comparators import add_external_comparators
from gibleed.model_selection.predictions import SplitPredictions, predict_unseen_split
from gibleed.model_selection.splits import build_cohort_folds
from gibleed.study.loader import StudySource, load_study
from gibleed.study.schema import Study
from gibleed.utils.diagnostics import Diagnostic
from gibleed.utils.files import OutputDirectory, Reservation
from gibleed.utils.parallel import ProgressCallback, ignore_progress, limit_to_one_thread
from gibleed.workflows.arguments import resolve_data
from gibleed.workflows.output import list_study_files, reserve_output_directory
from gibleed.workflows.predict import FittedModel, ModelSource, load
from gibleed.workflows.runs import VALIDATION_FILES, ValidationRun, finish_run
from gibleed.workflows.startup import use_run_workers

_POINTS_METHOD = "points"


def validate(
    model: ModelSource | StudySource | None = None,
    study: StudySource | None = None,
    output: OutputDirectory | None = None,
    *,
    data: DataSource | None = None,
    progress: ProgressCallback = ignore_progress,
) -> ValidationRun:
    """Validate a saved model on other patients. Without a model, validate the published scores.

    Parameters
    ----------
    model : str, Path or FittedModel, optional
        A model file, or a loaded model. If it is omitted, the study may be passed in its place.
    study : str, Path, dict, Study, Proposal or Simulation
        The study of the other patients. If it has a `holdout` rule, a model is validated on those rows only.
    output : str or Path, optional
        A directory for the files of `train`, except the model. By default nothing is written.
    data : str, Path, or polars or pandas frame, optional
        Patients to use in place of the study's own.
    progress : callable, optional
        Called with the name of a stage, the number of its steps that are complete, and their total number.

    Returns
    -------
    ValidationRun
        The `metrics` and `predictions`, and the report's `figures`.

    Raises
    ------
    InputError
        If the study lacks a required input or records nothing that the model predicts, its units of blood cannot be
        converted, it has fewer than 20 patients, or `check` would stop it.

    Examples
    --------
    >>> run = gibleed.validate("run/model.json", "other-hospital.toml", "validation")  # doctest: +SKIP
    >>> scores_run = gibleed.validate(study="other-hospital.toml")  # doctest: +SKIP
    """
    fitted_model, study = _resolve_arguments(model, study)
    data = resolve_data(study, data)
    study = load_study(study)
    with (
        reserve_output_directory(output, VALIDATION_FILES, list_study_files(study, data)) as reservation,
        limit_to_one_thread(),
        use_run_workers(),
    ):
        if fitted_model is None:
            return _validate_scores(study, data, reservation, progress)
        return _validate_model(fitted_model, study, data, reservation, progress)


def _resolve_arguments(
    model: ModelSource | StudySource | None, study: StudySource | None
) -> tuple[FittedModel | None, StudySource]:
    """Return the loaded model and the study. As on the command line, a single argument is the study."""
    if study is None:
        is_model_file = isinstance(model, str | PathLike) and Path(model).suffix == ".json"
        if model is None or isinstance(model, Model) or is_model_file:
            raise InputError(
                "Give the study file too: gibleed validate MODEL study.toml.", code="argument.missing_study"
            )
        return None, model
    if model is None:
        return None, study
    if not isinstance(model, str | PathLike | Model):
        raise InputError(
            f"`model` is of type {type(model).__name__}; expected a model file's path or a loaded model, such as "
            "`run.model`. To validate only the scores, pass `study` and `output` by name.",
            code="argument.invalid_model",
        )
    return load(model), study


def _validate_model(
    model: Model, study: Study, data: DataSource | None, reservation: Reservation | None, progress: ProgressCallback
) -> ValidationRun:
    external_cohort = select_external_cohort(model, load_cohort_for_model(model, study, data))
    evaluated_model, loaded_cohort = _apply_study_thresholds(
        fill_missing_thresholds(model, external_cohort.loaded_cohort), external_cohort.loaded_cohort
    )
    external_cohort = replace(external_cohort, loaded_cohort=loaded_cohort)
    split = predict_unseen_split("holdout", loaded_cohort.cohort, {model.method: evaluated_model})
    split = add_baseline_predictions(
        split, loaded_cohort.study, loaded_cohort.cohort, build_cohort_folds(loaded_cohort)
    )
    analysis = analyze_validation(evaluated_model, compute_checksum(model), external_cohort, split, progress)
    return finish_run(
        analysis, loaded_cohort, [split], model=model, data=data, reservation=reservation, progress=progress
    )


def _apply_study_thresholds(model: Model, loaded_cohort: LoadedCohort) -> tuple[Model, LoadedCohort]:
    """A decision threshold is the hospital's choice, so one that the study sets replaces the model's."""
    outcomes = dict(model.outcomes)
    warnings = []
    for name, spec in loaded_cohort.study.outcomes.items():
        model_threshold = outcomes[name].threshold
        if spec.threshold in (None, model_threshold):
            continue
        outcomes[name] = outcomes[name].model_copy(
            update={"threshold": spec.threshold, "threshold_basis": CONFIGURED_THRESHOLD_BASIS}
        )
        message = (
            f"{name} is evaluated at the study's threshold of {spec.threshold:g}, not the model's of "
            f"{model_threshold:g}."
        )
        warnings.append(Diagnostic.from_message("study.threshold_overridden", "warning", message))
    loaded_cohort = replace(loaded_cohort, diagnostics=(*loaded_cohort.diagnostics, *warnings))
    return model.model_copy(update={"outcomes": outcomes}), loaded_cohort


def _validate_scores(
    study: Study, data: DataSource | None, reservation: Reservation | None, progress: ProgressCallback
) -> ValidationRun:
    """Use every row: no model was fitted, so a `holdout` rule excludes nobody."""
    if not study.outcomes:
        raise InputError(
            "The study has no [outcomes] to validate the scores against. Add one, or use `gibleed score`.",
            code="study.no_outcomes",
        )
    loaded_cohort = add_external_comparators(load_cohort(study, data, training=False))
    cohort = loaded_cohort.cohort
    check_validation_size(cohort)
    split = add_baseline_predictions(
        SplitPredictions("holdout", cohort, {}), study, cohort, build_cohort_folds(loaded_cohort)
    )
    if not split.predictions:
        raise InputError(
            "No published score can be validated: each lacks a column, or patients with an outcome.",
            *(f"{name}: {reason}." for name, reason in explain_omitted_baselines(study, []).items()),
            code="study.no_usable_score",
        )
    analysis = analyze_scores(loaded_cohort, split, progress)
    # predictions.csv has each score's points, and rival_predictions.csv the risks calibrated from them.
    points = {_POINTS_METHOD: compute_clinical_baselines(study, cohort.patients)}
    points_split = replace(split, predictions=points | dict(split.predictions), method=_POINTS_METHOD)
    return finish_run(
        analysis, loaded_cohort, [points_split], model=None, data=data, reservation=reservation, progress=progress
    )
