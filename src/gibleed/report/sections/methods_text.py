"""The "Methods" section, which states what the run did. Each `describe_` function returns one paragraph."""

import platform
from collections.abc import Mapping

from gibleed import __version__
from gibleed.analysis.method_labels import get_method_name, get_method_phrase
from gibleed.analysis.results import Analysis, ModelAnalysis, TrainingAnalysis
from gibleed.analysis.sentences import format_site_design
from gibleed.analysis.subgroups import MIN_SITE_EVENTS
from gibleed.analysis.validation import ValidationResult
from gibleed.methods.registry import (
    LIBRARY_COMPARATOR_TEXT,
    MethodDescription,
    find_method,
    get_hyperparameter_label,
    list_library_comparators,
)
from gibleed.model.model import Model
from gibleed.model_selection.baselines import CONSTANT_DOSE_METHOD, is_clinical_baseline
from gibleed.report.document import Section, Text
from gibleed.report.formatting import format_threshold
from gibleed.report.labels import get_target_name, lowercase_first
from gibleed.report.sections import complete_case, subgroup_differences
from gibleed.report.sections.common import format_full_list, format_years, get_outcome_phrase, get_target_phrase
from gibleed.report.sections.inspection import format_hyperparameter
from gibleed.report.sections.summary import format_omitted_baselines
from gibleed.study.schema import REDUCED_MODEL_SUFFIX, Study
from gibleed.utils.text import format_count, format_list

METHODS_TITLE = "Methods"
BLEED_DESCRIPTIONS = {
    "upper": "upper gastrointestinal bleeding",
    "lower": "lower gastrointestinal bleeding",
    "mixed": "gastrointestinal bleeding",
    "other": "a condition other than gastrointestinal bleeding",
}
MAX_LISTED_HYPERPARAMETERS = 5
PREDICTION_TIMES = {
    "arrival": "on arrival",
    "after_labs": "once the first blood results were known",
    "after_endoscopy": "after endoscopy",
}
_UNTUNED_COMPARATOR = "plain_logistic"
_REDUCED_MODEL_PARAGRAPH = (
    "Within each training set, the predictors were ranked by their percentage contributions, summed over the outcomes, "
    "and the method was refitted on the top ten. This short form was compared with the full model on the same patients."
)
_JOINT_TASK_PARAGRAPH = (
    "Need and doses were evaluated together by twice the log-loss of need plus each product's mean squared error, on a "
    "normalised log scale among those given it, weighted 1 for red cells and plasma and 0.5 for platelets and "
    "cryoprecipitate. We also report a gate that forecasts no blood below a risk of 50%; no other result uses it."
)


def build_methods_section(paragraphs: Mapping[str, str]) -> Section:
    """Build the section from `paragraphs`, keyed by heading. An empty paragraph is left out."""
    blocks = [Text(text, lead=f"{heading}.") for heading, text in paragraphs.items() if text]
    return Section(METHODS_TITLE, blocks)


def build_training_methods_section(analysis: TrainingAnalysis) -> Section:
    return build_methods_section(
        {
            **describe_data(analysis.model, analysis.validation),
            "Model": _describe_model(analysis),
            "Tuning": _describe_tuning(analysis),
            "Short form": _REDUCED_MODEL_PARAGRAPH if analysis.reduced_model else "",
            "Thresholds": describe_thresholds(analysis.model),
            "Validation": _describe_validation(analysis),
            "Comparators": describe_comparators(analysis),
            "Joint loss and gate": _JOINT_TASK_PARAGRAPH if analysis.joint_task else "",
            "Explanation": _describe_explanation(analysis),
            "Statistics": describe_statistics(analysis.validation),
            **describe_further_analyses(analysis),
        }
    )


def describe_data(model: Model, validation: ValidationResult) -> dict[str, str]:
    """Return the opening paragraphs of every report on a model, by heading."""
    return {
        "Patients": describe_patients(validation),
        "Outcomes": _describe_outcomes(validation),
        "Predictors": _describe_predictors(model),
        "Missing data": _describe_missing_data(model),
    }


def describe_patients(validation: ValidationResult) -> str:
    data = validation.study.data
    patients = format_count(validation.patient_count, "simulated patient" if data.simulated else "patient")
    if validation.patient_count != validation.row_count:
        patients = f"{validation.row_count:,} records of {patients}"
    text = f"We analysed {patients} with {BLEED_DESCRIPTIONS[data.bleed]}"
    if validation.site_count:
        text += f" at {format_count(validation.site_count, 'site')}"
    if years := format_years(validation):
        text += f" ({years})"
    return f"{text}."


def _describe_outcomes(validation: ValidationResult) -> str:
    descriptions = []
    for outcome in validation.outcomes:
        spec = validation.study.outcomes[outcome]
        description = get_outcome_phrase(validation, outcome)
        if spec.any_of:
            description += f" (any of {', '.join(map(get_target_phrase, spec.any_of))})"
        if spec.parts:
            description += " (derived from its recorded components)"
        descriptions.append(description)
    sentences = []
    if descriptions:
        subject = "The outcomes were" if len(descriptions) > 1 else "The outcome was"
        sentences.append(f"{subject} {format_full_list(descriptions)}.")
    if validation.products:
        products = format_list([*map(get_target_phrase, validation.products)])
        sentences.append(f"For {products} we predicted the probability of being given any, and the amount if so.")
    sentences.append("A record with a missing outcome or dose was excluded from that analysis alone.")
    return " ".join(sentences)


def _describe_predictors(model: Model) -> str:
    labels = format_full_list([model_input.label for model_input in model.inputs])
    return (
        f"Predictions were made {PREDICTION_TIMES[model.population.prediction_time]}, from "
        f"{format_count(len(model.inputs), 'candidate predictor')}: {labels}."
    )


def _describe_missing_data(model: Model) -> str:
    if model.is_equation:
        return "The equation requires every predictor, so nothing was imputed and incomplete records were excluded."
    sentences = ["Every eligible record was scored in validation, with its missing values imputed."]
    if required := [model_input.label for model_input in model.inputs if model_input.required]:
        sentences.append(
            f"In use, no risk is given without {format_full_list(required)}; records that lacked any of these are also "
            "reported separately."
        )
    sentences.append(
        "In use, missing values are imputed and named, and the risk comes with the range that they leave open."
    )
    return " ".join(sentences)


def _get_description(method: str) -> MethodDescription:
    method_entry = find_method(method)
    assert method_entry is not None
    return method_entry.description


def list_model_sentences(analysis: TrainingAnalysis) -> list[str]:
    """List the sentences on how risks and doses were modelled, which the manuscript's main text also has."""
    model = analysis.model
    description = _get_description(model.method)
    sentences = [description.risk or f"The method was {get_method_name(model.method)}."]
    directions = [outcome.directions for outcome in model.outcomes.values()]
    directions += [product.directions for product in model.products.values()]
    if model.constrained and any(directions):
        sentences.append(
            "Predictors with a known clinical direction were constrained to be monotone, and the fitted model was "
            "audited for this."
        )
    if "calibration" in description.steps:
        calibration = "an intercept and a slope shrunk toward 1"
        if analysis.validation.study.model.calibration == "temperature":
            calibration = "temperature scaling"
        sentences.append(f"Risks were calibrated on out-of-fold predictions by {calibration}.")
    sentences.append(description.imbalance or "No class was resampled or reweighted.")
    return [*sentences, description.dose] if model.products else sentences


def _describe_model(analysis: TrainingAnalysis) -> str:
    model = analysis.model
    description = _get_description(model.method)
    sentences = list_model_sentences(analysis)
    if "screen" in description.steps:
        sentences.append(_describe_interactions(analysis))
    if "groups" in description.steps:
        sentences.append(_describe_group_weights(analysis))
    if any(outcome.any_of for outcome in model.outcomes.values()):
        sentences.append("A composite's risk is the highest of its own model's and its components'.")
    notes = [(name, outcome.note) for name, outcome in model.outcomes.items()]
    notes += [(name, product.note) for name, product in model.products.items()]
    sentences += [f"{get_target_name(name)}: {lowercase_first(note)}" for name, note in notes if note]
    return " ".join(filter(None, sentences))


def _describe_interactions(analysis: TrainingAnalysis) -> str:
    if not analysis.validation.study.model.interactions:
        return "No interactions were allowed."
    screen = (
        "A pair of predictors passed the screen for interactions if it passed a score test, had a median Friedman H "
        "above 0.10, and was among the five strongest in at least four of five inner folds."
    )
    outcomes = [
        get_target_phrase(outcome)
        for outcome, result in analysis.inspection.outcomes.items()
        if result.residual_interactions
    ]
    if not outcomes:
        return f"{screen} No other pair could interact in the final model."
    return (
        f"{screen} For {format_full_list(outcomes)}, weaker pairs of the strongest predictors were added, "
        "because together they passed a score test and lowered the inner folds' loss."
    )


def _describe_group_weights(analysis: TrainingAnalysis) -> str:
    outcomes = [
        get_target_phrase(outcome)
        for outcome, hyperparameters in analysis.tuning[analysis.model.method].hyperparameters.items()
        if hyperparameters.get("group_temperature")
    ]
    if not outcomes:
        return "No outcome's final model used group weights."
    return (
        f"For {format_full_list(outcomes)}, strata of hospital, cause and period were reweighted by a softmax of their "
        "losses."
    )


def _describe_tuning(analysis: TrainingAnalysis) -> str:
    by_outcome = analysis.tuning[analysis.model.method].hyperparameters
    if any(len(hyperparameters) > MAX_LISTED_HYPERPARAMETERS for hyperparameters in by_outcome.values()):
        settings = analysis.validation.study.model
        return (
            f"Each fit's search tried {format_count(settings.search_trials, 'combination')} of hyperparameters, with "
            f"at most {settings.search_trees:,} trees in a member of the vote. The hyperparameters chosen and the "
            "predictors selected are tabulated."
        )
    clauses = []
    for outcome, hyperparameters in by_outcome.items():
        values = [
            f"{get_hyperparameter_label(key)} {format_hyperparameter(value)}" for key, value in hyperparameters.items()
        ]
        if values:
            clauses.append(f"for {get_target_phrase(outcome)}, {', '.join(values)}")
    return f"The final fit chose, {'; '.join(clauses)}." if clauses else ""


def _describe_explanation(analysis: TrainingAnalysis) -> str:
    if not analysis.model.outcomes:
        return ""
    text = "Risks were explained by SHAP values on the log-odds scale."
    if analysis.inspection.is_approximate:
        text += " These are exact for each member of the vote; their combination was rescaled, and is approximate."
    return text


def describe_thresholds(model: Model) -> str:
    thresholds_by_basis: dict[str, list[str]] = {}
    for name, outcome in model.outcomes.items():
        threshold = f"{format_threshold(outcome.threshold)} for {get_target_phrase(name)}"
        thresholds_by_basis.setdefault(outcome.threshold_basis, []).append(threshold)
    sentences = [
        f"The threshold was {format_full_list(thresholds)}: {basis}."
        for basis, thresholds in thresholds_by_basis.items()
    ]
    for name, outcome in model.outcomes.items():
        if outcome.any_of:
            result = "none did" if outcome.rule_out is None else f"it was {outcome.rule_out:.2%}"
            sentences.append(
                f"For {get_target_phrase(name)}, we sought the highest rule-out threshold whose one-sided 95% exact "
                f"bound on the miss rate, on out-of-fold risks, met the study's tolerance; {result}."
            )
    return " ".join(sentences)


def describe_holdout_rule(study: Study) -> str:
    """Return the phrase that identifies the held-out rows, such as "from site B"."""
    rule = study.validation.holdout
    assert rule is not None
    if rule.file:
        return "in a separate data set"
    if rule.start:
        return f"from {rule.start} onward"
    sites = rule.site if isinstance(rule.site, list) else [rule.site]
    return f"from {'sites' if len(sites) > 1 else 'site'} {format_full_list([*map(str, sites)])}"


def _describe_validation(analysis: TrainingAnalysis) -> str:
    settings = analysis.validation.study.validation
    flow = analysis.cohort.flow
    row_counts = {split_name: size.row_count for split_name, size in flow.split_sizes.items()}
    sentences = []
    if settings.holdout:
        selection = describe_holdout_rule(analysis.validation.study)
        holdout_count = row_counts.get("holdout", 0)
        sentences.append(
            f"The {holdout_count:,} records {selection} were reserved for validation, and had no part in any fit."
        )
    if flow.removed_row_count:
        sentences.append(f"Other records of the same patients ({flow.removed_row_count:,}) were not used.")
    if "internal" in row_counts:
        sentences.append(
            f"A stratified random sample of {row_counts['internal']:,} records was set aside as an internal "
            "validation set."
        )
    fold_count = len(analysis.validation.splits[0].models)
    sentences.append(
        f"The model was fitted to {row_counts['cv']:,} records. For internal validation, all of its preprocessing, "
        f"screening, tuning, calibration and choice of thresholds was repeated within stratified {fold_count}-fold "
        "cross-validation, whose predictions were pooled. One patient's records always stayed on one side of a split."
    )
    if analysis.sites and analysis.sites.design:
        sentences.append(
            "Hospitals were held out in turn (internal-external cross-validation). "
            f"{format_site_design(analysis.sites.design)} Where at least two had {MIN_SITE_EVENTS} events, logit "
            "AUROC, log observed/expected and the slope were pooled by random effects (restricted maximum likelihood, "
            "with the wider of the Hartung-Knapp and normal intervals)."
        )
    if analysis.ablation:
        sentences.append("In ablation, the model was refitted without each of its components in turn.")
    if analysis.stability:
        sentences.append(
            f"The stability of individual risks was assessed over {settings.stability_refits} bootstrap refits."
        )
    return " ".join(sentences)


def list_fitted_comparators(validation: ValidationResult) -> list[str]:
    """List the comparators that this run fitted as models, as opposed to baselines and risks that it was given."""
    return [method for method in validation.comparators if find_method(method)]


def describe_comparators(analysis: Analysis) -> str:
    validation = analysis.validation
    comparators = validation.comparators
    # The model's own short form has a paragraph to itself.
    reduced_method = validation.method + REDUCED_MODEL_SUFFIX
    fitted_methods = [method for method in list_fitted_comparators(validation) if method != reduced_method]
    sentences = _describe_fitted_comparators(fitted_methods, has_products=bool(validation.products))
    if baselines := [get_method_phrase(method) for method in comparators if is_clinical_baseline(method)]:
        sentences.append(
            f"The model was also compared with {format_full_list(baselines)}. Each was converted to a risk by logistic "
            "regression on patients other than those evaluated, and evaluated at the model's thresholds; its AUROC and "
            "AUPRC are of its own values. Nothing was imputed for these: each comparison used the records where the "
            "value was recorded, or where the recorded items determined the score. Scores were also evaluated at their "
            "published cut-offs."
        )
    if external_risks := validation.primary_split.cohort.external_risks:
        descriptions = format_full_list([risks.description for risks in external_risks.values()])
        sentences.append(f"We also compared {descriptions}, as given and on the records that had a risk.")
    sentences.append(describe_omitted_baselines(analysis))
    if CONSTANT_DOSE_METHOD in comparators:
        sentences.append("Amounts were compared with a constant prediction from the training patients' distribution.")
    return " ".join(filter(None, sentences))


def describe_omitted_baselines(analysis: Analysis) -> str:
    """List the scores that could not be evaluated, with the reasons, or return "" if there are none."""
    return (
        f"The data did not allow evaluation of {format_omitted_baselines(analysis)}."
        if analysis.omitted_baselines
        else ""
    )


def _describe_fitted_comparators(methods: list[str], *, has_products: bool) -> list[str]:
    if not methods:
        return []
    sentences = [f"On the same splits we fitted {format_full_list([*map(get_method_phrase, methods)])}."]
    for method in methods:
        if method_entry := find_method(method):
            description = method_entry.description
            parts = (description.risk, description.imbalance, description.dose if has_products else "")
            if text := " ".join(filter(None, parts)):
                sentences.append(f"{get_method_name(method)}: {lowercase_first(text)}")
    if library_methods := [method for method in methods if method in list_library_comparators()]:
        phrases = format_full_list([*map(get_method_phrase, library_methods)])
        sentences.append(LIBRARY_COMPARATOR_TEXT["risk"].format(comparators=phrases))
        if library_methods != [_UNTUNED_COMPARATOR]:
            sentences.append(LIBRARY_COMPARATOR_TEXT["tuned"])
        if has_products:
            sentences.append(LIBRARY_COMPARATOR_TEXT["dose"])
    return sentences


def describe_further_analyses(analysis: ModelAnalysis) -> dict[str, str]:
    """Return the paragraphs on subgroups and on complete cases, by heading."""
    return {
        "Subgroups": subgroup_differences.METHODS_TEXT if analysis.subgroups else "",
        "Complete cases": describe_complete_case_methods(analysis),
    }


def describe_complete_case_methods(analysis: ModelAnalysis) -> str:
    """Describe the complete-case analysis, or return "" if there was none."""
    results = analysis.complete_case.outcomes.values() if analysis.complete_case else ()
    if any(result.refit for result in results):
        return f"{complete_case.METHODS_TEXT} {complete_case.REFIT_METHODS_TEXT}"
    return complete_case.METHODS_TEXT if results else ""


def describe_statistics(validation: ValidationResult) -> str:
    sentences = [
        "We report discrimination (AUROC, AUPRC), overall accuracy (Brier score, log-loss), calibration (slope, "
        "intercept with the slope fixed at 1, observed/expected, ECE over ten equal bins, and the ICI from a lowess "
        "curve) and net benefit. 95% intervals are DeLong's for AUROC and its paired differences, Wilson's for "
        "proportions, Wald's for means and calibration coefficients, and otherwise from a bootstrap of patients. "
        "Statistics for which no interval covered close to 95% in simulation have none."
    ]
    if validation.splits[0].name == "cv" and validation.splits[0].fold_predictions:
        sentences.append(
            "Cross-validated intervals were widened to cover the saved model's performance, by a fraction of the "
            "jackknife variance over the fold models and of their optimism on their own training patients."
        )
    if validation.has_repeated_patients:
        sentences.append("Errors are cluster-robust, since some patients have several records.")
    sentences.append(
        "Confidence intervals were not adjusted for multiple comparisons. The software was gibleed "
        f"{__version__} on Python {platform.python_version()}, with seed {validation.seed}."
    )
    return " ".join(sentences)
