"""Interpreting the cells that a query returned, as the keys of a mapping's entry describe them."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from datetime import UTC, datetime, timedelta
from functools import reduce

import numpy as np
import polars as pl

from gibleed.clinical.patients import ABOVE
from gibleed.exceptions import InputError
from gibleed.extraction.tables.queries import NULL_TEXTS, NULL_VALUE_TEXTS, BoundEntry, check_exact_identifiers
from gibleed.extraction.tables.schema import MeasurementEntry, TableMapping, TimeSpec, ValueSpec
from gibleed.extraction.tables.times import TIME, normalize_times_of_day, parse_times
from gibleed.io.parsers.base import MISSING_MEASUREMENT_WORDS
from gibleed.io.parsers.categories import parse_boolean_word
from gibleed.io.parsers.numbers import parse_numbers
from gibleed.utils.text import normalize_cell, quote_text

# The time at which an offset without `since` is 0.
OFFSET_ORIGIN = datetime(2000, 1, 1)
_SECONDS_BY_UNIT = {"seconds": 1, "minutes": 60, "hours": 3600, "days": 86_400}
_MAX_OFFSET_SECONDS = 10**10
_MAX_CLOCK_CHANGE = timedelta(days=1)
_ZERO_FRACTION = r"^(-?\d+)\.0+$"


@dataclass
class Clock:
    """Puts all of a source's times in one time zone, and notices if that is impossible."""

    time_zone: str | None
    # A column that has times with a time zone, under True, and one that has times without, under False.
    _examples: dict[bool, str] = field(default_factory=dict)

    @property
    def time_type(self) -> pl.Datetime:
        return pl.Datetime("us", self.time_zone)

    def convert_to_local(self, times: pl.Series, is_zoned: pl.Series, is_date: pl.Series, location: str) -> pl.Series:
        """Return times of `time_type`, given `times` that are in UTC where `is_zoned` and otherwise clock times."""
        if is_zoned.any():
            self._examples.setdefault(True, location)
        if (times.is_not_null() & ~is_zoned & ~is_date).any():
            self._examples.setdefault(False, location)
        if self.time_zone is None and len(self._examples) > 1:
            raise InputError(
                f"{self._examples[True]} has times with a time zone, and {self._examples[False]} has times without. "
                'State the zone of the latter at the top of a mapping file, as in `time_zone = "Europe/London"`.',
                code="source.mixed_time_zones",
            )
        if self.time_zone is None:
            return times
        zoned_times = times.dt.replace_time_zone("UTC").dt.convert_time_zone(self.time_zone)
        return zoned_times.zip_with(is_zoned, self.add_time_zone(times))

    def add_time_zone(self, clock_times: pl.Series) -> pl.Series:
        """Return times of `time_type`. One that a change of clocks repeats or skips has the offset from before it."""
        if self.time_zone is None:
            return clock_times
        times, earlier_times = (
            shifted_times.dt.replace_time_zone(self.time_zone, ambiguous="earliest", non_existent="null")
            for shifted_times in (clock_times, clock_times - _MAX_CLOCK_CHANGE)
        )
        return times.zip_with(times.is_not_null(), earlier_times + _MAX_CLOCK_CHANGE)


@dataclass(frozen=True)
class FieldReader:
    """Reads the fields of `rows`, whose columns are named by `BoundEntry.rename_columns`."""

    bound_entry: BoundEntry
    rows: pl.DataFrame
    mapping: TableMapping
    clock: Clock

    def read_identifiers(self, name: str | None) -> pl.Series:
        """Return a column as text, which is the same whether an identifier was stored as text, integer or float."""
        if name is None or f":{name}" not in self.rows:
            return self._repeat(None)
        cells = self.rows[f":{name}"]
        if cells.dtype.is_float():
            check_exact_identifiers(cells, self._locate(name))
        texts = _convert_to_text(cells, NULL_VALUE_TEXTS).str.replace(_ZERO_FRACTION, "$1")
        rounded_texts = texts.filter(texts.str.contains(r"^-?\d\.\d+[eE]\+\d+$"))
        if len(rounded_texts):
            remedy = "Export the column again from its origin, as integers or text."
            raise self._build_error(name, rounded_texts, "an identifier that has not been rounded", remedy)
        return texts

    def read_texts(self, specs: Sequence[ValueSpec] | None, *, is_code: bool = False) -> pl.Series:
        """Return the first of `specs` that is not empty, as trimmed text."""
        null_texts = NULL_TEXTS if is_code else NULL_VALUE_TEXTS
        columns = [_convert_to_text(self._read_cells(spec), null_texts) for spec in specs or ()]
        return reduce(pl.Series.fill_null, columns, self._repeat(None))

    def read_choices(self, key: str) -> pl.Series:
        """Return the field `key`, in lower case. Any word but those of the entry's CHOICES is an error."""
        entry = self.bound_entry.entry
        specs = getattr(entry, key)
        texts = self.read_texts(specs).str.to_lowercase()
        if len(invalid_texts := texts.filter(~texts.is_in(entry.CHOICES[key]))):
            expected = f"one of {', '.join(entry.CHOICES[key])}"
            raise self._build_error(specs[0].column, invalid_texts, expected, "Give the column a `map`.")
        return texts

    def read_flags(self, specs: Sequence[ValueSpec] | None) -> pl.Series:
        """Return a field of yes or no. Any other word is an error."""
        flags = self._repeat(None).cast(pl.Boolean)
        for spec in specs or ():
            texts = self.read_texts([spec])
            words = {text: normalize_cell(text).removesuffix(".0") for text in texts.drop_nulls().unique()}
            values = {text: parse_boolean_word(word) for text, word in words.items()}
            invalid_texts = [
                text for text, word in words.items() if values[text] is None and word not in MISSING_MEASUREMENT_WORDS
            ]
            if invalid_texts:
                remedy = 'List the cells in `map`, as in { column = "outcome", map = { died = true, home = false } }.'
                raise self._build_error(spec.column, pl.Series(invalid_texts), "yes or no", remedy)
            flags = flags.fill_null(texts.replace_strict(values, default=None, return_dtype=pl.Boolean))
        return flags

    def read_numbers(self, specs: Sequence[ValueSpec] | None, name: str = "") -> pl.Series:
        """Return a numeric field. Any other text is an error. For the variable `age`, "> 89" is 90."""
        numbers = self._repeat(None).cast(pl.Float64)
        for spec in specs or ():
            values = self._parse_numbers(self._read_cells(spec), spec.column, name)
            if spec.minus:
                values -= self._parse_numbers(self._get_column(spec.minus), spec.minus)
            numbers = numbers.fill_null(values)
        return numbers

    def read_results(self, specs: Sequence[ValueSpec] | None) -> tuple[pl.Series, pl.Series]:
        """Return a field's plain numbers, and the text of its other cells, such as "<5"."""
        numbers = self._repeat(None).cast(pl.Float64)
        texts = self._repeat(None)
        for spec in reversed(specs or ()):
            spec_numbers, spec_texts = self._split_results(self._read_cells(spec))
            if spec.minus:
                spec_numbers -= self._parse_numbers(self._get_column(spec.minus), spec.minus)
            has_result = spec_numbers.is_not_null() | spec_texts.is_not_null()
            numbers = spec_numbers.zip_with(has_result, numbers)
            texts = spec_texts.zip_with(has_result, texts)
        return numbers, texts

    def read_measurements(self, entry: MeasurementEntry) -> tuple[pl.Series, pl.Series]:
        """Return `value` and `value_text`. A result with a comparator is text, even if a number is stored beside it."""
        numbers, texts = self.read_results(entry.value)
        if entry.value_text:
            other_numbers, other_texts = self.read_results(entry.value_text)
            # Text is not a substitute for a number that the source chose not to store: its unit may differ.
            numbers = numbers if entry.value else other_numbers
            texts = texts.fill_null(other_texts)
        is_bound = texts.str.contains("^[<>≤≥＜＞]").fill_null(False)
        if entry.comparator:
            comparators = self.read_texts(entry.comparator).replace("=", None)
            has_comparator = comparators.is_not_null() & numbers.is_not_null()
            if has_comparator.any():
                texts = (comparators + numbers.cast(pl.String)).zip_with(has_comparator, texts)
                is_bound |= has_comparator
        return _keep(numbers, ~is_bound), _keep(texts, is_bound | numbers.is_null())

    def read_times(
        self, specs: Sequence[TimeSpec] | None, checked_mask: pl.Series | None = None
    ) -> tuple[pl.Series, pl.Series]:
        """Return local times, and whether each is only a date. An invalid cell within `checked_mask` is an error."""
        times = self._repeat(None).cast(self.clock.time_type)
        is_date = times.is_not_null()
        for spec in specs or ():
            if times.null_count() == 0:
                break
            is_needed = times.is_null() if checked_mask is None else times.is_null() & checked_mask
            read_spec = self._read_offsets if spec.unit else self._read_calendar_times
            spec_times, spec_is_date = read_spec(spec, is_needed)
            is_date = is_date.zip_with(times.is_not_null(), spec_is_date)
            times = times.fill_null(spec_times)
        return times, is_date

    def _read_calendar_times(self, spec: TimeSpec, checked_mask: pl.Series) -> tuple[pl.Series, pl.Series]:
        cells = self._read_cells(spec)
        if cells.null_count() == len(cells):
            return self._repeat(None).cast(self.clock.time_type), cells.is_not_null()
        if spec.time_of_day:
            dates, _ = self._read_calendar_times(spec.model_copy(update={"time_of_day": None}), checked_mask)
            clock_texts = normalize_times_of_day(_convert_to_text(self._get_column(spec.time_of_day), NULL_VALUE_TEXTS))
            cells = dates.dt.strftime("%Y-%m-%d") + (" " + clock_texts).fill_null("")
        elif not cells.dtype.is_temporal():
            cells = _convert_to_text(cells, NULL_VALUE_TEXTS)
        parsed = parse_times(cells, self.mapping.date_order, None if spec.time_of_day else spec.format)
        if len(invalid_cells := cells.filter(parsed.is_invalid & checked_mask)):
            name = spec.time_of_day or spec.column
            if parsed.is_ambiguous:
                message = (
                    f"{self._locate(name)}: has dates such as {quote_text(invalid_cells.min())}, whose day and month "
                    'could be in either order. Put `date_order = "dmy"` or "mdy" at the top of the mapping file.'
                )
                raise InputError(message, code="source.ambiguous_date")
            remedy = "Correct it, or give the column a `format`, an offset's `unit`, or a list of `missing` cells."
            if self.mapping.date_order:
                remedy += f' Dates are read with `date_order = "{self.mapping.date_order}"`.'
            raise self._build_error(name, invalid_cells, "a time such as 2024-01-31 14:30", remedy)
        times = self.clock.convert_to_local(parsed.time, parsed.is_zoned, parsed.is_date, self._locate(spec.column))
        return times, parsed.is_date

    def _read_offsets(self, spec: TimeSpec, checked_mask: pl.Series) -> tuple[pl.Series, pl.Series]:
        assert spec.unit
        seconds = self.read_numbers([spec]) * _SECONDS_BY_UNIT[spec.unit]
        if len(invalid_offsets := seconds.filter(seconds.abs() > _MAX_OFFSET_SECONDS) / _SECONDS_BY_UNIT[spec.unit]):
            raise self._build_error(spec.column, invalid_offsets, f"an offset in {spec.unit}", "Correct `unit`.")
        elapsed = (seconds * 1e6).round().cast(pl.Int64).cast(pl.Duration("us"))
        if isinstance(spec.since, str):
            origins, is_date = self._read_calendar_times(TimeSpec(column=spec.since), checked_mask)
            # Days are calendar days, and an offset from a date is a time of day.
            clock_times = self.clock.add_time_zone(origins.dt.replace_time_zone(None) + elapsed)
            return clock_times.zip_with(is_date | (spec.unit == "days"), origins + elapsed), is_date
        origin = spec.since or OFFSET_ORIGIN
        is_date = elapsed.is_not_null() & (spec.unit == "days") & (seconds % _SECONDS_BY_UNIT["days"] == 0)
        if not isinstance(origin, datetime):
            origin = datetime(origin.year, origin.month, origin.day)
        is_zoned = elapsed.is_not_null() & (origin.tzinfo is not None)
        origin = origin.astimezone(UTC).replace(tzinfo=None) if origin.tzinfo else origin
        times = pl.select(pl.lit(origin, TIME) + elapsed).to_series()
        return self.clock.convert_to_local(times, is_zoned, is_date, self._locate(spec.column)), is_date

    def _read_cells(self, spec: ValueSpec) -> pl.Series:
        """Return a constant or a column, after `missing` and `map`. A column that neither changes keeps its type."""
        if spec.column is None:
            return self._repeat(spec.value)
        cells = self._get_column(spec.column)
        if not spec.missing and spec.map is None:
            return cells
        if spec.missing:
            keys = _convert_to_text(cells, NULL_TEXTS).str.to_lowercase().str.replace(_ZERO_FRACTION, "$1")
            cells = _keep(cells, ~keys.is_in(list(map(normalize_cell_key, spec.missing))))
        if spec.map is None:
            return cells
        results = {normalize_cell_key(key): result for key, result in spec.map.items()}
        texts = _convert_to_text(cells, NULL_TEXTS)
        recoding = {text: results.get(normalize_cell_key(text), spec.default) for text in texts.drop_nulls().unique()}
        return texts.replace_strict(recoding, default=results.get(""), return_dtype=pl.String)

    def _split_results(self, cells: pl.Series) -> tuple[pl.Series, pl.Series]:
        if cells.dtype.is_numeric():
            # By way of text, 8.2 in 32 bits stays 8.2.
            numbers = (cells.cast(pl.String) if cells.dtype == pl.Float32 else cells).cast(pl.Float64)
            return _keep(numbers, numbers.is_finite()), self._repeat(None)
        texts = _convert_to_text(cells, NULL_VALUE_TEXTS)
        if self.mapping.decimal == ",":
            has_groups = texts.str.contains(r"^\D*[1-9]\d{0,2}(\.\d{3})+(,\d+)?$").fill_null(False)
            texts = texts.str.replace_all(".", "", literal=True).zip_with(has_groups, texts)
            texts = texts.str.replace(r"(\d),(\d)", "$1.$2")
        numbers = texts.cast(pl.Float64, strict=False)
        numbers = _keep(numbers, numbers.is_finite())
        return numbers, _keep(texts, numbers.is_null())

    def _parse_numbers(self, cells: pl.Series, column_name: str | None, name: str = "") -> pl.Series:
        numbers, texts = self._split_results(cells)
        if texts.null_count() == len(texts):
            return numbers
        parsed = parse_numbers(texts, name=name)
        bounds = np.zeros(len(texts)) if parsed.bounds is None else parsed.bounds
        # A unit in the cell may contradict the declared one, as in "6 months".
        invalid_indices = [parsed.unparsable_indices, *parsed.indices_by_remark.values()]
        invalid_indices += [indices for unit, indices in parsed.indices_by_unit.items() if unit != "years"]
        if name != "age":
            invalid_indices.append(np.flatnonzero(bounds))
        if len(invalid_texts := texts.gather(np.concatenate(invalid_indices))):
            remedy = "Correct it, or give the column a `map` or a list of `missing` cells."
            raise self._build_error(column_name, invalid_texts, "a number", remedy)
        return numbers.fill_null(pl.Series(parsed.values + (bounds == ABOVE), nan_to_null=True))

    def _get_column(self, name: str) -> pl.Series:
        return self.rows.get_column(f":{name}", default=self._repeat(None))

    def _repeat(self, text: str | None) -> pl.Series:
        return pl.repeat(text, len(self.rows), dtype=pl.String, eager=True)

    def _locate(self, column_name: str | None) -> str:
        return f"{self.bound_entry}, column {quote_text(column_name)}" if column_name else str(self.bound_entry)

    def _build_error(self, column_name: str | None, cells: pl.Series, expected: str, remedy: str) -> InputError:
        message = f"{self._locate(column_name)}: has {quote_text(cells.min())}; expected {expected}. {remedy}"
        return InputError(message, code="source.wrong_type")


def normalize_cell_key(text: str) -> str:
    """Return the key by which a cell matches the mapping file: in lower case, and with 12.0 as 12."""
    whole_part, point, fraction = text.strip().lower().partition(".")
    return whole_part if whole_part.lstrip("-").isdigit() and not fraction.strip("0") else whole_part + point + fraction


def _convert_to_text(cells: pl.Series, null_texts: list[str]) -> pl.Series:
    if cells.dtype.is_integer():
        return cells.cast(pl.String)
    if cells.dtype.is_float():
        return cells.fill_nan(None).cast(pl.String).str.strip_suffix(".0")
    texts = cells.cast(pl.String).str.strip_chars()
    return _keep(texts, ~texts.is_in(null_texts))


def _keep(values: pl.Series, kept_mask: pl.Series) -> pl.Series:
    """Return `values`, with null wherever `kept_mask` is not true."""
    return pl.select(pl.when(kept_mask).then(values)).to_series()
