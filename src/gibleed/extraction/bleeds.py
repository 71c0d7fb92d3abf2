"""Assigning diagnoses of bleeding to stays, and deciding whether a bleed was present on arrival."""

from collections.abc import Iterator, Sequence
from datetime import timedelta
from typing import NamedTuple

from gibleed.ehr.bundle import BundleEntry, PatientRecord
from gibleed.ehr.conditions import (
    EXCLUDED_VERIFICATION_STATUSES,
    MAX_ONSET_AGE,
    PRESENTATION_LOOKBACK,
    PRESENTATION_WINDOW,
    REFERRAL_LOOKBACK,
)
from gibleed.ehr.elements import (
    JsonObject,
    TimeRange,
    get_element_codes,
    get_number,
    get_object,
    get_objects,
    get_string,
    parse_start_time,
    parse_time,
)
from gibleed.ehr.encounters import Stay, Visit
from gibleed.ehr.extraction import BLEED_SITES
from gibleed.ehr.terminology import BLEED_NAMES, EMERGENCY, INPATIENT, Terminology

# A bleed that is first recorded later than this after arrival began in hospital.
MAX_RECORDING_DELAY = timedelta(hours=24)
# The end of the URL of an extension that holds a present-on-admission indicator, in lower case without hyphens.
ADMISSION_FLAG_SUFFIX = "onadmission"
# The evidence of a bleed's onset and what it shows, strongest first.
ONSET_BY_EVIDENCE = {
    "present on admission": "presentation",
    "reason for the visit": "presentation",
    "emergency diagnosis": "presentation",
    "dated at arrival": "presentation",
    "not present on admission": "in_hospital",
    "onset after arrival": "in_hospital",
    "principal diagnosis": "presentation",
    "only diagnosis": "presentation",
    "secondary diagnosis with no time": "unknown",
    "recorded 6 to 24 hours after arrival": "unknown",
    "first recorded after 24 hours": "in_hospital",
}


class Bleed(NamedTuple):
    """What the diagnoses of one stay say about its bleed."""

    # "upper", "lower", "both" or "unknown".
    site: str
    # A key of ONSET_BY_EVIDENCE.
    evidence: str


class BleedDiagnosis(NamedTuple):
    """A Condition or an encounter's reason that has the code of a bleed."""

    names: frozenset[str]
    # The Condition; empty for a reason that is only a code.
    resource: JsonObject
    # The reference to the encounter that it is filed under, or an empty string.
    encounter: str
    # By the reference to an encounter: the element of its `diagnosis` that lists this one.
    listings: dict[str, JsonObject]
    # Whether no Condition other than a bleed is filed under `encounter`.
    is_only_diagnosis: bool = False


def list_bleed_diagnoses(record: PatientRecord, terminology: Terminology) -> list[BleedDiagnosis]:
    """Return every diagnosis of a bleed in `record` that is not refuted, whether or not it has since resolved."""
    diagnoses: dict[int, BleedDiagnosis] = {}

    def add_diagnosis(concept: JsonObject, resource: JsonObject, encounter: str) -> BleedDiagnosis | None:
        names = BLEED_NAMES.intersection(terminology.find_names(concept))
        if not names or get_element_codes(resource, "verificationStatus") & EXCLUDED_VERIFICATION_STATUSES:
            return None
        return diagnoses.setdefault(id(resource or concept), BleedDiagnosis(names, resource, encounter, {}))

    conditions = [
        (entry.resource, record.get_encounter_reference(entry)) for entry in record.get_resources("Condition")
    ]
    for resource, reference in conditions:
        add_diagnosis(get_object(resource, "code"), resource, reference)
    for encounter in record.get_resources("Encounter"):
        for concept, resource, listing in _iterate_listings(record, encounter):
            if diagnosis := add_diagnosis(concept, resource, encounter.reference):
                diagnosis.listings.setdefault(encounter.reference, {}).update(listing)
    if not diagnoses:
        return []
    other_encounters = {reference for resource, reference in conditions if id(resource) not in diagnoses}
    return [
        diagnosis._replace(is_only_diagnosis=bool(diagnosis.encounter) and diagnosis.encounter not in other_encounters)
        for diagnosis in diagnoses.values()
    ]


def _iterate_listings(
    record: PatientRecord, encounter: BundleEntry
) -> Iterator[tuple[JsonObject, JsonObject, JsonObject]]:
    """Yield the code, Condition and listing of each diagnosis of `encounter`. A reason is listed as for admission."""
    reason_listing = {"use": {"coding": [{"code": "AD"}]}}
    references = [
        *((get_object(listing, "condition"), listing) for listing in get_objects(encounter.resource, "diagnosis")),
        *((reference, reason_listing) for reference in get_objects(encounter.resource, "reasonReference")),
    ]
    for reference, listing in references:
        condition = record.resolve_reference(reference, encounter)
        if condition and condition.resource_type == "Condition" and not condition.has_modifier_extension:
            yield get_object(condition.resource, "code"), condition.resource, listing
    for concept in get_objects(encounter.resource, "reasonCode"):
        yield concept, {}, reason_listing


def find_bleed(stay: Stay, diagnoses: Sequence[BleedDiagnosis], acute_references: set[str]) -> Bleed | None:
    """Return the bleed of `stay`, or None. `acute_references` refer to the encounters of all the patient's stays."""
    names: set[str] = set()
    evidence: set[str] = set()
    for diagnosis in diagnoses:
        time_zone = stay.time_zone
        onset = parse_start_time(diagnosis.resource, "onset", time_zone)
        recorded = parse_time(get_string(diagnosis.resource, "recordedDate"), time_zone)
        visits = [visit for visit in stay.visits if _is_filed_under(diagnosis, visit, acute_references)]
        times = [time for time in (onset, recorded) if time]
        is_recurrence = get_element_codes(diagnosis.resource, "clinicalStatus") & {"recurrence", "relapse"}
        if not is_recurrence and any(time.latest < stay.arrival.earliest - MAX_ONSET_AGE for time in times):
            continue
        if visits or (diagnosis.encounter not in acute_references and _is_dated_in_stay(diagnosis, times, stay)):
            names |= diagnosis.names
            evidence.add(_select_strongest({*_list_evidence(diagnosis, visits, stay, onset, recorded)}))
    if not names:
        return None
    sites = [site for site in BLEED_SITES if f"{site}_bleed" in names]
    return Bleed("both" if len(sites) > 1 else sites[0] if sites else "unknown", _select_strongest(evidence))


def _select_strongest(evidence: set[str]) -> str:
    return next((name for name in ONSET_BY_EVIDENCE if name in evidence), "secondary diagnosis with no time")


def _is_filed_under(diagnosis: BleedDiagnosis, visit: Visit, acute_references: set[str]) -> bool:
    """Return whether `diagnosis` is of `visit`. A list of diagnoses may repeat those of another stay."""
    reference = visit.entry.reference
    if reference not in diagnosis.listings:
        return reference == diagnosis.encounter
    is_reason = "AD" in get_element_codes(diagnosis.listings[reference], "use")
    return is_reason or diagnosis.encounter == reference or diagnosis.encounter not in acute_references


def _is_dated_in_stay(diagnosis: BleedDiagnosis, times: list[TimeRange], stay: Stay) -> bool:
    start = stay.arrival.earliest - (REFERRAL_LOOKBACK if diagnosis.encounter else PRESENTATION_LOOKBACK)
    end = stay.end or stay.arrival.latest + MAX_ONSET_AGE
    return any(time.has_day_precision and time.latest >= start and time.earliest <= end for time in times[:1])


def _list_evidence(
    diagnosis: BleedDiagnosis, visits: list[Visit], stay: Stay, onset: TimeRange | None, recorded: TimeRange | None
) -> Iterator[str]:
    """Yield the keys of ONSET_BY_EVIDENCE that apply to `diagnosis`, which is filed under `visits`."""
    arrival = stay.arrival.latest
    listings = [diagnosis.listings.get(visit.entry.reference, {}) for visit in visits]
    flags = {_read_admission_flag(element) for element in (diagnosis.resource, *listings)}
    if True in flags:
        yield "present on admission"
    if False in flags:
        yield "not present on admission"
        return
    if onset and onset.earliest > arrival + MAX_RECORDING_DELAY:
        yield "onset after arrival"
        return
    for visit, listing in zip(visits, listings, strict=True):
        # The principal diagnosis of a later ward is not the reason for coming to hospital.
        if visit.start.earliest > arrival + MAX_RECORDING_DELAY:
            continue
        if get_element_codes(listing, "use") & {"AD", "CC"}:
            yield "reason for the visit"
        if get_number(listing, "rank") == 1:
            yield "principal diagnosis"
        if diagnosis.is_only_diagnosis and "rank" not in listing and not (onset or recorded):
            yield "only diagnosis"
        # An admission through the emergency department may be one encounter, whose diagnoses are of the whole stay.
        is_brief = visit.end is not None and visit.end - visit.start.latest <= MAX_RECORDING_DELAY
        is_admitted = any(other.encounter_class == INPATIENT for other in stay.visits)
        if visit.encounter_class == EMERGENCY and (is_brief or is_admitted):
            yield "emergency diagnosis"
    time = onset or recorded
    if time is None or not time.has_day_precision or (stay.end and time.latest >= stay.end and not onset):
        return
    if time.earliest <= arrival + PRESENTATION_WINDOW:
        yield "dated at arrival"
    elif time.earliest <= arrival + MAX_RECORDING_DELAY:
        yield "recorded 6 to 24 hours after arrival"
    else:
        yield "first recorded after 24 hours"


def _read_admission_flag(element: JsonObject) -> bool | None:
    """Return the present-on-admission indicator among the extensions of `element`; None if absent or undetermined."""
    for extension in get_objects(element, "extension"):
        if get_string(extension, "url").casefold().replace("-", "").endswith(ADMISSION_FLAG_SUFFIX):
            codes = {
                *get_element_codes(extension, "valueCodeableConcept"),
                get_string(get_object(extension, "valueCoding"), "code"),
                get_string(extension, "valueCode"),
                str(extension.get("valueBoolean")),
            }
            spellings = {code.casefold() for code in codes}
            if spellings & {"y", "yes", "true", "n", "no", "false"}:
                return bool(spellings & {"y", "yes", "true"})
    return None
