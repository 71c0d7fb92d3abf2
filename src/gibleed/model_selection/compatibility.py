"""Checks that a study or a table suits a saved model: errors where it cannot be used, warnings where it differs."""

from collections.abc import Collection, Iterator
from typing import Any

import numpy as np

from gibleed.clinical.patients import Patients
from gibleed.clinical.variables import find_variable
from gibleed.cohort.prediction_input import ParsedPatients
from gibleed.exceptions import InputError
from gibleed.model.inputs import encode_inputs
from gibleed.model.model import Model
from gibleed.study.schema import Study
from gibleed.utils.diagnostics import Diagnostic
from gibleed.utils.text import format_list, format_percent, normalize_header, quote_text

MAX_UNSEEN_LEVEL_FRACTION = 0.1


def check_custom_variables(model: Model, study: Study) -> None:
    """Raise InputError if a variable outside the dictionary has another type or unit than in training.

    Dictionary variables need no such check, since their units are converted.
    """
    problems = []
    codes = []
    for model_input in model.inputs:
        name = model_input.name
        spec = study.variables.get(name)
        if spec is None or find_variable(name):
            continue
        if study.get_kind(name) != model_input.kind:
            problems.append(
                f'{name}: the study has type = "{study.get_kind(name)}"; the model expects type = "{model_input.kind}".'
            )
            codes.append("study.custom_type_mismatch")
        elif model.is_equation and model_input.unit and not spec.unit:
            problems.append(f"{name}: the equation takes it in {quote_text(model_input.unit)}. Declare its `unit`.")
            codes.append("units.custom_unit_mismatch")
        elif spec.unit and model_input.unit and spec.unit.casefold() != model_input.unit.casefold():
            problems.append(
                f"{name}: the model was trained in {quote_text(model_input.unit)} and the study's unit is "
                f"{quote_text(spec.unit)}. It is not a dictionary variable, so convert the column and change `unit`."
            )
            codes.append("units.custom_unit_mismatch")
    if problems:
        raise InputError(*problems, codes=codes)


def check_required_columns(model: Model, parsed_patients: ParsedPatients, *, has_study: bool) -> None:
    """Raise InputError if a required input has no column: no row could be scored, and a header is the likely cause."""
    patients = parsed_patients.patients
    column_schemas: Any = model.input_schema.get("columns", {})
    problems = []
    for model_input in model.inputs:
        name = model_input.name
        has_no_column = name in parsed_patients.missing_columns or name not in patients.values
        if model_input.required and has_no_column and np.isnan(patients.get_column(name)).all():
            schema = column_schemas.get(name, {})
            remedy = f"Name its column {quote_text(schema.get('header', name))}, or describe the data with --study."
            if schema.get("unit"):
                remedy += f" Renaming is correct only if the values are in {schema['unit']}."
            if has_study:
                remedy = "Add it to the study file."
            problems.append(f"The model requires {name}, and the data have no column for it. {remedy}")
    if problems:
        # These say which sheets and rows were not read, which may be why.
        file_diagnostics = [diagnostic for diagnostic in parsed_patients.diagnostics if diagnostic.topic == "file"]
        raise InputError(
            *problems,
            *(diagnostic.message for diagnostic in file_diagnostics),
            codes=["columns.required_input_missing"] * len(problems)
            + [diagnostic.code for diagnostic in file_diagnostics],
        )


def check_population(model: Model, study: Study) -> Iterator[Diagnostic]:
    """Warn where the study's kind of patient or prediction time differs from the model's."""
    population = model.population
    if population.simulated and not study.data.simulated:
        yield _build_warning(
            "study.simulated_model",
            "The model was trained on simulated patients, and these patients are real. Its numbers are not for "
            "clinical use, however well it performs here.",
        )
    if population.prediction_time != study.data.moment:
        yield _build_warning(
            "study.prediction_time_mismatch",
            f"The model was built for moment = {quote_text(population.prediction_time)}, and this study has "
            f"{quote_text(study.data.moment)}. These results do not show how it performs at its own prediction time.",
        )
    if population.bleed != study.data.bleed:
        yield _build_warning(
            "study.bleed_mismatch",
            f"The model was built for bleed = {quote_text(population.bleed)}, and this study has "
            f"{quote_text(study.data.bleed)}.",
        )


def check_outcome_definitions(model: Model, study: Study) -> Iterator[Diagnostic]:
    """Warn where an outcome has another time window, or other components, than in the model."""
    for name, spec in study.outcomes.items():
        outcome = model.outcomes.get(name)
        if outcome is None:
            continue
        if normalize_time_window(outcome.within) != normalize_time_window(spec.within):
            yield _build_warning(
                "study.time_window_mismatch",
                f"The model predicts {name} within {quote_text(outcome.within)}, and this study records it within "
                f"{quote_text(spec.within)}. That alone changes its observed rate.",
            )
        if spec.any_of and set(spec.any_of) != set(outcome.any_of):
            definition = f"any of {format_list(outcome.any_of)}" if outcome.any_of else "a column of its own"
            yield _build_warning(
                "study.composite_mismatch",
                f"For the model {name} is {definition}, and in this study it is any of {format_list(spec.any_of)}.",
            )


def check_target_coverage(model: Model, study: Study, shared_targets: Collection[str]) -> Iterator[Diagnostic]:
    """Warn of the outcomes and products that only one of the model and the study has."""
    model_targets = [*model.outcomes, *(name for name, product in model.products.items() if product.dose_model)]
    if unrecorded_targets := [name for name in model_targets if name not in shared_targets]:
        yield _build_warning(
            "outcomes.not_in_study",
            f"Predicted by the model, but not in the study, so not evaluated: {format_list(unrecorded_targets)}.",
        )
    if unpredicted_targets := [name for name in (*study.outcomes, *study.doses) if name not in shared_targets]:
        yield _build_warning(
            "outcomes.not_in_model",
            f"In the study, but not predicted by the model, so omitted: {format_list(unpredicted_targets)}.",
        )


def check_input_coverage(model: Model, patients: Patients) -> Iterator[Diagnostic]:
    """Warn of the model's inputs that `patients` lack, or record with levels that the model has not seen."""
    encoded = encode_inputs(model.inputs, patients)
    unrecorded_names = []
    for model_input, values, unseen_mask in zip(model.inputs, encoded.values.T, encoded.unseen_mask.T, strict=True):
        unseen_fraction = float(unseen_mask.mean())
        if unseen_fraction > MAX_UNSEEN_LEVEL_FRACTION:
            levels = format_list([*map(quote_text, model_input.levels)], 30)
            yield _build_warning(
                "study.unseen_levels",
                f"{model_input.name}: {format_percent(unseen_fraction)} of rows have a category that the model does "
                f"not know, which counts as missing. Use `levels` to map yours to {levels}.",
            )
        elif np.isnan(values).all() and model_input.missing_fraction < 1 and not model_input.components:
            unrecorded_names.append(model_input.name)
    if unrecorded_names:
        yield _build_warning(
            "study.input_not_recorded",
            f"The study has no values of {format_list(unrecorded_names, 20)}, so they are estimated in every row.",
        )


def normalize_time_window(within: str) -> str:
    """Reduce an outcome's `within` to a comparable form, in which "24 hours" equals "24 h"."""
    return normalize_header(within).removesuffix("s").replace("hour", "h").replace("hr", "h").replace("day", "d")


def _build_warning(code: str, message: str) -> Diagnostic:
    return Diagnostic.from_message(code, "warning", message)
