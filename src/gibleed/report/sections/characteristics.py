"""The tables of patients' characteristics, by outcome, by cohort and by site."""

from collections.abc import Sequence
from itertools import islice

from gibleed.analysis.characteristics import (
    Characteristic,
    GroupedCharacteristics,
    Grouping,
    LevelCount,
    NumberCharacteristic,
)
from gibleed.disclosure import MIN_GROUP_PATIENTS, SMALL_COUNT
from gibleed.evaluation.descriptive import GroupComparison, NumberSummary
from gibleed.report.document import Section, Table, fold_all_but_first
from gibleed.report.formatting import format_fraction, format_p_value
from gibleed.report.labels import format_level_name, get_target_name, get_target_phrase, get_variable_name
from gibleed.report.sections.common import (
    DASH,
    format_group_heading,
    format_with_unit,
    get_cohort_name,
)
from gibleed.utils.text import format_measurements

# Indexed by the number of statistics in a cell.
_SUMMARY_TEMPLATES = (DASH, "{}", "{} ({})", "{} [{} to {}]")
_TEST_SYMBOLS = {
    "Welch's t": "t",
    "Welch's ANOVA": "A",
    "Mann-Whitney": "U",
    "Kruskal-Wallis": "K",
    "chi-square": "χ²",
    "Fisher's exact": "F",
    "Fisher's (simulated)": "Fs",
}


def build_characteristics_blocks(results: Sequence[GroupedCharacteristics]) -> list[Section]:
    """Build one subsection, holding one table, for each grouping."""
    return fold_all_but_first(
        [
            Section(
                f"Characteristics by {_get_grouping_name(result.grouping)}",
                [_build_table(result)],
                target=result.grouping.outcome or "",
            )
            for result in results
        ]
    )


def _get_grouping_name(grouping: Grouping) -> str:
    if grouping.outcome:
        return get_target_phrase(grouping.outcome)
    return "site" if grouping.kind == "site" else "cohort"


def _get_group_name(grouping: Grouping, group: str) -> str:
    if grouping.outcome:
        return f"{get_target_name(grouping.outcome)}: {group}"
    if grouping.kind == "site":
        return f"Site {group} and others" if group == grouping.pooled_site else f"Site {group}"
    return get_cohort_name(group) if grouping.kind == "split" else "Whole cohort"


def _build_table(result: GroupedCharacteristics) -> Table:
    grouping = result.grouping
    group_count = len(grouping.row_indices)

    def build_variable_rows(variables: Sequence[Characteristic]) -> list[list[str]]:
        return [
            row
            for variable in variables
            for row in _build_rows(
                format_with_unit(get_variable_name(variable.name), variable.unit), variable, group_count
            )
        ]

    other_rows = build_variable_rows(result.other_variables)
    if result.cause:
        other_rows += _build_rows("Cause", result.cause, group_count)
    outcome_rows = [
        row for outcome in result.outcomes for row in _build_rows(get_target_name(outcome.name), outcome, group_count)
    ]
    # A dose is described among recipients only, so its count of missing values would include everyone else.
    outcome_rows += [
        _build_number_row(f"{get_target_name(dose.name)}, units if given", dose, missing_cell="")
        for dose in result.doses
    ]
    rows: list[list[str]] = []
    for heading, group_rows in (
        ("Predictors", build_variable_rows(result.predictors)),
        ("Other variables", other_rows),
        ("Outcomes", outcome_rows),
    ):
        if group_rows:
            rows += [[heading], *group_rows]

    sizes = {_get_group_name(grouping, group): len(indices) for group, indices in grouping.row_indices.items()}
    columns = [
        "Characteristic",
        format_group_heading("All", sum(sizes.values())),
        *(format_group_heading(name, row_count) for name, row_count in sizes.items()),
        "Missing",
        "P",
        "SMD",
    ]
    name = _get_grouping_name(grouping)
    caption = f"Characteristics of the patients, by {name}."
    return Table(f"characteristics by {name}", caption, columns, rows, _format_note(result))


def _format_note(result: GroupedCharacteristics) -> str:
    variables = [*result.predictors, *result.other_variables, result.cause, *result.outcomes, *result.doses]
    used_tests = {
        variable.comparison.test for variable in variables if variable and variable.comparison.p_value is not None
    }
    legend = "; ".join(f"{symbol}, {test}" for test, symbol in _TEST_SYMBOLS.items() if test in used_tests)
    note = (
        "Mean (SD), median [quartiles] if skewed, or n/N (%). Missing values are in no denominator. SMD: absolute "
        "standardised difference, the largest of any two groups. A dash: not estimable, or withheld because it would "
        f"describe fewer than {MIN_GROUP_PATIENTS} patients, alone or by subtraction. P values treat records as "
        f"independent and are not adjusted for multiple testing. Tests: {legend or 'none'}."
    )
    if result.has_repeated_patients:
        note += " Counts are of records, so a patient with two visits counts twice."
    return note


def _build_rows(label: str, variable: Characteristic, group_count: int) -> list[list[str]]:
    """Build one row for a number or a yes/no variable, and one for each level of a category."""
    missing_cell = f"{variable.missing_count:,}"
    if isinstance(variable, NumberCharacteristic):
        return [_build_number_row(label, variable, missing_cell)]
    trailing_cells = [missing_cell, *_format_comparison(variable.comparison)]
    if not variable.level_counts:
        return [[label, *[DASH] * (group_count + 1), *trailing_cells]]
    rows: list[list[str]] = []
    for level, counts in variable.level_counts.items():
        level_label = label if variable.is_binary else f"{label}: {format_level_name(level)}"
        rows.append([level_label, *map(_format_level_count, counts), *(["", "", ""] if rows else trailing_cells)])
    return rows


def _build_number_row(label: str, variable: NumberCharacteristic, missing_cell: str) -> list[str]:
    statistics = [_list_statistics(summary, is_skewed=variable.is_skewed) for summary in variable.summaries]
    texts = iter(format_measurements([value for values in statistics for value in values]))
    cells = [_SUMMARY_TEMPLATES[len(values)].format(*islice(texts, len(values))) for values in statistics]
    return [label, *cells, missing_cell, *_format_comparison(variable.comparison)]


def _list_statistics(summary: NumberSummary | None, *, is_skewed: bool) -> list[float]:
    """List the mean and SD, the median and quartiles, the median alone, or nothing, according to what is withheld."""
    if summary is None:
        return []
    if not is_skewed:
        return [summary.mean or 0, summary.sd or 0]
    if summary.median is None:
        return []
    if summary.lower_quartile is None or summary.upper_quartile is None:
        return [summary.median]
    return [summary.median, summary.lower_quartile, summary.upper_quartile]


def _format_level_count(cell: LevelCount) -> str:
    if cell.count is not None:
        return format_fraction(cell.count, cell.recorded_count)
    return f"{SMALL_COUNT}/{cell.recorded_count:,}" if cell.is_small else DASH


def _format_comparison(comparison: GroupComparison) -> list[str]:
    """Return the cells for the P value and the standardised difference."""
    p_value = comparison.p_value
    difference = comparison.standardised_difference
    return [
        DASH if p_value is None else f"{format_p_value(p_value)} ({_TEST_SYMBOLS[comparison.test or '']})",
        DASH if difference is None else f"{difference:.2f}",
    ]
