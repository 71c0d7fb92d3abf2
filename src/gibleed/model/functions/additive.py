"""A sum of main and pairwise effects: the form that `clinical`, `mcgb` and `logistic` are compiled to.

Every effect is linear between its knots and constant beyond them. A tree's step is two knots with no floating-point
number between them, so one form represents smooth and boosted terms exactly.
"""

import sys
from functools import cached_property
from typing import Any, Literal

import numpy as np

from gibleed.model._kernels.additive import AdditiveEvaluator, AdditiveTerms
from gibleed.model._kernels.pairwise import PairwiseGrid
from gibleed.model.base import Record, StoredArray, restore_record
from gibleed.utils.typing import FloatArray, IntArray


class MainEffect(Record):
    """A piecewise-linear function of one feature."""

    feature: int
    knots: StoredArray
    knot_values: StoredArray

    def __call__(self, values: FloatArray) -> FloatArray:
        return np.interp(values, self.knots, self.knot_values)

    def __reduce__(self) -> tuple[Any, ...]:
        """Pickle the arrays as bytes, which is much faster for the hundreds of short ones in a model."""
        return _restore_main_effect, (self.feature, self.knots.tobytes(), self.knot_values.tobytes())


def _restore_main_effect(feature: int, knots: bytes, knot_values: bytes) -> MainEffect:
    values = {"feature": feature, "knots": np.frombuffer(knots), "knot_values": np.frombuffer(knot_values)}
    return restore_record(MainEffect, values, set(values))


def locate_in_knots(values: FloatArray, knots: FloatArray) -> tuple[IntArray, FloatArray]:
    """Return the index of the knot at or below each value, and the fraction of the way to the next knot.

    `knots` must have at least two entries.
    """
    positions = np.interp(values, knots, np.arange(len(knots)))
    knot_indices = np.minimum(positions.astype(np.int64), len(knots) - 2)
    return knot_indices, positions - knot_indices


class PairwiseEffect(Record):
    """A function of two features, interpolated bilinearly on a grid of knots."""

    features: tuple[int, int]
    knots: tuple[StoredArray, StoredArray]
    knot_values: StoredArray

    def __call__(self, first_values: FloatArray, second_values: FloatArray) -> FloatArray:
        row, row_fraction = locate_in_knots(first_values, self.knots[0])
        column, column_fraction = locate_in_knots(second_values, self.knots[1])
        grid = self.knot_values
        on_row = grid[row, column] * (1 - column_fraction) + grid[row, column + 1] * column_fraction
        on_next_row = grid[row + 1, column] * (1 - column_fraction) + grid[row + 1, column + 1] * column_fraction
        return on_row * (1 - row_fraction) + on_next_row * row_fraction


class AdditiveFunction(Record):
    """An intercept, at most one main effect for each feature, and any pairwise effects."""

    form: Literal["tables"] = "tables"
    intercept: float
    main_effects: tuple[MainEffect, ...] = ()
    pairwise_effects: tuple[PairwiseEffect, ...] = ()

    @cached_property
    def _feature_count(self) -> int:
        return max((effect.feature + 1 for effect in self.main_effects), default=0)

    @cached_property
    def _evaluator(self) -> AdditiveEvaluator:
        return AdditiveEvaluator([self.to_terms()], self._feature_count)

    def __call__(self, features: FloatArray) -> FloatArray:
        return self._evaluator.evaluate(features)[0][:, 0]

    def to_terms(self, column_indices: IntArray | None = None) -> AdditiveTerms:
        """Convert to the evaluator's form. With `column_indices`, feature k is read from column `column_indices[k]`."""
        columns = range(sys.maxsize) if column_indices is None else column_indices.tolist()
        curves = {columns[effect.feature]: (effect.knots, effect.knot_values) for effect in self.main_effects}
        grids = [
            PairwiseGrid((columns[effect.features[0]], columns[effect.features[1]]), effect.knots, effect.knot_values)
            for effect in self.pairwise_effects
        ]
        return AdditiveTerms(self.intercept, curves, grids)

    def compute_contributions(self, features: FloatArray) -> tuple[float, FloatArray]:
        """Return the baseline and each feature's contribution, which sum to the function's value.

        Effects are centred on the development data when they are fitted, so a feature's main effect plus half of each
        of its pairwise effects is its exact Shapley value against that background.
        """
        contributions = np.zeros(features.shape)
        columns = slice(self._feature_count)
        contributions[:, columns] = self._evaluator.evaluate_main_effects(features[:, columns])
        if pairwise := self._evaluator.pairwise_effects:
            feature_pairs = pairwise.axis_features[pairwise.effect_axes]
            effects = pairwise.evaluate(pairwise.gather_axis_values(features)[0])
            np.add.at(contributions.T, feature_pairs, effects[:, None] / 2)
        return self.intercept, contributions
