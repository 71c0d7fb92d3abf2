"""`fit_pooled_model`: an ordinary model of every outcome and product, from sites' summaries."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from typing import Any

import numpy as np
from scipy.special import logit

from gibleed import __version__
from gibleed.cohort.input_schema import merge_site_schemas
from gibleed.disclosure import MIN_GROUP_PATIENTS
from gibleed.evaluation.sample_size import assess_development_size
from gibleed.methods.core.dose import MIN_CONFORMAL_SCORES, build_interval_table, coarsen_dose_levels
from gibleed.methods.fallbacks import MIN_DOSE_RECIPIENTS, MIN_PATIENTS_PER_CLASS, NO_INTERVAL_NOTE
from gibleed.methods.feature_selection import annotate_inputs
from gibleed.methods.fitting import format_conditional_note, get_guaranteed_constraints
from gibleed.methods.thresholds import CONFIGURED_THRESHOLD_BASIS, ROUND_THRESHOLDS
from gibleed.model.doses import INTERVAL_COVERAGE, OrdinalDose, round_to_units
from gibleed.model.functions.additive import AdditiveFunction
from gibleed.model.inputs import ModelInput
from gibleed.model.model import (
    HISTOGRAMS_KEY,
    PRIMARY_OUTCOME_KEY,
    LineageStep,
    Model,
    OutcomeModel,
    Population,
    ProductModel,
)
from gibleed.model.predictors import LinearCalibration, RawPredictor, RiskModel
from gibleed.pooling.compatibility import (
    compute_dose_factor,
    merge_studies,
    select_primary_outcome,
    select_reference_product,
)
from gibleed.pooling.likelihood import SiteLikelihood, solve_cutpoints
from gibleed.pooling.nonadditivity import add_nonadditivity
from gibleed.pooling.regression import PooledData
from gibleed.pooling.summary import (
    BinarySummary,
    Count,
    DoseGroup,
    NonadditivityScore,
    SiteSummary,
    TargetSummary,
    parse_count,
)
from gibleed.pooling.summary_file import compute_data_digest
from gibleed.pooling.synthesis import synthesize_rows
from gibleed.study.schema import ProductName
from gibleed.utils.parallel import ProgressCallback, ignore_progress, limit_to_one_thread
from gibleed.utils.typing import FloatArray

POOLED_METHOD = "pooled"
SITE_ACTION = "summarized"
POOLED_ACTION = "pooled"
DATA_DIGEST_KEY = "data_digest"
_CONSTANT_PREDICTOR = RawPredictor(function=AdditiveFunction(intercept=0))


@dataclass(frozen=True)
class _BinaryFit:
    risk_model: RiskModel
    row_count: int
    event_count: int
    note: str | None


def fit_pooled_model(summaries: Sequence[SiteSummary], progress: ProgressCallback = ignore_progress) -> Model:
    """Fit a model to `summaries`, which must have passed `check_summaries`. It records no performance."""
    # A fixed order and one thread make the model independent of the order of the files and of the number of cores.
    summaries = sorted(summaries, key=compute_data_digest)
    study = merge_studies(summaries)
    with limit_to_one_thread():
        site_rows = []
        for index, summary in enumerate(summaries):
            progress("Reading the summaries", index, len(summaries))
            site_rows.append(synthesize_rows(summary))
        progress("Reading the summaries", len(summaries), len(summaries))
        data = PooledData(study, site_rows)
        target_count = len(study.outcomes) + len(study.doses)
        outcomes: dict[str, OutcomeModel] = {}
        products: dict[str, ProductModel] = {}
        for name in study.outcomes:
            progress("Fitting", len(outcomes), target_count)
            outcomes[name] = _fit_outcome(data, name)
        for name in study.doses:
            progress("Fitting", len(outcomes) + len(products), target_count)
            products[name] = _fit_product(data, name)
        progress("Fitting", target_count, target_count)
        risk_models = [outcome.risk_model for outcome in outcomes.values()]
        risk_models = risk_models or [product.any_dose_model for product in products.values() if product.any_dose_model]
        required = {name: spec.required for name, spec in study.predictors.items() if spec.required is not None}
        inputs = annotate_inputs(data.inputs, risk_models, data.training_data.input_values, required)
    years = [year for summary in summaries for year in summary.years or ()]
    population = Population(
        bleed=study.data.bleed,
        prediction_time=study.data.moment,
        simulated=study.data.simulated,
        patient_count=sum(summary.row_count for summary in summaries),
        site_count=len(summaries),
        years=(min(years), max(years)) if all(summary.years for summary in summaries) else None,
    )
    return Model(
        method=POOLED_METHOD,
        constrained=True,
        population=population,
        inputs=inputs,
        outcomes=outcomes,
        products=products,
        instability=study.instability,
        input_schema=merge_site_schemas([summary.input_schema for summary in summaries]),
        performance={"sample_size": _assess_sample_sizes(inputs, outcomes)},
        lineage=_build_lineage(summaries),
    )


def estimate_count(count: Count) -> float:
    """Return `count`, the middle of its range, or 0 if it is withheld."""
    return float(np.nan_to_num(np.mean(parse_count(count))))


def _build_likelihoods(data: PooledData, targets: Mapping[int, TargetSummary]) -> dict[int, SiteLikelihood]:
    return {
        site: SiteLikelihood(data.site_rows[site], target) for site, target in targets.items() if target.denominator
    }


def _fit_cutpoints(
    data: PooledData, predictor: RawPredictor, likelihoods: Mapping[int, SiteLikelihood], fractions_above: FloatArray
) -> FloatArray:
    """Find the cutpoints that give the sites' rows, taken together, these expected `fractions_above`."""
    scores = np.concatenate([predictor(data.encode_rows(likelihood.rows)) for likelihood in likelihoods.values()])
    weights = np.concatenate([likelihood.weights for likelihood in likelihoods.values()])
    return solve_cutpoints(scores, weights, fractions_above * weights.sum())


def _fit_binary_target(
    data: PooledData, name: str, targets: Mapping[int, BinarySummary], scores: Sequence[NonadditivityScore] = ()
) -> _BinaryFit:
    likelihoods = _build_likelihoods(data, targets)
    row_count = sum(estimate_count(targets[site].row_count) for site in likelihoods)
    event_count = sum(estimate_count(targets[site].event_count) for site in likelihoods)
    counts = (round(row_count), round(event_count))
    if min(event_count, row_count - event_count) < max(MIN_PATIENTS_PER_CLASS, MIN_GROUP_PATIENTS):
        calibration = LinearCalibration(intercept=float(logit((event_count + 0.5) / (row_count + 1))))
        note = "The chance is the same for everyone: too few patients had it, or too few did not."
        return _BinaryFit(RiskModel(raw_predictor=_CONSTANT_PREDICTOR, calibration=calibration), *counts, note)
    predictor = data.fit_predictor(name, likelihoods)
    predictor = add_nonadditivity(predictor, data.reference_inputs, event_count / row_count, scores)
    (cutpoint,) = _fit_cutpoints(data, predictor, likelihoods, np.array([event_count / row_count]))
    risk_model = RiskModel(raw_predictor=predictor, calibration=LinearCalibration(intercept=-cutpoint))
    if any(target.numerators for target in targets.values()):
        return _BinaryFit(risk_model, *counts, None)
    note = f"The effects are the prior's alone: no site had {MIN_GROUP_PATIENTS} patients with it and as many without."
    return _BinaryFit(risk_model, *counts, note)


def _fit_outcome(data: PooledData, name: str) -> OutcomeModel:
    spec = data.study.outcomes[name]
    summaries = [rows.summary for rows in data.site_rows]
    targets = {site: summary.outcomes[name] for site, summary in enumerate(summaries) if name in summary.outcomes}
    scores = [target.nonadditivity for target in targets.values() if target.nonadditivity]
    fit = _fit_binary_target(data, name, targets, scores)
    nearest_threshold = ROUND_THRESHOLDS[np.abs(ROUND_THRESHOLDS - fit.event_count / max(fit.row_count, 1)).argmin()]
    return OutcomeModel(
        risk_model=fit.risk_model,
        within=spec.within,
        any_of=tuple(spec.any_of),
        directions=get_guaranteed_constraints(data.training_data, name),
        threshold=spec.threshold or float(nearest_threshold),
        threshold_basis=CONFIGURED_THRESHOLD_BASIS if spec.threshold else "the round threshold nearest the event rate",
        patient_count=fit.row_count,
        event_count=fit.event_count,
        note=fit.note,
    )


def _fit_product(data: PooledData, name: ProductName) -> ProductModel:
    summaries = [rows.summary for rows in data.site_rows]
    products = {site: summary.products[name] for site, summary in enumerate(summaries) if name in summary.products}
    reference = select_reference_product(list(products.values()))
    doses = np.concatenate(
        [
            _expand_doses(product.dose_groups) * (compute_dose_factor(product, reference) or np.nan)
            for product in products.values()
        ]
    )
    any_dose_fit = _fit_binary_target(data, name, {site: product.any_dose for site, product in products.items()})
    dose_model = None
    notes = [f"Not predicted: no site had {MIN_GROUP_PATIENTS} patients who had it with the amount recorded."]
    if len(doses):
        dose_targets = {site: product.dose for site, product in products.items()}
        dose_model, notes = _fit_dose(data, name, _build_likelihoods(data, dose_targets), doses)
        if (note := any_dose_fit.note) and reference.when:
            note = format_conditional_note(note, reference.when, any_dose_fit.event_count / any_dose_fit.row_count)
        notes = [note, *notes] if note else notes
    return ProductModel(
        unit=reference.unit,
        ml_per_unit=reference.ml_per_unit,
        when=reference.when,
        any_dose_model=any_dose_fit.risk_model if dose_model else None,
        dose_model=dose_model,
        directions=data.training_data.get_constraints(name),
        patient_count=any_dose_fit.row_count,
        recipient_count=any_dose_fit.event_count,
        note=" ".join(notes) or None,
    )


def _expand_doses(groups: Sequence[DoseGroup]) -> FloatArray:
    """Return one dose for each recipient. A mixed top group becomes an exponential tail with the same mean."""
    doses = np.repeat([group.mean_dose for group in groups], [group.row_count for group in groups]).astype(float)
    if groups and not groups[-1].is_single_dose:
        top_group = groups[-1]
        start = groups[-2].mean_dose if len(groups) > 1 else top_group.mean_dose / 4
        order_statistics = np.cumsum(1 / np.arange(top_group.row_count, 0, -1))
        doses[-top_group.row_count :] = start + (top_group.mean_dose - start) * order_statistics
    return doses


def _fit_dose(
    data: PooledData, name: str, likelihoods: Mapping[int, SiteLikelihood], doses: FloatArray
) -> tuple[OrdinalDose, list[str]]:
    units, levels, counts = np.unique(
        coarsen_dose_levels(round_to_units(doses)), return_inverse=True, return_counts=True
    )
    notes = []
    if len(doses) >= MIN_DOSE_RECIPIENTS and any(likelihood.target.numerators for likelihood in likelihoods.values()):
        predictor = data.fit_predictor(name, likelihoods)
    else:
        predictor = _CONSTANT_PREDICTOR
        notes.append("The amount is the same for everyone: too few patients had it, or their amounts hardly varied.")
    cutpoints = _fit_cutpoints(data, predictor, likelihoods, 1 - counts.cumsum()[:-1] / len(doses))
    interval_table = None
    if len(doses) >= MIN_CONFORMAL_SCORES:
        # The conformal rank of a sample of this size. No out-of-fold doses exist with which to check it.
        interval_table = build_interval_table(units, cutpoints, INTERVAL_COVERAGE * (1 + 1 / len(doses)))
    else:
        notes.append(NO_INTERVAL_NOTE.strip())
    means = np.bincount(levels, doses) / counts
    return OrdinalDose(
        raw_predictor=predictor, units=units, means=means, cutpoints=cutpoints, interval_table=interval_table
    ), notes


def _assess_sample_sizes(inputs: Sequence[ModelInput], outcomes: Mapping[str, OutcomeModel]) -> dict[str, Any]:
    parameter_count = sum(max(len(model_input.levels) - 1, 1) for model_input in inputs)
    sample_sizes = {}
    for name, outcome in outcomes.items():
        size = assess_development_size(outcome.patient_count, outcome.event_count, parameter_count)
        sample_sizes[name] = {
            "enough": size.enough,
            "patients": outcome.patient_count,
            "events": outcome.event_count,
            "parameters": parameter_count,
            "patients_needed": size.patients_needed,
        }
    return sample_sizes


def _build_lineage(summaries: Sequence[SiteSummary]) -> tuple[LineageStep, ...]:
    """Record one step for each site, by which `validate` recognises its patients, and then the pooling."""
    primary_outcome = select_primary_outcome(summaries)
    today = date.today().isoformat()
    site_steps = [
        LineageStep(
            action=SITE_ACTION,
            date=today,
            version=__version__,
            patient_count=summary.row_count,
            details={
                "site": summary.site,
                DATA_DIGEST_KEY: compute_data_digest(summary),
                HISTOGRAMS_KEY: summary.overlap_histograms,
                PRIMARY_OUTCOME_KEY: primary_outcome,
            },
        )
        for summary in summaries
    ]
    pooling_step = LineageStep(
        action=POOLED_ACTION,
        date=today,
        version=__version__,
        patient_count=sum(summary.row_count for summary in summaries),
        parent=summaries[0].base_model,
        details={"round": summaries[0].round},
    )
    return (*site_steps, pooling_step)
