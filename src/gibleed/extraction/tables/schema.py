"""The schema of a mapping file. docs/reference/mapping-file.md describes each key."""

import codecs
from collections.abc import Iterator
from datetime import date, datetime
from typing import Annotated, Any, ClassVar, Literal, Self
from zoneinfo import available_timezones

from pydantic import AfterValidator, BeforeValidator, Field, StringConstraints, field_validator, model_validator

from gibleed.clinical.variables import find_unit, find_variable, list_variables
from gibleed.ehr.terminology import NON_VARIABLE_NAMES, PRODUCT_NAMES
from gibleed.utils.config import ConfigSection
from gibleed.utils.text import format_list, format_suggestion, quote_text

FORMAT_VERSION = 1
# An asterisk that is part of a code, as opposed to a wildcard.
ESCAPED_ASTERISK = "\\*"
# In the order of reading.
SECTION_NAMES = (
    "diagnoses", "encounters", "patients", "deaths", "procedures", "transfusions", "orders", "medications",
    "measurements",
)  # fmt: skip


def _convert_to_text(value: Any) -> Any:
    return str(value).lower() if isinstance(value, int | float) else value


def _convert_to_list(value: Any) -> Any:
    return value if isinstance(value, list) else [value]


def _check_meaning(name: str) -> str:
    if name == "?":
        raise ValueError('is still "?". Replace it with a variable, a kind of event or "ignore", or delete the entry')
    if not find_variable(name) and name not in NON_VARIABLE_NAMES:
        names = [*(variable.name for variable in list_variables()), *NON_VARIABLE_NAMES]
        hint = format_suggestion(name, names) or f" The latter are {', '.join(NON_VARIABLE_NAMES)}."
        raise ValueError(f"{quote_text(name)} is neither a variable nor a kind of event.{hint}")
    return name


def _check_unit(name: str, unit: str) -> None:
    variable = find_variable(name)
    if variable and not find_unit(variable, unit):
        units = format_list([quote_text(known_unit.name) for known_unit in variable.units]) or "none"
        raise ValueError(f"{quote_text(unit)} is not a unit of {name}, which takes {units}")


Name = Annotated[str, StringConstraints(strip_whitespace=True, min_length=1)]
Names = Annotated[list[Name], BeforeValidator(_convert_to_list)]
# The content of a cell, which may be written as a number or a boolean.
Cell = Annotated[str, BeforeValidator(_convert_to_text)]
Cells = Annotated[list[Cell], BeforeValidator(_convert_to_list)]
Meaning = Annotated[str, AfterValidator(_check_meaning)]


class ValueSpec(ConfigSection):
    """A column or a constant, with its recoding."""

    column: Name | None = None
    value: Cell | None = None
    missing: Cells = Field(default_factory=list)
    map: dict[str, Cell] | None = None
    # The result for a cell that `map` does not list.
    default: Cell | None = None
    # A numeric column to subtract.
    minus: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_column_name(cls, value: Any) -> Any:
        return {"column": value} if isinstance(value, str) else value

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if (self.column is None) == (self.value is None):
            raise ValueError("needs either `column` or `value`")
        if self.default is not None and self.map is None:
            raise ValueError("has `default` without `map`")
        return self

    def list_columns(self) -> list[str]:
        """Return the names of the columns that are read."""
        return [name for name in (self.column, self.minus) if name]

    def list_constants(self) -> list[str]:
        """Return the results that the mapping file itself supplies."""
        return [text for text in (self.value, self.default, *(self.map or {}).values()) if text]


class TimeSpec(ValueSpec):
    """A column of times, of dates, or of offsets if `unit` is given."""

    format: Name | None = None
    time_of_day: Name | None = None
    unit: Literal["seconds", "minutes", "hours", "days"] | None = None
    # The column or the instant at which the offset is 0. Without it, each encounter has a clock of its own.
    since: Annotated[datetime, Field(strict=True)] | Annotated[date, Field(strict=True)] | Name | None = None

    @model_validator(mode="after")
    def _check_time_keys(self) -> Self:
        if (self.since or self.minus) and not self.unit:
            raise ValueError('has `since` or `minus`, so it needs the offset\'s `unit`, such as "minutes"')
        if self.unit and self.time_of_day:
            raise ValueError("has both `unit` and `time_of_day`")
        return self

    def list_columns(self) -> list[str]:
        return [*super().list_columns(), *(name for name in (self.time_of_day, self.since) if isinstance(name, str))]


# Alternatives, of which the first that is not empty is used.
Values = Annotated[list[ValueSpec], BeforeValidator(_convert_to_list), Field(min_length=1)]
Times = Annotated[list[TimeSpec], BeforeValidator(_convert_to_list), Field(min_length=1)]


class CodeDefinition(ConfigSection):
    """What a local code means, or the standard code that it stands for."""

    means: Annotated[list[Meaning], BeforeValidator(_convert_to_list)] = Field(default_factory=list)
    unit: Name | None = None
    system: Name | None = None
    code: Cell | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_meaning(cls, value: Any) -> Any:
        return {"means": value} if isinstance(value, str | list) else value

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        if bool(self.system) != bool(self.code) or bool(self.means) == bool(self.code):
            raise ValueError("needs either `means`, or both `system` and `code`")
        for name in self.means if self.unit else ():
            _check_unit(name, self.unit or "")
        return self


class UnitDefinition(ConfigSection):
    """A local spelling of one of a variable's units."""

    variable: Meaning
    recorded: str
    means: Name

    @model_validator(mode="after")
    def _check_keys(self) -> Self:
        _check_unit(self.variable, self.means)
        return self


class Join(ConfigSection):
    """A parent or lookup table. `on` gives its column for each column of the entry's table."""

    on: Annotated[dict[Name, Name], Field(min_length=1)]
    table: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _expand_key_names(cls, value: Any) -> Any:
        return {"on": value} if isinstance(value, str | list) else value

    @field_validator("on", mode="before")
    @classmethod
    def _expand_key_list(cls, value: Any) -> Any:
        return {str(name): name for name in _convert_to_list(value)} if isinstance(value, str | list) else value


class Entry(ConfigSection):
    """The keys that every entry has."""

    # The constants that each key allows.
    CHOICES: ClassVar[dict[str, tuple[str, ...]]] = {}

    table: Name | None = None
    optional: bool = False
    optional_columns: Names = Field(default_factory=list)
    skip: bool = False
    join: dict[Name, Join] = Field(default_factory=dict)
    where: dict[Name, Cells] = Field(default_factory=dict)
    where_not: dict[Name, Cells] = Field(default_factory=dict)
    patient: Name | None = None
    encounter: Name | None = None

    def iterate_specs(self) -> Iterator[tuple[str, ValueSpec]]:
        """Yield each key that takes a column or a constant, with each of its alternatives."""
        for key, value in self:
            yield from ((key, spec) for spec in _convert_to_list(value) if isinstance(spec, ValueSpec))

    @model_validator(mode="after")
    def _check_choices(self) -> Self:
        for key, spec in self.iterate_specs():
            if key == "means" and spec.column and spec.map is None:
                raise ValueError("`means` needs a `value` or a `map`; for a column of local codes, use `code`")
            for constant in spec.list_constants():
                if key == "means":
                    _check_meaning(constant)
                elif key in self.CHOICES and constant not in self.CHOICES[key]:
                    choices = ", ".join(self.CHOICES[key])
                    raise ValueError(f"`{key.rstrip('_')}` gives {quote_text(constant)}; expected one of {choices}")
        return self


class PatientEntry(Entry):
    sex: Values | None = None
    birth_date: Times | None = None
    birth_year: Values | None = None
    birth_month: Values | None = None
    birth_day: Values | None = None


class DeathEntry(Entry):
    time: Times


class EncounterEntry(Entry):
    CHOICES: ClassVar = {"class_": ("emergency", "inpatient", "intensive_care", "other")}

    patient: Name
    encounter: Name
    class_: Values | None = Field(None, alias="class")
    start: Times
    end: Times | None = None
    emergency_start: Times | None = None
    # An emergency encounter that lasts longer includes an admission.
    max_emergency_hours: Annotated[float, Field(gt=0, le=10_000)] | None = None
    parent: Name | None = None
    age: Values | None = None
    died: Values | None = None
    site: Values | None = None


class CodedEntry(Entry):
    """The keys of an entry whose rows have codes."""

    time: Times | None = None
    code: Values | None = None
    # Defaults to the entry's name.
    system: Values | None = None
    text: Values | None = None
    means: Values | None = None
    # Columns of OMOP concept identifiers.
    concepts: Names = Field(default_factory=list)
    # Columns that each hold one code, in order of rank.
    code_columns: Names = Field(default_factory=list)
    separator: Annotated[str, StringConstraints(min_length=1)] | None = None
    skip_unmapped: bool = False

    @model_validator(mode="after")
    def _check_code_keys(self) -> Self:
        if self.code and self.code_columns:
            raise ValueError("has both `code` and `code_columns`")
        if not (self.code or self.code_columns or self.concepts or self.means or getattr(self, "columns", None)):
            raise ValueError("needs `code`, the column that says what each row records")
        return self


class DiagnosisEntry(CodedEntry):
    CHOICES: ClassVar = {"role": ("admission", "history")}

    # Whether the table is searched for bleeds. If not, it is read only for the patients that other entries find.
    finds_candidates: bool = True
    rank: Values | None = None
    present_on_admission: Values | None = None
    role: Values | None = None


class MeasurementEntry(CodedEntry):
    time: Times
    value: Values | None = None
    value_text: Values | None = None
    comparator: Values | None = None
    unit: Values | None = None
    # For a wide table: what each column means.
    columns: dict[Name, CodeDefinition] = Field(default_factory=dict)

    @model_validator(mode="after")
    def _check_layout(self) -> Self:
        if self.columns and (self.value or self.value_text or self.code or self.code_columns or self.concepts):
            raise ValueError("has `columns`, for a wide table, together with the keys of a long table")
        if not (self.columns or self.value or self.value_text):
            raise ValueError("needs `value`, or `columns` for a wide table")
        return self


class MedicationEntry(CodedEntry):
    CHOICES: ClassVar = {"role": ("home", "inpatient")}

    time: Times
    end: Times | None = None
    role: Values | None = None


class TransfusionEntry(CodedEntry):
    time: Times
    end: Times | None = None
    amount: Values | None = None
    unit: Values | None = None

    @model_validator(mode="after")
    def _check_amount(self) -> Self:
        if self.amount and not self.unit:
            raise ValueError('has `amount`, so it needs `unit`: a column, { value = "mL" } or { value = "unit" }')
        return self


class EndEntry(Entry):
    """A column whose latest time, over all patients, is the end of the source."""

    table: Name
    time: Times


class Coverage(ConfigSection):
    """What the absence of a record means. A key that is not given is inferred from the entries and their rows."""

    transfusions: Literal["none", "intensive_care", "stay", "if_common"] | None = None
    products: Names | None = None
    procedures: bool | None = None
    deaths: bool | None = None
    readmissions: bool = True
    end: date | None = None
    # Used unless `end` is given.
    end_from: EndEntry | None = None

    @field_validator("products")
    @classmethod
    def _check_products(cls, names: list[str]) -> list[str]:
        if unknown_names := [name for name in names if name not in PRODUCT_NAMES]:
            raise ValueError(f"has {quote_text(unknown_names[0])}; expected any of {', '.join(PRODUCT_NAMES)}")
        return names


class TableMapping(ConfigSection):
    """A mapping file, merged with the built-in format that it extends."""

    version: Literal[1] = 1
    extends: Name | None = None
    time_zone: Name | None = None
    date_order: Literal["dmy", "mdy", "ymd"] | None = None
    decimal: Literal[".", ","] | None = None
    encoding: Name | None = None
    coverage: Coverage = Coverage()
    patients: dict[Name, PatientEntry] = Field(default_factory=dict)
    deaths: dict[Name, DeathEntry] = Field(default_factory=dict)
    encounters: Annotated[dict[Name, EncounterEntry], Field(min_length=1)]
    diagnoses: Annotated[dict[Name, DiagnosisEntry], Field(min_length=1)]
    measurements: dict[Name, MeasurementEntry] = Field(default_factory=dict)
    medications: dict[Name, MedicationEntry] = Field(default_factory=dict)
    procedures: dict[Name, CodedEntry] = Field(default_factory=dict)
    transfusions: dict[Name, TransfusionEntry] = Field(default_factory=dict)
    orders: dict[Name, CodedEntry] = Field(default_factory=dict)
    # By system and code.
    codes: dict[Name, dict[Name, CodeDefinition]] = Field(default_factory=dict)
    units: list[UnitDefinition] = Field(default_factory=list)

    @property
    def clock_zone(self) -> str | None:
        """The time zone of the events. A source with no calendar has none."""
        return self.time_zone if self.has_calendar else None

    @field_validator("time_zone")
    @classmethod
    def _check_time_zone(cls, name: str) -> str:
        if name not in (names := available_timezones()):
            hint = format_suggestion(name, names)
            raise ValueError(f'{quote_text(name)} is not a time zone such as "Europe/London".{hint}')
        return name

    @field_validator("encoding")
    @classmethod
    def _check_encoding(cls, name: str) -> str:
        try:
            "a".encode(name)
        except LookupError:
            raise ValueError(f'{quote_text(name)} is not an encoding such as "cp1252" or "gb18030"') from None
        return codecs.lookup(name).name

    def iterate_entries(self) -> Iterator[tuple[str, str, Entry]]:
        """Yield the section, the name and the content of each entry that is not skipped."""
        for section in SECTION_NAMES:
            yield from ((section, name, entry) for name, entry in getattr(self, section).items() if not entry.skip)

    @property
    def has_calendar(self) -> bool:
        """Whether times are on one calendar, as opposed to offsets within each encounter."""
        specs = (spec for entry in self.encounters.values() if not entry.skip for spec in entry.start)
        return not any(spec.unit and spec.since is None for spec in specs)
