"""Binding a mapping's entries to the tables of a source, and the Ibis queries that select their rows.

A query only joins and filters. Cells are interpreted afterwards, by `fields`, so that every engine gives one result.
"""

from collections.abc import Callable, Iterable, Iterator, Sequence
from datetime import timedelta
from typing import Any

import ibis
import polars as pl

from gibleed.exceptions import InputError
from gibleed.extraction.tables.engines.base import Engine, TableLocation
from gibleed.extraction.tables.schema import CodedEntry, DiagnosisEntry, Entry, TableMapping, TimeSpec, ValueSpec
from gibleed.utils.config import MAX_REPORTED_PROBLEMS
from gibleed.utils.text import format_list, format_suggestion, quote_text

# Beyond this, a 64-bit float does not hold every integer.
MAX_EXACT_FLOAT = 2**53
# How databases write a null. "NA" is not among them, since as a code it is sodium.
NULL_TEXTS = ["", "NULL", "null", "\\N"]
# How R and pandas write one.
NULL_VALUE_TEXTS = [*NULL_TEXTS, "NA", "N/A", "n/a", "NaN", "nan", "NaT", "None", "<NA>"]
_DAY = timedelta(days=1)
_CONSTANT_HINT = ' For a constant, write { value = "..." }.'

RowFilter = Callable[[ibis.Table], ibis.Table]


class BoundEntry:
    """An entry of a mapping whose tables and columns exist in the source."""

    def __init__(self, engine: Engine, section: str, name: str, entry: Entry, location: TableLocation) -> None:
        self.section = section
        self.name = name
        self.entry = entry
        self.location = location
        self._engine = engine
        # The main table is under the name "", and each joined table under its name in `join`.
        self._tables = {"": engine.get_table(location)}
        # By the mapping's name for a column: the name of its table, and its own name there.
        self._columns: dict[str, tuple[str, str]] = {}
        self._join_keys: dict[str, list[tuple[str, str]]] = {}
        if problems := [*self._bind_joins()] or [*self._bind_columns()]:
            raise InputError(*(message for _, message in problems), codes=[code for code, _ in problems])

    def __str__(self) -> str:
        return f"Table {quote_text(self.location)} (for {self.section}.{self.name})"

    def has_column(self, name: str) -> bool:
        """Return whether the source has the column, which is so unless it is one of `optional_columns`."""
        return name in self._columns

    def get_type(self, name: str) -> Any:
        """Return the Ibis type of a column."""
        table_name, column_name = self._columns[name]
        return self._tables[table_name][column_name].type()

    def check_join_keys(self) -> None:
        """Raise InputError if a joined table has two different rows for one key, which would repeat events."""
        for table_name in self._join_keys:
            table = self._select_joined_columns(table_name)
            key_names = [name for name in table.columns if name.startswith("key")]
            counts = table.drop_null(key_names).group_by(key_names).aggregate(row_count=ibis._.count())
            if len(self._engine.fetch_rows(counts.filter(counts.row_count > 1).select("row_count").limit(1))):
                keys = format_list([quote_text(key) for _, key in self._join_keys[table_name]])
                raise InputError(
                    f"{self}: the joined table {quote_text(table_name)} has several rows for one value of {keys}. Add "
                    "a column to `on`, so that each row is joined to at most one.",
                    code="source.duplicate_key",
                )

    def has_rows(self, names: Iterable[str] = ()) -> bool:
        """Return whether any row passes the entry's filters, and has a value in one of `names` if there are any."""
        rows = self._build_rows()
        columns = [rows[self._get_alias(name)] for name in names if self.has_column(name)]
        if conditions := [column.cast("string").strip().notin(NULL_VALUE_TEXTS) for column in columns]:
            rows = rows.filter(ibis.or_(*conditions))
        return len(self._engine.fetch_rows(rows.limit(1).select(is_found=1))) > 0

    def fetch_terms(self, names: Sequence[str]) -> pl.DataFrame:
        """Return the distinct combinations of the columns `names`, each with a `term_key` for `fetch_keys`."""
        rows = self._build_rows()
        terms = self._select(rows, names).distinct() if names else rows.limit(1).select(is_found=1)
        return self.rename_columns(self._engine.fetch_rows(terms.mutate(term_key=self._build_term_key(terms, names))))

    def fetch_keys(self, key_name: str, names: Sequence[str], term_keys: pl.Series) -> pl.Series:
        """Return the distinct values of the column `key_name` in the rows that have one of `term_keys`."""
        rows = self._build_rows()
        if names:
            lookup = self._engine.create_lookup(term_keys.to_frame("term_key"))
            rows = rows.filter(self._build_term_key(rows, names).isin(lookup.term_key))
        return self._engine.fetch_rows(self._select(rows, [key_name]).distinct()).to_series()

    def build_query(self, key_name: str, keys: pl.DataFrame, times: Sequence[TimeSpec] = ()) -> ibis.Table:
        """Build the query of the entry's columns in the rows whose `key_name` is in `keys`, from `convert_keys`.

        With `times`, `keys` also has `start` and `end`, and a row is omitted if its time is certainly outside them.
        """
        times = [spec for spec in times if spec.column and self.has_column(spec.column)]
        if not all(map(self._is_comparable, times)):
            times = []
        bounds = {
            f"{name}_{index}": bound
            for index, spec in enumerate(times)
            for name, bound in zip(("start", "end"), _build_bounds(self.get_type(str(spec.column))), strict=True)
        }
        lookup = self._engine.create_lookup(keys.select("key", **bounds))

        def filter_rows(rows: ibis.Table) -> ibis.Table:
            conditions = [_compare_key(rows[self._get_alias(key_name)], lookup.key)]
            if times:
                conditions.append(_build_time_condition([rows[self._get_alias(str(t.column))] for t in times], lookup))
            return rows.semi_join(lookup, conditions).select(rows.columns)

        filtered_names = [key_name, *(str(spec.column) for spec in times)]
        rows = self._build_rows(filter_rows, is_early=not any(self._columns[name][0] for name in filtered_names))
        return self._select(rows, dict.fromkeys(_list_value_columns(self.entry)))

    def convert_keys(self, key_name: str, identifiers: pl.DataFrame) -> pl.DataFrame:
        """Add to `identifiers`, whose column `patient_id` is text, each `key` that stands for it in `key_name`."""
        dtype = self.get_type(key_name)
        identifier = pl.col("patient_id")
        if dtype.is_floating():
            keys = identifiers.with_columns(key=identifier.cast(pl.Float64, strict=False)).drop_nulls("key")
            check_exact_identifiers(keys["key"], f"{self}, column {quote_text(key_name)}")
            return keys
        if dtype.is_integer():
            return identifiers.with_columns(key=identifier.cast(pl.Int64, strict=False)).drop_nulls("key")
        # A program that held an integer as a float or a decimal writes zeros after it.
        integers = identifiers.filter(identifier.str.contains(r"^-?\d+$"))
        decimal_count = (dtype.scale or 0) if dtype.is_decimal() else 0
        suffixes = {".0", "." + "0" * max(decimal_count, 1)}
        variants = [integers.with_columns(key=identifier + suffix) for suffix in sorted(suffixes)]
        return pl.concat([identifiers.with_columns(key=identifier), *variants])

    def rename_columns(self, rows: pl.DataFrame) -> pl.DataFrame:
        """Give the columns of a query's result the names that the mapping uses, each after a colon."""
        return rows.rename({self._get_alias(name): f":{name}" for name in self._columns}, strict=False)

    def _get_alias(self, name: str) -> str:
        return f"c{list(self._columns).index(name)}"

    def _bind_joins(self) -> Iterator[tuple[str, str]]:
        for table_name, join in self.entry.join.items():
            location = self._engine.find_table(join.table or table_name)
            if location is None:
                if not any(name.startswith(f"{table_name}.") for name in self.entry.optional_columns):
                    yield _describe_missing_table(self._engine, join.table or table_name, self.section, self.name)
                continue
            # A key may be in a table that was joined earlier.
            for left_name in join.on:
                if not self._find_column(left_name):
                    yield self._describe_missing_column(left_name, f"join.{table_name}")
            self._tables[table_name] = self._engine.get_table(location)
            self._join_keys[table_name] = []
            for left_name, right_name in join.on.items():
                if column_name := _match_name(right_name, self._tables[table_name].columns):
                    self._join_keys[table_name].append((left_name, column_name))
                else:
                    yield self._describe_missing_column(f"{table_name}.{right_name}", f"join.{table_name}")

    def _bind_columns(self) -> Iterator[tuple[str, str]]:
        names = [*_list_value_columns(self.entry), *self.entry.where, *self.entry.where_not]
        keys_by_name = {name: key for key, spec in self.entry.iterate_specs() for name in spec.list_columns()}
        for name in dict.fromkeys(names):
            if not self._find_column(name):
                if name not in self.entry.optional_columns:
                    yield self._describe_missing_column(name, keys_by_name.get(name, "").rstrip("_"))
            elif (dtype := self.get_type(name)).is_nested() or dtype.is_binary():
                message = f"{self}, column {quote_text(name)}: has the type {dtype}; expected text, numbers or times."
                yield "source.wrong_type", message
            elif dtype.is_temporal() and (
                name in (self.entry.patient, self.entry.encounter) or keys_by_name.get(name) in ("value", "amount")
            ):
                message = f"{self}, column {quote_text(name)}: has the type {dtype}; expected text or numbers."
                yield "source.wrong_type", message

    def _find_column(self, name: str) -> bool:
        """Record and return whether `name` is a column of the main table, or else of a joined table."""
        prefix, _, suffix = name.partition(".")
        candidates = [(table_name, name) for table_name in self._tables]
        if prefix in self._tables:
            candidates.insert(0, (prefix, suffix))
        for table_name, written_name in candidates:
            if column_name := _match_name(written_name, self._tables[table_name].columns):
                self._columns.setdefault(name, (table_name, column_name))
                return True
        return False

    def _describe_missing_column(self, name: str, key: str) -> tuple[str, str]:
        names = [column_name for table in self._tables.values() for column_name in table.columns]
        hint = format_suggestion(name.rpartition(".")[2], names) or f" It has {format_list(names, 20)}."
        if key in ("system", "unit", "class", "role", "means"):
            hint += _CONSTANT_HINT
        return "source.missing_column", f"{self}: has no column {quote_text(name)}.{hint}"

    def _select_columns(self, table_name: str, **keys: ibis.Value) -> ibis.Table:
        table = self._tables[table_name]
        columns = {
            self._get_alias(name): table[column_name]
            for name, (owner_name, column_name) in self._columns.items()
            if owner_name == table_name
        }
        return table.select(**{alias: _cast_to_portable_type(column) for alias, column in columns.items()}, **keys)

    def _select_joined_columns(self, table_name: str) -> ibis.Table:
        table = self._tables[table_name]
        keys = {
            f"key_{list(self._tables).index(table_name)}_{index}": _normalize_join_key(
                table[right], self.get_type(left)
            )
            for index, (left, right) in enumerate(self._join_keys[table_name])
        }
        return self._select_columns(table_name, **keys).distinct()

    def _build_rows(self, filter_rows: RowFilter | None = None, *, is_early: bool = False) -> ibis.Table:
        """Join and filter the tables. If `is_early`, `filter_rows` precedes the joins."""
        rows = self._select_columns("")
        if filter_rows and is_early:
            rows = filter_rows(rows)
        for table_name, key_pairs in self._join_keys.items():
            table = self._select_joined_columns(table_name)
            key_names = [name for name in table.columns if name.startswith("key")]
            conditions = [
                _normalize_join_key(rows[self._get_alias(left)], self._tables[table_name][right].type()) == table[name]
                for (left, right), name in zip(key_pairs, key_names, strict=True)
            ]
            rows = rows.left_join(table, conditions).drop(key_names)
        for cells_by_name, is_kept in ((self.entry.where, True), (self.entry.where_not, False)):
            for name in filter(self.has_column, cells_by_name):
                is_listed = self._build_membership(rows[self._get_alias(name)], cells_by_name[name])
                rows = rows.filter(is_listed if is_kept else ~is_listed)
        return filter_rows(rows) if filter_rows and not is_early else rows

    def _build_membership(self, column: ibis.Value, cells: Sequence[str]) -> ibis.Value:
        """Build the test of whether `column` is one of `cells`, in any case. It is never null: null is ""."""
        spellings = {cell.strip() for cell in cells}
        if "" in spellings:
            spellings.update(NULL_TEXTS)
        spellings |= {spelling.removesuffix(".0") for spelling in spellings if spelling[:-2].lstrip("-").isdigit()}
        spellings |= {f"{spelling}.0" for spelling in spellings if spelling.lstrip("-").isdigit()}
        if column.type().is_boolean():
            spellings |= {word for digit, word in (("1", "true"), ("0", "false")) if digit in spellings}
        lookup = self._engine.create_lookup(pl.DataFrame({"cell": sorted(spellings)}, {"cell": pl.String}))
        return column.cast("string").strip().lower().fill_null("").isin(lookup.cell.lower())

    def _build_term_key(self, rows: ibis.Table, names: Sequence[str]) -> ibis.Value:
        cells = [rows[self._get_alias(name)].cast("string").fill_null("") for name in names]
        return ibis.literal("|").join(cells) if len(cells) > 1 else next(iter(cells), ibis.literal(""))

    def _select(self, rows: ibis.Table, names: Iterable[str]) -> ibis.Table:
        return rows.select([self._get_alias(name) for name in names if self.has_column(name)])

    def _is_comparable(self, spec: TimeSpec) -> bool:
        dtype = self.get_type(str(spec.column))
        is_plain = not (spec.unit or spec.format or spec.missing or spec.map)
        return is_plain and (dtype.is_timestamp() or dtype.is_date() or dtype.is_string())


def bind_entries(engine: Engine, mapping: TableMapping) -> list[BoundEntry]:
    """Bind each entry whose table exists, or raise one InputError that names every missing table and column."""
    bound_entries = []
    problems: list[tuple[str, str]] = []
    entries = list(mapping.iterate_entries())
    if (end_entry := mapping.coverage.end_from) and not (mapping.coverage.end or end_entry.skip):
        entries.append(("coverage", "end_from", end_entry))
    for section, name, entry in entries:
        try:
            if location := engine.find_table(entry.table or name):
                bound_entries += [BoundEntry(engine, section, name, part, location) for part in _split_entry(entry)]
            elif not entry.optional:
                problems.append(_describe_missing_table(engine, entry.table or name, section, name))
        except InputError as error:
            problems += zip(error.codes, error.problems, strict=True)
    if problems := list(dict.fromkeys(problems))[:MAX_REPORTED_PROBLEMS]:
        raise InputError(*(message for _, message in problems), codes=[code for code, _ in problems])
    for bound_entry in bound_entries:
        bound_entry.check_join_keys()
    return bound_entries


def check_exact_identifiers(identifiers: pl.Series, location: str) -> None:
    """Raise InputError if a floating-point column holds identifiers that are too long for its type."""
    limit = MAX_EXACT_FLOAT if identifiers.dtype == pl.Float64 else 2**24
    if (identifiers.fill_nan(None).abs() >= limit).any():
        raise InputError(
            f"{location}: holds long identifiers as floating-point numbers, which round them. Export the column "
            "again from its origin, as integers or text.",
            code="source.wrong_type",
        )


def _split_entry(entry: Entry) -> list[Entry]:
    """Return an entry for each of `code_columns`, whose position is the rank unless `rank` is given."""
    if not (isinstance(entry, CodedEntry) and entry.code_columns):
        return [entry]
    parts: list[Entry] = []
    for number, name in enumerate(entry.code_columns, start=1):
        update = {"code": [ValueSpec(column=name)], "code_columns": []}
        if isinstance(entry, DiagnosisEntry):
            update["rank"] = entry.rank or [ValueSpec(value=str(number))]
        parts.append(entry.model_copy(update=update))
    return parts


def _list_value_columns(entry: Entry) -> list[str]:
    identifier_names = (entry.patient, entry.encounter, getattr(entry, "parent", None))
    return [
        *filter(None, identifier_names),
        *(name for _, spec in entry.iterate_specs() for name in spec.list_columns()),
        *getattr(entry, "concepts", ()),
        *getattr(entry, "columns", ()),
    ]


def _describe_missing_table(engine: Engine, table_name: str, section: str, name: str) -> tuple[str, str]:
    message = (
        f"The source has no table {quote_text(table_name)} (for {section}.{name}).{engine.suggest_table(table_name)}"
    )
    return "source.missing_table", message


def _match_name(name: str, names: Sequence[str]) -> str | None:
    return name if name in names else next((other for other in names if other.casefold() == name.casefold()), None)


def _cast_to_portable_type(column: ibis.Value) -> ibis.Value:
    """Cast to text any column whose type the engines would return differently."""
    dtype = column.type()
    is_portable = dtype.is_signed_integer() or dtype.is_floating() or dtype.is_boolean() or dtype.is_string()
    if dtype.is_unsigned_integer() and dtype.nbytes < 8:
        return column.cast("int64")
    return column if is_portable or dtype.is_timestamp() or dtype.is_date() else column.cast("string")


def _normalize_join_key(column: ibis.Value, other_type: Any) -> ibis.Value:
    if column.type().is_signed_integer() and other_type.is_signed_integer():
        return column
    return column.cast("string").strip().re_replace("[.]0+$", "")


def _compare_key(column: ibis.Value, key: ibis.Value) -> ibis.Value:
    return column.cast("string").strip() == key if key.type().is_string() else column == key


def _build_bounds(dtype: Any) -> tuple[pl.Expr, pl.Expr]:
    """Build a window's limits for a column. They admit the first midnight, and any time zone that it may have."""
    start = pl.col("start").dt.replace_time_zone(None).dt.truncate("1d")
    # An earlier time can be later on the clock, if the clock has been put back since.
    end = pl.col("end").dt.replace_time_zone(None) + timedelta(hours=1)
    if dtype.is_string():
        return (start - _DAY).dt.strftime("%Y-%m-%d"), (end + _DAY).dt.strftime("%Y-%m-%d")
    return (start - _DAY, end + _DAY) if dtype.is_timestamp() and dtype.timezone else (start, end)


def _build_time_condition(columns: Sequence[ibis.Value], lookup: ibis.Table) -> ibis.Value:
    """Build the test that the first of `columns` to have a value may be within the window of `lookup`."""
    cases = []
    for index, column in enumerate(columns):
        start = lookup[f"start_{index}"]
        end = lookup[f"end_{index}"]
        if column.type().is_string():
            is_within = ~column.like("____-__-__%") | column.substr(0, 10).between(start, end)
        else:
            is_within = column.cast("timestamp").between(start, end)
        cases.append((column.notnull(), is_within))
    return ibis.cases(*cases, else_=True)
