"""Reading of patients for prediction. Every data row gives one patient; an invalid row is flagged, never dropped."""

from collections.abc import Collection, Iterator, Mapping
from dataclasses import dataclass, replace
from itertools import chain
from typing import Any

import numpy as np
import polars as pl
from pydantic import ValidationError

from gibleed.clinical.conflicts import get_conflict_partners
from gibleed.clinical.derived import expand_components
from gibleed.clinical.floors import apply_floors
from gibleed.clinical.patients import PRESSURE_VARIABLES, Patients
from gibleed.clinical.safety import SITE_VARIABLE, VITAL_VARIABLES
from gibleed.cohort.checks.cells import check_annotations, check_spreadsheet_errors, describe_invalid_cell
from gibleed.cohort.checks.codes import check_codes
from gibleed.cohort.checks.consistency import check_conflicts, check_raised_values, describe_conflicts
from gibleed.cohort.checks.leakage import check_qualifiers
from gibleed.cohort.checks.recoding import check_recoding
from gibleed.cohort.checks.records import check_prediction_tables
from gibleed.cohort.checks.units import check_prediction_units
from gibleed.cohort.columns import ColumnSchema, ParsedColumn, build_column_schemas, build_patients, parse_columns
from gibleed.cohort.grades import GradeSchema, add_grade_sources, add_grades, build_grade_schemas, check_grades
from gibleed.cohort.input_schema import InputSchema, select_site_schema
from gibleed.cohort.kept_columns import KeptHeaders, list_kept_headers, read_kept_columns
from gibleed.cohort.notes_input import (
    NoteSource,
    build_note_source,
    check_prediction_notes,
    fill_from_notes,
    read_note_columns,
)
from gibleed.cohort.prediction_units import apply_stated_units, check_unstated_unit
from gibleed.cohort.single_patient import build_direct_schemas
from gibleed.cohort.sources import SourceTable, TableSet, read_study_tables
from gibleed.exceptions import InputError
from gibleed.io.loading import read_table
from gibleed.io.parsers.base import factorize_cells
from gibleed.io.table import DataSource
from gibleed.study.loader import StudySource, load_study
from gibleed.study.questions import check_open_questions
from gibleed.study.schema import Study
from gibleed.utils.diagnostics import Diagnostic, raise_for_errors
from gibleed.utils.text import format_count, quote_text
from gibleed.utils.typing import BoolArray, IntArray

# Read even if the model does not use them, since the instability and low-risk rules do.
SAFETY_VARIABLES = (*VITAL_VARIABLES, *PRESSURE_VARIABLES, "shock_index", "age", SITE_VARIABLE)
_MISALIGNED_REASON = "the row has more or fewer cells than there are headers, so values may be in the wrong columns"


@dataclass(frozen=True)
class ParsedPatients:
    """Patients parsed for prediction."""

    patients: Patients
    # Each patient's data row, from 1.
    row_numbers: IntArray
    # Why a patient cannot be scored, by row index.
    invalid_reasons: Mapping[int, str]
    # Variables whose column the data lack. They are NaN in `patients`.
    missing_columns: tuple[str, ...]
    diagnostics: tuple[Diagnostic, ...]
    # The names of the tables whose encoding was assumed, which state that encoding.
    assumed_encoding_tables: tuple[str, ...] = ()
    # Unparsed columns for the output.
    kept_columns: tuple[pl.Series, ...] = ()


def build_input_schema(study: Study) -> dict[str, Any]:
    """Build the InputSchema of the study's predictors and the safety variables, as plain JSON."""
    grades = _select_grades(build_grade_schemas(study), study.predictors)
    required_names = _expand_required_names(add_grade_sources([*study.predictors, *SAFETY_VARIABLES], grades))
    schemas = {name: schema for name, schema in build_column_schemas(study).items() if name in required_names}
    site_header = (study.data.site or "site") if any(schema.site_units for schema in schemas.values()) else None
    note_source = _select_note_findings(build_note_source(study), required_names)
    input_schema = InputSchema(
        version=1, columns=schemas, site=site_header, decimal=study.data.decimal, notes=note_source, grades=grades
    )
    return input_schema.model_dump(mode="json", exclude_defaults=True)


def read_patients(
    source: DataSource,
    input_schema: Mapping[str, Any],
    *,
    names: Collection[str] | None = None,
    sheet: str | int | None = None,
    keep: KeptHeaders = (),
    has_declared_units: bool = True,
) -> ParsedPatients:
    """Read a file or frame that follows `input_schema`: every variable, or only those needed for `names`.

    Without `has_declared_units`, the schema's units are an equation's, and the data must show that they apply.
    """
    try:
        validated_schema = InputSchema.model_validate(input_schema)
    except ValidationError as error:
        message = "The model's `layout` (its headers and units) is damaged, or from a newer version of gibleed."
        raise InputError(message, code="model.invalid_input_schema") from error
    table = read_table(source, sheet=sheet, expected_headers=[*validated_schema.headers, *list_kept_headers(keep)])
    validated_schema = select_site_schema(validated_schema, table)
    grades = _select_grades(validated_schema.grades, names)
    names = None if names is None else add_grade_sources(names, grades)
    schemas = _select_schemas(validated_schema.columns, names)
    note_source = _select_note_findings(validated_schema.notes, names)
    unstated_names: Collection[str] = ()
    if not has_declared_units:
        schemas, unstated_names = apply_stated_units(schemas, table.column_names)
    return _parse_patients(
        TableSet((SourceTable(table, decimal=validated_schema.decimal),)),
        schemas,
        validated_schema.site,
        note_source,
        grades,
        keep=keep,
        has_study=False,
        unstated_names=unstated_names,
    )


def read_study_patients(
    study: StudySource,
    source: DataSource | None = None,
    *,
    names: Collection[str] | None = None,
    keep: KeptHeaders = (),
) -> ParsedPatients:
    """Read the predictors and described columns of every row in the study's files, or in `source`."""

    study = load_study(study)
    grades = _select_grades(build_grade_schemas(study), names)
    names = None if names is None else add_grade_sources(names, grades)
    schemas = _select_schemas(build_column_schemas(study), names)
    note_source = _select_note_findings(build_note_source(study), names)
    tables = read_study_tables(study, source, include_holdout=False)
    parsed_patients = _parse_patients(tables, schemas, study.data.site, note_source, grades, keep=keep)
    return replace(parsed_patients, diagnostics=(*check_open_questions(study), *parsed_patients.diagnostics))


def _expand_required_names(names: Collection[str]) -> set[str]:
    """Return `names`, their components, and the variables that can contradict them."""
    expanded_names = expand_components(names)
    return expanded_names | get_conflict_partners(expanded_names)


def _select_schemas(schemas: Mapping[str, ColumnSchema], names: Collection[str] | None) -> Mapping[str, ColumnSchema]:
    if names is None:
        return schemas
    required_names = _expand_required_names(names)
    return {name: schema for name, schema in schemas.items() if name in required_names}


def _select_grades(grades: Mapping[str, GradeSchema], names: Collection[str] | None) -> dict[str, GradeSchema]:
    return {name: grade for name, grade in grades.items() if names is None or name in names}


def _select_note_findings(source: NoteSource | None, names: Collection[str] | None) -> NoteSource | None:
    return source and source.select_findings(source.findings if names is None else expand_components(names))


def _add_study_hint(diagnostic: Diagnostic) -> Diagnostic:
    """Mention --study in a remedy that names a key, since a model's input schema cannot be edited."""
    if diagnostic.topic not in ("units", "codes", "cells", "dates") or "`" not in diagnostic.message:
        return diagnostic
    return replace(
        diagnostic, message=f"{diagnostic.message} Make the change in a study file, and pass that with --study."
    )


def _parse_patients(
    tables: TableSet,
    schemas: Mapping[str, ColumnSchema],
    site_header: str | None,
    note_source: NoteSource | None,
    grades: Mapping[str, GradeSchema],
    *,
    keep: KeptHeaders,
    has_study: bool = True,
    unstated_names: Collection[str] = (),
) -> ParsedPatients:
    """Parse and check `tables`. A problem of a whole column raises InputError; one of a row is an invalid reason."""
    direct_schemas = build_direct_schemas(tables.source_tables[0].table, schemas, grades)
    schemas = {**schemas, **direct_schemas}
    grades = {name: grade for name, grade in grades.items() if name not in direct_schemas}
    sites, site_diagnostics = tables.read_sites(site_header)
    diagnostics = tables.prediction_diagnostics
    if any(schema.site_units for schema in schemas.values()):
        diagnostics += site_diagnostics
    columns = parse_columns(tables, schemas, sites)
    all_rows_mask = np.ones(tables.row_count, dtype=bool)
    for column in columns.values():
        diagnostics += _check_column(column, all_rows_mask)
    diagnostics += [*check_qualifiers(columns.values()), *check_prediction_tables(tables)]
    notes = read_note_columns(tables, note_source) if note_source else None
    present_names = {name for name, column in columns.items() if column.source.is_present}
    if notes:
        diagnostics += check_prediction_notes(notes, {name: name in present_names for name in columns})
        if notes.is_present:
            present_names.update(notes.source.findings)
    if columns and not present_names:
        diagnostics += next(iter(columns.values())).source.missing_diagnostics
    if not has_study:
        diagnostics = [_add_study_hint(diagnostic) for diagnostic in diagnostics]
    raise_for_errors(diagnostics)
    raise_for_errors([error for name in unstated_names for error in check_unstated_unit(columns[name])])

    patients = apply_floors(fill_from_notes(build_patients(tables.row_count, columns), notes))
    patients = add_grades(patients, grades, columns)
    if has_study:
        diagnostics += check_grades(patients, grades, tables.entry_paths, all_rows_mask)
    for column in columns.values():
        diagnostics += _check_invalid_rows(column)
    diagnostics += check_conflicts(patients, columns, all_rows_mask, training=False)
    diagnostics += check_raised_values(patients, columns, all_rows_mask)
    invalid_reasons: dict[int, str] = {}
    for row_index, reason in chain(
        *map(_describe_invalid_rows, columns.values()), describe_conflicts(patients, columns)
    ):
        earlier_reasons = invalid_reasons.get(row_index)
        invalid_reasons[row_index] = f"{earlier_reasons}; {reason}" if earlier_reasons else reason
    if (misaligned_mask := tables.misaligned_mask).any():
        invalid_reasons |= dict.fromkeys(np.flatnonzero(misaligned_mask).tolist(), _MISALIGNED_REASON)
        invalid_masks = {
            name: patients.invalid_masks.get(name, np.False_) | misaligned_mask for name in patients.values
        }
        patients = replace(patients, invalid_masks={**patients.invalid_masks, **invalid_masks})
    expected_names = dict.fromkeys([*columns, *(note_source.findings if note_source else ())])
    return ParsedPatients(
        patients=patients,
        row_numbers=tables.row_numbers,
        invalid_reasons=invalid_reasons,
        missing_columns=tuple(name for name in expected_names if name not in present_names),
        diagnostics=tuple(diagnostics),
        assumed_encoding_tables=tuple(
            source_table.table.name for source_table in tables.source_tables if source_table.table.assumed_encoding
        ),
        kept_columns=read_kept_columns(tables, keep),
    )


def _check_column(column: ParsedColumn, row_mask: BoolArray) -> Iterator[Diagnostic]:
    yield from column.source.duplicate_diagnostics
    yield from check_prediction_units(column, row_mask)
    yield from check_codes(column, row_mask, training=False)
    yield from check_recoding(column, row_mask)
    yield from check_annotations(column, row_mask)
    yield from check_spreadsheet_errors(column, row_mask)
    # A column may be absent from every table, but not from only some of them.
    if column.source.is_present:
        yield from column.source.missing_diagnostics


def _check_invalid_rows(column: ParsedColumn) -> Iterator[Diagnostic]:
    if len(row_indices := np.flatnonzero(column.invalid_mask)):
        summary = f"{format_count(len(row_indices), 'row')} with an impossible or unreadable {column.source.name}."
        location = column.source.format_location(row_indices[0])
        message = f"{location}: {describe_invalid_cell(column, row_indices[0])} In all, {summary}"
        yield Diagnostic("cells.invalid_values", "warning", message, summary, column.source.get_subject(row_indices))


def _describe_invalid_rows(column: ParsedColumn) -> Iterator[tuple[int, str]]:
    """Yield the row index and the reason for each invalid cell of `column`."""
    if not len(row_indices := np.flatnonzero(column.invalid_mask)):
        return
    # Build one sentence for each distinct pair of text and unit.
    cell_keys = (
        factorize_cells(column.source.texts.gather(row_indices))[1] * len(column.unit_names)
        + column.unit_codes[row_indices]
    )
    _, first_indices, sentence_indices = np.unique(cell_keys, return_index=True, return_inverse=True)
    label = f"{column.source.name} ({quote_text(column.source.header)})"
    sentences = [
        f"{label}: {describe_invalid_cell(column, row_index).removesuffix('.')}"
        for row_index in row_indices[first_indices]
    ]
    yield from zip(row_indices.tolist(), (sentences[index] for index in sentence_indices.tolist()), strict=True)
