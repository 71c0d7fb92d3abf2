"""The layout-neutral events that a source of tables supplies, and the settings of an extraction.

Candidates are the patients with a diagnosis of a bleed. A source yields them in batches of whole patients, and may omit
these rows without changing the cohort. An *anchor* is the start of any emergency or inpatient encounter of a candidate
that has a bleed diagnosis, or that is joined to such an encounter by a parent or by gaps of at most 6 hours.

- Measurements: those more than 2 hours before, or more than `window_hours` after, every anchor; those with no meaning.
- Diagnoses and procedures: those with no meaning, provided that `SourceCoverage` is declared. One such diagnosis of
  each encounter must remain, since a bleed that is the only diagnosis counts as the principal one.
- Medications: those that began more than `window_hours` after the last anchor.
- Encounters: those of class "other" that no diagnosis refers to.

No other encounter, transfusion, order or death may be omitted. Never select measurements by their encounter.
"""

from collections.abc import Mapping
from dataclasses import dataclass
from datetime import timedelta
from typing import Literal

import polars as pl

# Times are in the batch's time zone. Without one, all of a patient's are on one clock that never changes.
_TIME = pl.Datetime("us")
_TEXT = pl.String()
_FLAG = pl.Boolean()
_NUMBER = pl.Float64()
_EVENT_COLUMNS: dict[str, pl.DataType] = {
    "patient_id": _TEXT,
    "encounter_id": _TEXT,
    "time": _TIME,
    # True if only the date of `time` is known.
    "is_date": _FLAG,
    # icd9cm, icd10, icd10cm, icd9proc, icd10pcs, loinc, snomed, rxnorm, atc, cpt, hcpcs, a FHIR URI, or a local name.
    "system": _TEXT,
    "code": _TEXT,
    # The display text. A drug is recognised by its name.
    "text": _TEXT,
    # What a mapping file says that the code means, which overrides the code tables: a variable, or one of
    # `ehr.terminology.NON_VARIABLE_NAMES`. A row with two meanings is repeated.
    "means": _TEXT,
}
# The columns that say what an event is.
CODE_COLUMNS = ("system", "code", "text", "means")

# Every column may be null or absent, except the identifiers of patients and encounters in their own tables.
EVENT_SCHEMAS: Mapping[str, Mapping[str, pl.DataType]] = {
    # `sex` is any spelling that the dictionary knows. `birth_year` is used if there is no `birth_date`, and gives the
    # age as the year of arrival minus it. `death_time` is for a death in or out of hospital.
    # `person_id` replaces `patient_id` in the cohort, for a source in which each stay has a clock of its own.
    "patients": {
        "patient_id": _TEXT,
        "person_id": _TEXT,
        "sex": _TEXT,
        "birth_date": pl.Date(),
        "birth_year": pl.Int64(),
        "death_time": _TIME,
        "is_death_date": _FLAG,
    },
    # `class` is emergency, inpatient, intensive_care or other; null if unknown. `emergency_start` is the registration
    # in the emergency department, on an admission's row. `parent_id` is the admission that this encounter is part of.
    # `age` overrides the date of birth. `died` says whether the encounter ended in death. `site` is the hospital.
    "encounters": {
        "patient_id": _TEXT,
        "encounter_id": _TEXT,
        "class": _TEXT,
        "start": _TIME,
        "end": _TIME,
        "is_date": _FLAG,
        "emergency_start": _TIME,
        "parent_id": _TEXT,
        "age": _NUMBER,
        "died": _FLAG,
        "site": _TEXT,
    },
    # `time` is when it was first recorded: null for a code assigned at discharge. `rank` 1 is the principal diagnosis.
    # `role` is "admission" for a reason for the visit, "history" for a past illness, and otherwise null.
    "diagnoses": {**_EVENT_COLUMNS, "rank": pl.Int64(), "present_on_admission": _FLAG, "role": _TEXT},
    # `time` is that of sampling. `value_text` is used if `value` is null: "<5", "120/80", "yes", or a level. `unit` is
    # as recorded or as declared, such as "mg/dL BUN". The values of one row of a wide table share a `reading_id`.
    "measurements": {**_EVENT_COLUMNS, "value": _NUMBER, "value_text": _TEXT, "unit": _TEXT, "reading_id": _TEXT},
    # `role` is "home" for a list of drugs taken before arrival, recorded at `time`; "inpatient" for a drug given in
    # hospital, which is never used; and null for a prescription from `time` to `end`.
    "medications": {**_EVENT_COLUMNS, "end": _TIME, "role": _TEXT},
    # Haemostatic interventions, and transfusions that are coded as procedures.
    "procedures": _EVENT_COLUMNS,
    # Blood given. `means` is red_cells, plasma, platelets, cryoprecipitate, or transfusion for an unknown product.
    # `unit` is mL, L or unit.
    "transfusions": {**_EVENT_COLUMNS, "end": _TIME, "amount": _NUMBER, "unit": _TEXT},
    # Orders to transfuse, with `means` as for transfusions.
    "orders": _EVENT_COLUMNS,
}


def is_start_of_day(times: pl.Expr) -> pl.Expr:
    """Return whether each time is the first instant of its local day, which a change of clocks can make 01:00."""
    return (times - timedelta.resolution).dt.date() != times.dt.date()


@dataclass(frozen=True)
class EventBatch:
    """All the events of some patients: a frame for each name in EVENT_SCHEMAS. An absent table has no rows."""

    tables: Mapping[str, pl.DataFrame]
    time_zone: str | None = None

    def get_table(self, name: str) -> pl.DataFrame:
        """Return the table `name`, with exactly the columns of its schema."""
        time_type = pl.Datetime("us", self.time_zone)
        schema = {column: time_type if dtype == _TIME else dtype for column, dtype in EVENT_SCHEMAS[name].items()}
        frame = self.tables.get(name)
        if frame is None or frame.is_empty():
            return pl.DataFrame(schema=schema)
        absent_columns = [pl.lit(None).alias(column) for column in schema if column not in frame.columns]
        return frame.with_columns(absent_columns).select(pl.col(column).cast(dtype) for column, dtype in schema.items())


@dataclass(frozen=True)
class SourceCoverage:
    """What the absence of a record means. An outcome that the source cannot show is missing, never no."""

    # Where blood given is recorded: nowhere, only during encounters of class intensive_care, or throughout a stay.
    transfusions: Literal["none", "intensive_care", "stay"] = "none"
    # The products that would be recorded there. The amount of any other is missing.
    products: tuple[str, ...] = ("red_cells", "plasma", "platelets", "cryoprecipitate")
    # Whether every order to transfuse during a stay is recorded.
    has_orders: bool = False
    # Whether procedures are recorded, in codes that the code tables or the mapping file cover.
    has_procedures: bool = False
    # Whether a death in hospital would be in `patients.death_time`. A non-null `encounters.died` needs no declaration.
    has_deaths: bool = False
    # Whether a later admission of the same patient would be recorded, on the same clock.
    has_readmissions: bool = False
    # The last time that the source covers, as ISO 8601 text; None if follow-up does not end at a known time.
    end_time: str | None = None


@dataclass(frozen=True)
class ExtractionSettings:
    """The time limits and choices of an extraction."""

    # A value is the first within this many hours of arrival, and before any transfusion.
    window_hours: float = 24
    # A readmission begins within this many days of discharge.
    readmission_days: float = 30
    # Whether an order to transfuse counts as a transfusion. By default it makes the outcome missing.
    count_orders: bool = False
    # The volume of one unit, by product, for a source that records some amounts in mL and others in units.
    ml_per_unit: Mapping[str, float] | None = None
