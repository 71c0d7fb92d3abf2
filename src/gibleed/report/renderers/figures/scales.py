"""The limits and ticks of a numeric axis, and the position of a value along it."""

from collections.abc import Iterable
from math import ceil, floor, log10

import numpy as np
from numpy.typing import ArrayLike

from gibleed.report.plot_specs import AxisSpec
from gibleed.report.renderers.figures.scene import Axis
from gibleed.report.renderers.figures.style import TICK_FONT_SIZE
from gibleed.report.renderers.figures.text import measure_text
from gibleed.utils.typing import FloatArray

# As a fraction of the range of the data.
_MARGIN = 0.05
# As a fraction of the values, for a range, or of the step, for a tick.
_TOLERANCE = 1e-9
# In inches, between adjacent tick labels.
_MIN_LABEL_GAP = 0.03
# Multiples of a power of ten.
_TICK_STEPS = (0.1, 0.2, 0.25, 0.5, 1, 2, 2.5, 5, 10)
# Candidate ticks for a ratio scale, from the narrowest range to the widest.
_RATIO_TICKS = (
    (0.7, 0.8, 1, 1.2, 1.4),
    (0.33, 0.5, 1, 2, 3),
    (0.125, 0.25, 0.5, 1, 2, 4, 8),
    (0.01, 0.03, 0.1, 0.3, 1, 3, 10, 30, 100),
    (1e-4, 1e-3, 0.01, 0.1, 1, 10, 100, 1e3, 1e4),
)


def build_axis(spec: AxisSpec, max_interval_count: int, data: Iterable[ArrayLike] = ()) -> Axis:
    """Build an axis with ticks and no label. It spans `data` at each end where `spec` gives no valid limit."""
    is_logarithmic = spec.scale == "ratio"
    limits = _resolve_limits(spec, data)
    ticks = _compute_ticks(min(limits), max(limits), max_interval_count, is_logarithmic=is_logarithmic)
    labels = [f"{_format_tick(100 * tick)}%" if spec.scale == "percent" else _format_tick(tick) for tick in ticks]
    return Axis(limits, is_logarithmic, ticks, labels)


def remove_overlapping_ticks(axis: Axis, width: float) -> Axis:
    """Keep every nth tick of an x axis of `width` inches, for the smallest n at which the labels do not overlap."""
    positions = width * compute_fractions(axis, axis.ticks)
    half_widths = np.array([measure_text(label, TICK_FONT_SIZE) + _MIN_LABEL_GAP for label in axis.tick_labels]) / 2
    null_value = 1 if axis.is_logarithmic else 0
    null_index = axis.ticks.index(null_value) if null_value in axis.ticks else 0
    for stride in range(1, len(axis.ticks) + 1):
        selection = slice(null_index % stride, None, stride)
        if (abs(np.diff(positions[selection])) >= half_widths[selection][1:] + half_widths[selection][:-1]).all():
            return axis._replace(ticks=axis.ticks[selection], tick_labels=axis.tick_labels[selection])
    return axis


def compute_fractions(axis: Axis, values: ArrayLike) -> FloatArray:
    """Return the positions of `values` on a scale from 0 at the first limit of `axis` to 1 at its second."""
    start, end = _transform(axis.limits, is_logarithmic=axis.is_logarithmic)
    with np.errstate(over="ignore"):
        return (_transform(values, is_logarithmic=axis.is_logarithmic) - start) / (end - start)


def _transform(values: ArrayLike, *, is_logarithmic: bool) -> FloatArray:
    values = np.asarray(values, dtype=float)
    # A ratio of zero is far below the axis, so that an interval which starts there reaches the edge.
    return np.log(np.maximum(values, np.finfo(float).tiny)) if is_logarithmic else values


def _resolve_limits(spec: AxisSpec, data: Iterable[ArrayLike]) -> tuple[float, float]:
    """Return two distinct, finite limits, which are positive on a ratio scale."""
    is_logarithmic = spec.scale == "ratio"
    lower_bound = 0 if is_logarithmic else -np.inf
    limits = np.array(spec.limits or (np.nan, np.nan), dtype=float)
    invalid_mask = ~((lower_bound < limits) & (limits < np.inf))
    if invalid_mask.any():
        values = np.concatenate([limits, *(np.asarray(series, dtype=float) for series in data)])
        values = _transform(values[(lower_bound < values) & (values < np.inf)], is_logarithmic=is_logarithmic)
        low, high = (values.min(), values.max()) if len(values) else (0.0, 0.0)
        data_limits = np.array([low, high]) + _MARGIN * (high - low) * np.array([-1, 1])
        if is_logarithmic:
            data_limits = np.exp(data_limits.clip(-700, 700))
        limits[invalid_mask] = data_limits[invalid_mask]
    start, end = limits.tolist()
    if abs(end - start) <= _TOLERANCE * abs(start):
        margin = _MARGIN * (abs(start) or 1)
        return start - margin, start + margin
    return start, end


def _compute_ticks(low: float, high: float, max_interval_count: int, *, is_logarithmic: bool) -> list[float]:
    """Return at least two round values from `low` to `high`."""
    if is_logarithmic:
        covering_ticks = (ticks for ticks in _RATIO_TICKS if ticks[0] / 1.2 <= low and high <= ticks[-1] * 1.2)
        candidates = next(covering_ticks, _RATIO_TICKS[-1])
        ticks = [float(tick) for tick in candidates if low <= tick * (1 + _TOLERANCE) and tick <= high + _TOLERANCE]
        # A narrow range of ratios may contain only the tick at 1.
        if len(ticks) > 1:
            return ticks
    min_step = (high - low) / max_interval_count
    steps = [multiple * 10.0 ** floor(log10(min_step)) for multiple in _TICK_STEPS]
    first_index = next(index for index, step in enumerate(steps) if step >= min_step * (1 - _TOLERANCE))
    for step in steps[first_index::-1]:
        multiples = range(ceil(low / step - _TOLERANCE), floor(high / step + _TOLERANCE) + 1)
        ticks = [multiple * step for multiple in multiples if multiple > 0 or not is_logarithmic]
        if len(ticks) > 1:
            break
    return ticks


def _format_tick(value: float) -> str:
    """Format `value` with every digit that is not a rounding error, in powers of ten if it is very large or small."""
    if value and not 1e-5 <= abs(value) < 1e9:
        text = np.format_float_scientific(value, precision=11, trim="-", exp_digits=1).replace("+", "")
    else:
        text = np.format_float_positional(value, precision=12, fractional=False, trim="-")
    return text.replace("-", "−")
