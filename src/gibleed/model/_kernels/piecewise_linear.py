"""Sets of piecewise-linear curves in slope-intercept form, which are built and evaluated without a loop over curves.

`np.interp` needs one call for each curve and a binary search for each value. `CurveLookup` evaluates all curves in a
dozen array operations, for one patient or thousands, with a uniform grid that points at or just before each segment.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from gibleed.utils.typing import FloatArray, IntArray

# Relative to the knot's magnitude. On a narrower segment, the slope and intercept are so large that they cancel
# catastrophically, so it is treated as a step.
_MIN_SEGMENT_WIDTH = 1e-12
_GRID_CELLS_PER_SEGMENT = 32

# One curve's sorted knots, and its values at them.
Curve = tuple[FloatArray, FloatArray]


class PiecewiseLinear(NamedTuple):
    """The segments of several curves, sorted by curve and then by start.

    Each curve is constant before its first start and from its last. Every array has shape (n_segments,).
    """

    curve_indices: IntArray
    starts: FloatArray
    intercepts: FloatArray
    slopes: FloatArray

    def get_coefficients(self, curve_indices: IntArray, points: FloatArray) -> tuple[FloatArray, FloatArray]:
        """Return the intercept and the slope of `curve_indices` at `points`, which are broadcast together."""
        keys = _build_sort_keys(self.curve_indices, self.starts)
        segment_indices = keys.searchsorted(_build_sort_keys(curve_indices, points), side="right") - 1
        before_mask = (segment_indices < 0) | (self.curve_indices[segment_indices] != curve_indices)
        segment_indices += before_mask
        intercepts = self.intercepts[segment_indices]
        slopes = self.slopes[segment_indices]
        first_values = intercepts + slopes * self.starts[segment_indices]
        return np.where(before_mask, first_values, intercepts), np.where(before_mask, 0, slopes)


def build_piecewise_linear(curves: Sequence[Curve]) -> PiecewiseLinear:
    """Build the segments that interpolate each of `curves`."""
    knots = np.concatenate([np.empty(0), *(curve[0] for curve in curves)])
    knot_values = np.concatenate([np.empty(0), *(curve[1] for curve in curves)])
    curve_indices = np.arange(len(curves)).repeat([len(curve[0]) for curve in curves])
    if len(knots) != len(knot_values):
        raise ValueError(f"The curves have {len(knot_values)} values; expected one for each of {len(knots)} knots.")
    # Entry k describes the interval that ends at knot k.
    inside_mask = np.zeros(len(knots) + 1, dtype=bool)
    inside_mask[1:-1] = curve_indices[1:] == curve_indices[:-1]
    sloped_mask = inside_mask.copy()
    sloped_mask[1:-1] &= knots[1:] > np.nextafter(knots[:-1] + _MIN_SEGMENT_WIDTH * np.abs(knots[:-1]), np.inf)
    slopes = np.zeros(len(knots))
    np.divide(knot_values[1:] - knot_values[:-1], knots[1:] - knots[:-1], out=slopes[:-1], where=sloped_mask[1:-1])
    # A step's segment holds only its threshold, which the previous segment can absorb if that one is sloped.
    start_mask = ~(sloped_mask[:-1] & inside_mask[1:] & ~sloped_mask[1:])
    intercepts = knot_values - slopes * knots
    return PiecewiseLinear(curve_indices[start_mask], knots[start_mask], intercepts[start_mask], slopes[start_mask])


def merge_starts(axis_indices: IntArray, starts: FloatArray) -> tuple[IntArray, FloatArray]:
    """Return the distinct pairs of `axis_indices` and `starts`, sorted by axis and then by start."""
    keys = np.sort(_build_sort_keys(axis_indices, starts), kind="stable")
    distinct_mask = np.ones(len(keys), dtype=bool)
    distinct_mask[1:] = keys[1:] != keys[:-1]
    return keys.real[distinct_mask].astype(np.int64), keys.imag[distinct_mask]


def _build_sort_keys(indices: IntArray, points: FloatArray) -> NDArray[np.complex128]:
    """Combine finite `points` with their `indices`. NumPy orders complex numbers by real and then imaginary part."""
    return indices + 1j * points


def advance_segments(segment_indices: IntArray, values: FloatArray, ends: FloatArray) -> None:
    """Increment `segment_indices` in place until each of the flat `values` is below the end of its segment."""
    pending_indices = (values >= ends.take(segment_indices)).nonzero()[0]
    while len(pending_indices):
        next_segments = segment_indices[pending_indices] + 1
        segment_indices[pending_indices] = next_segments
        pending_indices = pending_indices[values[pending_indices] >= ends[next_segments]]


class SegmentIndex:
    """Finds the segments of values on several axes. The arguments list the segments, sorted by axis and by start."""

    def __init__(self, axis_indices: IntArray, starts: FloatArray) -> None:
        segment_counts = np.bincount(axis_indices)
        last_indices = segment_counts.cumsum() - 1
        low = starts[last_indices - segment_counts + 1]
        high = starts[last_indices]
        cell_counts = segment_counts * _GRID_CELLS_PER_SEGMENT
        # The minimum range, and half a spare cell at each end, keep rounding from reaching another axis's cells.
        scale = (cell_counts - 1) / np.maximum(high - low, 1e-9 * np.maximum(np.abs(low), 1))
        self._grids = np.array([low, high, scale, cell_counts.cumsum() - cell_counts + 0.5 - low * scale])
        self._ends = np.empty(len(starts))
        self._ends[:-1] = starts[1:]
        # An axis's last segment has no end, so only the next axis's cells lie beyond it.
        self._ends[last_indices] = np.inf
        stop_cells = self._locate_cells(self._ends, axis_indices)[1] + 1
        stop_cells[1:] -= stop_cells[:-1].copy()
        self._first_segments = np.arange(len(starts)).repeat(stop_cells)

    def find(self, values: FloatArray, axis_indices: IntArray | None = None) -> tuple[FloatArray, IntArray]:
        """Return `values` clipped to their axes, and their segments. NaN is treated as the lowest value.

        `axis_indices` is broadcast against `values`. By default, column k lies on axis k.
        """
        values, cell_indices = self._locate_cells(values, axis_indices)
        segment_indices = self._first_segments.take(cell_indices)
        advance_segments(segment_indices.ravel(), values.ravel(), self._ends)
        return values, segment_indices

    def _locate_cells(self, values: FloatArray, axis_indices: IntArray | None) -> tuple[FloatArray, IntArray]:
        low, high, scale, shift = self._grids if axis_indices is None else self._grids.take(axis_indices, axis=1)
        values = np.fmax(values, low, order="C")
        np.minimum(values, high, out=values)
        positions = values * scale
        positions += shift
        return values, positions.astype(np.int64)


class CurveLookup:
    """Evaluates several piecewise-linear curves at once."""

    def __init__(self, curves: Sequence[Curve]) -> None:
        self._segments = build_piecewise_linear(curves)
        self._segment_index = SegmentIndex(self._segments.curve_indices, self._segments.starts)

    def __call__(self, values: FloatArray, curve_indices: IntArray | None = None) -> FloatArray:
        """Evaluate the curves `curve_indices`, broadcast against `values`. By default, column k uses curve k."""
        results, segment_indices = self._segment_index.find(values, curve_indices)
        results *= self._segments.slopes.take(segment_indices)
        results += self._segments.intercepts.take(segment_indices)
        return results
