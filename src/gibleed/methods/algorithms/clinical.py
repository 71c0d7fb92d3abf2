"""The default method, `clinical`: a GAM with clinical priors, refined by finer curves and residual interactions."""

from dataclasses import dataclass, replace

import numpy as np
from scipy.special import expit, logit

from gibleed.disclosure import MIN_GROUP_PATIENTS, count_patients
from gibleed.methods.base import Method, RiskFit
from gibleed.methods.core.additive_terms import add_functions
from gibleed.methods.core.calibration import compute_calibrated_losses, fit_calibration
from gibleed.methods.core.cumulative_logit import LogitSolution, NewtonSolver
from gibleed.methods.core.dose import fit_ordinal_dose
from gibleed.methods.core.gam import CrossValidatedGam, GamFit, GamFitter
from gibleed.methods.core.group_weights import compute_robust_loss
from gibleed.methods.core.interactions import screen_interactions
from gibleed.methods.core.preprocessing import PreprocessedTarget, fit_preprocessor, preprocess_target
from gibleed.methods.core.refinement import GamRefiner, Refinement
from gibleed.methods.core.spline_basis import FeaturePair, SplineBasis, build_basis
from gibleed.methods.target_data import TargetData
from gibleed.model.doses import OrdinalDose
from gibleed.model.predictors import RiskModel
from gibleed.utils.bisection import bisect_interval
from gibleed.utils.typing import FloatArray

CLIP_PERCENTILE = 0.5
GROUP_TEMPERATURE = 1.0
# The weight of the fit under the initial prior, in its average with the fit under the estimated prior. Variances that
# are estimated from few events are noisy, and the average stands in for integrating over them.
INITIAL_FIT_WEIGHT = 0.3
# The prior curves are dropped if the training outcomes are this many times as probable without them.
MAX_BAYES_FACTOR_AGAINST_CURVES = 2.0
CALIBRATION_SLOPE_PRIOR_STD = 0.07
MIN_CLASS_ROWS_FOR_RESIDUAL_INTERACTIONS = 30


@dataclass(frozen=True)
class _GamCandidate:
    basis: SplineBasis
    # The fit to all rows, then that of each inner fold.
    solutions: list[LogitSolution]
    # Of shape (1 + n_folds, n_rows): the prediction of every row by each of `solutions`.
    log_odds: FloatArray
    pairs: list[FeaturePair]
    group_temperature: float = 0.0


def fit_risk(target_data: TargetData) -> RiskFit:
    """Fit the GAM, refine it, and calibrate."""
    data = preprocess_clinical(target_data)
    main_effects_gam = _select_prior_mean(CrossValidatedGam(data, GamFitter(build_basis(data))))
    screen = screen_interactions(main_effects_gam, include_all_indicators=True)
    gam = _select_gam(main_effects_gam, screen.pairs)
    refinement = _fit_refinement(data, gam)
    gam_function = gam.basis.to_function(gam.solutions[0].coefficients, -gam.solutions[0].cutpoints[0])
    function = add_functions((1, gam_function), (1, refinement.function))
    residual_pairs = [effect.features for effect in function.pairwise_effects if effect.features not in gam.pairs]

    log_odds = target_data.select_out_of_fold(refinement.fold_log_odds)
    calibration = fit_calibration(target_data, log_odds, slope_prior_std=CALIBRATION_SLOPE_PRIOR_STD)
    return RiskFit(
        risk_model=RiskModel(raw_predictor=data.build_predictor(function), calibration=calibration),
        out_of_fold_risks=expit(calibration(log_odds)),
        screen_records=screen.records,
        hyperparameters={
            "prior_curves": _count_prior_curves(main_effects_gam),
            "group_temperature": gam.group_temperature,
            "interactions": len(gam.pairs) + len(residual_pairs),
        },
        residual_interactions=tuple(dict.fromkeys(map(data.get_input_names, residual_pairs))),
    )


def fit_rare_risk(target_data: TargetData) -> RiskFit:
    """Fit the GAM alone, for a target with too few events to select or calibrate anything out of fold.

    Under MIN_GROUP_PATIENTS events the coefficients are the prior means, since their differences from those would
    describe the few patients who had the event.
    """
    # Missing indicators cannot be selected from so few events.
    preprocessor = fit_preprocessor(target_data, clip_percentile=CLIP_PERCENTILE)
    data = preprocess_target(target_data, preprocessor.model_copy(update={"missing_indicator_inputs": ()}))
    gam = CrossValidatedGam(data, GamFitter(build_basis(data)))
    if count_patients(target_data.patient_ids[target_data.observed == 1]) < MIN_GROUP_PATIENTS:
        prior = gam.fitter.initial_prior
        coefficients = np.maximum(prior.mean, prior.lower_bounds)
        intercept = _fit_intercept(target_data, gam.design @ coefficients)
        log_odds = gam.design @ coefficients + intercept
    else:
        coefficients = gam.full_fit.solution.coefficients
        intercept = _fit_intercept(target_data, gam.design @ coefficients)
        log_odds = target_data.select_out_of_fold(gam.predict_log_odds(gam.fold_fits))
    function = gam.fitter.basis.to_function(coefficients, intercept)
    return RiskFit(RiskModel(raw_predictor=data.build_predictor(function)), expit(log_odds))


def _fit_intercept(target_data: TargetData, scores: FloatArray) -> float:
    """Find the intercept at which the mean risk is the smoothed event rate, by bisection."""
    event_rate = target_data.smoothed_event_rate
    return bisect_interval(
        lambda intercept: target_data.compute_mean(expit(scores + intercept)) < event_rate,
        logit(event_rate) - scores.max(),
        logit(event_rate) - scores.min(),
    )


def fit_dose(target_data: TargetData) -> OrdinalDose:
    """Fit the GAM as a cumulative logit over whole units."""
    data = preprocess_clinical(target_data)
    basis = build_basis(data)
    fitter = GamFitter(basis)
    return fit_ordinal_dose(
        target_data,
        basis.build_design(data.features),
        lambda regression_data, start: fitter.fit(regression_data, start).solution,
        lambda coefficients: data.build_predictor(basis.to_function(coefficients, 0)),
    )


def preprocess_clinical(target_data: TargetData) -> PreprocessedTarget:
    """Clip, encode and impute the inputs of `target_data` as the default method does."""
    preprocessor = fit_preprocessor(target_data, clip_percentile=CLIP_PERCENTILE, informative_missingness_only=True)
    # A missing indicator may raise a risk but never lower it.
    return preprocess_target(target_data, preprocessor, missing_indicator_sign=1)


def _count_prior_curves(gam: CrossValidatedGam) -> int:
    """Count the inputs whose prior mean is a clinical curve."""
    return len({term.variance_group for term in gam.fitter.basis.terms if term.prior_slopes.any()})


def _select_prior_mean(gam: CrossValidatedGam) -> CrossValidatedGam:
    """Return `gam` or, if the marginal likelihood is against its prior curves, the same GAM without them.

    The fit can rescale the curves, but a few hundred rows cannot undo curves that do not apply at all.
    """
    if not _count_prior_curves(gam):
        return gam
    basis = gam.fitter.basis
    terms = tuple(replace(term, prior_slopes=np.zeros_like(term.prior_slopes)) for term in basis.terms)
    alternative_fitter = GamFitter(replace(basis, terms=terms))
    start = gam.full_fit.initial_solution
    likelihood = NewtonSolver(gam.get_regression_data(slice(None)), start).approximate_log_likelihood()

    def compute_log_evidence(fitter: GamFitter) -> float:
        posterior = fitter.initial_prior.build_posterior(likelihood.information)
        return posterior.compute_log_evidence(likelihood.center, likelihood.gradient)

    log_bayes_factor = compute_log_evidence(alternative_fitter) - compute_log_evidence(gam.fitter)
    if log_bayes_factor > np.log(MAX_BAYES_FACTOR_AGAINST_CURVES):
        return CrossValidatedGam(gam.data, alternative_fitter, start)
    return gam


def _select_gam(gam: CrossValidatedGam, screened_pairs: list[FeaturePair]) -> _GamCandidate:
    """Add the screened pairs and then group weights, each only if it lowers the out-of-fold loss."""
    target_data = gam.data.target_data
    best = _build_candidate(gam, gam.full_fit, gam.fold_fits, [])
    if screened_pairs:
        paired_gam = gam.with_pairs(screened_pairs)
        candidate = _build_candidate(paired_gam, paired_gam.full_fit, paired_gam.fold_fits, screened_pairs)
        if _is_loss_lower(target_data, candidate.log_odds[1:], best.log_odds[1:]):
            gam = paired_gam
            best = candidate
    if target_data.settings.group_weights and np.ptp(target_data.group_ids):
        full_fit, fold_fits = gam.refit_with_group_weights(GROUP_TEMPERATURE)
        candidate = _build_candidate(gam, full_fit, fold_fits, best.pairs)
        if _compute_candidate_loss(target_data, candidate) < _compute_candidate_loss(target_data, best):
            best = replace(candidate, group_temperature=GROUP_TEMPERATURE)
    return best


def _build_candidate(
    gam: CrossValidatedGam, full_fit: GamFit, fold_fits: list[GamFit], pairs: list[FeaturePair]
) -> _GamCandidate:
    solutions = [average_solutions(fit) for fit in (full_fit, *fold_fits)]
    coefficients = np.array([solution.coefficients for solution in solutions])
    log_odds = coefficients @ gam.design.T - np.array([solution.cutpoints for solution in solutions])
    return _GamCandidate(gam.fitter.basis, solutions, log_odds, pairs)


def average_solutions(fit: GamFit) -> LogitSolution:
    """Average the fits under the estimated and the initial prior."""
    weight = INITIAL_FIT_WEIGHT
    return LogitSolution(
        (1 - weight) * fit.solution.coefficients + weight * fit.initial_solution.coefficients,
        (1 - weight) * fit.solution.cutpoints + weight * fit.initial_solution.cutpoints,
    )


def _fit_refinement(data: PreprocessedTarget, gam: _GamCandidate) -> Refinement:
    """Fit finer curves, with residual interactions if they pass a score test and lower the out-of-fold loss."""
    target_data = data.target_data
    refiner = GamRefiner(data, gam.basis, gam.solutions, gam.log_odds)
    curves = refiner.fit_curves()
    minority_count = min(target_data.observed.sum(), (1 - target_data.observed).sum())
    if target_data.settings.interactions and minority_count >= MIN_CLASS_ROWS_FOR_RESIDUAL_INTERACTIONS:
        surfaces = refiner.fit_surfaces()
        if surfaces and _is_loss_lower(target_data, surfaces.fold_log_odds, curves.fold_log_odds):
            return surfaces
    return curves


def _compute_out_of_fold_losses(target_data: TargetData, fold_log_odds: FloatArray) -> FloatArray:
    return compute_calibrated_losses(target_data, target_data.select_out_of_fold(fold_log_odds))


def _compute_candidate_loss(target_data: TargetData, candidate: _GamCandidate) -> float:
    losses = _compute_out_of_fold_losses(target_data, candidate.log_odds[1:])
    return compute_robust_loss(losses, target_data.group_ids, target_data.sample_weights)


def _is_loss_lower(target_data: TargetData, candidate: FloatArray, reference: FloatArray) -> bool:
    """Whether the fold log-odds `candidate` have a lower out-of-fold loss than `reference`."""
    gains = _compute_out_of_fold_losses(target_data, reference) - _compute_out_of_fold_losses(target_data, candidate)
    return target_data.compute_mean(gains) > 0


METHOD = Method(fit_risk, fit_dose, is_constrained=True, fit_rare_risk=fit_rare_risk)
