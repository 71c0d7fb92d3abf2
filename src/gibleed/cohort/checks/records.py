"""Checks that each row of a study's tables is one complete visit."""

import re
from collections.abc import Iterator, Sequence
from itertools import combinations

import numpy as np
import polars as pl

from gibleed.cohort.cohort import Cohort
from gibleed.cohort.sources import TableSet
from gibleed.io.cache import memoize
from gibleed.io.structure.heuristics import (
    find_named_entry,
    get_filled_mask,
    is_record_key,
    is_visit_key,
    strip_punctuation,
)
from gibleed.io.structure.long_tables import ONE_ROW_REMEDY
from gibleed.io.structure.records import RecordIndex, find_key_column
from gibleed.io.table import Table
from gibleed.study.schema import Study
from gibleed.utils.diagnostics import Diagnostic, Severity
from gibleed.utils.text import format_count, format_list, normalize_header, quote_text
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

# Rows are taken for measurements, not visits, if at least this fraction and count repeat an earlier row's visit.
_MIN_REPEAT_FRACTION = 0.25
_MIN_REPEAT_COUNT = 5
_MAX_VISIT_DAYS = 7
_MAX_CHANCE_AGREEMENT = 1e-6
_VISIT_SCOPE_HEADER = re.compile(
    r"(?:site|hospital|cent(?:re|er)|facility|trust|patient|pat|pt|subject|participant|person|nhs)"
    r"(?:id|no|nr|num|number|code|name)?|mrn|医院|患者id|患者编号|病案号"
)
_OVERRIDE_REMEDY = "If each row is a separate visit, add `one_row_per_visit = true` under [data]."


@memoize
def describe_repeated_visits(table: Table) -> str | None:
    """Describe the problem if the table's visit identifier repeats on many different rows; otherwise return None."""
    key_index = find_key_column(table)
    if key_index is None or not is_visit_key(table.headers[key_index]):
        return None
    visit_count = table.columns[key_index].n_unique()
    if not _is_repetitive(table.row_count - table.columns[key_index].null_count(), visit_count):
        return None
    frame = pl.DataFrame({str(index): column for index, column in enumerate(table.columns) if table.headers[index]})
    # Visits may be numbered from 1 in each hospital or patient, and duplicate rows are checked separately.
    scope_indices = [
        index for index, header in enumerate(table.headers) if _VISIT_SCOPE_HEADER.fullmatch(strip_punctuation(header))
    ]
    frame = frame.drop_nulls(str(key_index))
    visit_count = frame.select(map(str, {key_index, *scope_indices})).n_unique()
    if not _is_repetitive(frame.n_unique(), visit_count):
        return None
    return (
        f"{table.name}: has several rows for each visit, as a table of measurements or treatments has: "
        f"{format_count(table.row_count, 'row')} for {format_count(visit_count, 'value')} of "
        f"{quote_text(table.headers[key_index])}."
    )


def describe_split_records(tables: Sequence[Table]) -> Iterator[str]:
    """Describe the first pair of tables that hold different columns of the same patients."""
    for first, second in combinations(tables, 2):
        if has_other_columns_of_same_records(first, second):
            yield (
                f"{first.name} and {second.name} hold different columns of the same patients, so they cannot be "
                "stacked as hospitals. Join them into one table, with one row for each visit."
            )
            return


@memoize
def has_other_columns_of_same_records(first: Table, second: Table) -> bool:
    """Return whether two tables share most of their identifiers, but fewer than half of their columns."""
    first_names, second_names = (get_column_identities(table) for table in (first, second))
    if 2 * len(first_names & second_names) >= max(min(len(first_names), len(second_names)), 1):
        return False
    if None in (key_indices := [find_key_column(table) for table in (first, second)]):
        return False
    first_keys, second_keys = (
        set(table.columns[key_index or 0].drop_nulls().cast(pl.String))
        for table, key_index in zip((first, second), key_indices, strict=True)
    )
    return 2 * len(first_keys & second_keys) > min(len(first_keys), len(second_keys))


def get_column_identities(table: Table) -> set[str]:
    """Return each column's dictionary name, or else its header's key. Identifiers are omitted."""
    identities = set()
    for name in table.column_names:
        if name.header and not is_record_key(name.header):
            variable = find_named_entry(name.label or name.header)
            identities.add(variable.name if variable else normalize_header(name.header))
    return identities


def check_tables(study: Study, table_set: TableSet) -> list[Diagnostic]:
    """Return the errors that show, from the tables alone, that rows are not visits."""
    if study.data.one_row_per_visit:
        return []
    tables = [source_table.table for source_table in table_set.source_tables]
    errors = [
        Diagnostic.from_message(
            "duplicates.repeated_measurements", "stop", f"{text} {ONE_ROW_REMEDY} {_OVERRIDE_REMEDY}"
        )
        for text in filter(None, map(describe_repeated_visits, tables))
    ]
    for text in describe_split_records(tables):
        errors.append(Diagnostic.from_message("duplicates.split_records", "stop", f"{text} {_OVERRIDE_REMEDY}"))
    return errors


def check_prediction_tables(table_set: TableSet) -> Iterator[Diagnostic]:
    """Warn of each table to be scored that has several rows for each visit."""
    for source_table in table_set.source_tables:
        if description := describe_repeated_visits(source_table.table):
            message = f"{description} Each row was scored as if it held the values on arrival."
            yield Diagnostic.from_message("duplicates.repeated_measurements", "warning", message)


def check_repeated_patients(
    study: Study, table_set: TableSet, cohort: Cohort, row_indices: IntArray
) -> Iterator[Diagnostic]:
    """Report patients whose rows are one visit. `row_indices` are the rows of `table_set` that `cohort` holds."""
    if study.data.one_row_per_visit or not study.predictors:
        return
    if any(source_table.table.misaligned_rows for source_table in table_set.source_tables):
        # Those rows are reported separately, and have no identifier or outcome.
        return
    no_outcome_mask = np.zeros(table_set.row_count, dtype=bool)
    if cohort.outcomes:
        no_outcome_mask[row_indices] = np.isnan(list(cohort.outcomes.values())).all(axis=0)
    patient_codes = _compute_patient_codes(study, table_set, no_outcome_mask)[row_indices]
    if not _is_repetitive(len(patient_codes), len(np.unique(patient_codes))):
        return
    predictors = {f"predictor {name}": cohort.patients.get_column(name) for name in study.predictors}
    keys = {"patient": patient_codes, "site": cohort.group_labels.get("site", "")}
    frame = pl.DataFrame({**keys, **predictors}).with_row_index().unique([*keys, *predictors], maintain_order=True)
    group_ids = frame.select(pl.struct(*keys).rank("dense")).to_series().to_numpy().astype(np.int64) - 1
    indices = frame["index"].to_numpy()
    if not _is_repetitive(len(group_ids), group_count := int(group_ids.max()) + 1):
        return

    reason = None
    has_short_spans = True
    if cohort.dates is not None and (known_mask := ~np.isnat(dates := cohort.dates[indices])).any():
        days = pl.DataFrame({"group": group_ids, "day": dates.astype(np.int64)}).filter(known_mask)
        spans = days.group_by("group").agg(pl.len(), span=pl.col("day").max() - pl.col("day").min())
        has_short_spans = np.median(spans.filter(pl.col("len") > 1)["span"].to_list() or [0]) <= _MAX_VISIT_DAYS
        # A year, or a month, is stored as its first day.
        has_days = (dates != dates.astype("datetime64[M]"))[known_mask].any()
        if has_days and _is_repetitive(days.height, days.n_unique()):
            reason = "the same date of arrival"
    if has_short_spans and not reason:
        reasons = (
            _explain_shared_outcome(name, outcome[indices], group_ids) for name, outcome in cohort.outcomes.items()
        )
        reason = next(filter(None, reasons), None)
    if reason:
        table_names = format_list([source_table.table.name for source_table in table_set.source_tables])
        message = (
            f"{table_names}: {format_count(len(group_ids), 'row')} belong to "
            f"{format_count(group_count, 'patient')}, whose rows have {reason}. They look like repeated measurements "
            f"within one visit. {ONE_ROW_REMEDY} {_OVERRIDE_REMEDY}"
        )
        yield Diagnostic.from_message("duplicates.repeated_measurements", "stop", message)


def _compute_patient_codes(study: Study, table_set: TableSet, no_outcome_mask: BoolArray) -> IntArray:
    """Number the patients of each table separately, by the study's patient column or else the table's identifier.

    A row with neither identifier nor outcome continues the row above it.
    """
    codes = []
    for chunk in table_set.get_column("patient", study.data.patient or "").chunks:
        table = chunk.source_table.table
        key_index = find_key_column(table) if chunk.column_index is None else chunk.column_index
        record_ids = np.arange(table.row_count)
        if key_index is not None:
            continuation_mask = no_outcome_mask[chunk.row_slice] & ~get_filled_mask(table.columns[key_index])
            start_indices = np.maximum.accumulate(np.where(continuation_mask, 0, record_ids))
            record_ids = _compute_record_ids(table.columns[key_index])[start_indices]
        codes.append(chunk.start_index + record_ids)
    return np.concatenate(codes)


@memoize
def _compute_record_ids(keys: pl.Series) -> IntArray:
    return RecordIndex.from_keys(keys).record_ids


def _explain_shared_outcome(name: str, outcome: FloatArray, group_ids: IntArray) -> str | None:
    """Return the evidence that a patient's rows share one outcome, if there is any."""
    known_mask = ~np.isnan(outcome)
    repeated_mask = np.bincount(group_ids) > 1
    known_counts = np.bincount(group_ids, known_mask)[repeated_mask]
    event_counts = np.bincount(group_ids, outcome == 1)[repeated_mask]
    if np.mean(known_counts == 1) >= 0.9:
        return f"{name} on one row alone"
    if not known_mask.any() or np.any((event_counts > 0) & (event_counts < known_counts)):
        return None
    rate = outcome[known_mask].mean()
    known_counts = known_counts[known_counts > 1]
    log_probability = np.log(np.maximum(rate**known_counts + (1 - rate) ** known_counts, 1e-300)).sum()
    return f"the same {name} every time" if log_probability < np.log(_MAX_CHANCE_AGREEMENT) else None


def _is_repetitive(row_count: int, visit_count: int) -> bool:
    return row_count - visit_count >= max(_MIN_REPEAT_COUNT, _MIN_REPEAT_FRACTION * row_count)


def check_predictors_with_targets(study: Study, table_set: TableSet, cohort: Cohort) -> Iterator[Diagnostic]:
    """Report outcomes and doses that are known only on rows without predictors."""
    # Invalid cells count as known, since `check_cells` reports them.
    known_masks = {
        name: ~np.isnan(cohort.patients.get_column(name)) | cohort.patients.invalid_masks.get(name, np.False_)
        for name in study.predictors
    }
    known_masks = {name: mask for name, mask in known_masks.items() if mask.any()}
    table_names = format_list([source_table.table.name for source_table in table_set.source_tables])
    for target_name, values in (*cohort.outcomes.items(), *cohort.doses.items()):
        target_mask = ~np.isnan(values)
        disjoint_names = [name for name, mask in known_masks.items() if not (mask & target_mask).any()]
        if not study.predictors or not target_mask.any():
            continue
        severity: Severity = "stop" if len(disjoint_names) == len(known_masks) else "warning"
        if severity == "stop" or disjoint_names:
            subject = "a predictor" if severity == "stop" else " or ".join(disjoint_names[:20])
            message = (
                f"{table_names}: no analysed row has both {subject} and {target_name}. If one visit is spread over "
                "several rows, sheets or files, join them into one row."
            )
            yield Diagnostic.from_message("missing.disjoint_predictors_and_target", severity, message)
