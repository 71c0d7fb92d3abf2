"""Arithmetic on additive functions: weighted sums, and centering, which makes their terms Shapley values."""

from collections import defaultdict

import numpy as np

from gibleed.model.functions.additive import AdditiveFunction, MainEffect, PairwiseEffect, locate_in_knots
from gibleed.utils.typing import FloatArray


def add_functions(*weighted_functions: tuple[float, AdditiveFunction]) -> AdditiveFunction:
    """Sum (weight, function) pairs into one function, with one main effect a feature and one pairwise effect a pair."""
    main_effects: dict[int, list[tuple[float, MainEffect]]] = defaultdict(list)
    pairwise_effects: dict[tuple[int, int], list[tuple[float, PairwiseEffect]]] = defaultdict(list)
    for weight, function in weighted_functions:
        for main_effect in function.main_effects:
            main_effects[main_effect.feature].append((weight, main_effect))
        for pairwise_effect in function.pairwise_effects:
            pairwise_effects[pairwise_effect.features].append((weight, pairwise_effect))
    return AdditiveFunction(
        intercept=sum(weight * function.intercept for weight, function in weighted_functions),
        main_effects=tuple(_add_main_effects(feature, terms) for feature, terms in sorted(main_effects.items())),
        pairwise_effects=tuple(_add_pairwise_effects(pair, terms) for pair, terms in sorted(pairwise_effects.items())),
    )


def center_function(function: AdditiveFunction, features: FloatArray) -> AdditiveFunction:
    """Return an equal function whose terms have mean zero over `features`.

    The marginal effects of each pairwise effect move to the main effects, and each term's mean to the intercept.
    """
    intercept = function.intercept
    main_effects = list(function.main_effects)
    pairwise_effects = []
    for effect in function.pairwise_effects:
        first_values, second_values = (features[:, feature] for feature in effect.features)
        row_means = effect.knot_values @ compute_knot_weights(second_values, effect.knots[1])
        column_means = compute_knot_weights(first_values, effect.knots[0]) @ effect.knot_values
        for feature, knots, marginal in zip(effect.features, effect.knots, (row_means, column_means), strict=True):
            main_effects.append(MainEffect(feature=feature, knots=knots, knot_values=marginal))
        interaction = effect.model_copy(update={"knot_values": effect.knot_values - row_means[:, None] - column_means})
        interaction_mean = float(interaction(first_values, second_values).mean())
        pairwise_effects.append(
            interaction.model_copy(update={"knot_values": interaction.knot_values - interaction_mean})
        )
        intercept += interaction_mean
    merged_effects = add_functions(
        *((1.0, AdditiveFunction(intercept=0, main_effects=(effect,))) for effect in main_effects)
    ).main_effects
    means = [float(effect(features[:, effect.feature]).mean()) for effect in merged_effects]
    return AdditiveFunction(
        intercept=intercept + sum(means),
        main_effects=tuple(
            effect.model_copy(update={"knot_values": effect.knot_values - mean})
            for effect, mean in zip(merged_effects, means, strict=True)
            if np.ptp(effect.knot_values) > 0
        ),
        pairwise_effects=tuple(pairwise_effects),
    )


def _add_main_effects(feature: int, terms: list[tuple[float, MainEffect]]) -> MainEffect:
    knots = np.unique(np.concatenate([effect.knots for _, effect in terms]))
    knot_values = np.sum([weight * effect(knots) for weight, effect in terms], axis=0)
    return MainEffect(feature=feature, knots=knots, knot_values=knot_values)


def _add_pairwise_effects(features: tuple[int, int], terms: list[tuple[float, PairwiseEffect]]) -> PairwiseEffect:
    row_knots, column_knots = (
        np.unique(np.concatenate([effect.knots[axis] for _, effect in terms])) for axis in (0, 1)
    )
    knot_values = np.sum([weight * effect(row_knots[:, None], column_knots) for weight, effect in terms], axis=0)
    return PairwiseEffect(features=features, knots=(row_knots, column_knots), knot_values=knot_values)


def compute_knot_weights(values: FloatArray, knots: FloatArray, row_weights: FloatArray | float = 1.0) -> FloatArray:
    """Compute the weights on `knots` that give the weighted mean over `values` of any piecewise-linear function."""
    segment_indices, fractions = locate_in_knots(values, knots)
    knot_weights = np.bincount(segment_indices, row_weights * (1 - fractions), len(knots))
    knot_weights += np.bincount(segment_indices + 1, row_weights * fractions, len(knots))
    return knot_weights / knot_weights.sum()
