"""Parsing times of day as people enter them (0135, 16:39, 4:39 pm, a fraction of a day), and timestamps."""

import math
import re
import unicodedata
from collections.abc import Collection
from dataclasses import dataclass
from datetime import timedelta

import numpy as np
import polars as pl

from gibleed.io.cache import memoize
from gibleed.io.parsers.base import (
    CASTOR_WORDS,
    MISSING_MEASUREMENT_WORDS,
    ParsedCells,
    factorize_cells,
    find_row_indices,
    normalize_cells,
)
from gibleed.io.parsers.dates import SERIAL_EPOCH, DateOrder, ParsedDates, is_full_date, parse_dates
from gibleed.utils.text import normalize_cell, normalize_whitespace
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

SECONDS_PER_DAY = 86_400
SECONDS_BY_UNIT = {"min": 60, "h": 3600, "d": SECONDS_PER_DAY}
_UNIT_ALIASES = {
    **dict.fromkeys(("min", "mins", "minute", "minutes", "分钟"), "min"),
    **dict.fromkeys(("h", "hr", "hrs", "hour", "hours", "小时"), "h"),
    **dict.fromkeys(("d", "day", "days", "天"), "d"),
}
_MAX_CELL_LENGTH = 60
_NAMED_TIMES = {"midnight": 0.0, "noon": 43_200.0, "midday": 43_200.0, "0": 0.0}
_CLOCK_TIME = re.compile(
    r"(?:(?P<period>上午|下午) ?)?(?P<hour>\d\d?)"
    r"(?:[:.h时点](?P<minute>\d\d)分?(?::(?P<second>\d\d)(?:\.\d+)?)?|[时点])?"
    r" ?(?:(?P<meridiem>[ap])\.?m\.?|h|hrs?)?"
)
# A spreadsheet removes the leading zero of 0135. With one or two digits left, they may be hours or minutes.
_COMPACT_TIME = re.compile(r"(?P<hour>\d\d?)(?P<minute>\d\d)(?:\.0| ?(?:h|hrs?))?")
# A spreadsheet or a statistics package stores a time of day on its day zero. On 1900-01-01, 00:00 may be 24:00.
_DAY_ZERO = re.compile(r"^(?:1899-12-3[01]|1900-01-00|1900-01-01(?!.00:00:00)|19(?:04|70)-01-01)[ t]")
_DAY_FRACTION = re.compile(r"0[.,]\d+(?:e-\d+)?")
_DOTTED_TIME = re.compile(r"(?:0?[1-9]|[12]\d|00)\.(?P<minute>\d\d)")
_SERIAL_TIMESTAMP = re.compile(r"(?P<date>\d{5})(?P<fraction>[.,]\d+)")
# A spreadsheet's number for a date from 1927 to 1954, which is credible only as a date of birth.
_EARLY_SERIAL = re.compile(r"1\d{4}(?:\.0)?")
_TIMESTAMPS = (
    re.compile(
        r"(?P<date>.*?[\d日])(?:t|,? (?:at |@ ?)?|(?<=日))(?P<time>(?:[上下]午 ?)?\d\d?(?:[:h时点]| ?[ap]\.?m).*)"
    ),
    re.compile(
        r"(?P<date>\d+([-/.])\w+\2\d+|\d\d? [a-z]+ \d+),? (?:at |@ ?)?(?P<time>\d\d\.?\d\d(?: ?h\w*)?|\d\.\d\d.*)"
    ),
)
_UTC_OFFSET = re.compile(r"(?<=\d) ?(?:z|utc|(?P<sign>[-+])(?P<hour>[01]\d):?(?P<minute>\d\d)?)$")
# A spreadsheet writes 00:00:00 after a date that has no time. True midnights are no more than this fraction of times.
_MAX_MIDNIGHT_FRACTION = 0.02


@dataclass(frozen=True)
class ParsedTimestamps:
    """A parsed column of dates, with the time of day that each cell states. Each array has an entry for every row."""

    parsed_dates: ParsedDates
    # Cells that give only a year or a month, which are NaT in `parsed_dates`.
    partial_mask: BoolArray
    # Seconds since midnight.
    times: ParsedCells
    # Seconds ahead of UTC, or NaN where the cell states none.
    utc_offsets: FloatArray
    # Dates whose year has two digits.
    short_year_mask: BoolArray


def find_duration_unit(text: str) -> str | None:
    """Return the key of SECONDS_BY_UNIT that `text` names, or None."""
    return _UNIT_ALIASES.get(normalize_cell(text))


@memoize
def parse_times(cells: pl.Series, *, missing: Collection[str] = ()) -> ParsedCells:
    """Parse one table's column of times of day into seconds since midnight. 24:00 is the end of the day."""
    texts, text_indices = factorize_cells(cells)
    missing_words = MISSING_MEASUREMENT_WORDS | CASTOR_WORDS | normalize_cells(missing)
    words = ["" if normalize_cell(text) in missing_words else _normalize_text(text) for text in texts]
    dotted_minutes = [int(match["minute"]) for word in words if (match := _DOTTED_TIME.fullmatch(word))]
    has_fractions = any(_DAY_FRACTION.fullmatch(word) and len(word) > 4 for word in words)

    def parse_word(word: str) -> float | None:
        if not word:
            return math.nan
        if _DAY_FRACTION.fullmatch(word):
            # 0.35 is 00:35 or 08:24, and only the other cells show which.
            if len(word) > 4 or (has_fractions and not dotted_minutes):
                return _convert_day_fraction(word)
            if has_fractions or not dotted_minutes:
                return None
        # Beside 16.75, 16.25 is in decimal hours.
        if max(dotted_minutes, default=0) > 59 and re.fullmatch(r"\d+\.\d+", word):
            return None
        return _parse_time(_DAY_ZERO.sub("", word))

    return _build_parsed_times([parse_word(word) for word in words], text_indices)


@memoize
def parse_timestamps(
    cells: pl.Series, order: DateOrder | None = None, *, missing: Collection[str] = ()
) -> ParsedTimestamps:
    """Parse one table's column of dates, each with or without a time. `order` is as for `parse_dates`."""
    texts, text_indices = factorize_cells(cells)
    missing_words = normalize_cells(missing)
    words = ["" if normalize_cell(text) in missing_words else _normalize_text(text) for text in texts]
    date_words, time_words, utc_offsets = zip(*map(_split_timestamp, words), strict=True)
    parsed_dates = parse_dates(pl.Series(date_words).gather(text_indices), order, missing=missing)
    partial_mask = ~np.array([*map(is_full_date, date_words)])[text_indices] & ~np.isnat(parsed_dates.dates)
    parsed_dates.dates[partial_mask] = np.datetime64("NaT")
    seconds = [
        math.nan if not word else _convert_day_fraction(word) if _DAY_FRACTION.fullmatch(word) else _parse_time(word)
        for word in time_words
    ]
    times = _build_parsed_times(seconds, text_indices)
    default_mask = np.array([bool(re.fullmatch(r"00:00:00(?:\.0+)?|0[.,]0+", word)) for word in time_words])[
        text_indices
    ]
    other_count = np.count_nonzero(times.values > 0)
    if not other_count or default_mask.sum() > max(1, _MAX_MIDNIGHT_FRACTION * other_count):
        times.values[default_mask] = np.nan
    short_year_mask = np.array([not re.search(r"\d{4}", word) for word in date_words])[text_indices]
    return ParsedTimestamps(parsed_dates, partial_mask, times, np.array(utc_offsets)[text_indices], short_year_mask)


def _normalize_text(text: str) -> str:
    """Unlike `normalize_cell`, keep the zeros of "16.00"."""
    return normalize_whitespace(unicodedata.normalize("NFKC", text)).casefold()


def _build_parsed_times(seconds: list[float | None], text_indices: IntArray) -> ParsedCells:
    unparsable_indices = [index for index, value in enumerate(seconds) if value is None]
    return ParsedCells(np.array(seconds, dtype=float)[text_indices], find_row_indices(text_indices, unparsable_indices))


def _split_timestamp(word: str) -> tuple[str, str, float]:
    """Return the date, the time of day or "", and the offset from UTC in seconds or NaN."""
    if len(word) > _MAX_CELL_LENGTH:
        return word, "", math.nan
    if _EARLY_SERIAL.fullmatch(word):
        return str(SERIAL_EPOCH + timedelta(days=int(word[:5]))), "", math.nan
    if serial := _SERIAL_TIMESTAMP.fullmatch(word):
        return serial["date"], f"0{serial['fraction']}", math.nan
    if not (match := _TIMESTAMPS[0].fullmatch(word) or _TIMESTAMPS[1].fullmatch(word)):
        return word, "", math.nan
    time_word = match["time"]
    if _DAY_ZERO.match(word) and word.startswith("1899") and _parse_time(time_word):
        # A time with no date. Its day zero would otherwise be a placeholder, and count as missing.
        return time_word, "", math.nan
    if not (offset := _UTC_OFFSET.search(time_word)):
        return match["date"], time_word, math.nan
    offset_seconds = 3600 * int(offset["hour"] or 0) + 60 * int(offset["minute"] or 0)
    return match["date"], time_word[: offset.start()], -offset_seconds if offset["sign"] == "-" else offset_seconds


def _convert_day_fraction(word: str) -> float:
    return round(float(word.replace(",", ".")) * SECONDS_PER_DAY)


def _parse_time(word: str) -> float | None:
    """Return the seconds since midnight of a clock time, or None if `word` is not one."""
    if word in _NAMED_TIMES:
        return _NAMED_TIMES[word]
    if not (match := _COMPACT_TIME.fullmatch(word) or _CLOCK_TIME.fullmatch(word)):
        return None
    parts = match.groupdict()
    hour, minute, second = (int(parts.get(key) or 0) for key in ("hour", "minute", "second"))
    meridiem = parts.get("meridiem") or {"上午": "a", "下午": "p"}.get(parts.get("period") or "")
    if meridiem:
        if not 1 <= hour <= 12:
            return None
        hour = hour % 12 + (12 if meridiem == "p" else 0)
    elif not parts["minute"] and word[-1] not in "时点":
        return None
    seconds = 3600 * hour + 60 * minute + second
    return seconds if minute < 60 and second < 60 and seconds <= SECONDS_PER_DAY else None
