"""Checks of single cells: impossible or unparsable values, bounds, remarks and spreadsheet errors."""

from collections.abc import Iterator

import numpy as np
import polars as pl

from gibleed.clinical.units import DECIMALS
from gibleed.cohort.checks.codes import check_codes
from gibleed.cohort.checks.recoding import check_recoding
from gibleed.cohort.checks.remedies import (
    build_code_remedy,
    describe_count_remedy,
    describe_remedies,
    select_advisable_codes,
)
from gibleed.cohort.checks.units import find_likely_units
from gibleed.cohort.columns import ParsedColumn
from gibleed.cohort.counts import get_numeric_codes, parse_count
from gibleed.cohort.missing_codes import EXCESS_INVALID_CLAUSE, MAX_INVALID_FRACTION
from gibleed.cohort.sources import SourceColumn
from gibleed.io.parsers.base import MISSING_CODES, SPREADSHEET_ERRORS, factorize_cells, normalize_cells
from gibleed.io.parsers.numbers import is_ambiguous_number, parse_annotated_number
from gibleed.utils.diagnostics import Diagnostic, Remedy, Severity
from gibleed.utils.text import format_count, format_list, format_percent, normalize_cell, quote_text
from gibleed.utils.typing import BoolArray, IntArray

_MAX_DESCRIBED_CELL_COUNT = 10
# Further invalid cells are listed by row number only.
_MAX_LISTED_ROW_COUNT = 40
_MAX_QUOTED_CELL_COUNT = 5


def check_cells(
    column: ParsedColumn, eligible_mask: BoolArray, *, has_wrong_unit: bool = False
) -> Iterator[Diagnostic]:
    """Run every check of codes and cells on one column of a cohort.

    With `has_wrong_unit`, out-of-range values are not reported, since the unit error already explains them.
    """
    code_diagnostics = list(check_codes(column, eligible_mask, training=True))
    yield from code_diagnostics
    yield from check_recoding(column, eligible_mask)
    yield from check_spreadsheet_errors(column, eligible_mask)
    yield from check_annotations(column, eligible_mask)
    yield from _check_bounds(column, eligible_mask)
    yield from _check_rounding_to_zero(column, eligible_mask)
    invalid_indices = np.flatnonzero(column.invalid_mask & eligible_mask)
    if column.schema.kind == "yesno":
        if code_diagnostics:
            return
        if len(count_indices := _find_unparsed_counts(column, invalid_indices, eligible_mask)):
            yield _build_count_diagnostic(column, count_indices)
            invalid_indices = np.setdiff1d(invalid_indices, count_indices)
        else:
            yield from _check_absent_no_values(column, eligible_mask)
    if has_wrong_unit:
        invalid_indices = np.intersect1d(invalid_indices, column.unparsable_indices)
    if len(invalid_indices):
        yield _build_invalid_cells_diagnostic(column, invalid_indices, eligible_mask)


def _check_bounds(column: ParsedColumn, eligible_mask: BoolArray) -> Iterator[Diagnostic]:
    if column.bounds is not None and len(row_indices := np.flatnonzero((column.bounds != 0) & eligible_mask)):
        count = format_count(len(row_indices), "value")
        summary = f"{count} of {column.source.name} given as a bound, and read as that bound."
        example = quote_text(column.source.texts[int(row_indices[0])])
        message = f"{column.source.format_title(row_indices)}: {summary} For example, {example}."
        yield Diagnostic("cells.bounded_values", "note", message, summary, column.source.get_subject(row_indices))


def _check_rounding_to_zero(column: ParsedColumn, eligible_mask: BoolArray) -> Iterator[Diagnostic]:
    """Report a column on so small a scale that rounding to DECIMALS makes most of its non-zero values zero."""
    if column.schema.kind != "number":
        return
    non_zero_mask = eligible_mask & (np.abs(column.raw_values) > 0)
    row_indices = np.flatnonzero(non_zero_mask & (column.values == 0) & (np.abs(column.raw_values) < 10.0**-DECIMALS))
    if len(row_indices) > non_zero_mask.sum() / 2:
        count = format_count(len(row_indices), "value")
        summary = f"{count} of {column.source.name} counted as 0, because numbers are rounded to {DECIMALS} decimals."
        advice = "Give the column in a smaller unit, such as nmol/L in place of mol/L."
        message = f"{column.source.format_title(row_indices)}: {summary} {quote_cells(column.source, row_indices)}"
        subject = column.source.get_subject(row_indices)
        yield Diagnostic("cells.rounded_to_zero", "warning", f"{message} {advice}", summary, subject)


def _build_invalid_cells_diagnostic(
    column: ParsedColumn, row_indices: IntArray, eligible_mask: BoolArray
) -> Diagnostic:
    source = column.source
    invalid_count = len(row_indices)
    valid_count = int((~np.isnan(column.values) & eligible_mask).sum())
    is_excessive = invalid_count > MAX_INVALID_FRACTION * eligible_mask.sum() or invalid_count > max(valid_count, 4)
    is_error = is_excessive and not column.schema.confirmed
    percentage = format_percent(invalid_count / eligible_mask.sum())
    summary = f"{format_count(invalid_count, 'cell')} of {source.name} ({percentage}) impossible or unreadable"
    summary += f"{EXCESS_INVALID_CLAUSE}." if is_error else ", and counted as missing."
    lines = [f"{source.format_title(row_indices)}: {summary}"]
    for row_index in row_indices[:_MAX_DESCRIBED_CELL_COUNT]:
        lines.append(f"{source.format_location(row_index)}: {describe_invalid_cell(column, row_index)}")
    if len(other_indices := row_indices[_MAX_DESCRIBED_CELL_COUNT:]):
        row_numbers = [source.format_row_number(row_index) for row_index in other_indices[:_MAX_LISTED_ROW_COUNT]]
        ending = " and more" if len(other_indices) > _MAX_LISTED_ROW_COUNT else ""
        lines.append(f"Also row {format_list(row_numbers, _MAX_LISTED_ROW_COUNT)}{ending}.")
    advice = describe_remedies(column, row_indices)
    message = "\n  ".join([*lines, advice.text])
    severity: Severity = "stop" if is_error else "warning"
    return Diagnostic(
        "cells.invalid_values", severity, message, summary, source.get_subject(row_indices), advice.remedies
    )


def check_annotations(column: ParsedColumn, row_mask: BoolArray) -> Iterator[Diagnostic]:
    """Report the remarks that were ignored, and the numeric codes that were read as missing."""
    name = column.source.name
    if len(row_indices := column.coded_missing_indices[row_mask[column.coded_missing_indices]]):
        summary = (
            f"{format_count(len(row_indices), 'cell')} of {name} held one of Castor's codes, and counted as missing."
        )
        message = f"{column.source.format_title(row_indices)}: {summary} {quote_cells(column.source, row_indices)}"
        yield Diagnostic("codes.castor_missing_codes", "note", message, summary, column.source.get_subject(row_indices))
    if not column.ignored_remarks:
        return
    row_indices = np.sort(np.concatenate(list(column.ignored_remarks.values())))
    if not len(row_indices := row_indices[row_mask[row_indices] & ~column.invalid_mask[row_indices]]):
        return
    code = "cells.ignored_remarks"
    severity: Severity = "note"
    summary = f"{format_count(len(row_indices), 'cell')} of {name} held a number with a remark that does not change it."
    advice = ""
    remedies: tuple[Remedy, ...] = ()
    if column.schema.kind == "yesno":
        # No list covers every remark that leaves a yes valid, so the user is asked to review them.
        code = "cells.yes_with_remark"
        severity = "warning"
        summary = f"{format_count(len(row_indices), 'cell')} of {name} held a yes with a remark, and counted as yes."
        words = select_advisable_codes(sorted(normalize_cells(column.source.texts.gather(row_indices).unique())))
        remedies = (build_code_remedy(column, "yes", words),)
        advice = f" If that is correct, set {remedies[0].setting} for {name}."
        advice += " List any other under `no` or `missing`."
    remarks = format_list([*map(quote_text, column.ignored_remarks)])
    message = f"{column.source.format_title(row_indices)}: {summary} The remarks are {remarks}.{advice}"
    yield Diagnostic(code, severity, message, summary, column.source.get_subject(row_indices), remedies)


def _find_unparsed_counts(column: ParsedColumn, invalid_indices: IntArray, eligible_mask: BoolArray) -> IntArray:
    """Return the rows of a yes/no column that hold an unparsed count, unless there is only one such row."""
    if column.schema.has_rule:
        return invalid_indices[:0]
    yes_codes = get_numeric_codes(column.schema.yes)
    # With `yes = [1], no = [2]`, a 3 is another code.
    if not len(invalid_indices) or max(get_numeric_codes(column.schema.no), default=0) > min(yes_codes, default=np.inf):
        return invalid_indices[:0]
    texts, text_indices = factorize_cells(column.source.texts.gather(invalid_indices))
    counts = np.array([parse_count(text, allow_any_remark=True) for text in texts])[text_indices]
    count_indices = invalid_indices[counts > 0]
    # With `yes = [2]` alone, 0 and 1 are unparsed too. Beside 0 and 1 alone, 8 and 9 are codes for "not known".
    is_recoded = (counts == 0).any() or (bool(yes_codes) and (counts == 1).any() and 1 not in yes_codes)
    is_single_count = len(count_indices) == 1 and MAX_INVALID_FRACTION * eligible_mask.sum() >= 1
    if (is_recoded and bool(yes_codes)) or is_single_count or np.isin(counts[counts > 0], (8, 9)).all():
        return invalid_indices[:0]
    return count_indices


def _build_count_diagnostic(column: ParsedColumn, row_indices: IntArray) -> Diagnostic:
    summary = (
        f"{format_count(len(row_indices), 'cell')} of {column.source.name} held a count or a code; expected yes or no. "
        "Counting them as missing would exclude the patients with the highest counts."
    )
    message = f"{column.source.format_title(row_indices)}: {summary} {quote_cells(column.source, row_indices)}"
    advice = describe_count_remedy(column, row_indices)
    subject = column.source.get_subject(row_indices)
    return Diagnostic(
        "codes.count_in_yesno_column", "stop", f"{message} {advice.text}", summary, subject, advice.remedies
    )


def _check_absent_no_values(column: ParsedColumn, eligible_mask: BoolArray) -> Iterator[Diagnostic]:
    """Report each table whose column has yes values and missing values, but never a no."""
    for chunk in column.source.chunks:
        row_mask = eligible_mask[chunk.row_slice] & ~column.invalid_mask[chunk.row_slice]
        answers = column.values[chunk.row_slice][row_mask]
        if not (answers == 1).any() or (answers == 0).any() or np.isnan(answers).mean() <= 0.1:
            continue
        name = column.source.name
        subject = column.source.get_chunk_subject(chunk)
        if "0" in normalize_cells(column.schema.missing) and "0" in map(
            normalize_cell, factorize_cells(chunk.cells)[0]
        ):
            summary = f"{name} is never no, because `missing` lists 0."
            advice = "List 0 only under the measurements in which it is a code, and not under [data]."
            yield Diagnostic(
                "codes.zero_listed_as_missing", "stop", f"{chunk.title}: {summary} {advice}", summary, subject
            )
        else:
            remedy = build_code_remedy(column, "no", [""])
            message = (
                f"{chunk.title}: holds only yes and empty cells. If an empty cell means no, set {remedy.setting} "
                f"for {name}."
            )
            yield Diagnostic.from_message("codes.only_yes_values", "warning", message, subject, (remedy,))


def check_spreadsheet_errors(column: ParsedColumn, row_mask: BoolArray) -> Iterator[Diagnostic]:
    """Report cells that hold a formula's error, such as #REF!. They are missing, though a value may exist."""
    # SPSS writes #NULL! for an ordinary missing value.
    error_texts = [text for text in SPREADSHEET_ERRORS if text != "#NULL!" and text not in column.schema.missing]
    error_mask = np.isnan(column.values) & row_mask
    for chunk in column.source.chunks:
        if error_mask[chunk.row_slice].any():
            error_mask[chunk.row_slice] &= chunk.cells.is_not_null().to_numpy()
        if not len(candidate_indices := np.flatnonzero(error_mask[chunk.row_slice])):
            continue
        chunk_error_mask = chunk.cells.gather(candidate_indices).cast(pl.String).is_in(error_texts).fill_null(False)
        error_mask[chunk.start_index + candidate_indices] = chunk_error_mask.to_numpy()
    if len(row_indices := np.flatnonzero(error_mask)):
        count = format_count(len(row_indices), "cell")
        summary = f"{count} of {column.source.name} held a spreadsheet error, and counted as missing."
        remedy = build_code_remedy(column, "missing", sorted(column.source.texts.gather(row_indices).unique()))
        advice = f'Correct the formula. If the error means "not known", set {remedy.setting} for {column.source.name}.'
        message = (
            f"{column.source.format_title(row_indices)}: {summary} {quote_cells(column.source, row_indices)} {advice}"
        )
        subject = column.source.get_subject(row_indices)
        yield Diagnostic("cells.spreadsheet_errors", "warning", message, summary, subject, (remedy,))


def describe_invalid_cell(column: ParsedColumn, row_index: int) -> str:
    """Describe why one cell is invalid, in one sentence."""
    text = column.source.texts[int(row_index)]
    name = column.source.name
    if column.schema.above is not None:
        return f"{quote_text(text)} is not a count that can be compared with {column.schema.above:g}."
    if column.schema.otherwise:
        return f"{quote_text(text)} may not mean {column.schema.otherwise}, so `otherwise` does not apply."
    if column.schema.scale:
        return f"{quote_text(text)} is not a level of {column.schema.scale}."
    if column.schema.kind == "yesno":
        return f"{quote_text(text)} is neither yes nor no."
    if np.isnan(column.raw_values[row_index]):
        if column.source.get_chunk(row_index).computed_cells is not None:
            return f"{text}."
        if column.is_mixed:
            return f"{quote_text(text)} gives no amount of {name} that can be read in {column.get_unit(row_index)}."
        if is_ambiguous_number(text, column.parser_name):
            return f"{quote_text(text)} could have a decimal comma or a thousands comma."
        unit = f" in {column.get_unit(row_index)}" if column.get_unit(row_index) else ""
        return f"{quote_text(text)} cannot be read as a number{unit}."
    if column.rejected_remarks:
        result = parse_annotated_number(text, column.parser_name, ".", normalize_cells(column.schema.ignore_remarks))
        if result and result[1] in column.rejected_remarks:
            return f"{quote_text(text)} has a remark that may change its meaning."
    value = float(column.raw_values[row_index])
    unit = column.get_unit(row_index)
    is_implausible = column.implausible_mask is not None and column.implausible_mask[row_index]
    quantity = f"{value:g} {unit}".rstrip()
    sentence = f"{quantity} is not {'credible' if is_implausible else 'possible'}."
    is_missing_code = value in MISSING_CODES and not 0 < value < 100
    if not is_missing_code and (likely_units := find_likely_units(name, value, unit)):
        sentence += f" Is it {' or '.join(likely_units)}?"
    return sentence


def quote_cells(source: SourceColumn, row_indices: IntArray) -> str:
    """Return a sentence that quotes the first few cells at `row_indices`, with their row numbers."""
    cells = [
        f"{quote_text(source.texts[int(row_index)])} in row {source.format_row_number(row_index)}"
        for row_index in row_indices[:_MAX_QUOTED_CELL_COUNT]
    ]
    ending = " and others" if len(row_indices) > _MAX_QUOTED_CELL_COUNT else ""
    return f"See {', '.join(cells)}{ending}."
