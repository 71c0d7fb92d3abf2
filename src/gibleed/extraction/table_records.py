"""Presenting the rows of tables as FHIR resources, so that the rules of `gibleed.ehr` read them."""

from collections import namedtuple
from collections.abc import Callable, Iterator
from functools import cache, lru_cache
from itertools import islice
from typing import Any

import polars as pl

from gibleed.clinical.variables import get_variable, list_variables
from gibleed.ehr.bundle import BundleEntry, PatientRecord
from gibleed.ehr.elements import JsonObject
from gibleed.ehr.observations import READING_KEY
from gibleed.ehr.terminology import NON_VARIABLE_NAMES, CodeMapping, Terminology
from gibleed.ehr.values import match_level
from gibleed.extraction.bleeds import ADMISSION_FLAG_SUFFIX
from gibleed.extraction.blood import INTENSIVE_CARE_CLASS
from gibleed.extraction.events import CODE_COLUMNS, EventBatch, is_start_of_day

# The code system whose codes are the values of `means`.
MEANING_SYSTEM = "gibleed"
# Keys that FHIR lacks, for the `person_id` of a Patient and the `age` of an Encounter.
COHORT_PATIENT_ID_KEY = "_person"
AGE_KEY = "_age"
_CLASS_CODES = {"emergency": "EMER", "inpatient": "IMP", "intensive_care": INTENSIVE_CARE_CLASS, "other": "AMB"}
_BOOLEAN_BY_TEXT = {
    **dict.fromkeys(("yes", "y", "true", "1", "present", "positive", "是", "有"), True),
    **dict.fromkeys(("no", "n", "false", "0", "absent", "negative", "否", "无"), False),
}
_DIAGNOSIS_CATEGORY = [{"coding": [{"code": "encounter-diagnosis"}]}]
# The onset of a past illness whose date is unknown.
_DISTANT_PAST = "1900"
_CLOCK_FORMAT = "%Y-%m-%dT%H:%M:%S%.f"
# polars has no daylight saving after this year, but `zoneinfo` has. Later times, shifted for privacy, get no offset.
_LAST_OFFSET_YEAR = 2099

# A named tuple with the columns of a table of EVENT_SCHEMAS.
Row = Any


@cache
def build_table_terminology() -> Terminology:
    """Return the standard terminology, in which each meaning is also a code of MEANING_SYSTEM."""
    names = (*NON_VARIABLE_NAMES, *(variable.name for variable in list_variables()))
    return Terminology({(MEANING_SYSTEM, name): [CodeMapping(name)] for name in names})


def iterate_records(batch: EventBatch, terminology: Terminology) -> Iterator[PatientRecord]:
    """Yield the record of each patient of `batch` who has a diagnosis."""
    patient_ids = batch.get_table("diagnoses")["patient_id"].drop_nulls().unique().sort().to_frame()
    streams = []
    for name, add_row in _ROW_HANDLERS.items():
        rows = batch.get_table(name).join(patient_ids, "patient_id", "semi", maintain_order="left")
        rows = _format_times(rows.sort("patient_id", maintain_order=True))
        row_counts = dict(rows["patient_id"].value_counts().iter_rows())
        streams.append((add_row, row_counts, _iterate_rows(rows, terminology)))
    for patient_id in patient_ids["patient_id"]:
        builder = _RecordBuilder()
        for add_row, row_counts, row_iterator in streams:
            for row in islice(row_iterator, row_counts.get(patient_id, 0)):
                add_row(builder, row)
        yield builder.build_record(patient_id)


def _iterate_rows(rows: pl.DataFrame, terminology: Terminology) -> Iterator[Row]:
    """Yield `rows`, with a shared `concept` in place of the columns of its code."""
    rows = rows.rename({"class": "encounter_class"}, strict=False)
    columns = {name: rows[name].to_list() for name in rows.columns if name not in ("patient_id", *CODE_COLUMNS)}
    if "code" in rows.columns:
        codes = rows.select(CODE_COLUMNS)
        distinct_codes = codes.unique()
        concepts = [_get_concept(terminology, *code) for code in distinct_codes.iter_rows()]
        codes = codes.join(distinct_codes.with_row_index(), CODE_COLUMNS, nulls_equal=True, maintain_order="left")
        columns["concept"] = [concepts[index] for index in codes["index"].to_list()]
    return map(namedtuple("Row", columns)._make, zip(*columns.values(), strict=True))  # type: ignore[attr-defined]


def _get_concept(
    terminology: Terminology, system: str | None, code: str | None, text: str | None, means: str | None
) -> JsonObject:
    """Return the CodeableConcept of a row. A code that agrees with `means` stays, as it may imply a unit."""
    concept = terminology.get_shared_concept(system or "", code or "", text)
    if means and [mapping.name for mapping in concept.mappings] != [means]:
        return terminology.get_shared_concept(MEANING_SYSTEM, means, text)
    return concept


@lru_cache(64)
def _match_sex(text: str | None) -> str | None:
    return match_level(get_variable("sex"), text or "")


def _format_times(frame: pl.DataFrame) -> pl.DataFrame:
    """Return `frame` with each time as a FHIR dateTime, or as a date where only that is known."""
    expressions = []
    for name, dtype in frame.schema.items():
        column = pl.col(name)
        if dtype == pl.Date:
            expressions.append(column.cast(pl.String))
        elif isinstance(dtype, pl.Datetime):
            is_date = pl.col("is_death_date" if name == "death_time" else "is_date")
            text = column.dt.to_string(f"{_CLOCK_FORMAT}{'%:z' if dtype.time_zone else 'Z'}")
            if dtype.time_zone:
                text = (
                    pl.when(column.dt.year() > _LAST_OFFSET_YEAR)
                    .then(column.dt.to_string(_CLOCK_FORMAT))
                    .otherwise(text)
                )
            # One flag serves a start and an end, of which only one may lack its time of day.
            expressions.append(pl.when(is_date & is_start_of_day(column)).then(text.str.head(10)).otherwise(text))
    return frame.with_columns(expressions)


class _RecordBuilder:
    """Collects one patient's rows, which must come in the order of _ROW_HANDLERS."""

    def __init__(self) -> None:
        self._entries: list[BundleEntry] = []
        self._patient: JsonObject = {}
        self._encounters: dict[str, JsonObject] = {}

    def build_record(self, patient_id: str) -> PatientRecord:
        """Return the record of the rows that were added."""
        patient = BundleEntry("Patient", self._patient, "", patient_id, f"Patient/{patient_id}", "", "")
        return PatientRecord.from_selected_entries(patient, self._entries)

    def add_patient(self, row: Row) -> None:
        birth_year = row.birth_year
        self._patient = {
            "gender": _match_sex(row.sex),
            "birthDate": row.birth_date or (birth_year and f"{birth_year:04}-01-01"),
            COHORT_PATIENT_ID_KEY: row.person_id,
        }
        if row.death_time:
            self._patient["deceasedDateTime"] = row.death_time

    def add_encounter(self, row: Row) -> None:
        encounter_id = row.encounter_id
        if encounter_id in self._encounters:
            return
        resource = {
            "class": {"code": _CLASS_CODES.get(row.encounter_class, "")},
            "period": {"start": row.start, "end": row.end},
            "serviceProvider": {"display": row.site},
            AGE_KEY: row.age,
        }
        if row.emergency_start:
            resource["statusHistory"] = [{"status": "arrived", "period": {"start": row.emergency_start}}]
        if row.parent_id:
            resource["partOf"] = _build_reference(row.parent_id)
        if row.died is not None:
            resource["hospitalization"] = {
                "dischargeDisposition": {"coding": [{"code": "exp" if row.died else "home"}]}
            }
        # An admission with no end must not absorb every later one.
        status = "in-progress" if row.encounter_class == "emergency" and not row.end else "finished"
        self._encounters[encounter_id] = resource
        reference = _build_reference(encounter_id)["reference"]
        self._entries.append(BundleEntry("Encounter", resource, "", encounter_id, reference, status, ""))

    def add_diagnosis(self, row: Row) -> None:
        encounter = self._encounters.get(row.encounter_id)
        time = row.time
        resource = {"code": row.concept, "category": _DIAGNOSIS_CATEGORY}
        if row.role == "history":
            resource["onsetDateTime"] = _DISTANT_PAST
        elif encounter and time and row.role != "admission" and _is_encounter_boundary(time, encounter):
            # Warehouses date a code that was assigned at discharge by the start or end of its encounter.
            time = None
        elif not (encounter or time):
            # Nothing shows it to be from before any stay.
            row = row._replace(encounter_id=None)
        resource["recordedDate"] = time
        if row.present_on_admission is not None:
            resource["extension"] = [{"url": ADMISSION_FLAG_SUFFIX, "valueBoolean": row.present_on_admission}]
        reference = {"reference": self._add_event("Condition", row, resource, "")}
        if encounter and row.role == "admission":
            encounter.setdefault("reasonReference", []).append(reference)
        elif encounter and row.rank is not None:
            encounter.setdefault("diagnosis", []).append({"condition": reference, "rank": row.rank})

    def add_measurement(self, row: Row) -> None:
        resource = {"code": row.concept, "effectiveDateTime": row.time}
        if row.reading_id:
            resource[READING_KEY] = row.reading_id
        value = row.value
        text = row.value_text
        if value is not None:
            resource["valueQuantity"] = {"value": value, "unit": row.unit}
            if value in (0, 1) and not row.unit:
                resource["valueBoolean"] = bool(value)
            if text and "/" not in text:
                # For a category whose levels are numbered.
                resource["valueString"] = text
        elif text and (text := text.strip()):
            resource["valueString"] = f"{text} {row.unit}" if row.unit else text
            resource["valueBoolean"] = _BOOLEAN_BY_TEXT.get(text.casefold())
        self._add_event("Observation", row, resource, "final")

    def add_medication(self, row: Row) -> None:
        resource: JsonObject = {"medicationCodeableConcept": row.concept}
        encounter = self._encounters.get(row.encounter_id)
        if row.role == "home":
            resource["dateAsserted"] = row.time or (encounter and encounter["period"]["start"])
            self._add_event("MedicationStatement", row, resource, "unknown")
        # A drug with no end that was started in hospital is not taken to have continued for a year.
        elif row.role is None and (row.end or not encounter or encounter["class"]["code"] in ("", "AMB")):
            resource |= {"authoredOn": row.time, "dispenseRequest": {"validityPeriod": {"end": row.end}}}
            self._add_event("MedicationRequest", row, resource, "active")

    def add_procedure(self, row: Row) -> None:
        resource = {"code": row.concept, "performedDateTime": row.time}
        self._add_event("Procedure", row, resource, "completed")

    def add_transfusion(self, row: Row) -> None:
        resource = {
            "medicationCodeableConcept": row.concept,
            "effectivePeriod": {"start": row.time, "end": row.end},
            "dosage": {"dose": {"value": row.amount, "unit": row.unit}},
        }
        status = "not-done" if row.amount == 0 else "completed"
        self._add_event("MedicationAdministration", row, resource, status)

    def add_order(self, row: Row) -> None:
        resource = {"code": row.concept, "authoredOn": row.time}
        self._add_event("ServiceRequest", row, resource, "active")

    def _add_event(self, resource_type: str, row: Row, resource: JsonObject, status: str) -> str:
        """Add `resource`, filed under the encounter of `row`, and return the reference to it."""
        if row.encounter_id is not None:
            resource["encounter"] = _build_reference(row.encounter_id)
        reference = f"{resource_type}/{len(self._entries)}"
        self._entries.append(BundleEntry(resource_type, resource, "", "", reference, status, ""))
        return reference


@lru_cache(1024)
def _build_reference(encounter_id: str) -> JsonObject:
    # A slash would make the identifier look like a server's URL.
    return {"reference": f"Encounter/{encounter_id.replace('%', '%25').replace('/', '%2F')}"}


def _is_encounter_boundary(time: str, encounter: JsonObject) -> bool:
    """Return whether `time` is the start or end of an acute `encounter`, to the lesser precision of the two."""
    if encounter["class"]["code"] == _CLASS_CODES["other"]:
        return False
    boundaries = [
        *encounter["period"].values(),
        *(stage["period"]["start"] for stage in encounter.get("statusHistory", ())),
    ]
    return any(boundary and (boundary.startswith(time) or time.startswith(boundary)) for boundary in boundaries)


_ROW_HANDLERS: dict[str, Callable[[_RecordBuilder, Row], None]] = {
    "patients": _RecordBuilder.add_patient,
    "encounters": _RecordBuilder.add_encounter,
    "diagnoses": _RecordBuilder.add_diagnosis,
    "measurements": _RecordBuilder.add_measurement,
    "medications": _RecordBuilder.add_medication,
    "procedures": _RecordBuilder.add_procedure,
    "transfusions": _RecordBuilder.add_transfusion,
    "orders": _RecordBuilder.add_order,
}
