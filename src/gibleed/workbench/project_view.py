"""The state of a project as the page shows it: the study, its tables and columns, and the result of `check`."""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import get_args

import numpy as np
import polars as pl

from gibleed.clinical.scores.definitions import list_scores
from gibleed.cohort.cohort import Cohort
from gibleed.cohort.sources import TableSet, read_study_tables
from gibleed.evaluation.sample_size import DevelopmentSampleSize
from gibleed.exceptions import InputError
from gibleed.io.cache import ResultCache, use_cache
from gibleed.io.loading import collect_table_diagnostics
from gibleed.io.parsers.dates import format_years
from gibleed.study.questions import Question
from gibleed.study.schema import Study
from gibleed.utils.diagnostics import Diagnostic, Severity
from gibleed.workbench.column_view import ColumnIndex, build_column_index, build_column_view
from gibleed.workbench.options import build_option_view, build_remedy_views, iterate_suggestions, list_entry_headers
from gibleed.workbench.questions import list_open_questions
from gibleed.workbench.storage import JsonObject
from gibleed.workbench.studies import load_project_study, require_study
from gibleed.workbench.study_editing import parse_study_content
from gibleed.workbench.workspace import Project, compute_revision, get_file_kind
from gibleed.workflows.check import SplitSampleSize, assess_split_sizes, check

_LIST_KEYS = ("tables", "columns", "questions", "findings", "flow", "sample_sizes", "sites", "years")


def build_file_view(path: Path) -> JsonObject:
    """Describe an uploaded file."""
    return {"name": path.name, "kind": get_file_kind(path.name), "byte_count": path.stat().st_size}


def build_project_view(project: Project, cache: ResultCache, language: str) -> JsonObject:
    """Describe `project`, except its runs. `cache` holds the parts that a later call may reuse."""
    with use_cache(cache):
        view = _describe_project(project, language)
    cache.evict_unused()
    return view


def _describe_project(project: Project, language: str) -> JsonObject:
    text = project.read_study_text()
    view: JsonObject = {
        "id": project.id,
        "name": project.name,
        "revision": compute_revision(text),
        "files": [build_file_view(path) for path in project.list_files()],
        "study": None,
        "study_text": text,
        "can_train": False,
        "can_score": False,
        **{key: [] for key in _LIST_KEYS},
    }
    if text is None:
        return view
    try:
        view["study"] = parse_study_content(text)
        study = load_project_study(project, text)
    except InputError as error:
        # The file was edited outside the workbench.
        pairs = zip(error.codes, error.problems, strict=True)
        errors = [Diagnostic.from_message(code, "stop", message) for code, message in pairs]
        return view | {"findings": _build_finding_views(errors, ColumnIndex())}
    return view | _describe_study(study, text, view["study"], project.read_proposal_entries(), language)


def build_rows_view(project: Project, cache: ResultCache, table_index: int, offset: int, limit: int) -> JsonObject:
    """Return up to `limit` rows of one of the study's tables as they were read, starting at `offset`."""
    with use_cache(cache):
        tables = read_study_tables(load_project_study(project, require_study(project.read_study_text())))
    if not 0 <= table_index < len(tables.source_tables):
        raise InputError(f"The study has no table {table_index}.", code="workbench.not_found")
    table = tables.source_tables[table_index].table
    columns = [column.slice(offset, limit).cast(pl.String).to_list() for column in table.columns]
    rows = zip(table.row_numbers[offset : offset + limit].tolist(), *columns, strict=True)
    return {
        "headers": table.headers,
        "rows": [{"number": number, "cells": cells} for number, *cells in rows],
        "row_count": table.row_count,
    }


def _describe_study(
    study: Study, text: str, content: JsonObject, entries: list[JsonObject], language: str
) -> JsonObject:
    result = check(study)
    questions = list_open_questions(text, content)
    tables = None
    # `check` has reported the error.
    with suppress(InputError):
        tables = read_study_tables(study)
    sites = tables.read_sites(study.data.site)[0] if tables else None
    proposed_names = [(line["name"], entry["header"]) for entry in entries for line in entry["lines"]]
    index = build_column_index(study, tables, sites, proposed_names) if tables else ColumnIndex()
    _attach_suggestions(index, entries, study, content, language)
    score_variables = {name for score in list_scores() for name in score.used_variables}
    # These two also link each column to its findings and questions.
    finding_views = _build_finding_views(result.findings, index)
    question_views = [_build_question_view(question, index, study, language) for question in questions]
    column_sites = sites if study.data.site else None
    view = {
        "tables": list(_build_table_views(study, tables)) if tables else [],
        "columns": [build_column_view(column, column_sites, language) for column in index.columns],
        "questions": question_views,
        "findings": finding_views,
        "flow": [asdict(step) for step in result.flow],
        "can_train": not result.stopped and bool(study.predictors and (study.outcomes or study.doses)),
        "can_score": tables is not None and bool(score_variables & study.variables.keys()),
    }
    return view | (_describe_cohort(study, result.cohort) if result.cohort else {})


def _attach_suggestions(
    index: ColumnIndex, entries: list[JsonObject], study: Study, content: JsonObject, language: str
) -> None:
    for entry in entries:
        for column in index.find_by_headers([entry["header"]]):
            suggestions = (
                build_option_view(edits, study, language) for edits in iterate_suggestions(entry, study, content)
            )
            column.suggestions += [option for option in suggestions if option not in column.suggestions]
            if entry["status"] == "left_out":
                column.note = entry["note"]


def _build_finding_views(diagnostics: Sequence[Diagnostic], index: ColumnIndex) -> list[JsonObject]:
    """Describe `diagnostics`, errors first, and link each from its columns."""
    views: list[JsonObject] = []
    for diagnostic in sorted(diagnostics, key=lambda item: get_args(Severity).index(item.severity)):
        subject = diagnostic.subject
        columns = index.find_by_subject(subject)
        for column in columns:
            column.finding_indices.append(len(views))
        views.append(
            {
                "code": diagnostic.code,
                "severity": diagnostic.severity,
                "message": diagnostic.message,
                "headers": [column.source.header for column in columns],
                "path": (subject.entry_path or None) if subject else None,
                "sheet": subject.sheet if subject else None,
                "site": subject.site if subject else None,
                "remedies": build_remedy_views(diagnostic.remedies),
            }
        )
    return views


def _build_question_view(question: Question, index: ColumnIndex, study: Study, language: str) -> JsonObject:
    """Describe `question`, and link it from the columns that its choices name."""
    choice_headers = [header for choice in question.choices for header in list_entry_headers(choice.value)]
    columns = index.find_by_headers([question.header, *choice_headers]) if question.header else []
    for column in columns:
        column.question_ids.append(question.id)
    return {
        "id": question.id,
        "header": columns[0].source.header if columns else question.header,
        "text": question.text,
        "options": [build_option_view([choice], study, language) for choice in question.choices],
    }


def _build_table_views(study: Study, tables: TableSet) -> Iterator[JsonObject]:
    holdout_file = study.validation.holdout.file if study.validation.holdout else None
    # The notes on unread sheets follow those of the tables themselves, and are shown with the first table.
    all_tables = [source_table.table for source_table in tables.source_tables]
    workbook_diagnostics = collect_table_diagnostics(all_tables)[sum(len(table.diagnostics) for table in all_tables) :]
    for table_index, source_table in enumerate(tables.source_tables):
        table = source_table.table
        file = holdout_file if source_table.is_holdout else study.data.file
        if source_table.file_index is not None:
            file = study.data.files[source_table.file_index].file
        diagnostics = [*table.diagnostics, *(() if table_index else workbook_diagnostics)]
        if table.misaligned_rows:
            diagnostics.append(table.misaligned_rows.diagnostic)
        yield {
            "index": table_index,
            "name": table.name,
            "file": Path(file or "").name,
            "sheet": table.sheet,
            "site": source_table.site or source_table.fallback_site,
            "file_index": source_table.file_index,
            "row_count": table.row_count,
            "column_count": sum(map(bool, table.headers)),
            "findings": _build_finding_views(diagnostics, ColumnIndex()),
        }


def _describe_cohort(study: Study, cohort: Cohort) -> JsonObject:
    sites = cohort.group_labels.get("site", np.empty(0))
    years = np.empty(0) if cohort.dates is None else format_years(cohort.dates[~np.isnat(cohort.dates)]).astype(int)
    return {
        "sample_sizes": list(map(_build_size_view, assess_split_sizes(study, cohort))) if study.predictors else [],
        "sites": _count_rows("name", sites),
        "years": _count_rows("year", years),
    }


def _count_rows(key: str, labels: np.ndarray) -> list[JsonObject]:
    distinct_labels, counts = np.unique(labels, return_counts=True)
    return [
        {key: label, "row_count": count} for label, count in zip(distinct_labels.tolist(), counts.tolist(), strict=True)
    ]


def _build_size_view(size: SplitSampleSize) -> JsonObject:
    development = size.assessment if isinstance(size.assessment, DevelopmentSampleSize) else None
    return {
        "outcome": size.outcome,
        "split": "development" if development else "holdout",
        "patient_count": size.patient_count,
        "event_count": size.event_count,
        "is_sufficient": bool(size.assessment.enough),
        "required_patient_count": development.patients_needed if development else None,
        "required_event_count": development.events_needed if development else None,
        "parameter_count": development.parameters if development else None,
        "supported_parameter_count": development.parameters_supported if development else None,
    }
