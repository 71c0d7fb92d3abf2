"""The Methods section. The supplement has the technical detail, from `gibleed.report.sections.methods_text`."""

import re

from gibleed import __version__
from gibleed.analysis.comparison import MIN_AUROC_GAIN
from gibleed.analysis.method_labels import get_method_definition, get_method_name
from gibleed.analysis.results import ModelAnalysis, ScoresAnalysis, TrainingAnalysis, UpdateAnalysis, ValidationAnalysis
from gibleed.analysis.subgroups import MIN_SITE_EVENTS
from gibleed.disclosure import MIN_GROUP_PATIENTS
from gibleed.model_selection.baselines import CONSTANT_DOSE_METHOD, is_clinical_baseline
from gibleed.report.document import Section
from gibleed.report.labels import get_target_phrase, lowercase_first
from gibleed.report.manuscript.conclusions import describe_fallback
from gibleed.report.manuscript.draft import Draft, get_comparator_phrase, get_variable_term
from gibleed.report.manuscript.numbers import is_estimable
from gibleed.report.sections import score_ranking, subgroup_differences
from gibleed.report.sections.common import format_full_list
from gibleed.report.sections.methods_text import (
    PREDICTION_TIMES,
    describe_complete_case_methods,
    describe_holdout_rule,
    list_fitted_comparators,
    list_model_sentences,
)
from gibleed.report.word_document import format_author_note
from gibleed.utils.text import format_count

# Each group is a key of references.toml, and matches the name of its algorithm in the description of a method.
_BOOSTING_PATTERN = re.compile(r"gradient-boosted [a-z ]*?trees")
_MAX_LISTED_OMISSIONS = 3


def build_methods(draft: Draft) -> Section:
    """Build the section, whose subsections follow the order of TRIPOD+AI."""
    builders = {
        "Study design and participants": _describe_design,
        "Outcomes": _describe_outcomes,
        "Predictors": _describe_predictors,
        "Sample size": _describe_sample_size,
        "Missing data": _describe_missing_data,
        "Prediction model": _describe_model,
        "Model updating": _describe_updating,
        "Validation": _describe_validation,
        "Scores" if isinstance(draft.analysis, ScoresAnalysis) else "Comparators": _describe_comparators,
    }
    sections = [draft.build_section(title, describe(draft)) for title, describe in builders.items()]
    sections.append(draft.build_section("Statistical analysis", _describe_measures(draft), _describe_analyses(draft)))
    return Section("Methods", [section for section in sections if section.blocks])


def _describe_design(draft: Draft) -> list[str]:
    steps = draft.metrics["flow"]["steps"]
    criteria = [lowercase_first(step["label"]) for step in steps if step["kind"] == "excluded"]
    request = (
        "give the study design, the source of the data, the setting and centres, the dates of recruitment and "
        "follow-up, how patients were identified, and the treatments given."
    )
    if draft.validation.study.data.simulated:
        request = "describe how the patients were simulated."
    return [
        f"We studied {draft.population}.",
        format_author_note(request),
        f"Records were excluded for these reasons: {'; '.join(criteria)}." if criteria else "",
        "The same checks of units, coding and plausible ranges were applied to all records.",
        f"This report follows the TRIPOD+AI statement {draft.cite('tripod')}; the checklist is in the supplement.",
    ]


def _describe_outcomes(draft: Draft) -> list[str]:
    specs = draft.validation.study.outcomes
    has_one_horizon = len({specs[outcome].within for outcome in draft.outcomes}) == 1
    phrases: list[str] = []
    for outcome in draft.outcomes:
        components = [*map(get_target_phrase, specs[outcome].any_of)]
        definition = f" (a composite of {format_full_list(components)})" if components else ""
        phrase = get_target_phrase(outcome) if phrases and has_one_horizon else draft.get_outcome_phrase(outcome)
        phrases.append(phrase + definition)
    sentences = [f"The primary outcome was {phrase}." for phrase in phrases[:1]]
    if phrases and (planned := draft.validation.study.primary_outcome) and planned != draft.outcome:
        sentences.append(f"It replaced the planned one, {get_target_phrase(planned)}, which could not be evaluated.")
    if secondary := phrases[1:]:
        subject = "Secondary outcomes were" if len(secondary) > 1 else "The secondary outcome was"
        horizon = ", over the same period" if has_one_horizon else ""
        sentences.append(f"{subject} {format_full_list(secondary)}{horizon}.")
    if products := draft.validation.products:
        names = format_full_list([*map(get_target_phrase, products)])
        sentences.append(f"For {names}, we predicted the probability of receiving any, and the amount if so.")
    request = "define each outcome, and say how and by whom it was assessed, and whether blind to the predictors."
    return [*sentences, format_author_note(request)]


def _describe_predictors(draft: Draft) -> list[str]:
    analysis = draft.analysis
    request = "say how and by whom each was measured, and whether blind to the outcome."
    time = PREDICTION_TIMES[draft.validation.study.data.moment]
    if not isinstance(analysis, ModelAnalysis):
        return [f"Scores were calculated from the items available {time}.", format_author_note(request)]
    names = format_full_list([get_variable_term(model_input.name) for model_input in analysis.model.inputs])
    role = "The model uses"
    if isinstance(analysis, TrainingAnalysis):
        role = "Candidate predictors were"
        request = f"say why these were chosen; {request.removeprefix('say ')}"
    return [f"Predictions were made {time}.", f"{role} {names}.", format_author_note(request)]


def _describe_sample_size(draft: Draft) -> list[str]:
    sizes = draft.metrics["sample_size"].get(draft.outcome, {})
    sentences = ["All eligible records in the data set were considered."]
    if (size := sizes.get("development")) and size["patients_needed"] is not None:
        sentences.append(
            f"For {format_count(size['parameters'], 'predictor parameter')} and an assumed AUROC of "
            f"{size['c_statistic']:.2f}, the criteria of Riley and colleagues {draft.cite('development_size')} require "
            f"{size['patients_needed']:,} patients with {format_count(size['events_needed'], 'event')} of the primary "
            f"outcome. The development cohort had {size['patients']:,} patients with "
            f"{format_count(size['events'], 'event')}, and {'met' if size['enough'] else 'did not meet'} these "
            "criteria, which were derived for regression models."
        )
    elif size:
        sentences.append("The sample size required for development could not be calculated from these data.")
    clauses = [
        f"the {draft.get_cohort_name(split)} {'met' if entry['enough'] else 'did not meet'} this minimum"
        for split, entry in sizes.items()
        if split != "development"
    ]
    if clauses:
        sentences.append(
            f"Validation requires at least 100 patients with the outcome and 100 without "
            f"{draft.cite('validation_size')}; {format_full_list(clauses)}."
        )
    return [*sentences, format_author_note("say how the size of the study was arrived at.")]


def _describe_missing_data(draft: Draft) -> list[str]:
    analysis = draft.analysis
    sentences = ["A record with a missing outcome was excluded from the analysis of that outcome only."]
    if not isinstance(analysis, ModelAnalysis):
        return [*sentences, "Nothing was imputed: a score was evaluated only where the recorded items determined it."]
    if analysis.model.is_equation:
        return [*sentences, "Nothing was imputed: records that lacked any predictor of the equation were excluded."]
    source = "was fitted within each training set" if isinstance(analysis, TrainingAnalysis) else "is part of the model"
    sentences.append(
        f"Missing predictor values were replaced by single imputation, which {source} and does not use the patient's "
        "outcome."
    )
    if required := [get_variable_term(item.name) for item in analysis.model.inputs if item.required]:
        sentences.append(f"In use, the model gives a prediction only if it has {format_full_list(required)}.")
    return [*sentences, describe_complete_case_methods(analysis)]


def _describe_model(draft: Draft) -> list[str]:
    analysis = draft.analysis
    if not isinstance(analysis, ModelAnalysis):
        return []
    model = analysis.model
    if isinstance(analysis, TrainingAnalysis):
        sentences = [
            f"The model was developed using {get_method_definition(model.method)}.",
            format_author_note("say why this type of model was chosen."),
            *list_model_sentences(analysis),
            "The supplementary methods describe the remaining steps and the hyperparameters.",
            describe_fallback(draft),
        ]
        sentences = [_cite_boosting(draft, sentence) for sentence in sentences]
    else:
        original = analysis.update.parent if isinstance(analysis, UpdateAnalysis) else model
        citation = draft.cite_text(original.citation) if original.citation else format_author_note("cite its source.")
        description = "a published logistic regression equation"
        if not original.is_equation:
            origin = " on simulated patients" if original.population.simulated else ""
            description = f"an existing model, developed{origin} using {get_method_definition(original.method)}"
        sentences = [f"We evaluated {description} {citation}."]
        if any(step.action == "updated" for step in original.lineage):
            sentences.append("It had already been updated with other data.")
        if not isinstance(analysis, UpdateAnalysis):
            sentences.append("Predictions were calculated from it without refitting or recalibration.")
        if not draft.may_overlap:
            sentences.append(format_author_note("confirm that none of these patients was used to develop it."))
    if draft.outcome:
        basis = model.outcomes[draft.outcome].threshold_basis.replace("in the study file", "by the investigators")
        is_configured = draft.validation.study.outcomes[draft.outcome].threshold is not None
        if isinstance(analysis, ValidationAnalysis) and model.has_development_data and not is_configured:
            basis = "that of the original model"
        sentences.append(f"The decision threshold for the primary outcome was {basis}.")
    return sentences


def _cite_boosting(draft: Draft, text: str) -> str:
    return _BOOSTING_PATTERN.sub(lambda match: f"{match[0]} {draft.cite('boosting')}", text)


def _describe_updating(draft: Draft) -> list[str]:
    if not isinstance(draft.analysis, UpdateAnalysis):
        return []
    return [
        "We compared the unchanged model with three updates of increasing flexibility: a new intercept, a new "
        "intercept and calibration slope, and a refit of the predictors' effects. Each was shrunk toward the original "
        "model. The simplest candidate whose out-of-fold log-loss was close to the lowest was selected; the supplement "
        "gives the rule."
    ]


def _describe_validation(draft: Draft) -> list[str]:
    analysis = draft.analysis
    if not isinstance(analysis, TrainingAnalysis | UpdateAnalysis):
        return []
    steps = "imputation, tuning, calibration and the choice of threshold" if draft.outcome else "imputation and tuning"
    if isinstance(analysis, UpdateAnalysis):
        steps = "the selection of the update"
    sentences = [
        f"Internal validation used stratified {draft.metrics['cohort']['folds']}-fold cross-validation. Every step of "
        f"the fit, including {steps}, was repeated within each training set, and the out-of-fold predictions were "
        "pooled."
    ]
    splits = draft.metrics["flow"]["splits"]
    if "internal" in splits:
        sentences.append(
            f"A stratified random sample of {splits['internal']['rows']:,} {draft.noun} was set aside as an internal "
            "validation set."
        )
    if "holdout" in splits:
        sentences.append(
            f"The {splits['holdout']['rows']:,} {draft.noun} {describe_holdout_rule(draft.validation.study)} were held "
            f"out from development, and formed the {draft.get_cohort_name('holdout')}."
        )
        sentences.append(format_author_note("say how this cohort differs in setting, eligibility and definitions."))
    has_repeats = draft.validation.has_repeated_patients or draft.metrics["flow"]["also_in_holdout"]
    if has_repeats and not draft.may_overlap:
        sentences.append("No patient contributed to both the fitting and the evaluation of a model.")
    if analysis.sites and analysis.sites.design:
        sentences.append(
            "In internal-external cross-validation, each site was predicted by a model that was fitted without it."
        )
    return sentences


def _describe_comparators(draft: Draft) -> list[str]:
    validation = draft.validation
    is_scores = isinstance(draft.analysis, ScoresAnalysis)
    methods = [validation.method, *validation.comparators] if is_scores else validation.comparators
    sentences = []
    if baselines := [draft.cite_comparator(method) for method in methods if is_clinical_baseline(method)]:
        opening = "We evaluated" if is_scores else "The model was compared with"
        sentences += [
            f"{opening} {format_full_list(baselines)}.",
            score_ranking.METHODS_TEXT
            if is_scores
            else f"Each comparison used the {draft.noun} with a recorded value of the comparator; none was imputed.",
            "For net benefit and the Brier score, values were converted to risks by logistic regression fitted to "
            "patients other than those evaluated.",
        ]
    if is_scores:
        sentences.append("Scores give points rather than risks, so they have no calibration to assess.")
    fitted_methods = list_fitted_comparators(validation)
    if fitted_methods:
        names = format_full_list([*map(get_comparator_phrase, fitted_methods)])
        sentences.append(f"For comparison, we fitted {names} to the same data, with the same splits.")
    external_risks = validation.primary_split.cohort.external_risks
    if external_methods := [method for method in methods if method in external_risks]:
        sentences += [
            f"A further comparator, “{get_method_name(method)}”, was {external_risks[method].description}; it was not "
            "recalibrated."
            for method in external_methods
        ]
        sentences.append(format_author_note("add the source of each such model to the references."))
    if omitted := [*map(get_comparator_phrase, draft.analysis.omitted_baselines)]:
        names = format_full_list(omitted)
        if len(omitted) > _MAX_LISTED_OMISSIONS:
            names = "the comparators that the supplementary methods list"
        sentences.append(f"The data did not allow {names} to be evaluated.")
    if CONSTANT_DOSE_METHOD in methods:
        sentences.append("Predicted amounts were compared with a constant prediction for every patient.")
    return sentences


def _describe_measures(draft: Draft) -> list[str]:
    sentences = []
    if draft.outcome:
        sentences.append(
            "Discrimination was measured by the area under the receiver operating characteristic curve (AUROC), with "
            f"DeLong's method for confidence intervals (CIs) and paired differences {draft.cite('auroc')}."
        )
        if isinstance(draft.analysis, ModelAnalysis):
            sentences.append(
                "Calibration was assessed by a smoothed curve, the calibration slope and intercept, the ratio of "
                f"observed to expected events (O:E) {draft.cite('calibration')} and the integrated calibration index "
                f"{draft.cite('ici')}, and overall accuracy by the Brier score."
            )
        sentences.append(f"Clinical utility was assessed by decision curve analysis {draft.cite('net_benefit')}.")
    if isinstance(draft.analysis, ModelAnalysis) and draft.outcome and draft.validation.comparators:
        sentences.append(
            f"The model was considered meaningfully better than a comparator if its AUROC was higher by at least "
            f"{MIN_AUROC_GAIN}, with a 95% CI that excluded zero, and neither its Brier score nor its net benefit was "
            "shown to be worse. "
            "It was considered worse if any of these measures was shown to be worse and none better."
        )
    if draft.validation.products:
        sentences.append("Amounts were evaluated by mean absolute error and the coverage of 95% prediction intervals.")
    if draft.validation.splits[0].name == "cv" and draft.validation.splits[0].fold_predictions:
        sentences.append("CIs from cross-validation were widened to allow for variation between the fitted models.")
    if draft.validation.has_repeated_patients:
        sentences.append("CIs allow for clustering of records within patients.")
    return sentences


def _describe_analyses(draft: Draft) -> list[str]:
    sentences = []
    if variables := draft.metrics.get("subgroups", {}).get(draft.outcome, {}).get(draft.split):
        names = format_full_list([*map(get_variable_term, variables)])
        sentences += [f"To assess fairness, performance was estimated by {names}.", subgroup_differences.METHODS_TEXT]
    site_results = draft.metrics.get("sites", {}).get("outcomes", {}).get(draft.outcome)
    if site_results and isinstance(draft.analysis, ScoresAnalysis):
        sentences.append("The ranking was repeated within each site.")
    elif site_results and not is_estimable(site_results["pooled"]["auroc"], "summary"):
        sentences.append("Performance was estimated at each site that had enough events.")
    elif site_results:
        sentences.append(
            f"Performance at sites with at least {MIN_SITE_EVENTS} events was pooled by random-effects meta-analysis "
            f"{draft.cite('meta_analysis')}."
        )
    if "predictors" in draft.exhibits or f"contributions {draft.outcome}" in draft.supplement_labels:
        sentences.append(f"Predictions were explained by Shapley additive explanations (SHAP) {draft.cite('shap')}.")
    return [
        *sentences,
        f"To protect privacy, groups of fewer than {MIN_GROUP_PATIENTS} patients are not described.",
        f"Analyses used gibleed {__version__}; the supplement gives further details.",
    ]
