"""Prior knowledge of each variable's effect on an outcome or product: its direction, and its expected curve."""

from collections.abc import Collection
from dataclasses import dataclass
from functools import cache
from typing import Any

import numpy as np

from gibleed.clinical.variables import get_variable
from gibleed.utils.resources import load_packaged_toml
from gibleed.utils.text import split_commas
from gibleed.utils.typing import FloatArray

# Values of a variable, and the log-odds at each.
PriorCurve = tuple[FloatArray, FloatArray]
# The points of an item are divided by the number of its variables to this power. The GAM scales down correlated curves
# by the remaining power, so that duplicates of one measurement together keep its points.
SHARED_ITEM_EXPONENT = 0.3


@dataclass(frozen=True)
class Direction:
    """The expected direction of one variable's effect on one target."""

    # 1 if a higher value, or "yes", raises the target; -1 if it lowers it; 0 if unconstrained.
    sign: int
    # Whether the sign is a monotonic constraint. Otherwise it is a prior, which the data may overrule.
    is_constraint: bool


FREE_DIRECTION = Direction(0, False)
_DIRECTIONS_BY_KEY = {
    "up": Direction(1, True),
    "down": Direction(-1, True),
    "likely_up": Direction(1, False),
    "likely_down": Direction(-1, False),
}


def get_direction(variable_name: str, target_name: str, *, bleed: str | None = None) -> Direction:
    """Return a variable's direction for a target. `bleed` adds the directions that hold only in that type of bleed."""
    return _get_target_directions(target_name, bleed).get(variable_name, FREE_DIRECTION)


def get_prior_curves(target: str, variables: Collection[str], *, bleed: str | None = None) -> dict[str, PriorCurve]:
    """Return the prior mean curve of each of `variables` that has one for `target`.

    A curve is a pair of arrays: values in the dictionary's unit, and the log-odds at each. The values of a yes/no
    variable are 0 and 1, and those of a category are the indices of its levels in the dictionary. `bleed` adds the
    effects that hold only in that type of bleed.
    """
    entries = _load_prior_curve_entries()
    sections = entries["targets"].get(target, {})
    curves: dict[str, PriorCurve] = {}
    for section in ("all", *_list_bleed_sections(bleed)):
        for scale, log_odds_per_point in sections.get(section, {}).items():
            for item in entries["scales"][scale].values():
                available_names = [name for name in item if name in variables]
                for name in available_names:
                    values, points = _parse_points(name, item[name])
                    curve = (values, points * log_odds_per_point / len(available_names) ** SHARED_ITEM_EXPONENT)
                    curves[name] = _add_curves(curves[name], curve) if name in curves else curve
    return curves


def _parse_points(name: str, entry: float | dict[str, float] | list[list[float]]) -> PriorCurve:
    if isinstance(entry, dict):
        entry = [[index, entry[level]] for index, level in enumerate(get_variable(name).levels)]
    elif not isinstance(entry, list):
        entry = [[0, 0], [1, entry]]
    values, points = np.array(entry, dtype=float).T
    return values, points


def _add_curves(first: PriorCurve, second: PriorCurve) -> PriorCurve:
    values = np.union1d(first[0], second[0])
    return values, np.interp(values, *first) + np.interp(values, *second)


def _list_bleed_sections(bleed: str | None) -> tuple[str, ...]:
    """List the sections of a data file that apply to a type of bleed, from the general to the specific."""
    return () if bleed is None or bleed == "other" else ("gi", bleed)


@cache
def _load_direction_tables() -> dict[str, dict[str, Any]]:
    tables = load_packaged_toml("clinical/data/directions.toml")
    return {target: tables[table.get("same_as", target)] for target, table in tables.items()}


@cache
def _get_target_directions(target_name: str, bleed: str | None) -> dict[str, Direction]:
    table = _load_direction_tables().get(target_name, {})
    # Later sections override earlier ones.
    sections = [table, *(table.get(section, {}) for section in _list_bleed_sections(bleed))]
    return {
        name: direction
        for section in sections
        for key, direction in _DIRECTIONS_BY_KEY.items()
        for name in split_commas(section.get(key, ""))
    }


@cache
def _load_prior_curve_entries() -> dict[str, Any]:
    return load_packaged_toml("clinical/data/severity.toml")
