"""Building a cohort from patients' records, with the rules that `gibleed fhir` and CDS Hooks apply to one patient."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import datetime, timedelta, tzinfo
from functools import partial
from itertools import chain, islice
from typing import Any
from zoneinfo import ZoneInfo

import polars as pl

from gibleed.clinical.safety import MIN_ADULT_AGE
from gibleed.clinical.variables import Variable, list_variables
from gibleed.ehr.bundle import PatientRecord
from gibleed.ehr.conditions import read_diagnoses
from gibleed.ehr.elements import get_number, get_object, get_string
from gibleed.ehr.encounters import MAX_CLOCK_SKEW, Stay, list_stays
from gibleed.ehr.extraction import merge_input_values
from gibleed.ehr.observations import EpisodeResults, list_unissued_names, read_first_results
from gibleed.ehr.terminology import INPATIENT, PRODUCT_NAMES, Terminology
from gibleed.extraction.bleeds import ONSET_BY_EVIDENCE, Bleed, find_bleed, list_bleed_diagnoses
from gibleed.extraction.blood import Amount, BloodUse, find_blood_use
from gibleed.extraction.events import EventBatch, ExtractionSettings, SourceCoverage
from gibleed.extraction.outcomes import Missing, StayContext, find_death, find_interventions, find_readmission
from gibleed.extraction.result import EPISODE_COLUMNS, OUTCOME_COLUMNS, ExtractedCohort, UnmappedCode
from gibleed.extraction.table_filters import count_unmapped_codes, drop_irrelevant_rows
from gibleed.extraction.table_records import AGE_KEY, COHORT_PATIENT_ID_KEY, build_table_terminology, iterate_records
from gibleed.extraction.unmapped import describe_unknown_unit, list_unmapped_codes
from gibleed.utils.parallel import iterate_job_results

_DTYPE_BY_KIND = {"number": pl.Float64(), "yesno": pl.Boolean(), "category": pl.String()}
# Rows are converted to a frame in chunks of this many, which takes a tenth of the memory.
_ROWS_PER_FRAME = 2000
# Starting the workers costs more than they save on fewer batches.
_MIN_PARALLEL_BATCH_COUNT = 3
_FLOW_STEPS = {
    "patients": "Patients with a diagnosis of a bleed",
    "no_stay": "Excluded: patients with no emergency or inpatient stay for it",
    "stays": "Stays with a bleed",
    "children": f"Excluded: stays of patients under {MIN_ADULT_AGE}",
    "episodes": "Episodes",
    "presentation": "Bleeding on presentation",
    "in_hospital": "Bleeding that began in hospital",
    "unknown": "Onset unknown",
}


@dataclass
class PartialCohort:
    """The episodes of some patients, and the counts that describe them."""

    frames: list[pl.DataFrame] = field(default_factory=list)
    flow_counts: Counter[str] = field(default_factory=Counter)
    reasons: Counter[tuple[str, str]] = field(default_factory=Counter)
    unmapped_codes: Counter[UnmappedCode] = field(default_factory=Counter)
    # The patients with each. In a source without a calendar, one patient has several records.
    unmapped_patient_ids: dict[UnmappedCode, set[str]] = field(default_factory=partial(defaultdict, set))
    # The variables that a measurement supplied, which can therefore be false.
    measured_names: set[str] = field(default_factory=set)

    def merge(self, other: "PartialCohort") -> None:
        """Add the episodes and counts of `other`, which is of other patients."""
        self.frames += other.frames
        self.flow_counts.update(other.flow_counts)
        self.reasons.update(other.reasons)
        self.unmapped_codes.update(other.unmapped_codes)
        for code, patient_ids in other.unmapped_patient_ids.items():
            self.unmapped_patient_ids[code] |= patient_ids
        self.measured_names |= other.measured_names


def extract_from_events(
    batches: Iterable[EventBatch], coverage: SourceCoverage, settings: ExtractionSettings
) -> ExtractedCohort:
    """Return the cohort in `batches`, each of which holds whole patients. Many batches use worker processes."""
    jobs = (partial(_extract_batch, batch, coverage, settings) for batch in batches)
    first_jobs = list(islice(jobs, _MIN_PARALLEL_BATCH_COUNT))
    is_parallel = len(first_jobs) == _MIN_PARALLEL_BATCH_COUNT
    builder = CohortBuilder(build_table_terminology(), coverage, settings, is_fhir=False)
    for result in iterate_job_results(chain(first_jobs, jobs)) if is_parallel else (job() for job in first_jobs):
        builder.totals.merge(result)
    return builder.build_cohort()


def _extract_batch(batch: EventBatch, coverage: SourceCoverage, settings: ExtractionSettings) -> PartialCohort:
    terminology = build_table_terminology()
    builder = CohortBuilder(terminology, coverage, settings, is_fhir=False)
    for code, row_count, patient_ids in count_unmapped_codes(batch, terminology):
        builder.totals.unmapped_codes[code] += row_count
        builder.totals.unmapped_patient_ids[code].update(patient_ids)
    for record in iterate_records(drop_irrelevant_rows(batch, terminology), terminology):
        builder.add_record(record, ZoneInfo(batch.time_zone) if batch.time_zone else None)
    builder.flush_rows()
    return builder.totals


class CohortBuilder:
    """Collects the episodes of one record after another.

    Unless `is_fhir`, times are written without an offset, and the caller counts unmapped codes.
    """

    def __init__(
        self, terminology: Terminology, coverage: SourceCoverage, settings: ExtractionSettings, *, is_fhir: bool
    ) -> None:
        self._terminology = terminology
        self._coverage = coverage
        self._settings = settings
        self._is_fhir = is_fhir
        self._variables = {
            variable.name: variable for variable in list_variables() if variable.is_known_at("after_labs")
        }
        self._schema: dict[str, pl.DataType] = {
            **dict.fromkeys(EPISODE_COLUMNS, pl.String()),
            **{name: _DTYPE_BY_KIND[variable.kind] for name, variable in self._variables.items()},
            **dict.fromkeys(OUTCOME_COLUMNS, pl.Boolean()),
            **{f"{product} {part}": pl.Float64() for product in PRODUCT_NAMES for part in Amount._fields},
        }
        self._rows: list[dict[str, Any]] = []
        self.totals = PartialCohort()

    def add_record(self, record: PatientRecord, time_zone: tzinfo | None = None) -> None:
        """Add a row for each stay of `record` that has a bleed. `time_zone` is that of its dates, if it is known."""
        if not (diagnoses := list_bleed_diagnoses(record, self._terminology)):
            return
        stays = list_stays(record, self._terminology, time_zone)
        acute_references = {visit.entry.reference for stay in stays for visit in stay.visits}
        unmapped_codes = list_unmapped_codes(record, self._terminology) if self._is_fhir else []
        stay_count = 0
        for index, stay in enumerate(stays):
            if bleed := find_bleed(stay, diagnoses, acute_references):
                stay_count += 1
                references = {visit.entry.reference for visit in stay.visits}
                context = StayContext(
                    record,
                    stay,
                    stays[index + 1 :],
                    references,
                    acute_references - references,
                    self._terminology,
                    self._coverage,
                    self._settings,
                )
                self._add_episode(context, bleed, unmapped_codes)
        self.totals.flow_counts.update(patients=1, no_stay=int(not stay_count), stays=stay_count)
        self.totals.unmapped_codes.update(unmapped_codes)
        for code in unmapped_codes:
            self.totals.unmapped_patient_ids[code].add(_get_cohort_patient_id(record))
        if len(self._rows) >= _ROWS_PER_FRAME:
            self.flush_rows()

    def build_cohort(self) -> ExtractedCohort:
        """Return the episodes that were added."""
        self.flush_rows()
        frame = pl.concat(self.totals.frames).sort("patient_id", "arrival", "encounter_id")
        reasons = self.totals.reasons.copy()
        amount_units = {}
        for product in PRODUCT_NAMES:
            amount_units[product], amounts = _convert_amounts(frame, product, self._settings.ml_per_unit or {})
            if unconverted_count := amounts.null_count() - frame[f"{product} units"].null_count():
                reasons[product, "the amount is in another unit, and `ml_per_unit` is not given"] = unconverted_count
            frame = frame.with_columns(amounts.alias(product))
        variables = tuple(name for name in self._variables if frame[name].count())
        yes_no_names = (name for name in variables if self._variables[name].kind == "yesno")
        return ExtractedCohort(
            episodes=frame.select(*EPISODE_COLUMNS, *variables, *OUTCOME_COLUMNS, *PRODUCT_NAMES),
            variables=variables,
            mentioned_variables=tuple(name for name in yes_no_names if name not in self.totals.measured_names),
            amount_units=amount_units,
            flow=tuple((label, self.totals.flow_counts[key]) for key, label in _FLOW_STEPS.items()),
            missing_reasons=reasons,
            unmapped_codes=self.totals.unmapped_codes,
            unmapped_patient_counts=Counter({code: len(ids) for code, ids in self.totals.unmapped_patient_ids.items()}),
        )

    def flush_rows(self) -> None:
        """Move the pending rows into a frame of `totals`."""
        self.totals.frames.append(pl.from_dicts(self._rows, schema=self._schema))
        self._rows = []

    def _add_episode(self, context: StayContext, bleed: Bleed, unmapped_codes: list[UnmappedCode]) -> None:
        stay = context.stay
        blood = find_blood_use(context)
        prediction_time = _get_prediction_time(context, blood)
        values, reasons = self._read_values(context, blood, prediction_time, unmapped_codes)
        if values.get("age", MIN_ADULT_AGE) < MIN_ADULT_AGE:
            self.totals.flow_counts["children"] += 1
            return
        admissions = (visit for visit in stay.visits if visit.encounter_class == INPATIENT)
        encounter = min(admissions, key=lambda visit: "partOf" in visit.entry.resource, default=stay.visits[0]).entry
        provider = get_object(encounter.resource, "serviceProvider")
        row = {
            "patient_id": _get_cohort_patient_id(context.record),
            "encounter_id": encounter.id,
            "arrival": self._format_time(stay.arrival.earliest, stay),
            "prediction_time": self._format_time(prediction_time, stay),
            "bleed_site": bleed.site,
            "bleed_onset": ONSET_BY_EVIDENCE[bleed.evidence],
            "onset_evidence": bleed.evidence,
            "hospital": get_string(provider, "display") or get_string(provider, "reference") or None,
            **values,
        }
        for name, outcome in _iterate_outcomes(context, blood):
            if isinstance(outcome, Missing):
                reasons.append((name, outcome.reason))
            elif isinstance(outcome, Amount):
                row |= {f"{name} {part}": amount for part, amount in zip(Amount._fields, outcome, strict=True)}
            else:
                row[name] = outcome
        self._rows.append(row)
        self.totals.reasons.update(reasons)
        self.totals.flow_counts.update(("episodes", row["bleed_onset"]))

    def _read_values(
        self, context: StayContext, blood: BloodUse, prediction_time: datetime, unmapped_codes: list[UnmappedCode]
    ) -> tuple[dict[str, Any], list[tuple[str, str]]]:
        """Return the possible values at `prediction_time`, and the column and reason of each that needs a remark."""
        stay = context.stay
        episode = stay.build_episode(prediction_time)
        is_pretreated = blood.first_time is not None and blood.first_time <= stay.arrival.earliest
        arguments = (context.record, episode, self._terminology)
        results = EpisodeResults() if is_pretreated else read_first_results(*arguments, self._variables)
        recorded_values = merge_input_values(*arguments, self._variables, read_diagnoses(*arguments), results)
        self.totals.measured_names.update(results.first)
        values: dict[str, Any] = {name: recorded.value for name, recorded in recorded_values.items()}
        ages = (get_number(visit.entry.resource, AGE_KEY) for visit in stay.visits)
        if (age := next((age for age in ages if age is not None), None)) is not None:
            values["age"] = age

        reasons = [
            (name, "only a bound, such as <5, which is used") for name, value in results.first.items() if value.bound
        ]
        reasons += [
            (name, "only a date, so the day's worst result is used, which may follow the window or a transfusion")
            for name, value in results.first.items()
            if value.time and not value.time.is_exact
        ]
        for name, resource in (results.skipped | results.unread_first).items():
            if name not in values or name in results.unread_first:
                reasons.append((name, f"a result was not used: {resource.problem}"))
            unmapped_codes += describe_unknown_unit("Observation" if self._is_fhir else "measurements", name, resource)
        for name in [name for name, value in values.items() if not _is_possible(self._variables[name], value)]:
            del values[name]
            reasons.append((name, "the first value is impossible"))
        if self._is_fhir:
            late_names = (list_unissued_names(*arguments) & self._variables.keys()) - values.keys()
            reasons += [
                (name, "a result was sampled in time, but `issued` after the prediction time") for name in late_names
            ]
        if is_pretreated:
            reasons.append(("prediction_time", "blood was given in the 24 hours before arrival, so no result is used"))
        elif blood.is_time_uncertain:
            reasons.append(("prediction_time", "the first transfusion has no time of day, so a result may follow it"))
        reasons += {("arrival", f"an encounter has {visit.problem}") for visit in stay.visits if visit.problem}
        return values, reasons

    def _format_time(self, time: datetime, stay: Stay) -> str:
        local_time = time.astimezone(stay.time_zone)
        return (local_time if self._is_fhir else local_time.replace(tzinfo=None)).isoformat(timespec="seconds")


def _get_cohort_patient_id(record: PatientRecord) -> str:
    return (record.patient and get_string(record.patient.resource, COHORT_PATIENT_ID_KEY)) or record.patient_id


def _get_prediction_time(context: StayContext, blood: BloodUse) -> datetime:
    """Return the last time at which `gibleed fhir` would read no record from after the window, stay or transfusion."""
    arrival = context.stay.arrival.earliest
    limits = [arrival + timedelta(hours=context.settings.window_hours), context.horizon]
    if blood.first_time:
        limits.append(blood.first_time - timedelta(seconds=1))
    # The rules accept records that are dated up to MAX_CLOCK_SKEW after the prediction time.
    return max(min(limits), arrival).replace(microsecond=0) - MAX_CLOCK_SKEW


def _is_possible(variable: Variable, value: Any) -> bool:
    return variable.limits is None or variable.limits[0] <= value <= variable.limits[1]


def _iterate_outcomes(context: StayContext, blood: BloodUse) -> Iterator[tuple[str, bool | Amount | Missing]]:
    death = find_death(context)
    yield "transfusion", blood.transfusion
    yield from blood.amounts.items()
    yield from find_interventions(context).items()
    yield "death", death
    yield "readmission", find_readmission(context, death)


def _convert_amounts(frame: pl.DataFrame, product: str, ml_per_unit: Mapping[str, float]) -> tuple[str, pl.Series]:
    """Return the unit in which most episodes record `product`, and the amounts in it: null if they need converting."""
    millilitres = frame[f"{product} millilitres"]
    units = frame[f"{product} units"]
    is_volume = (millilitres > 0).sum() >= (units > 0).sum()
    amounts, other_amounts = (millilitres, units) if is_volume else (units, millilitres)
    if volume := ml_per_unit.get(product):
        amounts += other_amounts * (volume if is_volume else 1 / volume)
    else:
        amounts = amounts.set((other_amounts > 0).fill_null(False), None)
    return "mL" if is_volume else "unit", amounts.round(3)
