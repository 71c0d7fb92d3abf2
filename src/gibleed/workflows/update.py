"""`gibleed.update`: adjust a saved model to a new hospital or year, and cross-validate the adjustment."""

from dataclasses import replace
from datetime import date
from functools import partial
from typing import Any

import numpy as np

from gibleed import __version__
from gibleed.analysis.pipelines import analyze_update
from gibleed.analysis.results import UpdateAnalysis
from gibleed.analysis.updating import PARENT_METHOD, UpdateFits
from gibleed.clinical.patients import Patients
from gibleed.cohort.loading import LoadedCohort
from gibleed.cohort.prediction_input import InputSchema, build_input_schema
from gibleed.disclosure import count_patients
from gibleed.exceptions import InputError
from gibleed.io.table import DataSource
from gibleed.methods.fallbacks import MIN_DOSE_RECIPIENTS
from gibleed.methods.updating.model import DoseUnitChange, update_model
from gibleed.model.model import HISTOGRAMS_KEY, LineageStep, Model
from gibleed.model.serialization import compute_checksum
from gibleed.model_selection.baselines import add_baseline_predictions
from gibleed.model_selection.dose_units import compute_dose_factors, is_same_dose_unit
from gibleed.model_selection.external_cohort import (
    ExternalCohort,
    describe_model_inputs,
    fill_missing_thresholds,
    load_cohort_for_model,
    select_external_cohort,
)
from gibleed.model_selection.overlap import build_overlap_histograms
from gibleed.model_selection.predictions import predict_cross_validation_split, predict_unseen_split
from gibleed.model_selection.splits import build_cohort_folds
from gibleed.study.loader import StudySource, load_study
from gibleed.study.schema import Study, list_study_headers
from gibleed.utils.diagnostics import Diagnostic
from gibleed.utils.files import OutputDirectory, Reservation
from gibleed.utils.parallel import ProgressCallback, ignore_progress, limit_to_one_thread, run_jobs
from gibleed.utils.text import format_list, normalize_header
from gibleed.workflows.arguments import resolve_data
from gibleed.workflows.output import list_study_files, reserve_output_directory
from gibleed.workflows.predict import ModelSource, load
from gibleed.workflows.runs import UPDATE_FILES, TrainingRun, attach_model, finish_run
from gibleed.workflows.startup import use_run_workers

# The fields of each input that a lineage step stores, to describe the rows of an update.
_INPUT_DISTRIBUTION_FIELDS = {"quantiles", "levels", "level_fractions", "missing_fraction"}


def update(
    model: ModelSource,
    study: StudySource,
    output: OutputDirectory | None = None,
    *,
    data: DataSource | None = None,
    progress: ProgressCallback = ignore_progress,
) -> TrainingRun:
    """Adjust each risk and dose of a saved model as far as new patients support, and return it as a new model.

    Parameters
    ----------
    model : str, Path or FittedModel
        A model file, or a loaded model. It is not modified.
    study : str, Path, dict, Study, Proposal or Simulation
        The study of the new patients. If it has a `holdout` rule, only those rows are used.
    output : str or Path, optional
        A directory for the same files as `train` writes. By default nothing is written.
    data : str, Path, or polars or pandas frame, optional
        Patients to use in place of the study's own.
    progress : callable, optional
        Called with the name of a stage, the number of its steps that are complete, and their total number.

    Returns
    -------
    TrainingRun
        The new `model`. Its `metrics` and `predictions` are cross-validated, and `metrics["update"]` compares them
        with the old model's.

    Raises
    ------
    InputError
        If `validate` would reject the study, the model has already learnt from these patients, or a composite outcome
        has other components than the model's.

    Examples
    --------
    >>> run = gibleed.update("run/model.json", "this-year.toml", "updated")  # doctest: +SKIP
    >>> run.metrics["update"]["outcomes"]["transfusion"]["after"]["observed_expected"]  # doctest: +SKIP
    """
    parent = load(model)
    data = resolve_data(study, data)
    study = load_study(study)
    with (
        reserve_output_directory(output, UPDATE_FILES, list_study_files(study, data)) as reservation,
        limit_to_one_thread(),
        use_run_workers(),
    ):
        return _run_update(parent, study, data, reservation, progress)


def _run_update(
    parent: Model, study: Study, data: DataSource | None, reservation: Reservation | None, progress: ProgressCallback
) -> TrainingRun:
    _check_composite_definitions(parent, study)
    external_cohort = select_external_cohort(parent, load_cohort_for_model(parent, study, data))
    if external_cohort.overlap == "certain":
        raise InputError(
            "These patients were used to build or update this model, so they add no information and would make the "
            "results optimistic. Give a study of new patients, or select them with `holdout` under [validation].",
            code="study.overlap_certain",
        )
    evaluated_parent = fill_missing_thresholds(parent, external_cohort.loaded_cohort)
    parent_split = predict_unseen_split("cv", external_cohort.loaded_cohort.cohort, {PARENT_METHOD: evaluated_parent})
    loaded_cohort, unit_changes = _convert_to_study_units(parent, study, external_cohort.loaded_cohort)
    external_cohort = replace(external_cohort, loaded_cohort=loaded_cohort)
    cohort = loaded_cohort.cohort
    folds = build_cohort_folds(loaded_cohort)

    progress("Updating", 0, 1)
    training_cohorts = [cohort, *(cohort.take(train_indices) for train_indices, _ in folds)]
    final_update, *fold_updates = run_jobs(
        partial(update_model, parent, loaded_cohort.study, training_cohort, unit_changes=unit_changes)
        for training_cohort in training_cohorts
    )
    progress("Updating", 1, 1)
    fold_models = {parent.method: [fold_update.model for fold_update in fold_updates]}
    split = predict_cross_validation_split(cohort, fold_models, [indices for _, indices in folds], parent.method)
    split = add_baseline_predictions(split, loaded_cohort.study, cohort, folds)

    fits = UpdateFits(parent, compute_checksum(parent), parent_split, final_update, fold_updates, unit_changes)
    analysis = analyze_update(fits, external_cohort, split, progress)
    model = _build_final_model(fits, analysis, study, external_cohort)
    split_with_parent = replace(split, predictions={**split.predictions, **fits.build_parent_predictions()})
    run = finish_run(
        analysis, loaded_cohort, [split_with_parent], model=model, data=data, reservation=reservation, progress=progress
    )
    return attach_model(run, model, reservation)


def _check_composite_definitions(parent: Model, study: Study) -> None:
    """The new model keeps the parent's components, so it would otherwise rule out on evidence about another outcome."""
    problems = []
    for name, spec in study.outcomes.items():
        outcome = parent.outcomes.get(name)
        if outcome and outcome.any_of and spec.any_of and set(outcome.any_of) != set(spec.any_of):
            problems.append(
                f"[outcomes] {name}: for the model it is any of {format_list(outcome.any_of)}, and in the study any of "
                f"{format_list(spec.any_of)}. Define it as the model does, or remove it from [outcomes]."
            )
    if problems:
        raise InputError(*problems, code="study.composite_mismatch")


def _convert_to_study_units(
    parent: Model, study: Study, loaded_cohort: LoadedCohort
) -> tuple[LoadedCohort, dict[str, DoseUnitChange]]:
    """Convert each product back to the study's own unit, if enough patients received it to learn its doses."""
    cohort = loaded_cohort.cohort
    dose_factors = compute_dose_factors(parent, study)
    doses = dict(cohort.doses)
    dose_specs = dict(loaded_cohort.study.doses)
    unit_changes = {}
    warnings = []
    for name, converted_spec in loaded_cohort.study.doses.items():
        spec = study.doses[name]
        parent_unit = parent.products[name].unit
        if is_same_dose_unit(spec.converted_unit, parent_unit):
            if dose_factors[name] == 1:
                continue
            reason = "the study's unit has the same name"
        elif count_patients(cohort.patient_ids[doses[name] > 0]) < MIN_DOSE_RECIPIENTS:
            reason = f"changing to {spec.converted_unit} needs {MIN_DOSE_RECIPIENTS} patients who received it"
        else:
            unit_changes[str(name)] = DoseUnitChange(spec.converted_unit, spec.ml_per_unit, 1 / dose_factors[name])
            doses[name] = (doses[name] / dose_factors[name]).round(6)
            dose_specs[name] = spec.model_copy(update={"when": converted_spec.when})
            continue
        message = f"The new model still counts {name} in the old model's {parent_unit}: {reason}."
        warnings.append(Diagnostic.from_message("study.dose_unit_unchanged", "warning", message))
    converted_cohort = LoadedCohort(
        loaded_cohort.study.model_copy(update={"doses": dose_specs}),
        replace(cohort, doses=doses),
        (*loaded_cohort.diagnostics, *warnings),
        loaded_cohort.flow,
    )
    return converted_cohort, unit_changes


def _build_final_model(
    fits: UpdateFits, analysis: UpdateAnalysis, study: Study, external_cohort: ExternalCohort
) -> Model:
    """Return the update on all rows, with the input schema, performance and lineage that a model file holds."""
    model = fits.final_update.model
    choices = fits.final_update.choices
    cohort = external_cohort.loaded_cohort.cohort
    histograms: Any = build_overlap_histograms(model, cohort, study.model.seed)
    update_step = LineageStep(
        action="updated",
        date=date.today().isoformat(),
        version=__version__,
        patient_count=cohort.row_count,
        parent=fits.parent_checksum,
        details={
            "choices": {
                target: {part: choice.chosen for part, choice in target_choices.items()}
                for target, target_choices in choices.items()
            },
            "not_updated": [target for target in (*model.outcomes, *model.products) if target not in choices],
            "seed": study.model.seed,
            HISTOGRAMS_KEY: histograms,
            "inputs": {
                name: model_input.model_dump(mode="json", include=_INPUT_DISTRIBUTION_FIELDS)
                for name, model_input in describe_model_inputs(model, external_cohort.eligible_cohort).items()
            },
        },
    )
    is_simulated = model.population.simulated or study.data.simulated
    return model.model_copy(
        update={
            "population": model.population.model_copy(update={"simulated": is_simulated}),
            "input_schema": _merge_input_schemas(fits.parent, study, cohort.patients),
            "performance": analysis.to_model_performance(),
            "lineage": (*model.lineage, update_step),
        }
    )


def _merge_input_schemas(parent: Model, study: Study, patients: Patients) -> dict[str, Any]:
    """Return the study's input schema, plus the parent's columns for the inputs that the study lacks."""
    input_names = {model_input.name for model_input in parent.inputs}
    # The model's inputs are read whether the study has them under [predictors] or [describe].
    predictors = {name: spec for name, spec in study.variables.items() if name in input_names}
    described = {name: spec for name, spec in study.variables.items() if name not in input_names}
    study_schema_json = build_input_schema(study.model_copy(update={"predictors": predictors, "describe": described}))
    if not parent.input_schema or parent.is_equation:
        return study_schema_json
    parent_schema = InputSchema.model_validate(parent.input_schema)
    study_schema = InputSchema.model_validate(study_schema_json)
    study_headers = {normalize_header(header) for _, header in list_study_headers(study)}

    def can_inherit(name: str, *headers: str) -> bool:
        """A header that the study uses for something else cannot be inherited."""
        is_unrecorded = name not in study.variables and np.isnan(patients.get_column(name)).all()
        return bool(is_unrecorded) and study_headers.isdisjoint(map(normalize_header, headers))

    has_same_site_column = study_schema.site in (None, parent_schema.site)
    inherited_columns = {
        name: column
        for name, column in parent_schema.columns.items()
        if can_inherit(name, *column.headers) and (not column.site_units or has_same_site_column)
    }
    inherited_notes = None
    if parent_notes := parent_schema.notes:
        inherited_findings = [name for name in parent_notes.findings if can_inherit(name, *parent_notes.headers)]
        inherited_notes = parent_notes.select_findings(inherited_findings)
    needs_parent_site = any(column.site_units for column in inherited_columns.values())
    merged_schema = study_schema.model_copy(
        update={
            "columns": study_schema.columns | inherited_columns,
            "site": parent_schema.site if needs_parent_site else study_schema.site,
            "notes": study_schema.notes or inherited_notes,
        }
    )
    return merged_schema.model_dump(mode="json", exclude_defaults=True)
