"""The "Subgroups" and "Hospitals" sections: performance group by group, as a forest plot and a table."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import groupby
from math import nan

from gibleed.analysis.metrics import MetricSet
from gibleed.analysis.results import ModelAnalysis
from gibleed.analysis.sentences import NO_SITE_REFIT_REASON, format_site_design
from gibleed.analysis.subgroups import MIN_SITE_EVENTS, SiteMetrics, SiteResult, SubgroupResult
from gibleed.analysis.validation import ValidationResult
from gibleed.evaluation.estimate import Estimate
from gibleed.evaluation.meta_analysis import MIN_SITES_FOR_PREDICTION, PooledEstimate
from gibleed.report.document import Block, Cell, Figure, Section, Table, Text, fold_all_but_first
from gibleed.report.formatting import EstimateCell
from gibleed.report.labels import format_level_name, get_split_phrase, get_variable_name
from gibleed.report.plot_specs import AxisSpec, ForestMarks, ForestPanel, ForestPlot
from gibleed.report.sections.common import (
    build_metric_cells,
    build_percent_cell,
    format_events,
    get_events_heading,
    get_outcome_title,
    get_row_noun,
)
from gibleed.report.sections.subgroup_differences import build_difference_table, describe_subgroup_differences
from gibleed.utils.text import format_count

MAX_PLOTTED_SUBGROUP_ROWS = 42
MAX_PLOTTED_SITES = 45
# Each plotted metric's axis and reference line.
FOREST_AXES = {
    "auroc": (AxisSpec("AUROC", (0.4, 1)), 0.5),
    "observed_expected": (AxisSpec("Observed/expected", (0.3, 3.3), "ratio"), 1.0),
    "calibration_slope": (AxisSpec("Calibration slope", (0, 2)), 1.0),
}
FOREST_DIGITS = {"auroc": 3, "observed_expected": 2, "calibration_slope": 2}
SUMMARY_STYLE = 3
_WITHHELD_NOTE = " A dash is a count that is withheld because it is small, or would give a small one by subtraction."


@dataclass(frozen=True)
class _ForestRow:
    """A group with its `metrics`, a `summary` of the rows above, or with neither a heading."""

    label: str
    metrics: MetricSet | None = None
    summary: Mapping[str, Estimate] | None = None


def build_subgroup_section(analysis: ModelAnalysis) -> Section:
    """Build a forest plot, its table and a table of differences for each outcome, on its primary split."""
    validation = analysis.validation
    subsections = []
    for outcome in validation.outcomes:
        split_name = validation.find_primary_split(outcome).name
        results = [result for result in analysis.subgroups if (result.outcome, result.split) == (outcome, split_name)]
        if results:
            title = get_outcome_title(validation, outcome)
            caption = f"{title}, {get_split_phrase(split_name)}: subgroups."
            blocks = _build_subgroup_blocks(results, validation, outcome, caption)
            if table := build_difference_table(analysis.subgroup_differences, validation, outcome):
                blocks.append(table)
            subsections.append(Section(title, blocks, target=outcome))
    text = (
        f"{describe_subgroup_differences(analysis)} The AUROC also depends on case mix, and is lower in a more "
        "homogeneous group. An observed/expected ratio above 1 means that the model underestimates that group's risk."
    )
    return Section("Subgroups", [Text(text), *fold_all_but_first(subsections)] if subsections else [])


def _build_subgroup_blocks(
    results: Sequence[SubgroupResult], validation: ValidationResult, outcome: str, caption: str
) -> list[Block]:
    rows: list[_ForestRow] = []
    plotted_rows: list[_ForestRow] = []
    for variable, levels in groupby(results, key=lambda result: result.variable):
        variable_rows = [_ForestRow(get_variable_name(variable))]
        variable_rows += [_ForestRow(format_level_name(result.level), result.metrics) for result in levels]
        rows += variable_rows
        if len(plotted_rows) + len(variable_rows) <= MAX_PLOTTED_SUBGROUP_ROWS:
            plotted_rows += variable_rows
    noun = get_row_noun(validation.has_repeated_patients)
    legend = f"Events/{noun} are in brackets. Lines are 95% intervals; a gap means not estimable."
    if len(plotted_rows) < len(rows):
        legend += " The table has further subgroups."
    legend += _format_withheld_note(plotted_rows)
    note = f"Sensitivity is at the study's threshold.{_format_withheld_note(rows)}"
    if any(result.variable == "site" for result in results):
        note += " Here the model may have been trained on other patients of the same site."
    name = f"subgroups {outcome}"
    return [
        Figure(name, caption, _build_forest_plot(plotted_rows), legend),
        Table(name, caption, _get_columns("Subgroup", validation), [*map(_build_table_row, rows)], note),
    ]


def build_site_section(result: SiteResult, validation: ValidationResult) -> Section:
    """Build one subsection for each outcome, with a random-effects summary of the hospitals."""
    if not result.is_estimable:
        return Section("Hospitals", [Text(f"Not estimable: {NO_SITE_REFIT_REASON}.")])
    subsections = [
        Section(
            get_outcome_title(validation, outcome),
            _build_site_blocks(metrics, validation, outcome, is_held_out=result.design is not None),
            target=outcome,
        )
        for outcome, metrics in result.outcomes.items()
    ]
    blocks: list[Block] = [Text(format_site_design(result.design))] if result.design else []
    return Section("Hospitals", [*blocks, *fold_all_but_first(subsections)])


def _build_site_blocks(
    metrics: SiteMetrics, validation: ValidationResult, outcome: str, *, is_held_out: bool
) -> list[Block]:
    site_rows = [_ForestRow(site, site_metrics) for site, site_metrics in metrics.large_sites.items()]
    small_site_rows = []
    if metrics.small_sites is not None:
        small_site_rows.append(_ForestRow(format_count(metrics.small_site_count, "small site"), metrics.small_sites))
    summaries = {
        "Random-effects mean": {metric: pooled.summary for metric, pooled in metrics.pooled.items()},
        "A new hospital (prediction interval)": {metric: pooled.new_site for metric, pooled in metrics.pooled.items()},
    }
    name = f"sites {outcome}"
    caption = f"{get_outcome_title(validation, outcome)}: each hospital"
    caption += ", predicted by a model that was not fitted to it." if is_held_out else "."

    blocks: list[Block] = [Text(_format_new_site_prediction(metrics.pooled))]
    if len(site_rows) > 1:
        plotted_rows = [*site_rows[:MAX_PLOTTED_SITES], *small_site_rows]
        plotted_rows += [
            _ForestRow(label, summary=summary)
            for label, summary in summaries.items()
            if any(estimate.estimate for estimate in summary.values())
        ]
        noun = get_row_noun(validation.has_repeated_patients)
        legend = f"Events/{noun} are in brackets. Lines are 95% intervals, and an arrowhead runs off the scale."
        legend += _format_withheld_note(plotted_rows)
        if len(site_rows) > MAX_PLOTTED_SITES:
            legend += f" The {MAX_PLOTTED_SITES} largest sites are drawn."
        blocks.append(Figure(name, caption, _build_forest_plot(plotted_rows), legend))
    rows = [*site_rows, *small_site_rows, *(_ForestRow(label, summary=summary) for label, summary in summaries.items())]
    table_rows = [_build_table_row(row) for row in rows]
    note = _format_site_note(metrics.pooled) + _format_withheld_note(rows)
    blocks.append(Table(name, caption, _get_columns("Site", validation), table_rows, note))
    return blocks


def _format_withheld_note(rows: Sequence[_ForestRow]) -> str:
    return _WITHHELD_NOTE if any(row.metrics and row.metrics.event_count is None for row in rows) else ""


def _format_site_note(pooled_estimates: Mapping[str, PooledEstimate]) -> str:
    note = (
        f"Sites where under {MIN_SITE_EVENTS} patients had the outcome are pooled in one row, which is no part of the "
        "summary. The summary is by restricted maximum likelihood with the Hartung-Knapp interval, or the normal "
        "interval if that is wider. Sensitivity is at "
        "each model's own threshold."
    )
    heterogeneity = [
        f"{FOREST_AXES[metric][0].label} {pooled.i2:.0%}"
        for metric, pooled in pooled_estimates.items()
        if pooled.i2 is not None
    ]
    if heterogeneity:
        note += f" Heterogeneity (I²): {'; '.join(heterogeneity)}."
    return note


def _format_new_site_prediction(pooled_estimates: Mapping[str, PooledEstimate]) -> str:
    auroc = pooled_estimates["auroc"].new_site
    ratio = pooled_estimates["observed_expected"].new_site
    if auroc.estimate is None or ratio.estimate is None:
        return (
            f"Performance in a new hospital cannot be estimated: it takes {MIN_SITES_FOR_PREDICTION} hospitals with "
            f"at least {MIN_SITE_EVENTS} events each, and this study has {pooled_estimates['auroc'].sites}."
        )
    return (
        f"In a similar new hospital, the expected AUROC is {EstimateCell(auroc).limits}, with "
        f"{EstimateCell(ratio).limits} times as many events as the model predicts (95% prediction intervals)."
    )


def _get_columns(group_heading: str, validation: ValidationResult) -> list[str]:
    metric_labels = [axis.label for axis, _ in FOREST_AXES.values()]
    return [group_heading, get_events_heading(validation), *metric_labels, "Brier score", "Sensitivity"]


def _build_table_row(row: _ForestRow) -> list[Cell]:
    if row.metrics is not None:
        cells = build_metric_cells(row.metrics, FOREST_DIGITS | {"brier": 3})
        return [row.label, format_events(row.metrics), *cells, build_percent_cell(row.metrics["sensitivity"], 0)]
    if row.summary is not None:
        return [row.label, "", *build_metric_cells(row.summary, FOREST_DIGITS), "", ""]
    return [row.label]


def _build_forest_plot(rows: Sequence[_ForestRow]) -> ForestPlot:
    labels = [row.label if row.metrics is None else f"{row.label} ({format_events(row.metrics)})" for row in rows]
    panels = []
    for metric, (axis, reference) in FOREST_AXES.items():
        group_marks = build_marks([row.metrics[metric] if row.metrics else None for row in rows], style=0)
        summary_marks = build_marks([row.summary[metric] if row.summary else None for row in rows], SUMMARY_STYLE)
        panels.append(ForestPanel(axis, [group_marks, summary_marks], reference))
    return ForestPlot(labels, panels, frozenset(index for index, row in enumerate(rows) if row.metrics is None))


def build_marks(estimates: Sequence[Estimate | None], style: int) -> ForestMarks:
    """Build one series of a forest plot, with a gap for each estimate that is absent."""

    def replace_none(values: Sequence[float | None]) -> list[float]:
        return [nan if value is None else value for value in values]

    return ForestMarks(
        "",
        replace_none([estimate.estimate if estimate else None for estimate in estimates]),
        replace_none([estimate.low if estimate else None for estimate in estimates]),
        replace_none([estimate.high if estimate else None for estimate in estimates]),
        style,
    )
