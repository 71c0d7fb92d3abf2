"""The two reports of `gibleed pool`: of a pooled model, and of a meta-analysis of validations."""

from collections.abc import Iterator, Mapping, Sequence

import numpy as np

from gibleed.disclosure import MIN_GROUP_PATIENTS
from gibleed.evaluation.estimate import Estimate
from gibleed.evaluation.meta_analysis import MIN_SITES_FOR_PREDICTION
from gibleed.model.inputs import ModelInput
from gibleed.pooling.description import PoolingDescription
from gibleed.pooling.nonadditivity import STRONG_FEATURE_COUNT
from gibleed.pooling.summary import BinarySummary, parse_count
from gibleed.pooling.validations import POOLED_METRICS, MetaAnalysis, OutcomeMetaAnalysis
from gibleed.report.document import Block, Bullets, Cell, Figure, Report, Section, Table, Text, fold_all_but_first
from gibleed.report.formatting import EstimateCell, format_fraction, format_threshold
from gibleed.report.labels import format_horizon, format_level_name, get_target_name, get_variable_name
from gibleed.report.notices import SIMULATED_MODEL_NOTICE, format_footer, format_model_notice
from gibleed.report.plot_specs import AxisSpec, ForestPanel, ForestPlot, PanelGrid, PanelSpec, SeriesSpec
from gibleed.report.sections.subgroups import (
    FOREST_AXES,
    FOREST_DIGITS,
    MAX_PLOTTED_SITES,
    SUMMARY_STYLE,
    build_marks,
)
from gibleed.utils.text import format_count, format_list

MAX_PLOTTED_CURVES = 9
_POOLING_METHOD = (
    "No rows left any hospital. Each released the distribution of each predictor, overall and by outcome, "
    "the correlations between predictors, and the effects in its own model.",
    "A generalised additive model, with the default priors and monotonic constraints, "
    "was fitted to these tables by the generalised method of moments. Expected counts were computed on synthetic rows "
    "with each hospital's distributions, and corrected by the hospital under a working model. For outcomes, the fit "
    "was then averaged with the hospitals' own effects, rescaled to the same variance.",
    "Effects were estimated within hospitals. The intercept matches the event rate of all of them together.",
    "Missing values, and predictors that a hospital did not record, were imputed from the other predictors.",
)
_INTERACTION_METHOD = (
    "In a second round, one interaction coefficient was estimated for all pairs of an outcome's "
    f"{STRONG_FEATURE_COUNT} strongest effects (Tukey's term for non-additivity), from each hospital's score under the "
    "first round's model. It was limited so that no effect changes direction."
)
_DOSE_METHOD = (
    "Doses follow a cumulative logit model. The coverage of its 95% intervals has not been checked on these patients."
)


def build_pooled_model_report(description: PoolingDescription) -> Report:
    """Build the report of a model that was fitted to sites' summaries."""
    model = description.model
    effect_sections = [
        Section(get_target_name(name), list(_iter_effect_blocks(description, name)))
        for name in model.outcome_names
        if not model.outcomes[name].risk_model.is_constant
    ]
    methods = list(_POOLING_METHOD)
    if any(map(description.has_interactions, model.outcomes)):
        methods.append(_INTERACTION_METHOD)
    if model.products:
        methods.append(_DOSE_METHOD)
    sections = [
        Section("Summary", list(_iter_model_summary(description))),
        Section("Hospitals", [_build_site_table(description)]),
        Section("Effects", fold_all_but_first(effect_sections)),
        Section("Methods", [Bullets(methods)], manuscript=True),
    ]
    subtitle = [
        format_count(model.population.site_count, "hospital"),
        format_count(model.population.patient_count, "record"),
        f"round {description.round_number}",
        f"checksum {description.checksum[:12]}",
    ]
    sections = [section for section in sections if section.blocks]
    return Report(
        "Pooled prediction model", " · ".join(subtitle), sections, format_model_notice(model), format_footer()
    )


def _iter_model_summary(description: PoolingDescription) -> Iterator[Block]:
    model = description.model
    yield Text(
        "Its accuracy is unknown, and it has no rule-out threshold. Run “gibleed validate” at each hospital on "
        "patients who were not summarised, and pass the results to “gibleed pool”.",
        "warning",
        "This model has not been validated.",
    )
    if names := description.list_disjoint_categories():
        yield Text(
            f"One hospital shares no level of {format_list(names)} with the others. If the levels mean the same, give "
            "them the same names with “levels” in the study files.",
            "warning",
        )
    if names := description.list_discrepant_numbers():
        yield Text(f"The values of {format_list(names)} hardly overlap between hospitals. Check the units.", "warning")
    outcomes = {name: model.outcomes[name] for name in model.outcome_names}
    rows = [
        [
            f"{get_target_name(name)} {format_horizon(outcome.within)}",
            str(sum(name in summary.outcomes for summary in description.summaries.values())),
            format_fraction(outcome.event_count, outcome.patient_count),
            format_threshold(outcome.threshold),
        ]
        for name, outcome in outcomes.items()
    ]
    rows += [
        [
            f"{get_target_name(name)} ({product.unit})"
            + (f", among those with {get_target_name(product.when).lower()}" if product.when else ""),
            str(sum(name in summary.products for summary in description.summaries.values())),
            format_fraction(product.recipient_count, product.patient_count),
            "",
        ]
        for name, product in model.products.items()
    ]
    note = "Where a hospital released a range, such as 1-4, the total counts its middle."
    yield Table("targets", "What the model predicts.", ["Target", "Hospitals", "Events", "Threshold"], rows, note)
    notes = {name: outcome.note for name, outcome in model.outcomes.items()}
    notes |= {name: product.note for name, product in model.products.items()}
    yield from (Text(text, "note", f"{get_target_name(name)}.") for name, text in notes.items() if text)
    if description.round_number == 1:
        yield Text(
            "For the final model, each hospital should run “gibleed summarize” again with --model and this model.json. "
            "That second round estimates how far the strongest predictors' effects overlap."
        )


def _build_site_table(description: PoolingDescription) -> Table:
    model = description.model
    rows: list[list[Cell]] = []
    for site, summary in description.summaries.items():
        rows += [[site], ["Records", f"{summary.row_count:,}"]]
        targets = {name: product.any_dose for name, product in summary.products.items()}
        for name, target in (*summary.outcomes.items(), *targets.items()):
            rows.append([get_target_name(name), _format_events(target)])
        absent_targets = [
            name for name in (*model.outcomes, *model.products) if name not in {*summary.outcomes, *targets}
        ]
        absent_names = [
            *map(get_variable_name, description.list_absent_inputs(site)),
            *map(get_target_name, absent_targets),
        ]
        if absent_names:
            rows.append(["Not recorded", ", ".join(absent_names)])
    note = (
        f"A hospital with fewer than {MIN_GROUP_PATIENTS} patients with, or without, an event contributes to the event "
        "rate but not to the effects. A product with “when” is counted among the patients with that outcome."
    )
    return Table("hospitals", "Records and events at each hospital.", ["Item", "Count"], rows, note)


def _format_events(target: BinarySummary) -> str:
    if isinstance(target.event_count, int) and isinstance(target.row_count, int):
        return format_fraction(target.event_count, target.row_count)
    return "Withheld" if np.isnan(parse_count(target.event_count)[0]) else f"{target.event_count} of {target.row_count}"


def _iter_effect_blocks(description: PoolingDescription, outcome: str) -> Iterator[Block]:
    ranked_inputs = sorted(enumerate(description.model.inputs), key=lambda item: -item[1].importance)
    curves: list[tuple[ModelInput, SeriesSpec]] = []
    rows = []
    for index, model_input in ranked_inputs:
        if model_input.quantiles and len(curves) < MAX_PLOTTED_CURVES:
            values = model_input.interpolate_percentiles(np.linspace(1, 99, 50))
            median = float(model_input.interpolate_percentiles(np.array([50.0]))[0])
            odds_ratios = description.compute_odds_ratios(outcome, index, values, median)
            curves.append((model_input, SeriesSpec("", values.tolist(), odds_ratios.tolist())))
        elif model_input.level_fractions:
            levels = model_input.levels or ("no", "yes")
            reference = int(np.argmax(model_input.level_fractions)) if model_input.levels else 0
            odds_ratios = description.compute_odds_ratios(
                outcome, index, np.arange(len(levels), dtype=float), reference
            )
            rows += [
                [
                    get_variable_name(model_input.name),
                    *map(format_level_name, (level, levels[reference])),
                    f"{ratio:.2f}",
                ]
                for level, ratio in zip(levels, odds_ratios, strict=True)
                if level != levels[reference]
            ]
    label = get_target_name(outcome)
    note = "The other predictors are held fixed. The estimates are penalised, and have no intervals."
    if description.has_interactions(outcome):
        note += " The strongest predictors interact, so their effects are averaged over the patients."
    if curves:
        caption = f"{label}: odds ratios of the most important numeric predictors, against their medians."
        yield Figure(f"effects {outcome}", caption, _build_curve_grid(curves), note)
    if rows:
        columns = ["Predictor", "Level", "Against", "Odds ratio"]
        yield Table(f"odds ratios {outcome}", f"{label}: odds ratios of the other predictors.", columns, rows, note)


def _build_curve_grid(curves: Sequence[tuple[ModelInput, SeriesSpec]]) -> PanelGrid:
    odds_ratios = [ratio for _, series in curves for ratio in series.y]
    y_axis = AxisSpec("Odds ratio", (min(*odds_ratios, 0.55) * 0.9, max(*odds_ratios, 1.9) * 1.1), "ratio")
    panels = [
        PanelSpec(get_variable_name(model_input.name), AxisSpec(model_input.unit), y_axis, [series])
        for model_input, series in curves
    ]
    return PanelGrid(panels, column_count=3)


def build_meta_analysis_report(analysis: MetaAnalysis) -> Report:
    """Build the report of one model's validations at several sites."""
    first = next(iter(analysis.validations.values()))
    outcome_sections = [
        Section(get_target_name(name), list(_iter_forest_blocks(name, result)))
        for name, result in analysis.outcomes.items()
    ]
    methods = Text(
        "The logit of the AUROC, the logarithm of the observed/expected ratio and the calibration slope were pooled by "
        "random-effects meta-analysis, with restricted maximum likelihood and the Hartung-Knapp interval, or the "
        "normal interval if that is wider. Standard errors were derived from each hospital's 95% confidence interval. "
        "The prediction interval allows for the "
        "uncertainty of the between-hospital variance."
    )
    return Report(
        "Meta-analysis of a model's validations",
        f"{format_count(len(analysis.validations), 'hospital')} · checksum {first.checksum[:12]}",
        [
            Section("Summary", list(_iter_meta_analysis_summary(analysis))),
            Section("Hospitals", fold_all_but_first(outcome_sections)),
            Section("Methods", [methods], manuscript=True),
        ],
        SIMULATED_MODEL_NOTICE.replace("was trained", "was trained or validated") if first.simulated else "",
        format_footer(),
    )


def _iter_meta_analysis_summary(analysis: MetaAnalysis) -> Iterator[Block]:
    if sites := [site for site, validation in analysis.validations.items() if validation.overlap == "possible"]:
        yield Text(
            f"The patients of {format_list(sites)} may include some that the model was built on. If they do, these "
            "results are optimistic.",
            "warning",
        )
    for site, validation in analysis.validations.items():
        if validation.study_differences:
            codes = format_list(validation.study_differences)
            yield Text(f"The validation of {site} had warnings ({codes}); see its own report.", "note")
    rows: list[list[Cell]] = []
    for name, result in analysis.outcomes.items():
        rows.append([get_target_name(name)])
        rows += [[label, *_build_cells(estimates)] for label, estimates in _list_summary_rows(result).items()]
    note = f"Intervals are 95%. The prediction interval for a new hospital takes {MIN_SITES_FOR_PREDICTION} hospitals."
    yield Table("summary", "Performance over all hospitals.", ["Estimate", *_list_metric_labels()], rows, note)


def _list_summary_rows(result: OutcomeMetaAnalysis) -> dict[str, dict[str, Estimate]]:
    return {
        "Random-effects mean": {metric: pooled.summary for metric, pooled in result.pooled.items()},
        "In a new hospital": {metric: pooled.new_site for metric, pooled in result.pooled.items()},
    }


def _list_metric_labels() -> list[str]:
    return [FOREST_AXES[metric][0].label for metric in POOLED_METRICS]


def _build_cells(estimates: Mapping[str, Estimate]) -> list[Cell]:
    return [EstimateCell(estimates[metric], FOREST_DIGITS[metric]) for metric in POOLED_METRICS]


def _iter_forest_blocks(outcome: str, result: OutcomeMetaAnalysis) -> Iterator[Block]:
    plotted_sites = sorted(result.sites, key=lambda site: -result.sites[site].n)[:MAX_PLOTTED_SITES]
    summary_rows = {
        label: estimates
        for label, estimates in _list_summary_rows(result).items()
        if any(estimate.estimate is not None for estimate in estimates.values())
    }
    panels = []
    for metric in POOLED_METRICS:
        site_estimates = [getattr(result.sites[site], metric) for site in plotted_sites]
        summary_estimates = [estimates[metric] for estimates in summary_rows.values()]
        marks = [
            build_marks([*site_estimates, *[None] * len(summary_rows)], 0),
            build_marks([*[None] * len(plotted_sites), *summary_estimates], SUMMARY_STYLE),
        ]
        axis, reference = FOREST_AXES[metric]
        panels.append(ForestPanel(axis, marks, reference))
    labels = [*plotted_sites, *summary_rows]
    caption = f"{get_target_name(outcome)}: performance at each hospital, with 95% intervals."
    plot = ForestPlot(labels, panels, frozenset(range(len(plotted_sites), len(labels))))
    yield Figure(f"forest {outcome}", caption, plot)
    rows = [
        [site, format_fraction(metrics.events, metrics.n), *_build_cells(dict(metrics))]
        for site, metrics in result.sites.items()
    ]
    heterogeneity = [
        f"{label} {pooled.i2:.0%} ({format_count(pooled.sites, 'hospital')})"
        for label, pooled in zip(_list_metric_labels(), result.pooled.values(), strict=True)
        if pooled.i2 is not None
    ]
    note = f"Proportion of variation beyond chance (I²): {'; '.join(heterogeneity)}." if heterogeneity else ""
    yield Table(f"hospitals {outcome}", caption, ["Hospital", "Events", *_list_metric_labels()], rows, note)
