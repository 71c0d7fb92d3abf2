"""What the second round adds: one interaction coefficient, common to all pairs of an outcome's strongest effects.

This is Tukey's (1949) one degree of freedom for non-additivity. Two signs of one underlying condition usually add less
than their sum to the log-odds. Tables of single inputs cannot show that, so each site releases the coefficient's score
and information under the first round's model, and `pool` takes one Newton step.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from itertools import combinations

import numpy as np
from scipy.special import expit

from gibleed.disclosure import microaggregate
from gibleed.methods.core.additive_terms import add_functions, center_function
from gibleed.methods.fallbacks import count_patients_by_class
from gibleed.model.functions.additive import AdditiveFunction, MainEffect, PairwiseEffect
from gibleed.model.predictors import RawPredictor
from gibleed.pooling.binning import bin_number, is_continuous
from gibleed.pooling.likelihood import solve_cutpoints
from gibleed.pooling.summary import NonadditivityScore
from gibleed.utils.typing import FloatArray, IntArray

STRONG_FEATURE_COUNT = 6
# Of the coefficient, whose unit is the reciprocal of a log-odds.
PRIOR_MEAN = -0.1
PRIOR_STD = 0.15
# A site releases a score only if this many patients have the outcome, and as many do not.
MIN_SCORED_CLASS_PATIENTS = 10
# Whatever the other features are, each effect keeps this fraction of its slope, and so its direction.
MIN_SLOPE_FRACTION = 0.1
_SLOPE_TOLERANCE = 1e-9


@dataclass(frozen=True)
class _InteractionTerm:
    """The sum of the products of strong effects, less its regression on their sum."""

    function: AdditiveFunction
    # The lowest and highest coefficient that keep MIN_SLOPE_FRACTION.
    coefficient_limits: tuple[float, float]


def compute_nonadditivity_score(
    predictor: RawPredictor, inputs: FloatArray, observed: FloatArray, patient_ids: IntArray
) -> NonadditivityScore | None:
    """Return one site's score under the additive `predictor`, or None if it cannot be released.

    The score is a sum, over the rows with the outcome, of one number derived from their `inputs`. That number must
    meet the rule for an input whose mean is released: it is microaggregated, and has too many values to give a count.
    """
    if not predictor.preprocessor or min(count_patients_by_class(observed, patient_ids)) < MIN_SCORED_CLASS_PATIENTS:
        return None
    features = predictor.preprocessor(inputs)
    risks = _compute_risks(predictor, features, observed.mean())
    if not (term := _build_term(predictor, features, risks)):
        return None
    values = microaggregate(term.function(features).round(6), patient_ids)
    if not is_continuous(bin_number(values, patient_ids)):
        return None
    return NonadditivityScore(
        score=round(float((observed - risks) @ values), 1) + 0.0,
        information=round(float(risks * (1 - risks) @ values**2), 1),
    )


def add_nonadditivity(
    predictor: RawPredictor, inputs: FloatArray, event_rate: float, scores: Sequence[NonadditivityScore]
) -> RawPredictor:
    """Add the interaction that the sites' `scores` estimate to `predictor`. `inputs` are rows like the sites'."""
    if not (scores and predictor.preprocessor):
        return predictor
    assert isinstance(predictor.function, AdditiveFunction)
    features = predictor.preprocessor(inputs)
    if not (term := _build_term(predictor, features, _compute_risks(predictor, features, event_rate))):
        return predictor
    precision = PRIOR_STD**-2 + sum(site.information for site in scores)
    coefficient = (PRIOR_MEAN * PRIOR_STD**-2 + sum(site.score for site in scores)) / precision
    function = add_functions(
        (1, predictor.function), (float(np.clip(coefficient, *term.coefficient_limits)), term.function)
    )
    return RawPredictor(preprocessor=predictor.preprocessor, function=center_function(function, features))


def _compute_risks(predictor: RawPredictor, features: FloatArray, event_rate: float) -> FloatArray:
    """Return the risks at the intercept that gives them the mean `event_rate`."""
    scores = predictor.function(features)
    return expit(scores - solve_cutpoints(scores, np.ones(len(scores)), np.array([event_rate * len(scores)])))


def _build_term(predictor: RawPredictor, features: FloatArray, risks: FloatArray) -> _InteractionTerm | None:
    """Build the term that is orthogonal, in these rows, to an intercept and a slope. None if no pair exists."""
    assert predictor.preprocessor
    assert isinstance(predictor.function, AdditiveFunction)
    # This omits the missing indicators, by which one missing value would change the effect of another input.
    input_indices = predictor.preprocessor.encoding.input_indices
    effects = [effect for effect in predictor.function.main_effects if effect.feature < len(input_indices)]
    effects.sort(key=lambda effect: -effect(features[:, effect.feature]).std())
    effects = sorted(map(_remove_collinear_knots, effects[:STRONG_FEATURE_COUNT]), key=lambda effect: effect.feature)
    products = tuple(
        PairwiseEffect(
            features=(first.feature, second.feature),
            knots=(first.knots, second.knots),
            knot_values=np.outer(first.knot_values, second.knot_values),
        )
        for first, second in combinations(effects, 2)
        if input_indices[first.feature] != input_indices[second.feature]
    )
    if not products:
        return None
    product_sum = AdditiveFunction(intercept=0, pairwise_effects=products)
    effect_sum = AdditiveFunction(intercept=0, main_effects=tuple(effects))
    root_weights = np.sqrt(risks * (1 - risks))
    design = np.c_[root_weights, root_weights * effect_sum(features)]
    product_values = sum(product(*features[:, product.features].T) for product in products)
    intercept, slope = np.linalg.lstsq(design, root_weights * product_values)[0]
    function = add_functions((1, product_sum), (-slope, effect_sum), (-intercept, AdditiveFunction(intercept=1)))

    # The term's derivative in one effect is the sum of the effects of the other inputs, less `slope`.
    effect_inputs = input_indices[[effect.feature for effect in effects]]
    extremes = np.array([(effect.knot_values.min(), effect.knot_values.max()) for effect in effects])
    derivatives = (effect_inputs[:, None] != effect_inputs) @ extremes - slope
    lowest = (MIN_SLOPE_FRACTION - 1) / max(derivatives.max(), _SLOPE_TOLERANCE)
    highest = (MIN_SLOPE_FRACTION - 1) / min(derivatives.min(), -_SLOPE_TOLERANCE)
    return _InteractionTerm(function, (lowest, highest))


def _remove_collinear_knots(effect: MainEffect) -> MainEffect:
    """Return the same curve with fewer knots, since a product stores one value for each pair of knots."""
    slopes = np.diff(effect.knot_values) / np.diff(effect.knots)
    corner_mask = np.r_[True, ~np.isclose(slopes[1:], slopes[:-1], rtol=_SLOPE_TOLERANCE, atol=0), True]
    return MainEffect(
        feature=effect.feature, knots=effect.knots[corner_mask], knot_values=effect.knot_values[corner_mask]
    )
