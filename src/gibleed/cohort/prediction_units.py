"""The units of data that no study describes, as when an imported equation reads a file by its variables' names.

A header or a cell may state its unit. A bare number is read in the equation's unit only if no other unit could apply.
"""

import re
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gibleed.clinical.variables import Variable, find_matching_units, find_unit, find_variable
from gibleed.cohort.columns import ColumnSchema, ParsedColumn
from gibleed.exceptions import InputError
from gibleed.io.parsers.numbers import parse_numbers
from gibleed.io.table import ColumnName
from gibleed.utils.diagnostics import Diagnostic
from gibleed.utils.text import normalize_header, quote_text
from gibleed.utils.typing import FloatArray

_AMBIGUOUS_UNIT_CODE = "units.ambiguous_unit"
_STUDY_REMEDY = "or declare it in a study file and pass --study (`study` in Python)."
_HEADER_WITH_UNIT = re.compile(r"(.+?)\s*[(\[（]([^()\[\]（）]+)[)\]）]")
# Fewer patients may all be very ill or very well, so the range of their median is wider by the factor.
_MIN_TYPICAL_VALUE_COUNT = 20
_SMALL_SAMPLE_FACTOR = 3


class StatedUnits(NamedTuple):
    """The result of `apply_stated_units`."""

    schemas: dict[str, ColumnSchema]
    # The numeric variables whose header states no unit.
    unstated_names: tuple[str, ...]


def apply_stated_units(schemas: Mapping[str, ColumnSchema], column_names: Sequence[ColumnName]) -> StatedUnits:
    """Change `schemas` to the units in headers such as "urea (mmol/L)", or in a row of units.

    Raises
    ------
    InputError
        If a stated unit cannot be converted or has several meanings, or a variable has columns in several units.
    """
    stated_schemas = dict(schemas)
    unstated_names = []
    for name, schema in schemas.items():
        if schema.kind != "number" or not schema.unit:
            continue
        variable = find_variable(name)
        unit_texts = dict(_iter_headers(schema, variable, column_names))
        if len(unit_texts) > 1:
            headers = " and ".join(map(quote_text, unit_texts))
            raise InputError(f"The data have {headers} for {name}; expected one column.", code=_AMBIGUOUS_UNIT_CODE)
        header, unit_text = next(iter(unit_texts.items()), (schema.header, ""))
        if unit_text and (variable is None or variable.needs_unit or find_unit(variable, unit_text)):
            unit = _resolve_unit(name, schema.unit, header, unit_text)
            stated_schemas[name] = schema.model_copy(update={"header": header, "unit": unit})
        else:
            unstated_names.append(name)
    return StatedUnits(stated_schemas, tuple(unstated_names))


def _iter_headers(
    schema: ColumnSchema, variable: Variable | None, column_names: Sequence[ColumnName]
) -> Iterator[tuple[str, str]]:
    """Yield each header that names the column of `schema`, with the text of its unit or else ""."""
    key = normalize_header(schema.header)
    for column_name in column_names:
        match = _HEADER_WITH_UNIT.fullmatch(column_name.header)
        # Other text in brackets, as in "haemoglobin (nadir)", makes it another quantity.
        if match and normalize_header(match[1]) == key:
            if find_matching_units(variable, match[2]) if variable else _is_same_unit(match[2], schema.unit):
                yield column_name.header, match[2]
        elif key in column_name.keys:
            yield schema.header, column_name.unit


def _is_same_unit(text: str, unit: str | None) -> bool:
    return normalize_header(text) == normalize_header(unit or "")


def _resolve_unit(name: str, equation_unit: str, header: str, unit_text: str) -> str:
    variable = find_variable(name)
    if variable is None:
        if _is_same_unit(unit_text, equation_unit):
            return equation_unit
        raise InputError(
            f"{quote_text(header)} is in {quote_text(unit_text)}; expected {quote_text(equation_unit)}, which the "
            "equation takes. It is not a dictionary variable, so convert the column.",
            code="units.custom_unit_mismatch",
        )
    if unit := find_unit(variable, unit_text):
        return unit.name
    unit_names = sorted(unit.name for unit in find_matching_units(variable, unit_text) or variable.units)
    raise InputError(
        f"{quote_text(header)} is in {quote_text(unit_text)}; expected {' or '.join(unit_names)}. State the unit in "
        f"the header, as in {quote_text(f'{name} ({unit_names[0]})')}, {_STUDY_REMEDY}",
        code=_AMBIGUOUS_UNIT_CODE,
    )


def check_unstated_unit(column: ParsedColumn) -> Iterator[Diagnostic]:
    """Report a column whose header states no unit, if its bare numbers could be in another unit than its schema's."""
    name = column.source.name
    variable = find_variable(name)
    if not column.source.is_present or (variable and not variable.needs_unit):
        return
    if not len(numbers := _select_bare_numbers(column, variable)):
        return
    unit = column.unit_names[0]
    if variable is None:
        problem = f"the numbers have no unit, and the equation takes {name} in {unit}"
    elif (possible_units := _list_possible_units(variable, numbers)) and possible_units != [unit]:
        problem = f"a median of {np.median(numbers):g} with no unit could be {' or '.join(possible_units)}"
        unit = unit if unit in possible_units else possible_units[0]
    else:
        return
    message = (
        f"{column.source.format_title()}: {problem}. State the unit in the header or key, as in "
        f"{quote_text(f'{name} ({unit})')}, {_STUDY_REMEDY}"
    )
    yield Diagnostic.from_message(_AMBIGUOUS_UNIT_CODE, "stop", message)


def _select_bare_numbers(column: ParsedColumn, variable: Variable | None) -> FloatArray:
    """Return the non-zero numbers whose cell does not name exactly one unit. A zero is the same in every unit."""
    bare_mask = np.abs(column.raw_values) > 0
    for chunk in column.source.chunks:
        parsed_cells = parse_numbers(chunk.cells, name=column.parser_name, decimal=chunk.source_table.decimal_mark)
        for text, row_indices in parsed_cells.indices_by_unit.items():
            if variable is None or find_unit(variable, text):
                bare_mask[chunk.start_index + row_indices] = False
    return column.raw_values[bare_mask]


def _list_possible_units(variable: Variable, numbers: FloatArray) -> list[str]:
    """Return the units in which the median of `numbers` is plausible."""
    low, high = variable.limits or (-np.inf, np.inf)
    if variable.plausible_median:
        factor = 1 if len(np.unique(numbers)) >= _MIN_TYPICAL_VALUE_COUNT else _SMALL_SAMPLE_FACTOR
        low = max(low, variable.plausible_median[0] / factor)
        high = min(high, variable.plausible_median[1] * factor)
    median = float(np.median(numbers))
    return [unit.name for unit in variable.units if low <= unit.to_canonical(median) <= high]
