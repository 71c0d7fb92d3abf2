"""The headers, units and codes that a model stores, and their merging for a model of several sites."""

from collections.abc import Mapping, Sequence
from typing import Any, Literal

from pydantic import Field

from gibleed.clinical.variables import find_variable
from gibleed.cohort.columns import ColumnSchema
from gibleed.cohort.grades import GradeSchema
from gibleed.cohort.notes_input import NoteSource
from gibleed.exceptions import InputError
from gibleed.io.parsers.base import DecimalMark
from gibleed.io.table import Table
from gibleed.utils.config import ConfigSection
from gibleed.utils.text import format_list, normalize_header


class InputSchema(ConfigSection):
    """The headers, units and codes with which a model reads new files, stored under `layout` in the model file.

    A field may be added with a default, but none may be removed or change its meaning.
    """

    version: Literal[1]
    columns: dict[str, ColumnSchema]
    # The site column's header, where a unit depends on the site.
    site: str | None = None
    decimal: DecimalMark | None = None
    notes: NoteSource | None = None
    grades: dict[str, GradeSchema] = Field(default_factory=dict)
    # The schema of each site of a pooled model, if they differ.
    alternatives: list["InputSchema"] = Field(default_factory=list)

    @property
    def headers(self) -> list[str]:
        """Every header that is read, including those of the alternatives."""
        return [
            *(header for column in self.columns.values() for header in column.headers),
            *(self.notes.headers if self.notes else ()),
            *(header for alternative in self.alternatives for header in alternative.headers),
        ]


def merge_site_schemas(site_schemas: Sequence[Mapping[str, Any]]) -> dict[str, Any]:
    """Return the schema of a model of several sites, as plain JSON. `select_site_schema` resolves its differences."""
    schemas = [InputSchema.model_validate(schema) for schema in site_schemas]
    merged_schema, conflicts = _merge_schemas(schemas)
    if conflicts:
        alternatives = [schema for index, schema in enumerate(schemas) if schema not in schemas[:index]]
        merged_schema = merged_schema.model_copy(update={"alternatives": alternatives})
    return merged_schema.model_dump(mode="json", exclude_defaults=True)


def select_site_schema(schema: InputSchema, table: Table) -> InputSchema:
    """Read each header of `table` as the sites that have it do. Raise InputError where they disagree."""
    candidates = []
    for alternative in schema.alternatives:
        columns = {
            name: column
            for name, column in alternative.columns.items()
            if any(table.find_column_indices(header) for header in column.headers)
        }
        if columns:
            candidates.append(alternative.model_copy(update={"columns": columns}))
    if not candidates:
        return schema
    selected_schema, conflicts = _merge_schemas(candidates)
    if conflicts:
        raise InputError(
            f"{table.name}: the model's hospitals record {format_list(conflicts)} in different ways under these "
            "headers. Pass this hospital's study file with --study, to declare its units and codes.",
            code="columns.ambiguous_site_layout",
        )
    return selected_schema.model_copy(update={"columns": schema.columns | selected_schema.columns})


def _merge_schemas(schemas: Sequence[InputSchema]) -> tuple[InputSchema, list[str]]:
    """Return what `schemas` agree on, and the names of what they do not. Such a header states its unit."""
    conflicts = []
    columns = {}
    names_by_header: dict[str, set[frozenset[str]]] = {}
    for schema in schemas:
        site_names: dict[str, list[str]] = {}
        for name, column in schema.columns.items():
            site_names.setdefault(normalize_header(column.header), []).append(name)
        for header, names in site_names.items():
            names_by_header.setdefault(header, set()).add(frozenset(names))
    for name in dict.fromkeys(name for schema in schemas for name in schema.columns):
        first, *others = (schema.columns[name] for schema in schemas if name in schema.columns)
        has_one_meaning = len(names_by_header[normalize_header(first.header)]) == 1
        if has_one_meaning and all(
            _normalize_column(name, first) == _normalize_column(name, other) for other in others
        ):
            columns[name] = first
            continue
        conflicts.append(name)
        variable = find_variable(name)
        unit = (variable.unit if variable else first.unit) or None
        columns[name] = ColumnSchema(header=f"{name} ({unit or 'uncoded'})", kind=first.kind, unit=unit)
    settings: dict[str, Any] = {"grades": {}}
    for key in ("site", "decimal", "notes", "grades"):
        values = [value for schema in schemas if (value := getattr(schema, key))]
        if any(value != values[0] for value in values):
            conflicts.append(f"the {key}")
        elif values:
            settings[key] = values[0]
    return InputSchema(version=1, columns=columns, **settings), conflicts


def _normalize_column(name: str, column: ColumnSchema) -> ColumnSchema:
    """Remove the differences that do not change how a cell is read."""
    variable = find_variable(name)
    unit = None if variable and len(variable.units) < 2 else (column.unit or "").casefold()
    return column.model_copy(update={"header": normalize_header(column.header), "unit": unit, "confirmed": False})
