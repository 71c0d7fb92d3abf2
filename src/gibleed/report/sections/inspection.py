"""The "Model interpretation" section: SHAP summaries, effects, interactions, monotonicity and tuning."""

from collections.abc import Iterable, Mapping, Sequence
from itertools import accumulate
from math import nan
from statistics import median

from gibleed.analysis.inspection import (
    SELECTED_INPUTS_KEY,
    MethodTuning,
    ModelInspection,
    OutcomeInspection,
    ScreenedPair,
)
from gibleed.analysis.method_labels import get_method_name
from gibleed.methods.registry import find_method, get_hyperparameter_label
from gibleed.model.model import Model
from gibleed.model.monotonicity import MonotonicitySweep
from gibleed.report.document import Block, Figure, Section, Table, Text, fold_all_but_first
from gibleed.report.formatting import format_range
from gibleed.report.labels import get_target_name, get_target_phrase, get_variable_name
from gibleed.report.plot_specs import AxisSpec, ForestMarks, ForestPanel, ForestPlot
from gibleed.report.sections.common import DASH, get_row_noun
from gibleed.report.sections.effects import build_effect_blocks, build_examples_section
from gibleed.utils.text import capitalize_label, format_measurement

MAX_PLOTTED_SHAP_INPUTS = 12
MAX_LISTED_CONTRIBUTIONS = 10
# Each group's legend entry and style.
_SHAP_GROUPS = {
    "low": ("Lowest fifth, or no", 0),
    "middle": ("Middle, or any category", 2),
    "high": ("Highest fifth, or yes", 1),
}
# By whether the pair passed the screen, and whether it is in the model.
_SCREEN_RESULT_LABELS = {
    (True, True): "In the model",
    (True, False): "Passed, not used",
    (False, True): "Not passed; included as a residual interaction",
    (False, False): "Not passed",
}
_APPROXIMATION_NOTE = (
    "This model is a vote of two ensembles. Each member's SHAP values are exact, but a mean of probabilities cannot be "
    "split exactly, so they are rescaled to add up to the log-odds shown. That holds for every contribution below, "
    "the worked examples included."
)


def build_inspection_section(inspection: ModelInspection, tuning: Mapping[str, MethodTuning] | None = None) -> Section:
    """Build the section. `tuning` is given if this run fitted the model."""
    source = "this study" if tuning is None else "the development data"
    background = f"{inspection.sample_row_count:,} {get_row_noun(inspection.has_repeated_patients)} of {source}"
    blocks: list[Block] = []
    if inspection.is_approximate:
        blocks.append(Text(_APPROXIMATION_NOTE, lead="Explanations are approximate."))
    blocks += fold_all_but_first(
        [
            _build_outcome_section(inspection.model, outcome, result, background)
            for outcome, result in inspection.outcomes.items()
        ]
    )
    if inspection.examples:
        blocks.append(build_examples_section(inspection.examples))
    blocks.append(_build_monotonicity_section(inspection.model, inspection.monotonicity_sweeps))
    blocks += _build_tuning_section(tuning or {})
    return Section("Model interpretation", blocks)


def format_hyperparameter(value: float | int | str) -> str:
    return format_measurement(value) if isinstance(value, float) else str(value)


def _build_outcome_section(model: Model, outcome: str, result: OutcomeInspection, background: str) -> Section:
    outcome_model = model.outcomes[outcome]
    blocks: list[Block] = [Text(outcome_model.note, "warning")] if outcome_model.note else []
    if outcome_model.any_of:
        components = ", ".join(map(get_target_phrase, outcome_model.any_of))
        text = (
            f"The risk shown is the highest of this outcome's own model and those of its components ({components}). "
            "The curves are of its own model."
        )
        blocks.append(Text(text))
    blocks += _build_shap_figure(model, outcome, result, background)
    blocks += _build_contribution_table(model, outcome, result)
    if result.effects:
        blocks += build_effect_blocks(result.effects, outcome)
    if result.screened_pairs:
        blocks.append(_build_screen_table(outcome, result.screened_pairs))
    if result.residual_interactions:
        pairs = "; ".join(" × ".join(map(get_variable_name, pair)) for pair in result.residual_interactions)
        text = (
            "These did not enter through the screen. They are in the model because together they passed a score test "
            f"and lowered the inner folds' loss, so none is a finding on its own: {pairs}."
        )
        blocks.append(Text(text, lead="Residual interactions."))
    return Section(get_target_name(outcome), blocks, target=outcome)


def _get_input_labels(model: Model) -> dict[str, str]:
    return {model_input.name: get_variable_name(model_input.name) for model_input in model.inputs}


def _format_approximation(result: OutcomeInspection) -> str:
    return ", approximate" if result.is_approximate else ""


def _build_shap_figure(model: Model, outcome: str, result: OutcomeInspection, background: str) -> list[Block]:
    strongest = list(result.shap_summaries.items())[:MAX_PLOTTED_SHAP_INPUTS]
    summaries = {name: summary for name, summary in strongest if summary.mean_absolute > 0}
    if not summaries:
        return []
    group_marks = []
    for key, (label, style) in _SHAP_GROUPS.items():
        groups = [summary.groups.get(key) for summary in summaries.values()]
        means = [group.mean if group else nan for group in groups]
        lower_ends = [group.percentile_10 if group else nan for group in groups]
        upper_ends = [group.percentile_90 if group else nan for group in groups]
        group_marks.append(ForestMarks(label, means, lower_ends, upper_ends, style))
    importance_marks = ForestMarks("", [summary.mean_absolute for summary in summaries.values()], form="bars")
    panels = [
        ForestPanel(AxisSpec("Mean absolute SHAP value"), [importance_marks]),
        ForestPanel(AxisSpec("SHAP value, log-odds"), group_marks, 0.0),
    ]
    note = (
        f"From {background}. Points are the mean of a group, by the predictor's value, and lines span its middle 80%. "
        "To the right of 0 the predictor raises the risk; 0.7 doubles the odds."
    )
    method_entry = find_method(model.method)
    if method_entry and method_entry.description.explanation and not result.is_additive:
        note += f" {method_entry.description.explanation}"
    labels = _get_input_labels(model)
    caption = (
        f"{get_target_name(outcome)}: the predictors with the largest effects (SHAP "
        f"summary{_format_approximation(result)})."
    )
    return [Figure(f"shap {outcome}", caption, ForestPlot([labels[name] for name in summaries], panels), note)]


def _build_contribution_table(model: Model, outcome: str, result: OutcomeInspection) -> list[Block]:
    largest = list(result.influence_percentages.items())[:MAX_LISTED_CONTRIBUTIONS]
    percentages = {name: percentage for name, percentage in largest if percentage > 0}
    if not percentages:
        return []
    labels = _get_input_labels(model)
    rows = [
        [labels[name], f"{percentage:.1f}%", f"{cumulative:.1f}%"]
        for (name, percentage), cumulative in zip(percentages.items(), accumulate(percentages.values()), strict=True)
    ]
    if result.is_relative_influence:
        note = (
            "Friedman's relative influence: each predictor's share of the improvement made by all the splits. It "
            "favours numbers over yes/no predictors, so its order may differ from the SHAP summary's."
        )
    else:
        note = "Each predictor's share of the mean absolute SHAP value."
    if len(percentages) < len(largest):
        note += " The other predictors have no share."
    note += " Correlated predictors split their share between them, and a share is no evidence of cause."
    caption = f"{get_target_name(outcome)}: the largest contributions (percent{_format_approximation(result)})."
    return [Table(f"contributions {outcome}", caption, ("Predictor", "Contribution", "Cumulative"), rows, note)]


def _build_screen_table(outcome: str, pairs: Sequence[ScreenedPair]) -> Table:
    rows = []
    for pair in pairs:
        record = pair.record
        names = [
            f"{get_variable_name(name)} ({level})" if level else get_variable_name(name)
            for name, level in zip(record.inputs, record.levels, strict=True)
        ]
        fold_cells = [
            f"{strength:.2f} ({rank})" if rank else DASH
            for strength, rank in zip(record.strengths, record.ranks, strict=True)
        ]
        result_label = _SCREEN_RESULT_LABELS[record.passed, pair.is_in_model]
        rows.append([" × ".join(names), *fold_cells, f"{median(record.strengths):.2f}", result_label])
    fold_headings = [f"Fold {index + 1}" for index in range(len(pairs[0].record.strengths))]
    note = (
        "Friedman's H on the log-odds scale, with its rank, in each inner fold of the final fit. A dash: the pair "
        "was not distinguishable from noise there, and counts as 0. A pair passes with a median above 0.10 and a "
        "rank in the top five in at least four folds."
    )
    caption = f"{get_target_name(outcome)}: the interaction screen."
    return Table(f"interaction screen {outcome}", caption, ["Pair", *fold_headings, "Median H", "Result"], rows, note)


def _build_monotonicity_section(model: Model, sweeps: Sequence[MonotonicitySweep]) -> Section:
    title = "Monotonicity audit"
    if not sweeps:
        return Section(title, [Text("No predictor has a fixed direction, so there is nothing to audit.")])
    rows = [
        _build_monotonicity_row(target, [sweep for sweep in sweeps if sweep.target == target])
        for target in (*model.outcomes, *model.products)
    ]
    conclusion = Text("No risk or amount ever moved against a direction listed here.")
    if any(sweep.reversals for sweep in sweeps):
        text = "Some risks or amounts moved against the clinical direction, so a worse finding can lower a prediction."
        if not model.constrained:
            text += " This method does not enforce directions."
        conclusion = Text(text, "warning")
    note = (
        "Each predictor was swept over its range in synthetic patients, with and without missing values. A predictor "
        "that is not listed may move a risk either way."
    )
    columns = ("Outcome or product", "Should rise with", "Should fall with", "Violations")
    caption = "The audit of clinical directions (monotonicity)."
    return Section(title, [conclusion, Table("monotonicity", caption, columns, rows, note, "prose")])


def _build_monotonicity_row(target: str, sweeps: Sequence[MonotonicitySweep]) -> list[str]:
    def format_inputs(selected_sweeps: Iterable[MonotonicitySweep]) -> str:
        return ", ".join(dict.fromkeys(get_variable_name(sweep.input) for sweep in selected_sweeps))

    counts = f"{sum(sweep.reversals for sweep in sweeps):,} of {sum(sweep.steps for sweep in sweeps):,}"
    if reversed_inputs := format_inputs(sweep for sweep in sweeps if sweep.reversals):
        counts += f" ({reversed_inputs})"
    return [
        get_target_name(target),
        format_inputs(sweep for sweep in sweeps if sweep.direction == 1) or "None",
        format_inputs(sweep for sweep in sweeps if sweep.direction == -1) or "None",
        counts,
    ]


def _build_tuning_section(tuning: Mapping[str, MethodTuning]) -> list[Block]:
    selection_tables = [
        _build_selection_table(method, result) for method, result in tuning.items() if result.selection_counts
    ]
    tables = [*selection_tables, *_build_hyperparameter_table(tuning)]
    title = "Selected predictors and tuning" if selection_tables else "Tuning"
    return [Section(title, tables, folded=not selection_tables)] if tables else []


def _build_hyperparameter_table(tuning: Mapping[str, MethodTuning]) -> list[Table]:
    rows = []
    for method, result in tuning.items():
        for outcome, hyperparameters in result.hyperparameters.items():
            keys = [key for key in hyperparameters if key != SELECTED_INPUTS_KEY]
            if keys:
                rows.append([f"{get_method_name(method)}: {get_target_phrase(outcome)}"])
            for key in keys:
                fold_values = sorted(fold[key] for fold in result.fold_hyperparameters[outcome] if key in fold)
                fold_range = DASH
                if fold_values:
                    fold_range = format_range(*map(format_hyperparameter, (fold_values[0], fold_values[-1])))
                label = capitalize_label(get_hyperparameter_label(key))
                rows.append([label, format_hyperparameter(hyperparameters[key]), fold_range])
    note = "Every fit chose from its own training patients, on inner folds. A wide range means a weak preference."
    columns = ("Hyperparameter", "Final fit", "Range over the folds")
    return [Table("tuning", "The hyperparameters that each method chose.", columns, rows, note)] if rows else []


def _build_selection_table(method: str, result: MethodTuning) -> Table:
    selections = list(result.selection_counts.values())
    selected_inputs = [
        model_input
        for model_input in result.candidate_inputs
        if any(model_input.name in fold_counts for fold_counts in selections)
    ]
    selected_inputs.sort(key=lambda model_input: -sum(counts.get(model_input.name, 0) for counts in selections))

    def format_selection(name: str, fold_counts: Mapping[str, int]) -> str:
        return f"Yes ({fold_counts[name]} of {result.fold_count})" if name in fold_counts else "No"

    rows = [
        [
            get_variable_name(model_input.name),
            *(format_selection(model_input.name, fold_counts) for fold_counts in selections),
        ]
        for model_input in selected_inputs
    ]
    columns = ["Predictor"]
    columns += [
        f"{get_target_name(target)} ({len(names)} selected)" for target, names in result.selection_counts.items()
    ]
    note = (
        "Whether the final fit selected the predictor and, in brackets, how many cross-validation folds did too. An "
        "outcome's predictors are selected by L1 logistic regression."
    )
    if "doses" in result.selection_counts:
        note += " Those of doses were selected by the multi-task lasso, and then used by at least one product's trees."
    caption = f"{get_method_name(method)}: the predictors selected, of {len(result.candidate_inputs)} candidates."
    return Table(f"selected {method}", caption, columns, rows, note)
