"""`Estimate`, a statistic with its 95% confidence interval, and its JSON and text forms."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from math import isfinite
from typing import Any, NamedTuple

import numpy as np

from gibleed.utils.typing import FloatArray


@dataclass(frozen=True)
class Estimate:
    """A statistic with its 95% confidence interval, or the reason that either is absent.

    Attributes
    ----------
    estimate : float or None
        The point estimate, which is finite. None if the statistic is not estimable.
    low, high : float or None
        The finite limits of the interval, with ``low <= estimate <= high``. None if there is no interval.
    reason : str or None
        Why the limits, or all three numbers, are None.
    """

    estimate: float | None
    low: float | None = None
    high: float | None = None
    reason: str | None = None

    @classmethod
    def from_limits(cls, estimate: float, low: float, high: float) -> "Estimate":
        """Build an estimate, widening the interval if it excludes `estimate`. All three numbers must be finite."""
        if not (isfinite(estimate) and isfinite(low) and isfinite(high)):
            return make_not_estimable("too few patients for an interval")
        return cls(float(estimate), float(min(low, estimate)), float(max(high, estimate)))

    @classmethod
    def from_json(cls, metric: Mapping[str, Any]) -> "Estimate":
        """Build an estimate from the result of `as_json`. Other keys of `metric` are ignored."""
        return cls(metric["estimate"], metric.get("low"), metric.get("high"), metric.get("reason"))

    def transform(self, increasing_function: Callable[[float], float]) -> "Estimate":
        """Apply `increasing_function` to the estimate and to its limits."""
        if self.estimate is None:
            return self
        estimate = increasing_function(self.estimate)
        if self.low is None or self.high is None:
            return Estimate(float(estimate), reason=self.reason)
        return Estimate.from_limits(estimate, increasing_function(self.low), increasing_function(self.high))

    def drop_interval(self, reason: str) -> "Estimate":
        """Return the point estimate alone. `reason` is a clause that follows "No interval: "."""
        return self if self.estimate is None else Estimate(self.estimate, reason=reason)

    def as_json(self) -> dict[str, float | str | None]:
        """Convert the estimate to its form in metrics.json.

        Returns
        -------
        dict
            ``{"estimate", "low", "high"}``, with ``"reason"`` added if the limits are None. If the statistic is not
            estimable, ``{"estimate": None, "reason": ...}``.

        Examples
        --------
        >>> Estimate(0.8, 0.75, 0.85).as_json()
        {'estimate': 0.8, 'low': 0.75, 'high': 0.85}
        """
        if self.estimate is None:
            return {"estimate": None, "reason": self.reason}
        metric: dict[str, float | str | None] = {"estimate": self.estimate, "low": self.low, "high": self.high}
        return metric if self.reason is None else metric | {"reason": self.reason}


class Statistic(NamedTuple):
    """An estimate whose interval takes the predictions as fixed, and the `fold_values` of `widen_interval`."""

    estimate: Estimate
    fold_values: FloatArray = np.empty(0)


def make_point_estimate(value: float, reason: str) -> Estimate:
    """Return `value` without an interval, for `reason`. A value that is not finite is not estimable."""
    return Estimate.from_limits(value, value, value).drop_interval(reason)


def make_not_estimable(reason: str) -> Estimate:
    """Return an estimate with no value. `reason` is a clause that follows "Not estimable: "."""
    return Estimate(None, reason=reason)


def format_decimal(value: float, digits: int = 2, *, percent: bool = False) -> str:
    """Format `value` with `digits` decimal places, thousands separators and a typographic minus sign."""
    text = f"{value:z,.{digits}%}" if percent else f"{value:z,.{digits}f}"
    return text.replace("-", "−")


def format_estimate(estimate: Estimate, digits: int = 2, *, percent: bool = False) -> str:
    """Format an estimate as "0.80 (0.75 to 0.85)", as "0.80", or as "not estimable: <reason>"."""
    point, limits = format_estimate_parts(estimate, digits, percent=percent)
    if estimate.estimate is None:
        return f"{point}: {estimate.reason}"
    return f"{point} ({limits})" if limits else point


def format_estimate_parts(estimate: Estimate, digits: int = 2, *, percent: bool = False) -> tuple[str, str]:
    """Format the point estimate and the interval separately. The second text is empty if there is no interval.

    Up to two decimal places are added to `digits` if rounding would show a percentage as 0% or 100%, or would hide
    the sign of a limit. A limit that is too near 0 even for that is shown as a bound, such as "<0.001".
    """
    if estimate.estimate is None:
        return "not estimable", ""
    limits = [] if estimate.low is None or estimate.high is None else [estimate.low, estimate.high]
    if percent:
        distances = [100 * abs(estimate.estimate - bound) for bound in (0, 1)]
    else:
        distances = [abs(limit) for limit in limits if digits and round(limit, digits + 2)]
    min_distance = min(filter(None, distances), default=1)
    digits = next((count for count in (digits, digits + 1) if round(min_distance, count)), digits + 2)

    point = format_decimal(estimate.estimate, digits, percent=percent)
    if not limits:
        return point, ""
    low, high = (_format_limit(limit, digits, percent=percent) for limit in limits)
    return point, f"{low.removesuffix('%')} to {high}"


def _format_limit(limit: float, digits: int, *, percent: bool) -> str:
    if percent or not digits or not limit or round(limit, digits):
        return format_decimal(limit, digits, percent=percent)
    min_magnitude = format_decimal(10**-digits, digits)
    return f"<{min_magnitude}" if limit > 0 else f">−{min_magnitude}"
