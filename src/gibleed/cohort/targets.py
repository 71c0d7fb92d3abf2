"""Reading of outcomes and doses, and the rows that are excluded from each."""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from gibleed.clinical.derived import combine_any
from gibleed.clinical.units import MAX_MEDIAN_DOSE_UNITS, is_millilitres
from gibleed.cohort.checks.cells import check_cells, quote_cells
from gibleed.cohort.checks.remedies import build_code_remedy, build_confirmation_remedy, build_setting_remedy
from gibleed.cohort.checks.units import describe_unit_settings, select_reported_groups
from gibleed.cohort.cohort import FlowStep
from gibleed.cohort.columns import ParsedColumn, build_column_schema, find_empty_cells, parse_column
from gibleed.cohort.counts import parse_count, read_transfusion_counts
from gibleed.cohort.derived_outcomes import read_derived_outcome
from gibleed.cohort.missing_codes import MAX_INVALID_FRACTION
from gibleed.cohort.sources import SiteLabels, TableSet
from gibleed.io.cache import memoize
from gibleed.io.parsers.base import normalize_cells
from gibleed.study.schema import DoseSpec, Study
from gibleed.utils.diagnostics import Diagnostic, Remedy, Severity, Subject
from gibleed.utils.text import format_count, format_list, normalize_key
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

# A dose above this multiple of the median positive dose is assumed to be in the wrong unit.
_MAX_DOSE_TO_MEDIAN_RATIO = 50
# See `_compute_outcome`.
_MAX_INCOMPLETE_FRACTION = 0.05
_NON_TRANSFUSION_OUTCOMES = ("rebleeding", "intervention", "severe_bleeding", "death")


@dataclass
class ParsedTargets:
    """Outcomes and doses. The arrays cover every row read; flow steps and diagnostics cover the eligible rows."""

    outcomes: dict[str, FloatArray] = field(default_factory=dict)
    doses: dict[str, FloatArray] = field(default_factory=dict)
    flow_steps: list[FlowStep] = field(default_factory=list)
    diagnostics: list[Diagnostic] = field(default_factory=list)


def read_targets(study: Study, tables: TableSet, sites: SiteLabels | None, eligible_mask: BoolArray) -> ParsedTargets:
    """Read and check the study's outcomes and doses. An excluded row has NaN."""
    targets = ParsedTargets()
    _read_outcomes(study, tables, sites, eligible_mask, targets)
    columns = {}
    for name, dose in study.doses.items():
        columns[name] = parse_column(
            tables.get_column(name, dose.column, ("doses", name)),
            build_column_schema(study, dose, "number"),
            sites,
            dose=dose,
        )
        if dose.blank_is_none:
            columns[name] = _fill_empty_doses(columns[name])
    any_product_mask = np.any([column.values > 0 for column in columns.values()], axis=0)
    for name, dose in study.doses.items():
        column = columns[name]
        targets.diagnostics += [
            *column.source.diagnostics,
            *check_cells(column, eligible_mask),
            *_check_dose_magnitudes(column, dose, eligible_mask),
        ]
        recorded_mask = column.source.recorded_mask
        exclusions = _find_dose_exclusions(
            study, dose, column, targets, any_product_mask, eligible_mask & recorded_mask
        )
        # Keeping only the untransfused rows of a file without the column would understate the product's use.
        exclusions = {"its file has no such column": ~recorded_mask} | {
            reason: row_mask & recorded_mask for reason, row_mask in exclusions.items()
        }
        doses = column.values.copy()
        if dose.when:
            doses[np.isnan(doses) & (targets.outcomes[dose.when] == 0)] = 0
        doses[np.any(list(exclusions.values()), axis=0)] = np.nan
        targets.doses[name] = doses
        _add_flow_steps(name, doses, exclusions, eligible_mask, targets)
    return targets


@memoize
def _fill_empty_doses(column: ParsedColumn) -> ParsedColumn:
    return replace(column, values=np.where(find_empty_cells(column.source), 0, column.values))


def _read_outcomes(
    study: Study, tables: TableSet, sites: SiteLabels | None, eligible_mask: BoolArray, targets: ParsedTargets
) -> None:
    """Add each outcome, with its flow steps and diagnostics, to `targets`."""
    values = {}
    has_columns = {}
    for name, spec in study.outcomes.items():
        if spec.column:
            source = tables.get_column(name, spec.column, ("outcomes", name))
            column = parse_column(source, build_column_schema(study, spec, "yesno"), parser_name=name)
            if spec.above is not None:
                targets.diagnostics += _check_excluded_counts(column, eligible_mask)
            elif name == "transfusion":
                dose_header_keys = {normalize_key(dose.column) for dose in study.doses.values()}
                column, count_indices = read_transfusion_counts(column, dose_header_keys)
                targets.diagnostics += _check_transfusion_counts(
                    column, count_indices[eligible_mask[count_indices]], eligible_mask
                )
            targets.diagnostics += [*column.source.diagnostics, *check_cells(column, eligible_mask)]
            values[name] = column.values
            has_columns[name] = column.source.is_present
        elif spec.parts:
            values[name], diagnostics, has_columns[name] = read_derived_outcome(study, name, tables, eligible_mask)
            targets.diagnostics += [diagnostic for diagnostic in diagnostics if diagnostic not in targets.diagnostics]
    strata = [
        *(sites.row_indices_by_site.values() if sites else ()),
        *(np.flatnonzero(tables.holdout_mask == is_holdout) for is_holdout in (0, 1)),
    ]
    for name, spec in study.outcomes.items():
        outcome = targets.outcomes[name] = _compute_outcome(
            study, name, values, [row_indices[eligible_mask[row_indices]] for row_indices in strata]
        )
        reason = "a part is not known" if spec.any_of else "outcome not known"
        _add_flow_steps(name, outcome, {reason: np.isnan(outcome)}, eligible_mask, targets)
        if (
            has_columns.get(name, all(has_columns.values()))
            and eligible_mask.any()
            and np.isnan(outcome[eligible_mask]).all()
        ):
            summary = f"{name} is not known for any eligible row. Check its column, or remove it from the study."
            message = f"{tables.get_column(name, spec.column).format_title()}: {summary}" if spec.column else summary
            targets.diagnostics.append(
                Diagnostic("outcomes.all_missing", "stop", message, summary, Subject(("outcomes", name), spec.column))
            )


def _check_transfusion_counts(
    column: ParsedColumn, count_indices: IntArray, eligible_mask: BoolArray
) -> Iterator[Diagnostic]:
    """Report that amounts were read as yes without `above`, and the rows that are excluded."""
    if len(count_indices):
        summary = "transfusion is read from amounts of blood: any amount above 0 is yes."
        message = f"{column.source.format_title(count_indices)}: {summary}"
        yield Diagnostic(
            "outcomes.read_from_amounts", "note", message, summary, column.source.get_subject(count_indices)
        )
        yield from _check_excluded_counts(column, eligible_mask)


def _check_excluded_counts(column: ParsedColumn, eligible_mask: BoolArray) -> Iterator[Diagnostic]:
    """Report the empty cells, and the amounts in `missing`, that exclude rows from an outcome read from counts."""
    name = column.source.name
    title = column.source.format_title()
    subject = column.source.get_subject()
    words = normalize_cells(column.source.texts.drop_nulls().unique())
    if codes := sorted(code for code in normalize_cells(column.schema.missing) & words if 0 < parse_count(code) < 8):
        summary = f"`missing` lists an amount, which would exclude its recipients from {name}."
        message = f"{title}: {summary} Remove {format_list(codes)} from `missing`."
        yield Diagnostic("codes.amount_listed_as_missing", "stop", message, summary, subject)
    empty_indices = np.flatnonzero(find_empty_cells(column.source) & np.isnan(column.values) & eligible_mask)
    # A column with no zeros at all is reported by `check_cells`.
    if len(empty_indices) > MAX_INVALID_FRACTION * eligible_mask.sum() and (column.values == 0).any():
        summary = f"{format_count(len(empty_indices), 'row')} with no amount: excluded from {name}."
        remedy = build_code_remedy(column, "no", [""])
        advice = f"If an empty cell means none, set {remedy.setting} for {name}."
        message = f"{column.source.format_title(empty_indices)}: {summary} {advice}"
        subject = column.source.get_subject(empty_indices)
        yield Diagnostic("outcomes.empty_amounts", "warning", message, summary, subject, (remedy,))


def _compute_outcome(study: Study, name: str, values: Mapping[str, FloatArray], strata: list[IntArray]) -> FloatArray:
    """Return the outcome `name`, combining a composite from its components.

    One positive component determines a composite. However, in a stratum (a site, the hold-out or the development set)
    where over _MAX_INCOMPLETE_FRACTION of rows lack a component, only complete rows are used: keeping just the
    incomplete rows that had an event would inflate every risk.
    """
    if name in values:
        return values[name]
    components = np.array(
        [_compute_outcome(study, component_name, values, strata) for component_name in study.outcomes[name].any_of]
    )
    complete_case_outcome = components.max(axis=0)
    outcome = combine_any(*components)
    for row_indices in strata:
        if np.isnan(complete_case_outcome[row_indices]).sum() > _MAX_INCOMPLETE_FRACTION * len(row_indices):
            outcome[row_indices] = complete_case_outcome[row_indices]
    return outcome


def _find_dose_exclusions(
    study: Study,
    dose: DoseSpec,
    column: ParsedColumn,
    targets: ParsedTargets,
    any_product_mask: BoolArray,
    eligible_mask: BoolArray,
) -> dict[str, BoolArray]:
    """Return disjoint masks of the rows excluded from a product, by reason, and add diagnostics to `targets`."""
    name = column.source.name
    missing_mask = np.isnan(column.values)
    if not dose.when:
        targets.diagnostics += _check_empty_doses(column, targets.outcomes, eligible_mask)
        return {"dose not known": missing_mask}
    outcome = targets.outcomes[dose.when]
    contradiction_mask = (outcome == 0) & (column.values > 0)
    exclusions = {
        f"{dose.when} not known": np.isnan(outcome),
        f"{dose.when} is yes, but the dose is not known": (outcome == 1) & missing_mask,
        f"a dose although {dose.when} is no": contradiction_mask,
        f"an unreadable dose where {dose.when} is no": (outcome == 0) & column.invalid_mask,
    }
    if len(row_indices := np.flatnonzero(contradiction_mask & eligible_mask)):
        count = format_count(len(row_indices), "row")
        summary = f"{count} with a dose although {dose.when} is no: excluded from {name}."
        has_empty_cells = ((outcome == 0) & missing_mask & ~column.invalid_mask).any()
        remedy = build_setting_remedy(column, "when", None)
        advice = f"If {name} can be given without {dose.when}, remove `when`"
        if has_empty_cells:
            remedy = Remedy(remedy.edits + build_setting_remedy(column, "blank_is_none", value=True).edits)
            advice += f" and add {remedy.setting}"
        message = (
            f"{column.source.format_title(row_indices)}: {summary} {quote_cells(column.source, row_indices)} {advice}."
        )
        subject = column.source.get_subject(row_indices)
        targets.diagnostics.append(
            Diagnostic("doses.dose_without_outcome", "warning", message, summary, subject, (remedy,))
        )
    if dose.confirmed:
        return exclusions
    event_mask = eligible_mask & (outcome == 1)
    if name != "red_cells":
        targets.diagnostics += _check_empty_doses_with_outcome(column, event_mask, dose.when)
    elif not study.outcomes[dose.when].any_of and dose.when not in _NON_TRANSFUSION_OUTCOMES:
        zero_exclusions, zero_diagnostics = _check_zero_doses(column, dose, event_mask, any_product_mask)
        exclusions |= zero_exclusions
        targets.diagnostics += zero_diagnostics
    return exclusions


def _check_zero_doses(
    column: ParsedColumn, dose: DoseSpec, event_mask: BoolArray, any_product_mask: BoolArray
) -> tuple[dict[str, BoolArray], list[Diagnostic]]:
    """Report transfused patients with a red-cell dose of 0, and return the rows to exclude, by reason.

    A fluid chart shows 0 mL where nothing was charted, so those rows are excluded. A count of 0 units means none.
    """
    zero_mask = event_mask & (column.values == 0)
    unexplained_mask = zero_mask & ~any_product_mask
    if not unexplained_mask.any():
        return {}, []
    is_frequent = unexplained_mask.sum() > 0.1 * event_mask.sum()
    # Where charting often fails, a zero beside another product is unreliable too.
    reported_mask = unexplained_mask if is_millilitres(dose.unit) and not is_frequent else zero_mask
    name = column.source.name
    summary = f"{format_count(int(reported_mask.sum()), 'row')} with {dose.when} but a dose of 0"
    exclusions = {}
    advice = ""
    if is_millilitres(dose.unit):
        code = "doses.uncharted_volume"
        exclusions[f"{dose.when} is yes, but no volume was charted"] = reported_mask
        remedy = build_confirmation_remedy(column)
        summary += f" mL: taken as not charted, and excluded. If they are true zeros, add {remedy.setting}."
    else:
        code = "doses.zero_with_outcome"
        summary += ": counted as none given."
        remedy = build_code_remedy(column, "missing", [0])
        advice = f" If 0 means not recorded, set {remedy.setting} for {name}."
    row_indices = np.flatnonzero(reported_mask)
    message = f"{column.source.format_title(row_indices)}: {summary}{advice}"
    severity: Severity = "warning" if is_frequent else "note"
    subject = column.source.get_subject(row_indices)
    return exclusions, [Diagnostic(code, severity, message, f"{name}: {summary}", subject, (remedy,))]


def _check_empty_doses_with_outcome(
    column: ParsedColumn, event_mask: BoolArray, outcome_name: str
) -> Iterator[Diagnostic]:
    """Report a product that is empty, and never 0, for many patients with its `when` outcome."""
    values = column.values[event_mask]
    if (values == 0).any() or not (values > 0).any():
        return
    row_indices = np.flatnonzero(event_mask & np.isnan(column.values) & find_empty_cells(column.source))
    if len(row_indices) > 0.1 * len(values):
        name = column.source.name
        summary = f"{format_count(len(row_indices), 'row')} with {outcome_name} but no dose: excluded from {name}."
        remedy = build_setting_remedy(column, "blank_is_none", value=True)
        advice = f"If an empty cell means that none was given, add {remedy.setting} to {name}."
        message = f"{column.source.format_title(row_indices)}: {summary} {advice}"
        subject = column.source.get_subject(row_indices)
        yield Diagnostic("doses.empty_with_outcome", "warning", message, summary, subject, (remedy,))


def _check_empty_doses(
    column: ParsedColumn, outcomes: Mapping[str, FloatArray], eligible_mask: BoolArray
) -> Iterator[Diagnostic]:
    """Report empty cells that seem to mean no dose. Excluding those rows would overstate the product's use."""
    missing_mask = np.isnan(column.values[eligible_mask])
    if not column.source.is_present or missing_mask.all() or missing_mask.sum() <= 0.1 * len(missing_mask):
        return
    matching_outcomes = [
        name for name, outcome in outcomes.items() if np.mean(missing_mask == (outcome[eligible_mask] == 0)) > 0.97
    ]
    if matching_outcomes or not (column.values[eligible_mask] == 0).any():
        # `when` excludes every row with that outcome and no dose, so suggest it only if the two coincide.
        if matching_outcomes:
            remedy = build_setting_remedy(column, "when", matching_outcomes[0], is_safe=True)
        else:
            remedy = build_setting_remedy(column, "blank_is_none", value=True)
        confirmation = build_confirmation_remedy(column)
        message = (
            f"{column.source.format_title()}: its empty cells seem to mean that none was given. If so, add "
            f"{remedy.setting} to {column.source.name}. If the doses are unknown, add {confirmation.setting}."
        )
        severity: Severity = "warning" if column.schema.confirmed else "stop"
        yield Diagnostic.from_message(
            "doses.empty_may_mean_none", severity, message, column.source.get_subject(), (remedy, confirmation)
        )


def _check_dose_magnitudes(column: ParsedColumn, dose: DoseSpec, eligible_mask: BoolArray) -> Iterator[Diagnostic]:
    """Report a median dose that is implausible in its unit, or else single outlying doses."""
    severity: Severity = "warning" if dose.confirmed else "stop"
    recipient_mask = eligible_mask & (column.values > 0)
    name = column.source.name
    implausible_groups = [
        group
        for group in column.iter_unit_groups(recipient_mask, 5)
        if (np.median(column.raw_values[group.row_indices]) > MAX_MEDIAN_DOSE_UNITS) != is_millilitres(group.unit)
    ]
    groups = select_reported_groups(implausible_groups, recipient_mask)
    likely_units = [["unit" if is_millilitres(group.unit) else "mL"] for group in groups]
    for group, (advice, remedies) in zip(groups, describe_unit_settings(column, groups, likely_units), strict=True):
        median = float(np.median(column.raw_values[group.row_indices]))
        if not is_millilitres(group.unit) and not dose.ml_per_unit:
            advice += ", and `ml_per_unit` to the volume of one unit"
            remedies = ()
        # The sizes of the units of blood differ, so the user must name the one that was meant.
        remedies = tuple(replace(remedy, is_safe=False) for remedy in remedies)
        message = (
            f"{column.source.format_title(group.row_indices)}: the median dose{group.location} is {median:g} "
            f"{group.unit}, which is not plausible. If the unit is wrong, set {advice}."
        )
        summary = f"A median dose of {name} is not plausible in its unit."
        yield Diagnostic(
            "units.implausible_median_dose",
            severity,
            message,
            summary,
            column.source.get_subject(group.row_indices, group.site),
            remedies,
        )
    if groups or not recipient_mask.any():
        return
    max_dose = _MAX_DOSE_TO_MEDIAN_RATIO * np.median(column.values[recipient_mask])
    if len(row_indices := np.flatnonzero(recipient_mask & (column.values > max_dose))):
        count = format_count(len(row_indices), "dose")
        summary = f"{count} of {name} over {_MAX_DOSE_TO_MEDIAN_RATIO} times the median positive dose."
        remedy = build_confirmation_remedy(column)
        advice = f'Correct the cell, or write its unit after it, as in "600 mL". For a true dose, add {remedy.setting}.'
        message = (
            f"{column.source.format_title(row_indices)}: {summary} {quote_cells(column.source, row_indices)} {advice}"
        )
        yield Diagnostic("doses.outlier", severity, message, summary, column.source.get_subject(row_indices), (remedy,))


def _add_flow_steps(
    name: str, values: FloatArray, exclusions: Mapping[str, BoolArray], eligible_mask: BoolArray, targets: ParsedTargets
) -> None:
    for reason, row_mask in exclusions.items():
        if count := int((row_mask & eligible_mask).sum()):
            targets.flow_steps.append(FlowStep("left_out", reason, count, name))
    known_values = values[eligible_mask & ~np.isnan(values)]
    targets.flow_steps.append(FlowStep("analysed", "Analysed", len(known_values), name, int((known_values > 0).sum())))
