"""Checks for leakage: identifiers, values unknown at the prediction time, and proxies of the outcome."""

import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from gibleed.clinical.derived import expand_components
from gibleed.clinical.patients import Patients
from gibleed.clinical.variables import find_variable
from gibleed.cohort.checks.remedies import build_confirmation_remedy
from gibleed.cohort.columns import ParsedColumn
from gibleed.io.cache import memoize
from gibleed.io.structure.qualifiers import find_qualifier_conflict
from gibleed.study.schema import ColumnSpec, PredictorSpec, Study
from gibleed.utils.diagnostics import Diagnostic, Remedy, StudyEdit, Subject
from gibleed.utils.text import normalize_header, normalize_key, quote_text
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

# A single predictor, or its missing indicator, that reaches these AUROCs is suspected of leakage.
_MAX_CUSTOM_VARIABLE_AUROC = 0.97
_MAX_DICTIONARY_VARIABLE_AUROC = 0.99
_MAX_MISSINGNESS_AUROC = 0.95
# Blood products follow these by protocol, so they may separate patients almost perfectly.
_TRANSFUSION_TRIGGERS = ("haemoglobin", "haematocrit", "platelet_count", "inr", "pt", "pt_activity", "fibrinogen")
_MIN_CASE_COUNT = 10
_UNKNOWN_CLASS = 2
_IDENTIFIER_PATTERN = re.compile(
    r"\b(?:id|mrn|nhs|ssn|uuid|identifier|surname|name|phone|postcode|dob)\b|\b(?:patient|record|case|study|hospital"
    r"|serial|row|visit|episode) ?(?:no|num|number)\b|(?:patient|entry|stay|subject|record|visit|case|unique)p?id\b"
    r"|住院号|病案号|门诊号|身份证|编号|序号|姓名"
)
_POST_BASELINE_PATTERN = re.compile(
    r"\b(?:s?los|length of stay|units? given|transfused|discharged?|died|death|rebleed(?:ing)?)\b"
    r"|days ?(?:in )?(?:icu|hospital)|(?:icu|hospital) ?days|住院天数|出院|输血量|是否输血|再出血|死亡"
)
_ENDOSCOPY_PATTERN = re.compile(r"\b(?:ogd|egd|endo|scope|\w*scopy)\b|[胃肠内]镜")
_HISTORY_PATTERN = re.compile(r"\b(?:prior|prev|previous(?:ly)?|past|history|before|pre|last|since|risk)\b|既往")


@dataclass(frozen=True)
class _TargetClasses:
    """Each row's class in each target: 0, 1 or _UNKNOWN_CLASS."""

    classes_by_target: Mapping[str, NDArray[np.int8]]


def is_identifier_header(header: str) -> bool:
    """Return whether `header` names an identifier, such as "NHS number"."""
    return bool(_IDENTIFIER_PATTERN.search(_split_header_words(header)))


def is_post_baseline_header(header: str) -> bool:
    """Return whether `header` describes the hospital stay or its end, rather than the patient on arrival."""
    return bool(_POST_BASELINE_PATTERN.search(_split_header_words(header))) and not _HISTORY_PATTERN.search(
        _split_header_words(header)
    )


def check_identifiers(study: Study, patients: Patients, specs: Mapping[str, ColumnSpec]) -> Iterator[Diagnostic]:
    """Report each variable of `specs` that seems to be an identifier or free text."""
    for name, spec in specs.items():
        if spec.column and (reason := _find_identifier_evidence(study, name, spec.column, patients)):
            yield _build_confirmable_diagnostic(
                "leakage.identifier", name, spec, f"looks like an identifier or free text: {reason}"
            )


def check_leakage(study: Study, patients: Patients, targets: Mapping[str, FloatArray]) -> Iterator[Diagnostic]:
    """Yield at most one diagnostic for each predictor. `targets` holds the outcomes and each product's 0/1 receipt."""
    targets_by_header = {normalize_header(spec.column): name for name, spec in study.outcomes.items() if spec.column}
    for name, outcome in study.outcomes.items():
        targets_by_header |= {
            normalize_header(component.column): f"a component of {name}" for component in outcome.parts.values()
        }
    targets_by_header |= {normalize_header(dose.column): name for name, dose in study.doses.items()}
    specs = study.variables
    target_classes = _TargetClasses(
        {name: np.nan_to_num(values, nan=_UNKNOWN_CLASS).astype(np.int8) for name, values in targets.items()}
    )
    for name, spec in study.predictors.items():
        variable = find_variable(name)
        target_headers = [
            header
            for header in _list_input_headers(study, specs, name)
            if normalize_header(header) in targets_by_header
        ]
        if target_headers:
            target_name = targets_by_header[normalize_header(target_headers[0])]
            message = (
                f"{name} is read from {quote_text(target_headers[0])}, the column that records {target_name}. "
                "Remove it from [predictors]."
            )
            subject = _build_subject(name, spec)
            removal = Remedy.from_setting(subject.entry_path, None, is_safe=True)
            yield Diagnostic.from_message("leakage.target_column", "stop", message, subject, (removal,))
        elif variable and not variable.is_known_at(study.data.moment):
            yield _build_timing_diagnostic(name, spec, variable.timing, study.data.moment)
        elif reason := _find_post_baseline_evidence(study, name, spec):
            yield _build_confirmable_diagnostic("leakage.post_baseline_column", name, spec, reason)
        else:
            yield from _check_outcome_proxy(
                name, spec, patients.get_column(name), target_classes, is_category=name in patients.levels
            )


def _list_input_headers(study: Study, specs: Mapping[str, ColumnSpec], name: str) -> list[str]:
    """Return the headers on which the variable `name` depends, directly or through the variables that derive it."""
    source_names = study.list_grade_sources(name) if not specs[name].headers and name in study.derived_grades else []
    # A component fills the missing values of a derived variable even if that has a column.
    names = [name, *sorted(expand_components([name, *source_names]) & specs.keys())]
    return [header for source_name in names for header in specs[source_name].headers]


def _build_timing_diagnostic(name: str, spec: ColumnSpec, timing: str, prediction_time: str) -> Diagnostic:
    code = "leakage.after_prediction_time"
    reason = f'is not known at the prediction time, `moment` "{prediction_time}"'
    if timing == "after_labs":
        # The user may confirm it, since a point-of-care analyser gives some results on arrival.
        return _build_confirmable_diagnostic(code, name, spec, reason)
    subject = _build_subject(name, spec)
    description = spec.model_dump(include=set(ColumnSpec.model_fields), exclude_defaults=True)
    remedies = [Remedy((StudyEdit(subject.entry_path, None), StudyEdit(("describe", name), description)), is_safe=True)]
    advice = "Move it to [describe]"
    if timing != "later":
        remedies.append(Remedy.from_setting(("data", "moment"), timing))
        advice += f" or set {remedies[-1].setting}"
    if name == "cause":
        advice += "; the cause as first suspected is `suspected_cause`"
    message = f"{_format_variable(name, spec)} {reason}. {advice}."
    return Diagnostic.from_message(code, "stop", message, subject, tuple(remedies))


def _build_confirmable_diagnostic(code: str, name: str, spec: ColumnSpec, reason: str) -> Diagnostic:
    """Build an error, or a warning if the study sets `confirmed` for the variable."""
    problem = f"{_format_variable(name, spec)} {reason}."
    subject = _build_subject(name, spec)
    if spec.confirmed:
        return Diagnostic.from_message(code, "warning", f"{problem} The study file confirms it.", subject)
    removal = Remedy.from_setting(subject.entry_path, None, is_safe=True)
    confirmation = Remedy.from_setting((*subject.entry_path, "confirmed"), value=True)
    advice = f"Remove it, or add {confirmation.setting} if it is a clinical fact known at the prediction time."
    return Diagnostic.from_message(code, "stop", f"{problem} {advice}", subject, (removal, confirmation))


def _build_subject(name: str, spec: ColumnSpec) -> Subject:
    return Subject(
        ("predictors" if isinstance(spec, PredictorSpec) else "describe", name), next(iter(spec.headers), None)
    )


def _format_variable(name: str, spec: ColumnSpec) -> str:
    return f"{name} ({quote_text(spec.column)})" if spec.column else name


def _split_header_words(header: str) -> str:
    """Return the normalised words of `header`, split at punctuation and camel case and joined by spaces."""
    return re.sub(r"[\W_]+", " ", normalize_key(re.sub(r"(?<=[a-z])(?=[A-Z])", " ", header)))


def _is_endoscopy_header(header: str) -> bool:
    words = _split_header_words(header)
    return bool(_ENDOSCOPY_PATTERN.search(words)) and not _HISTORY_PATTERN.search(words)


def _find_identifier_evidence(study: Study, name: str, header: str, patients: Patients) -> str | None:
    if normalize_header(header) == normalize_header(study.data.patient or ""):
        return "it is the study's patient column"
    if find_variable(name) and name not in patients.levels:
        return None
    return _find_identifier_values(name, header, patients.get_column(name), is_category=name in patients.levels)


@memoize
def _find_identifier_values(name: str, header: str, values: FloatArray, *, is_category: bool) -> str | None:
    known_values = values[~np.isnan(values)]
    distinct_values = np.unique(known_values)
    if is_category and len(distinct_values) > 20 and len(distinct_values) > 0.45 * len(known_values):
        return f"it has {len(distinct_values):,} different values in {len(known_values):,} rows"
    if find_variable(name) or len(distinct_values) <= 10:
        return None
    if is_identifier_header(header) or is_identifier_header(name):
        return "its name is that of an identifier"
    if len(distinct_values) >= 50 and np.all(distinct_values == np.round(distinct_values)):
        is_serial = len(distinct_values) >= 0.45 * len(known_values) and len(distinct_values) >= 0.98 * (
            np.ptp(distinct_values) + 1
        )
        if is_serial or (len(distinct_values) >= 0.98 * len(known_values) and np.median(distinct_values) >= 10_000):
            return "it holds integers that rarely repeat"
    return None


def _find_post_baseline_evidence(study: Study, name: str, spec: ColumnSpec) -> str | None:
    data = study.data
    if find_variable(name) or not spec.headers:
        return None
    is_before_endoscopy = data.bleed != "other" and data.moment != "after_endoscopy"
    if is_before_endoscopy and normalize_header(spec.headers[0]) == normalize_header(data.cause or ""):
        return "is the cause of bleeding, which is usually known only after endoscopy"
    if is_before_endoscopy and spec.is_interval and any(map(_is_endoscopy_header, spec.end)):
        return "ends at the endoscopy, which is after the prediction time"
    if any(map(is_post_baseline_header, [name, *spec.headers])) and not _HISTORY_PATTERN.search(
        _split_header_words(name)
    ):
        return "has the name of something known only later in the stay"
    return None


@memoize
def _check_outcome_proxy(
    name: str, spec: ColumnSpec, values: FloatArray, targets: _TargetClasses, *, is_category: bool
) -> list[Diagnostic]:
    """Return a diagnostic for the first of `targets` that the predictor `name` determines almost perfectly."""
    is_in_dictionary = find_variable(name) is not None
    max_auroc = _MAX_DICTIONARY_VARIABLE_AUROC if is_in_dictionary else _MAX_CUSTOM_VARIABLE_AUROC
    present_mask = ~np.isnan(values)
    distinct_values = np.unique(values[present_mask])
    # A missing value sorts last, so its index is `len(distinct_values)`.
    value_indices = np.searchsorted(distinct_values, values)
    for target_name, classes in targets.classes_by_target.items():
        counts = _count_classes(value_indices, classes, len(distinct_values) + 1)
        missing_counts = counts[-1]
        counts = counts[:-1]
        present_counts = counts.sum(axis=0)
        missingness_auroc = _compute_two_sided_auroc(np.array([missing_counts, present_counts]))
        if missingness_auroc >= _MAX_MISSINGNESS_AUROC or _is_specific_to_events(
            present_counts, present_counts + missing_counts
        ):
            reason = f"reveals {target_name}: whether it is missing depends on the outcome"
            return [_build_confirmable_diagnostic("leakage.informative_missingness", name, spec, reason)]
        if is_category:
            row_mask = present_mask & (classes != _UNKNOWN_CLASS)
            rates = _encode_out_of_fold_rates(values[row_mask], classes[row_mask] == 1)
            distinct_rates = np.unique(rates)
            counts = _count_classes(np.searchsorted(distinct_rates, rates), classes[row_mask], len(distinct_rates))
        auroc = _compute_two_sided_auroc(counts)
        if name not in _TRANSFUSION_TRIGGERS and auroc >= max_auroc:
            reason = f"alone predicts {target_name} almost perfectly (AUROC {auroc:.3f})"
            return [_build_confirmable_diagnostic("leakage.near_perfect_predictor", name, spec, reason)]
        if is_in_dictionary or is_category:
            continue
        if _is_specific_to_events(present_counts - counts[distinct_values == 0].sum(axis=0), present_counts):
            reason = f"reveals {target_name}: it is zero or no unless the outcome occurred"
            return [_build_confirmable_diagnostic("leakage.nonzero_only_with_outcome", name, spec, reason)]
    return []


def _count_classes(value_indices: IntArray, classes: NDArray[np.int8], value_count: int) -> IntArray:
    """Return the number of rows without and with the event for each value, in shape (value_count, 2)."""
    return np.bincount(3 * value_indices + classes, minlength=3 * value_count).reshape(-1, 3)[:, :_UNKNOWN_CLASS]


def _compute_two_sided_auroc(counts: IntArray) -> float:
    """Return the AUROC in whichever direction is higher, or 0.5 if either class has under _MIN_CASE_COUNT rows.

    `counts` is the result of `_count_classes` for values in ascending order.
    """
    control_counts, case_counts = counts.T
    control_count = int(control_counts.sum())
    case_count = int(case_counts.sum())
    if min(case_count, control_count) < _MIN_CASE_COUNT:
        return 0.5
    doubled_rank_sum = case_counts @ (2 * control_counts.cumsum() - control_counts)
    return 0.5 + abs(doubled_rank_sum / (2 * case_count * control_count) - 0.5)


def _is_specific_to_events(flagged_counts: IntArray, total_counts: IntArray) -> bool:
    """Return whether the flagged rows are at least 30% of the events and almost no other row, well beyond chance.

    Each argument counts the rows without and with the event.
    """
    flagged_count = int(flagged_counts.sum())
    flagged_event_count = int(flagged_counts[1])
    if (
        flagged_count < _MIN_CASE_COUNT
        or flagged_event_count < 0.99 * flagged_count
        or flagged_event_count < 0.3 * total_counts[1]
    ):
        return False
    event_rate = total_counts[1] / total_counts.sum()
    return bool(event_rate < 0.8 and event_rate**flagged_event_count < 1e-9)


def _encode_out_of_fold_rates(levels: FloatArray, event_mask: BoolArray) -> FloatArray:
    """Replace each level by its event rate in the other half of the rows, so that small levels do not overfit."""
    codes = levels.astype(np.int64)
    rates = np.zeros(len(levels))
    first_half_mask = np.random.default_rng(0).random(len(levels)) < 0.5
    for half_mask in (first_half_mask, ~first_half_mask) if len(levels) else ():
        event_counts = np.bincount(codes[half_mask], event_mask[half_mask], minlength=codes.max() + 1)
        row_counts = np.bincount(codes[half_mask], minlength=codes.max() + 1)
        rates[~half_mask] = ((event_counts + event_mask.mean()) / (row_counts + 1))[codes[~half_mask]]
    return rates


def check_qualifiers(columns: Iterable[ParsedColumn]) -> Iterator[Diagnostic]:
    """Report predictors whose header band, label or event name says that they are not the values on arrival."""
    for column in columns:
        source = column.source
        remedy = build_confirmation_remedy(column)
        advice = f"Use the column from arrival, or add {remedy.setting} if this one is known at the prediction time."
        for chunk in source.chunks:
            if chunk.column_index is None:
                continue
            table = chunk.source_table.table
            column_name = table.column_names[chunk.column_index]
            if not (conflict := find_qualifier_conflict(column_name, find_variable(source.name))):
                continue
            location = f"{table.name}, {quote_text(column_name.header)}"
            clause = f"{location}: is marked {quote_text(conflict.text)}, so {source.name}"
            subject = source.get_chunk_subject(chunk)
            is_named_in_study = normalize_header(conflict.text) in normalize_header(source.header)
            if conflict.kind == "later" and column.schema.confirmed:
                message = f"{clause} is a later value. The study file confirms it."
                yield Diagnostic.from_message("leakage.later_value", "warning", message, subject)
            elif conflict.kind == "later":
                message = f"{clause} is a later value. {advice}"
                yield Diagnostic.from_message("leakage.later_value", "stop", message, subject, (remedy,))
            elif not column.schema.confirmed and not is_named_in_study:
                message = f"{clause} may not be the patient's on arrival. {advice}"
                yield Diagnostic.from_message("leakage.uncertain_qualifier", "warning", message, subject, (remedy,))
