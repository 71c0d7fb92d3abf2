"""Interventions, death and readmission, from the records of a stay. What the source cannot show is missing."""

from collections.abc import Sequence
from dataclasses import dataclass
from datetime import datetime, time, timedelta
from typing import NamedTuple

from gibleed.ehr.bundle import BundleEntry, PatientRecord
from gibleed.ehr.display_text import get_display_texts, matches_topic
from gibleed.ehr.elements import TimeRange, get_codes, get_object, get_string, parse_start_time, parse_time
from gibleed.ehr.encounters import MAX_HANDOVER_GAP, Stay
from gibleed.ehr.terminology import INPATIENT, INTERVENTION_NAMES, Terminology
from gibleed.ehr.transfusions import NOT_STARTED_STATUSES, get_time_element
from gibleed.extraction.events import ExtractionSettings, SourceCoverage

NOT_RECORDED = "the source does not record it"
NOT_ENDED = "the stay has no end"
# Discharge dispositions of FHIR, of HL7 v2 and UB-04, and of MIMIC-IV, in lower case.
DEATH_DISPOSITIONS = frozenset({"exp", "20", "40", "41", "42", "died", "expired"})
_ALIVE_DISPOSITIONS = frozenset(
    {"home", "alt-home", "other-hcf", "hosp", "long", "aadvice", "psy", "rehab", "snf", "01", "02", "03", "06", "07"}
)
_DAY = timedelta(days=1)


class Missing(NamedTuple):
    """An outcome that the source cannot show for one stay."""

    reason: str


@dataclass(frozen=True)
class StayContext:
    """One stay of `record`, with what is needed to read its outcomes."""

    record: PatientRecord
    stay: Stay
    later_stays: Sequence[Stay]
    # The references to the encounters of this stay, and of the patient's other stays.
    references: set[str]
    other_references: set[str]
    terminology: Terminology
    coverage: SourceCoverage
    settings: ExtractionSettings

    @property
    def horizon(self) -> datetime:
        """The end of the stay; if that is unknown, the next arrival, or a year after this one."""
        next_arrivals = [stay.arrival.earliest for stay in self.later_stays[:1]]
        return self.stay.end or min([*next_arrivals, self.stay.arrival.latest + 365 * _DAY])

    def parse_event_time(self, entry: BundleEntry) -> TimeRange | None:
        """Return the start of an event. A procedure at exactly midnight has only a date, as billing systems give it."""
        time_zone = self.stay.time_zone
        start = parse_start_time(entry.resource, get_time_element(entry), time_zone)
        start = start or parse_time(get_string(entry.resource, "authoredOn"), time_zone)
        if start and entry.resource_type == "Procedure" and start.is_exact and start.earliest.time() == time():
            return TimeRange(start.earliest, start.earliest + _DAY - timedelta.resolution)
        return start

    def is_event_in_stay(self, entry: BundleEntry, start: TimeRange | None) -> bool:
        """Return whether the event `entry`, which began at `start`, happened between arrival and discharge."""
        encounter = self.record.get_encounter_reference(entry)
        if encounter in self.references:
            return start is None or start.latest >= self.stay.arrival.earliest
        if start is None or not start.has_day_precision or (encounter in self.other_references and not start.is_exact):
            return False
        return start.latest >= self.stay.arrival.earliest and start.earliest <= self.horizon


def find_interventions(context: StayContext) -> dict[str, bool | Missing]:
    """Return whether the stay had each of INTERVENTION_NAMES, and `intervention` for any of them."""
    names: set[str] = set()
    absence: bool | Missing = False
    for entry in context.record.get_all_resources("Procedure"):
        if entry.status in NOT_STARTED_STATUSES or not context.is_event_in_stay(entry, context.parse_event_time(entry)):
            continue
        concept = get_object(entry.resource, "code")
        entry_names = context.terminology.find_names(concept)
        if entry.has_modifier_extension or not entry_names:
            if entry_names.intersection(INTERVENTION_NAMES) or matches_topic(
                "haemostasis", *get_display_texts(concept)
            ):
                absence = Missing("a procedure that could not be read may be haemostatic")
        else:
            names |= entry_names
    if not context.coverage.has_procedures:
        absence = Missing(NOT_RECORDED)
    elif context.stay.end is None:
        absence = Missing(NOT_ENDED)
    outcomes = {name: name in names or absence for name in INTERVENTION_NAMES}
    return {"intervention": not names.isdisjoint(INTERVENTION_NAMES) or absence, **outcomes}


def find_death(context: StayContext) -> bool | Missing:
    """Return whether the patient died during the stay."""
    stay = context.stay
    dispositions = [
        {
            code.casefold()
            for code in get_codes(
                get_object(get_object(visit.entry.resource, "hospitalization"), "dischargeDisposition")
            )
        }
        for visit in stay.visits
    ]
    if any(codes & DEATH_DISPOSITIONS for codes in dispositions):
        return True
    final_dispositions = (
        codes for visit, codes in zip(stay.visits, dispositions, strict=True) if visit.end == stay.end
    )
    is_discharged_alive = stay.end and any(codes & _ALIVE_DISPOSITIONS for codes in final_dispositions)
    if is_discharged_alive or (context.later_stays and context.coverage.has_deaths):
        return False
    if stay.end is None:
        return Missing(NOT_ENDED)
    patient = context.record.patient.resource if context.record.patient else {}
    death_time = parse_start_time(patient, "deceased", stay.time_zone)
    # A death may be timed a little after the stay is closed. One that is dated the next day is after discharge.
    if death_time and death_time.earliest > stay.end + (MAX_HANDOVER_GAP if death_time.is_exact else timedelta()):
        return False
    if death_time and death_time.has_day_precision:
        return death_time.latest >= stay.arrival.earliest - _DAY or Missing("the death is dated before arrival")
    if death_time or patient.get("deceasedBoolean") is True or "deceasedDateTime" in patient:
        return Missing("the death has no date")
    return False if context.coverage.has_deaths and patient else Missing(NOT_RECORDED)


def find_readmission(context: StayContext, death: bool | Missing) -> bool | Missing:
    """Return whether an inpatient stay began within `settings.readmission_days` of discharge."""
    if death is True:
        return Missing("died in hospital")
    if context.stay.end is None:
        return Missing(NOT_ENDED)
    deadline = context.stay.end + context.settings.readmission_days * _DAY
    classes = {
        visit.encounter_class
        for stay in context.later_stays
        if stay.arrival.earliest <= deadline
        for visit in stay.visits
    }
    if INPATIENT in classes:
        return True
    if not context.coverage.has_readmissions:
        return Missing(NOT_RECORDED)
    if None in classes:
        return Missing("a later encounter has an unknown class")
    source_end = parse_time((context.coverage.end_time or "").replace(" ", "T"), context.stay.time_zone)
    return Missing("the source ends during follow-up") if source_end and source_end.latest < deadline else False
