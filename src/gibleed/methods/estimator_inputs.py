"""Converting the arguments of the scikit-learn estimators: data frames, sample weights, directions and units."""

import sys
import warnings
from collections import Counter
from collections.abc import Mapping, Sequence
from decimal import Decimal
from numbers import Integral, Real
from typing import Any, get_args

import numpy as np
import polars as pl
from numpy.typing import ArrayLike
from sklearn.utils import check_array

from gibleed.clinical.priors import FREE_DIRECTION, Direction, PriorCurve, get_direction, get_prior_curves
from gibleed.clinical.units import Unit
from gibleed.clinical.variables import find_unit, find_variable, get_variable, list_targets
from gibleed.exceptions import InputError
from gibleed.methods.directions import CONFIGURABLE_DIRECTIONS
from gibleed.methods.inputs import MAX_CATEGORY_LEVELS, select_frequent_levels
from gibleed.study.schema import BleedType
from gibleed.utils.text import format_list, format_suggestion, quote_text
from gibleed.utils.typing import BoolArray, FloatArray

# The levels of each categorical column, by column index.
Categories = dict[int, tuple[str, ...]]

_BLEED_TYPES = get_args(BleedType)
# A lower mean weight suggests weights that were normalized to sum to 1, and not frequency weights.
_MIN_EXPECTED_MEAN_WEIGHT = 0.1
# With much larger weights, a fit to separable data loses the prior to rounding error.
_MAX_SAMPLE_WEIGHT = 1e6


def is_data_frame(X: object) -> bool:
    """Return whether `X` is a pandas or polars data frame, without importing pandas, which is optional."""
    pandas = sys.modules.get("pandas")
    return isinstance(X, pl.DataFrame) or (pandas is not None and isinstance(X, pandas.DataFrame))


def find_categories(frame: Any, row_mask: BoolArray) -> Categories:
    """Find the categorical columns of `frame` and their levels, from the rows in `row_mask`.

    A column is categorical if it has a categorical dtype, or holds text other than numbers.
    """
    categories = {}
    for index, column in enumerate(_get_columns(frame)):
        if _has_numeric_dtype(column):
            continue
        labels = [label for label, is_used in zip(_read_labels(column), row_mask, strict=True) if is_used and label]
        level_counts = Counter(labels)
        if not _has_categorical_dtype(column):
            text_levels = [level for level in level_counts if _parse_number(level) is None]
            if not text_levels:
                continue
            # Treating a measurement with a few entries such as "<5" as a category would give plausible wrong risks.
            if 2 * sum(level_counts[level] for level in text_levels) < len(labels):
                raise InputError(
                    f"Column {quote_text(column.name)} holds mostly numbers, but also {_format_levels(text_levels)}. "
                    "Replace that text with numbers or missing values, or give the column a categorical dtype.",
                    code="estimator.mixed_column",
                )
        if len(level_counts) > MAX_CATEGORY_LEVELS:
            warnings.warn(
                f"Column {quote_text(column.name)} has {len(level_counts):,} levels. The {MAX_CATEGORY_LEVELS} most "
                "frequent are modelled, and the others are treated as missing.",
                stacklevel=2,
            )
        categories[index] = select_frequent_levels(level_counts)
    return categories


def encode_frame(frame: Any, categories: Categories, *, warn_unknown_levels: bool) -> FloatArray:
    """Convert `frame` to floats: a categorical value becomes its level's index, and an unknown level becomes NaN."""
    values = np.empty(frame.shape, order="F")
    for index, column in enumerate(_get_columns(frame)):
        if index not in categories:
            values[:, index] = _read_numbers(column)
            continue
        labels = _read_labels(column)
        codes: dict[str, float] = {level: code for code, level in enumerate(categories[index])}
        values[:, index] = [codes.get(label, np.nan) for label in labels]
        unknown_levels = sorted(set(labels) - set(codes) - {""})
        if unknown_levels and warn_unknown_levels:
            warnings.warn(
                f"Column {quote_text(column.name)} has levels that the model was not fitted on, which are treated as "
                f"missing: {_format_levels(unknown_levels)}.",
                stacklevel=2,
            )
    return values


def validate_sample_weight(sample_weight: ArrayLike | None, row_count: int) -> FloatArray:
    """Return `sample_weight` as finite, non-negative floats, not all zero; ones if it is None."""
    if sample_weight is None:
        return np.ones(row_count)
    weights = check_array(sample_weight, ensure_2d=False, dtype=np.float64, input_name="sample_weight")
    if weights.shape != (row_count,):
        raise InputError(
            f"sample_weight has shape {weights.shape}; expected ({row_count},), one weight for each row of X.",
            code="estimator.sample_weight_shape",
        )
    if weights.min() < 0:
        raise InputError(
            f"sample_weight contains {weights.min():g}; expected no negative weight.",
            code="estimator.negative_sample_weight",
        )
    if weights.max() > _MAX_SAMPLE_WEIGHT:
        raise InputError(
            f"sample_weight contains {weights.max():g}; expected frequency weights of at most "
            f"{_MAX_SAMPLE_WEIGHT:,.0f}. For relative weights, divide them by their mean.",
            code="estimator.large_sample_weight",
        )
    if not weights.any():
        raise InputError(
            "Every sample_weight is zero; expected at least one positive weight.", code="estimator.zero_sample_weights"
        )
    positive_weights = weights[weights > 0]
    if positive_weights.mean() < _MIN_EXPECTED_MEAN_WEIGHT:
        warnings.warn(
            f"sample_weight sums to {weights.sum():.3g} over {len(positive_weights):,} rows, so the model is fitted as "
            "if to that many rows. For relative weights, divide them by their mean.",
            stacklevel=2,
        )
    return weights


def resolve_column_directions(
    column_names: Sequence[str],
    categories: Categories,
    target: str | None,
    directions: Mapping[Any, str] | None,
    bleed: str | None,
) -> list[Direction]:
    """Return each column's direction: the dictionary's for `target`, unless `directions` overrides it."""
    if bleed is not None and bleed not in _BLEED_TYPES:
        raise InputError(
            f"bleed is {bleed!r}; expected None or one of {', '.join(_BLEED_TYPES)}.", code="estimator.unknown_bleed"
        )
    column_directions = [FREE_DIRECTION] * len(column_names)
    if target is not None:
        _check_target(target)
        column_directions = [get_direction(name, target, bleed=bleed) for name in column_names]
    for key, value in (directions or {}).items():
        index = _find_column_index(key, column_names)
        if value not in CONFIGURABLE_DIRECTIONS:
            raise InputError(
                f'directions[{key!r}] is {value!r}; expected "up", "down" or "free".'
                f"{format_suggestion(str(value), CONFIGURABLE_DIRECTIONS)}",
                code="estimator.unknown_direction",
            )
        column_directions[index] = CONFIGURABLE_DIRECTIONS[value]
    for index in categories:
        if column_directions[index].is_constraint:
            name = column_names[index]
            raise InputError(
                f"Column {quote_text(name)} has a direction, from `target` or `directions`, but is categorical. "
                f'Convert it to numbers or booleans, or set directions={{{name!r}: "free"}}.',
                code="estimator.direction_for_category",
            )
        column_directions[index] = FREE_DIRECTION
    return column_directions


def resolve_column_curves(
    columns: Mapping[str, FloatArray],
    *,
    units: Mapping[str, str],
    target: str | None,
    directions: Mapping[Any, str] | None,
    bleed: str | None,
) -> dict[str, PriorCurve]:
    """Return the prior curve for `target` of each column that has one, in that column's unit.

    `columns` holds the values of each column of X, by name and in order. A "free" column has no curve.
    """
    if target is None:
        raise InputError(
            'units is set but target is None; expected a target, such as "transfusion", whose priors to use.',
            code="estimator.units_without_target",
        )
    names = list(columns)
    column_units = {name: _find_column_unit(name, text, columns) for name, text in units.items()}
    free_names = {names[_find_column_index(key, names)] for key, value in (directions or {}).items() if value == "free"}
    curves = get_prior_curves(target, set(names) - free_names, bleed=bleed)
    if undeclared_names := [name for name in curves if get_variable(name).needs_unit and name not in units]:
        raise InputError(
            f"units has no entry for {format_list(sorted(undeclared_names), 5)}; expected the unit of every column "
            'that can have several, as in units={"haemoglobin": "g/dL"}.',
            code="estimator.missing_unit",
        )
    for name in curves.keys() & column_units.keys():
        knots, log_odds = curves[name]
        curves[name] = (column_units[name].from_canonical(knots), log_odds)
    return curves


def _find_column_unit(name: str, text: str, columns: Mapping[str, FloatArray]) -> Unit:
    """Return the unit that `text` names for the column `name`, after checking that its median is plausible in it."""
    variable = find_variable(name) if name in columns else None
    if variable is None or not variable.units:
        raise InputError(
            f"units has the key {name!r}; expected a column of X that is named after a measurement in the dictionary, "
            f"such as haemoglobin.{format_suggestion(str(name), [key for key in columns if key != name])}",
            code="estimator.unknown_column",
        )
    unit = find_unit(variable, str(text))
    if unit is None:
        raise InputError(
            f"units[{name!r}] is {text!r}; expected one of {', '.join(repr(known.name) for known in variable.units)}.",
            code="estimator.unknown_unit",
        )
    recorded_values = columns[name][~np.isnan(columns[name])]
    if variable.plausible_median and len(recorded_values):
        median = np.median(recorded_values)
        low, high = unit.from_canonical(variable.plausible_median)
        if not low <= median <= high:
            raise InputError(
                f"Column {quote_text(name)} has a median of {median:.3g}; expected {low:.3g} to {high:.3g} in "
                f"{unit.name}. Correct units[{name!r}].",
                code="estimator.implausible_unit",
            )
    return unit


def _check_target(target: str) -> None:
    target_names = [known_target.name for known_target in list_targets()]
    if target not in target_names:
        raise InputError(
            f"target is {target!r}; expected None or one of {', '.join(target_names)}."
            f"{format_suggestion(str(target), target_names)}",
            code="estimator.unknown_target",
        )


def _find_column_index(key: object, column_names: Sequence[str]) -> int:
    if isinstance(key, str) and key in column_names:
        return column_names.index(key)
    if isinstance(key, Integral) and 0 <= int(key) < len(column_names):
        return int(key)
    raise InputError(
        f"directions has the key {key!r}; expected the name of a column of X, or an index from 0 to "
        f"{len(column_names) - 1}.{format_suggestion(key, column_names) if isinstance(key, str) else ''}",
        code="estimator.unknown_column",
    )


def _get_columns(frame: Any) -> list[Any]:
    return frame.get_columns() if isinstance(frame, pl.DataFrame) else [column for _, column in frame.items()]


def _has_numeric_dtype(column: Any) -> bool:
    if isinstance(column, pl.Series):
        return column.dtype.is_numeric() or column.dtype == pl.Boolean
    return column.dtype.kind in "biuf"


def _has_categorical_dtype(column: Any) -> bool:
    if isinstance(column, pl.Series):
        return isinstance(column.dtype, pl.Categorical | pl.Enum)
    return column.dtype.name == "category"


def _read_numbers(column: Any) -> FloatArray:
    if not _has_numeric_dtype(column):
        labels = _read_labels(column)
        numbers = [_parse_number(label) if label else np.nan for label in labels]
        if None in numbers:
            raise InputError(
                f"Column {quote_text(column.name)} holds {quote_text(labels[numbers.index(None)])}; expected a number "
                "or a missing value, since the model treats this column as numeric.",
                code="estimator.text_in_numeric_column",
            )
        return np.array(numbers, dtype=float)
    if isinstance(column, pl.Series):
        return column.cast(pl.Float64).to_numpy()
    return column.to_numpy(dtype=float, na_value=np.nan)


def _read_labels(column: Any) -> list[str]:
    """Return each value as text, with an empty string for a missing value."""
    if isinstance(column, pl.Series):
        cells = column.to_list()
    else:
        if _has_categorical_dtype(column) and column.cat.categories.dtype.name.startswith("interval"):
            # The bands that `pandas.cut` makes.
            column = column.cat.rename_categories(str)
        cells = [None if is_missing else cell for cell, is_missing in zip(column.tolist(), column.isna(), strict=True)]
    return [_format_label(cell, column.name) for cell in cells]


def _format_label(cell: object, column_name: object) -> str:
    if cell is None:
        return ""
    if isinstance(cell, str):
        return cell.strip()
    if isinstance(cell, bool | np.bool_ | Integral):
        return str(int(cell))
    if isinstance(cell, Real | Decimal):
        # A missing value turns a pandas column of integer codes into floats, so 2.0 must be the level "2".
        number = float(cell)
        return "" if np.isnan(number) else repr(number).removesuffix(".0")
    raise InputError(
        f"Column {quote_text(column_name)} holds a value of type {type(cell).__name__}; expected numbers, booleans or "
        "text. Convert the column, or drop it.",
        code="estimator.unsupported_column_type",
    )


def _parse_number(label: str) -> float | None:
    try:
        return float(label)
    except ValueError:
        return None


def _format_levels(levels: Sequence[str]) -> str:
    return format_list([quote_text(level) for level in levels], 5)
