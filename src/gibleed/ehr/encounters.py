"""Finding episodes: the chain of encounters that make up one hospital visit, and its time of arrival."""

from dataclasses import dataclass, replace
from datetime import UTC, datetime, timedelta, tzinfo
from functools import cached_property
from typing import NamedTuple

from gibleed.ehr.bundle import BundleEntry, PatientRecord
from gibleed.ehr.elements import JsonObject, TimeRange, get_object, get_objects, get_string, parse_time
from gibleed.ehr.terminology import EMERGENCY, INPATIENT, OTHER_CLASS, Terminology
from gibleed.ehr.unread_resources import MODIFIER_EXTENSION, UnreadResource

MAX_CLOCK_SKEW = timedelta(minutes=1)
# Between leaving the emergency department or a ward and being admitted to the next.
MAX_HANDOVER_GAP = timedelta(hours=6)
# An emergency visit that is still open after this long is assumed to have ended without being closed.
MAX_EMERGENCY_VISIT_DURATION = timedelta(days=3)
# The same for an admission, in retrospect, so that it does not absorb every later one.
MAX_OPEN_ADMISSION_DURATION = timedelta(days=30)
_EXCLUDED_STATUSES = ("planned", "cancelled", "entered-in-error")
_END_OF_TIME = datetime(9000, 1, 1, tzinfo=UTC)


@dataclass(frozen=True)
class Episode:
    """The hospital visit that is in progress at `now`."""

    # The prediction time. It is in UTC, since arithmetic on local times is wrong across a daylight-saving change.
    now: datetime
    # For displaying times, and parsing those without an offset.
    time_zone: tzinfo
    # The current encounter first; empty if none is in progress.
    encounters: tuple[BundleEntry, ...] = ()
    arrival: TimeRange | None = None
    # Whether the record has another visit, open or recently ended, which explains why there is no arrival.
    has_other_visit: bool = False
    # Whether any of `encounters` is, or may be, an emergency or inpatient one.
    is_in_hospital: bool = False
    # Whether the earliest of them is an emergency visit.
    starts_in_emergency: bool = False
    # Encounters whose possible interpretations give different arrivals, and the latest of those arrivals.
    ambiguous_encounters: tuple[UnreadResource, ...] = ()
    latest_start: datetime | None = None

    @property
    def start(self) -> datetime:
        """The earliest possible arrival, so that an imprecise one shortens the time in which a risk is given."""
        return self.arrival.earliest if self.arrival else self.now

    @property
    def local_now(self) -> datetime:
        return self.now.astimezone(self.time_zone)

    @cached_property
    def _encounter_references(self) -> set[str]:
        return {encounter.reference for encounter in self.encounters} - {""}

    def includes_encounter(self, reference: str) -> bool:
        """Return whether `reference` refers to one of `encounters`."""
        return reference in self._encounter_references

    def is_future(self, time: TimeRange | None) -> bool:
        """Return whether `time` is certainly after the prediction time."""
        return time is not None and time.earliest > self.now + MAX_CLOCK_SKEW


class Visit(NamedTuple):
    """A parsed Encounter."""

    entry: BundleEntry
    start: TimeRange
    # None while it is in progress.
    end: datetime | None
    # One of ENCOUNTER_CLASSES; None if it is unknown.
    encounter_class: str | None
    # What the record leaves undetermined about it, if anything.
    problem: str = ""
    # The earliest start and latest end that it can have, if the record omits one.
    widest_period: tuple[TimeRange, datetime | None] | None = None

    @property
    def is_acute(self) -> bool:
        return self.encounter_class in (EMERGENCY, INPATIENT)


class Stay(NamedTuple):
    """A whole hospital visit, seen in retrospect."""

    # Earliest first.
    visits: tuple[Visit, ...]
    arrival: TimeRange
    # None if it has not ended, or the end is not recorded.
    end: datetime | None
    # For dates, and times without an offset: the source's time zone, or else the offset of arrival.
    time_zone: tzinfo

    def build_episode(self, now: datetime) -> Episode:
        """Return the episode as it stood at `now`, which must not be before arrival."""
        visits = [visit for visit in reversed(self.visits) if visit.start.earliest <= now + MAX_CLOCK_SKEW]
        return _build_episode([visits], now, self.time_zone)


def list_stays(record: PatientRecord, terminology: Terminology, time_zone: tzinfo | None = None) -> list[Stay]:
    """Return the emergency and inpatient visits of `record`, earliest first, chained as `find_episode` chains them.

    An encounter of unknown class is chained as an inpatient one. A time without an offset is in `time_zone`, or UTC.
    """
    entries = record.get_resources("Encounter")
    parsed_visits = {
        id(entry): visit
        for entry in entries
        if (visit := _parse_visit(entry, terminology, _END_OF_TIME, time_zone or UTC))
    }
    visits = [
        visit
        if visit.end or visit.encounter_class == EMERGENCY
        else visit._replace(end=visit.start.latest + MAX_OPEN_ADMISSION_DURATION)
        for visit in _list_interpretations(list(parsed_visits.values()))[0]
    ]
    chain_by_identity: dict[int, set[int]] = {}
    for visit in visits:
        if visit.is_acute and id(visit.entry) not in chain_by_identity:
            chain = {id(member.entry) for member in _build_chain(record, visit, visits)}
            chain = chain.union(*(chain_by_identity.get(identity, ()) for identity in chain))
            chain_by_identity |= dict.fromkeys(chain, chain)
    stays = []
    for chain in {id(chain): chain for chain in chain_by_identity.values()}.values():
        members = sorted(
            (parsed_visits[identity] for identity in chain), key=lambda visit: (_get_start_key(visit), visit.entry.id)
        )
        arrival = _get_arrival(members)
        stays.append(Stay(tuple(members), arrival, _get_end(members), time_zone or arrival.earliest.tzinfo or UTC))
    return sorted(stays, key=lambda stay: stay.arrival.earliest)


def _get_end(visits: list[Visit]) -> datetime | None:
    """Return the end of a stay. An emergency visit that led to an admission need not have been closed."""
    admissions = [visit for visit in visits if visit.encounter_class != EMERGENCY]
    if any(visit.end is None or visit.problem == "no end" for visit in admissions or visits):
        return None
    return max(visit.end for visit in visits if visit.end)


def find_episode(
    record: PatientRecord,
    terminology: Terminology,
    now: datetime,
    encounter_id: str | None = None,
    time_zone: tzinfo | None = None,
) -> Episode:
    """Return the episode in progress at `now`. If `encounter_id` is given, that encounter must be part of it.

    Encounters with an unknown class or an incomplete period are interpreted in each possible way. If that changes the
    arrival, the episode lists them in `ambiguous_encounters`.
    """
    default_time_zone = time_zone or now.astimezone().tzinfo
    assert default_time_zone
    encounters = record.get_all_resources("Encounter")
    visits = [visit for entry in encounters if (visit := _parse_visit(entry, terminology, now, default_time_zone))]
    chains = [
        _select_chain(record, interpretation, now, encounter_id) for interpretation in _list_interpretations(visits)
    ]
    if any(chains):
        episode = _build_episode(chains, now, time_zone)
        return replace(episode, ambiguous_encounters=_find_ambiguous_encounters(record, visits, chains))
    # An encounter with no start gives no arrival, but its reason and the latest vital signs still count.
    undated_encounters = tuple(
        entry for entry in encounters if _is_open_without_start(entry) and encounter_id in (None, entry.id)
    )
    has_recent_visit = any(visit.end is None or visit.end >= now - MAX_EMERGENCY_VISIT_DURATION for visit in visits)
    classes = [terminology.find_encounter_class(entry.resource) for entry in undated_encounters]
    return Episode(
        now.astimezone(UTC),
        default_time_zone,
        undated_encounters,
        has_other_visit=has_recent_visit and not undated_encounters,
        is_in_hospital=any(encounter_class != OTHER_CLASS for encounter_class in classes),
    )


def _parse_visit(entry: BundleEntry, terminology: Terminology, now: datetime, time_zone: tzinfo) -> Visit | None:
    """Parse an Encounter; None if it did not happen, has not begun or cannot be dated."""
    start = _parse_encounter_start(entry.resource, terminology, time_zone)
    end = parse_time(get_string(get_object(entry.resource, "period"), "end"), time_zone)
    if entry.status in _EXCLUDED_STATUSES or (start and start.earliest > now + MAX_CLOCK_SKEW):
        return None
    if entry.has_modifier_extension:
        encounter_class = None
        problem = MODIFIER_EXTENSION
    else:
        encounter_class = terminology.find_encounter_class(entry.resource)
        problem = "" if encounter_class else "unknown class"
    is_finished = entry.status == "finished"
    # An end after `now` is either a planned one, or real while `now` is in the past.
    end_time = end.latest if end and (end.earliest if is_finished else end.latest) <= now else None
    if start is None:
        if end is None or end_time is None:
            return None
        earliest_start = end.earliest - MAX_EMERGENCY_VISIT_DURATION
        widest_period = TimeRange(earliest_start, earliest_start), end_time
        return Visit(entry, end, end_time, encounter_class, "no start", widest_period)
    if is_finished and end is None:
        widest_period = start, start.latest + MAX_EMERGENCY_VISIT_DURATION
        return Visit(entry, start, start.latest, encounter_class, "no end", widest_period)
    return Visit(entry, start, end_time, encounter_class, problem)


def _parse_encounter_start(resource: JsonObject, terminology: Terminology, time_zone: tzinfo) -> TimeRange | None:
    """Return an Encounter's start. Its period may omit the emergency care that its histories or locations record."""
    stages = [resource]
    for stage in get_objects(resource, "statusHistory"):
        if stage.get("status") in ("arrived", "triaged"):
            stages.append(stage)
    for stage in get_objects(resource, "classHistory"):
        if terminology.find_encounter_class(stage) != OTHER_CLASS:
            stages.append(stage)
    for stage in get_objects(resource, "location"):
        if stage.get("status") not in ("planned", "reserved"):
            stages.append(stage)
    start = None
    for stage in stages:
        time = parse_time(get_string(get_object(stage, "period"), "start"), time_zone)
        if time and time.has_day_precision and (start is None or time.latest < start.latest):
            start = time
    return start


def parse_encounter_time(encounter: BundleEntry | None, key: str, episode: Episode) -> TimeRange | None:
    """Return the "start" or "end" of the period of `encounter`, if it has one."""
    period = get_object(encounter.resource, "period") if encounter else {}
    return parse_time(get_string(period, key), episode.time_zone)


def _is_open_without_start(entry: BundleEntry) -> bool:
    start = parse_time(get_string(get_object(entry.resource, "period"), "start"), UTC)
    return entry.status in ("arrived", "triaged", "in-progress") and not (start and start.has_day_precision)


def _list_interpretations(visits: list[Visit]) -> list[list[Visit]]:
    """Return the interpretations of `visits` that give the earliest and latest arrivals, each sorted latest first."""
    interpretations = [visits]
    if any(visit.widest_period for visit in visits):
        periods = (visit.widest_period or (visit.start, visit.end) for visit in visits)
        interpretations.append(
            [visit._replace(start=start, end=end) for visit, (start, end) in zip(visits, periods, strict=True)]
        )
    if any(visit.encounter_class is None for visit in visits):
        interpretations = [
            [visit._replace(encounter_class=visit.encounter_class or assumed_class) for visit in interpretation]
            for interpretation in interpretations
            for assumed_class in (INPATIENT, EMERGENCY, OTHER_CLASS)
        ]
    return [
        sorted(interpretation, key=lambda visit: visit.start.earliest, reverse=True)
        for interpretation in interpretations
    ]


def _select_chain(record: PatientRecord, visits: list[Visit], now: datetime, encounter_id: str | None) -> list[Visit]:
    """Return the visit in progress and those that led to it; empty if that excludes `encounter_id`.

    `visits` must be sorted latest first.
    """
    open_visits = [visit for visit in visits if visit.end is None]
    if not open_visits:
        return []
    named_visits = [visit for visit in open_visits if visit.entry.id == encounter_id]
    # A clinic or telephone contact during a stay does not start a new one, but an old open stay does not outrank it.
    recent_acute_visits = [
        visit for visit in open_visits if visit.is_acute and visit.start.earliest >= now - MAX_EMERGENCY_VISIT_DURATION
    ]
    chain = _build_chain(record, (named_visits or recent_acute_visits or open_visits)[0], visits)
    return chain if encounter_id is None or any(visit.entry.id == encounter_id for visit in chain) else []


def _build_chain(record: PatientRecord, current_visit: Visit, visits: list[Visit]) -> list[Visit]:
    """Return `current_visit`, and those of `visits` (sorted latest first) that led to it."""
    visit_by_identity = {id(visit.entry): visit for visit in visits}
    parents = {
        id(visit.entry): visit_by_identity.get(id(record.resolve_reference(get_object(visit.entry.resource, "partOf"))))
        for visit in visits
        if "partOf" in visit.entry.resource
    }
    chain: dict[int, Visit] = {}
    first_visit = current_visit

    def add_with_parents(visit: Visit | None) -> None:
        nonlocal first_visit
        while visit and id(visit.entry) not in chain:
            chain[id(visit.entry)] = visit
            first_visit = min(first_visit, visit, key=_get_start_key)
            visit = parents.get(id(visit.entry))

    add_with_parents(current_visit)
    for visit in visits:
        parent = parents.get(id(visit.entry))
        is_part = parent is not None and parent.is_acute and id(parent.entry) in chain
        if visit.is_acute and (is_part or _is_predecessor(visit, first_visit)):
            add_with_parents(visit)
    return list(chain.values())


def _get_start_key(visit: Visit) -> tuple[datetime, bool]:
    """Return a key that sorts visits by their start, with an emergency visit first in a tie."""
    return visit.start.earliest, visit.encounter_class != EMERGENCY


def _is_predecessor(earlier: Visit, later: Visit) -> bool:
    """Return whether the visit `earlier` led to `later` without a discharge in between."""
    if earlier.start.earliest > later.start.latest:
        return False
    if later.encounter_class == EMERGENCY:
        # Coming to the emergency department is an arrival, unless an admission is dated from the same visit.
        is_ongoing = earlier.end is None or earlier.end > later.start.latest
        return is_ongoing and later.start.earliest - earlier.start.latest <= MAX_HANDOVER_GAP
    if earlier.end is None:
        is_recent = later.start.earliest - earlier.start.earliest <= MAX_EMERGENCY_VISIT_DURATION
        return earlier.encounter_class != EMERGENCY or is_recent
    return earlier.end >= later.start.earliest - MAX_HANDOVER_GAP


def _get_arrival(chain: list[Visit]) -> TimeRange:
    """Return the first start in `chain`, preferring a time of day to a date that includes it."""
    return min((visit.start for visit in chain), key=lambda start: start.latest)


def _build_episode(chains: list[list[Visit]], now: datetime, time_zone: tzinfo | None) -> Episode:
    """Build the episode of the chain with the earliest arrival, ignoring one from a long-unclosed encounter."""
    arrivals = sorted(((_get_arrival(chain), chain) for chain in chains if chain), key=lambda pair: pair[0].earliest)
    latest_start = arrivals[-1][0].earliest
    arrival, chain = next(pair for pair in arrivals if pair[0].earliest >= latest_start - MAX_EMERGENCY_VISIT_DURATION)
    return Episode(
        now.astimezone(UTC),
        time_zone or arrival.earliest.tzinfo or UTC,
        tuple(visit.entry for visit in chain),
        arrival,
        is_in_hospital=any(visit.is_acute for visit in chain),
        starts_in_emergency=any(visit.encounter_class == EMERGENCY and visit.start == arrival for visit in chain),
        latest_start=latest_start,
    )


def _find_ambiguous_encounters(
    record: PatientRecord, all_visits: list[Visit], chains: list[list[Visit]]
) -> tuple[UnreadResource, ...]:
    """Return the encounters whose problems change the arrival, and those that are part of a missing encounter."""
    chained_visits = {id(visit.entry): visit for chain in chains for visit in chain}
    visits = list(chained_visits.values())
    if not all(chains):
        # In some interpretation, an open encounter outside these chains displaces the one that the call names.
        visits += [visit for visit in all_visits if visit.end is None and id(visit.entry) not in chained_visits]
    has_one_arrival = len({_get_arrival(chain) if chain else None for chain in chains}) == 1
    encounters = []
    for visit in visits:
        parent = get_object(visit.entry.resource, "partOf")
        if visit.entry.has_modifier_extension or (visit.problem and not has_one_arrival):
            class_concept = {"coding": [get_object(visit.entry.resource, "class")]}
            encounters.append(UnreadResource(visit.entry, visit.problem, (class_concept,)))
        elif parent and visit.encounter_class != EMERGENCY and not record.resolve_reference(parent):
            encounters.append(UnreadResource(visit.entry, "part of an Encounter that is not in the record"))
    return tuple(sorted(encounters, key=lambda encounter: encounter.name))
