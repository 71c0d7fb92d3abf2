"""Joining the several rows of one record, such as REDCap's row for each event and each instance of a repeating form."""

import re
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, replace

import numpy as np
import polars as pl

from gibleed.exceptions import InputError
from gibleed.io.cache import memoize
from gibleed.io.parsers.base import factorize_cells
from gibleed.io.structure.heuristics import get_filled_mask, is_record_key, is_visit_key, strip_punctuation
from gibleed.io.structure.qualifiers import FIRST_INSTANCE, find_qualifier_conflict
from gibleed.io.table import ColumnName, Table
from gibleed.utils.diagnostics import Diagnostic, raise_for_errors
from gibleed.utils.text import format_count, format_list, normalize_whitespace, quote_text
from gibleed.utils.typing import BoolArray, IntArray

# The headers of a raw export and of a labelled one.
_EVENT_KEYS = ("redcapeventname", "eventname")
_FORM_KEYS = ("redcaprepeatinstrument", "repeatinstrument")
_INSTANCE_KEYS = ("redcaprepeatinstance", "repeatinstance")
_ARM = re.compile(r"_arm_\d+\w?$| ?\(Arm \d+:.*\)$")
_MAX_EVENT_FORM_COUNT = 200
_MIN_JOINED_RECORDS = 3
_SAMPLE_ROW_COUNT = 500
_MAX_STAGE_COUNT = 20


@dataclass(frozen=True)
class RecordIndex:
    """The record of each row, numbered in order of first appearance, and the first row of each record."""

    record_ids: IntArray
    first_row_indices: IntArray

    @classmethod
    def from_keys(cls, keys: pl.Series) -> "RecordIndex":
        """Group rows by `keys`. A row with an empty key is a separate record."""
        row_indices = np.arange(len(keys))
        codes = np.where(get_filled_mask(keys), factorize_cells(keys)[1], -1 - row_indices)
        _, first_indices, inverse = np.unique(codes, return_index=True, return_inverse=True)
        first_indices, row_records = np.unique(first_indices[inverse], return_inverse=True)
        return cls(row_records, first_indices)

    @property
    def record_count(self) -> int:
        return len(self.first_row_indices)

    def count_rows(self, row_mask: BoolArray) -> IntArray:
        """Return the number of selected rows in each record."""
        return np.bincount(self.record_ids[row_mask], minlength=self.record_count)

    def is_constant(self, column: pl.Series) -> bool:
        """Return whether every row has the same cell as the first row of its record."""
        return column.eq_missing(column.gather(self.first_row_indices[self.record_ids])).all()

    def select_rows(self, row_mask: BoolArray) -> IntArray:
        """Return each record's first selected row, or -1."""
        row_indices = np.flatnonzero(row_mask)[::-1]
        selected_indices = np.full(self.record_count, -1)
        selected_indices[self.record_ids[row_indices]] = row_indices
        return selected_indices


@dataclass(frozen=True)
class JoinedColumn:
    """One column of a joined table, and the source of its cells."""

    name: ColumnName
    # The source column's index, and for each record the source row, or -1 for an empty cell.
    column_index: int
    row_indices: IntArray


def find_key_column(table: Table) -> int | None:
    """Return the column that identifies the visit, or else the patient."""
    # "Visit no" may count each patient's visits from 1.
    visit_key_indices = (
        column_index
        for column_index, header in enumerate(table.headers)
        if is_visit_key(header) and table.columns[column_index].n_unique() > min(20, table.row_count / 50)
        if not _is_counter(table.columns[column_index])
    )
    patient_key_indices = (
        column_index
        for column_index, header in enumerate(table.headers)
        if is_record_key(header) and not is_visit_key(header)
    )
    return next(visit_key_indices, next(patient_key_indices, None))


def _is_counter(column: pl.Series) -> bool:
    """Return whether `column` looks like a visit number within each patient, and so is not an identifier."""
    counts = column.drop_nulls().unique_counts().to_numpy()
    return len(counts) == 0 or (len(counts) > 2 and counts.max() > max(0.2 * len(column), 3 * np.median(counts)))


def build_joined_table(
    table: Table, records: RecordIndex, joined_columns: list[JoinedColumn], diagnostic: Diagnostic
) -> Table:
    """Return `table` with one row for each record."""
    if table.misaligned_rows:
        # A misaligned row cannot be assigned to its record.
        raise_for_errors([table.misaligned_rows.diagnostic])
    record_start_mask = np.zeros(table.row_count, dtype=bool)
    record_start_mask[records.first_row_indices] = True
    columns = []
    cell_row_numbers = {}
    value_labels = {}
    for column_index, column in enumerate(joined_columns):
        empty_mask = column.row_indices < 0
        row_indices = np.where(empty_mask, records.first_row_indices, column.row_indices)
        columns.append(table.columns[column.column_index].gather(row_indices).set(pl.Series(empty_mask), None))
        cell_row_numbers[column_index] = table.row_numbers[row_indices]
        if column.column_index in table.value_labels:
            value_labels[column_index] = table.value_labels[column.column_index]
    return replace(
        table,
        column_names=tuple(column.name for column in joined_columns),
        columns=tuple(columns),
        row_numbers=table.row_numbers[records.first_row_indices],
        value_labels=value_labels,
        diagnostics=(*table.diagnostics, diagnostic),
        record_start_mask=record_start_mask,
        cell_row_numbers=cell_row_numbers,
    )


def join_record_rows(table: Table, expected_keys: Set[str]) -> Table:
    """Return `table` with the rows of each record joined, if it is a REDCap export or its rows complete each other."""
    header_keys = [strip_punctuation(header) for header in table.headers]
    system_column_indices = [
        next((column_index for column_index, key in enumerate(header_keys) if key in keys), None)
        for keys in (_EVENT_KEYS, _FORM_KEYS, _INSTANCE_KEYS)
    ]
    if any(column_index is not None for column_index in system_column_indices):
        return _join_redcap_rows(table, system_column_indices, expected_keys)
    return _join_complementary_rows(table)


@memoize
def _join_complementary_rows(table: Table) -> Table:
    """Join rows if no record has two values in a column, and some columns are filled on one row of each record."""
    key_column_index = find_key_column(table)
    if key_column_index is None:
        return table
    keys = table.columns[key_column_index]
    named_columns = [column for column, header in zip(table.columns, table.headers, strict=True) if header]
    # Most tables already fail this test on the records of their first rows, which is much faster.
    sample_indices = keys.is_in(keys.head(_SAMPLE_ROW_COUNT).implode()).arg_true()
    sample_columns = (column.gather(sample_indices) for column in named_columns)
    if not _are_complementary(RecordIndex.from_keys(keys.gather(sample_indices)), sample_columns):
        return table
    if not _are_complementary(records := RecordIndex.from_keys(keys), named_columns):
        return table
    stage_masks = _find_stage_masks(named_columns)
    joined_columns = []
    for column_index, (name, column) in enumerate(zip(table.column_names, table.columns, strict=True)):
        filled_mask = get_filled_mask(column)
        # A value that is entered only on the rows of a later stage is from that stage.
        sole_value_mask = filled_mask & (records.count_rows(filled_mask) == 1)[records.record_ids]
        stages = [stage for stage, mask in stage_masks.items() if (mask & sole_value_mask).any()]
        qualified_name = replace(name, qualifiers=(*name.qualifiers, *stages))
        joined_columns.append(JoinedColumn(qualified_name, column_index, records.select_rows(filled_mask)))
    summary = f"{format_count(table.row_count, 'row')} were joined into {format_count(records.record_count, 'record')}"
    key_header = quote_text(table.headers[key_column_index])
    message = f"{table.name}: {summary}, since rows with the same {key_header} fill different columns."
    return build_joined_table(
        table, records, joined_columns, Diagnostic("file.complementary_rows_joined", "note", message, f"{summary}.")
    )


def _find_stage_masks(columns: Iterable[pl.Series]) -> dict[str, BoolArray]:
    """Return the rows of each level, such as "discharge", that names a time after arrival."""
    stage_masks = {}
    for column in columns:
        if column.dtype == pl.String and len(levels := column.drop_nulls().unique().sort()) <= _MAX_STAGE_COUNT:
            for level in levels:
                concern = find_qualifier_conflict(ColumnName("", qualifiers=(level,)), None)
                if concern and concern.kind == "later":
                    stage_masks[level] = column.eq_missing(level).to_numpy()
    return stage_masks


def _are_complementary(records: RecordIndex, columns: Iterable[pl.Series]) -> bool:
    if np.count_nonzero(np.bincount(records.record_ids) > 1) < max(_MIN_JOINED_RECORDS, 0.2 * records.record_count):
        return False
    has_varying_column = False
    for column in columns:
        if not records.is_constant(column):
            if records.count_rows(get_filled_mask(column)).max() > 1:
                return False
            has_varying_column = True
    return has_varying_column


@dataclass(frozen=True)
class _EventForm:
    """The rows of one event and form."""

    event: str
    form: str
    row_mask: BoolArray
    # Each record's row with the lowest instance number.
    first_instance_mask: BoolArray


def _join_redcap_rows(table: Table, system_column_indices: list[int | None], expected_keys: Set[str]) -> Table:
    # REDCap's first field is always the record's identifier.
    key_column_index = next(column_index for column_index, header in enumerate(table.headers) if header)
    if key_column_index in system_column_indices:
        return table
    records = RecordIndex.from_keys(table.columns[key_column_index])
    if records.record_count == table.row_count:
        return table
    event_forms = _find_event_forms(table, records, system_column_indices)
    if len(event_forms) < 2:
        # Every row has the same fields, so each may be a visit.
        return table

    joined_columns = []
    split_headers = []
    problems = []
    for column_index, name in enumerate(table.column_names):
        if column_index in system_column_indices or not name.header:
            continue
        variants = list(_split_column(table, column_index, records, event_forms))
        joined_columns += variants
        if variants[0].name.header == name.header:
            continue
        split_headers.append(quote_text(name.header))
        if name.keys & expected_keys:
            choices = " or ".join(f'"{variant.name.header}"' for variant in variants[:10])
            problems.append(
                f"{table.name}, {quote_text(name.header)}: this REDCap export has repeating rows, and a record can "
                f"have several values of it. For a predictor, set `column` to the one that is known on arrival: "
                f"{choices}. For an outcome or a dose, add a field that holds the whole visit's result, and export "
                "again."
            )
    if problems:
        raise InputError(*problems, code="file.redcap_repeating_field")

    summary = (
        f"{format_count(table.row_count, 'row')} of a REDCap export were joined into "
        f"{format_count(records.record_count, 'record')}."
    )
    message = f"{table.name}: {summary}"
    if split_headers:
        message += (
            f" These repeat within a record, so each has a column for each event, and only the {FIRST_INSTANCE} of a "
            f"repeating form is read: {format_list(split_headers)}."
        )
    return build_joined_table(
        table, records, joined_columns, Diagnostic("file.redcap_rows_joined", "note", message, summary)
    )


def _find_event_forms(table: Table, records: RecordIndex, system_column_indices: list[int | None]) -> list[_EventForm]:
    events, forms, instances = (
        pl.Series([""] * table.row_count)
        if column_index is None
        else table.columns[column_index].cast(pl.String).fill_null("")
        for column_index in system_column_indices
    )
    pairs = [
        (_ARM.sub("", normalize_whitespace(event)), normalize_whitespace(form))
        for event, form in zip(events, forms, strict=True)
    ]
    codes_by_pair = {pair: code for code, pair in enumerate(dict.fromkeys(pairs))}
    if len(codes_by_pair) > _MAX_EVENT_FORM_COUNT:
        raise InputError(
            f"{table.name}: has {len(codes_by_pair):,} combinations of event and form; expected at most "
            f"{_MAX_EVENT_FORM_COUNT}. Export only the events and forms that the study uses.",
            code="file.redcap_too_many_forms",
        )
    event_form_codes = np.array([codes_by_pair[pair] for pair in pairs])
    order = np.argsort(instances.cast(pl.Float64, strict=False).fill_null(0).to_numpy(), kind="stable")
    group_codes = records.record_ids * len(codes_by_pair) + event_form_codes
    first_instance_mask = np.zeros(table.row_count, dtype=bool)
    first_instance_mask[order[np.unique(group_codes[order], return_index=True)[1]]] = True
    return [
        _EventForm(event, form, event_form_codes == code, first_instance_mask & (event_form_codes == code))
        for (event, form), code in codes_by_pair.items()
    ]


def _split_column(
    table: Table, column_index: int, records: RecordIndex, event_forms: list[_EventForm]
) -> Iterator[JoinedColumn]:
    """Yield the column itself if each record has one value of it, or else one column for each event and form."""
    name = table.column_names[column_index]
    filled_mask = get_filled_mask(table.columns[column_index])
    if records.is_constant(table.columns[column_index]) or not filled_mask.any():
        yield JoinedColumn(name, column_index, records.first_row_indices)
        return
    filled_event_forms = [event_form for event_form in event_forms if (filled_mask & event_form.row_mask).any()]
    for event_form in filled_event_forms:
        row_indices = records.select_rows(filled_mask & event_form.first_instance_mask)
        is_repeated = (filled_mask & event_form.row_mask & ~event_form.first_instance_mask).any()
        event_form_names = [text for text in (event_form.event, event_form.form) if text]
        qualifiers = (*name.qualifiers, *event_form_names, *([FIRST_INSTANCE] if is_repeated else []))
        if len(filled_event_forms) == 1 and not is_repeated:
            yield JoinedColumn(replace(name, qualifiers=qualifiers), column_index, row_indices)
        else:
            suffix = ", ".join(qualifiers[len(name.qualifiers) :]) or "main row"
            variant = ColumnName(f"{name.header} [{suffix}]", name.label or name.header, qualifiers, name.unit)
            yield JoinedColumn(variant, column_index, row_indices)
