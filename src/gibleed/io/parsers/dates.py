"""Parsing dates in the formats that spreadsheets write, and bare years. The time of day is dropped."""

import calendar
import math
import re
from collections.abc import Collection
from dataclasses import dataclass
from datetime import date, timedelta
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray

from gibleed.io.cache import memoize
from gibleed.io.parsers.base import MISSING_MEASUREMENT_WORDS, factorize_cells, find_row_indices, normalize_cells
from gibleed.utils.text import normalize_cell
from gibleed.utils.typing import BoolArray, IntArray

DateOrder = Literal["dmy", "mdy", "ymd"]

MIN_YEAR = 1900
MAX_YEAR = 2299
_MONTH_NAMES = (
    "january", "february", "march", "april", "may", "june", "july", "august", "september", "october", "november",
    "december",
)  # fmt: skip
_MONTHS = {name[:size]: month for month, name in enumerate(_MONTH_NAMES, start=1) for size in (3, 4, len(name))}
_TIME_OF_DAY = re.compile(r"(?:t|,? )\d{1,2}:\d\d.*")
_DATE_PART = re.compile(r"(\d{1,8})(?:st|nd|rd|th)?|([a-z]+)")
_SERIAL = re.compile(r"([2-6]\d{4})(?:[.,]\d+)?")
_MAX_USUAL_YEAR_COUNT = 12
SERIAL_EPOCH = date(1899, 12, 30)
_ORDERS: tuple[DateOrder, ...] = ("dmy", "mdy", "ymd")
# Dates that mean a missing value: a spreadsheet's or SPSS's day zero, Castor EDC's years 2995 to 2999, the last year
# of SQL, and the codes of numeric columns.
_PLACEHOLDER = re.compile(
    r"0+|-9[5-9]|-?9{3,8}|0+\D0+\D0+|11\D11\D1111|1582\D10\D14|14\D(?:10|oct)\D1582"
    r"|(?:299[5-9]|9999)\D\d\d?\D\d\d?|\d\d?\D\d\d?\D(?:299[5-9]|9999)"
    r"|1899\D12\D3[01]|(?:3[01]\D12|12\D3[01])\D1899|1900\D0?1\D0?[01]|0?[01]\D(?:0?[01]|jan)\D1900"
)
# How the readers render a cell that a spreadsheet stores as a date, and the text dates that it fails to convert.
_CONVERTED_DATE = re.compile(rf"\d{{4}}-\d\d-\d\d|{_SERIAL.pattern}")
_TEXT_DATE = re.compile(r"\d\d?[-/.]\d\d?[-/.]\d\d(?:\d\d)?")
# The fraction of a year's dates with a day of 12 or under.
_LOW_DAY_FRACTION = 144 / 365.25
# Limits on the probability that chance alone would sort the days between converted and text cells as observed.
_MAX_PROBABLE_P_VALUE = 1e-3
_MAX_POSSIBLE_P_VALUE = 0.05
_MIN_FIXED_DAY_MONTHS = 4
# A half-converted column leaves 61% of its dates as text. With far fewer, something else produced the pattern.
_MIN_TEXT_FRACTION = 0.25
_MIN_RETAINED_FRACTION = 0.7


class Transposition(NamedTuple):
    """Date cells whose day and month a spreadsheet may have swapped. Only "corrected" ones are swapped back."""

    status: Literal["corrected", "probable", "possible"]
    row_indices: IntArray


@dataclass(frozen=True)
class ParsedDates:
    """A parsed column of dates, with NaT for each missing, unparsable or ambiguous cell."""

    # A bare year is its 1 January, and a bare month its first day.
    dates: NDArray[np.datetime64]
    unparsable_indices: IntArray
    # Cells such as 03/04/2024, if nothing in the column determines the order of day and month.
    ambiguous_indices: IntArray
    # Cells such as 1900-01-01, which are missing.
    placeholder_indices: IntArray
    transposition: Transposition | None


@memoize
def parse_dates(cells: pl.Series, order: DateOrder | None = None, *, missing: Collection[str] = ()) -> ParsedDates:
    """Parse one table's column of dates. `order` applies to text such as 03/04/2024; `missing` lists missing codes."""
    texts, text_indices = factorize_cells(cells)
    missing_words = MISSING_MEASUREMENT_WORDS | {_TIME_OF_DAY.sub("", code) for code in normalize_cells(missing)}
    words = [_TIME_OF_DAY.sub("", normalize_cell(text)) for text in texts]
    placeholder_indices = [index for index, word in enumerate(words) if _PLACEHOLDER.fullmatch(word)]
    missing_words |= {words[index] for index in placeholder_indices}
    interpretations = {word: {} if word in missing_words else _parse_in_each_order(word) for word in set(words)}
    orders = [order] if order else _find_possible_orders(list(interpretations.values()))
    distinct_dates = []
    unparsable_indices = []
    ambiguous_indices = []
    for index, word in enumerate(words):
        candidates = {value for candidate in orders if (value := interpretations[word].get(candidate))}
        if len(candidates) > 1:
            ambiguous_indices.append(index)
        elif not candidates and word not in missing_words:
            unparsable_indices.append(index)
        distinct_dates.append(candidates.pop() if len(candidates) == 1 else None)
    dates = np.array(distinct_dates, dtype="datetime64[D]")[text_indices]
    converted_mask, text_mask = (
        np.array([bool(pattern.fullmatch(word)) for word in words])[text_indices] & ~np.isnat(dates)
        for pattern in (_CONVERTED_DATE, _TEXT_DATE)
    )
    transposition = _detect_transposition(dates, converted_mask, text_mask)
    if transposition and transposition.status == "corrected":
        dates[transposition.row_indices] = _swap_day_and_month(dates[transposition.row_indices])
    return ParsedDates(
        dates,
        find_row_indices(text_indices, unparsable_indices),
        find_row_indices(text_indices, ambiguous_indices),
        find_row_indices(text_indices, placeholder_indices),
        transposition,
    )


def _detect_transposition(
    dates: NDArray[np.datetime64], converted_mask: BoolArray, text_mask: BoolArray
) -> Transposition | None:
    """Detect a column that a spreadsheet imported with the wrong order of day and month.

    It converts 05/01/2024 to the wrong date, and leaves 14/01/2024 as text because there is no 14th month. So the
    converted cells have days of 12 or under, and the text cells days over 12.
    """
    if not converted_mask.any() or not text_mask.any():
        return None
    low_day_mask = (dates - dates.astype("datetime64[M]")).astype(np.int64) < 12
    candidate_indices = np.flatnonzero(converted_mask & low_day_mask)
    row_indices = candidate_indices[_swap_day_and_month(dates[candidate_indices]) != dates[candidate_indices]]
    if not len(row_indices) or _is_fixed_day_of_month(dates[candidate_indices], dates[text_mask]):
        return None
    # Visits on one date share its form, so each date counts once as evidence.
    converted_low_count, converted_high_count, text_low_count, text_high_count = (
        len(np.unique(dates[form_mask & day_mask]))
        for form_mask in (converted_mask, text_mask)
        for day_mask in (low_day_mask, ~low_day_mask)
    )
    converted_p_value = _compute_binomial_tail_bound(converted_low_count, converted_high_count, _LOW_DAY_FRACTION)
    text_p_value = _compute_binomial_tail_bound(text_high_count, text_low_count, 1 - _LOW_DAY_FRACTION)
    p_value = converted_p_value * text_p_value
    if converted_high_count or text_low_count:
        # Some cells were retyped, or came from another source. Which of the converted cells are wrong is unknown.
        is_probable = p_value < _MAX_PROBABLE_P_VALUE**2 and (
            text_p_value < _MAX_PROBABLE_P_VALUE or not text_low_count
        )
        is_probable |= not converted_high_count and converted_p_value < _MAX_PROBABLE_P_VALUE
        return Transposition("probable", row_indices) if is_probable else None
    if p_value > _MAX_PROBABLE_P_VALUE:
        return Transposition("possible", row_indices) if p_value < _MAX_POSSIBLE_P_VALUE else None
    converted_dates = dates[candidate_indices]
    text_dates = dates[text_mask]
    # Dates that are correct already lie among the text dates, and swapping them would move many of them away.
    retained_count = _count_near(_swap_day_and_month(converted_dates), text_dates)
    is_corroborated = retained_count >= _MIN_RETAINED_FRACTION * _count_near(converted_dates, text_dates)
    is_corroborated &= len(text_dates) >= _MIN_TEXT_FRACTION * (len(text_dates) + len(converted_dates))
    return Transposition("corrected" if is_corroborated else "probable", row_indices)


def _is_fixed_day_of_month(converted_dates: NDArray[np.datetime64], text_dates: NDArray[np.datetime64]) -> bool:
    """Return whether the converted dates share one day of the month, as dates known only by their month do.

    Transposed dates share one too, if all visits were in one month. The text dates are then in that month.
    """
    converted_months = converted_dates.astype("datetime64[M]")
    day_indices = np.unique((converted_dates - converted_months).astype(np.int64))
    if len(day_indices) > 1 or len(np.unique(converted_months)) < _MIN_FIXED_DAY_MONTHS:
        return False
    return bool(np.mean(text_dates.astype("datetime64[M]").astype(np.int64) % 12 == day_indices[0]) < 0.25)


def _compute_binomial_tail_bound(success_count: int, failure_count: int, probability: float) -> float:
    """Return the Chernoff bound on the probability of `success_count` or more successes, exact with no failure."""
    trial_count = success_count + failure_count
    if success_count <= probability * trial_count:
        return 1.0
    counts_and_rates = ((success_count, probability), (failure_count, 1 - probability))
    return math.exp(sum(count * math.log(rate * trial_count / count) for count, rate in counts_and_rates if count))


def _count_near(dates: NDArray[np.datetime64], reference_dates: NDArray[np.datetime64]) -> int:
    """Count the `dates` within a month of the range of `reference_dates`."""
    return int(np.count_nonzero((dates >= reference_dates.min() - 31) & (dates <= reference_dates.max() + 31)))


def _swap_day_and_month(dates: NDArray[np.datetime64]) -> NDArray[np.datetime64]:
    """Swap day and month. Every day must be 12 or under."""
    januaries = dates.astype("datetime64[Y]").astype("datetime64[M]")
    months = dates.astype("datetime64[M]")
    swapped_months = januaries + (dates - months).astype(np.int64)
    return swapped_months.astype("datetime64[D]") + (months - januaries).astype(np.int64)


def is_full_date(word: str) -> bool:
    """Return whether a date that `parse_dates` accepts has a day, and not only a year or a month."""
    return bool(_SERIAL.fullmatch(word)) or len(_DATE_PART.findall(word)) == 3 or (len(word) == 8 and word.isdigit())


def format_years(dates: NDArray[np.datetime64]) -> NDArray[np.str_]:
    """Return the year of each date as text."""
    return np.datetime_as_string(dates, unit="Y")


def _find_possible_orders(interpretations: list[dict[DateOrder, date]]) -> list[DateOrder]:
    """Return the orders that fit every date. If none does, the column mixes orders, so all of them are returned."""
    consistent_orders = [
        order
        for order in _ORDERS
        if all(order in dates_by_order for dates_by_order in interpretations if dates_by_order)
    ]
    # 31/01/24 fits with the year first too, but an entire column in that order would span thirty years.
    year_counts = {
        order: len({dates_by_order[order].year for dates_by_order in interpretations if dates_by_order})
        for order in consistent_orders
    }
    # The year comes last far more often, so that is ruled out only by more years than a cohort usually spans.
    likely_orders = (
        order
        for order in consistent_orders
        if year_counts[order] <= max(3 * min(year_counts.values()), 0 if order == "ymd" else _MAX_USUAL_YEAR_COUNT)
    )
    return list(likely_orders) or list(_ORDERS)


def _parse_in_each_order(word: str) -> dict[DateOrder, date]:
    """Return the date that `word` denotes under each order for which it is valid."""
    if serial := _SERIAL.fullmatch(word):
        return dict.fromkeys(_ORDERS, SERIAL_EPOCH + timedelta(days=int(serial[1])))
    parts = [number or name for number, name in _DATE_PART.findall(word)]
    if len(parts) == 1 and len(parts[0]) == 8 and parts[0].isdigit():
        parts = [parts[0][:4], parts[0][4:6], parts[0][6:]]
    numbers = [part for part in parts if part.isdigit()]
    months = [_MONTHS.get(part) for part in parts if not part.isdigit()]
    if not numbers or len(parts) > 3 or len(months) > 1 or None in months:
        return {}
    if len(numbers) == 3 and len(numbers[0]) != 4:
        first, second, third = numbers
        candidates = (
            _build_date(third, second, first),
            _build_date(third, first, second),
            _build_date(first, second, third),
        )
        return {order: value for order, value in zip(_ORDERS, candidates, strict=True) if value}
    value = _parse_unambiguous_date(numbers, [str(month) for month in months])
    return dict.fromkeys(_ORDERS, value) if value else {}


def _parse_unambiguous_date(numbers: list[str], named_months: list[str]) -> date | None:
    """Parse a date that has a month name, begins with its year, or has no day."""
    if len(numbers[0]) == 4:
        year, *rest = numbers
    elif len(numbers[-1]) == 4 or (named_months and len(numbers) == 2):
        *rest, year = numbers
    else:
        return None
    return _build_date(year, *[*named_months, *rest, "1", "1"][:2])


def _build_date(year: str, month: str, day: str) -> date | None:
    # As in POSIX, 69 to 99 are in the 1900s, and 00 to 68 in the 2000s.
    full_year = int(year) + (0 if len(year) != 2 else 2000 if int(year) < 69 else 1900)
    if not (MIN_YEAR <= full_year <= MAX_YEAR and 1 <= int(month) <= 12):
        return None
    return (
        date(full_year, int(month), int(day))
        if 1 <= int(day) <= calendar.monthrange(full_year, int(month))[1]
        else None
    )
