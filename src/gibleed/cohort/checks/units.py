"""Checks that a column, and each site's or table's part of it, is in the unit that the study declares.

A median can reject a unit and suggest others, but no unit is ever chosen automatically.
"""

import re
from collections.abc import Iterator, Sequence

import numpy as np

from gibleed.clinical.units import Unit
from gibleed.clinical.variables import Variable, find_matching_units, find_unit, find_variable
from gibleed.cohort.checks.remedies import Advice, build_code_remedy, build_confirmation_remedy, build_setting_remedy
from gibleed.cohort.columns import ParsedColumn, UnitGroup
from gibleed.cohort.sources import ColumnChunk, SiteLabels
from gibleed.io.parsers.base import MISSING_CODES
from gibleed.study.schema import ColumnSpec, DoseSpec, Study
from gibleed.utils.diagnostics import Diagnostic, Remedy, Severity
from gibleed.utils.text import format_list, format_suggestion, normalize_cell, quote_text
from gibleed.utils.typing import BoolArray

_MIN_SITE_VALUE_COUNT = 10
_MIN_COMPARED_VALUE_COUNT = 30
# Data for prediction are rejected for their median only with this many values, and this many distinct values.
_MIN_PREDICTION_VALUE_COUNT = 20
_MIN_PREDICTION_DISTINCT_COUNT = 5
_MAX_SAMPLED_ROW_COUNT = 20_000
_MAX_REPORTED_GROUP_COUNT = 10
# Stands for a unit that the user must supply.
_UNIT_PLACEHOLDER = "..."
_BRACKETED_SUFFIX = re.compile(r"[(\[（]([^()\[\]（）]{2,20})[)\]）]$")


def check_units(column: ParsedColumn, row_mask: BoolArray, min_value_count: int = 5) -> Iterator[Diagnostic]:
    """Report stated units that contradict the study, and implausible medians of at least `min_value_count` values."""
    variable = find_variable(column.source.name)
    if not variable or variable.kind != "number":
        return
    yield from _check_stated_units(column, variable)
    row_mask = row_mask & ~column.source.computed_mask
    if not (plausible_range := variable.plausible_median):
        return
    implausible_entries = []
    # A zero is the same in every unit, and may be an unrecordable pressure.
    for group in column.iter_unit_groups(
        row_mask & (column.raw_values > 0), max(min_value_count, _MIN_SITE_VALUE_COUNT)
    ):
        raw_values = column.raw_values[group.row_indices[:: 1 + len(group.row_indices) // _MAX_SAMPLED_ROW_COUNT]]
        median = float(np.median(raw_values))
        unit = _resolve_unit(variable, group.unit)
        if len(raw_values) < min_value_count or _is_in_range(unit, median, plausible_range):
            continue
        likely_units = find_likely_units(variable.name, median, group.unit)
        # One site's patients may be very ill, so for a site another unit must explain nearly every value.
        outside_fraction = 1 - np.mean(_is_in_range(unit, raw_values, plausible_range))
        if (
            not group.location
            or (likely_units and outside_fraction >= 0.8)
            or (likely_units and len(raw_values) >= 100)
        ):
            implausible_entries.append((group, median, likely_units))
    groups = select_reported_groups([group for group, _, _ in implausible_entries], row_mask & (column.raw_values > 0))
    entries = [entry for entry in implausible_entries if any(entry[0] is group for group in groups)]
    unit_settings = describe_unit_settings(column, groups, [likely_units for _, _, likely_units in entries])
    for (group, median, likely_units), unit_setting in zip(entries, unit_settings, strict=True):
        yield _build_median_diagnostic(column, variable, group, median, likely_units, unit_setting)


def select_reported_groups(groups: Sequence[UnitGroup], row_mask: BoolArray) -> list[UnitGroup]:
    """Return the sites or tables among `groups` if they hold only some of the rows; otherwise the whole column."""
    local_groups = [group for group in groups if group.location]
    is_partial = sum(len(group.row_indices) for group in local_groups) < 0.9 * np.count_nonzero(row_mask)
    if local_groups and (is_partial or len({group.unit for group in local_groups}) > 1):
        return local_groups[:_MAX_REPORTED_GROUP_COUNT]
    return list(groups[:1])


def describe_unit_settings(
    column: ParsedColumn, groups: Sequence[UnitGroup], units: Sequence[Sequence[str]]
) -> list[Advice]:
    """For each of `groups`, describe the key that sets only that group's unit, once for each candidate in `units`."""
    name = column.source.name
    # A line replaces the whole of `site_units`, so each also holds the sites that are already listed or reported.
    site_units = dict(column.schema.site_units)
    listed_sites = {normalize_cell(site): site for site in site_units}
    site_keys = [group.site and listed_sites.get(normalize_cell(group.site), group.site) for group in groups]
    for site_key, candidates in zip(site_keys, units, strict=True):
        if site_key:
            site_units[site_key] = candidates[0] if len(candidates) == 1 else _UNIT_PLACEHOLDER
    descriptions = []
    for group, site_key, candidates in zip(groups, site_keys, units, strict=True):
        chunks = column.source.get_chunks(group.row_indices)
        is_whole_table = len(chunks) == 1 < len(column.source.chunks) and (
            not site_key or _has_one_site(column, chunks[0])
        )
        has_site_unit = bool(site_key) and site_key in column.schema.site_units
        source_table = chunks[0].source_table
        choices = candidates or [_UNIT_PLACEHOLDER]
        is_complete = bool(candidates)
        is_safe = len(candidates) == 1
        section = f"for {name}"
        if not has_site_unit and (is_whole_table or (not site_key and name in source_table.units)):
            key_path = source_table.get_option_path("units")
            remedies = [Remedy.from_setting((*key_path, name), unit, is_safe=is_safe) for unit in choices]
            section = f"in the entry for {source_table.table.name} under [[data.files]], keeping any other units there"
            is_complete &= source_table.file_index is not None
        elif site_key:
            remedies = [
                build_setting_remedy(column, "site_units", site_units | {site_key: unit}, is_safe=is_safe)
                for unit in choices
            ]
            is_complete &= _UNIT_PLACEHOLDER not in (site_units | {site_key: ""}).values()
        else:
            remedies = [build_setting_remedy(column, "unit", unit, is_safe=is_safe) for unit in choices]
        text = f"{' or '.join(remedy.setting for remedy in remedies)} {section}"
        descriptions.append(Advice(text, tuple(remedies) if is_complete else ()))
    return descriptions


def _has_one_site(column: ParsedColumn, chunk: ColumnChunk) -> bool:
    return column.sites is not None and len(np.unique(column.sites.labels[chunk.row_slice])) == 1


def check_prediction_units(column: ParsedColumn, row_mask: BoolArray) -> Iterator[Diagnostic]:
    """Check the units of data for prediction.

    An implausible median of few rows, or of few distinct values, is only a warning: a short list of patients may all
    be very ill, and a what-if table repeats one patient.
    """
    sample = column.raw_values[:: 1 + len(row_mask) // _MAX_SAMPLED_ROW_COUNT]
    positive_values = sample[sample > 0]
    is_varied = (
        len(positive_values) >= _MIN_PREDICTION_VALUE_COUNT
        and len(np.unique(positive_values)) >= _MIN_PREDICTION_DISTINCT_COUNT
    )
    if len(row_mask) > _MAX_SAMPLED_ROW_COUNT or is_varied:
        yield from check_units(column, row_mask, _MIN_PREDICTION_VALUE_COUNT)
    elif (variable := find_variable(column.source.name)) and variable.kind == "number":
        yield from _check_stated_units(column, variable)
        yield from _check_unusual_median(column, variable, row_mask & ~column.source.computed_mask)


def _check_unusual_median(column: ParsedColumn, variable: Variable, row_mask: BoolArray) -> Iterator[Diagnostic]:
    """Warn of the first group with an implausible median, if another unit would explain it."""
    if not variable.plausible_median or column.schema.confirmed:
        return
    for group in column.iter_unit_groups(row_mask & (column.values > 0), _MIN_PREDICTION_VALUE_COUNT):
        median = float(np.median(column.raw_values[group.row_indices]))
        if _is_in_range(_resolve_unit(variable, group.unit), median, variable.plausible_median):
            continue
        if likely_units := find_likely_units(variable.name, median, group.unit):
            message = (
                f"{column.source.format_title(group.row_indices)}: {median:g} {group.unit} is unusual, and was scored "
                f"as given. Is it {' or '.join(likely_units)}?"
            )
            summary = f"Values of {variable.name} are unusual in their unit."
            yield Diagnostic(
                "units.unusual_values",
                "warning",
                message,
                summary,
                column.source.get_subject(group.row_indices, group.site),
            )
        return


def check_site_differences(column: ParsedColumn, row_mask: BoolArray) -> Iterator[Diagnostic]:
    """Report sites whose median is plausible, but differs from the others' by about the factor between two units."""
    variable = find_variable(column.source.name)
    positive_mask = row_mask & (column.values > 0)
    if column.source.computed_mask.all():
        return
    if column.schema.kind != "number" or not positive_mask.any() or (variable and not variable.needs_unit):
        return
    factors = [unit.multiply / unit.divide for unit in variable.units] if variable else [1, 10, 100, 1000]
    log_unit_ratios = np.abs(np.subtract.outer(np.log(factors), np.log(factors))).ravel()
    descriptions = []
    differing_indices = []
    overall_median = np.median(column.values[positive_mask])
    groups = [group for group in column.iter_unit_groups(positive_mask, _MIN_COMPARED_VALUE_COUNT) if group.location]
    largest_group = max(groups, key=lambda group: len(group.row_indices), default=None)
    for group in groups:
        median = np.median(column.values[group.row_indices])
        # Where one site is half of the cohort, the overall median lies between the two and hides the ratio.
        reference_median = (
            np.median(column.values[largest_group.row_indices]) if largest_group and len(groups) < 5 else overall_median
        )
        log_ratio = abs(np.log(median / reference_median))
        if log_ratio > np.log(1.45) and np.abs(log_unit_ratios - log_ratio).min() < np.log(1.3):
            descriptions.append(f"{group.location.strip()} is {median / reference_median:.2g} times that elsewhere")
            differing_indices.append(group.row_indices)
    if descriptions and not column.schema.confirmed:
        # Only a dictionary variable has units that can be converted.
        remedy = "give `site_units`, or `units` under [[data.files]]" if variable else "convert the cells to one unit"
        message = (
            f"{column.source.format_title(np.concatenate(differing_indices))}: the median "
            f"{format_list(descriptions)}, as if the unit differed. If it does, {remedy}; if the patients differ, add "
            "`confirmed = true`."
        )
        summary = f"Sites differ in {column.source.name} as if their units differed."
        yield Diagnostic(
            "units.site_difference",
            "warning",
            message,
            summary,
            column.source.get_subject(),
            (build_confirmation_remedy(column),),
        )


def check_site_unit_names(study: Study, sites: SiteLabels, severity: Severity) -> Iterator[Diagnostic]:
    """Report each site in a `site_units` that no row has: a misspelt site would be read in the column's `unit`."""
    specs: list[tuple[str, ColumnSpec | DoseSpec]] = [*study.variables.items(), *study.doses.items()]
    for name, spec in specs:
        for site in (site for site in spec.site_units if not len(sites.get_row_indices(site))):
            summary = f"`site_units` of {name} names the site {quote_text(site)}, which no row has."
            hint = (
                format_suggestion(site, sites.row_indices_by_site)
                or f" The sites are {format_list([*map(quote_text, sites.row_indices_by_site)])}."
            )
            yield Diagnostic("sites.unknown_unit_site", severity, summary + hint, summary)


def find_likely_units(name: str, value: float, declared_unit: str) -> list[str]:
    """Return the other units of the variable `name` in which `value` would be a plausible median."""
    variable = find_variable(name)
    if not variable or not variable.plausible_median:
        return []
    other_units = [unit for unit in variable.units if unit.name != declared_unit]
    return [unit.name for unit in other_units if _is_in_range(unit, value, variable.plausible_median)]


def _resolve_unit(variable: Variable, name: str) -> Unit:
    return find_unit(variable, name) or variable.units[0]


def _is_in_range(unit: Unit, raw_values: float | np.ndarray, canonical_range: tuple[float, float]) -> BoolArray:
    values = unit.to_canonical(raw_values)
    return (values >= canonical_range[0]) & (values <= canonical_range[1])


def _build_median_diagnostic(
    column: ParsedColumn,
    variable: Variable,
    group: UnitGroup,
    median: float,
    likely_units: list[str],
    unit_setting: Advice,
) -> Diagnostic:
    question = f" Is it {' or '.join(likely_units)}?" if likely_units else ""
    remedies = unit_setting.remedies
    advice = (
        f"If so, set {unit_setting.text}" if likely_units else "Check that the column is this variable, and its `unit`"
    )
    if median in MISSING_CODES and (median > 100 or np.mean(column.raw_values[group.row_indices] == median) > 0.5):
        question = ""
        remedies = (build_code_remedy(column, "missing", [median]),)
        advice = f'If {median:g} means "not known", set {remedies[0].setting} for {variable.name}'
    quantity = f"{median:g} {group.unit}".strip()
    title = column.source.format_title(group.row_indices)
    message = f"{title}: the median{group.location} is {quantity}, which is not plausible.{question}"
    scope = " at one site" if group.location else ""
    summary = f"The median of {variable.name}{scope} is not plausible in its unit."
    subject = column.source.get_subject(group.row_indices, group.site)
    if column.schema.confirmed:
        return Diagnostic(
            "units.implausible_median", "warning", f"{message} The study file confirms it.", summary, subject
        )
    confirmation = build_confirmation_remedy(column)
    message += f" {advice}. If the values are correct, add {confirmation.setting}."
    return Diagnostic("units.implausible_median", "stop", message, summary, subject, (*remedies, confirmation))


def _check_stated_units(column: ParsedColumn, variable: Variable) -> Iterator[Diagnostic]:
    """Report a unit in the header, or in a row under it, that contradicts the study."""
    for chunk in column.source.chunks:
        if chunk.column_index is None or chunk.computed_cells is not None:
            continue
        table = chunk.source_table.table
        header_match = _BRACKETED_SUFFIX.search(table.headers[chunk.column_index])
        stated_by_location = {
            "row of units": table.units.get(chunk.column_index),
            "header": header_match and header_match[1],
        }
        for location, stated_text in stated_by_location.items():
            if not stated_text or not (stated_units := find_matching_units(variable, stated_text)):
                continue
            declared_units = [
                _resolve_unit(variable, column.unit_names[code])
                for code in np.unique(column.unit_codes[chunk.row_slice])
            ]
            if all(
                unit.to_canonical(50) != other.to_canonical(50) for unit in stated_units for other in declared_units
            ):
                group = UnitGroup(
                    "", column.get_unit(chunk.start_index), np.arange(chunk.row_slice.start, chunk.row_slice.stop)
                )
                (setting,) = describe_unit_settings(column, [group], [sorted(unit.name for unit in stated_units)])
                confirmation = build_confirmation_remedy(column)
                message = (
                    f"{chunk.title}: the {location} says {quote_text(stated_text)}, but the study says {group.unit}. "
                    f"Set {setting.text}, or add {confirmation.setting} if the study is correct."
                )
                severity: Severity = "warning" if column.schema.confirmed else "stop"
                yield Diagnostic.from_message(
                    "units.contradicts_header",
                    severity,
                    message,
                    column.source.get_chunk_subject(chunk),
                    (*setting.remedies, confirmation),
                )
