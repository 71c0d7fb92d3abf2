"""Parsing of a study's columns into values in the dictionary's units, and their assembly into patients.

Only single cells are validated here. `gibleed.cohort.checks` examines whole columns and builds the diagnostics.
"""

import dataclasses
from collections.abc import Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextvars import copy_context
from dataclasses import dataclass, replace
from typing import Literal, NamedTuple

import numpy as np
import polars as pl
from numpy.typing import NDArray
from pydantic import Field

from gibleed.clinical import rockall
from gibleed.clinical.conflicts import reject_conflicts
from gibleed.clinical.derived import add_derived_values, expand_components
from gibleed.clinical.patients import Patients
from gibleed.clinical.range_checks import MAX_MAGNITUDE, find_range_violations
from gibleed.clinical.units import DECIMALS, is_millilitres
from gibleed.clinical.variables import Variable, VariableKind, find_unit, find_variable
from gibleed.cohort.intervals import (
    IntervalDetails,
    IntervalSchema,
    build_interval_schema,
    compute_interval,
    parse_computed_cells,
)
from gibleed.cohort.missing_codes import VITAL_SIGNS
from gibleed.cohort.recoding import build_text_rule, find_diagnosis_level, select_product_cells
from gibleed.cohort.sources import ColumnChunk, SiteLabels, SourceColumn, TableSet
from gibleed.io.cache import memoize
from gibleed.io.parsers.base import ParsedCells, create_empty_indices, normalize_cells
from gibleed.io.parsers.categories import parse_booleans, parse_categories
from gibleed.io.parsers.doses import DOSE_NAMES, resolve_dose_unit
from gibleed.io.parsers.numbers import PRESSURE_PAIR_PATTERN, is_ignorable_remark, parse_numbers
from gibleed.io.parsers.recoding import BooleanRule, build_count_rule, parse_avpu
from gibleed.study.schema import ColumnSpec, ComponentSpec, DoseSpec, OutcomeSpec, Study
from gibleed.utils.config import ConfigSection
from gibleed.utils.text import normalize_header, quote_text
from gibleed.utils.typing import BoolArray, FloatArray, IntArray

# For these variables, the name of a drug in the class is parsed as yes, and "None" as no.
_DRUG_CLASSES = ("anticoagulant", "antiplatelet", "nsaid_or_anticoagulant")
_MIN_THREADED_ROW_COUNT = 50_000


class ColumnSchema(ConfigSection):
    """The header, unit and codes with which to parse one column. Model files store these fields.

    A field at its default is not stored. A release that lacks a stored field rejects the model, so never misreads it.
    """

    header: str
    kind: VariableKind
    unit: str | None = None
    site_units: dict[str, str] = Field(default_factory=dict)
    missing: list[str] = Field(default_factory=list)
    yes: list[str] = Field(default_factory=list)
    no: list[str] = Field(default_factory=list)
    levels: dict[str, str] = Field(default_factory=dict)
    confirmed: bool = False
    ignore_remarks: list[str] = Field(default_factory=list)
    above: float | None = None
    otherwise: Literal["yes", "no"] | None = None
    # "findings" reads a category as the typed findings of an endoscopy.
    scale: Literal["AVPU", "ACVPU", "findings"] | None = None
    interval: IntervalSchema | None = None

    @property
    def has_rule(self) -> bool:
        """Whether a rule, and not the standard words, classifies the cells that the study does not list."""
        return self.above is not None or bool(self.otherwise or self.scale)

    @property
    def headers(self) -> list[str]:
        """Every header that is read."""
        return self.interval.headers if self.interval else [self.header]


class UnitGroup(NamedTuple):
    """The rows of a column, site or table that share one unit."""

    # Such as ' at site "B"'; empty for the whole column.
    location: str
    unit: str
    row_indices: IntArray
    site: str | None = None


@dataclass(frozen=True)
class ParsedColumn:
    """One parsed column, with an entry for every row of every table."""

    source: SourceColumn
    schema: ColumnSchema
    sites: SiteLabels | None
    # In the dictionary's unit, and NaN where the cell is missing or invalid.
    values: FloatArray
    invalid_mask: BoolArray
    # Numbers before unit conversion, and each one's unit as an index into `unit_names`.
    raw_values: FloatArray
    unit_codes: NDArray[np.int8]
    unparsable_indices: IntArray
    unit_names: tuple[str, ...] = ("",)
    # Invalid cells that are possible, but not credible.
    implausible_mask: BoolArray | None = None
    bounds: NDArray[np.int8] | None = None
    levels: tuple[str, ...] = ()
    # The name under which numbers were parsed: a dictionary variable, a product, or "".
    parser_name: str = ""
    # The rows of each remark that was ignored, and of each that made its cells invalid.
    ignored_remarks: Mapping[str, IntArray] = dataclasses.field(default_factory=dict)
    rejected_remarks: Mapping[str, IntArray] = dataclasses.field(default_factory=dict)
    # The values that are NaN in `values` only because of a remark, NaN elsewhere. They can still show instability.
    withheld_values: FloatArray | None = None
    coded_missing_indices: IntArray = dataclasses.field(default_factory=create_empty_indices)
    # Rows that are missing because their typed findings give no level.
    unrecognised_indices: IntArray = dataclasses.field(default_factory=create_empty_indices)
    interval_details: IntervalDetails | None = None
    # Whether the values are one product's part of cells that name several.
    is_mixed: bool = False

    def get_unit(self, row_index: int) -> str:
        return self.unit_names[self.unit_codes[row_index]]

    def iter_unit_groups(self, row_mask: BoolArray, min_row_count: int) -> Iterator[UnitGroup]:
        """Split `row_mask` by unit: for the whole column, then for each site or table with `min_row_count` rows."""
        indices_by_location = {"": np.flatnonzero(row_mask)}
        site_names = {}
        if self.sites and len(self.sites.row_indices_by_site) > 1:
            site_names = {
                f" at site {quote_text(site)}": site
                for site, row_indices in self.sites.row_indices_by_site.items()
                if len(row_indices) >= min_row_count
            }
            indices_by_location |= {
                location: self.sites.row_indices_by_site[site] for location, site in site_names.items()
            }
        if len(self.source.chunks) > 1 and (
            len(indices_by_location) == 1 or self.source.chunks[-1].source_table.is_holdout
        ):
            for chunk in self.source.chunks:
                indices_by_location[f" in {chunk.source_table.table.name}"] = np.arange(
                    chunk.row_slice.start, chunk.row_slice.stop
                )
        for location, row_indices in indices_by_location.items():
            row_indices = row_indices[row_mask[row_indices]] if location else row_indices
            for code, unit in enumerate(self.unit_names):
                unit_indices = (
                    row_indices[self.unit_codes[row_indices] == code] if len(self.unit_names) > 1 else row_indices
                )
                if len(unit_indices) >= (min_row_count if location else 1):
                    yield UnitGroup(location, unit, unit_indices, site_names.get(location))


def build_column_schemas(study: Study) -> dict[str, ColumnSchema]:
    """Build the schema of each predictor and described variable that is read from one or more columns."""
    schemas = {}
    for name, spec in study.variables.items():
        if not spec.headers:
            continue
        schemas[name] = build_column_schema(study, spec, study.get_kind(name))
        if spec.is_interval:
            interval = build_interval_schema(study, spec)
            schemas[name] = schemas[name].model_copy(update={"header": interval.headers[0], "interval": interval})
        elif name == rockall.DIAGNOSIS:
            schemas[name] = schemas[name].model_copy(update={"scale": "findings"})
    return schemas


def build_column_schema(
    study: Study, spec: ColumnSpec | OutcomeSpec | ComponentSpec | DoseSpec, kind: VariableKind
) -> ColumnSchema:
    """Build the schema of one study entry, adding the missing-value codes under [data]."""
    keys = spec.model_dump(
        include={
            "unit",
            "site_units",
            "yes",
            "no",
            "levels",
            "confirmed",
            "ignore_remarks",
            "above",
            "otherwise",
            "scale",
        }
    )
    return ColumnSchema(header=spec.column or "", kind=kind, missing=[*spec.missing, *study.data.missing], **keys)


def parse_columns(
    tables: TableSet, schemas: Mapping[str, ColumnSchema], sites: SiteLabels | None
) -> dict[str, ParsedColumn]:
    """Parse the column of each variable in `schemas`, in parallel if there are many rows."""

    def parse_named_column(name: str) -> ParsedColumn:
        schema = schemas[name]
        if not schema.interval:
            return parse_column(tables.get_column(name, schema.header), schema, sites, variable=find_variable(name))
        source, details = compute_interval(tables, name, schema.interval, schema.unit, schema.missing)
        return replace(parse_column(source, schema, sites, variable=find_variable(name)), interval_details=details)

    if tables.row_count < _MIN_THREADED_ROW_COUNT:
        columns = {name: parse_named_column(name) for name in schemas}
    else:
        with ThreadPoolExecutor(min(4, pl.thread_pool_size())) as pool:
            # The context holds the cache of `use_cache`.
            futures = {name: pool.submit(copy_context().run, parse_named_column, name) for name in schemas}
        columns = {name: future.result() for name, future in futures.items()}
    if "sbp" in columns and "dbp" in columns:
        columns["dbp"] = _clear_unpaired_diastolic(columns["sbp"], columns["dbp"])
    return columns


@memoize
def _clear_unpaired_diastolic(sbp: ParsedColumn, dbp: ParsedColumn) -> ParsedColumn:
    """Return `dbp` without the cells of a column of pressure pairs, such as "120/80", that have only one value."""
    unpaired_mask = np.zeros(len(dbp.values), dtype=bool)
    for sbp_chunk, dbp_chunk in zip(sbp.source.chunks, dbp.source.chunks, strict=True):
        if sbp_chunk.column_index == dbp_chunk.column_index:
            rows = dbp_chunk.row_slice
            unpaired_mask[rows] = (dbp.raw_values[rows] > 0) & ~_find_pressure_pairs(dbp_chunk)
    if not unpaired_mask.any():
        return dbp
    return replace(
        dbp,
        values=np.where(unpaired_mask, np.nan, dbp.values),
        raw_values=np.where(unpaired_mask, np.nan, dbp.raw_values),
        invalid_mask=dbp.invalid_mask & ~unpaired_mask,
        withheld_values=None if dbp.withheld_values is None else np.where(unpaired_mask, np.nan, dbp.withheld_values),
        bounds=None if dbp.bounds is None else np.where(unpaired_mask, 0, dbp.bounds).astype(np.int8),
    )


@memoize
def _find_pressure_pairs(chunk: ColumnChunk) -> BoolArray:
    """Return the cells that hold two pressures, as in "120/80"."""
    if chunk.cells.dtype != pl.String:
        return np.zeros(len(chunk.cells), dtype=bool)
    return chunk.cells.str.contains(PRESSURE_PAIR_PATTERN).fill_null(False).to_numpy()


def build_patients(row_count: int, columns: Mapping[str, ParsedColumn]) -> Patients:
    """Combine the columns, rejecting values that contradict each other, and compute the derived variables."""
    checked_columns = dict(columns)
    sbp = columns.get("sbp")
    if sbp and "dbp" not in columns and any(_find_pressure_pairs(chunk).any() for chunk in sbp.source.chunks):
        # "100/125" is invalid even in a study that uses only the systolic pressure.
        dbp = parse_column(sbp.source, sbp.schema, sbp.sites, variable=find_variable("dbp"))
        checked_columns["dbp"] = _clear_unpaired_diastolic(sbp, dbp)
    patients = reject_conflicts(
        Patients(
            row_count,
            values={name: column.values for name, column in checked_columns.items()},
            levels={name: column.levels for name, column in columns.items() if column.schema.kind == "category"},
            bounds={name: column.bounds for name, column in columns.items() if column.bounds is not None},
            invalid_masks={name: column.invalid_mask for name, column in columns.items() if column.invalid_mask.any()},
        )
    )
    withheld_values = {
        name: column.withheld_values for name, column in columns.items() if column.withheld_values is not None
    }
    values = {name: patients.values[name] for name in columns}
    return add_derived_values(replace(patients, values=values, withheld_values=withheld_values))


@memoize
def parse_column(
    source: SourceColumn,
    schema: ColumnSchema,
    sites: SiteLabels | None = None,
    *,
    variable: Variable | None = None,
    dose: DoseSpec | None = None,
    parser_name: str = "",
) -> ParsedColumn:
    """Parse and convert one column. `parser_name` selects the notation of numbers that are not to be converted."""
    name = source.name if dose else variable.name if variable else parser_name
    parsed = _concatenate_chunks(
        [(chunk, _parse_chunk(chunk, schema, name, variable, dose)) for chunk in source.chunks], variable
    )
    invalid_mask = np.zeros(len(parsed.values), dtype=bool)
    invalid_mask[parsed.unparsable_indices] = True
    unit_codes = np.zeros(len(invalid_mask), dtype=np.int8)
    column = ParsedColumn(
        source,
        schema,
        sites,
        parsed.values,
        invalid_mask,
        parsed.values,
        unit_codes,
        unparsable_indices=parsed.unparsable_indices,
        parser_name=name,
        is_mixed=bool(dose and dose.mixed),
        coded_missing_indices=parsed.coded_missing_indices,
    )
    if schema.scale == "findings" and variable:
        unrecognised_indices = np.flatnonzero(column.values >= len(variable.levels))
        column.values[unrecognised_indices] = np.nan
        column = replace(column, levels=variable.levels, unrecognised_indices=unrecognised_indices)
    elif schema.kind != "number":
        column = replace(column, levels=parsed.levels, ignored_remarks=parsed.indices_by_remark)
    else:
        column = _assign_units(column, parsed, variable, dose)
        column = _apply_remarks(_convert_values(column, parsed, variable, dose), parsed)
    # The result may be cached, so modifying it must fail.
    for array in vars(column).values():
        if isinstance(array, np.ndarray):
            array.setflags(write=False)
    return column


def find_empty_cells(source: SourceColumn) -> BoolArray:
    """Return the rows whose table has the column, and whose cell is empty."""
    return (source.texts.fill_null("").str.strip_chars() == "").to_numpy() & source.recorded_mask


def _apply_remarks(column: ParsedColumn, parsed: ParsedCells) -> ParsedColumn:
    """Keep the numbers whose remark is neutral or in `ignore_remarks`. Others are invalid, unless in `missing`."""
    if not parsed.indices_by_remark:
        return column
    ignored_words = normalize_cells(column.schema.ignore_remarks)
    missing_words = normalize_cells(column.schema.missing)
    ignored_remarks = {}
    rejected_remarks = {}
    withheld_mask = np.zeros(len(column.values), dtype=bool)
    for remark, row_indices in parsed.indices_by_remark.items():
        if remark in missing_words:
            withheld_mask[row_indices] = True
            column.invalid_mask[row_indices] = False
        elif remark in ignored_words or is_ignorable_remark(remark, column.parser_name):
            ignored_remarks[remark] = row_indices
        else:
            withheld_mask[row_indices] = True
            column.invalid_mask[row_indices] = True
            rejected_remarks[remark] = row_indices
    if not withheld_mask.any():
        return replace(column, ignored_remarks=ignored_remarks)
    return replace(
        column,
        values=np.where(withheld_mask, np.nan, column.values),
        bounds=None if column.bounds is None else np.where(withheld_mask, 0, column.bounds).astype(np.int8),
        ignored_remarks=ignored_remarks,
        rejected_remarks=rejected_remarks,
        withheld_values=np.where(withheld_mask, column.values, np.nan) if column.parser_name in VITAL_SIGNS else None,
    )


def _parse_chunk(
    chunk: ColumnChunk, schema: ColumnSchema, name: str, variable: Variable | None, dose: DoseSpec | None
) -> ParsedCells:
    if chunk.computed_cells is not None:
        return parse_computed_cells(chunk.computed_cells)
    if chunk.column_index is None:
        # The study may give empty cells a meaning, but here there are no cells.
        return ParsedCells(np.full(chunk.source_table.table.row_count, np.nan))
    if schema.kind == "number":
        return parse_numbers(
            select_product_cells(chunk, name, dose, schema.missing) if dose and dose.mixed else chunk.cells,
            name=name,
            missing=schema.missing,
            decimal=chunk.source_table.decimal_mark,
            labels=chunk.value_labels,
            known_remarks=schema.ignore_remarks,
        )
    if schema.kind == "yesno":
        yes_words = [*(_list_drug_names(name) if name in _DRUG_CLASSES else ()), *schema.yes]
        rule = _build_boolean_rule(chunk, schema, name, yes_words)
        return parse_booleans(
            chunk.cells, yes=yes_words, no=schema.no, missing=schema.missing, labels=chunk.value_labels, rule=rule
        )
    find_dictionary_level = variable.find_level if variable and variable.levels else None
    return parse_categories(
        chunk.cells,
        levels=schema.levels,
        missing=schema.missing,
        labels=chunk.value_labels,
        get_canonical_level=find_diagnosis_level if schema.scale == "findings" else find_dictionary_level,
    )


def _build_boolean_rule(
    chunk: ColumnChunk, schema: ColumnSchema, name: str, yes_words: list[str]
) -> BooleanRule | None:
    if schema.above is not None:
        return build_count_rule(schema.above, chunk.source_table.decimal_mark, normalize_cells(schema.ignore_remarks))
    if schema.otherwise:
        return build_text_rule(name, yes_words, schema.no, default=schema.otherwise == "yes")
    return parse_avpu if schema.scale else None


def _list_drug_names(name: str) -> list[str]:
    return [
        header
        for component in expand_components([name])
        if (drug := find_variable(component))
        for header in drug.headers
    ]


def _concatenate_chunks(parsed_chunks: list[tuple[ColumnChunk, ParsedCells]], variable: Variable | None) -> ParsedCells:
    """Concatenate parsed chunks under one list of levels: the dictionary's, then the others in sorted order."""
    dictionary_levels = variable.levels if variable else ()
    levels = (
        *dictionary_levels,
        *sorted({level for _, parsed in parsed_chunks for level in parsed.levels} - set(dictionary_levels)),
    )
    level_codes = {level: code for code, level in enumerate(levels)}
    values = []
    indices_by_unit = dict[str, IntArray]()
    indices_by_remark = dict[str, IntArray]()
    for chunk, parsed in parsed_chunks:
        codes = np.array([*map(level_codes.get, parsed.levels), np.nan])
        values.append(codes[np.nan_to_num(parsed.values, nan=-1).astype(np.intp)] if levels else parsed.values)
        for combined_groups, groups in (
            (indices_by_unit, parsed.indices_by_unit),
            (indices_by_remark, parsed.indices_by_remark),
        ):
            for key, row_indices in groups.items():
                combined_groups[key] = np.concatenate(
                    [combined_groups.get(key, create_empty_indices()), chunk.start_index + row_indices]
                )
    bounds = None
    if any(parsed.bounds is not None for _, parsed in parsed_chunks):
        bounds = np.concatenate(
            [
                np.zeros(len(parsed.values), np.int8) if parsed.bounds is None else parsed.bounds
                for _, parsed in parsed_chunks
            ]
        )
    unparsable_indices = np.concatenate(
        [chunk.start_index + parsed.unparsable_indices for chunk, parsed in parsed_chunks]
    )
    coded_missing_indices = np.concatenate(
        [chunk.start_index + parsed.coded_missing_indices for chunk, parsed in parsed_chunks]
    )
    combined_values = values[0] if len(values) == 1 else np.concatenate(values)
    return ParsedCells(
        combined_values, unparsable_indices, bounds, levels, indices_by_unit, indices_by_remark, coded_missing_indices
    )


def _assign_units(
    column: ParsedColumn, parsed: ParsedCells, variable: Variable | None, dose: DoseSpec | None
) -> ParsedColumn:
    """Assign each cell its unit: the one that it states, or else its site's, its file's or the column's."""

    def resolve_unit(text: str) -> str | None:
        if variable:
            return matched_unit.name if (matched_unit := find_unit(variable, text)) else None
        if dose:
            return text if not is_millilitres(text) or dose.ml_per_unit else None
        return text

    schema = column.schema
    unit_codes = column.unit_codes
    unit_names = [(resolve_unit(schema.unit) or schema.unit) if schema.unit else variable.unit if variable else ""]

    def assign_unit(row_indices: IntArray | slice, unit: str) -> None:
        if unit not in unit_names:
            unit_names.append(unit)
        unit_codes[row_indices] = unit_names.index(unit)

    for chunk in column.source.chunks:
        if unit := chunk.source_table.units.get(column.source.name):
            assign_unit(chunk.row_slice, resolve_unit(unit) or unit)
    for site, unit in schema.site_units.items():
        assign_unit(
            column.sites.get_row_indices(site) if column.sites else create_empty_indices(), resolve_unit(unit) or unit
        )
    for text, row_indices in parsed.indices_by_unit.items():
        # "mg/dL" agrees with a column in "mg/dL BUN".
        agreeing_codes = [
            code
            for code, name in enumerate(unit_names)
            if normalize_header(text) in map(normalize_header, (name, *name.split()[:1]))
        ]
        row_indices = row_indices[~np.isin(unit_codes[row_indices], agreeing_codes)]
        cell_unit = (
            resolve_dose_unit(text, unit_names[0]) if column.parser_name in DOSE_NAMES else text if variable else None
        )
        # Without a variable or a dose, no unit is converted.
        if (
            cell_unit
            and (variable or dose or cell_unit == unit_names[0])
            and (unit := resolve_unit(cell_unit)) is not None
        ):
            assign_unit(row_indices, unit)
        else:
            column.raw_values[row_indices] = np.nan
            column.invalid_mask[row_indices] = True
    return replace(column, unit_names=tuple(unit_names), unparsable_indices=np.flatnonzero(column.invalid_mask))


def _convert_values(
    column: ParsedColumn, parsed: ParsedCells, variable: Variable | None, dose: DoseSpec | None
) -> ParsedColumn:
    """Convert the raw values to the dictionary's unit, and mark those that fail the range check as invalid."""

    def convert_unit(numbers: FloatArray, unit_name: str) -> FloatArray:
        if variable and (unit := find_unit(variable, unit_name) if unit_name else variable.units[0]):
            return unit.to_canonical(numbers)
        ml_per_unit = dose.ml_per_unit if dose and is_millilitres(unit_name) else None
        with np.errstate(over="ignore"):
            return np.round(numbers / ml_per_unit if ml_per_unit else numbers, DECIMALS)

    values = convert_unit(column.raw_values, column.unit_names[0])
    for code, unit_name in enumerate(column.unit_names[1:], start=1):
        values[column.unit_codes == code] = convert_unit(column.raw_values[column.unit_codes == code], unit_name)
    violations = find_range_violations(
        values,
        variable,
        credibility_mask=_get_credibility_mask(column, parsed, variable),
        default_minimum=0 if dose else -MAX_MAGNITUDE,
    )
    invalid_mask = column.invalid_mask | violations.invalid_mask
    values[invalid_mask] = np.nan
    bounds = None if parsed.bounds is None else np.where(np.isnan(values), 0, parsed.bounds).astype(np.int8)
    return replace(
        column, values=values, invalid_mask=invalid_mask, implausible_mask=violations.not_credible_mask, bounds=bounds
    )


def _get_credibility_mask(column: ParsedColumn, parsed: ParsedCells, variable: Variable | None) -> BoolArray | bool:
    """Return the cells to test for credibility: those in the dictionary's unit, neither stated nor confirmed."""
    if not variable or variable.unit not in column.unit_names or column.schema.confirmed:
        return False
    credibility_mask = (column.unit_codes == column.unit_names.index(variable.unit)) & ~column.invalid_mask
    for row_indices in parsed.indices_by_unit.values():
        credibility_mask[row_indices] = False
    return credibility_mask
