"""Counting unmapped codes, and dropping rows that cannot change a cohort, before rows become Python objects.

Dropping only saves time: the rules give the same episodes with or without these rows.
"""

from collections.abc import Iterator
from dataclasses import replace
from datetime import timedelta
from functools import lru_cache

import polars as pl

from gibleed.clinical.variables import list_variables
from gibleed.ehr.elements import JsonObject
from gibleed.ehr.observations import MAX_MEASUREMENT_GAP, MAX_TIME_BEFORE_REGISTRATION, PAIRED_PRESSURES
from gibleed.ehr.terminology import BLEED_NAMES, Terminology
from gibleed.extraction.events import CODE_COLUMNS, EventBatch
from gibleed.extraction.result import UnmappedCode
from gibleed.extraction.unmapped import describe_unmapped_code

_RESOURCE_TYPE_BY_TABLE = {
    "measurements": "Observation",
    "diagnoses": "Condition",
    "procedures": "Procedure",
    "transfusions": "MedicationAdministration",
    "orders": "ServiceRequest",
}


def count_unmapped_codes(batch: EventBatch, terminology: Terminology) -> Iterator[tuple[UnmappedCode, int, list[str]]]:
    """Yield each code of `batch` that may need a meaning, with its number of rows and its patients' identifiers."""
    persons = batch.get_table("patients").select("patient_id", "person_id").unique("patient_id")
    for table, resource_type in _RESOURCE_TYPE_BY_TABLE.items():
        rows = batch.get_table(table).filter(pl.col("means").is_null()).join(persons, "patient_id", "left")
        unit = pl.col("unit") if table == "measurements" else pl.lit("")
        counts = rows.group_by("system", "code", "text", unit.fill_null("").alias("unit_text")).agg(
            pl.len(), pl.coalesce("person_id", "patient_id").unique()
        )
        for system, code, text, unit_text, row_count, patient_ids in counts.iter_rows():
            concepts: list[JsonObject] = [terminology.get_shared_concept(system or "", code or "", text)]
            if unmapped_code := describe_unmapped_code(resource_type, concepts, unit_text, terminology):
                yield unmapped_code._replace(table=table), row_count, patient_ids


def drop_irrelevant_rows(batch: EventBatch, terminology: Terminology) -> EventBatch:
    """Return `batch` without repeated measurements, and without diagnoses and drugs that have no meaning."""
    diagnoses = _add_meanings(batch.get_table("diagnoses"), terminology)
    has_meaning = pl.col("names").list.len() > 0
    is_bleed = pl.col("names").list.eval(pl.element().is_in(list(BLEED_NAMES))).list.any()
    # One other diagnosis shows that a bleed was not the only one of its encounter.
    is_witness = pl.struct("patient_id", "encounter_id", "has_meaning").is_first_distinct() & pl.col(
        "is_bleed"
    ).any().over("patient_id", "encounter_id")
    diagnoses = diagnoses.with_columns(has_meaning=has_meaning, is_bleed=is_bleed)
    diagnoses = diagnoses.filter(pl.col("has_meaning") | is_witness).with_columns(rank=pl.when("is_bleed").then("rank"))
    medications = _add_meanings(batch.get_table("medications"), terminology, is_drug=True).filter(has_meaning)
    measurements = _drop_repeated_measurements(batch, terminology)
    return replace(
        batch, tables={**batch.tables, "diagnoses": diagnoses, "medications": medications, "measurements": measurements}
    )


@lru_cache(2**16)
def _find_names(
    terminology: Terminology, system: str | None, code: str | None, text: str | None, *, is_drug: bool
) -> list[str]:
    find_mappings = terminology.find_drug_mappings if is_drug else terminology.find_mappings
    return [mapping.name for mapping in find_mappings(terminology.get_shared_concept(system or "", code or "", text))]


def _add_meanings(rows: pl.DataFrame, terminology: Terminology, *, is_drug: bool = False) -> pl.DataFrame:
    """Return `rows` with the list `names` of what each one's code means."""
    codes = rows.select(CODE_COLUMNS).unique()
    names = [
        [means] if means else _find_names(terminology, system, code, text, is_drug=is_drug)
        for system, code, text, means in codes.iter_rows()
    ]
    # A list column is built far faster from text than from Python lists.
    joined_names = pl.Series([" ".join(code_names) for code_names in names], dtype=pl.String)
    codes = codes.with_columns(names=joined_names.str.extract_all(r"\S+"))
    return rows.join(codes, CODE_COLUMNS, nulls_equal=True, maintain_order="left")


def _drop_repeated_measurements(batch: EventBatch, terminology: Terminology) -> pl.DataFrame:
    """Return the measurements, without those that cannot be the first of any episode.

    A number is dropped if an earlier one has the same code, unit and encounter, and no possible arrival separates them.
    Another pressure stays if it may be from the reading of a systolic pressure that stays.
    """
    measurements = batch.get_table("measurements").with_row_index("row_index")
    numeric_names = [variable.name for variable in list_variables() if variable.kind == "number"]
    numeric_codes = _add_meanings(measurements.select(CODE_COLUMNS).unique(), terminology).filter(
        pl.col("names").list.len() > 0, pl.col("names").list.eval(pl.element().is_in(numeric_names)).list.all()
    )
    # An arrival that is only a date lasts until the end of its day.
    boundaries = pl.concat(
        batch.get_table("encounters").select("patient_id", boundary=pl.col(column) + offset)
        for column in ("start", "emergency_start")
        for offset in (-MAX_TIME_BEFORE_REGISTRATION, timedelta(0), timedelta(days=1) - timedelta.resolution)
    )
    repeated = (
        measurements.join(numeric_codes.with_row_index("code_index"), CODE_COLUMNS, nulls_equal=True)
        .filter(pl.col("value").is_finite(), pl.col("time").is_not_null(), ~pl.col("is_date").fill_null(False))
        .select("row_index", "patient_id", "encounter_id", "code_index", "unit", "time", "names")
        .sort("time")
        .join_asof(
            boundaries.drop_nulls().sort("boundary"),
            left_on="time",
            right_on="boundary",
            by="patient_id",
            check_sortedness=False,
        )
        .filter(
            pl.col("time") > pl.col("time").min().over("patient_id", "encounter_id", "boundary", "unit", "code_index")
        )
    )
    first_measurements = measurements.join(repeated, "row_index", "anti")
    systolic_times = _add_meanings(first_measurements, terminology).filter(pl.col("names").list.contains("sbp"))
    paired_pressures = (
        repeated.filter(pl.col("names").list.eval(pl.element().is_in(PAIRED_PRESSURES)).list.any())
        .join(systolic_times.select("patient_id", systolic_time="time").unique(), "patient_id")
        .filter((pl.col("time") - pl.col("systolic_time")).abs() <= MAX_MEASUREMENT_GAP)
    )
    dropped_rows = repeated.join(paired_pressures, "row_index", "anti")
    return measurements.join(dropped_rows, "row_index", "anti", maintain_order="left")
