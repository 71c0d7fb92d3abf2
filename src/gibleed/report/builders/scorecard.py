"""The text of a printed scorecard (points chart), and the report of its validation."""

from collections.abc import Sequence
from itertools import groupby, pairwise

import numpy as np

from gibleed.analysis.method_labels import get_method_name
from gibleed.analysis.metrics import MetricSet
from gibleed.analysis.scorecard import MAX_RISK_DIFFERENCE, ScorecardAnalysis
from gibleed.clinical.patients import PRESSURE_VARIABLES
from gibleed.clinical.variables import find_variable
from gibleed.disclosure import MIN_GROUP_PATIENTS
from gibleed.evaluation.estimate import format_decimal, format_estimate
from gibleed.methods.scorecard import Scorecard, ScorecardItem
from gibleed.model.model import Model
from gibleed.report.document import Block, Cell, Report, Section, Table, Text
from gibleed.report.formatting import EstimateCell, format_fraction, format_range
from gibleed.report.labels import (
    format_horizon,
    format_level_name,
    get_split_name,
    get_split_phrase,
    get_target_name,
    get_target_phrase,
    get_variable_name,
)
from gibleed.report.notices import format_footer, format_model_notice
from gibleed.report.renderers.scorecard import ScorecardPage, ScorecardRow
from gibleed.report.sections.methods_text import BLEED_DESCRIPTIONS
from gibleed.utils.text import format_count, format_percent

_PREDICTION_TIME_PHRASES = {
    "arrival": "on arrival",
    "after_labs": "with the first blood results",
    "after_endoscopy": "after endoscopy",
}
_PREDICTOR_LABELS = {"chart": "Points chart", "short": "Short form", "full": "Full model"}
# Each reported metric's column header and number of decimal places.
_METRIC_COLUMNS = {
    "auroc": ("AUROC", 3),
    "brier": ("Brier score", 3),
    "observed_expected": ("Observed / expected", 2),
    "calibration_slope": ("Calibration slope", 2),
}


def list_scorecard_notices(analysis: ScorecardAnalysis) -> list[str]:
    """Return the warnings about the model behind the scorecard, and about the scorecard's own validation."""
    notices = []
    if model_notice := format_model_notice(analysis.full_model):
        notices.append(model_notice)
    evaluation = analysis.evaluations[analysis.strictest_split]
    split_phrase = get_split_phrase(analysis.strictest_split)
    if not evaluation.is_better_than_chance:
        notices.append(f"Do not use: this chart was not shown to discriminate {split_phrase}.")
    if (ratio := evaluation.miscalibrated_ratio) is not None:
        direction = "low" if ratio > 1 else "high"
        notices.append(f"Its risks ran too {direction} {split_phrase}: {ratio:.2f} events for each one predicted.")
    return notices


def build_scorecard_page(analysis: ScorecardAnalysis) -> ScorecardPage:
    """Build the text of chart.html."""
    model = analysis.full_model
    outcome_model = model.outcomes[analysis.outcome]
    prediction_time = _PREDICTION_TIME_PHRASES[model.population.prediction_time]
    subtitle = f"Points chart for {BLEED_DESCRIPTIONS[model.population.bleed]}, {prediction_time}."
    if components := [get_target_phrase(name) for name in outcome_model.any_of]:
        subtitle += f" The outcome is any of: {'; '.join(components)}."
    return ScorecardPage(
        title=f"Risk of {get_target_phrase(analysis.outcome)} {format_horizon(outcome_model.within)}",
        subtitle=subtitle,
        notices=list_scorecard_notices(analysis),
        instability_signs=_list_instability_signs(model),
        rows=[_build_item_row(item) for item in analysis.scorecard.items],
        risks=_format_risk_cells(analysis.scorecard),
        small_print={
            "Limits": "It says what happened to such patients, not what ought to be done. A low total does not mean "
            "that the patient is safe to go home, and an extreme value may carry more risk than its band. "
            "Do not use it in another hospital until it has been validated there.",
            "Patients": _describe_population(model),
            "Accuracy": _describe_accuracy(analysis),
        },
        footer=format_footer(),
    )


def format_item_bands(item: ScorecardItem) -> list[tuple[str, int | None]]:
    """Return the label and points of each band of `item`, and last those of a missing value: None if it is required."""
    return [*_format_known_bands(item), ("not known", _get_missing_points(item))]


def _get_missing_points(item: ScorecardItem) -> int | None:
    return None if item.input.required else item.missing_points


def _format_known_bands(item: ScorecardItem) -> list[tuple[str, int]]:
    if item.input.kind == "category":
        levels_by_points: dict[int, list[str]] = {points: [] for points in sorted(item.points)}
        for level, points in zip(item.input.levels, item.points, strict=True):
            levels_by_points[points].append(format_level_name(level))
        return [("; ".join(levels), points) for points, levels in levels_by_points.items()]
    labels = ["no", "yes"] if item.input.kind == "yesno" else _format_numeric_bands(item)
    return list(zip(labels, item.points, strict=True))


def _format_numeric_bands(item: ScorecardItem) -> list[str]:
    def format_value(value: float) -> str:
        return np.format_float_positional(value, trim="-").replace("-", "−")

    variable = find_variable(item.input.name)
    cutpoints = item.display_cutpoints
    if variable and variable.is_integer:
        inner_labels = [format_range(format_value(low), format_value(high - 1)) for low, high in pairwise(cutpoints)]
    else:
        inner_labels = [f"{format_value(low)} to <{format_value(high)}" for low, high in pairwise(cutpoints)]
    return [f"<{format_value(cutpoints[0])}", *inner_labels, f"≥{format_value(cutpoints[-1])}"]


def _build_item_row(item: ScorecardItem) -> ScorecardRow:
    unit = "if not listed, not known" if item.input.kind == "category" else item.unit
    if item.input.name in PRESSURE_VARIABLES:
        unit += "; unrecordable: first box"
    return ScorecardRow(get_variable_name(item.input.name), unit, _format_known_bands(item), _get_missing_points(item))


def _format_risk_cells(scorecard: Scorecard) -> list[tuple[str, str]]:
    """Return each range of totals with its risk. Consecutive totals that print the same risk share a cell."""

    def format_risk(total: int) -> str:
        risk = scorecard.get_risks(np.array([total]))[0]
        return format_percent(risk, decimals=0, limits=(0.01, 0.99), symbols=True)

    max_possible_total = sum(max(item.points) for item in scorecard.items)
    max_calibrated_total = scorecard.min_total + len(scorecard.risks) - 1
    cells = []
    for risk_text, group in groupby(range(max_possible_total + 1), key=format_risk):
        totals = list(group)
        # A total outside the calibrated range takes the nearest risk, which is then only a bound.
        if risk_text[0].isdigit():
            if totals[0] < scorecard.min_total:
                risk_text += " or less"
            if totals[-1] > max_calibrated_total:
                risk_text += " or more"
        cells.append((f"{totals[0]}–{totals[-1]}" if len(totals) > 1 else str(totals[0]), risk_text))
    return cells


def _list_instability_signs(model: Model) -> list[str]:
    limits = model.instability
    if limits.shock_index_above == 1:
        shock_index_sign = "Pulse higher than systolic pressure"
    else:
        shock_index_sign = f"Pulse divided by systolic pressure above {limits.shock_index_above:g}"
    return [
        f"Systolic pressure below {limits.sbp_below:g} mmHg, or unrecordable",
        f"Pulse {limits.pulse_at_least:g} or more, or {limits.pulse_at_most:g} or less",
        shock_index_sign,
    ]


def _describe_population(model: Model) -> str:
    population = model.population
    noun = "simulated record" if population.simulated else "record"
    text = f"Derived from {format_count(population.patient_count, noun)}"
    if population.site_count > 1:
        text += f" at {population.site_count} sites"
    if population.years:
        text += f", {format_range(*population.years)}"
    if age_quantiles := next((model_input.quantiles for model_input in model.inputs if model_input.name == "age"), ()):
        text += f", of patients nearly all aged {age_quantiles[1]:.0f} to {age_quantiles[-2]:.0f}"
    return f"{text}."


def _describe_accuracy(analysis: ScorecardAnalysis) -> str:
    evaluation = analysis.evaluations[analysis.strictest_split]
    metrics = evaluation.metrics["chart"]
    return (
        f"Tested {get_split_phrase(analysis.strictest_split)} ({_format_counts(metrics)}), with 95% intervals: "
        f"AUROC {format_estimate(metrics['auroc'], 3)}, "
        f"against {format_estimate(evaluation.metrics['full']['auroc'], 3)} for the full model; "
        f"observed / expected {format_estimate(metrics['observed_expected'])}; "
        f"calibration slope {format_estimate(metrics['calibration_slope'])}."
    )


def _format_counts(metrics: MetricSet) -> str:
    return f"{metrics.event_count:,} events in {metrics.row_count:,} records"


def build_scorecard_report(analysis: ScorecardAnalysis) -> Report:
    """Build chart-validation.html, which compares the scorecard with its reduced and full models."""
    model = analysis.full_model
    horizon = format_horizon(model.outcomes[analysis.outcome].within)
    derivation = Text(
        "The full model's ten strongest inputs were refitted as a short form. Round cut-points and whole points were "
        "then chosen to approximate the short form's log-odds, keeping each input's direction. Each fold of "
        "cross-validation repeated all of these steps, so it tests the procedure. A hold-out or an internal split "
        "tests the printed chart itself."
    )
    return Report(
        title="Points chart: validation",
        subtitle=f"{get_target_name(analysis.outcome)} {horizon} · {get_method_name(model.method)}",
        sections=[
            Section("Performance", _build_performance_blocks(analysis)),
            Section("Calibration", [_build_calibration_table(analysis)]),
            Section("Derivation", [derivation, _build_item_stability_table(analysis)]),
        ],
        notice=" ".join(list_scorecard_notices(analysis)),
        footer=f"{format_footer()} Its numbers are in chart.json, and can be recomputed from chart-predictions.csv.",
    )


def _build_performance_blocks(analysis: ScorecardAnalysis) -> list[Block]:
    rows: list[Sequence[Cell]] = []
    for split_name, evaluation in analysis.evaluations.items():
        rows.append([f"{get_split_name(split_name)}: {_format_counts(evaluation.metrics['chart'])}"])
        rows += [_build_metric_row(_PREDICTOR_LABELS[name], metrics) for name, metrics in evaluation.metrics.items()]
        rows.append(_build_metric_row("Chart minus full model", evaluation.difference))
    columns = ["", *(header for header, _ in _METRIC_COLUMNS.values())]
    row_count = analysis.predictions.height
    blocks: list[Block] = [
        Table("performance", "On patients not used in training, with 95% intervals.", columns, rows),
        Text(
            f"Bands lose detail. The chart's risk was over {100 * MAX_RISK_DIFFERENCE:.0f} percentage points below the "
            f"full model's for {format_fraction(analysis.underestimated_count, row_count)}, and as far above it for "
            f"{format_fraction(analysis.overestimated_count, row_count)}."
        ),
    ]
    evaluation = analysis.evaluations[analysis.strictest_split]
    if rejected_count := evaluation.rejected_metrics.row_count:
        event_count = evaluation.rejected_metrics.event_count
        events_clause = ""
        if event_count is not None:
            events_clause = f", and {format_fraction(event_count, rejected_count)} of them had the outcome"
        text = (
            f"{get_split_name(analysis.strictest_split)}: "
            f"{format_fraction(rejected_count, evaluation.metrics['chart'].row_count)} lacked a required item"
            f"{events_clause}. The chart gives them no total; here that item scores as any other missing value."
        )
        blocks.append(Text(text, "note"))
    return blocks


def _build_metric_row(label: str, metrics: MetricSet) -> list[Cell]:
    cells = (
        EstimateCell(metrics[name], digits) if name in metrics else "" for name, (_, digits) in _METRIC_COLUMNS.items()
    )
    return [label, *cells]


def _build_calibration_table(analysis: ScorecardAnalysis) -> Table:
    rows = []
    for split_name, evaluation in analysis.evaluations.items():
        rows.append([get_split_name(split_name)])
        for band in evaluation.risk_bands:
            label = f"{band.low:.0%} or more" if band.high > 1 else f"{band.low:.0%} to under {band.high:.0%}"
            mean_risk = "–" if band.mean_risk is None else format_decimal(band.mean_risk, 1, percent=True)
            rows.append([label, mean_risk, format_fraction(band.event_count, band.row_count)])
    note = f"A dash: withheld, since fewer than {MIN_GROUP_PATIENTS} patients had the outcome, or were free of it."
    columns = ["Risk on the chart", "Mean risk", "Had the outcome"]
    return Table("calibration", "Observed outcomes at each level of predicted risk.", columns, rows, note)


def _build_item_stability_table(analysis: ScorecardAnalysis) -> Table:
    max_points = {item.input.name: max(item.points) for item in analysis.scorecard.items}
    rows = [
        [
            get_variable_name(name),
            str(max_points.get(name, "not included")),
            f"{analysis.item_fold_counts[name]} of {analysis.fold_count}",
        ]
        for name in dict.fromkeys([*max_points, *analysis.item_fold_counts])
    ]
    columns = ["Item", "Maximum points on the printed chart", "Folds whose chart included it"]
    return Table("items", "Stability of the choice of items across folds.", columns, rows)
