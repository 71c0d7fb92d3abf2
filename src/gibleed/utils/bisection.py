"""Bisection. Importing scipy.optimize for its root finders would add 0.2 s to each process of a run."""

from collections.abc import Callable

_STEP_COUNT = 50


def bisect_interval(is_below: Callable[[float], bool], low: float, high: float) -> float:
    """Return the largest value from `low` to `high` for which `is_below` is true, or `low` if there is none."""
    for _ in range(_STEP_COUNT):
        middle = (low + high) / 2
        if is_below(middle):
            low = middle
        else:
            high = middle
    return float(low)
