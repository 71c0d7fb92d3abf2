"""Updating one risk model. Every candidate is a logistic regression whose prior is centered on the original model.

The "refit" candidate preserves the monotonic constraints. It multiplies each input's effect by a non-negative number,
and adds a linear term whose sign is bounded where the input is constrained. Inputs that share a pairwise effect share
a multiplier, because only the sum of their terms is known to be monotone.
"""

from dataclasses import dataclass

import numpy as np
from scipy.linalg import inv

from gibleed.methods.core.additive_terms import add_functions, center_function
from gibleed.methods.core.cumulative_logit import GaussianPrior, RegressionData
from gibleed.methods.core.losses import log_loss
from gibleed.methods.fallbacks import MIN_PATIENTS_PER_CLASS, count_patients_by_class
from gibleed.methods.updating.regression import fit_changes
from gibleed.methods.updating.selection import (
    UpdateChoice,
    UpdateData,
    UpdatePrior,
    choose_update,
    get_small_sample_choice,
)
from gibleed.model.base import expit
from gibleed.model.functions.additive import AdditiveFunction, MainEffect
from gibleed.model.predictors import LinearCalibration, RawPredictor, RiskModel
from gibleed.model.preprocessing import Preprocessor
from gibleed.utils.typing import BoolArray, FloatArray, IntArray


@dataclass(frozen=True)
class UpdatedRisk:
    """An updated risk model, and how it was chosen."""

    risk_model: RiskModel
    choice: UpdateChoice
    # The chosen candidate's risk for each row, from the fold that excluded its patient.
    out_of_fold_risks: FloatArray


@dataclass(frozen=True)
class RefitTerms:
    """The functions of which a refitted model is a linear combination."""

    # The original function without its intercept, split into parts that share no input.
    effects: tuple[AdditiveFunction, ...]
    linear_terms: tuple[MainEffect, ...]
    # For each linear term, whether its coefficient must be non-negative.
    non_negative_mask: BoolArray

    def build_design(self, features: FloatArray) -> FloatArray:
        """Evaluate the effects and then the linear terms, one in each column."""
        feature_columns = np.ascontiguousarray(features.T)
        columns = np.zeros((len(self.effects) + len(self.linear_terms), len(features)))
        for column, effect in zip(columns, self.effects, strict=False):
            for main_effect in effect.main_effects:
                column += main_effect(feature_columns[main_effect.feature])
            for pairwise_effect in effect.pairwise_effects:
                column += pairwise_effect(*feature_columns[list(pairwise_effect.features)])
        for column, term in zip(columns[len(self.effects) :], self.linear_terms, strict=True):
            column += term(feature_columns[term.feature])
        return columns.T

    def to_function(self, coefficients: FloatArray) -> AdditiveFunction:
        """Combine the terms with one coefficient for each column of `build_design`."""
        linear_functions = (AdditiveFunction(intercept=0, main_effects=(term,)) for term in self.linear_terms)
        return add_functions(*zip(coefficients.tolist(), [*self.effects, *linear_functions], strict=True))


@dataclass(frozen=True)
class _Candidate:
    """A regression in which the change in log-odds is `design @ changes`, with a zero-mean prior on `changes`."""

    design: FloatArray
    prior_covariance: FloatArray
    lower_bounds: FloatArray

    def fit(
        self, original_log_odds: FloatArray, observed: FloatArray, fold_test_indices: list[IntArray]
    ) -> tuple[FloatArray, FloatArray]:
        """Return the posterior mode of the changes, and the out-of-fold log-odds."""
        data = RegressionData(
            design=self.design,
            levels=observed.astype(np.int64),
            weights=np.ones(len(observed)),
            offset=original_log_odds,
            fixed_cutpoints=np.zeros(1),
        )
        prior = GaussianPrior(np.zeros(len(self.lower_bounds)), inv(self.prior_covariance), self.lower_bounds)
        changes, fold_changes = fit_changes(data, prior, fold_test_indices)
        log_odds = original_log_odds.copy()
        for test_indices, coefficients in zip(fold_test_indices, fold_changes, strict=True):
            log_odds[test_indices] += self.design[test_indices] @ coefficients
        return changes, log_odds


def update_risk(
    risk_model: RiskModel, data: UpdateData, monotonic_constraints: IntArray | None, prior: UpdatePrior
) -> UpdatedRisk:
    """Cross-validate the candidate updates of `risk_model`, and apply the chosen one.

    `monotonic_constraints` has a sign for each input. If it is None, a refit only rescales the original effects.
    """
    raw_predictor = risk_model.raw_predictor
    features = raw_predictor.compute_features(data.input_values)
    observed = data.observed
    original_log_odds = risk_model.calibration(raw_predictor.function(features)) if len(observed) else np.empty(0)
    if choice := get_small_sample_choice(data.patient_ids):
        return UpdatedRisk(risk_model, choice, expit(original_log_odds))

    original_mean = float(original_log_odds.mean())
    ones = np.ones((len(observed), 1))
    candidates = {"intercept": _Candidate(ones, np.array([[prior.intercept_std**2]]), np.array([-np.inf]))}
    note = _get_intercept_only_reason(original_log_odds, data)
    if note is None:
        candidates["slope"] = _Candidate(
            design=np.c_[ones, original_log_odds - original_mean],
            prior_covariance=np.diag([prior.intercept_std**2, prior.slope_std**2]),
            lower_bounds=np.array([-np.inf, -1]),
        )
        if isinstance(raw_predictor.function, AdditiveFunction) and raw_predictor.preprocessor:
            calibrated_function = add_functions((risk_model.calibration.slope, raw_predictor.function))
            terms = build_refit_terms(calibrated_function, raw_predictor.preprocessor, features, monotonic_constraints)
            candidates["refit"] = _build_refit_candidate(terms, features, prior)
        else:
            form = "a tree ensemble" if raw_predictor.preprocessor else "an equation"
            note = f"{form} can be recalibrated, but not refitted"

    fold_test_indices = [test_indices for _, test_indices in data.split_folds()]
    out_of_fold_log_odds = {"none": original_log_odds}
    candidate_changes = {}
    for name, candidate in candidates.items():
        candidate_changes[name], out_of_fold_log_odds[name] = candidate.fit(
            original_log_odds, observed, fold_test_indices
        )
    losses = {name: log_loss(observed, log_odds) for name, log_odds in out_of_fold_log_odds.items()}
    choice = choose_update(losses, data.patient_ids, prior, note)

    if choice.chosen != "none":
        changes = candidate_changes[choice.chosen]
        updated_mean = float(original_mean + changes[0])
        if choice.chosen == "refit":
            risk_model = _apply_refit(risk_model, terms, changes[1:], features, updated_mean)
        else:
            slope = 1 + float(changes[1:].sum())
            calibration = LinearCalibration(
                intercept=updated_mean + slope * (risk_model.calibration.intercept - original_mean),
                slope=slope * risk_model.calibration.slope,
            )
            risk_model = RiskModel(raw_predictor=raw_predictor, calibration=calibration)
    return UpdatedRisk(risk_model, choice, expit(out_of_fold_log_odds[choice.chosen]))


def build_refit_terms(
    function: AdditiveFunction, preprocessor: Preprocessor, features: FloatArray, monotonic_constraints: IntArray | None
) -> RefitTerms:
    """Split `function` into effects and, unless `monotonic_constraints` is None, add a linear term for each feature."""
    effects = _split_effects(function, preprocessor.input_indices)
    if monotonic_constraints is None:
        return RefitTerms(effects, (), np.empty(0, dtype=bool))
    encoding = preprocessor.encoding
    linear_terms = []
    non_negative_flags = []
    for index, feature in enumerate(encoding.features):
        knots = np.array([encoding.low[index], encoding.high[index]])
        sign = monotonic_constraints[feature.input]
        # The floor is for an input that hardly varies in the new cohort, as when it is always imputed: those values
        # say nothing about its slope over the rest of its range.
        scale = max(features[:, index].std() if feature.kind == "number" else 0.5, np.ptp(knots) / 8)
        if np.ptp(features[:, index]) > 0 and scale > 0:
            knot_values = (sign or 1) * (knots - knots.mean()) / scale
            linear_terms.append(MainEffect(feature=index, knots=knots, knot_values=knot_values))
            non_negative_flags.append(bool(sign))
    return RefitTerms(effects, tuple(linear_terms), np.array(non_negative_flags, dtype=bool))


def _split_effects(function: AdditiveFunction, input_indices: IntArray) -> tuple[AdditiveFunction, ...]:
    """Split `function` by the connected components of features that share an input or a pairwise effect."""
    component_ids = input_indices.copy()
    for pairwise_effect in function.pairwise_effects:
        lower_id, higher_id = np.sort(component_ids[list(pairwise_effect.features)])
        component_ids[component_ids == higher_id] = lower_id
    labels = component_ids.tolist()
    effects = (
        AdditiveFunction(
            intercept=0,
            main_effects=tuple(term for term in function.main_effects if labels[term.feature] == label),
            pairwise_effects=tuple(term for term in function.pairwise_effects if labels[term.features[0]] == label),
        )
        for label in sorted(set(labels))
    )
    return tuple(effect for effect in effects if effect.main_effects)


def _get_intercept_only_reason(original_log_odds: FloatArray, data: UpdateData) -> str | None:
    if not np.ptp(original_log_odds):
        return "the original model gives every patient the same probability, so only that can change"
    if min(count_patients_by_class(data.observed, data.patient_ids)) < MIN_PATIENTS_PER_CLASS:
        return (
            f"changing more than the intercept requires {MIN_PATIENTS_PER_CLASS} patients with it and as many without"
        )
    return None


def _build_refit_candidate(terms: RefitTerms, features: FloatArray, prior: UpdatePrior) -> _Candidate:
    """Build a regression on the intercept, then each effect, then each linear term."""
    design = terms.build_design(features)
    effect_mask: BoolArray = np.r_[False, np.arange(design.shape[1]) < len(terms.effects)]
    variances = np.r_[prior.intercept_std, np.where(effect_mask[1:], prior.effect_std, prior.linear_term_std)] ** 2
    return _Candidate(
        design=np.c_[np.ones(len(design)), design - design.mean(axis=0)],
        # The multipliers share the slope's variance, so that the refit includes every change of slope.
        prior_covariance=np.diag(variances) + prior.slope_std**2 * np.outer(effect_mask, effect_mask),
        lower_bounds=np.r_[-np.inf, -np.ones(len(terms.effects)), np.where(terms.non_negative_mask, 0, -np.inf)],
    )


def _apply_refit(
    risk_model: RiskModel, terms: RefitTerms, changes: FloatArray, features: FloatArray, mean_log_odds: float
) -> RiskModel:
    original_coefficients = np.arange(len(changes)) < len(terms.effects)
    function = terms.to_function(changes + original_coefficients)
    # The centered terms have mean zero, so the intercept is the mean.
    function = center_function(function, features).model_copy(update={"intercept": mean_log_odds})
    preprocessor = risk_model.raw_predictor.preprocessor
    return RiskModel(raw_predictor=RawPredictor(preprocessor=preprocessor, function=function))
