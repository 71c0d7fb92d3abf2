"""Evaluation of several additive functions of the same features in one pass.

A term that depends on no missing feature has the same value in the point estimate and in every imputation sample, so
observed and imputed terms are summed separately.
"""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from gibleed.model._kernels.pairwise import PairwiseEffectEvaluator, PairwiseEffectSampler, PairwiseGrid
from gibleed.model._kernels.piecewise_linear import Curve, SegmentIndex, build_piecewise_linear, merge_starts
from gibleed.model._kernels.sample_lookup import SampleLookup
from gibleed.model.missing_values import CellValues, SampledPatients
from gibleed.utils.arrays import iter_blocks
from gibleed.utils.typing import FloatArray, IntArray

_ZERO_CURVE = (np.zeros(1), np.zeros(1))


class AdditiveTerms(NamedTuple):
    """The terms of one additive function. `main_effects` is keyed by feature."""

    intercept: float
    main_effects: Mapping[int, Curve]
    pairwise_effects: Sequence[PairwiseGrid]


def _list_main_effects(functions: Sequence[AdditiveTerms], feature_count: int) -> list[Curve]:
    """Return a curve for every feature and function, ordered by feature and then by function."""
    return [terms.main_effects.get(feature, _ZERO_CURVE) for feature in range(feature_count) for terms in functions]


class AdditiveEvaluator:
    """Evaluates `functions` together. Their main effects are among the first `feature_count` features."""

    def __init__(self, functions: Sequence[AdditiveTerms], feature_count: int) -> None:
        self._intercepts = np.array([terms.intercept for terms in functions])
        self._feature_count = feature_count
        function_count = len(functions)
        # The segments lie between all the knots of a feature, so that one search serves every function.
        curves = build_piecewise_linear(_list_main_effects(functions, feature_count))
        feature_indices, starts = merge_starts(curves.curve_indices // function_count, curves.starts)
        self._segment_index = SegmentIndex(feature_indices, starts)
        # Each segment has a row of intercepts and a row of slopes. A last segment, of zeros, is for missing values.
        self._coefficients = np.zeros((len(starts) + 1, 2, function_count))
        curve_indices = feature_indices * function_count + np.arange(function_count)[:, None]
        self._coefficients[:-1] = np.transpose(curves.get_coefficients(curve_indices, starts), (2, 0, 1))
        grids = [terms.pairwise_effects for terms in functions]
        self.pairwise_effects = PairwiseEffectEvaluator(grids) if any(grids) else None

    def evaluate(self, features: FloatArray, estimates: CellValues | None = None) -> tuple[FloatArray, FloatArray]:
        """Sum the terms that depend on no missing feature, and all the terms.

        Parameters
        ----------
        features : ndarray of shape (n_patients, n_features)
            The features, with NaN for missing.
        estimates : CellValues, default=None
            Each function's value for every missing cell. Without them, only the observed terms are summed.

        Returns
        -------
        observed_totals, totals : ndarray of shape (n_patients, n_functions)
        """
        observed_totals = self._sum_observed_main_effects(features)
        totals = observed_totals.copy()
        if estimates is not None:
            effects = self.evaluate_main_effects(estimates.values, estimates.column_indices[:, None])
            bins = estimates.row_indices[:, None] * totals.shape[1] + np.arange(totals.shape[1])
            totals += np.bincount(bins.ravel(), effects.ravel(), totals.size).reshape(totals.shape)
        if self.pairwise_effects:
            self.pairwise_effects.add_effects(observed_totals, totals, features, estimates)
        return observed_totals, observed_totals if estimates is None else totals

    def evaluate_main_effects(self, values: FloatArray, feature_indices: IntArray | None = None) -> FloatArray:
        """Evaluate main effects at `values`. With several functions, the last axis has one value for each.

        `feature_indices` is broadcast against `values`. By default, column k is feature k.
        """
        function_count = len(self._intercepts)
        results, indices = self._segment_index.find(values, feature_indices)
        indices *= 2 * function_count
        indices += np.arange(function_count)
        results *= self._coefficients.take(indices + function_count)
        results += self._coefficients.take(indices)
        return results

    def _sum_observed_main_effects(self, features: FloatArray) -> FloatArray:
        function_count = len(self._intercepts)
        term_count = 2 * self._feature_count
        totals = np.empty((len(features), 1, function_count))
        for block in iter_blocks(len(features), 2 * self._feature_count):
            values = features[block, : self._feature_count]
            terms = np.ones((*values.shape, 2))
            terms[:, :, 1], segment_indices = self._segment_index.find(values)
            segment_indices[np.isnan(values)] = -1
            weights = terms.reshape(len(values), 1, term_count)
            for rows in iter_blocks(len(values), term_count * function_count):
                coefficients = self._coefficients.take(segment_indices[rows], axis=0)
                coefficients = coefficients.reshape(len(coefficients), term_count, function_count)
                # One matrix product for each patient: a single large one would round differently with the batch size.
                np.matmul(weights[rows], coefficients, out=totals[block][rows])
        return totals[:, 0] + self._intercepts


class AdditiveSampler:
    """Evaluates at imputation samples the terms of `functions` that depend on a missing feature.

    `scales` maps each feature's value to its normal score.
    """

    def __init__(self, functions: Sequence[AdditiveTerms], scales: Sequence[Curve]) -> None:
        curves = _list_main_effects(functions, len(scales))
        self._curve_indices = np.arange(len(curves)).reshape(len(scales), len(functions)).T
        self._main_effects = SampleLookup(curves, np.arange(len(scales)).repeat(len(functions)), scales)
        grids = [terms.pairwise_effects for terms in functions]
        self._pairwise_effects = PairwiseEffectSampler(grids, scales) if any(grids) else None

    def sum_sampled_terms(self, patients: SampledPatients) -> FloatArray:
        """Return the sum of those terms, with shape (n_functions, n_patients, n_samples)."""
        # Every patient's first cell comes first, then the second cells, and so on. The patients are sorted by their
        # number of cells, so the cells of each rank belong to the last patients.
        ranks = np.arange(len(patients.row_indices)) - patients.row_indices.searchsorted(patients.row_indices)
        cell_indices = ranks.argsort(kind="stable")
        samples = patients.samples.select(np.arange(len(self._curve_indices))[:, None], cell_indices)
        effects = self._main_effects(samples, self._curve_indices.take(patients.column_indices[cell_indices], axis=1))
        stops = np.bincount(ranks).cumsum().tolist()
        totals = np.ascontiguousarray(effects[:, : stops[0]])
        for start, stop in pairwise(stops):
            totals[:, start - stop :] += effects[:, start:stop]
        if self._pairwise_effects:
            self._pairwise_effects.add_sampled(totals, patients)
        return totals
