"""Evaluation of the pairwise effects of several functions, at feature values and at imputation samples.

A value is first mapped to its position on an axis: the index of the knot below it, plus the fraction of the way to the
next. An effect is bilinear in its two positions, and the effects of one function share an axis where they can.
"""

from collections.abc import Sequence
from functools import cached_property
from typing import NamedTuple

import numpy as np

from gibleed.model._kernels.piecewise_linear import Curve, CurveLookup
from gibleed.model._kernels.sample_lookup import SampleLookup
from gibleed.model.missing_values import CellValues, SampledPatients, find_cells
from gibleed.utils.arrays import add_to_rows, iter_blocks
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

# In effects times patients. Interpolation has about ten working arrays.
_BLOCK_SIZE = 30_000


class PairwiseGrid(NamedTuple):
    """The values of a pairwise effect at the knots of its two features."""

    features: tuple[int, int]
    knots: tuple[FloatArray, FloatArray]
    knot_values: FloatArray


class PairwiseEffectEvaluator:
    """Evaluates the pairwise effects of several functions, of which there must be at least one in total.

    Attributes
    ----------
    axis_features, axis_functions : ndarray of shape (n_axes,)
        The feature and the function of each axis. The axes are sorted by function.
    axis_curves : list of Curve
        Each axis's map from value to position.
    effect_axes : ndarray of shape (n_effects, 2)
        The two axes of each effect.
    """

    def __init__(self, grids: Sequence[Sequence[PairwiseGrid]]) -> None:
        axis_indices: dict[tuple[int, int, bytes], int] = {}
        self.axis_curves: list[Curve] = []
        effect_axes = []
        for function_index, function_grids in enumerate(grids):
            for grid in function_grids:
                for feature, knots in zip(grid.features, grid.knots, strict=True):
                    key = (function_index, feature, knots.tobytes())
                    if key not in axis_indices:
                        axis_indices[key] = len(axis_indices)
                        self.axis_curves.append((knots, np.arange(len(knots), dtype=float)))
                    effect_axes.append(axis_indices[key])
        self.axis_functions, self.axis_features = np.array([key[:2] for key in axis_indices]).T
        self.effect_axes = np.array(effect_axes).reshape(-1, 2)
        self._function_indices, self._first_effects = np.unique(
            self.axis_functions[self.effect_axes[:, 0]], return_index=True
        )
        self.knot_values = [grid.knot_values for function_grids in grids for grid in function_grids]
        self._row_counts, self._column_counts = np.array([values.shape for values in self.knot_values]).T
        patch_counts = self._row_counts * self._column_counts
        self._first_patches = patch_counts.cumsum() - patch_counts
        self._constants, self._row_slopes, self._column_slopes, self._cross_terms = self._compute_patch_coefficients()

    def _compute_patch_coefficients(self) -> tuple[FloatArray, FloatArray, FloatArray, FloatArray]:
        """Return each patch's coefficients of 1, of the row position, of the column position and of their product.

        Every knot is the corner of a patch. The patches of an axis's last knot are constant along that axis.
        """
        corners = np.concatenate([values.ravel() for values in self.knot_values])
        patch_indices = np.arange(len(corners))
        effect_indices = self._first_patches.searchsorted(patch_indices, side="right") - 1
        column_counts = self._column_counts[effect_indices]
        rows, columns = np.divmod(patch_indices - self._first_patches[effect_indices], column_counts)
        next_rows = patch_indices + column_counts * (rows + 1 < self._row_counts[effect_indices])
        column_steps = corners[patch_indices + (columns + 1 < column_counts)] - corners
        cross_terms = column_steps[next_rows] - column_steps
        row_slopes = corners[next_rows] - corners - cross_terms * columns
        constants = corners - column_steps * columns - row_slopes * rows
        return constants, row_slopes, column_steps - cross_terms * rows, cross_terms

    @cached_property
    def locate(self) -> CurveLookup:
        """Maps values to positions on the axes."""
        return CurveLookup(self.axis_curves)

    def interpolate(
        self, effect_indices: IntArray, positions: FloatArray, first_indices: IntArray, second_indices: IntArray
    ) -> FloatArray:
        """Evaluate each of `effect_indices` at two rows of `positions`: those of its first and its second axis."""
        knot_indices = positions.astype(np.int32)
        offsets = knot_indices.take(first_indices, axis=0)
        offsets *= self._column_counts[effect_indices, None].astype(np.int32)
        offsets += knot_indices.take(second_indices, axis=0)
        patch_indices = offsets + self._first_patches[effect_indices, None]
        column_positions = positions.take(second_indices, axis=0)
        results = self._cross_terms.take(patch_indices, mode="clip")
        results *= column_positions
        results += self._row_slopes.take(patch_indices, mode="clip")
        results *= positions.take(first_indices, axis=0)
        column_positions *= self._column_slopes.take(patch_indices, mode="clip")
        results += column_positions
        results += self._constants.take(patch_indices, mode="clip")
        return results

    def gather_axis_values(
        self, features: FloatArray, estimates: CellValues | None = None
    ) -> tuple[FloatArray, BoolArray]:
        """Return the value on each axis, and whether it is missing; the shapes are (n_axes, n_patients)."""
        values = features.T[self.axis_features]
        missing_mask = np.isnan(values)
        if estimates is not None:
            axes, rows = np.divmod(missing_mask.ravel().nonzero()[0], len(features))
            cell_indices = find_cells(estimates, features.shape, rows, self.axis_features[axes])
            values[axes, rows] = estimates.values[cell_indices, self.axis_functions[axes]]
        return values, missing_mask

    def evaluate(self, axis_values: FloatArray) -> FloatArray:
        """Return each effect's value, with shape (n_effects, n_patients). NaN is treated as an axis's lowest value."""
        positions = self.locate(axis_values, np.arange(len(axis_values))[:, None])
        return self.interpolate(np.arange(len(self.effect_axes)), positions, *self.effect_axes.T)

    def add_effects(
        self, observed_totals: FloatArray, totals: FloatArray, features: FloatArray, estimates: CellValues | None
    ) -> None:
        """Add every effect to `totals`, and those with no missing feature to `observed_totals`, in place."""
        axis_values, missing_mask = self.gather_axis_values(features, estimates)
        first_axes, second_axes = self.effect_axes.T
        for block in iter_blocks(len(features), len(self.effect_axes), _BLOCK_SIZE):
            effects = self.evaluate(axis_values[:, block])
            totals[block, self._function_indices] += self._sum_by_function(effects)
            effects *= ~(missing_mask[first_axes, block] | missing_mask[second_axes, block])
            observed_totals[block, self._function_indices] += self._sum_by_function(effects)

    def _sum_by_function(self, effects: FloatArray) -> FloatArray:
        return np.add.reduceat(effects, self._first_effects, axis=0).T


class PairwiseEffectSampler:
    """Evaluates at imputation samples the pairwise effects that have a missing feature.

    `scales` maps each feature's value to its normal score.
    """

    def __init__(self, grids: Sequence[Sequence[PairwiseGrid]], scales: Sequence[Curve]) -> None:
        self._effects = effects = PairwiseEffectEvaluator(grids)
        self._locate_samples = SampleLookup(effects.axis_curves, effects.axis_features, scales)
        # A side is an effect as seen from one of its axes. The sides are sorted by that axis.
        side_indices = effects.effect_axes.ravel().argsort(kind="stable")
        self._side_axes = effects.effect_axes.ravel()[side_indices]
        self._other_axes = effects.effect_axes[:, ::-1].ravel()[side_indices]
        # A side has a profile along its axis for each knot of the other axis. A profile is a column of `_profiles`.
        side_grids = [grid for values in effects.knot_values for grid in (values, values.T)]
        knot_indices = np.arange(max(len(grid) for grid in side_grids))
        profiles = [side_grids[index].take(knot_indices, axis=0, mode="clip") for index in side_indices]
        profile_counts = np.array([profile.shape[1] for profile in profiles])
        self._first_profiles = profile_counts.cumsum() - profile_counts
        self._profiles = np.hstack(profiles)
        self._profile_slopes = np.diff(self._profiles, axis=1, append=0)
        self._profile_slopes[:, profile_counts.cumsum() - 1] = 0

    def add_sampled(self, totals: FloatArray, patients: SampledPatients) -> None:
        """Add the effects to `totals`, of shape (n_functions, n_patients, n_samples), in place."""
        effects = self._effects
        values, missing_mask = effects.gather_axis_values(patients.features)
        # A slot is one patient's missing axis.
        axes, rows = np.divmod(missing_mask.ravel().nonzero()[0], values.shape[1])
        if not len(rows):
            return
        slot_indices = np.empty(values.shape, dtype=np.int64)
        slot_indices[axes, rows] = np.arange(len(rows))
        function_indices = effects.axis_functions[axes]
        cell_indices = find_cells(patients, patients.features.shape, rows, effects.axis_features[axes])
        samples = patients.samples.select(function_indices[None], cell_indices)
        positions = self._locate_samples(samples, axes[None])[0]
        results = _interpolate_profiles(self._sum_profiles(values, missing_mask, slot_indices, len(rows)), positions)
        total_indices = function_indices * totals.shape[1] + rows

        first_axes, second_axes = effects.effect_axes.T
        both_mask = missing_mask.take(first_axes, axis=0) & missing_mask.take(second_axes, axis=0)
        effect_indices, both_rows = np.divmod(both_mask.ravel().nonzero()[0], values.shape[1])
        if len(both_rows):
            first_slots = slot_indices[first_axes[effect_indices], both_rows]
            second_slots = slot_indices[second_axes[effect_indices], both_rows]
            add_to_rows(results, first_slots, effects.interpolate(effect_indices, positions, first_slots, second_slots))
        add_to_rows(totals.reshape(-1, totals.shape[2]), total_indices, results)

    def _sum_profiles(
        self, values: FloatArray, missing_mask: BoolArray, slot_indices: IntArray, slot_count: int
    ) -> FloatArray:
        """Sum, at the knots of each slot's axis, its effects whose other feature is observed.

        The samples are then interpolated once for each slot, however many effects share its axis.
        """
        side_mask = missing_mask.take(self._side_axes, axis=0) > missing_mask.take(self._other_axes, axis=0)
        sides, rows = np.divmod(side_mask.ravel().nonzero()[0], values.shape[1])
        axis_positions = self._effects.locate(values, np.arange(len(values))[:, None])
        positions = axis_positions.take(self._other_axes[sides] * values.shape[1] + rows)
        knot_indices = positions.astype(np.int64)
        profile_indices = self._first_profiles[sides] + knot_indices
        profiles = self._profile_slopes.take(profile_indices, axis=1)
        profiles *= positions - knot_indices
        profiles += self._profiles.take(profile_indices, axis=1)
        side_slots = slot_indices.take(self._side_axes[sides] * values.shape[1] + rows)
        bins = side_slots + slot_count * np.arange(len(profiles))[:, None]
        sums = np.bincount(bins.ravel(), profiles.ravel(), slot_count * len(profiles))
        return sums.astype(float, copy=False).reshape(len(profiles), slot_count)


def _interpolate_profiles(profiles: FloatArray, positions: FloatArray) -> FloatArray:
    """Interpolate each column of `profiles` at the corresponding row of `positions`."""
    slopes = np.zeros(profiles.shape)
    slopes[:-1] = profiles[1:] - profiles[:-1]
    intercepts = profiles - slopes * np.arange(len(profiles))[:, None]
    segment_indices = positions.astype(np.int64)
    segment_indices += np.arange(0, profiles.size, len(profiles))[:, None]
    results = slopes.T.take(segment_indices, mode="clip")
    results *= positions
    results += intercepts.T.take(segment_indices, mode="clip")
    return results
