"""Loading and checking a study's cohort, for training, validation and monitoring."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import get_args

import numpy as np

from gibleed.clinical.derived import expand_components
from gibleed.clinical.floors import apply_floors
from gibleed.clinical.patients import Patients
from gibleed.cohort.checks.cells import check_cells
from gibleed.cohort.checks.codes import mask_rare_zero_codes
from gibleed.cohort.checks.consistency import check_conflicts, check_raised_values
from gibleed.cohort.checks.leakage import check_identifiers, check_leakage, check_qualifiers
from gibleed.cohort.checks.records import check_predictors_with_targets, check_repeated_patients, check_tables
from gibleed.cohort.checks.units import check_site_differences, check_site_unit_names, check_units
from gibleed.cohort.cohort import Cohort, FlowStep
from gibleed.cohort.columns import ParsedColumn, build_column_schemas, build_patients, parse_columns
from gibleed.cohort.duplicates import find_duplicate_rows, merge_groupings
from gibleed.cohort.eligibility import apply_eligibility
from gibleed.cohort.grades import add_grade_sources, add_grades, build_grade_schemas, check_grades
from gibleed.cohort.grouping import read_row_groups
from gibleed.cohort.missing_codes import EXCESS_INVALID_CLAUSE
from gibleed.cohort.notes_input import build_note_source, check_notes, fill_from_notes, read_note_columns
from gibleed.cohort.risk_columns import read_risk_columns
from gibleed.cohort.sources import SourceColumn, TableSet, read_study_tables
from gibleed.cohort.targets import read_targets
from gibleed.exceptions import InputError
from gibleed.io.cache import memoize
from gibleed.io.parsers.categories import parse_identifiers
from gibleed.io.table import DataSource
from gibleed.study.loader import StudySource, load_study
from gibleed.study.questions import check_open_questions
from gibleed.study.schema import Study
from gibleed.study.spelling import check_name_spelling
from gibleed.utils.diagnostics import Diagnostic, Severity, Topic, raise_for_errors
from gibleed.utils.display import DisplayMixin, DisplaySummary, DisplayTable
from gibleed.utils.text import format_count, format_list, format_percent
from gibleed.utils.typing import BoolArray, IntArray


@dataclass(frozen=True)
class LoadedCohort:
    """A study and its cohort, with the warnings and notes from checking them and the patient flow."""

    study: Study
    cohort: Cohort
    diagnostics: tuple[Diagnostic, ...]
    flow: tuple[FlowStep, ...]


@dataclass(frozen=True, repr=False)
class CohortCheckResult(DisplayMixin):
    """The result of checking a study and its data.

    Attributes
    ----------
    study : Study or None
        The study, or None if it is invalid.
    cohort : Cohort or None
        The eligible rows, or None if the data could not be read or no row is eligible.
    findings : tuple of Diagnostic
        Every error, warning and note.
    flow : tuple of FlowStep
        The number of rows read, excluded and analysed.
    """

    study: Study | None
    cohort: Cohort | None
    findings: tuple[Diagnostic, ...]
    flow: tuple[FlowStep, ...] = ()

    @property
    def stopped(self) -> bool:
        """Whether any finding is an error, which prevents training."""
        return any(diagnostic.severity == "stop" for diagnostic in self.findings)

    def _summarize(self) -> DisplaySummary:
        severities = [diagnostic.severity for diagnostic in self.findings]
        fields = {
            "stopped": self.stopped,
            "eligible_rows": self.cohort.row_count if self.cohort else 0,
            "errors": severities.count("stop"),
            "warnings": severities.count("warning"),
        }
        ranked = sorted(self.findings, key=lambda diagnostic: get_args(Severity).index(diagnostic.severity))
        # A notebook is saved and shared, so it gets the summaries, which quote no cell.
        finding_rows = [(diagnostic.severity, diagnostic.code, diagnostic.summary) for diagnostic in ranked]
        flow_rows = [(step.target or "", step.label, f"{step.count:,}") for step in self.flow]
        tables = [
            DisplayTable(("Severity", "Code", "Summary"), finding_rows, "Findings (`.findings` has rows and remedies)"),
            DisplayTable(("Target", "Step", "Rows"), flow_rows, "Patient flow"),
        ]
        return DisplaySummary(fields, tables=tables)


def load_cohort(
    study: StudySource, data: DataSource | None = None, *, training: bool = True, tolerate_invalid_data: bool = False
) -> LoadedCohort:
    """Read and check a study's cohort, or raise one InputError with every error. See `check_cohort`."""
    result = check_cohort(study, data, training=training, tolerate_invalid_data=tolerate_invalid_data)
    raise_for_errors(result.findings)
    assert result.study and result.cohort
    return LoadedCohort(result.study, result.cohort, result.findings, result.flow)


def check_cohort(
    study: StudySource, data: DataSource | None = None, *, training: bool = True, tolerate_invalid_data: bool = False
) -> CohortCheckResult:
    """Read and check a study's cohort, returning errors as diagnostics instead of raising them.

    Parameters
    ----------
    study : StudySource
        The study; see `load_study`.
    data : path or data frame, optional
        Data to read instead of the study's files.
    training : bool, default=True
        False skips the checks of leakage and of the hold-out rule, for validating a saved model.
    tolerate_invalid_data : bool, default=False
        True makes warnings of the errors that monitoring must report and survive: inputs in a wrong unit, many
        invalid cells, and outcomes that are not yet known for any row.
    """
    try:
        loaded_study = load_study(study)
    except InputError as error:
        errors = (
            Diagnostic.from_message(code, "stop", message)
            for code, message in zip(error.codes, error.problems, strict=True)
        )
        return CohortCheckResult(None, None, tuple(errors))
    try:
        tables = read_study_tables(loaded_study, data)
    except InputError as error:
        summary = "A data file could not be read."
        errors = (
            Diagnostic(code, "stop", message, summary)
            for code, message in zip(error.codes, error.problems, strict=True)
        )
        return CohortCheckResult(loaded_study, None, tuple(errors))
    return _build_cohort(loaded_study, tables, training=training, tolerate_invalid_data=tolerate_invalid_data)


def _build_cohort(study: Study, tables: TableSet, *, training: bool, tolerate_invalid_data: bool) -> CohortCheckResult:
    def apply_tolerance(candidates: Iterable[Diagnostic], *topics: Topic) -> Iterator[Diagnostic]:
        return _convert_errors_to_warnings(candidates, topics if tolerate_invalid_data else ())

    # Tables and sites.
    sites, diagnostics = tables.read_sites(study.data.site)
    if sites and not diagnostics:
        # A saved model may be validated on a subset of the study's sites.
        diagnostics += check_site_unit_names(study, sites, "stop" if training else "warning")
    table_errors = check_tables(study, tables)
    diagnostics += [*check_open_questions(study), *check_name_spelling(study), *tables.diagnostics, *table_errors]

    # Variables and eligibility.
    columns, zero_diagnostics = mask_rare_zero_codes(parse_columns(tables, build_column_schemas(study), sites))
    structured_patients = build_patients(tables.row_count, columns)
    notes = read_note_columns(tables, note_source) if (note_source := build_note_source(study)) else None
    grades = build_grade_schemas(study)
    predictor_names = expand_components(add_grade_sources(study.predictors, grades))
    # A column under [describe] may postdate the prediction time, so it must not raise a predictor.
    all_patients = apply_floors(fill_from_notes(structured_patients, notes), sources=predictor_names)
    all_patients = add_grades(all_patients, grades, columns)
    eligible_mask, flow, eligibility_diagnostics = apply_eligibility(study, tables, all_patients)
    diagnostics += [*zero_diagnostics, *eligibility_diagnostics]
    if notes:
        diagnostics += [*notes.diagnostics, *check_notes(structured_patients, notes, eligible_mask)]
    for column in columns.values():
        diagnostics += column.source.diagnostics
        diagnostics += apply_tolerance(_check_column_values(column, eligible_mask), "units", "cells")
    if not eligible_mask.any():
        return CohortCheckResult(study, None, tuple(diagnostics), tuple(flow))
    diagnostics += apply_tolerance(check_conflicts(all_patients, columns, eligible_mask, training=True), "cells")
    diagnostics += check_raised_values(all_patients, columns, eligible_mask)
    diagnostics += check_grades(all_patients, grades, tables.entry_paths, eligible_mask)

    # Targets, groups and patient identity.
    row_indices = np.flatnonzero(eligible_mask)
    targets = read_targets(study, tables, sites, eligible_mask)
    groups = read_row_groups(study, tables, sites, eligible_mask, training=training)
    other_values = [*targets.outcomes.values(), *targets.doses.values(), *groups.labels.values()]
    declared_ids, identifier_diagnostics = _read_patient_ids(study, tables, row_indices)
    original_indices, duplicate_diagnostics = _find_duplicates(study, tables, columns, other_values, row_indices)
    diagnostics += apply_tolerance(targets.diagnostics, "outcomes")
    diagnostics += [*groups.diagnostics, *identifier_diagnostics, *duplicate_diagnostics]
    external_risks, risk_diagnostics = read_risk_columns(study, tables, row_indices)
    diagnostics += apply_tolerance(risk_diagnostics, "units", "cells")
    cohort = Cohort(
        patients=all_patients.take(row_indices),
        outcomes={name: values[row_indices] for name, values in targets.outcomes.items()},
        doses={name: values[row_indices] for name, values in targets.doses.items()},
        row_numbers=tables.row_numbers[row_indices],
        patient_ids=merge_groupings(declared_ids, original_indices),
        group_labels={name: labels[row_indices] for name, labels in groups.labels.items()},
        dates=None if groups.dates is None else groups.dates[row_indices],
        holdout_mask=groups.holdout_mask[row_indices],
        external_risks=external_risks,
    )

    # Checks of the assembled cohort.
    if cohort.holdout_mask.any():
        flow.append(FlowStep("held_out", "Of these, held out", int(cohort.holdout_mask.sum())))
        diagnostics += _check_holdout_overlap(cohort)
    if not table_errors:
        diagnostics += check_repeated_patients(study, tables, cohort, row_indices)
    diagnostics += check_qualifiers(column for name, column in columns.items() if name in predictor_names)
    if all(column.source.is_present for column in columns.values()):
        diagnostics += apply_tolerance(check_predictors_with_targets(study, tables, cohort), "missing")
    diagnostics += _check_missingness(study, cohort.patients, columns)
    diagnostics += check_identifiers(study, cohort.patients, study.variables if training else study.describe)
    if training:
        receipt_indicators = {name: np.sign(doses) for name, doses in cohort.doses.items()}
        diagnostics += check_leakage(study, cohort.patients, {**cohort.outcomes, **receipt_indicators})
    return CohortCheckResult(study, cohort, tuple(dict.fromkeys(diagnostics)), (*flow, *targets.flow_steps))


def _convert_errors_to_warnings(diagnostics: Iterable[Diagnostic], topics: Sequence[Topic]) -> Iterator[Diagnostic]:
    for diagnostic in diagnostics:
        if diagnostic.severity == "stop" and diagnostic.topic in topics:
            message = diagnostic.message.replace(EXCESS_INVALID_CLAUSE, "")
            summary = diagnostic.summary.replace(EXCESS_INVALID_CLAUSE, "")
            yield replace(diagnostic, severity="warning", message=message, summary=summary)
        else:
            yield diagnostic


@memoize
def _check_column_values(column: ParsedColumn, eligible_mask: BoolArray) -> tuple[Diagnostic, ...]:
    unit_diagnostics = list(check_units(column, eligible_mask))
    has_wrong_unit = any(diagnostic.severity == "stop" for diagnostic in unit_diagnostics)
    return (
        *(unit_diagnostics or check_site_differences(column, eligible_mask)),
        *check_cells(column, eligible_mask, has_wrong_unit=has_wrong_unit),
    )


def _read_patient_ids(study: Study, tables: TableSet, row_indices: IntArray) -> tuple[IntArray, list[Diagnostic]]:
    """Number the patients at `row_indices` by the `patient` column. A row without an identifier is one patient."""
    if not study.data.patient:
        return np.arange(len(row_indices)), []
    return _parse_patient_ids(tables.get_column("patient", study.data.patient), row_indices)


@memoize
def _parse_patient_ids(source: SourceColumn, row_indices: IntArray) -> tuple[IntArray, list[Diagnostic]]:
    row_ids = np.arange(len(row_indices))
    diagnostics = source.diagnostics
    identifiers, identifier_indices = parse_identifiers(source.texts.gather(row_indices))
    missing_mask = np.array([not identifier for identifier in identifiers])[identifier_indices]
    identifier_ranks = np.unique(identifiers, return_inverse=True)[1]
    patient_ids = np.where(missing_mask, len(identifiers) + row_ids, identifier_ranks[identifier_indices])
    if source.is_present and missing_mask.any():
        summary = (
            f"{format_count(int(missing_mask.sum()), 'row')} without a patient identifier: each counts as one patient."
        )
        message = f"{source.format_title(row_indices[missing_mask])}: {summary}"
        diagnostics.append(
            Diagnostic("duplicates.missing_identifier", "warning", message, summary, source.get_subject())
        )
    if (patient_count := len(np.unique(patient_ids))) < len(row_indices):
        message = (
            f"{len(row_indices):,} rows belong to {format_count(patient_count, 'patient')}, each kept on one side of "
            "every split."
        )
        diagnostics.append(Diagnostic.from_message("duplicates.repeat_visits", "note", message))
    return patient_ids, diagnostics


def _find_duplicates(
    study: Study,
    tables: TableSet,
    columns: Mapping[str, ParsedColumn],
    other_values: Sequence[np.ndarray],
    row_indices: IntArray,
) -> tuple[IntArray, list[Diagnostic]]:
    """Return the result of `find_duplicate_rows` for `row_indices`, and a warning if there are duplicates."""
    row_ids = np.arange(len(row_indices))
    predictors = [columns[name].values[row_indices] for name in study.predictors if name in columns]
    if not predictors:
        return row_ids, []
    original_indices = find_duplicate_rows(predictors, [values[row_indices] for values in other_values])
    if not len(duplicate_indices := np.flatnonzero(original_indices != row_ids)):
        return original_indices, []
    summary = (
        f"{format_count(len(duplicate_indices), 'row')} with the same predictor values as an earlier row, beyond "
        "chance. Each is kept, on the same side of every split as the row that it repeats."
    )
    format_row_number = next(iter(columns.values())).source.format_row_number
    examples = [
        f"row {format_row_number(row_indices[index])} repeats "
        f"row {format_row_number(row_indices[original_indices[index]])}"
        for index in duplicate_indices[:3]
    ]
    table_names = format_list([source_table.table.name for source_table in tables.source_tables])
    message = f"{table_names}: {summary} For example, {format_list(examples)}. Delete any that were entered twice."
    return original_indices, [Diagnostic("duplicates.repeated_rows", "warning", message, summary)]


def _check_holdout_overlap(cohort: Cohort) -> Iterator[Diagnostic]:
    holdout_mask = cohort.holdout_mask
    if overlap_count := int(np.isin(cohort.patient_ids[~holdout_mask], cohort.patient_ids[holdout_mask]).sum()):
        summary = (
            f"{format_count(overlap_count, 'row')} of patients who are also in the hold-out cannot be used for "
            "training."
        )
        is_large = overlap_count > 0.2 * min(holdout_mask.sum(), (~holdout_mask).sum())
        hint = " If each hospital numbers its patients from 1, give the numbers a prefix." if is_large else ""
        yield Diagnostic("duplicates.holdout_overlap", "warning" if is_large else "note", summary + hint, summary)


def _check_missingness(study: Study, patients: Patients, columns: Mapping[str, ParsedColumn]) -> Iterator[Diagnostic]:
    """Report the predictors with missing values. Invalid cells are not counted, since `check_cells` reports them."""
    fractions = {
        name: float(np.mean(np.isnan(patients.get_column(name)) & ~patients.invalid_masks.get(name, np.False_)))
        for name in study.predictors
        if name in columns and columns[name].source.is_present
    }
    ranked_fractions = sorted(fractions.items(), key=lambda pair: -pair[1])
    if names := [name for name, fraction in ranked_fractions if fraction == 1]:
        message = f"Missing in every row, and so unusable: {format_list(names, 100)}."
        yield Diagnostic.from_message("missing.all_rows", "warning", message)
    if labels := [f"{name} ({fraction:.0%})" for name, fraction in ranked_fractions if 0.5 < fraction < 1]:
        message = f"Missing in more than half of the rows: {format_list(labels, 100)}."
        yield Diagnostic.from_message("missing.most_rows", "warning", message)
    if labels := [f"{name} ({format_percent(fraction)})" for name, fraction in ranked_fractions if 0 < fraction <= 0.5]:
        message = f"Missing in some rows: {format_list(labels, 15)}."
        yield Diagnostic.from_message("missing.some_rows", "note", message)
