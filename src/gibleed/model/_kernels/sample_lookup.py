"""Evaluation of curves at imputation samples, which is most of the work of predicting with missing values.

A sample is a normal score. Each curve is composed with its feature's map from score to value, and tabulated on a
uniform grid of scores. A grid cell holds the line that the curve follows there, so a sample needs no search. The
few cells that contain a knot hold NaN, and their samples are then located exactly.
"""

from collections.abc import Sequence

import numpy as np

from gibleed.model._kernels.piecewise_linear import (
    Curve,
    PiecewiseLinear,
    advance_segments,
    build_piecewise_linear,
    merge_starts,
)
from gibleed.model.missing_values import IMPUTATION_COUNT, ScoreSamples
from gibleed.utils.typing import FloatArray, IntArray

_GRID_CELLS_PER_SEGMENT = 64
_MAX_GRID_CELL_COUNT = 8192
# In normal scores. The grid extends this far beyond a scale's knots, so that few samples need clipping.
_SCORE_MARGIN = 1.0


def invert_scale(scale: Curve) -> Curve:
    """Return the map from normal score to value, given the increasing map from value to score.

    A constant first segment returns the minimum value exactly. Many patients may share that value, so an effect can
    have a step there.
    """
    values, scores = scale
    return np.concatenate((scores[:1] - _SCORE_MARGIN, scores)), np.concatenate((values[:1], values))


class SampleLookup:
    """Evaluates curves of feature values at samples of the features' normal scores.

    Parameters
    ----------
    curves : sequence of Curve
        The curves, as functions of a feature's value.
    feature_indices : ndarray of shape (n_curves,)
        The feature of each curve.
    scales : sequence of Curve
        For each feature, the increasing map from value to normal score.
    """

    def __init__(self, curves: Sequence[Curve], feature_indices: IntArray, scales: Sequence[Curve]) -> None:
        curve_scales = [scales[index] for index in feature_indices]
        inverse_scales = [invert_scale(scale) for scale in scales]
        segments = _compose(
            build_piecewise_linear(curves),
            build_piecewise_linear([inverse_scales[index] for index in feature_indices]),
            build_piecewise_linear(curve_scales),
        )
        # The curves of one feature have equal grids, so that its deviations are scaled once for all of them.
        segment_counts = np.zeros(len(scales), dtype=np.int64)
        np.maximum.at(segment_counts, feature_indices, np.bincount(segments.curve_indices))
        cell_counts = np.minimum(segment_counts[feature_indices] * _GRID_CELLS_PER_SEGMENT, _MAX_GRID_CELL_COUNT)
        self._low_scores = np.array([scale[1][0] for scale in curve_scales]) - _SCORE_MARGIN
        self._high_scores = np.array([scale[1][-1] for scale in curve_scales]) + _SCORE_MARGIN
        # A position counts grid cells across all the curves. Each curve has 1.5 spare cells at either end.
        first_cells = cell_counts.cumsum() - cell_counts
        self._scales = (cell_counts - 3) / (self._high_scores - self._low_scores)
        self._shifts = first_cells + 1.5 - self._low_scores * self._scales

        scales_by_segment = self._scales[segments.curve_indices]
        shifts_by_segment = self._shifts[segments.curve_indices]
        self._slopes = segments.slopes / scales_by_segment
        self._intercepts = segments.intercepts - self._slopes * shifts_by_segment
        starts = segments.starts * scales_by_segment + shifts_by_segment
        starts[segments.curve_indices.searchsorted(np.arange(len(curves)))] = first_cells
        self._ends = np.append(starts[1:], cell_counts.sum())
        cells_by_segment = (np.ceil(self._ends) - np.ceil(starts)).astype(np.int64)
        self._first_segments = np.arange(len(starts), dtype=np.int32).repeat(cells_by_segment)
        self._cell_intercepts = self._intercepts.repeat(cells_by_segment)
        self._cell_slopes = self._slopes.repeat(cells_by_segment)
        self._cell_slopes[starts.astype(np.int64)] = np.nan

    def __call__(self, samples: ScoreSamples, curve_indices: IntArray) -> FloatArray:
        """Evaluate `curve_indices`, of shape (n_functions, n_cells), at the samples of each cell's feature.

        The result has shape (n_functions, n_cells, n_samples).
        """
        positions = self._compute_positions(samples, curve_indices)
        cell_indices = positions.astype(np.int64)
        results = self._cell_slopes.take(cell_indices, mode="clip")
        results *= positions
        results += self._cell_intercepts.take(cell_indices, mode="clip")

        pending_indices = np.isnan(results.ravel()).nonzero()[0]
        pending_positions = positions.take(pending_indices)
        segment_indices = self._first_segments.take(cell_indices.take(pending_indices)).astype(np.int64)
        advance_segments(segment_indices, pending_positions, self._ends)
        pending_results = self._slopes.take(segment_indices) * pending_positions + self._intercepts.take(
            segment_indices
        )
        results.put(pending_indices, pending_results)
        return results

    def _compute_positions(self, samples: ScoreSamples, curve_indices: IntArray) -> FloatArray:
        scales = self._scales.take(curve_indices[0])
        low_scores = self._low_scores.take(curve_indices[0])
        high_scores = self._high_scores.take(curve_indices[0])
        shifts = self._shifts.take(curve_indices)
        positions = (samples.centers * scales + shifts)[:, :, None].repeat(IMPUTATION_COUNT, axis=2)
        positions += samples.deviations * scales[:, None]

        radii = samples.max_deviations
        outside_mask = (samples.centers < low_scores + radii) | (samples.centers > high_scores - radii)
        low_positions = (low_scores * scales + shifts)[:, :, None]
        high_positions = (high_scores * scales + shifts)[:, :, None]
        if len(cells := samples.indicator_indices):
            positions[:, cells] = np.where(samples.indicator_values, high_positions[:, cells], low_positions[:, cells])
            outside_mask[:, cells] = False
        if outside_mask.any():
            outside = outside_mask.nonzero()
            positions[outside] = np.minimum(
                np.maximum(positions[outside], low_positions[outside]), high_positions[outside]
            )
        return positions


def _compose(outer: PiecewiseLinear, inner: PiecewiseLinear, inverse: PiecewiseLinear) -> PiecewiseLinear:
    """Return the curves `outer(inner(x))`. Each `inner` starts with a constant segment, and `inverse` inverts it."""
    intercepts, slopes = inverse.get_coefficients(outer.curve_indices, outer.starts)
    curve_indices, starts = merge_starts(
        np.concatenate([inner.curve_indices, outer.curve_indices]),
        np.concatenate([inner.starts, intercepts + slopes * outer.starts]),
    )
    midpoints = starts + _SCORE_MARGIN
    np.copyto(midpoints[:-1], (starts[:-1] + starts[1:]) / 2, where=curve_indices[1:] == curve_indices[:-1])
    inner_intercepts, inner_slopes = inner.get_coefficients(curve_indices, midpoints)
    intercepts, slopes = outer.get_coefficients(curve_indices, inner_intercepts + inner_slopes * midpoints)
    return PiecewiseLinear(curve_indices, starts, intercepts + slopes * inner_intercepts, slopes * inner_slopes)
