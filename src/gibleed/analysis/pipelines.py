"""The entry points: which analyses each kind of run has.

Each returns a result from `gibleed.analysis.results`, whose `to_metrics` gives metrics.json without a report.
"""

from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import count
from typing import Any, Literal

from gibleed.analysis.case_mix import compare_case_mix
from gibleed.analysis.characteristics import describe_characteristics, describe_whole_cohort
from gibleed.analysis.coefficients import collect_logistic_equations
from gibleed.analysis.cohort import (
    compute_patient_flow,
    compute_predictor_correlations,
    list_data_checks,
)
from gibleed.analysis.comparison import (
    compare_reduced_model,
    draw_conclusions,
    draw_dose_conclusions,
    find_constant_folds,
    is_miscalibrated,
)
from gibleed.analysis.complete_case import evaluate_complete_cases, start_complete_case_refit
from gibleed.analysis.doses import analyze_joint_task, analyze_products
from gibleed.analysis.inspection import collect_tuning, inspect_model
from gibleed.analysis.performance import (
    OutcomePerformance,
    analyze_performance,
    compute_outcome_curves,
    evaluate_cut_offs,
    evaluate_guidelines,
)
from gibleed.analysis.results import (
    AnalysisWarning,
    CohortDescription,
    ExternalAnalysis,
    FallbackModelWarning,
    ModelAnalysis,
    NotUpdatedWarning,
    RejectedRowsWarning,
    RuleOutDroppedWarning,
    RuleOutMissWarning,
    ScoresAnalysis,
    SmallSampleWarning,
    TrainingAnalysis,
    UnitChangeWarning,
    UpdateAnalysis,
    ValidationAnalysis,
)
from gibleed.analysis.robustness import (
    assess_stability,
    evaluate_fold_models,
    evaluate_rejected_rows,
    run_ablation,
    start_withheld_inputs,
)
from gibleed.analysis.sample_size import assess_sample_sizes, count_candidate_parameters
from gibleed.analysis.score_ranking import rank_scores, rank_scores_by_site
from gibleed.analysis.subgroups import (
    SiteResult,
    compare_subgroups,
    compute_subgroup_metrics,
    evaluate_by_site,
    start_site_cross_validation,
)
from gibleed.analysis.updating import UpdateFits, UpdateResult, evaluate_update
from gibleed.analysis.validation import ValidationResult, evaluate_splits
from gibleed.clinical.scores.definitions import list_scores
from gibleed.cohort.loading import LoadedCohort
from gibleed.evaluation.sample_size import DevelopmentSampleSize, ValidationSampleSize
from gibleed.evaluation.thresholds import RuleOutSearch
from gibleed.methods.base import RiskFit
from gibleed.model.model import Model
from gibleed.model_selection.baselines import explain_omitted_baselines, resolve_liver_scores
from gibleed.model_selection.cross_validation import TrainingResult
from gibleed.model_selection.external_cohort import ExternalCohort
from gibleed.model_selection.predictions import SplitPredictions
from gibleed.utils.parallel import ProgressCallback, ignore_progress, iterate_job_results

# The summary warns if a larger fraction of rows lacks a required input.
MAX_REJECTED_FRACTION = 0.1
_PROGRESS_STAGE = "Measuring"
# The steps that `_analyze_model` reports, and one each for the metrics before it and the other analyses after it.
_MODEL_STEP_COUNT = 6


def analyze_training(training_result: TrainingResult, progress: ProgressCallback = ignore_progress) -> TrainingAnalysis:
    """Analyse the development and validation of a model, with any refits that the study asks for."""
    loaded_cohort = training_result.loaded_cohort
    study = resolve_liver_scores(loaded_cohort.study, loaded_cohort.cohort)
    fit = training_result.chosen_fit
    finish_step = _start_progress(progress, _MODEL_STEP_COUNT)
    validation = evaluate_splits(study, training_result.splits)
    finish_step()

    # The workers refit while this process runs the other analyses.
    finish_sites = start_site_cross_validation(training_result, validation, progress)
    complete_case = evaluate_complete_cases(validation, fit.model)
    finish_complete_case = start_complete_case_refit(complete_case, training_result, validation, progress)
    development_cohort = validation.splits[0].cohort
    cohort = CohortDescription(
        flow=compute_patient_flow(loaded_cohort, validation.splits, len(training_result.split_indices.removed_indices)),
        sample_sizes=assess_sample_sizes(
            validation.outcomes,
            {split.name: split.cohort for split in validation.splits if split.name != "cv"},
            development_cohort,
            count_candidate_parameters(study, loaded_cohort.cohort),
        ),
        data_checks=list_data_checks(loaded_cohort),
        characteristics=describe_characteristics(study, validation.splits),
        overall=describe_whole_cohort(study, validation.splits),
    )
    ranked_inputs = sorted(fit.model.inputs, key=lambda model_input: -model_input.importance)
    correlations = compute_predictor_correlations(
        development_cohort, [model_input.name for model_input in ranked_inputs]
    )
    cut_offs = {split.name: evaluate_cut_offs(study, split.cohort) for split in validation.splits}
    logistic_equations = collect_logistic_equations(training_result)
    shared = _analyze_model(
        fit.model, validation, cohort, finish_step, rule_out_searches=fit.rule_outs, risk_fits=fit.risk_fits
    )
    analysis = TrainingAnalysis(
        **vars(replace(shared, sites=finish_sites(), complete_case=finish_complete_case())),
        correlations=correlations,
        cut_offs=cut_offs,
        joint_task=analyze_joint_task(validation),
        reduced_model=compare_reduced_model(training_result, validation),
        fold_models=evaluate_fold_models(training_result, validation),
        ablation=run_ablation(training_result, validation, progress),
        stability=assess_stability(training_result, validation, progress),
        tuning=collect_tuning(training_result),
        logistic_equations=logistic_equations,
    )
    finish_step()
    return analysis


def analyze_validation(
    model: Model,
    checksum: str,
    external_cohort: ExternalCohort,
    split: SplitPredictions,
    progress: ProgressCallback = ignore_progress,
) -> ValidationAnalysis:
    """Analyse the predictions in `split`, made by the saved `model` whose file has `checksum`."""
    shared = _analyze_external(model, external_cohort, split, {}, progress)
    validation = shared.validation
    warnings = (*shared.warnings, *_find_rule_out_misses(validation, shared.performance))
    return ValidationAnalysis(
        **vars(replace(shared, warnings=warnings)),
        checksum=checksum,
        is_miscalibrated=any(
            is_miscalibrated(validation.get_metrics(outcome, split)) for outcome in validation.outcomes
        ),
    )


def analyze_update(
    fits: UpdateFits,
    external_cohort: ExternalCohort,
    split: SplitPredictions,
    progress: ProgressCallback = ignore_progress,
) -> UpdateAnalysis:
    """Analyse an update, whose cross-validated predictions are in `split`."""
    model = fits.final_update.model
    # The update's own validation supersedes that of its parent.
    model = model.model_copy(update={"performance": model.performance | {"worse_than": {}}})
    shared = _analyze_external(model, external_cohort, split, fits.final_update.rule_outs, progress)
    update = evaluate_update(fits, shared.validation)
    warnings = (*_find_update_warnings(fits, update), *shared.warnings)
    return UpdateAnalysis(**vars(replace(shared, warnings=warnings)), update=update)


def analyze_scores(
    loaded_cohort: LoadedCohort, split: SplitPredictions, progress: ProgressCallback = ignore_progress
) -> ScoresAnalysis:
    """Analyse the clinical baselines in `split`, with no model."""
    finish_step = _start_progress(progress, 1)
    study = resolve_liver_scores(loaded_cohort.study, loaded_cohort.cohort)
    split = _put_reference_score_first(split)
    validation = evaluate_splits(study, [split])
    cohort = _describe_external_cohort(loaded_cohort, validation)
    analysis = ScoresAnalysis(
        validation=validation,
        cohort=cohort,
        omitted_baselines=explain_omitted_baselines(study, list(split.predictions)),
        warnings=tuple(_find_small_samples(cohort, split.name)),
        curves={outcome: compute_outcome_curves(validation, outcome, split) for outcome in validation.outcomes},
        rankings=rank_scores(validation),
        site_rankings=rank_scores_by_site(validation),
        cut_offs=evaluate_cut_offs(study, split.cohort),
        guidelines=evaluate_guidelines(study, split.cohort),
    )
    finish_step()
    return analysis


def _start_progress(progress: ProgressCallback, step_count: int) -> Callable[[], None]:
    """Report that no step is finished, and return a function that reports one more."""
    finished_counts = count()

    def finish_step() -> None:
        progress(_PROGRESS_STAGE, next(finished_counts), step_count)

    finish_step()
    return finish_step


def _analyze_model(
    model: Model,
    validation: ValidationResult,
    cohort: CohortDescription,
    finish_step: Callable[[], None],
    *,
    rule_out_searches: Mapping[str, RuleOutSearch],
    risk_fits: Mapping[str, RiskFit] | None = None,
    has_development_patients: bool = False,
) -> ModelAnalysis:
    """Run the analyses that every evaluation of a model has. `risk_fits` is given if this run fitted the model.

    The caller adds `sites` and `complete_case`, which may need refits.
    """
    withheld_results = start_withheld_inputs(validation, model)
    performance = analyze_performance(validation, rule_out_searches)
    finish_step()
    products = analyze_products(validation)
    subgroups = compute_subgroup_metrics(validation.splits, validation.outcomes)
    finish_step()
    # The rows that an equation cannot score are not in the cohort.
    rejected_rows = {} if model.is_equation else evaluate_rejected_rows(validation)
    finish_step()
    inspected_model = _drop_unevaluated_targets(model, validation) if risk_fits is None else model
    inspection = inspect_model(inspected_model, validation.study, validation.splits[0].cohort, risk_fits)
    withheld_inputs = list(withheld_results)
    finish_step()

    warnings = _find_small_samples(cohort, validation.primary_split.name)
    fallback_notes = {name: outcome.note for name, outcome in model.outcomes.items() if outcome.note}
    if risk_fits is not None and fallback_notes:
        warnings.append(FallbackModelWarning(fallback_notes))
    rejected_flags = validation.primary_split.columns.get("would_be_refused")
    if rejected_flags is not None and (fraction := float((rejected_flags == "yes").mean())) > MAX_REJECTED_FRACTION:
        warnings.append(RejectedRowsWarning(fraction))
    return ModelAnalysis(
        validation=validation,
        cohort=cohort,
        omitted_baselines=explain_omitted_baselines(validation.study, list(validation.primary_split.predictions)),
        warnings=tuple(warnings),
        model=model,
        conclusions=draw_conclusions(validation, has_development_patients=has_development_patients),
        dose_conclusions=draw_dose_conclusions(validation, has_development_patients=has_development_patients),
        performance=performance,
        constant_folds={
            outcome: folds
            for outcome in validation.outcomes
            for split in validation.splits
            if (folds := find_constant_folds(split, outcome))
        },
        products=products,
        sites=None,
        subgroups=subgroups,
        subgroup_differences=compare_subgroups(subgroups, validation),
        complete_case=None,
        withheld_inputs=withheld_inputs,
        rejected_rows=rejected_rows,
        inspection=inspection,
    )


def _analyze_external(
    model: Model,
    external_cohort: ExternalCohort,
    split: SplitPredictions,
    rule_out_searches: Mapping[str, RuleOutSearch],
    progress: ProgressCallback,
) -> ExternalAnalysis:
    loaded_cohort = external_cohort.loaded_cohort
    study = resolve_liver_scores(loaded_cohort.study, loaded_cohort.cohort)
    finish_step = _start_progress(progress, _MODEL_STEP_COUNT)
    validation = evaluate_splits(study, [split])
    finish_step()
    # The workers start on these while this process runs the other analyses.
    jobs: dict[str, Callable[[], Any]] = {
        "cut_offs": partial(evaluate_cut_offs, study, split.cohort),
        "guidelines": partial(evaluate_guidelines, study, split.cohort),
    }
    if model.has_development_data:
        jobs["case_mix"] = partial(compare_case_mix, model, split.cohort)
    job_results = iterate_job_results(list(jobs.values()))
    sites = None
    # In the cross-validation of an update, every fold has been fitted to every site.
    if split.name != "cv" and validation.site_count > 1:
        sites = SiteResult(evaluate_by_site(split.cohort, split.columns, validation.outcomes))
    complete_case = evaluate_complete_cases(validation, model)
    shared = _analyze_model(
        model,
        validation,
        _describe_external_cohort(loaded_cohort, validation),
        finish_step,
        rule_out_searches=rule_out_searches,
        has_development_patients=external_cohort.overlap == "certain",
    )
    results = dict(zip(jobs, job_results, strict=True))
    analysis = ExternalAnalysis(
        **vars(replace(shared, sites=sites, complete_case=complete_case)),
        overlap=external_cohort.overlap,
        study_differences=tuple(
            diagnostic
            for diagnostic in loaded_cohort.diagnostics
            if diagnostic.topic == "study" and diagnostic.severity == "warning"
        ),
        case_mix=results.get("case_mix"),
        cut_offs=results["cut_offs"],
        guidelines=results["guidelines"],
    )
    finish_step()
    return analysis


def _describe_external_cohort(loaded_cohort: LoadedCohort, validation: ValidationResult) -> CohortDescription:
    split = validation.primary_split
    return CohortDescription(
        flow=compute_patient_flow(loaded_cohort, [split]),
        sample_sizes=assess_sample_sizes(validation.outcomes, {split.name: split.cohort}),
        data_checks=list_data_checks(loaded_cohort),
        characteristics=describe_characteristics(loaded_cohort.study, [split]),
        overall=describe_whole_cohort(loaded_cohort.study, [split]),
    )


def _drop_unevaluated_targets(model: Model, validation: ValidationResult) -> Model:
    """Return `model` with only the targets that the study records, and the outcomes that those depend on."""
    products = {name: model.products[name] for name in validation.products}
    trigger_outcomes = [product.when for product in products.values() if product.when]
    required_outcomes = {
        component for name in (*validation.outcomes, *trigger_outcomes) for component in model.expand_outcome(name)
    }
    outcomes = {name: outcome for name, outcome in model.outcomes.items() if name in required_outcomes}
    return model.model_copy(update={"outcomes": outcomes, "products": products})


def _put_reference_score_first(split: SplitPredictions) -> SplitPredictions:
    """Choose the baseline that the others are compared with, and list it first.

    That is the reference score for the site of bleeding, if it could be calibrated for every outcome.
    """
    reference_keys = {score.key for score in list_scores() if score.reference}
    methods = sorted(
        split.predictions, key=lambda method: (-len(split.predictions[method]), method not in reference_keys)
    )
    return replace(split, predictions={method: split.predictions[method] for method in methods}, method=methods[0])


def _find_small_samples(cohort: CohortDescription, split_name: str) -> list[AnalysisWarning]:
    sizes = cohort.sample_sizes.items()
    assessments: dict[
        Literal["development", "validation"], Mapping[str, DevelopmentSampleSize | ValidationSampleSize]
    ] = {
        "development": {outcome: size.development for outcome, size in sizes if size.development},
        "validation": {
            outcome: size.validation[split_name] for outcome, size in sizes if split_name in size.validation
        },
    }
    warnings: list[AnalysisWarning] = []
    for purpose, assessed in assessments.items():
        if insufficient := {outcome: size for outcome, size in assessed.items() if not size.enough}:
            warnings.append(SmallSampleWarning(purpose, insufficient, len(assessed)))
    return warnings


def _find_rule_out_misses(
    validation: ValidationResult, performance: Mapping[str, OutcomePerformance]
) -> list[AnalysisWarning]:
    warnings: list[AnalysisWarning] = []
    for outcome, result in performance.items():
        if result.rule_out is None:
            continue
        metrics = result.rule_out.splits[validation.primary_split.name].low_risk
        tolerance = validation.study.outcomes[outcome].tolerance
        if metrics.missed > tolerance * metrics.events:
            warnings.append(RuleOutMissWarning(outcome, metrics, tolerance))
    return warnings


def _find_update_warnings(fits: UpdateFits, update: UpdateResult) -> list[AnalysisWarning]:
    warnings: list[AnalysisWarning] = []
    for outcome, parent_outcome in fits.parent.outcomes.items():
        if parent_outcome.rule_out is not None and fits.final_update.model.outcomes[outcome].rule_out is None:
            search = fits.final_update.rule_outs.get(outcome)
            warnings.append(RuleOutDroppedWarning(outcome, search.reason if search else None))
    if update.unchanged_targets:
        warnings.append(NotUpdatedWarning(update.unchanged_targets))
    if fits.unit_changes:
        warnings.append(UnitChangeWarning({product: change.name for product, change in fits.unit_changes.items()}))
    return warnings
