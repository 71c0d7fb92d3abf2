"""`fit_model`: fitting every outcome and product of a study by one method, from the training cohort alone."""

from dataclasses import dataclass, replace

import numpy as np

from gibleed.disclosure import MIN_GROUP_PATIENTS, compute_year_range
from gibleed.evaluation.thresholds import RuleOutSearch, find_rule_out_threshold
from gibleed.methods.base import Method, RiskFit
from gibleed.methods.fallbacks import fit_dose_with_fallback, fit_risk_with_fallback
from gibleed.methods.feature_selection import annotate_inputs, build_reduced_study
from gibleed.methods.registry import check_methods, load_method
from gibleed.methods.thresholds import CONFIGURED_THRESHOLD_BASIS, choose_threshold
from gibleed.methods.training_data import TrainingData
from gibleed.model.model import Model, OutcomeModel, Population, ProductModel
from gibleed.study.schema import REDUCED_MODEL_SUFFIX, ProductName
from gibleed.utils.parallel import limit_to_one_thread

# A product that at least this fraction of the patients with its `when` outcome received is described as universal.
_MIN_UNIVERSAL_FRACTION = 0.9


@dataclass(frozen=True)
class ModelFit:
    """A fitted model and, by outcome, the details of fitting that the model file does not store."""

    model: Model
    risk_fits: dict[str, RiskFit]
    rule_outs: dict[str, RuleOutSearch]


def fit_model(training_data: TrainingData, method_name: str) -> ModelFit:
    """Fit a study by a registered method, or by its reduced model if `method_name` ends in REDUCED_MODEL_SUFFIX."""
    # Check all the study's methods, so that a missing library is reported before time is spent on the others.
    check_methods(training_data.study.model)
    method = load_method(method_name.removesuffix(REDUCED_MODEL_SUFFIX))
    # One thread fixes the order of summation, so that the result does not depend on the number of cores.
    with limit_to_one_thread():
        if method_name.endswith(REDUCED_MODEL_SUFFIX):
            reduced_study = build_reduced_study(training_data, _bind_method(method, training_data))
            training_data = replace(training_data, study=reduced_study)
        return _fit_targets(training_data, _bind_method(method, training_data), method_name)


def _bind_method(method: Method, training_data: TrainingData) -> Method:
    return method.bind_training_data(training_data) if method.bind_training_data else method


def _fit_targets(training_data: TrainingData, method: Method, method_name: str) -> ModelFit:
    study = training_data.study
    outcomes = {}
    risk_fits = {}
    rule_outs = {}
    for name in study.outcomes:
        outcomes[name], risk_fits[name], rule_out = _fit_outcome(training_data, method, name)
        if rule_out is not None:
            rule_outs[name] = rule_out
    products = {str(name): _fit_product(training_data, method, name) for name in study.doses}
    risk_models = [outcome.risk_model for outcome in outcomes.values()]
    if not risk_models:
        risk_models = [product.any_dose_model for product in products.values() if product.any_dose_model]
    configured_required = {name: spec.required for name, spec in study.predictors.items() if spec.required is not None}
    model = Model(
        method=method_name,
        constrained=method.is_constrained and training_data.use_constraints,
        population=_describe_population(training_data),
        inputs=annotate_inputs(training_data.inputs, risk_models, training_data.input_values, configured_required),
        outcomes=outcomes,
        products=products,
        instability=study.instability,
    )
    return ModelFit(model, risk_fits, rule_outs)


def _fit_outcome(
    training_data: TrainingData, method: Method, name: str
) -> tuple[OutcomeModel, RiskFit, RuleOutSearch | None]:
    spec = training_data.study.outcomes[name]
    target_data = training_data.build_outcome_target(name)
    observed = target_data.observed
    risk_fit, note = fit_risk_with_fallback(method, target_data)
    if spec.threshold is None:
        threshold, threshold_basis = choose_threshold(observed, risk_fit.out_of_fold_risks)
    else:
        threshold = spec.threshold
        threshold_basis = CONFIGURED_THRESHOLD_BASIS
    rule_out = None
    if spec.any_of:
        rule_out = find_rule_out_threshold(
            observed, risk_fit.out_of_fold_risks, tolerance=spec.tolerance, patient_ids=target_data.patient_ids
        )
    outcome = OutcomeModel(
        risk_model=risk_fit.risk_model,
        within=spec.within,
        any_of=tuple(spec.any_of),
        directions=get_guaranteed_constraints(training_data, name),
        threshold=threshold,
        threshold_basis=threshold_basis,
        rule_out=None if rule_out is None else rule_out.threshold,
        patient_count=len(observed),
        event_count=int(observed.sum()),
        note=note,
    )
    return outcome, risk_fit, rule_out


def get_guaranteed_constraints(training_data: TrainingData, outcome: str) -> dict[str, int]:
    """Return the constraints that hold for the reported risk.

    A composite's risk is never reported below that of a component, so only constraints that all of them share hold.
    """
    components = training_data.study.outcomes[outcome].any_of
    component_constraints = [get_guaranteed_constraints(training_data, component) for component in components]
    return {
        name: sign
        for name, sign in training_data.get_constraints(outcome).items()
        if all(constraints.get(name) == sign for constraints in component_constraints)
    }


def _fit_product(training_data: TrainingData, method: Method, name: ProductName) -> ProductModel:
    spec = training_data.study.doses[name]
    any_dose_target = training_data.build_any_dose_target(name)
    dose_target = training_data.build_dose_target(name)
    any_dose_model = None
    dose_model = None
    note = f"Not predicted: fewer than {MIN_GROUP_PATIENTS} development patients had it with the amount recorded."
    if len(dose_target.row_indices):
        any_dose_fit, any_dose_note = fit_risk_with_fallback(method, any_dose_target)
        any_dose_model = any_dose_fit.risk_model
        dose_model, dose_note = fit_dose_with_fallback(method, dose_target)
        if any_dose_note and spec.when:
            any_dose_note = format_conditional_note(any_dose_note, spec.when, any_dose_target.observed.mean())
        note = " ".join(filter(None, [any_dose_note, dose_note]))
    return ProductModel(
        unit=spec.converted_unit,
        ml_per_unit=spec.ml_per_unit,
        when=spec.when,
        any_dose_model=any_dose_model,
        dose_model=dose_model,
        directions=training_data.get_constraints(name),
        patient_count=len(any_dose_target.row_indices),
        recipient_count=int((training_data.cohort.doses[name] > 0).sum()),
        note=note or None,
    )


def format_conditional_note(note: str, when: str, recipient_fraction: float) -> str:
    """Reword a fallback note for a product that is modelled only among patients with the outcome `when`."""
    outcome_label = when.replace("_", " ")
    if recipient_fraction >= _MIN_UNIVERSAL_FRACTION:
        return f"Nearly every development patient with {outcome_label} had it, so its probability follows that risk."
    return f"Among patients with {outcome_label}, {note[0].lower()}{note[1:]}"


def _describe_population(training_data: TrainingData) -> Population:
    data_settings = training_data.study.data
    cohort = training_data.cohort
    return Population(
        bleed=data_settings.bleed,
        prediction_time=data_settings.moment,
        simulated=data_settings.simulated,
        patient_count=cohort.row_count,
        site_count=len(np.unique(cohort.group_labels.get("site", [""]))),
        years=None if cohort.dates is None else compute_year_range(cohort.dates, cohort.patient_ids),
    )
